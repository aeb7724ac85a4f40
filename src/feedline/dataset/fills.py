"""What `pad` and `pack` put in the gaps."""

import numbers
from collections.abc import Container, Mapping
from typing import Any

import numpy as np

from feedline._checks import check_int, columns_among, listed
from feedline.dataset.base import Dataset
from feedline.errors import ConfigError

FillValue = float | Mapping[str, float] | None

IGNORED_LABEL = -100

LOSS_MASKS = ("loss_mask", "label_mask", "completion_mask", "assistant_masks")
"""The usual names of columns that are 0 for the tokens that are not to be learnt."""


class Fills:
    """The fill of each column, from a user's `value=`. Its text is part of a state's fingerprint."""

    def __init__(self, dataset: Dataset, value: FillValue, tokens: str = "input_ids") -> None:
        named = value if isinstance(value, Mapping) else {}
        if isinstance(value, Mapping):
            columns_among(value, dataset.columns)
            value = None
        self._default = _checked(0 if value is None else value)
        self._named = {name: _checked(fill) for name, fill in named.items()}
        if value is None and tokens not in named and (pad_id := _pad_id(dataset)):
            self._named[tokens] = pad_id

    def of(self, column: str) -> float:
        if column in self._named:
            return self._named[column]
        if column == "labels":
            return IGNORED_LABEL
        return 0 if column.endswith(("mask", "masks", "type_ids", "position_ids", "segment_ids")) else self._default

    def __str__(self) -> str:
        return str(dict(sorted(self._named.items())) or self._default)


def label_column(columns: Container[str]) -> str | None:
    """Returns the first of these columns that says which tokens to learn, if any does."""
    return next((name for name in ("labels", *LOSS_MASKS) if name in columns), None)


def widened_for(dtype: np.dtype, fill: float) -> np.dtype:
    """The dtype, widened if the fill would not fit: unsigned labels cannot hold -100."""
    if dtype.kind in "fc" or fill in (0, 1):
        return dtype
    if not float(fill).is_integer():
        return np.dtype(np.float64)
    fits = dtype.kind != "b" and np.iinfo(dtype).min <= fill <= np.iinfo(dtype).max
    return dtype if fits else np.dtype(np.int64)


def _pad_id(dataset: Dataset) -> int | None:
    ids = {stage._pad_id for stage in dataset._stages() if stage._pad_id is not None}
    if len(ids) > 1:
        raise ConfigError(f"The tokenizers in this pipeline pad with {listed(sorted(ids))}. Choose one with value=.")
    return next(iter(ids), None)


def _checked(value: Any) -> float:
    if not isinstance(value, numbers.Real):
        raise ConfigError(f"The value to pad with must be a number, not {value!r}.")
    if isinstance(value, numbers.Integral):
        return check_int("The value to pad with", value, -(2**63), 2**63 - 1)
    return float(value)
