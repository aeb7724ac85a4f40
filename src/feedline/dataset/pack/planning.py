"""Finding a dataset's plan in the cache, or else measuring its documents and making one."""

import contextlib
import io
import json
import time
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from feedline import native
from feedline._progress import progress_bar
from feedline.dataset.pack.columns import Carried, carried_columns, check_group
from feedline.dataset.pack.lengths import cache_for, key_of, measured
from feedline.dataset.pack.options import PackOptions
from feedline.dataset.pack.plan import BYTES_PER_SEGMENT, Plan, write_plan
from feedline.dataset.stage import (
    Stage,
)
from feedline.errors import DataError, RowError
from feedline.native import Ints
from feedline.order import ORDER_VERSION
from feedline.storage.cache import Cache, CacheFull, Entry
from feedline.storage.derived import Derived

_WITHOUT_BAD_ROWS = """pack must measure every document. To leave out all that cannot be read:
    batches = fl.EvalLoader(ds.pad(1, truncate=True), 1024, rank=0, world_size=1, on_error="mask")
    ds = ds.select(np.concatenate([batch["_valid"] for batch in batches])[: len(ds)])"""


class Planner:
    """This finds or makes the plan for one `pack`. It is small, so a pickled stage carries it in place of the plan."""

    def __init__(self, stage: Stage, options: PackOptions) -> None:
        self._stage, self._options, self._packer = stage, options, options.packer
        self._cache = cache_for(stage, options.cache, options.cache_key)
        self._lengths_key = key_of(stage, [options.column, options.cache_key], self._cache) if self._cache else ""
        self._key = json.dumps(["packs", ORDER_VERSION, self._lengths_key, options.packer, options.columns])

    def plan(self) -> Plan:
        if plan := self._kept():
            return plan
        try:
            carried = carried_columns(self._stage, self._options)
            lengths = measured(self._stage, self._options.column, self._cache, self._lengths_key)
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

    def _checked(self, lengths: Derived, carried: Carried) -> Iterator[Ints]:
        """Yields the groups' lengths, and refuses the documents that may not be cut."""
        size = self._packer.group_size
        with progress_bar("Packing", self._stage.length) as progress:
            for number, group in enumerate(_in_groups(lengths, size)):
                check_group(self._stage, number * size + np.arange(len(group)), group, self._packer, carried)
                yield group
                progress.update(len(group))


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
