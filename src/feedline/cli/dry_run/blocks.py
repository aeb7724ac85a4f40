"""The blocks of all of a pipeline's sources, numbered through them, and what each costs a node."""

from typing import Any, NamedTuple

import numpy as np

from feedline.cli.dry_run.tracing import traced
from feedline.dataset.base import Dataset
from feedline.formats.fetched import DecodedBlocks, FetchedBlocks
from feedline.formats.mds.source import MdsSource
from feedline.formats.source import Source
from feedline.formats.text.blocks import TextBlocks
from feedline.formats.verify import stored_sizes
from feedline.native import Ints
from feedline.order.layout import cumulative


class Uses(NamedTuple):
    """An item, a block that it reads, and in which pass over that block's source. A pack has several."""

    items: Ints
    blocks: Ints
    passes: Ints


class Blocks:
    def __init__(self, ds: Dataset) -> None:
        self._ds, self.sources = ds, ds._sources_read()
        self.fetched = {source: _kept_on_node(source) for source in self.sources}
        costs = [_costs_of(source, fetched) for source, fetched in self.fetched.items()]
        self.cached, self.downloaded = np.concatenate(costs, axis=1)  # bytes, for each block
        self.firsts = cumulative(np.array([each.shape[1] for each in costs]))
        self.source_of = np.repeat(np.arange(len(costs)), np.diff(self.firsts))
        self._first_of = dict(zip(self.sources, self.firsts.tolist(), strict=False))

    def __len__(self) -> int:
        return len(self.cached)

    def read_at(self, positions: Ints, epoch: int) -> Uses:
        uses = []
        for found in traced(self._ds, positions, epoch):
            passes = np.broadcast_to(found.passes, len(found.rows))
            for source, _, items, rows in found.leaf._resolve(found.rows, found.passes):
                fetched = self.fetched[source]
                blocks = fetched.blocks_of(rows) if fetched else source.layout.locate(rows)[0]
                uses.append((found.items[items], self._first_of[source] + blocks, passes[items]))
        return Uses(*map(np.concatenate, zip(*uses, strict=True)))

    def owner(self, block: int) -> tuple[FetchedBlocks, int]:
        """What fetches a block, and its number there."""
        source = self.source_of[block]
        fetched = self.fetched[self.sources[source]]
        assert fetched
        return fetched, block - int(self.firsts[source])


def _kept_on_node(source: Source) -> FetchedBlocks | None:
    """Blocks that are decoded into memory leave only their download behind, if that. A loader must have been made."""
    fetched = source.fetched_blocks()
    if not isinstance(fetched, DecodedBlocks):
        return fetched
    if fetched.chained_size:  # a loader puts these in the cache, whatever it does with the others
        fetched.expect("cache")
    if fetched.fetcher.on_disk:
        return fetched
    download: FetchedBlocks | None = _row_groups(fetched)._pieces if source.format == "parquet" else None
    return download


def _costs_of(source: Source, fetched: FetchedBlocks | None) -> Ints:
    """The bytes that each block takes on the node, and then those that it takes to download."""
    if fetched is None:
        source.layout.require_listable()
        return np.zeros((2, source.layout.blocks), np.int64)
    kept = fetched.fetched_sizes
    return np.array([kept, _stored(source, fetched) * (kept > 0) if fetched.is_remote else np.zeros_like(kept)])


def _stored(source: Source, fetched: FetchedBlocks) -> Ints:
    if isinstance(source, MdsSource):
        return stored_sizes(source)
    if isinstance(fetched, TextBlocks):
        texts = fetched.texts
        files = np.array([file.size for file in texts.plain.files])
        return np.where(texts.is_packed, _shared_out(files, texts.file_of, texts.sizes), texts.sizes)
    if isinstance(fetched, DecodedBlocks) and source.format == "parquet":
        groups = _row_groups(fetched)
        return _shared_out(groups._pieces.fetched_sizes, groups._group_of, groups.layout.sizes)
    return fetched.fetched_sizes


def _shared_out(totals: Ints, owners: Ints, weights: Ints) -> Ints:
    """Each owner's total, divided among its blocks."""
    shares: Ints = (totals[owners] * (weights / np.bincount(owners, weights)[owners])).astype(np.int64)
    return shares


def _row_groups(fetched: Any) -> Any:
    """Untyped, since importing Parquet's reader would import pyarrow."""
    return fetched._reader
