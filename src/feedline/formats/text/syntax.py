"""What each kind of text file provides: where its rows are, what they hold, and their values."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, Protocol

import msgspec

from feedline.formats.columns import Table
from feedline.native import Bytes, Ints

LONGEST_ROW = 128 << 20
HEAD = 4 << 20  # how much of a file's start is looked at to tell its syntax
ENCODING_REMEDY = "Pass the file's encoding, such as encoding='cp1252' for Western European Windows"


class BadText(Exception):
    """A file cannot be used, because of what stands at `offset` in the text at hand."""

    FIRST_ROW = -1  # an offset that stands for the file's first row, wherever that was

    def __init__(self, offset: int, reason: str) -> None:
        super().__init__(reason)
        self.offset = int(offset)


class BadRow(Exception):
    """Item `item` of a read does not decode. The caller knows which file and line that is."""

    def __init__(self, item: int, reason: str) -> None:
        super().__init__(reason)
        self.item = item


class MovedRow(BadRow):
    """It is not where the index has it, which is the file's fault and not the row's."""


class Stretch(NamedTuple):
    """Whole rows, at `starts[i]` to `stops[i]` in the first `used` bytes of `text`."""

    text: bytes
    starts: Ints
    stops: Ints
    used: int
    field_ends: Ints | None = None  # by row and column, if finding the rows has told that


class Survey(Protocol):
    """Learns what one file's columns hold, from all of its rows."""

    def add(self, stretch: Stretch) -> None: ...

    def finish(self) -> dict[str, int]:
        """For each column, the flags of the kinds of value in it."""


class Syntax(msgspec.Struct, frozen=True, tag=True):
    """How one file is written. Its text is UTF-8 by now."""

    def split(self, text: bytes) -> Stretch:
        """The whole rows in text that begins between two rows. Raises BadText."""
        raise NotImplementedError

    def check_end(self, rest: bytes) -> None:
        """Raises BadText unless a file may end with this, after its last row."""

    def survey(self) -> Survey:
        raise NotImplementedError

    def decode(self, text: Bytes, bounds: Ints, types: Mapping[str, str]) -> Table:
        """The columns of rows that lie between `bounds`. Raises BadRow."""
        raise NotImplementedError


class Splitter:
    """Cuts a stream of text into stretches. `rest` is the text not yet dealt with, which BadText refers to."""

    def __init__(self, syntax: Syntax) -> None:
        self._syntax, self.rest = syntax, b""

    def stretches(self, chunks: Iterable[bytes]) -> Iterator[Stretch]:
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

    def _take(self, chunks: list[bytes]) -> Iterator[Stretch]:
        self.rest = b"".join([self.rest, *chunks])
        stretch = self._syntax.split(self.rest)
        too_long = stretch.starts[stretch.stops - stretch.starts > LONGEST_ROW]
        if len(too_long) or len(self.rest) - stretch.used > LONGEST_ROW + 1:
            raise BadText(
                too_long[0] if len(too_long) else stretch.used,
                f"the row that starts here is longer than the limit of {LONGEST_ROW >> 20} MiB. "
                "Look for an unclosed quote or bracket, and check the file's format",
            )
        yield stretch
        self.rest = self.rest[stretch.used :]


def check_utf8(stretch: Stretch) -> None:
    try:
        if not stretch.text.isascii():
            str(memoryview(stretch.text)[: stretch.used], "utf-8")
    except UnicodeDecodeError as error:
        raise BadText(error.start, not_utf8(error)) from None


def not_utf8(error: UnicodeDecodeError) -> str:
    return f"it is not UTF-8 (it has the byte 0x{error.object[error.start]:02X}). {ENCODING_REMEDY}"


def decoded(values: list[bytes], first: int = 0) -> list[str]:
    try:
        return list(map(bytes.decode, values))
    except UnicodeDecodeError as error:
        raise BadRow(first + values.index(error.object), not_utf8(error)) from None


def excerpt(text: bytes | bytearray) -> str:
    """The start of some text, for a message."""
    return repr(text[:60].decode(errors="replace")) + "..." * (len(text) > 60)
