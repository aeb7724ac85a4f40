"""`fl.EvalLoader`."""

import weakref
from collections.abc import Iterator
from typing import Any

from feedline.dataset.base import Dataset
from feedline.loader.base import BaseLoader, OnError, OutputKind
from feedline.loader.batching import Collate
from feedline.loader.prefetch import Items, Reader
from feedline.loader.ranks import Axes


class EvalLoader(BaseLoader):
    """Each pass is the whole dataset, in the order of epoch 0, however early the last pass stopped.

    Every rank gets the same number of full batches. The boolean column `_valid` is False for filler rows.
    The arguments are those of `Loader`.
    """

    def __init__(
        self,
        ds: Dataset,
        batch_size: int | None = None,
        *,
        global_batch_size: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        mesh: Any = None,
        data_axes: Axes | None = None,
        output: OutputKind = "numpy",
        device: Any = None,
        collate: Collate | None = None,
        prefetch: int | None = None,
        locality: bool = True,
        workers: int = 0,
        on_error: OnError = "raise",
        max_bad_rows: float = 0.05,
    ) -> None:
        super().__init__(
            ds,
            batch_size=batch_size,
            global_batch_size=global_batch_size,
            rank=rank,
            world_size=world_size,
            mesh=mesh,
            data_axes=data_axes,
            last="pad",
            output=output,
            device=device,
            collate=collate,
            prefetch=prefetch,
            locality=locality,
            workers=workers,
            on_error=on_error,
            max_bad_rows=max_bad_rows,
        )
        self._passes: weakref.WeakSet[Reader] = weakref.WeakSet()

    def __len__(self) -> int:
        """The batches that this rank yields in a pass."""
        return self._batches_in_epoch(0)

    def __iter__(self) -> Iterator[Any]:
        self._check_rank()
        reader = self._new_reader()
        reader.end_with(0)
        self._passes.add(reader)
        return Items(reader, reader.next_batch)

    def _readers(self) -> list[Reader]:
        return list(self._passes)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_passes": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _passes=weakref.WeakSet())
