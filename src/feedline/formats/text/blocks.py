"""Getting at the rows of indexed text files.

A file is "plain" if its text can be read as it is stored, and "packed" if it must be decompressed or transcoded.
"""

from __future__ import annotations

import contextlib
import os
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np

from feedline._locks import ProcessLock
from feedline.formats.text.index import (
    ROW_OFFSETS,
    TextIndex,
    TextOptions,
    decode_offsets,
    encode_offsets,
    offsets_key,
    text_key,
)
from feedline.formats.text.stream import TextStream, cut
from feedline.formats.text.syntax import BadText, Splitter, Syntax, count_lines
from feedline.native import Bytes, Ints, locate
from feedline.order.layout import cumulative
from feedline.storage.cache import Cache
from feedline.storage.faults import file_changed
from feedline.storage.listing import StoredFile
from feedline.storage.ranges import ByteRanges, ComputedFile, share_out
from feedline.storage.stores.base import Span
from feedline.storage.threads import pause

_MARK_EVERY = 1 << 17  # bytes between the places in a block whose line numbers are remembered


_OFFSETS_SIZE = ROW_OFFSETS.itemsize

_MOST_PAUSED = 16
_POLL_SECONDS = 0.005


class TextBlocks(ByteRanges):
    """The blocks of text files. Each has two ranges: its text, and then the offsets of its rows in that text."""

    def __init__(
        self, files: Sequence[StoredFile], indexes: Sequence[TextIndex], settings: TextOptions, cache: Cache | None
    ) -> None:
        fields = [(block.start, block.stop, block.rows, block.line) for index in indexes for block in index.blocks]
        starts, stops, self.rows, self._lines = np.array(fields, np.int64).reshape(-1, 4).T
        counts = np.array([len(index.blocks) for index in indexes], np.int64)
        self.file_of_block = file_of = np.repeat(np.arange(len(files)), counts)
        self.sizes, self._stored_sizes = stops - starts, np.array([file.size for file in files], np.int64)
        self._is_packed = np.array([index.text_start is None for index in indexes], bool)[file_of]
        self._text_starts = starts + np.array([index.text_start or 0 for index in indexes], np.int64)[file_of]
        self._line_marks: dict[int, Ints] = {}
        row_starts = cumulative(self.rows)
        first_rows = row_starts[cumulative(counts)]  # of each file
        self._rows_before = row_starts[:-1] - first_rows[file_of]  # in the block's file

        unpacker, texts, tables = Unpacker(settings.encoding), [], []
        for file, index, (first, stop) in zip(files, indexes, pairwise(first_rows.tolist()), strict=True):
            key, find_offsets = settings.key(file), partial(self._find_offsets, file, index.syntax, first)
            unpacked = ComputedFile.of(file, index.blocks[-1].stop, text_key(key), partial(unpacker.text, file))
            texts.append(unpacked if index.text_start is None else file)
            tables.append(ComputedFile.of(file, (stop - first) * _OFFSETS_SIZE, offsets_key(key), find_offsets))
        table_starts = self._rows_before * _OFFSETS_SIZE
        text_ranges = file_of, self._text_starts, self._text_starts + self.sizes
        table_ranges = len(files) + file_of, table_starts, table_starts + self.rows * _OFFSETS_SIZE
        numbers, starts, stops = np.stack([text_ranges, table_ranges], axis=2).reshape(3, -1)
        super().__init__([*texts, *tables], numbers, starts, stops, np.arange(len(numbers)) // 2, row_starts, cache)

        # Where the text is read in place, its offsets alone are not worth reading ahead.
        self.fetched_sizes = self.fetched_sizes * self._fetched[::2]
        self.block_size = int(self.fetched_sizes.sum()) // max(int(np.count_nonzero(self.fetched_sizes)), 1)

    def locate(self, rows: Ints) -> tuple[Ints, Ints]:
        """Returns each row's block, and its number in its file."""
        blocks, offsets = locate(self._row_starts, rows)
        return blocks, self._rows_before[blocks] + offsets

    def spans(self, blocks: Ints, rows: Ints) -> tuple[Ints, Ints]:
        """Returns the starts in their blocks, and the lengths, of rows that `locate` has given."""
        encoded = self.gather(2 * blocks + 1, rows * _OFFSETS_SIZE, np.full(len(rows), _OFFSETS_SIZE), rows)
        starts, stops = decode_offsets(encoded)
        return starts, stops - starts

    def text(self, blocks: Ints, starts: Ints, lengths: Ints, rows: Ints | None = None) -> Bytes:
        """Returns spans of blocks that are all plain, or all packed. `starts` count from each block's start."""
        return self.gather(2 * blocks, self._text_starts[blocks] + starts, lengths, rows)

    def line_at(self, block: int, offset: int) -> int:
        """Returns the number of the line at an offset in a block.

        Counts once through a block, and then from the nearest mark: a run may mask many bad rows.
        """
        if block not in self._line_marks:
            marks = range(0, int(self.sizes[block]) - _MARK_EVERY + 1, _MARK_EVERY)
            text = self._part(block, 0, self.sizes[block])
            counts = [_breaks(text[max(mark - 1, 0) : mark + _MARK_EVERY], mark) for mark in marks]
            self._line_marks[block] = self._lines[block] + cumulative(np.array(counts, np.int64))
        mark = offset - offset % _MARK_EVERY
        since_mark = _breaks(self._part(block, max(mark - 1, 0), offset), mark)
        return int(self._line_marks[block][mark // _MARK_EVERY]) + since_mark

    def fetched_blocks(self) -> TextBlocks | None:
        return self if self.block_size else None

    def download_sizes(self) -> Ints:
        return np.where(self._is_packed, share_out(self._stored_sizes, self.file_of_block, self.sizes), self.sizes)

    def _part(self, block: int, start: int, stop: int) -> bytes:
        return self.text(np.array([block]), np.array([start]), np.array([stop - start])).tobytes()

    def _find_offsets(self, file: StoredFile, syntax: Syntax, first_row: int, span: Span) -> Iterator[bytes]:
        """Finds a block's rows again. `span` is the block's part of its file's table of offsets."""
        block = int(locate(self._row_starts, np.array([first_row + span[0] // _OFFSETS_SIZE]))[0][0])
        chunks = chain(cut([self._part(block, 0, self.sizes[block])]), [b"\r\n"])  # ends the last row, even after a CR
        offset, rows = 0, 0
        try:
            for found in Splitter(syntax, is_lenient=True).find_rows(chunks):
                yield encode_offsets(offset + found.starts, offset + found.stops)
                offset, rows = offset + found.used, rows + len(found.starts)
        except BadText as fault:
            raise file_changed(file.url) from fault
        if rows != self.rows[block]:
            raise file_changed(file.url)


def _breaks(text: bytes, mark: int) -> int:
    """Counts the line breaks from a mark on.

    Past a block's start, `text` begins one byte before the mark, since that byte may be half of a CRLF.
    """
    return count_lines(text, len(text)) - count_lines(text, min(mark, 1))


# Unpacking a block again


class Unpacker:
    """Makes a block of a compressed or transcoded file again, which means going through all that precedes it.

    Pauses a stream after its block, so that the file's later blocks go on from there.
    """

    def __init__(self, encoding: str) -> None:
        self._encoding, self._lock, self._pid = encoding, ProcessLock(), 0
        self._paused: deque[_Paused] = deque(maxlen=_MOST_PAUSED)
        self._wanted: list[tuple[StoredFile, int]] = []

    def text(self, file: StoredFile, span: Span) -> Iterator[bytes]:
        start, stop = span
        with self._turn(file, start):
            _, position, first, rest = self._nearest(file, start)
            for chunk in chain([first], rest):
                if position + len(chunk) > start:
                    yield chunk[max(start - position, 0) : stop - position]
                if position + len(chunk) >= stop:
                    with self._lock:
                        self._paused.append(_Paused(file, position, chunk, rest))
                    return
                position += len(chunk)
        raise file_changed(file.url)

    @contextlib.contextmanager
    def _turn(self, file: StoredFile, start: int) -> Iterator[None]:
        """Waits for the threads that want earlier blocks of a file, so that all share one stream."""
        with self._lock:
            if self._pid != os.getpid():  # a parent's threads are gone, and its streams may be half-way through a step
                self._pid, self._wanted = os.getpid(), []
                self._paused.clear()
            self._wanted.append((file, start))
        try:
            while any(other is file and place < start for other, place in self._wanted.copy()):
                pause(_POLL_SECONDS)
            yield
        finally:
            with self._lock:
                self._wanted.remove((file, start))

    def _nearest(self, file: StoredFile, start: int) -> _Paused:
        with self._lock:
            if usable := [paused for paused in self._paused if paused.file is file and paused.position <= start]:
                self._paused.remove(nearest := max(usable, key=lambda paused: paused.position))
                return nearest
        return _Paused(file, 0, b"", TextStream(file, self._encoding).chunks)

    def __reduce__(self) -> tuple[Any, ...]:
        return Unpacker, (self._encoding,)


class _Paused(NamedTuple):
    file: StoredFile
    position: int
    chunk: bytes  # which starts there
    rest: Iterator[bytes]
