"""Finding the rows of JSON files: an object on each line, or objects laid out in any other way."""

import re
from collections.abc import Mapping

import numpy as np

from feedline.formats.columns import Table
from feedline.formats.text.byte_ops import joined, slices
from feedline.formats.text.json_rows import decode_rows, is_object
from feedline.formats.text.json_survey import JsonSurvey
from feedline.formats.text.lines import split_lines
from feedline.formats.text.syntax import BadText, Stretch, Survey, Syntax, excerpt
from feedline.native import Bytes, Ints

_OPEN, _CLOSE, _QUOTE = b'{}"'
_SLAB = 1 << 18
_FILLER = b" \t\r\n,"
_NOT_FILLER = re.compile(rb"[^ \t\r\n,]")
_ARRAY = re.compile(rb"\s*\[(?=\s*[{\]])")
_BRACE_ALONE = re.compile(rb"\s*\{[ \t]*[\r\n]+[ \t]*\"")
_COMMA_AFTER_EACH = re.compile(rb"(?:\s*+\{[^\r\n]*+(?<=\},)){2}")
_FIRST_LINES = re.compile(rb"(?:[^\r\n]*[\r\n]*){20}")


class JsonLines(Syntax, frozen=True):
    def split(self, text: bytes) -> Stretch:
        return split_lines(text)

    def survey(self) -> Survey:
        return JsonSurvey()

    def decode(self, text: Bytes, bounds: Ints, types: Mapping[str, str]) -> Table:
        return decode_rows(text, bounds, types)


class JsonObjects(JsonLines, frozen=True):
    """The items of one array, or pretty-printed objects one after another."""

    in_array: bool

    def split(self, text: bytes) -> Stretch:
        starts, stops = _outer_braces(text)
        gaps = np.r_[0, stops][:-1]  # where the text before each object starts
        if joined(text, gaps, starts, b" ")[0].strip(_FILLER):
            for gap, start in zip(gaps.tolist(), starts.tolist(), strict=True):
                if stray := _NOT_FILLER.search(text, gap, start):
                    raise _not_an_object(text, stray.start())
        return Stretch(text, starts, stops, int(stops[-1]) if len(stops) else 0)

    def check_end(self, rest: bytes) -> None:
        left, place = rest.strip(_FILLER), len(rest) - len(rest.lstrip(_FILLER))
        if left == (b"]" if self.in_array else b""):
            return
        if left[:1] in (b"", b"{"):
            what = "the object that starts here" if left else "its array"
            reason = f"the file ends before {what} is closed. It is truncated, or a quote or bracket is missing"
            raise BadText(place if left else 0, reason)
        raise _not_an_object(rest, place)


def detect_json(head: bytes) -> tuple[Syntax, int]:
    """A file's syntax, and where its rows begin."""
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


def _outer_braces(text: bytes) -> tuple[Ints, Ints]:
    """Where the outermost objects start and stop."""
    if b"\\" in text:  # blanks out escaped quotes, so that a brace is in a string if the quotes before it are odd
        text = text.replace(b"\\\\", b"  ").replace(b'\\"', b"  ")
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
