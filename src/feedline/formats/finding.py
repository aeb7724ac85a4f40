"""Finding which files hold a dataset, in which format, and of which split."""

import functools
import os
import posixpath
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from statistics import median_low
from typing import NamedTuple

from feedline._checks import listed
from feedline.errors import ConfigError, DataError, SplitNeededError, printable
from feedline.formats.registry import (
    HF_MARKERS,
    MDS_MARKER,
    TEXT_FORMATS,
    all_formats,
    format_named,
    format_of,
    formats_of,
    installed_format_of,
    installed_formats,
    suffixes_of,
    supported_formats,
    without_codec,
)
from feedline.formats.snapshots import Snapshots
from feedline.formats.tables import TableFolder, tables_at
from feedline.formats.trees import media_format
from feedline.formats.webdataset.sidecars import (
    WIDS_INDEX,
    EnergonDataset,
    energon_above,
    require_wids_shards,
    wids_shards,
)
from feedline.storage.cache import Cache
from feedline.storage.listing import (
    StoredFile,
    file_at,
    file_if_any,
    files_by_path,
    is_note,
    look_up_each,
    paths_under,
    unlistable,
)
from feedline.storage.stores.base import Location

_MDS_SHARD = re.compile(r"\.mds(\.\w+)?$")
_TAR_SHARD = re.compile(r"\d\.(tar(\.\w+)?|tgz)$", re.IGNORECASE)  # one with no number may be a mere archive
_BESIDE_A_SHARD = re.compile(r"(\.tar\.index|\.idx|\.parquet|_stats\.json)$")  # indexes, and img2dataset's logs
_NUMBERED = re.compile(r"(.*?)(\d{1,9})[-_]of[-_](\d{1,9})(.*)")  # as in train-00002-of-00004.parquet
_SHARD_HASH = re.compile(r"[-_.][0-9a-f]{8,}\b")  # which the Hub's older exports put after the numbers
_DIGITS = re.compile(r"\d+")
_AS_ZEROS = str.maketrans("123456789", "0" * 9)
_YEAR = re.compile(r"(19|20)\d\d")
_CALLER_OF_OPEN = 5  # as a warning's stacklevel

_LONGEST_MAGIC = 64
_OLD_ARROW_STREAM = b"\x10\0\0\0\0\0\x0a\0"  # before Arrow 0.15 a stream had no magic, but a length and then this

_LARGEST_NOTE = 1 << 20  # a larger file may hold rows, however large the others are

USUAL_SPLITS = ("train", "training", "val", "valid", "validation", "dev", "eval", "test")

_USUAL_SPLIT = re.compile(rf"(?<![a-z0-9])({'|'.join(USUAL_SPLITS)})(?![a-z])")

FileOrFolder = StoredFile | dict[str, StoredFile]


def folder_format(locations: Sequence[Location], split: str | None, cache: Cache | None) -> str | None:
    """Returns the format of some locations, if that is one whose opener itself finds the files that hold the rows."""
    location = locations[0]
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
    if media := media_format(locations, cache):
        return media
    if not location.store.is_local and format_of(name) and file_at(location, cache):
        return None
    if chosen_tables(location, split, cache):
        return "delta"
    paths = paths_under(location, cache)
    format, folders = _marked_folders(paths)
    if format and format != "mds" and split is None:
        _refuse_files_beside(paths, folders, location)
    return format


def chosen_tables(folder: Location, split: str | None, cache: Cache | None) -> list[tuple[TableFolder, str | None]]:
    """Returns the Delta tables that a folder and a split stand for, each with the split still to take from its files.

    It refuses other kinds of table, and tables among other data.
    """
    if not (tables := tables_at(folder, cache)):
        return []
    if "" in tables:
        tables[""].require_delta()
        return [(tables[""], split)]
    inside = tuple(tables)
    beside = [path for path in paths_under(folder, cache) if not path.startswith(inside) and _may_be_data(path)]
    chosen = paths_of_split([*tables, *beside], split, folder.url)
    found = [tables[path] for path in chosen if path in tables]
    for table in found:
        table.require_delta()
    if found and (other := next((path for path in chosen if path not in tables), None)):
        raise _among_other_data(found[0], (folder / other).url)
    return [(table, None) for table in found]


def _may_be_data(path: str) -> bool:
    name = path.lower()
    is_shard = name.endswith(".lance") or bool(_MDS_SHARD.search(name) or _TAR_SHARD.search(name))
    return is_shard or (format_of(name) not in (None, "webdataset") and not name.endswith((".json", ".txt")))


def _among_other_data(table: TableFolder, other: str) -> ConfigError:
    return ConfigError(
        f"{table.root.url} is a {table.kind} table, and cannot be read together with {other}. Name the table's folder "
        "or the other files, and to read both, join them with fl.concat."
    )


def _marked_folders(paths: Collection[str]) -> tuple[str | None, set[str]]:
    """Returns a folder format, and the folders that are in it. Other tools write a dataset_info.json too."""
    names = [(path, posixpath.basename(path)) for path in paths if path.endswith(".json")]
    markers = [path for path, name in names if name in HF_MARKERS]
    if markers and (any(path.endswith(".arrow") for path in paths) or all(map(is_note, paths))):
        return "hf", set(map(posixpath.dirname, markers))
    if any(name == MDS_MARKER for _, name in names) or any(_MDS_SHARD.search(path) for path in paths if ".mds" in path):
        return "mds", set()
    tables = {posixpath.dirname(posixpath.dirname(path)) for path in paths if path.endswith(".lance")}
    return ("lance" if tables else None), tables


def _refuse_files_beside(paths: Collection[str], folders: set[str], location: Location) -> None:
    """Raises a ConfigError if a saved dataset in a subfolder would hide data files beside it."""
    inside = tuple(f"{folder}/" if folder else "" for folder in folders)
    for path in paths:
        if not path.startswith(inside) and format_of(path) and _may_be_data(path):
            raise ConfigError(
                f"{location.url} holds the dataset {min(folders)!r}, and beside it files such as {path!r}. "
                "Name the dataset's folder, or choose the files with a pattern or format=."
            )


def data_files(
    locations: Sequence[Location],
    split: str | None,
    format: str | None,
    cache: Cache | None,
    snapshots: Snapshots | None = None,
) -> tuple[str, list[StoredFile]]:
    """Returns the format and its files: named ones in the order given, and those of a folder sorted by path."""
    name = posixpath.basename(locations[0].path) if len(locations) == 1 else ""
    if (format is None and name == WIDS_INDEX) or (format == "webdataset" and _is_plain_json(name)):
        locations = wids_shards(locations[0], cache)
    found = look_up_each(locations, lambda location: file_or_folder(location, cache))
    if format in (None, "webdataset"):
        locations, found = _without_sidecars(locations, found, cache)
    named = [file for file in found if isinstance(file, StoredFile)]
    inside = [file for folder in found if isinstance(folder, dict) for file in folder.values()]
    chosen = format or _only_format(named, inside, locations[0], cache)
    wanted = set(named if split is None else _named_of_split(named, split))
    files: list[StoredFile] = []
    in_folders: list[StoredFile] = []
    for location, there in zip(locations, found, strict=True):
        if isinstance(there, dict):
            if chosen == "webdataset" and (energon := _energon_dataset(location, cache)):
                files += energon.shards_in(location, there, split)
                continue
            in_folder = _chosen_in(location, there, chosen, bool(format), split)
            if chosen == "parquet":
                _refuse_tables(location, in_folder, cache)
            files += in_folder
            in_folders += in_folder
        elif there in wanted:
            files.append(there)
    refuse_duplicates(files)
    if not (snapshots and snapshots.is_made):  # an export that is still arriving is no part of it
        _refuse_gaps(in_folders)
    files = snapshots.files_among(files) if snapshots else files
    if not format_named(chosen).may_be_compressed:
        for file in files:
            if without_codec(file.name) != file.name:
                raise DataError(f"{file.url} is compressed, and {chosen} files are read in place. Decompress it.")
    return chosen, files


def file_or_folder(location: Location, cache: Cache | None) -> FileOrFolder:
    """Returns the file at a location, or else the files under it by their paths.

    In a store each guess costs a request, so a name that looks like a file's is tried as that first.
    """
    looks_like_a_file = location.store.is_local or format_of(location.path)
    if looks_like_a_file and (file := file_at(location, cache)):
        return file
    if files := files_by_path(location, cache):
        return {path: file for path, file in files.items() if not is_note(path)}
    megatron = location._replace(path=f"{location.path}.idx")  # its files go by their common prefix
    if file := (None if looks_like_a_file else file_if_any(location, cache)) or file_if_any(megatron, cache):
        return file
    file_at(location, cache)  # if it is denied, that is the error
    raise DataError(f"There are no files at {location.url}. Check the path.{unlistable(location)}")


def _without_sidecars(
    locations: Sequence[Location], found: list[FileOrFolder], cache: Cache | None
) -> tuple[Sequence[Location], list[FileOrFolder]]:
    """Leaves out what tools write beside tar shards, which would pass for token files, Parquet or JSON."""
    files = (file for each in found for file in (each.values() if isinstance(each, dict) else [each]))
    if not (tars := [file.url for file in files if file.location.path.endswith(".tar")]):
        return locations, found
    shards = {url.removesuffix(".tar") for url in tars if _TAR_SHARD.search(url)}
    for each in found:
        if isinstance(each, dict):
            require_wids_shards(each, cache)

    def is_data(file: StoredFile) -> bool:
        is_sidecar = file.name.endswith(".tar.idx") or _BESIDE_A_SHARD.sub("", file.url) in shards
        return not is_sidecar and file.name not in (WIDS_INDEX, "sizes.json")

    kept = [number for number, each in enumerate(found) if isinstance(each, dict) or is_data(each)]
    found = [{p: f for p, f in each.items() if is_data(f)} if isinstance(each, dict) else each for each in found]
    return [locations[number] for number in kept], [found[number] for number in kept]


def _energon_dataset(folder: Location, cache: Cache | None) -> EnergonDataset | None:
    return energon_above(folder, cache, any(path.endswith(".tar.idx") for path in paths_under(folder, cache)))


def _only_format(named: list[StoredFile], inside: list[StoredFile], first: Location, cache: Cache | None) -> str:
    """Returns the one format of the files that the user `named`, or if there are none, of those
    `inside` the folders.
    """
    examples = {_format_of_file(file, cache): file for file in reversed(named)}
    examples = examples or _formats_among(inside, cache)
    if None in examples or not examples:
        seen = [examples[None].url] if examples else [file.name for file in inside]
        raise DataError(
            f"The format of {first.url} is unknown: found {listed(seen, 5) or 'no data'}. "
            f"feedline reads {supported_formats()}. If it is one of those under another name, pass format=."
            + unlistable(first)
        )
    if len(examples) > 1:
        raise ConfigError(
            f"There are files of several formats: {listed(file.url for file in examples.values())}. "
            "Choose with a pattern, or for a folder with format=."
        )
    return str(next(iter(examples)))


def _named_of_split(named: list[StoredFile], split: str) -> list[StoredFile]:
    """Returns those of the named files that are of a split, judged by their paths from the folder that they share."""
    shared = "/".join(posixpath.commonprefix([file.url.split("/")[:-1] for file in named]))
    files = {file.url[len(shared) :].lstrip("/"): file for file in named}
    return [files[path] for path in paths_of_split(files, split, shared)] if files else []


def _chosen_in(
    folder: Location, files: dict[str, StoredFile], format: str, format_is_given: bool, split: str | None
) -> list[StoredFile]:
    kept = _of_format(files, format, format_is_given, folder.url)
    chosen = [files[path] for path in paths_of_split(kept, split, folder.url)]
    if format == "tokens" and not format_is_given and split is None:
        _refuse_text_above(files, kept, folder.url)
    if others := _overlooked(files, kept, format, format_is_given):
        warnings.warn(
            f"In {printable(folder.url)}, {format} files such as {kept[0]!r} are read, and {listed(others, 5)} "
            "passed over. Choose the files with a pattern or a list, which also silences this.",
            stacklevel=_CALLER_OF_OPEN,
        )
    return chosen


def _refuse_tables(folder: Location, files: list[StoredFile], cache: Cache | None) -> None:
    """Raises an error if any of a folder's files, which would be read as plain Parquet, belongs to a table."""
    for path, table in tables_at(folder, cache).items():
        if any(file.location.path.startswith(posixpath.join((folder / path).path, "")) for file in files):
            table.require_delta()
            raise _among_other_data(table, "plain Parquet files")


def _refuse_text_above(files: Mapping[str, StoredFile], tokens: list[str], where: str) -> None:
    """Raises a ConfigError if token files in subfolders, as `fl.write` leaves them, would hide a folder's own rows."""
    if not all("/" in path for path in tokens):
        return
    least = _least_data_size([files[path] for path in tokens])
    for path, file in files.items():
        if "/" not in path and format_of(path) in TEXT_FORMATS and _may_be_data(path) and file.size >= least:
            raise ConfigError(
                f"{where} holds {path!r}, and below it token files such as {tokens[0]!r}. Name the folder of the "
                "tokens, or choose the files with a pattern or format=."
            )


def refuse_duplicates(files: list[StoredFile]) -> None:
    """Raises a ConfigError if a file would be read twice.

    Two links to a file elsewhere are two files, since a Hub snapshot links equal files to one blob.
    """
    stores, names = {file.location.store for file in files}, {without_codec(file.location.path) for file in files}
    if len(stores) == 1 and len(names) == len(files) and not stores.pop().is_local:  # which is quicker to tell
        return
    real_folder = functools.cache(os.path.realpath)
    by_name: dict[str, StoredFile] = {}
    by_version: dict[tuple[int, str], StoredFile] = {}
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
            if first is not file and _is_one_file(first.url, file.url, real_folder):
                raise ConfigError(
                    f"{first.url} and {file.url} are one file, so its rows would come twice. Name the folder or the "
                    "files without the link. To repeat data, use ds.repeat."
                )


def _is_one_file(a: str, b: str, real_folder: Callable[[str], str]) -> bool:
    """Returns whether one path leads to the other, or both to one entry of one folder."""
    entries = {(real_folder(folder or "/"), name) for folder, _, name in (a.rpartition("/"), b.rpartition("/"))}
    if len(entries) == 1:
        return True
    return os.path.islink(a) != os.path.islink(b) and os.path.realpath(a) == os.path.realpath(b)


# Numbered shards


class _Shard(NamedTuple):
    """A file with a name such as train-00002-of-00004.parquet."""

    file: StoredFile
    number: int
    total: int


def _refuse_gaps(files: Iterable[StoredFile]) -> None:
    """Raises a DataError unless the numbered shards among the files are whole exports, with one in each folder."""
    incomplete = defaultdict(list)
    for (_, name), shards in _exports_among(files).items():
        by_number: dict[int, _Shard] = {}
        for shard in shards:
            other = shards[0] if shard.total != shards[0].total else by_number.setdefault(shard.number, shard)
            if other is not shard:
                raise DataError(
                    f"{other.file.url} and {shard.file.name} seem to be of two exports, so rows would come twice. "
                    "Delete the older export, or choose the files with a pattern."
                )
        if _first_missing(shards) is not None:
            incomplete[name, shards[0].total].append(shards)
    for parts in incomplete.values():
        together = [shard for shards in parts for shard in shards]  # a large export may be spread over folders
        is_spread = len({shard.number for shard in together}) == len(together)
        shards = together if is_spread else parts[0]
        if (missing := _first_missing(shards)) is not None:
            raise DataError(
                f"{shards[0].file.url} is one of {shards[0].total:,} shards, but only {len(shards):,} are there: "
                f"number {missing} is missing. Finish the copy, or to read a part, choose the files with a pattern."
            )


def _exports_among(files: Iterable[StoredFile]) -> dict[tuple[str, str], list[_Shard]]:
    """Groups the numbered shards by their folder and by the rest of their names."""
    exports, padded = defaultdict(list), set()
    for file in files:
        if "of" in (name := file.name) and (found := _NUMBERED.fullmatch(without_codec(name))):
            before, number, total, after = found.groups()
            if int(number) > int(total) or (_YEAR.fullmatch(total) and len(number) < len(total)):
                continue
            key = file.url.rpartition("/")[0], f"{before}*{_SHARD_HASH.sub('', after)}"
            exports[key].append(_Shard(file, int(number), int(total)))
            if number.startswith("0"):
                padded.add(key)
    # Without leading zeros, one such name proves nothing: it may be best_3_of_5.csv.
    return {key: shards for key, shards in exports.items() if key in padded or len(shards) > 1}


def _first_missing(shards: list[_Shard]) -> int | None:
    numbers, total = {shard.number for shard in shards}, shards[0].total
    first = int(total in numbers and 0 not in numbers)  # some writers count from 1
    return next((number for number in range(first, first + total) if number not in numbers), None)


# Choosing among a folder's files


def _format_of_file(file: StoredFile, cache: Cache | None) -> str | None:
    return format_of(file.name) or installed_format_of(file.name) or _format_by_magic(file, cache)


def _format_by_magic(file: StoredFile, cache: Cache | None) -> str | None:
    start = file.read(0, _LONGEST_MAGIC, cache)
    if start.startswith(_OLD_ARROW_STREAM, 4):
        return "arrow"
    return next((format.name for format in all_formats() if start.startswith(format.magic)), None)


def _formats_among(files: Collection[StoredFile], cache: Cache | None) -> dict[str | None, StoredFile]:
    """Returns the formats of a folder's data, with a file of each.

    Beside binary files, text files count as notes. So does .json beside other text files.
    """
    found = list(formats_of([file.location.path for file in files]))
    if len(set(found)) == 1 and found[0]:  # as in most large folders
        return {found[0]: next(iter(files))}
    formats = list(zip(found, files, strict=True))
    known = _without_archives([(format, file) for format, file in formats if format])
    least = _least_data_size([file for _, file in known]) if known else 0
    if unknown := [file for format, file in formats if not format and file.size >= least]:
        if marked := {each.name: file for each in installed_formats() for file in files if file.name in each.markers}:
            return dict(marked.items())
        known += [(format, file) for file in unknown if (format := installed_format_of(file.name))]
    if not known and (first := next(iter(files), None)) and (format := _format_by_magic(first, cache)):
        return {format: first}
    binary = [(format, file) for format, file in known if format not in TEXT_FORMATS]
    lines = [(format, file) for format, file in known if not _is_plain_json(file.location.path)]
    return dict(reversed(binary or lines or known))


def _without_archives(known: list[tuple[str, StoredFile]]) -> list[tuple[str, StoredFile]]:
    """Leaves out tars with no number if there is other data, which may well have come out of them."""
    others = [(format, file) for format, file in known if format != "webdataset" or _TAR_SHARD.search(file.name)]
    size, total = (sum(file.size for _, file in each) for each in (others, known))
    return others if any(_may_be_data(file.name) for _, file in others) or 4 * size > total else known


def _of_format(paths: Collection[str], format: str, format_is_given: bool, where: str) -> list[str]:
    """Returns the paths that have a format's suffix.

    If no file has the format's suffix, those with no known suffix, or else all if they have the same one.
    """
    suffixes = format_named(format).suffixes
    kept = [path for path, suffix in zip(paths, suffixes_of(paths), strict=True) if suffix in suffixes]
    kept = kept or [path for path in paths if not format_of(path)]
    if not kept and format_is_given and len(set(map(format_of, paths))) == 1:
        return list(paths)
    if not kept:
        raise DataError(f"There are no {format} files in {where}, only {listed(paths, 5) or 'notes'}.")
    data = [path for path in kept if not _is_plain_json(path)]
    if len(data) in (0, len(kept)):
        return kept
    # Beside other kinds, .json is a note, unless it is a shard that was decompressed: 01.json beside 02.json.gz.
    unpacked = {without_codec(path) for path in data}
    shapes = {_DIGITS.sub("", path) for path in unpacked}
    return [
        path for path in kept if not _is_plain_json(path) or (path not in unpacked and _DIGITS.sub("", path) in shapes)
    ]


def _overlooked(
    files: Mapping[str, StoredFile], kept: Collection[str], format: str, format_is_given: bool
) -> list[str]:
    """Returns the files that are passed over, though their name and size suggest that they hold rows too."""

    def may_hold_rows(name: str) -> bool:
        if other := format_of(name):  # beside tokens lie their offsets, and the text that they were made from
            return other == format or not (format_is_given or format == "tokens")
        suffixes = name.lower().split(".")[1:]
        return not suffixes or any(f".{suffix}" in own_suffixes for suffix in suffixes)

    if len(kept) == len(files):
        return []
    own_suffixes, least = format_named(format).suffixes, _least_data_size([files[path] for path in kept])
    others = sorted(files.keys() - set(kept))
    return [path for path in others if files[path].size >= least and may_hold_rows(files[path].name)]


def _least_data_size(data: Collection[StoredFile]) -> int:
    """Returns the size from which another file beside these may hold rows too."""
    return min(median_low(file.size for file in data) // 2 + 1, _LARGEST_NOTE)


def _is_plain_json(path: str) -> bool:
    return path.lower().endswith(".json")


# Splits


def paths_of_split(paths: Collection[str], split: str | None, where: str) -> list[str]:
    """Returns the paths that are of a split.

    A split is a subfolder, or else a word in the paths. Files that may be of different splits are refused.
    """
    if split is None:
        _refuse_mixed(paths, where)
        return list(paths)
    if in_folder := [path for path in paths if path.startswith(f"{split}/")]:
        return in_folder
    goes_on = "[a-z0-9]" if split[-1:].isdigit() else "[a-z]"  # train2 is of the split train, but part10 not of part1
    word = re.compile(rf"(?<![a-z0-9]){re.escape(split.lower())}(?!{goes_on})")
    kept = [path for path in paths if split and word.search(path.lower())]
    if not kept:
        known = sorted({*_splits_named_by_any(paths), *(path.partition("/")[0] for path in paths if "/" in path)})
        advice = f"The splits are {listed(known)}." if known else "It has no splits: leave split= out."
        raise DataError(f"{where} has no split {split!r}. {advice}")
    examples = {tuple(name for name in splits_named_by(path) if name != split.lower()): path for path in kept}
    if len(examples) > 1:
        raise ConfigError(
            f"In {where}, split={split!r} fits {listed(examples.values(), 4)}, which seem to be of different splits. "
            "Choose the files with a pattern, and leave split= out."
        )
    return kept


def _refuse_mixed(paths: Collection[str], where: str) -> None:
    alike = dict(zip("\0".join(paths).translate(_AS_ZEROS).split("\0"), paths, strict=False))  # but for their numbers
    examples = {tuple(splits_named_by(path)): path for path in alike.values()}  # a path for each combination of splits
    if len(examples) < 2:
        return
    if len(splits := _splits_named_by_any(paths)) > 1:
        raise SplitNeededError(
            f"{where} holds the splits {listed(splits)}. Pass split= with one of them, or a pattern "
            "to read them together.",
            splits,
        )
    if () in examples and not splits[0].startswith("train"):
        held_out = next(path for names, path in examples.items() if names)
        raise ConfigError(
            f"{where} holds {held_out!r}, which seems to be held out from files such as {examples[()]!r}. "
            "Choose the files with a pattern, which may also name them all."
        )


def splits_named_by(path: str) -> list[str]:
    """Returns the usual splits that a path has as words."""
    return _USUAL_SPLIT.findall(path.lower())


def _splits_named_by_any(paths: Collection[str]) -> list[str]:
    found = {name for path in paths for name in splits_named_by(path)}
    return [name for name in USUAL_SPLITS if name in found]
