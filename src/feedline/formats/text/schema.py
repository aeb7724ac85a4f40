"""The columns of a dataset of text files, and their types, which all rows of all files decide."""

from collections.abc import Iterable, Mapping, Sequence

from feedline._checks import columns_among, listed
from feedline.errors import DataError
from feedline.formats.text.kinds import (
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
)

Columns = str | Iterable[str] | None
Surveyed = Sequence[tuple[str, Mapping[str, int]]]
"""Each file's URL, and the kinds of value in each of its columns."""

_REMEDY = "Open the files separately, or choose other columns with columns="


def json_types(files: Surveyed, columns: Columns) -> dict[str, str]:
    """Keys may come and go. Files conflict if they share no key, or no kind of value under one."""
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


def table_types(files: Surveyed, columns: Columns, dtypes: Mapping[str, str]) -> dict[str, str]:
    """Every file must have every column that is read, in any order."""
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


def _merged(files: Surveyed, columns: Columns) -> dict[str, int]:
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
    """The dtype that holds every value exactly, if there is one."""
    for name, held in (("bool", BOOL), ("int64", INT | WIDE_INT), ("float64", INT | FLOAT)):
        if kinds and not kinds & ~held:
            return name
    return None


def _families(kinds: int) -> set[str]:
    names = {BOOL: "booleans", NUMBERS: "numbers", TEXT: "strings", OBJECT: "objects", LIST: "lists"}
    return {name for flags, name in names.items() if kinds & flags}
