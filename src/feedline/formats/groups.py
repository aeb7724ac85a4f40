"""Reading with no index: a part of one file, front to back, in groups of about the same number of bytes.

A file is a sequence of numbered groups. Where they begin follows from the stored data and the groups' size alone, and
never from reads, caches or libraries, since it shapes the order of online packs.
"""

from __future__ import annotations

import math
import os
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar
from weakref import WeakSet, WeakValueDictionary

import numpy as np

from feedline._locks import ProcessLock
from feedline.formats.columns import Column, Dense, Table, Vectors, with_numpy_rows
from feedline.formats.media import Encoded, Media, NamedFile
from feedline.native import Ints

WHOLE = 1 << 32
"""The bounds of a part are fractions of this."""

QUICK_TO_COUNT = 1 << 26
"""The rows in this many bytes are counted just to name one in a message."""

_GOLDEN_RATIO = 0x9E3779B9  # its multiples spread evenly over WHOLE, however few there are
_LOOKED_AHEAD = 256  # groups
_MOST_WAITING = 32  # groups that a shared pass keeps for a lane that has fallen behind
_LARGEST_READ = 4 << 20

G = TypeVar("G", bound="Group")


class Part(NamedTuple):
    """A share of one file. Parts that cover 0 to `WHOLE` between them hold each of the file's groups once."""

    file: int
    start: int = 0
    stop: int = WHOLE

    def among(self, groups: int, first: int) -> range:
        """Returns this part's groups from number `first` on, in a file that can be read from any of them."""
        return range(max(groups * self.start // WHOLE, first), groups * self.stop // WHOLE)

    def has(self, number: int) -> bool:
        """Tells whether this part has a group, in a file whose groups are found only by reading it from the start."""
        return self.start <= number * _GOLDEN_RATIO % WHOLE < self.stop

    def next_number(self, first: int) -> int:
        """Returns the first number from `first` on that this part `has`, or for a very thin part a lower one."""
        return next(filter(self.has, range(first, first + _LOOKED_AHEAD)), first + _LOOKED_AHEAD)


class Group(ABC):
    """Consecutive rows of one file, which are counted from 0 here. They are decoded only by `read`."""

    number: int  # in the file; it rises along a part, and may skip some
    rows: int
    has_origins = True  # whether `origins` is known, and takes no counting
    columns: Sequence[str] | None = None  # if they may be more than its source knows of

    @abstractmethod
    def read(self, rows: Ints, columns: Sequence[str]) -> Table:
        """Returns some columns of at least one row. The rows rise. Raises RowError for a row that does not decode."""

    @abstractmethod
    def origins(self, rows: Ints) -> tuple[Sequence[str | None], Ints]:
        """Returns each row's file, and its number in that file, which may take counting the rows before the group."""

    def place(self, row: int) -> str | None:
        """Says in words where a row is, if `origins` would take too long for a message."""
        return None


# Files that can be read only from their start


def from_shared_pass(key: Hashable, part: Part, first: int, new_pass: Callable[[], Iterator[G]]) -> Iterator[G]:
    """Yields a part's groups from number `first` on, out of a pass over all the groups that `key` names.

    With one huge compressed file every lane would decompress all of it. So the lanes of a process share passes: each
    follows the furthest one that has not gone by its next group, and is left behind if it takes too few.
    """
    if part.start == part.stop:
        return
    if part.stop - part.start == WHOLE:
        yield from (group for group in new_pass() if group.number >= first)
        return
    with _lock:
        passes = _passes.setdefault(key, _Passes())
    follower = _Follower(part, first)
    while (group := passes.next_for(follower, new_pass)) is not None:
        yield group  # type: ignore[misc]


class _Follower:
    def __init__(self, part: Part, first: int) -> None:
        self.part, self.wanted, self.waiting = part, first, deque[Group]()
        self.followed: _Pass | None = None  # a pass lives as long as it has followers

    def offer(self, group: Group) -> bool:
        """Takes the next group of a pass if it is this part's, and returns False if there is no room for it."""
        if group.number >= self.wanted and self.part.has(group.number):
            if len(self.waiting) == _MOST_WAITING:
                return False
            self.waiting.append(group)
        self.wanted = max(self.wanted, group.number + 1)
        return True


class _Pass:
    """It keeps its latest groups, so that a lane which is a little behind can join it."""

    def __init__(self, groups: Iterator[Group], kept: int) -> None:
        self._groups, self._latest, self._kept = groups, deque[Group](), kept
        self._followers: WeakSet[_Follower] = WeakSet()
        self.first_kept, self.reached = 0.0, 0

    def admit(self, follower: _Follower) -> None:
        if follower not in self._followers:
            if follower.followed:
                follower.followed._followers.discard(follower)
            follower.followed = self
            if all(map(follower.offer, self._latest)):
                self._followers.add(follower)

    def advance(self) -> bool:
        """Offers the next group to the followers, and returns whether there was one."""
        try:
            group = next(self._groups, None)
        except BaseException:
            self.first_kept = math.inf  # it cannot go on, so nobody may follow it
            raise
        if group is None:
            return False
        self._latest.append(group)
        self.reached = group.number
        if len(self._latest) > self._kept:
            self.first_kept = self._latest.popleft().number + 1
        self._followers -= {follower for follower in self._followers if not follower.offer(group)}
        return True


class _Passes:
    def __init__(self) -> None:
        self._all: WeakSet[_Pass] = WeakSet()
        self._lock = threading.Lock()

    def next_for(self, follower: _Follower, new_pass: Callable[[], Iterator[Group]]) -> Group | None:
        part = follower.part
        with self._lock:
            while not follower.waiting:
                follower.wanted = part.next_number(follower.wanted)
                usable = (each for each in self._all if each.first_kept <= follower.wanted)
                if not (chosen := max(usable, key=attrgetter("reached"), default=None)):
                    chosen = _Pass(new_pass(), min(3 * WHOLE // (part.stop - part.start), _LOOKED_AHEAD))
                    self._all.add(chosen)
                chosen.admit(follower)
                if not (follower.waiting or chosen.advance()):
                    return None
            return follower.waiting.popleft()


_passes: WeakValueDictionary[Hashable, _Passes] = WeakValueDictionary()
_lock = ProcessLock()
os.register_at_fork(after_in_child=_passes.clear)  # a thread that is gone may have been in the middle of one


# Sizes


def next_read_size(group_size: int, fetched: int) -> int:
    """Returns how many bytes of a file to ask for next. The first read is quick, and little is fetched in vain."""
    return min(max(group_size // 2, fetched // 8, 1 << 16), _LARGEST_READ)


def mean_size(table: Table, rows: int) -> int:
    """Returns about how many bytes a row of a table takes, by rules that never change."""
    return max(sum(map(_size_of_column, table.values())) // rows, 1)


def _size_of_column(column: Column) -> int:
    if isinstance(column, Dense | Vectors):
        return 4 * column.values.size
    return sum(map(_size_of, column.values if isinstance(column, Media) else with_numpy_rows(column).rows()))


def _size_of(value: Any) -> int:
    """Every number counts as four bytes, so that its dtype changes nothing."""
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, Encoded):
        return _size_of(value.fields if isinstance(value, NamedFile) else value.stored())
    if isinstance(value, np.ndarray):
        return 4 * value.size
    if isinstance(value, dict):
        value = list(value.values())
    return sum(map(_size_of, value)) if isinstance(value, list | tuple) else 4
