"""Starting a worker process, and hearing from it."""

import contextlib
import os
import signal
import socket
import struct
import sys
import warnings
from collections.abc import Callable
from typing import Any

from feedline._locks import ProcessLock
from feedline.errors import ConfigError, FeedlineError
from feedline.loader.processes import child, wire
from feedline.loader.processes.child import Work

NOT_FORK_SAFE = ("jax", "lance")
_SOCKET_BUFFER = 4 << 20
_HALF_A_SECOND = struct.pack("ll", 0, 500_000)


def opening_message(work: Work) -> wire.Message:
    """What a new process must be sent first. It is empty where processes can be forked."""
    if sys.platform == "linux" and not any(name in sys.modules for name in NOT_FORK_SAFE):
        return []
    message: wire.Message = pickled(work, wire.pack, "off Linux, or beside JAX or Lance")
    return message


def pickled(work: Work, pack: Callable[[Work], Any], where: str) -> Any:
    try:
        return pack(work)
    except Exception as error:
        raise ConfigError(
            f"Workers cannot be forked here ({where}), so the dataset and its functions must be picklable: "
            f"{type(error).__name__}: {error}. Open such objects inside the function, or use workers=0."
        ) from error


class Process:
    """A fork starts at once, shares the parent's memory and needs nothing pickled, so it is used where it is safe."""

    def __init__(self, work: Work, forks: bool) -> None:
        self.connection, theirs = socket.socketpair()
        self._parent, self._lock = os.getpid(), ProcessLock()
        self._status: int | None = None
        with theirs:
            theirs.setblocking(True)  # whatever socket.setdefaulttimeout says
            theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER)
            blocked = signal.pthread_sigmask(signal.SIG_BLOCK, child.IGNORED_SIGNALS)
            try:
                self.pid = self._forked(theirs, work) if forks else self._spawned(theirs)
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        self.connection.setblocking(True)
        # The end of the socket tells of a death, unless a process that the worker started holds it open.
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _HALF_A_SECOND)

    def _forked(self, theirs: socket.socket, work: Work) -> int:
        child.flush_output()
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of threads; our locks renew
            pid = os.fork()
        if not pid:
            self.connection.close()
            child.serve(theirs, self._parent, work)
        return pid

    def _spawned(self, theirs: socket.socket) -> int:
        """The main script is not run again, so it needs no guard."""
        code = (
            f"import sys; sys.path[:] = {list(map(str, sys.path))!r}; import {child.__name__} as child; "
            f"child.serve_stdin({self._parent})"
        )
        as_stdin = [(os.POSIX_SPAWN_DUP2, theirs.fileno(), 0)]
        return os.posix_spawn(sys.executable, [sys.executable, "-c", code], os.environ, file_actions=as_stdin)

    def send(self, message: wire.Message) -> None:
        with contextlib.suppress(ConnectionError):  # waiting for the result will tell that it died
            wire.send(self.connection, message)

    def result(self, doing: str) -> Any:
        """That of the task it was sent, or that task's error. `doing` is for the error if it dies."""

        def check() -> None:
            if self.has_ended():
                raise EOFError

        try:
            reply = wire.receive(self.connection, check)
        except (EOFError, ConnectionError):
            self.end()
            raise FeedlineError(f"Worker process {self.pid} {_fate(self._status)} while {doing}.") from None
        except BaseException:
            self.end()  # half a message may be left in the socket
            raise
        return child.unwrapped(reply)

    def has_ended(self, wait: bool = False) -> bool:
        with self._lock:
            if self._status is None:
                try:
                    pid, status = os.waitpid(self.pid, 0 if wait else os.WNOHANG)
                    self._status = os.waitstatus_to_exitcode(status) if pid else None
                except ChildProcessError:  # a handler of SIGCHLD was there first
                    self._status = 0
            return self._status is not None

    def end(self) -> None:
        if os.getpid() == self._parent:
            with self._lock:
                if not self.has_ended():
                    os.kill(self.pid, signal.SIGKILL)  # the cache is safe against that
                    self.has_ended(wait=True)

    def __del__(self) -> None:
        self.connection.close()


def _fate(status: int | None) -> str:
    if status == -signal.SIGKILL:
        return "was killed, perhaps for want of memory,"
    return f"died of {signal.strsignal(-status)}" if status and status < 0 else f"exited with code {status}"
