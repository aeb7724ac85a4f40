"""Results that take a pass over the data, such as indexes, lengths and filters: computed once, and then kept.

A result is some NumPy arrays for each of its parts. Each part is an entry of its own, so a killed process loses only
the parts that it was computing, and processes that start together share the parts out. The entries lie in the cache's
folder of scans, where downloads never evict them. Nodes may share that folder.
"""

import contextlib
import io
import math
import mmap
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.lib.format import ARRAY_ALIGN

from feedline import native
from feedline._progress import progress_bar
from feedline.native import Region
from feedline.order.keys import as_bytes, derive_key
from feedline.storage.cache import Cache, CacheFull, Entry
from feedline.storage.npy import read_c_order_header
from feedline.storage.threads import in_parallel

Arrays = Sequence[np.ndarray]
Progress = Callable[[int], object]
"""A function that is told how much more of the work has been done, in rows or in bytes."""

_WORTH_MAPPING = 1 << 16  # a smaller entry is read, since a map holds a descriptor
_HEADER_SIZE = 256  # about what the .npy format adds to an array


class Bar(NamedTuple):
    """Describes a progress bar. `sizes` has the amount of work in each part."""

    doing: str
    sizes: Sequence[int]
    unit: str = " rows"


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
    return _load(cache.scans, _entry_key(key, "")) if cache else None


def no_progress(amount: int) -> None:
    """Serves as the `Progress` where there is no bar."""


class Derived:
    """The parts of a result. `result[part]` gives read-only arrays, and computes them if they are absent or damaged."""

    def __init__(
        self, key: str, parts: Sequence[str], compute: Callable[[int, Progress], Arrays], cache: Cache | None
    ) -> None:
        self._key, self._parts, self._compute = key, parts, compute
        self._cache = cache and cache.scans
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

    def complete(self, bar: Bar | None = None, memory_per_part: int | None = None) -> None:
        """Computes the missing parts that no other process is computing, and then waits for the others."""
        if not (missing := [part for part in range(len(self)) if not self._has(part)]):
            return
        if self._cache:  # locks may not reach across nodes, so each node begins somewhere else
            first = derive_key(socket.gethostname()) % len(missing)
            missing = missing[first:] + missing[:first]

        def ensure(part: int, wait: bool) -> bool:
            with self._claim(part, wait) as is_ours:
                if is_ours and not self._has(part):
                    self._make(part, advance)
                elif is_ours and bar:
                    advance(bar.sizes[part])
            return is_ours

        def ensure_all(parts: list[int], wait: bool) -> list[bool]:
            if memory_per_part is None:
                return [ensure(part, wait) for part in parts]
            return in_parallel(lambda part: ensure(part, wait), parts, memory_per_part)

        with _showing(bar, missing) as advance:
            were_ours = ensure_all(missing, wait=False)
            ensure_all([part for part, was_ours in zip(missing, were_ours, strict=True) if not was_ours], wait=True)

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
        if self._cache:
            self._cache.discard(self._entry_key(part))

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
        computed = self._compute(part, advance)
        if not (self._cache and _store(self._cache, self._entry_key(part), computed)):
            self._in_memory[part] = computed
        return computed


def _entry_key(key: str, part: str) -> str:
    return f"{key} {part}.npy" if part else f"{key}.npy"


@contextlib.contextmanager
def _showing(bar: Bar | None, missing: Sequence[int]) -> Iterator[Progress]:
    """Shows a bar on which all but the missing parts are done, and yields a `Progress` that any thread may call."""
    if bar is None:
        yield no_progress
        return
    total = sum(bar.sizes)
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
