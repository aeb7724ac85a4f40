"""The built-in samplers, and what one of a user's own gets for free."""

import collections
import dataclasses
import pickle
import time

import numpy as np
import pytest
from scipy import stats
from support import flat, global_steps, ids, order, ranks, token_corpus, tokens_of

import feedline as fl
from feedline import samplers
from feedline.testing import check_sampler

PERMUTATIONS = [
    samplers.FullScan(),
    samplers.Shuffle(1),
    samplers.WindowShuffle(3, 1),
    samplers.BlockShuffle(1),
    samplers.BlockShuffle(6, 2),
    samplers.RunShuffle(1),
    samplers.RunShuffle(8, 3),
    samplers.ReservoirShuffle(1, run=4, held=4),
    samplers.ReservoirShuffle(6, run=7, held=3, seed=4),
    samplers.ReservoirShuffle(2),
    samplers.Cached(samplers.WindowShuffle(3)),
]


class Rotated(samplers.Sampler):
    def __init__(self, step):
        self.step = step

    def rows(self, layout, epoch, positions):
        return (positions + self.step * (epoch + 1)) % layout.rows


def name_of(sampler):
    return f"{type(sampler).__name__}{list(sampler.settings().values())}"


@pytest.mark.parametrize("sampler", [*PERMUTATIONS, Rotated(3)], ids=name_of)
def test_keeps_the_promises(sampler):
    check_sampler(sampler)
    ds = fl.range(203, block_size=9).sample(sampler)
    assert sorted(order(ds, 1)) == list(range(203))
    assert order(pickle.loads(pickle.dumps(ds)), 1) == order(ds, 1)


@pytest.mark.filterwarnings("ignore:.*(lanes|window)")
@pytest.mark.parametrize("sampler", [*PERMUTATIONS, Rotated(3)], ids=name_of)
def test_shards_and_resumes_on_another_world_size(sampler):
    ds, options = fl.range(203, block_size=9).sample(sampler), {"global_batch_size": 12, "last": "pad"}
    first, second = ranks(ds, 2, **options), ranks(ds, 3, **options)
    seen = global_steps(first, 11)
    for loader in second:
        loader.load_state_dict(first[0].state_dict())
    assert seen + global_steps(second, 25) == global_steps([fl.Loader(ds, **options)], 36)


def test_samplers_chain_and_hand_on_their_layout():
    class EvenBlocks(samplers.Sampler):
        varies_by_epoch = False

        def layout(self, layout):
            return samplers.Layout(layout.sizes[::2])

        def length(self, layout):
            return self.layout(layout).rows

        def rows(self, layout, epoch, positions):
            blocks, offsets = self.layout(layout).locate(positions)
            return layout.starts[2 * blocks] + offsets

    check_sampler(EvenBlocks())
    rows = order(fl.range(100, 10).sample(EvenBlocks()).sample(samplers.BlockShuffle(1)))
    assert sorted(rows[::10]) == [0, 20, 40, 60, 80] != rows[::10]
    assert rows == [first + offset for first in rows[::10] for offset in range(10)]


def test_block_shuffle_gives_each_rank_its_own_blocks_front_to_back():
    ds = fl.range(1200, block_size=10).sample(samplers.BlockShuffle(lanes=4))
    seen = [flat(ids(loader)) for loader in ranks(ds, 4, 5)]
    for rows in seen:
        assert rows == [first + offset for first in rows[::10] for offset in range(10)]
        assert rows != sorted(rows)
    with pytest.warns(UserWarning, match="lanes=6"):
        fl.Loader(ds, 5, rank=0, world_size=3)


def test_run_shuffle_keeps_runs_together_and_moves_the_short_one():
    ds, tails = fl.range(1003).sample(samplers.RunShuffle(10)), set()
    for epoch in range(5):
        batches = [order(ds, epoch)[start : start + 10] for start in range(0, 1003, 10)]
        assert all(batch == list(range(batch[0], batch[0] + len(batch))) for batch in batches)
        assert batches != sorted(batches)
        tails.add(batches[-1][0])
    assert len(tails) > 2


@pytest.mark.parametrize("prefetch", [0, None])
def test_the_reservoir_reads_whole_runs_in_sequence_and_holds_few(prefetch):
    reads = []

    class Recording:
        def __len__(self):
            return 4000

        def __getitem__(self, index):
            return reads.append(index) or {"id": index}

    ds = fl.from_source(Recording()).sample(samplers.ReservoirShuffle(lanes=2, run=50, held=5))
    with fl.EvalLoader(ds, 10, rank=1, world_size=2, prefetch=prefetch) as loader:
        reads.clear()
        batches = ids(loader)
    assert sorted(flat(batches)) == list(range(2000, 4000))
    assert sorted(reads) == sorted([*range(2000, 4000), *range(2000, 2200)])
    assert reads[500:1500] == list(range(reads[500], reads[500] + 1000))
    assert 0 < len(ds._stage._held) <= 5
    assert np.mean([len({i // 50 for i in batch}) for batch in batches]) > 4


def test_the_reservoir_returns_the_right_values_across_passes(tmp_path):
    ds = fl.open(token_corpus(tmp_path, [9, 14, 11])).sample(samplers.ReservoirShuffle(2, run=4, held=2)).repeat(2.5)
    batch = ds.take(range(85))
    assert batch["input_ids"].tolist() == [tokens_of(i).tolist() for i in batch["id"]]
    assert batch["id"].tolist() == [o.row_in_source for o in fl.Loader(ds, 85, locality=False).rows_at(0)]


def test_weighted_with_replacement():
    weights = np.array([0, 1, 2, 0, 5, 0.5, 0])
    sampler = samplers.Weighted(weights, length=50_000, seed=1)
    check_sampler(sampler, fl.range(7), repeats=True)
    counts = np.bincount(order(fl.range(7).sample(sampler)), minlength=7)
    assert not counts[weights == 0].any()
    assert stats.chisquare(counts[weights > 0], weights[weights > 0] * 50_000 / weights.sum()).pvalue > 1e-4


def test_weighted_without_replacement_draws_one_by_one_by_weight():
    weights = {0: 1, 2: 2, 3: 5}
    sampler = samplers.Weighted([1, 0, 2, 5], replacement=False)
    check_sampler(sampler, fl.range(4))
    ds = fl.range(4).sample(sampler)
    counts = collections.Counter(tuple(order(ds, epoch)) for epoch in range(3000))
    expected = [3000 * weights[a] / 8 * weights[b] / (8 - weights[a]) for a, b, _ in counts]
    assert len(counts) == 6
    assert stats.chisquare(list(counts.values()), expected).pvalue > 1e-4


@pytest.mark.parametrize("replacement", [True, False])
def test_weights_by_a_label_column_give_exact_shares(replacement):
    labels = np.array(["cat"] * 900 + ["dog"] * 90 + ["emu"] * 10)
    ds = fl.from_arrays({"id": np.arange(1000), "label": labels})
    sampler = samplers.LabelWeighted("label", {"cat": 0.5, "dog": 0.45, "emu": 0.05}, replacement=replacement)
    check_sampler(sampler, ds, repeats=replacement)
    sampled = ds.sample(sampler)
    assert len(sampled) == (1000 if replacement else 200)
    shares = collections.Counter(labels[order(sampled, 3)].tolist())
    assert shares == {"cat": len(sampled) * 0.5, "dog": len(sampled) * 0.45, "emu": len(sampled) * 0.05}
    assert len({i for epoch in range(70) for i in order(sampled, epoch)}) > 990


def test_labels_are_balanced_by_default_and_row_weights_may_be_a_column():
    ds = fl.from_arrays({"id": np.arange(10), "quality": [0.0] * 9 + [2.0]})
    assert order(ds.sample(samplers.Weighted("quality", 3))) == [9, 9, 9]
    assert order(ds.sample(samplers.LabelWeighted([0] * 9 + [1]))).count(9) == 5


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: samplers.Weighted([1, -1, 1]), "row 1 is -1"),
        (lambda: samplers.Weighted([1, 1, np.nan]), "row 2 is nan"),
        (lambda: samplers.Weighted([0, 0, 0]), "All the weights are 0"),
        (lambda: samplers.Weighted([1, None, 1]), "must be numbers"),
        (lambda: samplers.Weighted([1, 1]), "2 values, but its input has 3 rows"),
        (lambda: samplers.Weighted([1, 1, 0], 3, replacement=False), "a length of 2, not 3"),
        (lambda: samplers.Weighted("score"), "no column 'score'"),
        (lambda: samplers.LabelWeighted([1, 2, 2], {1: 1, 3: 1}), "labels are 1, 2, but .* 1, 3"),
        (lambda: samplers.LabelWeighted([1, None, 2]), "no nulls"),
        (lambda: samplers.Ids([0, 3]), "include 3"),
        (lambda: samplers.Ids([-1]), "include -1"),
        (lambda: samplers.Ids([0.0]), "integers"),
        (lambda: samplers.ReservoirShuffle(1, held=0), "held must be at least 1"),
        (lambda: samplers.Ids([[1], [1, 2]]), "cannot be read as an array"),
        (lambda: samplers.Shuffle, "an instance"),
    ],
)
def test_bad_settings_fail_at_construction(make, message):
    with pytest.raises(fl.ConfigError, match=message):
        fl.range(3).sample(make())


def test_weights_for_rows_that_move_are_refused():
    with pytest.raises(fl.ConfigError, match="before any shuffle"):
        fl.range(3).shuffle().sample(samplers.Weighted([1, 2, 3]))


def test_ids_replay_an_exported_order(tmp_path):
    exported = np.array([[4, 4, 0], [2, 1, 3]], ">u2")
    np.save(tmp_path / "ids.npy", exported)
    from_array, from_file = (fl.range(5).sample(samplers.Ids(given)) for given in (exported, tmp_path / "ids.npy"))
    loader = fl.Loader(pickle.loads(pickle.dumps(from_file)), 3)
    loader.load_state_dict(fl.Loader(from_array, 3).state_dict())
    assert ids(loader.stream(2)) == exported.tolist()
    with pytest.raises(fl.ConfigError, match="cover 2 epochs"):
        next(iter(loader))
    assert order(fl.range(5).sample(samplers.Ids([3, 1])).select([1]), 7) == [1]


def test_a_large_file_of_ids_is_checked_as_it_is_read_and_may_shrink(tmp_path):
    path, exported = tmp_path / "ids.npy", np.zeros(5_000_000, np.int8)
    exported[1000] = -1
    np.save(path, exported)
    ds = fl.range(5).sample(samplers.Ids(path))
    with pytest.raises(fl.ConfigError, match="row -1 for position 1,000"):
        ds[1000]
    np.save(path, exported[:10])
    with pytest.raises(fl.DataError, match="ids.npy.*has changed"):
        ds[4_000_000]
    for contents in (b"", b"0,1,2\n", path.read_bytes()[:-1]):
        path.write_bytes(contents)
        with pytest.raises(fl.DataError, match="ids.npy"):
            samplers.Ids(path)


def sampler_of(rows, **members):
    return type("Custom", (samplers.Sampler,), {"rows": lambda self, *args: rows(*args), **members})()


@pytest.mark.parametrize("rows", [lambda p: p + 1, lambda p: p - 1, lambda p: p[:1], lambda p: p * 1.0])
def test_rows_out_of_range_or_shape_are_refused_at_construction(rows):
    with pytest.raises(fl.ConfigError, match="Custom"):
        fl.range(10).sample(sampler_of(lambda layout, epoch, positions: rows(positions)))


@pytest.mark.parametrize(
    ("sampler", "message"),
    [
        (sampler_of(lambda layout, e, p: np.arange(len(p)) % layout.rows), "other positions"),
        (sampler_of(lambda layout, e, p: p * 2 % layout.rows), "row 0 comes 2 times"),
        (sampler_of(lambda layout, e, p: p + e), "gave row 1"),
        (sampler_of(lambda layout, e, p: (p + e) % layout.rows, varies_by_epoch=False), "varies_by_epoch"),
        (sampler_of(lambda layout, e, p: p, layout=lambda self, layout: samplers.Layout([3])), "Custom.layout"),
    ],
    ids=range(5),
)
def test_check_sampler_names_the_broken_promise(sampler, message):
    with pytest.raises(AssertionError, match=message):
        check_sampler(sampler)


def test_check_sampler_notices_the_global_generator():
    with pytest.raises(AssertionError, match="differently a second time"):
        check_sampler(sampler_of(lambda layout, epoch, p: np.random.permutation(layout.rows)[p]), fl.range(100))


def test_a_state_covers_the_settings_of_a_users_sampler():
    @dataclasses.dataclass(slots=True)
    class Slotted(samplers.Sampler):
        _seed: int

        def rows(self, layout, epoch, positions):
            return positions

    for kind, setting in ((Rotated, "step"), (Slotted, "_seed")):
        state = fl.Loader(fl.range(9).sample(kind(1)), 3).state_dict()
        with pytest.raises(fl.StateError, match=f"{setting}=1, and now has {setting}=2"):
            fl.Loader(fl.range(9).sample(kind(2)), 3).load_state_dict(state)


def test_a_state_sees_into_a_dataclass_and_other_objects_are_a_warning():
    @dataclasses.dataclass
    class Options:
        seed: int

    def holding(options):
        sampler = sampler_of(lambda layout, epoch, positions: positions)
        sampler.options = options
        return fl.Loader(fl.range(9).sample(sampler), 3)

    with pytest.raises(fl.StateError, match="options="):
        holding(Options(1)).load_state_dict(holding(Options(0)).state_dict())
    with pytest.warns(UserWarning, match="Custom.options cannot be fingerprinted"):
        holding(object())


def test_a_users_sampler_is_never_called_from_two_threads_at_once():
    class Memo(samplers.Sampler):
        def rows(self, layout, epoch, positions):
            self.epoch = epoch
            time.sleep(0.002)
            return (positions + self.epoch) % layout.rows

    loader = fl.Loader(fl.range(100).sample(Memo()), 10, prefetch=2)
    for step in range(20):
        assert next(iter(loader))["id"][0] == (10 * step + step // 10) % 100
        assert loader.batch_at(50)["id"][0] == 5


def test_one_long_label_costs_only_its_own_length(tmp_path, monkeypatch):
    monkeypatch.setattr("feedline.dataset.scan._SMALLEST_PART", 700)
    labels = ["x" * 2000 if row == 1500 else f"é{row % 11}" for row in range(2000)]
    (tmp_path / "a.csv").write_text("id,label\n" + "".join(f"{i},{x}\n" for i, x in enumerate(labels)), "utf-8")
    loaders = [
        fl.Loader(fl.open(tmp_path / "a.csv", cache=tmp_path / "cache").sample(samplers.LabelWeighted(given)), 500)
        for given in ("label", "label", labels, np.array(labels))
    ]
    assert len({(loader.get_state(), loader.batch_at(1)["id"].tobytes()) for loader in loaders}) == 1
    assert sum(file.stat().st_size for file in (tmp_path / "cache").rglob("*.npy")) < 100_000


def test_a_state_is_refused_once_a_users_sampler_gives_another_order():
    def loader(shift):
        return fl.Loader(fl.range(9).sample(sampler_of(lambda layout, epoch, positions: (positions + shift) % 9)), 3)

    loader(1).load_state_dict(state := loader(1).state_dict())
    with pytest.raises(fl.StateError, match="Custom .* other rows"):
        loader(2).load_state_dict(state)
