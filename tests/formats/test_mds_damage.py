"""Damage is a DataError that names the file and the row: never a crash, a hang or a short row."""

import gzip
import json
import os
import struct
import tracemalloc

import numpy as np
import pytest
from support import copy_fixture, edit_index, order, patch_bytes, token_corpus, write_mds

import feedline as fl

CODECS = ["br", "bz2", "gz", "snappy", "zstd"]


@pytest.fixture
def corpus(tmp_path):
    return token_corpus(tmp_path, [5, 5, 5])


def middle_shard(corpus):
    return corpus / "p1/shard.00000.mds"


def offset_of(shard, row):
    return struct.unpack_from("<I", shard.read_bytes(), 4 + 4 * row)[0]


def peak_allocation(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "text",
    [
        b"",
        b"{",
        b"[]",
        b"null",
        b"\xff\xfe",
        b'{"version": 2}',
        b'{"version": 3, "shards": []}',
        b'{"x":' + b"[" * 10**5,
    ],
    ids=range(8),
)
def test_an_index_that_is_not_one(tmp_path, text):
    (tmp_path / "index.json").write_bytes(text)
    with pytest.raises(fl.DataError, match="index.json"):
        fl.open(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"samples": -1}, r"shards\[1\].samples"),
        ({"samples": 2**70}, r"shards\[1\].samples"),
        ({"samples": "5"}, r"shards\[1\].samples"),
        ({"raw_data": None}, r"shards\[1\].raw_data"),
        ({"version": 1}, "shard 1 has version 1"),
        ({"format": "tar"}, "shard 1 has the unknown format"),
        ({"format": "csv"}, "shard 1 has no raw_meta"),
        ({"compression": "lz4"}, "shard 1 has the unknown compression"),
        ({"column_names": ["id", "id"]}, "two of one name"),
        ({"column_names": 5}, "shard 1 has malformed columns"),
        ({"column_sizes": [8]}, "column_sizes"),
        ({"column_sizes": [4, None]}, "takes 8 bytes, not 4"),
        ({"column_encodings": ["int", "ndarray:bool"]}, "'ndarray:bool' of column 'input_ids' is unknown"),
        ({"raw_data": {"basename": "../p0/shard.00000.mds", "bytes": 1}}, "outside the dataset"),
        ({"raw_data": {"basename": "/shard.00000.mds", "bytes": 1}}, "outside the dataset"),
    ],
)
def test_a_malformed_index_entry(corpus, change, message):
    edit_index(corpus, lambda index: index["shards"][1].update(change))
    with pytest.raises(fl.DataError, match=message):
        fl.open(corpus)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (os.unlink, "missing"),
        (lambda shard: os.truncate(shard, shard.stat().st_size - 1), "truncated"),
        (lambda shard: os.truncate(shard, 0), "truncated"),
        (lambda shard: os.truncate(shard, 10_000), "too long"),
        (lambda shard: (shard.unlink(), os.mkfifo(shard)), "not a regular file"),
        (lambda shard: patch_bytes(shard, 0, struct.pack("<I", 2**32 - 1)), "holds 4,294,967,295 rows"),
        (lambda shard: patch_bytes(shard, 16, struct.pack("<I", 30)), "backwards"),
        (lambda shard: patch_bytes(shard, 12, struct.pack("<I", 0)), "backwards"),
        (lambda shard: patch_bytes(shard, 16, struct.pack("<I", 2**32 - 1)), "past the end"),
        (lambda shard: patch_bytes(shard, 16, struct.pack("<I", offset_of(shard, 3) - 2)), "do not add up"),
        (lambda shard: patch_bytes(shard, offset_of(shard, 2), struct.pack("<I", 2**32 - 1)), "do not add up"),
        (lambda shard: patch_bytes(shard, offset_of(shard, 2) + 13, b"\x07"), r"shape \(7,\) of uint16 takes 14"),
        (lambda shard: patch_bytes(shard, offset_of(shard, 2) + 12, b"\x0b"), "'input_ids' does not decode"),
    ],
)
def test_a_damaged_shard(kernels, corpus, damage, message):
    damage(middle_shard(corpus))
    ds = fl.open(corpus)
    with pytest.raises(fl.DataError, match=f"row 2 of .*p1/shard.00000.mds: .*{message}.*Restore"):
        ds.take([0, 7, 14])
    assert ds.take([0, 14])["id"].tolist() == [0, 14]


@pytest.mark.parametrize("lost", [1, 20, 10**6])
def test_a_shard_that_shrinks_while_open_and_is_then_restored(kernels, corpus, lost):
    ds, shard = fl.open(corpus), middle_shard(corpus)
    whole = shard.read_bytes()
    order(ds)
    patch_bytes(shard, 0, whole)
    os.truncate(shard, max(len(whole) - lost - 1, 0))
    with pytest.raises(fl.DataError, match="row 4 of .*p1/shard.00000.mds: it has changed"):
        ds.take([9])
    shard.unlink()
    shard.write_bytes(whole)
    assert order(fl.open(corpus)) == list(range(15))


@pytest.mark.parametrize(
    ("encoding", "stored"),
    [
        ("str", b"\xff"),
        ("json", b"{"),
        ("str_int", b"x"),
        ("str_decimal", b"x"),
        ("ndarray", b""),
        ("ndarray", b"\x63\x04\x01abcdefghijkl"),
        ("ndarray:uint8", b"\x0b" + struct.pack("<QQ", 2**40, 2**40)),
        ("pil", struct.pack("<III", 30_000, 30_000, 3) + b"RGBxyz"),
        ("pil", struct.pack("<III", 0, 2**31 - 1, 3) + b"RGB"),
        ("list[png]", struct.pack("<II", 0, 2**32 - 1)),
        ("jpeg_array", struct.pack("<II", 1, 500) + b"short"),
    ],
)
def test_a_field_that_does_not_decode(tmp_path, encoding, stored):
    ds = fl.open(write_mds(tmp_path, {"x": encoding}, [{"x": stored}]))

    def read():
        with pytest.raises(fl.DataError, match="row 0 of .*shard.00000.mds: (column 'x'|it) does not decode"):
            ds[0]

    assert peak_allocation(read) < 10**7


def test_bytes_that_are_no_whole_number_of_the_dtype(tmp_path):
    write_mds(tmp_path, {"tokens": "bytes"}, [{"tokens": bytes(16)}, {"tokens": bytes(12)}])
    with pytest.raises(fl.DataError, match="row 1 of .*12 bytes, no whole number of int64"):
        fl.open(tmp_path, dtypes={"tokens": "int64"}).take([0, 1])


@pytest.mark.parametrize("kind", ["csv", "json"])
@pytest.mark.parametrize(("shift", "row"), [(-3, 1), (3, 2), (10**6, 1), (-60, 1)])
def test_wrong_offsets_in_a_text_shard(tmp_path, kind, shift, row):
    folder = copy_fixture(f"mds_text_shards/data/{kind}", tmp_path)
    meta = folder / f"shard.00000.{kind}.meta"
    patch_bytes(meta, 12, struct.pack("<I", offset_of(meta, 2) + shift))
    with pytest.raises(fl.DataError, match=f"row {row} of .*{meta.name}: its offsets"):
        fl.open(folder)[row]


def test_a_truncated_text_shard(tmp_path):
    folder = copy_fixture("mds_text_shards/data/tsv", tmp_path)
    os.truncate(folder / "shard.00001.tsv", 140)
    with pytest.raises(fl.DataError, match="row 4 of .*shard.00001.tsv: the file is truncated"):
        fl.open(folder)[11]


def replace_packed(folder, packed, **raw_data):
    entry = json.loads((folder / "index.json").read_text())["shards"][0]
    (folder / entry["zip_data"]["basename"]).write_bytes(packed)
    entry["zip_data"].update(bytes=len(packed), hashes={})
    entry["raw_data"].update(raw_data)
    edit_index(folder, lambda index: index["shards"].__setitem__(0, entry))


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("damage", ["cut", "noise", "claims gigabytes", "claims too little"])
def test_a_damaged_compressed_shard(tmp_path, codec, damage):
    folder = copy_fixture(f"mds_compression/data/{codec}", tmp_path)
    packed = (folder / f"shard.00000.mds.{codec}").read_bytes()
    changed = {"cut": packed[:-20], "noise": b"\xff\xff\xff\xff\x0f" + packed}.get(damage, packed)
    claims = {"claims gigabytes": {"bytes": 4 * 10**9}, "claims too little": {"bytes": 100}}.get(damage, {})
    replace_packed(folder, changed, **claims)

    def read():
        with pytest.raises(fl.DataError, match=f"row 3 of .*shard.00000.mds.{codec}: it "):
            fl.open(folder, cache=False)[3]

    assert peak_allocation(read) < 2 * 10**7


def test_decompression_stops_at_the_size_that_the_index_gives(tmp_path):
    folder = copy_fixture("mds_compression/data/gz", tmp_path)
    replace_packed(folder, gzip.compress(bytes(10**7)) * 100)

    def read():
        with pytest.raises(fl.DataError, match="decompresses to more than"):
            fl.open(folder)[0]

    assert peak_allocation(read) < 10**7


def test_random_damage_is_an_error_or_whole_rows(tmp_path):
    folder = copy_fixture("mds_encodings/data", tmp_path)
    shard, rng, errors = folder / "shard.00002.mds", np.random.default_rng(0), 0
    whole = shard.read_bytes()
    for _ in range(300):
        damaged = bytearray(whole)
        damaged[rng.integers(offset_of(shard, 0), offset_of(shard, 0) + 1500)] ^= 1 << rng.integers(8)
        shard.write_bytes(damaged)
        try:
            assert len(fl.open(folder)[9]) == 29
        except fl.DataError as error:
            assert "row 0 of" in str(error)
            errors += 1
    assert errors > 50


@pytest.mark.parametrize(
    ("damage", "message"), [("count", "it holds 7 rows"), ("later", "changed"), ("gone", "missing")]
)
def test_one_bad_shard_among_many_that_are_opened_together(tmp_path, damage, message):
    rows = ({"id": number} for number in range(400))
    folder = write_mds(tmp_path, {"id": "int"}, rows, size_limit=400)
    shard = folder / "shard.00011.mds"
    if damage == "count":
        shard.write_bytes(b"\7" + shard.read_bytes()[1:])
    ds = fl.open(folder)
    if damage == "later":
        os.utime(shard, (1, 1))
    elif damage == "gone":
        shard.unlink()
    with pytest.raises(fl.DataError, match=f"shard.00011.mds.*{message}"):
        ds.take(range(400))
