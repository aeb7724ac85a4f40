"""Ranks, workers, epochs and states of `StreamingDataset`."""

import contextlib
import copy
import itertools
import os
import pickle
from collections import Counter
from unittest import mock

import numpy as np
import pytest
import torch
from support import even_corpus, flat, ids, through_json, tokens_of, wait_for
from torch.utils.data import DataLoader, get_worker_info

import feedline as fl
from feedline.compat.composer import ComposerDataLoader
from feedline.compat.streaming import StreamingDataLoader, StreamingDataset
from feedline.compat.streams import Stream
from feedline.compat.workers import Worker, WorkerShare
from feedline.formats.mds.source import MdsSource
from feedline.loader.ranks import Coordinates

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:lance is not fork-safe")
ROWS = 210


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return even_corpus(tmp_path_factory.mktemp("data"), 70, 3)


def dataset(folder, batch_size, rank=0, world_size=1, kind=StreamingDataset, **options):
    with mock.patch.dict(os.environ, RANK=str(rank), WORLD_SIZE=str(world_size)):
        return kind(**{"local": folder, "shuffle": True, "batch_size": batch_size, **options})


def loaders(folder, batch_size, world_size, **options):
    datasets = [dataset(folder, batch_size, rank, world_size) for rank in range(world_size)]
    return [StreamingDataLoader(ds, batch_size, **options) for ds in datasets]


def steps(loaders, count=None):
    return [flat(ids(batches)) for batches in itertools.islice(zip(*loaders, strict=True), count)]


def test_shares_cover_the_rest_of_an_epoch_as_a_loader_deals_it():
    rng = np.random.default_rng(0)
    for _ in range(150):
        ranks, workers, size, lanes, rows = rng.integers(1, [5, 4, 5, 9, 70]).tolist()
        start, equal = int(rng.integers(rows + 1)), bool(rng.integers(2))
        dealt = []
        for rank in range(ranks):
            by_worker = []
            for worker in range(workers):
                share = WorkerShare(
                    start, rows, size, Coordinates(rank, ranks), Worker(worker, workers, 0), lanes, equal
                )
                positions = share.positions(np.arange(len(share))).tolist()
                by_worker.append([positions[i : i + size] for i in range(0, len(positions), size)])
            dealt.append([batch for turn in itertools.zip_longest(*by_worker) for batch in turn if batch])
        for number, batches in enumerate(zip(*dealt, strict=True)):
            first = start + number * size * ranks
            step = sorted(range(first, min(first + size * ranks, rows)), key=lambda position: position % lanes)
            assert flat(batches)[: len(step)] == step and set(flat(batches)) == set(step)
            assert len(flat(batches)) == (-(-len(step) // ranks) * ranks if equal else max(len(step), ranks))


@pytest.mark.parametrize("world_size", [1, 4, 11])
@pytest.mark.parametrize("drop_last", [False, True])
def test_every_rank_takes_equal_steps(folder, world_size, drop_last):
    ranks = loaders(folder, 4, world_size, drop_last=drop_last)
    batches = [ids(loader) for loader in ranks]
    assert {tuple(map(len, each)) for each in batches} == {tuple(map(len, batches[0]))}
    assert len(batches[0]) == len(ranks[0])
    seen = flat(flat(batches))
    assert len(seen) - len(set(seen)) < world_size and (drop_last or set(seen) == set(range(ROWS)))


@pytest.mark.parametrize(
    ("context", "workers", "persistent"),
    [("fork", 1, False), ("fork", 3, False), ("fork", 2, True), ("spawn", 2, True), ("forkserver", 1, True)],
)
def test_workers_change_nothing(folder, context, workers, persistent):
    (_, plain), ds = loaders(folder, 8, 2), dataset(folder, 8, 1, 2)
    expected = [ids(plain) for _ in range(4)]
    assert expected[0] != expected[1]
    loader = DataLoader(ds, 8, num_workers=workers, multiprocessing_context=context, persistent_workers=persistent)
    for epoch in range(4):
        torch.manual_seed(0)  # so that the workers' seeds do not tell the iterators apart
        count = 1 if epoch == 1 else None  # this iterator is abandoned
        assert ids(itertools.islice(loader, count)) == expected[epoch][:count]
        assert ds.next_epoch == epoch + 1
        if epoch == 2:
            state = ds.state_dict(5 * 16, True)
    ds.load_state_dict(state)
    assert [ids(loader), ids(loader)] == [expected[2][5:], expected[3]]


def test_nothing_is_named_in_shared_memory_and_copies_are_independent(folder):
    ds = dataset(folder, 8)
    assert os.fstat(ds._passes._file).st_nlink == 0
    next(iter(ds))
    copies = copy.deepcopy(ds), pickle.loads(pickle.dumps(ds))
    orders = [[row["id"] for row in each] for each in (*copies, ds)]
    assert orders[0] == orders[1] == orders[2] and ds.next_epoch == 2


@pytest.mark.parametrize("drop_last", [False, True])
def test_resuming_at_every_step_on_other_world_sizes(folder, drop_last):
    unbroken = loaders(folder, 12, 2, drop_last=drop_last)
    expected = steps(unbroken) + steps(unbroken)
    state, seen = None, []
    for world_size in itertools.islice(itertools.cycle([3, 1, 2, 6]), len(expected)):
        ranks = loaders(folder, 24 // world_size, world_size, drop_last=drop_last)
        for loader in ranks if state else ():
            loader.load_state_dict(state)
            assert loader.state_dict() == state
        seen += steps(ranks, 1)
        state = through_json(ranks[-1].state_dict())
        assert all(loader.state_dict() == state for loader in ranks)
    assert seen == expected and (state["epoch"], state["sample_in_epoch"]) == (2, 0)


def test_a_new_batch_size_neither_repeats_nor_skips(folder):
    first, second = loaders(folder, 5, 2, num_workers=2), loaders(folder, 6, 3)
    seen = flat(steps(first, 3))
    for loader in second:
        loader.load_state_dict(first[0].state_dict())
    assert sorted(seen + flat(steps(second))) == list(range(ROWS))


def test_composers_calls(folder):
    def resumed(state):
        loader = DataLoader(dataset(folder, 10), 10)
        loader.dataset.load_state_dict(through_json(state))
        return loader

    loader = DataLoader(dataset(folder, 10), 10)
    before, first = loader.dataset.state_dict(0, True), ids(loader)
    inside, last_batch, between = (loader.dataset.state_dict(count, True) for count in (70, ROWS, 0))
    second = ids(loader)
    assert before.keys() == inside.keys()
    assert ids(resumed(before)) == first and ids(resumed(between)) == second
    loader = resumed(last_batch)  # Composer has yet to end that epoch
    assert [ids(loader), ids(loader)] == [[], second]
    loader = resumed(inside)
    assert ids(itertools.islice(loader, 2)) == first[7:9]
    assert loader.dataset.state_dict(90, True) == loader.dataset.state_dict(20, False)
    assert ids(resumed(loader.dataset.state_dict(90, True))) == first[9:]
    for count in (93, 2 * ROWS):
        with pytest.warns(UserWarning, match="will be refused"):
            miscounted = loader.dataset.state_dict(count, True)
        with pytest.raises(fl.StateError, match="not the end of a step"):
            ids(resumed(miscounted))


def test_replication(folder):
    datasets = [dataset(folder, 5, rank, 4, replication=2) for rank in range(4)]
    ranks = [StreamingDataLoader(ds, 5) for ds in datasets]
    a, b = (ids(itertools.islice(loader, 3)) for loader in loaders(folder, 5, 2))
    assert [ids(itertools.islice(loader, 3)) for loader in ranks] == [a, a, b, b]
    assert ranks[3].state_dict()["sample_in_epoch"] == 30 and len(datasets[0]) == 105


class ByGetitem(StreamingDataset):
    def __getitem__(self, index):
        return {"index": index, "tokens": super().__getitem__(index)["input_ids"]}


class ByGetItem(StreamingDataset):
    def get_item(self, sample_id):
        return {"index": sample_id, "tokens": super().get_item(sample_id)["input_ids"]}


@pytest.mark.parametrize("kind", [ByGetitem, ByGetItem])
def test_subclasses_transform_rows_that_are_read_together(folder, kind):
    streams = [Stream(local=folder, repeat=2), Stream(local=folder, choose=50)]
    ds = dataset(None, 10, kind=kind, streams=streams)
    with mock.patch.object(MdsSource, "read", autospec=True, side_effect=MdsSource.read) as read:
        rows = list(ds)
    assert read.call_count <= 2 * 47
    rows += list(DataLoader(ds, None, num_workers=2))
    assert Counter(row["index"] // ROWS for row in rows) == {0: 4 * ROWS, 1: 100}
    assert all(np.array_equal(row["tokens"], tokens_of(row["index"] % ROWS)) for row in rows)


def test_a_resume_reads_no_earlier_row(folder):
    ds = dataset(folder, 10)
    ds.load_state_dict(ds.state_dict(200, True))
    with mock.patch.object(MdsSource, "read", autospec=True, side_effect=MdsSource.read) as read:
        assert len(list(ds)) == sum(len(call.args[1]) for call in read.call_args_list) == 10


def test_states_that_are_refused(folder):
    ds = dataset(folder, 10)
    ours = ds.state_dict(20, True)
    theirs = {"epoch": 3, "num_canonical_nodes": 1, "shuffle_seed": 9176, "initial_physical_nodes": 1}
    for state, message in [
        ({**theirs, "sample_in_epoch": 20}, "own order.*end of an epoch"),
        (None, "load_ignore_keys"),
        (dataset(folder, 10, shuffle_seed=1).state_dict(0, True), "seed=1"),
        ({**ours, "sample_in_epoch": 999}, "999"),
        ({**ours, "epoch": "x"}, "epoch is not"),
        ({**ours, "feedline": "{"}, "damaged"),
        ({**ours, "feedline": ours["feedline"].replace('"state_version":1', '"state_version":2')}, "release"),
    ]:
        with pytest.raises(fl.StateError, match=message):
            StreamingDataLoader(ds, 10).load_state_dict(state)
        assert ds.state_dict(20, True) == ours
    ds.load_state_dict({**theirs, "sample_in_epoch": 0})
    assert ds.next_epoch == 3 and len(list(ds)) == ROWS


@pytest.mark.parametrize("workers", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_a_state_for_other_data_is_refused_until_another_replaces_it(folder, workers):
    ds = dataset(folder, 10)
    loader, fresh = DataLoader(ds, 10, **workers), ds.state_dict(0, False)
    first = ids(loader)
    ds.load_state_dict(dataset(folder, 10, shuffle_seed=1).state_dict(20, True))
    for use in (lambda: ids(loader), lambda: ids(loader), lambda: ds.state_dict(0, True), lambda: ds.next_epoch):
        with pytest.raises(fl.StateError, match="seed=1"):
            use()
    ds.load_state_dict(fresh)
    assert ids(loader) == first


@pytest.mark.filterwarnings("error")
def test_rows_estimated_from_packs_are_whole_steps(folder):
    ds = dataset(folder, 23)
    ds.packing_ratio, rows = 23 / 5, [row["id"] for row in ds]
    counts = [int(ds.packing_ratio * packs) for packs in (*range(5, 10 * 5, 5), 9 * 5 + 3)]  # the last step has 3 rows
    assert any(count % 23 for count in counts[:-1])
    assert [ds.state_dict(count, True)["sample_in_epoch"] for count in counts] == [*range(23, ROWS, 23), len(rows)]


def test_loaders_that_could_not_resume_are_refused(folder):
    with pytest.raises(fl.ConfigError, match="batch_size=4 and the loader batch_size=8"):
        StreamingDataLoader(dataset(folder, 4), 8)
    with pytest.raises(fl.ConfigError, match="in_order"):
        StreamingDataLoader(dataset(folder, 4), 4, in_order=False)
    assert StreamingDataLoader(range(4), 2).state_dict() is None


def test_a_dataset_made_before_its_group_is_refused(folder, monkeypatch):
    ds = dataset(folder, 4)
    monkeypatch.setattr("feedline.compat.streaming.process_group", lambda: Coordinates(1, 2))
    for use in (iter, pickle.dumps):
        with pytest.raises(fl.ConfigError, match="Make it after the group"):
            use(ds)


@pytest.mark.parametrize("taken", [0, 2, 5])
def test_a_loader_under_composers_calls(taken):
    def make():
        return ComposerDataLoader(fl.Loader(fl.range(50).shuffle(), 10))

    unbroken, first, second = make(), make(), make()
    assert isinstance(first, DataLoader) and (len(first), first.batch_size) == (5, 10)
    expected = [ids(unbroken), ids(unbroken)]
    seen = ids(itertools.islice(first, taken))
    second.dataset.load_state_dict(through_json(first.dataset.state_dict(taken * 10, True)))
    assert [seen + ids(second), ids(second)] == expected
    first.dataset.load_state_dict(second.dataset.state_dict(0, True))
    assert ids(first) == ids(unbroken)


@pytest.mark.parametrize("first_is_refused", [True, False])
def test_a_worker_that_is_late_for_a_pass_stays_in_step_when_a_state_is_loaded(folder, tmp_path, first_is_refused):
    class Late(StreamingDataset):
        def __iter__(self):
            if get_worker_info().id != 1:
                return super().__iter__()
            wait_for((tmp_path / "go").exists)
            rows = super().__iter__()
            (tmp_path / "joined").touch()
            return rows

    ds, other = dataset(folder, 10, kind=Late), dataset(folder, 10, shuffle_seed=1).state_dict(20, True)
    loader, fresh = DataLoader(ds, 10, num_workers=2, persistent_workers=True), ds.state_dict(0, False)
    later = ds.state_dict(30, True)
    ds.load_state_dict(other if first_is_refused else fresh)
    with pytest.raises(fl.StateError) if first_is_refused else contextlib.nullcontext():
        next(iter(loader))
    ds.load_state_dict(later if first_is_refused else other)
    (tmp_path / "go").touch()
    wait_for((tmp_path / "joined").exists)
    if not first_is_refused:
        ds.load_state_dict(later)
    assert ids(loader) == ids(DataLoader(dataset(folder, 10), 10))[3:]
