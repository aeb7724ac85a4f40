"""Choosing where a loader keeps decoded blocks, from how many of them its order needs at once."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from feedline.dataset.base import Dataset
from feedline.dataset.sampled import Sampled
from feedline.dataset.selected import Selected, Sliced
from feedline.dataset.split import SplitPart
from feedline.loader.batches import LoaderSetup, fetched_blocks_in
from feedline.order.shuffles import FullScan
from feedline.storage.blocks import SMALL_SOURCE, FetchedBlocks, Use, memory_budget

_SPARSE = 32  # a view that keeps less than one row in so many is cheaper to read row by row


class WorkingSet(NamedTuple):
    """The decoded blocks of one source that a rank needs at once."""

    source: FetchedBlocks
    size: int  # bytes, in this process
    stage: Dataset | None  # the one that decides the order, unless rows are read as they are stored
    is_scattered: bool  # whether all blocks are needed at once
    is_sparse: bool


class Choice(NamedTuple):
    """How a loader reads one decoded source."""

    working_set: WorkingSet
    use: Use
    fits: bool  # in memory


def room_in_memory() -> int:
    """Returns how many bytes all working sets may take.

    The rest of the budget is for what is being decoded or let go of.
    """
    return memory_budget().limit // 2


def with_placements(setup: LoaderSetup) -> LoaderSetup:
    """Returns the setup with its own placement for each decoded source. The sources themselves do not change."""
    placements = {each.source: each.source.place(use, each.size) for each, use, _ in choose_uses(setup)}
    return setup._replace(placements=placements)


def choose_uses(setup: LoaderSetup) -> list[Choice]:
    """Chooses how a setup reads each of its decoded sources. The smallest working sets get memory first."""
    largest: dict[FetchedBlocks, WorkingSet] = {}
    if any(source.is_decoded for source in setup.fetched_blocks()):
        for found in _working_sets(setup.dataset, setup):
            largest[found.source] = max(largest.get(found.source, found), found, key=lambda each: each.size)
    choices, room = [], room_in_memory()
    for working_set in sorted(largest.values(), key=lambda each: each.size):
        fits = working_set.size <= room
        choices.append(choice := Choice(working_set, _use(working_set, fits, setup.workers is not None), fits))
        room -= working_set.size * (choice.use in ("memory", "all"))
    return choices


def _use(working_set: WorkingSet, fits: bool, has_workers: bool) -> Use:
    source, has_cache = working_set.source, working_set.source.fetcher.on_disk
    has_room_for_blocks = fits or (has_cache and not working_set.is_scattered)
    if source.takes_rows and (working_set.is_sparse or not has_room_for_blocks):
        return "rows"
    # Lance downloads for itself, so only decoded blocks can serve the node's other ranks and later epochs.
    is_download = source.takes_rows and source.is_remote
    is_shared = has_workers and source.fetched_sizes.sum() > SMALL_SOURCE  # or each worker would decode every block
    outgrows_memory = not fits and working_set.stage is not None
    if has_cache and (is_download or is_shared or outgrows_memory):
        return "cache"
    return "all" if fits and working_set.is_scattered else "memory"


def _working_sets(
    dataset: Dataset, setup: LoaderSetup, stage: Dataset | None = None, is_sparse: bool = False
) -> Iterator[WorkingSet]:
    stage = stage or (dataset if _reorders(dataset) else None)
    if inputs := dataset._inputs():
        for _, child in inputs:
            yield from _working_sets(child, setup, stage, is_sparse or _is_sparse(dataset, child))
        return
    for source in fetched_blocks_in(dataset):
        if source.is_decoded:
            blocks = _blocks_at_once(stage, setup) * _blocks_in_one(stage, source)
            size = min(math.ceil(blocks * source.block_size), int(source.fetched_sizes.sum()))
            yield WorkingSet(source, size, stage, stage is not None and not stage._lanes, is_sparse)


def _reorders(dataset: Dataset) -> bool:
    if isinstance(dataset, Selected):
        return not dataset._rising
    return isinstance(dataset, Sampled) and type(dataset._sampler) is not FullScan


def _blocks_at_once(stage: Dataset | None, setup: LoaderSetup) -> float:
    """Returns how many blocks a rank needs at once: those being read, and the next, which is decoded meanwhile."""
    if stage is None:
        return 2
    if stage._lanes:
        return math.ceil(stage._lanes / min(setup.schedule.sharding.world_size, setup.schedule.sharding.lanes or 1)) + 1
    return _blocks_drawn_on(stage._parent if isinstance(stage, Sampled) else stage)


def _blocks_in_one(stage: Dataset | None, source: FetchedBlocks) -> float:
    """Returns how many of a source's blocks one block of a stage draws on, which is several for packed rows."""
    if isinstance(stage, Sampled) and any(each._joins_rows for each in stage._stages()):
        return len(source.fetched_sizes) / max(stage._parent._layout.blocks, 1) + 1
    return 1


def _blocks_drawn_on(dataset: Dataset) -> float:
    """Returns how many blocks a full shuffle of a dataset may read.

    Only a slice is sure to leave whole blocks out.
    """
    return dataset._by_block()._layout.blocks + 1 if isinstance(dataset, Sliced) else 2.0**62


def _is_sparse(view: Dataset, parent: Dataset) -> bool:
    if isinstance(view, Sliced):
        return abs(view._range.step) > _SPARSE
    if not isinstance(view, Selected | SplitPart) or len(view) * _SPARSE >= len(parent):
        return False
    return len(view) * _SPARSE < view._by_block()._layout.blocks * len(parent) / parent._layout.blocks
