"""The kinds of value that a column holds, as flags, and columns of numbers."""

import struct
from typing import Annotated, Any

import msgspec
import numpy as np

from feedline.formats.columns import Column, Dense, Values

BOOL = 1
INT = 2  # exact as a float too
WIDE_INT = 4  # fits only an int64
HUGE_INT = 8  # fits no dtype
FLOAT = 16
TEXT = 32
OBJECT = 64
LIST = 128
ITEM_SHIFT = 8  # the kinds of a list's items are shifted by this many bits

# Words in a table, which mean something only among numbers.
NULL_WORD = 1 << 16
NAN_WORD = 1 << 17

NUMBERS = INT | WIDE_INT | HUGE_INT | FLOAT

Int64 = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]


def number_column(values: list[Any], dtype: str) -> Column:
    """A null makes a list of the batch that holds it, and of no other."""
    if type(None) in set(map(type, values)):
        return Values(values)
    return Dense(to_array(values, dtype), python_numbers=True)


def to_array(values: list[Any], dtype: str) -> np.ndarray:
    """Like `np.array`, and quicker."""
    array = np.empty(len(values), dtype)
    struct.pack_into(f"{len(values)}{array.dtype.char}", array.data, 0, *values)
    return array
