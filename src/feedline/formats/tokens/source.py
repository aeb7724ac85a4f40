"""Token files as a source. Each block has a byte range for every part: its tokens, its mask, its index entries."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

import numpy as np

from feedline._callers import users_stack_level
from feedline._checks import listed
from feedline.errors import ConfigError, DataError, printable
from feedline.formats.columns import Column, Dense, Table, Vectors
from feedline.formats.source import ConcatReader, Shape, Source, checksum_of, spread
from feedline.formats.spans import EvenBlockSource
from feedline.formats.tokens.files import TokenFiles
from feedline.formats.tokens.rows import DocumentRows, FileRows, MegatronRows, RowRule, WindowRows
from feedline.native import Bytes, Ints, locate
from feedline.order.keys import digest
from feedline.order.layout import cumulative
from feedline.storage.blocks import FetchedBlocks
from feedline.storage.cache import Cache
from feedline.storage.derived import derived_arrays
from feedline.storage.listing import StoredFile
from feedline.storage.ranges import ByteRanges

TOKENS, MASK, MODE = "input_ids", "label_mask", "mode"

_PROBED_ROWS = 5
_PROBED_TOKENS = 1024

_SAMPLED_FILES, _SAMPLED_BYTES = 3, 4096
_ENOUGH_PAIRS = 32


def choose_rows(
    catalog: TokenFiles,
    window: tuple[int, int] | None,
    keep_tail: bool,
    eos_id: int | None,
    offsets: Sequence[StoredFile | None],
    with_modes: bool,
    cache: Cache | None,
) -> RowRule:
    """Chooses how the tokens fall into rows. Boundaries that the files give win over scanning for `eos_id`."""
    if window:
        lengths, strides = (np.full(len(catalog.files), value) for value in window)
        return WindowRows(catalog.tokens, lengths, strides, keep_tail)
    if catalog.indexes:
        return MegatronRows(catalog, with_modes)
    if catalog.all_or_none(catalog.widths > 0, "has two dimensions"):
        widths = np.maximum(catalog.widths, 1)
        return WindowRows(catalog.tokens, widths, widths, keep_tail)
    for file, size, found in zip(catalog.files, catalog.sizes, offsets, strict=True):
        if eos_id is None and size and not found:
            raise ConfigError(
                f"{file.url} is one run of tokens, with no .idx or .csv.gz beside it to say where its rows end. "
                "Pass seq_len= for rows of one length, or eos_id= for a row for each document."
            )
    return DocumentRows(catalog, offsets, eos_id, cache)


def report_losses(catalog: TokenFiles, rows: RowRule, tail: str | None) -> None:
    """Warns of tokens that are in no row. `tail="drop"` consents to losing the ends of files, but not whole files."""
    is_windows = isinstance(rows, WindowRows)
    unused = [catalog.files[number].url for number in np.flatnonzero(rows.counts == 0).tolist()]
    why = "empty, or shorter than a row" if is_windows else "empty, or without documents"
    if not rows.counts.any():
        raise ConfigError(f"There are no rows. Every file is {why}: {listed(unused, 5)}.")
    if unused:
        warnings.warn(f"These files are {why}, and give no rows: {listed(unused, 5)}.", stacklevel=users_stack_level())
    left_out = rows.left_out * (rows.counts > 0)
    if tail is None and left_out.any():
        lost = f"{left_out.sum():,} of {catalog.tokens.sum():,} tokens"
        where = catalog.files[int(left_out.argmax())].url
        if np.count_nonzero(left_out) > 1:
            where += " and other files"
        message = (
            f"{lost}, at the end of {where}, do not fill a row and are left out. "
            "Pass tail='drop' if that is fine, or tail='keep' for a shorter last row."
            if is_windows
            else f"{lost}, in {where}, are in no document of the .csv.gz offsets and are left out. "
            "Check dtype=, or pass tail='drop' if that is fine."
        )
        warnings.warn(printable(message), stacklevel=users_stack_level())


# The source


class TokenSource(EvenBlockSource):
    """Token files, with their masks and modes if they have any."""

    format = "tokens"

    def __init__(
        self,
        catalog: TokenFiles,
        rows: RowRule,
        columns: tuple[str, ...],
        cache: Cache | None,
        vocab_size: int | None,
        fetch: str | None,
    ) -> None:
        super().__init__(catalog.files, rows.counts, catalog.sizes, cache)
        self._catalog, self._rows, self.columns, self._vocab_size = catalog, rows, columns, vocab_size
        self._first_in_file = self.layout.starts[:-1] - self.starts[self.file_of_block]
        # Where nothing is fetched whole, a range may as well be its whole file, which takes no reading to know.
        self._lay_out(np.zeros_like(self.file_of_block), catalog.tokens[self.file_of_block], "ranges")
        if fetch == "blocks" or (fetch is None and cache is not None and self._ranges.is_remote):
            starts, stops = map(
                np.array, derived_arrays(f"token blocks {self.cache_key()}", self._block_bounds, cache=cache)
            )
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

    def joined_with(self, sources: Sequence[Source]) -> ConcatReader | None:
        alike = [source for source in sources if isinstance(source, TokenSource) and source._kind() == self._kind()]
        if len(alike) < len(sources) or not all(source._ranges.is_in_place for source in alike):
            return None
        catalog = TokenFiles.joined([source._catalog for source in alike])
        if (rows := self._rows.joined([source._rows for source in alike], catalog)) is None:
            return None
        return ConcatReader(TokenSource(catalog, rows, self.columns, None, self._vocab_size, None), sources)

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

    def checksum(self) -> str:
        catalog = self._catalog
        written_as = set(catalog.starts.tolist()), bool(catalog.indexes)
        return checksum_of(written_as, np.array([catalog.sizes, catalog.checksums, self._rows.counts], "<i8"))

    def fetched_blocks(self) -> FetchedBlocks | None:
        return self._ranges.fetched_blocks()

    def largest_rows(self) -> int:
        return max(super().largest_rows(), self._rows.longest * self._catalog.dtype.itemsize)

    def shapes(self) -> set[Shape]:
        row = None if self._rows.length is None else (self._rows.length,)
        return {(name, () if name == MODE else row) for name in self.columns}

    def schema(self) -> list[str]:
        rows = self._rows.description
        kinds = {TOKENS: f"{self._catalog.dtype}{rows}", MASK: f"bool{rows}", MODE: "int8"}
        return [f"{name}: {kinds[name]}" for name in sorted(self.columns)]

    def cache_key(self) -> str:
        rows = f"{self._rows.identity} {self._rows.description} {self.layout.rows}"
        return f"{self._catalog.identity} {self._catalog.dtype} {rows} {sorted(self.columns)}"

    def _wanted(self, rows: Ints, peek: bool = False) -> FileRows:
        blocks, offsets = locate(self.layout.starts, rows)
        in_file, firsts = self._first_in_file[blocks] + offsets, blocks * len(self._parts)
        read = self._ranges.peek if peek else self._ranges.gather

        def gather(part: str, starts: Ints, lengths: Ints) -> Bytes:
            return read(firsts + self._parts.index(part), starts, lengths, in_file)

        return FileRows(self.file_of_block[blocks], in_file, gather)

    def _tokens(self, wanted: FileRows, starts: Ints, lengths: Ints) -> np.ndarray:
        dtype, headers = self._catalog.dtype, self._catalog.starts[wanted.files]
        return wanted.gather(TOKENS, headers + starts * dtype.itemsize, lengths * dtype.itemsize).view(dtype)

    def _checked_tokens(self, wanted: FileRows, starts: Ints, lengths: Ints) -> np.ndarray:
        tokens = self._tokens(wanted, starts, lengths)
        if self._vocab_size and (place := first_outside(tokens, self._vocab_size)) is not None:
            (item,), _ = locate(cumulative(lengths), np.array([place]))
            where = f"Row {wanted.rows[item]} of {self.files[wanted.files[item]].url} has the token"
            raise outside(where, tokens[place], self._vocab_size)
        return tokens

    def _mask(self, wanted: FileRows, starts: Ints, lengths: Ints) -> np.ndarray:
        mask = wanted.gather(MASK, self._catalog.mask_starts[wanted.files] + starts, lengths)
        return np.minimum(mask, 1, out=mask).view(bool)

    def _modes(self, wanted: FileRows) -> np.ndarray:
        assert isinstance(self._rows, MegatronRows)
        return self._rows.modes(wanted)

    def _column(self, values: np.ndarray, lengths: Ints) -> Column:
        return Dense(values.reshape(len(lengths), -1)) if self._rows.length else Vectors(values, lengths)

    def _block_bounds(self) -> list[Ints]:
        """Returns the token at which each block starts in its file, and the one at which it stops."""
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
        self._ranges = ByteRanges(
            every_file, file_of, first_bytes, last_bytes, block_of, self.layout.starts, self._cache, fetch
        )


# Checking the vocabulary


def check_vocabulary(catalog: TokenFiles, vocab_size: int, cache: Cache | None) -> None:
    """Raises an error if the first tokens of a few files suggest a wrong dtype or vocabulary size."""
    dtype, filled = catalog.dtype, np.flatnonzero(catalog.sizes)
    if catalog.is_headerless.any() and dtype.kind in "iu" and vocab_size - 1 > np.iinfo(dtype).max:
        raise ConfigError(f"dtype={dtype.name!r} is too narrow for vocab_size={vocab_size:,}. Check them both.")
    for number in filled[spread(len(filled), _SAMPLED_FILES)].tolist():
        file, start = catalog.files[number], int(catalog.starts[number])
        tokens = np.frombuffer(file.read(start, start + _SAMPLED_BYTES, cache), dtype)
        if (place := first_outside(tokens, vocab_size)) is not None:
            raise outside(f"Token {place:,} of {file.url} is", tokens[place], vocab_size)
        if catalog.is_headerless[number] and _look_like_halves_of_wider_tokens(tokens):
            raise DataError(
                f"Read as {dtype}, every second token at the start of {file.url} is 0, as happens when the tokens are "
                "of a wider type. Check dtype=, or leave vocab_size= out if they really are like that."
            )


def first_outside(tokens: np.ndarray, vocab_size: int) -> int | None:
    if not tokens.size or (tokens.max() < vocab_size and (tokens.dtype.kind == "u" or tokens.min() >= 0)):
        return None
    return int(((tokens >= 0) & (tokens < vocab_size)).argmin())


def outside(where: str, token: np.generic, vocab_size: int) -> DataError:
    return DataError(
        f"{where} {token}, which is outside a vocabulary of {vocab_size:,}. "
        f"Check vocab_size=, and that the tokens were written as {token.dtype}."
    )


def _look_like_halves_of_wider_tokens(tokens: np.ndarray) -> bool:
    return not tokens[1::2].any() and int(np.count_nonzero(tokens[::2])) >= _ENOUGH_PAIRS
