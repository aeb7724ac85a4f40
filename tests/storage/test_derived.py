"""What takes a pass over the data is computed once, part by part, and downloads never evict it."""

import shutil

import numpy as np
import pytest
from support import finish, order, start_python

import feedline as fl
from feedline.storage.cache import find_cache
from feedline.storage.derived import Bar, derived

SQUARES = """
    import json, os, signal, sys, time
    from pathlib import Path
    import numpy as np
    from feedline.storage.cache import find_cache
    from feedline.storage.derived import derived

    folder, computed = Path(sys.argv[1]), []

    def square(part, advance):
        if len(computed) == int(sys.argv[2]):
            os.kill(os.getpid(), signal.SIGKILL)
        (folder / f"busy-{os.getpid()}").touch()
        deadline = time.monotonic() + 60
        while len(list(folder.glob("busy-*"))) < int(sys.argv[3]) and time.monotonic() < deadline:
            time.sleep(0.01)
        computed.append(part)
        return [np.array([part**2])]

    result = derived("squares", list("abcdef"), square, cache=find_cache(folder))
    assert [int(part[0][0]) for part in result] == [0, 1, 4, 9, 16, 25]
    print(json.dumps(computed))
"""


def test_a_killed_pass_resumes(tmp_path):
    with start_python(SQUARES, tmp_path, 4, 1) as killed:
        assert killed.wait() == -9
    assert [len(finish(start_python(SQUARES, tmp_path, -1, 1))) for _ in range(2)] == [2, 0]


def test_processes_share_the_parts(tmp_path):
    shares = list(map(finish, [start_python(SQUARES, tmp_path, -1, 3) for _ in range(3)]))
    assert all(shares)
    assert sorted(part for share in shares for part in share) == list(range(6))


@pytest.mark.parametrize("memory_per_part", [None, 1])
@pytest.mark.parametrize("size", [0, 3, 100_000])
def test_only_new_and_lost_parts_are_computed(tmp_path, size, memory_per_part):
    computed = []

    def result(names, cache=tmp_path):
        def compute(part, advance):
            computed.append(names[part])
            return [np.full((size, 2), ord(names[part])), np.array(names[part])]

        bar = Bar("Counting", [1] * len(names))
        return derived("letters", names, compute, cache=find_cache(cache), bar=bar, memory_per_part=memory_per_part)

    result("ac")
    parts = result("abc")
    assert sorted(computed) == list("abc")
    shutil.rmtree(tmp_path)
    assert [(values.sum(), name) for values, name in parts] == [(2 * size * ord(name), name) for name in "abc"]
    assert len(computed) == 6
    in_memory = result("xy", cache=False)
    assert [str(part[1]) for part in (*in_memory, *in_memory)] == list("xyxy")
    assert len(computed) == 8


def test_reading_through_a_small_cache_evicts_no_filter(tmp_path):
    rows = fl.from_arrays({"id": np.arange(2000), "filler": np.zeros((2000, 100), np.uint8)})
    fl.write(rows, tmp_path / "data", shard_size=10_000, compression="zstd", workers=0)
    calls = []

    def filtered():
        ds = fl.open(tmp_path / "data", cache=tmp_path / "cache", cache_limit="50kB")
        return ds.filter(lambda batch: calls.append(1) or batch["id"] % 3 == 0, cache_key="thirds")

    with fl.Loader(filtered(), 50) as loader:
        assert calls and len(list(loader)) == 14
    calls.clear()
    assert (order(filtered()), calls) == (list(range(0, 2000, 3)), [])


def test_weights_that_are_read_in_parts_give_the_same_order(tmp_path, tune):
    weights = fl.from_arrays({"id": np.arange(100), "weight": np.arange(100) % 7})
    fl.write(weights, tmp_path / "data", workers=0)
    expected = order(weights.sample(fl.samplers.Weighted("weight")))
    tune(scan_part=9)
    for _ in range(2):
        assert (
            order(fl.open(tmp_path / "data", cache=tmp_path / "cache").sample(fl.samplers.Weighted("weight")))
            == expected
        )
    assert len(list((tmp_path / "cache").rglob("*.npy"))) == 12 + 1
