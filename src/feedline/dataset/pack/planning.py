"""Finding a dataset's plan in the cache, or else measuring its documents and making one."""

import contextlib
import io
import json
import time
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from feedline import native
from feedline._checks import check_int
from feedline._progress import progress_bar
from feedline.dataset.pack.columns import Carried, carried_columns, check_group
from feedline.dataset.pack.lengths import Lengths, LengthScan
from feedline.dataset.pack.options import PackOptions, check_bad_rows
from feedline.dataset.pack.plan import BYTES_PER_SEGMENT, Plan, write_plan
from feedline.dataset.stage import Stage
from feedline.errors import DataError, RowError
from feedline.native import Ints
from feedline.order import ORDER_VERSION
from feedline.storage.cache import Cache, CacheFull, Entry

_MOST_DOCUMENTS = 2**40


class Planner:
    """This finds or makes the plan for one `pack`. It is small, so a pickled stage carries it in place of the plan."""

    def __init__(self, stage: Stage, options: PackOptions) -> None:
        self._stage, self._options, self._packer = stage, options, options.packer
        self._scan = LengthScan(stage, options.column, options.cache, options.cache_key, options.skips)
        with self._scan.indexing():
            self._cache, columns = self._scan.cache, options.columns or stage.columns
            settings = [options.packer, columns, options.columns is None, options.skips]
            self._key = json.dumps(["packs", ORDER_VERSION, self._scan.key, *settings])

    def plan(self) -> Plan:
        """Returns the plan, with the rows of the stage counted."""
        with self._scan.indexing():
            try:
                plan = self._kept() or self._made()
            except RowError as error:
                if not self._options.skips:
                    error.add_note("pack must measure every document. To leave out bad ones, give it on_error='skip'.")
                raise
            documents, skipped = self._stage.length, plan.summary.skipped
        check_bad_rows(skipped.count, documents, self._options.max_bad_rows, skipped.example)
        return plan

    def _made(self) -> Plan:
        # The first rows tell the columns, and show most mistakes before the scan.
        options, first_rows = self._options, self._stage.head() if self._scan.opens_files_alone else self._stage
        if not self._scan.opens_files_alone:
            check_int("The number of documents to pack", self._stage.length, 0, _MOST_DOCUMENTS)
        first = carried_columns(first_rows, options)
        checked = [options.column, *(first.per_token if options.skips else ())]
        lengths = self._scan.measure(checked, options.max_bad_rows if options.skips else None)

        def write(file: BinaryIO) -> str:
            carried = first if first_rows is self._stage else carried_columns(self._stage, options)
            write_plan(file, self._packer, self._checked(lengths, carried), carried, lengths.skipped)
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

    def _checked(self, lengths: Lengths, carried: Carried) -> Iterator[Ints]:
        """Yields the groups' lengths, and refuses the documents that may not be cut."""
        size = self._packer.group_size
        with progress_bar("Packing", self._stage.length) as progress:
            for number, group in enumerate(_in_groups(lengths, size)):
                check_group(self._stage, number * size + np.arange(len(group)), group, self._packer, carried)
                yield group
                progress.update(len(group))


def _in_groups(lengths: Lengths, size: int) -> Iterator[Ints]:
    """Yields the lengths in order, `size` at a time."""
    waiting, count = [], 0
    for part in lengths:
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
        return Plan(native.map_file(entry.file.fileno(), entry.size), entry.size, cache.place)
