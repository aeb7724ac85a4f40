"""The ways in which a file's tokens fall into rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np

from feedline.formats.tokens.catalog import Catalog
from feedline.formats.tokens.headers import INDEX_HEADER
from feedline.native import Bytes, Ints
from feedline.storage.faults import FileFault, explained


class Wanted(NamedTuple):
    """Row `rows[i]` of file `files[i]`. `gather(part, starts, lengths)` reads a span of bytes for each."""

    files: Ints
    rows: Ints
    gather: Callable[[str, Ints, Ints], Bytes]


class Rows(ABC):
    counts: Ints  # the rows in each file
    left_out: Ints  # the tokens in each file that are in no row
    length: int | None = None  # of every row, if they have one
    longest = 0  # if that is known
    description: str  # part of a state's fingerprint
    identity = ""  # of what else the rows depend on, for cache keys

    @abstractmethod
    def spans(self, wanted: Wanted) -> tuple[Ints, Ints]:
        """Where each row starts in its file, and its length, both in tokens."""

    def lengths(self, wanted: Wanted) -> Ints:
        return self.spans(wanted)[1]

    def index_parts(self, files: Ints, firsts: Ints, stops: Ints) -> dict[str, tuple[Ints, Ints]]:
        """The byte ranges of their files' indexes that blocks of these rows need."""
        return {}

    def joined(self, each: Sequence[Self], catalog: Catalog) -> "Rows | None":
        """The rows of each in turn, over a catalog of all their files, if that is quick to make."""
        return None


class Windows(Rows):
    """Rows of `lengths[file]` tokens, one every `strides[file]`. The rows of a two-dimensional array are such."""

    def __init__(self, tokens: Ints, lengths: Ints, strides: Ints, keep_tail: bool) -> None:
        self._tokens, self._lengths, self._strides, self._keep_tail = tokens, lengths, strides, keep_tail
        whole = np.where(tokens >= lengths, (tokens - lengths) // strides + 1, 0)
        tails = tokens - np.where(whole > 0, (whole - 1) * strides + lengths, 0)
        self.counts, self.left_out = (whole + (tails > 0), 0 * tails) if keep_tail else (whole, tails)
        in_use = np.unique(lengths[tokens > 0]).tolist()
        self.length = in_use[0] if len(in_use) == 1 and (self.counts == whole).all() else None
        self.longest = max(in_use)
        overlap = int((lengths - strides).max())
        self.description = f"[{in_use[0] if len(in_use) == 1 else ''}]" + f" overlapping by {overlap}" * (overlap > 0)

    def spans(self, wanted: Wanted) -> tuple[Ints, Ints]:
        starts = wanted.rows * self._strides[wanted.files]
        if self.length:
            return starts, np.full(len(starts), self.length)
        return starts, np.minimum(self._lengths[wanted.files], self._tokens[wanted.files] - starts)

    def joined(self, each: Sequence[Self], catalog: Catalog) -> Rows | None:
        if any(rows._keep_tail != self._keep_tail for rows in each):
            return None
        lengths, strides = np.concatenate([(rows._lengths, rows._strides) for rows in each], axis=1)
        return Windows(catalog.tokens, lengths, strides, self._keep_tail)


class Sequences(Rows):
    """As Megatron's index lists them. Only the entries of the rows that are wanted are read."""

    description = "[]"

    def __init__(self, catalog: Catalog, has_modes: bool) -> None:
        self._catalog, self._has_modes = catalog, has_modes
        self.counts, self.left_out = catalog.sequences, np.zeros_like(catalog.sequences)
        self._pointers_at = INDEX_HEADER.size + 4 * self.counts

    def spans(self, wanted: Wanted) -> tuple[Ints, Ints]:
        """A sequence must end where the next begins, which shows up any damage to a pointer or a length."""
        files, rows, itemsize = wanted.files, wanted.rows, self._catalog.dtype.itemsize
        lengths, sizes = self.lengths(wanted), self._catalog.sizes[files]
        pairs = wanted.gather("pointers", self._pointers_at[files] + 8 * rows, np.full(len(rows), 16)).view("<i8")
        starts, stops = pairs[::2], np.where(rows + 1 == self.counts[files], sizes, pairs[1::2])
        odd = (starts < 0) | (stops < starts) | (stops > sizes) | (stops - starts != lengths * itemsize)
        if (odd := odd | (starts & (itemsize - 1) != 0)).any():
            i = odd.argmax()
            found = f"{lengths[i]:,} tokens from byte {starts[i]:,} to byte {stops[i]:,} of {sizes[i]:,}"
            raise self._damaged(wanted, int(i), f"its pointers are impossible: it gives {found}")
        return starts // itemsize, lengths

    def lengths(self, wanted: Wanted) -> Ints:
        starts = INDEX_HEADER.size + 4 * wanted.rows
        lengths = wanted.gather("lengths", starts, np.full(len(starts), 4)).view("<i4").astype(np.int64)
        if lengths.min(initial=0) < 0:
            raise self._damaged(wanted, int(lengths.argmin()), f"it gives a length of {lengths.min():,}")
        return lengths

    def modes(self, wanted: Wanted) -> np.ndarray:
        starts = self._catalog.modes_at[wanted.files] + wanted.rows
        return wanted.gather("modes", starts, np.ones_like(starts)).view(np.int8)

    def index_parts(self, files: Ints, firsts: Ints, stops: Ints) -> dict[str, tuple[Ints, Ints]]:
        pointers_at, modes_at = self._pointers_at[files], self._catalog.modes_at[files]
        parts = {
            "lengths": (INDEX_HEADER.size + 4 * firsts, INDEX_HEADER.size + 4 * stops),
            "pointers": (pointers_at + 8 * firsts, pointers_at + 8 * (stops + 1)),
        }
        return {**parts, "modes": (modes_at + firsts, modes_at + stops)} if self._has_modes else parts

    def joined(self, each: Sequence[Self], catalog: Catalog) -> Rows:
        return Sequences(catalog, self._has_modes)

    def _damaged(self, wanted: Wanted, item: int, reason: str) -> Exception:
        return explained(FileFault(self._catalog.indexes[wanted.files[item]].url, reason), int(wanted.rows[item]))
