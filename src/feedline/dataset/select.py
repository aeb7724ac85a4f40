"""`ds.select` and `ds.filter`: the stages that keep some rows, the same in every epoch."""

import contextlib
import copy
import pickle
from collections.abc import Callable, Iterable, Sequence
from itertools import starmap
from typing import Any

import numpy as np

from feedline._checks import array_of, positions_in
from feedline._closures import frozen
from feedline._lazy import Once, cached_property
from feedline.dataset.descriptions import InputLengths
from feedline.dataset.pipeline import columns_in
from feedline.dataset.scan import Scanner
from feedline.dataset.stage import (
    Access,
    Batch,
    Epochs,
    Reordered,
    RowFilter,
    Settings,
    Stage,
    View,
    require_fixed,
)
from feedline.errors import ConfigError
from feedline.native import Ints
from feedline.order.keys import digest
from feedline.order.layout import Layout

_SPARSE = 32  # a view that keeps less than one row in so many is cheaper to read row by row


class Sliced(Reordered):
    """This stage keeps evenly spaced rows."""

    op = "select"

    def __init__(self, input: Stage, rows: range) -> None:
        super().__init__(input, len(rows))
        self._range = rows if len(rows) > 1 else range(rows.start, rows.start + len(rows))

    @cached_property
    def layout(self) -> Layout:
        direction = 1 if self._range.step > 0 else -1
        rising = self._range[::direction]
        rows_before_block = np.clip(-((rising.start - self.input.layout.starts) // rising.step), 0, self.length)
        return Layout(np.diff(rows_before_block)[::direction])

    def by_block(self) -> Stage:
        return self if self.input.by_block() is self.input else _sorted_selection(self)

    def locate(self, positions: Ints, epochs: Epochs) -> tuple[Ints, Epochs]:
        return self._range.start + positions * self._range.step, epochs

    def settings(self) -> dict[str, Any]:
        return {"start": self._range.start, "step": self._range.step, "rows": self.length}

    def with_inputs(self, inputs: Sequence[Stage], saved: Settings) -> Stage:
        (input,), latest, step = inputs, self._range, saved["step"]
        lengths = InputLengths(input.length, self.input.length)
        earlier = range(saved["start"], saved["start"] + saved["rows"] * step, step)
        latest_stop = latest.start + len(latest) * latest.step
        both_reach_end = earlier.stop >= input.length and latest.stop >= input.length
        same_stop = both_reach_end or lengths.explain(earlier.stop, latest_stop, abs(latest.step))
        is_same = step == latest.step and lengths.explain(earlier.start, latest.start) and same_stop
        return select(input, earlier if is_same else latest)

    def access(self) -> Access:
        return Access(is_sparse=abs(self._range.step) > _SPARSE, is_range=True)


class Selected(Reordered):
    """This stage keeps listed rows. `fingerprint` stands for the list, which may be mapped and never read whole."""

    def __init__(self, input: Stage, rows: Ints, op: str, fingerprint: str, rising: bool) -> None:
        super().__init__(input, len(rows))
        self.op, self._listed, self._fingerprint, self._rising = op, rows, fingerprint, rising

    @cached_property
    def layout(self) -> Layout:
        if not self._rising:
            return Layout.even(self.length)
        return Layout(np.diff(np.searchsorted(self._listed, self.input.layout.starts)))

    def by_block(self) -> Stage:
        return self if self._rising and self.input.by_block() is self.input else _sorted_selection(self)

    def locate(self, positions: Ints, epochs: Epochs) -> tuple[Ints, Epochs]:
        return self._listed[positions], epochs

    def settings(self) -> dict[str, Any]:
        return {"rows": self.length, "digest": self._fingerprint}

    def with_inputs(self, inputs: Sequence[Stage], saved: Settings) -> Stage:
        """Tables grow at their ends, so a filter has mostly kept the same ones among the earlier rows."""
        rows = self._listed[self._listed < inputs[0].length]
        return Selected(inputs[0], rows, self.op, digest(rows), self._rising)

    def access(self) -> Access:
        return Access(reorders=not self._rising, is_sparse=is_sparse(self))


def is_sparse(view: View) -> bool:
    """Tells whether a view keeps few rows of each block that it reads."""
    input, least = view.input, view.length * _SPARSE
    return least < input.length and least < view.by_block().layout.blocks * input.length / input.layout.blocks


def _sorted_selection(view: "Sliced | Selected | Filtered") -> Stage:
    """Returns a chain of selections as one rising list of rows. An `exclude` among them must not change the order."""
    rows = np.arange(view.length)
    input: Stage = view
    while isinstance(input, Sliced | Selected | Filtered) or input.op == "exclude":
        (route,) = input.route(rows, 0)
        rows, input = route.positions, route.input
    return Selected(input, np.sort(rows), "select", "", rising=True)


def select(input: Stage, rows: slice | range | Sequence[int] | np.ndarray) -> Stage:
    require_fixed(input, "select", "select(...)")
    if isinstance(rows, slice):
        try:
            return Sliced(input, range(input.length)[rows])
        except (TypeError, ValueError) as error:
            raise ConfigError(f"select cannot use {rows}: {error}.") from error
    if isinstance(rows, range):
        positions_in([*rows[:1], *rows[-1:]], input.length, "The rows to select")
        return Sliced(input, rows)
    listed = array_of("The rows to select", rows).copy()
    if listed.dtype == bool and listed.shape == (input.length,):
        listed = np.flatnonzero(listed)
    listed = positions_in(listed, input.length, "The rows to select")
    return Selected(input, listed, "select", digest(listed), rising=bool((listed[1:] >= listed[:-1]).all()))


class Filtered(Reordered):
    """This stage keeps the rows that a function chooses. It scans them when their numbers are first needed."""

    op = "filter"

    def __init__(self, input: Stage, keep: RowFilter) -> None:
        super().__init__(input, None)
        self._keep = keep
        self._scanned: Once[Selected] = Once()

    @property
    def _selected(self) -> Selected:
        return self._scanned.get(self._scan)

    def _scan(self) -> Selected:
        scanner, keep, _ = Scanner(self.input), self._keep, self.input.length  # counting may find more columns
        columns = keep.columns or self.input.columns

        def kept_among(rows: range, batch: Batch) -> Ints:
            mask = keep.mask(batch, len(rows), lambda: f"of rows {rows[0]:,} to {rows[-1]:,}")
            return np.flatnonzero(mask) + rows.start

        def scan() -> list[np.ndarray]:
            found = starmap(kept_among, scanner.batches(columns, "Filtering"))
            kept = np.concatenate([np.empty(0, np.int64), *found])
            return [kept, np.array(digest(kept))]

        key = f"filter {columns} {keep.cache_key}"
        kept, fingerprint = scan() if keep.cache_key is None else scanner.kept(key, scan, trust_key=True)
        return Selected(self.input, kept, self.op, str(fingerprint), rising=True)

    @cached_property
    def length(self) -> int:  # type: ignore[override]
        return self._selected.length

    @property
    def layout(self) -> Layout:
        return self._selected.layout

    @property
    def is_counted(self) -> bool:
        return self._scanned.value is not None

    def head(self) -> Stage:
        return self if self.is_counted else self.input.head()

    def label(self) -> str:
        return super().label() if self.is_counted else f"{self.op}()"

    def row_filter(self) -> RowFilter:
        return self._keep

    def by_block(self) -> Stage:
        return self if self.input.by_block() is self.input else _sorted_selection(self)

    def locate(self, positions: Ints, epochs: Epochs) -> tuple[Ints, Epochs]:
        return self._selected.locate(positions, epochs)

    def settings(self) -> dict[str, Any]:
        return self._selected.settings()

    def with_inputs(self, inputs: Sequence[Stage], saved: Settings) -> Stage:
        """Before online packs it never scans, and a state has no digest of its rows."""
        return self._selected.with_inputs(inputs, saved) if "digest" in saved else Filtered(inputs[0], self._keep)

    def access(self) -> Access:
        return self._selected.access()

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Once it has scanned, a copy needs no function. So it scans now if the function cannot be pickled."""
        if not self.is_counted:
            with contextlib.suppress(pickle.PicklingError, TypeError):
                return _unpickled, (self.input, pickle.dumps(self._keep))
        return copy.copy, (self._selected,)


def _unpickled(input: Stage, keep: bytes) -> Filtered:
    return Filtered(input, pickle.loads(keep))


def filter_rows(
    input: Stage, keep: Callable[[Batch], Any], columns: Iterable[str] | None, cache_key: str | None
) -> Stage:
    require_fixed(input, "filter", "filter(...)")
    if not callable(keep) or not isinstance(cache_key, str | None):
        raise ConfigError("filter takes a function from a batch to a mask, and a string or None as cache_key.")
    return Filtered(input, RowFilter(frozen(keep), None if columns is None else columns_in(input, columns), cache_key))
