"""Datasets on the Hugging Face Hub, copied once to each filesystem and then read in place.

In the folder of copies, each repository has a folder `datasets--owner--name`. There `<revision>.pin` holds the commit
that a branch or tag stood for when it was first loaded, and `<configuration>.<commit>` is a `save_to_disk` folder with
all splits. Both appear whole and at once, and a copy is never changed or removed. So every process reads the same rows,
even if several download at once, and a refresh disturbs no reader.

`datasets` is imported only to make a copy.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import types
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from feedline._checks import require
from feedline._locks import ProcessLock
from feedline.errors import ConfigError, DataError, FeedlineError, MissingExtraError
from feedline.formats.hf import chosen_split, open_hf
from feedline.formats.source import Source
from feedline.order.keys import digest
from feedline.storage.cache import Cache, find_cache
from feedline.storage.permissions import make_folder, open_private, restrict
from feedline.storage.stores.base import Location
from feedline.storage.stores.local import LocalStore
from feedline.storage.threads import pause

PREFIX = "hf://datasets/"
_REPOSITORY = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)

PATIENCE = 15.0  # seconds without a heartbeat; importing from a busy filesystem can stall a live downloader
_POLL_SECONDS = 0.5

_COMMIT = re.compile(r"[0-9a-f]{40}")
_OPTIONS = "feedline.json"  # in a copy: what `refresh` needs to make it again

Token = str | bool | None

_TIMEOUT = 100.0
# Network failures arrive as the same types of error, so only the words tell them apart.
_NO_SUCH_CONFIG = re.compile(r"BuilderConfig .* not found|Config name is missing|Unable to find|any data files$")
_importing = ProcessLock()  # several threads that import it at once may see it half made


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
    copies, is_offline = HubCopies(default_root(), request, token), cache is not None and cache.is_offline
    if cache and cache.chosen:
        in_cache, node_cache = HubCopies(Path(cache.folder).parent, request, token), find_cache()
        if node_cache and cache.folder == node_cache.folder:
            # FEEDLINE_CACHE belongs to one node and copies to a cluster, so none is made there.
            copies = in_cache if in_cache.ready(split) else copies
        else:
            # `cache=` names the folder of copies. It may be shared and read-only, so nothing else is kept there.
            copies, cache = in_cache, node_cache
    if is_offline and not copies.ready(split):
        raise DataError(f"There is no copy of {request} yet, and offline=True rules out a download. Leave it out once.")
    folder = copies.get(split)
    split = chosen_split(split, splits_in(folder), str(request))
    source = open_hf([Location(LocalStore(), str(folder / split))], None, columns, cache)
    source.name = PREFIX + request.path
    return source


# What is wanted


@dataclass(frozen=True)
class HubRequest:
    """One configuration of a repository, with all of its splits: `datasets` builds them together."""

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
        if suffix and revision not in (None, suffix):
            raise ConfigError(f"{path!r} names a revision, and revision={revision!r} names another. Give one.")
        request = cls(repository, name, suffix or revision, **files)
        for option in ("name", "revision", "data_dir"):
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


def file_name(hint: str, identity: str) -> str:
    """Returns a name that is safe on any filesystem, and distinct for each identity."""
    return f"{re.sub(r'[^A-Za-z0-9_-]', '_', hint)[:60]}-{digest(identity, size=6)}"


def _are_patterns(value: Any) -> bool:
    if isinstance(value, dict):
        return bool(value) and all(isinstance(split, str) and _are_patterns(item) for split, item in value.items())
    patterns = value if isinstance(value, list | tuple) else [value]
    return bool(patterns) and all(isinstance(pattern, str) for pattern in patterns)


# The copies


class HubCopies:
    """The copies of one Hub dataset within a folder of copies."""

    def __init__(self, root: Path, request: HubRequest, token: Token = None) -> None:
        self._root, self._request, self._token = root, request, token
        self._folder = root / f"datasets--{request.path.replace('/', '--')}"
        self._revision = request.revision or "main"
        self._pin = self._folder / f"{file_name(self._revision, self._revision)}.pin"

    def get(self, split: str | None) -> Path:
        """Returns the folder that holds the splits. It is downloaded, or waited for, if need be."""
        try:
            return self.ready(split) or self._download_or_wait(split)
        except OSError as error:
            raise self._unwritable(error) from error

    def ready(self, split: str | None) -> Path | None:
        """Returns the folder that holds the splits, if it is there already."""
        if folder := self._olmo_folder(split):
            return folder
        commit = self._pinned()
        return self._copy(commit) if commit and self._copy(commit).is_dir() else None

    def refresh(self) -> str:
        """Makes copies of the latest commit, pins that, and returns it.

        The pin moves last, so that a machine without a network never finds it pointing at nothing.
        """
        old, new = self._pinned(), latest_commit(self._request, self._token)
        try:
            make_folder(self._folder)
            for options in sorted(self._folder.glob(f"*.{old}/{_OPTIONS}")):
                request = replace(self._request, revision=new, **json.loads(options.read_text()))
                with contextlib.suppress(NoSuchConfig):  # whoever asks for it will be told
                    HubCopies(self._root, request, self._token).get(None)
            if new != old:
                _write_atomically(self._pin, new, overwrite=True)
        except OSError as error:
            raise self._unwritable(error) from error
        return new

    def _olmo_folder(self, split: str | None) -> Path | None:
        """Returns the folder in OLMo's layout, if there is one: splits at path/name/split, with no revision."""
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

    def _download_or_wait(self, split: str | None) -> Path:
        """Lets one process of a cluster download, while the others wait for the copy, or take over if it dies.

        They compete for a lease, since NFS and Lustre may not honour `flock` between nodes. It only saves work: two
        downloads at once are safe. Waiters share a failure, as a thousand ranks that each tried in turn would take an
        hour to stop.
        """
        make_folder(self._folder)
        require("filelock", "hub", f"The first load of {self._request}")
        import filelock

        stem = self._folder / f"{self._request.key}.{self._pin.stem}"
        lease, note = filelock.SoftFileLease(f"{stem}.claim", lease_duration=PATIENCE), Path(f"{stem}.failed")
        earlier = _failure_in(note)
        try:
            while (copy := self.ready(split)) is None:
                if (failure := _failure_in(note)) and failure != earlier:
                    failure.raise_if_shared(split)
                if lease.is_locked:
                    self._download_noting_failure(split, note)
                else:
                    pause()
                    with contextlib.suppress(filelock.Timeout):
                        lease.acquire(timeout=_POLL_SECONDS, poll_interval=_POLL_SECONDS)
        finally:
            lease.release()
        return copy

    def _download_noting_failure(self, split: str | None, note: Path) -> None:
        try:
            self._download(split)
        except MissingExtraError:  # another process may have `datasets`
            raise
        except (ConfigError, DataError) as error:
            failure = _Failure(isinstance(error, ConfigError), split, str(error), os.urandom(8).hex())
            _write_atomically(note, json.dumps(failure), overwrite=True)
            raise
        note.unlink(missing_ok=True)

    def _download(self, split: str | None) -> None:
        commit = self._pinned() or latest_commit(self._request, self._token)
        if not _COMMIT.fullmatch(commit):
            raise DataError(f"The Hub gave {commit!r} as the commit of {self._request}. Check HF_ENDPOINT.")
        if not self._copy(commit).is_dir():
            self._make(commit, split)
        if not self._pinned():
            _write_atomically(self._pin, commit, overwrite=False)

    def _make(self, commit: str, split: str | None) -> None:
        copy = self._copy(commit)
        scratch = Path(f"{copy}.{os.urandom(6).hex()}.part")
        made = scratch / "copy"
        try:
            make_folder(scratch)
            save_dataset(self._request, commit, self._token, split, str(scratch / "build"), str(made))
            (made / _OPTIONS).write_text(json.dumps(self._request.options))
            for file in filter(Path.is_file, made.rglob("*")):
                with file.open("rb") as opened:
                    os.fsync(opened.fileno())  # else a crash could leave a copy with empty files, for good
            restrict(made)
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


def default_root() -> Path:
    home = os.environ.get("HF_HOME") or os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    return Path(os.path.expandvars(home), "feedline").expanduser().absolute()


def splits_in(copy: Path) -> list[str]:
    """Returns a copy's splits in the dataset's own order, or sorted for OLMo's layout, which records none."""
    try:
        return list(json.loads((copy / "dataset_dict.json").read_text())["splits"])
    except (OSError, ValueError, LookupError, TypeError):
        return sorted(state.parent.name for state in copy.glob("*/state.json"))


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


def _failure_in(note: Path) -> _Failure | None:
    try:
        return _Failure(*json.loads(note.read_text()))
    except (OSError, ValueError, TypeError):
        return None


def _write_atomically(path: Path, text: str, overwrite: bool) -> None:
    """Writes a file so that it appears whole. Without `overwrite`, the first of several writers wins."""
    partial = Path(f"{path}.{os.urandom(6).hex()}.part")
    try:
        with open(partial, "x", opener=open_private) as file:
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


# Talking to the Hub


class NoSuchConfig(ConfigError):
    """The repository lacks what `name`, `data_dir` or `data_files` asks for."""


def latest_commit(request: HubRequest, token: Token) -> str:
    _import_datasets(request)
    with _explained(request):
        import datasets
        from huggingface_hub import HfApi

        api = HfApi(endpoint=datasets.config.HF_ENDPOINT, token=token)
        return str(api.dataset_info(request.path, revision=request.revision, timeout=_TIMEOUT).sha)


def save_dataset(request: HubRequest, commit: str, token: Token, split: str | None, scratch: str, target: str) -> None:
    """Writes all splits to `target`, as `save_to_disk` does, unless `split` is plainly not among them.

    `datasets` builds in `scratch`, where it needs no lock to be right, and leaves no second copy.
    """
    _import_datasets(request)
    with _explained(request):
        import datasets

        path = PREFIX + request.path if os.path.isdir(request.path) else request.path  # else it would load that folder
        try:
            builder = datasets.load_dataset_builder(
                path, revision=commit, token=token, cache_dir=scratch, **request.options
            )
        except (ValueError, FileNotFoundError) as error:
            if not _NO_SUCH_CONFIG.search(str(error)):
                raise
            raise NoSuchConfig(f"Cannot load {request}: {error}") from error
        splits = [str(name) for name in getattr(builder.config, "data_files", None) or ()]
        if split and splits:
            chosen_split(split, splits, str(request))
        builder.download_and_prepare(dl_manager=_download_manager(builder, token, scratch))
        builder.as_dataset().save_to_disk(target)


def _download_manager(builder: Any, token: Token, scratch: str) -> Any:
    """Returns a download manager that leaves `os.environ` alone.

    Just to place progress bars, the usual one empties and refills it, which crashes any thread that is in getenv. This
    one runs the same code without that step, and the process's other users of `datasets` see no change.
    """
    import datasets

    config = datasets.DownloadConfig(
        cache_dir=os.path.join(scratch, "downloads"),
        use_etag=False,
        token=token,
        storage_options=builder.storage_options,
    )
    manager = datasets.DownloadManager(builder.dataset_name, builder.config.data_dir, config, builder.base_path)
    usual = datasets.DownloadManager.download
    names = {**usual.__globals__, "stack_multiprocessing_download_progress_bars": nullcontext}
    manager.download = types.MethodType(types.FunctionType(usual.__code__, names, closure=usual.__closure__), manager)
    return manager


def _import_datasets(request: HubRequest) -> None:
    """Imports `datasets`, and makes it safe to use from several threads."""
    with _importing:
        require("datasets", "hub", f"The first load of {request}")
        import datasets

        datasets.utils.tqdm.get_lock()  # else its thread pools make and delete this lock under each other


@contextmanager
def _explained(request: HubRequest) -> Iterator[None]:
    """Turns the errors of `datasets` and the Hub's client into ours."""
    try:
        yield
    except FeedlineError:
        raise
    except Exception as error:
        cause = f"{error}: {error.__cause__}" if type(error).__name__ == "DatasetGenerationError" else error
        raise DataError(
            f"Cannot load {request} from the Hub. {type(error).__name__}: {str(cause).strip().rstrip('.')}. "
            f"{_remedy(error)}"
        ) from error


def _remedy(error: Exception) -> str:
    kind = type(error).__name__
    if kind == "RevisionNotFoundError":
        return "Check revision=."
    if kind == "DatasetGenerationError":
        return f"To read its files without `datasets`, open a pattern such as '{PREFIX}owner/name/data/*.parquet'."
    if kind in ("RepositoryNotFoundError", "GatedRepoError", "DatasetNotFoundError"):
        return "Check the name. A private or gated dataset needs HF_TOKEN or token=."
    return "If the Hub is out of reach here, run feedline.hf.prepare on a machine that reaches it and this filesystem."
