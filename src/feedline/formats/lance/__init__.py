"""Lance, through pylance."""

import importlib.util
from collections import Counter
from collections.abc import Iterable, Sequence

from feedline._checks import listed, require
from feedline.errors import ConfigError, DataError, SplitNeededError
from feedline.formats.source import Source
from feedline.storage.cache import Cache
from feedline.storage.faults import FileFault, Missing, explained
from feedline.storage.stores.base import Location

_SUFFIX = ".lance"


def open_lance(
    paths: Sequence[Location],
    split: str | None,
    columns: str | Iterable[str] | None,
    cache: Cache | None,
    *,
    version: int | str | Sequence[int | str] | None = None,
    where: str | None = None,
) -> Source:
    if not importlib.util.find_spec("lance"):  # it is imported only where it will be called
        require("lance", "lance", "Reading Lance")
    from feedline.formats.lance.source import LanceSource

    if where is not None and not (isinstance(where, str) and where.strip()):
        raise ConfigError(f'where must be an SQL condition such as "score > 3", not {where!r}.')
    if remote := [path.url for path in paths if path.store.is_offline and not path.store.is_local]:
        raise ConfigError(f"Lance reads {remote[0]} by itself, and not from the cache. Leave out offline=True.")
    folders = [_table_in(path, split) for path in paths]
    if twice := [url for url, count in Counter(folder.url for folder in folders).items() if count > 1]:
        raise ConfigError(f"The paths overlap: {twice[0]} is named twice. To repeat data, use ds.repeat.")
    return LanceSource(folders, columns, cache, version, where)


def _table_in(path: Location, split: str | None) -> Location:
    """Returns the table at a path. A split is a table within the folder, named with or without the suffix."""
    if split is None and path.path.endswith(_SUFFIX):
        return path
    try:
        names = sorted(path.store.with_retries(lambda: path.store.folders(path.path)))
    except Missing:
        names = []
    except FileFault as fault:
        raise explained(fault) from fault
    if not names:
        return path  # opening it will say that there is no table
    if "_versions" in names:
        if split is not None:
            raise DataError(f"{path.url} is one Lance table, and has no splits: leave split= out.")
        return path
    splits = {name.removesuffix(_SUFFIX): name for name in names if not name.startswith((".", "_"))}
    if split is None:
        if len(splits) != 1:
            message = f"{path.url} holds {listed(splits)}. Pass split= with one of them, or a pattern for several."
            raise SplitNeededError(message, splits)
        (split,) = splits
    if split not in splits:
        raise DataError(f"{path.url} has no split {split!r}. The splits are {listed(splits)}.")
    return path / splits[split]
