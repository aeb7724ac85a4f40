"""`fl.concat`, and the base of all stages that have several inputs."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from feedline._checks import check_int, listed
from feedline._lazy import cached_property
from feedline.dataset.map import mergeable
from feedline.dataset.pad import as_lists, label_column
from feedline.dataset.pipeline import count_if_quick, read_rows
from feedline.dataset.stage import Description, Epochs, Request, Route, Settings, Stage, Traits
from feedline.errors import ConfigError
from feedline.formats.columns import RowProblem, Table, merge
from feedline.native import Ints, locate
from feedline.order.grouping import groups
from feedline.order.layout import Layout, cumulative


class Combined(Stage):
    """Such a stage takes each row from one of several inputs, which have the same columns."""

    def __init__(self, inputs: Mapping[str, Stage]) -> None:
        if not inputs:
            raise ConfigError(f"{self.op} needs at least one dataset.")
        self.input_names, self.inputs = list(inputs), list(inputs.values())
        if len({stage.traits.is_bucketed for stage in self.inputs}) > 1:
            raise ConfigError(
                f"Some sources of {self.op} are bucketed, so that each position is a whole batch, and others are not. "
                "Call bucket on each of them."
            )
        if any(stage.traits.has_source_ids for stage in self.inputs):
            raise ConfigError(f"Each source would number its own. Call with_source_ids after {self.op}, not before.")
        if not self.joins_inputs:
            _ = [stage.length for stage in self.inputs]  # they are needed at once, and may add to the columns
        self._columns = self._common_columns()
        # Where the inputs' lanes differ, a common divisor still keeps each of them on one rank.
        self.traits = Traits.of_all(self.inputs)._replace(lanes=math.gcd(*self._input_lanes()) or None)

    def _common_columns(self) -> list[str]:
        """Returns the inputs' columns, as far as they are known, and refuses inputs that differ in them."""
        inputs = list(zip(self.input_names, self.inputs, strict=True))
        with_rows = [(name, stage) for name, stage in inputs if not stage.is_counted or stage.length]
        (first_name, first), *others = with_rows or inputs  # an input with no rows may lack columns
        for name, stage in others:
            if set(stage.columns) == set(first.columns):
                continue
            if not (first.is_counted and stage.is_counted) and count_if_quick(first) and count_if_quick(stage):
                return self._common_columns()
            raise ConfigError(
                f"The sources of {self.op} must have the same columns, but {first_name!r} has "
                f"{listed(first.columns)} and {name!r} has {listed(stage.columns)}. "
                f"{_remedy(first.columns, stage.columns)}"
            )
        return first.columns

    def _input_lanes(self) -> list[int]:
        return sorted({lanes for stage in self.inputs if (lanes := stage.traits.lanes)})

    @property
    def columns(self) -> list[str]:
        return list(self._columns)

    def read(self, request: Request) -> Table:
        request = request.only(request.columns or self._columns)
        routes = list(self.route(request.positions, request.epochs))
        served = [np.arange(len(request.positions)) if route.items is None else route.items for route in routes]
        reads = [
            (route.input, request.part(items).at(route.positions, route.epochs))
            for route, items in zip(routes, served, strict=True)
        ]
        tables = [{name: mergeable(column) for name, column in stage.read(part).items()} for stage, part in reads]
        try:
            table = merge(tables, served)
        except RowProblem:  # met while sources padded in different ways were brought together row by row
            for stage, part in reads:
                read_rows(stage, part)  # raises it again, with its file and row
            raise
        return as_lists(table, self.variable_columns) if self.traits.is_ragged else table

    def describe(self) -> Description:
        sources = {name: stage.describe() for name, stage in zip(self.input_names, self.inputs, strict=True)}
        return [{"op": self.op, "sources": sources, **self.settings()}]

    def warning(self, world_size: int, step_sizes: Sequence[int]) -> str | None:
        lanes, shared = self._input_lanes(), self.traits.lanes
        if len(lanes) < 2 or (shared or 1) % world_size == 0:
            return None
        return (
            f"Sources with windows or lanes of {listed(lanes)} share only {shared}, too few to keep each "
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
        "which keeps a chat's labels and labels all of a plain text. Pad the mixture too, if their lengths differ."
    )


class Concatenated(Combined):
    op = "concat"
    joins_inputs = True

    def __init__(self, inputs: Sequence[Stage]) -> None:
        super().__init__({str(number): stage for number, stage in enumerate(inputs)})
        if self.is_counted:
            _ = self.length

    @cached_property
    def length(self) -> int:  # type: ignore[override]
        length = check_int("The number of rows", sum(stage.length for stage in self.inputs))
        self._columns = self._common_columns()
        return length

    @cached_property
    def _starts(self) -> Ints:
        return cumulative(np.array([stage.length for stage in self.inputs]))

    @property
    def is_counted(self) -> bool:
        return all(stage.is_counted for stage in self.inputs)

    @property
    def columns(self) -> list[str]:
        if self.is_counted:
            _ = self.length
        return list(self._columns)

    def head(self) -> Stage:
        heads = (stage.head() for stage in self.inputs)
        return self if self.is_counted else next((head for head in heads if head.length), self)

    @cached_property
    def layout(self) -> Layout:
        return Layout.joined([stage.layout for stage in self.inputs])

    def route(self, positions: Ints, epochs: Epochs) -> Iterator[Route]:
        numbers, rows = locate(self._starts, positions)
        for number, items in groups(numbers):
            its_epochs = epochs if isinstance(epochs, int) else epochs[items]
            yield Route(self.inputs[number], rows[items], its_epochs, items, number)

    def settings(self) -> dict[str, Any]:
        return {}

    def with_inputs(self, inputs: Sequence[Stage], saved: Settings) -> Stage:
        return self if list(inputs) == self.inputs else Concatenated(inputs)

    def by_block(self) -> Stage:
        return self.with_inputs([stage.by_block() for stage in self.inputs], {})

    def label(self) -> str:
        return self.op
