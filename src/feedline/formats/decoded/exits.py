"""A quiet exit. A thread that returns from Arrow or Lance while the interpreter ends aborts the process."""

import atexit
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from feedline.storage.threads import Cancelled

_LONGEST_WAIT = 10.0  # seconds, for a call that is stuck on a store and is then left behind

_calls: set[object] = set()
_exiting_thread: int | None = None  # it runs the exit handlers, which may still read


@contextmanager
def library_call() -> Iterator[None]:
    """The interpreter does not end during this. Once it is ending, background threads are cancelled instead."""
    _calls.add(call := object())
    try:
        if _exiting_thread not in (None, threading.get_ident()):
            raise Cancelled
        yield
    finally:
        _calls.discard(call)


@atexit.register
def _wait_for_calls() -> None:
    global _exiting_thread
    _exiting_thread = threading.get_ident()
    deadline = time.monotonic() + _LONGEST_WAIT
    while _calls and time.monotonic() < deadline:
        time.sleep(0.005)


os.register_at_fork(after_in_child=_calls.clear)
