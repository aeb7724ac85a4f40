"""`ds.pad` and `ds.ragged`: the stages that batch rows of unequal lengths."""

import numbers
from collections.abc import Container, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import filterfalse, pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from feedline import native
from feedline._checks import check_int, listed
from feedline._lazy import cached_property
from feedline.dataset.pipeline import by_row, columns_in
from feedline.dataset.stage import (
    Correction,
    Request,
    Settings,
    Stage,
    Transformed,
)
from feedline.errors import ConfigError, RowError
from feedline.formats.columns import (
    ABSENT,
    Batched,
    Column,
    Dense,
    RowProblem,
    Table,
    Values,
    Vectors,
    are_foreign_floats,
    as_array,
    as_arrays,
    is_tensor,
)
from feedline.formats.media import Media
from feedline.native import Ints
from feedline.order.keys import as_bytes
from feedline.order.layout import cumulative
from feedline.storage.recycling import new_array

if TYPE_CHECKING:
    from feedline.dataset.tokenizers.tokenizer import Tokenizer

FillValue = float | Mapping[str, float] | None

MASK, _TOKENS = "attention_mask", "input_ids"
_POSITIONS, _SEGMENTS, _BOUNDS = "position_ids", "segment_ids", "cu_seqlens"
_MODEL_INPUTS = (_TOKENS, "input_values", "input_features")  # as transformers names them
_WAVEFORMS = ("audio", "waveform")
_LONGEST = 2**28
_ROWS_SEARCHED, _ROWS_PER_SEARCH = 1024, 32  # for a list that is not empty


class Padded(Transformed):
    op = "pad"

    def __init__(
        self,
        input: Stage,
        length: int | None,
        value: FillValue,
        columns: Iterable[str] | None,
        truncate: bool,
    ) -> None:
        self._width = None if length is None else check_int("length", length, 1, _LONGEST)
        self._named = None if columns is None else columns_in(input, columns)
        super().__init__(
            input,
            is_ragged=input.traits.is_ragged and bool(self._named),
            is_padded=True,
            stays_padded=True,
            pad_lengths=(self._width, *input.traits.pad_lengths),
        )
        self._truncate = bool(truncate)
        if truncate and length is None:
            raise ConfigError("truncate=True needs a length: pad(512, truncate=True).")
        self._fills, self._first_rows = Fills(input, value), _FirstRows(input)
        self._own_masks = {name: mask_of(name) for name in _other_tokens(input)}

    @property
    def columns(self) -> list[str]:
        columns = self.input.columns
        masks = [] if MASK in columns or self._holds_packs(columns) or not self._adds_mask else [MASK]
        masks += [self._own_masks[name] for name in self._named or columns if name in self._own_masks]
        return list(dict.fromkeys([*columns, *masks]))

    @cached_property
    def _adds_mask(self) -> bool:
        columns = self.input.columns
        if self._named:
            return self._masked(self._named, columns) is not None
        if _TOKENS in columns and _TOKENS in self.variable_columns:
            return True
        is_certain = not self._own_masks and not any(name in _MODEL_INPUTS or _is_target(name) for name in columns)
        return is_certain or not self.length or MASK in self.read(by_row(self, Request.of(np.array([0]), 0)))

    def _masked(self, padded: Sequence[str], columns: Container[str]) -> str | None:
        own = {*self._own_masks, *self._own_masks.values()}
        return _masked_column([name for name in padded if name not in own], columns)

    def _holds_packs(self, columns: Container[str]) -> bool:
        """Packs get no mask, since a model would take it to allow attention across their documents."""
        if _POSITIONS not in columns or _SEGMENTS not in columns:
            return False
        are_stored_packs = _SEGMENTS not in self.variable_columns
        return are_stored_packs or bool(self.traits.packs)

    def read(self, request: Request) -> Table:
        if request.columns and {MASK, *self._own_masks.values()}.isdisjoint(request.columns):  # as in a scan
            table = self.input.read(request)
            if not any(name in (self._named or ()) or _may_hold_vectors(column) for name, column in table.items()):
                return table
        table = dict(self.input.read(request.only(None)))
        if (holds_packs := self._holds_packs(table)) and _BOUNDS in table:
            self._check_no_wider(table)
            return {name: table[name] for name in request.columns or table}
        names = self._sequences(table)
        masked, mask = self._masked(names, table), table.get(MASK)
        if masked and mask is None and not holds_packs:
            table[MASK] = _Mask(table[masked], self._width, self._truncate, 0, masked)
        elif masked and mask is not None and MASK not in names and _may_hold_vectors(mask):
            # A mask that an earlier pad made for another column must keep that column's width.
            names += [] if isinstance(mask, _Mask) and mask.follows != masked else [MASK]
        for name, its_mask in self._own_masks.items():
            if name in names and its_mask not in table:
                table[its_mask] = _Mask(table[name], self._width, self._truncate, 0, name)
            elif name in names and its_mask not in names:
                names.append(its_mask)
        for name in names:
            padding = _Responses if name == "labels" and self.traits.has_chats and self._truncate else _Padding
            table[name] = padding(table[name], self._width, self._truncate, self._fills.of(name))
        return {name: table[name] for name in request.columns or table}

    def _check_no_wider(self, table: Table) -> None:
        tokens = table.get(_TOKENS)
        if not (isinstance(tokens, Dense) and self._width in (None, tokens.values.shape[1])):
            raise ConfigError(
                "pad would make the packs' cu_seqlens wrong. Pack to the length you need, and leave pad out."
            )

    def _sequences(self, table: Table) -> list[str]:
        """Returns the named columns, else the vectors of variable length, else all vectors."""
        if self._named:
            return list(self._named)
        variable = [name for name in table if name in self.variable_columns]
        names = (
            [name for name in variable if self._is_sequence(name, table[name])]
            or [name for name in table if self._is_sequence(name, table[name])]
            or [name for name in table if _may_hold_vectors(table[name])]  # only empty lists
            or [name for name in table if _is_null(table[name])][:1]  # its rows will fail as bad rows
        )
        if names:
            return names
        raise ConfigError(
            f"pad found no one-dimensional arrays among the columns {listed(table)}. Name others with "
            "columns=. For tokens stored as bytes, give their type: fl.open(path, dtypes={'tokens': 'int64'})."
        )

    def _is_sequence(self, name: str, column: Column) -> bool:
        if name == _TOKENS:
            return _may_hold_vectors(column) or _is_null(column)
        if _has_only_empty_lists(column):
            return self._first_rows.hold_vectors(name)
        return _may_hold_vectors(column)

    def settings(self) -> dict[str, Any]:
        given = {"columns": self._named and ",".join(self._named), "truncate": self._truncate}
        return {"length": self._width, "value": str(self._fills), **{k: v for k, v in given.items() if v}}

    def corrected(self, saved: Settings, below: Correction) -> tuple[Settings, Correction]:
        """Version 0.1 padded with another id where it misread a tokenizer's files."""
        own = str(self._fills)
        if saved.get("value") != own and saved.get("value") == self._fills.as_released():
            saved = {**saved, "value": own}
        return saved, below


def mask_of(tokens: str) -> str:
    """Returns the name of the mask for a column of tokens, such as "chosen_attention_mask" for "chosen_ids"."""
    return tokens.removesuffix("ids").removesuffix("input_") + MASK


def _other_tokens(stage: Stage) -> list[str]:
    """Returns the columns of tokens that `tokenize` made under other names than "input_ids"."""
    made = stage.traits.tokenized_columns
    return [name for name in made if name.endswith("_ids") and not name.endswith("type_ids") and name != _TOKENS]


def _masked_column(padded: Sequence[str], columns: Container[str]) -> str | None:
    """Returns the padded column that the attention mask describes, or None if the model's input is not among them."""
    inputs = [name for name in _MODEL_INPUTS if name in columns]
    others = sorted((name for name in padded if not _is_target(name)), key=lambda name: name not in _WAVEFORMS)
    return next((name for name in inputs or others if name in padded), None)


def _is_target(name: str) -> bool:
    return name.endswith(("label", "labels")) or name.startswith("decoder_") or name in LOSS_MASKS


class _FirstRows:
    """This tells whether empty lists stand for numbers or for other things, such as tags, if a read has no others."""

    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._answers: dict[str, bool] = {}

    def hold_vectors(self, name: str) -> bool:
        if name not in self._answers:
            self._answers[name] = self._search(name)
        return self._answers[name]

    def _search(self, name: str) -> bool:
        stop = min(self._stage.length, _ROWS_SEARCHED)
        for start in range(0, stop, _ROWS_PER_SEARCH):
            request = Request.of(np.arange(start, min(start + _ROWS_PER_SEARCH, stop)), 0, [name])
            with suppress(RowError):  # a bad row is reported by the read that needs it
                column = self._stage.read(by_row(self._stage, request))[name]
                if not (_is_null(column) or _has_only_empty_lists(column)):
                    return _may_hold_vectors(column)
        return False


def _unwrapped(column: Column) -> Column:
    return _unwrapped(column.inner) if isinstance(column, Batched) else column


def _is_blank(value: Any) -> bool:
    """Tells whether a value says nothing about its column's type."""
    return value is None or value is ABSENT or (type(value) is list and not value)


def _is_null(column: Column) -> bool:
    column = _unwrapped(column)
    return isinstance(column, Values) and all(value is None or value is ABSENT for value in column.values)


def _has_only_empty_lists(column: Column) -> bool:
    """Nulls do not count."""
    column = _unwrapped(column)
    return isinstance(column, Values) and all(map(_is_blank, column.values)) and not _is_null(column)


def _may_hold_vectors(column: Column) -> bool:
    column = _unwrapped(column)
    if isinstance(column, Dense):
        return column.values.ndim == 2
    if isinstance(column, Values) and not _has_only_empty_lists(column):
        value = next(filterfalse(_is_blank, column.values), None)
        array = value if are_foreign_floats([value]) else as_array(value)
        return array is not None and array.ndim == 1
    return not isinstance(column, Media)


@dataclass(eq=False)
class _Padding(Batched):
    """This column is padded as it is cut into batches."""

    width: int | None  # None for each batch's longest
    truncate: bool
    fill: float

    def rows(self) -> list[Any]:
        count = len(self.inner.rows())
        return [batch[0] for batch in self.batches(range(count + 1))]

    def batches(self, bounds: Sequence[int]) -> list[Any]:
        inner = self.inner
        if isinstance(inner, Vectors):
            if self.width is not None:  # every batch is padded alike, so do them together
                return Dense(self._padded(inner.values, inner.starts, 0)).batches(bounds)
            return [self._padded(inner.values, inner.starts[a : b + 1], a) for a, b in pairwise(bounds)]
        rows = inner.rows()
        return [self._padded_rows(rows[a:b], a) for a, b in pairwise(bounds)]

    def _padded_rows(self, rows: list[Any], first_row: int) -> Any:
        if not (rows and are_foreign_floats(rows)):
            return self._padded(*_end_to_end(rows, first_row), first_row)
        # float32 holds each of their values exactly.
        first, wide = rows[0], [row.float() if is_tensor(row) else np.asarray(row, np.float32) for row in rows]
        padded = self._padded(*_end_to_end(wide, first_row), first_row)
        if padded.dtype.kind != "f":  # a mask
            return padded
        return first.new_tensor(padded) if is_tensor(first) else padded.astype(first.dtype)

    def _padded(self, values: np.ndarray, starts: Ints, first_row: int) -> np.ndarray:
        lengths, width = self._fitted(np.diff(starts), first_row)
        dtype = widened_for(values.dtype, self.fill)
        if dtype != values.dtype:
            values, starts = values[starts[0] : starts[-1]].astype(dtype), starts - starts[0]
        out = new_array((len(lengths), width, *values.shape[1:]), dtype)
        out.fill(self.fill)
        item_bytes, rows = out[0, :1].nbytes, np.arange(len(lengths))
        spans = np.zeros_like(rows), starts[:-1] * item_bytes, lengths * item_bytes
        native.gather((as_bytes(values),), *spans, as_bytes(out), targets=rows * (width * item_bytes))
        return out

    def _fitted(self, lengths: Ints, first_row: int) -> tuple[Ints, int]:
        """Returns the lengths after truncation, and the width of their batch."""
        longest = int(lengths.max())
        if self.width is None or longest <= self.width:
            return lengths, self.width or longest
        if self.truncate:
            return np.minimum(lengths, self.width), self.width
        row = int((lengths > self.width).argmax())
        raise RowProblem(
            first_row + row,
            f"it has {lengths[row]:,} values, more than pad({self.width}) holds. Raise the length, pass "
            "truncate=True, or name only the sequences to pad with columns=",
        )


class _Responses(_Padding):
    """This column is the labels of chats, of which truncation must leave some."""

    def _padded(self, values: np.ndarray, starts: Ints, first_row: int) -> np.ndarray:
        labels = super()._padded(values, starts, first_row)
        is_emptied = (np.diff(starts) > labels.shape[1]) & (labels == IGNORED_LABEL).all(axis=1)
        if is_emptied.any() and labels.shape[1] > 1:  # one token is not for training, but is how bad rows are found
            reason = f"it has no response to learn within pad({self.width}). Raise the length, or filter such rows out"
            raise RowProblem(first_row + int(is_emptied.argmax()), reason, RowError)
        return labels


@dataclass(eq=False)
class _Mask(_Padding):
    """This column is 1 where the inner column has a value, and 0 where it is padded."""

    follows: str  # the inner column's name

    def _padded(self, values: np.ndarray, starts: Ints, first_row: int) -> np.ndarray:
        lengths, width = self._fitted(np.diff(starts), first_row)
        mask = new_array((len(lengths), width), np.int64)
        np.less(np.arange(width), lengths[:, None], out=mask)
        return mask


def _end_to_end(rows: list[Any], first_row: int) -> tuple[np.ndarray, Ints]:
    """Returns the rows as one array, and where each starts in it."""
    for row, value in enumerate(rows, start=first_row):
        if value is None or value is ABSENT:
            raise RowProblem(row, "it is null, and cannot be padded. Filter such rows out", RowError)
    arrays = as_arrays(rows)
    for row, value in enumerate(rows):
        array = arrays[row] if arrays else as_array(value)
        if array is None or not array.ndim or (arrays and array.shape[1:] != arrays[0].shape[1:]):
            reason = "pad needs arrays that differ in their first dimension only. Leave it out of columns="
            raise RowProblem(first_row + row, reason)
    if arrays is None:
        raise RowProblem(first_row, "no one dtype holds the values of all rows in its batch")
    return np.concatenate(arrays), cumulative(np.array([len(array) for array in arrays]))


# What fills the gaps, in packs too

IGNORED_LABEL = -100
SOURCE_IDS, NO_SOURCE = "source_ids", -1

LOSS_MASKS = ("loss_mask", "label_mask", "completion_mask", "assistant_masks")
"""These are the usual names of columns that are 0 for the tokens that are not to be learnt."""


class Fills:
    """This knows the fill of each column, from a user's `value=`. Its text is part of a state's fingerprint."""

    def __init__(self, stage: Stage, value: FillValue, tokens: str = "input_ids") -> None:
        named = value if isinstance(value, Mapping) else {}
        if isinstance(value, Mapping):
            columns_in(stage, value)
            value = None
        self._default = _checked(0 if value is None else value)
        self._named = {name: _checked(fill) for name, fill in named.items()}
        self._given, self._tokens, self._has_source_ids = dict(self._named), tokens, stage.traits.has_source_ids
        self._tokenizers = stage.traits.tokenizers if value is None and tokens not in named else ()
        if pad_id := _pad_id(self._tokenizers):
            self._named = dict.fromkeys([tokens, *_other_tokens(stage)], pad_id) | self._named
        self._labels = {"labels", *(name for name in stage.traits.tokenized_columns if name.endswith("labels"))}

    def of(self, column: str) -> float:
        if column in self._named:
            return self._named[column]
        if column == SOURCE_IDS and self._has_source_ids:
            return NO_SOURCE
        if column in self._labels:
            return IGNORED_LABEL
        return 0 if column.endswith(("mask", "masks", "type_ids", "position_ids", "segment_ids")) else self._default

    def __str__(self) -> str:
        return self._text(self._named)

    def as_released(self) -> str:
        """Returns the text that version 0.1 gave these fills."""
        pad_id = next(filter(None, (each.released_pad_id for each in self._tokenizers)), None)
        return self._text({**self._given, self._tokens: pad_id} if pad_id else self._given)

    def _text(self, named: Mapping[str, float]) -> str:
        return str(dict(sorted(named.items())) or self._default)


def label_column(columns: Container[str]) -> str | None:
    """Returns the first of these columns that says which tokens to learn, if any does."""
    return next((name for name in ("labels", *LOSS_MASKS) if name in columns), None)


def widened_for(dtype: np.dtype, fill: float) -> np.dtype:
    """Returns the dtype, widened if the fill would not fit: unsigned labels cannot hold -100."""
    if dtype.kind in "fc" or fill in (0, 1):
        return dtype
    if not float(fill).is_integer():
        return np.dtype(np.float64)
    fits = dtype.kind != "b" and np.iinfo(dtype).min <= fill <= np.iinfo(dtype).max
    return dtype if fits else np.dtype(np.int64)


def _pad_id(tokenizers: Iterable["Tokenizer"]) -> int | None:
    ids = {pad_id for each in tokenizers if (pad_id := each.id_for("pad_token")) is not None}
    if len(ids) > 1:
        raise ConfigError(f"The tokenizers in this pipeline pad with {listed(sorted(ids))}. Choose one with value=.")
    return next(iter(ids), None)


def _checked(value: Any) -> float:
    if not isinstance(value, numbers.Real):
        raise ConfigError(f"The value to pad with must be a number, not {value!r}.")
    if isinstance(value, numbers.Integral):
        return check_int("The value to pad with", value, -(2**63), 2**63 - 1)
    return float(value)


# Leaving the lengths unequal


class Ragged(Transformed):
    op = "ragged"

    def __init__(self, input: Stage) -> None:
        super().__init__(input, is_ragged=True, changes_rows=input.traits.changes_rows)

    def read(self, request: Request) -> Table:
        return as_lists(self.input.read(request), self.variable_columns)

    def settings(self) -> dict[str, Any]:
        return {}


def as_lists(table: Table, names: Container[str]) -> Table:
    """Returns the table, with any arrays in the named columns batched as lists."""

    def may_hold_arrays(column: Column) -> bool:
        if isinstance(column, Dense):
            return column.values.ndim > 1
        return isinstance(column, Vectors) or (isinstance(column, Values) and column.stackable)

    return {name: Listed(c) if name in names and may_hold_arrays(c) else c for name, c in table.items()}


class Listed(Batched):
    """This column's batches are lists of arrays. A batch with no arrays in it is formed as usual."""

    def batches(self, bounds: Sequence[int]) -> list[Any]:
        rows = self.inner.rows()
        if isinstance(self.inner, Vectors | Dense):
            return [rows[start:stop] for start, stop in pairwise(bounds)]
        batches = []
        for start, stop in pairwise(bounds):
            arrays = [as_array(row) for row in rows[start:stop]]
            if not any(array is not None and array.ndim for array in arrays):
                batches += self.inner.batches([start, stop])
                continue
            others = Values(rows[start:stop], stackable=False).batches([0, stop - start])[0]
            batches.append([other if a is None else a.copy() for a, other in zip(arrays, others, strict=True)])
        return batches
