"""Finding a dataset's plan in the cache, or else making it."""

import contextlib
import io
import json
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO

import numpy as np

from feedline import native
from feedline._progress import progress_bar
from feedline.dataset.base import Dataset
from feedline.dataset.fills import label_column
from feedline.dataset.packing.columns import per_token_columns
from feedline.dataset.packing.documents import where
from feedline.dataset.packing.lengths import Lengths
from feedline.dataset.packing.plan import BYTES_PER_SEGMENT, Plan, write_plan
from feedline.errors import ConfigError, DataError, RowError
from feedline.formats.source import Source, portable_key
from feedline.native import Ints
from feedline.order import ORDER_VERSION
from feedline.order.keys import digest
from feedline.order.packing import Packer
from feedline.storage.cache import Cache, CacheFull, CacheOption, Entry, find_cache
from feedline.storage.derived import derived_arrays

_WITHOUT_BAD_ROWS = """pack must measure every document. To leave out all that cannot be read:
    batches = fl.EvalLoader(ds.pad(1, truncate=True), 1024, rank=0, world_size=1, on_error="mask")
    ds = ds.select(np.concatenate([batch["_valid"] for batch in batches])[: len(ds)])"""


class Planner:
    def __init__(
        self,
        dataset: Dataset,
        packer: Packer,
        column: str,
        carried: Sequence[str] | None,
        cache: CacheOption,
        cache_key: str | None,
    ) -> None:
        self._dataset, self._packer, self._column, self._carried = dataset, packer, column, carried
        self._cache = _cache_for(dataset, cache, cache_key)
        self._lengths_key = _key_of(dataset, [column, cache_key], self._cache) if self._cache else ""
        self._key = json.dumps(["plan", ORDER_VERSION, self._lengths_key, packer, carried])

    def plan(self) -> Plan:
        if plan := self._kept():
            return plan
        lengths = Lengths(self._dataset, self._column, self._cache, self._lengths_key)
        try:
            carried = per_token_columns(self._dataset, self._column, self._carried)
            labels = label_column(carried) if self._packer.overlong is None else None
            if labels and self._packer.method == "concatenate":
                raise ConfigError(
                    f"method='concatenate' cuts documents at each row's end, and these have {labels!r}, so an answer "
                    "would be trained without its question. Use method='best_fit', or pass overlong='split'."
                )
            lengths.scan()
        except RowError as error:
            error.add_note(_WITHOUT_BAD_ROWS)
            raise

        def write(file: BinaryIO) -> str:
            write_plan(file, self._packer, self._checked(lengths, labels), carried)
            return ""

        if cache := self._cache:
            try:
                with cache.locked(self._key):
                    size = (BYTES_PER_SEGMENT + 4) * len(self._dataset)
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

    def _checked(self, lengths: Lengths, labels: str | None) -> Iterator[Ints]:
        """Yields the groups' lengths. `labels` names the column, if any, for whose sake no document may be cut."""
        size, longest = self._packer.group_size, self._packer.longest
        refuses = labels or self._packer.overlong == "error"
        reason = f"It has {labels!r}, so a cut would train an answer without its question. " if labels else ""
        with progress_bar("Packing", len(self._dataset)) as progress:
            for number, group in enumerate(lengths.groups(size)):
                if refuses and len(overlong := np.flatnonzero(group > longest)):
                    raise ConfigError(
                        f"The document in {where(self._dataset, number * size + overlong[0])} has "
                        f"{group[overlong[0]]:,} tokens, more than max_document_length={longest}. {reason}"
                        "Use longer rows, or pass overlong='drop' to leave such documents out, overlong='truncate' "
                        "to keep their beginnings, or overlong='split' to keep all their parts."
                    )
                yield group
                progress.update(len(group))


def _mapped(cache: Cache, entry: Entry) -> Plan:
    with entry:
        return Plan(native.map_file(entry.file.fileno(), entry.size), entry.size, cache.folder)


def _cache_for(dataset: Dataset, option: CacheOption, cache_key: str | None) -> Cache | None:
    """None if nothing would tell a later run that the lengths have changed."""
    sources = dataset._sources_read()
    cache = next(filter(None, (source.cache() for source in sources)), None) if option is None else find_cache(option)
    is_known = all(not s.in_memory and s.cache_key() for s in sources)
    is_known = is_known and not any(stage._runs_users_code for stage in dataset._stages())
    if cache and (is_known or cache_key is not None):
        return cache.scans
    if option:
        raise ConfigError(
            "pack cannot tell when data in memory, or a function given to map, has changed. To keep the scan in "
            "cache=, pass a cache_key= too, and change it whenever they do."
        )
    return None


def _key_of(dataset: Dataset, settings: object, cache: Cache) -> str:
    """Equal on every node, wherever the data is mounted."""
    sources = dataset._sources_read()
    key = digest(json.dumps([[_edition(source, cache) for source in sources], dataset._describe(), settings]), size=16)
    # An edition misses a change to a file that holds no rows, such as an index. A node that saw it before does not.
    place = json.dumps([socket.gethostname(), [source.name for source in sources], key])
    identities = digest(json.dumps([source.cache_key() for source in sources]), size=16)
    return key if _remembered(cache, place, lambda: identities) == identities else f"{key} {identities}"


def _edition(source: Source, cache: Cache) -> str | None:
    if (identity := source.cache_key()) is None or source.in_memory:
        return identity
    return _remembered(cache, f"edition {identity}", lambda: portable_key(source) or digest(identity, size=16))


def _remembered(cache: Cache, key: str, first: Callable[[], str]) -> str:
    """The text kept under `key`, which is what `first` gave the first time."""
    return str(derived_arrays(key, lambda: [np.array(first())], cache=cache)[0])
