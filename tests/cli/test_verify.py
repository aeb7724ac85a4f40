"""`feedline verify`."""

import gzip
import shutil

import numpy as np
import pytest
from support import FIXTURES, copy_fixture, edit_index, even_corpus, patch_bytes, snapshot, write_mds

import feedline as fl
from feedline.formats.verify import bad_rows


def faults(cli, *args):
    found = cli.json("verify", *args, code=1)["faults"]
    return [
        (fault["file"].rpartition("/")[2], fault["first_row"], fault["last_row"], fault["problem"]) for fault in found
    ]


def flip(path, offset):
    patch_bytes(path, offset % path.stat().st_size, bytes([path.read_bytes()[offset] ^ 0xFF]))


@pytest.mark.parametrize(
    "name",
    ["compression/data/*", "encodings/data", "text_shards/data/*", "empty_shard/data", "merged_splits/data/train"],
)
def test_sound_data(cli, name):
    assert cli.text("verify", FIXTURES / f"mds_{name}").endswith("Found no fault.\n")


def test_every_damaged_file_is_listed(cli, tmp_path):
    folder = even_corpus(tmp_path / "data", 6, hashes=["sha1", "xxh64"])
    shards = sorted(folder.glob("shard.*"))
    shards[0].unlink()
    shards[1].write_bytes(shards[1].read_bytes()[:-3])
    flip(shards[2], -1)
    patch_bytes(shards[4], 4 + 4 * 3, b"\xff" * 4)
    edit_index(folder, lambda index: index["shards"][5].update(samples=9))
    before = snapshot(folder)
    expected = [
        ("shard.00000.mds", None, None, "missing"),
        ("shard.00001.mds", None, None, "truncated"),
        ("shard.00002.mds", None, None, "xxh64 and sha1 hash"),
        ("shard.00004.mds", None, None, "hash"),
        ("shard.00004.mds", 2, 3, "offsets"),
        ("shard.00005.mds", None, None, "holds 10 rows"),
    ]
    for found, wanted in zip(faults(cli, folder), expected, strict=True):
        assert found[:3] == wanted[:3]
        assert wanted[3] in found[3]
    assert f"{shards[4]}, rows 2 to 3: " in cli.text("verify", folder, code=1)
    assert snapshot(folder) == before


def test_rows_that_do_not_decode_cost_one_download(cli, tmp_path, bucket):
    bad = {3, 4, 500, 999}
    rows = [{"text": b"\xff" if row in bad else b"fine"} for row in range(1000)]
    folder = write_mds(tmp_path / "data", {"text": "bytes"}, rows, compression="zstd")
    edit_index(folder, lambda index: index["shards"][0].update(column_encodings=["str"]))
    options = [f"-s{key}={value}" for key, value in bucket.options.items()]
    assert [fault[1:3] for fault in faults(cli, bucket.upload(folder), *options)] == [(3, 4), (500, 500), (999, 999)]
    assert sum(path.endswith(".zstd") for path in bucket.shards_fetched()) == 1


def test_both_forms_of_a_shard_are_checked(cli, tmp_path):
    folder = copy_fixture("mds_compression/data/zstd_raw_and_zip", tmp_path)
    flip(folder / "shard.00000.mds.zstd", 0)
    flip(folder / "shard.00001.mds", -1)
    assert {fault[0] for fault in faults(cli, folder)} == {"shard.00000.mds.zstd", "shard.00001.mds"}


def test_a_config_has_each_source_checked_and_no_step_run(cli, tmp_path, config):
    (even_corpus(tmp_path / "b", 2) / "shard.00001.mds").unlink()
    path = config({"mix": {"a": "absent", "b": {"path": "b", "steps": [{"sample": {"Weighted": "id"}}]}}})
    first, second = cli.json("verify", path, code=1)["faults"]
    assert f"There is nothing at {tmp_path}/absent" in first["problem"]
    assert second["file"].endswith("shard.00001.mds")


def searched(is_bad):
    reads = []

    def attempt(rows):
        reads.append(rows)
        return f"row {rows[is_bad[rows]][0]} is bad" if is_bad[rows].any() else None

    return bad_rows(attempt, range(len(is_bad)), 1000), len(reads)


@pytest.mark.parametrize("seed", range(5))
def test_scattered_bad_rows_are_all_found(seed):
    is_bad = np.random.default_rng(seed).random(20_000) < 0.005
    found, _ = searched(is_bad)
    assert [row for f in found for row in range(f.first_row, f.last_row + 1)] == np.flatnonzero(is_bad).tolist()


def test_much_damage_takes_few_reads():
    rows = np.arange(1_000_000)
    (whole,), reads = searched(rows >= 0)
    assert (whole.first_row, whole.last_row, whole.sampled, reads) == (0, 999_999, True, 16)
    (tail,), reads = searched(rows >= 123_457)
    assert (tail.first_row, tail.last_row) == (123_457, 999_999)
    assert reads < 3000
    found, reads = searched(rows % 3 == 0)
    assert "too many to list" in found[-1].problem
    assert found[-1].last_row == 999_999
    assert reads < 20_000


def test_every_one_of_many_splits_and_one_with_no_index(cli, tmp_path):
    names = [f"s{number:02}" for number in range(32)]
    for name in [*names, "it's"]:
        shutil.copytree(FIXTURES / "mds_merged_splits/data/val", tmp_path / name)
    assert len(cli.json("inspect", tmp_path)["splits"]) == 33
    (tmp_path / "s31/index.json").unlink()
    assert "Split s31 cannot be read" in cli.text("inspect", tmp_path, code=1)
    report = cli.json("verify", tmp_path, code=1)
    assert len(report["sources"]) == 32
    assert ["s31/index.json is missing" in fault["problem"] for fault in report["faults"]] == [True]


def test_files_that_belong_to_no_split(cli, tmp_path):
    for name, text in {"train": '{"a": 1}', "test": '{"a": 1}', "extra": '{"a": 1}\n{"a": oops'}.items():
        (tmp_path / f"{name}.jsonl").write_text(text + "\n")
    (tmp_path / "notes.json").write_text("not data")
    assert [fault[:2] for fault in faults(cli, tmp_path)] == [("extra.jsonl", 1)]


def test_every_split_of_lance_is_verified_however_many(cli, tmp_path):
    for name in ("it's", "b, c"):
        shutil.copytree(FIXTURES / "lance_versions/data.lance", tmp_path / f"{name}.lance")
    assert len(cli.json("verify", tmp_path)["sources"]) == 2
    for number in range(30):
        (tmp_path / f"{number}.lance").mkdir()
    report = cli.json("verify", tmp_path, code=1)
    assert (len(report["sources"]), len(report["faults"])) == (2, 30)


def test_a_source_is_verified_once_and_nothing_is_not_a_pass(cli, corpus, config):
    assert len(cli.json("verify", config({"concat": [corpus, corpus]}))["sources"]) == 1
    assert "nothing to verify" in cli.refusal("verify", config({"range": 5}))


def test_rows_that_fail_only_together_are_a_fault():
    faults = bad_rows(lambda rows: "torn" if {4, 5} <= set(rows.tolist()) else None, range(8), 0)
    assert [(fault.first_row, fault.last_row) for fault in faults] == [(4, 5)]


def test_each_file_is_tried_under_any_option_of_open(cli, tmp_path, config):
    (folder := tmp_path / "web").mkdir()
    (folder / "a.jsonl").write_text('{"id": 1}\n')
    (folder / "b.jsonl.gz").write_bytes(gzip.compress(b'{"id": 2}\n')[:-6])
    fl.open(folder, snapshot=tmp_path / "files.json")
    (folder / "later.jsonl.gz").write_bytes((folder / "b.jsonl.gz").read_bytes())
    path = config({"path": "web", "snapshot": "files.json", "scans": "scans", "decode": False})
    assert [fault[0] for fault in faults(cli, path)] == ["b.jsonl.gz"]
