"""What each kind of text file provides: where its rows are, what they hold, and their values."""

from __future__ import annotations

import struct
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from feedline import native
from feedline.formats.columns import Column, Dense, Table, Values
from feedline.native import Bytes, Ints
from feedline.order.layout import cumulative

LONGEST_ROW = 128 << 20
HEAD = 4 << 20  # how much of a file's start is looked at to tell its syntax
ENCODING_REMEDY = "Pass the file's encoding, such as encoding='cp1252' for Western European Windows"

# The kinds of value. A column is described by the flags of all the kinds that it holds.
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
ERROR_WORD = 1 << 18  # a spreadsheet's #DIV/0!, or a dash in place of a number
ODD_WORD = 1 << 19  # any other text, as long as it is rare enough to be a mistake

# Other ways in which a table may write a number.
POWER = 1 << 20  # 1e5, which shows no decimal mark
DECIMAL_COMMA = 1 << 21  # 0,91
DOUBTFUL_COMMA = 1 << 22  # 1,234, whose comma may also mark thousands
GROUPED = 1 << 23  # 1,234.5 or 1.234,5

# A key of the only object in a JSON file has this, beside its kinds.
ONLY_ROW = 1 << 24
RECORDS = 1 << 25  # and this if it holds a list of objects that are no chat's messages

NUMBERS = INT | WIDE_INT | HUGE_INT | FLOAT

Int64 = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]

LF, CR = b"\n\r"


class Syntax(msgspec.Struct, frozen=True, tag=True):
    """How one file is written. Its text is UTF-8 by now."""

    def split(self, text: bytes) -> FoundRows:
        """Returns the whole rows in text that begins between two rows. Raises BadText."""
        raise NotImplementedError

    def split_leniently(self, text: bytes) -> FoundRows:
        """Does what `split` does, but leaves it to `decode` to refuse a row whose end is clear."""
        return self.split(text)

    @property
    def has_a_row_per_line(self) -> bool:
        """Whether rows can be found from anywhere in the text."""
        return False

    def rows_only(self, chunks: Iterable[bytes]) -> Iterable[bytes]:
        """Returns a whole file's text, with spaces in place of anything around the rows. Raises BadText."""
        return chunks

    def check_end(self, rest: bytes) -> None:
        """Raises BadText unless a file may end with this, after its last row."""

    def inference(self) -> TypeInference:
        raise NotImplementedError

    def decode(self, text: Bytes, bounds: Ints, types: Mapping[str, str]) -> Table:
        """Returns the columns of rows that lie between `bounds`. Raises BadTextRow."""
        raise NotImplementedError


class FoundRows(NamedTuple):
    """Whole rows, at `starts[i]` to `stops[i]` in the first `used` bytes of `text`."""

    text: bytes
    starts: Ints
    stops: Ints
    used: int
    field_ends: Ints | None = None  # by row and column, if finding the rows has told that
    line: int = 0  # on which the text starts, if that is known
    line_breaks: Ints | None = None  # where they are, if finding the rows has told that

    def lines_before(self, stop: int) -> int:
        return count_lines(self.text, stop) if self.line_breaks is None else int(self.line_breaks.searchsorted(stop))


class Cells(msgspec.Struct, array_like=True):
    """What a column of one table holds, from which to tell whether text among its numbers is a mistake."""

    numbers: int = 0
    odd_words: int = 0
    examples: dict[int, tuple[int, str]] = {}  # by kind, the line and the start of the first such cell


class TypeInference(ABC):
    """Learns what one file's columns hold, from all of its rows."""

    @abstractmethod
    def add(self, found: FoundRows) -> None: ...

    @abstractmethod
    def finish(self) -> dict[str, int]:
        """Returns, for each column, the flags of the kinds of value in it."""

    def cells(self) -> dict[str, Cells]:
        """Returns more about those columns of a table that may be numbers."""
        return {}


class Splitter:
    """Cuts a stream of text into whole rows. `rest` is the text not yet dealt with, which BadText refers to."""

    def __init__(self, syntax: Syntax, is_lenient: bool = False) -> None:
        self._split, self.rest = syntax.split_leniently if is_lenient else syntax.split, b""

    def find_rows(self, chunks: Iterable[bytes]) -> Iterator[FoundRows]:
        waiting: list[bytes] = []
        size = 0
        for chunk in chunks:
            waiting.append(chunk)
            size += len(chunk)
            # A long row is looked at again only when it has doubled, which keeps the work linear.
            if size >= len(self.rest) or size + len(self.rest) > LONGEST_ROW:
                yield from self._take(waiting)
                waiting, size = [], 0
        if waiting:
            yield from self._take(waiting)
        if self.rest:
            yield from self._take([b"\n"])

    def _take(self, chunks: list[bytes]) -> Iterator[FoundRows]:
        self.rest = b"".join([self.rest, *chunks])
        found = self._split(self.rest)
        too_long = found.starts[found.stops - found.starts > LONGEST_ROW]
        if len(too_long) or len(self.rest) - found.used > LONGEST_ROW + 1:
            raise BadText(
                too_long[0] if len(too_long) else found.used,
                f"the row that starts here is longer than the limit of {LONGEST_ROW >> 20} MiB. "
                "Look for an unclosed quote or bracket, and check the file's format. If a JSON file has its rows under "
                "a key, name that with field=",
            )
        yield found
        self.rest = self.rest[found.used :]


class BadText(Exception):
    """A file cannot be used, because of what stands at `offset` in the text at hand."""

    FIRST_ROW = -1  # an offset that stands for the file's first row, wherever that was
    WHOLE_FILE = -2  # and one for a fault that is on no line

    def __init__(self, offset: int, reason: str) -> None:
        super().__init__(reason)
        self.offset = int(offset)


class BadTextRow(Exception):
    """Item `item` of a read does not decode. The caller knows which file and line that is."""

    def __init__(self, item: int, reason: str) -> None:
        super().__init__(reason)
        self.item = item


class MovedRow(BadTextRow):
    """A row is not where the index has it, which is the file's fault and not the row's."""


def check_utf8(found: FoundRows) -> None:
    try:
        if not found.text.isascii():
            str(memoryview(found.text)[: found.used], "utf-8")
    except UnicodeDecodeError as error:
        raise BadText(error.start, not_utf8(error)) from None


def not_utf8(error: UnicodeDecodeError) -> str:
    return f"it is not UTF-8 (it has the byte 0x{error.object[error.start]:02X}). {ENCODING_REMEDY}"


def decoded(values: list[bytes], first: int = 0) -> list[str]:
    try:
        return list(map(bytes.decode, values))
    except UnicodeDecodeError as error:
        raise BadTextRow(first + values.index(error.object), not_utf8(error)) from None


def excerpt(text: bytes | bytearray) -> str:
    """Returns the start of some text, for a message."""
    return repr(text[:60].decode(errors="replace")) + "..." * (len(text) > 60)


# Lines of text


class Lines(Syntax, frozen=True):
    """The syntax of a file in which each line is a row."""

    keep_blank: bool

    def split(self, text: bytes) -> FoundRows:
        return split_lines(text, self.keep_blank)

    @property
    def has_a_row_per_line(self) -> bool:
        return True

    def inference(self) -> TypeInference:
        return _LinesInference()

    def decode(self, text: Bytes, bounds: Ints, types: Mapping[str, str]) -> Table:
        lines = joined(text, bounds[:-1], bounds[1:], b"\n")[0].split(b"\n")[:-1]
        return {"text": Values(decoded(lines), stackable=False)}


class _LinesInference(TypeInference):
    """Checks that the lines are UTF-8. Their one column is always text."""

    def add(self, found: FoundRows) -> None:
        check_utf8(found)

    def finish(self) -> dict[str, int]:
        return {"text": TEXT}


def split_lines(text: bytes, keep_blank: bool = False) -> FoundRows:
    used = finished_size(text)
    (stops,) = line_ends(text, used).nonzero()
    starts = np.zeros_like(stops)
    np.add(stops[:-1], 1, out=starts[1:])
    if keep_blank:
        codes = np.frombuffer(text, np.uint8)
        wanted = ~((stops > 0) & (codes[stops - 1] == CR) & (codes[stops] == LF))  # a CRLF ends only one line
    else:
        wanted = are_not_blank(text, starts, stops)
    return FoundRows(text, starts[wanted], stops[wanted], used, line_breaks=None if b"\r" in text else stops)


# Columns of numbers


def number_column(values: list[Any], dtype: str) -> Column:
    """Returns a column of numbers and nulls. A null makes a list of the batch that holds it, and of no other."""
    if type(None) in set(map(type, values)):
        return Values(values)
    return Dense(to_array(values, dtype), python_numbers=True)


def to_array(values: list[Any], dtype: str) -> np.ndarray:
    """Returns numbers as an array, more quickly than `np.array` does."""
    array = np.empty(len(values), dtype)
    struct.pack_into(f"{len(values)}{array.dtype.char}", array.data, 0, *values)
    return array


# Operations on many rows at once


def finished_size(text: bytes) -> int:
    """Returns how far the finished lines reach. A CR at the very end may be half of a CRLF."""
    last = text.rfind(b"\n")
    return max(last, text.rfind(b"\r", last + 1, len(text) - 1)) + 1


def line_ends(text: bytes, size: int) -> np.ndarray:
    """Returns a mask of the LFs and CRs among the first `size` bytes."""
    codes = np.frombuffer(text, np.uint8, size)
    mask: np.ndarray = codes == LF
    return mask | (codes == CR) if b"\r" in text else mask


def count_lines(text: bytes, stop: int) -> int:
    """Returns the line breaks before `stop`, as an editor counts them."""
    codes = np.frombuffer(text, np.uint8, min(stop, len(text)))
    feeds = codes == LF
    if b"\r" not in text:
        return int(np.count_nonzero(feeds))
    returns = codes == CR
    return int(np.count_nonzero(feeds | returns) - np.count_nonzero(returns[:-1] & feeds[1:]))


def are_not_blank(text: bytes, starts: Ints, stops: Ints, filler: bytes = b" \t") -> np.ndarray:
    """Returns which rows hold anything but filler."""
    codes, is_filler = np.frombuffer(text, np.uint8), np.zeros(256, bool)
    is_filler[list(filler)] = True
    filled: np.ndarray = stops > starts
    if len(doubtful := (filled & is_filler[codes[starts]]).nonzero()[0]):
        doubtful = doubtful[is_filler[codes[stops[doubtful] - 1]]]
        filled[doubtful] = [bool(row.strip(filler)) for row in slices(text, starts[doubtful], stops[doubtful])]
    return filled


def slices(text: bytes, starts: Ints, stops: Ints) -> list[bytes]:
    return [text[start:stop] for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]


def slabs(bounds: Ints, size: int) -> Iterator[tuple[int, int]]:
    """Yields ranges of rows that take about `size` bytes. Working on one at a time keeps clear of page faults."""
    cuts = np.searchsorted(bounds, np.arange(bounds[0], bounds[-1], size))
    return pairwise(sorted({0, *cuts.tolist(), len(bounds) - 1}))


def joined(text: native.Region, starts: Ints, stops: Ints, after: bytes) -> tuple[bytes, Ints]:
    """Returns the spans, each with one byte after it, and their bounds in the result."""
    lengths = stops - starts
    bounds = cumulative(lengths + 1)
    out = np.full(bounds[-1], after[0], np.uint8)
    native.gather((text,), np.zeros_like(starts), starts, lengths, out, bounds[:-1])
    return out.tobytes(), bounds
