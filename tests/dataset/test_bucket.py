import itertools
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import flat, global_steps, ids, ranks, through_json, tokens_of, write_mds

import feedline as fl
from feedline.transforms import CausalLM


def lognormal(rows, seed=0):
    return np.clip(np.random.default_rng(seed).lognormal(3, 0.7, rows).astype(int), 1, 200)


def documents(rows=300, first_id=0, seed=0):
    numbers = first_id + np.arange(rows)
    tokens = list(map(tokens_of, numbers, lognormal(rows, seed)))
    return fl.from_arrays({"id": numbers, "input_ids": tokens})


def by(values):
    return fl.from_arrays({"id": np.arange(len(values)), "value": values})


def batches_of(ds, epoch=0):
    return [ds.take([position], epoch) for position in range(len(ds))]


def check_tokens(batch):
    for row_id, tokens, mask in zip(batch["id"], batch["input_ids"], batch["attention_mask"], strict=True):
        assert np.array_equal(tokens[mask == 1], tokens_of(row_id, mask.sum()))


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    columns = {"id": "int", "input_ids": "ndarray:uint16"}
    rows = [{**row, "id": int(row["id"])} for row in documents()]
    return write_mds(tmp_path_factory.mktemp("stored"), columns, rows, size_limit=2000, compression="zstd")


# Which rows share a batch


def test_an_epoch_has_each_row_once_within_the_budget_and_members_change():
    ds = documents(2000).bucket(by="input_ids", budget=512, seed=0).shuffle(seed=0).pad()
    loader = fl.Loader(ds, 1)
    epochs = [list(loader) for _ in range(2)]
    for batches in epochs:
        assert len(batches) == len(ds) and sorted(flat(ids(batches))) == list(range(2000))
        assert max(batch["input_ids"].size for batch in batches) <= 512
        tokens = sum(batch["attention_mask"].sum() for batch in batches)
        assert tokens > 0.95 * sum(batch["input_ids"].size for batch in batches) and tokens > 0.85 * 512 * len(ds)
        check_tokens(batches[0])
    first, second = ({frozenset(rows) for rows in ids(batches)} for batches in epochs)
    assert len(first & second) < 0.1 * len(ds)
    assert ids(epochs[1]) == ids(batches_of(ds, 1))


@pytest.mark.parametrize("seed", range(20))
def test_any_sizes_and_groups_keep_the_limits(seed):
    rng = np.random.default_rng(seed)
    count, group_size = int(rng.integers(1, 200)), int(rng.choice([1, 7, 50, 1000]))
    values = [rng.integers(0, 30, count), rng.random(count) * 30, rng.random(count).astype("f4"), np.full(count, 0.1)]
    values, (rows, budget) = values[seed % 4], [(None, 30), (5, 45.5), (4, None)][seed % 3]
    ds = by(values).bucket("value", rows=rows, budget=budget, classes=False, group_size=group_size)
    batches = list(fl.Loader(ds.repeat(2), 1))
    assert sorted(flat(ids(batches))) == sorted(2 * list(range(count)))
    for batch in batches:
        assert 0 < len(batch["id"]) <= (rows or count)
        assert not budget or len(batch["id"]) * float(batch["value"].max()) <= budget
    assert budget or len(ds) == -(-count // 4)


def test_the_usual_steps_divide_an_epoch_under_a_budget():
    for seed in range(4):
        assert len(by(lognormal(8000, seed)).bucket("value", budget=400)) % 8 == 0


def test_numbers_far_from_zero_are_still_grouped():
    ds = by(10**9 + np.random.default_rng(0).permutation(1000)).bucket("value", rows=10)
    assert max(np.ptp(batch["value"]) for batch in ds) < 30


@pytest.mark.parametrize("classes", [["1:1", "4:3", "16:9"], [0.75, 1.0, 1.0001], [-1, 7, 2**60], [True, False]])
def test_classes_never_share_a_batch(classes):
    ds = by([classes[i] for i in np.random.default_rng(0).integers(0, len(classes), 200)]).bucket("value", rows=8)
    for epoch in range(2):
        batches = batches_of(ds, epoch)
        assert all(len(set(batch["value"])) == 1 for batch in batches)
        assert sum(len(batch["id"]) < 8 for batch in batches) <= len(classes)
        assert sorted(flat(ids(batches))) == list(range(200))
    assert ids(batches) != ids(ds) and "by classes" in str(ds)


def test_many_numbers_are_classes_on_request():
    speakers = by(np.arange(600) // 3)
    assert len(speakers.bucket("value", rows=4)) == 150
    assert len(speakers.bucket("value", rows=4, classes=True)) == 200


@pytest.mark.parametrize("make", [lambda n: "x" * n, bytes, lambda n: ["word"] * n, lambda n: np.zeros((n, 3))])
def test_whatever_has_a_length_counts_by_it(make):
    ds = by([make(n) for n in [0, *lognormal(60)]]).bucket("value", budget=200, classes=False)
    assert all(len(batch["value"]) * max(map(len, batch["value"])) <= 200 for batch in ds)
    assert sorted(flat(ids(ds))) == list(range(61)) and len(ds) < 20


def test_a_group_is_a_block_of_consecutive_rows(stored):
    ds = fl.open(stored).bucket("input_ids", rows=5, group_size=50).shuffle(window=4).pad()
    groups = [{i // 50 for i in rows} for rows in ids(fl.Loader(ds, 1))]
    assert all(len(group) == 1 for group in groups) and len(set().union(*groups[:20])) == 4


def test_no_rows_give_no_batches():
    assert not list(documents(5).select([]).bucket("input_ids", budget=10))


# In a loader


def test_steps_are_equal_on_any_number_of_ranks_and_after_a_resume():
    ds = documents().bucket("input_ids", budget=256).shuffle().pad()
    expected = global_steps(ranks(ds, 1, 1, global_batch_size=4, last="drop"), 20)
    first = ranks(ds, 4, global_batch_size=4, last="drop")
    assert global_steps(first, 7) == expected[:7]
    resumed = ranks(ds, 2, 1, global_batch_size=4, last="drop")
    for loader in resumed:
        loader.load_state_dict(through_json(first[3].state_dict()))
    assert global_steps(resumed, 13) == expected[7:]
    for loader in first:
        loader.seek(17)
    assert global_steps(first, 1) == [expected[17]]
    for step in (3, 17):
        assert flat([origin.row for origin in loader.rows_at(step)] for loader in resumed) == expected[step]
        assert flat(ids(loader.batch_at(step) for loader in resumed)) == expected[step]


def test_a_state_knows_the_batches():
    state = fl.Loader(documents().bucket("input_ids", rows=4), 1).state_dict()
    with pytest.raises(fl.StateError, match="seed=0"):
        fl.Loader(documents().bucket("input_ids", rows=4, seed=1), 1).load_state_dict(state)
    with pytest.raises(fl.StateError, match="batch_rows=4"):
        fl.Loader(documents().bucket("input_ids", rows=5), 1).load_state_dict(state)


def test_a_mixture_takes_whole_batches_and_can_be_remixed():
    sources = {"a": documents(200), "b": documents(40, 1000)}
    sources = {name: ds.bucket("input_ids", rows=4).shuffle() for name, ds in sources.items()}
    loader = fl.Loader(fl.mix(sources, {"a": 1, "b": 1}, epoch_size=100).pad(), 1)
    before = list(itertools.islice(loader, 40))
    assert sum((batch["id"] >= 1000).all() for batch in before) == 20
    assert sorted(i for i in flat(ids(before)) if i >= 1000) == sorted(2 * list(range(1000, 1040)))
    assert [origin.source for origin in loader.rows_at(5)] == ["ab"[before[5]["id"][0] // 1000]] * 4
    remixed = fl.Loader(fl.mix(sources, {"a": 1, "b": 0}, epoch_size=100).pad(), 1)
    remixed.load_state_dict(loader.state_dict(), remix=True)
    batches = before + list(itertools.islice(remixed, 30))
    assert sorted(i for i in flat(ids(batches)) if i < 1000) == list(range(200))
    list(map(check_tokens, batches))


def as_image(row, rng):
    return {"id": row["id"], "image": np.full((row["value"], 12 // row["value"]), rng.random())}


def with_keys(batch, keys):
    return {**batch, "key": keys}


def test_later_maps_see_rows_and_batches_with_a_key_for_each_row():
    ds = by([2, 3, 4] * 20).bucket("value", rows=4).shuffle().map(as_image, seed=0).map_batches(with_keys, seed=0)
    batches = list(fl.Loader(ds, 1).stream(2))
    assert ds.columns == ["id", "image", "key"]
    assert {batch["image"].shape for batch in batches} == {(4, 2, 6), (4, 3, 4), (4, 4, 3)}
    assert len({key for batch in batches for key in batch["key"]}) == 120
    assert len({image.max() for batch in batches for image in batch["image"]}) == 120
    with fl.Loader(ds, 1, workers=1) as loader:
        for mine, theirs in zip(batches, loader.stream(2), strict=True):
            assert all(np.array_equal(mine[name], theirs[name]) for name in mine)


def test_a_collate_function_gets_the_rows_of_one_batch():
    ds = documents().bucket("input_ids", budget=256)
    assert list(fl.Loader(ds, 1, collate=lambda rows: [row["id"] for row in rows])) == ids(ds)


def test_filler_is_whole_batches_without_labels():
    ds = documents(50).bucket("input_ids", rows=4).pad().map_batches(CausalLM())
    each = [list(loader) for loader in ranks(ds, 4, 1, loader=fl.EvalLoader)]
    assert list(map(len, each)) == [4] * 4
    assert sorted(flat(batch["id"][batch["_valid"]] for batch in flat(each))) == list(range(50))
    filler = [batch for batch in flat(each) if not batch["_valid"].any()]
    assert len(filler) == 3 and all((batch["labels"] == -100).all() for batch in filler)


@pytest.mark.parametrize("whole_batch", [False, True])
def test_a_bad_row_is_named_or_masked_alone(whole_batch):
    bucketed = documents().bucket("input_ids", rows=8)
    bad = bucketed[2]["id"].tolist()[slice(None) if whole_batch else slice(5, 6)]

    def decode(row):
        if row["id"] in bad:
            raise ValueError("damaged")
        return row

    ds = bucketed.map(decode).pad()
    with pytest.raises(fl.DataError, match=f"row {bad[0]} of"):
        list(fl.Loader(ds, 1))
    loader = fl.Loader(ds, 1, on_error="mask")
    batches = list(loader)
    assert len(batches) == len(bucketed) and len(batches[2]["id"]) == (1 if whole_batch else 8)
    assert sorted(flat(batch["id"][batch["_valid"]] for batch in batches)) == sorted(set(range(300)) - set(bad))
    assert loader.stats()["rows_masked"] == len(bad)


def test_the_share_of_bad_rows_counts_rows_and_not_batches():
    def decode(row):
        return {"id": row["id"], "value": 1 // int(row["id"] % 40)}

    loader = fl.Loader(by(np.arange(4400)).bucket("value", rows=200).map(decode), 1, on_error="mask")
    assert len(list(loader)) == 22 and loader.stats()["rows_masked"] == 110


# The scan


def test_the_lengths_are_those_that_pack_keeps_and_a_pickle_finds_the_plan_again(stored):
    calls = []

    def counted(row):
        calls.append(row["id"])
        return row

    ds = fl.open(stored).map(counted)
    ds.pack(256, cache_key="v1")
    calls.clear()
    expected = ds.bucket("input_ids", budget=256, cache_key="v1")
    assert len(calls) < 20
    plain = fl.open(stored).bucket("input_ids", budget=256)
    assert ids(pickle.loads(pickle.dumps(plain))) == ids(expected)


def test_a_row_that_has_grown_since_the_scan_is_refused():
    extra = []
    ds = documents(20).map(lambda row: {"input_ids": [*row["input_ids"], *extra]}).bucket("input_ids", budget=200)
    extra += [1] * 200
    with pytest.raises(fl.DataError, match="when the batches were planned"):
        ds[0]


# Refusals


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        ([[1], [1] * 11], {"budget": 10}, r"'value' of row 1 of .*a.parquet has 11 values, more than budget=10"),
        ([1.5, 30.5], {"budget": 30}, r"row 1 of .*a.parquet is 30.5, more than budget=30"),
        ([1.5, float("nan")], {"rows": 2}, r"row 1 of .*a.parquet is nan"),
        ([1, -1], {"budget": 2}, r"row 1 of .*a.parquet is -1"),
        ([1, None], {"rows": 2}, r"row 1 of .*a.parquet: it is null"),
        ([None, "a"], {"rows": 2}, r"row 0 of .*a.parquet: it is null"),
        ([[1], None], {"rows": 2}, r"row 1 of .*a.parquet: it is null"),
        (np.array([1], "m8[s]"), {"rows": 2}, "of type timedelta"),
        ([{"a": 1}], {"rows": 2}, "has no length"),
        (["a", "b"], {"budget": 2}, "holds classes"),
        (list(map(str, range(200))), {"rows": 2}, "200 different texts"),
        ([[1]], {"rows": 2, "classes": True}, "needs a number or a string"),
        ([1], {}, "rows=, budget=, or both"),
        ([1], {"budget": 0}, "budget must be a number above 0"),
        ([1], {"rows": 0}, "rows must be at least 1"),
        ([1], {"by": "length", "rows": 1}, "no column 'length' to bucket by. The columns are 'value'"),
    ],
)
def test_bad_input_is_named(tmp_path, values, options, message):
    pq.write_table(pa.table({"value": values}), tmp_path / "a.parquet")
    with pytest.raises(fl.FeedlineError, match=message):
        fl.open(tmp_path / "a.parquet").bucket(**{"by": "value", **options})


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda ds, _: fl.Loader(ds, 8), "batch size must be 1, not 8"),
        (lambda ds, _: fl.mix({"a": ds, "b": documents(5)}), "Call bucket on each"),
        (lambda ds, _: ds.pack(256), "before any shuffle, mix, bucket"),
        (lambda ds, _: fl.mix([ds], group_size=2, distinct=True), "distinct=True cannot follow bucket"),
        (lambda ds, _: ds.select([0]), "before any shuffle, mix, bucket"),
        (lambda ds, _: ds.sample(fl.samplers.ReservoirShuffle(2)), "cannot follow bucket"),
        (lambda ds, folder: fl.write(ds, folder / "out"), "whole batch"),
        (lambda ds, _: documents(5).shuffle().bucket("id", rows=2), r"ds.bucket\(...\).shuffle\(\)"),
    ],
)
def test_what_takes_single_rows_refuses_batches(tmp_path, use, message):
    with pytest.raises(fl.ConfigError, match=message):
        use(documents(20).bucket("input_ids", rows=4), tmp_path)
