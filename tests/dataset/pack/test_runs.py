"""Packed datasets under loaders."""

import pickle
from itertools import islice

import numpy as np
import pytest
import torch
from support import ranks, through_json, write_mds

import feedline as fl


def documents(count, mean, first=1):
    """Document d is all `first + d`, and lengths are skewed."""
    lengths = np.random.default_rng(first).lognormal(np.log(mean) - 0.5, 1, count).astype(int) + 1
    return [np.full(n, first + d, np.uint16) for d, n in enumerate(lengths)]


def dataset(count, mean, first=1):
    return fl.from_arrays({"input_ids": documents(count, mean, first)})


def stored(folder, count):
    rows = ({"input_ids": tokens} for tokens in documents(count, 12))
    return write_mds(folder, {"input_ids": "ndarray:uint16"}, rows, size_limit=4096)


def steps(loaders, count):
    streams = [islice(loader.stream(), count) for loader in loaders]
    return [np.concatenate([b["input_ids"] for b in step]).tolist() for step in zip(*streams, strict=True)]


def mixture():
    web = dataset(600, 12).filter(lambda batch: np.array([len(row) > 2 for row in batch["input_ids"]]))
    sources = {"web": web, "code": dataset(200, 40, 1000)}
    packed = {name: ds.pack(64, group_size=20, block_size=1, cu_seqlens=True) for name, ds in sources.items()}
    return fl.mix({name: ds.shuffle(window=4) for name, ds in packed.items()}, {"web": 0.7, "code": 0.3})


@pytest.mark.filterwarnings("ignore:With window=4")
@pytest.mark.parametrize("stop", [1, 9, 30])
def test_a_filtered_packed_mixed_run_resumes_on_another_number_of_ranks(stop):
    expected = steps([fl.Loader(mixture(), 12)], stop + 15)
    before, after = ranks(mixture(), 4, 3), ranks(mixture(), 3, 4)
    seen = steps(before, stop)
    for loader in after:
        loader.load_state_dict(through_json(before[0].state_dict()))
    assert seen + steps(after, 15) == expected
    assert sum(after[0].stats()["rows"].values()) == 12 * (stop + 15)


def test_workers_give_the_same_batches_and_resume_mid_epoch(tmp_path):
    ds = fl.open(stored(tmp_path, 500)).pack(64, cu_seqlens=True).shuffle()
    plain = fl.Loader(ds, 4)
    steps([plain], 7)
    with fl.Loader(ds, 4, workers=2) as loader:
        loader.load_state_dict(plain.state_dict())
        for batch, expected in zip(loader, plain, strict=True):
            np.testing.assert_equal(batch, expected)
    assert loader.epoch == 1


def test_a_bad_document_masks_its_pack_and_no_other():
    tokens = documents(100, 12)
    labels = [None if d == 40 else row for d, row in enumerate(tokens)]
    ds = fl.from_arrays({"input_ids": tokens, "labels": labels}).pack(256, cu_seqlens=True)
    batches = list(fl.EvalLoader(ds, len(ds), on_error="mask"))
    holds_it = (fl.from_arrays({"input_ids": tokens}).pack(256).take(range(len(ds)))["input_ids"] == 41).any(axis=1)
    assert batches[0]["_valid"].tolist() == (~holds_it).tolist() != [True] * len(ds)
    assert batches[0]["cu_seqlens"][-1] == 256 * len(ds)


def test_skipping_and_seeking_read_only_the_documents_of_the_next_batch():
    class Counted(list):
        reads = 0

        def __getitem__(self, row):
            self.reads += 1
            return {"input_ids": super().__getitem__(row)}

    source = Counted(documents(400, 12))
    ds = fl.from_source(source).pack(64).shuffle()
    expected, loader = steps([fl.Loader(ds, 2, prefetch=0)], 70), fl.Loader(ds, 2, prefetch=0)
    assert steps([loader], 50) == expected[:50]
    loader.skip(10)
    assert steps([loader], 10) == expected[60:]
    loader.seek(10**6)
    source.reads = 0
    (batch,) = steps([loader], 1)
    assert source.reads == len(set(np.ravel(batch)) - {0})


def test_a_state_notices_other_packs():
    ds = dataset(100, 12)
    state = fl.Loader(ds.pack(64), 2).state_dict()
    changed = documents(100, 12)
    changed[33] = changed[33][1:]
    for other, difference in (
        (ds.pack(32), "pack had length=64"),
        (ds.pack(64, seed=1), "pack had seed=0"),
        (ds.pack(64, method="concatenate"), "pack had method="),
        (fl.from_arrays({"input_ids": changed}).pack(64), "gives other rows"),
    ):
        with pytest.raises(fl.StateError, match=difference):
            fl.Loader(other, 2).load_state_dict(state)


def test_weights_on_packed_sources_are_weights_in_tokens():
    sources = {"short": dataset(2000, 400).pack(2048), "long": dataset(200, 4000, 10_000).pack(2048)}
    tokens = fl.mix({name: ds.shuffle() for name, ds in sources.items()}, [1, 1]).take(np.arange(500))["input_ids"]
    assert abs(np.count_nonzero(tokens >= 10_000) / np.count_nonzero(tokens) - 0.5) < 0.01


@pytest.mark.parametrize("world_size", [1, 3, 8])
def test_evaluation_takes_equal_steps_and_counts_each_token_once(world_size):
    loaders = ranks(dataset(101, 12).pack(64), world_size, 2, loader=fl.EvalLoader)
    passes = [list(loader) for loader in loaders]
    assert {len(batches) for batches in passes} == {len(loaders[0])}
    seen = np.concatenate([batch["input_ids"][batch["_valid"]].ravel() for batches in passes for batch in batches])
    assert np.array_equal(np.sort(seen[seen > 0]), np.concatenate(documents(101, 12)))


def test_ranks_take_equally_many_steps():
    loaders = ranks(dataset(100, 3).pack(10).shuffle(), 4, 2, last="drop")
    assert {sum(1 for _ in loader) for loader in loaders} == {len(loaders[0])}


@pytest.mark.parametrize("output", ["numpy", "torch"])
def test_cu_seqlens_follow_the_segments_of_each_batch_of_a_mixture(output):
    for batch in fl.Loader(mixture(), 5, output=output, last="pad"):
        numbers = np.asarray(batch["segment_ids"])
        bounds = [*np.flatnonzero(np.diff(numbers, prepend=-1)), numbers.size]
        assert batch["cu_seqlens"].tolist() == bounds
        assert batch["cu_seqlens"].dtype == (torch.int32 if output == "torch" else np.int32)
        assert (type(batch["max_seqlen"]), batch["max_seqlen"]) == (int, np.diff(bounds).max())
    row = mixture()[0]
    assert row["cu_seqlens"].tolist() == [*np.flatnonzero(np.diff(row["segment_ids"], prepend=-1)), 64]


def test_rows_at_names_each_packs_documents(tmp_path):
    first, second = fl.open(stored(tmp_path, 300)).select(slice(150)), dataset(300, 12).select(slice(150, None))
    ds = fl.concat([first, second])
    loader = fl.Loader(ds.pack(64).shuffle(), 6)
    batch, origins = loader.batch_at(3), pickle.loads(pickle.dumps(loader.rows_at(3)))
    for tokens, positions, origin in zip(batch["input_ids"], batch["position_ids"], origins, strict=True):
        firsts = tokens[(positions == 0) & (tokens > 0)] - 1
        assert origin.documents == [fl.Loader(ds, 1).rows_at(row)[0] for row in firsts]
        assert origin == origin.documents[0]


def test_a_store_gives_the_same_batches_and_a_warm_start_needs_no_scan(tmp_path, bucket):
    def packed(path, **options):
        return fl.open(path, **options).pack(64, group_size=50, block_size=1).shuffle(window=4)

    url, options = bucket.upload(stored(tmp_path / "data", 1000)), {"storage_options": bucket.options}
    expected = steps([fl.Loader(packed(tmp_path / "data"), 8)], 20)
    packed(url, cache=tmp_path / "first", **options)
    (tmp_path / "second").mkdir()
    (tmp_path / "first" / "scans").rename(tmp_path / "second" / "scans")
    bucket.proxy.requests.clear()
    ds = packed(url, cache=tmp_path / "second", **options)
    assert len(bucket.shards_fetched()) <= 3  # for the fingerprint, since they are so small
    bucket.proxy.requests.clear()
    with fl.Loader(ds, 8) as loader:
        assert steps([loader], 20) == expected
    assert len(bucket.shards_fetched()) == len(set(bucket.shards_fetched())) > 5
