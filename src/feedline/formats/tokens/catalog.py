"""The token files of a dataset, and what their headers say."""

import copy
from collections.abc import Sequence
from itertools import zip_longest

import numpy as np

from feedline.errors import ConfigError, DataError
from feedline.formats.tokens.headers import HEADER_BYTES, INDEX_HEADER, BadHeader, Header, parse_header, parse_index
from feedline.native import Ints
from feedline.storage.arrays import kept_arrays
from feedline.storage.cache import Cache
from feedline.storage.faults import FileFault, explained
from feedline.storage.listing import StoredFile, identity_of
from feedline.storage.threads import in_parallel

_FEW_FILES = 32  # local headers that are as quick to read as to look up


class Catalog:
    """`indexes` and `masks` are empty, or have a file for each of `files`.

    Each array has a value for each file: the fields of its `Header`, and its size in bytes and tokens after that.
    """

    def __init__(
        self,
        files: Sequence[StoredFile],
        indexes: Sequence[StoredFile],
        masks: Sequence[StoredFile],
        dtype: np.dtype | None,
        cache: Cache | None,
    ) -> None:
        self.files, self.indexes, self.masks = files, indexes, masks
        self.identity = identity_of([*files, *indexes, *masks])
        dtypes, (self.starts, self.widths, self.sequences, self.modes_at) = _headers(files, indexes, cache)
        self.sizes: Ints = np.array([file.size for file in files], np.int64) - self.starts
        self.is_headerless = (dtypes == "") & (self.sizes > 0)
        self.dtype = self._common_dtype(dtypes, dtype)
        self.tokens, left_over = np.divmod(self.sizes, self.dtype.itemsize)
        if len(odd := np.flatnonzero(left_over)):
            raise DataError(
                f"{files[odd[0]].url} has {self.sizes[odd[0]]:,} bytes, which is not a whole number of {self.dtype} "
                "tokens. Check dtype=, and that the file's writer finished."
            )
        self.mask_starts = self._mask_starts(cache) if masks else self.starts

    @staticmethod
    def joined(catalogs: Sequence["Catalog"]) -> "Catalog":
        """The files of each in turn. They must agree in dtype, and in having indexes and masks."""
        whole = copy.copy(catalogs[0])
        for name in ("files", "indexes", "masks"):
            setattr(whole, name, [file for catalog in catalogs for file in getattr(catalog, name)])
        for name in (name for name, value in vars(catalogs[0]).items() if isinstance(value, np.ndarray)):
            setattr(whole, name, np.concatenate([getattr(catalog, name) for catalog in catalogs]))
        whole.identity = " ".join(catalog.identity for catalog in catalogs)
        return whole

    def all_or_none(self, have: np.ndarray, what: str) -> bool:
        """Whether the files that hold tokens have something, on which they must agree."""
        yes, no = np.flatnonzero(have & (self.sizes > 0)), np.flatnonzero(~have & (self.sizes > 0))
        if len(yes) and len(no):
            raise DataError(f"{self.files[yes[0]].url} {what}, unlike {self.files[no[0]].url}. Open them separately.")
        return bool(len(yes))

    def _common_dtype(self, dtypes: np.ndarray, given: np.dtype | None) -> np.dtype:
        if given is None and self.is_headerless.any():
            raise ConfigError(
                f"{self.files[self.is_headerless.argmax()].url} has no header or .idx that gives the type of its "
                "tokens. Pass the one that it was written with, such as dtype='uint16' or dtype='uint32'."
            )
        if not len(filled := np.flatnonzero(self.sizes)):
            others = " or the others" if len(self.files) > 1 else ""
            raise DataError(f"There are no tokens in {self.files[0].url}{others}.")
        dtype: np.dtype = np.dtype(str(dtypes[filled[0]])) if given is None else given
        if len(odd := filled[(dtypes[filled] != dtype.name) & ~self.is_headerless[filled]]):
            found = f"{self.files[odd[0]].url} holds {dtypes[odd[0]]} tokens"
            if given is None:
                raise DataError(f"{found}, and {self.files[filled[0]].url} {dtype}. Open them separately.")
            raise ConfigError(f"{found}, as its header says, and not {dtype}. Leave dtype= out.")
        return dtype

    def _mask_starts(self, cache: Cache | None) -> Ints:
        if len(self.masks) != len(self.files):
            raise ConfigError(
                f"There are {len(self.masks):,} mask files, such as {self.masks[0].url}, for {len(self.files):,} files "
                "of tokens. Pass masks= with one for each, in the same order."
            )
        dtypes, (starts, *_) = _headers(self.masks, [], cache)
        for file, tokens, mask, dtype, start in zip(self.files, self.tokens, self.masks, dtypes, starts, strict=True):
            if dtype not in ("", "bool", "uint8", "int8"):
                raise DataError(f"The mask {mask.url} holds {dtype} values. Write it with a bool for each token.")
            if mask.size - start != tokens:
                raise DataError(
                    f"The mask {mask.url} has {mask.size - start:,} values, and {file.url} has {tokens:,} {self.dtype} "
                    "tokens. Check dtype=, and that masks and tokens are in the same order."
                )
        return np.array(starts)


def _headers(
    files: Sequence[StoredFile], indexes: Sequence[StoredFile], cache: Cache | None
) -> tuple[np.ndarray, Ints]:
    """Each file's dtype, and the other fields of its Header, shaped [field, file]. A node reads them once."""

    def read() -> list[np.ndarray]:
        headers = in_parallel(lambda pair: _header(*pair), list(zip_longest(files, indexes)))
        return [np.array([header.dtype for header in headers]), np.array([header[1:] for header in headers]).T]

    is_quick = len(files) <= _FEW_FILES and all(file.location.store.is_local for file in files)
    dtypes, fields = kept_arrays(None if is_quick else cache, f"token headers {identity_of([*files, *indexes])}", read)
    return np.array(dtypes), np.array(fields, np.int64)


def _header(file: StoredFile, index: StoredFile | None) -> Header:
    try:
        return _index_header(file, index) if index else parse_header(file.read(0, HEADER_BYTES), file.size)
    except BadHeader as error:
        raise explained(FileFault((index or file).url, str(error))) from error


def _index_header(file: StoredFile, index: StoredFile) -> Header:
    """Sequences lie end to end, so the last one tells whether the two files belong together."""
    header, end = parse_index(index.read(0, INDEX_HEADER.size), index.size), 0
    if count := header.sequences:
        lengths_at, pointers_at = INDEX_HEADER.size, INDEX_HEADER.size + 4 * count
        length = _integer(index, lengths_at + 4 * (count - 1), 4)
        end = _integer(index, pointers_at + 8 * (count - 1), 8) + length * np.dtype(header.dtype).itemsize
    if end != file.size:
        raise BadHeader(f"its last sequence ends at byte {end:,}, and {file.url} has {file.size:,} bytes")
    return header


def _integer(file: StoredFile, start: int, size: int) -> int:
    return int.from_bytes(file.read(start, start + size), "little", signed=True)
