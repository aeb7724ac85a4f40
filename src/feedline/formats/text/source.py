"""Text files as a source: the openers of the four formats, the read, and the types that all files decide together."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from feedline._checks import check_int, columns_among, listed, one_of
from feedline.errors import ConfigError, DataError, RowError
from feedline.formats.columns import Table, merge
from feedline.formats.source import Shape, Source, common_path, spread
from feedline.formats.text.blocks import TextBlocks
from feedline.formats.text.csv import TableOptions
from feedline.formats.text.index import TextIndex, TextOptions, indexes_of
from feedline.formats.text.json import detect_json
from feedline.formats.text.stream import known_encoding
from feedline.formats.text.syntax import (
    BOOL,
    FLOAT,
    INT,
    ITEM_SHIFT,
    LIST,
    NAN_WORD,
    NULL_WORD,
    NUMBERS,
    OBJECT,
    TEXT,
    WIDE_INT,
    BadTextRow,
    Lines,
    MovedRow,
    Syntax,
)
from feedline.native import Ints
from feedline.order.grouping import groups
from feedline.order.keys import digest
from feedline.order.layout import Layout, cumulative
from feedline.storage.blocks import FetchedBlocks
from feedline.storage.cache import Cache
from feedline.storage.faults import explained, file_changed
from feedline.storage.listing import StoredFile

_PROBED_BLOCKS = 6

Columns = str | Iterable[str] | None
KindsByFile = Sequence[tuple[str, Mapping[str, int]]]
"""Each file's URL, and the kinds of value in each of its columns."""

_REMEDY = "Open the files separately, or choose other columns with columns="


def open_jsonl(
    files: Sequence[StoredFile], columns: Columns, cache: Cache | None, *, encoding: str = "utf-8"
) -> TextSource:
    return _opened(files, columns, cache, TextOptions("jsonl", known_encoding(encoding), detect_json), json_types)


def open_lines(
    files: Sequence[StoredFile],
    columns: Columns,
    cache: Cache | None,
    *,
    encoding: str = "utf-8",
    keep_blank_lines: bool = False,
) -> TextSource:
    syntax = Lines(bool(one_of("keep_blank_lines", keep_blank_lines, (False, True))))
    settings = TextOptions("text", known_encoding(encoding), lambda head: (syntax, 0), str(syntax.keep_blank))
    return _opened(files, columns, cache, settings, json_types)


def _table_opener(format: str, default_delimiter: str) -> Callable[..., TextSource]:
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
    ) -> TextSource:
        is_quoted = bool(one_of("quoted", quoted, (True, False)))
        skipped = check_int("skip_lines", skip_lines)
        options = TableOptions(ord(default_delimiter), _delimiter(delimiter), _names(names), skipped, is_quoted)
        settings = TextOptions(format, known_encoding(encoding), options.detect, str(tuple(options)))
        return _opened(files, columns, cache, settings, partial(table_types, dtypes=_dtypes(dtypes)))

    return open_table


open_csv = _table_opener("csv", ",")
open_tsv = _table_opener("tsv", "\t")


def _opened(
    files: Sequence[StoredFile],
    columns: Columns,
    cache: Cache | None,
    settings: TextOptions,
    types_of: Callable[[KindsByFile, Columns], dict[str, str]],
) -> TextSource:
    indexes = indexes_of(files, settings, cache)
    if not any(index.kinds for index in indexes):
        others = f", nor have the other {len(files) - 1:,} files" if len(files) > 1 else ""
        raise DataError(f"{files[0].url} has no columns{others}. If it is empty, check that the writer finished.")
    types = types_of([(file.url, index.kinds) for file, index in zip(files, indexes, strict=True)], columns)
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
        self.format, self.columns, self._types, self._cache = settings.format, tuple(types), types, cache
        self.name, self.files = common_path(file.url for file in files), files
        self._identity = digest(*map(settings.key, files), str(sorted(types.items())), size=16)
        files = [file for file, index in zip(files, indexes, strict=True) if index.blocks]
        indexes = [index for index in indexes if index.blocks]
        self._urls, self._blocks = [file.url for file in files], TextBlocks(files, indexes, settings, cache)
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
            return syntax.decode(text, cumulative(lengths), {name: self._types[name] for name in columns})
        except BadTextRow as bad:
            raise self._explained(bad, int(blocks[bad.item]), int(rows[bad.item]), int(starts[bad.item])) from None

    def _explained(self, bad: BadTextRow, block: int, row: int, start: int) -> DataError:
        url = self._urls[self._blocks.file_of_block[block]]
        if isinstance(bad, MovedRow):
            return explained(file_changed(url), row)
        line = self._blocks.line_at(block, start)
        return RowError(
            f"Cannot read row {row}, on line {line} of {url}: {bad}. Mend the line, or pass on_error='mask' to the "
            "loader to train without it."
        )

    def origins(self, rows: Ints) -> tuple[Sequence[str | None], Ints]:
        blocks, rows = self._blocks.locate(rows)
        return [self._urls[file] for file in self._blocks.file_of_block[blocks].tolist()], rows

    def fingerprint(self) -> list[str | None]:
        return list(self._probes)

    def checksum(self) -> str:
        return self._checksum

    def shapes(self) -> set[Shape]:
        arrays = {name: kind for name, kind in self._types.items() if kind not in ("str", "object")}
        return {(name, None if kind.startswith("list") else ()) for name, kind in arrays.items()}

    def schema(self) -> list[str]:
        return sorted(f"{name}: {kind}" for name, kind in self._types.items())

    def cache_key(self) -> str:
        return self._identity

    def fetched_blocks(self) -> FetchedBlocks | None:
        return self._blocks.fetched_blocks()

    def largest_rows(self) -> int:
        """Returns the mean row of the block with the largest."""
        return int((self._blocks.sizes // self._blocks.rows).max(initial=0))


# The types of the columns


def json_types(files: KindsByFile, columns: Columns) -> dict[str, str]:
    """Returns the type of each column of JSON files.

    Keys may come and go. Files conflict if they share no key, or no kind of value under one.
    """
    files = [(url, kinds) for url, kinds in files if kinds]
    for url, kinds in files[1:]:
        if not kinds.keys() & files[0][1].keys():
            raise DataError(
                f"{url} has the keys {listed(kinds)}, and {files[0][0]} has {listed(files[0][1])}, so they are not "
                "parts of one dataset. Name the files that you want, with a pattern or a list."
            )
    merged = _merged(files, columns)
    for name in merged:
        _refuse_conflict(name, [(url, _families(kinds.get(name, 0))) for url, kinds in files])
    return {name: _json_type(kinds) for name, kinds in merged.items()}


def table_types(files: KindsByFile, columns: Columns, dtypes: Mapping[str, str]) -> dict[str, str]:
    """Returns the type of each column of CSV or TSV files.

    Every file must have every column that is read, in any order.
    """
    files = [(url, kinds) for url, kinds in files if kinds]
    merged = _merged(files, columns)
    for url, kinds in files:
        if missing := [name for name in merged if name not in kinds]:
            other = next(other for other, held in files if missing[0] in held)
            raise DataError(
                f"{url} has no column {missing[0]!r}, which {other} has. It has {listed(kinds)}. {_REMEDY}."
            )
    if dtypes:
        columns_among(dtypes, list(_merged(files, None)))
    return {name: dtypes.get(name) or _table_type(kinds) for name, kinds in merged.items()}


def _merged(files: KindsByFile, columns: Columns) -> dict[str, int]:
    merged: dict[str, int] = {}
    for _, kinds in files:
        for name, flags in kinds.items():
            merged[name] = merged.get(name, 0) | flags
    return merged if columns is None else {name: merged[name] for name in columns_among(columns, list(merged))}


def _refuse_conflict(name: str, held: list[tuple[str, set[str]]]) -> None:
    distinct = {frozenset(found): url for url, found in reversed(held) if found}
    for one, url in distinct.items():
        for other, other_url in distinct.items():
            if not one & other:
                raise DataError(
                    f"Column {name!r} holds {' and '.join(sorted(one))} in {url}, but {' and '.join(sorted(other))} "
                    f"in {other_url}. {_REMEDY}."
                )


def _json_type(kinds: int) -> str:
    items, own = divmod(kinds, 1 << ITEM_SHIFT)
    if own == LIST and (item := _number_type(items or INT)):
        return f"list<{item}>"
    return _number_type(kinds) or ("str" if kinds == TEXT else "object")


def _table_type(kinds: int) -> str:
    if kinds & NAN_WORD and kinds & NUMBERS:
        kinds = kinds & ~NAN_WORD | FLOAT
    return _number_type(kinds & ~NULL_WORD) or "str"


def _number_type(kinds: int) -> str | None:
    """Returns the dtype that holds every value exactly, if there is one."""
    for name, held in (("bool", BOOL), ("int64", INT | WIDE_INT), ("float64", INT | FLOAT)):
        if kinds and not kinds & ~held:
            return name
    return None


def _families(kinds: int) -> set[str]:
    names = {BOOL: "booleans", NUMBERS: "numbers", TEXT: "strings", OBJECT: "objects", LIST: "lists"}
    return {name for flags, name in names.items() if kinds & flags}
