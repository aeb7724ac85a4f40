"""Sources whose blocks a library must decode, as those of Parquet and Lance. Importing this imports pyarrow.

A format provides a `BlockReader`. `DecodedBlocks` keeps what that decodes in memory, or spills it to the node's cache,
as the loader's placement says. `DecodedSource` picks rows from many such blocks at once.
"""

from __future__ import annotations

import contextlib
import math
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from feedline import native
from feedline.formats.arrow.rows import (
    BadValue,
    has_nulls,
    int64_array,
    leaves,
    list_lengths,
    plain_array,
    to_column,
    to_numpy,
    validity,
)
from feedline.formats.arrow.source import ArrowTypedSource
from feedline.formats.arrow.types import LIST_TYPES, Decoder, cast, has_text_views, numbers_in, text_type
from feedline.formats.columns import Column, Dense, Table, Vectors, merge
from feedline.formats.source import common_path
from feedline.native import Bytes, Ints
from feedline.order.grouping import distinct, groups
from feedline.order.keys import as_bytes
from feedline.order.layout import Layout, cumulative
from feedline.storage.blocks import (
    SMALL_SOURCE,
    BlockCache,
    FetchedBlocks,
    Fetcher,
    Placement,
    file_budget,
    memory_budget,
)
from feedline.storage.cache import Cache, CacheFull, Entry
from feedline.storage.processes import library_call
from feedline.storage.ranges import ByteRanges
from feedline.storage.recycling import new_array
from feedline.storage.threads import in_parallel, one_deadline

_HEADERS = 1 << 12  # about how many bytes a stream adds to its table

_SHORT_TEXT = 64  # bytes; shorter values are expanded once, as that makes picking rows quicker
_NULL = -1  # in place of a length


class BlockReader(Protocol):
    """What a format provides: how to decode a block, and about how large it is then.

    A chain is consecutive blocks that can be decoded only in order, as the parts of a row group. Most chains are one
    block.
    """

    layout: Layout
    schema: pa.Schema  # of the columns that were selected
    sizes: Ints  # about how many bytes those take in each block, decoded
    chain_starts: Ints  # for each block, the first block of its chain
    identity: str
    is_remote: bool
    takes_rows: bool  # whether rows can be read without their blocks

    @property
    def downloads(self) -> ByteRanges | None:
        """The stored bytes of remote blocks, if those are fetched through the node's cache."""

    def download_sizes(self) -> Ints:
        """Returns about how many stored bytes each block takes to download."""

    def decode(self, block: int, names: Sequence[str]) -> Iterator[tuple[int, pa.Table]]:
        """Yields any blocks that must be decoded on the way, and then this one, each with its number."""


def even_blocks(rows: Ints, parts: Ints) -> tuple[Ints, Ints]:
    """Cuts unit i, a row group or a fragment, into `parts[i]` blocks, but no more than its `rows[i]`.

    Returns each block's unit and number of rows. A unit's first blocks may be a row longer. This shapes the order.
    """
    parts = np.minimum(parts, rows)
    unit_of = np.repeat(np.arange(len(rows)), parts)
    number_in_unit = np.arange(len(unit_of)) - cumulative(parts)[unit_of]
    size, remainder = np.divmod(rows[unit_of], parts[unit_of])
    return unit_of, size + (number_in_unit < remainder)


class DecodedSource(ArrowTypedSource):
    """A source that reads its rows from decoded blocks."""

    def __init__(self, reader: BlockReader, urls: Sequence[str], cache: Cache | None) -> None:
        super().__init__(reader.schema, cache)
        self.name, self.layout, self._identity = common_path(urls), reader.layout, reader.identity
        self._blocks = DecodedBlocks(reader, cache)

    def read(self, rows: Ints, columns: Sequence[str]) -> Table:
        if not columns:
            return {}
        blocks, offsets = self.layout.locate(rows)
        present, which = distinct(blocks, self.layout.blocks)
        if (rounds := self._rounds(present)) is None:
            return self._pick(self._blocks.load(present.tolist(), columns), which, offsets, rows, columns)
        places, tables = [items for _, items in groups(rounds[which])], []
        for items in places:
            present, which = np.unique(blocks[items], return_inverse=True)
            parts = self._blocks.load(present.tolist(), columns)
            tables.append(self._pick(parts, which, offsets[items], rows[items], columns))
            del parts  # before the next round's are loaded
        return merge(tables, places)

    def _rounds(self, blocks: Ints) -> Ints | None:
        """Returns the round in which to read each of some distinct blocks, or None if all can be held at once."""
        sizes, fetcher = self._blocks.fetched_sizes[blocks], self._blocks.placement.fetcher
        most_bytes, most_files = max(fetcher.capacity_ahead, 1), max(file_budget().limit // 2, 1)
        if sizes.sum() <= most_bytes and len(blocks) <= most_files:
            return None
        is_missing = np.array([found is None for found in self._blocks.get_open(blocks.tolist(), ())])
        rounds: Ints = 1 + np.cumsum(sizes * is_missing) // most_bytes
        if fetcher.on_disk:
            rounds += np.cumsum(is_missing) // most_files
        rounds[~is_missing] = 0  # open blocks go first, before others displace them
        return rounds if rounds.any() else None

    def _pick(self, parts: list[DecodedBlock], which: Ints, offsets: Ints, rows: Ints, columns: Sequence[str]) -> Table:
        """Returns row `offsets[i]` of `parts[which[i]]`. An error calls it `rows[i]`."""
        table = {}
        with library_call():
            for name in columns:
                kind, decode = self._blocks.types[name], self._decoders.get(name)
                try:
                    table[name] = pick_rows([part[name] for part in parts], which, offsets, kind, decode)
                except BadValue as error:
                    raise self._row_error(error, rows, name) from error
        return table

    def cache_key(self) -> str:
        return self._identity

    def fetched_blocks(self) -> FetchedBlocks | None:
        return self._blocks if self.layout.blocks else None

    def largest_rows(self) -> int:
        return int((self._blocks.fetched_sizes // self.layout.sizes).max(initial=0))


# Keeping decoded blocks


class DecodedBlocks(FetchedBlocks):
    """A source's decoded blocks. Those in memory count against the budget that all sources share."""

    block_cache: BlockCache[DecodedBlock]
    is_decoded = True

    def __init__(self, reader: BlockReader, cache: Cache | None) -> None:
        sizes = np.maximum(reader.sizes, 1)  # estimates, until each block has been decoded
        super().__init__(reader.layout.starts, sizes, reader.layout.blocks, Fetcher(cache, 0), reader.is_remote)
        self._reader, self.takes_rows, self.downloads = reader, reader.takes_rows, reader.downloads
        self.types = dict(zip(reader.schema.names, reader.schema.types, strict=True))
        self._is_chained = np.bincount(reader.chain_starts, minlength=1)[reader.chain_starts] > 1
        self.chained_size = int(sizes[self._is_chained].sum())
        self._is_out_of_order = False  # whether a chained block has been decoded only to get past it
        self._awaited: set[int] = set()  # the blocks that threads are loading
        wants_all = bool(self.chained_size) or self.total <= SMALL_SOURCE
        keeps_all = wants_all and memory_budget().set_aside(self, self, self.total)
        self.default_placement = Placement(Fetcher(None, 0), keeps_all=keeps_all)

    def get_open(self, blocks: list[int], names: Sequence[str]) -> list[DecodedBlock | None]:
        """Returns each block if it is held with all of these columns, and otherwise None."""
        regions, wanted = self.block_cache.held, set(names)
        return [found if (found := regions.get(block)) and wanted <= found.keys() else None for block in blocks]

    def load(self, blocks: list[int], names: Sequence[str]) -> list[DecodedBlock]:
        found = self.get_open(blocks, names)
        missing = [block for block, each in zip(blocks, found, strict=True) if each is None]
        size = self.block_size if self.is_remote else sys.maxsize  # with no latency to hide, the fewest threads
        loaded = iter(in_parallel(lambda block: self._load(block, names, None), missing, size))
        return [each or next(loaded) for each in found]

    def as_block(self, table: pa.Table) -> DecodedBlock:
        with library_call():
            return {name: block_column(_one_array(table[name]), self.types[name]) for name in table.column_names}

    def fetch_ahead(self, block: int, lease: float) -> None:
        self._load(block, list(self.types), lease)

    def download_sizes(self) -> Ints:
        return self._reader.download_sizes()

    def _entry_key(self, key: int) -> str | None:
        may_be_spilled = self._is_chained[key] or self.placement.fetcher.cache
        return self._key(key) if may_be_spilled else None

    def _key(self, block: int) -> str:
        return f"decoded block {block} of {self._reader.identity}"

    def _keeps_all(self) -> bool:
        """Returns whether this loader or another keeps all blocks, since one must not drop what another keeps."""
        return self.placement.keeps_all or memory_budget().has_set_aside(self)

    def _load(self, block: int, names: Sequence[str], lease: float | None) -> DecodedBlock:
        with one_deadline(), self.block_cache.loading(block):
            self._awaited.add(block)
            try:
                if found := self._open_or_spilled(block, names, lease):
                    return found
                with self._decoding_lock(block):  # whoever held it may have decoded this block meanwhile
                    return self._open_or_spilled(block, names, lease) or self._decode(block, names, lease)
            finally:
                self._awaited.discard(block)

    def _decoding_lock(self, block: int) -> contextlib.AbstractContextManager[None]:
        """Returns a lock by which one thread decodes a chain, and one process of a node a block for the cache."""
        if self._is_chained[block]:
            return self.block_cache.loading(-1 - int(self._reader.chain_starts[block]))  # a key that no block has
        cache = self.placement.fetcher.disk_cache
        return cache.locked(self._key(block)) if cache else contextlib.nullcontext()

    def _open_or_spilled(self, block: int, names: Sequence[str], lease: float | None) -> DecodedBlock | None:
        (found,) = self.get_open([block], names)
        if found or not self.fetcher.cache or not (key := self._entry_key(block)):
            return found
        table = load_spilled(self.fetcher.cache, key, lease)
        return None if table is None else self._keep(block, table, is_mapped=True)

    def _decode(self, block: int, names: Sequence[str], lease: float | None) -> DecodedBlock:
        placement = self.placement
        if placement.fetcher.on_disk or (placement.use and self._is_chained[block]):
            names = list(self.types)  # only blocks with all their columns are spilled
        can_spill = len(names) == len(self.types)
        for number, table in self._reader.decode(block, names):
            if number != block:
                self._keep_passed(number, table, can_spill)
        is_slow_to_redo = self._is_chained[block] and self._is_out_of_order
        cache = (self.fetcher if is_slow_to_redo else placement.fetcher).disk_cache
        if cache and can_spill and (mapped := spill(cache, self._key(block), table, lease)) is not None:
            return self._keep(block, mapped, is_mapped=True)
        return self._keep(block, table, is_mapped=False)

    def _keep_passed(self, block: int, table: pa.Table, can_spill: bool) -> None:
        """Keeps a block that was decoded only to reach a later one, so that its chain is not decoded twice."""
        if self.placement.keeps_all or block in self._awaited:
            self._keep(block, table, is_mapped=False)
            return
        self._is_out_of_order = True
        if can_spill and (cache := self.fetcher.disk_cache) and not cache.has(self._key(block)):
            spill(cache, self._key(block), table, time.time())

    def _keep(self, block: int, table: pa.Table, is_mapped: bool) -> DecodedBlock:
        """Holds a decoded table as a block, with any other columns of that block that are held already."""
        columns = {**self.block_cache.held.get(block, {}), **self.as_block(table)}
        size = sum(column.size for column in columns.values())
        if len(columns) == len(self.types):
            self.fetched_sizes[block] = max(size, 1)
        if is_mapped:
            costs = {file_budget(): 1, self.placement.mapped: size}
            if in_memory := sum(column.extra_size for column in columns.values()):
                costs[memory_budget()] = in_memory
        else:
            costs = {memory_budget(): size}
        self.block_cache.keep(block, columns, costs)
        return columns

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_awaited": set()}


def _one_array(column: pa.ChunkedArray) -> pa.Array:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def load_spilled(cache: Cache, key: str, lease: float | None) -> pa.Table | None:
    """Maps a decoded block from the cache, or returns None if its entry is absent or damaged."""
    entry = cache.open(key)
    if entry is None:
        return None
    entry.keep_until(lease or time.time())
    if (table := _mapped(entry)) is None:
        cache.discard(key)
    return table


def spill(cache: Cache, key: str, table: pa.Table, lease: float | None) -> pa.Table | None:
    """Stores a table in the cache and returns it as mapped from there, or None if it could not be stored."""

    def write(file: BinaryIO) -> str:
        with library_call(), pa.ipc.new_stream(file, table.schema) as writer:
            writer.write_table(table)
        return ""

    try:
        return _mapped(cache.store(key, table.nbytes + _HEADERS, write, lease))
    except (OSError, CacheFull) as error:
        if lease is None or not isinstance(error, CacheFull):  # read-ahead is expected to run out of room
            cache.complain(error)
        return None


def _mapped(entry: Entry) -> pa.Table | None:
    # Arrow's map, unlike Python's, outlives its descriptor.
    with entry, contextlib.suppress(OSError, pa.ArrowException), library_call():
        with pa.memory_map(f"/dev/fd/{entry.file.fileno()}") as file:
            table = pa.ipc.open_stream(file.read_buffer(entry.size)).read_all()
        table.validate()
        return table
    return None


# Picking rows from many blocks


class BlockColumn(NamedTuple):
    """A column of one block. With `data`, rows are copied by one native call for all blocks, and else by Arrow."""

    array: pa.Array
    data: Bytes | None = None  # the numbers or the text, end to end
    spans: Bytes | None = None  # each row's start and length in `data` as two int64, unless all rows have one size
    extra_size: int = 0  # the bytes of those two that are not views of the array

    @property
    def size(self) -> int:
        return int(self.array.get_total_buffer_size()) + self.extra_size


DecodedBlock = dict[str, BlockColumn]


def block_column(array: pa.Array, kind: pa.DataType) -> BlockColumn:
    """Prepares a decoded array for picking rows.

    `kind` is the column's joint type. Values are not copied, so an array that is mapped stays so.
    """
    if text := text_type(kind):
        return _text_column(array.storage if isinstance(array, pa.ExtensionArray) else array, text)
    numeric = numbers_in(kind)
    if not numeric and not has_text_views(array.type) and _repeats_long_text(array):
        return BlockColumn(array)  # a long value that many rows share is repeated only in the rows that are picked
    array = cast(array, kind)
    if not numeric:
        return BlockColumn(array)
    (dtype, shape), plain = numeric, plain_array(array)
    is_flat_list = shape == (-1,)
    if (-1 in shape and not is_flat_list) or has_nulls(plain):
        return BlockColumn(array)
    data = as_bytes(to_numpy(leaves(plain)))
    copied = len(data) if dtype.kind == "b" else 0
    if not is_flat_list:
        return BlockColumn(array, data, None, copied)
    lengths = list_lengths(plain) * dtype.itemsize
    spans = _spans(cumulative(lengths)[:-1], lengths)
    return BlockColumn(array, data, spans, copied + len(spans))


def pick_rows(
    parts: Sequence[BlockColumn], which: Ints, rows: Ints, kind: pa.DataType, decode: Decoder | None
) -> Column:
    """Returns row `rows[i]` of `parts[which[i]]`. Raises BadValue."""
    if text := text_type(kind):
        return to_column(_text_array(*_gather_spans(parts, which, rows), text), decode)
    numeric = numbers_in(kind)
    if not numeric or any(part.data is None for part in parts):
        return to_column(_take_joined(parts, which, rows, kind), decode)
    dtype, shape = numeric
    if shape == (-1,):
        data, lengths = _gather_spans(parts, which, rows)
        return Vectors(data.view(dtype), lengths // dtype.itemsize, python_numbers=True)
    return Dense(_gather_equal([part.data for part in parts], which, rows, shape, dtype), python_numbers=True)


def _repeats_long_text(array: pa.Array) -> bool:
    """Returns whether lists or structs hold a dictionary that would take far more room if it were expanded."""
    if isinstance(array, pa.DictionaryArray) and (text := text_type(array.type)):
        spans = _text_column(array, text).spans
        return spans is not None and int(spans.view(np.int64)[1::2].sum()) > _SHORT_TEXT * len(array)
    if isinstance(array, pa.StructArray):
        return any(_repeats_long_text(array.field(number)) for number in range(array.type.num_fields))
    return isinstance(array.type, (*LIST_TYPES, pa.MapType)) and _repeats_long_text(array.values)


def _text_column(array: pa.Array, text: pa.DataType) -> BlockColumn:
    """Prepares strings or bytes for picking rows.

    A dictionary is not expanded: a long value that many rows share is held once.
    """
    is_coded = isinstance(array, pa.DictionaryArray) and len(array.dictionary) > 0 and not array.dictionary.null_count
    values = array.dictionary if is_coded else array
    if values.type not in (pa.string(), pa.binary(), text):
        values = cast(values, text)
    _, offsets_buffer, data = values.buffers()
    dtype = np.dtype(np.int64 if values.type == text else np.int32)
    offsets = np.frombuffer(offsets_buffer, dtype, len(values) + 1, values.offset * dtype.itemsize).astype(np.int64)
    starts, lengths = offsets[:-1], np.diff(offsets)
    is_valid = validity(array if is_coded else values)
    if is_coded:
        codes = to_numpy(array.indices) * is_valid  # a null's code may be anything
        starts, lengths = starts[codes], lengths[codes]
    spans = _spans(starts, np.where(is_valid, lengths, _NULL))
    return BlockColumn(values, np.frombuffer(data or b"", np.uint8), spans, len(spans))


def _spans(starts: Ints, lengths: Ints) -> Bytes:
    return as_bytes(np.stack([starts, lengths], axis=1))


def _gather_equal(
    regions: list[Bytes | None], which: Ints, rows: Ints, shape: tuple[int, ...], dtype: np.dtype
) -> np.ndarray:
    """Copies rows that all have one shape."""
    values, width = new_array((len(rows), *shape), dtype), math.prod(shape) * dtype.itemsize
    native.gather(tuple(regions), which, rows * width, np.full(len(rows), width), as_bytes(values))
    return values


def _gather_spans(parts: Sequence[BlockColumn], which: Ints, rows: Ints) -> tuple[Bytes, Ints]:
    """Returns the rows' bytes, end to end, and their lengths."""
    starts, lengths = _gather_equal([part.spans for part in parts], which, rows, (2,), np.dtype(np.int64)).T
    sizes = np.maximum(lengths, 0)
    data = new_array((int(sizes.sum()),), np.uint8)
    native.gather(tuple([part.data for part in parts]), which, starts, sizes, data)
    return data, lengths


def _take_joined(parts: Sequence[BlockColumn], which: Ints, rows: Ints, kind: pa.DataType) -> pa.Array:
    """Has Arrow take the rows. For many blocks it is twice as fast as `take_column`, but it needs one plain type."""
    grouped = list(groups(which))
    arrays = [cast(parts[part].array.take(int64_array(rows[items])), kind) for part, items in grouped]
    if len(arrays) == 1:
        return arrays[0]
    return pa.concat_arrays(arrays).take(int64_array(np.argsort(np.concatenate([items for _, items in grouped]))))


def _text_array(data: Bytes, lengths: Ints, text: pa.DataType) -> pa.Array:
    buffers = np.packbits(lengths != _NULL, bitorder="little"), cumulative(np.maximum(lengths, 0)), data
    return pa.Array.from_buffers(text, len(lengths), [pa.py_buffer(buffer) for buffer in buffers])
