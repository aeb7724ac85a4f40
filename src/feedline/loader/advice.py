"""Warnings, before a run starts, of a shuffle that would fetch the same blocks over and over."""

import math
import os
from collections.abc import Iterator

import numpy as np

from feedline.dataset.pipeline import (
    stages_of,
)
from feedline.loader.batches import LoaderSetup
from feedline.loader.working_set import Choice, WorkingSet, choose_uses, room_in_memory, working_set
from feedline.order.steps import Sharding

_LOCAL_SIZE_VARIABLES = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "SLURM_NTASKS_PER_NODE")
_TOLERABLE_COPIES = 1.1
_USUAL_WINDOW = 64
_WORTH_A_WARNING = 100 << 20  # bytes that every node would download


def shuffle_warnings(setup: LoaderSetup) -> Iterator[str]:
    """Yields what a user should know about this loader's order: each stage's own warning, and then those on blocks."""
    for stage in stages_of(setup.stage):
        if message := stage.warning(setup.schedule.sharding.world_size, setup.schedule.timeline.sizes):
            yield message
    working_sets = working_set(setup.stage, setup.schedule.sharding)
    choices = choose_uses(working_sets, setup.workers is not None)
    uses = {choice.working_set.source: choice.use for choice in choices}
    shuffled = {(found.shuffle, found.source): found for found in working_sets if found.shuffle}.values()
    by_block = [found for found in shuffled if uses.get(found.source) != "rows"]
    cached = [found for found in by_block if uses.get(found.source) not in ("memory", "all")]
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
    shuffled = [choice for choice in choices if choice.working_set.is_shuffled and choice.use != "rows"]
    unfit = [
        choice
        for choice in shuffled
        if not choice.fits and (choice.use != "cache" or _shuffles_fully(choice.working_set))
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
        source = choice.working_set.source
        room = source.fetcher.capacity if source.fetcher.on_disk else 0
        if choice.working_set.is_shuffled and source.chained_size > max(room, room_in_memory()):
            return (
                f"About {_in_words(source.chained_size)} of the data is in very large row groups, which decode only "
                f"from their start. The cache has room for {_in_words(room)}, so a shuffle decodes each many times. "
                "Use a larger cache, or write row groups of 100 MB or less."
            )
    return None


def _shuffles_fully(found: WorkingSet) -> bool:
    return found.order is not None and found.order.access().shuffles_fully


def _outgrows_the_cache(setup: LoaderSetup, shuffled: list[WorkingSet], nodes: int) -> str | None:
    by_cache: dict[object, list[WorkingSet]] = {}
    for found in shuffled:
        by_cache.setdefault(found.source.placement_in(setup.placements).fetcher.disk_cache, []).append(found)
    for sharing in by_cache.values():
        needed = sum(found.source.block_size * found.blocks_on_node(nodes) for found in sharing)
        fetcher = sharing[0].source.placement_in(setup.placements).fetcher
        if needed > fetcher.capacity:
            # Half of the room is left for fetching ahead.
            fitting = int(fetcher.capacity * nodes / (2 * sum(found.source.block_size for found in sharing)))
            return (
                f"This shuffle has about {_in_words(needed)} of compressed or remote data in play on each node, with "
                f"room for {_in_words(fetcher.capacity)} in {'the cache' if fetcher.on_disk else 'memory'}, so blocks "
                f"would be fetched over and over. Use {_window_advice(setup, fitting)}, or a larger cache."
            )
    return None


def _repeats_downloads(setup: LoaderSetup, shuffled: list[WorkingSet], nodes: int) -> str | None:
    remote = [found for found in shuffled if found.source.is_remote and nodes > 1]
    size, fix = setup.schedule.timeline.sizes[-1], _window_advice(setup)
    without_lanes = [found for found in remote if found.shuffle and not found.shuffle.traits.lanes]
    for found in without_lanes:
        blocks = int(found.blocks_on_node(nodes))
        if blocks > nodes and (blocks > _USUAL_WINDOW or blocks * found.source.block_size > _WORTH_A_WARNING):
            fix = _window_advice(setup, blocks - 1)  # a window of all the blocks is a full shuffle
            return f"With this shuffle, every node downloads the whole dataset. Use {fix} to share the work."
    if (
        len(without_lanes) < len(remote)
        and (copies := _copies(setup.schedule.sharding, size, nodes)) > _TOLERABLE_COPIES
    ):
        return (
            f"With a global batch of {size} on {nodes} nodes, each block would be downloaded about {copies:.2g} "
            f"times. Use {fix} for every source, and leave locality on."
        )
    return None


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
