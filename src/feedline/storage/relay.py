"""Making a library's calls from a forked child.

A child inherits the locks of obstore and Lance but not the threads of their runtimes, so their calls may hang there.
Such a child starts a fresh interpreter, and has the calls made there. That ends when the child does.
"""

import contextlib
import os
import pickle
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from feedline._locks import ProcessLock
from feedline.storage.faults import Unreachable
from feedline.storage.forks import was_forked_with

_lock = ProcessLock()
_control: socket.socket | None = None
_process: subprocess.Popen[bytes] | None = None


def fork_safe(library: str, url: str, call: Callable[..., Iterator[Any]], *args: Any) -> Iterator[Any]:
    """What `call(*args)` yields, wherever it is safe to run. All of them must pickle. `url` is for errors."""
    return _relayed(url, call, args) if was_forked_with(library) else call(*args)


def _relayed(url: str, call: Callable[..., Iterator[Any]], args: tuple[Any, ...]) -> Iterator[Any]:
    """Each call has a socket of its own."""
    ours, theirs = socket.socketpair()
    with ours, ours.makefile("rb") as replies:
        try:
            with theirs, _lock:
                socket.send_fds(_running(), [b"c"], [theirs.fileno()])
            ours.sendall(pickle.dumps((call, args)))
            while isinstance(reply := pickle.load(replies), list):
                yield reply[0]
        except (OSError, EOFError, pickle.UnpicklingError):
            raise Unreachable(url, "the helper process that reads for this forked one ended") from None
    if reply:
        raise reply


def _running() -> socket.socket:
    global _control, _process
    if _control is None or _process is None or _process.poll() is not None:
        _control, theirs = socket.socketpair()
        code = f"import sys; sys.path[:] = {list(map(str, sys.path))!r}; import {__name__} as relay; relay.serve()"
        with theirs:  # in its own session, so that Ctrl-C is for the trainer alone
            _process = subprocess.Popen([sys.executable, "-c", code], stdin=theirs.fileno(), start_new_session=True)
    return _control


def serve() -> None:
    control = socket.socket(fileno=0)
    while fds := socket.recv_fds(control, 1, 1)[1]:
        threading.Thread(target=_answer, args=fds, daemon=True).start()
    os._exit(0)


def _answer(fd: int) -> None:
    """It sends each item in a list, and then None or the error."""
    with contextlib.suppress(OSError, EOFError), socket.socket(fileno=fd) as caller, caller.makefile("rb") as request:
        call, args = pickle.load(request)
        ending = None
        try:
            for item in call(*args):
                caller.sendall(pickle.dumps([item], pickle.HIGHEST_PROTOCOL))
        except Exception as error:
            ending = error
        caller.sendall(pickle.dumps(ending))


def _forget_parents_helper() -> None:
    global _control
    if _control is not None:
        _control.close()
        _control = None


os.register_at_fork(after_in_child=_forget_parents_helper)
