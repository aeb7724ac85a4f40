"""Finding who is calling: a framework that gives no hook to prevent a fault, or the user's line for a warning."""

import inspect
from typing import Any


def caller(*class_names: str) -> Any:
    """Returns the innermost object of a class so named that has a method running in this thread, or None."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_qualname.partition(".")[0] in class_names:
            return frame.f_locals.get("self")
        frame = frame.f_back
    return None


def users_stack_level() -> int:
    """Returns the `stacklevel` with which the caller's warning points at the first line outside feedline."""
    frame, level = inspect.currentframe(), 0
    while frame is not None and str(frame.f_globals.get("__name__")).startswith("feedline."):
        frame, level = frame.f_back, level + 1
    return level
