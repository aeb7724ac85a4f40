"""MDS datasets as a source, in which a block is a shard."""

from __future__ import annotations

import contextlib
import os
import posixpath
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any, TypeVar

import numpy as np

from feedline._checks import columns_among, listed, one_of
from feedline.errors import ConfigError, DataError, NoIndexError, RowError, printable
from feedline.formats.columns import Table, absent, merge
from feedline.formats.mds.index import DATA, INDEX_NAME, RAW, ZIPPED, MdsIndex, ShardCatalog, ShardSchema, read_index
from feedline.formats.mds.rows import (
    TEXT_TYPES,
    BadShardRow,
    Bare,
    BinaryReader,
    Decoded,
    Encoding,
    Fixed,
    TextReader,
    parse_encoding,
)
from feedline.formats.mds.shards import RangedShards, ShardBytes, ShardStarts, WholeShards
from feedline.formats.mds.versions import ShardVersions
from feedline.formats.snapshots import Snapshots, probe_of
from feedline.formats.source import CHANGED, UNFETCHED, Shape, Source, common_path, spread
from feedline.formats.spans import numeric_dtype
from feedline.native import Ints, ReadFault, Region, locate
from feedline.order.grouping import distinct, groups
from feedline.order.keys import digest
from feedline.order.layout import Layout, cumulative
from feedline.storage.blocks import FetchedBlocks, file_budget
from feedline.storage.cache import Cache
from feedline.storage.faults import Changed, Denied, FileFault, Missing, Unreachable, explained
from feedline.storage.fetching import fresh_since
from feedline.storage.listing import ask_store, paths_under
from feedline.storage.stores.base import Location, Stat, with_folders
from feedline.storage.stores.changes import OpenFile, OpenFiles
from feedline.storage.threads import count_fetched, in_parallel

T = TypeVar("T")

_FIRST_PROBE = 1 << 15
_PROBED_FOLDERS = 14


def open_mds(
    paths: Sequence[Location],
    split: str | None,
    columns: str | Iterable[str] | None,
    cache: Cache | None,
    snapshots: Snapshots | None = None,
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
    indexes, index_versions = zip(*in_parallel(lambda root: _index_in(root, split, cache, since), roots), strict=True)
    if snapshots:
        folders, indexes, index_versions = _chosen(snapshots, folders, indexes, index_versions)

    is_remote = not any(folder.store.is_local for folder in folders)
    is_raw = all((index.sizes[DATA, ZIPPED] < 0).all() for index in indexes)
    if fetch == "ranges" and not is_raw:
        raise ConfigError("fetch='ranges' needs uncompressed shards: a compressed one can only be read whole.")
    by_range = is_remote and is_raw and (fetch == "ranges" or (fetch is None and cache is None))
    are_few = ShardVersions.can_note(sum(int((index.sizes >= 0).sum()) for index in indexes))

    def versions_in(number: int) -> ShardVersions:
        folder, index = folders[number], indexes[number]
        needs_noting = folder.store.is_local or by_range or not index.is_all_hashed()
        names = index.names() if are_few else None
        part = digest("\n".join(index.names())) if snapshots else ""
        return ShardVersions(folder / INDEX_NAME, index_versions[number], names, needs_noting, cache, part)

    numbers = range(len(folders))
    catalog = ShardCatalog(
        folders, indexes, in_parallel(versions_in, numbers) if is_remote else list(map(versions_in, numbers))
    )
    shards = (
        RangedShards(catalog, cache) if by_range else WholeShards(catalog, cache, since, copy_local=fetch == "blocks")
    )
    source = MdsSource(shards, columns, cache, numeric, allow_pickle)
    if not (snapshots and snapshots.is_made) and not folders[0].store.is_offline:
        source.has_grown = partial(_has_longer_index, folders, index_versions, cache)
    return source


def _has_longer_index(folders: Sequence[Location], versions: Sequence[Stat], cache: Cache | None) -> bool:
    def size_now(folder: Location) -> int:
        return ask_store("later size of the index in", folder, cache, lambda: [(folder / INDEX_NAME).stat().size])[0]

    return any(now > before.size for now, before in zip(in_parallel(size_now, folders), versions, strict=True))


def _chosen(
    snapshots: Snapshots, folders: Sequence[Location], indexes: Sequence[MdsIndex], versions: Sequence[Stat]
) -> tuple[Any, Any, Any]:
    """Returns those folders that have chosen shards, with indexes of these alone, and the indexes' versions."""
    shards = [
        [folder / index.file(DATA, RAW, shard)[0] for shard in range(len(index.rows))]
        for folder, index in zip(folders, indexes, strict=True)
    ]
    urls = [[shard.url for shard in each] for each in shards]

    def probe(url: str) -> str:
        return probe_of(next(shard for shard in chain(*shards) if shard.url == url))

    sizes = np.concatenate([index.sizes[DATA, RAW] for index in indexes]).tolist()
    chosen = set(snapshots.among(dict(zip(chain(*urls), sizes, strict=True)), probe))
    masks = [np.array([url in chosen for url in each], bool) for each in urls]
    kept = [number for number, mask in enumerate(masks) if mask.any()]
    return [folders[n] for n in kept], [indexes[n].only(masks[n]) for n in kept], [versions[n] for n in kept]


def _index_in(root: Location, split: str | None, cache: Cache | None, since: float) -> tuple[MdsIndex, Stat]:
    location = (root / split if split else root) / INDEX_NAME
    try:
        return read_index(location, cache, since)
    except Missing as fault:
        raise NoIndexError(f"{location.url} is missing. {_where_else(root, split, cache)}") from fault
    except FileFault as fault:
        raise explained(fault) from fault


def _where_else(root: Location, split: str | None, cache: Cache | None) -> str:
    def has_index(folder: Location) -> bool:
        with contextlib.suppress(FileFault):
            return bool((folder / INDEX_NAME).stat())
        return False

    def indexed_folders() -> list[str]:
        if root.store.is_local:
            return [name for name in sorted(root.store.folders(root.path))[:30] if has_index(root / name)]
        # A look for other formats follows, which needs this listing anyway.
        indexes = (path for path in paths_under(root, cache) if path.endswith(f"/{INDEX_NAME}"))
        return [posixpath.dirname(path) for path in indexes if path.count("/") == 1][:30]

    with contextlib.suppress(FileFault, DataError):
        if splits := indexed_folders():
            together = "leave split= out" if split and has_index(root) else f"open '{root.url}/*'"
            return f"Pass split= with one of {listed(splits)}, or {together} to read them all."
    if split and has_index(root):
        return "This dataset has no splits: leave split= out."
    return f"Pass the folder that holds {INDEX_NAME}, and check that the dataset's writer finished."


def _refuse_overlap(folders: Sequence[Location]) -> None:
    """Raises a ConfigError if one folder lies in another.

    A merged index lists its subfolders' shards, so opening both would repeat rows in silence.
    """
    seen: set[str] = set()
    for url in sorted(folder.url for folder in folders):
        if outer := next((above for above in with_folders(url) if above in seen), None):
            raise ConfigError(f"The paths overlap: {url} is, or lies in, {outer}. Open only one of them.")
        seen.add(url)


# The source


class MdsSource(Source):
    """The shards of one or more MDS folders, whose schemas may differ."""

    format = "mds"

    def __init__(
        self,
        shards: WholeShards | RangedShards,
        columns: str | Iterable[str] | None,
        cache: Cache | None,
        dtypes: Mapping[str, np.dtype],
        allow_pickle: bool,
    ) -> None:
        self._shards, self._cache = shards, cache
        self.catalog = catalog = shards.catalog
        self._dtypes, self._allow_pickle = dtypes, allow_pickle
        self._with_bad_rows: set[int] = set()
        self._cache_key: str | None = None
        self.name = common_path(folder.url for folder in catalog.folders)
        self.layout = Layout(catalog.rows)
        in_use = np.bincount(catalog.schema_ids, catalog.rows > 0).nonzero()[0].tolist()
        schemas = {number: catalog.schemas[number] for number in in_use or range(len(catalog.schemas))}
        stored = tuple(dict.fromkeys(name for schema in schemas.values() for name in schema.names))
        self.columns = stored if columns is None else columns_among(columns, stored)
        if dtypes:
            self._check_dtypes(stored, schemas.values())
        self._readers = {number: self._new_reader(schema) for number, schema in schemas.items()}

    def read(self, rows: Ints, columns: Sequence[str]) -> Table:
        shards, offsets = locate(self.catalog.starts, rows)
        present, which = distinct(shards, len(self.catalog.rows))
        rounds = self._shards.rounds_of(present)
        if rounds is None and len(self._readers) == 1:
            return self._read_alike(present, which, offsets, columns)
        schemas = self.catalog.schema_ids[present]
        labels = schemas if rounds is None else rounds * len(self.catalog.schemas) + schemas
        places = [items for _, items in groups(labels[which])]
        tables = [
            self._read_alike(*distinct(shards[items], len(self.catalog.rows)), offsets[items], columns)
            for items in places
        ]
        return merge(tables, places)

    def reader_of(self, shard: int, columns: Sequence[str]) -> tuple[BinaryReader | TextReader, list[str]]:
        """Returns the reader of a shard's schema, and those of the columns that the shard has."""
        reader = self._readers[self.catalog.schema_ids[shard]]
        return reader, [name for name in columns if name in reader.schema.names]

    def _read_alike(self, present: Ints, which: Ints, rows: Ints, columns: Sequence[str]) -> Table:
        """Reads from shards that have one schema, and are few enough to be open together."""
        reader, names = self.reader_of(present[0], columns)
        try:
            table = self._unwritten(present, partial(reader.read, self._shards, present, which, rows, names))
        except FileFault as fault:
            item = (present[which] == fault.blamed).argmax()
            if type(fault) is FileFault:  # damage, and not trouble with the store
                self._shards.forget(int(present[which[item]]))
            raise explained(fault, rows[item]) from fault
        except ReadFault as fault:
            shard = int(present[which[fault.item]])
            self._shards.forget(shard)
            raise explained(FileFault(self._shards.path(shard, DATA), str(fault)), rows[fault.item]) from fault
        except BadShardRow as fault:
            shard = int(present[which[fault.item]])
            if shard not in self._with_bad_rows:  # a fresh copy may mend it, but masking must not fetch one per row
                self._with_bad_rows.add(shard)
                self._shards.forget(shard)
            error = explained(FileFault(self._shards.path(shard, fault.part), str(fault)), rows[fault.item])
            raise RowError(str(error)) from fault
        return {name: table[name] if name in table else absent(len(rows)) for name in columns}

    def _unwritten(self, present: Ints, read: Callable[[], T]) -> T:
        """Calls `read`, and again if a shard was written to meanwhile. That succeeds only if it still has its hash."""
        reopened: set[int] = set()
        while True:
            try:
                try:
                    return read()
                finally:  # a change also explains whatever else went wrong
                    self._shards.require_unwritten(present)
            except Changed as fault:
                if fault.blamed is None or fault.blamed in reopened:
                    raise
                reopened.add(fault.blamed)
                self._shards.forget(fault.blamed)

    def joined_with(self, sources: Sequence[Source]) -> JointShards | None:
        alike = [source for source in sources if isinstance(source, MdsSource) and source._kind() == self._kind()]
        in_place = [s._shards for s in alike if isinstance(s._shards, WholeShards) and not s._shards.total]
        match list(self._readers.values()):
            case [BinaryReader() as reader] if len(in_place) == len(sources):
                return JointShards(in_place, reader)
        return None

    def _kind(self) -> object:
        return [reader.schema for reader in self._readers.values()], self._dtypes

    def origins(self, rows: Ints) -> tuple[Sequence[str | None], Ints]:
        shards, offsets = locate(self.catalog.starts, rows)
        paths = {shard: self._shards.path(shard, DATA) for shard in set(shards.tolist())}
        return [paths[shard] for shard in shards.tolist()], offsets

    def fingerprint(self) -> list[str | None]:
        """Also probes the starts of some further folders, since their order may be all that has changed."""
        firsts = [self.catalog.starts[shard] for shard in self.catalog.firsts[1:-2] if self.catalog.rows[shard]]
        others = [np.array([firsts[folder]]) for folder in spread(len(firsts), _PROBED_FOLDERS)]
        wanted = [*self.rows_to_probe(), *others]
        is_quick = isinstance(self._shards, WholeShards) and not self._shards.total
        return list(map(self._digest, wanted)) if is_quick else in_parallel(self._digest, wanted)

    def checksum(self) -> str:
        return self.catalog.checksum()

    def _digest(self, rows: Ints) -> str | None:
        shards, offsets = locate(self.catalog.starts, rows)
        shard = int(shards[0])
        reader, names = self.reader_of(shard, sorted(self.columns))
        for access in self._ways_to_probe(shard):
            try:
                stored = self._unwritten(shards[:1], partial(reader.stored_bytes, access, shard, offsets, names))
                return digest(*stored, size=4)
            except (ReadFault, BadShardRow):
                continue
            except Changed:
                return CHANGED
            except FileFault as fault:
                if not isinstance(fault, Unreachable | Denied):
                    break
                warnings.warn(printable(f"{fault.path} cannot be fingerprinted for now: {fault}."), stacklevel=2)
                return UNFETCHED
        return None  # whoever reads these rows gets the error

    def _ways_to_probe(self, shard: int) -> Iterator[ShardBytes]:
        """Yields ever more of a shard's start, so that a resume need not fetch a whole shard to recognise it."""
        shards = self._shards
        if isinstance(shards, WholeShards) and not shards.is_at_hand(shard):
            length = 4 * int(self.catalog.rows[shard]) + _FIRST_PROBE
            while length < 8 * shards.fetched_sizes[shard] or length < 2 * _FIRST_PROBE:
                yield ShardStarts(self.catalog, shards.fetcher, length)
                length *= 8
        else:
            yield shards
            shards.forget(shard)

    def fetched_blocks(self) -> FetchedBlocks | None:
        shards = self._shards
        return shards if isinstance(shards, WholeShards) and shards.total else None

    def largest_rows(self) -> int:
        """Returns the mean row of the shards with the largest, passing over one in a thousand as an outlier."""
        means = self.catalog.sizes // np.maximum(self.catalog.rows, 1) * (self.catalog.rows > 0)
        place = len(means) - 1 - len(means) // 1000
        return int(np.partition(means, place)[place]) if len(means) else 0

    def shapes(self) -> set[Shape]:
        binary = (reader for reader in self._readers.values() if isinstance(reader, BinaryReader))
        encodings = (pair for reader in binary for pair in reader.encodings.items())
        return {(name, getattr(kind, "shape", None)) for name, kind in encodings if not isinstance(kind, Decoded)}

    def schema(self) -> list[str]:
        pairs = {
            f"{name}: {self._dtypes.get(name, encoding)}"
            for reader in self._readers.values()
            for name, encoding in zip(reader.schema.names, reader.schema.encodings, strict=True)
            if name in self.columns
        }
        return sorted(pairs)

    def cache_key(self) -> str:
        if self._cache_key is None:
            try:
                self._cache_key = " ".join(
                    f"{versions.identity} {versions.digest(index.names()) if versions.needs_noting else ''}"
                    for versions, index in zip(self.catalog.versions, self.catalog.indexes, strict=True)
                )
            except FileFault as fault:
                raise explained(fault) from fault
        return self._cache_key

    def _check_dtypes(self, stored: Sequence[str], schemas: Iterable[ShardSchema]) -> None:
        pairs = {pair for schema in schemas for pair in zip(schema.names, schema.encodings, strict=True)}
        for name in columns_among(self._dtypes, stored):
            if (name, "bytes") not in pairs:
                raise ConfigError(
                    f"dtypes= is for columns stored as bytes, and {name!r} has the encoding "
                    f"{next(text for other, text in pairs if other == name)!r}. Leave it out of dtypes=."
                )

    def _new_reader(self, schema: ShardSchema) -> BinaryReader | TextReader:
        wanted = [column for column, name in enumerate(schema.names) if name in self.columns]
        if schema.format == "mds":
            return BinaryReader(schema, {schema.names[i]: self._encoding(schema, i) for i in wanted})
        for column in wanted:
            if schema.encodings[column] not in TEXT_TYPES:
                raise self._bad_column(schema, column, "is unknown")
        return TextReader(schema)

    def _encoding(self, schema: ShardSchema, column: int) -> Encoding:
        name, text = schema.names[column], schema.encodings[column]
        encoding = Bare(self._dtypes[name]) if text == "bytes" and name in self._dtypes else parse_encoding(text)
        if encoding is None:
            raise self._bad_column(schema, column, "is unknown")
        if isinstance(encoding, Fixed) and encoding.size != schema.sizes[column]:
            raise self._bad_column(schema, column, f"takes {encoding.size} bytes, not {schema.sizes[column]}")
        if text == "pkl" and not self._allow_pickle:
            raise ConfigError(
                f"Column {name!r} of {self.name} holds pickles, which can run any code when they are read. "
                "Pass allow_pickle=True if you trust the data, or leave the column out with columns=."
            )
        return encoding

    def _bad_column(self, schema: ShardSchema, column: int, complaint: str) -> DataError:
        return DataError(
            f"In {os.path.join(self.name, INDEX_NAME)}, the encoding {schema.encodings[column]!r} of column "
            f"{schema.names[column]!r} {complaint}. Mend the index, or leave the column out with columns=."
        )


# Reading several datasets as one


class JointShards:
    """Reads from several MDS datasets as if their shards were those of one. All have one schema, and lie in place."""

    def __init__(self, datasets: Sequence[WholeShards], reader: BinaryReader) -> None:
        self._datasets, self._reader = datasets, reader
        self._starts = cumulative(np.concatenate([shards.catalog.rows for shards in datasets]))
        self._first_shards = cumulative(np.array([len(shards.catalog.rows) for shards in datasets]))
        self._first_rows = self._starts[self._first_shards]
        self._open_files = OpenFiles(len(self._starts) - 1, self._open_file)

    def read(self, sources: Ints, rows: Ints, columns: Sequence[str]) -> Table | None:
        shards, offsets = locate(self._starts, self._first_rows[sources] + rows)
        present, which = distinct(shards, len(self._starts) - 1)
        if len(present) > file_budget().limit // 2:
            return None
        try:
            table = self._reader.read(self, present, which, offsets, columns)
            self._open_files.check(present)
        except (FileFault, ReadFault, BadShardRow):
            return None
        return table

    def _open_file(self, shard: int) -> OpenFile | None:
        dataset = int(self._first_shards.searchsorted(shard, "right")) - 1
        return self._datasets[dataset].open_files[DATA].files.get(shard - int(self._first_shards[dataset]))

    def regions(self, shards: Ints, which: Ints, rows: Ints, part: int) -> tuple[Region, ...]:
        datasets, numbers = locate(self._first_shards, shards)
        pairs = zip(datasets.tolist(), numbers.tolist(), strict=True)
        return tuple([self._datasets[dataset].region(shard, part) for dataset, shard in pairs])

    def count_read(self, shards: Ints, which: Ints, lengths: Ints) -> None:
        count_fetched(int(lengths.sum()))
