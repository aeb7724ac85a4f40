"""`ds.exclude`: leaving rows out of a run without moving any other.

The stage that `exclude` adds only holds the list, so orders, scans and states are the same with it and without. The
list takes effect in `Excluding`, which a dataset puts last for whoever reads it. That replaces the positions of
excluded rows before anything is read, and hands the list on to packs, which turn excluded segments into padding.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.dataset.map import has_rows
from feedline.dataset.origins import ListedRows, OriginList, rows_listed
from feedline.dataset.pad import IGNORED_LABEL, LOSS_MASKS, widened_for
from feedline.dataset.pipeline import by_row, sources_of, stages_of, trace
from feedline.dataset.stage import VALID, Batch, Epochs, Request, Settings, Stage, Transformed
from feedline.errors import ConfigError
from feedline.formats.columns import Batched, Dense, Table, as_array
from feedline.formats.groups import Group
from feedline.formats.source import Source, Versioned
from feedline.native import Ints
from feedline.order.keys import digest

Mask = NDArray[np.bool_]

_POSITIONS_PER_SEARCH = 1 << 14


class _Unchanged(Transformed):
    is_described = False

    def __init__(self, input: Stage) -> None:
        super().__init__(input, excludes=True, changes_rows=input.traits.changes_rows)

    def settings(self) -> dict[str, Any]:
        return {}


def exclude(input: Stage, origins: Any) -> Stage:
    origin_list = OriginList(origins)
    listed = rows_listed(origin_list, input)

    def told_online_packs(stage: Stage) -> Stage:
        """Online packs are made ahead of any request, so they must find the list among their own stages."""
        if not stage.traits.packs_online:
            return stage
        if stage.makes_rows:
            return stage.with_inputs([Excluded(stage.inputs[0], origin_list, listed)], stage.settings())
        return stage.with_inputs(list(map(told_online_packs, stage.inputs)), stage.settings())

    return Excluded(told_online_packs(input), origin_list, listed)


class Excluded(_Unchanged):
    op = "exclude"

    def __init__(self, input: Stage, origins: OriginList, listed: dict[Source, ListedRows]) -> None:
        super().__init__(input)
        self._origins, self.listed = origins, listed

    def read(self, request: Request) -> Table:
        return self.input.read(request)

    def with_inputs(self, inputs: Sequence[Stage], saved: Settings) -> Stage:
        tables = {source for source in sources_of(inputs[0]) if isinstance(source, Versioned)}
        if tables <= set(sources_of(self.input)):
            return super().with_inputs(inputs, saved)
        return Excluded(inputs[0], self._origins, rows_listed(self._origins, inputs[0]))  # in another version

    @property
    def digest(self) -> str:
        return digest(repr(self._origins.places), self._origins.place_ids.tobytes(), self._origins.rows.tobytes())

    def label(self) -> str:
        return f"exclude({len(self._origins.rows):,} origins)"


class Exclusions:
    """These are all the stored rows that a pipeline excludes."""

    def __init__(self, stage: Stage) -> None:
        self._listed: dict[Source, list[ListedRows]] = defaultdict(list)
        self._stages = [each for each in dict.fromkeys(stages_of(stage)) if isinstance(each, Excluded)]
        for each in self._stages:
            for source, rows in each.listed.items():
                self._listed[source].append(rows)

    @property
    def digests(self) -> list[str]:
        """There is one for each list of origins. They tell apart pipelines that have the same description."""
        return [each.digest for each in self._stages]

    def of(self, source: Source) -> Sequence[ListedRows]:
        return self._listed.get(source, ())

    def among_stored(self, source: Source, rows: Ints) -> Mask:
        found = np.zeros(len(rows), bool)
        for listed in self.of(source):
            listed.check()
            found |= listed.among(*source.origins(rows))
        return found

    def in_group(self, source: Source, file: int, group: Group) -> Mask:
        """Tells which rows of a group are excluded. Their numbers are counted only in a file that the list names."""
        found = np.zeros(group.rows, bool)
        for listed in self.of(source):
            if group.has_origins or listed.has_file(source.files[file].url):
                found |= listed.among(*group.origins(np.arange(group.rows)))
        return found

    def within(self, stage: Stage, positions: Ints, epochs: Epochs, members: Ints | None = None) -> Mask:
        found = np.zeros(len(positions), bool)
        for traced in trace(stage, positions, epochs, members=members) if len(positions) else ():
            found[traced.items[self.among_stored(traced.source, traced.rows)]] = True
        return found

    @staticmethod
    def remove_labels(batch: Batch, valid: Mask) -> None:
        for name in _label_columns(batch):
            batch[name] = _without_labels(name, batch[name], valid)


class Excluding(_Unchanged):
    """This is the last stage of a pipeline that excludes rows. It adds `_valid`, unless the caller will."""

    op = "without excluded rows"

    def __init__(self, input: Stage) -> None:
        super().__init__(input)
        self.exclusions, self._replaces_rows = Exclusions(input), replaces_rows(input)
        for each in stages_of(input):
            holds_packs = each.makes_rows and not each.traits.is_bucketed and len(each.traits.packs) > 1
            if holds_packs and any(map(self.exclusions.of, sources_of(each))):
                raise ConfigError("exclude cannot reach into a pack of packs. Pack the documents only once.")

    @property
    def columns(self) -> list[str]:
        return [*self.input.columns, VALID] if self._replaces_rows else self.input.columns

    def with_inputs(self, inputs: Sequence[Stage], saved: Settings) -> Stage:
        return self if inputs[0] is self.input else Excluding(inputs[0])

    def label(self) -> str:
        return self.op

    def prepared(self, request: Request) -> Request:
        if request.excluded:
            return request
        request = request._replace(excluded=self.exclusions)
        if not self._replaces_rows:
            return request
        is_excluded = self._are_excluded(request)[0]
        request = request._replace(valid=~is_excluded if request.valid is None else request.valid & ~is_excluded)
        if not len(items := np.flatnonzero(is_excluded)):
            return request
        positions, members = request.positions.copy(), None if request.members is None else request.members.copy()
        positions[items], its_members = self._stand_ins(request.part(items))
        if members is not None:
            members[items] = its_members
        return request._replace(positions=positions, members=members)

    def read(self, request: Request) -> Table:
        adds_valid = request.valid is None and VALID in (request.columns or [VALID])
        wanted = request.columns and [name for name in request.columns if name != VALID]
        request = self.prepared(request)
        table = dict(self.input.read(request.only(wanted or None)))
        if not self._replaces_rows or request.valid is None:
            return table
        if VALID in table:
            raise ConfigError(f"exclude adds the column {VALID!r}, but the dataset has one already.")
        for name in _label_columns(table):
            table[name] = _Labels(table[name], name, request.valid)
        return {**table, VALID: Dense(request.valid)} if adds_valid else table

    def _are_excluded(self, request: Request) -> tuple[Mask, Ints]:
        """Tells which items are excluded rows outside packs. It also gives each a number for its source."""
        found, sources = np.zeros(len(request.positions), bool), np.empty_like(request.positions)
        for leaf in trace(self.input, request.positions, request.epochs, into_packs=False):
            sources[leaf.items] = hash(leaf.path)
            if not leaf.stage.traits.packs:
                members = None if request.members is None else request.members[leaf.items]
                found[leaf.items] = self.exclusions.within(leaf.stage, leaf.rows, leaf.epochs, members)
        return found, sources

    def _stand_ins(self, request: Request) -> tuple[Ints, Ints]:
        """Returns the position and member of a row to read in place of each excluded one.

        It depends on the position alone, so it is the same on any number of ranks. It is a neighbour in the same lane
        and source if one is left, so it fits its batch and costs no download. In a bucket it is a fellow member.
        """
        chosen, members = np.full((2, len(request.positions)), -1)
        _, sources, sizes = self._first_kept(request.positions, request.epochs)
        turns, lane = np.divmod(request.positions, lanes := self.traits.lanes or 1)
        for flip in [0, *(1 << bit for bit in range(self.length.bit_length()))]:
            if not len(left := np.flatnonzero(chosen < 0)):
                break
            candidates = np.minimum((turns[left] ^ flip) * lanes + lane[left], self.length - 1)
            member, its_sources, its_sizes = self._first_kept(candidates, request.part(left).epochs)
            fits = (member >= 0) & (its_sources == sources[left]) & (its_sizes >= sizes[left])
            chosen[left[fits]], members[left[fits]] = candidates[fits], member[fits]
        epochs = np.broadcast_to(request.epochs, len(chosen))
        for epoch in np.unique(epochs[chosen < 0]).tolist():
            left = (chosen < 0) & (epochs == epoch)
            chosen[left], members[left] = self._any_kept(epoch)
        return chosen, members

    def _first_kept(self, positions: Ints, epochs: Epochs) -> tuple[Ints, Ints, Ints]:
        """Returns for each position its first row that is not excluded, or -1, and its source and number of rows."""
        request = by_row(self.input, Request.of(positions, epochs, bounds=range(len(positions) + 1)))
        is_excluded, sources = self._are_excluded(request)
        bounds, kept = np.array(request.bounds), np.flatnonzero(~is_excluded)
        first = np.append(kept, bounds[-1])[np.searchsorted(kept, bounds[:-1])]
        return np.where(first < bounds[1:], first - bounds[:-1], -1), sources[bounds[:-1]], np.diff(bounds)

    def _any_kept(self, epoch: int) -> tuple[int, int]:
        for start in range(0, self.length, _POSITIONS_PER_SEARCH):
            positions = np.arange(start, min(start + _POSITIONS_PER_SEARCH, self.length))
            members, _, sizes = self._first_kept(positions, epoch)
            if members[best := int(np.where(members >= 0, sizes, 0).argmax())] >= 0:  # a larger bucket has shorter rows
                return start + best, int(members[best])
        raise ConfigError(f"Every row of epoch {epoch:,} is excluded, so there is none to read in their place.")


def replaces_rows(stage: Stage) -> bool:
    """Tells whether a pipeline has rows that are not packs, which stand-ins replace when they are excluded."""
    return not stage.traits.packs or (not stage.makes_rows and any(map(replaces_rows, stage.inputs)))


def _label_columns(names: Iterable[str]) -> list[str]:
    """Those that `tokenize` has given a prefix count too."""
    return [name for name in names if name in ("labels", *LOSS_MASKS) or str(name).endswith("_labels")]


def _no_label(name: str) -> int:
    return 0 if name in LOSS_MASKS else IGNORED_LABEL


def _without_labels(name: str, values: Any, valid: Mask) -> Any:
    """Returns a batch's column with no labels in the rows that are not valid. Floats have no value that says so."""
    if not has_rows(values, len(valid)):
        return values
    if hasattr(values, "masked_fill") and (name in LOSS_MASKS or not values.is_floating_point()):  # a torch tensor
        return values.masked_fill(values.new_tensor(~valid).bool().view(-1, *[1] * (values.ndim - 1)), _no_label(name))
    if isinstance(values, list):
        return [value if keep else _blank(name, value) for value, keep in zip(values, valid, strict=True)]
    if not isinstance(values, np.ndarray) or not _can_be_ignored(name, values):
        return values
    blank = _blank(name, values[:1])
    return np.where(valid.reshape(-1, *[1] * (values.ndim - 1)), values.astype(blank.dtype, copy=False), blank)


def _can_be_ignored(name: str, array: np.ndarray) -> bool:
    return array.dtype.kind in "iu" or name in LOSS_MASKS


def _blank(name: str, value: Any) -> Any:
    array = np.asarray(value) if isinstance(value, int | np.integer) else as_array(value)
    if array is None or not _can_be_ignored(name, array):
        return value
    blank = np.full(array.shape, _no_label(name), widened_for(array.dtype, _no_label(name)))
    return blank[()] if isinstance(value, np.ndarray | np.generic) else blank.tolist()


@dataclass(eq=False)
class _Labels(Batched):
    """This column has no labels in the rows that are not valid."""

    name: str
    valid: Mask

    def rows(self) -> list[Any]:
        return list(_without_labels(self.name, super().rows(), self.valid))

    def batches(self, bounds: Sequence[int]) -> list[Any]:
        pairs = zip(self.inner.batches(bounds), pairwise(bounds), strict=True)
        return [_without_labels(self.name, batch, self.valid[start:stop]) for batch, (start, stop) in pairs]
