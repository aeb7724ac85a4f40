"""`fl.from_config`: a pipeline and its loader, from YAML or a dict."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from feedline.loader.loader import EvalLoader, Loader
from feedline.storage.cache import CacheOption

if TYPE_CHECKING:
    from feedline.config.pipeline import Pipeline


def from_config(
    config: str | os.PathLike[str] | Mapping[str, Any],
    *,
    tokenizer: Any = None,
    allow_pickle: bool = False,
    cache: CacheOption = None,
    cache_limit: int | str | None = None,
    scans: str | os.PathLike[str] | None = None,
    offline: bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
    **loader_options: Any,
) -> Loader | EvalLoader:
    """Returns the loader that a YAML file, a dict or an OmegaConf node describes.

    It is checked before any data is opened.

    It may be ModernBERT's `train_loader` or `eval_loader` block, which takes the keywords of
    `feedline.compat.build_text_dataloader`.

    Args:
        tokenizer: For every step that takes one, in place of the config's.
        allow_pickle: Lets the config's own `allow_pickle: true` take effect.
        cache, cache_limit, scans, offline, storage_options: For every source, over the config's.
        loader_options: Arguments of the loader, such as `rank` and `batch_size`, over the config's.

    Examples:
        >>> loader = fl.from_config({"dataset": {"path": "data/web"}, "loader": {"batch_size": 8}})
        >>> next(iter(loader))["input_ids"].shape
        (8, 256)
    """
    caching = {"cache": cache, "cache_limit": cache_limit, "scans": scans, "offline": offline}
    keywords = {"tokenizer": tokenizer, "allow_pickle": allow_pickle, "storage_options": storage_options}
    return parse_config(config, {**keywords, **caching, **loader_options}).open()


def parse_config(config: Any, keywords: Mapping[str, Any]) -> "Pipeline":
    """Checks a config in feedline's form or ModernBERT's, and the keywords beside it. It opens no data."""
    from feedline.config.document import load  # these import yaml, which `import feedline` must not
    from feedline.config.pipeline import parse_pipeline

    document, place = load(config)
    if not _is_modernberts(document):
        return parse_pipeline(document, place, keywords)
    from feedline.compat.modernbert.pipeline import key_of, parse_modernbert

    return parse_modernbert(document, place, keywords, key_of(config))


def _is_modernberts(document: dict[Any, Any]) -> bool:
    """Tells a ModernBERT config from feedline's own. A whole one counts too, so that its error can say what to do."""
    if document.keys() & ("train_loader", "eval_loader") and "dataset" not in document:
        return True
    data = document.get("dataset")
    return document.get("name") == "text" or (isinstance(data, dict) and "max_seq_len" in data)
