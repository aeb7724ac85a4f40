"""Finding the fields of delimited text, quoted as in RFC 4180, without a Python call for each."""

from typing import NamedTuple

import msgspec
import numpy as np

from feedline.formats.text.byte_ops import CR, LF, are_not_blank, finished_size, line_ends
from feedline.formats.text.syntax import BadText, excerpt
from feedline.native import Ints

QUOTE, _SPACE = b'" '
# Neither of these bytes is ever part of UTF-8.
CELL_END = b"\xfe"  # follows each cell, where cells are joined
ESCAPE = b"\xff"  # replaces the first of two quotes that stand for one, and is dropped when the cell is decoded
QUOTE_REMEDY = "Write a quote within quotes twice, or pass quoted=False if quotes are ordinary text in this file"


class Records(NamedTuple):
    """Record i has `counts[i]` fields. `field_ends` has the end of each, for all records in order."""

    starts: Ints
    stops: Ints
    counts: Ints
    field_ends: Ints
    used: int  # the bytes of the text that the records take
    quotes: Ints  # where those that open and close a field are


class Dialect(msgspec.Struct, frozen=True):
    delimiter: int
    quoted: bool
    spaced: bool = False  # whether spaces after a delimiter are mere layout

    def records(self, text: bytes) -> Records:
        """The finished records that hold more than delimiters and spaces."""
        size = finished_size(text)
        quotes = self._quotes(text, size)
        if len(quotes) % 2:  # the last field is not finished
            size, quotes = int(quotes[-1]), quotes[:-1]
        codes = np.frombuffer(text, np.uint8, size)
        field_ends = np.flatnonzero(line_ends(text, size) | (codes == self.delimiter))
        if len(quotes):
            field_ends = field_ends[np.searchsorted(quotes, field_ends) & 1 == 0]
        lasts = np.flatnonzero(codes[field_ends] != self.delimiter)  # the fields that end a record
        stops, counts = field_ends[lasts], np.diff(lasts, prepend=-1)
        bounds, field_ends = np.r_[0, stops + 1], field_ends[: counts.sum()]
        starts, used = bounds[:-1], int(bounds[-1])
        filled = are_not_blank(text, starts, stops, b" \t" + bytes([self.delimiter]))
        if not filled.all():
            field_ends = field_ends[np.repeat(filled, counts)]
            starts, stops, counts = starts[filled], stops[filled], counts[filled]
        return Records(starts, stops, counts, field_ends, used, quotes)

    def spans(self, text: bytes, starts: Ints, field_ends: Ints, columns: list[int]) -> tuple[Ints, Ints]:
        """Where the values of some columns start and stop, within their quotes. Column follows column."""
        codes, by_column = np.frombuffer(text, np.uint8), field_ends.T
        firsts, stops = by_column[np.array(columns, np.int64) - 1] + 1, by_column[columns].ravel()
        firsts[np.array(columns) == 0] = starts
        firsts = firsts.ravel()
        padded = np.flatnonzero(codes[firsts] == _SPACE) if self.spaced else firsts[:0]
        while len(padded):
            firsts[padded] += 1
            padded = padded[codes[firsts[padded]] == _SPACE]
        if self.quoted and b'"' in text:
            is_quoted = codes[firsts] == QUOTE
            return firsts + is_quoted, stops - is_quoted
        return firsts, stops

    def _quotes(self, text: bytes, size: int) -> Ints:
        """The quotes that open and close, by turns. A doubled quote closes and opens again."""
        if not self.quoted or b'"' not in text:
            return np.empty(0, np.int64)
        codes, may_adjoin = np.frombuffer(text, np.uint8, size), np.zeros(256, bool)
        may_adjoin[[self.delimiter, LF, CR, QUOTE]] = True
        quotes = np.flatnonzero(codes == QUOTE)
        # Before the first byte comes the last, which is a line's end.
        if may_adjoin[codes[quotes[::2] - 1]].all() and may_adjoin[codes[quotes[1::2] + 1]].all():
            return quotes
        return np.array(self._without_strays(text, quotes.tolist()), np.int64)

    def _without_strays(self, text: bytes, quotes: list[int]) -> list[int]:
        """A quote in the middle of a bare field, as in `5" disk`, is text."""
        real: list[int] = []
        edges, opened = (self.delimiter, LF, CR), 0
        for place in quotes:
            if len(real) % 2:
                if text[place + 1] not in (*edges, QUOTE):
                    field = excerpt(text[opened : place + 10].rstrip())
                    raise BadText(opened, f"the quoted field {field} goes on after its closing quote. {QUOTE_REMEDY}")
            elif not real or real[-1] != place - 1:
                before = place - 1
                while self.spaced and before >= 0 and text[before] == _SPACE:
                    before -= 1
                if before >= 0 and text[before] not in edges:
                    continue
                opened = place
            real.append(place)
        return real


def with_escapes_marked(text: bytes, quotes: Ints) -> bytes | bytearray:
    closing = quotes[1:-1:2]
    if not len(doubled := closing[quotes[2::2] == closing + 1]):
        return text
    copy = bytearray(text)
    np.frombuffer(copy, np.uint8)[doubled] = ESCAPE[0]
    return copy
