"""Lance tables as a source."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from feedline._checks import check_int, columns_among
from feedline.errors import ConfigError
from feedline.formats.arrow.rows import int64_array, to_table
from feedline.formats.arrow.types import joint_schema, names_in, numbers_in
from feedline.formats.columns import Table, merge
from feedline.formats.decoded import DecodedSource, even_blocks
from feedline.formats.lance.table import Snapshot
from feedline.formats.source import Versioned
from feedline.native import Ints, locate
from feedline.order.grouping import distinct, groups
from feedline.order.keys import digest
from feedline.order.layout import Layout, cumulative
from feedline.storage.cache import Cache
from feedline.storage.processes import library_call
from feedline.storage.stores.base import Location
from feedline.storage.threads import in_parallel

# The block rule, which shapes the order: a fragment is cut into as few equal parts as keep within both of these.
LARGEST_PART = 8 << 20
MOST_ROWS = 1 << 16

_COST_OF_A_SEEK = 32 << 10  # a row that is taken alone costs about as much as this many more bytes read in sequence
_COST_OF_A_BLOCK = 4 * _COST_OF_A_SEEK  # beside its bytes
_ASSUMED_ROW_SIZE = 1 << 10  # where the manifest records no sizes


class LanceSource(DecodedSource, Versioned):
    """One version of some Lance tables. It reads whole blocks or single rows, whichever costs less."""

    format = "lance"

    def __init__(
        self,
        folders: Sequence[Location],
        columns: str | Iterable[str] | None,
        cache: Cache | None,
        version: Any,
        where: str | None,
    ) -> None:
        tables = in_parallel(lambda pair: Snapshot(*pair), list(zip(folders, _versions(version, folders), strict=True)))
        schemas = {table.location.url: table.schema for table in tables}
        stored = names_in(schemas)
        self._selected = None if columns is None else columns_among(columns, stored)
        self._fragments = FragmentReader(tables, joint_schema(schemas, self._selected or stored), where, cache)
        super().__init__(self._fragments, [folder.url for folder in folders], cache)
        self._where, self.is_latest = where, version is None
        self.version = tables[0].version if len(tables) == 1 else [table.version for table in tables]
        self.contents = " ".join(table.contents for table in tables)
        self._taken = np.zeros(self.layout.blocks, np.int64)  # how many rows have been taken singly from each block

    def at_version(self, version: Any) -> "LanceSource":
        folders = [table.location for table in self._fragments.tables]
        source = LanceSource(folders, self._selected, self._cache, version, self._where)
        source.is_latest = self.is_latest
        return source

    def read(self, rows: Ints, columns: Sequence[str]) -> Table:
        if self._blocks.placement.use not in (None, "rows"):
            return super().read(rows, columns)
        by_block = self._by_block(rows, columns)
        if by_block.all():
            return super().read(rows, columns)
        if not by_block.any():
            return self._take(rows, columns)
        tables = [super().read(rows[by_block], columns), self._take(rows[~by_block], columns)]
        return merge(tables, [np.flatnonzero(by_block), np.flatnonzero(~by_block)])

    def _by_block(self, rows: Ints, columns: Sequence[str]) -> np.ndarray:
        """Returns whether to read each row with its block.

        With no loader to say what comes next, a block is read once the rows taken from it have cost as much.
        """
        present, which = distinct(self.layout.locate(rows)[0], self.layout.blocks)
        wanted = np.bincount(which) + self._taken[present]
        is_whole = self._fragments.is_cheaper_whole(present, wanted)
        if self._blocks.placement.use is None:
            self._taken[present] = wanted * ~is_whole
        is_whole |= [block is not None for block in self._blocks.get_open(present.tolist(), columns)]
        return is_whole[which]

    def _take(self, rows: Ints, columns: Sequence[str]) -> Table:
        wanted, numbers = np.unique(rows, return_inverse=True)
        tables = self._fragments.take(wanted, columns)
        which, offsets = locate(cumulative(np.array([len(table) for table in tables])), numbers)
        return self._pick([self._blocks.as_block(table) for table in tables], which, offsets, rows, columns)

    def origins(self, rows: Ints) -> tuple[Sequence[str | None], Ints]:
        return self._fragments.origins(rows)

    def fingerprint(self) -> list[str | None]:
        return in_parallel(lambda rows: self._digest(self._probed, rows), self.rows_to_probe())

    def checksum(self) -> str:
        return digest(*(table.checksum() for table in self._fragments.tables), self._fragments.some_matches())

    def _probed(self, rows: Ints) -> Table:
        (table,) = self._fragments.take(rows, self.columns)
        return to_table(table)


def _versions(version: Any, folders: Sequence[Location]) -> list[int | str | None]:
    given = list(version) if isinstance(version, list | tuple) else [version] * len(folders)
    if len(given) != len(folders):
        raise ConfigError(f"version lists {len(given)} versions, but {len(folders)} tables are being opened.")
    return [each if each is None or isinstance(each, str) else check_int("version", each, 1) for each in given]


# Fragments as blocks


def cut_fragments(live: Ints, written: Ints, sizes: Ints) -> tuple[Ints, Ints]:
    """Returns each block's fragment, and its number of live rows."""
    return even_blocks(live, np.maximum(-(-sizes // LARGEST_PART), -(-written // MOST_ROWS)))


class FragmentReader:
    """This `BlockReader` decodes ranges of fragments as blocks.

    Here a position is a number among all the rows that are not deleted, and a row is one among those that `where`
    keeps.
    """

    takes_rows = True
    downloads = None  # Lance downloads for itself

    def __init__(self, tables: Sequence[Snapshot], schema: pa.Schema, where: str | None, cache: Cache | None) -> None:
        self.tables, self.schema, self._where, self._cache = tables, schema, where, cache
        self.identity = digest(*(table.identity for table in tables), repr((schema.names, where)), size=16)
        self.is_remote = not all(table.location.store.is_local for table in tables)
        live, written, sizes = np.hstack([[table.live_rows, table.written_rows, table.sizes] for table in tables])
        self._first_fragments = cumulative(np.array([len(table.live_rows) for table in tables]))
        self._fragment_starts = cumulative(live)
        self._table_starts = cumulative(np.array([table.live_rows.sum() for table in tables]))
        self._matches = self._find_matches()  # each row's position, if there is a `where`
        fragment_of, rows = cut_fragments(live, written, sizes)
        if self._matches is not None:
            rows = np.diff(np.searchsorted(self._matches, cumulative(rows)))
        self.layout, self._fragment_of = Layout(rows), fragment_of[rows > 0]
        self.chain_starts = np.arange(self.layout.blocks)
        row_sizes = _row_sizes(schema, np.where(sizes > 0, sizes / np.maximum(written, 1), _ASSUMED_ROW_SIZE))
        self.sizes: Ints = (row_sizes[self._fragment_of] * self.layout.sizes).astype(np.int64)

    def _find_matches(self) -> Ints | None:
        if self._where is None:
            return None
        found = [table.matching(self._where, self._cache) for table in self.tables]
        if len(found) == 1:  # it stays mapped
            return found[0]
        return np.concatenate([rows + start for rows, start in zip(found, self._table_starts, strict=False)])

    def origins(self, rows: Ints) -> tuple[list[str], Ints]:
        """Returns each row's data file, and its number among the live rows there."""
        fragments, offsets = locate(self._fragment_starts, self._positions(rows))
        files = {fragment: Snapshot.file_of(*self._in_table(fragment)) for fragment in set(fragments.tolist())}
        return [files[fragment] for fragment in fragments.tolist()], offsets

    def some_matches(self) -> Ints:
        """Returns the positions that `where` keeps, or an even sample of them if there are millions."""
        return np.empty(0, np.int64) if self._matches is None else self._matches[:: len(self._matches) // 2**20 + 1]

    def _positions(self, rows: Ints) -> Ints:
        return rows if self._matches is None else self._matches[rows]

    def _in_table(self, fragment: int) -> tuple[Snapshot, int]:
        (table,), (number,) = locate(self._first_fragments, np.array([fragment]))
        return self.tables[table], int(number)

    def download_sizes(self) -> Ints:
        return self.sizes

    def is_cheaper_whole(self, blocks: Ints, rows_wanted: Ints) -> np.ndarray:
        """Returns whether reading each block costs no more than taking this many of its rows."""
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
        """Reads distinct, rising rows, and returns one part for each table that has any."""
        tables, positions = locate(self._table_starts, self._positions(rows))
        return [self.tables[table].take(positions[items], names) for table, items in groups(tables)]

    def __getstate__(self) -> dict[str, object]:
        """Leaves out the rows of `where`, which a copy maps again from the cache."""
        return {**vars(self), "_matches": None} if self._cache else vars(self)

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        if self._matches is None:
            self._matches = self._find_matches()


def _row_sizes(schema: pa.Schema, stored: np.ndarray) -> np.ndarray:
    """Estimates the bytes that the selected columns take in a row of each fragment.

    `stored` gives the bytes in a row of all columns, so it is used only if a selected column has no fixed size.
    """
    numeric = filter(None, map(numbers_in, schema.types))
    fixed = [math.prod(shape) * dtype.itemsize for dtype, shape in numeric if -1 not in shape]
    return np.full(len(stored), sum(fixed)) if len(fixed) == len(schema) else np.maximum(stored, sum(fixed))
