"""Copies of Hub datasets. In the folder of copies, each repository has a folder `datasets--owner--name` with:

    <revision>.pin            the commit that a branch or tag stood for when it was first loaded
    <configuration>.<commit>  a `save_to_disk` folder with all splits

Both appear whole and at once, and a copy is never changed or removed. So every process reads the same rows, even if
several download at once, and a refresh disturbs no reader.
"""

import contextlib
import json
import os
import re
import shutil
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from feedline.errors import ConfigError, DataError, MissingExtraError
from feedline.formats.hub import download
from feedline.formats.hub.claims import claim_or_wait
from feedline.formats.hub.download import Token
from feedline.formats.hub.request import HubRequest, file_name

_COMMIT = re.compile(r"[0-9a-f]{40}")
_OPTIONS = "feedline.json"  # in a copy: what `refresh` needs to make it again


class _Failure(NamedTuple):
    """What a process whose download failed leaves in a file, for those that waited for it."""

    is_config_error: bool
    split: str | None
    message: str
    nonce: str  # tells it from an earlier failure with the same message

    def raise_if_shared(self, split: str | None) -> None:
        if not self.is_config_error:
            raise DataError(f"{self.message} (Reported by the process that was downloading it.)")
        if self.split == split:
            raise ConfigError(self.message)


def default_root() -> Path:
    home = os.environ.get("HF_HOME") or os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    return Path(os.path.expandvars(home), "feedline").expanduser().absolute()


def splits_in(copy: Path) -> list[str]:
    """In the dataset's own order. OLMo's layout records none."""
    try:
        return list(json.loads((copy / "dataset_dict.json").read_text())["splits"])
    except (OSError, ValueError, LookupError, TypeError):
        return sorted(state.parent.name for state in copy.glob("*/state.json"))


class Copies:
    def __init__(self, root: Path, request: HubRequest, token: Token = None) -> None:
        self._root, self._request, self._token = root, request, token
        self._folder = root / f"datasets--{request.path.replace('/', '--')}"
        self._revision = request.revision or "main"
        self._pin = self._folder / f"{file_name(self._revision, self._revision)}.pin"

    def get(self, split: str | None) -> Path:
        """The folder that holds the splits. It is downloaded, or waited for, if need be."""
        try:
            while (copy := self.ready(split)) is None:
                self._download_or_wait(split)
        except OSError as error:
            raise self._unwritable(error) from error
        return copy

    def ready(self, split: str | None) -> Path | None:
        """The folder that holds the splits, if it is there already."""
        if folder := self._olmo_folder(split):
            return folder
        commit = self._pinned()
        return self._copy(commit) if commit and self._copy(commit).is_dir() else None

    def refresh(self) -> str:
        """The pin moves last, so that a machine without a network never finds it pointing at nothing."""
        old, new = self._pinned(), download.latest_commit(self._request, self._token)
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            for options in sorted(self._folder.glob(f"*.{old}/{_OPTIONS}")):
                request = replace(self._request, revision=new, **json.loads(options.read_text()))
                with contextlib.suppress(download.NoSuchConfig):  # whoever asks for it will be told
                    Copies(self._root, request, self._token).get(None)
            if new != old:
                _write(self._pin, new, overwrite=True)
        except OSError as error:
            raise self._unwritable(error) from error
        return new

    def _olmo_folder(self, split: str | None) -> Path | None:
        """OLMo's layout: `save_to_disk` folders at path/name/split. They record no revision."""
        request = self._request
        if request.revision or request.data_dir or request.data_files:
            return None
        folder = self._root / request.path / (request.name or "none")
        found = (folder / split / "state.json").is_file() if split else any(folder.glob("*/state.json"))
        return folder if found else None

    def _pinned(self) -> str | None:
        if _COMMIT.fullmatch(self._revision):
            return self._revision
        try:
            commit = self._pin.read_text(errors="replace").strip()
        except FileNotFoundError:
            return None
        if not _COMMIT.fullmatch(commit):
            raise DataError(f"{self._pin} should hold the commit of {self._request}, but is damaged. Delete it.")
        return commit

    def _copy(self, commit: str) -> Path:
        return self._folder / f"{self._request.key}.{commit}"

    def _download_or_wait(self, split: str | None) -> None:
        """Waiters share a failure, as a thousand ranks that each tried in turn would take an hour to stop."""
        self._folder.mkdir(parents=True, exist_ok=True)
        stem = self._folder / f"{self._request.key}.{self._pin.stem}"
        note = Path(f"{stem}.failed")
        earlier = _failure_in(note)
        with claim_or_wait(str(stem)) as is_ours:
            if self.ready(split):
                return
            if (failure := _failure_in(note)) and failure != earlier:
                failure.raise_if_shared(split)
            if not is_ours:
                return
            try:
                self._download(split)
            except MissingExtraError:  # another process may have `datasets`
                raise
            except (ConfigError, DataError) as error:
                failure = _Failure(isinstance(error, ConfigError), split, str(error), os.urandom(8).hex())
                _write(note, json.dumps(failure), overwrite=True)
                raise
            note.unlink(missing_ok=True)

    def _download(self, split: str | None) -> None:
        commit = self._pinned() or download.latest_commit(self._request, self._token)
        if not _COMMIT.fullmatch(commit):
            raise DataError(f"The Hub gave {commit!r} as the commit of {self._request}. Check HF_ENDPOINT.")
        if not self._copy(commit).is_dir():
            self._make(commit, split)
        if not self._pinned():
            _write(self._pin, commit, overwrite=False)

    def _make(self, commit: str, split: str | None) -> None:
        copy = self._copy(commit)
        scratch = Path(f"{copy}.{os.urandom(6).hex()}.part")
        made = scratch / "copy"
        try:
            scratch.mkdir()
            download.save(self._request, commit, self._token, split, str(scratch / "build"), str(made))
            (made / _OPTIONS).write_text(json.dumps(self._request.options))
            for file in filter(Path.is_file, made.rglob("*")):
                with file.open("rb") as opened:
                    os.fsync(opened.fileno())  # else a crash could leave a copy with empty files, for good
            made.rename(copy)
        except (OSError, ConfigError, DataError):
            if not copy.is_dir():  # else another process was first
                raise
        finally:
            # Once the copy exists, other attempts at it, live or dead, are of no use.
            for leftover in self._folder.glob(f"{copy.name}.*.part") if copy.is_dir() else [scratch]:
                shutil.rmtree(leftover, ignore_errors=True)

    def _unwritable(self, error: OSError) -> DataError:
        return DataError(
            f"There is no usable copy of {self._request} in {self._root}, and none can be made there ({error}). "
            "Run feedline.hf.prepare as a user who can write there, or choose another folder with cache= or HF_HOME."
        )


def _failure_in(note: Path) -> _Failure | None:
    try:
        return _Failure(*json.loads(note.read_text()))
    except (OSError, ValueError, TypeError):
        return None


def _write(path: Path, text: str, overwrite: bool) -> None:
    """The file appears whole. Without `overwrite`, the first of several writers wins."""
    partial = Path(f"{path}.{os.urandom(6).hex()}.part")
    try:
        with partial.open("x") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if not overwrite:
            with contextlib.suppress(OSError):  # it exists, or the filesystem has no hard links
                os.link(partial, path)
        if overwrite or not path.exists():
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
