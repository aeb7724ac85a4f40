"""Which rows share a batch, from one value for each row.

Each group of consecutive rows is sorted by value, and cut into buckets of like values. A bucket holds a fixed number of
batches, so an epoch's length is fixed too. Each epoch permutes the rows within each bucket, which costs no planning.
"""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from feedline.native import Ints, locate, permute
from feedline.order.keys import derive_key, subkeys
from feedline.order.layout import cumulative
from feedline.order.shares import apportion

LARGEST_BATCH = 2**20

_FEWEST_BATCHES = 2  # in a bucket, or its batch would have the same members in every epoch
_SPREAD = 0.02  # a bucket takes further batches while their values lie within this share of its largest


class Buckets(NamedTuple):
    """This is the plan of a whole dataset. Buckets and batches are numbered through all groups."""

    order: np.ndarray  # the rows bucket by bucket, each as its offset in its group
    row_starts: Ints  # where each bucket begins in `order`, and then the end
    batch_starts: Ints  # each bucket's first batch, and then the number of batches
    largest: np.ndarray  # each bucket's largest value
    group_rows: Ints  # each group's first row, and then the number of rows
    group_batches: Ints  # likewise for batches


class Bucketer(NamedTuple):
    rows: int | None
    budget: float | None
    by_class: bool  # whether only equal values may share a batch
    seed: int

    def plan(self, values: np.ndarray, group_size: int) -> Buckets:
        """Plans the batches, in groups of at most about `group_size` rows. No value may be over the budget."""
        size = _even_group_size(len(values), group_size, None if self.budget else self.rows)
        orders, largest, buckets, firsts = [np.empty(0, np.uint32)], [np.empty(0)], [], [0]
        for start in range(0, len(values), size):
            order = np.argsort(_narrowed(group := values[start : start + size]), kind="stable")
            rising = group[order]
            found = list(self._classes(rising) if self.by_class else self._ranges(rising))
            orders.append(order.astype(np.uint32))
            largest.append(rising[np.cumsum([count for count, _ in found]) - 1].astype(np.float64))
            buckets += found
            firsts.append(len(buckets))
        counts, sizes = np.array(buckets, np.int64).reshape(-1, 2).T
        needed = -(-counts // sizes)
        rows, batches = cumulative(counts), cumulative(needed if self.budget is None else _rounded_up(needed, counts))
        return Buckets(np.concatenate(orders), rows, batches, np.concatenate(largest), rows[firsts], batches[firsts])

    def _classes(self, rising: np.ndarray) -> Iterator[tuple[int, int]]:
        """Yields the rows of each bucket and of its batches, with one bucket for each value."""
        cuts = [0, *(np.flatnonzero(rising[1:] != rising[:-1]) + 1).tolist(), len(rising)]
        return ((stop - start, self._batch_size(float(rising[start]))) for start, stop in pairwise(cuts))

    def _ranges(self, rising: np.ndarray) -> Iterator[tuple[int, int]]:
        """Yields the rows of each bucket and of its batches, cut from the top so only the lowest has a short batch."""
        values, buckets, stop = rising.astype(np.float64), [], len(rising)
        span = float(values[-1] - values[0])
        while stop:
            top = float(values[stop - 1])
            size = self._batch_size(top)
            alike = stop - int(values.searchsorted(top - _SPREAD * min(abs(top), span)))
            count = max(alike // size, _FEWEST_BATCHES) * size
            count = stop if stop - count <= size else count  # what is left would be a lone batch
            buckets.append((count, size))
            stop -= count
        return reversed(buckets)

    def _batch_size(self, largest: float) -> int:
        most = self.rows or LARGEST_BATCH
        if self.budget is None:
            return most
        fitting = math.floor(min(self.budget / (largest or 1), most))
        return max(fitting - (fitting * largest > self.budget), 1)  # a quotient may be rounded up to a whole number

    def sizes(self, plan: Buckets, positions: Ints) -> Ints:
        """Returns the number of rows in the batch at each position, which is the same in every epoch."""
        _, buckets, numbers = self._batches(plan, positions)
        return self._start(plan, buckets, numbers + 1) - self._start(plan, buckets, numbers)

    def members(self, plan: Buckets, positions: Ints, epoch: int, members: Ints) -> tuple[Ints, Ints]:
        """Returns the row that is member `members[i]` of the batch at `positions[i]`, and that row's bucket."""
        groups, buckets, numbers = self._batches(plan, positions)
        keys = subkeys(derive_key("members", self.seed, epoch), buckets)
        places = permute(self._start(plan, buckets, numbers) + members, _spans(plan.row_starts, buckets), keys)
        return plan.group_rows[groups] + plan.order[plan.row_starts[buckets] + places], buckets

    def _batches(self, plan: Buckets, positions: Ints) -> tuple[Ints, Ints, Ints]:
        """Returns each position's group and bucket, and its number among that bucket's batches.

        A group's batches are permuted, so that their sizes come in no order even without a shuffle.
        """
        groups, numbers = locate(plan.group_batches, positions)
        keys = subkeys(derive_key("batches", self.seed), groups)
        batches = plan.group_batches[groups] + permute(numbers, _spans(plan.group_batches, groups), keys)
        return groups, *locate(plan.batch_starts, batches)

    def _start(self, plan: Buckets, buckets: Ints, numbers: Ints) -> Ints:
        """Returns where numbered batches begin in their buckets. Under a budget, they share the rows evenly."""
        counts = _spans(plan.row_starts, buckets)
        if self.budget is None:
            return np.minimum(numbers * (self.rows or 1), counts)
        return numbers * counts // _spans(plan.batch_starts, buckets)


def _even_group_size(rows: int, most: int, batch_size: int | None) -> int:
    """Returns a size of about `most` or less that leaves no tiny last group, and is a whole number of batches."""
    unit, groups = batch_size or 1, max(-(-rows // most), 1)
    return max(-(-rows // (groups * unit)), 1) * unit


def _rounded_up(batches: Ints, rows: Ints) -> Ints:
    """Adds a few batches to the buckets, so that their total divides by a power of two near half its square root.

    Users cannot choose that total, and this way an epoch ends on a whole step for most of the usual step sizes.
    """
    total, spare = int(batches.sum()), rows - batches
    extra = -total % (1 << max(math.isqrt(total).bit_length() - 2, 0))
    return batches + apportion(extra, spare.tolist()) if 0 < extra <= spare.sum() else batches


def _spans(starts: Ints, numbers: Ints) -> Ints:
    sizes: Ints = starts[numbers + 1] - starts[numbers]
    return sizes


def _narrowed(values: np.ndarray) -> np.ndarray:
    """NumPy sorts 16-bit integers by radix, in linear time."""
    fits = values.dtype.kind in "iu" and values.min() >= 0 and values.max() < 2**16
    return values.astype(np.uint16) if fits else values
