"""Packing beside Grain: fill, planning, reading and resuming.

`--small` runs it on a fraction of the data, to check that it works.
"""

import itertools
import statistics
import sys
import tempfile
import time

import numpy as np
from corpora import made
from harness import import_streaming, isolated, run, table, target

import feedline as fl

LENGTH, MEAN, BATCH = 2048, 270, 32


def log_normal(count, mean=MEAN):
    return np.random.default_rng(0).lognormal(np.log(mean) - 0.5, 1, count).astype(np.int64) + 1


def documents(lengths):
    tokens = np.random.default_rng(1).integers(1, 50_000, lengths.sum(), np.uint16)
    return np.split(tokens, np.cumsum(lengths)[:-1])


def mds(name, columns, rows):
    def make(folder):
        with import_streaming().MDSWriter(out=str(folder), columns=columns) as writer:
            for row in rows():
                writer.write(row)

    return made(name, make)


def token_corpus(name, lengths):
    rows = lambda: ({"input_ids": tokens} for tokens in documents(lengths))  # noqa: E731
    return mds(f"{name}-{len(lengths)}", {"input_ids": "ndarray:uint16"}, rows)


def seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def planning(count):
    """Documents a second, from lengths to the finished plan in memory, and the fill."""
    import io

    from feedline.dataset.pack.columns import Carried
    from feedline.dataset.pack.options import packer_for
    from feedline.dataset.pack.plan import Plan, Skipped, write_plan

    lengths, packer, file = log_normal(count), packer_for(LENGTH, 0, "best_fit", None, "split", None), io.BytesIO()
    groups = np.split(lengths, range(packer.group_size, count, packer.group_size))
    took = seconds(lambda: write_plan(file, packer, groups, Carried(), Skipped()))
    return count / took, lengths.sum() / LENGTH / Plan(file.getvalue(), file.tell(), None).group_starts[-1]


def own_reading(folder, method):
    """Tokens a second, the fill, the seconds of the scan, and the share of the time spent in the caller's thread."""
    with tempfile.TemporaryDirectory() as cache:
        began = time.perf_counter()
        ds = fl.open(folder, cache=cache).pack(LENGTH, method=method).shuffle()
        scanned = time.perf_counter() - began
        tokens = sum(int(np.count_nonzero(batch["segment_ids"])) for batch in fl.EvalLoader(ds, 1))
        with fl.Loader(ds, BATCH) as loader:
            began, began_cpu = time.perf_counter(), time.thread_time()
            for _ in loader.stream(epochs=3):
                pass
            took = time.perf_counter() - began
            return 3 * tokens / took, tokens / LENGTH / len(ds), scanned, (time.thread_time() - began_cpu) / took


def grain_reading(count, kind, bins):
    """Grain has the documents in memory, and split to the row's length beforehand, as it refuses longer ones."""
    import grain

    pieces = [d[start : start + LENGTH] for d in documents(log_normal(count)) for start in range(0, len(d), LENGTH)]
    ds = grain.MapDataset.source([{"input_ids": piece} for piece in pieces]).shuffle(seed=0)
    ds = ds.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    packer = getattr(grain.experimental, f"{kind}PackIterDataset")
    ds = packer(ds, length_struct={"input_ids": LENGTH}, num_packing_bins=bins).batch(BATCH)
    began = time.perf_counter()
    rows = sum(len(batch["input_ids"]) for batch in ds)
    took, tokens = time.perf_counter() - began, sum(map(len, pieces))
    return tokens / took, tokens / LENGTH / rows


def resuming(folder):
    """Median seconds from opening the data to the first batch, with a warm cache, at step 10 and at step 10^6."""

    def loader():
        sources = {str(seed): fl.open(folder, cache=cache).pack(LENGTH, seed).shuffle(seed) for seed in (0, 1)}
        return fl.Loader(fl.mix(sources, {"0": 0.7, "1": 0.3}), BATCH)

    def resume(step):
        (saved := loader()).seek(step)
        state, began = saved.state_dict(), time.perf_counter()
        with loader() as resumed:
            resumed.load_state_dict(state)
            next(iter(resumed))
            return time.perf_counter() - began

    with tempfile.TemporaryDirectory() as cache:
        return [
            statistics.median(times) for times in zip(*((resume(10), resume(10**6)) for _ in range(25)), strict=True)
        ]


def main():
    scale = 20 if "--small" in sys.argv else 1
    count = 100_000 // scale
    tokens = token_corpus("documents", log_normal(count))
    long = token_corpus("long-documents", np.full(1000 // scale, 10 * LENGTH))

    own = {
        "feedline, best fit": isolated(own_reading, tokens, "best_fit"),
        "feedline, concatenate": isolated(own_reading, tokens, "concatenate"),
        "feedline, documents of 10 rows": isolated(own_reading, long, "best_fit"),
    }
    grain = {
        f"Grain {kind}, {bins:,} bins": isolated(grain_reading, count, kind, bins)
        for kind, bins in itertools.product(("FirstFit", "BestFit"), (16, 256, 4096))
    }
    rows = [[name, f"{r / 1e6:.1f}", f"{f:.2%}", f"{s:.2f}", f"{c:.1%}"] for name, (r, f, s, c) in own.items()]
    rows += [[name, f"{rate / 1e6:.1f}", f"{fill:.2%}", "", ""] for name, (rate, fill) in grain.items()]
    table(["Packer, shuffled", "Million tokens/s", "Fill", "One-off scan, s", "Time in the caller's thread"], rows)

    (planned, fill), (early, late) = isolated(planning, 10_000_000 // scale), isolated(resuming, tokens)
    table(["Resume at step", "ms to the first batch"], [["10", f"{early * 1e3:.1f}"], ["10^6", f"{late * 1e3:.1f}"]])
    print()
    target("best-fit fill, %", 100 * fill, 99)
    target("million documents planned a second", planned / 1e6, 5)
    target("packed reading over Grain's best", own["feedline, best fit"][0] / max(r for r, _ in grain.values()), 10)
    target("resume at step 10^6 over step 10", late / early, 1.25, at_least=False)


if __name__ == "__main__":
    run(main)
