"""`ds.resize` and `ds.repeat`."""

from typing import Any

import numpy as np

from feedline._checks import check_int
from feedline._lazy import cached_property
from feedline.dataset.base import Dataset
from feedline.dataset.request import Epochs, by_epoch
from feedline.dataset.views import Reordered
from feedline.errors import ConfigError
from feedline.native import Ints
from feedline.order.layout import Layout
from feedline.order.mixing import Draws, reshuffled


class Resized(Reordered):
    def __init__(self, parent: Dataset, rows: int, redraw: bool) -> None:
        self._parent, self._length, self._redraw = parent, check_int("The number of rows", rows), bool(redraw)
        if self._length and not len(parent):
            raise ConfigError(f"A dataset with no rows cannot be resized to {self._length:,}.")
        self._lanes = parent._lanes
        self._has_part_pass = self._length % max(len(parent), 1) != 0
        self._varies = parent._varies or (self._redraw and self._has_part_pass)

    @cached_property
    def _layout(self) -> Layout:
        return self._parent._layout.repeated(len(self))

    def _by_block(self) -> Dataset:
        """Not with a part pass, whose rows would be others if the parent were regrouped."""
        return self if self._has_part_pass else self._over(self._parent._by_block())

    def _route(self, positions: Ints, epochs: Epochs) -> tuple[Ints, Epochs]:
        if isinstance(epochs, int):
            return self._route_in(epochs, positions)
        rows, passes = np.empty((2, len(positions)), np.int64)
        for epoch, items in by_epoch(epochs):
            rows[items], passes[items] = self._route_in(epoch, positions[items])
        return rows, passes

    def _route_in(self, epoch: int, positions: Ints) -> tuple[Ints, Epochs]:
        parent = self._parent
        if not parent._varies:  # its passes are alike, so there is no need to tell them apart
            first = epoch * len(self) % len(parent) if self._redraw else 0
            return (first + positions) % len(parent), 0
        if self._redraw:
            return Draws(epoch * len(self)).upcoming(positions, len(parent))
        # Whole passes, each in a new order, and then a fixed subset: the first rows of the parent's epoch 0.
        whole_passes, rest = divmod(len(self), len(parent))
        passes, rows = np.divmod(positions, len(parent))
        in_subset = passes == whole_passes
        if rest:
            rows[in_subset] = reshuffled(rows[in_subset], rest, self._lanes, epoch)
        return rows, np.where(in_subset, 0, passes + epoch * whole_passes) if whole_passes else 0

    def _settings(self) -> dict[str, Any]:
        return {"op": "resize", "rows": len(self), "redraw": self._redraw}

    def _label(self) -> str:
        passes = len(self) / max(len(self._parent), 1)
        return f"resize(redraw={self._redraw}), {passes:.3g} passes per epoch"
