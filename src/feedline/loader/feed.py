"""Turning steps into one rank's batches. It keeps no position, so any thread may use it."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from feedline.dataset.base import Dataset
from feedline.loader.batching import Batcher
from feedline.loader.masking import BadRows, Checked
from feedline.loader.output import Output
from feedline.order.dealing import Dealer, Hand
from feedline.order.timeline import Point, Timeline
from feedline.storage.blocks import FetchedBlocks, Placements, placed
from feedline.storage.threads import Meter, metered

if TYPE_CHECKING:
    from feedline.loader.workers import Workers


class Cursor(NamedTuple):
    """The next batch: a step, and how many of its micro-batches have been delivered."""

    step: int
    epoch: int
    position: int
    delivered: int = 0

    @property
    def point(self) -> Point:
        return Point(self.step, self.epoch, self.position)


class Stretch(NamedTuple):
    """Whole steps of one size within an epoch, less the batches that `start` has delivered."""

    start: Cursor
    size: int
    steps: int
    end: Cursor


class Chunk(NamedTuple):
    """The batches of a stretch, each with the cursor after it, as far as the first error."""

    batches: list[tuple[Any, Cursor]]
    error: BaseException | None


class Feed(NamedTuple):
    """All that a loader was made with. Only its position is kept elsewhere, in a Reader."""

    dataset: Dataset
    timeline: Timeline
    dealer: Dealer
    output: Output
    batcher: Batcher
    workers: "Workers | None"
    bad_rows: BadRows | None  # if they are masked
    meter: Meter
    placements: Placements  # where decoded blocks are kept

    @property
    def reads_in_order(self) -> bool:
        """Whether reads must come from one thread: users' code may keep state."""
        return self.batcher.collate is not None or any(stage._reads_in_order for stage in self.dataset._stages())

    def stretch(self, start: Cursor, most_steps: int) -> Stretch:
        """It ends early where the epoch does, or the batch size changes."""
        leg = self.timeline.leg(start.point)
        steps = min(leg.steps, most_steps)
        return Stretch(start, leg.size, steps, Cursor(*leg.after(steps)))

    def hand(self, stretch: Stretch) -> Hand:
        """This rank's positions in those steps."""
        start = stretch.start.position
        stop = min(start + stretch.steps * stretch.size, self.timeline.rows)
        return self.dealer.deal(start, stop, stretch.size)

    def batches_left(self, start: Point) -> int:
        """This rank's, from a step to the end of its epoch."""
        count = self.dealer.batches_in
        legs = self.timeline.legs_to_epoch_end(start)
        return sum((leg.steps - 1) * count(leg.size, leg.size) + count(leg.size, leg.last_size) for leg in legs)

    def start(self) -> None:
        """Runs in the caller's thread, before batches are read."""
        if self.workers:
            self.workers.start(self.dataset, self.batcher, self.placements)
        self.output.start()

    def read(self, stretch: Stretch) -> Chunk:
        hand = self.hand(stretch)
        count = len(hand.bounds) - 1
        batches, error = self.batches(hand.part(stretch.start.delivered, count), stretch.start.epoch)
        return Chunk(list(zip(batches, self._cursors(stretch, count), strict=False)), error)

    def batches(self, hand: Hand, epoch: int) -> tuple[list[Any], BaseException | None]:
        """Those before the first error, and that error."""
        with metered(self.meter), placed(self.placements):
            made = self.workers.make(hand, epoch) if self.workers else self.batcher.make(self.dataset, hand, epoch)
        batches = []
        try:
            for batch in made.batches:
                batches.append(self.output.prepare(batch))
        except Exception as error:
            made = made._replace(error=error)
        if self.bad_rows:
            rows = np.diff(hand.bounds).tolist()
            batches = [Checked(batch, rows[i], made.bad_rows.get(i, [])) for i, batch in enumerate(batches)]
        return batches, made.error

    def deliver(self, batch: Any) -> Any:
        return self.output.deliver(self.bad_rows.admit(batch) if self.bad_rows else batch)

    def fetched_blocks(self) -> list[FetchedBlocks]:
        return fetched_blocks_in(self.dataset)

    def _cursors(self, stretch: Stretch, count: int) -> list[Cursor]:
        """The cursor after each undelivered batch, of the `count` in a stretch."""
        step, epoch, position, skipped = stretch.start
        size, per_step = stretch.size, self.dealer.batches_in(stretch.size, stretch.size)
        inner = [
            Cursor(step + done // per_step, epoch, position + done // per_step * size, done % per_step)
            for done in range(skipped + 1, count)
        ]
        return [*inner, stretch.end]


def fetched_blocks_in(dataset: Dataset) -> list[FetchedBlocks]:
    return [blocks for source in dataset._sources_read() if (blocks := source.fetched_blocks())]
