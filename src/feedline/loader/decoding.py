"""Choosing where decoded blocks are kept, from how many of them the order has in play."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from feedline.dataset.base import Dataset
from feedline.dataset.sampled import Sampled
from feedline.dataset.selected import Selected, Sliced
from feedline.dataset.split import SplitPart
from feedline.formats.fetched import SMALL_SOURCE, DecodedBlocks, Use
from feedline.loader.feed import Feed, fetched_blocks_in
from feedline.order.sequential import FullScan
from feedline.storage.blocks import memory_budget

_SPARSE = 32  # a view that keeps less than one row in so many is cheaper to read row by row


class WorkingSet(NamedTuple):
    source: DecodedBlocks
    size: int  # bytes, in this process
    stage: Dataset | None  # the one that decides the order, unless rows are read as they are stored
    is_scattered: bool  # whether all blocks are in play at once
    is_sparse: bool


class Choice(NamedTuple):
    play: WorkingSet
    use: Use
    fits: bool  # in memory


def room_in_memory() -> int:
    """The rest of the budget is for what is being decoded or let go of."""
    return memory_budget().limit // 2


def place_decoded_blocks(feed: Feed) -> list[Choice]:
    """Tells each decoded source how this feed will read it. The smallest needs get memory first."""
    plays: dict[DecodedBlocks, WorkingSet] = {}
    if any(isinstance(source, DecodedBlocks) for source in feed.fetched_blocks()):
        for play in _in_play(feed.dataset, feed):
            plays[play.source] = max(plays.get(play.source, play), play, key=lambda each: each.size)
    choices, room = [], room_in_memory()
    for play in sorted(plays.values(), key=lambda play: play.size):
        fits = play.size <= room
        choices.append(choice := Choice(play, _use(play, fits, feed.workers is not None), fits))
        room -= play.size * (choice.use in ("memory", "all"))
        play.source.expect(choice.use, play.size)
    return choices


def _use(play: WorkingSet, fits: bool, has_workers: bool) -> Use:
    source, has_cache = play.source, play.source.disk_fetcher.on_disk
    if source.takes_rows and (play.is_sparse or not (fits or (has_cache and not play.is_scattered))):
        return "rows"
    # Lance downloads for itself, so only decoded blocks can serve the node's other ranks and later epochs.
    is_download = source.takes_rows and source.is_remote
    is_shared = has_workers and source.fetched_sizes.sum() > SMALL_SOURCE  # or each worker would decode every block
    if has_cache and (is_download or is_shared or not (fits or play.stage is None)):
        return "cache"
    return "all" if fits and play.is_scattered else "memory"


def _in_play(
    dataset: Dataset, feed: Feed, stage: Dataset | None = None, is_sparse: bool = False
) -> Iterator[WorkingSet]:
    stage = stage or (dataset if _reorders(dataset) else None)
    if inputs := dataset._inputs():
        for _, child in inputs:
            yield from _in_play(child, feed, stage, is_sparse or _is_sparse(dataset, child))
        return
    for source in fetched_blocks_in(dataset):
        if isinstance(source, DecodedBlocks):
            blocks = _blocks_in_play(stage, feed) * _blocks_in_one(stage, source)
            size = min(math.ceil(blocks * source.block_size), int(source.fetched_sizes.sum()))
            yield WorkingSet(source, size, stage, stage is not None and not stage._lanes, is_sparse)


def _reorders(dataset: Dataset) -> bool:
    if isinstance(dataset, Selected):
        return not dataset._rising
    return isinstance(dataset, Sampled) and type(dataset._sampler) is not FullScan


def _blocks_in_play(stage: Dataset | None, feed: Feed) -> float:
    """One more than are being read, since the next must be decoded meanwhile."""
    if stage is None:
        return 2
    if stage._lanes:
        return math.ceil(stage._lanes / min(feed.dealer.world_size, feed.dealer.lanes or 1)) + 1
    return _blocks_drawn_on(stage._parent if isinstance(stage, Sampled) else stage)


def _blocks_in_one(stage: Dataset | None, source: DecodedBlocks) -> float:
    """A block of packed rows draws on several of the source's."""
    if isinstance(stage, Sampled) and any(each._joins_rows for each in stage._stages()):
        return len(source.fetched_sizes) / max(stage._parent._layout.blocks, 1) + 1
    return 1


def _blocks_drawn_on(dataset: Dataset) -> float:
    """Only a slice is sure to leave whole blocks out."""
    return dataset._by_block()._layout.blocks + 1 if isinstance(dataset, Sliced) else 2.0**62


def _is_sparse(view: Dataset, parent: Dataset) -> bool:
    if isinstance(view, Sliced):
        return abs(view._range.step) > _SPARSE
    if not isinstance(view, Selected | SplitPart) or len(view) * _SPARSE >= len(parent):
        return False
    return len(view) * _SPARSE < view._by_block()._layout.blocks * len(parent) / parent._layout.blocks
