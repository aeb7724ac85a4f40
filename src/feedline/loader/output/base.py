"""What an output does, and when."""

from collections.abc import Iterable
from typing import Any

from feedline.dataset.stage import Stage
from feedline.formats.columns import Table
from feedline.loader.ranks import Coordinates


class Output:
    """An output puts batches into a framework's arrays. This one gives NumPy's, which need no conversion."""

    coordinates: Coordinates | None = None  # if a sharding decides them
    pieces = 1  # the equal parts that a sharding cuts a batch into, over all ranks
    widens = False  # whether `convert` may make a batch several times larger than it is stored

    @staticmethod
    def convert(table: Table) -> Table:
        """Does for many batches at once some of what `prepare` would do for each.

        It is a plain function that needs only NumPy. Send it to other processes in place of the Output,
        which may hold devices that do not pickle.
        """
        return table

    def check(self, stage: Stage) -> None:
        """Refuses a dataset whose batches could not take this form."""

    def start(self) -> None:
        """Runs in the caller's thread, when a first batch is asked for."""

    def prepare(self, batch: Any) -> Any:
        """Runs ahead of the caller, in the prefetch thread."""
        return batch

    def deliver(self, batch: Any) -> Any:
        """Runs in the caller's thread, as the batch is handed over."""
        return batch


def is_sequence(value: Any) -> bool:
    """Tells whether a value is a plain list or tuple, or a named tuple, which `like` can build again."""
    return type(value) in (list, tuple) or (isinstance(value, tuple) and hasattr(value, "_make"))


def like(sequence: Any, items: Iterable[Any]) -> Any:
    return getattr(sequence, "_make", type(sequence))(items)
