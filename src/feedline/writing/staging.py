"""The hidden folder in which a dataset is made, and the steps that then put it in place.

A kill at any moment leaves the old dataset, the new one, or a folder that no reader opens.
"""

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator, Sequence
from typing import Any

from feedline.errors import ConfigError
from feedline.storage.locks import alive
from feedline.writing.format import Move, Part, staged_file
from feedline.writing.tokens import TOKENS_NAME

WORK_NAME = ".feedline-writing"
_LOCK = "lock"
_FINGERPRINT = "plan"  # of the run that began the work
_PARTS = "parts"  # a line of JSON for each finished part
_COMMIT = "steps"  # once all is written: what to move, and what to delete


class Staging:
    def __init__(self, folder: str) -> None:
        self.folder, self.work = folder, os.path.join(folder, WORK_NAME)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """If no part is finished in the end, nothing is left behind."""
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

    def parts(self) -> dict[int, Part]:
        """Those whose files are whole. A later record of a part replaces an earlier one."""
        parts = {}
        with contextlib.suppress(FileNotFoundError), open(self._path(_PARTS), "rb") as log:
            for line in log:
                with contextlib.suppress(ValueError, FileNotFoundError):  # cut short by a kill, or replaced since
                    number, schema, files = json.loads(line)
                    if all(os.path.getsize(self._path(file["name"])) == file["size"] for file in files):
                        parts[number] = Part(number, {name: frozenset(kinds) for name, kinds in schema.items()}, files)
        return parts

    def record(self, part: Part, replaced: Part | None) -> None:
        with open(self._path(_PARTS), "a") as log:
            log.write("\n" + json.dumps(part, default=sorted))
        for file in replaced.files if replaced else ():
            os.unlink(self._path(file["name"]))

    def sweep(self, parts: Sequence[Part]) -> None:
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
        """From here on the new dataset is whole, and any later run finishes putting it in place."""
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
