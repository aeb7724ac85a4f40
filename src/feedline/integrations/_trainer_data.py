"""Loaders as the Hugging Face Trainer takes them."""

from collections.abc import Callable, Container, Iterator
from typing import Any

import torch
from accelerate.utils import recursively_apply

from feedline.dataset.stage import VALID, Request
from feedline.loader.loader import EvalLoader, Internals, Loader

Adapt = Callable[[Any], Any]


def as_collated(batch: dict[str, Any], wanted: Container[str] | None) -> dict[str, Any]:
    """What the default collator does beyond stacking, which the loader has done faster."""
    collated = {}
    for name, value in batch.items():
        is_text = isinstance(value, list) and isinstance(value[0], str)
        if is_text or (wanted is not None and name not in wanted):
            continue
        if isinstance(value, torch.Tensor):
            name = "labels" if name in ("label", "label_ids") else name
            value = value.float() if value.dtype == torch.float64 else value
            value = value.long() if name == "labels" and not value.is_floating_point() else value
        collated[name] = value
    return collated


class TrainingBatches:
    """It has no `set_epoch`: the loader knows its epoch, and after a change of data the Trainer does not."""

    def __init__(self, loader: Loader, adapt: Adapt) -> None:
        self.loader, self.dataset, self._adapt = loader, Internals(loader).dataset, adapt

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        return map(self._adapt, self.loader)


class EvaluationBatches:
    """The model sees no filler row, since its loss would average over them.

    Only a rank that has no real row left gets one, to keep in step with the others; `gather` leaves that out.
    """

    remainder = 0  # or accelerate would trim as well

    def __init__(self, loader: EvalLoader, adapt: Adapt, accelerator: Any) -> None:
        self.loader, self.dataset = loader, Internals(loader).dataset
        self._adapt, self._accelerator = adapt, accelerator
        self.end_of_dataloader = False
        (self._size,) = Internals(loader).schedule.timeline.sizes
        self._share = self._size // loader.world_size  # of each rank
        self._real_rows = self._size  # in the present step, over all ranks

    @property
    def is_short(self) -> bool:
        return self._real_rows < self._size

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        self._accelerator.gradient_state._add_dataloader(self)
        try:
            for start, batch in zip(range(0, len(self.dataset), self._size), self.loader, strict=True):
                self._real_rows = min(len(self.dataset) - start, self._size)
                self.end_of_dataloader = start + self._size >= len(self.dataset)
                del batch[VALID]
                yield self._adapt(self._without_filler(start) if self.is_short else batch)
        finally:
            self._accelerator.gradient_state._remove_dataloader(self)

    def gather(self, values: Any) -> Any:
        """One entry for each real row of the step, in the dataset's order."""
        share, ranks = self._share, self.loader.world_size

        def gathered(tensor: Any) -> Any:
            tensor = tensor if tensor.ndim else tensor[None]
            if self.is_short and len(tensor) == self._own_rows():
                tensor = torch.cat([tensor, tensor[:1].expand(share - len(tensor), *tensor.shape[1:])])
            everyone = self._accelerator.gather(tensor.contiguous())
            if len(tensor) != share:  # it has no entry for each row
                return everyone
            by_rank = everyone.unflatten(0, (ranks, -1))[:, :share]  # model-parallel peers have the same rows
            return by_rank.flatten(0, 1)[: self._real_rows]

        return recursively_apply(gathered, values)

    def _own_rows(self) -> int:
        """This rank's real rows in the present step, or its one row of filler."""
        return min(max(self._real_rows - self.loader.rank * self._share, 1), self._share)

    def _without_filler(self, start: int) -> Any:
        """It is read again, since what a collator has made cannot be cut by row."""
        internals = Internals(self.loader)
        positions = internals.schedule.sharding.positions(start, len(self.dataset), self._size)
        return internals.read(Request.of(positions[: self._own_rows()], 0))
