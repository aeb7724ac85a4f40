"""Copying rows straight out of Arrow's buffers, with a few native calls for all record batches together."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa

from feedline.formats.arrow.convert import to_column
from feedline.formats.arrow.features import Decoder
from feedline.formats.arrow.nodes import LENGTH, TEXT, TEXT_SIZE, VALIDITY, VALUES, Node
from feedline.formats.arrow.schemas import numbers_in
from feedline.formats.columns import Column, Dense, Vectors
from feedline.native import Bytes, Ints
from feedline.order.layout import cumulative

Fetch = Callable[[Ints, Ints], Bytes]
"""The bytes at these starts and lengths, end to end. `Gather` asks for one span for each row."""

ListLengths = dict[int, Ints]
"""By node and record batch, the length that all lists share, or else _UNEVEN or _UNCHECKED. Reads fill it in."""

_UNEVEN, _UNCHECKED = -1, -2
_CHECKED_PER_READ = 1 << 18  # the most offsets that one read checks
_WORTH_CHECKING = 64  # the fewest rows in a read that checks any


class BadOffsets(Exception):
    def __init__(self, item: int) -> None:
        super().__init__("its offsets run backwards, or past the end of its column")
        self.item = item


class Gather:
    """Row `rows[i]` of record batch `batches[i]`.

    At any depth of nesting, a row's values are consecutive in a node. So the methods pass down `starts` and `counts`,
    each with one item for each row.
    """

    def __init__(self, node_table: Ints, batches: Ints, rows: Ints, fetch: Fetch, known: ListLengths) -> None:
        self._node_table, self._batches, self._rows, self._fetch = node_table, batches, rows, fetch
        self._known, self._ones = known, np.ones(len(rows), np.int64)

    def column(self, node: Node, decode: Decoder | None) -> Column:
        """Numbers and flat lists of them are copied once, straight into NumPy. All else goes by an Arrow array."""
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

    def _array(self, node: Node, starts: Ints, counts: Ints) -> pa.Array:
        """Offsets become 64 bits wide, since a read may hold more than any one record batch."""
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

    def _shared_lengths(self, node: Node) -> Ints | None:
        """Token rows often have one length. Once a record batch's offsets have shown that, they are not read again."""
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

    def _check_lengths(self, node: Node, known: Ints) -> None:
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

    def _field(self, node: Node, field: int) -> Ints:
        values: Ints = self._node_table[node.number, field].take(self._batches)
        return values

    def _may_be_null(self, node: Node) -> bool:
        return bool(self._field(node, VALIDITY).max() >= 0)

    def _fixed(self, node: Node, starts: Ints, counts: Ints) -> Bytes:
        return self._fetch(self._field(node, VALUES) + starts * node.width, counts * node.width)

    def _children(self, node: Node, starts: Ints, counts: Ints) -> tuple[Ints, Ints, Ints]:
        """For lists or text: the length of each, and then the start and count of each row's items or bytes."""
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

    def _validity(self, node: Node, starts: Ints, counts: Ints) -> Bytes | None:
        bitmaps = self._field(node, VALIDITY)
        if not (has_nulls := bitmaps >= 0).any():
            return None
        valid = np.ones(int(counts.sum()), bool)
        valid[np.repeat(has_nulls, counts)] = self._bits(np.abs(bitmaps), starts * has_nulls, counts * has_nulls)
        return np.packbits(valid, bitorder="little")

    def _bits(self, bitmaps: Ints, starts: Ints, counts: Ints) -> Bytes:
        """A byte for each bit."""
        firsts, skipped = np.divmod(bitmaps + starts, 8)
        sizes = (skipped + counts + 7) // 8 * (counts > 0)
        bits = np.unpackbits(self._fetch(firsts, sizes), bitorder="little")
        shifts = 8 * cumulative(sizes)[:-1] + skipped - cumulative(counts)[:-1]
        wanted: Bytes = bits[np.repeat(shifts, counts) + np.arange(counts.sum())]
        return wanted
