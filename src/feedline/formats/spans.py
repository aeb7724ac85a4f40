"""What token files and ArrayRecord files share: files of known row counts, each cut into even blocks."""

import contextlib
import warnings
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from feedline import native
from feedline.errors import ConfigError, DataError, StoreDownError
from feedline.formats.source import UNFETCHED, Source, common_path, spread
from feedline.native import Ints, Region, locate
from feedline.order.grouping import distinct, groups
from feedline.order.keys import as_bytes, digest
from feedline.order.layout import Layout, cumulative
from feedline.storage.blocks import BlockCache, Loaded, file_budget
from feedline.storage.cache import Cache
from feedline.storage.derived import Bar, Derived, Progress, derived_arrays, find_derived_arrays
from feedline.storage.faults import Denied
from feedline.storage.listing import StoredFile, identity_of
from feedline.storage.threads import in_parallel

_BLOCK_BYTES = 1 << 26
_PROBED_FILES = 8
_MEMORY_PER_SCAN = 1 << 26
_SPAN_BYTES = 16


def cut_files(rows: Ints, sizes: Ints) -> tuple[Ints, Ints]:
    """Each block's file, and its number of rows. This rule shapes the order.

    A file has a block for every 64 MiB or part of it, but no more blocks than rows. Of n blocks in a file
    of r rows, block i starts at row floor(i * r / n).
    """
    counts = np.minimum(rows, np.maximum(-(-sizes // _BLOCK_BYTES), 1))
    files = np.repeat(np.arange(len(rows)), counts)
    i, n = np.arange(len(files)) - cumulative(counts)[files], counts[files]
    quotients, remainders = np.divmod(rows[files], n)
    return files, quotients + (i + 1) * remainders // n - i * remainders // n


class EvenBlockSource(Source):
    """File i has `rows[i]` rows in `sizes[i]` bytes."""

    def __init__(self, files: Sequence[StoredFile], rows: Ints, sizes: Ints, cache: Cache | None) -> None:
        self.files, self.starts, self._cache = files, cumulative(rows), cache
        self.name = common_path(file.url for file in files)
        self.file_of_block, block_rows = cut_files(rows, sizes)
        self.layout = Layout(block_rows)
        self._filled = np.flatnonzero(rows)
        self._largest_rows = int((sizes[self._filled] // rows[self._filled]).max(initial=0))

    @abstractmethod
    def digest_of(self, number: int) -> str:
        """Of a few rows of a file, at the cost of a few small reads. Raises DataError if they are unreadable."""

    def probe(self) -> list[str | None]:
        numbers = self._filled[spread(len(self._filled), _PROBED_FILES)].tolist()
        if all(self.files[number].location.store.is_local for number in numbers):
            return list(map(self._probe, numbers))
        return in_parallel(self._probe, numbers)

    def _probe(self, number: int) -> str | None:
        """A remote file's digest is kept, which lets a warm cache serve without its store."""
        cache = None if self.files[number].location.store.is_local else self._cache
        key = f"probe {number} of {self.identity()}" if cache else ""
        try:
            return str(derived_arrays(key, lambda: [np.array([self.digest_of(number)])], cache=cache)[0][0])
        except DataError as error:
            if not isinstance(error, StoreDownError) and not isinstance(error.__cause__, Denied):
                return None  # whoever reads these rows gets the error
            warnings.warn(f"{self.files[number].url} cannot be fingerprinted for now. {error}", stacklevel=2)
            return UNFETCHED

    def origins(self, rows: Ints) -> tuple[Sequence[str | None], Ints]:
        numbers, offsets = locate(self.starts, rows)
        paths = {number: self.files[number].url for number in set(numbers.tolist())}
        return [paths[number] for number in numbers.tolist()], offsets

    def largest_rows(self) -> int:
        return self._largest_rows

    def identity(self) -> str:
        return f"{identity_of(self.files)} {self.schema()}"

    def cache(self) -> Cache | None:
        return self._cache


class SpanTables:
    """Where each row starts and stops in its file: a table for each file, which is found once and then kept.

    `find(number, advance)` returns a file's table, as int64 of shape [row, 2]. `names` has each table's name in the
    cache, and `urls` each file's name in errors.
    """

    def __init__(
        self,
        names: Sequence[str],
        urls: Sequence[str],
        find: Callable[[int, Progress], Ints],
        cache: Cache | None,
    ) -> None:
        self._names, self._urls, self._find, self._cache = names, urls, find, cache
        self._tables = Derived("spans of", names, self._compute, cache)
        self._mapped: BlockCache[tuple[Region, int]] = BlockCache()

    def totals(self, bar: Bar) -> tuple[Ints, Ints]:
        """Returns how many rows each file has and the sum of their lengths, after finding any missing table."""
        key = f"span totals {digest(*self._names, size=16)}"
        if not (kept := find_derived_arrays(key, cache=self._cache)):
            self._tables.complete(bar, _MEMORY_PER_SCAN)
            kept = derived_arrays(key, lambda: [np.array([totals for _, totals in self._tables]).T], cache=self._cache)
        rows, lengths = np.array(kept[0])
        return rows, lengths

    def look_up(self, files: Ints, rows: Ints) -> tuple[Ints, Ints]:
        """Returns the start and the length of row `rows[i]` of file `files[i]`."""
        present, which = distinct(files, len(self._names))
        if len(present) <= (at_once := file_budget().limit // 2):
            spans = self._gather(present, which, rows)
        else:  # more tables than may be mapped together
            spans = np.empty((len(which), 2), np.int64)
            for turn, items in groups(which // at_once):
                spans[items] = self._gather(present[turn * at_once :][:at_once], which[items] % at_once, rows[items])
        return spans[:, 0], spans[:, 1] - spans[:, 0]

    def _compute(self, number: int, advance: Progress) -> list[Ints]:
        spans = self._find(number, advance)
        return [spans, np.array([len(spans), (spans[:, 1] - spans[:, 0]).sum()])]

    def _gather(self, numbers: Ints, which: Ints, rows: Ints) -> Ints:
        regions, firsts = zip(*[self._mapped.get(number, self._map) for number in numbers.tolist()], strict=True)
        spans, starts = np.empty((len(rows), 2), np.int64), np.array(firsts)[which] + _SPAN_BYTES * rows
        try:
            native.gather(regions, which, starts, np.full(len(rows), _SPAN_BYTES), as_bytes(spans))
        except native.ReadFault as fault:
            number = int(numbers[which[fault.item]])
            self._mapped.drop(number)
            self._tables.discard(number)
            raise DataError(f"The cached boundaries of {self._urls[number]} were damaged. Try again.") from fault
        return spans

    def _map(self, number: int) -> Loaded[tuple[Region, int]]:
        return self._tables.region(number), {file_budget(): 1}


def numeric_dtype(name: str, given: Any) -> np.dtype:
    with contextlib.suppress(TypeError, ValueError):
        dtype: np.dtype = np.dtype(given)
        if given is not None and dtype.kind in "biuf" and dtype.isnative:
            return dtype
    raise ConfigError(f"{name} must be a numeric type such as 'uint16', not {given!r}.")
