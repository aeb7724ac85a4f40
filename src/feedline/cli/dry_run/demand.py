"""Which blocks a node needs in an epoch, and from when to when."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from feedline.cli.dry_run.blocks import Blocks
from feedline.cli.dry_run.nodes import Node
from feedline.native import Ints

_AT_ONCE = 1 << 19
_NEVER = 2**62


class Demand(NamedTuple):
    """A node's blocks, with the steps of their first and last use."""

    blocks: Ints
    firsts: np.ndarray
    lasts: np.ndarray
    weights: np.ndarray  # how many blocks each stands for: over 1 where a sample has missed some

    def total(self, sizes: Ints) -> int:
        return round(float(self.weights @ sizes[self.blocks]))

    def held(self, sizes: Ints) -> tuple[np.ndarray, np.ndarray]:
        """Steps, and from each on the size of the blocks that have been used and will be again."""
        steps, slots = np.unique(np.concatenate([self.firsts, self.lasts + 1]), return_inverse=True)
        amounts = self.weights * sizes[self.blocks]
        return steps, np.bincount(slots, np.concatenate([amounts, -amounts]), len(steps)).cumsum()

    def among(self, first: int, stop: int) -> "Demand":
        own = slice(*np.searchsorted(self.blocks, [first, stop]))
        return Demand(self.blocks[own], self.firsts[own], self.lasts[own], self.weights[own])

    def peak(self, sizes: Ints) -> int:
        return round(float(self.held(sizes)[1].max(initial=0)))


def scattered(total: int, count: int) -> Ints:
    """One number from each of `count` equal stretches of 0..total-1. A fixed stride could fall in step with lanes."""
    if count >= total:
        return np.arange(total)
    length, longer = divmod(total, count)
    numbers = np.arange(count)
    offsets = np.random.default_rng(0).integers(length + (numbers < longer))
    chosen: Ints = numbers * length + np.minimum(numbers, longer) + offsets
    return chosen


class Needs(NamedTuple):
    whole: Demand
    by_pass: list[Demand]  # in each source's first pass and in its second, as the first may be nearly over

    def peak_within_a_pass(self, sizes: Ints, source_firsts: Ints) -> int:
        """Blocks that wait for a source's next pass are left out."""
        spans = pairwise(source_firsts)
        by_source = (max(demand.among(*span).peak(sizes) for demand in self.by_pass) for span in spans)
        return min(sum(by_source), self.whole.peak(sizes))


def needs_of(node: Node, blocks: Blocks, epoch: int, most_rows: int, bar: Any) -> Needs:
    """From all its rows, or if there are over `most_rows` from an even sample."""
    whole, *by_pass = (_Tally(len(blocks)) for _ in range(3))
    first_passes = np.full(len(blocks.sources), _NEVER)
    sample = scattered(node.rows, most_rows) if most_rows < node.rows else None
    count = min(most_rows, node.rows)
    for start in range(0, count, _AT_ONCE):
        numbers = np.arange(start, min(start + _AT_ONCE, count))
        positions, steps = node.at(numbers if sample is None else sample[numbers])
        items, read, passes = blocks.read_at(positions, epoch)
        steps, sources = steps[items], blocks.source_of[read]
        whole.add(read, steps)
        np.minimum.at(first_passes, sources, passes)
        passes = passes - first_passes[sources]
        for number, tally in enumerate(by_pass):
            tally.add(read[passes == number], steps[passes == number])
        bar.update(len(numbers))
    fraction = count / node.rows
    return Needs(whole.demand(blocks.firsts, fraction), [tally.demand(blocks.firsts, fraction) for tally in by_pass])


class _Tally:
    """How often each block is read, and in which steps first and last."""

    def __init__(self, blocks: int) -> None:
        self._hits, self._firsts, self._lasts = np.zeros(blocks, np.int64), np.full(blocks, _NEVER), np.full(blocks, -1)

    def add(self, blocks: Ints, steps: Ints) -> None:
        np.add.at(self._hits, blocks, 1)
        np.minimum.at(self._firsts, blocks, steps)
        np.maximum.at(self._lasts, blocks, steps)

    def demand(self, source_firsts: Ints, fraction: float) -> Demand:
        seen = np.flatnonzero(self._hits)
        demand = Demand(seen, self._firsts[seen], self._lasts[seen], np.ones(len(seen)))
        return _corrected(demand, self._hits[seen], source_firsts, fraction) if fraction < 1 and len(seen) else demand


def _corrected(demand: Demand, hits: Ints, source_firsts: Ints, fraction: float) -> Demand:
    """A sample misses some blocks, and the first and last uses of the others. Each source is judged on its own."""
    gaps, weights = (demand.lasts - demand.firsts) / np.maximum(hits - 1, 1), demand.weights.copy()
    for first, stop in pairwise(source_firsts):
        own = slice(*np.searchsorted(demand.blocks, [first, stop]))
        once, twice = hits[own] == 1, int((hits[own] == 2).sum())
        if singles := int(once.sum()):
            # Chao and Lin's estimate of the unseen, for a sample without replacement. They are like those seen once.
            weights[own][once] += singles / (2 * twice + singles * fraction / (1 - fraction))
            gaps[own][once] = gaps[own][~once].mean() if not once.all() else 0
        weights[own] *= min((stop - first) / max(weights[own].sum(), 1), 1)  # no more blocks than the source has
    firsts, lasts = np.maximum(demand.firsts - gaps, 0), np.minimum(demand.lasts + gaps, demand.lasts.max())
    return Demand(demand.blocks, firsts.round(), lasts.round(), weights)
