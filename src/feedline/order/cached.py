"""`fl.samplers.Cached`."""

import copy
import dis
import inspect
import json
import sys
import types
import warnings
from collections.abc import Iterator
from itertools import pairwise, takewhile
from typing import Any, Self

import numpy as np

from feedline._lazy import Recent
from feedline.errors import ConfigError
from feedline.native import Ints
from feedline.order.keys import digest_of_value, is_plain
from feedline.order.layout import Layout
from feedline.order.sampler import Data, Sampler, checked_rows, describe

_WRAPPED = ("__wrapped__", "__func__", "fget", "func", "_compute")  # where decorators keep their function
_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD")
_LOGGING = ("append", "add", "extend")  # a global that code calls these on is its output


class Cached(Sampler):
    """For a sampler that must build a whole epoch's ids. It is asked for them once, on each node.

    They are kept in the cache as a mapped .npy file, keyed by the data, the epoch, and the sampler's settings
    and code, with the globals that it uses. Pass `cache_key` if the order depends on anything else, such as a
    file or a function that the sampler holds, and change it whenever that changes.

    The key never covers the position or the world size, so every rank, resume and validation pass reuses the file. Code
    in installed packages is not followed. With no writable cache, each process computes the ids in memory. Of the
    built-in samplers, only `Weighted(replacement=False)` gains from this.

    Examples:
        >>> sampler = fl.samplers.Cached(fl.samplers.Weighted([3, 0, 1], replacement=False))
        >>> list(fl.range(3).sample(sampler))
        [{'id': 0}, {'id': 2}]
    """

    def __init__(self, sampler: Sampler, *, cache_key: str | None = None) -> None:
        if not isinstance(sampler, Sampler) or not isinstance(cache_key, str | None):
            raise ConfigError("Cached takes an instance of fl.samplers.Sampler, and a string or None as cache_key.")
        self._sampler, self._cache_key = sampler, cache_key
        self.varies_by_epoch, self.layout_needed, self.scatters_reads = (
            sampler.varies_by_epoch,
            sampler.layout_needed,
            sampler.scatters_reads,
        )
        self._data: Data | None = None  # None keeps the ids in memory only
        self._key = ""
        self._epochs: Recent[Ints] = Recent()

    def bound_to(self, data: Data) -> Self:
        bound = copy.copy(self)
        bound._sampler, bound._epochs = self._sampler.bound_to(data), Recent()
        settings = bound._sampler.settings()
        if self._cache_key is None and (opaque := [name for name, value in settings.items() if not is_plain(value)]):
            warnings.warn(
                f"{type(self._sampler).__name__}.{opaque[0]} cannot be fingerprinted, so the ids are built in "
                "each process and not kept. Pass Cached(..., cache_key='a name') to keep them.",
                stacklevel=4,
            )
        else:
            code = digest_of_value(list(code_of(bound._sampler, followed=set())))
            bound._data, bound._key = data, json.dumps([describe(bound._sampler), code, self._cache_key])
        return bound

    def rows(self, layout: Layout, epoch: int, positions: Ints) -> Ints:
        epoch = epoch if self.varies_by_epoch else 0

        def build() -> list[np.ndarray]:
            rows = checked_rows(self._sampler, layout, epoch, np.arange(self.length(layout)))
            return [rows.astype(np.uint32) if layout.rows <= 2**32 else rows]

        def load() -> np.ndarray:
            (rows,) = self._data.kept(f"ids {self._key} {epoch}", build, trust_key=True) if self._data else build()
            return rows

        return self._epochs.get((layout, epoch), load)[positions]

    def length(self, layout: Layout) -> int:
        return self._sampler.length(layout)

    def lanes(self, layout: Layout) -> int | None:
        return self._sampler.lanes(layout)

    def layout(self, layout: Layout) -> Layout:
        return self._sampler.layout(layout)

    def settings(self) -> dict[str, Any]:
        return self._sampler.settings()

    @property
    def state_name(self) -> str:
        return self._sampler.state_name  # caching leaves the order alone, so a state carries over

    def order_warning(self, layout: Layout, world_size: int) -> str | None:
        return self._sampler.order_warning(layout, world_size)


def code_of(value: Any, followed: set[int] | None = None) -> Iterator[Any]:
    """The bytecode of a function, or of a sampler's methods and of the samplers that it holds, as plain data.

    With `followed`, which collects the ids of what has been seen, it also covers what the code uses from outside.
    """
    if isinstance(value, Sampler):
        for setting in value.settings().values():
            for held in setting if isinstance(setting, list | tuple) else [setting]:
                if isinstance(held, Sampler):
                    yield from code_of(held, followed)
        for base in takewhile(lambda base: base is not Sampler, type(value).__mro__):
            yield base.__qualname__
            for name, member in vars(base).items():
                if not name.startswith(("__", "_abc")):
                    yield from (name, *code_of(member, followed))
    elif wrapped := [getattr(value, name) for name in _WRAPPED if callable(getattr(value, name, None))]:
        yield from code_of(wrapped[0], followed)
    elif isinstance(value, types.FunctionType):
        yield from (value.__defaults__, *code_of(value.__code__))
        if followed is not None and _is_users(value):
            yield from _used_by(value, followed)
    elif isinstance(value, types.CodeType):
        yield from (value.co_code, value.co_names)
        for constant in value.co_consts:
            yield from code_of(constant)
    else:
        yield value


def _used_by(function: types.FunctionType, followed: set[int]) -> Iterator[Any]:
    """Yields the globals and the closure that a function reads, and in turn what those of them that are code use."""
    steps = list(_instructions(function.__code__))
    written = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    written |= {step.argval for step, then in pairwise(steps) if then.argval in _LOGGING}
    names = sorted({step.argval for step in steps if step.opname.startswith(_LOADS)} - written)
    scopes = [function.__globals__, inspect.getclosurevars(function).nonlocals]
    for scope in scopes:  # it grows by the user's modules and classes
        for value in (scope[name] for name in names if name in scope):
            is_scope = isinstance(value, types.ModuleType | type)
            if not (is_scope or callable(value)):
                yield value
            elif id(value) not in followed and _is_users(value):
                followed.add(id(value))
                scopes += [dict(vars(value))] if is_scope else []
                for member in vars(value).values() if isinstance(value, type) else [value]:
                    yield from code_of(member, followed)


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def _is_users(value: Any) -> bool:
    """Tells whether a function, class or module is outside feedline, Python's library and the installed packages."""
    name = value.__name__ if isinstance(value, types.ModuleType) else str(getattr(value, "__module__", None))
    is_installed = "-packages" in (getattr(sys.modules.get(name), "__file__", None) or "")
    return not is_installed and name.partition(".")[0] not in {"feedline", *sys.stdlib_module_names}
