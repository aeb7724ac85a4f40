"""A dataset's block: one source, mixture or concatenation, and then its steps."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from feedline._checks import listed
from feedline.config.arguments import checked, parameters_of
from feedline.config.options import open_arguments
from feedline.config.place import Place
from feedline.config.steps import Tokenizers, parse_steps, step_names
from feedline.dataset import opening
from feedline.dataset.base import Dataset
from feedline.dataset.combined import concat
from feedline.dataset.mixture import mix
from feedline.storage.cache import find_cache

Opener = Callable[[], Dataset]
"""A block that has been checked. Calling it opens the data."""

_RUN_CODE = ("allow_pickle", "trust_remote_code")
_PATHS = ("path", "masks")
_STAND_IN_ROWS = 2**40


class Context(NamedTuple):
    """What the caller passed beside the config, and a list to which each source adds itself."""

    tokenizers: Tokenizers
    allow_pickle: bool
    for_sources: Mapping[str, Any]  # arguments of every `fl.open`
    sources: list[dict[str, Any]]


def parse_dataset(block: Any, place: Place, context: Context) -> Opener:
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
    parsed = parse_steps(steps, place / "steps", context.tokenizers)

    def open_data() -> Dataset:
        ds = start()
        for step in parsed:
            ds = step(ds)
        return ds

    return open_data


def _refuse_misplaced(given: dict[Any, Any], place: Place) -> None:
    """Keys that other loaders take beside the path. Here `split` is both a step and an argument of `fl.open`."""
    for key in given:
        if key in step_names() and key != "split":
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
    for key in arguments.keys() & _PATHS:
        path = arguments[key]
        arguments[key] = list(map(place.pattern, path)) if isinstance(path, list) else place.pattern(path)
    arguments["cache"] = place.path(arguments.get("cache"))
    merged = {**(arguments.get("storage_options") or {}), **context.for_sources.get("storage_options", {})}
    arguments.update(context.for_sources, storage_options=merged or None)
    with place.blamed():
        find_cache(arguments["cache"], arguments.get("cache_limit"))  # to check them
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


def schedule(value: Any) -> Any:
    """A mapping from first rows to values, as the list of pairs that Python takes."""
    is_schedule = isinstance(value, dict) and value and all(isinstance(key, int | float) for key in value)
    return list(value.items()) if is_schedule else value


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
