"""The calls into obstore. They take and yield plain data, so that `relay.py` can make them elsewhere."""

import functools
import json
import posixpath
import re
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

from feedline.storage.faults import Denied, FileFault, Missing, NoRanges, Throttled, Unreachable
from feedline.storage.remote.secrets import scrubbed
from feedline.storage.store import CHUNK, Listing, Span, Stat, unversioned

_STATUS = re.compile(r"status code: ((\d{3})[ \w]*)")
_CODE = re.compile(r"<Code>(\w{1,60})</Code>")
_TRANSIENT = ("RequestTimeout", "InternalError")
_BAD_CREDENTIALS = ("ExpiredToken", "InvalidToken", "TokenRefreshRequired")


def call(settings: str, shown: str, request: Callable[..., Iterator[Any]], *args: Any) -> Iterator[Any]:
    """What one of the four requests below yields. Its errors become faults that name `shown`."""
    try:
        yield from request(build(settings), *args)
        return
    except Exception as error:
        fault = _fault(error, shown, settings)
    except BaseException as error:
        if type(error).__name__ != "PanicException":
            raise
        fault = Denied(shown, "obstore cannot form a request from its settings")
    raise fault  # out here it has no context: obstore's own error quotes URLs and response bodies


def head(store: Any, path: str) -> Iterator[Stat]:
    yield _stat(store.head(path))


def get(store: Any, path: str, span: Span | None) -> Iterator[Stat | bytes]:
    """The file's Stat, and then its chunks."""
    result = store.get(path, options={"range": span} if span else {})
    yield _stat(result.meta)
    yield from result.stream(CHUNK)


def children(store: Any, path: str) -> Iterator[list[str]]:
    found = store.list_with_delimiter(path or None)
    folders = [f"{posixpath.basename(prefix.rstrip('/'))}/" for prefix in found["common_prefixes"]]
    files = [meta["path"] for meta in found["objects"] if meta["path"] != path]  # a console's marker of the folder
    yield folders + list(map(posixpath.basename, files))


def files(store: Any, path: str) -> Iterator[Listing]:
    yield [(meta["path"], *_stat(meta)) for meta in store.list(path or None).collect()]


@functools.lru_cache(64)
def build(settings: str) -> Any:
    """Retries are ours, since obstore's cannot be cancelled and do not renew credentials."""
    from obstore import store

    kind, root, config, client = json.loads(settings)
    common: Any = {"client_options": client, "retry_config": {"max_retries": 0, "retry_timeout": timedelta(0)}}
    if kind == "http":
        return store.HTTPStore.from_url(root, **common)
    return store.from_url(root, config=config, **common)


def _stat(meta: Any) -> Stat:
    modified = meta["last_modified"].timestamp()
    if not meta["e_tag"] and not modified:
        return unversioned(meta["size"])
    return Stat(meta["size"], f"{meta['e_tag']} {modified} {meta['version']}")


def _fault(error: Exception, shown: str, settings: str) -> FileFault:
    text = str(error).partition("\n\nDebug source")[0]
    if status := _STATUS.search(text):
        number, code = int(status[2]), (found[1] if (found := _CODE.search(text)) else "")
        reason = f"the store answered {status[1].strip()}" + (f" ({code})" if code else "")
        if number == 404:
            return Missing(shown, f"the file is missing: {reason}")
        if number in (401, 403) or code in _BAD_CREDENTIALS:
            return Denied(shown, reason)
        if number == 429 or code == "SlowDown":
            return Throttled(shown, reason)
        if number == 408 or (number >= 500 and number != 501) or code in _TRANSIENT:
            return Unreachable(shown, reason)
        return FileFault(shown, reason) if number == 416 else Denied(shown, reason)
    if "Range request not supported" in text or "non-partial response" in text:
        return NoRanges(shown, "the server does not serve byte ranges")
    if "HTTP error: " in text and "builder error" not in text:
        return Unreachable(shown, "the connection failed, stalled or was cut off")
    return Denied(shown, scrubbed(text, json.loads(settings)[2:]))
