"""`fl.mix`: the stage that interleaves sources in exact proportion."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any

import numpy as np

from feedline._checks import check_int, listed, schedule_of
from feedline._lazy import cached_property
from feedline.dataset.concat import Combined
from feedline.dataset.descriptions import InputLengths
from feedline.dataset.pipeline import (
    sources_of,
    trace,
)
from feedline.dataset.resize import Resized
from feedline.dataset.stage import (
    Correction,
    Epochs,
    Reordered,
    Request,
    Route,
    Settings,
    Stage,
    by_epoch,
)
from feedline.errors import ConfigError
from feedline.formats.columns import Table
from feedline.formats.source import JointReader
from feedline.native import Ints, permute
from feedline.order.grouping import groups
from feedline.order.layout import Layout
from feedline.order.mixing import Mixing, Recipe, Start
from feedline.order.shares import apportion, whole_weights
from feedline.order.shuffles import shuffle_key

_ROWS_CHECKED, _HEADS_KEPT = 4096, 8


class Mixture(Combined):
    op = "mix"
    names_rows = True

    def __init__(
        self,
        inputs: Mapping[str, Stage],
        weights: Any,
        epoch_size: int | None,
        seed: int,
        redraw: bool,
        group_size: int,
        distinct: bool = False,
    ) -> None:
        super().__init__(dict(sorted(inputs.items())))
        self._given_schedule = schedule = _schedule(weights, inputs)
        for number, (name, stage) in enumerate(zip(self.input_names, self.inputs, strict=True)):
            if not stage.length and any(shares[number] for _, shares in schedule):
                raise ConfigError(f"Source {name!r} has a weight but no rows. Give it a weight of 0, or leave it out.")
        if epoch_size is None:
            epoch_size = _default_epoch_size(self.inputs, group_size)
        self.length, self._redraw = check_int("epoch_size", epoch_size, 1), redraw
        if uneven := [rows for rows in (self.length, *dict(schedule)) if rows % group_size]:
            raise ConfigError(
                f"epoch_size and each first_row must be a multiple of group_size={group_size}; {uneven[0]:,} is not."
            )
        self._read_from = self.inputs  # or views of them, without `redraw` or with `distinct`
        if not redraw:
            schedule = self._fix_subsets(schedule, group_size)
        self._distinct = distinct
        if distinct:
            self._keep_groups_distinct(schedule, group_size)
        lanes = self.traits.lanes
        self.mixing = Mixing(Recipe(self.length, schedule, seed, lanes or 1, group_size))
        lanes = math.gcd(lanes, group_size) if lanes and group_size > 1 else lanes
        self.traits = self.traits._replace(varies_by_epoch=True, lanes=lanes)

    def _fix_subsets(self, schedule: list[tuple[int, list[int]]], group_size: int) -> list[tuple[int, list[int]]]:
        """Cuts each source to its rows in one epoch, so that reading on gives the same rows again."""
        if len(schedule) > 1:
            raise ConfigError(
                "redraw=False needs constant weights, which decide the size of each subset. With a schedule, "
                "fix a source's subset yourself: source.resize(rows, redraw=False)."
            )
        counts = apportion(self.length // group_size, schedule[0][1])
        for name, weight, count in zip(self.input_names, schedule[0][1], counts, strict=True):
            if weight and not count:
                raise ConfigError(
                    f"With redraw=False, source {name!r} would never be read, as its share of an epoch rounds to "
                    "no rows. Raise its weight or epoch_size."
                )
        pairs = zip(self.inputs, counts, strict=True)
        self._read_from = [Resized(stage, count * group_size, redraw=False) for stage, count in pairs]
        return [(0, counts)]

    def _keep_groups_distinct(self, schedule: list[tuple[int, list[int]]], group_size: int) -> None:
        if group_size == 1:
            raise ConfigError("distinct=True keeps a row from coming twice in a group, so it needs group_size.")
        if self.traits.is_bucketed:
            raise ConfigError(
                "distinct=True cannot follow bucket, whose batches have new members in each pass. Leave it out: no "
                "batch of bucket has a row twice."
            )
        self._read_from = [
            DistinctGroups(stage, group_size, name) if any(shares[number] for _, shares in schedule) else stage
            for number, (name, stage) in enumerate(zip(self.input_names, self._read_from, strict=True))
        ]

    @property
    def layout(self) -> Layout:
        return Layout.even(self.length)

    def route(self, positions: Ints, epochs: Epochs) -> Iterator[Route]:
        if not isinstance(epochs, int):
            for epoch, items in groups(epochs):
                for route in self.route(positions[items], epoch):
                    yield route._replace(items=items[route.items])
            return
        for number, items, draws, numbers in self.mixing.route(epochs, positions):
            stage = self._read_from[number]
            yield Route(stage, *draws.upcoming(numbers, stage.length), items, number)

    def read(self, request: Request) -> Table:
        if self.joint and isinstance(request.epochs, int):
            routed = self.mixing.route_all(request.epochs, request.positions, self.joint.lengths)
            if routed and (table := self.joint.read(*routed, request.columns or self._columns)):
                return table
        return super().read(request)

    @cached_property
    def joint(self) -> "JointSources | None":
        """This reads all inputs as one, if each only reorders a source and their format can do that."""
        if self.traits.changes_rows or self.traits.is_ragged or self.traits.lends_values or len(self.inputs) < 2:
            return None
        each = [sources_of(stage) for stage in self.inputs]
        sources = [its_sources[0] for its_sources in each if len(its_sources) == 1]
        reader = sources[0].joined_with(sources) if len(sources) == len(each) else None
        return JointSources(self._read_from, reader) if reader else None

    def starting_from(self, start: Start | None, inputs: Sequence[Stage]) -> "Mixture":
        """Returns the same mixture, taking over from another at `start`. Its inputs may have done the same."""
        resumed = copy.copy(self)
        resumed.mixing = Mixing(self.mixing.recipe, start)
        if self._redraw and not self._distinct and inputs != self.inputs:  # only such a one has remixed inputs
            resumed.inputs = resumed._read_from = inputs
            vars(resumed).pop("joint", None)
        return resumed

    def settings(self) -> dict[str, Any]:
        recipe = self.mixing.recipe._asdict()
        weights = [[first_row, shares] for first_row, shares in recipe.pop("schedule")]
        return {"weights": weights, "redraw": self._redraw, **recipe, **({"distinct": True} if self._distinct else {})}

    def with_inputs(self, inputs: Sequence[Stage], saved: Settings) -> Stage:
        recipe, names = self.mixing.recipe, self.input_names
        weights = [(row, dict(zip(names, shares, strict=True))) for row, shares in self._given_schedule]
        # Weights that match the latest sizes do so by chance if the state has the same. Subsets are saved as counts.
        latest, earlier = self._given_schedule[0][1], saved["weights"][0][1]
        is_by_size = self._is_weighted_by_size and earlier != (
            latest if self._redraw else apportion(sum(earlier), latest)
        )
        epoch_size = self._epoch_size_over(inputs, saved["epoch_size"])
        named = dict(zip(names, inputs, strict=True))
        options = recipe.seed, self._redraw, recipe.group_size, self._distinct
        return Mixture(named, None if is_by_size else weights, epoch_size, *options)

    def _epoch_size_over(self, inputs: Sequence[Stage], saved: int) -> int | None:
        """Returns None for the default. The user's formula may take the length of one source, or of all."""
        each = [
            InputLengths(earlier.length, latest.length) for earlier, latest in zip(inputs, self.inputs, strict=True)
        ]
        total = InputLengths(*map(sum, zip(*each, strict=True)))
        if any(lengths.explain(saved, self.length, self.mixing.recipe.group_size) for lengths in [total, *each]):
            return saved
        return None if self._has_default_size else self.length

    @property
    def _is_weighted_by_size(self) -> bool:
        return self._given_schedule == [(0, whole_weights(dict(enumerate(stage.length for stage in self.inputs))))]

    @property
    def _has_default_size(self) -> bool:
        return self.length == _default_epoch_size(self.inputs, self.mixing.recipe.group_size)

    def corrected(self, saved: Settings, below: Correction) -> tuple[Settings, Correction]:
        if below < Correction.ROWS:
            return saved, below
        own = self.settings()
        follow_sizes = {"epoch_size": self._has_default_size, "weights": self._is_weighted_by_size or not self._redraw}
        return {**saved, **{name: own[name] for name, follows in follow_sizes.items() if follows}}, below

    def warning(self, world_size: int, step_sizes: Sequence[int]) -> str | None:
        group = self.mixing.recipe.group_size
        if group > 1 and (split := [size for size in step_sizes if group % size and (size // world_size) % group]):
            return (
                f"group_size={group} does not line up with a global batch of {split[0]}, so batches mix sources. "
                f"Use group_size={split[0]}."
            )
        return super().warning(world_size, step_sizes)

    def label(self) -> str:
        recipe = self.mixing.recipe
        grouped = f", group_size={recipe.group_size}" if recipe.group_size > 1 else ""
        grouped += ", distinct=True" * self._distinct
        changes = [f"{row:,}" for row, _ in recipe.schedule[1:]]
        scheduled = f", new weights at row {_first_few(changes, ' and ')}" if changes else ""
        return f"mix(seed={recipe.seed}, redraw={self._redraw}{grouped}){scheduled}"

    def captions(self) -> list[str]:
        weights = np.array([shares for _, shares in self.mixing.recipe.schedule], np.float64)
        by_source = (weights / weights.sum(axis=1, keepdims=True)).T.tolist()
        return [
            f"{name} [{_caption(shares, self.length / max(stage.length, 1))}] "
            for name, stage, shares in zip(self.input_names, self.inputs, by_source, strict=True)
        ]


def mixture_in(stage: Stage) -> Mixture | None:
    """Returns a pipeline's mixture, if nothing after it moves rows."""
    while stage.keeps_positions:
        stage = stage.inputs[0]
    return stage if isinstance(stage, Mixture) else None


def rows_before(stage: Stage, epoch: int, position: int) -> dict[str, int]:
    """Counts the rows of a whole run that come before a position, by source. Only a mixture names its sources."""
    if mixture := mixture_in(stage):
        return mixture.mixing.rows_before(mixture.input_names, epoch, position)
    return {"": epoch * stage.length + position}


def _default_epoch_size(inputs: Sequence[Stage], group_size: int) -> int:
    """The draws run on into the next epoch, so rounding down to whole groups loses no rows."""
    return max(sum(stage.length for stage in inputs) // group_size, 1) * group_size


def _caption(shares: list[float], passes_if_alone: float) -> str:
    percents = _first_few([f"{100 * share:.3g}%" for share in shares], " > ")
    return f"{percents}, {_first_few([f'{share * passes_if_alone:.3g}' for share in shares], ' > ')} passes per epoch"


def _first_few(texts: list[str], separator: str) -> str:
    return separator.join(texts if len(texts) <= 4 else [*texts[:2], "...", texts[-1]])


def _schedule(weights: Any, inputs: Mapping[str, Stage]) -> list[tuple[int, list[int]]]:
    """Returns whole weights for the sources sorted by name. A phase may leave out a source that another one names."""
    named: set[str] = set()

    def phase(given: Any) -> list[int]:
        if isinstance(given, list | tuple | np.ndarray) and len(given) == len(inputs):
            given = dict(zip(inputs, given, strict=True))
        if not isinstance(given, Mapping):
            raise ConfigError(f"weights must be a dict with the keys {listed(inputs)}, not {given!r}.")
        if unknown := [name for name in given if name not in inputs]:
            raise ConfigError(f"There are weights for {listed(unknown)}, but the sources are {listed(inputs)}.")
        named.update(given)
        return whole_weights({name: given.get(name, 0) for name in sorted(inputs)})

    if weights is None:
        if not any(stage.length for stage in inputs.values()):
            raise ConfigError("None of the sources has any rows.")
        weights = {name: stage.length for name, stage in inputs.items()}
    is_schedule = isinstance(weights, list | tuple) and any(isinstance(item, list | tuple) for item in weights)
    schedule = schedule_of("weights", weights, phase) if is_schedule else [(0, phase(weights))]
    if unnamed := [name for name in inputs if name not in named]:
        raise ConfigError(f"There is no weight for {listed(unnamed)}. Give every source one, even if it is 0.")
    return schedule


# Groups with no row twice


class DistinctGroups(Reordered):
    """This stage reads a source pass after pass, so that no group of draws has a row twice.

    Only a group that spans two passes could. So a row that ended one pass in that group, and would begin the next in
    it too, changes places with the first row of the following group that did not. Every pass still has all its rows.
    """

    op = "distinct"

    def __init__(self, input: Stage, group_size: int, name: str) -> None:
        super().__init__(input, input.length, lanes=input.traits.lanes)
        self._group_size = group_size
        self._heads: dict[int, Ints] = {}  # by pass, the input's positions that its first `group_size` draws take
        if input.length < group_size:
            raise ConfigError(
                f"Source {name!r} has {input.length:,} rows, too few for a distinct group of {group_size:,}. "
                "Lower group_size, or join it to another source with fl.concat."
            )
        leaves = list(dict.fromkeys(_leaves(input)))
        self._first_rows = dict(zip(leaves, accumulate((each.length for each in leaves), initial=0), strict=False))
        checked = np.arange(min(input.length, _ROWS_CHECKED))
        has_repeats = any(len(np.unique(self._rows(checked, epoch))) < len(checked) for epoch in (0, 1))
        if has_repeats or input.traits.repeats_rows or mixture_in(input):
            raise ConfigError(
                f"distinct=True needs sources that give a row only once in an epoch, and {name!r} may not. "
                "In place of a repeat or a nested mixture, mix its sources directly with higher weights."
            )

    @property
    def layout(self) -> Layout:
        return self.input.layout

    def locate(self, positions: Ints, epochs: Epochs) -> tuple[Ints, Epochs]:
        early, moved = np.flatnonzero(positions < self._group_size), positions.copy()
        if len(early):
            for epoch, items in by_epoch(epochs if isinstance(epochs, int) else epochs[early]):
                moved[early[items]] = self._head(epoch)[positions[early[items]]]
        return moved, epochs

    def _head(self, epoch: int) -> Ints:
        """In a source of under two groups, a pass may end with rows that were moved, so earlier passes come first."""
        size, heads, first = self._group_size, self._heads, epoch
        while first not in heads and self.length - self._spill(first) < size:
            first -= 1
        head = heads[first] if first in heads else self._head_after(np.arange(size), first)
        for later in range(first + 1, epoch + 1):
            head = self._head_after(head, later)
        self._heads = dict([*heads.items(), (epoch, head)][-_HEADS_KEPT:])
        return head

    def _spill(self, epoch: int) -> int:
        """Counts the rows of the pass before that are in the group with which a pass begins."""
        return epoch * self.length % self._group_size

    def _head_after(self, before: Ints, epoch: int) -> Ints:
        size, spill, head = self._group_size, self._spill(epoch), np.arange(self._group_size)
        if spill:
            tail = np.arange(self.length - spill, self.length)
            tail[tail < size] = before[tail[tail < size]]
            is_taken = np.isin(self._rows(head, epoch), self._rows(tail, epoch - 1))
            clashes = np.flatnonzero(is_taken[: size - spill])
            spares = size - spill + np.flatnonzero(~is_taken[size - spill :])[: len(clashes)]
            head[clashes], head[spares] = spares, clashes
        return head

    def _rows(self, positions: Ints, epoch: int) -> Ints:
        """Returns a number for the stored row or the pack at each position, which is equal for equal ones."""
        rows = np.empty_like(positions)
        for traced in trace(self.input, positions, epoch, into_packs=False):
            rows[traced.items] = self._first_rows[traced.stage] + traced.rows
        return rows

    def settings(self) -> dict[str, Any]:
        return {}


def _leaves(stage: Stage) -> list[Stage]:
    return [stage] if stage.makes_rows else [leaf for each in stage.inputs for leaf in _leaves(each)]


# Reading like sources as one


_cached_key = lru_cache(1 << 14)(shuffle_key)


class JointSources:
    """This is a shortcut for mixtures of like sources, whose time would otherwise go on each source's fixed costs."""

    def __init__(self, inputs: Sequence[Stage], reader: JointReader) -> None:
        self._inputs, self.reader = inputs, reader
        self.lengths = np.array([stage.length for stage in inputs])
        self._seeds = [seed for stage in inputs if (seed := stage.access().permutation_seed) is not None]

    def read(self, sources: Ints, positions: Ints, passes: Ints, columns: Sequence[str]) -> Table | None:
        """Returns a row of the numbered source for each position, or None if the sources must be read singly."""
        stored_rows = self._shuffled if len(self._seeds) == len(self._inputs) else self._traced
        return self.reader.read(sources, stored_rows(sources, positions, passes), columns)

    def _shuffled(self, sources: Ints, positions: Ints, passes: Ints) -> Ints:
        """Returns the stored rows where each input is a full shuffle. One call permutes each item by its own key."""
        usual = np.zeros(len(self._seeds), np.int64)  # the pass of one item of each source, and mostly of all
        usual[sources] = passes
        keys = np.array(list(map(_cached_key, self._seeds, usual.tolist())), np.uint64)[sources]
        odd = np.flatnonzero(passes != usual[sources])
        keys[odd] = list(map(_cached_key, map(self._seeds.__getitem__, sources[odd].tolist()), passes[odd].tolist()))
        return permute(positions, self.lengths[sources], keys)

    def _traced(self, sources: Ints, positions: Ints, passes: Ints) -> Ints:
        """Returns the stored rows in any other case, source by source."""
        rows = np.empty_like(positions)
        for source, items in groups(sources):
            for traced in trace(self._inputs[source], positions[items], _as_one(passes[items])):
                rows[items[traced.items]] = traced.rows
        return rows


def _as_one(passes: Ints) -> Epochs:
    return int(passes[0]) if (passes == passes[0]).all() else passes
