"""What token files and ArrayRecord files share: files of known row counts, each cut into even blocks."""

import contextlib
import warnings
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.errors import ConfigError, DataError, StoreDownError
from feedline.formats.source import UNFETCHED, Source, common_path, spread
from feedline.native import Ints, locate
from feedline.order.layout import Layout, cumulative
from feedline.storage.cache import Cache
from feedline.storage.faults import Denied
from feedline.storage.listing import StoredFile, identity_of
from feedline.storage.npy import kept_arrays
from feedline.storage.threads import in_parallel

_BLOCK_BYTES = 1 << 26
_PROBED_FILES = 8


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
            return str(kept_arrays(cache, key, lambda: [np.array([self.digest_of(number)])])[0][0])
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


def numeric_dtype(name: str, given: Any) -> np.dtype:
    with contextlib.suppress(TypeError, ValueError):
        dtype: np.dtype = np.dtype(given)
        if given is not None and dtype.kind in "biuf" and dtype.isnative:
            return dtype
    raise ConfigError(f"{name} must be a numeric type such as 'uint16', not {given!r}.")
