"""The MDS encodings of Python objects, which take a call for each row."""

import contextlib
import datetime
import io
import json
import numbers
import pickle
import struct
import uuid
from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from feedline.formats.columns import RowProblem
from feedline.writing.values import described, is_image

WRITTEN_AS_TEXT = (datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64, uuid.UUID)
TEXT_IN_JSON = (*WRITTEN_AS_TEXT, Decimal)
PNG_MODES = ("1", "L", "LA", "P", "I;16", "RGB", "RGBA")

_PNG_LEVEL = 3  # higher ones take several times as long, and save little
_JSON_LEAVES = {str, int, float, bool, type(None)}
_DEEPEST = 16


class _Unfit(Exception):
    """With the value at fault, in words, and perhaps a remedy."""

    def __init__(self, what: str, remedy: str = "Name another encoding, or none") -> None:
        self.what, self.remedy = what, remedy


def encode_each(values: list[Any], encoding: str) -> list[bytes]:
    with contextlib.suppress(TypeError, UnicodeError):  # the usual cases, with no call of ours for each row
        if encoding == "str":
            return list(map(str.encode, values))
        if encoding == "json" and is_json(values):
            return list(map(str.encode, map(_AS_JSON, values)))
    encode, fields = _ENCODERS[encoding], []
    try:
        for value in values:
            fields.append(encode(value))
    except _Unfit as unfit:
        raise RowProblem(len(fields), f"the encoding {encoding!r} cannot hold {unfit.what}. {unfit.remedy}") from None
    return fields


def _of_type(kinds: Any, value: Any) -> Any:
    if not isinstance(value, kinds):
        raise _Unfit(described(value))
    return value


def _bytes(value: Any) -> bytes:
    return bytes(_of_type((bytes, bytearray), value))


def _text(value: Any) -> bytes:
    text = value if isinstance(value, str) else _as_text(_of_type(WRITTEN_AS_TEXT, value))
    try:
        return text.encode()
    except UnicodeError as error:
        raise _Unfit(f"text that is not valid Unicode ({error})", "Give the column the encoding 'json'") from None


def _as_text(value: Any) -> str:
    """Dates, times and durations in ISO 8601."""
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


def is_json(values: list[Any]) -> bool:
    """Whether they are made of JSON's own types alone. It looks at one depth of all of them at a time."""
    for _ in range(_DEEPEST):
        if (kinds := set(map(type, values))) <= _JSON_LEAVES:
            return True
        dicts = [value for value in values if type(value) is dict]
        if not kinds <= {*_JSON_LEAVES, dict, list} or not set(map(type, chain.from_iterable(dicts))) <= {str}:
            return False
        lists = [value for value in values if type(value) is list]
        values = list(chain.from_iterable([*lists, *map(dict.values, dicts)]))
    return False


def non_json_values(value: Any) -> Iterator[Any]:
    """Whatever JSON has no type for, at any depth. A dict counts if it has a key that is not a string."""
    if type(value) in _JSON_LEAVES:
        return
    if isinstance(value, Mapping):
        yield from non_json_values(list(value.values())) if all(isinstance(key, str) for key in value) else [value]
    elif isinstance(value, list | tuple):
        if not set(map(type, value)) <= _JSON_LEAVES:
            for item in value:
                yield from non_json_values(item)
    elif isinstance(value, TEXT_IN_JSON):
        yield value
    elif hasattr(value, "tolist") and not isinstance(value, np.longdouble | np.clongdouble):
        yield from non_json_values(_for_json(value))
    elif not isinstance(value, str | int | float):
        yield value


def _for_json(value: Any) -> Any:
    """One step nearer to JSON's own types."""
    if isinstance(value, TEXT_IN_JSON):
        return _as_text(value)
    if isinstance(value, Mapping):
        return dict(value)
    is_times = isinstance(value, np.ndarray) and value.dtype.kind in "mM"  # `tolist` may make those integers
    return (list(value) if value.ndim else value[()]) if is_times else value.tolist()


_AS_JSON = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=_for_json).encode


def _json(value: Any) -> bytes:
    for odd in non_json_values(value):
        if not isinstance(odd, TEXT_IN_JSON):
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
    if isinstance(value, bytes | bytearray):
        return bytes(value)
    image, file = _image(value, PNG_MODES.__contains__), io.BytesIO()
    if not image.width * image.height:
        raise _Unfit("an image with no pixels", "Give the column the encoding 'pil'")
    image.save(file, "PNG", compress_level=_PNG_LEVEL, exif=image.info.get("exif"))
    return file.getvalue()


def _jpeg(value: Any) -> bytes:
    if is_image(value):
        raise _Unfit("a decoded image without loss", "Give it the bytes of a JPEG file, or use 'png'")
    return _bytes(value)


def _pixels(value: Any) -> bytes:
    image = _image(value, lambda mode: not mode.startswith("P"))  # no palette is kept
    return struct.pack("<III", *image.size, len(image.mode)) + bytes(image.mode.encode() + image.tobytes())


def _items(encode: Callable[[Any], bytes], lead: bytes, value: Any) -> bytes:
    """`lead`, the number of items, their sizes, and then the items."""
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
