"""A loader's state, whose keys docs/state.md lists, and restoring one.

A state is a cursor, with the anchor from which its steps count. A skip, a remix or a new batch size moves the anchor,
since from there on steps map to other rows. A skip keeps the earlier anchors, so the steps before it can be looked up.

In version 1 these keys hold JSON:

- "step_sizes" is `[[[first_row, size], ...], whether tails are dropped]`.
- "pipeline" lists each stage's name and settings, from the source on.
- "tally" is `[rows delivered by source, rows dropped, rows skipped]` at the anchor. After a skip it has a fourth item,
  which lists the last 256 earlier anchors as `[step, epoch, position]`.
- "remix" is null, or `[epoch, position, row of the run, draws by source, fingerprints of removed sources]` at the last
  remix. If nested mixtures were remixed too, a sixth item has the same for each of them by name. A source's draws are
  `[top, gaps]`, which `order.mixing.Draws` explains.
"""

import json
import operator
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import msgspec

from feedline._checks import MAX_ROWS, check_int, listed, schedule_of
from feedline.dataset.descriptions import Pinning, difference, with_corrections
from feedline.dataset.mix import mixture_in, rows_before
from feedline.dataset.remix import Handover, Remix, Saved, handed_over
from feedline.dataset.stage import Correction, Description, Stage
from feedline.errors import ConfigError, StateError
from feedline.loader.batches import LoaderSetup
from feedline.loader.schedule import Schedule
from feedline.order import ORDER_VERSION
from feedline.order.steps import Cursor, Sharding, Timeline

STATE_VERSION = 1

_Drawn = Callable[[int, int], dict[str, int]]
"""Such a function counts the rows of each source before an epoch and position."""

_CURSOR = ("step", "epoch", "position", "micro_batches")
_ANCHOR = ("anchor_step", "anchor_epoch", "anchor_position")
_NUMBERS = ("state_version", "order_version", *_CURSOR, *_ANCHOR)
_TEXTS = ("step_sizes", "micro_sizes", "pipeline", "tally", "remix")


class StepSizes(NamedTuple):
    """These two settings decide where steps begin."""

    sizes: list[tuple[int, int]]  # pairs of (first_row, size)
    drop: bool

    @classmethod
    def of(cls, timeline: Timeline) -> "StepSizes":
        return cls(timeline.step_sizes, timeline.drop)


class RowCounts(NamedTuple):
    """These count where a run's positions went. They are computed from the order, and so are equal on every rank."""

    delivered: dict[str, int]
    dropped: int
    skipped: int

    def after(self, drawn: _Drawn, timeline: Timeline, start: Cursor, stop: Cursor) -> "RowCounts":
        """Returns the counts once the steps from `start` to `stop` have been delivered."""
        delivered, dropped = Counter(self.delivered), self.dropped
        delivered.update(drawn(stop.epoch, stop.position))
        delivered.subtract(drawn(start.epoch, start.position))
        for epochs, position in timeline.dropped(start, stop):
            rows = (epochs.stop - epochs.start) * (timeline.rows - position)
            dropped += rows
            if "" in delivered:
                delivered[""] -= rows
                continue
            for epoch in epochs:  # each tail of a mixture has its own make-up
                delivered.subtract(drawn(epoch + 1, 0))
                delivered.update(drawn(epoch, position))
        return RowCounts(dict(delivered), dropped, self.skipped)


class _Tally(NamedTuple):
    """This is the key "tally". It also holds the earlier anchors, since a state's keys are fixed."""

    delivered: dict[str, int]
    dropped: int
    skipped: int
    earlier: tuple[tuple[int, int, int], ...] = ()


class State(NamedTuple):
    """A state holds all that is needed to go on with a run, on any number of ranks."""

    cursor: Cursor
    anchor: Cursor  # steps count from here
    earlier: tuple[Cursor, ...]  # the anchors that skips have replaced, oldest first
    step_sizes: StepSizes
    micro_sizes: str  # how the cursor's step is cut; empty between steps
    pipeline: Description
    counts: RowCounts  # at the anchor
    remix: Handover | None

    @classmethod
    def of(
        cls,
        setup: LoaderSetup,
        cursor: Cursor,
        anchor: Cursor,
        earlier: tuple[Cursor, ...],
        counts: RowCounts,
        remix: Handover | None,
    ) -> "State":
        sizes = StepSizes.of(setup.schedule.timeline)
        cut = _micro_sizes(setup.schedule.sharding) if cursor.delivered else ""
        return cls(cursor, anchor, earlier, sizes, cut, setup.stage.describe(), counts, remix)

    def to_dict(self) -> dict[str, Any]:
        """Returns a flat dict with fixed keys, since torch's distributed checkpoint fills in a fresh one."""
        numbers = STATE_VERSION, ORDER_VERSION, *self.cursor, *self.anchor[:3]
        tally = [*self.counts, [each[:3] for each in self.earlier]] if self.earlier else self.counts
        remix = self.remix and (self.remix if self.remix.nested else self.remix[:-1])
        texts = _to_json(self.step_sizes), self.micro_sizes, *map(_to_json, (self.pipeline, tally, remix))
        return dict(zip(_NUMBERS + _TEXTS, numbers + texts, strict=True))

    @classmethod
    def from_dict(cls, saved: Any) -> "State":
        if not isinstance(saved, Mapping):
            raise _malformed(f"it is a {type(saved).__name__}, not a dict")
        for key, known in (("state_version", STATE_VERSION), ("order_version", ORDER_VERSION)):
            if key in saved and (version := _number(saved, key)) != known:
                raise StateError(
                    f"The state has {key} {version}, and this release of feedline reads {known}. "
                    "Load it with the release that saved it, or a later one."
                )
        if missing := [key for key in _NUMBERS + _TEXTS if key not in saved]:
            raise _malformed(f"it lacks {listed(missing)}")
        if unknown := [key for key in saved if key not in _NUMBERS + _TEXTS]:
            raise _malformed(f"it has the unknown keys {listed(unknown)}")
        if bool(_number(saved, "micro_batches")) != bool(_text(saved, "micro_sizes")):
            raise _malformed("micro_batches and micro_sizes do not agree")
        *counts, earlier = _from_json(saved, "tally", _Tally)
        return cls(
            Cursor(*(_number(saved, key) for key in _CURSOR)),
            Cursor(*(_number(saved, key) for key in _ANCHOR)),
            tuple(Cursor(*each) for each in earlier),
            _from_json(saved, "step_sizes", StepSizes),
            _text(saved, "micro_sizes"),
            _from_json(saved, "pipeline", list[dict[str, Any]]),
            RowCounts(*counts),
            _from_json(saved, "remix", Handover | None),
        )


def to_bytes(saved: dict[str, Any]) -> bytes:
    return _to_json(saved).encode()


def from_bytes(data: Any) -> Any:
    try:
        return json.loads(data)
    except (TypeError, ValueError, RecursionError) as error:
        raise _malformed(f"it is not JSON ({error})") from error


def _micro_sizes(sharding: Sharding) -> str:
    return f"{sharding.world_size}x{sharding.batch_size} lanes={sharding.lanes} pad={sharding.pad}"


def _malformed(reason: str) -> StateError:
    return StateError(f"This is not a feedline loader state: {reason}. Pass what a loader saved, unchanged.")


def _to_json(value: Any) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"))


def _number(saved: Mapping[str, Any], key: str) -> int:
    try:
        number = operator.index(saved[key])  # checkpoint libraries hand back NumPy and torch integers
    except TypeError:
        number = -1
    if isinstance(saved[key], bool) or not 0 <= number < 2**63:
        raise _malformed(f"{key} is not a whole number in 0..2^63")
    return number


def _text(saved: Mapping[str, Any], key: str) -> str:
    if not isinstance(text := saved[key], str):
        raise _malformed(f"{key} is not a string")
    return text


def _from_json(saved: Mapping[str, Any], key: str, shape: Any) -> Any:
    try:
        return msgspec.convert(from_bytes(_text(saved, key)), shape)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise _malformed(f"{key} is damaged ({error})") from error


# Restoring


class Restored(NamedTuple):
    """A loader takes on these values when it loads a state."""

    setup: LoaderSetup
    cursor: Cursor
    anchor: Cursor
    earlier: tuple[Cursor, ...]
    counts: RowCounts  # at the anchor
    remix: Handover | None


def restore(saved: State, setup: LoaderSetup, may_remix: bool) -> Restored:
    """Works out where a saved state lies in a loader whose sizes, or whose mixture, may have changed."""
    pinning = Pinning()
    try:
        stage = pinning.pinned(setup.stage, _with_retired(saved))
        restored = _placed(saved, setup if stage is setup.stage else _with_stage(stage, setup), may_remix)
    except StateError as error:
        if pinning.advice:
            raise StateError(f"{error} {pinning.advice}") from error.__cause__
        raise
    return restored._replace(setup=restored.setup.with_placements())


def _with_retired(saved: State) -> Description:
    """Returns the saved pipeline with its mixture's retired sources, so that one that returns finds its version too."""
    if not (saved.remix and saved.pipeline and isinstance(sources := saved.pipeline[0].get("sources"), dict)):
        return saved.pipeline
    return [{**saved.pipeline[0], "sources": {**saved.remix.retired, **sources}}, *saved.pipeline[1:]]


def _with_stage(stage: Stage, setup: LoaderSetup) -> LoaderSetup:
    """Returns the setup over an earlier version of its data."""
    timeline, sharding = setup.schedule
    if stage.length < (max(timeline.sizes) if timeline.drop else 1):
        raise StateError(f"The state's data has {stage.length:,} rows, too few for one step.")
    has_locality = sharding.lanes == setup.stage.traits.lanes
    sharding = replace(sharding, lanes=stage.traits.lanes if has_locality else None)
    timeline = Timeline(stage.length, timeline.step_sizes, timeline.drop)
    return setup._replace(stage=stage, schedule=Schedule(timeline, sharding))


def _placed(saved: State, setup: LoaderSetup, may_remix: bool) -> Restored:
    """Refuses a state for another pipeline, and otherwise continues or remixes from it."""
    pipeline, correction = with_corrections(saved.pipeline, setup.stage)
    saved, found = saved._replace(pipeline=pipeline), difference(pipeline, setup.stage.describe())
    if correction is Correction.ROWS:  # how far each source had been read is then unknown, so nothing can be remixed
        saved, may_remix = saved if found else _at_its_step(saved, setup.stage.length), False
    is_mixture, was_mixture = bool(mixture_in(setup.stage)), Saved(saved.pipeline, None).is_mixture
    if found and not (may_remix and is_mixture):
        raise StateError(f"The state is for other data or another pipeline: {found}. {_remedy(is_mixture, may_remix)}")
    if saved.remix and not (was_mixture and saved.remix.is_sound() and saved.remix[:2] <= saved.anchor[1:3]):
        raise _malformed("remix is damaged")
    restored = _remixed(saved, setup) if found else _continued(saved, setup)
    restored.setup.schedule.check_tails(restored.cursor)
    if saved.cursor.delivered and not restored.cursor.delivered:
        warnings.warn(
            f"The state was saved {saved.cursor.delivered} micro-batches into step {saved.cursor.step:,}, with "
            "other sizes or weights, so that step starts again. Discard any gradients accumulated for it.",
            stacklevel=4,
        )
    return restored


def _at_its_step(saved: State, rows: int) -> State:
    """Returns a state at the same step of a pipeline whose rows a correction has changed, and warns of that."""
    timeline = _timeline_of(saved, rows)
    anchor = timeline.settle(saved.anchor)
    if saved.cursor.step < anchor.step:
        raise _malformed("its step lies before its anchor")
    warnings.warn(
        "The state was saved by feedline 0.1, which made other packs or rows of this data: see the changelog. The run "
        f"goes on at step {saved.cursor.step:,}, but in this epoch some documents may come twice or not at all.",
        stacklevel=5,
    )
    here = timeline.advance(anchor, saved.cursor.step - anchor.step)
    sizes = saved.micro_sizes and "unknown"  # a step that was under way starts again
    cursor = here._replace(delivered=saved.cursor.delivered)
    return saved._replace(cursor=cursor, anchor=anchor, earlier=(), micro_sizes=sizes)


def _remedy(is_mixture: bool, may_remix: bool) -> str:
    if is_mixture:
        return "If the mixture is meant to change, pass remix=True."
    if may_remix:
        return "remix=True needs one fl.mix followed only by stages that keep rows in place."
    return (
        "Resume with the dataset that it was saved for, or leave the state out to start afresh. If files have been "
        "added, see 'A corpus that grows' in docs/mixing.md."
    )


def _continued(saved: State, setup: LoaderSetup) -> Restored:
    """Places a state in the same pipeline. A step that was cut into other micro-batches starts again."""
    setup, cursor = _after_remix(saved.remix, setup), saved.cursor
    schedule, old = setup.schedule, _saved_timeline(saved, setup.stage.length)
    if saved.step_sizes != StepSizes.of(schedule.timeline):
        counts = saved.counts.after(partial(rows_before, setup.stage), old, saved.anchor, cursor.step_start)
        return _anchored_at(cursor.step_start, setup, counts, saved.remix)
    if cursor.delivered and saved.micro_sizes != _micro_sizes(schedule.sharding):
        cursor = cursor.step_start
    elif cursor.delivered and cursor.delivered >= schedule.batches_in(schedule.steps_from(cursor)):
        raise _malformed(f"its step does not have more than {cursor.delivered:,} micro-batches")
    return Restored(setup, cursor, saved.anchor, saved.earlier, saved.counts, saved.remix)


def _remixed(saved: State, setup: LoaderSetup) -> Restored:
    """Places a state in a changed mixture, in which each source goes on at its next unseen row."""
    was, here = Saved(saved.pipeline, saved.remix), saved.cursor.step_start
    remix = Remix(was, setup.stage)
    old = _saved_timeline(saved, remix.saved_rows)
    handover = remix.handover_at(here.epoch, here.position)
    if not handover.is_sound():  # or else the next state would be refused
        raise _malformed("its counts of rows have passed 2^63")
    if remix.heir:  # all rows so far count as that source's
        counts = saved.counts.after(lambda epoch, position: {"": epoch * old.rows + position}, old, saved.anchor, here)
        counts = counts._replace(delivered={remix.heir: sum(counts.delivered.values())})
    else:
        names, mixing = was.mixing()
        counts = saved.counts.after(partial(mixing.rows_before, names), old, saved.anchor, here)
    start = Cursor(here.step, handover.epoch, handover.position)
    return _anchored_at(start, _after_remix(handover, setup), counts, handover)


def _anchored_at(here: Cursor, setup: LoaderSetup, counts: RowCounts, handover: Handover | None) -> Restored:
    """Makes steps count from here, or from the next epoch's start if no step fits before that."""
    anchor = setup.schedule.timeline.settle(here)
    counts = counts._replace(dropped=counts.dropped + setup.schedule.timeline.rows_between(here, anchor))
    return Restored(setup, anchor, anchor, (), counts, handover)


def _after_remix(handover: Handover | None, setup: LoaderSetup) -> LoaderSetup:
    timeline, sharding = setup.schedule
    timeline = Timeline(timeline.rows, timeline.step_sizes, timeline.drop, _origin(handover, timeline.rows))
    return setup._replace(stage=handed_over(setup.stage, handover), schedule=Schedule(timeline, sharding))


def _origin(handover: Handover | None, rows: int) -> int:
    """Returns the row of the run at which epoch 0 would have begun, had all epochs been of the present size."""
    return handover.row - handover.epoch * rows - handover.position if handover else 0


def _timeline_of(saved: State, rows: int) -> Timeline:
    """Returns the timeline that a state's sizes give over epochs of so many rows."""
    sizes, drop = saved.step_sizes
    try:
        schedule_of("step_sizes", sizes, lambda size: check_int("size", size, 1, rows if drop else MAX_ROWS))
    except ConfigError as error:
        raise _malformed("step_sizes is damaged") from error
    return Timeline(rows, sizes, drop, _origin(saved.remix, rows))


def _saved_timeline(saved: State, rows: int) -> Timeline:
    """Returns the timeline that the state was saved on, which must lead from its anchor to its cursor."""
    timeline = _timeline_of(saved, rows)
    anchor, here = saved.anchor, saved.cursor.step_start
    steps = here.step - anchor.step
    if timeline.settle(anchor) != anchor or steps < 0 or timeline.advance(anchor, steps) != here:
        raise StateError(
            f"The state's step, epoch and position ({here.step:,}, {here.epoch:,}, {here.position:,}) do not "
            "agree. Load it unchanged, then move with seek, skip or set_epoch."
        )
    for earlier, later in pairwise([*saved.earlier, anchor]):
        is_in_order = min(earlier) >= 0 and earlier.step < later.step and earlier[1:] <= later[1:]
        if not is_in_order or timeline.settle(earlier) != earlier:
            raise _malformed("tally is damaged")
    return timeline
