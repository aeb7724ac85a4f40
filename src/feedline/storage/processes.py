"""Calling native libraries safely when the process forks or exits.

A forked child inherits the locks of obstore, Lance and ArrayRecord, but not their threads, so their calls may hang or
crash there. Such a child starts a fresh interpreter as its helper, and has the calls made there. The helper ends when
the child does.

These libraries also put some environment variables before their settings. Where those disagree, the calls go to a
helper that has another environment, since changing this process's would affect the user's other threads.
"""

import atexit
import contextlib
import os
import pickle
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from feedline._locks import ProcessLock
from feedline.storage.faults import Unreachable
from feedline.storage.threads import Cancelled

Environment = tuple[tuple[str, str | None], ...]  # changes to variables, of which None removes one

ARRAY_RECORD = "array_record.python.array_record_module"

_LIBRARIES_WITH_THREADS = ("obstore", "lance", "deltalake", ARRAY_RECORD)
_LONGEST_WAIT_AT_EXIT = 10.0  # seconds; a call that is stuck on a store is then left behind

_inherited: set[str] = set()  # the libraries that were loaded in a process that this one was forked from
_helpers: dict[Environment, "Helper"] = {}
_helper_lock = ProcessLock()
_calls_under_way: set[object] = set()
_exiting_thread: int | None = None  # it runs the exit handlers, which may still read


def fork_safe(
    library: str,
    url: str,
    call: Callable[..., Iterator[Any]],
    *args: Any,
    fd: int | None = None,
    environment: Environment = (),
) -> Iterator[Any]:
    """Yields the items of `call(*args)`, which runs in the helper process if `library` came through a fork.

    The function, its arguments and its items must pickle. With `fd`, the function also gets a descriptor of that open
    file, as its last argument. With an `environment`, it always runs in a helper. Errors name `url`.
    """
    if environment or was_forked_with(library):
        return _call_in_helper(url, call, args, fd, environment)
    return call(*args) if fd is None else call(*args, fd)


def was_forked_with(library: str) -> bool:
    """Returns whether this process was forked from one that had loaded a library."""
    return library in _inherited


def suspect_earlier_fork(library: str) -> None:
    """Treats a loaded library as inherited if `multiprocessing` started this process.

    A fork that came before feedline was imported cannot be observed, only inferred.
    """
    multiprocessing = sys.modules.get("multiprocessing")
    if library in sys.modules and multiprocessing and multiprocessing.parent_process() is not None:
        _inherited.add(library)


@contextlib.contextmanager
def library_call() -> Iterator[None]:
    """Holds up the interpreter's exit during a call, since a return from Arrow or Lance at that time aborts it.

    Once the interpreter is exiting, background threads are cancelled here instead.
    """
    _calls_under_way.add(call := object())
    try:
        if _exiting_thread not in (None, threading.get_ident()):
            raise Cancelled
        yield
    finally:
        _calls_under_way.discard(call)


class Helper:
    """A fresh interpreter that makes calls for this process, until its control socket closes."""

    def __init__(self, environment: Environment) -> None:
        import subprocess  # few processes need a helper

        self.control, theirs = socket.socketpair()
        code = f"import sys; sys.path[:] = {list(map(str, sys.path))!r}; from {__name__} import serve; serve()"
        variables = {name: value for name, value in {**os.environ, **dict(environment)}.items() if value is not None}
        with theirs:  # in its own session, so that Ctrl-C is for the trainer alone
            self.process = subprocess.Popen(
                [sys.executable, "-c", code], stdin=theirs.fileno(), env=variables, start_new_session=True
            )


def running_helper(environment: Environment = ()) -> Helper:
    """Returns this process's helper, and starts one if there is none or if it has died."""
    with _helper_lock:
        if environment not in _helpers or _helpers[environment].process.poll() is not None:
            _helpers[environment] = Helper(environment)
        return _helpers[environment]


def serve() -> None:
    """Runs in the helper. Each call arrives as a socket of its own, and is answered on a thread of its own."""
    control = socket.socket(fileno=0)
    while fds := socket.recv_fds(control, 1, 2)[1]:
        threading.Thread(target=_answer, args=fds, daemon=True).start()
    os._exit(0)


def _call_in_helper(
    url: str, call: Callable[..., Iterator[Any]], args: tuple[Any, ...], fd: int | None, environment: Environment
) -> Iterator[Any]:
    ours, theirs = socket.socketpair()
    with ours, ours.makefile("rb") as replies:
        try:
            with theirs:
                fds = [theirs.fileno()] if fd is None else [theirs.fileno(), fd]
                socket.send_fds(running_helper(environment).control, [b"c"], fds)
            ours.sendall(pickle.dumps((call, args)))
            while isinstance(reply := pickle.load(replies), list):
                yield reply[0]
        except (OSError, EOFError, pickle.UnpicklingError):
            raise Unreachable(url, "the helper process that reads for this one ended") from None
    if reply:
        raise reply


def _answer(socket_fd: int, *fds: int) -> None:
    """Makes one call in the helper. It sends each item in a list, and then None or the error."""
    caller = socket.socket(fileno=socket_fd)
    with contextlib.suppress(OSError, EOFError), caller, caller.makefile("rb") as request:
        call, args = pickle.load(request)
        ending = None
        try:
            for item in call(*args, *fds):
                caller.sendall(pickle.dumps([item], pickle.HIGHEST_PROTOCOL))
        except Exception as error:
            ending = error
        caller.sendall(pickle.dumps(ending))
    for fd in fds:
        os.close(fd)


def _note_fork() -> None:
    _inherited.update(name for name in _LIBRARIES_WITH_THREADS if name in sys.modules)
    _calls_under_way.clear()
    while _helpers:  # they are the parent's
        _helpers.popitem()[1].control.close()


def _wait_for_calls() -> None:
    global _exiting_thread
    _exiting_thread = threading.get_ident()
    deadline = time.monotonic() + _LONGEST_WAIT_AT_EXIT
    while _calls_under_way and time.monotonic() < deadline:
        time.sleep(0.005)


os.register_at_fork(after_in_child=_note_fork)
atexit.register(_wait_for_calls)
