"""Online packs from 10,000 .jsonl.zst files in a bucket that takes 30 ms a request: start, resume and downloads.

It needs tokenizers 1.x. Arguments name the sections to run, of those in SECTIONS.
"""

import os
import statistics
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

import numpy as np
from corpora import RAW_FILES, raw_text
from harness import DATA, isolated, memory_mb, run, table, target
from huggingface_hub import hf_hub_download
from slow_store import KEYS, bytes_sent, listed_at, slow_store

import feedline as fl
from feedline.order.lanes import deal

TOKENIZER, LENGTH, LANES = "openai-community/gpt2", 4096, 64
FILES, NODES, DELAY = 10_000, 8, 0.03
RESUMED_AT, STEPS_OF_NODES = 100_000, 3200


def corpus(files=FILES):
    return Path(raw_text("jsonl.zst", files))


def tokenized(path, **options):
    tokenizer = hf_hub_download(TOKENIZER, "tokenizer.json")
    return fl.open(path, columns=["text"], **options).tokenize(tokenizer, eos=50256)


def loader_on(endpoint, files, rank, world_size, cache, rows=10**8, bucket="node"):
    """A node that has nothing on its own disk. The counts are kept in the bucket."""
    options = {"cache": cache, "storage_options": {"endpoint": endpoint, **KEYS}}
    web = tokenized(f"s3://{bucket}{rank}/{corpus(files).name}", **options)
    packs = web.pack(LENGTH, online=True, rows=rows, lanes=LANES, cache=f"s3://{bucket}{rank}/counts")
    return fl.Loader(packs, global_batch_size=LANES, rank=rank, world_size=world_size)


def first_batch(endpoint, files, world_size, state=None):
    """Returns the seconds from the end of the listing to the first batch, which include loading the tokenizer."""
    import obstore  # noqa: F401  (imports are not timed)
    import tokenizers  # noqa: F401

    with tempfile.TemporaryDirectory() as cache, loader_on(endpoint, files, 0, world_size, cache) as loader:
        if state:
            loader.load_state_dict(state)
        next(iter(loader))
        now = time.time()
        fetched = sum(bytes_sent(endpoint).values())
    return now - listed_at(endpoint), fetched


def long_run(endpoint, rank, world_size, steps):
    """Returns the state after so many steps, their tokens, and the memory after a quarter of them and after all.

    Nothing here is timed, so the store does not wait.
    """
    tokens, memory = 0, []
    with tempfile.TemporaryDirectory() as cache:
        rows = 10**8 if world_size > NODES else steps * LANES
        with loader_on(endpoint, FILES, rank, world_size, cache, rows, "quick") as loader:
            for batch in islice(loader.stream(epochs=1), steps):
                tokens += int(np.count_nonzero(batch["segment_ids"]))
                if loader.step in (steps // 4, steps):
                    memory.append(memory_mb("RssAnon"))
            return loader.state_dict(), tokens, memory


def memory_with(lanes):
    with tempfile.TemporaryDirectory() as cache:
        packs = tokenized(corpus(), cache=cache).pack(LENGTH, online=True, rows=10**8, lanes=lanes)
        with fl.Loader(packs, 8) as loader:
            for _ in islice(loader, 4 * 128 * lanes // 8):
                pass
            return memory_mb()


def tokens_and_bytes():
    """Returns those of each of the files that differ."""
    paths = sorted(corpus().iterdir())[:RAW_FILES]
    tokens = [sum(len(row["input_ids"]) for row in tokenized(path, cache=False)) for path in paths]
    return np.array(tokens), np.array([path.stat().st_size for path in paths])


def start(endpoint):
    rows, seconds = [], {}
    for files, world_size in ((FILES, NODES), (10 * FILES, NODES), (FILES, 1)):
        stored = sum(file.stat().st_size for file in os.scandir(corpus(files)))
        times, fetched = zip(*(isolated(first_batch, endpoint, files, world_size) for _ in range(3)), strict=True)
        seconds[files, world_size], share = statistics.median(times), 100 * max(fetched) / stored
        rows.append([f"{files:,}", LANES // world_size, f"{seconds[files, world_size]:.2f}", f"{share:.3f}%"])
    table(["Files", "Lanes in the rank's batch", "Seconds from listing to first batch", "Fetched by then"], rows)
    print()
    target("seconds to the first batch", seconds[FILES, NODES], 1, at_least=False)
    target("the same at ten times the size", seconds[10 * FILES, NODES], 1, at_least=False)
    target("percent of the corpus that all nodes fetch for it", NODES * float(rows[0][-1][:-1]), 1, at_least=False)


def resume(endpoint):
    """One of 64 ranks, so that the run up to that step has only one lane to tokenize."""
    state, _, (early, late) = isolated(long_run, endpoint, 0, LANES, RESUMED_AT)
    pairs = [[isolated(first_batch, endpoint, FILES, LANES, each)[0] for each in (None, state)] for _ in range(3)]
    fresh, resumed = np.median(pairs, axis=0)
    rows = [[0, f"{fresh:.2f}", ""], [f"{RESUMED_AT // 4:,}", "", f"{early:.0f}"]]
    table(["Step", "Seconds to first batch", "MB"], [*rows, [f"{RESUMED_AT:,}", f"{resumed:.2f}", f"{late:.0f}"]])
    print()
    target(f"a resume at step {RESUMED_AT:,} over a start", resumed / fresh, 2, at_least=False)
    target("memory at the end over that after a quarter of the run", late / early, 1.1, at_least=False)


def downloads(endpoint):
    """The excess is what each lane has fetched but not yet used when the run ends, so it shrinks in a longer run."""
    bytes_sent(endpoint)
    tokens = sum(isolated(long_run, endpoint, rank, NODES, STEPS_OF_NODES)[1] for rank in range(NODES))
    downloaded, (all_tokens, all_bytes) = sum(bytes_sent(endpoint).values()), tokens_and_bytes()
    read = tokens * all_bytes.sum() / all_tokens.sum()
    table(["Nodes", "MB in their batches, as stored", "MB downloaded"], [[NODES, int(read / 1e6), downloaded // 10**6]])
    print()
    target("downloaded over read", downloaded / read, 1.1, at_least=False)
    target("percent of the packs that tokens fill", 100 * tokens / (STEPS_OF_NODES * LANES * LENGTH), 99)


def lanes(_):
    """The drift is how many more tokens the longest lane has in a pass than the shortest, as a share of the mean."""
    few, many = (isolated(memory_with, count) for count in (8, LANES))
    table(
        ["Peak MB with 8 lanes", f"With {LANES}", "For each lane"], [[int(few), int(many), f"{(many - few) / 56:.1f}"]]
    )
    rows, (tokens, sizes) = [], tokens_and_bytes()
    for files in (16, 100, 1000, FILES):
        kinds, drifts = np.arange(files) % RAW_FILES, []
        for number in range(20):
            dealt = deal(sizes[kinds], LANES, 0, number, 2**32)
            loads = np.array([tokens[kinds[parts[:, 0]]] @ (parts[:, 2] - parts[:, 1]) / 2**32 for parts in dealt])
            drifts.append(np.ptp(loads) / loads.mean())
        rows.append([f"{files:,}", f"{np.mean(drifts):.1%}", f"{max(drifts):.1%}"])
    table(["Files", "Mean drift in 20 passes", "Largest"], rows)


SECTIONS = {section.__name__: section for section in (start, resume, downloads, lanes)}


def main():
    with slow_store(DATA, DELAY) as endpoint:
        for name in sys.argv[1:] or SECTIONS:
            SECTIONS[name](endpoint)


if __name__ == "__main__":
    run(main)
