"""Checks for the authors of samplers and formats."""

import copy
import pickle
import random
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np

from feedline.dataset.dataset import Dataset, stage_of
from feedline.dataset.pipeline import (
    sources_of,
)
from feedline.dataset.sample import Sampled
from feedline.dataset.stage import Stage
from feedline.dataset.stored import Stored
from feedline.errors import ConfigError
from feedline.formats.columns import Column
from feedline.formats.media import is_image
from feedline.formats.memory import RangeSource
from feedline.formats.source import Source, spread
from feedline.native import Ints
from feedline.order.keys import digest_of_value
from feedline.order.layout import Layout
from feedline.order.sampler import Sampler, describe

__all__ = ["check_sampler", "check_source"]

_BLOCK_SIZES = ([1], [2], [7], [4] * 16, [1, 9, 2, 30, 5, 1, 17], [100] * 10 + [25])
_MOST_POSITIONS = 2**20
_MOST_ROWS = 512


def check_sampler(sampler: Sampler, dataset: Dataset | None = None, *, repeats: bool = False) -> None:
    """Raises an AssertionError that says which promise a sampler breaks, if it finds one.

    It tries a few small layouts, or that of `dataset` if the sampler needs a particular one. Pass
    `repeats=True` if the sampler is meant to give a row more than once in an epoch.

    Examples:
        >>> from feedline.testing import check_sampler
        >>> check_sampler(fl.samplers.RunShuffle(run=4))
    """
    for each in map(_with_blocks, _BLOCK_SIZES) if dataset is None else [stage_of(dataset)]:
        try:
            _check_sampler(sampler, each, repeats)
        except (ConfigError, _Broken) as error:
            raise AssertionError(f"{type(sampler).__name__} on {each.layout}: {error}") from error


def check_source(source: Source | Dataset) -> None:
    """Raises an AssertionError that says which promise a source breaks, if it finds one.

    Pass a `Source`, or what `fl.open` returns. It reads up to 512 of the rows, in many ways. Data of several files
    makes the best check.

    Examples:
        >>> from feedline.testing import check_source
        >>> check_source(fl.open("data/web"))
    """
    for each in [source] if isinstance(source, Source) else sources_of(stage_of(source)):
        try:
            _check_source(each)
        except _Broken as error:
            raise AssertionError(f"{type(each).__name__}: {error}") from error


class _Broken(Exception):
    """A promise is broken. The message says which."""


def _require(condition: object, complaint: str) -> None:
    if not condition:
        raise _Broken(complaint)


def _with_blocks(sizes: list[int]) -> Stage:
    source = RangeSource(sum(sizes), None)
    source.layout = Layout(sizes)
    return Stored(source)


def _check_sampler(sampler: Sampler, stage: Stage, repeats: bool) -> None:
    used, fresh = (Sampled(stage, copy.deepcopy(sampler)) for _ in range(2))
    _require(used.length == fresh.length == used.layout.rows, "its length changes from call to call.")
    if not used.length:
        return
    positions = np.arange(min(used.length, _MOST_POSITIONS))
    scattered = np.random.default_rng(0).permutation(positions)

    def rows(sampled: Sampled, epoch: int, wanted: Ints) -> Ints:
        with _other_global_seeds():
            return sampled.locate(wanted, epoch)[0]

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
        describe(used.sampler) == {"op": used.op, **used.settings()} and used.describe() == fresh.describe(),
        "its settings change as it is used, so a saved state might be refused. Define settings().",
    )


@contextmanager
def _other_global_seeds() -> Iterator[None]:
    """Seeds the global generators afresh meanwhile, since ranks do not share their state."""
    states = random.getstate(), np.random.get_state()
    random.seed()
    np.random.seed()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def _check_source(source: Source) -> None:
    _require(isinstance(getattr(source, "layout", None), Layout), "its `layout` must be a Layout.")
    names = getattr(source, "columns", None)
    are_names = isinstance(names, tuple) and all(isinstance(name, str) for name in names)
    _require(are_names and len(set(source.columns)) == len(source.columns), "its `columns` must be a tuple of names.")
    _require(source.layout.rows, "it has no rows to check. Open some data.")
    rows = np.array(spread(source.layout.rows, _MOST_ROWS))
    expected = _digests(source, rows, source.columns)

    def reads_alike(reader: Source, items: Ints, columns: Sequence[str] = source.columns) -> bool:
        found = _digests(reader, rows[items], columns)
        return all(np.array_equal(found[name], expected[name][items]) for name in columns)

    scattered = np.random.default_rng(0).permutation(len(rows))
    _require(
        all(reads_alike(source, items) for items in (scattered, scattered[:1], np.repeat(scattered[:3], 2))),
        "a row depends on the others that are read with it, or on earlier reads. Return rows in the order given.",
    )
    for name in source.columns:
        _require(reads_alike(source, scattered, [name]), f"column {name!r} differs when it is read alone.")
    for column in source.read(rows, source.columns).values():
        _overwrite(column)
    _require(reads_alike(source, scattered), "changing a batch changes later reads. Return copies of what it holds.")
    if not source.reads_in_order:
        with ThreadPoolExecutor(4) as pool:
            are_alike = pool.map(lambda first: reads_alike(source, scattered[first::2]), [0, len(rows) > 1] * 4)
        _require(all(are_alike), "threads that read at once get other rows. Use a lock, or set reads_in_order.")

    fingerprint = source.fingerprint()
    _require(all(isinstance(each, str) for each in fingerprint), "its fingerprint must be a list of strings.")
    try:
        twin = pickle.loads(pickle.dumps(source))
    except Exception as error:
        raise _Broken(f"it does not pickle, so workers cannot have it ({error}). Hold no open files.") from error
    _require(reads_alike(twin, scattered), "a pickled copy gives other rows.")
    _require(
        (twin.fingerprint(), twin.checksum(), twin.schema(), twin.cache_key())
        == (fingerprint, source.checksum(), source.schema(), source.cache_key()),
        "its fingerprint, checksum, schema or cache key changes from call to call, so states would be refused.",
    )
    _require(all(len(each) == len(rows) for each in source.origins(rows)), "`origins` must give one for each row.")
    for name in source.columns:
        if (lengths := source.lengths(rows, name)) is not None:
            actual = list(map(len, source.read(rows, [name])[name].rows()))
            _require(lengths.tolist() == actual, f"`lengths` disagrees with the rows of column {name!r}.")


def _digests(source: Source, rows: Ints, columns: Sequence[str]) -> dict[str, np.ndarray]:
    """Reads some rows, and returns a digest of each value."""
    table = source.read(rows.copy(), columns)
    _require(set(table) >= set(columns), f"`read` was asked for the columns {list(columns)}, and gave {list(table)}.")
    digests = {}
    for name in columns:
        _require(isinstance(table[name], Column), f"column {name!r} must be a Dense, a Vectors or a Values.")
        digests[name] = np.array([digest_of_value(np.asarray(v) if is_image(v) else v) for v in table[name].rows()])
        _require(len(digests[name]) == len(rows), f"column {name!r} has {len(digests[name])} of {len(rows)} rows.")
    return digests


def _overwrite(column: Column) -> None:
    """Changes a column's arrays in place, as a training loop may."""
    values = getattr(column, "values", [])
    for array in [values] if isinstance(values, np.ndarray) else values:
        if isinstance(array, np.ndarray) and array.dtype.kind in "biuf":
            _require(array.flags.writeable, "it returns read-only arrays. Return copies.")
            array[...] = array == 0
