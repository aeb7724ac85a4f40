"""From columns to the bytes of MDS rows. Numbers and arrays take no Python call for each row."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from feedline import native
from feedline.formats.columns import Dense, RowProblem, Values, Vectors
from feedline.formats.mds.rows import DTYPES, Fixed, Shaped, parse_encoding
from feedline.native import DTYPE_IN_ROW, Bytes, Ints
from feedline.order.keys import as_bytes
from feedline.order.layout import cumulative
from feedline.storage.recycling import new_array
from feedline.writing.format import Rows
from feedline.writing.mds.objects import encode_each
from feedline.writing.values import Plain, array_in, cast, described

_DTYPE_BYTES = {dtype.name: byte for byte, dtype in DTYPES.items()}


class Spans(NamedTuple):
    """A run of bytes for each row."""

    data: Bytes
    starts: Ints
    lengths: Ints

    @classmethod
    def end_to_end(cls, data: np.ndarray, lengths: Ints) -> "Spans":
        return cls(as_bytes(data), cumulative(lengths)[:-1], lengths)

    @classmethod
    def of_stack(cls, values: np.ndarray) -> "Spans":
        return cls.end_to_end(values, np.full(len(values), values[:1].nbytes))

    @classmethod
    def of_each(cls, fields: Sequence[bytes]) -> "Spans":
        lengths = np.fromiter(map(len, fields), np.int64, len(fields))
        return cls.end_to_end(np.frombuffer(b"".join(fields), np.uint8), lengths)


Field = list[Spans]
"""A column's bytes, such as the headers of its arrays and then their values."""


def size_of_encoding(encoding: str) -> int | None:
    parsed = parse_encoding(encoding)
    return parsed.size if isinstance(parsed, Fixed) else None


def rows_from(fields: Sequence[Field], encodings: Sequence[str]) -> Rows:
    """A row is the size of each field that varies in size, and then all the fields."""
    pairs = zip(fields, encodings, strict=True)
    varying = [sum(spans.lengths for spans in field) for field, each in pairs if size_of_encoding(each) is None]
    pieces = [Spans.of_stack(np.stack(varying, axis=1).astype("<u4"))] if varying else []
    pieces += [spans for field in fields for spans in field]
    sizes = np.sum([spans.lengths for spans in pieces], axis=0)
    if len(pieces) == 1:
        return Rows(pieces[0].data, sizes)
    bounds = cumulative(sizes)
    data, targets, which = new_array((int(bounds[-1]),), np.uint8), bounds[:-1], np.zeros_like(sizes)
    for spans in pieces:
        native.gather((spans.data,), which, spans.starts, spans.lengths, data, targets)
        targets = targets + spans.lengths
    return Rows(data, sizes)


def field_of(column: Plain, encoding: str) -> Field:
    """Raises RowProblem for a value that the encoding cannot hold."""
    match parse_encoding(encoding):
        case Fixed(dtype, shape):
            return [Spans.of_stack(_stacked(column, dtype, shape, encoding))]
        case Shaped(dtype_byte):
            return _arrays(column, None if dtype_byte == DTYPE_IN_ROW else DTYPES[dtype_byte], encoding)
    if encoding == "json" and isinstance(column, Dense) and column.values.dtype == bool and column.values.ndim == 1:
        starts, lengths = np.where(column.values, 5, 0), np.where(column.values, 4, 5)
        return [Spans(np.frombuffer(b"falsetrue", np.uint8), starts, lengths)]
    return [Spans.of_each(encode_each(column.values if isinstance(column, Values) else column.rows(), encoding))]


def _stacked(column: Plain, dtype: np.dtype, shape: tuple[int, ...], encoding: str) -> np.ndarray:
    if isinstance(column, Dense) and column.values.shape[1:] == shape:
        return cast(column.values, dtype)
    if isinstance(column, Vectors) and len(shape) == 1 and (column.lengths == shape[0]).all():
        return cast(column.values.reshape(-1, *shape), dtype)
    arrays = []
    for row, value in enumerate(column.rows()):
        array = _number_or_array(value)
        if array is None or array.shape != shape:
            raise _unfit(row, value, encoding)
        arrays.append(cast(array, dtype, row=row))
    return np.stack(arrays)


def _number_or_array(value: Any) -> np.ndarray | None:
    return array_in(np.asarray(value) if isinstance(value, int | float) else value)


def _arrays(column: Plain, dtype: np.dtype | None, encoding: str) -> Field:
    if isinstance(column, Vectors):
        values = cast(column.values, dtype or _stored_dtype(column.values), column.lengths)
        headers = _headers(column.lengths[:, None], None if dtype else values.dtype)
        return [headers, Spans.end_to_end(values, column.lengths * values.itemsize)]
    if isinstance(column, Dense) and column.values.ndim > 1:
        values = cast(column.values, dtype or _stored_dtype(column.values))
        shapes = np.tile(values.shape[1:], (len(values), 1))
        return [_headers(shapes, None if dtype else values.dtype), Spans.of_stack(values)]
    fields = []
    for row, value in enumerate(column.rows()):
        if (array := array_in(value)) is None or not array.ndim:
            raise _unfit(row, value, encoding)
        array = cast(array, dtype or _stored_dtype(array), row=row)
        header = _headers(np.array([array.shape]), None if dtype else array.dtype)
        fields.append(header.data[: header.lengths[0]].tobytes() + array.tobytes())
    return [Spans.of_each(fields)]


def _stored_dtype(values: np.ndarray) -> np.dtype:
    """The array's own, or uint8 for booleans, which MDS lacks."""
    return DTYPES[_DTYPE_BYTES.get(values.dtype.name, _DTYPE_BYTES["uint8"])]


def _headers(shapes: Ints, dtype: np.dtype | None) -> Spans:
    """Each array's header: its dtype's byte if given, a byte of `ndim << 2 | width`, and its dimensions.

    A dimension takes `1 << width` bytes, the fewest that hold all those of its row.
    """
    (count, ndim), at = shapes.shape, int(dtype is not None)
    widths = np.searchsorted([2**8, 2**16, 2**32], shapes.max(axis=1), "right")
    table = np.zeros((count, at + 1 + 8 * ndim), np.uint8)
    if dtype is not None:
        table[:, 0] = _DTYPE_BYTES[dtype.name]
    table[:, at] = ndim << 2 | widths
    for width in range(int(widths.min()), int(widths.max()) + 1):
        rows, size = widths == width, ndim << width
        table[rows, at + 1 : at + 1 + size] = as_bytes(shapes[rows].astype(f"<u{1 << width}")).reshape(-1, size)
    return Spans(table.reshape(-1), np.arange(count) * table.shape[1], at + 1 + (ndim << widths))


def _unfit(row: int, value: Any, encoding: str) -> RowProblem:
    return RowProblem(row, f"the encoding {encoding!r} cannot hold {described(value)}. Name another encoding, or none")
