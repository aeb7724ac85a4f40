"""`feedline bench`.

It runs rank 0's loader, with NumPy output and nothing else to do. Then it
reads on without workers and with a timer on each stage, and ranks the stages
by their own time. A source's time includes waiting for its disk or store, and
sources of a mixture that are read as one are timed as one.

The default batch size is 64. A path's rows of unequal lengths are batched as
lists.
"""

import argparse
import math
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing
from typing import Any, cast
from unittest.mock import patch

import numpy as np

from feedline._progress import progress_bar
from feedline.cli.common.arguments import (
    add_data,
    has_batch_size,
    is_config,
    loader_of,
    pipeline_of,
    whole_number,
    with_options,
)
from feedline.cli.common.output import Report, percent, size, table
from feedline.config.pipeline import Pipeline
from feedline.dataset.dataset import Dataset, stage_of
from feedline.dataset.pipeline import name_of
from feedline.dataset.stage import Stage
from feedline.errors import ConfigError
from feedline.formats.columns import size_of
from feedline.loader import batches
from feedline.loader.loader import Internals, Loader

_BATCH_SIZE = 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data(parser, shuffle=True, batches=True)
    parser.add_argument("--seconds", type=float, default=5, help="to measure the rate for (5); stages take half again")
    parser.add_argument("--workers", type=whole_number(0), metavar="N", help="the loader's processes")


def run(args: argparse.Namespace) -> Report:
    if not 0 < args.seconds < math.inf:
        raise ConfigError("--seconds must be above 0.")
    pipeline = pipeline_of(args)
    if args.workers is not None:
        pipeline = with_options(pipeline, workers=args.workers)
    if has_batch_size(pipeline):
        pipeline.check_sizes()
    began = time.perf_counter()
    ds = pipeline.dataset()
    seconds_to_open = time.perf_counter() - began
    if not has_batch_size(pipeline):
        pipeline = with_options(pipeline, batch_size=1 if stage_of(ds).traits.is_bucketed else _BATCH_SIZE)
    try:
        report = _measure(pipeline, ds, args.seconds)
    except ConfigError:
        if is_config(args):
            raise
        # A path cannot say `pad` or `pack`, so rows of unequal lengths are batched as lists. Other errors recur.
        report = _measure(pipeline, ds.ragged(), args.seconds)
    report["seconds_to_first_batch"] += seconds_to_open
    return report


def lines(report: Report) -> Iterator[str]:
    yield (
        f"One rank: {report['rows_per_second']:,.0f} rows/s in {report['batches_per_second']:,.0f} batches/s, "
        f"reading {size(report['bytes_read_per_second'])}/s"
    )
    yield f"First batch after {report['seconds_to_first_batch']:.3g} s"
    if report["epochs"] > 1:
        yield f"That was {report['epochs']:,.1f} epochs, so most rows came from a warm cache."
    yield from ("", *table(["time", "stage"], [[percent(each["share"]), each["stage"]] for each in report["stages"]]))
    yield f"The rate is limited by: {report['stages'][0]['stage']}"


def _measure(pipeline: Pipeline, ds: Dataset, seconds: float) -> Report:
    began = time.perf_counter()
    with loader_of(pipeline, ds) as loader:
        batches = loader.stream()
        first = next(batches)
        report = {"seconds_to_first_batch": time.perf_counter() - began, "bytes_per_batch": size_of(first)}
        report |= _rate(loader, batches, seconds)
    # Timers cannot see into other processes. Going on from the same step keeps cold data cold.
    with closing(_Timers(ds)) as timers, loader_of(with_options(pipeline, workers=0), ds) as timed:
        timed.seek(loader.step)
        _rate(timed, timed.stream(), seconds / 2)
    return {**report, "stages": timers.shares()}


def _rate(loader: Loader, batches: Iterator[Any], seconds: float) -> Report:
    before, count, began, shown = loader.stats(), 0, time.perf_counter(), 0.0
    is_bucketed, bucketed_rows = Internals(loader).stage.traits.is_bucketed, 0  # `stats` counts such batches, not rows
    with progress_bar("Reading", seconds, "s", bar_format="{l_bar}{bar}| {remaining} left", leave=False) as bar:
        for count, batch in enumerate(batches, start=1):  # noqa: B007
            bucketed_rows += is_bucketed and len(next(iter(batch.values())))
            if (taken := time.perf_counter() - began) >= seconds:
                break
            if taken > shown + 0.1:
                bar.update(taken - shown)
                shown = taken
    after = loader.stats()
    rows = (sum(after["rows"].values()) - sum(before["rows"].values())) / loader.world_size
    return {
        "seconds": taken,
        "epochs": rows * loader.world_size / len(Internals(loader).dataset),
        "rows_per_second": (bucketed_rows or rows) / taken,
        "batches_per_second": count / taken,
        "bytes_read_per_second": (after["bytes_fetched"] - before["bytes_fetched"]) / taken,
    }


class _Timers:
    """This measures the time that reading threads spend in each stage, less that in its inputs."""

    def __init__(self, ds: Dataset) -> None:
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._inner, self._lock = threading.local(), threading.Lock()
        self._wrapped = ExitStack()
        self._watch(stage_of(ds))
        self._wrap(batches, "cut", "forming batches")

    def _watch(self, stage: Stage) -> None:
        if "read" in vars(stage):  # it is an input of several stages
            return
        self._wrap(stage, "read", stage.label() if stage.inputs else f"reading {stage.label()}")
        if joint := getattr(stage, "joint", None):  # a mixture that reads its sources as one passes its inputs by
            self._wrap(joint.reader, "read", f"reading {len(stage.inputs)} sources as one")
        if stage.makes_rows and stage.traits.packs_online:  # its inputs are never read; copies of them are
            maker = cast(Any, stage).lanes.maker
            self._wrap(maker, "block", f"fetching, decompressing and packing {name_of(stage)}")
            self._wrap(maker.reader, "read", f"parsing, tokenizing and mapping {name_of(stage)}")
            return
        is_view = len(stage.inputs) == 1 and stage.length  # it may read a regrouped copy of its input
        for each in [route.input for route in stage.route(np.zeros(1, np.int64), 0)] if is_view else stage.inputs:
            self._watch(each)

    def _wrap(self, owner: object, name: str, label: str) -> None:
        method = getattr(owner, name)

        def timed(*arguments: Any) -> Any:
            outer = getattr(self._inner, "seconds", 0.0)
            self._inner.seconds, began = 0.0, time.perf_counter()
            try:
                return method(*arguments)
            finally:
                taken = time.perf_counter() - began
                with self._lock:
                    self._seconds[label] += taken - self._inner.seconds
                self._inner.seconds = outer + taken

        self._wrapped.enter_context(patch.object(owner, name, timed))

    def close(self) -> None:
        self._wrapped.close()

    def shares(self) -> list[Report]:
        with self._lock:
            total, ranked = sum(self._seconds.values()), sorted(self._seconds.items(), key=lambda pair: -pair[1])
        return [{"stage": label, "share": seconds / total} for label, seconds in ranked]
