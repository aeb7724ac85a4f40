"""Following positions down a pipeline to the rows that its samplers choose among: stored rows, or packs."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from feedline.dataset.base import Dataset
from feedline.dataset.combined import Combined
from feedline.dataset.request import Epochs
from feedline.dataset.views import Reordered, Transformed
from feedline.native import Ints


class Leaf(NamedTuple):
    """A stage at which the tracing ends, since its rows are its own. Reports call it a source."""

    name: str  # a mixture's for it, or else its path
    dataset: Dataset


def leaves_of(ds: Dataset, name: str = "") -> list[Leaf]:
    if isinstance(ds, Reordered | Transformed):
        return leaves_of(ds._parent, name)
    if not isinstance(ds, Combined):
        return [Leaf(name or ds._name(), ds)]
    names = [f"{name}/{own}".removeprefix("/") if name or ds._is_named else "" for own in ds._names]
    return [leaf for own, part in zip(names, ds._datasets, strict=True) for leaf in leaves_of(part, own)]


class Traced(NamedTuple):
    """Some items of a request, at the rows of one leaf."""

    number: int  # in `leaves_of`
    leaf: Dataset
    items: Ints
    rows: Ints
    passes: Epochs


def trace(ds: Dataset, positions: Ints, epochs: Epochs) -> tuple[Ints, Ints]:
    """Each position's leaf, by number, and its row there."""
    leaves, rows = np.zeros((2, len(positions)), np.int64)
    for found in traced(ds, positions, epochs):
        leaves[found.items], rows[found.items] = found.number, found.rows
    return leaves, rows


def traced(ds: Dataset, positions: Ints, epochs: Epochs) -> Iterator[Traced]:
    if isinstance(ds, Reordered):
        yield from traced(ds._routed_to, *ds._route(positions, epochs))
    elif isinstance(ds, Transformed):
        yield from traced(ds._parent, positions, epochs)
    elif isinstance(ds, Combined):
        firsts = np.cumsum([0, *(len(leaves_of(part)) for part in ds._datasets)]).tolist()
        for part, items, rows, passes in ds._routes(positions, epochs):
            for found in traced(ds._datasets[part], rows, passes):
                yield found._replace(number=firsts[part] + found.number, items=items[found.items])
    else:
        yield Traced(0, ds, np.arange(len(positions)), positions, epochs)
