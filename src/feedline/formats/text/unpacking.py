"""Making a block of a compressed or transcoded file again, which means going through all that precedes it."""

import contextlib
import os
from collections import deque
from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

from feedline._locks import ProcessLock
from feedline.formats.text.stream import TextStream
from feedline.storage.faults import replaced
from feedline.storage.listing import StoredFile
from feedline.storage.store import Span
from feedline.storage.threads import pause

_MOST_PAUSED = 16
_POLL_SECONDS = 0.005


class _Paused(NamedTuple):
    file: StoredFile
    position: int
    chunk: bytes  # which starts there
    rest: Iterator[bytes]


class Unpacker:
    """Pauses a stream after its block, so that the file's later blocks go on from there."""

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
        raise replaced(file.url)

    @contextlib.contextmanager
    def _turn(self, file: StoredFile, start: int) -> Iterator[None]:
        """Threads that want blocks of one file go in the file's order, and so share one stream."""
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
