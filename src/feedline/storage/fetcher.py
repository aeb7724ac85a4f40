"""Bringing files into the cache, or into memory where that fails."""

import contextlib
import time
from typing import BinaryIO

from feedline import native
from feedline.native import Region
from feedline.storage.cache import Cache, Entry
from feedline.storage.contents import File
from feedline.storage.freshness import current_entry, fetch_once
from feedline.storage.pool import Budget, file_budget, memory_budget
from feedline.storage.quota import CacheFull


class Fetcher:
    """Fetches for one dataset. A cached copy is checked against its source unless that was done after `since`."""

    def __init__(self, cache: Cache | None, since: float) -> None:
        self.cache, self._since = cache, since

    @property
    def on_disk(self) -> bool:
        return self.cache is not None and not self.cache.is_failing

    @property
    def disk_cache(self) -> Cache | None:
        """Where fetched files are kept, which other datasets may share. None is memory."""
        return self.cache if self.on_disk else None

    @property
    def capacity(self) -> int:
        """How many bytes can be kept at hand."""
        return cache.quota.limit if (cache := self.disk_cache) else memory_budget().limit

    @property
    def capacity_ahead(self) -> int:
        """The part of that which one loader may fill ahead of need."""
        return self.capacity * 15 // 16 if self.on_disk else self.capacity // 2

    def open(self, file: File) -> tuple[Region, dict[Budget, int]]:
        """The contents, and what keeping them open costs."""
        if self.cache and (self.on_disk or self.has(file)):  # a write that fails would cost a second download
            try:
                with self._entry(self.cache, file, None) as entry:
                    entry.keep_until(time.time())
                    return native.map_file(entry.file.fileno(), file.size), {file_budget(): 1}
            except (OSError, CacheFull) as error:
                self.cache.complain(error)
        contents = bytearray()

        def copy() -> None:
            contents.clear()
            file.copy_to(contents.extend)

        file.forms[0].location.store.with_retries(copy)
        return contents, {memory_budget(): file.size}

    def fetch_ahead(self, file: File, lease: float) -> None:
        """Puts a file in the cache. Raises CacheFull rather than displace others that are wanted."""
        assert self.cache
        with self._entry(self.cache, file, lease) as entry:
            entry.keep_until(lease)

    def lease(self, file: File, until: float) -> None:
        if self.cache:
            self.cache.mark(file.key, until)

    def release(self, file: File) -> None:
        if self.cache:
            self.cache.release(file.key)

    def has(self, file: File) -> bool:
        return self.cache is not None and self.cache.has(file.key)

    def discard(self, file: File) -> None:
        if self.cache:
            self.cache.discard(file.key)

    def start(self, file: File, length: int) -> bytes:
        """The start of a file, without fetching the rest. No hash covers it, so a copy is always checked."""
        if self.cache and self.has(file):
            with contextlib.suppress(OSError, CacheFull), self._entry(self.cache, file, None) as entry:
                return entry.read(length)
        source = file.forms[0].location
        key = f"first {length} of {file.key} at {source.key}"
        return fetch_once(self.cache, key, self._since, source, file.version, lambda: file.start(length))[0]

    def _entry(self, cache: Cache, file: File, lease: float | None) -> Entry:
        source = file.forms[0].location

        def write(out: BinaryIO) -> str:
            def copy() -> str:
                if out.tell():
                    out.truncate(out.seek(0))
                return file.copy_to(out.write)

            return source.store.with_retries(copy)

        def make() -> Entry:
            return cache.store(file.key, file.size, write, lease)

        return current_entry(cache, file.key, 0 if file.is_hashed else self._since, source, file.version, make)
