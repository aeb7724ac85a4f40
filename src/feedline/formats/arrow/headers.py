"""The headers of a file's record batches, checked against its schema and turned into tables."""

from collections.abc import Sequence

import numpy as np

from feedline.formats.arrow.messages import BatchHeader
from feedline.formats.arrow.nodes import FIELDS, LENGTH, TEXT, TEXT_SIZE, VALIDITY, VALUES, VIEW_TYPES, Node
from feedline.native import Ints
from feedline.order.layout import cumulative

_MOST_EMPTY_VALUES = 1 << 22  # that take no bytes, in a record batch, unless it has as many rows or stored values


class Headers:
    """Works on all record batches at once: they are the last axis of its arrays. Damage raises ValueError."""

    def __init__(self, columns: list[Node], headers: Sequence[BatchHeader]) -> None:
        self._columns, self._nodes = columns, [node for column in columns for node in column.walk()]
        numbers = np.array([(each.rows, each.body, each.stop, each.is_compressed) for each in headers], np.int64)
        self._rows, self._bodies, self._stops, self._is_compressed = numbers.T
        self._read_nodes(headers)
        self._read_buffers(headers)

    def node_table(self) -> Ints:
        return np.stack([self._fields(node) for node in self._nodes])

    def column_spans(self) -> Ints:
        """Shaped [column, start or stop, record batch]. A span holds all of a column's buffers."""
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
        """The buffers of all record batches are numbered in one sequence."""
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
        """A vector from each header, whose items have `width` integers, shaped [width, item, record batch]."""
        self._require(np.array([len(vector) == 8 * width * items for vector in vectors]))
        return np.frombuffer(b"".join(vectors), "<i8").reshape(len(vectors), items, width).T

    def _fields(self, node: Node) -> Ints:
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

    def _values_fit(self, node: Node) -> np.ndarray:
        """Whether a node's buffer, or its children, hold as many values as its length needs."""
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

    def _buffer(self, node: Node, number: int) -> tuple[Ints, Ints]:
        """Its start in the file, and its size."""
        at = self._first_buffers[node.number] + number
        return self._bodies + self._offsets[at], self._sizes[at]

    def _span(self, column: Node) -> Ints:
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
