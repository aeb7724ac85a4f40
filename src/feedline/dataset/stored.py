"""The start of every pipeline: a source's rows, in stored order."""

from collections.abc import Iterator

import numpy as np

from feedline.dataset.base import Dataset
from feedline.dataset.randomness import global_seeds, seed_globals
from feedline.dataset.request import Description, Epochs, Request, Resolved
from feedline.formats.columns import Table, merge
from feedline.formats.source import UNFETCHED, Shape, Source, Versioned
from feedline.native import Ints
from feedline.order.keys import digest
from feedline.order.layout import Layout

_LONGEST_SCHEMA = 120  # characters; a longer one is hashed, to keep a state under 1 KB


class Stored(Dataset):
    def __init__(self, source: Source) -> None:
        self._source, self._length = source, source.layout.rows
        self._description: Description | None = None
        self._reads_in_order = source.reads_in_order

    @property
    def _layout(self) -> Layout:
        return self._source.layout

    @property
    def columns(self) -> list[str]:
        return list(self._source.columns)

    def _read(self, request: Request) -> Table:
        return self._source.read(request.positions, request.columns or self._source.columns)

    def _resolve(self, positions: Ints, epochs: Epochs) -> Iterator[Resolved]:
        yield Resolved(self._source, self._source.name, np.arange(len(positions)), positions)

    def _sources_read(self) -> list[Source]:
        return [self._source]

    def _shapes(self) -> set[Shape]:
        return self._source.shapes()

    def _describe(self) -> Description:
        """It reads a few rows, so it is kept, unless their store would not answer."""
        if self._description is None or UNFETCHED in self._description[0]["probes"]:
            self._description = self._fingerprint()
        return self._description

    def _fingerprint(self) -> Description:
        schema = ", ".join(self._source.schema())
        if len(ascii(schema)) > _LONGEST_SCHEMA:
            schema = f"{len(self.columns)} with digest {digest(schema)}"
        counts = {"rows": len(self), "blocks": self._layout.fingerprint()}
        version = {"version": self._source.version} if isinstance(self._source, Versioned) else {}
        return [
            {"op": self._source.format, **version, **counts, "columns": schema, "probes": self._source.fingerprint()}
        ]

    def _label(self) -> str:
        source = self._source
        name = source.format if source.name == source.format else f"{source.format} {source.name}"
        name += f", version {source.version}" if isinstance(source, Versioned) else ""
        return f"{name}, {self._layout.blocks:,} block{'s' * (self._layout.blocks != 1)}"

    def _inputs(self) -> list[tuple[str, Dataset]]:
        return []

    def _name(self) -> str:
        return self._source.name


class UsersObject(Stored):
    """`fl.from_source`. The object may augment its rows at random, so a worker seeds the global generators for each."""

    def _read(self, request: Request) -> Table:
        if not (seeds := global_seeds(request, -1)):
            return super()._read(request)
        tables, columns = [], request.columns or self._source.columns
        for seed, position in zip(seeds, request.positions[:, None], strict=True):
            seed_globals(seed)
            tables.append(self._source.read(position, columns))
        return merge(tables, list(np.arange(len(seeds))[:, None]))
