import collections
import math
import pickle

import numpy as np
import pytest
from support import flat, global_steps, ids, numbered, order, ranks, rows_of, token_corpus, tokens_of

import feedline as fl


def shares(rows):
    return dict(collections.Counter(i // 10**6 for i in rows))


def run(ds, epochs):
    return flat(order(ds, epoch) for epoch in range(epochs))


def worst_error(rows, source, share):
    """Over all stretches of an order, the furthest that a source's count strays from its share."""
    excess = np.cumsum([0, *((np.array(rows) // 10**6 == source) - share)])
    return excess.max() - excess.min()


def test_weights_are_exact_over_an_epoch():
    ds = fl.mix({"a": numbered(0, 90), "b": numbered(1, 910)}, {"a": 0.7, "b": 0.3})
    assert [shares(order(ds, epoch)) for epoch in (0, 1, 10**9)] == [{0: 700, 1: 300}] * 3


def test_by_default_an_epoch_is_one_pass_over_each_source():
    sources = [numbered(number, rows).shuffle() for number, rows in enumerate([5, 0, 17, 8])]
    assert sorted(order(fl.mix(sources), 4)) == sorted(row["id"] for source in sources for row in source)


@pytest.mark.parametrize("seed", range(30))
def test_any_stretch_is_within_log2_sources_rows_and_each_source_keeps_its_own_order(seed):
    rng = np.random.default_rng(seed)
    count = int(rng.integers(2, 20))
    sources = [numbered(number, int(rng.integers(1, 200))).shuffle(number) for number in range(count)]
    weights = rng.random(count) ** 3
    ds = fl.mix(sources, weights.tolist(), epoch_size=int(rng.integers(1, 900)), seed=seed)
    rows, depth = run(ds, 3), math.ceil(math.log2(count))
    for number, source in enumerate(sources):
        own = rows_of(number, rows)
        assert own == run(source, len(own) // len(source) + 1)[: len(own)]
        share = weights[number] / weights.sum()
        assert abs(len(own) - share * len(rows)) <= depth / 2
        first_epoch = rows[: len(ds)]
        assert worst_error(first_epoch, number, len(rows_of(number, first_epoch)) / len(ds)) <= depth


@pytest.mark.parametrize("seed", range(20))
def test_windowed_sources_give_exactly_their_next_rows_in_each_epoch(seed):
    rng = np.random.default_rng(seed)
    windows = rng.choice([4, 8, 12, None], 3).tolist()
    sources = [numbered(n, int(rng.integers(60, 200)), 3).shuffle(n, window) for n, window in enumerate(windows)]
    ds = fl.mix(sources, rng.random(3).tolist(), epoch_size=int(rng.integers(1, 700)), seed=seed)
    for epochs in (1, 2, 3):
        rows = run(ds, epochs)
        for number, source in enumerate(sources):
            own = rows_of(number, rows)
            assert sorted(own) == sorted(run(source, len(own) // len(source) + 1)[: len(own)])
    first_epoch = order(ds)
    assert worst_error(first_epoch, 0, len(rows_of(0, first_epoch)) / len(ds)) <= 2 * (ds._stage.traits.lanes or 1)


def test_a_windowed_mix_keeps_blocks_on_one_node_and_the_weights_on_every_node():
    sources = {
        "a": numbered(0, 1400 * 103, 103).shuffle(window=64),
        "b": numbered(1, 600 * 103, 103).shuffle(window=64),
    }
    ds = fl.mix(sources, {"a": 0.7, "b": 0.3})
    nodes = [np.array(ids(loader)) for loader in ranks(ds, 8, global_batch_size=512, last="drop")]
    assert sum(len(np.unique(node // 10**6 * 10**6 + node % 10**6 // 103)) for node in nodes) < 1.02 * 2000
    for node in nodes:
        in_each_batch = (node < 10**6).sum(axis=1)
        assert abs(in_each_batch.mean() - 0.7 * 64) < 0.1
        assert abs(in_each_batch - 0.7 * 64).max() <= 8


def test_windows_with_little_in_common_are_a_warning():
    ds = fl.mix([fl.range(1000, 5).shuffle(window=16), fl.range(1000, 5).shuffle(window=25)])
    with pytest.warns(UserWarning, match="the same window"):
        fl.Loader(ds, 4, rank=0, world_size=4)


def test_a_tiny_weight_is_served_over_the_run():
    ds = fl.mix([numbered(0, 50), numbered(1, 50)], [0.999, 0.001], epoch_size=100)
    assert shares(run(ds, 30))[1] == 3


def test_the_pattern_of_sources_moves_with_seed_and_epoch_and_no_rank_is_stuck_with_one():
    sources = [numbered(number, 40) for number in range(4)]
    patterns = {
        tuple(i // 10**6 for i in order(fl.mix(sources, seed=seed), epoch)[:4])
        for seed in range(6)
        for epoch in range(6)
    }
    assert len(patterns) == 8
    for loader in ranks(fl.mix(sources), 4, 4):
        assert shares(flat(ids(loader))) == dict.fromkeys(range(4), 10)


def test_the_order_depends_on_names_and_proportions_only():
    a, b = numbered(0, 30).shuffle(), numbered(1, 30).shuffle()
    spellings = [
        fl.mix({"a": a, "b": b}, {"a": 2 / 3, "b": 1 / 3}),
        fl.mix({"b": b, "a": a}, {"b": 50, "a": 100}),
        fl.mix({"b": b, "a": a}, [np.float32(0.1), np.float32(0.2)]),
    ]
    assert len({(*run(ds, 2), fl.Loader(ds, 1).get_state()) for ds in spellings}) == 1


@pytest.mark.parametrize("window", [None, 4])
def test_without_redraw_each_epoch_has_the_same_rows_in_a_new_order(window):
    sources = [numbered(0, 100, 5).shuffle(0, window), numbered(1, 30, 5).shuffle(0, window)]
    ds = fl.mix(sources, [1, 2], epoch_size=100, redraw=False)
    assert shares(order(ds)) == {0: 33, 1: 67}
    assert sorted(order(ds, 0)) == sorted(order(ds, 1)) == sorted(order(ds, 9))
    assert len(set(order(ds))) == 33 + 30
    assert rows_of(0, order(ds, 0)) != rows_of(0, order(ds, 1))


def test_a_schedule_switches_at_its_rows_and_sources_read_on():
    a, b, c = (numbered(number, 25).shuffle() for number in range(3))
    schedule = [(0, {"a": 1}), (10, {"a": 1, "b": 1}), (50, {"b": 2, "c": 1})]
    ds = fl.mix({"a": a, "b": b, "c": c}, schedule, epoch_size=40)
    rows = run(ds, 5)
    assert [shares(part) for part in (rows[:10], rows[10:50], rows[50:])] == [{0: 10}, {0: 20, 1: 20}, {1: 100, 2: 50}]
    assert (rows_of(0, rows), rows_of(1, rows), rows_of(2, rows)) == (run(a, 2)[:30], run(b, 5)[:120], run(c, 2))
    for step in (4, 5, 6, 19, 20, 24, 25, 26):
        saved, loader = fl.Loader(ds, 2), fl.Loader(ds, 2)
        saved.seek(step)
        loader.load_state_dict(saved.state_dict())
        assert flat(ids(loader.stream(5))) == rows[2 * step :]


@pytest.mark.parametrize("window", [None, 8])
def test_batches_from_one_source_at_a_time(window):
    sources = [numbered(number, 500, 5).shuffle(0, window) for number in range(2)]
    ds = fl.mix(sources, [3, 1], group_size=16)
    steps = global_steps(ranks(ds, 2, global_batch_size=16), 124)
    assert len(ds) == 992
    assert collections.Counter(tuple(shares(step)) for step in steps) == {(0,): 93, (1,): 31}
    assert sorted(rows_of(1, flat(steps))) == sorted(order(sources[1])[:496])
    with pytest.warns(UserWarning, match="group_size=24"):
        fl.Loader(ds, 24)


def test_repeated_sources_restore_halfway_through_a_later_epoch():
    ds = fl.mix([numbered(0, 40).shuffle().repeat(2.5), numbered(1, 200).shuffle().repeat(0.3)])
    saved, loader = fl.Loader(ds, 8), fl.Loader(pickle.loads(pickle.dumps(ds)), 8)
    saved.seek(50)
    loader.load_state_dict(saved.state_dict())
    assert flat(ids(loader.stream(4))) == run(ds, 4)[400:]


def test_mixtures_nest_and_take_more_stages():
    inner = fl.mix([numbered(0, 6).shuffle(), numbered(1, 6).shuffle()], [1, 3])
    outer = fl.mix({"inner": inner, "c": numbered(2, 6)}, {"inner": 2, "c": 1}, epoch_size=90)
    assert shares(order(outer.shuffle(), 1)) == {0: 15, 1: 45, 2: 30}
    assert order(outer.repeat(2), 1) == order(outer, 2) + order(outer, 3)


def test_stored_sources_are_mixed_with_their_values_and_padded_per_batch(tmp_path):
    short = fl.open(token_corpus(tmp_path, [4, 5]))
    long = fl.from_arrays({"id": [100, 101], "input_ids": [tokens_of(i, 11) for i in (100, 101)]})
    for ds in (fl.mix([short, long]).pad(), fl.mix([short.pad(), long.pad()])):
        loader = fl.Loader(ds, 2)
        for batch in loader:
            lengths = [11 if i >= 100 else 8 for i in batch["id"]]
            assert batch["attention_mask"].sum(axis=1).tolist() == lengths
            assert batch["input_ids"].shape[1] == max(lengths)
            assert batch["input_ids"][:, :8].tolist() == [tokens_of(i).tolist() for i in batch["id"]]
        assert {(origin.source, origin.file is None) for step in range(6) for origin in loader.rows_at(step)} == {
            ("0", False),
            ("1", True),
        }


def test_a_weight_of_zero_and_mostly_empty_sources_terminate():
    ds = fl.mix([numbered(0, 3), numbered(1, 0), numbered(2, 5)], [1, 0, 0])
    assert flat(ids(fl.Loader(ds, 4))) == [0, 1, 2, 0, 1, 2, 0, 1]


def test_a_thousand_sources_of_a_billion_rows():
    ds = fl.mix([fl.range(10**9).shuffle(seed) for seed in range(1000)], list(range(1, 1001)))
    loader = fl.Loader(ds, 2000)
    loader.seek(10**10)
    assert len(next(iter(loader))["id"]) == 2000
    assert abs(loader.stats()["rows"]["999"] - (2 * 10**13 + 2000) * 1000 / 500_500) < 15


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": {"a": -1, "b": 2}}, "weight of 'a' must be a finite number"),
        ({"weights": {"a": 1, "b": math.nan}}, "weight of 'b'"),
        ({"weights": {"a": 1, "b": math.inf}}, "weight of 'b'"),
        ({"weights": {"a": 1, "b": "1"}}, "weight of 'b'"),
        ({"weights": {"a": 0, "b": 0.0}}, "All the weights are 0"),
        ({"weights": {"a": 1}}, "no weight for 'b'"),
        ({"weights": {"a": 1, "b": 1, "c": 1}}, "weights for 'c', but the sources are 'a', 'b'"),
        ({"weights": [1]}, "dict with the keys"),
        ({"weights": [(5, {"a": 1, "b": 1})]}, "start at 0"),
        ({"weights": [(0, {"a": 1}), (5, {"b": 1})], "redraw": False}, "constant weights"),
        ({"weights": {"a": 1, "b": 1e-9}, "redraw": False}, "'b' would never be read"),
        ({"epoch_size": 0}, "epoch_size"),
        ({"epoch_size": 10, "group_size": 4}, "multiple of group_size"),
        ({"datasets": {}}, "at least one"),
        ({"datasets": {"a": fl.range(1), "b": fl.range(0)}, "weights": [1, 1]}, "'b' has a weight but no rows"),
        ({"datasets": {"a": fl.range(1), "b": fl.from_arrays({"x": [1]})}}, "'a' has 'id' and 'b' has 'x'"),
        ({"datasets": {"a": "some/path"}}, "not a feedline dataset"),
        ({"datasets": fl.range(1)}, "dict of datasets"),
    ],
)
def test_bad_mixtures_fail_at_construction(options, message):
    with pytest.raises(fl.ConfigError, match=message):
        fl.mix(**{"datasets": {"a": fl.range(5), "b": fl.range(5)}, **options})


def test_print_shows_sizes_weights_and_passes():
    web, code = fl.range(1000, 100).shuffle(window=4), fl.range(100).select(slice(50))
    assert str(fl.mix({"web": web, "code": code}, {"web": 0.7, "code": 0.3}, epoch_size=500).ragged()).splitlines() == [
        "ragged(): 500 rows",
        "└─ mix(seed=0, redraw=True): 500 rows",
        "   ├─ code [30%, 3 passes per epoch] select(start=0, step=1): 50 rows",
        "   │  └─ range, 1 block: 100 rows",
        "   └─ web [70%, 0.35 passes per epoch] WindowShuffle(window=4, seed=0): 1,000 rows",
        "      └─ range, 10 blocks: 1,000 rows",
        "columns: id",
    ]


@pytest.mark.parametrize("rows", [16, 17, 23, 31, 32, 40, 100])
@pytest.mark.parametrize("window", [None, 2])
def test_distinct_groups_have_no_row_twice_and_every_pass_is_whole(rows, window):
    sources = {"small": numbered(0, rows, 4).shuffle(0, window), "large": numbered(1, 500).shuffle(1)}
    ds, plain = (fl.mix(sources, [3, 1], epoch_size=320, group_size=16, distinct=each) for each in (True, False))
    given, before = (flat(order(each, epoch) for epoch in range(4)) for each in (ds, plain))

    def repeats(ids):
        return sum(len(set(ids[start : start + 16])) < 16 for start in range(0, len(ids), 16))

    assert (repeats(given), bool(repeats(before))) == (0, rows % 16 != 0)
    assert rows_of(1, given) == rows_of(1, before)
    small = rows_of(0, given)
    assert all(sorted(small[start : start + rows]) == list(range(rows)) for start in range(0, 900 - rows, rows))
    fresh = pickle.loads(pickle.dumps(fl.mix(sources, [3, 1], epoch_size=320, group_size=16, distinct=True)))
    assert [fresh.take([position], 3)["id"][0] for position in range(319, 250, -1)] == given[:-70:-1]


def test_distinct_groups_stay_so_through_a_remix():
    sources, rows, state = {"a": numbered(0, 21).shuffle(0), "b": numbered(1, 50).shuffle(1)}, [], None
    for weight in range(1, 12):
        loader = fl.Loader(fl.mix(sources, [weight, 3], group_size=8, distinct=True), 8)
        if state:
            loader.load_state_dict(state, remix=True)
        rows += global_steps([loader], 5)
        state = loader.state_dict()
    assert all(len(set(group)) == 8 for group in rows)
    counts = collections.Counter(rows_of(0, flat(rows))).values()
    assert len(counts) == 21 and max(counts) - min(counts) <= 1


def test_what_distinct_groups_refuse():
    ds = numbered(0, 20).shuffle(0)
    for source, size, message in (
        (ds, 1, "needs group_size"),
        (ds, 32, "'a' has 20 rows, too few for a distinct group of 32"),
        (ds.repeat(2), 4, "only once in an epoch, and 'a' may not"),
        (fl.concat([ds, ds]), 4, "only once"),
        (fl.mix([ds]), 4, "only once"),
    ):
        with pytest.raises(fl.ConfigError, match=message):
            fl.mix({"a": source}, group_size=size, distinct=True)
