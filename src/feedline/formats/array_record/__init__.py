"""ArrayRecord, read through its library."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from feedline._checks import columns_among, require
from feedline.errors import ConfigError
from feedline.formats.array_record.ends import count_of
from feedline.formats.array_record.library import MODULE
from feedline.formats.array_record.readers import Readers
from feedline.formats.array_record.source import COLUMN, ArrayRecordSource
from feedline.formats.cut_files import numeric_dtype
from feedline.storage.arrays import kept_arrays
from feedline.storage.cache import Cache
from feedline.storage.listing import StoredFile, identity_of
from feedline.storage.threads import in_parallel


def open_array_record(
    files: Sequence[StoredFile],
    columns: str | Iterable[str] | None,
    cache: Cache | None,
    *,
    dtypes: Mapping[str, Any] | None = None,
) -> ArrayRecordSource:
    if columns is not None:
        columns_among(columns, [COLUMN])
    if not isinstance(dtypes, Mapping | None):
        raise ConfigError(f"dtypes must be a dict such as {{'record': 'uint16'}}, not {dtypes!r}.")
    dtype = None
    if dtypes:
        columns_among(dtypes, [COLUMN])
        dtype = numeric_dtype(f"dtypes[{COLUMN!r}]", dtypes[COLUMN])
    require(MODULE, "array-record", "Reading ArrayRecord files")

    def count() -> list[np.ndarray]:
        return [np.array(in_parallel(count_of, files), np.int64)]

    (counts,) = kept_arrays(cache, f"array_record counts {identity_of(files)}", count)
    return ArrayRecordSource(Readers(files, np.array(counts), cache), cache, dtype)
