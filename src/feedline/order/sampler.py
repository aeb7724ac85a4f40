"""The interface between an order and everything that shards, seeks and resumes it."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol, Self

import numpy as np

from feedline.errors import ConfigError
from feedline.native import Ints
from feedline.order.keys import digest_of_value
from feedline.order.layout import Layout


class Data(Protocol):
    """Built-in samplers may ask this much of the dataset that they sample."""

    def require_fixed(self, who: str) -> None: ...

    def column(self, name: str) -> np.ndarray: ...

    def kept(self, key: str, compute: Callable[[], Sequence[np.ndarray]], trust_key: bool) -> Sequence[np.ndarray]: ...


class Sampler(ABC):
    """A sampler is a pure function from positions in an epoch to rows.

    Define `rows`. Sharding, equal steps, prefetch, seeking and elastic resume then follow.

    Examples:
        >>> class Backwards(fl.samplers.Sampler):
        ...     def rows(self, layout, epoch, positions):
        ...         return layout.rows - 1 - positions
        >>> fl.range(4).sample(Backwards()).take(range(4))
        {'id': array([3, 2, 1, 0])}
    """

    varies_by_epoch: bool = True
    """Set it to False if `rows` ignores the epoch. Views such as `select` may then follow the sampler."""

    # What `rows` needs of its layout. With "rows" it gets a single block, and the input need not work out its own.
    # With "blocks in any order", the input may first regroup its rows by block.
    layout_needed: Literal["rows", "blocks", "blocks in any order"] = "blocks"

    scatters_reads = False  # whether neighbouring positions are known to read from all over the input

    @abstractmethod
    def rows(self, layout: Layout, epoch: int, positions: Ints) -> Ints:
        """Returns the row, in 0..layout.rows-1, at each position.

        `positions` is an int64 array. A position's row must not depend on the other positions asked for, on earlier
        calls, or on the process that asks.

        Examples:
            >>> def rows(self, layout, epoch, positions):  # each epoch starts one row later
            ...     return (positions + epoch) % layout.rows
        """

    def length(self, layout: Layout) -> int:
        """Returns the number of positions in every epoch.

        Examples:
            >>> def length(self, layout):  # for a sampler of every other row
            ...     return layout.rows // 2
        """
        return layout.rows

    def lanes(self, layout: Layout) -> int | None:
        """Returns k if positions that are equal modulo k read nearby rows, and so are best kept on one rank.

        Examples:
            >>> fl.samplers.BlockShuffle(lanes=4).lanes(fl.samplers.Layout([10] * 8))
            4
        """
        return None

    def layout(self, layout: Layout) -> Layout:
        """Returns the blocks into which the positions fall, for the next sampler.

        Examples:
            >>> def layout(self, layout):  # for a sampler that keeps each row within its block
            ...     return layout
        """
        return Layout.even(self.length(layout))

    def settings(self) -> dict[str, Any]:
        """Returns the values that decide the order, by default all attributes. A state for other values is refused.

        A state also covers the class's name, and the rows at 257 positions of epoch 0. Define this method if the
        sampler keeps a memo, or holds objects other than plain data, arrays, dataclasses and samplers.

        Examples:
            >>> fl.samplers.RunShuffle(run=64, seed=1).settings()
            {'run': 64, 'seed': 1}
        """
        fields: Sequence[Any] = dataclasses.fields(self) if dataclasses.is_dataclass(self) else ()
        return {**{field.name: getattr(self, field.name) for field in fields}, **vars(self)}

    # Only feedline's own samplers override the rest.

    @property
    def state_name(self) -> str:
        """Returns the sampler's name in a state and in the printed tree."""
        return type(self).__name__

    def bound_to(self, data: Data) -> Self:
        """Returns the sampler to use on this data: a copy, if it needs anything from the data."""
        return self

    def order_warning(self, layout: Layout, world_size: int) -> str | None:
        """Returns what a user should know about this order on so many ranks, if anything."""
        return None


def checked_rows(sampler: Sampler, layout: Layout, epoch: int, positions: Ints) -> Ints:
    """Returns a sampler's rows, which must be integers in range, one for each position."""
    read_only = positions.view()
    read_only.flags.writeable = False
    rows, name = np.asarray(sampler.rows(layout, epoch, read_only)), type(sampler).__name__
    if rows.shape != positions.shape or rows.dtype.kind not in "iu":
        raise ConfigError(
            f"{name}.rows must give one integer for each position, but for {len(positions)} positions "
            f"it gave {rows.dtype} values of shape {rows.shape}."
        )
    rows = rows.astype(np.int64, copy=False)
    if len(rows) and int(rows.view(np.uint64).max()) >= layout.rows:  # negative rows look huge
        item = rows.view(np.uint64).argmax()
        raise ConfigError(
            f"{name} gave row {rows[item]:,} for position {positions[item]:,} of epoch {epoch}, "
            f"but its input has {layout.rows:,} rows."
        )
    return rows


def describe(sampler: Sampler) -> dict[str, Any]:
    """Returns a sampler's name and settings, as short JSON values."""
    settings = {str(name): _brief(value) for name, value in sampler.settings().items()}
    return {**settings, "op": sampler.state_name}


def _brief(value: Any) -> Any:
    if isinstance(value, Sampler):
        return _brief(" ".join(f"{name}={setting}" for name, setting in describe(value).items()))
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float):
        return repr(value)
    if value is None or isinstance(value, int) or (isinstance(value, str) and len(value) <= 60):
        return value
    return f"<{digest_of_value(value)}>"
