"""Which blocks a rank needs at once, and from that, where a loader has decoded blocks kept.

Both follow from the pipeline and the sharding alone. No data is read, and no source is changed.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from feedline.dataset.stage import Stage
from feedline.order.steps import Sharding
from feedline.storage.blocks import SMALL_SOURCE, FetchedBlocks, Placements, Use, memory_budget


class WorkingSet(NamedTuple):
    """A working set is the blocks of one source that a rank needs at once."""

    source: FetchedBlocks
    size: int  # in bytes, once they are fetched
    order: Stage | None  # the last stage that reorders the source's rows, if any does
    shuffle: Stage | None  # the last that is known to shuffle them
    is_sparse: bool  # whether few of a block's rows are read

    @property
    def is_scattered(self) -> bool:
        """Tells whether all blocks are needed at once."""
        return self.order is not None and not self.order.traits.lanes

    @property
    def is_shuffled(self) -> bool:
        """Tells whether a shuffle is what decides the order."""
        return self.order is not None and self.order is self.shuffle

    def blocks_on_node(self, nodes: int) -> float:
        """Returns how many blocks the shuffle makes each of so many nodes need at once."""
        assert self.shuffle
        blocks, (input,) = int(np.count_nonzero(self.source.fetched_sizes)), self.shuffle.inputs
        if not input.traits.varies_by_epoch:  # a view may keep only some of them
            blocks = min(blocks, input.by_block().layout.blocks)
        return min(blocks, max(lanes / nodes, 1)) if (lanes := self.shuffle.traits.lanes) else blocks


def working_set(stage: Stage, sharding: Sharding) -> list[WorkingSet]:
    """Returns a rank's working set in each source that has blocks to fetch, once for each way in which it is read."""
    found = []
    for source, path in _paths(stage, []):
        accesses = [(each, each.access()) for each in path]
        order = next((each for each, access in accesses if access.reorders), None)
        shuffle = next((each for each, access in accesses if access.shuffles), None)
        is_sparse = any(access.is_sparse for _, access in accesses)
        size = min(math.ceil(_blocks_at_once(order, source, sharding) * source.block_size), source.total)
        found.append(WorkingSet(source, size, order, shuffle, is_sparse))
    return found


def _paths(stage: Stage, above: list[Stage]) -> Iterator[tuple[FetchedBlocks, list[Stage]]]:
    """Yields the blocks of each source that has any to fetch, with the stages that lead to it."""
    if stage.makes_rows and stage.traits.packs_online:  # its lanes read for themselves
        return
    if stage.source and (blocks := stage.source.fetched_blocks()):
        yield blocks, above
    for each in stage.inputs:
        yield from _paths(each, [*above, stage])


def _blocks_at_once(order: Stage | None, source: FetchedBlocks, sharding: Sharding) -> float:
    """Counts the source's blocks that are being read, and the next, which is fetched meanwhile."""
    if order is None:
        return 2
    (input,) = order.inputs
    if lanes := order.traits.lanes:
        blocks = math.ceil(lanes / min(sharding.world_size, sharding.lanes or 1)) + 1
    elif input.access().is_range:
        blocks = input.by_block().layout.blocks + 1
    else:
        return 2.0**62
    if order.traits.packs or order.traits.is_bucketed:  # a block of those draws on several of the source's
        return blocks * (len(source.fetched_sizes) / max(input.layout.blocks, 1) + 1)
    return blocks


# Where decoded blocks are kept


class Choice(NamedTuple):
    """A choice says how a loader reads one source whose blocks are decoded."""

    working_set: WorkingSet
    use: Use
    fits: bool  # in memory


def room_in_memory() -> int:
    """Returns how many bytes all working sets may take. The rest of the budget is for what is being decoded."""
    return memory_budget().limit // 2


def choose_uses(working_sets: list[WorkingSet], has_workers: bool) -> list[Choice]:
    """Chooses how a loader reads each of its decoded sources. The smallest working sets get memory first."""
    largest: dict[FetchedBlocks, WorkingSet] = {}
    for found in working_sets:
        if found.source.is_decoded:
            largest[found.source] = max(largest.get(found.source, found), found, key=lambda each: each.size)
    choices, room = [], room_in_memory()
    for found in sorted(largest.values(), key=lambda each: each.size):
        fits = found.size <= room
        choices.append(choice := Choice(found, _use(found, fits, has_workers), fits))
        room -= found.size * (choice.use in ("memory", "all"))
    return choices


def placements_for(choices: list[Choice]) -> Placements:
    """Returns a loader's own placement for each decoded source."""
    return {found.source: found.source.place(use, found.size) for found, use, _ in choices}


def _use(found: WorkingSet, fits: bool, has_workers: bool) -> Use:
    source, has_cache = found.source, found.source.fetcher.on_disk
    has_room_for_blocks = fits or (has_cache and not found.is_scattered)
    if source.takes_rows and (found.is_sparse or not has_room_for_blocks):
        return "rows"
    # Lance downloads for itself, so only decoded blocks can serve the node's other ranks and later epochs.
    is_download = source.takes_rows and source.is_remote
    is_shared = has_workers and source.total > SMALL_SOURCE  # or each worker would decode every block
    outgrows_memory = not fits and found.order is not None
    if has_cache and (is_download or is_shared or outgrows_memory):
        return "cache"
    return "all" if fits and found.is_scattered else "memory"
