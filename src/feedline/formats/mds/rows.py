"""Decoding the rows of MDS shards: binary ones with their encodings, and text ones."""

from __future__ import annotations

import json
import math
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from feedline import native
from feedline.formats.columns import Column, Dense, Table, Values, Vectors
from feedline.formats.mds.index import DATA, META, ShardSchema
from feedline.formats.mds.shards import ShardBytes, ShardRegions
from feedline.formats.media import ImageFile, Media, RawImage
from feedline.native import DTYPE_IN_ROW, Bytes, Ints, ReadFault, Region
from feedline.order.layout import cumulative
from feedline.storage.recycling import new_array

TEXT_TYPES: dict[str, Callable[[str], Any]] = {"str": str, "int": int, "float": float}

DTYPES = {
    8 * dtype.itemsize + "uif".index(dtype.kind): dtype
    for dtype in map(np.dtype, "<u1 <i1 <u2 <i2 <f2 <u4 <i4 <f4 <u8 <i8 <f8".split())  # noqa: SIM905
}
"""By the byte that stands for them in a row."""

_DTYPE_BYTES = {dtype.name: byte for byte, dtype in DTYPES.items()}


# Binary shards


class BinaryReader:
    """Reads the binary shards of one schema."""

    def __init__(self, schema: ShardSchema, encodings: Mapping[str, Encoding]) -> None:
        self.schema, self.encodings = schema, encodings
        self._plans: dict[tuple[str, ...], Ints] = {}

    def read(self, shards: ShardRegions, present: Ints, which: Ints, rows: Ints, names: Sequence[str]) -> Table:
        """Returns row `rows[i]` of shard `present[which[i]]`."""
        regions = shards.regions(present, which, rows, DATA)
        starts, lengths, dtypes = native.find_mds_fields(regions, which, rows, self._plan(names), len(names))
        shards.count_read(present, which, lengths)
        return {
            name: self._column(name, ShardSpans(regions, which, starts[slot], lengths[slot]), dtypes[slot])
            for slot, name in enumerate(names)
        }

    def stored_bytes(self, shards: ShardRegions, shard: int, rows: Ints, names: Sequence[str]) -> list[bytes]:
        which = np.zeros(len(rows), np.int64)
        regions = shards.regions(np.array([shard]), which, rows, DATA)
        starts, lengths, _ = native.find_mds_fields(regions, which, rows, self._plan(names), len(names))
        return [
            field for span in zip(starts, lengths, strict=True) for field in ShardSpans(regions, which, *span).each()
        ]

    def _plan(self, names: Sequence[str]) -> Ints:
        key = tuple(names)
        if key not in self._plans:
            encodings = [self.encodings.get(name) for name in self.schema.names]
            sizes = [-1 if size is None else size for size in self.schema.sizes]
            slots = [key.index(name) if name in key else -1 for name in self.schema.names]
            arrays = [encoding.dtype_byte if isinstance(encoding, Shaped) else 0 for encoding in encodings]
            self._plans[key] = np.array([sizes, slots, arrays], np.int64)
        return self._plans[key]

    def _column(self, name: str, spans: ShardSpans, dtypes: Bytes) -> Column:
        match self.encodings[name]:
            case Fixed(dtype, shape, python_numbers):
                return Dense(spans.joined().view(dtype).reshape(-1, *shape), python_numbers)
            case Shaped() as encoding:
                return _arrays(name, encoding, spans, dtypes)
            case Bare(dtype):
                if len(uneven := np.flatnonzero(spans.lengths % dtype.itemsize)):
                    size = spans.lengths[uneven[0]]
                    reason = f"column {name!r} has {size:,} bytes, no whole number of {dtype} as dtypes= has it"
                    raise BadShardRow(int(uneven[0]), reason)
                return _vectors(spans, dtype)
            case Decoded(decode, stackable, is_image):
                values = decode_each(decode, spans.each(), f"column {name!r}")
                return Media(values) if is_image else Values(values, stackable)


def _vectors(spans: ShardSpans, dtype: np.dtype) -> Column:
    return Vectors(spans.joined().view(dtype), spans.lengths >> (dtype.itemsize.bit_length() - 1))


def _arrays(name: str, encoding: Shaped, spans: ShardSpans, dtypes: Bytes) -> Column:
    if int(dtypes[0]) in DTYPES and (dtypes == dtypes[0]).all():
        return _vectors(spans, DTYPES[int(dtypes[0])])

    def decode(found: tuple[int, bytes]) -> np.ndarray:
        dtype_byte, field = found
        if dtype_byte and dtype_byte not in DTYPES:
            raise ValueError(f"the array has the unknown dtype byte {dtype_byte}")
        return np.frombuffer(field, DTYPES[dtype_byte]).copy() if dtype_byte else encoding.decode(field)

    fields = list(zip(dtypes.tolist(), spans.each(), strict=True))
    return Values(decode_each(decode, fields, f"column {name!r}"))


# JSON, CSV, TSV and XSV shards


class TextReader:
    """Reads the text shards of one schema."""

    def __init__(self, schema: ShardSchema) -> None:
        self.schema = schema

    def read(self, shards: ShardBytes, present: Ints, which: Ints, rows: Ints, names: Sequence[str]) -> Table:
        """Returns row `rows[i]` of shard `present[which[i]]`."""
        records = decode_each(self._record, self._lines(shards, present, which, rows), "its line")
        table: Table = {}
        for name in names:
            values = [record[name] for record in records]
            if self.schema.format != "json":
                parse = TEXT_TYPES[self.schema.encodings[self.schema.names.index(name)]]
                values = decode_each(parse, values, f"column {name!r}")
            table[name] = Values(values)
        return table

    def stored_bytes(self, shards: ShardBytes, shard: int, rows: Ints, names: Sequence[str]) -> list[bytes]:
        return self._lines(shards, np.array([shard]), np.zeros(len(rows), np.int64), rows)

    def _lines(self, shards: ShardBytes, present: Ints, which: Ints, rows: Ints) -> list[bytes]:
        data, meta = (shards.regions(present, which, rows, part) for part in (DATA, META))
        try:
            offsets = ShardSpans(meta, which, 4 + 4 * rows, np.full(len(rows), 8)).joined()
        except ReadFault as fault:
            raise BadShardRow(fault.item, str(fault), META) from fault
        starts, stops = offsets.view("<u4").astype(np.int64).reshape(-1, 2).T
        for damaged, reason in (
            (stops < starts, "its offsets run backwards"),
            (stops > shards.catalog.sizes[present][which], "its offsets point past the end of the data"),
        ):
            if damaged.any():
                raise BadShardRow(int(damaged.argmax()), reason, META)
        shards.count_read(present, which, stops - starts)
        # The newline before each row comes along, to show that its offset is the start of a line.
        newline = self.schema.newline.encode()
        lead = np.minimum(starts, len(newline))
        lines = ShardSpans(data, which, starts - lead, stops - starts + lead).each()
        for item, (line, skip) in enumerate(zip(lines, lead.tolist(), strict=True)):
            if not (line[skip:].endswith(newline) and (line.startswith(newline) or not skip)):
                raise BadShardRow(item, "its offsets do not enclose a line", META)
            lines[item] = line[skip : -len(newline)]
        return lines

    def _record(self, line: bytes) -> dict[str, Any]:
        names = self.schema.names
        if self.schema.format == "json":
            record = json.loads(line)
            return {name: record[name] for name in names}
        fields = line.decode().split(self.schema.separator)
        if len(fields) != len(names):
            raise ValueError(f"it has {len(fields)} fields, not {len(names)}")
        return dict(zip(names, fields, strict=True))


# Copying fields


class BadShardRow(Exception):
    """Item `item` of a read cannot be decoded. The caller knows which file and row that is."""

    def __init__(self, item: int, reason: str, part: int = 0) -> None:
        super().__init__(reason)
        self.item, self.part = item, part


class ShardSpans(NamedTuple):
    """Spans of open shards, to be copied into memory of our own. Span i lies in `regions[which[i]]`."""

    regions: tuple[Region, ...]
    which: Ints
    starts: Ints
    lengths: Ints

    def joined(self) -> Bytes:
        out = new_array((int(self.lengths.sum()),), np.uint8)
        native.gather(*self, out)
        return out

    def each(self) -> list[bytes]:
        joined = self.joined().tobytes()
        return [joined[start:stop] for start, stop in pairwise(cumulative(self.lengths).tolist())]


def decode_each(decode: Callable[[Any], Any], fields: list[Any], what: str) -> list[Any]:
    values: list[Any] = []
    try:
        for field in fields:
            values.append(decode(field))
    except Exception as error:  # a pickle can raise anything
        raise BadShardRow(len(values), f"{what} does not decode ({type(error).__name__}: {error})") from error
    return values


# Encodings


@dataclass(frozen=True)
class Fixed:
    """A number, or an array whose shape the encoding gives."""

    dtype: np.dtype
    shape: tuple[int, ...] = ()
    python_numbers: bool = False

    @property
    def size(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape)


@dataclass(frozen=True)
class Shaped:
    """An array with its shape in front, and before that its dtype if `dtype_byte` is DTYPE_IN_ROW."""

    dtype_byte: int

    def decode(self, field: bytes) -> np.ndarray:
        at = int(self.dtype_byte == DTYPE_IN_ROW)
        if len(field) <= at:
            raise ValueError("the array has no header")
        if at and field[0] not in DTYPES:
            raise ValueError(f"the array has the unknown dtype byte {field[0]}")
        dtype = DTYPES[field[0] if at else self.dtype_byte]
        header = struct.Struct(f"<{field[at] >> 2}{'BHIQ'[field[at] & 3]}")
        shape, data = header.unpack_from(field, at + 1), field[at + 1 + header.size :]
        if (needed := math.prod(shape) * dtype.itemsize) != len(data):
            raise ValueError(f"its shape {shape} of {dtype} takes {needed:,} bytes, but it has {len(data):,}")
        return np.frombuffer(data, dtype).reshape(shape).copy()


@dataclass(frozen=True)
class Bare:
    """Numbers with no header, in a `bytes` column whose dtype the user has given."""

    dtype: np.dtype


@dataclass(frozen=True)
class Decoded:
    """A Python object, made from the field's bytes."""

    decode: Callable[[bytes], Any]
    stackable: bool = False
    is_image: bool = False


Encoding = Fixed | Shaped | Bare | Decoded


def parse_encoding(text: str) -> Encoding | None:
    """Returns the encoding that an index names, or None if there is no such encoding."""
    if text in _DTYPE_BYTES:
        return Fixed(DTYPES[_DTYPE_BYTES[text]])
    match text.split(":"):
        case ["ndarray"]:
            return Shaped(DTYPE_IN_ROW)
        case ["ndarray", dtype] if dtype in _DTYPE_BYTES:
            return Shaped(_DTYPE_BYTES[dtype])
        case ["ndarray", dtype, shape] if dtype in _DTYPE_BYTES:
            sizes = [size.strip() for size in shape.split(",")]
            if len(sizes) <= 31 and all(size.isdecimal() and len(size) <= 10 and int(size) for size in sizes):
                return Fixed(DTYPES[_DTYPE_BYTES[dtype]], tuple(map(int, sizes)))
    return _BY_NAME.get(text)


def _decimal(field: bytes) -> Any:
    from decimal import Decimal

    return Decimal(field.decode())


def _unpickle(field: bytes) -> Any:
    import pickle

    return pickle.loads(field)


def _items(decode: Callable[[bytes], Any], count_at: int, field: bytes) -> list[Any]:
    (count,) = struct.unpack_from("<I", field, count_at)
    first = count_at + 4 + 4 * count
    if first > len(field):
        raise ValueError(f"a list of {count:,} items cannot fit in {len(field):,} bytes")
    bounds = list(accumulate(struct.unpack_from(f"<{count}I", field, count_at + 4), initial=first))
    if bounds[-1] != len(field):
        raise ValueError("the sizes of the list's items do not add up to its length")
    return [decode(field[start:stop]) for start, stop in pairwise(bounds)]


_BY_NAME: dict[str, Encoding] = {
    "bytes": Decoded(bytes),
    "str": Decoded(bytes.decode),
    "int": Fixed(np.dtype("<i8"), python_numbers=True),
    "str_int": Decoded(int, stackable=True),
    "str_float": Decoded(float, stackable=True),
    "str_decimal": Decoded(_decimal),
    "json": Decoded(json.loads),
    "pkl": Decoded(_unpickle),
    "pil": Decoded(RawImage, is_image=True),
    "jpeg": Decoded(ImageFile, is_image=True),
    "png": Decoded(ImageFile, is_image=True),
    "jpeg_array": Decoded(partial(_items, ImageFile, 0), is_image=True),
    "jpegarray": Decoded(partial(_items, ImageFile, 0), is_image=True),
    "list[pil]": Decoded(partial(_items, RawImage, 4), is_image=True),
    "list[jpeg]": Decoded(partial(_items, ImageFile, 4), is_image=True),
    "list[png]": Decoded(partial(_items, ImageFile, 4), is_image=True),
}
