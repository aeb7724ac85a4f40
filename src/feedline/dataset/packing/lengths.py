"""The scan for documents' lengths. It is kept in parts, so that processes share it and a killed one resumes."""

import socket
from collections.abc import Callable, Iterator

import numpy as np

from feedline._progress import progress_bar
from feedline.dataset.base import Dataset
from feedline.dataset.combined import Combined
from feedline.dataset.packing.documents import read_documents, where
from feedline.dataset.ragged import Ragged
from feedline.dataset.stored import Stored
from feedline.dataset.views import Reordered
from feedline.errors import ConfigError
from feedline.native import Ints
from feedline.order.keys import derive_key
from feedline.storage.cache import Cache
from feedline.storage.derived import derived_arrays

_PARTS, _SMALLEST_PART, _LARGEST_PART = 1024, 1 << 12, 1 << 20
_FIRST_READ, _LARGEST_READ, _TOKENS_PER_READ = 64, 1 << 14, 1 << 20
_LONGEST_DOCUMENT = 2**32 - 1


class Lengths:
    def __init__(self, dataset: Dataset, column: str, cache: Cache | None, key: str) -> None:
        self._dataset, self._column, self._cache = dataset, column, cache
        self._size = min(max(len(dataset) // _PARTS, _SMALLEST_PART), _LARGEST_PART)
        self._count = -(-len(dataset) // self._size)
        self._key = f"lengths {key} {self._size}"
        self._held: dict[int, np.ndarray] = {}  # the parts that the cache would not take
        self._per_read = _FIRST_READ
        self._rows_are_as_stored = all(isinstance(s, Stored | Reordered | Combined | Ragged) for s in dataset._stages())

    def scan(self) -> None:
        """Measures the parts that nobody has, and waits for those that others are measuring."""
        missing = [part for part in range(self._count) if not self._is_kept(part)]
        if missing and self._cache:  # locks may not reach across nodes, so each begins somewhere else
            first = derive_key(socket.gethostname()) % len(missing)
            missing = missing[first:] + missing[:first]
        done = len(self._dataset) - sum(len(self._rows(part)) for part in missing)
        with progress_bar("Measuring documents", len(self._dataset), done=done) as progress:
            elsewhere = [part for part in missing if not self._try_to_claim(part, progress.update)]
            for part in elsewhere:
                self._part(part, progress.update)

    def groups(self, size: int) -> Iterator[Ints]:
        """The lengths in order, `size` at a time."""
        waiting, count = [], 0
        for part in range(self._count):
            waiting.append(self._part(part, lambda rows: None).astype(np.int64))
            count += len(waiting[-1])
            if count >= size:
                joined, whole = np.concatenate(waiting), count - count % size
                yield from joined[:whole].reshape(-1, size)
                waiting, count = [joined[whole:]], count - whole
        if count:
            yield np.concatenate(waiting)

    def _try_to_claim(self, part: int, advance: Callable[[int], object]) -> bool:
        """Measures a part, unless another process is measuring it."""
        if self._cache is None:
            self._part(part, advance)
            return True
        with self._cache.claimed(f"{self._key} {part}") as is_ours:
            if is_ours:
                self._part(part, advance)
        return is_ours

    def _part(self, part: int, advance: Callable[[int], object]) -> np.ndarray:
        """A part's lengths: held, from the cache, or else measured now."""
        if part in self._held:
            return self._held[part]
        measured = []

        def measure() -> list[np.ndarray]:
            measured.append(self._measure(self._rows(part), advance))
            return measured

        (lengths,) = derived_arrays(f"{self._key} {part}", measure, cache=self._cache)
        if not measured:
            advance(len(lengths))
        elif not self._is_kept(part):
            self._held[part] = measured[0]
        return lengths

    def _is_kept(self, part: int) -> bool:
        return self._cache is not None and self._cache.has(f"{self._key} {part}.npy")

    def _rows(self, part: int) -> range:
        return range(part * self._size, min((part + 1) * self._size, len(self._dataset)))

    def _measure(self, rows: range, advance: Callable[[int], object]) -> np.ndarray:
        positions = np.arange(rows.start, rows.stop)
        if (lengths := self._as_stored(positions)) is not None:
            advance(len(rows))
        else:
            lengths = np.concatenate(list(self._by_reading(positions, advance)))
        if lengths.max() > _LONGEST_DOCUMENT:
            raise ConfigError(
                f"pack takes documents of up to {_LONGEST_DOCUMENT:,} tokens, and "
                f"{where(self._dataset, rows[lengths.argmax()])} has {lengths.max():,}. Store it as several."
            )
        return lengths.astype(np.uint32)

    def _as_stored(self, positions: Ints) -> Ints | None:
        """The lengths by the formats' own indexes, if they have them and no stage changes rows."""
        if not self._rows_are_as_stored:
            return None
        lengths = np.empty_like(positions)
        for source, _, items, rows in self._dataset._resolve(positions, 0):
            if (known := source.lengths(rows, self._column)) is None:
                return None
            lengths[items] = known
        return lengths

    def _by_reading(self, positions: Ints, advance: Callable[[int], object]) -> Iterator[Ints]:
        while len(positions):
            now, positions = positions[: self._per_read], positions[self._per_read :]
            lengths = read_documents(self._dataset, now, [self._column])[self._column].lengths
            fitting = len(now) * _TOKENS_PER_READ // (int(lengths.sum()) + 1) + 1
            self._per_read = min(4 * self._per_read, fitting, _LARGEST_READ)
            advance(len(now))
            yield lengths
