"""What a format provides for its blocks to be decoded."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np
import pyarrow as pa

from feedline.native import Ints
from feedline.order.layout import Layout, cumulative


class BlockReader(Protocol):
    """A chain is consecutive blocks that can be decoded only in order, as the parts of a row group. Most are of one."""

    layout: Layout
    schema: pa.Schema  # of the columns that were selected
    sizes: Ints  # about how many bytes those take in each block, decoded
    chain_starts: Ints  # for each block, the first block of its chain
    identity: str
    is_remote: bool
    takes_rows: bool  # whether rows can be read without their blocks

    def decode(self, block: int, names: Sequence[str]) -> Iterator[tuple[int, pa.Table]]:
        """Any blocks that must be decoded on the way, and then this one."""


def even_blocks(rows: Ints, parts: Ints) -> tuple[Ints, Ints]:
    """Cuts unit i, a row group or a fragment, into `parts[i]` blocks, but no more than its `rows[i]`.

    Returns each block's unit and number of rows. A unit's first blocks may be a row longer. This shapes the order.
    """
    parts = np.minimum(parts, rows)
    unit_of = np.repeat(np.arange(len(rows)), parts)
    number_in_unit = np.arange(len(unit_of)) - cumulative(parts)[unit_of]
    size, remainder = np.divmod(rows[unit_of], parts[unit_of])
    return unit_of, size + (number_in_unit < remainder)
