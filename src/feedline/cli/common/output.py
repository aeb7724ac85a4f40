"""Output. Every line passes through `emit`, so nothing in a dataset can act on a terminal."""

import math
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TextIO

Report = dict[str, Any]

_JOINERS = "\u200c\u200d"  # part of ordinary spelling in Persian, in Indic scripts and in emoji
_WIDEST_ALIGNED = 100


def safe(text: str) -> str:
    """Control, direction and other invisible characters, written out as Python would."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() or char in _JOINERS else ascii(char)[1:-1] for char in text)


def emit(lines: Iterable[str], stream: TextIO) -> None:
    encoding = stream.encoding or "utf-8"
    for line in lines:
        stream.write(safe(line).encode(encoding, "backslashreplace").decode(encoding) + "\n")
    stream.flush()


def table(header: Sequence[str] | None, rows: Iterable[Sequence[Any]]) -> Iterator[str]:
    """Columns of numbers are set to the right."""
    rows = list(rows)
    cells = [[safe(_cell(value)) for value in row] for row in [*([header] if header else []), *rows]]
    widths = [min(max(map(_width, column)), _WIDEST_ALIGNED) for column in zip(*cells, strict=True)]
    right = [all(isinstance(row[i], int | float | Figure | None) for row in rows) for i in range(len(widths))]
    for row in cells:
        gaps = (" " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True))
        padded = (gap + cell if to_right else cell + gap for cell, gap, to_right in zip(row, gaps, right, strict=True))
        yield "  ".join(padded).rstrip(" ")


class Figure(str):
    """A number with its unit, which a table sets to the right."""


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
    """In a terminal's cells."""
    if text.isascii():
        return len(text)
    shown = (char for char in text if not unicodedata.combining(char) and char not in _JOINERS)
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in shown)
