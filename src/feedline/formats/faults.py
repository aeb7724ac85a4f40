"""Finding all of a source's damage, where a read stops at the first."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from feedline.errors import DataError, StoreDownError
from feedline.formats.columns import Dense, Table, Vectors
from feedline.formats.source import Source, spread
from feedline.formats.stacking import RowProblem
from feedline.native import Ints

Attempt = Callable[[Ints], str | None]
"""Reads some rows, and says what is wrong if that fails."""

_TRIED_IN_A_RUN = 16  # if this many rows of a range fail alike, all of it is taken to be bad
_MOST_FAILED_READS = 4096  # for one block
_BYTES_PER_READ, _ROWS_PER_READ, _ROWS_OF_UNKNOWN_SIZE = 8 << 20, 1 << 16, 1024


class Fault(NamedTuple):
    file: str | None
    problem: str
    first_row: int | None = None  # in the file. None if the fault is the whole file's
    last_row: int | None = None
    sampled: bool = False  # whether some of the rows in between were not tried on their own


def faults_in_block(source: Source, block: int) -> list[Fault]:
    """For any format: whatever reading every row and column brings to light."""

    def attempt(rows: Ints) -> str | None:
        try:
            decode_fully(source.read(rows, source.columns))
        except StoreDownError:
            raise
        except (DataError, RowProblem) as error:
            return str(error)
        return None

    start, stop = source.layout.starts[block : block + 2].tolist()
    faults = []
    for fault in bad_rows(attempt, range(start, stop), source.largest_rows()):
        files, rows = source.origins(np.array([fault.first_row, fault.last_row]))
        last = int(rows[1]) if files[0] == files[1] else None
        faults.append(fault._replace(file=files[0] or source.name, first_row=int(rows[0]), last_row=last))
    return faults


def decode_fully(table: Table) -> None:
    for column in table.values():
        if not isinstance(column, Dense | Vectors):  # numbers have nothing left to decode
            column.rows()


def bad_rows(attempt: Attempt, rows: range, row_bytes: int) -> list[Fault]:
    """Neighbours with the same problem are one fault. Its `file` is left to the caller."""
    size = min(_BYTES_PER_READ // row_bytes + 1, _ROWS_PER_READ) if row_bytes else _ROWS_OF_UNKNOWN_SIZE
    faults: list[Fault] = []
    for fault in _Search(attempt).through(rows, size):
        if faults and _continues(faults[-1], fault):
            faults[-1] = faults[-1]._replace(last_row=fault.last_row, sampled=faults[-1].sampled or fault.sampled)
        else:
            faults.append(fault)
    return faults


def _continues(before: Fault, fault: Fault) -> bool:
    is_next = before.last_row is not None and fault.first_row == before.last_row + 1
    return is_next and _kind(before.problem) == _kind(fault.problem)


class _Search:
    """Halves a failing read until single rows remain, but not a run that is bad wherever it is tried."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt, self._failures = attempt, 0

    def through(self, rows: range, size: int) -> Iterator[Fault]:
        """Reads at most `size` rows at a time."""
        if len(rows) <= size:
            if problem := self._problem(rows):  # rows may fail together, though each can be read alone
                yield from list(self._narrowed(rows)) or [Fault(None, problem, rows[0], rows[-1])]
        elif whole := self._bad_throughout(rows):
            yield whole
        else:
            for start in range(0, len(rows), size):
                yield from self.through(rows[start : start + size], size)

    def _narrowed(self, rows: range) -> Iterator[Fault]:
        if self._failures > _MOST_FAILED_READS:
            yield Fault(None, "more rows are bad among these, too many to list", rows[0], rows[-1], sampled=True)
        elif whole := self._bad_throughout(rows):
            yield whole
        elif len(rows) > 1:
            for half in (rows[: len(rows) // 2], rows[len(rows) // 2 :]):
                yield from self.through(half, len(half))

    def _bad_throughout(self, rows: range) -> Fault | None:
        problems: list[str] = []
        for place in spread(len(rows), _TRIED_IN_A_RUN):
            problem = self._problem(rows[place : place + 1])
            if problem is None or (problems and _kind(problem) != _kind(problems[0])):
                return None
            problems.append(problem)
        return Fault(None, problems[0], rows[0], rows[-1], sampled=len(rows) > _TRIED_IN_A_RUN)

    def _problem(self, rows: range) -> str | None:
        problem = self._attempt(np.arange(rows.start, rows.stop))
        self._failures += problem is not None
        return problem


def _kind(problem: str) -> str:
    """A message without its row numbers, offsets and addresses."""
    return re.sub(r"0x[0-9a-f]+|\d[\d,]*", "", problem)
