"""What language models train on: rows of 4,096 uint32 tokens in 64 MB shards, as int64 tensors in batches of 8."""

import os
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from corpora import copy_for_streaming, made
from harness import DATA, forked, import_streaming, rate, read_through, stay_offline, table, target
from slow_store import KEYS, slow_store, streaming_variables

ROWS, TOKENS, BATCH, ROUNDS, DELAY = 32_000, 4096, 8, 3, 0.03


def corpus():
    """The same rows as one token file, and in eight shards by Streaming's writer with its default settings."""

    def make(folder):
        tokens = np.random.default_rng(0).integers(0, 128_000, (ROWS, TOKENS), np.uint32)
        tokens.tofile(folder / "tokens.bin")
        with import_streaming().MDSWriter(out=str(folder / "mds"), columns={"input_ids": "ndarray:uint32"}) as writer:
            for row in tokens:
                writer.write({"input_ids": row})

    return Path(made(f"long-rows-{ROWS}", make))


def feedline(path, **options):
    import feedline as fl

    loader = fl.Loader(fl.open(path, **options).shuffle(), BATCH, output="torch")
    return lambda: (batch["input_ids"] for batch in loader)


def gather(path):
    import torch

    tokens = np.asarray(np.memmap(path, np.uint32, "r")).reshape(-1, TOKENS)
    batches = np.random.default_rng(0).permutation(ROWS).reshape(-1, BATCH)
    return lambda: (torch.from_numpy(tokens[batch].astype(np.int64)) for batch in batches)


def collate(rows):
    import torch

    return torch.from_numpy(np.array([row["input_ids"] for row in rows], np.int64))


def streaming(local, workers, remote=None):
    from torch.utils.data import DataLoader

    ds = import_streaming().StreamingDataset(remote=remote, local=str(local), batch_size=BATCH, shuffle=True)
    return DataLoader(ds, BATCH, num_workers=workers, persistent_workers=workers > 0, collate_fn=collate).__iter__


def local_rate(open_reader, path, options):
    read_through(path)
    return rate(open_reader(path, **options), ROWS, seconds=0.8)


def from_store(endpoint, name, reader, options):
    """Returns the seconds from opening to the first batch, and to the end of the epoch, with nothing cached."""
    import obstore  # noqa: F401  (imports are not timed)

    os.environ.update(streaming_variables(endpoint))
    url = f"s3://bucket/{name}/mds"
    with tempfile.TemporaryDirectory(dir=DATA) as cache:
        began = time.perf_counter()
        if reader == "feedline":
            batches = feedline(url, cache=cache, storage_options={"endpoint": endpoint, **KEYS}, **options)()
        else:
            batches = streaming(cache, remote=url, **options)()
        rows, first = len(next(batches)), time.perf_counter() - began
        assert rows + sum(map(len, batches)) == ROWS
        return first, time.perf_counter() - began


def bare_download(endpoint, name):
    import obstore

    store = obstore.store.from_url(f"s3://b/{name}/mds", endpoint=endpoint, client_options={"allow_http": True}, **KEYS)
    shards, began = [path.name for path in (DATA / name / "mds").glob("*.mds")], time.perf_counter()
    with ThreadPoolExecutor(len(shards)) as pool:
        list(pool.map(lambda shard: sum(map(len, obstore.get(store, shard).stream())), shards))
    return float("nan"), time.perf_counter() - began


def medians(calls):
    rounds = [[forked(*call, with_peers=True) for call in calls.values()] for _ in range(ROUNDS)]
    return dict(zip(calls, np.median(rounds, axis=0).tolist(), strict=True)), rounds


def main():
    stay_offline()
    folder = forked(corpus, with_peers=True)
    flat, copy = folder / "tokens.bin", Path(copy_for_streaming(folder), "mds")
    rates, rounds = medians(
        {
            "NumPy gather that widens": (local_rate, gather, flat, {}),
            "feedline, token file": (local_rate, feedline, flat, {"dtype": "uint32", "seq_len": TOKENS}),
            "feedline, MDS": (local_rate, feedline, folder / "mds", {}),
            **{f"Streaming, {n} workers": (local_rate, streaming, copy, {"workers": n}) for n in (0, 2)},
        }
    )
    ratios = [statistics.median(each[reader] / each[0] for each in rounds) for reader in range(len(rates))]
    rows = [
        [name, f"{found * TOKENS / 1e6:,.0f}", f"{ratio:.2g}"]
        for (name, found), ratio in zip(rates.items(), ratios, strict=True)
    ]
    table(["From the page cache", "Million tokens/s", "x NumPy"], rows)
    with slow_store(DATA, DELAY) as endpoint:
        store = from_store, endpoint, folder.name
        seconds, _ = medians(
            {
                "feedline": (*store, "feedline", {}),
                'feedline, `fetch="blocks"`': (*store, "feedline", {"fetch": "blocks"}),
                **{f"Streaming, {n} workers": (*store, "streaming", {"workers": n}) for n in (0, 2)},
                "Bare download, keeping nothing": (bare_download, endpoint, folder.name),
            }
        )
    rows = [[name, *(f"{each:.2f}".replace("nan", "") for each in found)] for name, found in seconds.items()]
    table(["From a store", "First batch, s", "Epoch, s"], rows)
    print()
    target("token file / a gather that widens", ratios[1], 0.8)
    target("MDS / a gather that widens", ratios[2], 0.8)


if __name__ == "__main__":
    main()
