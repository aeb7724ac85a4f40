"""Which files hold a dataset, and in which format."""

import os
import posixpath
import re
import warnings
from collections.abc import Collection, Sequence

from feedline._checks import listed
from feedline.errors import ConfigError, DataError
from feedline.formats import suffixes
from feedline.formats.splits import of_split
from feedline.formats.suffixes import HF_MARKERS, MDS_MARKER, TEXT_FORMATS, format_of, without_codec
from feedline.storage.cache import Cache
from feedline.storage.listing import StoredFile, each_of, file_at, files_by_path, is_note, unlistable
from feedline.storage.store import Location

SUPPORTED = "MDS, Hugging Face datasets, Arrow, Lance, Parquet, ArrayRecord, token files, JSON Lines, CSV, TSV and text"

_MDS_SHARD = re.compile(r"\.mds(\.\w+)?$")
_TAR_SHARD = re.compile(r"\d\.tar$")
_CALLER_OF_OPEN = 5  # as a warning's stacklevel


def folder_format(location: Location, split: str | None, cache: Cache | None) -> str | None:
    """The format, if it is one whose own index says which files hold the rows."""
    name = posixpath.basename(location.path)
    if name.endswith(".lance"):
        return "lance"
    if name == MDS_MARKER:
        return "mds"
    if name in HF_MARKERS:
        return "hf"
    if location.store.is_local:  # the usual cases need no listing
        if any(os.path.exists((location / folder / MDS_MARKER).path) for folder in ("", split or "")):
            return "mds"
        if os.path.isdir((location / "_versions").path):
            return "lance"
    elif format_of(name) and file_at(location, cache):
        return None
    paths = files_by_path(location, cache).keys()
    format, folders = _marked_folders(paths)
    if format and format != "mds" and split is None:
        _refuse_files_beside(paths, folders, location)
    return format


def _marked_folders(paths: Collection[str]) -> tuple[str | None, set[str]]:
    """A folder format, and the folders that are in it. Other tools write a dataset_info.json too."""
    markers = [path for path in paths if posixpath.basename(path) in HF_MARKERS]
    if markers and (any(path.endswith(".arrow") for path in paths) or all(map(is_note, paths))):
        return "hf", set(map(posixpath.dirname, markers))
    if any(posixpath.basename(path) == MDS_MARKER or _MDS_SHARD.search(path) for path in paths):
        return "mds", set()
    tables = {posixpath.dirname(posixpath.dirname(path)) for path in paths if path.endswith(".lance")}
    return ("lance" if tables else None), tables


def _refuse_files_beside(paths: Collection[str], folders: set[str], location: Location) -> None:
    """A saved dataset in a subfolder must not hide the files beside it."""
    inside = tuple(f"{folder}/" if folder else "" for folder in folders)
    for path in paths:
        if not path.startswith(inside) and format_of(path) and not path.lower().endswith((".json", ".txt")):
            raise ConfigError(
                f"{location.url} holds the dataset {min(folders)!r}, and beside it files such as {path!r}. "
                "Name the dataset's folder, or choose the files with a pattern or format=."
            )


def data_files(
    locations: Sequence[Location], split: str | None, format: str | None, cache: Cache | None
) -> tuple[str, list[StoredFile]]:
    """Named files in the order given, and a folder's sorted by path."""
    found = each_of(locations, lambda location: file_or_folder(location, cache))
    named = [file for file in found if isinstance(file, StoredFile)]
    inside = [file for folder in found if isinstance(folder, dict) for file in folder.values()]
    chosen = format or _only_format(named, inside, locations[0], cache)
    wanted = set(named if split is None else _named_of_split(named, split))
    files: list[StoredFile] = []
    for location, there in zip(locations, found, strict=True):
        if isinstance(there, dict):
            files += _chosen_in(location, there, chosen, bool(format), split)
        elif there in wanted:
            files.append(there)
    _refuse_duplicates(files)
    # pandas names a Parquet file .gzip for what is within it.
    if chosen not in (*TEXT_FORMATS, "parquet"):
        for file in files:
            if without_codec(file.name) != file.name:
                raise DataError(f"{file.url} is compressed, and {chosen} files are read in place. Decompress it.")
    return chosen, files


def file_or_folder(location: Location, cache: Cache | None) -> StoredFile | dict[str, StoredFile]:
    """In a store each guess costs a request, so a name that looks like a file's is tried as that first."""
    looks_like_a_file = location.store.is_local or format_of(location.path)
    if looks_like_a_file and (file := file_at(location, cache)):
        return file
    if files := files_by_path(location, cache):
        return {path: file for path, file in files.items() if not is_note(path)}
    megatron = location._replace(path=f"{location.path}.idx")  # its files go by their common prefix
    if file := (None if looks_like_a_file else file_at(location, cache)) or file_at(megatron, cache):
        return file
    raise DataError(f"There are no files at {location.url}. Check the path.{unlistable(location)}")


def _only_format(named: list[StoredFile], inside: list[StoredFile], first: Location, cache: Cache | None) -> str:
    """That of the files that the user `named`, or if there are none, of those `inside` the folders."""
    if tar := next((file for file in named or inside if _TAR_SHARD.search(file.name)), None):
        raise DataError(
            f"{tar.url} seems to be a WebDataset shard, and a tar file has no index of its rows. Convert the shards, "
            f"or choose other files with a pattern or format=. feedline reads {SUPPORTED}."
        )
    examples = {format_of(file.name) or suffixes.sniffed(file, cache): file for file in reversed(named)}
    examples = examples or suffixes.formats_among(inside, cache)
    if None in examples or not examples:
        seen = [examples[None].url] if examples else [file.name for file in inside]
        raise DataError(
            f"The format of {first.url} is unknown: found {listed(seen, 5) or 'no data'}. feedline reads {SUPPORTED}. "
            f"If it is one of those under another name, pass format=.{unlistable(first)}"
        )
    if len(examples) > 1:
        raise ConfigError(
            f"There are files of several formats: {listed(file.url for file in examples.values())}. "
            "Choose with a pattern, or for a folder with format=."
        )
    return str(next(iter(examples)))


def _named_of_split(named: list[StoredFile], split: str) -> list[StoredFile]:
    """Their paths count from the folder that they share."""
    shared = "/".join(posixpath.commonprefix([file.url.split("/")[:-1] for file in named]))
    files = {file.url[len(shared) :].lstrip("/"): file for file in named}
    return [files[path] for path in of_split(files, split, shared)] if files else []


def _chosen_in(
    folder: Location, files: dict[str, StoredFile], format: str, format_is_given: bool, split: str | None
) -> list[StoredFile]:
    kept = suffixes.of_format(files, format, format_is_given, folder.url)
    chosen = [files[path] for path in of_split(kept, split, folder.url)]
    if others := suffixes.overlooked(files, kept, format, format_is_given):
        warnings.warn(
            f"In {folder.url}, {format} files such as {kept[0]!r} are read, and {listed(others, 5)} passed over. "
            "Choose the files with a pattern or a list, which also silences this.",
            stacklevel=_CALLER_OF_OPEN,
        )
    return chosen


def _refuse_duplicates(files: list[StoredFile]) -> None:
    """Links are only warned of, since a Hub snapshot links equal files to one blob."""
    by_name: dict[str, StoredFile] = {}
    by_version: dict[tuple[int, str], StoredFile] = {}
    links = []
    for file in files:
        if earlier := by_name.get(name := without_codec(file.url)):
            raise ConfigError(
                f"The paths overlap: {file.url} is named twice. To repeat data, use ds.repeat."
                if earlier.url == file.url
                else f"{earlier.url} and {file.url} seem to hold the same rows. Choose one kind with a pattern."
            )
        by_name[name] = file
        if file.location.store.is_local and file.size:
            first = by_version.setdefault((file.size, file.tag), file)
            if first is not file and os.path.realpath(first.url) == os.path.realpath(file.url):
                links.append(f"{first.url} and {file.url}")
    if links:
        warnings.warn(f"{links[0]} are one file, so its rows come twice.", stacklevel=_CALLER_OF_OPEN)
