"""Getting at the bytes of MDS shards: whole ones, mapped in place or fetched, or only the ranges that a read needs."""

from __future__ import annotations

import contextlib
import os
from bisect import bisect_right
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from feedline import native
from feedline._locks import ProcessLock
from feedline.formats.mds.index import DATA, META, RAW, ZIPPED, ShardCatalog
from feedline.native import Ints, Region
from feedline.order.grouping import groups
from feedline.storage.blocks import BlockCache, Fetcher, FileBlocks, Loaded, file_budget, memory_budget
from feedline.storage.cache import Cache
from feedline.storage.derived import derived_arrays
from feedline.storage.faults import Changed, FileFault, Garbled, Missing, Unreachable, blaming, wrong_size
from feedline.storage.fetching import FileContents, StoredForm, blank_copy, joined_spans, new_hasher, read_span
from feedline.storage.stores.base import Span, Stat
from feedline.storage.stores.changes import OpenFile, OpenFiles
from feedline.storage.stores.local import blocks_read, map_file, start_reading_ends
from feedline.storage.threads import count_fetched, in_parallel

_MOST_SHARDS_AT_ONCE = 1024
_MANY_TO_OPEN = 8
_ALWAYS_HASHED = 64 << 20  # bytes in a dataset that is read in place; a larger one would be slow to start
_WORTH_KEEPING = 1 << 20  # bytes in a file whose check takes longer than looking up the result


class ShardRegions(Protocol):
    """What the reader of binary shards reads from."""

    def regions(self, shards: Ints, which: Ints, rows: Ints, part: int) -> tuple[Region, ...]:
        """Returns a region for each of the distinct shards. That of `shards[which[i]]` holds at least row `rows[i]`."""

    def count_read(self, shards: Ints, which: Ints, lengths: Ints) -> None:
        """Meters the bytes that were read in place. The others were counted when they were fetched."""


class ShardBytes(ShardRegions, Protocol):
    """What the reader of text shards reads from."""

    catalog: ShardCatalog


class WholeShards(FileBlocks[Region]):
    """The shards of a dataset as blocks. Local raw files are mapped unless `copy_local` is set, and others fetched.

    A block is a shard, and a region is one of its parts, with the key `2 * shard + part`.
    """

    def __init__(self, catalog: ShardCatalog, cache: Cache | None, since: float, copy_local: bool) -> None:
        self.catalog, self._copy_local, self._checks = catalog, copy_local, ContentChecks(catalog, cache)
        self._has_hashes, self._opening = any(index.has_hashes for index in catalog.indexes), ProcessLock()
        self._is_small = int(catalog.sizes.sum()) <= _ALWAYS_HASHED
        self.open_files = [OpenFiles(len(catalog.rows)) for _ in (DATA, META)]
        is_remote = not all(folder.store.is_local for folder in catalog.folders)
        sizes = np.concatenate([self._fetched_sizes(folder) for folder in range(len(catalog.folders))])
        self._in_place = sizes == 0
        # Only a whole shard can be decompressed, or checked against its hash.
        is_plain = not self._has_hashes and not any(schema.codec for schema in catalog.schemas)
        self._by_range = RangedShards(catalog, cache) if is_remote and is_plain and not copy_local else None
        wants_disk = cache is not None and (cache.chosen or copy_local or is_remote)
        in_memory = not wants_disk and memory_budget().set_aside(self, self, int(sizes.sum()))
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
        if self._by_range:
            size = int((self.catalog.sizes[shards] // self.catalog.rows[shards])[which].sum())
            if self.takes_first_rows(2 * shards[which] + part, size):
                return self._by_range.regions(shards, which, rows, part)
        keys, held = (2 * shards + part).tolist(), self.block_cache.held
        if len(held) < self._key_count and not self.total and sum(key not in held for key in keys) >= _MANY_TO_OPEN:
            with self._opening:  # two threads would hand each other the GIL at every system call
                self._open_together([key // 2 for key in keys if key not in held])
        return self.get_many(keys)

    def _open_together(self, shards: list[int]) -> None:
        """Maps local shards in far less time than `load` takes. It leaves to `load` any that raises a doubt."""
        files = {shard: file for shard in shards if (file := self.catalog.noted_file(shard)) and self._is_sure(shard)}
        mapped, before = {}, blocks_read()
        for number, (shard, (path, version)) in enumerate(files.items()):
            if number == _MANY_TO_OPEN // 2 and blocks_read() > before:  # a cold disk is quicker if asked for all
                start_reading_ends(path for path, _ in list(files.values())[number:])
            with contextlib.suppress(FileFault):
                mapped[shard] = map_file(path, version)
        with contextlib.suppress(native.ReadFault):
            counts = _row_counts(tuple(region for region, _ in mapped.values()))
            for (shard, (region, opened)), count in zip(mapped.items(), counts, strict=True):
                if count == self.catalog.rows[shard]:
                    self.open_files[DATA].files[shard] = opened
                    self.block_cache.keep(2 * shard + DATA, region, {file_budget(): 1})

    def _is_sure(self, shard: int) -> bool:
        """Tells whether a shard's version is enough to go by, or its hash must be checked."""
        return not (self._has_hashes and (self._is_small or self._checks.mismatch_near(shard)))

    def region(self, shard: int, part: int) -> Region:
        return self.get(2 * shard + part)

    def require_unwritten(self, shards: Ints) -> None:
        """Raises a fault if one of the shards that have just been read in place was written to."""
        for files in self.open_files:
            files.check(shards)

    def count_read(self, shards: Ints, which: Ints, lengths: Ints) -> None:
        in_place = self._in_place[shards]
        count_fetched(int(lengths.sum() if in_place.all() else lengths[..., in_place[which]].sum()))

    def rounds_of(self, shards: Ints) -> Ints | None:
        """Returns the round in which to read each of some distinct shards, or None if all can be held at once."""
        return self.rounds(shards, self.fetched_sizes)

    def path(self, shard: int, part: int) -> str:
        """Returns the file that a shard is read from."""
        file = self.catalog.file(shard, part)
        return (len(file.forms) > 1 and self._in_place[shard] and _raw_path(file)) or file.forms[0].location.url

    def is_at_hand(self, shard: int) -> bool:
        return 2 * shard in self.block_cache.held or not self.fetched_sizes[shard]

    def download_sizes(self) -> Ints:
        stored = (index.sizes for index in self.catalog.indexes)
        sizes = (np.where(each[:, ZIPPED] >= 0, each[:, ZIPPED], each[:, RAW]) for each in stored)
        return np.concatenate([np.maximum(by_part, 0).sum(axis=0) for by_part in sizes])

    def fetch_ahead(self, block: int, lease: float) -> None:
        if self._copy_local or not all(_raw_path(self.file_of(key)) for key in self.keys_of(block)):
            super().fetch_ahead(block, lease)

    def keys_of(self, block: int) -> range:
        return range(2 * block, 2 * block + self.catalog.table_part(block) + 1)

    def file_of(self, key: int) -> FileContents:
        return self.catalog.file(*divmod(key, 2))

    def is_fetched(self, key: int) -> bool:
        return not self._in_place[key // 2]

    def load(self, key: int) -> Loaded[Region]:
        shard, part = divmod(key, 2)
        file = self.file_of(key)
        with blaming(shard):
            mapped = self._map_raw(shard, file)
            self._in_place[shard] = mapped is not None
            if mapped is None:
                region, costs = self.fetch(file)
                if shard in self.open_files[part].files:  # its raw file has given way
                    self.open_files[part].files[shard] = None
            else:
                (region, self.open_files[part].files[shard]), costs = mapped, {file_budget(): 1}
            if part == self.catalog.table_part(shard) and (problem := row_count_problem(region, self.catalog, shard)):
                self.fetcher.discard(file)
                raise FileFault(self.path(shard, part), problem)
        return region, costs

    def _map_raw(self, shard: int, file: FileContents) -> tuple[Region, OpenFile] | None:
        """Maps a local uncompressed file, or returns None if it has to be fetched.

        A raw file that is missing, half written or left from an older edition gives way to the compressed one.
        """
        packed, raw = file.forms[0], file.forms[-1]
        if self._copy_local or not raw.location.store.is_local:
            return None
        has_packed = bool(packed.codec) and os.path.exists(packed.location.path)
        try:
            found = raw.location.stat()
            if found.size != raw.size:
                raise wrong_size(raw.location.url, found.size, raw.size)
            if not has_packed:
                self._require_listed(shard, raw, found)
            elif raw.quickest_hash:
                self._checks.require_hash(raw, found)
            elif not self._checks.is_unpacked_copy(file, found):
                return None
            return map_file(raw.location.path, found)
        except FileFault as fault:
            if has_packed or (packed.codec and isinstance(fault, Missing)):
                return None
            raise

    def _require_listed(self, shard: int, raw: StoredForm, found: Stat) -> None:
        """Raises a fault unless a file is the one that the index lists. Its hash decides whenever there is a doubt."""
        assert raw.require_same
        try:
            raw.require_same(found)
        except Changed:
            with contextlib.suppress(Garbled):
                if raw.quickest_hash:
                    return self._checks.require_hash(raw, found)
            raise
        if raw.quickest_hash and (self._is_small or self._checks.mismatch_near(shard)):
            self._checks.require_hash(raw, found)
        return None


class ContentChecks:
    """Checks whole files for readers that use only parts of them. A node makes each check once for a version."""

    def __init__(self, catalog: ShardCatalog, cache: Cache | None) -> None:
        self._catalog, self._cache = catalog, cache
        self._mismatches: BlockCache[list[FileFault]] = BlockCache()  # by folder

    def require_hash(self, form: StoredForm, found: Stat) -> None:
        """Raises a fault unless this version of a file has the hash that the index gives."""
        pinned = form._replace(tag=found.tag)

        def has_hash() -> bool:
            try:
                form.location.store.with_retries(lambda: sum(map(len, pinned.chunks()[1])), form.location.url)
            except Garbled:
                return False
            return True

        if not self._once(f"hashed to {sorted(form.hashes.items())}", form, found, has_hash):
            fault = Garbled(form.location.url, f"its {form.quickest_hash} hash is not the one that the index gives")
            fault.remedy = "Finish copying the dataset, restore the file, or write the dataset again."
            raise fault

    def is_unpacked_copy(self, file: FileContents, found: Stat) -> bool:
        """Returns whether this version of a raw file holds what the compressed one beside it decompresses to."""
        packed, raw = file.forms[0], file.forms[-1]._replace(tag=found.tag, require_same=None)

        def hash_of(form: StoredForm) -> bytes:
            hasher = new_hasher("xxh3_128")
            file._replace(forms=[form]).copy_to(hasher.update)
            return bytes(hasher.digest())

        assert packed.require_same
        packed.require_same(version := packed.location.stat())
        return self._once(f"unpacked from {version.lasting_tag}", raw, found, lambda: hash_of(packed) == hash_of(raw))

    def mismatch_near(self, shard: int) -> FileFault | None:
        """Returns the fault if the oldest or the newest file in a shard's folder does not have its hash.

        That tells a folder that is partly of another edition, at the cost of reading two files.
        """
        folder = bisect_right(self._catalog.firsts, shard) - 1
        return next(iter(self._mismatches.get(folder, partial(self._find_mismatches, shard))), None)

    def _find_mismatches(self, shard: int, folder: int) -> Loaded[list[FileFault]]:
        faults = []
        for form in self._catalog.oldest_and_newest(shard):
            try:
                self.require_hash(form, form.location.store.with_retries(form.location.stat, form.location.url))
            except Missing:  # a shard may be stored in only one of its forms
                pass
            except Unreachable:
                raise
            except FileFault as fault:
                faults.append(fault)
        return faults, {}

    def _once(self, claim: str, form: StoredForm, found: Stat, check: Callable[[], bool]) -> bool:
        key = f"{form.location.key} {found.size} {found.lasting_tag} is {claim}"
        cache = self._cache if found.size >= _WORTH_KEEPING else None
        return bool(derived_arrays(key, lambda: [np.array([check()])], cache=cache)[0][0])


def _raw_path(file: FileContents) -> str | None:
    """Returns the path of the uncompressed file, if that is on a local disk."""
    location = file.forms[-1].location
    return location.path if location.store.is_local and os.path.exists(location.path) else None


def _row_counts(tables: tuple[Region, ...]) -> list[int]:
    which, counts = np.arange(len(tables)), np.empty(4 * len(tables), np.uint8)
    native.gather(tables, which, np.zeros_like(which), np.full_like(which, 4), counts)
    return list(counts.view("<u4").tolist())


def row_count_problem(table: Region, catalog: ShardCatalog, shard: int) -> str | None:
    try:
        (rows,) = _row_counts((table,))
    except native.ReadFault as fault:
        return str(fault)
    expected = int(catalog.rows[shard])
    return None if rows == expected else f"it holds {rows:,} rows, where the index says {expected:,}"


# Fetching parts of shards


class RangedShards:
    """Reads the rows of uncompressed shards by byte range. Only their tables of offsets are kept."""

    def __init__(self, catalog: ShardCatalog, cache: Cache | None) -> None:
        self.catalog, self._checks = catalog, ContentChecks(catalog, cache)
        self._tables: BlockCache[_OffsetTable] = BlockCache()

    def regions(self, shards: Ints, which: Ints, rows: Ints, part: int) -> tuple[Region, ...]:
        numbers = shards.tolist()
        if not all(shard in self._tables.held for shard in numbers):
            in_parallel(self._table, numbers)
        tables = list(map(self._table, numbers))
        if part == META:
            return tuple(table.data for table in tables)
        spans = [(i, span) for i, items in groups(which) for span in self._spans(numbers[i], tables[i], rows[items])]
        contents = in_parallel(lambda wanted: self._read(numbers[wanted[0]], tables[wanted[0]], wanted[1]), spans)
        # The readers expect whole shards, so the bytes go to their places in a sparse copy of each.
        copies = [blank_copy(max(int(self.catalog.sizes[shard]), 1)) for shard in numbers]
        for shard, table, copy in zip(numbers, tables, copies, strict=True):
            if self.catalog.table_part(shard) == part:
                copy[: len(table.data)] = table.data
        for (i, (start, stop)), data in zip(spans, contents, strict=True):
            copies[i][start:stop] = data
        return tuple(copies)

    def count_read(self, shards: Ints, which: Ints, lengths: Ints) -> None:
        pass

    def require_unwritten(self, shards: Ints) -> None:
        """Has nothing to do, since each range came with its file's version."""

    def rounds_of(self, shards: Ints) -> Ints | None:
        rounds = np.arange(len(shards)) // _MOST_SHARDS_AT_ONCE
        rounds += np.cumsum(self.catalog.sizes[shards]) // memory_budget().limit
        return rounds if rounds[-1] else None

    def forget(self, shard: int) -> None:
        self._tables.drop(shard)

    def path(self, shard: int, part: int) -> str:
        return self.catalog.file(shard, part).forms[-1].location.url

    def _table(self, shard: int) -> _OffsetTable:
        return self._tables.get(shard, self._load_table)

    def _load_table(self, shard: int) -> Loaded[_OffsetTable]:
        form, size = self.catalog.file(shard, self.catalog.table_part(shard)).forms[-1], self.catalog.table_size(shard)
        with blaming(shard):
            if fault := self._checks.mismatch_near(shard):  # no hash covers a range
                raise fault
            table = _OffsetTable(*read_span(form, (0, min(size, form.size))))
            if problem := row_count_problem(table.data, self.catalog, shard):
                raise FileFault(form.location.url, problem)
            if len(table.data) < size:
                raise FileFault(form.location.url, "its offsets do not fit in it")
        return table, {memory_budget(): len(table.data)}

    def _spans(self, shard: int, table: _OffsetTable, rows: Ints) -> Iterator[Span]:
        """Yields spans that cover some rows of a shard.

        Rows with impossible offsets are left out, for the reader to report.
        """
        offsets, schema = np.frombuffer(table.data, "<u4")[1:], self.catalog.schema(shard)
        lead = 0 if schema.format == "mds" else len(schema.newline.encode())
        starts, stops = offsets[rows].astype(np.int64), offsets[rows + 1].astype(np.int64)
        possible = (starts < stops) & (stops <= self.catalog.sizes[shard])
        return joined_spans(np.maximum(starts[possible] - lead, 0), stops[possible])

    def _read(self, shard: int, table: _OffsetTable, span: Span) -> bytes:
        same_file = self.catalog.table_part(shard) != META
        with blaming(shard):
            return read_span(self.catalog.file(shard, DATA).forms[-1], span, table.version if same_file else None)[0]


class _OffsetTable(NamedTuple):
    data: bytes  # the row count and the offsets
    version: str


class ShardStarts:
    """The first `length` bytes of each file, which is all that a fingerprint needs."""

    def __init__(self, catalog: ShardCatalog, fetcher: Fetcher, length: int) -> None:
        self.catalog, self._fetcher, self._length = catalog, fetcher, length

    def regions(self, shards: Ints, which: Ints, rows: Ints, part: int) -> tuple[Region, ...]:
        (shard,) = shards.tolist()
        with blaming(shard):
            return (self._fetcher.start(self.catalog.file(shard, part), self._length),)

    def count_read(self, shards: Ints, which: Ints, lengths: Ints) -> None:
        pass
