"""Getting at the bytes of MDS shards: whole ones, mapped in place or fetched, or only the ranges that a read needs."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from feedline import native
from feedline.formats.mds.index import DATA, META, RAW, ZIPPED, ShardCatalog
from feedline.native import Ints, Region
from feedline.order.grouping import groups
from feedline.storage.blocks import BlockCache, Fetcher, FileBlocks, Loaded, file_budget, memory_budget
from feedline.storage.cache import Cache
from feedline.storage.faults import FileFault, Missing, blaming
from feedline.storage.fetching import FileContents, blank_copy, joined_spans, read_span
from feedline.storage.stores.base import Span
from feedline.storage.stores.local import map_file
from feedline.storage.threads import count_fetched, in_parallel

_MOST_SHARDS_AT_ONCE = 1024


class ShardRegions(Protocol):
    """What the reader of binary shards reads from."""

    def regions(self, shards: Ints, which: Ints, rows: Ints, part: int) -> tuple[Region, ...]:
        """Returns a region for each of the distinct shards, in which at least row `rows[i]` of
        `shards[which[i]]` is.
        """

    def count_read(self, shards: Ints, which: Ints, lengths: Ints) -> None:
        """Meters the bytes that were read in place. The others were counted when they were fetched."""


class ShardBytes(ShardRegions, Protocol):
    """What the reader of text shards reads from."""

    catalog: ShardCatalog


class WholeShards(FileBlocks[Region]):
    """The shards of a dataset as blocks. Local raw files are mapped in place, unless `copy_local`. The others are
    fetched.

    A block is a shard, and a region is one of its parts, with the key `2 * shard + part`.
    """

    def __init__(self, catalog: ShardCatalog, cache: Cache | None, since: float, copy_local: bool) -> None:
        self.catalog, self._copy_local = catalog, copy_local
        is_remote = not all(folder.store.is_local for folder in catalog.folders)
        sizes = np.concatenate([self._fetched_sizes(folder) for folder in range(len(catalog.folders))])
        self._in_place = sizes == 0
        wants_disk = cache is not None and (cache.chosen or copy_local or is_remote)
        in_memory = not wants_disk and memory_budget().set_aside(self, self, int(sizes.sum()))
        region_count = len(catalog.indexes[0].sizes) * int(np.count_nonzero(catalog.rows))
        super().__init__(catalog.starts, sizes, region_count, Fetcher(None if in_memory else cache, since), is_remote)

    def _fetched_sizes(self, folder: int) -> Ints:
        index, catalog = self.catalog.indexes[folder], self.catalog
        sizes: Ints = np.maximum(index.sizes[:, RAW], 0).sum(axis=0) * (index.rows > 0)
        if self._copy_local or not catalog.folders[folder].store.is_local:
            return sizes
        sizes *= index.sizes[DATA, ZIPPED] >= 0
        if sizes.any():  # if the first and the last have been decompressed in place, the others most likely have too
            ends = catalog.firsts[folder] + np.flatnonzero(sizes)[[0, -1]]
            if all(_raw_path(catalog.file(shard, DATA)) for shard in ends.tolist()):
                return np.zeros_like(sizes)
        return sizes

    def regions(self, shards: Ints, which: Ints, rows: Ints, part: int) -> tuple[Region, ...]:
        return self.get_many((2 * shards + part).tolist())

    def region(self, shard: int, part: int) -> Region:
        return self.get(2 * shard + part)

    def count_read(self, shards: Ints, which: Ints, lengths: Ints) -> None:
        in_place = self._in_place[shards]
        count_fetched(int(lengths.sum() if in_place.all() else lengths[..., in_place[which]].sum()))

    def rounds_of(self, shards: Ints) -> Ints | None:
        """Returns the round in which to read each of some distinct shards, or None if all can be held at once."""
        return self.rounds(shards, self.fetched_sizes)

    def path(self, shard: int, part: int) -> str:
        """Returns the file that a shard is read from."""
        file = self.catalog.file(shard, part)
        return (len(file.forms) > 1 and _raw_path(file)) or file.forms[0].location.url

    def is_at_hand(self, shard: int) -> bool:
        return 2 * shard in self.block_cache.held or not self.fetched_sizes[shard]

    def download_sizes(self) -> Ints:
        stored = (index.sizes for index in self.catalog.indexes)
        sizes = (np.where(each[:, ZIPPED] >= 0, each[:, ZIPPED], each[:, RAW]) for each in stored)
        return np.concatenate([np.maximum(by_part, 0).sum(axis=0) for by_part in sizes])

    def fetch_ahead(self, block: int, lease: float) -> None:
        if self._copy_local or not all(_raw_path(self.file_of(key)) for key in self.keys_of(block)):
            super().fetch_ahead(block, lease)

    def keys_of(self, block: int) -> range:
        return range(2 * block, 2 * block + self.catalog.table_part(block) + 1)

    def file_of(self, key: int) -> FileContents:
        return self.catalog.file(*divmod(key, 2))

    def is_fetched(self, key: int) -> bool:
        return not self._in_place[key // 2]

    def load(self, key: int) -> Loaded[Region]:
        shard, part = divmod(key, 2)
        file = self.file_of(key)
        with blaming(shard):
            mapped = self._map_raw(file)
            self._in_place[shard] = mapped is not None
            region, costs = self.fetch(file) if mapped is None else (mapped, {file_budget(): 1})
            if part == self.catalog.table_part(shard) and (problem := row_count_problem(region, self.catalog, shard)):
                self.fetcher.discard(file)
                raise FileFault(self.path(shard, part), problem)
        return region, costs

    def _map_raw(self, file: FileContents) -> Region | None:
        """Maps a local uncompressed file, or returns None if it has to be fetched. A missing or half-written raw file
        gives way to the compressed one.
        """
        packed, raw = file.forms[0], file.forms[-1]
        if self._copy_local or not raw.location.store.is_local:
            return None
        try:
            return map_file(raw.location.path, file.size)
        except FileFault as fault:
            if packed.codec and (isinstance(fault, Missing) or os.path.exists(packed.location.path)):
                return None
            raise


def _raw_path(file: FileContents) -> str | None:
    """Returns the path of the uncompressed file, if that is on a local disk."""
    location = file.forms[-1].location
    return location.path if location.store.is_local and os.path.exists(location.path) else None


def row_count_problem(table: Region, catalog: ShardCatalog, shard: int) -> str | None:
    count = np.empty(4, np.uint8)
    try:
        native.gather((table,), np.array([0]), np.array([0]), np.array([4]), count)
    except native.ReadFault as fault:
        return str(fault)
    rows, expected = int(count.view("<u4")[0]), int(catalog.rows[shard])
    return None if rows == expected else f"it holds {rows:,} rows, where the index says {expected:,}"


# Fetching parts of shards


class RangedShards:
    """Reads the rows of uncompressed shards by byte range. Only their tables of offsets are kept."""

    def __init__(self, catalog: ShardCatalog) -> None:
        self.catalog = catalog
        self._tables: BlockCache[_OffsetTable] = BlockCache()

    def regions(self, shards: Ints, which: Ints, rows: Ints, part: int) -> tuple[Region, ...]:
        numbers = shards.tolist()
        if not all(shard in self._tables.held for shard in numbers):
            in_parallel(self._table, numbers)
        tables = list(map(self._table, numbers))
        if part == META:
            return tuple(table.data for table in tables)
        spans = [(i, span) for i, items in groups(which) for span in self._spans(numbers[i], tables[i], rows[items])]
        contents = in_parallel(lambda wanted: self._read(numbers[wanted[0]], tables[wanted[0]], wanted[1]), spans)
        # The readers expect whole shards, so the bytes go to their places in a sparse copy of each.
        copies = [blank_copy(max(int(self.catalog.sizes[shard]), 1)) for shard in numbers]
        for shard, table, copy in zip(numbers, tables, copies, strict=True):
            if self.catalog.table_part(shard) == part:
                copy[: len(table.data)] = table.data
        for (i, (start, stop)), data in zip(spans, contents, strict=True):
            copies[i][start:stop] = data
        return tuple(copies)

    def count_read(self, shards: Ints, which: Ints, lengths: Ints) -> None:
        pass

    def rounds_of(self, shards: Ints) -> Ints | None:
        rounds = np.arange(len(shards)) // _MOST_SHARDS_AT_ONCE
        rounds += np.cumsum(self.catalog.sizes[shards]) // memory_budget().limit
        return rounds if rounds[-1] else None

    def forget(self, shard: int) -> None:
        self._tables.drop(shard)

    def path(self, shard: int, part: int) -> str:
        return self.catalog.file(shard, part).forms[-1].location.url

    def _table(self, shard: int) -> _OffsetTable:
        return self._tables.get(shard, self._load_table)

    def _load_table(self, shard: int) -> Loaded[_OffsetTable]:
        form, size = self.catalog.file(shard, self.catalog.table_part(shard)).forms[-1], self.catalog.table_size(shard)
        with blaming(shard):
            table = _OffsetTable(*read_span(form, (0, min(size, form.size))))
            if problem := row_count_problem(table.data, self.catalog, shard):
                raise FileFault(form.location.url, problem)
            if len(table.data) < size:
                raise FileFault(form.location.url, "its offsets do not fit in it")
        return table, {memory_budget(): len(table.data)}

    def _spans(self, shard: int, table: _OffsetTable, rows: Ints) -> Iterator[Span]:
        """Yields spans that cover some rows of a shard.

        Rows with impossible offsets are left out, for the reader to report.
        """
        offsets, schema = np.frombuffer(table.data, "<u4")[1:], self.catalog.schema(shard)
        lead = 0 if schema.format == "mds" else len(schema.newline.encode())
        starts, stops = offsets[rows].astype(np.int64), offsets[rows + 1].astype(np.int64)
        possible = (starts < stops) & (stops <= self.catalog.sizes[shard])
        return joined_spans(np.maximum(starts[possible] - lead, 0), stops[possible])

    def _read(self, shard: int, table: _OffsetTable, span: Span) -> bytes:
        same_file = self.catalog.table_part(shard) != META
        with blaming(shard):
            return read_span(self.catalog.file(shard, DATA).forms[-1], span, table.version if same_file else None)[0]


class _OffsetTable(NamedTuple):
    data: bytes  # the row count and the offsets
    version: str


class ShardStarts:
    """The first `length` bytes of each file, which is all that a fingerprint needs."""

    def __init__(self, catalog: ShardCatalog, fetcher: Fetcher, length: int) -> None:
        self.catalog, self._fetcher, self._length = catalog, fetcher, length

    def regions(self, shards: Ints, which: Ints, rows: Ints, part: int) -> tuple[Region, ...]:
        (shard,) = shards.tolist()
        with blaming(shard):
            return (self._fetcher.start(self.catalog.file(shard, part), self._length),)

    def count_read(self, shards: Ints, which: Ints, lengths: Ints) -> None:
        pass
