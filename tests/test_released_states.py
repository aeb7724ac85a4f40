"""States that release 0.1.0 saved, and the batches that followed them. Add cases, but never change one.

Each case starts an iterator, and either takes three batches or loads the state that was saved after those.
"""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
from support import FIXTURES, even_corpus, through_json, write_mds
from tokenizers import Tokenizer, models, pre_tokenizers

import feedline as fl
from feedline import compat

SAVED = Path(__file__).with_name("released_states.json")
WORDS = ["[PAD]", "[UNK]", "[MASK]", "[EOS]", "the", "cat", "sat", "on", "a", "mat"]
TEXTS = [" ".join(WORDS[4 + (i + j * j) % 6] for j in range(i * 7 % 11 + 1)) for i in range(200)]

pytestmark = pytest.mark.filterwarnings("ignore:With window=", "ignore:The given NumPy array is not writable")


def write_data(folder):
    (folder / "text.jsonl").write_text("".join(json.dumps({"id": i, "text": t}) + "\n" for i, t in enumerate(TEXTS)))
    tokens = [[WORDS.index(word) for word in text.split()] for text in TEXTS]
    table = pa.table({"id": range(200), "score": np.arange(200) / 4, "text": TEXTS, "input_ids": tokens})
    with pa.ipc.new_file(folder / "rows.arrow", table.schema) as writer:
        writer.write_table(table, max_chunksize=30)
    write_mds(folder / "text", {"text": "str"}, [{"text": text} for text in TEXTS], size_limit=2048)
    even_corpus(folder / "web", 12)
    even_corpus(folder / "code", 5, first_id=1000)
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("data"))


def tokenizer():
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "[UNK]"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return words


def hf_tokenizer():
    from transformers import PreTrainedTokenizerFast

    special = {"pad_token": "[PAD]", "unk_token": "[UNK]", "mask_token": "[MASK]", "eos_token": "[EOS]"}
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer(), **special)


def as_json(value):
    if isinstance(value, pa.RecordBatch):
        return value.to_pydict()
    if isinstance(value, Mapping):
        return {name: as_json(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(as_json, value))
    return [str(value.dtype), value.tolist()] if hasattr(value, "dtype") else value


def resumed(state, iterate, save, load):
    """Returns the state after three batches, and a digest of each of the next four."""
    if state is not None:
        load(state)
    batches = iterate()
    if state is None:
        assert len(list(islice(batches, 3))) == 3
        state = through_json(save())
    following = [json.dumps(as_json(batch), sort_keys=True, default=bytes.hex).encode() for batch in islice(batches, 4)]
    return {"state": state, "next": [hashlib.sha256(batch).hexdigest()[:12] for batch in following]}


def through_loader(pipeline, **options):
    def case(folder, state):
        with fl.Loader(pipeline(folder), 2, global_batch_size=8, rank=1, world_size=2, **options) as loader:
            return resumed(state, loader.stream, loader.state_dict, loader.load_state_dict)

    return case


def tokenized(folder):
    return fl.open(folder / "text.jsonl", columns=["text"]).tokenize(tokenizer())


def arrow(folder, *columns):
    return fl.open(folder / "rows.arrow", columns=columns)


def through_streaming(**options):
    def case(folder, state):
        streams = [compat.Stream(local=folder / "web", repeat=1.5), compat.Stream(local=folder / "code", choose=30)]
        with mock.patch.dict(os.environ, RANK="1", WORLD_SIZE="2"):
            ds = compat.StreamingDataset(streams=streams, batch_size=4, **options)
        loader = compat.StreamingDataLoader(ds, 4)
        return resumed(state, loader.__iter__, loader.state_dict, loader.load_state_dict)

    return case


def through_batching(method, weights, **options):
    """Its epochs are short, so that the batches after the state reach into the next."""

    def case(folder, state):
        streams = [compat.Stream(local=folder / name, choose=rows) for name, rows in zip(("web", "code"), weights)]  # noqa: B905
        ds = compat.StreamingDataset(streams=streams, batch_size=8, batching_method=method, **options)
        loader = compat.StreamingDataLoader(ds, 8)

        def batches():
            yield from islice(loader, 1)  # the state that is saved here must keep the order too
            loader.load_state_dict(loader.state_dict())
            while True:
                yield from loader

        return resumed(state, batches, loader.state_dict, loader.load_state_dict)

    return case


def through_composer(loader, state):
    return resumed(state, loader.__iter__, lambda: loader.dataset.state_dict(12, True), loader.dataset.load_state_dict)


def composer(folder, state):
    return through_composer(compat.ComposerDataLoader(fl.Loader(fl.open(folder / "web").shuffle(2), 4)), state)


def through_modernbert(**block):
    def case(folder, state):
        streams = {"a": {"proportion": 2}, "b": {"proportion": 1}}
        data = {"local": str(folder / "text"), "streams": streams, "max_seq_len": 16, "shuffle": True}
        config = {"name": "text", "dataset": {**data, "mlm_probability": 0.3}, **block}
        return through_composer(compat.build_text_dataloader(config, hf_tokenizer(), 4, 2), state)

    return case


def grain(folder, state):
    import grain.python as grain

    source, sampler = compat.DataSource(fl.open(folder / "web")), compat.IndexSampler(120, shuffle=True, seed=1)
    batches = iter(grain.DataLoader(data_source=source, sampler=sampler, operations=[grain.Batch(4)]))
    return resumed(
        state, lambda: batches, lambda: batches.get_state().decode(), lambda s: batches.set_state(s.encode())
    )


def through_lance(name, *arguments):
    def case(folder, state):
        import lance

        sampler, table = getattr(compat, name)(*arguments), lance.dataset(FIXTURES / "lance_versions/data.lance")
        return resumed(
            state, lambda: sampler(table, batch_size=2), lambda: sampler.state_dict(3), sampler.load_state_dict
        )

    return case


CASES = {
    "tokenized": through_loader(lambda f: tokenized(f).shuffle(1).pad(12)),
    "tokenized and packed": through_loader(lambda f: tokenized(f).pack(16, seed=2).shuffle(1)),
    "tokenized with eos": through_loader(
        lambda f: fl.open(f / "text").tokenize(hf_tokenizer(), eos=True, max_length=8, truncate=True).shuffle(1).pad()
    ),
    "packed": through_loader(lambda f: arrow(f, "input_ids").pack(8, method="concatenate").shuffle(1), last="drop"),
    "filtered": through_loader(lambda f: arrow(f, "id", "text").filter(lambda b: b["id"] % 3 > 0, ["id"]).shuffle(1)),
    "arrow": through_loader(lambda f: arrow(f, "id", "score", "text"), last="pad"),
    "arrow in a window": through_loader(lambda f: arrow(f, "id", "input_ids").shuffle(1, window=4).pad()),
    "streaming": through_streaming(shuffle=True),
    "streaming, not shuffled": through_streaming(),
    "streaming, stratified": through_streaming(shuffle=True, batching_method="stratified"),
    "streaming, per stream": through_streaming(shuffle=True, batching_method="device_per_stream"),
    "batching, stratified": through_batching("stratified", [27, 14]),
    "batching, per stream": through_batching("per_stream", [27, 14], shuffle=True),
    "batching, fixed": through_batching("device_per_stream", [27, 14], shuffle=True, sampling_method="fixed"),
    "batching, a stream below a batch": through_batching("per_stream", [36, 5]),
    "batching, one stream": through_batching("per_stream", [40], shuffle=True),
    "composer": composer,
    "modernbert": through_modernbert(),
    "modernbert, packed": through_modernbert(
        sequence_packing=True, batch_size_warmup_min_size=2, batch_size_warmup_tokens="100tok"
    ),
    "grain": grain,
    "lance, full scan": through_lance("FullScanSampler"),
    "lance, by fragment": through_lance("ShardedFragmentSampler", 1, 2, True, 3),
    "lance, by batch": through_lance("ShardedBatchSampler", 1, 2, True, 3),
}


@pytest.mark.parametrize("name", CASES)
def test_a_released_state_resumes_on_the_same_batches(name, folder):
    saved = json.loads(SAVED.read_text())[name]
    assert len(saved["next"]) == 4 and CASES[name](folder, saved["state"]) == saved


# A new run with a batching method has another order, in which no row is repeated.
REORDERED = ("streaming, stratified", "streaming, per stream", "batching")


@pytest.mark.parametrize("name", [name for name in CASES if not name.startswith(REORDERED)])
def test_a_fresh_run_saves_the_released_state(name, folder):
    def but_for_digests(case):
        """Checksums are new, and tokenizers' digests are of a form that both engines share."""
        return re.sub(r"tokenizer\W+[0-9a-f]{12}|data_checksum\W+[0-9a-f:]+\W+", "", json.dumps(case, sort_keys=True))

    assert but_for_digests(CASES[name](folder, None)) == but_for_digests(json.loads(SAVED.read_text())[name])
