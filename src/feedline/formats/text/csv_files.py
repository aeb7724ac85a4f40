"""The rows of CSV and TSV files."""

from collections.abc import Mapping
from itertools import pairwise

import numpy as np

from feedline.formats.columns import Table
from feedline.formats.text.byte_ops import joined, slabs, slices
from feedline.formats.text.csv_cells import column_of, kinds_in
from feedline.formats.text.csv_fields import CELL_END, QUOTE_REMEDY, Dialect, Records, with_escapes_marked
from feedline.formats.text.kinds import INT, NUMBERS, TEXT
from feedline.formats.text.syntax import BadText, MovedRow, Stretch, Survey, Syntax, check_utf8, excerpt
from feedline.native import Bytes, Ints

_INDEX_NAME = "Unnamed: 0"  # what pandas calls the index that it writes without a name
_SLAB, _SLAB_PER_COLUMN = 1 << 19, 1 << 12
_HEADER_REMEDY = "Pass skip_lines= if a title stands above the header, or names=[...] if there is no header"


class Delimited(Syntax, frozen=True):
    dialect: Dialect
    names: tuple[str, ...]  # "" where the header is empty
    header: bytes  # as it is written, or empty if the user gave the names

    def column_names(self) -> list[str]:
        """`names`, with a name for pandas' index. A table that pandas has saved repeatedly has several of those."""
        if not self.names or self.names[0]:
            return list(self.names)
        name, number = _INDEX_NAME, 0
        while name in self.names:
            number += 1
            name = f"{_INDEX_NAME}.{number}"
        return [name, *self.names[1:]]

    def split(self, text: bytes) -> Stretch:
        found = self.dialect.records(text)
        return Stretch(text, found.starts, found.stops, found.used, self._field_ends(text, found))

    def check_end(self, rest: bytes) -> None:
        if rest:
            raise BadText(0, f"a quote opens in {excerpt(rest.rstrip())} and is never closed. {QUOTE_REMEDY}")

    def survey(self) -> Survey:
        return _Survey(self)

    def decode(self, text: Bytes, bounds: Ints, types: Mapping[str, str]) -> Table:
        places = {name: place for place, name in enumerate(self.column_names())}
        columns = [places[name] for name in types]
        size = max(_SLAB, _SLAB_PER_COLUMN * len(types))
        parts = [self._cells(text, bounds, first, last, columns) for first, last in slabs(bounds, size)]
        by_column = zip(types.items(), zip(*parts, strict=True), strict=True)
        return {name: column_of(name, kind, cells, len(bounds) - 1) for (name, kind), cells in by_column}

    def _cells(self, text: Bytes, bounds: Ints, first: int, last: int, columns: list[int]) -> list[bytes]:
        """For each column, the cells of a range of rows, each with CELL_END after it."""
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
        """By row and column. Delimiters at the end of a row, with nothing between them, add no fields."""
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


class _Survey:
    def __init__(self, syntax: Delimited) -> None:
        self._syntax, self._kinds = syntax, [0] * len(syntax.names)

    def add(self, stretch: Stretch) -> None:
        check_utf8(stretch)
        text, starts, _, _, field_ends = stretch
        if field_ends is None or not (rows := len(starts)):
            return
        self._refuse_second_header(stretch)
        if undecided := [column for column, kinds in enumerate(self._kinds) if kinds != TEXT]:
            cells, bounds = joined(text, *self._syntax.dialect.spans(text, starts, field_ends, undecided), CELL_END)
            for column, (start, stop) in zip(undecided, pairwise(bounds[::rows].tolist()), strict=True):
                self._kinds[column] = kinds_in(cells, start, stop, self._kinds[column])
                if column and self._kinds[column] and not self._syntax.names[column]:
                    reason = f"column {column + 1} has values, but no name in {excerpt(self._syntax.header)}"
                    raise BadText(BadText.FIRST_ROW, f"{reason}. {_HEADER_REMEDY}")

    def finish(self) -> dict[str, int]:
        if self._syntax.header and self._header_is_data():
            raise BadText(
                BadText.FIRST_ROW,
                f"the line before, {excerpt(self._syntax.header)}, looks like a row rather than a header. "
                "Pass names=[...], and also skip_lines=1 if it is a header",
            )
        columns = zip(self._syntax.column_names(), self._syntax.names, self._kinds, strict=True)
        return {name: kinds for name, written, kinds in columns if written or kinds}

    def _refuse_second_header(self, stretch: Stretch) -> None:
        header = self._syntax.header
        if len(self._kinds) > 1 and header:
            codes = np.frombuffer(stretch.text, np.uint8)
            alike = stretch.starts[(stretch.stops - stretch.starts == len(header))]
            for start in alike[codes[alike] == header[0]].tolist():
                if stretch.text.startswith(header, start):
                    reason = "the header stands here again, as if files were joined. Remove it, or open them as a list"
                    raise BadText(start, reason)

    def _header_is_data(self) -> bool:
        """Whether numbers head all columns of numbers, other than rising integers such as years or 0, 1, 2."""
        pairs = zip(self._syntax.names, self._kinds, strict=True)
        names = [name for name, kinds in pairs if name and kinds & NUMBERS]
        cells = b"".join(name.encode() + CELL_END for name in names)
        kinds = kinds_in(cells, 0, len(cells))
        if kinds == INT:
            labels = [int(name) for name in self._syntax.names if name.isdecimal() and len(name) <= 4]
            are_years = len(labels) > 1 and all(1000 <= a < b <= a + 10 for a, b in pairwise(labels))
            is_count = len(labels) > 2 and all(b == a + 1 for a, b in pairwise(labels))
            return not (are_years or is_count or self._syntax.names[:2] in (("0",), ("0", "1"), ("", "0")))
        return bool(kinds) and not kinds & ~NUMBERS
