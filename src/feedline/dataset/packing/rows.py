"""Copying documents into the rows of packs."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from feedline import native
from feedline.dataset.base import Dataset
from feedline.dataset.packing.columns import BOUNDS, LONGEST, POSITIONS, SEGMENTS
from feedline.dataset.packing.documents import Documents, where
from feedline.dataset.packing.plan import Members
from feedline.dataset.results import OfBatch
from feedline.errors import RowError
from feedline.formats.columns import Dense, Table, Vectors
from feedline.native import Ints
from feedline.order.keys import as_bytes
from feedline.order.layout import cumulative
from feedline.storage.recycling import new_array


class Rows:
    """Some packs. Each is a series of runs: its segments, and then its padding, which may be empty."""

    def __init__(self, members: Members, length: int) -> None:
        self._members, self._shape = members, (len(members.counts), length)
        firsts, sizes = cumulative(members.counts), members.segments.sizes
        # The runs are numbered across all the packs. These two hold the numbers of each kind.
        self._paddings = firsts[1:] + np.arange(len(members.counts))
        self._segments = np.arange(len(sizes)) + np.repeat(np.arange(len(members.counts)), members.counts)
        self._sizes = np.empty(len(sizes) + len(members.counts), np.int64)
        self._sizes[self._segments] = sizes
        self._sizes[self._paddings] = length - np.add.reduceat(sizes, firsts[:-1])
        self._starts = cumulative(self._sizes)

    def numbering(self) -> Table:
        """The position and segment of each token."""
        counts = self._members.counts
        numbers = np.arange(1, len(self._sizes) + 1) - np.repeat(self._paddings - counts, counts + 1)
        numbers[self._paddings] = 0
        positions, segments = new_array(self._shape, np.int64), new_array(self._shape, np.int64)
        native.number_tokens(self._sizes, numbers, positions, segments)
        return {POSITIONS: Dense(positions), SEGMENTS: Dense(segments)}

    def bounds(self) -> Table:
        """The columns that variable-length attention takes, which describe a whole batch."""
        runs = Vectors(self._sizes[self._sizes > 0], self._members.counts + (self._sizes[self._paddings] > 0))
        return {BOUNDS: _Bounds(runs), LONGEST: _Longest(runs)}

    def filled(self, source: Documents, fills: Mapping[str, np.generic], remedy: str) -> Table:
        """The columns of `fills`, each padded with its value and in that value's dtype."""
        arrays = {name: self._blank(fill) for name, fill in fills.items()}
        documents, which = np.unique(self._members.segments.documents, return_inverse=True)
        lengths = np.empty_like(documents)
        lengths[which] = self._members.lengths
        for some, table in source.read(documents, lengths, list(fills), remedy):
            firsts = np.full(len(documents), -1)
            firsts[some] = table[source.column].starts[:-1]
            items = np.flatnonzero(firsts[which] >= 0)
            starts, runs = firsts[which[items]] + self._members.segments.starts[items], self._segments[items]
            for name, out in arrays.items():
                _check_dtype(source.dataset, name, table[name], out.dtype, documents[some])
                self._copy(*_as_dtype(table[name].values, starts, self._sizes[runs], out.dtype), runs, out)
        return {name: Dense(out) for name, out in arrays.items()}

    def _blank(self, fill: np.generic) -> np.ndarray:
        """Rows in which only the padding is written."""
        out = new_array(self._shape, fill.dtype)
        self._copy(np.full(self._sizes[self._paddings].max(), fill), np.zeros_like(self._paddings), self._paddings, out)
        return out

    def _copy(self, values: np.ndarray, starts: Ints, runs: Ints, out: np.ndarray) -> None:
        width = out.itemsize
        spans = np.zeros_like(starts), starts * width, self._sizes[runs] * width
        native.gather((as_bytes(values),), *spans, as_bytes(out), targets=self._starts[runs] * width)


def _as_dtype(values: np.ndarray, starts: Ints, sizes: Ints, dtype: np.dtype) -> tuple[np.ndarray, Ints]:
    """Values that hold these spans, and where the spans start in them."""
    if values.dtype == dtype:
        return values, starts
    if 2 * (used := int(sizes.sum())) < len(values):  # parts of long documents
        spans, width = new_array((used,), values.dtype), values.itemsize
        native.gather((as_bytes(values),), np.zeros_like(starts), starts * width, sizes * width, as_bytes(spans))
        values, starts = spans, cumulative(sizes)[:-1]
    cast = new_array(values.shape, dtype)
    cast[...] = values
    return cast, starts


def _check_dtype(dataset: Dataset, name: str, vectors: Vectors, dtype: np.dtype, documents: Ints) -> None:
    if np.can_cast((values := vectors.values).dtype, dtype, "same_kind"):
        return
    with np.errstate(invalid="ignore"):
        odd = np.flatnonzero(values.astype(dtype) != values)
    if len(odd):
        document = documents[np.searchsorted(vectors.starts, odd[0], side="right") - 1]
        raise RowError(
            f"Column {name!r} of {where(dataset, document)} holds {values[odd[0]]}, but its packs hold {dtype}. "
            "Tokens must be integers, and another column must keep the type of its first rows."
        )


class _OfRuns(OfBatch):
    """From the sizes of the rows' runs."""

    def _runs(self, bounds: Sequence[int]) -> Iterator[Ints]:
        assert isinstance(self.inner, Vectors)
        starts = self.inner.starts[list(bounds)].tolist()
        return (self.inner.values[start:stop] for start, stop in pairwise(starts))


class _Bounds(_OfRuns):
    def batches(self, bounds: Sequence[int]) -> list[Any]:
        return [cumulative(sizes).astype(np.int32) for sizes in self._runs(bounds)]


class _Longest(_OfRuns):
    def batches(self, bounds: Sequence[int]) -> list[Any]:
        return [int(sizes.max(initial=0)) for sizes in self._runs(bounds)]
