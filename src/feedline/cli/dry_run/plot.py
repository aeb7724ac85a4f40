"""The picture of a plan. It holds no text from the data."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from feedline.cli.dry_run.blocks import Blocks
from feedline.cli.dry_run.demand import Demand

_MOST_BARS, _MOST_POINTS, _MOST_NAMED = 2000, 2000, 8


def figure(demands: Mapping[int, Demand], blocks: Blocks) -> Any:
    picture = Figure(figsize=(13, 4), layout="constrained")
    spans, arrived, held = picture.subplots(1, 3, sharex=True)
    number, first = next(iter(demands.items()))
    some = _thinned(len(first.blocks), _MOST_BARS)
    spans.hlines(first.blocks[some], first.firsts[some], first.lasts[some] + 1, linewidth=1)
    spans.set(title=f"Node {number}: each block, from first to last use", ylabel="block", xlabel="step")

    downloaded = _sizes(arrived, blocks.downloaded, "Downloaded", "Blocks read")
    cached = _sizes(held, blocks.cached, "Cache for blocks to be read again", "Blocks to be read again")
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


def _sizes(axes: Any, sizes: np.ndarray, title: str, title_without_bytes: str) -> np.ndarray:
    """Blocks are counted where they take no bytes."""
    axes.set(title=title if sizes.any() else title_without_bytes, xlabel="step")
    axes.yaxis.set_major_formatter(EngFormatter("B" if sizes.any() else ""))
    return sizes if sizes.any() else np.ones_like(sizes)


def _thinned(count: int, most: int) -> np.ndarray:
    return np.linspace(0, count - 1, min(count, most)).astype(np.int64)
