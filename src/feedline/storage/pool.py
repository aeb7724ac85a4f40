"""Open files and decompressed shards, within budgets that all of a process's datasets share."""

import contextlib
import functools
import os
import resource
import weakref
from collections import OrderedDict
from typing import Any

from feedline import native
from feedline._locks import ProcessLock
from feedline.native import Region

_MOST_MAPS = 16384  # a quarter of Linux's default vm.max_map_count
_SHARE_OF_MEMORY = 16  # so that eight ranks on a node take half of it

_lock = ProcessLock()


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
