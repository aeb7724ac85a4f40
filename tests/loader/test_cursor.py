"""Moving through a run."""

import itertools
import json

import numpy as np
import pytest
from support import flat, ids, order, patch_bytes, token_corpus

import feedline as fl

DS = fl.range(23).shuffle(4)


def unbroken(steps=40, **options):
    return ids(itertools.islice(fl.Loader(DS, 5, **options).stream(), steps))


def test_each_loop_is_one_epoch_in_a_new_order():
    loader = fl.Loader(DS, 5)
    assert [flat(ids(loader)) for _ in range(3)] == [order(DS, epoch) for epoch in range(3)]
    assert order(DS, 0) != order(DS, 1)
    assert (loader.epoch, loader.step) == (3, 15)


def test_breaking_out_loses_nothing_and_iter_moves_nothing():
    loader, seen = fl.Loader(fl.range(100).shuffle(), 2), []
    for _ in range(3):
        iter(loader)
        seen += ids(itertools.islice(loader, 5))
    assert flat(seen) == order(fl.range(100).shuffle())[:30]


def test_after_the_last_batch_the_position_is_the_next_epochs_start():
    loader = fl.Loader(DS, 5)
    batches = iter(loader)
    for _ in range(len(loader)):
        next(batches)
    state = loader.state_dict()
    assert (loader.epoch, state["position"]) == (1, 0)
    assert next(batches, None) is next(batches, None) is None
    assert loader.state_dict() == state


def test_a_state_loaded_between_iter_and_next_counts():
    saved, loader = fl.Loader(DS, 5), fl.Loader(DS, 5)
    saved.seek(7)
    batches = iter(loader)
    loader.load_state_dict(saved.state_dict())
    assert ids(batches) == unbroken()[7:10]


def test_stream_ends_when_the_run_has_had_its_epochs():
    loader = fl.Loader(DS, 5)
    loader.seek(7)
    assert ids(loader.stream(epochs=3)) == unbroken()[7:15]
    assert ids(loader.stream(epochs=3)) == []


@pytest.mark.parametrize("last", ["short", "drop", "pad"])
def test_seek_and_batch_at_reach_any_step(last):
    expected, loader = unbroken(last=last), fl.Loader(DS, 5, last=last)
    for step in (17, 0, 4, 5, 39, 3):
        before = loader.state_dict()
        assert loader.batch_at(step)["id"].tolist() == expected[step]
        assert [origin.row for origin in loader.rows_at(step)] == expected[step]
        assert loader.state_dict() == before
        loader.seek(step)
        assert next(iter(loader))["id"].tolist() == expected[step]
        assert loader.step == step + 1


def test_a_far_step_of_a_huge_dataset():
    ds = fl.range(10**12).shuffle()
    loader = fl.Loader(ds, 1000)
    loader.seek(5 * 10**9 + 7)
    assert next(iter(loader))["id"].tolist() == ds.take(range(7000, 8000), epoch=5)["id"].tolist()


def test_batch_at_joins_micro_batches():
    loader = fl.Loader(fl.range(24), 2, global_batch_size=12, rank=1, world_size=2)
    assert loader.batch_at(1)["id"].tolist() == list(range(18, 24))


def test_rows_at_reads_no_data(tmp_path):
    loader = fl.Loader(fl.open(token_corpus(tmp_path, [3, 3])), 2)
    for shard in tmp_path.rglob("*.mds"):
        shard.unlink()
    shards = [str(tmp_path / f"p{number}/shard.00000.mds") for number in (0, 1)]
    assert loader.rows_at(1) == [(str(tmp_path), shards[0], 2, 2), (str(tmp_path), shards[1], 0, 3)]


def test_skip_passes_over_data_and_leaves_the_step():
    expected, loader = unbroken(), fl.Loader(DS, 5)
    loader.seek(3)
    loader.skip(4)
    resumed = fl.Loader(DS, 5)
    resumed.load_state_dict(loader.state_dict())
    for each in (loader, resumed):
        assert (each.step, each.epoch) == (3, 1)
        assert ids(each) == expected[7:10]
        assert each.batch_at(8)["id"].tolist() == expected[12]
        assert (each.stats()["rows"], each.stats()["rows_skipped"]) == ({"range": 28}, 18)
        for too_early, step in ((each.seek, 2), (each.set_epoch, 1)):
            with pytest.raises(fl.ConfigError, match="before step 3"):
                too_early(step)


@pytest.mark.parametrize("last", ["short", "drop"])
def test_the_steps_before_any_skips_can_be_looked_up_after_a_restore(last):
    rng, loader, seen = np.random.default_rng(0), fl.Loader(DS, 5, last=last), []
    for _ in range(30):
        seen += ids(itertools.islice(loader.stream(), rng.integers(4)))
        loader.skip(int(rng.integers(7)))
        previous, loader = loader, fl.Loader(DS, 5, last=last)
        loader.load_state_dict(previous.state_dict())
    assert [[origin.row for origin in loader.rows_at(step)] for step in range(loader.step)] == seen
    assert ids(map(loader.batch_at, range(loader.step))) == seen


def test_a_state_keeps_only_its_latest_skips():
    loader = fl.Loader(DS, 5)
    for step in range(1, 1001):
        loader.seek(step)
        loader.skip(1)
    assert len(loader.get_state()) < 5000
    assert [origin.row for origin in loader.rows_at(744)] == fl.Loader(DS, 5).batch_at(2 * 744)["id"].tolist()
    with pytest.raises(fl.ConfigError, match="before step 744"):
        loader.rows_at(743)


@pytest.mark.parametrize("earlier", [[[3, 0, 0]], [[0, 0, -1]], [[0, 0, 99]], [[0, 9, 0]], [[1, 0, 5], [0, 0, 0]], [7]])
def test_a_damaged_list_of_skips_is_refused(earlier):
    loader = fl.Loader(DS, 5)
    loader.seek(3)
    loader.skip(4)
    with pytest.raises(fl.StateError, match="tally is damaged"):
        loader.load_state_dict({**loader.state_dict(), "tally": json.dumps([{}, 0, 0, earlier])})


def test_a_skip_into_the_next_epoch_ends_the_loop():
    loader, seen = fl.Loader(DS, 5), 0
    for _ in loader:
        seen += 1
        loader.skip(5)
    assert (seen, loader.epoch) == (1, 1)


def test_set_epoch():
    loader = fl.Loader(DS, 5)
    next(iter(loader))
    loader.set_epoch(0)
    assert loader.step == 1
    for epoch in (3, 1):
        loader.set_epoch(epoch)
        assert loader.step == 5 * epoch
        assert flat(ids(loader)) == order(DS, epoch)


@pytest.mark.parametrize("prefetch", [None, 0, 3])
@pytest.mark.parametrize("sizes", [{}, {"global_batch_size": 6}])
def test_after_an_error_the_cursor_points_at_the_failed_batch(tmp_path, prefetch, sizes):
    shard = token_corpus(tmp_path, [200, 40]) / "p1/shard.00000.mds"
    whole = shard.read_bytes()
    patch_bytes(shard, 4 + 4 * 10, b"\xff" * 4)  # where row 9 ends
    loader, seen = fl.Loader(fl.open(tmp_path), 2, prefetch=prefetch, **sizes), []
    batches = iter(loader)
    for _ in range(2):
        with pytest.raises(fl.DataError, match="row 9 of .*p1/shard.00000.mds"):
            for batch in batches:
                seen += batch["id"].tolist()
        assert seen == list(range(208))
    state = loader.state_dict()
    with pytest.raises(fl.DataError):
        next(loader.steps())
    assert loader.state_dict() == state

    patch_bytes(shard, 0, whole)
    resumed = fl.Loader(fl.open(tmp_path), 2, **sizes)
    resumed.load_state_dict(state)
    assert flat(ids(resumed)) == list(range(208, 240))


def test_a_step_that_fails_halfway_is_not_half_consumed():
    loader = fl.Loader(fl.from_source([{"id": 0}, {"id": 1, "surprise": 1}]), 1, global_batch_size=2)
    with pytest.raises(fl.DataError):
        next(loader.steps())
    assert loader.state_dict()["micro_batches"] == 0


def test_stop_iteration_in_collate_does_not_pass_for_the_end_of_the_epoch():
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(fl.Loader(DS, 5, collate=lambda rows: next(iter([]))))


def test_stats_count_bytes_and_waiting(tmp_path):
    ds = fl.open(token_corpus(tmp_path, [10]))
    loader, idle = fl.Loader(ds, 5, prefetch=0), fl.Loader(ds, 5)
    list(loader)
    stats = loader.stats()
    assert (stats["rows"], stats["bytes_fetched"]) == ({str(tmp_path): 10}, 10 * (8 + 16))
    assert stats["seconds_waited"] > idle.stats()["seconds_waited"] == idle.stats()["bytes_fetched"] == 0
