"""The ways to make a dataset."""

from collections.abc import Iterable, Mapping
from typing import Any

from feedline._checks import check_int
from feedline.dataset.base import Dataset
from feedline.dataset.stored import Stored, UsersObject
from feedline.formats.memory import ArraySource, ObjectSource, RangeSource
from feedline.storage.cache import CacheOption, find_cache
from feedline.storage.paths import Paths


def open(
    path: Paths,
    *,
    split: str | None = None,
    columns: Iterable[str] | None = None,
    format: str | None = None,
    cache: CacheOption = None,
    cache_limit: int | str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Dataset:
    """Opens a file, folder or URL, a pattern or a list of them, or a live `datasets.Dataset`, in place.

    The format is detected. `split` is a subfolder, or a word in the files' names. Columns left out of
    `columns` are never decoded. `cache` is the node's folder for what is fetched or derived from the data, or
    False for none, and `cache_limit` its size, such as "200GB". `storage_options` holds a store's endpoint and
    credentials. The other options are the format's own, such as `seq_len` and `dtype` for token files, `version`
    for Lance, and `dtypes` and `allow_pickle` for MDS: see docs/formats.md.
    """
    from feedline.formats.detect import open_source

    return Stored(open_source(path, split, columns, format, find_cache(cache, cache_limit), storage_options, options))


def range(n: int, block_size: int | None = None) -> Dataset:
    """The column `id` = 0..n-1, stored nowhere. By default it has at most 65,536 blocks."""
    return Stored(RangeSource(check_int("n", n), _block_size(block_size)))


def from_arrays(arrays: Mapping[str, Any]) -> Dataset:
    """Equally long arrays or lists, by column name. Arrays are not copied, so do not change them."""
    return Stored(ArraySource(arrays))


def from_source(source: Any, block_size: int | None = None) -> Dataset:
    """Anything with `__len__` and `__getitem__`.

    A dict's keys are the columns. A tuple gives the columns "0", "1", ..., and any other row "value".
    `block_size` is how many neighbouring rows are cheap to read together. By default, all of them are.
    """
    return UsersObject(ObjectSource(source, _block_size(block_size)))


def _block_size(given: int | None) -> int | None:
    return None if given is None else check_int("block_size", given, 1)
