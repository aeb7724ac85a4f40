"""Columns from what a function returned, and copies of what it is given."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import numpy as np

from feedline.formats.columns import Batched, Column, Dense, RowProblem, Values, has_nulls
from feedline.native import Ints

_IMMUTABLE = {int, float, bool, str, bytes, type(None)}


def copied(value: Any) -> Any:
    """A copy of the lists, dicts, arrays and tensors in a value. `copy.deepcopy` takes far longer."""
    if type(value) is list:
        return value.copy() if set(map(type, value)) <= _IMMUTABLE else list(map(copied, value))
    if type(value) is dict:
        return {key: copied(item) for key, item in value.items()}
    if isinstance(value, np.ndarray):
        return value.copy()
    return value.clone() if hasattr(value, "__torch_function__") and hasattr(value, "clone") else value


def has_rows(values: Any, rows: int) -> bool:
    return len(values) == rows if isinstance(values, list | tuple) else getattr(values, "shape", ())[:1] == (rows,)


def column_of(parts: list[Any], bounds: Sequence[int]) -> Column:
    """One column, from what a function returned for it in each batch."""
    if not all(has_rows(part, stop - start) for part, (start, stop) in zip(parts, pairwise(bounds), strict=True)):
        return _PerBatch(parts, list(bounds))
    if all(map(_is_numeric, parts)) and len({(part.dtype, part.shape[1:]) for part in parts}) == 1:
        return Dense(np.concatenate(parts) if len(parts) > 1 else np.ascontiguousarray(parts[0]))
    if all(isinstance(part, np.ndarray | list | tuple) for part in parts):
        return Values([value for part in parts for value in (part.tolist() if _is_text(part) else part)])
    return _Tensors(parts, list(bounds))


def mergeable(column: Column) -> Column:
    """A column that gives the same batches whether or not other sources' rows are merged with it."""
    return Values(column.rows()) if isinstance(column, _Tensors) else column


def _is_numeric(part: Any) -> bool:
    return isinstance(part, np.ndarray) and part.dtype.kind in "biufcmM" and not has_nulls(part)


def _is_text(part: Any) -> bool:
    return isinstance(part, np.ndarray) and part.dtype.kind in "SU"


class OfBatch(Batched):
    """One value for a whole batch, worked out from whichever rows end up in it."""

    def rows(self) -> list[Any]:
        return self.batches(range(len(self.inner.rows()) + 1))


@dataclass(eq=False)
class _PerBatch(Column):
    """Values that describe a whole batch, such as its longest sequence."""

    parts: list[Any]
    bounds: list[int]

    @property
    def kind(self) -> type:
        return type(self)

    def rows(self) -> list[Any]:
        return self.batches(range(self.bounds[-1] + 1))

    def batches(self, bounds: Sequence[int]) -> list[Any]:
        if list(bounds) != self.bounds:
            raise self._indivisible()
        return self.parts

    def picked(self, parts: Sequence[Self], which: Ints, rows: Ints) -> Column:
        raise self._indivisible()

    def _indivisible(self) -> RowProblem:
        return RowProblem(0, "it has no value for each row, so the map_batches that gives it must be the last stage")


class _Tensors(_PerBatch):
    """A framework's own arrays, which reach the caller as they are."""

    def rows(self) -> list[Any]:
        return [row for part in self.parts for row in part]

    def picked(self, parts: Sequence[Self], which: Ints, rows: Ints) -> Column:
        loose = [Values(part.rows()) for part in parts]
        return loose[0].picked(loose, which, rows)
