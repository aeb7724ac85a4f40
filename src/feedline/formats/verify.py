"""Finding all of a source's damage, for `feedline verify`, where an ordinary read stops at the first."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from feedline.errors import DataError, StoreDownError
from feedline.formats.columns import Dense, RowProblem, Table, Vectors
from feedline.formats.mds.index import DATA, META
from feedline.formats.mds.rows import BadShardRow
from feedline.formats.mds.shards import row_count_problem
from feedline.formats.mds.source import MdsSource
from feedline.formats.source import Source, spread
from feedline.native import Ints, ReadFault, Region
from feedline.storage.codecs import BadCompression, decompress
from feedline.storage.faults import FileFault, Missing, Unreachable
from feedline.storage.fetching import HASHES, FileContents, StoredForm, new_hasher

Attempt = Callable[[Ints], str | None]
"""Reads some rows, and says what is wrong if that fails."""

_TRIED_IN_A_RUN = 16  # if this many rows of a range fail alike, all of it is taken to be bad
_MOST_FAILED_READS = 4096  # for one block
_BYTES_PER_READ, _ROWS_PER_READ, _ROWS_OF_UNKNOWN_SIZE = 8 << 20, 1 << 16, 1024


class Damage(NamedTuple):
    """A problem with a file, or with some of its rows."""

    file: str | None
    problem: str
    first_row: int | None = None  # in the file. None if the fault is the whole file's
    last_row: int | None = None
    sampled: bool = False  # whether some of the rows in between were not tried on their own


def faults_in_block(source: Source, block: int) -> list[Damage]:
    """Returns the damage that reading every row and column of a block brings to light, in any format."""

    def attempt(rows: Ints) -> str | None:
        try:
            decode_fully(source.read(rows, source.columns))
        except StoreDownError:
            raise
        except (DataError, RowProblem) as error:
            return str(error)
        return None

    start, stop = source.layout.starts[block : block + 2].tolist()
    faults = []
    for fault in bad_rows(attempt, range(start, stop), source.largest_rows()):
        files, rows = source.origins(np.array([fault.first_row, fault.last_row]))
        last = int(rows[1]) if files[0] == files[1] else None
        faults.append(fault._replace(file=files[0] or source.name, first_row=int(rows[0]), last_row=last))
    return faults


def decode_fully(table: Table) -> None:
    for column in table.values():
        if not isinstance(column, Dense | Vectors):  # numbers have nothing left to decode
            column.rows()


def bad_rows(attempt: Attempt, rows: range, row_bytes: int) -> list[Damage]:
    """Finds the rows that `attempt` fails on.

    Neighbours with one problem count as one, and the caller adds the file.
    """
    size = min(_BYTES_PER_READ // row_bytes + 1, _ROWS_PER_READ) if row_bytes else _ROWS_OF_UNKNOWN_SIZE
    faults: list[Damage] = []
    for fault in _BadRowSearch(attempt).through(rows, size):
        if faults and _continues(faults[-1], fault):
            faults[-1] = faults[-1]._replace(last_row=fault.last_row, sampled=faults[-1].sampled or fault.sampled)
        else:
            faults.append(fault)
    return faults


def _continues(before: Damage, fault: Damage) -> bool:
    is_next = before.last_row is not None and fault.first_row == before.last_row + 1
    return is_next and _kind(before.problem) == _kind(fault.problem)


class _BadRowSearch:
    """Halves a failing read until single rows remain, but not a run that is bad wherever it is tried."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt, self._failures = attempt, 0

    def through(self, rows: range, size: int) -> Iterator[Damage]:
        """Reads at most `size` rows at a time."""
        if len(rows) <= size:
            if problem := self._problem(rows):  # rows may fail together, though each can be read alone
                yield from list(self._narrowed(rows)) or [Damage(None, problem, rows[0], rows[-1])]
        elif whole := self._bad_throughout(rows):
            yield whole
        else:
            for start in range(0, len(rows), size):
                yield from self.through(rows[start : start + size], size)

    def _narrowed(self, rows: range) -> Iterator[Damage]:
        if self._failures > _MOST_FAILED_READS:
            yield Damage(None, "more rows are bad among these, too many to list", rows[0], rows[-1], sampled=True)
        elif whole := self._bad_throughout(rows):
            yield whole
        elif len(rows) > 1:
            for half in (rows[: len(rows) // 2], rows[len(rows) // 2 :]):
                yield from self.through(half, len(half))

    def _bad_throughout(self, rows: range) -> Damage | None:
        problems: list[str] = []
        for place in spread(len(rows), _TRIED_IN_A_RUN):
            problem = self._problem(rows[place : place + 1])
            if problem is None or (problems and _kind(problem) != _kind(problems[0])):
                return None
            problems.append(problem)
        return Damage(None, problems[0], rows[0], rows[-1], sampled=len(rows) > _TRIED_IN_A_RUN)

    def _problem(self, rows: range) -> str | None:
        problem = self._attempt(np.arange(rows.start, rows.stop))
        self._failures += problem is not None
        return problem


def _kind(problem: str) -> str:
    """Returns a message without its row numbers, offsets and addresses."""
    return re.sub(r"0x[0-9a-f]+|\d[\d,]*", "", problem)


# MDS, whose index lists sizes and hashes


class MdsAudit:
    """Checks MDS files against their index. A store is read afresh, since cached copies prove nothing about it."""

    def __init__(self, source: MdsSource) -> None:
        self._source, self.catalog = source, source.catalog

    def is_hashed(self, shard: int) -> bool:
        return self.catalog.file(shard, DATA).is_hashed

    def faults_in(self, shard: int) -> list[Damage]:
        faults: list[Damage] = []
        parts = [
            _contents(self.catalog.file(shard, part), faults) for part in range(self.catalog.table_part(shard) + 1)
        ]
        if None not in parts:
            faults += self._faults_within(shard, [part for part in parts if part])
        return faults

    def _faults_within(self, shard: int, parts: list[tuple[str, bytes]]) -> Iterator[Damage]:
        (data_path, data), (table_path, table) = parts[DATA], parts[-1]
        rows, table_size = int(self.catalog.rows[shard]), self.catalog.table_size(shard)
        if len(table) < table_size:
            yield Damage(table_path, "its offsets do not fit in it")
        elif problem := row_count_problem(table, self.catalog, shard):
            yield Damage(table_path, problem)
        elif rows:
            if (end := int.from_bytes(table[table_size - 4 : table_size], "little")) < len(data):
                yield Damage(table_path, f"its rows end at byte {end:,} of {len(data):,}")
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
        except (ReadFault, BadShardRow) as fault:
            return str(fault) + " (in the .meta file)" * (isinstance(fault, BadShardRow) and fault.part == META)
        return None


def _contents(file: FileContents, faults: list[Damage]) -> tuple[str, bytes] | None:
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
                faults.append(Damage(form.location.url, "it differs from its compressed copy"))
            found = form.location.url, stored
        except Missing:
            missing += 1
        except Unreachable:
            raise
        except (FileFault, BadCompression) as fault:
            faults.append(Damage(form.location.url, str(fault)))
    if missing == len(file.forms):
        faults.append(Damage(file.forms[0].location.url, "the file is missing"))
    return found


def _stored(form: StoredForm) -> bytes:
    """Returns the bytes as stored. Their size is checked, and their hashes are left to the caller."""
    unhashed = form._replace(hashes={}, require_same=None)
    return form.location.store.with_retries(lambda: b"".join(unhashed.chunks()[1]))


def _wrong_hashes(path: str, contents: bytes, form: StoredForm, whose: str) -> list[Damage]:
    def is_wrong(name: str) -> bool:
        hasher = new_hasher(name)
        hasher.update(contents)
        return bool(hasher.hexdigest() != form.hashes[name].lower())

    wrong = [name for name in HASHES if name in form.hashes and is_wrong(name)]
    return [Damage(path, f"{whose} {' and '.join(wrong)} hash is not the one that the index gives")] if wrong else []
