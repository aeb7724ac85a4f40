"""The rows of a Lance dataset that pass a filter, numbered from 0 and read by number."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from feedline._lazy import cached_property
from feedline.native import Ints
from feedline.order.keys import digest
from feedline.order.layout import Layout

_BYTES_PER_READ = 8 << 20
_ROWS_PER_READ = 1 << 15


class LanceRows:
    """A filter costs one scan of the columns that it names, and 8 bytes for each row that passes."""

    def __init__(self, dataset: Any, filter: Any) -> None:
        self._dataset, self._version, self._filter = dataset, dataset.version, str(filter)
        self._ids: np.ndarray | None = None
        fragments = dataset.get_fragments()
        self._files = [file.path for fragment in fragments for file in fragment.metadata.files[:1]]
        if filter is None:
            self.layout = Layout([fragment.count_rows() for fragment in fragments])
            return
        found = dataset.scanner(columns=[], filter=filter, with_row_id=True, with_row_address=True).to_table()
        addresses = found["_rowaddr"].to_numpy()
        self._ids = found["_rowid"].to_numpy()[np.argsort(addresses, kind="stable")]  # an index may change the order
        self.layout = Layout(np.unique(addresses >> np.uint64(32), return_counts=True)[1])

    def is_for(self, dataset: Any, filter: Any) -> bool:
        """A write through a Lance dataset moves that same object to a new version."""
        return dataset is self._dataset and (dataset.version, str(filter)) == (self._version, self._filter)

    @cached_property
    def fingerprint(self) -> str:
        """Lance names its data files at random, so they tell datasets apart, wherever those are kept."""
        return digest(*self._files, self.layout.sizes, b"" if self._ids is None else self._ids)

    def batches(
        self, count: int, rows_at: Callable[[Ints], Ints], batch_size: int, columns: Any, readahead: int
    ) -> Iterator[Any]:
        """Items 0..count-1 as RecordBatches. One read serves many, and the next is under way meanwhile."""

        def read(start: int, batches: int) -> Any:
            return self._take(rows_at(np.arange(start, min(start + batches * batch_size, count))), columns)

        with ThreadPoolExecutor(1, "feedline-lance") as thread:
            done, coming = 0, thread.submit(read, 0, 1) if count else None
            while coming:
                table = coming.result()
                done += len(table)
                batches = max(_rows_to_read_after(table) // batch_size, readahead, 1)
                coming = thread.submit(read, done, batches) if done < count else None
                yield from _cut(table, batch_size)

    def _take(self, rows: Ints, columns: Any) -> Any:
        if self._ids is None:
            return self._dataset.take(rows.tolist(), columns)
        return self._dataset._take_rows(self._ids[rows].tolist(), columns)


def _rows_to_read_after(table: Any) -> int:
    """Reads grow by degrees, in case later rows are larger."""
    fitting: int = _BYTES_PER_READ * len(table) // max(table.nbytes, 1)
    return min(fitting, _ROWS_PER_READ, 4 * len(table))


def _cut(table: Any, batch_size: int) -> list[Any]:
    starts, chunks = range(0, len(table), batch_size), table.to_batches()
    if len(chunks) == 1:
        return [chunks[0].slice(start, batch_size) for start in starts]
    return [batch for start in starts for batch in table.slice(start, batch_size).combine_chunks().to_batches()]
