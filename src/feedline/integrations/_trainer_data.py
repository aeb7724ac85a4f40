"""Loaders as the Hugging Face Trainer takes them."""

from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from accelerate.utils import recursively_apply

from feedline._checks import listed
from feedline.dataset.labels import refuse_shifted_labels
from feedline.dataset.pack.documents import POSITIONS, SEGMENTS, TOKENS
from feedline.dataset.pad import IGNORED_LABEL
from feedline.dataset.stage import VALID, Request
from feedline.errors import ConfigError
from feedline.integrations._packed_inputs import transformers_model_in
from feedline.loader.batches import Collate
from feedline.loader.loader import EvalLoader, Internals, Loader

Adapt = Callable[[Any], Any]

PACK_COLUMNS = (POSITIONS, SEGMENTS)


def as_collated(batch: dict[str, Any], wanted: Container[str] | None) -> dict[str, Any]:
    """What the default collator does beyond stacking, which the loader has done faster."""
    collated = {}
    for name, value in batch.items():
        is_text = isinstance(value, list) and isinstance(value[0], str)
        if is_text or (wanted is not None and name not in wanted):
            continue
        if isinstance(value, torch.Tensor):
            name = "labels" if name in ("label", "label_ids") else name
            value = value.float() if value.dtype == torch.float64 else value
            value = value.long() if name == "labels" and not value.is_floating_point() else value
        collated[name] = value
    return collated


def with_pad_id(batch: dict[str, Any], pad_id: int | None) -> dict[str, Any]:
    """Fills the padding with the tokenizer's pad id, as its collator would. Some models find a row's end by it."""
    tokens, mask = batch.get(TOKENS), batch.get("attention_mask")
    if pad_id is None or tokens is None or mask is None or mask.shape != tokens.shape:
        return batch
    return {**batch, TOKENS: tokens.masked_fill(mask == 0, pad_id)}


def check_unshifted(batch: Any) -> None:
    """Raises an error if the labels of a batch with one document in each row are already shifted."""
    if not isinstance(batch, Mapping) or "shift_labels" in batch:  # given those, a model does not shift
        return
    tokens, labels, mask = batch.get(TOKENS), batch.get("labels"), batch.get("attention_mask")
    if isinstance(tokens, torch.Tensor) and isinstance(labels, torch.Tensor) and labels.ndim == 2:
        if not isinstance(mask, torch.Tensor) or mask.shape != tokens.shape:
            mask = torch.ones_like(tokens)
        if labels.shape == tokens.shape:
            refuse_shifted_labels(tokens, labels, mask != 0)


def has_pack_columns(batch: Any) -> bool:
    """Whether a row or a batch has the columns that `pack` adds, as stored packs do."""
    return isinstance(batch, Mapping) and all(name in batch for name in PACK_COLUMNS)


class PackInputs(dict[str, Any]):
    """A model's inputs for a packed batch. The type tells them from other inputs later in the Trainer's step."""


@contextmanager
def refusing_dropped_inputs(model: torch.nn.Module, inputs: PackInputs) -> Iterator[None]:
    """Raises an error if the model is called on a pack's tokens without the inputs that keep its documents apart."""
    config = transformers_model_in(model).config.get_text_config()
    names = [POSITIONS, "attention_mask", *["use_cache"] * bool(getattr(config, "use_cache", False))]
    if "flash" in (config._attn_implementation or ""):
        names += ["cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"]
    needed, tokens = [name for name in names if inputs.get(name) is not None], inputs[TOKENS]

    def check(_: torch.nn.Module, args: Any, kwargs: Any) -> None:
        given = args[0] if len(args) == 1 else kwargs.get(TOKENS)
        dropped = [name for name in needed if kwargs.get(name) is None]
        if dropped and isinstance(given, torch.Tensor) and torch.equal(given, tokens.to(given.device)):
            raise ConfigError(
                f"compute_loss calls the model on packed rows without {listed(dropped)}, so their documents would see "
                "each other. Take your own columns out of the inputs, and pass on the rest: model(**inputs)."
            )

    with model.register_forward_pre_hook(check, with_kwargs=True):
        yield


class PackCollator:
    """Calls a collator, and gives its batch the documents' bounds again if the rows were packs."""

    def __init__(self, collate: Collate, is_packed: bool) -> None:
        self._collate, self._is_packed = collate, is_packed

    def __call__(self, rows: list[dict[str, Any]]) -> Any:
        if not (self._is_packed or has_pack_columns(rows[0])):
            return self._collate(rows)
        # They are copied first, since a collator may change its rows.
        given = {name: np.stack([row[name] for row in rows]) for name in (TOKENS, *PACK_COLUMNS) if name in rows[0]}
        batch = self._collate(rows)
        if not (isinstance(batch, Mapping) and TOKENS in batch and _keeps_tokens(batch, given.get(TOKENS))):
            raise ConfigError(
                "The data_collator moved or replaced the tokens of packed rows, so their documents can no longer be "
                "told apart. Packs need no collator, so pass none. For labels, use CausalLM or MaskedLM in map_batches."
            )
        return {**batch, **{name: given[name] for name in PACK_COLUMNS if name in given}}


def _keeps_tokens(batch: Mapping[str, Any], tokens: np.ndarray | None) -> bool:
    """Whether each token is still in its place, or is hidden there and has become the label."""
    collated = np.asarray(batch[TOKENS])
    if tokens is None or collated.shape != tokens.shape:
        return False
    labels = np.asarray(batch.get("labels", IGNORED_LABEL))
    is_label = labels == tokens if labels.shape == tokens.shape else False
    # Labels that hold every token would also excuse tokens that were moved along the row.
    return bool((collated == tokens).all() or (((collated == tokens) | is_label).all() and not np.all(is_label)))


class TrainingBatches:
    """It has no `set_epoch`: the loader knows its epoch, and after a change of data the Trainer does not."""

    def __init__(self, loader: Loader, adapt: Adapt) -> None:
        self.loader, self.dataset, self._adapt = loader, Internals(loader).dataset, adapt

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        return map(self._adapt, self.loader)


class EvaluationBatches:
    """The model sees no filler row, since its loss would average over them.

    Only a rank that has no real row left gets one, to keep in step with the others; `gather` leaves that out.
    """

    remainder = 0  # or accelerate would trim as well

    def __init__(self, loader: EvalLoader, adapt: Adapt, accelerator: Any) -> None:
        self.loader, self.dataset = loader, Internals(loader).dataset
        self._adapt, self._accelerator = adapt, accelerator
        self.end_of_dataloader = False
        (self._size,) = Internals(loader).schedule.timeline.sizes
        self._share = self._size // loader.world_size  # of each rank
        self._real_rows = self._size  # in the present step, over all ranks

    @property
    def is_short(self) -> bool:
        return self._real_rows < self._size

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        self._accelerator.gradient_state._add_dataloader(self)
        try:
            for start, batch in zip(range(0, len(self.dataset), self._size), self.loader, strict=True):
                self._real_rows = min(len(self.dataset) - start, self._size)
                self.end_of_dataloader = start + self._size >= len(self.dataset)
                del batch[VALID]
                yield self._adapt(self._without_filler(start) if self.is_short else batch)
        finally:
            self._accelerator.gradient_state._remove_dataloader(self)

    def gather(self, values: Any) -> Any:
        """One entry for each real row of the step, in the dataset's order."""
        share, ranks = self._share, self.loader.world_size

        def gathered(tensor: Any) -> Any:
            tensor = tensor if tensor.ndim else tensor[None]
            if self.is_short and len(tensor) == self._own_rows():
                tensor = torch.cat([tensor, tensor[:1].expand(share - len(tensor), *tensor.shape[1:])])
            everyone = self._accelerator.gather(tensor.contiguous())
            if len(tensor) != share:  # it has no entry for each row
                return everyone
            by_rank = everyone.unflatten(0, (ranks, -1))[:, :share]  # model-parallel peers have the same rows
            return by_rank.flatten(0, 1)[: self._real_rows]

        return recursively_apply(gathered, values)

    def _own_rows(self) -> int:
        """This rank's real rows in the present step, or its one row of filler."""
        return min(max(self._real_rows - self.loader.rank * self._share, 1), self._share)

    def _without_filler(self, start: int) -> Any:
        """It is read again, since what a collator has made cannot be cut by row."""
        internals = Internals(self.loader)
        positions = internals.schedule.sharding.positions(start, len(self.dataset), self._size)
        return internals.read(Request.of(positions[: self._own_rows()], 0))
