"""Columns that a partitioned writer moved into the names of folders, as in `lang=en/year=2024/part-0.parquet`."""

import re
from collections.abc import Sequence
from itertools import takewhile
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from feedline.formats.arrow.convert import int64_array
from feedline.storage.listing import StoredFile

Value = int | str | None

_NULL = "__HIVE_DEFAULT_PARTITION__"
_WHOLE = re.compile(r"0|-?[1-9][0-9]{0,17}")  # 007 stays text


def partitions_of(files: Sequence[StoredFile]) -> dict[str, list[Value]]:
    """Each file's value, for the keys that all files have in the folders just above them."""
    found = [_pairs(file) for file in files]
    return {key: _typed([pairs[key] for pairs in found]) for key in found[0] if all(key in pairs for pairs in found)}


def type_of(values: list[Value]) -> pa.DataType:
    return pa.int64() if any(isinstance(value, int) for value in values) else pa.large_string()


def repeated(value: Value, kind: pa.DataType, rows: int) -> pa.Array:
    """Built from buffers, since `pa.array` would import pandas."""
    if value is None:
        return pa.nulls(rows, kind)
    if isinstance(value, int):
        return int64_array(np.full(rows, value))
    text = value.encode(errors="replace")
    word = pa.Array.from_buffers(kind, 1, [None, pa.py_buffer(np.array([0, len(text)], np.int64)), pa.py_buffer(text)])
    codes = pa.Array.from_buffers(pa.int8(), rows, [None, pa.py_buffer(bytes(rows))])
    return pa.DictionaryArray.from_arrays(codes, word)


def _pairs(file: StoredFile) -> dict[str, str]:
    folders = list(takewhile(lambda name: "=" in name[1:], reversed(file.location.path.split("/")[:-1])))
    return {unquote(key): unquote(value) for key, _, value in (name.partition("=") for name in reversed(folders))}


def _typed(texts: list[str]) -> list[Value]:
    are_whole = all(text == _NULL or _WHOLE.fullmatch(text) for text in texts)
    return [None if text == _NULL else int(text) if are_whole else text for text in texts]
