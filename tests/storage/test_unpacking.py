import os

import pytest
from support import FIXTURES, copy_fixture, finish, order, snapshot, start_python, token_corpus, tokens_of

import feedline as fl

ZSTD = FIXTURES / "mds_compression/data/zstd"


def entries(cache):
    return [path for path in cache.rglob("*") if path.is_file() and path.name != "usage"]


def ids_of(path, **options):
    return order(fl.open(path, columns=["id"], **options))


def test_small_data_is_decompressed_into_memory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert ids_of(ZSTD) == list(range(14))
    assert not list(tmp_path.iterdir())


def test_data_too_large_for_memory_goes_to_the_default_cache(tmp_path, monkeypatch, budgets):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    budgets(memory=1000)
    assert ids_of(ZSTD) == list(range(14))
    assert len(entries(tmp_path / "feedline")) == 2


def test_a_chosen_cache_is_filled_once_and_the_source_is_left_alone(tmp_path, monkeypatch):
    source = snapshot(ZSTD)
    assert ids_of(ZSTD, cache=tmp_path) == list(range(14))
    made = {path: path.stat().st_ino for path in entries(tmp_path)}
    monkeypatch.setenv("FEEDLINE_CACHE", str(tmp_path))
    assert ids_of(ZSTD) == list(range(14))
    assert {path: path.stat().st_ino for path in entries(tmp_path)} == made
    assert len(made) == 2
    assert snapshot(ZSTD) == source


def test_rewritten_data_is_not_served_from_the_cache(tmp_path):
    for first_id in (0, 100):
        token_corpus(tmp_path / "new", [4], first_id, compression="gz")
        if first_id:
            os.rename(tmp_path / "data", tmp_path / "old")
        os.rename(tmp_path / "new", tmp_path / "data")
        assert ids_of(tmp_path / "data", cache=tmp_path / "cache") == list(range(first_id, first_id + 4))


def test_a_cache_that_cannot_be_written_is_a_warning(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(UserWarning, match="cannot be written"):
        assert ids_of(ZSTD, cache=tmp_path / "file") == list(range(14))


def test_without_a_cache_memory_stays_within_its_budget(tmp_path, budgets):
    budgets(memory=2000)
    ds = fl.open(token_corpus(tmp_path, [20] * 12, compression="zstd"), cache=False)
    batch = ds.shuffle().take(range(240))
    assert batch["input_ids"].tolist() == [tokens_of(i).tolist() for i in batch["id"]]
    assert 0 < sum(map(len, ds._stage.source._shards.block_cache.held.values())) <= 2000


def test_a_half_written_raw_shard_gives_way_to_the_compressed_one(tmp_path):
    folder = copy_fixture("mds_compression/data/zstd_raw_and_zip", tmp_path)
    os.truncate(folder / "shard.00000.mds", 100)
    assert ids_of(folder) == list(range(14))


def test_processes_that_start_together_share_a_cache(tmp_path):
    code = """
        import sys, feedline as fl
        print(fl.open(sys.argv[1], cache=sys.argv[2]).take(range(300))["id"].tolist())
    """
    data = token_corpus(tmp_path / "data", [10] * 30, compression="zstd")
    processes = [start_python(code, data, tmp_path / "cache") for _ in range(4)]
    assert [finish(process) for process in processes] == [list(range(300))] * 4
    assert len(entries(tmp_path / "cache")) == 30
