"""Keeping a cache folder within its limit, among processes that share nothing but the folder.

An entry's mtime says how much it is wanted. A time in the past is its last use. A time in the future is a
lease: some loader will read it, and sooner than those with later leases. A killed loader's leases run out.
"""

import contextlib
import fcntl
import os
import re
import shutil
import time
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from feedline._locks import ProcessLock
from feedline.storage.flocks import locked

_OURS = re.compile(r"[0-9a-f]{32}(?:\.npy)?(?:(?P<lock>\.lock)|\.[0-9a-f]+\.(?P<reserved>\d+)\.part)?")
_LEDGER = "usage"
_MOST_SPARE = 1 << 16
_FULL_FOR = 0.2  # seconds for which read-ahead takes a full cache to be still full
_ABANDONED_AFTER = 60.0  # seconds with no heartbeat, where locks cannot tell


class CacheFull(Exception):
    """An entry does not fit in the cache."""


class _Entry(NamedTuple):
    mtime: float
    size: int
    path: str


class Quota:
    """The ledger file holds a running total, and spare entries are remembered, so the folder is seldom listed."""

    def __init__(self, folder: str, limit: int | None) -> None:
        self._folder, self._given = folder, limit
        self._ledger_path = os.path.join(folder, _LEDGER)
        self._limit: int | None = None
        self._until_listing = 0  # bytes; the ledger drifts, most of all where locks do not exclude
        # Entries that had no lease at a time, longest unused first.
        self._spare: deque[tuple[float, str]] = deque(maxlen=_MOST_SPARE)
        self._full_until = 0.0
        self._lock = ProcessLock()

    @property
    def limit(self) -> int:
        if self._limit is None:
            # A given limit is taken as it is until the first write, which lists the folder anyway.
            self._limit = self._limit_beside(self.survey()[1]) if self._given is None else self._given
        return self._limit

    @contextlib.contextmanager
    def reserving(self, size: int, urgent: bool) -> Iterator[bool]:
        """Makes room, for the caller to create a part file within. Only `urgent` needs evict leased entries.

        Yields whether the limit is passed all the same, because downloads in progress alone fill it.
        """
        with self._lock, locked(self._ledger_path, remove=False) as ledger:
            used = _read_total(ledger)
            if not used or self._until_listing < size:
                used = self._relist()
            used = self._evict_for(size, used, urgent)
            refused = used + size > self.limit and not urgent
            _write_total(ledger, used if refused else used + size)
            if refused:
                raise CacheFull("it is full of files that are needed sooner")
            self._until_listing -= size
            yield used + size > self.limit

    def trim(self) -> None:
        """Brings the folder back within its limit."""
        with contextlib.suppress(OSError), self.reserving(0, urgent=True):
            pass

    def note_spare(self, path: str) -> None:
        """Notes an entry that this process no longer wants, which can then be evicted without a listing."""
        self._spare.append((time.time(), path))

    def recount(self) -> None:
        """After a failed write: the disk may have less space than it had."""
        self._until_listing = 0

    def survey(self) -> tuple[list[_Entry], int]:
        """The entries, and the bytes taken or reserved. It changes nothing."""
        return self._list(tidy=False)

    def prune(self, goal: int, unused_since: float, spare_until: float) -> list[_Entry]:
        """Removes entries, longest unused first, that are unused since a time or take the folder past `goal` bytes.

        Those with a lease beyond `spare_until` stay, and so do downloads in progress.
        """
        if not os.path.isdir(self._folder):
            return []
        removed = []
        with self._lock, locked(self._ledger_path, remove=False) as ledger:
            used = self._relist()
            for entry in sorted(self.survey()[0]):
                if entry.mtime <= spare_until and (used > goal or entry.mtime < unused_since):
                    used -= _remove(entry)
                    if not os.path.lexists(entry.path):
                        removed.append(entry)
            _write_total(ledger, max(used, 0))
        return removed

    def _evict_for(self, size: int, used: int, urgent: bool) -> int:
        """Evicts the spare entries known, then those that a listing finds, then leased ones. Returns the bytes used."""
        if size > self.limit:
            raise CacheFull(f"it has room for {self.limit:,} bytes, and one file takes {size:,}")
        used = self._evict_spare(used, self.limit - size)
        if used + size > self.limit and (urgent or time.monotonic() > self._full_until):
            used = self._evict_spare(self._relist(), self.limit - size)
            self._full_until = time.monotonic() + _FULL_FOR if used + size > self.limit else 0.0
        if urgent and used + size > self.limit:
            leased = sorted(self.survey()[0])
            while leased and used + size > self.limit:
                used -= _remove(leased.pop())
        return used

    def _evict_spare(self, used: int, goal: int) -> int:
        while used > goal and self._spare:
            with contextlib.suppress(OSError):
                spare_at, path = self._spare.popleft()
                status = os.lstat(path)
                if status.st_mtime <= spare_at:  # nobody has used or leased it since
                    used -= _remove(_Entry(status.st_mtime, status.st_size, path))
        return max(used, 0)

    def _relist(self) -> int:
        """Works out the limit and the spare entries again. Returns the bytes used."""
        locks_exclude = _is_locked(self._ledger_path)  # we hold it
        entries, used = self._list(tidy=True, locks_exclude=locks_exclude)
        self._limit = self._limit_beside(used)
        self._until_listing = self._limit // (2 if locks_exclude else 16)
        now = time.time()
        spare = [(now, entry.path) for entry in sorted(entries) if entry.mtime <= now]
        self._spare = deque(spare[:_MOST_SPARE], _MOST_SPARE)
        return used

    def _limit_beside(self, used: int) -> int:
        """The given limit, or half of the space open to the cache; never the last of the disk."""
        folder = self._folder
        while not os.path.exists(folder):
            folder = os.path.dirname(folder)
        space = used + shutil.disk_usage(folder).free
        return space // 2 if self._given is None else min(self._given, space - space // 32)

    def _list(self, tidy: bool, locks_exclude: bool = False) -> tuple[list[_Entry], int]:
        """The entries, and the bytes taken or reserved. `tidy` removes what killed processes have left."""
        entries, reserved = [], 0
        with contextlib.suppress(OSError), os.scandir(self._folder) as listing:
            for file in listing:
                if not (ours := _OURS.fullmatch(file.name)):
                    continue
                if not (ours["lock"] or ours["reserved"]):
                    with contextlib.suppress(OSError):
                        status = file.stat(follow_symlinks=False)
                        entries.append(_Entry(status.st_mtime, status.st_size, file.path))
                elif not (tidy and _remove_if_abandoned(file.path, locks_exclude)):
                    reserved += int(ours["reserved"] or 0)
        return entries, reserved + sum(entry.size for entry in entries)


def _read_total(ledger: int | None) -> int:
    return 0 if ledger is None else int.from_bytes(os.pread(ledger, 8, 0), "little")


def _write_total(ledger: int | None, used: int) -> None:
    if ledger is not None:
        os.pwrite(ledger, used.to_bytes(8, "little"), 0)


def _remove(entry: _Entry) -> int:
    try:
        os.unlink(entry.path)
    except OSError:  # gone already, or another user's
        return 0
    return entry.size


def _remove_if_abandoned(path: str, locks_exclude: bool) -> bool:
    """A wrong guess costs its owner an entry, never a row: the owner reads through its own descriptor."""
    with contextlib.suppress(OSError):  # if it is gone, it has become an entry that this listing does not have
        if (locks_exclude and not _is_locked(path)) or time.time() - os.stat(path).st_mtime > _ABANDONED_AFTER:
            os.unlink(path)
            return True
    return False


def _is_locked(path: str) -> bool:
    try:
        with open(path, "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    return False
