"""ModernBERT's loader blocks, through `fl.from_config` and `feedline.compat`."""

import functools
import hashlib
import itertools
import json
import pickle
from collections import Counter

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from support import flat, snapshot, through_json, write_mds

import feedline as fl
from feedline.cli import main
from feedline.compat.modernbert.text_data import NoStreamingDataset, build_text_dataloader
from feedline.dataset.pipeline import sources_of
from feedline.loader.loader import Internals

LENGTH, ROWS, PAD, CLS, SEP = 32, 300, 0, 101, 102
CONFIG = """
data_local:
data_remote:
max_seq_len: 32
mlm_probability: 0.3
device_train_microbatch_size: 2
train_loader:
  name: text
  dataset:
    local: ${data_local}
    remote: ${data_remote}
    split: train
    tokenizer_name: google-bert/bert-base-uncased
    max_seq_len: ${max_seq_len}
    shuffle: true
    mlm_probability: ${mlm_probability}
    streaming: false
  drop_last: false
  num_workers: 6
  sequence_packing: false
eval_loader:
  name: text
  dataset:
    local: ${data_local}
    split: train
    max_seq_len: ${max_seq_len}
    shuffle: false
    mlm_probability: 1.0
    streaming: false
  drop_last: false
  num_workers: 3
"""
WARM_UP = {"batch_size_warmup_min_size": "${device_train_microbatch_size}", "batch_size_warmup_tokens": "3_600tok"}
TEXTS = [f"{i} " + "the cat sat " * (i * 7 % 13) for i in range(ROWS)]


@functools.cache
def tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")


@functools.cache
def documents():
    return [tuple(ids) for ids in tokenizer()(TEXTS, truncation=True, max_length=LENGTH)["input_ids"]]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root, options = tmp_path_factory.mktemp("corpus"), {"size_limit": 2000}
    write_mds(root / "text/train", {"text": "str", "id": "int"}, ({"text": t, "id": 0} for t in TEXTS), **options)
    arrays = [{"input_ids": np.array(d, np.uint16), "attention_mask": np.ones(len(d), np.uint8)} for d in documents()]
    columns = dict.fromkeys(arrays[0], "ndarray")
    write_mds(root / "arrays/train", columns, arrays, compression="zstd", **options)
    as_bytes = ({"input_ids": np.array(d, np.int64).tobytes(), "len": len(d)} for d in documents())
    write_mds(root / "bytes/train", {"input_ids": "bytes", "len": "int"}, as_bytes, **options)
    return root


def config(local, dataset=None, **keys):
    changes = {"data_local": str(local), "train_loader": {"dataset": dataset or {}, **keys}}
    return OmegaConf.merge(OmegaConf.create(CONFIG), changes)


def loader_of(local, dataset=None, keys=None, **keywords):
    sizes = {"global_batch_size": 8, "device_microbatch_size": 2, "tokenizer": tokenizer()}
    return fl.from_config(config(local, dataset, **keys or {}).train_loader, **sizes | keywords)


def plain(batches):
    return [{k: [row if type(row) is int else row.tolist() for row in v] for k, v in b.items()} for b in batches]


def digest(values):
    return hashlib.sha256(str(values).encode()).hexdigest()[:12]


def documents_in(batch):
    """With the hidden tokens put back."""
    tokens, real = torch.where(batch["labels"] == -100, batch["input_ids"], batch["labels"]), batch["attention_mask"]
    bounds = [row.tolist() for row in batch["cu_seqlens"]] if "cu_seqlens" in batch else [[0, LENGTH]] * len(real)
    spans = [(row, slice(*span)) for row, each in enumerate(bounds) for span in itertools.pairwise(each)]
    return [tuple(tokens[at][real[at] == 1].tolist()) for at in spans if real[at].any()]


@pytest.mark.parametrize("packed", [False, True])
def test_every_way_to_store_the_data_gives_the_same_batches(data, packed, bucket, tmp_path):
    keys, before = {"sequence_packing": packed}, snapshot(data)
    expected = list(loader_of(data / "text", keys=keys))
    assert Counter(flat(map(documents_in, expected))) == Counter(documents())
    remote = {"streaming": True, "remote": bucket.upload(data / "text")}
    others = [
        loader_of(data / "text", {"streaming": True}, keys),
        loader_of(data / "text", {**remote, "streaming": False}, keys, tokenizer=None),
        loader_of(data / "text", keys=keys, workers=1),
    ]
    if packed:  # a window shuffle of rows that are not packed depends on their shards
        others += [loader_of(data / "arrays", keys=keys), loader_of(data / "bytes", keys=keys)]
    for loader in others:
        with loader:
            assert plain(loader) == plain(expected)
    assert not bucket.shards_fetched()
    assert plain(loader_of(tmp_path, remote, keys, storage_options=bucket.options)) == plain(expected)
    assert bucket.shards_fetched() and any(tmp_path.iterdir()) and snapshot(data) == before


@pytest.mark.parametrize("kind", ["text", "arrays", "bytes"])
def test_unpacked_batches_are_those_of_the_collator(data, kind):
    from transformers import DataCollatorForLanguageModeling

    encoded = tokenizer()(TEXTS[:8], truncation=True, padding="max_length", max_length=LENGTH)["input_ids"]
    rows = [{"input_ids": ids, "attention_mask": [int(i != PAD) for i in ids]} for ids in encoded]
    expected = DataCollatorForLanguageModeling(tokenizer(), mlm=False)(rows)
    batch = next(iter(loader_of(data / kind, {"shuffle": False, "mlm_probability": None})))
    assert plain([batch]) == plain([expected]) and {values.dtype for values in batch.values()} == {torch.int64}


@pytest.mark.parametrize(("key", "expected"), [("eos_token_id", [0, 0, 0, 1, 1]), ("bos_token_id", [0, 0, 1, 1, 2])])
def test_sequence_ids_and_long_rows(tmp_path, key, expected):
    write_mds(tmp_path / "train", {"input_ids": "ndarray"}, [{"input_ids": np.array([5, 6, 9, 7, 9, 8, 8])}])
    (batch,) = loader_of(tmp_path, {key: 9, "max_seq_len": 5, "mlm_probability": 1})
    assert batch["sequence_id"].tolist() == [expected] and batch["labels"].tolist() == [[5, 6, 9, 7, 9]]


def test_packed_batches_are_what_the_trainer_splits(data):
    batches = list(loader_of(data / "arrays", keys={"sequence_packing": True, "drop_last": True}))
    for batch in batches:
        assert list(batch) == ["input_ids", "labels", "attention_mask", "cu_seqlens", "max_seqlen"]
        assert {(batch[name].shape, batch[name].dtype) for name in list(batch)[:3]} == {((4, 64), torch.int64)}
        for mask, bounds, longest in zip(*(batch[name] for name in list(batch)[2:]), strict=True):
            assert bounds.dtype == torch.int32 and (bounds[0], bounds[-1]) == (0, 64) and bounds.diff().min() > 0
            assert type(longest) is int and longest == bounds.diff().max()
            assert mask.tolist() == sorted(mask.tolist(), reverse=True) and mask.sum() in bounds[-2:]
    labels = torch.cat([batch["labels"].flatten() for batch in batches])
    assert not {PAD, CLS, SEP} & set(labels.tolist())
    assert 0.27 < (labels != -100).sum() / sum(len(d) - 2 for d in flat(map(documents_in, batches))) < 0.33


def test_the_order_is_pinned_and_ignores_ranks_and_microbatches(data):
    def steps(world_size, micro):
        options = {"world_size": world_size, "device_microbatch_size": micro, "output": "numpy"}
        keys = {"sequence_packing": True, "drop_last": True}
        ranks = [loader_of(data / "arrays", keys=keys, rank=rank, **options) for rank in range(world_size)]
        return [
            flat(b["input_ids"][b["attention_mask"] == 1].tolist() for b in step) for step in zip(*ranks, strict=True)
        ]

    assert steps(1, 2) == steps(2, 4) == steps(4, 1)
    assert digest(steps(1, 8)) == "b61b30de7ff7"


@pytest.mark.parametrize("packed", [False, True])
def test_each_size_of_a_warm_up_lasts_equally_many_steps(data, packed):
    batches = list(loader_of(data / "arrays", keys={"sequence_packing": packed, "drop_last": True, **WARM_UP}))
    sizes = [batch["input_ids"].numel() // LENGTH for batch in batches]
    counts = Counter(sizes)
    assert sizes == sorted(sizes) and list(counts) == [2, 4, 6, 8] and {counts[2], counts[4], counts[6]} <= {9, 10, 11}
    counted = [batch["attention_mask"].sum() if packed else batch["input_ids"].numel() for batch in batches]
    assert abs(sum(counted[: sizes.index(8)]) - 3600) < 8 * LENGTH


def test_streams_are_weighted_alike_streaming_or_not(data, tmp_path):
    write_mds(tmp_path / "train", {"text": "str"}, [{"text": "dog"}] * 10)
    streams = {"web": {"proportion": 3}, "dogs": {"local": str(tmp_path), "proportion": 1}}
    seen = [
        flat(map(documents_in, loader_of(data / "arrays", {"streams": given, "epoch_size": "0.2k", "streaming": on})))
        for given, on in ((streams, True), (dict(reversed(streams.items())), False))
    ]
    assert seen[0] == seen[1] and len(seen[0]) == 200 and seen[0].count((CLS, 3899, SEP)) == 50
    assert digest(seen[0]) == "e42a2cac71c0"


def test_repeat_choose_and_sizes_as_streaming_writes_them(data, tmp_path):
    write_mds(tmp_path / "train", {"text": "str"}, [{"text": "dog"}] * 10)
    streams = {"web": {"choose": 40, "remote": str(data / "text")}, "dogs": {"local": str(tmp_path), "repeat": 2.5}}
    loader = loader_of(tmp_path / "cache", {"streams": streams, "streaming": True, "cache_limit": "1.5gb"})
    seen = Counter(flat(map(documents_in, loader)))
    assert seen.pop((CLS, 3899, SEP)) == 25 and list(seen.values()) == [1] * 40
    assert {source.cache().quota._given for source in sources_of(Internals(loader).stage)} == {3 << 29}


@pytest.mark.parametrize(
    ("dataset", "keys", "keywords", "message"),
    [
        ({"mlm_probabilty": 0.3}, {}, {}, "dataset.mlm_probabilty.*Did you mean 'mlm_probability'"),
        ({}, {"sequence_packng": None}, {}, "Did you mean 'sequence_packing'"),
        ({"streams": {"a": {"proportoin": 1}}}, {}, {}, "streams.a.proportoin.*Did you mean 'proportion'"),
        ({}, {}, {"batch_size": 8}, "Did you mean '(device|global)_batch_size'"),
        ({}, {"name": "images"}, {}, "must be 'text'"),
        ({"group_method": "concat"}, {}, {}, "Use sequence_packing"),
        ({"max_seq_len": "long"}, {}, {}, "max_seq_len: this must be a whole number"),
        ({"max_seq_len": "${missing}"}, {}, {}, "max_seq_len: it has no value"),
        ({"mlm_probability": 30}, {}, {}, "from 0 to 1"),
        ({"eos_token_id": 1, "bos_token_id": 2}, {}, {}, "not both"),
        ({"local": None, "remote": "elsewhere"}, {}, {}, "needs 'local'"),
        ({"remote": "azure://account/container", "streaming": True}, {}, {}, "az://container/path"),
        ({"streams": {"a": {"repeat": 1, "choose": 1}}}, {}, {}, "streams.a.*one of proportion, repeat and choose"),
        ({"streams": {"a": {"proportion": 1}, "b": {}}}, {}, {}, "every stream a proportion"),
        ({"streams": {"a": {"repeat": 2}}, "epoch_size": 9}, {}, {}, "Leave out epoch_size"),
        ({"epoch_size": "1.5"}, {}, {}, "epoch_size must be"),
        ({"cache_limit": "lots"}, {}, {}, "cache_limit must be"),
        ({"tokenizer_name": None}, {}, {"tokenizer": None}, "lacks 'tokenizer_name'"),
        ({}, {}, {"global_batch_size": None}, "Pass device_batch_size"),
        ({}, {"sequence_packing": True}, {"device_microbatch_size": "auto"}, "need a number"),
        ({}, {"sequence_packing": True}, {"device_microbatch_size": 3}, "must divide"),
        ({}, {"batch_size_warmup_min_size": 2}, {}, "needs both"),
        ({}, {**WARM_UP, "batch_size_warmup_min_size": 3}, {}, "must be a multiple"),
        ({}, {**WARM_UP, "batch_size_warmup_tokens": "100ba"}, {}, "a number of tokens"),
        ({}, WARM_UP, {"eval": True}, "has no warm-up"),
    ],
)
def test_mistakes_are_named_before_data_is_opened(tmp_path, dataset, keys, keywords, message):
    with pytest.raises(fl.ConfigError, match=message):
        loader_of(tmp_path / "absent", dataset, keys, **keywords)


def test_other_things_than_a_block_and_its_data(tmp_path):
    with pytest.raises(fl.ConfigError, match="pass its train_loader"):
        fl.from_config(config(tmp_path))
    write_mds(tmp_path / "a/train", {"tokens": "bytes"}, [{"tokens": bytes(8)}])
    with pytest.raises(fl.DataError, match="needs a column 'input_ids' or 'text', but has 'tokens'"):
        loader_of(tmp_path / "a")
    write_mds(tmp_path / "b/train", {"input_ids": "bytes"}, [{"input_ids": bytes(8)}, {"input_ids": bytes(6)}])
    with pytest.raises(fl.DataError, match="row 1 of .*shard.00000.mds.*6 bytes"):
        list(loader_of(tmp_path / "b"))


def test_evaluation_passes_are_alike_and_give_every_rank_labels(data):
    cfg = config(data / "arrays")
    assert isinstance(fl.from_config(cfg.eval_loader, tokenizer=tokenizer(), device_batch_size=8), fl.EvalLoader)
    block = OmegaConf.to_container(cfg.eval_loader, resolve=True)
    for world_size, size, last_sizes, repeated in ((2, 16, [6, 6], 0), (8, 37, [1] * 8, 4)):
        ranks = [
            build_text_dataloader(block, tokenizer(), size, rank=r, world_size=world_size) for r in range(world_size)
        ]
        next(iter(ranks[0]))  # as Composer does before it trains
        passes = list(map(list, ranks))
        assert plain(ranks[0]) == plain(passes[0]) and set(map(len, passes)) == {len(ranks[0])}
        assert [len(batches[-1]["labels"]) for batches in passes] == last_sizes
        assert all((batch["labels"] != -100).any() and "_valid" not in batch for batch in flat(passes))
        seen = flat(map(documents_in, flat(passes)))
        assert set(seen) == set(documents()) and len(seen) == ROWS + repeated


def test_composers_calls_resume_a_warm_up_on_other_ranks(data):
    def ranks(world_size, micro=2):
        cfg = config(data / "arrays", sequence_packing=True, **WARM_UP)
        cfg.device_train_microbatch_size, options = micro, {"world_size": world_size}
        sizes = 16 // world_size, micro
        return [
            build_text_dataloader(cfg.train_loader, tokenizer(), *sizes, rank=r, **options) for r in range(world_size)
        ]

    def steps(loaders, count=None):
        return [flat(map(documents_in, step)) for step in itertools.islice(zip(*loaders, strict=True), count)]

    unbroken, before = steps(ranks(2)), ranks(2)
    seen = flat(steps(before, 7))
    state = through_json(before[1].dataset.state_dict(len(seen), True))  # Composer counts sequences
    alike, other = ranks(1, micro=4), ranks(1)
    for loader in alike + other:
        assert isinstance(loader, torch.utils.data.DataLoader) and loader.batch_size == 16
        loader.dataset.load_state_dict(state)
    assert steps(alike) == unbroken[7:]
    assert Counter(seen + flat(steps(other))) == Counter(documents())

    longer = build_text_dataloader(config(data / "arrays", {"max_seq_len": 64}).train_loader, tokenizer(), 8, 2)
    for foreign in (state, None, {"epoch": 0, "sample_in_epoch": 5, "num_canonical_nodes": 128}):
        with pytest.raises(fl.StateError, match="reset_time"):
            longer.dataset.load_state_dict(foreign)


def test_the_commands_take_a_block(data, tmp_path, capsys):
    OmegaConf.save(config(data / "arrays").train_loader, block := tmp_path / "block.yaml", resolve=True)
    assert main(["plan", str(block), "--global-batch-size", "10", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["steps"] == ROWS // 10
    assert main(["plan", str(block), "--global-batch-size", "10", "--world-size", "3"]) == 2
    assert "does not divide" in capsys.readouterr().err


def test_no_streaming_dataset(data):
    for kind in ("arrays", "bytes"):
        ds = pickle.loads(pickle.dumps(NoStreamingDataset(str(data / kind), "train", 10)))
        assert len(ds) == ROWS
        for index in (0, 5, -1):
            ids = list(documents()[index][:10])
            assert {k: v.tolist() for k, v in ds[index].items()} == {"input_ids": ids, "attention_mask": [1] * len(ids)}
        with pytest.raises(IndexError):
            ds[ROWS]
    for padding in ("max_length", False):
        ds = NoStreamingDataset(data / "text/train", None, 10, tokenizer(), pad_sequences=bool(padding))
        rows = flat(torch.utils.data.DataLoader(ds, 64, collate_fn=list))
        assert rows == [dict(tokenizer()(text, truncation=True, padding=padding, max_length=10)) for text in TEXTS]
    with pytest.raises(fl.ConfigError, match="holds text"):
        NoStreamingDataset(data / "text", "train", 10)
