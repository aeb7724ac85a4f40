"""What the formats that read bytes from files share: opening them, within budgets and ahead of need."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

import numpy as np

from feedline.native import Ints, Region, locate
from feedline.storage.contents import File
from feedline.storage.fetcher import Fetcher
from feedline.storage.pool import Budget, OpenRegions, file_budget, memory_budget
from feedline.storage.threads import in_parallel, one_deadline

_SWEEPS_PER_CACHE_FILL = 16


class FileBlocks(ABC):
    """Blocks of rows whose bytes lie in regions, each of which is read in place or fetched. A `FetchedBlocks`.

    A subclass gives each region an integer key, and says how to open it. Block b holds rows
    `row_starts[b]..row_starts[b + 1]`. Nothing is left to read ahead once `region_count` regions are open.
    """

    def __init__(
        self, row_starts: Ints, fetched_sizes: Ints, region_count: int, fetcher: Fetcher, is_remote: bool
    ) -> None:
        self.fetched_sizes, self.fetcher, self.is_remote = fetched_sizes, fetcher, is_remote
        self.total = int(fetched_sizes.sum())
        self.block_size = self.total // max(int(np.count_nonzero(fetched_sizes)), 1)
        self._row_starts, self._region_count = row_starts, region_count
        self._open = OpenRegions()
        self._bytes_until_sweep = 0

    @abstractmethod
    def _keys_of(self, block: int) -> Iterable[int]:
        """The regions of a block that may have to be fetched."""

    @abstractmethod
    def _file(self, key: int) -> File:
        """What to fetch for such a region."""

    @abstractmethod
    def _is_fetched(self, key: int) -> bool: ...

    @abstractmethod
    def _open_region(self, key: int) -> tuple[Region, dict[Budget, int]]:
        """The region, and what keeping it open costs. Only one thread at a time is here for a key."""

    def _regions(self, keys: list[int]) -> tuple[Region, ...]:
        """Those that must be fetched are fetched in parallel."""
        held = self._open.regions
        try:
            return tuple([held[key] for key in keys])
        except KeyError:
            found = {key: held.get(key) for key in keys}
        to_fetch = [key for key, region in found.items() if region is None and self._is_fetched(key)]
        found.update(zip(to_fetch, in_parallel(self._load, to_fetch, self.block_size), strict=True))
        return tuple([self._load(key) if region is None else region for key, region in found.items()])

    def _load(self, key: int) -> Region:
        with one_deadline(), self._open.opening(key):
            if (region := self._open.regions.get(key)) is None:
                region, costs = self._open_region(key)
                self._open.keep(key, region, costs)
        return region

    def _fetch(self, file: File) -> tuple[Region, dict[Budget, int]]:
        self._bytes_until_sweep -= file.size
        if self._bytes_until_sweep < 0 and self.fetcher.on_disk:
            self._bytes_until_sweep = self.fetcher.capacity // _SWEEPS_PER_CACHE_FILL
            self._close_evicted()
        return self.fetcher.open(file)

    def _close_evicted(self) -> None:
        """An evicted file keeps its disk space for as long as any process has it open."""
        for key, region in list(self._open.regions.items()):
            is_from_cache = self._is_fetched(key) and not isinstance(region, bytearray)
            if is_from_cache and not self.fetcher.has(self._file(key)):
                self._open.close(key)

    def _rounds(self, wanted: Ints, sizes: Ints) -> Ints | None:
        """If distinct items are too many to hold open at once, the round in which to read each.

        Item i takes `sizes[i]` bytes once fetched.
        """
        at_once = file_budget().limit // 2
        all_bytes_fit = not self.total or self.total <= self.fetcher.capacity
        if all_bytes_fit and len(wanted) <= at_once:
            return None
        rounds = np.arange(len(wanted)) // at_once
        if not all_bytes_fit:
            rounds += np.cumsum(sizes[wanted]) // max(min(memory_budget().limit, self.fetcher.capacity), 1)
        return rounds if rounds[-1] else None

    def forget(self, block: int) -> None:
        """Closes a damaged block and drops any copy of it, so that the next read sees a repaired file."""
        for key in self._keys_of(block):
            self._open.close(key)
            self.fetcher.discard(self._file(key))

    # What read-ahead needs.

    def blocks_of(self, rows: Ints) -> Ints:
        return locate(self._row_starts, rows)[0]

    def are_all_open(self) -> bool:
        return self.total <= self.fetcher.capacity_ahead and len(self._open.regions) >= self._region_count

    def fetch_ahead(self, block: int, lease: float) -> None:
        for key in self._keys_of(block):
            if not self.fetcher.on_disk:
                self._load(key)
            elif key in self._open.regions:
                self.fetcher.lease(self._file(key), lease)
            else:
                with self._open.opening(key):
                    self.fetcher.fetch_ahead(self._file(key), lease)

    def lease(self, block: int, until: float) -> None:
        for key in self._keys_of(block):
            self.fetcher.lease(self._file(key), until)

    def release(self, block: int) -> None:
        for key in self._keys_of(block):
            self.fetcher.release(self._file(key))
            if self.total > self.fetcher.capacity_ahead:  # its memory, or its disk, is held for as long as it is open
                self._open.close(key)
