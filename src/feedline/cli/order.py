"""`feedline order`.

It writes int64 ids, in constant memory. This replays them:

    fl.open(DATA).sample(fl.samplers.Ids("ids.npy"))

Given a batch size, each step is arranged by lane as the loader does, so a
replay gives each rank the same rows. The ids of a packed dataset number its
packs, and those of a bucketed one its batches. With several sources, they
number the sources' rows laid end to end, in the order that is printed.
"""

import argparse
import os
import shutil
from collections.abc import Iterator

import numpy as np
from numpy.lib import format as npy

from feedline._progress import progress_bar
from feedline.cli.common.arguments import add_data, add_epoch, has_batch_size, loader_of, pipeline_of
from feedline.cli.common.output import Report, counted, new_file, require_free, size, table
from feedline.cli.common.tracing import NodeRows, leaf_rows, leaves_of
from feedline.dataset.dataset import stage_of
from feedline.errors import ConfigError
from feedline.loader.loader import Internals
from feedline.loader.schedule import Schedule
from feedline.native import Ints
from feedline.order.layout import cumulative

_IDS_AT_ONCE = 1 << 18


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data(parser, shuffle=True, batches=True)
    parser.add_argument("--out", required=True, metavar="FILE", help="the .npy file to write")
    add_epoch(parser)
    parser.add_argument("--force", action="store_true", help="replace the file if it exists")


def run(args: argparse.Namespace) -> Report:
    require_free(args.out, args.force)
    pipeline = pipeline_of(args)
    loader = Internals(loader_of(pipeline)) if has_batch_size(pipeline) else None
    ds, schedule = (loader.dataset, loader.schedule) if loader else (pipeline.dataset(), None)
    if stage_of(ds).traits.packs_online:
        raise ConfigError(
            "Online packs have no ids, as each is made once, in the order in which it is read. To see the documents "
            "of a step, use feedline show."
        )
    needed, free = 8 * len(ds), shutil.disk_usage(os.path.dirname(os.path.abspath(args.out))).free
    if needed > free:
        raise ConfigError(f"The ids of {len(ds):,} rows take {size(needed)}, and the disk has {size(free)} free.")
    leaves = leaves_of(stage_of(ds))
    firsts = cumulative(np.array([leaf.stage.length for leaf in leaves]))
    with new_file(args.out, args.force) as file, progress_bar("Writing", len(ds), " ids") as bar:
        npy.write_array_header_1_0(file, {"descr": "<i8", "fortran_order": False, "shape": (len(ds),)})
        for positions in _positions(schedule, len(ds), args.epoch):
            numbers, rows = leaf_rows(stage_of(ds), positions, args.epoch)
            file.write((firsts[numbers] + rows).astype("<i8").data)
            bar.update(len(positions))
    sources = [
        {"name": leaf.name, "first_id": first, "rows": leaf.stage.length}
        for leaf, first in zip(leaves, firsts.tolist(), strict=False)
    ]
    return {"file": args.out, "epoch": args.epoch, "ids": len(ds), "sources": sources}


def lines(report: Report) -> Iterator[str]:
    yield f"Wrote the {counted(report['ids'], 'id')} of epoch {report['epoch']:,} to {report['file']}."
    if len(report["sources"]) > 1:
        yield "They number the rows of these sources, laid end to end as by fl.concat:"
        yield from table(["source", "first id", "rows"], [list(source.values()) for source in report["sources"]])


def _positions(schedule: Schedule | None, length: int, epoch: int) -> Iterator[Ints]:
    """Yields an epoch's positions, each step arranged as a loader would and then any dropped tail.

    A replay thus gives every rank the same rows.
    """
    done = 0
    if schedule is not None:
        for positions in NodeRows(schedule, epoch, 0, 1).walk(_IDS_AT_ONCE):
            yield positions[: length - done]  # filler comes last
            done += len(positions)
    for start in range(done, length, _IDS_AT_ONCE):
        yield np.arange(start, min(start + _IDS_AT_ONCE, length))
