"""The blocks of all of a pipeline's sources, numbered through them, and what each costs a node."""

from typing import NamedTuple

import numpy as np

from feedline.dataset.pipeline import indexed_sources_of, trace
from feedline.dataset.stage import Stage
from feedline.formats.source import Source
from feedline.native import Ints
from feedline.order.layout import cumulative
from feedline.storage.blocks import FetchedBlocks, Placements


class Uses(NamedTuple):
    """Each entry is an item, a block that it reads, and the pass over that block's source. A pack has several."""

    items: Ints
    blocks: Ints
    passes: Ints


class BlockCosts:
    """This numbers the blocks of all of a pipeline's sources, and knows what each costs a node."""

    def __init__(self, stage: Stage, placements: Placements) -> None:
        self._stage, self.sources = stage, indexed_sources_of(stage)
        self.fetched = {source: _kept_on_node(source, placements) for source in self.sources}
        # Decoded blocks are among those only if they go to the cache.
        self.placements = {each: each.place("cache", 0) for each in self.fetched.values() if each and each.is_decoded}
        costs = [_costs_of(source, fetched) for source, fetched in self.fetched.items()]
        self.cached, self.downloaded = np.concatenate([np.zeros((2, 0), np.int64), *costs], axis=1)  # bytes a block
        self.firsts = cumulative(np.array([each.shape[1] for each in costs], np.int64))
        self.source_of = np.repeat(np.arange(len(costs)), np.diff(self.firsts))
        self._first_of = dict(zip(self.sources, self.firsts.tolist(), strict=False))

    def __len__(self) -> int:
        return len(self.cached)

    def read_at(self, positions: Ints, epoch: int) -> Uses:
        uses = [(positions[:0],) * 3]
        for leaf in trace(self._stage, positions, epoch, into_packs=False):
            if leaf.stage.traits.packs_online:  # its lanes read files, and keep none
                continue
            passes = np.broadcast_to(leaf.epochs, len(leaf.rows))
            for stored in trace(leaf.stage, leaf.rows, leaf.epochs):
                source, fetched = stored.source, self.fetched[stored.source]
                blocks = fetched.blocks_of(stored.rows) if fetched else source.layout.locate(stored.rows)[0]
                uses.append((leaf.items[stored.items], self._first_of[source] + blocks, passes[stored.items]))
        return Uses(*map(np.concatenate, zip(*uses, strict=True)))

    def owner(self, block: int) -> tuple[FetchedBlocks, int]:
        """Returns what fetches a block, and its number there."""
        source = self.source_of[block]
        fetched = self.fetched[self.sources[source]]
        assert fetched
        return fetched, block - int(self.firsts[source])


def _kept_on_node(source: Source, placements: Placements) -> FetchedBlocks | None:
    """Returns the blocks that a source leaves on a node's disk.

    Blocks that are decoded into memory leave only their download behind, if that.
    """
    fetched = source.fetched_blocks()
    if fetched is None or not fetched.is_decoded:
        return fetched
    # A loader puts chained blocks in the cache, whatever it does with the others.
    fetcher = fetched.fetcher if fetched.chained_size else fetched.placement_in(placements).fetcher
    return fetched if fetcher.on_disk else fetched.downloads


def _costs_of(source: Source, fetched: FetchedBlocks | None) -> Ints:
    """Returns the bytes that each block takes on the node, and then those that it takes to download."""
    if fetched is None:
        source.layout.require_listable()
        return np.zeros((2, source.layout.blocks), np.int64)
    kept = fetched.fetched_sizes
    return np.array([kept, fetched.download_sizes() * (kept > 0) if fetched.is_remote else np.zeros_like(kept)])
