"""Reading rows for `inspect` and `show`, and their values as JSON or as text."""

import argparse
import base64
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from feedline.cli.common.output import safe, table
from feedline.dataset.base import Dataset
from feedline.dataset.request import Request
from feedline.errors import RowError

_WIDTH = 100
_ERROR = "(error)"


def add_full(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--full", action="store_true", help=f"print whole values, not {_WIDTH} characters of each")


def rows_of(ds: Dataset, request: Request) -> list[dict[str, Any]]:
    """A row that does not decode may be the one that the user is after, so it hides no other."""
    try:
        return ds._rows(request)
    except RowError as error:
        if len(request.positions) == 1:
            return [{_ERROR: str(error)}]
    return [row for item in range(len(request.positions)) for row in rows_of(ds, request.part(np.array([item])))]


def shown(row: Mapping[Any, Any], args: argparse.Namespace) -> dict[str, Any]:
    """Whole values for --json, and otherwise a line of text for each."""
    if args.json:
        return {str(name): _as_json(value) for name, value in row.items()}
    return {str(name): _brief(value, None if args.full or name == _ERROR else _WIDTH) for name, value in row.items()}


def indented(values: Mapping[str, str]) -> Iterator[str]:
    return (f"  {line}" for line in table(None, values.items()))


def _as_json(value: Any) -> Any:
    """What strict JSON can hold."""
    if isinstance(value, np.ndarray | np.generic):
        return _as_json(value.tolist() if value.dtype.kind not in "mM" else value.astype(str).tolist())
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, str | int | None):
        return value
    if isinstance(value, bytes | bytearray):
        return {"base64": base64.b64encode(value).decode()}
    if isinstance(value, Mapping):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    if type(value).__module__.startswith("PIL."):
        return f"<{value.mode} image, {value.width} x {value.height}>"
    return str(value)


def _brief(value: Any, width: int | None) -> str:
    if isinstance(value, np.ndarray) and value.ndim:
        text = f"{value.dtype}{list(value.shape)} {json.dumps(_as_json(value.reshape(-1)[:width]), ensure_ascii=False)}"
    elif isinstance(value, bytes):
        text = f"{len(value):,} bytes {value[:width]!r}"
    elif isinstance(value, str):
        text = value[: width and width + 1]
    else:
        value = _as_json(value)
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    text = safe(text)
    return text if width is None or len(text) <= width else f"{text[: width - 3]}..."
