"""`ds.sample` and `ds.shuffle`."""

import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from feedline._checks import check_int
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
from feedline.order.shuffles import MOST_LANES, FullScan


class Sampled(Reordered):
    def __init__(self, parent: Dataset, sampler: Sampler) -> None:
        if not isinstance(sampler, Sampler):
            raise ConfigError(f"sample takes an instance of fl.samplers.Sampler, not {sampler!r}.")
        self._parent, self._unbound_sampler = parent, sampler
        self._sampler = sampler = sampler._bound(Scanner(parent))
        if sampler._sees == "blocks in any order":
            self._regrouped = parent._by_block()
        self._input_layout = Layout.even(len(parent)) if sampler._sees == "rows" else self._routed_to._layout
        self._described = describe(sampler)
        self._length = check_int(f"The length of {sampler._op}", sampler.length(self._input_layout))
        self._varies = parent._varies or sampler.varies_by_epoch
        if type(sampler) is FullScan:
            self._lanes = parent._lanes
        elif (lanes := sampler.lanes(self._input_layout)) is not None:
            self._lanes = check_int(f"The lanes of {sampler._op}", lanes, 1, MOST_LANES)
        self._sampler_lock: AbstractContextManager[None] = nullcontext()
        if not type(sampler).__module__.startswith("feedline."):
            self._reads_in_order, self._sampler_lock = True, ProcessLock()  # it may keep a memo
            self._check_users_sampler()

    def _check_users_sampler(self) -> None:
        name, settings = self._sampler._op, self._sampler.settings()
        if unseen := [key for key, value in settings.items() if not (is_plain(value) or callable(value))]:
            warnings.warn(
                f"{name}.{unseen[0]} cannot be fingerprinted, so a state would not notice a change in it. "
                f"Define {name}.settings() to return the values that decide the order.",
                stacklevel=4,
            )
        if len(self):  # a wrong sampler is likeliest to show at the ends
            self._route(np.array([0, len(self) // 2, len(self) - 1]), 0)

    @cached_property
    def _layout(self) -> Layout:
        layout = self._sampler.layout(self._input_layout)
        if not isinstance(layout, Layout) or layout.rows != len(self):
            name = type(self._sampler).__name__
            raise ConfigError(f"{name}.layout must give a Layout of {len(self):,} rows, not {layout!r}.")
        return layout

    def _route(self, positions: Ints, epochs: Epochs) -> tuple[Ints, Epochs]:
        rows = np.empty_like(positions)
        with self._sampler_lock:
            for epoch, items in by_epoch(epochs):
                rows[items] = checked_rows(self._sampler, self._input_layout, epoch, positions[items])
        return rows, epochs

    def _settings(self) -> dict[str, Any]:
        return self._described

    def _warning(self, world_size: int, step_sizes: Sequence[int]) -> str | None:
        return self._sampler._warning(self._input_layout, world_size)
