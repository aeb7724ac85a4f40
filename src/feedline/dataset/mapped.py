"""`ds.map` and `ds.map_batches`."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from typing import Any

import numpy as np

from feedline._checks import listed, seed_of
from feedline._lazy import cached_property
from feedline._locks import ProcessLock
from feedline.dataset.base import Dataset
from feedline.dataset.buffered import Buffered
from feedline.dataset.ragged import Listed, as_lists
from feedline.dataset.randomness import global_seeds, row_keys, seed_globals
from feedline.dataset.request import VALID, Batch, Description, Request
from feedline.dataset.results import OfBatch, column_of, copied, has_rows
from feedline.dataset.views import Transformed
from feedline.errors import ConfigError, RowError, error_for_row
from feedline.formats.columns import ABSENT, Column, Dense, RowProblem, Table, Values

_ROWS_TRIED = 16  # to learn the columns, in case the first rows are bad


class ReadyMade:
    """A function of ours for `map_batches`. It keeps no state, always takes keys, and is told of filler rows."""


class Mapped(Transformed):
    _op: str
    _salt: tuple[int, int]

    def __init__(self, parent: Dataset, fn: Callable[..., Any], seed: int | None) -> None:
        super().__init__(parent)
        if not callable(fn):
            raise ConfigError(f"{self._op} takes a function, not {fn!r}.")
        self._fn, self._seed = fn, None if seed is None else seed_of(seed)
        self._is_ready_made = isinstance(fn, ReadyMade)
        self._runs_users_code, self._reads_in_order = True, not self._is_ready_made
        self._fn_lock: AbstractContextManager[None] = nullcontext() if self._is_ready_made else ProcessLock()
        self._takes_keys = seed is not None or self._is_ready_made
        self._copies_input = not self._is_ready_made and lends_values(parent)
        # Two maps with one seed must not draw the same numbers, and a map that draws none must change nothing.
        earlier = [stage for stage in parent._stages() if isinstance(stage, Mapped)]
        own_seed = self._seed or 0
        self._salt = own_seed, sum(stage._takes_keys and stage._salt[0] == own_seed for stage in earlier)
        self._globals_salt = own_seed, len(earlier)

    @property
    def columns(self) -> list[str]:
        return list(self._columns)

    @cached_property
    def _columns(self) -> list[str]:
        """Learnt by calling the function, which a loader never needs."""
        tried = np.arange(min(len(self), _ROWS_TRIED))
        for position in tried:
            try:
                return list(self._apply(Request.of(np.array([position]), 0)))
            except RowError:
                if position == tried[-1]:
                    raise
        return self._parent.columns

    def _read(self, request: Request) -> Table:
        table = self._apply(request.only(None))
        if missing := [name for name in request.columns or () if name not in table]:
            raise ConfigError(f"{self._label()} returned no {listed(missing)} for {self._where(request, 0)}.")
        return {name: table[name] for name in request.columns or table}

    @abstractmethod
    def _apply(self, request: Request) -> Table:
        """All the columns that the function returns."""

    def _keys(self, request: Request) -> np.ndarray | None:
        return row_keys(request, "map", *self._salt) if self._takes_keys else None

    def _call(self, request: Request, item: int, rows: int, *args: Any) -> Mapping[str, Any]:
        """The function's result for `rows` items from `item` on."""
        try:
            with self._fn_lock:
                result = self._fn(*args)
        except RowProblem as problem:
            raise problem.error(
                f"{self._label()} failed on {self._where(request, item + problem.row)}: {problem}."
            ) from None
        except Exception as error:
            if self._is_ready_made:
                raise
            place = ("" if rows == 1 else "the batch that begins with ") + self._where(request, item)
            raise error_for_row(f"{self._label()} failed on {place}", error) from error
        if not isinstance(result, Mapping) or not result:
            raise ConfigError(f"The function of {self._label()} must return a dict of columns, not {result!r:.60}.")
        return dict(result)  # the function may fill the same dict again

    def _is_unchanged(self, column: Column, given: list[Any], returned: list[Any]) -> bool:
        """Whether the column that was read can stand for what was returned, and keep its way of forming batches."""
        pairs = zip(given, returned, strict=True)
        if isinstance(column, OfBatch):
            return all(type(a) is type(b) and np.array_equal(a, b) for a, b in pairs)
        is_plain = isinstance(column, Dense | Values | Listed)  # padding must stay as wide as the new columns
        return self._is_ready_made and is_plain and all(a is b for a, b in pairs)

    def _by_column(self, request: Request, results: Sequence[Mapping[str, Any]], items: Sequence[int]) -> Batch:
        """For each column, its value in each result. `items` are the results' first items, for errors."""
        names = results[0].keys()
        for item, result in zip(items, results, strict=True):
            if result.keys() != names:
                raise ConfigError(
                    f"{self._label()} returned the columns {listed(result)} for {self._where(request, item)}, and "
                    f"{listed(names)} before. Return the same ones each time, with None for no value."
                )
        return {name: [result[name] for result in results] for name in names}

    def _describe(self) -> Description:
        return self._parent._describe()  # a function cannot be fingerprinted reliably

    def _settings(self) -> dict[str, Any]:
        return {"op": self._op}

    def _label(self) -> str:
        name = getattr(self._fn, "__name__", type(self._fn).__name__)
        return f"{self._op}({name}{'' if self._seed is None else f', seed={self._seed}'})"


class MappedRows(Mapped):
    _op = "map"

    def __init__(self, parent: Dataset, fn: Callable[..., Any], seed: int | None) -> None:
        if isinstance(fn, ReadyMade):
            raise ConfigError(f"{type(fn).__name__} works on batches: pass it to map_batches.")
        super().__init__(parent, fn, seed)

    def _apply(self, request: Request) -> Table:
        table, keys = self._parent._read(request), self._keys(request)
        seeds, results = global_seeds(request, *self._globals_salt), []
        given = {name: self._values_of(column, name, request) for name, column in table.items()}
        if self._copies_input:
            given = {name: list(map(copied, values)) for name, values in given.items()}
        for item in range(len(request.positions)):
            if seeds:
                seed_globals(seeds[item])
            row = {name: values[item] for name, values in given.items() if values[item] is not ABSENT}
            args = (row,) if keys is None else (row, np.random.default_rng(int(keys[item])))
            results.append(self._call(request, item, 1, *args))
        made = self._by_column(request, results, range(len(results)))
        columns = _still_ragged({name: Values(values) for name, values in made.items()}, table)
        for name in made.keys() & table.keys():
            if self._is_unchanged(table[name], given[name], made[name]):
                columns[name] = table[name]
        return columns


class MappedBatches(Mapped):
    _op = "map_batches"

    def _apply(self, request: Request) -> Table:
        bounds = list(dict.fromkeys(request.bounds))  # a mixture's source has no rows in some batches
        request = request._replace(bounds=bounds)
        table = self._parent._read(request)
        batches = self._parent._cut(table, request)
        results = list(self._results(request, batches))
        columns = {}
        for name, parts in self._by_column(request, results, bounds[:-1]).items():
            if name in table and self._is_unchanged(table[name], [batch[name] for batch in batches], parts):
                columns[name] = table[name]
            elif all(isinstance(part, np.ndarray) for part in parts):
                columns[name] = column_of(parts, bounds)
            else:
                columns |= _still_ragged({name: column_of(parts, bounds)}, table)
        return columns

    def _results(self, request: Request, batches: list[Batch]) -> Iterator[Mapping[str, Any]]:
        keys = self._keys(request)
        seeds = None if self._is_ready_made else global_seeds(request, *self._globals_salt)
        for batch, (start, stop) in zip(batches, pairwise(request.bounds), strict=True):
            if seeds:
                seed_globals(seeds[start])
            batch = {name: copied(v) if self._copies_input and type(v) is list else v for name, v in batch.items()}
            if self._is_ready_made and request.valid is not None:
                batch[VALID] = request.valid[start:stop]
            args = (batch,) if keys is None else (batch, keys[start:stop])
            result = self._call(request, start, stop - start, *args)
            if not any(has_rows(values, stop - start) for values in result.values()):
                raise ConfigError(
                    f"{self._label()} was given {stop - start} rows, and must return as many. To drop rows use "
                    "ds.filter, and to reshape a batch use the loader's collate=."
                )
            if self._is_ready_made:
                yield {name: values for name, values in result.items() if name != VALID}
            else:
                yield copied(result)  # the function may fill the same arrays again for the next batch


def lends_values(dataset: Dataset) -> bool:
    """Whether its rows hold objects that a later read gives again, and that a function might change."""
    in_memory = any(source.format in ("arrays", "source") for source in dataset._sources_read())
    return in_memory or any(isinstance(stage, Buffered) for stage in dataset._stages())


def _still_ragged(made: Table, given: Table) -> Table:
    """Columns that were ragged stay ragged. If there are any, new columns become ragged too."""
    ragged = {name for name, column in given.items() if isinstance(column, Listed)}
    return as_lists(made, ragged | (made.keys() - given.keys())) if ragged else made
