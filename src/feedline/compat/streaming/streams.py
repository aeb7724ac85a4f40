"""Opening the streams of a `StreamingDataset`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from feedline.config.streaming import Path, Stream, bytes_in, open_arguments
from feedline.dataset import opening
from feedline.dataset.base import Dataset
from feedline.dataset.request import Request
from feedline.dataset.views import Transformed
from feedline.errors import ConfigError, DataError
from feedline.formats.columns import Table, absent


def streams_of(
    streams: Sequence[Stream] | None, remote: Path | None, local: Path | None, split: str | None, timeout: float
) -> list[Stream]:
    """Copies, in which the dataset's `split` and `timeout` are the defaults."""
    if bool(streams) == bool(remote or local):
        raise ConfigError("Pass either streams, or remote and local (one or both).")
    given = list(streams or [Stream(remote=remote, local=local)])
    if others := [type(stream) for stream in given if not isinstance(stream, Stream)]:
        kind = f"{others[0].__module__}.{others[0].__name__}"
        raise ConfigError(f"streams must be a list of feedline.compat.Stream, but it holds a {kind}.")
    return [replace(s, split=s.split or split, download_timeout=s.download_timeout or timeout) for s in given]


def open_streams(
    streams: list[Stream],
    cache_limit: int | str | None,
    storage_options: Mapping[str, Any] | None,
    allow_unsafe_types: bool,
) -> list[Dataset]:
    """Each stream in stored order. They all have the same columns, so that they can be combined."""
    limit = bytes_in("cache_limit", cache_limit or 0) or None
    sources = open_arguments(streams, None, limit, storage_options, bool(allow_unsafe_types))
    try:
        stored = [opening.open(**arguments) for arguments in sources]
    except ConfigError as error:
        error.args = (str(error).replace("allow_pickle", "allow_unsafe_types"),)
        raise
    if empty := [ds for ds in stored if not len(ds)]:
        raise DataError(f"The stream {empty[0]._name()} has no rows. Leave it out.")
    columns = list(dict.fromkeys(name for ds in stored for name in ds.columns))
    return [ds if len(ds.columns) == len(columns) else _WithAbsentColumns(ds, columns) for ds in stored]


class _WithAbsentColumns(Transformed):
    """A stream that lists the other streams' columns too, though none of its rows has them."""

    def __init__(self, parent: Dataset, columns: list[str]) -> None:
        super().__init__(parent)
        self._columns = columns

    @property
    def columns(self) -> list[str]:
        return list(self._columns)

    def _read(self, request: Request) -> Table:
        own = self._parent._read(request.only(None))
        return {name: own.get(name) or absent(len(request.positions)) for name in request.columns or self._columns}

    def _settings(self) -> dict[str, Any]:
        return {"op": "widen"}
