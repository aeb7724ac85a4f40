"""From a block's `dataset` to shuffled, labelled rows of `max_seq_len`. These rules shape the order, and are frozen."""

from fractions import Fraction
from typing import Any

import numpy as np

from feedline._checks import listed
from feedline.config.modernbert.batches import Labels
from feedline.config.modernbert.block import Data, Keywords, parse_streams
from feedline.config.place import Place
from feedline.config.streaming import bytes_in, check_weights, open_arguments, rows_in, weigh, window_for
from feedline.dataset import opening
from feedline.dataset.base import Dataset
from feedline.dataset.labels import MaskedLM
from feedline.dataset.mixture import mix
from feedline.dataset.packing.packed import Packed
from feedline.dataset.pad import Padded
from feedline.dataset.request import Request
from feedline.dataset.text.tokenizer import own_copy
from feedline.dataset.views import Transformed
from feedline.errors import ConfigError, DataError, RowError
from feedline.formats.columns import Column, RowProblem, Table, Values, Vectors
from feedline.formats.source import Shape
from feedline.order.keys import derive_key
from feedline.storage.cache import find_cache

_TOKENS, _TEXT = "input_ids", "text"
_BESIDE_TOKENS = ("attention_mask", "token_type_ids")


class TextData:
    """Making one checks the keys and loads the tokenizer. Only `open` touches the data."""

    def __init__(self, data: Data, packs: bool, keywords: Keywords, place: Place) -> None:
        self._data, self._packs, self._place = data, packs, place
        self._streams = parse_streams(data, place)
        streams, limit = list(self._streams.values()), keywords.cache_limit or _cache_limit(data.cache_limit)
        with place.blamed():
            self._epoch_size = rows_in("epoch_size", data.epoch_size or 0)
            check_weights(streams, self._epoch_size)
            self.sources = open_arguments(
                streams, keywords.cache, limit, keywords.storage_options, keywords.allow_pickle
            )
            for source in self.sources:
                find_cache(source["cache"], limit)  # to check them
        self.tokenizer = data.tokenizer_name if keywords.tokenizer is None else keywords.tokenizer
        self.labels = _labels(data, self.tokenizer, place)

    def open(self) -> Dataset:
        with self._place.blamed():
            stored = [opening.open(**source) for source in self.sources]
            has_types = all({_TOKENS, "token_type_ids"} <= set(ds.columns) for ds in stored)
            streams = [self._rows(ds, has_types) for ds in stored]
            return self._ordered(streams).map_batches(self.labels, self._data.shuffle_seed)

    def _ordered(self, streams: list[Dataset]) -> Dataset:
        seed, names = self._data.shuffle_seed, list(self._streams)
        weights, size = weigh(list(self._streams.values()), [len(ds) for ds in streams], self._epoch_size)
        if len(streams) == 1:
            ds = self._shuffled(streams[0], seed)
            return ds if size == len(ds) else ds.resize(size)
        pairs = zip(names, streams, strict=True)
        shuffled = {name: self._shuffled(ds, derive_key(f"stream {name}", seed)) for name, ds in pairs}
        return mix(shuffled, dict(zip(names, weights, strict=True)), epoch_size=size, seed=seed)

    def _shuffled(self, ds: Dataset, seed: int) -> Dataset:
        """The window is Streaming's whether or not the block streams, so that both give the same batches."""
        data = self._data
        return ds.shuffle(seed, window_for(data.shuffle_algo, data.num_canonical_nodes)) if data.shuffle else ds

    def _rows(self, stored: Dataset, has_types: bool) -> Dataset:
        """One stream as padded rows or as packs. `has_types` says whether every stream has `token_type_ids`."""
        length, pad_id = self._data.max_seq_len, self.labels.pad_id
        if not len(stored):
            raise DataError(f"{stored._name()} has no rows.")
        ds: Dataset
        if token_column(stored) == _TEXT:
            ds = ModelColumns(stored, [_TEXT]).tokenize(self.tokenizer, max_length=length, truncate=True)
        else:
            others = _BESIDE_TOKENS if has_types else ("attention_mask",)
            kept = [] if self._packs else [name for name in others if name in stored.columns]
            ds = ModelColumns(stored, [_TOKENS, *kept])
        if not self._packs:
            return ds.pad(length, value={_TOKENS: pad_id}, columns=ds.columns, truncate=True)
        packs = ds.pack(length, self._data.shuffle_seed, overlong="truncate", value=pad_id)
        if not len(packs):
            raise DataError(f"{stored._name()} has no tokens.")
        return packs


def _cache_limit(given: int | str | None) -> int | str | None:
    """To Streaming, '200gb' is 200 GiB. A size that it does not know, such as '200GiB', is left to `fl.open`."""
    try:
        return bytes_in("cache_limit", given or 0) or None
    except ConfigError:
        return given


def _labels(data: Data, tokenizer: Any, place: Place) -> Labels:
    if tokenizer is None:
        raise place.error("it lacks 'tokenizer_name', and no tokenizer was passed beside it.")
    with place.blamed():
        own = own_copy(tokenizer)
    if (pad_id := own.id_for("pad_token")) is None:
        raise place.error("the tokenizer has no pad token. Give it one, and pass it as tokenizer=.")
    masking = None
    if data.mlm_probability is not None:
        if (mask_id := own.id_for("mask_token")) is None:
            raise (place / "mlm_probability").error("the tokenizer has no mask token.")
        size, special = own.size_and_special_ids()
        masking = MaskedLM(None, data.mlm_probability, mask_id=mask_id, vocab_size=size, special_ids=special)
    return Labels(masking, pad_id, data.eos_token_id, data.bos_token_id)


class ModelColumns(Transformed):
    """The columns that the model reads. As in ModernBERT, tokens and masks that are stored as bytes are int64."""

    def __init__(self, parent: Dataset, columns: list[str]) -> None:
        super().__init__(parent)
        self._columns = columns

    @property
    def columns(self) -> list[str]:
        return list(self._columns)

    def _shapes(self) -> set[Shape]:
        return {(name, None) for name in self._columns if name != _TEXT}

    def _read(self, request: Request) -> Table:
        table = dict(self._parent._read(request.only(request.columns or self._columns)))
        for name in table.keys() & (_TOKENS, *_BESIDE_TOKENS):
            try:
                table[name] = _as_numbers(table[name])
            except RowProblem as problem:
                raise self._explained(problem, name, request) from None
        return table

    def _settings(self) -> dict[str, Any]:
        return {"op": "columns", "names": ",".join(self._columns)}


def token_column(stored: Dataset) -> str:
    """The column that a row's tokens come from."""
    if found := [name for name in (_TOKENS, _TEXT) if name in stored.columns]:
        return found[0]
    raise DataError(f"{stored._name()} needs a column 'input_ids' or 'text', but has {listed(stored.columns)}.")


def tokens_per_row(ds: Dataset) -> Fraction:
    """The mean, without padding if the rows are packs."""
    if packed := [stage for stage in ds._stages() if isinstance(stage, Packed)]:
        return Fraction(sum(stage._summary.tokens for stage in packed), sum(map(len, packed)))
    return Fraction(next(stage._width or 1 for stage in ds._stages() if isinstance(stage, Padded)))


def _as_numbers(column: Column) -> Column:
    if not isinstance(column, Values) or set(map(type, column.values)) != {bytes}:
        return column
    sizes = np.fromiter(map(len, column.values), np.int64, len(column.values))
    if len(odd := np.flatnonzero(sizes % 8)):
        raise RowProblem(int(odd[0]), f"its {sizes[odd[0]]:,} bytes are no whole number of int64", RowError)
    return Vectors(np.frombuffer(bytearray().join(column.values), np.int64), sizes // 8)
