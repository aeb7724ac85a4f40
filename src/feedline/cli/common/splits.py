"""The parts of a dataset that opens only one split at a time."""

import posixpath
import re
from collections.abc import Mapping
from typing import Any

from feedline.errors import NoIndexError, SplitNeededError
from feedline.formats.finding import data_files, folder_format
from feedline.formats.registry import format_named
from feedline.storage.cache import Cache, find_cache
from feedline.storage.listing import files_under
from feedline.storage.paths import locate
from feedline.storage.stores.base import Location

_MDS_FILE = re.compile(r"index\.json|.*\.mds(\.\w+)?")


def splits_of(source: Mapping[str, Any], error: Exception) -> list[str]:
    """Returns all the splits if `error` is what `fl.open(**source)` raised for want of one, and otherwise none."""
    if source.get("split") is not None or not isinstance(source["path"], str):
        return []
    if isinstance(error, NoIndexError):
        return _mds_splits(*_located(source))
    return error.splits if isinstance(error, SplitNeededError) else []


def in_no_split(source: Mapping[str, Any], splits: list[str]) -> list[str]:
    """Returns the files that look like those of the splits but belong to none, where splits go by file names."""
    if source["path"].startswith("hf://"):
        return []
    folders, cache = _located(source)
    format = source.get("format") or folder_format(folders, None, cache)
    if format and format_named(format).opens_folders:
        return []
    taken = {file.url for split in splits for file in data_files(folders, split, format, cache)[1]}
    suffixes = {posixpath.splitext(url)[1] for url in taken}
    found = (file.url for folder in folders for file in files_under(folder, cache))
    return [url for url in found if url not in taken and posixpath.splitext(url)[1] in suffixes]


def _located(source: Mapping[str, Any]) -> tuple[list[Location], Cache | None]:
    cache = find_cache(source.get("cache"), source.get("cache_limit"), source.get("offline"))
    return list(locate(source["path"], source.get("storage_options"), cache)), cache


def _mds_splits(folders: list[Location], cache: Cache | None) -> list[str]:
    """Returns the subfolders that hold MDS files. Shards with no index count, since that is a fault of their split."""
    if len(folders) > 1:
        return []
    files = (file for file in files_under(folders[0], cache) if _MDS_FILE.fullmatch(file.name))
    paths = [file.location.path.removeprefix(folders[0].path).lstrip("/") for file in files]
    return sorted({path.partition("/")[0] for path in paths}) if all("/" in path for path in paths) else []
