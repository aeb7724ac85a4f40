"""Shards of which only some bytes are fetched."""

from collections.abc import Iterator
from typing import NamedTuple, cast

import numpy as np

from feedline.formats.mds.catalog import Catalog
from feedline.formats.mds.index import DATA, META
from feedline.formats.mds.shards import row_count_problem
from feedline.native import Ints, Region
from feedline.order.grouping import groups
from feedline.storage.faults import FileFault, blaming
from feedline.storage.fetcher import Fetcher
from feedline.storage.pool import OpenRegions, memory_budget
from feedline.storage.ranges import blank_copy, joined_spans, read_span
from feedline.storage.store import Span
from feedline.storage.threads import in_parallel

_MOST_SHARDS_AT_ONCE = 1024


class _Table(NamedTuple):
    data: bytes  # the row count and the offsets
    version: str


class RangedShards:
    """Reads the rows of uncompressed shards by byte range. Only their tables of offsets are kept."""

    def __init__(self, catalog: Catalog) -> None:
        self.catalog, self._tables = catalog, OpenRegions()

    def regions(self, shards: Ints, which: Ints, rows: Ints, part: int) -> tuple[Region, ...]:
        numbers = shards.tolist()
        if not all(shard in self._tables.regions for shard in numbers):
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

    def rounds(self, shards: Ints) -> Ints | None:
        rounds = np.arange(len(shards)) // _MOST_SHARDS_AT_ONCE
        rounds += np.cumsum(self.catalog.sizes[shards]) // memory_budget().limit
        return rounds if rounds[-1] else None

    def forget(self, shard: int) -> None:
        self._tables.close(shard)

    def path(self, shard: int, part: int) -> str:
        return self.catalog.file(shard, part).forms[-1].location.url

    def _table(self, shard: int) -> _Table:
        with self._tables.opening(shard), blaming(shard):
            if (table := self._tables.regions.get(shard)) is None:
                form = self.catalog.file(shard, self.catalog.table_part(shard)).forms[-1]
                size = self.catalog.table_size(shard)
                table = _Table(*read_span(form, (0, min(size, form.size))))
                if problem := row_count_problem(table.data, self.catalog, shard):
                    raise FileFault(form.location.url, problem)
                if len(table.data) < size:
                    raise FileFault(form.location.url, "its offsets do not fit in it")
                self._tables.keep(shard, table, {memory_budget(): len(table.data)})
        return cast(_Table, table)

    def _spans(self, shard: int, table: _Table, rows: Ints) -> Iterator[Span]:
        """Rows with impossible offsets are left out, for the reader to report."""
        offsets, schema = np.frombuffer(table.data, "<u4")[1:], self.catalog.schema(shard)
        lead = 0 if schema.format == "mds" else len(schema.newline.encode())
        starts, stops = offsets[rows].astype(np.int64), offsets[rows + 1].astype(np.int64)
        possible = (starts < stops) & (stops <= self.catalog.sizes[shard])
        return joined_spans(np.maximum(starts[possible] - lead, 0), stops[possible])

    def _read(self, shard: int, table: _Table, span: Span) -> bytes:
        same_file = self.catalog.table_part(shard) != META
        with blaming(shard):
            return read_span(self.catalog.file(shard, DATA).forms[-1], span, table.version if same_file else None)[0]


class ShardStarts:
    """The first `length` bytes of each file, which is all that a fingerprint needs."""

    def __init__(self, catalog: Catalog, fetcher: Fetcher, length: int) -> None:
        self.catalog, self._fetcher, self._length = catalog, fetcher, length

    def regions(self, shards: Ints, which: Ints, rows: Ints, part: int) -> tuple[Region, ...]:
        (shard,) = shards.tolist()
        with blaming(shard):
            return (self._fetcher.start(self.catalog.file(shard, part), self._length),)

    def count_read(self, shards: Ints, which: Ints, lengths: Ints) -> None:
        pass
