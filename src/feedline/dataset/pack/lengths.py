"""The lengths of a pipeline's documents, which are measured once and then kept."""

import json
import socket
from collections.abc import Callable
from functools import partial

import numpy as np

from feedline.dataset.pack.documents import read_documents, where_is
from feedline.dataset.pipeline import sources_of, trace
from feedline.dataset.scan import cache_of, in_growing_reads, tells_its_changes
from feedline.dataset.stage import Stage
from feedline.errors import ConfigError
from feedline.formats.source import Source, portable_key
from feedline.native import Ints
from feedline.order.keys import digest
from feedline.storage.cache import Cache, CacheOption
from feedline.storage.derived import Bar, Derived, Progress, derived, derived_arrays, scans_of
from feedline.storage.sharing import find_scans

_PARTS, _SMALLEST_PART, _LARGEST_PART = 1024, 1 << 12, 1 << 20
_LONGEST_DOCUMENT = 2**32 - 1


def lengths_of(stage: Stage, column: str, cache: CacheOption = None, cache_key: str | None = None) -> np.ndarray:
    """Returns how many values each row has in a column of arrays, as uint32. `pack` finds the same kept scan."""
    kept_in = cache_for(stage, cache, cache_key)
    parts = measured(stage, column, kept_in, key_of(stage, [column, cache_key], kept_in) if kept_in else "")
    return np.concatenate([np.empty(0, np.uint32), *(part for (part,) in parts)])


def measured(stage: Stage, column: str, cache: Cache | None, key: str) -> Derived:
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
