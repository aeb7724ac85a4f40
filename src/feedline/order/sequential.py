"""Samplers that keep reads sequential, for storage on which a seek is slow."""

from typing import Any

import numpy as np

from feedline._checks import seed_of, whole
from feedline.native import Ints, permute
from feedline.order.keys import derive_key, subkeys
from feedline.order.layout import Layout
from feedline.order.sampler import Sampler
from feedline.order.shuffles import MOST_LANES, along_lanes, in_shuffled_blocks


class FullScan(Sampler):
    """Every row, in the order of the input."""

    varies_by_epoch = False

    def rows(self, layout: Layout, epoch: int, positions: Ints) -> Ints:
        return positions

    def layout(self, layout: Layout) -> Layout:
        return layout


class RunShuffle(Sampler):
    """Runs of `run` consecutive rows, in random order."""

    _sees, _scatters = "rows", True

    def __init__(self, run: int, seed: int = 0) -> None:
        self.run = whole("run", run, 1)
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
    """Lays the blocks end to end in random order, and cuts them into equal lanes."""

    _sees = "blocks in any order"

    def __init__(self, lanes: int, seed: int) -> None:
        self.lane_count = whole("lanes", lanes, 1, MOST_LANES)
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

    def _warning(self, layout: Layout, world_size: int) -> str | None:
        if self.lane_count % world_size == 0:
            return None
        return (
            f"{self.lane_count} lanes do not divide among {world_size} ranks, so several ranks read the same "
            f"blocks. Use lanes={-(-self.lane_count // world_size) * world_size}."
        )


class BlockShuffle(_InLanes):
    """Whole blocks in random order, each read front to back, `lanes` of them at a time.

    A rank has lanes of its own when their number is a multiple of the world size.
    """

    def __init__(self, lanes: int, seed: int = 0) -> None:
        super().__init__(lanes, seed)

    def rows(self, layout: Layout, epoch: int, positions: Ints) -> Ints:
        return self._in_stored_order(layout, epoch, positions)


class ReservoirShuffle(_InLanes):
    """Reads like `BlockShuffle`, `run` rows at a time, and draws at random from the last `held` runs.

    Each lane holds its runs in memory, so storage sees one large read for every `run` rows.
    """

    def __init__(self, lanes: int, run: int = 256, held: int = 16, seed: int = 0) -> None:
        super().__init__(lanes, seed)
        self.run = whole("run", run, 1, 2**24)
        self.held = min(whole("held", held, 1), self.run)  # each run held gives at least a row in turn

    def rows(self, layout: Layout, epoch: int, positions: Ints) -> Ints:
        runs, offsets = self._runs_at(layout, epoch, positions)
        return self._rows_in(layout, epoch, runs, offsets)

    def _runs_at(self, layout: Layout, epoch: int, positions: Ints) -> tuple[Ints, Ints]:
        """Each position's run, numbered across the lanes in turn, and its offset in that run.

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

    def _ahead(self, layout: Layout, position: int, runs: Ints) -> Ints:
        """How many runs of its lane each run lies ahead of a position. Those below `held` are being drawn from."""
        numbers, lane = np.divmod(runs, self.lane_count)
        whole_runs = np.maximum(self._lane_lengths(layout, lane) // self.run, 1)
        ahead: Ints = (numbers - position // self.lane_count // self.run) % whole_runs
        return ahead

    def _whole_run(self, layout: Layout, epoch: int, run: int) -> Ints:
        number, lane = divmod(run, self.lane_count)
        size = min(self.run, int(self._lane_lengths(layout, np.array(lane))) - number * self.run)
        return self._rows_in(layout, epoch, np.full(size, run), np.arange(size))

    def _rows_in(self, layout: Layout, epoch: int, runs: Ints, offsets: Ints) -> Ints:
        numbers, lane = np.divmod(runs, self.lane_count)
        return self._in_stored_order(layout, epoch, (numbers * self.run + offsets) * self.lane_count + lane)

    def _lane_lengths(self, layout: Layout, lane: Ints) -> Ints:
        return (layout.rows + self.lane_count - 1 - lane) // self.lane_count
