"""`ds.ragged`."""

from collections.abc import Container, Sequence
from itertools import pairwise
from typing import Any

from feedline.dataset.request import Request
from feedline.dataset.views import Transformed
from feedline.formats.columns import Batched, Column, Dense, Table, Values, Vectors, as_array


class Ragged(Transformed):
    def _read(self, request: Request) -> Table:
        return as_lists(self._parent._read(request), self._variable_columns)

    def _settings(self) -> dict[str, Any]:
        return {"op": "ragged"}


def as_lists(table: Table, names: Container[str]) -> Table:
    """The table, with any arrays in the named columns batched as lists."""

    def may_hold_arrays(column: Column) -> bool:
        if isinstance(column, Dense):
            return column.values.ndim > 1
        return isinstance(column, Vectors) or (isinstance(column, Values) and column.stackable)

    return {name: Listed(c) if name in names and may_hold_arrays(c) else c for name, c in table.items()}


class Listed(Batched):
    """A column whose batches are lists of arrays. A batch with no arrays in it is formed as usual."""

    def batches(self, bounds: Sequence[int]) -> list[Any]:
        rows = self.inner.rows()
        if isinstance(self.inner, Vectors | Dense):
            return [rows[start:stop] for start, stop in pairwise(bounds)]
        batches = []
        for start, stop in pairwise(bounds):
            arrays = [as_array(row) for row in rows[start:stop]]
            if not any(array is not None and array.ndim for array in arrays):
                batches += self.inner.batches([start, stop])
                continue
            others = Values(rows[start:stop], stackable=False).batches([0, stop - start])[0]
            batches.append([other if a is None else a.copy() for a, other in zip(arrays, others, strict=True)])
        return batches
