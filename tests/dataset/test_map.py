import pickle
import threading

import numpy as np
import pytest
import torch
from support import flat, numbered, ranks, token_corpus

import feedline as fl


def noisy(row, rng):
    return {**row, "noise": rng.random()}


def keyed(batch, keys):
    return {**batch, "noise": keys}


SEEDED = {
    "last": lambda ds: ds.shuffle().map(noisy, seed=1),
    "before the shuffle": lambda ds: ds.map(noisy, seed=1).shuffle(),
    "batches": lambda ds: ds.shuffle().map_batches(keyed, seed=1),
    "in a mix": lambda ds: fl.mix([ds.map(noisy, seed=1).shuffle(), ds.map(noisy, seed=1)], [3, 1], epoch_size=48),
    "batches in a mix": lambda ds: fl.mix([ds.map_batches(keyed, seed=1)] * 2, [20, 1], epoch_size=48),
    "repeated": lambda ds: ds.select(slice(12)).map(noisy, seed=1).repeat(4),
}


def noise(loaders, steps):
    return [flat(flat(b["noise"].tolist() for b in next(each.steps())) for each in loaders) for _ in range(steps)]


@pytest.mark.parametrize("pipeline", SEEDED)
def test_randomness_follows_the_final_position_alone(pipeline):
    ds = SEEDED[pipeline](fl.range(48))
    unbroken = noise(ranks(ds, 1, 12), 8)
    assert len(set(flat(unbroken))) == 96
    assert ds.take(np.arange(12, 24), epoch=1)["noise"].tolist() == unbroken[5]
    before = ranks(ds, 3, 2, global_batch_size=12)
    after = ranks(pickle.loads(pickle.dumps(ds)), 2, 6)
    first = noise(before, 3)
    for loader in after:
        loader.load_state_dict(before[0].state_dict())
    assert first + noise(after, 5) == unbroken


def test_keys_are_pinned():
    keys = fl.range(9).map_batches(keyed, seed=1).take([0, 8], epoch=2)["noise"]
    assert keys.tolist() == [224806400155297453, 2617989044841048476]


def test_seeds_and_chained_maps_draw_apart():
    def again(row, rng):
        return {**row, "again": rng.random()}

    row = fl.range(1).map(noisy, seed=1).map(again, seed=1)[0]
    assert len({row["noise"], row["again"], fl.range(1).map(noisy, seed=2)[0]["noise"]}) == 3


def test_map_batches_is_given_the_loaders_batches():
    ds = fl.range(1000).map_batches(lambda batch: {"id": batch["id"], "total": int(batch["id"].sum())})
    assert [batch["total"] for batch in fl.Loader(ds, 3)] == [
        sum(range(i, min(i + 3, 1000))) for i in range(0, 1000, 3)
    ]
    assert ds[7] == {"id": 7, "total": 7}
    with pytest.raises(fl.ConfigError, match="'total'.*last stage"):
        fl.mix([ds, ds]).take([0, 1, 2, 3])


def test_tensors_and_text_come_through():
    def convert(batch):
        return {"half": torch.tensor(batch["id"], dtype=torch.bfloat16), "text": batch["id"].astype(str)}

    ds = fl.range(4).map_batches(convert)
    first, _ = fl.Loader(ds, 2)
    assert (first["half"].dtype, first["half"].tolist(), first["text"]) == (torch.bfloat16, [0, 1], ["0", "1"])
    assert [row["half"].item() for row in ds] == [0, 1, 2, 3]


def test_new_columns_can_be_padded_listed_filtered_and_mixed():
    ds = fl.range(4).map(lambda row: {"input_ids": [7] * (row["id"] + 1)})
    assert ds.columns == ["input_ids"]
    assert ds.pad().take([0, 1])["input_ids"].tolist() == [[7, 0], [7, 7]]
    assert [row.tolist() for row in ds.ragged().take([0, 1])["input_ids"]] == [[7], [7, 7]]
    assert len(ds.ragged().map_batches(dict).take([0, 1])["input_ids"][1]) == 2
    assert len(ds.filter(lambda batch: [len(row) > 2 for row in batch["input_ids"]])) == 2
    assert fl.concat([ds, ds]).pad(4).take([3, 4])["attention_mask"].sum() == 5
    with pytest.raises(fl.ConfigError, match="pad"):
        ds.take([0, 1])


def test_a_state_ignores_maps_and_a_resume_maps_no_consumed_row():
    seen = []
    before = fl.Loader(fl.range(40).shuffle(), 4)
    consumed = flat(next(iter(before))["id"].tolist() for _ in range(5))
    after = fl.Loader(fl.range(40).shuffle().map(lambda row: seen.append(row["id"]) or row), 4, last="pad", prefetch=0)
    after.load_state_dict(before.state_dict())
    assert sorted(consumed + flat(batch["id"].tolist() for batch in after)) == sorted(consumed + seen) == [*range(40)]


def test_a_scan_through_a_map_is_not_served_stale(tmp_path):
    ds = fl.open(token_corpus(tmp_path, [6]))
    for kept in (1, 4):
        weighted = ds.map(lambda row, kept=kept: {**row, "weight": row["id"] == kept})
        assert set(weighted.sample(fl.samplers.Weighted("weight")).take(range(6))["id"].tolist()) == {kept}


def test_an_error_names_source_file_and_row(tmp_path):
    web = fl.open(token_corpus(tmp_path, [10, 10]), columns=["id"])
    ds = fl.mix({"web": web, "code": numbered(1, 20)}).map(lambda row: {"x": 1 / (row["id"] - 17)})
    with pytest.raises(fl.DataError, match=r"row 7 of .*p1/shard.00000.mds \(source 'web'\): ZeroDivision") as caught:
        list(fl.Loader(ds, 4))
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


@pytest.mark.parametrize(
    ("ds", "message"),
    [
        (lambda: fl.range(4).map("upper"), "takes a function"),
        (lambda: fl.range(4).map(lambda row: row["id"]), "must return a dict"),
        (lambda: fl.range(4).map(lambda row: {f"c{row['id']}": 1}), "same ones each time"),
        (lambda: fl.range(4).map_batches(lambda batch: {"id": batch["id"][:1]}), "ds.filter"),
        (lambda: fl.range(4).map(fl.transforms.CausalLM()), "map_batches"),
    ],
)
def test_misuse_is_explained(ds, message):
    with pytest.raises(fl.ConfigError, match=message):
        ds().take([0, 1])


def test_a_map_that_is_safe_for_threads_runs_on_several():
    together = threading.Barrier(4)

    def noise(row, rng):
        return {**row, "noise": rng.random()}

    def noise_together(row, rng):
        together.wait(60)
        return noise(row, rng)

    threaded, plain = fl.range(8).map(noise_together, seed=0, threads=4), fl.range(8).map(noise, seed=0)
    assert threaded.take(range(8))["noise"].tolist() == plain.take(range(8))["noise"].tolist()


def test_a_threaded_map_reports_its_first_bad_row():
    ds = fl.range(40).map(lambda row: {"x": 1 / (int(row["id"]) % 10 - 3)}, threads=4)
    with pytest.raises(fl.DataError, match="row 3 of"):
        ds.take(range(40))
    for workers in (0, 1):
        (batch,) = fl.Loader(ds, 40, on_error="mask", workers=workers)
        assert np.flatnonzero(~batch["_valid"]).tolist() == [3, 13, 23, 33]
