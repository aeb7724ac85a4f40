"""Datasets on the Hugging Face Hub, copied once to each filesystem and then read in place."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from feedline.formats.hf import open_hf
from feedline.formats.hf.folders import chosen_split
from feedline.formats.hub.copies import Copies, default_root, splits_in
from feedline.formats.hub.request import PREFIX, HubRequest
from feedline.formats.source import Source
from feedline.storage.cache import Cache, find_cache
from feedline.storage.files import LocalStore
from feedline.storage.store import Location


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
    copies = Copies(default_root(), request, token)
    if cache and cache.chosen:
        in_cache, node_cache = Copies(Path(cache.folder).parent, request, token), find_cache()
        if node_cache and cache.folder == node_cache.folder:
            # FEEDLINE_CACHE belongs to one node and copies to a cluster, so none is made there.
            copies = in_cache if in_cache.ready(split) else copies
        else:
            # `cache=` names the folder of copies. It may be shared and read-only, so nothing else is kept there.
            copies, cache = in_cache, node_cache
    folder = copies.get(split)
    split = chosen_split(split, splits_in(folder), str(request))
    source = open_hf([Location(LocalStore(), str(folder / split))], None, columns, cache)
    source.name = PREFIX + request.path
    return source
