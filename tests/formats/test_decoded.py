"""Decoded blocks: how often they are decoded, where they are kept, and what fork and exit do to them."""

import gc
import pickle
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from columnar import counted, one_epoch, varied_table, window_in, write_lance, write_parquet
from support import checked_ids, finish, order, ranks, run_python, start_python

import feedline as fl
from feedline.dataset.pipeline import sources_of
from feedline.formats.parquet.source import RowGroupDecoder, RowGroupReader
from feedline.storage.blocks import memory_budget

BLOCK = 50 * (8 + 2 * 64)  # bytes, decoded


@pytest.fixture(autouse=True)
def no_earlier_sources():
    gc.collect()


@pytest.fixture
def corpus(tmp_path):
    return write_parquet(tmp_path / "data", 4, 500, 50, 64)


@pytest.fixture
def decoded(monkeypatch):
    return counted(monkeypatch, RowGroupReader, "decode")


@pytest.fixture
def huge(tmp_path, monkeypatch, tune):
    """One row group that makes 40 blocks, and a list of how many rows each step of decoding gave."""
    tune(parquet_largest_whole=4 * BLOCK, parquet_largest_part=BLOCK, parquet_step=BLOCK // 3)
    steps = counted(monkeypatch, RowGroupDecoder, "next_rows")
    return write_parquet(tmp_path / "data", 1, 2000, None, 64), steps


def held_bytes(ds):
    (source,) = sources_of(ds._stage)
    return sum(
        held.size for block in list(source.counted()._blocks.block_cache.held.values()) for held in block.values()
    )


def entries(cache):
    return [path for path in cache.rglob("*") if path.is_file() and path.stat().st_size > BLOCK]


@pytest.mark.parametrize("prefetch", [None, 0])
def test_a_window_decodes_each_block_once_within_the_budget(corpus, decoded, budgets, tmp_path, prefetch):
    budgets(memory=20 * BLOCK)
    ds, seen = fl.open(corpus, cache=tmp_path / "cache").shuffle(0, window=4), []
    with fl.Loader(ds, 16, prefetch=prefetch, locality=False) as loader:
        for batch in loader.stream(1):
            seen += checked_ids([batch])
            assert held_bytes(ds) <= 22 * BLOCK
    assert sorted(block for block, _ in decoded) == list(range(40))
    assert not entries(tmp_path / "cache")
    assert seen == order(ds)


def test_a_window_beyond_memory_is_kept_in_the_cache(corpus, decoded, budgets, tmp_path):
    budgets(memory=4 * BLOCK)
    ds = fl.open(corpus, cache=tmp_path / "cache").shuffle(0, window=20)
    seen = checked_ids(one_epoch(ds))
    assert len(decoded) == len(entries(tmp_path / "cache")) == 40
    assert checked_ids(one_epoch(pickle.loads(pickle.dumps(ds)))) == seen == order(ds)
    assert len(decoded) == 40


def test_each_loader_decides_for_itself_where_blocks_are_kept(corpus, budgets, tmp_path):
    budgets(memory=20 * BLOCK)
    ds = fl.open(corpus, cache=tmp_path / "cache")
    with fl.Loader(ds.shuffle(0, window=20), 100) as beyond_memory:
        assert sorted(checked_ids(one_epoch(ds.shuffle(0, window=4)))) == order(ds) == list(range(2000))
        assert not entries(tmp_path / "cache")
        assert sorted(checked_ids(beyond_memory)) == list(range(2000))
    assert entries(tmp_path / "cache")


def test_one_loader_does_not_drop_the_blocks_that_another_keeps(corpus, decoded, tune):
    tune(small_source_at_opening=0)
    ds = fl.open(corpus)
    with fl.Loader(ds.shuffle(0), 64) as training:
        list(training)
        one_epoch(ds)
        list(training)
    assert len(decoded) == 40


def test_a_map_dataset_keeps_blocks_where_its_sampler_has_chosen(corpus, budgets, tmp_path):
    from feedline.integrations.torch import BatchSampler, MapDataset

    budgets(memory=4 * BLOCK)
    rows = MapDataset(fl.open(corpus, cache=tmp_path / "cache").shuffle(0, window=20))
    BatchSampler(rows, 20)
    rows[0]
    assert len(entries(tmp_path / "cache")) == 1


def test_every_type_comes_back_from_the_cache_and_a_damaged_entry_is_made_again(tmp_path, budgets):
    pq.write_table(varied_table(), path := tmp_path / "a.parquet", row_group_size=6)
    budgets(memory=100)

    def rows():
        ds = fl.open(path, cache=tmp_path / "cache").shuffle(0, window=4)
        return sorted((row for rows in one_epoch(ds, collate=list) for row in rows), key=lambda row: row["id"])

    assert rows() == rows() == varied_table().to_pylist()
    kept = [entry for entry in (tmp_path / "cache").rglob("*") if entry.stat().st_size > 1000 and entry.is_file()]
    assert len(kept) == 10
    kept[0].write_bytes(b"\x07" * 200 + kept[0].read_bytes()[200:])
    assert rows() == varied_table().to_pylist()


def test_a_full_shuffle_that_fits_is_decoded_once_for_all_epochs(corpus, decoded):
    with fl.Loader(fl.open(corpus).shuffle(0), 64) as loader:
        assert Counter(checked_ids(loader.stream(3))) == dict.fromkeys(range(2000), 3)
    assert len(decoded) == 40


@pytest.mark.parametrize(("cache", "outcome"), [(None, "into the cache"), (False, "over and over")])
def test_a_full_shuffle_beyond_memory_is_right_and_names_the_fix(corpus, budgets, cache, outcome):
    expected = order(fl.open(corpus).shuffle(0))
    budgets(memory=20 * BLOCK)
    ds = fl.open(corpus, cache=cache)
    with pytest.warns(UserWarning, match=outcome) as warnings:
        loader = fl.Loader(ds.shuffle(0), 400)
    with loader:
        assert checked_ids(loader.stream(1)) == expected
    assert cache is None or held_bytes(ds) <= 22 * BLOCK
    fl.Loader(ds.shuffle(0, window=window_in(warnings)), 400)


def test_a_stage_that_reads_some_columns_still_uses_the_cache(corpus, budgets, decoded):
    packed = fl.open(corpus).pack(128, columns=[])
    budgets(memory=4 * BLOCK)
    decoded.clear()
    sources_of(packed._stage)[0].counted()._blocks.block_cache.held.clear()
    with pytest.warns(UserWarning, match="into the cache"):
        batches = one_epoch(packed.shuffle(0), 100, prefetch=0)
    assert sum(int(batch["input_ids"].sum()) for batch in batches) == sum(range(2000)) * 64 + 2000 * sum(range(1, 65))
    assert len(decoded) == 40


def test_sources_share_one_budget(corpus, budgets):
    budgets(memory=10 * BLOCK)
    sources = [fl.open(corpus) for _ in range(5)]
    assert [order(ds) for ds in sources] == [list(range(2000))] * 5
    assert 0 < sum(map(held_bytes, sources)) <= memory_budget().limit


def test_memory_levels_off_over_200_files(tmp_path, budgets):
    budgets(memory=20 * BLOCK)
    ds, peaks = fl.open(write_parquet(tmp_path, 200, 50, None, 64)), []
    with fl.Loader(ds, 50) as loader:
        peaks = [held_bytes(ds) for _ in loader.stream(1)]
    assert max(peaks) <= 22 * BLOCK


def test_a_huge_row_group_is_read_in_order_in_one_pass(huge, budgets, tmp_path):
    budgets(memory=8 * BLOCK)
    ds = fl.open(huge[0], cache=tmp_path / "cache")
    assert ds._stage.layout.sizes.tolist() == [50] * 40
    assert checked_ids(one_epoch(ds, prefetch=0)) == list(range(2000))
    assert (len(huge[1]), entries(tmp_path / "cache")) == (40, [])
    assert held_bytes(ds) <= 9 * BLOCK


def test_a_huge_row_group_is_shuffled_in_one_pass(huge, budgets):
    budgets(memory=12 * BLOCK)
    ds = fl.open(huge[0]).shuffle(0, window=4)
    seen = checked_ids(one_epoch(ds))
    assert len(huge[1]) == 40
    assert seen == order(ds) != sorted(seen) == list(range(2000))


def test_a_huge_row_group_with_no_cache_is_right_and_reported(huge, budgets):
    budgets(memory=12 * BLOCK)
    with pytest.warns(UserWarning, match="very large row groups"):
        seen = checked_ids(one_epoch(fl.open(huge[0], cache=False).shuffle(0, window=4)))
    assert seen == order(fl.open(huge[0]).shuffle(0, window=4))


def test_a_huge_row_group_in_a_store(huge, bucket):
    ds = fl.open(bucket.upload(huge[0]), storage_options=bucket.options).shuffle(0, window=4)
    assert checked_ids(one_epoch(ds)) == order(fl.open(huge[0]).shuffle(0, window=4))


def test_rows_larger_than_the_budget(tmp_path, budgets):
    values = [bytes([number]) * 200_000 for number in range(6)]
    pq.write_table(pa.table({"data": values}), tmp_path / "a.parquet", row_group_size=2)
    budgets(memory=100_000)
    assert fl.open(tmp_path).take([5, 0, 3])["data"] == [values[5], values[0], values[3]]


def test_a_long_value_that_many_rows_share_is_held_once(tmp_path):
    codes = pa.array(np.arange(20_000) % 2, pa.int8())
    prompts = pa.DictionaryArray.from_arrays(codes, ["a" * 10_000, "b" * 10_000])
    pq.write_table(pa.table({"prompt": prompts}), tmp_path / "a.parquet", store_schema=False)
    ds = fl.open(tmp_path)
    assert ds.take([19_999, 0])["prompt"] == ["b" * 10_000, "a" * 10_000]
    assert held_bytes(ds) < 1 << 20


@pytest.fixture(params=["parquet", "lance"])
def path(request, tmp_path):
    if request.param == "parquet":
        return write_parquet(tmp_path / "data", 4, 2000, 100, 256)
    return write_lance(tmp_path / "data.lance", 0, 8000, 100, 256).uri


def test_two_ranks_with_two_workers_share_blocks_through_the_cache(path, tmp_path, tune):
    tune(small_source=0)
    ds, seen = fl.open(path, cache=tmp_path / "cache").shuffle(0, window=8), []
    for loader in ranks(ds, 2, 50, workers=2):
        with loader:
            seen += checked_ids(loader.stream(1))
    assert sorted(seen) == list(range(8000))
    assert len(entries(tmp_path / "cache")) == 80


def test_children_go_on_with_the_parents_iterator(path, tmp_path):
    (script := tmp_path / "children.py").write_text("""if True:
        import json, multiprocessing, sys
        import feedline as fl

        def total(loader, results):
            results.put(sum(int(batch["id"].sum()) for batch in loader or batches))

        if __name__ == "__main__":
            loader = fl.Loader(fl.open(sys.argv[1]).shuffle(0, window=4), 16, prefetch=4)
            batches = iter(loader)
            first, totals = int(next(batches)["id"].sum()), []
            for method in ("fork", "spawn", "forkserver"):
                context = multiprocessing.get_context(method)
                results = context.Queue()
                child = context.Process(target=total, args=(None if method == "fork" else loader, results))
                child.start()
                totals.append(first + results.get(timeout=120))
                child.join()
                assert child.exitcode == 0
            print(json.dumps([*totals, first + sum(int(batch["id"].sum()) for batch in batches)]))
    """)
    code = "import os, sys; os.execv(sys.executable, [sys.executable, *sys.argv[1:]])"
    assert run_python(code, script, path) == [sum(range(8000))] * 4


def test_a_forked_child_opens_reads_and_ends_as_usual(path):
    code = """
        import os, sys
        import feedline as fl
        ds = fl.open(sys.argv[1])
        ds.take(range(300))
        if not (pid := os.fork()):
            assert ds[7000]["id"] == fl.open(sys.argv[1])[7000]["id"] == 7000
            del ds
        else:
            print(os.waitpid(pid, 0)[1])
    """
    assert run_python(code, path) == 0


def test_an_exit_with_reads_under_way_is_quiet(path):
    code = """
        import sys
        import feedline as fl
        batches = iter(fl.Loader(fl.open(sys.argv[1]).shuffle(0, window=4), 16))
        print(len(next(batches)["id"]))
    """
    assert [finish(process) for process in [start_python(code, path) for _ in range(3)]] == [16] * 3
