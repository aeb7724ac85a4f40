"""The open files of a dataset. A remote one is copied whole, because the library reads only whole files."""

import functools
import resource
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import numpy as np

from feedline import native
from feedline.formats.array_record.reader import Reader
from feedline.native import Ints, Region
from feedline.order.layout import cumulative
from feedline.storage.blocks import FileBlocks
from feedline.storage.cache import TRAILER_SIZE, Cache
from feedline.storage.contents import File
from feedline.storage.fetcher import Fetcher
from feedline.storage.listing import StoredFile
from feedline.storage.pool import Budget, memory_budget
from feedline.storage.store import CHUNK
from feedline.storage.threads import one_deadline

_MOST_OPEN = 4096
_POSTSCRIPT = 1 << 16


@functools.cache
def reader_budget() -> Budget:
    """Counts open readers. Each holds a descriptor, and its file's index."""
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return Budget(_MOST_OPEN if descriptors == resource.RLIM_INFINITY else min(_MOST_OPEN, max(descriptors // 4, 2)))


class _Copy(File):
    """The library looks for a file's postscript in its last 64 KiB, but a cache entry ends with a trailer.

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


class Readers(FileBlocks):
    """A region is a file's Reader, and its key is the file's number. To read-ahead, a block is a whole file too."""

    def __init__(self, files: Sequence[StoredFile], counts: Ints, cache: Cache | None) -> None:
        self.files, self.counts = files, counts
        sizes = np.array([0 if file.location.store.is_local else file.size for file in files], np.int64) * (counts > 0)
        fetcher = Fetcher(cache, since=0)  # a copy's cache key holds its file's tag, so it never goes stale
        super().__init__(cumulative(counts), sizes, int(np.count_nonzero(counts)), fetcher, bool(sizes.any()))

    def reader(self, number: int) -> Reader:
        reader: Reader | None = self._open.regions.get(number)
        if reader is not None and reader.is_usable:
            return reader
        with one_deadline(), self._open.opening(number):
            if self._open.regions.get(number) is reader:  # else another thread has just opened it
                self.close(number)
            return cast(Reader, self._load(number))

    def are_all_at_hand(self, numbers: Ints) -> bool:
        """Whether these files can be read without waiting for a download."""
        return all(number in self._open.regions for number in numbers[self.fetched_sizes[numbers] > 0].tolist())

    def close(self, number: int) -> None:
        self._open.close(number)

    def _keys_of(self, block: int) -> list[int]:
        return [block]

    def _file(self, key: int) -> _Copy:
        whole = self.files[key].contents()
        return _Copy(whole.forms, whole.size + _POSTSCRIPT - TRAILER_SIZE, whole.edition)

    def _is_fetched(self, key: int) -> bool:
        return bool(self.fetched_sizes[key])

    def _open_region(self, key: int) -> tuple[Reader, dict[Budget, int]]:
        file, costs = self.files[key], {reader_budget(): 1}
        if not self._is_fetched(key):
            return Reader.of_file(file), costs
        copy, cache = self._file(key), self.fetcher.cache
        region, _ = self._fetch(copy)
        if cache and (entry := cache.open(copy.key)):
            with entry:
                return Reader(entry.file.fileno(), file.url), costs
        return Reader.of_parts(_parts_of(region, file.size), file.url), {**costs, memory_budget(): file.size}


def _parts_of(region: Region, size: int) -> Iterator[tuple[int, memoryview]]:
    for start in range(0, size, CHUNK):
        part = np.empty(min(CHUNK, size - start), np.uint8)
        native.gather((region,), np.array([0]), np.array([start]), np.array([len(part)]), part)
        yield start, part.data
