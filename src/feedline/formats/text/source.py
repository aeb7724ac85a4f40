"""Indexed text files as a source."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from feedline.errors import DataError, RowError
from feedline.formats.columns import Table, merge
from feedline.formats.fetched import FetchedBlocks
from feedline.formats.source import Shape, Source, common_path, spread
from feedline.formats.text.blocks import Blocks
from feedline.formats.text.index import Index, Settings
from feedline.formats.text.syntax import BadRow, MovedRow, Syntax
from feedline.native import Ints
from feedline.order.grouping import groups
from feedline.order.keys import digest
from feedline.order.layout import Layout, cumulative
from feedline.storage.cache import Cache
from feedline.storage.faults import explained, replaced
from feedline.storage.listing import StoredFile

_PROBED_BLOCKS = 6


class TextSource(Source):
    def __init__(
        self,
        files: Sequence[StoredFile],
        indexes: Sequence[Index],
        types: Mapping[str, str],
        settings: Settings,
        cache: Cache | None,
    ) -> None:
        self.format, self.columns, self._types, self._cache = settings.format, tuple(types), types, cache
        self.name = common_path(file.url for file in files)
        self._identity = digest(*map(settings.key, files), str(sorted(types.items())), size=16)
        files = [file for file, index in zip(files, indexes, strict=True) if index.blocks]
        indexes = [index for index in indexes if index.blocks]
        self._urls, self._blocks = [file.url for file in files], Blocks(files, indexes, settings, cache)
        self._texts = texts = self._blocks.texts
        self.layout = Layout(texts.rows)
        digests = [block.digest for index in indexes for block in index.blocks]
        self._probes = [digests[block] for block in spread(len(digests), _PROBED_BLOCKS)]
        # Rows are decoded together if their files are written alike, and are all plain or all packed.
        numbers: dict[tuple[Syntax, bool], int] = {}
        of_file = [numbers.setdefault((index.syntax, index.text_start is None), len(numbers)) for index in indexes]
        self._group_of_block = np.array(of_file, np.int64)[texts.file_of]
        self._syntax_of_group = [syntax for syntax, _ in numbers]

    def read(self, rows: Ints, columns: Sequence[str]) -> Table:
        blocks, rows = self._blocks.locate(rows)
        if len(self._syntax_of_group) == 1:
            return self._read_alike(blocks, rows, columns)
        places = [items for _, items in groups(self._group_of_block[blocks])]
        return merge([self._read_alike(blocks[items], rows[items], columns) for items in places], places)

    def _read_alike(self, blocks: Ints, rows: Ints, columns: Sequence[str]) -> Table:
        if not columns:
            return {}
        starts, lengths = self._blocks.spans(blocks, rows)
        text = self._texts.gather(blocks, starts, lengths, rows)
        syntax = self._syntax_of_group[int(self._group_of_block[blocks[0]])]
        try:
            return syntax.decode(text, cumulative(lengths), {name: self._types[name] for name in columns})
        except BadRow as bad:
            raise self._explained(bad, int(blocks[bad.item]), int(rows[bad.item]), int(starts[bad.item])) from None

    def _explained(self, bad: BadRow, block: int, row: int, start: int) -> DataError:
        url = self._urls[self._texts.file_of[block]]
        if isinstance(bad, MovedRow):
            return explained(replaced(url), row)
        line = self._texts.line_at(block, start)
        return RowError(
            f"Cannot read row {row}, on line {line} of {url}: {bad}. Mend the line, or pass on_error='mask' to the "
            "loader to train without it."
        )

    def origins(self, rows: Ints) -> tuple[Sequence[str | None], Ints]:
        blocks, rows = self._blocks.locate(rows)
        return [self._urls[file] for file in self._texts.file_of[blocks].tolist()], rows

    def probe(self) -> list[str | None]:
        return list(self._probes)

    def shapes(self) -> set[Shape]:
        arrays = {name: kind for name, kind in self._types.items() if kind not in ("str", "object")}
        return {(name, None if kind.startswith("list") else ()) for name, kind in arrays.items()}

    def schema(self) -> Any:
        return sorted(f"{name}: {kind}" for name, kind in self._types.items())

    def identity(self) -> str:
        return self._identity

    def cache(self) -> Cache | None:
        return self._cache

    def fetched_blocks(self) -> FetchedBlocks | None:
        return self._blocks if self._blocks.block_size else None

    def largest_rows(self) -> int:
        """The mean row of the block with the largest."""
        return int((self._texts.sizes // self._texts.rows).max(initial=0))
