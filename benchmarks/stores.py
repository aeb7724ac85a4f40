"""2,000 small zstd shards in a bucket, on 8 simulated nodes: bytes downloaded, cache sizes, and the cold rate."""

import contextlib
import json
import os
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from corpora import TOKENS, made
from harness import DATA, import_streaming, isolated, run, table, target
from slow_store import KEYS, bytes_sent, slow_store, streaming_variables

NODES, WINDOW, GLOBAL_BATCH, DELAY = 8, 64, 512, 0.03
SHARD_BYTES, SHARD_ROWS = 1 << 18, 126


def corpus(shards, source):
    """Rows of 2 KB with Zipf-distributed tokens, which compress about as text does."""

    def make(folder):
        rng, columns = np.random.default_rng(source), {"source": "int", "input_ids": "ndarray:uint16"}
        options = {"size_limit": SHARD_BYTES, "compression": "zstd", "hashes": ["xxh64"]}
        with import_streaming().MDSWriter(out=str(folder), columns=columns, **options) as writer:
            for _ in range(shards):
                for tokens in (50_000 ** rng.random((SHARD_ROWS, TOKENS))).astype(np.uint16):
                    writer.write({"source": source, "input_ids": tokens})

    return Path(made(f"zstd-{shards}-{source}", make)).name


def shards_of(name):
    return json.loads((DATA / name / "index.json").read_text())["shards"]


def total_bytes(names, form):
    return sum(shard[form]["bytes"] for name in names for shard in shards_of(name))


def disk_use(folder):
    """Files in the cache, and with them the evicted ones that this process still has mapped."""
    sizes = {}
    for path in Path(folder).glob("*/*"):
        with contextlib.suppress(FileNotFoundError):
            sizes[path.stat().st_ino] = path.stat().st_size
    listed = sum(sizes.values())
    for line in Path("/proc/self/maps").read_text().splitlines():
        if folder in line:
            start, stop = (int(address, 16) for address in line.split()[0].split("-"))
            sizes.setdefault(int(line.split()[4]), stop - start)
    return listed, sum(sizes.values())


def feedline_node(endpoint, names, rank, world_size, limit, ending, watch):
    import obstore  # noqa: F401  (imports are not timed)

    import feedline as fl

    peaks, done, counts = [(0, 0)], threading.Event(), np.zeros(len(names), int)

    def sample():
        while watch and not done.wait(0.02):
            peaks.append(disk_use(cache))

    with tempfile.TemporaryDirectory() as cache:
        (watcher := threading.Thread(target=sample)).start()
        began = time.perf_counter()
        options = {"cache": cache, "cache_limit": limit, "storage_options": {"endpoint": endpoint, **KEYS}}
        sources = [fl.open(f"s3://node{rank}/{name}", **options).shuffle(window=WINDOW) for name in names]
        ds = fl.mix(sources, [0.7, 0.3]) if len(sources) > 1 else sources[0]
        last = "drop" if ending == "drop" else "short"
        with fl.Loader(ds, global_batch_size=GLOBAL_BATCH, rank=rank, world_size=world_size, last=last) as loader:
            for batch in loader if ending == "goes on" else loader.stream(epochs=1):
                counts += np.bincount(batch["source"], minlength=len(names))
            seconds = time.perf_counter() - began
        done.set()
        watcher.join()
    return {"rate": counts.sum() / seconds, "share": counts[0] / counts.sum(), "peaks": np.max(peaks, axis=0).tolist()}


def bare_download(endpoint, name, threads):
    import obstore
    from backports import zstd

    store = obstore.store.from_url(f"s3://bare/{name}", endpoint=endpoint, client_options={"allow_http": True}, **KEYS)

    def fetch(shard):
        zstd.decompress(obstore.get(store, shard["zip_data"]["basename"]).bytes())
        return shard["samples"]

    shards, began = shards_of(name), time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(fetch, shards)) / (time.perf_counter() - began)


def streaming_node(endpoint, name, workers):
    """It is given no cache limit, which is its best case."""
    from torch.utils.data import DataLoader

    os.environ.update(streaming_variables(endpoint))
    library = import_streaming()
    with tempfile.TemporaryDirectory() as cache:
        began = time.perf_counter()
        ds = library.StreamingDataset(
            remote=f"s3://streaming/{name}",
            local=cache,
            batch_size=GLOBAL_BATCH,
            shuffle=True,
            shuffle_block_size=WINDOW * SHARD_ROWS,
            predownload=4 * GLOBAL_BATCH,
        )
        return sum(DataLoader(ds, GLOBAL_BATCH, num_workers=workers, collate_fn=len)) / (time.perf_counter() - began)


def eight_nodes(endpoint, names):
    """A short last step moves lanes to other nodes, and a run that goes on fetches the start of its next epoch."""
    limit, copies = total_bytes(names, "raw_data") // NODES // 10, []
    for ending in ("drop", "short", "goes on"):
        bytes_sent(endpoint)
        with ThreadPoolExecutor(NODES) as pool:
            calls = [(feedline_node, endpoint, names, rank, NODES, limit, ending, True) for rank in range(NODES)]
            nodes = list(pool.map(lambda call: isolated(*call), calls))
        copies.append(sum(bytes_sent(endpoint).values()) / total_bytes(names, "zip_data"))
    listed, mapped = np.max([node["peaks"] for node in nodes], axis=0) / limit
    shares = [node["share"] for node in nodes]
    return *copies, min(shares), max(shares), listed, mapped


def main():
    one, two = [corpus(2000, 0)], [corpus(1400, 0), corpus(600, 1)]
    with slow_store(DATA, DELAY) as endpoint:
        results = {"One source": eight_nodes(endpoint, one), "70/30 mix": eight_nodes(endpoint, two)}
        downloads = ['Downloaded / data, `last="drop"`', '`last="short"`', "And the next epoch's start"]
        header = [*downloads, "First source's least share", "Greatest", "Peak cache / limit", "With evicted maps"]
        table(["8 nodes", *header], [[name, *(f"{n:.3f}" for n in row)] for name, row in results.items()])
        limit = total_bytes(one, "raw_data") // 10
        rates = {
            "feedline": statistics.median(
                isolated(feedline_node, endpoint, one, 0, 1, limit, "short", False)["rate"] for _ in range(3)
            ),
            **{
                f"Bare download and decompression, {n} threads": isolated(bare_download, endpoint, one[0], n)
                for n in (16, 64, 128)
            },
            **{f"MosaicML Streaming, {n} workers": isolated(streaming_node, endpoint, one[0], n) for n in (4, 16)},
        }
    ours = rates["feedline"]
    table(
        ["One node, cold", "Rows/s", "feedline / this"], [[n, f"{r:,.0f}", f"{ours / r:.3g}"] for n, r in rates.items()]
    )
    print()
    for name, (dropped, short, *_) in results.items():
        target(f"{name}, downloaded / data, last='drop'", dropped, 1.1, at_least=False)
        target(f"{name}, downloaded / data, last='short'", short, 1.1, at_least=False)
    for peer, goal in (("MosaicML", 5), ("Bare", 0.7)):
        target(
            f"feedline / best {peer} (either suffices)",
            ours / max(r for n, r in rates.items() if n.startswith(peer)),
            goal,
        )


if __name__ == "__main__":
    run(main)
