"""What all sources with Arrow types share: Arrow files, Hugging Face datasets, Parquet and Lance."""

import json
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from feedline.errors import DataError, RowError, StoreDownError
from feedline.formats.arrow.convert import BadValue
from feedline.formats.arrow.features import decoders_of
from feedline.formats.arrow.schemas import describe_schema, shapes_of
from feedline.formats.columns import Table
from feedline.formats.source import UNFETCHED, Shape, Source
from feedline.native import Ints
from feedline.order.keys import digest
from feedline.storage.cache import Cache
from feedline.storage.faults import Denied


class ArrowTypedSource(Source):
    def __init__(self, schema: pa.Schema, cache: Cache | None, features: Mapping[str, Any] | None = None) -> None:
        """`schema` has the selected columns. Hugging Face's `features` default to those in its metadata."""
        self.columns, self._schema, self._cache = tuple(schema.names), schema, cache
        self._decoders = decoders_of(schema, features)

    def shapes(self) -> set[Shape]:
        return shapes_of(self._schema)

    def arrow_types(self) -> list[Any]:
        return list(self._schema.types)

    def schema(self) -> Any:
        return describe_schema(self._schema)

    def cache(self) -> Cache | None:
        return self._cache

    def _digest(self, read: Callable[..., Table], *args: Any) -> str | None:
        """One of a probe's digests: of `read(*args)`, which must apply no decoders."""
        try:
            return digest_of_rows(read(*args))
        except DataError as error:
            if not isinstance(error, StoreDownError) and not isinstance(error.__cause__, Denied):
                return None  # whoever reads these rows gets the error
            warnings.warn(f"{self.name} cannot be fingerprinted for now. {error}", stacklevel=2)
            return UNFETCHED

    def _origin(self, rows: Ints, item: int) -> tuple[str, int]:
        """The file of `rows[item]`, and its number there."""
        (file,), (row,) = self.origins(rows[item : item + 1])
        return file or self.name, int(row)

    def _row_error(self, error: BadValue, rows: Ints, column: str) -> RowError:
        file, row = self._origin(rows, error.item)
        return RowError(
            f"Cannot read row {row} of {file}: column {column!r} does not decode ({error}). "
            "Mend the row, or leave the column out with columns=."
        )


def digest_of_rows(table: Table) -> str:
    """Of the values alone, however they are stored. Part of a state's fingerprint, so it must never change."""
    rows = [table[name].rows() for name in sorted(table)]
    return digest(json.dumps(rows, default=_as_json), size=4)


def _as_json(value: Any) -> Any:
    if isinstance(value, bytes):
        return digest(value)
    if hasattr(value, "total_seconds"):  # pandas prints durations in a way of its own
        return value.total_seconds()
    return value.item() if isinstance(value, np.generic) else str(value)
