"""One worker's rows, read many at a time."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from feedline.compat.share import Share
from feedline.dataset.base import Dataset
from feedline.dataset.request import Batch, Epochs
from feedline.dataset.views import Reordered
from feedline.loader.loader import Loader
from feedline.loader.ranks import Coordinates
from feedline.native import Ints
from feedline.order.layout import Layout

_IDS_AT_A_TIME = 1 << 13


class WorkersRows(Reordered):
    """One worker's share as a dataset, so that a `Loader` can read it, and fetch its blocks, ahead."""

    _varies = True

    def __init__(self, parent: Dataset, share: Share) -> None:
        self._parent, self._share, self._length = parent, share, len(share)

    @property
    def _layout(self) -> Layout:
        return Layout.even(len(self))

    def _route(self, positions: Ints, epochs: Epochs) -> tuple[Ints, Epochs]:
        return self._share.positions(positions), epochs

    def _settings(self) -> dict[str, Any]:
        return {"op": "share"}


def rows_of(share: Dataset, epoch: int, batch_size: int) -> Iterator[Batch]:
    if not len(share):
        return
    with warnings.catch_warnings():  # they would take one worker for the whole job; see `poor_fits`
        warnings.simplefilter("ignore", UserWarning)
        loader = Loader(share, batch_size, rank=0, world_size=1, collate=list)
    with loader:
        loader.set_epoch(epoch)
        for rows in loader.stream(epoch + 1):
            yield from rows


def sample_ids_of(share: Dataset, epoch: int, stored: list[Dataset], first_ids: list[int]) -> Iterator[int]:
    """The number of each row among all those stored, stream after stream."""
    first_of = {id(ds._sources_read()[0]): first for ds, first in zip(stored, first_ids, strict=True)}
    for start in range(0, len(share), _IDS_AT_A_TIME):
        positions = np.arange(start, min(start + _IDS_AT_A_TIME, len(share)))
        ids = np.empty_like(positions)
        for found in share._resolve(positions, epoch):
            ids[found.items] = first_of[id(found.source)] + found.rows
        yield from ids.tolist()


def poor_fits(ds: Dataset, batch_size: int, coordinates: Coordinates, locality: bool) -> list[str]:
    """What a `Loader` would say of a job of this shape."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        Loader(ds, batch_size, **coordinates._asdict(), last="pad", locality=locality)
    return [f"{warning.message} (StreamingDataset takes window= too.)" for warning in caught]
