"""What is known of Parquet files before any row is read: their schemas, row groups, column chunks and partitions."""

from __future__ import annotations

import json
import re
import zlib
from collections.abc import Sequence
from itertools import takewhile
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from feedline.errors import DataError
from feedline.formats.arrow.rows import int64_array
from feedline.formats.registry import LFS_POINTER
from feedline.native import Ints
from feedline.storage.cache import Cache
from feedline.storage.derived import derived_arrays
from feedline.storage.listing import StoredFile, identity_of
from feedline.storage.processes import library_call
from feedline.storage.threads import in_parallel

START, LENGTH, DECODED_SIZE, IS_CODED = range(4)
"""A chunk's fields: its span, about how many bytes it decodes to, and whether it is text in dictionary codes."""

_MAGIC, _ENCRYPTED = b"PAR1", b"PARE"
_TRAILER = 8  # the footer's length, and the magic
_USUAL_FOOTER = 1 << 16
_WORTH_KEEPING = 16  # files; fewer local footers are parsed about as quickly as an entry is found
_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "INT64": 8, "INT96": 8, "FLOAT": 4, "DOUBLE": 8, "BYTE_ARRAY": 4}
_NARROWED = {"INT_8": 1, "UINT_8": 1, "INT_16": 2, "UINT_16": 2}
_LARGEST_DICTIONARY = 2 << 20

PartitionValue = Any
"""An integer, a string or None. A Delta table also has dates, booleans and the like."""

Partitions = dict[str, list[PartitionValue]]
"""By column, each file's value."""

_NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")  # 007 stays text


class Footers(NamedTuple):
    """What the footers of some files say.

    A leaf is a column as Parquet stores it: a nested column may have several. Each row group has a chunk of each.
    """

    schemas: list[pa.Schema]  # the distinct ones
    leaves: list[list[str]]  # by schema, the column that each leaf belongs to
    schema_of: Ints  # by file
    groups: Ints  # by file, how many row groups it has
    rows: Ints  # by row group
    chunks: Ints  # shaped [chunk, 4]
    writers: Ints  # by file, a CRC-32 of its writer's name and codec
    checksums: Ints  # by file, a CRC-32 of its footer, which has each chunk's size and range of values


def read_footers(files: Sequence[StoredFile], cache: Cache | None) -> Footers:
    """Returns what the files' footers say. A node parses them once, and then maps one entry for all of the files."""

    def summarise() -> list[np.ndarray]:
        footers = in_parallel(lambda file: _summary(file, cache), files)
        numbers = {text: number for number, text in enumerate(dict.fromkeys(footer.schema for footer in footers))}
        return [
            np.frombuffer(f"[{','.join(numbers)}]".encode(), np.uint8),
            np.array([numbers[footer.schema] for footer in footers], np.int64),
            np.array([len(footer.rows) for footer in footers], np.int64),
            np.concatenate([footer.rows for footer in footers]),
            np.concatenate([footer.chunks for footer in footers]),
            np.array([footer.writer for footer in footers], np.int64),
            np.array([footer.checksum for footer in footers], np.int64),
        ]

    key = f"parquet footers 2 {pa.__version__} {identity_of(files)}"
    text, *arrays = derived_arrays(key, summarise, cache=cache if len(files) >= _WORTH_KEEPING else None)
    distinct = json.loads(text.tobytes())
    schemas = [pa.ipc.read_schema(pa.py_buffer(bytes.fromhex(schema))) for schema, _ in distinct]
    return Footers(schemas, [leaves for _, leaves in distinct], *arrays)


def parsed_footer(file: StoredFile, cache: Cache | None) -> tuple[pq.ParquetFile, int]:
    """Returns the file as far as its footer tells, so that no rows can be read from it, and a CRC-32 of that."""
    footer = _footer_bytes(file, cache)
    try:
        with library_call():
            return pq.ParquetFile(pa.BufferReader(_MAGIC + footer)), zlib.crc32(footer)
    except (OSError, pa.ArrowException, UnicodeError) as error:
        raise damaged(file, f"its footer does not parse ({error})") from error


def damaged(file: StoredFile, reason: str) -> DataError:
    return DataError(f"Cannot read {file.url}: {' '.join(reason.split())}. Restore the file, or write it again.")


class _Footer(NamedTuple):
    schema: str  # with its leaves, as JSON
    rows: Ints
    chunks: Ints
    writer: int
    checksum: int


def _footer_bytes(file: StoredFile, cache: Cache | None) -> bytes:
    """Returns a file's footer with its trailer. A guess at its length mostly saves a second request."""
    guess = max(min(file.size // 64, _USUAL_FOOTER), _TRAILER)
    tail = file.read(max(file.size - guess, 0), file.size, cache)
    if tail.endswith(_ENCRYPTED):
        raise DataError(f"Cannot read {file.url}: it is encrypted. Write a decrypted copy.")
    if len(tail) < _TRAILER or not tail.endswith(_MAGIC):
        raise damaged(file, _why_no_footer(file))
    length = int.from_bytes(tail[-_TRAILER:-4], "little") + _TRAILER
    if length + len(_MAGIC) > file.size:
        raise damaged(file, f"its footer claims {length:,} bytes, and the file has {file.size:,}")
    return (file.read(file.size - length, file.size - len(tail), cache) + tail)[-length:]


def _why_no_footer(file: StoredFile) -> str:
    start = file.read(0, 32)
    if start.startswith(LFS_POINTER):
        return "it is a Git LFS pointer, whose data `git lfs pull` fetches"
    if start.startswith(_MAGIC):
        return "it has no footer, so it is truncated or its writer did not finish"
    return "it is not a Parquet file" if start else "it is empty"


def _summary(file: StoredFile, cache: Cache | None) -> _Footer:
    parquet, checksum = parsed_footer(file, cache)
    metadata, leaves = parquet.metadata, [path[0] for path in parquet.reader.column_paths]
    widths = [width_of(parquet.schema.column(leaf)) for leaf in range(len(leaves))]
    groups = [metadata.row_group(group) for group in range(metadata.num_row_groups)]
    found = [chunk_fields(group.column(leaf), width) for group in groups for leaf, width in enumerate(widths)]
    chunks = np.array(found, np.int64).reshape(-1, 4)
    rows = np.array([group.num_rows for group in groups], np.int64)
    used = chunks[np.repeat(rows > 0, len(leaves))]
    if (rows < 0).any() or (used < 0).any() or (used[:, LENGTH] > file.size - used[:, START]).any():
        raise damaged(file, "its footer places data outside the file")
    features = {key: value for key, value in (parquet.schema_arrow.metadata or {}).items() if key == b"huggingface"}
    schema = parquet.schema_arrow.with_metadata(features).serialize()  # pandas' metadata differs in every file
    codec = groups[0].column(0).compression if len(chunks) else None
    writer = zlib.crc32(ascii((metadata.created_by, codec)).encode())
    return _Footer(json.dumps([schema.to_pybytes().hex(), leaves]), rows, chunks, writer, checksum)


def width_of(leaf: pq.ColumnSchema) -> int:
    """Returns the bytes in a value, or in the offset of a string. It is part of the block rule."""
    return int(_NARROWED.get(leaf.converted_type) or _WIDTHS.get(leaf.physical_type) or leaf.length)


def chunk_fields(chunk: pq.ColumnChunkMetaData, width: int) -> tuple[int, int, int, bool]:
    """Returns a chunk's START, LENGTH, DECODED_SIZE and IS_CODED. The block rule goes by the size, so it is frozen."""
    start, dictionary_start = chunk.data_page_offset, chunk.dictionary_page_offset or 0
    if 0 < dictionary_start < start:
        start = dictionary_start
    values, uncompressed = chunk.num_values, chunk.total_uncompressed_size
    is_text = chunk.physical_type == "BYTE_ARRAY"
    decoded_size = min(values * width + uncompressed * is_text, 2**48)  # a damaged footer must not overflow sums
    # A writer falls back to plain values when its dictionary is full. Until then a value is a code of up to 3 bytes.
    has_only_codes = is_text and dictionary_start > 0 and uncompressed < _LARGEST_DICTIONARY + 3 * values
    # Values repeat if the dictionary is small for their number, or if their codes take under 4 bits each.
    codes_size = start + chunk.total_compressed_size - chunk.data_page_offset
    has_repeats = uncompressed < 64 * values or 2 * codes_size < values
    return start, chunk.total_compressed_size, decoded_size, has_only_codes and has_repeats


# Columns in the names of folders


def partitions_of(files: Sequence[StoredFile]) -> Partitions:
    """Returns each file's value, for the keys that all files have in the folders just above them."""
    if not _pairs(files[0]):
        return {}
    found = [_pairs(file) for file in files]
    return {key: _typed([pairs[key] for pairs in found]) for key in found[0] if all(key in pairs for pairs in found)}


def type_of(values: list[PartitionValue]) -> pa.DataType:
    return pa.int64() if any(isinstance(value, int) for value in values) else pa.large_string()


def repeated(value: PartitionValue, kind: pa.DataType, rows: int) -> pa.Array:
    """Returns an array that repeats one value. The usual types are built from buffers, so as not to import pandas."""
    if value is None:
        return pa.nulls(rows, kind)
    if kind == pa.int64():
        return int64_array(np.full(rows, value))
    if not isinstance(value, str):
        return pa.repeat(pa.scalar(value, kind), rows)
    text, kind = value.encode(errors="replace"), pa.large_string()
    word = pa.Array.from_buffers(kind, 1, [None, pa.py_buffer(np.array([0, len(text)], np.int64)), pa.py_buffer(text)])
    codes = pa.Array.from_buffers(pa.int8(), rows, [None, pa.py_buffer(bytes(rows))])
    return pa.DictionaryArray.from_arrays(codes, word)


def _pairs(file: StoredFile) -> dict[str, str]:
    folders = list(takewhile(lambda name: "=" in name[1:], reversed(file.location.path.split("/")[:-1])))
    return {unquote(key): unquote(value) for key, _, value in (name.partition("=") for name in reversed(folders))}


def _typed(texts: list[str]) -> list[PartitionValue]:
    are_whole = all(text == _NULL or _INTEGER.fullmatch(text) for text in texts)
    return [None if text == _NULL else int(text) if are_whole else text for text in texts]
