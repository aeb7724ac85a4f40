"""Reads tokens and then raw text on 2 ranks, kills them mid-epoch, resumes on 3, and compares with an unbroken run."""

import hashlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from make_corpus import make_corpus
from make_text import as_bytes, make_text

import feedline as fl

GLOBAL_BATCH = 96
EPOCHS = 2
CHECKPOINT_EVERY = 25
KILL_AT = 60


def make_dataset(corpus):
    if corpus.name == "corpus":
        return fl.open(corpus).shuffle(seed=0)
    tokens = fl.open(corpus, cache=corpus.with_suffix(".cache")).map(as_bytes)
    return tokens.pack(256, online=True, rows=50 * GLOBAL_BATCH, lanes=12, cache_key="bytes")


def make_loader(corpus):
    return fl.Loader(make_dataset(corpus), global_batch_size=GLOBAL_BATCH, last="pad")


def summary(batch):
    """A hash of each row's tokens."""
    return [hashlib.sha256(tokens).hexdigest()[:8] for tokens in batch["input_ids"]]


def run_rank(corpus, checkpoint):
    """One rank of a job. It takes a step whenever it is told to, as a collective would make it."""
    loader = make_loader(corpus)  # finds its rank in RANK and WORLD_SIZE
    if checkpoint.exists():
        loader.set_state(checkpoint.read_bytes())
    while loader.epoch < EPOCHS:
        for batch in loader:
            if loader.rank == 0 and loader.step % CHECKPOINT_EVERY == 0:
                checkpoint.write_bytes(loader.get_state())
            print(json.dumps([loader.step - 1, summary(batch)]), flush=True)
            sys.stdin.readline()


def run_job(corpus, checkpoint, world_size, kill_at=None):
    """The global batch of each step that the job took."""
    ranks = [
        subprocess.Popen(
            [sys.executable, __file__, corpus, checkpoint],
            env={**os.environ, "RANK": str(rank), "WORLD_SIZE": str(world_size)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=1,
            text=True,
        )
        for rank in range(world_size)
    ]
    steps = {}
    try:
        for lines in zip(*(rank.stdout for rank in ranks), strict=True):
            for step, rows in map(json.loads, lines):
                steps.setdefault(step, []).extend(rows)
            if kill_at in steps:
                break
            for rank in ranks:
                rank.stdin.write("\n")
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
    return steps


def measure_rate(corpus):
    batches, rows, began = make_loader(corpus).stream(), 0, time.perf_counter()
    while (seconds := time.perf_counter() - began) < 1:
        tokens = next(batches)["input_ids"]
        rows += len(tokens)
    return rows / seconds, tokens[0].nbytes


def compare_runs(corpus):
    checkpoint = corpus.with_suffix(".json")
    unbroken = dict(enumerate(map(summary, make_loader(corpus).stream(EPOCHS))))
    print(f"1 rank,  unbroken:  steps 0 to {max(unbroken)} ({EPOCHS} epochs)")
    killed = run_job(corpus, checkpoint, world_size=2, kill_at=KILL_AT)
    print(f"2 ranks, killed:    steps 0 to {max(killed)}, leaving a state of {checkpoint.stat().st_size} bytes")
    resumed = run_job(corpus, checkpoint, world_size=3)
    print(f"3 ranks, resumed:   steps {min(resumed)} to {max(resumed)}\n")

    for name, steps in (("unbroken", unbroken), ("2 ranks", killed), ("3 ranks", resumed)):
        print(f"Step {KILL_AT}, {name + ':':9} rows {' '.join(steps[KILL_AT][:6])} ...")
    if killed | resumed != unbroken or resumed | killed != unbroken:
        sys.exit("The global batches DIFFER from those of the unbroken run.")
    print(f"\nAll {len(unbroken)} global batches are those of the unbroken run, row for row.")


def main(folder):
    make_corpus(corpus := folder / "corpus", 24_000)
    print(f"A corpus of tokens, made from Python's own library:\n\n{make_dataset(corpus)}\n")
    compare_runs(corpus)
    rate, row_bytes = measure_rate(corpus)
    print(f"One loader, fully shuffled: {rate:,.0f} rows/s ({rate * row_bytes / 1e9:.1f} GB/s).")

    make_text(text := folder / "text")
    print(f"\n\nThe same library as raw text, packed as it is read, with no scan:\n\n{make_dataset(text)}\n")
    compare_runs(text)


if __name__ == "__main__":
    if len(sys.argv) == 3:
        run_rank(*map(Path, sys.argv[1:]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(Path(scratch))
