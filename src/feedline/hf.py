"""Hub datasets as `datasets` objects. The Hub is asked once for each filesystem, and never again until a refresh."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from feedline._checks import listed, require
from feedline.errors import ConfigError, DataError, FeedlineError
from feedline.formats.hf import chosen_split
from feedline.formats.hf.hub import ALL, HubCopies, HubRequest, splits_in
from feedline.storage.stores.hub import default_root
from feedline.storage.threads import in_parallel

__all__ = ["load_dataset", "prepare", "refresh"]

_Folder = str | os.PathLike[str] | None
_PLAIN_SPLIT = re.compile(r"\w+(\.\w+)*")
_FIELDS = ("path", "name", "split", "revision", "data_dir", "data_files")
_NOMINAL_SIZE = 1 << 26  # `in_parallel` runs eight jobs of this size at once


def load_dataset(
    path: str,
    name: str | None = None,
    split: str | None = None,
    *,
    cache: _Folder = None,
    revision: str | None = None,
    data_dir: str | None = None,
    data_files: Any = None,
    token: str | bool | None = None,
) -> Any:
    """Returns what `datasets.load_dataset` would: a `datasets.Dataset`, or without `split` a `DatasetDict`.

    The first process saves a copy in `cache`, by default $HF_HOME/feedline. Others wait for it, and take over
    if that process dies. `cache` may be read-only if it has the copy, or a `save_to_disk` folder at path/name/split.

    Only the files of `split` are fetched. It may also be "all", or a text such as "train[:10%]+test". Column types come
    from the dataset's card, or else from the split's own files, and splits that are returned together get those of the
    first. A folder of images numbers its labels over all splits. `token` is by default your login or HF_TOKEN.

    Examples:
        ```python
        ds = fl.open(feedline.hf.load_dataset("cais/mmlu", "anatomy", "test"))
        ```
    """
    request = HubRequest.parse(path, name, revision, data_dir=data_dir, data_files=data_files)
    copies = HubCopies(_root(cache), request, token)
    folder, *_ = [copies.get(name) for name in _split_names(split)]
    require("datasets", "hub", "feedline.hf.load_dataset")
    import datasets

    try:
        stored = splits_in(folder)
        wanted = stored if split is None or str(split) == ALL else str(split).split("+")
        parts = [_part(folder, stored, part.strip(), request) for part in wanted]
    except FeedlineError:
        raise
    except (OSError, ValueError) as error:
        raise DataError(
            f"The copy of {request} is damaged ({error}). Delete {folder} to have it made again."
        ) from error
    parts = [_with_columns_of(parts[0], part) for part in parts]
    if split is None:
        return datasets.DatasetDict(zip(stored, parts, strict=True))
    return parts[0] if len(parts) == 1 else datasets.concatenate_datasets(parts)


def prepare(
    datasets: Iterable[str | Sequence[str | None] | Mapping[str, Any]],
    *,
    cache: _Folder = None,
    token: str | bool | None = None,
) -> None:
    """Makes the copies that are missing, in parallel. Any number of processes may call it at once.

    Each dataset is a path, a tuple (path, name, split) or its start, or a dict of `load_dataset`'s arguments.
    Without a split, all are copied. If some fail, the others are finished first.

    A split is refused if its files, and twice their size as Arrow, would take over 90% of the free disk. The downloaded
    files are removed once the copy is made.

    Examples:
        ```python
        feedline.hf.prepare([("cais/mmlu", "anatomy"), "Rowan/hellaswag"])
        ```
    """
    root = _root(cache)
    entries = [datasets] if isinstance(datasets, str | Mapping) else datasets
    jobs = [(HubCopies(root, request, token), splits) for request, splits in map(_request_and_splits, entries)]

    def attempt(job: tuple[HubCopies, list[str]]) -> FeedlineError | None:
        copies, splits = job
        try:
            for split in splits:
                copies.get(split)
        except FeedlineError as error:
            return error
        return None

    errors = [error for error in in_parallel(attempt, jobs, _NOMINAL_SIZE) if error]
    if len(errors) > 1:
        lines = "\n".join(f"- {error}" for error in errors)
        raise DataError(f"{len(errors)} of {len(jobs)} datasets could not be prepared:\n{lines}") from errors[0]
    if errors:
        raise errors[0]


def refresh(path: str, *, revision: str | None = None, cache: _Folder = None, token: str | bool | None = None) -> str:
    """Pins a branch (by default main) to its latest commit, which it returns, and renews the copies made from it.

    The old copies stay, for runs that are reading them and for `revision=<their commit>`.

    Examples:
        ```python
        commit = feedline.hf.refresh("cais/mmlu")
        ```
    """
    return HubCopies(_root(cache), HubRequest.parse(path, None, revision), token).refresh()


def _root(cache: _Folder) -> Path:
    if cache is None:
        return default_root()
    if not isinstance(cache, str | os.PathLike) or "://" in os.fspath(cache):
        raise ConfigError(f"cache must be a folder on a filesystem, or None for the default, not {cache!r}.")
    return Path(cache).expanduser().absolute()


def _request_and_splits(entry: Any) -> tuple[HubRequest, list[str]]:
    if isinstance(entry, str):
        entry = [entry]
    if isinstance(entry, list | tuple) and len(entry) <= 3:
        entry = dict(zip(_FIELDS, entry, strict=False))
    if not isinstance(entry, Mapping) or "path" not in entry or not entry.keys() <= set(_FIELDS):
        raise ConfigError(
            f"prepare takes paths, tuples (path, name, split), and dicts with keys among {listed(_FIELDS)}."
        )
    options = dict(entry)
    splits = _split_names(options.pop("split", None))
    return HubRequest.parse(**options), splits


def _split_names(split: Any) -> list[str]:
    """Returns the names in a text such as "train[:10%]+test", or in a `datasets.Split`."""
    if split is None:
        return [ALL]
    terms = str(split).split("+")
    names = [name[0] for term in terms if (name := _PLAIN_SPLIT.match(term.strip()))]
    if len(names) < len(terms) or not (isinstance(split, str) or names == terms):
        raise ConfigError(f"split must be a text such as 'train' or 'train[:10%]', not {split!r}.")
    return names


def _with_columns_of(first: Any, part: Any) -> Any:
    """Gives a split the columns and types of the first, as `datasets` does for splits that it builds together."""
    if part.features == first.features or not part.features.keys() <= first.features.keys():
        return part
    for name in first.features.keys() - part.features.keys():
        part = part.add_column(name, [None] * len(part))
    # Without keep_in_memory it would write the result into the copy.
    return part.select_columns(list(first.features)).cast(first.features, keep_in_memory=True)


def _part(folder: Path, stored: Sequence[str], part: str, request: HubRequest) -> Any:
    """Returns one term of a split, such as "train" or "train[:10%]"."""
    import datasets

    name = chosen_split(part.partition("[")[0], stored, str(request))
    dataset = datasets.load_from_disk(str(folder / name))
    if name == part:
        return dataset
    try:
        (span,) = datasets.ReadInstruction.from_spec(part).to_absolute({name: len(dataset)})
    except ValueError as error:
        raise ConfigError(f"The split {part!r} cannot be read: {error}") from error
    return dataset.select(range(span.from_, span.to) or [])  # it refuses an empty range that starts at the end
