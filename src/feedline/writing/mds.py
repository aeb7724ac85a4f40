"""Writing MDS shards and their index. Equal rows give equal bytes.

Numbers and arrays are encoded here in bulk, with no Python call for each row. The module `encodings` chooses each
column's encoding, and encodes all other values.
"""

import itertools
import json
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from feedline import native
from feedline._checks import listed
from feedline.errors import ConfigError
from feedline.formats.columns import Column, Dense, RowProblem, Values, Vectors
from feedline.formats.mds.index import INDEX_NAME
from feedline.formats.mds.rows import DTYPES, Fixed, Shaped, parse_encoding
from feedline.formats.media import Media
from feedline.native import DTYPE_IN_ROW, Bytes, Ints
from feedline.order.keys import as_bytes
from feedline.order.layout import cumulative
from feedline.storage.fetching import HASHES, new_hasher
from feedline.storage.recycling import new_array
from feedline.writing.encodings import (
    as_stored,
    change_of_type,
    encode_each,
    encoding_for,
    kinds_in,
    merge_kinds,
    no_encoding_problem,
)
from feedline.writing.format import (
    EncodedRows,
    Encodings,
    Kinds,
    Move,
    OutputFormat,
    PlainColumn,
    Schema,
    StagedFile,
    WrittenPart,
    array_in,
    cast,
    described,
    narrowest,
    rows_of,
    simplified,
    staged_file,
)

LARGEST_SHARD = 2**32 - 1  # offsets have 32 bits

_DTYPE_BYTES = {dtype.name: byte for byte, dtype in DTYPES.items()}

_LEVELS = {"br": range(12), "bz2": range(1, 10), "gz": range(10), "snappy": range(0), "zstd": range(1, 23)}
_USUAL_LEVELS = {"br": 11, "bz2": 9, "gz": 9, "snappy": 0, "zstd": 3}  # Streaming's


class RowSpans(NamedTuple):
    """This holds a run of bytes for each row."""

    data: Bytes
    starts: Ints
    lengths: Ints

    @classmethod
    def end_to_end(cls, data: np.ndarray, lengths: Ints) -> "RowSpans":
        return cls(as_bytes(data), cumulative(lengths)[:-1], lengths)

    @classmethod
    def of_stack(cls, values: np.ndarray) -> "RowSpans":
        return cls.end_to_end(values, np.full(len(values), values[:1].nbytes))

    @classmethod
    def of_each(cls, fields: Sequence[bytes]) -> "RowSpans":
        lengths = np.fromiter(map(len, fields), np.int64, len(fields))
        return cls.end_to_end(np.frombuffer(b"".join(fields), np.uint8), lengths)


Field = list[RowSpans]
"""A field is a column's bytes, such as the headers of its arrays and then their values."""


class MdsFormat(OutputFormat):
    name, columns, parts_must_match = "mds", None, True

    def __init__(self, encodings: Mapping[str, str] | None, compression: Any, hashes: Any, tokenizes: bool) -> None:
        if not isinstance(encodings, Mapping | None):
            raise ConfigError(f"encodings must be a dict such as {{'input_ids': 'ndarray:uint16'}}, not {encodings!r}.")
        self._given = dict(encodings or {})
        for name, text in self._given.items():
            if not isinstance(text, str) or parse_encoding(text) is None:
                raise ConfigError(
                    f"MDS has no encoding {text!r}, as given for column {name!r}. It has 'int', 'float32', 'str', "
                    "'bytes', 'json', 'png', 'ndarray:uint16', 'ndarray:float32:3,224,224' and the like."
                )
        self._compression, self._hashes = _checked_compression(compression), _checked_hashes(hashes)
        self._narrowed = "input_ids" if tokenizes else None  # int64 is only how tokenizers hand their ids over

    def settings(self) -> dict[str, Any]:
        return {"encodings": self._given, "compression": self._compression, "hashes": self._hashes}

    def encodings(self, schema: Schema) -> Encodings:
        """Returns each column's encoding, or "" where none holds all its parts.

        Writing those again finds the row at fault.
        """
        if unknown := [name for name in self._given if name not in schema]:
            raise ConfigError(f"encodings names {listed(unknown)}, but the columns are {listed(schema)}.")
        return {name: self._given.get(name) or encoding_for(schema[name]) or "" for name in sorted(schema)}

    def encode(self, name: str, column: Column, known: Kinds) -> tuple[Field, Kinds]:
        given = self._given.get(name)
        if isinstance(column, Media) and (given in (None, "bytes") or "jpeg" in str(given)):
            column = as_stored(column)
        if given:
            return _field_of(Values(rows_of(column)) if given in ("pkl", "json") else simplified(column), given), known
        plain = simplified(column)
        if name == self._narrowed and not isinstance(plain, Values) and plain.values.dtype == np.int64:
            plain = replace(plain, values=plain.values.astype(narrowest(plain.values, ("uint16", "int32", "int64"))))
        kinds = merge_kinds(known, kinds_in(plain))
        if (encoding := encoding_for(kinds)) is None:
            raise no_encoding_problem(name, plain, known)
        return _field_of(plain, encoding), kinds

    def join(self, columns: Sequence[Field], encodings: Encodings) -> EncodedRows:
        return _rows_from(columns, list(encodings.values()))

    def warnings(self, schema: Schema) -> dict[str, str]:
        return {
            name: f"Column {name!r} {change}. To agree, give it the encoding {encoding_for(kinds)!r}."
            for name, kinds in schema.items()
            if name not in self._given and (change := change_of_type(kinds))
        }

    def store(self, chunks: Iterable[EncodedRows], encodings: Encodings, limit: int, work: str) -> Iterator[StagedFile]:
        config = {
            "version": 2,
            "format": "mds",
            "compression": self._compression,
            "hashes": self._hashes,
            "size_limit": limit,
            "column_names": list(encodings),
            "column_encodings": list(encodings.values()),
            "column_sizes": list(map(_size_of_encoding, encodings.values())),
        }
        text = json.dumps(config, sort_keys=True).encode()
        for rows in _by_shard(chunks, limit - 8 - len(text)):
            yield self._shard(rows, config, text, work)

    def _shard(self, rows: list[EncodedRows], config: dict[str, Any], text: bytes, work: str) -> StagedFile:
        """Writes one shard: the number of rows, their offsets and that of the end, `config` as `text`, and the rows."""
        sizes = np.concatenate([each.sizes for each in rows])
        offsets = cumulative(sizes) + (8 + 4 * len(sizes) + len(text))
        if (size := int(offsets[-1])) > LARGEST_SHARD:
            raise ConfigError(f"A row takes {size:,} bytes, and MDS holds 4 GiB at most. Split it, or leave it out.")
        pieces: list[Any] = [np.append(len(sizes), offsets).astype("<u4").tobytes(), text, *(r.data for r in rows)]
        entry = {**config, "samples": len(sizes), "zip_data": None}
        entry["raw_data"] = {"bytes": size, "hashes": _hashes_of(self._hashes, pieces)}
        if self._compression:
            pieces = [_compress(self._compression, b"".join(pieces))]
            size = len(pieces[0])
            entry["zip_data"] = {"bytes": size, "hashes": _hashes_of(self._hashes, pieces)}
        with staged_file(work) as (name, file):
            file.writelines(pieces)
        return {"name": name, "size": size, "entry": entry}

    def finish(self, parts: Sequence[WrittenPart], schema: Schema, work: str, taken: Collection[str]) -> list[Move]:
        """Names the shards and writes the index.

        An old dataset's shards stay until the new index is in place, so the new shards take other names.
        """
        stems = itertools.chain(["shard"], (f"shard-{number}" for number in itertools.count(2)))
        stem = next(stem for stem in stems if not any(name.startswith(f"{stem}.") for name in taken))
        moves, entries = [], []
        for number, shard in enumerate(file for part in parts for file in part.files):
            entries.append(entry := shard["entry"])
            name = entry["raw_data"]["basename"] = f"{stem}.{number:05}.mds"
            if self._compression:
                name = entry["zip_data"]["basename"] = f"{name}.{self._compression.partition(':')[0]}"
            moves.append(Move(shard["name"], name))
        with staged_file(work) as (index, file):
            file.write(json.dumps({"version": 2, "shards": entries}, sort_keys=True).encode())
        return [*moves, Move(index, INDEX_NAME)]


def _by_shard(chunks: Iterable[EncodedRows], room: int) -> Iterator[list[EncodedRows]]:
    """Groups rows into shards, each with as many as fit with their offsets, and one at least."""
    held: list[EncodedRows] = []
    left = room
    for data, sizes in chunks:
        while len(sizes):
            count = max(int(np.searchsorted(np.cumsum(sizes + 4), left, "right")), 0 if held else 1)
            used = int(sizes[:count].sum())
            if count:
                held.append(EncodedRows(data[:used], sizes[:count]))
            data, sizes, left = data[used:], sizes[count:], left - used - 4 * count
            if len(sizes):
                yield held
                held, left = [], room
    if held:
        yield held


# From columns to the bytes of rows


def _size_of_encoding(encoding: str) -> int | None:
    parsed = parse_encoding(encoding)
    return parsed.size if isinstance(parsed, Fixed) else None


def _rows_from(fields: Sequence[Field], encodings: Sequence[str]) -> EncodedRows:
    """Joins fields into rows. A row is the size of each field that varies in size, and then all the fields."""
    pairs = zip(fields, encodings, strict=True)
    varying = [sum(spans.lengths for spans in field) for field, each in pairs if _size_of_encoding(each) is None]
    pieces = [RowSpans.of_stack(np.stack(varying, axis=1).astype("<u4"))] if varying else []
    pieces += [spans for field in fields for spans in field]
    sizes = np.sum([spans.lengths for spans in pieces], axis=0)
    if len(pieces) == 1:
        return EncodedRows(pieces[0].data, sizes)
    bounds = cumulative(sizes)
    data, targets, which = new_array((int(bounds[-1]),), np.uint8), bounds[:-1], np.zeros_like(sizes)
    for spans in pieces:
        native.gather((spans.data,), which, spans.starts, spans.lengths, data, targets)
        targets = targets + spans.lengths
    return EncodedRows(data, sizes)


def _field_of(column: PlainColumn, encoding: str) -> Field:
    """Encodes a column, or raises RowProblem for a value that the encoding cannot hold."""
    match parse_encoding(encoding):
        case Fixed(dtype, shape):
            return [RowSpans.of_stack(_stacked(column, dtype, shape, encoding))]
        case Shaped(dtype_byte):
            return _arrays(column, None if dtype_byte == DTYPE_IN_ROW else DTYPES[dtype_byte], encoding)
    if encoding == "json" and isinstance(column, Dense) and column.values.dtype == bool and column.values.ndim == 1:
        starts, lengths = np.where(column.values, 5, 0), np.where(column.values, 4, 5)
        return [RowSpans(np.frombuffer(b"falsetrue", np.uint8), starts, lengths)]
    return [RowSpans.of_each(encode_each(column.values if isinstance(column, Values) else column.rows(), encoding))]


def _stacked(column: PlainColumn, dtype: np.dtype, shape: tuple[int, ...], encoding: str) -> np.ndarray:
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


def _arrays(column: PlainColumn, dtype: np.dtype | None, encoding: str) -> Field:
    if isinstance(column, Vectors):
        values = cast(column.values, dtype or _stored_dtype(column.values), column.lengths)
        headers = _headers(column.lengths[:, None], None if dtype else values.dtype)
        return [headers, RowSpans.end_to_end(values, column.lengths * values.itemsize)]
    if isinstance(column, Dense) and column.values.ndim > 1:
        values = cast(column.values, dtype or _stored_dtype(column.values))
        shapes = np.tile(values.shape[1:], (len(values), 1))
        return [_headers(shapes, None if dtype else values.dtype), RowSpans.of_stack(values)]
    fields = []
    for row, value in enumerate(column.rows()):
        if (array := array_in(value)) is None or not array.ndim:
            raise _unfit(row, value, encoding)
        array = cast(array, dtype or _stored_dtype(array), row=row)
        header = _headers(np.array([array.shape]), None if dtype else array.dtype)
        fields.append(header.data[: header.lengths[0]].tobytes() + array.tobytes())
    return [RowSpans.of_each(fields)]


def _stored_dtype(values: np.ndarray) -> np.dtype:
    """Returns the dtype in which an array is stored: its own, or uint8 for booleans, which MDS lacks."""
    return DTYPES[_DTYPE_BYTES.get(values.dtype.name, _DTYPE_BYTES["uint8"])]


def _headers(shapes: Ints, dtype: np.dtype | None) -> RowSpans:
    """Returns each array's header: its dtype's byte if given, a byte of `ndim << 2 | width`, and its dimensions.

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
    return RowSpans(table.reshape(-1), np.arange(count) * table.shape[1], at + 1 + (ndim << widths))


def _unfit(row: int, value: Any, encoding: str) -> RowProblem:
    return RowProblem(row, f"the encoding {encoding!r} cannot hold {described(value)}. Name another encoding, or none")


# Compression and hashes

_DEFAULT_HASH = "xxh3_64"  # the quickest that Streaming knows; it tells one edition of a shard from another


def _checked_compression(given: Any) -> str | None:
    if given is None:
        return None
    codec, colon, level = str(given).partition(":")
    if codec not in _LEVELS:
        raise ConfigError(f"compression must be one of {listed(_LEVELS)}, perhaps as in 'zstd:9', not {given!r}.")
    if colon and level not in map(str, levels := _LEVELS[codec]):
        known = f"the levels {levels[0]} to {levels[-1]}" if levels else "no levels"
        raise ConfigError(f"The compression {codec!r} has {known}, so {given!r} cannot work.")
    return str(given)


def _checked_hashes(given: str | Iterable[str] | None) -> list[str]:
    names = [_DEFAULT_HASH] if given is None else list(given) if isinstance(given, list | tuple | set) else [given]
    if unknown := [name for name in names if name not in HASHES]:
        raise ConfigError(f"There is no hash {listed(unknown)}. MDS has {listed(sorted(HASHES))}.")
    return sorted(set(map(str, names)))


def _compress(compression: str, data: bytes) -> bytes:
    codec, _, given = compression.partition(":")
    level = int(given or _USUAL_LEVELS[codec])
    if codec == "zstd":
        if sys.version_info >= (3, 14):
            from compression import zstd
        else:
            from backports import zstd

        return zstd.compress(data, level)
    if codec == "gz":
        import gzip

        return gzip.compress(data, level, mtime=0)
    if codec == "bz2":
        import bz2

        return bz2.compress(data, level)
    if codec == "br":
        import brotli

        return bytes(brotli.compress(data, quality=level))
    import cramjam

    return bytes(cramjam.snappy.compress_raw(data))


def _hashes_of(names: Sequence[str], pieces: Sequence[Any]) -> dict[str, str]:
    found = {}
    for name in names:
        hasher = new_hasher(name)
        for piece in pieces:
            hasher.update(piece)
        found[name] = hasher.hexdigest()
    return found
