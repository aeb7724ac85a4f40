"""The first stage of every pipeline, which gives a source's rows in stored order."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from feedline._lazy import cached_property
from feedline._signals import is_inside_a_read, signals_deferred
from feedline.dataset.map import global_seeds, seed_globals
from feedline.dataset.stage import Description, Epochs, Request, Route, Stage, Traits
from feedline.formats.columns import Table, merge, pick
from feedline.formats.groups import Group, Part
from feedline.formats.source import CHECKSUM, UNFETCHED, Shape, Source, Versioned, schema_text
from feedline.native import Ints
from feedline.order.layout import Layout

__all__ = ["CHECKSUM", "GroupSource", "Stored", "UsersObject"]

_HEAD = 1 << 18  # bytes


class Stored(Stage):
    source: Source
    inputs = ()
    makes_rows = True

    def __init__(self, source: Source) -> None:
        self.source, self.op = source, source.format
        lends_values = source.format in ("arrays", "source")
        self.traits = Traits(reads_in_order=source.reads_in_order, lends_values=lends_values)
        self._settings: dict[str, Any] | None = None

    @cached_property
    def length(self) -> int:  # type: ignore[override]
        return self.layout.rows

    @property
    def is_counted(self) -> bool:
        return self.source.is_counted

    def head(self) -> Stage:
        if self.is_counted:
            return self
        files = range(len(self.source.files))
        group = next((group for file in files for group in self.source.groups(Part(file), _HEAD)), None)
        return Stored(GroupSource(self.source, group, np.arange(group.rows)) if group else self.source.counted())

    @property
    def columns(self) -> list[str]:
        return list(self.source.columns)

    @property
    def layout(self) -> Layout:
        return self.source.layout

    def route(self, positions: Ints, epochs: Epochs) -> Iterator[Route]:
        return iter(())

    def read(self, request: Request) -> Table:
        source = self.source.counted()
        return source.read(request.positions, request.columns or source.columns)

    def settings(self) -> dict[str, Any]:
        """A fingerprint reads a few rows, so it is kept, unless their store would not answer."""
        if self._settings is None or UNFETCHED in self._settings["probes"]:
            if is_inside_a_read():  # as a signal handler may be, which would wait for that read for ever
                return self._settings or self._settings_with([UNFETCHED])
            with signals_deferred():
                self._settings = self._settings_with(self.source.fingerprint())
        return self._settings

    def _settings_with(self, probes: list[str | None]) -> dict[str, Any]:
        counts = {"rows": self.length, "blocks": self.layout.fingerprint()}
        version = {"version": self.source.version} if isinstance(self.source, Versioned) else {}
        checksum = {CHECKSUM: found} if (found := self.source.checksum()) else {}
        return {**version, **counts, "columns": schema_text(self.source.counted()), "probes": probes, **checksum}

    def describe(self) -> Description:
        return [{"op": self.op, **self.settings()}]

    def label(self) -> str:
        source = self.source
        name = source.format if source.name == source.format else f"{source.format} {source.name}"
        name += f", version {source.version}" if isinstance(source, Versioned) else ""
        count, unit = (self.layout.blocks, "block") if self.is_counted else (len(source.files), "file")
        return f"{name}, {count:,} {unit}{'s' * (count != 1)}"

    def shapes(self) -> set[Shape]:
        return self.source.shapes()


class UsersObject(Stored):
    """This reads an object given to `fl.from_source`. That may augment rows at random, so a worker seeds for each."""

    def read(self, request: Request) -> Table:
        if not (seeds := global_seeds(request, -1)):
            return super().read(request)
        tables, columns = [], request.columns or self.source.columns
        for seed, position in zip(seeds, request.positions[:, None], strict=True):
            seed_globals(seed)
            tables.append(self.source.read(position, columns))
        return merge(tables, list(np.arange(len(seeds))[:, None]))


class GroupSource(Source):
    """This holds some of a group's rows, either as they are stored or as a `table` that earlier stages have made."""

    def __init__(self, source: Source, group: Group, rows: Ints, table: Table | None = None) -> None:
        self._source, self._group, self._rows, self._table = source, group, rows, table
        self._in_table, self._table_rows = np.arange(len(rows)), len(rows)
        self.format, self.name, self.layout = source.format, source.name, Layout.even(len(rows))
        self.columns = tuple((group.columns or source.columns) if table is None else table)

    def read(self, rows: Ints, columns: Sequence[str]) -> Table:
        if self._table is None:
            return self._group.read(self._rows[rows], columns)
        at = self._in_table[rows]
        if len(at) == self._table_rows:
            return {name: self._table[name] for name in columns}
        return {name: pick([self._table[name]], np.zeros_like(at), at) for name in columns}

    def keeping(self, mask: np.ndarray) -> "GroupSource":
        """Returns the rows for which a mask is True."""
        kept = GroupSource(self._source, self._group, self._rows[mask], self._table)
        kept._in_table, kept._table_rows = self._in_table[mask], self._table_rows
        return kept

    def origins(self, rows: Ints) -> tuple[Sequence[str | None], Ints]:
        return self._group.origins(self._rows[rows])

    def place(self, row: int) -> str | None:
        return self._group.place(int(self._rows[row]))

    def shapes(self) -> set[Shape]:
        return self._source.shapes()

    def arrow_types(self) -> Sequence[Any]:
        return self._source.arrow_types()
