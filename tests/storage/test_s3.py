"""Whatever works with the AWS command line works here, for files, Lance and Delta alike."""

import datetime
import gzip
import json
import os
import pickle
import time
from pathlib import Path

import botocore
import numpy as np
import pytest
from servers import KEYS, jsonl, objects_of, reply_of, s3_error
from support import order

import feedline as fl

ROWS = list(range(30))


@pytest.fixture(params=["parquet", "lance", "delta"])
def objects(request, tmp_path):
    return objects_of(request.param, tmp_path / "data")


def read(options, url="s3://b/data", **more):
    return order(fl.open(url, storage_options=options, **more))


def configure(text):
    Path(os.environ["AWS_CONFIG_FILE"]).write_text(text)


def signatures(server):
    """Returns the keys and regions that have signed requests."""
    scopes = (request.headers["authorization"].partition("Credential=")[2].split("/") for request in server.requests)
    return {(scope[0], scope[2]) for scope in scopes}


@pytest.fixture
def no_keys(monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")


@pytest.mark.parametrize("refusal", [(301, "PermanentRedirect"), (400, "AuthorizationHeaderMalformed")], ids=str)
def test_a_bucket_in_another_region_is_followed_there(serve, objects, refusal):
    elsewhere = s3_error(*refusal, {"x-amz-bucket-region": "eu-west-1"})
    server = serve(objects, lambda r, reply: reply if "/eu-west-1/" in r.headers["authorization"] else elsewhere)
    assert read(server.options) == ROWS
    assert sum("/eu-west-1/" not in request.headers["authorization"] for request in server.requests) <= 2


def test_the_config_file_gives_region_endpoint_and_ca_bundle_beside_keys_from_elsewhere(serve, objects, authority):
    server = serve(objects, tls=authority.tls)
    profile = f"[default]\nregion=ap-south-1\nservices=ours\nca_bundle={authority.bundle}\n"
    configure(f"{profile}[services ours]\ns3=\n  endpoint_url={server.url}\n")
    assert read({"deadline": 20}) == ROWS
    assert signatures(server) == {("dummy-key", "ap-south-1")}


def test_aws_region_comes_before_the_config_file(serve, monkeypatch):
    server = serve({"data/a.jsonl": jsonl(ROWS)})
    configure("[default]\nregion=ap-south-1\n")
    monkeypatch.setenv("AWS_REGION", "eu-west-2")
    assert read(server.options) == ROWS
    assert signatures(server) == {("dummy-key", "eu-west-2")}


def test_a_bad_certificate_is_an_error_at_once_unless_it_is_trusted(serve, authority, monkeypatch):
    server = serve({"data/a.jsonl": jsonl(ROWS)}, tls=authority.tls)
    with pytest.raises(fl.DataError, match=r"certificate is not valid \(UnknownIssuer\)\. .*'verify'"):
        read(server.options)
    for options in ({"verify": False}, {"client_kwargs": {"verify": Path(authority.bundle)}}):
        assert read({**server.options, **options}) == ROWS
    monkeypatch.setenv("AWS_CA_BUNDLE", authority.bundle)
    assert read(server.options) == ROWS


def test_what_the_user_passes_beats_the_environment(serve, objects, monkeypatch):
    named, other = serve(objects), serve({"data/a.jsonl": jsonl([99])})
    for name in ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"):
        monkeypatch.setenv(name, other.url)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SESSION_TOKEN", "AWS_REGION"):
        monkeypatch.setenv(name, "other")
    monkeypatch.setenv("AWS_SKIP_SIGNATURE", "true")
    assert read({**named.options, "region": "eu-west-3"}) == ROWS
    assert signatures(named) == {("dummy-key", "eu-west-3")}
    assert not other.requests and not any("x-amz-security-token" in request.headers for request in named.requests)
    monkeypatch.delenv("AWS_SKIP_SIGNATURE")
    assert read({}) == [99]
    assert {request.headers["x-amz-security-token"] for request in other.requests} == {"other"}


def test_a_failed_early_renewal_is_no_error_until_the_keys_expire(serve, monkeypatch):
    server, calls, now = serve({"a.bin": bytes(range(8))}), [], time.time()

    def provider():
        calls.append(None)
        if len(calls) > 1:
            raise TimeoutError
        return {**KEYS, "expires_at": datetime.datetime.fromtimestamp(now + 3600, datetime.UTC)}

    options = {"endpoint": server.url, "credential_provider": provider}
    ds = fl.open("s3://b/a.bin", dtype="uint8", seq_len=2, cache=False, storage_options=options)
    monkeypatch.setattr(time, "time", lambda: now + 3400)
    assert [ds[row]["input_ids"][0] for row in range(3)] == [0, 2, 4]
    assert len(calls) == 2
    monkeypatch.setattr(time, "time", lambda: now + 3601)
    with pytest.raises(fl.DataError, match="getting credentials failed with TimeoutError"):
        ds[3]


@pytest.mark.usefixtures("no_keys")
def test_a_credential_process_is_run_once_for_many_urls(serve, tmp_path):
    server = serve({"data/a.jsonl": jsonl(ROWS)})
    (tmp_path / "keys").write_text(json.dumps({"Version": 1, "AccessKeyId": "made", "SecretAccessKey": "secret"}))
    configure(f"[default]\ncredential_process=sh -c 'cd {tmp_path}; echo >>runs; cat keys'\n")
    server.objects["data/b.jsonl"] = jsonl(ROWS)
    assert read({"endpoint": server.url}, ["s3://b/data/a.jsonl", "s3://b/data/b.jsonl"]) == ROWS * 2
    assert (tmp_path / "runs").read_text() == "\n"
    assert signatures(server) == {("made", "us-east-1")}


@pytest.mark.usefixtures("no_keys")
def test_no_credentials_are_an_error_at_once_that_names_anonymous(serve, objects):
    server = serve(objects)
    with pytest.raises(fl.ConfigError, match="No AWS credentials.*'anonymous': True"):
        read({"endpoint": server.url})
    assert not server.requests
    assert read({"endpoint": server.url, "anonymous": True}) == ROWS
    assert not any("authorization" in request.headers for request in server.requests)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.bin", {"dtype": "uint16", "seq_len": 1}),
        ("a.npy", {"seq_len": 1}),
        ("a.jsonl", {}),
        ("{a,b}.jsonl", {}),
        ("a[1].jsonl", {}),
        ("nameless", {"format": "jsonl"}),
        ("nameless_parquet", {}),
    ],
)
def test_a_named_file_opens_without_the_right_to_list(serve, tmp_path, name, options):
    np.save(tmp_path / "a.npy", np.arange(30, dtype="uint16"))
    objects = dict.fromkeys(("a.jsonl", "b.jsonl", "a[1].jsonl", "nameless"), jsonl(ROWS))
    objects |= {"a.bin": bytes(60), "a.npy": (tmp_path / "a.npy").read_bytes()}
    objects["nameless_parquet"] = objects_of("parquet", tmp_path / "data")["data/a.parquet"]
    denied = s3_error(403, "AccessDenied")
    server = serve(objects, lambda r, reply: denied if reply.status == 404 or "list-type" in r.path else reply)
    ds = fl.open(f"s3://b/{name}", storage_options=server.options, **options)
    assert len(list(ds)) == (60 if "{" in name else 30)
    if name.startswith("a."):
        assert len(fl.open(f"s3://b/{name}", storage_options=server.options, offline=True, **options)) == 30
    with pytest.raises(fl.DataError, match="403 Forbidden"):
        fl.open(f"s3://b/absent/{name}", storage_options=server.options, **options)


def test_a_forbidden_index_is_not_taken_for_a_missing_one_by_those_who_may_list(serve):
    server = serve({"a.bin": bytes(60)}, lambda r, reply: s3_error(403, "AccessDenied") if r.name == "a.idx" else reply)
    with pytest.raises(fl.DataError, match="a.idx.*403"):
        fl.open("s3://b/a.bin", dtype="uint16", seq_len=1, storage_options=server.options)


@pytest.mark.parametrize("odd", ["data/logs//a.log", "data//a.log", "data/../a.log", "data/./a.log", "data/a\tb.log"])
def test_an_odd_key_does_not_fail_a_listing(serve, odd):
    server = serve({"data/part/a.jsonl": jsonl(ROWS), "data/": b"", odd: b"noise"})
    for url in ("s3://b/data", "s3://b/data/par*", "s3://b/data/**/*.jsonl", "s3://b/data//part/a.jsonl"):
        assert read(server.options, url) == ROWS


def test_data_under_an_odd_key_is_read_and_not_mistaken_for_its_neighbour(serve):
    server = serve({"data/a.jsonl": jsonl([1]), "data//a.jsonl": jsonl([2]), "data/b\t.jsonl": jsonl([3])})
    ds = fl.open("s3://b/data", storage_options=server.options)
    assert sorted(order(pickle.loads(pickle.dumps(ds)))) == [1, 2, 3]
    assert read(server.options, "s3://b/data//a.jsonl") == [2]


def test_an_object_with_a_non_ascii_file_name_in_its_headers(serve):
    header = {"Content-Disposition": "attachment; filename=" + "é.jsonl".encode().decode("latin-1")}
    server = serve({"data/a.jsonl": jsonl(ROWS)}, lambda request, reply: reply.with_headers(header))
    assert read(server.options) == ROWS


@pytest.mark.parametrize("is_http", [False, True])
def test_a_cut_download_goes_on_from_where_it_stopped(serve, is_http):
    data = gzip.compress(jsonl(range(20_000)), 0)
    server = serve({"a.jsonl.gz": data}, lambda request, reply: reply._replace(body=reply.body[: len(data) // 3]))
    url, options = (f"{server.url}/b", {"deadline": 20}) if is_http else ("s3://b", server.options)
    assert read(options, f"{url}/a.jsonl.gz") == list(range(20_000))


def test_the_rest_of_a_download_is_never_taken_from_another_version(serve):
    def cut_and_replace(request, reply):
        if reply.status == 206 and len(reply.body) > 1000:
            server.objects["a.bin"] = b"\2" * 300_000
        is_old = reply.body.startswith(b"\1")
        return reply._replace(body=reply.body[:200_000]) if is_old else reply

    server = serve({"a.bin": b"\1" * 300_000})
    ds = fl.open("s3://b/a.bin", dtype="uint8", seq_len=300_000, storage_options=server.options)
    server.edit = cut_and_replace
    with pytest.raises(fl.DataError, match="changed since the dataset was opened"):
        ds[0]


def test_the_options_of_s3fs(serve, objects):
    server = serve(objects, lambda r, reply: reply if "x-amz-request-payer" in r.headers else reply_of(403))
    tuning = {
        "region_name": "eu-west-1",
        "read_timeout": 60,
        "max_pool_connections": 50,
        "retries": {"mode": "adaptive"},
    }
    options = {"endpoint_url": server.url, "key": "mine", "secret": "secret", "requester_pays": True}
    assert read({**options, "config_kwargs": tuning}) == ROWS
    assert signatures(server) == {("mine", "eu-west-1")}


def test_config_kwargs_choose_the_addressing_style_a_proxy_and_no_signature(serve):
    proxy = serve({}, lambda request, reply: reply_of(404))
    config = {"s3": {"addressing_style": "virtual"}, "proxies": {"http": proxy.url}}
    options = {"endpoint": "http://localhost:1", "config_kwargs": {**config, "signature_version": botocore.UNSIGNED}}
    with pytest.raises(fl.DataError, match="404"):
        read(options, "s3://box/a.jsonl")
    assert proxy.requests[0].path == "http://box.localhost:1/a.jsonl"
    assert "authorization" not in proxy.requests[0].headers


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"session": object()}, "'profile'"),
        ({"use_ssl": False}, "'endpoint'"),
        ({"config_kwargs": {"client_cert": "a.pem"}}, "'client_options'"),
        ({"config_kwargs": {"signature_version": "s3"}}, "'anonymous'"),
        ({"verify": "absent.pem"}, "PEM file"),
        ({"key": "alone"}, "'secret_access_key'"),
    ],
)
def test_other_options_are_refused_with_the_name_to_use(serve, options, remedy):
    with pytest.raises(fl.ConfigError, match=remedy):
        read({"endpoint": serve({}).url, **options})
