"""`ds.bucket`: the stage whose positions are whole batches of like rows.

Later stages move those positions about as they would rows. A read is still row by row: `by_row` repeats a position for
each of its rows, and this stage finds the row from the position, the epoch and the row's place in its batch.
"""

import json
import math
import numbers
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from feedline._checks import check_int, listed, seed_of
from feedline._lazy import cached_property
from feedline.dataset.pack.documents import where_is
from feedline.dataset.pack.lengths import cache_for, key_of, lengths_of
from feedline.dataset.pipeline import by_row, explained, has_column, values_of, where
from feedline.dataset.scan import Scanner
from feedline.dataset.stage import (
    Access,
    Epochs,
    Request,
    Route,
    Settings,
    Stage,
    Transformed,
    View,
    by_epoch,
    require_fixed,
)
from feedline.errors import ConfigError, DataError, RowError
from feedline.formats.columns import (
    ABSENT,
    Column,
    Dense,
    RowProblem,
    Table,
    Values,
    Vectors,
    as_array,
    with_numpy_rows,
)
from feedline.native import Ints
from feedline.order import ORDER_VERSION
from feedline.order.bucketing import LARGEST_BATCH, Bucketer, Buckets
from feedline.order.grouping import factorize
from feedline.order.keys import digest
from feedline.order.layout import Layout
from feedline.storage.cache import CacheOption
from feedline.storage.derived import derived_arrays

_USUAL_GROUP, _LARGEST_GROUP = 2**22, 2**26
_MOST_NUMBERED_CLASSES = 100  # more different numbers than this are taken for sizes
_ROWS_PROBED = 16


class Options(NamedTuple):
    by: str
    rows: int | None
    budget: float | None
    classes: bool | None
    seed: int
    group_size: int
    cache: CacheOption
    cache_key: str | None

    def bucketer(self, kind: str) -> Bucketer:
        return Bucketer(self.rows, self.budget, kind == "classes", self.seed)


def options_for(
    by: str, rows: Any, budget: Any, classes: Any, seed: Any, group_size: Any, cache: CacheOption, cache_key: Any
) -> Options:
    if not isinstance(by, str):
        raise ConfigError(f"bucket takes the name of one column, not {by!r}. Use ds.map to work out a value first.")
    if rows is None and budget is None:
        raise ConfigError("bucket needs the size of a batch: rows=, budget=, or both.")
    if budget is not None:
        if isinstance(budget, bool) or not isinstance(budget, numbers.Real) or not 0 < float(budget) < math.inf:
            raise ConfigError(f"budget must be a number above 0, not {budget!r}.")
        budget = int(float(budget)) if float(budget).is_integer() else float(budget)
    if not isinstance(classes, bool | None):
        raise ConfigError(f"classes must be True, False or None, not {classes!r}.")
    if not isinstance(cache_key, str | None):
        raise ConfigError(f"cache_key must be a string or None, not {cache_key!r}.")
    rows = None if rows is None else check_int("rows", rows, 1, LARGEST_BATCH)
    group_size = _USUAL_GROUP if group_size is None else check_int("group_size", group_size, 1, _LARGEST_GROUP)
    return Options(by, rows, budget, classes, seed_of(seed), group_size, cache, cache_key)


class Summary(NamedTuple):
    kind: str  # "lengths", "numbers" or "classes"
    total: float  # of the lengths or numbers
    digest: str  # of the plan


class Bucketed(View):
    op = "bucket"
    makes_rows = True

    def __init__(self, input: Stage, options: Options) -> None:
        require_fixed(input, "bucket", "bucket(...)")
        if not has_column(input, options.by):
            raise ConfigError(
                f"There is no column {options.by!r} to bucket by. The columns are {listed(input.columns)}."
            )
        self._options, self._planner = options, Planner(input, options)
        self._plan, self._summary = self._planner.plan()
        self._bucketer = options.bucketer(self._summary.kind)
        traits = input.traits._replace(varies_by_epoch=True, lanes=None, changes_rows=True, is_bucketed=True)
        super().__init__(input, int(self._plan.group_batches[-1]), traits)

    @cached_property
    def _plan(self) -> Buckets:
        """`__init__` sets this. A kept plan is left out of a pickle, and the copy finds it again here."""
        plan, summary = self._planner.plan()
        if summary != self._summary:
            raise DataError(f"Column {self._options.by!r} has changed since this dataset was bucketed. Make it again.")
        return plan

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_plan" or not self._planner.cache}

    @cached_property
    def layout(self) -> Layout:
        return Layout(np.diff(self._plan.group_batches))

    def batch_sizes(self, positions: Ints) -> Ints:
        return self._bucketer.sizes(self._plan, positions)

    def route(self, positions: Ints, epochs: Epochs) -> Iterator[Route]:
        request = by_row(self, Request.of(positions, epochs, bounds=range(len(positions) + 1)))
        assert request.members is not None
        rows, _ = self._locate(request.positions, request.epochs, request.members)
        yield Route(self.input, rows, 0, np.repeat(np.arange(len(positions)), np.diff(request.bounds)))

    def route_members(self, positions: Ints, epochs: Epochs, members: Ints) -> Iterator[Route]:
        yield Route(self.input, self._locate(positions, epochs, members)[0], 0)

    def _locate(self, positions: Ints, epochs: Epochs, members: Ints) -> tuple[Ints, Ints]:
        """Returns the input's rows, and their buckets."""
        rows, buckets = np.empty((2, len(positions)), np.int64)
        for epoch, items in by_epoch(epochs):
            rows[items], buckets[items] = self._bucketer.members(self._plan, positions[items], epoch, members[items])
        return rows, buckets

    def read(self, request: Request) -> Table:
        if request.members is None:
            raise ConfigError(
                "This takes single rows, but each position of a bucketed dataset is a whole batch. Give it the dataset "
                "from before bucket, or read the batches with fl.Loader."
            )
        rows, buckets = self._locate(request.positions, request.epochs, request.members)
        table = self.input.read(below := request.at(rows, 0))
        if self._summary.kind == "lengths" and self._options.budget and self._options.by in table:
            self._check_lengths(table[self._options.by], self._plan.largest[buckets], below)
        return table

    def _check_lengths(self, column: Column, most: np.ndarray, request: Request) -> None:
        """Refuses a row that has grown since the scan, and so might take its batch over the budget."""
        lengths = _lengths_in(self.input, column, self._options.by, request)
        if len(grown := np.flatnonzero(lengths > most)):
            raise DataError(
                f"Column {self._options.by!r} of {where(self.input, request, grown[0])} has {lengths[grown[0]]:,} "
                f"values, but had at most {most[grown[0]]:,.0f} when the batches were planned. A map before bucket "
                "must always give a row the same length. If it or the data has changed, pass a new cache_key."
            )

    def with_inputs(self, inputs: Sequence[Stage], saved: Settings) -> Stage:
        return Bucketed(inputs[0], self._options)

    def access(self) -> Access:
        return Access(reorders=True)

    def _given(self) -> dict[str, Any]:
        by, rows, budget, _, seed, group_size, *_ = self._options
        unusual = {"batch_rows": rows, "budget": budget, "group_size": group_size != _USUAL_GROUP and group_size}
        return {"by": by, **{name: value for name, value in unusual.items() if value}, "seed": seed}

    def settings(self) -> dict[str, Any]:
        return {**self._given(), "batches": self._summary.digest}

    def label(self) -> str:
        options = ", ".join(f"{name.removeprefix('batch_')}={value}" for name, value in self._given().items())
        plan, (kind, total, _) = self._plan, self._summary
        notes = [f"bucket({options})", f"by {kind}", f"{self.input.length / max(self.length, 1):,.1f} rows a batch"]
        if kind != "classes" and total > 0:
            notes.append(f"at least {math.floor(1000 * total / (plan.largest @ np.diff(plan.row_starts))) / 10}% full")
        return ", ".join(notes)


# Planning


class Planner:
    """This finds a plan in the cache, or else scans the column and makes one."""

    def __init__(self, stage: Stage, options: Options) -> None:
        self._stage, self._options = stage, options
        self.cache = cache_for(stage, options.cache, options.cache_key)
        settings = [ORDER_VERSION, options._replace(seed=0, cache=None)]
        self._key = f"buckets {key_of(stage, settings, self.cache)}" if self.cache else ""

    def plan(self) -> tuple[Buckets, Summary]:
        *arrays, summary = derived_arrays(self._key, self._planned, cache=self.cache)
        return Buckets(*arrays), Summary(*json.loads(str(summary)))

    def _planned(self) -> list[np.ndarray]:
        options, (kind, values) = self._options, self._scanned()
        self._check(kind, values)
        plan = options.bucketer(kind).plan(values, options.group_size)
        parts = plan.order.astype("<u4", copy=False), plan.row_starts.astype("<i8"), plan.batch_starts.astype("<i8")
        summary = Summary(kind, float(values.sum(dtype=np.float64)), digest(*parts, size=4))
        return [*plan, np.array(json.dumps(summary))]

    def _scanned(self) -> tuple[str, np.ndarray]:
        """Returns what the column holds, and a number for each row."""
        stage, (by, _, budget, classes, *_, cache, cache_key) = self._stage, self._options
        first = _first_value(stage, by)
        is_text = isinstance(first, str) and classes is not False
        if budget and (classes or is_text):
            hint = " To count characters, pass classes=False; to count tokens, tokenize first." * is_text
            raise ConfigError(f"Column {by!r} holds classes, which have no size for a budget. Pass rows=.{hint}")
        if is_text:
            return "classes", self._numbered(Scanner(_Values(stage, by, "text")).column(by))
        if _is_number(first):
            values = Scanner(_Values(stage, by, "numbers")).column(by)
            are_classes = not budget and self._look_like_classes(values) if classes is None else classes
            return "classes" if are_classes else "numbers", values
        if classes:
            raise ConfigError(f"classes=True needs a number or a string in each row, but {by!r} is {_kind_of(first)}.")
        if (array := as_array(first)) is not None and array.ndim == 1 and array.size:
            return "lengths", lengths_of(stage, by, cache, cache_key)
        return "lengths", Scanner(_Values(stage, by, "lengths")).column(by)

    def _numbered(self, texts: np.ndarray) -> Ints:
        distinct, codes = factorize(texts)
        if self._options.classes is None and len(distinct) > max(len(texts) // 2, _MOST_NUMBERED_CLASSES):
            raise ConfigError(
                f"Column {self._options.by!r} has {len(distinct):,} different texts in {len(texts):,} rows, so as "
                "classes they would leave most batches with one row. Pass classes=False to go by their lengths, or "
                "classes=True if they are classes."
            )
        return codes

    def _look_like_classes(self, values: np.ndarray) -> bool:
        """Tells whether numbers take few values, each of which fills a batch on average."""
        most = min(len(values) // (self._options.rows or 1), _MOST_NUMBERED_CLASSES)
        return values.dtype == bool or all(len(np.unique(some)) <= most for some in (values[: 16 * most], values))

    def _check(self, kind: str, values: np.ndarray) -> None:
        """Refuses the values that no batch could hold."""
        by, budget = self._options.by, self._options.budget
        if len(odd := np.flatnonzero(~np.isfinite(values) | (values < 0 if budget else False))):
            place = f"Column {by!r} of {where_is(self._stage, odd[0])}"
            raise RowError(f"{place} is {values[odd[0]]}, which is no size. Filter such rows out.")
        if budget and len(over := np.flatnonzero(values > np.float64(budget))):
            found = f"has {values[over[0]]:,} values" if kind == "lengths" else f"is {values[over[0]]:,}"
            raise ConfigError(
                f"Column {by!r} of {where_is(self._stage, over[0])} {found}, more than budget={budget}. That holds for "
                f"{len(over):,} of the {len(values):,} rows. Raise the budget, or filter or truncate them first."
            )


class _Values(Transformed):
    """This stage is only ever scanned. It gives one number or string for each row, or else names the row at fault."""

    op = "values to bucket by"

    def __init__(self, input: Stage, column: str, kind: str) -> None:
        super().__init__(input)
        self._column, self._kind = column, kind

    def read(self, request: Request) -> Table:
        name, column = self._column, self.input.read(request)[self._column]
        if self._kind == "lengths":
            return {name: Dense(_lengths_in(self.input, column, name, request))}
        if isinstance(column, Dense) and column.values.ndim == 1 and column.values.dtype.kind in "biuf":
            return {name: column}
        values = values_of(self.input, with_numpy_rows(column), name, request)
        for row, value in enumerate(values):
            if not (isinstance(value, str) if self._kind == "text" else _is_number(value)):
                problem = RowProblem(
                    row, f"it is {_kind_of(value)}, among {self._kind}. Filter such rows out", RowError
                )
                raise explained(self.input, problem, name, request)
        return {name: Values(values) if self._kind == "text" else Dense(np.array(values))}

    def settings(self) -> dict[str, Any]:
        return {"kind": self._kind}


def _lengths_in(stage: Stage, column: Column, name: str, request: Request) -> Ints:
    if isinstance(column, Vectors):
        return column.lengths
    values = values_of(stage, with_numpy_rows(column), name, request)
    for row, value in enumerate(values):
        if not hasattr(value, "__len__") or isinstance(value, dict) or getattr(value, "ndim", 1) == 0:
            reason = f"it is {_kind_of(value)}, which has no length. bucket goes by sequences, numbers or classes"
            raise explained(stage, RowProblem(row, reason, RowError), name, request)
    return np.fromiter(map(len, values), np.int64, len(values))


def _first_value(stage: Stage, column: str) -> Any:
    """Returns a value that shows what a column holds. Nulls and empty lists do not."""
    if not stage.length:
        return 0
    request = Request.of(np.arange(min(stage.length, _ROWS_PROBED)), 0, [column])
    values = values_of(stage, with_numpy_rows(stage.read(request)[column]), column, request)
    return next((v for v in values if v is not None and v is not ABSENT and (type(v) is not list or v)), values[0])


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.integer | np.floating | np.bool_) and not isinstance(
        value, np.timedelta64
    )


def _kind_of(value: Any) -> str:
    return "null" if value is None or value is ABSENT else f"of type {type(value).__name__}"
