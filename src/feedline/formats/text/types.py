"""The types of the columns of text files, which all files decide together."""

import re
from collections.abc import Iterable, Mapping

from feedline._checks import columns_among, listed
from feedline.errors import DataError
from feedline.formats.registry import suffix_of
from feedline.formats.source import Shape
from feedline.formats.text.csv import COMMA_FLOAT, WRITTEN_NUMBERS, Delimited
from feedline.formats.text.index import TextIndex
from feedline.formats.text.syntax import (
    BOOL,
    DECIMAL_COMMA,
    DOUBTFUL_COMMA,
    ERROR_WORD,
    FLOAT,
    GROUPED,
    INT,
    ITEM_SHIFT,
    LIST,
    NAN_WORD,
    NULL_WORD,
    NUMBERS,
    OBJECT,
    ODD_WORD,
    ONLY_ROW,
    POWER,
    RECORDS,
    TEXT,
    WIDE_INT,
)

Columns = str | Iterable[str] | None
Indexes = Mapping[str, TextIndex]
"""By URL, for the files that have any columns."""

_KINDS_WITH_COMMAS = (DECIMAL_COMMA, DOUBTFUL_COMMA)
_COMMAS = sum(_KINDS_WITH_COMMAS)
_DOUBTFUL_POINT = re.compile(r"' *[-+]?[1-9]\d{0,2}\.\d{3} *'")  # as an example is quoted
_REMEDY = "Open the files separately, or choose other columns with columns="


def json_types(
    files: Indexes, columns: Columns, may_need_field: bool = False, has_more_files: bool = False
) -> dict[str, str]:
    """Returns the type of each column of JSON files.

    Keys may come and go. Files conflict if they share no key, or no kind of value under one.
    """
    first_url, first = next(iter(files.items()))
    for url, index in files.items():
        if may_need_field and suffix_of(url) not in (".jsonl", ".ndjson"):
            _refuse_rows_in_one_object(url, index.kinds, is_only_file=len(files) == 1 and not has_more_files)
        if not index.kinds.keys() & first.kinds.keys():
            raise DataError(
                f"{url} has the keys {listed(index.kinds)}, and {first_url} has {listed(first.kinds)}, so they are not "
                "parts of one dataset. Name the files that you want, with a pattern or a list."
            )
    merged = _merged(files, columns)
    for name in merged:
        _refuse_conflict(name, [(url, _families(index.kinds.get(name, 0))) for url, index in files.items()])
    return {name: json_type(kinds) for name, kinds in merged.items()}


def _refuse_rows_in_one_object(url: str, kinds: Mapping[str, int], is_only_file: bool) -> None:
    """Raises a DataError if a file is one object that seems to hold the rows, and not to be one."""
    if keys := [key for key, flags in kinds.items() if flags & RECORDS]:
        raise DataError(
            f"{url} is one JSON object, with a list of objects under {listed(keys)}. If those are the rows, pass "
            f"field={keys[0]!r}. To read the whole object as one row, pass field=False."
        )
    if is_only_file and all(flags & ONLY_ROW for flags in kinds.values()):
        has_only_objects = all(flags & OBJECT for flags in kinds.values())  # as pandas writes a table by default
        has_columns = len(kinds) > 1 and all(flags & LIST for flags in kinds.values())
        has_texts = any(flags >> ITEM_SHIFT & TEXT for flags in kinds.values())
        if has_only_objects or (has_columns and has_texts) or kinds.get("data", 0) & LIST:
            raise DataError(
                f"{url} is one JSON object, which seems to hold a whole table under {listed(kinds, 5)}. Write an "
                "object for each row, as pandas does with orient='records'. To read it as one row, pass field=False."
            )


def table_types(files: Indexes, columns: Columns, dtypes: Mapping[str, str], decimal: str | None) -> dict[str, str]:
    """Returns the type of each column of CSV or TSV files.

    Every file must have every column that is read, in any order.
    """
    merged, every = _merged(files, columns), _merged(files, None)
    for url, index in files.items():
        if missing := [name for name in merged if name not in index.kinds]:
            other = next(other for other, held in files.items() if missing[0] in held.kinds)
            raise DataError(
                f"{url} has no column {missing[0]!r}, which {other} has. It has {listed(index.kinds)}. {_REMEDY}."
            )
    if dtypes:
        columns_among(dtypes, list(every))
    # Spreadsheets separate fields with semicolons where the comma is the decimal mark.
    has_commas = any(kinds & DECIMAL_COMMA and not kinds & TEXT for kinds in every.values())
    with_commas = {url for url, index in files.items() if decimal or (has_commas and _has_semicolons(index))}
    return {name: _table_type(name, kinds, dtypes.get(name), files, with_commas) for name, kinds in merged.items()}


def later_table_type(url: str, name: str, first_type: str, kinds: int) -> str:
    """Returns a column's type in rows that hold `kinds`, where only the first rows were looked at before."""
    if first_type != "str" and (kinds & TEXT or (kinds & _COMMAS and first_type != COMMA_FLOAT)):
        raise DataError(
            f"Column {name!r} holds text in {url}, and {first_type} values in the first rows. To read it as text, pass "
            f"dtypes={{{name!r}: 'str'}}."
        )
    return "float64" if first_type == "int64" and kinds & (FLOAT | POWER | NAN_WORD) else first_type


def _has_semicolons(index: TextIndex) -> bool:
    return isinstance(index.syntax, Delimited) and index.syntax.dialect.delimiter == ord(";")


def _table_type(name: str, kinds: int, dtype: str | None, files: Indexes, with_commas: set[str]) -> str:
    """Returns a column's type, or refuses one that holds numbers but for cells that cannot be read as such.

    `with_commas` are the files whose decimal mark is the comma.
    """
    if dtype:
        may_have_commas = (url for url, index in files.items() if index.kinds[name] & (_COMMAS | TEXT))
        has_commas = dtype == "float64" and bool(urls := set(may_have_commas)) and urls <= with_commas
        return COMMA_FLOAT if has_commas else dtype
    if kinds & TEXT or (kinds & ODD_WORD and not _has_few_odd_words(name, files)):
        return "str"
    if kinds & WRITTEN_NUMBERS and not kinds & BOOL:
        for url, index in files.items():
            _refuse_doubtful_cells(url, name, index.cells[name].examples, url in with_commas)
        if kinds & (NAN_WORD | POWER | _COMMAS):
            dtype = _number_type(kinds & NUMBERS | FLOAT)
            return COMMA_FLOAT if dtype and kinds & _COMMAS else dtype or "str"
    return _number_type(kinds & ~NULL_WORD) or "str"


def _has_few_odd_words(name: str, files: Indexes) -> bool:
    """Returns whether words are so rare among a column's numbers that they must be mistakes."""
    numbers = sum(index.cells[name].numbers for index in files.values())
    return sum(index.cells[name].odd_words for index in files.values()) <= max(numbers / 100, min(numbers / 12, 5))


def _refuse_doubtful_cells(url: str, name: str, examples: Mapping[int, tuple[int, str]], has_commas: bool) -> None:
    """Raises a DataError for the first cell in a file's column of numbers that is not clearly a number."""
    as_float = f"dtypes={{{name!r}: 'float64'}}"
    not_a_number = f"is not a number. Mend the cell or remove its row, or pass {as_float} to make it a bad row"
    faults = {ERROR_WORD: not_a_number, ODD_WORD: not_a_number, GROUPED: "has marks between its thousands. Remove them"}
    if not has_commas:
        faults |= dict.fromkeys(_KINDS_WITH_COMMAS, "has a comma. If that is the decimal mark, pass decimal=','")
    elif FLOAT in examples and (
        _DOUBTFUL_POINT.fullmatch(examples[FLOAT][1]) or any(kind in examples for kind in _KINDS_WITH_COMMAS)
    ):
        faults[FLOAT] = f"has a point, among decimal commas. If that marks no thousands, pass {as_float}"
    if found := [(*examples[kind], fault) for kind, fault in faults.items() if kind in examples]:
        line, cell, fault = min(found)
        raise DataError(
            f"Cannot read line {line} of {url}: column {name!r} holds numbers, but {cell} {fault}. To read the column "
            f"as text, pass dtypes={{{name!r}: 'str'}}."
        )


def _merged(files: Indexes, columns: Columns) -> dict[str, int]:
    merged: dict[str, int] = {}
    for index in files.values():
        for name, flags in index.kinds.items():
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


def json_type(kinds: int) -> str:
    kinds &= ~(ONLY_ROW | RECORDS)
    items, own = divmod(kinds, 1 << ITEM_SHIFT)
    if own == LIST and (item := _number_type(items or INT)):
        return f"list<{item}>"
    return _number_type(kinds) or ("str" if kinds == TEXT else "object")


def _number_type(kinds: int) -> str | None:
    """Returns the dtype that holds every value exactly, if there is one."""
    for name, held in (("bool", BOOL), ("int64", INT | WIDE_INT), ("float64", INT | FLOAT)):
        if kinds and not kinds & ~held:
            return name
    return None


def _families(kinds: int) -> set[str]:
    names = {BOOL: "booleans", NUMBERS: "numbers", TEXT: "strings", OBJECT: "objects", LIST: "lists"}
    return {name for flags, name in names.items() if kinds & flags}


def shapes_of(types: Mapping[str, str]) -> set[Shape]:
    arrays = {name: kind for name, kind in types.items() if kind not in ("str", "object")}
    return {(name, None if kind.startswith("list") else ()) for name, kind in arrays.items()}


def schema_of(types: Mapping[str, str]) -> list[str]:
    """A column with decimal commas counts as strings here, since a state holds however those are read."""
    return sorted(f"{name}: {'str' if kind == COMMA_FLOAT else kind}" for name, kind in types.items())
