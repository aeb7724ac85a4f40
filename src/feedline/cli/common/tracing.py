"""Following a run's order without reading any row, for `order`, `plan` and `prepare`.

`NodeRows` gives the positions that one node reads. `trace` follows positions down a pipeline to the rows that its
samplers choose among, which are stored rows or packs.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from feedline.dataset.base import Dataset
from feedline.dataset.combined import Combined
from feedline.dataset.request import Epochs
from feedline.dataset.views import Reordered, Transformed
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
    """A leaf is a stage at which the tracing ends, since its rows are its own. Reports call it a source."""

    name: str  # a mixture's for it, or else its path
    dataset: Dataset


def leaves_of(ds: Dataset, name: str = "") -> list[Leaf]:
    if isinstance(ds, Reordered | Transformed):
        return leaves_of(ds._parent, name)
    if not isinstance(ds, Combined):
        return [Leaf(name or ds._name(), ds)]
    names = [f"{name}/{own}".removeprefix("/") if name or ds._is_named else "" for own in ds._names]
    return [leaf for own, part in zip(names, ds._datasets, strict=True) for leaf in leaves_of(part, own)]


class Traced(NamedTuple):
    """This says which rows of one leaf some of a request's items are."""

    number: int  # in `leaves_of`
    leaf: Dataset
    items: Ints
    rows: Ints
    passes: Epochs


def trace(ds: Dataset, positions: Ints, epochs: Epochs) -> tuple[Ints, Ints]:
    """Returns each position's leaf, by number, and its row there."""
    leaves, rows = np.zeros((2, len(positions)), np.int64)
    for found in traced(ds, positions, epochs):
        leaves[found.items], rows[found.items] = found.number, found.rows
    return leaves, rows


def traced(ds: Dataset, positions: Ints, epochs: Epochs) -> Iterator[Traced]:
    if isinstance(ds, Reordered):
        yield from traced(ds._routed_to, *ds._route(positions, epochs))
    elif isinstance(ds, Transformed):
        yield from traced(ds._parent, positions, epochs)
    elif isinstance(ds, Combined):
        firsts = np.cumsum([0, *(len(leaves_of(part)) for part in ds._datasets)]).tolist()
        for part, items, rows, passes in ds._routes(positions, epochs):
            for found in traced(ds._datasets[part], rows, passes):
                yield found._replace(number=firsts[part] + found.number, items=items[found.items])
    else:
        yield Traced(0, ds, np.arange(len(positions)), positions, epochs)
