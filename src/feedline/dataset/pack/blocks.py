"""Making the next block of a lane: reading on until there are enough tokens, and packing those documents.

A block follows from its lane and its `Bookmark` alone. So any process can make any block whose bookmark it knows.
"""

import functools
import os
from collections.abc import Generator, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import chain, islice, repeat
from typing import Any, NamedTuple

import numpy as np

from feedline._lazy import Recent, cached_property
from feedline._locks import ProcessLock
from feedline.dataset.groups import WHOLE, Group, GroupReader, Part
from feedline.dataset.pack.columns import Carried, carried_columns, check_group, is_media, items_of, undecoded_rows
from feedline.dataset.pack.documents import read_good, where_is
from feedline.dataset.pack.options import PackOptions
from feedline.dataset.pipeline import Origin, name_of, sources_of
from feedline.dataset.stage import Stage
from feedline.dataset.stored import Stored
from feedline.errors import ConfigError, DataError, RowError
from feedline.formats.columns import Column, Table, Values, Vectors, pick
from feedline.formats.media import Media
from feedline.formats.source import Source
from feedline.native import Ints, gather
from feedline.order import lanes as order
from feedline.order.keys import as_bytes, derive_key
from feedline.order.layout import Layout, cumulative
from feedline.storage.recycling import new_array
from feedline.storage.threads import in_parallel

_PROBED_BYTES = 1 << 14
_SMALL_FILES, _SMALL_FILES_BYTES = 16, 1 << 18  # so many are fetched at once, since each waits for its store
_FEW_FILES = 4  # a lane with fewer is likely to be dealt the same ones again
_OPEN_PER_LANE = 2  # a look at another step must not close the file that the run is reading
_INT32 = np.iinfo(np.int32)


class Bookmark(NamedTuple):
    """A bookmark says where a block of a lane begins."""

    packs: int = 0  # in the lane's earlier blocks
    pass_number: int = 0
    part: int = 0  # among the lane's parts in that pass
    group: int = 0


class Place(NamedTuple):
    """A place says where a group is stored. Its rows' numbers in the file are None if they would take counting."""

    part: Part
    group: int
    first: Origin | None
    numbers: Ints | None

    def origin(self, row: int) -> Origin:
        assert self.first and self.numbers is not None, "the place has been counted"
        return self.first._replace(row=int(self.numbers[row]))


PlacedRow = tuple[Place, int]
"""A document is known by its group, and its row in that."""


@dataclass
class PackTable:
    """These are some packs. `table` and `origins` have a row for each of their segments, pack by pack."""

    table: Table
    origins: list[PlacedRow]
    bounds: Ints  # where each pack's segments begin, and then their number
    excluded: np.ndarray  # whether each segment is to become padding

    def __len__(self) -> int:
        return len(self.bounds) - 1

    @classmethod
    def picked(cls, parts: Sequence["PackTable"], which: Ints, packs: Ints) -> "PackTable":
        """Returns pack `packs[i]` of `parts[which[i]]`."""
        slots = cumulative(np.array([len(part.bounds) for part in parts]))[which] + packs
        all_bounds = np.concatenate([part.bounds for part in parts])
        firsts, counts = all_bounds[slots], all_bounds[slots + 1] - all_bounds[slots]
        bounds = cumulative(counts)
        which, rows = np.repeat(which, counts), np.repeat(firsts - bounds[:-1], counts) + np.arange(bounds[-1])
        table = {name: pick([part.table[name] for part in parts], which, rows) for name in parts[0].table}
        origins = [parts[n].origins[row] for n, row in zip(which.tolist(), rows.tolist(), strict=True)]
        firsts = cumulative(np.array([len(part.excluded) for part in parts]))
        return cls(table, origins, bounds, np.concatenate([part.excluded for part in parts])[firsts[which] + rows])


class Tally(NamedTuple):
    """This counts the stored rows that went into a block, and says why some were left out."""

    rows: int
    skipped: list[str]  # each names its row


class Block(NamedTuple):
    packs: PackTable
    start: Bookmark
    end: Bookmark
    tally: Tally


class _Documents(NamedTuple):
    """These are the documents of one group."""

    table: Table
    origins: list[PlacedRow]
    lengths: Ints
    excluded: np.ndarray


_Groups = Generator[tuple[int, Group], None, None]
"""A lane's groups to the end of a pass, each with the number of its part."""


class BlockMaker:
    """This makes blocks. It leaves a lane's file open where a block ends, since the next is likely to follow.

    Threads may make blocks of different lanes at once.
    """

    def __init__(self, input: Stage, options: PackOptions, lanes: int | None, block_size: int) -> None:
        self.reader = GroupReader(input, "pack(online=True)")
        if not (stored_bytes := int(self.reader.file_sizes.sum())):
            raise ConfigError("The dataset has no rows, so there is nothing to pack.")
        self.lanes = lanes or order.usual_lanes(stored_bytes, options.packer.length)
        self.block_size, self._input, self._options = block_size, input, options
        self._group_bytes = order.group_bytes(block_size * options.packer.length, stored_bytes // self.lanes)
        self.is_remote = any("://" in source.name for source in sources_of(input))
        self._deals: Recent[list[Ints]] = Recent()
        self._one_thread: AbstractContextManager[None] = ProcessLock() if input.traits.reads_in_order else nullcontext()
        self._open: dict[tuple[int, int], dict[Bookmark, _Groups]] = {}  # by process and lane
        self.carried = self._carried_columns()
        stored = [source.columns for source in sources_of(input)]
        self._known_columns = set(input.columns).union(*stored) if options.columns is None else None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_open": {}}

    def parts(self, lane: int, pass_number: int) -> Ints:
        """Returns what a lane reads in a pass, as rows of (file, start, stop)."""
        sizes, seed = self.reader.file_sizes, self._options.packer.seed
        return self._deals.get(pass_number, lambda: order.deal(sizes, self.lanes, seed, pass_number, WHOLE))[lane]

    def block(self, lane: int, start: Bookmark) -> Block:
        """Returns the block that begins at a bookmark. It has at least one pack, and holds documents of one pass."""
        try:
            return self._block(lane, start)
        except RowError as error:
            if not self._options.skips:
                error.add_note("To leave out the rows that cannot be read, pass on_error='skip' to pack.")
            raise

    def _block(self, lane: int, start: Bookmark) -> Block:
        here, rows, skipped = start, 0, list[str]()
        while True:
            key = derive_key("block", lane, self._options.packer.seed, *here[1:])
            documents, end, tally = self._read_on(lane, here, key)
            rows, skipped = rows + tally.rows, skipped + tally.skipped
            if documents:
                break
            if not (here.part or here.group):  # a whole pass gave nothing, and must not do so for ever
                self._require_tokens()
            here = end
        parts = self.parts(lane, here.pass_number)
        is_whole_pass = not (here.part or here.group) and end.pass_number > here.pass_number
        may_recur = (parts[:, 2] - parts[:, 1] == WHOLE).all() and (len(parts) < _FEW_FILES or self.lanes == 1)
        packs = self._packed(documents, key, in_halves=bool(is_whole_pass and may_recur))
        return Block(packs, start, end._replace(packs=start.packs + len(packs)), Tally(rows, skipped))

    # Reading

    def _read_on(self, lane: int, start: Bookmark, key: int) -> tuple[list[_Documents], Bookmark, Tally]:
        """Reads groups until they fill a block or the pass ends. Returns those with tokens, and where it stopped."""
        left_open = self._open.setdefault((os.getpid(), lane), {})
        parts = self.parts(lane, start.pass_number)
        groups = left_open.pop(start._replace(packs=0), None) or self._groups(parts, start)
        wanted = order.block_tokens(self.block_size * self._options.packer.length, key)
        found, rows, skipped = [], 0, list[str]()
        for number, group in groups:
            part = Part(*parts[number].tolist())
            documents, reasons = self._documents(part, group, start.pass_number)
            rows += group.rows
            skipped += reasons.values()
            if documents and (tokens := self._tokens_kept(documents.lengths)):
                found.append(documents)
                wanted -= tokens
            if wanted <= 0:
                end = Bookmark(0, start.pass_number, number, group.number + 1)
                left_open[end] = groups
                if len(left_open) > _OPEN_PER_LANE:
                    left_open.pop(next(iter(left_open))).close()
                return found, end, Tally(rows, skipped)
        return found, Bookmark(0, start.pass_number + 1), Tally(rows, skipped)

    def _groups(self, parts: Ints, start: Bookmark) -> _Groups:
        def begun(number: int) -> Iterator[Group]:
            groups = self._groups_in(Part(*parts[number].tolist()), start.group if number == start.part else 0)
            return chain(list(islice(groups, 1)), groups)

        first = start.part
        while first < len(parts):
            sizes = self.reader.file_sizes[parts[first : first + _SMALL_FILES, 0]]
            numbers = range(first, first + max(int(np.searchsorted(sizes.cumsum(), _SMALL_FILES_BYTES)), 1))
            for number, groups in zip(numbers, in_parallel(begun, numbers), strict=True):
                for group in groups:
                    yield number, group
            first = numbers.stop

    def _groups_in(self, part: Part, first: int = 0) -> Iterator[Group]:
        return self.reader.groups(part, self._group_bytes[part.stop - part.start < WHOLE], first)

    def _documents(self, part: Part, group: Group, pass_number: int) -> tuple[_Documents | None, dict[int, str]]:
        """Returns a group's documents, if it has any, and what is wrong with each row that is left out."""
        options, carried = self._options, self.carried
        per_token, others = [options.column, *carried.per_token], [*carried.media, *carried.unknown]
        excluded = self.reader.excluded(part.file, group)
        skips = options.skips or bool(excluded.any())

        def counted(skipped: dict[int, str]) -> dict[int, str]:
            """An excluded row that cannot be read has no length, so it is left out of the packs, and is no error."""
            skipped = {row: reason for row, reason in skipped.items() if not excluded[row]}
            if skipped and not options.skips:
                raise RowError(skipped[min(skipped)])
            return skipped

        with self._one_thread:
            table, rows, skipped = self.reader.read(part.file, group, pass_number, per_token + others, skips)
        skipped = counted(skipped)
        if not len(rows):
            return None, skipped
        origins = self._origins(part, group, rows)
        stage = self.stage_of(table, origins)
        self._refuse_new_media(group, rows, stage)
        good, vectors, reasons = read_good(stage, np.arange(len(rows)), per_token, skips)
        if reasons:
            skipped = skipped | counted(dict(zip(np.delete(rows, good).tolist(), reasons, strict=True)))
            origins = [origins[row] for row in good.tolist()]
            table = {name: pick([table[name]], np.zeros_like(good), good) for name in others if len(good)}
        if not len(good):
            return None, skipped
        lengths = vectors[options.column].lengths
        check_group(stage, good, lengths, options.packer, carried)
        table = {name: table[name] for name in others} | {name: _narrowed(each) for name, each in vectors.items()}
        return _Documents(table, origins, lengths, excluded[rows[good]]), skipped

    def _refuse_new_media(self, group: Group, rows: Ints, stage: Stage) -> None:
        """Later rows of JSON files may have a key that the first ones lack, and that packs would drop."""
        known = self._known_columns
        new = [] if known is None else [name for name in group.columns or () if name not in known]
        for name, column in group.read(rows, new).items() if new else ():
            for row, value in enumerate(undecoded_rows(column)):
                if any(map(is_media, items_of(value))):
                    raise ConfigError(
                        f"Column {name!r} of {where_is(stage, row)} holds media, but the first rows lack that key, so "
                        "packs would leave it out. To carry it along, name it in the columns= of both fl.open and "
                        "pack. To drop it, name only the others."
                    )

    def _tokens_kept(self, lengths: Ints) -> int:
        packer = self._options.packer
        if packer.overlong == "drop":
            return int(lengths[lengths <= packer.longest].sum())
        return int((np.minimum(lengths, packer.longest) if packer.overlong == "truncate" else lengths).sum())

    # Packing

    def _packed(self, groups: list[_Documents], key: int, in_halves: bool) -> PackTable:
        lengths = np.concatenate([group.lengths for group in groups])
        records, bounds = order.pack_block(self._options.packer, lengths, key, in_halves)
        documents, starts, sizes, _ = records.T
        origins = [origin for group in groups for origin in group.origins]
        which = np.repeat(np.arange(len(groups)), [len(group.lengths) for group in groups])[documents]
        firsts = np.concatenate([cumulative(group.lengths)[:-1] for group in groups])[documents]
        table: Table = {}
        for name in groups[0].table:
            columns = [group.table[name] for group in groups]
            if name in self.carried.media or name in self.carried.unknown:
                table[name] = _with_first_segments(columns, documents, starts)
            else:
                table[name] = _segments(columns, which, firsts + starts, sizes)
        excluded = np.concatenate([group.excluded for group in groups])[documents]
        return PackTable(table, [origins[document] for document in documents.tolist()], bounds, excluded)

    # Origins

    def _origins(self, part: Part, group: Group, rows: Ints) -> list[PlacedRow]:
        place = self._place(part, group) if group.has_origins else Place(part, group.number, None, None)
        return list(zip(repeat(place), rows.tolist()))

    def _place(self, part: Part, group: Group) -> Place:
        rows = np.arange(group.rows)
        return Place(part, group.number, self.reader.origins(part.file, group, rows[:1])[0], group.origins(rows)[1])

    def counted(self, rows: Sequence[PlacedRow]) -> list[PlacedRow]:
        """Returns some documents with their row numbers known. Those that were not are counted now."""

        @functools.cache
        def count(part: Part, number: int) -> Place:
            return self._place(part, next(self._groups_in(part, number)))

        return [(place if place.first else count(place.part, place.group), row) for place, row in rows]

    def stage_of(self, table: Table, origins: Sequence[PlacedRow], name: str = "") -> Stage:
        """Returns some documents as a stage, for the checks that name a bad one, and for tracing."""
        stage = Stored(_Held(self, table, origins, name or name_of(self._input)))
        stage.traits = stage.traits._replace(has_chats=self._input.traits.has_chats)
        return stage

    # The first documents

    def _carried_columns(self) -> Carried:
        column, named = self._options.column, self._options.columns
        columns = list(self._input.columns if named is None else named)
        if columns == [column]:  # as is usual, so that a start reads nothing outside a rank's own lanes
            return Carried()
        for stage in self._first_groups(columns, _PROBED_BYTES):
            return carried_columns(stage, self._options)
        raise self._no_tokens()

    def _require_tokens(self) -> None:
        if not self._has_tokens:
            raise self._no_tokens()

    @cached_property
    def _has_tokens(self) -> bool:
        return any(self._first_groups([self._options.column], self._group_bytes[0]))

    def _first_groups(self, columns: list[str], size: int) -> Iterator[Stage]:
        """Yields the groups that have tokens to pack, in stored order."""
        column = self._options.column
        for part in map(Part, np.flatnonzero(self.reader.file_sizes).tolist()):
            for group in self.reader.groups(part, size):
                table, rows, _ = self.reader.read(part.file, group, 0, columns, self._options.skips)
                if len(rows):
                    stage = self.stage_of(table, self._origins(part, group, rows))
                    _, tokens, _ = read_good(stage, np.arange(len(rows)), [column], self._options.skips)
                    if self._tokens_kept(tokens[column].lengths):
                        yield stage

    def _no_tokens(self) -> DataError:
        return DataError("There is nothing to pack: every document is empty, filtered out, skipped or dropped.")


class _Held(Source):
    """This holds some documents in memory, and knows where each is stored."""

    has_row_numbers = False

    def __init__(self, maker: BlockMaker, table: Table, origins: Sequence[PlacedRow], name: str) -> None:
        self._maker, self._table, self._origins, self.name = maker, table, origins, name
        self.columns, self.layout = tuple(table), Layout.even(len(origins))

    def read(self, rows: Ints, columns: Sequence[str]) -> Table:
        if np.array_equal(rows, np.arange(len(self._origins))):
            return {name: self._table[name] for name in columns}
        return {name: pick([self._table[name]], np.zeros_like(rows), rows) for name in columns}

    def origins(self, rows: Ints) -> tuple[Sequence[str | None], Ints]:
        counted = self._maker.counted([self._origins[row] for row in rows.tolist()])
        origins = [place.origin(row) for place, row in counted]
        return [origin.file for origin in origins], np.array([origin.row for origin in origins], np.int64)


def _narrowed(vectors: Vectors) -> Vectors:
    """Returns integers as int32 if they fit, which halves the memory that a lane takes."""
    values = vectors.values
    fits = values.dtype.kind in "iu" and _INT32.min <= values.min(initial=0) and values.max(initial=0) <= _INT32.max
    if not fits:
        return vectors
    narrow = new_array(values.shape, np.int32)
    narrow[...] = values
    return Vectors(narrow, vectors.lengths)


def _segments(columns: Sequence[Any], groups: Ints, starts: Ints, sizes: Ints) -> Vectors:
    """Returns spans of the values of some `Vectors`."""
    dtype = np.result_type(*(column.values for column in columns))
    out, width = new_array((int(sizes.sum()),), dtype), dtype.itemsize
    regions = tuple(as_bytes(column.values.astype(dtype, copy=False)) for column in columns)
    gather(regions, groups, starts * width, sizes * width, as_bytes(out))
    return Vectors(out, np.ascontiguousarray(sizes))


def _with_first_segments(columns: Sequence[Column], documents: Ints, starts: Ints) -> Column:
    """Returns a value for each segment: its document's if it is the first, and otherwise None."""
    values = [value for column in columns for value in undecoded_rows(column)]
    chosen = [None if start else values[n] for n, start in zip(documents.tolist(), starts.tolist(), strict=True)]
    return Media(chosen) if any(isinstance(column, Media) for column in columns) else Values(chosen, stackable=False)
