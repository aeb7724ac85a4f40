"""The reading side of `ReservoirShuffle`: whole runs, held in memory."""

from itertools import compress
from typing import Any

import numpy as np

from feedline._locks import ProcessLock
from feedline.dataset.base import Dataset
from feedline.dataset.request import Request
from feedline.dataset.sampled import Sampled
from feedline.errors import RowError
from feedline.formats.columns import Table, merge, pick
from feedline.native import Ints
from feedline.order.grouping import groups
from feedline.order.shuffles import ReservoirShuffle

_Key = tuple[int, int, tuple[str, ...]]  # epoch, run, columns


class Buffered(Sampled):
    _sampler: ReservoirShuffle

    def __init__(self, parent: Dataset, sampler: ReservoirShuffle) -> None:
        super().__init__(parent, sampler)
        self._reads_in_order = True
        self._held: dict[_Key, Table | None] = {}  # None for a run with a bad row
        self._lock = ProcessLock()

    def _read(self, request: Request) -> Table:
        positions, epochs, columns = request.positions, request.epochs, request.columns or self.columns
        if not isinstance(epochs, int):
            passes = list(groups(epochs))
            tables = [self._read(request.part(items)._replace(epochs=epoch)) for epoch, items in passes]
            return merge(tables, [items for _, items in passes])
        runs, offsets = self._sampler._runs_at(self._input_layout, epochs, positions)
        needed, which = np.unique(runs, return_inverse=True)
        run_tables = self._hold(needed, epochs, positions, tuple(columns))
        # A bad row must not fail its whole run, and labels must know of filler. So those rows are read apart.
        is_readable = np.array([table is not None for table in run_tables])
        is_held = is_readable[which] if request.valid is None else is_readable[which] & request.valid
        held, others, tables = np.flatnonzero(is_held), np.flatnonzero(~is_held), []
        if len(held):
            parts = [table for table in run_tables if table]
            part_numbers = (np.cumsum(is_readable) - 1)[which[held]]
            tables.append({name: pick([part[name] for part in parts], part_numbers, offsets[held]) for name in columns})
        if len(others):
            part = request.part(others)
            rows, _ = self._route(part.positions, epochs)
            tables.append(self._routed_to._read(Request.of(rows, epochs, columns, part.bounds, part.valid)))
        return merge(tables, [items for items in (held, others) if len(items)])

    def _hold(self, runs: Ints, epoch: int, positions: Ints, columns: tuple[str, ...]) -> list[Table | None]:
        """These runs' tables. It reads the missing ones in stored order, and drops those that `positions` use up."""
        keys = [(epoch, run, columns) for run in runs.tolist()]
        with self._lock:
            for index in np.argsort(self._sampler._ahead(self._input_layout, int(positions.min()), runs)).tolist():
                if (key := keys[index]) not in self._held:
                    self._held[key] = self._read_run(*key)
            tables = [self._held[key] for key in keys]
            self._drop_before(epoch, int(positions.max()) + 1)
        return tables

    def _read_run(self, epoch: int, run: int, columns: tuple[str, ...]) -> Table | None:
        rows = self._sampler._whole_run(self._input_layout, epoch, run)
        try:
            return self._routed_to._read(Request.of(rows, epoch, columns))
        except RowError:
            return None

    def _drop_before(self, epoch: int, position: int) -> None:
        held = [key for key in self._held if key[0] == epoch]
        ahead = self._sampler._ahead(self._input_layout, position, np.array([run for _, run, _ in held]))
        self._held = {key: self._held[key] for key in compress(held, ahead < self._sampler.held)}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_held": {}}
