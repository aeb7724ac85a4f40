"""What the cells of a table hold, and their values."""

import contextlib
import functools
import re
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import msgspec

from feedline.formats.columns import Column, Dense, Values
from feedline.formats.text.csv_fields import CELL_END, ESCAPE
from feedline.formats.text.kinds import (
    BOOL,
    FLOAT,
    INT,
    NAN_WORD,
    NULL_WORD,
    TEXT,
    WIDE_INT,
    Int64,
    number_column,
    to_array,
)
from feedline.formats.text.syntax import BadRow, decoded, excerpt

_NULLS = (b"NA", b"N/A", b"n/a", b"#N/A", b"<NA>", b"null", b"NULL", b"None", b"\\N")
_BOOLS = {b"true": True, b"True": True, b"TRUE": True, b"false": False, b"False": False, b"FALSE": False}
_NUMBER_DECODERS: dict[str, msgspec.json.Decoder[Any]] = {
    "int64": msgspec.json.Decoder(list[Int64]),
    "float64": msgspec.json.Decoder(list[float]),
}
_Int = Annotated[int, msgspec.Meta(gt=-(10**15), lt=10**15)]
# For a column of the kinds so far, a decoder that takes only cells which would not change its type.
_SAME_TYPE_DECODERS: dict[int, msgspec.json.Decoder[Any]] = {
    INT: msgspec.json.Decoder(list[_Int]),
    FLOAT: msgspec.json.Decoder(list[_Int | float]),
    INT | FLOAT: msgspec.json.Decoder(list[_Int | float]),
}


def _digits_up_to(limit: int) -> bytes:
    """A pattern for the numbers that have as many digits as `limit`, and are no larger."""
    digits = str(limit)
    smaller = [
        f"{digits[:place]}[{int(place == 0)}-{int(digit) - 1}]\\d{{{len(digits) - place - 1}}}"
        for place, digit in enumerate(digits)
        if digit != "0"
    ]
    return "|".join([*smaller, digits]).encode()


# A leading zero or plus sign makes text, as of a postcode or a phone number.
_PATTERNS = {
    FLOAT: rb"[-+]?+(?:(?:0|[1-9]\d*+)(?:\.\d*+|(?=[eE]))|\.\d++)(?:[eE](?:-\d++|\+?0*\d{1,3}))?",
    INT: rb"-?+(?:[1-9]\d{0,14}+|0)",
    WIDE_INT: rb"-?+(?:[1-9]\d{15,17}+|%s)|-%d" % (_digits_up_to(2**63 - 1), 2**63),
    BOOL: b"|".join(_BOOLS),
    NAN_WORD: rb"[-+]?(?i:nan|inf|infinity)",
    NULL_WORD: b"|".join(map(re.escape, _NULLS)),
}


def kinds_in(cells: bytes, start: int, stop: int, known: int = 0) -> int:
    """`known`, and the kinds of the cells in a range, each of which has CELL_END after it."""
    if known in _SAME_TYPE_DECODERS and _as_json(cells[start:stop], _SAME_TYPE_DECODERS[known]):
        return known
    while (start := _end_of_run(known, cells, start, stop)) < stop:
        end = cells.index(CELL_END, start) + 1
        if not (kind := next((kind for kind in _PATTERNS if _end_of_run(kind, cells, start, end) == end), 0)):
            return TEXT
        known |= kind
    return known


def _end_of_run(kinds: int, cells: bytes, start: int, stop: int) -> int:
    run = _run_of(kinds).match(cells, start, stop)
    return run.end() if run else start


@functools.cache
def _run_of(kinds: int) -> re.Pattern[bytes]:
    """Matches as many cells as are empty or of these kinds."""
    options = b"".join(pattern + b"|" for kind, pattern in _PATTERNS.items() if kinds & kind)
    return re.compile(b"(?: *+(?:%s) *+%s)*+" % (options, CELL_END))


def column_of(name: str, kind: str, parts: Sequence[bytes], count: int) -> Column:
    """The parts hold `count` cells in all."""
    if kind == "str":
        texts: list[str] = []
        for part in parts:
            texts += decoded(part.replace(ESCAPE, b"").split(CELL_END)[:-1], first=len(texts))
        return Values(texts, stackable=False)
    cells = b"".join(parts)
    if kind in _NUMBER_DECODERS and len(values := _as_json(cells, _NUMBER_DECODERS[kind])) == count:
        return Dense(to_array(values, kind), python_numbers=True)
    return number_column(_one_by_one(name, kind, cells.split(CELL_END)[:-1]), kind)


def _as_json(cells: bytes, decoder: msgspec.json.Decoder[Any]) -> list[Any]:
    """Most numbers are spelled as JSON spells them, and are parsed quickest as that. Nothing if any is not."""
    if not any(mark in cells for mark in b",\t\r\n"):
        with contextlib.suppress(msgspec.MsgspecError, ValueError):
            values: list[Any] = decoder.decode(b"[%s]" % cells[:-1].replace(CELL_END, b","))
            return values
    return []


def _one_by_one(name: str, kind: str, cells: list[bytes]) -> list[Any]:
    parse, nulls = _PARSERS[kind], {b"", *_NULLS}
    values: list[Any] = []
    try:
        for cell in map(bytes.strip, cells):
            values.append(None if cell in nulls else parse(cell))
    except (ValueError, KeyError):
        cell = cells[len(values)].replace(ESCAPE, b"")
        raise BadRow(len(values), f"its {name!r} is {excerpt(cell)}, which cannot be read as {kind}") from None
    return values


def _int64(cell: bytes) -> int:
    if not -(2**63) <= (value := int(cell)) < 2**63:
        raise ValueError
    return value


_PARSERS: dict[str, Callable[[bytes], Any]] = {"int64": _int64, "float64": float, "bool": _BOOLS.__getitem__}
