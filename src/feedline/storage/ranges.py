"""Byte ranges of files, each of which belongs to a block of rows: mapped in place, or fetched."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from feedline import native
from feedline._checks import one_of
from feedline.errors import DataError
from feedline.native import Bytes, Ints, ReadFault, Region
from feedline.order.grouping import distinct, groups
from feedline.order.layout import cumulative
from feedline.storage.blocks import Budget, Fetcher, FileBlocks, file_budget
from feedline.storage.cache import Cache
from feedline.storage.faults import FileFault, blaming, explained
from feedline.storage.fetching import FileContents, joined_spans
from feedline.storage.listing import StoredFile
from feedline.storage.recycling import new_array
from feedline.storage.stores.local import map_file
from feedline.storage.threads import count_fetched, in_parallel


class ByteRanges(FileBlocks):
    """Piece p is bytes `starts[p]..stops[p]` of `files[file_of[p]]`, and belongs to block `block_of[p]`.

    `block_of` rises, and block b holds rows `row_starts[b]..row_starts[b + 1]`. A local file is mapped in place,
    unless `fetch` is "blocks". A remote piece is fetched whole, or with `fetch="ranges"` or no cache, by the span.

    A region is a whole file, whose key is its number, or a fetched piece. Their keys come after the files'.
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
        self.files, self._file_of, self._starts, self._stops = files, file_of, starts, stops
        self._first_pieces = np.searchsorted(block_of, np.arange(len(row_starts)))  # of each block
        remote_files = np.array([not file.location.store.is_local for file in files], bool)
        is_remote = bool(remote_files.any())
        self._by_range = is_remote and (fetch == "ranges" or (fetch is None and cache is None))
        self._fetched = (remote_files[file_of] | (fetch == "blocks")) & (stops > starts) & (not self._by_range)
        self._keys = np.where(self._fetched, len(files) + np.arange(len(file_of)), file_of)
        sizes = (stops - starts) * self._fetched
        self._sizes_by_key = np.concatenate([np.zeros(len(files), np.int64), sizes])
        block_sizes = np.diff(cumulative(sizes)[self._first_pieces])
        fetcher = Fetcher(cache, since=0)  # a piece's cache key holds its file's version
        super().__init__(row_starts, block_sizes, int(self._fetched.sum()), fetcher, is_remote)

    @property
    def is_in_place(self) -> bool:
        """Whether every file is local, and mapped where it lies."""
        return not self.is_remote and not self.total

    def fetched_blocks(self) -> "ByteRanges | None":
        """For `Source.fetched_blocks`."""
        return self if self.total else None

    def gather(self, pieces: Ints, starts: Ints, lengths: Ints, rows: Ints | None = None) -> Bytes:
        """Spans of pieces, end to end. `starts` count from the start of the file. An error names `rows[i]`."""
        return self._gather(pieces, starts, lengths, rows, self._by_range, None)

    def peek(self, pieces: Ints, starts: Ints, lengths: Ints, rows: Ints | None = None) -> Bytes:
        """`gather` for a few bytes, such as a probe's, for which no whole piece should be fetched."""
        return self._gather(pieces, starts, lengths, rows, self._by_range or bool(self.total), self.fetcher.cache)

    def whole(self, piece: int) -> Bytes:
        starts = self._starts[piece : piece + 1]
        return self.gather(np.array([piece]), starts, self._stops[piece] - starts)

    def _gather(
        self, pieces: Ints, starts: Ints, lengths: Ints, rows: Ints | None, by_range: bool, cache: Cache | None
    ) -> Bytes:
        def error_at(item: int, fault: FileFault) -> DataError:
            return explained(fault, None if rows is None else int(rows[item]))

        outside = (lengths < 0) | (starts < self._starts[pieces]) | (lengths > self._stops[pieces] - starts)
        if outside.any():
            item = int(outside.argmax())
            raise error_at(item, FileFault(self._url(pieces[item]), "its offsets are impossible"))
        out = new_array((int(lengths.sum()),), np.uint8)
        try:
            if len(out) and by_range:
                self._copy_ranges(pieces, starts, lengths, out, cache)
            elif len(out):
                self._copy(pieces, starts, lengths, out)
        except ReadFault as fault:
            self._open.close(int(self._keys[pieces[fault.item]]))
            raise error_at(fault.item, FileFault(self._url(pieces[fault.item]), str(fault))) from fault
        except FileFault as fault:
            raise error_at(int((self._keys[pieces] == fault.blamed).argmax()), fault) from fault
        return out

    def _url(self, piece: int) -> str:
        return self.files[int(self._file_of[piece])].url

    def _copy(self, pieces: Ints, starts: Ints, lengths: Ints, out: Bytes) -> None:
        keys = self._keys[pieces]
        present, which = distinct(keys, len(self._sizes_by_key) if self.total else len(self.files))
        if self.total:
            starts = starts - self._starts[pieces] * self._fetched[pieces]
        if (rounds := self._rounds(present, self._sizes_by_key)) is None:
            native.gather(self._regions(present.tolist()), which, starts, lengths, out)
        else:
            targets = cumulative(lengths)[:-1]
            for _, items in groups(rounds[which]):
                held, among = np.unique(keys[items], return_inverse=True)
                try:
                    native.gather(
                        self._regions(held.tolist()), among, starts[items], lengths[items], out, targets[items]
                    )
                except ReadFault as fault:
                    raise ReadFault(fault.fault, int(items[fault.item])) from fault
        count_fetched(int(lengths[~self._fetched[pieces]].sum()) if self.total else len(out))

    def _copy_ranges(self, pieces: Ints, starts: Ints, lengths: Ints, out: Bytes, cache: Cache | None) -> None:
        requests: list[Callable[[], bytes]] = []
        which, offsets = np.zeros_like(starts), np.zeros_like(starts)
        filled = np.flatnonzero(lengths)
        for file, among in groups(self._file_of[pieces[filled]]):
            items = filled[among]
            spans = list(joined_spans(starts[items], starts[items] + lengths[items]))
            firsts = np.array([start for start, _ in spans])
            numbers = np.searchsorted(firsts, starts[items], side="right") - 1
            which[items], offsets[items] = len(requests) + numbers, starts[items] - firsts[numbers]
            requests += [partial(self.files[file].read, start, stop, cache) for start, stop in spans]
        native.gather(tuple(in_parallel(lambda read: read(), requests)), which, offsets, lengths, out)

    def _keys_of(self, block: int) -> list[int]:
        keys = self._keys[self._first_pieces[block] : self._first_pieces[block + 1]].tolist()
        return list(filter(self._is_fetched, keys))

    def _file(self, key: int) -> FileContents:
        piece = key - len(self.files)
        return self.files[int(self._file_of[piece])].contents((int(self._starts[piece]), int(self._stops[piece])))

    def _is_fetched(self, key: int) -> bool:
        return key >= len(self.files)

    def _open_region(self, key: int) -> tuple[Region, dict[Budget, int]]:
        with blaming(key):
            if self._is_fetched(key):
                return self._fetch(self._file(key))
            file = self.files[key]  # if it is remote, only empty pieces lead here
            region = map_file(file.location.path, file.size, file.tag) if file.location.store.is_local else b""
            return region, {file_budget(): 1}
