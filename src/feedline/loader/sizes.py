"""Batch sizes, and what they demand of the world size and the end of an epoch."""

from collections.abc import Sequence
from typing import Any

from feedline._checks import check_int, schedule_of
from feedline.errors import ConfigError
from feedline.order.dealing import Dealer
from feedline.order.timeline import Point, Timeline

GlobalBatchSize = int | Sequence[tuple[int, int]]

_LARGEST = 2**26


def step_sizes(batch_size: int | None, global_batch_size: Any, world_size: int) -> list[tuple[int, int]]:
    """The global batch size, as a schedule of (first_row, size)."""

    def checked(value: Any) -> int:
        size, unit = check_int("global_batch_size", value, 1, _LARGEST), world_size * (batch_size or 1)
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


def check_pieces(timeline: Timeline, dealer: Dealer, start: Point, pieces: int) -> None:
    """Refuses now any later batch that a sharding could not cut into equal pieces."""
    for leg in timeline.legs(start) if pieces > 1 else ():
        rows = dealer.batch_size * dealer.world_size if dealer.batch_size else leg.size
        if rows % pieces:
            raise ConfigError(
                f"The sharding cuts a batch into {pieces} equal pieces, but a batch has {rows} rows over all "
                f"processes. The next size that divides is {-(-rows // pieces) * pieces}."
            )
        if not dealer.pad and leg.last_size % (pieces * dealer.batches_in(leg.size, leg.last_size)):
            raise ConfigError(
                f"With last='short', epoch {leg.start.epoch} would end on a step of {leg.last_size} rows, whose "
                f"batches the sharding cannot cut into {pieces} equal pieces. "
                "Use last='drop' to leave those rows out, or last='pad' to fill the step up."
            )


def check_tails(timeline: Timeline, dealer: Dealer, start: Point) -> None:
    """Refuses now what would otherwise strand a rank at the end of some later epoch."""
    for leg in timeline.legs(start):
        if dealer.leaves_a_batch_empty(leg.size, leg.last_size):
            raise ConfigError(
                f"With last='short', epoch {leg.start.epoch} would end on a step of {leg.last_size} rows, too "
                f"few to give each of {dealer.world_size} ranks "
                f"{dealer.batches_in(leg.size, leg.last_size)} non-empty batch(es). "
                "Use last='drop' to leave those rows out, or last='pad' to fill the step up."
            )
