"""The node cache: files fetched or derived from data, shared by ranks and by unrelated jobs.

An entry appears whole, by atomic rename, and is read through a descriptor. So results are right whether or
not locks work, and whatever happens to the folder meanwhile.

A power cut can leave a renamed file without some of its pages, so an entry ends with a checksum. A small entry is
checked whenever it is opened. A large one is checked once after each start of the machine, unless it was flushed.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import os
import re
import shutil
import struct
import sys
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, BinaryIO, Literal, NamedTuple

from feedline._checks import check_int, refuse_url_as_path
from feedline._locks import ProcessLock
from feedline.errors import ConfigError
from feedline.order.keys import digest
from feedline.storage.locks import alive, claimed, locked
from feedline.storage.permissions import close_to_others, open_private

CacheOption = str | os.PathLike[str] | Literal[False] | None

_FOLDER = "entries-v1"
_SCANS = "scans"
# When it was last known to be current, the boot in which it was last known to be whole, its version, checksum and size.
_TRAILER = struct.Struct("<d16s32sQQ8s")
_BOOT_OFFSET = 8
_FLUSHED = bytes(16)  # in place of a boot
_ALWAYS_CHECKED = 4 << 20  # bytes
TRAILER_SIZE = _TRAILER.size
_BUFFER = 8192  # naming it saves a system call, and each of those is a turn at the GIL
_TRY_AGAIN_AFTER = 60.0
_MAGIC = b"feedlin2"
_SIZE = re.compile(r"(\d+(?:\.\d+)?) *(?:([kmgtp])(i?))?b?", re.IGNORECASE)

_OURS = re.compile(r"[0-9a-f]{32}(?:\.npy)?(?:(?P<lock>\.lock)|\.[0-9a-f]+\.(?P<reserved>\d+)\.part)?")
_LEDGER = "usage"
_MOST_SPARE = 1 << 16
_FULL_FOR = 0.2  # seconds for which read-ahead takes a full cache to be still full
_ABANDONED_AFTER = 60.0  # seconds with no heartbeat, where locks cannot tell


def find_cache(folder: CacheOption = None, limit: int | str | None = None, offline: bool | None = None) -> Cache | None:
    """Returns the cache that `cache=` names, else FEEDLINE_CACHE, else the platform's cache folder."""
    if not isinstance(offline, bool | None):
        raise ConfigError(f"offline must be True or False, not {offline!r}.")
    if folder is False:
        if offline:
            raise ConfigError("offline=True reads from the cache alone, and cache=False turns that off. Pass only one.")
        return None
    if folder is not None and not isinstance(folder, str | os.PathLike):
        raise ConfigError(f"cache must be a folder, None for the default, or False for none, not {folder!r}.")
    home = "~/Library/Caches" if sys.platform == "darwin" else os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    chosen = os.fspath(folder or os.environ.get("FEEDLINE_CACHE", ""))
    if "://" in chosen:
        raise ConfigError("cache must be a local folder, not a URL.")
    refuse_url_as_path(chosen)
    root = os.path.abspath(os.path.expanduser(chosen or os.path.join(home, "feedline")))
    if limit is None:
        limit = os.environ.get("FEEDLINE_CACHE_LIMIT") or None
    if offline is None:
        offline = os.environ.get("FEEDLINE_OFFLINE", "").lower() in ("1", "true", "yes")
    return _shared(root, None if limit is None else in_bytes(limit), bool(chosen), False, offline)


class Cache:
    """A folder of entries, each a file that is named by a hash of its key."""

    def __init__(
        self, root: str, limit: int | None, chosen: bool, holds_scans: bool = False, is_offline: bool = False
    ) -> None:
        self.root, self._limit, self._holds_scans = root, limit, holds_scans
        self.folder = os.path.join(root, _FOLDER)
        self.chosen = chosen  # by the user, who then expects to find it used
        self.is_offline = is_offline  # whether its copies are used without asking their stores
        self.shared: Cache | None = None  # where scans are kept in place of `scans`, for all nodes
        self.quota = Quota(self.folder, limit)
        close_to_others(self.folder)
        close_to_others(os.path.join(root, _SCANS))
        self._failed_at: float | None = None

    @property
    def scans(self) -> Cache:
        """The cache for what took a pass over the data. It has a limit of its own, so downloads never evict those."""
        return self if self._holds_scans else _shared(os.path.join(self.root, _SCANS), None, self.chosen, True, False)

    @property
    def place(self) -> str:
        """Where the entries are, for people to read."""
        return self.folder

    def sharing(self, scans: Cache) -> Cache:
        """Returns this cache with its scans kept elsewhere."""
        cache = Cache(self.root, self._limit, self.chosen, self._holds_scans, self.is_offline)
        cache.quota, cache.shared = self.quota, scans
        return cache

    @property
    def is_failing(self) -> bool:
        """Whether a write has failed lately."""
        return self._failed_at is not None and time.monotonic() - self._failed_at < _TRY_AGAIN_AFTER

    def open(self, key: str) -> Entry | None:
        """Opens an entry, or returns None if it is absent or damaged."""
        try:
            file = open(self._path(key), "rb", _BUFFER)  # noqa: SIM115
        except OSError:
            return None
        with contextlib.suppress(OSError, struct.error, UnicodeError):
            end = os.fstat(file.fileno()).st_size - TRAILER_SIZE
            checked_at, boot, version, checksum, size, magic = _TRAILER.unpack(
                os.pread(file.fileno(), TRAILER_SIZE, end)
            )
            if (size, magic) == (end, _MAGIC):
                entry, is_large = Entry(file, checked_at, version.decode(), size), size > _ALWAYS_CHECKED
                if is_large and boot in (_FLUSHED, _this_boot()):
                    return entry
                if _checksum(file, size) == checksum:
                    if is_large:
                        self._amend(key, entry, _BOOT_OFFSET, _this_boot())
                    return entry
        file.close()
        return None

    def latest(self, key: str) -> Entry | None:
        """Opens an entry that other nodes may have stored again since this one last opened it."""
        return self.open(key)

    def fetch(self, keys: Sequence[str]) -> None:
        """Gets some entries ready to open, where that is quicker for many at once."""

    @contextlib.contextmanager
    def locked(self, key: str) -> Iterator[None]:
        """Locks a key while its entry is checked or made, so that a node does that once."""
        with locked(f"{self._path(key)}.lock"):
            yield

    def claimed(self, key: str) -> contextlib.AbstractContextManager[bool]:
        """Locks a key and yields True, or yields False at once if another process has the lock."""
        return claimed(f"{self._path(key)}.lock")

    def store(self, key: str, size: int, write: Callable[[BinaryIO], str], lease: float | None = None) -> Entry:
        """Makes an entry of about `size` bytes. `write` returns its version. Raises CacheFull or OSError.

        With a `lease` it is fetched ahead of need, and may not displace other leased entries.
        """
        path, began, size = self._path(key), time.time(), size + TRAILER_SIZE
        partial = f"{path}.{os.urandom(6).hex()}.{size}.part"
        with self.quota.reserving(size, urgent=lease is None) as overdrawn:
            file = open(partial, "x+b", _BUFFER, opener=open_private)  # noqa: SIM115
            with contextlib.suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        try:
            with alive(file.fileno()):
                version = version_of(write(file))
                entry = Entry(file, began, version, file.tell())
                file.flush()
                boot = _FLUSHED if self._holds_scans else _this_boot()  # nodes may share scans, and each has its boot
                if boot == _FLUSHED and entry.size > _ALWAYS_CHECKED:
                    os.fsync(file.fileno())
                file.write(
                    _TRAILER.pack(began, boot, version.encode(), _checksum(file, entry.size), entry.size, _MAGIC)
                )
                file.flush()
            with contextlib.suppress(FileNotFoundError):  # the folder was cleared; the descriptor still serves
                if lease:
                    os.utime(file.fileno(), (lease, lease))
                os.replace(partial, path)
            if overdrawn:
                self.quota.trim()
            return entry
        except BaseException:
            self.quota.recount()
            with contextlib.suppress(OSError):
                os.unlink(partial)
            with contextlib.suppress(OSError):
                file.close()
            raise

    def confirm(self, key: str, entry: Entry, checked_at: float) -> None:
        """Records that an entry was current at a time, which spares the node's other processes from asking."""
        self._amend(key, entry, 0, struct.pack("<d", checked_at))

    def _amend(self, key: str, entry: Entry, offset: int, field: bytes) -> None:
        """Writes a field of an entry's trailer, and keeps its lease."""
        with contextlib.suppress(OSError), open(self._path(key), "r+b") as file:
            status = os.fstat(file.fileno())
            if os.path.samestat(status, os.fstat(entry.file.fileno())):
                os.pwrite(file.fileno(), field, entry.size + offset)
                os.utime(file.fileno(), (status.st_atime, max(status.st_mtime, time.time())))

    def mark(self, key: str, time: float) -> None:
        """Sets an entry's lease, or the time of its last use. `Quota` explains both."""
        with contextlib.suppress(OSError):
            os.utime(self._path(key), (time, time))

    def release(self, key: str) -> None:
        """Ends an entry's lease, so that it may be evicted."""
        self.mark(key, time.time())
        self.quota.note_spare(self._path(key))

    def has(self, key: str) -> bool:
        return os.path.exists(self._path(key))

    def discard(self, key: str) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self._path(key))

    def complain(self, error: Exception) -> None:
        """Notes that a file could not be stored, and warns the first time."""
        first_time, self._failed_at = self._failed_at is None, time.monotonic()
        if first_time:
            warnings.warn(
                f"The cache {self.folder} cannot be written ({getattr(error, 'strerror', None) or error}), so each "
                "process keeps its own copies in memory. Choose another with cache= or cache_limit=.",
                stacklevel=2,
            )

    def _path(self, key: str) -> str:
        return os.path.join(self.folder, digest(key, size=16) + (".npy" if key.endswith(".npy") else ""))

    def __reduce__(self) -> tuple[Any, ...]:
        own = self.root, self._limit, self.chosen, self._holds_scans, self.is_offline
        return (Cache.sharing, (_shared(*own), self.shared)) if self.shared else (_shared, own)


class Entry:
    """An open entry: `size` bytes of contents, and then a trailer."""

    def __init__(self, file: BinaryIO, checked_at: float, version: str, size: int) -> None:
        self.file, self.checked_at, self.version, self.size = file, checked_at, version, size

    def read(self, most: int = sys.maxsize) -> bytes:
        self.file.seek(0)
        return self.file.read(min(self.size, most))

    def keep_until(self, lease: float) -> None:
        """Notes a use, or a lease, without shortening another's."""
        with contextlib.suppress(OSError):
            if os.fstat(self.file.fileno()).st_mtime < lease:
                os.utime(self.file.fileno(), (lease, lease))

    def __enter__(self) -> Entry:
        return self

    def __exit__(self, *exception: object) -> None:
        self.file.close()


def version_of(text: str) -> str:
    """Returns a version as an entry's trailer holds it."""
    return digest(text, size=16)


def whole_size(file: BinaryIO) -> int | None:
    """Returns the size of the contents in a copy of an entry's file, or None if it is damaged."""
    if (end := os.fstat(file.fileno()).st_size - TRAILER_SIZE) < 0:
        return None
    *_, checksum, size, magic = _TRAILER.unpack(os.pread(file.fileno(), TRAILER_SIZE, end))
    return end if (size, magic) == (end, _MAGIC) and checksum == _checksum(file, end) else None


def _checksum(file: BinaryIO, size: int) -> int:
    import xxhash

    hasher = xxhash.xxh3_64()
    for start in range(0, size, _ALWAYS_CHECKED):
        hasher.update(os.pread(file.fileno(), min(_ALWAYS_CHECKED, size - start), start))
    return hasher.intdigest()


@functools.cache
def _this_boot() -> bytes:
    """Returns what Linux calls this start of the machine. Where that is unknown, large entries must be flushed."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            return bytes.fromhex(file.read().replace("-", ""))
    except (OSError, ValueError):
        return _FLUSHED


@functools.cache
def _shared(root: str, limit: int | None, chosen: bool, holds_scans: bool, is_offline: bool) -> Cache:
    return Cache(root, limit, chosen, holds_scans, is_offline)


def in_bytes(limit: int | str) -> int:
    if isinstance(limit, str):
        if not (parts := _SIZE.fullmatch(limit.strip())):
            raise ConfigError(f"cache_limit must be a number of bytes, or a size such as '200GB', not {limit!r}.")
        number, prefix, binary = parts.groups()
        power = "kmgtp".index(prefix.lower()) + 1 if prefix else 0
        limit = int(float(number) * (1024 if binary else 1000) ** power)
    return check_int("cache_limit", limit, 1)


# The size limit


class Quota:
    """Keeps a cache folder within its limit, among processes that share nothing but the folder.

    An entry's mtime says how much it is wanted. A time in the past is its last use. A time in the future is a lease:
    some loader will read it, and sooner than those with later leases. A killed loader's leases run out.

    A ledger file holds the running total, and entries without a lease are remembered, so the folder is seldom listed.
    """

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
        """Makes the next write list the folder again, since after a failed write the disk may have less space."""
        self._until_listing = 0

    def survey(self) -> tuple[list[ListedEntry], int]:
        """Returns the entries, and the bytes taken or reserved. It changes nothing."""
        return self._list(tidy=False)

    def prune(self, goal: int, unused_since: float, spare_until: float) -> list[ListedEntry]:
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
                    used -= _remove(ListedEntry(status.st_mtime, status.st_size, path))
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
        """Returns the given limit, or half of the space open to the cache; never the last of the disk."""
        folder = self._folder
        while not os.path.exists(folder):
            folder = os.path.dirname(folder)
        space = used + shutil.disk_usage(folder).free
        return space // 2 if self._given is None else min(self._given, space - space // 32)

    def _list(self, tidy: bool, locks_exclude: bool = False) -> tuple[list[ListedEntry], int]:
        """Returns the entries, and the bytes taken or reserved. `tidy` removes what killed processes have left."""
        entries, reserved = [], 0
        with contextlib.suppress(OSError), os.scandir(self._folder) as listing:
            for file in listing:
                if not (ours := _OURS.fullmatch(file.name)):
                    continue
                if not (ours["lock"] or ours["reserved"]):
                    with contextlib.suppress(OSError):
                        status = file.stat(follow_symlinks=False)
                        entries.append(ListedEntry(status.st_mtime, status.st_size, file.path))
                elif not (tidy and _remove_if_abandoned(file.path, locks_exclude)):
                    reserved += int(ours["reserved"] or 0)
        return entries, reserved + sum(entry.size for entry in entries)


class CacheFull(Exception):
    """An entry does not fit in the cache."""


class ListedEntry(NamedTuple):
    """An entry as a listing of the folder shows it."""

    mtime: float
    size: int
    path: str


def _read_total(ledger: int | None) -> int:
    return 0 if ledger is None else int.from_bytes(os.pread(ledger, 8, 0), "little")


def _write_total(ledger: int | None, used: int) -> None:
    if ledger is not None:
        os.pwrite(ledger, used.to_bytes(8, "little"), 0)


def _remove(entry: ListedEntry) -> int:
    try:
        os.unlink(entry.path)
    except OSError:  # gone already, or another user's
        return 0
    return entry.size


def _remove_if_abandoned(path: str, locks_exclude: bool) -> bool:
    """Removes a lock file or a partial download whose owner seems to have died.

    A wrong guess costs its owner an entry, never a row: the owner reads through its own descriptor.
    """
    with contextlib.suppress(OSError):  # if it is gone, it has become an entry that this listing does not have
        if time.time() - os.stat(path).st_mtime > _ABANDONED_AFTER:
            os.unlink(path)
            return True
        if locks_exclude:
            with open(path, "r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # held meanwhile, or its owner could take it just now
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
