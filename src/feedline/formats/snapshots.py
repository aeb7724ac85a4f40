"""`fl.open(snapshot=, since=)`: keeping a run on the files that a growing corpus had at one time.

A snapshot lists files by their sizes and their paths within the data, so it holds wherever that is mounted. A digest
of a few bytes tells that data from other files with the same names and sizes.

Ranks that find no snapshot may each have listed other files. Each tries to create it, the file system lets only one
succeed, and all of them then read that one.
"""

import contextlib
import json
import os
import posixpath
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile
from typing import Any

import msgspec

from feedline._checks import refuse_url_as_path
from feedline.errors import ConfigError, DataError
from feedline.formats.source import common_path
from feedline.order.keys import digest
from feedline.storage.faults import FileFault, Missing, explained
from feedline.storage.listing import StoredFile, file_if_any
from feedline.storage.stores.base import Location

Sizes = Mapping[str, int]
"""Files by their URLs, in the order in which they are read."""

Probe = Callable[[str], str]
"""From the URL of a listed file to its `probe_of`."""

_PROBED_BYTES = 1 << 12


class _Snapshot(msgspec.Struct):
    folder: str  # where the files were
    files: dict[str, int]
    probe: str = ""  # of the first of them, which tells a copy from other data with the same names and sizes


class Snapshots:
    """This chooses the files that are in one snapshot, and not in an earlier one. Either may be None."""

    def __init__(self, snapshot: Any, since: Any) -> None:
        self._path, self._since = _local("snapshot", snapshot), _local("since", since)

    @property
    def is_made(self) -> bool:
        return os.path.lexists(self._path)

    def require_outside(self, locations: Sequence[Location]) -> None:
        for location in locations if self._path else ():
            if location.store.is_local and self._path.startswith(posixpath.join(location.path, "")):
                raise ConfigError(f"The snapshot {self._path} would lie among the data. Keep it with the checkpoints.")

    def files_among(self, listed: list[StoredFile]) -> list[StoredFile]:
        by_url = {file.url: file for file in listed}

        def size_of(url: str) -> int | None:
            """The rank that made the snapshot may have listed the folder after this one did."""
            location = listed[0].location / posixpath.relpath(url, listed[0].url)
            try:
                by_url[url] = StoredFile(location, *location.store.with_retries(location.stat))
            except Missing:
                return None
            except FileFault as fault:
                raise explained(fault) from fault
            return by_url[url].size

        sizes = {file.url: file.size for file in listed}
        return [by_url[url] for url in self.among(sizes, lambda url: probe_of(by_url[url].location), size_of)]

    def among(self, listed: Sizes, probe: Probe, size_of: Callable[[str], int | None] = lambda url: None) -> list[str]:
        """Returns the chosen files, and first makes the snapshot if there is none. `size_of` asks for unlisted ones."""
        earlier = _placed(self._since, listed, probe) if self._since else {}
        wanted = listed
        if self._path:
            if not self.is_made:
                self._require_new(listed, earlier)
                _create(self._path, listed, probe(next(iter(listed))) if listed else "")
            wanted = _placed(self._path, listed, probe)
        self._require_new(wanted, earlier)
        for url, size in wanted.items():
            if url in earlier:
                _require_size(url, size, earlier[url], self._since)
            else:
                _require_size(url, listed[url] if url in listed else size_of(url), size, self._path)
        return [url for url in wanted if url not in earlier]

    def _require_new(self, files: Sizes, earlier: Sizes) -> None:
        if self._since and files.keys() <= earlier.keys():
            raise DataError(f"{common_path(files)} has no files that {self._since} lacks, so there is nothing to add.")


def probe_of(location: Location) -> str:
    """Returns a digest of some bytes from the middle of a file, or if it is out of reach "", which matches any."""
    file = None if location.store.is_offline else file_if_any(location, None)
    return digest(file.read(file.size // 2, file.size // 2 + _PROBED_BYTES), size=4) if file else ""


def shared_ending(first: str, second: str) -> int:
    """Counts the names with which two paths both end. Those are what stays the same when data moves."""
    pairs = zip(reversed(first.split("/")), reversed(second.split("/")), strict=False)
    return sum(1 for _ in takewhile(lambda names: names[0] == names[1], pairs))


def _local(name: str, path: Any) -> str:
    if path is None:
        return ""
    if not isinstance(path, str | os.PathLike) or not (text := os.fsdecode(path)) or "://" in text:
        raise ConfigError(f"{name} must be the path of a local file, such as one beside the run's checkpoints.")
    refuse_url_as_path(text)
    return os.path.abspath(os.path.expanduser(text))


def _require_size(url: str, found: int | None, size: int, snapshot: str) -> None:
    if found is None:
        raise DataError(f"{url} is in the snapshot {snapshot}, but is missing. Restore it.")
    if found != size:
        raise DataError(
            f"{url} has {found:,} bytes, and had {size:,} in the snapshot {snapshot}. A corpus may grow only by whole "
            "files. Restore that one, or if no run has used the snapshot, delete the snapshot."
        )


def _create(path: str, listed: Sizes, probe: str) -> None:
    """Writes a snapshot unless there is one. A link, unlike a rename, never replaces a file."""
    folder = common_path(map(posixpath.dirname, listed))
    files = {url.removeprefix(folder).lstrip("/"): size for url, size in listed.items()}
    partial = f"{path}.{os.urandom(6).hex()}.part"
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(partial, "x") as file:
            json.dump({"folder": folder, "probe": probe, "files": files}, file, indent=1)
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(FileExistsError):
            os.link(partial, path)
    except OSError as error:
        raise ConfigError(f"Cannot create the snapshot {path}: {error.strerror}. Choose another folder.") from error
    finally:
        with contextlib.suppress(OSError):
            os.unlink(partial)


def _placed(path: str, listed: Sizes, probe: Probe) -> Sizes:
    """Returns a snapshot's files, in the folder that has them now."""
    try:
        with open(path, "rb") as file:
            snapshot = msgspec.convert(json.load(file), _Snapshot)
    except OSError as error:
        raise ConfigError(f"Cannot read the snapshot {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not a snapshot ({error}). Name one that fl.open has written.") from error
    if outside := [name for name in snapshot.files if {"", ".."} & set(name.split("/"))]:
        raise ConfigError(f"{path} is not a snapshot, as {outside[0]!r} leads out of its folder.")
    depths = {name.count("/") + 1 for name in snapshot.files}
    cuts = ((url, url.rsplit("/", depth)[0]) for url in listed for depth in depths)
    found = Counter(folder for url, folder in cuts if url[len(folder) + 1 :] in snapshot.files)
    folder = max(found, key=lambda each: (shared_ending(each, snapshot.folder), found[each]), default=None)
    placed = {f"{folder}/{name}": size for name, size in snapshot.files.items()}
    first = next(iter(placed), "")
    is_checked = folder != snapshot.folder and snapshot.probe and first in listed
    if folder is None or (is_checked and probe(first) not in ("", snapshot.probe)):
        raise DataError(
            f"The snapshot {path} is of {snapshot.folder}, and {common_path(listed)} has none of its files. "
            "Give each dataset a snapshot of its own."
        )
    return placed
