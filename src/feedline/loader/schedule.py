"""Turning a cursor into one rank's next request, and refusing batch sizes that could not work."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from feedline._checks import check_int, schedule_of
from feedline.dataset.stage import Request
from feedline.errors import ConfigError, ShortStepError
from feedline.order.steps import Cursor, Sharding, StepRange, Timeline

GlobalBatchSize = int | Sequence[tuple[int, int]]

_LARGEST_STEP = 2**26


class Schedule(NamedTuple):
    """A schedule says which positions one rank reads at each step.

    It knows nothing of the data and keeps no position of its own, so any thread may ask it about any step.
    """

    timeline: Timeline
    sharding: Sharding

    def next(self, cursor: Cursor, most_steps: int = 1) -> tuple[Request, list[Cursor]]:
        """Returns the request for the batches from a cursor on, and the cursor after each of those batches."""
        steps = self.steps_from(cursor, most_steps)
        request = self.request(steps)
        step, epoch, position, delivered = cursor
        size, per_step = steps.size, self.sharding.batches_in(steps.size, steps.size)
        inner = [
            Cursor(step + done // per_step, epoch, position + done // per_step * size, done % per_step)
            for done in range(delivered + 1, delivered + len(request.bounds) - 1)
        ]
        return request, [*inner, steps.end]

    def steps_from(self, cursor: Cursor, most_steps: int = 1) -> StepRange:
        """Returns the steps that one request can cover. They end early where the epoch does, or the size changes."""
        return self.timeline.range_at(cursor).first(most_steps)

    def request(self, steps: StepRange) -> Request:
        """Returns the request for this rank's batches in some steps, less those that have been delivered."""
        start = steps.start
        positions = self.sharding.positions(start.position, steps.stop, steps.size)
        bounds, valid = self.sharding.batches(steps.stop - start.position, steps.size)
        request = Request.of(positions, start.epoch, None, bounds, valid)
        return some_batches(request, start.delivered, len(bounds) - 1) if start.delivered else request

    def batches_in(self, steps: StepRange) -> int:
        """Counts this rank's batches in one epoch of a range, including those that have been delivered."""
        count = self.sharding.batches_in
        return (steps.steps - 1) * count(steps.size, steps.size) + count(steps.size, steps.last_size)

    def batches_left(self, cursor: Cursor) -> int:
        """Counts this rank's batches from a cursor to the end of its epoch."""
        return sum(map(self.batches_in, self.timeline.ranges_to_epoch_end(cursor))) - cursor.delivered

    def check_tails(self, start: Cursor) -> None:
        """Refuses now any later epoch whose short last step would leave some rank with an empty batch."""
        if self.sharding.pad:
            return
        ranks = self.sharding.world_size
        for steps in self.timeline.ranges(start):
            if steps.last_size // ranks < (batches := self.sharding.batches_in(steps.size, steps.last_size)):
                raise _short_step(steps, f"too few to give each of {ranks} ranks {batches} non-empty batch(es)")

    def check_pieces(self, start: Cursor, pieces: int) -> None:
        """Refuses now any later batch that a JAX sharding could not cut into so many equal pieces."""
        if pieces == 1:
            return
        sharding = self.sharding
        for steps in self.timeline.ranges(start):
            rows = sharding.batch_size * sharding.world_size if sharding.batch_size else steps.size
            if rows % pieces:
                raise ConfigError(
                    f"The sharding cuts a batch into {pieces} equal pieces, but a batch has {rows} rows over all "
                    f"processes. The next size that divides is {-(-rows // pieces) * pieces}."
                )
            if not sharding.pad and steps.last_size % (pieces * sharding.batches_in(steps.size, steps.last_size)):
                raise _short_step(steps, f"whose batches the sharding cannot cut into {pieces} equal pieces")


def step_sizes(batch_size: int | None, global_batch_size: Any, world_size: int) -> list[tuple[int, int]]:
    """Checks a loader's two batch sizes, and returns the size of a step as pairs of (first_row, size)."""

    def checked(value: Any) -> int:
        size, unit = check_int("global_batch_size", value, 1, _LARGEST_STEP), world_size * (batch_size or 1)
        if size % unit:
            nearest = sorted({max(size // unit, 1) * unit, -(-size // unit) * unit}, key=lambda n: abs(n - size))
            parts = f"{world_size} ranks" + (f" times batch_size={batch_size}" if batch_size else "")
            raise ConfigError(
                f"global_batch_size={size} does not divide among {parts}. "
                f"The nearest that does is {', then '.join(map(str, nearest))}."
            )
        return size

    if isinstance(global_batch_size, list | tuple):
        return schedule_of("global_batch_size", global_batch_size, checked)
    if global_batch_size is not None:
        return [(0, checked(global_batch_size))]
    if batch_size is None:
        raise ConfigError("Pass batch_size (per rank), global_batch_size (over all ranks), or both.")
    return [(0, checked(batch_size * world_size))]


def some_batches(request: Request, first: int, stop: int) -> Request:
    """Returns the request for batches first..stop-1 of one that a schedule made."""
    items = slice(request.bounds[first], request.bounds[stop])
    bounds = [bound - items.start for bound in request.bounds[first : stop + 1]]
    valid = None if request.valid is None else request.valid[items]
    members = None if request.members is None else request.members[items]
    return Request.of(request.positions[items], request.epochs, None, bounds, valid, members)


def _short_step(steps: StepRange, reason: str) -> ShortStepError:
    problem = f"With last='short', epoch {steps.start.epoch} would end on a step of {steps.last_size} rows, {reason}."
    remedy = "Use last='drop' to leave those rows out, or last='pad' to fill the step up."
    return ShortStepError(f"{problem} {remedy}", problem)
