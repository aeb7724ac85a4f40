"""Reading from object stores and other URLs."""

import base64
import json
import os
import pickle
import shutil
import sys

import fsspec
import numpy as np
import pytest
from servers import KEYS, Bucket, Proxy, file_server, moto_server
from support import (
    FIXTURES,
    checked_ids,
    even_corpus,
    finish,
    flat,
    ids,
    order,
    run_python,
    snapshot,
    start_python,
    write_mds,
)

import feedline as fl


@pytest.mark.parametrize("options", [{}, {"cache": False}, {"cache": False, "fetch": "blocks"}], ids=str)
def test_the_same_batches_as_a_local_copy_and_a_state_moves_between_them(any_bucket, tmp_path, options):
    folder = even_corpus(tmp_path / "data", 12, hashes=["sha1"])
    remote = fl.open(any_bucket.upload(folder), storage_options=any_bucket.options, **options)
    loaders = [fl.Loader(ds.shuffle(1, window=4), 8) for ds in (remote, fl.open(folder), remote)]
    seen = []
    for loader, following in zip(loaders, [*loaders[1:], loaders[0]], strict=True):
        seen += checked_ids(next(iter(loader)) for _ in range(7))
        following.load_state_dict(loader.state_dict())
        loader.close()
    assert seen == checked_ids(fl.Loader(fl.open(folder).shuffle(1, window=4), 8).stream(2))[: len(seen)]
    assert loaders[0].get_state() == loaders[2].get_state()
    assert loaders[0].rows_at(21)[0].file.startswith(f"s3://{any_bucket.name}/data/shard.000")


@pytest.mark.parametrize("name", ["mds_compression", "mds_text_shards", "mds_merged_splits", "mds_empty_shard"])
@pytest.mark.parametrize("cache", [None, False])
def test_fixtures_with_every_codec_and_hash(any_bucket, name, cache):
    url = any_bucket.upload(FIXTURES / name, "a b+ü")
    for case in json.loads((FIXTURES / name / "expected.json").read_text())["cases"]:
        split = case["options"].get("split")
        remote = fl.open(f"{url}/{case['path']}", split=split, cache=cache, storage_options=any_bucket.options)
        local = fl.open(FIXTURES / name / case["path"], split=split)
        assert fl.Loader(remote, 1).state_dict() == fl.Loader(local, 1).state_dict()
        assert repr(list(remote.shuffle())) == repr(list(local.shuffle()))


def test_patterns_lists_and_missing_splits(any_bucket):
    url = any_bucket.upload(FIXTURES / "mds_merged_splits/data")
    options = {"columns": ["id"], "storage_options": any_bucket.options}
    expected = order(fl.open(FIXTURES / "mds_merged_splits/data/train", columns=["id"]))
    mixed = [f"{url}/train/part0", FIXTURES / "mds_merged_splits/data/train/part1", f"{url}/train/part2/index.json"]
    for path in (f"{url}/train/", f"{url}/tr*/part?", mixed):
        assert order(fl.open(path, **options)) == expected
    with pytest.raises(fl.DataError, match="split= with one of 'train', 'val'"):
        fl.open(url, **options)
    with pytest.raises(fl.DataError, match="nothing at s3://"):
        fl.open(f"{url}/test*", **options)


def test_a_dataset_at_the_top_of_a_bucket(bucket, tmp_path):
    for path in even_corpus(tmp_path, 2).iterdir():
        bucket.put(path.name, path.read_bytes())
    assert order(fl.open(f"s3://{bucket.name}", storage_options=bucket.options)) == list(range(20))


def test_by_byte_range_only_the_rows_read_are_fetched_and_no_disk_is_used(any_bucket, tmp_path, monkeypatch):
    url = any_bucket.upload(even_corpus(tmp_path / "data", 4, rows=100, length=5000))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    before = snapshot(tmp_path)
    ds = fl.open(url, cache=False, storage_options=any_bucket.options).select([399, 0, 1, 2, 250, 90])
    loader = fl.Loader(ds, 6, prefetch=0)
    assert checked_ids(loader) == [399, 0, 1, 2, 250, 90]
    assert 6 * 10_000 < loader.stats()["bytes_fetched"] < 6 * 10_000 + 2000
    assert (any_bucket.shards_fetched(), snapshot(tmp_path)) == ([], before)
    assert sum(request.name.startswith("shard") for request in any_bucket.proxy.requests) == 3 + 4


def test_a_shard_replaced_between_range_reads_is_an_error_not_a_wrong_row(bucket, tmp_path):
    ds = fl.open(bucket.upload(even_corpus(tmp_path / "a", 1)), fetch="ranges", storage_options=bucket.options)
    assert ds[0]["id"] == 0
    bucket.upload(even_corpus(tmp_path / "b", 1, first_id=50))
    with pytest.raises(fl.DataError, match="row 1 of s3://.*changed since the dataset was opened"):
        ds[1]


def test_ranges_of_compressed_shards_are_refused():
    with pytest.raises(fl.ConfigError, match="uncompressed"):
        fl.open(FIXTURES / "mds_compression/data/gz", fetch="ranges")


def test_http_with_a_login_and_a_query_on_a_server_without_ranges(tmp_path):
    folder = even_corpus(tmp_path / "my data", 3, rows=100, length=500)
    with file_server(tmp_path) as server:
        url = f"{server.url.replace('//', '//me:p%40ss@')}/my%20data?signature=abcdef"
        loader = fl.Loader(fl.open(url), 50)
        assert loader.state_dict() == fl.Loader(fl.open(folder), 50).state_dict()
        assert checked_ids(loader) == list(range(300))
        loader.close()
        assert {request.headers["authorization"] for request in server.requests} == {
            f"Basic {base64.b64encode(b'me:p@ss').decode()}"
        }
        assert all(request.path.endswith("?signature=abcdef") for request in server.requests)
        assert f"mds {server.url}/my data," in repr(fl.open(url))
        with pytest.raises(fl.DataError, match="does not serve byte ranges.*fetch='blocks'"):
            fl.open(url, cache=False)[0]


@pytest.mark.parametrize(("scheme", "options"), [("gs", {}), ("az", {"account_name": "account"})])
def test_google_and_azure_urls_reach_their_endpoint(bucket, tmp_path, scheme, options):
    """Their plain reads are those of S3, so moto can stand in. It cannot check their signatures."""
    url = bucket.upload(even_corpus(tmp_path, 3, compression="zstd")).replace("s3", scheme, 1)
    statement = {"Effect": "Allow", "Principal": "*", "Action": "s3:*", "Resource": f"arn:aws:s3:::{bucket.name}/*"}
    bucket.client.put_bucket_policy(Bucket=bucket.name, Policy=json.dumps({"Statement": [statement]}))
    ds = fl.open(url, storage_options={"endpoint": bucket.proxy.url, "anonymous": True, **options})
    assert order(ds) == list(range(30))
    assert not any("authorization" in request.headers for request in bucket.proxy.requests)


@pytest.mark.parametrize("cache", [None, False])
def test_other_urls_go_through_fsspec(tmp_path, cache):
    folder = even_corpus(tmp_path / "parts/one", 3)
    archive = shutil.make_archive(tmp_path / "archive", "zip", tmp_path / "parts")
    memory = f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").put(str(folder), f"/{tmp_path.name}/one", recursive=True)
    for url in (f"{memory}/one", f"{memory}/o*", f"zip://one::file://{archive}"):
        ds = pickle.loads(pickle.dumps(fl.open(url, cache=cache)))
        assert checked_ids([ds.take(range(30))]) == list(range(30))
    with pytest.raises(fl.DataError, match=f"{memory}/two/index.json is missing"):
        fl.open(f"{memory}/two")
    with pytest.raises(fl.ConfigError, match="Protocol not known"):
        fl.open("nonsense://data")


@pytest.mark.parametrize(("module", "url"), [("obstore", "s3://b"), ("fsspec", "memory://d")])
def test_a_missing_extra_gives_the_install_command(monkeypatch, module, url):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(fl.ConfigError, match=f'pip install "{module}>='):
        fl.open(url)


def test_two_stores_with_the_same_names_and_other_credentials_are_mixed(bucket, tmp_path):
    with moto_server() as endpoint, Proxy(endpoint) as proxy:
        other = Bucket(proxy, bucket.name)
        other.options = {"aws_endpoint_url": proxy.url, "key": "other-key\n", "secret": "other-secret"}
        bucket.options["AWS_ENDPOINT"] = bucket.options.pop("endpoint")
        sources = [
            fl.open(each.upload(even_corpus(tmp_path / str(n), 2, first_id=100 * n)), storage_options=each.options)
            for n, each in enumerate((bucket, other))
        ]
        assert sorted(checked_ids([fl.mix(sources).take(range(40))])) == [*range(20), *range(100, 120)]
    for each, key in ((bucket, KEYS["access_key_id"]), (other, "other-key")):
        assert all(f"Credential={key}/" in request.headers["authorization"] for request in each.proxy.requests)


def test_the_endpoint_may_come_from_the_environment(bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", bucket.proxy.url)
    assert order(fl.open(bucket.upload(even_corpus(tmp_path, 1)))) == list(range(10))


@pytest.mark.parametrize("how", ["fork", "spawn", "forkserver"])
def test_torchs_workers_read_after_the_parent_has(bucket, tmp_path, how):
    code = """
        import json, sys, threading, warnings, torch, feedline as fl
        warnings.simplefilter("ignore")
        ds = fl.open(sys.argv[1], columns=["id"], storage_options=json.loads(sys.argv[2]))
        ds[0]
        loader = torch.utils.data.DataLoader(ds, 5, num_workers=2, multiprocessing_context=sys.argv[3], timeout=100)
        print([i for batch in loader for i in batch["id"].tolist()])
        # torch does not wait for its queues' threads, and one that is cut off at exit is reported as a leak.
        for thread in threading.enumerate():
            if thread.name == "QueueFeederThread":
                thread.join(10)
    """
    url = bucket.upload(even_corpus(tmp_path, 6, compression="zstd"))
    assert run_python(code, url, json.dumps(bucket.options), how) == list(range(60))
    assert len(bucket.shards_fetched()) == 6
    assert sum(request.name == "index.json" for request in bucket.proxy.requests) == 1


def test_a_running_loader_goes_on_in_a_forked_child_whose_helper_ends_with_it(bucket, tmp_path):
    code = """
        import json, os, sys, warnings, psutil, feedline as fl
        warnings.simplefilter("ignore")
        ds = fl.open(sys.argv[1], cache=False, storage_options=json.loads(sys.argv[2]))
        loader = fl.Loader(ds, 5, prefetch=2)
        next(iter(loader))
        reading, writing = os.pipe()
        if not os.fork():
            rest = [i for batch in loader for i in batch["id"].tolist()]
            try:
                fl.open(sys.argv[1] + "/absent", storage_options=json.loads(sys.argv[2]))
            except fl.DataError as error:
                os.write(writing, json.dumps([rest, str(error), psutil.Process().children()[0].pid]).encode())
            os.kill(os.getpid(), 9)
        os.close(writing)
        print(os.read(reading, 10_000).decode())
    """
    # The helper shares the output pipes, so these close only once it has ended.
    rest, error, _ = run_python(code, bucket.upload(even_corpus(tmp_path, 4)), json.dumps(bucket.options))
    assert rest == list(range(5, 40))
    assert "absent/index.json is missing" in error


def test_the_ranks_of_a_node_ask_the_store_once(bucket, tmp_path):
    code = """
        import json, sys, feedline as fl
        print("started", flush=True)
        sys.stdin.readline()
        loader = fl.Loader(fl.open(sys.argv[1], storage_options=json.loads(sys.argv[2])).shuffle(), global_batch_size=8)
        loader.state_dict()
        print([i for batch in loader for i in batch["id"].tolist()])
    """
    url, counts = bucket.upload(even_corpus(tmp_path / "data", 8, compression="zstd")), []
    for world_size in (1, 8):
        for _ in ("cold", "warm"):
            bucket.proxy.requests.clear()
            env = {"WORLD_SIZE": str(world_size), "FEEDLINE_CACHE": str(tmp_path / f"cache {world_size}")}
            args = code, url, json.dumps(bucket.options)
            job = [start_python(*args, env={**env, "RANK": str(rank)}, stdin=-1) for rank in range(world_size)]
            assert all(process.stdout.readline() for process in job)
            assert sorted(flat(map(finish, job))) == list(range(80))
            counts.append(sorted(request.method for request in bucket.proxy.requests))
    # Cold: the index, a listing, three probes and the shards. Warm: the listing, and the index's version.
    cold, warm = ["GET"] * (1 + 1 + 3 + 8), ["GET", "HEAD"]
    later = ["HEAD"]  # several ranks also look whether the data grew while they were opening it
    assert (counts[0], counts[1], counts[3]) == (cold, warm, warm + later)
    assert counts[2] in [
        ["GET"] * more + cold + later for more in range(3)
    ]  # a rank may exit in the middle of a download


def test_a_resume_fetches_only_what_is_still_to_be_read(bucket, tmp_path):
    folder = even_corpus(tmp_path, 40, rows=50, length=1000)
    saved = fl.Loader(fl.open(folder).shuffle(window=4), 20)
    saved.seek(90)
    still_to_read = {f"shard.{i // 50:05}.mds" for i in flat(ids(pickle.loads(pickle.dumps(saved))))}
    following = order(fl.open(folder).shuffle(window=4), 1)
    url = bucket.upload(folder)
    with fl.Loader(fl.open(url, storage_options=bucket.options).shuffle(window=4), 20, prefetch=0) as loader:
        loader.load_state_dict(saved.state_dict())
        assert len(checked_ids(loader)) == 200
        assert loader.batch_at(100)["id"][0] == following[0]
    fetched = [path.rpartition("/")[2] for path in bucket.shards_fetched()]
    assert sorted(fetched[: len(still_to_read)]) == sorted(still_to_read)
    assert set(fetched[len(still_to_read) :]) <= {f"shard.{i // 50:05}.mds" for i in following[:20]}
    probes = [request.headers["range"] for request in bucket.proxy.requests if "range" in request.headers]
    assert probes == ["bytes=0-32967"] * 3


def test_a_filesystem_with_one_open_file_is_read_by_one_thread_at_a_time(tmp_path):
    even_corpus(tmp_path / "parts/one", 60)
    archive = shutil.make_archive(tmp_path / "archive", "tar", tmp_path / "parts", "one")
    for _ in range(10):
        ds = fl.open(f"tar://one::file://{archive}", cache=False, fetch="blocks")
        assert checked_ids([ds.take(range(600))]) == list(range(600))


def test_a_filesystem_that_gives_times_in_two_forms(tmp_path):
    """memory:// lists a file with a number, and describes it with a datetime."""
    memory, url = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    memory.pipe(f"{url}/a.bin", bytes([1, 2]))
    options = {"dtype": "uint8", "seq_len": 2, "cache": False}
    datasets = [fl.open(path, **options) for path in (url, f"{url}/a.bin")]
    assert [ds[0]["input_ids"].tolist() for ds in datasets] == [[1, 2]] * 2
    memory.pipe(f"{url}/a.bin", bytes([3, 4]))
    for ds in datasets:
        with pytest.raises(fl.DataError, match="a.bin: it has changed since"):
            ds[0]


def test_without_etags_a_file_replaced_by_one_of_its_size_is_an_error_not_a_wrong_row(tmp_path):
    (path := tmp_path / "a.bin").write_bytes(bytes([1, 2]))
    os.utime(path, (1000, 1000))
    with file_server(tmp_path) as server:
        ds = fl.open(f"{server.url}/a.bin", dtype="uint8", seq_len=2, cache=False)
        assert ds[0]["input_ids"].tolist() == [1, 2]
        path.write_bytes(bytes([3, 4]))
        with pytest.raises(fl.DataError, match="a.bin: it has changed since"):
            ds[0]


@pytest.mark.parametrize("place", ["disk", "bucket"])
def test_a_star_matches_a_merged_index_as_well_as_its_parts(bucket, place):
    root, options = FIXTURES / "mds_merged_splits/data/train", None
    if place == "bucket":
        root, options = bucket.upload(root), bucket.options
    with pytest.raises(fl.ConfigError, match="paths overlap"):
        fl.open(f"{root}/*", storage_options=options)
    with pytest.raises(fl.DataError, match="'part2', or leave split= out to read them all"):
        fl.open(root, split="train", storage_options=options)
    whole, parts = (fl.open(path, columns="id", storage_options=options) for path in (root, f"{root}/part*"))
    assert order(parts) == order(whole)


@pytest.mark.parametrize("format", ["mds", "hashed", "tokens"])
def test_the_first_rows_do_not_wait_for_large_shards_unless_a_hash_must_be_checked(bucket, tmp_path, format):
    tokens, options = np.random.default_rng(0).integers(0, 2**16, (2200, 2048), np.uint16), {}
    if format == "tokens":
        (tmp_path / "data").mkdir()
        tokens.tofile(tmp_path / "data" / "tokens.bin")
        options = {"dtype": "uint16", "seq_len": 2048}
    else:
        rows = ({"input_ids": row} for row in tokens)
        write_mds(tmp_path / "data", {"input_ids": "ndarray:uint16"}, rows, hashes=["xxh64"] * (format == "hashed"))
    ds = fl.open(bucket.upload(tmp_path / "data"), storage_options=bucket.options, **options)

    def downloaded(rows):
        with fl.Loader(ds.select(rows), len(rows), prefetch=0) as loader:
            assert np.array_equal(next(iter(loader))["input_ids"], tokens[rows])
            return loader.stats()["bytes_fetched"]

    first, later = downloaded([2100, 3, 900]), downloaded(list(range(1100)))
    assert (first > tokens.nbytes) if format == "hashed" else (first < tokens.nbytes / 100 < tokens.nbytes <= later)
