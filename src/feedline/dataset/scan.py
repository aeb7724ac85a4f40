"""Passes over the data. Each is made once, with a progress bar, and its result is kept in the cache."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from feedline._checks import columns_among
from feedline._progress import progress_bar
from feedline.dataset.pad import as_lists
from feedline.dataset.pipeline import (
    cut,
    sources_of,
)
from feedline.dataset.stage import (
    Batch,
    Request,
    Stage,
    require_fixed,
)
from feedline.errors import ConfigError
from feedline.formats.columns import RowProblem, size_of
from feedline.native import Ints
from feedline.order import ORDER_VERSION
from feedline.order.grouping import factorize
from feedline.storage.cache import Cache
from feedline.storage.derived import Bar, Progress, derived, derived_arrays, find_derived_arrays

_FIRST_BATCH, _LARGEST_BATCH, _BATCH_BYTES = 64, 1 << 16, 16 << 20
_PARTS, _SMALLEST_PART = 256, 1 << 18


T = TypeVar("T")


def in_growing_reads(
    wanted: range, read: Callable[[Ints], T], bytes_in: Callable[[T], int], advance: Progress
) -> Iterator[tuple[range, T]]:
    """Yields some consecutive rows at a time, with what `read` gives for them. Reads grow to a few megabytes."""
    size = _FIRST_BATCH
    while rows := wanted[:size]:
        result = read(np.arange(rows.start, rows.stop))
        size = min(4 * size, _LARGEST_BATCH, len(rows) * _BATCH_BYTES // (bytes_in(result) + 1) + 1)
        yield rows, result
        advance(len(rows))
        wanted = wanted[len(rows) :]


def tells_its_changes(stage: Stage) -> bool:
    """Tells whether a later run would notice that a pipeline's rows have changed, so that a scan of it may be kept.

    Nothing tells when a `map`, data in memory or a user's own object has changed.
    """
    are_known = all(not source.in_memory and source.listing_key() for source in sources_of(stage))
    return are_known and not stage.traits.runs_users_code


def cache_of(stage: Stage) -> Cache | None:
    """Returns the cache of the first of a pipeline's sources that has one."""
    return next(filter(None, (source.cache() for source in sources_of(stage))), None)


def loose_batch(stage: Stage, request: Request) -> Batch:
    """Reads a request for one batch. Arrays that cannot be stacked come as a list."""
    batch = {}
    for name, column in stage.read(request).items():
        try:
            batch[name] = column.batches(request.bounds)[0]
        except RowProblem:
            batch |= cut(stage, as_lists({name: column}, [name]), request)[0]
    return batch


class Scanner:
    """This makes passes over a stage, for filters and for the built-in samplers, which know it as `Data`."""

    def __init__(self, stage: Stage) -> None:
        self._stage = stage

    def batches(self, columns: Sequence[str], doing: str) -> Iterator[tuple[range, Batch]]:
        """Yields the whole dataset, in order. Arrays that cannot be stacked come as a list."""
        with progress_bar(doing, self._stage.length) as progress:
            yield from self._batches(columns, range(self._stage.length), progress.update)

    def _batches(self, columns: Sequence[str], wanted: range, advance: Progress) -> Iterator[tuple[range, Batch]]:
        def read(positions: Ints) -> Batch:
            return loose_batch(self._stage, Request.of(positions, 0, columns))

        return in_growing_reads(wanted, read, size_of, advance)

    def require_fixed(self, who: str) -> None:
        require_fixed(self._stage, who, f"sample({who}(...))")

    def column(self, name: str) -> np.ndarray:
        """Returns a column that has one number or string in each row. Equal strings are one object."""
        columns, length = columns_among(name, self._stage.columns), self._stage.length
        cache, key = self._where_to_keep(f"values of {name}", trust_key=False)
        if kept := find_derived_arrays(key, cache=cache):
            return _as_array(kept)
        size = max(length // _PARTS, _SMALLEST_PART)
        parts = [range(start, min(start + size, length)) for start in range(0, length, size)]

        def read(part: int, advance: Progress) -> list[np.ndarray]:
            batches = self._batches(columns, parts[part], advance)
            return _joined(name, [_encoded(name, rows, batch[name]) for rows, batch in batches])

        bar = Bar(f"Reading {name}", list(map(len, parts)))
        values = derived(key, list(map(str, parts)), read, cache=cache, bar=bar)
        if len(parts) < 2:
            return _as_array(values[0]) if parts else np.empty(0)
        # Joined once and then mapped, so that a node's ranks share one copy.
        return _as_array(derived_arrays(key, lambda: _joined(name, list(values)), cache=cache))

    def kept(self, key: str, compute: Callable[[], Sequence[np.ndarray]], trust_key: bool) -> Sequence[np.ndarray]:
        """Returns arrays that one process computes in one go, as it must if users' code may keep state."""
        cache, whole_key = self._where_to_keep(key, trust_key)
        return derived_arrays(whole_key, compute, cache=cache)

    def _where_to_keep(self, key: str, trust_key: bool) -> tuple[Cache | None, str]:
        """Returns the cache for a result, if it may be kept, and a key that also names the data and the pipeline.

        Nothing tells when a `map` or a user's own source has changed, so with those, and with data in memory, the
        cache is used only if `trust_key` is set.
        """
        if not trust_key and not tells_its_changes(self._stage):
            return None, key
        sources = sources_of(self._stage)
        identities = [source.cache_key() for source in sources]
        cache = cache_of(self._stage)
        return cache, json.dumps([key, ORDER_VERSION, identities, self._stage.describe()], sort_keys=True)


# A scanned column is kept as one array of numbers, or as two for strings: a code for each row, and the distinct strings
# as JSON. An array of strings would give every row the room of the longest.


def _encoded(name: str, rows: range, values: np.ndarray | list[Any]) -> list[np.ndarray]:
    if isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind not in "UO":
        return [values]
    if all(isinstance(value, str) for value in values):
        return _with_codes(values)
    raise ConfigError(
        f"Column {name!r} must have one number, or one string, in each row. Among rows {rows[0]:,} to "
        f"{rows[-1]:,} it has nulls or other values. Filter those rows out first."
    )


def _with_codes(strings: np.ndarray | list[Any]) -> list[np.ndarray]:
    distinct, codes = factorize(strings)
    return [codes.astype(np.min_scalar_type(len(distinct))), np.frombuffer(json.dumps(distinct).encode(), np.uint8)]


def _joined(name: str, parts: Sequence[Sequence[np.ndarray]]) -> list[np.ndarray]:
    if len(set(map(len, parts))) > 1:
        raise ConfigError(f"Column {name!r} has both numbers and strings. Use map to give it one type.")
    values = np.concatenate(list(map(_as_array, parts)))
    return [values] if len(parts[0]) == 1 else _with_codes(values)


def _as_array(kept: Sequence[np.ndarray]) -> np.ndarray:
    values: np.ndarray = kept[0] if len(kept) == 1 else np.array(json.loads(kept[1].tobytes()), object)[kept[0]]
    return values
