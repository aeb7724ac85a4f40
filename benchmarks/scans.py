"""The scan of the exact `pack`: what a job of several nodes downloads, what an added file costs, and `prepare`.

A node is a process with a cache of its own. The store is the tests' stand-in for S3, which also takes writes.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from harness import HERE, isolated, run, table, target

import feedline as fl

TOKENIZER, LENGTH = "openai-community/gpt2", 2048
FILES, DOCUMENTS, NODES = 128, 40, 4


def write(folder, number, suffix):
    """A file of 4 KB documents, whose words are drawn from those of Python's own help."""
    from pydoc_data.topics import topics

    words, rng = np.array(" ".join(topics.values()).split(), object), np.random.default_rng(number)
    texts = [" ".join(rng.choice(words, size)) for size in rng.integers(100, 1100, DOCUMENTS)]
    folder.mkdir(parents=True, exist_ok=True)
    if suffix == "parquet":
        pq.write_table(pa.table({"text": texts}), folder / f"{number:04}.parquet", compression="zstd")
    else:
        with pa.CompressedOutputStream(folder / f"{number:04}.jsonl.zst", "zstd") as file:
            file.write("".join(json.dumps({"text": text}) + "\n" for text in texts).encode())


def scan(path, options, cache, shared):
    """The seconds of CPU time that `pack` takes."""
    ds = fl.open(path, storage_options=options, cache=cache).tokenize(TOKENIZER, eos=True)
    began = time.process_time()
    ds.pack(LENGTH, cache=shared)
    return time.process_time() - began


def in_a_store(suffix, place):
    """The corpora that are downloaded by nodes that start together, and the shares of both after a file is added."""
    sys.path.append(str(HERE.parent / "tests"))
    from servers import KEYS, folder_as_store

    with tempfile.TemporaryDirectory() as home, folder_as_store(Path(home)) as server:
        folder, sent, reply = Path(home, "bucket", "web"), [], server.RequestHandlerClass.reply

        def counted(self, status, body, headers=None):
            sent.append(len(body) * (self.command == "GET" and "/web/" in self.path))
            reply(self, status, body, headers)

        def node(name):
            options = {"endpoint": server.url, "region": "us-east-1", **KEYS}
            shared = f"{home}/shared" if place == "folder" else "s3://bucket/scans"
            return isolated(scan, "s3://bucket/web", options, f"{home}/{name}", shared)

        server.RequestHandlerClass = type("Counting", (server.RequestHandlerClass,), {"reply": counted})
        for number in range(FILES):
            write(folder, 2 * number, suffix)
        size = sum(file.stat().st_size for file in folder.iterdir())
        with ThreadPoolExecutor(NODES) as pool:
            cold = sum(pool.map(node, range(NODES)))
        together = sum(sent) / size
        sent.clear()
        write(folder, FILES + 1, suffix)  # it sorts into the middle
        return together, node("new") / cold, sum(sent) / size


def preparing(folder, cores):
    """The seconds that `feedline prepare` takes on some cores, less those of a second run, which finds all done."""
    with tempfile.TemporaryDirectory() as home:
        steps = [{"tokenize": {"tokenizer": TOKENIZER, "eos": True}}, {"pack": LENGTH}]
        (config := Path(home, "config.yaml")).write_text(json.dumps({"dataset": {"path": folder, "steps": steps}}))
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
        times = [time.perf_counter()]
        for _ in range(2):
            command = [sys.executable, "-m", "feedline", "prepare", config, "--cache", f"{home}/cache", "--no-fetch"]
            subprocess.run(command, check=True, capture_output=True)
            times.append(time.perf_counter())
    return -float(np.diff(times, 2)[0])


def main():
    cases = [("jsonl.zst", "folder"), ("jsonl.zst", "bucket"), ("parquet", "bucket")]
    results = [in_a_store(*case) for case in cases]
    header = ["Files", "Scans in a", f"Corpora downloaded by {NODES} nodes", "One more file: CPU", "Its downloads"]
    rows = [[*case, f"{a:.2f}", f"{b:.1%}", f"{c:.1%}"] for case, (a, b, c) in zip(cases, results, strict=True)]
    table(header, rows)
    with tempfile.TemporaryDirectory() as folder:
        for number in range(FILES):
            write(Path(folder), number, "jsonl.zst")
        one, two = (isolated(preparing, folder, cores) for cores in (1, 2))
    table(["Cores", "Seconds of prepare's scan"], [[1, f"{one:.1f}"], [2, f"{two:.1f}"]])
    together, added_time, _ = np.max(results, axis=0)
    added_bytes = max(results[0][2], results[1][2])  # of Parquet, it also reads each file's footer
    target(f"corpora downloaded by {NODES} nodes that start together", together, 1.1, at_least=False)
    target("share of the first scan's CPU time after one more file", added_time, 0.1, at_least=False)
    target("share of the text files that a new node downloads then", added_bytes, 0.05, at_least=False)
    target("speed of prepare on 2 cores against 1", one / two, 1.7)


if __name__ == "__main__":
    run(main)
