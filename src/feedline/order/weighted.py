"""Samplers that draw rows by weight. They take time and memory by the rows, as the weights themselves do."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from feedline import native
from feedline._checks import array_of, check_int, listed, seed_of
from feedline._lazy import Recent, cached_property
from feedline.errors import ConfigError
from feedline.native import Ints
from feedline.order.grouping import factorize
from feedline.order.keys import derive_key, subkeys
from feedline.order.layout import Layout, cumulative
from feedline.order.sampler import Data, Sampler
from feedline.order.shares import apportion, whole_weights


class _PerRow(Sampler):
    """Such a sampler has a value for each row, from an array or from a column that is scanned once."""

    layout_needed, scatters_reads = "rows", True

    def __init__(self, values: ArrayLike | str, length: int | None, replacement: bool, seed: int) -> None:
        self._column = values if isinstance(values, str) else None
        self._length = None if length is None else check_int("length", length, 1)
        self._replacement, self._seed = bool(replacement), seed_of(seed)
        if self._column is None:
            # An array of strings would give every row the room of the longest.
            values = np.array(values, object) if isinstance(values, list | tuple) and _are_strings(values) else values
            self._set_values(array_of(f"The values for {type(self).__name__}", values).copy())

    def _set_values(self, values: np.ndarray) -> None:
        if values.ndim != 1 or not len(values):
            raise ConfigError(f"{type(self).__name__} takes one value for each row, not shape {values.shape}.")
        self._values = values

    def bound_to(self, data: Data) -> Self:
        data.require_fixed(type(self).__name__)
        if self._column is None:
            return self
        bound = copy.copy(self)
        bound._set_values(data.column(self._column))
        return bound

    def _require_rows(self, layout: Layout) -> None:
        if len(self._values) != layout.rows:
            name = type(self).__name__
            raise ConfigError(f"{name} has {len(self._values):,} values, but its input has {layout.rows:,} rows.")

    def settings(self) -> dict[str, Any]:
        return {"values": self._values, "length": self._length, "replacement": self._replacement, "seed": self._seed}


class Weighted(_PerRow):
    """Draws `length` rows an epoch, each with a chance in proportion to its weight.

    `weights` is an array with one for each row, or the name of a column. Without `replacement`, no row comes
    twice in an epoch, whose ids must then be built as a whole: `Cached` keeps them. By default `length` is
    the number of rows, or without replacement the number that have any weight.

    Examples:
        >>> fl.range(3).sample(fl.samplers.Weighted([3, 0, 1], length=8)).take(range(8))
        {'id': array([0, 0, 0, 2, 0, 0, 2, 2])}
    """

    def __init__(
        self, weights: ArrayLike | str, length: int | None = None, *, replacement: bool = True, seed: int = 0
    ) -> None:
        super().__init__(weights, length, replacement, seed)

    def _set_values(self, values: np.ndarray) -> None:
        super()._set_values(values)
        if values.dtype.kind not in "biuf":
            raise ConfigError(f"Weights must be numbers, not values such as {values[:1].tolist()[0]!r}.")
        if not (usable := (values >= 0) & np.isfinite(values)).all():
            row = usable.argmin()
            raise ConfigError(f"The weight of row {row:,} is {values[row]}, not a finite number of 0 or more.")
        if not values.any():
            raise ConfigError("All the weights are 0. At least one must be above it.")
        self._epochs: Recent[Ints] = Recent()

    def length(self, layout: Layout) -> int:
        self._require_rows(layout)
        if self._replacement:
            return self._length or layout.rows
        return _at_most(self._length, int(np.count_nonzero(self._values)))

    def rows(self, layout: Layout, epoch: int, positions: Ints) -> Ints:
        key = derive_key("weighted", self._seed, epoch)
        if not self._replacement:
            return self._epochs.get(epoch, lambda: self._by_waiting_time(key)[: self._length].copy())[positions]
        totals = self._running_totals
        points = np.minimum(_uniform(key, positions) * totals[-1], np.nextafter(totals[-1], 0))
        rows: Ints = np.searchsorted(totals, points, side="right")
        return rows

    @cached_property
    def _running_totals(self) -> np.ndarray:
        return np.cumsum(self._values.astype(np.float64) / float(self._values.max()))

    def _by_waiting_time(self, key: int) -> Ints:
        """Sorts rows by exponential waiting times, which is the same as drawing them one by one by weight."""
        rows = np.flatnonzero(self._values)
        waits = _log(-_log(_uniform(key, rows))) - _log(self._values[rows].astype(np.float64))
        return rows[np.argsort(waits, kind="stable")]


class LabelWeighted(_PerRow):
    """Gives each label an exact share of the epoch, spread evenly, and draws at random within a label.

    `labels` is an array with one for each row, or the name of a column. `weights` maps every label to its
    share; by default all are equal. By default `length` is the number of rows, or without `replacement` the
    most that the shares allow.

    Examples:
        >>> ds = fl.from_arrays({"label": [0, 0, 0, 0, 0, 1]})
        >>> ds.sample(fl.samplers.LabelWeighted("label")).take(range(6))
        {'label': array([0, 1, 0, 1, 0, 1])}
    """

    def __init__(
        self,
        labels: ArrayLike | str,
        weights: Mapping[Any, float] | None = None,
        length: int | None = None,
        *,
        replacement: bool = True,
        seed: int = 0,
    ) -> None:
        if not isinstance(weights, Mapping | None):
            raise ConfigError(f"weights must be a dict from label to weight, not {type(weights).__name__}.")
        self._given = None if weights is None else dict(weights)
        super().__init__(labels, length, replacement, seed)

    def _set_values(self, values: np.ndarray) -> None:
        super()._set_values(values)
        if values.dtype == object and _are_strings(values):
            labels, values = factorize(values)
            self._sizes = np.bincount(values)
        elif values.dtype.kind in "biufUS" and not (values != values).any():
            names, self._sizes = np.unique(values, return_counts=True)
            labels = names.tolist()
        else:
            raise ConfigError("Labels must be all numbers or all strings, with no nulls or NaN.")
        given = dict.fromkeys(labels, 1) if self._given is None else self._given
        if given.keys() != set(labels):
            raise ConfigError(f"The labels are {listed(labels)}, but there are weights for {listed(given)}.")
        self._weights = whole_weights({label: given[label] for label in labels})
        self._members, self._firsts = np.argsort(values, kind="stable"), cumulative(self._sizes)
        self._epochs: Recent[Ints] = Recent()

    def length(self, layout: Layout) -> int:
        self._require_rows(layout)
        if self._replacement:
            return self._length or layout.rows
        return _at_most(self._length, self._most_without_replacement)

    @cached_property
    def _most_without_replacement(self) -> int:
        pairs, total = zip(self._sizes.tolist(), self._weights, strict=True), sum(self._weights)
        most: int = min(size * total // weight for size, weight in pairs if weight)
        while (apportion(most, self._weights) > self._sizes).any():  # rounding may add a row or two
            most -= 1
        return most

    def rows(self, layout: Layout, epoch: int, positions: Ints) -> Ints:
        starts = self._epochs.get(epoch, lambda: cumulative(self._counts(self.length(layout), epoch)))
        labels, draws = native.interleave(positions, starts, 1, derive_key("labels", self._seed, epoch))
        key, sizes = derive_key("members", self._seed, epoch), self._sizes[labels]
        if self._replacement:
            members = (native.mix(subkeys(key, positions)) % sizes.astype(np.uint64)).astype(np.int64)
        else:
            members = native.permute(draws, sizes, subkeys(key, labels))
        rows: Ints = self._members[self._firsts[labels] + members]
        return rows

    def _counts(self, length: int, epoch: int) -> Ints:
        """Returns each label's rows in an epoch.

        Rounding moves on from epoch to epoch, so that a tiny share is served, unless a label could run out.
        """
        before, after = (apportion(length * end, self._weights) for end in (epoch, epoch + 1))
        counts = np.array([late - early for early, late in zip(before, after, strict=True)])
        if self._replacement or (counts <= self._sizes).all():
            return counts
        return np.array(apportion(length, self._weights))

    def settings(self) -> dict[str, Any]:
        return {**super().settings(), "weights": self._weights}


def _are_strings(values: Iterable[object]) -> bool:
    return all(issubclass(kind, str) for kind in set(map(type, values)))


def _at_most(length: int | None, most: int) -> int:
    if length is not None and length > most:
        raise ConfigError(f"Without replacement these weights allow a length of {most:,}, not {length:,}.")
    return length or most


def _uniform(key: int, ids: Ints) -> np.ndarray:
    """Returns a keyed random number for each id, strictly between 0 and 1."""
    return ((native.mix(subkeys(key, ids)) >> np.uint64(12)).astype(np.float64) + 0.5) * 2.0**-52


def _log(values: np.ndarray) -> np.ndarray:
    """Takes logarithms by basic arithmetic.

    `np.log` differs in its last bit between processors, and ranks must agree.
    """
    mantissas, exponents = np.frexp(values)
    low = mantissas < 0.7071067811865476
    mantissas, exponents = np.where(low, 2 * mantissas, mantissas), exponents - low
    ratio = (mantissas - 1) / (mantissas + 1)
    square, series = ratio * ratio, np.zeros_like(ratio)
    for odd in range(11, 0, -2):
        series = series * square + 1 / odd
    logs: np.ndarray = 2 * ratio * series + exponents * 0.6931471805599453
    return logs
