"""Placing a saved state in a loader whose sizes, or whose mixture, may have changed."""

import warnings
from dataclasses import replace
from typing import NamedTuple

from feedline._checks import MAX_ROWS, schedule_of, whole
from feedline.dataset.base import Dataset
from feedline.dataset.difference import difference
from feedline.dataset.pinning import Pinning
from feedline.dataset.remix import Handover, handed_over, mixture_in, remix, saved_mixing
from feedline.dataset.request import Description
from feedline.errors import ConfigError, StateError
from feedline.loader.decoding import with_placements
from feedline.loader.feed import Cursor, Feed
from feedline.loader.sizes import check_tails
from feedline.loader.state import State, StepSizes, malformed, micro_sizes
from feedline.loader.tally import Tally, rows_between
from feedline.order.timeline import Point, Timeline


class Restored(NamedTuple):
    feed: Feed
    cursor: Cursor
    anchor: Point
    tally: Tally  # at the anchor
    remix: Handover | None


def restore(saved: State, feed: Feed, may_remix: bool) -> Restored:
    pinning = Pinning()
    try:
        dataset = pinning.pinned(feed.dataset, _with_retired(saved))
        restored = _placed(saved, feed if dataset is feed.dataset else _feed_of(dataset, feed), may_remix)
    except StateError as error:
        if pinning.advice:
            raise StateError(f"{error} {pinning.advice}") from error.__cause__
        raise
    return restored._replace(feed=with_placements(restored.feed))


def _with_retired(saved: State) -> Description:
    """The saved pipeline, in whose mixture a source that returns finds its version too."""
    if not (saved.remix and saved.pipeline and isinstance(sources := saved.pipeline[0].get("sources"), dict)):
        return saved.pipeline
    return [{**saved.pipeline[0], "sources": {**saved.remix.retired, **sources}}, *saved.pipeline[1:]]


def _feed_of(dataset: Dataset, feed: Feed) -> Feed:
    """The feed over an earlier version of its data."""
    if len(dataset) < (max(feed.timeline.sizes) if feed.timeline.drop else 1):
        raise StateError(f"The state's data has {len(dataset):,} rows, too few for one step.")
    has_locality = feed.dealer.lanes == feed.dataset._lanes
    dealer = replace(feed.dealer, lanes=dataset._lanes if has_locality else None)
    timeline = Timeline(len(dataset), feed.timeline.schedule, feed.timeline.drop)
    return feed._replace(dataset=dataset, timeline=timeline, dealer=dealer)


def _placed(saved: State, feed: Feed, may_remix: bool) -> Restored:
    found = difference(saved.pipeline, feed.dataset._describe())
    both_mix = bool(mixture_in(feed.dataset) and saved.pipeline and saved.pipeline[0].get("op") == "mix")
    if found and not (may_remix and both_mix):
        raise StateError(f"The state is for other data or another pipeline: {found}. {_remedy(both_mix, may_remix)}")
    if saved.remix and not (both_mix and saved.remix.is_sound() and saved.remix[:2] <= saved.anchor[1:]):
        raise malformed("remix is damaged")
    restored = _remixed(saved, feed) if found else _continued(saved, feed)
    check_tails(restored.feed.timeline, feed.dealer, restored.cursor.point)
    if saved.cursor.delivered and not restored.cursor.delivered:
        warnings.warn(
            f"The state was saved {saved.cursor.delivered} micro-batches into step {saved.cursor.step:,}, with "
            "other sizes or weights, so that step starts again. Discard any gradients accumulated for it.",
            stacklevel=4,
        )
    return restored


def _remedy(both_mix: bool, may_remix: bool) -> str:
    if both_mix:
        return "If the mixture is meant to change, pass remix=True."
    if may_remix:
        return "remix=True needs, before and after, one fl.mix followed only by stages that keep rows in place."
    return "Resume with the dataset that it was saved for, or leave the state out to start afresh."


def _continued(saved: State, feed: Feed) -> Restored:
    feed, cursor = _feed_after(saved.remix, feed), saved.cursor
    old = _saved_timeline(saved, len(feed.dataset))
    if saved.step_sizes != StepSizes(feed.timeline.schedule, feed.timeline.drop):
        tally = saved.tally.after(feed.dataset._drawn, old, saved.anchor, cursor.point)
        return _anchored_at(cursor.point, feed, tally, saved.remix)
    if cursor.delivered and saved.micro_sizes != micro_sizes(feed):
        cursor = Cursor(*cursor.point)
    elif cursor.delivered and cursor.delivered >= len(feed.hand(feed.stretch(cursor, 1)).bounds) - 1:
        raise malformed(f"its step does not have more than {cursor.delivered:,} micro-batches")
    return Restored(feed, cursor, saved.anchor, saved.tally, saved.remix)


def _remixed(saved: State, feed: Feed) -> Restored:
    (names, mixing), point = saved_mixing(saved.pipeline, saved.remix), saved.cursor.point
    old = _saved_timeline(saved, mixing.recipe.epoch_size)
    handover = remix(saved.pipeline, saved.remix, point.epoch, point.position, feed.dataset)
    if not handover.is_sound():  # or else the next state would be refused
        raise malformed("its counts of rows have passed 2^63")
    tally = saved.tally.after(lambda *place: mixing.rows_before(names, *place), old, saved.anchor, point)
    start = Point(point.step, handover.epoch, handover.position)
    return _anchored_at(start, _feed_after(handover, feed), tally, handover)


def _anchored_at(point: Point, feed: Feed, tally: Tally, handover: Handover | None) -> Restored:
    anchor = feed.timeline.settle(point)
    tally = tally._replace(dropped=tally.dropped + rows_between(feed.timeline, point, anchor))
    return Restored(feed, Cursor(*anchor), anchor, tally, handover)


def _feed_after(handover: Handover | None, feed: Feed) -> Feed:
    rows, schedule, drop = feed.timeline.rows, feed.timeline.schedule, feed.timeline.drop
    timeline = Timeline(rows, schedule, drop, _origin(handover, rows))
    return feed._replace(dataset=handed_over(feed.dataset, handover), timeline=timeline)


def _origin(handover: Handover | None, rows: int) -> int:
    return handover.row - handover.epoch * rows - handover.position if handover else 0


def _saved_timeline(saved: State, rows: int) -> Timeline:
    """The timeline that the state was saved on, which must lead from its anchor to its cursor."""
    schedule, drop = saved.step_sizes
    try:
        schedule_of("step_sizes", schedule, lambda size: whole("size", size, 1, rows if drop else MAX_ROWS))
    except ConfigError as error:
        raise malformed("step_sizes is damaged") from error
    timeline = Timeline(rows, schedule, drop, _origin(saved.remix, rows))
    anchor, point = saved.anchor, saved.cursor.point
    steps = point.step - anchor.step
    if timeline.settle(anchor) != anchor or steps < 0 or timeline.advance(anchor, steps) != point:
        raise StateError(
            f"The state's step, epoch and position ({point.step:,}, {point.epoch:,}, {point.position:,}) do not "
            "agree. Load it unchanged, then move with seek, skip or set_epoch."
        )
    return timeline
