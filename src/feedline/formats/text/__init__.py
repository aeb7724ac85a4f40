"""JSON Lines, CSV, TSV and lines of text.

`index.py` scans each file once. `stream.py` gives it UTF-8, and the file's `Syntax` finds the rows and the kinds of
value in each column, from which `schema.py` settles the types. To read, `source.py` gets the rows' bytes from
`blocks.py`, and has the same `Syntax` decode them.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from feedline._checks import check_int, listed, one_of
from feedline.errors import ConfigError, DataError
from feedline.formats.text.csv_header import TableOptions
from feedline.formats.text.index import Settings, indexes_of
from feedline.formats.text.json_files import detect_json
from feedline.formats.text.lines import Lines
from feedline.formats.text.schema import Columns, Surveyed, json_types, table_types
from feedline.formats.text.source import TextSource
from feedline.formats.text.stream import known_encoding
from feedline.storage.cache import Cache
from feedline.storage.listing import StoredFile


def open_jsonl(
    files: Sequence[StoredFile], columns: Columns, cache: Cache | None, *, encoding: str = "utf-8"
) -> TextSource:
    return _opened(files, columns, cache, Settings("jsonl", known_encoding(encoding), detect_json), json_types)


def open_lines(
    files: Sequence[StoredFile],
    columns: Columns,
    cache: Cache | None,
    *,
    encoding: str = "utf-8",
    keep_blank_lines: bool = False,
) -> TextSource:
    syntax = Lines(bool(one_of("keep_blank_lines", keep_blank_lines, (False, True))))
    settings = Settings("text", known_encoding(encoding), lambda head: (syntax, 0), str(syntax.keep_blank))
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
        settings = Settings(format, known_encoding(encoding), options.detect, str(tuple(options)))
        return _opened(files, columns, cache, settings, partial(table_types, dtypes=_dtypes(dtypes)))

    return open_table


open_csv = _table_opener("csv", ",")
open_tsv = _table_opener("tsv", "\t")


def _opened(
    files: Sequence[StoredFile],
    columns: Columns,
    cache: Cache | None,
    settings: Settings,
    types_of: Callable[[Surveyed, Columns], dict[str, str]],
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
