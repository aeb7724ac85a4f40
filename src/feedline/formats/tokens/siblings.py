"""Which files go together: tokens with their Megatron index, their offsets or their mask."""

import os
import posixpath
import re
from collections.abc import Iterable, Sequence
from typing import Any

from feedline.errors import ConfigError, DataError
from feedline.storage.cache import Cache
from feedline.storage.listing import StoredFile, each_of, file_at
from feedline.storage.store import Location
from feedline.storage.urls import locate, matches

_MASK_NAME = re.compile(r"labels?_masks?")
_MEGATRON_ORDER = re.compile(r"[_-](doc|document|sample|shuffle|dataset)_(idx|index)\.npy$")


def with_indexes(files: Sequence[StoredFile], cache: Cache | None) -> tuple[list[StoredFile], list[StoredFile]]:
    """The files of tokens, and the Megatron index of each. Either all have one, or the second list is empty."""
    by_key = {file.location.key: file for file in files}
    partners = [_beside(file, ".bin") for file in files if _is_index(file)]
    partners += [_beside(file, ".idx") for file in files if _is_bin(file)]
    for found in filter(None, _files_at([location for location in partners if location.key not in by_key], cache)):
        by_key[found.location.key] = found

    indexes: dict[StoredFile, StoredFile | None] = {}
    for file in files:
        if not _is_index(file):
            indexes[file] = by_key.get(_beside(file, ".idx").key) if _is_bin(file) else None
        elif tokens := by_key.get(_beside(file, ".bin").key):
            indexes[tokens] = file
        else:
            raise DataError(f"{_beside(file, '.bin').url} is missing. It holds the tokens that {file.name} lists.")
    if not (paired := {tokens: index for tokens, index in indexes.items() if index}):
        return list(indexes), []
    # Megatron saves its own shuffles beside the data.
    if lone := next((file for file in indexes if file not in paired and not _MEGATRON_ORDER.search(file.name)), None):
        raise DataError(
            f"{next(iter(paired)).url} has a Megatron index, and {lone.url} has none. "
            "Restore its .idx, or choose the files with a pattern."
        )
    return list(paired), list(paired.values())


def offset_files(files: Sequence[StoredFile], cache: Cache | None) -> list[StoredFile | None]:
    return _files_at([_beside(file, ".csv.gz") for file in files], cache)


def split_off_masks(
    files: Sequence[StoredFile], given: Any, cache: Cache | None
) -> tuple[Sequence[StoredFile], list[StoredFile]]:
    """The other files, and the masks: those given, or else those among the files that have OLMo's names."""
    by_name = [file for file in files if _MASK_NAME.search(file.name)]
    masks = by_name if given is None else _given_masks(given, files[0].location, cache)
    keys = {mask.location.key for mask in (*masks, *by_name)}
    others = [file for file in files if file.location.key not in keys]
    if not others and given is not None:
        raise ConfigError("masks= names the very files that are opened. Open the files of tokens.")
    return (others, masks) if others else (files, [])  # masks that are opened alone are read as tokens


def _given_masks(paths: Any, tokens: Location, cache: Cache | None) -> list[StoredFile]:
    listed = [paths] if isinstance(paths, str | os.PathLike) or not isinstance(paths, Iterable) else list(paths)
    if not listed or not all(isinstance(path, str | os.PathLike) for path in listed):
        raise ConfigError(f"masks must be a path, a pattern or a list of them, not {paths!r}.")
    locations = [match for path in listed for match in _located(os.fspath(path), tokens, cache)]
    found = _files_at(locations, cache)
    if None in found:
        raise DataError(f"There is no mask file at {locations[found.index(None)].url}. Name files, not folders.")
    return list(filter(None, found))


def _located(path: str, tokens: Location, cache: Cache | None) -> list[Location]:
    """A remote mask is reached with the tokens' storage_options, and so must be in their store."""
    if "://" not in path.removeprefix("file://"):
        return locate(path, None, cache)
    root = tokens.store.url("").rstrip("/") + "/"
    if tokens.store.is_local or not path.startswith(root):
        raise ConfigError(f"Masks must be local, or in the same store as {tokens.url}.")
    pattern = Location(tokens.store, path.removeprefix(root))
    return matches(pattern, cache) or [pattern]


def _is_index(file: StoredFile) -> bool:
    return file.name.lower().endswith(".idx")


def _is_bin(file: StoredFile) -> bool:
    return file.name.lower().endswith(".bin")


def _beside(file: StoredFile, suffix: str) -> Location:
    stem, own = posixpath.splitext(file.location.path)
    return file.location._replace(path=stem + (suffix.upper() if own.isupper() else suffix))


def _files_at(locations: Sequence[Location], cache: Cache | None) -> list[StoredFile | None]:
    return each_of(locations, lambda location: file_at(location, cache))
