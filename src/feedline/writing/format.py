"""What a format must provide in order to be written, and the handling of values that the formats share."""

import os
import secrets
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, takewhile
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from feedline.formats.columns import (
    ABSENT,
    Batched,
    Column,
    Dense,
    RowProblem,
    Values,
    Vectors,
    as_array,
    with_numpy_rows,
)
from feedline.formats.media import ImageFile, is_image
from feedline.native import Bytes, Ints

Kinds = frozenset[str]
"""A format notes these of a column's values, such as their types. They decide its encoding, and only ever grow."""

Schema = dict[str, Kinds]
"""A schema holds the kinds of values seen so far in each column."""

Encodings = dict[str, str]

StagedFile = dict[str, Any]
"""This describes a file in the work folder as JSON: its "name", its "size" and whatever its format must remember."""

PlainColumn = Dense | Vectors | Values
"""The encoders take a column as one array, an array with the rows' lengths, or else a list of objects."""


class EncodedRows(NamedTuple):
    """These are the bytes of some rows, laid end to end, with the size of each."""

    data: Bytes
    sizes: Ints


class WrittenPart(NamedTuple):
    """A part is a run of rows that has been written. It is the unit of work, and of resuming."""

    number: int
    schema: Schema
    files: list[StagedFile]


class Move(NamedTuple):
    staged: str  # in the work folder
    name: str  # in the dataset's folder


class OutputFormat(ABC):
    """An output format encodes columns as rows, stores them part by part, and then makes the dataset whole."""

    name: str
    columns: Sequence[str] | None  # to read
    parts_must_match: bool  # whether a part is written again if a later one calls for other encodings

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """Returns the options that decide the output, as JSON."""

    @abstractmethod
    def encodings(self, schema: Schema) -> Encodings:
        """Returns the encoding of each column, sorted by name."""

    @abstractmethod
    def encode(self, name: str, column: Column, known: Kinds) -> tuple[Any, Kinds]:
        """Returns a column's bytes as `join` takes them, and the known kinds with its own. It may raise RowProblem."""

    @abstractmethod
    def join(self, columns: Sequence[Any], encodings: Encodings) -> EncodedRows:
        """Joins encoded columns into rows."""

    @abstractmethod
    def store(self, chunks: Iterable[EncodedRows], encodings: Encodings, limit: int, work: str) -> Iterator[StagedFile]:
        """Writes one part."""

    @abstractmethod
    def finish(self, parts: Sequence[WrittenPart], schema: Schema, work: str, taken: Collection[str]) -> list[Move]:
        """Makes the dataset whole in the work folder. It must not look whole elsewhere before the last move."""

    @abstractmethod
    def warnings(self, schema: Schema) -> dict[str, str]:
        """Returns a warning for each column that will not be read back as it is."""


@contextmanager
def staged_file(work: str) -> Iterator[tuple[str, BinaryIO]]:
    """Opens a new file in the work folder, and syncs it on leaving.

    Its name has no suffix for a reader to go by, and is random, so a process that outlived its run can do no harm.
    """
    path = os.path.join(work, name := secrets.token_hex(8))
    with open(path, "xb") as file:
        try:
            yield name, file
            file.flush()
            os.fsync(file.fileno())
        except BaseException:
            os.unlink(path)
            raise


# Gathering a column into one array, and casting it without loss


def simplified(column: Column) -> PlainColumn:
    """Returns the column as one array if its values allow that, so that they can be encoded in bulk."""
    if isinstance(column, Dense | Vectors) and _is_storable(column.values.dtype):
        return column
    if isinstance(column, Batched) and getattr(column, "width", None) and isinstance(column.inner, Vectors):
        return Dense(column.batches([0, len(column.inner.lengths)])[0])  # padded to one length
    values = rows_of(with_numpy_rows(column))
    return _in_bulk(values) or Values(values)


def rows_of(column: Column) -> list[Any]:
    return [None if value is ABSENT else value for value in column.rows()]


def array_in(value: Any) -> np.ndarray | None:
    """Returns an array, a tensor or a list of numbers as an array, and anything else as None.

    Python's booleans are no numbers here: JSON keeps them as they are.
    """
    if isinstance(value, list | tuple) and _has_booleans(value):
        return None
    array = as_array(value)
    return array if array is not None and _is_storable(array.dtype) else None


def narrowest(values: np.ndarray, dtypes: tuple[str, ...]) -> str:
    """Returns the first of the dtypes that holds these integers, or else the last."""
    low, high = int(values.min(initial=0)), int(values.max(initial=0))
    return next((name for name in dtypes if np.iinfo(name).min <= low and high <= np.iinfo(name).max), dtypes[-1])


def cast(values: np.ndarray, dtype: np.dtype, lengths: Ints | None = None, row: int | None = None) -> np.ndarray:
    """Casts values, or raises RowProblem if any would change, except that floats may be rounded.

    `lengths` or `row` say which rows the values are in.
    """
    if values.dtype == dtype:
        return values
    with np.errstate(all="ignore"):
        result = values.astype(dtype)
        if dtype.kind == "f":
            changed = np.isinf(result) & np.isfinite(values)
            if values.dtype.kind in "iu":
                changed |= result.astype(values.dtype) != values
        elif np.can_cast(values.dtype, dtype):
            return result
        else:
            changed = (result != values) | ((result < 0) != (values < 0))
    if not changed.any():
        return result
    at = int(changed.argmax())
    if row is None:
        row = at // values[0].size if lengths is None else int(np.searchsorted(np.cumsum(lengths), at, "right"))
    raise RowProblem(row, f"{values.flat[at]} does not fit in {dtype.name}. Name a wider type, or none")


def described(value: Any) -> str:
    if value is None:
        return "a null"
    if isinstance(value, ImageFile):
        return "an image"
    if is_image(value):
        return f"an image of mode {value.mode}"
    if isinstance(value, Mapping) and not all(isinstance(key, str) for key in value):
        return "a dict with keys that are not strings"
    shape = getattr(value, "shape", None)
    return f"an array of shape {tuple(shape)}" if shape else f"a value of type {type(value).__name__}"


def _in_bulk(values: list[Any]) -> Dense | Vectors | None:
    """Gathers values into one array if they are numbers or arrays, all of one type."""
    kind, *others = set(map(type, values))
    if others or kind is str:
        return None
    if kind in (int, float, bool) or issubclass(kind, np.number | np.bool_):
        array = np.array(values)
        is_exact = _is_storable(array.dtype) and (kind is not int or array.dtype == np.int64)
        return Dense(array, python_numbers=kind is int) if is_exact else None
    if kind is list and (flat := _of_flat_lists(values)):
        return flat
    arrays = values if kind is np.ndarray else list(takewhile(lambda array: array is not None, map(array_in, values)))
    return _of_arrays(arrays, are_lists=kind is list) if len(arrays) == len(values) else None


def _of_flat_lists(lists: list[list[Any]]) -> Vectors | None:
    """Gathers flat lists of numbers, such as tokenizers give, into one array."""
    if (kinds := set(map(type, chain.from_iterable(lists)))) not in ({int}, {float}):
        return None
    lengths = np.fromiter(map(len, lists), np.int64, len(lists))
    try:
        numbers = np.fromiter(chain.from_iterable(lists), np.int64 if int in kinds else np.float64, lengths.sum())
    except OverflowError:
        return None
    return Vectors(numbers, lengths)


def _of_arrays(arrays: list[Any], are_lists: bool) -> Dense | Vectors | None:
    """Gathers arrays of one dtype into one. Lists never count as having one shape, and an empty one has no dtype."""
    dtypes = {array.dtype for array in arrays if array.size or not are_lists}
    shapes = {array.shape for array in arrays}
    if len(dtypes) != 1 or not _is_storable(*dtypes):
        return None
    if len(shapes) == 1 and not are_lists:
        return Dense(np.array(arrays))
    if all(len(shape) == 1 for shape in shapes):
        joined = np.concatenate([array for array in arrays if array.size] or arrays)
        return Vectors(joined, np.fromiter(map(len, arrays), np.int64, len(arrays)))
    return None


def _is_storable(dtype: np.dtype) -> bool:
    return dtype.kind in "biuf" and dtype.itemsize <= 8


def _has_booleans(items: list[Any] | tuple[Any, ...]) -> bool:
    kinds = set(map(type, items))
    return bool in kinds or (kinds <= {list, tuple} and any(map(_has_booleans, items)))
