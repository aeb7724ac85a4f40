"""`feedline show`.

It shows the whole step, or with --world-size and --rank one rank's part. Steps
count from 0, as loader.step does before the batch is taken. A pack lists each
of its documents, and a row that does not decode shows its error. The columns
input_ids and tokens are decoded.

The file for --state holds loader.get_state(), or state_dict() as JSON. Its
batch sizes are used, unless you pass --resumed. If the run skipped steps, use
a state from after the skip, which knows the steps on both sides.

With a batch size for each rank and no state, a step's rows depend on
--world-size.
"""

import argparse
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from feedline.cli.common.arguments import add_data, loader_of, pipeline_of, whole_number, with_options
from feedline.cli.common.output import Report, add_full, counted, indented, new_file, require_free, rows_of, shown
from feedline.config.pipeline import Pipeline
from feedline.dataset.origins import as_lines
from feedline.dataset.pipeline import Origin, by_row, origins_of
from feedline.dataset.stage import Stage
from feedline.errors import ConfigError, StateError
from feedline.loader.loader import Internals, Loader
from feedline.loader.schedule import step_sizes
from feedline.loader.state import State, StepSizes, from_bytes

_TOKEN_COLUMNS = ("input_ids", "tokens")
_PREVIEW = 200  # tokens or characters
_LARGEST_STATE = 64 << 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data(parser, shuffle=True, batches=True)
    parser.add_argument("--step", type=whole_number(0), metavar="N", help="counted from 0; by default the state's")
    parser.add_argument("--state", metavar="FILE", help="the run's state as JSON, which knows of skips and remixes")
    parser.add_argument(
        "--resumed", action="store_true", help="the run went on from the state with new sizes or weights"
    )
    parser.add_argument("--rank", type=whole_number(0), metavar="R", help="show only this rank's rows")
    parser.add_argument("--tokenizer", metavar="NAME", help="a name or path, to decode with; by default the config's")
    parser.add_argument("--out", metavar="FILE", help="also write the documents' origins to a file, for ds.exclude")
    parser.add_argument("--force", action="store_true", help="replace that file if it exists")
    add_full(parser)


def run(args: argparse.Namespace) -> Report:
    if args.step is None and args.state is None:
        raise ConfigError("Pass --step, --state, or both.")
    if args.resumed and args.state is None:
        raise ConfigError("--resumed needs --state.")
    if args.out is not None:
        require_free(args.out, args.force)
    pipeline = pipeline_of(args)
    if args.rank is not None and args.rank >= pipeline.options["world_size"]:
        raise ConfigError(f"There is no rank {args.rank} among {pipeline.options['world_size']}. Pass --world-size.")
    loader = _with_own_sizes(pipeline, args) if args.state is None else _restored(pipeline, args)
    internals = Internals(loader)
    stage, schedule = internals.stage, internals.schedule
    cursor = internals.cursor_at(loader.step if args.step is None else args.step)
    decode, rows = _decoder(args.tokenizer or pipeline.tokenizer, stage), []
    documents: list[tuple[Origin, str]] = []
    for rank in range(loader.world_size) if args.rank is None else [args.rank]:
        request, _ = schedule._replace(sharding=replace(schedule.sharding, rank=rank)).next(cursor)
        read = rows_of(stage, request := by_row(stage, request))
        valid = stage.prepared(request).valid
        for item, origin in enumerate(origins_of(stage, request.positions, cursor.epoch, request.members)):
            filler = valid is not None and not valid[item]
            if args.out is not None and not filler:
                documents += _with_previews(origin, read[item], decode)
            values = shown({**read[item], **_decoded(read[item], decode)}, args)
            rows.append({"rank": rank, "filler": filler, "origins": _documents(origin), "values": values})
    if args.out is not None:
        with new_file(args.out, args.force) as file:
            file.writelines(as_lines(documents, stage))
    place = {"step": cursor.step, "epoch": cursor.epoch, "position": cursor.position}
    return {**place, "world_size": loader.world_size, "rows": rows}


def lines(report: Report) -> Iterator[str]:
    yield f"Step {report['step']:,}: epoch {report['epoch']:,}, {counted(len(report['rows']), 'row')}"
    for row in report["rows"]:
        rank = f"rank {row['rank']}: " if report["world_size"] > 1 else ""
        filler = " (filler)" if row["filler"] else ""
        yield ""
        for origin in row["origins"]:
            file, source = origin["file"], origin["source"]
            name = f"[{source}] " if file and not file.startswith(source) else ""
            yield f"{rank}{name}{file or source}, row {origin['row']}{filler}"
        yield from indented(row["values"])


def _with_own_sizes(pipeline: Pipeline, args: argparse.Namespace) -> Loader:
    loader = loader_of(pipeline)
    if "global_batch_size" not in pipeline.options and loader.world_size == 1 and args.world_size is None:
        warnings.warn(
            "This is the step of a run with one rank. With more it held other rows: pass --world-size.", stacklevel=1
        )
    return loader


def _restored(pipeline: Pipeline, args: argparse.Namespace) -> Loader:
    saved = _saved(args.state)
    saved_sizes = State.from_dict(saved).step_sizes
    loader = (
        _with_own_sizes(pipeline, args) if args.resumed else loader_of(_with_saved_sizes(pipeline, saved_sizes, args))
    )
    try:  # from the start of the state's step, however much of it was delivered
        loader.load_state_dict({**saved, "micro_batches": 0, "micro_sizes": ""}, remix=args.resumed)
    except StateError as error:
        raise StateError(str(error).replace("pass remix=True", "pass --resumed")) from error
    return loader


def _saved(path: str) -> Any:
    try:
        with open(path, "rb") as file:
            return from_bytes(file.read(_LARGEST_STATE))
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from error
    except StateError as error:
        raise StateError(f"{path} is not JSON. Save the state on its own, as loader.get_state() gives it.") from error


def _with_saved_sizes(pipeline: Pipeline, saved_sizes: StepSizes, args: argparse.Namespace) -> Pipeline:
    """Returns the pipeline with the state's own batch sizes, since with others its steps would be other rows."""
    options, world_size = pipeline.options, pipeline.options["world_size"]
    batch_size, whole_step = options.get("batch_size"), options.get("global_batch_size")
    is_known = whole_step is not None or (batch_size is not None and (args.world_size or world_size > 1))
    sizes_differ = is_known and step_sizes(batch_size, whole_step, world_size) != saved_sizes.sizes
    last_differs = "last" in options and (options["last"] == "drop") != saved_sizes.drop
    if sizes_differ or last_differs:
        warnings.warn(
            "The state's batch sizes or its `last` differ from those given, and are used in their place. "
            "If the run went on from this state with those given, pass --resumed.",
            stacklevel=1,
        )
    if batch_size and any(size % (batch_size * world_size) for _, size in saved_sizes.sizes):
        batch_size = None  # otherwise it stays, since padding goes by the batch
    last = "drop" if saved_sizes.drop else "pad" if options.get("last") == "pad" else "short"
    return with_options(pipeline, global_batch_size=saved_sizes.sizes, batch_size=batch_size, last=last)


def _documents(origin: Origin) -> list[Report]:
    """Returns where a row is stored, or for a pack where each of its documents is."""
    return [document._asdict() for document in getattr(origin, "documents", [origin])]


def _with_previews(
    origin: Origin, row: dict[str, Any], decode: Callable[[list[int]], str] | None
) -> Iterator[tuple[Origin, str]]:
    """Yields each of a row's documents with its beginning, by which a reader of the file can tell them apart."""
    is_pack = hasattr(origin, "documents") and "segment_ids" in row
    for segment, document in enumerate(getattr(origin, "documents", [origin]), start=1):
        if ids := [np.asarray(row[name]).reshape(-1) for name in _TOKEN_COLUMNS if name in row]:
            tokens = (ids[0][np.asarray(row["segment_ids"]) == segment] if is_pack else ids[0])[:_PREVIEW]
            texts = [*_decoded({_TOKEN_COLUMNS[0]: tokens}, decode).values(), " ".join(map(str, tokens.tolist()))]
        else:
            texts = [value for value in row.values() if isinstance(value, str)]
        yield document, "".join(texts[:1])[:_PREVIEW]


def _decoder(name: str | None, stage: Stage) -> Callable[[list[int]], str] | None:
    """Returns a function from ids to text, which uses the named tokenizer or else the pipeline's own."""
    from feedline.dataset.tokenizers.tokenizer import own_copy

    tokenizer = next(iter(stage.traits.tokenizers), None) if name is None else own_copy(name)
    return None if tokenizer is None else tokenizer.decode


def _decoded(row: dict[str, Any], decode: Callable[[list[int]], str] | None) -> dict[str, str]:
    ids = next((np.asarray(row[name]).reshape(-1) for name in _TOKEN_COLUMNS if name in row), None)
    if decode is None or ids is None or ids.dtype.kind not in "iu":
        return {}
    return {"(decoded)": decode(ids[(ids >= 0) & (ids < 2**32)].tolist())}
