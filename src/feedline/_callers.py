"""Finding the framework that is calling, for the few faults that it gives no hook to prevent."""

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
