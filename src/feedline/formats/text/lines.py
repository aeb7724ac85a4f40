"""Text files in which each line is a row."""

from collections.abc import Mapping

import numpy as np

from feedline.formats.columns import Table, Values
from feedline.formats.text.byte_ops import CR, LF, are_not_blank, finished_size, joined, line_ends
from feedline.formats.text.kinds import TEXT
from feedline.formats.text.syntax import Stretch, Survey, Syntax, check_utf8, decoded
from feedline.native import Bytes, Ints


class Lines(Syntax, frozen=True):
    keep_blank: bool

    def split(self, text: bytes) -> Stretch:
        return split_lines(text, self.keep_blank)

    def survey(self) -> Survey:
        return _Survey()

    def decode(self, text: Bytes, bounds: Ints, types: Mapping[str, str]) -> Table:
        lines = joined(text, bounds[:-1], bounds[1:], b"\n")[0].split(b"\n")[:-1]
        return {"text": Values(decoded(lines), stackable=False)}


class _Survey:
    def add(self, stretch: Stretch) -> None:
        check_utf8(stretch)

    def finish(self) -> dict[str, int]:
        return {"text": TEXT}


def split_lines(text: bytes, keep_blank: bool = False) -> Stretch:
    used = finished_size(text)
    stops = np.flatnonzero(line_ends(text, used))
    starts = np.r_[0, stops + 1][:-1]
    if keep_blank:
        codes = np.frombuffer(text, np.uint8)
        wanted = ~((stops > 0) & (codes[stops - 1] == CR) & (codes[stops] == LF))  # a CRLF ends only one line
    else:
        wanted = are_not_blank(text, starts, stops)
    return Stretch(text, starts[wanted], stops[wanted], used)
