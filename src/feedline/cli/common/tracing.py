"""Following a run's order without reading any row, for `order`, `plan` and `prepare`.

`NodeRows` gives the positions that one node reads. `leaf_rows` follows positions down a pipeline to the rows that its
samplers choose among, which are stored rows or packs.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from feedline.dataset.pipeline import name_of, trace
from feedline.dataset.stage import Epochs, Stage
from feedline.loader.schedule import Schedule
from feedline.native import Ints, locate
from feedline.order.grouping import groups
from feedline.order.layout import cumulative
from feedline.order.steps import Cursor


class NodeRows:
    """This numbers the rows that one node reads in an epoch. Ranks are numbered node by node.

    Its share of the whole steps of each size comes first, and then its share of a short last step.
    """

    def __init__(self, schedule: Schedule, epoch: int, number: int, nodes: int) -> None:
        self._nodes, sharding = nodes, schedule.sharding
        self._ranges = list(schedule.timeline.ranges_to_epoch_end(Cursor(0, epoch, 0)))
        whole_steps = [each.steps - (each.last_size < each.size) for each in self._ranges]
        # In a whole step, neighbouring ranks hold together what one rank in their place would. Not so in a short one.
        self._sharding = replace(sharding, rank=number, world_size=nodes, batch_size=None)
        last, per_node = self._ranges[-1], sharding.world_size // nodes
        ranks = range(number * per_node, (number + 1) * per_node) if last.last_size < last.size else ()
        start = last.stop - last.last_size
        tails = (replace(sharding, rank=rank).positions(start, last.stop, last.size) for rank in ranks)
        self._tail = np.concatenate([np.empty(0, np.int64), *tails])
        shares = [steps * each.size // nodes for steps, each in zip(whole_steps, self._ranges, strict=True)]
        self._starts = cumulative(np.array([*shares, len(self._tail)]))
        self._first_steps = cumulative(np.array(whole_steps))
        self.rows = int(self._starts[-1])

    def walk(self, at_once: int) -> Iterator[Ints]:
        """Yields the node's positions, in the order in which it reads them."""
        for start in range(0, self.rows, at_once):
            yield self.at(np.arange(start, min(start + at_once, self.rows)))[0]

    def at(self, numbers: Ints) -> tuple[Ints, Ints]:
        """Returns the position, and the step of the epoch, of each of the node's rows that has one of these numbers."""
        positions, steps = np.empty((2, len(numbers)), np.int64)
        parts, offsets = locate(self._starts, numbers)
        for part, items in groups(parts):
            if part == len(self._ranges):
                positions[items], steps[items] = self._tail[offsets[items]], self._first_steps[part]
                continue
            each = self._ranges[part]
            within, slots = np.divmod(offsets[items], each.size // self._nodes)
            positions[items] = self._positions_in_steps(each.start.position + within * each.size, slots, each.size)
            steps[items] = self._first_steps[part] + within
        return positions, steps

    def _positions_in_steps(self, starts: Ints, slots: Ints, size: int) -> Ints:
        """Returns the position in each slot of the node's share. Steps that begin in one lane are divided alike."""
        positions = starts.copy()
        for lane, items in groups(starts % (self._sharding.lanes or 1)):
            positions[items] += self._sharding.positions(lane, lane + size, size)[slots[items]] - lane
        return positions


class Leaf(NamedTuple):
    """A leaf is a stage whose rows are its own, so stored rows or packs. Reports call it a source."""

    name: str  # a mixture's for it, or else its path
    stage: Stage
    path: tuple[int, ...]  # the input that leads to it at each mix or concat


def leaves_of(stage: Stage, name: str = "", path: tuple[int, ...] = ()) -> list[Leaf]:
    if stage.makes_rows:
        return [Leaf(name or name_of(stage), stage, path)]
    if not stage.input_names:
        return leaves_of(stage.inputs[0], name, path)
    names = [f"{name}/{own}".removeprefix("/") if name or stage.names_rows else "" for own in stage.input_names]
    return [leaf for n, each in enumerate(stage.inputs) for leaf in leaves_of(each, names[n], (*path, n))]


def leaf_rows(stage: Stage, positions: Ints, epochs: Epochs) -> tuple[Ints, Ints]:
    """Returns each position's leaf, by its number in `leaves_of`, and its row there."""
    numbers = {leaf.path: number for number, leaf in enumerate(leaves_of(stage))}
    leaves, rows = np.zeros((2, len(positions)), np.int64)
    for traced in trace(stage, positions, epochs, into_packs=False):
        leaves[traced.items], rows[traced.items] = numbers[traced.path], traced.rows
    return leaves, rows
