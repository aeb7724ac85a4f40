"""A signal handler takes a state, as on pre-emption, or Ctrl-C comes, at the worst of times."""

import gc
import itertools
import os
import signal
import sys
import threading
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import even_corpus, ids, run_python

import feedline as fl
from feedline import compat
from feedline.storage.threads import in_parallel


@pytest.fixture
def on_signal():
    """Installs a handler, and returns the list of what it has returned."""
    before, results = signal.getsignal(signal.SIGUSR1), []

    def install(function):
        signal.signal(signal.SIGUSR1, lambda *_: results.append(function()))
        return results

    yield install
    signal.signal(signal.SIGUSR1, before)


class Signalling:
    """A source that signals when one of its rows is read."""

    def __init__(self, at):
        self.at = at

    def __len__(self):
        return 40

    def __getitem__(self, row):
        if row == self.at:
            self.at = None
            signal.raise_signal(signal.SIGUSR1)
        return {"id": row}


def loader_over(source):
    return fl.Loader(fl.from_source(source), 2, global_batch_size=6, prefetch=0)


@pytest.mark.parametrize("row", [5, 13])  # in the step's last micro-batch, and among the rows that a state reads
def test_a_step_that_is_being_collected_has_not_been_delivered(on_signal, row):
    loader = loader_over(Signalling(row))
    states = on_signal(loader.state_dict)
    assert ids(next(loader.steps())) == [[0, 1], [2, 3], [4, 5]]
    assert states == [loader_over(Signalling(None)).state_dict()]


def test_a_signal_during_a_restore_saves_the_restored_position(on_signal):
    (saving := loader_over(Signalling(None))).skip(3)
    saved, loader = saving.state_dict(), loader_over(Signalling(13))
    states = on_signal(loader.state_dict)
    loader.load_state_dict(saved)
    assert states == [saved]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_streaming_loader_that_awaits_an_epochs_first_batch_is_at_its_start(tmp_path, on_signal, workers):
    pytest.importorskip("torch")

    class Rows(compat.StreamingDataset):
        def __getitem__(self, at):
            if at == 0:
                os.kill(trainer, signal.SIGUSR1)
            return super().__getitem__(at)

        def __iter__(self):
            os.kill(trainer, signal.SIGUSR1)
            return super().__iter__()

    trainer, dataset = os.getpid(), Rows(local=even_corpus(tmp_path, 2), batch_size=5)
    loader = compat.StreamingDataLoader(dataset, 5, num_workers=workers)
    states = on_signal(loader.state_dict)
    for epoch in range(2):
        assert len(list(loader)) == 4
        assert {(state["epoch"], state["sample_in_epoch"]) for state in states} == {(epoch, 0)}
        states.clear()


@pytest.mark.parametrize("work", ["next(iter(loader))", "loader.batch_at(0)", "loader.state_dict()", "ds[0]"])
def test_the_first_state_in_the_middle_of_a_download(tmp_path, work):
    for number in range(4):
        pq.write_table(pa.table({"id": range(number * 30, number * 30 + 30)}), tmp_path / f"{number}.parquet")
    code = """
        import faulthandler, json, os, signal, sys, fsspec, feedline as fl
        from fsspec.implementations.local import LocalFileSystem

        class Signalling(LocalFileSystem):
            protocol, is_armed = "signalling", False

            @classmethod
            def _strip_protocol(cls, path):
                return super()._strip_protocol(path.removeprefix("signalling://"))

            def _open(self, *args, **options):
                if Signalling.is_armed:
                    Signalling.is_armed = False
                    os.kill(os.getpid(), signal.SIGUSR1)
                return super()._open(*args, **options)

        faulthandler.dump_traceback_later(150, exit=True)
        fsspec.register_implementation("signalling", Signalling)
        ds, states = fl.open(f"signalling://{sys.argv[1]}"), []
        loader = fl.Loader(ds, 10, prefetch=0)
        signal.signal(signal.SIGUSR1, lambda *_: states.append(loader.state_dict()))
        Signalling.is_armed = True
        eval(sys.argv[2])
        print(json.dumps(states))
    """
    (state,), loader = run_python(code, tmp_path, work), fl.Loader(fl.open(tmp_path), 10)
    assert work == "ds[0]" or state == loader.state_dict()
    loader.load_state_dict(state)
    assert next(iter(loader))["id"].tolist() == list(range(10))


def test_ctrl_c_at_any_line_of_a_wait_for_threads_comes_out_as_ctrl_c():
    def interrupted_at(line):
        lines, traced_before = itertools.count(), sys.gettrace()

        def trace(frame, event, _):
            # Python drops an error that is raised in a weak reference's callback.
            if event == "line" and "weakref" not in frame.f_code.co_filename and next(lines) == line:
                raise KeyboardInterrupt
            return trace

        gc.disable()
        sys.settrace(trace)
        try:
            assert in_parallel(abs, [-1, -2]) == [1, 2]
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(traced_before)
            gc.enable()
        return False

    assert sum(1 for _ in itertools.takewhile(interrupted_at, itertools.count())) > 10


def test_a_signal_that_does_not_wake_the_main_thread_still_ends_its_wait(on_signal):
    """So it is when a signal comes just before the wait begins, or goes to another thread."""
    on_signal(lambda: signal.default_int_handler(signal.SIGINT, None))
    released, held = threading.Event(), []

    def hold(item):
        if item:
            time.sleep(0.2)
            signal.pthread_kill(threading.get_ident(), signal.SIGUSR1)
        return released.wait(60)

    with pytest.raises(KeyboardInterrupt):
        in_parallel(lambda item: held.append(hold(item)), [0, 1])
    assert not held
    released.set()
