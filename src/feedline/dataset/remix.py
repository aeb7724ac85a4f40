"""Carrying each source's place over from a saved pipeline to a new mixture.

A whole run is read as each source of a mixture is: its draw d is position d % rows of pass d // rows. So one rule
serves at every depth. From the draws that a saved pipeline has given, `_carried` finds how far it had read each of its
sources, and has the mixture that takes its place go on from there.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from feedline._checks import MAX_ROWS, listed
from feedline.dataset.descriptions import difference
from feedline.dataset.mix import mixture_in
from feedline.dataset.stage import Description, Stage
from feedline.errors import StateError
from feedline.order.mixing import Draws, Mixing, Recipe, Start
from feedline.order.shuffles import MOST_LANES


class Handover(NamedTuple):
    """This says where a mixture's latest remix took place, and how far each source had been read by then."""

    epoch: int
    position: int
    row: int  # of the run
    draws: dict[str, Draws]  # of every source ever used
    retired: dict[str, Description]  # the sources no longer in the mixture, in case they return
    nested: "dict[str, Handover]" = {}  # noqa: RUF012  of the sources that are themselves remixed mixtures

    def start(self, names: Sequence[str]) -> Start:
        return Start(self.epoch, self.position, self.row, [self.draws.get(name, Draws()) for name in names])

    def is_sound(self) -> bool:
        numbers = [self.epoch, self.position, self.row]
        for top, gaps in self.draws.values():
            if list(gaps) != sorted(set(gaps)) or (gaps and gaps[-1] >= top):
                return False
            numbers += [top, *gaps]
        return all(0 <= number < 2**63 for number in numbers) and all(map(Handover.is_sound, self.nested.values()))


def handed_over(stage: Stage, handover: Handover | None) -> Stage:
    """Returns a pipeline with its mixtures continuing from a handover, or from the start of the run."""
    if not (mixture := mixture_in(stage)):
        return stage
    if stage is not mixture:
        return stage.with_inputs([handed_over(stage.inputs[0], handover)], {})
    names, nested = mixture.input_names, handover.nested if handover else {}
    inputs = []
    for name, each in zip(names, mixture.inputs, strict=True):
        inner, used = nested.get(name), handover.draws.get(name, Draws()).used if handover else 0
        if inner and not (inner.position < each.length and inner.epoch * each.length + inner.position <= used):
            raise _damaged()  # a source's remix cannot lie ahead of where it has been read to
        inputs.append(handed_over(each, inner))
    return mixture.starting_from(handover and handover.start(names), inputs)


class Saved(NamedTuple):
    """This is a pipeline as a state has it. Its data may be gone."""

    description: Description
    handover: Handover | None

    @property
    def is_mixture(self) -> bool:
        return bool(self.description) and self.description[0].get("op") == "mix"

    def sources(self) -> dict[str, "Saved"]:
        """Returns all the sources that a mixture has ever had."""
        if not self.is_mixture:
            return {}
        retired, nested = (self.handover.retired, self.handover.nested) if self.handover else ({}, {})
        present = _converted(self.description[0].get("sources"), dict[str, Description])
        return {name: Saved(each, nested.get(name)) for name, each in (retired | present).items()}

    def mixing(self) -> tuple[list[str], Mixing]:
        """Returns a mixture's present sources, and its order."""
        settings = self.description[0]
        names = sorted(_converted(settings.get("sources"), dict[str, Description]))
        fields = [settings.get("weights" if field == "schedule" else field) for field in Recipe._fields]
        if not _is_sound(recipe := _converted(fields, Recipe), len(names)):
            raise _damaged()
        return names, Mixing(recipe, self.handover and self.handover.start(names))


def _converted(value: Any, shape: Any) -> Any:
    try:
        return msgspec.convert(value, shape)
    except ValueError as error:
        raise _damaged() from error


def _damaged() -> StateError:
    return StateError("The state's description of its mixture is damaged. Pass what a loader saved, unchanged.")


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


class Remix:
    """A remix hands a run over from its saved pipeline to a mixture."""

    def __init__(self, saved: Saved, stage: Stage) -> None:
        self._saved, self._stage = saved, stage
        self.heir = _heir(saved, stage)  # the source that goes on with the whole of the saved pipeline, if one does
        if not (self.heir or saved.is_mixture):
            raise _no_heir(saved, stage)
        self.saved_rows = _rows_of(saved, stage)  # in an epoch

    def handover_at(self, epoch: int, position: int) -> Handover:
        """Returns the handover at a place in the saved run. The epoch and the position in it carry on."""
        handover = _carried(self._saved, Draws(epoch * self.saved_rows + position), self._stage, self.heir)
        place = (epoch, position) if position < self._stage.length else (epoch + 1, 0)
        return _placed_at(*place, handover, self._stage)


def _inputs(stage: Stage) -> dict[str, Stage]:
    mixture = mixture_in(stage)
    return dict(zip(mixture.input_names, mixture.inputs, strict=True)) if mixture else {}


def _before_tail(saved: Saved, stage: Stage) -> Saved:
    """Returns the saved pipeline, less as many of its last stages as now follow the mixture."""
    kept = len(saved.description) - len(stage.describe()[1:])
    return saved._replace(description=saved.description[: max(kept, 0)])


def _continues(saved: Saved, stage: Stage) -> bool:
    """Tells whether a pipeline is the saved one, or a mixture that has that or one of its sources in it."""
    if not difference(saved.description, stage.describe()):
        return True
    if not (inputs := _inputs(stage)):
        return False
    whole, sources = _before_tail(saved, stage), saved.sources()
    return any(
        _continues(whole, each) or (name in sources and _continues(sources[name], each))
        for name, each in inputs.items()
    )


def _heir(saved: Saved, stage: Stage) -> str | None:
    """Returns the name of the mixture's source that is the whole of the saved pipeline, if one is."""
    inputs, sources = _inputs(stage), saved.sources()
    if any(name in sources and _continues(sources[name], each) for name, each in inputs.items()):
        return None
    whole = _before_tail(saved, stage)
    heirs = [name for name, each in inputs.items() if _continues(whole, each)]
    if len(heirs) > 1:
        raise StateError(
            f"The sources {listed(heirs)} are all the data that the run has read, so it is unclear which goes on. "
            "Remix with one of them first, and then add the others."
        )
    return next(iter(heirs), None)


def _no_heir(saved: Saved, stage: Stage) -> StateError:
    whole = _before_tail(saved, stage).description
    found = [f"for {name!r}, {difference(whole, each.describe())}" for name, each in _inputs(stage).items()]
    return StateError(
        f"remix=True needs the data that the run has read to be a source of the mixture, unchanged. But "
        f"{'; '.join(found[:3])}. To leave that data out, keep it with a weight of 0."
    )


def _rows_of(saved: Saved, stage: Stage) -> int:
    """Returns the length of a saved pipeline, which is a mixture or else goes on somewhere within `stage`."""
    if not difference(saved.description, stage.describe()):
        return stage.length
    if heir := _heir(saved, stage):
        return _rows_of(_before_tail(saved, stage), _inputs(stage)[heir])
    return saved.mixing()[1].recipe.epoch_size


def _carried(saved: Saved, used: Draws, stage: Stage, heir: str | None) -> Handover:
    """Returns the handover to a mixture from a saved pipeline that has given some draws. It has no place yet."""
    own, *tail = stage.describe()
    if found := difference(saved.description[len(_before_tail(saved, stage).description) if heir else 1 :], tail):
        raise StateError(f"remix=True lets only the mix change, but after it {found}.")
    _check_settings({} if heir else saved.description[0], own)
    if heir:
        sources, draws, row = {heir: _before_tail(saved, stage)}, {heir: used}, used.used
        if saved.is_mixture and saved.handover:  # its earlier epochs may have had another size
            row += saved.mixing()[1].row_of(0, 0)
    else:
        sources, (row, draws) = saved.sources(), _draws_within(saved, used)
    nested = {name: source.handover for name, source in sources.items() if source.handover}
    inputs = _inputs(stage)
    for name, input in inputs.items():
        if name in sources and (found := difference(sources[name].description, input.describe())):
            its_draws = draws.get(name, Draws())
            nested[name], draws[name] = _nested(name, sources[name], its_draws, input, found), Draws(its_draws.used)
    _refuse_moves(sources, inputs)
    retired = {name: source.description for name, source in sources.items() if name not in inputs}
    return Handover(0, 0, row, draws, retired, nested)


def _nested(name: str, saved: Saved, used: Draws, stage: Stage, found: str) -> Handover:
    """Returns the handover for a source that has changed, which only a mixture may. `found` is the difference."""
    heir = _heir(saved, stage)
    if not (heir or (saved.is_mixture and mixture_in(stage))):
        raise StateError(
            f"Source {name!r} is not the one that the run has read: {found}. "
            "Restore it, or give it a new name to start it from its beginning."
        )
    return _placed_at(*divmod(used.used, stage.length), _carried(saved, used, stage, heir), stage)


def _draws_within(saved: Saved, used: Draws) -> tuple[int, dict[str, Draws]]:
    """Returns how many rows a saved mixture has given, and the draws of every source that it has ever had."""
    names, mixing = saved.mixing()
    size = mixing.recipe.epoch_size
    if (row := mixing.row_of(*divmod(used.top, size)) - len(used.gaps)) < mixing.start.row:
        raise _damaged()
    draws = mixing.draws_before(*divmod(used.top, size))
    for epoch, position in (divmod(gap, size) for gap in used.gaps):  # rows that an outer mixture's lanes left behind
        ((source, _, before, number),) = mixing.route(epoch, np.array([position]))
        (draw,), _ = before.upcoming(number, 2**63 - 1)
        draws[source] = Draws(draws[source].top, tuple(sorted((*draws[source].gaps, int(draw)))))
    return row, {**(saved.handover.draws if saved.handover else {}), **dict(zip(names, draws, strict=True))}


def _placed_at(epoch: int, position: int, handover: Handover, stage: Stage) -> Handover:
    group_size = stage.describe()[0]["group_size"]
    if position % group_size or handover.row % group_size:
        raise StateError(
            f"The state is at position {position:,} (row {handover.row:,} of the run), which is inside a group of "
            f"group_size={group_size}. Remix from a state saved at a multiple of it."
        )
    return handover._replace(epoch=epoch, position=position)


def _check_settings(saved: Mapping[str, Any], own: Mapping[str, Any]) -> None:
    """Refuses settings under which a source's next unseen row is not known. `saved` is empty for a new mixture."""
    if (saved and not saved.get("redraw")) or not own["redraw"]:
        raise StateError(
            "remix=True needs redraw=True, since new weights would change a fixed subset halfway through it. "
            "To fix a source's subset and still remix, use source.resize(rows, redraw=False)."
        )
    was, now = (each.get("distinct") and each.get("group_size") for each in (saved, own))
    if was != now:
        raise StateError(
            "distinct=True moves rows where a source's passes meet, so a remix cannot turn it on or off, nor change "
            "group_size under it. Keep both as the run had them."
        )


def _refuse_moves(sources: Mapping[str, Saved], inputs: Mapping[str, Stage]) -> None:
    """Refuses a source that has moved into or out of a nested mixture, where it would start again unnoticed."""

    def within(name: str, saved: Saved) -> Iterator[tuple[str, Description]]:
        yield name, saved.description
        for each in saved.sources().items():
            yield from within(*each)

    gone = [each for name, source in sources.items() if name not in inputs for each in within(name, source)]
    for name in sorted(inputs.keys() - sources.keys()) if gone else ():
        for new_name, new in within(name, Saved(inputs[name].describe(), None)):
            if any(old_name == new_name and not difference(old, new) for old_name, old in gone):
                raise StateError(
                    f"Source {new_name!r} has moved to another mixture, where it would repeat the rows that it has "
                    "given. Leave it where it was, or give it a new name to start it from its beginning."
                )
