"""Hugging Face datasets: folders that `datasets` wrote, which are read without it, and its live objects."""

import json
import posixpath
import re
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from feedline._checks import columns_among, listed, require
from feedline.errors import ConfigError, DataError, SplitNeededError
from feedline.formats.finding import USUAL_SPLITS
from feedline.formats.memory import ArraySource
from feedline.formats.registry import HF_MARKERS
from feedline.formats.source import Source
from feedline.storage.cache import Cache
from feedline.storage.listing import StoredFile, files_by_path, unlistable
from feedline.storage.stores.base import Location
from feedline.storage.threads import in_parallel

_STATE, _INFO, _DICT = HF_MARKERS
_LARGEST_JSON = 1 << 28


def open_hf(
    paths: Sequence[Location],
    split: str | None,
    columns: str | Iterable[str] | None,
    cache: Cache | None,
    *,
    fetch: str | None = None,
) -> Source:
    require("pyarrow", "arrow", "Reading a Hugging Face dataset")
    from feedline.formats.arrow.source import ListedArrow

    parts = in_parallel(lambda path: DatasetFolder(path, cache).find(split), paths)
    files, features = [file for part in parts for file in part.files], parts[0].features
    if len(set(files)) < len(files):
        raise ConfigError("The paths overlap: a dataset is named twice. To repeat data, use ds.repeat.")
    if not files:  # a dataset without rows is saved without files
        if not features:
            raise DataError(f"The dataset at {paths[0].url} has neither rows nor columns. Save it again.")
        names = columns_among(features if columns is None else columns, list(features))
        return ArraySource({name: [] for name in names})
    source = ListedArrow(files, columns, cache, fetch, "hf", features)
    counts = [part.rows for part in parts if isinstance(part.rows, int) and part.rows]
    if len(counts) == len(parts):
        source.check_counted = partial(_require_rows, sum(counts))
    if len(paths) == 1:
        source.name = paths[0].url
    return source


def _require_rows(recorded: int, source: Source) -> None:
    if recorded != source.layout.rows:
        raise DataError(
            f"{source.name} has {source.layout.rows:,} rows, where dataset_info.json says {recorded:,}. "
            "Load the dataset again with download_mode='force_redownload'."
        )


def open_live(dataset: Any, split: str | None, columns: str | Iterable[str] | None, cache: Cache | None) -> Source:
    import datasets

    from feedline.formats.hf.live import LiveSource

    if isinstance(dataset, datasets.DatasetDict):
        dataset = dataset[chosen_split(split, [str(name) for name in dataset], "The DatasetDict")]
    elif not isinstance(dataset, datasets.Dataset):
        raise ConfigError(
            f"fl.open takes a datasets.Dataset or DatasetDict, not a {type(dataset).__name__}: rows must be readable "
            "in any order. Load it without streaming=True, or open its files."
        )
    elif split is not None:
        chosen_split(split, [str(dataset.split)] if dataset.split else [], "the Dataset")
    if dataset.format["type"] == "custom":
        raise ConfigError(
            "This Dataset has a transform, which fl.open would not apply. Open dataset.with_format(None) and use "
            "ds.map or ds.map_batches, or keep the transform with fl.from_source(dataset)."
        )
    return LiveSource(dataset, columns, cache)


# Folders that `datasets` wrote


class SplitFiles(NamedTuple):
    """The Arrow files of one split, and what their folder says of them."""

    files: list[StoredFile]
    features: dict[str, Any] | None
    rows: int | None  # if the folder records them


def chosen_split(split: str | None, names: Collection[str], where: str) -> str:
    """Returns `split` if it is among the names, or the only name if it is None. Otherwise it raises an error."""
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


class DatasetFolder:
    """A folder that `save_to_disk` or `load_dataset` wrote, in which it finds the files of a split."""

    def __init__(self, location: Location, cache: Cache | None) -> None:
        if posixpath.basename(location.path) in HF_MARKERS:
            location = location / ".."
        self._location, self._cache = location, cache
        self._files = files_by_path(location, cache)

    def find(self, split: str | None) -> SplitFiles:
        if _STATE in self._files:
            return self._saved("", split)
        if _DICT in self._files:
            return self._saved(chosen_split(split, self._json(_DICT, "splits", list), self._location.url) + "/", None)
        return self._search(split)

    def _search(self, split: str | None) -> SplitFiles:
        """Finds a split in a `load_dataset` cache, or for datasets that were saved further down."""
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

    def _saved(self, prefix: str, split: str | None) -> SplitFiles:
        """Finds the files that `save_to_disk` wrote.

        The splits in its info describe the dataset that it was made from.
        """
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
        return SplitFiles([self._file(prefix + entry["filename"]) for entry in entries], features, None)

    def _cached(self, prefix: str, split: str | None) -> SplitFiles:
        """Finds the files that `load_dataset` wrote, without the cache-*.arrow files that `map` and `filter` add."""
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
        return SplitFiles(files, self._json(path, "features", dict | None), info.get("num_examples"))

    def _file(self, path: str) -> StoredFile:
        if path not in self._files:
            url = (self._location / path).url
            raise DataError(f"Cannot read {url}: the file is missing. Restore it, or save the dataset again.")
        return self._files[path]

    def _json(self, path: str, key: str, kind: Any) -> Any:
        """Returns one value of a JSON file, which must be of this type."""
        try:
            found = json.loads(self._file(path).read(0, _LARGEST_JSON, self._cache))
        except (ValueError, RecursionError) as error:
            raise self._malformed(path, f"it is not JSON ({error})") from error
        if not isinstance(found, dict) or not isinstance(found.get(key), kind):
            raise self._malformed(path, f"its {key!r} is missing or malformed")
        return found.get(key)

    def _malformed(self, path: str, reason: str) -> DataError:
        return DataError(f"Cannot read {(self._location / path).url}: {reason}. Restore it, or save the dataset again.")
