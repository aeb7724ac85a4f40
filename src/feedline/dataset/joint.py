"""A shortcut for mixtures of like sources, whose time would otherwise go on each source's fixed costs."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np

from feedline.dataset.base import Dataset
from feedline.dataset.buffered import Buffered
from feedline.dataset.request import Epochs
from feedline.dataset.sampled import Sampled
from feedline.dataset.stored import Stored
from feedline.dataset.views import Reordered
from feedline.formats.columns import Table
from feedline.formats.source import JointReader
from feedline.native import Ints, permute
from feedline.order.grouping import groups
from feedline.order.shuffles import Shuffle, shuffle_key

_cached_key = lru_cache(1 << 14)(shuffle_key)


class JointSources:
    def __init__(self, datasets: Sequence[Dataset], reader: JointReader) -> None:
        self._datasets, self._reader = datasets, reader
        self.lengths = np.array([len(dataset) for dataset in datasets])
        self._seeds = [seed for dataset in datasets if (seed := _seed_of_full_shuffle(dataset)) is not None]

    def read(self, sources: Ints, positions: Ints, passes: Ints, columns: Sequence[str]) -> Table | None:
        """None if the sources must be read one by one after all."""
        stored_rows = self._shuffled if len(self._seeds) == len(self._datasets) else self._routed
        return self._reader.read(sources, stored_rows(sources, positions, passes), columns)

    def _shuffled(self, sources: Ints, positions: Ints, passes: Ints) -> Ints:
        """Where each input is a full shuffle of a source. One call permutes them all, each item by its own key."""
        usual = np.zeros(len(self._seeds), np.int64)  # the pass of one item of each source, and mostly of all
        usual[sources] = passes
        keys = np.array(list(map(_cached_key, self._seeds, usual.tolist())), np.uint64)[sources]
        odd = np.flatnonzero(passes != usual[sources])
        keys[odd] = list(map(_cached_key, map(self._seeds.__getitem__, sources[odd].tolist()), passes[odd].tolist()))
        return permute(positions, self.lengths[sources], keys)

    def _routed(self, sources: Ints, positions: Ints, passes: Ints) -> Ints:
        """In any other case, source by source."""
        rows = np.empty_like(positions)
        for source, items in groups(sources):
            places, epochs = positions[items], _as_one(passes[items])
            for stage in _chain(self._datasets[source]):
                if isinstance(stage, Reordered):
                    places, epochs = stage._route(places, epochs)
            rows[items] = places
        return rows


def joint_sources(datasets: Sequence[Dataset]) -> JointSources | None:
    """None unless each dataset only reorders a source, and their format can read those together."""
    ends = [[*_chain(dataset)][-1] for dataset in datasets]
    sources = [end._source for end in ends if isinstance(end, Stored)]
    reader = sources[0].joined_with(sources) if len(sources) == len(datasets) > 1 else None
    return JointSources(datasets, reader) if reader else None


def _chain(dataset: Dataset) -> Iterator[Dataset]:
    """The stages from `dataset` down, as far as the first that does more than route positions."""
    yield dataset
    if isinstance(dataset, Reordered) and not isinstance(dataset, Buffered):
        yield from _chain(dataset._routed_to)


def _seed_of_full_shuffle(dataset: Dataset) -> int | None:
    if isinstance(dataset, Sampled) and isinstance(dataset._routed_to, Stored) and type(dataset._sampler) is Shuffle:
        return dataset._sampler.seed
    return None


def _as_one(passes: Ints) -> Epochs:
    return int(passes[0]) if (passes == passes[0]).all() else passes
