"""Locks between processes. They only save work, so each way in which one can fail lets the caller go on."""

import contextlib
import fcntl
import os
import threading
import time
from collections.abc import Iterator

from feedline._locks import ProcessLock
from feedline.storage.permissions import make_folder, open_private
from feedline.storage.threads import pause

_FLAGS = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
_HEARTBEAT = 0.5
_FULL_TIMEOUT = 5.0

_timeout = _FULL_TIMEOUT  # seconds to wait for a holder that has no heartbeat
_held: dict[int, float] = {}  # descriptors, and since when
_beating = False
_lock = ProcessLock()


@contextlib.contextmanager
def locked(path: str, remove: bool = True) -> Iterator[int | None]:
    """Waits for as long as a holder keeps touching the lock file. Yields its descriptor, if it could be opened."""
    with holding(fd := _acquire(path), path, remove):
        yield fd


@contextlib.contextmanager
def claimed(path: str) -> Iterator[bool]:
    """Yields False, at once, if another process holds the lock. Where locks fail, every claim succeeds."""
    is_ours = True
    if (fd := _open(path)) is not None:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_ours = os.fstat(fd).st_nlink > 0  # else it has been removed, and another may hold its successor
        except OSError as error:
            is_ours = not isinstance(error, BlockingIOError)
    with holding(fd, path, remove=is_ours):
        yield is_ours


@contextlib.contextmanager
def holding(fd: int | None, path: str, remove: bool) -> Iterator[None]:
    """Keeps an open lock file alive, and then closes it."""
    try:
        with alive(fd):
            yield
    finally:
        if fd is not None:
            if remove:
                with contextlib.suppress(OSError):
                    os.unlink(path)
            os.close(fd)


@contextlib.contextmanager
def alive(fd: int | None) -> Iterator[None]:
    """Keeps a file's mtime moving, which tells others that this process is still at work on it."""
    global _beating
    if fd is not None:
        with _lock:
            _held[fd] = time.monotonic()
            if not _beating:
                _beating = True
                threading.Thread(target=_beat, name="feedline-heartbeat", daemon=True).start()
    try:
        yield
    finally:
        with _lock:
            _held.pop(fd, None)  # type: ignore[arg-type]


def _acquire(path: str) -> int | None:
    global _timeout
    last_beat, last_change, wait = None, time.monotonic(), 0.001
    while (fd := _open(path)) is not None:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(fd).st_nlink:  # else its last holder has removed it, and another may hold its successor
                _timeout = _FULL_TIMEOUT
                break
        except BlockingIOError:
            if (beat := os.fstat(fd).st_mtime_ns) != last_beat:
                last_beat, last_change = beat, time.monotonic()
        except OSError:
            break
        if time.monotonic() - last_change > _timeout:
            _timeout /= 8  # where locks never grant, soon stop waiting for them
            break
        os.close(fd)
        pause(wait)
        wait = min(2 * wait, 0.05)
    return fd


def _open(path: str) -> int | None:
    with contextlib.suppress(OSError):
        try:
            return open_private(path, _FLAGS)
        except FileNotFoundError:
            make_folder(os.path.dirname(path))
            return open_private(path, _FLAGS)
    return None


def _beat() -> None:
    global _beating
    while True:
        time.sleep(_HEARTBEAT)
        with _lock:  # so that no descriptor is closed, and its number used again, meanwhile
            for fd in [fd for fd, since in _held.items() if time.monotonic() - since > _HEARTBEAT]:
                with contextlib.suppress(OSError):
                    os.utime(fd)
            if not (_beating := bool(_held)):
                return


def _release_in_child() -> None:
    """Lets go of the parent's locks in a forked child, which would otherwise keep them after the parent's death."""
    global _beating
    _beating = False
    null = os.open(os.devnull, os.O_RDWR)
    while _held:
        os.dup2(null, _held.popitem()[0], inheritable=False)  # not closed, in case its owner closes it too
    os.close(null)


os.register_at_fork(after_in_child=_release_in_child)
