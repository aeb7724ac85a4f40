"""The one pass over each file, which finds its blocks and the types of its columns."""

import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from feedline._progress import progress_bar
from feedline.errors import DataError
from feedline.formats.text.byte_ops import count_lines
from feedline.formats.text.csv_files import Delimited
from feedline.formats.text.derived import CacheFiller, encode_offsets
from feedline.formats.text.json_files import JsonLines, JsonObjects
from feedline.formats.text.lines import Lines
from feedline.formats.text.stream import Progress, TextStream, after, no_progress, peek
from feedline.formats.text.syntax import HEAD, BadText, Splitter, Stretch, Syntax
from feedline.order.grouping import groups
from feedline.order.keys import digest
from feedline.storage.arrays import kept_arrays
from feedline.storage.cache import Cache
from feedline.storage.faults import FileFault, explained
from feedline.storage.listing import StoredFile
from feedline.storage.threads import in_parallel

BLOCK = 32 << 20
"""A block is the rows that start in the same stretch of this many bytes of a file's text. It shapes the order."""

_VERSION = 1  # of all that is kept; raise it when a scan would find something else
_INDEX_FOLDER, _INDEX_LIMIT = "text-indexes", 256 << 20
_MEMORY_PER_SCAN = 128 << 20


class Settings(NamedTuple):
    """How to read a dataset's files."""

    format: str
    encoding: str
    detect: Callable[[bytes], tuple[Syntax, int]]  # from a file's start, its syntax and where its rows begin
    options: str = ""  # those that `detect` depends on

    def key(self, file: StoredFile) -> str:
        return f"{self.format} {_VERSION} {BLOCK} {self.encoding} {self.options} {file.identity}"


class Block(msgspec.Struct, array_like=True):
    start: int  # of its first row in the text
    stop: int  # of its last
    rows: int
    line: int  # on which it starts
    digest: str  # of its first row


class Index(msgspec.Struct, array_like=True):
    """Of one file. It is cached, along with the name of its syntax's class."""

    syntax: JsonLines | JsonObjects | Delimited | Lines
    text_start: int | None  # in the stored file; None if the text must be decompressed or transcoded
    kinds: dict[str, int]  # for each column, flags from kinds.py
    blocks: list[Block]


def indexes_of(files: Sequence[StoredFile], settings: Settings, cache: Cache | None) -> list[Index]:
    indexer = _Indexer(settings, cache)
    new = [file for file in files if not indexer.has(file)]
    found = indexer.scan_all(new) if new else {}
    return [found.get(file.identity) or indexer.index_of(file) for file in files]


class _Indexer:
    def __init__(self, settings: Settings, cache: Cache | None) -> None:
        self._settings, self._filler = settings, CacheFiller(cache)
        # Indexes are tiny and cost a pass over the data, so they are kept where blocks cannot displace them.
        self._cache = cache and Cache(os.path.join(cache.folder, _INDEX_FOLDER), _INDEX_LIMIT, chosen=False)

    def has(self, file: StoredFile) -> bool:
        return self._cache is not None and self._cache.has(f"{self._settings.key(file)}.npy")

    def scan_all(self, files: list[StoredFile]) -> dict[str, Index]:
        """By each file's identity."""
        # Ranks that start together begin at different files, and so share the work.
        first = int.from_bytes(os.urandom(4)) % len(files)
        files, sizes = files[first:] + files[:first], [file.size for file in files]
        memory = min(8 * max(sizes), _MEMORY_PER_SCAN)
        with progress_bar("Indexing", sum(sizes), "B") as bar:

            def progress(size: int) -> None:
                with bar.get_lock():
                    bar.update(size)

            indexes = in_parallel(lambda file: self.index_of(file, progress), files, memory)
        return {file.identity: index for file, index in zip(files, indexes, strict=True)}

    def index_of(self, file: StoredFile, progress: Progress = no_progress) -> Index:
        key, scanned = self._settings.key(file), None

        def scan() -> list[np.ndarray]:
            nonlocal scanned
            scanned = self._scan(file, progress)
            return [np.frombuffer(msgspec.msgpack.encode(scanned), np.uint8)]

        encoded = kept_arrays(self._cache, key, scan)[0]
        if scanned:
            return scanned
        progress(file.size)
        try:
            return msgspec.msgpack.decode(encoded.data, type=Index)
        except (msgspec.MsgspecError, ValueError):  # damaged in the cache
            assert self._cache
            self._cache.discard(f"{key}.npy")
            return self._scan(file, no_progress)

    def _scan(self, file: StoredFile, progress: Progress) -> Index:
        try:
            return _Scan(file, self._settings, self._filler, TextStream(file, self._settings.encoding, progress)).run()
        except FileFault as fault:
            raise explained(fault) from fault


class _Scan:
    """Holds one block at a time, and leaves each in the cache."""

    def __init__(self, file: StoredFile, settings: Settings, filler: CacheFiller, stream: TextStream) -> None:
        self._file, self._settings, self._filler, self._stream = file, settings, filler, stream
        self._offset, self._line = 0, 1  # where the text at hand starts
        self._blocks: list[Block] = []
        self._row_offsets: list[bytes] = []
        self._text: list[memoryview] = []  # from the block's start on, if it will be read from a copy
        self._is_copied = stream.start is None or not file.location.store.is_local
        self._rows_before = 0

    def run(self) -> Index:
        head, chunks = peek(self._stream.chunks, HEAD)
        try:
            syntax, start = self._settings.detect(head if len(head) == HEAD else head + b"\n")
        except BadText as fault:
            raise self._refusal(fault, head) from None
        self._advance(head, start)
        splitter, survey = Splitter(syntax), syntax.survey()
        try:
            for stretch in splitter.stretches(after(chunks, start)):
                self._add(stretch)
                survey.add(stretch)
                self._advance(stretch.text, stretch.used)
            syntax.check_end(splitter.rest)
            kinds = survey.finish()
        except BadText as fault:
            raise self._refusal(fault, splitter.rest) from None
        self._close_block()
        assert isinstance(syntax, JsonLines | Delimited | Lines)
        return Index(syntax, self._stream.start, kinds, self._blocks)

    def _advance(self, text: bytes, size: int) -> None:
        self._offset, self._line = self._offset + size, self._line + count_lines(text, size)

    def _add(self, stretch: Stretch) -> None:
        starts, stops = self._offset + stretch.starts, self._offset + stretch.stops
        self._copy(stretch, 0)
        for number, rows in groups(starts // BLOCK):
            if not self._blocks or self._blocks[-1].start // BLOCK != number:
                self._close_block()
                self._open_block(stretch, rows[0])
            block = self._blocks[-1]
            block.stop, block.rows = int(stops[rows[-1]]), block.rows + len(rows)
            self._row_offsets.append(encode_offsets(starts[rows] - block.start, stops[rows] - block.start))

    def _copy(self, stretch: Stretch, start: int) -> None:
        # A stretch begins between rows, so one that begins past the block's range has no row of the block.
        if self._is_copied and self._blocks and self._offset // BLOCK <= self._blocks[-1].start // BLOCK:
            self._text.append(memoryview(stretch.text)[start : stretch.used])

    def _open_block(self, stretch: Stretch, row: int) -> None:
        start, stop = int(stretch.starts[row]), int(stretch.stops[row])
        line = self._line + count_lines(stretch.text, start)
        self._blocks.append(Block(self._offset + start, 0, 0, line, digest(stretch.text[start:stop], size=4)))
        self._copy(stretch, start)

    def _close_block(self) -> None:
        if self._blocks:
            block, key = self._blocks[-1], self._settings.key(self._file)
            self._filler.keep_offsets(key, self._rows_before, self._row_offsets)
            if self._is_copied:
                self._filler.keep_text(self._file, key, self._stream.start, (block.start, block.stop), self._text)
            self._rows_before += block.rows
        self._row_offsets, self._text = [], []

    def _refusal(self, fault: BadText, text: bytes) -> DataError:
        is_first = fault.offset == BadText.FIRST_ROW
        line = self._blocks[0].line if is_first else self._line + count_lines(text, fault.offset)
        return DataError(f"Cannot read line {line} of {self._file.url}: {fault}.")
