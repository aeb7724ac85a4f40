"""Sources with no files: counted ids, arrays, and objects that can be indexed."""

import contextlib
import math
import os
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np

from feedline._lazy import cached_property
from feedline._locks import ProcessLock
from feedline.errors import ConfigError, DataError, error_for_row
from feedline.formats.columns import (
    ABSENT,
    Column,
    Dense,
    Table,
    Values,
    are_foreign_floats,
    copied,
    has_nulls,
    is_tensor,
    size_of,
)
from feedline.formats.source import Shape, Source, checksum_of, spread
from feedline.native import Ints
from feedline.order.keys import digest, digest_of_value
from feedline.order.layout import Layout

_MOST_BLOCKS = _SMALLEST_BLOCK = 2**16  # of a range, by default
_PROBES, _PROBED_COLUMNS = 4, 8
_CHECKED_BYTES, _CHECKED_ROWS = 16 << 20, 1024  # of each column
_LARGEST_LOADED = 16 << 20  # bytes of an array on disk


class RangeSource(Source):
    """The column `id`, which counts the rows and is stored nowhere."""

    format = name = "range"
    columns = ("id",)

    def __init__(self, rows: int, block_size: int | None) -> None:
        self.layout = Layout.even(rows, block_size or max(_SMALLEST_BLOCK, -(-rows // _MOST_BLOCKS)))

    def read(self, rows: Ints, columns: Sequence[str]) -> Table:
        return {"id": Dense(rows.copy(), python_numbers=True)}

    def fingerprint(self) -> list[str | None]:
        return []

    def cache_key(self) -> str:
        return "range"


class ArraySource(Source):
    """Equally long arrays or lists in memory."""

    format = name = "arrays"
    in_memory = True

    def __init__(self, arrays: Mapping[str, Any]) -> None:
        if not isinstance(arrays, Mapping) or not arrays or not all(isinstance(n, str) for n in arrays):
            raise ConfigError("from_arrays takes a dict of column names to arrays or lists, with one at least.")
        self.arrays = {name: _as_column(name, values) for name, values in arrays.items()}
        lengths = {name: len(values) for name, values in self.arrays.items()}
        if len(set(lengths.values())) > 1:
            raise ConfigError(f"The columns must be equally long, but their lengths are {lengths}.")
        self.columns = tuple(arrays)
        self._arrow_types = [values.type for values in arrays.values() if hasattr(values, "to_pylist")]
        self.layout = Layout.even(lengths[self.columns[0]])

    def read(self, rows: Ints, columns: Sequence[str]) -> Table:
        return {name: _rows_of(self.arrays[name], rows) for name in columns}

    def shapes(self) -> set[Shape]:
        return {(name, None if isinstance(values, list) else values.shape[1:]) for name, values in self.arrays.items()}

    def arrow_types(self) -> list[Any]:
        return self._arrow_types

    def checksum(self) -> str:
        columns = [self.arrays[name] for name in sorted(self.arrays)]
        held_as = [str(getattr(column, "dtype", "list")) for column in columns]
        return checksum_of(held_as, *map(_digest_of_column, columns))

    def cache_key(self) -> str:
        return self._digest

    @cached_property
    def _digest(self) -> str:
        held = {name: _digests(each) if isinstance(each, _OnDisk) else each for name, each in self.arrays.items()}
        return digest_of_value(held, size=16)

    def largest_rows(self) -> int:
        return sum(size_of(values[:1]) for values in self.arrays.values())


class _OnDisk:
    """An array of h5py, zarr or the like, of which only the rows that are asked for are read."""

    def __init__(self, name: str, array: Any) -> None:
        self._name, self._array, self.shape, self.dtype = name, array, tuple(array.shape), np.dtype(array.dtype)
        self.nbytes = math.prod(self.shape) * self.dtype.itemsize

    def __len__(self) -> int:
        return int(self.shape[0])

    def __getitem__(self, rows: Ints | slice) -> np.ndarray:
        wanted = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else rows
        out = np.empty((len(wanted), *self.shape[1:]), self.dtype)
        # Slices are the one kind of index that all such arrays take, in any order.
        runs = [*np.flatnonzero(np.diff(wanted, prepend=-2) != 1).tolist(), len(wanted)]
        for start, stop in pairwise(runs):
            first = int(wanted[start])
            try:
                out[start:stop] = self._array[first : first + stop - start]
            except Exception as error:
                problem = f"{type(error).__name__}: {error}"
                raise DataError(f"Cannot read row {first} of {self._name!r}. Is its file open? {problem}") from error
        return out

    def __reduce__(self) -> tuple[Any, ...]:
        if type(self._array).__module__.startswith("h5py"):  # its objects do not pickle
            return _reopened, (self._name, os.path.abspath(self._array.file.filename), self._array.name)
        return _OnDisk, (self._name, self._array)


def _reopened(name: str, path: str, key: str) -> _OnDisk:
    import h5py

    return _OnDisk(name, h5py.File(path, "r")[key])


_Held = np.ndarray | list[Any] | _OnDisk


def _as_column(name: str, values: Any) -> _Held:
    is_chunked = hasattr(values, "chunks") and getattr(getattr(values, "dtype", None), "kind", "O") in "biufcmM"
    if is_chunked and (on_disk := _OnDisk(name, values)).nbytes > _LARGEST_LOADED:
        return on_disk
    if is_tensor(values) and values.ndim and are_foreign_floats([values]):
        return list(values)
    if hasattr(values, "to_pylist"):  # Arrow
        values = values.to_pylist()
    elif hasattr(values, "tolist") and (has_nulls(values) or _is_nullable(values)):
        values = values.tolist()
    if hasattr(values, "__array__"):
        try:
            array = np.asarray(values)
        except (TypeError, RuntimeError) as error:
            raise ConfigError(f"Column {name!r} cannot be held as a NumPy array: {error}") from error
        if array.ndim:
            is_numeric = array.dtype.kind in "biufcmM"
            return array if is_numeric else list(array if are_foreign_floats([array]) else array.tolist())
    if not isinstance(values, Sequence) or isinstance(values, str | bytes):
        raise ConfigError(f"Column {name!r} must be an array or a list, not {type(values).__name__}.")
    return list(values)


def _digest_of_column(column: _Held) -> str:
    """Returns a digest of a column, or of evenly spread rows if it is large. A large array may be a mapped file."""
    step = size_of(column) // _CHECKED_BYTES + 1
    rows = column[:: 1 if step == 1 else max(step, len(column) // _CHECKED_ROWS)]
    if isinstance(rows, list):
        with contextlib.suppress(TypeError, ValueError, OverflowError):  # it is far quicker, but takes only plain data
            return digest(msgspec.msgpack.encode(rows, order="deterministic"))
    return digest_of_value(rows)


def _digests(column: _OnDisk) -> list[str]:
    """Returns digests that cover all of a column, which is read a part at a time."""
    size = len(column) * _LARGEST_LOADED // column.nbytes + 1
    return [digest_of_value(column[start : start + size]) for start in range(0, len(column), size)]


def _is_nullable(values: Any) -> bool:
    """Returns whether this is a pandas column of a nullable dtype, whose nulls NumPy would make NaN."""
    return hasattr(getattr(values, "dtype", None), "na_value")


def _rows_of(column: _Held, rows: Ints) -> Column:
    if isinstance(column, list):
        values = [column[row] for row in rows.tolist()]
        return Values([value.copy() if _holds_tokens(value) else copied(value) for value in values])
    return Dense(column[rows].astype(column.dtype.newbyteorder("="), copy=False))


def _holds_tokens(value: Any) -> bool:
    """Judges a list by its ends, since tokens are too many to look at each."""
    return type(value) is list and bool(value) and type(value[0]) is type(value[-1]) is int


class ObjectSource(Source):
    """Wraps anything with `__len__` and `__getitem__`, which need not be safe across threads."""

    format = "source"
    reads_in_order = True

    def __init__(self, source: Any, block_size: int | None) -> None:
        if not (hasattr(source, "__len__") and hasattr(source, "__getitem__")) or isinstance(source, str):
            raise ConfigError(
                f"from_source needs an object with __len__ and __getitem__, not a {type(source).__name__}. "
                "For a path use fl.open; for a generator, make a list of it."
            )
        self.source, self.name = source, type(source).__name__
        self.layout = Layout.even(len(source), block_size)
        self._lock = ProcessLock()

    @cached_property
    def columns(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(self._row(0)) if self.layout.rows else ()

    def shapes(self) -> set[Shape]:
        return {(name, None) for name in self.columns}

    def arrow_types(self) -> list[Any]:
        """A Hugging Face dataset has them in its features."""
        schema = getattr(getattr(self.source, "features", None), "arrow_schema", None)
        return [] if schema is None else list(schema.types)

    def read(self, rows: Ints, columns: Sequence[str]) -> Table:
        records, known = [], set(self.columns)
        for row in rows.tolist():
            records.append(record := self._row(row))
            if not record.keys() <= known:
                raise DataError(
                    f"Row {row} of {self.name} has the columns {list(record)}, but row 0 has only "
                    f"{list(self.columns)}. Give row 0 every column, with None where it has no value."
                )
        return {name: Values([record.get(name, ABSENT) for record in records]) for name in columns}

    def fingerprint(self) -> list[str | None]:
        """Reads each row several times, to leave out the columns that are augmented at random."""
        try:
            rows = [[self._row(row) for _ in range(_PROBES)] for row in spread(self.layout.rows, _PROBES)]
        except DataError:
            return [None]
        readings = [
            {digest_of_value([row[turn].get(name) for row in rows], size=4) for turn in range(_PROBES)}
            for name in sorted(self.columns, key=str)[:_PROBED_COLUMNS]
        ]
        return [digests.pop() if len(digests) == 1 else None for digests in readings]

    def schema(self) -> list[str]:
        return sorted(map(str, self.columns))

    def _row(self, row: int) -> Mapping[str, Any]:
        try:
            with self._lock:
                value = self.source[row]
        except Exception as error:
            raise error_for_row(f"Cannot read row {row} of {self.name}", error) from error
        if isinstance(value, Mapping):
            return value
        if isinstance(value, tuple):
            return dict(zip(getattr(value, "_fields", map(str, range(len(value)))), value, strict=True))
        return {"value": value}
