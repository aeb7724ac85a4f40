"""Fetching blocks before they are needed. The order says exactly which come next, and which never again."""

import contextlib
import math
import os
import threading
import time
from bisect import insort
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Self

from feedline.dataset.pipeline import Traced, trace
from feedline.dataset.stage import Request, Stage
from feedline.loader.batches import LoaderSetup
from feedline.loader.threads import Threads
from feedline.loader.working_set import Choice, working_set
from feedline.order.grouping import groups
from feedline.order.steps import Cursor
from feedline.storage.blocks import FetchedBlocks, placed
from feedline.storage.cache import CacheFull
from feedline.storage.threads import metered, parallel_requests

_HEAD_START = 0.5  # seconds, at most
_BLOCKS_AHEAD = 128
_BYTES_AHEAD = 2 << 30
_DECODED_AHEAD = 40 << 20  # beyond the working set: enough for the reads under way
_MOST_DECODERS = 8
_ROWS_AHEAD = 1 << 21
_POSITIONS_PER_LOOK = 1 << 17
_NEW_BLOCKS_PER_LOOK = 16
_MOST_USES_KNOWN = 1 << 14
_LEASE, _RENEW_EVERY = 20.0, 5.0  # seconds; the cache evicts no leased block for another that is only fetched ahead


@dataclass
class _Need:
    """A block that coming steps will read."""

    source: FetchedBlocks
    block: int
    size: int
    uses: deque[tuple[int, int]] = field(default_factory=deque)  # the first and last step of each, in order
    requested: bool = False


class ReadAhead:
    """Fetches the blocks of a loader's coming steps on threads, and releases those that it is done with.

    It only ever saves time: a block that is late, or that fails here, is fetched by the read that needs it.
    """

    @classmethod
    def if_useful(cls, setup: LoaderSetup, start: Cursor, last_epoch: int, threads: Threads) -> Self | None:
        choices = setup.choices()
        by_row = {choice.working_set.source for choice in choices if choice.use == "rows"}
        fetched = dict.fromkeys(each.source for each in working_set(setup.stage, setup.schedule.sharding))
        sources = [source for source in fetched if source not in by_row]
        if setup.workers:  # they do not see our memory
            sources = [source for source in sources if source.placement_in(setup.placements).fetcher.on_disk]
        return cls(setup, _allowances(sources, choices), start, last_epoch, threads) if sources else None

    def __init__(
        self,
        setup: LoaderSetup,
        allowances: dict[FetchedBlocks, float],
        start: Cursor,
        last_epoch: int,
        threads: Threads,
    ) -> None:
        self.reach: int | None = None  # how many steps ahead the blocks still fit at hand, if that is a limit
        self._setup, self.last_epoch, self._threads = setup, last_epoch, threads
        self._allowances, self._sources = allowances, list(allowances)
        self._step, self._looked, self._steps_per_look = start.step, start.step_start, 1
        self._needs: dict[tuple[FetchedBlocks, int], _Need] = {}
        self._requests: SimpleQueue[tuple[_Need, float] | None] = SimpleQueue()
        self._moved = threading.Event()
        self._most_fetchers = _most_fetchers(self._sources)
        self._fetchers, self._idle = 0, threading.Semaphore(0)
        threads.on_stop(self._wake_all)
        threads.start(self._plan)

    def move_to(self, step: int) -> None:
        """Notes that the steps before this one have been read."""
        self._step = step
        self._moved.set()

    def _wake_all(self) -> None:
        self._moved.set()
        for _ in range(self._most_fetchers):
            self._requests.put(None)

    def _plan(self) -> None:
        if any(source.is_slow for source in self._sources):  # large downloads would hold up the first batch
            self._moved.wait(_HEAD_START)
        with placed(self._setup.placements):
            with contextlib.suppress(Exception):  # such as a sampler's, which the read of that step will raise
                self._plan_until_stopped()
            self.reach = None
            for need in self._needs.values():
                if need.requested:
                    need.source.lease(need.block, time.time())

    def _plan_until_stopped(self) -> None:
        renewed = time.monotonic()
        while not self._threads.stopping.is_set():
            self._moved.clear()
            if renew := time.monotonic() - renewed > _RENEW_EVERY:
                renewed = time.monotonic()
            if not self._plan_from(self._step, renew):
                self._moved.wait(_RENEW_EVERY)

    def _plan_from(self, step: int, renew: bool) -> bool:
        """Returns whether there may be more to do at once."""
        for need in self._needs.values():
            while need.uses and need.uses[0][1] < step:
                need.uses.popleft()
        live = sorted((need for need in self._needs.values() if need.uses), key=lambda need: need.uses[0][0])
        looking = self._should_look_further(step, live)
        live, distant = self._within_allowances(live, step)
        fitting = _count_fitting(live)
        if not looking:  # only now is it known which blocks are needed last
            self.reach = max(live[fitting].uses[0][0] - step, 0) if fitting < len(live) else None
            distant += [*live[fitting:], *(need for need in self._needs.values() if not need.uses)]
        for need in distant:
            self._release(need, step)
        self._request(live[:fitting], step, renew)
        if looking:
            self._look_further(step)
        return looking

    def _within_allowances(self, needs: list[_Need], step: int) -> tuple[list[_Need], list[_Need]]:
        """Returns the needs that their sources may hold, and the rest."""
        near: list[_Need] = []
        distant: list[_Need] = []
        left = dict(self._allowances)
        for need in needs:
            is_near = left[need.source] > 0 or need.uses[0][0] <= step
            (near if is_near else distant).append(need)
            left[need.source] -= need.size
        return near, distant

    def _should_look_further(self, step: int, live: list[_Need]) -> bool:
        if self._looked.epoch > self.last_epoch or all(source.are_all_open() for source in self._sources):
            return False
        rows = (
            (self._looked.step - step)
            * max(self._setup.schedule.timeline.sizes)
            // self._setup.schedule.sharding.world_size
        )
        upcoming, known = sum(need.uses[0][0] > step for need in live), sum(len(need.uses) for need in live)
        return upcoming < _BLOCKS_AHEAD and rows < _ROWS_AHEAD and known < _MOST_USES_KNOWN

    def _look_further(self, step: int) -> None:
        setup, known = self._setup, len(self._needs)
        if self._looked.step < step:  # the reads have overtaken us
            self._looked = setup.schedule.timeline.advance(self._looked, step - self._looked.step)
        looked = setup.schedule.steps_from(self._looked, self._steps_per_look)
        for traced in _stored_rows(setup.stage, setup.schedule.request(looked)):
            if (source := traced.source.fetched_blocks()) and source in self._allowances:
                steps = looked.start.step + traced.items // (looked.size // setup.schedule.sharding.world_size)
                for block, uses in groups(source.blocks_of(traced.rows)):
                    if size := int(source.fetched_sizes[block]):
                        need = self._needs.setdefault((source, block), _Need(source, block, size))
                        insort(need.uses, (int(steps[uses].min()), int(steps[uses].max())))
        self._looked, new = looked.end, len(self._needs) - known
        if new > 4 * _NEW_BLOCKS_PER_LOOK:
            self._steps_per_look = max(self._steps_per_look // 2, 1)
        elif new < _NEW_BLOCKS_PER_LOOK and self._steps_per_look * looked.size < _POSITIONS_PER_LOOK:
            self._steps_per_look *= 2

    def _release(self, need: _Need, step: int) -> None:
        if not need.uses:
            del self._needs[need.source, need.block]
        if not need.uses or (need.requested and need.uses[0][0] > step):
            need.requested = False
            need.source.release(need.block)

    def _request(self, needs: list[_Need], step: int, renew: bool) -> None:
        now, blocks_ahead, bytes_ahead = time.time(), 0, 0
        for place, need in enumerate(needs):
            lease = now + _LEASE + place / _MOST_USES_KNOWN
            if not need.requested and blocks_ahead < _BLOCKS_AHEAD and bytes_ahead < _BYTES_AHEAD:
                need.requested = True
                self._requests.put((need, lease))
                if not self._idle.acquire(blocking=False) and self._fetchers < self._most_fetchers:
                    self._fetchers += 1
                    self._threads.start(self._fetch)
            elif need.requested and renew:
                need.source.lease(need.block, lease)
            if need.uses[0][0] > step:
                blocks_ahead, bytes_ahead = blocks_ahead + 1, bytes_ahead + need.size

    def _fetch(self) -> None:
        while (request := self._requests.get()) and not self._threads.stopping.is_set():
            need, lease = request
            try:
                if need.requested:  # else it was released while it waited its turn
                    with metered(self._setup.meter), placed(self._setup.placements):
                        need.source.fetch_ahead(need.block, lease)
                        if not need.requested:
                            need.source.release(need.block)
            except CacheFull:
                need.requested = False  # ask again once the reads have moved on
            except Exception:
                pass  # the read that needs the block will meet the error, and raise it
            self._idle.release()


def _stored_rows(stage: Stage, request: Request) -> Iterator[Traced]:
    """Traces a request to its sources, except through online packs, which would have to be made for that."""
    for leaf in trace(stage, request.positions, request.epochs, into_packs=False):
        if not leaf.stage.traits.packs_online:
            for traced in trace(leaf.stage, leaf.rows, leaf.epochs):
                yield traced._replace(items=leaf.items[traced.items])


def _is_decoded_in_place(source: FetchedBlocks) -> bool:
    """Returns whether a source's blocks are decoded from local files.

    Such blocks wait on no store, so a longer lead or more threads than cores would only take memory.
    """
    return source.is_decoded and not source.is_remote


def _allowances(sources: list[FetchedBlocks], choices: list[Choice]) -> dict[FetchedBlocks, float]:
    """Returns the bytes that each source may hold.

    Memory that is used again costs far less than new memory, so sources decoded into it get little more than
    their working set.
    """
    allowances = dict.fromkeys(sources, math.inf)
    in_memory = [each for each, use, _ in choices if use == "memory" and each.source in allowances]
    for source, size, *_ in in_memory:
        if _is_decoded_in_place(source):
            allowances[source] = size + max(_DECODED_AHEAD / len(in_memory), 2 * source.block_size)
    return allowances


def _most_fetchers(sources: list[FetchedBlocks]) -> int:
    requests = parallel_requests(max((source.block_size for source in sources), default=0))
    return min(requests, os.cpu_count() or 1, _MOST_DECODERS) if all(map(_is_decoded_in_place, sources)) else requests


def _count_fitting(needs: list[_Need]) -> int:
    """Returns how many of the first needs can be kept at hand together."""
    taken: Counter[object] = Counter()
    for count, need in enumerate(needs):
        fetcher = need.source.placement.fetcher
        taken[fetcher.disk_cache] += need.size
        if taken[fetcher.disk_cache] > fetcher.capacity_ahead:
            return count
    return len(needs)
