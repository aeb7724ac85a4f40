"""JSON files, with an object on each line or laid out in any other way: their rows, types and values.

Lists of integers, such as token ids, are parsed with NumPy. That is three times as fast as msgspec, which makes a
Python object for each number.
"""

import functools
import json
import operator
import re
import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, pairwise
from operator import attrgetter
from typing import Annotated, Any

import msgspec
import numpy as np

from feedline._checks import listed
from feedline.formats.columns import Column, Table, Values, Vectors
from feedline.formats.text.syntax import (
    BOOL,
    CR,
    FLOAT,
    HUGE_INT,
    INT,
    ITEM_SHIFT,
    LF,
    LIST,
    NUMBERS,
    OBJECT,
    ONLY_ROW,
    RECORDS,
    TEXT,
    WIDE_INT,
    BadText,
    BadTextRow,
    FoundRows,
    Int64,
    Syntax,
    TypeInference,
    excerpt,
    joined,
    not_utf8,
    number_column,
    slabs,
    slices,
    split_lines,
    to_array,
)
from feedline.native import Bytes, Ints
from feedline.order.layout import cumulative
from feedline.storage.recycling import new_array

_OPEN, _CLOSE, _QUOTE = b'{}"'
_SLAB = 1 << 18
_FILLER = b" \t\r\n,"
_NOT_FILLER = re.compile(rb"[^ \t\r\n,]")
_ARRAY = re.compile(rb"\s*\[(?=\s*[{\]])")
_BRACE_ALONE = re.compile(rb"\s*\{[ \t]*[\r\n]+[ \t]*\"")
_COMMA_AFTER_EACH = re.compile(rb"(?:\s*+\{[^\r\n]*+(?<=\},)){2}")
_LIST_OF_OBJECTS = re.compile(rb"\[\s*\{")
_LIST_OF_MESSAGES = re.compile(rb'\[\s*\{(?:[^{}"]|"(?!role"|from")(?:[^"\\]|\\.)*+")*+"(?:role|from)"\s*:')
_COMMA, _NOT_FLAT = re.compile(b","), re.compile(rb'["{[]')
_FIRST_LINES = re.compile(rb"(?:[^\r\n]*[\r\n]*){20}")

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
    "list<int64>": msgspec.Raw,  # left for `parse_int_lists`, which is quicker
    "list<float64>": list[float] | None,
}
_LONG_ROW = 1 << 22  # beyond this, a list of numbers is parsed in pieces, as Python's take ten times their text
_RAW_VALUES = msgspec.json.Decoder(dict[str, msgspec.Raw])
_WORTH_A_VIEW = 512  # bytes in a row; below that, a copy costs less

MOST_KEYS = 10_000

_MOST_TYPED_KEYS = 256  # beyond that, rows are likely to be sparse, and a struct mostly empty
_MOST_BAD_ROWS = 100  # rows at the start, of which none is an object
_SAMPLE, _GROUP = 8, 1024
_EXACT = 2**53  # a float holds every integer up to this
_ExactInt = Annotated[int, msgspec.Meta(ge=-_EXACT, le=_EXACT)]
_KINDS = {bool: BOOL, float: FLOAT, str: TEXT, dict: OBJECT, list: LIST}
_INT_LISTS = LIST | INT << ITEM_SHIFT

_INT_SLAB = 1 << 18  # bytes of text whose working arrays fit in a CPU's cache
_OTHER_VALUES = (b'"', b".", b"e", b"E", b"n", b"N", b"{")  # every other value of JSON, or NaN, has one of these
_BRACKET, _ZERO, _MINUS = b"[0-"
_WORD = 8
_ALL_TRUE = 0x0101010101010101
_AS_BLANKS = bytes(code if code in (LF, CR) else ord(" ") for code in range(256))
_AS_SPACES = bytes.maketrans(b"[],", b"   ")
# Each step joins neighbouring groups of digits in a word: the mask, the factor and the shift.
_STEPS = [
    tuple(map(np.uint64, step))
    for step in (
        (0x0F0F0F0F0F0F0F0F, 10 << 8 | 1, 8),
        (0x00FF00FF00FF00FF, 100 << 16 | 1, 16),
        (0x0000FFFF0000FFFF, 10_000 << 32 | 1, 32),
    )
]


# Finding the rows


class JsonLines(Syntax, frozen=True):
    """The syntax of a file with an object on each line."""

    def split(self, text: bytes) -> FoundRows:
        return split_lines(text)

    @property
    def has_a_row_per_line(self) -> bool:
        return type(self) is JsonLines

    def inference(self) -> TypeInference:
        return JsonInference(may_hold_rows=True)

    def decode(self, text: Bytes, bounds: Ints, types: Mapping[str, str]) -> Table:
        return decode_rows(text, bounds, types)


class JsonObjects(JsonLines, frozen=True):
    """The syntax of a file whose rows are the items of one array, or pretty-printed objects one after another."""

    in_array: bool

    def inference(self) -> TypeInference:
        return JsonInference(may_hold_rows=not self.in_array)

    def split(self, text: bytes) -> FoundRows:
        starts, stops = _outer_braces(text)
        gaps = np.r_[0, stops][:-1]  # where the text before each object starts
        if joined(text, gaps, starts, b" ")[0].strip(_FILLER):
            for gap, start in zip(gaps.tolist(), starts.tolist(), strict=True):
                if stray := _NOT_FILLER.search(text, gap, start):
                    raise _not_an_object(text, stray.start())
        return FoundRows(text, starts, stops, int(stops[-1]) if len(stops) else 0)

    def check_end(self, rest: bytes) -> None:
        left, place = rest.strip(_FILLER), len(rest) - len(rest.lstrip(_FILLER))
        if left == (b"]" if self.in_array else b""):
            return
        if left[:1] in (b"", b"{"):
            what = "the object that starts here" if left else "its array"
            reason = f"the file ends before {what} is closed. It is truncated, or a quote or bracket is missing"
            raise BadText(place if left else 0, reason)
        raise _not_an_object(rest, place)


class JsonField(JsonObjects, frozen=True):
    """The syntax of a file that is one object, whose rows are the items of the array under one of its keys."""

    field: str

    def inference(self) -> TypeInference:
        return JsonInference(may_hold_rows=False)

    def rows_only(self, chunks: Iterable[bytes]) -> Iterable[bytes]:
        return _FieldFinder(self.field).blanked(chunks)

    def split(self, text: bytes) -> FoundRows:
        found = super().split(text)
        if not found.used and not _NOT_FILLER.search(text):  # what was blanked is no row, however long it is
            return found._replace(used=len(text.removesuffix(b"\r")))
        return found


class _FieldFinder:
    """Follows the top level of a file's one object, a chunk at a time, to find the array under a key."""

    def __init__(self, field: str) -> None:
        self._field, self._depth, self._quotes = field, 0, 0
        self._outline: list[bytes] = []  # the text since the last array or object at the top level
        self._arrays: list[str] = []  # the keys that have held one
        self._is_inside = self._is_closed = False

    def blanked(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        """Yields the text with spaces in place of all but the array's items. Line breaks stay, for errors."""
        held = b""
        for chunk in chunks:
            text = held + chunk
            size = len(text.rstrip(b"\\"))  # an escape must not be parted from what it escapes
            held = text[size:]
            yield b"".join(self._parts(text[:size]))
        if self._depth:
            raise BadText(BadText.WHOLE_FILE, "it ends before its object is closed, so it is truncated or garbled")
        if self._field not in self._arrays:
            others = f"Pass field= with one of {listed(self._arrays, 10)}" if self._arrays else "Leave field= out"
            raise BadText(BadText.WHOLE_FILE, f"it has no list under the key {self._field!r}. {others}")

    def _parts(self, text: bytes) -> Iterator[bytes]:
        start, (edges, depth) = 0, self._edges(text)
        for place, before, after in edges:
            yield self._passed(text[start:place]) + b" "
            start, self._depth = place + 1, after
            if before == 0 and (self._is_closed or text[place] != _OPEN):
                raise self._not_one_object()
            if (before, after) == (1, 2) and text[place] == _BRACKET:
                self._arrays.append(key := self._last_key())
                self._is_inside = key == self._field
                if self._is_inside and self._arrays.count(key) > 1:
                    raise BadText(BadText.WHOLE_FILE, f"it has the key {key!r} twice. Join the two lists")
            else:
                self._is_inside, self._is_closed = False, after == 0
            self._outline = []
        yield self._passed(text[start:])
        self._depth = depth

    def _edges(self, text: bytes) -> tuple[list[tuple[int, int, int]], int]:
        """Returns each bracket of the object and of its values, with the depth before and after; and the last depth."""
        codes = np.frombuffer(_without_escapes(text), np.uint8)
        as_braces, quotes = codes | 0x20, np.flatnonzero(codes == _QUOTE)  # a bracket and a brace differ in that bit
        places = np.flatnonzero((as_braces == _OPEN) | (as_braces == _CLOSE))
        places = places[(self._quotes + np.searchsorted(quotes, places)) & 1 == 0]
        steps = np.where(as_braces[places] == _OPEN, 1, -1)
        after = self._depth + np.cumsum(steps)
        is_edge = np.minimum(after, after - steps) <= 1
        self._quotes += len(quotes)
        edges = zip(*(each[is_edge].tolist() for each in (places, after - steps, after)), strict=True)
        return list(edges), self._depth + int(steps.sum())

    def _passed(self, text: bytes) -> bytes:
        if self._is_inside:
            return text
        if self._depth == 1:
            self._outline.append(text)
        elif not self._depth and text.strip():
            raise self._not_one_object()
        return text.translate(_AS_BLANKS)

    def _last_key(self) -> str:
        outline = b"".join(self._outline).strip(_FILLER)
        try:
            return str(json.loads(b"{%s 0}" % outline, object_pairs_hook=list)[-1][0])
        except ValueError:
            raise BadText(BadText.WHOLE_FILE, f"it is not valid JSON near {excerpt(outline)}. Mend it") from None

    def _not_one_object(self) -> BadText:
        return BadText(BadText.WHOLE_FILE, "field= needs one JSON object with nothing around it. Leave field= out")


def detect_json(head: bytes) -> tuple[Syntax, int]:
    """Returns a file's syntax, and where its rows begin."""
    if array := _ARRAY.match(head):
        return JsonObjects(in_array=True), array.end()
    if _BRACE_ALONE.match(head) or _COMMA_AFTER_EACH.match(head):
        return JsonObjects(in_array=False), 0
    # No line is an object, but the file begins with one: several share a line, or one has several lines.
    lines = next(_FIRST_LINES.finditer(head))[0].splitlines()
    if head.lstrip().startswith(b"{") and not any(line.startswith(b"{") and is_object(line) for line in lines):
        starts, stops = _outer_braces(head)
        if any(map(is_object, slices(head, starts[:1], stops[:1]))):
            return JsonObjects(in_array=False), 0
    return JsonLines(), 0


def _without_escapes(text: bytes) -> bytes:
    """Blanks out escaped quotes, so that a brace is in a string if the quotes before it are odd."""
    return text.replace(b"\\\\", b"  ").replace(b'\\"', b"  ") if b"\\" in text else text


def _outer_braces(text: bytes) -> tuple[Ints, Ints]:
    """Returns where the outermost objects start and stop."""
    text = _without_escapes(text)
    edges, quotes_before, depth = [np.empty(0, np.int64)], 0, 0
    for first in range(0, len(text), _SLAB):  # a long row can have many millions of braces
        codes = np.frombuffer(text, np.uint8)[first : first + _SLAB]
        braces, quotes = np.flatnonzero((codes == _OPEN) | (codes == _CLOSE)), np.flatnonzero(codes == _QUOTE)
        braces = braces[(quotes_before + np.searchsorted(quotes, braces)) & 1 == 0]
        opens = codes[braces] == _OPEN
        depths = depth + np.cumsum(2 * opens - 1)
        edges.append(first + braces[depths == opens])  # opened to depth 1, or closed to depth 0
        quotes_before, depth = quotes_before + len(quotes), int(depths[-1]) if len(depths) else depth
    places = np.concatenate(edges)
    return places[:-1:2], places[1::2] + 1


def _not_an_object(text: bytes, place: int) -> BadText:
    return BadText(
        place,
        f"{excerpt(text[place : place + 80].rstrip())} stands where an object should. A JSON file must hold one array "
        "of objects, or nothing but objects. Check the quotes and brackets up to here",
    )


# Decoding rows


def parse_object(row: bytes) -> dict[str, Any]:
    """Parses one row, or raises ValueError with the cause. It takes NaN and Infinity, which Python's `json` writes."""
    try:
        is_long_list = len(row) > _LONG_ROW and row.lstrip().startswith(b"[")  # not worth building only to refuse it
        value = None if is_long_list else msgspec.json.decode(row)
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
    """Returns a function that decodes a row to a struct with the attributes f0, f1 and so on.

    It returns None for keys that a struct cannot have.
    """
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
    are_long = len(text) > _LONG_ROW and bool(np.diff(bounds).max() > _LONG_ROW)
    fields = tuple((name, msgspec.Raw if are_long and "list" in kind else _TYPES[kind]) for name, kind in types.items())
    pairs = zip(types.items(), _values(rows, fields), strict=True)
    return {name: _column(name, kind, values, are_long) for (name, kind), values in pairs}


def _values(rows: Sequence[bytes | memoryview], fields: Fields) -> list[list[Any]]:
    """Decodes rows, and returns their values by column."""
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
        raise BadTextRow(len(by_row), str(error)) from None
    return [list(values) for values in zip(*by_row, strict=True)]


def _one_row(row: bytes | memoryview, fields: Fields, decode: Callable[[Any], Any] | None) -> Sequence[Any]:
    if decode:  # first, so that a row fares the same whichever others are read with it
        try:
            return msgspec.structs.astuple(decode(row))
        except UNDECODABLE:
            pass
    found = parse_object(bytes(row))
    return [
        json.dumps(found.get(name)).encode() if kind is msgspec.Raw else msgspec.convert(found.get(name), kind)
        for name, kind in fields
    ]


def _column(name: str, kind: str, values: list[Any], are_long: bool) -> Column:
    if kind in ("str", "object"):
        return Values(values, stackable=False)
    if not kind.startswith("list"):
        return number_column(values, kind)
    dtype = kind.removeprefix("list<").removesuffix(">")
    if are_long or dtype == "int64":
        values = [None if is_null(raw) else raw for raw in values]
        flat, lengths = _parsed_in_pieces(name, values, dtype) if are_long else _parsed_ints(name, values)
    else:
        flat, lengths = _flattened(values, dtype)
    if len(lengths) == len(values):
        return Vectors(flat, lengths, python_numbers=True)
    arrays = iter(np.split(flat, cumulative(lengths)[1:-1]))
    return Values([None if value is None else next(arrays) for value in values], python_numbers=True)


def _flattened(values: list[Any], dtype: str) -> tuple[np.ndarray, Ints]:
    """Returns the items and the lengths of the lists among the values."""
    lists = [value for value in values if value is not None]
    return to_array(list(chain.from_iterable(lists)), dtype), np.array(list(map(len, lists)), np.int64)


def _parsed_ints(name: str, raws: list[Any]) -> tuple[np.ndarray, Ints]:
    """Returns the items and the lengths of lists of integers that are still JSON text."""
    if parsed := parse_int_lists([raw for raw in raws if raw is not None]):
        return parsed
    row = next(row for row, raw in enumerate(raws) if raw is not None and not IntLists([raw]).are_valid())
    raise BadTextRow(row, f"its {name!r} is {excerpt(bytes(raws[row]))}, and not a list of integers")


def _parsed_in_pieces(name: str, raws: list[Any], dtype: str) -> tuple[np.ndarray, Ints]:
    """Returns the items and the lengths of lists of numbers that are still JSON text, a piece at a time."""
    lists = {row: raw for row, raw in enumerate(raws) if raw is not None}
    most = sum(piece.count(b",") + 1 for raw in lists.values() for piece in _pieces(raw))
    flat, filled, bounds = new_array((most,), np.dtype(dtype)), 0, [0]
    for row, raw in lists.items():
        try:
            for piece in _pieces(raw):
                items = json.loads(piece)
                flat[filled : filled + len(items)] = to_array(items, dtype)
                filled += len(items)
        except (*UNDECODABLE, TypeError, struct.error):
            raise BadTextRow(row, f"its {name!r} is not a list of {dtype}") from None
        bounds.append(filled)
    return flat[:filled], np.diff(bounds)


def _pieces(raw: Any) -> Iterator[bytes]:
    """Cuts the text of a list of numbers into shorter lists."""
    text, start, opening = memoryview(raw), 0, b""
    while comma := _COMMA.search(text, start + _SLAB):
        yield b"%s%s]" % (opening, text[start : comma.start()])
        start, opening = comma.end(), b"["
    yield opening + text[start:]


def is_null(raw: Any) -> bool:
    return len(raw) == len(_NULL) and bytes(raw) == b"null"


# Inferring the types


class JsonInference(TypeInference):
    """Learns which keys the objects of a file have, and what they hold.

    Rows are first decoded as the types seen so far, which is quick, and fails only on a new key or kind.
    """

    def __init__(self, may_hold_rows: bool, known: Mapping[str, int] | None = None) -> None:
        """With `may_hold_rows`, a file's only object is marked, since the real rows may lie within it.

        `known` are the kinds in other rows of the same data.
        """
        self._kinds = {name: kinds & ~(ONLY_ROW | RECORDS) for name, kinds in (known or {}).items()}
        self._may_hold_rows, self._rows, self._only_row = may_hold_rows, 0, b""
        self._has_objects = bool(known)
        self._bad_rows, self._first_fault = 0, ""

    def add(self, found: FoundRows) -> None:
        rows = slices(found.text, found.starts, found.stops)
        if rows:
            self._rows += len(rows)
            self._only_row = rows[0] if self._rows == 1 and self._may_hold_rows else b""
        if len(found.text) > _LONG_ROW:
            rows = [row for row in rows if len(row) <= _LONG_ROW or not self._learn_long(row)]
        for first in range(0, len(rows), _GROUP):
            group = rows[first : first + _GROUP]
            # A few rows usually show what is new, which spares the rest the slow way.
            for unknown in (group[:_SAMPLE], group[_SAMPLE:]):
                if self._are_known(group):
                    break
                self._learn(unknown, found.starts[first])

    def finish(self) -> dict[str, int]:
        if self._bad_rows and not self._has_objects:
            raise self._not_json()
        for key, raw in _raw_values(self._only_row).items() if self._only_row else ():
            has_records = _LIST_OF_OBJECTS.match(raw) and not _LIST_OF_MESSAGES.match(raw)
            self._kinds[key] |= ONLY_ROW | (RECORDS if has_records else 0)
        return self._kinds

    def _learn_long(self, row: bytes) -> bool:
        """Learns from a long row without building its values, and returns whether that could be done."""
        try:
            raws = _RAW_VALUES.decode(row)
            kinds = {key: _kinds_of_raw(raw) for key, raw in raws.items()}
        except UNDECODABLE:
            return False
        if len(kinds.keys() | self._kinds.keys()) > MOST_KEYS:  # the usual way refuses it
            return False
        self._has_objects = True
        for key, flags in kinds.items():
            self._kinds[key] = self._kinds.get(key, 0) | flags
        return True

    def _are_known(self, rows: list[bytes]) -> bool:
        if not 0 < len(self._kinds) <= _MOST_TYPED_KEYS:
            return False
        fields = tuple((name, _accepting(kinds)) for name, kinds in self._kinds.items())
        decode = typed_decoder(fields, refuse_other_keys=True)
        if decode is None:
            return False
        try:
            structs = list(map(decode, rows))
        except UNDECODABLE:
            return False
        int_lists = [number for number, kinds in enumerate(self._kinds.values()) if kinds == _INT_LISTS]
        return all(_are_int_lists(field_of(structs, number)) for number in int_lists)

    def _learn(self, rows: list[bytes], place: int) -> None:
        by_key: defaultdict[str, list[Any]] = defaultdict(list)
        for row in rows:
            try:
                for key, value in parse_object(row).items():
                    by_key[key].append(value)
                self._has_objects = True
            except ValueError as error:  # whoever reads this row gets the error
                self._bad_rows, self._first_fault = self._bad_rows + 1, self._first_fault or str(error)
                if self._bad_rows >= _MOST_BAD_ROWS and not self._has_objects:
                    raise self._not_json() from None
        for key, values in by_key.items():
            self._kinds[key] = self._kinds.get(key, 0) | _kinds_of(values)
        if len(self._kinds) > MOST_KEYS:
            reason = f"its rows have more than the limit of {MOST_KEYS:,} different keys. Nest them under one key"
            raise BadText(place, reason)

    def _not_json(self) -> BadText:
        reason = f"{self._first_fault}. No row that was looked at is a JSON object. If it is plain text, pass"
        return BadText(BadText.FIRST_ROW, f"{reason} format='text'")


def _raw_values(row: bytes) -> Mapping[str, Any]:
    """Returns each value of a valid row as JSON text."""
    try:
        return _RAW_VALUES.decode(row)
    except UNDECODABLE:
        return {key: json.dumps(value).encode() for key, value in parse_object(row).items()}


def _kinds_of_raw(raw: Any) -> int:
    """Returns the kinds of a value that is still JSON text. Only in a list of numbers do the items' kinds matter."""
    text = memoryview(raw)
    if text[0] != _BRACKET:
        return {_OPEN: OBJECT, _QUOTE: TEXT}.get(text[0]) or _kinds_of([msgspec.json.decode(raw)])
    if nested := _NOT_FLAT.search(text, 1):
        return LIST | (TEXT if nested[0] == b'"' else OBJECT) << ITEM_SHIFT
    return functools.reduce(operator.or_, (_kinds_of([json.loads(piece)]) for piece in _pieces(raw)))


def _kinds_of(values: list[Any]) -> int:
    kinds = _own_kinds(values)
    if kinds & LIST:
        items = list(chain.from_iterable(value for value in values if type(value) is list))
        kinds |= (_own_kinds(items) | (OBJECT if None in items else 0)) << ITEM_SHIFT
    return kinds


def _own_kinds(values: list[Any]) -> int:
    types = set(map(type, values))
    kinds = sum(_KINDS.get(kind, 0) for kind in types)
    if int in types:
        ints = values if len(types) == 1 else [value for value in values if type(value) is int]
        low, high = min(ints), max(ints)
        if low >= -_EXACT and high <= _EXACT:
            kinds |= INT
        else:
            kinds |= WIDE_INT if low >= -(2**63) and high < 2**63 else HUGE_INT
    return kinds


@functools.cache
def _accepting(kinds: int) -> Any:
    """Returns a type for the values that would change nothing about a column of these kinds."""
    if kinds == _INT_LISTS:
        return msgspec.Raw
    options = [type(None), *_scalar_types(kinds)]
    if kinds & LIST:
        items = kinds >> ITEM_SHIFT
        item = Any if items & (OBJECT | LIST) else _union(_scalar_types(items))
        options.append(list[item] if items else Annotated[list[Any], msgspec.Meta(max_length=0)])  # type: ignore[valid-type]
    return _union(options)


def _scalar_types(kinds: int) -> list[Any]:
    types: list[Any] = [kind for kind in (bool, float, str, dict) if kinds & _KINDS[kind]]
    if kinds & NUMBERS:  # a float alone would take any integer too
        types.append(int if kinds & HUGE_INT else Int64 if kinds & WIDE_INT else _ExactInt)
    return types


def _union(types: list[Any]) -> Any:
    return functools.reduce(operator.or_, types) if types else Any


def _are_int_lists(raws: list[msgspec.Raw]) -> bool:
    """Returns whether all values are null, or lists of integers of the kind INT."""
    lists = IntLists([raw for raw in raws if not is_null(raw)])
    return lists.are_valid() and lists.are_shorter_than_16_digits()


# Lists of integers


class IntLists:
    """Checks and parses valid JSON values, each of which should be a list of integers."""

    def __init__(self, values: Sequence[Any]) -> None:
        self._text = b"".join([b" ", *values, b" " * _WORD])
        self._codes = np.frombuffer(self._text, np.uint8)
        self._bounds = 1 + cumulative(np.fromiter(map(len, values), np.int64, len(values)))

    def are_valid(self) -> bool:
        if any(mark in self._text for mark in _OTHER_VALUES):
            return False
        long = () if self.are_shorter_than_16_digits() else re.findall(rb"-?\d{19,20}", self._text)
        if not all(-(2**63) <= int(number) < 2**63 for number in long):
            return False
        starts = self._bounds[:-1]
        return bool(
            (self._codes[starts] == _BRACKET).all() and np.count_nonzero(self._codes == _BRACKET) == len(starts)
        )

    def are_shorter_than_16_digits(self) -> bool:
        digits = self._digits()
        # A longer number would fill an aligned word with digits, which is quicker to rule out.
        if not (digits[: len(digits) // _WORD * _WORD].view(np.uint64) == _ALL_TRUE).any():
            return True
        return b"\1" * 16 not in digits.tobytes()

    def parsed(self) -> tuple[Ints, Ints]:
        """Returns all the numbers, and how many each list has."""
        digits = self._digits()
        edges = np.flatnonzero(digits[1:] != digits[:-1])
        before, sizes = edges[::2], edges[1::2] - edges[::2]  # the byte before each number, and its digits
        lengths = np.diff(np.searchsorted(before, self._bounds - 1))
        if sizes.max(initial=0) > _WORD:
            return np.fromstring(self._text.translate(_AS_SPACES), np.int64, len(sizes), sep=" "), lengths
        # The 8 bytes from each number's first digit on, as one integer.
        words = np.ndarray((len(self._text) - _WORD,), "<u8", self._text, 1, (1,))[before]
        words <<= (64 - 8 * sizes).view(np.uint64)  # drops what follows the number, and gives it leading zeros
        for mask, factor, shift in _STEPS:
            words &= mask
            words *= factor
            words >>= shift
        numbers: Ints = words.view(np.int64)
        if b"-" in self._text:
            numbers[self._codes[before] == _MINUS] *= -1
        return numbers, lengths

    def _digits(self) -> np.ndarray:
        digits: np.ndarray = self._codes - np.uint8(_ZERO) < 10
        return digits


def parse_int_lists(values: Sequence[Any]) -> tuple[Ints, Ints] | None:
    """Returns all the numbers, and how many each list has. None if any value is something else."""
    parts = [(np.empty(0, np.int64), np.empty(0, np.int64))]
    for first, last in slabs(cumulative(np.fromiter(map(len, values), np.int64, len(values))), _INT_SLAB):
        if not (lists := IntLists(values[first:last])).are_valid():
            return None
        parts.append(lists.parsed())
    numbers, lengths = zip(*parts, strict=True)
    return np.concatenate(numbers, out=new_array((sum(map(len, numbers)),), np.int64)), np.concatenate(lengths)
