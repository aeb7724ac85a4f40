"""`ds.with_source_ids`: the stage that says which source each row, or each token of a pack, came from.

Mixtures name their sources, and nested ones join their names with slashes. A `concat` within such a source is part of
it. Any other `concat` keeps its inputs apart, under their paths.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from feedline.dataset.pad import NO_SOURCE, SOURCE_IDS
from feedline.dataset.pipeline import name_of, stages_of
from feedline.dataset.stage import Epochs, Request, Settings, Stage, Transformed
from feedline.errors import ConfigError
from feedline.formats.columns import Batched, Column, Dense, Table, Values, Vectors
from feedline.formats.source import Shape
from feedline.native import Ints

_SEGMENTS = "segment_ids"

_Path = tuple[int, ...]  # the input that is taken at each mix or concat on the way to a source


class WithSourceIds(Transformed):
    op = "with_source_ids"
    is_described = False  # it moves no row, so it may be added when a run resumes

    def __init__(self, input: Stage) -> None:
        super().__init__(input, has_source_ids=True)
        self._ids = {path: number for number, (path, _) in enumerate(_sources(input))}

    @property
    def columns(self) -> list[str]:
        return [*self.input.columns, SOURCE_IDS]

    def shapes(self) -> set[Shape]:
        shapes = super().shapes()
        return shapes | {(SOURCE_IDS, shape) for name, shape in shapes if name == _SEGMENTS and self.traits.packs}

    def read(self, request: Request) -> Table:
        if request.columns and SOURCE_IDS not in request.columns:
            return self.input.read(request)
        table = self.input.read(request.only(None))
        if SOURCE_IDS in table:
            raise ConfigError(f"with_source_ids adds the column {SOURCE_IDS!r}, but the dataset has one already.")
        if self.traits.packs and _SEGMENTS not in table:
            raise ConfigError(f"with_source_ids needs the {_SEGMENTS} of packs. Call it before a map drops them.")
        ids = self._by_segment(request)
        table = {
            **table,
            SOURCE_IDS: _by_token(table[_SEGMENTS], ids) if self.traits.packs else Dense(ids[:, 1].copy()),
        }
        return {name: table[name] for name in request.columns or table}

    def _by_segment(self, request: Request) -> Ints:
        """Returns each item's source for each segment id. The last entry also stands for all later segments."""
        items = np.arange(len(request.positions))
        found = list(self._traced(self.input, request.positions, request.epochs, request.members, items, None, ()))
        most = max((int(segments.max(initial=0)) for _, segments, _ in found if segments is not None), default=0)
        ids = np.full((len(items), most + 2), NO_SOURCE)
        for some, segments, number in found:
            ids[some, slice(1, None) if segments is None else segments + 1] = number
        return ids

    def _traced(
        self,
        stage: Stage,
        positions: Ints,
        epochs: Epochs,
        members: Ints | None,
        items: Ints,
        segments: Ints | None,
        path: _Path,
    ) -> Iterator[tuple[Ints, Ints | None, int | Ints]]:
        """Yields the items and segments of each source. Unlike `trace`, it stops as soon as the source is known."""
        if path in self._ids:
            yield items, segments, self._ids[path]
            return
        place = positions, epochs
        if known := stage.segment_sources(*place):
            bounds, numbers = known
            packs = np.repeat(np.arange(len(items)), np.diff(bounds))
            first = min(number for its_path, number in self._ids.items() if its_path[: len(path)] == path)
            yield items[packs], np.arange(len(packs)) - bounds[packs], first + numbers
            return
        for route in stage.route(*place) if members is None else stage.route_members(*place, members[items]):
            if route.segments is not None and segments is not None:
                raise ConfigError("A segment of a pack of packs may hold several sources, so it has no one source id.")
            kept = slice(None) if route.items is None else route.items
            its_segments = route.segments if segments is None else segments[kept]
            its_path = (*path, route.number) if stage.input_names else path
            below = route.input, route.positions, route.epochs, members
            yield from self._traced(*below, items[kept], its_segments, its_path)

    def with_inputs(self, inputs: Sequence[Stage], saved: Settings) -> Stage:
        return self if inputs[0] is self.input else WithSourceIds(inputs[0])

    def settings(self) -> dict[str, Any]:
        return {}


def source_names(stage: Stage) -> list[str]:
    return [name for _, name in _sources(stage)]


def _sources(stage: Stage, path: _Path = (), names: tuple[str, ...] = ()) -> Iterator[tuple[_Path, str]]:
    if stage.source or (names and not _holds_mixture(stage)):
        yield path, "/".join(names) or name_of(stage)
    elif not stage.input_names:
        yield from _sources(stage.inputs[0], path, names)
    else:
        for number, (name, each) in enumerate(zip(stage.input_names, stage.inputs, strict=True)):
            is_named = bool(names) or _holds_mixture(each) or stage.names_rows
            yield from _sources(each, (*path, number), (*names, name) if is_named else names)


def _holds_mixture(stage: Stage) -> bool:
    return any(each.names_rows for each in stages_of(stage))


def _by_token(segments: Column, ids: Ints) -> Column:
    """Returns a column that is shaped and batched as the segment ids are, with each one's source in its place."""
    if isinstance(segments, Batched):
        padding: dict[str, Any] = {"fill": NO_SOURCE} if hasattr(segments, "fill") else {}
        return replace(segments, inner=_by_token(segments.inner, ids), **padding)
    rows = [its_ids.take(row, mode="clip") for its_ids, row in zip(ids, segments.rows(), strict=True)]
    if isinstance(segments, Vectors):
        return Vectors(np.concatenate(rows), segments.lengths)
    return Dense(np.stack(rows)) if isinstance(segments, Dense) else Values(rows)
