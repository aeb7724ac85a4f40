"""Reading from several MDS datasets at once, as if their shards were those of one."""

from collections.abc import Sequence

import numpy as np

from feedline.formats.columns import Table
from feedline.formats.mds.binary import BinaryReader
from feedline.formats.mds.shards import WholeShards
from feedline.formats.mds.spans import BadRow
from feedline.native import Ints, ReadFault, Region, locate
from feedline.order.grouping import distinct
from feedline.order.layout import cumulative
from feedline.storage.faults import FileFault
from feedline.storage.pool import file_budget
from feedline.storage.threads import count_fetched


class JointShards:
    """For datasets of one schema whose shards are all mapped in place."""

    def __init__(self, datasets: Sequence[WholeShards], reader: BinaryReader) -> None:
        self._datasets, self._reader = datasets, reader
        self._starts = cumulative(np.concatenate([shards.catalog.rows for shards in datasets]))
        self._first_shards = cumulative(np.array([len(shards.catalog.rows) for shards in datasets]))
        self._first_rows = self._starts[self._first_shards]

    def read(self, sources: Ints, rows: Ints, columns: Sequence[str]) -> Table | None:
        shards, offsets = locate(self._starts, self._first_rows[sources] + rows)
        present, which = distinct(shards, len(self._starts) - 1)
        if len(present) > file_budget().limit // 2:
            return None
        try:
            return self._reader.read(self, present, which, offsets, columns)
        except (FileFault, ReadFault, BadRow):
            return None

    def regions(self, shards: Ints, which: Ints, rows: Ints, part: int) -> tuple[Region, ...]:
        datasets, numbers = locate(self._first_shards, shards)
        pairs = zip(datasets.tolist(), numbers.tolist(), strict=True)
        return tuple([self._datasets[dataset].region(shard, part) for dataset, shard in pairs])

    def count_read(self, shards: Ints, which: Ints, lengths: Ints) -> None:
        count_fetched(int(lengths.sum()))
