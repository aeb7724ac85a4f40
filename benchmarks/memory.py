"""Whether memory, descriptors, threads and garbage collection level off as a run goes on. Usage: memory.py [rows]"""

import gc
import itertools
import os
import resource
import sys
import tempfile
import threading
import time
from pathlib import Path

import corpora
import psutil
from harness import BATCH, isolated, memory_mb, run, stay_offline, table, target

FLAT = 1.25  # the most that memory may grow by over ten times the data


def dataset(kind, *args):
    import feedline as fl

    if kind == "virtual":
        resource.setrlimit(resource.RLIMIT_DATA, (500 << 20, 500 << 20))
        return fl.range(*args).shuffle()
    if kind == "mix":
        return fl.mix([fl.open(args[0]).shuffle(seed) for seed in range(args[1])])
    paths, options, window = args
    return fl.open(paths, **options).shuffle(window=window)


def open_only(*call):
    return len(dataset(*call))


def by_tenths(loader, rows, reading):
    """A reading after each tenth of the rows."""
    batches, readings = loader.stream(), []
    for _ in range(10):
        for _ in itertools.islice(batches, rows // BATCH // 10):
            pass
        readings.append(reading())
    return readings


def watch(rows, *call):
    import feedline as fl

    loader = fl.Loader(dataset(*call), BATCH)
    first, *_, last = by_tenths(loader, rows, lambda: memory_mb("RssAnon"))
    began = time.perf_counter()
    gc.collect()
    collecting = (time.perf_counter() - began) * 1e3
    return [first, last, memory_mb("RssFile"), len(os.listdir("/proc/self/fd")), threading.active_count(), collecting]


def summed_pss():
    """In MB, over this process and its workers: all of it, and what is not the page cache of files on disk."""
    sums = dict.fromkeys(["Pss:", "Pss_File:"], 0)
    for process in psutil.Process(), *psutil.Process().children(recursive=True):
        for line in Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines():
            field, kilobytes, *_ = line.split()
            if field in sums:
                sums[field] += int(kilobytes) / 1024
    return sums["Pss:"], sums["Pss:"] - sums["Pss_File:"]


def watch_workers(rows, paths, workers):
    import feedline as fl

    with fl.Loader(fl.open(paths).shuffle().map_batches(dict), BATCH, workers=workers) as loader:
        (total, own), *_, (last_total, last_own) = by_tenths(loader, rows, summed_pss)
        *_, (_, later_own) = by_tenths(loader, 2 * rows, summed_pss)
    return [own, last_own, later_own, total, last_total]


def show(header, results):
    table(header, [[name, *(f"{number:,.0f}" for number in numbers)] for name, numbers in results.items()])


def formats(rows, cache):
    """Each format's runs, and how its anonymous memory grew over ten times the data."""
    results, growth = {}, {}
    for name, corpus, options in (
        ("MDS", corpora.mds_tokens(rows), {}),
        ("Arrow", corpora.arrow_tokens(rows), {}),
        ("Token files", corpora.flat_tokens(rows), {"dtype": "uint16", "seq_len": corpora.TOKENS}),
    ):
        paths, ends = corpora.linked_copies(corpus, 10), []
        for copies in 1, 10:
            readings = isolated(watch, copies * rows, "stored", paths[:copies], {"cache": cache, **options}, None)
            results[f"{name}, {copies * rows:,} rows of 2 KB, an epoch"] = readings
            ends.append(readings[1])
        growth[f"{name}, ten times the data"] = ends[1] / ends[0]
    parquet = corpora.linked_copies(corpora.parquet_tokens(rows, files=20), 10)
    readings = isolated(watch, 10 * rows, "stored", parquet, {"cache": cache}, 8)
    results[f"Parquet, {10 * rows:,} rows in 200 files, window 8, an epoch"] = readings
    return results, {**growth, "Parquet, file 200 / file 20": readings[1] / readings[0]}


def extremes(rows, cache):
    shards, windowed = rows // 2, ({"cache": cache}, 64)
    tiny = "stored", corpora.linked_shards("tiny", shards, 40), *windowed
    many = "stored", corpora.linked_shards("index", 10 * shards, 10_000), *windowed
    isolated(open_only, *many)
    cases = {
        f"100 MDS sources mixed, {10 * rows:,} rows": (10 * rows, "mix", corpora.mds_tokens(rows), 100),
        f"10^9 virtual rows, limited to 500 MB, {100 * rows:,} rows": (100 * rows, "virtual", 10**9),
        f"{shards:,} shards of 40 rows, an epoch": (40 * shards, *tiny),
        f"{10 * shards:,} shards, index cached, {100 * rows:,} rows": (100 * rows, *many),
    }
    return {name: isolated(watch, *call) for name, call in cases.items()}


def main():
    stay_offline()
    rows = int(sys.argv[1]) if len(sys.argv) > 1 else 200_000
    with tempfile.TemporaryDirectory() as cache:
        results, growth = formats(rows, cache)
        show(
            ["Run", "Anonymous MB at 10%", "At the end", "Mapped MB", "Descriptors", "Threads", "`gc.collect`, ms"],
            results | extremes(rows, cache),
        )
    paths = corpora.linked_copies(corpora.mds_tokens(rows), 10)
    pss = {f"{workers} workers": isolated(watch_workers, 10 * rows, paths, workers) for workers in (0, 8)}
    less_mapped = ["Summed PSS less mapped files, MB at 10%", "At the end", "Two epochs later"]
    show(["MDS, an epoch", *less_mapped, "All, at 10%", "At the end"], pss)
    print()
    for name, ratio in growth.items():
        target(f"anonymous memory, {name}", ratio, FLAT, at_least=False)
    for name, (first, last, *_) in pss.items():
        target(f"summed PSS less mapped files, {name}, end / 10%", last / first, FLAT, at_least=False)


if __name__ == "__main__":
    run(main)
