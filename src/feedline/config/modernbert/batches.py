"""The batches that ModernBERT's trainer takes."""

from dataclasses import dataclass

import numpy as np

from feedline.dataset.fills import IGNORED_LABEL
from feedline.dataset.labels import MaskedLM
from feedline.dataset.mapped import ReadyMade
from feedline.dataset.request import VALID, Batch
from feedline.native import Words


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


@dataclass(frozen=True)
class BatchForm:
    """Lays each `microbatch` packs end to end, and leaves no column that the model would not know."""

    microbatch: int | None  # None without packing
    pad_id: int

    def __call__(self, batch: Batch) -> Batch:
        batch.pop(VALID, None)
        return self._joined(batch, self.microbatch) if self.microbatch else batch

    def _joined(self, batch: Batch, microbatch: int) -> Batch:
        """The padding of a row's packs moves to its end, where it is one more sequence."""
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
