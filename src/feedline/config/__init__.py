"""`fl.from_config`: a pipeline and its loader, from YAML or a dict."""

import os
from collections.abc import Mapping
from typing import Any

from feedline.loader.loader import EvalLoader, Loader
from feedline.storage.cache import CacheOption


def from_config(
    config: str | os.PathLike[str] | Mapping[str, Any],
    *,
    tokenizer: Any = None,
    allow_pickle: bool = False,
    cache: CacheOption = None,
    cache_limit: int | str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    **loader_options: Any,
) -> Loader | EvalLoader:
    """The loader that a YAML file, a dict or an OmegaConf node describes. It is checked before any data is opened.

    It may be ModernBERT's `train_loader` or `eval_loader` block, whose keywords docs/from-modernbert.md lists.

    Args:
        tokenizer: For every step that takes one, in place of the config's.
        allow_pickle: Lets the config's own `allow_pickle: true` take effect.
        cache, cache_limit, storage_options: For every source, over the config's.
        loader_options: Arguments of the loader, such as `rank` and `batch_size`, over the config's.
    """
    from feedline.config.pipeline import parse  # it imports yaml

    for_sources = {"cache": cache, "cache_limit": cache_limit, "storage_options": storage_options}
    pipeline = parse(config, {"tokenizer": tokenizer, "allow_pickle": allow_pickle, **for_sources, **loader_options})
    pipeline.check_sizes()
    return pipeline.loader(pipeline.dataset())
