"""MosaicML Streaming's format."""

import contextlib
import posixpath
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from feedline._checks import listed, one_of
from feedline.errors import ConfigError, NoIndexError
from feedline.formats.cut_files import numeric_dtype
from feedline.formats.mds.catalog import Catalog
from feedline.formats.mds.index import DATA, INDEX_NAME, ZIPPED, Index, read_index
from feedline.formats.mds.partial import RangedShards
from feedline.formats.mds.shards import WholeShards
from feedline.formats.mds.source import MdsSource
from feedline.storage.cache import Cache
from feedline.storage.faults import FileFault, Missing, explained
from feedline.storage.freshness import fresh_since
from feedline.storage.store import Location, with_folders
from feedline.storage.threads import in_parallel


def open_mds(
    paths: Sequence[Location],
    split: str | None,
    columns: str | Iterable[str] | None,
    cache: Cache | None,
    *,
    dtypes: Mapping[str, Any] | None = None,
    allow_pickle: bool = False,
    fetch: str | None = None,
) -> MdsSource:
    if not isinstance(dtypes, Mapping | None):
        raise ConfigError(f"dtypes must be a dict such as {{'tokens': 'int64'}}, not {dtypes!r}.")
    if not isinstance(allow_pickle, bool):
        raise ConfigError(f"allow_pickle must be True or False, not {allow_pickle!r}.")
    one_of("fetch", fetch, (None, "blocks", "ranges"))
    numeric = {name: numeric_dtype(f"dtypes[{name!r}]", dtype) for name, dtype in (dtypes or {}).items()}
    roots = [path / ".." if posixpath.basename(path.path) == INDEX_NAME else path for path in paths]
    folders = [root / split if split else root for root in roots]
    _refuse_overlap(folders)
    since = max(map(fresh_since, folders))
    indexes, editions = zip(*in_parallel(lambda root: _index_in(root, split, cache, since), roots), strict=True)
    catalog = Catalog(folders, indexes, editions)

    is_remote = not any(folder.store.is_local for folder in folders)
    is_raw = all((index.sizes[DATA, ZIPPED] < 0).all() for index in catalog.indexes)
    if fetch == "ranges" and not is_raw:
        raise ConfigError("fetch='ranges' needs uncompressed shards: a compressed one can only be read whole.")
    by_range = is_remote and is_raw and (fetch == "ranges" or (fetch is None and cache is None))
    shards = RangedShards(catalog) if by_range else WholeShards(catalog, cache, since, copy_local=fetch == "blocks")
    return MdsSource(shards, columns, cache, numeric, allow_pickle)


def _index_in(root: Location, split: str | None, cache: Cache | None, since: float) -> tuple[Index, str]:
    location = (root / split if split else root) / INDEX_NAME
    try:
        return read_index(location, cache, since)
    except Missing as fault:
        raise NoIndexError(f"{location.url} is missing. {_where_else(root, split)}") from fault
    except FileFault as fault:
        raise explained(fault) from fault


def _where_else(root: Location, split: str | None) -> str:
    def has_index(folder: Location) -> bool:
        with contextlib.suppress(FileFault):
            return bool((folder / INDEX_NAME).stat())
        return False

    with contextlib.suppress(FileFault):
        if splits := [name for name in sorted(root.store.folders(root.path))[:30] if has_index(root / name)]:
            together = "leave split= out" if split and has_index(root) else f"open '{root.url}/*'"
            return f"Pass split= with one of {listed(splits)}, or {together} to read them all."
    if split and has_index(root):
        return "This dataset has no splits: leave split= out."
    return f"Pass the folder that holds {INDEX_NAME}, and check that the dataset's writer finished."


def _refuse_overlap(folders: Sequence[Location]) -> None:
    """A merged index lists its subfolders' shards, so opening both would repeat rows in silence."""
    seen: set[str] = set()
    for url in sorted(folder.url for folder in folders):
        if outer := next((above for above in with_folders(url) if above in seen), None):
            raise ConfigError(f"The paths overlap: {url} is, or lies in, {outer}. Open only one of them.")
        seen.add(url)
