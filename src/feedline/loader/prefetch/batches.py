"""Reading batches ahead of the caller, many at a time."""

import math
import os
import threading
import time
import weakref
from collections import deque
from functools import partial
from queue import SimpleQueue
from typing import Any

from feedline.errors import FeedlineError
from feedline.formats.columns import size_of
from feedline.loader.feed import Chunk, Cursor, Feed, Stretch
from feedline.loader.prefetch.blocks import ReadAhead
from feedline.loader.prefetch.sizing import Cost, ReadSize
from feedline.loader.prefetch.threads import Threads
from feedline.storage.threads import Cancelled

_THREADS = 2  # most of a read runs without the GIL
_READS_AHEAD = 3
_BUSY_CALLER = 0.05  # seconds that it spends on the batches of one read


class _Read:
    def __init__(self, stretch: Stretch) -> None:
        self.stretch, self.chunk = stretch, Chunk([], None)
        self.cost: Cost | None = None
        self.done = threading.Event()

    def run(self, feed: Feed) -> None:
        began, began_cpu = time.perf_counter(), time.thread_time()
        try:
            self.chunk = feed.read(self.stretch)
            if batches := self.chunk.batches:
                size = size_of(batches[0][0]) * len(batches)
                self.cost = Cost(self.stretch.steps, size, time.thread_time() - began_cpu, time.perf_counter() - began)
        except Cancelled:
            self.chunk = Chunk([], _closed())
        except BaseException as error:  # the caller waits for this read, and must hear of anything
            self.chunk = Chunk([], error)
        self.done.set()


def _run_reads(feed: Feed, queue: "SimpleQueue[_Read | None]", threads: Threads) -> None:
    while (read := queue.get()) and not threads.stopping.is_set():
        read.run(feed)
        del read  # or an idle thread would keep its batches alive


def _closed() -> FeedlineError:
    return FeedlineError("The loader was closed or moved, from another thread, while this batch was being read.")


class Prefetcher:
    """Batches from `start` on, reading ahead by at most about `depth`, and no further than `last_epoch`."""

    def __init__(self, feed: Feed, start: Cursor, depth: int | None, last_epoch: int) -> None:
        self.ready: deque[tuple[Any, Cursor]] = deque()
        self._feed, self._depth, self._last_epoch = feed, depth, last_epoch
        self._reads: deque[_Read] = deque()  # under way, in order
        self._planned = start  # where the last of them ends
        self._size = ReadSize(feed)
        self._error: BaseException | None = None
        self._refilled_at, self._caller_is_busy = math.inf, False
        self._threads: Threads | None = None
        self._read_ahead: ReadAhead | None = None
        self._thread_count = feed.workers.count if feed.workers else 1 if feed.reads_in_order else _THREADS
        self._most_reads = self._thread_count + 2 if feed.workers else _READS_AHEAD

    def refill(self) -> None:
        """Waits until `ready` holds a batch, or raises the error that the next batch met."""
        if self._threads and self._threads.pid != os.getpid():
            self._forget_parents_reads()
        self._caller_is_busy = time.perf_counter() - self._refilled_at > _BUSY_CALLER and not self._feed.workers
        while not self.ready:
            if isinstance(self._error, StopIteration):  # it would pass for the end of the epoch
                raise RuntimeError("Making a batch raised StopIteration.") from self._error
            if self._error:
                raise self._error
            batches, self._error = self._read_here() if self._depth == 0 else self._next_from_threads()
            self.ready.extend(batches)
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

    def _forget_parents_reads(self) -> None:
        """A forked child has the reads, but not the threads that would finish them."""
        self._planned = self._reads[0].stretch.start if self._reads else self._planned
        self._reads, self._threads = deque(), None
        self._feed.start()

    def _read_here(self) -> Chunk:
        stretch = self._feed.stretch(self._planned, 1)
        self._planned = stretch.end
        return self._feed.read(stretch)

    def _next_from_threads(self) -> Chunk:
        if not self._reads:
            self._submit()
            while self._feed.workers and len(self._reads) < self._thread_count and self._has_steps_left():
                self._submit()
        while not self._reads[0].done.wait(1):
            if self._threads and self._threads.stopping.is_set():
                raise _closed()
        read = self._reads.popleft()
        if self._read_ahead:
            self._read_ahead.move_to(read.stretch.end.step)
        if read.cost:
            self._size.learn(read.cost, self._caller_is_busy)
        while not read.chunk.error and self._has_steps_left() and self._has_room(read.chunk):
            self._submit()
        return read.chunk

    def _has_steps_left(self) -> bool:
        return self._planned.epoch <= self._last_epoch

    def _has_room(self, current: Chunk) -> bool:
        if self._depth is None:
            return len(self._reads) < self._most_reads - self._caller_is_busy
        waiting = len(current.batches) - 1 + sum(self._batches_in(read.stretch) for read in self._reads)
        return not self._reads or waiting + self._batches_in(self._next_stretch()) <= self._depth

    def _batches_in(self, stretch: Stretch) -> int:
        return stretch.steps * self._feed.dealer.batches_in(stretch.size, stretch.size)

    def _next_stretch(self) -> Stretch:
        step = self._feed.stretch(self._planned, 1)
        steps = self._size.steps(step.size)
        if self._read_ahead and (reach := self._read_ahead.reach) is not None:
            steps = min(steps, reach // (self._most_reads + 1))  # or the reads would evict each other's blocks
        if self._depth is not None:
            steps = min(steps, self._depth // 2 // self._batches_in(step))
        return self._feed.stretch(self._planned, max(steps, 1))

    def _submit(self) -> None:
        if self._threads is None:
            self._start_threads()
        read = _Read(self._next_stretch())
        self._reads.append(read)
        self._planned = read.stretch.end
        self._queue.put(read)

    def _start_threads(self) -> None:
        self._threads = threads = Threads()
        self._queue: SimpleQueue[_Read | None] = SimpleQueue()
        weakref.finalize(self, threads.stop)
        for _ in range(self._thread_count):
            threads.on_stop(partial(self._queue.put, None))
            threads.start(partial(_run_reads, self._feed, self._queue, threads))
        self._read_ahead = ReadAhead.if_useful(self._feed, self._planned, self._last_epoch, threads)
