"""torch's DataLoader, with real workers."""

from itertools import islice

import pytest
from support import flat, ids, through_json, token_corpus
from torch.utils.data import DataLoader

import feedline as fl
from feedline.integrations.torch import BatchSampler, MapDataset

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

OWN = [{"id": 100 + index} for index in range(50)]
ORDER = fl.range(50).shuffle(3)


def tracked(dataset=OWN, order=ORDER, workers=0, persistent=False, **options):
    sampler = BatchSampler(order, **options)
    loader = DataLoader(dataset, batch_sampler=sampler, num_workers=workers, persistent_workers=persistent)
    return sampler, sampler.track(loader)


def own_ids(batches):
    return [[index + 100 for index in batch] for batch in ids(batches)]


def test_the_state_counts_batches_taken_not_those_that_workers_have_read():
    expected = own_ids(fl.Loader(ORDER, 4).stream(2))
    sampler, batches = tracked(workers=2, persistent=True, batch_size=4)
    assert ids(islice(batches, 3)) == expected[:3]
    state = through_json(sampler.state_dict())
    assert ids(batches) + ids(batches) == expected[3:]  # a break loses nothing either
    sampler, batches = tracked(workers=1, batch_size=4)
    batches.load_state_dict(state)
    assert (sampler.step, len(batches)) == (3, 13)
    assert ids(batches) + ids(batches) == expected[3:]


@pytest.mark.parametrize("sizes", [{"batch_size": 2, "global_batch_size": 8}, {"global_batch_size": [(0, 4), (20, 8)]}])
def test_resuming_after_every_batch(sizes):
    options = {**sizes, "rank": 1, "world_size": 2}
    expected, seen, state = own_ids(fl.Loader(ORDER, **options).stream(2)), [], None
    for _ in expected:
        sampler, batches = tracked(**options)
        if state:
            sampler.load_state_dict(state)
        seen += ids(islice(batches, 1))
        state = sampler.state_dict()
    assert (seen, sampler.epoch) == (expected, 2)


def test_resuming_on_another_world_size():
    sampler, batches = tracked(global_batch_size=12, rank=0, world_size=2, last="drop")
    next(iter(batches))
    ranks = [tracked(global_batch_size=12, rank=rank, world_size=3, last="drop")[1] for rank in range(3)]
    for rank in ranks:
        rank.load_state_dict(sampler.state_dict())
    steps = [flat(ids(slices)) for slices in zip(*ranks, strict=True)]
    assert steps == own_ids(fl.Loader(ORDER, 12, last="drop"))[1:]


def test_a_state_loaded_inside_the_loop_takes_effect():
    sampler, batches = tracked(workers=1, batch_size=10)
    start, running = sampler.state_dict(), iter(batches)
    next(running), next(running)
    sampler.load_state_dict(start)
    assert ids(running) == own_ids(fl.Loader(ORDER, 10))


def test_a_feedline_dataset_gets_a_new_order_each_epoch_in_persistent_workers(tmp_path):
    ds = fl.open(token_corpus(tmp_path, [7, 9, 5, 8])).shuffle(1)
    rows = MapDataset(ds)
    sampler, batches = tracked(rows, rows, workers=2, persistent=True, batch_size=4)
    assert ids(batches) + ids(batches) == ids(fl.Loader(ds, 4).stream(2))
    fl.Loader(ds, 4).load_state_dict(sampler.state_dict())
    assert flat(ids(DataLoader(rows, batch_size=5))) == [row["id"] for row in rows] == [row["id"] for row in ds]


def test_misuse_is_refused():
    sampler = BatchSampler(ORDER, 4)
    for call, message in [
        (lambda: list(DataLoader(OWN, batch_sampler=sampler)), r"sampler.track\(dataloader\)"),
        (lambda: sampler.track(DataLoader(OWN, batch_size=4)), "this very sampler"),
        (lambda: sampler.track(DataLoader(OWN, batch_sampler=sampler, in_order=False)), "in_order"),
        (lambda: BatchSampler(OWN, 4), r"fl.range\(len"),
        (lambda: BatchSampler(ORDER, 4, last="pad"), "last must be"),
        (lambda: tracked(OWN, MapDataset(ORDER), batch_size=4), "must read that"),
        (lambda: MapDataset(OWN), "takes a feedline dataset"),
    ]:
        with pytest.raises(fl.ConfigError, match=message):
            call()


def test_a_bucketed_order_gives_whole_batches_of_indices():
    order = fl.from_arrays({"id": range(50), "length": range(1, 51)}).bucket("length", budget=100).shuffle()
    _, batches = tracked(order=order, batch_size=1)
    assert ids(batches) + ids(batches) == own_ids(fl.Loader(order, 1).stream(2))
    with pytest.raises(fl.ConfigError, match="whole batch"):
        MapDataset(order)


def test_excluded_rows_are_marked_or_refused():
    order = fl.range(8).exclude(fl.Loader(fl.range(8), 1).rows_at(5))
    with pytest.raises(fl.ConfigError, match="filter in place of exclude"):
        BatchSampler(order, 4)
    _, batches = tracked(dataset := MapDataset(order), dataset, batch_size=8)
    assert next(iter(batches))["_valid"].tolist() == [index != 5 for index in range(8)]
