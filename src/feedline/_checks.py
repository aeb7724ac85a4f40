"""Checks of the arguments that users pass, and of the libraries that they have installed."""

import importlib
import numbers
import os
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np

from feedline._versions import LOWEST, PIP_NAMES, requirements_of
from feedline.errors import URL_AS_PATH, ConfigError, MissingExtraError, PositionError
from feedline.native import Ints

T = TypeVar("T")

MAX_ROWS = 2**62


def check_int(name: str, value: Any, low: int = 0, high: int = MAX_ROWS) -> int:
    """Returns `value` as an int in low..high. Floats such as 1e6 pass; booleans do not."""
    integral = isinstance(value, numbers.Integral) or (isinstance(value, float) and value.is_integer())
    if not integral or isinstance(value, bool):
        raise ConfigError(f"{name} must be a whole number, not {value!r}.")
    if value < low:
        raise ConfigError(f"{name} must be at least {low:,}, not {int(value):,}.")
    if value > high:
        raise ConfigError(f"{name} must be at most {high:,}, not {int(value):,}.")
    return int(value)


def check_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):  # the text "false" would count as true
        raise ConfigError(f"{name} must be True or False, not {value!r}.")
    return value


def seed_of(value: Any) -> int:
    return check_int("seed", value, -(2**128), 2**128)


def one_of(name: str, value: T, choices: Sequence[T]) -> T:
    if value not in choices:
        raise ConfigError(f"{name} must be one of {listed(choices)}, not {value!r}.")
    return value


def array_of(name: str, values: Any) -> np.ndarray:
    try:
        return np.asarray(values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ConfigError(f"{name} cannot be read as an array: {error}") from error


def positions_in(values: Any, length: int, name: str = "positions") -> Ints:
    """Returns `values` as int64, each in 0..length-1."""
    array = array_of(name, values)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise ConfigError(
            f"{name} must be a flat sequence of integers, not {array.dtype} values of shape {array.shape}."
        )
    if array.size:
        for extreme in (int(array.min()), int(array.max())):
            if not 0 <= extreme < length:
                raise PositionError(f"{name} include {extreme:,}, outside a dataset of {length:,} rows.")
    return array.astype(np.int64, copy=False)


def columns_among(columns: str | Iterable[str], available: Sequence[str]) -> tuple[str, ...]:
    """Returns the named columns, without repeats, all of which must be available."""
    names = (
        (columns,) if isinstance(columns, str) or not isinstance(columns, Iterable) else tuple(dict.fromkeys(columns))
    )
    if not names:
        raise ConfigError(f"columns is empty. Name at least one of {listed(available)}.")
    if unknown := [name for name in names if name not in available]:
        raise ConfigError(f"There is no column {listed(unknown)}. The columns are {listed(available)}.")
    return names


def schedule_of(name: str, phases: Any, check: Callable[[Any], T]) -> list[tuple[int, T]]:
    """Checks a schedule, which is a list of (first_row, value) that starts at row 0 and rises, and returns it."""
    if not phases or not all(isinstance(phase, list | tuple) and len(phase) == 2 for phase in phases):
        raise ConfigError(f"A {name} schedule is a list of (first_row, {name}) pairs, not {phases!r}.")
    rows = [check_int(f"A first_row in the {name} schedule", row) for row, _ in phases]
    if rows[0] != 0 or any(later <= earlier for earlier, later in pairwise(rows)):
        raise ConfigError(f"The first rows of a {name} schedule must start at 0 and rise; they are {rows}.")
    return [(row, check(value)) for row, (_, value) in zip(rows, phases, strict=True)]


def listed(values: Iterable[object], most: int = 30) -> str:
    shown = [repr(value) for value in values]
    rest = f" and {len(shown) - most:,} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + rest


def refuse_url_as_path(path: str) -> None:
    """Refuses a URL that has been through pathlib, which would pass for a local path and show its secrets."""
    if (found := URL_AS_PATH.search(path)) and not os.path.isdir(path[: found.end(1) + 1]):
        raise ConfigError(
            f"This path holds a {found[1]}:// URL that has lost a slash, as happens in pathlib. Pass a URL as a string."
        )


def require(module: str, extra: str, needed_for: str) -> None:
    """Imports an optional dependency, or says how to install it if it is missing or too old."""
    try:
        importlib.import_module(module)
    except ImportError as error:
        # It names the libraries, which works however feedline itself was installed.
        wanted = " ".join(f'"{requirement}"' for requirement in requirements_of(extra))
        raise MissingExtraError(
            f"{needed_for} needs {module.partition('.')[0]} ({error}). Run: pip install {wanted}"
        ) from error
    check_version(module, needed_for)


def check_version(module: str, needed_for: str) -> None:
    """Refuses a module, which must be imported already, if its library is older than the lowest version that works."""
    package = module.partition(".")[0]
    library = PIP_NAMES.get(package, package.replace("_", "-"))
    if library not in LOWEST:
        return
    lowest, found = LOWEST[library], getattr(sys.modules[package], "__version__", None) or _installed_version(library)
    # A build from source may have no version, or call itself 0.0.0.
    if found and any(_release(found)) and _release(found) < _release(lowest):
        raise MissingExtraError(
            f"{needed_for} needs {library} {lowest} or later, but {found} is installed. "
            f'Run: pip install "{library}>={lowest}"'
        )


def _installed_version(library: str) -> str | None:
    from importlib import metadata  # it is slow to import, and few libraries need it

    return next((found.version for found in metadata.distributions(name=library)), None)


def _release(version: str) -> tuple[int, ...]:
    """Returns the three numbers that a version starts with, so that 2.5, 2.5.0rc1 and 2.5.0+cpu are equal."""
    parts = re.split(r"[^\d.]", version)[0].split(".")
    return tuple(int(part or 0) for part in [*parts, "", ""][:3])
