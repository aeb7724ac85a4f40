"""Arrow arrays as columns. It avoids pyarrow's own conversions to and from NumPy, which import pandas."""

from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from feedline.errors import DataError, RowError
from feedline.formats.arrow.features import Decoder
from feedline.formats.arrow.schemas import LIST_TYPES, cast, describe_type, numbers_in
from feedline.formats.columns import Column, Dense, Table, Values, Vectors, pick
from feedline.native import Ints
from feedline.order.grouping import groups
from feedline.order.layout import cumulative
from feedline.storage.recycling import new_array


class BadValue(RowError):
    """Value number `item` of an array does not decode. The source knows its file and row, and should say so."""

    def __init__(self, reason: str, item: int = 0) -> None:
        super().__init__(reason)
        self.item = item


def to_table(table: pa.Table) -> Table:
    """Raises BadValue."""
    return {name: to_column(table[name]) for name in table.column_names}


def to_column(array: pa.Array | pa.ChunkedArray, decode: Decoder | None = None) -> Column:
    """The array's rows, in writable memory that nothing else refers to. Raises BadValue.

    Nulls and uneven shapes are kept row by row, so that they affect only the batches that hold them.
    """
    chunks = [plain_array(chunk) for chunk in (array.chunks if isinstance(array, pa.ChunkedArray) else [array])]
    numeric = numbers_in(array.type)
    if decode or not numeric:
        values = _objects(chunks)
        return Values(_decode_each(decode, values) if decode else values, stackable=False)
    dtype, shape = numeric
    if not any(map(has_nulls, chunks)):
        if not shape:
            return Dense(_joined(chunks, dtype), python_numbers=True)
        if len(shape) == 1:
            return Vectors(_joined(map(_items, chunks), dtype), _joined_lengths(chunks), python_numbers=True)
        if (common := _common_shape(chunks, len(shape))) is not None:
            return Dense(_joined(map(leaves, chunks), dtype).reshape(len(array), *common), python_numbers=True)
    return Values([row for chunk in chunks for row in _rows(chunk, dtype, len(shape))], python_numbers=True)


def take_column(
    array_of: Callable[[int], pa.Array],
    which: Ints,
    rows: Ints,
    decode: Decoder | None,
    cast_to: pa.DataType | None = None,
) -> Column:
    """Row `rows[i]` of `array_of(which[i])`, for any type. Raises BadValue.

    It takes from one array at a time, since `take` on a chunked array would first join the whole of all its chunks.
    """
    chunks, items_by_array = [], []
    for number, items in groups(which):
        array = array_of(number)
        try:
            chunks.append(array.take(int64_array(rows[items])))
        except pa.ArrowNotImplementedError:  # views, for one
            chunks += [array.slice(row, 1) for row in rows[items].tolist()]
        items_by_array.append(items)
    if cast_to is not None:
        chunks = [cast(chunk, cast_to) for chunk in chunks]
    order = np.concatenate(items_by_array)
    try:
        column = to_column(pa.chunked_array(chunks), decode)
    except BadValue as error:
        raise BadValue(str(error), int(order[error.item])) from error
    return column if len(items_by_array) == 1 else pick([column], np.zeros_like(order), np.argsort(order))


def int64_array(numbers: Ints) -> pa.Array:
    data = pa.py_buffer(np.ascontiguousarray(numbers, np.int64))
    return pa.Array.from_buffers(pa.int64(), len(numbers), [None, data])


def to_numpy(numbers: pa.Array) -> np.ndarray:
    """The stored numbers, with anything at all where there are nulls. Only booleans are copied."""
    dtype, data = np.dtype(describe_type(numbers.type)), numbers.buffers()[1]
    if not len(numbers):
        return np.empty(0, dtype)
    if dtype.kind == "b":
        return _unpacked(data, numbers.offset, len(numbers))
    return np.frombuffer(data, dtype, len(numbers), numbers.offset * dtype.itemsize)


def validity(array: pa.Array) -> np.ndarray:
    """Whether each row is not null, from the array's bitmap."""
    if not array.null_count:
        return np.ones(len(array), bool)
    return _unpacked(array.buffers()[0], array.offset, len(array))


def plain_array(array: pa.Array) -> pa.Array:
    """The values that an extension or a dictionary stands for. UUIDs stay, since pyarrow gives them as objects."""
    if isinstance(array, pa.ExtensionArray) and array.type.extension_name != "arrow.uuid":
        return plain_array(array.storage)
    return plain_array(array.dictionary_decode()) if isinstance(array, pa.DictionaryArray) else array


def leaves(array: pa.Array) -> pa.Array:
    """The innermost values of lists of any depth."""
    return leaves(_items(array)) if isinstance(array.type, LIST_TYPES) else array


def list_lengths(lists: pa.Array) -> Ints:
    """0 for a null."""
    if isinstance(lists, pa.ListArray | pa.LargeListArray) and len(lists) and not lists.null_count:
        return np.diff(to_numpy(lists.offsets)).astype(np.int64)
    if isinstance(lists, pa.FixedSizeListArray) and not lists.null_count:
        return np.full(len(lists), lists.type.list_size)
    return np.where(validity(lists), to_numpy(lists.value_lengths()), 0).astype(np.int64)


def has_nulls(array: pa.Array) -> bool:
    """At any depth of lists."""
    return bool(array.null_count) or (isinstance(array.type, LIST_TYPES) and has_nulls(_items(array)))


def _items(lists: pa.Array) -> pa.Array:
    """The items of all lists that are not null. `flatten` comes last, as it imports pyarrow.compute, which is slow."""
    if isinstance(lists, pa.ListArray | pa.LargeListArray) and len(lists) and not lists.null_count:
        offsets = lists.offsets
        return plain_array(lists.values[offsets[0].as_py() : offsets[-1].as_py()])
    if isinstance(lists, pa.FixedSizeListArray) and not lists.null_count:
        size = lists.type.list_size
        return plain_array(lists.values.slice(lists.offset * size, len(lists) * size))
    return plain_array(lists.flatten())


def _unpacked(bitmap: pa.Buffer, start: int, count: int) -> np.ndarray:
    first_byte, skipped = divmod(start, 8)
    packed = np.frombuffer(bitmap, np.uint8)[first_byte:]
    return np.unpackbits(packed, count=skipped + count, bitorder="little")[skipped:].view(bool)


def _joined(chunks: Iterable[pa.Array], dtype: np.dtype) -> np.ndarray:
    views = [to_numpy(chunk) for chunk in chunks]
    joined = new_array((sum(map(len, views)),), dtype)
    return np.concatenate(views, out=joined) if views else joined


def _joined_lengths(chunks: list[pa.Array]) -> Ints:
    return np.concatenate([np.empty(0, np.int64), *map(list_lengths, chunks)])


def _common_shape(chunks: list[pa.Array], depth: int) -> list[int] | None:
    shape = []
    for _ in range(depth):
        lengths = _joined_lengths(chunks)
        shape.append(int(lengths[0]) if len(lengths) else 0)
        if (lengths != shape[-1]).any():
            return None
        chunks = [_items(chunk) for chunk in chunks]
    return shape


def _rows(array: pa.Array, dtype: np.dtype, depth: int) -> list[Any]:
    """Each row as NumPy holds it, or as a list if it is uneven or has a null in it."""
    if not depth:
        rows = list(to_numpy(array).copy())
    else:
        items, bounds = _items(array), pairwise(cumulative(list_lengths(array)).tolist())
        if depth == 1 and not items.null_count:
            values = to_numpy(items).copy()
            rows = [values[start:stop] for start, stop in bounds]
        else:
            inner = _rows(items, dtype, depth - 1)
            rows = [_stacked(inner[start:stop], dtype, depth) for start, stop in bounds]
    if array.null_count:
        for row in np.flatnonzero(~validity(array)).tolist():
            rows[row] = None
    return rows


def _stacked(items: list[Any], dtype: np.dtype, depth: int) -> Any:
    shapes = {getattr(item, "shape", None) for item in items}
    if not items:
        return np.empty((0,) * depth, dtype)
    if len(shapes) == 1 and None not in shapes:
        return np.array(items, dtype)
    return [item.tolist() if hasattr(item, "shape") else item for item in items]


def _objects(chunks: list[pa.Array]) -> list[Any]:
    try:
        return [value for chunk in chunks for value in chunk.to_pylist()]
    except (ValueError, OverflowError):  # again, one by one, to find the value at fault
        return _decode_each(lambda value: value.as_py(), [value for chunk in chunks for value in chunk])


def _decode_each(decode: Decoder, values: list[Any]) -> list[Any]:
    decoded = []
    try:
        for value in values:
            decoded.append(decode(value))
    except (ImportError, MemoryError, DataError):  # no fault of the row
        raise
    except Exception as error:
        raise BadValue(f"{type(error).__name__}: {error}", len(decoded)) from error
    return decoded
