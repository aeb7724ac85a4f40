"""The stage that `ds.pack` makes from a plan."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from feedline._checks import check_int
from feedline._lazy import cached_property
from feedline.dataset.pack.documents import HELD_BYTES, Documents
from feedline.dataset.pack.options import PackOptions
from feedline.dataset.pack.plan import Plan
from feedline.dataset.pack.planning import Planner
from feedline.dataset.pack.rows import PackColumns
from feedline.dataset.pad import Fills, label_column
from feedline.dataset.stage import Correction, Epochs, Packs, Request, Route, Settings, Stage, View
from feedline.errors import DataError, printable
from feedline.formats.columns import Table
from feedline.formats.source import Shape
from feedline.native import Ints
from feedline.order.layout import Layout, cumulative
from feedline.order.packing import blocks_of, usual_block_size

_MANY_READS = 32

_log = logging.getLogger("feedline")


class Packed(View):
    op = "pack"
    makes_rows = True

    def __init__(self, input: Stage, options: PackOptions, block_size: int | None) -> None:
        self._options = options = options.checked(input)
        self._packer = packer = options.packer
        self._block_size = (
            usual_block_size(packer.length) if block_size is None else check_int("block_size", block_size, 1)
        )
        Fills(input, options.value, options.column)  # a wrong value is refused before the scan
        self._planner = Planner(input, options)
        self._plan = self._planner.plan()
        self._summary, length = self._plan.summary, int(self._plan.group_starts[-1])
        if (skipped := self._summary.skipped).count:
            counts, example = f"{skipped.count:,} of {input.length:,}", printable(skipped.example)
            _log.warning("pack leaves out %s documents, which are bad. The first: %s", counts, example)
        packs = (Packs(length, self._summary.tokens, options.cu_seqlens), *input.traits.packs)
        super().__init__(
            input, length, input.traits._replace(lanes=None, changes_rows=True, is_ragged=False, packs=packs)
        )
        self._columns = PackColumns(input, options, self._summary.carried)
        self._documents = Documents(input, options.column, packer.longest, self._remedy())

    @cached_property
    def _plan(self) -> Plan:
        """`__init__` sets this. A mapped plan is left out of a pickle, and the copy finds it again here."""
        if (plan := self._planner.plan()).summary.digest != self._summary.digest:
            raise DataError("The documents' lengths have changed since this packed dataset was made. Make it again.")
        return plan

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_plan" or not value.folder}

    @property
    def columns(self) -> list[str]:
        return list(self._columns.names)

    @cached_property
    def layout(self) -> Layout:
        return blocks_of(self._plan.group_starts, self._block_size)

    def shapes(self) -> set[Shape]:
        return self._columns.shapes()

    def read(self, request: Request) -> Table:
        members = self._plan.members(request.positions)
        excluded = request.excluded.within(self.input, members.segments.documents, 0) if request.excluded else None
        return self._columns.read(members, self._documents, request.columns, excluded)

    def _remedy(self) -> str:
        rescan = f"delete {self._plan.folder} or pass a new cache_key" if self._plan.folder else "call pack again"
        return f"A map before pack must always give a row the same length. If it or the data has changed, {rescan}."

    def route(self, positions: Ints, epochs: Epochs) -> Iterator[Route]:
        members = self._plan.members(positions)
        items = np.repeat(np.arange(len(positions)), members.counts)
        segments = np.arange(len(items)) - cumulative(members.counts)[items]
        yield Route(self.input, members.segments.documents, 0, items, segments=segments)

    def with_inputs(self, inputs: Sequence[Stage], saved: Settings) -> Stage:
        return Packed(inputs[0], self._options, self._block_size)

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

    def _shaping_options(self) -> dict[str, Any]:
        is_usual = self._block_size == usual_block_size(self._packer.length)
        return self._options.settings() | ({} if is_usual else {"block_size": self._block_size})

    def settings(self) -> dict[str, Any]:
        summary = self._summary
        settings = {**self._shaping_options(), "document_lengths": summary.digest}
        # This tells such a state from one that was saved with no choice.
        if self._packer.overlong and label_column(summary.carried.per_token):
            settings["overlong_labelled"] = summary.truncated_documents + summary.dropped_documents
        return settings

    def label(self) -> str:
        summary = self._summary
        options = ", ".join(f"{name}={value}" for name, value in self._shaping_options().items())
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
        if summary.skipped.count:
            notes.append(f"{summary.skipped.count:,} bad and skipped")
        return ", ".join(notes + self._columns.notes())
