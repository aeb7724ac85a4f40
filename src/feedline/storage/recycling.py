"""Memory for batches, used again once the caller has let go of it.

malloc hands blocks of this size back to the kernel, and faulting them in again costs more than filling them.
"""

import functools
import math
import weakref
from collections import deque

import numpy as np
from numpy.typing import DTypeLike

_SMALLEST, _LARGEST = 1 << 17, 1 << 25
_KEPT_PER_SIZE = 1 << 26

# Blocks of 2^bits bytes. A deque's methods are atomic, so finalisers need no lock.
_spare: dict[int, deque[np.ndarray]] = {
    bits: deque(maxlen=_KEPT_PER_SIZE >> bits) for bits in range(_LARGEST.bit_length())
}


def new_array(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Returns an uninitialised array, to whose memory nothing else refers for as long as it, or any
    view of it, lives.
    """
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if not _SMALLEST <= size <= _LARGEST:
        return np.empty(shape, dtype)
    bits = (size - 1).bit_length()
    try:
        memory = _spare[bits].pop()
    except IndexError:
        memory = np.empty(1 << bits, np.uint8)
    # Views name `whole` as their base, and not `memory`, because a memoryview stands between the two.
    whole = np.frombuffer(memory.data, np.uint8, size)
    weakref.finalize(whole, _spare[bits].append, memory).atexit = False
    return whole.view(dtype).reshape(shape)


@functools.cache
def recycle_bytes() -> None:
    """Gets the like for bytes objects, whose memory is malloc's alone.

    glibc keeps free memory up to twice the size of the largest block that has been freed, so this frees a large one.
    """
    np.empty(_LARGEST - _SMALLEST, np.uint8)
