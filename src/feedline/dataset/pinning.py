"""Rebuilding a pipeline over the versions of its tables that a state was saved on.

The user's code ran on the latest version, so any size that it worked out from `len(ds)` has changed too. A stage
takes its saved size only if one simple formula gives both sizes (see `_same_formula`). A wrong guess cannot change a
run's order: the caller compares the rebuilt pipeline with the saved one, and refuses the state if they differ.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from feedline.dataset.base import Dataset
from feedline.dataset.combined import Concatenated
from feedline.dataset.mixture import Mixture, default_epoch_size
from feedline.dataset.packing.packed import Packed
from feedline.dataset.resized import Resized
from feedline.dataset.sampled import Sampled
from feedline.dataset.selected import Selected, Sliced
from feedline.dataset.split import SplitPart
from feedline.dataset.stored import Stored
from feedline.dataset.views import Transformed
from feedline.errors import ConfigError, DataError, StateError, StoreDownError
from feedline.formats.source import Versioned
from feedline.order.keys import digest
from feedline.order.shares import apportion, whole_weights

Settings = Mapping[str, Any]


class _Lengths(NamedTuple):
    """Of a stage's input."""

    saved: int
    latest: int


class Pinning:
    def __init__(self) -> None:
        self._moved: dict[tuple[Versioned, str], Stored] = {}  # by the version in the state

    @property
    def advice(self) -> str:
        """For an error, if any source has changed since the state was saved."""
        return " ".join(
            f"The state was saved on version {version} of {source.name}, which is now at version {source.version}: "
            f"pass version={version} to fl.open."
            for source, version in self._moved
        )

    def pinned(self, dataset: Dataset, saved: Any) -> Dataset:
        """The dataset itself if no version differs. `saved` comes from a file, and may have any shape."""
        if not any(isinstance(source, Versioned) and source.is_latest for source in dataset._sources_read()):
            return dataset
        settings = _saved_settings(dataset, saved)
        if isinstance(dataset, Stored):
            return self._reopened(dataset, settings.get("version"))
        old = [child for _, child in dataset._inputs()]
        if isinstance(dataset, Mixture | Concatenated):
            sources = settings["sources"] if isinstance(settings.get("sources"), dict) else {}
            new = [self.pinned(child, sources.get(name)) for name, child in zip(dataset._names, old, strict=True)]
        else:
            new = [self.pinned(child, saved) for child in old]
        if all(before is after for before, after in zip(old, new, strict=True)):
            return dataset
        try:
            return _rebuilt(dataset, new, settings)
        except (ConfigError, LookupError, TypeError, ValueError) as error:
            op = dataset._label().partition("(")[0]
            raise StateError(f"{op} cannot be taken back to the data that the state was saved for.") from error

    def _reopened(self, dataset: Stored, version: Any) -> Dataset:
        source = dataset._source
        if not isinstance(source, Versioned) or version in (None, source.version):
            return dataset
        if (key := (source, repr(version))) not in self._moved:
            try:
                self._moved[key] = Stored(source.at_version(version))
            except StoreDownError:
                raise
            except (ConfigError, DataError) as error:
                raise StateError(f"The state is for version {version}, which cannot be opened: {error}") from error
        return self._moved[key]


def _saved_settings(dataset: Dataset, saved: Any) -> Settings:
    stages = dataset._describe()
    found = saved[len(stages) - 1] if isinstance(saved, list) and len(saved) >= len(stages) else None
    return found if isinstance(found, dict) and found.get("op") == stages[-1]["op"] else {}


def _rebuilt(stage: Dataset, new: list[Dataset], saved: Settings) -> Dataset:
    """The stage over `new`, the earlier versions of its inputs."""
    parent = new[0]
    match stage:
        case Mixture():
            return _mixture(stage, new, saved)
        case Concatenated():
            return Concatenated(new)
        case Transformed():
            return stage._over(parent)
        case Packed():
            return Packed(parent, *stage._arguments)
        case Sampled():
            return parent.sample(stage._unbound_sampler)
        case Sliced():
            return _slice(stage, parent, saved)
        case Selected():  # rows are appended, so a filter mostly kept the same ones among the earlier rows
            rows = stage._listed[stage._listed < len(parent)]
            return Selected(parent, rows, stage._op, digest(rows), stage._rising)
        case SplitPart():
            return _split_part(stage, parent)
        case Resized():
            is_same = _same_formula(saved["rows"], len(stage), _Lengths(len(parent), len(stage._parent)))
            return parent.resize(saved["rows"] if is_same else len(stage), stage._redraw)
    raise ConfigError(f"A {type(stage).__name__} cannot be built again.")


def _same_formula(saved: int, latest: int, lengths: _Lengths, rounding: int = 1) -> bool:
    """Whether both sizes can be one constant, `len(ds) - constant` or `share * len(ds)`, rounded to `rounding` rows."""
    is_from_end = abs((lengths.saved - saved) - (lengths.latest - latest)) < rounding
    is_share = abs(saved * lengths.latest - latest * lengths.saved) <= rounding * max(lengths)
    return saved == latest or is_from_end or is_share


def _slice(stage: Sliced, parent: Dataset, settings: Settings) -> Dataset:
    latest, lengths = stage._range, _Lengths(len(parent), len(stage._parent))
    saved = range(settings["start"], settings["start"] + settings["rows"] * settings["step"], settings["step"])
    latest_stop = latest.start + len(latest) * latest.step
    both_reach_end = saved.stop >= len(parent) and latest.stop >= len(parent)
    same_stop = both_reach_end or _same_formula(saved.stop, latest_stop, lengths, abs(latest.step))
    is_same = saved.step == latest.step and _same_formula(saved.start, latest.start, lengths) and same_stop
    return parent.select(saved if is_same else latest)


def _split_part(stage: SplitPart, parent: Dataset) -> Dataset:
    """Where the shares are counts of rows, the largest is taken to be what the others left."""
    shares = dict(stage._shares)
    if sum(shares.values()) == len(stage._parent):
        shares[max(shares, key=shares.__getitem__)] += len(parent) - len(stage._parent)
    return parent.split(shares, stage._seed)[stage._part_name]


def _mixture(stage: Mixture, new: list[Dataset], saved: Settings) -> Dataset:
    recipe, sources = stage._mixing.recipe, dict(zip(stage._names, new, strict=True))
    weights = [(row, dict(zip(stage._names, shares, strict=True))) for row, shares in stage._given_schedule]
    is_by_size = _is_weighted_by_size(stage, saved["weights"][0][1])
    epoch_size = _epoch_size(stage, new, saved["epoch_size"])
    return Mixture(sources, None if is_by_size else weights, epoch_size, recipe.seed, stage._redraw, recipe.group_size)


def _epoch_size(stage: Mixture, new: list[Dataset], saved: int) -> int | None:
    """None for the default. The user's formula may take the length of one source, or of all."""
    group_size = stage._mixing.recipe.group_size
    each = [_Lengths(len(earlier), len(latest)) for earlier, latest in zip(new, stage._sources, strict=True)]
    total = _Lengths(sum(map(len, new)), sum(map(len, stage._sources)))
    if any(_same_formula(saved, len(stage), lengths, group_size) for lengths in [total, *each]):
        return saved
    return None if len(stage) == default_epoch_size(stage._sources, group_size) else len(stage)


def _is_weighted_by_size(stage: Mixture, saved: list[int]) -> bool:
    """Whether the weights are the sources' latest sizes, and not just by chance: the state has others."""
    by_size = whole_weights(dict(enumerate(map(len, stage._sources))))
    if stage._given_schedule != [(0, by_size)]:
        return False
    return saved != (by_size if stage._redraw else apportion(sum(saved), by_size))  # fixed subsets are saved as counts
