"""A loader's background threads, from start to a quiet exit."""

import atexit
import contextlib
import os
import threading
import time
import weakref
from collections.abc import Callable

from feedline.storage.threads import Cancelled, cancel_on

_SECONDS_TO_JOIN = 2.0  # for threads stuck in a read, which are then left behind


class Threads:
    """These threads refer to no loader, so a loader that is let go of is collected, and that stops them."""

    def __init__(self) -> None:
        self.stopping = threading.Event()
        self.pid = os.getpid()
        self._threads: list[threading.Thread] = []
        self._wakers: list[Callable[[], None]] = []
        _all.add(self)

    def start(self, work: Callable[[], None]) -> None:
        def run() -> None:
            cancel_on(self.stopping)
            with contextlib.suppress(Cancelled):
                work()

        thread = threading.Thread(target=run, name="feedline-prefetch", daemon=True)
        thread.start()
        self._threads.append(thread)

    def on_stop(self, wake: Callable[[], None]) -> None:
        self._wakers.append(wake)

    def stop(self) -> None:
        if self.pid == os.getpid() and not self.stopping.is_set():
            self.stopping.set()
            while self._wakers:
                self._wakers.pop()()

    def join(self) -> None:
        deadline = time.monotonic() + _SECONDS_TO_JOIN
        while self._threads and self.pid == os.getpid():
            self._threads.pop().join(max(deadline - time.monotonic(), 0))


_all: weakref.WeakSet[Threads] = weakref.WeakSet()


@atexit.register
def _stop_all() -> None:
    """Stops all threads at exit, since a daemon thread that is inside torch at that moment can abort the process."""
    running = list(_all)
    for threads in running:
        threads.stop()
    for threads in running:
        threads.join()
