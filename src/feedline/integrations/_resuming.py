"""What every trainer needs in order to resume: a loader's state put back, and its place in the trainer's terms."""

from collections.abc import Mapping
from typing import Any, Literal

from feedline._checks import one_of
from feedline.dataset.descriptions import difference, with_corrections
from feedline.errors import StateError
from feedline.loader.loader import Internals, Loader
from feedline.loader.state import State

OnNewData = Literal["error", "restart", "remix"]


def checked_policy(on_new_data: OnNewData) -> OnNewData:
    return one_of("on_new_data", on_new_data, ("error", "restart", "remix"))


def resume(loader: Loader, state: Mapping[str, Any], on_new_data: OnNewData) -> None:
    """Loads a state, and follows `on_new_data` if it is for other data.

    A state for the same data always loads, so a script that asks for a restart survives a later pre-emption.
    """
    stage = Internals(loader).stage
    found = difference(with_corrections(State.from_dict(state).pipeline, stage)[0], stage.describe())
    if found and on_new_data == "error":
        raise StateError(
            f"The checkpoint is for other data or another pipeline: {found}. To keep the model, pass "
            "on_new_data='restart' to start the new data afresh, or on_new_data='remix' if only a mixture changed."
        )
    if found and on_new_data == "restart":
        state = loader.state_dict()
    loader.load_state_dict(state, remix=on_new_data == "remix")


def steps_left(loader: Loader) -> int:
    """Counts the steps left in the loader's epoch, including one that is under way."""
    internals = Internals(loader)
    here = internals.cursor
    return internals.schedule.timeline.start_of(here.epoch + 1, here).step - here.step


def batches_done(loader: Loader) -> int:
    """Counts the batches delivered in the loader's epoch, as if all of it had been read with the present sizes."""
    internals = Internals(loader)
    return max(len(loader) - internals.schedule.batches_left(internals.cursor), 0)
