import collections
import pickle

import numpy as np
import pytest
from scipy import stats
from support import flat, global_steps, ids, order, ranks, snapshot, token_corpus, tokens_of, write_mds

import feedline as fl

BLOCKED = fl.range(6000, block_size=50)


@pytest.mark.parametrize(
    "rows",
    [
        slice(None),
        slice(3, 40, 7),
        slice(-5, None),
        slice(None, None, -3),
        slice(9, 2),
        slice(4, 5, 10**30),
        range(2, 9),
    ],
    ids=str,
)
def test_select_a_slice(rows):
    ds = fl.range(50, block_size=6).select(rows)
    expected = list(rows if isinstance(rows, range) else range(50)[rows])
    assert [row["id"] for row in ds] == expected
    assert sorted(row["id"] for row in ds.shuffle(window=2)) == sorted(expected)


def test_select_a_list_or_a_mask():
    rows = np.array([7, 2, 2, 9])
    ds = fl.range(10).select(rows)
    rows[0] = 0
    assert order(ds) == [7, 2, 2, 9]
    assert order(fl.range(10).select(np.arange(10) % 4 == 0)) == [0, 4, 8]


@pytest.mark.parametrize("rows", [[10], [-1], [0.5], [True], range(5, 11), slice(0, 5, 0), slice("a"), 3])
def test_select_refuses(rows):
    with pytest.raises(fl.ConfigError):
        fl.range(10).select(rows)


@pytest.mark.parametrize(
    "varying",
    [fl.range(10).shuffle(), fl.range(10).resize(7), fl.mix([fl.range(5)] * 2), fl.concat([fl.range(9).shuffle()])],
)
def test_views_refuse_an_input_that_varies_by_epoch(varying):
    for view in (lambda ds: ds.select([0]), lambda ds: ds.split({"a": 1}), lambda ds: ds.filter(bool)):
        with pytest.raises(fl.ConfigError, match=r"Call it before any shuffle.*\.shuffle\(\)"):
            view(varying.ragged())


@pytest.mark.parametrize("block_size", [1, 7, 1000])
def test_split_is_disjoint_complete_exact_and_random(block_size):
    ds = fl.range(1000, block_size)
    parts = ds.split({"train": 0.7, "val": 0.2, "test": 0.1}, seed=1)
    assert {name: len(part) for name, part in parts.items()} == {"train": 700, "val": 200, "test": 100}
    assert sorted(flat(order(part, epoch) for epoch, part in enumerate(parts.values()))) == list(range(1000))
    assert order(ds.split({"test": 100, "val": 200, "train": 700}, seed=1)["val"]) == order(parts["val"])
    chosen = flat(order(ds.split({"a": 0.9, "b": 0.1}, seed)["b"]) for seed in range(200))
    assert stats.chisquare(np.bincount(chosen, minlength=1000)).pvalue > 1e-4


def test_views_of_a_huge_dataset_need_no_table_of_rows():
    parts = fl.range(2**62).select(slice(5, None, 2)).split({"train": 0.999, "val": 0.001})
    assert sum(map(len, parts.values())) == 2**61 - 2
    assert fl.concat(list(parts.values())).resize(2**62).shuffle(window=16)[2**61]["id"] % 2 == 1


@pytest.mark.parametrize(
    "shares", [{}, {"a": 0.8, "b": 0.1}, {"a": 1.5, "b": -0.5}, {"a": 0.999, "b": 0.001}, [0.5, 0.5]]
)
def test_split_refuses(shares):
    with pytest.raises(fl.ConfigError):
        fl.range(100).split(shares)


def test_filter_scans_only_the_named_columns_once(tmp_path):
    rows = [{"id": i, "image": b"not an image"} for i in range(300)]
    ds, seen = fl.open(write_mds(tmp_path, {"id": "int", "image": "png"}, rows)), []
    kept = ds.filter(lambda batch: seen.append(batch) or batch["id"] % 3 == 0, columns=["id"])
    assert (len(kept), kept.columns) == (100, ["id", "image"])
    assert flat(ids(seen)) == list(range(300))
    assert {tuple(batch) for batch in seen} == {("id",)}


def test_filter_by_length_then_take_a_thousand_with_no_writes_to_the_source(tmp_path):
    rows = [{"id": i, "input_ids": tokens_of(i, 1 + i % 4)} for i in range(2400)]
    ds = fl.open(write_mds(tmp_path, {"id": "int", "input_ids": "ndarray:uint16"}, rows, size_limit=5000))
    before = snapshot(tmp_path)
    long = ds.filter(lambda batch: [len(row) > 2 for row in batch["input_ids"]], ["input_ids"], cache_key="long")
    assert order(long.select(slice(1000)).pad()) == [i for i in range(2400) if i % 4 > 1][:1000]
    assert snapshot(tmp_path) == before


def test_a_filter_is_kept_only_under_a_key_and_for_the_same_data(tmp_path):
    scans = []

    def filtered(**options):
        ds = fl.open(tmp_path / "data")
        return order(ds.filter(lambda batch: scans.append(1) or batch["id"] % 2 == 0, **options))

    token_corpus(tmp_path / "data", [6])
    for options, total in (({}, 1), ({}, 2), ({"cache_key": "a"}, 3), ({"cache_key": "a"}, 3), ({"cache_key": "b"}, 4)):
        assert (filtered(**options), len(scans)) == ([0, 2, 4], total)
    (tmp_path / "data").rename(tmp_path / "old")
    token_corpus(tmp_path / "data", [6], first_id=1)
    assert filtered(cache_key="a") == [2, 4, 6]


def test_a_state_covers_a_filters_mask_not_its_function():
    ds = fl.range(300)
    first = ranks(ds.filter(lambda batch: batch["id"] % 3 == 0).shuffle(), 2, 6, last="pad")
    same = ds.filter(lambda batch: ~(batch["id"] % 3).astype(bool), cache_key="thirds").shuffle()
    seen, second = global_steps(first, 4), ranks(pickle.loads(pickle.dumps(same)), 3, 4, last="pad")
    for loader in second:
        loader.load_state_dict(first[0].state_dict())
    assert flat(seen + global_steps(second, 5)) == order(same)
    with pytest.raises(fl.StateError, match="filter had digest="):
        fl.Loader(ds.filter(lambda batch: batch["id"] % 3 == 1).shuffle(), 4).set_state(first[0].get_state())


@pytest.mark.parametrize("fn", [lambda batch: True, lambda batch: batch["id"] % 2, lambda batch: [True], "id > 3"])
def test_a_filter_must_return_a_mask(fn):
    with pytest.raises(fl.ConfigError, match="mask|boolean for each row"):
        len(fl.range(10).filter(fn))


def test_an_error_in_a_filter_keeps_its_type_and_names_the_rows():
    with pytest.raises(FileNotFoundError, match="rows 0 to 9"):
        len(fl.range(10).filter(lambda batch: open("/no such file").close(), cache_key="a"))


def test_two_views_with_one_cache_on_two_ranks_are_disjoint_and_complete(tmp_path):
    ds = fl.open(token_corpus(tmp_path / "data", [11, 12, 13], compression="zstd"), cache=tmp_path / "cache")
    views = [ds.filter(lambda batch, k=k: batch["id"] % 2 == k, ["id"], cache_key=f"parity {k}") for k in (0, 1)]
    assert sorted(flat(flat(ids(loader)) for view in views for loader in ranks(view, 2, 3))) == list(range(36))


@pytest.mark.parametrize("times", [0.3, 1, 2.5, 1 / 3])
def test_repeat_reads_on_with_a_new_shuffle_each_pass(times):
    source = fl.range(30).shuffle(2)
    ds = source.repeat(times)
    assert len(ds) == round(30 * times)
    run = flat(order(ds, epoch) for epoch in range(7))
    assert run == flat(order(source, epoch) for epoch in range(18))[: len(run)]
    assert flat(order(fl.range(30).repeat(times), epoch) for epoch in range(7)) == [i % 30 for i in range(len(run))]


@pytest.mark.parametrize("window", [None, 4])
@pytest.mark.parametrize("rows", [25, 225])
def test_resize_without_redraw_keeps_its_rows_and_reorders_them(rows, window):
    ds = fl.range(100, block_size=5).shuffle(window=window).resize(rows, redraw=False)
    counts = [collections.Counter(order(ds, epoch)) for epoch in range(3)]
    assert counts[0] == counts[1] == counts[2]
    assert collections.Counter(counts[0].values()) == ({1: 25} if rows == 25 else {2: 75, 3: 25})
    assert order(ds, 0)[-25:] != order(ds, 1)[-25:]


def test_resize_refuses():
    for make in (lambda: fl.range(0).resize(1), lambda: fl.range(5).repeat(-1), lambda: fl.range(2**62).repeat(2)):
        with pytest.raises(fl.ConfigError):
            make()


def test_concat(tmp_path):
    stored = fl.open(token_corpus(tmp_path, [3, 2]))
    in_memory = fl.from_arrays({"input_ids": np.array([tokens_of(5)], np.int64), "id": [5]})
    ds = fl.concat([stored, stored.select([]), in_memory, stored.shuffle()])
    batch = ds.take([5, 4, 0, 6], epoch=3)
    assert batch["id"].tolist() == [5, 4, 0, order(stored.shuffle(), 3)[0]]
    assert batch["input_ids"].tolist() == [tokens_of(i).tolist() for i in batch["id"]]
    assert [origin.source for origin in fl.Loader(ds, 2).rows_at(2)] == [str(tmp_path), "arrays"]
    for bad in ([], [stored, fl.range(3)], [stored, "path"], stored):
        with pytest.raises(fl.ConfigError):
            fl.concat(bad)


SCATTERED = np.random.default_rng(0).permutation(6000)[:3000]


@pytest.mark.parametrize(
    "view",
    [
        BLOCKED.select(slice(100, None, 2)),
        BLOCKED.select(slice(None, None, -1)),
        BLOCKED.select(np.sort(SCATTERED)),
        BLOCKED.select(SCATTERED),
        BLOCKED.select(SCATTERED).ragged().repeat(2),
        BLOCKED.select(SCATTERED).select(slice(2500)),
        BLOCKED.select(SCATTERED).split({"a": 0.9, "b": 0.1})["a"],
        BLOCKED.filter(lambda batch: batch["id"] % 3 > 0),
        BLOCKED.split({"a": 0.5, "b": 0.5})["b"],
        BLOCKED.repeat(1.5),
        fl.concat([BLOCKED.select(SCATTERED), BLOCKED]),
    ],
    ids=range(11),
)
def test_a_window_shuffle_of_a_view_is_still_cheap_to_read(view):
    rows = order(view.shuffle(window=4))
    assert sorted(rows) == sorted(order(view))
    assert max(len({i // 50 for i in rows[start : start + 40]}) for start in range(0, len(rows), 40)) <= 9
    assert len({i // 1000 for i in rows[:1500]}) == 6


@pytest.mark.parametrize("seed", range(30))
def test_the_parts_of_any_split_keep_the_stored_order(seed):
    rng = np.random.default_rng(seed)
    counts = [*rng.integers(0, rng.choice([4, 300]), rng.integers(1, 5)).tolist(), 1]
    ds = fl.range(sum(counts), block_size=int(rng.integers(1, 200)))
    parts = [[row["id"] for row in part] for part in ds.split(dict(zip("abcde", counts, strict=False)), seed).values()]
    assert [sorted(part) for part in parts] == parts
    assert (list(map(len, parts)), sorted(flat(parts))) == (counts, list(range(len(ds))))


def test_a_split_of_repeated_rows_is_refused():
    with pytest.raises(fl.ConfigError, match="Split first"):
        fl.range(100).repeat(2).split({"train": 0.9, "val": 0.1})


def test_a_kept_filter_of_arrays_is_for_those_arrays_only():
    for wanted in ([3, 4], [500]):
        ds = fl.from_arrays({"id": np.arange(1000), "ok": np.isin(np.arange(1000), wanted)})
        assert order(ds.filter(lambda batch: batch["ok"], cache_key="ok")) == wanted
