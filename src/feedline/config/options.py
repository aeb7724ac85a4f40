"""The keys of a source: the parameters of `fl.open`, and the options of the formats."""

from collections.abc import Callable, Iterator
from typing import Any

from feedline.config.arguments import Parameters, checked, parameters_of
from feedline.config.document import Place
from feedline.dataset import opening
from feedline.formats import detect
from feedline.formats.registry import BUILT_IN, HUB, all_formats, format_named


def open_arguments(given: dict[Any, Any], place: Place) -> dict[str, Any]:
    """Which format a path has is known only once it is opened, so any format's option passes here."""
    parameters = parameters_of(opening.open)
    if (format := given.get("format")) is not None and str(format) not in BUILT_IN:
        (place / "format").require_known([str(format)], [each.name for each in all_formats()], "format")
    if others := given.keys() - parameters.keys():
        for opener in _openers(given):
            parameters = parameters | _options_of(opener)
            if format is None and others <= parameters.keys():
                break  # the other formats need not be imported
    return checked(parameters, given, place, also=["steps"])


def _openers(given: dict[Any, Any]) -> Iterator[Callable[..., Any]]:
    path, format = given["path"], given.get("format")
    is_hub = detect.is_hub_dataset(path)
    if not is_hub and detect.is_on_hub(path):
        yield HUB.load_opener()  # for `token` and `revision`
    for each in [HUB] if is_hub else [format_named(format)] if format else all_formats():
        try:
            yield each.load_opener()
        except ImportError:
            if is_hub or format:
                raise


def _options_of(opener: Callable[..., Any]) -> Parameters:
    options = (each for each in parameters_of(opener).values() if each.kind is each.KEYWORD_ONLY)
    return {each.name: each.replace(default=None) for each in options}  # what one format requires, another lacks
