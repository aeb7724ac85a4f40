import itertools
import random
import shutil

import lance
import numpy as np
import pyarrow as pa
import pytest
import torch
from lance.torch.data import LanceDataset
from support import flat, ids, through_json
from torch.utils.data import DataLoader

import feedline as fl
from feedline.compat.lance import FullScanSampler, ShardedBatchSampler, ShardedFragmentSampler
from feedline.order.keys import digest

pytestmark = pytest.mark.filterwarnings(
    "ignore:This DataLoader will create", "ignore:The given NumPy array is not writable"
)
SHARDED = [ShardedFragmentSampler, ShardedBatchSampler]
LIVE = [i for i in range(130) if i % 9 and not 70 <= i < 75]


def write(path, **options):
    """Unequal fragments with deletions, one of them of a whole fragment."""
    for start, stop in itertools.pairwise([0, 70, 75, 78, 110, 130]):
        table = pa.table({"id": np.arange(start, stop), "twice": 2 * np.arange(start, stop)})
        lance.write_dataset(table, path, mode="append" if start else "create", **options)
    lance.dataset(path).delete("id % 9 = 0 or (id >= 70 and id < 75)")
    return path


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write(tmp_path_factory.mktemp("lance") / "data.lance")


def ranks(path, kind, world_size, batch_size, randomize=True, **options):
    samplers = [kind(rank, world_size, randomize, seed=3) for rank in range(world_size)]
    return [LanceDataset(path, batch_size, sampler=sampler, **options) for sampler in samplers]


def steps(datasets, count=None):
    return [flat(ids(batches)) for batches in itertools.islice(zip(*datasets, strict=True), count)]


@pytest.mark.parametrize("kind", SHARDED)
@pytest.mark.parametrize("filter", [None, "id % 2 = 1", "id < 3", "id < 0"])
@pytest.mark.parametrize(("world_size", "randomize"), [(1, True), (3, False), (3, True), (9, True)])
def test_ranks_get_equal_work_and_every_row(path, kind, filter, world_size, randomize):
    wanted = lance.dataset(path).to_table(filter=filter)["id"].to_pylist()
    before = random.getstate()
    taken = steps(ranks(path, kind, world_size, 4, randomize, filter=filter))
    assert random.getstate() == before
    assert all(len(step) == 4 * world_size for step in taken[:-1])
    assert sorted(flat(set(step) for step in taken)) == wanted
    tail = len(wanted) % (4 * world_size)
    assert len(flat(taken)) - len(wanted) == (max(world_size - tail, 0) if tail else 0)


def test_unrandomized_orders(path):
    assert flat(ids(LanceDataset(path, 8, sampler=FullScanSampler()))) == LIVE
    assert flat(steps(ranks(path, ShardedBatchSampler, 3, 4, False))) == LIVE
    assert flat(flat(ids(ds)) for ds in ranks(path, ShardedFragmentSampler, 3, 4, False)) == LIVE


@pytest.mark.parametrize(("kind", "golden"), [(ShardedFragmentSampler, "e2cd25b5"), (ShardedBatchSampler, "0cdd44d5")])
def test_the_order_follows_set_epoch_and_is_pinned(path, kind, golden):
    datasets = ranks(path, kind, 2, 4)
    first = steps(datasets)
    assert steps(datasets) == first
    for ds in datasets:
        ds.sampler.set_epoch(1)
    second = steps(datasets)
    assert second != first and digest(np.array(flat(first + second)), size=4) == golden


@pytest.mark.parametrize("kind", SHARDED)
@pytest.mark.parametrize("filter", [None, "id > 20"])
def test_resuming_on_other_shapes(path, kind, filter):
    expected = steps(ranks(path, kind, 2, 6, filter=filter))
    for shapes in ([(2, 6), (3, 4), (1, 12)], [(2, 6), (1, 5), (1, 7)]):
        state, seen = None, []
        for (world_size, batch_size), count in zip(shapes, [2, 3, None], strict=True):
            datasets = ranks(path, kind, world_size, batch_size, filter=filter)
            for ds in datasets if state else ():
                ds.sampler.load_state_dict(state)
                ds.sampler.set_epoch(state["epoch"])
                assert ds.sampler.state_dict(0) == state
            seen += (leg := steps(datasets, count))
            state = through_json(datasets[-1].sampler.state_dict(len(leg)))
        assert sorted(flat(seen)) == sorted(flat(expected)) and (state["epoch"], state["position"]) == (1, 0)
        assert shapes[1] != (3, 4) or seen == expected
        assert sorted(flat(steps(datasets))) == sorted(flat(expected))  # the position served one pass only


def test_persistent_workers_share_batches_and_hear_of_epochs_and_states(path):
    (_, plain), (_, ds) = (ranks(path, ShardedBatchSampler, 2, 4, filter="id > 20") for _ in range(2))
    loader = DataLoader(ds, None, num_workers=2, multiprocessing_context="spawn", persistent_workers=True)
    for epoch in range(2):
        plain.sampler.set_epoch(epoch)
        ds.sampler.set_epoch(epoch)
        assert ids(loader) == ids(plain)
    ds.sampler.load_state_dict(ds.sampler.state_dict(3))
    assert ids(loader) == ids(plain)[3:]


@pytest.mark.parametrize("stable", [False, True])
@pytest.mark.parametrize("filter", [None, "twice > 50"])
@pytest.mark.parametrize("columns", [None, ["twice"], {"next": "id + 1"}])
def test_batches_are_what_a_scan_gives(tmp_path, stable, filter, columns):
    ds = lance.dataset(write(tmp_path / "data.lance", enable_stable_row_ids=stable))
    ds.update({"twice": "999"}, "id = 40")
    options = {"columns": columns, "filter": filter, "with_row_id": True}
    batches = list(FullScanSampler()(ds, batch_size=7, batch_readahead=2, **options))
    assert pa.Table.from_batches(batches).to_pylist() == ds.to_table(**options).to_pylist()


def test_a_pass_has_the_rows_of_the_datasets_present_version(tmp_path):
    ds, sampler = lance.write_dataset(pa.table({"id": range(10)}), tmp_path / "data.lance"), FullScanSampler()
    assert len(pa.Table.from_batches(sampler(ds))) == 10
    ds.insert(pa.table({"id": range(10, 15)}))  # this changes the object in place
    assert pa.Table.from_batches(sampler(ds))["id"].to_pylist() == list(range(15))


def test_a_state_moves_with_its_data_and_refuses_other_rows(path, tmp_path):
    (ds,) = ranks(path, ShardedBatchSampler, 1, 4)
    expected, state = ids(ds), ds.sampler.state_dict(2)
    with pytest.raises(fl.ConfigError, match="has not given 99"):
        ds.sampler.state_dict(99)
    moved = shutil.copytree(path, tmp_path / "moved.lance")
    ds.sampler.load_state_dict(state)
    assert ids(LanceDataset(moved, 4, sampler=ds.sampler)) == expected[2:]
    lance.dataset(moved).delete("id = 1")
    for other in (moved, write(tmp_path / "other.lance")):
        ds.sampler.load_state_dict(state)
        with pytest.raises(fl.StateError, match="other rows"):
            ids(LanceDataset(other, 4, sampler=ds.sampler))
    for sampler in (ShardedBatchSampler(0, 1, True, seed=4), ShardedFragmentSampler(0, 1, True, seed=3)):
        with pytest.raises(fl.StateError, match="ShardedBatchSampler randomized with seed 3"):
            sampler.load_state_dict(state)


@pytest.mark.parametrize("kind", SHARDED)
def test_from_torch(path, tmp_path, kind, monkeypatch):
    with pytest.raises(fl.ConfigError, match="needs a process group"):
        kind.from_torch()
    with pytest.raises(fl.ConfigError, match="rank"):
        kind(2, 2)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        sampler = kind.from_torch(randomize=True, seed=3)
    finally:
        torch.distributed.destroy_process_group()
    assert ids(LanceDataset(path, 4, sampler=sampler)) == steps(ranks(path, kind, 1, 4))


@pytest.mark.parametrize("stable", [False, True])
@pytest.mark.parametrize("options", [{}, {"columns": {"next": "id + 1"}}, {"columns": ["twice"], "with_row_id": True}])
def test_scanning_long_runs_gives_the_batches_that_taking_them_gives(tmp_path, monkeypatch, stable, options):
    dataset = lance.dataset(write(tmp_path / "data.lance", enable_stable_row_ids=stable))

    def batches():
        return [list(ShardedFragmentSampler(rank, 2, True)(dataset, batch_size=7, **options)) for rank in range(2)]

    taken = batches()
    monkeypatch.setattr("feedline.compat.lance._SHORTEST_SCAN", 1)
    monkeypatch.setattr(lance.LanceDataset, "take", None)
    assert batches() == taken
