"""Which MDS encoding holds a column without loss.

A column is described by the set of the kinds of its values. The encoding is a function of that set, and sets are
joined by union, so it is the same in whatever order the parts of a dataset are seen.
"""

import functools
from collections.abc import Mapping, Set
from decimal import Decimal
from typing import Any

import numpy as np

from feedline.formats.columns import Dense, RowProblem, Values, Vectors
from feedline.formats.mds.rows import DTYPES
from feedline.writing.format import Kinds
from feedline.writing.mds.objects import PNG_MODES, TEXT_IN_JSON, is_json, non_json_values
from feedline.writing.values import Plain, array_in, is_image

# A kind is one of these, a type's name, "array of DTYPE" or "shape 3,224,224". Errors and warnings quote them.
_NULL, _TEXTUAL, _NESTED, _EMPTY, _LISTED = "null", "date, time or id", "list or dict", "empty list", "list"
_HUGE, _INEXACT = "huge int", "int beyond 2^53"
_IMAGE, _PALETTE, _ODD_IMAGE, _LONE = "image", "palette image", "image that PNG cannot hold", "lone image"
_ANY_SHAPE = "shape *"
_NUMBERS = {"int", _HUGE, _INEXACT, *(dtype.name for dtype in DTYPES.values())}
_IMAGES = {_IMAGE, _PALETTE, _ODD_IMAGE}
_OBJECT = "object of type "


def kinds_in(column: Plain) -> Kinds:
    if isinstance(column, Vectors):
        return frozenset({f"array of {column.values.dtype.name}", _ANY_SHAPE})
    if isinstance(column, Dense):
        return _of_stack(column.values, column.python_numbers is not False)
    if (types := set(map(type, column.values))) <= {str, bytes}:
        return frozenset(kind.__name__ for kind in types)
    if dict in types and types <= {dict, type(None)} and is_json(column.values):
        return frozenset(_NESTED if kind is dict else _NULL for kind in types)
    return joined(*{frozenset(_of_value(value)) for value in column.values})


def joined(*sets: Set[str]) -> Kinds:
    """Their union, in which unequal shapes count as any shape."""
    kinds: Kinds = frozenset().union(*sets)
    shapes = {kind for kind in kinds if kind.startswith("shape ")}
    return kinds - shapes | {_ANY_SHAPE} if len(shapes) > 1 else kinds


def _of_stack(values: np.ndarray, is_python: bool = False) -> Kinds:
    if values.ndim > 1:
        shape = f"shape {','.join(map(str, values.shape[1:]))}" if values.size else _ANY_SHAPE
        return frozenset({f"array of {values.dtype.name}", shape})
    name = "int" if is_python and values.dtype == np.int64 else values.dtype.name
    is_inexact = values.dtype.kind in "iu" and max(int(values.max()), -int(values.min())) > 2**53
    return frozenset({name, _INEXACT} if is_inexact else {name})


def _of_value(value: Any) -> Set[str]:
    if value is None:
        return {_NULL}
    for kind, name in ((str, "str"), (bytes | bytearray, "bytes"), (bool, "bool"), (float, "float64")):
        if isinstance(value, kind):
            return {name}
    if isinstance(value, int):
        return {"int"} if abs(value) <= 2**53 else {"int" if -(2**63) <= value < 2**63 else _HUGE, _INEXACT}
    if isinstance(value, TEXT_IN_JSON):
        return {"decimal" if isinstance(value, Decimal) else _TEXTUAL}
    if is_image(value):
        return {_of_image(value), _LONE}
    is_list = isinstance(value, list | tuple)
    if is_list and all(map(is_image, value)):
        return {*map(_of_image, value), _LISTED} if value else {_EMPTY}
    if (array := array_in(value)) is not None:
        return joined(_of_stack(array[None]), {_ANY_SHAPE} if is_list else set())
    leaves = set(map(_of_leaf, non_json_values(value)))
    return leaves | {_NESTED} if is_list or isinstance(value, Mapping) or hasattr(value, "tolist") else leaves


def _of_image(image: Any) -> str:
    return _PALETTE if image.mode == "P" else _IMAGE if image.mode in PNG_MODES else _ODD_IMAGE


def _of_leaf(value: Any) -> str:
    if isinstance(value, TEXT_IN_JSON):
        return _TEXTUAL
    return _OBJECT + ("dict, with keys that are not strings" if isinstance(value, Mapping) else type(value).__name__)


@functools.lru_cache(1024)
def encoding_for(kinds: Kinds) -> str | None:
    """None if only a pickle could hold them all."""
    if any(kind.startswith(_OBJECT) for kind in kinds):
        return None
    if "bytes" in kinds:
        return "bytes" if len(kinds) == 1 else None
    if kinds & _IMAGES:
        return _for_images(kinds)
    if kinds <= _NUMBERS:
        return _for_numbers(kinds)
    if kinds <= {"str", _TEXTUAL}:
        return "str"
    if kinds == {"decimal"}:
        return "str_decimal"
    arrays = {kind for kind in kinds if kind.startswith(("array of ", "shape "))}
    return _for_arrays(kinds) if arrays and kinds <= arrays | {_EMPTY} else "json"


def _for_images(kinds: Kinds) -> str | None:
    if kinds >= {_PALETTE, _ODD_IMAGE}:  # raw pixels keep no palette
        return None
    encoding = "pil" if _ODD_IMAGE in kinds else "png"
    if kinds <= _IMAGES | {_LONE}:
        return encoding
    return f"list[{encoding}]" if kinds <= _IMAGES | {_LISTED, _EMPTY} else None


def _for_numbers(kinds: Kinds) -> str:
    dtypes = [np.dtype("int64" if kind in ("int", _HUGE) else kind) for kind in kinds - {_INEXACT}]
    common: np.dtype = np.result_type(*dtypes)
    if any(dtype.kind == "f" for dtype in dtypes):
        return "json" if _INEXACT in kinds else common.name
    if _HUGE in kinds or common.kind == "f":
        return "str_int"
    return "int" if "int" in kinds else common.name


def _for_arrays(kinds: Kinds) -> str:
    names = [kind.removeprefix("array of ") for kind in kinds if kind.startswith("array of ")]
    dtypes = [np.dtype("uint8" if name == "bool" else name) for name in names]
    common: np.dtype = np.result_type(*dtypes)
    if common.kind == "f" and any(dtype.kind != "f" for dtype in dtypes):
        return "ndarray"  # each row has its own dtype
    shape = next(kind for kind in kinds if kind.startswith("shape "))
    if shape == _ANY_SHAPE or _EMPTY in kinds:
        return f"ndarray:{common.name}"
    return f"ndarray:{common.name}:{shape.removeprefix('shape ')}"


def change_of_type(kinds: Kinds) -> str | None:
    """How values would come back as another type, in words."""
    encoding = encoding_for(kinds)
    if encoding == "json" and any(kind in _NUMBERS or kind.startswith("array of ") for kind in kinds):
        return f"has {_in_words(kinds)}, which only json holds together. Its batches will be lists, not arrays"
    if encoding and (_TEXTUAL in kinds or ("decimal" in kinds and encoding == "json")):
        return "has dates, times, ids or decimals, which MDS has no type for here. They are written as text"
    if encoding and "array of bool" in kinds:
        return "has arrays of booleans, which MDS has no type for. They are written as 0 and 1"
    return None


def no_encoding_problem(name: str, column: Plain, known: Kinds) -> RowProblem:
    """For the first row that leaves the column with no encoding."""
    row, kinds = 0, joined(known, kinds_in(column))
    if isinstance(column, Values):
        kinds = known
        for row, value in enumerate(column.values):  # noqa: B007
            kinds = joined(kinds, _of_value(value))
            if encoding_for(kinds) is None:
                break
    return RowProblem(
        row,
        f"with this row the column has {_in_words(kinds)}, and no encoding of MDS holds that. Change or fill such "
        f"values with ds.map, filter their rows out, leave the column out, or pickle it: encodings={{{name!r}: 'pkl'}}",
    )


def _in_words(kinds: Kinds) -> str:
    shown = sorted(kind for kind in kinds - {_LONE} if not kind.startswith("shape "))
    return f"values of the kind{'s' * (len(shown) > 1)} {' and '.join(map(repr, shown))}"
