"""The node cache: files fetched or derived from data, shared by ranks and by unrelated jobs.

An entry appears whole, by atomic rename, and is read through a descriptor. So results are right whether or
not locks work, and whatever happens to the folder meanwhile.
"""

import contextlib
import fcntl
import functools
import os
import re
import struct
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, Literal

from feedline._checks import check_int
from feedline.errors import ConfigError
from feedline.order.keys import digest
from feedline.storage import flocks
from feedline.storage.quota import Quota

CacheOption = str | os.PathLike[str] | Literal[False] | None

_FOLDER = "entries-v1"
_TRAILER = struct.Struct("<d32sQ8s")  # when it was last known to be current, its version, its size, _MAGIC
TRAILER_SIZE = _TRAILER.size
_BUFFER = 8192  # naming it saves a system call, and each of those is a turn at the GIL
_TRY_AGAIN_AFTER = 60.0
_MAGIC = b"feedline"
_SIZE = re.compile(r"(\d+(?:\.\d+)?) *(?:([kmgtp])(i?))?b?", re.IGNORECASE)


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

    def __enter__(self) -> "Entry":
        return self

    def __exit__(self, *exception: object) -> None:
        self.file.close()


class Cache:
    def __init__(self, root: str, limit: int | None, chosen: bool) -> None:
        self._settings = root, limit, chosen
        self.folder = os.path.join(root, _FOLDER)
        self.chosen = chosen  # by the user, who then expects to find it used
        self.quota = Quota(self.folder, limit)
        self._failed_at: float | None = None

    @property
    def is_failing(self) -> bool:
        """Whether a write has failed lately."""
        return self._failed_at is not None and time.monotonic() - self._failed_at < _TRY_AGAIN_AFTER

    def open(self, key: str) -> Entry | None:
        """None if the entry is absent or incomplete."""
        try:
            file = open(self._path(key), "rb", _BUFFER)  # noqa: SIM115
        except OSError:
            return None
        with contextlib.suppress(OSError, struct.error, UnicodeError):
            end = os.fstat(file.fileno()).st_size - TRAILER_SIZE
            checked_at, version, size, magic = _TRAILER.unpack(os.pread(file.fileno(), TRAILER_SIZE, end))
            if (size, magic) == (end, _MAGIC):
                return Entry(file, checked_at, version.decode(), size)
        file.close()
        return None

    @contextlib.contextmanager
    def locked(self, key: str) -> Iterator[None]:
        """Held while an entry is checked or made, so that a node does that once."""
        with flocks.locked(f"{self._path(key)}.lock"):
            yield

    def claimed(self, key: str) -> contextlib.AbstractContextManager[bool]:
        """For sharing out work among processes: it yields False, at once, if another has claimed the key."""
        return flocks.claimed(os.path.join(self.folder, f"{digest('claim', key, size=16)}.lock"))

    def store(self, key: str, size: int, write: Callable[[BinaryIO], str], lease: float | None = None) -> Entry:
        """Makes an entry of about `size` bytes. `write` returns its version. Raises CacheFull or OSError.

        With a `lease` it is fetched ahead of need, and may not displace other leased entries.
        """
        path, began, size = self._path(key), time.time(), size + TRAILER_SIZE
        partial = f"{path}.{os.urandom(6).hex()}.{size}.part"
        with self.quota.reserving(size, urgent=lease is None) as overdrawn:
            file = open(partial, "x+b", _BUFFER)  # noqa: SIM115
            with contextlib.suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        try:
            with flocks.alive(file.fileno()):
                version = version_of(write(file))
                entry = Entry(file, began, version, file.tell())
                file.write(_TRAILER.pack(began, version.encode(), entry.size, _MAGIC))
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
        with contextlib.suppress(OSError), open(self._path(key), "r+b") as file:
            status = os.fstat(file.fileno())
            if os.path.samestat(status, os.fstat(entry.file.fileno())):
                os.pwrite(file.fileno(), struct.pack("<d", checked_at), entry.size)
                os.utime(file.fileno(), (status.st_atime, max(status.st_mtime, time.time())))

    def mark(self, key: str, time: float) -> None:
        """Sets an entry's lease, or its last use. `quota.py` explains."""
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
        """After a file could not be stored. The first time, it warns."""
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
        return _shared, self._settings


def version_of(text: str) -> str:
    """A version as an entry's trailer holds it."""
    return digest(text, size=16)


def find_cache(folder: CacheOption = None, limit: int | str | None = None) -> Cache | None:
    """The cache that `cache=` names, else FEEDLINE_CACHE, else the platform's cache folder."""
    if folder is False:
        return None
    if folder is not None and not isinstance(folder, str | os.PathLike):
        raise ConfigError(f"cache must be a folder, None for the default, or False for none, not {folder!r}.")
    home = "~/Library/Caches" if sys.platform == "darwin" else os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    chosen = os.fspath(folder or os.environ.get("FEEDLINE_CACHE", ""))
    if "://" in chosen:
        raise ConfigError("cache must be a local folder, not a URL.")
    root = os.path.abspath(os.path.expanduser(chosen or os.path.join(home, "feedline")))
    if limit is None:
        limit = os.environ.get("FEEDLINE_CACHE_LIMIT") or None
    return _shared(root, None if limit is None else in_bytes(limit), bool(chosen))


@functools.cache
def _shared(root: str, limit: int | None, chosen: bool) -> Cache:
    return Cache(root, limit, chosen)


def in_bytes(limit: int | str) -> int:
    if isinstance(limit, str):
        if not (parts := _SIZE.fullmatch(limit.strip())):
            raise ConfigError(f"cache_limit must be a number of bytes, or a size such as '200GB', not {limit!r}.")
        number, prefix, binary = parts.groups()
        power = "kmgtp".index(prefix.lower()) + 1 if prefix else 0
        limit = int(float(number) * (1024 if binary else 1000) ** power)
    return check_int("cache_limit", limit, 1)
