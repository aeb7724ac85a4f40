"""The folder that is written to: what it holds, and what of that may be replaced."""

import json
import os
import re
from collections.abc import Iterator
from typing import Any

from feedline._checks import listed
from feedline.dataset.base import Dataset
from feedline.errors import ConfigError
from feedline.formats.mds.index import INDEX_NAME
from feedline.formats.registry import format_of
from feedline.formats.tokens.files import INDEX_MAGIC
from feedline.storage.stores.base import is_hidden
from feedline.writing.tokens import TOKENS_INDEX_NAME, TOKENS_NAME

_SHARD = re.compile(r"[^/]+\.(mds|json|[ctx]sv)(\.meta)?(\.(br|bz2|gz|snappy|zstd))?")
_SIGN_OF_A_DATASET = re.compile(r"index\.json|.*\.(lance|mds(\.\w+)?)")
_MAY_BE_NOTES = (None, "jsonl", "csv", "tsv", "text")  # which `fl.open` passes over beside what we write


def local_folder(path: Any) -> str:
    if not isinstance(path, str | os.PathLike) or not isinstance(text := os.fspath(path), str) or not text:
        raise ConfigError(f"The destination must be the path of a folder, not {path!r}.")
    if "://" in (text := text.removeprefix("file://")):
        raise ConfigError(
            f"The destination must be a local folder, not a {text.partition('://')[0]}:// URL. Write to a disk, and "
            f"then copy the folder with the store's own tool, {INDEX_NAME} or {TOKENS_NAME} last."
        )
    folder = os.path.abspath(os.path.expanduser(text))
    if os.path.lexists(folder) and not os.path.isdir(folder):
        raise ConfigError(f"{folder} exists, and is not a folder. Name a new folder.")
    if folder.endswith(".lance"):
        raise ConfigError(f"A folder named like {folder} would be opened as Lance, which is not written. Rename it.")
    return folder


def refuse_sources_in(folder: str, ds: Dataset) -> None:
    if not os.path.isdir(folder):
        return
    inside = os.path.join(os.path.realpath(folder), "")
    for source in ds._sources_read():
        files = source.origins(source.layout.starts[:-1][source.layout.sizes > 0])[0] if source.layout.rows else []
        for file in dict.fromkeys(file for file in files if file and "://" not in file):
            places = os.path.realpath(file), os.path.join(os.path.realpath(os.path.dirname(file)), "")  # it may link
            if any(place.startswith(inside) for place in places):
                raise ConfigError(f"{folder} holds {file}, which is being read. Write to another folder.")


def replaceable(folder: str, overwrite: bool) -> list[str]:
    """The files of the dataset that is there, with first the one that makes it look whole. No other may be deleted."""
    names = sorted(os.listdir(folder)) if os.path.isdir(folder) else []
    names = [name for name in names if not name.startswith(".") and name != "lost+found"]
    if names and not overwrite:
        raise ConfigError(
            f"{folder} is not empty: it has {listed(names, 3)}. Name a new folder, or pass overwrite=True, which "
            "replaces a dataset there and leaves other files alone."
        )
    files = {name for name in names if not os.path.isdir(os.path.join(folder, name))}
    old = [name for name in dict.fromkeys([*_mds_files(folder), *_token_files(folder)]) if name in files]
    if other := next(_other_data(folder, sorted(set(names) - set(old))), None):
        raise ConfigError(
            f"{other} is not part of a dataset that can be replaced, and would be taken for part of the new one, or "
            "be hidden by it. Move it away, or name another folder."
        )
    return old


def _mds_files(folder: str) -> list[str]:
    """Nothing for a merged index, whose shards belong to the datasets in its subfolders too."""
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


def _other_data(folder: str, names: list[str]) -> Iterator[str]:
    for name in names:
        path = os.path.join(folder, name)
        if is_hidden(name):
            continue
        if os.path.isdir(path) and not os.path.islink(path):
            yield from _other_data(path, sorted(os.listdir(path)))
        elif os.path.isdir(path) or _SIGN_OF_A_DATASET.fullmatch(name) or format_of(name) not in _MAY_BE_NOTES:
            yield path
