import contextlib
import gc
import json
import os
import random
import signal
import threading
import time

import numpy as np
import psutil
import pytest
from support import checked_ids, even_corpus, finish, flat, ids, order, run_python, start_python, wait_for

import feedline as fl


@pytest.fixture(params=["fork", "spawn"])
def how(request, tune):
    tune(not_fork_safe=("os",) if request.param == "spawn" else ())
    return request.param


def with_pid(ds):
    return ds.map(lambda row: {**row, "pid": os.getpid()})


def pids_of(loader):
    return set(flat(batch["pid"].tolist() for batch in loader))


def is_gone(pid, seconds=20):
    deadline = time.monotonic() + seconds
    with contextlib.suppress(psutil.NoSuchProcess):
        while psutil.Process(pid).status() != "zombie" and time.monotonic() < deadline:
            time.sleep(0.05)
    return time.monotonic() < deadline


def test_workers_give_the_batches_that_threads_do(how, tmp_path):
    ds = fl.open(even_corpus(tmp_path, 5, length=4096, compression="zstd")).shuffle(window=4)
    ds = ds.map(lambda row, rng: {**row, "noise": rng.random(3), "name": str(row["id"])}, seed=0)
    with fl.Loader(ds, 4, workers=3, locality=False) as loader:
        found, expected = list(loader.stream(2)), list(fl.Loader(ds, 4, locality=False).stream(2))
        np.testing.assert_equal(found, expected)
        np.testing.assert_equal(loader.batch_at(3), expected[3])
        assert checked_ids(found) == order(ds) + order(ds, 1)
        assert all(batch["input_ids"].flags.writeable and batch["input_ids"].flags.aligned for batch in found)
        assert loader.stats()["bytes_fetched"] > 0


def test_resume_with_other_worker_counts():
    ds, seen, state = fl.range(100).shuffle(), [], None
    for count, batches in [(4, 1), (2, 0), (8, 20), (0, 3), (4, 26)]:
        with fl.Loader(ds, 4, workers=count) as loader:
            if state:
                loader.load_state_dict(state)
            stream = loader.stream()
            seen += ids(next(stream) for _ in range(batches))
            state = loader.state_dict()
    assert flat(seen) == order(ds) + order(ds, 1)


def test_workers_follow_a_remix():
    def mixed(weights):
        return fl.mix({"a": fl.range(50), "b": fl.range(50).map(lambda row: {"id": -row["id"]})}, weights)

    before = fl.Loader(mixed([1, 1]), 10)
    next(iter(before))
    found = []
    for count in (0, 2):
        with fl.Loader(mixed([4, 1]), 10, workers=count) as loader:
            next(iter(loader))
            loader.load_state_dict(before.state_dict(), remix=True)
            found.append(ids(loader))
    assert found[0] == found[1]


class Augmenting:
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return {"own": random.random()}


def test_global_generators_are_seeded_by_position(tune):
    torch = pytest.importorskip("torch")

    def augment(row):
        return {"drawn": [row["own"], random.random(), np.random.random(), torch.rand(1, dtype=torch.float64).item()]}

    def drawn(batch_size, count):
        with fl.Loader(fl.from_source(Augmenting()).shuffle().map(augment), batch_size, workers=count) as loader:
            return flat(flat(batch["drawn"].tolist() for batch in loader.stream(2)))

    tune(not_fork_safe=())
    trainers = torch.get_rng_state()
    assert drawn(4, 1) == drawn(3, 2)
    assert len(set(drawn(4, 2))) == 2 * 12 * 4
    assert torch.equal(trainers, torch.get_rng_state())


def test_a_collator_of_transformers_runs_in_workers(tune):
    torch = pytest.importorskip("torch")
    from transformers import AutoTokenizer, DataCollatorForLanguageModeling

    tune(not_fork_safe=())
    collate = DataCollatorForLanguageModeling(AutoTokenizer.from_pretrained("google-bert/bert-base-uncased"))
    ds = fl.from_arrays({"input_ids": [list(range(2000, 2050 + i)) for i in range(10)]})
    passes = []
    for count in (1, 2):
        with fl.EvalLoader(ds, 4, collate=collate, workers=count, output="torch") as loader:
            passes.append([batch["labels"].tolist() for batch in loader])
            assert next(iter(loader))["_valid"].dtype == torch.bool
    assert passes[0] == passes[1]
    assert [len(labels[0]) for labels in passes[0]] == [53, 57, 59]


def test_an_exception_arrives_with_its_traceback_and_row(how):
    ds, seen = fl.range(40).map(lambda row: {"id": row["id"], "x": 1 / (row["id"] - 17)}), []
    with fl.Loader(ds, 4, workers=2) as loader, pytest.raises(fl.DataError, match="row 17 of range") as caught:
        seen.extend(batch["id"].tolist() for batch in loader)
    assert flat(seen) == list(range(16))
    assert "in <lambda>" in caught.value.__notes__[0]


def test_what_cannot_be_pickled_is_explained(how):
    lock = threading.Lock()
    with pytest.raises(fl.ConfigError, match="picklable"):
        next(iter(fl.Loader(fl.range(4).map(lambda row: {"lock": lock}), 2, workers=1)))


def test_a_dead_worker_is_an_error_and_the_batch_can_be_tried_again(how, tmp_path):
    def die_until_mended(row):  # a read of several batches is tried again singly, so one death might pass unseen
        if row["id"] == 9 and not (tmp_path / "mended").exists():
            (tmp_path / "died").touch()
            if not os.fork():  # a child of its own keeps the socket open
                while (tmp_path / "died").exists():
                    time.sleep(0.1)
                os._exit(0)
            os.kill(os.getpid(), signal.SIGKILL)
        return row

    seen = []
    try:
        with fl.Loader(fl.range(20).map(die_until_mended), 4, workers=2) as loader:
            with pytest.raises(fl.FeedlineError, match=r"Worker process \d+ was killed"):
                seen.extend(batch["id"].tolist() for batch in loader)
            (tmp_path / "mended").touch()
            assert flat(seen + ids(loader)) == list(range(20))
    finally:
        (tmp_path / "died").unlink()


def test_workers_last_until_the_loader_is_closed_or_dropped():
    loader = fl.Loader(with_pid(fl.range(64)), 1, workers=2, prefetch=4)
    pids = pids_of(loader)
    loader.seek(0)
    assert pids_of(loader) == pids and len(pids - {os.getpid()}) == 2
    loader.close()
    assert all(map(is_gone, pids))
    pids = pids_of(loader)
    del loader
    gc.collect()
    assert all(map(is_gone, pids))


SCRIPT = """
    import json, os, sys, time, feedline as fl
    if sys.argv[1] == "spawn":
        sys.modules["lance"] = sys
    def slow(row):
        time.sleep(0 if row["id"] < 2 else 600)
        return {"pid": os.getpid()}
    batches = iter(fl.Loader(fl.range(100).map(slow), 1, workers=2))
    print(json.dumps([next(batches)["pid"].item() for _ in range(2)]), flush=True)
    sys.stdin.read()
"""


@pytest.mark.parametrize("ending", ["exit", "kill"])
def test_workers_die_with_their_parent(how, ending):
    parent = start_python(SCRIPT, how, stdin=-1)
    pids = json.loads(parent.stdout.readline())
    assert not [m.path for pid in pids for m in psutil.Process(pid).memory_maps() if m.path.startswith("/dev/shm")]
    if ending == "kill":
        parent.kill()
        parent.communicate(timeout=60)
    else:
        finish(parent)
    assert all(map(is_gone, pids))


def test_what_a_worker_prints_appears_once():
    code = """
        import feedline as fl
        print("[1,", end="")
        next(iter(fl.EvalLoader(fl.range(1).map(lambda row: print("2]") or row), 1, workers=2)))
    """
    assert run_python(code) == [1, 2]


def test_workers_start_while_another_thread_is_printing():
    code = """
        import io, json, os, sys, threading
        import feedline as fl

        parent, printing, done = os.getpid(), threading.Event(), threading.Event()

        class Slow(io.RawIOBase):
            def writable(self):
                return True

            def write(self, data):
                if os.getpid() == parent:
                    printing.set()
                    done.wait()
                return len(data)

        def begin_to_print():
            threading.Thread(target=lambda: print("x", flush=True)).start()
            printing.wait()

        sys.stdout = io.TextIOWrapper(io.BufferedWriter(Slow()))
        os.register_at_fork(before=begin_to_print)
        (batch,) = fl.EvalLoader(fl.range(2).map(lambda row: print(row) or row), 2, workers=1)
        done.set()
        print(batch["id"].tolist(), file=sys.__stdout__, flush=True)
    """
    assert run_python(code) == [0, 1]


def test_a_worker_that_is_still_starting_ignores_ctrl_c(how):
    with fl.Loader(with_pid(fl.range(4)), 4, workers=1) as loader:
        loader._setup.start()
        (started,) = loader._setup.workers._running
        os.kill(started.pid, signal.SIGINT)
        assert pids_of(loader) == {started.pid}


def test_a_spawned_workers_input_is_not_its_socket(tune):
    tune(not_fork_safe=("os",))
    with fl.Loader(fl.range(1).map(lambda row: {"read": os.read(0, 1)}), 1, workers=1) as loader:
        assert next(iter(loader))["read"] == [b""]


def test_ctrl_c_during_batch_at_leaves_the_workers_to_the_iteration(tmp_path):
    parent = os.getpid()

    def interrupt(row):
        if row["id"] == 99_999:
            os.kill(parent, signal.SIGUSR2)
            wait_for((tmp_path / "go").exists)
        return row

    before = signal.signal(signal.SIGUSR2, signal.default_int_handler)
    try:
        with fl.Loader(fl.range(100_000).map(interrupt), 1, workers=2, prefetch=2) as loader:
            batches = iter(loader)
            next(batches)
            with pytest.raises(KeyboardInterrupt):
                loader.batch_at(99_999)
            (tmp_path / "go").touch()
            assert flat(ids(next(batches) for _ in range(20))) == list(range(1, 21))
    finally:
        signal.signal(signal.SIGUSR2, before)


def test_a_small_prefetch_leaves_no_worker_idle(tmp_path):
    def meet(row):
        """Waits until each of four steps in a row is being read, which takes four workers."""
        (tmp_path / str(row["id"])).touch()
        wait_for(lambda: all((tmp_path / str(row["id"] // 4 * 4 + other)).exists() for other in range(4)))
        return row

    with fl.Loader(fl.range(12).map(meet), 1, workers=4, prefetch=2) as loader:
        assert [int(batch["id"][0]) for batch in loader] == list(range(12))
