"""Finding lines in text, and moving spans of it, without a Python call for each byte."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from feedline import native
from feedline.native import Ints
from feedline.order.layout import cumulative

LF, CR = b"\n\r"


def finished_size(text: bytes) -> int:
    """How far the finished lines reach. A CR at the very end may be half of a CRLF."""
    last = text.rfind(b"\n")
    return max(last, text.rfind(b"\r", last + 1, len(text) - 1)) + 1


def line_ends(text: bytes, size: int) -> np.ndarray:
    """A mask of the LFs and CRs among the first `size` bytes."""
    codes = np.frombuffer(text, np.uint8, size)
    mask: np.ndarray = codes == LF
    return mask | (codes == CR) if b"\r" in text else mask


def count_lines(text: bytes, stop: int) -> int:
    """The line breaks before `stop`, as an editor counts them."""
    codes = np.frombuffer(text, np.uint8, min(stop, len(text)))
    feeds = codes == LF
    if b"\r" not in text:
        return int(np.count_nonzero(feeds))
    returns = codes == CR
    return int(np.count_nonzero(feeds | returns) - np.count_nonzero(returns[:-1] & feeds[1:]))


def are_not_blank(text: bytes, starts: Ints, stops: Ints, filler: bytes = b" \t") -> np.ndarray:
    """Which rows hold anything but filler."""
    codes, is_filler = np.frombuffer(text, np.uint8), np.zeros(256, bool)
    is_filler[list(filler)] = True
    filled: np.ndarray = stops > starts
    doubtful = np.flatnonzero(filled & is_filler[codes[starts]] & is_filler[codes[stops - 1]])
    filled[doubtful] = [bool(row.strip(filler)) for row in slices(text, starts[doubtful], stops[doubtful])]
    return filled


def slices(text: bytes, starts: Ints, stops: Ints) -> list[bytes]:
    return [text[start:stop] for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]


def slabs(bounds: Ints, size: int) -> Iterator[tuple[int, int]]:
    """Ranges of rows that take about `size` bytes. Working on one at a time keeps clear of page faults."""
    cuts = np.searchsorted(bounds, np.arange(bounds[0], bounds[-1], size))
    return pairwise(sorted({0, *cuts.tolist(), len(bounds) - 1}))


def joined(text: native.Region, starts: Ints, stops: Ints, after: bytes) -> tuple[bytes, Ints]:
    """The spans, each with one byte after it, and their bounds in the result."""
    lengths = stops - starts
    bounds = cumulative(lengths + 1)
    out = np.full(bounds[-1], after[0], np.uint8)
    native.gather((text,), np.zeros_like(starts), starts, lengths, out, bounds[:-1])
    return out.tobytes(), bounds
