"""Telling whether an MDS shard is the one that its index listed when the dataset was opened.

An index gives sizes, which rows of one length make equal in every edition of a corpus. So opening also notes the
shards' versions, unless their hashes will be checked anyway. Where there are too many to note, a shard counts as the
same if it is older than the opening, and the index has not changed by the time that the shard is first read.
"""

from __future__ import annotations

import contextlib
import os
import time
from functools import partial

import numpy as np

from feedline.order.keys import digest
from feedline.storage.cache import Cache
from feedline.storage.faults import Denied, Missing, file_changed
from feedline.storage.listing import ask_store
from feedline.storage.stores.base import Listing, Location, Stat
from feedline.storage.stores.changes import require_version
from feedline.storage.stores.local import stat_of
from feedline.storage.threads import in_parallel

_MOST_NOTED = 1 << 14  # files, on a disk or in a listing
_MOST_ASKED = 64  # files, where each takes a request


class ShardVersions:
    """The versions of the files of one MDS folder.

    Args:
        index: Where the index is.
        index_version: Its version when it was read.
        names: All files that the index lists, or None if there are too many to note now.
        needs_noting: False if every read of a shard will be checked against its hash.
        part: What tells these shards from the index's others, if a snapshot has chosen only some.
    """

    def __init__(
        self,
        index: Location,
        index_version: Stat,
        names: list[str] | None,
        needs_noting: bool,
        cache: Cache | None,
        part: str = "",
    ) -> None:
        self._index, self._index_version, self._cache = index, index_version, cache
        self._folder, self._opened_at = index / "..", time.time()
        self._tag = index_version.lasting_tag + part
        self.identity = f"{index.key} {index_version.size} {self._tag}"
        self.needs_noting = needs_noting
        self.noted = self._look_up(names, _MOST_ASKED) if names and needs_noting else {}
        self._seen: dict[str, Stat] = {}  # of files that were not noted, from their first read

    @staticmethod
    def can_note(count: int) -> bool:
        """Returns whether the versions of this many files are noted on opening."""
        return count <= _MOST_NOTED

    def require_same(self, name: str, found: Stat) -> None:
        """Raises a fault unless a file of this version is the one that the index meant on opening."""
        if found == (known := self.noted.get(name) or self._seen.get(name)):
            return
        url = (self._folder / name).url
        if known:
            require_version(url, found, known)
            return
        try:
            require_version(self._index.url, self._index.stat(), self._index_version)
        except Missing:
            raise file_changed(self._index.url) from None
        if not self.noted:  # else it was missing on opening, and has arrived since
            self._require_older(url, found)
        self._seen[name] = found

    def digest(self, names: list[str]) -> str:
        """Returns a digest of the versions of all files, which are looked up now if they were not noted."""
        versions = self.noted
        if not versions:
            versions = self._look_up(names, len(names))
            for name, found in versions.items():
                self._require_older((self._folder / name).url, found)
        return digest(
            "\n".join(f"{name} {found.size} {found.lasting_tag}" for name, found in versions.items()), size=16
        )

    def oldest_and_newest(self) -> list[str]:
        """Returns the noted files that were written first and last. A sync that stopped half-way has left one wrong."""
        names = list(self.noted)
        times = np.array([self._folder.store.modified_at(found) for found in self.noted.values()])
        return [names[times.argmin()], names[len(names) - 1 - times[::-1].argmax()]] if names else []

    def _require_older(self, url: str, found: Stat) -> None:
        """A time in the future says only that the writer's clock was wrong."""
        modified_at = self._folder.store.modified_at
        if max(self._opened_at, modified_at(self._index_version)) < modified_at(found) <= time.time():
            raise file_changed(url)

    def _look_up(self, names: list[str], most_requests: int) -> dict[str, Stat]:
        """Returns the versions of those files that exist, or of none if that takes too many requests."""
        if not self._folder.store.is_local:
            question = f"shards of {self._tag}, by {min(most_requests, len(names))} requests, in"
            listing = ask_store(question, self._folder, self._cache, partial(self._ask, names, most_requests))
            return {name: Stat(size, tag) for name, size, tag in listing}
        found, prefix = {}, f"{self._folder.path}/"
        for name in names:
            try:  # noqa: SIM105  (a context manager would double the time)
                found[name] = stat_of(os.stat(prefix + name))
            except OSError:
                pass
        return found

    def _ask(self, names: list[str], most_requests: int) -> Listing:
        """Lists the folder, or else asks for each file, since HTTP cannot list and a bucket's policy may forbid it."""
        store, wanted = self._folder.store, set(names)
        with contextlib.suppress(Denied, Missing):
            if listing := [file for file in store.files(self._folder.path) if file[0] in wanted]:
                return listing

        def ask(name: str) -> Listing:
            with contextlib.suppress(Denied, Missing):  # whoever reads it gets the error
                return [(name, *(self._folder / name).stat())]
            return []

        return [file for found in in_parallel(ask, names) for file in found] if len(names) <= most_requests else []
