"""What works on any pipeline: walking its stages, tracing positions to stored rows, and cutting reads into batches."""

from collections.abc import Callable, Iterable, Iterator
from itertools import repeat
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from feedline._checks import columns_among, listed
from feedline.dataset.stage import Batch, Epochs, Request, Stage
from feedline.errors import ConfigError, RowError
from feedline.formats.columns import ABSENT, Column, RowProblem, Table
from feedline.formats.listed import ONLY_FIRST_ROWS
from feedline.formats.source import Source
from feedline.native import LONGEST_PACK, Ints
from feedline.order.layout import cumulative

T = TypeVar("T")

_MOST_INPUTS_SHOWN = 20


def stages_of(stage: Stage) -> Iterator[Stage]:
    """Yields a stage and all that it reads from, depth first."""
    yield stage
    for each in stage.inputs:
        yield from stages_of(each)


def sources_of(stage: Stage) -> list[Source]:
    """Returns the distinct sources at the start of a pipeline."""
    return list(dict.fromkeys(each.source for each in stages_of(stage) if each.source))


def indexed_sources_of(stage: Stage) -> list[Source]:
    """Returns those that are read by row number, which leaves out what only online packs read."""
    if stage.source or (stage.makes_rows and stage.traits.packs_online):
        return [stage.source] if stage.source else []
    return list(dict.fromkeys(source for each in stage.inputs for source in indexed_sources_of(each)))


def count_if_quick(stage: Stage) -> bool:
    """Counts a pipeline's rows if there is little data, and returns whether they are counted now."""
    if not stage.is_counted and all(source.is_quick_to_count for source in sources_of(stage)):
        _ = stage.length
    return stage.is_counted


def has_column(stage: Stage, name: str) -> bool:
    """Tells whether a stage has a column. A key that the first rows of JSON files lack may yet come later."""
    if name not in stage.columns and _may_gain_columns(stage):
        count_if_quick(stage)
    return name in stage.columns


def columns_in(stage: Stage, columns: str | Iterable[str]) -> tuple[str, ...]:
    """Returns the named columns, each of which a stage must have."""
    names = list(columns) if isinstance(columns, Iterable) and not isinstance(columns, str) else [columns]
    if (missing := [name for name in names if not has_column(stage, name)]) and _may_gain_columns(stage):
        raise ConfigError(f"There is no column {listed(missing)} among {listed(stage.columns)}. {ONLY_FIRST_ROWS}")
    return columns_among(names, stage.columns)


def _may_gain_columns(stage: Stage) -> bool:
    return not stage.is_counted and any(source.may_gain_columns for source in sources_of(stage))


def name_of(stage: Stage) -> str:
    """Returns what reports call a pipeline's data: its source's name, or else "mix" or "concat"."""
    if stage.source:
        return stage.source.name
    return stage.op if stage.input_names else name_of(stage.inputs[0])


def tree_lines(stage: Stage, caption: str = "") -> Iterator[str]:
    """Yields the lines that draw a pipeline as a tree, for `print(ds)`."""
    unit = "batches" if stage.traits.is_bucketed else "rows"
    yield f"{caption}{stage.label()}: " + (f"{stage.length:,} {unit}" if stage.is_counted else "rows not counted yet")
    shown = zip(stage.captions(), stage.inputs[:_MOST_INPUTS_SHOWN], strict=False)
    for number, (its_caption, each) in enumerate(shown, start=1):
        first, rest = ("└─ ", "   ") if number == len(stage.inputs) else ("├─ ", "│  ")
        for index, line in enumerate(tree_lines(each, its_caption)):
            yield (rest if index else first) + line
    if len(stage.inputs) > _MOST_INPUTS_SHOWN:
        yield f"└─ and {len(stage.inputs) - _MOST_INPUTS_SHOWN:,} more"


# Tracing positions


class Traced(NamedTuple):
    """This says which rows of an earlier stage lie at some of the positions that were traced."""

    stage: Stage
    rows: Ints
    epochs: Epochs
    items: Ints  # which of the traced positions each row is for; a pack's comes once for each of its segments
    path: tuple[int, ...] = ()  # the input that was taken at each mix or concat on the way
    name: str = ""  # what the outermost mixture calls that input
    order: Ints | None = None  # it rises along the segments of a pack

    @property
    def source(self) -> Source:
        assert self.stage.source, "a trace that goes through packs ends at a source"
        return self.stage.source


def trace(
    stage: Stage, positions: Ints, epochs: Epochs, into_packs: bool = True, members: Ints | None = None
) -> Iterator[Traced]:
    """Follows positions down a pipeline, to its sources or else to its packs and buckets. It reads no data.

    A position that is a whole batch leads to all its rows, or with a request's `members` to one.
    """
    return _traced(Traced(stage, positions, epochs, np.arange(len(positions))), into_packs, members)


def _traced(at: Traced, into_packs: bool, members: Ints | None) -> Iterator[Traced]:
    stage = at.stage
    if stage.source or (stage.makes_rows and not into_packs):
        yield at
        return
    place = at.rows, at.epochs
    for route in stage.route(*place) if members is None else stage.route_members(*place, members[at.items]):
        items, path, name, order = at[3:]
        if route.items is not None:
            items, order = items[route.items], None if order is None else order[route.items]
        if route.segments is not None:
            order = route.segments if order is None else order * LONGEST_PACK + route.segments
        if stage.input_names:
            path = (*path, route.number)
            name = name or (stage.input_names[route.number] if stage.names_rows else "")
        below = Traced(route.input, route.positions, route.epochs, items, path, name, order)
        yield from _traced(below, into_packs, members)


def by_row(stage: Stage, request: Request) -> Request:
    """Returns a request with one item for each row, which a bucketed pipeline needs. Any other stays as it is.

    A position that is a whole batch comes once for each of its rows, and `members` tells those apart. So the stages
    after `bucket` see ordinary rows and batches.
    """
    if not stage.traits.is_bucketed or request.members is not None:
        return request
    sizes = np.empty_like(request.positions)
    for traced in trace(stage, request.positions, request.epochs, into_packs=False):
        sizes[traced.items] = traced.stage.batch_sizes(traced.rows)
    items, starts = np.repeat(np.arange(len(sizes)), sizes), cumulative(sizes)
    return request.part(items)._replace(members=np.arange(len(items)) - starts[items])


class Origin(NamedTuple):
    """An origin says where a row is stored."""

    source: str
    file: str | None
    row: int  # in the file
    row_in_source: int  # or -1 where the files were never counted


class PackOrigin(Origin):
    """This is the origin of a pack's first document. Those of all its segments are in `documents`."""

    documents: list[Origin]

    def __new__(cls, documents: list[Origin]) -> Self:
        origin = super().__new__(cls, *documents[0])
        origin.documents = documents
        return origin

    def __getnewargs__(self) -> tuple[Any, ...]:
        return (self.documents,)

    def __repr__(self) -> str:
        return f"PackOrigin(documents={self.documents})"


def origins_of(stage: Stage, positions: Ints, epochs: Epochs, members: Ints | None = None) -> list[Origin]:
    """Returns the source, file and row of each row at some positions."""
    request = by_row(stage, Request.of(positions, epochs, members=members))
    found: list[dict[int, Origin]] = [{} for _ in request.positions]
    for traced in trace(stage, request.positions, request.epochs, members=request.members):
        files, rows = traced.source.origins(traced.rows)
        in_source = traced.rows.tolist() if traced.source.has_row_numbers else repeat(-1)
        origins = map(Origin, repeat(traced.name or traced.source.name), files, rows.tolist(), in_source)
        places = repeat(0) if traced.order is None else traced.order.tolist()
        for item, place, origin in zip(traced.items.tolist(), places, origins, strict=False):
            found[item][place] = origin
    if stage.traits.packs:
        return [PackOrigin([documents[place] for place in sorted(documents)]) for documents in found]
    return [documents[0] for documents in found]


# Reading, with errors that name the row


def cut(stage: Stage, table: Table, request: Request) -> list[Batch]:
    """Returns a request's batches, from the one table that the stage read for it."""
    columns = []
    for name, column in table.items():
        try:
            columns.append(column.batches(request.bounds))
        except RowProblem as problem:
            raise explained(stage, problem, name, request) from None
    return [dict(zip(table, values, strict=True)) for values in zip(*columns, strict=True)]


def read_rows(stage: Stage, request: Request) -> list[dict[str, Any]]:
    """Reads a request's rows, each as a dict."""
    rows: list[dict[str, Any]] = [{} for _ in request.positions]
    for name, column in stage.read(request).items():
        for row, value in zip(rows, values_of(stage, column, name, request), strict=True):
            if value is not ABSENT:
                row[name] = value
    return rows


def values_of(stage: Stage, column: Column, name: str, request: Request) -> list[Any]:
    """Returns each row's value in a column that the stage read for a request."""
    try:
        return column.rows()
    except RowProblem as problem:
        raise explained(stage, problem, name, request) from None


def read_by_halving(
    read: Callable[[Ints], T], items: Ints, error: RowError
) -> tuple[list[tuple[Ints, T]], dict[int, str]]:
    """Narrows down a read of some items that has failed with `error`.

    Returns each run of good items with what `read` gave for it, and what is wrong with each bad item.
    """
    if len(items) == 1:
        return [], {int(items[0]): str(error)}
    good, bad = [], dict[int, str]()
    for half in np.array_split(items, 2):
        try:
            good.append((half, read(half)))
        except RowError as its_error:
            more_good, more_bad = read_by_halving(read, half, its_error)
            good += more_good
            bad |= more_bad
    return good, bad


def explained(stage: Stage, problem: RowProblem, column: str, request: Request) -> Exception:
    """Returns the error to raise for a problem with one of a request's rows. It names the column, file and row."""
    return problem.error(f"Column {column!r} of {where(stage, request, problem.row)}: {problem}.")


def where(stage: Stage, request: Request, item: int) -> str:
    """Says in words in which row and file an item of a request is stored."""
    one = request.part(np.array([item]))
    first = next(trace(stage, one.positions, one.epochs, members=one.members))
    if place := first.source.place(int(first.rows[0])):
        return place
    (origin,) = origins_of(stage, one.positions, one.epochs, one.members)
    place = f"row {origin.row} of {origin.file or origin.source}"
    is_named_by_mix = origin.file and not origin.file.startswith(origin.source)
    return f"{place} (source {origin.source!r})" if is_named_by_mix else place
