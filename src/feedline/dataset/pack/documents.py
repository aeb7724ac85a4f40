"""Reading the documents that go into packs. A segment needs its whole document, which may be far longer than a row."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from feedline._checks import listed
from feedline._locks import ProcessLock
from feedline.dataset.pad import MASK
from feedline.dataset.pipeline import explained, where
from feedline.dataset.stage import (
    Request,
    Stage,
)
from feedline.errors import ConfigError, DataError, RowError
from feedline.formats.columns import ABSENT, Column, Dense, RowProblem, Vectors, as_array, as_arrays, with_numpy_rows
from feedline.native import Ints
from feedline.order.layout import cumulative

HELD_BYTES = 1 << 27

_TOKENS_PER_READ = 1 << 22
_SHORTEST_HELD, _FEWEST_SEGMENTS = 1 << 15, 8

_Read = dict[str, Vectors]
_Key = tuple[int, tuple[str, ...]]  # a document, and its columns


class Documents:
    """This reads documents, and holds the long ones that were used last, since many packs need each of them."""

    def __init__(self, stage: Stage, column: str, longest_segment: int) -> None:
        self.stage, self.column = stage, column
        self._long = max(_SHORTEST_HELD, _FEWEST_SEGMENTS * longest_segment)
        self._held: dict[_Key, _Read] = {}
        self._bytes, self._lock = 0, ProcessLock()

    def read(self, documents: Ints, lengths: Ints, others: Sequence[str], remedy: str) -> Iterator[tuple[Ints, _Read]]:
        """Yields some of the documents at a time, as their indices and their columns, of the planned lengths."""
        columns, is_missing = tuple(dict.fromkeys([self.column, *others])), np.ones(len(documents), bool)
        for index in np.flatnonzero(lengths >= self._long):
            if table := self._recall((int(documents[index]), columns)):
                is_missing[index] = False
                yield np.array([index]), table
        missing = np.flatnonzero(is_missing)
        cuts = np.flatnonzero(np.diff(cumulative(lengths[missing])[:-1] // _TOKENS_PER_READ, prepend=-1)).tolist()
        for start, stop in pairwise([*cuts, len(missing)]):
            some = missing[start:stop]
            table = read_documents(self.stage, documents[some], columns)
            self._check(table, documents[some], lengths[some], remedy)
            for row in np.flatnonzero(lengths[some] >= self._long).tolist():
                self._hold((int(documents[some[row]]), columns), {name: _row(table[name], row) for name in columns})
            yield some, table

    def _check(self, table: _Read, documents: Ints, lengths: Ints, remedy: str) -> None:
        for name, vectors in table.items():
            if len(odd := np.flatnonzero(vectors.lengths != lengths)):
                place = f"Column {name!r} of {where_is(self.stage, documents[odd[0]])}"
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


def read_documents(stage: Stage, positions: Ints, columns: Sequence[str]) -> dict[str, Vectors]:
    request = Request.of(positions, 0, columns)
    table, vectors = stage.read(request), {}
    for name in columns:
        try:
            vectors[name] = as_vectors(table[name])
        except RowProblem as problem:
            raise explained(stage, problem, name, request) from None
    return vectors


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


# The columns of packs


TOKENS = "input_ids"
POSITIONS, SEGMENTS = "position_ids", "segment_ids"
BOUNDS, LONGEST = "cu_seqlens", "max_seqlen"

_PROBED = 16
_MOST_PROBED = 1 << 16


def per_token_columns(stage: Stage, column: str, named: Sequence[str] | None) -> dict[str, str]:
    """Returns the columns to carry along with `column` and their dtypes, judging by the first documents."""
    others = [name for name in (stage.columns if named is None else named) if name != column]
    if made := [name for name in others if name in (TOKENS, POSITIONS, SEGMENTS, BOUNDS, LONGEST)]:
        raise ConfigError(f"pack makes {listed(made)} itself. Name the other columns to carry along with columns=.")
    carried = {}
    if others and len(positions := _first_documents(stage, column)):
        table = stage.read(Request.of(positions, 0, [column, *others]))
        lengths = as_vectors(table[column]).lengths.tolist()
        for name in others:
            arrays = [as_array(value) for value in with_numpy_rows(table[name]).rows()]
            shaped = [(a, n) for a, n in zip(arrays, lengths, strict=True) if a is not None and a.ndim and a.size]
            per_token = sum(array.shape == (length,) for array, length in shaped)
            if name == MASK and named is None:  # a model would take it to allow attention across documents
                _check_unpadded(stage, positions, arrays)
            elif shaped and 2 * per_token >= len(shaped):  # the others will fail as bad rows
                dtype = np.result_type(*{array.dtype for array, _ in shaped})
                carried[name] = "int64" if dtype.kind in "iu" else dtype.name
            elif shaped or named is not None:
                raise ConfigError(
                    f"Column {name!r} does not have one number for each token of {column!r}, so it cannot be packed. "
                    "Name only the per-token columns with columns=, which may be []."
                )
    return carried


def _check_unpadded(stage: Stage, positions: Ints, masks: list[np.ndarray | None]) -> None:
    for position, mask in zip(positions.tolist(), masks, strict=True):
        if mask is not None and not mask.all():
            raise ConfigError(
                f"The {MASK} of {where_is(stage, position)} shows padding, which pack would take for tokens. "
                "Cut it off first, with ds.map."
            )


def _first_documents(stage: Stage, column: str) -> Ints:
    """Returns the positions of the first few documents that are not empty."""
    start, found = 0, np.empty(0, np.int64)
    while start < stage.length and not len(found):
        positions = np.arange(start, min(start + min(start + _PROBED, _MOST_PROBED), stage.length))
        found = positions[read_documents(stage, positions, [column])[column].lengths > 0]
        start += len(positions)
    return found[:_PROBED]
