"""A tokenizer's files, from a folder or the Hugging Face Hub, without importing transformers."""

import contextlib
import json
import os
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from feedline._checks import require
from feedline.errors import ConfigError
from feedline.storage.cache import Cache, CacheFull, find_cache

SavedTemplates = str | dict[str, str] | None

_DEFINITION, _TEMPLATE, _MORE_TEMPLATES = "tokenizer.json", "chat_template.jinja", "additional_chat_templates"
_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "config.json")
_FILES = (_DEFINITION, *_SETTINGS, _TEMPLATE)


class Saved(NamedTuple):
    """The contents of a tokenizer's files. Those of a file that is absent are empty."""

    definition: str
    tokenizer_config: dict[str, Any]
    special_tokens_map: dict[str, Any]
    added_tokens: dict[str, int]
    model_config: dict[str, Any]
    chat_template: SavedTemplates
    is_lone_file: bool  # whether the path is that of a definition with none of the other files


def find_saved(name: str) -> Saved | None:
    """Reads a tokenizer's files. Returns None if it has no tokenizer.json, and so needs its class in transformers."""
    path = Path(os.path.expanduser(name))
    if path.exists():
        folder = path if path.is_dir() else path.parent
        files = {file: folder / file for file in (*_FILES, *_templates_in(folder)) if (folder / file).is_file()}
        if not path.is_dir():  # the files beside it may belong to another tokenizer
            files = files if path.name == _DEFINITION else {_DEFINITION: path}
    elif name.startswith(("/", ".", "~")) or name.endswith(".json") or name.count("/") > 1:
        raise ConfigError(f"There is no tokenizer at {name}.")
    else:
        files = _from_hub(name)
    if _DEFINITION not in files:
        return None
    contents: dict[str, Any] = {}
    for file, found in files.items():
        try:
            text = found.read_text(encoding="utf-8-sig")
            contents[file] = dict(json.loads(text).items()) if file in _SETTINGS else text
        except (OSError, ValueError, AttributeError) as error:
            raise ConfigError(f"The file {file} of the tokenizer {name!r} cannot be read: {error}") from error
    config, special, added, model = (contents.get(file, {}) for file in _SETTINGS)
    template, is_lone_file = _chat_template(name, contents, config), path.is_file() and len(files) == 1
    return Saved(contents[_DEFINITION], config, special, added, model, template, is_lone_file)


def _templates_in(folder: Path) -> list[str]:
    return sorted(f"{_MORE_TEMPLATES}/{file.name}" for file in (folder / _MORE_TEMPLATES).glob("*.jinja"))


def _chat_template(name: str, contents: dict[str, Any], config: dict[str, Any]) -> SavedTemplates:
    """Templates in files of their own replace all that tokenizer_config.json has."""
    found = {"default": contents[_TEMPLATE]} if _TEMPLATE in contents else {}
    found |= {Path(file).stem: text for file, text in contents.items() if file.startswith(_MORE_TEMPLATES)}
    if found:
        return found["default"] if list(found) == ["default"] else found
    given: SavedTemplates | list[Any] = config.get("chat_template")
    try:
        return {each["name"]: each["template"] for each in given} if isinstance(given, list) else given
    except (KeyError, TypeError) as error:
        raise ConfigError(
            f"Each chat template in the tokenizer_config.json of {name!r} needs a 'name' and a 'template'."
        ) from error


def _from_hub(name: str) -> dict[str, Path]:
    """Returns local copies of a tokenizer's files. One process of a node asks the Hub for what no cache knows of."""
    require("huggingface_hub", "text", f"Fetching the tokenizer {name!r}, which is not a local folder,")
    cache = find_cache(None)
    try:
        with cache.locked(f"tokenizer {name}") if cache else contextlib.nullcontext():
            if (definition := _hub_file(name, _DEFINITION, None)) is None:
                return {}
            snapshot = Path(definition).parent  # named after its commit, which the other files must share
            # Through a mirror, the Hub's client does not remember which files are absent.
            key = f"tokenizer files beside {definition}"
            known = cache.open(key) if cache else None
            with known or contextlib.nullcontext():
                listed = json.loads(known.read()) if known else _hub_listing(name, snapshot.name)
            wanted = listed or (*_FILES, *_templates_in(snapshot))
            files = {file: Path(path) for file in wanted if (path := _hub_file(name, file, snapshot.name))}
            if cache and listed and not known:
                _remember(cache, key, list(files))
            return files
    except Exception as error:  # the client has many kinds
        raise ConfigError(
            f"The tokenizer {name!r} is not a local folder, and cannot be had from the Hugging Face Hub: {error}"
        ) from error


def _hub_listing(name: str, commit: str) -> list[str] | None:
    """Returns the tokenizer's files on the Hub, or None if they cannot be listed, as when offline."""
    from huggingface_hub import list_repo_files

    try:
        files = list_repo_files(name, revision=commit)
    except Exception:  # asking for the files one by one then tells what is wrong, unless all are cached
        return None
    return [file for file in files if file in _FILES or fnmatch(file, f"{_MORE_TEMPLATES}/*.jinja")]


def _remember(cache: Cache, key: str, files: list[str]) -> None:
    def write(file: BinaryIO) -> str:
        file.write(json.dumps(files).encode())
        return ""

    with contextlib.suppress(OSError, CacheFull), cache.store(key, len(json.dumps(files)), write):
        pass


def _hub_file(name: str, file: str, commit: str | None) -> str | None:
    from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache

    if (cached := try_to_load_from_cache(name, file, revision=commit)) is not None:
        return cached if isinstance(cached, str) else None  # else it is known not to exist
    try:
        return str(hf_hub_download(name, file, revision=commit))
    except errors.LocalEntryNotFoundError as error:
        status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
        if file == _DEFINITION or not (status == 404 or constants.HF_HUB_OFFLINE):
            raise
    except errors.EntryNotFoundError:
        pass
    return None
