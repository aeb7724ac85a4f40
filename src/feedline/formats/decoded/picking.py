"""Picking rows from many decoded blocks at once."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from feedline import native
from feedline.formats.arrow.convert import (
    has_nulls,
    int64_array,
    leaves,
    list_lengths,
    plain_array,
    to_column,
    to_numpy,
    validity,
)
from feedline.formats.arrow.features import Decoder
from feedline.formats.arrow.schemas import cast, numbers_in, text_type
from feedline.formats.columns import Column, Dense, Vectors
from feedline.native import Bytes, Ints
from feedline.order.grouping import groups
from feedline.order.keys import as_bytes
from feedline.order.layout import cumulative
from feedline.storage.recycling import new_array

_NULL = -1  # in place of a length


class BlockColumn(NamedTuple):
    """A column of one block. With `data`, rows are copied by one native call for all blocks, and else by Arrow."""

    array: pa.Array
    data: Bytes | None = None  # the numbers or the text, end to end
    spans: Bytes | None = None  # each row's start and length in `data` as two int64, unless all rows have one size
    extra_size: int = 0  # the bytes of those two that are not views of the array

    @property
    def size(self) -> int:
        return int(self.array.get_total_buffer_size()) + self.extra_size


def block_column(array: pa.Array, kind: pa.DataType) -> BlockColumn:
    """`kind` is the column's joint type. Values are not copied, so an array that is mapped stays so."""
    if text := text_type(kind):
        return _text_column(array.storage if isinstance(array, pa.ExtensionArray) else array, text)
    array, numeric = cast(array, kind), numbers_in(kind)
    if not numeric:
        return BlockColumn(array)
    (dtype, shape), plain = numeric, plain_array(array)
    is_flat_list = shape == (-1,)
    if (-1 in shape and not is_flat_list) or has_nulls(plain):
        return BlockColumn(array)
    data = as_bytes(to_numpy(leaves(plain)))
    copied = len(data) if dtype.kind == "b" else 0
    if not is_flat_list:
        return BlockColumn(array, data, None, copied)
    lengths = list_lengths(plain) * dtype.itemsize
    spans = _spans(cumulative(lengths)[:-1], lengths)
    return BlockColumn(array, data, spans, copied + len(spans))


def pick_rows(
    parts: Sequence[BlockColumn], which: Ints, rows: Ints, kind: pa.DataType, decode: Decoder | None
) -> Column:
    """Row `rows[i]` of `parts[which[i]]`. Raises BadValue."""
    if text := text_type(kind):
        return to_column(_text_array(*_gather_spans(parts, which, rows), text), decode)
    numeric = numbers_in(kind)
    if not numeric or any(part.data is None for part in parts):
        return to_column(_take_joined(parts, which, rows), decode)
    dtype, shape = numeric
    if shape == (-1,):
        data, lengths = _gather_spans(parts, which, rows)
        return Vectors(data.view(dtype), lengths // dtype.itemsize, python_numbers=True)
    return Dense(_gather_equal([part.data for part in parts], which, rows, shape, dtype), python_numbers=True)


def _text_column(array: pa.Array, text: pa.DataType) -> BlockColumn:
    """A dictionary is not expanded: a long value that many rows share is held once."""
    is_coded = isinstance(array, pa.DictionaryArray) and len(array.dictionary) > 0 and not array.dictionary.null_count
    values = array.dictionary if is_coded else array
    if values.type not in (pa.string(), pa.binary(), text):
        values = cast(values, text)
    _, offsets_buffer, data = values.buffers()
    dtype = np.dtype(np.int64 if values.type == text else np.int32)
    offsets = np.frombuffer(offsets_buffer, dtype, len(values) + 1, values.offset * dtype.itemsize).astype(np.int64)
    starts, lengths = offsets[:-1], np.diff(offsets)
    is_valid = validity(array if is_coded else values)
    if is_coded:
        codes = to_numpy(array.indices) * is_valid  # a null's code may be anything
        starts, lengths = starts[codes], lengths[codes]
    spans = _spans(starts, np.where(is_valid, lengths, _NULL))
    return BlockColumn(values, np.frombuffer(data or b"", np.uint8), spans, len(spans))


def _spans(starts: Ints, lengths: Ints) -> Bytes:
    return as_bytes(np.stack([starts, lengths], axis=1))


def _gather_equal(
    regions: list[Bytes | None], which: Ints, rows: Ints, shape: tuple[int, ...], dtype: np.dtype
) -> np.ndarray:
    """Rows that all have one shape."""
    values, width = new_array((len(rows), *shape), dtype), math.prod(shape) * dtype.itemsize
    native.gather(tuple(regions), which, rows * width, np.full(len(rows), width), as_bytes(values))
    return values


def _gather_spans(parts: Sequence[BlockColumn], which: Ints, rows: Ints) -> tuple[Bytes, Ints]:
    """The rows' bytes, end to end, and their lengths."""
    starts, lengths = _gather_equal([part.spans for part in parts], which, rows, (2,), np.dtype(np.int64)).T
    sizes = np.maximum(lengths, 0)
    data = new_array((int(sizes.sum()),), np.uint8)
    native.gather(tuple([part.data for part in parts]), which, starts, sizes, data)
    return data, lengths


def _take_joined(parts: Sequence[BlockColumn], which: Ints, rows: Ints) -> pa.Array:
    """Twice as fast as `take_column` for many blocks, and possible because joint types have no dictionary or view."""
    grouped = list(groups(which))
    arrays = [parts[part].array.take(int64_array(rows[items])) for part, items in grouped]
    if len(arrays) == 1:
        return arrays[0]
    return pa.concat_arrays(arrays).take(int64_array(np.argsort(np.concatenate([items for _, items in grouped]))))


def _text_array(data: Bytes, lengths: Ints, text: pa.DataType) -> pa.Array:
    buffers = np.packbits(lengths != _NULL, bitorder="little"), cumulative(np.maximum(lengths, 0)), data
    return pa.Array.from_buffers(text, len(lengths), [pa.py_buffer(buffer) for buffer in buffers])
