"""What the commands put out: lines and tables, the values of rows, and files.

Every line passes through `emit`, so nothing in a dataset can act on a terminal.
"""

import argparse
import base64
import contextlib
import json
import math
import os
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO, TextIO

import numpy as np

from feedline.dataset.pipeline import read_rows
from feedline.dataset.stage import Request, Stage
from feedline.errors import JOINERS, ConfigError, RowError, printable

Report = dict[str, Any]

_WIDEST_ALIGNED = 100

_VALUE_WIDTH = 100
_ERROR = "(error)"


def emit(lines: Iterable[str], stream: TextIO) -> None:
    encoding = stream.encoding or "utf-8"
    for line in lines:
        stream.write(printable(line).encode(encoding, "backslashreplace").decode(encoding) + "\n")
    stream.flush()


def table(header: Sequence[str] | None, rows: Iterable[Sequence[Any]]) -> Iterator[str]:
    """Yields the lines of a table, in which columns of numbers are set to the right."""
    rows = list(rows)
    cells = [[printable(_cell(value)) for value in row] for row in [*([header] if header else []), *rows]]
    widths = [min(max(map(_width, column)), _WIDEST_ALIGNED) for column in zip(*cells, strict=True)]
    right = [all(isinstance(row[i], int | float | Figure | None) for row in rows) for i in range(len(widths))]
    for row in cells:
        gaps = (" " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True))
        padded = (gap + cell if to_right else cell + gap for cell, gap, to_right in zip(row, gaps, right, strict=True))
        yield "  ".join(padded).rstrip(" ")


class Figure(str):
    """A figure is a number with its unit, which a table sets to the right."""


def size(count: float) -> Figure:
    power = min(int(math.log10(max(float(f"{count:.3g}"), 1))) // 3, 5)
    return Figure(f"{count / 1000**power:.3g} {('B', 'kB', 'MB', 'GB', 'TB', 'PB')[power]}")


def percent(share: float) -> Figure:
    return Figure(f"{100 * share:.3g}%")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    if type(value) is int:
        return f"{value:,}"
    return "-" if value is None else str(value)


def _width(text: str) -> int:
    """Returns the width of a text in a terminal's cells."""
    if text.isascii():
        return len(text)
    shown = (char for char in text if not unicodedata.combining(char) and char not in JOINERS)
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in shown)


# The values of rows, for `inspect` and `show`


def add_full(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--full", action="store_true", help=f"print whole values, not {_VALUE_WIDTH} characters of each"
    )


def rows_of(stage: Stage, request: Request) -> list[dict[str, Any]]:
    """Reads a request's rows. One that does not decode is shown as its error, and hides no other."""
    try:
        return read_rows(stage, request)
    except RowError as error:
        if len(request.positions) == 1:
            return [{_ERROR: str(error)}]
    return [row for item in range(len(request.positions)) for row in rows_of(stage, request.part(np.array([item])))]


def shown(row: Mapping[Any, Any], args: argparse.Namespace) -> dict[str, Any]:
    """Returns a row's whole values for --json, and otherwise a line of text for each."""
    if args.json:
        return {str(name): _as_json(value) for name, value in row.items()}
    return {
        str(name): _brief(value, None if args.full or name == _ERROR else _VALUE_WIDTH) for name, value in row.items()
    }


def indented(values: Mapping[str, str]) -> Iterator[str]:
    return (f"  {line}" for line in table(None, values.items()))


def _as_json(value: Any) -> Any:
    """Converts a value to what strict JSON can hold."""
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
    text = printable(text)
    return text if width is None or len(text) <= width else f"{text[: width - 3]}..."


# Files, which are written whole and never over another unasked


def require_free(path: str, force: bool) -> None:
    if not os.path.isdir(folder := os.path.dirname(os.path.abspath(path))):
        raise ConfigError(f"There is no folder {folder}.")
    if not path or (os.path.exists(path) and not os.path.isfile(path)):
        raise ConfigError(f"{path!r} is not a regular file. Choose another name.")
    if os.path.lexists(path) and not force:
        raise ConfigError(f"{path} exists. Pass --force to replace it, or choose another name.")


@contextlib.contextmanager
def new_file(path: str, force: bool) -> Iterator[BinaryIO]:
    """Opens a file for writing, which gets its name only once it is complete."""
    partial = os.path.join(os.path.dirname(path), f".feedline-{os.urandom(6).hex()}.part")
    try:
        with open(partial, "xb") as file:
            yield file
        require_free(path, force)
        os.replace(partial, path)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(partial)
