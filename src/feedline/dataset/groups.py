"""Reading a pipeline group by group, with no row numbers, as online packing does.

Each group of stored rows is put under the pipeline's own stages, in place of their source. So `tokenize` and `map` run
as they always do, and name the same files and rows in their errors.
"""

import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from feedline.dataset.exclude import Exclusions
from feedline.dataset.pipeline import Origin, read_by_halving, where
from feedline.dataset.scan import loose_batch
from feedline.dataset.stage import Description, Request, RowFilter, Stage
from feedline.dataset.stored import GroupSource, Stored
from feedline.errors import ConfigError, RowError
from feedline.formats.columns import Table, merge
from feedline.formats.groups import WHOLE, Group, Part
from feedline.formats.source import Source, Versioned
from feedline.native import Ints, mix
from feedline.order import ORDER_VERSION
from feedline.order.keys import derive_key, subkeys
from feedline.order.layout import cumulative

__all__ = ["WHOLE", "Group", "GroupReader", "GroupRows", "Part"]


class GroupRows(NamedTuple):
    """These are the rows that a pipeline makes of one group."""

    table: Table  # empty if no row is left
    rows: Ints  # which of the group's stored rows each one is
    skipped: dict[int, str]  # why each bad row was left out, by its number in the group


class _Branch(NamedTuple):
    """This is one source, with the stages between it and the end of the pipeline."""

    kind: type[Stored]
    source: Source
    steps: list[Stage | RowFilter]  # a filter that has run leaves its function out of a pickle


class GroupReader:
    """This reads a pipeline of stored data, `tokenize`, maps, `filter` and `concat`, and counts nothing.

    It pickles, and threads may share it. `who` is what the error for any other stage calls the reader.
    """

    def __init__(self, stage: Stage, who: str) -> None:
        self._stage, self._branches = stage, list(_branches(stage, [], who))
        each = [branch.source.file_sizes() for branch in self._branches]
        self._exclusions = Exclusions(stage)
        self._first_files = cumulative(np.array(list(map(len, each))))
        self.file_sizes: Ints = np.concatenate(each)  # in bytes as stored; `Part.file` counts along them

    def source_number(self, file: int) -> int:
        """Returns which of the pipeline's sources has a file, counting them in the order of its `concat`s."""
        return int(np.searchsorted(self._first_files, file, side="right")) - 1

    def _locate(self, file: int) -> tuple[_Branch, int]:
        number = self.source_number(file)
        return self._branches[number], file - int(self._first_files[number])

    def groups(self, part: Part, size: int, start: int = 0) -> Iterator[Group]:
        """Fetches a part's groups of about `size` bytes, one by one, from number `start` on. It decodes nothing."""
        branch, file = self._locate(part.file)
        return branch.source.groups(part._replace(file=file), size, start)

    def read(self, file: int, group: Group, epoch: int, columns: Sequence[str] | None, skips: bool) -> GroupRows:
        """Runs the pipeline on a group. A bad row raises RowError, unless it `skips` those.

        A `map` draws its random numbers by the `epoch`, the file, the group and the row.
        """
        branch, _ = self._locate(file)
        reading = _Reading(branch, group, derive_key("group", file, group.number), epoch, skips)
        for step in branch.steps:
            if isinstance(step, RowFilter):
                reading.filter(step)
            else:
                reading.stage = step.with_inputs([reading.stage], {})
        table = reading.read(columns)
        return GroupRows(table, reading.rows, dict(sorted(reading.skipped.items())))

    def origins(self, file: int, group: Group, rows: Ints) -> list[Origin]:
        """Returns where some of a group's stored rows are. Far into a plain text file, it counts the lines before."""
        name = self._locate(file)[0].source.name
        files, numbers = group.origins(rows)
        return [Origin(name, url, number, -1) for url, number in zip(files, numbers.tolist(), strict=True)]

    def excluded(self, file: int, group: Group) -> np.ndarray:
        """Tells which of a group's stored rows the pipeline excludes."""
        branch, number = self._locate(file)
        return self._exclusions.in_group(branch.source, number, group)

    def describe(self) -> Description:
        """Returns what `Stage.describe` does, from the listing and the first file."""
        return _described(self._stage)

    def cache_key(self, trust_key: bool) -> str | None:
        """Names the stored bytes and the pipeline, or returns None if nothing would tell that its rows have changed.

        That is so after a `map`, a `filter` with no key, or for data in memory, unless the caller has a key to trust.
        """
        sources = [branch.source for branch in self._branches]
        filters = [step.cache_key for branch in self._branches for step in branch.steps if isinstance(step, RowFilter)]
        is_opaque = self._stage.traits.runs_users_code or None in filters or any(each.in_memory for each in sources)
        if is_opaque and not trust_key:
            return None
        keys = [source.listing_key() for source in sources]
        if None in keys and not trust_key:
            return None
        return json.dumps([ORDER_VERSION, keys, filters, self.describe()], sort_keys=True)


def _branches(stage: Stage, later: list[Stage | RowFilter], who: str) -> Iterator[_Branch]:
    if isinstance(stage, Stored):
        yield _Branch(type(stage), stage.source, later)
    elif stage.joins_inputs:
        for each in stage.inputs:
            yield from _branches(each, later, who)
    elif stage.traits.has_source_ids and stage.keeps_positions:
        raise ConfigError(f"{who} reads each source alone, so call with_source_ids after it, not before.")
    elif stage.keeps_positions or stage.row_filter():
        yield from _branches(stage.inputs[0], [stage.row_filter() or stage, *later], who)
    else:
        raise ConfigError(
            f"{who} reads files from front to back, so only tokenize, map, map_batches, filter and concat can come "
            f"before it. {stage.op} needs row numbers. To read only some of the data, use filter or open fewer files."
        )


def _described(stage: Stage) -> Description:
    if stage.source:
        listing = stage.source.listing()
        version = {"version": stage.source.version} if isinstance(stage.source, Versioned) else {}
        return stage.describe() if listing is None else [{"op": stage.op, **version, **listing}]
    if stage.joins_inputs:
        return [{"op": stage.op, "sources": dict(zip(stage.input_names, map(_described, stage.inputs), strict=True))}]
    below = _described(stage.inputs[0])
    if stage.op == "filter":
        return [*below, {"op": stage.op}]
    return [*below, {"op": stage.op, **stage.settings()}] if stage.is_described else below


class _Reading:
    """This is one group on its way up a pipeline. `stage` has a position for each of the `rows` that are left."""

    def __init__(self, branch: _Branch, group: Group, key: int, epoch: int, skips: bool) -> None:
        self._branch, self._group, self._epoch, self._skips = branch, group, epoch, skips
        self.rows = np.arange(group.rows)
        self._key = key
        self.skipped: dict[int, str] = {}
        self.stage: Stage = branch.kind(GroupSource(branch.source, group, self.rows))

    def _request(self, positions: Ints, columns: Sequence[str] | None) -> Request:
        request = Request.of(positions, self._epoch, columns)
        if not self.stage.traits.runs_users_code and self._branch.kind is Stored:
            return request
        keys = mix(subkeys(self._key, self.rows[positions])) >> np.uint64(1)  # positions are never negative
        return request._replace(final_positions=keys.astype(np.int64))

    def read(self, columns: Sequence[str] | None) -> Table:
        """Returns the stage's rows, and takes the bad ones out of `rows`."""
        if not len(self.rows):
            return {}

        def read(positions: Ints) -> Table:
            return self.stage.read(self._request(positions, columns))

        try:
            return read(np.arange(len(self.rows)))
        except RowError as error:
            if not self._skips:
                raise
            good, bad = read_by_halving(read, np.arange(len(self.rows)), error)
        self.skipped |= {int(self.rows[position]): reason for position, reason in bad.items()}
        self.rows = self.rows[np.concatenate([np.empty(0, np.int64), *(positions for positions, _ in good)])]
        ends = cumulative(np.array([len(positions) for positions, _ in good]))
        return merge([table for _, table in good], np.split(np.arange(ends[-1]), ends[1:-1])) if good else {}

    def filter(self, keep: RowFilter) -> None:
        """Reads all the columns, so that the stages so far run only once, and goes on with the rows that are kept."""
        table = self.read(None)
        held = GroupSource(self._branch.source, self._group, self.rows, table)
        self.stage = Stored(held)
        if not len(self.rows):
            return
        request = self._request(np.arange(len(self.rows)), keep.columns)
        batch = loose_batch(self.stage, request)
        mask = keep.mask(batch, len(self.rows), lambda: f"that begins with {where(self.stage, request, 0)}")
        self.rows, self.stage = self.rows[mask], Stored(held.keeping(mask))
