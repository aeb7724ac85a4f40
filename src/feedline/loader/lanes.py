"""Reading a pipeline that has online packs.

A lane must be read in order, and only once. So the loader's own process finds the packs of each read, and whoever makes
the batches is given them. With workers, each lane's blocks are made by the one worker that keeps its files open.
"""

import contextlib
import threading
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from feedline.dataset.pack.blocks import Block, Bookmark
from feedline.dataset.pack.lanes import Found, Lanes, MakeBlock, given
from feedline.dataset.pack.online import PackedOnline
from feedline.dataset.pipeline import stages_of, trace
from feedline.dataset.stage import Request, Stage
from feedline.loader.schedule import Schedule
from feedline.loader.threads import Threads
from feedline.native import Ints
from feedline.order.steps import Cursor
from feedline.storage.threads import Meter, count_fetched, metered

if TYPE_CHECKING:
    from feedline.loader.workers import Workers

_LOOKS = 8  # that cover the steps ahead


def lanes_in(stage: Stage) -> list[Lanes]:
    """Returns the lanes of each online `pack` in a pipeline. Processes tell each other of them by these numbers."""
    own = (each for each in stages_of(stage) if each.makes_rows and each.traits.packs_online)
    return list(dict.fromkeys(cast(PackedOnline, each).lanes for each in own))


def _wanted(stage: Stage, request: Request) -> dict[Lanes, Ints]:
    """Returns the numbers of the online packs in a request."""
    wanted: dict[Lanes, list[Ints]] = {}
    for traced in trace(stage, request.positions, request.epochs, into_packs=False):
        if traced.stage.traits.packs_online:
            online = cast(PackedOnline, traced.stage)
            wanted.setdefault(online.lanes, []).append(online.numbers(traced.rows, traced.epochs))
    return {lanes: np.concatenate(numbers) for lanes, numbers in wanted.items()}


class _BlockTask(NamedTuple):
    """This asks a worker for a block."""

    lanes: int
    lane: int
    start: Bookmark


class _BatchTask(NamedTuple):
    """This is a request, with its online packs."""

    request: Request
    found: dict[int, Found]


def _serve(make: Callable[[Request], Any], all_lanes: list[Lanes], task: _BlockTask | _BatchTask) -> Any:
    """Returns what `make` gives for a task's request, or else a block and the bytes that were fetched for it."""
    if isinstance(task, _BatchTask):
        with given({all_lanes[number]: found for number, found in task.found.items()}):
            return make(task.request)
    with metered(meter := Meter()):
        return all_lanes[task.lanes].maker.block(task.lane, task.start), meter.bytes


class OnlinePacks:
    """This finds a loader's online packs."""

    def __init__(self, stage: Stage, workers: "Workers | None") -> None:
        self._stage, self._workers, self.lanes = stage, workers, lanes_in(stage)

    @property
    def needs_worker(self) -> bool:
        """Tells whether making batches takes more than copying online packs, for which a worker would be slower."""
        return not _only_copies(self._stage)

    @property
    def skipped(self) -> int:
        """Counts the different bad rows that this process has left out of packs."""
        return sum(lanes.skipped.count for lanes in self.lanes)

    def serving(self, make: Callable[[Request], Any]) -> Callable[[Any], Any]:
        """Returns a function that carries out any task of this class, in this process or in a worker."""
        return partial(_serve, make, self.lanes)

    def task(self, request: Request) -> _BatchTask:
        """Returns a request with its packs."""
        wanted = _wanted(self._stage, request).items()
        found = {self.lanes.index(lanes): Found(each, lanes.packs(each, self._maker(lanes))) for lanes, each in wanted}
        return _BatchTask(request, found)

    def ahead(self, schedule: Schedule, meter: Meter, threads: Threads, reads: int) -> "LanesAhead":
        """Starts making blocks ahead of a loader that has at most so many `reads` under way."""
        return LanesAhead(self, schedule, meter, threads, reads)

    def make_blocks(self, request: Request) -> None:
        for lanes, numbers in _wanted(self._stage, request).items():
            lanes.blocks(numbers, self._maker(lanes))

    def _maker(self, lanes: Lanes) -> MakeBlock | None:
        return partial(_in_worker, self._workers, self.lanes.index(lanes)) if self._workers else None


def _in_worker(workers: "Workers", lanes: int, lane: int, start: Bookmark) -> Block:
    reply: tuple[Block, int] = workers.run(_BlockTask(lanes, lane, start), affinity=(lanes, lane))
    count_fetched(reply[1])
    return reply[0]


def _only_copies(stage: Stage) -> bool:
    if stage.makes_rows:
        return stage.traits.packs_online
    has_function = len(stage.traits.functions) > sum(len(each.traits.functions) for each in stage.inputs)
    return not has_function and all(map(_only_copies, stage.inputs))


class LanesAhead:
    """This makes the blocks of a loader's coming steps on a thread, so that a lane's next block is ready in time.

    It only ever saves time: a block that is late, or that fails here, is made by the read that needs it.
    """

    def __init__(self, packs: OnlinePacks, schedule: Schedule, meter: Meter, threads: Threads, reads: int) -> None:
        self._packs, self._schedule, self._meter, self._threads = packs, schedule, meter, threads
        size = max(schedule.timeline.sizes)
        fitting = min(3 * lanes.maker.block_size * lanes.count // (4 * size) for lanes in packs.lanes)
        self.reach = max(fitting, reads + 1)  # in steps
        for lanes in packs.lanes:  # `rows_at` may ask for the steps that the caller is still working on
            lanes.held_packs = max(lanes.held_packs, 4 * self.reach * size // (3 * lanes.count))
        self._place: tuple[Cursor, int] | None = None
        self._moved = threading.Event()
        threads.on_stop(self._moved.set)
        threads.start(self._run)

    def move_to(self, cursor: Cursor, last_epoch: int) -> None:
        """Notes that the steps before a cursor have been read. Until then nothing competes with the first batch."""
        self._place = cursor, last_epoch
        self._moved.set()

    def _run(self) -> None:
        looked = Cursor(0, 0, 0)
        with metered(self._meter), contextlib.suppress(Exception):
            while self._moved.wait() and self._place and not self._threads.stopping.is_set():
                self._moved.clear()
                cursor, last_epoch = self._place
                looked = max(looked, cursor.step_start)
                steps = cursor.step + self.reach - looked.step
                if steps >= max(self.reach // _LOOKS, 1) and looked.epoch <= last_epoch:
                    ahead = self._schedule.steps_from(looked, steps)
                    self._packs.make_blocks(self._schedule.request(ahead))
                    looked = ahead.end
                    self._moved.set()
