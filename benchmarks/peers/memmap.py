"""A flat token file, read with NumPy."""

import numpy as np
from corpora import TOKENS

from peers.batching import shuffled_batches, through_torch


def mapped_rows(path):
    return np.asarray(np.memmap(path, np.uint16, "r")).reshape(-1, TOKENS)


def gather(path):
    """The yardstick."""
    tokens = mapped_rows(path)
    batches = shuffled_batches(len(tokens))
    return lambda: (tokens[batch] for batch in batches)


def gather_int64(path):
    """The yardstick for torch's tensors."""
    import torch

    epoch = gather(path)
    return lambda: (torch.from_numpy(batch.astype(np.int64)) for batch in epoch())


def under_torch(path, workers):
    """A row at a time, as nanoGPT-style code reads. The array itself is the map-style dataset."""
    return through_torch(mapped_rows(path), workers, lambda rows: {"input_ids": np.array(rows)}, shuffle=True)
