"""The hot loops, run without the GIL by the compiled module, or else by its NumPy twin."""

import importlib
import os
import warnings
from typing import TYPE_CHECKING, Any

import numpy as np

from feedline.native import twin
from feedline.native.faults import ReadFault
from feedline.native.twin import DTYPE_IN_ROW, GOLDEN, LONGEST_PACK, Bytes, Ints, Segments, Words, check_sizes, mix

__all__ = ["DTYPE_IN_ROW", "GOLDEN", "LONGEST_PACK", "Bytes", "Ints", "ReadFault", "Region", "Segments", "Words", "mix"]

Region = Any
"""A region is bytes to read from: the result of `map_file`, or any contiguous buffer."""

kernels = twin
if not TYPE_CHECKING:  # the compiled module has the twin's signatures
    try:
        kernels = importlib.import_module("feedline.native._compiled")
    except ImportError as error:
        warnings.warn(
            f"feedline's compiled module is missing ({error}). Batches are the same without it, but come "
            "many times slower. Install a C compiler and Python's headers, then reinstall feedline.",
            RuntimeWarning,
            stacklevel=2,
        )


def is_compiled() -> bool:
    return kernels is not twin


def permute(values: Ints, size: int | Ints, key: int | Words) -> Ints:
    """Returns the image of each value under a keyed permutation of 0..size-1. Size and key may vary by value."""
    images = np.array(values, np.int64)
    kernels.permute(images, _ints(size), np.ascontiguousarray(key, np.uint64))
    return images


def locate(starts: Ints, positions: Ints) -> tuple[Ints, Ints]:
    """Returns the range between `starts` that holds each position, and the offset in it. Empty ranges hold none."""
    offsets, ranges = np.array(positions, np.int64), np.empty(len(positions), np.int64)
    kernels.locate(_ints(starts), offsets, ranges)
    return ranges, offsets


def interleave(positions: Ints, starts: Ints, lanes: int, key: int) -> tuple[Ints, Ints]:
    """Spreads sources evenly over 0..starts[-1]-1: each position's source, and its number within that source."""
    numbers, sources = np.array(positions, np.int64), np.empty(len(positions), np.int64)
    kernels.interleave(numbers, sources, _ints(starts), lanes, key)
    return sources, numbers


def pack_group(
    lengths: Ints, length: int, longest: int, truncates: bool, concatenates: bool, keys: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray]:
    """Packs documents into rows of `length`, in segments of at most `longest`. The keys order documents and packs.

    Returns, in uint32, the segments pack by pack, each as (document, start, size, the document's length), and where
    each pack's segments begin, followed by their number.
    """
    check_sizes(lengths, length, longest)  # before they decide how much memory to ask for
    tokens = int((np.minimum(lengths, longest) if truncates else lengths).sum())
    most = len(lengths) + tokens * (1 + concatenates) // longest + 1
    records, bounds = np.empty((most, 4), np.uint32), np.empty(most + 1, np.uint32)
    packs = kernels.pack_group(_ints(lengths), (length, longest, truncates, concatenates, *keys), records, bounds)
    return records[: bounds[packs]], bounds[: packs + 1]


def number_tokens(sizes: Ints, numbers: Ints, positions: Ints, segments: Ints) -> None:
    """Fills `positions` and `segments` with runs of these sizes and numbers. A run numbered 0 is padding."""
    kernels.number_tokens(_ints(sizes), _ints(numbers), positions, segments)


def widen(values: np.ndarray, out: Ints) -> None:
    """Copies integers into a contiguous int64 array of their shape. Tokens' usual types take a quicker way."""
    is_plain = values.flags.c_contiguous and values.flags.aligned and values.dtype in (np.uint16, np.uint32)
    (kernels if is_plain else twin).widen(values, out)


def map_file(fd: int, size: int) -> Region:
    """Returns the first `size` bytes of an open file. The caller may close `fd` afterwards."""
    return kernels.map_file(fd, size)


def gather(
    regions: tuple[Region, ...],
    which: Ints,
    starts: Ints,
    lengths: Ints,
    out: Bytes,
    targets: Ints | None = None,
) -> None:
    """Copies span i of `regions[which[i]]` to `targets[i]` in `out`, or else lays the spans end to end."""
    places = None if targets is None else _ints(targets)
    _raise_fault(*kernels.gather(regions, _ints(which), _ints(starts), _ints(lengths), places, out))


def gather_bytes(regions: tuple[Region, ...], which: Ints, starts: Ints, lengths: Ints) -> list[bytes]:
    """Returns span i of `regions[which[i]]` for each i, copied straight into a bytes object of its own."""
    outcome, spans = kernels.gather_bytes(regions, _ints(which), _ints(starts), _ints(lengths))
    _raise_fault(*outcome)
    return spans


def read_files(paths: list[str], sizes: list[int]) -> tuple[list[bytes], Words]:
    """Returns the contents of whole files, and the mtime, ctime and inode that each has once it has been read.

    A file that is unreadable, or has another size, gives zeros in both.
    """
    versions = np.empty((len(paths), 3), np.uint64)
    return kernels.read_files(os.fsencode("\0".join([*paths, ""])), np.array(sizes, np.int64), versions), versions


def find_mds_fields(
    shards: tuple[Region, ...], which: Ints, rows: Ints, plan: Ints, slots: int
) -> tuple[Ints, Ints, Bytes]:
    """Returns the starts, lengths and dtype bytes, each shaped [slot, item], of fields in `shards[which[i]]`.

    `plan` is shaped [3, stored column]. It gives each column's size (-1 if variable), its slot in the
    result (-1 to skip it), and what arrays it holds (0 for none, a dtype byte, or DTYPE_IN_ROW).
    A one-dimensional array is returned without its header and with its dtype byte. Any other field is
    returned whole, with a dtype byte of 0.
    """
    shape = slots, len(rows)
    found = np.empty(shape, np.int64), np.empty(shape, np.int64), np.empty(shape, np.uint8)
    _raise_fault(*kernels.find_mds_fields(shards, _ints(which), _ints(rows), _ints(plan), *found))
    return found


def _ints(values: int | Ints) -> Ints:
    return np.ascontiguousarray(values, np.int64)


def _raise_fault(fault: int, item: int) -> None:
    if fault:
        raise ReadFault(fault, item)
