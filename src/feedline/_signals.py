"""Living with signal handlers, which may ask for a state between any two lines of the main thread's work.

A handler runs on top of the code that it interrupts. So it must never wait for a lock that this code holds, and must
never see a change that is half made.
"""

import _thread
import contextlib
import contextvars
import inspect
import signal
import threading
from collections.abc import Callable, Iterator
from queue import Empty, SimpleQueue
from types import FrameType
from typing import Any, TypeVar, cast

R = TypeVar("R")

# Schedulers and users announce the end of a job with these.
_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM)
_READING = ("feedline.formats.", "feedline.storage.")


def signal_handlers() -> dict[int, Callable[..., Any]]:
    """Returns the program's own handlers that could interrupt this thread, by signal."""
    if threading.current_thread() is not threading.main_thread():
        return {}
    handlers = zip(_SIGNALS, map(signal.getsignal, _SIGNALS), strict=True)
    return {number: each for number, each in handlers if callable(each) and each is not signal.default_int_handler}


@contextlib.contextmanager
def signals_deferred() -> Iterator[None]:
    """Puts the program's handlers off until the block has ended. A signal that comes twice is handled at once."""
    handlers, pending = signal_handlers(), dict[int, FrameType | None]()

    def defer(number: int, frame: FrameType | None) -> None:
        if number in pending:
            handlers[number](number, frame)
        else:
            pending[number] = frame

    try:
        for number in handlers:
            signal.signal(number, defer)
        yield
    finally:
        for number, handler in handlers.items():
            if signal.getsignal(number) is defer:
                signal.signal(number, handler)
        for number, frame in pending.items():
            handlers[number](number, frame)


def is_inside_a_read() -> bool:
    """Tells whether the caller has interrupted a read of data, which may hold the locks that another would need."""
    frame = inspect.currentframe() if threading.current_thread() is threading.main_thread() else None
    while frame is not None and not str(frame.f_globals.get("__name__")).startswith(_READING):
        frame = frame.f_back
    return frame is not None


def off_the_main_thread(action: Callable[[], R]) -> R:
    """Returns `action()`, which runs on a new thread if the caller is the main one. Ctrl-C then ends only the wait.

    An interrupt inside `Thread.start` can break its locks, so a low-level thread makes that call. An interrupt just
    before an endless wait does not wake it, so the wait has a timeout.
    """
    if threading.current_thread() is not threading.main_thread():
        return action()
    outcomes: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()
    context = contextvars.copy_context()

    def run() -> None:
        try:
            outcomes.put((context.run(action), None))
        except BaseException as error:
            outcomes.put((None, error))

    def start() -> None:
        try:
            threading.Thread(target=run, name="feedline-call", daemon=True).start()
        except BaseException as error:
            outcomes.put((None, error))

    _thread.start_new_thread(start, ())
    while True:
        try:
            result, error = outcomes.get(timeout=0.1)
        except Empty:
            continue
        if error is not None:
            raise error
        return cast(R, result)
