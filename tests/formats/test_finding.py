import gzip
import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from servers import file_server
from support import FIXTURES, order

import feedline as fl
from feedline.storage import fetching


def folder_of(root, files):
    """Each name holds one row with this id, in the format that its suffix suggests. None makes a note."""
    for name, row in files.items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if row is None:
            path.write_text("{}")
        elif name.endswith(".gz"):
            path.write_bytes(gzip.compress(json.dumps({"id": row}).encode()))
        elif ".json" in name:
            path.write_text(json.dumps({"id": row}) + "\n")
        elif name.lower().endswith(".csv"):
            path.write_text(f"id\n{row}\n")
        else:
            pq.write_table(pa.table({"id": [row]}), path)
    return root


@pytest.fixture(params=["disk", "bucket"])
def opened(request, tmp_path):
    def open_files(files, pattern="", **options):
        root = folder_of(tmp_path / "data", files)
        if request.param == "disk":
            return fl.open(f"{root}{pattern}", **options)
        bucket = request.getfixturevalue("bucket")
        return fl.open(bucket.upload(root) + pattern, storage_options=bucket.options, **options)

    return open_files


SPLITS = {"train-00001-of-00002.jsonl": 1, "train-00000-of-00002.jsonl": 0, "x_val.jsonl": 2, "latest/a.jsonl": 3}
GAP = {"train/a-00-of-03.csv": 0, "train/a-02-of-03.csv": 2, "test/a-00-of-01.csv": 9}
ICEBERG = {"t/data/00000-0-01234567-89ab-cdef-0123-456789abcdef.parquet": 0, "t/metadata/v1.metadata.json": None}
HUDI = {"train/2024/a.parquet": 0, "train/2024/.hoodie_partition_metadata": None, "train/.hoodie/1.commit": None}
SPARK = {"o.parquet/a.parquet": 0, "o.parquet/_SUCCESS": None, "o.parquet/_temporary/0/a.parquet": 9}


@pytest.mark.parametrize(
    ("files", "options", "ids"),
    [
        ({"b/a.jsonl": 2, "a.jsonl": 0, "a/z.jsonl": 1}, {}, [0, 1, 2]),
        ({"a.parquet": 0, "README.md": None, "notes.txt": None, "_SUCCESS": None, ".x.parquet": 9}, {}, [0]),
        ({"a.jsonl": 0, "stats.json": None, "LICENSE.txt": None}, {}, [0]),
        ({"a.json": 0, "b.json": 1}, {}, [0, 1]),
        ({"000000_0": 0, "000001_0": 1}, {}, [0, 1]),
        ({"a.csv": 0, "b.jsonl": 1}, {"format": "csv"}, [0]),
        ({"a.csv": 0, "b.jsonl": 1}, {"pattern": "/*.jsonl"}, [1]),
        ({"a.csv": 0, "b.csv": 1}, {"pattern": "/b.csv"}, [1]),
        (SPLITS, {"split": "train"}, [0, 1]),
        (SPLITS, {"split": "val"}, [2]),
        (SPLITS, {"split": "latest"}, [3]),
        (SPLITS, {"pattern": "/*.jsonl"}, [0, 1, 2]),
        (SPLITS, {"pattern": "/*.jsonl", "split": "val"}, [2]),
        ({"train/a.csv": 0, "test/not_train.csv": 1}, {"split": "train"}, [0]),
        ({"train/a.csv": 0, "test/a.csv": 1}, {"pattern": "/*/*.csv", "split": "train"}, [0]),
        ({"en/train/a.csv": 1, "de/Train-0.CSV": 0, "de/Test-0.csv": 2}, {"split": "train"}, [0, 1]),
        ({"part1.csv": 0, "part10.csv": 1}, {"split": "part1"}, [0]),
        ({"license.parquet": 0, "notice-1.parquet": 1}, {}, [0, 1]),
        ({"a.parquet": 0, "b.parquet.gzip": 1}, {}, [0, 1]),
        ({"alpaca.json": 0, "dataset_info.json": None}, {}, [0]),
        (SPARK, {"pattern": "/o.parquet/*"}, [0]),
        (SPARK, {"pattern": "/**/*.parquet"}, [0]),
        (SPARK, {"pattern": "/**"}, [0]),
        ({"a.csv": 0, "b/c.csv": 1, "README.md": None}, {"pattern": "/*"}, [0, 1]),
        ({"a/x/1.csv": 0, "b/y/1.csv": 9, "c/x/1.csv": 1}, {"pattern": "/*/x"}, [0, 1]),
        ({"v[1]/a.csv": 0, "v1/a.csv": 9}, {"pattern": "/v[1]"}, [0]),
        ({"v[1]/a.csv": 0, "v1/a.csv": 9}, {"pattern": "/v[1]/*.csv"}, [0]),
        ({"a[1].csv": 0, "a1.csv": 9}, {"pattern": "/a[1].csv"}, [0]),
        ({"a0.csv": 0, "a1.csv": 1, "a2.csv": 9}, {"pattern": "/a[01].csv"}, [0, 1]),
        (GAP, {"pattern": "/train/*.csv"}, [0, 2]),
        ({"01.json": 0, "02.json.gz": 1, "stats.json": None}, {}, [0, 1]),
        (GAP, {"split": "test"}, [9]),
        ({"a-1-of-2.csv": 0, "a-2-of-2.csv": 1}, {}, [0, 1]),
        ({"x/a-00-of-02.csv": 0, "y/a-01-of-02.csv": 1}, {}, [0, 1]),
        ({"a-00-of-02-0123abcd.csv": 0, "a-01-of-02-4567cdef.csv": 1}, {}, [0, 1]),
        ({"00-of-01-de.csv": 0, "00-of-01-en.csv": 1, "b-00-of-02.csv": 2, "b-01-of-02.csv": 3}, {}, [0, 1, 2, 3]),
        ({"best_3_of_5.csv": 0, "week_01_of_2020.csv": 1, "week_02_of_2020.csv": 2}, {}, [0, 1, 2]),
        ({"train/a.parquet": 0, "old/a.parquet": 9, "old/.hoodie/x": None}, {"split": "train"}, [0]),
        ({"a.parquet": 0, "_old/t/_delta_log/0.json": None, "my_delta_log": None}, {}, [0]),
    ],
)
def test_which_files_are_read(opened, files, options, ids):
    assert order(opened(files, **options)) == ids


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        (SPLITS, {}, "holds the splits 'train', 'val'"),
        (SPLITS, {"split": "test"}, "no split 'test'. The splits are 'latest', 'train', 'val'"),
        ({"a.csv": 0}, {"split": "train"}, "leave split= out"),
        ({"a.csv": 0, "b.jsonl": 1}, {}, r"several formats: .*a\.csv"),
        ({"a.zip": None}, {}, "found 'a.zip'. feedline reads MDS, .*Parquet"),
        ({"a.zip": None}, {"pattern": "/a.zip"}, "found .*a.zip'. feedline reads"),
        ({"a.csv": 0}, {"pattern": "/*.parquet"}, r"nothing at .*\*.parquet"),
        ({"a.csv": 0}, {"pattern": "/b.csv"}, r"b\.csv\. Check the path"),
        ({"Train.csv": 0, "Test.csv": 1}, {}, "holds the splits 'train', 'test'"),
        ({"00.csv": 0, "val.csv": 1}, {}, "'val.csv', which seems to be held out"),
        ({"train_test/train.csv": 0, "train_test/test.csv": 1}, {"split": "train"}, "of different splits"),
        ({"train.csv": 0, "train_val.csv": 1}, {"split": "train"}, "of different splits"),
        ({"a.jsonl": 0, "a.jsonl.gz": 0}, {}, "seem to hold the same rows"),
        ({"a.bin.gz": 0}, {"dtype": "uint8", "seq_len": 1}, "a.bin.gz is compressed"),
        ({"s-000.tar": None, "sizes.json": 0}, {}, "s-000.tar: it is not a tar file"),
        ({"a.csv": 0}, {"pattern": "/{a,b}*.csv"}, r"nothing at .*/b\*\.csv"),
        ({"a.csv": 0, "b/state.json": None, "b/a.arrow": None}, {}, "dataset 'b', and beside it files such as 'a.csv'"),
        ({"a.csv": 0}, {"seq_len": 8}, "'csv' has no option 'seq_len'"),
        (GAP, {"split": "train"}, "a-00-of-03.csv is one of 3 shards, but only 2 are there: number 1 is missing"),
        (GAP, {"pattern": "/{test,train}"}, "number 1 is missing"),
        ({"a-00000-of-00002.jsonl.gz": 0}, {}, "number 1 is missing"),
        ({"a_1_of_3.csv": 0, "a_3_of_3.csv": 0}, {}, "number 2 is missing"),
        ({"x/a-00-of-02.csv": 0, "x/a-01-of-02.csv": 1, "y/a-01-of-02.csv": 1}, {}, "y/a-01.* number 0 is missing"),
        ({"a-00-of-01.csv": 0, "a-00-of-02.csv": 0, "a-01-of-02.csv": 1}, {}, "two exports"),
        ({"a-00-of-01-0123abcd.csv": 0, "a-00-of-01-4567cdef.csv": 0}, {}, "two exports"),
        (ICEBERG, {}, "/t is an Apache Iceberg table"),
        (ICEBERG, {"pattern": "/t", "format": "parquet"}, "/t is an Apache Iceberg table"),
        (ICEBERG, {"pattern": "/t/data"}, "/t is an Apache Iceberg table"),
        (ICEBERG, {"pattern": "/t/data/*.parquet"}, "/t is an Apache Iceberg table"),
        (HUDI, {"split": "train"}, "/train is an Apache Hudi table"),
        (HUDI, {"pattern": "/train/2024"}, "Apache Hudi table"),
        (HUDI, {"pattern": "/**/*.parquet"}, "Apache Hudi table"),
        ({**HUDI, "a/a.parquet": 0}, {"pattern": "/{a,train}"}, "Apache Hudi table"),
        ({"a.csv": 0, "out/tokens.bin": None}, {}, "'a.csv', and below it token files"),
    ],
)
def test_what_is_unclear_is_refused(opened, files, options, message):
    with pytest.raises(fl.FeedlineError, match=message):
        opened(files, **options)


def test_a_file_named_twice_is_refused(tmp_path):
    np.save(tmp_path / "a.npy", np.ones((2, 2), np.uint16))
    with pytest.raises(fl.ConfigError, match="a.npy is named twice"):
        fl.open([tmp_path, tmp_path / "a.npy"])


@pytest.mark.parametrize("other", ["b.json", "b.jsonl.1", "b"])
def test_a_file_that_may_hold_rows_is_not_passed_over_in_silence(opened, other):
    with pytest.warns(UserWarning, match=f"'{other}' passed over") as caught:
        assert order(opened({"a.jsonl": 0, other: 1})) == [0]
    assert caught[0].filename == __file__


def test_a_link_that_repeats_rows_is_refused(tmp_path):
    (folder_of(tmp_path, {"v2/a.csv": 0}) / "latest").symlink_to("v2")
    with pytest.raises(fl.ConfigError, match="latest/a.csv and .*v2/a.csv are one file"):
        fl.open(tmp_path)


def test_equal_files_may_link_to_one_blob(tmp_path):
    for name in ("a.csv", "b.csv"):
        (folder_of(tmp_path, {".blobs/x.csv": 0}) / name).symlink_to(".blobs/x.csv")
    assert order(fl.open(tmp_path)) == [0, 0]


def test_litdata_is_named(tmp_path, bucket):
    (tmp_path / "index.json").write_text(json.dumps({"chunks": [], "config": {}}))
    for path in (tmp_path, bucket.upload(tmp_path)):
        with pytest.raises(fl.DataError, match="LitData's format"):
            fl.open(path, storage_options=bucket.options)


@pytest.mark.parametrize("path", ["", "a\0b*", pa.table({"id": [0]})])
def test_what_is_no_path_is_refused(path):
    with pytest.raises(fl.ConfigError, match="a path"):
        fl.open(path)


def test_megatrons_pair_in_upper_case(tmp_path):
    index = min((FIXTURES / "megatron/data").glob("*.idx"))
    for suffix in (".idx", ".bin"):
        shutil.copy(index.with_suffix(suffix), tmp_path / f"A{suffix.upper()}")
    assert len(fl.open(tmp_path)) == len(fl.open(tmp_path / "A.BIN")) == len(fl.open(index))


def test_a_folder_over_http_is_refused_with_the_reason(tmp_path):
    with file_server(folder_of(tmp_path, {"web/a[1].csv": 0})) as server:
        assert order(fl.open(f"{server.url}/web/a[1].csv")) == [0]
        with pytest.raises(fl.DataError, match="HTTP cannot list a folder"):
            fl.open(f"{server.url}/web")


def test_a_file_url_is_decoded(tmp_path):
    assert order(fl.open(folder_of(tmp_path / "a b", {"a.csv": 0}).as_uri())) == [0]


def test_objects_that_mark_folders_are_not_files(tmp_path, bucket):
    url = bucket.upload(folder_of(tmp_path, SPARK))
    bucket.put("data/o.parquet/", b"")
    assert order(fl.open(url, storage_options=bucket.options)) == [0]


@pytest.mark.parametrize("pattern", ["", "/*.bin", "/*"])
def test_a_job_lists_a_store_once_and_asks_about_no_single_file(tmp_path, bucket, monkeypatch, pattern):
    index = min((FIXTURES / "megatron/data").glob("*.idx"))
    for name in ("a.idx", "a.bin", "b.idx", "b.bin"):
        shutil.copy(index.with_suffix(name[1:]), tmp_path / name)
    url = bucket.upload(tmp_path) + pattern
    monkeypatch.setenv("RANK", "0")
    fl.open(url, storage_options=bucket.options)
    assert not [request for request in bucket.proxy.requests if request.method == "HEAD"]
    assert sum("list-type" in r.path and "delimiter" not in r.path for r in bucket.proxy.requests) == 1

    bucket.proxy.requests.clear()
    monkeypatch.setattr(fetching, "_opened", set())  # as in the node's next rank
    fl.open(url, storage_options=bucket.options)
    assert not bucket.proxy.requests


def test_a_warm_cache_serves_patterns_and_sniffed_files_without_the_store(tmp_path, bucket):
    url = bucket.upload(folder_of(tmp_path, {"a/000000_0": 0, "b/000000_0": 1})) + "/*"
    assert order(fl.open(url, storage_options=bucket.options)) == [0, 1]
    bucket.proxy.stop()
    assert order(fl.open(url, storage_options=bucket.options, offline=True)) == [0, 1]


def test_the_warning_shows_escapes_in_a_folders_name_as_text(tmp_path):
    (folder := tmp_path / "a\x1bb").mkdir()
    (folder / "rows.jsonl").write_text('{"id": 1}\n')
    (folder / "more.json").write_text('{"id": 2}\n')
    with pytest.warns(UserWarning, match=r"a\\x1bb, .* passed over"):
        fl.open(folder)
