"""One version of one table."""

import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from feedline._progress import progress_bar
from feedline.errors import DataError
from feedline.formats.lance import calls
from feedline.formats.lance.stores import uri_and_settings
from feedline.native import Ints, locate
from feedline.order.grouping import groups
from feedline.order.layout import cumulative
from feedline.storage.arrays import kept_arrays
from feedline.storage.cache import Cache
from feedline.storage.faults import FileFault, Missing, explained
from feedline.storage.forks import was_forked_with
from feedline.storage.relay import fork_safe
from feedline.storage.store import Location
from feedline.storage.threads import count_fetched, pause

_FRAGMENTS_PER_SCAN = 16


class Snapshot:
    """It holds no object of Lance's, so it pickles, and a forked child has none to touch."""

    def __init__(self, location: Location, version: int | str | None) -> None:
        self.location = location
        self.version = version  # a number, once the manifest has been read
        self._table_id: str | None = None
        self._new_handle()
        try:
            found: calls.Manifest = self._call_with_retries(calls.manifest)
        except Missing as fault:
            raise DataError(_why_missing(location, version, fault)) from fault
        except FileFault as fault:
            raise explained(fault) from fault
        self.version, self._table_id = found.version, found.table_id
        self.schema, self.contents = found.schema, found.contents
        self.fragment_ids, self.live_rows, self.written_rows, self.sizes = found.fragments.T
        self._files, self._starts = found.files, cumulative(self.live_rows)
        self.identity = f"{location.key} {found.version} {found.contents}"

    def file_of(self, fragment: int) -> str:
        """Fragments are numbered here in the table's order, and not by their ids."""
        return f"{self.location.url}/data/{self._files[fragment]}"

    def read_range(self, fragment: int, start: int, rows: int, names: Sequence[str]) -> pa.Table:
        args = int(self.fragment_ids[fragment]), start, rows, names
        return self._checked(self._call(calls.read_range, *args, data_file=self.file_of(fragment)), rows)

    def take(self, rows: Ints, names: Sequence[str]) -> pa.Table:
        """Rows at distinct, rising positions."""
        fragments = locate(self._starts, rows)[0]
        data_file = self.file_of(fragments[0]) if fragments[0] == fragments[-1] else None
        try:
            return self._checked(self._call(calls.take_rows, rows, names, data_file=data_file), len(rows))
        except DataError as error:
            if data_file is None and type(error.__cause__) is FileFault:  # to find the damaged file
                for _, items in groups(fragments):
                    self.take(rows[items], names)
            raise

    def matching(self, where: str, cache: Cache | None) -> Ints:
        """The rising positions of the rows that a condition keeps. A node scans for them once."""

        def scan() -> list[np.ndarray]:
            found, total = [], int(self.live_rows.sum())
            with progress_bar("Filtering", total) as progress:
                for first in range(0, max(len(self.fragment_ids), 1), _FRAGMENTS_PER_SCAN):
                    some = slice(first, first + _FRAGMENTS_PER_SCAN)
                    found.append(self._call(calls.matching, self.fragment_ids[some].tolist(), where))
                    progress.update(int(self.live_rows[some].sum()))
            return [np.concatenate(found)]

        return kept_arrays(cache, f"lance rows of {self.identity} where {where}", scan)[0]

    def _checked(self, table: pa.Table, rows: int) -> pa.Table:
        if len(table) != rows:
            raise explained(FileFault(self.location.url, f"it gave {len(table):,} rows in place of {rows:,}"))
        count_fetched(table.get_total_buffer_size())
        return table

    def _call(self, function: Callable[..., Any], *args: Any, data_file: str | None = None) -> Any:
        """Lance's errors do not say which file is damaged, so ours name `data_file` if the call reads only that."""
        try:
            return self._call_with_retries(function, *args)
        except FileFault as fault:
            if data_file and type(fault) is FileFault and fault.remedy == FileFault.remedy:
                fault.path = data_file
            if isinstance(fault, Missing):
                fault.remedy = f"Restore the file. If old versions were cleaned up, version {self.version} is gone."
            raise explained(fault) from fault

    def _call_with_retries(self, function: Callable[..., Any], *args: Any) -> Any:
        def attempt() -> Any:
            pause()
            uri, settings = uri_and_settings(self.location)
            address = calls.Address(uri, self.location.url, settings, self.version, self._table_id, self._handle)
            (result,) = fork_safe("lance", address.url, calls.call, function, address, *args)
            return result

        return self.location.store.with_retries(attempt)

    def _new_handle(self) -> None:
        self._handle = os.urandom(8).hex()
        weakref.finalize(self, _close, self._handle).atexit = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._new_handle()


def _close(handle: str) -> None:
    if not was_forked_with("lance"):  # even letting go of a table runs Lance's code
        calls.open_tables.pop(handle, None)


def _why_missing(location: Location, version: int | str | None, fault: Missing) -> str:
    if "_deletions" in fault.reason:
        return str(explained(fault))
    if version is None:
        return f"There is no Lance table at {location.url}. Pass the folder that holds _versions and data."
    latest = Snapshot(location, None).version
    kind = "tag" if isinstance(version, str) else "version"
    return f"{location.url} has no {kind} {version!r}, or it has been cleaned up. Its latest version is {latest}."
