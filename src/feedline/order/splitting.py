"""Random, disjoint parts of a dataset, each in stored order, with no table of rows.

The parts are sorted by name, and each in turn takes its rows from those that are left. It goes through the blocks in a
keyed order, and after each block it has its share, rounded down, of the rows so far. `_Cut` says which of a block's
rows those are.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from feedline.native import Ints, locate, mix
from feedline.order.keys import derive_key, subkeys
from feedline.order.layout import Layout, cumulative


class _Cut(NamedTuple):
    """Of `rows[b]` rows of block b, `taken[b]` go to one part and the rest to later ones.

    The smaller side gets one random row from each of as many equal intervals. So the n-th row of either side
    has a closed form, and both sides keep their order.
    """

    rows: Ints
    taken: Ints
    key: int

    def place(self, blocks: Ints, numbers: Ints, is_taken: bool) -> Ints:
        """Returns where the numbered rows of one side lie among the rows of their blocks."""
        rows, taken = self.rows[blocks], self.taken[blocks]
        minority = np.minimum(taken, rows - taken)
        is_minority, intervals = (taken == minority) == is_taken, np.maximum(minority, 1)
        keys = mix(subkeys(self.key, blocks))
        phase = (keys % intervals.astype(np.uint64)).astype(np.int64)
        wide = np.int64 if int(rows.max()) < 2**31 else object  # products of two sizes must not overflow

        majority_interval = ((numbers + 1).astype(wide) * intervals - phase - 1) // np.maximum(rows - minority, 1)
        interval = np.where(is_minority, numbers, np.maximum(majority_interval, 0)).astype(np.int64)
        start, stop = ((((interval + end).astype(wide) * rows + phase) // intervals).astype(np.int64) for end in (0, 1))
        minority_row = start + (mix(subkeys(keys, interval)) % (stop - start).astype(np.uint64)).astype(np.int64)
        majority_row = numbers + interval + (numbers + interval >= minority_row)
        return np.where(minority == 0, numbers, np.where(is_minority, minority_row, majority_row))


class Part(NamedTuple):
    starts: Ints  # running totals of its rows, by block
    cuts: Sequence[_Cut]  # those of the earlier parts, and then its own

    def rows(self, layout: Layout, positions: Ints) -> Ints:
        blocks, numbers = locate(self.starts, positions)
        for depth, cut in enumerate(reversed(self.cuts)):
            numbers = cut.place(blocks, numbers, is_taken=depth == 0)
        return layout.starts[blocks] + numbers


def split(layout: Layout, counts: Sequence[int], seed: int) -> Iterator[Part]:
    """Yields parts of exactly these sizes. Each takes its share of every block, to within a row."""
    order, _ = layout.shuffled(derive_key("split blocks", seed))  # decides which blocks round up
    rows, cuts = layout.sizes, list[_Cut]()
    for count in counts:
        totals = cumulative(rows[order])
        left = max(int(totals[-1]), 1)
        exact = totals if left * count < 2**63 else totals.astype(object)
        taken = np.empty_like(rows)
        taken[order] = np.diff(exact * count // left)
        cuts = [*cuts, _Cut(rows, taken, derive_key("split rows", seed, len(cuts)))]
        yield Part(cumulative(taken), cuts)
        rows = rows - taken
