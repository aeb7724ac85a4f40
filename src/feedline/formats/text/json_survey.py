"""Learning which keys the objects of a JSON file have, and what they hold."""

import functools
import operator
from collections import defaultdict
from itertools import chain
from typing import Annotated, Any

import msgspec

from feedline.formats.text.byte_ops import slices
from feedline.formats.text.int_lists import IntLists
from feedline.formats.text.json_rows import UNDECODABLE, field_of, is_null, parse_object, typed_decoder
from feedline.formats.text.kinds import (
    BOOL,
    FLOAT,
    HUGE_INT,
    INT,
    ITEM_SHIFT,
    LIST,
    NUMBERS,
    OBJECT,
    TEXT,
    WIDE_INT,
    Int64,
)
from feedline.formats.text.syntax import BadText, Stretch

MOST_KEYS = 10_000

_MOST_TYPED_KEYS = 256  # beyond that, rows are likely to be sparse, and a struct mostly empty
_MOST_BAD_ROWS = 100  # rows at the start, of which none is an object
_SAMPLE, _GROUP = 8, 1024
_EXACT = 2**53  # a float holds every integer up to this
_ExactInt = Annotated[int, msgspec.Meta(ge=-_EXACT, le=_EXACT)]
_KINDS = {bool: BOOL, float: FLOAT, str: TEXT, dict: OBJECT, list: LIST}
_INT_LISTS = LIST | INT << ITEM_SHIFT


class JsonSurvey:
    """Rows are first decoded as the types seen so far, which is quick, and fails only on a new key or kind."""

    def __init__(self) -> None:
        self._kinds: dict[str, int] = {}
        self._has_objects = False
        self._bad_rows, self._first_fault = 0, ""

    def add(self, stretch: Stretch) -> None:
        rows = slices(stretch.text, stretch.starts, stretch.stops)
        for first in range(0, len(rows), _GROUP):
            group = rows[first : first + _GROUP]
            # A few rows usually show what is new, which spares the rest the slow way.
            for unknown in (group[:_SAMPLE], group[_SAMPLE:]):
                if self._are_known(group):
                    break
                self._learn(unknown, stretch.starts[first])

    def finish(self) -> dict[str, int]:
        if self._bad_rows and not self._has_objects:
            raise self._not_json()
        return self._kinds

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
    """A type for the values that would change nothing about a column of these kinds."""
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
    """Of integers that are all of the kind INT."""
    lists = IntLists([raw for raw in raws if not is_null(raw)])
    return lists.are_valid() and lists.are_shorter_than_16_digits()
