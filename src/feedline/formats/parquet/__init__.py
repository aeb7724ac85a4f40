"""Parquet, through pyarrow."""

from collections.abc import Iterable, Sequence

from feedline._checks import require
from feedline.formats.source import Source
from feedline.storage.cache import Cache
from feedline.storage.listing import StoredFile


def open_parquet(files: Sequence[StoredFile], columns: str | Iterable[str] | None, cache: Cache | None) -> Source:
    require("pyarrow.parquet", "arrow", "Reading Parquet")
    from feedline.formats.parquet.groups import ListedParquet

    return ListedParquet(files, columns, cache)
