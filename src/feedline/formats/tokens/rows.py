"""The ways in which a file's tokens fall into rows."""

import gzip
import io
import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np

from feedline.errors import ConfigError, DataError
from feedline.formats.spans import SpanTables
from feedline.formats.tokens.files import INDEX_HEADER, TokenFiles
from feedline.native import Bytes, Ints
from feedline.storage.cache import Cache
from feedline.storage.derived import Bar, Progress
from feedline.storage.faults import FileFault, explained
from feedline.storage.listing import StoredFile, identity_of
from feedline.storage.stores.base import CHUNK

_OFFSETS = re.compile(rb"^(\d{1,18}), ?(\d{1,18})(?![^,\r\n])", re.MULTILINE)


class FileRows(NamedTuple):
    """The rows of a read: row `rows[i]` of file `files[i]`. `gather(part, starts, lengths)` reads a span of bytes for
    each.
    """

    files: Ints
    rows: Ints
    gather: Callable[[str, Ints, Ints], Bytes]


class RowRule(ABC):
    """A way to divide the tokens of files into rows."""

    counts: Ints  # the rows in each file
    left_out: Ints  # the tokens in each file that are in no row
    length: int | None = None  # of every row, if they have one
    longest = 0  # if that is known
    description: str  # part of a state's fingerprint
    identity = ""  # of what else the rows depend on, for cache keys

    @abstractmethod
    def spans(self, wanted: FileRows) -> tuple[Ints, Ints]:
        """Returns where each row starts in its file, and its length, both in tokens."""

    def lengths(self, wanted: FileRows) -> Ints:
        return self.spans(wanted)[1]

    def index_parts(self, files: Ints, firsts: Ints, stops: Ints) -> dict[str, tuple[Ints, Ints]]:
        """Returns the byte ranges of their files' indexes that blocks of these rows need."""
        return {}

    def joined(self, each: Sequence[Self], catalog: TokenFiles) -> "RowRule | None":
        """Returns the rows of each in turn, over a catalog of all their files, if that is quick to make."""
        return None


class WindowRows(RowRule):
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

    def spans(self, wanted: FileRows) -> tuple[Ints, Ints]:
        starts = wanted.rows * self._strides[wanted.files]
        if self.length:
            return starts, np.full(len(starts), self.length)
        return starts, np.minimum(self._lengths[wanted.files], self._tokens[wanted.files] - starts)

    def joined(self, each: Sequence[Self], catalog: TokenFiles) -> RowRule | None:
        if any(rows._keep_tail != self._keep_tail for rows in each):
            return None
        lengths, strides = np.concatenate([(rows._lengths, rows._strides) for rows in each], axis=1)
        return WindowRows(catalog.tokens, lengths, strides, self._keep_tail)


class MegatronRows(RowRule):
    """The sequences that Megatron's index lists. Only the entries of the rows that are wanted are read."""

    description = "[]"

    def __init__(self, catalog: TokenFiles, has_modes: bool) -> None:
        self._catalog, self._has_modes = catalog, has_modes
        self.counts, self.left_out = catalog.sequences, np.zeros_like(catalog.sequences)
        self._pointers_at = INDEX_HEADER.size + 4 * self.counts

    def spans(self, wanted: FileRows) -> tuple[Ints, Ints]:
        """Also checks that each sequence ends where the next begins, which shows up any damage to the index."""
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

    def lengths(self, wanted: FileRows) -> Ints:
        starts = INDEX_HEADER.size + 4 * wanted.rows
        lengths = wanted.gather("lengths", starts, np.full(len(starts), 4)).view("<i4").astype(np.int64)
        if lengths.min(initial=0) < 0:
            raise self._damaged(wanted, int(lengths.argmin()), f"it gives a length of {lengths.min():,}")
        return lengths

    def modes(self, wanted: FileRows) -> np.ndarray:
        starts = self._catalog.modes_at[wanted.files] + wanted.rows
        return wanted.gather("modes", starts, np.ones_like(starts)).view(np.int8)

    def index_parts(self, files: Ints, firsts: Ints, stops: Ints) -> dict[str, tuple[Ints, Ints]]:
        pointers_at, modes_at = self._pointers_at[files], self._catalog.modes_at[files]
        parts = {
            "lengths": (INDEX_HEADER.size + 4 * firsts, INDEX_HEADER.size + 4 * stops),
            "pointers": (pointers_at + 8 * firsts, pointers_at + 8 * (stops + 1)),
        }
        return {**parts, "modes": (modes_at + firsts, modes_at + stops)} if self._has_modes else parts

    def joined(self, each: Sequence[Self], catalog: TokenFiles) -> RowRule:
        return MegatronRows(catalog, self._has_modes)

    def _damaged(self, wanted: FileRows, item: int, reason: str) -> Exception:
        return explained(FileFault(self._catalog.indexes[wanted.files[item]].url, reason), int(wanted.rows[item]))


# Documents


class DocumentRows(RowRule):
    """Each row is a document. A file's .csv.gz of offsets says where they lie, or else it is scanned for `eos_id`."""

    description = "[]"

    def __init__(
        self, catalog: TokenFiles, offsets: Sequence[StoredFile | None], eos_id: int | None, cache: Cache | None
    ) -> None:
        self._catalog, self._offsets, self._eos_id, self._cache = catalog, offsets, eos_id, cache
        self.identity = f"{identity_of([*filter(None, offsets)])} {eos_id}"
        pairs = list(zip(catalog.files, offsets, strict=True))
        names = [
            f"{file.identity} as {catalog.dtype} by {found.identity if found else eos_id}" for file, found in pairs
        ]
        self._tables = SpanTables(names, [file.url for file in catalog.files], self._find, cache)
        bar = Bar("Finding documents", [(found or file).size for file, found in pairs], "B")
        self.counts, covered = self._tables.totals(bar)
        self.left_out = catalog.tokens - covered
        if not any(offsets) and self.counts.max() <= 1 and not any(map(self._ends_with_eos, range(len(pairs)))):
            others = " or the other files" if len(pairs) > 1 else ""
            raise ConfigError(
                f"eos_id={eos_id} does not occur in {catalog.files[0].url}{others}. Check it against the "
                "tokenizer, and check dtype=."
            )

    def spans(self, wanted: FileRows) -> tuple[Ints, Ints]:
        return self._tables.look_up(wanted.files, wanted.rows)

    def _find(self, number: int, progress: Progress) -> Ints:
        catalog, file = self._catalog, self._catalog.files[number]
        if offsets := self._offsets[number]:
            return read_offsets(offsets, file, int(catalog.tokens[number]), progress)
        return scan_for_eos(file, int(catalog.starts[number]), catalog.dtype, self._eos_id or 0, progress)

    def _ends_with_eos(self, number: int) -> bool:
        catalog, file = self._catalog, self._catalog.files[number]
        last = file.read(max(file.size - catalog.dtype.itemsize, int(catalog.starts[number])), file.size, self._cache)
        return self._eos_id in np.frombuffer(last, catalog.dtype)


def scan_for_eos(file: StoredFile, start: int, dtype: np.dtype, eos_id: int, progress: Progress) -> Ints:
    """Returns where a file's documents start and stop, in tokens.

    A document ends with its EOS. Whatever follows the last one is a document too.
    """
    stops, tokens = [np.array([0])], 0
    for offset in range(start, file.size, CHUNK):
        chunk = np.frombuffer(file.read(offset, offset + CHUNK), dtype)
        stops.append(tokens + np.flatnonzero(chunk == eos_id) + 1)
        tokens += len(chunk)
        progress(chunk.nbytes)
    edges = np.concatenate(stops)
    if edges[-1] < tokens:
        edges = np.append(edges, tokens)
    return np.stack([edges[:-1], edges[1:]], axis=1)


def read_offsets(offsets: StoredFile, file: StoredFile, tokens: int, progress: Progress) -> Ints:
    """Returns where a file's documents start and stop, in tokens.

    OLMo's .csv.gz has a line for each document, which begins with its start and its stop.
    """
    parts, lines_read = [np.empty((0, 2), np.int64)], 0
    try:
        with gzip.open(io.BytesIO(offsets.read(0, offsets.size))) as text:
            while lines := text.readlines(CHUNK):
                parts.append(_parsed(lines, lines_read, offsets))
                lines_read += len(lines)
    except (OSError, EOFError, zlib.error) as error:
        raise explained(FileFault(offsets.url, f"it is not a complete gzip file ({error})")) from error
    progress(offsets.size)
    spans = np.concatenate(parts)
    if len(backwards := np.flatnonzero(np.diff(spans.ravel()) < 0)):
        reason = f"document {(backwards[0] + 1) // 2:,} runs backwards, or overlaps the one before it"
        raise explained(FileFault(offsets.url, reason))
    if len(spans) and spans[-1, 1] > tokens:
        raise DataError(
            f"The documents in {offsets.url} end at token {spans[-1, 1]:,}, and {file.url} has only {tokens:,}. "
            "Check dtype=, and that the file's writer finished."
        )
    return spans


def _parsed(lines: list[bytes], lines_before: int, offsets: StoredFile) -> Ints:
    pairs = _OFFSETS.findall(b"".join(lines))
    if len(pairs) < len(lines):
        for number, line in enumerate(lines, lines_before + 1):
            if line.strip() and not _OFFSETS.match(line):
                reason = f"line {number:,} does not begin with a document's start and end: {line[:60]!r}"
                raise explained(FileFault(offsets.url, reason))
    return np.array(pairs, "S18").reshape(-1, 2).astype(np.int64)
