"""What the start of a CSV or TSV file says about the rest: its delimiter, and the names of its columns."""

import contextlib
import re
from collections import Counter
from typing import NamedTuple

from feedline._checks import listed
from feedline.formats.text.byte_ops import slices
from feedline.formats.text.csv_fields import ESCAPE, Dialect, Records, with_escapes_marked
from feedline.formats.text.csv_files import Delimited
from feedline.formats.text.syntax import HEAD, BadText, Stretch, check_utf8, excerpt

MOST_COLUMNS = 100_000

_DELIMITERS = b",\t;|"
_LINE = re.compile(rb"[^\r\n]*(?:\r\n?|\n)")
_EXCEL_HINT = re.compile(rb'"?sep=([\t!#-~])"?[,;\t]*(?:\r\n?|\n)', re.IGNORECASE)
_SAMPLE = re.compile(rb"(?:[^\r\n]*+[\r\n]+){0,200}")


class TableOptions(NamedTuple):
    default_delimiter: int  # of the format
    delimiter: int | None
    names: tuple[str, ...] | None
    skip_lines: int
    quoted: bool

    def detect(self, head: bytes) -> tuple[Delimited, int]:
        """A file's syntax, and where its rows begin."""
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
        check_utf8(Stretch(sample, found.starts, found.stops, stop))
        return Delimited(dialect, _names(sample, dialect, found), sample[start:stop]), stop

    def _dialect(self, sample: bytes, delimiter: int) -> Dialect:
        first_line, mark = _first_line(sample), bytes([delimiter])
        is_spaced = mark not in b" \t" and first_line.count(mark) == first_line.count(mark + b" ") > 0
        return Dialect(delimiter, self.quoted, is_spaced)

    def _delimiter_of(self, sample: bytes) -> int:
        """The one that splits the first rows into equally many fields, and more than one."""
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
        """For one column, a misplaced quote, or a title. Choosing well lets the last two be reported as such."""
        for delimiter in _DELIMITERS:
            if delimiter not in counts:  # it made a quote misplaced
                if delimiter in _first_line(sample):
                    return delimiter
            elif len(later := counts[delimiter][len(counts[delimiter]) // 2 :]) > 1 and min(later) == max(later) > 1:
                return delimiter
        return self.default_delimiter


def _first_line(sample: bytes) -> bytes:
    return next(iter(sample.lstrip().splitlines()), b"")


def _names(sample: bytes, dialect: Dialect, found: Records) -> tuple[str, ...]:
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
