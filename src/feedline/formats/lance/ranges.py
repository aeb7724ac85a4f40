"""Bounded ranges of fragments as blocks."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from feedline.formats.arrow.convert import int64_array
from feedline.formats.arrow.schemas import numbers_in
from feedline.formats.decoded.exits import library_call
from feedline.formats.decoded.reader import even_blocks
from feedline.formats.lance.snapshot import Snapshot
from feedline.native import Ints, locate
from feedline.order.grouping import groups
from feedline.order.keys import digest
from feedline.order.layout import Layout, cumulative
from feedline.storage.cache import Cache

# The block rule, which shapes the order: a fragment is cut into as few equal parts as keep within both of these.
LARGEST_PART = 8 << 20
MOST_ROWS = 1 << 16

_COST_OF_A_SEEK = 32 << 10  # a row that is taken alone costs about as much as this many more bytes read in sequence
_COST_OF_A_BLOCK = 4 * _COST_OF_A_SEEK  # beside its bytes
_ASSUMED_ROW_SIZE = 1 << 10  # where the manifest records no sizes


def cut(live: Ints, written: Ints, sizes: Ints) -> tuple[Ints, Ints]:
    """Each block's fragment, and its number of live rows."""
    return even_blocks(live, np.maximum(-(-sizes // LARGEST_PART), -(-written // MOST_ROWS)))


class Ranges:
    """A `BlockReader`. A position counts the tables' live rows, and a row only those that `where` keeps."""

    takes_rows = True

    def __init__(self, tables: Sequence[Snapshot], schema: pa.Schema, where: str | None, cache: Cache | None) -> None:
        self.tables, self.schema, self._where, self._cache = tables, schema, where, cache
        self.identity = digest(*(table.identity for table in tables), repr((schema.names, where)), size=16)
        self.is_remote = not all(table.location.store.is_local for table in tables)
        live, written, sizes = np.hstack([[table.live_rows, table.written_rows, table.sizes] for table in tables])
        self._first_fragments = cumulative(np.array([len(table.live_rows) for table in tables]))
        self._fragment_starts = cumulative(live)
        self._table_starts = cumulative(np.array([table.live_rows.sum() for table in tables]))
        self._matches = self._find_matches()  # each row's position, if there is a `where`
        fragment_of, rows = cut(live, written, sizes)
        if self._matches is not None:
            rows = np.diff(np.searchsorted(self._matches, cumulative(rows)))
        self.layout, self._fragment_of = Layout(rows), fragment_of[rows > 0]
        self.chain_starts = np.arange(self.layout.blocks)
        row_sizes = _row_sizes(schema, np.where(sizes > 0, sizes / np.maximum(written, 1), _ASSUMED_ROW_SIZE))
        self.sizes = (row_sizes[self._fragment_of] * self.layout.sizes).astype(np.int64)

    def _find_matches(self) -> Ints | None:
        if self._where is None:
            return None
        found = [table.matching(self._where, self._cache) for table in self.tables]
        if len(found) == 1:  # it stays mapped
            return found[0]
        return np.concatenate([rows + start for rows, start in zip(found, self._table_starts, strict=False)])

    def origins(self, rows: Ints) -> tuple[list[str], Ints]:
        """Each row's data file, and its number among the live rows there."""
        fragments, offsets = locate(self._fragment_starts, self._positions(rows))
        files = {fragment: Snapshot.file_of(*self._in_table(fragment)) for fragment in set(fragments.tolist())}
        return [files[fragment] for fragment in fragments.tolist()], offsets

    def _positions(self, rows: Ints) -> Ints:
        return rows if self._matches is None else self._matches[rows]

    def _in_table(self, fragment: int) -> tuple[Snapshot, int]:
        (table,), (number,) = locate(self._first_fragments, np.array([fragment]))
        return self.tables[table], int(number)

    def is_cheaper_whole(self, blocks: Ints, rows_wanted: Ints) -> np.ndarray:
        """Whether reading each block costs no more than taking this many of its rows."""
        row_sizes = self.sizes[blocks] / self.layout.sizes[blocks]
        return np.asarray(rows_wanted * (row_sizes + _COST_OF_A_SEEK) >= self.sizes[blocks] + _COST_OF_A_BLOCK)

    def decode(self, block: int, names: Sequence[str]) -> Iterator[tuple[int, pa.Table]]:
        fragment, (first, stop) = self._fragment_of[block], self.layout.starts[block : block + 2].tolist()
        positions = self._positions(np.arange(first, stop))
        start, length = int(positions[0]), int(positions[-1] - positions[0]) + 1
        row_size = self.sizes[block] / len(positions)
        if len(positions) * (row_size + _COST_OF_A_SEEK) < length * row_size:  # `where` has left few of them
            yield block, self.take(np.arange(first, stop), names)[0]
            return
        table, number = self._in_table(fragment)
        found = table.read_range(number, start - int(self._fragment_starts[fragment]), length, names)
        if len(positions) < length:
            with library_call():
                found = found.take(int64_array(positions - start))
        yield block, found

    def take(self, rows: Ints, names: Sequence[str]) -> list[pa.Table]:
        """Distinct, rising rows, in one part for each table that has any."""
        tables, positions = locate(self._table_starts, self._positions(rows))
        return [self.tables[table].take(positions[items], names) for table, items in groups(tables)]

    def __getstate__(self) -> dict[str, object]:
        """The rows of `where` are mapped again from the cache, and not copied."""
        return {**vars(self), "_matches": None} if self._cache else vars(self)

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        if self._matches is None:
            self._matches = self._find_matches()


def _row_sizes(schema: pa.Schema, stored: np.ndarray) -> np.ndarray:
    """By fragment, the bytes in a row. `stored` covers all columns, so it serves only if some selected ones vary."""
    numeric = filter(None, map(numbers_in, schema.types))
    fixed = [math.prod(shape) * dtype.itemsize for dtype, shape in numeric if -1 not in shape]
    return np.full(len(stored), sum(fixed)) if len(fixed) == len(schema) else np.maximum(stored, sum(fixed))
