"""The rule for data that changes: a run reads the data that it opened, or stops with a DataError.

Opening a dataset notes each file's version, which `Stat.has_tag` compares. Three things follow from that:

- Every download, read or mapping of the file first calls `require_version`.
- A local file that stays open shows what is written to it later, so `OpenFiles.check` follows each read of it.
- What is derived from the file, or stands in for it, has the version in its cache key, or else a hash of the contents.

MDS shards are named by an index and not found by a listing, so `formats.mds.versions` notes their versions.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from feedline.native import Ints
from feedline.storage.faults import blaming, file_changed
from feedline.storage.stores.base import Stat

_SHARE_OF_TIME = 0.002  # that may go on asking about open files
_MOST_SAVED = 0.02  # seconds of that share which can be saved up
_FILES_PER_ROUND = 16
_IN_MODIFY, _IN_CLOSE_WRITE = 0x2, 0x8
_REPORTS_BUFFER = ctypes.c_size_t(1 << 12)


def require_version(url: str, found: Stat, opened: Stat) -> None:
    """Raises a fault unless a file is as it was when its dataset was opened."""
    if found.size != opened.size or not found.has_tag(opened.tag):
        raise file_changed(url)


class OpenFile(NamedTuple):
    """A local file, as it was when it was mapped or opened."""

    path: str
    inode: int
    size: int
    mtime_ns: int

    @classmethod
    def of(cls, path: str, status: os.stat_result) -> OpenFile:
        return cls(path, status.st_ino, status.st_size, status.st_mtime_ns)

    def require_unwritten(self) -> None:
        """Raises a fault if the file was written to. One that was removed or replaced still gives its old bytes."""
        try:
            status = os.stat(self.path)
        except OSError:
            return
        if status.st_ino == self.inode and (status.st_size, status.st_mtime_ns) != (self.size, self.mtime_ns):
            raise file_changed(self.path)


class OpenFiles:
    """The local files that a source holds open, under keys below `count`. It tells when one is written in place.

    A write sets the file's time before it changes a byte, so a read is right if that time is still the same afterwards.
    Asking for the times of thousands of files would take longer than the read, so that gets a fixed share of the time.
    For the files that it leaves out we rely on the kernel's reports of writes, and without those we ask all the same.

    `look_up` gives the file under a key, if other sources hold the files.
    """

    def __init__(self, count: int, look_up: Callable[[int], OpenFile | None] | None = None) -> None:
        self.files: dict[int, OpenFile | None] = {}
        self._count, self._look_up = count, look_up
        self._watched: tuple[int, set[int]] = 0, set()  # a count of reports, and the keys asked about since then
        self._turn = 0

    def check(self, keys: Ints) -> None:
        """Raises a fault, which blames a key, if one of the files that a read has just used was written to."""
        if not (self.files or self._look_up) or (_allowance.is_left() and self._ask_in_time(keys)):
            return
        reports, (counted, watched) = _reports.count(), self._watched
        if counted != reports:
            self._watched = _, watched = reports, set()
        if len(watched) == (self._count if self._look_up else len(self.files)):
            return
        for key in sorted(set(keys.tolist()) - watched):
            is_watched = (file := self._file(key)) is None or _reports.watch(file.path)
            self._ask(key)
            if is_watched and (self._look_up or key in self.files):
                watched.add(key)

    def _ask_in_time(self, keys: Ints) -> bool:
        """Asks about the files in turn while there is time, and returns whether that was enough for all."""
        asked = 0
        while asked < len(keys) and _allowance.is_left():
            began, count = time.monotonic(), min(_FILES_PER_ROUND, len(keys) - asked)
            for key in keys.take(range(self._turn + asked, self._turn + asked + count), mode="wrap").tolist():
                self._ask(key)
            asked += count
            _allowance.spend(time.monotonic() - began)
        self._turn = (self._turn + asked) % max(self._count, 1)
        return asked == len(keys)

    def _file(self, key: int) -> OpenFile | None:
        return (self._look_up or self.files.get)(key)

    def _ask(self, key: int) -> None:
        if file := self._file(key):
            with blaming(key):
                file.require_unwritten()

    def __reduce__(self) -> tuple[Any, ...]:
        return OpenFiles, (self._count, self._look_up)


class _Allowance:
    """The time that all sources of a process may spend on asking about their files."""

    def __init__(self) -> None:
        self._paid_off_at = 0.0

    def is_left(self) -> bool:
        return self._paid_off_at < time.monotonic()

    def spend(self, seconds: float) -> None:
        earliest = time.monotonic() - _MOST_SAVED / _SHARE_OF_TIME if self._paid_off_at else time.monotonic()
        self._paid_off_at = max(self._paid_off_at, earliest) + seconds / _SHARE_OF_TIME


class _WriteReports:
    """Linux's reports of writes by this machine to the files in some folders, through inotify.

    A user may have only so many of its queues, so none is made before it is needed.
    """

    def __init__(self) -> None:
        self._fd, self._count, self._lock = -1, 1, threading.RLock()
        self._buffer = ctypes.create_string_buffer(_REPORTS_BUFFER.value)
        self._libc: Any = None

    def count(self) -> int:
        """Returns a number that rises whenever a file may have been written to."""
        with self._lock:
            while self._fd >= 0 and self._libc.read(self._fd, self._buffer, _REPORTS_BUFFER) > 0:
                self._count += 1
            return self._count

    def watch(self, path: str) -> bool:
        """Has the writes to a file reported from now on, and returns whether that worked."""
        if sys.platform != "linux":
            return False
        folder = os.path.dirname(os.path.realpath(path) if os.path.islink(path) else path)
        with self._lock:
            if self._fd < 0:
                self._libc = self._libc or ctypes.PyDLL(None)  # its calls keep the GIL, which is slow to get back
                self._fd = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
            return bool(self._libc.inotify_add_watch(self._fd, os.fsencode(folder), _IN_MODIFY | _IN_CLOSE_WRITE) >= 0)

    def start_anew(self) -> None:
        """Leaves the queue to the parent after a fork, since each report can be read only once."""
        with contextlib.suppress(OSError):
            os.close(self._fd)
        self._fd, self._count, self._lock = -1, self._count + 1, threading.RLock()


_allowance, _reports = _Allowance(), _WriteReports()
os.register_at_fork(after_in_child=_reports.start_anew)
