"""Whole shards, mapped in place or fetched."""

import os
from typing import Protocol

import numpy as np

from feedline import native
from feedline.formats.mds.catalog import Catalog
from feedline.formats.mds.index import DATA, RAW, ZIPPED
from feedline.native import Ints, Region
from feedline.storage import files
from feedline.storage.blocks import FileBlocks
from feedline.storage.cache import Cache
from feedline.storage.contents import File
from feedline.storage.faults import FileFault, Missing, blaming
from feedline.storage.fetcher import Fetcher
from feedline.storage.pool import Budget, file_budget, memory_budget
from feedline.storage.threads import count_fetched


class Regions(Protocol):
    """What the reader of binary shards reads from."""

    def regions(self, shards: Ints, which: Ints, rows: Ints, part: int) -> tuple[Region, ...]:
        """A region for each of the distinct shards, in which at least row `rows[i]` of `shards[which[i]]` is."""

    def count_read(self, shards: Ints, which: Ints, lengths: Ints) -> None:
        """Meters the bytes that were read in place. The others were counted when they were fetched."""


class ShardBytes(Regions, Protocol):
    """What the reader of text shards reads from."""

    catalog: Catalog


class WholeShards(FileBlocks):
    """Local raw files are mapped in place, unless `copy_local`. The others are fetched.

    A block is a shard, and a region is one of its parts, with the key `2 * shard + part`.
    """

    def __init__(self, catalog: Catalog, cache: Cache | None, since: float, copy_local: bool) -> None:
        self.catalog, self._copy_local = catalog, copy_local
        is_remote = not all(folder.store.is_local for folder in catalog.folders)
        sizes = np.concatenate([self._fetched_sizes(folder) for folder in range(len(catalog.folders))])
        self._in_place = sizes == 0
        wants_disk = cache is not None and (cache.chosen or copy_local or is_remote)
        in_memory = not wants_disk and memory_budget().set_aside(self, int(sizes.sum()))
        region_count = len(catalog.indexes[0].sizes) * int(np.count_nonzero(catalog.rows))
        super().__init__(catalog.starts, sizes, region_count, Fetcher(None if in_memory else cache, since), is_remote)

    def _fetched_sizes(self, folder: int) -> Ints:
        index, catalog = self.catalog.indexes[folder], self.catalog
        sizes: Ints = np.maximum(index.sizes[:, RAW], 0).sum(axis=0) * (index.rows > 0)
        if self._copy_local or not catalog.folders[folder].store.is_local:
            return sizes
        sizes *= index.sizes[DATA, ZIPPED] >= 0
        if sizes.any():  # if the first and the last have been decompressed in place, the others most likely have too
            ends = catalog.firsts[folder] + np.flatnonzero(sizes)[[0, -1]]
            if all(_raw_path(catalog.file(shard, DATA)) for shard in ends.tolist()):
                return np.zeros_like(sizes)
        return sizes

    def regions(self, shards: Ints, which: Ints, rows: Ints, part: int) -> tuple[Region, ...]:
        return self._regions((2 * shards + part).tolist())

    def region(self, shard: int, part: int) -> Region:
        region = self._open.regions.get(2 * shard + part)
        return self._load(2 * shard + part) if region is None else region

    def count_read(self, shards: Ints, which: Ints, lengths: Ints) -> None:
        in_place = self._in_place[shards]
        count_fetched(int(lengths.sum() if in_place.all() else lengths[..., in_place[which]].sum()))

    def rounds(self, shards: Ints) -> Ints | None:
        """For distinct shards too many to hold open at once, the round in which to read each."""
        return self._rounds(shards, self.fetched_sizes)

    def path(self, shard: int, part: int) -> str:
        """The file that a shard is read from."""
        file = self.catalog.file(shard, part)
        return (len(file.forms) > 1 and _raw_path(file)) or file.forms[0].location.url

    def is_at_hand(self, shard: int) -> bool:
        return 2 * shard in self._open.regions or not self.fetched_sizes[shard]

    def fetch_ahead(self, block: int, lease: float) -> None:
        if self._copy_local or not all(_raw_path(self._file(key)) for key in self._keys_of(block)):
            super().fetch_ahead(block, lease)

    def _keys_of(self, block: int) -> range:
        return range(2 * block, 2 * block + self.catalog.table_part(block) + 1)

    def _file(self, key: int) -> File:
        return self.catalog.file(*divmod(key, 2))

    def _is_fetched(self, key: int) -> bool:
        return not self._in_place[key // 2]

    def _open_region(self, key: int) -> tuple[Region, dict[Budget, int]]:
        shard, part = divmod(key, 2)
        file = self._file(key)
        with blaming(shard):
            mapped = self._map_raw(file)
            self._in_place[shard] = mapped is not None
            region, costs = self._fetch(file) if mapped is None else (mapped, {file_budget(): 1})
            if part == self.catalog.table_part(shard) and (problem := row_count_problem(region, self.catalog, shard)):
                self.fetcher.discard(file)
                raise FileFault(self.path(shard, part), problem)
        return region, costs

    def _map_raw(self, file: File) -> Region | None:
        """None if the file has to be fetched. A missing or half-written raw file gives way to the compressed one."""
        packed, raw = file.forms[0], file.forms[-1]
        if self._copy_local or not raw.location.store.is_local:
            return None
        try:
            return files.map_file(raw.location.path, file.size)
        except FileFault as fault:
            if packed.codec and (isinstance(fault, Missing) or os.path.exists(packed.location.path)):
                return None
            raise


def _raw_path(file: File) -> str | None:
    """If the uncompressed file is on a local disk."""
    location = file.forms[-1].location
    return location.path if location.store.is_local and os.path.exists(location.path) else None


def row_count_problem(table: Region, catalog: Catalog, shard: int) -> str | None:
    count = np.empty(4, np.uint8)
    try:
        native.gather((table,), np.array([0]), np.array([0]), np.array([4]), count)
    except native.ReadFault as fault:
        return str(fault)
    rows, expected = int(count.view("<u4")[0]), int(catalog.rows[shard])
    return None if rows == expected else f"it holds {rows:,} rows, where the index says {expected:,}"
