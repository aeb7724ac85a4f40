"""`ds.sample` and `ds.shuffle`: the stages that put rows in a sampler's order."""

import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import compress
from typing import Any

import numpy as np

from feedline._checks import check_int
from feedline._lazy import cached_property
from feedline._locks import ProcessLock
from feedline.dataset.scan import Scanner
from feedline.dataset.stage import (
    Access,
    Description,
    Epochs,
    Reordered,
    Request,
    Settings,
    Stage,
    by_epoch,
)
from feedline.dataset.stored import CHECKSUM
from feedline.errors import ConfigError, RowError
from feedline.formats.columns import Table, merge, pick
from feedline.formats.source import spread
from feedline.native import Ints
from feedline.order.grouping import groups
from feedline.order.keys import digest, is_plain
from feedline.order.layout import Layout
from feedline.order.sampler import Sampler, checked_rows, describe
from feedline.order.shuffles import MOST_LANES, FullScan, ReservoirShuffle, Shuffle, WindowShuffle

_CHECKED_POSITIONS = 257


class Sampled(Reordered):
    def __init__(self, input: Stage, sampler: Sampler) -> None:
        if not isinstance(sampler, Sampler):
            raise ConfigError(f"sample takes an instance of fl.samplers.Sampler, not {sampler!r}.")
        if input.traits.packs_online and type(sampler) is not FullScan:
            raise ConfigError(
                "Online packs are shuffled already, and can only be read in their own order. Leave this shuffle out. "
                "For another order, give pack another seed."
            )
        self._unbound_sampler = sampler
        self.sampler = sampler = sampler.bound_to(Scanner(input))
        read_from = input.by_block() if sampler.layout_needed == "blocks in any order" else input
        self._input_layout = Layout.even(input.length) if sampler.layout_needed == "rows" else read_from.layout
        self._settings = describe(sampler)
        self.op = self._settings.pop("op")
        length = check_int(f"The length of {self.op}", sampler.length(self._input_layout))
        if type(sampler) is FullScan:
            lanes = input.traits.lanes
        elif (lanes := sampler.lanes(self._input_layout)) is not None:
            lanes = check_int(f"The lanes of {self.op}", lanes, 1, MOST_LANES)
        is_users = not type(sampler).__module__.startswith("feedline.")  # if so, it may keep a memo
        super().__init__(
            input,
            length,
            varies_by_epoch=input.traits.varies_by_epoch or sampler.varies_by_epoch,
            lanes=lanes,
            reads_in_order=input.traits.reads_in_order or is_users,
        )
        self._read_from = read_from
        self._sampler_lock: AbstractContextManager[None] = ProcessLock() if is_users else nullcontext()
        self._checksum: dict[str, str] = {}  # of a user's order, whose code and functions no setting shows
        if is_users:
            self._check_users_sampler()

    def _check_users_sampler(self) -> None:
        name, settings = self.op, self.sampler.settings()
        if unseen := [key for key, value in settings.items() if not (is_plain(value) or callable(value))]:
            warnings.warn(
                f"{name}.{unseen[0]} cannot be fingerprinted, so a state knows it only by the order of epoch 0. "
                f"Define {name}.settings() to return the values that decide the order.",
                stacklevel=4,
            )
        if self.length:  # this also finds a wrong sampler, which is likeliest to show at the ends
            rows, _ = self.locate(np.array(spread(self.length, _CHECKED_POSITIONS)), 0)
            self._checksum = {CHECKSUM: digest(rows.astype("<i8"))}

    @cached_property
    def layout(self) -> Layout:
        layout = self.sampler.layout(self._input_layout)
        if not isinstance(layout, Layout) or layout.rows != self.length:
            name = type(self.sampler).__name__
            raise ConfigError(f"{name}.layout must give a Layout of {self.length:,} rows, not {layout!r}.")
        return layout

    def locate(self, positions: Ints, epochs: Epochs) -> tuple[Ints, Epochs]:
        rows = np.empty_like(positions)
        with self._sampler_lock:
            for epoch, items in by_epoch(epochs):
                rows[items] = checked_rows(self.sampler, self._input_layout, epoch, positions[items])
        return rows, epochs

    def settings(self) -> dict[str, Any]:
        return self._settings

    def describe(self) -> Description:
        *below, own = super().describe()
        return [*below, own | self._checksum]

    def with_inputs(self, inputs: Sequence[Stage], saved: Settings) -> Stage:
        return type(self)(inputs[0], self._unbound_sampler)

    def access(self) -> Access:
        sampler, lanes = self.sampler, self.traits.lanes
        return Access(
            reorders=type(sampler) is not FullScan,
            shuffles=bool(lanes or sampler.scatters_reads),
            shuffles_fully=not lanes and not isinstance(sampler, WindowShuffle),
            permutation_seed=sampler.seed if type(sampler) is Shuffle and self._read_from.source else None,
        )

    def warning(self, world_size: int, step_sizes: Sequence[int]) -> str | None:
        return self.sampler.order_warning(self._input_layout, world_size)


_Key = tuple[int, int, tuple[str, ...]]  # epoch, run, columns


class Buffered(Sampled):
    """This is the stage for a `ReservoirShuffle`. It reads whole runs of rows, and holds them until used up."""

    sampler: ReservoirShuffle

    def __init__(self, input: Stage, sampler: ReservoirShuffle) -> None:
        if input.traits.is_bucketed:
            raise ConfigError(
                "ReservoirShuffle holds single rows, so it cannot follow bucket. Use shuffle(window=...)."
            )
        super().__init__(input, sampler)
        self.traits = self.traits._replace(reads_in_order=True, lends_values=True)
        self._held: dict[_Key, Table | None] = {}  # None for a run with a bad row
        self._lock = ProcessLock()

    def read(self, request: Request) -> Table:
        positions, epochs, columns = request.positions, request.epochs, request.columns or self.columns
        if not isinstance(epochs, int):
            passes = list(groups(epochs))
            tables = [self.read(request.part(items)._replace(epochs=epoch)) for epoch, items in passes]
            return merge(tables, [items for _, items in passes])
        runs, offsets = self.sampler.runs_at(self._input_layout, epochs, positions)
        needed, which = np.unique(runs, return_inverse=True)
        run_tables = self._hold(needed, epochs, positions, tuple(columns))
        # A bad row must not fail its whole run, and labels must know of filler. So those rows are read apart.
        is_readable = np.array([table is not None for table in run_tables])
        is_held = is_readable[which] if request.valid is None else is_readable[which] & request.valid
        if request.excluded and self.traits.packs:
            is_held &= ~request.excluded.within(self, positions, epochs)
        held, others, tables = np.flatnonzero(is_held), np.flatnonzero(~is_held), []
        if len(held):
            parts = [table for table in run_tables if table]
            part_numbers = (np.cumsum(is_readable) - 1)[which[held]]
            tables.append({name: pick([part[name] for part in parts], part_numbers, offsets[held]) for name in columns})
        if len(others):
            part = request.part(others)
            rows, _ = self.locate(part.positions, epochs)
            apart = Request.of(rows, epochs, columns, part.bounds, part.valid)._replace(excluded=part.excluded)
            tables.append(self._read_from.read(apart))
        return merge(tables, [items for items in (held, others) if len(items)])

    def _hold(self, runs: Ints, epoch: int, positions: Ints, columns: tuple[str, ...]) -> list[Table | None]:
        """Returns some runs' tables. It reads missing ones in stored order, and drops those that `positions` use up."""
        keys = [(epoch, run, columns) for run in runs.tolist()]
        with self._lock:
            for index in np.argsort(self.sampler.runs_ahead(self._input_layout, int(positions.min()), runs)).tolist():
                if (key := keys[index]) not in self._held:
                    self._held[key] = self._read_run(*key)
            tables = [self._held[key] for key in keys]
            self._drop_before(epoch, int(positions.max()) + 1)
        return tables

    def _read_run(self, epoch: int, run: int, columns: tuple[str, ...]) -> Table | None:
        rows = self.sampler.rows_of_run(self._input_layout, epoch, run)
        try:
            return self._read_from.read(Request.of(rows, epoch, columns))
        except RowError:
            return None

    def _drop_before(self, epoch: int, position: int) -> None:
        held = [key for key in self._held if key[0] == epoch]
        ahead = self.sampler.runs_ahead(self._input_layout, position, np.array([run for _, run, _ in held]))
        self._held = {key: self._held[key] for key in compress(held, ahead < self.sampler.held)}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_held": {}}
