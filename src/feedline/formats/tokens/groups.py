"""Opening token files, which are only listed until their rows are needed, and reading one of them in groups."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from feedline._checks import check_int, columns_among, one_of
from feedline.errors import ConfigError
from feedline.formats.columns import Table, Vectors, pick
from feedline.formats.groups import QUICK_TO_COUNT, Group, Part, next_read_size
from feedline.formats.listed import FirstRows, ListedSource
from feedline.formats.source import Source, even_groups
from feedline.formats.spans import numeric_dtype
from feedline.formats.tokens.files import HEADER_BYTES, TokenFiles, offset_files, split_off_masks, with_indexes
from feedline.formats.tokens.rows import RowRule
from feedline.formats.tokens.source import (
    MASK,
    MODE,
    TOKENS,
    TokenSource,
    check_vocabulary,
    choose_rows,
    first_outside,
    outside,
    report_losses,
)
from feedline.native import Ints
from feedline.order.keys import digest
from feedline.storage.cache import Cache
from feedline.storage.listing import StoredFile
from feedline.storage.paths import Paths
from feedline.storage.stores.base import CHUNK

_LONGEST_ROW = 2**31 - 1
_LONGEST_DOCUMENT = 1 << 26  # tokens, where no index says that it ends


def open_tokens(
    files: Sequence[StoredFile],
    columns: str | Iterable[str] | None,
    cache: Cache | None,
    *,
    dtype: Any = None,
    seq_len: int | None = None,
    stride: int | None = None,
    tail: str | None = None,
    eos_id: int | None = None,
    masks: Paths | None = None,
    vocab_size: int | None = None,
    fetch: str | None = None,
) -> ListedTokens:
    options = _Options(
        one_of("tail", tail, (None, "drop", "keep")),
        one_of("fetch", fetch, (None, "blocks", "ranges")),
        _window(seq_len, stride, tail, eos_id),
        None if eos_id is None else check_int("eos_id", eos_id),
        None if vocab_size is None else check_int("vocab_size", vocab_size, 1),
        None if dtype is None else numeric_dtype("dtype", dtype),
    )
    files, mask_files = split_off_masks(files, masks, cache)
    return ListedTokens(*with_indexes(files, cache), mask_files, columns, cache, options)


class _Options(NamedTuple):
    tail: str | None
    fetch: str | None
    window: tuple[int, int] | None
    eos_id: int | None
    vocab_size: int | None
    dtype: np.dtype | None


def _window(seq_len: int | None, stride: int | None, tail: str | None, eos_id: int | None) -> tuple[int, int] | None:
    """Returns the length of a row, and the distance from one to the next."""
    if seq_len is None:
        if stride is not None or tail == "keep":
            raise ConfigError("stride= and tail='keep' are about windows of a fixed length. Pass seq_len= too.")
        return None
    if eos_id is not None:
        raise ConfigError(
            "seq_len= makes rows that run across documents, and eos_id= rows that are documents. Pass one of them. "
            "For whole documents in rows of one length, pass eos_id= and then call ds.pack(length)."
        )
    length = check_int("seq_len", seq_len, 1, _LONGEST_ROW)
    return length, length if stride is None else check_int("stride", stride, 1, length)


class ListedTokens(ListedSource):
    """Token files, of which only the first has been looked at."""

    def __init__(
        self,
        files: Sequence[StoredFile],
        indexes: Sequence[StoredFile],
        masks: Sequence[StoredFile],
        columns: str | Iterable[str] | None,
        cache: Cache | None,
        options: _Options,
    ) -> None:
        super().__init__(TokenSource.format, files, cache)
        if masks and len(masks) != len(files):
            raise ConfigError(
                f"There are {len(masks):,} mask files, such as {masks[0].url}, for {len(files):,} files "
                "of tokens. Pass masks= with one for each, in the same order."
            )
        self._indexes, self._masks, self._options = indexes, masks, options
        # Each file's header is read together with this one's, with which it must agree. It is sure to hold tokens.
        sizes = self.file_sizes()
        self._model = int(np.minimum(sizes, HEADER_BYTES + 1).argmax())
        catalog = self._catalog(sorted({0, self._model}), cache)
        if options.vocab_size:
            check_vocabulary(catalog, options.vocab_size, cache)
        has_modes = options.window is None and catalog.all_or_none(catalog.modes_at > 0, "is multimodal")
        stored = tuple(name for name, is_stored in ((TOKENS, True), (MASK, masks), (MODE, has_modes)) if is_stored)
        self._chosen = stored if columns is None else columns_among(columns, stored)
        has_rule = options.window or indexes or catalog.widths.any()
        self._offsets = [None] * len(files) if has_rule else offset_files(files, cache)
        self._finds_documents = not has_rule and options.eos_id is not None
        self._model_file = files[self._model]

        catalog = self._catalog([self._model], cache)
        if self._is_scanned(self._model):
            kinds = {TOKENS: f"{catalog.dtype}[]", MASK: "bool[]"}
            schema = [f"{name}: {kinds[name]}" for name in sorted(self._chosen)]
            self._first = FirstRows(self._chosen, schema, {(name, None) for name in self._chosen})
            self._check_eos(catalog)
        else:
            rows = self._rows(catalog, [self._model])
            self._first = TokenSource(catalog, rows, self._chosen, cache, options.vocab_size, "ranges")
            if len(files) == 1:  # nothing is left to read, so any losses can be reported now
                self.counted()

    def _catalog(self, numbers: Sequence[int], cache: Cache | None) -> TokenFiles:
        each = (
            [files[number] for number in numbers] if files else [] for files in (self.files, self._indexes, self._masks)
        )
        return TokenFiles(next(each), next(each), next(each), self._options.dtype, cache)

    def _rows(self, catalog: TokenFiles, numbers: Sequence[int]) -> RowRule:
        options, offsets = self._options, [self._offsets[number] for number in numbers]
        keep_tail = options.tail == "keep"
        return choose_rows(
            catalog, options.window, keep_tail, options.eos_id, offsets, MODE in self._chosen, self._cache
        )

    def _is_scanned(self, number: int) -> bool:
        """Tells whether only `eos_id` says where a file's documents end."""
        return self._finds_documents and not self._offsets[number]

    def _check_eos(self, catalog: TokenFiles) -> None:
        """A wrong `eos_id` would make one document of each file."""
        documents = _Documents(catalog, 0, self._options)
        if documents.eos_id not in next(documents.groups(Part(0), HEADER_BYTES, 0)).tokens:
            if not self.is_quick_to_count:
                raise documents.no_eos()
            self.counted()

    def open_all(self) -> Source:
        numbers, options = range(len(self.files)), self._options
        catalog = self._catalog(numbers, self._cache)
        if options.vocab_size:
            check_vocabulary(catalog, options.vocab_size, self._cache)
        if options.window is None:
            catalog.all_or_none(catalog.modes_at > 0, "is multimodal")
        report_losses(catalog, rows := self._rows(catalog, numbers), options.tail)
        return TokenSource(catalog, rows, self._chosen, self._cache, options.vocab_size, options.fetch)

    def probes(self) -> list[str | None]:
        rule = self._options.window, self._options.tail == "keep", self._options.eos_id
        return [digest(self._model_file.read(0, 2 * HEADER_BYTES, self._cache), ascii(rule), size=4)]

    def files_read(self) -> Sequence[StoredFile]:
        return [*self.files, *self._indexes, *self._masks, *filter(None, self._offsets)]

    def groups(self, part: Part, size: int, start: int = 0) -> Iterator[Group]:
        options, numbers = self._options, list(dict.fromkeys([self._model, part.file]))
        catalog = self._catalog(numbers, None)
        if not catalog.tokens[-1]:
            return
        if self._is_scanned(part.file):
            catalog.all_or_none(catalog.widths > 0, "has two dimensions")
            yield from _Documents(catalog, len(numbers) - 1, options).groups(part, size, start)
            return
        if not (options.window or self._indexes):  # finding the other file's documents would take time
            catalog.all_or_none(catalog.widths > 0, "has two dimensions")
            catalog = self._catalog(numbers := [part.file], None)
        rule = self._rows(catalog, numbers)
        if rows := int(rule.counts[-1]):
            source = TokenSource(catalog, rule, self._chosen, self._cache, options.vocab_size, "ranges")
            last = range(source.layout.rows - rows, source.layout.rows)
            read = rows * rule.longest * catalog.dtype.itemsize  # windows may overlap
            yield from even_groups(source, last, max(int(catalog.sizes[-1]), read), part, size, start)


class _Documents:
    """These are the documents of one file, found as it is read. Group k has those that start in its k-th span."""

    def __init__(self, catalog: TokenFiles, number: int, options: _Options) -> None:
        self._catalog, self._number, self._vocab_size = catalog, number, options.vocab_size
        self.url, self.eos_id, self._total = catalog.files[number].url, options.eos_id, int(catalog.tokens[number])

    def tokens(self, start: int, stop: int) -> np.ndarray:
        catalog = self._catalog
        first, width = int(catalog.starts[self._number]), catalog.dtype.itemsize
        return np.frombuffer(
            catalog.files[self._number].read(first + start * width, first + stop * width), catalog.dtype
        )

    def mask(self, start: int, stop: int) -> np.ndarray:
        first = int(self._catalog.mask_starts[self._number])
        return np.frombuffer(self._catalog.masks[self._number].read(first + start, first + stop), np.uint8) > 0

    def count_before(self, stop: int) -> int:
        chunks = (self.tokens(start, min(start + CHUNK, stop)) for start in range(0, stop, CHUNK))
        return sum(int(np.count_nonzero(chunk == self.eos_id)) for chunk in chunks)

    def no_eos(self) -> ConfigError:
        return ConfigError(
            f"eos_id={self.eos_id} does not occur in {self.url}, or not within {_LONGEST_DOCUMENT:,} tokens. "
            "Check it against the tokenizer, and check dtype=."
        )

    def groups(self, part: Part, size: int, start: int) -> Iterator[_DocumentGroup]:
        step = max(size // self._catalog.dtype.itemsize, 1)
        numbers = part.among(-(-self._total // step), start)
        at = max(numbers.start * step - 1, 0)  # where `held` starts: the token before a span says if a document does
        held, before, fetched = self.tokens(0, 0), None if numbers.start else 0, 0

        def fetch(least: int) -> np.ndarray:
            nonlocal fetched
            count = max(least, next_read_size(size, fetched) // held.itemsize)
            more = self.tokens(at + len(held), at + len(held) + count)
            fetched += more.nbytes
            return np.concatenate([held, more])

        for number in numbers:
            low, high = number * step, min((number + 1) * step, self._total)
            if at + len(held) < high:
                held = fetch(high - at - len(held) + step // 8)
            starts = np.flatnonzero(held[: high - at - 1] == self.eos_id) + 1
            starts = starts if low else np.r_[0, starts]
            if len(starts):
                while (
                    not len(ends := np.flatnonzero(held[high - at - 1 :] == self.eos_id))
                    and at + len(held) < self._total
                ):
                    if len(held) - starts[-1] > _LONGEST_DOCUMENT:
                        raise self.no_eos()
                    held = fetch(len(held) // 2)
                stop = high - at + int(ends[0]) if len(ends) else len(held)
                tokens = self._checked(held[starts[0] : stop], at + int(starts[0]))
                yield _DocumentGroup(self, number, at + int(starts[0]), tokens, np.diff(np.r_[starts, stop]), before)
                before = None if before is None else before + len(starts)
            held, at = held[high - at - 1 :], high - 1

    def _checked(self, tokens: np.ndarray, offset: int) -> np.ndarray:
        if self._vocab_size and (place := first_outside(tokens, self._vocab_size)) is not None:
            raise outside(f"Token {offset + place:,} of {self.url} is", tokens[place], self._vocab_size)
        return tokens


class _DocumentGroup(Group):
    def __init__(
        self, documents: _Documents, number: int, offset: int, tokens: np.ndarray, lengths: Ints, before: int | None
    ) -> None:
        self._documents, self._offset, self.tokens, self._lengths = documents, offset, tokens, lengths
        self.number, self.rows, self.has_origins = number, len(lengths), before is not None
        self._before = before

    def read(self, rows: Ints, columns: Sequence[str]) -> Table:
        def values(name: str) -> np.ndarray:
            return (
                self.tokens if name == TOKENS else self._documents.mask(self._offset, self._offset + len(self.tokens))
            )

        return {name: pick([Vectors(values(name), self._lengths)], np.zeros_like(rows), rows) for name in columns}

    def origins(self, rows: Ints) -> tuple[Sequence[str | None], Ints]:
        if self._before is None:
            self._before = self._documents.count_before(self._offset)
        return [self._documents.url] * len(rows), self._before + rows

    def place(self, row: int) -> str | None:
        if self.has_origins or self._offset * self.tokens.itemsize <= QUICK_TO_COUNT:
            return None
        return f"the document at token {self._offset + int(self._lengths[:row].sum())} of {self._documents.url}"
