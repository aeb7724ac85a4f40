"""Values that are computed on first use, in ways that are safe under fork and pickle."""

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from feedline._locks import ProcessLock

if TYPE_CHECKING:
    from functools import cached_property
else:

    class cached_property:
        """Works like functools' own, without Python 3.11's class-wide lock, which a fork may inherit while held.

        Two threads may both compute the value. They then share the first one stored.
        """

        def __init__(self, compute):
            self._compute, self.__doc__ = compute, compute.__doc__

        def __get__(self, owner, kind=None):
            return self if owner is None else vars(owner).setdefault(self._compute.__name__, self._compute(owner))


__all__ = ["Once", "Recent", "cached_property"]

T = TypeVar("T")

_KEPT = 3  # prefetch runs an epoch ahead of the trainer, and one batch may span two passes


class Recent(Generic[T]):
    """This memo keeps the last few values computed. Threads share them, and a pickled copy starts with none."""

    def __init__(self) -> None:
        self._values: dict[Hashable, T] = {}
        self._lock = ProcessLock()

    def get(self, key: Hashable, compute: Callable[[], T]) -> T:
        if (value := self._values.get(key)) is not None:
            return value
        with self._lock:
            if key not in self._values:
                self._values = dict([*self._values.items(), (key, compute())][-_KEPT:])
            return self._values[key]

    def __reduce__(self) -> tuple[Any, ...]:
        return Recent, ()


class Once(Generic[T]):
    """This holds a value that takes a pass over data. One thread computes it, and a pickled copy takes it along."""

    def __init__(self) -> None:
        self.value: T | None = None
        self._lock = ProcessLock()

    def get(self, compute: Callable[[], T]) -> T:
        if self.value is None:
            with self._lock:
                if self.value is None:
                    self.value = compute()
        return self.value
