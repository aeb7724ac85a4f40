"""Living with signal handlers, which may ask for a state between any two lines of the main thread's work.

A handler runs on top of the code that it interrupts. So it must never wait for a lock that this code holds, and must
never see a change that is half made.
"""

import contextlib
import inspect
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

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
