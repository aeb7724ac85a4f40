"""How the workers of a torch DataLoader divide a pass over the data, for adapters that are iterated inside them.

Each worker has its own copy of a dataset, and the parent's copy is never iterated. So the copies agree where a pass
starts through one small record, in a file with no name: nothing can collide with another job's, or outlive this one.
Nobody waits for anybody. From that start, each worker computes its own share of the positions.
"""

import contextlib
import fcntl
import json
import os
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing import context, reduction
from typing import Any, NamedTuple

import numpy as np

from feedline._callers import caller
from feedline._lazy import cached_property
from feedline._locks import ProcessLock
from feedline._signals import signals_deferred
from feedline.errors import ConfigError, StateError
from feedline.loader.ranks import Coordinates
from feedline.native import Ints
from feedline.order.grouping import groups
from feedline.order.steps import Sharding

PassStart = dict[str, Any]
"""This says where a pass starts, in JSON values."""

_MOST_PENDING = 64  # passes that lack a worker, which may have been killed before it could join


class Worker(NamedTuple):
    number: int
    total: int
    base_seed: int | None  # equal among the workers of one iterator; None outside a worker


def this_worker() -> Worker:
    torch_data = sys.modules.get("torch.utils.data")
    info = torch_data.get_worker_info() if torch_data else None
    return Worker(info.id, info.num_workers, info.seed - info.id) if info else Worker(0, 1, None)


class PassTracker:
    """This records where the latest pass over the data began, and where the next will.

    It is shared with child processes. Any other copy, by pickle or deepcopy, is independent.
    """

    def __init__(self, upcoming: PassStart, current: PassStart | None = None) -> None:
        self._adopt(_nameless_file())
        self._write({"upcoming": upcoming, "current": current, "pending": []})

    def starts(self) -> tuple[PassStart | None, PassStart]:
        """Returns the start of the latest pass, or None after a `move`, and the start of the next pass."""
        with self._record() as record:
            return record["current"], record["upcoming"]

    def move(self, upcoming: PassStart) -> None:
        with self._record() as record:
            record.update(upcoming=upcoming, current=None)

    def amend(self, change: Callable[[PassStart], PassStart]) -> None:
        """Changes where the next pass starts, unless one has begun since the last `move`."""
        with self._record() as record:
            if record["current"] is None:
                record["upcoming"] = change(record["upcoming"])

    def begin(self, plan: Callable[[PassStart], tuple[PassStart, PassStart]]) -> PassStart:
        """Returns the start of this worker's pass.

        `plan` turns the upcoming start into the starts of this pass and the next, or refuses it with an error. The
        first worker to arrive notes the pass, which is then pending until all the others have joined it. That goes for
        a refused pass too, or a late worker would begin one of its own from a state that was loaded meanwhile.
        """
        worker = this_worker()
        if worker.base_seed is not None:
            self._begun += 1  # persistent workers keep their seed from pass to pass
        key = [worker.base_seed, worker.total, self._begun]
        with self._record() as record:
            pending = record["pending"]
            ours = next((p for p in reversed(pending) if p["key"] == key and worker.number in p["absent"]), None)
            if ours is None:
                ours = {"key": key, "upcoming": record["upcoming"], "absent": list(range(worker.total))}
                pending.append(ours)
                with contextlib.suppress(ConfigError, StateError):  # each worker raises it below
                    record["current"], record["upcoming"] = plan(record["upcoming"])
            ours["absent"].remove(worker.number)
            record["pending"] = [each for each in pending if each["absent"]][-_MOST_PENDING:]
        return plan(ours["upcoming"])[0]

    @contextlib.contextmanager
    def _record(self) -> Iterator[dict[str, Any]]:
        """Yields the record under a lock, and writes it back on leaving.

        It is the file's first line, so a shorter one needs no truncation.
        """
        with signals_deferred(), self._thread_lock:  # a handler that took a state would let go of the file's lock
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
        return PassTracker, (upcoming, current)


@dataclass
class WorkerShare:
    """A share holds the positions that fall to one worker of one rank, for the rest of an epoch.

    Steps are divided among ranks as by a `Loader`, and go to workers in turn, as a DataLoader collects them.

    Every rank gets a batch from a short last step: rows of that step are repeated until no rank is left empty, or
    with `equal_rows` until all have equally many.
    """

    start: int
    stop: int
    batch_size: int
    coordinates: Coordinates
    worker: Worker
    lanes: int | None
    equal_rows: bool

    def __len__(self) -> int:
        return self._whole_batches * self.batch_size + len(self._tail)

    def positions(self, items: Ints) -> Ints:
        """Returns the position in the epoch of each of these items of the share."""
        batches, places = np.divmod(items, self.batch_size)
        starts = self.start + (batches * self.worker.total + self.worker.number) * self._step_size
        positions = np.empty_like(items)
        # Steps that begin on the same lane are divided alike.
        for lane, alike in groups(starts % (self.lanes or 1)):
            pattern = self._positions_of_rank(lane, lane + self._step_size, self._step_size, pad=False) - lane
            positions[alike] = starts[alike] + pattern[places[alike]]
        in_tail = batches == self._whole_batches
        positions[in_tail] = self._tail[places[in_tail]]
        return positions

    @property
    def _step_size(self) -> int:
        return self.batch_size * self.coordinates.world_size

    @property
    def _whole_batches(self) -> int:
        return len(range(self.worker.number, (self.stop - self.start) // self._step_size, self.worker.total))

    @cached_property
    def _tail(self) -> Ints:
        steps, rows = divmod(self.stop - self.start, self._step_size)
        ranks = self.coordinates.world_size
        if not rows or steps % self.worker.total != self.worker.number:
            return np.empty(0, np.int64)
        pad = self.equal_rows or rows < ranks
        return self._positions_of_rank(
            self.stop - rows, self.stop, -(-rows // ranks) * ranks if pad else self._step_size, pad
        )

    def _positions_of_rank(self, start: int, stop: int, size: int, pad: bool) -> Ints:
        return Sharding(*self.coordinates, None, self.lanes, pad).positions(start, stop, size)


def refuse_second_sharding(coordinates: Coordinates, remedy: str) -> None:
    """Refuses to run inside accelerate's wrappers, which would take one rank's share for all the data and divide it."""
    wrapper = caller("IterableDatasetShard", "DataLoaderDispatcher") if coordinates.world_size > 1 else None
    if wrapper is not None and getattr(wrapper, "state", wrapper).num_processes > 1:
        raise ConfigError(
            f"This is one of {coordinates.world_size} ranks' share of the data, and accelerate would shard it again, "
            f"losing the rest. Leave the DataLoader out of accelerator.prepare, or {remedy}."
        )


def _inherited(handle: Any) -> PassTracker:
    passes = PassTracker.__new__(PassTracker)
    passes._adopt(handle.detach())
    return passes


def _nameless_file() -> int:
    if hasattr(os, "memfd_create"):  # it needs no writable folder
        with contextlib.suppress(OSError):
            return os.memfd_create("feedline")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
