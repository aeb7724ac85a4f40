"""The stage that `ds.pack` makes."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from feedline._checks import check_int, columns_among, listed, one_of, seed_of
from feedline._lazy import cached_property
from feedline.dataset.base import Dataset
from feedline.dataset.fills import Fills, FillValue, label_column, widened_for
from feedline.dataset.packing.columns import BOUNDS, LONGEST, POSITIONS, SEGMENTS, TOKENS
from feedline.dataset.packing.documents import HELD_BYTES, Documents
from feedline.dataset.packing.plan import Plan
from feedline.dataset.packing.planner import Planner
from feedline.dataset.packing.rows import Rows
from feedline.dataset.pad import Padded
from feedline.dataset.request import Epochs, Request, Resolved
from feedline.dataset.views import View
from feedline.errors import ConfigError, DataError
from feedline.formats.columns import Table
from feedline.formats.source import Shape
from feedline.native import LONGEST_PACK, Ints
from feedline.order.layout import Layout, cumulative
from feedline.order.packing import Packer, blocks_of, usual_block_size, usual_group_size
from feedline.storage.cache import CacheOption

_LARGEST_GROUP = 2**26
_MANY_READS = 32
_MOST_DOCUMENTS = 2**40


class Packed(View):
    _joins_rows = True

    def __init__(
        self,
        parent: Dataset,
        packer: Packer,
        column: str,
        columns: Iterable[str] | None,
        value: FillValue,
        cu_seqlens: bool,
        block_size: int | None,
        cache: CacheOption,
        cache_key: str | None,
    ) -> None:
        _check_input(parent, column)
        if not isinstance(cache_key, str | None):
            raise ConfigError(f"cache_key must be a string or None, not {cache_key!r}.")
        self._parent, self._column, self._has_bounds = parent, column, bool(cu_seqlens)
        self._packer, self._documents = packer, Documents(parent, column, packer.longest)
        self._block_size = (
            usual_block_size(packer.length) if block_size is None else check_int("block_size", block_size, 1)
        )
        if columns is not None:
            columns = columns_among([column, *([columns] if isinstance(columns, str) else columns)], parent.columns)
        self._arguments = packer, column, columns, value, cu_seqlens, block_size, cache, cache_key  # for pinning.py
        fills = Fills(parent, value, column)
        self._planner = Planner(parent, packer, column, columns, cache, cache_key)
        self._plan = self._planner.plan()
        self._summary, self._length = self._plan.summary, int(self._plan.group_starts[-1])
        self._fills = {
            name: widened_for(np.dtype(dtype), fills.of(name)).type(fills.of(name))
            for name, dtype in {column: "int64", **self._summary.carried}.items()
        }

    @cached_property
    def _plan(self) -> Plan:
        """Set by `__init__`. A mapped plan is left out of a pickle, and the copy finds it again here."""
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
    def _layout(self) -> Layout:
        return blocks_of(self._plan.group_starts, self._block_size)

    def _shapes(self) -> set[Shape]:
        return {(name, (self._packer.length,)) for name in self.columns if name not in (BOUNDS, LONGEST)}

    def _read(self, request: Request) -> Table:
        wanted = request.columns or self.columns
        rows, table = Rows(self._plan.members(request.positions), self._packer.length), {}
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

    def _resolve(self, positions: Ints, epochs: Epochs) -> Iterator[Resolved]:
        """An item is there once for each of its segments, in their order."""
        members = self._plan.members(positions)
        items = np.repeat(np.arange(len(positions)), members.counts)
        found, which = list(self._parent._resolve(members.segments.documents, 0)), np.empty_like(items)
        for number, stored in enumerate(found):
            which[stored.items] = number
        # A pack may pass from one source to another and back. To keep its segments in order, those that follow its
        # n-th change of source are yielded in turn n.
        changes = np.cumsum(np.diff(which, prepend=0) != 0)
        turns = changes - np.repeat(changes[cumulative(members.counts)[:-1]], members.counts)
        for turn in range(turns.max(initial=0) + 1):
            for stored in found:
                if (now := turns[stored.items] == turn).any():
                    yield stored._replace(items=items[stored.items[now]], rows=stored.rows[now])

    def _warning(self, world_size: int, step_sizes: Sequence[int]) -> str | None:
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
        """The length and seed, and the other options that shape the packs if they are not the usual ones."""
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

    def _settings(self) -> dict[str, Any]:
        summary = self._summary
        settings = {"op": "pack", **self._options(), "document_lengths": summary.digest}
        if self._packer.overlong and label_column(summary.carried):  # tells such a state from one saved with no choice
            settings["overlong_labelled"] = summary.truncated_documents + summary.dropped_documents
        return settings

    def _label(self) -> str:
        summary, options = self._summary, ", ".join(f"{name}={value}" for name, value in self._options().items())
        fill = summary.tokens * 10_000 // max(len(self) * self._packer.length, 1) / 100
        notes = [f"pack({options})", f"{summary.tokens:,} tokens", f"{fill:.2f}% full"]
        if summary.split_documents:
            notes.append(f"{summary.split_documents:,} split ({summary.split_tokens:,} tokens moved)")
        if summary.truncated_documents:
            notes.append(f"{summary.truncated_documents:,} truncated ({summary.truncated_tokens:,} tokens lost)")
        if summary.dropped_documents:
            notes.append(f"{summary.dropped_documents:,} dropped ({summary.dropped_tokens:,} tokens lost)")
        if summary.empty_documents:
            notes.append(f"{summary.empty_documents:,} empty")
        if dropped := [name for name in self._parent.columns if name not in self._fills]:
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


def _check_input(parent: Dataset, column: str) -> None:
    parent._require_fixed("pack", "pack(...)")
    check_int("The number of documents to pack", len(parent), 0, _MOST_DOCUMENTS)
    if any(isinstance(stage, Padded) for stage in parent._stages()):
        raise ConfigError("pack after pad would take the padding for tokens. Leave pad out: pack fills its own rows.")
    if column not in parent.columns:
        raise ConfigError(
            f"There is no column {column!r} to pack. The columns are {listed(parent.columns)}. "
            "Name the one with the tokens in column=, or call ds.tokenize(...) first."
        )
