"""Columns of rows that have been read, but not yet cut into batches.

One read serves many batches, which spreads its fixed costs. A batch must come out the same however many
others were read with it, so whatever depends on the values (dtype, padding) is decided per batch.
"""

import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, Self

import numpy as np

from feedline import native
from feedline._lazy import cached_property
from feedline.errors import ConfigError, FeedlineError
from feedline.native import Ints
from feedline.order.keys import as_bytes
from feedline.order.layout import cumulative
from feedline.storage.recycling import new_array

Flags = bool | np.ndarray
"""One answer for all rows of a column, or else one for each."""

ABSENT: Any = object()
"""Stands for a column that a row's shard does not have. A batch holds None there."""

_NUMBERS = (int, float, complex, np.number, np.bool_)
_SCALARS = {type(None), bool, int, float, str, bytes}
_EXACT_IN_A_FLOAT = 2**53
_FOREIGN_FLOAT = re.compile(r"bfloat16|float8_")


class Column(ABC):
    """The values of one column for the rows of a read."""

    python_numbers: Flags = False
    """Whether a lone row is made of Python's numbers and lists, not of NumPy's. Batches are arrays either way."""

    is_lazy = False
    """Whether `rows()` is costly, so that `picked` takes parts of any kind rather than be turned into rows."""

    @property
    @abstractmethod
    def kind(self) -> Hashable:
        """A value that is equal for columns whose rows can be combined in bulk."""

    @abstractmethod
    def rows(self) -> list[Any]:
        """Returns each row's value, as the format's own reader gives it."""

    @abstractmethod
    def batches(self, bounds: Sequence[int]) -> list[Any]:
        """Returns the batches between consecutive bounds. Raises RowProblem if one cannot be formed."""

    @abstractmethod
    def picked(self, parts: Sequence[Self], which: Ints, rows: Ints) -> "Column":
        """Returns row `rows[i]` of `parts[which[i]]`, for parts of this column's kind."""


Table = dict[str, Column]


@dataclass(eq=False)
class Dense(Column):
    """Numbers, or arrays of one shape, stacked along the first axis.

    Examples:
        >>> from feedline.sources import Dense
        >>> three_rows = Dense(np.zeros((3, 128), np.float32))
    """

    values: np.ndarray
    python_numbers: Flags = False

    @property
    def kind(self) -> Hashable:
        return Dense, self.values.dtype, self.values.shape[1:]

    def rows(self) -> list[Any]:
        if self.python_numbers is True:
            return list(self.values.tolist())
        return _as_python(list(self.values), self.python_numbers)

    def batches(self, bounds: Sequence[int]) -> list[Any]:
        return [self.values[start:stop] for start, stop in pairwise(bounds)]

    def picked(self, parts: Sequence[Self], which: Ints, rows: Ints) -> Column:
        values = new_array((len(rows), *self.values.shape[1:]), self.values.dtype)
        width = values[:1].nbytes
        regions = tuple(as_bytes(part.values) for part in parts)
        native.gather(regions, which, rows * width, np.full(len(rows), width), as_bytes(values))
        return Dense(values, _picked_flags(parts, which, rows))


@dataclass(eq=False)
class Vectors(Column):
    """One-dimensional arrays of any lengths, laid end to end.

    Examples:
        >>> from feedline.sources import Vectors
        >>> two_rows = Vectors(np.array([5, 6, 7, 8]), lengths=np.array([3, 1]))
    """

    values: np.ndarray
    lengths: Ints
    python_numbers: Flags = False

    @cached_property
    def starts(self) -> Ints:
        return cumulative(self.lengths)

    @property
    def kind(self) -> Hashable:
        return Vectors, self.values.dtype

    def rows(self) -> list[Any]:
        arrays = [self.values[start:stop] for start, stop in pairwise(self.starts.tolist())]
        return _as_python(arrays, self.python_numbers)

    def batches(self, bounds: Sequence[int]) -> list[Any]:
        if len(self.lengths) and (self.lengths == self.lengths[0]).all():
            return Dense(self.values.reshape(len(self.lengths), self.lengths[0])).batches(bounds)
        return [self._stacked(start, stop) for start, stop in pairwise(bounds)]

    def _stacked(self, start: int, stop: int) -> np.ndarray:
        lengths = self.lengths[start:stop]
        length = int(lengths[0]) if len(lengths) else 0
        if len(odd := np.flatnonzero(lengths != length)):
            raise unequal_shapes(start + int(odd[0]), (int(lengths[odd[0]]),), (length,))
        return self.values[self.starts[start] : self.starts[stop]].reshape(stop - start, length)

    def picked(self, parts: Sequence[Self], which: Ints, rows: Ints) -> Column:
        joined = cumulative(np.array([len(part.lengths) for part in parts]))[which] + rows
        lengths = np.concatenate([part.lengths for part in parts])[joined]
        starts = np.concatenate([part.starts[:-1] for part in parts])[joined]
        values = new_array((int(lengths.sum()),), self.values.dtype)
        regions = tuple(as_bytes(part.values) for part in parts)
        native.gather(regions, which, starts * values.itemsize, lengths * values.itemsize, as_bytes(values))
        return Vectors(values, lengths, _picked_flags(parts, which, rows))


@dataclass(eq=False)
class Values(Column):
    """A Python value for each row. If `stackable`, batches of numbers or equal-shaped arrays are stacked.

    Examples:
        >>> from feedline.sources import Values
        >>> two_rows = Values(["some text", {"any": "object"}])
    """

    values: list[Any]
    stackable: bool = True
    python_numbers: Flags = False

    @property
    def kind(self) -> Hashable:
        return Values, self.stackable

    def rows(self) -> list[Any]:
        return _as_python(self.values, self.python_numbers)

    def batches(self, bounds: Sequence[int]) -> list[Any]:
        batches = []
        for start, stop in pairwise(bounds):
            values = [None if value is ABSENT else value for value in self.values[start:stop]]
            try:
                batch = stack(values) if self.stackable else values
            except RowProblem as problem:
                problem.row += start
                raise
            flags = self.python_numbers if isinstance(self.python_numbers, bool) else self.python_numbers[start:stop]
            batches.append(_as_python(batch, flags) if isinstance(batch, list) else batch)
        return batches

    def picked(self, parts: Sequence[Self], which: Ints, rows: Ints) -> Column:
        pairs = zip(which.tolist(), rows.tolist(), strict=True)
        values = [parts[part].values[row] for part, row in pairs]
        return Values(values, self.stackable, _picked_flags(parts, which, rows))


@dataclass(eq=False)
class Batched(Column):
    """Another column with its own way of forming batches, such as padding. Subclasses add settings."""

    inner: Column  # its rows are NumPy's, so that batches made from them keep their dtype
    python_numbers: Flags = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        if self.inner.python_numbers is not False:
            self.python_numbers, self.inner = self.inner.python_numbers, with_numpy_rows(self.inner)

    @property
    def kind(self) -> Hashable:
        return type(self), *(value for name, value in vars(self).items() if name not in ("inner", "python_numbers"))

    def rows(self) -> list[Any]:
        return _as_python(self.inner.rows(), self.python_numbers)

    def picked(self, parts: Sequence[Self], which: Ints, rows: Ints) -> Column:
        inner = pick([part.inner for part in parts], which, rows)
        return replace(self, inner=inner, python_numbers=_picked_flags(parts, which, rows))


def with_numpy_rows(column: Column) -> Column:
    """Returns the column, with `rows()` giving its numbers and arrays as NumPy holds them."""
    if column.python_numbers is not False and isinstance(column, Dense | Vectors | Values | Batched):
        return replace(column, python_numbers=False)
    return column


def pick(parts: Sequence[Column], which: Ints, rows: Ints) -> Column:
    """Returns row `rows[i]` of `parts[which[i]]`. Parts of different kinds are combined row by row."""
    if any(isinstance(part, Vectors) for part in parts):
        parts = [_as_vectors(part) for part in parts]
    first = parts[0]
    if all(part.kind == first.kind for part in parts[1:]):
        return first.picked(parts, which, rows)
    if lazy := next((part for part in parts if part.is_lazy), None):
        return lazy.picked(parts, which, rows)
    stackable = all(part.stackable for part in parts if isinstance(part, Values))
    loose = [Values(with_numpy_rows(part).rows(), stackable, part.python_numbers) for part in parts]
    return loose[0].picked(loose, which, rows)


def merge(tables: Sequence[Table], places: Sequence[Ints]) -> Table:
    """Returns one table in which the rows of `tables[t]` stand at the rising indices `places[t]`."""
    if len(tables) == 1:
        return tables[0]
    sizes = np.array([len(indices) for indices in places])
    which, rows = np.empty((2, sizes.sum()), np.int64)
    joined = np.concatenate(places)
    which[joined] = np.repeat(np.arange(len(tables)), sizes)
    rows[joined] = np.arange(len(joined)) - np.repeat(cumulative(sizes)[:-1], sizes)
    return {name: pick([table[name] for table in tables], which, rows) for name in tables[0]}


def absent(rows: int) -> Column:
    return Values([ABSENT] * rows)


def _as_vectors(column: Column) -> Column:
    if not (isinstance(column, Dense) and column.values.ndim == 2):
        return column
    rows, width = column.values.shape
    return Vectors(column.values.reshape(-1), np.full(rows, width), column.python_numbers)


def _as_python(rows: list[Any], flags: Flags) -> list[Any]:
    if flags is False:
        return rows
    pairs = zip(rows, np.broadcast_to(flags, len(rows)).tolist(), strict=True)
    return [row.tolist() if flag and isinstance(row, np.ndarray | np.generic) else row for row, flag in pairs]


def _picked_flags(parts: Sequence[Column], which: Ints, rows: Ints) -> Flags:
    first = parts[0].python_numbers
    if isinstance(first, bool) and all(part.python_numbers is first for part in parts):
        return first
    flags: np.ndarray = np.array([part.python_numbers is True for part in parts])[which]
    for number, part in enumerate(parts):
        if not isinstance(part.python_numbers, bool):
            flags[which == number] = part.python_numbers[rows[which == number]]
    return flags


# Stacking Python values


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


def stack(values: list[Any]) -> Any:
    """Returns an array if all values are numbers, or all are arrays; otherwise the list as it is."""
    if not values:
        return values
    if isinstance(values[0], _NUMBERS):
        numbers = _numbers(values)
        return values if numbers is None else numbers
    is_foreign = are_foreign_floats(values)
    arrays = values if is_foreign else as_arrays(values)
    if arrays is None:
        return values
    for row, array in enumerate(arrays):
        if array.shape != arrays[0].shape:
            raise unequal_shapes(row, tuple(array.shape), tuple(arrays[0].shape))
    return sys.modules["torch"].stack(arrays) if is_foreign and is_tensor(values[0]) else np.stack(arrays)


def is_tensor(value: Any) -> bool:
    return hasattr(value, "__torch_function__")


def are_foreign_floats(values: list[Any]) -> bool:
    """Tells whether the values are arrays or tensors of one float type that NumPy lacks, such as bfloat16."""
    dtype = getattr(values[0], "dtype", None)
    if dtype is None or getattr(dtype, "isbuiltin", 0) == 1 or not _FOREIGN_FLOAT.search(str(dtype)):
        return False
    return all(type(getattr(value, "dtype", None)) is type(dtype) and value.dtype == dtype for value in values)


def as_arrays(values: list[Any]) -> list[np.ndarray] | None:
    """Returns the values as arrays of one dtype, or None if any is not an array or would change on the way."""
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
    """Returns a numeric array, tensor, or list of numbers (nested or not) as an array. None for anything else."""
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
    """Returns whether `np.asarray` would turn nulls into numbers, as it does for masked and Arrow arrays."""
    if type(array) is np.ndarray:
        return False
    nulls = getattr(array, "null_count", 0)
    return bool(nulls() if callable(nulls) else nulls) or bool(np.ma.is_masked(array))


def copied(value: Any) -> Any:
    """Returns a value with its containers, arrays and tensors copied. `copy.deepcopy` takes far longer."""
    if (kind := type(value)) in _SCALARS:
        return value
    if kind is list or kind is tuple:
        return value[:] if _SCALARS.issuperset(map(type, value)) else kind(map(copied, value))
    if kind is dict:
        return {key: copied(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | set | bytearray):
        return value.copy()
    return value.clone() if is_tensor(value) else value


def size_of(value: Any) -> int:
    """Returns about how much memory a batch takes."""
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
    """Returns the values as an array, or None unless all are numbers that one dtype holds exactly."""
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
