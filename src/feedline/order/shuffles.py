"""The samplers that visit every row once in an epoch.

`Shuffle` and `WindowShuffle` read single rows in random order. The others keep reads sequential, for storage on which a
seek is slow.

The window, block and reservoir shuffles begin alike. They permute the blocks, lay them end to end, and cut these n rows
into k lanes, of which the first n mod k are one row longer. Position p is place p // k of lane p mod k. The window
shuffle then permutes the rows within each block. If the input is a `select` in some other order than the stored one,
its rows are sorted first, which regroups them by block.
"""

from typing import Any

import numpy as np

from feedline._checks import check_int, seed_of
from feedline.native import Ints, locate, permute
from feedline.order.keys import derive_key, subkeys
from feedline.order.layout import Layout
from feedline.order.sampler import Sampler

MOST_LANES = 2**20
_FEWEST_BLOCKS_PER_RANK = 4


class FullScan(Sampler):
    """This sampler gives every row, in the order of the input.

    Examples:
        >>> fl.range(4).sample(fl.samplers.FullScan()).take(range(4))
        {'id': array([0, 1, 2, 3])}
    """

    varies_by_epoch = False

    def rows(self, layout: Layout, epoch: int, positions: Ints) -> Ints:
        return positions

    def layout(self, layout: Layout) -> Layout:
        return layout


class Shuffle(Sampler):
    """This is a full permutation, new in each epoch. It depends on the number of rows, not on their blocks.

    Examples:
        >>> fl.range(8).sample(fl.samplers.Shuffle(seed=0)).take(range(8))
        {'id': array([1, 0, 2, 3, 4, 7, 5, 6])}
    """

    layout_needed, scatters_reads = "rows", True

    def __init__(self, seed: int = 0) -> None:
        self.seed = seed_of(seed)

    def rows(self, layout: Layout, epoch: int, positions: Ints) -> Ints:
        return permute(positions, layout.rows, shuffle_key(self.seed, epoch))


class WindowShuffle(Sampler):
    """This sampler takes blocks in random order, `window` at a time, and each block's rows in random order.

    With no more blocks than `window`, it is the same as `Shuffle`.

    Examples:
        >>> ds = fl.range(12, block_size=3).sample(fl.samplers.WindowShuffle(window=2))
        >>> ds.take(range(12))["id"] // 3  # each row's block
        array([3, 1, 3, 1, 3, 1, 0, 2, 0, 2, 0, 2])
    """

    layout_needed, scatters_reads = "blocks in any order", True  # it scatters when it has no lanes

    def __init__(self, window: int, seed: int = 0) -> None:
        self.window = check_int("window", window, 1)
        self.seed = seed_of(seed)

    def lanes(self, layout: Layout) -> int | None:
        if layout.blocks <= self.window:
            return None
        layout.require_listable()
        return check_int("window", self.window, 1, MOST_LANES)

    def rows(self, layout: Layout, epoch: int, positions: Ints) -> Ints:
        if layout.blocks <= self.window:
            return Shuffle(self.seed).rows(layout, epoch, positions)
        places = along_lanes(positions, layout.rows, self.window)
        blocks, offsets = in_shuffled_blocks(layout, places, derive_key("blocks", self.seed, epoch))
        keys = subkeys(derive_key("rows", self.seed, epoch), blocks)
        return layout.starts[blocks] + permute(offsets, layout.sizes[blocks], keys)

    def order_warning(self, layout: Layout, world_size: int) -> str | None:
        enough = _FEWEST_BLOCKS_PER_RANK * world_size
        if layout.blocks <= self.window or self.window >= enough:
            return None
        return (
            f"With window={self.window} and world_size={world_size}, a rank draws from about "
            f"{self.window / world_size:.2g} blocks at a time, so its batches are poorly shuffled. "
            f"Use window={enough} or more."
        )


class RunShuffle(Sampler):
    """This sampler gives runs of `run` consecutive rows, in random order.

    Examples:
        >>> fl.range(9).sample(fl.samplers.RunShuffle(run=3)).take(range(9))
        {'id': array([6, 7, 8, 3, 4, 5, 0, 1, 2])}
    """

    layout_needed, scatters_reads = "rows", True

    def __init__(self, run: int, seed: int = 0) -> None:
        self.run = check_int("run", run, 1)
        self.seed = seed_of(seed)

    def rows(self, layout: Layout, epoch: int, positions: Ints) -> Ints:
        # The one short run comes last, so that runs line up with batches. It is cut from another place in
        # each epoch, so that a dropped tail is not always the same rows.
        whole_runs, rest = divmod(layout.rows, self.run)
        short = derive_key("short run", self.seed, epoch) % (whole_runs + 1)
        runs, offsets = np.divmod(positions, self.run)
        starts, full = np.full_like(positions, short * self.run), runs < whole_runs
        chosen = permute(runs[full], max(whole_runs, 1), derive_key("runs", self.seed, epoch))
        starts[full] = chosen * self.run + rest * (chosen >= short)
        rows: Ints = starts + offsets
        return rows


class _InLanes(Sampler):
    """Such a sampler lays the blocks end to end in random order, and cuts them into equal lanes."""

    layout_needed = "blocks in any order"

    def __init__(self, lanes: int, seed: int) -> None:
        self.lane_count = check_int("lanes", lanes, 1, MOST_LANES)
        self.seed = seed_of(seed)

    def settings(self) -> dict[str, Any]:
        return {"lanes" if name == "lane_count" else name: value for name, value in vars(self).items()}

    def lanes(self, layout: Layout) -> int:
        layout.require_listable()
        return self.lane_count

    def _in_stored_order(self, layout: Layout, epoch: int, positions: Ints) -> Ints:
        places = along_lanes(positions, layout.rows, self.lane_count)
        blocks, offsets = in_shuffled_blocks(layout, places, derive_key("blocks", self.seed, epoch))
        return layout.starts[blocks] + offsets

    def order_warning(self, layout: Layout, world_size: int) -> str | None:
        if self.lane_count % world_size == 0:
            return None
        return (
            f"{self.lane_count} lanes do not divide among {world_size} ranks, so several ranks read the same "
            f"blocks. Use lanes={-(-self.lane_count // world_size) * world_size}."
        )


class BlockShuffle(_InLanes):
    """This sampler gives whole blocks in random order, each read front to back, `lanes` of them at a time.

    A rank has lanes of its own when their number is a multiple of the world size.

    Examples:
        >>> fl.range(12, block_size=3).sample(fl.samplers.BlockShuffle(lanes=2)).take(range(12))
        {'id': array([ 9,  3, 10,  4, 11,  5,  0,  6,  1,  7,  2,  8])}
    """

    def __init__(self, lanes: int, seed: int = 0) -> None:
        super().__init__(lanes, seed)

    def rows(self, layout: Layout, epoch: int, positions: Ints) -> Ints:
        return self._in_stored_order(layout, epoch, positions)


class ReservoirShuffle(_InLanes):
    """This sampler reads like `BlockShuffle`, `run` rows at a time, and draws at random from the last `held` runs.

    Each lane holds its runs in memory, so storage sees one large read for every `run` rows.

    At its end, a lane reads its first runs again.

    Examples:
        >>> fl.range(12).sample(fl.samplers.ReservoirShuffle(lanes=1, run=2, held=2)).take(range(12))
        {'id': array([ 2,  1,  3,  4,  5,  6,  7,  8, 11,  9, 10,  0])}
    """

    def __init__(self, lanes: int, run: int = 256, held: int = 16, seed: int = 0) -> None:
        super().__init__(lanes, seed)
        self.run = check_int("run", run, 1, 2**24)
        self.held = min(check_int("held", held, 1), self.run)  # each run held gives at least a row in turn

    def rows(self, layout: Layout, epoch: int, positions: Ints) -> Ints:
        runs, offsets = self.runs_at(layout, epoch, positions)
        return self._rows_in(layout, epoch, runs, offsets)

    def runs_at(self, layout: Layout, epoch: int, positions: Ints) -> tuple[Ints, Ints]:
        """Returns each position's run, numbered across the lanes in turn, and its offset in that run.

        A lane's positions come in periods of `run`. Period t takes an equal share from each of the lane's runs
        t..t+held-1, wrapping round at the lane's end. A last, short run is shuffled on its own.
        """
        lanes = self.lane_count
        turns, lane = np.divmod(positions, lanes)
        periods, offsets = np.divmod(turns, self.run)
        whole_runs, rest = np.divmod(self._lane_lengths(layout, lane), self.run)
        full = periods < whole_runs
        sizes = np.where(full, self.run, rest)
        slots = permute(offsets, sizes, subkeys(derive_key("slots", self.seed, epoch), periods * lanes + lane))
        runs = np.where(full, (periods + slots % self.held) % np.maximum(whole_runs, 1), periods) * lanes + lane
        return runs, permute(slots, sizes, subkeys(derive_key("rows", self.seed, epoch), runs))

    def runs_ahead(self, layout: Layout, position: int, runs: Ints) -> Ints:
        """Counts how many runs of its lane each run lies ahead of a position.

        Those below `held` are being drawn from.
        """
        numbers, lane = np.divmod(runs, self.lane_count)
        whole_runs = np.maximum(self._lane_lengths(layout, lane) // self.run, 1)
        ahead: Ints = (numbers - position // self.lane_count // self.run) % whole_runs
        return ahead

    def rows_of_run(self, layout: Layout, epoch: int, run: int) -> Ints:
        number, lane = divmod(run, self.lane_count)
        size = min(self.run, int(self._lane_lengths(layout, np.array(lane))) - number * self.run)
        return self._rows_in(layout, epoch, np.full(size, run), np.arange(size))

    def _rows_in(self, layout: Layout, epoch: int, runs: Ints, offsets: Ints) -> Ints:
        numbers, lane = np.divmod(runs, self.lane_count)
        return self._in_stored_order(layout, epoch, (numbers * self.run + offsets) * self.lane_count + lane)

    def _lane_lengths(self, layout: Layout, lane: Ints) -> Ints:
        return (layout.rows + self.lane_count - 1 - lane) // self.lane_count


def shuffle_key(seed: int, epoch: int) -> int:
    return derive_key("shuffle", seed, epoch)


def along_lanes(positions: Ints, rows: int, lanes: int) -> Ints:
    """Cuts 0..rows-1 into equal lanes (the first few one longer), and takes a place from each in turn."""
    turns, lane = np.divmod(positions, lanes)
    length, longer = divmod(rows, lanes)
    places: Ints = lane * length + np.minimum(lane, longer) + turns
    return places


def in_shuffled_blocks(layout: Layout, places: Ints, key: int) -> tuple[Ints, Ints]:
    """Returns the block and offset at each place, when the blocks are laid end to end in a keyed order."""
    order, starts = layout.shuffled(key)
    slots, offsets = locate(starts, places)
    return order[slots], offsets
