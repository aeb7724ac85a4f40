"""Reading batches ahead of the caller, many at a time.

Each return to the GIL can cost 5 ms beside a busy trainer, and each read has fixed costs. So a read covers as many
steps as fit in a few megabytes, past which it gains little. A caller that is slower than the reads gets fewer and
larger ones, since each of a read's turns at the GIL interrupts it.
"""

import math
import operator
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Sequence
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, NamedTuple

from feedline._signals import signal_handlers
from feedline.dataset.pipeline import (
    by_row,
    sources_of,
)
from feedline.errors import FeedlineError
from feedline.formats.columns import size_of
from feedline.loader.batches import LoaderSetup
from feedline.loader.ranks import Coordinates, check_unchanged
from feedline.loader.read_ahead import ReadAhead
from feedline.loader.threads import Threads
from feedline.order.steps import FOREVER, Cursor, StepRange
from feedline.storage.threads import Cancelled

if TYPE_CHECKING:
    from feedline.loader.lanes import LanesAhead

_THREADS = 2  # most of a read runs without the GIL
_READS_AHEAD = 3
_BUSY_CALLER = 0.05  # seconds that it spends on the batches of one read
_BETWEEN_LOOKS = 0.001  # seconds; looking for signal handlers would slow the quickest reads

# The limits of one read.
_BYTES = 8 << 20
_MOST_BYTES = 32 << 20  # for a busy caller, for widened tokens, and where the rows are largest
_MOST_ROWS = 1 << 15
_MOST_POSITIONS = 1 << 20  # over all ranks, since lanes are sorted over the global batch
_CPU_SECONDS = 0.05
_SECONDS = 0.5
_MOST_GROWTH = 4  # at a time, in case later rows are larger

_Ready = tuple[Any, Cursor, int, Sequence[str]]
"""A batch waits with the cursor after it, its number of positions, and what was wrong with its masked rows."""


class Prefetcher:
    """A prefetcher hands over one rank's batches in order. Its cursor moves only when a batch is handed over.

    Args:
        depth: The most batches to read ahead, though each worker may always have a step. With 0 there are no threads,
            and with None it goes by bytes.
        detected: The rank, if the user did not give it. A process group that starts later may contradict it.
    """

    def __init__(self, setup: LoaderSetup, depth: int | None, detected: Coordinates | None) -> None:
        self.setup, self.cursor, self.seconds_waited = setup, Cursor(0, 0, 0), 0.0
        self._depth, self._detected, self._last_epoch = depth, detected, FOREVER
        self._queue: _ReadQueue | None = None
        self._step_began: Cursor | None = None  # while `next_step` collects batches

    @property
    def delivered(self) -> Cursor:
        """Returns the cursor after the last batch that the caller has, even to a signal handler in mid-step."""
        return self._step_began or self.cursor

    def next_batch(self) -> Any:
        queue = self._queue or self._start()
        try:
            if not queue.ready:
                self._wait_for(queue)
            batch, cursor, size, bad_rows = queue.ready.popleft()
            if self.setup.bad_rows:
                self.setup.bad_rows.admit(size, bad_rows)
            batch = self.setup.output.deliver(batch)
        except BaseException:
            self.stop()  # the next call reads the failed batch afresh
            raise
        self.cursor = cursor
        return batch

    def next_step(self) -> list[Any]:
        """Returns the step's remaining micro-batches. After an error, the cursor is where it was before the call."""
        start, batches = self.cursor, []
        try:
            self._step_began = start
            while self.cursor.step == start.step:
                batches.append(self.next_batch())
        except BaseException:
            self.move(start)
            raise
        finally:
            self._step_began = None
        return batches

    def end_with(self, epoch: int) -> None:
        """Keeps reads and downloads from running ahead into the epoch after this one."""
        self._last_epoch = epoch
        if self._queue:
            self._queue.end_with(epoch)

    def move(self, cursor: Cursor) -> None:
        self.stop()
        self.cursor = cursor

    def stop(self, wait: bool = False) -> None:
        """Discards all that has been read ahead. Asking for a batch starts reading again, at the cursor."""
        queue, self._queue = self._queue, None
        if queue:
            queue.close(wait)

    def _start(self) -> "_ReadQueue":
        self.setup.start()
        self._queue = _ReadQueue(self.setup, self.cursor, self._depth, self._last_epoch)
        return self._queue

    def _wait_for(self, queue: "_ReadQueue") -> None:
        if self._detected:
            check_unchanged(self._detected, ask_launcher=False)
        if self.cursor.epoch > self._last_epoch:  # the run goes on after all
            self.end_with(FOREVER)
        began = time.perf_counter()
        queue.refill()
        self.seconds_waited += time.perf_counter() - began

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_queue": None}


def _read_steps(setup: LoaderSetup, start: Cursor, steps: int) -> tuple[list[_Ready], BaseException | None]:
    """Returns the batches of some steps as far as the first error, and that error."""
    request, cursors = setup.schedule.next(start, steps)
    request = by_row(setup.stage, request)
    batches, bad_rows, error = setup.read(request)
    sizes = map(operator.sub, request.bounds[1:], request.bounds)
    return list(zip(batches, cursors, sizes, bad_rows, strict=False)), error


class _ReadCost(NamedTuple):
    steps: int
    bytes: int
    cpu_seconds: float
    seconds: float


class _Read:
    """One of the threads carries out this read, and then sets `done`."""

    def __init__(self, steps: StepRange) -> None:
        self.steps, self.done = steps, threading.Event()
        self.ready: list[_Ready] = []
        self.error: BaseException | None = None
        self.cost: _ReadCost | None = None

    def run(self, setup: LoaderSetup) -> None:
        began, began_cpu, steps = time.perf_counter(), time.thread_time(), self.steps.steps
        try:
            self.ready, self.error = _read_steps(setup, self.steps.start, steps)
            if self.ready:
                size = size_of(self.ready[0][0]) * len(self.ready)
                self.cost = _ReadCost(steps, size, time.thread_time() - began_cpu, time.perf_counter() - began)
        except Cancelled:
            self.ready, self.error = [], _closed()
        except BaseException as error:  # the caller waits for this read, and must hear of anything
            self.ready, self.error = [], error
        self.done.set()


class _ReadQueue:
    """This keeps reads under way from `start` on, and collects their batches in order. A seek discards it."""

    def __init__(self, setup: LoaderSetup, start: Cursor, depth: int | None, last_epoch: int) -> None:
        self.ready: deque[_Ready] = deque()
        self._setup, self._schedule, self._depth, self._last_epoch = setup, setup.schedule, depth, last_epoch
        self._reads: deque[_Read] = deque()  # under way, in order
        self._planned = start  # where the last of them ends
        self._size = _ReadSize(setup)
        self._error: BaseException | None = None
        self._look_for_handlers_at = 0.0
        self._refilled_at, self._caller_is_busy = math.inf, False
        self._threads: Threads | None = None
        self._read_ahead: ReadAhead | None = None
        self._lanes_ahead: LanesAhead | None = None
        self._thread_count = setup.workers.count if setup.workers else 1 if setup.reads_in_order else _THREADS
        self._fewest_reads = setup.workers.count if setup.workers else 1
        self._most_reads = self._thread_count + 2 if setup.workers else _READS_AHEAD

    def refill(self) -> None:
        """Waits until `ready` holds a batch, or raises the error that the next batch met."""
        if self._threads and self._threads.pid != os.getpid():
            self._forget_parents_reads()
        if self._depth == 0 or self._threads:  # the threads' first batch need not wait for this
            self._describe_for_handlers()
        self._caller_is_busy = time.perf_counter() - self._refilled_at > _BUSY_CALLER and not self._setup.workers
        while not self.ready:
            if isinstance(self._error, StopIteration):  # it would pass for the end of the epoch
                raise RuntimeError("Making a batch raised StopIteration.") from self._error
            if self._error:
                raise self._error
            ready, self._error = self._read_here() if self._depth == 0 else self._next_from_threads()
            self.ready.extend(ready)
        self._refilled_at = time.perf_counter()

    def end_with(self, epoch: int) -> None:
        self._last_epoch = epoch
        if self._read_ahead:
            self._read_ahead.last_epoch = epoch

    def close(self, wait: bool) -> None:
        if self._threads:
            self._threads.stop()
            if wait:
                self._threads.join()

    def _describe_for_handlers(self) -> None:
        """Reads the rows that a state needs, if a signal handler may ask for one where it could not read them."""
        if (now := time.perf_counter()) >= self._look_for_handlers_at:
            self._look_for_handlers_at = now + _BETWEEN_LOOKS
            if signal_handlers():
                self._look_for_handlers_at = math.inf
                self._setup.stage.describe()

    def _forget_parents_reads(self) -> None:
        """Starts afresh in a forked child, which has the reads but not the threads that would finish them."""
        self._planned = self._reads[0].steps.start if self._reads else self._planned
        self._reads, self._threads = deque(), None
        self._setup.start()

    def _read_here(self) -> tuple[list[_Ready], BaseException | None]:
        ready, error = _read_steps(self._setup, self._planned, 1)
        if ready:
            self._planned = ready[-1][1]
        return ready, error

    def _next_from_threads(self) -> tuple[list[_Ready], BaseException | None]:
        if not self._reads:
            self._submit()
            while len(self._reads) < self._fewest_reads and self._has_steps_left():
                self._submit()
        while not self._reads[0].done.wait(1):
            if self._threads and self._threads.stopping.is_set():
                raise _closed()
        read = self._reads.popleft()
        if self._read_ahead:
            self._read_ahead.move_to(read.steps.end.step)
        if self._lanes_ahead:
            self._lanes_ahead.move_to(read.steps.end, self._last_epoch)
        if read.cost:
            self._size.learn(read.cost, self._caller_is_busy)
        while not read.error and self._has_steps_left() and self._has_room(read):
            self._submit()
        return read.ready, read.error

    def _has_steps_left(self) -> bool:
        return self._planned.epoch <= self._last_epoch

    def _has_room(self, finished: _Read) -> bool:
        """Tells whether one more read may start, beside those under way and the one that has just finished."""
        if self._depth is None:
            return len(self._reads) < self._most_reads - self._caller_is_busy
        waiting = len(finished.ready) - 1 + sum(self._most_batches(read.steps) for read in self._reads)
        has_idle_reader = len(self._reads) < self._fewest_reads
        return has_idle_reader or waiting + self._most_batches(self._next_steps()) <= self._depth

    def _most_batches(self, steps: StepRange) -> int:
        return steps.steps * self._schedule.sharding.batches_in(steps.size, steps.size)

    def _next_steps(self) -> StepRange:
        """Chooses the steps of the next read."""
        following = self._schedule.timeline.range_at(self._planned)
        count = self._size.steps(following.size)
        for ahead in (self._read_ahead, self._lanes_ahead):
            if ahead and (reach := ahead.reach) is not None:
                count = min(count, reach // (self._most_reads + 1))  # or the reads would evict each other's blocks
        if self._depth is not None:
            count = min(count, self._depth // max(self._fewest_reads, 2) // self._most_batches(following.first(1)))
        return following.first(max(count, 1))

    def _submit(self) -> None:
        if self._threads is None:
            self._start_threads()
        read = _Read(self._next_steps())
        self._reads.append(read)
        self._planned = read.steps.end
        self._submitted.put(read)

    def _start_threads(self) -> None:
        self._threads = threads = Threads()
        self._submitted: SimpleQueue[_Read | None] = SimpleQueue()
        weakref.finalize(self, threads.stop)
        for _ in range(self._thread_count):
            threads.on_stop(partial(self._submitted.put, None))
            threads.start(partial(_run_reads, self._setup, self._submitted, threads))
        self._read_ahead = ReadAhead.if_useful(self._setup, self._planned, self._last_epoch, threads)
        if (setup := self._setup).stage.traits.packs_online:
            self._lanes_ahead = setup.online().ahead(setup.schedule, setup.meter, threads, self._most_reads)


class _ReadSize:
    """This decides how many steps a read covers. It starts at one, and learns from what the reads have cost."""

    def __init__(self, setup: LoaderSetup) -> None:
        largest_rows = max(source.largest_rows() for source in sources_of(setup.stage))
        most_rows = min(_MOST_ROWS, _MOST_BYTES // max(largest_rows, 1))
        self._most_positions = min(most_rows * setup.schedule.sharding.world_size, _MOST_POSITIONS)
        self._steps, self._widens = 1, setup.output.widens

    def steps(self, step_size: int) -> int:
        return min(self._steps, self._most_positions // step_size)

    def learn(self, cost: _ReadCost, caller_is_busy: bool) -> None:
        load = max(
            cost.bytes / (_MOST_BYTES if caller_is_busy or self._widens else _BYTES),
            cost.cpu_seconds / _CPU_SECONDS,
            cost.seconds / _SECONDS,
            1 / _MOST_GROWTH,
        )
        fitting = max(int(cost.steps / load), 1)
        # An epoch's short last read is no reason to shrink.
        self._steps = fitting if fitting < cost.steps else max(self._steps, fitting)


def _run_reads(setup: LoaderSetup, submitted: "SimpleQueue[_Read | None]", threads: Threads) -> None:
    while (read := submitted.get()) and not threads.stopping.is_set():
        read.run(setup)
        del read  # or an idle thread would keep its batches alive


def _closed() -> FeedlineError:
    return FeedlineError("The loader was closed or moved, from another thread, while this batch was being read.")
