"""Serving a cached copy only while its source is unchanged, or cannot be asked."""

import contextlib
import functools
import os
import time
import warnings
from collections.abc import Callable
from typing import BinaryIO

from feedline.storage.cache import Cache, Entry, version_of
from feedline.storage.faults import Unreachable
from feedline.storage.quota import CacheFull
from feedline.storage.store import Location
from feedline.storage.threads import one_deadline

_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
_opened: set[str] = set()


def fresh_since(location: Location) -> float:
    """How lately a copy must have been checked, for a dataset opened now.

    The ranks of a job accept each other's checks, so a node asks the store once however many ranks it has.
    """
    first_time = location.key not in _opened
    _opened.add(location.key)
    is_rank = any(name in os.environ for name in _RANK_VARIABLES)
    return _process_start() if first_time and is_rank and not location.store.is_local else time.time()


def _process_start() -> float:
    """From the 22nd field of /proc/self/stat, in ticks since boot. Without that file, it is now."""
    try:
        with open("/proc/self/stat", "rb") as file:
            ticks = int(file.read().rpartition(b")")[2].split()[19]) + 1
    except OSError:
        return time.time()
    return time.time() - max(time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK"), 0)


def current_entry(
    cache: Cache, key: str, since: float, source: Location, version: Callable[[], str], make: Callable[[], Entry]
) -> Entry:
    """The entry under `key` if it is still of the source's `version`, and otherwise one that `make` stores.

    One that was checked after `since` is not checked again. With a `since` of 0, the key itself names the version.
    """

    def is_fresh(entry: Entry) -> bool:
        return not since or since <= entry.checked_at <= time.time()

    if entry := cache.open(key):
        if is_fresh(entry):
            return entry
        entry.file.close()
    with one_deadline(), cache.locked(key):
        if entry := cache.open(key):
            with contextlib.ExitStack() as unless_returned:
                unless_returned.enter_context(entry)
                if is_fresh(entry) or _is_unchanged(cache, key, entry, source, version):
                    unless_returned.pop_all()
                    return entry
        return make()


def _is_unchanged(cache: Cache, key: str, entry: Entry, source: Location, version: Callable[[], str]) -> bool:
    began = time.time()
    try:
        current = source.store.with_retries(version, briefly=True)
    except Unreachable:
        warnings.warn(f"{source.store.url('')} cannot be reached, so cached copies are used unchecked.", stacklevel=2)
        return True
    if version_of(current) != entry.version:
        return False
    cache.confirm(key, entry, began)
    return True


def fetch_once(
    cache: Cache | None,
    key: str,
    since: float,
    source: Location,
    version: Callable[[], str],
    fetch: Callable[[], tuple[bytes, str]],
) -> tuple[bytes, str]:
    """Something small from a store, such as an index, and its version. A node fetches it once."""
    fetched = functools.cache(lambda: source.store.with_retries(fetch))  # not again if storing it fails

    def make() -> Entry:
        assert cache
        began = time.time()
        data, found = fetched()

        def write(file: BinaryIO) -> str:
            file.write(data)
            return found

        entry = cache.store(key, len(data), write)
        cache.confirm(key, entry, began)
        return entry

    if cache is not None and not source.store.is_local:
        try:
            with current_entry(cache, key, since, source, version, make) as entry:
                return entry.read(), entry.version
        except (OSError, CacheFull) as error:
            cache.complain(error)
    data, found = fetched()
    return data, version_of(found)
