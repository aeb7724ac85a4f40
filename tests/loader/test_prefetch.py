"""The background threads, and the life and death of the process around them."""

import gc
import itertools
import pickle
import threading

import numpy as np
import psutil
import pytest
from support import finish, flat, ids, order, run_python, snapshot, start_python, token_corpus

import feedline as fl


class Watched:
    """A source that records what is read, and lets a test wait for it."""

    def __init__(self, rows):
        self.rows, self.reads, self.changed = rows, [], threading.Condition()

    def __len__(self):
        return self.rows

    def __getitem__(self, index):
        with self.changed:
            self.reads.append(index)
            self.changed.notify_all()
        return {"id": index}

    def dataset(self):
        ds = fl.from_source(self)
        assert ds.columns == ["id"]
        self.reads.clear()
        return ds

    def reaches(self, count):
        with self.changed:
            return self.changed.wait_for(lambda: len(self.reads) >= count, timeout=60)


def new_threads(before):
    return [thread for thread in threading.enumerate() if thread not in before]


def test_reading_starts_with_the_first_batch_and_carries_on_over_the_epochs_end():
    source = Watched(12)
    loader = fl.Loader(source.dataset(), 4)
    batches = iter(loader)
    assert source.reads == []
    assert len(list(batches)) == 3
    assert source.reaches(16)
    assert source.reads[12:16] == [0, 1, 2, 3]
    assert (loader.epoch, loader.step) == (1, 3)


@pytest.mark.parametrize("depth", [0, 1, 2, 7])
def test_the_depth_bounds_what_is_read_ahead(depth):
    source = Watched(1000)
    with fl.Loader(source.dataset(), 2, prefetch=depth) as loader:
        for taken, _ in enumerate(itertools.islice(loader, 100), start=1):
            assert source.reaches(2 * (taken + min(depth, 1)))
            assert len(source.reads) <= 2 * (taken + depth)


def test_evaluation_reads_no_further_than_its_pass():
    source = Watched(40)
    with fl.EvalLoader(source.dataset(), 4) as loader:
        list(loader)
    assert source.reads == list(range(40))


def test_a_stream_reads_no_further_than_its_last_epoch_unless_the_run_goes_on():
    source = Watched(40)
    with fl.Loader(source.dataset(), 4) as loader:
        list(loader.stream(2))
        assert source.reads == list(range(40)) * 2
        list(loader)
        assert source.reaches(124)


def test_batches_that_are_kept_never_change(tmp_path):
    values = np.random.default_rng(0).integers(0, 60_000, (3000, 500)).astype(np.uint16)
    ds = fl.from_arrays({"id": np.arange(3000), "input_ids": list(values)}).shuffle().pad(512)
    kept = list(itertools.islice(fl.Loader(ds, 200).stream(4), 0, None, 3))
    assert all(np.array_equal(batch["input_ids"][:, :500], values[batch["id"]]) for batch in kept)


@pytest.mark.parametrize("kind", [fl.Loader, fl.EvalLoader])
def test_closing_ends_the_threads_and_keeps_the_position(kind):
    before = threading.enumerate()
    with kind(fl.range(10), 2) as loader:
        batches = iter(loader)
        next(batches)
        assert new_threads(before)
    assert not new_threads(before)
    assert flat(ids(batches)) == list(range(2, 10))


def test_a_loader_that_is_let_go_of_ends_its_threads():
    before = threading.enumerate()
    for _ in range(100):
        next(iter(fl.Loader(fl.range(10**6).shuffle(), 8)))
    gc.collect()
    for thread in new_threads(before):
        thread.join(60)
    assert not new_threads(before)


def test_a_running_loader_pickles_at_its_position():
    loader = fl.Loader(fl.range(20).shuffle(), 2)
    next(iter(loader))
    assert ids(pickle.loads(pickle.dumps(loader))) == ids(loader)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_read_in_the_parent_then_in_a_child(tmp_path, method):
    script = tmp_path / "script.py"
    script.write_text("""
import json, multiprocessing, sys, warnings
import feedline as fl

def rest(loader, pipe):
    pipe.send([i for batch in loader for i in batch["id"].tolist()])

if __name__ == "__main__":
    warnings.simplefilter("ignore", DeprecationWarning)  # of forking beside threads
    loader = fl.Loader(fl.open(sys.argv[1]).shuffle(), 2)
    next(iter(loader))
    context = multiprocessing.get_context(sys.argv[2])
    ours, theirs = context.Pipe()
    child = context.Process(target=rest, args=(loader, theirs))
    child.start()
    in_child = ours.recv()
    child.join()
    rest(loader, theirs)
    print(json.dumps([in_child, ours.recv()]))
""")
    data = token_corpus(tmp_path / "data", [30] * 5, compression="zstd")
    code = "import runpy, sys; sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__')"
    assert run_python(code, script, data, method) == [order(fl.open(data).shuffle())[2:]] * 2


def test_a_hundred_early_exits_are_quiet(tmp_path):
    code = """
        import os, sys, torch, feedline as fl
        ds, codes = fl.open(sys.argv[1]).shuffle(), set()
        for _ in range(100):
            if not (child := os.fork()):
                held_in_a_global = iter(fl.Loader(ds, 2, output="torch"))
                next(held_in_a_global)
                import atexit
                atexit._run_exitfuncs()  # tearing torch down as well would take a second each time
                os._exit(len(__import__("threading").enumerate()) - 1)
            codes.add(os.waitpid(child, 0)[1])
        held_in_a_global = iter(fl.Loader(ds, 2, output="torch"))
        next(held_in_a_global)
        print(sorted(codes))
    """
    assert run_python(code, token_corpus(tmp_path, [300])) == [0]


def test_closing_during_a_slow_read_is_quiet():
    code = """
        import threading, time, feedline as fl
        class Slow:
            def __len__(self): return 1000
            def __getitem__(self, index): return time.sleep(0.05) or index
        with fl.Loader(fl.from_source(Slow()), 2) as loader:
            next(iter(loader))
        print(threading.active_count())
    """
    assert run_python(code) == 1


def test_jobs_share_a_path_and_leave_nothing_behind_however_they_end(tmp_path):
    code = """
        import sys, feedline as fl
        ds = fl.open(sys.argv[1])
        train, evaluation = fl.Loader(ds.shuffle(), 5), fl.EvalLoader(ds, 5)
        seen = [i for pair in zip(train, evaluation) for batch in pair for i in batch["id"].tolist()]
        print(sorted(seen), flush=True)
        if sys.argv[2] == "raises":
            raise KeyError
        if sys.argv[2] == "is killed":
            list(train.stream())
    """
    data, scratch = token_corpus(tmp_path / "data", [10] * 4, compression="gz"), tmp_path / "scratch"
    scratch.mkdir()
    before = snapshot(tmp_path)
    env = {"TMPDIR": str(scratch), "XDG_CACHE_HOME": str(scratch)}
    killed, raising, normal = (start_python(code, data, end, env=env) for end in ("is killed", "raises", "ends"))
    assert killed.stdout.readline()
    # Other programs come and go in /dev/shm, so only this one's use of it is looked at.
    used = psutil.Process(killed.pid).memory_maps() + psutil.Process(killed.pid).open_files()
    killed.kill()
    assert not [each.path for each in used if each.path.startswith("/dev/shm")]
    killed.communicate()
    restarted = start_python(code, data, "ends", env=env)
    assert finish(normal) == finish(restarted) == sorted(list(range(40)) * 2)
    assert "KeyError" in raising.communicate()[1]
    assert snapshot(tmp_path) == before
