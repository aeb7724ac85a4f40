"""Stores that throttle, stall, lie, refuse and go away; and the secrets that they must not leak."""

import collections
import datetime
import json
import logging
import pickle
import signal
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import checked_ids, edit_index, even_corpus, finish, order, start_python, wait_for

import feedline as fl
from feedline.storage.stores import remote as retries


@pytest.fixture(autouse=True)
def quick_retries(tune):
    tune(first_retry_wait=0.005)


@pytest.fixture
def url(bucket, tmp_path):
    return bucket.upload(even_corpus(tmp_path / "data", 5, compression="zstd", hashes=["xxh64"]))


def at_first(times, fault, applies=lambda request: True):
    """A fault for the first few requests for each object."""
    tries = collections.Counter()

    def decide(request):
        tries[request.path] += 1
        return fault if applies(request) and tries[request.path] <= times else None

    return decide


FAULTS = [(429, "SlowDown"), (500, "InternalError"), (503, "SlowDown"), "drop", "cut", "stall", "stall in the body"]


@pytest.mark.parametrize("fault", FAULTS, ids=str)
@pytest.mark.parametrize("options", [{}, {"cache": False}], ids=["cache", "ranges"])
def test_passing_faults_lose_no_row_and_leave_the_order_alone(any_bucket, tmp_path, fault, options):
    folder = even_corpus(tmp_path, 5)
    any_bucket.proxy.fault = at_first(2, fault)
    ds = fl.open(any_bucket.upload(folder), storage_options={**any_bucket.options, "timeout": 0.2}, **options)
    with fl.Loader(ds.shuffle(), 25) as loader:
        assert checked_ids(loader) == order(fl.open(folder).shuffle())
    assert len(any_bucket.proxy.requests) >= 3 * 6


def test_the_waits_between_tries_grow(bucket, url, monkeypatch):
    waits = []
    monkeypatch.setattr(retries, "pause", waits.append)
    bucket.proxy.fault = at_first(14, (429, "SlowDown"))
    fl.open(url, storage_options=bucket.options)
    assert len(waits) == 14
    assert waits[:11] == sorted(waits[:11])
    assert 5 <= max(waits) <= 10


@pytest.mark.parametrize("fault", [(503, "SlowDown"), "stall"], ids=str)
def test_a_lasting_fault_is_a_named_error_and_the_run_goes_on_once_it_is_over(bucket, url, fault):
    bucket.proxy.fault = lambda request: fault if request.name == "shard.00002.mds.zstd" else None
    loader, seen = fl.Loader(fl.open(url, storage_options={**bucket.options, "timeout": 3, "deadline": 0.3}), 5), []
    with pytest.raises(fl.DataError, match="row 0 of s3://.*/data/shard.00002.mds.zstd: .*of retries.*deadline"):
        for batch in loader:
            seen += batch["id"].tolist()
    bucket.proxy.fault = lambda request: None
    with loader:
        assert seen + checked_ids(loader) == list(range(50))


@pytest.mark.parametrize(("status", "message"), [(403, "403 Forbidden.*credentials"), (404, "missing")])
def test_403_and_404_fail_at_once_naming_the_object(bucket, url, status, message):
    ds = fl.open(url, storage_options=bucket.options)
    bucket.proxy.fault = lambda request: (status, "AccessDenied")
    bucket.proxy.requests.clear()
    with pytest.raises(fl.DataError, match=f"row 3 of s3://{bucket.name}/data/shard.00001.mds.zstd: .*{message}"):
        ds[13]
    assert len(bucket.proxy.requests) == (2 if status == 404 else 1)  # after a 404, the raw file is tried
    with pytest.raises(fl.DataError, match=f"s3://{bucket.name}/data/index.json.*{message}"):
        fl.open(url, storage_options=bucket.options)


def test_a_real_server_refuses_a_wrong_secret(any_bucket, tmp_path, request):
    url = any_bucket.upload(even_corpus(tmp_path, 1))
    if "moto" in request.node.name:
        pytest.skip("moto does not check signatures")
    with pytest.raises(fl.DataError, match="403.*credentials"):
        fl.open(url, storage_options={**any_bucket.options, "secret_access_key": "wrong"})


@pytest.mark.parametrize("hashes", [["xxh64"], ["md5"]])
def test_hashes_are_checked_on_download(bucket, tmp_path, hashes):
    ds = fl.open(bucket.upload(even_corpus(tmp_path, 2, hashes=hashes)), storage_options=bucket.options)
    bucket.proxy.fault = at_first(1, "garble")
    assert checked_ids([ds.take([9])]) == [9]
    bucket.proxy.fault = lambda request: "garble"
    with pytest.raises(fl.DataError, match=f"row 9 of .*shard.00001.mds: its {hashes[0]} hash is not"):
        ds[19]
    bucket.proxy.fault = lambda request: None
    assert checked_ids([ds.take([19])]) == [19]


@pytest.mark.parametrize("cache", [None, False])
def test_sizes_are_always_checked(bucket, tmp_path, cache):
    url = bucket.upload(even_corpus(tmp_path, 2))
    bucket.put("data/shard.00001.mds", (tmp_path / "shard.00001.mds").read_bytes()[:-1])
    with pytest.raises(fl.DataError, match="row 0 of .*shard.00001.mds: the file is truncated"):
        fl.open(url, cache=cache, storage_options=bucket.options)[10]


@pytest.mark.parametrize("name", ["../other/shard.00000.mds", "/shard.00000.mds", "a/../../shard.00000.mds"])
def test_a_name_that_points_outside_the_dataset_is_refused(bucket, tmp_path, name):
    edit_index(even_corpus(tmp_path, 1), lambda index: index["shards"][0]["raw_data"].update(basename=name))
    with pytest.raises(fl.DataError, match="outside the dataset"):
        fl.open(bucket.upload(tmp_path), storage_options=bucket.options)


def test_sixteen_starts_at_once_against_a_throttling_store(bucket, url, tmp_path):
    code = """
        import json, sys, feedline as fl
        print(fl.open(sys.argv[1], cache=sys.argv[3], storage_options=json.loads(sys.argv[2]))[49]["id"])
    """
    bucket.proxy.fault = lambda request: (429, "SlowDown") if len(bucket.proxy.requests) % 3 == 1 else None
    processes = [start_python(code, url, json.dumps(bucket.options), tmp_path / str(n)) for n in range(16)]
    assert [finish(process) for process in processes] == [49] * 16


@pytest.mark.parametrize("says_when", [True, False])
def test_expiring_credentials_are_renewed(bucket, tmp_path, says_when):
    issued = []

    def provider():
        issued.append(f"token-{len(issued)}")
        expiry = datetime.datetime.now(datetime.UTC) + datetime.timedelta(seconds=0.1) if says_when else None
        return {"access_key_id": "key", "secret_access_key": "secret", "token": issued[-1], "expires_at": expiry}

    expired = set()
    bucket.proxy.fault = lambda r: (400, "ExpiredToken") if r.headers["x-amz-security-token"] in expired else None
    options = {"endpoint": bucket.proxy.url, "credential_provider": provider}
    ds = fl.open(bucket.upload(even_corpus(tmp_path, 4)), storage_options=options)
    for shard in range(4):
        expired.update(issued)
        time.sleep(0.1)
        assert ds[10 * shard]["id"] == 10 * shard
    assert len(bucket.shards_fetched()) == (4 if says_when else 8)


def test_an_aws_profile_gives_endpoint_and_keys_and_may_be_rotated(bucket, url, tmp_path, monkeypatch):
    def write_profile(key):
        lines = f"[profile team]\nendpoint_url={bucket.proxy.url}\nregion=eu-north-1\n"
        (tmp_path / "config").write_text(f"{lines}aws_access_key_id={key}\naws_secret_access_key=secret\n")
        bucket.proxy.fault = lambda r: None if f"={key}/" in r.headers["authorization"] else (403, "InvalidAccessKeyId")

    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "absent"))
    write_profile("first")
    ds = fl.open(url, storage_options={"profile": "team"})
    write_profile("second")
    assert (ds[0]["id"], pickle.loads(pickle.dumps(ds))[10]["id"]) == (0, 10)
    assert "/eu-north-1/" in bucket.proxy.requests[-1].headers["authorization"]
    with pytest.raises(fl.ConfigError, match="other"):
        fl.open(url, storage_options={"profile": "other"})
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_PROFILE", "team")
    assert fl.open(url)[20]["id"] == 20


def test_secrets_reach_no_state_repr_log_error_or_cache(bucket, url, tmp_path, caplog):
    def failing_provider():
        raise KeyError("HUSH-provider")

    caplog.set_level(logging.DEBUG, logger="feedline")
    options = {"endpoint": bucket.proxy.url, "key": "HUSH-key", "secret": "HUSH-secret", "token": "HUSH-token"}
    ds = fl.open(url, cache=tmp_path / "cache", storage_options={**options, "deadline": 0.01})
    with fl.Loader(ds, 5, prefetch=0) as loader:
        texts = [
            repr(ds),
            repr(loader),
            str([next(iter(loader)), loader.get_state(), loader.stats(), loader.rows_at(0)]),
        ]
    http = f"{bucket.proxy.url.replace('//', '//me:HUSH-password@')}/data?signature=HUSH-query"
    attempts = [
        lambda: ds[40],
        lambda: fl.open(http, storage_options={"deadline": 0.01}),
        lambda: fl.open(url, storage_options={**options, "skip_signature": "HUSH-value"}),
        lambda: fl.open(url, storage_options={**options, "pasword": "HUSH-value"}),
        lambda: fl.open(url, storage_options={"endpoint": bucket.proxy.url, "credential_provider": failing_provider}),
        lambda: fl.open("az://box/data?sv=1&sig=HUSH-query"),
        lambda: fl.open("http://me:HUSH/password@127.0.0.1:1/data"),
        lambda: fl.open("s3://key:HUSH-secret@bucket/data"),
        lambda: fl.open("nonsense://me:HUSH-password@host/data?signature=HUSH-query"),
    ]
    for fault in ((403, "AccessDenied"), (500, "InternalError"), "drop"):
        bucket.proxy.fault = lambda request, fault=fault: fault
        for attempt in attempts:
            with pytest.raises(fl.FeedlineError) as caught:
                attempt()
            lines = "".join(traceback.format_exception(caught.value)).splitlines()
            texts += [line for line in lines if not line.startswith("    ")]  # less this file's own source
    stored = [f"{path} {path.read_bytes()}" for path in (tmp_path / "cache").rglob("*") if path.is_file()]
    assert not [text for text in [*texts, *stored, caplog.text] if "HUSH" in text]


@pytest.mark.parametrize("path", ["flat", "train/part1", "train/part*"])
@pytest.mark.parametrize("hashes", [[], ["sha1"]])
def test_a_start_waits_for_a_store_that_is_down_unless_it_is_offline(bucket, tmp_path, path, hashes):
    for part in range(2):
        even_corpus(tmp_path / f"train/part{part}", 3, first_id=30 * part, compression="gz", hashes=hashes)
    even_corpus(tmp_path / "flat", 3, hashes=hashes)
    url = f"{bucket.upload(tmp_path)}/{path}"

    def run(ds):
        with fl.Loader(ds.shuffle(), 6) as loader:
            return checked_ids(loader), loader.state_dict()

    running = fl.open(url, storage_options=bucket.options)
    expected = run(running)
    bucket.proxy.fault = lambda request: (503, "Busy")
    with pytest.raises(fl.DataError, match="of retries"):
        fl.open(url, storage_options={**bucket.options, "deadline": 0.05})
    bucket.proxy.requests.clear()
    assert run(running) == run(pickle.loads(pickle.dumps(running))) == expected
    assert run(fl.open(url, storage_options=bucket.options, offline=True)) == expected
    assert not bucket.proxy.requests


@pytest.mark.parametrize("fault", [(503, "SlowDown"), "stall in the body"], ids=str)
@pytest.mark.parametrize("ending", ["loader.close()", "pass"])
def test_closing_or_exiting_during_a_slow_download_is_quiet(bucket, url, fault, ending):
    code = f"""
        import json, sys, psutil, feedline as fl
        loader = fl.Loader(fl.open(sys.argv[1], storage_options=json.loads(sys.argv[2])), 5)
        next(iter(loader))
        sys.stdin.read()
        {ending}
        print(len(psutil.Process().children()))
    """
    bucket.proxy.fault = lambda request: fault if request.name == "shard.00004.mds.zstd" else None
    process = start_python(code, url, json.dumps(bucket.options), stdin=-1)
    wait_for(lambda: any(request.name == "shard.00004.mds.zstd" for request in bucket.proxy.requests))
    assert finish(process) == 0


def test_a_store_that_will_not_answer_does_not_turn_the_fingerprint_off(bucket, tmp_path):
    other_state = fl.Loader(fl.open(even_corpus(tmp_path / "a", 3)), 5).state_dict()
    url = bucket.upload(even_corpus(tmp_path / "b", 3, first_id=100))
    loader = fl.Loader(fl.open(url, storage_options=bucket.options), 5)
    bucket.proxy.fault = lambda request: (403, "AccessDenied")
    with pytest.warns(UserWarning, match="cannot be fingerprinted"), pytest.raises(fl.DataError, match="Try again"):
        loader.load_state_dict(other_state)
    bucket.proxy.fault = lambda request: None
    with pytest.raises(fl.StateError, match="other rows"):
        loader.load_state_dict(other_state)


@pytest.mark.parametrize(("status", "target"), [(429, "index.json"), (503, "shard.00000.mds")])
def test_a_spell_of_refusals_does_not_bring_back_replaced_data(bucket, tmp_path, status, target):
    order(fl.open(bucket.upload(even_corpus(tmp_path / "old", 2)), storage_options=bucket.options))
    url = bucket.upload(even_corpus(tmp_path / "new", 3, first_id=100))
    bucket.proxy.fault = at_first(5, (status, "Busy"), lambda request: request.name == target)
    assert order(fl.open(url, storage_options=bucket.options)) == list(range(100, 130))


def test_a_fingerprint_taken_during_an_upload_is_not_kept(bucket, tmp_path):
    old, new = (even_corpus(tmp_path / str(n), 2, 50, n, 500, hashes=["sha1"]) for n in (0, 100))
    url = bucket.upload(old)
    bucket.put("data/index.json", (new / "index.json").read_bytes())
    fl.Loader(fl.open(url, storage_options=bucket.options), 5).state_dict()
    ds = fl.open(bucket.upload(new), storage_options=bucket.options)
    assert fl.Loader(ds, 5).state_dict() == fl.Loader(fl.open(new), 5).state_dict()


def test_readers_that_wait_for_each_other_share_one_deadline(bucket, url):
    datasets = [fl.open(url, storage_options={**bucket.options, "deadline": 0.5}) for _ in range(6)]
    bucket.proxy.fault = lambda request: (503, "Busy")
    with ThreadPoolExecutor(6) as pool:
        errors = [future.exception() for future in [pool.submit(ds.__getitem__, 0) for ds in datasets]]
    assert all(isinstance(error, fl.DataError) for error in errors)
    assert len(bucket.shards_fetched()) < 9 + 5 * 4  # one reader's tries, and then one or a few for each other


def test_ctrl_c_interrupts_retries(bucket, url):
    code = """
        import json, sys, feedline as fl
        ds = fl.open(sys.argv[1], storage_options=json.loads(sys.argv[2]))
        try:
            ds.take(range(50))
        except KeyboardInterrupt:
            print("true")
    """
    asked = threading.Event()
    bucket.proxy.fault = lambda request: (asked.set() or (503, "Busy")) if request.is_whole_shard else None
    process = start_python(code, url, json.dumps(bucket.options))
    assert asked.wait(60)
    process.send_signal(signal.SIGINT)
    assert finish(process)


def test_closing_from_another_thread_ends_a_wait(bucket, url):
    loader = fl.Loader(fl.open(url, storage_options=bucket.options), 5)
    bucket.proxy.fault = lambda request: (503, "Busy")
    threading.Timer(0.3, loader.close).start()
    with pytest.raises(fl.FeedlineError, match="closed"):
        next(iter(loader))


@pytest.mark.parametrize(
    "options",
    [
        {"endpoint": "127.0.0.1:9000"},
        {"client_options": 3},
        {"timeout": "soon"},
        {"credential_provider": lambda: {"access_key_id": b"key"}},
        {"credential_provider": lambda: {"access_key_id": "key", "expires_at": 1.5}},
    ],
    ids=range(5),
)
def test_bad_storage_options(bucket, url, options):
    with pytest.raises(fl.ConfigError):
        fl.open(url, storage_options={**bucket.options, **options})
