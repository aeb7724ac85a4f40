"""The positions that fall to one worker of one rank, for the rest of an epoch."""

from dataclasses import dataclass

import numpy as np

from feedline._callers import caller
from feedline._lazy import cached_property
from feedline.compat.passes import Worker
from feedline.errors import ConfigError
from feedline.loader.ranks import Coordinates
from feedline.native import Ints
from feedline.order.grouping import groups
from feedline.order.steps import Sharding


@dataclass
class Share:
    """Steps are dealt to ranks as a `Loader` deals them, and to workers in turn, as a DataLoader collects them.

    Every rank gets a batch from a short last step: rows of that step are repeated until no rank is left empty, or
    with `equal_rows` until all have equally many.
    """

    start: int
    stop: int
    batch_size: int
    coordinates: Coordinates
    worker: Worker
    lanes: int | None
    equal_rows: bool

    def __len__(self) -> int:
        return self._whole_batches * self.batch_size + len(self._tail)

    def positions(self, items: Ints) -> Ints:
        """The position in the epoch of each of these items of the share."""
        batches, places = np.divmod(items, self.batch_size)
        starts = self.start + (batches * self.worker.total + self.worker.number) * self._step_size
        positions = np.empty_like(items)
        # Steps that begin on the same lane are dealt alike.
        for lane, alike in groups(starts % (self.lanes or 1)):
            pattern = self._dealt(lane, lane + self._step_size, self._step_size, pad=False) - lane
            positions[alike] = starts[alike] + pattern[places[alike]]
        in_tail = batches == self._whole_batches
        positions[in_tail] = self._tail[places[in_tail]]
        return positions

    @property
    def _step_size(self) -> int:
        return self.batch_size * self.coordinates.world_size

    @property
    def _whole_batches(self) -> int:
        return len(range(self.worker.number, (self.stop - self.start) // self._step_size, self.worker.total))

    @cached_property
    def _tail(self) -> Ints:
        steps, rows = divmod(self.stop - self.start, self._step_size)
        ranks = self.coordinates.world_size
        if not rows or steps % self.worker.total != self.worker.number:
            return np.empty(0, np.int64)
        pad = self.equal_rows or rows < ranks
        return self._dealt(self.stop - rows, self.stop, -(-rows // ranks) * ranks if pad else self._step_size, pad)

    def _dealt(self, start: int, stop: int, size: int, pad: bool) -> Ints:
        return Sharding(*self.coordinates, None, self.lanes, pad).positions(start, stop, size)


def refuse_second_sharding(coordinates: Coordinates, remedy: str) -> None:
    """accelerate takes an iterable for all the data, and would deal one rank's share of it to all the ranks."""
    wrapper = caller("IterableDatasetShard", "DataLoaderDispatcher") if coordinates.world_size > 1 else None
    if wrapper is not None and getattr(wrapper, "state", wrapper).num_processes > 1:
        raise ConfigError(
            f"This is one of {coordinates.world_size} ranks' share of the data, and accelerate would shard it again, "
            f"losing the rest. Leave the DataLoader out of accelerator.prepare, or {remedy}."
        )
