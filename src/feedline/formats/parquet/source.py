"""Parquet files as a source, in which a block is a row group, or a part of a very large one."""

from __future__ import annotations

import functools
import io
import os
import re
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from feedline import native
from feedline._checks import columns_among
from feedline.errors import DataError
from feedline.formats.arrow.rows import to_table
from feedline.formats.arrow.types import Schemas, joint_schema, names_in, text_type
from feedline.formats.decoded import DecodedSource, even_blocks
from feedline.formats.parquet.footers import (
    DECODED_SIZE,
    IS_CODED,
    LENGTH,
    START,
    Footers,
    Partitions,
    damaged,
    parsed_footer,
    partitions_of,
    read_footers,
    repeated,
    type_of,
)
from feedline.formats.source import checksum_of, spread
from feedline.native import Bytes, Ints, locate
from feedline.order.keys import digest
from feedline.order.layout import Layout, cumulative
from feedline.storage.blocks import BlockCache, Budget, Loaded
from feedline.storage.cache import Cache
from feedline.storage.faults import FileFault, explained
from feedline.storage.listing import StoredFile, identity_of
from feedline.storage.processes import library_call
from feedline.storage.ranges import ByteRanges, share_out
from feedline.storage.recycling import new_array
from feedline.storage.stores.local import map_file
from feedline.storage.threads import count_fetched, in_parallel, pause

_PROBED_GROUPS, _PROBED_ROWS = 3, 4
_ROW_LABELS = re.compile(r"__index_level_\d+__|__null_dask_index__")  # what pandas and Dask call an unnamed index

# The block rule, which shapes the order: a row group that decodes to more than this is cut into equal parts.
LARGEST_WHOLE = 256 << 20
LARGEST_PART = 64 << 20

_BYTES_AT_A_TIME = 4 << 20
_LOCAL_BUFFER, _REMOTE_BUFFER, _PROBE_BUFFER = 1 << 20, 8 << 20, 1 << 15  # for chunks that are read piecemeal

_footer_budget = Budget(8 << 20)  # bytes as stored; parsed, they take several times as many
_decoder_budget = Budget(16)  # row groups left half decoded

Read = Callable[[int, int], bytes | memoryview]
"""Bytes start..stop-1 of a file."""

_MOST_DECODING_THREADS = 8


class RowGroupSource(DecodedSource):
    """The row groups of some Parquet files, whose columns have been settled."""

    format = "parquet"

    def __init__(
        self,
        files: Sequence[StoredFile],
        footers: Footers,
        schema: pa.Schema,
        partitions: Partitions,
        cache: Cache | None,
    ) -> None:
        self.files, self._groups = files, RowGroupReader(files, footers, schema, partitions, cache)
        writers, checksums = set(footers.writers.tolist()), footers.checksums.astype("<u4")
        self._checksum = checksum_of(writers, checksums, ascii(sorted(partitions.items())))
        super().__init__(self._groups, [file.url for file in files], cache)

    def checksum(self) -> str:
        return self._checksum

    def origins(self, rows: Ints) -> tuple[Sequence[str | None], Ints]:
        files, offsets = locate(self._groups.file_starts, rows)
        urls = {file: self._groups.files[file].url for file in set(files.tolist())}
        return [urls[file] for file in files.tolist()], offsets

    def fingerprint(self) -> list[str | None]:
        """Probes the first rows of row groups, since a later block of one is reached only by decoding all before it."""
        groups = self._groups.groups_with_rows()
        probed = groups[spread(len(groups), _PROBED_GROUPS)].tolist()
        rows = _PROBED_GROUPS * _PROBED_ROWS // max(len(probed), 1)
        return in_parallel(lambda group: self._digest(lambda: to_table(self._groups.first_rows(group, rows))), probed)


def open_row_groups(files: Sequence[StoredFile], columns: Sequence[str] | None, cache: Cache | None) -> RowGroupSource:
    """Reads the footers of plain Parquet files, and returns their source."""
    footers = read_footers(files, cache)
    schema, partitions = chosen_columns(_schemas_in_use(files, footers), partitions_of(files), columns)
    return RowGroupSource(files, footers, schema, partitions, cache)


def chosen_columns(
    schemas: Schemas, partitions: Partitions, columns: str | Iterable[str] | None
) -> tuple[pa.Schema, Partitions]:
    """Returns the schema of the columns to read, and those of them that the names of the files' folders hold."""
    stored = names_in(schemas)
    partitions = {name: values for name, values in partitions.items() if name not in stored}
    if columns is None:
        names = [name for name in (*stored, *partitions) if not _ROW_LABELS.fullmatch(name)]
    else:
        names = list(columns_among(columns, (*stored, *partitions)))
    partitions = {name: values for name, values in partitions.items() if name in names}
    joint = joint_schema(schemas, [name for name in names if name not in partitions])
    fields = [(name, type_of(partitions[name]) if name in partitions else joint.field(name).type) for name in names]
    return pa.schema(fields, joint.metadata), partitions


def _schemas_in_use(files: Sequence[StoredFile], footers: Footers) -> Schemas:
    """Returns the distinct schemas, by the first file that has each. A file with no rows is ignored, as its writer had
    to guess the types.
    """
    has_rows = np.diff(cumulative(footers.rows)[cumulative(footers.groups)]) > 0
    counted = np.flatnonzero(has_rows) if has_rows.any() else np.array([0])
    firsts = counted[np.sort(np.unique(footers.schema_of[counted], return_index=True)[1])]
    return {files[file].url: footers.schemas[footers.schema_of[file]] for file in firsts.tolist()}


# Row groups as blocks


def cut_row_groups(rows: Ints, decoded_sizes: Ints) -> tuple[Ints, Ints]:
    """Returns each block's row group, and its number of rows."""
    return even_blocks(rows, np.where(decoded_sizes > LARGEST_WHOLE, -(-decoded_sizes // LARGEST_PART), 1))


class RowGroupReader:
    """Decodes row groups as blocks, as a `BlockReader`. A column that a file lacks is null there."""

    takes_rows = False

    def __init__(
        self,
        files: Sequence[StoredFile],
        footers: Footers,
        schema: pa.Schema,
        partitions: Partitions,
        cache: Cache | None,
    ) -> None:
        self.files, self.schema, self._partitions, self._cache = files, schema, partitions, cache
        self.identity = digest(identity_of(files), repr(schema.names), repr(schema.types), size=16)
        self.is_remote = not all(file.location.store.is_local for file in files)

        # Row groups are numbered through all files, and so are their chunks.
        self._file_of, self._first_groups = np.repeat(np.arange(len(files)), footers.groups), cumulative(footers.groups)
        self._rows, self._group_starts = np.array(footers.rows), cumulative(footers.rows)
        self.file_starts = self._group_starts[self._first_groups]
        column_of, first_chunks = self._columns_of_chunks(footers)
        self._group_of, rows = cut_row_groups(self._rows, _sums(footers.chunks[:, DECODED_SIZE], first_chunks))
        self.layout = Layout(rows)
        self.chain_starts = np.searchsorted(self._group_of, self._group_of)

        # From here on, only the chunks of the selected columns count.
        selected = np.flatnonzero(column_of >= 0)
        self._chunks, self._column_of = footers.chunks[selected], column_of[selected]
        self._first_chunks = np.searchsorted(selected, first_chunks)
        self._leaf_of = selected - np.repeat(first_chunks[:-1], np.diff(self._first_chunks))
        self._schema_of = np.array(footers.schema_of)
        self._stored_names = [set(leaves) - partitions.keys() for leaves in footers.leaves]
        group_sizes = _sums(self._chunks[:, DECODED_SIZE], self._first_chunks)
        self._row_sizes = group_sizes / np.maximum(self._rows, 1) + 8 * len(partitions)
        self.sizes = (self._row_sizes[self._group_of] * rows).astype(np.int64)
        self.downloads = self._as_ranges() if self.is_remote else None
        self._footers: BlockCache[pq.FileMetaData] = BlockCache()
        self._decoders: BlockCache[RowGroupDecoder] = BlockCache()

    def _columns_of_chunks(self, footers: Footers) -> tuple[Ints, Ints]:
        """Returns each chunk's column in the schema, or -1 if that is not selected; and each row
        group's first chunk.
        """
        numbers = {name: number for number, name in enumerate(self.schema.names) if name not in self._partitions}
        column_of_leaf = np.array([numbers.get(name, -1) for leaves in footers.leaves for name in leaves], np.int64)
        first_leaves = cumulative(np.array([len(leaves) for leaves in footers.leaves]))
        schema_of = footers.schema_of[self._file_of]
        counts = np.diff(first_leaves)[schema_of]
        first_chunks = cumulative(counts)
        leaf_of = np.arange(first_chunks[-1]) + np.repeat(first_leaves[schema_of] - first_chunks[:-1], counts)
        return column_of_leaf[leaf_of], first_chunks

    def _as_ranges(self) -> ByteRanges:
        group_of = np.repeat(np.arange(len(self._rows)), np.diff(self._first_chunks))
        starts, stops = self._chunks[:, START], self._chunks[:, START] + self._chunks[:, LENGTH]
        return ByteRanges(self.files, self._file_of[group_of], starts, stops, group_of, self._group_starts, self._cache)

    def decode(self, block: int, names: Sequence[str]) -> Iterator[tuple[int, pa.Table]]:
        group, starts = int(self._group_of[block]), self.layout.starts
        if not (stored := self._stored(group, names)):
            yield block, self._with_partitions(None, group, names, int(self.layout.sizes[block]))
            return
        # While in use it is not among the open ones, so an error or a fork never leaves one in mid-step there.
        decoder = self._decoders.held.get(group)
        self._decoders.drop(group)
        group_start = self._group_starts[group]
        if decoder is None or decoder.names != stored or group_start + decoder.next_row > starts[block]:
            decoder = self._new_decoder(group, stored, is_one_block=self.layout.sizes[block] == self._rows[group])
        for number in range(int(np.searchsorted(starts, group_start + decoder.next_row)), block + 1):
            rows = int(self.layout.sizes[number])
            with _decoding_slots:
                table = decoder.next_rows(rows)
            yield number, self._with_partitions(table, group, names, rows)
        if decoder.next_row < self._rows[group]:
            self._decoders.keep(group, decoder, {_decoder_budget: 1})

    def first_rows(self, group: int, count: int) -> pa.Table:
        """Returns a row group's first rows, for a fingerprint. It reads just the first pages, which a node fetches
        once.
        """
        table, count = None, min(count, int(self._rows[group]))
        if stored := self._stored(group, self.schema.names):
            file, metadata, number = self._locate_group(group)
            read = functools.partial(file.read, cache=self._cache)
            decoder = RowGroupDecoder(file, metadata, number, stored, read, rows_at_a_time=count, buffer=_PROBE_BUFFER)
            table = decoder.next_rows(count)
        return self._with_partitions(table, group, self.schema.names, count)

    def download_sizes(self) -> Ints:
        if self.downloads is None:
            return np.zeros_like(self.sizes)
        return share_out(self.downloads.fetched_sizes, self._group_of, self.layout.sizes)

    def groups_with_rows(self) -> Ints:
        return np.flatnonzero(self._rows)

    def _stored(self, group: int, names: Sequence[str]) -> list[str]:
        stored = self._stored_names[self._schema_of[self._file_of[group]]]
        return [name for name in names if name in stored]

    def _new_decoder(self, group: int, names: list[str], is_one_block: bool) -> RowGroupDecoder:
        """Starts to decode a row group.

        The chunks of a single block are fetched up front. Those of a larger row group are read as it is decoded.
        """
        file, metadata, number = self._locate_group(group)
        chunks = np.arange(self._first_chunks[group], self._first_chunks[group + 1])
        if len(names) < len(self.schema) - len(self._partitions):
            chunks = chunks[np.isin(self._column_of[chunks], [self.schema.get_field_index(name) for name in names])]
        if is_one_block:
            read, buffer = self._fetch_chunks(file, group, chunks), 0
        else:
            read, buffer = file.read, _LOCAL_BUFFER if file.location.store.is_local else _REMOTE_BUFFER
        coded = [
            int(self._leaf_of[chunk])
            for chunk in chunks[self._chunks[chunks, IS_CODED] > 0]
            if may_stay_coded(self.schema.field(int(self._column_of[chunk])).type)
        ]
        step = max(int(_BYTES_AT_A_TIME / max(self._row_sizes[group], 1)), 1)
        return RowGroupDecoder(file, metadata, number, names, read, rows_at_a_time=step, buffer=buffer, coded=coded)

    def _fetch_chunks(self, file: StoredFile, group: int, chunks: Ints) -> Read:
        chunks = chunks[np.argsort(self._chunks[chunks, START])]
        starts, lengths = self._chunks[chunks, START], self._chunks[chunks, LENGTH]
        if self.downloads and not file.location.store.is_local:
            data = self.downloads.gather(chunks, starts, lengths)
            self.downloads.release(group)
        else:
            data = _copied(file, starts, lengths)
        bounds = pairwise(cumulative(lengths).tolist())
        return from_spans(starts.tolist(), [data.data[start:stop] for start, stop in bounds], file.read)

    def _locate_group(self, group: int) -> tuple[StoredFile, pq.FileMetaData, int]:
        """Returns a row group's file, that file's footer, and the group's number in that file."""
        number = int(self._file_of[group])
        return self.files[number], self._footers.get(number, self._load_footer), group - int(self._first_groups[number])

    def _load_footer(self, number: int) -> Loaded[pq.FileMetaData]:
        metadata = parsed_footer(self.files[number], self._cache)[0].metadata
        return metadata, {_footer_budget: max(metadata.serialized_size, 1 << 15)}

    def _with_partitions(self, table: pa.Table | None, group: int, names: Sequence[str], rows: int) -> pa.Table:
        def column(name: str) -> pa.Array | pa.ChunkedArray:
            if table is not None and table.schema.get_field_index(name) >= 0:
                return table[name]
            value = self._partitions[name][self._file_of[group]] if name in self._partitions else None
            return repeated(value, self.schema.field(name).type, rows)

        if table is not None and table.num_columns == len(names):
            return table
        return pa.Table.from_arrays([column(name) for name in names], list(names))


def may_stay_coded(kind: pa.DataType) -> bool:
    """Returns whether a column's text can be kept in dictionaries. pyarrow cannot cast those to nested extensions."""
    return bool(text_type(kind)) or "extension<" not in str(kind)


def _sums(numbers: Ints, bounds: Ints) -> Ints:
    """Returns the sums of the numbers between consecutive bounds."""
    return np.diff(cumulative(numbers)[bounds])


def _copied(file: StoredFile, starts: Ints, lengths: Ints) -> Bytes:
    """Copies spans of a local file.

    The file is mapped only for the copy: a chunk is needed once, and a lasting map would keep it resident.
    """
    data = new_array((int(lengths.sum()),), np.uint8)
    try:
        region, mapped = map_file(file.location.path, file.version)
        native.gather((region,), np.zeros_like(starts), starts, lengths, data)
        mapped.require_unwritten()
    except FileFault as fault:
        raise explained(fault) from fault
    except native.ReadFault as fault:
        raise damaged(file, str(fault)) from fault
    count_fetched(len(data))
    return data


# Decoding one row group


class RowGroupDecoder:
    """Decodes one row group front to back, a few megabytes at a time, since pyarrow's working memory is several times
    what it returns.
    """

    def __init__(
        self,
        file: StoredFile,
        metadata: pq.FileMetaData,
        group: int,
        names: Sequence[str],
        read: Read,
        *,
        rows_at_a_time: int,
        buffer: int = 0,
        coded: Sequence[int] = (),
    ) -> None:
        """With a `buffer`, chunks are read that many bytes at a time. The leaves in `coded` stay dictionaries."""
        self.names, self.next_row = names, 0
        self._file, self._group, self._bytes = file, group, _PythonFile(file.size, read)
        self._rest: pa.RecordBatch | None = None  # decoded, but not yet returned

        def batches(source: _PythonFile) -> Iterator[pa.RecordBatch]:
            """Opens the file only on the first step, so that errors in opening are handled with those in decoding."""
            options = {"read_dictionary": coded, "buffer_size": buffer, "page_checksum_verification": True}
            parquet = pq.ParquetFile(source, metadata=metadata, pre_buffer=False, **options)
            yield from parquet.iter_batches(rows_at_a_time, [group], names, use_threads=False)

        self._batches = batches(self._bytes)

    def next_rows(self, count: int) -> pa.Table:
        parts, stop = [], self.next_row + count
        while self.next_row < stop:
            batch = self._next_batch() if self._rest is None else self._rest
            used = min(len(batch), stop - self.next_row)
            parts.append(batch[:used])
            self._rest = batch[used:] if used < len(batch) else None
            self.next_row += used
        with library_call():
            return pa.Table.from_batches(parts).select(self.names).combine_chunks()

    def _next_batch(self) -> pa.RecordBatch:
        pause()
        try:
            with library_call():
                if (batch := next(self._batches, None)) is None:
                    raise self._damaged("it has fewer rows than the footer says")
                batch.validate()
                return batch
        except (OSError, pa.ArrowException) as error:
            if failure := self._bytes.failure:
                raise failure from failure.__cause__
            if isinstance(error, MemoryError):
                raise
            raise self._damaged(str(error)) from error

    def _damaged(self, reason: str) -> DataError:
        problem = f"row group {self._group} does not decode from its row {self.next_row:,} on ({reason})"
        return damaged(self._file, problem)


def from_spans(starts: Sequence[int], spans: Sequence[memoryview], otherwise: Read) -> Read:
    """Returns a function that reads from spans that have been fetched, whose starts in the file rise, and anything else
    with `otherwise`.
    """

    def read(start: int, stop: int) -> bytes | memoryview:
        number = max(bisect_right(starts, start) - 1, 0)
        first, data = starts[number], spans[number]
        is_fetched = first <= start and stop - first <= len(data)
        return data[start - first : stop - first] if is_fetched else otherwise(start, stop)

    return read


class _PythonFile(io.RawIOBase):
    """The file object that pyarrow reads through. It calls from the thread that decodes, so no thread of its own
    touches Python.
    """

    def __init__(self, size: int, read: Read) -> None:
        self._size, self._read, self._position = size, read, 0
        self.failure: BaseException | None = None  # pyarrow would pass it on as an error of its own

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def read(self, size: int = -1) -> bytes:
        try:
            data = self._read(self._position, self._size if size < 0 else min(self._position + size, self._size))
        except BaseException as error:
            self.failure = error
            raise
        self._position += len(data)
        return data  # type: ignore[return-value]


def _reset_slots() -> None:
    """Limits how many threads decode at once, since more than there are cores would only take more memory."""
    global _decoding_slots
    _decoding_slots = threading.Semaphore(min(max(os.cpu_count() or 1, 2), _MOST_DECODING_THREADS))


_decoding_slots: threading.Semaphore
_reset_slots()
os.register_at_fork(after_in_child=_reset_slots)
