"""Which documents share a row, from their lengths alone. Each group of consecutive documents is packed by itself.

These rules are part of the order:

1. A group's documents are put in an order keyed by the seed and the group's number.
2. Best fit cuts a long document after each `longest` tokens. It takes the segments longest first, and equals in that
   order. Each goes into the pack with the least room that holds it, and of equal packs into the one last added to, or
   else into a new pack. The packs are then put in a keyed order, and each holds its segments in the order of 1.
3. Concatenation lays the documents out in the order of 1, and cuts at each row's end and after `longest` tokens of a
   segment. A group's last row is padded.
4. With a `multiple`, both methods count in units of that many tokens.
"""

from typing import NamedTuple

import numpy as np

from feedline.native import Ints, pack_group
from feedline.order.keys import derive_key
from feedline.order.layout import Layout

_SMALLEST_GROUP = 8192
_TOKENS_PER_BLOCK = 1 << 25  # about a shard's worth, so that a window shuffle seldom comes back to a shard


class Packer(NamedTuple):
    length: int
    seed: int
    method: str
    longest: int  # of segments
    overlong: str | None  # None splits, as "split" does, but the user has not asked for it
    group_size: int
    multiple: int | None = None  # each segment is padded to one; it divides `length` and `longest`

    def pack(self, lengths: Ints, group: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns a group's segments, and the bounds of its packs among them, as `pack_group` gives them."""
        keys = derive_key("documents", self.seed, group), derive_key("packs", self.seed, group)
        if self.overlong == "drop":
            lengths = np.where(lengths > self.longest, 0, lengths)
        truncates, concatenates = self.overlong == "truncate", self.method == "concatenate"
        if (unit := self.multiple or 1) == 1:
            return pack_group(lengths, self.length, self.longest, truncates, concatenates, keys)
        # Packing whole units leaves each segment room for its padding.
        records, bounds = pack_group(
            -(-lengths // unit), self.length // unit, self.longest // unit, truncates, concatenates, keys
        )
        documents, starts, sizes, _ = records.T.astype(np.int64)
        sizes = np.minimum(sizes * unit, lengths[documents] - starts * unit)
        return np.stack([documents, starts * unit, sizes, lengths[documents]], axis=1).astype(records.dtype), bounds


def usual_group_size(length: int) -> int:
    """A group leaves about one row partly empty, so longer rows need more documents."""
    return max(_SMALLEST_GROUP, 2 * length)


def usual_block_size(length: int) -> int:
    return max(_TOKENS_PER_BLOCK // length, 1)


def blocks_of(group_starts: Ints, block_size: int) -> Layout:
    """A block is the groups whose first packs lie between the same multiples of `block_size`."""
    firsts = np.flatnonzero(np.diff(group_starts[:-1] // block_size, prepend=-1))
    return Layout(np.diff(group_starts[firsts], append=group_starts[-1]))
