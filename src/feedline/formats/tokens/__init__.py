"""Files of bare tokens: Megatron's, NumPy's, OLMo's, nanoGPT's and llm.c's."""

import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from feedline._checks import check_int, columns_among, listed, one_of
from feedline.errors import ConfigError
from feedline.formats.cut_files import numeric_dtype
from feedline.formats.tokens.catalog import Catalog
from feedline.formats.tokens.documents import Documents
from feedline.formats.tokens.rows import Rows, Sequences, Windows
from feedline.formats.tokens.siblings import offset_files, split_off_masks, with_indexes
from feedline.formats.tokens.source import MASK, MODE, TOKENS, TokenSource
from feedline.formats.tokens.vocabulary import check_vocabulary
from feedline.storage.cache import Cache
from feedline.storage.listing import StoredFile
from feedline.storage.urls import Paths

_LONGEST_ROW = 2**31 - 1
_CALLER_OF_OPEN = 6  # as a warning's stacklevel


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
) -> TokenSource:
    one_of("tail", tail, (None, "drop", "keep"))
    one_of("fetch", fetch, (None, "blocks", "ranges"))
    window = _window(seq_len, stride, tail, eos_id)
    eos_id = None if eos_id is None else check_int("eos_id", eos_id)
    vocab_size = None if vocab_size is None else check_int("vocab_size", vocab_size, 1)
    dtype = None if dtype is None else numeric_dtype("dtype", dtype)

    files, mask_files = split_off_masks(files, masks, cache)
    catalog = Catalog(*with_indexes(files, cache), mask_files, dtype, cache)
    if vocab_size:
        check_vocabulary(catalog, vocab_size, cache)
    has_modes = window is None and catalog.all_or_none(catalog.modes_at > 0, "is multimodal")
    stored = tuple(name for name, is_stored in ((TOKENS, True), (MASK, mask_files), (MODE, has_modes)) if is_stored)
    chosen = stored if columns is None else columns_among(columns, stored)

    rows = _rows(catalog, window, tail == "keep", eos_id, MODE in chosen, cache)
    _report_losses(catalog, rows, tail)
    return TokenSource(catalog, rows, chosen, cache, vocab_size, fetch)


def _window(seq_len: int | None, stride: int | None, tail: str | None, eos_id: int | None) -> tuple[int, int] | None:
    """The length of a row, and the distance from one to the next."""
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


def _rows(
    catalog: Catalog,
    window: tuple[int, int] | None,
    keep_tail: bool,
    eos_id: int | None,
    with_modes: bool,
    cache: Cache | None,
) -> Rows:
    """Boundaries that the files give win over scanning for `eos_id`."""
    if window:
        lengths, strides = (np.full(len(catalog.files), value) for value in window)
        return Windows(catalog.tokens, lengths, strides, keep_tail)
    if catalog.indexes:
        return Sequences(catalog, with_modes)
    if catalog.all_or_none(catalog.widths > 0, "has two dimensions"):
        widths = np.maximum(catalog.widths, 1)
        return Windows(catalog.tokens, widths, widths, keep_tail)
    offsets = offset_files(catalog.files, cache)
    for file, size, found in zip(catalog.files, catalog.sizes, offsets, strict=True):
        if eos_id is None and size and not found:
            raise ConfigError(
                f"{file.url} is one run of tokens, with no .idx or .csv.gz beside it to say where its rows end. "
                "Pass seq_len= for rows of one length, or eos_id= for a row for each document."
            )
    return Documents(catalog, offsets, eos_id, cache)


def _report_losses(catalog: Catalog, rows: Rows, tail: str | None) -> None:
    """`tail="drop"` consents to losing the ends of files, but not whole files."""
    is_windows = isinstance(rows, Windows)
    unused = [catalog.files[number].url for number in np.flatnonzero(rows.counts == 0).tolist()]
    why = "empty, or shorter than a row" if is_windows else "empty, or without documents"
    if not rows.counts.any():
        raise ConfigError(f"There are no rows. Every file is {why}: {listed(unused, 5)}.")
    if unused:
        warnings.warn(f"These files are {why}, and give no rows: {listed(unused, 5)}.", stacklevel=_CALLER_OF_OPEN)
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
        warnings.warn(message, stacklevel=_CALLER_OF_OPEN)
