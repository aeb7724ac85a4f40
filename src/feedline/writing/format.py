"""What a format provides in order to be written."""

import os
import secrets
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO, NamedTuple

from feedline.formats.columns import Column
from feedline.native import Bytes, Ints

Kinds = frozenset[str]
"""What a format has noted of a column's values, such as their types. They decide its encoding, and only ever grow."""

Schema = dict[str, Kinds]
"""The kinds of values seen so far in each column."""

Encodings = dict[str, str]

Staged = dict[str, Any]
"""A file in the work folder: its "name" and "size", and whatever else its format must remember, as JSON."""


class Rows(NamedTuple):
    """Encoded rows, laid end to end."""

    data: Bytes
    sizes: Ints


class Part(NamedTuple):
    """A run of rows that has been written. It is the unit of work, and of resuming."""

    number: int
    schema: Schema
    files: list[Staged]


class Move(NamedTuple):
    staged: str  # in the work folder
    name: str  # in the dataset's folder


class Format(ABC):
    name: str
    columns: Sequence[str] | None  # to read
    parts_must_match: bool  # whether a part is written again if a later one calls for other encodings

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """The options that decide the output, as JSON."""

    @abstractmethod
    def encodings(self, schema: Schema) -> Encodings:
        """By column, sorted."""

    @abstractmethod
    def encode(self, name: str, column: Column, known: Kinds) -> tuple[Any, Kinds]:
        """The column's bytes as `join` takes them, and the known kinds with its own. Raises RowProblem."""

    @abstractmethod
    def join(self, columns: Sequence[Any], encodings: Encodings) -> Rows:
        """Encoded columns, as rows."""

    @abstractmethod
    def store(self, chunks: Iterable[Rows], encodings: Encodings, limit: int, work: str) -> Iterator[Staged]:
        """Writes one part."""

    @abstractmethod
    def finish(self, parts: Sequence[Part], schema: Schema, work: str, taken: Collection[str]) -> list[Move]:
        """Makes the dataset whole in the work folder. It must not look whole elsewhere before the last move."""

    @abstractmethod
    def warnings(self, schema: Schema) -> dict[str, str]:
        """By column, of what will not be read back as it is."""


@contextmanager
def staged_file(work: str) -> Iterator[tuple[str, BinaryIO]]:
    """Its name has no suffix for a reader to go by, and is new, so a process that outlived its run can do no harm."""
    path = os.path.join(work, name := secrets.token_hex(8))
    with open(path, "xb") as file:
        try:
            yield name, file
            file.flush()
            os.fsync(file.fileno())
        except BaseException:
            os.unlink(path)
            raise
