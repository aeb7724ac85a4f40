"""Hugging Face datasets: folders that `datasets` wrote, which are read without it, and its live objects."""

from collections.abc import Iterable, Sequence
from typing import Any

from feedline._checks import columns_among, require
from feedline.errors import ConfigError, DataError
from feedline.formats.hf.folders import Folder, chosen_split
from feedline.formats.memory import ArraySource
from feedline.formats.source import Source
from feedline.storage.cache import Cache
from feedline.storage.store import Location
from feedline.storage.threads import in_parallel


def open_hf(
    paths: Sequence[Location],
    split: str | None,
    columns: str | Iterable[str] | None,
    cache: Cache | None,
    *,
    fetch: str | None = None,
) -> Source:
    require("pyarrow", "arrow", "Reading a Hugging Face dataset")
    from feedline.formats.arrow.source import ArrowSource

    parts = in_parallel(lambda path: Folder(path, cache).find(split), paths)
    files, features = [file for part in parts for file in part.files], parts[0].features
    if len(set(files)) < len(files):
        raise ConfigError("The paths overlap: a dataset is named twice. To repeat data, use ds.repeat.")
    if not files:  # a dataset without rows is saved without files
        if not features:
            raise DataError(f"The dataset at {paths[0].url} has neither rows nor columns. Save it again.")
        names = columns_among(features if columns is None else columns, list(features))
        return ArraySource({name: [] for name in names})
    source = ArrowSource(files, columns, cache, fetch, "hf", features)
    counts = [part.rows for part in parts if isinstance(part.rows, int) and part.rows]
    if len(counts) == len(parts) and sum(counts) != source.layout.rows:
        raise DataError(
            f"{source.name} has {source.layout.rows:,} rows, where dataset_info.json says {sum(counts):,}. "
            "Load the dataset again with download_mode='force_redownload'."
        )
    if len(paths) == 1:
        source.name = paths[0].url
    return source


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
