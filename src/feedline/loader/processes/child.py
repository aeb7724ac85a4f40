"""The life of a worker process."""

import contextlib
import gc
import io
import os
import pickle
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from feedline.dataset.randomness import take_over_globals
from feedline.errors import ConfigError, FeedlineError
from feedline.loader.processes import wire

Work = Callable[[Any], Any]

IGNORED_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
"""A worker starts with them blocked."""


def serve_stdin(parent: int) -> NoReturn:
    """For a spawned worker, whose socket arrives as its standard input."""
    connection = socket.socket(fileno=os.dup(0))
    with open(os.devnull) as nothing:  # or a program that users' code runs would read from the socket
        os.dup2(nothing.fileno(), 0)
    serve(connection, parent, None)


def serve(connection: socket.socket, parent: int, work: Work | None) -> NoReturn:
    """Answers tasks until the parent goes. Without `work`, the first message brings it."""
    try:
        _settle_in(parent)
        with contextlib.suppress(EOFError, ConnectionError):
            work = work or wire.receive(connection)
            while True:
                wire.send(connection, _packed(attempt(work, wire.receive(connection))))
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        flush_output()
    os._exit(1)  # a forked child must not return into its parent's code, nor run its exit handlers


def attempt(work: Work, task: Any) -> Any:
    """The result, or else the error in a form that can travel."""
    if (torch := sys.modules.get("torch")) and torch.get_num_threads() > 1:
        torch.set_num_threads(1)  # the workers are the parallelism, and its threads don't survive a fork
    try:
        return work(task)
    except Exception as error:
        return portable(error)
    finally:
        flush_output()


def unwrapped(result: Any) -> Any:
    if isinstance(result, BaseException):
        raise result
    return result


def _settle_in(parent: int) -> None:
    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(0)

    gc.freeze()  # collecting the parent's objects would copy their pages, and run their finalisers
    _renew_streams()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the workers are the parallelism, and its threads don't fork
    signal.set_wakeup_fd(-1)
    # The trainer's handlers, which may save a checkpoint, are for the trainer. So are the signals that a
    # terminal or a scheduler sends to a whole job: it may want batches while it winds down.
    for number in signal.valid_signals():
        if number in IGNORED_SIGNALS or callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL if number == signal.SIGCHLD else lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, IGNORED_SIGNALS)
    threading.Thread(target=watch, daemon=True).start()
    take_over_globals()


def _renew_streams() -> None:
    """A thread of the parent that was printing at the fork holds the stream's lock for ever. This makes a new one."""
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        if isinstance(buffer := getattr(stream, "buffer", None), io.BufferedWriter):
            with contextlib.suppress(ValueError, OSError):
                io.BufferedWriter.__init__(buffer, buffer.raw)


def _packed(result: Any) -> wire.Message:
    try:
        return wire.pack(result)
    except Exception as error:
        return wire.pack(ConfigError(f"What a worker makes must be picklable: {type(error).__name__}: {error}"))


def portable(error: BaseException) -> BaseException:
    """A traceback does not pickle, so it goes as a note. Nor does every exception."""
    text = "".join(traceback.format_exception(error))
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:
        error = FeedlineError(f"{type(error).__name__}: {error}")
    error.add_note(f"\nIn worker process {os.getpid()}:\n{text}")
    return error


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
