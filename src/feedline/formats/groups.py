"""Reading with no index: a part of one file, front to back, in groups of about the same number of bytes.

A file is a sequence of numbered groups. Where they begin follows from the stored data and the groups' size alone, and
never from reads, caches or libraries, since it shapes the order of online packs.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from feedline.formats.columns import Column, Dense, Table, Vectors, with_numpy_rows
from feedline.formats.media import Encoded, Media, NamedFile
from feedline.native import Ints

WHOLE = 1 << 32
"""The bounds of a part are fractions of this."""

_GOLDEN_RATIO = 0x9E3779B9  # its multiples spread evenly over WHOLE, however few there are


class Part(NamedTuple):
    """A share of one file. Parts that cover 0 to `WHOLE` between them hold each of the file's groups once."""

    file: int
    start: int = 0
    stop: int = WHOLE

    def among(self, groups: int, first: int) -> range:
        """Returns this part's groups from number `first` on, in a file that can be read from any of them."""
        return range(max(groups * self.start // WHOLE, first), groups * self.stop // WHOLE)

    def has(self, number: int) -> bool:
        """Tells whether this part has a group, in a file whose groups are found only by reading it from the start."""
        return self.start <= number * _GOLDEN_RATIO % WHOLE < self.stop


class Group(ABC):
    """Consecutive rows of one file, which are counted from 0 here. They are decoded only by `read`."""

    number: int  # in the file; it rises along a part, and may skip some
    rows: int

    @abstractmethod
    def read(self, rows: Ints, columns: Sequence[str]) -> Table:
        """Returns some columns of at least one row. Raises RowError for a row that does not decode."""

    @abstractmethod
    def origins(self, rows: Ints) -> tuple[Sequence[str | None], Ints]:
        """Returns each row's file, and its number in that file, which may take counting the rows before the group."""

    def place(self, row: int) -> str | None:
        """Says in words where a row is, if `origins` would take too long for a message."""
        return None


def mean_size(table: Table, rows: int) -> int:
    """Returns about how many bytes a row of a table takes, by rules that never change."""
    return max(sum(map(_size_of_column, table.values())) // rows, 1)


def _size_of_column(column: Column) -> int:
    if isinstance(column, Dense | Vectors):
        return 4 * column.values.size
    return sum(map(_size_of, column.values if isinstance(column, Media) else with_numpy_rows(column).rows()))


def _size_of(value: Any) -> int:
    """Every number counts as four bytes, so that its dtype changes nothing."""
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, Encoded):
        return _size_of(value.fields if isinstance(value, NamedFile) else value.stored())
    if isinstance(value, np.ndarray):
        return 4 * value.size
    if isinstance(value, dict):
        value = list(value.values())
    return sum(map(_size_of, value)) if isinstance(value, list | tuple) else 4
