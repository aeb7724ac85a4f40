import numpy as np
import pytest
from support import finish, global_steps, order, ranks, start_python, token_corpus

import feedline as fl
from feedline.samplers import Cached, Sampler

BUILT = []


class WholeEpoch(Sampler):
    def __init__(self, seed, change=None):
        self.seed, self.change = seed, change

    def rows(self, layout, epoch, positions):
        BUILT.append(epoch)
        return np.random.default_rng([self.seed, epoch]).permutation(layout.rows)[positions]


@pytest.fixture(autouse=True)
def nothing_built():
    BUILT.clear()


def test_an_epoch_is_built_once_for_every_rank_resume_and_validation_pass(tmp_path):
    token_corpus(tmp_path / "data", [12, 12])

    def dataset():
        return fl.open(tmp_path / "data", cache=tmp_path / "cache").sample(Cached(WholeEpoch(1)))

    first = ranks(dataset(), 2, 3, prefetch=0)
    seen, second = global_steps(first, 3), ranks(dataset(), 3, 2, prefetch=0)
    for loader in second:
        loader.load_state_dict(first[0].state_dict())
    seen += global_steps(second, 4)
    for _ in range(2):
        list(fl.EvalLoader(dataset(), 5))
    assert BUILT == [0, 1]
    assert len(list((tmp_path / "cache").rglob("*.npy"))) == 2
    assert seen == global_steps([fl.Loader(fl.open(tmp_path / "data").sample(WholeEpoch(1)), 6)], 7)


def test_other_data_settings_or_code_are_built_afresh():
    def reversed_rows(self, layout, epoch, positions):
        return layout.rows - 1 - positions

    edited = type("WholeEpoch", (WholeEpoch,), {"rows": reversed_rows})
    for rows, sampler in ((20, WholeEpoch(1)), (21, WholeEpoch(1)), (20, WholeEpoch(2)), (20, edited(1))):
        assert order(fl.range(rows).sample(Cached(sampler))) == order(fl.range(rows).sample(sampler))


def test_a_sampler_that_holds_a_function_is_kept_only_under_a_key():
    for _ in range(2):
        with pytest.warns(UserWarning, match="WholeEpoch.change cannot be fingerprinted.*cache_key"):
            order(fl.range(9).sample(Cached(WholeEpoch(1, abs))))
        order(fl.range(9).sample(Cached(WholeEpoch(1, abs), cache_key="abs")))
    assert len(BUILT) == 3


def test_with_no_writable_cache_it_computes_in_memory(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    ds = fl.range(30).sample(Cached(WholeEpoch(1)))
    assert sorted(row["id"] for row in map(ds.__getitem__, range(30))) == list(range(30))
    assert BUILT == [0]


def test_a_damaged_entry_is_built_again(tmp_path, monkeypatch):
    monkeypatch.setenv("FEEDLINE_CACHE", str(tmp_path))
    expected = order(fl.range(30).sample(Cached(WholeEpoch(1))))
    (entry,) = tmp_path.rglob("*.npy")
    entry.write_bytes(entry.read_bytes()[:150])
    assert [order(fl.range(30).sample(Cached(WholeEpoch(1)))) for _ in range(3)] == [expected] * 3
    assert len(BUILT) <= 3


def test_eight_processes_on_a_node_build_and_scan_once(tmp_path):
    code = """
        import sys, time, feedline as fl

        def log(what):
            with open(sys.argv[2], "a") as file:
                file.write(what)
            time.sleep(0.2)

        class Slow(fl.samplers.Sampler):
            def rows(self, layout, epoch, positions):
                return log("built ") or layout.rows - 1 - positions

        ds = fl.open(sys.argv[1]).filter(lambda batch: log("scanned ") or batch["id"] < 4, ["id"], cache_key="small")
        print(ds.sample(fl.samplers.Cached(Slow())).take(range(4))["id"].tolist())
    """
    data = token_corpus(tmp_path / "data", [9])
    processes = [start_python(code, data, tmp_path / "log") for _ in range(8)]
    assert [finish(process) for process in processes] == [[3, 2, 1, 0]] * 8
    assert (tmp_path / "log").read_text() == "scanned built "


def test_an_edit_to_a_property_or_to_a_held_sampler_is_built_afresh():
    class Outer(Sampler):
        def __init__(self, inner):
            self.inner = inner

        def rows(self, layout, epoch, positions):
            return self.inner.rows(layout, epoch, positions)

    for shift, first in ((property(lambda self: 1), 1), (property(lambda self: 5), 5)):
        inner = type("Inner", (Sampler,), {"shift": shift, "rows": lambda self, layout, e, p: (p + self.shift) % 9})()
        assert [fl.range(9).sample(Cached(each))[0]["id"] for each in (inner, Outer(inner))] == [first] * 2


def test_a_sampler_that_reads_a_column_can_be_cached():
    ds = fl.from_arrays({"id": np.arange(6), "weight": [0, 0, 1, 0, 0, 0]})
    assert set(order(ds.sample(fl.samplers.Cached(fl.samplers.Weighted("weight"))))) == {2}


OPTIONS = {"shift": 1}


def shifted(positions):
    return (positions + OPTIONS["shift"]) % 9


def test_an_edit_to_a_global_or_a_closure_is_built_afresh(monkeypatch):
    def first_row(more):
        class Shifted(Sampler):
            def rows(self, layout, epoch, positions):
                return shifted(positions + more)

        return fl.range(9).sample(Cached(Shifted()))[0]["id"]

    assert [first_row(0), first_row(1)] == [1, 2]
    monkeypatch.setitem(OPTIONS, "shift", 3)
    assert first_row(0) == 3
    monkeypatch.setitem(globals(), "shifted", lambda positions: 8 - positions)
    assert first_row(0) == 8
