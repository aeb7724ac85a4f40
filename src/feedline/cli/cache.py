"""`feedline cache`.

"list" shows the folder, its limit, its files by last use, and the scans.
"prune" removes the longest unused files, except those that a running loader
has ahead of it. "clear" removes them all, and a running loader fetches again
what it needs. Only "clear --scans" removes scans.

They touch only files that the cache made, and leave downloads in progress
alone. Copies of Hub datasets are neither listed nor removed.
"""

import argparse
import math
import re
import time
from collections.abc import Iterator

from feedline.cli.common.arguments import add_cache
from feedline.cli.common.output import Report, counted, size, table
from feedline.errors import ConfigError
from feedline.storage.cache import Cache, find_cache, in_bytes

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_AGES = {"in use": 0, "used in the last hour": 3600, "in the last day": 86_400, "in the last week": 604_800}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", default="list", choices=("list", "prune", "clear"))
    add_cache(parser)
    parser.add_argument("--to", metavar="SIZE", help="for prune: the size to come down to; by default the limit")
    parser.add_argument("--older-than", metavar="AGE", help="for prune: also remove files unused for 12h, 7d, ...")
    parser.add_argument("--scans", action="store_true", help="for clear: also scans, which can take hours to make")


def run(args: argparse.Namespace) -> Report:
    if args.action != "prune" and (args.to, args.older_than) != (None, None):
        raise ConfigError("--to and --older-than are for 'feedline cache prune'.")
    if args.scans and args.action != "clear":
        raise ConfigError("--scans is for 'feedline cache clear'.")
    if args.cache == "":  # such as an unset shell variable, which must not stand for the default folder
        raise ConfigError("--cache is empty. Name a folder, or leave it out for the default.")
    cache, now, removed = find_cache(args.cache, args.cache_limit), time.time(), []
    assert cache
    if args.action == "prune":
        goal = cache.quota.limit if args.to is None else _bytes(args.to)
        removed = cache.quota.prune(
            goal, -math.inf if args.older_than is None else now - _seconds(args.older_than), now
        )
    elif args.action == "clear":
        cleared = [cache, cache.scans] if args.scans else [cache]
        removed = [entry for each in cleared for entry in each.quota.prune(0, math.inf, math.inf)]
    entries, used = cache.quota.survey()
    return {
        "action": args.action,
        "folder": cache.folder,
        "limit": cache.quota.limit,
        "bytes": used,
        "files_removed": len(removed),
        "bytes_removed": sum(entry.size for entry in removed),
        "files": [{"path": e.path, "bytes": e.size, "idle_seconds": max(now - e.mtime, 0)} for e in sorted(entries)],
        "scans": [_summary("scans and indexes", cache.scans)],
    }


def lines(report: Report) -> Iterator[str]:
    if report["action"] != "list":
        yield f"Removed {counted(report['files_removed'], 'file')}, {size(report['bytes_removed'])}."
    files = report["files"]
    yield f"{report['folder']}: {counted(len(files), 'file')}, {size(report['bytes'])} of {size(report['limit'])}"
    by_age: dict[str, list[int]] = {age: [] for age in (*_AGES, "earlier")}
    for file in files:
        age = next((age for age, most in _AGES.items() if file["idle_seconds"] <= most), "earlier")
        by_age[age].append(file["bytes"])
    if files:
        yield from table(["", "files", "size"], [[age, len(each), size(sum(each))] for age, each in by_age.items()])
    if scans := [[each["kind"], each["files"], size(each["bytes"])] for each in report["scans"] if each["files"]]:
        yield from ("", *table(["kept outside the limit", "files", "size"], scans))
        yield "These took a pass over the data, which can be hours. Only 'feedline cache clear --scans' removes them."


def _summary(kind: str, cache: Cache) -> Report:
    entries, used = cache.quota.survey()
    return {"kind": kind, "folder": cache.folder, "files": len(entries), "bytes": used}


def _bytes(text: str) -> int:
    try:
        return 0 if text == "0" else in_bytes(text)
    except ConfigError:
        raise ConfigError(f"--to takes a size such as 200GB, not {text!r}.") from None


def _seconds(text: str) -> float:
    if not (parts := re.fullmatch(r"(\d+(?:\.\d+)?)([smhdw])", text)):
        raise ConfigError(f"--older-than takes a number and one of s, m, h, d and w, such as 7d, not {text!r}.")
    return float(parts[1]) * _SECONDS[parts[2]]
