"""A tokenizer's files, from a folder or the Hugging Face Hub, without importing transformers."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from feedline.errors import ConfigError
from feedline.storage.cache import Cache, CacheFull, find_cache

_DEFINITION, _TEMPLATE = "tokenizer.json", "chat_template.jinja"
_SETTINGS = ("special_tokens_map.json", "tokenizer_config.json")  # the later one prevails
_FILES = (_DEFINITION, *_SETTINGS, _TEMPLATE)


class Saved(NamedTuple):
    definition: str
    settings: dict[str, Any]


def find_saved(name: str) -> Saved | None:
    """None if the tokenizer has no tokenizer.json, and so needs its class in transformers."""
    path = Path(os.path.expanduser(name))
    if path.exists():
        folder = path if path.is_dir() else path.parent
        files = {file: folder / file for file in _FILES if (folder / file).is_file()}
        if not path.is_dir():  # the files beside it may belong to another tokenizer
            files = files if path.name == _DEFINITION else {_DEFINITION: path}
    elif name.startswith(("/", ".", "~")) or name.endswith(".json") or name.count("/") > 1:
        raise ConfigError(f"There is no tokenizer at {name}.")
    else:
        files = _from_hub(name)
    if _DEFINITION not in files:
        return None
    try:
        texts = {file: path.read_text(encoding="utf-8-sig") for file, path in files.items()}
        found = (json.loads(texts.get(file, "{}")).items() for file in _SETTINGS)
        settings = {key: value for items in found for key, value in items if value is not None}
    except (OSError, ValueError, AttributeError) as error:
        raise ConfigError(f"The files of the tokenizer {name!r} cannot be read: {error}") from error
    if _TEMPLATE in texts:
        settings["chat_template"] = texts[_TEMPLATE]
    return Saved(texts[_DEFINITION], settings)


def _from_hub(name: str) -> dict[str, Path]:
    """The Hub is asked only for what no cache knows of, and by one process of a node."""
    cache = find_cache(None)
    try:
        with cache.locked(f"tokenizer {name}") if cache else contextlib.nullcontext():
            if (definition := _hub_file(name, _DEFINITION)) is None:
                return {}
            # Through a mirror, the Hub's client does not remember which files are absent.
            key = f"files beside {definition}"
            known = cache.open(key) if cache else None
            with known or contextlib.nullcontext():
                wanted = json.loads(known.read()) if known else _FILES
            files = {file: Path(path) for file in wanted if (path := _hub_file(name, file))}
            if cache and not known:
                _remember(cache, key, list(files))
            return files
    except Exception as error:  # the client has many kinds
        raise ConfigError(
            f"The tokenizer {name!r} is not a local folder, and cannot be had from the Hugging Face Hub: {error}"
        ) from error


def _remember(cache: Cache, key: str, files: list[str]) -> None:
    from huggingface_hub import constants

    def write(file: BinaryIO) -> str:
        file.write(json.dumps(files).encode())
        return ""

    if not constants.HF_HUB_OFFLINE:  # else a file may be missing here only
        with contextlib.suppress(OSError, CacheFull), cache.store(key, 128, write):
            pass


def _hub_file(name: str, file: str) -> str | None:
    from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache

    if (cached := try_to_load_from_cache(name, file)) is not None:
        return cached if isinstance(cached, str) else None  # else it is known not to exist
    try:
        return str(hf_hub_download(name, file))
    except errors.LocalEntryNotFoundError as error:
        status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
        if file == _DEFINITION or not (status == 404 or constants.HF_HUB_OFFLINE):
            raise
    except errors.EntryNotFoundError:
        pass
    return None
