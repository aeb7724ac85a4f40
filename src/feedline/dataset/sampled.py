"""`ds.sample` and `ds.shuffle`."""

import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from feedline._checks import whole
from feedline._lazy import cached_property
from feedline._locks import ProcessLock
from feedline.dataset.base import Dataset
from feedline.dataset.request import Epochs, by_epoch
from feedline.dataset.scan import Scanner
from feedline.dataset.views import Reordered
from feedline.errors import ConfigError
from feedline.native import Ints
from feedline.order.keys import is_plain
from feedline.order.layout import Layout
from feedline.order.sampler import Sampler, checked_rows, describe
from feedline.order.sequential import FullScan
from feedline.order.shuffles import MOST_LANES


class Sampled(Reordered):
    def __init__(self, parent: Dataset, sampler: Sampler) -> None:
        if not isinstance(sampler, Sampler):
            raise ConfigError(f"sample takes an instance of fl.samplers.Sampler, not {sampler!r}.")
        self._parent, self._unbound_sampler = parent, sampler
        self._sampler = sampler._bound(Scanner(parent))
        sampler, name = self._sampler, self._sampler._op
        self._source = parent._by_block() if sampler._sees == "blocks in any order" else parent
        self._given = Layout.even(len(parent)) if sampler._sees == "rows" else self._source._layout
        self._described = describe(sampler)
        self._turns: AbstractContextManager[None] = nullcontext()
        self._length = whole(f"The length of {name}", sampler.length(self._given))
        self._varies = parent._varies or sampler.varies_by_epoch
        lanes = sampler.lanes(self._given)
        self._lanes = None if lanes is None else whole(f"The lanes of {name}", lanes, 1, MOST_LANES)
        if type(sampler) is FullScan:
            self._lanes = parent._lanes
        if not type(sampler).__module__.startswith("feedline."):
            self._reads_in_order, self._turns = True, ProcessLock()  # it may keep a memo
            if unseen := [key for key, value in sampler.settings().items() if not (is_plain(value) or callable(value))]:
                warnings.warn(
                    f"{name}.{unseen[0]} cannot be fingerprinted, so a state would not notice a change in it. "
                    f"Define {name}.settings() to return the values that decide the order.",
                    stacklevel=3,
                )
            if len(self):  # a wrong sampler is likeliest to show at the ends
                self._route(np.array([0, len(self) // 2, len(self) - 1]), 0)

    @property
    def _routed_to(self) -> Dataset:
        return self._source

    @cached_property
    def _layout(self) -> Layout:
        layout = self._sampler.layout(self._given)
        if not isinstance(layout, Layout) or layout.rows != len(self):
            name = type(self._sampler).__name__
            raise ConfigError(f"{name}.layout must give a Layout of {len(self):,} rows, not {layout!r}.")
        return layout

    def _route(self, positions: Ints, epochs: Epochs) -> tuple[Ints, Epochs]:
        rows = np.empty_like(positions)
        with self._turns:
            for epoch, items in by_epoch(epochs):
                rows[items] = checked_rows(self._sampler, self._given, epoch, positions[items])
        return rows, epochs

    def _settings(self) -> dict[str, Any]:
        return self._described

    def _warning(self, world_size: int, step_sizes: Sequence[int]) -> str | None:
        return self._sampler._warning(self._given, world_size)
