"""Two MDS sources mixed 70/30, balanced and shuffled: time to the first batch, and the rate of indices.

Usage: mixing.py [largest power of ten, default 8]
"""

import json
import statistics
import sys
import time
from pathlib import Path

import numpy as np
from corpora import copy_for_streaming, linked_shards
from harness import import_streaming, isolated, memory_mb, run, table, target

BATCH = 64
WEIGHTS = [0.7, 0.3]
SHARD_ROWS = 50_000


def feedline_loader(paths):
    import feedline as fl

    return fl.Loader(fl.mix([fl.open(path).shuffle() for path in paths], WEIGHTS), BATCH)


def feedline_state(paths):
    loader = feedline_loader(paths)
    loader.seek(len(loader) * 9 // 10)
    return loader.state_dict()


def feedline(paths, state):
    import feedline  # noqa: F401

    began = time.perf_counter()
    loader = feedline_loader(paths)
    if state:
        loader.load_state_dict(state)
    next(iter(loader))
    return time.perf_counter() - began, memory_mb()


def streaming(paths, resume_at, granularity):
    library = import_streaming()
    began = time.perf_counter()
    streams = [library.Stream(local=path, proportion=weight) for path, weight in zip(paths, WEIGHTS, strict=True)]
    dataset = library.StreamingDataset(
        streams=streams, shuffle=True, batch_size=BATCH, sampling_granularity=granularity, num_canonical_nodes=1
    )
    if resume_at:
        state = {"epoch": 0, "sample_in_epoch": resume_at, "num_canonical_nodes": 1, "initial_physical_nodes": 1}
        dataset.load_state_dict({**state, "shuffle_seed": dataset.shuffle_seed})
    rows = iter(dataset)
    for _ in range(BATCH):
        next(rows)
    return time.perf_counter() - began, memory_mb()


def grain(paths, resume_at):
    """Grain has no MDS reader, so it is given Streaming's shard reader as its source."""
    import grain

    import_streaming()
    from streaming.base.format import reader_from_json

    class Shards:
        def __init__(self, path):
            entries = json.loads(Path(path, "index.json").read_text())["shards"]
            self.shards = [reader_from_json(path, None, entry) for entry in entries]

        def __len__(self):
            return len(self.shards) * SHARD_ROWS

        def __getitem__(self, index):
            return self.shards[index // SHARD_ROWS][index % SHARD_ROWS]

    began = time.perf_counter()
    mixed = grain.MapDataset.mix([grain.MapDataset.source(Shards(path)).shuffle(0).repeat() for path in paths], WEIGHTS)
    batches = iter(mixed.batch(BATCH).to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)))
    if resume_at:
        batches.set_state({"next_index": resume_at // BATCH})
    next(batches)
    return time.perf_counter() - began, memory_mb()


def per_second(produce):
    began, count = time.perf_counter(), 0
    while time.perf_counter() - began < 2:
        count += produce(count)
    return count / (time.perf_counter() - began)


def feedline_indices(through_loader):
    import feedline as fl

    mixed = fl.mix([fl.range(10**9).shuffle(seed) for seed in (0, 1)], WEIGHTS)
    if through_loader:
        batches = iter(fl.Loader(mixed, BATCH))
        return per_second(lambda _: len(next(batches)["id"]))
    return per_second(lambda start: len(mixed.take(np.arange(start, start + 16_384))["id"]))


def grain_indices():
    import grain

    mixed = grain.MapDataset.mix([grain.MapDataset.range(10**9).shuffle(seed) for seed in (0, 1)], WEIGHTS)
    return per_second(lambda start: len([mixed[index] for index in range(start, start + 1024)]))


def median_run(times, *call):
    return sorted(isolated(*call) for _ in range(times))[times // 2]


def main():
    rows, results = [], {}
    for power in range(6, int(sys.argv[1]) + 1 if len(sys.argv) > 1 else 9):
        paths = [linked_shards(name, 10**power // 2 // SHARD_ROWS, SHARD_ROWS) for name in ("web", "code")]
        copies, far = list(map(copy_for_streaming, paths)), 10**power * 9 // 10 // BATCH * BATCH
        results = {
            "feedline": [median_run(5, feedline, paths, state) for state in (None, isolated(feedline_state, paths))],
            "Grain": [median_run(3, grain, copies, at) for at in (0, far)],
            "Streaming, `sampling_granularity=1024`": [isolated(streaming, copies, at, 1024) for at in (0, far)],
        }
        if power < 8:  # beyond that it takes minutes
            results["Streaming, default"] = [isolated(streaming, copies, at, 1) for at in (0, far)]
        for name, (start, resume) in results.items():
            rows.append(
                [f"10^{power}", name, f"{start[0]:.3g}", f"{resume[0]:.3g}", f"{max(start[1], resume[1]):,.0f}"]
            )
    table(["Rows", "Loader", "First batch, s", "Resume at 90%, s", "Peak MB"], rows)

    rounds = [
        [isolated(feedline_indices, False), isolated(feedline_indices, True), isolated(grain_indices)] for _ in range(5)
    ]
    names = ["feedline, `take`", "feedline, through `Loader` in batches of 64", "Grain"]
    ratios = [statistics.median(rates[column] / rates[2] for rates in rounds) for column in range(3)]
    medians = np.median(rounds, axis=0) / 1e6
    table(
        ["Shuffled and mixed indices", "Million/s", "x Grain"],
        [[n, f"{m:.3g}", f"{r:.3g}"] for n, m, r in zip(names, medians, ratios, strict=True)],
    )
    print()
    ours, _, tuned, *_ = results.values()
    for index, name in enumerate(("first batch", "resume")):
        target(f"{name}, times sooner than tuned Streaming", tuned[index][0] / ours[index][0], 400)
    target("peak MB", max(memory for _, memory in ours), 150, at_least=False)
    target("indices through Loader / Grain", ratios[1], 50)


if __name__ == "__main__":
    run(main)
