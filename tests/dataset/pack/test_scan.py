import os
import pickle
import shutil
import signal
import struct
import time

import numpy as np
import pytest
from support import FIXTURES, finish, snapshot, start_python, write_mds

import feedline as fl
from feedline.dataset.pack import planning
from feedline.dataset.stored import Stored
from feedline.formats.mds.source import MdsSource

ROWS, PART = 200, 10

SCAN = """
    import json, os, pathlib, signal, sys, time
    import feedline as fl
    from feedline.dataset.pack import lengths

    folder, dies_after, peers = pathlib.Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    lengths._SMALLEST_PART, measure, parts = 10, lengths._stored_lengths, []

    def counted(stage, column, rows):
        if len(parts) == dies_after:
            os.kill(os.getpid(), signal.SIGKILL)
        parts.append(rows.start)
        (folder / f"{os.getpid()}.busy").touch()
        deadline = time.time() + 150
        while len(list(folder.glob("*.busy"))) < peers and time.time() < deadline:
            time.sleep(0.01)
        return measure(stage, column, rows)

    lengths._stored_lengths, sys.stderr = counted, open(os.devnull, "w")
    ds = fl.open(folder / "data").pack(16, cache=folder / "shared")
    print(json.dumps([parts, ds.take(range(len(ds)))["input_ids"].tolist()]))
"""


def write(folder, size_of=lambda row: row % 9 + 1):
    shutil.rmtree(folder, ignore_errors=True)
    rows = ({"id": row, "input_ids": np.full(size_of(row), row + 1, np.uint16)} for row in range(ROWS))
    return write_mds(folder, {"id": "int", "input_ids": "ndarray:uint16"}, rows)


def packs(ds):
    return ds.take(np.arange(len(ds)))["input_ids"].tolist()


@pytest.fixture
def data(tmp_path):
    return write(tmp_path / "data")


@pytest.fixture
def reads(monkeypatch, tune):
    """The rows that are read from MDS."""
    rows, read = [], MdsSource.read
    monkeypatch.setattr(MdsSource, "read", lambda self, at, columns: rows.extend(at) or read(self, at, columns))
    tune(documents_per_part=PART)
    return rows


def test_a_warm_start_neither_reads_nor_plans(data, reads, monkeypatch):
    before, expected = snapshot(data), packs(fl.open(data).pack(16))
    reads.clear()
    monkeypatch.setattr(planning.LengthScan, "measure", None)
    ds = pickle.loads(pickle.dumps(fl.open(data).pack(16)))
    assert (list(reads), packs(ds), snapshot(data)) == ([], expected, before)


def test_another_length_reuses_the_scan_but_not_the_plan(data, reads):
    fl.open(data, columns=["input_ids"]).pack(16)
    assert sorted(reads) == list(range(ROWS))
    ds = fl.open(data, columns=["input_ids"]).pack(20)
    assert len(reads) == ROWS
    assert packs(ds) == packs(fl.open(data, cache=False).pack(20))


def test_a_scan_serves_wherever_the_data_is_mounted_until_it_changes(data, tmp_path, reads):
    expected = packs(fl.open(data, cache=tmp_path / "a").pack(16, cache=tmp_path / "shared"))
    elsewhere = shutil.copytree(data, tmp_path / "mounted" / "elsewhere")
    reads.clear()
    ds = fl.open(elsewhere, cache=tmp_path / "b").pack(16, cache=tmp_path / "shared")
    assert (list(reads), packs(ds)) == ([], expected)
    write(elsewhere, lambda row: {50: 7, 51: 6}.get(row, row % 9 + 1))  # the same size, and the same probed rows
    ds = fl.open(elsewhere).pack(16, cache=tmp_path / "shared")
    assert packs(ds) == packs(fl.open(elsewhere, cache=False).pack(16)) != expected


def test_a_killed_scan_resumes(data, tmp_path):
    killed = start_python(SCAN, tmp_path, 7, 1)
    killed.communicate(timeout=180)
    assert killed.returncode == -signal.SIGKILL
    parts, found = finish(start_python(SCAN, tmp_path, -1, 1))
    assert (len(parts), found) == (ROWS // PART - 7, packs(fl.open(data).pack(16)))


def test_processes_that_start_together_share_the_scan(data, tmp_path):
    results = [finish(process) for process in [start_python(SCAN, tmp_path, -1, 3) for _ in range(3)]]
    assert sorted(start for parts, _ in results for start in parts) == list(range(0, ROWS, PART))
    assert all(parts and found == packs(fl.open(data).pack(16)) for parts, found in results)


def test_a_slow_scan_shows_its_time_left(capsys):
    class Slow(list):
        def __getitem__(self, row):
            time.sleep(1.1 * (row == 10))
            return {"input_ids": [1]}

    fl.from_source(Slow(range(100))).pack(4)
    assert any("Measuring documents:  64%" in line and "<00:" in line for line in capsys.readouterr().err.split("\r"))


def test_without_a_usable_cache_it_scans_once_in_memory(data, tmp_path, reads, monkeypatch):
    expected = packs(fl.open(data).pack(16))
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    reads.clear()
    ds = pickle.loads(pickle.dumps(fl.open(data, columns=["input_ids"]).pack(16)))
    assert (len(reads), packs(ds)) == (ROWS, expected)
    with pytest.warns(UserWarning, match="cannot be written"):
        assert packs(fl.open(data).pack(16, cache=tmp_path / "file")) == expected


def test_where_locks_fail_it_scans_all_the_same(data, monkeypatch):
    def refuse(*args):
        raise OSError("no locks here")

    monkeypatch.setattr("fcntl.flock", refuse)
    assert packs(fl.open(data).pack(16)) == packs(fl.open(data, cache=False).pack(16))


def test_a_plan_that_is_cut_short_is_an_error_and_then_made_again(data, tmp_path):
    ds = fl.open(data).pack(16, cache=tmp_path / "shared")
    expected = packs(ds)
    for path in (tmp_path / "shared").rglob("*"):
        if path.is_file():
            os.truncate(path, 8)
    with pytest.raises(fl.DataError, match=r"plan of packs in .*shared.* is damaged"):
        packs(ds)
    assert packs(fl.open(data).pack(16, cache=tmp_path / "shared")) == expected


def test_a_copy_whose_plan_is_gone_makes_it_again(data, tmp_path):
    ds = fl.open(data).pack(16, cache=tmp_path / "shared")
    pickled = pickle.dumps(ds)
    shutil.rmtree(tmp_path / "shared")
    assert packs(pickle.loads(pickled)) == packs(ds)


def test_downloads_do_not_evict_a_scan(tmp_path, reads):
    rows = ({"input_ids": np.full(500, row, np.uint16)} for row in range(ROWS))
    folder = write_mds(tmp_path / "zip", {"input_ids": "ndarray:uint16"}, rows, size_limit=8192, compression="gz")
    options = {"cache": tmp_path / "cache", "cache_limit": 40_000}
    packs(fl.open(folder, **options).pack(1000))
    reads.clear()
    fl.open(folder, **options).pack(1000)
    assert reads == []


def test_token_files_are_measured_by_their_index(monkeypatch):
    ds = fl.open(FIXTURES / "megatron/data/u16_text_document.idx").select(slice(1, None))
    expected = np.concatenate([row["input_ids"] for row in ds])
    with monkeypatch.context() as patch:
        patch.setattr(Stored, "read", None)
        packed = ds.pack(8)
    batch = packed.take(np.arange(len(packed)))
    assert np.array_equal(np.sort(batch["input_ids"][batch["segment_ids"] > 0]), np.sort(expected))


def test_data_in_memory_is_scanned_again_unless_it_has_a_key():
    rows = [{"input_ids": [1] * (row % 5 + 1)} for row in range(50)]
    for key in (None, "first"):
        fl.from_source(rows).pack(8, cache_key=key)
    rows[7]["input_ids"] = [2] * 6
    for key in (None, "second"):
        assert np.count_nonzero(np.array(packs(fl.from_source(rows).pack(8, cache_key=key))) == 2) == 6
    with pytest.raises(fl.DataError, match=r"row 7 of list has 6 values, but had 3 .* pass a new cache_key"):
        packs(fl.from_source(rows).pack(8, cache_key="first"))


def test_the_scan_of_a_map_is_kept_only_under_a_key(data, reads):
    def packed(times, **options):
        ds = fl.open(data).map(lambda row: {"input_ids": np.tile(row["input_ids"], times)})
        return ds.pack(32, **options)

    assert np.count_nonzero(packs(packed(2))) == 2 * np.count_nonzero(packs(packed(1)))
    expected = packs(packed(2, cache_key="twice"))
    reads.clear()
    ds = packed(2, cache_key="twice")
    assert (list(reads), packs(ds)) == ([0], expected)  # one row tells the map's columns
    with pytest.raises(fl.DataError, match="row 0 of .*mds has 3 values, but had 2 when the packs were planned"):
        packs(packed(3, cache_key="twice"))


def test_a_changed_index_of_unchanged_tokens_is_scanned_again(tmp_path):
    def packed(sizes):
        """A Megatron index, in which each document is one sequence of uint16."""
        header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, len(sizes), len(sizes) + 1)
        tables = sizes.astype("<i4"), 2 * (np.cumsum(sizes) - sizes), np.arange(len(sizes) + 1)
        (tmp_path / "new").write_bytes(header + b"".join(table.tobytes() for table in tables))
        (tmp_path / "new").replace(tmp_path / "a.idx")
        return [packs(fl.open(tmp_path / "a.idx", cache=cache).pack(8)) for cache in (None, False)]

    np.arange(1, 401, dtype=np.uint16).tofile(tmp_path / "a.bin")
    sizes = np.full(100, 4)
    before, _ = packed(sizes)
    sizes[[10, 11]] = 1, 7
    after, expected = packed(sizes)
    assert before != after == expected
