"""How many steps one read covers.

Each return to the GIL can cost 5 ms beside a busy trainer, and each read has fixed costs. So a read covers as many
steps as fit in a few megabytes, past which it gains little. A caller that is slower than the reads gets fewer and
larger ones, since each of a read's turns at the GIL interrupts it.
"""

from typing import NamedTuple

from feedline.loader.feed import Feed

_BYTES = 8 << 20
_MOST_BYTES = 32 << 20  # for a busy caller, and where the rows are largest
_MOST_ROWS = 1 << 15
_MOST_POSITIONS = 1 << 20  # over all ranks, since lanes are sorted over the global batch
_CPU_SECONDS = 0.05
_SECONDS = 0.5
_MOST_GROWTH = 4  # at a time, in case later rows are larger


class Cost(NamedTuple):
    """What a read took."""

    steps: int
    bytes: int
    cpu_seconds: float
    seconds: float


class ReadSize:
    """It starts at one step, and is learnt from the reads so far."""

    def __init__(self, feed: Feed) -> None:
        largest_rows = max(source.largest_rows() for source in feed.dataset._sources_read())
        most_rows = min(_MOST_ROWS, _MOST_BYTES // max(largest_rows, 1))
        self._most_positions = min(most_rows * feed.dealer.world_size, _MOST_POSITIONS)
        self._steps = 1

    def steps(self, step_size: int) -> int:
        return min(self._steps, self._most_positions // step_size)

    def learn(self, cost: Cost, caller_is_busy: bool) -> None:
        load = max(
            cost.bytes / (_MOST_BYTES if caller_is_busy else _BYTES),
            cost.cpu_seconds / _CPU_SECONDS,
            cost.seconds / _SECONDS,
            1 / _MOST_GROWTH,
        )
        fitting = max(int(cost.steps / load), 1)
        # An epoch's short last read is no reason to shrink.
        self._steps = fitting if fitting < cost.steps else max(self._steps, fitting)
