"""The arguments that several commands take, and the pipeline and loader that they name by a path or a config."""

import argparse
import json
import os
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from feedline._checks import MAX_ROWS, check_int
from feedline._from_config import parse_config
from feedline.config.document import Place
from feedline.config.pipeline import Pipeline
from feedline.dataset import opening
from feedline.dataset.dataset import Dataset
from feedline.errors import ConfigError
from feedline.loader.loader import EvalLoader, Loader

_ONLY_FOR_PATHS = ("split", "columns", "format", "option", "shuffle", "seed", "window")
_RANKS_PER_NODE = "LOCAL_WORLD_SIZE"
_SIZES = ("batch_size", "global_batch_size", "last", "world_size")
# A loader block's other keys ask for tensors, a device or a mesh, which no command has a use for.
_KEPT = (*_SIZES, "locality", "prefetch", "workers", "on_error", "max_bad_rows")


def add_data(parser: argparse.ArgumentParser, shuffle: bool = False, batches: bool = False) -> None:
    """Adds the arguments that `pipeline_of` reads: the data, and if asked how it is shuffled and batched."""
    parser.add_argument("paths", nargs="+", metavar="DATA", help="a .yaml config, or a dataset's paths, pattern or URL")
    group = parser.add_argument_group("for a path")
    group.add_argument("--split", metavar="NAME", help="such as train")
    group.add_argument("--columns", action="extend", type=comma_separated, metavar="A,B", help="by default all")
    group.add_argument("--format", metavar="NAME", help="by default it is detected")
    group.add_argument(
        "-o", "--option", action="append", metavar="KEY=VALUE", help="a format's option, as text or JSON; may repeat"
    )
    if shuffle:
        group.add_argument("--shuffle", action="store_true", default=None, help="shuffle the rows")
        group.add_argument("--seed", type=whole_number(-(2**128), 2**128), metavar="N", help="shuffle with this seed")
        group.add_argument("--window", type=whole_number(1), metavar="K", help="shuffle with K blocks in play")
    group = parser.add_argument_group("for a path, or over a config's settings")
    add_cache(group)
    group.add_argument("--scans", metavar="PLACE", help="a folder or a bucket in which all nodes keep their scans")
    group.add_argument("--offline", action="store_true", default=None, help="read from the cache, and ask no store")
    group.add_argument("-s", "--storage-option", action="append", metavar="KEY=VALUE", help="a store's; may repeat")
    group.add_argument("--allow-pickle", action="store_true", help="read pickles, which can run any code")
    if batches:
        group.add_argument("--batch-size", type=whole_number(1), metavar="N", help="rows in a rank's batch")
        group.add_argument("--global-batch-size", type=whole_number(1), metavar="N", help="rows in a step")
        group.add_argument("--world-size", type=whole_number(1), metavar="N", help="data-parallel ranks in all")
        group.add_argument("--last", choices=("short", "drop", "pad"), help="what becomes of a partial last step")


def add_cache(parser: Any) -> None:
    parser.add_argument("--cache", metavar="FOLDER", help="the node's cache")
    parser.add_argument("--cache-limit", metavar="SIZE", help="such as 200GB")


def add_nodes(parser: argparse.ArgumentParser, default: int | None) -> None:
    """Adds the arguments that `on_nodes` reads."""
    parser.add_argument("--nodes", type=whole_number(1), default=default, metavar="N", help="machines in the run")
    parser.add_argument("--ranks-per-node", type=whole_number(1), metavar="N", help="by default 1")


def add_epoch(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--epoch", type=whole_number(0), default=0, metavar="N", help="by default the first, 0")


def comma_separated(text: str) -> list[str]:
    return text.split(",")


def whole_number(low: int, high: int = MAX_ROWS) -> Callable[[str], int]:
    """Returns an argument type for integers, which takes 1,000,000, 1_000_000 and 1e6 alike."""

    def read(text: str) -> int:
        if not (parts := re.fullmatch(r"(-?\d+(?:[_,]\d{3})*)(?:e(\d{1,2}))?", text)):
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
        if (number := int(parts[1].replace(",", "")) * 10 ** int(parts[2] or 0)) < low:
            raise argparse.ArgumentTypeError(f"it must be at least {low}")
        if number > high:
            raise argparse.ArgumentTypeError(f"it must be at most {high:,}")
        return int(number)

    return read


def pairs_of(texts: list[str] | None, flag: str, read: Callable[[str], Any]) -> dict[str, Any]:
    pairs = [text.partition("=") for text in texts or []]
    if not all(key and equals for key, equals, _ in pairs):
        raise ConfigError(f"{flag} takes KEY=VALUE.")  # not quoted, as it may be a secret
    return {key: read(value) for key, _, value in pairs}


# From the arguments to a pipeline and its loader


def is_config(args: argparse.Namespace) -> bool:
    return bool(args.paths[0].lower().endswith((".yaml", ".yml")))


def pipeline_of(args: argparse.Namespace) -> Pipeline:
    """Returns the pipeline that the arguments name, checked but not opened.

    Its loader is rank 0's under any launcher.
    """
    if "" in args.paths:  # such as an unset shell variable, which must not stand for the working folder
        raise ConfigError("A path is empty. For the working folder, pass a dot.")
    given = {key: value for key, value in vars(args).items() if value is not None}
    beside: dict[str, Any] = {key: given[key] for key in ("cache", "cache_limit", "scans", "offline") if key in given}
    beside["storage_options"] = pairs_of(args.storage_option, "--storage-option", _flag_or_text) or None
    if not is_config(args):
        source = _source(args, beside)
        pipeline = Pipeline(partial(_opened, source, args), [source], Loader, {}, None, Place(None, {}))
    elif len(args.paths) > 1:
        raise ConfigError("Pass one config, or one or more paths of data.")
    elif flags := [key for key in _ONLY_FOR_PATHS if key in given]:
        raise ConfigError(f"--{flags[0]} is for a dataset's path. With a config, set it in the file.")
    else:
        pipeline = parse_config(args.paths[0], {**beside, "allow_pickle": args.allow_pickle})
    options = {key: value for key, value in pipeline.options.items() if key in _KEPT and value is not None}
    if pipeline.kind is EvalLoader:
        options["last"] = "pad"
    options |= {key: given[key] for key in _SIZES if key in given}
    with pipeline.place.blamed():
        world_size = check_int("world_size", options.get("world_size", 1), 1)
    return pipeline._replace(kind=Loader, options={**options, "world_size": world_size, "rank": 0})


def with_options(pipeline: Pipeline, **options: Any) -> Pipeline:
    return pipeline._replace(options={**pipeline.options, **options})


def has_batch_size(pipeline: Pipeline) -> bool:
    return bool(pipeline.options.keys() & {"batch_size", "global_batch_size"})


def loader_of(pipeline: Pipeline, ds: Dataset | None = None) -> Loader:
    """Returns a pipeline's loader. It opens the data, unless that is given."""
    if not has_batch_size(pipeline):
        raise ConfigError("This needs a batch size. Pass --global-batch-size or --batch-size.")
    pipeline.check_sizes()
    loader = pipeline.loader(pipeline.dataset() if ds is None else ds)
    assert isinstance(loader, Loader)
    return loader


def loader_on_nodes(pipeline: Pipeline, nodes: int) -> Loader:
    """Returns a pipeline's loader as if it had been launched on so many nodes, since its warnings depend on that."""
    before = os.environ.get(_RANKS_PER_NODE)
    os.environ[_RANKS_PER_NODE] = str(pipeline.options["world_size"] // nodes)
    try:
        return loader_of(pipeline)
    finally:
        if before is None:
            del os.environ[_RANKS_PER_NODE]
        else:
            os.environ[_RANKS_PER_NODE] = before


def on_nodes(pipeline: Pipeline, args: argparse.Namespace) -> Pipeline:
    """Returns the pipeline with the world size that --nodes implies: one rank on each, unless more are known of."""
    known = args.world_size or (pipeline.options["world_size"] if pipeline.options["world_size"] > 1 else None)
    world_size = args.nodes * args.ranks_per_node if args.ranks_per_node else known or args.nodes
    if world_size % args.nodes or args.world_size not in (None, world_size):
        raise ConfigError(f"A world size of {known} does not fit {args.nodes} nodes. Pass --ranks-per-node alone.")
    return with_options(pipeline, world_size=world_size)


def _source(args: argparse.Namespace, beside: dict[str, Any]) -> dict[str, Any]:
    """Returns the arguments of `fl.open`."""
    options = pairs_of(args.option, "--option", _json_or_text)
    if args.allow_pickle:
        options["allow_pickle"] = True
    named = {"split": args.split, "columns": args.columns, "format": args.format, **beside}
    if "path" in options or any(named.get(key) is not None for key in options):
        raise ConfigError("--option repeats something that has an argument of its own.")
    return {"path": args.paths[0] if len(args.paths) == 1 else args.paths, **named, **options}


def _opened(source: dict[str, Any], args: argparse.Namespace) -> Dataset:
    ds = opening.open(**source)
    if any(getattr(args, key, None) is not None for key in ("shuffle", "seed", "window")):
        return ds.shuffle(args.seed or 0, args.window)
    return ds


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except (ValueError, RecursionError):
        return text


def _flag_or_text(text: str) -> Any:
    """Parses a storage option's value. A long run of digits stays text, since it is a key or an account."""
    return text if len(text) > 6 and not text.startswith("{") else _json_or_text(text)
