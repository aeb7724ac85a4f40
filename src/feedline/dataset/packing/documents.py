"""Reading the documents that go into packs. A segment needs its whole document, which may be far longer than a row."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from feedline._locks import ProcessLock
from feedline.dataset.base import Dataset
from feedline.dataset.request import Request
from feedline.errors import DataError, RowError
from feedline.formats.columns import ABSENT, Column, Dense, RowProblem, Vectors, as_array, as_arrays, with_numpy_rows
from feedline.native import Ints
from feedline.order.layout import cumulative

HELD_BYTES = 1 << 27

_TOKENS_PER_READ = 1 << 22
_SHORTEST_HELD, _FEWEST_SEGMENTS = 1 << 15, 8

_Read = dict[str, Vectors]
_Key = tuple[int, tuple[str, ...]]  # a document, and its columns


class Documents:
    """Reads documents, and holds the long ones that were used last, since many packs need each of them."""

    def __init__(self, dataset: Dataset, column: str, longest_segment: int) -> None:
        self.dataset, self.column = dataset, column
        self._long = max(_SHORTEST_HELD, _FEWEST_SEGMENTS * longest_segment)
        self._held: dict[_Key, _Read] = {}
        self._bytes, self._lock = 0, ProcessLock()

    def read(self, documents: Ints, lengths: Ints, others: Sequence[str], remedy: str) -> Iterator[tuple[Ints, _Read]]:
        """Some of the documents at a time, as their indices and their columns, which have the planned lengths."""
        columns, is_missing = tuple(dict.fromkeys([self.column, *others])), np.ones(len(documents), bool)
        for index in np.flatnonzero(lengths >= self._long):
            if table := self._recall((int(documents[index]), columns)):
                is_missing[index] = False
                yield np.array([index]), table
        missing = np.flatnonzero(is_missing)
        cuts = np.flatnonzero(np.diff(cumulative(lengths[missing])[:-1] // _TOKENS_PER_READ, prepend=-1)).tolist()
        for start, stop in pairwise([*cuts, len(missing)]):
            some = missing[start:stop]
            table = read_documents(self.dataset, documents[some], columns)
            self._check(table, documents[some], lengths[some], remedy)
            for row in np.flatnonzero(lengths[some] >= self._long).tolist():
                self._hold((int(documents[some[row]]), columns), {name: _row(table[name], row) for name in columns})
            yield some, table

    def _check(self, table: _Read, documents: Ints, lengths: Ints, remedy: str) -> None:
        for name, vectors in table.items():
            if len(odd := np.flatnonzero(vectors.lengths != lengths)):
                place = f"Column {name!r} of {where(self.dataset, documents[odd[0]])}"
                found = f"{place} has {vectors.lengths[odd[0]]:,} values"
                if name != self.column:
                    raise RowError(f"{found}, for {lengths[odd[0]]:,} tokens. pack needs one for each token.")
                raise DataError(f"{found}, but had {lengths[odd[0]]:,} when the packs were planned. {remedy}")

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


def read_documents(dataset: Dataset, positions: Ints, columns: Sequence[str]) -> dict[str, Vectors]:
    request = Request.of(positions, 0, columns)
    table, vectors = dataset._read(request), {}
    for name in columns:
        try:
            vectors[name] = as_vectors(table[name])
        except RowProblem as problem:
            raise dataset._explained(problem, name, request) from None
    return vectors


def where(dataset: Dataset, position: int) -> str:
    return dataset._where(Request.of(np.array([position]), 0), 0)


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
