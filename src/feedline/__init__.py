"""A training-data loader in which the order of the data is computed, never stored.

The names here, in `feedline.samplers`, `feedline.transforms` and the other modules that docs/api.md lists are public.
"""

from feedline import samplers, transforms
from feedline._from_config import from_config
from feedline.dataset.dataset import Dataset
from feedline.dataset.opening import concat, from_arrays, from_source, mix, open, range
from feedline.errors import ConfigError, DataError, FeedlineError, StateError
from feedline.integrations import _fit_loop  # noqa: F401  # lets a plain Loader resume under Lightning
from feedline.loader.loader import EvalLoader, Loader
from feedline.order.reservoir import reservoir_sample
from feedline.writing import write

__version__ = "0.1.0"

__all__ = [
    "ConfigError",
    "DataError",
    "Dataset",
    "EvalLoader",
    "FeedlineError",
    "Loader",
    "StateError",
    "concat",
    "from_arrays",
    "from_config",
    "from_source",
    "mix",
    "open",
    "range",
    "reservoir_sample",
    "samplers",
    "transforms",
    "write",
]
