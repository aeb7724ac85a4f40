"""What one node reads in an epoch. Ranks are numbered node by node."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from feedline.loader.feed import Feed
from feedline.native import Ints, locate
from feedline.order.grouping import groups
from feedline.order.layout import cumulative
from feedline.order.timeline import Point


class Node:
    """Its rows are numbered as it reads them: its share of the whole steps of each size, then of a short last step."""

    def __init__(self, feed: Feed, epoch: int, number: int, nodes: int) -> None:
        self._nodes, dealer = nodes, feed.dealer
        self._legs = list(feed.timeline.legs_to_epoch_end(Point(0, epoch, 0)))
        whole_steps = [leg.steps - (leg.last_size < leg.size) for leg in self._legs]
        # In a whole step, neighbouring ranks hold together what one rank in their place would. Not so in a short one.
        self._dealer = replace(dealer, rank=number, world_size=nodes, batch_size=None)
        last, per_node = self._legs[-1], dealer.world_size // nodes
        ranks = range(number * per_node, (number + 1) * per_node) if last.last_size < last.size else ()
        hands = (replace(dealer, rank=rank).deal(last.stop - last.last_size, last.stop, last.size) for rank in ranks)
        self._tail = np.concatenate([np.empty(0, np.int64), *(hand.positions for hand in hands)])
        shares = [steps * leg.size // nodes for steps, leg in zip(whole_steps, self._legs, strict=True)]
        self._starts = cumulative(np.array([*shares, len(self._tail)]))
        self._first_steps = cumulative(np.array(whole_steps))
        self.rows = int(self._starts[-1])

    def walk(self, at_once: int) -> Iterator[Ints]:
        """Its positions, in the order in which it reads them."""
        for start in range(0, self.rows, at_once):
            yield self.at(np.arange(start, min(start + at_once, self.rows)))[0]

    def at(self, numbers: Ints) -> tuple[Ints, Ints]:
        """The position, and the step of the epoch, of each of these among the node's rows."""
        positions, steps = np.empty((2, len(numbers)), np.int64)
        parts, offsets = locate(self._starts, numbers)
        for part, items in groups(parts):
            if part == len(self._legs):
                positions[items], steps[items] = self._tail[offsets[items]], self._first_steps[part]
                continue
            leg = self._legs[part]
            within, slots = np.divmod(offsets[items], leg.size // self._nodes)
            positions[items] = self._dealt(leg.start.position + within * leg.size, slots, leg.size)
            steps[items] = self._first_steps[part] + within
        return positions, steps

    def _dealt(self, starts: Ints, slots: Ints, size: int) -> Ints:
        """Steps that begin in the same lane are dealt alike."""
        positions = starts.copy()
        for lane, items in groups(starts % (self._dealer.lanes or 1)):
            positions[items] += self._dealer.deal(lane, lane + size, size).positions[slots[items]] - lane
        return positions
