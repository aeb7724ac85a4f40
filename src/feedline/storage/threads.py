"""Reading on several threads, and what each inherits: whose bytes it counts, its deadline, and when to give up."""

import contextvars
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from feedline._locks import ProcessLock
from feedline._signals import off_the_main_thread

T = TypeVar("T")
R = TypeVar("R")

_FEWEST_REQUESTS, _MOST_REQUESTS = 4, 32
_BYTES_IN_FLIGHT = 1 << 29


class Cancelled(BaseException):
    """The loader was closed or moved. It is no Exception, so that nothing mistakes it for bad data."""


class Meter:
    """Counts a loader's bytes, however many loaders share its dataset."""

    def __init__(self) -> None:
        self.bytes = 0
        self.lock = ProcessLock()


_meter: contextvars.ContextVar[Meter | None] = contextvars.ContextVar("feedline.meter", default=None)
_stops: contextvars.ContextVar[tuple[threading.Event, ...]] = contextvars.ContextVar("feedline.stops", default=())
_began: contextvars.ContextVar[float | None] = contextvars.ContextVar("feedline.began", default=None)


@contextmanager
def metered(meter: Meter) -> Iterator[None]:
    token = _meter.set(meter)
    try:
        yield
    finally:
        _meter.reset(token)


def count_fetched(size: int) -> None:
    if meter := _meter.get():
        with meter.lock:
            meter.bytes += size


@contextmanager
def one_deadline() -> Iterator[None]:
    """Starts the deadline now, so that time spent waiting for others' attempts at a file counts towards it."""
    token = _began.set(waiting_since())
    try:
        yield
    finally:
        _began.reset(token)


def waiting_since() -> float:
    return _began.get() or time.monotonic()


def cancel_on(stop: threading.Event) -> None:
    """Makes this thread's pauses raise Cancelled once `stop` is set."""
    _stops.set((*_stops.get(), stop))


def pause(seconds: float = 0) -> None:
    """Sleeps, but raises Cancelled if the result is no longer wanted. With no time given, it only checks that."""
    end = time.monotonic() + seconds
    while not any(stop.is_set() for stop in _stops.get()):
        if (left := end - time.monotonic()) <= 0:
            return
        time.sleep(min(left, 0.05))
    raise Cancelled


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def parallel_requests(size: int) -> int:
    """Returns how many files of this size to fetch at once: small ones wait on latency, and large ones take memory."""
    return min(max(_BYTES_IN_FLIGHT // max(size, 1), _FEWEST_REQUESTS), _MOST_REQUESTS)


def in_parallel(action: Callable[[T], R], items: Sequence[T], size: int = 0) -> list[R]:
    """Returns `action(item)` for each item, computed on threads. One error ends them all.

    `size` is about how many bytes each call holds, which limits the threads. They are short-lived daemons, which a fork
    or an exit need not know about.
    """
    if len(items) < 2:
        return [action(item) for item in items]
    results: list[Any] = [None] * len(items)
    errors: list[BaseException] = []
    numbers, abandoned = iter(range(len(items))), threading.Event()

    def work() -> None:
        cancel_on(abandoned)
        try:
            while not abandoned.is_set() and (number := next(numbers, None)) is not None:
                results[number] = action(items[number])
        except BaseException as error:
            errors.append(error)
            abandoned.set()

    def work_on_threads() -> None:
        threads = [
            threading.Thread(target=contextvars.copy_context().run, args=(work,), name="feedline-fetch", daemon=True)
            for _ in range(min(len(items), parallel_requests(size)))
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    try:
        off_the_main_thread(work_on_threads)
    finally:
        abandoned.set()  # after Ctrl-C
    if errors:
        raise errors[0]
    return results
