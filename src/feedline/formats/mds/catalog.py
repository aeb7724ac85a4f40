"""The shards of one or more MDS folders, numbered through them all, and where their files are."""

from bisect import bisect_right
from collections.abc import Sequence

import numpy as np

from feedline.formats.mds.index import DATA, META, RAW, ZIPPED, Index, Schema
from feedline.native import Ints
from feedline.order.layout import cumulative
from feedline.storage.contents import File, Form
from feedline.storage.store import Location


class Catalog:
    """`firsts` has each folder's first shard, and `starts` each shard's first row. `editions` identify the indexes."""

    def __init__(self, folders: Sequence[Location], indexes: Sequence[Index], editions: Sequence[str]) -> None:
        self.folders, self.indexes, self.editions = folders, indexes, editions
        self.firsts = cumulative(np.array([len(index.rows) for index in indexes])).tolist()
        ids: dict[Schema, int] = {}
        renumbered = [
            np.array([ids.setdefault(schema, len(ids)) for schema in index.schemas], np.int64)[index.schema_ids]
            for index in indexes
        ]
        self.schemas, self.schema_ids = list(ids), np.concatenate(renumbered)
        self.rows = np.concatenate([index.rows for index in indexes])
        self.starts = cumulative(self.rows)
        self.sizes: Ints = np.concatenate([index.sizes[DATA, RAW] for index in indexes])

    def schema(self, shard: int) -> Schema:
        return self.schemas[int(self.schema_ids[shard])]

    def table_part(self, shard: int) -> int:
        """The part that begins with the row count and the offsets."""
        return DATA if self.schema(shard).format == "mds" else META

    def table_size(self, shard: int) -> int:
        """The row count, each row's offset and the last row's end take four bytes each."""
        return 8 + 4 * int(self.rows[shard])

    def file(self, shard: int, part: int) -> File:
        """Compressed first, if the index lists that form: it is the one that its writer left."""
        folder = bisect_right(self.firsts, shard) - 1
        index, number, codec = self.indexes[folder], shard - self.firsts[folder], self.schema(shard).codec
        forms = []
        for form in (ZIPPED, RAW) if codec else (RAW,):
            if (size := int(index.sizes[part, form, number])) >= 0:
                name, hashes = index.file(part, form, number)
                forms.append(Form(self.folders[folder] / name, size, codec if form == ZIPPED else None, hashes))
        return File(forms, forms[-1].size, self.editions[folder])
