"""Checking MDS files against their index. A store is read afresh: cached copies prove nothing about it."""

from collections.abc import Iterator

import numpy as np

from feedline.formats.faults import Fault, bad_rows, decode_fully
from feedline.formats.mds.catalog import Catalog
from feedline.formats.mds.index import DATA, INDEX_NAME, META, RAW, ZIPPED, Index, parse_index
from feedline.formats.mds.shards import row_count_problem
from feedline.formats.mds.source import MdsSource
from feedline.formats.mds.spans import BadRow
from feedline.native import Ints, ReadFault, Region
from feedline.storage.compression import BadCompression, decompress
from feedline.storage.contents import HASHES, File, Form, new_hasher
from feedline.storage.faults import FileFault, Missing, Unreachable
from feedline.storage.store import Location


class Audit:
    def __init__(self, source: MdsSource) -> None:
        self._source, opened = source, source.catalog
        indexes = list(map(_with_hashes, opened.folders, opened.indexes))
        self.catalog = Catalog(opened.folders, indexes, opened.editions)

    def is_hashed(self, shard: int) -> bool:
        return self.catalog.file(shard, DATA).is_hashed

    def faults_in(self, shard: int) -> list[Fault]:
        faults: list[Fault] = []
        parts = [
            _contents(self.catalog.file(shard, part), faults) for part in range(self.catalog.table_part(shard) + 1)
        ]
        if None not in parts:
            faults += self._faults_within(shard, [part for part in parts if part])
        return faults

    def _faults_within(self, shard: int, parts: list[tuple[str, bytes]]) -> Iterator[Fault]:
        (data_path, data), (table_path, table) = parts[DATA], parts[-1]
        rows, table_size = int(self.catalog.rows[shard]), self.catalog.table_size(shard)
        if len(table) < table_size:
            yield Fault(table_path, "its offsets do not fit in it")
        elif problem := row_count_problem(table, self.catalog, shard):
            yield Fault(table_path, problem)
        elif rows:
            if (end := int.from_bytes(table[table_size - 4 : table_size], "little")) < len(data):
                yield Fault(table_path, f"its rows end at byte {end:,} of {len(data):,}")
            held = _HeldShard(self._source, shard, [contents for _, contents in parts])
            for fault in bad_rows(held.attempt, range(rows), len(data) // rows + 1):
                yield fault._replace(file=data_path)


class _HeldShard:
    """A shard in memory, so that a bad row does not have it fetched again."""

    def __init__(self, source: MdsSource, shard: int, parts: list[bytes]) -> None:
        self.catalog, self._shard, self._parts = source.catalog, shard, parts
        self._reader, self._names = source.reader_of(shard, source.columns)

    def regions(self, shards: Ints, which: Ints, rows: Ints, part: int) -> tuple[Region, ...]:
        return (self._parts[part],)

    def count_read(self, shards: Ints, which: Ints, lengths: Ints) -> None:
        pass

    def attempt(self, rows: Ints) -> str | None:
        try:
            decode_fully(self._reader.read(self, np.array([self._shard]), np.zeros_like(rows), rows, self._names))
        except (ReadFault, BadRow) as fault:
            return str(fault) + " (in the .meta file)" * (isinstance(fault, BadRow) and fault.part == META)
        return None


def stored_sizes(source: MdsSource) -> Ints:
    """The bytes that each shard takes to download."""
    sizes = [np.where(i.sizes[:, ZIPPED] >= 0, i.sizes[:, ZIPPED], i.sizes[:, RAW]) for i in source.catalog.indexes]
    return np.concatenate([np.maximum(by_part, 0).sum(axis=0) for by_part in sizes])


def _with_hashes(folder: Location, index: Index) -> Index:
    """Opening a local index leaves its hashes out."""
    if not folder.store.is_local:
        return index
    location = folder / INDEX_NAME
    return parse_index(b"".join(location.get()[1]), location, with_hashes=True)


def _contents(file: File, faults: list[Fault]) -> tuple[str, bytes] | None:
    """Checks each form that exists. Returns the path and the contents of the last that can be read."""
    found, missing = None, 0
    for form in file.forms:
        try:
            stored = _stored(form)
            faults += _wrong_hashes(form.location.url, stored, form, "its")
            if form.codec:
                stored = b"".join(decompress(form.codec, stored, file.size))
                faults += _wrong_hashes(form.location.url, stored, file.forms[-1], "once decompressed, its")
            if found and found[1] != stored:
                faults.append(Fault(form.location.url, "it differs from its compressed copy"))
            found = form.location.url, stored
        except Missing:
            missing += 1
        except Unreachable:
            raise
        except (FileFault, BadCompression) as fault:
            faults.append(Fault(form.location.url, str(fault)))
    if missing == len(file.forms):
        faults.append(Fault(file.forms[0].location.url, "the file is missing"))
    return found


def _stored(form: Form) -> bytes:
    """The bytes as stored. Their size is checked, and their hashes are left to the caller."""
    unhashed = form._replace(hashes={})
    return form.location.store.with_retries(lambda: b"".join(unhashed.chunks()[1]))


def _wrong_hashes(path: str, contents: bytes, form: Form, whose: str) -> list[Fault]:
    def is_wrong(name: str) -> bool:
        hasher = new_hasher(name)
        hasher.update(contents)
        return bool(hasher.hexdigest() != form.hashes[name].lower())

    wrong = [name for name in HASHES if name in form.hashes and is_wrong(name)]
    return [Fault(path, f"{whose} {' and '.join(wrong)} hash is not the one that the index gives")] if wrong else []
