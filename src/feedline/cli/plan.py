"""`feedline plan` works out a run's steps, downloads, cache and shuffle quality by following its real order.

Pass --nodes, and --ranks-per-node or --world-size, and a batch size if no
config has one. Ranks are numbered node by node.

- Passes are the rows drawn from a source in the epoch, over its rows or packs.
- A node's download is the stored bytes of the remote blocks that it reads,
  each once. Indexes, scans and reads by range are not counted. A compressed
  text file counts in proportion to the part read, and Lance is estimated from
  its decoded sizes.
- The peak cache is the most bytes, at any step, of blocks that have been read
  and will be again. With less, some are downloaded again. It is a floor, since
  the cache cannot tell which blocks a source's next pass will want. To fetch
  nothing twice, it needs room for all that the node reads, which --json gives
  as bytes_of_blocks.
- The least cache is the same within one pass over each source, and "in play"
  counts those blocks. With less, blocks are fetched over and over. Read-ahead
  needs room beyond it. Blocks of Parquet and Lance that are decoded into
  memory count only by their download.
- Distinct blocks are counted in a batch, beside those of a full shuffle. Where
  files are sorted by topic or class, fewer blocks mean batches that are more
  alike.

An epoch of up to --sample rows (8,388,608) is traced whole, on up to 64 nodes.
Of a longer one it traces fewer nodes, and then an even sample of their rows. A
sample can miss blocks, so its figures are lower bounds.
"""

import argparse
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple, cast

import numpy as np

from feedline._checks import one_of, require
from feedline._progress import progress_bar
from feedline.cli.common.arguments import (
    add_data,
    add_epoch,
    add_nodes,
    loader_on_nodes,
    on_nodes,
    pipeline_of,
    whole_number,
)
from feedline.cli.common.blocks import BlockCosts
from feedline.cli.common.output import Report, counted, new_file, percent, require_free, size, table
from feedline.cli.common.tracing import NodeRows, leaf_rows, leaves_of
from feedline.dataset.mix import rows_before
from feedline.dataset.pack.online import PackedOnline
from feedline.dataset.pipeline import trace
from feedline.errors import ConfigError
from feedline.formats.source import spread
from feedline.loader.loader import Internals
from feedline.native import Ints
from feedline.order.steps import Cursor

_SAMPLE = 1 << 23
_FEWEST_ROWS, _ROWS_PER_BLOCK, _MOST_NODES = 1 << 20, 8, 64  # for a node that is traced
_ROWS_FOR_PASSES = 1 << 21
_POSITIONS_FOR_QUALITY, _STEPS_FOR_QUALITY = 1 << 20, 128
_ROWS_AT_ONCE = 1 << 19
_MOST_BARS, _MOST_POINTS, _MOST_NAMED = 2000, 2000, 8  # in a plot
_NEVER = 2**62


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
    loader = Internals(loader_on_nodes(on_nodes(pipeline_of(args), args), args.nodes))
    ranges = list(loader.schedule.timeline.ranges_to_epoch_end(Cursor(0, args.epoch, 0)))
    blocks = BlockCosts(loader.stage, loader.placements)
    steps, rows = sum(each.steps for each in ranges), ranges[-1].stop
    report = {
        "epoch": args.epoch,
        "steps": steps,
        "rows": rows,
        "rows_dropped": loader.stage.length - rows,
        "global_batch_sizes": list(dict.fromkeys(each.size for each in ranges)),
        "world_size": loader.schedule.sharding.world_size,
        "node_count": args.nodes,
        "sources": _passes(loader, args.epoch, rows),
        **({"online": _online(loader, args)} if loader.stage.traits.packs_online else {}),
    }
    if not blocks.sources:
        if args.plot is not None:
            raise ConfigError("--plot draws the blocks that a node keeps, and online packs keep none.")
        return report
    demands, nodes = _traced(loader, blocks, args)
    if args.plot is not None:
        with new_file(args.plot, args.force) as file:
            _figure(demands, blocks).savefig(file, format=_suffix(args.plot))
    return {
        **report,
        "blocks": sum(source.layout.blocks for source in blocks.sources),
        "bytes_remote": int(blocks.downloaded.sum()),
        "bytes_downloaded": sum(node["bytes_downloaded"] for node in nodes) * args.nodes // len(nodes),
        "cache_room": _room(blocks, loader.schedule.sharding.world_size // args.nodes),
        "exact": len(nodes) == args.nodes and all(node["rows_traced"] == node["rows"] for node in nodes),
        "nodes": nodes,
        "shuffle": _shuffle_quality(loader, blocks, args.epoch, steps),
    }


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
    if online := report.get("online"):
        rows = [
            [*(each[key] for key in ("name", "files", "lanes", "lanes_on_a_node")), size(each["bytes"]), each["copies"]]
            for each in online
        ]
        yield from ("", *table(["packed online", "files", "lanes", "on a node", "stored", "nodes on a lane"], rows))
        yield "Their passes count rows= packs each. How many packs their files hold is not known without a scan."
    if "nodes" not in report:
        return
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
        if traced < rows_in_all:
            yield "A sample can miss blocks, and their first and last uses, so these figures are lower bounds."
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


# Which blocks a node needs, and when


class _Demand(NamedTuple):
    """A demand lists a node's blocks, with the steps of their first and last use."""

    blocks: Ints
    firsts: Ints
    lasts: Ints

    def total(self, sizes: Ints) -> int:
        return int(sizes[self.blocks].sum())

    def held(self, sizes: Ints) -> tuple[np.ndarray, np.ndarray]:
        """Returns some steps, and from each on the total size of the blocks that have been used and will be again."""
        steps, slots = np.unique(np.concatenate([self.firsts, self.lasts + 1]), return_inverse=True)
        amounts = sizes[self.blocks]
        return steps, np.bincount(slots, np.concatenate([amounts, -amounts]), len(steps)).cumsum()

    def among(self, first: int, stop: int) -> "_Demand":
        own = slice(*np.searchsorted(self.blocks, [first, stop]))
        return _Demand(self.blocks[own], self.firsts[own], self.lasts[own])

    def peak(self, sizes: Ints) -> int:
        return round(float(self.held(sizes)[1].max(initial=0)))


class _NodeDemand(NamedTuple):
    whole: _Demand
    by_pass: list[_Demand]  # in each source's first pass and in its second, as the first may be nearly over

    def peak_within_a_pass(self, sizes: Ints, source_firsts: Ints) -> int:
        """Returns the peak size of the blocks held, leaving out those that wait for a source's next pass."""
        spans = pairwise(source_firsts)
        by_source = (max(demand.among(*span).peak(sizes) for demand in self.by_pass) for span in spans)
        return min(sum(by_source), self.whole.peak(sizes))


class _UseSteps:
    """This collects the first and the last step in which each block is read."""

    def __init__(self, blocks: int) -> None:
        self._firsts, self._lasts = np.full(blocks, _NEVER), np.full(blocks, -1)

    def add(self, blocks: Ints, steps: Ints) -> None:
        np.minimum.at(self._firsts, blocks, steps)
        np.maximum.at(self._lasts, blocks, steps)

    def demand(self) -> _Demand:
        seen = np.flatnonzero(self._lasts >= 0)
        return _Demand(seen, self._firsts[seen], self._lasts[seen])


def _traced(loader: Internals, blocks: BlockCosts, args: argparse.Namespace) -> tuple[dict[int, _Demand], list[Report]]:
    """Returns the demand and the report of each traced node. It traces fewer nodes rather than too few rows of each."""
    share = max(loader.stage.length // args.nodes, 1)
    enough = min(share, max(_FEWEST_ROWS, _ROWS_PER_BLOCK * len(blocks)))
    count = min(max(args.sample // enough, 1), args.nodes, _MOST_NODES)
    numbers = spread(args.nodes, count) if count > 1 else [0]
    nodes = {number: NodeRows(loader.schedule, args.epoch, number, args.nodes) for number in numbers}
    most = args.sample if loader.stage.length <= args.sample else args.sample // count
    demands, reports, ones = {}, [], np.ones(len(blocks), np.int64)
    with progress_bar("Tracing the order", sum(min(node.rows, most) for node in nodes.values())) as bar:
        for number, node in nodes.items():
            needs = _demand_of(node, blocks, args.epoch, most, bar)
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


def _demand_of(node: NodeRows, blocks: BlockCosts, epoch: int, most_rows: int, bar: Any) -> _NodeDemand:
    """Finds the blocks that a node needs, from all its rows or, if there are over `most_rows`, an even sample."""
    whole, *by_pass = (_UseSteps(len(blocks)) for _ in range(3))
    first_passes = np.full(len(blocks.sources), _NEVER)
    sample = _scattered(node.rows, most_rows) if most_rows < node.rows else None
    count = min(most_rows, node.rows)
    for start in range(0, count, _ROWS_AT_ONCE):
        numbers = np.arange(start, min(start + _ROWS_AT_ONCE, count))
        positions, steps = node.at(numbers if sample is None else sample[numbers])
        items, read, passes = blocks.read_at(positions, epoch)
        steps, sources = steps[items], blocks.source_of[read]
        whole.add(read, steps)
        np.minimum.at(first_passes, sources, passes)
        passes = passes - first_passes[sources]
        for number, uses in enumerate(by_pass):
            uses.add(read[passes == number], steps[passes == number])
        bar.update(len(numbers))
    return _NodeDemand(whole.demand(), [uses.demand() for uses in by_pass])


def _scattered(total: int, count: int) -> Ints:
    """Picks one number from each of `count` equal parts of 0..total-1. A fixed stride could fall in step with lanes."""
    if count >= total:
        return np.arange(total)
    length, longer = divmod(total, count)
    numbers = np.arange(count)
    offsets = np.random.default_rng(0).integers(length + (numbers < longer))
    chosen: Ints = numbers * length + np.minimum(numbers, longer) + offsets
    return chosen


# The other figures of the report


def _room(blocks: BlockCosts, ranks: int) -> int | None:
    """Returns a node's room for fetched blocks. Its ranks share the cache, but each has memory of its own."""
    fetchers = [fetched.fetcher for fetched in blocks.fetched.values() if fetched]
    return min((fetcher.capacity * (1 if fetcher.on_disk else ranks) for fetcher in fetchers), default=None)


def _passes(loader: Internals, epoch: int, rows: int) -> list[Report]:
    """Reports the passes over each source that the first `rows` positions of an epoch make."""
    stage, leaves = loader.stage, leaves_of(loader.stage)
    before = rows_before(stage, epoch, 0)
    after = rows_before(stage, epoch + 1, 0) if rows == stage.length else rows_before(stage, epoch, rows)
    if len(leaves) == 1:
        counts, exact = [rows], True
    elif set(after) == {leaf.name for leaf in leaves}:  # a mixture, which counts its draws
        counts, exact = [after[leaf.name] - before[leaf.name] for leaf in leaves], True
    else:
        sample = _scattered(rows, _ROWS_FOR_PASSES)
        found = np.bincount(leaf_rows(stage, sample, epoch)[0], minlength=len(leaves)).tolist()
        counts, exact = [count * rows // len(sample) for count in found], len(sample) == rows
    return [
        {"name": name, "rows": leaf.length, "rows_drawn": count, "passes": count / max(leaf.length, 1), "exact": exact}
        for (name, leaf, _), count in zip(leaves, counts, strict=True)
    ]


def _online(loader: Internals, args: argparse.Namespace) -> list[Report]:
    """Reports how many lanes of each online source the middle node reads, judging by the epoch's first steps."""
    node = NodeRows(loader.schedule, args.epoch, args.nodes // 2, args.nodes)
    positions, leaves = node.at(np.arange(min(node.rows, _ROWS_AT_ONCE)))[0], leaves_of(loader.stage)
    read: dict[tuple[int, ...], set[int]] = {leaf.path: set() for leaf in leaves if leaf.stage.traits.packs_online}
    for traced in trace(loader.stage, positions, args.epoch, into_packs=False):
        if traced.path in read:
            online = cast(PackedOnline, traced.stage)
            read[traced.path].update(
                np.unique(online.numbers(traced.rows, traced.epochs) % online.lanes.count).tolist()
            )
    reports = []
    for name, stage, path in leaves:
        if path in read:
            maker, own = cast(PackedOnline, stage).lanes.maker, len(read[path])
            files = {"name": name, "files": len(maker.reader.file_sizes), "bytes": int(maker.reader.file_sizes.sum())}
            lanes = {"lanes": maker.lanes, "lanes_on_a_node": own, "copies": own * args.nodes / maker.lanes}
            reports.append(files | lanes)
    return reports


def _shuffle_quality(loader: Internals, blocks: BlockCosts, epoch: int, steps: int) -> Report:
    """Reports the mean number of distinct blocks in a step and in a rank's part, beside those of a full shuffle."""
    timeline, sharding = loader.schedule
    count = min(max(_POSITIONS_FOR_QUALITY // max(timeline.sizes), 2), _STEPS_FOR_QUALITY)
    start, rng = timeline.settle(Cursor(0, epoch, 0)), np.random.default_rng(0)
    sampled = [loader.schedule.steps_from(timeline.advance(start, step)) for step in spread(max(steps - 1, 1), count)]
    report: Report = {"steps_sampled": len(sampled)}
    for name, ranks in (("global_batch", 1), ("rank_batch", sharding.world_size)):
        real = [
            replace(sharding, rank=i % ranks, world_size=ranks).positions(step.start.position, step.stop, step.size)
            for i, step in enumerate(sampled)
        ]
        ideal = [rng.choice(timeline.rows, min(len(batch), timeline.rows), replace=False) for batch in real]
        report[name] = {"blocks": _distinct(blocks, real, epoch), "if_fully_shuffled": _distinct(blocks, ideal, epoch)}
    return report


def _distinct(blocks: BlockCosts, batches: list[Ints], epoch: int) -> float:
    numbers = np.repeat(np.arange(len(batches)), list(map(len, batches)))
    items, read, _ = blocks.read_at(np.concatenate(batches), epoch)
    return len(np.unique(numbers[items] * len(blocks) + read)) / len(batches)


def _suffix(path: str) -> str:
    return os.path.splitext(path)[1][1:].lower()


# The plot, which holds no text from the data


def _figure(demands: Mapping[int, _Demand], blocks: BlockCosts) -> Any:
    from matplotlib.figure import Figure

    picture = Figure(figsize=(13, 4), layout="constrained")
    spans, arrived, held = picture.subplots(1, 3, sharex=True)
    number, first = next(iter(demands.items()))
    some = _thinned(len(first.blocks), _MOST_BARS)
    spans.hlines(first.blocks[some], first.firsts[some], first.lasts[some] + 1, linewidth=1)
    spans.set(title=f"Node {number}: each block, from first to last use", ylabel="block", xlabel="step")

    downloaded = _label_axes(arrived, blocks.downloaded, "Downloaded", "Blocks read")
    cached = _label_axes(held, blocks.cached, "Cache for blocks to be read again", "Blocks to be read again")
    for number, demand in demands.items():
        for_good = demand._replace(lasts=np.full(len(demand.lasts), demand.lasts.max(initial=0)))
        for axes, (steps, amounts) in ((arrived, for_good.held(downloaded)), (held, demand.held(cached))):
            amounts[-1:] = amounts[-2:-1]  # the epoch's end lets go of everything
            some = _thinned(len(steps), _MOST_POINTS)
            axes.step(steps[some], amounts[some], where="post", label=f"node {number}", linewidth=1)
    for axes in (arrived, held):
        axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
    if len(demands) <= _MOST_NAMED:
        arrived.legend()
    return picture


def _label_axes(axes: Any, sizes: np.ndarray, title: str, title_without_bytes: str) -> np.ndarray:
    """Labels a panel and returns the sizes to plot in it, which are all 1 if the blocks take no bytes."""
    from matplotlib.ticker import EngFormatter

    axes.set(title=title if sizes.any() else title_without_bytes, xlabel="step")
    axes.yaxis.set_major_formatter(EngFormatter("B" if sizes.any() else ""))
    return sizes if sizes.any() else np.ones_like(sizes)


def _thinned(count: int, most: int) -> np.ndarray:
    return np.linspace(0, count - 1, min(count, most)).astype(np.int64)
