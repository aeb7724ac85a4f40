"""Open files and decompressed shards, within budgets that all of a process's datasets share."""

import contextlib
import functools
import os
import resource
import time
import weakref
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any, BinaryIO

import numpy as np

from feedline import native
from feedline._locks import ProcessLock
from feedline.native import Ints, Region, locate
from feedline.storage.cache import Cache, CacheFull, Entry
from feedline.storage.fetching import FileContents, current_entry, fetch_once
from feedline.storage.threads import in_parallel, one_deadline

_MOST_MAPS = 16384  # a quarter of Linux's default vm.max_map_count
_SHARE_OF_MEMORY = 16  # so that eight ranks on a node take half of it

_lock = ProcessLock()

_SWEEPS_PER_CACHE_FILL = 16


class Budget:
    """Closes the oldest regions when their costs pass a limit. A read in progress keeps its own open."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.spent = 0
        self._reserved: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
        self._costs: OrderedDict[tuple[weakref.ref[OpenRegions], int], int] = OrderedDict()

    def set_aside(self, owner: object, cost: int) -> bool:
        """Whether this much more can stay open for as long as `owner` lives, beside what others have set aside."""
        with _lock:
            if fits := sum(self._reserved.values()) + cost <= self.limit // 2:
                self._reserved[owner] = cost
        return fits

    def refund(self, owner: "OpenRegions", key: int) -> None:
        self.spent -= self._costs.pop((weakref.ref(owner), key), 0)

    def charge(self, owner: "OpenRegions", key: int, cost: int) -> None:
        self.refund(owner, key)
        self._costs[weakref.ref(owner), key], self.spent = cost, self.spent + cost
        while self.spent > self.limit and len(self._costs) > 1:
            (oldest_owner, oldest_key), refund = self._costs.popitem(last=False)
            self.spent -= refund
            if (alive := oldest_owner()) is not None:
                alive.close(oldest_key)


@functools.cache
def file_budget() -> Budget:
    """Counts open files. A map needs no descriptor, but the twin's stand-in for one does."""
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    unlimited = native.is_compiled() or descriptors == resource.RLIM_INFINITY
    return Budget(_MOST_MAPS if unlimited else min(_MOST_MAPS, max(descriptors // 8, 2)))


@functools.cache
def memory_budget() -> Budget:
    """Counts the bytes of shards kept in memory."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for path in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):  # a container's
        with contextlib.suppress(OSError, ValueError), open(path) as file:
            memory = min(memory, int(file.read()))
    return Budget(memory // _SHARE_OF_MEMORY)


class OpenRegions:
    """One dataset's open regions. They close with the dataset, and a pickled copy starts with none."""

    def __init__(self) -> None:
        self.regions: dict[int, Region] = {}
        self._budgets: set[Budget] = set()
        self._opening: weakref.WeakValueDictionary[int, ProcessLock] = weakref.WeakValueDictionary()

    def opening(self, key: int) -> ProcessLock:
        """Held while a region is opened, so that two threads do not both fetch it."""
        with _lock:
            return self._opening.setdefault(key, ProcessLock())

    def keep(self, key: int, region: Region, costs: dict[Budget, int]) -> None:
        with _lock:
            self.regions[key] = region
            self._budgets.update(costs)
            for budget, cost in costs.items():
                budget.charge(self, key, cost)

    def close(self, key: int) -> None:
        with _lock:
            self.regions.pop(key, None)
            for budget in self._budgets:
                budget.refund(self, key)

    def __reduce__(self) -> tuple[Any, ...]:
        return OpenRegions, ()


class Fetcher:
    """Fetches for one dataset. A cached copy is checked against its source unless that was done after `since`."""

    def __init__(self, cache: Cache | None, since: float) -> None:
        self.cache, self._since = cache, since

    @property
    def on_disk(self) -> bool:
        return self.cache is not None and not self.cache.is_failing

    @property
    def disk_cache(self) -> Cache | None:
        """Where fetched files are kept, which other datasets may share. None is memory."""
        return self.cache if self.on_disk else None

    @property
    def capacity(self) -> int:
        """How many bytes can be kept at hand."""
        return cache.quota.limit if (cache := self.disk_cache) else memory_budget().limit

    @property
    def capacity_ahead(self) -> int:
        """The part of that which one loader may fill ahead of need."""
        return self.capacity * 15 // 16 if self.on_disk else self.capacity // 2

    def open(self, file: FileContents) -> tuple[Region, dict[Budget, int]]:
        """The contents, and what keeping them open costs."""
        if self.cache and (self.on_disk or self.has(file)):  # a write that fails would cost a second download
            try:
                with self._entry(self.cache, file, None) as entry:
                    entry.keep_until(time.time())
                    return native.map_file(entry.file.fileno(), file.size), {file_budget(): 1}
            except (OSError, CacheFull) as error:
                self.cache.complain(error)
        contents = bytearray()

        def copy() -> None:
            contents.clear()
            file.copy_to(contents.extend)

        file.forms[0].location.store.with_retries(copy)
        return contents, {memory_budget(): file.size}

    def fetch_ahead(self, file: FileContents, lease: float) -> None:
        """Puts a file in the cache. Raises CacheFull rather than displace others that are wanted."""
        assert self.cache
        with self._entry(self.cache, file, lease) as entry:
            entry.keep_until(lease)

    def lease(self, file: FileContents, until: float) -> None:
        if self.cache:
            self.cache.mark(file.key, until)

    def release(self, file: FileContents) -> None:
        if self.cache:
            self.cache.release(file.key)

    def has(self, file: FileContents) -> bool:
        return self.cache is not None and self.cache.has(file.key)

    def discard(self, file: FileContents) -> None:
        if self.cache:
            self.cache.discard(file.key)

    def start(self, file: FileContents, length: int) -> bytes:
        """The start of a file, without fetching the rest. No hash covers it, so a copy is always checked."""
        if self.cache and self.has(file):
            with contextlib.suppress(OSError, CacheFull), self._entry(self.cache, file, None) as entry:
                return entry.read(length)
        source = file.forms[0].location
        key = f"first {length} of {file.key} at {source.key}"
        return fetch_once(self.cache, key, self._since, source, file.version, lambda: file.start(length))[0]

    def _entry(self, cache: Cache, file: FileContents, lease: float | None) -> Entry:
        source = file.forms[0].location

        def write(out: BinaryIO) -> str:
            def copy() -> str:
                if out.tell():
                    out.truncate(out.seek(0))
                return file.copy_to(out.write)

            return source.store.with_retries(copy)

        def make() -> Entry:
            return cache.store(file.key, file.size, write, lease)

        return current_entry(cache, file.key, 0 if file.is_hashed else self._since, source, file.version, make)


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
    def _file(self, key: int) -> FileContents:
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

    def _fetch(self, file: FileContents) -> tuple[Region, dict[Budget, int]]:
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
