"""`feedline verify`.

It reads every row of each source, without a config's steps, and every column
unless some are named. Given no split, it reads them all, and any files like
theirs that belong to none.

For MDS it reads the store itself, never the cache. It also checks each file's
size, row count and offsets, and every hash in the index, both compressed and
decompressed.

Neighbouring rows with the same problem are one fault. A run that fails at each
of 16 rows spread over it is reported whole, and marked as sampled. After 4,096
failed reads in a block, its other faults are reported as one range.

If a dataset of files will not open, each file is opened on its own. An MDS
index or a Lance dataset that will not open, or a text file that cannot be
scanned, gives its first fault only.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import Any

from feedline._progress import progress_bar
from feedline.cli.common.arguments import add_data, pipeline_of
from feedline.cli.common.output import Report, counted, table
from feedline.cli.common.splits import in_no_split, splits_of
from feedline.dataset import opening
from feedline.dataset.dataset import stage_of
from feedline.dataset.pipeline import sources_of
from feedline.errors import ConfigError, DataError, StoreDownError
from feedline.formats import detect
from feedline.formats.finding import data_files, folder_format
from feedline.formats.mds.source import MdsSource
from feedline.formats.registry import format_named
from feedline.formats.snapshots import Snapshots
from feedline.formats.source import Source
from feedline.formats.verify import Damage, MdsAudit, faults_in_block
from feedline.storage.cache import find_cache
from feedline.storage.listing import StoredFile
from feedline.storage.paths import locate
from feedline.storage.sharing import logins_for, with_shared_scans
from feedline.storage.threads import in_parallel

_LARGE_BLOCK = 1 << 28  # bytes to assume of a block once decoded, which keeps the threads few


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data(parser)


def run(args: argparse.Namespace) -> Report:
    """Reads every source. A config's steps are left out, since their scans would stop at the first fault."""
    if not (named := pipeline_of(args).sources):
        raise ConfigError(f"{args.paths[0]} names no stored data, so there is nothing to verify.")
    sources, faults = [], []
    for number, arguments in enumerate(named):
        if arguments in named[:number]:
            continue
        opened, unopened = _opened(arguments)
        faults += unopened
        with progress_bar("Verifying", sum(source.layout.rows for source in opened)) as bar:
            for source in opened:
                found, hashed = _mds(source, bar) if isinstance(source, MdsSource) else (_any_format(source, bar), 0)
                counts = {"rows": source.layout.rows, "blocks": source.layout.blocks, "hashed_blocks": hashed}
                sources.append({"path": source.name, "format": source.format, **counts, "faults": len(found)})
                faults += found
    return {"sources": sources, "faults": [fault._asdict() for fault in faults]}


def lines(report: Report) -> Iterator[str]:
    for fault in report["faults"]:
        says_where = fault["first_row"] == fault["last_row"] and (fault["file"] or "") in fault["problem"]
        yield fault["problem"] if says_where else f"{fault['file']}{_rows(fault)}: {fault['problem']}"
    if report["sources"]:
        keys = ("path", "format", "rows", "blocks", "hashed_blocks", "faults")
        if report["faults"]:
            yield ""
        yield from table([key.replace("_", " ") for key in keys], [[s[key] for key in keys] for s in report["sources"]])
    yield f"Found {counted(len(report['faults']), 'fault')}." if report["faults"] else "Found no fault."


def _opened(arguments: dict[str, Any]) -> tuple[list[Source], list[Damage]]:
    """Returns the sources that open and the faults of the rest. After a failure, each file is opened on its own."""
    try:
        return list(map(_counted, sources_of(stage_of(opening.open(**arguments))))), []
    except StoreDownError:
        raise
    except (ConfigError, DataError) as error:
        if splits := splits_of(arguments, error):
            each = [_opened({**arguments, "split": split}) for split in splits]
            if others := in_no_split(arguments, splits):
                each.append(_opened({**arguments, "path": others}))
            return [s for sources, _ in each for s in sources], [f for _, faults in each for f in faults]
        if isinstance(error, ConfigError):
            raise
        whole = Damage(None, str(error))
    sources, faults = [], []
    for file, open_file in _each_file(**arguments):
        try:
            sources.append(_counted(open_file()))
        except StoreDownError:
            raise
        except DataError as error:
            faults.append(Damage(file, str(error)))
    if not any(fault.problem == whole.problem for fault in faults):
        faults.insert(0, whole)
    return sources, faults


def _counted(source: Source) -> Source:
    source.counted()
    return source


def _each_file(
    path: Any,
    split: str | None = None,
    columns: Any = None,
    format: str | None = None,
    snapshot: Any = None,
    since: Any = None,
    decode: bool = True,
    cache: Any = None,
    cache_limit: Any = None,
    scans: Any = None,
    offline: Any = None,
    storage_options: Any = None,
    **options: Any,
) -> list[tuple[str, Callable[[], Source]]]:
    """Returns each file with a function that opens it alone, or nothing for a format that needs its index.

    It takes the arguments of `fl.open`, so that only the format's own are left in `options`.
    """
    cache = with_shared_scans(find_cache(cache, cache_limit, offline), scans, logins_for(path, storage_options))
    snapshots = None if snapshot is None and since is None else Snapshots(snapshot, since)
    if detect.is_hub_dataset(path):
        return []
    try:
        locations = locate(path, storage_options, cache)
        format = format or folder_format(locations, split, cache)
        if format == "hf":
            format, options = "arrow", {}
        if format and format_named(format).opens_folders:
            return []
        format, files = data_files(locations, split, format, cache, snapshots)
    except (ConfigError, DataError):
        return []
    together: dict[str, list[StoredFile]] = {}  # Megatron's files open in pairs
    for file in files:
        together.setdefault(file.url.removesuffix(".idx").removesuffix(".bin"), []).append(file)
    opener = partial(detect.open_files, format_named(format))
    return [(each[0].url, partial(opener, each, columns, cache, options)) for each in together.values()]


def _mds(source: MdsSource, bar: Any) -> tuple[list[Damage], int]:
    """Returns an MDS source's faults, and how many of its shards have hashes."""
    audit = MdsAudit(source)
    rows = audit.catalog.rows

    def check(shard: int) -> list[Damage]:
        faults = audit.faults_in(shard)
        bar.update(int(rows[shard]))
        return faults

    by_shard = in_parallel(check, range(len(rows)), 2 * int(audit.catalog.sizes.max(initial=0)))
    return list(chain.from_iterable(by_shard)), sum(map(audit.is_hashed, rows.nonzero()[0].tolist()))


def _any_format(source: Source, bar: Any) -> list[Damage]:
    def check(block: int) -> list[Damage]:
        faults = faults_in_block(source, block)
        bar.update(int(source.layout.sizes[block]))
        return faults

    return list(chain.from_iterable(in_parallel(check, range(source.layout.blocks), _LARGE_BLOCK)))


def _rows(fault: Report) -> str:
    first, last = fault["first_row"], fault["last_row"]
    if first is None:
        return ""
    if first == last:
        return f", row {first}"
    note = " (a sample was tried)" if fault["sampled"] else ""
    return f", rows {first} to {'the end' if last is None else last}{note}"
