"""CSV and TSV files, quoted as in RFC 4180: their header, their rows, and the types and values of their cells.

Fields are found with NumPy, without a Python call for each. That is three times as fast as the `csv` module, which also
tells no byte offsets and limits a field's size for the whole process.
"""

from __future__ import annotations

import contextlib
import functools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from feedline._checks import listed
from feedline.formats.columns import Column, Dense, Table, Values
from feedline.formats.text.syntax import (
    BOOL,
    CR,
    DECIMAL_COMMA,
    DOUBTFUL_COMMA,
    ERROR_WORD,
    FLOAT,
    GROUPED,
    HEAD,
    INT,
    LF,
    NAN_WORD,
    NULL_WORD,
    NUMBERS,
    ODD_WORD,
    POWER,
    TEXT,
    WIDE_INT,
    BadText,
    BadTextRow,
    Cells,
    FoundRows,
    Int64,
    MovedRow,
    Syntax,
    TypeInference,
    are_not_blank,
    check_utf8,
    count_lines,
    decoded,
    excerpt,
    finished_size,
    joined,
    line_ends,
    number_column,
    slabs,
    slices,
    to_array,
)
from feedline.native import Bytes, Ints

MOST_COLUMNS = 100_000
COMMA_FLOAT = "float64 with decimal commas"  # the type of a column

_DELIMITERS = b",\t;|"
_LINE = re.compile(rb"[^\r\n]*(?:\r\n?|\n)")
_EXCEL_HINT = re.compile(rb'"?sep=([\t!#-~])"?[,;\t]*(?:\r\n?|\n)', re.IGNORECASE)
_SAMPLE = re.compile(rb"(?:[^\r\n]*+[\r\n]+){0,200}")

_INDEX_NAME = "Unnamed: 0"  # what pandas calls the index that it writes without a name
_SLAB, _SLAB_PER_COLUMN = 1 << 19, 1 << 12
_HEADER_REMEDY = "Pass skip_lines= if a title stands above the header, or names=[...] if there is no header"

WRITTEN_NUMBERS = NUMBERS | POWER | DECIMAL_COMMA | DOUBTFUL_COMMA | GROUPED
_MAY_BE_QUOTED = FLOAT | DECIMAL_COMMA | DOUBTFUL_COMMA | GROUPED | ERROR_WORD | ODD_WORD  # in an error
_ODD_WORDS_AT_FIRST, _ROWS_PER_ODD_WORD = 8, 50  # a column with more than these allow is text, and is looked at no more

QUOTE, _SPACE = b'" '
# Neither of these bytes is ever part of UTF-8.
CELL_END = b"\xfe"  # follows each cell, where cells are joined
ESCAPE = b"\xff"  # replaces the first of two quotes that stand for one, and is dropped when the cell is decoded
QUOTE_REMEDY = "Write a quote within quotes twice, or pass quoted=False if quotes are ordinary text in this file"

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


# The header


class TableOptions(NamedTuple):
    """What the user has said of a table's syntax. The start of each file tells the rest."""

    default_delimiter: int  # of the format
    delimiter: int | None
    names: tuple[str, ...] | None
    skip_lines: int
    quoted: bool

    def detect(self, head: bytes) -> tuple[Delimited, int]:
        """Returns a file's syntax, and where its rows begin."""
        start, delimiter = 0, self.delimiter
        for _ in range(self.skip_lines):
            if not (line := _LINE.match(head, start)):
                raise BadText(start, f"skip_lines={self.skip_lines} leaves nothing to read. Pass a smaller number")
            start = line.end()
        if hint := _EXCEL_HINT.match(head, start):
            start, delimiter = hint.end(), delimiter or hint[1][0]
        try:
            syntax, header_end = self._from_header(head[start:], delimiter)
        except BadText as fault:
            fault.offset += start
            raise
        return syntax, start + header_end

    def _from_header(self, text: bytes, delimiter: int | None) -> tuple[Delimited, int]:
        sample = next(_SAMPLE.finditer(text))[0]
        dialect = self._dialect(sample, delimiter or self._delimiter_of(sample))
        if self.names:
            return Delimited(dialect, self.names, b""), 0
        found = dialect.records(sample)
        if not len(found.starts):  # an empty file, or a header without an end
            if len(text) - found.used > HEAD // 2 and not sample[found.used :].count(b'"') % 2:
                raise BadText(0, f"its header does not end within the limit of {HEAD >> 20} MiB")
            empty = Delimited(dialect, (), b"")
            empty.check_end(text[found.used :].strip())
            return empty, found.used
        start, stop = int(found.starts[0]), int(found.stops[0])
        check_utf8(FoundRows(sample, found.starts, found.stops, stop))
        return Delimited(dialect, _header_names(sample, dialect, found), sample[start:stop]), stop

    def _dialect(self, sample: bytes, delimiter: int) -> Dialect:
        first_line, mark = _first_line(sample), bytes([delimiter])
        is_spaced = mark not in b" \t" and first_line.count(mark) == first_line.count(mark + b" ") > 0
        return Dialect(delimiter, self.quoted, is_spaced)

    def _delimiter_of(self, sample: bytes) -> int:
        """Returns the delimiter that splits the first rows into equally many fields, and more than one."""
        counts: dict[int, list[int]] = {}  # of the fields in each record
        for delimiter in _DELIMITERS:
            with contextlib.suppress(BadText):
                counts[delimiter] = self._dialect(sample, delimiter).records(sample).counts.tolist()
        splitting = {delimiter: found for delimiter, found in counts.items() if found and found[0] > 1}
        is_tsv = self.default_delimiter == ord("\t")
        if is_tsv and self.default_delimiter in splitting:
            return self.default_delimiter
        even = [delimiter for delimiter, found in splitting.items() if len(set(found)) == 1]
        if self.names:
            fitting = (delimiter for delimiter, found in splitting.items() if found[0] == len(self.names))
            return next(fitting, self.default_delimiter)
        if len(even) > 1 and len(counts[even[0]]) > 1:
            raise BadText(0, f"each of {listed(map(chr, even))} could be its delimiter. Pass delimiter=")
        if is_tsv:  # commas are common in the cells of a TSV file
            return even[0] if even else self.default_delimiter
        if even or splitting:
            return max(even or splitting, key=lambda delimiter: splitting[delimiter][0])
        return self._delimiter_beyond_header(sample, counts)

    def _delimiter_beyond_header(self, sample: bytes, counts: dict[int, list[int]]) -> int:
        """Chooses a delimiter where none splits the header, as with one column, a misplaced quote or a title.

        Choosing well lets the last two be reported as such.
        """
        for delimiter in _DELIMITERS:
            if delimiter not in counts:  # it made a quote misplaced
                if delimiter in _first_line(sample):
                    return delimiter
            elif len(later := counts[delimiter][len(counts[delimiter]) // 2 :]) > 1 and min(later) == max(later) > 1:
                return delimiter
        return self.default_delimiter


def _first_line(sample: bytes) -> bytes:
    return next(iter(sample.lstrip().splitlines()), b"")


def _header_names(sample: bytes, dialect: Dialect, found: Records) -> tuple[str, ...]:
    count, start = int(found.counts[0]), found.starts[0]
    if count > MOST_COLUMNS:
        raise BadText(start, f"it has {count:,} columns, and the limit is {MOST_COLUMNS:,}. Check the delimiter")
    spans = dialect.spans(sample, found.starts[:1], found.field_ends[None, :count], list(range(count)))
    cells = slices(bytes(with_escapes_marked(sample, found.quotes)), *spans)
    names = [cell.replace(ESCAPE, b"").decode().strip() for cell in cells]
    if twice := [name for name, times in Counter(names).items() if name and times > 1]:
        raise BadText(
            start,
            f"the header {excerpt(sample[start : found.stops[0]])} has {listed(twice)} more than once. Pass "
            "names=[...] with a name for each column, and skip_lines=1 to pass over a header",
        )
    return tuple(names)


# The rows


class Delimited(Syntax, frozen=True):
    """The syntax of one CSV or TSV file."""

    dialect: Dialect
    names: tuple[str, ...]  # "" where the header is empty
    header: bytes  # as it is written, or empty if the user gave the names

    def column_names(self) -> list[str]:
        """Returns `names`, with a name for pandas' index. It is numbered if earlier saves left such columns too."""
        if not self.names or self.names[0]:
            return list(self.names)
        name, number = _INDEX_NAME, 0
        while name in self.names:
            number += 1
            name = f"{_INDEX_NAME}.{number}"
        return [name, *self.names[1:]]

    def split(self, text: bytes) -> FoundRows:
        found = self.dialect.records(text)
        return FoundRows(text, found.starts, found.stops, found.used, self._field_ends(text, found))

    def split_leniently(self, text: bytes) -> FoundRows:
        found = self.dialect.records(text)
        return FoundRows(text, found.starts, found.stops, found.used)

    def whole_rows(self, text: bytes) -> FoundRows:
        """Returns those of the rows that have as many fields as the header."""
        found = self.dialect.records(text)
        fits = found.counts == len(self.names)
        field_ends = found.field_ends[np.repeat(fits, found.counts)].reshape(-1, len(self.names))
        return FoundRows(text, found.starts[fits], found.stops[fits], found.used, field_ends)

    def check_end(self, rest: bytes) -> None:
        if rest:
            raise BadText(0, f"a quote opens in {excerpt(rest.rstrip())} and is never closed. {QUOTE_REMEDY}")

    def inference(self) -> _CsvInference:
        return _CsvInference(self)

    def decode(self, text: Bytes, bounds: Ints, types: Mapping[str, str]) -> Table:
        places = {name: place for place, name in enumerate(self.column_names())}
        columns = [places[name] for name in types]
        size = max(_SLAB, _SLAB_PER_COLUMN * len(types))
        parts = [self._cells(text, bounds, first, last, columns) for first, last in slabs(bounds, size)]
        by_column = zip(types.items(), zip(*parts, strict=True), strict=True)
        return {name: column_of(name, kind, cells, len(bounds) - 1) for (name, kind), cells in by_column}

    def _cells(self, text: Bytes, bounds: Ints, first: int, last: int, columns: list[int]) -> list[bytes]:
        """Returns, for each column, the cells of a range of rows, each with CELL_END after it."""
        data, bounds = joined(text, bounds[first:last], bounds[first + 1 : last + 1], b"\n")
        try:
            found = self.dialect.records(data)
            field_ends = self._field_ends(data, found)
            if not np.array_equal(found.stops + 1, bounds[1:]):
                raise BadText(0, "its rows have moved")
        except BadText as fault:
            raise MovedRow(first + int(np.searchsorted(bounds, fault.offset, side="right")) - 1, str(fault)) from None
        spans = self.dialect.spans(data, found.starts, field_ends, columns)
        cells, cell_bounds = joined(with_escapes_marked(data, found.quotes), *spans, CELL_END)
        column_bounds = cell_bounds[:: last - first]
        return slices(cells, column_bounds[:-1], column_bounds[1:])

    def _field_ends(self, text: bytes, found: Records) -> Ints:
        """Returns where each field ends, by row and column. Delimiters at the end of a row, with nothing between them,
        add no fields.
        """
        width, counts = len(self.names), found.counts
        if (counts == width).all():
            return found.field_ends.reshape(len(counts), width)
        firsts = np.cumsum(counts) - counts
        bytes_left = found.stops - found.field_ends[firsts + np.minimum(counts, width) - 1]  # after the last column
        if len(odd := np.flatnonzero((counts < width) | (bytes_left > counts - width))):
            start, stop, count = found.starts[odd[0]], found.stops[odd[0]], counts[odd[0]]
            header = f"the header {excerpt(self.header)}" if self.header else "names="
            raise BadText(
                start,
                f"{excerpt(text[start:stop])} has {count} field{'' if count == 1 else 's'}, where {header} has "
                f"{width}. Mend the row, and quote any field that holds {chr(self.dialect.delimiter)!r} or a line "
                f"break. {_HEADER_REMEDY}, or delimiter= if fields are separated in another way",
            )
        return found.field_ends[firsts[:, None] + np.arange(width)]


class _CsvInference(TypeInference):
    """Learns what a table's columns hold, and checks that its header is one."""

    def __init__(self, syntax: Delimited) -> None:
        self._syntax, self._kinds = syntax, [0] * len(syntax.names)
        self._cells, self._rows = [Cells() for _ in syntax.names], 0

    def add(self, found: FoundRows) -> None:
        check_utf8(found)
        text, starts, field_ends = found.text, found.starts, found.field_ends
        if field_ends is None or not (rows := len(starts)):
            return
        self._refuse_second_header(found)
        if undecided := [column for column, kinds in enumerate(self._kinds) if kinds != TEXT]:
            cells, bounds = joined(text, *self._syntax.dialect.spans(text, starts, field_ends, undecided), CELL_END)
            # Counting the cells that begin like a number is near enough: digits sort after signs, and before letters.
            are_numbers = (np.frombuffer(cells, np.uint8).take(bounds[:-1]) <= ord("9")).reshape(-1, rows)
            for number, column in enumerate(undecided):
                self._cells[column].numbers += int(np.count_nonzero(are_numbers[number]))
                self._learn(column, cells, bounds[number * rows : (number + 1) * rows + 1], found)
                if column and self._kinds[column] and not self._syntax.names[column]:
                    reason = f"column {column + 1} has values, but no name in {excerpt(self._syntax.header)}"
                    raise BadText(BadText.FIRST_ROW, f"{reason}. {_HEADER_REMEDY}")
        self._rows += rows

    def _learn(self, column: int, cells: bytes, bounds: Ints, found: FoundRows) -> None:
        """Takes note of one column's cells, which lie between `bounds`, until they are clearly text."""
        seen = self._cells[column]
        for kind, start, stop in new_kinds_in(cells, int(bounds[0]), int(bounds[-1]), self._kinds[column]):
            row = int(bounds.searchsorted(start))
            seen.odd_words += kind == ODD_WORD
            if kind == TEXT or seen.odd_words > _ODD_WORDS_AT_FIRST + (self._rows + row) // _ROWS_PER_ODD_WORD:
                self._kinds[column] = TEXT
                return
            self._kinds[column] |= kind
            if kind & _MAY_BE_QUOTED and kind not in seen.examples:
                seen.examples[kind] = (
                    found.line + count_lines(found.text, found.starts[row]),
                    excerpt(cells[start:stop]),
                )

    def cells(self) -> dict[str, Cells]:
        columns = zip(self._syntax.column_names(), self._kinds, self._cells, strict=True)
        return {name: cells for name, kinds, cells in columns if kinds != TEXT}

    def finish(self) -> dict[str, int]:
        if self._syntax.header and self._header_is_data():
            raise BadText(
                BadText.FIRST_ROW,
                f"the line before, {excerpt(self._syntax.header)}, looks like a row rather than a header. "
                "Pass names=[...], and also skip_lines=1 if it is a header",
            )
        return self.kinds()

    def kinds(self) -> dict[str, int]:
        columns = zip(self._syntax.column_names(), self._syntax.names, self._kinds, strict=True)
        return {name: kinds for name, written, kinds in columns if written or kinds}

    def _refuse_second_header(self, found: FoundRows) -> None:
        header = self._syntax.header
        if len(self._kinds) > 1 and header:
            codes = np.frombuffer(found.text, np.uint8)
            alike = found.starts[(found.stops - found.starts == len(header))]
            for start in alike[codes[alike] == header[0]].tolist():
                if found.text.startswith(header, start):
                    reason = "the header stands here again, as if files were joined. Remove it, or open them as a list"
                    raise BadText(start, reason)

    def _header_is_data(self) -> bool:
        """Returns whether numbers head all columns of numbers, other than rising integers such as years or 0, 1, 2."""
        pairs = zip(self._syntax.names, self._kinds, strict=True)
        names = [name for name, kinds in pairs if name and kinds & WRITTEN_NUMBERS and not kinds & ODD_WORD]
        cells = b"".join(name.encode() + CELL_END for name in names)
        kinds = sum({kind for kind, _, _ in new_kinds_in(cells, 0, len(cells))})
        if kinds == INT:
            labels = [int(name) for name in self._syntax.names if name.isdecimal() and len(name) <= 4]
            are_years = len(labels) > 1 and all(1000 <= a < b <= a + 10 for a, b in pairwise(labels))
            is_count = len(labels) > 2 and all(b == a + 1 for a, b in pairwise(labels))
            return not (are_years or is_count or self._syntax.names[:2] in (("0",), ("0", "1"), ("", "0")))
        return bool(kinds) and not kinds & ~WRITTEN_NUMBERS


# Finding the fields


class Records(NamedTuple):
    """The records that were found in some text.

    Record i has `counts[i]` fields. `field_ends` has the end of each, for all records in order.
    """

    starts: Ints
    stops: Ints
    counts: Ints
    field_ends: Ints
    used: int  # the bytes of the text that the records take
    quotes: Ints  # where those that open and close a field are


class Dialect(msgspec.Struct, frozen=True):
    """How fields are separated and quoted."""

    delimiter: int
    quoted: bool
    spaced: bool = False  # whether spaces after a delimiter are mere layout

    def records(self, text: bytes) -> Records:
        """Returns the finished records that hold more than delimiters and spaces."""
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
        """Returns where the values of some columns start and stop, within their quotes. Column follows column."""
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
        """Returns the quotes that open and close, by turns. A doubled quote closes and opens again."""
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
        """Returns the quotes that open or close. One in the middle of a bare field, as in `5" disk`, is text."""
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


# The values of cells


def _digits_up_to(limit: int) -> bytes:
    """Returns a pattern for the numbers that have as many digits as `limit`, and are no larger."""
    digits = str(limit)
    smaller = [
        f"{digits[:place]}[{int(place == 0)}-{int(digit) - 1}]\\d{{{len(digits) - place - 1}}}"
        for place, digit in enumerate(digits)
        if digit != "0"
    ]
    return "|".join([*smaller, digits]).encode()


_WHOLE, _EXPONENT = rb"(?:0|[1-9]\d*+)", rb"[eE](?:-\d++|\+?0*\d{1,3})"
_THOUSANDS = (  # what follows the first group of digits
    rb"(?:,\d{3})++(?:\.\d++)?",
    rb"\.\d{3}(?:(?:\.\d{3})*+,\d++|(?:\.\d{3})++)",
    rb"(?:(?:%s)\d{3})++(?:[.,]\d++)?" % " |'|\u2019|\u00a0|\u202f".encode(),
)
_ERROR_WORDS = (
    r"#[A-Z][A-Z/0]++[!?]|#NV|#{3,}|Err:\d{3}",  # a spreadsheet's errors
    "-{1,3}|\u2013|\u2014|[?.]|(?i:n[.]a[.]|n/?a|null|none|missing)",  # in place of a value
    "\u2212[0-9.,]++|[(][0-9][0-9.,]*+[)]|[0-9][0-9.,]*+-",  # negative numbers in print
    r"(?i:(?:grand )?total|sum):?",
)

# A cell is of the first kind that it fits.
_PATTERNS = {
    POWER: rb"[-+]?+%s%s" % (_WHOLE, _EXPONENT),
    FLOAT: rb"[-+]?+(?:%s\.\d*+|\.\d++)(?:%s)?" % (_WHOLE, _EXPONENT),
    INT: rb"-?+(?:[1-9]\d{0,14}+|0)",
    WIDE_INT: rb"-?+(?:[1-9]\d{15,17}+|%s)|-%d" % (_digits_up_to(2**63 - 1), 2**63),
    BOOL: b"|".join(_BOOLS),
    NAN_WORD: rb"[-+]?(?i:nan|inf|infinity)",
    NULL_WORD: b"|".join(map(re.escape, _NULLS)),
    DOUBTFUL_COMMA: rb"[-+]?+[1-9]\d{0,2},\d{3}",
    DECIMAL_COMMA: rb"[-+]?+%s,\d++(?:%s)?" % (_WHOLE, _EXPONENT),
    GROUPED: rb"[-+]?+[1-9]\d{0,2}(?:%s)" % b"|".join(_THOUSANDS),
    ERROR_WORD: "|".join(_ERROR_WORDS).encode(),
    # Postcodes, phone numbers, long ids and lists such as 1,2,3 show that digits in their column are no amounts.
    TEXT: rb"\+?+\d++|\d++(?:,\d++){2,}",
}
_ANY_KIND = re.compile(b" *+(?:%s) *+" % b"|".join(b"(%s)" % pattern for pattern in _PATTERNS.values()))
_KIND_OF_GROUP = dict(enumerate(_PATTERNS, 1))


def new_kinds_in(cells: bytes, start: int, stop: int, known: int = 0) -> Iterator[tuple[int, int, int]]:
    """Yields the kind and the span of the first cell of each kind that is not `known`, and of every odd word.

    It looks at a range of cells, each of which has CELL_END after it.
    """
    decoder = _SAME_TYPE_DECODERS.get(known & (NUMBERS | BOOL))
    if decoder and _as_json(cells[start:stop], decoder):
        return
    while (start := _end_of_run(known & ~ODD_WORD, cells, start, stop)) < stop:
        end = cells.index(CELL_END, start)
        fit = _ANY_KIND.fullmatch(cells, start, end)
        kind = _KIND_OF_GROUP[fit.lastindex] if fit and fit.lastindex else ODD_WORD
        yield kind, start, end
        known, start = known | kind, end + 1


def _end_of_run(kinds: int, cells: bytes, start: int, stop: int) -> int:
    run = _run_of(kinds).match(cells, start, stop)
    return run.end() if run else start


@functools.cache
def _run_of(kinds: int) -> re.Pattern[bytes]:
    """Returns a pattern that matches as many cells as are empty or of these kinds."""
    options = b"".join(pattern + b"|" for kind, pattern in _PATTERNS.items() if kinds & kind)
    return re.compile(b"(?: *+(?:%s) *+%s)*+" % (options, CELL_END))


def column_of(name: str, kind: str, parts: Sequence[bytes], count: int) -> Column:
    """Returns the values of `count` cells, which the parts hold between them."""
    if kind == "str":
        texts: list[str] = []
        for part in parts:
            texts += decoded(part.replace(ESCAPE, b"").split(CELL_END)[:-1], first=len(texts))
        return Values(texts, stackable=False)
    cells = b"".join(parts)
    if kind == COMMA_FLOAT:
        cells, kind = cells.replace(b",", b"."), "float64"
    if kind in _NUMBER_DECODERS and len(values := _as_json(cells, _NUMBER_DECODERS[kind])) == count:
        return Dense(to_array(values, kind), python_numbers=True)
    return number_column(_one_by_one(name, kind, cells.split(CELL_END)[:-1]), kind)


def _as_json(cells: bytes, decoder: msgspec.json.Decoder[Any]) -> list[Any]:
    """Parses cells as JSON numbers, which is quickest and fits most. It returns nothing if any cell is not one."""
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
        raise BadTextRow(len(values), f"its {name!r} is {excerpt(cell)}, which cannot be read as {kind}") from None
    return values


def _int64(cell: bytes) -> int:
    if not -(2**63) <= (value := int(cell)) < 2**63:
        raise ValueError
    return value


_PARSERS: dict[str, Callable[[bytes], Any]] = {"int64": _int64, "float64": float, "bool": _BOOLS.__getitem__}
