"""What `fl.open` does: it finds the files that a user names, tells their format, and calls its opener."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from feedline.errors import ConfigError, DataError, NoIndexError, StoreDownError
from feedline.formats.delta import refuse_stale_matches
from feedline.formats.finding import chosen_tables, data_files, file_or_folder, folder_format
from feedline.formats.registry import (
    BUILT_IN,
    HUB,
    LIVE,
    MDS_MARKER,
    Format,
    format_named,
    format_of,
    supported_formats,
)
from feedline.formats.snapshots import Snapshots
from feedline.formats.source import Source
from feedline.order.layout import Layout
from feedline.storage.cache import Cache
from feedline.storage.faults import FileFault
from feedline.storage.listing import (
    StoredFile,
    ask_store,
    file_at,
    identity_of,
    is_refusal,
    listing_once,
    names_a_file,
    paths_under,
    was_listed,
)
from feedline.storage.paths import locate
from feedline.storage.stores.base import Location, media_kind

HUB_DATASET = re.compile(r"hf://datasets/[^/*]+(/[^/*]+)?(@refs/\w+/\w+)?/?")  # a longer URL names files
_HUB_OPTIONS: tuple[str, ...] = ("token", "revision")
_LITDATA_INDEX = re.compile(rb'\s*{\s*"chunks"')


def open_source(
    path: Any,
    split: str | None,
    columns: str | Iterable[str] | None,
    format: str | None,
    cache: Cache | None,
    storage_options: Mapping[str, Any] | None,
    options: dict[str, Any],
    snapshots: Snapshots | None = None,
) -> Source:
    """Returns the source for the arguments of `fl.open`."""

    def opened(found: Format, subject: str, *what: Any) -> Source:
        found.check_options(options, subject)
        if not snapshots:
            return found.load_opener()(*what, columns, cache, **options)
        if found.name != "mds":
            raise ConfigError(
                f"snapshot and since choose among files, but not for {found.title}. A Lance or Delta table "
                "stays on its version with version=, and rows appended since are ds.select(slice(old_length, None)). "
                "Keep other new data in a folder of its own."
            )
        return found.load_opener()(*what, columns, cache, snapshots, **options)

    def opened_mds(locations: list[Location]) -> Source:
        with _explaining_litdata(locations[0] / (split or ""), cache):
            return opened(BUILT_IN["mds"], "MDS", locations, split)

    if format is not None:
        format_named(format)
    if split is not None and not isinstance(split, str):
        raise ConfigError(f"split must be a name such as 'train', not {split!r}.")
    if isinstance(path, list | tuple) and any(is_hub_dataset(item) or _is_live(item) for item in path):
        raise ConfigError("Open each Hub dataset or datasets.Dataset on its own, and join them with fl.concat.")
    if _is_live(path):
        return opened(LIVE, LIVE.title, path, split)
    if is_hub_dataset(path):
        if storage_options:
            raise ConfigError("A Hub dataset takes no storage_options. Log in to the Hub, or set HF_TOKEN.")
        return opened(HUB, HUB.title, path, split)
    if is_on_hub(path):  # these two are for the store, whatever the format
        for_hub = {name: value for name in _HUB_OPTIONS if (value := options.get(name)) is not None}
        options = {name: value for name, value in options.items() if name not in _HUB_OPTIONS}
        storage_options = {**(storage_options or {}), **for_hub} if for_hub else storage_options

    with listing_once():
        locations = locate(path, storage_options, cache)
        if snapshots:
            snapshots.require_outside(locations)
        if format is None and _may_be_remote_mds(locations[0], cache, options):
            try:
                return opened_mds(locations)
            except NoIndexError as no_index:
                _require_files(locations[0], cache, no_index)
            except DataError as error:  # to those who may not list, a missing index is denied
                if not (is_refusal(error) and names_a_file(locations[0])):
                    raise
        format = format or folder_format(locations, split, cache)
        if format == "parquet" and _is_table(locations[0], split, cache):
            format = "delta"
        if format == "mds":
            source = opened_mds(locations)
        elif format and format_named(format).opens_folders:
            source = opened(format_named(format), "", locations, split)
        else:
            format, files = data_files(locations, split, format, cache, snapshots)
            if format == "parquet" and _patterns_in(path):
                refuse_stale_matches(files, cache)
            source = open_files(format_named(format), files, columns, cache, options)
            may_grow = _patterns_in(path) or {file.location for file in files} != set(locations)
            can_list_again = isinstance(path, str | os.PathLike | list | tuple) and not locations[0].store.is_offline
            if may_grow and can_list_again and not (snapshots and snapshots.is_made):
                count = partial(_count_files, path, storage_options, format, split)
                source.has_grown = partial(_has_more_files, count, files, cache)
    # An MDS folder's index says what is read, whatever else lies there.
    folders = [] if format == "mds" else [each.path for each in locations if each.store.is_local]
    source.searched = [*folders, *(pattern for pattern in _patterns_in(path) if "://" not in pattern)]
    return source


def _count_files(path: Any, options: Mapping[str, Any] | None, format: str, split: str | None) -> list[int]:
    with listing_once():
        return [len(data_files(locate(path, options, None), split, format, None)[1])]


def _has_more_files(count: Callable[[], list[int]], files: Sequence[StoredFile], cache: Cache | None) -> bool:
    """One rank lists the files again for all the ranks of its node."""
    question = f"later number of the files {identity_of(files)}, beside"
    return ask_store(question, files[0].location, cache, count)[0] > len(files)


def open_files(
    format: Format,
    files: Sequence[StoredFile],
    columns: str | Iterable[str] | None,
    cache: Cache | None,
    options: Mapping[str, Any],
) -> Source:
    """Opens files that have been listed. They may be any part of a dataset, such as one file alone."""
    format.check_options(options)
    source = format.load_opener()(files, columns, cache, **options)
    if not isinstance(source, Source):
        raise ConfigError(f"The opener of {format.name!r} must return a Source, not a {type(source).__name__}.")
    source.set_defaults(format.name, files, cache, options)
    if source.is_counted and not isinstance(source.layout, Layout):
        raise ConfigError(f"The source of {format.name!r} must have a Layout as its `layout`.")
    return source


def is_hub_dataset(path: Any) -> bool:
    return isinstance(path, str) and bool(HUB_DATASET.fullmatch(path))


def is_on_hub(path: Any) -> bool:
    """Returns whether a path, or each path of a list, lies in a dataset on the Hub."""
    paths = path if isinstance(path, list | tuple) else [path]
    return all(isinstance(each, str) and each.startswith("hf://datasets/") for each in paths)


def _is_table(location: Location, split: str | None, cache: Cache | None) -> bool:
    return isinstance(file_or_folder(location, cache), dict) and bool(chosen_tables(location, split, cache))


def _patterns_in(path: Any) -> list[str]:
    """Returns those of the user's paths that have a star, with the local ones made absolute."""
    given = path if isinstance(path, list | tuple) else [path]
    texts = [os.fsdecode(each).removeprefix("file://") for each in given if isinstance(each, str | os.PathLike)]
    return [text if "://" in text else os.path.abspath(os.path.expanduser(text)) for text in texts if "*" in text]


def _is_live(path: Any) -> bool:
    """Returns whether it is an object of the `datasets` library, told without importing that."""
    return any(kind.__module__.startswith("datasets.") for kind in type(path).__mro__)


@contextmanager
def _explaining_litdata(folder: Location, cache: Cache | None) -> Iterator[None]:
    """Reports a LitData folder as such. Its index has the name that MDS uses, and would be called damaged."""
    try:
        yield
    except (ConfigError, DataError) as error:
        index = None if isinstance(error.__cause__, FileFault) else file_at(folder / MDS_MARKER, cache)
        if index and _LITDATA_INDEX.match(index.read(0, 64)):
            raise DataError(f"{folder.url} is in LitData's format. feedline reads {supported_formats()}.") from error
        raise


def _require_files(location: Location, cache: Cache | None, no_index: NoIndexError) -> None:
    """Reports the missing index too if a store shows no files at all, since either may be the cause."""
    try:
        if not paths_under(location, cache):  # a table may show nothing but its log
            file_or_folder(location, cache)
    except StoreDownError:
        raise
    except DataError as error:
        raise DataError(f"{no_index} Nor is there any other format: {error}") from error


def _may_be_remote_mds(location: Location, cache: Cache | None, options: Mapping[str, Any]) -> bool:
    """Returns whether to try MDS before any listing, which is slow for a million shards and not always allowed."""
    is_named = format_of(location.path) or media_kind(location.path) or location.path.endswith(".lance")
    if location.store.is_local or is_named:
        return False
    return not was_listed(location, cache) and not BUILT_IN["mds"].unknown_options(options)
