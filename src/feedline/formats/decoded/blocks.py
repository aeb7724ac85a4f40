"""Keeping decoded blocks: in memory, or spilled to the node cache where they would not fit."""

import contextlib
import sys
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from feedline.formats.decoded.exits import library_call
from feedline.formats.decoded.picking import BlockColumn, block_column
from feedline.formats.decoded.reader import BlockReader
from feedline.formats.decoded.spill import load_spilled, spill
from feedline.formats.fetched import SMALL_SOURCE, Use
from feedline.native import Ints
from feedline.storage.cache import Cache
from feedline.storage.fetcher import Fetcher
from feedline.storage.pool import Budget, OpenRegions, file_budget, memory_budget
from feedline.storage.threads import in_parallel, one_deadline

Block = dict[str, BlockColumn]

_MAPPED_AHEAD = 256 << 20  # bytes of spilled blocks that stay mapped beyond those in play


class KeptBlocks:
    """A `DecodedBlocks`. What is in memory counts against the budget that all sources share."""

    def __init__(self, reader: BlockReader, cache: Cache | None) -> None:
        self._reader, self._cache = reader, cache
        self.types = dict(zip(reader.schema.names, reader.schema.types, strict=True))
        self.fetched_sizes = np.maximum(reader.sizes, 1)  # estimates, until each block has been decoded
        self._total = int(self.fetched_sizes.sum())
        self.block_size = self._total // max(reader.layout.blocks, 1)
        self.is_remote, self.takes_rows = reader.is_remote, reader.takes_rows
        self._is_chained = np.bincount(reader.chain_starts, minlength=1)[reader.chain_starts] > 1
        self.chained_size = int(self.fetched_sizes[self._is_chained].sum())
        self.uses: set[Use] = set()  # empty until a loader reads this source
        self.fetcher, self.disk_fetcher = Fetcher(None, 0), Fetcher(cache, 0)
        self._keeps_all = False
        self._is_out_of_order = False  # whether a chained block has been decoded only to get past it
        self._open = OpenRegions()
        # An evicted entry keeps its disk space while it is mapped, and nothing releases a worker's blocks.
        self._mapped = Budget(_MAPPED_AHEAD)
        self._awaited: set[int] = set()  # the blocks that threads are loading
        if self.chained_size or self._total <= SMALL_SOURCE:
            self._try_to_keep_all()

    def expect(self, use: Use, in_play: int = 0) -> None:
        self.uses.add(use)
        self._mapped.limit = max(self._mapped.limit, 2 * in_play + _MAPPED_AHEAD)
        if use == "cache":
            self.fetcher = self.disk_fetcher
            self._mapped.limit = min(self._mapped.limit, self.fetcher.capacity)
        elif use == "all":
            self._try_to_keep_all()

    def _try_to_keep_all(self) -> None:
        self._keeps_all = self._keeps_all or memory_budget().set_aside(self, self._total)

    def get_open(self, blocks: list[int], names: Sequence[str]) -> list[Block | None]:
        """None for each block that is not open with all of these columns."""
        regions, wanted = self._open.regions, set(names)
        return [found if (found := regions.get(block)) and wanted <= found.keys() else None for block in blocks]

    def load(self, blocks: list[int], names: Sequence[str]) -> list[Block]:
        found = self.get_open(blocks, names)
        missing = [block for block, each in zip(blocks, found, strict=True) if each is None]
        size = self.block_size if self.is_remote else sys.maxsize  # with no latency to hide, the fewest threads
        loaded = iter(in_parallel(lambda block: self._load(block, names, None), missing, size))
        return [each or next(loaded) for each in found]

    def as_block(self, table: pa.Table) -> Block:
        with library_call():
            return {name: block_column(_one_array(table[name]), self.types[name]) for name in table.column_names}

    def _load(self, block: int, names: Sequence[str], lease: float | None) -> Block:
        with one_deadline(), self._open.opening(block):
            self._awaited.add(block)
            try:
                if found := self._open_or_spilled(block, names, lease):
                    return found
                with self._decoding_lock(block):  # whoever held it may have decoded this block meanwhile
                    return self._open_or_spilled(block, names, lease) or self._decode(block, names, lease)
            finally:
                self._awaited.discard(block)

    def _decoding_lock(self, block: int) -> contextlib.AbstractContextManager[None]:
        """One thread at a time decodes a chain, and one process of the node a block that goes to the cache."""
        if self._is_chained[block]:
            return self._open.opening(-1 - int(self._reader.chain_starts[block]))  # a key that no block has
        return cache.locked(self._key(block)) if (cache := self.fetcher.disk_cache) else contextlib.nullcontext()

    def _spill_cache(self, block: int) -> Cache | None:
        """The cache, if this block may have been spilled to it."""
        return self._cache if self._is_chained[block] or self.fetcher.cache else None

    def _open_or_spilled(self, block: int, names: Sequence[str], lease: float | None) -> Block | None:
        (found,) = self.get_open([block], names)
        if found or not (cache := self._spill_cache(block)):
            return found
        table = load_spilled(cache, self._key(block), lease)
        return None if table is None else self._keep(block, table, is_mapped=True)

    def _decode(self, block: int, names: Sequence[str], lease: float | None) -> Block:
        if self.fetcher.on_disk or (self.uses and self._is_chained[block]):
            names = list(self.types)  # only blocks with all their columns are spilled
        can_spill = len(names) == len(self.types)
        for number, table in self._reader.decode(block, names):
            if number != block:
                self._keep_passed(number, table, can_spill)
        is_slow_to_redo = self._is_chained[block] and self._is_out_of_order
        cache = (self.disk_fetcher if is_slow_to_redo else self.fetcher).disk_cache
        if cache and can_spill and (mapped := spill(cache, self._key(block), table, lease)) is not None:
            return self._keep(block, mapped, is_mapped=True)
        return self._keep(block, table, is_mapped=False)

    def _keep_passed(self, block: int, table: pa.Table, can_spill: bool) -> None:
        """Keeps a block that was decoded only to reach a later one, so that its chain is not decoded twice."""
        if self._keeps_all or block in self._awaited:
            self._keep(block, table, is_mapped=False)
            return
        self._is_out_of_order = True
        if can_spill and (cache := self.disk_fetcher.disk_cache) and not cache.has(self._key(block)):
            spill(cache, self._key(block), table, time.time())

    def _keep(self, block: int, table: pa.Table, is_mapped: bool) -> Block:
        """Adds the table's columns to any that are open."""
        columns = {**self._open.regions.get(block, {}), **self.as_block(table)}
        size = sum(column.size for column in columns.values())
        if len(columns) == len(self.types):
            self.fetched_sizes[block] = max(size, 1)
        if is_mapped:
            costs = {file_budget(): 1, self._mapped: size}
            if in_memory := sum(column.extra_size for column in columns.values()):
                costs[memory_budget()] = in_memory
        else:
            costs = {memory_budget(): size}
        self._open.close(block)
        self._open.keep(block, columns, costs)
        return columns

    def _key(self, block: int) -> str:
        return f"decoded block {block} of {self._reader.identity}"

    # What read-ahead needs.

    def blocks_of(self, rows: Ints) -> Ints:
        return self._reader.layout.locate(rows)[0]

    def are_all_open(self) -> bool:
        return self._keeps_all and len(self._open.regions) == len(self.fetched_sizes)

    def fetch_ahead(self, block: int, lease: float) -> None:
        self._load(block, list(self.types), lease)

    def lease(self, block: int, until: float) -> None:
        if cache := self._spill_cache(block):
            cache.mark(self._key(block), until)

    def release(self, block: int) -> None:
        if cache := self._spill_cache(block):
            cache.release(self._key(block))
        if not self._keeps_all:
            self._open.close(block)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_awaited": set(), "_mapped": self._mapped.limit}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _mapped=Budget(state["_mapped"]))


def _one_array(column: pa.ChunkedArray) -> pa.Array:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
