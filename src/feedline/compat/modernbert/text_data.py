"""What ModernBERT's trainer imports from its `text_data` module."""

import operator
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from feedline._checks import check_int, positions_in
from feedline.compat.composer import ComposerDataLoader
from feedline.compat.modernbert.pipeline import ModelColumns, is_for_evaluation, key_of, parse_modernbert, token_column
from feedline.config.document import load
from feedline.dataset import opening
from feedline.dataset.dataset import stage_of
from feedline.dataset.pipeline import name_of, read_rows
from feedline.dataset.stage import Request
from feedline.errors import ConfigError
from feedline.loader.loader import EvalLoader


def build_text_dataloader(
    cfg: Mapping[str, Any],
    tokenizer: Any,
    device_batch_size: int,
    device_microbatch_size: int | str | None = None,
    **keywords: Any,
) -> ComposerDataLoader | EvalLoader:
    """Returns a `train_loader` whose position Composer saves, or an `eval_loader` whose passes are all alike.

    An OmegaConf node is for evaluation if its key begins with "eval", "val" or "test". A block with no key is, if it is
    not shuffled and has no `device_microbatch_size`. The keyword `eval` settles the question.

    Without `mlm_probability`, `labels` are the tokens. `eos_token_id` or `bos_token_id` adds `sequence_id`, in place of
    which packed batches have `cu_seqlens`. Tokens that are stored as bytes are read as int64. In a warm-up, a pack
    counts as the mean pack's tokens, and any other row as `max_seq_len`.

    `fl.from_config` takes the same arguments beside such a block, as keywords.

    Args:
        tokenizer: An object or a name. By default, the block's `tokenizer_name`.
        device_batch_size: Rows of `max_seq_len` in a rank's whole step. `fl.from_config` also takes
            `global_batch_size` in its place.
        device_microbatch_size: A number that divides the device's batch, for packing and warm-up. It may change on a
            resume.
        keywords: `eval`; the loader's `rank`, `world_size`, `mesh`, `data_axes`, `output` (by default "torch"),
            `device`, `prefetch`, `locality` and `workers`; and for every stream `cache`, `cache_limit`, `offline`,
            `storage_options` and `allow_pickle`.

    Examples:
        ```python
        train_loader = build_text_dataloader(cfg.train_loader, tokenizer, 96, device_microbatch_size=32)
        ```
    """
    if not isinstance(cfg, Mapping) or not isinstance(data := cfg.get("dataset"), Mapping):
        raise ConfigError("cfg must be the train_loader or eval_loader block of a config, with its 'dataset'.")
    name = key_of(cfg)
    is_eval = is_for_evaluation(name) if name else device_microbatch_size is None and not data.get("shuffle")
    sizes = {"device_batch_size": device_batch_size, "device_microbatch_size": device_microbatch_size}
    loader = parse_modernbert(*load(cfg), {"tokenizer": tokenizer, **sizes, "eval": is_eval, **keywords}, name).open()
    return loader if isinstance(loader, EvalLoader) else ComposerDataLoader(loader)


class NoStreamingDataset(Dataset[Any]):
    """This torch dataset gives the rows of an MDS folder, by index. Its shards may be compressed.

    A row with `input_ids` gives its arrays, cut to `max_seq_len`, with an `attention_mask`. A row of `text` gives
    what the tokenizer makes of it, padded to `max_seq_len` if `pad_sequences` is set.

    Examples:
        >>> from feedline.compat import NoStreamingDataset
        >>> NoStreamingDataset("data", "web", max_seq_len=128)[0]["input_ids"].shape
        (128,)
    """

    def __init__(
        self,
        local: str | os.PathLike[str],
        split: str | None,
        max_seq_len: int,
        tokenizer: Any = None,
        pad_sequences: bool = True,
    ) -> None:
        self.max_seq_len = check_int("max_seq_len", max_seq_len, 1)
        self.tokenizer, self.pad_sequences = tokenizer, pad_sequences
        stored = opening.open(local, split=split, format="mds")
        self._is_text = token_column(stored) == "text"
        if self._is_text and not hasattr(tokenizer, "pad_token_id"):
            raise ConfigError(
                f"{name_of(stage_of(stored))} holds text, so pass a tokenizer of transformers as tokenizer=."
            )
        if self._is_text and pad_sequences and tokenizer.pad_token_id is None:
            raise ConfigError("The tokenizer has no pad token. Give it one, or pass pad_sequences=False.")
        self._stored = ModelColumns(stage_of(stored), ["text"] if self._is_text else stored.columns)

    def __len__(self) -> int:
        return self._stored.length

    def __getitem__(self, index: int) -> Any:
        index = operator.index(index)
        return self.__getitems__([index + len(self) if -len(self) <= index < 0 else index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """Reads and tokenizes a whole batch at once. torch's DataLoader looks for a method of this name."""
        if not len(positions := positions_in(indices, len(self), "The indices")):
            return []
        rows = read_rows(self._stored, Request.of(positions, 0))
        if not self._is_text:
            return list(map(self._arrays, rows))
        padding = "max_length" if self.pad_sequences else False
        texts = [row["text"] for row in rows]
        encoded = self.tokenizer(texts, truncation=True, padding=padding, max_length=self.max_seq_len)
        return [dict(zip(encoded, values, strict=True)) for values in zip(*encoded.values(), strict=True)]

    def _arrays(self, row: dict[str, Any]) -> dict[str, np.ndarray]:
        row["input_ids"] = np.asarray(row["input_ids"])
        arrays = {name: value[: self.max_seq_len] for name, value in row.items() if isinstance(value, np.ndarray)}
        return {"attention_mask": np.ones_like(arrays["input_ids"]), **arrays}
