"""Arrow IPC streams and files as a source, and the base class of all sources with Arrow types."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from feedline._checks import columns_among
from feedline.errors import DataError, RowError
from feedline.formats.arrow.index import (
    BODY,
    CHECKSUM,
    COMPRESSED,
    DICTIONARIES,
    FILE,
    ROWS,
    START,
    STOP,
    ArrayNode,
    ArrowIndex,
    index_of,
    join_indexes,
    nodes_of,
)
from feedline.formats.arrow.rows import BadOffsets, BadValue, Fetch, Gather, ListLengths, take_column
from feedline.formats.arrow.types import (
    Decoder,
    decoders_of,
    describe_schema,
    describe_type,
    joint_schema,
    names_in,
    shapes_of,
)
from feedline.formats.columns import Table, merge
from feedline.formats.listed import ListedFiles
from feedline.formats.source import ConcatReader, Shape, Source, checksum_of, common_path, try_digest
from feedline.native import Bytes, Ints, locate
from feedline.order.grouping import groups
from feedline.order.keys import digest
from feedline.order.layout import Layout, cumulative
from feedline.storage.blocks import BlockCache, FetchedBlocks, Loaded, memory_budget
from feedline.storage.cache import Cache
from feedline.storage.faults import FileFault, explained
from feedline.storage.fetching import blank_copy
from feedline.storage.listing import StoredFile
from feedline.storage.ranges import ByteRanges
from feedline.storage.threads import in_parallel

BLOCK_BYTES = 1 << 26  # shapes the order, so it may never change

_FetchSpans = Callable[[Ints, Ints, Ints, Ints], Bytes]
"""`ByteRanges.gather` or `ByteRanges.peek`."""

_BYTES_PER_ARRAY = 1 << 12  # charged beside its buffers, so that tiny arrays count too
_WORTH_MAPPING = 1 << 20


class ArrowTypedSource(Source):
    """A source whose columns have Arrow types: Arrow files, Hugging Face datasets, Parquet and Lance."""

    def __init__(self, schema: pa.Schema, cache: Cache | None, features: Mapping[str, Any] | None = None) -> None:
        """`schema` has the selected columns. Hugging Face's `features` default to those in its metadata."""
        self.columns, self._schema, self._cache = tuple(schema.names), schema, cache
        self._decoders = decoders_of(schema, features)

    def shapes(self) -> set[Shape]:
        return shapes_of(self._schema)

    def arrow_types(self) -> list[Any]:
        return list(self._schema.types)

    def schema(self) -> list[str]:
        return describe_schema(self._schema)

    def require_like(self, first: Source) -> None:
        assert isinstance(first, ArrowTypedSource)
        schemas = {first.name: first._schema, self.name: self._schema}
        joint_schema(schemas, names_in(schemas))

    def _digest(self, read: Callable[..., Table], *args: Any) -> str | None:
        """Returns a fingerprint's digest of the rows of `read(*args)`, which must apply no decoders."""
        return try_digest(self.name, lambda: digest_of_rows(read(*args)))

    def _origin(self, rows: Ints, item: int) -> tuple[str, int]:
        """Returns the file of `rows[item]`, and its number there."""
        (file,), (row,) = self.origins(rows[item : item + 1])
        return file or self.name, int(row)

    def _row_error(self, error: BadValue, rows: Ints, column: str) -> RowError:
        file, row = self._origin(rows, error.item)
        return undecodable_row(file, row, column, error)


def undecodable_row(file: str, row: int, column: str, error: BadValue) -> RowError:
    return RowError(
        f"Cannot read row {row} of {file}: column {column!r} does not decode ({error}). "
        "Mend the row, or leave the column out with columns=."
    )


def digest_of_rows(table: Table) -> str:
    """Returns a digest of the values, however they are stored. It is part of a state, so it must never change."""
    rows = [table[name].rows() for name in sorted(table)]
    return digest(json.dumps(rows, default=_as_json), size=4)


def _as_json(value: Any) -> Any:
    if isinstance(value, bytes):
        return digest(value)
    if hasattr(value, "total_seconds"):  # pandas prints durations in a way of its own
        return value.total_seconds()
    return value.item() if isinstance(value, np.generic) else str(value)


# Arrow files


class ListedArrow(ListedFiles):
    """Arrow files, of which only the first has been looked at."""

    def __init__(
        self,
        files: Sequence[StoredFile],
        columns: str | Iterable[str] | None,
        cache: Cache | None,
        fetch: str | None,
        format: str = "arrow",
        features: Mapping[str, Any] | None = None,
    ) -> None:
        columns = columns if columns is None or isinstance(columns, str) else list(columns)
        opener = partial(ArrowSource, columns=columns, cache=cache, fetch=fetch, format=format, features=features)
        is_local = all(file.location.store.is_local for file in files)
        super().__init__(format, files, cache, opener, None if fetch or is_local else partial(opener, fetch="ranges"))


class ArrowSource(ArrowTypedSource):
    """Arrow files, whose rows are copied straight from their buffers wherever their types allow."""

    def __init__(
        self,
        files: Sequence[StoredFile],
        columns: str | Iterable[str] | None,
        cache: Cache | None,
        fetch: str | None,
        format: str = "arrow",
        features: Mapping[str, Any] | None = None,
        index: ArrowIndex | None = None,
    ) -> None:
        self.format, self.name, self.files = format, common_path(file.url for file in files), files
        self._index = index = index or index_of(files, cache)
        in_use = index.schemas_in_use()
        by_url = {files[file].url: schema for file, schema in in_use.items()}
        names = names_in(by_url) if columns is None else columns_among(columns, names_in(by_url))
        super().__init__(joint_schema(by_url, names), cache, features or None)
        self._stored = {index.schema_of[file]: _stored_columns(schema, self._schema) for file, schema in in_use.items()}

        batches = index.batches
        self._batch_starts = cumulative(batches[ROWS])
        self._first_row_in_file = _totals_within_files(batches[ROWS], batches[FILE])
        # Record batches of one encoding, which is their schema and whether they are compressed, are read together.
        self._encodings = 2 * index.schema_of[batches[FILE]] + batches[COMPRESSED]
        self._has_one_encoding = bool((self._encodings == self._encodings[:1]).all())

        opens_block = _opens_block(batches)
        self._block_of, firsts = np.cumsum(opens_block) - 1, np.flatnonzero(opens_block)
        self.layout = Layout(np.add.reduceat(batches[ROWS], firsts))
        starts, stops = np.minimum.reduceat(batches[START], firsts), np.maximum.reduceat(batches[STOP], firsts)
        self._ranges = ByteRanges(
            files, batches[FILE, firsts], starts, stops, np.arange(len(firsts)), self.layout.starts, cache, fetch
        )
        self._decoded = DecodedArrays(files, index, cache)
        self._lengths: ListLengths = {}

    def read(self, rows: Ints, columns: Sequence[str]) -> Table:
        if self._has_one_encoding:
            return self._read_alike(rows, columns, self._ranges.gather, self._decoders)
        places = [items for _, items in groups(self._encodings[locate(self._batch_starts, rows)[0]])]
        tables = [self._read_alike(rows[items], columns, self._ranges.gather, self._decoders) for items in places]
        return merge(tables, places)

    def joined_with(self, sources: Sequence[Source]) -> ConcatReader | None:
        alike = [source for source in sources if isinstance(source, ArrowSource) and source.schema() == self.schema()]
        if len(alike) < len(sources) or not all(s._ranges.is_in_place and not s._decoders for s in alike):
            return None
        files = [file for source in alike for file in source.files]
        index = join_indexes([source._index for source in alike])
        undecoded = dict.fromkeys(self.columns)  # whatever the files' own metadata says
        try:
            whole = ArrowSource(files, self.columns, None, None, features=undecoded, index=index)
        except DataError:  # their labels differ, which is no fault in a mixture
            return None
        return ConcatReader(whole, sources)

    def _read_alike(
        self, rows: Ints, columns: Sequence[str], fetch: _FetchSpans, decoders: Mapping[str, Decoder]
    ) -> Table:
        """Reads rows whose record batches have one encoding."""
        batches, offsets = locate(self._batch_starts, rows)
        schema, is_compressed = divmod(int(self._encodings[batches[0]]), 2)
        blocks, rows_in_file = self._block_of[batches], self._first_row_in_file[batches] + offsets

        def fetch_for_rows(starts: Ints, sizes: Ints) -> Bytes:
            return fetch(blocks, starts, sizes, rows_in_file)

        gather, table = Gather(self._index.node_table, batches, offsets, fetch_for_rows, self._lengths), {}
        for name in columns:
            number, node, cast_to = self._stored[schema][name]
            try:
                if node.can_gather and not is_compressed and cast_to is None:
                    table[name] = gather.column(node, decoders.get(name))
                else:
                    array_of = partial(self._decoded_array, fetch, number)
                    table[name] = take_column(array_of, batches, offsets, decoders.get(name), cast_to)
            except BadValue as error:
                raise self._row_error(error, rows, name) from error
            except BadOffsets as error:
                url, row = self._origin(rows, error.item)
                raise explained(FileFault(url, f"in column {name!r}, {error}"), row) from error
        return table

    def _decoded_array(self, fetch: _FetchSpans, column: int, batch: int) -> pa.Array:
        def fetch_for_batch(starts: Ints, sizes: Ints) -> Bytes:
            batches = np.full(len(starts), batch)
            return fetch(self._block_of[batches], starts, sizes, self._first_row_in_file[batches])

        try:
            return self._decoded.get(batch, column, fetch_for_batch)
        except (pa.ArrowException, OSError, StopIteration) as error:
            url, row = self._origin(self._batch_starts, batch)
            reason = f"the record batch that starts there does not decode ({error})"
            raise explained(FileFault(url, reason), row) from error

    def origins(self, rows: Ints) -> tuple[Sequence[str | None], Ints]:
        batches, offsets = locate(self._batch_starts, rows)
        files = self._index.batches[FILE, batches].tolist()
        urls = {file: self.files[file].url for file in set(files)}
        return [urls[file] for file in files], self._first_row_in_file[batches] + offsets

    def fingerprint(self) -> list[str | None]:
        def digest_of(rows: Ints) -> str | None:
            return self._digest(self._read_alike, rows, self.columns, self._ranges.peek, {})

        wanted = self.rows_to_probe()
        return in_parallel(digest_of, wanted) if self._ranges.is_remote else list(map(digest_of, wanted))

    def checksum(self) -> str:
        batches = self._index.batches
        written_as = batches[ROWS].max(initial=0), batches[COMPRESSED].any()
        return checksum_of(written_as, np.array([batches[STOP] - batches[BODY], batches[CHECKSUM]], "<i8"))

    def cache_key(self) -> str:
        return digest(*(file.identity for file in self.files), size=16)

    def fetched_blocks(self) -> FetchedBlocks | None:
        return self._ranges.fetched_blocks()

    def largest_rows(self) -> int:
        """Returns the mean row size in the record batch where it is largest, ignoring the top
        thousandth as outliers.
        """
        if not self.layout.rows:
            return 0
        first_schema = next(iter(self._stored.values()))
        spans = self._index.column_spans[[column.number for column in first_schema.values()]]
        means = (spans[:, 1] - spans[:, 0]).sum(axis=0) // self._index.batches[ROWS]
        rank = len(means) - 1 - len(means) // 1000
        return int(np.partition(means, rank)[rank])


class _StoredColumn(NamedTuple):
    """A selected column, as the files of one schema store it."""

    number: int
    node: ArrayNode
    cast_to: pa.DataType | None  # the joint type, if that differs in more than storage, as it does from null


def _stored_columns(stored: pa.Schema, joint: pa.Schema) -> dict[str, _StoredColumn]:
    nodes, columns = nodes_of(stored.types), {}
    for field in joint:
        number = stored.get_field_index(field.name)
        is_same_type = describe_type(stored.field(number).type) == describe_type(field.type)
        columns[field.name] = _StoredColumn(number, nodes[number], None if is_same_type else field.type)
    return columns


def _totals_within_files(sizes: Ints, files: Ints) -> Ints:
    """Returns, for each record batch, the sum of the sizes of those before it in its file."""
    before = cumulative(sizes)[:-1]
    return before - before[np.searchsorted(files, files)]


def _opens_block(batches: Ints) -> np.ndarray:
    """Returns whether each record batch is the first of a block. A block is the record batches of a file that start
    within the same BLOCK_BYTES of its data.

    A compressed record batch is decoded whole, so it is a block by itself.
    """
    parts = _totals_within_files(batches[STOP] - batches[BODY], batches[FILE]) // BLOCK_BYTES
    labels = np.stack([batches[FILE], parts, batches[COMPRESSED]])
    opens: np.ndarray = np.diff(labels, prepend=-1).any(axis=0) | (batches[COMPRESSED] > 0)
    return opens


# Columns that pyarrow must decode


class DecodedArrays:
    """Has pyarrow decode what cannot be gathered in place: compressed record batches, dictionaries, maps and views.

    It loads one column of one record batch at a time, and holds the latest within the process's memory budget.
    """

    def __init__(self, files: Sequence[StoredFile], index: ArrowIndex, cache: Cache | None) -> None:
        self._files, self._index, self._cache = files, index, cache
        self._schemas = index.schemas()
        self._arrays: BlockCache[pa.Array] = BlockCache()

    def get(self, batch: int, column: int, fetch: Fetch) -> pa.Array:
        """Returns one column of one record batch. Damage raises an Arrow error or OSError."""

        def load(key: int) -> Loaded[pa.Array]:
            array = self._decoded(batch, column, fetch)
            return array, {memory_budget(): array.get_total_buffer_size() + _BYTES_PER_ARRAY}

        return self._arrays.get(batch * len(self._index.column_spans) + column, load)

    def _decoded(self, batch: int, column: int, fetch: Fetch) -> pa.Array:
        """Decodes one column, from a stream of its record batch alone that has zeros in place of the other columns."""
        file, start, body, stop = self._index.batches[[FILE, START, BODY, STOP], batch].tolist()
        column_start, column_stop = self._index.column_spans[column, :, batch].tolist()
        fetched = fetch(np.array([start, column_start]), np.array([body - start, column_stop - column_start]))
        header, buffers = fetched[: body - start], fetched[body - start :]
        schema = self._schemas[self._index.schema_of[file]]
        head = b"".join([schema, *self._dictionaries(batch), header.tobytes()])
        size = len(head) + stop - body
        stream = np.frombuffer(blank_copy(size) if size > _WORTH_MAPPING else bytearray(size), np.uint8)
        stream[: len(head)] = np.frombuffer(head, np.uint8)
        stream[len(head) :][column_start - body : column_stop - body] = buffers
        options = pa.ipc.IpcReadOptions(included_fields=[column], use_threads=False)  # threads do not survive a fork
        array = pa.ipc.open_stream(pa.py_buffer(stream), options=options).read_next_batch().column(0)
        array.validate(full=True)
        return pa.concat_arrays([array])  # a copy, which lets go of the stream

    def _dictionaries(self, batch: int) -> list[bytes]:
        """Returns the messages that are in force: each dictionary's last full one, and its deltas."""
        file, count = self._index.batches[[FILE, DICTIONARIES], batch].tolist()
        first = int(np.searchsorted(self._index.dictionaries[:, 0], file))
        _, starts, stops, ids, is_delta = self._index.dictionaries[first : first + count].T
        in_force = []
        for _, messages in groups(ids):
            last_full = np.flatnonzero(is_delta[messages] == 0).max(initial=0)
            in_force += messages[last_full:].tolist()
        in_force.sort(key=lambda message: (is_delta[message], message))
        return [self._files[file].read(int(starts[at]), int(stops[at]), self._cache) for at in in_force]
