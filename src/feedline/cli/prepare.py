"""`feedline prepare`.

With --node and --nodes, it fetches only what that node reads in the epoch. If
that does not fit in the cache, it fetches what comes first.
"""

import argparse
import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from feedline._progress import progress_bar
from feedline.cli.common.arguments import (
    add_data,
    add_epoch,
    add_nodes,
    has_batch_size,
    loader_on_nodes,
    on_nodes,
    pipeline_of,
    whole_number,
    with_options,
)
from feedline.cli.common.blocks import BlockCosts
from feedline.cli.common.output import Report, counted, size
from feedline.cli.common.tracing import NodeRows
from feedline.errors import ConfigError, DataError
from feedline.loader.loader import Internals
from feedline.loader.workers import Work
from feedline.storage.blocks import placed
from feedline.storage.cache import CacheFull
from feedline.storage.derived import Arrays, Spread, spread_by
from feedline.storage.threads import Meter, in_parallel, metered, usable_cores
from feedline.writing.job import pool_for
from feedline.writing.pools import Pool

_AT_ONCE = 1 << 18


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data(parser, shuffle=True, batches=True)
    parser.add_argument("--node", type=whole_number(0), metavar="I", help="fetch only this node's share, from 0")
    add_nodes(parser, default=None)
    add_epoch(parser)
    group = parser.add_argument_group("scans")
    group.add_argument("--workers", type=whole_number(0), metavar="N", help="by default one for each core")
    group.add_argument("--ray", action="store_true", help="scan on the Ray cluster that is running")
    group.add_argument("--no-fetch", action="store_true", help="only scan, and leave the cache of downloads as it is")


def run(args: argparse.Namespace) -> Report:
    pipeline, is_share = pipeline_of(args), (args.node, args.nodes) != (None, None)
    if is_share and (None in (args.node, args.nodes) or args.node >= args.nodes):
        raise ConfigError("Pass both --nodes N and --node I, with I from 0 to N - 1.")
    if args.ranks_per_node and not is_share:
        raise ConfigError("--ranks-per-node needs --nodes and --node.")
    if is_share:
        pipeline = on_nodes(pipeline, args)
    elif not has_batch_size(pipeline):
        pipeline = with_options(pipeline, batch_size=1, last="drop")
    with spread_by(_spread_for(args)):
        loader = Internals(loader_on_nodes(pipeline, args.nodes or 1))
        blocks = BlockCosts(loader.stage, loader.placements)
        blocks.read_at(np.array([0]), args.epoch)  # a sampler may build its ids on first use
    wanted = [] if args.no_fetch else np.flatnonzero(blocks.cached).tolist()
    if wanted and (is_share or len(_fitting(blocks, wanted)) < len(_for_disk(blocks, wanted))):
        wanted = _as_needed(loader, blocks, args)
    for_disk, chosen = _for_disk(blocks, wanted), _fitting(blocks, wanted)
    downloaded = _fetch(blocks, chosen)
    loader.stage.describe()  # what a state's fingerprint reads
    caches = [cache.folder for source in blocks.sources if (cache := source.cache())]
    return {
        "caches": list(dict.fromkeys(caches)),
        "fetches": not args.no_fetch,
        "blocks_ready": len(chosen),
        "bytes_ready": int(blocks.cached[chosen].sum()),
        "bytes_fetched": downloaded,
        "blocks_without_room": len(for_disk) - len(chosen),
        "blocks_for_memory": len(wanted) - len(for_disk),
    }


def lines(report: Report) -> Iterator[str]:
    if ready := report["blocks_ready"]:
        yield f"Ready in {', '.join(report['caches'])}: {counted(ready, 'block')}, {size(report['bytes_ready'])}."
        yield f"Fetched {size(report['bytes_fetched'])} for that."
    if left := report["blocks_without_room"]:
        yield f"The cache has no room for {counted(left, 'more block')}, which the job will fetch as it goes."
    if left := report["blocks_for_memory"]:
        yield f"The job will keep {counted(left, 'block')} in memory. For disk, name a cache here and in the job."
    if not report["fetches"]:
        yield "The scans are done."
    elif not (ready or report["blocks_without_room"] or report["blocks_for_memory"]):
        yield "There is nothing to fetch: the data is read or decoded where it is. Any scans are done."


def _spread_for(args: argparse.Namespace) -> Spread | None:
    """Returns how to spread scans. A few parts are quicker in this process, whose tokenizer uses all the cores."""
    make_pool, workers = pool_for(args.workers, args.ray), usable_cores() if args.workers is None else args.workers
    if not args.ray and workers < 2:
        return None
    return Spread(partial(_in_pool, make_pool), 2 if args.ray else max(workers // 4, 2))


def _in_pool(
    make_pool: Callable[[Work], Pool], compute: Callable[[int], Arrays | None], parts: Iterator[int]
) -> Iterator[tuple[int, Arrays | None] | None]:
    with contextlib.closing(make_pool(partial(_numbered, compute))) as pool:
        yield from pool.run(parts)


def _numbered(compute: Callable[[int], Arrays | None], part: int) -> tuple[int, Arrays | None]:
    return part, compute(part)


def _as_needed(loader: Internals, blocks: BlockCosts, args: argparse.Namespace) -> list[int]:
    """Returns the blocks that the node has to fetch, in the order of their first use."""
    node, unseen, needed = NodeRows(loader.schedule, args.epoch, args.node or 0, args.nodes or 1), blocks.cached > 0, []
    with progress_bar("Tracing the order", node.rows) as bar:
        for positions in node.walk(_AT_ONCE):
            items, read, _ = blocks.read_at(positions, args.epoch)
            new = unseen[read]
            needed += list(dict.fromkeys(read[new][np.argsort(items[new], kind="stable")].tolist()))
            unseen[read] = False
            bar.update(len(positions))
            if not unseen.any():
                break
    return needed


def _for_disk(blocks: BlockCosts, wanted: list[int]) -> list[int]:
    return [block for block in wanted if blocks.owner(block)[0].fetcher.on_disk]


def _fitting(blocks: BlockCosts, wanted: list[int]) -> list[int]:
    """Returns the first of the wanted blocks that fit in each cache. Any more would evict those."""
    taken: Counter[object] = Counter()
    fitting = []
    for block in _for_disk(blocks, wanted):
        fetcher = blocks.owner(block)[0].fetcher
        taken[fetcher.disk_cache] += int(blocks.cached[block])
        if taken[fetcher.disk_cache] <= fetcher.capacity_ahead:
            fitting.append(block)
    return fitting


def _fetch(blocks: BlockCosts, chosen: list[int]) -> int:
    def fetch(block: int) -> None:
        source, number = blocks.owner(block)
        try:
            with placed(blocks.placements):
                source.fetch_ahead(number, time.time())
        except CacheFull as error:
            raise DataError(f"The cache cannot take the next block: {error}. Raise --cache-limit.") from error
        bar.update(int(blocks.cached[block]))

    meter = Meter()
    with progress_bar("Fetching", int(blocks.cached[chosen].sum()), "B") as bar, metered(meter):
        in_parallel(fetch, chosen, int(blocks.cached.max(initial=0)))
    return meter.bytes
