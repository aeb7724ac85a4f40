"""A config's keys are the parameters of real functions, so their signatures are its schema."""

import inspect
import os
import types
import typing
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from feedline._checks import listed
from feedline.config.document import Place

Parameters = dict[str, inspect.Parameter]

_YES_AND_NO = {"yes": True, "on": True, "no": False, "off": False}
_IN_WORDS: dict[Any, str] = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


def parameters_of(function: Callable[..., Any], but: Collection[str] = ()) -> Parameters:
    found = inspect.signature(function).parameters.values()
    named = (each for each in found if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD))
    return {each.name: each for each in named if each.name not in ("self", *but)}


def by_name(parameters: Parameters, value: Any, place: Place) -> dict[Any, Any]:
    """Returns a block as a mapping of arguments. Any other value is the first of them, as in `pack: 2048`."""
    if isinstance(value, dict | None) or not parameters:
        return place.mapping(value)
    return {next(iter(parameters)): value}


def checked(parameters: Parameters, given: dict[Any, Any], place: Place, also: Collection[str] = ()) -> dict[str, Any]:
    """Returns the arguments, once their names and types fit. `also` names keys that the caller has taken out."""
    place.require_known(given, [*also, *parameters])
    if missing := [name for name, each in parameters.items() if each.default is each.empty and name not in given]:
        raise place.error(f"it lacks {listed(missing)}.")
    return {name: typed(value, parameters[name].annotation, place / name) for name, value in given.items()}


def typed(value: Any, annotation: Any, place: Place) -> Any:
    """Returns the value as the annotation has it: 1e6 for an int, `no` for a bool.

    What a container holds is left open.
    """
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    kinds = typing.get_args(annotation) if is_union else (annotation,)
    if not is_plain(value):
        return value  # an object from Python, for the function itself to judge
    if isinstance(value, float) and value.is_integer() and int in kinds:
        return int(value)
    if isinstance(value, str) and value.lower() in _YES_AND_NO and {bool, typing.Literal[False]} & set(kinds):
        value = _YES_AND_NO[value.lower()]
    if any(_fits(value, kind) for kind in kinds):
        return value
    wanted = " or ".join(dict.fromkeys(filter(None, map(_in_words, kinds))))
    hint = " Put it in quotes." if str in kinds and isinstance(value, int | float) else ""
    raise place.error(f"this must be {wanted}, not {place.quote(value)}.{hint}")


def is_plain(value: Any) -> bool:
    """Tells whether a value is of a type that YAML could have given."""
    return isinstance(value, str | int | float | list | dict | None)


def _fits(value: Any, kind: Any) -> bool:
    origin = typing.get_origin(kind) or kind
    if origin is typing.Literal:
        return any(type(value) is type(choice) and value == choice for choice in typing.get_args(kind))
    if origin in (int, float):
        return isinstance(value, int | origin) and not isinstance(value, bool)
    if origin in (bool, str, types.NoneType, os.PathLike, Callable):
        return isinstance(value, origin)
    if _is_subclass(origin, Mapping):
        return isinstance(value, dict)
    if _is_subclass(origin, Iterable):
        return isinstance(value, list) or (isinstance(value, str) and str in typing.get_args(kind))
    return True


def _in_words(kind: Any) -> str | None:
    origin = typing.get_origin(kind) or kind
    if origin is typing.Literal:
        return " or ".join(map(repr, typing.get_args(kind)))
    if origin is Callable:
        return "a function, which only Python can pass"
    if origin not in _IN_WORDS and _is_subclass(origin, Iterable):
        return "a mapping" if _is_subclass(origin, Mapping) else "a list"
    return _IN_WORDS.get(origin)


def _is_subclass(origin: Any, base: type) -> bool:
    return isinstance(origin, type) and issubclass(origin, base)
