"""The order of a mixture: which source each position draws from, and which of that source's draws it is.

The run is cut into segments wherever an epoch ends or the weights change. A segment has an exact count for each source,
spread evenly over it by `native.interleave`. A source is read on and on, pass after pass: its draw d is position d %
rows of pass d // rows.

1. The sources are sorted by name, and their weights become the smallest integers in proportion. A float counts as a
   fraction with a denominator of up to 10^6 if one equals it, and otherwise as its shortest decimal. Only a total of
   over 2^62 is scaled down, rounding up.
2. `shares.apportion` says how many rows each source has given after t rows of a phase, in which the weights are
   constant. It halves the list of sources again and again, and rounds each half to the nearest row.
3. A source's count in a segment is the difference between those numbers at the segment's two ends.
4. Within a segment, each lane sends its positions down the same binary tree of halves. Each split is a Bresenham line
   with a keyed phase, which steps by the golden ratio from lane to lane. The lanes of the right half are rotated to
   begin where those of the left half end. So a source's draws in a segment are consecutive, and each of its lanes lies
   in one lane of the mixture.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from feedline import native
from feedline._lazy import Recent, cached_property
from feedline.native import Ints, permute
from feedline.native.twin import split_lane
from feedline.order.grouping import groups
from feedline.order.keys import derive_key, subkeys
from feedline.order.layout import cumulative
from feedline.order.shares import apportion

_SHUFFLED_TURNS = 4096  # turns of a lane that are shuffled together; about a block, so that reads stay local


class Recipe(NamedTuple):
    """A recipe holds all that decides a mixture's order, beside its sources, which are listed by name."""

    epoch_size: int
    schedule: list[tuple[int, list[int]]]  # (first row of the run, weights)
    seed: int
    lanes: int
    group_size: int  # rows drawn together from one source; every row count here is a multiple of it


class Draws(NamedTuple):
    """This is the set of a source's draws that have been used: all below `top`, except for `gaps`.

    A draw is one row that a mixture takes from a source, and draws are numbered from 0. Lanes run a few rows apart, so
    some draws below the highest used one may still be waiting. `top` is one more than the highest, and `gaps` lists
    those that wait. So a source that has given draws 0, 1, 2 and 4 has `top` 5 and `gaps` [3].
    """

    top: int = 0
    gaps: tuple[int, ...] = ()

    @classmethod
    def of_lanes(cls, counts: Sequence[int]) -> "Draws":
        """Returns the draws used, given how many each lane has used. Draw d is in lane d % len(counts)."""
        lanes = len(counts)
        top = max((count - 1) * lanes + lane + 1 if count else 0 for lane, count in enumerate(counts))
        gaps = (gap for lane, count in enumerate(counts) for gap in range(count * lanes + lane, top, lanes))
        return cls(top, tuple(sorted(gaps)))

    @property
    def used(self) -> int:
        return self.top - len(self.gaps)

    def then(self, more: "Draws") -> "Draws":
        """Returns the draws used after also using `more`, which numbers the unused draws from 0."""
        gaps, shift = self.gaps, self.used
        left_open = (gaps[gap] if gap < len(gaps) else shift + gap for gap in more.gaps)
        return Draws(max(self.top, shift + more.top), (*left_open, *gaps[more.top :]))

    def upcoming(self, numbers: Ints, rows: int) -> tuple[Ints, int | Ints]:
        """Returns the position and pass of unused draws, numbered from 0. A pass that all share is given once."""
        first = self.gaps[0] if self.gaps else self.top
        first_pass, offset = divmod(first, rows)
        places = numbers + (offset + self.used - first)
        if self.gaps:
            filling = numbers < len(self.gaps)
            places[filling] = np.array([gap - first + offset for gap in self.gaps])[numbers[filling]]
        if places.max() < rows:
            return places, first_pass
        passes, positions = np.divmod(places, rows)
        return positions, passes + first_pass


class Start(NamedTuple):
    """This says where a recipe takes over from an earlier one."""

    epoch: int
    position: int
    row: int  # of the run; earlier epochs may have had another size
    draws: list[Draws]


class _Segment(NamedTuple):
    position: int  # its first, in the epoch
    starts: Ints  # running totals of its groups, by source
    key: int
    draws: list[Draws]  # before it
    tops: Ints | None  # the same as an array, if they have no gaps and fit in one


class Mixing:
    """This computes the order of a recipe, from the start of the run or from a remix."""

    def __init__(self, recipe: Recipe, start: Start | None = None) -> None:
        self.recipe = recipe
        self.start = start or Start(0, 0, 0, [Draws()] * len(recipe.schedule[0][1]))
        first = bisect_right([row for row, _ in recipe.schedule], self.start.row) - 1
        self._first_rows = [max(row, self.start.row) for row, _ in recipe.schedule[first:]]
        self._weights = [weights for _, weights in recipe.schedule[first:]]
        self._lanes = recipe.lanes if recipe.group_size == 1 else 1
        self._segments: Recent[_Segment] = Recent()

    def row_of(self, epoch: int, position: int) -> int:
        """Counts the rows from the start of the run to a position."""
        return self.start.row + (epoch - self.start.epoch) * self.recipe.epoch_size + position - self.start.position

    def route(self, epoch: int, positions: Ints) -> Iterator[tuple[int, Ints, Draws, Ints]]:
        """Yields each source, the items that it serves, its earlier draws, and the numbers of the new ones."""
        size, cuts = self.recipe.group_size, self._cuts(epoch)
        if len(cuts) == 2:
            by_segment = iter([(0, np.arange(len(positions)))])
        else:
            by_segment = groups(np.searchsorted(cuts, positions, side="right") - 1)
        for number, items in by_segment:
            segment = self._segment(epoch, cuts[number], cuts[number + 1])
            places = (positions if len(cuts) == 2 else positions[items]) - segment.position
            whole_groups = places if size == 1 else places // size
            sources, numbers = native.interleave(whole_groups, segment.starts, self._lanes, segment.key)
            if size > 1:
                numbers = numbers * size + places % size
            for source, served in groups(sources):
                yield source, items[served], segment.draws[source], numbers[served]

    def route_all(self, epoch: int, positions: Ints, lengths: Ints) -> tuple[Ints, Ints, Ints] | None:
        """Returns each item's source, and its position and pass there, in a time that does not grow with the sources.

        None where only `route` can tell: with groups, with gaps in the draws, or across segments.
        """
        cuts = self._cuts(epoch)
        number = bisect_right(cuts, int(positions.min())) - 1
        segment = self._segment(epoch, cuts[number], cuts[number + 1])
        if segment.tops is None or self.recipe.group_size > 1 or positions.max() >= cuts[number + 1]:
            return None
        sources, numbers = native.interleave(positions - segment.position, segment.starts, self._lanes, segment.key)
        passes, places = np.divmod(segment.tops[sources] + numbers, lengths[sources])
        return sources, places, passes

    def draws_before(self, epoch: int, position: int) -> list[Draws]:
        """Returns the draws that each source has used before a position."""
        size, cuts = self.recipe.group_size, self._cuts(epoch)
        number = bisect_right(cuts, position) - 1
        if position == cuts[number]:
            return self._draws_at(self.row_of(epoch, position))
        segment = self._segment(epoch, cuts[number], cuts[number + 1])
        whole_groups, rest = divmod(position - segment.position, size)
        used = [Draws.of_lanes(counts) for counts in self._turns_taken(segment, whole_groups)]
        if size > 1:
            (current,), _ = native.interleave(np.array([whole_groups]), segment.starts, 1, segment.key)
            used = [Draws(draws.top * size + rest * int(source == current)) for source, draws in enumerate(used)]
        return [before.then(more) for before, more in zip(segment.draws, used, strict=True)]

    def rows_before(self, names: Sequence[str], epoch: int, position: int) -> dict[str, int]:
        return {name: draws.used for name, draws in zip(names, self.draws_before(epoch, position), strict=True)}

    def _turns_taken(self, segment: _Segment, count: int) -> list[list[int]]:
        """Counts how many of a segment's first `count` places each source has taken, in each of its lanes."""
        starts, lanes = segment.starts.tolist(), self._lanes
        taken = [[0] * lanes for _ in starts[1:]]
        pending = [(0, len(taken), lane, (count + lanes - 1 - lane) // lanes) for lane in range(lanes)]
        while pending:
            low, high, lane, turns = pending.pop()
            if high - low == 1:
                taken[low][lane] = turns
            elif turns:
                middle, left, right_lane = split_lane(starts, low, high, lanes, lane, turns, segment.key)
                pending += [(low, middle, lane, left), (middle, high, right_lane, turns - left)]
        return taken

    def _cuts(self, epoch: int) -> list[int]:
        """Returns the positions at which an epoch's segments begin, and then its size."""
        size, first_row = self.recipe.epoch_size, self.row_of(epoch, 0)
        later = self._first_rows[bisect_right(self._first_rows, first_row) :]
        return [0, *(row - first_row for row in later[: bisect_right(later, first_row + size - 1)]), size]

    def _segment(self, epoch: int, position: int, stop: int) -> _Segment:
        def plan() -> _Segment:
            before, after = (self._draws_at(self.row_of(epoch, end)) for end in (position, stop))
            counts = np.array([late.used - early.used for early, late in zip(before, after, strict=True)])
            key = derive_key("mix", self.recipe.seed, epoch, position)
            is_plain = all(not draws.gaps and draws.top < 2**62 for draws in before)
            tops = np.array([draws.top for draws in before]) if is_plain else None
            return _Segment(position, cumulative(counts // self.recipe.group_size), key, before, tops)

        return self._segments.get((epoch, position), plan)

    def _draws_at(self, row: int) -> list[Draws]:
        """Returns the draws that each source has used at a row where two segments meet."""
        phase = bisect_right(self._first_rows, row) - 1
        return self._after(self._draws_at_phases[phase], phase, row)

    @cached_property
    def _draws_at_phases(self) -> list[list[Draws]]:
        draws = [self.start.draws]
        for phase, row in enumerate(self._first_rows[1:]):
            draws.append(self._after(draws[-1], phase, row))
        return draws

    def _after(self, draws: Sequence[Draws], phase: int, row: int) -> list[Draws]:
        """Returns the draws used at a row of a phase, given those at the phase's start."""
        size = self.recipe.group_size
        counts = apportion((row - self._first_rows[phase]) // size, self._weights[phase])
        return [before.then(Draws(count * size)) for before, count in zip(draws, counts, strict=True)]


def reshuffled(positions: Ints, rows: int, lanes: int | None, epoch: int) -> Ints:
    """Permutes a fixed subset anew for each epoch. With lanes, a row stays in its lane and near its place."""
    key = derive_key("subset", epoch)
    if lanes is None:
        return permute(positions, rows, key)
    turns, lane = np.divmod(positions, lanes)
    firsts = turns - turns % _SHUFFLED_TURNS
    sizes = np.minimum(_SHUFFLED_TURNS, (rows + lanes - 1 - lane) // lanes - firsts)
    moved: Ints = (firsts + permute(turns - firsts, sizes, subkeys(key, firsts * lanes + lane))) * lanes + lane
    return moved
