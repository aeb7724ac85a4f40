"""Grain's data source and index sampler."""

import functools
import json
import re
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from grain.python import NoSharding, RecordMetadata, ShardOptions

from feedline._checks import check_int, check_version, positions_in
from feedline._lazy import cached_property
from feedline._locks import ProcessLock
from feedline.dataset.dataset import Dataset, stage_of
from feedline.dataset.pipeline import read_rows
from feedline.dataset.stage import Request
from feedline.dataset.stored import CHECKSUM
from feedline.errors import ConfigError, PositionError
from feedline.native import Ints
from feedline.order import ORDER_VERSION
from feedline.order.keys import digest
from feedline.order.layout import Layout
from feedline.order.shuffles import Shuffle

check_version("grain", __name__)

_KEYS_AT_A_TIME = 1 << 12


class DataSource:
    """This gives Grain epoch 0 of a dataset, with batched reads and a `repr` that tells the rows and not their path.

    Grain compares that `repr` when it restores a checkpoint. It holds the data's counts and digests of a few rows, so
    it tells less than a loader's state, which also has a checksum. A plain dataset is a Grain source too, without that.

    Examples:
        >>> import grain
        >>> from feedline.compat import DataSource
        >>> grain.MapDataset.source(DataSource(fl.range(8))).batch(4)[1]
        {'id': array([4, 5, 6, 7])}
    """

    def __init__(self, ds: Dataset) -> None:
        if not isinstance(ds, Dataset):
            raise ConfigError(f"DataSource takes a feedline dataset, not a {type(ds).__name__}. Make one with fl.open.")
        if stage_of(ds).traits.is_bucketed:
            raise ConfigError(
                "DataSource gives single rows, and each position of a bucketed dataset is a whole batch. Give it the "
                "dataset from before bucket, or use fl.Loader."
            )
        self._dataset = ds
        keeps_state = stage_of(ds).traits.reads_in_order
        self._lock: AbstractContextManager[None] = ProcessLock() if keeps_state else nullcontext()

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> dict[str, Any]:
        with self._lock:
            return self._dataset[index]

    def _getitems(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        """Reads many rows at once. Grain looks for a method of this name."""
        positions = positions_in(indices, len(self), "indices")
        with self._lock:
            return read_rows(stage_of(self._dataset), Request.of(positions, 0)) if len(positions) else []

    def __repr__(self) -> str:
        return f"feedline.compat.DataSource(rows={len(self)}, fingerprint={self._fingerprint})"

    @cached_property
    def _fingerprint(self) -> str:
        """Grain keeps this in its checkpoints and compares it as text, so it stays as version 0.1 made it."""
        stage = stage_of(self._dataset)
        text = json.dumps([ORDER_VERSION, stage.describe()], sort_keys=True)
        text = re.sub(rf'"(chat_version|chat_for_tools|{CHECKSUM})": "?[\w:]+"?, ', "", text)
        for tokenizer in stage.traits.tokenizers:
            if tokenizer.released:
                text = text.replace(tokenizer.fingerprint, tokenizer.released.fingerprint)
        return digest(text)


class IndexSampler:
    """Each epoch is one permutation of all the records, whatever the number of shards.

    Shard s of n takes the indices s, s + n, and so on. With `drop_remainder`, an epoch is cut to a multiple of n.
    So shards never drift apart, and other records are dropped in each epoch. A record's generator is keyed by both the
    seed and the index, so two seeds share none.

    Examples:
        >>> from feedline.compat import IndexSampler
        >>> sampler = IndexSampler(4, shuffle=True, num_epochs=1, seed=0)
        >>> [sampler[index].record_key for index in range(4)]
        [2, 0, 3, 1]
    """

    def __init__(
        self,
        num_records: int,
        shard_options: ShardOptions = NoSharding(),  # noqa: B008  # it is frozen
        shuffle: bool = False,
        num_epochs: int | None = None,
        seed: int | None = None,
    ) -> None:
        if not isinstance(shard_options, ShardOptions):
            raise ConfigError(f"shard_options must be one of Grain's ShardOptions, not {shard_options!r}.")
        if shuffle and seed is None:
            raise ConfigError("shuffle=True needs a seed.")
        self._num_records = check_int("num_records", num_records, 1)
        self._num_epochs = None if num_epochs is None else check_int("num_epochs", num_epochs, 1)
        self._seed = None if seed is None else check_int("seed", seed)
        self._shuffle = bool(shuffle)
        self._shard_options = shard_options  # Grain's DataLoader looks for this name
        dropped = self._num_records % shard_options.shard_count if shard_options.drop_remainder else 0
        self._epoch_size = self._num_records - dropped
        if not self._epoch_size:
            raise ConfigError(f"drop_remainder would drop all {num_records} records, as there are more shards.")

    def __len__(self) -> int:
        return min(self._num_epochs * self._epoch_size, sys.maxsize) if self._num_epochs else sys.maxsize

    def __getitem__(self, index: int) -> RecordMetadata:
        if not 0 <= index < len(self):
            raise PositionError(f"There is no index {index:,} in a sampler of {len(self):,}.")
        index = int(index)
        epoch, key = divmod(index, self._epoch_size)
        if self._shuffle:
            chunk, place = divmod(key, _KEYS_AT_A_TIME)
            key = int(_shuffled_keys(self._num_records, self._seed, epoch, chunk)[place])
        # Side by side, not added up, or each seed would give the next one's generators one record later.
        rng = None if self._seed is None else np.random.Generator(np.random.Philox(key=self._seed << 64 | index))
        return RecordMetadata(index=index, record_key=key, rng=rng)

    def __repr__(self) -> str:
        return (
            f"feedline.compat.IndexSampler(num_records={self._num_records}, shard_options={self._shard_options!r}, "
            f"shuffle={self._shuffle}, num_epochs={self._num_epochs}, seed={self._seed})"
        )


@functools.lru_cache(maxsize=32)
def _shuffled_keys(records: int, seed: int, epoch: int, chunk: int) -> Ints:
    positions = np.arange(chunk * _KEYS_AT_A_TIME, min((chunk + 1) * _KEYS_AT_A_TIME, records))
    return Shuffle(seed).rows(Layout.even(records), epoch, positions)
