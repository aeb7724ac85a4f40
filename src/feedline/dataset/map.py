"""`ds.map` and `ds.map_batches`: the stages that call a function, with its randomness and its results."""

import random
import sys
import threading
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self, cast

import numpy as np

from feedline._checks import check_int, listed, seed_of
from feedline._lazy import cached_property
from feedline._locks import ProcessLock
from feedline.dataset.pad import Listed, as_lists
from feedline.dataset.pipeline import by_row, count_if_quick, cut, explained, stages_of, values_of, where
from feedline.dataset.stage import VALID, Batch, MapFunction, Request, Stage, Transformed
from feedline.errors import ConfigError, DataError, RowError, error_for_row
from feedline.formats.columns import ABSENT, Batched, Column, Dense, RowProblem, Table, Values, copied, has_nulls
from feedline.formats.media import Loans, Media, has_files, is_image
from feedline.native import Ints, Words, mix
from feedline.order.keys import derive_key, subkeys
from feedline.storage.threads import in_parallel, pause

MOST_THREADS = 32

_ROWS_TRIED = 16  # to learn the columns, in case the first rows are bad
_ROWS_IN_HEAD = 256


class ReadyMade:
    """This marks a function of ours for `map_batches`.

    It keeps no state, takes keys, is told of filler rows, and gets the values of `Media` columns undecoded.
    """

    is_row_wise = False  # whether a row's result is the same in any batch

    def remembering(self, memo: dict[Any, Any]) -> Self:
        """Returns a copy that may keep each row's result in `memo`, under the row's key."""
        return self


class Unstacked(list[Any]):
    """A ready-made function returns this for a column whose batches must stay lists."""


class Mapped(Transformed):
    is_described = False

    def __init__(self, input: Stage, fn: Callable[..., Any], seed: int | None, **traits: Any) -> None:
        if not callable(fn):
            raise ConfigError(f"{self.op} takes a function, not {fn!r}.")
        self._fn, self._seed = fn, None if seed is None else seed_of(seed)
        self._is_ready_made = isinstance(fn, ReadyMade)
        self._fn_lock: AbstractContextManager[None] = nullcontext() if self._is_ready_made else ProcessLock()
        self._takes_keys = seed is not None or self._is_ready_made
        self._copies_input = not self._is_ready_made and input.traits.lends_values
        # Two maps with one seed must not draw the same numbers, and a map that draws none must change nothing.
        earlier, own_seed = input.traits.functions, self._seed or 0
        self._salt = own_seed, sum(each.takes_keys and (each.seed or 0) == own_seed for each in earlier)
        self._globals_salt = own_seed, len(earlier)
        super().__init__(
            input,
            functions=(MapFunction(fn, self._seed, self._takes_keys), *earlier),
            reads_in_order=input.traits.reads_in_order or not self._is_ready_made,
            stays_padded=False,
            **traits,
        )

    @property
    def columns(self) -> list[str]:
        return list(self._columns if self.is_counted else self._columns_of_head)

    @cached_property
    def _columns_of_head(self) -> list[str]:
        """These take no counting. The function may fail on rows that a filter has yet to drop."""
        try:
            return cast(Mapped, self.head())._columns_among(_ROWS_IN_HEAD)
        except DataError:
            if not count_if_quick(self):
                raise
        return self._columns

    @cached_property
    def _columns(self) -> list[str]:
        return self._columns_among(_ROWS_TRIED)

    def _columns_among(self, rows: int) -> list[str]:
        """They are learnt by calling the function on the first rows. A loader never needs them."""
        tried = np.arange(min(self.length, rows))
        for position in tried:
            try:
                return list(self._apply(by_row(self, Request.of(np.array([position]), 0)).part(np.arange(1))))
            except RowError:
                if position == tried[-1]:
                    raise
        return self.input.columns

    def read(self, request: Request) -> Table:
        table = self._apply(request.only(None))
        if missing := [name for name in request.columns or () if name not in table]:
            raise ConfigError(f"{self.label()} returned no {listed(missing)} for {where(self, request, 0)}.")
        return {name: table[name] for name in request.columns or table}

    @abstractmethod
    def _apply(self, request: Request) -> Table:
        """Returns all the columns that the function returns."""

    def _keys(self, request: Request) -> np.ndarray | None:
        return row_keys(request, "map", *self._salt) if self._takes_keys else None

    def _memo(self, request: Request) -> dict[Any, Any] | None:
        """Returns where to keep each row's result, so that a search for bad rows need not make it again."""
        if request.memo is None or self._input_depends_on_batch:
            return None
        memo: dict[Any, Any] = request.memo.setdefault(self, {})
        return memo

    @cached_property
    def _input_depends_on_batch(self) -> bool:
        earlier = (stage._fn for stage in stages_of(self.input) if isinstance(stage, MappedBatches))
        return not all(isinstance(fn, ReadyMade) and fn.is_row_wise for fn in earlier)

    def _call(self, request: Request, item: int, rows: int, *args: Any) -> Mapping[str, Any]:
        """Returns the function's result for `rows` items from `item` on."""
        fn = self._fn
        if isinstance(fn, ReadyMade) and (memo := self._memo(request)) is not None:
            fn = fn.remembering(memo)
        try:
            with self._fn_lock:
                result = fn(*args)
        except RowProblem as problem:
            raise problem.error(
                f"{self.label()} failed on {where(self, request, item + problem.row)}: {problem}."
            ) from None
        except Exception as error:
            if self._is_ready_made:
                raise
            place = ("" if rows == 1 else "the batch that begins with ") + where(self, request, item)
            raise error_for_row(f"{self.label()} failed on {place}", error) from error
        if not isinstance(result, Mapping) or not result:
            raise ConfigError(f"The function of {self.label()} must return a dict of columns, not {result!r:.60}.")
        return dict(result)  # the function may fill the same dict again

    def _lent(self, loans: Loans, column: Media, name: str, request: Request, item: int) -> Any:
        try:
            return column.row(item, loans.lend)
        except RowProblem as problem:
            raise explained(self, problem, name, request) from None

    def _taken_back(self, loans: Loans, result: Mapping[str, Any], request: Request, item: int) -> Batch:
        try:
            return {name: loans.taken_back(value) for name, value in result.items()}
        except Exception as error:  # the function has caught a decoder's error, and returned the broken image
            raise error_for_row(f"{self.label()} failed on {where(self, request, item)}", error) from error

    def _is_unchanged(self, column: Column, given: list[Any], returned: list[Any]) -> bool:
        """Tells whether the column that was read can stand for what was returned, and so keep how it forms batches."""
        pairs = zip(given, returned, strict=True)
        if isinstance(column, OfBatch):
            return all(type(a) is type(b) and np.array_equal(a, b) for a, b in pairs)
        is_plain = isinstance(column, Dense | Values | Listed | Media)  # padding must stay as wide as the new columns
        return self._is_ready_made and is_plain and all(a is b for a, b in pairs)

    def _by_column(self, request: Request, results: Sequence[Mapping[str, Any]], items: Sequence[int]) -> Batch:
        """Returns each column's value in each result. `items` are the results' first items, for errors."""
        names = results[0].keys()
        for item, result in zip(items, results, strict=True):
            if result.keys() != names:
                raise ConfigError(
                    f"{self.label()} returned the columns {listed(result)} for {where(self, request, item)}, and "
                    f"{listed(names)} before. Return the same ones each time, with None for no value."
                )
        return {name: [result[name] for result in results] for name in names}

    def settings(self) -> dict[str, Any]:
        return {}

    def label(self) -> str:
        name = getattr(self._fn, "__name__", type(self._fn).__name__)
        return f"{self.op}({name}{'' if self._seed is None else f', seed={self._seed}'})"


class MappedRows(Mapped):
    op = "map"

    def __init__(self, input: Stage, fn: Callable[..., Any], seed: int | None, threads: int = 1) -> None:
        if isinstance(fn, ReadyMade):
            raise ConfigError(f"{type(fn).__name__} works on batches: pass it to map_batches.")
        super().__init__(input, fn, seed, is_padded=False)
        self._threads = check_int("threads", threads, 1, MOST_THREADS)
        if self._threads > 1:
            self._fn_lock = nullcontext()

    def _apply(self, request: Request) -> Table:
        table, keys = self.input.read(request), self._keys(request)
        seeds, media = global_seeds(request, *self._globals_salt), _media_in(table)
        given = {
            name: media[name].values if name in media else values_of(self, c, name, request)
            for name, c in table.items()
        }
        if self._copies_input:
            given = {name: list(map(copied, values)) for name, values in given.items()}

        def result_for(item: int) -> Mapping[str, Any]:
            if seeds:
                seed_globals(seeds[item])
            row = {name: values[item] for name, values in given.items() if values[item] is not ABSENT}
            args = (row,) if keys is None else (row, np.random.default_rng(int(keys[item])))
            if not media:
                return self._call(request, item, 1, *args)
            loans = Loans()
            row |= {name: self._lent(loans, media[name], name, request, item) for name in media if name in row}
            return self._taken_back(loans, self._call(request, item, 1, *args), request, item)

        action: Callable[[int], Any] = result_for
        if (memo := self._memo(request)) is not None:
            action = once_each(result_for, memo, row_keys(request, "memo").tolist(), RowError)
        results = on_threads(action, len(request.positions), self._threads)
        made = self._by_column(request, results, range(len(results)))
        columns = _still_ragged(_still_media({name: Values(values) for name, values in made.items()}, media), table)
        for name in made.keys() & table.keys():
            if self._is_unchanged(table[name], given[name], made[name]):
                columns[name] = table[name]
        return columns


class MappedBatches(Mapped):
    op = "map_batches"

    def __init__(self, input: Stage, fn: Callable[..., Any], seed: int | None) -> None:
        super().__init__(input, fn, seed, is_ragged=False)

    def _apply(self, request: Request) -> Table:
        bounds = list(dict.fromkeys(request.bounds))  # a mixture's source has no rows in some batches
        request = request._replace(bounds=bounds)
        table = self.input.read(request)
        media = _media_in(table)
        undecoded = {name: Values(column.values, stackable=False) for name, column in media.items()}
        batches = cut(self.input, table | undecoded, request)
        results = list(self._results(request, batches, {} if self._is_ready_made else media))
        columns = {}
        for name, parts in self._by_column(request, results, bounds[:-1]).items():
            if name in table and self._is_unchanged(table[name], [batch[name] for batch in batches], parts):
                columns[name] = table[name]
            elif all(isinstance(part, np.ndarray) for part in parts):
                columns[name] = column_of(parts, bounds)
            else:
                columns |= _still_ragged(_still_media({name: column_of(parts, bounds)}, media), table)
        return columns

    def _results(self, request: Request, batches: list[Batch], media: dict[str, Media]) -> Iterator[Mapping[str, Any]]:
        keys = self._keys(request)
        seeds = None if self._is_ready_made else global_seeds(request, *self._globals_salt)
        for batch, (start, stop) in zip(batches, pairwise(request.bounds), strict=True):
            if seeds:
                seed_globals(seeds[start])
            batch = {name: copied(v) if self._copies_input and type(v) is list else v for name, v in batch.items()}
            loans = Loans()
            for name, column in media.items():
                lent = (self._lent(loans, column, name, request, item) for item in range(start, stop))
                batch[name] = [None if value is ABSENT else value for value in lent]
            if self._is_ready_made and request.valid is not None:
                batch[VALID] = request.valid[start:stop]
            args = (batch,) if keys is None else (batch, keys[start:stop])
            result = self._call(request, start, stop - start, *args)
            if not any(has_rows(values, stop - start) for values in result.values()):
                raise ConfigError(
                    f"{self.label()} was given {stop - start} rows, and must return as many. To drop rows use "
                    "ds.filter, and to reshape a batch use the loader's collate=."
                )
            if self._is_ready_made:
                yield {name: values for name, values in result.items() if name != VALID}
            else:
                # The function may fill the same arrays again for the next batch.
                yield copied(self._taken_back(loans, result, request, start))


def on_threads(action: Callable[[int], Any], count: int, threads: int) -> list[Any]:
    """Returns `action(number)` for the first `count` numbers. If any fail, it raises the error of the lowest.

    A worker process uses one thread, since it is one of several already, and seeds the global generators for each row.
    """
    if threads == 1 or _owns_globals:
        return list(map(action, range(count)))
    results: list[Any] = [None] * count
    errors: dict[int, Exception] = {}
    numbers, lock = iter(range(count)), threading.Lock()

    def work(_: int) -> None:
        while not errors:
            pause()  # to notice a loader that was closed
            with lock:
                number = next(numbers, None)
            if number is None:
                return
            try:
                results[number] = action(number)
            except Exception as error:
                errors[number] = error

    in_parallel(work, range(min(threads, count)))
    if errors:
        raise errors[min(errors)]
    return results


def once_each(
    action: Callable[[int], Any], memo: dict[Any, Any], keys: Sequence[int], lasting: type[Exception]
) -> Callable[[int], Any]:
    """Returns `action`, made to run only once for each key. It remembers results, and errors that are `lasting`."""

    def remembered(number: int) -> Any:
        if (key := keys[number]) in memo:
            if isinstance(memo[key], Exception):
                raise memo[key]
            return copied(memo[key])
        try:
            result = action(number)
        except lasting as error:
            memo[key] = error
            raise
        memo[key] = copied(result)  # a later stage may change what it is given
        return result

    return remembered


def _media_in(table: Table) -> dict[str, Media]:
    return {name: column for name, column in table.items() if isinstance(column, Media)}


def _still_media(made: Table, given: dict[str, Media]) -> Table:
    """Columns with files that were taken back are media, and so are those that were media and still look it."""

    def is_media(name: str, values: list[Any]) -> bool:
        return any(map(has_files, values)) or (name in given and all(map(may_be_media, values)))

    def may_be_media(value: Any) -> bool:
        return (
            all(map(may_be_media, value))
            if type(value) is list
            else value is None or type(value) is bytes or is_image(value)
        )

    if not given:
        return made
    return {
        name: Media(c.values) if isinstance(c, Values) and is_media(name, c.values) else c for name, c in made.items()
    }


def _still_ragged(made: Table, given: Table) -> Table:
    """Columns that were ragged stay ragged. If there are any, new columns become ragged too."""
    ragged = {name for name, column in given.items() if isinstance(column, Listed)}
    return as_lists(made, ragged | (made.keys() - given.keys())) if ragged else made


# Randomness that depends on where a row stands in the run, and on nothing else


_owns_globals = False


def row_keys(request: Request, role: str, *numbers: int) -> Words:
    """Returns a key for each item, from the epoch and the position that it has in the last stage."""
    by_epoch = mix(subkeys(derive_key(role, *numbers), np.atleast_1d(request.final_epochs)))
    keys = mix(subkeys(by_epoch, request.final_positions))
    return keys if request.members is None else mix(subkeys(keys, request.members))


def take_over_globals() -> None:
    """Lets this process seed the global generators. Only a worker may, since elsewhere they are the trainer's."""
    global _owns_globals
    _owns_globals = True


def global_seeds(request: Request, *numbers: int) -> list[int] | None:
    """Returns a seed for `seed_globals` for each item, or None if this process may not use them."""
    return row_keys(request, "globals", *numbers).tolist() if _owns_globals else None


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed((seed >> 32, seed & 0xFFFFFFFF))  # two words, so that its stream is not that of `random`
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)  # torch.manual_seed visits every kind of device, slowly


# What a function is given, and what it returns


def has_rows(values: Any, rows: int) -> bool:
    return len(values) == rows if isinstance(values, list | tuple) else getattr(values, "shape", ())[:1] == (rows,)


def column_of(parts: list[Any], bounds: Sequence[int]) -> Column:
    """Returns one column, from what a function returned for it in each batch."""
    if not all(has_rows(part, stop - start) for part, (start, stop) in zip(parts, pairwise(bounds), strict=True)):
        return _PerBatch(parts, list(bounds))
    if all(map(_is_numeric, parts)) and len({(part.dtype, part.shape[1:]) for part in parts}) == 1:
        return Dense(np.concatenate(parts) if len(parts) > 1 else np.ascontiguousarray(parts[0]))
    if all(isinstance(part, np.ndarray | list | tuple) for part in parts):
        stackable = not any(isinstance(part, Unstacked) for part in parts)
        return Values([value for part in parts for value in (part.tolist() if _is_text(part) else part)], stackable)
    return _Tensors(parts, list(bounds))


def mergeable(column: Column) -> Column:
    """Returns a column that gives the same batches whether or not other sources' rows are merged with it."""
    return Values(column.rows()) if isinstance(column, _Tensors) else column


def _is_numeric(part: Any) -> bool:
    return isinstance(part, np.ndarray) and part.dtype.kind in "biufcmM" and not has_nulls(part)


def _is_text(part: Any) -> bool:
    return isinstance(part, np.ndarray) and part.dtype.kind in "SU"


class OfBatch(Batched):
    """Such a column has one value for a whole batch, worked out from whichever rows end up in it."""

    def rows(self) -> list[Any]:
        return self.batches(range(len(self.inner.rows()) + 1))


@dataclass(eq=False)
class _PerBatch(Column):
    """This holds values that describe a whole batch, such as its longest sequence."""

    parts: list[Any]
    bounds: list[int]

    @property
    def kind(self) -> type:
        return type(self)

    def rows(self) -> list[Any]:
        return self.batches(range(self.bounds[-1] + 1))

    def batches(self, bounds: Sequence[int]) -> list[Any]:
        if list(bounds) != self.bounds:
            raise self._indivisible()
        return self.parts

    def picked(self, parts: Sequence[Self], which: Ints, rows: Ints) -> Column:
        raise self._indivisible()

    def _indivisible(self) -> RowProblem:
        return RowProblem(0, "it has no value for each row, so the map_batches that gives it must be the last stage")


class _Tensors(_PerBatch):
    """This holds a framework's own arrays, which reach the caller as they are."""

    def rows(self) -> list[Any]:
        return [row for part in self.parts for row in part]

    def picked(self, parts: Sequence[Self], which: Ints, rows: Ints) -> Column:
        loose = [Values(part.rows()) for part in parts]
        return loose[0].picked(loose, which, rows)
