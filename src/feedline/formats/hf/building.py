"""Making the copy of one split of a Hub dataset. `datasets` says which files hold it, and converts them to Arrow."""

from __future__ import annotations

import os
import posixpath
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from feedline._checks import require
from feedline._locks import ProcessLock
from feedline.errors import ConfigError, DataError, FeedlineError
from feedline.formats.registry import format_of
from feedline.storage.faults import FileFault, explained
from feedline.storage.listing import StoredFile
from feedline.storage.stores.base import CHUNK, Location
from feedline.storage.stores.hub import PREFIX, HubStore, Token
from feedline.storage.threads import in_parallel

_USUAL_GROWTH = 3  # from a stored file to Arrow, where the dataset's card does not say
_SHARE_OF_DISK = 0.9  # of the free space, which a copy may take while it is made
_MOST_PATTERNS_SHOWN = 5

# Network failures arrive as the same types of error, so only the words tell them apart.
_NO_SUCH_CONFIG = re.compile(r"BuilderConfig .* not found|Config name is missing|Unable to find|any data files$")
_importing = ProcessLock()  # several threads that import it at once may see it half made


class NoSuchConfig(ConfigError):
    """The repository lacks what `name`, `split`, `data_dir` or `data_files` asks for."""


class SplitBuilder:
    """Saves one of the `splits` of a configuration. All that it downloads or builds on the way lies in `scratch`.

    `options` are those of `datasets.load_dataset`, and `title` names the dataset in errors.
    """

    def __init__(self, store: HubStore, options: Mapping[str, Any], token: Token, scratch: Path, title: str) -> None:
        self._store, self._token, self._scratch, self._title = store, token, scratch, title
        self._tree = store.tree()
        repository, commit = store.repository, store.commit
        self._url = f"{PREFIX}{repository}@{commit}/"
        self._card_applies = not (options["data_files"] or options["data_dir"])
        _import_datasets(title)
        with self._explaining():
            import datasets

            path = PREFIX + repository if os.path.isdir(repository) else repository  # else it would load that folder
            try:
                self._builder = datasets.load_dataset_builder(
                    path, revision=commit, token=token, cache_dir=str(scratch / "build"), **options
                )
            except (ValueError, FileNotFoundError) as error:
                if not _NO_SUCH_CONFIG.search(str(error)):
                    raise
                raise NoSuchConfig(f"Cannot load {title}: {error}") from error
        self._files = {str(name): urls for name, urls in (self._builder.config.data_files or {}).items()}
        self.splits = list(self._files)
        if not self.splits:
            raise DataError(f"{title} is made by a script. Open the Hub's export, '{PREFIX}{repository}@~parquet'.")

    def save(self, split: str, target: Path, largest: int | None) -> None:
        """Writes a split as `save_to_disk` does, unless its files exceed `largest` bytes or it would fill the disk."""
        builder, info = self._builder, self._builder.info
        counted = info.splits.get(split) if info.splits else None
        stored = sum(self._tree[path].size for path in self._paths_of(split))
        free = shutil.disk_usage(self._scratch).free

        def require_room(arrow_size: int) -> None:
            if (needed := stored + 2 * arrow_size) > _SHARE_OF_DISK * free:  # it is built, and then saved
                problem = f"making a copy takes about {_in_gb(needed)} or more, and the disk has {_in_gb(free)} free"
                raise self._too_large(split, problem, "name a folder with more room in cache= or HF_HOME")

        require_room((self._card_applies and counted and counted.num_bytes) or _USUAL_GROWTH * stored)
        if largest is not None and stored > largest:
            raise self._too_large(split, f"its files hold {_in_gb(stored)}", "run feedline.hf.prepare")
        _report_growth(builder, require_room)
        with self._explaining():
            import datasets

            if hasattr(builder.config, "drop_labels") and len(self.splits) > 1:
                # Folders of images number their labels over all splits. Streaming finds those from the files' names.
                builder.as_streaming_dataset()
                builder.config.features, builder.config.drop_labels = info.features, "label" not in info.features
            builder.config.data_files = type(builder.config.data_files)({split: self._files[split]})
            info.splits = datasets.SplitDict({split: counted}) if counted else None  # its rows are checked
            info.size_in_bytes = None  # that of all splits, for which it would demand room
            builder.download_and_prepare(dl_manager=self._download_manager())
            builder.as_dataset(split).save_to_disk(str(target))

    def _too_large(self, split: str, problem: str, other_way: str) -> ConfigError:
        paths, in_place = self._paths_of(split), ""
        if paths and all(map(format_of, paths)):
            urls = [repr(self._url + pattern) for pattern in _patterns_for(paths, self._tree)]
            shown = ", ".join(urls[:_MOST_PATTERNS_SHOWN] + ["..."] * (len(urls) > _MOST_PATTERNS_SHOWN))
            in_place = f" Read it in place with fl.open({shown if len(urls) == 1 else f'[{shown}]'})."
        return ConfigError(
            f"The split {split!r} of {self._title} is too large to copy: {problem}.{in_place} "
            f"To copy it all the same, {other_way}."
        )

    def _paths_of(self, split: str) -> list[str]:
        return [path for url in self._files[split] if (path := self._path_of(url))]

    def _path_of(self, url: str) -> str | None:
        """Returns the path in the repository of a data file, or None if it lies elsewhere."""
        path = url.removeprefix(self._url)
        return path if path in self._tree else None

    def _download_manager(self) -> Any:
        """Returns a download manager that fetches files in parallel, and leaves none in the cache of the Hub's client.

        The usual one also empties and refills `os.environ`, which crashes any thread that is in getenv.
        """
        import datasets

        builder = self._builder
        config = datasets.DownloadConfig(
            cache_dir=str(self._scratch / "downloads"),
            use_etag=False,
            token=self._token,
            storage_options=builder.storage_options,
        )

        def download(urls: Any) -> Any:
            if isinstance(urls, Mapping):
                return {name: download(each) for name, each in urls.items()}
            if isinstance(urls, list | tuple):
                return in_parallel(download, urls, 4 * CHUNK)
            path = self._path_of(str(urls))
            return self._download(path) if path else datasets.utils.file_utils.cached_path(str(urls), config.copy())

        manager = datasets.DownloadManager(builder.dataset_name, builder.config.data_dir, config, builder.base_path)
        manager.download = download
        return manager

    def _download(self, path: str) -> str:
        file, target = StoredFile(Location(self._store, path), *self._tree[path]), self._scratch / "files" / path
        if ".." in path.split("/") or path.startswith("/"):
            raise DataError(f"The Hub lists {path!r} in {self._title}, which is no file's name. Check HF_ENDPOINT.")
        target.parent.mkdir(parents=True, exist_ok=True)

        def attempt() -> None:
            with target.open("wb") as opened:
                file.contents().copy_to(opened.write)

        self._store.with_retries(attempt)
        return str(target)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        """Turns the errors of `datasets` and the Hub's client into ours."""
        try:
            yield
        except FeedlineError:
            raise
        except FileFault as fault:
            raise explained(fault) from fault
        except Exception as error:
            if isinstance(error.__cause__, FeedlineError):  # `datasets` wraps what is raised while it converts
                raise error.__cause__ from None
            cause = f"{error}: {error.__cause__}" if type(error).__name__ == "DatasetGenerationError" else error
            raise DataError(
                f"Cannot load {self._title} from the Hub. {type(error).__name__}: {str(cause).strip().rstrip('.')}. "
                f"{_remedy(error)}"
            ) from error


def _report_growth(builder: Any, report: Callable[[int], None]) -> None:
    """Has a builder report its bytes so far before it writes each table, since files may unpack to any size."""
    if not (generate := getattr(builder, "_generate_tables", None)):  # images and the like are copied as they are
        return

    def reporting(*arguments: Any, **options: Any) -> Iterator[Any]:
        size = 0
        for key, table in generate(*arguments, **options):
            report(size := size + table.nbytes)
            yield key, table

    builder._generate_tables = reporting


def _import_datasets(title: str) -> None:
    """Imports `datasets`, and makes it safe to use from several threads."""
    with _importing:
        require("datasets", "hub", f"The first load of {title}")
        import datasets

        datasets.utils.tqdm.get_lock()  # else its thread pools make and delete this lock under each other


def _remedy(error: Exception) -> str:
    kind = type(error).__name__
    if kind == "DatasetGenerationError":
        return f"To read its files without `datasets`, open a pattern such as '{PREFIX}owner/name/data/*.parquet'."
    if kind in ("RepositoryNotFoundError", "GatedRepoError", "DatasetNotFoundError"):
        return "Check the name. A private or gated dataset needs HF_TOKEN or token=."
    return "If the Hub is out of reach here, run feedline.hf.prepare on a machine that reaches it and this filesystem."


def _in_gb(size: float) -> str:
    return f"{size / 1e9:,.1f} GB"


def _patterns_for(paths: list[str], among: Collection[str]) -> list[str]:
    """Returns patterns that match just these paths: one for all, or else one for each folder, or else the paths."""
    from wcmatch import glob

    by_folder = defaultdict(list)
    for path in paths:
        by_folder[posixpath.dirname(path)].append(path)
    for patterns in ([_pattern_for(paths)], list(map(_pattern_for, by_folder.values()))):
        if set(glob.globfilter(list(among), patterns, flags=glob.GLOBSTAR | glob.CASE, limit=0)) == set(paths):
            return patterns
    return paths


def _pattern_for(paths: list[str]) -> str:
    """Returns a pattern that keeps the words with which all the paths' names begin, and the suffix that they share."""

    def part(names: Collection[str]) -> str:
        if len(set(names)) == 1:
            return min(names)
        start = posixpath.commonprefix(list(names))
        end = posixpath.commonprefix([name[len(start) :][::-1] for name in names])[::-1]
        return f"{start.rstrip('0123456789')}*{end[end.index('.') :] if '.' in end else ''}"

    parts = [path.split("/") for path in paths]
    if len(set(map(len, parts))) == 1:
        return "/".join(map(part, zip(*parts, strict=True)))
    return posixpath.join(posixpath.commonpath(paths), "**", part([each[-1] for each in parts]))
