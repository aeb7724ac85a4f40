"""Scans are kept file by file, and nodes share them through a folder or a bucket."""

import gzip
import json
import os
import pickle
import re
import shutil
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from servers import KEYS, folder_as_store
from support import finish, start_python

import feedline as fl
from feedline.cli import main
from feedline.dataset.pack import lengths
from feedline.storage.cache import find_cache
from feedline.storage.derived import derived, derived_arrays
from feedline.storage.sharing import find_scans

ROWS = 18


def write(folder, number, kind="jsonl.gz", **more):
    rows = [{"id": 100 * number + n, "input_ids": [100 * number + n] * (n % 5 + 1), **more} for n in range(ROWS)]
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{number:02}.{kind}"
    if kind == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=5)
    elif kind == "arrow":
        with pa.ipc.new_stream(path, (table := pa.Table.from_pylist(rows)).schema) as writer:
            writer.write_table(table, 5)
    else:
        path.write_bytes(gzip.compress("".join(json.dumps(row) + "\n" for row in rows).encode()))


def packs(ds):
    return ds.take(np.arange(len(ds)))["input_ids"].tolist()


class Store:
    def __init__(self, server):
        self.server, self.folder = server, server.folder / "bucket" / "web"
        self.options = {"endpoint": server.url, "region": "us-east-1", "deadline": 20, **KEYS}

    def open(self, **options):
        return fl.open("s3://bucket/web", storage_options=self.options, **options)

    def downloads(self):
        """Returns how often each file has been downloaded since the last call."""
        requests, self.server.requests = self.server.requests, []
        return Counter(
            each.name[:2] for each in requests if each.method == "GET" and re.search("/web/[0-9]", each.path)
        )


@pytest.fixture
def store(tmp_path):
    (tmp_path / "store").mkdir()
    with folder_as_store(tmp_path / "store") as server:
        yield Store(server)


@pytest.fixture(params=["folder", "bucket"])
def shared(request, tmp_path):
    return str(tmp_path / "shared") if request.param == "folder" else "s3://bucket/scans"


@pytest.fixture
def measured(monkeypatch):
    """The number of rows in each read of a scan."""
    counts, read = [], lengths.read_good
    monkeypatch.setattr(lengths, "read_good", lambda stage, at, *rest: counts.append(len(at)) or read(stage, at, *rest))
    return counts


PIPELINES = {
    "plain": lambda ds: ds.pack(16),
    "map": lambda ds: ds.map(lambda row: {"input_ids": row["input_ids"][:3]}).pack(16, cache_key="first three"),
    "filter": lambda ds: ds.filter(lambda batch: batch["id"] % 3 > 0, ["id"]).pack(16),
    "concat": lambda ds: fl.concat([ds, ds]).pack(16),
}


@pytest.mark.parametrize("pipeline", PIPELINES)
@pytest.mark.parametrize("kind", ["jsonl.gz", "parquet", "arrow"])
@pytest.mark.parametrize("is_remote", [False, True])
def test_an_added_file_costs_only_its_own_scan(store, measured, pipeline, kind, is_remote):
    opened = store.open if is_remote else lambda **options: fl.open(store.folder, **options)
    for number in (1, 2, 4):
        write(store.folder, number, kind)
    PIPELINES[pipeline](opened())
    for number in (5, 3, 0):
        write(store.folder, number, kind)
        measured.clear()
        ds = PIPELINES[pipeline](opened())
        assert sum(measured) == (ROWS * 2 // 3 if pipeline == "filter" else ROWS)
        assert packs(ds) == packs(PIPELINES[pipeline](opened(cache=False)))


@pytest.mark.parametrize("kind", ["jsonl.gz", "parquet"])
@pytest.mark.parametrize("is_remote", [False, True])
def test_a_file_that_is_replaced_is_measured_again(store, kind, is_remote):
    opened = store.open if is_remote else lambda **options: fl.open(store.folder, **options)
    for number in range(3):
        write(store.folder, number, kind)
    before = packs(opened().pack(16))
    write(store.folder, 1, kind, input_ids=[7, 7])
    assert before != packs(opened().pack(16)) == packs(opened(cache=False).pack(16))


def test_parts_serve_wherever_the_files_are_mounted(store, tmp_path, measured):
    for number in range(3):
        write(store.folder, number)
    fl.open(store.folder, cache=tmp_path / "a").pack(16, cache=tmp_path / "shared")
    write(elsewhere := shutil.copytree(store.folder, tmp_path / "elsewhere"), 3)
    measured.clear()
    fl.open(elsewhere, cache=tmp_path / "b").pack(16, cache=tmp_path / "shared")
    assert sum(measured) == ROWS


def test_a_seeded_map_is_measured_at_its_rows_own_positions(store):
    def packed(**options):
        ds = store.open(**options).map(lambda row, rng: {"input_ids": [1] * rng.integers(1, 9)}, seed=1)
        return packs(ds.pack(16, cache_key="random"))

    for number in (1, 2, 0):
        write(store.folder, number)
        assert packed() == packed(cache=False)


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_files_that_cannot_be_read_alone_are_measured_with_the_others(store, on_error):
    def packed(**options):
        ds = store.open(**options).map(lambda row: {"input_ids": [1] * len(row["text"])})
        return ds.pack(16, cache_key="letters", on_error=on_error)

    store.folder.mkdir(parents=True)
    for name, text in {"a": "text\nab c\nde f\n", "b": "", "c": "text\n007\n42\n", "d": "text\n"}.items():
        (store.folder / f"{name}.csv").write_text(text)
    assert packs(packed()) == packs(packed(cache=False)) == [[1] * 13 + [0] * 3]


def test_a_later_node_downloads_only_what_it_reads(store, shared, tmp_path):
    for number in range(8):
        write(store.folder, number)
    expected = packs(store.open(cache=False).pack(16))
    store.downloads()
    store.open(cache=tmp_path / "a").pack(16, cache=shared)
    assert {name: count for name, count in store.downloads().items() if name != "00"} == {
        f"0{n}": 1 for n in range(1, 8)
    }
    for length in (20, 16):
        ds = store.open(cache=tmp_path / "b").pack(length, cache=shared)
        assert set(store.downloads()) <= {"00"}  # for the columns
    assert packs(pickle.loads(pickle.dumps(ds))) == expected


def test_indexes_are_shared_without_pack(store, shared, tmp_path, monkeypatch):
    for number in range(4):
        write(store.folder, number)
    assert len(store.open(cache=tmp_path / "a", scans=shared)) == 4 * ROWS
    store.downloads()
    monkeypatch.setenv("FEEDLINE_SCANS", shared)
    ds = pickle.loads(pickle.dumps(store.open(cache=tmp_path / "b")))
    assert (len(ds), set(store.downloads())) == (4 * ROWS, {"00"})
    assert ds[-1]["id"] == 300 + ROWS - 1


NODE = """
    import json, sys
    import feedline as fl

    ds = fl.open("s3://bucket/web", storage_options=json.loads(sys.argv[1]), cache=sys.argv[2])
    print(json.dumps(fl.Loader(ds.pack(16, cache=sys.argv[3]), 1).state_dict()))
"""


def test_nodes_that_start_together_download_each_file_once(store, shared, tmp_path):
    for number in range(12):
        write(store.folder, number)
    nodes = [start_python(NODE, json.dumps(store.options), tmp_path / name, shared) for name in "abc"]
    states, downloads = list(map(finish, nodes)), store.downloads()
    assert [downloads[f"{number:02}"] for number in range(1, 12)] == [1] * 11
    assert states == [fl.Loader(store.open(cache=False).pack(16), 1).state_dict()] * 3


@pytest.mark.parametrize("workers", [0, 2])
def test_prepare_leaves_a_job_nothing_to_scan(store, shared, tmp_path, measured, workers):
    for number in range(6):
        write(store.folder, number)
    source = {"path": "s3://bucket/web", "storage_options": store.options, "steps": [{"pack": {"length": 16}}]}
    (config := tmp_path / "config.yaml").write_text(json.dumps({"dataset": source}))
    assert main(["prepare", str(config), "--scans", shared, "--workers", str(workers), "--no-fetch"]) == 0
    assert sum(measured) == (0 if workers else 6 * ROWS)  # in this process
    assert [count for name, count in store.downloads().items() if name != "00"] == [1] * 5
    measured.clear()
    ds = store.open(cache=tmp_path / "node", scans=shared).pack(16)
    assert (measured, set(store.downloads())) == ([], {"00"})
    assert packs(ds) == packs(store.open(cache=False).pack(16))


def test_prepare_names_a_bad_row_that_a_worker_meets(tmp_path, capsys):
    for number in range(3):
        write(tmp_path / "data", number)
    write(tmp_path / "data", 3, input_ids=None)
    source = {"path": "data", "steps": [{"pack": {"length": 16}}]}
    (config := tmp_path / "config.yaml").write_text(json.dumps({"dataset": source}))
    assert main(["prepare", str(config), "--workers", "2"]) == 1
    assert "row 0 of " + str(tmp_path / "data" / "03.jsonl.gz") in capsys.readouterr().err


# Buckets


def scans_on(node, options, url="s3://bucket/scans"):
    return find_scans(url, find_cache(node), {"s3": options})


def test_only_one_node_has_a_lock_in_a_real_bucket(any_bucket, tmp_path):
    options = {**any_bucket.options, "endpoint": any_bucket.proxy.upstream}
    a, b = (scans_on(tmp_path / name, options, f"s3://{any_bucket.name}/scans") for name in "ab")
    with a.claimed("key") as first, b.claimed("key") as second:
        assert (first, second) == (True, False)
    with b.claimed("key") as later:
        assert later
    large = derived_arrays("key", lambda: [np.arange(1 << 20)], cache=a)[0]  # it is uploaded in parts
    assert np.array_equal(derived_arrays("key", pytest.fail, cache=b)[0], large)


def test_the_lock_of_a_node_that_died_is_taken_over(store, tmp_path):
    a, b = (scans_on(tmp_path / name, store.options) for name in "ab")
    with a.claimed("key 0.npy"):
        (lock,) = store.server.folder.rglob("*.lock")
    lock.touch()
    os.utime(lock, (1, 1))
    assert derived("key", ["0"], lambda part, advance: [np.arange(3)], cache=b)[0][0].tolist() == [0, 1, 2]
    assert not lock.exists()


def test_a_damaged_object_is_made_again(store, tmp_path):
    a, b, c = (scans_on(tmp_path / name, store.options) for name in "abc")
    derived_arrays("key", lambda: [np.zeros(99)], cache=a)
    (path,) = store.server.folder.rglob("*.npy")
    path.write_bytes(path.read_bytes().replace(bytes(64), b"\1" * 64, 1))
    assert derived_arrays("key", lambda: [np.ones(9)], cache=b)[0].sum() == 9
    assert derived_arrays("key", pytest.fail, cache=c)[0].sum() == 9


def test_a_bucket_that_cannot_be_written_gives_a_warning_and_the_same_packs(store, monkeypatch):
    write(store.folder, 0)
    monkeypatch.setattr(store.server.RequestHandlerClass, "do_PUT", lambda self: self.send_error(403))
    with pytest.warns(UserWarning, match="Scans cannot be written to s3://bucket/scans") as caught:
        assert packs(store.open().pack(16, cache="s3://bucket/scans")) == packs(store.open(cache=False).pack(16))
    assert len(caught) == 1


def test_scans_within_the_data_are_not_taken_for_data(store):
    write(store.folder, 0)
    for _ in range(2):
        assert len(store.open(scans="s3://bucket/web")) == ROWS


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scans": "http://127.0.0.1/scans"}, "cannot be kept at a http:// URL"),
        ({"scans": True}, "not in True"),
        ({"scans": "somewhere", "cache": False}, "scans= needs the node's cache"),
    ],
)
def test_a_wrong_place_is_refused(tmp_path, options, message):
    with pytest.raises(fl.ConfigError, match=message):
        fl.open(tmp_path, **options)
