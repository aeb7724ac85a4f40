"""What a source whose blocks must be downloaded or decompressed offers to read-ahead."""

from typing import Literal, Protocol, runtime_checkable

from feedline.native import Ints
from feedline.storage.blocks import Fetcher


class FetchedBlocks(Protocol):
    fetcher: Fetcher
    fetched_sizes: Ints  # the bytes that each block takes once fetched; 0 for one that is read in place
    block_size: int  # the mean of those that are fetched
    is_remote: bool

    def blocks_of(self, rows: Ints) -> Ints: ...

    def are_all_open(self) -> bool: ...

    def fetch_ahead(self, block: int, lease: float) -> None:
        """May raise CacheFull, or whatever reading the block would."""

    def lease(self, block: int, until: float) -> None: ...

    def release(self, block: int) -> None:
        """The block is not needed for as far as the caller can see."""


SMALL_SOURCE = 16 << 20
"""Decoded bytes that are kept in memory whatever the order."""

Use = Literal["memory", "all", "cache", "rows"]
"""How a loader reads a source whose blocks are decoded.

It holds the blocks in play in "memory", or "all" of them; or it keeps them in the node's "cache"; or it reads single
"rows", and decodes no block.
"""


@runtime_checkable
class DecodedBlocks(FetchedBlocks, Protocol):
    """Blocks that are fetched by decoding them. Where they are best kept depends on the order."""

    takes_rows: bool  # whether rows can be read without their blocks
    disk_fetcher: Fetcher  # what `fetcher` becomes for the use "cache"
    chained_size: int  # the bytes in blocks that are reached only by decoding the ones before them

    def expect(self, use: Use, in_play: int = 0) -> None:
        """A loader will have about `in_play` bytes of blocks in play."""
