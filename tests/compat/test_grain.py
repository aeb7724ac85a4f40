import itertools
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import grain.python as grain
import numpy as np
import pytest
from support import even_corpus, flat, ids, order, run_python, tokens_of

import feedline as fl
from feedline.compat.grain import DataSource, IndexSampler
from feedline.formats.mds.source import MdsSource


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return even_corpus(tmp_path_factory.mktemp("data"), 5, 10, compression="zstd")


def keys(sampler, indices):
    return [sampler[index].record_key for index in indices]


@pytest.mark.parametrize("wrap", [DataSource, lambda ds: ds], ids=["wrapped", "bare"])
@pytest.mark.parametrize("kind", [IndexSampler, grain.IndexSampler])
def test_grains_loader_reads_and_resumes(folder, wrap, kind):
    def iterator():
        sampler = kind(50, shuffle=True, num_epochs=2, seed=1)
        return iter(grain.DataLoader(data_source=wrap(fl.open(folder)), sampler=sampler, operations=[grain.Batch(5)]))

    expected, first, second = ids(iterator()), iterator(), iterator()
    assert sorted(flat(expected[:10])) == sorted(flat(expected[10:])) == list(range(50))
    seen = ids(itertools.islice(first, 13))
    second.set_state(first.get_state())
    assert seen + ids(second) == expected


def test_in_grains_worker_processes(folder):
    from absl import flags

    flags.FLAGS.mark_as_parsed()  # Grain reads a flag when it starts workers
    sampler = IndexSampler(50, grain.ShardOptions(1, 2), shuffle=True, num_epochs=1, seed=1)
    rows = list(grain.DataLoader(data_source=DataSource(fl.open(folder)), sampler=sampler, worker_count=2))
    assert [row["id"] for row in rows] == keys(sampler, range(1, 50, 2))
    assert all(np.array_equal(row["input_ids"], tokens_of(row["id"])) for row in rows)


@pytest.mark.skipif(not hasattr(grain.MapDataset, "_getitems"), reason="this Grain asks for one row at a time")
def test_a_map_dataset_can_read_many_rows_at_once(folder):
    source = grain.MapDataset.source(DataSource(fl.open(folder))).shuffle(seed=0)
    with mock.patch.object(MdsSource, "read", autospec=True, side_effect=MdsSource.read) as read:
        rows = source._getitems(range(50))
    assert read.call_count == 1
    assert flat(ids(source.batch(10).to_iter_dataset())) == [row["id"] for row in rows] != list(range(50))


def test_a_source_is_safe_in_threads_and_pickles(folder):
    for ds in (fl.open(folder).shuffle(), fl.open(folder).sample(fl.samplers.ReservoirShuffle(2, run=4, held=2))):
        source = pickle.loads(pickle.dumps(DataSource(ds)))
        with ThreadPoolExecutor(16) as threads:
            assert [row["id"] for row in threads.map(source.__getitem__, [*range(50)] * 4)] == order(ds) * 4


def test_the_repr_tells_the_rows_and_not_the_path(folder, tmp_path):
    code = """
        import json, sys, feedline as fl
        from feedline.compat import DataSource
        print(json.dumps(repr(DataSource(fl.open(sys.argv[1])))))
    """
    ours = repr(DataSource(fl.open(folder)))
    assert ours == run_python(code, shutil.copytree(folder, tmp_path / "moved"))
    other = even_corpus(tmp_path / "other", 5, 10, first_id=1, compression="zstd")
    assert ours not in (repr(DataSource(fl.open(other))), repr(DataSource(fl.open(folder).shuffle())))


def test_grains_datasets_are_feedline_sources():
    theirs = grain.MapDataset.range(20).map(lambda i: {"id": 2 * i})
    assert sorted(flat(ids(fl.Loader(fl.from_source(theirs).shuffle(), 4)))) == list(range(0, 40, 2))
    plain = fl.from_source(grain.RangeDataSource(start=3, stop=9, step=1))
    assert plain.take([0, 5])["value"].tolist() == [3, 8]


@pytest.mark.parametrize("shards", [1, 3, 7])
@pytest.mark.parametrize("drop", [False, True])
def test_epochs_are_whole_permutations_at_any_shard_count(shards, drop):
    size, ds = 50 - 50 % shards * drop, fl.range(50).shuffle(4)
    by_shard = []
    for shard in range(shards):
        sampler = IndexSampler(50, grain.ShardOptions(shard, shards, drop), shuffle=True, num_epochs=3, seed=4)
        options = grain.ReadOptions(0, 0)
        by_shard.append(list(grain.DataLoader(data_source=range(50), sampler=sampler, read_options=options)))
    seen = [key for turn in itertools.zip_longest(*by_shard) for key in turn if key is not None]
    assert seen == flat(order(ds, epoch)[:size] for epoch in range(3))


def test_large_and_endless_samplers():
    sampler, indices = IndexSampler(10**12, shuffle=True, seed=0), [0, 4095, 4096, 10**12 - 1]
    assert (
        keys(sampler, [5 * 10**12 + i for i in indices]) == fl.range(10**12).shuffle().take(indices, 5)["id"].tolist()
    )
    assert keys(IndexSampler(3), range(7)) == [0, 1, 2, 0, 1, 2, 0] and IndexSampler(3)[0].rng is None


def test_generators_differ_by_seed_and_index():
    def draws():
        return [IndexSampler(9, seed=seed)[index].rng.integers(2**62) for seed in range(3) for index in range(3)]

    assert len(set(draws())) == 9 and draws() == draws()


def test_refusals():
    for arguments, message in [
        ((0,), "num_records"),
        ((5, grain.NoSharding(), True), "needs a seed"),
        ((5, grain.NoSharding(), False, 0), "num_epochs"),
        ((5, grain.ShardOptions(0, 6, True)), "drop all"),
        ((5, True), "ShardOptions"),
    ]:
        with pytest.raises(fl.ConfigError, match=message):
            IndexSampler(*arguments)
    with pytest.raises(IndexError):
        IndexSampler(5, num_epochs=1)[5]
    with pytest.raises(fl.ConfigError, match="fl.open"):
        DataSource([1, 2])


def test_a_bucketed_dataset_is_refused_at_once():
    with pytest.raises(fl.ConfigError, match="whole batch"):
        DataSource(fl.range(8).bucket("id", rows=2))
