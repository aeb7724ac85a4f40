"""What Energon and wids leave beside shards: splits, exclusions, and indexes that save a pass over the data.

An index that does not fit its shard is passed over, and the shard is then indexed like any other.
"""

from __future__ import annotations

import posixpath
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec

from feedline._checks import listed
from feedline.errors import DataError, SplitNeededError
from feedline.storage.cache import Cache
from feedline.storage.listing import StoredFile, file_at, file_if_any, is_refusal, look_up_each
from feedline.storage.paths import expanded
from feedline.storage.stores.base import Location

WIDS_INDEX = "shardindex.json"

_SPLITS = ".nv-meta/split.yaml"
_LEVELS_ABOVE = 3  # how far above its shards an Energon dataset's own folder is looked for


class Sidecar(NamedTuple):
    """What other tools have noted of one shard."""

    offsets: StoredFile | None = None  # Energon's: where each sample starts, and where the last one stops
    samples: int = 0  # by wids' count
    excluded: frozenset[str] = frozenset()  # the keys of samples that Energon's users have ruled out


def sidecars_of(shards: Sequence[StoredFile], use_index: bool, cache: Cache | None) -> list[Sidecar]:
    """Returns what lies beside each shard. It asks a store a few times a folder, unless there are indexes to find."""
    by_folder = defaultdict(list)
    for shard in shards:
        by_folder[(shard.location / "..").key].append(shard)
    found: dict[str, Sidecar] = {}
    for inside in by_folder.values():
        found.update(zip((shard.url for shard in inside), _in_one_folder(inside, use_index, cache), strict=True))
    return [found[shard.url] for shard in shards]


def _in_one_folder(shards: list[StoredFile], use_index: bool, cache: Cache | None) -> list[Sidecar]:
    folder = shards[0].location / ".."
    if not _offsets_of(shards[0].location, cache):
        index = _optional(folder / WIDS_INDEX, cache) if use_index else None
        entries = {posixpath.basename(entry.path): entry for entry in _wids_entries(index, cache)} if index else {}
        return [
            Sidecar(samples=entries[shard.name].samples_in(shard) if shard.name in entries else 0) for shard in shards
        ]
    dataset, excluded = energon_above(folder, cache, has_offsets=True), defaultdict(set)
    if dataset:
        for path, _, key in (entry.partition(".tar/") for entry in dataset.excluded if ".tar/" in entry):
            excluded[(dataset.folder / f"{path}.tar").url].add(key)
    offsets = look_up_each([shard.location for shard in shards], lambda location: _offsets_of(location, cache))
    return [
        Sidecar(excluded=frozenset(keys)) if (keys := excluded.get(shard.url)) else Sidecar(file if use_index else None)
        for shard, file in zip(shards, offsets, strict=True)
    ]


def _offsets_of(shard: Location, cache: Cache | None) -> StoredFile | None:
    return _optional(shard._replace(path=f"{shard.path}.idx"), cache)


def _optional(location: Location, cache: Cache | None) -> StoredFile | None:
    """Returns a file that need not exist. A user may have been given the shards' folder, and not those above it."""
    try:
        return file_if_any(location, cache)
    except DataError as error:
        if not is_refusal(error):
            raise
        return None


def _incomplete(index: str, missing: list[str]) -> DataError:
    names = listed(map(posixpath.basename, missing), 3)
    return DataError(
        f"{index} lists {names}, which the folder lacks. Finish the copy, or to read a part, choose the shards with a "
        "pattern."
    )


# Energon


class _SplitFile(msgspec.Struct):
    split_parts: dict[str, list[str] | None]
    exclude: list[str] | None = None


class EnergonDataset(NamedTuple):
    """The splits and exclusions of a dataset that Energon has prepared. Paths count from `folder`."""

    folder: Location
    splits: dict[str, list[str]]
    excluded: list[str]  # shards, and samples as "shard/key"

    def shards_in(self, folder: Location, files: Mapping[str, StoredFile], split: str | None) -> list[StoredFile]:
        """Returns a split's shards, sorted by path, among the files of the dataset's folder or of one within it."""
        prefix = folder.path.removeprefix(self.folder.path).strip("/")
        prefix, excluded = prefix and f"{prefix}/", set(self.excluded)
        inside = {
            name: sorted(
                {path.removeprefix(prefix) for path in paths if path.startswith(prefix) and path not in excluded}
            )
            for name, paths in self.splits.items()
        }
        names, where = [name for name, paths in inside.items() if paths], (self.folder / _SPLITS).url
        if split is None and len(names) > 1:
            raise SplitNeededError(
                f"{where} gives the splits {listed(names)}. Pass split= with one of them, or a pattern to read them "
                "together.",
                names,
            )
        if not names or split not in (None, *names):
            known = f"The splits are {listed(names)}." if names else "Name the shards with a pattern."
            raise DataError(f"{where} gives {folder.url} no shards{f' in a split {split!r}' * bool(split)}. {known}")
        paths = inside[split or names[0]]
        if missing := [path for path in paths if path not in files]:
            raise _incomplete(where, missing)
        return [files[path] for path in paths]


def energon_above(folder: Location, cache: Cache | None, has_offsets: bool) -> EnergonDataset | None:
    """Returns the Energon dataset that a folder is, or if its shards have Energon's offsets, that it lies in."""
    for _ in range(_LEVELS_ABOVE * has_offsets + 1):
        if file := _optional(folder / _SPLITS, cache):
            import yaml  # it costs import time only when it is used

            try:
                stated = msgspec.convert(yaml.safe_load(file.read(0, file.size, cache)), _SplitFile)
            except (yaml.YAMLError, msgspec.ValidationError) as error:
                raise DataError(f"{file.url} is not a list of Energon's splits: {error}. Restore the file.") from error
            splits = {name: _each_path(patterns, file) for name, patterns in stated.split_parts.items()}
            return EnergonDataset(folder, splits, _each_path(stated.exclude, file))
        if not folder.path.strip("/"):
            break
        folder /= ".."
    return None


def _each_path(patterns: list[str] | None, file: StoredFile) -> list[str]:
    return [path.removeprefix("./") for pattern in patterns or () for path in expanded(pattern, file.url)]


# wids


class _WidsEntry(msgspec.Struct):
    url: str
    nsamples: int
    filesize: int | None = None

    @property
    def path(self) -> str:
        """The shard's path from the index. Shards are looked for beside it, wherever else it says they are."""
        if "://" in self.url:
            return posixpath.basename(self.url.partition("?")[0])  # a query may hold a secret
        leads_away = self.url.startswith("/") or ".." in self.url.split("/")
        return posixpath.basename(self.url) if leads_away else self.url

    def samples_in(self, shard: StoredFile) -> int:
        return self.nsamples if self.filesize in (None, shard.size) else 0


class _WidsIndex(msgspec.Struct):
    shardlist: list[_WidsEntry] = []
    datasets: list[_WidsIndex] = []

    def entries(self) -> list[_WidsEntry]:
        return [*self.shardlist, *(entry for nested in self.datasets for entry in nested.entries())]


def wids_shards(location: Location, cache: Cache | None) -> list[Location]:
    """Returns the shards that a wids index lists."""
    index = file_at(location, cache)
    if not (paths := [entry.path for entry in _wids_entries(index, cache)] if index else []):
        raise DataError(f"{location.url} is no wids index, or lists no shards. Name the shards, or their folder.")
    return [location / ".." / path for path in paths]


def require_wids_shards(files: Mapping[str, StoredFile], cache: Cache | None) -> None:
    """Raises a DataError if a folder, whose files these are, lacks a shard that its wids index lists."""
    if index := files.get(WIDS_INDEX):
        names = {file.name for file in files.values()}
        if missing := [each.path for each in _wids_entries(index, cache) if posixpath.basename(each.path) not in names]:
            raise _incomplete(index.url, missing)


def _wids_entries(index: StoredFile, cache: Cache | None) -> list[_WidsEntry]:
    try:
        return msgspec.json.decode(index.read(0, index.size, cache), type=_WidsIndex).entries()
    except (msgspec.DecodeError, RecursionError):
        return []
