"""Decoding one row group, front to back, with pyarrow."""

import io
import os
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from feedline.errors import DataError
from feedline.formats.decoded.exits import library_call
from feedline.formats.parquet.footers import damaged
from feedline.storage.listing import StoredFile
from feedline.storage.threads import pause

Read = Callable[[int, int], bytes | memoryview]
"""Bytes start..stop-1 of a file."""

_MOST_DECODING_THREADS = 8


def from_spans(starts: Sequence[int], spans: Sequence[memoryview], otherwise: Read) -> Read:
    """Reads from spans that have been fetched, whose starts in the file rise, and anything else with `otherwise`."""

    def read(start: int, stop: int) -> bytes | memoryview:
        number = max(bisect_right(starts, start) - 1, 0)
        first, data = starts[number], spans[number]
        is_fetched = first <= start and stop - first <= len(data)
        return data[start - first : stop - first] if is_fetched else otherwise(start, stop)

    return read


class _File(io.RawIOBase):
    """What pyarrow reads through. It calls from the thread that decodes, so no thread of its own touches Python."""

    def __init__(self, size: int, read: Read) -> None:
        self._size, self._read, self._position = size, read, 0
        self.failure: BaseException | None = None  # pyarrow would pass it on as an error of its own

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def read(self, size: int = -1) -> bytes:
        try:
            data = self._read(self._position, self._size if size < 0 else min(self._position + size, self._size))
        except BaseException as error:
            self.failure = error
            raise
        self._position += len(data)
        return data  # type: ignore[return-value]


class RowGroupDecoder:
    """It decodes a few megabytes at a time: pyarrow's working memory is several times what it returns."""

    def __init__(
        self,
        file: StoredFile,
        metadata: pq.FileMetaData,
        group: int,
        names: Sequence[str],
        read: Read,
        *,
        rows_at_a_time: int,
        buffer: int = 0,
        coded: Sequence[str] = (),
    ) -> None:
        """With a `buffer`, chunks are read that many bytes at a time. The columns in `coded` stay dictionaries."""
        self.names, self.next_row = names, 0
        self._file, self._group, self._bytes = file, group, _File(file.size, read)
        self._rest: pa.RecordBatch | None = None  # decoded, but not yet returned

        def batches(source: _File) -> Iterator[pa.RecordBatch]:
            """A generator, so that errors in opening the file are handled with those in decoding it."""
            options = {"read_dictionary": coded, "buffer_size": buffer, "page_checksum_verification": True}
            parquet = pq.ParquetFile(source, metadata=metadata, pre_buffer=False, **options)
            yield from parquet.iter_batches(rows_at_a_time, [group], names, use_threads=False)

        self._batches = batches(self._bytes)

    def next_rows(self, count: int) -> pa.Table:
        parts, stop = [], self.next_row + count
        with _decoding_slots:
            while self.next_row < stop:
                batch = self._next_batch() if self._rest is None else self._rest
                used = min(len(batch), stop - self.next_row)
                parts.append(batch[:used])
                self._rest = batch[used:] if used < len(batch) else None
                self.next_row += used
            with library_call():
                return pa.Table.from_batches(parts).select(self.names).combine_chunks()

    def _next_batch(self) -> pa.RecordBatch:
        pause()
        try:
            with library_call():
                if (batch := next(self._batches, None)) is None:
                    raise self._damaged("it has fewer rows than the footer says")
                batch.validate()
                return batch
        except (OSError, pa.ArrowException) as error:
            if failure := self._bytes.failure:
                raise failure from failure.__cause__
            if isinstance(error, MemoryError):
                raise
            raise self._damaged(str(error)) from error

    def _damaged(self, reason: str) -> DataError:
        problem = f"row group {self._group} does not decode from its row {self.next_row:,} on ({reason})"
        return damaged(self._file, problem)


def _reset_slots() -> None:
    """More decoding threads than cores would only take more memory."""
    global _decoding_slots
    _decoding_slots = threading.Semaphore(min(max(os.cpu_count() or 1, 2), _MOST_DECODING_THREADS))


_decoding_slots: threading.Semaphore
_reset_slots()
os.register_at_fork(after_in_child=_reset_slots)
