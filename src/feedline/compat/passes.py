"""How the workers of a torch DataLoader agree where a pass starts, and how their parent learns of it.

Each worker has its own copy of a dataset, and the parent's copy is never iterated. So the copies share one small
record, in a file with no name: nothing can collide with another job's, or outlive this one. Nobody waits for anybody.
"""

import contextlib
import fcntl
import json
import os
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterator
from multiprocessing import context, reduction
from typing import Any, NamedTuple

from feedline._locks import ProcessLock

Start = dict[str, Any]
"""Where a pass starts, as JSON values."""

_MOST_PENDING = 64  # passes that lack a worker, which may have been killed before it could join


class Worker(NamedTuple):
    number: int
    total: int
    base_seed: int | None  # equal among the workers of one iterator; None outside a worker


def this_worker() -> Worker:
    torch_data = sys.modules.get("torch.utils.data")
    info = torch_data.get_worker_info() if torch_data else None
    return Worker(info.id, info.num_workers, info.seed - info.id) if info else Worker(0, 1, None)


class Passes:
    """Shared with child processes. Any other copy, by pickle or deepcopy, is independent."""

    def __init__(self, upcoming: Start, current: Start | None = None) -> None:
        self._adopt(_nameless_file())
        self._write({"upcoming": upcoming, "current": current, "pending": []})

    def starts(self) -> tuple[Start | None, Start]:
        """The start of the latest pass, or None after a `move`, and the start of the next pass."""
        with self._record() as record:
            return record["current"], record["upcoming"]

    def move(self, upcoming: Start) -> None:
        with self._record() as record:
            record.update(upcoming=upcoming, current=None)

    def begin(self, plan: Callable[[Start], tuple[Start, Start]]) -> Start:
        """The start of this worker's pass.

        The first worker to arrive calls `plan` with the upcoming start, for the starts of this pass and the next.
        The pass is then pending until all the others have joined it.
        """
        worker = this_worker()
        if worker.base_seed is not None:
            self._begun += 1  # persistent workers keep their seed from pass to pass
        key = [worker.base_seed, worker.total, self._begun]
        with self._record() as record:
            pending = record["pending"]
            ours = next((p for p in reversed(pending) if p["key"] == key and worker.number in p["absent"]), None)
            if ours is None:
                record["current"], record["upcoming"] = plan(record["upcoming"])
                ours = {"key": key, "start": record["current"], "absent": list(range(worker.total))}
                pending.append(ours)
            ours["absent"].remove(worker.number)
            record["pending"] = [each for each in pending if each["absent"]][-_MOST_PENDING:]
            return dict(ours["start"])

    @contextlib.contextmanager
    def _record(self) -> Iterator[dict[str, Any]]:
        """Locked, and written back on leaving. It is the file's first line, so a shorter one needs no truncation."""
        with self._thread_lock:
            fcntl.lockf(self._file, fcntl.LOCK_EX)  # a process that dies lets go of it
            try:
                line = os.pread(self._file, os.fstat(self._file).st_size, 0).partition(b"\n")[0]
                yield (record := json.loads(line))
                self._write(record)
            finally:
                fcntl.lockf(self._file, fcntl.LOCK_UN)

    def _write(self, record: dict[str, Any]) -> None:
        os.pwrite(self._file, json.dumps(record).encode() + b"\n", 0)

    def _adopt(self, file: int) -> None:
        self._file, self._thread_lock, self._begun = file, ProcessLock(), 0
        weakref.finalize(self, os.close, file).atexit = False  # an exit handler may still save a state

    def __reduce__(self) -> tuple[Any, ...]:
        if context.get_spawning_popen() is not None:
            return _inherited, (reduction.DupFd(self._file),)
        current, upcoming = self.starts()
        return Passes, (upcoming, current)


def _inherited(handle: Any) -> Passes:
    passes = Passes.__new__(Passes)
    passes._adopt(handle.detach())
    return passes


def _nameless_file() -> int:
    if hasattr(os, "memfd_create"):  # it needs no writable folder
        with contextlib.suppress(OSError):
            return os.memfd_create("feedline")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
