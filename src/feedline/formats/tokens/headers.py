"""What the first bytes of a file say about it. These are functions of bytes, with no I/O."""

import io
import math
import struct
from typing import NamedTuple

import numpy as np
from numpy.lib import format as npy

from feedline.formats.suffixes import LFS_POINTER
from feedline.storage.arrays import npy_header

HEADER_BYTES = 4096  # enough for each of the parsers here

INDEX_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype, sequences, document boundaries

INDEX_MAGIC = b"MMIDIDX\0\0"
INDEX_DTYPES = dict(enumerate(("uint8", "int8", "int16", "int32", "int64", "float64", "float32", "uint16"), 1))
_LLMC_DTYPES = {struct.pack("<ii", 20240520, 1): "uint16", struct.pack("<ii", 20240801, 7): "uint32"}
_LLMC_HEADER = 1024


class BadHeader(Exception):
    """The caller knows which file it is."""


class Header(NamedTuple):
    dtype: str = ""  # empty if the file does not say
    start: int = 0  # the bytes before the first token
    width: int = 0  # of a two-dimensional array
    sequences: int = 0  # in a Megatron index
    modes_at: int = 0  # where a multimodal index has its modes


def parse_index(start: bytes, size: int) -> Header:
    """A Megatron .idx of `size` bytes that begins with `start`.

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
    return Header(INDEX_DTYPES[code], sequences=sequences, modes_at=end if size > end else 0)


def parse_header(start: bytes, size: int) -> Header:
    """A file of `size` bytes that begins with `start`. Its suffix counts for nothing: OLMo's .npy have no header."""
    if start.startswith(npy.MAGIC_PREFIX):
        return _parse_npy(start, size)
    if dtype := _LLMC_DTYPES.get(start[:8]):
        _check_size(size, _LLMC_HEADER, int.from_bytes(start[8:12], "little"), np.dtype(dtype))
        return Header(dtype, _LLMC_HEADER)
    if start.startswith(LFS_POINTER):
        raise BadHeader("it is a Git LFS pointer, in place of the data that `git lfs pull` fetches")
    return Header()


def _parse_npy(start: bytes, size: int) -> Header:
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
    return Header(dtype.name, file.tell(), width=shape[1] if len(shape) == 2 and size > file.tell() else 0)


def _check_size(size: int, start: int, tokens: int, dtype: np.dtype) -> None:
    if size != (needed := start + tokens * dtype.itemsize):
        raise BadHeader(f"it has {size:,} bytes, and the {tokens:,} {dtype} values in its header take {needed:,}")
