"""Carrying each source's place over from a saved mixture to a new one."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from feedline._checks import MAX_ROWS
from feedline.dataset.descriptions import difference
from feedline.dataset.mix import mixture_in
from feedline.dataset.stage import (
    Description,
    Stage,
)
from feedline.errors import StateError
from feedline.order.mixing import Draws, Mixing, Recipe, Start
from feedline.order.shuffles import MOST_LANES


class Handover(NamedTuple):
    """This says where a run's latest remix took place, and how far each source had been read by then."""

    epoch: int
    position: int
    row: int  # of the run
    draws: dict[str, Draws]  # of every source ever used
    retired: dict[str, Description]  # the sources no longer in the mixture, in case they return

    def start(self, names: Sequence[str]) -> Start:
        return Start(self.epoch, self.position, self.row, [self.draws.get(name, Draws()) for name in names])

    def is_sound(self) -> bool:
        numbers = [self.epoch, self.position, self.row]
        for top, gaps in self.draws.values():
            if list(gaps) != sorted(set(gaps)) or (gaps and gaps[-1] >= top):
                return False
            numbers += [top, *gaps]
        return all(0 <= number < 2**63 for number in numbers)


def handed_over(stage: Stage, handover: Handover | None) -> Stage:
    """Returns a pipeline with its mixture continuing from a handover, or from the start of the run."""
    if stage.keeps_positions:
        return stage.with_inputs([handed_over(stage.inputs[0], handover)], {})
    mixture = mixture_in(stage)
    return mixture.starting_from(handover and handover.start(mixture.input_names)) if mixture else stage


def saved_mixing(saved: Description, handover: Handover | None) -> tuple[list[str], Mixing]:
    """Returns the names and the order of the mixture that a state describes, whose data may be gone."""
    try:
        stage = saved[0]
        names = sorted(msgspec.convert(stage["sources"], dict[str, Description]))
        fields = [stage["weights" if field == "schedule" else field] for field in Recipe._fields]
        recipe = msgspec.convert(fields, Recipe)
        is_sound = _is_sound(recipe, len(names))
    except (LookupError, ValueError, msgspec.ValidationError):
        is_sound = False
    if not is_sound:
        raise StateError("The state's description of its mixture is damaged. Pass what a loader saved, unchanged.")
    return names, Mixing(recipe, handover and handover.start(names))


def _is_sound(recipe: Recipe, sources: int) -> bool:
    rows = [row for row, _ in recipe.schedule]
    return (
        rows[:1] == [0]
        and rows == sorted(set(rows))
        and 0 < recipe.lanes <= MOST_LANES
        and 0 < recipe.group_size <= recipe.epoch_size <= MAX_ROWS
        and all(row % recipe.group_size == 0 for row in (recipe.epoch_size, *rows))
        and all(len(weights) == sources and sum(weights) > 0 and min(weights) >= 0 for _, weights in recipe.schedule)
    )


def remix(saved: Description, previous: Handover | None, epoch: int, position: int, stage: Stage) -> Handover:
    """Returns the handover from the saved mixture, at a position, to the one in `stage`."""
    current, (names, mixing) = stage.describe(), saved_mixing(saved, previous)
    if found := difference(saved[1:], current[1:]):
        raise StateError(f"remix=True lets only the mix change, but after it {found}.")
    if not (saved[0].get("redraw") and current[0]["redraw"]):
        raise StateError(
            "remix=True needs redraw=True, since new weights would change a fixed subset halfway through it. "
            "To fix a source's subset and still remix, use source.resize(rows, redraw=False)."
        )
    retired: dict[str, Any] = {**(previous.retired if previous else {}), **saved[0]["sources"]}
    for name, description in current[0]["sources"].items():
        if name in retired and (found := difference(retired.pop(name), description)):
            raise StateError(
                f"Source {name!r} is not the one that the run has read: {found}. "
                "Restore it, or give it a new name to start it from its beginning."
            )
    draws = {
        **(previous.draws if previous else {}),
        **dict(zip(names, mixing.draws_before(epoch, position), strict=True)),
    }
    row, group_size = mixing.row_of(epoch, position), current[0]["group_size"]
    if position >= stage.length:
        epoch, position = epoch + 1, 0
    if position % group_size or row % group_size:
        raise StateError(
            f"The state is at position {position:,} (row {row:,} of the run), which is inside a group of "
            f"group_size={group_size}. Remix from a state saved at a multiple of it."
        )
    return Handover(epoch, position, row, draws, retired)
