"""Keeping what a function refers to as it was, for one that is called long after it was handed over."""

import copy
import dis
from collections.abc import Callable, Iterator
from functools import partial
from types import CellType, CodeType, FunctionType, SimpleNamespace
from typing import Any, TypeVar

import numpy as np

F = TypeVar("F", bound=Callable[..., Any])

_CHANGING_METHODS = {"add", "append", "extend", "insert", "update", "setdefault", "pop", "popleft", "remove", "discard"}
_CHANGING_CODES = {"STORE_GLOBAL", "STORE_SUBSCR", "STORE_SLICE", "STORE_ATTR"}


def frozen(function: F) -> F:
    """Returns a function whose outer variables keep the values that they have now.

    So each of `[ds.filter(lambda b: b["lang"] == lang) for lang in langs]` keeps its own language. Lists, dicts, sets,
    arrays and namespaces are copied too, unless the function may change them itself, as one that drops duplicates does.
    """
    return _frozen(function, {}, copies=True)  # type: ignore[no-any-return]


def _frozen(value: Any, seen: dict[int, Any], copies: bool) -> Any:
    if type(value) is partial:
        return partial(_frozen(value.func, seen, copies), *value.args, **value.keywords)
    if not isinstance(value, FunctionType):
        is_plain = type(value) in (list, dict, set, np.ndarray, SimpleNamespace) or type(value).__name__ == "Namespace"
        return copy.copy(value) if is_plain and copies else value
    if id(value) in seen:
        return seen[id(value)]
    steps = [step for code in _with_inner(value.__code__) for step in dis.get_instructions(code)]
    assigned = {step.argval for step in steps if step.opname in ("STORE_DEREF", "STORE_GLOBAL")}
    methods = {step.argval for step in steps if step.opname in ("LOAD_ATTR", "LOAD_METHOD")}
    copies = copies and not (methods & _CHANGING_METHODS or {step.opname for step in steps} & _CHANGING_CODES)
    outer = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
    cells = [(name, cell, CellType()) for name, cell in outer]
    keeps_globals = any(step.opname == "STORE_GLOBAL" for step in steps)
    names = value.__globals__ if keeps_globals else dict(value.__globals__)
    closure = tuple(old if name in assigned or _is_empty(old) else new for name, old, new in cells)
    made = seen[id(value)] = FunctionType(value.__code__, names, value.__name__, value.__defaults__, closure)
    made.__kwdefaults__ = value.__kwdefaults__
    vars(made).update(vars(value))

    def kept(inner: Any) -> Any:
        is_a_librarys = isinstance(inner, FunctionType) and inner.__globals__ is not value.__globals__
        return inner if is_a_librarys else _frozen(inner, seen, copies)

    for (_, old, new), used in zip(cells, closure, strict=True):
        if used is new:
            new.cell_contents = kept(old.cell_contents)
    if not keeps_globals:
        used_names = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"} & names.keys()
        names.update({name: kept(names[name]) for name in used_names})
    return made


def _is_empty(cell: CellType) -> bool:
    return cell == CellType()  # comparing with an empty cell never looks at the contents


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _with_inner(inner)
