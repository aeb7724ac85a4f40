"""Holding blocks, for all formats: mapped in place, downloaded, unpacked or decoded.

A `BlockCache` holds what a source has loaded, within the `Budget`s that all sources of a process share. A format says
only how to load a block and what it costs. `FetchedBlocks` adds what read-ahead needs, and a `Placement` is one
loader's decision on where decoded blocks are kept.
"""

from __future__ import annotations

import contextlib
import functools
import os
import resource
import time
import weakref
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, Generic, Literal, TypeVar

import numpy as np

from feedline import native
from feedline._locks import ProcessLock
from feedline.native import Ints, Region, locate
from feedline.storage.cache import Cache, CacheFull, Entry
from feedline.storage.fetching import FileContents, current_entry, fetch_once
from feedline.storage.threads import in_parallel, one_deadline

T = TypeVar("T")
Loaded = tuple[T, Mapping["Budget", int]]
"""A block, and what holding it costs in each budget."""

Use = Literal["memory", "all", "cache", "rows"]
"""How a loader reads a source whose blocks are decoded.

It holds its working set in "memory", or "all" of the blocks; or it keeps them in the node's "cache"; or it reads single
"rows", and decodes no block.
"""

SMALL_SOURCE = 16 << 20
"""A source that decodes to no more bytes than this is kept in memory whatever the order."""

_MAPPED_AHEAD = 256 << 20  # bytes of decoded blocks in the cache that stay mapped beyond the working set

_MOST_MAPS = 16384  # a quarter of Linux's default vm.max_map_count
_SHARE_OF_MEMORY = 16  # so that eight ranks on a node take half of it

_lock = ProcessLock()

_SWEEPS_PER_CACHE_FILL = 16

# A source's first rows are requested by range, ahead of their blocks, if those are slow to download.
_SLOW_BLOCK = 8 << 20  # bytes
_FIRST_ROWS = 1024


class BlockCache(Generic[T]):
    """Holds what one source has loaded, by integer keys, until a budget needs the room.

    A block is whatever the format loads in one go: a mapped file, a download, or decoded rows. Blocks go with their
    source, and a pickled copy starts with none.
    """

    def __init__(self) -> None:
        self.held: dict[int, T] = {}
        self._charged_to: dict[int, list[Budget]] = {}
        self._loading: weakref.WeakValueDictionary[int, ProcessLock] = weakref.WeakValueDictionary()

    def get(self, key: int, load: Callable[[int], Loaded[T]]) -> T:
        """Returns a block. If it is not held, one thread calls `load(key)` while the others wait."""
        if (block := self.held.get(key)) is None:
            with one_deadline(), self.loading(key):
                if (block := self.held.get(key)) is None:
                    block, costs = load(key)
                    self.keep(key, block, costs)
        return block

    def loading(self, key: int) -> ProcessLock:
        """Returns the lock that a thread holds while it loads a block."""
        with _lock:
            return self._loading.setdefault(key, ProcessLock())

    def keep(self, key: int, block: T, costs: Mapping[Budget, int]) -> None:
        """Holds a block, in place of any under its key. Budgets that it overdraws drop their oldest blocks."""
        with _lock:
            self._refund(key)
            self.held[key] = block
            self._charged_to[key] = list(costs)
            for budget, cost in costs.items():
                budget.charge(self, key, cost)

    def drop(self, key: int) -> None:
        """Lets go of a block. A read in progress keeps its own reference to it."""
        with _lock:
            self.held.pop(key, None)
            self._refund(key)

    def _refund(self, key: int) -> None:
        for budget in self._charged_to.pop(key, ()):
            budget.refund(self, key)

    def __reduce__(self) -> tuple[Any, ...]:
        return BlockCache, ()


class Budget:
    """A limit that the sources of a process share. When their costs pass it, the oldest blocks are dropped."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.spent = 0
        self._reserved: weakref.WeakKeyDictionary[object, tuple[int, int]] = weakref.WeakKeyDictionary()
        self._costs: OrderedDict[tuple[weakref.ref[BlockCache[Any]], int], int] = OrderedDict()

    def set_aside(self, owner: object, blocks: object, cost: int) -> bool:
        """Reserves room for a source's `blocks` while `owner` lives, and returns whether half of the limit allows it.

        Reservations for the same blocks count once.
        """
        with _lock:
            costs = dict([*self._reserved.values(), (id(blocks), cost)])
            if fits := sum(costs.values()) <= self.limit // 2:
                self._reserved[owner] = id(blocks), cost
        return fits

    def has_set_aside(self, blocks: object) -> bool:
        """Returns whether anything that is still alive has reserved room for these blocks."""
        with _lock:
            return id(blocks) in dict(self._reserved.values())

    def refund(self, owner: BlockCache[Any], key: int) -> None:
        self.spent -= self._costs.pop((weakref.ref(owner), key), 0)

    def charge(self, owner: BlockCache[Any], key: int, cost: int) -> None:
        self.refund(owner, key)
        self._costs[weakref.ref(owner), key], self.spent = cost, self.spent + cost
        while self.spent > self.limit and len(self._costs) > 1:
            (oldest_owner, oldest_key), refund = self._costs.popitem(last=False)
            self.spent -= refund
            if (alive := oldest_owner()) is not None:
                alive.drop(oldest_key)

    def __reduce__(self) -> tuple[Any, ...]:
        return Budget, (self.limit,)


@functools.cache
def file_budget() -> Budget:
    """Returns the budget for open files. A map needs no descriptor, but the twin's stand-in for one does."""
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    unlimited = native.is_compiled() or descriptors == resource.RLIM_INFINITY
    return Budget(_MOST_MAPS if unlimited else min(_MOST_MAPS, max(descriptors // 8, 2)))


@functools.cache
def memory_budget() -> Budget:
    """Returns the budget for the bytes of blocks that are kept in memory."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return Budget(min([memory, *cgroup_memory_limits()]) // _SHARE_OF_MEMORY)


def cgroup_memory_limits(root: Path = Path("/")) -> Iterator[int]:
    """Yields the limits of this process's control group and those above it, such as a Slurm job's."""
    groups = {"": "/", "memory": "/"}  # by controller, of which version 2 names none
    with contextlib.suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            groups.update(dict.fromkeys(controllers.split(","), path))
    for controller, name in (("", "memory.max"), ("memory", "memory.limit_in_bytes")):
        own = Path(groups[controller].lstrip("/"))
        # A container may have any of the groups above mounted as the top one, so the path's start may be missing.
        for start in range(len(own.parts) + 1):
            for group in (below := Path(*own.parts[start:]), *below.parents):
                with contextlib.suppress(OSError, ValueError):  # "max" is no limit
                    yield int((root / "sys/fs/cgroup" / controller / group / name).read_text())
            if (root / "sys/fs/cgroup" / controller / below).is_dir():
                break


# Where a loader has blocks kept


@dataclass(eq=False)
class Placement:
    """Where one loader has a source's blocks kept. Other loaders of the same source have placements of their own."""

    fetcher: Fetcher  # with no cache, blocks stay in memory
    use: Use | None = None  # None for reads that no loader makes, and for blocks that are not decoded
    keeps_all: bool = False  # whether memory has been set aside for all of the blocks
    # An evicted entry keeps its disk space while it is mapped, and nothing releases a worker's blocks.
    mapped: Budget = field(default_factory=lambda: Budget(_MAPPED_AHEAD))


Placements = Mapping["FetchedBlocks", Placement]

_placements: ContextVar[Placements | None] = ContextVar("feedline.placements", default=None)


@contextlib.contextmanager
def placed(placements: Placements) -> Iterator[None]:
    """Makes this thread's reads, and those of the threads that it starts with `in_parallel`, follow the placements."""
    token = _placements.set(placements)
    try:
        yield
    finally:
        _placements.reset(token)


# Blocks that are fetched ahead of need


class FetchedBlocks(ABC):
    """A source's blocks of rows, some of which must be downloaded, unpacked or decoded before they can be read.

    Read-ahead works on this. Block b holds rows `row_starts[b]` up to `row_starts[b + 1]`, and takes `fetched_sizes[b]`
    bytes once it is fetched, or 0 if it is read in place. It lies under one or more keys of the `BlockCache`, of which
    there are `key_count` in all.
    """

    is_decoded = False  # if so, each loader chooses where the blocks are kept
    takes_rows = False  # whether rows can be read without their blocks
    chained_size = 0  # the bytes in blocks that are reached only by decoding the ones before them
    downloads: FetchedBlocks | None = None  # the stored bytes of decoded blocks, if the cache keeps those too

    def __init__(
        self, row_starts: Ints, fetched_sizes: Ints, key_count: int, fetcher: Fetcher, is_remote: bool
    ) -> None:
        self.fetched_sizes, self.fetcher, self.is_remote = fetched_sizes, fetcher, is_remote
        self.total = int(fetched_sizes.sum())
        self.block_size = self.total // max(int(np.count_nonzero(fetched_sizes)), 1)  # the mean of those fetched
        self.block_cache: BlockCache[Any] = BlockCache()
        self.default_placement = Placement(fetcher)
        self._row_starts, self._key_count = row_starts, key_count

    @abstractmethod
    def fetch_ahead(self, block: int, lease: float) -> None:
        """Fetches a block and leases it until a time. It may raise CacheFull, or whatever reading the block would."""

    @abstractmethod
    def _entry_key(self, key: int) -> str | None:
        """Returns the name of a key's copy in the node's cache, or None if it cannot have one."""

    @abstractmethod
    def _keeps_all(self) -> bool:
        """Returns whether all blocks can stay in the `BlockCache` together."""

    def keys_of(self, block: int) -> Iterable[int]:
        """Returns those keys of a block that may have to be fetched."""
        return [block]

    def download_sizes(self) -> Ints:
        """Returns how many stored bytes each block takes to download."""
        return self.fetched_sizes

    @property
    def is_slow(self) -> bool:
        """Whether a block takes far longer to download than a few of its rows."""
        return self.is_remote and self.block_size >= _SLOW_BLOCK

    @property
    def placement(self) -> Placement:
        """The placement of the loader that this thread is reading for, or else the default."""
        return self.placement_in(_placements.get() or {})

    def placement_in(self, placements: Placements) -> Placement:
        """Returns this source's placement among a loader's, or else the default."""
        return placements.get(self, self.default_placement)

    def place(self, use: Use, working_set: int) -> Placement:
        """Returns a new placement, for a loader that needs about `working_set` bytes of decoded blocks at once."""
        placement = Placement(self.fetcher if use == "cache" else Fetcher(None, 0), use)
        placement.mapped.limit += 2 * working_set
        if use == "cache":
            placement.mapped.limit = min(placement.mapped.limit, self.fetcher.capacity)
        placement.keeps_all = self.default_placement.keeps_all or (
            use == "all" and memory_budget().set_aside(placement, self, self.total)
        )
        return placement

    def blocks_of(self, rows: Ints) -> Ints:
        return locate(self._row_starts, rows)[0]

    def are_all_open(self) -> bool:
        """Returns whether every block is held and will stay so, which leaves nothing to read ahead."""
        return len(self.block_cache.held) >= self._key_count and self._keeps_all()

    def lease(self, block: int, until: float) -> None:
        """Protects a block's copies in the node's cache from eviction until a time."""
        for key in self.keys_of(block):
            if self.fetcher.cache and (entry_key := self._entry_key(key)):
                self.fetcher.cache.mark(entry_key, until)

    def release(self, block: int) -> None:
        """Notes that a block is not needed for as far as the caller can see."""
        for key in self.keys_of(block):
            if self.fetcher.cache and (entry_key := self._entry_key(key)):
                self.fetcher.cache.release(entry_key)
            if not self._keeps_all():  # its memory, or its disk, is taken for as long as it is held
                self.block_cache.drop(key)


class FileBlocks(FetchedBlocks, Generic[T]):
    """Blocks that are files or parts of files. A format says which file a key stands for, and how to load it."""

    block_cache: BlockCache[T]
    _bytes_until_sweep = 0
    _first_rows_left = _FIRST_ROWS

    @abstractmethod
    def file_of(self, key: int) -> FileContents:
        """Returns what to fetch for a key."""

    @abstractmethod
    def is_fetched(self, key: int) -> bool:
        """Returns whether a key must be fetched, or is read in place."""

    @abstractmethod
    def load(self, key: int) -> Loaded[T]:
        """Opens a key in place, or through `fetch`. Only one thread at a time is here for a key."""

    def get(self, key: int) -> T:
        return self.block_cache.get(key, self.load)

    def get_many(self, keys: list[int]) -> tuple[T, ...]:
        """Returns what several keys hold. Those that must be fetched are fetched in parallel."""
        held = self.block_cache.held
        try:
            return tuple([held[key] for key in keys])
        except KeyError:
            found = {key: held.get(key) for key in keys}
        to_fetch = [key for key, block in found.items() if block is None and self.is_fetched(key)]
        found.update(zip(to_fetch, in_parallel(self.get, to_fetch, self.block_size), strict=True))
        return tuple([self.get(key) if block is None else block for key, block in found.items()])

    def takes_first_rows(self, keys: Ints, size: int) -> bool:
        """Decides whether a read should request its rows, of `size` bytes in all, and not wait for their blocks.

        `keys` has an entry for each row. Only the first reads may, as read-ahead has the blocks in time for later ones.
        """
        if not self.is_slow or self._first_rows_left < 0:
            return False
        self._first_rows_left -= len(keys)
        if self._first_rows_left < 0:
            return False
        wanted = [key for key in set(keys.tolist()) if self.is_fetched(key)]
        is_small = size <= len(wanted) * self.block_size // 8
        are_at_hand = (key in self.block_cache.held or self.fetcher.has(self.file_of(key)) for key in wanted)
        return is_small and not all(are_at_hand)

    def rounds(self, wanted: Ints, sizes: Ints) -> Ints | None:
        """Returns the round in which to read each of some distinct items, or None if all can be held at once.

        Item i takes `sizes[i]` bytes once it is fetched.
        """
        at_once = file_budget().limit // 2
        all_bytes_fit = not self.total or self.total <= self.fetcher.capacity
        if all_bytes_fit and len(wanted) <= at_once:
            return None
        rounds = np.arange(len(wanted)) // at_once
        if not all_bytes_fit:
            rounds += np.cumsum(sizes[wanted]) // max(min(memory_budget().limit, self.fetcher.capacity), 1)
        return rounds if rounds[-1] else None

    def fetch(self, file: FileContents) -> Loaded[Region]:
        """Returns a file's contents, from the node's cache or else from its store."""
        self._bytes_until_sweep -= file.size
        if self._bytes_until_sweep < 0 and self.fetcher.on_disk:
            self._bytes_until_sweep = self.fetcher.capacity // _SWEEPS_PER_CACHE_FILL
            self._drop_evicted()
        return self.fetcher.open(file)

    def fetch_ahead(self, block: int, lease: float) -> None:
        for key in self.keys_of(block):
            if not (cache := self.fetcher.disk_cache):
                self.get(key)
            elif key in self.block_cache.held:
                cache.mark(self._entry_key(key), lease)
            else:
                with self.block_cache.loading(key):
                    self.fetcher.fetch_ahead(self.file_of(key), lease)

    def forget(self, block: int) -> None:
        """Drops a damaged block and any copy of it, so that the next read sees a repaired file."""
        for key in self.keys_of(block):
            self.block_cache.drop(key)
            self.fetcher.discard(self.file_of(key))

    def _entry_key(self, key: int) -> str:
        return self.file_of(key).key

    def _keeps_all(self) -> bool:
        return self.total <= self.fetcher.capacity_ahead

    def _drop_evicted(self) -> None:
        """Drops the maps of evicted files, which keep their disk space for as long as any process has them open."""
        for key, block in list(self.block_cache.held.items()):
            is_from_cache = self.is_fetched(key) and not isinstance(block, bytearray)
            if is_from_cache and not self.fetcher.has(self.file_of(key)):
                self.block_cache.drop(key)


class Fetcher:
    """Brings a source's files into the node's cache, or into memory where that fails.

    A cached copy is checked against its store, unless that was done after the time `since`.
    """

    def __init__(self, cache: Cache | None, since: float) -> None:
        self.cache, self._since = cache, since

    @property
    def on_disk(self) -> bool:
        return self.cache is not None and not self.cache.is_failing

    @property
    def disk_cache(self) -> Cache | None:
        """The cache in which fetched files are kept, or None if they stay in memory."""
        return self.cache if self.on_disk else None

    @property
    def capacity(self) -> int:
        """How many bytes can be kept at hand."""
        return cache.quota.limit if (cache := self.disk_cache) else memory_budget().limit

    @property
    def capacity_ahead(self) -> int:
        """How many bytes one loader may fetch ahead of need."""
        return self.capacity * 15 // 16 if self.on_disk else self.capacity // 2

    def open(self, file: FileContents) -> Loaded[Region]:
        """Returns a file's contents, and what keeping them open costs."""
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

        file.forms[0].location.store.with_retries(copy, file.forms[0].location.url)
        return contents, {memory_budget(): file.size}

    def fetch_ahead(self, file: FileContents, lease: float) -> None:
        """Puts a file in the cache. Raises CacheFull rather than displace others that are wanted."""
        assert self.cache
        with self._entry(self.cache, file, lease) as entry:
            entry.keep_until(lease)

    def has(self, file: FileContents) -> bool:
        return self.cache is not None and self.cache.has(file.key)

    def discard(self, file: FileContents) -> None:
        if self.cache:
            self.cache.discard(file.key)

    def start(self, file: FileContents, length: int) -> bytes:
        """Returns the start of a file, without fetching the rest. No hash covers it, so a copy is always checked."""
        if self.cache and self.has(file):
            with contextlib.suppress(OSError, CacheFull), self._entry(self.cache, file, None) as entry:
                return entry.read(length)
        source = file.forms[0].location
        key = f"first {length} of {file.key} at {source.key}"
        since = 0 if file.is_versioned and not file.is_hashed else self._since
        return fetch_once(self.cache, key, since, source, file.version, lambda: file.start(length))[0]

    def _entry(self, cache: Cache, file: FileContents, lease: float | None) -> Entry:
        source = file.forms[0].location

        def write(out: BinaryIO) -> str:
            def copy() -> str:
                if out.tell():
                    out.truncate(out.seek(0))
                return file.copy_to(out.write)

            return source.store.with_retries(copy, source.url)

        def make() -> Entry:
            return cache.store(file.key, file.size, write, lease)

        since = 0 if file.is_hashed or file.is_versioned else self._since
        return current_entry(cache, file.key, since, source, file.version, make)
