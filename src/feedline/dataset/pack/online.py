"""The stage that `ds.pack(online=True)` makes. It needs no scan, since the user says how many packs an epoch has."""

import json
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from feedline._checks import check_int
from feedline.dataset.pack.blocks import BlockMaker, PackTable
from feedline.dataset.pack.documents import as_vectors, where_is
from feedline.dataset.pack.lanes import Counts, Lanes
from feedline.dataset.pack.lengths import scans_for
from feedline.dataset.pack.options import PackOptions
from feedline.dataset.pack.plan import Members
from feedline.dataset.pack.rows import PackColumns
from feedline.dataset.pipeline import sources_of, stages_of
from feedline.dataset.stage import Description, Epochs, Packs, Request, Route, Settings, Stage, View
from feedline.errors import ConfigError, PositionError
from feedline.formats.columns import Table, Vectors, pick
from feedline.formats.source import Shape
from feedline.native import Ints, Segments
from feedline.order.grouping import factorize, groups
from feedline.order.keys import digest
from feedline.order.lanes import MOST_LANES, usual_block_size
from feedline.order.layout import Layout
from feedline.order.packing import usual_group_size
from feedline.order.steps import Sharding
from feedline.storage.cache import Cache

_MOST_PACKS = 2**62
_MOST_TOKENS_PER_BLOCK = 2**30
_TOLERABLE_COPIES = 1.5


class PackedOnline(View):
    """Position p of epoch e is pack number e * rows + p of the lanes."""

    op = "pack"
    makes_rows = True

    def __init__(
        self, input: Stage, options: PackOptions, rows: int | None, lanes: int | None, block_size: int | None
    ) -> None:
        length = options.packer.length
        if rows is None:
            raise ConfigError(
                "pack(online=True) never counts the data, so it needs rows=, the number of packs in an epoch. "
                "For a run of one epoch, that is its steps times the global batch size."
            )
        if options.packer.group_size != usual_group_size(length):
            raise ConfigError("pack(online=True) takes no group_size. It packs block_size= rows together.")
        rows, lanes = check_int("rows", rows, 1), None if lanes is None else check_int("lanes", lanes, 1, MOST_LANES)
        block_size = usual_block_size(length) if block_size is None else block_size
        block_size = check_int("block_size", block_size, 1, _MOST_TOKENS_PER_BLOCK // length)
        if input.traits.varies_by_epoch:
            raise ConfigError("pack(online=True) shuffles by itself. Leave out any shuffle or mix before it.")
        self._options = options = options.checked(input)
        self._maker = maker = BlockMaker(input, options, lanes, block_size)
        self._columns = PackColumns(input, options, maker.carried)
        traits = input.traits._replace(
            varies_by_epoch=True,
            lanes=maker.lanes,
            reads_in_order=True,
            changes_rows=True,
            is_ragged=False,
            packs_online=True,
            packs=(Packs(rows, rows * length, options.cu_seqlens),),
        )
        super().__init__(input, rows, traits)
        counts = partial(_counts, scans_for(input, options.cache), options, maker, self._shaping_options())
        self.lanes = Lanes(maker, counts, options.max_bad_rows)
        if options.cache and options.cache_key is None and _may_change_unseen(input):
            _ = self.lanes.counts  # so that a missing cache_key is refused now

    @property
    def columns(self) -> list[str]:
        return list(self._columns.names)

    @property
    def layout(self) -> Layout:
        return Layout.even(self.length)

    def shapes(self) -> set[Shape]:
        return self._columns.shapes()

    def numbers(self, positions: Ints, epochs: Epochs) -> Ints:
        """Returns the numbers that the lanes know some positions by."""
        if (epoch := int(np.max(epochs))) * self.length > _MOST_PACKS:
            raise PositionError(f"Epoch {epoch:,} lies beyond any pack that can be reached.")
        return epochs * self.length + positions

    def read(self, request: Request) -> Table:
        packs = self.lanes.packs(self.numbers(request.positions, request.epochs))
        documents = _AsDocuments(self._maker, packs)
        sizes = as_vectors(packs.table[self._options.column]).lengths
        members = Members(Segments(np.arange(len(sizes)), np.zeros_like(sizes), sizes), sizes, np.diff(packs.bounds))
        return self._columns.read(members, documents, request.columns, packs.excluded)

    def route(self, positions: Ints, epochs: Epochs) -> Iterator[Route]:
        """Unlike other stages, this one must read its documents to know them, unless it holds their blocks."""
        packs = self.lanes.packs(self.numbers(positions, epochs))
        origins = self._maker.counted(packs.origins)
        items = np.repeat(np.arange(len(positions)), np.diff(packs.bounds))
        segments = np.arange(len(items)) - packs.bounds[items]
        names, sources = factorize([place.origin(row).source for place, row in origins])
        for source, own in groups(sources):
            yield Route(self._maker.stage_of({}, origins, names[source]), own, 0, items[own], segments=segments[own])

    def segment_sources(self, positions: Ints, epochs: Epochs) -> tuple[Ints, Ints]:
        packs = self.lanes.packs(self.numbers(positions, epochs))
        files, which = np.unique([place.part.file for place, _ in packs.origins], return_inverse=True)
        return packs.bounds, np.array(list(map(self._maker.reader.source_number, files.tolist())))[which]

    def with_inputs(self, inputs: Sequence[Stage], saved: Settings) -> Stage:
        return PackedOnline(inputs[0], self._options, self.length, saved["lanes"], self._maker.block_size)

    def _shaping_options(self) -> dict[str, Any]:
        block_size = self._maker.block_size
        unusual = {} if block_size == usual_block_size(self._options.packer.length) else {"block_size": block_size}
        return {**self._options.settings(), "online": True, "lanes": self._maker.lanes, **unusual}

    def settings(self) -> dict[str, Any]:
        return {**self._shaping_options(), "rows": self.length}

    def describe(self) -> Description:
        return [*self._maker.reader.describe(), {"op": self.op, **self.settings()}]

    def label(self) -> str:
        skipped = [f"{count:,} skipped so far"] if (count := self.lanes.skipped.count) else []
        return ", ".join([super().label(), *skipped, *self._columns.notes()])

    def warning(self, world_size: int, step_sizes: Sequence[int]) -> str | None:
        size, lanes = step_sizes[-1], self._maker.lanes
        rank = Sharding(world_size // 2, world_size, None, lanes, pad=False)
        own = np.unique(rank.positions(0, size * max(min(lanes, 2**20 // size), 1), size) % lanes)
        if (copies := len(own) * world_size / lanes) <= _TOLERABLE_COPIES:
            return None
        fitting = min(count for count in range(world_size, size + 1, world_size) if size % count == 0)
        return (
            f"With lanes={lanes} and a global batch of {size:,} on {world_size:,} ranks, each document is downloaded "
            f"and tokenized by about {copies:.2g} ranks. For a new run, give pack a number of lanes that divides the "
            f"global batch and is a multiple of every world size that it will have, such as lanes={fitting}."
        )


def _may_change_unseen(input: Stage) -> bool:
    is_listed = all(source.files and not source.in_memory for source in sources_of(input))
    return input.traits.runs_users_code or not is_listed or any(stage.row_filter() for stage in stages_of(input))


def _counts(cache: Cache | None, options: PackOptions, maker: BlockMaker, settings: Settings) -> Counts:
    """Decides where the bookmarks are kept. They are not, if nothing would tell that they are out of date."""
    key = maker.reader.cache_key(trust_key=options.cache_key is not None) if cache else None
    advice = "To resume at once, give pack a cache= that all nodes share and that outlasts them: a folder or a bucket."
    if cache and key is None:
        if options.cache:
            raise ConfigError(
                "pack cannot tell when data in memory, or a function given to map or filter, has changed. To keep the "
                "counts in cache=, pass a cache_key= too, and change it whenever they do."
            )
        advice += " With a map, a filter or data in memory, it needs a cache_key= too."
    return Counts(
        cache if key else None, digest(json.dumps([key, options.cache_key, options.columns, settings]), size=16), advice
    )


class _AsDocuments:
    """This is the `DocumentReader` for packs in memory. It numbers their segments, and takes each for a document."""

    def __init__(self, maker: BlockMaker, packs: PackTable) -> None:
        self._maker, self._packs = maker, packs

    def read(
        self, documents: Ints, lengths: Ints, columns: Sequence[str]
    ) -> Iterator[tuple[Ints, Ints, Mapping[str, Vectors]]]:
        yield np.arange(len(documents)), documents, {name: as_vectors(self._packs.table[name]) for name in columns}

    def others(self, documents: Ints, columns: Sequence[str]) -> Table:
        return {name: pick([self._packs.table[name]], np.zeros_like(documents), documents) for name in columns}

    def where(self, document: int) -> str:
        return where_is(self._maker.stage_of({}, self._packs.origins), document)
