"""Turning the paths, URLs and patterns that a user names into locations. A pattern matches alike in every store."""

import os
import posixpath
import re
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache, partial
from itertools import takewhile
from typing import Any
from urllib.parse import unquote

from feedline._checks import refuse_url_as_path
from feedline.errors import ConfigError, DataError
from feedline.storage.cache import Cache
from feedline.storage.listing import (
    HADOOP_MARKER,
    ask_store,
    file_at,
    file_if_any,
    files_by_path,
    is_note,
    is_refusal,
    look_up_each,
)
from feedline.storage.stores.base import EMPTY_NAME, Location, is_hidden, underscored_media, with_folders
from feedline.storage.stores.local import LocalStore

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_WILDCARD = re.compile(r"[*?[]")
_MOST_EXPANSIONS = 1_000_000


def locate(path: Paths, options: Mapping[str, Any] | None, cache: Cache | None) -> list[Location]:
    """Returns the locations of a path, a pattern or a list.

    A list keeps its order, and a pattern's matches are sorted.
    """
    if not isinstance(options, Mapping | None):
        raise ConfigError(f"storage_options must be a dict, not a {type(options).__name__}.")
    if not isinstance(path, str | os.PathLike):
        if not isinstance(path, list | tuple) and not _may_hold_paths(path):
            raise ConfigError(f"fl.open takes a path, a pattern or a list of them, not a {type(path).__name__}.")
        if locations := [match for item in path for match in locate(item, options, cache)]:
            return locations
        raise ConfigError("fl.open was given an empty list of paths.")
    pattern = _location(os.fsdecode(path), options or {})
    pattern.store.is_offline = cache is not None and cache.is_offline
    pattern.store.cache = cache
    pattern = _without_stray_slashes(pattern, cache)
    locations = []
    for each in _expand_braces(pattern, cache):
        if not (found := matches(each, cache)):
            raise DataError(f"There is nothing at {each.url}. Check the path.")
        locations += found
    return locations


def matches(pattern: Location, cache: Cache | None) -> list[Location]:
    """Returns the locations that a pattern matches, sorted.

    A name that exists as it is written is no pattern. Whether a plain remote one exists is left to the caller.
    """
    store, path = pattern
    if store.is_local:
        if os.path.exists(path) or os.path.exists(f"{path}.idx"):  # Megatron's files go by their prefix
            return [pattern]
    elif not _WILDCARD.search(path) or ("*" not in path and file_if_any(pattern, cache)):
        return [pattern]
    folder, parts = _split(pattern, cache)
    if not parts:
        return [folder]
    found = _on_disk(folder, parts) if store.is_local else list(_in_store(folder, parts, cache))
    visible = _outermost({path for path in found if _is_visible(path, parts)} | underscored_media(found))
    data = [path for path in visible if not is_note(path)]
    return [folder / path for path in data or visible]


def _without_stray_slashes(pattern: Location, cache: Cache | None) -> Location:
    """Reads `a//b` as `a/b`, as a disk does, unless the store has something under the name as it is written."""
    if EMPTY_NAME not in pattern.path:
        return pattern
    plain = "/".join(takewhile(lambda name: not re.search(r"[*?[{]", name), pattern.path.split("/")))
    try:
        if EMPTY_NAME in plain and (file_if_any(pattern, cache) or _children(pattern._replace(path=plain), cache)):
            return pattern
    except DataError as error:
        if not is_refusal(error):
            raise
    return pattern._replace(path=pattern.path.replace(f"{EMPTY_NAME}/", ""))


def _expand_braces(pattern: Location, cache: Cache | None) -> list[Location]:
    """Returns what `{a,b}` and `{000..010}` stand for, as a list in the order written, so that a gap is an error."""
    paths = expanded(pattern.path, pattern.url)
    if paths == [pattern.path] or _exists_as_written(pattern, cache):
        return [pattern]
    return [pattern._replace(path=path) for path in paths]


def expanded(path: str, subject: str) -> list[str]:
    """Returns the paths that a path's braces stand for. `subject` is what an error calls it."""
    if "{" not in path:
        return [path]
    import bracex  # it costs import time only when it is used

    try:
        return bracex.expand(_joined([path]), limit=_MOST_EXPANSIONS)
    except bracex.ExpansionLimitException:
        raise ConfigError(f"{subject} stands for more than {_MOST_EXPANSIONS:,} paths. Use * instead.") from None


def _exists_as_written(pattern: Location, cache: Cache | None) -> bool:
    """Returns whether the part of a path that ends with its last braces names a file or a folder."""
    rest = pattern.path.rpartition("}")[2]
    named = pattern._replace(path=pattern.path.removesuffix(rest) + rest.partition("/")[0])
    if named.store.is_local:
        return os.path.exists(named.path) or os.path.exists(f"{named.path}.idx")
    try:
        return bool(file_at(named, cache) or _children(named, cache))
    except DataError as error:
        if not is_refusal(error):  # those who may not list can still name their files with braces
            raise
        return False


def _may_hold_paths(value: Any) -> bool:
    """Returns whether an object can serve as a list of paths. A set has no order, and a table yields its columns."""
    is_table = hasattr(value, "columns") or hasattr(value, "column_names")
    return isinstance(value, Iterable) and not isinstance(value, bytes | dict | set | frozenset) and not is_table


def _location(text: str, options: Mapping[str, Any]) -> Location:
    if text.startswith("file://"):
        text = text.removeprefix("file://")
        text = text if os.path.exists(text) else unquote(text)
    if not text or "\0" in text:
        raise ConfigError(f"{text!r} is not a path.")
    if "://" not in text:
        refuse_url_as_path(text)
        return Location(LocalStore(), os.path.abspath(os.path.expanduser(text)))
    from feedline.storage.stores import connect  # it costs import time only when it is used

    return connect(text, options)


def _split(pattern: Location, cache: Cache | None) -> tuple[Location, list[str]]:
    """Returns the folder that the pattern names outright, brackets and all, and the parts to match within it."""
    folder = pattern._replace(path="/" if pattern.path.startswith("/") else "")
    parts = [part for part in pattern.path.split("/") if part]
    while parts and _is_plain(folder, parts[0], cache):
        folder /= parts.pop(0)
    return folder, [*parts[:-1], "*"] if parts[-1:] == ["**"] else parts


def _is_plain(folder: Location, name: str, cache: Cache | None) -> bool:
    if folder.store.is_local:
        return os.path.isdir((folder / name).path)
    return not _WILDCARD.search(name) or ("*" not in name and name in _subfolders(folder, cache))


def _on_disk(folder: Location, parts: list[str]) -> list[str]:
    from wcmatch import glob  # it costs import time only when it is used

    return glob.glob(_joined(parts), root_dir=folder.path, flags=glob.GLOBSTAR | glob.FOLLOW | glob.CASE)


def _in_store(folder: Location, parts: list[str], cache: Cache | None) -> Iterable[str]:
    """Returns the paths within a remote folder that match.

    Where folders are most likely meant, it avoids listing all that lies below, which may be millions of shards.
    """
    if "**" not in parts and "." not in parts[-1]:
        found = _level_by_level(folder, parts, cache)
        first_folder = next((path for path in found if path.endswith("/")), None)
        # Stars alone match every folder, so all will be listed anyway, unless they are MDS.
        if first_folder and (set(parts) != {"*"} or file_at(folder / first_folder / "index.json", cache)):
            return [path.rstrip("/") for path in found if not path.endswith(HADOOP_MARKER)]
    paths = {path for file in files_by_path(folder, cache) for path in with_folders(file)}
    return filter(_matcher(*parts), paths)


def _level_by_level(folder: Location, parts: list[str], cache: Cache | None) -> list[str]:
    """Returns the paths that match, of which the folders end with a slash."""
    paths = [""]
    for depth, part in enumerate(parts, 1):
        names_in = _children if depth == len(parts) else _subfolders
        inside = look_up_each([folder / path for path in paths], partial(names_in, cache=cache))
        paths = [
            posixpath.join(path, name)
            for path, names in zip(paths, inside, strict=True)
            for name in names
            if _matcher(part)(name.rstrip("/")) and _is_visible(name.rstrip("/"), parts)
        ]
    return paths


def _children(folder: Location, cache: Cache | None) -> list[str]:
    return ask_store("children", folder, cache, lambda: folder.store.children(folder.path))


def _subfolders(folder: Location, cache: Cache | None) -> list[str]:
    return ask_store("folders", folder, cache, lambda: folder.store.folders(folder.path))


@lru_cache(64)
def _matcher(*parts: str) -> Callable[[str], bool]:
    """Returns a function that tells whether a path matches the parts of a pattern."""
    from wcmatch import glob

    return glob.compile(_joined(parts), flags=glob.GLOBSTAR | glob.DOTGLOB | glob.CASE).match


def _joined(parts: Iterable[str]) -> str:
    """Joins the parts of a pattern for wcmatch, to which a backslash would be an escape."""
    return "/".join(parts).replace("\\", "\\\\")


def _is_visible(path: str, parts: list[str]) -> bool:
    """Returns whether every hidden name in a path is asked for outright.

    A wildcard matches no leading underscore, as it matches no leading dot: Spark's _temporary holds stale rows.
    """
    hidden = filter(is_hidden, path.split("/"))
    return all(any(is_hidden(part) and _matcher(part)(name) for part in parts) for name in hidden)


def _outermost(paths: set[str]) -> list[str]:
    """Sorts the paths, and leaves out those that lie within another.

    `**/*.parquet` matches the folder out.parquet, and would match its files again.
    """
    return sorted(path for path in paths if paths.isdisjoint(list(with_folders(path))[:-1]))
