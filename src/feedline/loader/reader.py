"""A cursor that moves only when a batch is handed over."""

import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from feedline.loader.feed import Cursor, Feed
from feedline.loader.prefetch.batches import Prefetcher
from feedline.loader.ranks import Coordinates, check_unchanged
from feedline.order.timeline import FOREVER

T = TypeVar("T")


class Reader:
    """`detected` is the rank, if it was not given: a process group that starts later may contradict it."""

    def __init__(self, feed: Feed, depth: int | None, detected: Coordinates | None) -> None:
        self.feed, self.cursor, self.seconds_waited = feed, Cursor(0, 0, 0), 0.0
        self._depth, self._detected, self._last_epoch = depth, detected, FOREVER
        self._prefetcher: Prefetcher | None = None

    def next_batch(self) -> Any:
        prefetcher = self._prefetcher or self._start()
        try:
            if not prefetcher.ready:
                if self._detected:
                    check_unchanged(self._detected, ask_launcher=False)
                if self.cursor.epoch > self._last_epoch:  # the run goes on after all
                    self.end_with(FOREVER)
                began = time.perf_counter()
                prefetcher.refill()
                self.seconds_waited += time.perf_counter() - began
            batch, cursor = prefetcher.ready.popleft()
            batch = self.feed.deliver(batch)
        except BaseException:
            self.stop()  # the next call reads the failed batch afresh
            raise
        self.cursor = cursor
        return batch

    def next_step(self) -> list[Any]:
        """The step's remaining micro-batches, or an error and no move."""
        start, batches = self.cursor, []
        try:
            while self.cursor.step == start.step:
                batches.append(self.next_batch())
        except BaseException:
            self.move(start)
            raise
        return batches

    def end_with(self, epoch: int) -> None:
        """Spares the reads, and the downloads, that would run ahead into the epoch after this one."""
        self._last_epoch = epoch
        if self._prefetcher:
            self._prefetcher.end_with(epoch)

    def move(self, cursor: Cursor) -> None:
        self.stop()
        self.cursor = cursor

    def stop(self, wait: bool = False) -> None:
        prefetcher, self._prefetcher = self._prefetcher, None
        if prefetcher:
            prefetcher.close(wait)

    def _start(self) -> Prefetcher:
        self.feed.start()
        self._prefetcher = Prefetcher(self.feed, self.cursor, self._depth, self._last_epoch)
        return self._prefetcher

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_prefetcher": None}


class Items(Iterator[T]):
    """Batches or steps of the current epoch, or else up to `end_epoch`.

    A generator would look finished after an error, whereas this tries again.
    """

    def __init__(self, reader: Reader, take: Callable[[], T], end_epoch: int | None = None) -> None:
        self._reader, self._take = reader, take
        self._epochs = None if end_epoch is None else range(end_epoch)

    def __next__(self) -> T:
        epoch = self._reader.cursor.epoch
        if self._epochs is None:  # noted late: a state may be loaded between iter() and next()
            self._epochs = range(epoch, epoch + 1)
        if epoch not in self._epochs:
            self._epochs = range(0)  # a finished iterator stays so
            raise StopIteration
        return self._take()
