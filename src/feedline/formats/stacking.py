"""Turning the Python values of a batch into one array, where that loses nothing."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from feedline.errors import ConfigError, FeedlineError

ABSENT: Any = object()
"""Stands for a column that a row's shard does not have. A batch holds None there."""

_NUMBERS = (int, float, complex, np.number, np.bool_)
_EXACT_IN_A_FLOAT = 2**53


class RowProblem(Exception):
    """A row cannot go into its batch. The caller knows the column, and where the row came from."""

    def __init__(self, row: int, reason: str, error: type[FeedlineError] = ConfigError) -> None:
        super().__init__(reason)
        self.row, self.error = row, error


def unequal_shapes(row: int, shape: tuple[int, ...], expected: tuple[int, ...]) -> RowProblem:
    return RowProblem(
        row,
        f"it has shape {shape}, but the batch's first row has {expected}, so they cannot be stacked. "
        "Use ds.pad() to pad them or ds.ragged() for a list of arrays, or pack the rows to one length",
    )


def stack(values: list[Any]) -> np.ndarray | list[Any]:
    """An array if all values are numbers, or all are arrays; otherwise the list as it is."""
    if not values:
        return values
    if isinstance(values[0], _NUMBERS):
        numbers = _numbers(values)
        return values if numbers is None else numbers
    arrays = as_arrays(values)
    if arrays is None:
        return values
    for row, array in enumerate(arrays):
        if array.shape != arrays[0].shape:
            raise unequal_shapes(row, array.shape, arrays[0].shape)
    return np.stack(arrays)


def as_arrays(values: list[Any]) -> list[np.ndarray] | None:
    """The values as arrays of one dtype, or None if any is not an array or would change on the way."""
    arrays = []
    for value in values:
        if (array := as_array(value)) is None:
            return None
        arrays.append(array)
    # An empty list has no dtype of its own to contribute.
    dtypes = {array.dtype for array in arrays if array.size} or {array.dtype for array in arrays}
    dtype = np.result_type(*dtypes)
    if dtype.kind in "fc" and not all(_exact_as_float(array) for array in arrays):
        return None
    return [array.astype(dtype, copy=False) for array in arrays]


def as_array(value: Any) -> np.ndarray | None:
    """A numeric array, tensor, or list of numbers (nested or not) as an array. None for anything else."""
    if isinstance(value, list | tuple):
        if not value or isinstance(value[0], _NUMBERS):
            return _numbers(list(value)) if value else np.empty(0, np.int64)
        rows = as_arrays(list(value))
        return np.stack(rows) if rows and len({row.shape for row in rows}) == 1 else None
    if not hasattr(value, "__array__") or has_nulls(value):
        return None
    try:
        array = np.asarray(value)
    except (TypeError, RuntimeError, ValueError):  # a tensor that NumPy cannot hold, such as bfloat16
        return None
    return array if array.dtype.kind in "biufc" else None


def has_nulls(array: Any) -> bool:
    """Whether `np.asarray` would turn nulls into numbers, as it does for masked and Arrow arrays."""
    if type(array) is np.ndarray:
        return False
    nulls = getattr(array, "null_count", 0)
    return bool(nulls() if callable(nulls) else nulls) or bool(np.ma.is_masked(array))


def size_of(value: Any) -> int:
    """Roughly the memory that a batch takes."""
    if isinstance(value, Mapping):
        return sum(map(size_of, value.values()))
    if isinstance(value, list | tuple):
        sample = value[:: len(value) // 4 + 1]
        return sum(map(size_of, sample)) * len(value) // max(len(sample), 1)
    if hasattr(value, "getbands"):  # a Pillow image
        return int(4 * value.width * value.height)
    nbytes = getattr(value, "nbytes", None)
    return nbytes if isinstance(nbytes, int) else sys.getsizeof(value)


def _numbers(values: list[Any]) -> np.ndarray | None:
    """None unless all are numbers, and one dtype holds them exactly."""
    types = set(map(type, values))
    if not all(issubclass(kind, _NUMBERS) for kind in types):
        return None
    array = np.array(values)
    if array.dtype.kind in "fc" and any(issubclass(kind, int | np.integer) for kind in types):
        exact = all(abs(int(v)) <= _EXACT_IN_A_FLOAT for v in values if isinstance(v, int | np.integer))
        return array if exact else None
    return None if array.dtype.kind == "O" else array


def _exact_as_float(array: np.ndarray) -> bool:
    if array.dtype.kind not in "iu" or not array.size:
        return True
    return max(int(array.max()), -int(array.min())) <= _EXACT_IN_A_FLOAT
