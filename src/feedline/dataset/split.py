"""`ds.split`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from feedline._checks import seed_of
from feedline._lazy import cached_property
from feedline.dataset.base import Dataset
from feedline.dataset.request import Epochs
from feedline.dataset.resized import Resized
from feedline.dataset.views import Reordered
from feedline.errors import ConfigError
from feedline.native import Ints
from feedline.order import splitting
from feedline.order.keys import digest_of_value
from feedline.order.layout import Layout
from feedline.order.shares import apportion, whole_weights


class SplitPart(Reordered):
    def __init__(
        self, parent: Dataset, by_block: Dataset, part: splitting.Part, name: str, shares: dict[str, float], seed: int
    ) -> None:
        self._parent, self._regrouped, self._part = parent, by_block, part
        self._part_name, self._shares, self._seed = name, shares, seed
        self._length = int(part.starts[-1])

    @cached_property
    def _layout(self) -> Layout:
        return Layout(np.diff(self._part.starts))

    def _route(self, positions: Ints, epochs: Epochs) -> tuple[Ints, Epochs]:
        return self._part.rows(self._routed_to._layout, positions), epochs

    def _settings(self) -> dict[str, Any]:
        part = f"{sorted(self._shares).index(self._part_name)}: {self._part_name}"
        sizes = digest_of_value(_counts(len(self._parent), self._shares), size=4)
        return {"op": "split", "part": part, "seed": self._seed, "sizes": sizes}


def _counts(rows: int, shares: Mapping[str, float]) -> list[int]:
    return apportion(rows, whole_weights({name: shares[name] for name in sorted(shares)}))


def split(parent: Dataset, shares: Mapping[str, float], seed: int) -> dict[str, Dataset]:
    parent._require_fixed("split", "split(...)[name]")
    if not isinstance(shares, Mapping) or not shares or not all(isinstance(name, str) for name in shares):
        raise ConfigError(f"split takes a dict such as {{'train': 0.99, 'val': 0.01}}, not {shares!r}.")
    if any(isinstance(stage, Resized) and len(stage) > len(stage._parent) for stage in parent._stages()):
        raise ConfigError(
            "split after repeat or resize would put copies of a row in different parts. "
            "Split first, as in ds.split(...)[name].repeat(...)."
        )
    names, seed = sorted(shares), seed_of(seed)
    counts = _counts(len(parent), shares)
    total = sum(shares.values())
    if abs(total - 1) > 1e-6 and total != len(parent):
        raise ConfigError(
            f"The shares of a split must add up to 1, or to the dataset's {len(parent):,} rows, not to {total:g}."
        )
    if empty := [name for name, count in zip(names, counts, strict=True) if shares[name] and not count]:
        raise ConfigError(f"The share of {empty[0]!r} is less than one of the {len(parent):,} rows. Raise it.")
    by_block = parent._by_block()
    parts = dict(zip(names, splitting.split(by_block._layout, counts, seed), strict=True))
    return {name: SplitPart(parent, by_block, parts[name], name, dict(shares), seed) for name in shares}
