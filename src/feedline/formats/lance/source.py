"""Lance tables as a source."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from feedline._checks import check_int, columns_among
from feedline.errors import ConfigError
from feedline.formats.arrow.convert import to_table
from feedline.formats.arrow.schemas import joint_schema, names_in
from feedline.formats.columns import Table, merge
from feedline.formats.decoded.source import DecodedSource
from feedline.formats.lance.ranges import Ranges
from feedline.formats.lance.snapshot import Snapshot
from feedline.formats.versioned import Versioned
from feedline.native import Ints, locate
from feedline.order.grouping import distinct
from feedline.order.layout import cumulative
from feedline.storage.cache import Cache
from feedline.storage.store import Location
from feedline.storage.threads import in_parallel


class LanceSource(DecodedSource, Versioned):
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
        self._ranges = Ranges(tables, joint_schema(schemas, self._selected or stored), where, cache)
        super().__init__(self._ranges, [folder.url for folder in folders], cache)
        self._where, self.is_latest = where, version is None
        self.version = tables[0].version if len(tables) == 1 else [table.version for table in tables]
        self._taken = np.zeros(self.layout.blocks, np.int64)  # how many rows have been taken singly from each block

    def at_version(self, version: Any) -> "LanceSource":
        folders = [table.location for table in self._ranges.tables]
        source = LanceSource(folders, self._selected, self._cache, version, self._where)
        source.is_latest = self.is_latest
        return source

    def read(self, rows: Ints, columns: Sequence[str]) -> Table:
        if self._kept.uses and "rows" not in self._kept.uses:
            return super().read(rows, columns)
        by_block = self._by_block(rows, columns)
        if by_block.all():
            return super().read(rows, columns)
        if not by_block.any():
            return self._take(rows, columns)
        tables = [super().read(rows[by_block], columns), self._take(rows[~by_block], columns)]
        return merge(tables, [np.flatnonzero(by_block), np.flatnonzero(~by_block)])

    def _by_block(self, rows: Ints, columns: Sequence[str]) -> np.ndarray:
        """Whether to read each row with its block.

        With no loader to say what comes next, a block is read once the rows taken from it have cost as much.
        """
        present, which = distinct(self.layout.locate(rows)[0], self.layout.blocks)
        wanted = np.bincount(which) + self._taken[present]
        is_whole = self._ranges.is_cheaper_whole(present, wanted)
        if not self._kept.uses:
            self._taken[present] = wanted * ~is_whole
        is_whole |= [block is not None for block in self._kept.get_open(present.tolist(), columns)]
        return is_whole[which]

    def _take(self, rows: Ints, columns: Sequence[str]) -> Table:
        wanted, numbers = np.unique(rows, return_inverse=True)
        tables = self._ranges.take(wanted, columns)
        which, offsets = locate(cumulative(np.array([len(table) for table in tables])), numbers)
        return self._pick([self._kept.as_block(table) for table in tables], which, offsets, rows, columns)

    def origins(self, rows: Ints) -> tuple[Sequence[str | None], Ints]:
        return self._ranges.origins(rows)

    def edition(self) -> str:
        """Lance names its files at random, and never writes one again."""
        return " ".join(table.contents for table in self._ranges.tables)

    def probe(self) -> list[str | None]:
        return in_parallel(lambda rows: self._digest(self._probed, rows), self.rows_to_probe())

    def _probed(self, rows: Ints) -> Table:
        (table,) = self._ranges.take(rows, self.columns)
        return to_table(table)


def _versions(version: Any, folders: Sequence[Location]) -> list[int | str | None]:
    given = list(version) if isinstance(version, list | tuple) else [version] * len(folders)
    if len(given) != len(folders):
        raise ConfigError(f"version lists {len(given)} versions, but {len(folders)} tables are being opened.")
    return [each if each is None or isinstance(each, str) else check_int("version", each, 1) for each in given]
