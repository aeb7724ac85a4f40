"""`Source`, which every format provides: its rows in blocks, and a read of many rows at once."""

from __future__ import annotations

import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import takewhile
from typing import Any, Protocol

import numpy as np

from feedline._checks import listed
from feedline._lazy import cached_property
from feedline.errors import DataError, RowError, StoreDownError, printable
from feedline.formats.columns import Table
from feedline.formats.groups import Group, Part, mean_size
from feedline.formats.media import Media
from feedline.native import Ints
from feedline.order.keys import digest, digest_of_value, is_plain
from feedline.order.layout import Layout, cumulative
from feedline.storage.blocks import FetchedBlocks
from feedline.storage.cache import Cache, find_cache
from feedline.storage.faults import Changed, Denied
from feedline.storage.listing import StoredFile, identity_of

Shape = tuple[str, tuple[int, ...] | None]
"""A column, and the shape of a row in it, or None if that may vary."""

UNFETCHED = "?"
"""In place of the digest of rows that their store would not give us."""

CHECKSUM = "data_checksum"
"""This setting holds `Source.checksum`, or a digest of a user's order. The states of version 0.1 lack it."""

CHANGED = "changed"
"""In place of the digest of rows whose file has changed since it was opened. No data matches it."""

_LONGEST_SCHEMA = 120  # characters; a longer one is hashed, to keep a state under 1 KB
_PROBED_BLOCKS = 3
_PROBED_ROWS = 4
_MEASURED_ROWS = 32  # of each probed block; it shapes the order of online packs


class Source(ABC):
    """Rows that can be read in any order.

    A subclass sets `columns` and `layout`, and defines `read`. All else has a default. A source must pickle, and
    several threads may read from it at once.

    `columns` is a tuple of names, and `layout` is `Layout(sizes)` with the number of rows in each block. Set
    `reads_in_order = True` to keep reads to one thread.

    Examples:
        >>> from feedline.sources import Dense, Layout, Source
        >>> class Squares(Source):
        ...     columns, layout = ("square",), Layout([100])
        ...     def read(self, rows, columns):
        ...         return {"square": Dense(rows**2)}
        >>> Squares().read(np.array([7, 2]), ["square"])["square"].values
        array([49,  4])
    """

    columns: tuple[str, ...]
    layout: Layout

    format = ""  # part of a state
    name = ""  # for people to read
    files: Sequence[StoredFile] = ()  # as they were listed, if the source is made of such
    searched: Sequence[str] = ()  # the local folders and patterns in which new files would change what is opened
    logins: Mapping[str, Mapping[str, Any]] = {}  # the options of its store, which also serve for scans kept there
    has_grown: Callable[[], bool] | None = None  # lists the data again, if no snapshot keeps it from growing
    in_memory = False  # if so, `cache_key` costs a pass over the data, and is used only when the user asks for it
    rows_are_files = False  # if so, no few files can stand for the others
    reads_in_order = False  # whether reading keeps state, and so needs one thread
    has_row_numbers = True  # whether its rows' numbers mean anything to users
    is_counted = True  # if not, `layout` starts a pass over the files, and `columns` are those of the first rows
    may_gain_columns = False  # whether that pass may find more of them
    is_quick_to_count = True  # whether it is worth making just to be sure

    _cache: Cache | None
    _options_key: str | None = None  # a digest of the options of `fl.open`, if they are plain data

    @abstractmethod
    def read(self, rows: Ints, columns: Sequence[str]) -> Table:
        """Returns some columns of at least one row, in the order given, in memory that nothing else refers to.

        `rows` is an int64 array. The result has a column for each name. That is `Dense(array)` for rows of one shape,
        `Vectors(values, lengths)` for flat arrays of any lengths laid end to end, or `Values(list)` for Python objects.
        `Media(list)` holds an `ImageFile(data)` for each image, which is decoded on demand, or the plain bytes of each
        clip.

        Examples:
            >>> def read(self, rows, columns):
            ...     return {name: Dense(self.arrays[name][rows]) for name in columns}
        """

    def fingerprint(self) -> list[str | None]:
        """Says which data this is, for states. It must not depend on where the data is stored.

        It is digests of a few rows, which tell apart data with equal counts, with None for rows that are unreadable.

        None matches anything. Rows that their store will not give are saved as "?", with a warning, and asked for again
        next time; a restore fails until they can be had. The same goes for a first state that a signal handler takes in
        the middle of a read, unless a loader has seen the handler and read the rows beforehand.

        Examples:
            >>> def fingerprint(self):
            ...     return [self.header["uuid"]]
        """
        names = sorted(self.columns)

        def digest_of(rows: Ints) -> str:
            table = self.read(rows, names)
            columns = [table[name] for name in names]
            stored = [column.undecoded() if isinstance(column, Media) else column for column in columns]
            return digest_of_value([column.rows() for column in stored], size=4)

        return [try_digest(self.name, partial(digest_of, rows)) for rows in self.rows_to_probe()]

    def checksum(self) -> str | None:
        """Sums up, for states, all that opening has told of the data, such as its writer's hashes. It reads no file.

        It must be equal for a copy in another place. By default it covers the files' sizes. None matches any data.
        If equal rows can be stored in several ways, see `checksum_of`.

        Examples:
            >>> def checksum(self):
            ...     return self.header["sha256"]
        """
        return digest(np.array([file.size for file in self.files], "<i8")) if self.files else None

    def cache_key(self) -> str | None:
        """Says which stored bytes these are, for caches. It must change whenever they do, or the way they are read.

        None means that nothing would tell a change, so scans of this source are not kept.

        Examples:
            >>> def cache_key(self):
            ...     return f"{self.header['uuid']} version {self.header['version']}"
        """
        if self._options_key is None or not self.files:
            return None
        return f"{self.format} {identity_of(self.files)} {self._options_key}"

    def cache(self) -> Cache | None:
        """Returns the cache in which to keep what is derived from this source."""
        return self._cache if hasattr(self, "_cache") else find_cache()

    def schema(self) -> list[str]:
        """Describes the columns, with their types if the format has any. It is part of a state.

        Examples:
            >>> def schema(self):
            ...     return ["name:string", "score:float32"]
        """
        return sorted(self.columns)

    def shapes(self) -> set[Shape]:
        """Returns the shape of a row for each column that may hold arrays."""
        return set()

    def arrow_types(self) -> Sequence[Any]:
        """Returns the columns' Arrow types, if they have any. A struct has a null for each key that a row lacked."""
        return ()

    def origins(self, rows: Ints) -> tuple[Sequence[str | None], Ints]:
        """Returns each row's file, and its number in that file, for errors and `rows_at`.

        Examples:
            >>> def origins(self, rows):  # where each file is a block
            ...     blocks, offsets = self.layout.locate(rows)
            ...     return [self.files[block].url for block in blocks], offsets
        """
        return [None] * len(rows), rows

    def place(self, row: int) -> str | None:
        """Says in words where a row is, if `origins` would take too long for a message."""
        return None

    def lengths(self, rows: Ints, column: str) -> Ints | None:
        """Returns how many values each row has in a column of arrays, if that can be told without reading them.

        `pack` then need not read the rows.

        Examples:
            >>> def lengths(self, rows, column):
            ...     return self.offsets[rows + 1] - self.offsets[rows]
        """
        return None

    def largest_rows(self) -> int:
        """Returns about how many bytes a row takes where rows are largest, or 0 if that is unknown.

        A loader sizes its first reads by this.

        Examples:
            >>> def largest_rows(self):
            ...     return self.header["max_record_bytes"]
        """
        return 0

    def fetched_blocks(self) -> FetchedBlocks | None:
        """Returns the blocks for a loader to fetch ahead, or None if all are read in place."""
        return None

    def joined_with(self, sources: Sequence[Source]) -> JointReader | None:
        """Returns a quicker way to read from several sources, of which this is the first, if there is one."""
        return None

    def rows_to_probe(self) -> list[Ints]:
        """Returns the first rows of the first, middle and last block, which cost least to reach if compressed."""
        if self.layout.blocks <= 1:
            return [np.array([row]) for row in spread(self.layout.rows, _PROBED_BLOCKS * 2)]
        return [
            self.layout.starts[block] + np.arange(min(_PROBED_ROWS, self.layout.sizes[block]))
            for block in spread(self.layout.blocks, _PROBED_BLOCKS)
        ]

    # Reading with no index. By default a block stands for a file, so these need `layout`. A source that counts its
    # rows only on demand overrides them all.

    def counted(self) -> Source:
        """Returns the source that has row numbers, and counts them if need be."""
        return self

    def file_sizes(self) -> Ints:
        """Returns about how many bytes each file has, by which they are dealt to lanes."""
        return self.layout.sizes * self._row_size

    def groups(self, part: Part, size: int, start: int = 0) -> Iterator[Group]:
        """Yields the groups of about `size` bytes in a part of a file, from number `start` on. None is empty."""
        first, stop = self.layout.starts[part.file : part.file + 2].tolist()
        return even_groups(self, range(first, stop), (stop - first) * self._row_size, part, size, start)

    def listing(self) -> dict[str, Any] | None:
        """Says which data this is, for the state of a run that never counts its rows. None if they are counted."""
        return None

    def listing_key(self) -> str | None:
        """Returns a `cache_key` that takes no counting."""
        return self.cache_key()

    def require_like(self, first: Source) -> None:
        """Raises a DataError unless this source of one file can be read together with that of the first."""
        if self.schema() != first.schema():
            raise DataError(
                f"{self.name} has the columns {listed(self.schema())}, and {first.name} has {listed(first.schema())}. "
                "Open the files separately, or choose other columns with columns=."
            )

    @cached_property
    def _row_size(self) -> int:
        sizes = []
        for block in spread(self.layout.blocks, _PROBED_BLOCKS):
            rows = self.layout.starts[block] + np.arange(min(_MEASURED_ROWS, self.layout.sizes[block]))
            try:
                sizes.append(mean_size(self.read(rows, self.columns), len(rows)))
            except RowError:  # whoever reads these rows gets the error
                continue
        return sum(sizes) // len(sizes) if sizes else 1 << 10

    def set_defaults(
        self, format: str, files: Sequence[StoredFile], cache: Cache | None, options: Mapping[str, Any]
    ) -> None:
        """Takes note of how `fl.open` opened this source, from which the defaults above follow."""
        self.format, self.files = self.format or format, self.files or files
        self.name = self.name or common_path(file.url for file in files)
        self._cache, self._options_key = cache, digest_of_value(options, size=16) if is_plain(options) else None


class Versioned(Source):
    """A source whose data keeps its earlier versions, so that a run can stay on the one that it began with."""

    version: Any  # as JSON values, and as `version=` takes it
    contents: str  # names the files of this version, which are never written again
    is_latest: bool  # whether the user left the version open

    @abstractmethod
    def at_version(self, version: Any) -> Versioned:
        """Returns the same data and options at the version in a state. Raises ConfigError or DataError."""


class JointReader(Protocol):
    """Reads from several sources of a mixture in one go."""

    def read(self, sources: Ints, rows: Ints, columns: Sequence[str]) -> Table | None:
        """Returns row `rows[i]` of source `sources[i]`, or None after trouble, which that source's read explains."""


class ConcatReader:
    """A `JointReader` that reads through one source, `whole`, which has the rows of each of `sources` in turn."""

    def __init__(self, whole: Source, sources: Sequence[Source]) -> None:
        self._whole = whole
        self._first_rows = cumulative(np.array([source.layout.rows for source in sources]))

    def read(self, sources: Ints, rows: Ints, columns: Sequence[str]) -> Table | None:
        try:
            return self._whole.read(self._first_rows[sources] + rows, columns)
        except DataError:
            return None


class _RowRange(Group):
    def __init__(self, number: int, source: Source, rows: range) -> None:
        self.number, self.rows, self._source, self._first = number, len(rows), source, rows.start

    def read(self, rows: Ints, columns: Sequence[str]) -> Table:
        return self._source.read(self._first + rows, columns)

    def origins(self, rows: Ints) -> tuple[Sequence[str | None], Ints]:
        return self._source.origins(self._first + rows)


def even_groups(source: Source, rows: range, bytes: int, part: Part, size: int, start: int) -> Iterator[Group]:
    """Yields a part of some rows that take so many `bytes`, in groups of equally many rows."""
    count = min(-(-bytes // size), len(rows))
    for number in part.among(count, start):
        yield _RowRange(number, source, rows[len(rows) * number // count : len(rows) * (number + 1) // count])


def portable_key(source: Source) -> str | None:
    """Returns a stand-in for `cache_key` that is equal wherever the data is mounted, or None if there is none.

    It is the sizes and times of the local files that hold the rows, so it names the data only with the fingerprint.
    """
    if isinstance(source, Versioned):
        return source.contents
    if source.rows_are_files:
        return None
    if not source.layout.rows or not os.path.isfile(source.origins(np.array([0]))[0][0] or ""):
        return None
    try:
        files = [os.stat(file or "") for file in dict.fromkeys(source.origins(source.layout.starts[:-1])[0])]
    except OSError:
        return None
    return digest(np.array([(file.st_size, file.st_mtime_ns) for file in files]), size=16)


def schema_text(source: Source) -> str:
    """Returns a source's columns as a state has them."""
    text = ", ".join(source.schema())
    return text if len(ascii(text)) <= _LONGEST_SCHEMA else f"{len(source.columns)} with digest {digest(text)}"


def checksum_of(written_as: object, *parts: bytes | str | np.ndarray) -> str:
    """Returns a checksum that is compared only with those of data that was written in the same way.

    Equal rows have other sizes and hashes under another codec, for one. `written_as` is plain data that tells such ways
    apart. Between them, only the fingerprint counts.

    These are the built-in checksums, and what counts as another way of writing:

    - Text covers all of the text, decompressed and as UTF-8.
    - MDS covers each shard's sizes, and its hashes if it has any. Another codec or hash function is another way.
    - Parquet covers each footer, with its chunks' sizes and ranges of values, and the values in folders' names. Another
      codec or version of the writer is another way.
    - Arrow covers each record batch's size, and the first 512 bytes of each file's data. Compression or record batches
      of another length are another way.
    - Token files cover each file's size and rows, and its first 4 KiB or those of its .idx. Another kind of header is
      another way.
    - Lance covers each fragment's file, size and rows, and the rows that `where` keeps.
    - WebDataset, ArrayRecord and other packages' formats cover each file's size.
    - Folders of media cover the files' names, and their labels or metadata.
    - `from_arrays` covers every value of a column of up to 16 MiB, and 1,024 evenly spread rows of a larger one.
      Another dtype, or a list in place of an array, is another way.

    `from_source` and a live `datasets.Dataset` have no checksum.
    """
    return f"{digest_of_value(written_as, size=2)}:{digest(*parts)}"


def checksums_differ(first: str, second: str) -> bool:
    return first != second and first.rpartition(":")[0] == second.rpartition(":")[0]


def try_digest(name: str, compute: Callable[[], str]) -> str | None:
    """Returns one digest of a fingerprint, or None for damaged rows, or `UNFETCHED` if their store refuses."""
    try:
        return compute()
    except DataError as error:
        if isinstance(error.__cause__, Changed):
            return CHANGED
        if not isinstance(error, StoreDownError) and not isinstance(error.__cause__, Denied):
            return None  # whoever reads these rows gets the error
        warnings.warn(f"{printable(name)} cannot be fingerprinted for now. {error}", stacklevel=2)
        return UNFETCHED


def spread(count: int, most: int) -> list[int]:
    """Returns up to `most` numbers spread evenly over 0..count-1, both ends included."""
    return sorted({(count - 1) * i // (most - 1) for i in range(most)}) if count else []


def common_path(urls: Iterable[str]) -> str:
    """Returns the path that some URLs share, which serves as the name of their source."""
    levels = zip(*(url.split("/") for url in urls), strict=False)
    return "/".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels)) or "/"
