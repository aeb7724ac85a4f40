"""Results that take a pass over the data, such as indexes, lengths and filters: computed once, and then kept.

A result is some NumPy arrays for each of its parts. Each part is an entry of its own, so a killed process loses only
the parts that it was computing, and processes that start together share the parts out. The entries lie in the cache's
folder of scans, where downloads never evict them. Nodes may share such a folder, or a bucket (sharing.py).
"""

import contextlib
import enum
import io
import math
import mmap
import random
import socket
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import BinaryIO, NamedTuple, TypeVar

import numpy as np
from numpy.lib.format import ARRAY_ALIGN

from feedline import native
from feedline._locks import ProcessLock
from feedline._progress import progress_bar
from feedline.native import Region
from feedline.order.keys import as_bytes
from feedline.storage.cache import Cache, CacheFull, Entry
from feedline.storage.npy import read_c_order_header
from feedline.storage.threads import in_parallel

T = TypeVar("T")

Arrays = Sequence[np.ndarray]
Progress = Callable[[int], object]
"""A function that is told how much more of the work has been done, in rows or in bytes."""

_shared: ContextVar[Cache | None] = ContextVar("feedline.shared", default=None)
_spread: ContextVar["Spread | None"] = ContextVar("feedline.spread", default=None)
_is_within_a_part = ContextVar("feedline.within_a_part", default=False)  # that part's own bar shows the progress

_WORTH_MAPPING = 1 << 16  # a smaller entry is read, since a map holds a descriptor
_HEADER_SIZE = 256  # about what the .npy format adds to an array


class Bar(NamedTuple):
    """Describes a progress bar. `sizes` has the amount of work in each part."""

    doing: str
    sizes: Sequence[int]
    unit: str = " rows"


class Spread(NamedTuple):
    """Has other processes compute parts, where at least `fewest` are missing.

    `run` calls a function on each number, and yields the number with its result, or None now and then while it waits.
    """

    run: Callable[[Callable[[int], Arrays | None], Iterator[int]], Iterator[tuple[int, Arrays | None] | None]]
    fewest: int


def derived(
    key: str,
    parts: Sequence[str],
    compute: Callable[[int, Progress], Arrays],
    *,
    cache: Cache | None,
    bar: Bar | None = None,
    memory_per_part: int | None = None,
) -> "Derived":
    """Computes the parts of a result that the cache lacks, and returns the result.

    Args:
        key: Names the computation, with all that it depends on besides the parts.
        parts: A name for each part, such as a file's identity. A part is found again by `key` and its name alone, so
            one more file costs only its own pass.
        compute: Takes a part's number and a `Progress`, and returns the part's arrays. It may run in any process, in
            any order, and more than once.
        cache: Where to keep the parts. If there is none, or it cannot be written, they stay in memory.
        memory_per_part: About how many bytes `compute` uses. If this is given, several threads compute parts.
    """
    result = Derived(key, parts, compute, cache)
    result.complete(bar, memory_per_part)
    return result


def derived_arrays(key: str, compute: Callable[[], Arrays], *, cache: Cache | None) -> Arrays:
    """Returns a result of one part. One process computes it while the others wait."""
    return Derived(key, [""], lambda part, advance: compute(), cache)[0]


def find_derived_arrays(key: str, *, cache: Cache | None) -> Arrays | None:
    """Returns what `derived_arrays` has kept under a key, or None, and computes nothing."""
    return _load(scans_of(cache), _entry_key(key, "")) if cache else None


def scans_of(cache: Cache) -> Cache:
    """Returns where the results that are derived with a cache are kept."""
    return _shared.get() or cache.shared or cache.scans


def kept_in(scans: Cache | None) -> contextlib.AbstractContextManager[None]:
    """Keeps all results that are begun meanwhile in `scans`, such as the indexes that another scan needs."""
    return _setting(_shared, scans or _shared.get())


def spread_by(spread: Spread | None) -> contextlib.AbstractContextManager[None]:
    """Has other processes compute the parts of the results that are completed meanwhile."""
    return _setting(_spread, spread)


@contextlib.contextmanager
def _setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def no_progress(amount: int) -> None:
    """Serves as the `Progress` where there is no bar."""


class Derived:
    """The parts of a result. `result[part]` gives read-only arrays, and computes them if they are absent or damaged."""

    def __init__(
        self, key: str, parts: Sequence[str], compute: Callable[[int, Progress], Arrays], cache: Cache | None
    ) -> None:
        self._key, self._parts, self._compute = key, parts, compute
        self._cache, self._shared = cache and scans_of(cache), _shared.get()
        self._own = cache.scans if cache and cache.scans is not self._cache else None  # it may have some parts already
        self._in_memory: dict[int, Arrays] = {}  # the parts that the cache would not take

    def __len__(self) -> int:
        return len(self._parts)

    def __iter__(self) -> Iterator[Arrays]:
        return (self[part] for part in range(len(self)))

    def __getitem__(self, part: int) -> Arrays:
        if (arrays := self._find(part)) is not None:
            return arrays
        with self._cache.locked(self._entry_key(part)) if self._cache else contextlib.nullcontext():
            if (arrays := self._find(part)) is not None:
                return arrays
            computed = self._make(part, no_progress)
            return self._find(part) or computed  # the mapped copy is shared with other processes

    def complete(
        self, bar: Bar | None = None, memory_per_part: int | None = None, only: Sequence[int] | None = None
    ) -> None:
        """Computes the missing parts, or `only` some, that no other process is computing, and waits for the rest."""
        wanted = range(len(self)) if only is None else only
        if missing := [part for part in wanted if not self._has(part)]:
            with _showing(bar, wanted, missing) as advance:
                self._complete(missing, bar.sizes if bar else [0] * len(self), advance, memory_per_part)
        if self._cache:
            self._cache.fetch(list(map(self._entry_key, wanted)))

    def _complete(self, missing: list[int], sizes: Sequence[int], advance: Progress, memory: int | None) -> None:
        queue, put_off = _Queue(missing, jumps=self._cache is not None), []

        def note(part: int, outcome: _Outcome) -> None:
            if outcome is not _Outcome.MADE:
                queue.jump()
            if outcome is _Outcome.FOUND:
                advance(sizes[part])
            elif outcome is _Outcome.TAKEN:
                put_off.append(part)

        def each(action: Callable[[int], None], parts: Sequence[int]) -> None:
            _ = list(map(action, parts)) if memory is None else in_parallel(action, parts, memory)

        if (spread := _spread.get()) and self._cache and len(missing) >= spread.fewest:
            for result in spread.run(self._elsewhere, iter(queue)):
                part, arrays = result or (-1, None)
                if arrays is not None and self._find(part) is None:  # that machine has another cache
                    self._keep(part, arrays)
                if result:
                    note(part, _Outcome.TAKEN if arrays is None else _Outcome.MADE)
                advance(0 if arrays is None else sizes[part])
        else:
            each(lambda _: note(part := queue.pop(), self._ensure(part, advance, wait=False)), missing)
        each(lambda part: note(part, self._ensure(part, advance, wait=True)), put_off)

    def _ensure(self, part: int, advance: Progress, wait: bool) -> "_Outcome":
        if self._has(part):
            return _Outcome.FOUND
        with self._claim(part, wait) as is_ours:
            if not is_ours:
                return _Outcome.TAKEN
            if self._find(part) is not None:
                return _Outcome.FOUND
            self._make(part, advance)
            return _Outcome.MADE

    def _elsewhere(self, part: int) -> Arrays | None:
        """Computes a part in a process that `spread_by` has provided, unless another is doing so."""
        with spread_by(None):
            return None if self._ensure(part, no_progress, wait=False) is _Outcome.TAKEN else self[part]

    def region(self, part: int) -> tuple[Region, int]:
        """Returns a region that holds a part's first array, and the byte at which that array starts.

        Unlike a mapped array, a region holds no descriptor, so thousands of them can stay open.
        """
        arrays = self[part]
        if part not in self._in_memory and self._cache and (entry := self._cache.open(self._entry_key(part))):
            with entry, contextlib.suppress(OSError, ValueError):
                read_c_order_header(entry.file)
                return native.map_file(entry.file.fileno(), entry.size), entry.file.tell()
        return as_bytes(arrays[0]), 0

    def discard(self, part: int) -> None:
        """Removes a part whose contents turned out to be damaged, so that it is computed again."""
        self._in_memory.pop(part, None)
        for cache in filter(None, (self._cache, self._own)):
            cache.discard(self._entry_key(part))

    def _entry_key(self, part: int) -> str:
        return _entry_key(self._key, self._parts[part])

    def _has(self, part: int) -> bool:
        return part in self._in_memory or (self._cache is not None and self._cache.has(self._entry_key(part)))

    def _find(self, part: int) -> Arrays | None:
        if part in self._in_memory or self._cache is None:
            return self._in_memory.get(part)
        return _load(self._cache, self._entry_key(part))

    @contextlib.contextmanager
    def _claim(self, part: int, wait: bool) -> Iterator[bool]:
        """Locks a part and yields True. Without `wait`, it yields False at once if another process has the lock."""
        if self._cache is None:
            yield True
        elif wait:
            with self._cache.locked(self._entry_key(part)):
                yield True
        else:
            with self._cache.claimed(self._entry_key(part)) as is_ours:
                yield is_ours

    def _make(self, part: int, advance: Progress) -> Arrays:
        if (computed := _load(self._own, self._entry_key(part)) if self._own else None) is None:
            with kept_in(self._shared), _setting(_is_within_a_part, len(self) > 1 or _is_within_a_part.get()):
                computed = self._compute(part, advance)
        self._keep(part, computed)
        return computed

    def _keep(self, part: int, arrays: Arrays) -> None:
        if not (self._cache and _store(self._cache, self._entry_key(part), arrays)):
            self._in_memory[part] = arrays


class _Outcome(enum.Enum):
    MADE = enum.auto()
    FOUND = enum.auto()
    TAKEN = enum.auto()  # by another process, which is still at work


class _Queue:
    """Hands out parts in order, since neighbours may share blocks, and goes on elsewhere on meeting another process.

    Locks may not reach across nodes. Each node thus begins somewhere else, and none follows in another's steps.
    """

    def __init__(self, parts: Sequence[int], jumps: bool) -> None:
        self._parts, self._lock = deque(parts), ProcessLock()
        self._random = random.Random(socket.gethostname())
        if jumps:
            self.jump()

    def pop(self) -> int:
        with self._lock:
            return self._parts.popleft()

    def jump(self) -> None:
        with self._lock:
            self._parts.rotate(self._random.randrange(len(self._parts) or 1))

    def __iter__(self) -> Iterator[int]:
        while self._parts:
            yield self.pop()


def _entry_key(key: str, part: str) -> str:
    return f"{key} {part}.npy" if part else f"{key}.npy"


@contextlib.contextmanager
def _showing(bar: Bar | None, wanted: Sequence[int], missing: Sequence[int]) -> Iterator[Progress]:
    """Shows a bar on which all but the missing parts are done, and yields a `Progress` that any thread may call."""
    if bar is None or _is_within_a_part.get():
        yield no_progress
        return
    total = sum(bar.sizes[part] for part in wanted)
    with progress_bar(bar.doing, total, bar.unit, done=total - sum(bar.sizes[part] for part in missing)) as shown:

        def advance(amount: int) -> None:
            with shown.get_lock():
                shown.update(amount)

        yield advance


def _store(cache: Cache, key: str, arrays: Arrays) -> bool:
    """Writes the arrays as .npy files, end to end, and returns whether that worked."""

    def write(file: BinaryIO) -> str:
        for array in arrays:
            np.save(file, np.asarray(array, order="C"), allow_pickle=False)
            file.write(bytes(-file.tell() % ARRAY_ALIGN))
        return ""

    try:
        cache.store(key, sum(array.nbytes + _HEADER_SIZE for array in arrays), write).file.close()
        return True
    except (OSError, CacheFull) as error:
        if cache.chosen:
            cache.complain(error)
        return False


def _load(cache: Cache, key: str) -> Arrays | None:
    if (entry := cache.open(key)) is None:
        return None
    entry.keep_until(time.time())
    return _arrays_in(entry)


def _arrays_in(entry: Entry) -> Arrays | None:
    """Returns the arrays of an entry, or None if it is damaged, and closes it."""
    arrays: list[np.ndarray] = []
    with entry, contextlib.suppress(OSError, ValueError):
        memory: bytes | mmap.mmap
        if entry.size < _WORTH_MAPPING:
            file: BinaryIO = io.BytesIO(memory := entry.read())
        else:
            file, memory = entry.file, mmap.mmap(entry.file.fileno(), entry.size, mmap.MAP_PRIVATE, mmap.PROT_READ)
        file.seek(0)
        while file.tell() < entry.size:
            shape, dtype = read_c_order_header(file)
            arrays.append(np.frombuffer(memory, dtype, math.prod(shape), file.tell()).reshape(shape))
            file.seek(arrays[-1].nbytes + -arrays[-1].nbytes % ARRAY_ALIGN, io.SEEK_CUR)
        return arrays or None
    return None
