"""Row groups as blocks."""

import functools
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from feedline import native
from feedline.formats.arrow.schemas import text_type
from feedline.formats.decoded.reader import even_blocks
from feedline.formats.parquet.decoding import Read, RowGroupDecoder, from_spans
from feedline.formats.parquet.footers import (
    DECODED_SIZE,
    IS_CODED,
    LENGTH,
    START,
    Footers,
    damaged,
    parsed_footer,
)
from feedline.formats.parquet.partitions import Value, repeated
from feedline.native import Bytes, Ints
from feedline.order.keys import digest
from feedline.order.layout import Layout, cumulative
from feedline.storage.cache import Cache
from feedline.storage.faults import FileFault, explained
from feedline.storage.files import map_file
from feedline.storage.listing import StoredFile, identity_of
from feedline.storage.pieces import Pieces
from feedline.storage.pool import Budget, OpenRegions
from feedline.storage.recycling import new_array
from feedline.storage.threads import count_fetched

# The block rule, which shapes the order: a row group that decodes to more than this is cut into equal parts.
LARGEST_WHOLE = 256 << 20
LARGEST_PART = 64 << 20

_BYTES_AT_A_TIME = 4 << 20
_LOCAL_BUFFER, _REMOTE_BUFFER, _PROBE_BUFFER = 1 << 20, 8 << 20, 1 << 15  # for chunks that are read piecemeal

_footer_budget = Budget(8 << 20)  # bytes as stored; parsed, they take several times as many
_decoder_budget = Budget(16)  # row groups left half decoded


def cut(rows: Ints, decoded_sizes: Ints) -> tuple[Ints, Ints]:
    """Each block's row group, and its number of rows."""
    return even_blocks(rows, np.where(decoded_sizes > LARGEST_WHOLE, -(-decoded_sizes // LARGEST_PART), 1))


class RowGroups:
    """A `BlockReader`."""

    takes_rows = False

    def __init__(
        self,
        files: Sequence[StoredFile],
        footers: Footers,
        schema: pa.Schema,
        partitions: dict[str, list[Value]],
        cache: Cache | None,
    ) -> None:
        self.files, self.schema, self._partitions, self._cache = files, schema, partitions, cache
        self.identity = digest(identity_of(files), repr(schema.names), size=16)
        self.is_remote = not all(file.location.store.is_local for file in files)

        # Row groups are numbered through all files, and so are their chunks.
        self._file_of, self._first_groups = np.repeat(np.arange(len(files)), footers.groups), cumulative(footers.groups)
        self._rows, self._group_starts = np.array(footers.rows), cumulative(footers.rows)
        self.file_starts = self._group_starts[self._first_groups]
        column_of, first_chunks = self._columns_of_chunks(footers)
        self._group_of, rows = cut(self._rows, _sums(footers.chunks[:, DECODED_SIZE], first_chunks))
        self.layout = Layout(rows)
        self.chain_starts = np.searchsorted(self._group_of, self._group_of)

        # From here on, only the chunks of the selected columns count.
        selected = np.flatnonzero(column_of >= 0)
        self._chunks, self._column_of = footers.chunks[selected], column_of[selected]
        self._first_chunks = np.searchsorted(selected, first_chunks)
        group_sizes = _sums(self._chunks[:, DECODED_SIZE], self._first_chunks)
        self._row_sizes = group_sizes / np.maximum(self._rows, 1) + 8 * len(partitions)
        self.sizes = (self._row_sizes[self._group_of] * rows).astype(np.int64)
        self._pieces = self._as_pieces() if self.is_remote else None
        self._footers, self._decoders = OpenRegions(), OpenRegions()

    def _columns_of_chunks(self, footers: Footers) -> tuple[Ints, Ints]:
        """Each chunk's column in the schema, or -1 if that is not selected; and each row group's first chunk."""
        numbers = {name: number for number, name in enumerate(self.schema.names) if name not in self._partitions}
        column_of_leaf = np.array([numbers.get(name, -1) for leaves in footers.leaves for name in leaves], np.int64)
        first_leaves = cumulative(np.array([len(leaves) for leaves in footers.leaves]))
        schema_of = footers.schema_of[self._file_of]
        counts = np.diff(first_leaves)[schema_of]
        first_chunks = cumulative(counts)
        leaf_of = np.arange(first_chunks[-1]) + np.repeat(first_leaves[schema_of] - first_chunks[:-1], counts)
        return column_of_leaf[leaf_of], first_chunks

    def _as_pieces(self) -> Pieces:
        group_of = np.repeat(np.arange(len(self._rows)), np.diff(self._first_chunks))
        starts, stops = self._chunks[:, START], self._chunks[:, START] + self._chunks[:, LENGTH]
        return Pieces(self.files, self._file_of[group_of], starts, stops, group_of, self._group_starts, self._cache)

    def decode(self, block: int, names: Sequence[str]) -> Iterator[tuple[int, pa.Table]]:
        group, starts = int(self._group_of[block]), self.layout.starts
        if not (stored := self._stored(names)):
            yield block, self._with_partitions(None, group, names, int(self.layout.sizes[block]))
            return
        # While in use it is not among the open ones, so an error or a fork never leaves one in mid-step there.
        decoder = self._decoders.regions.get(group)
        self._decoders.close(group)
        group_start = self._group_starts[group]
        if decoder is None or decoder.names != stored or group_start + decoder.next_row > starts[block]:
            decoder = self._new_decoder(group, stored, is_one_block=self.layout.sizes[block] == self._rows[group])
        for number in range(int(np.searchsorted(starts, group_start + decoder.next_row)), block + 1):
            rows = int(self.layout.sizes[number])
            yield number, self._with_partitions(decoder.next_rows(rows), group, names, rows)
        if decoder.next_row < self._rows[group]:
            self._decoders.keep(group, decoder, {_decoder_budget: 1})

    def first_rows(self, group: int, count: int) -> pa.Table:
        """For a probe. It reads just the first pages, and a node fetches those once."""
        table, count = None, min(count, int(self._rows[group]))
        if stored := self._stored(self.schema.names):
            file, metadata, number = self._locate_group(group)
            read = functools.partial(file.read, cache=self._cache)
            decoder = RowGroupDecoder(file, metadata, number, stored, read, rows_at_a_time=count, buffer=_PROBE_BUFFER)
            table = decoder.next_rows(count)
        return self._with_partitions(table, group, self.schema.names, count)

    def groups_with_rows(self) -> Ints:
        return np.flatnonzero(self._rows)

    def _stored(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if name not in self._partitions]

    def _new_decoder(self, group: int, names: list[str], is_one_block: bool) -> RowGroupDecoder:
        """The chunks of a single block are fetched up front. Those of a larger row group are read as it is decoded."""
        file, metadata, number = self._locate_group(group)
        chunks = np.arange(self._first_chunks[group], self._first_chunks[group + 1])
        if len(names) < len(self.schema) - len(self._partitions):
            chunks = chunks[np.isin(self._column_of[chunks], [self.schema.get_field_index(name) for name in names])]
        if is_one_block:
            read, buffer = self._fetch_chunks(file, group, chunks), 0
        else:
            read, buffer = file.read, _LOCAL_BUFFER if file.location.store.is_local else _REMOTE_BUFFER
        coded_columns = self._column_of[chunks[self._chunks[chunks, IS_CODED] > 0]].tolist()
        coded = [field.name for field in map(self.schema.field, coded_columns) if text_type(field.type)]
        step = max(int(_BYTES_AT_A_TIME / max(self._row_sizes[group], 1)), 1)
        return RowGroupDecoder(file, metadata, number, names, read, rows_at_a_time=step, buffer=buffer, coded=coded)

    def _fetch_chunks(self, file: StoredFile, group: int, chunks: Ints) -> Read:
        chunks = chunks[np.argsort(self._chunks[chunks, START])]
        starts, lengths = self._chunks[chunks, START], self._chunks[chunks, LENGTH]
        if self._pieces and not file.location.store.is_local:
            data = self._pieces.gather(chunks, starts, lengths)
            self._pieces.release(group)
        else:
            data = _copied(file, starts, lengths)
        bounds = pairwise(cumulative(lengths).tolist())
        return from_spans(starts.tolist(), [data.data[start:stop] for start, stop in bounds], file.read)

    def _locate_group(self, group: int) -> tuple[StoredFile, pq.FileMetaData, int]:
        """A row group's file, that file's footer, and its number there."""
        number = int(self._file_of[group])
        with self._footers.opening(number):
            if (metadata := self._footers.regions.get(number)) is None:
                metadata = parsed_footer(self.files[number], self._cache).metadata
            self._footers.keep(number, metadata, {_footer_budget: max(metadata.serialized_size, 1 << 15)})
        return self.files[number], metadata, group - int(self._first_groups[number])

    def _with_partitions(self, table: pa.Table | None, group: int, names: Sequence[str], rows: int) -> pa.Table:
        def column(name: str) -> pa.Array | pa.ChunkedArray:
            if table is not None and name not in self._partitions:
                return table[name]
            return repeated(self._partitions[name][self._file_of[group]], self.schema.field(name).type, rows)

        return pa.Table.from_arrays([column(name) for name in names], list(names)) if self._partitions else table


def _sums(numbers: Ints, bounds: Ints) -> Ints:
    """Between consecutive bounds."""
    return np.diff(cumulative(numbers)[bounds])


def _copied(file: StoredFile, starts: Ints, lengths: Ints) -> Bytes:
    """The file is mapped only for the copy: a chunk is needed once, and a lasting map would keep it resident."""
    data = new_array((int(lengths.sum()),), np.uint8)
    try:
        region = map_file(file.location.path, file.size, file.tag)
        native.gather((region,), np.zeros_like(starts), starts, lengths, data)
    except FileFault as fault:
        raise explained(fault) from fault
    except native.ReadFault as fault:
        raise damaged(file, str(fault)) from fault
    count_fetched(len(data))
    return data
