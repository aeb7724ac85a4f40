"""Copying documents into the rows of packs."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, Protocol

import numpy as np

from feedline import native
from feedline._checks import listed
from feedline.dataset.map import OfBatch
from feedline.dataset.pack.columns import Carried, is_media, items_of, undecoded_rows
from feedline.dataset.pack.documents import BOUNDS, LONGEST, POSITIONS, SEGMENTS, TOKENS
from feedline.dataset.pack.options import PackOptions
from feedline.dataset.pack.plan import Members
from feedline.dataset.pad import Fills, widened_for
from feedline.dataset.stage import Stage
from feedline.errors import ConfigError, RowError
from feedline.formats.columns import Column, Dense, Table, Values, Vectors
from feedline.formats.media import Media
from feedline.formats.source import Shape
from feedline.native import Ints, Segments
from feedline.order.keys import as_bytes
from feedline.order.layout import cumulative
from feedline.order.packing import Packer
from feedline.storage.recycling import new_array


class DocumentReader(Protocol):
    """This has the documents to which the segments of some packs refer by number."""

    def read(
        self, documents: Ints, lengths: Ints, columns: Sequence[str]
    ) -> Iterator[tuple[Ints, Ints, Mapping[str, Vectors]]]:
        """Yields some of the documents at a time: their indices in `documents`, their rows in a table, and that table.

        Each of the columns must have `lengths` values for them.
        """

    def others(self, documents: Ints, columns: Sequence[str]) -> Table:
        """Returns some columns that are not per token, with a row for each of the documents, in that order."""

    def where(self, document: int) -> str:
        """Says in words in which row and file a document is stored."""


class PackColumns:
    """This knows the columns of a packed dataset, and makes them for any of its packs."""

    def __init__(self, input: Stage, options: PackOptions, carried: Carried) -> None:
        self._packer, self._column, self._carried = options.packer, options.column, carried
        fills = Fills(input, options.value, options.column)
        self._fills = {
            name: widened_for(np.dtype(dtype), fills.of(name)).type(fills.of(name))
            for name, dtype in {options.column: "int64", **carried.per_token}.items()
        }
        self._dropped = [name for name in input.columns if name not in (*self._fills, *carried.media)]
        self._per_token = [TOKENS, POSITIONS, SEGMENTS, *carried.per_token]
        self.names = [*self._per_token, *carried.media, *([BOUNDS, LONGEST] if options.cu_seqlens else [])]

    def shapes(self) -> set[Shape]:
        return {(name, (self._packer.length,)) for name in self._per_token}

    def notes(self) -> list[str]:
        """Returns what `print(ds)` says about the columns."""
        return [f"without {listed(self._dropped)}"] if self._dropped else []

    def read(
        self, members: Members, source: DocumentReader, wanted: Sequence[str] | None, excluded: np.ndarray | None = None
    ) -> Table:
        """Returns some columns, or all, of the packs that have these members.

        The `excluded` segments are not read. They become padding where they lie, and the others keep their numbers.
        """
        kept = np.ones(len(members.lengths), bool) if excluded is None else ~excluded
        rows, table = _PackRows(members, self._packer, kept), {}
        if (wanted is None or TOKENS in wanted) and self._carried.unknown and kept.any():
            _check_no_media(np.unique(members.segments.documents[kept]), source, self._carried.unknown)
        wanted = wanted or self.names
        if fills := {name: fill for name, fill in self._fills.items() if self._renamed(name) in wanted}:
            table = {self._renamed(name): column for name, column in rows.filled(source, fills).items()}
        if POSITIONS in wanted or SEGMENTS in wanted:
            table |= rows.numbering()
        if BOUNDS in wanted or LONGEST in wanted:
            table |= rows.bounds()
        if media := [name for name in self._carried.media if name in wanted]:
            table |= _lists(members, kept, source, media)
        return {name: table[name] for name in wanted}

    def _renamed(self, name: str) -> str:
        return TOKENS if name == self._column else name


def _lists(members: Members, kept: np.ndarray, source: DocumentReader, columns: Sequence[str]) -> Table:
    """Returns a list for each pack, in the order of its segments. A document's items go with its first segment."""
    is_first = (members.segments.starts == 0) & kept
    documents = members.segments.documents[is_first]
    table = source.others(documents, columns) if len(documents) else dict.fromkeys(columns, Values([]))
    bounds = list(pairwise(cumulative(is_first.astype(np.int64))[cumulative(members.counts)].tolist()))

    def by_pack(column: Column) -> Column:
        values = undecoded_rows(column)
        lists = [[item for value in values[start:stop] for item in items_of(value)] for start, stop in bounds]
        return Media(lists) if isinstance(column, Media) else Values(lists, stackable=False)

    return {name: by_pack(table[name]) for name in columns}


def _check_no_media(documents: Ints, source: DocumentReader, columns: Sequence[str]) -> None:
    for name, column in source.others(documents, columns).items():
        for document, value in zip(documents.tolist(), undecoded_rows(column), strict=True):
            if any(map(is_media, items_of(value))):
                raise ConfigError(
                    f"Column {name!r} of {source.where(document)} holds media, but the first documents had none, so "
                    "packs lack that column. Name it in pack's columns= to carry it along, or name only the others."
                )


class _PackRows:
    """This lays out some packs. Each is a series of runs: its segments, and then its padding, which may be empty."""

    def __init__(self, members: Members, packer: Packer, kept: np.ndarray) -> None:
        self._members, self._kept, self._shape = members, kept, (len(members.counts), packer.length)
        self._counts_through_padding = packer.multiple is not None
        firsts, tokens = cumulative(members.counts), members.segments.sizes
        sizes = tokens + -tokens % packer.multiple if packer.multiple else tokens
        # The runs are numbered across all the packs. These two hold the numbers of each kind.
        self._paddings = firsts[1:] + np.arange(len(members.counts))
        self._segments = np.arange(len(sizes)) + np.repeat(np.arange(len(members.counts)), members.counts)
        self._sizes = np.empty(len(sizes) + len(members.counts), np.int64)
        self._sizes[self._segments] = sizes
        self._sizes[self._paddings] = packer.length - np.diff(cumulative(sizes)[firsts])
        self._starts = cumulative(self._sizes)
        # A gap is what no token fills: a pack's padding, an excluded segment, or what pads a segment to a multiple.
        gaps = self._sizes.copy()
        gaps[self._segments] -= tokens * kept
        self._gap_sizes, self._gap_starts = gaps[gaps > 0], (self._starts[1:] - gaps)[gaps > 0]

    def numbering(self) -> Table:
        """Returns the position and segment of each token."""
        counts = self._members.counts
        numbers = np.arange(1, len(self._sizes) + 1) - np.repeat(self._paddings - counts, counts + 1)
        if not self._counts_through_padding:
            numbers[self._paddings] = numbers[self._segments[~self._kept]] = 0
        positions, segments = new_array(self._shape, np.int64), new_array(self._shape, np.int64)
        native.number_tokens(self._sizes, numbers, positions, segments)
        if self._counts_through_padding:
            self._fill_gaps(segments, np.int64(0))
        return {POSITIONS: Dense(positions), SEGMENTS: Dense(segments)}

    def bounds(self) -> Table:
        """Returns the columns that variable-length attention takes, which describe a whole batch."""
        runs = Vectors(self._sizes[self._sizes > 0], self._members.counts + (self._sizes[self._paddings] > 0))
        return {BOUNDS: _Bounds(runs), LONGEST: _Longest(runs)}

    def filled(self, source: DocumentReader, fills: Mapping[str, np.generic]) -> Table:
        """Returns the columns of `fills`, each padded with its value and in that value's dtype."""
        arrays = {name: new_array(self._shape, fill.dtype) for name, fill in fills.items()}
        for name, fill in fills.items():
            self._fill_gaps(arrays[name], fill)
        segments, runs = Segments(*(each[self._kept] for each in self._members.segments)), self._segments[self._kept]
        documents, which = np.unique(segments.documents, return_inverse=True)
        lengths = np.empty_like(documents)
        lengths[which] = self._members.lengths[self._kept]
        for some, rows, table in source.read(documents, lengths, list(fills)):
            row_of = np.full(len(documents), -1)
            row_of[some] = rows
            items = np.flatnonzero(row_of[which] >= 0)
            sizes, targets = segments.sizes[items], self._starts[runs[items]]
            for name, out in arrays.items():
                _check_dtype(source, name, table[name], out.dtype, documents[some], rows)
                starts = table[name].starts[row_of[which[items]]] + segments.starts[items]
                _copy(*_as_dtype(table[name].values, starts, sizes, out.dtype), sizes, out, targets)
        return {name: Dense(out) for name, out in arrays.items()}

    def _fill_gaps(self, out: np.ndarray, fill: np.generic) -> None:
        if len(sizes := self._gap_sizes):
            _copy(np.full(sizes.max(), fill), np.zeros_like(sizes), sizes, out, self._gap_starts)


def _copy(values: np.ndarray, starts: Ints, sizes: Ints, out: np.ndarray, targets: Ints) -> None:
    width = out.itemsize
    spans = np.zeros_like(starts), starts * width, sizes * width
    native.gather((as_bytes(values),), *spans, as_bytes(out), targets=targets * width)


def _as_dtype(values: np.ndarray, starts: Ints, sizes: Ints, dtype: np.dtype) -> tuple[np.ndarray, Ints]:
    """Returns values of a dtype that hold these spans, and where the spans start in them."""
    if values.dtype == dtype:
        return values, starts
    if 2 * (used := int(sizes.sum())) < len(values):  # parts of long documents
        spans, width = new_array((used,), values.dtype), values.itemsize
        native.gather((as_bytes(values),), np.zeros_like(starts), starts * width, sizes * width, as_bytes(spans))
        values, starts = spans, cumulative(sizes)[:-1]
    cast = new_array(values.shape, dtype)
    cast[...] = values
    return cast, starts


def _check_dtype(
    source: DocumentReader, name: str, vectors: Vectors, dtype: np.dtype, documents: Ints, rows: Ints
) -> None:
    """Refuses a value that the packs' dtype cannot hold, in the rows that have these documents."""
    if np.can_cast((values := vectors.values).dtype, dtype, "same_kind"):
        return
    with np.errstate(invalid="ignore"):
        odd = np.flatnonzero(values.astype(dtype) != values)
    odd_rows = np.searchsorted(vectors.starts, odd, side="right") - 1
    if len(used := np.flatnonzero(np.isin(odd_rows, rows))):
        document = int(documents[rows == odd_rows[used[0]]][0])
        raise RowError(
            f"Column {name!r} of {source.where(document)} holds {values[odd[used[0]]]}, but its packs hold {dtype}. "
            "Tokens must be integers, and another column must keep the type of its first rows."
        )


class _OfRuns(OfBatch):
    """Such a column is worked out from the sizes of the rows' runs."""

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
