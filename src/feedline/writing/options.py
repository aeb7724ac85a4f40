"""From the arguments of `fl.write` to a job and its workers."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from feedline._checks import one_of, whole
from feedline.dataset.base import Dataset
from feedline.dataset.text.tokenized import Tokenized
from feedline.errors import ConfigError
from feedline.loader.processes.child import Work
from feedline.storage.cache import in_bytes
from feedline.writing.destination import local_folder
from feedline.writing.format import Format
from feedline.writing.job import Job
from feedline.writing.mds import LARGEST_SHARD, MdsFormat
from feedline.writing.pools import Pool, ProcessPool, RayPool
from feedline.writing.tokens import TokenFormat

_OPTIONS = {"mds": ("encodings", "compression", "hashes"), "tokens": ("column", "dtype")}
_SMALLEST_SHARD = 1 << 10
_MOST_WORKERS = 1 << 16


def job_for(
    ds: Dataset, folder: Any, format: str, options: dict[str, Any], shard_size: Any, overwrite: bool, restart: bool
) -> Job:
    if not isinstance(ds, Dataset):
        raise ConfigError(
            f"fl.write takes a dataset and then a folder, and was given a {type(ds).__name__} first. "
            "Make a dataset with fl.open, fl.from_arrays or fl.from_source."
        )
    folder = local_folder(folder)
    if not len(ds):
        raise ConfigError("The dataset has no rows, and readers refuse an empty one.")
    flags = _flag("overwrite", overwrite), _flag("restart", restart)
    return Job(ds, _format(ds, format, options), folder, _shard_size(shard_size), *flags)


def _shard_size(given: Any) -> int | None:
    try:
        size = None if given is None else in_bytes(given)
    except ConfigError:
        raise ConfigError(f"shard_size must be a number of bytes, or a size such as '256MB', not {given!r}.") from None
    return size and whole("shard_size, in bytes,", size, _SMALLEST_SHARD, LARGEST_SHARD)


def _format(ds: Dataset, format: str, options: dict[str, Any]) -> Format:
    own = _OPTIONS[one_of("format", format, list(_OPTIONS))]
    if others := [name for name, value in options.items() if value is not None and name not in own]:
        raise ConfigError(f"The format {format!r} has no option {others[0]!r}. It has {' and '.join(map(repr, own))}.")
    if format == "tokens":
        return TokenFormat(options["column"], options["dtype"], ds.columns)
    tokenizes = any(isinstance(stage, Tokenized) for stage in ds._stages())
    return MdsFormat(options["encodings"], options["compression"], options["hashes"], tokenizes)


def pool_for(workers: int | None, ray: bool) -> Callable[[Work], Pool]:
    fewest = 1 if _flag("ray", ray) else 0
    count = None if workers is None else whole("workers", workers, fewest, _MOST_WORKERS)
    if ray:
        return partial(RayPool, count=count)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return Pool if count == 0 else partial(ProcessPool, count=count or cores)


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):  # the text "false" would overwrite
        raise ConfigError(f"{name} must be True or False, not {value!r}.")
    return value
