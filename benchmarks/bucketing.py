"""Batches of like length beside transformers' length-grouped sampler: fill, and rows planned a second."""

import sys
import time

import numpy as np
from harness import isolated, run, stay_offline, table, target
from packing import log_normal

import feedline as fl

BUDGET, ROWS, LONGEST = 8192, 32, 2048


def lengths_of(count):
    return np.minimum(log_normal(count), LONGEST)


def figures(lengths, batches, seconds):
    """Rows a second; the share of real tokens among the padded ones; and the mean and largest padded batch."""
    padded = np.array([len(rows) * lengths[rows].max() for rows in batches])
    assert np.array_equal(np.sort(np.concatenate(batches)), np.arange(len(lengths)))
    return len(lengths) / seconds, lengths.sum() / padded.sum(), padded.mean(), int(padded.max())


def ours(count, options):
    """The time runs from the lengths to the last batch of a shuffled epoch, as a loader yields them."""
    lengths, began = lengths_of(count), time.perf_counter()
    ds = fl.from_arrays({"id": np.arange(count), "length": lengths}).bucket("length", **options).shuffle()
    batches = [batch["id"] for batch in fl.Loader(ds, 1)]
    return figures(lengths, batches, time.perf_counter() - began)


def theirs(count, batches_sorted):
    """The sampler sorts 50 batches at a time. The function behind it takes other numbers too."""
    stay_offline()
    import torch
    from transformers.trainer_pt_utils import get_length_grouped_indices

    lengths = lengths_of(count)
    listed, generator, began = lengths.tolist(), torch.Generator().manual_seed(0), time.perf_counter()
    order = get_length_grouped_indices(listed, ROWS, batches_sorted, generator)
    batches = list(torch.utils.data.BatchSampler(order, ROWS, drop_last=False))
    return figures(lengths, batches, time.perf_counter() - began)


def main():
    count = 50_000 if "--small" in sys.argv else 1_000_000
    own = {
        f"feedline, budget={BUDGET}": isolated(ours, count, {"budget": BUDGET}),
        f"feedline, rows={ROWS}": isolated(ours, count, {"rows": ROWS}),
        "feedline, the budget on ten times the rows": isolated(ours, 10 * count, {"budget": BUDGET}),
        "feedline, the budget on a hundredth of them": isolated(ours, count // 100, {"budget": BUDGET}),
    }
    peer = {f"transformers, {ROWS} rows, sorting {n:,} batches": isolated(theirs, count, n) for n in (50, 1000)}
    rows = [
        [name, f"{rate / 1e6:.2f}", f"{fill:.1%}", f"{mean:,.0f}", f"{most:,}"]
        for name, (rate, fill, mean, most) in (own | peer).items()
    ]
    table([f"{count:,} log-normal lengths", "Million rows/s", "Fill", "Mean batch, tokens", "Largest"], rows)
    print()
    target("lowest fill, %", 100 * min(fill for _, fill, *_ in own.values()), 95)
    target("million rows planned a second", min(rate for rate, *_ in list(own.values())[:3]) / 1e6, 1)


if __name__ == "__main__":
    run(main)
