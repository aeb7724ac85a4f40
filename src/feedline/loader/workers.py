"""`workers=n`: processes that make batches, for pipelines that spend their time in Python."""

import os
import threading
import weakref
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any

from feedline.dataset.base import Dataset
from feedline.loader.batching import Batcher, Made
from feedline.loader.processes import child, wire
from feedline.loader.processes.parent import Process, opening_message
from feedline.order.dealing import Hand
from feedline.storage.blocks import Placements, placed
from feedline.storage.threads import Meter, count_fetched, metered


class Workers:
    """They last through seeks and epochs, until `close`, or until nothing refers to them."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._running: list[Process] = []
        self._serving: tuple[int, Dataset] | None = None
        self._idle: SimpleQueue[Process] = SimpleQueue()
        weakref.finalize(self, _end_all, self._running)

    def start(self, dataset: Dataset, batcher: Batcher, placements: Placements) -> None:
        """Does nothing if all are running, for this dataset."""
        if self._serving == (os.getpid(), dataset) and not any(each.has_ended() for each in self._running):
            return
        self.close()
        work = partial(_make, dataset, batcher, placements)
        opening, self._idle = opening_message(work), SimpleQueue()
        self._running.extend(Process(work, forks=not opening) for _ in range(self.count))
        for each in self._running:
            each.send(opening)
            self._idle.put(each)
        self._serving = os.getpid(), dataset

    def make(self, hand: Hand, epoch: int) -> Made:
        idle, reply = self._idle, Future[tuple[Made, int]]()

        def ask() -> None:
            chosen = idle.get()
            try:
                chosen.send(wire.pack((hand, epoch)))
                reply.set_result(chosen.result("making a batch"))
            except BaseException as error:
                reply.set_exception(error)
            idle.put(chosen)

        if threading.current_thread() is threading.main_thread():  # Ctrl-C must not cut a message in two
            threading.Thread(target=ask, name="feedline-worker-call", daemon=True).start()
        else:
            ask()
        made, fetched = reply.result()
        count_fetched(fetched)
        return made

    def close(self) -> None:
        self._serving = None
        _end_all(self._running)

    def __reduce__(self) -> tuple[Any, ...]:
        return Workers, (self.count,)


def _make(dataset: Dataset, batcher: Batcher, placements: Placements, task: tuple[Hand, int]) -> tuple[Made, int]:
    """Runs in a worker. It gives the batches, and the bytes fetched for them."""
    with metered(meter := Meter()), placed(placements):
        made = batcher.make(dataset, *task)
    return made._replace(error=made.error and child.portable(made.error)), meter.bytes


def _end_all(workers: list[Process]) -> None:
    while workers:
        workers.pop().end()
