"""`feedline inspect`.

A path with splits, given no --split, has them all listed, and one that does
not open is a fault. A row that does not decode shows its error.
"""

import argparse
from collections.abc import Iterator
from typing import Any

import numpy as np

from feedline.cli.common.arguments import add_data, is_config, pipeline_of, whole_number
from feedline.cli.common.output import Report, add_full, counted, indented, rows_of, shown, size, table
from feedline.cli.common.splits import splits_of
from feedline.dataset import opening
from feedline.dataset.dataset import Dataset, stage_of
from feedline.dataset.pipeline import by_row, indexed_sources_of, sources_of, tree_lines
from feedline.dataset.stage import Request
from feedline.errors import ConfigError, DataError, StoreDownError
from feedline.formats.source import Source


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data(parser)
    parser.add_argument("-n", "--rows", type=whole_number(0), default=3, metavar="N", help="rows to print (3)")
    add_full(parser)


def run(args: argparse.Namespace) -> Report:
    pipeline = pipeline_of(args)
    try:
        ds = pipeline.dataset()
    except (ConfigError, DataError) as error:
        if is_config(args) or not (splits := splits_of(pipeline.sources[0], error)):
            raise
        return _each_split(pipeline.sources[0], splits, args)
    return _summary(ds, args)


def lines(report: Report) -> Iterator[str]:
    return _split_lines(report["splits"], report["faults"]) if "splits" in report else _dataset_lines(report)


def _each_split(source: dict[str, Any], splits: list[str], args: argparse.Namespace) -> Report:
    summaries, faults = {}, []
    for name in splits:
        try:
            summaries[name] = _summary(opening.open(**{**source, "split": name}), args)
        except StoreDownError:
            raise
        except DataError as error:
            faults.append({"split": name, "problem": str(error)})
    return {"splits": summaries, "faults": faults}


def _summary(ds: Dataset, args: argparse.Namespace) -> Report:
    stage, positions = stage_of(ds), np.arange(min(args.rows, len(ds)))
    first = by_row(stage, Request.of(positions, 0)) if len(positions) else None
    rows = rows_of(stage, first.part(positions)) if first else []
    indexed = set(indexed_sources_of(stage))
    return {
        "rows": len(ds),
        "columns": list(map(str, ds.columns)),
        "pipeline": list(tree_lines(stage)),
        "sources": [_source(each, is_counted=each in indexed or each.is_counted) for each in sources_of(stage)],
        "first_rows": [shown(row, args) for row in rows],
    }


def _source(source: Source, is_counted: bool) -> Report:
    if not is_counted:  # online packs never have it counted
        listed = {"files": len(source.files), "bytes": int(source.file_sizes().sum()), "schema": list(source.columns)}
        return {"path": source.name, "format": source.format, "rows": None, "blocks": None, **listed}
    counts = {"rows": source.layout.rows, "blocks": source.layout.blocks}
    return {"path": source.name, "format": source.format, **counts, "schema": list(map(str, source.schema()))}


def _split_lines(splits: dict[str, Report], faults: list[Report]) -> Iterator[str]:
    yield from (f"Split {fault['split']} cannot be read: {fault['problem']}" for fault in faults)
    if splits:
        rows = [[name, split["rows"], split["sources"][0]["blocks"]] for name, split in splits.items()]
        yield from table(["split", "rows", "blocks"], rows)
        first = "train" if "train" in splits else next(iter(splits))
        yield from ("", f"Split {first} (choose another with --split):", *_dataset_lines(splits[first]))


def _dataset_lines(report: Report) -> Iterator[str]:
    if len(report["pipeline"]) > 1:
        yield from (*report["pipeline"], f"columns: {', '.join(report['columns'])}", "")
    for source in report["sources"]:
        if source["rows"] is None:
            counts = f"{size(source['bytes'])} in {counted(source['files'], 'file')}"
        else:
            counts = f"{counted(source['rows'], 'row')} in {counted(source['blocks'], 'block')}"
        yield f"{source['path']}: {source['format']}, {counts}"
        yield from (f"  {column}" for column in source["schema"])
    for number, row in enumerate(report["first_rows"]):
        yield from ("", f"row {number}", *indented(row))
