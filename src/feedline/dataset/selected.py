"""`ds.select` and `ds.filter`."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from feedline._checks import array_of, columns_among, positions_in
from feedline._lazy import cached_property
from feedline.dataset.base import Dataset
from feedline.dataset.request import Batch, Epochs
from feedline.dataset.scan import Scanner
from feedline.dataset.views import Reordered
from feedline.errors import ConfigError
from feedline.native import Ints
from feedline.order.keys import digest
from feedline.order.layout import Layout


class Sliced(Reordered):
    """Evenly spaced rows."""

    def __init__(self, parent: Dataset, rows: range) -> None:
        self._parent, self._length = parent, len(rows)
        self._range = rows if len(rows) > 1 else range(rows.start, rows.start + len(rows))

    @cached_property
    def _layout(self) -> Layout:
        direction = 1 if self._range.step > 0 else -1
        rising = self._range[::direction]
        rows_before_block = np.clip(-((rising.start - self._parent._layout.starts) // rising.step), 0, len(self))
        return Layout(np.diff(rows_before_block)[::direction])

    def _by_block(self) -> Dataset:
        return self if self._parent._by_block() is self._parent else _sorted_selection(self)

    def _route(self, positions: Ints, epochs: Epochs) -> tuple[Ints, Epochs]:
        return self._range.start + positions * self._range.step, epochs

    def _settings(self) -> dict[str, Any]:
        return {"op": "select", "start": self._range.start, "step": self._range.step, "rows": len(self)}


class Selected(Reordered):
    """Listed rows. `fingerprint` stands for the list, which may be mapped and is then never read whole."""

    def __init__(self, parent: Dataset, rows: Ints, op: str, fingerprint: str, rising: bool) -> None:
        self._parent, self._length, self._listed = parent, len(rows), rows
        self._op, self._fingerprint, self._rising = op, fingerprint, rising

    @cached_property
    def _layout(self) -> Layout:
        if not self._rising:
            return Layout.even(len(self))
        return Layout(np.diff(np.searchsorted(self._listed, self._parent._layout.starts)))

    def _by_block(self) -> Dataset:
        return self if self._rising and self._parent._by_block() is self._parent else _sorted_selection(self)

    def _route(self, positions: Ints, epochs: Epochs) -> tuple[Ints, Epochs]:
        return self._listed[positions], epochs

    def _settings(self) -> dict[str, Any]:
        return {"op": self._op, "rows": len(self), "digest": self._fingerprint}


def _sorted_selection(view: Sliced | Selected) -> Dataset:
    """A chain of selections as one rising list of rows."""
    rows, parent = np.arange(len(view)), view
    while isinstance(parent, Sliced | Selected):
        rows, parent = parent._route(rows, 0)[0], parent._parent  # type: ignore[assignment]
    return Selected(parent, np.sort(rows), "select", "", rising=True)


def select(parent: Dataset, rows: slice | range | Sequence[int] | np.ndarray) -> Dataset:
    parent._require_fixed("select", "select(...)")
    if isinstance(rows, slice):
        try:
            return Sliced(parent, range(len(parent))[rows])
        except (TypeError, ValueError) as error:
            raise ConfigError(f"select cannot use {rows}: {error}.") from error
    if isinstance(rows, range):
        positions_in([*rows[:1], *rows[-1:]], len(parent), "The rows to select")
        return Sliced(parent, rows)
    listed = array_of("The rows to select", rows).copy()
    if listed.dtype == bool and listed.shape == (len(parent),):
        listed = np.flatnonzero(listed)
    listed = positions_in(listed, len(parent), "The rows to select")
    return Selected(parent, listed, "select", digest(listed), rising=bool((listed[1:] >= listed[:-1]).all()))


def filter_rows(
    parent: Dataset, keep: Callable[[Batch], Any], columns: Iterable[str] | None, cache_key: str | None
) -> Dataset:
    parent._require_fixed("filter", "filter(...)")
    if not callable(keep) or not isinstance(cache_key, str | None):
        raise ConfigError("filter takes a function from a batch to a mask, and a string or None as cache_key.")
    names = parent.columns if columns is None else columns_among(columns, parent.columns)
    scanner = Scanner(parent)

    def scan() -> list[np.ndarray]:
        found = (
            np.flatnonzero(_mask(keep, batch, rows)) + rows.start for rows, batch in scanner.batches(names, "Filtering")
        )
        kept = np.concatenate([np.empty(0, np.int64), *found])
        return [kept, np.array(digest(kept))]

    key = f"filter {names} {cache_key}"
    kept, fingerprint = scan() if cache_key is None else scanner.kept(key, scan, trust_key=True)
    return Selected(parent, kept, "filter", str(fingerprint), rising=True)


def _mask(keep: Callable[[Batch], Any], batch: Batch, rows: range) -> np.ndarray:
    try:
        mask = np.asarray(keep(batch))
    except Exception as error:
        error.add_note(f"It was raised by the filter, on the batch of rows {rows[0]:,} to {rows[-1]:,}.")
        raise
    if mask.dtype != bool or mask.shape != (len(rows),):
        raise ConfigError(
            f"A filter takes a batch and must return one boolean for each row. For {len(rows):,} rows it "
            f"returned {mask.dtype} values of shape {mask.shape}."
        )
    return mask
