"""`Dataset`, the one class that users see. It holds a `Stage`, and each of its methods puts another on top."""

import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from feedline._checks import check_int, one_of, positions_in
from feedline._lazy import cached_property
from feedline.dataset.map import MappedBatches, MappedRows
from feedline.dataset.pad import Padded, Ragged
from feedline.dataset.pipeline import by_row, cut, read_rows, tree_lines
from feedline.dataset.resize import Resized
from feedline.dataset.sample import Buffered, Sampled
from feedline.dataset.scan import loose_batch
from feedline.dataset.select import filter_rows, select
from feedline.dataset.source_ids import WithSourceIds, source_names
from feedline.dataset.split import split
from feedline.dataset.stage import Batch, Request, Stage
from feedline.errors import ConfigError, PositionError, printable
from feedline.order.sampler import Sampler
from feedline.order.shares import as_fraction
from feedline.order.shuffles import ReservoirShuffle, Shuffle, WindowShuffle
from feedline.storage.cache import CacheOption

_ROWS_PER_READ = 256


class Dataset:
    """A dataset is an immutable, lazy, picklable sequence of rows, whose order may differ from epoch to epoch.

    Make one with `fl.open`, `fl.from_arrays`, `fl.from_source` or `fl.range`. Its methods return new datasets.
    `len(ds)` counts the rows of an epoch. `ds[i]` and iterating give those of epoch 0. `print(ds)` shows the stages.

    Examples:
        >>> ds = fl.from_arrays({"word": ["a", "b", "c"]})
        >>> len(ds), ds[-1]
        (3, {'word': 'c'})
    """

    def __init__(self, stage: Stage) -> None:
        self._stage = stage

    @cached_property
    def _last(self) -> Stage:
        """Rows are read through this stage. Further stages go on `_stage`, so that their scans see every row."""
        if not self._stage.traits.excludes:
            return self._stage
        from feedline.dataset.exclude import Excluding  # it costs import time only when it is used

        return Excluding(self._stage)

    @property
    def columns(self) -> list[str]:
        """These are the names of the columns.

        Examples:
            >>> fl.from_arrays({"text": ["Hi"], "label": [1]}).columns
            ['text', 'label']
        """
        return self._last.columns

    @property
    def source_names(self) -> list[str]:
        """These are the names of the sources that `with_source_ids` numbers, such as "web/en" in nested mixtures.

        Examples:
            >>> fl.mix({"code": fl.range(2), "web": fl.range(6)}).source_names
            ['code', 'web']
        """
        return source_names(self._stage)

    def __len__(self) -> int:
        """Counts the rows in an epoch."""
        return self._stage.length

    def __getitem__(self, position: int) -> dict[str, Any]:
        """Returns one row of epoch 0, with values as the format's own reader gives them. After `bucket`, a batch."""
        try:
            index = operator.index(position)
        except TypeError:
            raise ConfigError(
                f"ds[...] takes one integer, not {position!r}. For several rows use ds.take or ds.select."
            ) from None
        if not -len(self) <= index < len(self):
            raise PositionError(f"There is no row {index:,} in a dataset of {len(self):,} rows.")
        request = by_row(self._stage, Request.of(np.array([index % len(self)]), 0))
        return read_rows(self._last, request)[0] if request.members is None else loose_batch(self._last, request)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Yields the rows of epoch 0."""
        if self._stage.traits.is_bucketed:
            yield from map(self.__getitem__, range(len(self)))
            return
        for start in range(0, len(self), _ROWS_PER_READ):
            yield from read_rows(self._last, Request.of(np.arange(start, min(start + _ROWS_PER_READ, len(self))), 0))

    def take(self, positions: Sequence[int] | np.ndarray, epoch: int = 0) -> Batch:
        """Returns the batch at these positions of an epoch.

        Examples:
            >>> fl.range(10).take([7, 2])
            {'id': array([7, 2])}
        """
        wanted, epoch = positions_in(positions, len(self)), check_int("epoch", epoch)
        if not len(wanted):
            return {name: [] for name in self.columns}
        request = by_row(self._stage, Request.of(wanted, epoch))
        return cut(self._last, self._last.read(request), request)[0]

    def shuffle(self, seed: int = 0, window: int | None = None) -> "Dataset":
        """Gives each epoch a new order: a full permutation, or one that mixes `window` blocks at a time.

        Examples:
            >>> ds = fl.range(5).shuffle(seed=0)
            >>> ds.take(range(5), epoch=0)["id"], ds.take(range(5), epoch=1)["id"]
            (array([1, 2, 0, 3, 4]), array([4, 1, 2, 0, 3]))
        """
        return self.sample(Shuffle(seed) if window is None else WindowShuffle(window, seed))

    def sample(self, sampler: Sampler) -> "Dataset":
        """Puts the rows in a sampler's order.

        Examples:
            >>> list(fl.range(10).sample(fl.samplers.Ids([9, 4])))
            [{'id': 9}, {'id': 4}]
        """
        if type(sampler) is ReservoirShuffle:
            return Dataset(Buffered(self._stage, sampler))
        return Dataset(Sampled(self._stage, sampler))

    def select(self, rows: slice | range | Sequence[int] | np.ndarray) -> "Dataset":
        """Keeps the rows of a slice, of a list of positions in the order given, or of a boolean mask.

        Examples:
            >>> list(fl.range(10).select(slice(0, 10, 4)))
            [{'id': 0}, {'id': 4}, {'id': 8}]
        """
        return Dataset(select(self._stage, rows))

    def filter(
        self, fn: Callable[[Batch], Any], columns: Iterable[str] | None = None, *, cache_key: str | None = None
    ) -> "Dataset":
        """Keeps the rows for which `fn`, given a batch of `columns`, returns True.

        It scans those columns when row numbers are first needed, and each kept row then takes 8 bytes. Arrays that
        cannot be stacked reach `fn` as a list. The variables that `fn` refers to keep the values that they have now.

        With a `cache_key`, one process on a node scans, and the result is kept and reused. Change the key whenever `fn`
        changes, or the data of a `from_source` does.

        Examples:
            >>> list(fl.range(10).filter(lambda batch: batch["id"] > 7))
            [{'id': 8}, {'id': 9}]
        """
        return Dataset(filter_rows(self._stage, fn, columns, cache_key))

    def exclude(self, origins: str | os.PathLike[str] | Iterable[Any]) -> "Dataset":
        """Leaves out stored rows, and moves no other. A state ignores this, so it may be added when a run resumes.

        In a pack they become padding. Any other row is replaced, has no labels, and is False in the column `_valid`.

        Args:
            origins: What `rows_at` returns, or any part of it, or a file from `feedline show --out`.

        Examples:
            >>> ds = fl.range(4)
            >>> culprit = fl.Loader(ds, 2).rows_at(step=1)[0]
            >>> ds.exclude(culprit).take(range(4))["_valid"]
            array([ True,  True, False,  True])
        """
        from feedline.dataset.exclude import exclude  # it costs import time only when it is used

        return Dataset(exclude(self._stage, origins))

    def split(self, shares: Mapping[str, float], seed: int = 0) -> dict[str, "Dataset"]:
        """Returns disjoint random parts, from fractions that add up to 1 or row counts that add up to the length.

        Each part takes its share of every block, spread over the block, and keeps the stored order. So the same rows in
        other shards split differently. Repeated rows are refused: split first.

        Examples:
            >>> parts = fl.range(100).split({"train": 0.9, "validation": 0.1})
            >>> len(parts["train"]), len(parts["validation"])
            (90, 10)
        """
        return {name: Dataset(part) for name, part in split(self._stage, shares, seed).items()}

    def repeat(self, times: float) -> "Dataset":
        """Makes epochs of `times` passes, rounded down to whole rows. A part pass goes on in the next epoch.

        Examples:
            >>> [row["id"] for row in fl.range(4).repeat(1.5)]
            [0, 1, 2, 3, 0, 1]
        """
        return self.resize(int(as_fraction("times", times) * len(self)))

    def resize(self, rows: int, redraw: bool = True) -> "Dataset":
        """Makes epochs of `rows` rows, each reading on from the last, or without `redraw` holding the same rows.

        A shuffled input is shuffled anew for each pass. Without `redraw`, an epoch has whole passes and then the first
        rows of the input's epoch 0, which are reordered in each epoch if the input is shuffled. The first rows of a
        window shuffle come from few blocks, so use `split` for a fixed subset of all blocks. Shuffle before you
        lengthen, since a window shuffle of n passes handles n times the blocks.

        Examples:
            >>> fl.range(5).resize(3).take(range(3), epoch=1)
            {'id': array([3, 4, 0])}
        """
        return Dataset(Resized(self._stage, rows, redraw))

    def tokenize(
        self,
        tokenizer: str | os.PathLike[str] | Any,
        column: str | Sequence[str] | None = None,
        *,
        prompt: str | None = None,
        completion: str | None = None,
        chosen: str | None = None,
        rejected: str | None = None,
        chat: bool | str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        responses: Literal["all", "last"] = "all",
        special_tokens: bool = True,
        eos: bool | str | int = False,
        max_length: int | None = None,
        truncate: bool = False,
        prefix: str = "",
    ) -> "Dataset":
        """Replaces a column of text by `input_ids`. A pair adds `token_type_ids`, and a chat adds `labels`.

        The new columns are int64. A stored `attention_mask` or `token_type_ids` is dropped. A row that is null or not
        text is a bad row, which a loader's `on_error="mask"` can mask. Text, and the same rows stored as tokens, give
        the same batches under a full shuffle, and under any shuffle once packed.

        Args:
            tokenizer: One of `tokenizers` or `transformers`, or its folder or name on the Hugging Face Hub.
            column: The text or the messages, or two columns for pairs. By default "text", "messages" or
                "conversations", of which the last two hold chats.
            prompt, completion: Columns of text or messages, in place of `column`. Only the completion gets `labels`. A
                text counts as one message beside messages, or with `chat=True`. An answer may repeat the prompt's
                messages.
            chosen, rejected: The columns of preference pairs, with or without `prompt`. They become `prompt_ids`,
                `chosen_ids` and `rejected_ids`, and `pad` gives each a mask, such as `chosen_attention_mask`. Without
                `prompt`, the prompt is what both answers begin with.
            chat: Whether rows are lists of messages, or else the name or the text of a template for them.
            chat_template_kwargs: Variables for the template. A column of this name overrides them row by row.
            responses: Which of a chat's responses get labels.
            special_tokens: Whether the tokenizer adds its own, such as [CLS]. In a chat the template does that.
            eos: A token to end each row with, unless it ends so already: True for the tokenizer's, or a token or id. In
                a chat it is a label if it follows a whole response, other than a tool call that the next role's token
                would stop.
            max_length, truncate: A row with more tokens is an error, unless `truncate` is set. Special tokens and `eos`
                are counted, and kept. A preference pair counts its prompt and its longer answer.
            prefix: It goes before the new columns' names, as in `query_input_ids`. A second `tokenize` needs one.

        Examples:
            >>> fl.from_arrays({"text": ["Hello there"]}).tokenize("openai-community/gpt2", eos=True)[0]
            {'input_ids': array([15496,   612, 50256])}
        """
        from feedline.dataset.tokenize import Options, tokenize  # it costs import time only when it is used

        parts = {"prompt": prompt, "completion": completion, "chosen": chosen, "rejected": rejected}
        options = Options(chat, chat_template_kwargs, responses, special_tokens, eos, max_length, truncate, prefix)
        return Dataset(tokenize(self._stage, tokenizer, column, parts, options))

    def pack(
        self,
        length: int,
        seed: int = 0,
        *,
        online: bool = False,
        rows: int | None = None,
        lanes: int | None = None,
        method: Literal["best_fit", "concatenate"] = "best_fit",
        max_document_length: int | None = None,
        overlong: Literal["split", "truncate", "drop", "error"] | None = None,
        column: str = "input_ids",
        columns: Iterable[str] | None = None,
        value: float | Mapping[str, float] | None = None,
        cu_seqlens: bool = False,
        pad_to_multiple_of: int | None = None,
        on_error: Literal["raise", "skip"] = "raise",
        max_bad_rows: float = 0.01,
        group_size: int | None = None,
        block_size: int | None = None,
        cache: CacheOption = None,
        cache_key: str | None = None,
    ) -> "Dataset":
        """Packs documents into rows of `length` tokens, with `position_ids` and `segment_ids`. It scans them once.

        Integer columns become int64. Empty documents are in no pack. A stored `attention_mask` is dropped unless
        `columns` names it. Media may be decoded, bytes, arrays of pixels or the names of files. A pack's list of them
        joins its documents' lists without the nulls, and those of a document that is cut go with its first segment.

        Args:
            length: The tokens in a row, up to 2^24.
            seed: It decides which documents meet.
            online: Whether to pack while reading, with no scan. Such packs are shuffled, and new in each pass.
            rows: With `online`, the number of packs in an epoch. Later epochs read on.
            lanes: With `online`, how many files are read side by side. By default 64, or down to 8 for a small corpus.
            method: Keep documents whole, or lay them end to end and cut at each row's end.
            max_document_length: The longest segment, by default `length`.
            overlong: What happens to a longer document. By default it is split, or refused if it has labels.
            column: The one with the tokens.
            columns: The other columns to carry along. By default, those that are per-token or media in the first
                documents. One with a single value for each document, such as an id, gives each pack a list.
            value: What fills the gaps, as in `pad`.
            cu_seqlens: Whether each batch gets the int `max_seqlen`, and the int32 `cu_seqlens`: where each sequence
                starts in the flattened batch, and then rows * length. In a mixture, set it for every source.
            pad_to_multiple_of: Pads each segment to a multiple of this divisor of `length`, for context parallelism.
                That padding has `segment_ids` 0, and is part of its segment in `cu_seqlens`. Positions then count on
                through all padding, so only a new sequence has position 0.
            on_error: Whether a row that cannot be read or tokenized is an error, or is left out and logged.
            max_bad_rows: How many may be left out, as a count or a share. A share always allows 100.
            group_size: How many consecutive documents are packed together, which leaves about one row partly empty. By
                default 8,192, or twice `length` if that is more.
            block_size: About how many packs make a block, for `shuffle(window=...)`. By default they hold 2^25 tokens.
                With `online`, it is how many a lane makes at a time, by default about half a million tokens' worth.
            cache: Where to keep the scan, such as a folder or a bucket for all nodes. By default, the data's cache.
            cache_key: Needed to keep a scan of a `map`, or of data in memory. Change it whenever they change.

        Examples:
            >>> pack = fl.from_arrays({"input_ids": [[5, 6, 7], [8, 9]]}).pack(6)[0]
            >>> pack["input_ids"], pack["segment_ids"]
            (array([5, 6, 7, 8, 9, 0]), array([1, 1, 1, 2, 2, 0]))
        """
        from feedline.dataset.pack.online import PackedOnline  # these cost import time only when they are used
        from feedline.dataset.pack.options import PackOptions, packer_for
        from feedline.dataset.pack.stage import Packed

        packer = packer_for(length, seed, method, max_document_length, overlong, group_size, pad_to_multiple_of)
        options = PackOptions(packer, column, columns, value, cu_seqlens, on_error, max_bad_rows, cache, cache_key)
        if one_of("online", online, (False, True)):
            return Dataset(PackedOnline(self._stage, options, rows, lanes, block_size))
        if rows is not None or lanes is not None:
            raise ConfigError("rows= and lanes= need online=True. Without it, pack counts its rows by a scan.")
        return Dataset(Packed(self._stage, options, block_size))

    def bucket(
        self,
        by: str,
        *,
        rows: int | None = None,
        budget: float | None = None,
        classes: bool | None = None,
        seed: int = 0,
        group_size: int | None = None,
        cache: CacheOption = None,
        cache_key: str | None = None,
    ) -> "Dataset":
        """Makes each position a whole batch of like rows, with new members in each epoch. It scans one column once.

        With `budget`, a few batches are made a little smaller, so that their number divides by the usual step sizes.
        With `rows`, one batch may be short, or one for each class.

        `ds[i]` is a batch, but `rows_at` lists rows and `on_error="mask"` masks single rows. An `EvalLoader` fills its
        last step with whole batches, in which `_valid` is False. What takes single rows, such as `fl.write`, refuses
        the dataset.

        Args:
            by: A column of sequences, which count by their lengths, or of numbers, or of classes.
            rows: How many rows make a batch, or with `budget` how many at most.
            budget: The most that a batch's number of rows times its largest length or number may come to.
            classes: Whether only equal values may share a batch. By default that holds for text and booleans, and with
                `rows` alone for numbers that take at most 100 values, if the average one fills a batch. With False,
                text counts by its characters.
            group_size: At most about how many consecutive rows are sorted together. They make one block.
            cache, cache_key: Where and whether to keep the scan, as in `pack`.

        Examples:
            >>> ds = fl.from_arrays({"input_ids": [[1] * length for length in (2, 8, 2, 7, 1, 2)]})
            >>> [batch["input_ids"].shape for batch in fl.Loader(ds.bucket("input_ids", budget=16).pad(), 1)]
            [(2, 8), (2, 2), (2, 2)]
        """
        from feedline.dataset.bucket import Bucketed, options_for  # it costs import time only when it is used

        options = options_for(by, rows, budget, classes, seed, group_size, cache, cache_key)
        return Dataset(Bucketed(self._stage, options))

    def with_source_ids(self) -> "Dataset":
        """Adds `source_ids`: the index in `source_names` of each row's source. A state ignores this stage.

        Packs get one for each token, which is -1 in padding.

        Call it after the last `mix`. A `concat` within a mixture is one source. Any other `concat` keeps its inputs
        apart, even within one pack.

        Examples:
            >>> fl.mix({"code": fl.range(2), "web": fl.range(4)}).with_source_ids().take(range(6))["source_ids"]
            array([1, 1, 0, 1, 1, 0])
        """
        return Dataset(WithSourceIds(self._stage))

    def pad(
        self,
        length: int | None = None,
        *,
        value: float | Mapping[str, float] | None = None,
        columns: Iterable[str] | None = None,
        truncate: bool = False,
    ) -> "Dataset":
        """Pads sequences on the right, to `length` or each batch's longest. It adds `attention_mask`, but not to packs.

        `value` fills the gaps, except in `labels` (-100) and in masks (0); a dict sets it by column.
        By default it is the tokenizer's pad id, or else 0. A sequence longer than `length` is an error, unless
        `truncate` is set.

        Masks are the columns whose names end in "mask" or "masks". Those that end in "type_ids", "position_ids" or
        "segment_ids" are filled with 0 too. A dtype that cannot hold its fill is widened.

        By default it pads every column of one-dimensional arrays whose length can vary or, if there is none, those of
        fixed length. After a `map`, it takes every one-dimensional array for a sequence. Name `columns` to leave out an
        embedding, or to pad the first axis of larger arrays. Also name a column of Python lists of numbers if its first
        1,024 rows are empty, since `pad` looks no further to learn what it holds. That look may call an earlier `map`
        on those rows, once.

        The int64 `attention_mask` follows the model's input. That is `input_ids`, `input_values` or `input_features`,
        or else `audio`, `waveform` or the first padded column that is not a label. If that input is not padded there is
        no mask, so each column can have a `pad` of its own. A stored `attention_mask` is padded instead.

        Examples:
            >>> batch = fl.from_arrays({"input_ids": [[5, 6, 7], [8]]}).pad().take([0, 1])
            >>> batch["input_ids"].tolist(), batch["attention_mask"].tolist()
            ([[5, 6, 7], [8, 0, 0]], [[1, 1, 1], [1, 0, 0]])
        """
        return Dataset(Padded(self._stage, length, value, columns, truncate))

    def ragged(self) -> "Dataset":
        """Batches arrays of variable shape as a list of arrays, one for each row.

        Examples:
            >>> fl.from_arrays({"x": [np.arange(3), np.arange(1)]}).ragged().take([0, 1])
            {'x': [array([0, 1, 2]), array([0])]}
        """
        return Dataset(Ragged(self._stage))

    def map(self, fn: Callable[..., Mapping[str, Any]], seed: int | None = None, *, threads: int = 1) -> "Dataset":
        """Replaces each row by `fn(row)`, or with a seed by `fn(row, rng)`.

        The NumPy generator depends on the seed, the epoch and the row's final position, and two maps with one seed draw
        different numbers. Before `pack` or a `ReservoirShuffle`, the position is the row's own.

        `threads=8` declares `fn` safe for threads, and calls it on that many. It pays if `fn` releases the GIL.

        `ds.columns`, and stages that check column names, call `fn` on the first row. Otherwise a loader calls it only
        for rows that are still to come, once for each. `pad()` without a length leaves single rows as they are, so call
        it after `map`.

        Examples:
            >>> fl.range(4).map(lambda row: {"square": row["id"] ** 2})[3]
            {'square': 9}
        """
        return Dataset(MappedRows(self._stage, fn, seed, threads))

    def map_batches(self, fn: Callable[..., Mapping[str, Any]], seed: int | None = None) -> "Dataset":
        """Replaces each batch by `fn(batch)`, or with a seed by `fn(batch, keys)`, with a uint64 key for each row.

        Before a `mix`, `fn` gets its source's rows of each batch. After `ragged()` it gets lists of arrays, and an
        array that it returns stays an array, so it can do its own padding. A last `map_batches` may add values that
        describe the whole batch. A `cu_seqlens` or `max_seqlen` that is returned unchanged goes on describing the final
        batch, even after a mix.

        To find a bad row, `fn` is called again on parts of its batch.

        Examples:
            >>> fl.range(4).map_batches(lambda batch: {"square": batch["id"] ** 2}).take([2, 3])
            {'square': array([4, 9])}
        """
        return Dataset(MappedBatches(self._stage, fn, seed))

    def __repr__(self) -> str:
        return "\n".join(map(printable, [*tree_lines(self._stage), f"columns: {', '.join(map(str, self.columns))}"]))


def stage_of(dataset: Dataset) -> Stage:
    """Returns the last stage of a dataset's pipeline, through which the rest of feedline reads it."""
    return dataset._last


def input_of(dataset: Dataset) -> Stage:
    """Returns the stage on which to put further stages. Excluded rows are still in it."""
    return dataset._stage
