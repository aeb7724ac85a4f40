"""Sources whose files are cut into even blocks, and whose rows are spans of bytes in those files.

`SpanSource` is the base class for formats in other packages. Token files and ArrayRecord, which have indexes of their
own, use `EvenBlockSource`. All cut their blocks by one rule, `cut_files`.
"""

from __future__ import annotations

import contextlib
import struct
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import chain, pairwise
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from feedline import native
from feedline._checks import columns_among
from feedline._lazy import cached_property
from feedline.errors import ConfigError, DataError, FeedlineError, error_for_row
from feedline.formats.columns import Table, Values
from feedline.formats.source import Source, common_path, spread, try_digest
from feedline.native import Bytes, Ints, Region, locate
from feedline.order.grouping import distinct, groups
from feedline.order.keys import digest
from feedline.order.layout import Layout, cumulative
from feedline.storage.blocks import BlockCache, FetchedBlocks, Loaded, file_budget
from feedline.storage.cache import Cache
from feedline.storage.derived import Bar, Derived, Progress, derived_arrays, find_derived_arrays
from feedline.storage.faults import FileFault, explained
from feedline.storage.listing import StoredFile, identity_of
from feedline.storage.ranges import ByteRanges
from feedline.storage.threads import in_parallel

_BLOCK_BYTES = 1 << 26
_PROBED_FILES = 8
_MEMORY_PER_SCAN = 1 << 26
_SPAN_BYTES = 16


class SpanSource(Source):
    """A base class for formats in which each row is a span of bytes in a file.

    A subclass sets `columns`, and defines `find_spans` and `decode`. It can then serve as a `Format`'s opener. Each
    file is scanned once, and its spans are kept in the cache. Blocks, stores, read-ahead and states need nothing more.

    After `__init__`, `columns` has only those that the user chose. The spans take 16 bytes a row. They are kept under
    the file's version, the class and the options, and not at all if an option is no plain data, such as a function.
    Raise `index_version` whenever `find_spans` changes. A file has a block for every 64 MiB of its rows.

    Examples:
        >>> from feedline.sources import Format, SpanSource
        >>> class Records(SpanSource):  # of 16 bytes each
        ...     columns = ("record",)
        ...     def find_spans(self, file):
        ...         return ((start, start + 16) for start in range(0, file.seek(0, 2), 16))
        ...     def decode(self, data):
        ...         return {"record": data}
        >>> RECORDS = Format("records", Records, suffixes=(".rec",))
    """

    index_version = 1  # raise it when `find_spans` would find something else, so that kept spans are not used

    def __init__(self, files: Sequence[StoredFile], columns: str | Iterable[str] | None, cache: Cache | None) -> None:
        self.files, self._cache = files, cache
        self.columns = tuple(self.columns) if columns is None else columns_among(columns, self.columns)

    @abstractmethod
    def find_spans(self, file: BinaryIO) -> Iterable[tuple[int, int]]:
        """Yields the start and the stop of each row of a file, in order. A ValueError says that the file is damaged.

        Spans may not overlap. `file` is binary and seekable, wherever it is stored.

        Examples:
            >>> def find_spans(self, file):  # a row for each line
            ...     stop = 0
            ...     for line in file:
            ...         yield stop, (stop := stop + len(line))
        """

    @abstractmethod
    def decode(self, data: bytes) -> Mapping[str, Any]:
        """Returns the values in a row's bytes, by column. It need give only those in `self.columns`.

        An error here is reported with the file and the row, and `on_error="mask"` can pass over it.

        Examples:
            >>> def decode(self, data):
            ...     return {"text": data.decode().rstrip()}
        """

    @cached_property
    def layout(self) -> Layout:  # type: ignore[override]
        return self._index.layout

    def read(self, rows: Ints, columns: Sequence[str]) -> Table:
        values: dict[str, list[Any]] = {name: [] for name in columns}
        for item, data in enumerate(self._stored_bytes(rows, self._index.ranges.gather)):
            try:
                decoded = self.decode(data)
                for name in columns:
                    values[name].append(decoded[name])
            except Exception as error:
                (url,), (row,) = self.origins(rows[item : item + 1])
                raise error_for_row(f"Cannot read row {row} of {url}", error) from error
        return {name: Values(values[name]) for name in columns}

    def fingerprint(self) -> list[str | None]:
        def digest_of(rows: Ints) -> str:
            return digest(*self._stored_bytes(rows, self._index.ranges.peek), size=4)

        return [try_digest(self.name, partial(digest_of, rows)) for rows in self.rows_to_probe()]

    def cache_key(self) -> str | None:
        return (key := super().cache_key()) and f"{key} {self._class_key}"

    def origins(self, rows: Ints) -> tuple[Sequence[str | None], Ints]:
        numbers, offsets = locate(self._index.file_starts, rows)
        return [self.files[number].url for number in numbers.tolist()], offsets

    def largest_rows(self) -> int:
        return self._index.largest_rows

    def fetched_blocks(self) -> FetchedBlocks | None:
        return self._index.ranges.fetched_blocks()

    @property
    def _class_key(self) -> str:
        return f"{type(self).__module__}.{type(self).__qualname__} {self.index_version}"

    @cached_property
    def _index(self) -> _SpanIndex:
        """Counts the rows of all files. Until something needs row numbers, they have only been listed."""
        cache = self._cache if self._options_key else None  # else nothing would tell a change of the options
        names = [f"{file.identity} by {self._class_key} {self._options_key}" for file in self.files]
        tables = SpanTables(names, [file.url for file in self.files], self._scan, cache)
        counts, sizes = tables.totals(Bar("Indexing", [file.size for file in self.files], "B"))
        file_of, block_rows = cut_files(counts, sizes)
        layout, file_starts = Layout(block_rows), cumulative(counts)

        def block_bounds() -> list[Ints]:
            firsts = layout.starts[:-1] - file_starts[file_of]
            return [tables.look_up(file_of, firsts)[0], np.add(*tables.look_up(file_of, firsts + block_rows - 1))]

        starts, stops = map(np.array, derived_arrays(f"span blocks {self.cache_key()}", block_bounds, cache=cache))
        ranges = ByteRanges(self.files, file_of, starts, stops, np.arange(len(file_of)), layout.starts, self._cache)
        return _SpanIndex(layout, file_starts, tables, ranges, int((sizes // np.maximum(counts, 1)).max()))

    def _scan(self, number: int, advance: Progress) -> Ints:
        file = self.files[number]
        try:
            with file.open() as opened:
                spans = np.fromiter(chain.from_iterable(self.find_spans(opened)), np.int64).reshape(-1, 2)
        except (ValueError, EOFError, struct.error) as error:
            if isinstance(error, FeedlineError):
                raise
            raise explained(FileFault(file.url, str(error).rstrip("."))) from error
        if len(odd := np.flatnonzero(np.diff(spans.ravel(), prepend=0) < 0)):
            raise explained(FileFault(file.url, "its span runs backwards, or overlaps the one before"), odd[0] // 2)
        if len(past := np.flatnonzero(spans[:, 1] > file.size)):
            reason = f"the file is truncated: the row ends at byte {spans[past[0], 1]:,} of {file.size:,}"
            raise explained(FileFault(file.url, reason), past[0])
        advance(file.size)
        return spans

    def _stored_bytes(self, rows: Ints, gather: Callable[[Ints, Ints, Ints, Ints], Bytes]) -> list[bytes]:
        numbers, in_file = locate(self._index.file_starts, rows)
        starts, lengths = self._index.tables.look_up(numbers, in_file)
        data = gather(self.layout.locate(rows)[0], starts, lengths, in_file).data
        return [bytes(data[start:stop]) for start, stop in pairwise(cumulative(lengths).tolist())]


class _SpanIndex(NamedTuple):
    layout: Layout
    file_starts: Ints  # each file's first row, and then the number of rows
    tables: SpanTables
    ranges: ByteRanges  # one for each block
    largest_rows: int


class EvenBlockSource(Source):
    """A source of files whose row counts are known, each cut into even blocks.

    File i has `rows[i]` rows in `sizes[i]` bytes.
    """

    def __init__(self, files: Sequence[StoredFile], rows: Ints, sizes: Ints, cache: Cache | None) -> None:
        self.files, self.starts, self._cache = files, cumulative(rows), cache
        self.name = common_path(file.url for file in files)
        self.file_of_block, block_rows = cut_files(rows, sizes)
        self.layout = Layout(block_rows)
        self._filled = np.flatnonzero(rows)
        self._largest_rows = int((sizes[self._filled] // rows[self._filled]).max(initial=0))

    @abstractmethod
    def digest_of(self, number: int) -> str:
        """Returns a digest of a few rows of a file, at the cost of a few small reads. Raises DataError if they are
        unreadable.
        """

    def fingerprint(self) -> list[str | None]:
        numbers = self._filled[spread(len(self._filled), _PROBED_FILES)].tolist()
        if all(self.files[number].location.store.is_local for number in numbers):
            return list(map(self._probe, numbers))
        return in_parallel(self._probe, numbers)

    def _probe(self, number: int) -> str | None:
        """Returns a file's digest. That of a remote file is kept, which lets a warm cache serve without its store."""
        cache = None if self.files[number].location.store.is_local else self._cache
        key = f"probe {number} of {self.cache_key()}" if cache else ""

        def kept() -> str:
            return str(derived_arrays(key, lambda: [np.array([self.digest_of(number)])], cache=cache)[0][0])

        return try_digest(self.files[number].url, kept)

    def origins(self, rows: Ints) -> tuple[Sequence[str | None], Ints]:
        numbers, offsets = locate(self.starts, rows)
        paths = {number: self.files[number].url for number in set(numbers.tolist())}
        return [paths[number] for number in numbers.tolist()], offsets

    def largest_rows(self) -> int:
        return self._largest_rows

    def cache_key(self) -> str:
        return f"{identity_of(self.files)} {self.schema()}"


class SpanTables:
    """Where each row starts and stops in its file: a table for each file, which is found once and then kept.

    `find(number, advance)` returns a file's table, as int64 of shape [row, 2]. `names` has each table's name in the
    cache, and `urls` each file's name in errors.
    """

    def __init__(
        self,
        names: Sequence[str],
        urls: Sequence[str],
        find: Callable[[int, Progress], Ints],
        cache: Cache | None,
    ) -> None:
        self._names, self._find, self._cache = names, find, cache
        self._tables = Derived("spans of", names, self._compute, cache)
        self._kept = KeptArrays(self._tables, urls)

    def totals(self, bar: Bar) -> tuple[Ints, Ints]:
        """Returns how many rows each file has and the sum of their lengths, after finding any missing table."""
        key = f"span totals {digest(*self._names, size=16)}"
        if not (kept := find_derived_arrays(key, cache=self._cache)):
            self._tables.complete(bar, _MEMORY_PER_SCAN)
            kept = derived_arrays(key, lambda: [np.array([totals for _, totals in self._tables]).T], cache=self._cache)
        rows, lengths = np.array(kept[0])
        return rows, lengths

    def look_up(self, files: Ints, rows: Ints) -> tuple[Ints, Ints]:
        """Returns the start and the length of row `rows[i]` of file `files[i]`."""
        starts, stops = self._kept.pairs(files, _SPAN_BYTES * rows)
        return starts, stops - starts

    def _compute(self, number: int, advance: Progress) -> list[Ints]:
        spans = self._find(number, advance)
        return [spans, np.array([len(spans), (spans[:, 1] - spans[:, 0]).sum()])]


class KeptArrays:
    """Reads from the first array of each part of a `Derived`, without holding a descriptor for any.

    `urls` has the name of each part's file, for errors.
    """

    def __init__(self, parts: Derived, urls: Sequence[str]) -> None:
        self._parts, self._urls = parts, urls
        self._mapped: BlockCache[tuple[Region, int]] = BlockCache()

    def gather(self, parts: Ints, starts: Ints, lengths: Ints) -> Bytes:
        """Returns `lengths[i]` bytes from byte `starts[i]` of part `parts[i]`, end to end."""
        out = np.empty(lengths.sum(), np.uint8)
        if not len(parts):
            return out
        present, which = distinct(parts, len(self._urls))
        if len(present) <= (at_once := file_budget().limit // 2):
            self._copy(present, which, starts, lengths, out, None)
            return out
        targets = cumulative(lengths)
        for turn, items in groups(which // at_once):  # more parts than may be mapped together
            numbers = present[turn * at_once :][:at_once]
            self._copy(numbers, which[items] % at_once, starts[items], lengths[items], out, targets[items])
        return out

    def pairs(self, parts: Ints, starts: Ints) -> tuple[Ints, Ints]:
        """Returns the int64 at byte `starts[i]` of part `parts[i]`, and the one after it."""
        both = self.gather(parts, starts, np.full(len(parts), _SPAN_BYTES)).view(np.int64)
        return both[::2], both[1::2]

    def _copy(self, numbers: Ints, which: Ints, starts: Ints, lengths: Ints, out: Bytes, targets: Ints | None) -> None:
        regions, firsts = zip(*[self._mapped.get(number, self._map) for number in numbers.tolist()], strict=True)
        starts = starts + (firsts[0] if len(set(firsts)) == 1 else np.array(firsts)[which])
        try:
            native.gather(regions, which, starts, lengths, out, targets)
        except native.ReadFault as fault:
            number = int(numbers[which[fault.item]])
            self._mapped.drop(number)
            self._parts.discard(number)
            raise DataError(f"The cached boundaries of {self._urls[number]} were damaged. Try again.") from fault

    def _map(self, number: int) -> Loaded[tuple[Region, int]]:
        return self._parts.region(number), {file_budget(): 1}


def cut_files(rows: Ints, sizes: Ints) -> tuple[Ints, Ints]:
    """Returns each block's file, and its number of rows. This rule shapes the order.

    A file has a block for every 64 MiB or part of it, but no more blocks than rows. Of n blocks in a file
    of r rows, block i starts at row floor(i * r / n).
    """
    counts = np.minimum(rows, np.maximum(-(-sizes // _BLOCK_BYTES), 1))
    files = np.repeat(np.arange(len(rows)), counts)
    i, n = np.arange(len(files)) - cumulative(counts)[files], counts[files]
    quotients, remainders = np.divmod(rows[files], n)
    return files, quotients + (i + 1) * remainders // n - i * remainders // n


def numeric_dtype(name: str, given: Any) -> np.dtype:
    with contextlib.suppress(TypeError, ValueError):
        dtype: np.dtype = np.dtype(given)
        if given is not None and dtype.kind in "biuf" and dtype.isnative:
            return dtype
    raise ConfigError(f"{name} must be a numeric type such as 'uint16', not {given!r}.")
