"""How positions become steps, and how each step is divided among ranks and micro-batches.

A `Timeline` says where each step of a run begins, and a `Sharding` which of a step's positions one rank takes. Every
answer costs time by the number of batch sizes in the run, never by the number of steps.

A step takes the batch size in force at its first row of the run, and ends with the epoch at the latest. With k lanes,
its positions are sorted stably by p mod k. Filler repeats the sorted step from its start. In a short step, the first
ranks and the first micro-batches are one row longer than the others.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.native import Ints

FOREVER = 2**200


class Cursor(NamedTuple):
    """A cursor points at a batch: it gives the step, where that step begins, and how much of it has been delivered."""

    step: int
    epoch: int
    position: int
    delivered: int = 0  # micro-batches

    @property
    def step_start(self) -> "Cursor":
        return Cursor(self.step, self.epoch, self.position)


class StepRange(NamedTuple):
    """A range holds consecutive steps of one size within an epoch, and may repeat them over several whole epochs."""

    start: Cursor
    size: int  # positions in a step, over all ranks
    steps: int  # in each epoch
    stop: int  # the position after its last step
    epochs: int
    end: Cursor  # the step that follows it

    @property
    def ends_epoch(self) -> bool:
        return self.end.epoch > self.start.epoch

    @property
    def last_size(self) -> int:
        """Returns the size of the last step, which may be short."""
        return self.stop - self.start.position - (self.steps - 1) * self.size

    def after(self, steps: int) -> Cursor:
        """Returns the cursor once so many of the range's steps have been taken."""
        if steps == self.steps * self.epochs:
            return self.end
        epochs, rest = divmod(steps, self.steps)
        return Cursor(self.start.step + steps, self.start.epoch + epochs, self.start.position + rest * self.size)

    def first(self, most_steps: int) -> "StepRange":
        """Returns the first steps of the range, which never pass the end of its first epoch."""
        steps = min(self.steps, most_steps)
        stop = min(self.start.position + steps * self.size, self.stop)
        return StepRange(self.start, self.size, steps, stop, 1, self.after(steps))


class Timeline:
    """A timeline lays steps over epochs of `rows` positions. A step has the size in force at its first row.

    Args:
        step_sizes: Pairs of a row of the run and the global batch size from that row on.
        drop: Whether an epoch's tail is passed over if it is shorter than a step. No size may then exceed `rows`.
        origin: The row of the run at which epoch 0 begins. It is 0 unless a remix has changed the size of an epoch.
    """

    def __init__(self, rows: int, step_sizes: Sequence[tuple[int, int]], drop: bool, origin: int = 0) -> None:
        self.rows, self.step_sizes, self.drop = rows, list(step_sizes), drop
        self.sizes = [size for _, size in step_sizes]
        self._first_rows = [first_row - origin for first_row, _ in step_sizes]

    def settle(self, cursor: Cursor) -> Cursor:
        """Returns the cursor itself, or the next epoch's start if its own epoch has no step left."""
        needed = self._phase(cursor)[0] if self.drop else 1
        return cursor if self.rows - cursor.position >= needed else Cursor(cursor.step, cursor.epoch + 1, 0)

    def advance(self, start: Cursor, steps: int) -> Cursor:
        """Returns the start of the step that lies so many steps further on."""
        step = start.step + steps
        found = next(each for each in self.ranges(start) if step <= each.end.step)
        return found.after(step - found.start.step)

    def start_of(self, epoch: int, since: Cursor) -> Cursor:
        """Returns the first step of an epoch that begins at or after `since`."""
        found = next(each for each in self.ranges(since) if epoch <= each.end.epoch)
        return found.after((epoch - found.start.epoch) * found.steps)

    def rows_between(self, start: Cursor, stop: Cursor) -> int:
        """Counts the positions from one step to another, including dropped ones."""
        return (stop.epoch - start.epoch) * self.rows + stop.position - start.position

    def dropped(self, start: Cursor, stop: Cursor) -> Iterator[tuple[range, int]]:
        """Yields the tails that are dropped between two steps, as epochs and the position where their tails begin."""
        for each in self.ranges(start):
            if each.start.epoch >= stop.epoch:
                return
            if each.ends_epoch and each.stop < self.rows:
                yield range(each.start.epoch, min(each.end.epoch, stop.epoch)), each.stop

    def range_at(self, start: Cursor) -> StepRange:
        """Returns the longest range of steps that begins at a cursor."""
        size, rows_in_phase = self._phase(start)
        left = self.rows - start.position
        steps = min(left // size if self.drop else -(-left // size), -(-rows_in_phase // size))
        stop = min(start.position + steps * size, self.rows)
        epochs = max(rows_in_phase // self.rows, 1) if start.position == 0 else 1
        end = self.settle(Cursor(start.step + steps * epochs, start.epoch + epochs - 1, stop))
        return StepRange(start, size, steps, stop, epochs, end)

    def ranges(self, start: Cursor) -> Iterator[StepRange]:
        """Yields the rest of the run in a few ranges, of which the last never ends."""
        while start.epoch * self.rows < FOREVER // 2:
            steps = self.range_at(start)
            yield steps
            start = steps.end

    def ranges_to_epoch_end(self, start: Cursor) -> Iterator[StepRange]:
        for steps in self.ranges(start):
            yield steps
            if steps.ends_epoch:
                return

    def _phase(self, cursor: Cursor) -> tuple[int, int]:
        """Returns the batch size in force at a cursor, and the number of rows until it changes."""
        row = cursor.epoch * self.rows + cursor.position
        following = max(bisect_right(self._first_rows, row), 1)
        ends = self._first_rows[following] if following < len(self._first_rows) else FOREVER
        return self.sizes[following - 1], ends - row


@dataclass(frozen=True)
class Sharding:
    """A sharding gives one rank its part of each step, and cuts that part into micro-batches.

    A step's positions are sorted by lane, if there are lanes, and each rank takes an equal slice of the result.
    """

    rank: int
    world_size: int
    batch_size: int | None  # rows in a micro-batch, or None for one batch a step
    lanes: int | None
    pad: bool  # whether a short step is filled up with repeats of its own rows

    def positions(self, start: int, stop: int, size: int) -> Ints:
        """Returns this rank's positions in the steps that cover start..stop-1. Only the last step may be short."""
        steps, tail = divmod(stop - start, size)
        share = size // self.world_size
        positions = self._slices(start, steps, size, self.rank * share, (self.rank + 1) * share)
        if not tail:
            return positions
        last = self._slices(stop - tail, 1, tail, 0, tail)[self._places_in_tail(tail, size) % tail]
        return np.concatenate([positions, last])

    def batches(self, rows: int, size: int) -> tuple[list[int], NDArray[np.bool_] | None]:
        """Cuts what `positions` gives for steps of `rows` rows in all into batches.

        Returns where each batch begins, followed by the end, and with `pad` a mask that is False for filler.
        """
        steps, tail = divmod(rows, size)
        share = size // self.world_size
        bounds, filler = list(range(0, steps * share + 1, self.batch_size or share)), 0
        if tail:
            places, count = self._places_in_tail(tail, size), self.batches_in(size, tail)
            bounds += [steps * share + _cut(len(places), count, batch + 1) for batch in range(count)]
            filler = int((places >= tail).sum())
        return bounds, np.arange(bounds[-1]) < bounds[-1] - filler if self.pad else None

    def batches_in(self, size: int, rows: int) -> int:
        """Counts the batches that every rank gets from a step of nominal `size` that has `rows` real rows."""
        largest_share = -(-(size if self.pad else rows) // self.world_size)
        return -(-largest_share // self.batch_size) if self.batch_size else 1

    def _places_in_tail(self, rows: int, size: int) -> Ints:
        """Returns this rank's places in a short step. Those from `rows` on are filler, and wrap round to its start."""
        first, last = (_cut(size if self.pad else rows, self.world_size, self.rank + end) for end in (0, 1))
        return np.arange(first, last)

    def _slices(self, start: int, steps: int, size: int, first: int, last: int) -> Ints:
        """Returns the positions at places first..last-1 of each step, once it is sorted by lane."""
        starts = start + size * np.arange(steps)[:, None]
        if self.lanes is None:
            return (starts + np.arange(first, last)).reshape(-1)
        alike = size % self.lanes == 0  # then every step sorts the same way
        lanes = ((starts[:1] if alike else starts) + np.arange(size)) % self.lanes
        order = np.argsort(lanes.astype(np.min_scalar_type(self.lanes)), axis=1, kind="stable")
        positions: Ints = (starts + order[:, first:last]).reshape(-1)
        return positions


class EvenTailSharding(Sharding):
    """This sharding spreads a short step evenly over the ranks, and gives filler only to a rank with no real row."""

    def _places_in_tail(self, rows: int, size: int) -> Ints:
        share = np.array_split(np.arange(rows), self.world_size)[self.rank]
        return share if len(share) else np.array([rows + self.rank % rows])


def _cut(rows: int, parts: int, part: int) -> int:
    """Returns where a part begins when rows are split evenly, the first parts being one longer."""
    return part * (rows // parts) + min(part, rows % parts)
