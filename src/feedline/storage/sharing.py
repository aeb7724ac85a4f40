"""Scans that nodes share, in a folder that all of them mount or in a bucket.

A bucket stands behind the node's own folder of scans. Each entry is copied to the bucket when it is stored, and from it
when it is first opened. A lock is an object that only one node can create. As elsewhere, locks only save work.
"""

import contextlib
import os
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO, TypeVar

from feedline._locks import ProcessLock
from feedline.errors import ConfigError, printable
from feedline.storage.cache import Cache, CacheFull, Entry, find_cache, whole_size
from feedline.storage.faults import FileFault, Garbled, Missing, Unreachable
from feedline.storage.stores import connect
from feedline.storage.stores.base import Location
from feedline.storage.threads import in_parallel, pause

T = TypeVar("T")

Logins = Mapping[str, Mapping[str, Any]]
"""The `storage_options` for each kind of bucket. Scans use those of their data, if both are in the same kind."""

_BUCKETS = {"s3": "s3", "s3a": "s3", "gs": "gs", "gcs": "gs", "az": "az", "azure": "az", "abfs": "az", "abfss": "az"}
_FOLDER = "_scans-v1"  # hidden, so that it is never taken for data
_HEARTBEAT, _ABANDONED_AFTER = 5.0, 30.0  # seconds
_LONGEST_POLL = 2.0
_LISTINGS_APART = 10  # times as long as one takes


def with_shared_scans(node: Cache | None, place: Any, logins: Logins) -> Cache | None:
    """Returns a node's cache, with its scans in the place that `scans=` names, else FEEDLINE_SCANS, else its own."""
    if node is None and place is not None:
        raise ConfigError("scans= needs the node's cache, and cache=False turns that off. Pass only one.")
    place = os.environ.get("FEEDLINE_SCANS") or None if place is None else place
    return node if node is None or place is None else node.sharing(find_scans(place, node, logins))


def logins_for(path: Any, storage_options: Mapping[str, Any] | None) -> Logins:
    """Returns the options with which data is opened, for the kind of bucket that it is in, if any."""
    paths = path if isinstance(path, list | tuple) else [path]
    kinds = {_kind_of(each) for each in paths if isinstance(each, str) and "://" in each}
    # Local data has no use for options, so any that are given are meant for the scans.
    return {kind: storage_options for kind in kinds or _BUCKETS.values() if kind and storage_options}


def find_scans(place: Any, node: Cache | None, logins: Logins) -> Cache:
    """Returns the scans in a folder, or in a bucket if `place` is a URL. Copies of those go in the `node`'s cache."""
    if not (isinstance(place, str) and "://" in place):
        if not isinstance(place, str | os.PathLike) or not (cache := find_cache(place)):
            raise ConfigError(f"Scans are kept in a folder, or at the URL of a bucket, not in {place!r}.")
        return cache.scans
    if not (kind := _kind_of(place)):
        scheme = place.partition("://")[0]
        raise ConfigError(f"Scans cannot be kept at a {scheme}:// URL. Name a folder, or an s3://, gs:// or az:// URL.")
    node = node or find_cache()
    assert node
    location = connect(place, logins.get(kind, {})) / _FOLDER
    location.store.is_offline = node.is_offline
    return BucketScans(node.scans.root, location)


def _kind_of(url: str) -> str | None:
    return _BUCKETS.get(url.partition("://")[0].lower())


class BucketScans(Cache):
    """The scans in a bucket. If it cannot be written, they stay on the node, with a warning."""

    def __init__(self, root: str, location: Location) -> None:
        super().__init__(root, None, chosen=True, holds_scans=True)
        self._location = location
        self._store: Any = location.store  # a CloudStore, which costs import time
        self._listed: set[str] = set()
        self._list_again_at, self._listing = 0.0, ProcessLock()
        self._is_down = location.store.is_offline
        self._is_read_only = False

    @property
    def place(self) -> str:
        return self._location.url

    def open(self, key: str) -> Entry | None:
        if entry := super().open(key):
            return entry
        with super().locked(f"download of {key}"):
            return super().open(key) or self._download(key)

    def latest(self, key: str) -> Entry | None:
        return self._download(key) or super().open(key)

    def store(self, key: str, size: int, write: Callable[[BinaryIO], str], lease: float | None = None) -> Entry:
        entry = super().store(key, size, write, lease)
        self._write(lambda: self._store.upload(self._object(key), self._path(key)))
        return entry

    def has(self, key: str) -> bool:
        """It may miss what another node has stored in the last moments."""
        if super().has(key):
            return True
        with self._listing:
            if (began := time.monotonic()) >= self._list_again_at:
                self._listed = {name for name, _, _ in self._ask(lambda: self._store.files(self._location.path)) or ()}
                self._list_again_at = time.monotonic() + max(_LISTINGS_APART * (time.monotonic() - began), 1)
        return os.path.basename(self._object(key)) in self._listed

    def fetch(self, keys: Sequence[str]) -> None:
        def download(key: str) -> None:
            if entry := self.open(key):
                entry.file.close()

        in_parallel(download, [key for key in keys if not Cache.has(self, key)])

    def discard(self, key: str) -> None:
        super().discard(key)
        self._write(lambda: self._store.delete(self._object(key)))

    @contextlib.contextmanager
    def claimed(self, key: str) -> Iterator[bool]:
        with super().claimed(key) as is_ours, contextlib.ExitStack() as stack:
            if is_ours := is_ours and self._take(key):
                stack.enter_context(self._holding(key))
            yield is_ours

    @contextlib.contextmanager
    def locked(self, key: str) -> Iterator[None]:
        """It also stops waiting once the entry is there, so that nodes do not queue up to learn that."""
        with super().locked(key), self._holding(key) if self._wait_for(key) else contextlib.nullcontext():
            yield

    def _wait_for(self, key: str) -> bool:
        """Returns True once this node has the lock, or False once the entry exists."""
        lock, wait, last_tag, last_change = self._lock_of(key), 0.02, "", time.monotonic()
        while not (super().has(key) or self._ask(lambda: self._store.stat(self._object(key)))):
            if self._take(key):
                return True
            if held := self._ask(lambda: self._store.stat(lock)):
                if held.tag != last_tag:
                    last_tag, last_change = held.tag, time.monotonic()
                idle = max(time.monotonic() - last_change, time.time() - self._store.modified_at(held))
                if idle > _ABANDONED_AFTER:
                    return True
            elif time.monotonic() - last_change > _ABANDONED_AFTER:  # a store that will not show its lock
                return True
            pause(wait)
            wait = min(1.5 * wait, _LONGEST_POLL)
        return False

    def _take(self, key: str) -> bool:
        return self._write(lambda: self._store.put(self._lock_of(key), os.urandom(8), replaces=False)) is not False

    @contextlib.contextmanager
    def _holding(self, key: str) -> Iterator[None]:
        """Keeps rewriting a lock, which tells other nodes that this one is still at work, and then deletes it."""
        lock, done = self._lock_of(key), threading.Event()

        def beat() -> None:
            while not done.wait(_HEARTBEAT):
                self._write(lambda: self._store.put(lock, os.urandom(8), replaces=True))

        (thread := threading.Thread(target=beat, name="feedline-heartbeat", daemon=True)).start()
        try:
            yield
        finally:
            done.set()
            thread.join()
            self._write(lambda: self._store.delete(lock))

    def _download(self, key: str) -> Entry | None:
        def download() -> Entry:
            found, chunks = self._store.get(self._object(key))

            def write(file: BinaryIO) -> str:
                file.writelines(chunks)
                file.flush()
                if (size := whole_size(file)) is None:
                    raise Garbled(self.place, "an entry does not match its checksum")
                file.truncate(file.seek(size))
                return ""

            return Cache.store(self, key, found.size, write)

        try:
            return self._ask(download)
        except (OSError, CacheFull) as error:
            self.complain(error)
            return None

    def _ask(self, request: Callable[[], T]) -> T | None:
        """Returns the answer to a request, or None if there is none. All that is missing can be computed."""
        try:
            return None if self._is_down else self._location.store.with_retries(request, self.place)
        except Unreachable as fault:
            self._give_up(fault)
        except FileFault:  # a store may also deny what is only missing
            pass
        return None

    def _write(self, request: Callable[[], T]) -> T | None:
        try:
            is_barred = self._is_down or self._is_read_only
            return None if is_barred else self._location.store.with_retries(request, self.place)
        except FileFault as fault:
            self._give_up(fault)
        return None

    def _give_up(self, fault: FileFault) -> None:
        self._is_down = self._is_down or isinstance(fault, Unreachable)
        if not self._is_read_only:
            self._is_read_only = True
            cause = "there is no such bucket" if isinstance(fault, Missing) else fault
            warnings.warn(
                f"Scans cannot be written to {printable(self.place)} ({cause}), so each node makes those that it "
                "lacks by itself. Check the URL and the credentials.",
                stacklevel=2,
            )

    def _path(self, key: str) -> str:
        """The node's copy is this bucket's alone, or one that another bucket had would never reach this one."""
        return super()._path(f"{self._location.key} {key}")

    def _object(self, key: str) -> str:
        return (self._location / os.path.basename(super()._path(key))).path

    def _lock_of(self, key: str) -> str:
        return f"{self._object(key)}.lock"

    def __reduce__(self) -> tuple[Any, ...]:
        return BucketScans, (self.root, self._location)
