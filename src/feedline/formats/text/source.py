"""Text files as a source: the openers of the four formats, and the read."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from feedline._checks import check_int, listed, one_of
from feedline.errors import ConfigError, DataError, RowError
from feedline.formats.columns import Table, merge
from feedline.formats.source import Shape, Source, common_path, spread
from feedline.formats.text.blocks import TextBlocks
from feedline.formats.text.csv import TableOptions
from feedline.formats.text.groups import ListedText, no_columns
from feedline.formats.text.index import TextIndex, TextOptions, indexes_of
from feedline.formats.text.json import JsonField, detect_json
from feedline.formats.text.stream import known_encoding
from feedline.formats.text.syntax import (
    BadTextRow,
    Lines,
    MovedRow,
    Syntax,
)
from feedline.formats.text.types import Columns, Indexes, json_types, schema_of, shapes_of, table_types
from feedline.native import Ints
from feedline.order.grouping import groups
from feedline.order.keys import digest
from feedline.order.layout import Layout, cumulative
from feedline.storage.blocks import FetchedBlocks
from feedline.storage.cache import Cache
from feedline.storage.faults import explained, file_changed
from feedline.storage.listing import StoredFile

_PROBED_BLOCKS = 6


def open_jsonl(
    files: Sequence[StoredFile],
    columns: Columns,
    cache: Cache | None,
    *,
    encoding: str = "utf-8",
    field: str | bool | None = None,
) -> ListedText:
    settings = TextOptions("jsonl", known_encoding(encoding), detect_json)
    if isinstance(field, str):
        syntax = JsonField(in_array=False, field=field)
        settings = settings._replace(detect=partial(_known_syntax, syntax), options=ascii(field))
    elif field is not None and field is not False:
        raise ConfigError(f"field must be the key that holds the rows, such as 'data', or False, not {field!r}.")
    types_of = partial(json_types, may_need_field=field is None)
    indexed = partial(_indexed, cache, settings, types_of)
    return ListedText(files, columns, cache, settings, partial(types_of, has_more_files=len(files) > 1), indexed)


def open_lines(
    files: Sequence[StoredFile],
    columns: Columns,
    cache: Cache | None,
    *,
    encoding: str = "utf-8",
    keep_blank_lines: bool = False,
) -> ListedText:
    syntax = Lines(bool(one_of("keep_blank_lines", keep_blank_lines, (False, True))))
    settings = TextOptions("text", known_encoding(encoding), partial(_known_syntax, syntax), str(syntax.keep_blank))
    return ListedText(files, columns, cache, settings, json_types, partial(_indexed, cache, settings, json_types))


def _table_opener(format: str, default_delimiter: str) -> Callable[..., ListedText]:
    def open_table(
        files: Sequence[StoredFile],
        columns: Columns,
        cache: Cache | None,
        *,
        encoding: str = "utf-8",
        delimiter: str | None = None,
        quoted: bool = True,
        skip_lines: int = 0,
        names: Sequence[str] | None = None,
        dtypes: Mapping[str, Any] | None = None,
        decimal: str | None = None,
    ) -> ListedText:
        is_quoted = bool(one_of("quoted", quoted, (True, False)))
        skipped = check_int("skip_lines", skip_lines)
        options = TableOptions(ord(default_delimiter), _delimiter(delimiter), _names(names), skipped, is_quoted)
        settings = TextOptions(format, known_encoding(encoding), options.detect, str(tuple(options)))
        one_of("decimal", decimal, (None, ","))
        given = _dtypes(dtypes)
        types_of = partial(table_types, dtypes=given, decimal=decimal)
        indexed = partial(_indexed, cache, settings, types_of)
        return ListedText(files, columns, cache, settings, types_of, indexed, given)

    return open_table


open_csv = _table_opener("csv", ",")
open_tsv = _table_opener("tsv", "\t")


def _known_syntax(syntax: Syntax, head: bytes) -> tuple[Syntax, int]:
    return syntax, 0


def _indexed(
    cache: Cache | None,
    settings: TextOptions,
    types_of: Callable[[Indexes, Columns], dict[str, str]],
    files: Sequence[StoredFile],
    columns: Columns,
) -> TextSource:
    indexes = indexes_of(files, settings, cache)
    if not any(index.kinds for index in indexes):
        raise no_columns(files)
    types = types_of({file.url: index for file, index in zip(files, indexes, strict=True) if index.kinds}, columns)
    return TextSource(files, indexes, types, settings, cache)


def _delimiter(given: Any) -> int | None:
    if given is None:
        return None
    if not (isinstance(given, str) and len(given) == 1 and given.isascii()) or given in '"\r\n\0':
        raise ConfigError(f"delimiter must be one ASCII character, such as ';' or '\\t', not {given!r}.")
    return ord(given)


def _names(given: Any) -> tuple[str, ...] | None:
    if given is None:
        return None
    is_list = isinstance(given, list | tuple) and given and all(isinstance(name, str) and name for name in given)
    if not is_list or len(set(given)) < len(given):
        raise ConfigError(f"names must be a list with a different name for each column, not {given!r}.")
    return tuple(given)


def _dtypes(given: Any) -> dict[str, str]:
    if not isinstance(given, Mapping | None):
        raise ConfigError(f"dtypes must be a dict such as {{'zip': 'str'}}, not {given!r}.")
    choices = {np.dtype(name): name for name in ("str", "int64", "float64")}
    dtypes = {}
    for name, dtype in (given or {}).items():
        try:
            dtypes[name] = choices[np.dtype(dtype or "void")]  # NumPy takes None for float64
        except (TypeError, ValueError, KeyError):
            raise ConfigError(f"dtypes[{name!r}] must be one of {listed(choices.values())}, not {dtype!r}.") from None
    return dtypes


# The source


class TextSource(Source):
    """Indexed text files, whose rows are parsed each time that they are read."""

    def __init__(
        self,
        files: Sequence[StoredFile],
        indexes: Sequence[TextIndex],
        types: Mapping[str, str],
        settings: TextOptions,
        cache: Cache | None,
    ) -> None:
        self.format, self.columns, self.types, self._cache = settings.format, tuple(types), types, cache
        self.name, self.files = common_path(file.url for file in files), files
        self._identity = digest(*map(settings.key, files), str(sorted(types.items())), size=16)
        files = [file for file, index in zip(files, indexes, strict=True) if index.blocks]
        indexes = [index for index in indexes if index.blocks]
        self._urls, self._blocks = [file.url for file in files], TextBlocks(files, indexes, settings, cache)
        self._uneven = {file.url for file, index in zip(files, indexes, strict=True) if index.refusal}
        self.layout = Layout(self._blocks.rows)
        digests = [block.digest for index in indexes for block in index.blocks]
        self._probes = [digests[block] for block in spread(len(digests), _PROBED_BLOCKS)]
        self._checksum = digest(np.array([index.checksum for index in indexes], "<u4"))
        # Rows are decoded together if their files are written alike, and are all plain or all packed.
        numbers: dict[tuple[Syntax, bool], int] = {}
        of_file = [numbers.setdefault((index.syntax, index.text_start is None), len(numbers)) for index in indexes]
        self._group_of_block = np.array(of_file, np.int64)[self._blocks.file_of_block]
        self._syntax_of_group = [syntax for syntax, _ in numbers]

    def read(self, rows: Ints, columns: Sequence[str]) -> Table:
        blocks, rows = self._blocks.locate(rows)
        if len(self._syntax_of_group) == 1:
            return self._read_alike(blocks, rows, columns)
        places = [items for _, items in groups(self._group_of_block[blocks])]
        return merge([self._read_alike(blocks[items], rows[items], columns) for items in places], places)

    def _read_alike(self, blocks: Ints, rows: Ints, columns: Sequence[str]) -> Table:
        if not columns:
            return {}
        starts, lengths = self._blocks.spans(blocks, rows)
        text = self._blocks.text(blocks, starts, lengths, rows)
        syntax = self._syntax_of_group[int(self._group_of_block[blocks[0]])]
        try:
            return syntax.decode(text, cumulative(lengths), {name: self.types[name] for name in columns})
        except BadTextRow as bad:
            raise self._explained(bad, int(blocks[bad.item]), int(rows[bad.item]), int(starts[bad.item])) from None

    def _explained(self, bad: BadTextRow, block: int, row: int, start: int) -> DataError:
        url = self._urls[self._blocks.file_of_block[block]]
        if isinstance(bad, MovedRow) and url not in self._uneven:
            return explained(file_changed(url), row)
        line = self._blocks.line_at(block, start)
        return RowError(f"Cannot read row {row}, on line {line} of {url}: {bad}. Mend the line.")

    def origins(self, rows: Ints) -> tuple[Sequence[str | None], Ints]:
        blocks, rows = self._blocks.locate(rows)
        return [self._urls[file] for file in self._blocks.file_of_block[blocks].tolist()], rows

    def fingerprint(self) -> list[str | None]:
        return list(self._probes)

    def checksum(self) -> str:
        return self._checksum

    def shapes(self) -> set[Shape]:
        return shapes_of(self.types)

    def schema(self) -> list[str]:
        return schema_of(self.types)

    def cache_key(self) -> str:
        return self._identity

    def fetched_blocks(self) -> FetchedBlocks | None:
        return self._blocks.fetched_blocks()

    def largest_rows(self) -> int:
        """Returns the mean row of the block with the largest."""
        return int((self._blocks.sizes // self._blocks.rows).max(initial=0))
