"""What is derived from a block and kept in the cache: its rows' offsets, and its text if that must be unpacked.

The scan stores what it can. Whatever is missing later is made again, so any of it may be evicted.
"""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, BinaryIO

import numpy as np

from feedline._locks import ProcessLock
from feedline.native import Bytes, Ints
from feedline.storage.cache import Cache
from feedline.storage.contents import File
from feedline.storage.listing import StoredFile
from feedline.storage.quota import CacheFull
from feedline.storage.store import Span

ROW_OFFSETS = np.dtype(("<u4", 2))  # a row's start and stop, counted from its block's start

_FULL = 15 / 16  # of the cache's limit

Maker = Callable[[Span], Iterable[bytes]]
"""Makes a span of a derived file."""


def encode_offsets(starts: Ints, stops: Ints) -> bytes:
    return np.column_stack([starts, stops]).astype(ROW_OFFSETS.base).tobytes()


def decode_offsets(encoded: Bytes) -> tuple[Ints, Ints]:
    starts, stops = encoded.view(ROW_OFFSETS.base).reshape(-1, 2).T.astype(np.int64, order="C")
    return starts, stops


def offsets_key(file_key: str) -> str:
    return f"places in {file_key}"


def text_key(file_key: str) -> str:
    return f"text of {file_key}"


class DerivedFile(StoredFile):
    """Stands in for a stored file, so that Pieces fetches spans of something made from it. The tag is its key."""

    make: Maker

    @classmethod
    def of(cls, file: StoredFile, size: int, key: str, make: Maker) -> "DerivedFile":
        made = cls(file.location, size, key)
        made.make = make
        return made

    def contents(self, span: Span | None = None) -> File:
        span = span or (0, self.size)
        contents = _DerivedContents(super().contents().forms, span[1] - span[0], self.tag, span)
        contents.make = self.make
        return contents


class _DerivedContents(File):
    make: Maker

    @property
    def key(self) -> str:
        assert self.span
        return _span_key(self.edition, self.span)

    def copy_to(self, write: Callable[[bytes], Any]) -> str:
        assert self.span
        for chunk in self.make(self.span):
            write(chunk)
        return ""


def _span_key(key: str, span: Span) -> str:
    return f"{span[0]}-{span[1]} of {key}"


class CacheFiller:
    """Stores what a scan has at hand, until it has filled the cache once. It displaces nothing that is wanted."""

    def __init__(self, cache: Cache | None) -> None:
        self._cache, self._kept, self._lock = cache, 0, ProcessLock()

    def keep_offsets(self, file_key: str, first_row: int, chunks: Sequence[bytes]) -> None:
        start, size = first_row * ROW_OFFSETS.itemsize, sum(map(len, chunks))
        self._keep(_span_key(offsets_key(file_key), (start, start + size)), size, chunks)

    def keep_text(
        self, file: StoredFile, file_key: str, text_start: int | None, span: Span, chunks: Sequence[memoryview]
    ) -> None:
        """`chunks` may run on past the span. Plain text is kept under the key that a download of it would have."""
        if text_start is None:
            key = _span_key(text_key(file_key), span)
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
