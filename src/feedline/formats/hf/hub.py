"""Datasets on the Hugging Face Hub, copied once to each filesystem and then read in place.

Beside a repository's pins, which `storage.stores.hub` describes, `<configuration>.<commit>` is a `save_to_disk` folder.
It names all splits, and holds those that have been asked for. Each appears whole and at once, and is never changed or
removed. So every process reads the same rows, even if several download at once, and a refresh disturbs no reader.

`datasets` is imported only to make a copy.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from feedline._checks import require
from feedline.errors import ConfigError, DataError, MissingExtraError, SplitNeededError
from feedline.formats.hf import chosen_split, open_hf
from feedline.formats.hf.building import NoSuchConfig, SplitBuilder
from feedline.formats.source import Source
from feedline.storage.cache import Cache, find_cache
from feedline.storage.permissions import make_folder, restrict
from feedline.storage.stores.base import Location
from feedline.storage.stores.hub import (
    NAME,
    PATIENCE,
    POLL_SECONDS,
    PREFIX,
    HubStore,
    Pin,
    Token,
    chosen_revision,
    default_root,
    file_name,
    write_atomically,
)
from feedline.storage.stores.local import LocalStore
from feedline.storage.threads import pause

ALL = "all"  # in place of a split; `datasets` lets none have this name

_REPOSITORY = re.compile(rf"({NAME}/)?{NAME}", re.ASCII)
_LARGEST_UNASKED = 20 * 10**9  # bytes of stored files that `fl.open` copies by itself
_SPLITS = "dataset_dict.json"
_OPTIONS = "feedline.json"  # in a copy: what `refresh` needs to make it again


def open_hub(
    url: str,
    split: str | None,
    columns: str | Iterable[str] | None,
    cache: Cache | None,
    *,
    name: str | None = None,
    revision: str | None = None,
    data_dir: str | None = None,
    data_files: Any = None,
    token: str | bool | None = None,
) -> Source:
    request = HubRequest.parse(url, name, revision, data_dir=data_dir, data_files=data_files)
    if split == ALL:
        raise ConfigError(f"fl.open reads one split of {request}. Open each, and join them with fl.concat.")
    copies, is_offline = HubCopies(default_root(), request, token), cache is not None and cache.is_offline
    if cache and cache.chosen:
        in_cache, node_cache = HubCopies(Path(cache.folder).parent, request, token), find_cache()
        if node_cache and cache.folder == node_cache.folder:
            # FEEDLINE_CACHE belongs to one node and copies to a cluster, so none is made there.
            copies = in_cache if in_cache.ready(split) else copies
        else:
            # `cache=` names the folder of copies. It may be shared and read-only, so nothing else is kept there.
            copies, cache = in_cache, node_cache.sharing(cache.shared) if node_cache and cache.shared else node_cache
    if is_offline and not copies.ready(split):
        raise DataError(f"There is no copy of {request} yet, and offline=True rules out a download. Leave it out once.")
    folder = copies.get(split, _LARGEST_UNASKED)
    split = chosen_split(split, splits_in(folder), str(request))
    source = open_hf([Location(LocalStore(), str(folder / split))], None, columns, cache)
    source.name = PREFIX + request.path
    return source


# What is wanted


@dataclass(frozen=True)
class HubRequest:
    """One configuration of a repository, at one revision."""

    path: str
    name: str | None = None
    revision: str | None = None
    data_dir: str | None = None
    data_files: Any = None

    @classmethod
    def parse(cls, path: Any, name: Any = None, revision: Any = None, **files: Any) -> HubRequest:
        if not isinstance(path, str):
            raise ConfigError(f"A Hub dataset is named by a text such as 'owner/name', not by {path!r}.")
        repository, _, suffix = unquote(path).removeprefix(PREFIX).rstrip("/").partition("@")
        if not _REPOSITORY.fullmatch(repository):
            raise ConfigError(
                f"{path!r} does not name a Hub dataset, as {PREFIX}owner/name does. Choose a part of one with "
                "name=, split=, data_dir= or data_files=. For a local folder, use fl.open(folder)."
            )
        request = cls(repository, name, chosen_revision(path, suffix, revision), **files)
        for option in ("name", "data_dir"):
            if (value := getattr(request, option)) is not None and not (isinstance(value, str) and value):
                raise ConfigError(f"{option} must be a text or None, not {value!r}.")
        if not (request.data_files is None or _are_patterns(request.data_files)):
            raise ConfigError(
                f"data_files must be a pattern, a list of them, or a dict of those, not {request.data_files!r}."
            )
        return request

    @property
    def options(self) -> dict[str, Any]:
        """What `datasets` needs to know, beside the repository and its commit."""
        return {"name": self.name, "data_dir": self.data_dir, "data_files": self.data_files}

    @property
    def key(self) -> str:
        return file_name(self.name or "default", json.dumps(self.options, sort_keys=True))

    def __str__(self) -> str:
        given = {**self.options, "revision": self.revision}
        details = ", ".join(f"{option}={value!r}" for option, value in given.items() if value)
        return f"{PREFIX}{self.path}" + (f" ({details})" if details else "")


def _are_patterns(value: Any) -> bool:
    if isinstance(value, dict):
        return bool(value) and all(isinstance(split, str) and _are_patterns(item) for split, item in value.items())
    patterns = value if isinstance(value, list | tuple) else [value]
    return bool(patterns) and all(isinstance(pattern, str) for pattern in patterns)


# The copies


class HubCopies:
    """The copies of one Hub dataset within a folder of copies.

    Its methods take the name of a split, or `ALL`, or None for the only split that there is.
    """

    def __init__(self, root: Path, request: HubRequest, token: Token = None) -> None:
        self._root, self._request, self._token = root, request, token
        self._pin = Pin(root, request.path, request.revision)
        self._folder = self._pin.path.parent

    def get(self, split: str | None, largest: int | None = None) -> Path:
        """Returns the folder in which a split lies. It is downloaded, or waited for, if need be.

        A split whose files hold more than `largest` bytes is not downloaded, but refused.
        """
        try:
            return self.ready(split) or self._download_or_wait(split, largest)
        except OSError as error:
            raise self._unwritable(error) from error

    def ready(self, split: str | None) -> Path | None:
        """Returns the folder in which a split lies, if it is there already."""
        if folder := self._olmo_folder(None if split == ALL else split):
            return folder
        commit = self._pin.read()
        return self._copy(commit) if commit and self._has(commit, split) else None

    def refresh(self) -> str:
        """Copies the latest commit of each split that has a copy, pins that commit, and returns it.

        The pin moves last, so that a machine without a network never finds it pointing at nothing.
        """
        try:
            old, new = self._pin.read(), latest_commit(self._request, self._token)
            make_folder(self._folder)
            for options in sorted(self._folder.glob(f"*.{old}/{_OPTIONS}")):
                request = replace(self._request, revision=new, **json.loads(options.read_text()))
                copies = HubCopies(self._root, request, self._token)
                for split in _copied_splits(options.parent):
                    with contextlib.suppress(NoSuchConfig):  # whoever asks for it will be told
                        copies.get(split)
            self._pin.write(new, overwrite=True)
        except OSError as error:
            raise self._unwritable(error) from error
        return new

    def _olmo_folder(self, split: str | None) -> Path | None:
        """Returns a folder of splits that were saved by hand at path/name/split, as OLMo does, if there is one."""
        request = self._request
        if request.revision or request.data_dir or request.data_files:
            return None
        folder = self._root / request.path / (request.name or "none")
        found = (folder / split / "state.json").is_file() if split else _copied_splits(folder)
        return folder if found else None

    def _copy(self, commit: str) -> Path:
        return self._folder / f"{self._request.key}.{commit}"

    def _has(self, commit: str, split: str | None) -> bool:
        copy = self._copy(commit)
        return (copy / _SPLITS).exists() and not self._missing(copy, split)

    def _missing(self, copy: Path, split: str | None) -> list[str]:
        """Returns those of the wanted splits that a copy lacks. It refuses a split that the dataset does not have."""
        if not (names := splits_in(copy)):
            raise DataError(f"The copy of {self._request} is damaged. Delete {copy} to have it made again.")
        try:
            wanted = names if split == ALL else [chosen_split(split, names, str(self._request))]
        except SplitNeededError:
            raise
        except ConfigError as error:
            raise NoSuchConfig(str(error)) from None
        return [name for name in wanted if not (copy / name).is_dir()]

    def _download_or_wait(self, split: str | None, largest: int | None) -> Path:
        """Lets one process of a cluster download, while the others wait for the copy, or take over if it dies.

        They compete for a lease, since NFS and Lustre may not honour `flock` between nodes. It only saves work: two
        downloads at once are safe. Waiters share a failure, as a thousand ranks that each tried in turn would take an
        hour to stop.
        """
        make_folder(self._folder)
        require("filelock", "hub", f"The first load of {self._request}")
        import filelock

        stem = self._folder / f"{self._request.key}.{self._pin.path.stem}.{file_name(split or '', str(split))}"
        lease, note = filelock.SoftFileLease(f"{stem}.claim", lease_duration=PATIENCE), Path(f"{stem}.failed")
        earlier = _failure_in(note)
        try:
            while (copy := self.ready(split)) is None:
                if (failure := _failure_in(note)) and failure != earlier:
                    failure.raise_again()
                if lease.is_locked:
                    self._download_noting_failure(split, largest, note)
                else:
                    pause()
                    with contextlib.suppress(filelock.Timeout):
                        lease.acquire(timeout=POLL_SECONDS, poll_interval=POLL_SECONDS)
        finally:
            lease.release()
        return copy

    def _download_noting_failure(self, split: str | None, largest: int | None, note: Path) -> None:
        try:
            commit = self._pin.read() or latest_commit(self._request, self._token)
            commit = self._pin.write(commit, overwrite=False)
            while not self._has(commit, split):
                self._add_split(commit, split, largest)
        except (MissingExtraError, SplitNeededError):  # another process may have `datasets`, and will list the splits
            raise
        except (ConfigError, DataError) as error:
            failure = _Failure(isinstance(error, ConfigError), str(error), os.urandom(8).hex())
            write_atomically(note, json.dumps(failure), overwrite=True)
            raise
        note.unlink(missing_ok=True)

    def _add_split(self, commit: str, split: str | None, largest: int | None) -> None:
        """Records which splits there are, and copies the first of the wanted ones that is missing."""
        request, copy = self._request, self._copy(commit)
        attempts = f"{copy.name}.{file_name('', str(split))}"
        scratch = self._folder / f"{attempts}.{os.urandom(6).hex()}.part"
        try:
            make_folder(scratch)
            store = HubStore(request.path, commit, self._root, {"token": self._token})
            builder = SplitBuilder(store, request.options, self._token, scratch, str(request))
            make_folder(copy)
            write_atomically(copy / _OPTIONS, json.dumps(request.options), overwrite=False)
            write_atomically(copy / _SPLITS, json.dumps({"splits": builder.splits}), overwrite=False)
            if missing := self._missing(copy, split):
                builder.save(missing[0], scratch / "split", largest)
                _publish(scratch / "split", copy / missing[0])
        except (OSError, ConfigError, DataError):
            if not self._has(commit, split):  # else another process was first
                raise
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
        if self._has(commit, split):  # other attempts at it, live or dead, are now of no use
            for leftover in self._folder.glob(f"{attempts}.*.part"):
                shutil.rmtree(leftover, ignore_errors=True)

    def _unwritable(self, error: OSError) -> DataError:
        return DataError(
            f"There is no usable copy of {self._request} in {self._root}, and none can be made there ({error}). "
            "Run feedline.hf.prepare as a user who can write there, or choose another folder with cache= or HF_HOME."
        )


def latest_commit(request: HubRequest, token: Token) -> str:
    return HubStore(request.path, request.revision, default_root(), {"token": token}).latest_commit()


def _publish(made: Path, target: Path) -> None:
    """Moves a finished split to its place, unless another process has put the same there."""
    for file in filter(Path.is_file, made.rglob("*")):
        with file.open("rb") as opened:
            os.fsync(opened.fileno())  # else a crash could leave a copy with empty files, for good
    restrict(made)
    try:
        made.rename(target)
    except OSError:
        if not target.is_dir():
            raise


def splits_in(copy: Path) -> list[str]:
    """Returns all of a dataset's splits in its own order, or sorted for OLMo's layout, which records none."""
    try:
        return list(json.loads((copy / _SPLITS).read_text())["splits"])
    except (OSError, ValueError, LookupError, TypeError):
        return [] if (copy / _OPTIONS).exists() else _copied_splits(copy)


def _copied_splits(copy: Path) -> list[str]:
    return sorted(state.parent.name for state in copy.glob("*/state.json"))


class _Failure(NamedTuple):
    """What a process whose download failed leaves in a file, for those that waited for it."""

    is_config_error: bool
    message: str
    nonce: str  # tells it from an earlier failure with the same message

    def raise_again(self) -> None:
        if self.is_config_error:
            raise ConfigError(self.message)
        raise DataError(f"{self.message} (Reported by the process that was downloading it.)")


def _failure_in(note: Path) -> _Failure | None:
    try:
        return _Failure(*json.loads(note.read_text()))
    except (OSError, ValueError, TypeError):
        return None
