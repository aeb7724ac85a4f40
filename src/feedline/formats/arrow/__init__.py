"""Arrow IPC streams and files, and what all sources with Arrow types share."""

from collections.abc import Iterable, Sequence

from feedline._checks import require
from feedline.formats.source import Source
from feedline.storage.cache import Cache
from feedline.storage.listing import StoredFile


def open_arrow(
    files: Sequence[StoredFile], columns: str | Iterable[str] | None, cache: Cache | None, *, fetch: str | None = None
) -> Source:
    require("pyarrow", "arrow", "Reading Arrow files")
    from feedline.formats.arrow.source import ListedArrow

    return ListedArrow(files, columns, cache, fetch)
