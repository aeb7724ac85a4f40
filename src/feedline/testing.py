"""Help for the authors of samplers."""

import copy
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from feedline.dataset.base import Dataset
from feedline.dataset.sampled import Sampled
from feedline.dataset.stored import Stored
from feedline.errors import ConfigError
from feedline.formats.memory import RangeSource
from feedline.native import Ints
from feedline.order.layout import Layout
from feedline.order.sampler import Sampler, describe

__all__ = ["check_sampler"]

_BLOCK_SIZES = ([1], [2], [7], [4] * 16, [1, 9, 2, 30, 5, 1, 17], [100] * 10 + [25])
_MOST_POSITIONS = 2**20


def check_sampler(sampler: Sampler, dataset: Dataset | None = None, *, repeats: bool = False) -> None:
    """Raises an AssertionError that says which promise a sampler breaks, if it finds one.

    It tries a few small layouts, or that of `dataset` if the sampler needs a particular one. Pass
    `repeats=True` if the sampler is meant to give a row more than once in an epoch.
    """
    for each in map(_with_blocks, _BLOCK_SIZES) if dataset is None else [dataset]:
        try:
            _check(sampler, each, repeats)
        except (ConfigError, _Broken) as error:
            raise AssertionError(f"{type(sampler).__name__} on {each._layout}: {error}") from error


class _Broken(Exception):
    pass


def _require(condition: object, complaint: str) -> None:
    if not condition:
        raise _Broken(complaint)


def _with_blocks(sizes: list[int]) -> Dataset:
    source = RangeSource(sum(sizes), None)
    source.layout = Layout(sizes)
    return Stored(source)


def _check(sampler: Sampler, dataset: Dataset, repeats: bool) -> None:
    used, fresh = (Sampled(dataset, copy.deepcopy(sampler)) for _ in range(2))
    _require(len(used) == len(fresh) == used._layout.rows, "its length changes from call to call.")
    if not len(used):
        return
    positions = np.arange(min(len(used), _MOST_POSITIONS))
    scattered = np.random.default_rng(0).permutation(positions)

    def rows(sampled: Sampled, epoch: int, wanted: Ints) -> Ints:
        with _other_global_seeds():
            return sampled._route(wanted, epoch)[0]

    epochs = [rows(used, epoch, positions) for epoch in range(3 if sampler.varies_by_epoch else 1)]
    for epoch, expected in reversed(list(enumerate(epochs))):
        _require(
            all(np.array_equal(rows(each, epoch, positions), expected) for each in (used, fresh)),
            f"epoch {epoch} came out differently a second time. Derive all randomness from a seed and the epoch.",
        )
        for wanted in (scattered, positions[1::3], positions[-1:], scattered[:1], np.repeat(scattered[:2], 2)):
            _require(
                not len(wanted) or np.array_equal(rows(fresh, epoch, wanted), expected[wanted]),
                "a position's row depends on the other positions asked for, so ranks would disagree.",
            )
        values, counts = np.unique(expected, return_counts=True)
        _require(
            repeats or counts.max() == 1,
            f"row {values[counts.argmax()]} comes {counts.max()} times in epoch {epoch}. If that is meant, pass "
            "repeats=True.",
        )
    _require(
        sampler.varies_by_epoch or np.array_equal(rows(used, 1, positions), epochs[0]),
        "varies_by_epoch is False, but epochs 0 and 1 differ.",
    )
    _require(
        describe(used._sampler) == used._settings() == fresh._settings(),
        "its settings change as it is used, so a saved state might be refused. Define settings().",
    )


@contextmanager
def _other_global_seeds() -> Iterator[None]:
    """Reseeds the global generators for a while, since ranks do not share their state either."""
    states = random.getstate(), np.random.get_state()
    random.seed()
    np.random.seed()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
