"""Reading from a forked process, by way of a new one.

The library keeps threads that wait on its locks. A forked child has the locks without the threads, and any
call may then hang or crash, even on a new reader.

`storage/relay.py` does not serve here: its calls are stateless, while these pass descriptors and keep readers open.
"""

import itertools
import multiprocessing
import os
import subprocess
import sys
import weakref
from collections import deque
from multiprocessing.reduction import send_handle
from typing import Any

from feedline._locks import ProcessLock
from feedline.errors import DataError
from feedline.formats.array_record import library

# A fork that came before this module was imported can only be inferred.
_is_needed = library.MODULE in sys.modules and multiprocessing.parent_process() is not None
_relay: "Relay | None" = None
_lock = ProcessLock()


class Relay:
    """A process that makes the calls. It ends when its socket closes, so at the latest with this process."""

    def __init__(self) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            command = [sys.executable, "-P", library.__file__, str(theirs.fileno()), os.pathsep.join(sys.path)]
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], start_new_session=True
            )
        self.keys = itertools.count()
        self.closed: deque[int] = deque()  # its methods are atomic, so finalisers need no lock

    def ask(self, key: int, rows: list[int] | None, fd: int | None = None) -> Any:
        with _lock:
            try:
                self._connection.send(([self.closed.popleft() for _ in range(len(self.closed))], key, rows))
                if fd is not None:
                    send_handle(self._connection, fd, self._process.pid)
                answer = self._connection.recv()
            except BaseException as error:  # after half an exchange, the next answer would be the wrong one
                self._end()
                if isinstance(error, EOFError | OSError):
                    raise DataError("The process that reads ArrayRecord files for this forked one has died.") from error
                raise
        if isinstance(answer, RuntimeError):
            raise answer
        return answer

    def _end(self) -> None:
        global _relay
        _relay = None if _relay is self else _relay
        self._connection.close()
        self._process.kill()
        self._process.wait()


class RelayedReader:
    """As much of the library's reader as we use."""

    def __init__(self, fd: int) -> None:
        global _relay
        with _lock:
            self.relay = _relay = _relay or Relay()
        self._key = next(self.relay.keys)
        self._rows: int = self.relay.ask(self._key, None, fd)
        weakref.finalize(self, self.relay.closed.append, self._key)

    def num_records(self) -> int:
        return self._rows

    def read(self, rows: list[int]) -> Any:
        return self.relay.ask(self._key, rows)


def open_reader(fd: int) -> Any:
    return RelayedReader(fd) if _is_needed else library.open_reader(fd)


def is_usable(reader: Any) -> bool:
    """Not after a fork, nor once its relay has ended."""
    return reader.relay is _relay if isinstance(reader, RelayedReader) else not _is_needed


def _note_fork() -> None:
    global _is_needed, _relay
    _is_needed, _relay = library.MODULE in sys.modules, None


os.register_at_fork(after_in_child=_note_fork)
