"""Text files' blocks, compression, the cache and object stores."""

import bz2
import gzip
import lzma
import os
import pickle
import shutil
import sys
import tracemalloc

import numpy as np
import pytest
from servers import file_server
from support import finish, flat, ids, order, snapshot, start_python

import feedline as fl
from feedline.dataset.pipeline import origins_of
from feedline.formats.text import blocks, index

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

PACKERS = {"gz": gzip.compress, "zst": zstd.compress, "bz2": bz2.compress, "xz": lzma.compress}


def lines(count, first=0):
    """Of 64 bytes each."""
    return b"".join(b'{"id": %6d, "text": "%37d"}\n' % (i, i) for i in range(first, first + count))


def written(path, data):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(data)
    return path


def checked_ids(batches):
    batches = list(batches)
    assert all([int(text) for text in batch["text"]] == batch["id"].tolist() for batch in batches)
    return flat(ids(batches))


@pytest.fixture
def small_blocks(tune):
    """Of 100 rows, which are read in many chunks."""
    tune(text_block=6400, text_local_read=1000, text_chunk=1000)


@pytest.fixture
def work(monkeypatch):
    """Lists the scans, the streams that are started again, and the blocks whose rows are found again."""
    done = []

    def noting(module, name, label):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args, **options: done.append(label) or real(*args, **options))

    noting(index, "TextStream", "scan")
    noting(blocks, "TextStream", "unpack")
    noting(blocks, "Splitter", "split")
    return done


def test_the_block_rule_is_frozen(tmp_path):
    text = b"".join(b"%d " % i + b"x" * 999_983 + b"\n" for i in range(70))
    plain = fl.open(written(tmp_path / "a.txt", text))
    packed = fl.open(written(tmp_path / "b.txt.zst", zstd.compress(text)), cache=False)
    assert plain._stage.layout.sizes.tolist() == packed._stage.layout.sizes.tolist() == [34, 34, 2]
    assert plain._stage.describe() == packed._stage.describe()
    assert plain._stage.describe()[0]["probes"] == ["1459adb0", "bc1da053", "3a39889a"]
    assert [int(packed.shuffle(0, window=2)[i]["text"][:2]) for i in range(6)] == [69, 22, 68, 61, 4, 56]


@pytest.mark.parametrize("suffix", PACKERS)
def test_a_compressed_twin_in_many_members_has_the_same_order(tmp_path, small_blocks, suffix):
    text = lines(950)
    members = b"".join(PACKERS[suffix](part) for part in (text[:5], b"", text[5:30_001], text[30_001:]))
    plain, packed = written(tmp_path / "a.jsonl", text), written(tmp_path / f"b.jsonl.{suffix}", members + bytes(8))
    loader = fl.Loader(fl.open(plain).shuffle(1, window=4), 50)
    next(iter(loader))
    state, rest = loader.state_dict(), checked_ids(loader)
    assert len(set(rest)) == 900
    for cache in (None, False):
        twin = fl.Loader(fl.open(packed, cache=cache).shuffle(1, window=4), 50)
        twin.load_state_dict(state)
        assert checked_ids(twin) == rest


@pytest.mark.parametrize("suffix", PACKERS)
def test_damaged_compression(tmp_path, suffix):
    packed = PACKERS[suffix](lines(200))
    for data, cause in ((packed[:-3], "truncated"), (packed + b"junk" * 9, "not valid")):
        with pytest.raises(fl.DataError, match=f"a.jsonl.{suffix}: .*{cause}"):
            fl.open(written(tmp_path / f"a.jsonl.{suffix}", data))


@pytest.fixture
def mixed(tmp_path, small_blocks):
    """1,000 rows in files of every kind."""
    written(tmp_path / "data" / "a.jsonl", b"\xef\xbb\xbf" + lines(250))
    written(tmp_path / "data" / "b.jsonl", b"")
    written(tmp_path / "data" / "c.jsonl.gz", gzip.compress(lines(450, 250)))
    written(tmp_path / "data" / "d.jsonl", lines(300, 700).decode().encode("utf-16"))
    return tmp_path / "data"


def test_one_pass_serves_every_later_start(mixed, work, kernels):
    before = snapshot(mixed)
    for _ in range(2):
        assert sorted(checked_ids(fl.Loader(fl.open(mixed).shuffle(0), 64))) == list(range(1000))
        assert work == ["scan"] * 4
    assert snapshot(mixed) == before
    (origin,) = origins_of(fl.open(mixed)._stage, np.array([260]), 0)
    assert (origin.file, origin.row) == (str(mixed / "c.jsonl.gz"), 10)


def test_changes_are_never_served_stale(tmp_path, work):
    path = written(tmp_path / "data" / "a.csv.gz", gzip.compress(b"a;b\n1;2\n"))
    written(tmp_path / "data" / "b.csv", b"a;b\n3;4\n")
    assert [row["b"] for row in fl.open(path.parent)] == [2, 4]
    written(path, gzip.compress(b"a;b\n1;7\n"))
    os.utime(path, (1, 1))
    assert [row["b"] for row in fl.open(path.parent)] == [7, 4]
    assert len(work) == 3
    assert list(fl.open(path, delimiter=",")) == [{"a;b": "1;7"}]


def test_a_file_that_changes_while_open_is_an_error(tmp_path):
    for name, pack in (("a.jsonl", bytes), ("a.jsonl.gz", gzip.compress)):
        ds = fl.open(written(tmp_path / name, pack(lines(5))), cache=False)
        written(tmp_path / name, pack(lines(4)))
        with pytest.raises(fl.DataError, match=f"{name}: it has changed since"):
            ds[0]


def test_the_cache_may_vanish(mixed, tmp_path, work):
    ds = fl.open(mixed, cache=tmp_path / "cache")
    assert len(ds) == 1000
    shutil.rmtree(tmp_path / "cache")
    assert checked_ids(ds.take([row]) for row in range(0, 1000, 50)) == list(range(0, 1000, 50))
    assert work.count("unpack") == 2  # reading in order goes through each packed file once
    assert checked_ids([pickle.loads(pickle.dumps(ds)).take(np.arange(1000))]) == list(range(1000))
    assert work.count("unpack") == 2


def test_an_unwritable_cache(mixed, tmp_path):
    with pytest.warns(UserWarning, match="cannot be written"):
        ds = fl.open(mixed, cache=written(tmp_path / "file", b"") / "cache")
        assert checked_ids([ds.take(np.arange(1000))]) == list(range(1000))


def test_a_corpus_many_times_the_cache(tmp_path, small_blocks, work):
    for part in range(4):
        written(tmp_path / "data" / f"{part}.jsonl.zst", zstd.compress(lines(1000, 1000 * part)))
    options = {"cache": tmp_path / "cache", "cache_limit": 60_000}
    ds = fl.open(tmp_path / "data", **options)
    with fl.Loader(ds.shuffle(0, window=4), 40) as loader:
        assert sorted(checked_ids(loader)) == list(range(4000))
    entries = [path for path in (tmp_path / "cache").glob("*/*") if path.is_file() and "." not in path.name]
    assert 0 < sum(path.stat().st_size for path in entries) <= 60_100
    with pytest.warns(UserWarning, match="fetched over and over.*window="):
        fl.Loader(fl.open(tmp_path / "data", **options).shuffle(0), 40)
    assert work.count("scan") == 4


def test_ranks_that_start_together_scan_each_file_once(tmp_path):
    for part in range(6):
        written(tmp_path / "data" / f"{part}.jsonl.gz", gzip.compress(lines(300, 300 * part)))
    code = """
        import json, sys
        import feedline as fl
        from feedline.formats.text import index

        scans, real = [], index.TextStream
        index.TextStream = lambda *args: scans.append(1) or real(*args)
        last = fl.open(sys.argv[1])[1799]
        print(json.dumps([len(scans), last["id"], "pyarrow" in sys.modules]))
    """
    ranks = [start_python(code, tmp_path / "data", env={"TQDM_DISABLE": "1"}) for _ in range(3)]
    scans, last_ids, imported = zip(*map(finish, ranks), strict=True)
    assert (sum(scans), set(last_ids), set(imported)) == (6, {1799}, {False})


def test_memory_does_not_grow_with_the_file(tmp_path, tune):
    tune(text_block=1 << 20)
    member, peaks = gzip.compress(b"a short line\n" * 100_000), []
    for members in (8, 40):
        path = written(tmp_path / f"{members}.txt.gz", member * members)
        tracemalloc.start()
        assert len(fl.open(path)) == members * 100_000
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + (8 << 20)


def test_an_object_store_is_downloaded_once(mixed, bucket):
    url = bucket.upload(mixed)
    for _ in range(2):
        ds = fl.open(url, storage_options=bucket.options).shuffle(0, window=4)
        assert checked_ids(fl.Loader(ds, 40)) and order(ds) == order(fl.open(mixed).shuffle(0, window=4))
    gets = [request for request in bucket.proxy.requests if request.method == "GET" and ".jsonl" in request.path]
    assert len(gets) == 1 + 3  # opening looks at the start of the first


@pytest.mark.parametrize("cache", ["cleared", False])
def test_an_object_store_without_the_scan_s_copies(mixed, bucket, tmp_path, tune, cache):
    tune(text_remote_read=9000)
    ds = fl.open(bucket.upload(mixed), storage_options=bucket.options, cache=cache and tmp_path / cache)
    shutil.rmtree(tmp_path / "cleared", ignore_errors=True)
    assert checked_ids(fl.Loader(ds, 100)) == list(range(1000))


def test_a_server_without_ranges(mixed, tune):
    tune(text_remote_read=9000)
    with file_server(mixed) as server:
        assert order(fl.open(f"{server.url}/a.jsonl")) == list(range(250))
        assert sum(request.method == "GET" for request in server.requests) <= 2


def test_a_state_knows_other_rows(tmp_path):
    state = fl.Loader(fl.open(written(tmp_path / "a.jsonl", lines(10))), 2).state_dict()
    with pytest.raises(fl.StateError):
        fl.Loader(fl.open(written(tmp_path / "b.jsonl", lines(10, 1))), 2).load_state_dict(state)
