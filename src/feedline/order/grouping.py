"""Splitting a request by shard, source or epoch."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from feedline.native import Ints


def groups(labels: Ints) -> Iterator[tuple[int, Ints]]:
    """Yields each distinct label, rising, with the rising indices at which it occurs."""
    if not len(labels):
        return
    low = labels.min()
    narrow = labels.max() - low < 2**16  # NumPy sorts 16-bit integers by radix, in linear time
    order = np.argsort((labels - low).astype(np.uint16) if narrow else labels, kind="stable")
    ordered = labels[order]
    cuts = [0, *(np.flatnonzero(ordered[1:] != ordered[:-1]) + 1).tolist(), len(labels)]
    for start, stop in pairwise(cuts):
        yield int(ordered[start]), order[start:stop]


def distinct(labels: Ints, limit: int) -> tuple[Ints, Ints]:
    """Returns the distinct labels, all below `limit`, and each label's index among them."""
    if limit > 16 * len(labels):
        return np.unique(labels, return_inverse=True)
    indices = np.zeros(limit, np.int64)
    indices[labels] = 1
    present = np.flatnonzero(indices)
    indices[present] = np.arange(len(present))
    return present, indices[labels]


def factorize(strings: np.ndarray | list[str]) -> tuple[list[str], Ints]:
    """Returns the distinct strings, sorted, and the place of each string among them."""
    strings = strings if isinstance(strings, list) else list(strings.tolist())
    places = {string: place for place, string in enumerate(sorted(set(strings)))}
    return list(places), np.fromiter(map(places.__getitem__, strings), np.int64, len(strings))
