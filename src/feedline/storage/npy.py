"""Reading .npy files: their headers, and users' own arrays."""

import math
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy

from feedline import native
from feedline._lazy import cached_property
from feedline.errors import DataError
from feedline.native import Ints
from feedline.order.keys import as_bytes
from feedline.storage.faults import Changed, FileFault, explained
from feedline.storage.stores.changes import OpenFile
from feedline.storage.stores.local import map_file, opened, stat_of


class ArrayFile:
    """A user's .npy file. Unlike `np.memmap`, it gives an error if it is overwritten, and pickles as its path."""

    def __init__(self, path: str) -> None:
        self.path = path
        try:
            with opened(path) as (fd, status), open(fd, "rb", closefd=False) as file:
                self.shape, self.dtype = read_c_order_header(file)
                self._start, self._version = file.tell(), stat_of(status)
            if status.st_size != (needed := self._start + math.prod(self.shape) * self.dtype.itemsize):
                raise ValueError(f"it has {status.st_size:,} bytes, and its shape {self.shape} takes {needed:,}")
        except (FileFault, ValueError) as error:
            raise self._unreadable(error) from error

    def take(self, indices: Ints) -> np.ndarray:
        """Returns the values at some indices of the flattened array."""
        values, width = np.empty(len(indices), self.dtype), self.dtype.itemsize
        spans = np.zeros_like(indices), self._start + indices * width, np.full(len(indices), width)
        try:
            region, file = self._mapped
            try:
                native.gather((region,), *spans, as_bytes(values))
            finally:
                file.require_unwritten()
        except Changed as fault:
            raise explained(fault) from fault
        except (FileFault, native.ReadFault) as error:
            raise self._unreadable(error) from error
        return values

    @cached_property
    def _mapped(self) -> tuple[native.Region, OpenFile]:
        return map_file(self.path, self._version)

    def _unreadable(self, error: Exception) -> DataError:
        return DataError(f"Cannot read {self.path} as a .npy file: {error}. Write it again with np.save.")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_mapped"}


def npy_header(file: BinaryIO) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Reads a header, and returns the shape, whether it is in Fortran order, and the dtype.

    Damage raises ValueError.
    """
    try:
        version = npy.read_magic(file)
        if version == (1, 0):
            return npy.read_array_header_1_0(file)
        if version in ((2, 0), (3, 0)):  # 3.0 differs only in how the names of fields are encoded
            return npy.read_array_header_2_0(file)
    except Exception as error:  # NumPy evaluates it as a Python literal, and lets all kinds of errors through
        raise ValueError(f"its .npy header is damaged ({error})") from error
    raise ValueError(f"it is of the unknown .npy version {version[0]}.{version[1]}")


def read_c_order_header(file: BinaryIO) -> tuple[tuple[int, ...], np.dtype]:
    shape, fortran_order, dtype = npy_header(file)
    if fortran_order and len(shape) > 1:
        raise ValueError("it is in Fortran order; save np.ascontiguousarray(array) instead")
    return shape, dtype
