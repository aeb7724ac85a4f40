"""Which Arrow files hold a split, in a folder that `datasets` wrote."""

import json
import posixpath
import re
from collections.abc import Collection
from typing import Any, NamedTuple

from feedline._checks import listed
from feedline.errors import ConfigError, DataError, SplitNeededError
from feedline.formats.splits import USUAL_SPLITS
from feedline.formats.suffixes import HF_MARKERS
from feedline.storage.cache import Cache
from feedline.storage.listing import StoredFile, files_by_path, unlistable
from feedline.storage.store import Location

_STATE, _INFO, _DICT = HF_MARKERS
_LARGEST_JSON = 1 << 28


class Split(NamedTuple):
    files: list[StoredFile]
    features: dict[str, Any] | None
    rows: int | None  # if the folder records them


def chosen_split(split: str | None, names: Collection[str], where: str) -> str:
    """`split` if it is among the names, or the only name if it is None."""
    if split is None and len(names) == 1:
        return next(iter(names))
    if split is None:
        message = f"{where} has the splits {listed(names) or 'none'}. Pass split= with one of them."
        raise SplitNeededError(message, names)
    if split not in names:
        advice = f"The splits are {listed(names)}." if names else "It has no splits: leave split= out."
        slices = " For a part of a split, use ds.select." if "[" in split else ""
        raise ConfigError(f"There is no split {split!r} in {where}. {advice}{slices}")
    return split


class Folder:
    def __init__(self, location: Location, cache: Cache | None) -> None:
        if posixpath.basename(location.path) in HF_MARKERS:
            location = location / ".."
        self._location, self._cache = location, cache
        self._files = files_by_path(location, cache)

    def find(self, split: str | None) -> Split:
        if _STATE in self._files:
            return self._saved("", split)
        if _DICT in self._files:
            return self._saved(chosen_split(split, self._json(_DICT, "splits", list), self._location.url) + "/", None)
        return self._search(split)

    def _search(self, split: str | None) -> Split:
        """For a `load_dataset` cache, or for datasets that were saved further down."""
        url, marked = self._location.url, (posixpath.split(path) for path in self._files)
        folders = sorted({folder for folder, name in marked if name in (_STATE, _INFO) and ".incomplete" not in folder})
        if not folders:
            raise DataError(
                f"{url} is not a Hugging Face dataset: it has no {_STATE}, {_DICT} or {_INFO}. "
                f"For Arrow files alone, pass format='arrow'.{unlistable(self._location)}"
            )
        saved = [folder for folder in folders if f"{folder}/{_STATE}" in self._files]
        if saved == folders and not any("/" in folder for folder in folders):  # splits that were saved one by one
            return self._saved(chosen_split(split, folders, url) + "/", None)
        if named_as_split := [folder for folder in saved if posixpath.basename(folder) == split]:
            folders, split = named_as_split, None
        if not folders[0]:  # this folder is itself a dataset, whatever lies below it
            return self._cached("", split)
        if len(folders) > 1:
            raise ConfigError(f"{url} holds several datasets or versions: {listed(folders, 10)}. Name one's folder.")
        read = self._saved if folders[0] in saved else self._cached
        return read(f"{folders[0]}/", split)

    def _saved(self, prefix: str, split: str | None) -> Split:
        """By `save_to_disk`. The splits in its info describe the dataset that it was made from."""
        entries = self._json(prefix + _STATE, "_data_files", list)
        if split is not None:
            # The parts of a train_test_split both record "train", so a folder's name counts for more.
            folder = self._location / prefix
            name = posixpath.basename(folder.path)
            own = name if name in (split, *USUAL_SPLITS) else self._json(prefix + _STATE, "_split", str | None)
            chosen_split(split, [own] if own else [], folder.url)
        if not all(isinstance(entry, dict) and isinstance(entry.get("filename"), str) for entry in entries):
            raise self._malformed(prefix + _STATE, "its '_data_files' are not file names")
        features = self._json(prefix + _INFO, "features", dict | None) if prefix + _INFO in self._files else None
        return Split([self._file(prefix + entry["filename"]) for entry in entries], features, None)

    def _cached(self, prefix: str, split: str | None) -> Split:
        """By `load_dataset`. The cache-*.arrow files beside its own are results of `map` and `filter`."""
        url, path = (self._location / prefix).url, prefix + _INFO
        here = [name[len(prefix) :] for name in self._files if posixpath.dirname(name) == prefix.rstrip("/")]
        splits = self._json(path, "splits", dict | None)
        if not splits or any(re.fullmatch(r"data-\d+-of-\d+\.arrow", name) for name in here):
            raise DataError(f"{url} has no {_STATE}, which lists its files. Save it again, or pass format='arrow'.")
        split = chosen_split(split, splits, url)
        info = splits[split]
        if not isinstance(info, dict) or not isinstance(info.get("shard_lengths") or [], list):
            raise self._malformed(path, f"its split {split!r} is malformed")
        shards = len(info.get("shard_lengths") or ())
        ends = [f"-{split}-{n:05d}-of-{shards:05d}.arrow" for n in range(shards)] if shards > 1 else [f"-{split}.arrow"]
        stems = [name.removesuffix(ends[0]) for name in here if name.endswith(ends[0])]
        recorded = self._json(path, "dataset_name", str | None) or self._json(path, "builder_name", str | None) or "*"
        stem = stems[0] if len(stems) == 1 else recorded  # any other is a result of map, under the user's own name
        files = [self._file(prefix + stem + end) for end in ends]
        return Split(files, self._json(path, "features", dict | None), info.get("num_examples"))

    def _file(self, path: str) -> StoredFile:
        if path not in self._files:
            url = (self._location / path).url
            raise DataError(f"Cannot read {url}: the file is missing. Restore it, or save the dataset again.")
        return self._files[path]

    def _json(self, path: str, key: str, kind: Any) -> Any:
        """One value of a JSON file, which must be of this type."""
        try:
            found = json.loads(self._file(path).read(0, _LARGEST_JSON, self._cache))
        except (ValueError, RecursionError) as error:
            raise self._malformed(path, f"it is not JSON ({error})") from error
        if not isinstance(found, dict) or not isinstance(found.get(key), kind):
            raise self._malformed(path, f"its {key!r} is missing or malformed")
        return found.get(key)

    def _malformed(self, path: str, reason: str) -> DataError:
        return DataError(f"Cannot read {(self._location / path).url}: {reason}. Restore it, or save the dataset again.")
