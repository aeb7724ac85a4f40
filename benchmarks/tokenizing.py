"""Tokenized batches through the `Loader`, beside the bare engine at its best, on the installed version of tokenizers.

`--small` runs it for a fraction of the time, to check that it works. Other arguments name the tokenizers to use.
"""

import sys
import time

import numpy as np
import tokenizers
from corpora import made, python_documents
from harness import BATCH, isolated, run, table, target
from huggingface_hub import hf_hub_download

import feedline as fl

TOKENIZERS = ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "google-bert/bert-base-uncased")
IS_1X = hasattr(tokenizers, "CompiledTokenizer")
BARE_SIZES = (64, 256, 1024, 4096) if IS_1X else (64, 256)
ROUNDS = 7 if IS_1X else 3


def corpus(mean, spread):
    def make(folder):
        fl.write(fl.from_arrays({"text": python_documents(mean, spread)}), folder, workers=0)

    return made(f"python-{mean}-{spread}", make)


def bare_seconds(name, texts, size, takes_ids):
    """Times a new engine on texts in memory. Unless it takes the ids out, they stay in the engine's own objects."""
    tokenizer = tokenizers.Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    encode = tokenizer.compile().encode_batch if IS_1X else tokenizer.encode_batch_fast
    began = time.perf_counter()
    for start in range(0, len(texts), size):
        encodings = encode(texts[start : start + size])
        if takes_ids:
            for encoding in encodings:
                np.from_dlpack(encoding.ids_dlpack) if IS_1X else encoding.ids
    return time.perf_counter() - began


def loader_seconds(ds):
    with fl.Loader(ds, BATCH) as loader:
        began = time.perf_counter()
        for _ in loader.stream(epochs=1):
            pass
        return time.perf_counter() - began


def tokenizing(name, folder, form, share):
    """Returns the loader's and the bare engine's MB/s, and the loader's speed over that of both bare loops.

    Engines remember the words that they have seen, so each pass has a new one, which sees each text once.
    """
    ds = fl.open(folder)
    ds = ds.select(range(max(int(len(ds) * share) // BATCH, 1) * BATCH)).shuffle()
    texts = [row["text"] for row in ds]
    size = min(BARE_SIZES * 2 if IS_1X else BARE_SIZES, key=lambda size: bare_seconds(name, texts, size, False))

    def one_round():
        own = loader_seconds(getattr(ds.tokenize(name), form)())
        return own, bare_seconds(name, texts, size, False), bare_seconds(name, texts, size, True)

    own, bare, with_ids = np.array([one_round() for _ in range(ROUNDS)]).T
    megabytes = sum(len(text.encode()) for text in texts) / 1e6
    return [np.median(each) for each in (megabytes / own, megabytes / bare, bare / own, with_ids / own)]


def main():
    share = (1 if IS_1X else 0.08) / (20 if "--small" in sys.argv else 1)
    names = [name for name in sys.argv[1:] if name != "--small"] or TOKENIZERS
    cases = {"4 KB, padded": (corpus(4096, 0.1), "pad"), "1 KB, ragged": (corpus(1024, 1), "ragged")}
    results = {(name, case): isolated(tokenizing, name, *cases[case], share) for name in names for case in cases}
    header = [
        "Documents",
        "feedline, MB/s",
        "Bare engine, MB/s",
        "Ratio",
        "Ratio to a bare loop that takes the ids out",
    ]
    rows = [[*key, f"{r[0]:.1f}", f"{r[1]:.1f}", f"{r[2]:.2f}", f"{r[3]:.2f}"] for key, r in results.items()]
    table([f"tokenizers {tokenizers.__version__}", *header], rows)
    print()
    for (name, case), (_, _, ratio, _) in results.items():
        target(f"tokenized batches over the bare engine, {name}, {case}", ratio, 0.8 if IS_1X else 0.9)


if __name__ == "__main__":
    run(main)
