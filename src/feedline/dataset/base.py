"""The one dataset class that users see. Views import it, so its methods import them when called."""

import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from feedline._checks import check_int, positions_in
from feedline.dataset.request import Batch, Request
from feedline.dataset.stage import Stage
from feedline.dataset.tree import tree_lines
from feedline.errors import ConfigError, PositionError
from feedline.order.sampler import Sampler
from feedline.order.shares import as_fraction
from feedline.order.shuffles import ReservoirShuffle, Shuffle, WindowShuffle
from feedline.storage.cache import CacheOption

_ROWS_PER_READ = 256


class Dataset(Stage):
    """An immutable, lazy, picklable sequence of rows, whose order may differ from epoch to epoch."""

    def __getitem__(self, position: int) -> dict[str, Any]:
        """One row of epoch 0, with values as the format's own reader gives them."""
        try:
            index = operator.index(position)
        except TypeError:
            raise ConfigError(
                f"ds[...] takes one integer, not {position!r}. For several rows use ds.take or ds.select."
            ) from None
        if not -len(self) <= index < len(self):
            raise PositionError(f"There is no row {index:,} in a dataset of {len(self):,} rows.")
        return self._rows(Request.of(np.array([index % len(self)]), 0))[0]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """The rows of epoch 0."""
        for start in range(0, len(self), _ROWS_PER_READ):
            yield from self._rows(Request.of(np.arange(start, min(start + _ROWS_PER_READ, len(self))), 0))

    def take(self, positions: Sequence[int] | np.ndarray, epoch: int = 0) -> Batch:
        """The batch at these positions of an epoch."""
        wanted, epoch = positions_in(positions, len(self)), check_int("epoch", epoch)
        if not len(wanted):
            return {name: [] for name in self.columns}
        request = Request.of(wanted, epoch)
        return self._cut(self._read(request), request)[0]

    def shuffle(self, seed: int = 0, window: int | None = None) -> "Dataset":
        """A new order in each epoch: a full permutation, or with `window` blocks in play at a time."""
        return self.sample(Shuffle(seed) if window is None else WindowShuffle(window, seed))

    def sample(self, sampler: Sampler) -> "Dataset":
        """The rows in a sampler's order."""
        from feedline.dataset.buffered import Buffered
        from feedline.dataset.sampled import Sampled

        return Buffered(self, sampler) if type(sampler) is ReservoirShuffle else Sampled(self, sampler)

    def select(self, rows: slice | range | Sequence[int] | np.ndarray) -> "Dataset":
        """The rows of a slice, of a list of positions in the order given, or of a boolean mask."""
        from feedline.dataset.selected import select

        return select(self, rows)

    def filter(
        self, fn: Callable[[Batch], Any], columns: Iterable[str] | None = None, *, cache_key: str | None = None
    ) -> "Dataset":
        """The rows for which `fn`, given a batch of `columns`, returns True. It scans those columns now.

        With a `cache_key`, the result is kept and reused. Change the key whenever `fn` changes.
        """
        from feedline.dataset.selected import filter_rows

        return filter_rows(self, fn, columns, cache_key)

    def split(self, shares: Mapping[str, float], seed: int = 0) -> dict[str, "Dataset"]:
        """Disjoint random parts, from fractions that add up to 1 or row counts that add up to the length."""
        from feedline.dataset.split import split

        return split(self, shares, seed)

    def repeat(self, times: float) -> "Dataset":
        """Epochs of `times` passes, rounded down to whole rows. A part pass goes on in the next epoch."""
        return self.resize(int(as_fraction("times", times) * len(self)))

    def resize(self, rows: int, redraw: bool = True) -> "Dataset":
        """Epochs of `rows` rows, each reading on from the last, or without `redraw` holding the same rows."""
        from feedline.dataset.resized import Resized

        return Resized(self, rows, redraw)

    def tokenize(
        self,
        tokenizer: str | os.PathLike[str] | Any,
        column: str | Sequence[str] | None = None,
        *,
        chat: bool | str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        special_tokens: bool = True,
        eos: bool | str | int = False,
        max_length: int | None = None,
        truncate: bool = False,
    ) -> "Dataset":
        """Replaces a column of text by `input_ids`. A pair adds `token_type_ids`, and a chat adds `labels`.

        Args:
            tokenizer: One of `tokenizers` or `transformers`, or its folder or name on the Hugging Face Hub.
            column: The text or the messages, or two columns for pairs. By default "text", "messages" or
                "conversations", of which the last two hold chats.
            chat: Whether rows are lists of messages, or else the name or the text of a template for them.
            chat_template_kwargs: Variables for the template. A column of this name overrides them row by row.
            special_tokens: Whether the tokenizer adds its own, such as [CLS]. In a chat the template does that.
            eos: A token to end each row with: True for the tokenizer's, or a token or id.
            max_length: A row with more tokens is an error, unless `truncate` is set.
        """
        from feedline.dataset.text.tokenized import tokenize

        return tokenize(self, tokenizer, column, chat, chat_template_kwargs, special_tokens, eos, max_length, truncate)

    def pack(
        self,
        length: int,
        seed: int = 0,
        *,
        method: Literal["best_fit", "concatenate"] = "best_fit",
        max_document_length: int | None = None,
        overlong: Literal["split", "truncate", "drop", "error"] | None = None,
        column: str = "input_ids",
        columns: Iterable[str] | None = None,
        value: float | Mapping[str, float] | None = None,
        cu_seqlens: bool = False,
        group_size: int | None = None,
        block_size: int | None = None,
        cache: CacheOption = None,
        cache_key: str | None = None,
    ) -> "Dataset":
        """Rows of `length` tokens, as `input_ids`, `position_ids` and `segment_ids`. It scans the lengths now, once.

        Args:
            method: Keep documents whole, or lay them end to end and cut at each row's end.
            max_document_length: The longest segment, by default `length`.
            overlong: What happens to a longer document. By default it is split, or refused if it has labels.
            column: The one with the tokens.
            columns: The other per-token columns to carry along. By default, all. Per-row ones are dropped.
            value: What fills the gaps, as in `pad`.
            cu_seqlens: Whether each batch gets `cu_seqlens` and `max_seqlen`.
            group_size: How many consecutive documents are packed together.
            block_size: About how many packs make a block, for `shuffle(window=...)`.
            cache: Where to keep the scan, such as a folder that all nodes share. By default, the data's cache.
            cache_key: Needed to keep a scan of a `map`, or of data in memory. Change it whenever they change.
        """
        from feedline.dataset.packing.packed import Packed, packer_for

        packer = packer_for(length, seed, method, max_document_length, overlong, group_size)
        return Packed(self, packer, column, columns, value, cu_seqlens, block_size, cache, cache_key)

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
        """
        from feedline.dataset.pad import Padded

        return Padded(self, length, value, columns, truncate)

    def ragged(self) -> "Dataset":
        """Batches arrays of variable shape as a list of arrays, one for each row."""
        from feedline.dataset.ragged import Ragged

        return Ragged(self)

    def map(self, fn: Callable[..., Mapping[str, Any]], seed: int | None = None) -> "Dataset":
        """Replaces each row by `fn(row)`, or with a seed by `fn(row, rng)`.

        The NumPy generator depends on the seed, the epoch and the row's final position, and on nothing else.
        """
        from feedline.dataset.mapped import MappedRows

        return MappedRows(self, fn, seed)

    def map_batches(self, fn: Callable[..., Mapping[str, Any]], seed: int | None = None) -> "Dataset":
        """Replaces each batch by `fn(batch)`, or with a seed by `fn(batch, keys)`, with a uint64 key for each row."""
        from feedline.dataset.mapped import MappedBatches

        return MappedBatches(self, fn, seed)

    def __repr__(self) -> str:
        return "\n".join([*tree_lines(self, ""), f"columns: {', '.join(map(str, self.columns))}"])

    def _by_block(self) -> "Dataset":
        """The same rows with those of each block together, for a stage that will reorder them anyway.

        It differs from the dataset itself only after a `select` of rows that are out of order.
        """
        return self
