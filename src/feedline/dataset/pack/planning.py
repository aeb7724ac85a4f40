"""Finding a dataset's plan in the cache, or else measuring its documents and making one."""

import contextlib
import io
import json
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import BinaryIO

import numpy as np

from feedline import native
from feedline._progress import progress_bar
from feedline.dataset.pack.documents import per_token_columns, read_documents, where_is
from feedline.dataset.pack.plan import BYTES_PER_SEGMENT, Plan, write_plan
from feedline.dataset.pad import IGNORED_LABEL, label_column
from feedline.dataset.pipeline import (
    sources_of,
    trace,
)
from feedline.dataset.scan import cache_of, in_growing_reads, tells_its_changes
from feedline.dataset.stage import (
    Stage,
)
from feedline.errors import ConfigError, DataError, RowError
from feedline.formats.source import Source, portable_key
from feedline.native import Ints
from feedline.order import ORDER_VERSION
from feedline.order.keys import digest
from feedline.order.packing import Packer
from feedline.storage.cache import Cache, CacheFull, CacheOption, Entry, find_cache
from feedline.storage.derived import Bar, Derived, Progress, derived, derived_arrays

_WITHOUT_BAD_ROWS = """pack must measure every document. To leave out all that cannot be read:
    batches = fl.EvalLoader(ds.pad(1, truncate=True), 1024, rank=0, world_size=1, on_error="mask")
    ds = ds.select(np.concatenate([batch["_valid"] for batch in batches])[: len(ds)])"""


_PARTS, _SMALLEST_PART, _LARGEST_PART = 1024, 1 << 12, 1 << 20
_LONGEST_DOCUMENT = 2**32 - 1
_CHATS_PER_READ = 64


class Planner:
    """This finds or makes the plan for one `pack`. It is small, so a pickled stage carries it in place of the plan."""

    def __init__(
        self,
        stage: Stage,
        packer: Packer,
        column: str,
        carried: Sequence[str] | None,
        cache: CacheOption,
        cache_key: str | None,
    ) -> None:
        self._stage, self._packer, self._column, self._carried = stage, packer, column, carried
        self._cache = _cache_for(stage, cache, cache_key)
        self._lengths_key = _key_of(stage, [column, cache_key], self._cache) if self._cache else ""
        self._key = json.dumps(["plan", ORDER_VERSION, self._lengths_key, packer, carried])

    def plan(self) -> Plan:
        if plan := self._kept():
            return plan
        try:
            carried = per_token_columns(self._stage, self._column, self._carried)
            labels = label_column(carried) if self._packer.overlong is None else None
            if labels and self._packer.method == "concatenate":
                raise ConfigError(
                    f"method='concatenate' cuts documents at each row's end, and these have {labels!r}, so an answer "
                    "would be trained without its question. Use method='best_fit', or pass overlong='split'."
                )
            lengths = _measured(self._stage, self._column, self._cache, self._lengths_key)
        except RowError as error:
            error.add_note(_WITHOUT_BAD_ROWS)
            raise

        def write(file: BinaryIO) -> str:
            write_plan(file, self._packer, self._checked(lengths, carried), carried)
            return ""

        if cache := self._cache:
            try:
                with cache.locked(self._key):
                    size = (BYTES_PER_SEGMENT + 4) * self._stage.length
                    return self._kept() or _mapped(cache, cache.store(self._key, size, write))
            except (OSError, CacheFull) as error:
                if cache.chosen:
                    cache.complain(error)
        write(memory := io.BytesIO())
        return Plan(memory.getvalue(), memory.tell(), None)

    def _kept(self) -> Plan | None:
        if self._cache and (entry := self._cache.open(self._key)):
            entry.keep_until(time.time())
            with contextlib.suppress(DataError, OSError):
                return _mapped(self._cache, entry)
        return None

    def _checked(self, lengths: Derived, carried: dict[str, str]) -> Iterator[Ints]:
        """Yields the groups' lengths, and refuses the documents that may not be cut."""
        labels = label_column(carried) if self._packer.overlong is None else None
        cuts_chats = self._packer.overlong == "truncate" and self._stage.traits.has_chats and "labels" in carried
        size, longest = self._packer.group_size, self._packer.longest
        refuses = labels or self._packer.overlong == "error"
        reason = f"It has {labels!r}, so a cut would train an answer without its question. " if labels else ""
        with progress_bar("Packing", self._stage.length) as progress:
            for number, group in enumerate(_in_groups(lengths, size)):
                if refuses and len(overlong := np.flatnonzero(group > longest)):
                    raise ConfigError(
                        f"The document in {where_is(self._stage, number * size + overlong[0])} has "
                        f"{group[overlong[0]]:,} tokens, more than max_document_length={longest}. {reason}"
                        "Use longer rows, or pass overlong='drop' to leave such documents out, overlong='truncate' "
                        "to keep their beginnings, or overlong='split' to keep all their parts."
                    )
                if cuts_chats:
                    self._check_responses(number * size + np.flatnonzero(group > longest))
                yield group
                progress.update(len(group))

    def _check_responses(self, documents: Ints) -> None:
        """Refuses a conversation of which truncation would leave only the question."""
        for start in range(0, len(documents), _CHATS_PER_READ):
            some = documents[start : start + _CHATS_PER_READ]
            for document, labels in zip(
                some, read_documents(self._stage, some, ["labels"])["labels"].rows(), strict=True
            ):
                if (labels[: self._packer.longest] == IGNORED_LABEL).all():
                    raise RowError(
                        f"The conversation in {where_is(self._stage, document)} has no response to learn within its "
                        f"first {self._packer.longest:,} tokens. Use longer rows, or pass overlong='drop'."
                    )


def _measured(stage: Stage, column: str, cache: Cache | None, key: str) -> Derived:
    """Returns the documents' lengths, in parts of consecutive rows."""
    size = min(max(stage.length // _PARTS, _SMALLEST_PART), _LARGEST_PART)
    parts = [range(start, min(start + size, stage.length)) for start in range(0, stage.length, size)]

    def measure(part: int, advance: Progress) -> list[np.ndarray]:
        rows = parts[part]
        if (lengths := _stored_lengths(stage, column, rows)) is None:
            read = partial(read_documents, stage, columns=[column])
            reads = in_growing_reads(rows, read, lambda table: table[column].values.nbytes, advance)
            lengths = np.concatenate([table[column].lengths for _, table in reads])
        else:
            advance(len(rows))
        if lengths.max() > _LONGEST_DOCUMENT:
            raise ConfigError(
                f"pack takes documents of up to {_LONGEST_DOCUMENT:,} tokens, and "
                f"{where_is(stage, rows[lengths.argmax()])} has {lengths.max():,}. Store it as several."
            )
        return [lengths.astype(np.uint32)]

    bar = Bar("Measuring documents", list(map(len, parts)))
    return derived(f"lengths {key}", list(map(str, parts)), measure, cache=cache, bar=bar)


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


def _in_groups(lengths: Derived, size: int) -> Iterator[Ints]:
    """Yields the lengths in order, `size` at a time."""
    waiting, count = [], 0
    for (part,) in lengths:
        waiting.append(part.astype(np.int64))
        count += len(part)
        if count >= size:
            joined, whole = np.concatenate(waiting), count - count % size
            yield from joined[:whole].reshape(-1, size)
            waiting, count = [joined[whole:]], count - whole
    if count:
        yield np.concatenate(waiting)


def _mapped(cache: Cache, entry: Entry) -> Plan:
    with entry:
        return Plan(native.map_file(entry.file.fileno(), entry.size), entry.size, cache.folder)


def _cache_for(stage: Stage, option: CacheOption, cache_key: str | None) -> Cache | None:
    """Returns the cache for a scan, or None if nothing would tell a later run that the lengths have changed."""
    cache = cache_of(stage) if option is None else find_cache(option)
    if cache and (cache_key is not None or tells_its_changes(stage)):
        return cache.scans
    if option:
        raise ConfigError(
            "pack cannot tell when data in memory, or a function given to map, has changed. To keep the scan in "
            "cache=, pass a cache_key= too, and change it whenever they do."
        )
    return None


def _key_of(stage: Stage, settings: object, cache: Cache) -> str:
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
