"""From .jsonl.zst and Parquet to packed batches, beside a bare loop, Zephon and streaming `datasets`.

All of them run on tokenizers 1.x, which the peers are given through a function of their own. Arguments name the
readers to run, of those in READERS.
"""

import itertools
import os
import shutil
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import numpy as np
import tokenizers
from corpora import RAW_FILES, raw_text
from harness import BATCH, isolated, run, table, target
from huggingface_hub import hf_hub_download

TOKENIZER, EOS, LENGTH = "openai-community/gpt2", 50256, 4096
SUFFIXES = ("jsonl.zst", "parquet")
FILES, ROUNDS = 2048, 2
FILL = 0.99  # padding is not counted; raw_text_store.py checks that packs are at least so full
CORES = len(os.sched_getaffinity(0))


class Engine:
    """Called as a tokenizer of transformers is."""

    eos_token_id, bos_token_id, pad_token_id, eos_token, pad_token = EOS, None, EOS, "", ""

    def __init__(self):
        self.path, self.compiled = hf_hub_download(TOKENIZER, "tokenizer.json"), None

    def ids(self, texts):
        self.compiled = self.compiled or tokenizers.Tokenizer.from_file(self.path).compile()
        return [np.from_dlpack(each.ids_dlpack) for each in self.compiled.encode_batch(texts)]

    def __call__(self, texts, **_):
        return {"input_ids": [np.append(ids, EOS) for ids in self.ids(texts)]}


def tokens_per_second(counts, warm_up, timed):
    """The rate of an iterator of token counts, over `timed` tokens that follow the first `warm_up`."""
    for limit in (warm_up, timed):
        began, total = time.perf_counter(), 0
        while total < limit:
            total += next(counts)
    return total / (time.perf_counter() - began)


def use_pool(is_used):
    """Without its pool of threads, the engine works in whichever thread calls it."""
    tokenizers.set_max_threads(None if is_used else 1)


def bare(folder, threads, pool):
    """Decompresses, parses and tokenizes one file at a time on each thread, and keeps nothing."""
    import pyarrow.parquet as pq
    from backports import zstd

    engine, decoder = Engine(), msgspec.json.Decoder(msgspec.defstruct("Row", [("text", str)]))
    engine.ids([""])
    use_pool(pool)

    def tokens_in(path):
        if path.suffix == ".parquet":
            texts = pq.ParquetFile(path).read(["text"])["text"].to_pylist()
        else:
            texts = [row.text for row in decoder.decode_lines(zstd.decompress(path.read_bytes()))]
        return sum(map(len, engine.ids(texts)))

    paths = sorted(Path(folder).iterdir())
    with ThreadPoolExecutor(threads) as executor:
        counts = executor.map(tokens_in, paths) if threads > 1 else map(tokens_in, paths)
        rate = tokens_per_second(counts, 2e7, 5e7)
        executor.shutdown(cancel_futures=True)
    return rate


def feedline(folder, workers, pool):
    """All 64 lanes are in one process. Their first blocks are the warm-up."""
    import feedline as fl

    use_pool(pool)
    with tempfile.TemporaryDirectory() as cache:
        web = fl.open(folder, columns=["text"], cache=cache).tokenize(TOKENIZER, eos=True)
        with fl.Loader(web.pack(LENGTH, online=True, rows=10**7), BATCH, workers=workers) as loader:
            counts = (FILL * batch["input_ids"].size for batch in loader)
            return tokens_per_second(counts, 64 * 2**19, 2 * 64 * 2**19)


def zephon(folder, runner):
    """It lays documents end to end, its quickest packing. Its scan and its unpacking of the files are not timed."""
    import zephon

    with tempfile.TemporaryDirectory() as scratch:  # it writes beside its data
        os.environ["ZEPHON_CATALOG_DIR"] = f"{scratch}/catalog"
        os.mkdir(own := f"{scratch}/data")
        for path in sorted(Path(folder).iterdir())[:RAW_FILES]:
            shutil.copy(path, own)
        work = zephon.StaticMixtureWorkSource(
            [zephon.Dataset.from_path("web", own)], {"web": 1.0}, chunk_size=1024, stop_after_passes=100
        )
        pipeline = zephon.Pipeline(work).tokenize(
            Engine(), field="text", add_attention_mask=False, special_tokens="none"
        )
        pipeline = pipeline.pack_flat(LENGTH, algorithm="wrap").batch(BATCH)
        batches = iter(pipeline.options(runner=runner, auto_validation="off", shutdown_mode="hard"))
        counts = (np.stack([each.payload["input_ids"] for each in batch.records]).size for batch in batches)
        rate = tokens_per_second(counts, 8e6, 8e6)
        batches.close()
        return rate


def datasets(folder, workers):
    """It lays each thousand documents end to end, and drops what is left over."""
    import datasets
    import pyarrow as pa
    from torch.utils.data import DataLoader, IterableDataset, get_worker_info

    engine = Engine()

    def packed(rows):
        ids = np.concatenate(engine(rows["text"].to_pylist())["input_ids"])
        return pa.table({"input_ids": pa.FixedSizeListArray.from_arrays(ids[: len(ids) // LENGTH * LENGTH], LENGTH)})

    files = list(map(str, sorted(Path(folder).iterdir())[:256]))
    with tempfile.TemporaryDirectory() as cache:
        kind = "parquet" if files[0].endswith("parquet") else "json"
        ds = datasets.load_dataset(kind, data_files=files, split="train", streaming=True, cache_dir=cache)
        ds = ds.with_format("arrow").map(packed, batched=True, remove_columns=["text", "id"])

        class Batches(IterableDataset):
            def __iter__(self):
                for rows in ds.shard(workers, get_worker_info().id).iter(BATCH) if workers else ds.iter(BATCH):
                    yield rows["input_ids"].combine_chunks().flatten().to_numpy().astype(np.int64).reshape(-1, LENGTH)

        batches = DataLoader(Batches(), None, num_workers=workers)
        return tokens_per_second((batch.numel() for batch in batches), 4e6, 2e7)


READERS = {  # the settings to try, and how many rounds they get
    "bare": ([{"threads": 1, "pool": True}, {"threads": CORES, "pool": False}], ROUNDS),
    "feedline": (
        [{"workers": 0, "pool": True}, {"workers": 0, "pool": False}, {"workers": CORES, "pool": False}],
        ROUNDS,
    ),
    "zephon": ([{"runner": "inline"}, {"runner": "threads"}], 1),
    "datasets": ([{"workers": 0}, {"workers": CORES}], 1),
}


def main():
    if not hasattr(tokenizers, "CompiledTokenizer"):
        sys.exit(f"This needs tokenizers 1.x, not {tokenizers.__version__}. `make bench` provides it.")
    names = sys.argv[1:] or list(READERS)
    rates = {}
    for suffix, number, name in itertools.product(SUFFIXES, range(ROUNDS), names):
        settings, rounds = READERS[name]
        for setting in settings if number < rounds else ():
            rate = isolated(globals()[name], raw_text(suffix, FILES), *setting.values())
            rates.setdefault((suffix, name, ", ".join(f"{k}={v}" for k, v in setting.items())), []).append(rate)
    print(f"\nEvery reader has tokenizers {tokenizers.__version__}, with GPT-2's vocabulary, on {CORES} cores.")
    table(["Files", "Reader", "Settings", "Million tokens/s"], [[*k, f"{max(v) / 1e6:.1f}"] for k, v in rates.items()])
    print()
    for suffix in SUFFIXES if {"bare", "feedline"} <= set(names) else ():
        plain, threaded, *ours = (
            max(rates[key]) for n in ("bare", "feedline") for key in rates if key[:2] == (suffix, n)
        )
        target(f"{suffix}, with default settings, over the plain bare loop", ours[0] / plain, 0.7)
        target(f"{suffix}, at the best settings of both", max(ours) / max(plain, threaded), 0.7)


if __name__ == "__main__":
    run(main)
