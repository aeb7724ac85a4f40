"""Choosing the MDS encoding that holds a column without loss, and encoding the values that are Python objects.

A column is described by the set of the kinds of its values. The encoding is a function of that set, and sets are joined
by union, so it is the same in whatever order the parts of a dataset are seen.
"""

import contextlib
import datetime
import functools
import io
import json
import numbers
import pickle
import struct
import uuid
from collections.abc import Callable, Iterator, Mapping, Set
from decimal import Decimal
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from feedline.formats.columns import Dense, RowProblem, Values, Vectors
from feedline.formats.mds.rows import DTYPES
from feedline.formats.media import Encoded, ImageFile, Media, RawImage, is_image
from feedline.writing.format import Kinds, PlainColumn, array_in, described

# A kind is one of these, a type's name, "array of DTYPE" or "shape 3,224,224". Errors and warnings quote them.
_NULL, _TEXTUAL, _NESTED, _EMPTY, _LISTED = "null", "date, time or id", "list or dict", "empty list", "list"
_HUGE, _INEXACT = "huge int", "int beyond 2^53"
_IMAGE, _PALETTE, _ODD_IMAGE, _LONE = "image", "palette image", "image that PNG cannot hold", "lone image"
_JPEG_FILE, _OTHER_FILE = "JPEG file", "image file"
_ANY_SHAPE = "shape *"
_NUMBERS = {"int", _HUGE, _INEXACT, *(dtype.name for dtype in DTYPES.values())}
_IMAGES = {_IMAGE, _PALETTE, _ODD_IMAGE, _JPEG_FILE, _OTHER_FILE}
_OBJECT = "object of type "

_WRITTEN_AS_TEXT = (datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64, uuid.UUID)
_TEXT_IN_JSON = (*_WRITTEN_AS_TEXT, Decimal)
_PNG_MODES = ("1", "L", "LA", "P", "I;16", "RGB", "RGBA")

_PNG_LEVEL = 3  # higher ones take several times as long, and save little
_JSON_LEAVES = {str, int, float, bool, type(None)}
_DEEPEST = 16


def as_stored(column: Media) -> Values:
    """Returns a column's files undecoded: an `ImageFile` for an image, and bytes for all else."""

    def kept(file: Encoded) -> Any:
        if not isinstance(file, ImageFile):
            return file.stored()
        is_as_read = not isinstance(file, RawImage) and (not file.mode or file.mode == file.opened().mode)
        return file if is_as_read else file.decoded()

    return Values([column.row(row, kept) for row in range(len(column.values))], stackable=False)


def kinds_in(column: PlainColumn) -> Kinds:
    if isinstance(column, Vectors):
        return frozenset({f"array of {column.values.dtype.name}", _ANY_SHAPE})
    if isinstance(column, Dense):
        return _of_stack(column.values, column.python_numbers is not False)
    if (types := set(map(type, column.values))) <= {str, bytes}:
        return frozenset(kind.__name__ for kind in types)
    if dict in types and types <= {dict, type(None)} and _is_json(column.values):
        return frozenset(_NESTED if kind is dict else _NULL for kind in types)
    return merge_kinds(*{frozenset(_of_value(value)) for value in column.values})


def merge_kinds(*sets: Set[str]) -> Kinds:
    """Returns the union of some sets of kinds, in which unequal shapes count as any shape."""
    kinds: Kinds = frozenset().union(*sets)
    shapes = {kind for kind in kinds if kind.startswith("shape ")}
    return kinds - shapes | {_ANY_SHAPE} if len(shapes) > 1 else kinds


@functools.lru_cache(1024)
def encoding_for(kinds: Kinds) -> str | None:
    """Returns the encoding for values of these kinds, or None if only a pickle could hold them all."""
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


def change_of_type(kinds: Kinds) -> str | None:
    """Says in words how values of these kinds would be read back as another type, if they would."""
    encoding = encoding_for(kinds)
    if encoding == "json" and any(kind in _NUMBERS or kind.startswith("array of ") for kind in kinds):
        return f"has {_in_words(kinds)}, which only json holds together. Its batches will be lists, not arrays"
    if encoding and (_TEXTUAL in kinds or ("decimal" in kinds and encoding == "json")):
        return "has dates, times, ids or decimals, which MDS has no type for here. They are written as text"
    if encoding and "array of bool" in kinds:
        return "has arrays of booleans, which MDS has no type for. They are written as 0 and 1"
    return None


def no_encoding_problem(name: str, column: PlainColumn, known: Kinds) -> RowProblem:
    """Returns the problem to raise for the first row that leaves the column with no encoding."""
    row, kinds = 0, merge_kinds(known, kinds_in(column))
    if isinstance(column, Values):
        kinds = known
        for row, value in enumerate(column.values):  # noqa: B007
            kinds = merge_kinds(kinds, _of_value(value))
            if encoding_for(kinds) is None:
                break
    return RowProblem(
        row,
        f"with this row the column has {_in_words(kinds)}, and no encoding of MDS holds that. Change or fill such "
        f"values with ds.map, filter their rows out, leave the column out, or pickle it: encodings={{{name!r}: 'pkl'}}",
    )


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
    if isinstance(value, _TEXT_IN_JSON):
        return {"decimal" if isinstance(value, Decimal) else _TEXTUAL}
    if _is_picture(value):
        return {_of_image(value), _LONE}
    is_list = isinstance(value, list | tuple)
    if is_list and all(map(_is_picture, value)):
        return {*map(_of_image, value), _LISTED} if value else {_EMPTY}
    if (array := array_in(value)) is not None:
        return merge_kinds(_of_stack(array[None]), {_ANY_SHAPE} if is_list else set())
    leaves = set(map(_of_leaf, _non_json_values(value)))
    return leaves | {_NESTED} if is_list or isinstance(value, Mapping) or hasattr(value, "tolist") else leaves


def _is_picture(value: Any) -> bool:
    return isinstance(value, ImageFile) or is_image(value)


def _of_image(image: Any) -> str:
    if isinstance(image, ImageFile):
        return _JPEG_FILE if image.is_jpeg else _OTHER_FILE
    return _PALETTE if image.mode == "P" else _IMAGE if image.mode in _PNG_MODES else _ODD_IMAGE


def _of_leaf(value: Any) -> str:
    if isinstance(value, _TEXT_IN_JSON):
        return _TEXTUAL
    return _OBJECT + ("dict, with keys that are not strings" if isinstance(value, Mapping) else type(value).__name__)


def _for_images(kinds: Kinds) -> str | None:
    if kinds >= {_PALETTE, _ODD_IMAGE}:  # raw pixels keep no palette
        return None
    # Readers tell a file's format by its bytes, so both "jpeg" and "png" hold any file as it is.
    is_jpeg = _JPEG_FILE in kinds and not kinds & {_IMAGE, _PALETTE}
    encoding = "pil" if _ODD_IMAGE in kinds else "jpeg" if is_jpeg else "png"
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


def _in_words(kinds: Kinds) -> str:
    shown = sorted(kind for kind in kinds - {_LONE} if not kind.startswith("shape "))
    return f"values of the kind{'s' * (len(shown) > 1)} {' and '.join(map(repr, shown))}"


# Encoding Python objects, which takes a call for each row


def encode_each(values: list[Any], encoding: str) -> list[bytes]:
    with contextlib.suppress(TypeError, UnicodeError):  # the usual cases, with no call of ours for each row
        if encoding == "str":
            return list(map(str.encode, values))
        if encoding == "json" and _is_json(values):
            return list(map(str.encode, map(_AS_JSON, values)))
    encode, fields = _ENCODERS[encoding], []
    try:
        for value in values:
            fields.append(encode(value))
    except _Unfit as unfit:
        raise RowProblem(len(fields), f"the encoding {encoding!r} cannot hold {unfit.what}. {unfit.remedy}") from None
    return fields


class _Unfit(Exception):
    """An encoding cannot hold a value. `what` describes the value, and `remedy` says what to do."""

    def __init__(self, what: str, remedy: str = "Name another encoding, or none") -> None:
        self.what, self.remedy = what, remedy


def _of_type(kinds: Any, value: Any) -> Any:
    if not isinstance(value, kinds):
        raise _Unfit(described(value))
    return value


def _bytes(value: Any) -> bytes:
    return value.data if isinstance(value, ImageFile) else bytes(_of_type((bytes, bytearray), value))


def _text(value: Any) -> bytes:
    text = value if isinstance(value, str) else _as_text(_of_type(_WRITTEN_AS_TEXT, value))
    try:
        return text.encode()
    except UnicodeError as error:
        raise _Unfit(f"text that is not valid Unicode ({error})", "Give the column the encoding 'json'") from None


def _as_text(value: Any) -> str:
    """Returns a value as text, with dates, times and durations in ISO 8601."""
    if isinstance(value, np.timedelta64):
        unit, multiple = np.datetime_data(value.dtype)
        if np.isnat(value) or unit not in ("W", "D", "h", "m", "s", "ms", "us", "ns"):
            return str(value)
        each = multiple * int(np.timedelta64(1, unit) // np.timedelta64(1, "ns"))  # type: ignore[call-overload]
        return _duration(int(value.astype(np.int64)) * each)
    if hasattr(value, "isoformat"):
        return str(value.isoformat())
    if isinstance(value, datetime.timedelta):
        return _duration(value // datetime.timedelta(microseconds=1) * 1000)
    return str(value)


def _duration(nanoseconds: int) -> str:
    seconds, rest = divmod(abs(nanoseconds), 10**9)
    return f"{'-' * (nanoseconds < 0)}PT{seconds}{f'.{rest:09}'.rstrip('0') if rest else ''}S"


def _is_json(values: list[Any]) -> bool:
    """Tells whether values are made of JSON's own types alone. It looks at one depth of all of them at a time."""
    for _ in range(_DEEPEST):
        if (kinds := set(map(type, values))) <= _JSON_LEAVES:
            return True
        dicts = [value for value in values if type(value) is dict]
        if not kinds <= {*_JSON_LEAVES, dict, list} or not set(map(type, chain.from_iterable(dicts))) <= {str}:
            return False
        lists = [value for value in values if type(value) is list]
        values = list(chain.from_iterable([*lists, *map(dict.values, dicts)]))
    return False


def _non_json_values(value: Any) -> Iterator[Any]:
    """Yields whatever JSON has no type for, at any depth. A dict counts if it has a key that is not a string."""
    if type(value) in _JSON_LEAVES:
        return
    if isinstance(value, Mapping):
        yield from _non_json_values(list(value.values())) if all(isinstance(key, str) for key in value) else [value]
    elif isinstance(value, list | tuple):
        if not set(map(type, value)) <= _JSON_LEAVES:
            for item in value:
                yield from _non_json_values(item)
    elif isinstance(value, _TEXT_IN_JSON):
        yield value
    elif hasattr(value, "tolist") and not isinstance(value, np.longdouble | np.clongdouble):
        yield from _non_json_values(_for_json(value))
    elif not isinstance(value, str | int | float):
        yield value


def _for_json(value: Any) -> Any:
    """Converts a value one step nearer to JSON's own types."""
    if isinstance(value, _TEXT_IN_JSON):
        return _as_text(value)
    if isinstance(value, Mapping):
        return dict(value)
    is_times = isinstance(value, np.ndarray) and value.dtype.kind in "mM"  # `tolist` may make those integers
    return (list(value) if value.ndim else value[()]) if is_times else value.tolist()


_AS_JSON = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=_for_json).encode


def _json(value: Any) -> bytes:
    for odd in _non_json_values(value):
        if not isinstance(odd, _TEXT_IN_JSON):
            raise _Unfit(described(odd))
    try:
        return _AS_JSON(value).encode()
    except UnicodeError:  # half of a surrogate pair, which only an escape can hold
        return json.dumps(value, separators=(",", ":"), default=_for_json).encode()


def _pickle(value: Any) -> bytes:
    try:
        return pickle.dumps(value, 4)
    except Exception as error:  # an object's own code may raise anything
        raise _Unfit(f"{described(value)} ({error})", "Change it with ds.map") from None


def _image(value: Any, holds: Callable[[str], bool]) -> Any:
    if not is_image(value) or not holds(value.mode):
        raise _Unfit(described(value))
    return value


def _png(value: Any) -> bytes:
    if isinstance(value, bytes | bytearray | ImageFile):
        return _bytes(value)
    image, file = _image(value, _PNG_MODES.__contains__), io.BytesIO()
    if not image.width * image.height:
        raise _Unfit("an image with no pixels", "Give the column the encoding 'pil'")
    image.save(file, "PNG", compress_level=_PNG_LEVEL, exif=image.info.get("exif"))
    return file.getvalue()


def _jpeg(value: Any) -> bytes:
    if is_image(value):
        raise _Unfit("a decoded image without loss", "Give it the bytes of a JPEG file, or use 'png'")
    return _bytes(value)


def _pixels(value: Any) -> bytes:
    try:
        value = value.decoded() if isinstance(value, ImageFile) else value
    except (OSError, ValueError, SyntaxError) as error:
        raise _Unfit("an image that does not decode", "Filter its row out") from error
    image = _image(value, lambda mode: not mode.startswith("P"))  # no palette is kept
    return struct.pack("<III", *image.size, len(image.mode)) + bytes(image.mode.encode() + image.tobytes())


def _items(encode: Callable[[Any], bytes], lead: bytes, value: Any) -> bytes:
    """Encodes a list as `lead`, the number of items, their sizes, and then the items."""
    items = [encode(item) for item in _of_type((list, tuple), value)]
    if not items and not lead:
        raise _Unfit("an empty list", "Use 'list[jpeg]'")
    return lead + np.array([len(items), *map(len, items)], "<u4").tobytes() + b"".join(items)


_ENCODERS: dict[str, Callable[[Any], bytes]] = {
    "bytes": _bytes,
    "str": _text,
    "str_int": lambda value: str(int(_of_type(numbers.Integral, value))).encode(),
    "str_float": lambda value: str(float(_of_type(numbers.Real, value))).encode(),
    "str_decimal": lambda value: str(_of_type(Decimal, value)).encode(),
    "json": _json,
    "pkl": _pickle,
    "pil": _pixels,
    "jpeg": _jpeg,
    "png": _png,
    "jpeg_array": partial(_items, _jpeg, b""),
    "jpegarray": partial(_items, _jpeg, b""),
    "list[pil]": partial(_items, _pixels, bytes(4)),
    "list[jpeg]": partial(_items, _jpeg, bytes(4)),
    "list[png]": partial(_items, _png, bytes(4)),
}
