"""From a ModernBERT block to a loader of the batches that its trainer takes.

The streams are tokenized, padded or packed to `max_seq_len`, shuffled, mixed and labelled. These rules shape the order
of the data, and are frozen with it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from feedline._checks import listed
from feedline.compat.modernbert.block import BatchSizes, DatasetBlock, Keywords, batch_sizes, parse_block, parse_streams
from feedline.compat.streams import StreamSet, bytes_in, window_for
from feedline.config.arguments import checked, parameters_of
from feedline.config.document import KEYWORDS, Place
from feedline.config.pipeline import Pipeline
from feedline.dataset.dataset import Dataset, stage_of
from feedline.dataset.labels import MaskedLM
from feedline.dataset.map import ReadyMade
from feedline.dataset.opening import mix
from feedline.dataset.pad import IGNORED_LABEL
from feedline.dataset.pipeline import explained, name_of
from feedline.dataset.stage import VALID, Batch, Request, Stage, Transformed
from feedline.dataset.tokenizers.tokenizer import own_copy
from feedline.errors import ConfigError, DataError, RowError
from feedline.formats.columns import Column, RowProblem, Table, Values, Vectors
from feedline.formats.source import Shape
from feedline.loader.loader import EvalLoader, Internals, Loader
from feedline.loader.ranks import find_coordinates, mesh_coordinates
from feedline.native import Words
from feedline.order.keys import derive_key
from feedline.order.steps import EvenTailSharding

_FOR_LOADER = ("rank", "world_size", "mesh", "data_axes", "output", "device", "prefetch", "locality", "workers")

_TOKENS, _TEXT = "input_ids", "text"
_BESIDE_TOKENS = ("attention_mask", "token_type_ids")


def parse_modernbert(document: dict[Any, Any], place: Place, keywords: Mapping[str, Any], name: str | None) -> Pipeline:
    """Checks a block and the keywords beside it. `name` is the block's key in its config, if that is known."""
    given = {key: value for key, value in keywords.items() if value is not None}
    block, data = parse_block(document, place)
    for_loader = {key: each for key, each in parameters_of(Loader).items() if key in _FOR_LOADER}
    given = checked(parameters_of(Keywords) | for_loader, given, KEYWORDS)
    options: dict[str, Any] = {"output": "torch"}
    options |= {key: given.pop(key) for key in _FOR_LOADER if key in given}
    own = Keywords(**given)
    is_eval = is_for_evaluation(name) if own.eval is None else own.eval
    if is_eval and block.batch_size_warmup_tokens:
        raise (place / "batch_size_warmup_tokens").error("an evaluation has no warm-up. Leave it out.")
    if not is_eval:
        options["last"] = "drop" if block.drop_last else "pad"
    text = _TextData(data, block.sequence_packing, own, place / "dataset")
    with place.blamed():
        sizes = batch_sizes(block, own, _world_size(options))
    form = _BatchForm(sizes.microbatch if sizes and block.sequence_packing else None, text.labels.pad_id)
    options |= {"sizes": sizes, "form": form}
    return _TextPipeline(
        text.open, text.streams.sources, EvalLoader if is_eval else Loader, options, text.tokenizer, place
    )


def key_of(config: Any) -> str | None:
    """Returns the key under which an OmegaConf node stands in its parent."""
    key = config._key() if hasattr(type(config), "_key") else None
    return key if isinstance(key, str) else None


def is_for_evaluation(name: str | None) -> bool:
    return name is not None and name.startswith(("eval", "val", "test"))


def token_column(stored: Dataset) -> str:
    """Returns the column that a row's tokens come from."""
    if found := [name for name in (_TOKENS, _TEXT) if name in stored.columns]:
        return found[0]
    raise DataError(
        f"{name_of(stage_of(stored))} needs a column 'input_ids' or 'text', but has {listed(stored.columns)}."
    )


def _world_size(options: Mapping[str, Any]) -> int:
    placed = mesh_coordinates(options.get("mesh"), options.get("data_axes"))
    return (placed or find_coordinates(options.get("rank"), options.get("world_size"))).world_size


class _TextPipeline(Pipeline):
    """This pipeline's options hold `sizes` and `form` beside the loader's own. The commands leave both out."""

    def check_sizes(self) -> None:
        if "sizes" not in self.options:
            super().check_sizes()
        elif self.options["sizes"] is None:
            raise KEYWORDS.error("ModernBERT's block has no batch size. Pass device_batch_size or global_batch_size.")

    def loader(self, ds: Dataset) -> Loader | EvalLoader:
        options = dict(self.options)
        sizes: BatchSizes | None = options.pop("sizes", None)
        form: _BatchForm | None = options.pop("form", None)
        if sizes:
            options["global_batch_size"] = sizes.schedule(_tokens_per_row(ds))
        with self.place.blamed():
            loader = self.kind(ds, **options)
        if form:  # it is no stage of the dataset, since it changes a batch's number of rows
            Internals(loader).customize(form, EvenTailSharding)
        return loader


class _TextData:
    """This is the data of a block. Making one checks the keys and loads the tokenizer; only `open` touches the data."""

    def __init__(self, data: DatasetBlock, packs: bool, keywords: Keywords, place: Place) -> None:
        self._data, self._packs, self._place = data, packs, place
        by_name = parse_streams(data, place)
        self._names = list(by_name)
        with place.blamed():
            self.streams = StreamSet(
                list(by_name.values()),
                epoch_size=data.epoch_size,
                cache=keywords.cache,
                cache_limit=keywords.cache_limit or _cache_limit(data.cache_limit),
                offline=keywords.offline,
                storage_options=keywords.storage_options,
                allow_pickle=keywords.allow_pickle,
            )
        self.tokenizer = data.tokenizer_name if keywords.tokenizer is None else keywords.tokenizer
        self.labels = _labels(data, self.tokenizer, place)

    def open(self) -> Dataset:
        with self._place.blamed():
            stored = self.streams.open()
            has_types = all({_TOKENS, "token_type_ids"} <= set(ds.columns) for ds in stored)
            streams = [self._rows(ds, has_types) for ds in stored]
            return self._ordered(streams).map_batches(self.labels, self._data.shuffle_seed)

    def _ordered(self, streams: list[Dataset]) -> Dataset:
        seed, names = self._data.shuffle_seed, self._names
        weights, size = self.streams.weigh([len(ds) for ds in streams])
        if len(streams) == 1:
            ds = self._shuffled(streams[0], seed)
            return ds if size == len(ds) else ds.resize(size)
        pairs = zip(names, streams, strict=True)
        shuffled = {name: self._shuffled(ds, derive_key(f"stream {name}", seed)) for name, ds in pairs}
        return mix(shuffled, dict(zip(names, weights, strict=True)), epoch_size=size, seed=seed)

    def _shuffled(self, ds: Dataset, seed: int) -> Dataset:
        """Shuffles a stream with Streaming's window whether or not the block streams, so both give the same batches."""
        data = self._data
        return ds.shuffle(seed, window_for(data.shuffle_algo, data.num_canonical_nodes)) if data.shuffle else ds

    def _rows(self, stored: Dataset, has_types: bool) -> Dataset:
        """Returns one stream as padded rows or as packs. `has_types` says whether every stream has `token_type_ids`."""
        length, pad_id = self._data.max_seq_len, self.labels.pad_id
        if token_column(stored) == _TEXT:
            ds = Dataset(ModelColumns(stage_of(stored), [_TEXT])).tokenize(
                self.tokenizer, max_length=length, truncate=True
            )
        else:
            others = _BESIDE_TOKENS if has_types else ("attention_mask",)
            kept = [] if self._packs else [name for name in others if name in stored.columns]
            ds = Dataset(ModelColumns(stage_of(stored), [_TOKENS, *kept]))
        if not self._packs:
            return ds.pad(length, value={_TOKENS: pad_id}, columns=ds.columns, truncate=True)
        packs = ds.pack(length, self._data.shuffle_seed, overlong="truncate", value=pad_id)
        if not len(packs):
            raise DataError(f"{name_of(stage_of(stored))} has no tokens.")
        return packs


def _cache_limit(given: int | str | None) -> int | str | None:
    """Reads a size as Streaming does, to which '200gb' is 200 GiB.

    Any other, such as '200GiB', is left to `fl.open`.
    """
    try:
        return bytes_in("cache_limit", given or 0) or None
    except ConfigError:
        return given


def _tokens_per_row(ds: Dataset) -> Fraction:
    """Returns the mean number of tokens in a row, without padding if the rows are packs."""
    if packed := (traits := stage_of(ds).traits).packs:
        return Fraction(sum(packs.tokens for packs in packed), sum(packs.rows for packs in packed))
    return Fraction(traits.pad_lengths[0] or 1)


# The columns and batches that the model takes


class ModelColumns(Transformed):
    """This stage keeps the columns that the model reads.

    As in ModernBERT, tokens and masks that are stored as bytes are int64.
    """

    op = "columns"

    def __init__(self, input: Stage, columns: list[str]) -> None:
        super().__init__(input)
        self._columns = columns

    @property
    def columns(self) -> list[str]:
        return list(self._columns)

    def shapes(self) -> set[Shape]:
        return {(name, None) for name in self._columns if name != _TEXT}

    def read(self, request: Request) -> Table:
        table = dict(self.input.read(request.only(request.columns or self._columns)))
        for name in table.keys() & (_TOKENS, *_BESIDE_TOKENS):
            try:
                table[name] = _as_numbers(table[name])
            except RowProblem as problem:
                raise explained(self, problem, name, request) from None
        return table

    def settings(self) -> dict[str, Any]:
        return {"names": ",".join(self._columns)}


def _as_numbers(column: Column) -> Column:
    if not isinstance(column, Values) or set(map(type, column.values)) != {bytes}:
        return column
    sizes = np.fromiter(map(len, column.values), np.int64, len(column.values))
    if len(odd := np.flatnonzero(sizes % 8)):
        raise RowProblem(int(odd[0]), f"its {sizes[odd[0]]:,} bytes are no whole number of int64", RowError)
    return Vectors(np.frombuffer(bytearray().join(column.values), np.int64), sizes // 8)


@dataclass(frozen=True)
class Labels(ReadyMade):
    """Adds `labels`, and the columns that depend on the tokens as they are before masking."""

    masking: MaskedLM | None
    pad_id: int
    eos_id: int | None
    bos_id: int | None

    def __call__(self, batch: Batch, keys: Words) -> Batch:
        # Filler gets labels too: it is all that its rank has, and a loss over no labels is NaN.
        batch = {name: np.asarray(values, np.int64) for name, values in batch.items() if name != VALID}
        tokens = batch["input_ids"]
        if "segment_ids" in batch:
            batch["attention_mask"] = (tokens != self.pad_id).astype(np.int64)
        elif self.bos_id is not None:
            batch["sequence_id"] = np.cumsum(tokens == self.bos_id, axis=1)
        elif self.eos_id is not None:
            is_end = tokens == self.eos_id
            batch["sequence_id"] = np.cumsum(is_end, axis=1) - is_end
        if self.masking:
            return self.masking(batch, keys)
        is_real = (batch["attention_mask"] != 0) & (tokens != self.pad_id)
        return {**batch, "labels": np.where(is_real, tokens, IGNORED_LABEL)}


def _labels(data: DatasetBlock, tokenizer: Any, place: Place) -> Labels:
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


@dataclass(frozen=True)
class _BatchForm:
    """Lays each `microbatch` packs end to end, and leaves no column that the model would not know."""

    microbatch: int | None  # None without packing
    pad_id: int

    def __call__(self, batch: Batch) -> Batch:
        batch.pop(VALID, None)
        return self._joined(batch, self.microbatch) if self.microbatch else batch

    def _joined(self, batch: Batch, microbatch: int) -> Batch:
        """Lays each micro-batch of packs out as one row.

        Their padding moves to its end, where it is one more sequence.
        """
        is_real = batch["segment_ids"] != 0
        packs, length = is_real.shape
        width = microbatch * length
        counts = np.add.reduceat(is_real.sum(axis=1), np.arange(0, packs, microbatch))  # of each row's real tokens
        targets = np.arange(width) < counts[:, None]
        fills = {"input_ids": self.pad_id, "labels": IGNORED_LABEL, "attention_mask": 0, "position_ids": 1}
        joined: Batch = {}
        for name, fill in fills.items():
            joined[name] = np.full(targets.shape, fill, np.int64)
            joined[name][targets] = batch[name][is_real]
        is_start = joined.pop("position_ids") == 0
        bounds = [
            np.append(np.flatnonzero(row), [count, width] if count < width else [width]).astype(np.int32)
            for row, count in zip(is_start, counts.tolist(), strict=True)
        ]
        return {**joined, "cu_seqlens": bounds, "max_seqlen": [int(np.diff(row).max()) for row in bounds]}
