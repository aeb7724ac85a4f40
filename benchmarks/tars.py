"""Undecoded tar samples a second, against webdataset; and opening a million images. Usage: tars.py [files]"""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from corpora import LINKS_PER_FILE, made
from harness import BATCH, isolated, memory_mb, rate, read_through, run, table, target

ROUNDS, SHARDS, CLASSES = 3, 8, 1000
CORPORA = {"110 KB photos": (110_000, 4000), "3 KB thumbnails": (3000, 16_000)}  # the mean size, and the samples


def tar_corpus(size, rows):
    """An image and a class for each sample, as in ImageNet's shards. Nothing decodes the images, so they are noise."""

    def make(folder):
        import webdataset

        rng = np.random.default_rng(0)
        with webdataset.ShardWriter(f"{folder}/%06d.tar", maxcount=rows // SHARDS, verbose=0) as writer:
            for row in range(rows):
                image = rng.bytes(int(size * rng.uniform(0.5, 1.5)))
                writer.write({"__key__": f"{row:08}", "jpg": image, "cls": row % CLASSES})

    return made(f"tars-{size}-{rows}", make)


def feedline_rate(path, rows):
    import feedline as fl

    with tempfile.TemporaryDirectory() as cache:
        ds, began = fl.open(path, decode=False, cache=cache), time.perf_counter()
        indexing = len(ds) / (time.perf_counter() - began)
        loader = fl.Loader(ds.shuffle(0), BATCH)
        return rate(lambda: (batch["jpg"] for batch in loader), rows, seconds=1), indexing


def webdataset_rate(path, rows):
    """In stored order, with no decoding, no shuffle buffer and no collation."""
    import webdataset

    shards = webdataset.WebDataset(sorted(map(str, Path(path).glob("*.tar"))), shardshuffle=False)
    return rate(lambda: ([sample["jpg"]] for sample in shards), rows, seconds=1)


def image_folder(files):
    """Hard links to a few files, which are quick to make and take no room."""

    def make(folder):
        for label in range(CLASSES):
            (folder / f"n{label:08}").mkdir()
        paths = [f"{folder}/n{number % CLASSES:08}/{number:08}.JPEG" for number in range(files)]
        for number, path in enumerate(paths):
            if number % LINKS_PER_FILE:
                os.link(paths[number - number % LINKS_PER_FILE], path)
            else:
                Path(path).write_bytes(bytes(3000))

    return made(f"folder-{files}", make)


def opening(path, cache):
    """Seconds to the first shuffled batch, and the MB and the Python objects that it took beyond the imports."""
    import feedline as fl

    memory, objects, began = memory_mb("VmRSS"), sys.getallocatedblocks(), time.perf_counter()
    loader = fl.Loader(fl.open(path, decode=False, cache=cache).shuffle(0), BATCH)
    next(iter(loader)), loader.state_dict()
    return time.perf_counter() - began, memory_mb() - memory, sys.getallocatedblocks() - objects


def main():
    lines, ratios = [], {}
    for name, (size, rows) in CORPORA.items():
        read_through(path := tar_corpus(size, rows))
        rounds = [(*isolated(feedline_rate, path, rows), isolated(webdataset_rate, path, rows)) for _ in range(ROUNDS)]
        ratios[name] = statistics.median(ours / theirs for ours, _, theirs in rounds)
        lines.append([name, *(f"{statistics.median(each):,.0f}" for each in zip(*rounds, strict=True))])
    table(["Samples/s", "feedline, fully shuffled", "feedline, indexing", "webdataset, in stored order"], lines)

    files = int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000
    with tempfile.TemporaryDirectory() as cache:
        times = {name: isolated(opening, image_folder(files), cache) for name in ("First", "Second")}
    header = [f"Opening {files:,} files", "Seconds to a batch", "Peak MB", "Python objects held"]
    table(header, [[name, f"{seconds:.2f}", f"{mb:,.0f}", f"{held:,}"] for name, (seconds, mb, held) in times.items()])
    print()
    for name, ratio in ratios.items():
        target(f"feedline / webdataset, {name}", ratio, 10)
    target("seconds to open the folder again", times["Second"][0], 3, at_least=False)
    target("Python objects for each file", times["Second"][2] / files, 0.1, at_least=False)


if __name__ == "__main__":
    run(main)
