"""From Streaming's shuffling, sampling and batching methods to a feedline dataset. These rules are frozen."""

from typing import Any, NamedTuple

from feedline._checks import check_int
from feedline.config.streaming import window_for
from feedline.dataset.base import Dataset
from feedline.dataset.combined import concat
from feedline.dataset.mixture import mix
from feedline.dataset.request import Epochs
from feedline.dataset.views import Reordered
from feedline.errors import ConfigError
from feedline.native import Ints
from feedline.order import splitting
from feedline.order.keys import derive_key
from feedline.order.layout import Layout
from feedline.order.sampler import Sampler
from feedline.order.shares import apportion


def default_window(stored: list[Dataset], algorithm: str, nodes: int | None, block_size: int | None) -> int | None:
    shards_per_block = 1
    if block_size and algorithm in ("py1e", "py1br"):
        shards, rows = sum(ds._layout.blocks for ds in stored), sum(map(len, stored))
        shards_per_block = -(-check_int("shuffle_block_size", block_size, 1) * shards // rows)
    return window_for(algorithm, check_int("num_canonical_nodes", nodes or 1, 1), shards_per_block)


class Order(NamedTuple):
    """All that decides the order of the streams' rows, but for the batching method."""

    stored: list[Dataset]
    weights: list[int]
    epoch_size: int
    shuffle: bool
    window: int | None
    seed: int
    redraw: bool

    def by_row(self) -> Dataset:
        """The method "random", which ignores where batches begin and end."""
        stored, counts = self.stored, apportion(self.epoch_size, self.weights)
        if counts == [len(ds) for ds in stored]:  # one shuffle serves, so the window does not grow with the streams
            return self._shuffled(_joined(stored), self.seed)
        if not self.shuffle:
            return _joined([self._unshuffled(number, rows) for number, rows in enumerate(counts)])
        if len(stored) == 1:
            return self._shuffled(stored[0], self.seed).resize(self.epoch_size, self.redraw)
        return mix(self._sources(), self.weights, epoch_size=self.epoch_size, seed=self.seed, redraw=self.redraw)

    def by_batch(self, method: str, batch_size: int | None, world_size: int) -> Dataset:
        """The other methods, whose epochs are whole global batches."""
        if batch_size is None:
            raise ConfigError(f"batching_method={method!r} needs batch_size.")
        step_size = batch_size * world_size
        if self.epoch_size < step_size:
            raise ConfigError(f"batching_method={method!r} needs an epoch of at least a global batch, {step_size:,}.")
        sources, weights = self._sources(), self.weights
        if method == "stratified":
            sources, weights = [_WithoutLanes(source) for source in sources], self._rows_per_step(step_size)
        group_size = {"stratified": 1, "per_stream": step_size, "device_per_stream": batch_size}[method]
        rows = self.epoch_size - self.epoch_size % step_size
        return mix(sources, weights, epoch_size=rows, seed=self.seed, redraw=self.redraw, group_size=group_size)

    def _rows_per_step(self, step_size: int) -> list[int]:
        counts = apportion(step_size, self.weights)
        if starved := [number for number, count in enumerate(counts) if self.weights[number] and not count]:
            raise ConfigError(
                f"With batching_method='stratified', stream {starved[0]} gets no row in a global batch of "
                f"{step_size:,}. Raise its weight or the batch size, or use 'random'."
            )
        return counts

    def _sources(self) -> list[Dataset]:
        return [self._shuffled(ds, self._seed_of(number)) for number, ds in enumerate(self.stored)]

    def _shuffled(self, ds: Dataset, seed: int) -> Dataset:
        return ds.shuffle(seed, self.window) if self.shuffle else ds

    def _unshuffled(self, number: int, rows: int) -> Dataset:
        """So many rows of one stream: whole passes, and then a subset."""
        ds = self.stored[number]
        passes, rest = divmod(rows, len(ds))
        parts = [ds.repeat(passes)]
        if rest:
            parts.append(ds.sample(Subset(rest, self._seed_of(number), self.redraw)))
        return _joined(parts)

    def _seed_of(self, number: int) -> int:
        """Streams of equal shape, such as translations of one text, must not be shuffled alike."""
        return derive_key("stream", self.seed, number)


def _joined(parts: list[Dataset]) -> Dataset:
    parts = [part for part in parts if len(part)] or parts[:1]
    return concat(parts) if len(parts) > 1 else parts[0]


class Subset(Sampler):
    """`size` random rows, spread over all the blocks, which keep their order. States hold this class's name."""

    def __init__(self, size: int, seed: int, redraw: bool) -> None:
        self.size, self.seed, self.varies_by_epoch = size, seed, redraw

    def length(self, layout: Layout) -> int:
        return self.size

    def rows(self, layout: Layout, epoch: int, positions: Ints) -> Ints:
        key = derive_key("subset", self.seed, epoch if self.varies_by_epoch else 0)
        chosen, _ = splitting.split(layout, [self.size, layout.rows - self.size], key)
        return chosen.rows(layout, positions)


class _WithoutLanes(Reordered):
    """The same rows. A mixture of such inputs is exact over every period of its weights, not just in each lane."""

    def __init__(self, parent: Dataset) -> None:
        self._parent, self._length, self._varies = parent, len(parent), parent._varies

    @property
    def _layout(self) -> Layout:
        return self._parent._layout

    def _route(self, positions: Ints, epochs: Epochs) -> tuple[Ints, Epochs]:
        return positions, epochs

    def _settings(self) -> dict[str, Any]:
        return {"op": "without lanes"}
