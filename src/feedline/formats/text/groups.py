"""Text files with no index: the rows of one file in groups, and the source of files that have only been listed.

Group k is the rows that start in the k-th span of the file's text, where all spans have the groups' size.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from feedline._checks import listed
from feedline._lazy import cached_property
from feedline.errors import ConfigError, DataError, RowError
from feedline.formats.columns import Table
from feedline.formats.groups import QUICK_TO_COUNT, Group, Part, from_shared_pass
from feedline.formats.listed import ONLY_FIRST_ROWS, FirstRows, IndependentFiles
from feedline.formats.source import Source
from feedline.formats.text.csv import Delimited
from feedline.formats.text.index import TextIndex, TextOptions
from feedline.formats.text.json import JsonInference, JsonLines, is_object
from feedline.formats.text.stream import TextStream, after, peek, stored_bytes
from feedline.formats.text.syntax import (
    HEAD,
    BadText,
    BadTextRow,
    FoundRows,
    Lines,
    Splitter,
    Syntax,
    count_lines,
)
from feedline.formats.text.types import (
    Columns,
    Indexes,
    json_type,
    later_table_type,
    schema_of,
    shapes_of,
)
from feedline.native import Ints, gather
from feedline.order.keys import digest
from feedline.order.layout import cumulative
from feedline.storage.cache import Cache
from feedline.storage.faults import explaining_faults
from feedline.storage.fetching import fetch_once
from feedline.storage.listing import StoredFile

_LOOKED_AT = 1 << 20  # of the first file's text, for its columns


class _Before(NamedTuple):
    """This is what comes before a place in a file's text."""

    rows: int
    lines: int

    def after(self, found: FoundRows, rows: int, size: int) -> _Before:
        """Returns what comes before the end of the first `size` bytes of some text, which hold so many rows."""
        return _Before(self.rows + rows, self.lines + found.lines_before(size))


class _Rows(NamedTuple):
    """These are the rows of one group. `text` reaches from the first one's start to the last one's stop."""

    number: int
    offset: int  # of that text in the file's
    text: bytes
    starts: Ints
    stops: Ints
    before: _Before | None  # unknown if the file was not read from its start


class TextFile:
    """This is one text file, whose start has been read to tell its syntax. It gives its rows once."""

    def __init__(self, file: StoredFile, settings: TextOptions, size: int) -> None:
        self.file, self._size = file, size
        with explaining_faults():
            stream = TextStream(file, settings.encoding, group_size=size)
            head, self._chunks = _head(stream.chunks, settings.format)
        try:
            self.syntax, self._start = settings.detect(head if len(head) == HEAD else head + b"\n")
        except BadText as fault:
            raise self.refusal(fault, head, 0, 0) from None
        self._header_lines = count_lines(head, self._start)
        # Where the text starts in the stored file, if any of its rows can be found without those before.
        self.text_start = stream.start if self.syntax.has_a_row_per_line else None

    def rows(self, numbers: range | None = None, is_lenient: bool = True) -> Iterator[_Rows]:
        """Yields all the groups. With `numbers`, which need a `text_start`, it yields and reads only those."""
        if numbers and numbers.start:
            assert self.text_start is not None
            # The first line found here has begun before the span, and so belongs to an earlier group.
            offset, before = numbers.start * self._size - 1, None
            chunks: Iterable[bytes] = stored_bytes(self.file, self.text_start + offset, group_size=self._size)
        else:
            offset, before = self._start, _Before(0, self._header_lines)
            chunks = self.syntax.rows_only(after(self._chunks, self._start))
        self._chunks = iter(())
        with explaining_faults():
            for rows in self._grouped(self._found(chunks, offset, before, is_lenient), numbers):
                if not numbers or rows.number in numbers:
                    yield rows

    def _found(
        self, chunks: Iterable[bytes], offset: int, before: _Before | None, is_lenient: bool
    ) -> Iterator[tuple[FoundRows, int, _Before | None]]:
        """Yields whole rows, with the offset of their text and what comes before that."""
        splitter = Splitter(self.syntax, is_lenient)
        try:
            for found in splitter.find_rows(chunks):
                yield found, offset, before
                offset += found.used
                before = before and before.after(found, len(found.starts), found.used)
            self.syntax.check_end(splitter.rest)
        except BadText as fault:
            raise self.refusal(fault, splitter.rest, offset, before.lines if before else None) from None

    def _grouped(
        self, pieces: Iterable[tuple[FoundRows, int, _Before | None]], numbers: range | None
    ) -> Iterator[_Rows]:
        """Yields each group as soon as its span has been passed."""
        group: _OpenGroup | None = None
        for found, offset, before in pieces:
            if group:
                group.text.append(memoryview(found.text)[: found.used])
            row = 0
            while row < len(found.starts):
                start = int(found.starts[row])
                number = (offset + start) // self._size
                if group and group.number != number:
                    yield group.closed()
                    group = None
                if not group:
                    text = memoryview(found.text)[start : found.used]
                    group = _OpenGroup(
                        number, offset + start, before and before.after(found, row, start), [text], [], []
                    )
                first, row = row, int(found.starts.searchsorted((number + 1) * self._size - offset))
                group.starts.append(found.starts[first:row] + (offset - group.offset))
                group.stops.append(found.stops[first:row] + (offset - group.offset))
            reached = (offset + found.used) // self._size
            if group and group.number < reached:
                yield group.closed()
                group = None
            if numbers and reached >= numbers.stop:
                return
        if group:
            yield group.closed()

    def refusal(self, fault: BadText, text: bytes, offset: int, lines: int | None) -> DataError:
        """Returns the error for a fault in text that has `lines` before it, if that is known."""
        if fault.offset == BadText.WHOLE_FILE:
            return DataError(f"Cannot read {self.file.url}: {fault}.")
        at = max(fault.offset, 0)
        place = f"the line at byte {offset + at}" if lines is None else f"line {lines + count_lines(text, at) + 1}"
        return DataError(f"Cannot read {place} of {self.file.url}: {fault}.")


class _OpenGroup(NamedTuple):
    number: int
    offset: int
    before: _Before | None
    text: list[memoryview]
    starts: list[Ints]
    stops: list[Ints]

    def closed(self) -> _Rows:
        starts, stops = np.concatenate(self.starts), np.concatenate(self.stops)
        *whole, last = self.text
        rest = int(stops[-1]) - sum(map(len, whole))
        text = b"".join([*whole, last[:rest]]) if rest >= 0 else b"".join(whole)[: stops[-1]]
        return _Rows(self.number, self.offset, text, starts, stops, self.before)


def _head(chunks: Iterator[bytes], format: str) -> tuple[bytes, Iterator[bytes]]:
    """Returns as much of a text's start as tells its syntax, and all of the text again."""
    if format == "text":
        return b"", chunks
    size = 1 << 14
    while format == "jsonl" and size < HEAD:  # a first line that is an object settles it
        head, chunks = peek(chunks, size)
        line, end, _ = head.partition(b"\n")
        if end and line.startswith(b"{") and b"\r" not in line.rstrip() and is_object(line):
            return line, chunks
        size = HEAD if end or len(head) < size else 4 * size
    return peek(chunks, HEAD)


# The source


class ListedText(IndependentFiles):
    """Text files whose first rows have told the columns and their types. Counting them lets all rows tell."""

    def __init__(
        self,
        files: Sequence[StoredFile],
        columns: Columns,
        cache: Cache | None,
        settings: TextOptions,
        types_of: Callable[[Indexes, Columns], dict[str, str]],
        indexed: Callable[[Sequence[StoredFile], Columns], Source],
        given_types: Collection[str] = (),
    ) -> None:
        super().__init__(settings.format, files, cache)
        self.settings, self._indexed, self.given_types = settings, indexed, given_types
        self.chosen = columns if columns is None or isinstance(columns, str) else list(columns)
        file, start = _first_rows(files, settings, cache)
        self.first_url, self.kinds, self._probe = file.url, start.index.kinds, start.digest
        self._has_seen_all = start.is_all and file is files[-1]
        # Later rows may have a key that these lack, or show that what seem to be numbers in a table are text.
        doubtful = ConfigError if settings.format == "jsonl" else DataError
        try:
            self.types = types_of({self.first_url: start.index}, self.chosen)
        except doubtful as error:
            if self._has_seen_all:
                raise
            if not self.is_quick_to_count:
                raise type(error)(f"{error} {ONLY_FIRST_ROWS}") from None
            self.types = dict(self.counted().types)  # type: ignore[attr-defined]
        self._first = FirstRows(tuple(self.types), schema_of(self.types), shapes_of(self.types))
        self._counts: dict[tuple[int, int], _Before] = {}

    @property
    def may_gain_columns(self) -> bool:  # type: ignore[override]
        return self.format == "jsonl" and self.chosen is None and not (self.is_counted or self._has_seen_all)

    def open_all(self) -> Source:
        return self._indexed(self.files, self.chosen)

    def alone(self, file: int) -> Source:
        return self._indexed([self.files[file]], self.chosen)

    def probes(self) -> list[str | None]:
        return [digest(self._probe, self.settings.encoding, self.settings.options, size=4)]

    def groups(self, part: Part, size: int, start: int = 0) -> Iterator[Group]:
        if not self.files[part.file].size:
            return
        text = TextFile(self.files[part.file], self.settings, size)
        kind = _KINDS_OF_GROUP[self.format]

        def as_groups(text: TextFile, numbers: range | None = None) -> Iterator[Group]:
            return (kind(self, part.file, text.syntax, rows) for rows in text.rows(numbers))

        if text.text_start is None:
            unread = [text]

            def new_pass() -> Iterator[Group]:
                return as_groups(unread.pop() if unread else TextFile(text.file, self.settings, size))

            yield from from_shared_pass((self, part.file, size), part, start, new_pass)
        elif numbers := part.among(-(-(text.file.size - text.text_start) // size), start):
            yield from as_groups(text, numbers)

    def count_before(self, file: int, offset: int) -> _Before:
        """Returns the rows and the lines before a row of a plain file. It counts on from the nearest earlier answer."""
        known = max((at for number, at in list(self._counts) if number == file and at <= offset), default=0)
        rows, lines = self._counts.get((file, known), (0, 0))
        text = TextFile(self.files[file], self.settings, _LOOKED_AT)
        assert text.text_start is not None
        with explaining_faults():
            for found in Splitter(text.syntax).find_rows(stored_bytes(text.file, text.text_start + known)):
                rows += int(np.searchsorted(found.starts, offset - known))
                lines += found.lines_before(min(found.used, offset - known))
                if (known := known + found.used) >= offset:
                    break
        return self._counts.setdefault((file, offset), _Before(rows, lines))


class _Start(msgspec.Struct, array_like=True):
    """This is what the first rows of a file hold."""

    index: TextIndex  # with no blocks
    digest: str
    is_all: bool  # whether the file has no more


def _first_rows(files: Sequence[StoredFile], settings: TextOptions, cache: Cache | None) -> tuple[StoredFile, _Start]:
    """Returns the first file that has columns, and its start. A node fetches that once."""

    def start_of(file: StoredFile) -> _Start:
        def fetch() -> tuple[bytes, str]:
            return msgspec.msgpack.encode(_look_at(file, settings)), ""

        kept, _ = fetch_once(cache, f"start of {settings.key(file)}", 0, file.location, str, fetch)
        return msgspec.msgpack.decode(kept, type=_Start)

    for file in files:
        with explaining_faults():
            if (start := start_of(file)).index.kinds:
                return file, start
    raise no_columns(files)


def no_columns(files: Sequence[StoredFile]) -> DataError:
    others = f", nor have the other {len(files) - 1:,} files" if len(files) > 1 else ""
    return DataError(f"{files[0].url} has no columns{others}. If it is empty, check that the writer finished.")


def _look_at(file: StoredFile, settings: TextOptions) -> _Start:
    text = TextFile(file, settings, _LOOKED_AT)
    inference, count, is_all = text.syntax.inference(), 0, True
    first: _Rows | None = None
    for rows in text.rows(is_lenient=False):
        assert rows.before
        first, count = first or rows, count + len(rows.starts)
        with _refusing(text, rows):
            inference.add(text.syntax.split(rows.text + b"\n")._replace(line=rows.before.lines + 1))
        if count > 1 and rows.offset + len(rows.text) >= _LOOKED_AT // 2:  # a lone object may hold the real rows
            is_all = False
            break
    with _refusing(text, first):
        kinds = inference.finish()
    assert isinstance(text.syntax, JsonLines | Delimited | Lines)
    return _Start(
        TextIndex(text.syntax, None, kinds, inference.cells(), [], 0), digest(first.text if first else b""), is_all
    )


@contextlib.contextmanager
def _refusing(text: TextFile, rows: _Rows | None) -> Iterator[None]:
    try:
        yield
    except BadText as fault:
        raise text.refusal(
            fault, rows.text if rows else b"", 0, rows.before.lines if rows and rows.before else 0
        ) from None


# The groups


class TextGroup(Group):
    """These are rows of text, in the types of the source's first rows."""

    def __init__(self, source: ListedText, file: int, syntax: Syntax, rows: _Rows) -> None:
        self._source, self._file, self._url = source, file, source.files[file].url
        self._syntax, self._found = syntax, rows
        self.number, self.rows, self.has_origins = rows.number, len(rows.starts), rows.before is not None

    def read(self, rows: Ints, columns: Sequence[str]) -> Table:
        starts, lengths = self._found.starts[rows], (self._found.stops - self._found.starts)[rows]
        bounds = cumulative(lengths)
        text = np.empty(bounds[-1], np.uint8)
        gather((self._found.text,), np.zeros_like(starts), starts, lengths, text)
        try:
            return self._decode(
                lambda types: self._syntax.decode(text, bounds, {name: types[name] for name in columns})
            )
        except BadTextRow as bad:
            raise RowError(f"Cannot read {self._line_of(int(starts[bad.item]))}: {bad}. Mend the line.") from None

    def _decode(self, decode: Callable[[Mapping[str, str]], Table]) -> Table:
        return decode(self._source.types)

    def origins(self, rows: Ints) -> tuple[Sequence[str | None], Ints]:
        return [self._url] * len(rows), self._before.rows + rows

    def place(self, row: int) -> str | None:
        return self._line_of(int(self._found.starts[row])) if self._is_far_in else None

    @property
    def _is_far_in(self) -> bool:
        return self._found.before is None and self._found.offset > QUICK_TO_COUNT

    @cached_property
    def _before(self) -> _Before:
        return self._found.before or self._source.count_before(self._file, self._found.offset)

    def _line_of(self, start: int) -> str:
        if self._is_far_in:
            return f"the line at byte {self._found.offset + start} of {self._url}"
        return f"line {self._before.lines + count_lines(self._found.text, start) + 1} of {self._url}"

    def _refusal(self, fault: BadText) -> DataError:
        return DataError(f"Cannot read {self._line_of(max(fault.offset, 0))}: {fault}.")


class _JsonGroup(TextGroup):
    """Keys may come and go, and hold other values than at first. Where they do, the group's own rows tell the types."""

    @cached_property
    def _types(self) -> dict[str, str]:
        source, found = self._source, self._found
        inference = JsonInference(may_hold_rows=False, known=source.kinds)
        try:
            inference.add(FoundRows(found.text, found.starts, found.stops, len(found.text)))
        except BadText as fault:
            raise self._refusal(fault) from None
        types = {name: json_type(kinds) for name, kinds in inference.finish().items()}
        if source.chosen is not None:
            return {name: types.get(name, "object") for name in source.types}
        if new := [name for name, kind in types.items() if kind.startswith("list") and name not in source.types]:
            raise DataError(
                f"{self._url} has lists of numbers under {listed(new)}, which the first rows of {source.first_url} "
                "lack, so packs would leave them out. Choose the columns with fl.open(..., columns=)."
            )
        return types

    @property
    def columns(self) -> Sequence[str] | None:  # type: ignore[override]
        return list(self._types if self._source.chosen is None else self._source.types)

    def _decode(self, decode: Callable[[Mapping[str, str]], Table]) -> Table:
        first = self._source.types
        if self._source.chosen is not None and all(self._source.kinds.get(name) for name in first):
            with contextlib.suppress(BadTextRow):  # the first rows' types nearly always hold, which saves a parse
                return decode(first)
        return decode(self._types)


class _TableGroup(TextGroup):
    """A table's files must all have the columns that are read, and numbers must stay numbers."""

    _syntax: Delimited

    @cached_property
    def _types(self) -> dict[str, str]:
        source, inference = self._source, self._syntax.inference()
        try:
            inference.add(self._syntax.whole_rows(self._found.text + b"\n"))
        except BadText as fault:
            raise self._refusal(fault) from None
        kinds = inference.kinds()
        if odd := [name for name in source.types if name not in self._syntax.column_names()] or [
            name for name in kinds if source.chosen is None and name not in source.types
        ]:
            raise DataError(
                f"Only one of {source.first_url} and {self._url} has the column {odd[0]!r}. Open the files separately, "
                "or choose other columns with columns=."
            )
        return {
            name: kind if name in source.given_types else later_table_type(self._url, name, kind, kinds.get(name, 0))
            for name, kind in source.types.items()
        }

    def _decode(self, decode: Callable[[Mapping[str, str]], Table]) -> Table:
        return decode(self._types)


_KINDS_OF_GROUP: dict[str, type[TextGroup]] = {
    "jsonl": _JsonGroup,
    "csv": _TableGroup,
    "tsv": _TableGroup,
    "text": TextGroup,
}
