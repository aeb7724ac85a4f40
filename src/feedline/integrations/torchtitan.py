"""For torchtitan: a data loader whose checkpoints load at any data-parallel size."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from feedline._checks import check_int, columns_among, one_of, require
from feedline.dataset.dataset import Dataset, stage_of
from feedline.dataset.labels import CausalLM, real_tokens, refuse_shifted_labels
from feedline.dataset.pack.documents import POSITIONS, SEGMENTS, TOKENS
from feedline.dataset.pad import IGNORED_LABEL
from feedline.dataset.stage import Batch
from feedline.errors import ConfigError
from feedline.integrations._resuming import OnNewData, checked_policy, resume
from feedline.loader.loader import Last, Loader
from feedline.native import Ints
from feedline.order.layout import cumulative

require("torchtitan", "torchtitan", __name__)

from torchtitan.components.data import DatasetBuildContext, TextCollator, TextSequence, TrainingMicrobatch
from torchtitan.components.data.loader import BaseDataLoader

__all__ = ["DataLoader"]


class DataLoader(BaseDataLoader):  # type: ignore[misc]
    """This feeds torchtitan's trainer or validator from a dataset of packs, of rows of one length, or of buckets.

    It shifts the labels itself. `loader` is the `fl.Loader` within, for `rows_at`, `skip` and the like.

    Each microbatch has its documents end to end, and then padding whose positions count upwards. It also has its count
    of trained tokens, which torchtitan adds up over the step. `max_num_documents` and `num_mtp_layers` work as in
    torchtitan's own loader, and a microbatch with more documents is an error.

    Examples:
        ```python
        config.dataloader = DataLoader.Config(dataset=ds, num_tokens_per_train_step=2**20)
        ```
    """

    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):  # type: ignore[misc]
        """This goes in the `dataloader` field of torchtitan's config.

        Examples:
            ```python
            DataLoader.Config(dataset=ds, loader_options={"workers": 4})
            ```
        """

        dataset: Dataset
        """The packs, rows or buckets to train on."""
        num_tokens_per_train_step: int = -1
        """The same as in `training`, which torchtitan does not pass on. By default, one microbatch on each rank."""
        repeat: bool = True
        """Whether to go on after the first epoch. The validator sets this itself."""
        last: Last = "pad"
        """Whether an epoch's partial last step is filled up with padding, or dropped."""
        on_new_data: OnNewData = "error"
        """What to do with a checkpoint for other data: "error", "restart" or "remix"."""
        loader_options: dict[str, Any] = field(default_factory=dict)
        """Further arguments of `fl.Loader`, such as `workers` and `on_error`."""

        def to_dict(self) -> Any:
            """torchtitan logs this as JSON, so the dataset is given as its printed pipeline."""
            return BaseDataLoader.Config.to_dict(replace(self, dataset=repr(self.dataset)))  # type: ignore[arg-type]

    def __init__(
        self,
        config: Config,
        *,
        dp_world_size: int,
        dp_rank: int,
        max_context_length: int,
        num_tokens_per_microbatch: int,
        **unused: Any,
    ) -> None:
        if not isinstance(ds := config.dataset, Dataset):
            raise ConfigError(f"dataset must be a feedline dataset, not a {type(ds).__name__}.")
        if any(isinstance(each.call, CausalLM) and each.call.shift for each in stage_of(ds).traits.functions):
            raise ConfigError("This loader shifts the labels itself. Leave shift=True out of CausalLM.")
        self.max_num_documents = config.max_num_documents
        self._longest, self._tokens = max_context_length, num_tokens_per_microbatch
        self._epochs, self._on_new_data = None if config.repeat else 1, checked_policy(config.on_new_data)
        self._width = _row_length(ds, self._tokens)
        rows = self._tokens // (self._width or self._tokens)
        self.loader = Loader(
            ds,
            rows,
            global_batch_size=rows * _microbatches(config.num_tokens_per_train_step, self._tokens, dp_world_size),
            rank=dp_rank,
            world_size=dp_world_size,
            last=one_of("last", config.last, ("pad", "drop")),
            **config.loader_options,
        )
        # Its own collator pads the microbatch, pins it, and counts the trained tokens, also for multi-token prediction.
        context = DatasetBuildContext(
            tokenizer=None,
            read_options=None,
            max_context_length=max_context_length,
            num_tokens_per_microbatch=num_tokens_per_microbatch,
            num_mtp_layers=config.num_mtp_layers,
        )
        self._collate = TextCollator.Config().build(context=context)

    def __iter__(self) -> Iterator[TrainingMicrobatch]:
        return (self._collate([self._joined(batch)]) for batch in self.loader.stream(self._epochs))

    def state_dict(self) -> dict[str, Any]:
        return self.loader.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        resume(self.loader, state_dict, self._on_new_data)

    def close(self) -> None:
        self.loader.close()

    def _joined(self, batch: Batch) -> TextSequence:
        """Lays a batch's sequences end to end. Other padding is left out: torchtitan has room for it only at the end.

        A sequence keeps the padding through which its own positions count, as with `pad_to_multiple_of`.
        """
        labels, tokens, is_real = CausalLM(shift=True)(batch)["labels"], batch[TOKENS], real_tokens(batch)
        if "labels" in batch:
            refuse_shifted_labels(tokens, batch["labels"], is_real)
        if POSITIONS in batch:
            is_first = batch[POSITIONS] == 0
        else:
            is_first = np.diff(np.where(is_real, batch.get(SEGMENTS, 1), 0), prepend=0) != 0
        is_first[:, 0] = True
        labels[:, :-1][is_first[:, 1:]] = IGNORED_LABEL
        starts = np.flatnonzero(is_first)
        sizes, is_sequence = np.diff(starts, append=tokens.size), is_real.reshape(-1)[starts]
        kept, sizes = np.repeat(is_sequence, sizes).reshape(tokens.shape), sizes[is_sequence]
        self._check(sizes, tokens.shape[1])
        positions = np.arange(sizes.sum()) - np.repeat(cumulative(sizes)[:-1], sizes)
        return TextSequence(
            input_ids=tokens[kept].astype(np.int64),
            labels=labels[kept],
            positions=positions,
            padding_mask=~is_real[kept],
        )

    def _check(self, sizes: Ints, width: int) -> None:
        """Refuses what would otherwise fail on the device, with no word of the cause."""
        if self._width not in (None, width):
            raise ConfigError(f"Rows of {self._width:,} and of {width:,} tokens were read. {_ONE_LENGTH}")
        if (tokens := sizes.sum()) > self._tokens:
            raise ConfigError(f"A batch has {tokens:,} tokens. Use bucket(budget={self._tokens}), a microbatch's size.")
        if (longest := sizes.max(initial=0)) > self._longest:
            raise ConfigError(
                f"A sequence has {longest:,} tokens, more than max_context_length={self._longest}. Use shorter rows, "
                f"or pack with max_document_length={self._longest}."
            )
        if self.max_num_documents is not None and len(sizes) > self.max_num_documents:
            raise ConfigError(
                f"A microbatch has {len(sizes):,} documents, more than max_num_documents={self.max_num_documents}. "
                "Raise that, or leave out the shortest documents."
            )


_ONE_LENGTH = "Give them one length with ds.pack or ds.pad(length), or use ds.bucket(budget=...)."


def _row_length(ds: Dataset, microbatch: int) -> int | None:
    """Returns the length of the dataset's rows, or None if each of its positions is a whole microbatch."""
    stage = stage_of(ds)
    if stage.traits.is_bucketed:
        return None
    if None in stage.traits.pad_lengths[:1] and not stage.traits.packs:
        raise ConfigError(f"torchtitan takes a fixed number of tokens, and these rows differ in length. {_ONE_LENGTH}")
    shapes = [shape for name, shape in stage.shapes() if name == TOKENS]
    is_known = stage.traits.packs and len(shapes) == 1 and not stage.traits.pad_lengths  # so no row need be read
    length = shapes[0][0] if is_known and shapes[0] else len(ds[0][columns_among(TOKENS, ds.columns)[0]])
    if not length or microbatch % length:
        raise ConfigError(
            f"Rows of {length:,} tokens do not divide num_tokens_per_microbatch_per_dp_rank={microbatch}. {_ONE_LENGTH}"
        )
    return length


def _microbatches(step: int, microbatch: int, ranks: int) -> int:
    """Returns how many microbatches a step has over all ranks."""
    if step == -1:
        return ranks
    if check_int("num_tokens_per_train_step", step, 1) % (microbatch * ranks):
        raise ConfigError(
            f"num_tokens_per_train_step={step} does not divide into microbatches of {microbatch} tokens on "
            f"{ranks} ranks."
        )
    return step // microbatch
