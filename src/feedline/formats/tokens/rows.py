"""The ways in which a file's tokens fall into rows."""

import gzip
import io
import re
import time
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import BinaryIO, NamedTuple, Self

import numpy as np

from feedline import native
from feedline._progress import progress_bar
from feedline.errors import ConfigError, DataError
from feedline.formats.tokens.files import INDEX_HEADER, TokenFiles
from feedline.native import Bytes, Ints, Region
from feedline.order.grouping import distinct, groups
from feedline.order.keys import as_bytes, digest
from feedline.storage.blocks import OpenRegions, file_budget
from feedline.storage.cache import Cache, CacheFull, Entry
from feedline.storage.faults import FileFault, explained
from feedline.storage.listing import StoredFile, identity_of
from feedline.storage.npy import kept_arrays
from feedline.storage.stores.base import CHUNK
from feedline.storage.threads import in_parallel

_SCAN_MEMORY = 1 << 26  # about what the scan of one file takes
_SPAN_BYTES = 16

Progress = Callable[[int], object]

_OFFSETS = re.compile(rb"^(\d{1,18}), ?(\d{1,18})(?![^,\r\n])", re.MULTILINE)


class FileRows(NamedTuple):
    """Row `rows[i]` of file `files[i]`. `gather(part, starts, lengths)` reads a span of bytes for each."""

    files: Ints
    rows: Ints
    gather: Callable[[str, Ints, Ints], Bytes]


class RowRule(ABC):
    counts: Ints  # the rows in each file
    left_out: Ints  # the tokens in each file that are in no row
    length: int | None = None  # of every row, if they have one
    longest = 0  # if that is known
    description: str  # part of a state's fingerprint
    identity = ""  # of what else the rows depend on, for cache keys

    @abstractmethod
    def spans(self, wanted: FileRows) -> tuple[Ints, Ints]:
        """Where each row starts in its file, and its length, both in tokens."""

    def lengths(self, wanted: FileRows) -> Ints:
        return self.spans(wanted)[1]

    def index_parts(self, files: Ints, firsts: Ints, stops: Ints) -> dict[str, tuple[Ints, Ints]]:
        """The byte ranges of their files' indexes that blocks of these rows need."""
        return {}

    def joined(self, each: Sequence[Self], catalog: TokenFiles) -> "RowRule | None":
        """The rows of each in turn, over a catalog of all their files, if that is quick to make."""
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
    """As Megatron's index lists them. Only the entries of the rows that are wanted are read."""

    description = "[]"

    def __init__(self, catalog: TokenFiles, has_modes: bool) -> None:
        self._catalog, self._has_modes = catalog, has_modes
        self.counts, self.left_out = catalog.sequences, np.zeros_like(catalog.sequences)
        self._pointers_at = INDEX_HEADER.size + 4 * self.counts

    def spans(self, wanted: FileRows) -> tuple[Ints, Ints]:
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
    """A file's offsets win over scanning it for `eos_id`. Each file has a table of int64 starts and stops."""

    description = "[]"

    def __init__(
        self, catalog: TokenFiles, offsets: Sequence[StoredFile | None], eos_id: int | None, cache: Cache | None
    ) -> None:
        self._catalog, self._offsets, self._eos_id, self._cache = catalog, offsets, eos_id, cache
        self._mapped = OpenRegions()
        self._in_memory: dict[int, Ints] = {}  # where there is no cache; a pickled copy need not scan again
        self.identity = f"{identity_of([*filter(None, offsets)])} {eos_id}"
        key = digest(*map(self._key, range(len(offsets))), size=16)
        self.counts, covered = map(np.array, kept_arrays(cache, f"document counts {key}", self._count))
        self.left_out = catalog.tokens - covered

    def spans(self, wanted: FileRows) -> tuple[Ints, Ints]:
        present, which = distinct(wanted.files, len(self.counts))
        if len(present) <= (at_once := file_budget().limit // 2):
            spans = self._looked_up(present, which, wanted.rows)
        else:  # more tables than may be mapped together
            spans = np.empty((len(which), 2), np.int64)
            for turn, items in groups(which // at_once):
                numbers = present[turn * at_once :][:at_once]
                spans[items] = self._looked_up(numbers, which[items] % at_once, wanted.rows[items])
        return spans[:, 0], spans[:, 1] - spans[:, 0]

    def _looked_up(self, numbers: Ints, which: Ints, rows: Ints) -> Ints:
        spans, tables = np.empty((len(rows), 2), np.int64), tuple(map(self._table, numbers.tolist()))
        try:
            native.gather(tables, which, _SPAN_BYTES * rows, np.full(len(rows), _SPAN_BYTES), as_bytes(spans))
        except native.ReadFault as fault:
            raise self._damaged(int(numbers[which[fault.item]])) from fault
        return spans

    def _count(self) -> list[Ints]:
        """For each file, what `_measure` gives."""
        numbers = range(len(self._offsets))
        total = sum((self._offsets[number] or self._catalog.files[number]).size for number in numbers)
        with progress_bar("Finding documents", total, "B") as bar:
            found = np.array(in_parallel(lambda number: self._measure(number, bar.update), numbers, _SCAN_MEMORY))
        documents, tokens = found.T
        if not any(self._offsets) and documents.max() <= 1 and not any(map(self._ends_with_eos, numbers)):
            others = " or the other files" if len(numbers) > 1 else ""
            raise ConfigError(
                f"eos_id={self._eos_id} does not occur in {self._catalog.files[0].url}{others}. Check it against the "
                "tokenizer, and check dtype=."
            )
        return [documents, tokens]

    def _measure(self, number: int, progress: Progress) -> tuple[int, int]:
        """How many documents a file has, and how many tokens they hold."""
        if entry := self._entry(number, progress):
            with entry:
                spans = np.frombuffer(entry.read(), np.int64).reshape(-1, 2)
        else:
            spans = self._in_memory[number]
        return len(spans), int((spans[:, 1] - spans[:, 0]).sum())

    def _ends_with_eos(self, number: int) -> bool:
        file, dtype = self._catalog.files[number], self._catalog.dtype
        last = file.read(max(file.size - dtype.itemsize, int(self._catalog.starts[number])), file.size)
        return self._eos_id in np.frombuffer(last, dtype)

    def _table(self, number: int) -> Region:
        if (table := self._mapped.regions.get(number)) is not None:
            return table
        if number in self._in_memory or not (entry := self._entry(number, lambda size: None)):
            return as_bytes(self._in_memory[number])
        with entry:
            entry.keep_until(time.time())
            table = native.map_file(entry.file.fileno(), entry.size)
        self._mapped.keep(number, table, {file_budget(): 1})
        return table

    def _entry(self, number: int, progress: Progress) -> Entry | None:
        """The file's table in the cache, made anew if it was evicted. If None, the table is in memory."""
        if (cache := self._cache) is None:
            self._in_memory[number] = self._find(number, progress)
            return None
        if entry := cache.open(key := self._key(number)):
            return entry
        with cache.locked(key):
            if entry := cache.open(key):
                return entry
            spans = self._find(number, progress)

            def write(file: BinaryIO) -> str:
                file.write(as_bytes(spans).data)
                return ""

            try:
                return cache.store(key, spans.nbytes, write)
            except (OSError, CacheFull) as error:
                if cache.chosen:
                    cache.complain(error)
                self._in_memory[number] = spans
                return None

    def _find(self, number: int, progress: Progress) -> Ints:
        catalog, file = self._catalog, self._catalog.files[number]
        if offsets := self._offsets[number]:
            return read_offsets(offsets, file, int(catalog.tokens[number]), progress)
        return scan_for_eos(file, int(catalog.starts[number]), catalog.dtype, self._eos_id or 0, progress)

    def _key(self, number: int) -> str:
        offsets, file = self._offsets[number], self._catalog.files[number]
        rule = offsets.identity if offsets else self._eos_id
        return f"documents of {file.identity} as {self._catalog.dtype} by {rule}"

    def _damaged(self, number: int) -> DataError:
        self._mapped.close(number)
        if self._cache:
            self._cache.discard(self._key(number))
        return DataError(f"The cached boundaries of {self._catalog.files[number].url} were damaged. Try again.")


def scan_for_eos(file: StoredFile, start: int, dtype: np.dtype, eos_id: int, progress: Progress) -> Ints:
    """A document ends with its EOS. Whatever follows the last one is a document too."""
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
    """OLMo's .csv.gz has a line for each document, which begins with its start and its stop."""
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
