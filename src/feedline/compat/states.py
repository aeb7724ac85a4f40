"""What the adapters' states share: a position, and one string that says which order it is a position in."""

import json
import operator
from collections.abc import Mapping
from typing import Any

from feedline._callers import caller
from feedline.errors import StateError
from feedline.order import ORDER_VERSION

KEY = "feedline"
_VERSIONS = {"state_version": 1, "order_version": ORDER_VERSION}

NEW_PHASE = (
    "To begin a new phase of training on this data under Composer, call fit(reset_time=True), which is "
    "reset_time: true in ModernBERT's config."
)


def encode_fields(**fields: Any) -> str:
    """Returns the value for `KEY`, as one string: torch's distributed checkpoint needs the same keys in every state."""
    return json.dumps({**_VERSIONS, **fields}, sort_keys=True, separators=(",", ":"))


def decode_fields(state: Any) -> dict[str, Any]:
    try:
        fields = json.loads(state[KEY])
        versions = {name: fields[name] for name in _VERSIONS}
    except (KeyError, IndexError, TypeError, ValueError, RecursionError):
        raise malformed(f"its {KEY!r} entry is missing or damaged") from None
    if versions != _VERSIONS:
        raise StateError(
            f"The state has {versions}, and this release of feedline reads {_VERSIONS}. "
            "Load it with the release that saved it, or a later one."
        )
    return dict(fields)


def number_in(state: Mapping[str, Any], key: str, low: int = 0) -> int:
    try:
        number = operator.index(state[key])  # checkpoint libraries hand back NumPy and torch integers
    except (KeyError, TypeError):
        number = low - 1
    if not low <= number < 2**62:
        raise malformed(f"{key} is not a whole number of {low} or more")
    return number


def composer_state() -> Any:
    """Returns Composer's `State` if that is what is loading a checkpoint, or else None.

    Composer hands a dataset its state before `fit` is told whether to reset the time, and never tells the dataset.
    """
    state = caller("State")
    return state if hasattr(state, "dataset_resumption") else None


def is_at_time_zero(composer: Any) -> bool:
    """Tells whether Composer has trained on no batch, as after `fit(reset_time=True)`, and so is resuming nothing."""
    return composer is not None and not int(composer.timestamp.batch)


def malformed(reason: str) -> StateError:
    return StateError(f"This is not a state that feedline saved: {reason}. Pass what state_dict() gave, unchanged.")
