"""All that talks to the Hub, through `datasets`, which is imported only here and only on use."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from feedline._checks import require
from feedline._locks import ProcessLock
from feedline.errors import ConfigError, DataError, FeedlineError
from feedline.formats.hf.folders import chosen_split
from feedline.formats.hub.request import PREFIX, HubRequest

Token = str | bool | None

_TIMEOUT = 100.0
# Network failures arrive as the same types of error, so only the words tell them apart.
_NO_SUCH_CONFIG = re.compile(r"BuilderConfig .* not found|Config name is missing|Unable to find|any data files$")
_importing = ProcessLock()  # several threads that import it at once may see it half made


class NoSuchConfig(ConfigError):
    """The repository lacks what `name`, `data_dir` or `data_files` asks for."""


def latest_commit(request: HubRequest, token: Token) -> str:
    _import_datasets(request)
    with _explained(request):
        import datasets
        from huggingface_hub import HfApi

        api = HfApi(endpoint=datasets.config.HF_ENDPOINT, token=token)
        return str(api.dataset_info(request.path, revision=request.revision, timeout=_TIMEOUT).sha)


def save(request: HubRequest, commit: str, token: Token, split: str | None, scratch: str, target: str) -> None:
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
        builder.download_and_prepare()
        builder.as_dataset().save_to_disk(target)


def _import_datasets(request: HubRequest) -> None:
    """And makes it safe to use from several threads."""
    with _importing:
        require("datasets", "hub", f"The first load of {request}")
        import datasets

        datasets.utils.tqdm.get_lock()  # else its thread pools make and delete this lock under each other
        # Just to place progress bars, it would empty and refill os.environ, which crashes a thread that is in getenv.
        datasets.download.download_manager.stack_multiprocessing_download_progress_bars = nullcontext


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
