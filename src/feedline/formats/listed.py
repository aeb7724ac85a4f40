"""Sources whose files have only been listed. Their rows are counted when something first needs row numbers.

Opening looks at the start of the first file, for the columns and for mistakes. Online packing reads the files one by
one, and never has them counted.
"""

from __future__ import annotations

import contextlib
import re
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from feedline._lazy import Once
from feedline.errors import ConfigError, DataError
from feedline.formats.columns import Table
from feedline.formats.groups import Group, Part
from feedline.formats.source import (
    CHECKSUM,
    JointReader,
    Shape,
    Source,
    checksum_of,
    common_path,
    even_groups,
    schema_text,
)
from feedline.native import Ints
from feedline.order.keys import digest
from feedline.order.layout import Layout
from feedline.storage.blocks import FetchedBlocks
from feedline.storage.cache import Cache
from feedline.storage.listing import StoredFile

ONLY_FIRST_ROWS = (
    "Only the first rows were looked at, as there is much data. To have all of it looked at, open it without columns= "
    "and call len(ds)."
)

_HASH = re.compile(r'"?[0-9a-f]{32}')
_FEW_FILES, _FEW_BYTES = 1000, 1 << 30


class FirstRows(Source):
    """This is what the first rows of some files tell of their columns. It has no rows itself."""

    layout = Layout([])

    def __init__(self, columns: Sequence[str], schema: list[str], shapes: set[Shape]) -> None:
        self.columns, self._schema, self._shapes = tuple(columns), schema, shapes

    def read(self, rows: Ints, columns: Sequence[str]) -> Table:
        return {}

    def schema(self) -> list[str]:
        return self._schema

    def shapes(self) -> set[Shape]:
        return self._shapes


class ListedSource(Source):
    """This stands for the source of all of its files, which it opens on demand.

    A subclass defines `open_all`, `groups` and `probes`, and sets `_first` to what the first rows have told.
    """

    _first: Source  # only its columns, schema, shapes and types are used

    def __init__(self, format: str, files: Sequence[StoredFile], cache: Cache | None) -> None:
        self.format, self.files, self._cache = format, files, cache
        self.name = common_path(file.url for file in _outermost(files))
        self._all: Once[Source] = Once()

    @abstractmethod
    def open_all(self) -> Source:
        """Opens all of the files, and counts their rows."""

    @abstractmethod
    def groups(self, part: Part, size: int, start: int = 0) -> Iterator[Group]: ...

    @abstractmethod
    def probes(self) -> list[str | None]:
        """Returns digests of the first rows, and of any options that decide the rows but do not show in the schema."""

    def counted(self) -> Source:
        return self._all.get(self.open_all)

    @property
    def is_counted(self) -> bool:  # type: ignore[override]
        return self._all.value is not None

    @property
    def is_quick_to_count(self) -> bool:  # type: ignore[override]
        return self.is_counted or (len(self.files) <= _FEW_FILES and self.file_sizes().sum() <= _FEW_BYTES)

    # What the listing and the first rows tell

    def file_sizes(self) -> Ints:
        return np.array([file.size for file in self.files], np.int64)

    def listing(self) -> dict[str, Any]:
        """A store's hashes tell an edit that keeps a file's size. They are compared only for data in the same place."""
        first, sizes = self.files[0], digest(self.file_sizes().astype("<i8"))
        found = {"files": len(self.files), "bytes": sizes, "columns": schema_text(self._first), "probes": self.probes()}
        if not first.location.store.is_local and _HASH.match(first.tag):
            hashes = "\n".join(file.tag.partition(" ")[0].strip('"') for file in self.files)
            found[CHECKSUM] = checksum_of(first.url, hashes)
        return found

    def listing_key(self) -> str:
        """It leaves out where local files lie, and what a copy of them would change."""
        tags = [file.tag.partition(" ")[0] if file.location.store.is_local else file.tag for file in self.files_read()]
        stored = digest(" ".join(tags), self.file_sizes(), size=16)
        return f"{self.format} {stored} {self._first.schema()} {self.probes()}"

    def files_read(self) -> Sequence[StoredFile]:
        """Returns `files`, and any others that say where their rows are."""
        return self.files

    # What later files may add to, once they have been counted

    @property
    def _known(self) -> Source:
        return self._all.value or self._first

    @property
    def columns(self) -> tuple[str, ...]:  # type: ignore[override]
        return self._known.columns

    def shapes(self) -> set[Shape]:
        return self._known.shapes()

    def arrow_types(self) -> Sequence[Any]:
        return self._known.arrow_types()

    def largest_rows(self) -> int:
        return self.counted().largest_rows() if self.is_counted else 0

    def fetched_blocks(self) -> FetchedBlocks | None:
        return self.counted().fetched_blocks() if self.is_counted else None

    # What needs row numbers

    @property
    def layout(self) -> Layout:  # type: ignore[override]
        return self.counted().layout

    def read(self, rows: Ints, columns: Sequence[str]) -> Table:
        return self.counted().read(rows, columns)

    def origins(self, rows: Ints) -> tuple[Sequence[str | None], Ints]:
        return self.counted().origins(rows)

    def lengths(self, rows: Ints, column: str) -> Ints | None:
        return self.counted().lengths(rows, column)

    def fingerprint(self) -> list[str | None]:
        return self.counted().fingerprint()

    def checksum(self) -> str | None:
        return self.counted().checksum()

    def cache_key(self) -> str | None:
        return self.counted().cache_key()

    def schema(self) -> list[str]:
        return self.counted().schema()

    def joined_with(self, sources: Sequence[Source]) -> JointReader | None:
        are_counted = all(source.is_counted for source in sources)
        return self.counted().joined_with([source.counted() for source in sources]) if are_counted else None


def _outermost(files: Sequence[StoredFile]) -> Sequence[StoredFile]:
    """Returns a few files whose URLs share no more than those of all do."""
    if len({file.location.store for file in files}) > 1:
        return files
    by_path = attrgetter("location.path")
    return [min(files, key=by_path), max(files, key=by_path)]


class IndependentFiles(ListedSource):
    """Here a file's rows depend on no other file, so what a pass finds in them can be kept for that file."""

    @abstractmethod
    def alone(self, file: int) -> Source:
        """Opens one file with its row numbers. It may have fewer columns than all have, or be refused if empty."""

    def file_key(self, file: int) -> str:
        """Says which stored bytes a file is and how they are read, for caches, wherever they are mounted."""
        stored = self.files[file]
        how = f"{self.format} {self._options_key or (self._first.schema(), self.probes())}"
        if stored.location.store.is_local:
            with contextlib.suppress(ConfigError, DataError):  # it cannot be opened by itself
                return f"{how} {stored.name} {stored.size} {stored.tag.partition(' ')[0]} {self.alone(file).checksum()}"
        return f"{how} {stored.identity}"


class ListedFiles(IndependentFiles):
    """This serves any format whose `opener` takes some of the files and returns their source. It must pickle.

    With no index of the whole, a file is read by opening it alone, with `open_one` if that is given.
    """

    check_counted: Callable[[Source], None] | None = None  # it may refuse the source of all the files

    def __init__(
        self,
        format: str,
        files: Sequence[StoredFile],
        cache: Cache | None,
        opener: Callable[[Sequence[StoredFile]], Source],
        open_one: Callable[[Sequence[StoredFile]], Source] | None = None,
    ) -> None:
        super().__init__(format, files, cache)
        self._opener, self._open_one = opener, open_one or opener
        for number, file in enumerate(files):  # the writer of a file with no rows had to guess its columns
            self._first_file, self._first = number, self._open_one([file])
            if self._first.layout.rows:
                break

    def open_all(self) -> Source:
        is_open = len(self.files) == 1 and self._open_one is self._opener
        source = self._first if is_open else self._opener(self.files)
        if self.check_counted:
            self.check_counted(source)
        return source

    def alone(self, file: int) -> Source:
        return self._opener([self.files[file]])

    def probes(self) -> list[str | None]:
        return self._first.fingerprint()

    def groups(self, part: Part, size: int, start: int = 0) -> Iterator[Group]:
        source = self._first if part.file == self._first_file else self._open_one([self.files[part.file]])
        if rows := source.layout.rows:
            source.require_like(self._first)
            yield from even_groups(source, range(rows), int(source.file_sizes().sum()), part, size, start)
