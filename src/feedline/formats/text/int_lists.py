"""Parsing JSON lists of integers, such as token ids, with no Python object for each number."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.formats.text.byte_ops import slabs
from feedline.native import Ints
from feedline.order.layout import cumulative
from feedline.storage.recycling import new_array

_SLAB = 1 << 18  # bytes of text whose working arrays fit in a CPU's cache
_OTHER_VALUES = (b'"', b".", b"e", b"E", b"n", b"{")  # every other JSON value has one of these
_OPEN, _ZERO, _MINUS = b"[0-"
_WORD = 8
_ALL_TRUE = 0x0101010101010101
_AS_SPACES = bytes.maketrans(b"[],", b"   ")
# Each step joins neighbouring groups of digits in a word: the mask, the factor and the shift.
_STEPS = [
    tuple(map(np.uint64, step))
    for step in (
        (0x0F0F0F0F0F0F0F0F, 10 << 8 | 1, 8),
        (0x00FF00FF00FF00FF, 100 << 16 | 1, 16),
        (0x0000FFFF0000FFFF, 10_000 << 32 | 1, 32),
    )
]


class IntLists:
    """Valid JSON values, each of which should be such a list."""

    def __init__(self, values: Sequence[Any]) -> None:
        self._text = b"".join([b" ", *values, b" " * _WORD])
        self._codes = np.frombuffer(self._text, np.uint8)
        self._bounds = 1 + cumulative(np.fromiter(map(len, values), np.int64, len(values)))

    def are_valid(self) -> bool:
        if any(mark in self._text for mark in _OTHER_VALUES):
            return False
        starts = self._bounds[:-1]
        return bool((self._codes[starts] == _OPEN).all() and np.count_nonzero(self._codes == _OPEN) == len(starts))

    def are_shorter_than_16_digits(self) -> bool:
        digits = self._digits()
        # A longer number would fill an aligned word with digits, which is quicker to rule out.
        if not (digits[: len(digits) // _WORD * _WORD].view(np.uint64) == _ALL_TRUE).any():
            return True
        return b"\1" * 16 not in digits.tobytes()

    def parsed(self) -> tuple[Ints, Ints]:
        """All the numbers, and how many each list has."""
        digits = self._digits()
        edges = np.flatnonzero(digits[1:] != digits[:-1])
        before, sizes = edges[::2], edges[1::2] - edges[::2]  # the byte before each number, and its digits
        lengths = np.diff(np.searchsorted(before, self._bounds - 1))
        if sizes.max(initial=0) > _WORD:
            return np.fromstring(self._text.translate(_AS_SPACES), np.int64, len(sizes), sep=" "), lengths
        # The 8 bytes from each number's first digit on, as one integer.
        words = np.ndarray((len(self._text) - _WORD,), "<u8", self._text, 1, (1,))[before]
        words <<= (64 - 8 * sizes).view(np.uint64)  # drops what follows the number, and gives it leading zeros
        for mask, factor, shift in _STEPS:
            words &= mask
            words *= factor
            words >>= shift
        numbers: Ints = words.view(np.int64)
        if b"-" in self._text:
            numbers[self._codes[before] == _MINUS] *= -1
        return numbers, lengths

    def _digits(self) -> np.ndarray:
        digits: np.ndarray = self._codes - np.uint8(_ZERO) < 10
        return digits


def parse_int_lists(values: Sequence[Any]) -> tuple[Ints, Ints] | None:
    """All the numbers, and how many each list has. None if any value is something else."""
    parts = [(np.empty(0, np.int64), np.empty(0, np.int64))]
    for first, last in slabs(cumulative(np.fromiter(map(len, values), np.int64, len(values))), _SLAB):
        if not (lists := IntLists(values[first:last])).are_valid():
            return None
        parts.append(lists.parsed())
    numbers, lengths = zip(*parts, strict=True)
    return np.concatenate(numbers, out=new_array((sum(map(len, numbers)),), np.int64)), np.concatenate(lengths)
