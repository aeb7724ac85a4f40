"""What Parquet and Lance share as sources."""

from collections.abc import Sequence

import numpy as np

from feedline.formats.arrow.base import ArrowTypedSource
from feedline.formats.arrow.convert import BadValue
from feedline.formats.columns import Table, merge
from feedline.formats.decoded.blocks import Block, KeptBlocks
from feedline.formats.decoded.exits import library_call
from feedline.formats.decoded.picking import pick_rows
from feedline.formats.decoded.reader import BlockReader
from feedline.formats.fetched import FetchedBlocks
from feedline.formats.source import common_path
from feedline.native import Ints
from feedline.order.grouping import distinct, groups
from feedline.storage.cache import Cache
from feedline.storage.pool import file_budget


class DecodedSource(ArrowTypedSource):
    def __init__(self, reader: BlockReader, urls: Sequence[str], cache: Cache | None) -> None:
        super().__init__(reader.schema, cache)
        self.name, self.layout, self._identity = common_path(urls), reader.layout, reader.identity
        self._kept = KeptBlocks(reader, cache)

    def read(self, rows: Ints, columns: Sequence[str]) -> Table:
        if not columns:
            return {}
        blocks, offsets = self.layout.locate(rows)
        present, which = distinct(blocks, self.layout.blocks)
        if (rounds := self._rounds(present)) is None:
            return self._pick(self._kept.load(present.tolist(), columns), which, offsets, rows, columns)
        places, tables = [items for _, items in groups(rounds[which])], []
        for items in places:
            present, which = np.unique(blocks[items], return_inverse=True)
            parts = self._kept.load(present.tolist(), columns)
            tables.append(self._pick(parts, which, offsets[items], rows[items], columns))
            del parts  # before the next round's are loaded
        return merge(tables, places)

    def _rounds(self, blocks: Ints) -> Ints | None:
        """For distinct blocks too large or too many to have open at once, the round in which to read each."""
        sizes, fetcher = self._kept.fetched_sizes[blocks], self._kept.fetcher
        most_bytes, most_files = max(fetcher.capacity_ahead, 1), max(file_budget().limit // 2, 1)
        if sizes.sum() <= most_bytes and len(blocks) <= most_files:
            return None
        is_missing = np.array([found is None for found in self._kept.get_open(blocks.tolist(), ())])
        rounds: Ints = 1 + np.cumsum(sizes * is_missing) // most_bytes
        if fetcher.on_disk:
            rounds += np.cumsum(is_missing) // most_files
        rounds[~is_missing] = 0  # open blocks go first, before others displace them
        return rounds if rounds.any() else None

    def _pick(self, parts: list[Block], which: Ints, offsets: Ints, rows: Ints, columns: Sequence[str]) -> Table:
        """Row `offsets[i]` of `parts[which[i]]`. An error calls it `rows[i]`."""
        table = {}
        with library_call():
            for name in columns:
                kind, decode = self._kept.types[name], self._decoders.get(name)
                try:
                    table[name] = pick_rows([part[name] for part in parts], which, offsets, kind, decode)
                except BadValue as error:
                    raise self._row_error(error, rows, name) from error
        return table

    def identity(self) -> str:
        return self._identity

    def fetched_blocks(self) -> FetchedBlocks | None:
        return self._kept if self.layout.blocks else None

    def largest_rows(self) -> int:
        return int((self._kept.fetched_sizes // self.layout.sizes).max(initial=0))
