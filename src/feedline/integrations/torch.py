"""For those who keep torch's `DataLoader`."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, Literal

import numpy as np
from torch.utils import data

from feedline._checks import MAX_ROWS, one_of, positions_in
from feedline.dataset.dataset import Dataset, stage_of
from feedline.dataset.pipeline import by_row, read_rows
from feedline.dataset.stage import Request
from feedline.errors import ConfigError, StateError
from feedline.loader.loader import Internals, Loader
from feedline.loader.ranks import Axes
from feedline.loader.schedule import GlobalBatchSize
from feedline.loader.state import State
from feedline.order.steps import Cursor
from feedline.storage.blocks import Placements, placed

__all__ = ["BatchSampler", "MapDataset", "TrackedLoader"]

_POSITIONS_AT_ONCE = 1 << 16


class MapDataset(data.Dataset[dict[str, Any]]):
    """This presents a feedline dataset as a torch one, with one read for each batch.

    Index `epoch * len(ds) + position` is that position of that epoch, so persistent workers need no telling.

    Give it to `BatchSampler` too, and each epoch has its own order.

    Examples:
        >>> from feedline.integrations.torch import MapDataset
        >>> MapDataset(fl.range(8))[3]
        {'id': 3}
    """

    def __init__(self, ds: Dataset) -> None:
        if not isinstance(ds, Dataset):
            raise ConfigError(f"MapDataset takes a feedline dataset, not a {type(ds).__name__}.")
        if stage_of(ds).traits.is_bucketed:
            raise ConfigError(
                "MapDataset gives single rows, and each position of a bucketed dataset is a whole batch. Use "
                "fl.Loader, or give BatchSampler a bucketed order."
            )
        self._ds = ds
        self._placements: Placements = {}  # those of its BatchSampler, which knows the order

    def __len__(self) -> int:
        return len(self._ds)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return iter(self._ds)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        epochs, positions = np.divmod(positions_in(indices, MAX_ROWS, "indices"), len(self))
        if not len(positions):
            return []
        in_one_epoch = (epochs == epochs[0]).all()
        with placed(self._placements):
            return read_rows(stage_of(self._ds), Request.of(positions, int(epochs[0]) if in_one_epoch else epochs))


class BatchSampler(data.Sampler[list[int]]):
    """This sampler yields this rank's batches of indices, with a state that loads on any number of ranks.

    Iterate through `track`. `epoch`, `step`, `set_epoch`, `state_dict` and `load_state_dict` are as in `fl.Loader`.

    Args:
        order: A dataset whose column `id` holds indices into your own, such as `fl.range(n).shuffle(seed=0)`,
            or the `MapDataset` that the DataLoader reads.
        last: "short" or "drop". The other arguments are those of `fl.Loader`.

    Examples:
        >>> from torch.utils.data import DataLoader
        >>> from feedline.integrations.torch import BatchSampler
        >>> sampler = BatchSampler(fl.range(4).shuffle(seed=0), batch_size=2)
        >>> list(sampler.track(DataLoader([10, 11, 12, 13], batch_sampler=sampler)))
        [tensor([12, 10]), tensor([13, 11])]
    """

    def __init__(
        self,
        order: Dataset | MapDataset,
        batch_size: int | None = None,
        *,
        global_batch_size: GlobalBatchSize | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        mesh: Any = None,
        data_axes: Axes | None = None,
        last: Literal["short", "drop"] = "short",
        locality: bool = True,
    ) -> None:
        self._by_position = isinstance(order, MapDataset)
        if not isinstance(order, MapDataset) and not (isinstance(order, Dataset) and "id" in order.columns):
            raise ConfigError(
                "BatchSampler takes an order with the column 'id', such as fl.range(len(dataset)).shuffle(seed=0), "
                "or a MapDataset."
            )
        if isinstance(order, Dataset) and stage_of(order).traits.excludes:
            raise ConfigError(
                "BatchSampler gives only indices, so nothing would mark the rows that replace excluded ones. Use "
                "filter in place of exclude, or give it a MapDataset, whose rows have the column '_valid'."
            )
        self._loader = Loader(
            order._ds if isinstance(order, MapDataset) else order,
            batch_size,
            global_batch_size=global_batch_size,
            rank=rank,
            world_size=world_size,
            mesh=mesh,
            data_axes=data_axes,
            last=one_of("last", last, ("short", "drop")),
            locality=locality,
        )
        self._internals, self._tracking = Internals(self._loader), False
        if isinstance(order, MapDataset):
            order._placements = self._internals.placements

    def track(self, dataloader: data.DataLoader[Any]) -> "TrackedLoader":
        """Wraps the DataLoader, so that the state counts the batches that you have taken, and not the workers'.

        Looping over the DataLoader without this is an error. Epochs follow each other with no call to `set_epoch`.

        Examples:
            ```python
            batches = sampler.track(DataLoader(dataset, batch_sampler=sampler, num_workers=4))
            ```
        """
        if getattr(dataloader, "batch_sampler", None) is not self:
            raise ConfigError("track takes the DataLoader(dataset, batch_sampler=sampler) of this very sampler.")
        if not getattr(dataloader, "in_order", True):
            raise ConfigError("With in_order=False, no position tells which batches have been taken.")
        if self._by_position and not isinstance(dataloader.dataset, MapDataset):
            raise ConfigError("The sampler was made for a MapDataset, so the DataLoader must read that.")
        return TrackedLoader(self, dataloader)

    @property
    def epoch(self) -> int:
        return self._loader.epoch

    @property
    def step(self) -> int:
        return self._loader.step

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        return self._loader.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._by_position and State.from_dict(state).remix:
            raise StateError("The state was saved after a remix, which a MapDataset cannot follow. Use fl.Loader.")
        self._loader.load_state_dict(state)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[list[int]]:
        if not self._tracking:
            raise ConfigError(
                "A DataLoader draws from its sampler ahead of you, so the sampler alone cannot tell where you are. "
                "Loop over sampler.track(dataloader), and give trainers that in place of the DataLoader."
            )
        return (indices for indices, _ in self._rest_of_epoch(self._internals.cursor))

    def _rest_of_epoch(self, start: Cursor, with_indices: bool = True) -> Iterator[tuple[list[int], Cursor]]:
        """Yields the indices of each batch left in the epoch, with the cursor after it."""
        schedule, epoch = self._internals.schedule, start.epoch
        while start.epoch == epoch:
            request, cursors = schedule.next(start, max(_POSITIONS_AT_ONCE // max(schedule.timeline.sizes), 1))
            indices = self._indices(request.positions, epoch) if with_indices else []
            bounds = by_row(self._internals.stage, request).bounds
            yield from zip((indices[first:last] for first, last in pairwise(bounds)), cursors, strict=True)
            start = cursors[-1]

    def _indices(self, positions: np.ndarray, epoch: int) -> list[int]:
        ds = self._internals.dataset
        indices = positions + epoch * len(ds) if self._by_position else ds.take(positions, epoch)["id"]
        return np.asarray(indices).tolist()  # type: ignore[no-any-return]


class TrackedLoader:
    """This is what `BatchSampler.track` returns: a cursor like `fl.Loader`, which no trainer will shard again.

    It has the sampler's `state_dict` and `load_state_dict`.

    Examples:
        ```python
        batches = sampler.track(DataLoader(dataset, batch_sampler=sampler))
        for batch in batches:
            saved = batches.state_dict()
        ```
    """

    def __init__(self, sampler: BatchSampler, dataloader: data.DataLoader[Any]) -> None:
        self._sampler, self._dataloader, self._loader = sampler, dataloader, sampler._loader

    @property
    def sampler(self) -> Any:
        """Returns the object to which Lightning announces each epoch."""
        return self._loader.sampler

    def state_dict(self) -> dict[str, Any]:
        return self._sampler.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._sampler.load_state_dict(state)

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        internals = Internals(self._loader)
        internals.check_rank()
        self._sampler._tracking = True  # the DataLoader takes the sampler's iterator as it makes its own
        try:
            batches = iter(self._dataloader)
        finally:
            self._sampler._tracking = False
        cursors = self._sampler._rest_of_epoch(internals.cursor, with_indices=False)
        for batch, (_, cursor) in zip(batches, cursors, strict=True):
            internals.cursor = cursor
            yield batch
            if internals.cursor != cursor:  # a state was loaded, so what the workers have read ahead is stale
                yield from self
                return
