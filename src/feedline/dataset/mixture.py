"""`fl.mix`."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from feedline._checks import check_int, listed, schedule_of, seed_of
from feedline._lazy import cached_property
from feedline.dataset.base import Dataset
from feedline.dataset.combined import Combined, Route
from feedline.dataset.joint import JointSources, joint_sources
from feedline.dataset.request import Description, Epochs, Request
from feedline.dataset.resized import Resized
from feedline.errors import ConfigError
from feedline.formats.columns import Table
from feedline.native import Ints
from feedline.order.grouping import groups
from feedline.order.layout import Layout
from feedline.order.mixing import Mixing, Recipe, Start
from feedline.order.shares import apportion, whole_weights

Weights = Mapping[str, float] | Sequence[float]


def mix(
    datasets: Mapping[str, Dataset] | Sequence[Dataset],
    weights: Weights | Sequence[tuple[int, Weights]] | None = None,
    *,
    epoch_size: int | None = None,
    seed: int = 0,
    redraw: bool = True,
    group_size: int = 1,
) -> Dataset:
    """Interleaves named sources in exact proportion. It never shuffles them: shuffle each one first.

    Args:
        datasets: Sources by name. Those of a list are named "0", "1", ...
        weights: By name, or a schedule of (first_row, weights) in rows of the run. By default, the sizes.
        epoch_size: Rows in an epoch. By default, the sum of the sizes.
        redraw: Whether a source reads on from epoch to epoch, or gives the same rows in each.
        group_size: Rows drawn together from one source. The global batch size gives one source a batch.
    """
    if isinstance(datasets, list | tuple):
        datasets = {str(number): dataset for number, dataset in enumerate(datasets)}
    if not isinstance(datasets, Mapping) or not all(isinstance(name, str) and name for name in datasets):
        raise ConfigError("mix takes a dict of datasets by name, such as {'web': web, 'code': code}.")
    return Mixture(datasets, weights, epoch_size, seed_of(seed), bool(redraw), check_int("group_size", group_size, 1))


class Mixture(Combined):
    _varies = True
    _is_named = True

    def __init__(
        self,
        datasets: Mapping[str, Dataset],
        weights: Any,
        epoch_size: int | None,
        seed: int,
        redraw: bool,
        group_size: int,
    ) -> None:
        super().__init__("mix", dict(sorted(datasets.items())))
        schedule = _schedule(weights, datasets)
        for number, (name, dataset) in enumerate(zip(self._names, self._datasets, strict=True)):
            if not len(dataset) and any(shares[number] for _, shares in schedule):
                raise ConfigError(f"Source {name!r} has a weight but no rows. Give it a weight of 0, or leave it out.")
        if epoch_size is None:
            epoch_size = default_epoch_size(self._datasets, group_size)
        self._length, self._redraw = check_int("epoch_size", epoch_size, 1), redraw
        if uneven := [rows for rows in (self._length, *dict(schedule)) if rows % group_size]:
            raise ConfigError(
                f"epoch_size and each first_row must be a multiple of group_size={group_size}; {uneven[0]:,} is not."
            )
        self._given_schedule = schedule
        self._sources = self._datasets  # as given: without `redraw`, `_datasets` become subsets of them
        if not redraw:
            schedule = self._fix_subsets(schedule, group_size)
        self._mixing = Mixing(Recipe(self._length, schedule, seed, self._lanes or 1, group_size))
        if self._lanes and group_size > 1:
            self._lanes = math.gcd(self._lanes, group_size)

    def _fix_subsets(self, schedule: list[tuple[int, list[int]]], group_size: int) -> list[tuple[int, list[int]]]:
        """Cuts each source to its rows in one epoch, so that reading on gives the same rows again."""
        if len(schedule) > 1:
            raise ConfigError(
                "redraw=False needs constant weights, which decide the size of each subset. With a schedule, "
                "fix a source's subset yourself: source.resize(rows, redraw=False)."
            )
        counts = apportion(len(self) // group_size, schedule[0][1])
        for name, weight, count in zip(self._names, schedule[0][1], counts, strict=True):
            if weight and not count:
                raise ConfigError(
                    f"With redraw=False, source {name!r} would never be read, as its share of an epoch rounds to "
                    "no rows. Raise its weight or epoch_size."
                )
        pairs = zip(self._sources, counts, strict=True)
        self._datasets = [Resized(source, count * group_size, redraw=False) for source, count in pairs]
        return [(0, counts)]

    @property
    def _layout(self) -> Layout:
        return Layout.even(len(self))

    def _from(self, start: Start | None) -> "Mixture":
        """The same mixture, taking over from another at `start`."""
        resumed = copy.copy(self)
        resumed._mixing = Mixing(self._mixing.recipe, start)
        return resumed

    @cached_property
    def _joint(self) -> JointSources | None:
        return joint_sources(self._datasets)

    def _read(self, request: Request) -> Table:
        if self._joint and isinstance(request.epochs, int):
            routed = self._mixing.route_all(request.epochs, request.positions, self._joint.lengths)
            if routed and (table := self._joint.read(*routed, request.columns or self._columns)):
                return table
        return super()._read(request)

    def _routes(self, positions: Ints, epochs: Epochs) -> Iterator[Route]:
        if not isinstance(epochs, int):
            for epoch, items in groups(epochs):
                for source, served, rows, passes in self._routes(positions[items], epoch):
                    yield source, items[served], rows, passes
            return
        for source, items, draws, numbers in self._mixing.route(epochs, positions):
            yield source, items, *draws.upcoming(numbers, len(self._datasets[source]))

    def _drawn(self, epoch: int, position: int) -> dict[str, int]:
        return self._mixing.rows_before(self._names, epoch, position)

    def _describe(self) -> Description:
        sources = {name: source._describe() for name, source in zip(self._names, self._sources, strict=True)}
        recipe = self._mixing.recipe._asdict()
        weights = [[first_row, shares] for first_row, shares in recipe.pop("schedule")]
        return [{"op": "mix", "sources": sources, "weights": weights, "redraw": self._redraw, **recipe}]

    def _warning(self, world_size: int, step_sizes: Sequence[int]) -> str | None:
        group = self._mixing.recipe.group_size
        if group > 1 and (split := [size for size in step_sizes if group % size and (size // world_size) % group]):
            return (
                f"group_size={group} does not line up with a global batch of {split[0]}, so batches mix sources. "
                f"Use group_size={split[0]}."
            )
        return super()._warning(world_size, step_sizes)

    def _label(self) -> str:
        recipe = self._mixing.recipe
        grouped = f", group_size={recipe.group_size}" if recipe.group_size > 1 else ""
        changes = [f"{row:,}" for row, _ in recipe.schedule[1:]]
        scheduled = f", new weights at row {_first_few(changes, ' and ')}" if changes else ""
        return f"mix(seed={recipe.seed}, redraw={self._redraw}{grouped}){scheduled}"

    def _name(self) -> str:
        return "mix"

    def _inputs(self) -> list[tuple[str, Dataset]]:
        weights = np.array([shares for _, shares in self._mixing.recipe.schedule], np.float64)
        by_source = (weights / weights.sum(axis=1, keepdims=True)).T.tolist()
        return [
            (f"{name} [{_caption(shares, len(self) / max(len(source), 1))}] ", source)
            for name, source, shares in zip(self._names, self._sources, by_source, strict=True)
        ]


def default_epoch_size(sources: Sequence[Dataset], group_size: int) -> int:
    """The draws run on into the next epoch, so rounding down to whole groups loses no rows."""
    return max(sum(map(len, sources)) // group_size, 1) * group_size


def _caption(shares: list[float], passes_if_alone: float) -> str:
    percents = _first_few([f"{100 * share:.3g}%" for share in shares], " > ")
    return f"{percents}, {_first_few([f'{share * passes_if_alone:.3g}' for share in shares], ' > ')} passes per epoch"


def _first_few(texts: list[str], separator: str) -> str:
    return separator.join(texts if len(texts) <= 4 else [*texts[:2], "...", texts[-1]])


def _schedule(weights: Any, datasets: Mapping[str, Dataset]) -> list[tuple[int, list[int]]]:
    """Whole weights for the sources sorted by name. A phase may leave out a source that another one names."""
    named: set[str] = set()

    def phase(given: Any) -> list[int]:
        if isinstance(given, list | tuple | np.ndarray) and len(given) == len(datasets):
            given = dict(zip(datasets, given, strict=True))
        if not isinstance(given, Mapping):
            raise ConfigError(f"weights must be a dict with the keys {listed(datasets)}, not {given!r}.")
        if unknown := [name for name in given if name not in datasets]:
            raise ConfigError(f"There are weights for {listed(unknown)}, but the sources are {listed(datasets)}.")
        named.update(given)
        return whole_weights({name: given.get(name, 0) for name in sorted(datasets)})

    if weights is None:
        if not any(map(len, datasets.values())):
            raise ConfigError("None of the sources has any rows.")
        weights = {name: len(dataset) for name, dataset in datasets.items()}
    is_schedule = isinstance(weights, list | tuple) and any(isinstance(item, list | tuple) for item in weights)
    schedule = schedule_of("weights", weights, phase) if is_schedule else [(0, phase(weights))]
    if unnamed := [name for name in datasets if name not in named]:
        raise ConfigError(f"There is no weight for {listed(unnamed)}. Give every source one, even if it is 0.")
    return schedule
