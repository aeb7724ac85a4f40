"""What passes between the stages of a pipeline."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from feedline.formats.source import Source
from feedline.native import Ints
from feedline.order.grouping import groups

Batch = dict[str, Any]

VALID = "_valid"
"""The column that is False for filler rows."""

Epochs = int | Ints
"""One epoch for all positions, or one each: a batch of a repeated source may span several passes."""

Description = list[dict[str, Any]]
"""A pipeline's stages from its source on, as JSON values. Each has an "op" and whatever decides its rows."""


class Request(NamedTuple):
    """At least one row of a stage, at valid positions. An item is an index into `positions`."""

    positions: Ints
    epochs: Epochs
    columns: Sequence[str] | None  # None for all, which after a `map` are known only by calling it
    # Stages pass the rest on unchanged. It tells what the caller of the last stage asked for.
    final_positions: Ints  # with `final_epochs`, they key each row's randomness
    final_epochs: Epochs
    bounds: Sequence[int]  # batch i is the items from bounds[i] up to bounds[i + 1]
    valid: NDArray[np.bool_] | None  # False for filler

    @classmethod
    def of(
        cls,
        positions: Ints,
        epochs: Epochs,
        columns: Sequence[str] | None = None,
        bounds: Sequence[int] | None = None,
        valid: NDArray[np.bool_] | None = None,
    ) -> "Request":
        """A caller's own request, by default for one batch."""
        return cls(positions, epochs, columns, positions, epochs, bounds or [0, len(positions)], valid)

    def at(self, positions: Ints, epochs: Epochs) -> "Request":
        """The same items, where an input has them."""
        return self._replace(positions=positions, epochs=epochs)

    def only(self, columns: Sequence[str] | None) -> "Request":
        """The same items, in other columns."""
        return self._replace(columns=columns)

    def part(self, items: Ints) -> "Request":
        """Some of the items, which rise. Its batches may be empty."""
        epochs, final_epochs = (e if isinstance(e, int) else e[items] for e in (self.epochs, self.final_epochs))
        bounds = np.searchsorted(items, self.bounds).tolist()
        valid = None if self.valid is None else self.valid[items]
        return Request(
            self.positions[items], epochs, self.columns, self.final_positions[items], final_epochs, bounds, valid
        )


class Origin(NamedTuple):
    """Where a row is stored."""

    source: str
    file: str | None
    row: int  # in the file
    row_in_source: int


class PackOrigin(Origin):
    """The origin of a pack's first document, and in `documents` those of all, one for each segment."""

    documents: list[Origin]

    def __new__(cls, documents: list[Origin]) -> Self:
        origin = super().__new__(cls, *documents[0])
        origin.documents = documents
        return origin

    def __getnewargs__(self) -> tuple[Any, ...]:
        return (self.documents,)

    def __repr__(self) -> str:
        return f"PackOrigin(documents={self.documents})"


class Resolved(NamedTuple):
    """Some items of a request, traced to the rows of one source."""

    source: Source
    name: str  # the mixture's for it, or else its own
    items: Ints
    rows: Ints


def by_epoch(epochs: Epochs) -> Iterator[tuple[int, Ints | slice]]:
    """Each epoch, with the items that belong to it."""
    return iter([(epochs, slice(None))]) if isinstance(epochs, int) else groups(epochs)
