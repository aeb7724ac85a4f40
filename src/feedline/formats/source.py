"""What every format provides: its blocks, and a batched read."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import Any, Protocol

import numpy as np

from feedline.errors import DataError
from feedline.formats.columns import Table
from feedline.native import Ints
from feedline.order.keys import digest
from feedline.order.layout import Layout, cumulative
from feedline.storage.blocks import FetchedBlocks
from feedline.storage.cache import Cache, find_cache

Shape = tuple[str, tuple[int, ...] | None]
"""A column, and the shape of a row in it, or None if that may vary."""

UNFETCHED = "?"
"""In place of the digest of rows that their store would not give us."""

_PROBED_BLOCKS = 3
_PROBED_ROWS = 4


class JointReader(Protocol):
    def read(self, sources: Ints, rows: Ints, columns: Sequence[str]) -> Table | None:
        """Row `rows[i]` of source `sources[i]`. None after any trouble, which that source's own read explains."""


class Source(ABC):
    format: str
    name: str
    layout: Layout
    columns: tuple[str, ...]
    reads_in_order = False  # whether reading keeps state, and so needs one thread

    @abstractmethod
    def read(self, rows: Ints, columns: Sequence[str]) -> Table:
        """At least one row, in the order given, in memory that nothing else refers to."""

    @abstractmethod
    def probe(self) -> list[str | None]:
        """Digests of a few rows, which tell apart data with equal counts. None where unreadable."""

    def origins(self, rows: Ints) -> tuple[Sequence[str | None], Ints]:
        """Each row's file, and its number in that file."""
        return [None] * len(rows), rows

    def joined_with(self, sources: Sequence["Source"]) -> JointReader | None:
        """A quicker way to read from all of these, of which this is the first, if there is one."""
        return None

    def lengths(self, rows: Ints, column: str) -> Ints | None:
        """How many values each row has in a column of arrays, if that can be told without reading them."""
        return None

    def shapes(self) -> set[Shape]:
        """Those of the columns that may hold arrays."""
        return set()

    def schema(self) -> Any:
        return sorted(self.columns)

    def identity(self) -> str | None:
        """Names the stored data as it is now, for cache keys. None for data in memory."""
        return None

    def edition(self) -> str | None:
        """With the fingerprint, it names local data as `identity` does, but alike wherever that is mounted.

        It is the sizes and times of the files that hold the rows. None if those are not local files.
        """
        if not self.layout.rows or not os.path.isfile(self.origins(np.array([0]))[0][0] or ""):
            return None
        try:
            files = [os.stat(file or "") for file in dict.fromkeys(self.origins(self.layout.starts[:-1])[0])]
        except OSError:
            return None
        return digest(np.array([(file.st_size, file.st_mtime_ns) for file in files]), size=16)

    def contents_digest(self) -> str | None:
        """Stands in for the identity of data in memory, at the cost of a pass over it."""
        return None

    def cache(self) -> Cache | None:
        """Where to keep what is derived from this source."""
        return find_cache(None)

    def fetched_blocks(self) -> FetchedBlocks | None:
        """None if all blocks are read in place."""
        return None

    def largest_rows(self) -> int:
        """About how many bytes a row takes where rows are largest, or 0 if that is unknown."""
        return 0

    def rows_to_probe(self) -> list[Ints]:
        """The first rows of the first, middle and last block, which cost least to reach if compressed."""
        if self.layout.blocks <= 1:
            return [np.array([row]) for row in spread(self.layout.rows, _PROBED_BLOCKS * 2)]
        return [
            self.layout.starts[block] + np.arange(min(_PROBED_ROWS, self.layout.sizes[block]))
            for block in spread(self.layout.blocks, _PROBED_BLOCKS)
        ]


def spread(count: int, most: int) -> list[int]:
    """Up to `most` numbers spread evenly over 0..count-1, both ends included."""
    return sorted({(count - 1) * i // (most - 1) for i in range(most)}) if count else []


def common_path(urls: Iterable[str]) -> str:
    """What a source of several files or folders is called."""
    levels = zip(*(url.split("/") for url in urls), strict=False)
    return "/".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels)) or "/"


class Versioned(Source):
    version: Any  # as JSON values, and as `version=` takes it
    is_latest: bool  # whether the user left the version open

    @abstractmethod
    def at_version(self, version: Any) -> "Versioned":
        """The same data and options at the version in a state. Raises ConfigError or DataError."""


class ConcatReader:
    """A `JointReader`. `whole` has the rows of each of `sources` in turn."""

    def __init__(self, whole: Source, sources: Sequence[Source]) -> None:
        self._whole = whole
        self._first_rows = cumulative(np.array([source.layout.rows for source in sources]))

    def read(self, sources: Ints, rows: Ints, columns: Sequence[str]) -> Table | None:
        try:
            return self._whole.read(self._first_rows[sources] + rows, columns)
        except DataError:
            return None
