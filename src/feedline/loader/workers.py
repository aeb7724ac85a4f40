"""Worker processes, for pipelines that spend their time in Python, and for the writer.

The parent's side comes first, then the life of a worker, and last the messages between them. A message is a pickle
whose arrays travel beside it, and arrive in one block of memory with one system call.
"""

import contextlib
import gc
import io
import os
import pickle
import signal
import socket
import struct
import sys
import threading
import time
import traceback
import warnings
import weakref
from collections.abc import Callable, Hashable
from itertools import accumulate
from queue import SimpleQueue
from typing import Any, NoReturn

import cloudpickle
import numpy as np

from feedline._locks import ProcessLock
from feedline._signals import off_the_main_thread
from feedline.dataset.map import take_over_globals
from feedline.errors import ConfigError, FeedlineError, printable
from feedline.storage.recycling import new_array
from feedline.storage.threads import pause

Work = Callable[[Any], Any]
Message = list[memoryview | bytes]

_NOT_FORK_SAFE = ("jax", "lance")
_SOCKET_BUFFER = 4 << 20
_HALF_A_SECOND = struct.pack("ll", 0, 500_000)

_IGNORED_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
"""A worker starts with these signals blocked, and then ignores them."""

_ALIGNMENT = 64
_HEADER = struct.Struct("<QQ")  # the number of buffers, and the size of all that follows


class Workers:
    """A loader's worker processes last through seeks and epochs, until `close` or until nothing refers to them."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._running: list[Process] = []
        self._serving: tuple[int, object] | None = None
        self._idle: SimpleQueue[Process] = SimpleQueue()
        self._homes: dict[Hashable, int] = {}
        weakref.finalize(self, _end_all, self._running)

    def start(self, work: Work, key: object) -> None:
        """Starts processes that apply `work` to each task. It does nothing if all are running for the same `key`."""
        if self._serving == (os.getpid(), key) and not any(each.has_ended() for each in self._running):
            return
        self.close()
        opening, self._idle = opening_message(work), SimpleQueue()
        self._running.extend(Process(work, forks=not opening) for _ in range(self.count))
        self._started = tuple(self._running)  # `close` leaves these, so that a late task meets an error
        for each in self._running:
            each.send(opening)
            self._idle.put(each)
        self._serving = os.getpid(), key

    def run(self, task: Any, affinity: Hashable = None) -> Any:
        """Gives a task to the next idle process, and waits for its result. Several threads may call it at once.

        Tasks with the same `affinity` all go to one process.
        """
        idle, home = self._idle, None
        if affinity is not None:
            home = self._started[self._homes.setdefault(affinity, len(self._homes) % self.count)]

        def ask() -> Any:
            chosen = home or idle.get()
            try:
                with chosen.busy:
                    pause()
                    chosen.send(pack(task))
                    return chosen.result("making a batch")
            finally:
                if not home:
                    idle.put(chosen)

        return off_the_main_thread(ask)  # Ctrl-C must not cut a message in two

    def close(self) -> None:
        self._serving = None
        _end_all(self._running)

    def __reduce__(self) -> tuple[Any, ...]:
        return Workers, (self.count,)


class Process:
    """This is the parent's handle on one worker.

    A fork starts at once, shares the parent's memory and needs nothing pickled, so it is used where it is safe.
    """

    def __init__(self, work: Work, forks: bool) -> None:
        self.connection, theirs = socket.socketpair()
        self._parent, self._lock, self.busy = os.getpid(), ProcessLock(), ProcessLock()
        self._status: int | None = None
        with theirs:
            theirs.setblocking(True)  # whatever socket.setdefaulttimeout says
            theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER)
            blocked = signal.pthread_sigmask(signal.SIG_BLOCK, _IGNORED_SIGNALS)
            try:
                self.pid = self._forked(theirs, work) if forks else self._spawned(theirs)
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        self.connection.setblocking(True)
        # The end of the socket tells of a death, unless a process that the worker started holds it open.
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _HALF_A_SECOND)

    def _forked(self, theirs: socket.socket, work: Work) -> int:
        _flush_output()
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of threads; our locks renew
            pid = os.fork()
        if not pid:
            self.connection.close()
            _serve(theirs, self._parent, work)
        return pid

    def _spawned(self, theirs: socket.socket) -> int:
        """Starts a new interpreter. The main script is not run again, so it needs no guard."""
        code = (
            f"import sys; sys.path[:] = {list(map(str, sys.path))!r}; import {__name__} as worker; "
            f"worker._serve_stdin({self._parent})"
        )
        as_stdin = [(os.POSIX_SPAWN_DUP2, theirs.fileno(), 0)]
        return os.posix_spawn(sys.executable, [sys.executable, "-c", code], os.environ, file_actions=as_stdin)

    def send(self, message: Message) -> None:
        with contextlib.suppress(ConnectionError):  # waiting for the result will tell that it died
            _send(self.connection, message)

    def result(self, doing: str) -> Any:
        """Waits for the result of the task that was sent, or raises its error. `doing` words the error if it dies."""

        def check() -> None:
            if self.has_ended():
                raise EOFError

        try:
            reply = _receive(self.connection, check)
        except (EOFError, ConnectionError):
            self.end()
            raise FeedlineError(f"Worker process {self.pid} {_fate(self._status)} while {doing}.") from None
        except BaseException:
            self.end()  # half a message may be left in the socket
            raise
        return unwrapped(reply)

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


def opening_message(work: Work) -> Message:
    """Returns what a new process must be sent first. It is empty where processes can be forked."""
    if sys.platform == "linux" and not any(name in sys.modules for name in _NOT_FORK_SAFE):
        return []
    message: Message = pickled(work, pack, "off Linux, or beside JAX or Lance")
    return message


def pickled(work: Work, dumps: Callable[[Work], Any], where: str) -> Any:
    try:
        return dumps(work)
    except Exception as error:
        raise ConfigError(
            f"Workers cannot be forked here ({where}), so the dataset and its functions must be picklable: "
            f"{type(error).__name__}: {error}. Open such objects inside the function, or use workers=0."
        ) from error


def _end_all(workers: list[Process]) -> None:
    while workers:
        workers.pop().end()


def _fate(status: int | None) -> str:
    if status == -signal.SIGKILL:
        return "was killed, perhaps for want of memory,"
    return f"died of {signal.strsignal(-status)}" if status and status < 0 else f"exited with code {status}"


# In the worker


def _serve_stdin(parent: int) -> NoReturn:
    """Answers tasks in a spawned worker, whose socket arrives as its standard input."""
    connection = socket.socket(fileno=os.dup(0))
    with open(os.devnull) as nothing:  # or a program that users' code runs would read from the socket
        os.dup2(nothing.fileno(), 0)
    _serve(connection, parent, None)


def _serve(connection: socket.socket, parent: int, work: Work | None) -> NoReturn:
    """Answers tasks until the parent goes. Without `work`, the first message brings it."""
    try:
        _settle_in(parent)
        with contextlib.suppress(EOFError, ConnectionError):
            work = work or _receive(connection)
            while True:
                _send(connection, _packed(attempt(work, _receive(connection))))
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        _flush_output()
    os._exit(1)  # a forked child must not return into its parent's code, nor run its exit handlers


def attempt(work: Work, task: Any) -> Any:
    """Runs a task, and returns its result or else its error in a form that can be pickled."""
    if (torch := sys.modules.get("torch")) and torch.get_num_threads() > 1:
        torch.set_num_threads(1)  # the workers are the parallelism, and its threads don't survive a fork
    try:
        return work(task)
    except Exception as error:
        return portable(error)
    finally:
        _flush_output()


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
        if number in _IGNORED_SIGNALS or callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL if number == signal.SIGCHLD else lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _IGNORED_SIGNALS)
    threading.Thread(target=watch, daemon=True).start()
    take_over_globals()


def _renew_streams() -> None:
    """Gives the output streams new locks, since a thread that was printing at the fork holds the old ones for ever."""
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        if isinstance(buffer := getattr(stream, "buffer", None), io.BufferedWriter):
            with contextlib.suppress(ValueError, OSError):
                io.BufferedWriter.__init__(buffer, buffer.raw)


def _packed(result: Any) -> Message:
    try:
        return pack(result)
    except Exception as error:
        return pack(ConfigError(f"What a worker makes must be picklable: {type(error).__name__}: {error}"))


def portable(error: BaseException) -> BaseException:
    """Returns an error in a form that can be pickled, with its traceback as a note."""
    text = printable("".join(traceback.format_exception(error)), keep="\n\t")
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:
        error = FeedlineError(f"{type(error).__name__}: {error}")
    error.add_note(f"\nIn worker process {os.getpid()}:\n{text}")
    return error


def _flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


# Messages


class _TensorPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch and type(value) is torch.Tensor:
            try:  # its own way is to save a file in memory
                return torch.from_numpy, (value.contiguous().numpy(),)
            except (TypeError, RuntimeError):
                pass
        return super().reducer_override(value)


def pack(value: Any) -> Message:
    """Turns a value into a message. It raises whatever pickling does, before anything is sent."""
    buffers: list[pickle.PickleBuffer] = []
    _TensorPickler(stream := io.BytesIO(), 5, buffer_callback=buffers.append).dump(value)
    views = [*(buffer.raw() for buffer in buffers), stream.getbuffer()]
    sizes = np.array([len(view) for view in views], "<u8").tobytes()
    body: Message = []
    for view in filter(len, [memoryview(sizes), *views]):
        body += view, bytes(-len(view) % _ALIGNMENT)
    return [_HEADER.pack(len(views), sum(map(len, body))), *body]


def _send(connection: socket.socket, parts: Message) -> None:
    for part in [b"".join(parts)] if sum(map(len, parts)) < 1 << 16 else parts:
        connection.sendall(part)


def _receive(connection: socket.socket, while_waiting: Callable[[], None] = lambda: None) -> Any:
    """Returns the next message's value, or raises EOFError if the other end has gone.

    `while_waiting` is called whenever the socket times out.
    """

    def filled(size: int) -> memoryview:
        buffer = left = new_array((size,), np.uint8).data
        while left:
            try:
                if not (count := connection.recv_into(left, len(left), socket.MSG_WAITALL)):
                    raise EOFError
                left = left[count:]
            except BlockingIOError:
                while_waiting()
        return buffer

    count, size = _HEADER.unpack(filled(_HEADER.size))
    body = filled(size)
    sizes = [8 * count, *np.frombuffer(body, "<u8", count).tolist()]
    starts = accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0)
    _, *buffers, stream = (body[start : start + size] for start, size in zip(starts, sizes, strict=False))
    return pickle.loads(stream, buffers=buffers)
