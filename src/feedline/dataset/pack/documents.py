"""Reading the documents that go into packs. A segment needs its whole document, which may be far longer than a row."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from feedline._locks import ProcessLock
from feedline.dataset.pipeline import explained, read_by_halving, where
from feedline.dataset.stage import Request, Stage
from feedline.errors import DataError, RowError
from feedline.formats.columns import (
    ABSENT,
    Column,
    Dense,
    RowProblem,
    Table,
    Vectors,
    as_array,
    as_arrays,
    with_numpy_rows,
)
from feedline.native import Ints
from feedline.order.layout import cumulative

TOKENS = "input_ids"
POSITIONS, SEGMENTS = "position_ids", "segment_ids"
BOUNDS, LONGEST = "cu_seqlens", "max_seqlen"

HELD_BYTES = 1 << 27

_TOKENS_PER_READ = 1 << 22
_SHORTEST_HELD, _FEWEST_SEGMENTS = 1 << 15, 8

_Read = dict[str, Vectors]
_Key = tuple[int, tuple[str, ...]]  # a document, and its columns


class Documents:
    """This reads documents, and holds the long ones that were used last, since many packs need each of them."""

    def __init__(self, stage: Stage, column: str, longest_segment: int, remedy: str) -> None:
        """`remedy` says what to do about a document whose length is not the planned one."""
        self.stage, self.column, self._remedy = stage, column, remedy
        self._long = max(_SHORTEST_HELD, _FEWEST_SEGMENTS * longest_segment)
        self._held: dict[_Key, _Read] = {}
        self._bytes, self._lock = 0, ProcessLock()

    def read(self, documents: Ints, lengths: Ints, columns: Sequence[str]) -> Iterator[tuple[Ints, Ints, _Read]]:
        columns, is_missing = tuple(dict.fromkeys([self.column, *columns])), np.ones(len(documents), bool)
        for index in np.flatnonzero(lengths >= self._long):
            if table := self._recall((int(documents[index]), columns)):
                is_missing[index] = False
                yield np.array([index]), np.array([0]), table
        missing = np.flatnonzero(is_missing)
        cuts = np.flatnonzero(np.diff(cumulative(lengths[missing])[:-1] // _TOKENS_PER_READ, prepend=-1)).tolist()
        for start, stop in pairwise([*cuts, len(missing)]):
            some = missing[start:stop]
            table = read_documents(self.stage, documents[some], columns)
            self._check(table[self.column].lengths, documents[some], lengths[some])
            for row in np.flatnonzero(lengths[some] >= self._long).tolist():
                self._hold((int(documents[some[row]]), columns), {name: _row(table[name], row) for name in columns})
            yield some, np.arange(len(some)), table

    def others(self, documents: Ints, columns: Sequence[str]) -> Table:
        return self.stage.read(Request.of(documents, 0, columns))

    def where(self, document: int) -> str:
        return where_is(self.stage, document)

    def _check(self, found: Ints, documents: Ints, lengths: Ints) -> None:
        if len(odd := np.flatnonzero(found != lengths)):
            raise DataError(
                f"Column {self.column!r} of {where_is(self.stage, documents[odd[0]])} has {found[odd[0]]:,} values, "
                f"but had {lengths[odd[0]]:,} when the packs were planned. {self._remedy}"
            )

    def _recall(self, key: _Key) -> _Read | None:
        with self._lock:
            if table := self._held.pop(key, None):
                self._held[key] = table
            return table

    def _hold(self, key: _Key, table: _Read) -> None:
        """Evicts the least recently used. The newest is kept even if it is over the limit by itself."""
        with self._lock:
            if self._held.setdefault(key, table) is table:
                self._bytes += _size(table)
            while self._bytes > HELD_BYTES and len(self._held) > 1:
                self._bytes -= _size(self._held.pop(next(iter(self._held))))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_held": {}, "_bytes": 0}


def read_documents(stage: Stage, positions: Ints, columns: Sequence[str]) -> dict[str, Vectors]:
    """Returns the tokens, which are the first of the columns, and others that must have a value for each token."""
    request = Request.of(positions, 0, columns)
    table, vectors = stage.read(request), {}
    for name in columns:
        try:
            vectors[name] = as_vectors(table[name])
        except RowProblem as problem:
            raise explained(stage, problem, name, request) from None
        found, lengths = vectors[name].lengths, vectors[columns[0]].lengths
        if len(odd := np.flatnonzero(found != lengths)):
            raise RowError(
                f"Column {name!r} of {where_is(stage, positions[odd[0]])} has {found[odd[0]]:,} values, for "
                f"{lengths[odd[0]]:,} tokens. pack needs one for each token."
            )
    return vectors


def read_good(stage: Stage, positions: Ints, columns: Sequence[str], skips: bool) -> tuple[Ints, _Read, list[str]]:
    """Returns the positions of the documents that can be read, their columns, and what is wrong with each other one.

    Without `skips`, a bad document is an error. With it, bad ones are found by halving.
    """
    try:
        return positions, read_documents(stage, positions, columns), []
    except RowError as error:
        if not skips:
            raise
        good, bad = read_by_halving(
            lambda items: read_documents(stage, positions[items], columns), np.arange(len(positions)), error
        )
    nothing = Vectors(positions[:0], positions[:0])
    table = {name: _joined([each[name] for _, each in good] or [nothing]) for name in columns}
    return np.delete(positions, list(bad)), table, list(bad.values())


def _joined(parts: Sequence[Vectors]) -> Vectors:
    values = [part.values for part in parts if len(part.values)] or [parts[0].values]
    return Vectors(np.concatenate(values), np.concatenate([part.lengths for part in parts]))


def where_is(stage: Stage, position: int) -> str:
    return where(stage, Request.of(np.array([position]), 0), 0)


def as_vectors(column: Column) -> Vectors:
    if isinstance(column, Vectors):
        return column
    if isinstance(column, Dense) and column.values.ndim == 2:
        return Vectors(column.values.reshape(-1), np.full(len(column.values), column.values.shape[1]))
    rows = with_numpy_rows(column).rows()
    arrays = as_arrays(rows)
    for row, value in enumerate(rows):
        if value is None or value is ABSENT:
            raise RowProblem(row, "it is null, and cannot be packed", RowError)
        if (array := arrays[row] if arrays else as_array(value)) is None or array.ndim != 1:
            raise RowProblem(row, f"pack needs a flat array of numbers, not this {type(value).__name__}{_hint(value)}")
    if arrays is None:
        raise RowProblem(0, "no one dtype holds its values and those of the rows read with it")
    return Vectors(np.concatenate(arrays), np.fromiter(map(len, arrays), np.int64, len(arrays)))


def _row(vectors: Vectors, row: int) -> Vectors:
    if len(vectors.lengths) == 1:
        return vectors
    return Vectors(vectors.values[vectors.starts[row] : vectors.starts[row + 1]].copy(), vectors.lengths[[row]])


def _size(table: _Read) -> int:
    return sum(vectors.values.nbytes for vectors in table.values())


def _hint(value: object) -> str:
    if isinstance(value, bytes):
        return ". For tokens stored as bytes, give their type: fl.open(path, dtypes={'tokens': 'int64'})"
    return ". Call ds.tokenize(...) first" if isinstance(value, str) else ""
