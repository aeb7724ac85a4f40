"""The lengths of a pipeline's documents, which are measured once and then kept.

They are kept in parts. Where the format allows, a part is rows of one file, and is named by that file and by what the
pipeline does to it. So a file that is added costs only its own scan, wherever it sorts.

A file in a store is one part, and is opened alone. The node that indexes it thus measures it too, from one download.
"""

import contextlib
import hashlib
import json
import math
import socket
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from feedline._lazy import cached_property
from feedline._locks import ProcessLock
from feedline.dataset.pack.documents import read_good, where_is
from feedline.dataset.pack.options import SkippedRows, check_bad_rows, is_share
from feedline.dataset.pack.plan import Skipped
from feedline.dataset.pipeline import sources_of, trace
from feedline.dataset.scan import cache_of, in_growing_reads, tells_its_changes
from feedline.dataset.stage import Stage
from feedline.dataset.stored import Stored
from feedline.errors import ConfigError, DataError, RowError, StoreDownError
from feedline.formats.listed import IndependentFiles
from feedline.formats.source import Source, portable_key
from feedline.formats.text.index import admitting_uneven_rows
from feedline.native import Ints, locate
from feedline.order.grouping import groups
from feedline.order.keys import digest
from feedline.order.layout import cumulative
from feedline.storage.cache import Cache, CacheOption
from feedline.storage.derived import Arrays, Bar, Derived, Progress, derived, derived_arrays, kept_in, scans_of
from feedline.storage.sharing import find_scans

_PARTS, _SMALLEST_PART, _LARGEST_PART = 1024, 1 << 12, 1 << 20
_ROWS_TRACED = 1 << 20
_MEMORY_PER_FILE = 128 << 20
_LONGEST_DOCUMENT = 2**32 - 1


def lengths_of(stage: Stage, column: str, cache: CacheOption = None, cache_key: str | None = None) -> np.ndarray:
    """Returns how many values each row has in a column of arrays, as uint32. `pack` finds the same kept scan."""
    scan = LengthScan(stage, column, cache, cache_key, skips=False)
    with scan.indexing():
        return np.concatenate([np.empty(0, np.uint32), *scan.measure([column], None)])


class Lengths:
    """These are the lengths of all documents, in parts of consecutive rows. A skipped document has the length 0."""

    def __init__(self, parts: Sequence[tuple[Derived, int]], max_bad_rows: float | None) -> None:
        self._parts, self._max_bad_rows = parts, max_bad_rows
        self.skipped = Skipped()  # it is complete once all parts have been yielded

    def __iter__(self) -> Iterator[np.ndarray]:
        """Raises if there are too many bad rows, also where the run that kept the parts allowed them."""
        rows, skipped = 0, self.skipped
        skipped.count = 0
        for result, part in self._parts:
            lengths, bad_rows, fault = result[part]
            if bad_rows and self._max_bad_rows is None:
                raise RowError(fault)
            rows, skipped.count = rows + len(lengths), skipped.count + int(bad_rows)
            skipped.example = skipped.example or str(fault)
            yield lengths
        check_bad_rows(skipped.count, rows, self._max_bad_rows or 0, skipped.example)


class _Part(NamedTuple):
    name: str
    stage: Stage
    rows: range


class LengthScan:
    """This finds or makes the scan of one column. It is small, and counts no rows until it must."""

    def __init__(self, stage: Stage, column: str, cache: CacheOption, cache_key: str | None, skips: bool) -> None:
        self._stage, self._column, self._cache_key, self._skips = stage, column, cache_key, skips
        self.cache, self._is_named = cache_for(stage, cache, cache_key), bool(cache)

    @contextlib.contextmanager
    def indexing(self) -> Iterator[None]:
        """Has files indexed as the scan needs, and in its place if that was named. Count no rows outside it."""
        with kept_in(self.cache if self._is_named else None), admitting_uneven_rows(self._skips):
            yield

    @cached_property
    def key(self) -> str:
        """This names all the lengths, and is equal on every node."""
        return digest(*map(self._key_of, self._branches), size=16) if self.cache else ""

    @property
    def opens_files_alone(self) -> bool:
        """Whether all files are measured before their rows are counted."""
        return all(self._stored_files(branch) for branch in self._branches)

    def measure(self, columns: Sequence[str], max_bad_rows: float | None) -> Lengths:
        """Returns the lengths in the first of the columns. With `max_bad_rows`, it skips rows that are bad in any."""
        measurer = _Measurer(columns, max_bad_rows)
        key = f"lengths {json.dumps([columns, self._cache_key])}"
        # Each item is a part that has been measured, or else one that is measured once all files have been counted.
        items: list[tuple[Derived, int] | _Part] = []
        alone = [self._each_alone(branch, key, measurer) for branch in self._branches]
        for branch, found in zip(self._branches, alone, strict=True):
            items += _completed(branch, *found) if found else self._parts_of(branch)
        parts = [item for item in items if isinstance(item, _Part)]
        measurer.rows_in_all = self._stage.length
        bar = Bar("Measuring documents", [len(part.rows) for part in parts])
        rest = derived(key, [part.name for part in parts], partial(measurer.part, parts), cache=self.cache, bar=bar)
        numbers = iter(range(len(parts)))
        return Lengths([(rest, next(numbers)) if isinstance(item, _Part) else item for item in items], max_bad_rows)

    @cached_property
    def _branches(self) -> list[Stage]:
        """These are pipelines whose rows, end to end, are the stage's. A seeded map draws by the whole's positions."""
        is_divisible = self.cache and not any(function.takes_keys for function in self._stage.traits.functions)
        return _branches_of(self._stage) if is_divisible else [self._stage]

    def _stored_files(self, branch: Stage) -> "_Files | None":
        """Returns a pipeline's files if they lie in a store, and each can be opened and measured alone."""
        files = _Files.of(branch) if self.cache else None
        is_in_store = files and not any(file.location.store.is_local for file in files.source.files)
        return files if files and is_in_store and not files.selects and files.source.cache() else None

    def _key_of(self, branch: Stage) -> str:
        assert self.cache
        settings = [self._column, self._cache_key]
        if files := self._stored_files(branch):
            return json.dumps([files.names(), settings])
        return key_of(branch, settings, self.cache)

    def _each_alone(self, branch: Stage, key: str, measurer: "_Measurer") -> "tuple[_Files, Derived] | None":
        if not (files := self._stored_files(branch)):
            return None
        sizes = [file.size for file in files.source.files]
        memory = None if branch.traits.reads_in_order else min(8 * max(sizes), _MEMORY_PER_FILE)
        bar, measure = Bar("Measuring documents", sizes, "B"), partial(measurer.file, files)
        return files, derived(key, files.names(), measure, cache=self.cache, bar=bar, memory_per_part=memory)

    def _parts_of(self, branch: Stage) -> list[_Part]:
        if self.cache and (files := _Files.of(branch)) and (parts := files.parts(branch)) is not None:
            return parts
        size, key = _clipped(branch.length // _PARTS), self._key_of(branch) if self.cache else ""
        bounds = np.append(np.arange(0, branch.length, size), branch.length)
        if _is_downloaded(branch) and branch.layout.blocks > 1:  # or two nodes would download a block
            bounds = np.unique(branch.layout.starts[np.searchsorted(branch.layout.starts, bounds)])
        return [_Part(f"{rows} of {key}", branch, rows) for rows in map(range, bounds[:-1], bounds[1:])]


def _completed(branch: Stage, files: "_Files", alone: Derived) -> list[tuple[Derived, int] | _Part]:
    """Returns a part for each file. One that could not be measured alone is left to the whole pipeline."""
    counts, items = np.diff(starts := files.starts()), []
    for file, (name, rows) in enumerate(zip(files.names(), map(range, starts[:-1], starts[1:]), strict=True)):
        if counts[file]:
            is_measured = len(alone[file][0]) == counts[file]
            items.append((alone, file) if is_measured else _Part(f"all of {name}", branch, rows))
    return items


def _branches_of(stage: Stage) -> list[Stage]:
    if stage.joins_inputs:
        return [branch for each in stage.inputs for branch in _branches_of(each)]
    if stage.keeps_positions and not stage.traits.has_source_ids:  # a source's id depends on the others
        return [stage.with_inputs([branch], {}) for branch in _branches_of(stage.inputs[0])]
    return [stage]


def _clipped(rows: int) -> int:
    return min(max(rows, _SMALLEST_PART), _LARGEST_PART)


def _is_downloaded(stage: Stage) -> bool:
    return any((blocks := source.fetched_blocks()) and blocks.is_remote for source in sources_of(stage))


# File by file


class _Files:
    """This is a pipeline over one source, in which a row's length depends only on that row and its own file."""

    def __init__(self, source: IndependentFiles, changes: Sequence[Stage], selects: bool) -> None:
        self.source, self._changes, self.selects = source, changes, selects
        settings = [[stage.op, stage.settings()] for stage in changes if stage.is_described]
        self._sees_all_columns = any(stage.traits.runs_users_code or stage.traits.has_chats for stage in changes)
        columns = sorted(source.columns) if self._sees_all_columns else None
        self._changes_key = digest(json.dumps([settings, columns], sort_keys=True), size=16)

    @classmethod
    def of(cls, stage: Stage) -> "_Files | None":
        if any(function.takes_keys for function in stage.traits.functions):
            return None
        changes: list[Stage] = []
        selects = False
        while not stage.source:
            if len(stage.inputs) > 1 or stage.makes_rows:
                return None
            changes = [stage, *changes] if stage.keeps_positions else changes
            stage, selects = stage.inputs[0], selects or not stage.keeps_positions
        return cls(stage.source, changes, selects) if isinstance(stage.source, IndependentFiles) else None

    def names(self) -> list[str]:
        return list(map(self._name, range(len(self.source.files))))

    def _name(self, file: int) -> str:
        return f"{self.source.file_key(file)} {self._changes_key}"

    def over(self, source: Source) -> Stage:
        """Returns the pipeline over another source."""
        stage: Stage = Stored(source)
        for change in self._changes:
            stage = change.with_inputs([stage], {})
        return stage

    def reads_alike(self, alone: Source) -> bool:
        """Tells whether a row that fails in a file that is opened alone is sure to fail among all the files."""
        known = set(self.source.columns)
        may_lack_some = self.source.may_gain_columns or not known <= set(alone.columns)
        has_same_shapes = {shape for shape in alone.shapes() if shape[0] in known} <= self.source.shapes()
        return has_same_shapes and not (self._sees_all_columns and may_lack_some)

    def starts(self) -> Ints:
        """Returns the first row of each file, and then the number of rows. Each file begins a block."""
        layout, counts, file = self.source.layout, np.zeros(len(self.source.files), np.int64), -1
        urls, firsts = self.source.origins(layout.starts[:-1])
        for url, first, size in zip(urls, firsts.tolist(), layout.sizes.tolist(), strict=True):
            if not first:
                file = next(n for n in range(file + 1, len(counts)) if self.source.files[n].url == url)
            counts[file] += size
        return cumulative(counts)

    def parts(self, stage: Stage) -> list[_Part] | None:
        """Returns the parts of the pipeline's rows, or None unless it goes through the files in order."""
        parts, start = [], 0
        if (runs := self._runs(stage)) is None:
            return None
        for file, count, which in runs:
            name, is_local = f"{which} in {self._name(file)}", self.source.files[file].location.store.is_local
            size = _clipped(math.isqrt(count * _SMALLEST_PART)) if is_local else count
            for first, stop in pairwise([*range(0, count, size), count]):
                parts.append(_Part(f"{first}-{stop} of {name}", stage, range(start + first, start + stop)))
            start += count
        return parts

    def _runs(self, stage: Stage) -> list[tuple[int, int, str]] | None:
        """Returns the number of each file that has rows in the pipeline, how many it has, and which they are."""
        starts = self.starts()
        if not self.selects:
            return [(file, count, "all") for file, count in enumerate(np.diff(starts).tolist()) if count]
        counts, latest = np.zeros_like(starts), 0
        hashers: defaultdict[int, Any] = defaultdict(hashlib.sha256)
        for start in range(0, stage.length, _ROWS_TRACED):
            (traced,) = trace(stage, np.arange(start, min(start + _ROWS_TRACED, stage.length)), 0)
            files, rows = locate(starts, traced.rows)
            if (np.diff(files, prepend=latest) < 0).any():
                return None
            latest = files[-1]
            for file, items in groups(files):
                counts[file] += len(items)
                hashers[file].update(rows[items].astype("<i8").data)
        return [(file, int(counts[file]), hasher.hexdigest()) for file, hasher in hashers.items()]


# Measuring


class _Measurer:
    """This measures parts. Each gives its lengths, how many of its rows are bad, and what is wrong with the first."""

    def __init__(self, columns: Sequence[str], max_bad_rows: float | None) -> None:
        self._columns, self._max_bad_rows, self._skips = columns, max_bad_rows or 0, max_bad_rows is not None
        # A share says nothing about the rows that one process happens to meet first.
        self._skipped = SkippedRows(1.0 if is_share(self._max_bad_rows) else self._max_bad_rows)
        self._lock = ProcessLock()
        self.rows_in_all: int | None = None

    def part(self, parts: Sequence[_Part], number: int, advance: Progress) -> Arrays:
        return self._measured(parts[number].stage, parts[number].rows, advance, self._skips)

    def file(self, files: _Files, number: int, advance: Progress) -> Arrays:
        """Measures a file that is opened alone, or returns no lengths if that must wait for the other files.

        An empty file has no columns by itself, and other files may widen a file's types or add to its columns.
        """
        size, is_sure, done = files.source.files[number].size, False, 0

        def advance_in_bytes(rows: int) -> None:
            nonlocal done
            advance(step := rows * size // stage.length)
            done += step

        try:
            with admitting_uneven_rows(self._skips):  # this may be another process
                source = files.source.alone(number)
            stage, is_sure = files.over(source), files.reads_alike(source)
            return self._measured(stage, range(stage.length), advance_in_bytes, is_sure and self._skips)
        except KeyError:  # it lacks a column that is read
            pass
        except (ConfigError, DataError) as error:
            if is_sure or isinstance(error, StoreDownError):
                raise
        finally:
            advance(size - done)
        return _result(np.empty(0, np.int64), [])

    def _measured(self, stage: Stage, rows: range, advance: Progress, skips: bool) -> Arrays:
        faults: list[str] = []

        def read(positions: Ints) -> tuple[Ints, int]:
            good, table, reasons = read_good(stage, positions, self._columns, skips)
            self._admit(len(positions), reasons)
            faults.extend(reasons)
            tokens, lengths = table[self._columns[0]], np.zeros_like(positions)
            lengths[good - positions[0]] = tokens.lengths
            return lengths, tokens.values.nbytes

        lengths = _stored_lengths(stage, self._columns[0], rows) if rows and len(self._columns) == 1 else None
        if lengths is None:
            reads = in_growing_reads(rows, read, itemgetter(1), advance)
            lengths = np.concatenate([np.empty(0, np.int64), *(found for _, (found, _) in reads)])
        else:
            advance(len(rows))
        if lengths.max(initial=0) > _LONGEST_DOCUMENT:
            raise ConfigError(
                f"pack takes documents of up to {_LONGEST_DOCUMENT:,} tokens, and "
                f"{where_is(stage, rows[lengths.argmax()])} has {lengths.max():,}. Store it as several."
            )
        return _result(lengths, faults)

    def _admit(self, rows: int, reasons: Sequence[str]) -> None:
        """Logs bad rows, and stops as soon as this process alone has met more than all the data may have."""
        with self._lock:
            self._skipped.admit(rows, reasons)
        if reasons and self.rows_in_all:
            check_bad_rows(self._skipped.count, self.rows_in_all, self._max_bad_rows, reasons[-1])


def _result(lengths: Ints, faults: Sequence[str]) -> Arrays:
    return [lengths.astype(np.uint32), np.array(len(faults)), np.array(faults[0] if faults else "")]


def _stored_lengths(stage: Stage, column: str, rows: range) -> Ints | None:
    """Returns the lengths by the formats' own indexes, if they have them and no stage changes rows."""
    if stage.traits.changes_rows:
        return None
    lengths = np.empty(len(rows), np.int64)
    for traced in trace(stage, np.arange(rows.start, rows.stop), 0):
        if (known := traced.source.lengths(traced.rows, column)) is None:
            return None
        lengths[traced.items] = known
    return lengths


# Where scans are kept, and under which key


def scans_for(stage: Stage, option: CacheOption) -> Cache | None:
    """Returns the folder or the bucket that `cache=` names, or else where the data's own scans are kept."""
    cache = None if option is False else cache_of(stage)
    if not option:
        return cache and scans_of(cache)
    logins = {kind: login for source in sources_of(stage) for kind, login in source.logins.items()}
    return find_scans(option, cache, logins)


def cache_for(stage: Stage, option: CacheOption, cache_key: str | None) -> Cache | None:
    """Returns the cache for a scan, or None if nothing would tell a later run that the lengths have changed."""
    if (cache := scans_for(stage, option)) and (cache_key is not None or tells_its_changes(stage)):
        return cache
    if option:
        raise ConfigError(
            "Nothing tells when data in memory, or a function given to map, has changed. To keep the scan in "
            "cache=, pass a cache_key= too, and change it whenever they do."
        )
    return None


def key_of(stage: Stage, settings: object, cache: Cache) -> str:
    """Returns a key for a scan that is equal on every node, wherever the data is mounted."""
    sources = sources_of(stage)
    key = digest(json.dumps([[_edition(source, cache) for source in sources], stage.describe(), settings]), size=16)
    # An edition misses a change to a file that holds no rows, such as an index. A node that saw it before does not.
    place = json.dumps([socket.gethostname(), [source.name for source in sources], key])
    identities = digest(json.dumps([source.cache_key() for source in sources]), size=16)
    return key if _remembered(cache, place, lambda: identities) == identities else f"{key} {identities}"


def _edition(source: Source, cache: Cache) -> str | None:
    if (identity := source.cache_key()) is None or source.in_memory:
        return identity
    return _remembered(cache, f"edition {identity}", lambda: portable_key(source) or digest(identity, size=16))


def _remembered(cache: Cache, key: str, first: Callable[[], str]) -> str:
    """Returns the text kept under `key`, which is what `first` gave the first time."""
    return str(derived_arrays(key, lambda: [np.array(first())], cache=cache)[0])
