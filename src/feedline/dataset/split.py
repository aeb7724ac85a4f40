"""`ds.split`: the stage that gives one of several disjoint, random parts."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from feedline._checks import seed_of
from feedline._lazy import cached_property
from feedline.dataset.select import is_sparse
from feedline.dataset.stage import (
    Access,
    Epochs,
    Reordered,
    Settings,
    Stage,
    require_fixed,
)
from feedline.errors import ConfigError
from feedline.native import Ints
from feedline.order import splitting
from feedline.order.keys import digest_of_value
from feedline.order.layout import Layout
from feedline.order.shares import apportion, whole_weights


class SplitPart(Reordered):
    op = "split"

    def __init__(
        self, input: Stage, by_block: Stage, part: splitting.Part, name: str, shares: dict[str, float], seed: int
    ) -> None:
        super().__init__(input, int(part.starts[-1]))
        self._read_from, self._part = by_block, part
        self._part_name, self._shares, self._seed = name, shares, seed

    @cached_property
    def layout(self) -> Layout:
        return Layout(np.diff(self._part.starts))

    def locate(self, positions: Ints, epochs: Epochs) -> tuple[Ints, Epochs]:
        return self._part.rows(self._read_from.layout, positions), epochs

    def settings(self) -> dict[str, Any]:
        part = f"{sorted(self._shares).index(self._part_name)}: {self._part_name}"
        sizes = digest_of_value(_counts(self.input.length, self._shares), size=4)
        return {"part": part, "seed": self._seed, "sizes": sizes}

    def with_inputs(self, inputs: Sequence[Stage], saved: Settings) -> Stage:
        """Where the shares are counts of rows, the largest is taken to be what the others left."""
        shares = dict(self._shares)
        if sum(shares.values()) == self.input.length:
            shares[max(shares, key=shares.__getitem__)] += inputs[0].length - self.input.length
        return split(inputs[0], shares, self._seed)[self._part_name]

    def access(self) -> Access:
        return Access(is_sparse=is_sparse(self))


def _counts(rows: int, shares: Mapping[str, float]) -> list[int]:
    return apportion(rows, whole_weights({name: shares[name] for name in sorted(shares)}))


def split(input: Stage, shares: Mapping[str, float], seed: int) -> dict[str, Stage]:
    require_fixed(input, "split", "split(...)[name]")
    if not isinstance(shares, Mapping) or not shares or not all(isinstance(name, str) for name in shares):
        raise ConfigError(f"split takes a dict such as {{'train': 0.99, 'val': 0.01}}, not {shares!r}.")
    if input.traits.repeats_rows:
        raise ConfigError(
            "split after repeat or resize would put copies of a row in different parts. "
            "Split first, as in ds.split(...)[name].repeat(...)."
        )
    names, seed = sorted(shares), seed_of(seed)
    counts = _counts(input.length, shares)
    total = sum(shares.values())
    if abs(total - 1) > 1e-6 and total != input.length:
        raise ConfigError(
            f"The shares of a split must add up to 1, or to the dataset's {input.length:,} rows, not to {total:g}."
        )
    if empty := [name for name, count in zip(names, counts, strict=True) if shares[name] and not count]:
        raise ConfigError(f"The share of {empty[0]!r} is less than one of the {input.length:,} rows. Raise it.")
    by_block = input.by_block()
    parts = dict(zip(names, splitting.split(by_block.layout, counts, seed), strict=True))
    return {name: SplitPart(input, by_block, parts[name], name, dict(shares), seed) for name in shares}
