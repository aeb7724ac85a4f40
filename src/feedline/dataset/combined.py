"""Stages with several inputs, and `fl.concat`."""

import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from feedline._checks import check_int, listed
from feedline._lazy import cached_property
from feedline.dataset.base import Dataset
from feedline.dataset.fills import label_column
from feedline.dataset.mapped import MappedBatches
from feedline.dataset.pad import Padded
from feedline.dataset.ragged import Ragged, as_lists
from feedline.dataset.request import Description, Epochs, Request, Resolved
from feedline.dataset.results import mergeable
from feedline.errors import ConfigError
from feedline.formats.columns import RowProblem, Table, merge
from feedline.native import Ints, locate
from feedline.order.grouping import groups
from feedline.order.layout import Layout, cumulative

Route = tuple[int, Ints, Ints, Epochs]
"""An input, the items of a request that it serves, and their positions and epochs in it."""


class Combined(Dataset):
    _is_named = False  # whether users know its inputs by name

    def __init__(self, op: str, inputs: Mapping[str, Dataset]) -> None:
        if not inputs:
            raise ConfigError(f"{op} needs at least one dataset.")
        for name, dataset in inputs.items():
            if not isinstance(dataset, Dataset):
                raise ConfigError(f"Source {name!r} of {op} is a {type(dataset).__name__}, not a feedline dataset.")
        self._names, self._datasets = list(inputs), list(inputs.values())
        with_rows = [(name, dataset) for name, dataset in inputs.items() if len(dataset)]  # others may lack columns
        (first_name, first), *others = with_rows or inputs.items()
        self._columns = first.columns
        for name, dataset in others:
            if set(dataset.columns) != set(self._columns):
                raise ConfigError(
                    f"The sources of {op} must have the same columns, but {first_name!r} has {listed(self._columns)} "
                    f"and {name!r} has {listed(dataset.columns)}. {_remedy(self._columns, dataset.columns)}"
                )
        self._is_ragged = any(map(_is_ragged, self._datasets))
        # Where the inputs' lanes differ, a common divisor still keeps each of them on one rank.
        self._lanes = math.gcd(*(dataset._lanes for dataset in self._datasets if dataset._lanes)) or None

    @property
    def columns(self) -> list[str]:
        return list(self._columns)

    @abstractmethod
    def _routes(self, positions: Ints, epochs: Epochs) -> Iterator[Route]:
        """Which input serves each item. An input may come more than once."""

    def _read(self, request: Request) -> Table:
        request = request.only(request.columns or self._columns)
        routes = list(self._routes(request.positions, request.epochs))
        reads = [
            (self._datasets[source], request.part(items).at(rows, passes)) for source, items, rows, passes in routes
        ]
        tables = [{name: mergeable(c) for name, c in dataset._read(part).items()} for dataset, part in reads]
        try:
            table = merge(tables, [items for _, items, _, _ in routes])
        except RowProblem:  # met while sources padded in different ways were brought together row by row
            for dataset, part in reads:
                dataset._rows(part)  # raises it again, with its file and row
            raise
        return as_lists(table, self._variable_columns) if self._is_ragged else table

    def _resolve(self, positions: Ints, epochs: Epochs) -> Iterator[Resolved]:
        for source, items, rows, passes in self._routes(positions, epochs):
            for found in self._datasets[source]._resolve(rows, passes):
                name = self._names[source] if self._is_named else found.name
                yield found._replace(name=name, items=items[found.items])

    def _warning(self, world_size: int, step_sizes: Sequence[int]) -> str | None:
        lanes = sorted({dataset._lanes for dataset in self._datasets if dataset._lanes})
        if len(lanes) < 2 or (self._lanes or 1) % world_size == 0:
            return None
        return (
            f"Sources with windows or lanes of {listed(lanes)} share only {self._lanes}, too few to keep each "
            f"block on one of {world_size} ranks. Give them all the same window."
        )


def _remedy(first: Sequence[str], second: Sequence[str]) -> str:
    """Says how to give two sources the same columns. Dropping labels would train on prompts, so they are added."""
    if not (labels := label_column({*first} ^ {*second})):
        return "Choose the shared ones with columns=."
    if labels != "labels":
        return f"Give the sources that lack {labels!r} one that is 1 for every token, with ds.map."
    return (
        "Give every source its labels: after each one's pack or pad, call .map_batches(fl.transforms.CausalLM()), "
        "which keeps a chat's labels and labels all of a plain text."
    )


def _is_ragged(dataset: Dataset) -> bool:
    """Whether it has a `ragged` that no later stage undoes."""
    pads_all = isinstance(dataset, Padded) and not dataset._named
    if pads_all or dataset._joins_rows or isinstance(dataset, MappedBatches):
        return False
    return isinstance(dataset, Ragged) or any(_is_ragged(each) for _, each in dataset._inputs())


class Concatenated(Combined):
    def __init__(self, datasets: Sequence[Dataset]) -> None:
        super().__init__("concat", {str(number): dataset for number, dataset in enumerate(datasets)})
        self._length = check_int("The number of rows", sum(map(len, datasets)))
        self._starts = cumulative(np.array([len(dataset) for dataset in datasets]))
        self._varies = any(dataset._varies for dataset in datasets)

    @cached_property
    def _layout(self) -> Layout:
        return Layout.joined([dataset._layout for dataset in self._datasets])

    def _by_block(self) -> Dataset:
        datasets = [dataset._by_block() for dataset in self._datasets]
        return self if all(a is b for a, b in zip(datasets, self._datasets, strict=True)) else Concatenated(datasets)

    def _routes(self, positions: Ints, epochs: Epochs) -> Iterator[Route]:
        sources, rows = locate(self._starts, positions)
        for source, items in groups(sources):
            yield source, items, rows[items], epochs if isinstance(epochs, int) else epochs[items]

    def _describe(self) -> Description:
        sources = {name: dataset._describe() for name, dataset in zip(self._names, self._datasets, strict=True)}
        return [{"op": "concat", "sources": sources}]

    def _label(self) -> str:
        return "concat"

    _name = _label

    def _inputs(self) -> list[tuple[str, Dataset]]:
        return [("", dataset) for dataset in self._datasets]


def concat(datasets: Iterable[Dataset]) -> Dataset:
    """The rows of each dataset in turn. They must have the same columns."""
    if isinstance(datasets, Dataset | Mapping) or not isinstance(datasets, Iterable):
        raise ConfigError(f"concat takes a list of datasets, not a {type(datasets).__name__}.")
    return Concatenated(list(datasets))
