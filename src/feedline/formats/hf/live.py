"""A `datasets.Dataset` as a source. Its Arrow buffers are read where they lie, be that in memory or in a map."""

import contextlib
import copy
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from feedline import native
from feedline._checks import columns_among
from feedline._lazy import cached_property
from feedline.errors import DataError
from feedline.formats.arrow.index import ArrayNode, nodes_of
from feedline.formats.arrow.rows import BadOffsets, BadValue, Gather, ListLengths, take_column, to_table
from feedline.formats.arrow.source import ArrowTypedSource
from feedline.formats.arrow.types import Decoder
from feedline.formats.columns import Column, Dense, Table
from feedline.native import Bytes, Ints, ReadFault, locate
from feedline.order.layout import Layout, cumulative
from feedline.storage.cache import Cache
from feedline.storage.faults import explaining_faults
from feedline.storage.recycling import new_array
from feedline.storage.stores.changes import OpenFile, OpenFiles

BLOCK_ROWS = 1 << 16  # shapes the order, so it may never change


class LiveSource(ArrowTypedSource):
    """The rows of a `datasets.Dataset`, in the order that its indices give."""

    format = "hf"
    in_memory = True

    def __init__(self, dataset: Any, columns: str | Iterable[str] | None, cache: Cache | None) -> None:
        if columns is None:
            formatted = None if dataset.format["output_all_columns"] else dataset.format["columns"]
            columns = formatted or dataset.column_names
        schema = pa.schema([dataset.data.schema.field(name) for name in columns_among(columns, dataset.column_names)])
        super().__init__(schema, cache, dataset.features.to_dict())
        self._dataset = copy.copy(dataset)  # its tables are immutable, and pickle as their paths
        self.name = dataset.info.dataset_name or "Dataset"
        self.layout = Layout.even(len(dataset), BLOCK_ROWS)
        self._mapped: dict[int, OpenFile] = {}
        for file in dataset.cache_files:
            with contextlib.suppress(OSError):  # a file that was removed stays as it is
                self._mapped[len(self._mapped)] = OpenFile.of(file["filename"], os.stat(file["filename"]))
        self._open_files = OpenFiles(len(self._mapped), self._mapped.get)

    @cached_property
    def _chunks(self) -> dict[str, "_Chunks"]:
        return {name: _Chunks(self._dataset.data.column(name)) for name in self.columns}

    @cached_property
    def _indices(self) -> "_Chunks | None":
        """Each row's number in the table, if `select`, `shuffle` or `filter` has left such indices."""
        indices = self._dataset._indices
        return None if indices is None else _Chunks(indices.column(0))

    def read(self, rows: Ints, columns: Sequence[str]) -> Table:
        try:
            return self._read(rows, columns)
        finally:  # a change also explains whatever else went wrong
            self._require_unwritten()

    def _require_unwritten(self) -> None:
        with explaining_faults():
            self._open_files.check(np.arange(len(self._mapped)))

    def _read(self, rows: Ints, columns: Sequence[str]) -> Table:
        in_table, table = self._rows_in_table(rows), {}
        for name in columns:
            try:
                table[name] = self._chunks[name].column(in_table, self._decoders.get(name))
            except BadValue as error:
                raise self._row_error(error, rows, name) from error
            except (BadOffsets, ReadFault) as error:
                raise DataError(
                    f"Cannot read column {name!r} in row {rows[error.item]} of {self.name}: {error}. "
                    "Make the dataset again, or leave the column out with columns=."
                ) from error
        return table

    def _rows_in_table(self, rows: Ints) -> Ints:
        if self._indices is None:
            return rows
        found = self._indices.column(rows, None)
        if not isinstance(found, Dense) or found.values.min() < 0 or found.values.max() >= len(self._dataset.data):
            raise DataError(f"The indices of {self.name} point outside its table. Make the dataset again.")
        return found.values.astype(np.int64)

    def fingerprint(self) -> list[str | None]:
        return [self._digest(self._sliced, rows) for rows in self.rows_to_probe()]

    def _sliced(self, rows: Ints) -> Table:
        """Returns a few rows, without the pass over all chunks that the first `read` makes."""
        self._require_unwritten()
        table = self._dataset.data.table.select(list(self.columns))
        return to_table(pa.concat_tables(table.slice(row, 1) for row in self._rows_in_table(rows).tolist()))

    def cache_key(self) -> str:
        return f"datasets {self._dataset._fingerprint}"

    def largest_rows(self) -> int:
        table = self._dataset.data
        return int(sum(table.column(name).nbytes for name in self.columns)) // max(len(table), 1)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_chunks", "_indices")}


class _Chunks:
    """A column, seen as one region of memory from its lowest buffer to its highest. Only the buffers are read."""

    def __init__(self, column: pa.ChunkedArray) -> None:
        self._arrays = [chunk for chunk in column.chunks if len(chunk)]
        self._batch_starts = cumulative(np.array([len(chunk) for chunk in self._arrays], np.int64))
        self._lengths: ListLengths = {}
        (self._node,) = nodes_of([column.type])
        buffers = [buffer for chunk in self._arrays for buffer in chunk.buffers() if buffer is not None and buffer.size]
        self._in_place = self._node.can_gather and bool(buffers)
        if self._in_place:
            self._low = min(buffer.address for buffer in buffers)
            size = max(buffer.address + buffer.size for buffer in buffers) - self._low
            self._region = pa.foreign_buffer(self._low, size, base=column)
            by_chunk = np.array([list(_node_fields(self._node, chunk)) for chunk in self._arrays], np.int64)
            self._node_table = np.ascontiguousarray(by_chunk.transpose(1, 2, 0))

    def column(self, rows: Ints, decode: Decoder | None) -> Column:
        chunks, offsets = locate(self._batch_starts, rows)
        if not self._in_place:
            return take_column(self._arrays.__getitem__, chunks, offsets, decode)
        return Gather(self._node_table, chunks, offsets, self._fetch, self._lengths).column(self._node, decode)

    def _fetch(self, addresses: Ints, sizes: Ints) -> Bytes:
        out = new_array((int(sizes.sum()),), np.uint8)
        native.gather((self._region,), np.zeros_like(sizes), (addresses - self._low) * (sizes > 0), sizes, out)
        return out


def _node_fields(node: ArrayNode, array: pa.Array) -> Iterator[tuple[int, ...]]:
    """Yields a node table's fields for this node and those below it. The array may be a slice of its buffers."""
    while isinstance(array, pa.ExtensionArray):
        array = array.storage
    buffers, skipped = [*array.buffers()[: node.buffers], None, None, None], array.offset
    validity, values, text = (0 if buffer is None else buffer.address for buffer in buffers[:3])
    yield (
        len(array),
        8 * validity + skipped if array.null_count and validity else -1,
        8 * values + skipped if node.layout == "boolean" else values + skipped * node.width,
        text,
        0 if buffers[2] is None else buffers[2].size,
    )
    if node.layout == "struct":
        for number, child in enumerate(node.children):
            yield from _node_fields(child, array.field(number))
    elif node.layout == "fixed_list":
        yield from _node_fields(node.children[0], array.values[skipped * node.width :])
    elif node.layout == "list":
        yield from _node_fields(node.children[0], array.values)
