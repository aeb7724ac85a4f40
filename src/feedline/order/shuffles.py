"""Samplers that visit every row once."""

import numpy as np

from feedline._checks import seed_of, whole
from feedline.native import Ints, locate, permute
from feedline.order.keys import derive_key, subkeys
from feedline.order.layout import Layout
from feedline.order.sampler import Sampler

MOST_LANES = 2**20
_FEWEST_BLOCKS_PER_RANK = 4


class Shuffle(Sampler):
    """A full permutation, new in each epoch. It depends on the number of rows, not on their blocks."""

    _sees, _scatters = "rows", True

    def __init__(self, seed: int = 0) -> None:
        self.seed = seed_of(seed)

    def rows(self, layout: Layout, epoch: int, positions: Ints) -> Ints:
        return permute(positions, layout.rows, shuffle_key(self.seed, epoch))


def shuffle_key(seed: int, epoch: int) -> int:
    return derive_key("shuffle", seed, epoch)


class WindowShuffle(Sampler):
    """Blocks in random order, `window` of them in play at a time, each giving its rows in random order."""

    _sees, _scatters = "blocks in any order", True  # it scatters when it has no lanes

    def __init__(self, window: int, seed: int = 0) -> None:
        self.window = whole("window", window, 1)
        self.seed = seed_of(seed)

    def lanes(self, layout: Layout) -> int | None:
        if layout.blocks <= self.window:
            return None
        layout.require_listable()
        return whole("window", self.window, 1, MOST_LANES)

    def rows(self, layout: Layout, epoch: int, positions: Ints) -> Ints:
        if layout.blocks <= self.window:
            return Shuffle(self.seed).rows(layout, epoch, positions)
        places = along_lanes(positions, layout.rows, self.window)
        blocks, offsets = in_shuffled_blocks(layout, places, derive_key("blocks", self.seed, epoch))
        keys = subkeys(derive_key("rows", self.seed, epoch), blocks)
        return layout.starts[blocks] + permute(offsets, layout.sizes[blocks], keys)

    def _warning(self, layout: Layout, world_size: int) -> str | None:
        enough = _FEWEST_BLOCKS_PER_RANK * world_size
        if layout.blocks <= self.window or self.window >= enough:
            return None
        return (
            f"With window={self.window} and world_size={world_size}, a rank draws from about "
            f"{self.window / world_size:.2g} blocks at a time, so its batches are poorly shuffled. "
            f"Use window={enough} or more."
        )


def along_lanes(positions: Ints, rows: int, lanes: int) -> Ints:
    """Cuts 0..rows-1 into equal lanes (the first few one longer), and takes a place from each in turn."""
    turns, lane = np.divmod(positions, lanes)
    length, longer = divmod(rows, lanes)
    places: Ints = lane * length + np.minimum(lane, longer) + turns
    return places


def in_shuffled_blocks(layout: Layout, places: Ints, key: int) -> tuple[Ints, Ints]:
    """The block and offset at each place, when the blocks are laid end to end in a keyed order."""
    order, starts = layout.shuffled(key)
    slots, offsets = locate(starts, places)
    return order[slots], offsets
