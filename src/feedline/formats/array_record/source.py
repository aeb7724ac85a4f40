"""ArrayRecord files as a source."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.errors import RowError
from feedline.formats.array_record.ends import digest_of
from feedline.formats.array_record.readers import Readers
from feedline.formats.columns import Column, Table, Values, Vectors
from feedline.formats.cut_files import CutFiles
from feedline.formats.fetched import FetchedBlocks
from feedline.formats.source import Shape
from feedline.native import Ints, locate
from feedline.storage.cache import Cache
from feedline.storage.faults import FileFault, explained
from feedline.storage.recycling import new_array
from feedline.storage.threads import count_fetched, in_parallel

COLUMN = "record"


class ArrayRecordSource(CutFiles):
    format = "array_record"
    columns = (COLUMN,)

    def __init__(self, readers: Readers, cache: Cache | None, dtype: np.dtype | None) -> None:
        super().__init__(readers.files, readers.counts, np.array([file.size for file in readers.files]), cache)
        self._readers, self._dtype = readers, dtype

    def read(self, rows: Ints, columns: Sequence[str]) -> Table:
        rising, places = np.unique(rows, return_inverse=True)
        numbers, offsets = locate(self.starts, rising)
        present, firsts = np.unique(numbers, return_index=True)
        requests = list(zip(present.tolist(), np.split(offsets, firsts[1:]), strict=True))
        if self._readers.are_all_at_hand(present):
            found = list(map(self._records, requests))
        else:
            found = in_parallel(self._records, requests, self._readers.block_size)
        records = np.empty(len(rising), object)
        records[:] = [record for part in found for record in part]
        return {COLUMN: self._column(records[places].tolist(), rows)}

    def _records(self, request: tuple[int, Ints]) -> list[bytes]:
        number, rows = request[0], request[1].tolist()
        try:
            reader = self._readers.reader(number)
        except FileFault as fault:
            raise explained(fault, rows[0]) from fault
        try:
            records = reader.read(rows)
        except FileFault as fault:
            row = self._first_unreadable(number, rows)
            self._readers.forget(number)
            raise explained(fault, row) from fault
        if not self._readers.fetched_sizes[number]:
            count_fetched(sum(map(len, records)))
        return records

    def _first_unreadable(self, number: int, rows: list[int]) -> int:
        """The library does not say which record it failed on."""
        self._readers.close(number)
        for row in rows:
            try:
                self._readers.reader(number).read([row])
            except FileFault:
                return row
        return rows[0]

    def _column(self, records: list[bytes], rows: Ints) -> Column:
        if self._dtype is None:
            return Values(records, stackable=False)
        sizes = np.fromiter(map(len, records), np.int64, len(records))
        if len(odd := np.flatnonzero(sizes % self._dtype.itemsize)):
            (path,), (row,) = self.origins(rows[odd[:1]])
            raise RowError(
                f"Cannot read row {row} of {path}: its {sizes[odd[0]]:,} bytes are not a whole number of "
                f"{self._dtype} values. Check dtypes=."
            )
        values = new_array((int(sizes.sum()),), np.uint8)
        values.data[:] = b"".join(records)
        return Vectors(values.view(self._dtype), sizes // self._dtype.itemsize)

    def digest_of(self, number: int) -> str:
        return digest_of(self.files[number])

    def fetched_blocks(self) -> FetchedBlocks | None:
        return self._readers if self._readers.is_remote else None

    def shapes(self) -> set[Shape]:
        return set() if self._dtype is None else {(COLUMN, None)}

    def schema(self) -> Any:
        return [f"{COLUMN}: {'bytes' if self._dtype is None else self._dtype}"]
