"""From JSON objects to columns."""

import functools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import chain, pairwise
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np

from feedline.formats.columns import Column, Table, Values, Vectors
from feedline.formats.text.int_lists import IntLists, parse_int_lists
from feedline.formats.text.kinds import Int64, number_column, to_array
from feedline.formats.text.syntax import BadRow, excerpt, not_utf8
from feedline.native import Bytes, Ints
from feedline.order.layout import cumulative

Fields = tuple[tuple[str, Any], ...]
UNDECODABLE = (ValueError, msgspec.MsgspecError, RecursionError)

_NULL = msgspec.Raw(b"null")
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_TYPES = {
    "bool": bool | None,
    "int64": Int64 | None,
    "float64": float | None,
    "str": str | None,
    "object": Any,
    "list<bool>": list[bool] | None,
    "list<int64>": msgspec.Raw,  # left for int_lists.py, which is quicker
    "list<float64>": list[float] | None,
}
_WORTH_A_VIEW = 512  # bytes in a row; below that, a copy costs less


def parse_object(row: bytes) -> dict[str, Any]:
    """Takes what Python's `json` writes, NaN and Infinity included. Raises ValueError with the cause."""
    try:
        value = msgspec.json.decode(row)
    except UNDECODABLE:
        value = _parse_leniently(row)
    if not isinstance(value, dict):
        raise ValueError(f'{excerpt(row)} is not an object such as {{"text": ...}}')
    return value


def _parse_leniently(row: bytes) -> Any:
    try:
        value = json.loads(row.decode().removeprefix("\ufeff"))  # `cat` leaves byte-order marks in mid-file
    except UnicodeDecodeError as error:
        raise ValueError(not_utf8(error)) from None
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at character {error.pos + 1}"
        raise ValueError(f"{excerpt(row)} is not valid JSON ({cause})") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if isinstance(value, dict) and _SURROGATE.search("".join(value)):
        raise ValueError(f"{excerpt(row)} has a key with half of a surrogate pair, which cannot name a column")
    return value


def is_object(row: bytes) -> bool:
    try:
        parse_object(row)
    except ValueError:
        return False
    return True


@functools.lru_cache(maxsize=256)
def typed_decoder(fields: Fields, refuse_other_keys: bool) -> Callable[[Any], Any] | None:
    """Decodes to a struct with the attributes f0, f1 and so on. None for keys that a struct cannot have."""
    names = {f"f{number}": name for number, (name, _) in enumerate(fields)}
    specs = [(f"f{number}", kind, _NULL if kind is msgspec.Raw else None) for number, (_, kind) in enumerate(fields)]
    try:
        row = msgspec.defstruct("Row", specs, rename=names, forbid_unknown_fields=refuse_other_keys, gc=False)
        return msgspec.json.Decoder(row).decode
    except ValueError:
        return None


def field_of(structs: Sequence[Any], number: int) -> list[Any]:
    return list(map(attrgetter(f"f{number}"), structs))


def decode_rows(text: Bytes, bounds: Ints, types: Mapping[str, str]) -> Table:
    data = text.data if len(text) > _WORTH_A_VIEW * len(bounds) else text.tobytes()
    rows = [data[start:stop] for start, stop in pairwise(bounds.tolist())]
    fields = tuple((name, _TYPES[kind]) for name, kind in types.items())
    pairs = zip(types.items(), _values(rows, fields), strict=True)
    return {name: _column(name, kind, values) for (name, kind), values in pairs}


def _values(rows: Sequence[bytes | memoryview], fields: Fields) -> list[list[Any]]:
    """By column."""
    decode = typed_decoder(fields, refuse_other_keys=False)
    if decode:
        try:
            structs = list(map(decode, rows))
            return [field_of(structs, number) for number in range(len(fields))]
        except UNDECODABLE:
            pass
    by_row: list[Sequence[Any]] = []
    try:
        for row in rows:
            by_row.append(_one_row(row, fields, decode))
    except UNDECODABLE as error:
        raise BadRow(len(by_row), str(error)) from None
    return [list(values) for values in zip(*by_row, strict=True)]


def _one_row(row: bytes | memoryview, fields: Fields, decode: Callable[[Any], Any] | None) -> Sequence[Any]:
    if decode:  # first, so that a row fares the same whichever others are read with it
        try:
            return msgspec.structs.astuple(decode(row))
        except UNDECODABLE:
            pass
    found = parse_object(bytes(row))
    return [
        msgspec.json.encode(found.get(name)) if kind is msgspec.Raw else msgspec.convert(found.get(name), kind)
        for name, kind in fields
    ]


def _column(name: str, kind: str, values: list[Any]) -> Column:
    if kind in ("str", "object"):
        return Values(values, stackable=False)
    if not kind.startswith("list"):
        return number_column(values, kind)
    if kind == "list<int64>":
        values = [None if is_null(raw) else raw for raw in values]
        flat, lengths = _parsed_ints(name, values)
    else:
        flat, lengths = _flattened(values, dtype=kind.removeprefix("list<").removesuffix(">"))
    if len(lengths) == len(values):
        return Vectors(flat, lengths, python_numbers=True)
    arrays = iter(np.split(flat, cumulative(lengths)[1:-1]))
    return Values([None if value is None else next(arrays) for value in values], python_numbers=True)


def _flattened(values: list[Any], dtype: str) -> tuple[np.ndarray, Ints]:
    """The items and the lengths of the lists among the values."""
    lists = [value for value in values if value is not None]
    return to_array(list(chain.from_iterable(lists)), dtype), np.array(list(map(len, lists)), np.int64)


def _parsed_ints(name: str, raws: list[Any]) -> tuple[np.ndarray, Ints]:
    """The same, for lists that are still JSON text."""
    if parsed := parse_int_lists([raw for raw in raws if raw is not None]):
        return parsed
    row = next(row for row, raw in enumerate(raws) if raw is not None and not IntLists([raw]).are_valid())
    raise BadRow(row, f"its {name!r} is {excerpt(bytes(raws[row]))}, and not a list of integers")


def is_null(raw: Any) -> bool:
    return len(raw) == len(_NULL) and bytes(raw) == b"null"
