"""How a dataset's rows fall into blocks, its units of cheap reading."""

from collections.abc import Sequence

import numpy as np

from feedline._lazy import Recent, cached_property
from feedline.errors import ConfigError
from feedline.native import Ints, locate, permute
from feedline.order.keys import digest

MAX_BLOCKS = 2**25


class Layout:
    """A layout has `rows` rows in `blocks` blocks. Block b holds rows `starts[b]` to `starts[b + 1] - 1`.

    No block is empty, so that empty files never change an order.

    Examples:
        >>> layout = fl.samplers.Layout([3, 0, 2])  # the number of rows in each block
        >>> layout.rows, layout.blocks
        (5, 2)
    """

    def __init__(self, sizes: Sequence[int] | Ints) -> None:
        sizes = np.asarray(sizes, np.int64)
        self._listed: Ints | None = sizes[sizes > 0]  # None for `even`, which has a `_block_size` instead
        self._block_size = 0
        self._orders: Recent[tuple[Ints, Ints]] = Recent()
        self.rows = int(self._listed.sum())
        self.blocks = len(self._listed)

    @classmethod
    def even(cls, rows: int, block_size: int | None = None) -> "Layout":
        """Returns blocks of one size, the last perhaps shorter, or by default one block. No array is built yet.

        Examples:
            >>> fl.samplers.Layout.even(10, block_size=4).sizes
            array([4, 4, 2])
        """
        layout = cls([])
        layout._listed, layout._block_size = None, block_size or max(rows, 1)
        layout.rows, layout.blocks = rows, -(-rows // layout._block_size)
        return layout

    @cached_property
    def sizes(self) -> Ints:
        """Returns the number of rows in each block.

        Examples:
            >>> fl.samplers.Layout([3, 2]).sizes
            array([3, 2])
        """
        if self._listed is not None:
            return _frozen(self._listed)
        self.require_listable()
        return _frozen(np.minimum(self._block_size, self.rows - np.arange(self.blocks) * self._block_size))

    @cached_property
    def starts(self) -> Ints:
        """Returns each block's first row, and then the number of rows.

        Examples:
            >>> fl.samplers.Layout([3, 2]).starts
            array([0, 3, 5])
        """
        return _frozen(cumulative(self.sizes))

    def locate(self, rows: Ints) -> tuple[Ints, Ints]:
        """Returns each row's block, and its offset in that block.

        Examples:
            >>> fl.samplers.Layout([3, 2]).locate(np.array([2, 3]))
            (array([0, 1]), array([2, 0]))
        """
        return np.divmod(rows, self._block_size) if self._listed is None else locate(self.starts, rows)

    def shuffled(self, key: int) -> tuple[Ints, Ints]:
        """Returns the blocks in a keyed order, and where each starts when they are laid end to end in that order."""

        def arrange() -> tuple[Ints, Ints]:
            order = permute(np.arange(len(self.sizes)), max(self.blocks, 1), key)
            return order, cumulative(self.sizes[order])

        return self._orders.get(key, arrange)

    def repeated(self, rows: int) -> "Layout":
        """Returns these blocks over and over, cut off after `rows` rows."""
        if not rows:
            return Layout([])
        passes = -(-rows // self.rows)
        if passes * self.blocks > MAX_BLOCKS:
            return Layout.even(rows, -(-self.rows // self.blocks))
        return Layout(np.diff(np.minimum(cumulative(np.tile(self.sizes, passes)), rows)))

    @classmethod
    def joined(cls, layouts: Sequence["Layout"]) -> "Layout":
        """Returns the layout that has the blocks of each of these in turn."""
        rows, blocks = sum(layout.rows for layout in layouts), sum(layout.blocks for layout in layouts)
        if blocks > MAX_BLOCKS:
            return cls.even(rows, rows // blocks)
        return cls(np.concatenate([layout.sizes for layout in layouts]))

    def require_listable(self) -> None:
        if self.blocks > MAX_BLOCKS:
            raise ConfigError(
                f"Working block by block takes at most {MAX_BLOCKS:,} blocks, and this dataset has "
                f"{self.blocks:,}. Use larger blocks, or a full shuffle."
            )

    def fingerprint(self) -> str:
        if self._listed is None or self.blocks == 1:
            return f"{self.blocks} of {min(self._block_size or self.rows, self.rows)} rows"
        return f"{self.blocks} with sizes {digest(self._listed.astype('<i8'))}"

    def __repr__(self) -> str:
        return f"Layout({self.rows:,} rows in {self.blocks:,} blocks)"


def cumulative(sizes: Ints) -> Ints:
    """Returns 0, and then the running totals of the sizes."""
    starts = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=starts[1:])
    return starts


def _frozen(array: Ints) -> Ints:
    array.flags.writeable = False  # samplers written by users see it
    return array
