"""`ds.resize` and `ds.repeat`: the stage that makes an epoch longer or shorter than its data.

Counted from the start of the run, row d is position d % n of the input's epoch d // n, where the input has n rows.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline._checks import check_int
from feedline._lazy import cached_property
from feedline.dataset.descriptions import InputLengths
from feedline.dataset.stage import (
    Epochs,
    Reordered,
    Settings,
    Stage,
    by_epoch,
)
from feedline.errors import ConfigError
from feedline.native import Ints
from feedline.order.layout import Layout
from feedline.order.mixing import Draws, reshuffled


class Resized(Reordered):
    op = "resize"

    def __init__(self, input: Stage, rows: int, redraw: bool) -> None:
        if (rows := check_int("The number of rows", rows)) and not input.length:
            raise ConfigError(f"A dataset with no rows cannot be resized to {rows:,}.")
        if input.traits.packs_online and not redraw:
            raise ConfigError(
                "Online packs are new in every epoch, so redraw=False cannot keep the same ones. Leave it out, or pack "
                "without online=True. An EvalLoader gives the packs of epoch 0 every time."
            )
        self._redraw, self._has_part_pass = bool(redraw), rows % max(input.length, 1) != 0
        super().__init__(
            input,
            rows,
            varies_by_epoch=input.traits.varies_by_epoch or (self._redraw and self._has_part_pass),
            lanes=input.traits.lanes,
            repeats_rows=input.traits.repeats_rows or rows > input.length,
        )

    @cached_property
    def layout(self) -> Layout:
        return self.input.layout.repeated(self.length)

    def by_block(self) -> Stage:
        """A part pass would hold other rows if the input were regrouped, so with one it stays as it is."""
        if self._has_part_pass or (regrouped := self.input.by_block()) is self.input:
            return self
        return Resized(regrouped, self.length, self._redraw)

    def locate(self, positions: Ints, epochs: Epochs) -> tuple[Ints, Epochs]:
        if isinstance(epochs, int):
            return self._locate_in(epochs, positions)
        rows, passes = np.empty((2, len(positions)), np.int64)
        for epoch, items in by_epoch(epochs):
            rows[items], passes[items] = self._locate_in(epoch, positions[items])
        return rows, passes

    def _locate_in(self, epoch: int, positions: Ints) -> tuple[Ints, Epochs]:
        input = self.input
        if not input.traits.varies_by_epoch:  # its passes are alike, so there is no need to tell them apart
            first = epoch * self.length % input.length if self._redraw else 0
            return (first + positions) % input.length, 0
        if self._redraw:
            return Draws(epoch * self.length).upcoming(positions, input.length)
        # Whole passes, each in a new order, and then a fixed subset: the first rows of the input's epoch 0.
        whole_passes, rest = divmod(self.length, input.length)
        passes, rows = np.divmod(positions, input.length)
        in_subset = passes == whole_passes
        if rest:
            rows[in_subset] = reshuffled(rows[in_subset], rest, self.traits.lanes, epoch)
        return rows, np.where(in_subset, 0, passes + epoch * whole_passes) if whole_passes else 0

    def settings(self) -> dict[str, Any]:
        return {"rows": self.length, "redraw": self._redraw}

    def with_inputs(self, inputs: Sequence[Stage], saved: Settings) -> Stage:
        is_same = InputLengths(inputs[0].length, self.input.length).explain(saved["rows"], self.length)
        return Resized(inputs[0], saved["rows"] if is_same else self.length, self._redraw)

    def label(self) -> str:
        passes = self.length / max(self.input.length, 1)
        return f"resize(redraw={self._redraw}), {passes:.3g} passes per epoch"
