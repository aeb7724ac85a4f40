"""`feedline plan`."""

import argparse
import os
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from feedline._checks import one_of, require
from feedline._progress import progress_bar
from feedline.cli.common.arguments import add_data, add_epoch, add_nodes, whole_number
from feedline.cli.common.files import new_file, require_free
from feedline.cli.common.output import Report, counted, percent, size, table
from feedline.cli.common.pipelines import loader_on_nodes, on_nodes, pipeline_of
from feedline.cli.dry_run.blocks import Blocks
from feedline.cli.dry_run.demand import Demand, needs_of, scattered
from feedline.cli.dry_run.nodes import Node
from feedline.cli.dry_run.tracing import leaves_of, trace
from feedline.formats.source import spread
from feedline.loader.feed import Cursor, Feed
from feedline.native import Ints
from feedline.order.timeline import Point

_SAMPLE = 1 << 23
_FEWEST_ROWS, _ROWS_PER_BLOCK, _MOST_NODES = 1 << 20, 8, 64  # for a node that is traced
_ROWS_FOR_PASSES = 1 << 21
_POSITIONS_FOR_QUALITY, _STEPS_FOR_QUALITY = 1 << 20, 128


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data(parser, shuffle=True, batches=True)
    add_nodes(parser, default=1)
    add_epoch(parser)
    parser.add_argument("--sample", type=whole_number(1000), default=_SAMPLE, metavar="ROWS", help="the most to trace")
    parser.add_argument("--plot", metavar="FILE", help="a .png, .svg or .pdf to write")
    parser.add_argument("--force", action="store_true", help="replace the plot if it exists")


def run(args: argparse.Namespace) -> Report:
    if args.plot is not None:
        one_of("The suffix of --plot", _suffix(args.plot), ("png", "svg", "pdf"))
        require_free(args.plot, args.force)
        require("matplotlib.figure", "plot", "--plot")
    feed = loader_on_nodes(on_nodes(pipeline_of(args), args), args.nodes)._feed
    legs, blocks = list(feed.timeline.legs_to_epoch_end(Point(0, args.epoch, 0))), Blocks(feed.dataset, feed.placements)
    steps, rows = sum(leg.steps for leg in legs), legs[-1].stop
    demands, nodes = _traced(feed, blocks, args)
    if args.plot is not None:
        from feedline.cli.dry_run.plot import figure

        with new_file(args.plot, args.force) as file:
            figure(demands, blocks).savefig(file, format=_suffix(args.plot))
    return {
        "epoch": args.epoch,
        "steps": steps,
        "rows": rows,
        "rows_dropped": len(feed.dataset) - rows,
        "global_batch_sizes": list(dict.fromkeys(leg.size for leg in legs)),
        "world_size": feed.dealer.world_size,
        "node_count": args.nodes,
        "sources": _passes(feed, args.epoch, rows),
        "blocks": sum(source.layout.blocks for source in blocks.sources),
        "bytes_remote": int(blocks.downloaded.sum()),
        "bytes_downloaded": sum(node["bytes_downloaded"] for node in nodes) * args.nodes // len(nodes),
        "cache_room": _room(blocks, feed.dealer.world_size // args.nodes),
        "exact": len(nodes) == args.nodes and all(node["rows_traced"] == node["rows"] for node in nodes),
        "nodes": nodes,
        "shuffle": _shuffle_quality(feed, blocks, args.epoch, steps),
    }


def _traced(feed: Feed, blocks: Blocks, args: argparse.Namespace) -> tuple[dict[int, Demand], list[Report]]:
    """Fewer nodes are traced rather than too few rows of each."""
    share = max(len(feed.dataset) // args.nodes, 1)
    enough = min(share, max(_FEWEST_ROWS, _ROWS_PER_BLOCK * len(blocks)))
    count = min(max(args.sample // enough, 1), args.nodes, _MOST_NODES)
    numbers = spread(args.nodes, count) if count > 1 else [0]
    nodes = {number: Node(feed, args.epoch, number, args.nodes) for number in numbers}
    most = args.sample if len(feed.dataset) <= args.sample else args.sample // count
    demands, reports, ones = {}, [], np.ones(len(blocks), np.int64)
    with progress_bar("Tracing the order", sum(min(node.rows, most) for node in nodes.values())) as bar:
        for number, node in nodes.items():
            needs = needs_of(node, blocks, args.epoch, most, bar)
            demand = demands[number] = needs.whole
            reports.append(
                {
                    "node": number,
                    "rows": node.rows,
                    "rows_traced": min(node.rows, most),
                    "blocks": demand.total(ones),
                    "blocks_in_play": needs.peak_within_a_pass(ones, blocks.firsts),
                    "bytes_downloaded": demand.total(blocks.downloaded),
                    "bytes_of_blocks": demand.total(blocks.cached),
                    "peak_cache": demand.peak(blocks.cached),
                    "least_cache": needs.peak_within_a_pass(blocks.cached, blocks.firsts),
                }
            )
    return demands, reports


def _room(blocks: Blocks, ranks: int) -> int | None:
    """For fetched blocks, on a node. Its ranks share the cache, but each has memory of its own."""
    fetchers = [fetched.fetcher for fetched in blocks.fetched.values() if fetched]
    return min((fetcher.capacity * (1 if fetcher.on_disk else ranks) for fetcher in fetchers), default=None)


def _passes(feed: Feed, epoch: int, rows: int) -> list[Report]:
    """Over each source, in the first `rows` positions of an epoch."""
    ds, leaves = feed.dataset, leaves_of(feed.dataset)
    before = ds._drawn(epoch, 0)
    after = ds._drawn(epoch + 1, 0) if rows == len(ds) else ds._drawn(epoch, rows)
    if len(leaves) == 1:
        counts, exact = [rows], True
    elif set(after) == {leaf.name for leaf in leaves}:  # a mixture, which counts its draws
        counts, exact = [after[leaf.name] - before[leaf.name] for leaf in leaves], True
    else:
        sample = scattered(rows, _ROWS_FOR_PASSES)
        found = np.bincount(trace(ds, sample, epoch)[0], minlength=len(leaves)).tolist()
        counts, exact = [count * rows // len(sample) for count in found], len(sample) == rows
    return [
        {"name": name, "rows": len(leaf), "rows_drawn": count, "passes": count / max(len(leaf), 1), "exact": exact}
        for (name, leaf), count in zip(leaves, counts, strict=True)
    ]


def _shuffle_quality(feed: Feed, blocks: Blocks, epoch: int, steps: int) -> Report:
    """Mean distinct blocks in a step and in a rank's part of it, beside the same epoch fully shuffled."""
    count = min(max(_POSITIONS_FOR_QUALITY // max(feed.timeline.sizes), 2), _STEPS_FOR_QUALITY)
    start, rng = feed.timeline.settle(Point(0, epoch, 0)), np.random.default_rng(0)
    points = [feed.timeline.advance(start, step) for step in spread(max(steps - 1, 1), count)]
    stretches = [feed.stretch(Cursor(*point), 1) for point in points]
    report: Report = {"steps_sampled": len(points)}
    for name, ranks in (("global_batch", 1), ("rank_batch", feed.dealer.world_size)):
        dealers = (replace(feed.dealer, rank=i % ranks, world_size=ranks, batch_size=None) for i in range(len(points)))
        real = [feed._replace(dealer=d).hand(stretch).positions for d, stretch in zip(dealers, stretches, strict=True)]
        length = len(feed.dataset)
        ideal = [rng.choice(length, min(len(batch), length), replace=False) for batch in real]
        report[name] = {"blocks": _distinct(blocks, real, epoch), "if_fully_shuffled": _distinct(blocks, ideal, epoch)}
    return report


def _distinct(blocks: Blocks, batches: list[Ints], epoch: int) -> float:
    numbers = np.repeat(np.arange(len(batches)), list(map(len, batches)))
    items, read, _ = blocks.read_at(np.concatenate(batches), epoch)
    return len(np.unique(numbers[items] * len(blocks) + read)) / len(batches)


def _suffix(path: str) -> str:
    return os.path.splitext(path)[1][1:].lower()


def lines(report: Report) -> Iterator[str]:
    sizes = " then ".join(f"{each:,}" for each in report["global_batch_sizes"])
    dropped = f", and {report['rows_dropped']:,} dropped" if report["rows_dropped"] else ""
    yield f"Epoch {report['epoch']:,}: {counted(report['steps'], 'step')} of {sizes}; {report['rows']:,} rows{dropped}"
    yield f"{counted(report['world_size'], 'rank')} on {counted(report['node_count'], 'node')}"
    yield ""
    sources = [
        [s["name"], s["rows"], s["rows_drawn"], percent(s["rows_drawn"] / report["rows"]), s["passes"]]
        for s in report["sources"]
    ]
    yield from table(["source", "rows", "drawn", "share", "passes"], sources)
    if not all(source["exact"] for source in report["sources"]):
        yield "The rows drawn are estimated from a sample."
    yield from ("", *_node_lines(report), "")
    shuffle = report["shuffle"]
    batches = [
        ["a global batch", *shuffle["global_batch"].values()],
        ["a rank's part", *shuffle["rank_batch"].values()],
    ]
    yield from table(["distinct blocks in", "this order", "fully shuffled"], batches)
    yield f"These are means over {counted(shuffle['steps_sampled'], 'step')}."


def _node_lines(report: Report) -> Iterator[str]:
    nodes = report["nodes"]
    in_bytes = "bytes_downloaded", "peak_cache", "least_cache"
    rows = [
        [node["node"], node["blocks"], node["blocks_in_play"], *(size(node[k]) for k in in_bytes)] for node in nodes
    ]
    yield from table(["node", "blocks read", "in play", "download", "peak cache", "least cache"], rows)
    if not report["exact"]:
        traced, rows_in_all = sum(node["rows_traced"] for node in nodes), sum(node["rows"] for node in nodes)
        yield f"Traced {len(nodes)} of {report['node_count']:,} nodes, and {traced:,} of their {rows_in_all:,} rows."
        if traced < rows_in_all or len(nodes) < min(report["node_count"], _MOST_NODES):
            yield "A larger --sample traces more."
    if report["bytes_remote"]:
        downloaded, stored = report["bytes_downloaded"], report["bytes_remote"]
        yield f"All nodes download {size(downloaded)}: {downloaded / stored:.2f} times the {size(stored)} stored."
    else:
        copies = sum(node["blocks"] for node in nodes) / len(nodes) * report["node_count"] / report["blocks"]
        yield f"The data is local, or read by range. On average, {copies:.2f} nodes read each of its blocks."
    if report["cache_room"] is not None:
        yield from _room_lines(report["cache_room"], nodes)


def _room_lines(room: int, nodes: list[Report]) -> Iterator[str]:
    least, peak, whole = (max(node[key] for node in nodes) for key in ("least_cache", "peak_cache", "bytes_of_blocks"))
    if least > room:
        yield f"With the {size(room)} of room here, blocks would be fetched over and over. Use a smaller window."
    elif peak > room:
        yield f"With the {size(room)} of room here, some blocks would be fetched again in a later pass."
    elif peak > least and whole > room:  # the cache cannot know which blocks the next pass will want
        yield (
            f"With the {size(room)} of room here, some blocks may be fetched again in a later pass. "
            f"All the blocks that a node reads take {size(whole)}."
        )
