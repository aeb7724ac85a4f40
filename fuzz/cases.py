"""Inputs that are one file of a dataset: the first byte picks a case, and the rest replaces that case's file."""

import contextlib
import tempfile
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

import feedline as fl

FIXTURES = Path(__file__).parent.parent / "tests" / "fixtures"
MOST_ROWS = 64


class Case(NamedTuple):
    files: dict[str, bytes]
    victim: str
    options: dict


def files_in(folder):
    return {path.name: path.read_bytes() for path in sorted(folder.iterdir())}


def seeds_of(cases):
    return [bytes([number]) + case.files[case.victim] for number, case in enumerate(cases)]


def picked(cases, data):
    case = cases[int.from_bytes(data[:1]) % len(cases)]
    return case._replace(files={**case.files, case.victim: data[1:]})


@contextlib.contextmanager
def opened(case):
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "data")).mkdir()
        for name, contents in case.files.items():
            (folder / name).write_bytes(contents)
        has_cache = zlib.crc32(b"".join(case.files.values())) % 8 == 0  # it costs more than the parsing
        yield fl.open(folder, cache=has_cache and Path(scratch, "cache"), **case.options)


def rows_of(ds):
    """The first rows, after reading in each of the other ways."""
    count = min(len(ds), MOST_ROWS)
    with contextlib.suppress(fl.FeedlineError):
        ds._stage.describe()
    if count:
        with contextlib.suppress(fl.FeedlineError):
            ds.take([len(ds) - 1, *np.arange(count)])
        with contextlib.suppress(fl.FeedlineError):
            ds[-1]
    return list(ds if count == len(ds) else ds.select(np.arange(count)))
