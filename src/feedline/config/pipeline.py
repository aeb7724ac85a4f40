"""A whole config, checked and ready to open."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from feedline.config.arguments import checked, parameters_of, typed
from feedline.config.datasets import Context, Opener, Tokenizers, parse_dataset, schedule, tokenizer_at
from feedline.config.document import KEYWORDS, Place
from feedline.dataset.dataset import Dataset
from feedline.loader.loader import EvalLoader, Loader
from feedline.loader.schedule import step_sizes

_FOR_SOURCES = ("cache", "cache_limit", "scans", "offline", "storage_options")


class Pipeline(NamedTuple):
    """A pipeline is a checked config: it holds all that is needed to open the data and make its loader."""

    dataset: Opener
    sources: list[dict[str, Any]]  # the arguments of each `fl.open`
    kind: type[Loader] | type[EvalLoader]
    options: dict[str, Any]  # the loader's
    tokenizer: Any  # the one that its steps share, if any
    place: Place  # of the loader's block

    def open(self) -> Loader | EvalLoader:
        """Opens the data, and returns its loader."""
        self.check_sizes()
        return self.loader(self.dataset())

    def check_sizes(self) -> None:
        """Refuses batch sizes that cannot work. This comes first, since opening the data may take a long scan."""
        sizes = self.options.get("batch_size"), self.options.get("global_batch_size")
        with self.place.blamed():
            step_sizes(*sizes, self.options.get("world_size") or 1)

    def loader(self, ds: Dataset) -> Loader | EvalLoader:
        with self.place.blamed():
            return self.kind(ds, **self.options)


def parse_pipeline(document: dict[Any, Any], place: Place, keywords: Mapping[str, Any]) -> Pipeline:
    """Checks a config in feedline's own form, and the keywords beside it. It opens no data."""
    keywords = {key: value for key, value in keywords.items() if value is not None}
    place.require_known(document, ["dataset", "loader", "tokenizer"])
    if "dataset" not in document:
        raise place.error("it lacks 'dataset'.")
    tokenizers = Tokenizers(keywords.pop("tokenizer", None), tokenizer_at(document.get("tokenizer"), place))
    for_sources = {key: keywords.pop(key) for key in _FOR_SOURCES if key in keywords}
    context = Context(tokenizers, keywords.pop("allow_pickle", False) is True, for_sources, [])
    dataset = parse_dataset(document["dataset"], place / "dataset", context)
    kind, options = _loader(document.get("loader"), place / "loader", keywords)
    tokenizer = tokenizers.shared if tokenizers.given is None else tokenizers.given
    return Pipeline(dataset, context.sources, kind, options, tokenizer, place / "loader")


def _loader(block: Any, place: Place, keywords: dict[str, Any]) -> tuple[type[Loader | EvalLoader], dict[str, Any]]:
    given = place.mapping(block)
    kind = EvalLoader if typed(given.pop("eval", False), bool, place / "eval") else Loader
    parameters = parameters_of(kind, but=["ds"])
    if "global_batch_size" in given:
        given["global_batch_size"] = schedule(given["global_batch_size"])
    return kind, {**checked(parameters, given, place, also=["eval"]), **checked(parameters, keywords, KEYWORDS)}
