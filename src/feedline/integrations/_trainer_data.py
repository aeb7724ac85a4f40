"""Loaders as the Hugging Face Trainer takes them."""

import copy
import math
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate.utils import recursively_apply

from feedline._checks import listed
from feedline.dataset.dataset import stage_of
from feedline.dataset.labels import refuse_shifted_labels
from feedline.dataset.pack.documents import POSITIONS, SEGMENTS, TOKENS
from feedline.dataset.pad import IGNORED_LABEL
from feedline.dataset.stage import VALID, Request
from feedline.errors import ConfigError
from feedline.integrations._other_trainers import Repeats, Row, replaced
from feedline.integrations._packed_inputs import transformers_model_in
from feedline.integrations._resuming import steps_left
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


def gathering_unevenly(accelerator: Any) -> AbstractContextManager[None]:
    """Lets ranks gather tensors of unequal lengths. A trainer does that for its logs, even in a short step."""
    gather = accelerator.gather

    def gathered(tensor: Any) -> Any:
        if not tensor.ndim:
            return gather(tensor)
        lengths = gather(torch.tensor([len(tensor)], device=tensor.device)).tolist()
        filled = torch.cat([tensor, tensor.new_zeros(max(lengths) - len(tensor), *tensor.shape[1:])])
        by_rank = gather(filled).unflatten(0, (len(lengths), max(lengths)))
        return torch.cat([values[:length] for values, length in zip(by_rank, lengths, strict=True)])

    return replaced(accelerator, gather=lambda values: recursively_apply(gathered, values))


class TrainingBatches:
    """It has no `set_epoch`: the loader knows its epoch, and after a change of data the Trainer does not."""

    steps_per_read = 1  # the Trainer's steps in each of the loader's

    def __init__(self, loader: Loader, adapt: Adapt) -> None:
        self.loader, self.dataset, self._adapt = loader, Internals(loader).dataset, adapt
        self._first_step = 0  # the Trainer's step at the loader's step 0, which is later after a change of data
        self._steps_done = 0  # of the loader's next step, by a run that was resumed within it

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        return map(self._adapt, self.loader)

    def start(self, step: int, goes_on: bool) -> int:
        """Takes the loader's place for that of the Trainer's `step`, and returns the Trainer's steps left in the epoch.

        `goes_on` tells whether the steps before it count as part of this run.
        """
        self._steps_done = step % self.steps_per_read if goes_on else 0
        self._first_step = step - self._steps_done - self.loader.step * self.steps_per_read
        return steps_left(self.loader) * self.steps_per_read - self._steps_done

    def state_at(self, step: int) -> bytes:
        """Returns the loader's state for the Trainer's step. It may have given batches that are not yet trained on."""
        internals = Internals(self.loader)
        here, trained = internals.cursor, (step - self._first_step) // self.steps_per_read
        if (here.step, here.delivered) <= (trained, 0):
            return self.loader.get_state()
        self.loader.seek(trained)
        state = self.loader.get_state()
        internals.cursor = here
        return state


class Groups(NamedTuple):
    """This gives one rank its part of a batch in which each row comes several times, as GRPO needs.

    A group of copies may span ranks, so every rank reads all the rows.
    """

    copies: int
    rank: int
    world_size: int

    def own_rows(self, rows: list[Row]) -> list[Row]:
        """A short batch is filled up with whole groups from its start, until it divides among the ranks."""
        unit = self.world_size // math.gcd(self.copies, self.world_size)
        share = math.ceil(len(rows) / unit) * unit * self.copies // self.world_size
        places = range(self.rank * share, (self.rank + 1) * share)
        return [copy.deepcopy(rows[place // self.copies % len(rows)]) for place in places]


class RepeatedBatches(TrainingBatches):
    """These are the batches of TRL's `RepeatSampler`. Each generation batch is read once, and given several times.

    A step of the loader holds the fewest generation batches that fill whole steps of the Trainer.
    """

    def __init__(self, loader: Loader, adapt: Adapt, times: int, accumulated: int) -> None:
        super().__init__(loader, adapt)
        self._times, self._accumulated = times, accumulated
        self.steps_per_read = math.lcm(times, accumulated) // accumulated

    @staticmethod
    def prompts_per_read(repeats: Repeats, accumulated: int) -> int:
        return repeats.prompts * math.lcm(repeats.times, accumulated) // repeats.times

    def __len__(self) -> int:
        return len(self.loader) * self._times

    def __iter__(self) -> Iterator[Any]:
        given, self._steps_done = self._steps_done * self._accumulated, 0
        return map(self._adapt, islice((batch for batch in self.loader for _ in range(self._times)), given, None))


class RepeatedEvaluation:
    """This gives a trainer the batches of `RepeatSampler` to evaluate."""

    is_short = False  # every rank has as many rows as the others

    def __init__(self, loader: Loader, adapt: Adapt, accelerator: Any) -> None:
        self.loader, self.dataset = loader, Internals(loader).dataset
        self._adapt, self._accelerator, self._own_rows = adapt, accelerator, 0

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        self.loader.seek(0)
        for batch in map(self._adapt, self.loader):
            self._own_rows = len(batch)
            yield batch

    def gather(self, values: Any) -> Any:
        """The Trainer gives a batch's loss once for each row of a full batch."""
        return self._accelerator.gather(recursively_apply(lambda tensor: tensor[: self._own_rows], values))


class EvaluationBatches:
    """The model sees no filler row, since its loss would average over them.

    Only a rank that has no real row left gets one, to keep in step with the others; `gather` leaves that out.
    """

    remainder = 0  # or accelerate would trim as well

    def __init__(self, loader: EvalLoader, adapt: Adapt, accelerator: Any) -> None:
        self.loader, self.dataset = loader, Internals(loader).dataset
        self._adapt, self._accelerator = adapt, accelerator
        self.end_of_dataloader = False
        self._has_stand_ins = stage_of(self.dataset).traits.excludes and VALID in self.dataset.columns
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
                if not self._has_stand_ins:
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
