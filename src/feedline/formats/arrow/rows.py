"""Turning rows of Arrow data into columns: from pyarrow's arrays, or straight from the buffers with `Gather`.

It avoids pyarrow's own conversions to and from NumPy, which import pandas.
"""

from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from feedline.errors import DataError, RowError
from feedline.formats.arrow.index import LENGTH, TEXT, TEXT_SIZE, VALIDITY, VALUES, ArrayNode
from feedline.formats.arrow.types import (
    LIST_TYPES,
    Decoder,
    MediaDecoder,
    cast,
    describe_type,
    has_text_views,
    numbers_in,
)
from feedline.formats.columns import Column, Dense, Table, Values, Vectors, pick
from feedline.formats.media import Media
from feedline.native import Bytes, Ints
from feedline.order.grouping import groups
from feedline.order.layout import cumulative
from feedline.storage.recycling import new_array

Fetch = Callable[[Ints, Ints], Bytes]
"""The bytes at these starts and lengths, end to end. `Gather` asks for one span for each row."""

ListLengths = dict[int, Ints]
"""By node and record batch, the length that all lists share, or else _UNEVEN or _UNCHECKED. Reads fill it in."""

_UNEVEN, _UNCHECKED = -1, -2
_CHECKED_PER_READ = 1 << 18  # the most offsets that one read checks
_WORTH_CHECKING = 64  # the fewest rows in a read that checks any


# From arrays to columns


class BadValue(RowError):
    """Value number `item` of an array does not decode. The source knows its file and row, and should say so."""

    def __init__(self, reason: str, item: int = 0) -> None:
        super().__init__(reason)
        self.item = item


def to_table(table: pa.Table) -> Table:
    """Returns a table's rows as columns. Raises BadValue."""
    return {name: to_column(table[name]) for name in table.column_names}


def to_column(array: pa.Array | pa.ChunkedArray, decode: Decoder | None = None) -> Column:
    """Returns the array's rows, in writable memory that nothing else refers to. Raises BadValue.

    Nulls and uneven shapes are kept row by row, so that they affect only the batches that hold them.
    """
    chunks = [plain_array(chunk) for chunk in (array.chunks if isinstance(array, pa.ChunkedArray) else [array])]
    numeric = numbers_in(array.type)
    if decode or not numeric:
        values = _decode_each(decode, _objects(chunks)) if decode else _objects(chunks)
        return Media(values) if isinstance(decode, MediaDecoder) else Values(values, stackable=False)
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
    """Returns row `rows[i]` of `array_of(which[i])`, for any type. Raises BadValue.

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
    """Returns the stored numbers, with anything at all where there are nulls. Only booleans are copied."""
    dtype, data = np.dtype(describe_type(numbers.type)), numbers.buffers()[1]
    if not len(numbers):
        return np.empty(0, dtype)
    if dtype.kind == "b":
        return _unpacked(data, numbers.offset, len(numbers))
    return np.frombuffer(data, dtype, len(numbers), numbers.offset * dtype.itemsize)


def validity(array: pa.Array) -> np.ndarray:
    """Returns whether each row is not null, from the array's bitmap."""
    if not array.null_count:
        return np.ones(len(array), bool)
    return _unpacked(array.buffers()[0], array.offset, len(array))


def plain_array(array: pa.Array) -> pa.Array:
    """Returns the values that an extension or a dictionary stands for.

    UUIDs stay, since pyarrow gives them as objects. So do dictionaries of views, which it can read but not expand.
    """
    if isinstance(array, pa.ExtensionArray) and array.type.extension_name != "arrow.uuid":
        return plain_array(array.storage)
    if isinstance(array, pa.DictionaryArray) and not has_text_views(array.type):
        return plain_array(array.dictionary_decode())
    return array


def leaves(array: pa.Array) -> pa.Array:
    """Returns the innermost values of lists of any depth."""
    return leaves(_items(array)) if isinstance(array.type, LIST_TYPES) else array


def list_lengths(lists: pa.Array) -> Ints:
    """Returns the length of each list, with 0 for a null."""
    if isinstance(lists, pa.ListArray | pa.LargeListArray) and len(lists) and not lists.null_count:
        return np.diff(to_numpy(lists.offsets)).astype(np.int64)
    if isinstance(lists, pa.FixedSizeListArray) and not lists.null_count:
        return np.full(len(lists), lists.type.list_size)
    return np.where(validity(lists), to_numpy(lists.value_lengths()), 0).astype(np.int64)


def has_nulls(array: pa.Array) -> bool:
    """Returns whether an array has a null, at any depth of lists."""
    return bool(array.null_count) or (isinstance(array.type, LIST_TYPES) and has_nulls(_items(array)))


def _items(lists: pa.Array) -> pa.Array:
    """Returns the items of all lists that are not null.

    `flatten` comes last, as it imports pyarrow.compute, which is slow.
    """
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
    """Returns each row as NumPy holds it, or as a list if it is uneven or has a null in it."""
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


# Gathering rows from Arrow's buffers


class BadOffsets(Exception):
    """The offsets of row number `item` of a read are impossible."""

    def __init__(self, item: int) -> None:
        super().__init__("its offsets run backwards, or past the end of its column")
        self.item = item


class Gather:
    """Copies row `rows[i]` of record batch `batches[i]` out of Arrow's buffers, with a few native calls for all rows.

    At any depth of nesting, a row's values are consecutive in a node. So the methods pass down `starts` and `counts`,
    each with one item for each row.
    """

    def __init__(self, node_table: Ints, batches: Ints, rows: Ints, fetch: Fetch, known: ListLengths) -> None:
        self._node_table, self._batches, self._rows, self._fetch = node_table, batches, rows, fetch
        self._known, self._ones = known, np.ones(len(rows), np.int64)

    def column(self, node: ArrayNode, decode: Decoder | None) -> Column:
        """Returns the rows of one column.

        Numbers and flat lists of them are copied once, straight into NumPy. All else goes by an Arrow array.
        """
        leaf = node.children[0] if node.layout in ("list", "fixed_list") else node
        numeric = numbers_in(leaf.type) if leaf.layout == "fixed" and not decode else None
        if not numeric or self._may_be_null(node) or (leaf is not node and self._may_be_null(leaf)):
            return to_column(self._array(node, self._rows, self._ones), decode)
        dtype, _ = numeric
        if leaf is node:
            return Dense(self._fixed(node, self._rows, self._ones).view(dtype), python_numbers=True)
        counts = self._shared_lengths(node) if node.layout == "list" else self._ones * node.width
        if counts is None:
            _, starts, counts = self._children(node, self._rows, self._ones)
        else:
            starts = self._rows * counts
        return Vectors(self._fixed(leaf, starts, counts).view(dtype), counts, python_numbers=True)

    def _array(self, node: ArrayNode, starts: Ints, counts: Ints) -> pa.Array:
        """Returns a node's values as an array.

        Offsets become 64 bits wide, as a read may exceed any one record batch.
        """
        kind, total, children = node.type, int(counts.sum()), None
        if node.layout == "null":
            return pa.nulls(total)
        buffers: list[np.ndarray | None] = [self._validity(node, starts, counts)]
        if node.layout == "fixed":
            buffers.append(self._fixed(node, starts, counts))
        elif node.layout == "boolean":
            buffers.append(np.packbits(self._bits(self._field(node, VALUES), starts, counts), bitorder="little"))
        elif node.layout == "text":
            lengths, starts, counts = self._children(node, starts, counts)
            buffers += [cumulative(lengths), self._fetch(self._field(node, TEXT) + starts, counts)]
            kind = pa.large_string() if kind in (pa.string(), pa.large_string()) else pa.large_binary()
        elif node.layout == "list":
            lengths, starts, counts = self._children(node, starts, counts)
            buffers.append(cumulative(lengths))
            children = [self._array(node.children[0], starts, counts)]
            kind = pa.large_list(children[0].type)
        elif node.layout == "fixed_list":
            children = [self._array(node.children[0], starts * node.width, counts * node.width)]
            kind = pa.list_(children[0].type, node.width)
        else:
            children = [self._array(child, starts, counts) for child in node.children]
            kind = pa.struct([(field.name, child.type) for field, child in zip(kind, children, strict=True)])
        wrapped = [None if buffer is None else pa.py_buffer(buffer) for buffer in buffers]
        return pa.Array.from_buffers(kind, total, wrapped, children=children)

    def _shared_lengths(self, node: ArrayNode) -> Ints | None:
        """Returns the rows' lengths if the lists of each record batch are known to share one, and otherwise None.

        Token rows often have one length. Once a record batch's offsets have shown that, they are not read again.
        """
        if (known := self._known.get(node.number)) is None:
            rows, items = self._node_table[[node.number, node.children[0].number], LENGTH]
            may_be_even = (items % np.maximum(rows, 1) == 0) & (rows <= _CHECKED_PER_READ)
            known = self._known.setdefault(node.number, np.where(may_be_even, _UNCHECKED, _UNEVEN))
        lengths: Ints = known.take(self._batches)
        if lengths.min() >= 0:
            return lengths
        if len(lengths) >= _WORTH_CHECKING and not (lengths == _UNEVEN).any():
            self._check_lengths(node, known)
        return None

    def _check_lengths(self, node: ArrayNode, known: Ints) -> None:
        """Reads all the offsets of some unchecked record batches, each in place of its first row in this read."""
        batches, items = np.unique(self._batches, return_index=True)
        sizes = self._node_table[node.number, LENGTH, batches] * (known[batches] == _UNCHECKED)
        chosen = (sizes > 0) & (np.cumsum(sizes) <= _CHECKED_PER_READ)
        items, counts = np.sort(items[chosen]), np.zeros_like(self._rows)
        counts[items] = self._field(node, LENGTH)[items]
        try:
            lengths, firsts, _ = self._children(node, np.zeros_like(counts), counts)
        except BadOffsets as error:  # only the rows that they belong to must fail
            known[self._batches[error.item]] = _UNEVEN
            return
        bounds = cumulative(counts[items])[:-1]
        shortest, longest = np.minimum.reduceat(lengths, bounds), np.maximum.reduceat(lengths, bounds)
        known[self._batches[items]] = np.where((shortest == longest) & (firsts[items] == 0), longest, _UNEVEN)

    def _field(self, node: ArrayNode, field: int) -> Ints:
        values: Ints = self._node_table[node.number, field].take(self._batches)
        return values

    def _may_be_null(self, node: ArrayNode) -> bool:
        return bool(self._field(node, VALIDITY).max() >= 0)

    def _fixed(self, node: ArrayNode, starts: Ints, counts: Ints) -> Bytes:
        return self._fetch(self._field(node, VALUES) + starts * node.width, counts * node.width)

    def _children(self, node: ArrayNode, starts: Ints, counts: Ints) -> tuple[Ints, Ints, Ints]:
        """Returns the length of each list or text, and then the start and the count of each row's items or bytes."""
        is_filled = counts > 0  # an empty array may have no offsets at all
        offset_counts = counts + is_filled
        offsets = self._fixed(node, starts, offset_counts).view(f"<i{node.width}")
        if counts is self._ones:  # the top of a column, and the usual case
            firsts, lasts = offsets.reshape(-1, 2).T.astype(np.int64, order="C")
            lengths = item_counts = lasts - firsts
            is_bad = lasts < firsts
        else:
            bounds = cumulative(offset_counts)
            first_at, last_at = bounds[:-1][is_filled], bounds[1:][is_filled] - 1
            firsts, lasts = np.zeros((2, len(counts)), np.int64)
            firsts[is_filled], lasts[is_filled] = offsets[first_at], offsets[last_at]
            lengths = np.delete(np.diff(offsets.astype(np.int64)), last_at[:-1])  # less the steps between rows
            item_counts, is_bad = lasts - firsts, lasts < firsts
            if len(lengths) and lengths.min() < 0:
                is_bad[np.repeat(np.arange(len(counts)), counts)[lengths < 0]] = True
        limits = self._field(node, TEXT_SIZE) if node.layout == "text" else self._field(node.children[0], LENGTH)
        is_bad |= (firsts < 0) | (lasts > limits)
        if is_bad.any():
            raise BadOffsets(int(is_bad.argmax()))
        return lengths, firsts, item_counts

    def _validity(self, node: ArrayNode, starts: Ints, counts: Ints) -> Bytes | None:
        bitmaps = self._field(node, VALIDITY)
        if not (has_nulls := bitmaps >= 0).any():
            return None
        valid = np.ones(int(counts.sum()), bool)
        valid[np.repeat(has_nulls, counts)] = self._bits(np.abs(bitmaps), starts * has_nulls, counts * has_nulls)
        return np.packbits(valid, bitorder="little")

    def _bits(self, bitmaps: Ints, starts: Ints, counts: Ints) -> Bytes:
        """Returns bits of a bitmap, as a byte each."""
        firsts, skipped = np.divmod(bitmaps + starts, 8)
        sizes = (skipped + counts + 7) // 8 * (counts > 0)
        bits = np.unpackbits(self._fetch(firsts, sizes), bitorder="little")
        shifts = 8 * cumulative(sizes)[:-1] + skipped - cumulative(counts)[:-1]
        wanted: Bytes = bits[np.repeat(shifts, counts) + np.arange(counts.sum())]
        return wanted
