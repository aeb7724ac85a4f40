"""The destination folder: what in it may be replaced, and the hidden folder in which the new dataset is made.

A kill at any moment leaves the old dataset, the new one, or a folder that no reader opens.
"""

import contextlib
import fcntl
import json
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from feedline._checks import listed, refuse_url_as_path
from feedline.dataset.pipeline import sources_of
from feedline.dataset.stage import Stage
from feedline.errors import ConfigError
from feedline.formats.mds.index import INDEX_NAME
from feedline.formats.registry import format_of, installed_format_of
from feedline.formats.tokens.files import INDEX_MAGIC
from feedline.storage.locks import alive
from feedline.storage.stores.base import is_hidden, media_kind, with_folders
from feedline.writing.format import Move, WrittenPart, staged_file
from feedline.writing.tokens import TOKENS_INDEX_NAME, TOKENS_NAME

WORK_NAME = ".feedline-writing"
_LOCK = "lock"
_FINGERPRINT = "plan"  # of the run that began the work
_PARTS = "parts"  # a line of JSON for each finished part
_COMMIT = "steps"  # once all is written: what to move, and what to delete

_SHARD = re.compile(r"[^/]+\.(mds|json|[ctx]sv)(\.meta)?(\.(br|bz2|gz|snappy|zstd))?")
_SIGN_OF_A_DATASET = re.compile(r"index\.json|.*\.(lance|mds(\.\w+)?)")
_MAY_BE_NOTES = (None, "jsonl", "csv", "tsv", "text")  # formats that `fl.open` ignores beside a written dataset


class Staging:
    """This manages the hidden work folder: its lock, its record of finished parts, and the final moves."""

    def __init__(self, folder: str) -> None:
        self.folder, self.work = folder, os.path.join(folder, WORK_NAME)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Holds the work folder against other writers. If no part is finished in the end, nothing is left behind."""
        is_new = not os.path.isdir(self.folder)
        if os.path.islink(self.work):
            raise ConfigError(f"{self.work} is a link, so what it holds is not feedline's to delete. Remove the link.")
        os.makedirs(self.work, exist_ok=True)
        with open(self._path(_LOCK), "ab") as lock, alive(lock.fileno()):  # `alive` keeps it from forked workers
            self._lock(lock.fileno())
            try:
                yield
            finally:
                with contextlib.suppress(OSError):
                    if not self.is_committed() and not self.parts():
                        self.clear()
                        os.unlink(self._path(_LOCK))
                        lock.close()  # or NFS keeps the file, under another name
                        os.rmdir(self.work)
                        if is_new:
                            os.rmdir(self.folder)

    def _lock(self, fd: int) -> None:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_ours = os.fstat(fd).st_nlink > 0  # else its last holder has just removed it
        except OSError as error:
            is_ours = not isinstance(error, BlockingIOError)  # some filesystems have no locks
        if not is_ours:
            raise ConfigError(f"Another process is writing to {self.folder}. Let it finish, or end it.")

    def fingerprint(self) -> Any:
        return self._load(_FINGERPRINT)

    def begin(self, fingerprint: Any) -> None:
        self.clear()
        self._save(_FINGERPRINT, fingerprint)

    def parts(self) -> dict[int, WrittenPart]:
        """Returns the finished parts whose files are whole. A later record of a part replaces an earlier one."""
        parts = {}
        with contextlib.suppress(FileNotFoundError), open(self._path(_PARTS), "rb") as log:
            for line in log:
                with contextlib.suppress(ValueError, FileNotFoundError):  # cut short by a kill, or replaced since
                    number, schema, files = json.loads(line)
                    if all(os.path.getsize(self._path(file["name"])) == file["size"] for file in files):
                        parts[number] = WrittenPart(
                            number, {name: frozenset(kinds) for name, kinds in schema.items()}, files
                        )
        return parts

    def record(self, part: WrittenPart, replaced: WrittenPart | None) -> None:
        with open(self._path(_PARTS), "a") as log:
            log.write("\n" + json.dumps(part, default=sorted))
        for file in replaced.files if replaced else ():
            os.unlink(self._path(file["name"]))

    def sweep(self, parts: Sequence[WrittenPart]) -> None:
        """Deletes what was being written when an earlier run ended."""
        self._delete_all_but({_FINGERPRINT, _PARTS, *(file["name"] for part in parts for file in part.files)})

    def clear(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._path(_PARTS))  # first, so that no part outlives its fingerprint
        self._delete_all_but({_COMMIT})  # that goes last, so that a kill here still finds the work done
        self._delete_all_but(set())

    def is_committed(self) -> bool:
        return os.path.exists(self._path(_COMMIT))

    def commit(self, moves: Sequence[Move], old: Sequence[str], outcome: Any) -> None:
        """Records what remains to be moved and deleted.

        From here on the new dataset is whole, and any later run finishes putting it in place.
        """
        stamps = {name: _stamp(os.path.join(self.folder, name)) for name in old}
        self._save(_COMMIT, {"moves": moves, "old": stamps, "outcome": outcome})

    def publish(self) -> Any:
        """Puts the dataset in place, and returns the commit's outcome.

        Each step can be taken twice. An old file is deleted only if it has not changed since the commit.
        """
        steps = self._load(_COMMIT)
        moves, old = [Move(*move) for move in steps["moves"]], steps["old"]
        if moves[-1].name == TOKENS_NAME:  # two files cannot be replaced at once, and the halves must never mix
            self._delete_old(TOKENS_NAME, old)
        for move in moves:
            if move is moves[-1]:
                _sync(self.folder)
            self._move(move, old)
        _sync(self.folder)
        for name in old:
            self._delete_old(name, old)
        self.clear()
        return steps["outcome"]

    def _move(self, move: Move, old: dict[str, Any]) -> None:
        staged, path = self._path(move.staged), os.path.join(self.folder, move.name)
        found = _stamp(path)
        if os.path.exists(staged) and found in (None, old.get(move.name)):
            os.replace(staged, path)
        elif os.path.exists(staged):
            raise ConfigError(f"{path} has appeared, and is in the way. Move it, and run the same again.")
        elif found is None:
            raise ConfigError(f"{path} has gone, while the dataset was put in place. Delete {self.folder}, and rerun.")

    def _delete_old(self, name: str, old: dict[str, Any]) -> None:
        if old.get(name) and _stamp(path := os.path.join(self.folder, name)) == old[name]:
            os.unlink(path)

    def _delete_all_but(self, kept: set[str]) -> None:
        for name in set(os.listdir(self.work)) - kept - {_LOCK}:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._path(name))

    def _save(self, name: str, value: Any) -> None:
        with staged_file(self.work) as (staged, file):
            file.write(json.dumps(value, default=sorted).encode())
        os.replace(self._path(staged), self._path(name))
        _sync(self.work)

    def _load(self, name: str) -> Any:
        with contextlib.suppress(FileNotFoundError, ValueError), open(self._path(name), "rb") as file:
            return json.load(file)
        return None

    def _path(self, name: str) -> str:
        return os.path.join(self.work, name)


def _stamp(path: str) -> list[int] | None:
    try:
        status = os.lstat(path)
    except FileNotFoundError:
        return None
    return [status.st_size, status.st_mtime_ns, status.st_ino]


def _sync(folder: str) -> None:
    fd = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # not every filesystem can
            os.fsync(fd)
    finally:
        os.close(fd)


# What the destination holds, and what of that may be replaced


def local_folder(path: Any) -> str:
    if not isinstance(path, str | os.PathLike) or not isinstance(text := os.fspath(path), str) or not text:
        raise ConfigError(f"The destination must be the path of a folder, not {path!r}.")
    if "://" in (text := text.removeprefix("file://")):
        raise ConfigError(
            f"The destination must be a local folder, not a {text.partition('://')[0]}:// URL. Write to a disk, and "
            f"then copy the folder with the store's own tool, {INDEX_NAME} or {TOKENS_NAME} last."
        )
    refuse_url_as_path(text)
    folder = os.path.abspath(os.path.expanduser(text))
    if os.path.lexists(folder) and not os.path.isdir(folder):
        raise ConfigError(f"{folder} exists, and is not a folder. Name a new folder.")
    if folder.endswith(".lance"):
        raise ConfigError(f"A folder named like {folder} would be opened as Lance, which is not written. Rename it.")
    return folder


def refuse_hiding_sources(folder: str, stage: Stage) -> None:
    """Refuses a destination in which `fl.open` would find the new dataset the next time that it opens a source."""
    from wcmatch import glob  # it costs import time only when it is used

    written = [os.path.join(os.path.realpath(folder), name) for name in (INDEX_NAME, TOKENS_NAME)]
    for searched in (place for source in sources_of(stage) for place in source.searched):
        real = os.path.realpath(searched)
        if os.path.isfile(real):
            continue
        pattern = glob.escape(real) if os.path.isdir(real) else real
        matches = glob.compile(pattern, flags=glob.GLOBSTAR | glob.CASE).match
        for path in written:
            found = any(map(matches, with_folders(path)))
            if found and not is_hidden(os.path.relpath(path, os.path.commonpath([path, real]))):
                raise ConfigError(
                    f"{folder} lies in {searched}, which is being read, and would be found there from now on. "
                    "Write to a folder outside it."
                )


def refuse_sources_in(folder: str, stage: Stage) -> None:
    if not os.path.isdir(folder):
        return
    inside = os.path.join(os.path.realpath(folder), "")
    for source in sources_of(stage):
        files = source.origins(source.layout.starts[:-1][source.layout.sizes > 0])[0] if source.layout.rows else []
        for file in dict.fromkeys(file for file in files if file and "://" not in file):
            places = os.path.realpath(file), os.path.join(os.path.realpath(os.path.dirname(file)), "")  # it may link
            if any(place.startswith(inside) for place in places):
                raise ConfigError(f"{folder} holds {file}, which is being read. Write to another folder.")


def replaceable(folder: str, overwrite: bool) -> list[str]:
    """Returns the files of the dataset in a folder, which alone may be deleted, or refuses the folder.

    The file that makes that dataset look whole comes first.
    """
    names = sorted(os.listdir(folder)) if os.path.isdir(folder) else []
    names = [name for name in names if not name.startswith(".") and name != "lost+found"]
    if names and not overwrite:
        raise ConfigError(
            f"{folder} is not empty: it has {listed(names, 3)}. Name a new folder, or pass overwrite=True, which "
            "replaces a dataset there and leaves other files alone."
        )
    files = {name for name in names if not os.path.isdir(os.path.join(folder, name))}
    old = [name for name in dict.fromkeys([*_mds_files(folder), *_token_files(folder)]) if name in files]
    if other := next(_other_data(folder, sorted(set(names) - set(old)), media_too=not old), None):
        raise ConfigError(
            f"{other} is not part of a dataset that can be replaced, and would be taken for part of the new one, or "
            "be hidden by it. Move it away, or name another folder."
        )
    return old


def _mds_files(folder: str) -> list[str]:
    """Returns the files of an MDS dataset, but none for a merged index, whose shards belong to its subfolders too."""
    try:
        with open(os.path.join(folder, INDEX_NAME), "rb") as file:
            index = json.load(file)
        kinds = "raw_data", "zip_data", "raw_meta", "zip_meta"
        names = [shard[kind]["basename"] for shard in index["shards"] for kind in kinds if shard.get(kind)]
        return [INDEX_NAME, *names] if index["version"] == 2 and all(map(_SHARD.fullmatch, names)) else []
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return []


def _token_files(folder: str) -> list[str]:
    try:
        with open(os.path.join(folder, TOKENS_INDEX_NAME), "rb") as file:
            return [TOKENS_NAME, TOKENS_INDEX_NAME] if file.read(len(INDEX_MAGIC)) == INDEX_MAGIC else []
    except OSError:
        return []


def _other_data(folder: str, names: list[str], media_too: bool) -> Iterator[str]:
    """Yields the data that a written dataset would hide. Pictures beside an earlier one were hidden already."""
    for name in names:
        path = os.path.join(folder, name)
        if is_hidden(name):
            continue
        if os.path.isdir(path) and not os.path.islink(path):
            yield from _other_data(path, sorted(os.listdir(path)), media_too)
        elif os.path.isdir(path) or _is_data(name) or (media_too and media_kind(name)):
            yield path


def _is_data(name: str) -> bool:
    return bool(_SIGN_OF_A_DATASET.fullmatch(name) or format_of(name) not in _MAY_BE_NOTES or installed_format_of(name))
