"""What the loader costs a training step that keeps a Python thread busy for 10 ms a batch.

Usage: trainer.py [rounds]
"""

import itertools
import statistics
import sys
import time

import numpy as np
from corpora import mds_tokens
from harness import isolated, run, table, target

BATCH = 64
ROWS = 10_000  # 157 batches, so a run crosses the end of an epoch several times
SHARD_BYTES = 1 << 20
STEP_SECONDS = 0.01
STRETCH = 64  # batches
WAITING, BY_WORK, BY_PAIRS = "Waiting, %", "Slower for the same work, %", "Slower, median stretch, %"
CONTROL = "Batches in memory, which shows the noise"
CASES = {
    CONTROL: (None, None, None),
    "MDS, full shuffle, NumPy": (None, None, "numpy"),
    "MDS, full shuffle, torch": (None, None, "torch"),
    "zstd MDS, window of 8, torch": ("zstd", 8, "torch"),
}


def work(turns):
    """A fixed amount of it, not a fixed time, so whatever takes the GIL or the core shows."""
    total = 0
    for turn in range(turns):
        total += turn & 3
    return total


def seconds_of(function, *args):
    began = time.perf_counter()
    function(*args)
    return time.perf_counter() - began


def train(batches, turns, waits):
    """The seconds that a stretch took, and the processor seconds of its own work."""
    began, working = time.perf_counter(), 0.0
    for _ in range(STRETCH):
        waits.append(seconds_of(next, batches))
        before = time.thread_time()
        work(turns)
        working += time.thread_time() - before
    return time.perf_counter() - began, working


def measure(path, window, output, rounds):
    """Stretches from memory and from the loader alternate, since a shared machine's speed drifts by more than 2%."""
    import feedline as fl

    loader = fl.Loader(fl.open(path).shuffle(0, window), BATCH, output=output or "numpy")
    turns = int(100_000 * STEP_SECONDS / statistics.median(seconds_of(work, 100_000) for _ in range(21)))
    in_memory, batches, waits = itertools.cycle([loader.batch_at(step) for step in range(8)]), loader.stream(), []
    batches = batches if output else in_memory
    next(batches)
    unloaded, loaded = [], []
    for _ in range(rounds):
        for source, times, its_waits in (batches, loaded, waits), (in_memory, unloaded, []):
            time.sleep(0.05)  # a read under way must not slow the baseline
            times.append(train(source, turns, its_waits))
    (seconds, working), (base_seconds, base_working) = np.sum(loaded, axis=0), np.sum(unloaded, axis=0)
    return {
        WAITING: 100 * sum(waits) / seconds,
        BY_WORK: 100 * (seconds / working / (base_seconds / base_working) - 1),
        BY_PAIRS: 100 * (statistics.median(a / b for (a, _), (b, _) in zip(loaded, unloaded, strict=True)) - 1),
        "Wait p50, ms": 1000 * np.percentile(waits, 50),
        "Wait p99.9, ms": 1000 * np.percentile(waits, 99.9),
    }


def main():
    rounds = int(sys.argv[1]) if len(sys.argv) > 1 else 20
    results = {
        name: isolated(measure, mds_tokens(ROWS, SHARD_BYTES, compression), window, output, rounds)
        for name, (compression, window, output) in CASES.items()
    }
    rows = [[name, *(f"{value:.2g}" for value in found.values())] for name, found in results.items()]
    table(["Data", *next(iter(results.values()))], rows)
    print()
    del results[CONTROL]
    for measure_name, goal in {WAITING: 1, BY_WORK: 0.5, BY_PAIRS: 2}.items():
        target(measure_name, max(found[measure_name] for found in results.values()), goal, at_least=False)


if __name__ == "__main__":
    run(main)
