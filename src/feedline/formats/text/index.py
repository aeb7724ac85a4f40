"""The one pass over each file, which finds its blocks and the types of its columns."""

from __future__ import annotations

import contextlib
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import BinaryIO, NamedTuple

import msgspec
import numpy as np

from feedline._locks import ProcessLock
from feedline.errors import DataError
from feedline.formats.text.csv import Delimited
from feedline.formats.text.json import JsonField, JsonLines, JsonObjects
from feedline.formats.text.stream import TextStream, after, peek
from feedline.formats.text.syntax import HEAD, BadText, Cells, FoundRows, Lines, Splitter, Syntax, count_lines
from feedline.native import Bytes, Ints
from feedline.order.grouping import groups
from feedline.order.keys import digest
from feedline.storage.cache import Cache, CacheFull
from feedline.storage.derived import Bar, Progress, derived, no_progress
from feedline.storage.faults import FileFault, explained
from feedline.storage.listing import StoredFile
from feedline.storage.ranges import span_key
from feedline.storage.stores.base import Span

BLOCK = 32 << 20
"""A block is the rows that start in the same span of this many bytes of a file's text. It shapes the order."""

_VERSION = 2  # of all that is kept; raise it when a scan would find something else
_MEMORY_PER_SCAN = 128 << 20

ROW_OFFSETS = np.dtype(("<u4", 2))  # a row's start and stop, counted from its block's start
_FULL = 15 / 16  # of the cache's limit

_admits_uneven_rows = ContextVar("feedline.admits_uneven_rows", default=False)


@contextlib.contextmanager
def admitting_uneven_rows(admits: bool) -> Iterator[None]:
    """Lets the tables that are indexed meanwhile have rows with too few or too many fields. Reading one then fails.

    Otherwise such a table is refused at once, since its quotes or its delimiter are probably misread.
    """
    token = _admits_uneven_rows.set(admits)
    try:
        yield
    finally:
        _admits_uneven_rows.reset(token)


def indexes_of(files: Sequence[StoredFile], settings: TextOptions, cache: Cache | None) -> list[TextIndex]:
    """Returns each file's index, and scans the files that the cache has none for."""
    filler, sizes, admits = CacheFiller(cache), [file.size for file in files], _admits_uneven_rows.get()

    def scanned(file: StoredFile, advance: Progress, refusal: str) -> TextIndex:
        try:
            return _FileScan(file, settings, filler, TextStream(file, settings.encoding, advance)).run(refusal)
        except FileFault as fault:
            raise explained(fault) from fault

    def scan(number: int, advance: Progress) -> list[np.ndarray]:
        try:
            index = scanned(files[number], advance, "")
        except _UnevenTable as error:
            if not admits:
                raise DataError(error) from None
            index = scanned(files[number], no_progress, str(error))
        return [np.frombuffer(msgspec.msgpack.encode(index), np.uint8)]

    def decoded(number: int) -> TextIndex:
        try:
            return msgspec.msgpack.decode(indexes[number][0].data, type=TextIndex)
        except (msgspec.MsgspecError, ValueError):  # damaged in the cache
            indexes.discard(number)
            return msgspec.msgpack.decode(indexes[number][0].data, type=TextIndex)

    names, bar = list(map(settings.key, files)), Bar("Indexing", sizes, "B")
    memory = min(8 * max(sizes, default=0), _MEMORY_PER_SCAN)
    indexes = derived("text index", names, scan, cache=cache, bar=bar, memory_per_part=memory)
    found = list(map(decoded, range(len(files))))
    if not admits and (refusal := next((index.refusal for index in found if index.refusal), None)):
        raise DataError(refusal)
    return found


class _UnevenTable(DataError):
    """A table's row does not split into the header's fields."""


class TextOptions(NamedTuple):
    """How to read a dataset's files."""

    format: str
    encoding: str
    detect: Callable[[bytes], tuple[Syntax, int]]  # from a file's start, its syntax and where its rows begin
    options: str = ""  # those that `detect` depends on

    def key(self, file: StoredFile) -> str:
        return f"{self.format} {_VERSION} {BLOCK} {self.encoding} {self.options} {file.identity}"


class TextBlock(msgspec.Struct, array_like=True):
    """Where one block lies in its file's text."""

    start: int  # of its first row in the text
    stop: int  # of its last
    rows: int
    line: int  # on which it starts
    digest: str  # of its first row


class TextIndex(msgspec.Struct, array_like=True):
    """What the scan of one file has found. It is cached, along with the name of its syntax's class."""

    syntax: JsonLines | JsonObjects | JsonField | Delimited | Lines
    text_start: int | None  # in the stored file; None if the text must be decompressed or transcoded
    kinds: dict[str, int]  # for each column, flags from syntax.py
    cells: dict[str, Cells]
    blocks: list[TextBlock]
    checksum: int  # CRC-32 of the text, as UTF-8
    refusal: str = ""  # of a table with uneven rows, for those who do not admit them


class _FileScan:
    """The scan of one file. It holds one block at a time, and leaves each in the cache."""

    def __init__(self, file: StoredFile, settings: TextOptions, filler: CacheFiller, stream: TextStream) -> None:
        self._file, self._settings, self._filler, self._stream = file, settings, filler, stream
        self._offset, self._line = 0, 1  # where the text at hand starts
        self._blocks: list[TextBlock] = []
        self._row_offsets: list[bytes] = []
        self._text: list[memoryview] = []  # from the block's start on, if it will be read from a copy
        self._is_copied = stream.start is None or not file.location.store.is_local
        self._rows_before = self._checksum = 0

    def run(self, refusal: str) -> TextIndex:
        """With the `refusal` that an earlier scan has met, it admits uneven rows."""
        head, chunks = peek(map(self._add_to_checksum, self._stream.chunks), HEAD)
        try:
            syntax, start = self._settings.detect(head if len(head) == HEAD else head + b"\n")
        except BadText as fault:
            raise self._refusal(fault, head) from None
        self._advance(head, start)
        splitter, inference = Splitter(syntax, is_lenient=bool(refusal)), syntax.inference()
        try:
            for found in splitter.find_rows(syntax.rows_only(after(chunks, start))):
                self._add(found)
                even = syntax.whole_rows(found.text) if refusal and isinstance(syntax, Delimited) else found
                inference.add(even._replace(line=self._line))
                self._advance(found.text, found.used)
            syntax.check_end(splitter.rest)
            kinds = inference.finish()
        except BadText as fault:
            error = self._refusal(fault, splitter.rest)
            raise (_UnevenTable(error) if isinstance(syntax, Delimited) and not refusal else error) from None
        self._close_block()
        assert isinstance(syntax, JsonLines | Delimited | Lines)
        return TextIndex(syntax, self._stream.start, kinds, inference.cells(), self._blocks, self._checksum, refusal)

    def _add_to_checksum(self, chunk: bytes) -> bytes:
        self._checksum = zlib.crc32(chunk, self._checksum)
        return chunk

    def _advance(self, text: bytes, size: int) -> None:
        self._offset, self._line = self._offset + size, self._line + count_lines(text, size)

    def _add(self, found: FoundRows) -> None:
        starts, stops = self._offset + found.starts, self._offset + found.stops
        self._copy(found, 0)
        for number, rows in groups(starts // BLOCK):
            if not self._blocks or self._blocks[-1].start // BLOCK != number:
                self._close_block()
                self._open_block(found, rows[0])
            block = self._blocks[-1]
            block.stop, block.rows = int(stops[rows[-1]]), block.rows + len(rows)
            self._row_offsets.append(encode_offsets(starts[rows] - block.start, stops[rows] - block.start))

    def _copy(self, found: FoundRows, start: int) -> None:
        # The text begins between rows, so if it begins past the block's range, it has no row of the block.
        if self._is_copied and self._blocks and self._offset // BLOCK <= self._blocks[-1].start // BLOCK:
            self._text.append(memoryview(found.text)[start : found.used])

    def _open_block(self, found: FoundRows, row: int) -> None:
        start, stop = int(found.starts[row]), int(found.stops[row])
        line = self._line + count_lines(found.text, start)
        self._blocks.append(TextBlock(self._offset + start, 0, 0, line, digest(found.text[start:stop], size=4)))
        self._copy(found, start)

    def _close_block(self) -> None:
        if self._blocks:
            block, key = self._blocks[-1], self._settings.key(self._file)
            self._filler.keep_offsets(key, self._rows_before, self._row_offsets)
            if self._is_copied:
                self._filler.keep_text(self._file, key, self._stream.start, (block.start, block.stop), self._text)
            self._rows_before += block.rows
        self._row_offsets, self._text = [], []

    def _refusal(self, fault: BadText, text: bytes) -> DataError:
        if fault.offset == BadText.WHOLE_FILE:
            return DataError(f"Cannot read {self._file.url}: {fault}.")
        is_first = fault.offset == BadText.FIRST_ROW
        line = self._blocks[0].line if is_first else self._line + count_lines(text, fault.offset)
        return DataError(f"Cannot read line {line} of {self._file.url}: {fault}.")


# What a scan leaves in the cache. Any of it may be evicted, since blocks.py makes it again.


class CacheFiller:
    """Stores what a scan has at hand, until it has filled the cache once. It displaces nothing that is wanted."""

    def __init__(self, cache: Cache | None) -> None:
        self._cache, self._kept, self._lock = cache, 0, ProcessLock()

    def keep_offsets(self, file_key: str, first_row: int, chunks: Sequence[bytes]) -> None:
        start, size = first_row * ROW_OFFSETS.itemsize, sum(map(len, chunks))
        self._keep(span_key(offsets_key(file_key), (start, start + size)), size, chunks)

    def keep_text(
        self, file: StoredFile, file_key: str, text_start: int | None, span: Span, chunks: Sequence[memoryview]
    ) -> None:
        """Stores a block's text.

        `chunks` may run on past the span. Plain text is kept under the key that a download of it would have.
        """
        if text_start is None:
            key = span_key(text_key(file_key), span)
        else:
            key = file.contents((text_start + span[0], text_start + span[1])).key
        self._keep(key, span[1] - span[0], chunks)

    def _keep(self, key: str, size: int, chunks: Sequence[bytes | memoryview]) -> None:
        def write(file: BinaryIO) -> str:
            for chunk in chunks:
                file.write(chunk[: size - file.tell()])
            return ""

        if (cache := self._cache) is None:
            return
        try:
            with self._lock:
                self._kept += size
                is_full = self._kept > cache.quota.limit * _FULL
            if not is_full:
                cache.store(key, size, write, lease=time.time()).file.close()
        except (OSError, CacheFull):  # the read that needs it makes it again, and warns if it cannot be kept
            self._cache = None


def encode_offsets(starts: Ints, stops: Ints) -> bytes:
    return np.column_stack([starts, stops]).astype(ROW_OFFSETS.base).tobytes()


def decode_offsets(encoded: Bytes) -> tuple[Ints, Ints]:
    starts, stops = encoded.view(ROW_OFFSETS.base).reshape(-1, 2).T.astype(np.int64, order="C")
    return starts, stops


def offsets_key(file_key: str) -> str:
    return f"places in {file_key}"


def text_key(file_key: str) -> str:
    return f"text of {file_key}"
