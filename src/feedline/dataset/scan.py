"""What takes a pass over the data: done once, with a progress bar, and kept in the cache."""

import json
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from feedline._checks import columns_among
from feedline._progress import progress_bar
from feedline.dataset.base import Dataset
from feedline.dataset.ragged import as_lists
from feedline.dataset.request import Batch, Request
from feedline.errors import ConfigError
from feedline.formats.columns import Column, RowProblem, size_of
from feedline.order import ORDER_VERSION
from feedline.storage.npy import kept_arrays

_FIRST_BATCH, _LARGEST_BATCH, _BATCH_BYTES = 64, 1 << 16, 16 << 20


class Scanner:
    """Passes over a dataset, for filters and for the built-in samplers, which know it as `Data`."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset

    def batches(self, columns: Sequence[str], doing: str) -> Iterator[tuple[range, Batch]]:
        """The whole dataset, in order. Arrays that cannot be stacked come as a list."""
        dataset, start, size = self._dataset, 0, _FIRST_BATCH
        with progress_bar(doing, len(dataset)) as progress:
            while rows := range(start, min(start + size, len(dataset))):
                positions = np.arange(rows.start, rows.stop)
                table = dataset._read(Request.of(positions, 0, columns))
                batch = {name: self._batch_of(name, column, positions) for name, column in table.items()}
                size = min(4 * size, _LARGEST_BATCH, len(rows) * _BATCH_BYTES // (size_of(batch) + 1) + 1)
                yield rows, batch
                progress.update(len(rows))
                start = rows.stop

    def _batch_of(self, name: str, column: Column, positions: np.ndarray) -> object:
        bounds = [0, len(positions)]
        try:
            return column.batches(bounds)[0]
        except RowProblem:
            return self._dataset._cut(as_lists({name: column}, [name]), Request.of(positions, 0))[0][name]

    def require_fixed(self, who: str) -> None:
        self._dataset._require_fixed(who, f"sample({who}(...))")

    def column(self, name: str) -> np.ndarray:
        """One number or string for each row."""
        columns = columns_among(name, self._dataset.columns)

        def scan() -> list[np.ndarray]:
            parts = [_plain(name, rows, batch[name]) for rows, batch in self.batches(columns, f"Reading {name}")]
            return [np.concatenate(parts) if parts else np.empty(0)]

        return self.kept(f"column {name}", scan, trust_key=False)[0]

    def kept(self, key: str, compute: Callable[[], Sequence[np.ndarray]], trust_key: bool) -> Sequence[np.ndarray]:
        """Arrays derived from the dataset, from the cache if they are there.

        Nothing tells when a `map` or a user's own source has changed, so with those, and with data in memory, the
        cache is used only if `trust_key` is set.
        """
        sources = self._dataset._sources_read()
        identities = [source.identity() for source in sources]
        is_opaque = None in identities or any(stage._runs_users_code for stage in self._dataset._stages())
        if is_opaque and not trust_key:
            return compute()
        identities = [known or source.contents_digest() for known, source in zip(identities, sources, strict=True)]
        cache = next(filter(None, (source.cache() for source in sources)), None)
        whole_key = json.dumps([key, ORDER_VERSION, identities, self._dataset._describe()], sort_keys=True)
        return kept_arrays(cache, whole_key, compute)


def _plain(name: str, rows: range, values: np.ndarray | list[object]) -> np.ndarray:
    if isinstance(values, np.ndarray) and values.ndim == 1:
        return values
    if all(isinstance(value, str) for value in values):
        return np.array(values)
    raise ConfigError(
        f"Column {name!r} must have one number, or one string, in each row. Among rows {rows[0]:,} to "
        f"{rows[-1]:,} it has nulls or other values. Filter those rows out first."
    )
