"""`steps:`, which are the methods of Dataset by name, in order."""

import importlib
import inspect
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from feedline.config.arguments import Parameters, by_name, checked, is_plain, parameters_of, typed
from feedline.config.place import Place
from feedline.dataset.base import Dataset

Step = Callable[[Dataset], Dataset]

_NEED_PYTHON = ("filter", "map")
# The first argument of these is an object. A config names one of the module's classes, and can name no other.
_READY_MADE = {"sample": "feedline.samplers", "map_batches": "feedline.transforms"}
_SLICE = ("start", "stop", "step")


class Tokenizers(NamedTuple):
    """For whatever has a parameter `tokenizer`."""

    given: Any  # beside the config, in place of any that it names
    shared: Any  # at the top of the config

    def fill(self, parameters: Parameters, arguments: dict[Any, Any], place: Place) -> dict[Any, Any]:
        """The arguments, with the first tokenizer there is of: the given one, their own, and the shared one."""
        if "tokenizer" in parameters:
            for tokenizer in (self.given, tokenizer_at(arguments.get("tokenizer"), place), self.shared):
                if tokenizer is not None:
                    return {**arguments, "tokenizer": tokenizer}
        return arguments


def tokenizer_at(name: Any, place: Place) -> Any:
    """A file or folder beside the config comes before a model of that name."""
    if not isinstance(name, str):
        return name
    is_path = name.startswith(".") or name.endswith(".json") or os.path.exists(place.path(name))
    return place.path(name) if is_path else name


def step_names() -> list[str]:
    methods = (name for name, member in vars(Dataset).items() if inspect.isfunction(member))
    return [name for name in methods if not name.startswith("_") and name not in ("take", *_NEED_PYTHON)]


def parse_steps(steps: Any, place: Place, tokenizers: Tokenizers) -> list[Step]:
    if not isinstance(steps, list | None):
        raise place.error("steps is a list, in which each begins with a dash, as in '- shuffle: {seed: 0}'.")
    return [_step(step, place / number, tokenizers) for number, step in enumerate(steps or [])]


def _step(step: Any, place: Place, tokenizers: Tokenizers) -> Step:
    name, value = _named(step, place, "a step")
    if name in _NEED_PYTHON:
        raise place.error(f"{name} takes a Python function, and a config runs no code. Build this pipeline in Python.")
    place.require_known([name], step_names(), "step")
    place, parameters = place / name, parameters_of(getattr(Dataset, name))
    if isinstance(value, bool):
        raise place.error(f"a step is not switched on or off. Write '- {name}', or leave it out.")
    if name == "split":
        return _split(place.mapping(value), parameters, place)
    if name in _READY_MADE:
        arguments = _with_object(_READY_MADE[name], value, parameters, place, tokenizers)
    else:
        given = by_name(parameters, _rows(value, place) if name == "select" else value, place)
        arguments = checked(parameters, tokenizers.fill(parameters, given, place), place)
    if "cache" in arguments:
        arguments["cache"] = place.path(arguments["cache"])

    def apply(ds: Dataset) -> Dataset:
        with place.blamed():
            result: Dataset = getattr(ds, name)(**arguments)
        return result

    return apply


def _named(value: Any, place: Place, what: str) -> tuple[Any, Any]:
    """`name`, or `name: arguments`."""
    if isinstance(value, str):
        return value, None
    if not isinstance(value, dict) or len(value) != 1:
        raise place.error(f"{what} is one name, with its arguments indented further than that name.")
    return next(iter(value.items()))


def _rows(value: Any, place: Place) -> Any:
    """The argument of `select`, where a mapping of start, stop and step is a slice."""
    if not isinstance(value, dict) or "rows" in value:
        return value
    place.require_known(value, [*_SLICE, "rows"])
    return slice(*(typed(value.get(key), int | None, place / key) for key in _SLICE))


def _split(given: dict[Any, Any], parameters: Parameters, place: Place) -> Step:
    """The method gives every part, so the step has the key `part` to choose one."""
    part = given.pop("part", None)
    arguments = checked(parameters, given, place, also=["part"])
    if not isinstance(part, str):
        raise place.error("it needs 'part', the name of the share to keep.")
    (place / "part").require_known([part], list(map(str, arguments["shares"])), "part")

    def apply(ds: Dataset) -> Dataset:
        with place.blamed():
            return ds.split(**arguments)[part]

    return apply


def _with_object(
    module: str, value: Any, parameters: Parameters, place: Place, tokenizers: Tokenizers
) -> dict[str, Any]:
    """The arguments of a step such as `sample: {BlockShuffle: {lanes: 8}}`. The class's name stands for the first."""
    first, *others = parameters
    given = {value: None} if isinstance(value, str) else by_name(parameters, value, place)
    if not is_plain(given.get(first)):
        return checked(parameters, given, place)  # a config that is a dict may hold the object itself
    rest = {name: given.pop(name) for name in others if name in given}
    place.require_known(given, [*_classes(module), *others], "name")
    return checked(parameters, {first: _object(module, given, place, tokenizers), **rest}, place)


def _object(module: str, value: Any, place: Place, tokenizers: Tokenizers) -> Any:
    classes = _classes(module)
    name, given = _named(value, place, f"one of {', '.join(classes)} is needed here. It")
    place.require_known([name], classes, "name")
    place, parameters = place / name, parameters_of(classes[name])
    arguments = tokenizers.fill(parameters, by_name(parameters, given, place), place)
    if "sampler" in arguments:
        arguments["sampler"] = _object(module, arguments["sampler"], place / "sampler", tokenizers)
    if "ids" in arguments:
        arguments["ids"] = place.path(arguments["ids"])
    arguments = checked(parameters, arguments, place)
    with place.blamed():
        return classes[name](**arguments)


def _classes(module: str) -> dict[str, type]:
    found = importlib.import_module(module)
    classes = {name: getattr(found, name) for name in found.__all__ if name != "Layout"}
    return {name: each for name, each in classes.items() if isinstance(each, type) and not inspect.isabstract(each)}
