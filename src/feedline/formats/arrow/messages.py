"""Finding the messages of an Arrow IPC stream or file. Only their headers are read.

pyarrow does not tell where a record batch's buffers lie, so the few FlatBuffers fields that do are read here.
Their numbers are those of Message.fbs, Schema.fbs and File.fbs in the Arrow format.
"""

import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

import pyarrow as pa

Read = Callable[[int, int], bytes]
"""The bytes from a start to a stop."""

_SCHEMA, _DICTIONARY, _RECORD_BATCH = 1, 2, 3  # the kinds of message

# The fields of each table.
_MESSAGE_KIND, _MESSAGE_HEADER, _MESSAGE_BODY_SIZE = 1, 2, 3
_BATCH_ROWS, _BATCH_NODES, _BATCH_BUFFERS, _BATCH_COMPRESSION, _BATCH_VIEW_BUFFER_COUNTS = range(5)
_DICTIONARY_ID, _DICTIONARY_IS_DELTA = 0, 2
_FOOTER_SCHEMA, _FOOTER_DICTIONARIES, _FOOTER_BATCHES = 1, 2, 3
_SCHEMA_ENDIANNESS = 0

_MAGIC = b"ARROW1"
_CONTINUATION = b"\xff" * 4
_LONGEST_HEADER = 1 << 28
_MOST_ROWS = 1 << 40  # in a record batch
_BLOCK = struct.Struct("<qi4xq")  # in a footer: a message's start, header size and body size
_I8, _U16, _I32, _I64 = map(struct.Struct, ("<b", "<H", "<i", "<q"))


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

    def table(self, field: int) -> "_FlatTable":
        if not self.has(field):
            raise ValueError("a header is incomplete")
        return _FlatTable(self._data, self._at + self._slots[field])

    def vector(self, field: int, width: int) -> bytes:
        if not self.has(field):
            return b""
        at = self._at + self._slots[field] + self.number(field, _I32)
        size = _I32.unpack_from(self._data, at)[0] * width
        if at < 0 or not 0 <= size <= len(self._data) - at - 4:
            raise ValueError("a header is garbled")
        return self._data[at + 4 : at + 4 + size]


class BatchHeader(NamedTuple):
    """The vectors are little-endian 64-bit integers, left as bytes to be parsed for a whole file at once."""

    start: int
    body: int  # where the header ends
    stop: int
    rows: int
    is_compressed: bool
    nodes: bytes  # each one's length and number of nulls
    buffers: bytes  # each one's offset in the body and size
    view_buffer_counts: bytes  # for each node of views, how many data buffers it has


class DictionaryHeader(NamedTuple):
    start: int
    stop: int
    id: int
    is_delta: int


class _Message(NamedTuple):
    kind: int
    header: _FlatTable
    start: int
    body: int
    stop: int


def read_headers(read: Read, size: int) -> tuple[pa.Schema, Iterator[BatchHeader | DictionaryHeader]]:
    """The schema, and the messages after it. Damage raises ValueError, or a struct or Arrow error."""
    schema, messages = _messages(read, size)
    return schema, map(_parsed, messages)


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


def _messages(read: Read, size: int) -> tuple[pa.Schema, Iterator[_Message]]:
    head = read(0, min(8, size))
    if head.startswith(_MAGIC):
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
    _require_little_endian(first.header)
    return pa.ipc.read_schema(pa.py_buffer(read(0, first.stop))), _of_stream(read, first.stop, size)


def _of_stream(read: Read, start: int, size: int) -> Iterator[_Message]:
    header_size = 0
    while message := _message(read, start, size, header_size):
        yield message
        start, header_size = message.stop, message.body - message.start
    if size - start > 8:
        raise ValueError(f"its stream ends at byte {start:,}, but it has {size:,} bytes")


def _of_file(read: Read, size: int) -> tuple[pa.Schema, Iterator[_Message]]:
    """A file is the magic padded to 8 bytes, the messages, the footer, its length in 4 bytes, and the magic."""
    tail = read(max(size - 10, 0), size)
    if size < 18 or not tail.endswith(_MAGIC) or not 0 < (length := _I32.unpack_from(tail)[0]) <= size - 18:
        raise ValueError("it is truncated, or its writer was not closed: the footer is missing")
    data = read(size - 10 - length, size - 10)
    footer = _FlatTable(data)
    _require_little_endian(footer.table(_FOOTER_SCHEMA))

    def messages() -> Iterator[_Message]:
        blocks = footer.vector(_FOOTER_DICTIONARIES, _BLOCK.size) + footer.vector(_FOOTER_BATCHES, _BLOCK.size)
        room = size
        for start, header_size, _ in _BLOCK.iter_unpack(blocks):
            if start < 0 or not (message := _message(read, start, size, header_size)):
                raise ValueError("its footer is garbled")
            if (room := room - (message.stop - start)) < 0:
                raise ValueError("its footer lists record batches that overlap")
            yield message

    return pa.ipc.open_file(pa.py_buffer(_MAGIC + b"\0\0" + data + tail)).schema, messages()


def _message(read: Read, start: int, size: int, likely_size: int = 0) -> _Message | None:
    """None at the end of a stream. A right guess at the size of its header saves a second read."""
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


def _require_little_endian(schema: _FlatTable) -> None:
    if schema.number(_SCHEMA_ENDIANNESS, _U16):
        raise ValueError("it was written in big-endian byte order")
