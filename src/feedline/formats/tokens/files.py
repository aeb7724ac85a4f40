"""The token files of a dataset, and what their headers say."""

from __future__ import annotations

import copy
import io
import math
import os
import posixpath
import re
import struct
import zlib
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from feedline.errors import ConfigError, DataError
from feedline.formats.registry import LFS_POINTER
from feedline.native import Ints
from feedline.storage.cache import Cache
from feedline.storage.derived import derived_arrays
from feedline.storage.faults import FileFault, explained
from feedline.storage.listing import StoredFile, file_if_any, identity_of, look_up_each
from feedline.storage.npy import npy_header
from feedline.storage.paths import locate, matches
from feedline.storage.stores.base import Location
from feedline.storage.threads import in_parallel

_FEW_FILES = 32  # local headers that are as quick to read as to look up

_MASK_NAME = re.compile(r"labels?_masks?")
_MEGATRON_ORDER = re.compile(r"[_-](doc|document|sample|shuffle|dataset)_(idx|index)\.npy$")

HEADER_BYTES = 4096  # enough for each of the parsers here

INDEX_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype, sequences, document boundaries

INDEX_MAGIC = b"MMIDIDX\0\0"
INDEX_DTYPES = dict(enumerate(("uint8", "int8", "int16", "int32", "int64", "float64", "float32", "uint16"), 1))
_LLMC_DTYPES = {struct.pack("<ii", 20240520, 1): "uint16", struct.pack("<ii", 20240801, 7): "uint32"}
_LLMC_HEADER = 1024


class TokenFiles:
    """The files of a dataset, with their headers. `indexes` and `masks` are empty, or have a file for each of `files`.

    Each array has a value for each file: the fields of its `TokenHeader`, its size in bytes and tokens after that, and
    a checksum of its start.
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
        dtypes, (self.starts, self.widths, self.sequences, self.modes_at, self.checksums) = _headers(
            files, indexes, cache
        )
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
    def joined(catalogs: Sequence[TokenFiles]) -> TokenFiles:
        """Returns the files of several datasets in turn. They must agree in dtype, and in having indexes and masks."""
        whole = copy.copy(catalogs[0])
        for name in ("files", "indexes", "masks"):
            setattr(whole, name, [file for catalog in catalogs for file in getattr(catalog, name)])
        for name in (name for name, value in vars(catalogs[0]).items() if isinstance(value, np.ndarray)):
            setattr(whole, name, np.concatenate([getattr(catalog, name) for catalog in catalogs]))
        whole.identity = " ".join(catalog.identity for catalog in catalogs)
        return whole

    def all_or_none(self, have: np.ndarray, what: str) -> bool:
        """Returns whether the files that hold tokens have something, on which they must agree."""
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
    """Returns each file's dtype, and the other fields of its TokenHeader and its checksum, shaped [field, file].

    A node reads them once.
    """

    def read() -> list[np.ndarray]:
        headers = in_parallel(lambda pair: _header(*pair), list(zip_longest(files, indexes)))
        fields = [(*header[1:], checksum) for header, checksum in headers]
        return [np.array([header.dtype for header, _ in headers]), np.array(fields).T]

    is_quick = len(files) <= _FEW_FILES and all(file.location.store.is_local for file in files)
    dtypes, fields = derived_arrays(
        f"token headers 2 {identity_of([*files, *indexes])}", read, cache=None if is_quick else cache
    )
    return np.array(dtypes), np.array(fields, np.int64)


def _header(file: StoredFile, index: StoredFile | None) -> tuple[TokenHeader, int]:
    """Returns a file's header, and a CRC-32 of the bytes read for it, which go on into its tokens or their lengths."""
    start = (index or file).read(0, HEADER_BYTES)
    try:
        return _index_header(file, index, start) if index else parse_header(start, file.size), zlib.crc32(start)
    except BadHeader as error:
        raise explained(FileFault((index or file).url, str(error))) from error


def _index_header(file: StoredFile, index: StoredFile, start: bytes) -> TokenHeader:
    """Returns what a Megatron index says of its file of tokens.

    Sequences lie end to end, so the last one tells whether the two files belong together.
    """
    header, end = parse_index(start[: INDEX_HEADER.size], index.size), 0
    if count := header.sequences:
        lengths_at, pointers_at = INDEX_HEADER.size, INDEX_HEADER.size + 4 * count
        length = _integer(index, lengths_at + 4 * (count - 1), 4)
        end = _integer(index, pointers_at + 8 * (count - 1), 8) + length * np.dtype(header.dtype).itemsize
    if end != file.size:
        raise BadHeader(f"its last sequence ends at byte {end:,}, and {file.url} has {file.size:,} bytes")
    return header


def _integer(file: StoredFile, start: int, size: int) -> int:
    return int.from_bytes(file.read(start, start + size), "little", signed=True)


# Which files go together


def with_indexes(files: Sequence[StoredFile], cache: Cache | None) -> tuple[list[StoredFile], list[StoredFile]]:
    """Returns the files of tokens, and the Megatron index of each. Either all have one, or the second list is empty."""
    by_key = {file.location.key: file for file in files}
    partners = [_beside(file, ".bin") for file in files if _is_index(file)]
    partners += [_beside(file, ".idx") for file in files if _is_bin(file)]
    for found in filter(None, _files_at([location for location in partners if location.key not in by_key], cache)):
        by_key[found.location.key] = found

    indexes: dict[StoredFile, StoredFile | None] = {}
    for file in files:
        if not _is_index(file):
            indexes[file] = by_key.get(_beside(file, ".idx").key) if _is_bin(file) else None
        elif tokens := by_key.get(_beside(file, ".bin").key):
            indexes[tokens] = file
        else:
            raise DataError(f"{_beside(file, '.bin').url} is missing. It holds the tokens that {file.name} lists.")
    if not (paired := {tokens: index for tokens, index in indexes.items() if index}):
        return list(indexes), []
    # Megatron saves its own shuffles beside the data.
    if lone := next((file for file in indexes if file not in paired and not _MEGATRON_ORDER.search(file.name)), None):
        raise DataError(
            f"{next(iter(paired)).url} has a Megatron index, and {lone.url} has none. "
            "Restore its .idx, or choose the files with a pattern."
        )
    return list(paired), list(paired.values())


def offset_files(files: Sequence[StoredFile], cache: Cache | None) -> list[StoredFile | None]:
    return _files_at([_beside(file, ".csv.gz") for file in files], cache)


def split_off_masks(
    files: Sequence[StoredFile], given: Any, cache: Cache | None
) -> tuple[Sequence[StoredFile], list[StoredFile]]:
    """Returns the other files, and the masks: those given, or else those among the files that have OLMo's names."""
    by_name = [file for file in files if _MASK_NAME.search(file.name)]
    masks = by_name if given is None else _given_masks(given, files[0].location, cache)
    keys = {mask.location.key for mask in (*masks, *by_name)}
    others = [file for file in files if file.location.key not in keys]
    if not others and given is not None:
        raise ConfigError("masks= names the very files that are opened. Open the files of tokens.")
    return (others, masks) if others else (files, [])  # masks that are opened alone are read as tokens


def _given_masks(paths: Any, tokens: Location, cache: Cache | None) -> list[StoredFile]:
    listed = [paths] if isinstance(paths, str | os.PathLike) or not isinstance(paths, Iterable) else list(paths)
    if not listed or not all(isinstance(path, str | os.PathLike) for path in listed):
        raise ConfigError(f"masks must be a path, a pattern or a list of them, not {paths!r}.")
    locations = [match for path in listed for match in _located(os.fspath(path), tokens, cache)]
    found = _files_at(locations, cache)
    if None in found:
        raise DataError(f"There is no mask file at {locations[found.index(None)].url}. Name files, not folders.")
    return list(filter(None, found))


def _located(path: str, tokens: Location, cache: Cache | None) -> list[Location]:
    """Returns the locations of the masks at a path or a pattern.

    A remote mask is reached with the tokens' storage_options, and so must be in their store.
    """
    if "://" not in path.removeprefix("file://"):
        return locate(path, None, cache)
    root = tokens.store.url("").rstrip("/") + "/"
    if tokens.store.is_local or not path.startswith(root):
        raise ConfigError(f"Masks must be local, or in the same store as {tokens.url}.")
    pattern = Location(tokens.store, path.removeprefix(root))
    return matches(pattern, cache) or [pattern]


def _is_index(file: StoredFile) -> bool:
    return file.name.lower().endswith(".idx")


def _is_bin(file: StoredFile) -> bool:
    return file.name.lower().endswith(".bin")


def _beside(file: StoredFile, suffix: str) -> Location:
    stem, own = posixpath.splitext(file.location.path)
    return file.location._replace(path=stem + (suffix.upper() if own.isupper() else suffix))


def _files_at(locations: Sequence[Location], cache: Cache | None) -> list[StoredFile | None]:
    return look_up_each(locations, lambda location: file_if_any(location, cache))


# Parsing headers


class BadHeader(Exception):
    """A header is damaged. The caller knows which file it is."""


class TokenHeader(NamedTuple):
    """What the start of a file, or its Megatron index, says about its tokens."""

    dtype: str = ""  # empty if the file does not say
    start: int = 0  # the bytes before the first token
    width: int = 0  # of a two-dimensional array
    sequences: int = 0  # in a Megatron index
    modes_at: int = 0  # where a multimodal index has its modes


def parse_index(start: bytes, size: int) -> TokenHeader:
    """Parses the header of a Megatron .idx of `size` bytes that begins with `start`.

    After the header come an int32 length and then an int64 pointer for each sequence, the int64 boundaries
    of the documents, and perhaps an int8 mode for each sequence, of which only the size tells.
    """
    if len(start) < INDEX_HEADER.size or not start.startswith(INDEX_MAGIC):
        raise BadHeader("it does not begin with the header of a Megatron index")
    _, version, code, sequences, boundaries = INDEX_HEADER.unpack_from(start)
    if version != 1:
        raise BadHeader(f"it is a Megatron index of version {version}, and only version 1 is known")
    if code not in INDEX_DTYPES:
        raise BadHeader(f"its dtype code, {code}, is unknown")
    end = INDEX_HEADER.size + 12 * sequences + 8 * boundaries
    if size not in (end, end + sequences):
        raise BadHeader(f"it has {size:,} bytes, and the {sequences:,} sequences in its header take {end:,}")
    if not boundaries:
        raise BadHeader("it has no document boundaries, not even the first")
    return TokenHeader(INDEX_DTYPES[code], sequences=sequences, modes_at=end if size > end else 0)


def parse_header(start: bytes, size: int) -> TokenHeader:
    """Parses the header of a file of `size` bytes that begins with `start`. Its suffix counts for nothing: OLMo's .npy
    have no header.
    """
    if start.startswith(npy.MAGIC_PREFIX):
        return _parse_npy(start, size)
    if dtype := _LLMC_DTYPES.get(start[:8]):
        _check_size(size, _LLMC_HEADER, int.from_bytes(start[8:12], "little"), np.dtype(dtype))
        return TokenHeader(dtype, _LLMC_HEADER)
    if start.startswith(LFS_POINTER):
        raise BadHeader("it is a Git LFS pointer, in place of the data that `git lfs pull` fetches")
    return TokenHeader()


def _parse_npy(start: bytes, size: int) -> TokenHeader:
    file = io.BytesIO(start)
    try:
        shape, fortran_order, dtype = npy_header(file)
    except ValueError as error:
        raise BadHeader(str(error)) from error
    if dtype.kind not in "biuf" or not dtype.isnative:
        raise BadHeader(f"it holds {dtype} values, not plain little-endian numbers")
    if len(shape) not in (1, 2) or min(shape) < 0:
        raise BadHeader(f"its array has the shape {shape}, and tokens come in one or two dimensions")
    if fortran_order and len(shape) == 2 and min(shape) > 1:
        raise BadHeader("it is in Fortran order, unlike the result of np.ascontiguousarray(array)")
    _check_size(size, file.tell(), math.prod(shape), dtype)
    return TokenHeader(dtype.name, file.tell(), width=shape[1] if len(shape) == 2 and size > file.tell() else 0)


def _check_size(size: int, start: int, tokens: int, dtype: np.dtype) -> None:
    if size != (needed := start + tokens * dtype.itemsize):
        raise BadHeader(f"it has {size:,} bytes, and the {tokens:,} {dtype} values in its header take {needed:,}")
