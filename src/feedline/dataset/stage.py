"""What the stages of a pipeline ask of each other. `Dataset` adds what users call.

A read passes a `Request` down the pipeline, and each stage hands back a `Table` of columns. Only the caller of the
last stage cuts that table into batches.

A new stage extends one of these, which supply the rest of what `Stage` asks for:

    views.Transformed   changes rows, and keeps them in place   define `_read`, `_settings`, and any new `columns`
    views.Reordered     moves rows, and leaves them unchanged   define `_route`, `_layout`, `_settings`, `_length`
    combined.Combined   draws on several inputs                 define `_routes`, `_layout`, `_length`, `_describe`,
                                                                `_label`, `_inputs`

It must also set those of the attributes below whose defaults are wrong for it, above all `_varies`. Unless it is
`Transformed`, it needs a case in pinning.py to resume by itself on a table that has since changed.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from itertools import repeat
from typing import TYPE_CHECKING, Any

import numpy as np

from feedline._lazy import cached_property
from feedline.dataset.request import Batch, Description, Epochs, Origin, PackOrigin, Request, Resolved
from feedline.errors import ConfigError
from feedline.formats.columns import ABSENT, Column, RowProblem, Table
from feedline.formats.source import Shape, Source
from feedline.native import Ints
from feedline.order.layout import Layout

if TYPE_CHECKING:
    from feedline.dataset.base import Dataset


class _AllColumns(Container[str]):
    def __contains__(self, name: object) -> bool:
        return True


class Stage(ABC):
    _length: int

    # Of the rows that come out of this stage, so its inputs count too.
    _varies: bool = False  # whether a position's row depends on the epoch
    _lanes: int | None = None  # k, if positions that are equal modulo k read the same blocks

    # Of this stage alone. To ask about a whole pipeline, go through `_stages()`.
    _reads_in_order: bool = False  # whether it keeps state, as users' code may, and so needs one thread
    _runs_users_code: bool = False  # whose results no fingerprint covers
    _joins_rows: bool = False  # whether each of its rows is made of several stored ones
    _pad_id: int | None = None  # of its tokenizer

    def __len__(self) -> int:
        """Rows per epoch."""
        return self._length

    # What every stage defines.

    @property
    @abstractmethod
    def columns(self) -> list[str]:
        """The names of the columns."""

    @property
    @abstractmethod
    def _layout(self) -> Layout:
        """The blocks that the positions fall into. It may take time by their number."""

    @abstractmethod
    def _read(self, request: Request) -> Table:
        """The columns asked for, with a row for each item."""

    @abstractmethod
    def _resolve(self, positions: Ints, epochs: Epochs) -> Iterator[Resolved]:
        """Where the rows are stored. No data is read."""

    @abstractmethod
    def _describe(self) -> Description:
        """The fingerprint that a state keeps."""

    @abstractmethod
    def _label(self) -> str:
        """This stage's line in the printed tree."""

    @abstractmethod
    def _inputs(self) -> list[tuple[str, "Dataset"]]:
        """The datasets that this stage reads, each with a caption for the printed tree."""

    # What a stage may override.

    def _drawn(self, epoch: int, position: int) -> dict[str, int]:
        """How many rows of the whole run come before this position, by source. Only a mixture names its sources."""
        return {"": epoch * len(self) + position}

    def _name(self) -> str:
        """What `stats` calls a dataset that is no mixture."""
        return self._inputs()[0][1]._name()

    def _shapes(self) -> set[Shape]:
        """The shapes that rows have in each column that may hold arrays, by the sources' schemas."""
        return set().union(*(child._shapes() for _, child in self._inputs()))

    def _sources_read(self) -> list[Source]:
        """The distinct sources at the start of the pipeline."""
        return list(dict.fromkeys(source for _, child in self._inputs() for source in child._sources_read()))

    def _warning(self, world_size: int, step_sizes: Sequence[int]) -> str | None:
        """What a user should know about this stage under a loader of this shape."""
        return None

    # What all stages share.

    def _require_fixed(self, who: str, call: str) -> None:
        if self._varies:
            raise ConfigError(
                f"{who} needs an input whose rows are the same in every epoch, or its choice would change from "
                f"epoch to epoch. Call it before any shuffle, mix or redrawn resize, as in ds.{call}.shuffle()."
            )

    def _stages(self) -> Iterator["Stage"]:
        """This stage and all that it reads from, depth first."""
        yield self
        for _, dataset in self._inputs():
            yield from dataset._stages()

    @cached_property
    def _variable_columns(self) -> Container[str]:
        """The columns whose rows may differ in shape. One read cannot tell, as it may miss some sources."""
        if any(stage._runs_users_code for stage in self._stages()):
            return _AllColumns()
        shapes = self._shapes()
        counts = Counter(name for name, _ in shapes)
        return {name for name, shape in shapes if shape is None or counts[name] > 1}

    def _cut(self, table: Table, request: Request) -> list[Batch]:
        """The request's batches, from the one table that was read for it."""
        cut = []
        for name, column in table.items():
            try:
                cut.append(column.batches(request.bounds))
            except RowProblem as problem:
                raise self._explained(problem, name, request) from None
        return [dict(zip(table, values, strict=True)) for values in zip(*cut, strict=True)]

    def _rows(self, request: Request) -> list[dict[str, Any]]:
        """Reads the request's rows, each as a dict."""
        rows: list[dict[str, Any]] = [{} for _ in request.positions]
        for name, column in self._read(request).items():
            for row, value in zip(rows, self._values_of(column, name, request), strict=True):
                if value is not ABSENT:
                    row[name] = value
        return rows

    def _values_of(self, column: Column, name: str, request: Request) -> list[Any]:
        try:
            return column.rows()
        except RowProblem as problem:
            raise self._explained(problem, name, request) from None

    def _explained(self, problem: RowProblem, column: str, request: Request) -> Exception:
        """The error to raise for a problem, with its column, file and row."""
        return problem.error(f"Column {column!r} of {self._where(request, problem.row)}: {problem}.")

    def _where(self, request: Request, item: int) -> str:
        """An item's row and file, in words."""
        one = request.part(np.array([item]))
        (origin,) = self._origins(one.positions, one.epochs)
        place = f"row {origin.row} of {origin.file or origin.source}"
        is_named_by_mix = origin.file and not origin.file.startswith(origin.source)
        return f"{place} (source {origin.source!r})" if is_named_by_mix else place

    def _origins(self, positions: Ints, epochs: Epochs) -> list[Origin]:
        """Each position's source, file and row."""
        found: list[list[Origin]] = [[] for _ in positions]
        for source, name, items, rows in self._resolve(positions, epochs):
            files, rows_in_file = source.origins(rows)
            origins = map(Origin, repeat(name), files, rows_in_file.tolist(), rows.tolist())
            for item, origin in zip(items.tolist(), origins, strict=True):
                found[item].append(origin)
        if any(stage._joins_rows for stage in self._stages()):
            return list(map(PackOrigin, found))
        return [origin for (origin,) in found]
