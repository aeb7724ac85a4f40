"""Token files as a source. Each block has a piece for every part: its tokens, its mask, its index entries."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.formats.columns import Column, Dense, Table, Vectors
from feedline.formats.cut_files import CutFiles
from feedline.formats.fetched import FetchedBlocks
from feedline.formats.joined import EndToEnd
from feedline.formats.source import Shape, Source, spread
from feedline.formats.tokens.catalog import Catalog
from feedline.formats.tokens.rows import Rows, Sequences, Wanted
from feedline.formats.tokens.vocabulary import first_outside, outside
from feedline.native import Bytes, Ints, locate
from feedline.order.keys import digest
from feedline.order.layout import cumulative
from feedline.storage.arrays import kept_arrays
from feedline.storage.cache import Cache
from feedline.storage.pieces import Pieces

TOKENS, MASK, MODE = "input_ids", "label_mask", "mode"

_PROBED_ROWS = 5
_PROBED_TOKENS = 1024


class TokenSource(CutFiles):
    format = "tokens"

    def __init__(
        self,
        catalog: Catalog,
        rows: Rows,
        columns: tuple[str, ...],
        cache: Cache | None,
        vocab_size: int | None,
        fetch: str | None,
    ) -> None:
        super().__init__(catalog.files, rows.counts, catalog.sizes, cache)
        self._catalog, self._rows, self.columns, self._vocab_size = catalog, rows, columns, vocab_size
        self._first_in_file = self.layout.starts[:-1] - self.starts[self.file_of_block]
        # Where nothing is fetched whole, a piece may as well be its whole file, which takes no reading to know.
        self._lay_out(np.zeros_like(self.file_of_block), catalog.tokens[self.file_of_block], "ranges")
        if fetch == "blocks" or (fetch is None and cache is not None and self._pieces.is_remote):
            starts, stops = map(np.array, kept_arrays(cache, f"token blocks {self.identity()}", self._block_bounds))
            self._lay_out(starts, stops, fetch)

    def read(self, rows: Ints, columns: Sequence[str]) -> Table:
        wanted = self._wanted(rows)
        table: Table = {}
        if MODE in columns:
            table[MODE] = Dense(self._modes(wanted))
        if TOKENS in columns or MASK in columns:
            starts, lengths = self._rows.spans(wanted)
            if TOKENS in columns:
                table[TOKENS] = self._column(self._checked_tokens(wanted, starts, lengths), lengths)
            if MASK in columns:
                table[MASK] = self._column(self._mask(wanted, starts, lengths), lengths)
        return {name: table[name] for name in columns}

    def joined_with(self, sources: Sequence[Source]) -> EndToEnd | None:
        alike = [source for source in sources if isinstance(source, TokenSource) and source._kind() == self._kind()]
        if len(alike) < len(sources) or not all(source._pieces.is_in_place for source in alike):
            return None
        catalog = Catalog.joined([source._catalog for source in alike])
        if (rows := self._rows.joined([source._rows for source in alike], catalog)) is None:
            return None
        return EndToEnd(TokenSource(catalog, rows, self.columns, None, self._vocab_size, None), sources)

    def _kind(self) -> object:
        catalog = self._catalog
        return self.schema(), type(self._rows), self._vocab_size, bool(catalog.indexes), bool(catalog.masks)

    def lengths(self, rows: Ints, column: str) -> Ints | None:
        return None if column == MODE else self._rows.lengths(self._wanted(rows))

    def digest_of(self, number: int) -> str:
        rows = self.starts[number] + np.array(spread(int(self._rows.counts[number]), _PROBED_ROWS))
        wanted = self._wanted(rows, peek=True)
        starts, lengths = self._rows.spans(wanted)
        firsts = np.minimum(lengths, _PROBED_TOKENS)
        masks = [self._mask(wanted, starts, firsts)] if MASK in self.columns else []
        return digest(lengths.astype("<i8"), self._tokens(wanted, starts, firsts), *masks, size=4)

    def fetched_blocks(self) -> FetchedBlocks | None:
        return self._pieces.fetched_blocks()

    def largest_rows(self) -> int:
        return max(super().largest_rows(), self._rows.longest * self._catalog.dtype.itemsize)

    def shapes(self) -> set[Shape]:
        row = None if self._rows.length is None else (self._rows.length,)
        return {(name, () if name == MODE else row) for name in self.columns}

    def schema(self) -> Any:
        rows = self._rows.description
        kinds = {TOKENS: f"{self._catalog.dtype}{rows}", MASK: f"bool{rows}", MODE: "int8"}
        return [f"{name}: {kinds[name]}" for name in sorted(self.columns)]

    def identity(self) -> str:
        rows = f"{self._rows.identity} {self._rows.description} {self.layout.rows}"
        return f"{self._catalog.identity} {self._catalog.dtype} {rows} {sorted(self.columns)}"

    def _wanted(self, rows: Ints, peek: bool = False) -> Wanted:
        blocks, offsets = locate(self.layout.starts, rows)
        in_file, firsts = self._first_in_file[blocks] + offsets, blocks * len(self._parts)
        read = self._pieces.peek if peek else self._pieces.gather

        def gather(part: str, starts: Ints, lengths: Ints) -> Bytes:
            return read(firsts + self._parts.index(part), starts, lengths, in_file)

        return Wanted(self.file_of_block[blocks], in_file, gather)

    def _tokens(self, wanted: Wanted, starts: Ints, lengths: Ints) -> np.ndarray:
        dtype, headers = self._catalog.dtype, self._catalog.starts[wanted.files]
        return wanted.gather(TOKENS, headers + starts * dtype.itemsize, lengths * dtype.itemsize).view(dtype)

    def _checked_tokens(self, wanted: Wanted, starts: Ints, lengths: Ints) -> np.ndarray:
        tokens = self._tokens(wanted, starts, lengths)
        if self._vocab_size and (place := first_outside(tokens, self._vocab_size)) is not None:
            (item,), _ = locate(cumulative(lengths), np.array([place]))
            where = f"Row {wanted.rows[item]} of {self.files[wanted.files[item]].url} has the token"
            raise outside(where, tokens[place], self._vocab_size)
        return tokens

    def _mask(self, wanted: Wanted, starts: Ints, lengths: Ints) -> np.ndarray:
        mask = wanted.gather(MASK, self._catalog.mask_starts[wanted.files] + starts, lengths)
        return np.minimum(mask, 1, out=mask).view(bool)

    def _modes(self, wanted: Wanted) -> np.ndarray:
        assert isinstance(self._rows, Sequences)
        return self._rows.modes(wanted)

    def _column(self, values: np.ndarray, lengths: Ints) -> Column:
        return Dense(values.reshape(len(lengths), -1)) if self._rows.length else Vectors(values, lengths)

    def _block_bounds(self) -> list[Ints]:
        """The token at which each block starts in its file, and the one at which it stops."""
        firsts, lasts = self.layout.starts[:-1], self.layout.starts[1:] - 1
        starts, lengths = self._rows.spans(self._wanted(np.concatenate([firsts, lasts])))
        return [starts[: len(firsts)], (starts + lengths)[len(firsts) :]]

    def _lay_out(self, starts: Ints, stops: Ints, fetch: str | None) -> None:
        catalog, files, count = self._catalog, self.file_of_block, len(self.files)
        headers, mask_headers, itemsize = catalog.starts[files], catalog.mask_starts[files], catalog.dtype.itemsize
        parts = {TOKENS: (files, headers + starts * itemsize, headers + stops * itemsize)}
        if MASK in self.columns:
            parts[MASK] = count + files, mask_headers + starts, mask_headers + stops
        in_indexes = self._rows.index_parts(files, self._first_in_file, self._first_in_file + self.layout.sizes)
        parts.update((part, (count + len(catalog.masks) + files, *span)) for part, span in in_indexes.items())
        file_of, first_bytes, last_bytes = np.array(list(parts.values())).transpose(1, 2, 0).reshape(3, -1)
        block_of = np.repeat(np.arange(len(files)), len(parts))
        every_file = [*catalog.files, *catalog.masks, *catalog.indexes]
        self._parts = list(parts)
        self._pieces = Pieces(
            every_file, file_of, first_bytes, last_bytes, block_of, self.layout.starts, self._cache, fetch
        )
