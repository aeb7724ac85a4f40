"""Integer types that torch can use. This needs only NumPy, so a worker process does it without importing torch."""

from dataclasses import replace

import numpy as np

from feedline import native
from feedline.formats.columns import Dense, Table, Vectors
from feedline.storage.recycling import new_array

TOKEN_COLUMNS = ("input_ids", "tokens", "labels")


def widen_columns(table: Table) -> Table:
    return {
        name: replace(column, values=widened(column.values, name in TOKEN_COLUMNS))
        if isinstance(column, Dense | Vectors)
        else column
        for name, column in table.items()
    }


def widened(array: np.ndarray, tokens: bool) -> np.ndarray:
    """Returns an array as int64 if torch needs that.

    Torch can do little with uint16 and uint32, and an embedding takes only int32 and int64.
    """
    kind, size = array.dtype.kind, array.dtype.itemsize
    if not ((kind == "u" and size in (2, 4)) or (tokens and kind in "iu" and size < 4)):
        return array
    wide = new_array(array.shape, np.int64)
    native.widen(array, wide)
    return wide
