"""The two kinds of stage with one input: those that move rows, and those that change them."""

import copy
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

from feedline.dataset.base import Dataset
from feedline.dataset.request import Description, Epochs, Request, Resolved
from feedline.formats.columns import Table
from feedline.native import Ints
from feedline.order.layout import Layout


class View(Dataset):
    """A stage with one input."""

    _parent: Dataset

    @property
    def columns(self) -> list[str]:
        return self._parent.columns

    @abstractmethod
    def _settings(self) -> dict[str, Any]:
        """The stage's "op", and the JSON values that decide what it does."""

    def _describe(self) -> Description:
        return [*self._parent._describe(), self._settings()]

    def _label(self) -> str:
        settings = dict(self._settings())
        op = settings.pop("op")
        settings.pop("rows", None)  # the tree gives every stage's
        return f"{op}({', '.join(f'{name}={value}' for name, value in settings.items())})"

    def _inputs(self) -> list[tuple[str, Dataset]]:
        return [("", self._parent)]

    def _over(self, parent: Dataset) -> Dataset:
        """This stage over another input, which must be equally long unless the stage is `Transformed`."""
        if parent is self._parent:
            return self
        view = copy.copy(self)
        view._set_parent(parent)
        for cached in ("_layout", "_variable_columns"):
            vars(view).pop(cached, None)
        return view

    def _set_parent(self, parent: Dataset) -> None:
        self._parent = parent


class Reordered(View):
    """Maps its positions to its parent's, and leaves the rows unchanged."""

    _regrouped: Dataset | None = None  # set to `parent._by_block()` by a stage that routes to that instead

    @property
    def _routed_to(self) -> Dataset:
        return self._parent if self._regrouped is None else self._regrouped

    @abstractmethod
    def _route(self, positions: Ints, epochs: Epochs) -> tuple[Ints, Epochs]:
        """The positions and epochs at which `_routed_to` has these rows."""

    def _read(self, request: Request) -> Table:
        return self._routed_to._read(request.at(*self._route(request.positions, request.epochs)))

    def _resolve(self, positions: Ints, epochs: Epochs) -> Iterator[Resolved]:
        return self._routed_to._resolve(*self._route(positions, epochs))


class Transformed(View):
    """Changes the rows' columns, and keeps every row in its place."""

    def __init__(self, parent: Dataset) -> None:
        self._set_parent(parent)

    def _set_parent(self, parent: Dataset) -> None:
        self._parent, self._length = parent, len(parent)
        self._lanes, self._varies = parent._lanes, parent._varies

    @property
    def _layout(self) -> Layout:
        return self._parent._layout

    def _resolve(self, positions: Ints, epochs: Epochs) -> Iterator[Resolved]:
        return self._parent._resolve(positions, epochs)

    def _by_block(self) -> Dataset:
        return self._over(self._parent._by_block())

    def _drawn(self, epoch: int, position: int) -> dict[str, int]:
        return self._parent._drawn(epoch, position)
