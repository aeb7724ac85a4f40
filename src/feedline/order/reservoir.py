"""`fl.reservoir_sample`."""

import math
import random
import sys
from collections.abc import Iterable
from itertools import islice
from typing import TypeVar

from feedline._checks import check_int, seed_of
from feedline.errors import ConfigError
from feedline.order.keys import derive_key

T = TypeVar("T")


def reservoir_sample(stream: Iterable[T], k: int, seed: int = 0) -> list[T]:
    """Returns k items of a stream of unknown length, in the stream's order. Every set of k is equally likely.

    It draws how many items to pass over (Li's Algorithm L), so n items cost O(k (1 + log(n / k))) random
    numbers. A stream of k items or fewer is returned whole.

    Examples:
        >>> fl.reservoir_sample(iter("abcdefghij"), 3, seed=0)
        ['b', 'c', 'i']
    """
    k, generator = check_int("k", k), random.Random(derive_key("reservoir", seed_of(seed)))

    def uniform() -> float:  # `random()` alone is promised to be the same in every version of Python
        return generator.random() or uniform()

    try:
        items = iter(stream)
    except TypeError as error:
        raise ConfigError(f"reservoir_sample takes an iterable: {error}.") from error
    kept = list(enumerate(islice(items, k)))
    log_threshold, arrivals = 0.0, k
    while k and len(kept) == k:
        log_threshold += math.log(uniform()) / k
        gap = math.log(uniform()) / _log_of_one_less(log_threshold)
        following = list(islice(items, skipped := int(min(gap, sys.maxsize - 1)), skipped + 1))
        if not following:
            break
        kept[int(uniform() * k)], arrivals = (arrivals, following[0]), arrivals + 1
    return [item for _, item in sorted(kept, key=lambda pair: pair[0])]


def _log_of_one_less(log_chance: float) -> float:
    """Returns log(1 - chance), accurately for chances near both 0 and 1."""
    return math.log(-math.expm1(log_chance)) if log_chance > -1 else math.log1p(-math.exp(log_chance))
