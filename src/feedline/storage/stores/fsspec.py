"""URLs that obstore does not read, through fsspec."""

import os
import posixpath
from collections.abc import Callable, Iterator
from datetime import datetime
from typing import Any, TypeVar

from feedline._checks import require
from feedline._locks import ProcessLock
from feedline.errors import ConfigError
from feedline.order.keys import digest, digest_of_value
from feedline.storage.faults import Denied, FileFault, Missing, Unreachable
from feedline.storage.stores.base import Listing, Location, Span, Stat, unversioned, without_hidden
from feedline.storage.stores.changes import require_version
from feedline.storage.stores.remote import RemoteStore, scrubbed

T = TypeVar("T")

_VERSION_FIELDS = (
    *("ETag", "etag", "sha", "blob_id", "CRC"),
    *("mtime", "LastModified", "last_modified", "modify", "created"),
)
_lock = ProcessLock()  # for all stores, since fsspec shares filesystem objects between them


def connect_fsspec(url: str, options: dict[str, Any]) -> Location:
    require("fsspec", "fsspec", f"Reading {url.partition('://')[0]}:// URLs")
    store = FsspecStore(url, options)
    return Location(store, store.path)


def _stat(info: dict[str, Any]) -> Stat:
    """Returns a file's size and version from what fsspec tells of it.

    A filesystem may give one time as a datetime in `info`, and as a number in a listing.
    """
    values = [info[field] for field in _VERSION_FIELDS if info.get(field)]
    tag = " ".join(str(value.timestamp() if isinstance(value, datetime) else value) for value in values)
    return Stat(int(info["size"]), tag) if tag else unversioned(int(info["size"]))


class FsspecStore(RemoteStore):
    """Any filesystem of fsspec.

    `path` is the place in the filesystem that the URL names. `_pid` is the process that is connected, or 0.
    """

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        super().__init__(options)
        self._url, self._options, self._pid = url, options, 0
        try:
            self.path = self._connect()
        except Exception as error:
            reason = self._reason(error)
        else:
            first, chained, rest = scrubbed(url).partition("::")
            self._shown = first.rstrip("/").removesuffix(self.path.strip("/")).rstrip("/"), chained + rest
            self._identity = digest(url.replace(self.path.strip("/"), "", 1), digest_of_value(options))
            return
        raise ConfigError(f"fsspec cannot open {scrubbed(url)}: {reason}")

    def url(self, path: str) -> str:
        before, after = self._shown
        return f"{before}{'//' if before.endswith(':') else '/'}{path.lstrip('/')}{after}"

    def key(self, path: str) -> str:
        return f"{self.url(path)} at {self._identity}"

    def stat(self, path: str) -> Stat:
        def info(system: Any) -> Stat:
            system.invalidate_cache()
            if (found := system.info(path))["type"] == "directory":
                raise FileNotFoundError(path)
            return _stat(found)

        return self._attempt(path, info)

    def get(self, path: str, span: Span | None = None) -> tuple[Stat, Iterator[bytes]]:
        found = self.stat(path)
        start, end = span or (None, None)
        data = self._attempt(path, lambda system: system.cat_file(path, start=start, end=end))
        require_version(self.url(path), self.stat(path), found)  # the bytes do not come with their version
        return found, iter([data])

    def children(self, path: str) -> list[str]:
        def ls(system: Any) -> list[dict[str, Any]]:
            system.invalidate_cache()
            return list(system.ls(path, detail=True))

        inside = [info for info in self._attempt(path, ls) if info["name"].strip("/") != path.strip("/")]
        return [posixpath.basename(info["name"].rstrip("/")) + "/" * (info["type"] == "directory") for info in inside]

    def files(self, path: str) -> Listing:
        def find(system: Any) -> dict[str, Any]:
            system.invalidate_cache()
            return dict(system.find(path, detail=True))

        found = self._attempt(path, find).items()
        relative = ((name.lstrip("/")[len(path.lstrip("/")) :].lstrip("/"), info) for name, info in found)
        return without_hidden((name, *_stat(info)) for name, info in relative if name)

    def _connect(self) -> str:
        import fsspec.core

        self._system, path = fsspec.core.url_to_fs(self._url, **self._options)
        self._pid = os.getpid()
        return str(path).rstrip("/")

    def _attempt(self, path: str, action: Callable[[Any], T]) -> T:
        fault: FileFault
        try:
            with _lock:
                if self._pid != os.getpid():  # a connection must not be shared with a parent process
                    self._connect()
                if not self._system.async_impl:  # it may have one file or connection, such as a tar's
                    return action(self._system)
            return action(self._system)
        except (FileNotFoundError, NotADirectoryError, KeyError):
            fault = Missing(self.url(path), "the file is missing")
        except (PermissionError, IsADirectoryError, ValueError, TypeError, NotImplementedError) as error:
            fault = Denied(self.url(path), self._reason(error))
        except Exception as error:
            kind = Denied if getattr(error, "status", None) in (401, 403) else Unreachable
            fault, self._pid = kind(self.url(path), self._reason(error)), 0
        raise fault  # out here it has no context, which might hold a secret

    def _reason(self, error: Exception) -> str:
        password = self._url.partition("://")[2].partition("/")[0].rpartition("@")[0].partition(":")[2]
        return scrubbed(f"{type(error).__name__}: {error}", [self._options, password])

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_system": None, "_pid": 0}
