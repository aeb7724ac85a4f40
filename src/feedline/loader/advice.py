"""Warning, before a run starts, of a shuffle that would fetch the same blocks over and over."""

import math
import os
from collections.abc import Iterator

import numpy as np

from feedline.dataset.base import Dataset
from feedline.dataset.sampled import Sampled
from feedline.loader.batches import LoaderSetup, fetched_blocks_in
from feedline.loader.decoding import Choice, choose_uses, room_in_memory
from feedline.order.shuffles import WindowShuffle
from feedline.order.steps import Sharding
from feedline.storage.blocks import FetchedBlocks, Use

_LOCAL_SIZE_VARIABLES = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "SLURM_NTASKS_PER_NODE")
_TOLERABLE_COPIES = 1.1
_USUAL_WINDOW = 64
_WORTH_A_WARNING = 100 << 20  # bytes that every node would download

_Shuffled = list[tuple[Sampled, FetchedBlocks]]


def shuffle_warnings(setup: LoaderSetup) -> Iterator[str]:
    for stage in setup.dataset._stages():
        if message := stage._warning(setup.schedule.sharding.world_size, setup.schedule.timeline.sizes):
            yield message
    choices = choose_uses(setup)
    uses: dict[FetchedBlocks, Use] = {choice.working_set.source: choice.use for choice in choices}
    found = ((stage, source) for stage in _shuffles(setup.dataset) for source in fetched_blocks_in(stage))
    by_block = [(stage, source) for stage, source in found if uses.get(source) != "rows"]
    cached = [(stage, source) for stage, source in by_block if uses.get(source) not in ("memory", "all")]
    nodes = max(setup.schedule.sharding.world_size // _ranks_per_node(), 1)
    if message := (
        _outgrows_memory(setup, choices)
        or _outgrows_the_cache(setup, cached, nodes)
        or _repeats_downloads(setup, by_block, nodes)
    ):
        yield message
    if message := _decodes_from_the_start(choices):
        yield message


def _outgrows_memory(setup: LoaderSetup, choices: list[Choice]) -> str | None:
    """Returns a warning if the decoded blocks that this rank needs at once do not fit in memory.

    A window shuffle whose blocks go to the cache gets no warning, since that works well.
    """
    shuffled = [choice for choice in choices if _is_shuffle(choice.working_set.stage) and choice.use != "rows"]
    unfit = [
        choice
        for choice in shuffled
        if not choice.fits and (choice.use != "cache" or _is_full_shuffle(choice.working_set.stage))
    ]
    if not unfit:
        return None
    ranks, is_cached = setup.schedule.sharding.world_size, all(choice.use == "cache" for choice in unfit)
    needed, sources = (
        sum(choice.working_set.size for choice in shuffled),
        [choice.working_set.source for choice in shuffled],
    )
    one_each = sum(source.block_size for source in sources)
    fitting = max(room_in_memory() // one_each - 1, 1) * ranks
    if is_cached:  # a window that is too small shuffles poorly
        fitting = max(fitting, min(4 * ranks, sources[0].fetcher.capacity // (2 * one_each)))
    is_once = is_cached and needed <= sources[0].fetcher.capacity
    outcome = "all of it would first be decoded into the cache" if is_once else "blocks would be decoded over and over"
    fix = _window_advice(setup, min(fitting, *(len(choice.working_set.source.fetched_sizes) - 1 for choice in unfit)))
    return (
        f"This shuffle has about {_in_words(needed)} of decoded data in play, with room for "
        f"{_in_words(room_in_memory())} in this process's memory, so {outcome}. Use {fix}."
    )


def _decodes_from_the_start(choices: list[Choice]) -> str | None:
    for choice in choices:
        source, stage = choice.working_set.source, choice.working_set.stage
        room = source.fetcher.capacity if source.fetcher.on_disk else 0
        if _is_shuffle(stage) and source.chained_size > max(room, room_in_memory()):
            return (
                f"About {_in_words(source.chained_size)} of the data is in very large row groups, which decode only "
                f"from their start. The cache has room for {_in_words(room)}, so a shuffle decodes each many times. "
                "Use a larger cache, or write row groups of 100 MB or less."
            )
    return None


def _is_shuffle(stage: Dataset | None) -> bool:
    return isinstance(stage, Sampled) and bool(stage._lanes or stage._sampler._scatters)


def _is_full_shuffle(stage: Dataset | None) -> bool:
    return isinstance(stage, Sampled) and not stage._lanes and not isinstance(stage._sampler, WindowShuffle)


def _outgrows_the_cache(setup: LoaderSetup, shuffled: _Shuffled, nodes: int) -> str | None:
    by_cache: dict[object, _Shuffled] = {}
    for stage, source in shuffled:
        by_cache.setdefault(source.placement_in(setup.placements).fetcher.disk_cache, []).append((stage, source))
    for sharing in by_cache.values():
        needed = sum(source.block_size * _blocks_at_once(stage, source, nodes) for stage, source in sharing)
        fetcher = sharing[0][1].placement_in(setup.placements).fetcher
        if needed > fetcher.capacity:
            # Half of the room is left for fetching ahead.
            fitting = int(fetcher.capacity * nodes / (2 * sum(source.block_size for _, source in sharing)))
            return (
                f"This shuffle has about {_in_words(needed)} of compressed or remote data in play on each node, with "
                f"room for {_in_words(fetcher.capacity)} in {'the cache' if fetcher.on_disk else 'memory'}, so blocks "
                f"would be fetched over and over. Use {_window_advice(setup, fitting)}, or a larger cache."
            )
    return None


def _repeats_downloads(setup: LoaderSetup, shuffled: _Shuffled, nodes: int) -> str | None:
    remote = [(stage, source) for stage, source in shuffled if source.is_remote and nodes > 1]
    size, fix = setup.schedule.timeline.sizes[-1], _window_advice(setup)
    for stage, source in remote:
        blocks = 0 if stage._lanes else int(_blocks_at_once(stage, source, nodes))
        if blocks > nodes and (blocks > _USUAL_WINDOW or blocks * source.block_size > _WORTH_A_WARNING):
            fix = _window_advice(setup, blocks - 1)  # a window of all the blocks is a full shuffle
            return f"With this shuffle, every node downloads the whole dataset. Use {fix} to share the work."
    if (
        any(stage._lanes for stage, _ in remote)
        and (copies := _copies(setup.schedule.sharding, size, nodes)) > _TOLERABLE_COPIES
    ):
        return (
            f"With a global batch of {size} on {nodes} nodes, each block would be downloaded about {copies:.2g} "
            f"times. Use {fix} for every source, and leave locality on."
        )
    return None


def _shuffles(dataset: Dataset) -> Iterator[Sampled]:
    """Yields the outermost shuffles, which decide which blocks are needed at once."""
    if isinstance(dataset, Sampled) and _is_shuffle(dataset):
        yield dataset
    else:
        for _, child in dataset._inputs():
            yield from _shuffles(child)


def _blocks_at_once(stage: Sampled, source: FetchedBlocks, nodes: int) -> float:
    blocks = int(np.count_nonzero(source.fetched_sizes))
    if not stage._parent._varies:  # a view may keep only some of them
        blocks = min(blocks, stage._parent._by_block()._layout.blocks)
    return min(blocks, max(stage._lanes / nodes, 1)) if stage._lanes else blocks


def _copies(sharding: Sharding, size: int, nodes: int) -> float:
    """Returns how many nodes read each lane, judging by the middle one's share of the first steps."""
    if not sharding.lanes or sharding.lanes == 1:
        return nodes
    node = Sharding(nodes // 2, nodes, None, sharding.lanes, pad=False)
    steps = max(min(sharding.lanes, 2**20 // size), 1)
    return len(np.unique(node.positions(0, steps * size, size) % sharding.lanes)) * nodes / sharding.lanes


def _window_advice(setup: LoaderSetup, fitting: int = 2**62) -> str:
    """Returns a window of the usual size that fits, divides the global batch, and if possible
    divides among the ranks.
    """
    ranks, size = setup.schedule.sharding.world_size, setup.schedule.timeline.sizes[-1]
    most = max(min(fitting, size, max(_USUAL_WINDOW, 4 * ranks)), 1)
    divisors = [window for window in range(1, most + 1) if size % window == 0]
    return f"shuffle(window={max([window for window in divisors if window % ranks == 0] or divisors)})"


def _in_words(size: float) -> str:
    power = min(int(math.log10(max(size, 1))) // 3, 4)
    return f"{size / 1000**power:.3g} {('bytes', 'kB', 'MB', 'GB', 'TB')[power]}"


def _ranks_per_node() -> int:
    values = (os.environ.get(name, "") for name in _LOCAL_SIZE_VARIABLES)
    return max(next((int(value) for value in values if value.isdecimal()), 1), 1)
