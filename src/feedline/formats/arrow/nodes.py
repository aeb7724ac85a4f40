"""The arrays that make up a column, and the table that says where their buffers lie.

Arrow numbers the arrays of a record batch, nested ones included, depth first, and calls them nodes. A node table is
shaped [node, field, record batch], so that rows from all over a dataset can be looked up at once.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import Literal

import pyarrow as pa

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


@dataclass(frozen=True)
class Node:
    number: int
    type: pa.DataType  # for an extension, its storage's
    layout: NodeLayout
    width: int  # the bytes of a value or of an offset, or the items in a list of fixed size
    buffers: int  # how many it has, without a view's variable number of data buffers
    children: tuple["Node", ...]
    can_gather: bool  # this node and all below it

    def walk(self) -> Iterator["Node"]:
        yield self
        for child in self.children:
            yield from child.walk()

    def takes_no_bytes(self) -> bool:
        """As nulls do. The file's size then sets no limit to the number of values."""
        if self.layout == "struct" or (self.layout == "fixed_list" and self.width):
            return all(child.takes_no_bytes() for child in self.children)
        return self.layout in ("null", "fixed", "fixed_list") and not self.width


def nodes_of(types: Iterable[pa.DataType]) -> list[Node]:
    """The top node of each column."""
    numbers = count()
    return [_node(kind, numbers) for kind in types]


def _node(kind: pa.DataType, numbers: Iterator[int]) -> Node:
    number = next(numbers)
    is_uuid = getattr(kind, "extension_name", "") == "arrow.uuid"  # gathering would give bytes, and pyarrow gives UUIDs
    while isinstance(kind, pa.BaseExtensionType):
        kind = kind.storage_type
    children = tuple(_node(kind.field(i).type, numbers) for i in range(kind.num_fields))
    layout, width, buffers = _layout(kind)
    can_gather = layout != "other" and not is_uuid and all(child.can_gather for child in children)
    return Node(number, kind, layout, width, buffers, children, can_gather)


def _layout(kind: pa.DataType) -> tuple[NodeLayout, int, int]:
    """A node's layout, width and number of buffers."""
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
