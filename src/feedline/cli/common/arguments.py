"""The arguments that several commands take, and reading their values."""

import argparse
import re
from collections.abc import Callable
from typing import Any

from feedline._checks import MAX_ROWS
from feedline.errors import ConfigError


def add_data(parser: argparse.ArgumentParser, shuffle: bool = False, batches: bool = False) -> None:
    """What `pipeline_of` reads: the data, and if asked how it is shuffled and batched."""
    parser.add_argument("paths", nargs="+", metavar="DATA", help="a .yaml config, or a dataset's paths, pattern or URL")
    group = parser.add_argument_group("for a path")
    group.add_argument("--split", metavar="NAME", help="such as train")
    group.add_argument("--columns", action="extend", type=comma_separated, metavar="A,B", help="by default all")
    group.add_argument("--format", metavar="NAME", help="by default it is detected")
    group.add_argument("-o", "--option", action="append", metavar="KEY=VALUE", help="a format's option; may repeat")
    if shuffle:
        group.add_argument("--shuffle", action="store_true", default=None, help="shuffle the rows")
        group.add_argument("--seed", type=whole_number(-(2**128), 2**128), metavar="N", help="shuffle with this seed")
        group.add_argument("--window", type=whole_number(1), metavar="K", help="shuffle with K blocks in play")
    group = parser.add_argument_group("for a path, or over a config's settings")
    add_cache(group)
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
    """What `on_nodes` reads."""
    parser.add_argument("--nodes", type=whole_number(1), default=default, metavar="N", help="machines in the run")
    parser.add_argument("--ranks-per-node", type=whole_number(1), metavar="N", help="by default 1")


def add_epoch(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--epoch", type=whole_number(0), default=0, metavar="N", help="by default the first, 0")


def comma_separated(text: str) -> list[str]:
    return text.split(",")


def whole_number(low: int, high: int = MAX_ROWS) -> Callable[[str], int]:
    """An argument's type. It takes 1,000,000, 1_000_000 and 1e6 alike."""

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
