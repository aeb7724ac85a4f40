import json
import os
import random

import numpy as np
import pytest
from formats.token_writers import write_megatron
from support import FIXTURES, order, run_python, write_mds

import feedline as fl
from feedline.storage.fetching import HASHES


def documents(count=600, top=50_000):
    rng = np.random.default_rng(0)
    return [rng.integers(0, top, length, np.int32) for length in rng.integers(1, 300, count)]


def corpus(count=600):
    return fl.from_arrays({"id": list(range(count)), "input_ids": documents(count), "text": ["é"] * count})


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def tokens_in(rows):
    return [row["input_ids"].tolist() for row in rows]


def test_the_files_are_those_that_streaming_writes(tmp_path, out):
    report = fl.write(corpus(), out, shard_size="1MiB", hashes=["xxh64", "sha1"])
    write_mds(tmp_path / "theirs", report["encodings"], corpus(), size_limit=1 << 20, hashes=["sha1", "xxh64"])
    assert contents(out) == contents(tmp_path / "theirs")
    assert (report["rows"], report["files"], report["bytes"]) == (600, 2, sum(map(len, contents(out).values())))


@pytest.mark.parametrize("compression", [None, "zstd", "zstd:9", "snappy", "gz:0", "gz", "bz2", "br:4"])
def test_streaming_reads_every_codec_and_checks_the_hashes(compression, out, mosaic_rows):
    fl.write(corpus(), out, compression=compression, hashes="sha256", shard_size=100_000)
    assert tokens_in(mosaic_rows(out, "sha256")) == tokens_in(fl.open(out)) == tokens_in(corpus())


def test_every_hash_is_the_one_that_streaming_works_out(out, mosaic_rows):
    fl.write(corpus(5), out, compression="zstd", hashes=HASHES)
    assert all(len(mosaic_rows(out, name)) == 5 for name in HASHES)


def test_only_a_lone_row_exceeds_the_shard_size(out):
    values = [bytes(5000 if row % 97 == 50 else 300 if 200 < row < 260 else row % 9) for row in range(1000)]
    fl.write(fl.from_arrays({"x": values}), out, shard_size=2000)
    shards = json.loads((out / "index.json").read_text())["shards"]
    assert all(shard["samples"] == 1 or 0 < shard["samples"] < shard["raw_data"]["bytes"] <= 2000 for shard in shards)
    assert [row["x"] for row in fl.open(out)] == values


@pytest.mark.parametrize("options", [{"compression": "gz"}, {"format": "tokens", "column": "input_ids"}])
def test_the_output_does_not_depend_on_the_workers(options, tmp_path):
    ds = corpus().shuffle(3).map(lambda row, rng: {**row, "x": 0.5 if row["id"] == 77 else int(rng.integers(9))}, 0)
    for workers in (0, 1, 3):
        fl.write(ds, tmp_path / str(workers), workers=workers, shard_size=20_000, **options)
    assert contents(tmp_path / "0") == contents(tmp_path / "1") == contents(tmp_path / "3")
    assert tokens_in(fl.open(tmp_path / "3")) == tokens_in(ds)


def test_nor_do_batches_or_the_global_generators(tmp_path):
    ds = fl.range(900).map_batches(lambda batch: {"x": batch["id"] * 0 + batch["id"].sum() + random.random()})
    for workers in (1, 3):
        fl.write(ds, tmp_path / str(workers), workers=workers, shard_size=2000)
    assert contents(tmp_path / "1") == contents(tmp_path / "3")


@pytest.mark.parametrize("starts", ["fork", "spawn"])
def test_a_script_needs_no_guard_and_its_lambdas_run_in_other_processes(starts, out):
    code = """
        import json, os, sys, feedline as fl
        assert "feedline.writing.job" not in sys.modules
        if sys.argv[2] == "spawn":
            sys.modules["lance"] = None  # with that loaded, a fork is not safe
        fl.write(fl.range(2000).map(lambda row: {**row, "pid": os.getpid()}), sys.argv[1], workers=2, shard_size=4000)
        print(json.dumps(os.getpid()))
    """
    parent = run_python(code, out, starts)
    pids = {row["pid"] for row in fl.open(out)}
    assert order(fl.open(out)) == list(range(2000)) and len(pids) == 2 and parent not in pids


@pytest.mark.parametrize(
    "build",
    [
        lambda ds: ds.pad(300),
        lambda ds: ds.ragged(),
        lambda ds: ds.pack(512).shuffle(1),
        lambda ds: fl.mix({"a": ds.shuffle(0), "b": ds.select(range(9))}, {"a": 1, "b": 1}),
        lambda ds: ds.filter(lambda batch: batch["id"] % 3 == 0, ["id"]),
    ],
)
def test_a_pipeline_is_written_as_epoch_0_gives_it(build, out):
    ds = build(corpus(200))
    fl.write(ds, out, shard_size=30_000)
    for row, expected in zip(fl.open(out), ds, strict=True):
        assert row.keys() == expected.keys() and all(np.array_equal(row[name], expected[name]) for name in row)


def test_every_mds_encoding_can_be_converted(out, mosaic_rows):
    ds = fl.open(FIXTURES / "mds_encodings/data")
    fl.write(ds, out)
    for row, expected in zip(mosaic_rows(out), ds, strict=True):
        for name, value in expected.items():
            np.testing.assert_equal(*(_pixels(each) for each in (row[name], value)))


def _pixels(value):
    if isinstance(value, list):
        return list(map(_pixels, value))
    return np.asarray(value) if hasattr(value, "getbands") else value


@pytest.mark.parametrize(("top", "dtype"), [(255, "uint8"), (65_535, "uint16"), (65_536, "int32"), (2**31, "int64")])
def test_token_files_are_those_that_megatron_writes(top, dtype, tmp_path, out):
    rows = [row.tolist() for row in documents(top=200)]
    rows[5], rows[431] = [], [top]  # which shows only late
    report = fl.write(fl.from_arrays({"input_ids": rows}), out, format="tokens", shard_size=9000)
    assert report["encodings"] == {"input_ids": dtype} and tokens_in(fl.open(out)) == rows
    (tmp_path / "theirs").mkdir()
    write_megatron(tmp_path / "theirs/tokens", rows, getattr(np, dtype))
    assert contents(out) == contents(tmp_path / "theirs")


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([[1], [65_536]], {"dtype": "uint16"}, "row 1 of .*65536 does not fit in uint16"),
        ([[1], np.array([2**63], np.uint64)], {}, "row 1 of .*does not fit in int64"),
        ([[1], [0.5]], {}, "row 1 of .*list of integers"),
        ([[1], None], {}, "row 1 of .*not a null"),
        ([[], []], {}, "no tokens to write"),
        ([[1]], {"dtype": "uint32"}, "dtype must be one of"),
        ([[1]], {"compression": "zstd"}, "no option 'compression'"),
        ([[1]], {"column": "ids"}, "no column 'ids'"),
    ],
)
def test_token_files_refuse_what_they_cannot_hold(rows, options, message, out):
    with pytest.raises(fl.ConfigError, match=message):
        fl.write(fl.from_arrays({"input_ids": rows}), out, format="tokens", workers=0, **options)
    assert not list(out.glob("tokens*"))


def test_token_files_tell_of_the_columns_that_they_drop(out):
    with pytest.warns(UserWarning, match="'id', 'text' will be left out"):
        fl.write(corpus(3), out, format="tokens")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "parquet"}, "format must be one of"),
        ({"compression": "zip"}, "compression must be one of"),
        ({"compression": "zstd:23"}, "levels 1 to 22"),
        ({"hashes": ["crc"]}, "no hash 'crc'"),
        ({"encodings": {"id": "bool"}}, "no encoding 'bool'"),
        ({"encodings": {"ID": "int"}}, "names 'ID', but the columns are 'id'"),
        ({"shard_size": "5GB"}, "at most 4,294,967,295"),
        ({"shard_size": "big"}, "such as '256MB'"),
        ({"workers": -1}, "at least 0"),
        ({"overwrite": "false"}, "True or False"),
    ],
)
def test_bad_options_leave_nothing_behind(options, message, out):
    with pytest.raises(fl.ConfigError, match=message):
        fl.write(fl.range(3), out, **options)
    assert not out.exists()


def test_other_mistakes(tmp_path, out):
    (tmp_path / "file").touch()
    changing = fl.range(500).map_batches(lambda batch: {"a" if batch["id"][0] < 400 else "b": batch["id"]})
    for ds, folder, message in [
        (fl.range(3), "s3://bucket/web", "local folder.*then copy"),
        (fl.range(3), tmp_path / "file", "not a folder"),
        (fl.range(0), out, "no rows"),
        ("data", out, "fl.open"),
        (changing, out, "The columns are 'b' at row"),
    ]:
        with pytest.raises(fl.ConfigError, match=message):
            fl.write(ds, folder)
    assert os.listdir(tmp_path) == ["file"]


def test_a_source_in_an_object_store(bucket, tmp_path, out):
    fl.write(corpus(), tmp_path / "web", compression="zstd", shard_size=50_000)
    url = bucket.upload(tmp_path / "web", "web")
    fl.write(fl.open(url, storage_options=bucket.options), out, compression="zstd", shard_size=50_000, workers=2)
    assert contents(out) == contents(tmp_path / "web")
