"""A config's `dataset` block: one source, mixture or concatenation, and then its steps.

The steps are the methods of `Dataset`, by name. Parsing checks a block and returns a function that opens it, so every
mistake shows before any data is touched.
"""

import importlib
import inspect
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from feedline._checks import listed
from feedline.config.arguments import Parameters, by_name, checked, is_plain, parameters_of, typed
from feedline.config.document import Place
from feedline.config.options import open_arguments
from feedline.dataset import opening
from feedline.dataset.dataset import Dataset
from feedline.dataset.opening import concat, mix
from feedline.storage.cache import find_cache

Opener = Callable[[], Dataset]
"""An opener is a block that has been checked. Calling it opens the data."""

Step = Callable[[Dataset], Dataset]

_RUN_CODE = ("allow_pickle", "trust_remote_code")
_PATTERNS = ("path", "masks")
_PATHS = ("cache", "scans", "snapshot", "since", "origins", "ids")
_STAND_IN_ROWS = 2**40

_NEED_PYTHON = ("filter", "map")
# The first argument of these is an object. A config names one of the module's classes, and can name no other.
_READY_MADE = {"sample": "feedline.samplers", "map_batches": "feedline.transforms"}
_SLICE = ("start", "stop", "step")


class Tokenizers(NamedTuple):
    """These are the tokenizers on offer to whatever has a parameter `tokenizer`."""

    given: Any  # beside the config, in place of any that it names
    shared: Any  # at the top of the config

    def fill(self, parameters: Parameters, arguments: dict[Any, Any], place: Place) -> dict[Any, Any]:
        """Returns the arguments with a tokenizer filled in: the given one, else their own, else the shared one."""
        if "tokenizer" in parameters:
            for tokenizer in (self.given, tokenizer_at(arguments.get("tokenizer"), place), self.shared):
                if tokenizer is not None:
                    return {**arguments, "tokenizer": tokenizer}
        return arguments


class Context(NamedTuple):
    """A context holds what the caller passed beside the config, and a list to which each source adds itself."""

    tokenizers: Tokenizers
    allow_pickle: bool
    for_sources: Mapping[str, Any]  # arguments of every `fl.open`
    sources: list[dict[str, Any]]


def parse_dataset(block: Any, place: Place, context: Context) -> Opener:
    """Checks a dataset's block, and returns the function that opens it."""
    if isinstance(block, Dataset):
        return lambda: block
    given = {"path": block} if isinstance(block, str) else place.mapping(block)
    steps = given.pop("steps", None)
    _refuse_misplaced(given, place)
    kinds = [kind for kind in _KINDS if kind in given]
    if not kinds:
        place.require_known(given, {**_KINDS, **parameters_of(opening.open), **parameters_of(mix, but=["datasets"])})
    if len(kinds) != 1:
        raise place.error(f"a dataset needs exactly one of the keys {listed(_KINDS)}.")
    start = _KINDS[kinds[0]](given, place, context)
    parsed = _parse_steps(steps, place / "steps", context.tokenizers)

    def open_data() -> Dataset:
        ds = start()
        for step in parsed:
            ds = step(ds)
        return ds

    return open_data


def tokenizer_at(name: Any, place: Place) -> Any:
    """Resolves a tokenizer's name. A file or folder beside the config comes before a model of that name."""
    if not isinstance(name, str):
        return name
    is_path = name.startswith(".") or name.endswith(".json") or os.path.exists(place.path(name))
    return place.path(name) if is_path else name


def schedule(value: Any) -> Any:
    """Turns a mapping from first rows to values into the list of pairs that Python takes."""
    is_schedule = isinstance(value, dict) and value and all(isinstance(key, int | float) for key in value)
    return list(value.items()) if is_schedule else value


def _with_paths(arguments: dict[Any, Any], place: Place) -> dict[Any, Any]:
    """Returns the arguments, with those that name a file or a folder as seen from the config's folder."""
    return {key: place.path(value) if key in _PATHS else value for key, value in arguments.items()}


# Sources, mixtures and concatenations


def _refuse_misplaced(given: dict[Any, Any], place: Place) -> None:
    """Says where the keys belong that other loaders take beside the path. `split` passes, as `fl.open` has it too."""
    for key in given:
        if key in _step_names() and key != "split":
            advice = f"a step. List it under 'steps', as in 'steps: [{key}]'"
        elif key in ("batch_size", "global_batch_size", "workers"):
            advice = "a key of 'loader', at the top level"
        elif key == "weight":
            advice = "given beside 'mix', as in 'weights: {web: 0.7, code: 0.3}'"
        else:
            continue
        raise (place / key).error(f"{key} is {advice}.")


def _path(given: dict[Any, Any], place: Place, context: Context) -> Opener:
    arguments = open_arguments(given, place)
    if isinstance(arguments["path"], str) and not arguments["path"]:
        raise (place / "path").error("it is empty. Name a file, a folder or a URL.")
    for key in _RUN_CODE:
        if arguments.get(key) and not context.allow_pickle:
            raise (place / key).error(
                "this lets the data run code, which a config alone cannot allow. If you trust both, also pass "
                "allow_pickle=True to from_config, or --allow-pickle to the command."
            )
    for key in arguments.keys() & _PATTERNS:
        path = arguments[key]
        arguments[key] = list(map(place.pattern, path)) if isinstance(path, list) else place.pattern(path)
    arguments = _with_paths({"cache": None, **arguments}, place)
    merged = {**(arguments.get("storage_options") or {}), **context.for_sources.get("storage_options", {})}
    arguments.update(context.for_sources, storage_options=merged or None)
    with place.blamed():
        find_cache(arguments["cache"], arguments.get("cache_limit"), arguments.get("offline"))  # to check them
    context.sources.append(arguments)

    def open_data() -> Dataset:
        with place.blamed():
            return opening.open(**arguments)

    return open_data


def _range(given: dict[Any, Any], place: Place, context: Context) -> Opener:
    parameters = parameters_of(opening.range)
    parameters["range"] = parameters.pop("n")
    arguments = checked(parameters, given, place, also=["steps"])
    with place.blamed():
        ds = opening.range(arguments.pop("range"), **arguments)
    return lambda: ds


def _concat(given: dict[Any, Any], place: Place, context: Context) -> Opener:
    place.require_known(given, ["concat", "steps"])
    if not isinstance(given["concat"], list) or not given["concat"]:
        raise (place / "concat").error("this must be a list of datasets.")
    parts = [parse_dataset(block, place / "concat" / number, context) for number, block in enumerate(given["concat"])]

    def open_data() -> Dataset:
        datasets = [part() for part in parts]
        with place.blamed():
            return concat(datasets)

    return open_data


def _mix(given: dict[Any, Any], place: Place, context: Context) -> Opener:
    blocks = (place / "mix").mapping(given.pop("mix"))
    if unnamed := [name for name in blocks if not isinstance(name, str)]:
        raise (place / "mix").error(f"a source's name must be text. Put {unnamed[0]} in quotes.")
    sources = {name: parse_dataset(block, place / "mix" / name, context) for name, block in blocks.items()}
    if "weights" in given:
        given["weights"] = schedule(given["weights"])
    arguments = checked(parameters_of(mix, but=["datasets"]), given, place, also=["mix", "steps"])
    _check_names(arguments.get("weights"), list(sources), place / "weights")
    # Mixing stand-ins finds what is wrong with the weights before any data is opened. Default weights come from the
    # sizes, so the stand-ins' say nothing of whether fixed subsets would fit.
    trial = arguments if arguments.get("weights") else {**arguments, "redraw": True}
    with place.blamed():
        mix(dict.fromkeys(sources, opening.range(_STAND_IN_ROWS)), **trial)

    def open_data() -> Dataset:
        datasets = {name: source() for name, source in sources.items()}
        with place.blamed():
            return mix(datasets, **arguments)

    return open_data


def _check_names(weights: Any, names: list[str], place: Place) -> None:
    phases = weights if isinstance(weights, list) else [(0, weights)]
    for phase in phases:
        if isinstance(phase, list | tuple) and phase and isinstance(phase[-1], dict):
            place.require_known(phase[-1], names, "source")


_KINDS: dict[str, Callable[[dict[Any, Any], Place, Context], Opener]] = {
    "path": _path,
    "mix": _mix,
    "concat": _concat,
    "range": _range,
}


# Steps


def _step_names() -> list[str]:
    methods = (name for name, member in vars(Dataset).items() if inspect.isfunction(member))
    return [name for name in methods if not name.startswith("_") and name not in ("take", *_NEED_PYTHON)]


def _parse_steps(steps: Any, place: Place, tokenizers: Tokenizers) -> list[Step]:
    if not isinstance(steps, list | None):
        raise place.error("steps is a list, in which each begins with a dash, as in '- shuffle: {seed: 0}'.")
    return [_step(step, place / number, tokenizers) for number, step in enumerate(steps or [])]


def _step(step: Any, place: Place, tokenizers: Tokenizers) -> Step:
    name, value = _named(step, place, "a step")
    if name in _NEED_PYTHON:
        raise place.error(f"{name} takes a Python function, and a config runs no code. Build this pipeline in Python.")
    place.require_known([name], _step_names(), "step")
    place, parameters = place / name, parameters_of(getattr(Dataset, name))
    if isinstance(value, bool):
        raise place.error(f"a step is not switched on or off. Write '- {name}', or leave it out.")
    if name == "split":
        return _split_step(place.mapping(value), parameters, place)
    if name in _READY_MADE:
        arguments = _with_object(_READY_MADE[name], value, parameters, place, tokenizers)
    else:
        given = by_name(parameters, _rows(value, place) if name == "select" else value, place)
        arguments = checked(parameters, tokenizers.fill(parameters, given, place), place)
    arguments = _with_paths(arguments, place)

    def apply(ds: Dataset) -> Dataset:
        with place.blamed():
            result: Dataset = getattr(ds, name)(**arguments)
        return result

    return apply


def _named(value: Any, place: Place, what: str) -> tuple[Any, Any]:
    """Splits a block of the form `name` or `name: arguments` into the two."""
    if isinstance(value, str):
        return value, None
    if not isinstance(value, dict) or len(value) != 1:
        raise place.error(f"{what} is one name, with its arguments indented further than that name.")
    return next(iter(value.items()))


def _rows(value: Any, place: Place) -> Any:
    """Returns the argument of `select`, where a mapping of start, stop and step is a slice."""
    if not isinstance(value, dict) or "rows" in value:
        return value
    place.require_known(value, [*_SLICE, "rows"])
    return slice(*(typed(value.get(key), int | None, place / key) for key in _SLICE))


def _split_step(given: dict[Any, Any], parameters: Parameters, place: Place) -> Step:
    """Parses the step `split`. The method gives every part, so the step has the key `part` to choose one."""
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
    """Parses the arguments of a step such as `sample: {BlockShuffle: {lanes: 8}}`.

    The class's name stands for the first.
    """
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
    arguments = checked(parameters, _with_paths(arguments, place), place)
    with place.blamed():
        return classes[name](**arguments)


def _classes(module: str) -> dict[str, type]:
    found = importlib.import_module(module)
    classes = {name: getattr(found, name) for name in found.__all__ if name != "Layout"}
    return {name: each for name, each in classes.items() if isinstance(each, type) and not inspect.isabstract(each)}
