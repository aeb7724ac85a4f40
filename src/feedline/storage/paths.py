"""From what a user names to locations. A pattern matches the same on a disk and in a store."""

import glob
import os
import posixpath
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from functools import partial
from typing import Any
from urllib.parse import unquote

from feedline.errors import ConfigError, DataError
from feedline.storage.cache import Cache
from feedline.storage.listing import HADOOP_MARKER, ask_store, file_at, files_by_path, is_note, look_up_each
from feedline.storage.stores.base import Location, is_hidden, with_folders
from feedline.storage.stores.local import LocalStore

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


def locate(path: Paths, options: Mapping[str, Any] | None, cache: Cache | None) -> list[Location]:
    """A list's locations in the order given, and a pattern's sorted."""
    if not isinstance(options, Mapping | None):
        raise ConfigError(f"storage_options must be a dict, not a {type(options).__name__}.")
    if not isinstance(path, str | os.PathLike):
        if not isinstance(path, list | tuple) and not _may_hold_paths(path):
            raise ConfigError(f"fl.open takes a path, a pattern or a list of them, not a {type(path).__name__}.")
        if locations := [match for item in path for match in locate(item, options, cache)]:
            return locations
        raise ConfigError("fl.open was given an empty list of paths.")
    pattern = _location(os.fsdecode(path), options or {})
    if found := matches(pattern, cache):
        return found
    braces = " Braces are not expanded: use * or a list." if "{" in pattern.path else ""
    raise DataError(f"There is nothing at {pattern.url}. Check the path.{braces}")


def matches(pattern: Location, cache: Cache | None) -> list[Location]:
    """A name that exists as it is written is no pattern. Whether a plain remote one exists is left to the caller."""
    store, path = pattern
    if store.is_local:
        if os.path.exists(path) or os.path.exists(f"{path}.idx"):  # Megatron's files go by their prefix
            return [pattern]
    elif not glob.has_magic(path) or ("*" not in path and file_at(pattern, cache)):
        return [pattern]
    folder, parts = _split(pattern, cache)
    if not parts:
        return [folder]
    found = _on_disk(folder, parts) if store.is_local else _in_store(folder, parts, cache)
    visible = _outermost({path for path in found if _is_visible(path, parts)})
    data = [path for path in visible if not is_note(path)]
    return [folder / path for path in data or visible]


def _may_hold_paths(value: Any) -> bool:
    """A set has no order, and iterating over a table gives its columns."""
    is_table = hasattr(value, "columns") or hasattr(value, "column_names")
    return isinstance(value, Iterable) and not isinstance(value, bytes | dict | set | frozenset) and not is_table


def _location(text: str, options: Mapping[str, Any]) -> Location:
    if text.startswith("file://"):
        text = text.removeprefix("file://")
        text = text if os.path.exists(text) else unquote(text)
    if not text or "\0" in text:
        raise ConfigError(f"{text!r} is not a path.")
    if "://" not in text:
        return Location(LocalStore(), os.path.abspath(os.path.expanduser(text)))
    from feedline.storage.stores import connect  # it costs import time only when it is used

    return connect(text, options)


def _split(pattern: Location, cache: Cache | None) -> tuple[Location, list[str]]:
    """The folder that the pattern names outright, brackets and all, and the parts to match within it."""
    folder = pattern._replace(path="/" if pattern.path.startswith("/") else "")
    parts = [part for part in pattern.path.split("/") if part]
    while parts and _is_plain(folder, parts[0], cache):
        folder /= parts.pop(0)
    return folder, [*parts[:-1], "*"] if parts[-1:] == ["**"] else parts


def _is_plain(folder: Location, name: str, cache: Cache | None) -> bool:
    if folder.store.is_local:
        return os.path.isdir((folder / name).path)
    return not glob.has_magic(name) or ("*" not in name and name in _subfolders(folder, cache))


def _on_disk(folder: Location, parts: list[str]) -> list[str]:
    return glob.glob("/".join(parts), root_dir=folder.path, recursive=True)


def _in_store(folder: Location, parts: list[str], cache: Cache | None) -> Iterable[str]:
    """Where folders are most likely meant, it avoids listing all that lies below, which may be millions of shards."""
    if "**" not in parts and "." not in parts[-1]:
        found = _level_by_level(folder, parts, cache)
        first_folder = next((path for path in found if path.endswith("/")), None)
        # Stars alone match every folder, so all will be listed anyway, unless they are MDS.
        if first_folder and (set(parts) != {"*"} or file_at(folder / first_folder / "index.json", cache)):
            return [path.rstrip("/") for path in found if not path.endswith(HADOOP_MARKER)]
    paths = {path for file in files_by_path(folder, cache) for path in with_folders(file)}
    return (path for path in paths if _fits(path.split("/"), parts))


def _level_by_level(folder: Location, parts: list[str], cache: Cache | None) -> list[str]:
    """The paths that match, of which the folders end with a slash."""
    paths = [""]
    for depth, part in enumerate(parts, 1):
        names_in = _children if depth == len(parts) else _subfolders
        inside = look_up_each([folder / path for path in paths], partial(names_in, cache=cache))
        paths = [
            posixpath.join(path, name)
            for path, names in zip(paths, inside, strict=True)
            for name in names
            if fnmatchcase(name.rstrip("/"), part) and _is_visible(name.rstrip("/"), parts)
        ]
    return paths


def _children(folder: Location, cache: Cache | None) -> list[str]:
    return ask_store("children", folder, cache, lambda: folder.store.children(folder.path))


def _subfolders(folder: Location, cache: Cache | None) -> list[str]:
    return ask_store("folders", folder, cache, lambda: folder.store.folders(folder.path))


def _fits(names: list[str], parts: list[str]) -> bool:
    if not names or not parts:
        return names == parts
    if parts[0] == "**":
        return any(_fits(names[skipped:], parts[1:]) for skipped in range(len(names)))
    return fnmatchcase(names[0], parts[0]) and _fits(names[1:], parts[1:])


def _is_visible(path: str, parts: list[str]) -> bool:
    """A wildcard matches no leading underscore, as it matches no leading dot: Spark's _temporary holds stale rows."""
    hidden = filter(is_hidden, path.split("/"))
    return all(any(is_hidden(part) and fnmatchcase(name, part) for part in parts) for name in hidden)


def _outermost(paths: set[str]) -> list[str]:
    """`**/*.parquet` matches the folder out.parquet, and would match its files again."""
    return sorted(path for path in paths if paths.isdisjoint(list(with_folders(path))[:-1]))
