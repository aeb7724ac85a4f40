"""From users' weights to whole numbers of rows, with no floating point on the way."""

import math
import numbers
from collections.abc import Mapping, Sequence
from fractions import Fraction
from itertools import accumulate
from typing import Any

from feedline.errors import ConfigError

_LARGEST_TOTAL = 2**62
_SIMPLE = 10**6


def as_fraction(name: str, value: Any) -> Fraction:
    """Returns the number that the user meant: 0.7 is 7/10, and 1/3 is a third."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= value < math.inf:  # type: ignore[operator]
        raise ConfigError(f"{name} must be a finite number of 0 or more, not {value!r}.")
    if isinstance(value, numbers.Rational):
        return Fraction(int(value.numerator), int(value.denominator))
    simple = Fraction(float(value)).limit_denominator(_SIMPLE)
    return simple if type(value)(simple) == value else Fraction(repr(float(value)))  # type: ignore[call-arg]


def whole_weights(weights: Mapping[Any, Any]) -> list[int]:
    """Returns the smallest integers in the same proportions, rounded only if they would add up to over 2^62."""
    fractions = [as_fraction(f"The weight of {name!r}", weight) for name, weight in weights.items()]
    scale = math.lcm(*(fraction.denominator for fraction in fractions))
    whole = [fraction.numerator * (scale // fraction.denominator) for fraction in fractions]
    if not (divisor := math.gcd(*whole)):
        raise ConfigError("All the weights are 0. At least one must be above it.")
    if (total := sum(whole)) // divisor <= _LARGEST_TOTAL:
        return [weight // divisor for weight in whole]
    return [-(-weight * _LARGEST_TOTAL // total) for weight in whole]


def apportion(rows: int, weights: Sequence[int]) -> list[int]:
    """Divides `rows` by weight, by halving the list and rounding each half to the nearest row.

    No share falls when `rows` grows. So counts over a range of rows are a difference of two calls, and a weight
    too small for one row in an epoch still gets its rows over the run.
    """
    totals, counts = list(accumulate(weights, initial=0)), [0] * len(weights)
    pending = [(0, len(weights), rows)]
    while pending:
        low, high, rows = pending.pop()
        if high - low == 1:
            counts[low] = rows
        elif rows:
            middle, total = (low + high) // 2, totals[high] - totals[low]
            left = (2 * rows * (totals[middle] - totals[low]) + total) // (2 * total)
            pending += [(low, middle, left), (middle, high, rows - left)]
    return counts
