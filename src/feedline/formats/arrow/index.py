"""Finding the record batches of Arrow files, and where their buffers lie. A node does that once, from the headers.

Arrow numbers the arrays of a record batch, nested ones included, depth first, and calls them nodes. A node table is
shaped [node, field, record batch], so that rows from all over a dataset can be looked up at once.

pyarrow tells where buffers lie only once it has the whole body, which in a store would mean downloading it. So the few
FlatBuffers fields that tell are read here. Their numbers are those of Message.fbs, Schema.fbs and File.fbs in the Arrow
format.
"""

from __future__ import annotations

import contextlib
import json
import os
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, count, pairwise
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa

from feedline.errors import DataError
from feedline.formats.arrow.types import describe_schema, features_of
from feedline.native import Ints
from feedline.order.keys import digest
from feedline.order.layout import cumulative
from feedline.storage.cache import Cache
from feedline.storage.derived import derived_arrays
from feedline.storage.faults import FileFault, explained
from feedline.storage.listing import StoredFile
from feedline.storage.stores.local import opened
from feedline.storage.threads import in_parallel

# The fields of `ArrowIndex.batches`. DICTIONARIES is how many of its file's dictionary messages precede a record batch.
# A big-endian record batch counts as COMPRESSED, since pyarrow must decode it too.
# CHECKSUM is a CRC-32 of the first bytes of a file's first record batch, and 0 for its others.
FILE, START, DICTIONARIES, ROWS, BODY, STOP, COMPRESSED, CHECKSUM = range(8)

_CHECKED_BYTES = 512  # so few that they mostly arrive with the header

_SMALLEST_REQUEST, _LARGEST_REQUEST = 1 << 12, 1 << 23
_WORTH_SKIPPING = 1 << 19  # a gap that costs more to download than another request would

# The fields of a node table. Bitmaps, booleans' too, are addressed in bits, and all else in bytes.
LENGTH = 0  # how many values the node has
VALIDITY = 1  # where its validity bitmap starts; negated if it has no nulls
VALUES = 2  # where its values start, or its offsets for lists and text
TEXT, TEXT_SIZE = 3, 4  # the start and size of the bytes of text
FIELDS = 5

NodeLayout = Literal["null", "boolean", "fixed", "text", "list", "fixed_list", "struct", "other"]
"""Text is strings or bytes. Only pyarrow reads the other layouts."""

_TEXT_OFFSET_WIDTHS = {pa.string(): 4, pa.binary(): 4, pa.large_string(): 8, pa.large_binary(): 8}
VIEW_TYPES = (pa.string_view(), pa.binary_view())

_MOST_EMPTY_VALUES = 1 << 22  # that take no bytes, in a record batch, unless it has as many rows or stored values

Read = Callable[[int, int], bytes]
"""The bytes from a start to a stop."""

_SCHEMA, _DICTIONARY, _RECORD_BATCH = 1, 2, 3  # the kinds of message

# The fields of each table.
_MESSAGE_KIND, _MESSAGE_HEADER, _MESSAGE_BODY_SIZE = 1, 2, 3
_BATCH_ROWS, _BATCH_NODES, _BATCH_BUFFERS, _BATCH_COMPRESSION, _BATCH_VIEW_BUFFER_COUNTS = range(5)
_DICTIONARY_ID, _DICTIONARY_IS_DELTA = 0, 2
_FOOTER_VERSION, _FOOTER_SCHEMA, _FOOTER_DICTIONARIES, _FOOTER_BATCHES = range(4)
_SCHEMA_ENDIANNESS, _SCHEMA_FIELDS = 0, 1
_FIELD_DICTIONARY, _FIELD_CHILDREN = 4, 5

_FILE_MAGIC = b"ARROW1"
_CONTINUATION = b"\xff" * 4
_LONGEST_HEADER = 1 << 28
_MOST_ROWS = 1 << 40  # in a record batch
_BLOCK = struct.Struct("<qi4xq")  # in a footer: a message's start, header size and body size
_I8, _U16, _I32, _I64 = map(struct.Struct, ("<b", "<H", "<i", "<q"))


class ArrowIndex(NamedTuple):
    """The record batches of some files, apart from those without rows."""

    batches: Ints  # [field, record batch]
    node_table: Ints  # [node, field, record batch]
    column_spans: Ints  # [column, start or stop, record batch]
    dictionaries: Ints  # [message, (file, start, stop, id, is a delta)]
    schema_of: Ints  # by file
    schema_sizes: Ints
    schema_bytes: np.ndarray  # the distinct schemas, serialised

    def schemas(self) -> list[bytes]:
        bounds = accumulate(self.schema_sizes.tolist(), initial=0)
        return [self.schema_bytes[start:stop].tobytes() for start, stop in pairwise(bounds)]

    def schemas_in_use(self) -> dict[int, pa.Schema]:
        """Returns each distinct schema, by the first file that has it. Files without rows count only if all are so."""
        serialised, first_files = self.schemas(), dict[int, int]()
        for file in np.unique(self.batches[FILE]).tolist() or [0]:
            first_files.setdefault(int(self.schema_of[file]), file)
        return {file: pa.ipc.read_schema(pa.py_buffer(serialised[number])) for number, file in first_files.items()}


def index_of(files: Sequence[StoredFile], cache: Cache | None) -> ArrowIndex:
    key = f"arrow index 2 {digest(*(file.identity for file in files), size=16)}"
    return ArrowIndex(*derived_arrays(key, lambda: join_indexes(in_parallel(_scan_file, files)), cache=cache))


def join_indexes(indexes: Sequence[ArrowIndex]) -> ArrowIndex:
    """Returns one index for the files of each in turn."""
    first_files = cumulative(np.array([len(index.schema_of) for index in indexes]))[:-1]
    batch_counts = np.array([index.batches.shape[1] for index in indexes])
    batches = np.concatenate([index.batches for index in indexes], axis=1)
    batches[FILE] += np.repeat(first_files, batch_counts)
    dictionaries = np.concatenate([index.dictionaries for index in indexes])
    dictionaries[:, FILE] += np.repeat(first_files, [len(index.dictionaries) for index in indexes])

    bounds = cumulative(batch_counts)
    node_table = np.zeros((max(len(index.node_table) for index in indexes), FIELDS, bounds[-1]), np.int64)
    column_spans = np.zeros((max(len(index.column_spans) for index in indexes), 2, bounds[-1]), np.int64)
    numbers: dict[bytes, int] = {}  # of the distinct schemas
    schema_of = []
    for index, (start, stop) in zip(indexes, pairwise(bounds), strict=True):
        node_table[: len(index.node_table), :, start:stop] = index.node_table
        column_spans[: len(index.column_spans), :, start:stop] = index.column_spans
        renumbered = [numbers.setdefault(schema, len(numbers)) for schema in index.schemas()]
        schema_of += [renumbered[number] for number in index.schema_of.tolist()]
    return ArrowIndex(batches, node_table, column_spans, dictionaries, np.array(schema_of), *_laid_out(list(numbers)))


def _laid_out(schemas: list[bytes]) -> tuple[Ints, np.ndarray]:
    return np.array([len(schema) for schema in schemas]), np.frombuffer(b"".join(schemas), np.uint8)


def _scan_file(file: StoredFile) -> ArrowIndex:
    try:
        with _reading(file) as read:
            return _scan_messages(read, file.size)
    except FileFault as fault:
        raise explained(fault) from fault
    except (ValueError, struct.error, pa.ArrowException, OSError) as error:
        reason = "a header is garbled" if isinstance(error, struct.error) else str(error).rstrip(".")
        raise DataError(f"Cannot read {file.url} as Arrow: {reason}. {FileFault.remedy}") from error


def _scan_messages(read: Read, size: int) -> ArrowIndex:
    written, messages = read_headers(read, size)
    schema, is_big_endian = written.schema, written.is_big_endian()
    headers = []
    batches: list[tuple[int, ...]] = []
    dictionaries: list[tuple[int, ...]] = []
    for each in messages:
        if isinstance(each, DictionaryHeader):
            dictionaries.append((0, *each))
        elif each.rows:
            each = each._replace(is_compressed=True) if is_big_endian else each
            headers.append(each)
            checksum = 0 if batches else zlib.crc32(read(each.body, min(each.body + _CHECKED_BYTES, each.stop)))
            where = each.start, len(dictionaries), each.rows, each.body, each.stop
            batches.append((0, *where, each.is_compressed, checksum))
    if batches and len(schema):
        checked, table = BatchTables(nodes_of(schema.types), headers), np.array(batches, np.int64).T
        node_table, column_spans = checked.node_table(), checked.column_spans()
    else:
        shapes = (CHECKSUM + 1, 0), (0, FIELDS, 0), (0, 2, 0)
        table, node_table, column_spans = (np.empty(shape, np.int64) for shape in shapes)
        dictionaries = []
    dictionary_table, schema_of = np.array(dictionaries, np.int64).reshape(-1, 5), np.zeros(1, np.int64)
    serialised = _serialised(schema)
    # pyarrow writes a schema in this machine's byte order, and numbers its dictionaries anew.
    if is_big_endian or (dictionaries and written.dictionary_ids() != _schema_in(serialised).dictionary_ids()):
        serialised = written.message
    return ArrowIndex(table, node_table, column_spans, dictionary_table, schema_of, *_laid_out([serialised]))


def _serialised(schema: pa.Schema) -> bytes:
    """Returns a schema as bytes, without the metadata that differs from file to file."""
    describe_schema(schema)  # names that are not UTF-8, at any depth, fail here, where the file is known
    features = json.dumps({"info": {"features": features_of(schema)}})
    return bytes(schema.with_metadata({"huggingface": features}).serialize())


@contextlib.contextmanager
def _reading(file: StoredFile) -> Iterator[Read]:
    if not file.location.store.is_local:
        yield _RemoteReader(file).read
        return
    with opened(file.location.path) as (fd, _):
        with contextlib.suppress(AttributeError, OSError):  # else the kernel would read the bodies too
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)
        yield lambda start, stop: os.pread(fd, stop - start, start)
    file.require_unchanged()


class _RemoteReader:
    """Reads headers from a store: with a request each if they are far apart, and ever larger ones
    while they are close.
    """

    def __init__(self, file: StoredFile) -> None:
        self._file, self._start, self._data = file, 0, b""

    def read(self, start: int, stop: int) -> bytes:
        held = self._start + len(self._data)
        if start < self._start or stop > held:
            is_close = self._start <= start < held + _WORTH_SKIPPING
            size = min(4 * max(len(self._data), start - held), _LARGEST_REQUEST) if is_close else 0
            self._start, self._data = start, self._file.read(start, max(stop, start + max(size, _SMALLEST_REQUEST)))
        return self._data[start - self._start : stop - self._start]


# The arrays within a column


@dataclass(frozen=True)
class ArrayNode:
    """One of the arrays that make up a column, with those nested in it."""

    number: int
    type: pa.DataType  # for an extension, its storage's
    layout: NodeLayout
    width: int  # the bytes of a value or of an offset, or the items in a list of fixed size
    buffers: int  # how many it has, without a view's variable number of data buffers
    children: tuple[ArrayNode, ...]
    can_gather: bool  # this node and all below it

    def walk(self) -> Iterator[ArrayNode]:
        yield self
        for child in self.children:
            yield from child.walk()

    def takes_no_bytes(self) -> bool:
        """Returns whether its values take no bytes, as nulls do. The file's size then sets no limit to their number."""
        if self.layout == "struct" or (self.layout == "fixed_list" and self.width):
            return all(child.takes_no_bytes() for child in self.children)
        return self.layout in ("null", "fixed", "fixed_list") and not self.width


def nodes_of(types: Iterable[pa.DataType]) -> list[ArrayNode]:
    """Returns the top node of each column."""
    numbers = count()
    return [_node(kind, numbers) for kind in types]


def _node(kind: pa.DataType, numbers: Iterator[int]) -> ArrayNode:
    number = next(numbers)
    is_uuid = getattr(kind, "extension_name", "") == "arrow.uuid"  # gathering would give bytes, and pyarrow gives UUIDs
    while isinstance(kind, pa.BaseExtensionType):
        kind = kind.storage_type
    children = tuple(_node(kind.field(i).type, numbers) for i in range(kind.num_fields))
    layout, width, buffers = _layout(kind)
    can_gather = layout != "other" and not is_uuid and all(child.can_gather for child in children)
    return ArrayNode(number, kind, layout, width, buffers, children, can_gather)


def _layout(kind: pa.DataType) -> tuple[NodeLayout, int, int]:
    """Returns a node's layout, width and number of buffers."""
    types = pa.types
    if types.is_null(kind):
        return "null", 0, 0
    if types.is_run_end_encoded(kind):
        return "other", 0, 0
    if types.is_boolean(kind):
        return "boolean", 0, 2
    if types.is_list(kind) or types.is_large_list(kind):
        return "list", 4 if types.is_list(kind) else 8, 2
    if types.is_fixed_size_list(kind):
        return "fixed_list", kind.list_size, 1
    if types.is_struct(kind):
        return "struct", 0, 1
    if types.is_union(kind):
        return "other", 0, 2 if kind.mode == "dense" else 1
    if types.is_list_view(kind) or types.is_large_list_view(kind):
        return "other", 0, 3
    if types.is_map(kind) or types.is_dictionary(kind) or kind in VIEW_TYPES:
        return "other", 0, 2
    if kind in _TEXT_OFFSET_WIDTHS:
        return "text", _TEXT_OFFSET_WIDTHS[kind], 3
    return "fixed", kind.bit_width // 8, 2


# Checking the headers of record batches


class BatchTables:
    """Checks the headers of a file's record batches against its schema, and turns them into tables.

    It works on all record batches at once, which are the last axis of its arrays. Damage raises ValueError.
    """

    def __init__(self, columns: list[ArrayNode], headers: Sequence[BatchHeader]) -> None:
        self._columns, self._nodes = columns, [node for column in columns for node in column.walk()]
        numbers = np.array([(each.rows, each.body, each.stop, each.is_compressed) for each in headers], np.int64)
        self._rows, self._bodies, self._stops, self._is_compressed = numbers.T
        self._read_nodes(headers)
        self._read_buffers(headers)

    def node_table(self) -> Ints:
        return np.stack([self._fields(node) for node in self._nodes])

    def column_spans(self) -> Ints:
        """Returns the span that holds all buffers of each column, shaped [column, start or stop, record batch]."""
        return np.stack([self._span(column) for column in self._columns])

    def _read_nodes(self, headers: Sequence[BatchHeader]) -> None:
        self._lengths, self._nulls = self._table([each.nodes for each in headers], len(self._nodes), 2)
        self._require(((self._nulls >= 0) & (self._nulls <= self._lengths)).all(axis=0))
        for column in self._columns:
            self._require(self._lengths[column.number] == self._rows)
        is_empty = np.array([node.takes_no_bytes() for node in self._nodes])
        most = np.maximum(self._rows, self._lengths[~is_empty].max(axis=0, initial=_MOST_EMPTY_VALUES))
        if (self._lengths[is_empty] > most).any():
            raise ValueError(f"a record batch has lists of more than the limit of {_MOST_EMPTY_VALUES:,} bare nulls")

    def _read_buffers(self, headers: Sequence[BatchHeader]) -> None:
        """Reads and checks the buffers of all record batches, which are numbered in one sequence."""
        views = [node.number for node in self._nodes if node.type in VIEW_TYPES]
        counts = np.repeat([[node.buffers] for node in self._nodes], len(headers), axis=1)
        counts[views] += self._table([each.view_buffer_counts for each in headers], len(views), 1)[0]
        totals = np.array([len(each.buffers) // 16 for each in headers])
        self._require((counts.sum(axis=0) == totals) & (counts >= 0).all(axis=0))
        self._buffer_counts = counts
        self._first_buffers = cumulative(totals)[:-1] + np.cumsum(counts, axis=0) - counts
        self._offsets, self._sizes = np.frombuffer(b"".join(each.buffers for each in headers), "<i8").reshape(-1, 2).T
        batch_of = np.repeat(np.arange(len(headers)), totals)
        body_sizes = (self._stops - self._bodies)[batch_of]
        is_inside = (self._offsets >= 0) & (self._sizes >= 0) & (self._sizes <= body_sizes - self._offsets)
        self._require(np.bincount(batch_of[~is_inside], minlength=len(headers)) == 0)

    def _table(self, vectors: list[bytes], items: int, width: int) -> Ints:
        """Returns a vector from each header, whose items have `width` integers, shaped [width, item, record batch]."""
        self._require(np.array([len(vector) == 8 * width * items for vector in vectors]))
        return np.frombuffer(b"".join(vectors), "<i8").reshape(len(vectors), items, width).T

    def _fields(self, node: ArrayNode) -> Ints:
        fields = np.zeros((FIELDS, len(self._rows)), np.int64)
        fields[LENGTH], fields[VALIDITY] = self._lengths[node.number], -1
        if node.layout in ("null", "other"):
            return fields
        has_nulls = self._nulls[node.number] > 0
        start, size = self._buffer(node, 0)
        fields[VALIDITY] = np.where(has_nulls, 8, -8) * start
        if node.buffers > 1:
            fields[VALUES] = self._buffer(node, 1)[0] * (8 if node.layout == "boolean" else 1)
        if node.layout == "text":
            fields[TEXT], fields[TEXT_SIZE] = self._buffer(node, 2)
        fits = (~has_nulls | (8 * size >= fields[LENGTH])) & self._values_fit(node)
        self._require(fits | (self._is_compressed > 0))  # pyarrow checks those as it decompresses them
        return fields

    def _values_fit(self, node: ArrayNode) -> np.ndarray:
        """Returns whether a node's buffer, or its children, hold as many values as its length needs."""
        length = self._lengths[node.number]
        if node.layout == "boolean":
            room = 8 * self._buffer(node, 1)[1]
        elif node.layout == "struct":
            room = np.min([length, *(self._lengths[child.number] for child in node.children)], axis=0)
        elif not node.width:
            room = length
        elif node.layout == "fixed_list":
            room = self._lengths[node.children[0].number] // node.width
        else:
            room = self._buffer(node, 1)[1] // node.width
        has_last_offset = (length > 0) & (node.layout in ("list", "text"))
        return np.asarray(room - has_last_offset >= length)

    def _buffer(self, node: ArrayNode, number: int) -> tuple[Ints, Ints]:
        """Returns the start in the file and the size of one of a node's buffers."""
        at = self._first_buffers[node.number] + number
        return self._bodies + self._offsets[at], self._sizes[at]

    def _span(self, column: ArrayNode) -> Ints:
        counts = self._buffer_counts[[node.number for node in column.walk()]].sum(axis=0)
        batch_of = np.repeat(np.arange(len(counts)), counts)
        buffers = (self._first_buffers[column.number] - cumulative(counts)[:-1])[batch_of] + np.arange(len(batch_of))
        is_filled = self._sizes[buffers] > 0
        buffers, batch_of = buffers[is_filled], batch_of[is_filled]
        starts, stops = self._stops - self._bodies, np.zeros_like(counts)
        np.minimum.at(starts, batch_of, self._offsets[buffers])
        np.maximum.at(stops, batch_of, self._offsets[buffers] + self._sizes[buffers])
        span: Ints = self._bodies + np.stack([np.minimum(starts, stops), stops])
        return span

    def _require(self, holds: np.ndarray) -> None:
        if not holds.all():
            row = int(self._rows[: holds.argmin()].sum())
            raise ValueError(f"the header of the record batch at row {row:,} disagrees with its schema or its size")


# Finding the messages


def read_headers(read: Read, size: int) -> tuple[WrittenSchema, Iterator[BatchHeader | DictionaryHeader]]:
    """Returns the schema, and the messages after it. Damage raises ValueError, or a struct or Arrow error."""
    schema, messages = _messages(read, size)
    return schema, map(_parsed, messages)


class WrittenSchema(NamedTuple):
    """A schema, with what pyarrow does not tell of how it was written."""

    schema: pa.Schema
    table: _FlatTable
    message: bytes  # with which a stream of the file's other messages begins

    def is_big_endian(self) -> bool:
        return bool(self.table.number(_SCHEMA_ENDIANNESS, _U16))

    def dictionary_ids(self) -> list[int]:
        """Returns the id of each field's dictionary, depth first. Writers choose them freely, and may share one."""

        def ids_in(fields: list[_FlatTable]) -> Iterator[int]:
            for field in fields:
                if field.has(_FIELD_DICTIONARY):
                    yield field.table(_FIELD_DICTIONARY).number(_DICTIONARY_ID)
                yield from ids_in(field.tables(_FIELD_CHILDREN))

        return list(ids_in(self.table.tables(_SCHEMA_FIELDS)))


class BatchHeader(NamedTuple):
    """The header of one record batch.

    The vectors are little-endian 64-bit integers, left as bytes to be parsed for a whole file at once.
    """

    start: int
    body: int  # where the header ends
    stop: int
    rows: int
    is_compressed: bool
    nodes: bytes  # each one's length and number of nulls
    buffers: bytes  # each one's offset in the body and size
    view_buffer_counts: bytes  # for each node of views, how many data buffers it has


class DictionaryHeader(NamedTuple):
    """The header of a message that holds a dictionary, or an addition to one."""

    start: int
    stop: int
    id: int
    is_delta: int


class _FlatTable:
    """A FlatBuffers table. A damaged one raises struct.error or ValueError."""

    def __init__(self, data: bytes, pointer: int = 0) -> None:
        self._data = data
        self._at = pointer + _I32.unpack_from(data, pointer)[0]
        slots = self._at - _I32.unpack_from(data, self._at)[0]
        if min(self._at, slots) < 0:
            raise ValueError("a header is garbled")
        self._slots = struct.unpack_from(f"<{_U16.unpack_from(data, slots)[0] // 2 - 2}H", data, slots + 4)

    def has(self, field: int) -> bool:
        return field < len(self._slots) and self._slots[field] > 0

    def number(self, field: int, kind: struct.Struct = _I64) -> int:
        return int(kind.unpack_from(self._data, self._at + self._slots[field])[0]) if self.has(field) else 0

    def table(self, field: int) -> _FlatTable:
        if not self.has(field):
            raise ValueError("a header is incomplete")
        return _FlatTable(self._data, self._at + self._slots[field])

    def tables(self, field: int) -> list[_FlatTable]:
        pointers = range(0, len(self.vector(field, 4)), 4)
        return [_FlatTable(self._data, self.place_of(field) + 4 + pointer) for pointer in pointers]

    def place_of(self, field: int) -> int:
        """Returns where the table or the vector in a field begins."""
        return int(self._at + self._slots[field] + self.number(field, _I32))

    def vector(self, field: int, width: int) -> bytes:
        if not self.has(field):
            return b""
        at = self.place_of(field)
        size = _I32.unpack_from(self._data, at)[0] * width
        if at < 0 or not 0 <= size <= len(self._data) - at - 4:
            raise ValueError("a header is garbled")
        return self._data[at + 4 : at + 4 + size]


class _Message(NamedTuple):
    kind: int
    header: _FlatTable
    start: int
    body: int
    stop: int


def _parsed(message: _Message) -> BatchHeader | DictionaryHeader:
    kind, header, start, body, stop = message
    if kind == _DICTIONARY:
        return DictionaryHeader(start, stop, header.number(_DICTIONARY_ID), header.number(_DICTIONARY_IS_DELTA, _I8))
    if kind != _RECORD_BATCH or not 0 <= (rows := header.number(_BATCH_ROWS)) < _MOST_ROWS:
        raise ValueError(f"the message at byte {start:,} is not a record batch")
    return BatchHeader(
        start,
        body,
        stop,
        rows,
        header.has(_BATCH_COMPRESSION),
        header.vector(_BATCH_NODES, 16),
        header.vector(_BATCH_BUFFERS, 16),
        header.vector(_BATCH_VIEW_BUFFER_COUNTS, 8),
    )


def _messages(read: Read, size: int) -> tuple[WrittenSchema, Iterator[_Message]]:
    head = read(0, min(8, size))
    if head.startswith(_FILE_MAGIC):
        return _of_file(read, size)
    if head.startswith(b"FEA1"):
        raise ValueError("it is a Feather file of version 1, which is not Arrow's format")
    if not size:
        raise ValueError("it is empty")
    try:
        first = _message(read, 0, size)
    except (ValueError, struct.error):
        if head.startswith(_CONTINUATION):
            raise
        first = None
    if first is None or first.kind != _SCHEMA:
        raise ValueError(f"it is no Arrow stream or file, as it starts with {head!r}")
    return _schema_in(read(0, first.stop)), _of_stream(read, first.stop, size)


def _schema_in(message: bytes) -> WrittenSchema:
    schema, prefix = pa.ipc.read_schema(pa.py_buffer(message)), 8 if message.startswith(_CONTINUATION) else 4
    return WrittenSchema(schema, _FlatTable(message[prefix:]).table(_MESSAGE_HEADER), message)


def _of_stream(read: Read, start: int, size: int) -> Iterator[_Message]:
    header_size = 0
    while message := _message(read, start, size, header_size):
        yield message
        start, header_size = message.stop, message.body - message.start
    if size - start > 8:
        raise ValueError(f"its stream ends at byte {start:,}, but it has {size:,} bytes")


def _of_file(read: Read, size: int) -> tuple[WrittenSchema, Iterator[_Message]]:
    """Returns the schema and the messages of an Arrow file, by its footer.

    A file is the magic padded to 8 bytes, the messages, the footer, its length in 4 bytes, and the magic.
    """
    tail = read(max(size - 10, 0), size)
    if size < 18 or not tail.endswith(_FILE_MAGIC) or not 0 < (length := _I32.unpack_from(tail)[0]) <= size - 18:
        raise ValueError("it is truncated, or its writer was not closed: the footer is missing")
    data = read(size - 10 - length, size - 10)
    footer = _FlatTable(data)

    def messages() -> Iterator[_Message]:
        blocks = footer.vector(_FOOTER_DICTIONARIES, _BLOCK.size) + footer.vector(_FOOTER_BATCHES, _BLOCK.size)
        room = size
        for start, header_size, _ in _BLOCK.iter_unpack(blocks):
            if start < 0 or not (message := _message(read, start, size, header_size)):
                raise ValueError("its footer is garbled")
            if (room := room - (message.stop - start)) < 0:
                raise ValueError("its footer lists record batches that overlap")
            yield message

    return _schema_in(_schema_message(data, footer)), messages()


def _schema_message(data: bytes, footer: _FlatTable) -> bytes:
    """Returns a message with the schema in a file's footer. Not every writer begins a file with such a message.

    It is a table that points into a copy of the footer, which follows it.
    """
    if not footer.has(_FOOTER_SCHEMA):
        raise ValueError("its footer has no schema")
    version = footer.number(_FOOTER_VERSION, _U16)
    slots = struct.pack("<5H2x", 10, 12, 4, 6, 8)  # their size, the table's, and where each of its three fields lies
    table = struct.pack("<iHBxI4x", len(slots), version, _SCHEMA, 8 + footer.place_of(_FOOTER_SCHEMA))
    header = _I32.pack(4 + len(slots)) + slots + table + data + bytes(-len(data) % 8)
    return _CONTINUATION + _I32.pack(len(header)) + header


def _message(read: Read, start: int, size: int, likely_size: int = 0) -> _Message | None:
    """Reads the message at `start`, or returns None at the end of a stream. A right guess at the size of its header
    saves a second read.
    """
    if size - start < 4:
        raise ValueError("it is truncated, or its writer was not closed: the stream's end marker is missing")
    data = read(start, min(start + min(max(likely_size, 8), _LONGEST_HEADER), size))
    prefix = 8 if data.startswith(_CONTINUATION) and len(data) >= 8 else 4  # 4 before Arrow 0.15
    if not (length := _I32.unpack_from(data, prefix - 4)[0]):
        return None
    body = start + prefix + length
    if not 0 < length <= _LONGEST_HEADER or body > size:
        raise ValueError(f"it is truncated or garbled at byte {start:,}")
    if len(data) < prefix + length:
        data = read(start, body)
    fields = _FlatTable(data[prefix : prefix + length])
    if not body <= (stop := body + fields.number(_MESSAGE_BODY_SIZE)) <= size:
        raise ValueError(f"it is truncated: it has {size:,} bytes, and a record batch ends at byte {stop:,}")
    return _Message(fields.number(_MESSAGE_KIND, _I8), fields.table(_MESSAGE_HEADER), start, body, stop)
