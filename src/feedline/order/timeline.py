"""Where each step of a run begins. Every answer costs time by the phases of the batch size, not by steps."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple

FOREVER = 2**200


class Point(NamedTuple):
    """The start of a step."""

    step: int
    epoch: int
    position: int


class Leg(NamedTuple):
    """`steps` steps of one size from `start` up to position `stop`, taken alike in each of `epochs` epochs."""

    start: Point
    size: int
    steps: int
    stop: int
    epochs: int
    end: Point

    @property
    def ends_epoch(self) -> bool:
        return self.end.epoch > self.start.epoch

    @property
    def last_size(self) -> int:
        """The rows in the last step, which may be short."""
        return self.stop - self.start.position - (self.steps - 1) * self.size

    def after(self, steps: int) -> Point:
        if steps == self.steps * self.epochs:
            return self.end
        epochs, rest = divmod(steps, self.steps)
        return Point(self.start.step + steps, self.start.epoch + epochs, self.start.position + rest * self.size)


class Timeline:
    """Steps over epochs of `rows` positions. A step has the size in force at its first row of the run.

    With `drop`, a tail shorter than its step is passed over, and no size may exceed `rows`.
    Epoch 0 begins at row `origin` of the run, which is 0 unless a remix has changed the size of an epoch.
    """

    def __init__(self, rows: int, schedule: Sequence[tuple[int, int]], drop: bool, origin: int = 0) -> None:
        self.rows, self.schedule, self.drop = rows, list(schedule), drop
        self.first_rows = [first_row - origin for first_row, _ in schedule]
        self.sizes = [size for _, size in schedule]

    def settle(self, point: Point) -> Point:
        """The point itself, or the next epoch's start if this epoch has no step left."""
        needed = self._phase(point)[0] if self.drop else 1
        return point if self.rows - point.position >= needed else Point(point.step, point.epoch + 1, 0)

    def leg(self, start: Point) -> Leg:
        size, rows_in_phase = self._phase(start)
        left = self.rows - start.position
        steps = min(left // size if self.drop else -(-left // size), -(-rows_in_phase // size))
        stop = min(start.position + steps * size, self.rows)
        epochs = max(rows_in_phase // self.rows, 1) if start.position == 0 else 1
        end = self.settle(Point(start.step + steps * epochs, start.epoch + epochs - 1, stop))
        return Leg(start, size, steps, stop, epochs, end)

    def legs(self, start: Point) -> Iterator[Leg]:
        """The rest of the run. The last leg never ends."""
        while start.epoch * self.rows < FOREVER // 2:
            leg = self.leg(start)
            yield leg
            start = leg.end

    def advance(self, start: Point, steps: int) -> Point:
        step = start.step + steps
        leg = next(leg for leg in self.legs(start) if step <= leg.end.step)
        return leg.after(step - leg.start.step)

    def start_of(self, epoch: int, since: Point) -> Point:
        """The first step of an epoch that begins at or after `since`."""
        leg = next(leg for leg in self.legs(since) if epoch <= leg.end.epoch)
        return leg.after((epoch - leg.start.epoch) * leg.steps)

    def legs_to_epoch_end(self, start: Point) -> Iterator[Leg]:
        for leg in self.legs(start):
            yield leg
            if leg.ends_epoch:
                return

    def dropped(self, start: Point, stop: Point) -> Iterator[tuple[range, int]]:
        """The tails dropped between two points: (epochs, the position at which their tails begin)."""
        for leg in self.legs(start):
            if leg.start.epoch >= stop.epoch:
                return
            if leg.ends_epoch and leg.stop < self.rows:
                yield range(leg.start.epoch, min(leg.end.epoch, stop.epoch)), leg.stop

    def _phase(self, point: Point) -> tuple[int, int]:
        """The size in force, and the rows until it changes."""
        row = point.epoch * self.rows + point.position
        following = max(bisect_right(self.first_rows, row), 1)
        ends = self.first_rows[following] if following < len(self.first_rows) else FOREVER
        return self.sizes[following - 1], ends - row
