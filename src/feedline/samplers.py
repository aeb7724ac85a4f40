"""Orders for `ds.sample`, and the class from which to make your own."""

from feedline.dataset.ids import Ids
from feedline.order.cached import Cached
from feedline.order.layout import Layout
from feedline.order.sampler import Sampler
from feedline.order.shuffles import BlockShuffle, FullScan, ReservoirShuffle, RunShuffle, Shuffle, WindowShuffle
from feedline.order.weighted import LabelWeighted, Weighted

__all__ = [
    "BlockShuffle",
    "Cached",
    "FullScan",
    "Ids",
    "LabelWeighted",
    "Layout",
    "ReservoirShuffle",
    "RunShuffle",
    "Sampler",
    "Shuffle",
    "Weighted",
    "WindowShuffle",
]
