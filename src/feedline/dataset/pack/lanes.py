"""Finding the packs of lanes by their numbers.

A lane can only be read forwards, so finding a pack takes the bookmark of its block, or of an earlier one. Bookmarks are
noted as blocks are made, and kept in the cache, where a resumed run finds them. Without them a lane is read again from
its beginning, which is slower and gives the same packs.
"""

import contextvars
import logging
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from operator import attrgetter
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from feedline._lazy import Once
from feedline._locks import ProcessLock
from feedline._progress import progress_bar
from feedline.dataset.pack.blocks import Block, BlockMaker, Bookmark, PackTable, Tally
from feedline.dataset.pack.options import SkippedRows
from feedline.errors import DataError
from feedline.native import Ints
from feedline.storage.cache import Cache, CacheFull
from feedline.storage.derived import Progress, no_progress
from feedline.storage.threads import in_parallel, usable_cores

MakeBlock = Callable[[int, Bookmark], Block]

_BLOCKS_PER_PAGE = 256  # their bookmarks make one entry of the cache, which is written again as it grows
_MEMORY_PER_BLOCK = 1 << 24  # about what making one takes, in bytes

_packs_before = attrgetter("packs")
_log = logging.getLogger("feedline")


class Counts(NamedTuple):
    """This says where bookmarks are kept. `advice` tells a user who waits for lack of them what to do about it."""

    cache: Cache | None
    key: str
    advice: str


class Found(NamedTuple):
    """These are packs that have been found already, with their numbers."""

    numbers: Ints
    packs: PackTable


_found: contextvars.ContextVar[Mapping["Lanes", Found] | None] = contextvars.ContextVar("feedline.found", default=None)


@contextmanager
def given(found: Mapping["Lanes", Found]) -> Iterator[None]:
    """Lets the reads within use packs that were found before, perhaps by another process."""
    token = _found.set(found)
    try:
        yield
    finally:
        _found.reset(token)


class Lanes:
    """This is an endless sequence of packs. With k lanes, number n is pack n // k of lane n % k.

    It holds each lane's latest blocks. Threads may share it, and a pickled copy starts with none.
    """

    def __init__(self, maker: BlockMaker, counts: Callable[[], Counts], max_bad_rows: float) -> None:
        self.maker, self.count = maker, maker.lanes
        self.held_packs = maker.block_size  # by a lane, beside its oldest and newest block; a loader may raise it
        self.skipped = SkippedRows(max_bad_rows)
        self._find_counts, self._counts, self._lock = counts, Once[Counts](), ProcessLock()
        self._lanes: dict[int, _Lane] = {}
        self._known_bad: set[str] = set()
        self._has_advised = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_lanes": {}}

    @property
    def counts(self) -> Counts:
        """Naming the pipeline takes a moment, for which a run's first batch need not wait."""
        return self._counts.get(self._find_counts)

    def packs(self, numbers: Ints, make: MakeBlock | None = None) -> PackTable:
        """Returns some packs. `make` can have the missing blocks made in another process."""
        if found := (_found.get() or {}).get(self):
            if np.array_equal(found.numbers, numbers):
                return found.packs
            order = np.argsort(found.numbers)
            items = order[np.searchsorted(found.numbers, numbers, sorter=order) % len(order)]
            if np.array_equal(found.numbers[items], numbers):
                return PackTable.picked([found.packs], np.zeros_like(items), items)
        blocks = self.blocks(numbers, make)
        # Sorted by lane and then by pack, each number follows the first pack of its block.
        packs, lanes = np.divmod(numbers, self.count)
        firsts = np.array([block.start.packs for _, block in blocks])
        span = int(packs.max()) + 1
        ranks = {lane: rank for rank, lane in enumerate(dict.fromkeys(lane for lane, _ in blocks))}
        keys = np.array([ranks[lane] for lane, _ in blocks]) * span + firsts
        which = np.searchsorted(keys, np.searchsorted(list(ranks), lanes) * span + packs, side="right") - 1
        return PackTable.picked([block.packs for _, block in blocks], which, packs - firsts[which])

    def blocks(self, numbers: Ints, make: MakeBlock | None = None) -> list[tuple[int, Block]]:
        """Returns the blocks that hold some packs, each with its lane, in order. Missing ones are made side by side."""
        by_lane: dict[int, list[int]] = {}
        for number in np.unique(numbers).tolist():
            by_lane.setdefault(number % self.count, []).append(number // self.count)
        wanted = [(self._lane(lane), packs) for lane, packs in sorted(by_lane.items())]
        blocks = {lane: lane.held_blocks(packs) for lane, packs in wanted}
        if missing := [(lane, packs) for lane, packs in wanted if not blocks[lane]]:
            # More threads than cores only take memory and empty the processor's caches, unless they wait for others.
            threads = len(missing) if make or self.maker.is_remote else min(usable_cores(), len(missing))

            def find(_: int) -> None:
                for lane, packs in tasks:
                    blocks[lane] = lane.blocks(packs, make or self.maker.block, catching_up)

            with _CatchingUp(self) as catching_up:
                tasks = iter(missing)
                in_parallel(find, range(threads), _MEMORY_PER_BLOCK)
        return [(lane.number, block) for lane, its_blocks in blocks.items() for block in its_blocks]

    def _lane(self, number: int) -> "_Lane":
        return self._lanes.get(number) or self._lanes.setdefault(number, _Lane(self, number))

    def admit(self, tally: Tally) -> None:
        """Logs and counts the bad rows that this process has not met before. Raises DataError past the limit."""
        with self._lock:
            new = [reason for reason in tally.skipped if reason not in self._known_bad]
            self.skipped.admit(tally.rows, new)
            self._known_bad.update(tally.skipped)

    def advise(self) -> None:
        with self._lock:
            if not self._has_advised:
                self._has_advised = True
                _log.warning(
                    "pack(online=True) has no counts for the packs before this step, so it reads and tokenizes their "
                    "documents again. The batches will be the same. %s",
                    self.counts.advice,
                )


class _CatchingUp:
    """This shows one progress bar for all the lanes that must pass over packs to reach those that are wanted."""

    def __init__(self, lanes: Lanes) -> None:
        self._lanes, self._lock = lanes, ProcessLock()
        self._bar: Any = None

    def __enter__(self) -> "_CatchingUp":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def progress_for(self, packs: int) -> Progress:
        """Adds a lane that has so many packs to pass over. Reads that overtake each other pass over a few."""
        if packs < self._lanes.held_packs:
            return no_progress
        self._lanes.advise()
        with self._lock:
            self._bar = progress_bar("Catching up", 0, " packs") if self._bar is None else self._bar
            self._bar.total += packs
        return self._advance

    def _advance(self, packs: int) -> None:
        with self._lock:
            self._bar.update(packs)


class _Lane:
    """This has one lane's bookmarks and its latest blocks."""

    def __init__(self, lanes: Lanes, number: int) -> None:
        self._lanes, self.number = lanes, number
        self._bookmarks = _Bookmarks(lanes, number)
        self._held: list[Block] = []  # the last one made comes last; the list is replaced, so readers need no lock
        self._lock = ProcessLock()

    def held_blocks(self, packs: list[int]) -> list[Block]:
        """Returns the blocks of some rising packs, or nothing unless all are held."""
        blocks: list[Block] = []
        for pack in packs:
            if not blocks or pack >= blocks[-1].end.packs:
                if not (block := self._holding(pack)):
                    return []
                blocks.append(block)
        return blocks

    def _holding(self, pack: int) -> Block | None:
        return next((block for block in self._held if block.start.packs <= pack < block.end.packs), None)

    def blocks(self, packs: list[int], make: MakeBlock, catching_up: _CatchingUp) -> list[Block]:
        """Returns the blocks of some rising packs, and makes those that are not held."""
        blocks: list[Block] = []
        with self._lock:
            for pack in packs:
                if not blocks or pack >= blocks[-1].end.packs:
                    blocks.append(self._holding(pack) or self._read_to(pack, make, catching_up, len(packs)))
        return blocks

    def _read_to(self, pack: int, make: MakeBlock, catching_up: _CatchingUp, wanted: int) -> Block:
        start, advance = self._bookmarks.before(pack), None
        while True:
            block = make(self.number, start)
            self._lanes.admit(block.tally)
            self._bookmarks.note(block.start, block.end)
            held = [*self._held, block]
            while sum(len(each.packs) for each in held[1:-1]) >= max(self._lanes.held_packs, wanted):
                del held[0]
            self._held = held
            if advance:
                advance(min(block.end.packs, pack) - start.packs)
            if pack < block.end.packs:
                return block
            start, advance = block.end, advance or catching_up.progress_for(pack - block.end.packs)


class _Bookmarks:
    """These are the bookmarks of one lane that are known here. Some may be missing between any two.

    The cache has them in pages, each with the blocks that hold any pack of a fixed range. So finding a pack takes one
    request, however long the run has been.
    """

    def __init__(self, lanes: Lanes, lane: int) -> None:
        self._lanes, self._lane = lanes, lane
        self._page_size = _BLOCKS_PER_PAGE * lanes.maker.block_size
        self._pages: dict[int, list[Bookmark]] = {}  # each has consecutive bookmarks, from the block of its first pack
        self._loaded: set[int] = set()

    def before(self, pack: int) -> Bookmark:
        """Returns the last known bookmark at or before a pack."""
        number = pack // self._page_size
        start, is_its_block = self._known_before(pack)
        # Another process may have got further. Looking at ever more distant pages costs few requests.
        distance = 0
        while not is_its_block and 2 * (pack - start.packs) > self._lanes.maker.block_size:
            page = max(number - distance, start.packs // self._page_size)
            self._load(page)
            start, is_its_block = self._known_before(pack)
            if page <= start.packs // self._page_size:
                break
            distance = 2 * distance or 1
        return start

    def _known_before(self, pack: int) -> tuple[Bookmark, bool]:
        """Also returns whether that bookmark's block is known to hold the pack."""
        number = max((each for each, page in self._pages.items() if page and page[0].packs <= pack), default=None)
        page = [Bookmark()] if number is None else self._pages[number]
        after = bisect_right(page, pack, key=_packs_before)
        if number is not None and after == len(page) and page[-1].packs > (number + 1) * self._page_size:
            return page[-2], False  # the next page is missing, and must begin with the block that spans the two
        return page[after - 1], after < len(page)

    def note(self, start: Bookmark, end: Bookmark) -> None:
        """Notes where a block begins and ends, and keeps that if it is new. The first is kept with the second."""
        for number in range(start.packs // self._page_size, (end.packs - 1) // self._page_size + 1):
            if start.packs and number not in self._loaded:
                self._load(number)  # or a run that starts afresh would shorten the page of one that got further
            page = self._pages[number] = self._pages.get(number) or [start]
            after = bisect_right(page, start.packs, key=_packs_before)
            if page[after - 1] != start or page[after : after + 1] not in ([], [end]):
                raise self._has_changed()
            if after == len(page):
                page.append(end)
                if start.packs:
                    self._store(number)

    def _has_changed(self) -> DataError:
        return DataError(
            f"Lane {self._lane} of pack(online=True) gave other packs than when it was read before. A map or filter "
            "before pack must always give the same rows, and draw random numbers only from its seed=. If it has "
            "changed, pass a new cache_key and start the run afresh."
        )

    def _load(self, number: int) -> None:
        page = self._pages.setdefault(number, [])
        if (cache := self._lanes.counts.cache) and (entry := cache.latest(self._key(number))):
            with entry:
                kept = np.frombuffer(entry.read(), "<i8").reshape(-1, len(Bookmark._fields))
            if any(list(own) != other for own, other in zip(page, kept.tolist(), strict=False)):
                raise self._has_changed()
            page.extend(map(Bookmark._make, kept[len(page) :].tolist()))
        self._loaded.add(number)

    def _store(self, number: int) -> None:
        if not (cache := self._lanes.counts.cache) or cache.is_failing:
            return
        data = np.array(self._pages[number], "<i8").tobytes()

        def write(file: BinaryIO) -> str:
            file.write(data)
            return ""

        try:
            cache.store(self._key(number), len(data), write).file.close()
        except (OSError, CacheFull) as error:
            cache.complain(error)

    def _key(self, page: int) -> str:
        return f"bookmarks {self._lanes.counts.key} {self._lane} {page}"
