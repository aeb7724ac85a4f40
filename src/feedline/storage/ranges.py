"""Reading spans of bytes from files on a disk or in a store. Arrow, Parquet, token and text files are read so."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from feedline import native
from feedline._checks import one_of
from feedline.errors import DataError
from feedline.native import Bytes, Ints, ReadFault, Region
from feedline.order.grouping import distinct, groups
from feedline.order.layout import cumulative
from feedline.storage.blocks import Fetcher, FileBlocks, Loaded, file_budget
from feedline.storage.cache import Cache
from feedline.storage.faults import FileFault, blaming, explained
from feedline.storage.fetching import FileContents, joined_spans
from feedline.storage.listing import StoredFile
from feedline.storage.recycling import new_array, recycle_bytes
from feedline.storage.stores.base import Span
from feedline.storage.stores.changes import OpenFiles
from feedline.storage.stores.local import map_file
from feedline.storage.threads import count_fetched, in_parallel

Maker = Callable[[Span], Iterable[bytes]]
"""Makes a span of a derived file."""

C = TypeVar("C", bound="_Copies")


class ByteRanges(FileBlocks[Region]):
    """The byte ranges of files that make up a source's blocks, from which reads gather spans.

    Range r is the bytes `starts[r]` up to `stops[r]` of `files[file_of[r]]`, and belongs to block `block_of[r]`, which
    rises. A local file is mapped in place, unless `fetch` is "blocks". A remote range is fetched whole, but with
    `fetch="ranges"` or no cache only the wanted spans are requested. A range of a computed file is always fetched.

    The key of a mapped file is its number. The keys of fetched ranges come after those.
    """

    def __init__(
        self,
        files: Sequence[StoredFile],
        file_of: Ints,
        starts: Ints,
        stops: Ints,
        block_of: Ints,
        row_starts: Ints,
        cache: Cache | None,
        fetch: str | None = None,
    ) -> None:
        one_of("fetch", fetch, (None, "blocks", "ranges"))
        self.files, self._file_numbers, self._starts, self._stops = files, file_of, starts, stops
        self._first_ranges = np.searchsorted(block_of, np.arange(len(row_starts)))  # of each block
        is_remote = np.array([not file.location.store.is_local for file in files], bool)
        is_computed = np.array([file.is_computed for file in files], bool)
        self._by_request = bool(is_remote.any()) and (fetch == "ranges" or (fetch is None and cache is None))
        self._may_take_rows = fetch is None and bool(is_remote.all()) and not is_computed.any()
        is_copied = is_computed | ((is_remote | (fetch == "blocks")) & (not self._by_request))
        self._fetched = is_copied[file_of] & (stops > starts)
        self._keys = np.where(self._fetched, len(files) + np.arange(len(file_of)), file_of)
        sizes = (stops - starts) * self._fetched
        self._sizes_by_key = np.concatenate([np.zeros(len(files), np.int64), sizes])
        block_sizes = np.diff(cumulative(sizes)[self._first_ranges])
        self._open_files = OpenFiles(len(self._sizes_by_key))
        key_count = int(self._fetched.sum())
        fetcher = Fetcher(cache, since=0)  # a range's cache key holds its file's version
        super().__init__(row_starts, block_sizes, key_count, fetcher, bool(is_remote.any()))

    @property
    def is_in_place(self) -> bool:
        """Whether every file is local, and mapped where it lies."""
        return not self.is_remote and not self.total

    def fetched_blocks(self) -> "ByteRanges | None":
        """Returns these blocks if any must be fetched, as `Source.fetched_blocks` does."""
        return self if self.total else None

    def gather(self, ranges: Ints, starts: Ints, lengths: Ints, rows: Ints | None = None) -> Bytes:
        """Returns spans of the given ranges, end to end. `starts` count from the start of the file.

        An error in span i names the row `rows[i]`.
        """
        return self._gather(ranges, starts, lengths, rows, _Joined).out

    def gather_bytes(self, ranges: Ints, starts: Ints, lengths: Ints, rows: Ints | None = None) -> list[bytes]:
        """Does what `gather` does, but returns each span as a bytes object."""
        return self._gather(ranges, starts, lengths, rows, _Separate).out

    def peek(self, ranges: Ints, starts: Ints, lengths: Ints, rows: Ints | None = None) -> Bytes:
        """Gathers a few bytes, such as those of a fingerprint, without fetching any range whole."""
        return self._gather(ranges, starts, lengths, rows, _Joined, peeks=True).out

    def _gather(
        self, ranges: Ints, starts: Ints, lengths: Ints, rows: Ints | None, kind: type[C], peeks: bool = False
    ) -> C:
        def error_at(item: int, fault: FileFault) -> DataError:
            return explained(fault, None if rows is None else int(rows[item]))

        outside = (lengths < 0) | (starts < self._starts[ranges]) | (lengths > self._stops[ranges] - starts)
        if outside.any():
            item = int(outside.argmax())
            raise error_at(item, FileFault(self._url(ranges[item]), "its offsets are impossible"))
        if peeks:
            by_request = self._by_request or bool(self.total)
        else:
            by_request = self._by_request and not self._fetched[ranges].any()
            by_request |= self._may_take_rows and self.takes_first_rows(self._keys[ranges], int(lengths.sum()))
        out = kind(lengths)
        try:
            if out.size and by_request:
                self._request(ranges, starts, lengths, out, self.fetcher.cache if peeks else None)
            elif out.size:
                self._copy(ranges, starts, lengths, out)
        except ReadFault as fault:
            self.block_cache.drop(int(self._keys[ranges[fault.item]]))
            raise error_at(fault.item, FileFault(self._url(ranges[fault.item]), str(fault))) from fault
        except FileFault as fault:
            raise error_at(int((self._keys[ranges] == fault.blamed).argmax()), fault) from fault
        return out

    def _url(self, number: int) -> str:
        return self.files[int(self._file_numbers[number])].url

    def _copy(self, ranges: Ints, starts: Ints, lengths: Ints, out: "_Copies") -> None:
        keys = self._keys[ranges]
        present, which = distinct(keys, len(self._sizes_by_key) if self.total else len(self.files))
        if self.total:
            starts = starts - self._starts[ranges] * self._fetched[ranges]
        try:
            self._copy_from(present, which, keys, starts, out)
        finally:  # a change also explains whatever else went wrong
            self._open_files.check(present)
        count_fetched(int(lengths[~self._fetched[ranges]].sum()) if self.total else out.size)

    def _copy_from(self, present: Ints, which: Ints, keys: Ints, starts: Ints, out: "_Copies") -> None:
        if (rounds := self.rounds(present, self._sizes_by_key)) is None:
            out.fill(self.get_many(present.tolist()), which, starts)
        else:
            for _, items in groups(rounds[which]):
                held, among = np.unique(keys[items], return_inverse=True)
                try:
                    out.fill(self.get_many(held.tolist()), among, starts[items], items)
                except ReadFault as fault:
                    raise ReadFault(fault.fault, int(items[fault.item])) from fault

    def _request(self, ranges: Ints, starts: Ints, lengths: Ints, out: "_Copies", cache: Cache | None) -> None:
        requests: list[Callable[[], bytes]] = []
        which, offsets = np.zeros_like(starts), np.zeros_like(starts)
        filled = np.flatnonzero(lengths)
        for file, among in groups(self._file_numbers[ranges[filled]]):
            items = filled[among]
            spans = list(joined_spans(starts[items], starts[items] + lengths[items]))
            firsts = np.array([start for start, _ in spans])
            numbers = np.searchsorted(firsts, starts[items], side="right") - 1
            which[items], offsets[items] = len(requests) + numbers, starts[items] - firsts[numbers]
            requests += [partial(self.files[file].read, start, stop, cache) for start, stop in spans]
        out.fill(tuple(in_parallel(lambda read: read(), requests)), which, offsets)

    def keys_of(self, block: int) -> list[int]:
        keys = self._keys[self._first_ranges[block] : self._first_ranges[block + 1]].tolist()
        return list(filter(self.is_fetched, keys))

    def file_of(self, key: int) -> FileContents:
        number = key - len(self.files)
        return self.files[int(self._file_numbers[number])].contents(
            (int(self._starts[number]), int(self._stops[number]))
        )

    def is_fetched(self, key: int) -> bool:
        return key >= len(self.files)

    def load(self, key: int) -> Loaded[Region]:
        with blaming(key):
            if self.is_fetched(key):
                return self.fetch(self.file_of(key))
            region, file = b"", self.files[key]
            if file.location.store.is_local:  # if it is remote, only empty ranges lead here
                region, self._open_files.files[key] = map_file(file.location.path, file.version)
            return region, {file_budget(): 1}


class ComputedFile(StoredFile):
    """Stands in for a stored file, so that `ByteRanges` fetches spans of something made from it. Its tag is its key."""

    make: Maker

    @classmethod
    def of(cls, file: StoredFile, size: int, key: str, make: Maker) -> "ComputedFile":
        made = cls(file.location, size, key)
        made.make = make
        return made

    @property
    def is_computed(self) -> bool:
        return True

    def contents(self, span: Span | None = None) -> FileContents:
        span = span or (0, self.size)
        contents = _ComputedContents(super().contents().forms, span[1] - span[0], self.tag, span)
        contents.make = self.make
        return contents


class _ComputedContents(FileContents):
    make: Maker

    @property
    def key(self) -> str:
        assert self.span
        return span_key(self.index_version, self.span)

    def copy_to(self, write: Callable[[bytes], Any]) -> str:
        assert self.span
        for chunk in self.make(self.span):
            write(chunk)
        return ""


def span_key(key: str, span: Span) -> str:
    return f"{span[0]}-{span[1]} of {key}"


class _Copies(ABC):
    """Where the spans of a read go."""

    def __init__(self, lengths: Ints) -> None:
        self.lengths, self.size = lengths, int(lengths.sum())

    @abstractmethod
    def fill(self, regions: tuple[Region, ...], which: Ints, starts: Ints, items: Ints | None = None) -> None:
        """Copies all the spans, or those numbered `items`, from the regions."""


class _Joined(_Copies):
    def __init__(self, lengths: Ints) -> None:
        super().__init__(lengths)
        self.out = new_array((self.size,), np.uint8)

    def fill(self, regions: tuple[Region, ...], which: Ints, starts: Ints, items: Ints | None = None) -> None:
        if items is None:
            native.gather(regions, which, starts, self.lengths, self.out)
        else:
            native.gather(regions, which, starts, self.lengths[items], self.out, cumulative(self.lengths)[items])


class _Separate(_Copies):
    def __init__(self, lengths: Ints) -> None:
        super().__init__(lengths)
        self.out = [b""] * len(lengths)
        recycle_bytes()

    def fill(self, regions: tuple[Region, ...], which: Ints, starts: Ints, items: Ints | None = None) -> None:
        if items is None:
            self.out = native.gather_bytes(regions, which, starts, self.lengths)
            return
        spans = native.gather_bytes(regions, which, starts, self.lengths[items])
        for item, span in zip(items.tolist(), spans, strict=True):
            self.out[item] = span


def share_out(totals: Ints, owners: Ints, weights: Ints) -> Ints:
    """Divides each of the totals among its blocks by their weights. Block b has a share of `totals[owners[b]]`."""
    shares: Ints = (totals[owners] * (weights / np.bincount(owners, weights)[owners])).astype(np.int64)
    return shares
