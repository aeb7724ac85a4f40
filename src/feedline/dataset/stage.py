"""`Stage`, which is one step of a pipeline, and the records that stages pass each other.

A read hands a `Request` down the pipeline, and each stage hands a `Table` of columns back. Only the caller of the last
stage cuts that table into batches. Nothing outside a stage tests its class: others learn what they need from `Traits`.

A new stage extends one of these, which supply the rest:

    Transformed       changes rows, and keeps them in place   define `read`, `settings` and any new `columns`
    Reordered         moves rows, and leaves them unchanged   define `locate`, `layout`, `settings` and `length`
    concat.Combined   draws on several inputs                 define `route`, `layout`, `settings` and `length`
"""

import copy
import enum
import pickle
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from feedline._lazy import cached_property
from feedline.errors import ConfigError
from feedline.formats.columns import Table
from feedline.formats.source import Shape, Source
from feedline.native import Ints
from feedline.order.grouping import groups
from feedline.order.layout import Layout

if TYPE_CHECKING:
    from feedline.dataset.tokenizers.tokenizer import Tokenizer

Batch = dict[str, Any]

VALID = "_valid"
"""This column is False for filler rows."""

Epochs = int | Ints
"""There is one epoch for all positions, or one for each, since a batch of a repeated source may span several passes."""

Settings = Mapping[str, Any]
"""A stage's settings are its "op", and the JSON values that decide its rows."""

Description = list[dict[str, Any]]
"""A state describes a pipeline by the settings of its stages, from the source on."""


class ExcludedRows(Protocol):
    """This knows which stored rows a pipeline excludes."""

    def within(self, stage: "Stage", positions: Ints, epochs: Epochs) -> NDArray[np.bool_]:
        """Tells which positions have an excluded row, or hold one as a pack does."""

    def remove_labels(self, batch: Batch, valid: NDArray[np.bool_]) -> None:
        """Takes the labels out of the rows that are not valid."""


class Request(NamedTuple):
    """A request asks a stage for at least one row, at valid positions. An item is an index into `positions`."""

    positions: Ints
    epochs: Epochs
    columns: Sequence[str] | None  # None for all, which after a `map` are known only by calling it
    # Stages pass the rest on unchanged. It tells what the caller of the last stage asked for.
    final_positions: Ints  # with `final_epochs`, they key each row's randomness
    final_epochs: Epochs
    bounds: Sequence[int]  # batch i is the items from bounds[i] up to bounds[i + 1]
    valid: NDArray[np.bool_] | None  # False for filler
    members: Ints | None = None  # where a position is a whole batch, which of its rows each item is; see `by_row`
    memo: dict[Any, Any] | None = None  # what functions have made of rows, if the read may be tried again
    excluded: ExcludedRows | None = None  # the stored rows that packs must turn into padding

    @classmethod
    def of(
        cls,
        positions: Ints,
        epochs: Epochs,
        columns: Sequence[str] | None = None,
        bounds: Sequence[int] | None = None,
        valid: NDArray[np.bool_] | None = None,
        members: Ints | None = None,
    ) -> "Request":
        """Returns a caller's own request, by default for one batch."""
        return cls(positions, epochs, columns, positions, epochs, bounds or [0, len(positions)], valid, members)

    def at(self, positions: Ints, epochs: Epochs) -> "Request":
        """Returns the request for the same items, where an input has them."""
        return self._replace(positions=positions, epochs=epochs)

    def only(self, columns: Sequence[str] | None) -> "Request":
        """Returns the request for the same items in other columns."""
        return self._replace(columns=columns)

    def part(self, items: Ints) -> "Request":
        """Returns the request for some of the items, which must rise. Its batches may be empty."""
        epochs, final_epochs = (e if isinstance(e, int) else e[items] for e in (self.epochs, self.final_epochs))
        bounds = np.searchsorted(items, self.bounds).tolist()
        valid = None if self.valid is None else self.valid[items]
        members = None if self.members is None else self.members[items]
        positions, final_positions = self.positions[items], self.final_positions[items]
        finals = final_positions, final_epochs
        return Request(positions, epochs, self.columns, *finals, bounds, valid, members, self.memo, self.excluded)


def by_epoch(epochs: Epochs) -> Iterator[tuple[int, Ints | slice]]:
    """Yields each epoch, with the items that belong to it."""
    return iter([(epochs, slice(None))]) if isinstance(epochs, int) else groups(epochs)


class Route(NamedTuple):
    """A route says where one input has the rows for some of the positions that a stage was asked for."""

    input: "Stage"
    positions: Ints
    epochs: Epochs
    items: Ints | None = None  # which of those positions they are for, unless that is all of them in order
    number: int = 0  # of the input, where a stage has several
    segments: Ints | None = None  # where several rows make one, as in a pack, the place of each among them


class MapFunction(NamedTuple):
    """This is a function that a pipeline calls on rows or batches. No description covers what it does."""

    call: Callable[..., Any]
    seed: int | None
    takes_keys: bool


class RowFilter(NamedTuple):
    """This is the function of a `filter`, which is given a batch of `columns` and returns a mask."""

    call: Callable[[Batch], Any]
    columns: Sequence[str] | None  # None for all
    cache_key: str | None

    def mask(self, batch: Batch, rows: int, place: Callable[[], str]) -> NDArray[np.bool_]:
        """Returns which of a batch's rows to keep. `place` says where they are, for an error."""
        try:
            mask = np.asarray(self.call(batch))
        except Exception as error:
            error.add_note(f"It was raised by the filter, on the batch {place()}.")
            raise
        if mask.dtype != bool or mask.shape != (rows,):
            raise ConfigError(
                f"A filter takes a batch and must return one boolean for each row. For {rows:,} rows it "
                f"returned {mask.dtype} values of shape {mask.shape}."
            )
        return mask

    def __reduce__(self) -> tuple[Any, ...]:
        """The function goes by value, so that it may be a lambda."""
        import cloudpickle

        return _unpickled_filter, (cloudpickle.dumps(self.call), self.columns, self.cache_key)


def _unpickled_filter(call: bytes, columns: Sequence[str] | None, cache_key: str | None) -> RowFilter:
    return RowFilter(pickle.loads(call), columns, cache_key)


class Packs(NamedTuple):
    """This sums up the result of one `pack`."""

    rows: int
    tokens: int
    has_bounds: bool  # whether batches have `cu_seqlens`


class Traits(NamedTuple):
    """Traits are what holds for the rows that come out of a stage, so they cover its inputs too."""

    varies_by_epoch: bool = False  # whether a position's row depends on the epoch
    lanes: int | None = None  # k, if positions that are equal modulo k read the same blocks
    reads_in_order: bool = False  # whether reading keeps state, as users' code may, and so needs one thread
    changes_rows: bool = False  # whether rows may differ from the stored ones
    repeats_rows: bool = False  # whether an epoch has been made longer than its data
    lends_values: bool = False  # whether rows hold objects that a later read gives again
    has_chats: bool = False  # whether some rows are conversations, each with a response to learn
    is_bucketed: bool = False  # whether each position is a whole batch
    has_source_ids: bool = False  # whether rows say which of the pipeline's sources they came from
    excludes: bool = False  # whether `exclude` was called on some of the rows
    is_ragged: bool = False  # whether arrays of unequal shapes are batched as lists
    is_padded: bool = False  # whether the rows of a batch are padded to one length
    stays_padded: bool = False  # whether that also holds when they share the batch with another source's rows
    packs_online: bool = False  # whether rows come from lanes that can be read only front to back
    # The pipeline has one of these for each stage of the kind, the last stage first.
    functions: tuple[MapFunction, ...] = ()
    tokenizers: tuple["Tokenizer", ...] = ()
    tokenized_columns: tuple[str, ...] = ()  # all that those stages made
    pad_lengths: tuple[int | None, ...] = ()
    packs: tuple[Packs, ...] = ()

    @property
    def runs_users_code(self) -> bool:
        return bool(self.functions)

    @classmethod
    def of_all(cls, inputs: Sequence["Stage"]) -> "Traits":
        """Returns the traits of rows that come from any of several inputs. They have no lanes."""
        each = [stage.traits for stage in inputs]
        joined: dict[str, Any] = {
            name: tuple(item for value in values for item in value) if isinstance(values[0], tuple) else any(values)
            for name, values in zip(cls._fields, zip(*each, strict=True), strict=True)
        }
        stays_padded = all(traits.stays_padded for traits in each)
        is_padded = each[0].is_padded if len(each) == 1 else stays_padded
        return cls(**joined)._replace(lanes=None, is_padded=is_padded, stays_padded=stays_padded)


class Access(NamedTuple):
    """This says how one stage's positions fall on its input's blocks, and so how many blocks are needed at once."""

    reorders: bool = False  # whether it leaves the input's order
    shuffles: bool = False  # whether it is known to read from many blocks at once
    shuffles_fully: bool = False  # whether a window would need fewer of them
    is_sparse: bool = False  # whether it keeps so few rows of a block that they are cheaper to read singly
    is_range: bool = False  # whether it is sure to leave whole blocks out
    permutation_seed: int | None = None  # the seed, if the stage is a plain `Shuffle` of a source


class Correction(enum.IntEnum):
    """This is how much a stage's output has changed since the release that saved a state."""

    NONE = 0
    TOKENS = 1
    ROWS = 2


class Stage(ABC):
    """A stage is an immutable, lazy and picklable sequence of rows, whose order may differ from epoch to epoch."""

    op: str  # its name in a description
    inputs: Sequence["Stage"]
    length: int  # the rows in an epoch; where they take counting, that happens on first use
    traits: Traits

    source: Source | None = None  # only the first stage of a pipeline has one
    input_names: Sequence[str] = ()  # only a stage that takes any number of inputs has them
    names_rows = False  # whether users know those inputs by their names
    is_described = True  # a function cannot be fingerprinted reliably, so a state leaves its stage out
    keeps_positions = False  # whether each row stays where its input has it
    joins_inputs = False  # whether its rows are those of each input in turn
    makes_rows = False  # whether its rows are its own, as stored rows and packs are, and not picked from an input's

    @property
    @abstractmethod
    def columns(self) -> list[str]:
        """These are the names of the columns."""

    @property
    @abstractmethod
    def layout(self) -> Layout:
        """These are the blocks that the positions fall into. Working them out may take time by their number."""

    @abstractmethod
    def route(self, positions: Ints, epochs: Epochs) -> Iterator[Route]:
        """Yields where the inputs have the rows at some positions. It reads no data."""

    @abstractmethod
    def read(self, request: Request) -> Table:
        """Returns the columns that are asked for, with a row for each item."""

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """Returns the JSON values that decide what this stage alone does."""

    def describe(self) -> Description:
        """Returns the description of the whole pipeline, which a state keeps as its fingerprint."""
        below = self.inputs[0].describe()
        return [*below, {"op": self.op, **self.settings()}] if self.is_described else below

    def with_inputs(self, inputs: Sequence["Stage"], saved: Settings) -> "Stage":
        """Returns this stage over other inputs.

        If those are earlier versions with other lengths, `saved` has the settings that the stage had on them.
        """
        raise ConfigError(f"{self.op} cannot be made again.")

    # A stage overrides the rest only where the default is wrong for it.

    def prepared(self, request: Request) -> Request:
        """Returns a caller's request as the last stage will read it, which tells which of its rows are valid."""
        return request

    def batch_sizes(self, positions: Ints) -> Ints:
        """Returns the number of rows at each position of a stage that makes its own. Only `bucket` has several."""
        return np.ones_like(positions)

    def route_members(self, positions: Ints, epochs: Epochs, members: Ints) -> Iterator[Route]:
        """Does what `route` does for one row of each position, where a position is a whole batch."""
        return self.route(positions, epochs)

    @property
    def is_counted(self) -> bool:
        """Whether `length` is known. If not, it starts a pass over the data, which may also add to `columns`."""
        return True

    def head(self) -> "Stage":
        """Returns a counted stage with some of the first rows, before any filter that has not run yet."""
        return self

    def segment_sources(self, positions: Ints, epochs: Epochs) -> tuple[Ints, Ints] | None:
        """Returns where each pack's segments begin, and each segment's source by its number among the stage's own.

        Only online packs need this, since their routes pass their inputs by.
        """
        return None

    def label(self) -> str:
        """Returns this stage's line in the printed tree."""
        options = (f"{name}={value}" for name, value in self.settings().items() if name != "rows")
        return f"{self.op}({', '.join(options)})"

    def captions(self) -> Sequence[str]:
        """Returns what the printed tree puts before each input."""
        return [""] * len(self.inputs)

    def shapes(self) -> set[Shape]:
        """Returns the shapes that rows have in each column that may hold arrays, by the sources' schemas."""
        return set().union(*(stage.shapes() for stage in self.inputs))

    def access(self) -> Access:
        """Returns how this stage reads its input. By default it goes through the blocks in order."""
        return Access()

    def by_block(self) -> "Stage":
        """Returns the same rows with those of each block together, for a stage that will reorder them anyway.

        It differs from the stage itself only after a `select` of rows that are out of order.
        """
        return self

    def row_filter(self) -> "RowFilter | None":
        """Returns how this stage chooses among its input's rows, if it can do so without their numbers."""
        return None

    def warning(self, world_size: int, step_sizes: Sequence[int]) -> str | None:
        """Returns what a user should know about this stage under a loader of this shape, if anything."""
        return None

    def corrected(self, saved: Settings, below: Correction) -> tuple[Settings, Correction]:
        """Returns the settings that an earlier release saved as this one would have, and how the output has changed.

        `below` is how the inputs' output has changed. If their rows have, so may all that follows from their number.
        """
        if below < Correction.ROWS:
            return saved, below
        own = self.settings()
        return {**saved, **{name: own[name] for name in ("rows", "start", "digest", "sizes") if name in own}}, below

    @cached_property
    def variable_columns(self) -> Container[str]:
        """These columns' rows may differ in shape. One read cannot tell, as it may miss some sources."""
        if self.traits.runs_users_code:
            return _AllColumns()
        shapes = self.shapes()
        counts = Counter(name for name, _ in shapes)
        return {name for name, shape in shapes if shape is None or counts[name] > 1}


class _AllColumns(Container[str]):
    def __contains__(self, name: object) -> bool:
        return True


class View(Stage):
    """A view is a stage with one input."""

    def __init__(self, input: Stage, length: int | None, traits: Traits) -> None:
        """Without a `length`, it has its input's, or else the subclass works it out."""
        self.input, self.inputs, self.traits = input, [input], traits
        if length is not None:
            self.length = length

    @cached_property
    def length(self) -> int:  # type: ignore[override]
        return self.input.length

    @property
    def columns(self) -> list[str]:
        return self.input.columns


class Transformed(View):
    """Such a stage changes its input's columns, and keeps every row in its place."""

    keeps_positions = True

    def __init__(self, input: Stage, **traits: Any) -> None:
        """`traits` are those in which its rows differ from the input's."""
        super().__init__(input, None, input.traits._replace(changes_rows=True)._replace(**traits))

    @property
    def layout(self) -> Layout:
        return self.input.layout

    def route(self, positions: Ints, epochs: Epochs) -> Iterator[Route]:
        yield Route(self.input, positions, epochs)

    def with_inputs(self, inputs: Sequence[Stage], saved: Settings) -> Stage:
        if (input := inputs[0]) is self.input:
            return self
        stage = copy.copy(self)
        traits = self.traits._replace(varies_by_epoch=input.traits.varies_by_epoch, lanes=input.traits.lanes)
        vars(stage).pop("length", None)
        View.__init__(stage, input, None, traits)
        return stage

    @property
    def is_counted(self) -> bool:
        return self.input.is_counted

    def head(self) -> Stage:
        return self.with_inputs([self.input.head()], {})

    def by_block(self) -> Stage:
        return self.with_inputs([self.input.by_block()], {})


class Reordered(View):
    """Such a stage maps its positions to its input's, and leaves the rows unchanged."""

    def __init__(self, input: Stage, length: int | None, **traits: Any) -> None:
        """`traits` are those in which its rows differ from the input's. Unless they say so, it has no lanes."""
        super().__init__(input, length, input.traits._replace(lanes=None)._replace(**traits))
        self._read_from = input  # or else `input.by_block()`

    @abstractmethod
    def locate(self, positions: Ints, epochs: Epochs) -> tuple[Ints, Epochs]:
        """Returns the positions and epochs at which the input has these rows."""

    def route(self, positions: Ints, epochs: Epochs) -> Iterator[Route]:
        yield Route(self._read_from, *self.locate(positions, epochs))

    def read(self, request: Request) -> Table:
        return self._read_from.read(request.at(*self.locate(request.positions, request.epochs)))


def require_fixed(stage: Stage, who: str, call: str) -> None:
    """Refuses an input whose rows change from epoch to epoch. `call` shows `who` in the right place."""
    if stage.traits.packs_online:
        raise ConfigError(
            f"{who} cannot follow pack(online=True), whose packs are new in every epoch. To choose documents, call "
            "filter before pack. To hold data out, open its files as another dataset."
        )
    if stage.traits.varies_by_epoch:
        raise ConfigError(
            f"{who} needs an input whose rows are the same in every epoch, or its choice would change from "
            f"epoch to epoch. Call it before any shuffle, mix, bucket or redrawn resize, as in ds.{call}.shuffle()."
        )
