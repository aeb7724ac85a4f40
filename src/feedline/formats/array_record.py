"""ArrayRecord files, read through their library. A remote one is copied whole, because the library reads only files."""

from __future__ import annotations

import contextlib
import functools
import os
import resource
import tempfile
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from feedline import native
from feedline._checks import columns_among, require
from feedline._locks import ProcessLock
from feedline.errors import ConfigError, RowError
from feedline.formats.columns import Column, Table, Values, Vectors
from feedline.formats.listed import ListedFiles
from feedline.formats.source import Shape
from feedline.formats.spans import EvenBlockSource, numeric_dtype
from feedline.native import Ints, Region, locate
from feedline.order.keys import digest
from feedline.order.layout import cumulative
from feedline.storage.blocks import Budget, FetchedBlocks, Fetcher, FileBlocks, Loaded, memory_budget
from feedline.storage.cache import TRAILER_SIZE, Cache
from feedline.storage.derived import derived_arrays
from feedline.storage.faults import FileFault, explained, explaining_faults
from feedline.storage.fetching import FileContents
from feedline.storage.listing import StoredFile, identity_of
from feedline.storage.processes import ARRAY_RECORD, fork_safe, suspect_earlier_fork, was_forked_with
from feedline.storage.recycling import new_array
from feedline.storage.stores.base import CHUNK
from feedline.storage.stores.changes import OpenFile, require_version
from feedline.storage.stores.local import opened, stat_of
from feedline.storage.threads import count_fetched, in_parallel

COLUMN = "record"

_MOST_OPEN = 4096
_POSTSCRIPT = 1 << 16


T = TypeVar("T")

_FIRST_TRY = 1 << 18


_RANDOM_ACCESS = "readahead_buffer_size:0,max_parallelism:0"
_BUFFER = 1024  # a larger one only reads past the end of each record


_own_readers: weakref.WeakSet[RecordReader] = weakref.WeakSet()
_inherited_readers: list[RecordReader] = []  # kept for good, since even closing them would call the library
_closed_in_helper: deque[str] = deque()  # its methods are atomic, so finalisers need no lock
_helpers_readers: dict[str, Any] = {}  # only the helper process fills this

os.register_at_fork(after_in_child=lambda: _inherited_readers.extend(_own_readers))
suspect_earlier_fork(ARRAY_RECORD)


def open_array_record(
    files: Sequence[StoredFile],
    columns: str | Iterable[str] | None,
    cache: Cache | None,
    *,
    dtypes: Mapping[str, Any] | None = None,
) -> ListedFiles:
    if columns is not None:
        columns_among(columns, [COLUMN])
    if not isinstance(dtypes, Mapping | None):
        raise ConfigError(f"dtypes must be a dict such as {{'record': 'uint16'}}, not {dtypes!r}.")
    dtype = None
    if dtypes:
        columns_among(dtypes, [COLUMN])
        dtype = numeric_dtype(f"dtypes[{COLUMN!r}]", dtypes[COLUMN])
    require(ARRAY_RECORD, "array-record", "Reading ArrayRecord files")
    return ListedFiles(ArrayRecordSource.format, files, cache, partial(_counted, cache, dtype))


def _counted(cache: Cache | None, dtype: np.dtype | None, files: Sequence[StoredFile]) -> ArrayRecordSource:
    def count() -> list[np.ndarray]:
        return [np.array(in_parallel(count_of, files), np.int64)]

    (counts,) = derived_arrays(f"array_record counts {identity_of(files)}", count, cache=cache)
    return ArrayRecordSource(RecordFiles(files, np.array(counts), cache), cache, dtype)


class ArrayRecordSource(EvenBlockSource):
    """The records of ArrayRecord files, as bytes or as numbers of one dtype."""

    format = "array_record"
    columns = (COLUMN,)

    def __init__(self, readers: RecordFiles, cache: Cache | None, dtype: np.dtype | None) -> None:
        super().__init__(readers.files, readers.counts, np.array([file.size for file in readers.files]), cache)
        self._readers, self._dtype = readers, dtype

    def read(self, rows: Ints, columns: Sequence[str]) -> Table:
        rising, places = np.unique(rows, return_inverse=True)
        numbers, offsets = locate(self.starts, rising)
        present, firsts = np.unique(numbers, return_index=True)
        requests = list(zip(present.tolist(), np.split(offsets, firsts[1:]), strict=True))
        if self._readers.are_all_at_hand(present):
            found = list(map(self._records, requests))
        else:
            found = in_parallel(self._records, requests, self._readers.block_size)
        records = np.empty(len(rising), object)
        records[:] = [record for part in found for record in part]
        return {COLUMN: self._column(records[places].tolist(), rows)}

    def _records(self, request: tuple[int, Ints]) -> list[bytes]:
        number, rows = request[0], request[1].tolist()
        try:
            reader = self._readers.reader(number)
        except FileFault as fault:
            raise explained(fault, rows[0]) from fault
        try:
            records = reader.read(rows)
        except FileFault as fault:
            row = self._first_unreadable(number, rows)
            self._readers.forget(number)
            raise explained(fault, row) from fault
        if not self._readers.fetched_sizes[number]:
            count_fetched(sum(map(len, records)))
        return records

    def _first_unreadable(self, number: int, rows: list[int]) -> int:
        """Finds the row on which a read failed, which the library does not say."""
        self._readers.block_cache.drop(number)
        for row in rows:
            try:
                self._readers.reader(number).read([row])
            except FileFault:
                return row
        return rows[0]

    def _column(self, records: list[bytes], rows: Ints) -> Column:
        if self._dtype is None:
            return Values(records, stackable=False)
        sizes = np.fromiter(map(len, records), np.int64, len(records))
        if len(odd := np.flatnonzero(sizes % self._dtype.itemsize)):
            (path,), (row,) = self.origins(rows[odd[:1]])
            raise RowError(
                f"Cannot read row {row} of {path}: its {sizes[odd[0]]:,} bytes are not a whole number of "
                f"{self._dtype} values. Check dtypes=."
            )
        values = new_array((int(sizes.sum()),), np.uint8)
        values.data[:] = b"".join(records)
        return Vectors(values.view(self._dtype), sizes // self._dtype.itemsize)

    def digest_of(self, number: int) -> str:
        return digest_of(self.files[number])

    def fetched_blocks(self) -> FetchedBlocks | None:
        return self._readers if self._readers.is_remote else None

    def shapes(self) -> set[Shape]:
        return set() if self._dtype is None else {(COLUMN, None)}

    def schema(self) -> list[str]:
        return [f"{COLUMN}: {'bytes' if self._dtype is None else self._dtype}"]


# The open files


class RecordFiles(FileBlocks["RecordReader"]):
    """The files of a dataset as blocks. Each is loaded as a `RecordReader`, under the file's number."""

    def __init__(self, files: Sequence[StoredFile], counts: Ints, cache: Cache | None) -> None:
        self.files, self.counts = files, counts
        sizes = np.array([0 if file.location.store.is_local else file.size for file in files], np.int64) * (counts > 0)
        fetcher = Fetcher(cache, since=0)  # a copy's cache key holds its file's tag, so it never goes stale
        super().__init__(cumulative(counts), sizes, int(np.count_nonzero(counts)), fetcher, bool(sizes.any()))

    def reader(self, number: int) -> RecordReader:
        """Returns a file's reader, and opens a new one in place of one from before a fork."""
        if not (reader := self.get(number)).is_inherited:
            return reader
        with self.block_cache.loading(number):
            if self.block_cache.held.get(number) is reader:  # else another thread has just replaced it
                self.block_cache.drop(number)
        return self.get(number)

    def are_all_at_hand(self, numbers: Ints) -> bool:
        """Returns whether these files can be read without waiting for a download."""
        return all(number in self.block_cache.held for number in numbers[self.fetched_sizes[numbers] > 0].tolist())

    def file_of(self, key: int) -> _CachedCopy:
        whole = self.files[key].contents()
        return _CachedCopy(whole.forms, whole.size + _POSTSCRIPT - TRAILER_SIZE, whole.index_version)

    def is_fetched(self, key: int) -> bool:
        return bool(self.fetched_sizes[key])

    def load(self, key: int) -> Loaded[RecordReader]:
        file, costs = self.files[key], {reader_budget(): 1}
        if not self.is_fetched(key):
            return RecordReader.of_file(file), costs
        copy, cache = self.file_of(key), self.fetcher.cache
        region, _ = self.fetch(copy)
        if cache and (entry := cache.open(copy.key)):
            with entry:
                return RecordReader(entry.file.fileno(), file.url), costs
        return RecordReader.of_parts(_parts_of(region, file.size), file.url), {**costs, memory_budget(): file.size}


@functools.cache
def reader_budget() -> Budget:
    """Returns the budget for open readers. Each holds a descriptor, and its file's index."""
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return Budget(_MOST_OPEN if descriptors == resource.RLIM_INFINITY else min(_MOST_OPEN, max(descriptors // 4, 2)))


class _CachedCopy(FileContents):
    """A remote file as the cache holds it. The library looks for a file's postscript in its last 64 KiB, but a cache
    entry ends with a trailer.

    So a copy is the file, and then its postscript again, less as much of the padding as the trailer takes.
    """

    __slots__ = ()

    def copy_to(self, write: Callable[[bytes], Any]) -> str:
        end = b""

        def write_and_note(chunk: bytes) -> None:
            nonlocal end
            write(chunk)
            end = (end + chunk[-_POSTSCRIPT:])[-_POSTSCRIPT:]

        version = super().copy_to(write_and_note)
        write(end[:-TRAILER_SIZE])
        return version


def _parts_of(region: Region, size: int) -> Iterator[tuple[int, memoryview]]:
    for start in range(0, size, CHUNK):
        part = np.empty(min(CHUNK, size - start), np.uint8)
        native.gather((region,), np.array([0]), np.array([start]), np.array([len(part)]), part)
        yield start, part.data


# One open file


class RecordReader:
    """One open file, safe under threads. It closes once nothing refers to it. The caller may close `fd`. Faults name
    `url`.
    """

    def __init__(self, fd: int, url: str, in_place: OpenFile | None = None) -> None:
        self._url, self._in_place, self._lock, self._pid = url, in_place, ProcessLock(), os.getpid()
        try:
            self._reader = _HelpedReader(fd, url) if was_forked_with(ARRAY_RECORD) else _open_library_reader(fd)
            self.rows: int = self._reader.num_records()
        except RuntimeError as error:
            raise FileFault(url, f"it is not a complete ArrayRecord file ({error})") from error
        _own_readers.add(self)

    @classmethod
    def of_file(cls, file: StoredFile) -> RecordReader:
        """Opens a local file."""
        with opened(file.location.path) as (fd, status):
            require_version(file.url, stat_of(status), file.version)
            return cls(fd, file.url, OpenFile.of(file.location.path, status))

    @classmethod
    def of_parts(cls, parts: Iterable[tuple[int, bytes | memoryview]], url: str) -> RecordReader:
        """Opens a file that has these bytes at these offsets, and zeros between them."""
        in_memory = getattr(os, "memfd_create", None)
        with open(in_memory("feedline"), "w+b") if in_memory else tempfile.TemporaryFile() as file:
            for offset, data in parts:
                file.seek(offset)
                file.write(data)
            file.flush()
            return cls(file.fileno(), url)

    @property
    def is_inherited(self) -> bool:
        """Whether it was opened before a fork, in which case it must not be used."""
        return self._pid != os.getpid()

    def read(self, rows: list[int]) -> list[bytes]:
        try:
            with self._lock:
                records: list[bytes] = self._reader.read(rows)
        except RuntimeError as error:
            raise FileFault(self._url, f"the file is damaged ({error})") from error
        finally:
            if self._in_place:
                self._in_place.require_unwritten()
        return records


class _HelpedReader:
    """Stands in for the library's reader in a forked process. The real one stays open in the helper process."""

    def __init__(self, fd: int, url: str) -> None:
        self._url, self._key, self._fd = url, os.urandom(8).hex(), os.dup(fd)
        weakref.finalize(self, os.close, self._fd)
        weakref.finalize(self, _closed_in_helper.append, self._key)

    def num_records(self) -> Any:
        return self._call("num_records")

    def read(self, rows: list[int]) -> Any:
        return self._call("read", rows)

    def _call(self, method: str, *args: Any) -> Any:
        """Sends the file along every time, so that a helper that replaces a dead one can open it again."""
        closed = []
        with contextlib.suppress(IndexError):
            while True:
                closed.append(_closed_in_helper.popleft())
        (result,) = fork_safe(ARRAY_RECORD, self._url, _call_reader, self._key, method, args, closed, fd=self._fd)
        return result


def _call_reader(key: str, method: str, args: tuple[Any, ...], closed: list[str], fd: int) -> Iterator[Any]:
    """Runs in the helper process, and first drops the readers that the forked process has closed."""
    for old in closed:
        _helpers_readers.pop(old, None)
    if key not in _helpers_readers:
        _helpers_readers[key] = _open_library_reader(fd)
    yield getattr(_helpers_readers[key], method)(*args)


def _open_library_reader(fd: int) -> Any:
    """Opens the file anew, so the caller may close `fd`. Damage raises RuntimeError, here and in reads."""
    from array_record.python.array_record_module import ArrayRecordReader

    reader = ArrayRecordReader(f"/dev/fd/{fd}", _RANDOM_ACCESS, file_reader_buffer_size=_BUFFER)
    if not reader.ok():
        reader.close()  # raises the reason
    return reader


# Reading only the ends of a file


def count_of(file: StoredFile) -> int:
    return _ask(file, lambda reader: reader.rows, needs_start=False)


def digest_of(file: StoredFile) -> str:
    """Returns a digest of a file's first and last record."""
    return _ask(file, lambda reader: digest(*reader.read([0, reader.rows - 1]), size=4), needs_start=True)


def _ask(file: StoredFile, ask: Callable[[RecordReader], T], needs_start: bool) -> T:
    with explaining_faults():
        return ask(RecordReader.of_file(file)) if file.location.store.is_local else _ask_by_ends(file, ask, needs_start)


def _ask_by_ends(file: StoredFile, ask: Callable[[RecordReader], T], needs_start: bool) -> T:
    """Shows the library ever more of the file's ends. Its hashes tell when a part is still missing."""
    start, end, length = b"", b"", _FIRST_TRY
    while True:
        end = file.read(max(file.size - length, len(start)), file.size - len(end)) + end
        if needs_start:
            start += file.read(len(start), min(length, file.size - len(end)))
        try:
            return ask(RecordReader.of_parts([(0, start), (file.size - len(end), end)], file.url))
        except FileFault as fault:
            if len(start) + len(end) == file.size or "Postscript" in fault.reason:  # that is in the last 64 KiB
                raise
        length *= 4
