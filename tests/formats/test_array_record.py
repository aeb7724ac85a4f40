"""ArrayRecord files, written by their own library."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from formats.token_writers import write_array_record
from support import patch_bytes, run_python

import feedline as fl
from feedline.errors import RowError
from feedline.formats import array_record
from feedline.formats.array_record import reader_budget
from feedline.storage import processes


def records(count, seed=0, longest=60):
    rng = np.random.default_rng(seed)
    return [rng.bytes(rng.integers(longest)) for _ in range(count)]


def write_files(folder, count, rows=10, **options):
    folder.mkdir(exist_ok=True)
    written = [records(rows, number, **options) for number in range(count)]
    for number, part in enumerate(written):
        write_array_record(folder / f"web.array_record-{number:05}-of-{count:05}", part)
    return [record for part in written for record in part]


def all_of(ds):
    return ds.take(range(len(ds)))["record"]


@pytest.mark.parametrize(
    "options", ["group_size:1,uncompressed", "group_size:7,zstd", "group_size:999,brotli", "snappy"]
)
def test_any_group_size_and_codec(tmp_path, options):
    written = [b"", *records(100)]
    ds = fl.open(write_array_record(tmp_path / "a.array_record", written, options))
    rows = np.random.default_rng(0).integers(101, size=300).tolist()
    assert ds.take(rows) == {"record": [written[row] for row in rows]}
    assert ds[0] == {"record": b""}


def test_a_file_with_no_records_is_passed_over(tmp_path):
    write_array_record(tmp_path / "a.array_record", [])
    assert len(fl.open(tmp_path)) == 0
    write_array_record(tmp_path / "b.array_record", records(3))
    assert all_of(fl.open(tmp_path)) == records(3)


def test_records_as_numbers(tmp_path):
    path = write_array_record(tmp_path / "a.array_record", [b"\1\0\2\0", b"\3\0\4\0", b"", b"\5\0\6"])
    ds = fl.open(path, dtypes={"record": "uint16"})
    batch = ds.take([1, 0])["record"]
    assert (batch.tolist(), batch.dtype, batch.flags.writeable) == ([[3, 4], [1, 2]], np.uint16, True)
    assert ds.pad().take([2, 0])["record"].tolist() == [[0, 0], [1, 2]]
    assert ds[2]["record"].shape == (0,)
    with pytest.raises(RowError, match="row 3 of .*a.array_record: its 3 bytes are not a whole number of uint16"):
        ds.take([0, 3])


@pytest.mark.parametrize(
    ("dtypes", "message"),
    [("uint16", "must be a dict"), ({"ids": "uint16"}, "columns are 'record'"), ({"record": "S3"}, "numeric type")],
)
def test_bad_dtypes(tmp_path, dtypes, message):
    with pytest.raises(fl.ConfigError, match=message):
        fl.open(write_array_record(tmp_path / "a.array_record", [b""]), dtypes=dtypes)


def test_a_large_file_is_several_blocks(tmp_path, tune):
    tune(file_block=2**16)
    ds = fl.open(write_array_record(tmp_path / "a.array_record", records(11)))  # the smallest file takes 128 KiB
    assert ds._stage.layout.sizes.tolist() == [5, 6]


def test_counts_are_read_once(tmp_path, monkeypatch):
    written = write_files(tmp_path, 3)
    assert len(fl.open(tmp_path)) == 30
    monkeypatch.setattr(array_record, "count_of", None)
    assert all_of(fl.open(tmp_path)) == written


def test_few_files_are_open_however_many_threads_read(tmp_path, monkeypatch):
    monkeypatch.setattr(reader_budget(), "limit", 3)
    written, ds = write_files(tmp_path, 20), fl.open(tmp_path)
    before = len(os.listdir("/dev/fd"))
    requests = np.random.default_rng(0).integers(200, size=(24, 50)).tolist()
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(ds.take, requests)) == [{"record": [written[i] for i in rows]} for rows in requests]
    assert len(os.listdir("/dev/fd")) <= before + 3


def test_forking_while_another_thread_reads(tmp_path):
    write_files(tmp_path, 1, rows=300)
    code = """
        import json, os, signal, sys, threading, warnings
        from concurrent.futures import ThreadPoolExecutor
        import feedline as fl
        warnings.simplefilter("ignore", DeprecationWarning)
        ds = fl.open(sys.argv[1]).shuffle(0)
        expected, done, statuses = ds.take(range(300)), threading.Event(), []

        def read():
            while not done.is_set():
                ds.take(range(300))

        (thread := threading.Thread(target=read)).start()
        for _ in range(10):
            if not (pid := os.fork()):
                signal.alarm(60)
                # New threads take over the stacks of the library's lost ones, which is what makes it crash.
                os._exit(list(ThreadPoolExecutor(80).map(ds.take, [range(300)] * 80)) != [expected] * 80)
            statuses.append(os.waitpid(pid, 0)[1])
        done.set()
        thread.join()
        print(json.dumps(statuses))
    """
    assert run_python(code, tmp_path) == [0] * 10


def test_the_helper_process_reports_damage_and_is_replaced_if_it_dies(tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "_inherited", {processes.ARRAY_RECORD})
    ds = fl.open(write_array_record(tmp_path / "a.array_record", records(5)))
    assert all_of(ds) == records(5)
    first = processes.running_helper()
    first.process.kill()
    first.process.wait()
    assert all_of(ds) == records(5)
    (tmp_path / "b.array_record").write_bytes(b"text")
    with pytest.raises(fl.DataError, match="b.array_record: it is not a complete ArrayRecord file"):
        len(fl.open(tmp_path))
    second = processes.running_helper()
    second.control.close()
    assert second is not first and second.process.wait(60) == 0


@pytest.mark.parametrize("size", [0, 70_000, 2**17 - 1])
def test_a_file_that_is_cut_short(tmp_path, size):
    os.truncate(write_array_record(tmp_path / "a.array_record", records(5)), size)
    with pytest.raises(fl.DataError, match="a.array_record: it is not a complete ArrayRecord file"):
        fl.open(tmp_path)


def test_a_damaged_record_is_named_and_the_others_still_read(tmp_path):
    written = [f"record {number}".encode() for number in range(20)]
    path = write_array_record(tmp_path / "a.array_record", written, "group_size:1,uncompressed")
    patch_bytes(path, path.read_bytes().index(b"record 13"), b"R")
    ds = fl.open(path)
    with pytest.raises(fl.DataError, match="row 13 of .*a.array_record: the file is damaged"):
        all_of(ds)
    assert ds.take([14, 12])["record"] == [written[14], written[12]]


def test_a_file_that_is_replaced_after_opening(tmp_path):
    ds = fl.open(write_array_record(tmp_path / "a.array_record", records(5)))
    os.replace(write_array_record(tmp_path / "b", records(5, 1)), tmp_path / "a.array_record")
    with pytest.raises(fl.DataError, match="a.array_record: it has changed"):
        ds[0]


def downloads(bucket):
    gets = (request for request in bucket.proxy.requests if request.method == "GET" and ".array_record" in request.name)
    return [request.name for request in gets if "range" not in request.headers]


@pytest.mark.parametrize("cache", [None, False])
def test_a_remote_file_is_fetched_once_and_only_when_it_is_read(tmp_path, bucket, cache):
    written = write_files(tmp_path, 2, rows=20, longest=150_000)
    url = bucket.upload(tmp_path)
    ds = fl.open(url, storage_options=bucket.options, cache=cache)
    assert fl.Loader(ds, 8).state_dict() == fl.Loader(fl.open(tmp_path), 8).state_dict()
    assert not downloads(bucket)
    assert [record for batch in fl.Loader(ds, 8) for record in batch["record"]] == written
    assert len(downloads(bucket)) == 2
    assert all_of(fl.open(url, storage_options=bucket.options, cache=cache)) == written
    assert len(downloads(bucket)) == (2 if cache is None else 4)


def test_a_cache_smaller_than_the_data(tmp_path, bucket):
    written, cache = write_files(tmp_path / "data", 12), tmp_path / "cache"
    ds = fl.open(bucket.upload(tmp_path / "data"), storage_options=bucket.options, cache=cache, cache_limit="1MB")
    assert [record for batch in fl.Loader(ds, 8) for record in batch["record"]] == written
    sizes = []
    for path in cache.glob("*/*"):
        with contextlib.suppress(FileNotFoundError):  # read-ahead may still be at work
            sizes.append(path.stat().st_size)
    assert 0 < sum(sizes) <= 10**6
