"""From what a user names to the source that reads it."""

import importlib
import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from feedline._checks import listed, one_of
from feedline.errors import ConfigError, DataError, NoIndexError, StoreDownError
from feedline.formats.finding import (
    FILE_FORMATS,
    MDS_MARKER,
    SUPPORTED,
    data_files,
    file_or_folder,
    folder_format,
    format_of,
)
from feedline.formats.source import Source
from feedline.storage.cache import Cache
from feedline.storage.faults import FileFault
from feedline.storage.listing import file_at, listing_once, was_listed
from feedline.storage.paths import locate
from feedline.storage.stores.base import Location

# A format costs import time only when it is used. An opener's keyword-only parameters are its options.
OPENERS = {
    "mds": "mds.source.open_mds",
    "hf": "hf.open_hf",
    "lance": "lance.open_lance",
    "arrow": "arrow.open_arrow",
    "parquet": "parquet.open_parquet",
    "array_record": "array_record.open_array_record",
    "tokens": "tokens.source.open_tokens",
    "jsonl": "text.source.open_jsonl",
    "csv": "text.source.open_csv",
    "tsv": "text.source.open_tsv",
    "text": "text.source.open_lines",
}
HUB_DATASET = re.compile(r"hf://datasets/[^/*]+(/[^/*]+)?(@refs/\w+/\w+)?/?")  # a longer URL names files
_LITDATA_INDEX = re.compile(rb'\s*{\s*"chunks"')


def open_source(
    path: Any,
    split: str | None,
    columns: str | Iterable[str] | None,
    format: str | None,
    cache: Cache | None,
    storage_options: Mapping[str, Any] | None,
    options: dict[str, Any],
) -> Source:
    def opened(name: str, opener: str, *what: Any) -> Source:
        function = imported_opener(opener)
        _check_options(name, function, options)
        return function(*what, columns, cache, **options)

    def opened_mds(locations: list[Location]) -> Source:
        with _explaining_litdata(locations[0] / (split or ""), cache):
            return opened("MDS", OPENERS["mds"], locations, split)

    if format is not None:
        one_of("format", format, tuple(OPENERS))
    if split is not None and not isinstance(split, str):
        raise ConfigError(f"split must be a name such as 'train', not {split!r}.")
    if isinstance(path, list | tuple) and any(is_hub_dataset(item) or _is_live(item) for item in path):
        raise ConfigError("Open each Hub dataset or datasets.Dataset on its own, and join them with fl.concat.")
    if _is_live(path):
        return opened("A Hugging Face dataset", "hf.open_live", path, split)
    if is_hub_dataset(path):
        if storage_options:
            raise ConfigError("A Hub dataset takes no storage_options. Log in to the Hub, or set HF_TOKEN.")
        return opened("A Hub dataset", "hf.hub.open_hub", path, split)

    with listing_once():
        locations = locate(path, storage_options, cache)
        if format is None and _may_be_remote_mds(locations[0], cache, options):
            try:
                return opened_mds(locations)
            except NoIndexError as no_index:
                _require_files(locations[0], cache, no_index)
        format = format or folder_format(locations[0], split, cache)
        if format == "mds":
            return opened_mds(locations)
        if format and format not in FILE_FORMATS:
            return opened(f"The format {format!r}", OPENERS[format], locations, split)
        format, files = data_files(locations, split, format, cache)
        return opened(f"The format {format!r}", OPENERS[format], files)


def is_hub_dataset(path: Any) -> bool:
    return isinstance(path, str) and bool(HUB_DATASET.fullmatch(path))


def _is_live(path: Any) -> bool:
    """Whether it is an object of the `datasets` library, told without importing that."""
    return any(kind.__module__.startswith("datasets.") for kind in type(path).__mro__)


def opener_of(format: str) -> Callable[..., Source]:
    return imported_opener(OPENERS[format])


def imported_opener(opener: str) -> Callable[..., Source]:
    module, _, name = opener.rpartition(".")
    function: Callable[..., Source] = getattr(importlib.import_module(f"feedline.formats.{module}"), name)
    return function


@contextmanager
def _explaining_litdata(folder: Location, cache: Cache | None) -> Iterator[None]:
    """LitData's index has the same name as that of MDS, and would be reported as a damaged one."""
    try:
        yield
    except (ConfigError, DataError) as error:
        index = None if isinstance(error.__cause__, FileFault) else file_at(folder / MDS_MARKER, cache)
        if index and _LITDATA_INDEX.match(index.read(0, 64)):
            raise DataError(f"{folder.url} is in LitData's format. feedline reads {SUPPORTED}.") from error
        raise


def _require_files(location: Location, cache: Cache | None, no_index: NoIndexError) -> None:
    """Where a store shows no files at all, the missing index is as likely the cause."""
    try:
        file_or_folder(location, cache)
    except StoreDownError:
        raise
    except DataError as error:
        raise DataError(f"{no_index} Nor is there any other format: {error}") from error


def _may_be_remote_mds(location: Location, cache: Cache | None, options: Mapping[str, Any]) -> bool:
    """It is tried before any listing, which is slow for a million shards, and which not every store allows."""
    if location.store.is_local or format_of(location.path) or location.path.endswith(".lance"):
        return False
    return not was_listed(location, cache) and not _unknown_options(opener_of("mds"), options)


def _check_options(name: str, opener: Callable[..., Source], options: Mapping[str, Any]) -> None:
    if unknown := _unknown_options(opener, options):
        known = inspect.getfullargspec(opener).kwonlyargs
        raise ConfigError(f"{name} has no option {listed(unknown)}. It has {listed(known) or 'none'}.")


def _unknown_options(opener: Callable[..., Source], options: Mapping[str, Any]) -> list[str]:
    parameters = inspect.getfullargspec(opener)
    return [] if parameters.varkw else sorted(options.keys() - set(parameters.kwonlyargs))
