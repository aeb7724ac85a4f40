"""Rows that are documents, whose boundaries are found once on a node and kept in its cache."""

import time
from collections.abc import Sequence
from typing import BinaryIO

import numpy as np

from feedline import native
from feedline._progress import progress_bar
from feedline.errors import ConfigError, DataError
from feedline.formats.tokens.boundaries import Progress, read_offsets, scan_for_eos
from feedline.formats.tokens.catalog import Catalog
from feedline.formats.tokens.rows import Rows, Wanted
from feedline.native import Ints, Region
from feedline.order.grouping import distinct, groups
from feedline.order.keys import as_bytes, digest
from feedline.storage.arrays import kept_arrays
from feedline.storage.cache import Cache, Entry
from feedline.storage.listing import StoredFile, identity_of
from feedline.storage.pool import OpenRegions, file_budget
from feedline.storage.quota import CacheFull
from feedline.storage.threads import in_parallel

_SCAN_MEMORY = 1 << 26  # about what the scan of one file takes
_SPAN_BYTES = 16


class Documents(Rows):
    """A file's offsets win over scanning it for `eos_id`. Each file has a table of int64 starts and stops."""

    description = "[]"

    def __init__(
        self, catalog: Catalog, offsets: Sequence[StoredFile | None], eos_id: int | None, cache: Cache | None
    ) -> None:
        self._catalog, self._offsets, self._eos_id, self._cache = catalog, offsets, eos_id, cache
        self._mapped = OpenRegions()
        self._in_memory: dict[int, Ints] = {}  # where there is no cache; a pickled copy need not scan again
        self.identity = f"{identity_of([*filter(None, offsets)])} {eos_id}"
        key = digest(*map(self._key, range(len(offsets))), size=16)
        self.counts, covered = map(np.array, kept_arrays(cache, f"document counts {key}", self._count))
        self.left_out = catalog.tokens - covered

    def spans(self, wanted: Wanted) -> tuple[Ints, Ints]:
        present, which = distinct(wanted.files, len(self.counts))
        if len(present) <= (at_once := file_budget().limit // 2):
            spans = self._looked_up(present, which, wanted.rows)
        else:  # more tables than may be mapped together
            spans = np.empty((len(which), 2), np.int64)
            for turn, items in groups(which // at_once):
                numbers = present[turn * at_once :][:at_once]
                spans[items] = self._looked_up(numbers, which[items] % at_once, wanted.rows[items])
        return spans[:, 0], spans[:, 1] - spans[:, 0]

    def _looked_up(self, numbers: Ints, which: Ints, rows: Ints) -> Ints:
        spans, tables = np.empty((len(rows), 2), np.int64), tuple(map(self._table, numbers.tolist()))
        try:
            native.gather(tables, which, _SPAN_BYTES * rows, np.full(len(rows), _SPAN_BYTES), as_bytes(spans))
        except native.ReadFault as fault:
            raise self._damaged(int(numbers[which[fault.item]])) from fault
        return spans

    def _count(self) -> list[Ints]:
        """For each file, what `_measure` gives."""
        numbers = range(len(self._offsets))
        total = sum((self._offsets[number] or self._catalog.files[number]).size for number in numbers)
        with progress_bar("Finding documents", total, "B") as bar:
            found = np.array(in_parallel(lambda number: self._measure(number, bar.update), numbers, _SCAN_MEMORY))
        documents, tokens = found.T
        if not any(self._offsets) and documents.max() <= 1 and not any(map(self._ends_with_eos, numbers)):
            others = " or the other files" if len(numbers) > 1 else ""
            raise ConfigError(
                f"eos_id={self._eos_id} does not occur in {self._catalog.files[0].url}{others}. Check it against the "
                "tokenizer, and check dtype=."
            )
        return [documents, tokens]

    def _measure(self, number: int, progress: Progress) -> tuple[int, int]:
        """How many documents a file has, and how many tokens they hold."""
        if entry := self._entry(number, progress):
            with entry:
                spans = np.frombuffer(entry.read(), np.int64).reshape(-1, 2)
        else:
            spans = self._in_memory[number]
        return len(spans), int((spans[:, 1] - spans[:, 0]).sum())

    def _ends_with_eos(self, number: int) -> bool:
        file, dtype = self._catalog.files[number], self._catalog.dtype
        last = file.read(max(file.size - dtype.itemsize, int(self._catalog.starts[number])), file.size)
        return self._eos_id in np.frombuffer(last, dtype)

    def _table(self, number: int) -> Region:
        if (table := self._mapped.regions.get(number)) is not None:
            return table
        if number in self._in_memory or not (entry := self._entry(number, lambda size: None)):
            return as_bytes(self._in_memory[number])
        with entry:
            entry.keep_until(time.time())
            table = native.map_file(entry.file.fileno(), entry.size)
        self._mapped.keep(number, table, {file_budget(): 1})
        return table

    def _entry(self, number: int, progress: Progress) -> Entry | None:
        """The file's table in the cache, made anew if it was evicted. If None, the table is in memory."""
        if (cache := self._cache) is None:
            self._in_memory[number] = self._find(number, progress)
            return None
        if entry := cache.open(key := self._key(number)):
            return entry
        with cache.locked(key):
            if entry := cache.open(key):
                return entry
            spans = self._find(number, progress)

            def write(file: BinaryIO) -> str:
                file.write(as_bytes(spans).data)
                return ""

            try:
                return cache.store(key, spans.nbytes, write)
            except (OSError, CacheFull) as error:
                if cache.chosen:
                    cache.complain(error)
                self._in_memory[number] = spans
                return None

    def _find(self, number: int, progress: Progress) -> Ints:
        catalog, file = self._catalog, self._catalog.files[number]
        if offsets := self._offsets[number]:
            return read_offsets(offsets, file, int(catalog.tokens[number]), progress)
        return scan_for_eos(file, int(catalog.starts[number]), catalog.dtype, self._eos_id or 0, progress)

    def _key(self, number: int) -> str:
        offsets, file = self._offsets[number], self._catalog.files[number]
        rule = offsets.identity if offsets else self._eos_id
        return f"documents of {file.identity} as {self._catalog.dtype} by {rule}"

    def _damaged(self, number: int) -> DataError:
        self._mapped.close(number)
        if self._cache:
            self._cache.discard(self._key(number))
        return DataError(f"The cached boundaries of {self._catalog.files[number].url} were damaged. Try again.")
