"""The stage that `ds.pack` makes, and the copying of documents into its rows."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from feedline import native
from feedline._checks import check_int, columns_among, listed, one_of, seed_of
from feedline._lazy import cached_property
from feedline.dataset.map import OfBatch
from feedline.dataset.pack.documents import (
    BOUNDS,
    HELD_BYTES,
    LONGEST,
    POSITIONS,
    SEGMENTS,
    TOKENS,
    Documents,
    where_is,
)
from feedline.dataset.pack.plan import Members, Plan
from feedline.dataset.pack.planning import Planner
from feedline.dataset.pad import Fills, FillValue, label_column, widened_for
from feedline.dataset.stage import Correction, Epochs, Packs, Request, Route, Settings, Stage, View, require_fixed
from feedline.errors import ConfigError, DataError, RowError
from feedline.formats.columns import Dense, Table, Vectors
from feedline.formats.source import Shape
from feedline.native import LONGEST_PACK, Ints
from feedline.order.keys import as_bytes
from feedline.order.layout import Layout, cumulative
from feedline.order.packing import Packer, blocks_of, usual_block_size, usual_group_size
from feedline.storage.cache import CacheOption
from feedline.storage.recycling import new_array

_LARGEST_GROUP = 2**26
_MANY_READS = 32
_MOST_DOCUMENTS = 2**40


class Packed(View):
    op = "pack"
    makes_rows = True

    def __init__(
        self,
        input: Stage,
        packer: Packer,
        column: str,
        columns: Iterable[str] | None,
        value: FillValue,
        cu_seqlens: bool,
        block_size: int | None,
        cache: CacheOption,
        cache_key: str | None,
    ) -> None:
        _check_input(input, column)
        if not isinstance(cache_key, str | None):
            raise ConfigError(f"cache_key must be a string or None, not {cache_key!r}.")
        self._column, self._has_bounds = column, bool(cu_seqlens)
        self._packer, self._documents = packer, Documents(input, column, packer.longest)
        self._block_size = (
            usual_block_size(packer.length) if block_size is None else check_int("block_size", block_size, 1)
        )
        if columns is not None:
            columns = columns_among([column, *([columns] if isinstance(columns, str) else columns)], input.columns)
        self._arguments = packer, column, columns, value, cu_seqlens, block_size, cache, cache_key
        fills = Fills(input, value, column)
        self._planner = Planner(input, packer, column, columns, cache, cache_key)
        self._plan = self._planner.plan()
        self._summary, length = self._plan.summary, int(self._plan.group_starts[-1])
        packs = (Packs(length, self._summary.tokens, self._has_bounds), *input.traits.packs)
        super().__init__(
            input, length, input.traits._replace(lanes=None, changes_rows=True, is_ragged=False, packs=packs)
        )
        self._fills = {
            name: widened_for(np.dtype(dtype), fills.of(name)).type(fills.of(name))
            for name, dtype in {column: "int64", **self._summary.carried}.items()
        }

    @cached_property
    def _plan(self) -> Plan:
        """`__init__` sets this. A mapped plan is left out of a pickle, and the copy finds it again here."""
        if (plan := self._planner.plan()).summary != self._summary:
            raise DataError("The documents' lengths have changed since this packed dataset was made. Make it again.")
        return plan

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_plan" or not value.folder}

    @property
    def columns(self) -> list[str]:
        bounds = [BOUNDS, LONGEST] if self._has_bounds else []
        return [TOKENS, POSITIONS, SEGMENTS, *self._summary.carried, *bounds]

    @cached_property
    def layout(self) -> Layout:
        return blocks_of(self._plan.group_starts, self._block_size)

    def shapes(self) -> set[Shape]:
        return {(name, (self._packer.length,)) for name in self.columns if name not in (BOUNDS, LONGEST)}

    def read(self, request: Request) -> Table:
        wanted = request.columns or self.columns
        rows, table = PackRows(self._plan.members(request.positions), self._packer.length), {}
        fills = {name: fill for name, fill in self._fills.items() if self._renamed(name) in wanted}
        if fills:
            filled = rows.filled(self._documents, fills, self._remedy())
            table = {self._renamed(name): column for name, column in filled.items()}
        if POSITIONS in wanted or SEGMENTS in wanted:
            table |= rows.numbering()
        if BOUNDS in wanted or LONGEST in wanted:
            table |= rows.bounds()
        return {name: table[name] for name in wanted}

    def _renamed(self, name: str) -> str:
        return TOKENS if name == self._column else name

    def _remedy(self) -> str:
        rescan = f"delete {self._plan.folder} or pass a new cache_key" if self._plan.folder else "call pack again"
        return f"A map before pack must always give a row the same length. If it or the data has changed, {rescan}."

    def route(self, positions: Ints, epochs: Epochs) -> Iterator[Route]:
        members = self._plan.members(positions)
        items = np.repeat(np.arange(len(positions)), members.counts)
        segments = np.arange(len(items)) - cumulative(members.counts)[items]
        yield Route(self.input, members.segments.documents, 0, items, segments=segments)

    def with_inputs(self, inputs: Sequence[Stage], saved: Settings) -> Stage:
        return Packed(inputs[0], *self._arguments)

    def corrected(self, saved: Settings, below: Correction) -> tuple[Settings, Correction]:
        """Version 0.1 split labelled documents unasked, so the choice that `pack` now needs is no other pipeline."""
        own, moves_rows = self.settings(), False
        if "overlong_labelled" in own and "overlong_labelled" not in saved:
            had_to_choose = "overlong" not in saved or (below > Correction.NONE and own.get("overlong") == "drop")
            moves_rows = had_to_choose and saved.get("overlong") != own.get("overlong") and own["overlong_labelled"] > 0
            chosen = {"overlong": own["overlong"]} if had_to_choose and "overlong" in own else {}
            saved = {**saved, **chosen, "overlong_labelled": own["overlong_labelled"]}
        if below and saved.get("document_lengths") != own["document_lengths"]:
            saved, moves_rows = {**saved, "document_lengths": own["document_lengths"]}, True
        return saved, Correction.ROWS if moves_rows else below

    def warning(self, world_size: int, step_sizes: Sequence[int]) -> str | None:
        summary = self._summary
        parts = summary.split_tokens / max(summary.split_documents, 1) / self._packer.longest
        reads = parts * summary.split_tokens / max(summary.tokens, 1)  # of each token, at the least
        if reads < _MANY_READS or summary.split_tokens * 8 < HELD_BYTES:
            return None
        return (
            f"pack splits documents into about {parts:,.0f} segments, and each segment reads its whole document, so a "
            f"shuffled epoch reads the data about {reads:,.0f} times. Store the documents in parts, or open token "
            "files with seq_len."
        )

    def _options(self) -> dict[str, Any]:
        """Returns the length and seed, and those other options that shape the packs and are not as usual."""
        length, seed, method, longest, overlong, group_size = self._packer
        options = {
            "method": (method, "best_fit"),
            "max_document_length": (longest, length),
            "overlong": (overlong or "split", "split"),
            "column": (self._column, TOKENS),
            "group_size": (group_size, usual_group_size(length)),
            "block_size": (self._block_size, usual_block_size(length)),
        }
        unusual = {name: given for name, (given, usual) in options.items() if given != usual}
        return {"length": length, "seed": seed, **unusual}

    def settings(self) -> dict[str, Any]:
        summary = self._summary
        settings = {**self._options(), "document_lengths": summary.digest}
        if self._packer.overlong and label_column(summary.carried):  # tells such a state from one saved with no choice
            settings["overlong_labelled"] = summary.truncated_documents + summary.dropped_documents
        return settings

    def label(self) -> str:
        summary, options = self._summary, ", ".join(f"{name}={value}" for name, value in self._options().items())
        fill = summary.tokens * 10_000 // max(self.length * self._packer.length, 1) / 100
        notes = [f"pack({options})", f"{summary.tokens:,} tokens", f"{fill:.2f}% full"]
        if summary.split_documents:
            notes.append(f"{summary.split_documents:,} split ({summary.split_tokens:,} tokens moved)")
        if summary.truncated_documents:
            notes.append(f"{summary.truncated_documents:,} truncated ({summary.truncated_tokens:,} tokens lost)")
        if summary.dropped_documents:
            notes.append(f"{summary.dropped_documents:,} dropped ({summary.dropped_tokens:,} tokens lost)")
        if summary.empty_documents:
            notes.append(f"{summary.empty_documents:,} empty")
        if dropped := [name for name in self.input.columns if name not in self._fills]:
            notes.append(f"without {listed(dropped)}")
        return ", ".join(notes)


def packer_for(
    length: int, seed: int, method: str, longest: int | None, overlong: str | None, group_size: int | None
) -> Packer:
    length = check_int("length", length, 1, LONGEST_PACK)
    return Packer(
        length,
        seed_of(seed),
        one_of("method", method, ("best_fit", "concatenate")),
        length if longest is None else check_int("max_document_length", longest, 1, length),
        None if overlong is None else one_of("overlong", overlong, ("split", "truncate", "drop", "error")),
        usual_group_size(length) if group_size is None else check_int("group_size", group_size, 1, _LARGEST_GROUP),
    )


def _check_input(input: Stage, column: str) -> None:
    require_fixed(input, "pack", "pack(...)")
    check_int("The number of documents to pack", input.length, 0, _MOST_DOCUMENTS)
    if input.traits.pad_lengths:
        raise ConfigError("pack after pad would take the padding for tokens. Leave pad out: pack fills its own rows.")
    if column not in input.columns:
        raise ConfigError(
            f"There is no column {column!r} to pack. The columns are {listed(input.columns)}. "
            "Name the one with the tokens in column=, or call ds.tokenize(...) first."
        )


# Filling the rows


class PackRows:
    """This lays out some packs. Each is a series of runs: its segments, and then its padding, which may be empty."""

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
        """Returns the position and segment of each token."""
        counts = self._members.counts
        numbers = np.arange(1, len(self._sizes) + 1) - np.repeat(self._paddings - counts, counts + 1)
        numbers[self._paddings] = 0
        positions, segments = new_array(self._shape, np.int64), new_array(self._shape, np.int64)
        native.number_tokens(self._sizes, numbers, positions, segments)
        return {POSITIONS: Dense(positions), SEGMENTS: Dense(segments)}

    def bounds(self) -> Table:
        """Returns the columns that variable-length attention takes, which describe a whole batch."""
        runs = Vectors(self._sizes[self._sizes > 0], self._members.counts + (self._sizes[self._paddings] > 0))
        return {BOUNDS: _Bounds(runs), LONGEST: _Longest(runs)}

    def filled(self, source: Documents, fills: Mapping[str, np.generic], remedy: str) -> Table:
        """Returns the columns of `fills`, each padded with its value and in that value's dtype."""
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
                _check_dtype(source.stage, name, table[name], out.dtype, documents[some])
                self._copy(*_as_dtype(table[name].values, starts, self._sizes[runs], out.dtype), runs, out)
        return {name: Dense(out) for name, out in arrays.items()}

    def _blank(self, fill: np.generic) -> np.ndarray:
        """Returns rows in which only the padding is written."""
        out = new_array(self._shape, fill.dtype)
        self._copy(np.full(self._sizes[self._paddings].max(), fill), np.zeros_like(self._paddings), self._paddings, out)
        return out

    def _copy(self, values: np.ndarray, starts: Ints, runs: Ints, out: np.ndarray) -> None:
        width = out.itemsize
        spans = np.zeros_like(starts), starts * width, self._sizes[runs] * width
        native.gather((as_bytes(values),), *spans, as_bytes(out), targets=self._starts[runs] * width)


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


def _check_dtype(stage: Stage, name: str, vectors: Vectors, dtype: np.dtype, documents: Ints) -> None:
    if np.can_cast((values := vectors.values).dtype, dtype, "same_kind"):
        return
    with np.errstate(invalid="ignore"):
        odd = np.flatnonzero(values.astype(dtype) != values)
    if len(odd):
        document = documents[np.searchsorted(vectors.starts, odd[0], side="right") - 1]
        raise RowError(
            f"Column {name!r} of {where_is(stage, document)} holds {values[odd[0]]}, but its packs hold {dtype}. "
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
