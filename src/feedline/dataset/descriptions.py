"""Comparing the description in a saved state with a pipeline, and bringing the two together where that is right.

Two things may differ without the user's doing: a table may have a newer version, and feedline itself may have been
corrected since. Neither step here can change a run's order unnoticed, since the caller compares the descriptions
afterwards. A description comes from a file, and may have any shape.
"""

from typing import Any, NamedTuple

from feedline._checks import listed
from feedline.dataset.pipeline import sources_of
from feedline.dataset.stage import Correction, Description, Settings, Stage
from feedline.dataset.stored import CHECKSUM, Stored
from feedline.errors import ConfigError, DataError, StateError, StoreDownError
from feedline.formats.source import UNFETCHED, Versioned, checksums_differ


def difference(saved: Any, current: Description) -> str | None:
    """Returns in words the first difference between a saved description and the present one, or None."""
    if not isinstance(saved, list) or not all(isinstance(stage, dict) for stage in saved):
        return "its description of the pipeline is damaged"
    was, now = (" > ".join(str(stage.get("op")) for stage in stages) for stages in (saved, current))
    if was != now:
        return f"the pipeline was {was}, and is now {now}"
    for old, new in zip(saved, current, strict=True):
        for key in dict.fromkeys([*new, *old]):
            if found := _setting_difference(new["op"], key, old.get(key), new.get(key)):
                return found
    return None


def _setting_difference(op: str, key: str, old: Any, new: Any) -> str | None:
    if key == "probes" and old == [UNFETCHED]:  # no row could be read when the state was saved
        return None
    if key == "probes" and isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        # A row that could not be read, then or now, is evidence of nothing. A store can be asked again.
        pairs = [(a, b) for a, b in zip(old, new, strict=True) if a not in (None, UNFETCHED) and b is not None]
        if any(b == UNFETCHED for _, b in pairs):
            raise StoreDownError("The state cannot be checked, as the data's store will not answer. Try again.")
        same = all(a == b for a, b in pairs)
        return None if same else f"the {op} data has the same counts and columns, but other rows"
    if key == CHECKSUM:
        differs = isinstance(old, str) and isinstance(new, str) and checksums_differ(old, new)
        return f"{op} has the same counts and settings, but gives other rows" if differs else None
    if key == "sources" and isinstance(old, dict) and isinstance(new, dict):
        if old.keys() != new.keys():
            return f"the sources of {op} were {listed(old)}, and are now {listed(new)}"
        differences = ((name, difference(old[name], new[name])) for name in new)
        return next((f"in source {name!r} of {op}, {found}" for name, found in differences if found), None)
    if key == "version" and old is None:  # a Delta table's files were opened as plain Parquet; the other keys decide
        return None
    if key == "version" and old != new:
        return f"{op} was at version {_short(old)}, and is now at {_short(new)} (open it with version={_short(old)})"
    return None if old == new else f"{op} had {key}={_short(old)}, and now has {key}={_short(new)}"


def _short(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 200 else f"{text[:200]}..."


def _taken_apart(stage: Stage, saved: Any) -> tuple[Settings, list[Any]]:
    """Returns a stage's own saved settings, or none if they are another's, and the description of each input."""
    if not stage.is_described:
        return {}, [saved]
    own = saved[-1] if isinstance(saved, list) and saved else None
    if not isinstance(own, dict) or own.get("op") != stage.op:
        return {}, [None] * len(stage.inputs)
    sources = own["sources"] if isinstance(own.get("sources"), dict) else {}
    return own, [sources.get(name) for name in stage.input_names] or [saved[:-1] for _ in stage.inputs]


# States from an earlier release


def with_corrections(saved: Any, stage: Stage) -> tuple[Any, Correction]:
    """Returns an earlier release's description as this one would give it, and how the pipeline's output differs."""
    own, below = _taken_apart(stage, saved)
    if not (stage.traits.tokenizers or stage.traits.packs) or (stage.is_described and not own):
        return saved, Correction.NONE
    inputs, corrections = zip(*map(with_corrections, below, stage.inputs), strict=True)
    if not stage.is_described:
        return inputs[0], corrections[0]
    own, correction = stage.corrected(own, max(corrections))
    if not stage.input_names:
        return [*inputs[0], own], correction
    corrected = {name: each for name, each in zip(stage.input_names, inputs, strict=True) if each is not None}
    return [*saved[:-1], {**own, "sources": own["sources"] | corrected} if corrected else own], correction


# States from an earlier version of a table


class InputLengths(NamedTuple):
    """These are the lengths of a stage's input in the version that a state was saved on, and in the latest.

    The user's code ran on the latest, so any size that it worked out from `len(ds)` has changed too.
    """

    saved: int
    latest: int

    def explain(self, saved: int, latest: int, rounding: int = 1) -> bool:
        """Tells whether one formula gives both of these sizes, when they are rounded to `rounding` rows.

        The formulas are a constant, `len(ds) - constant`, and `share * len(ds)`.
        """
        is_from_end = abs((self.saved - saved) - (self.latest - latest)) < rounding
        is_share = abs(saved * self.latest - latest * self.saved) <= rounding * max(self)
        return saved == latest or is_from_end or is_share


class Pinning:
    """This rebuilds a pipeline over the versions of its tables that a state was saved on."""

    def __init__(self) -> None:
        self._moved: dict[tuple[Versioned, str], Stored] = {}  # by the version in the state

    @property
    def advice(self) -> str:
        """This tells the user, after an error, which sources have changed since the state was saved."""
        return " ".join(
            f"The state was saved on version {version} of {source.name}, which is now at version {source.version}: "
            f"pass version={version} to fl.open."
            for source, version in self._moved
        )

    def pinned(self, stage: Stage, saved: Any) -> Stage:
        """Returns the pipeline on the saved versions, which is the stage itself if no version differs."""
        if not any(isinstance(source, Versioned) and source.is_latest for source in sources_of(stage)):
            return stage
        own, below = _taken_apart(stage, saved)
        if isinstance(stage.source, Versioned):
            version = own.get("version")
            return stage if version in (None, stage.source.version) else self._reopened(stage.source, version)
        inputs = list(map(self.pinned, stage.inputs, below))
        if inputs == list(stage.inputs):
            return stage
        try:
            return stage.with_inputs(inputs, own)
        except (ConfigError, LookupError, TypeError, ValueError) as error:
            raise StateError(f"{stage.op} cannot be taken back to the data that the state was saved for.") from error

    def _reopened(self, source: Versioned, version: Any) -> Stage:
        if (key := (source, repr(version))) not in self._moved:
            try:
                self._moved[key] = Stored(source.at_version(version))
            except StoreDownError:
                raise
            except (ConfigError, DataError) as error:
                raise StateError(f"The state is for version {version}, which cannot be opened: {error}") from error
        return self._moved[key]
