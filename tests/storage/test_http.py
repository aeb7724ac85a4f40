"""Web servers as they are: with signatures, redirects and odd headers, and without HEAD, lengths or ranges."""

import pickle
import urllib.request

import fsspec
import pytest
from servers import jsonl, objects_of, reply_of
from support import order

import feedline as fl

ROWS = list(range(3000))


@pytest.fixture
def objects(tmp_path):
    return {"a.parquet": objects_of("parquet", tmp_path / "data", len(ROWS))["data/a.parquet"], "a.jsonl": jsonl(ROWS)}


def read(url, cache=None, **options):
    return order(fl.open(url, cache=cache, storage_options={"deadline": 20, **options}))


def downloads(server):
    return sum(request.method == "GET" for request in server.requests)


QUIRKS = {
    "HEAD is not allowed": lambda request, reply: reply_of(405) if request.method == "HEAD" else reply,
    "HEAD is not routed": lambda request, reply: reply_of(404) if request.method == "HEAD" else reply,
    "HEAD fails": lambda request, reply: reply_of(500) if request.method == "HEAD" else reply,
    "chunked": lambda _, reply: reply.with_headers({"Content-Length": None, "Transfer-Encoding": "chunked"}),
    "no length": lambda _, reply: reply.with_headers({"Content-Length": None}),
    "no version": lambda _, reply: reply.with_headers({"ETag": None, "Last-Modified": None}),
    "non-ASCII": lambda _, reply: reply.with_headers({"Content-Disposition": "inline; filename=\xc3\xa9"}),
}


@pytest.mark.parametrize("quirk", QUIRKS)
@pytest.mark.parametrize("has_ranges", [True, False])
@pytest.mark.parametrize("cache", [None, False])
def test_servers_with_quirks(serve, objects, quirk, has_ranges, cache):
    server = serve(objects, QUIRKS[quirk])
    server.has_ranges = has_ranges
    for name in objects:
        assert read(f"{server.url}/b/{name}", cache) == ROWS


@pytest.mark.parametrize(
    ("name", "options"),
    [("a.parquet", {}), ("nameless", {"format": "parquet"}), ("a.bin", {"dtype": "uint8", "seq_len": 1})],
)
def test_a_presigned_url_allows_only_get_of_that_very_url(serve, objects, tmp_path, name, options):
    signed = f"/b/{name}?X-Amz-Credential=a%2Fb&X-Amz-Signature=HUSH"
    files = {**objects, "nameless": objects["a.parquet"], "a.bin": bytes(len(ROWS))}
    server = serve(files, lambda r, reply: reply if (r.method, r.path) == ("GET", signed) else reply_of(403))
    ds = fl.open(server.url + signed, cache=tmp_path / "cache", **options)
    assert len(list(ds)) == len(ROWS)
    with pytest.raises(fl.DataError, match="403 Forbidden") as expired:
        fl.open(f"{server.url}{signed}-expired", **options)
    kept = [f"{path} {path.read_bytes()}" for path in (tmp_path / "cache").rglob("*") if path.is_file()]
    assert "HUSH" not in f"{ds!r} {fl.Loader(ds, 1).state_dict()} {expired.value} {kept}"


@pytest.mark.parametrize("written", ["refs%2Fconvert/a.jsonl", "a%2Bb%3D1.jsonl", "a+b=1.jsonl", "x//a%25.jsonl"])
def test_a_path_is_sent_as_it_is_written(serve, written):
    server = serve({}, lambda r, _: reply_of(200, jsonl(ROWS)) if r.path == f"/{written}" else reply_of(404))
    assert read(f"{server.url}/{written}") == ROWS


def test_a_redirect_to_another_server_is_followed_without_the_login(serve, objects):
    target = serve(objects)
    front = serve({}, lambda request, _: reply_of(302, headers={"Location": target.url + request.path}))
    assert read(f"{front.url}/b/a.parquet", headers={"Authorization": "Bearer secret"}) == ROWS
    assert all("authorization" in request.headers for request in front.requests)
    assert not any("authorization" in request.headers for request in target.requests)


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl"])
@pytest.mark.parametrize("cache", [None, False])
def test_without_ranges_a_file_is_downloaded_once(serve, objects, name, cache, tune):
    tune(file_block=5000)
    server = serve(objects)
    server.has_ranges = False
    ds = fl.open(f"{server.url}/b/{name}", cache=cache)
    fl.Loader(ds, 1).state_dict()
    assert (order(ds), downloads(server)) == (ROWS, 1)
    assert order(pickle.loads(pickle.dumps(ds))) == read(f"{server.url}/b/{name}", cache) == ROWS
    assert cache is False or downloads(server) == 1


@pytest.mark.parametrize("quirk", ["HEAD is not allowed", "chunked", "no version"])
def test_the_copy_of_a_file_that_has_been_replaced_is_not_used(serve, quirk):
    server = serve({"a.bin": b"\1" * 2000}, QUIRKS[quirk])
    server.has_ranges = False
    for value in (1, 2):
        server.objects["a.bin"] = bytes([value]) * 2000
        ds = fl.open(f"{server.url}/b/a.bin", dtype="uint8", seq_len=1000, fetch="ranges")
        assert set(ds[1]["input_ids"].tolist()) == {value}


def test_errors_that_no_retry_can_cure_name_their_cause(serve, objects, authority):
    secure, plain = serve(objects, tls=authority.tls), serve(objects)
    endless = serve({}, lambda request, _: reply_of(302, headers={"Location": request.path}))
    causes = {
        secure.url: "certificate is not valid",
        plain.url.replace("http", "https"): "TLS",
        endless.url: "redirect",
    }
    for url, cause in causes.items():
        for path in ("a.parquet", "folder"):
            with pytest.raises(fl.DataError, match=cause) as caught:
                read(f"{url}/b/{path}")
            assert "of retries" not in str(caught.value)
    for verify in (authority.bundle, False):
        assert read(f"{secure.url}/b/a.parquet", False, verify=verify) == ROWS


def test_a_bad_certificate_is_final_for_fsspec_too(serve, authority):
    server = serve({}, tls=authority.tls)

    class Wrapping(fsspec.AbstractFileSystem):
        def ls(self, path, **options):
            return urllib.request.urlopen(server.url)

    fsspec.register_implementation("wrapping", Wrapping, clobber=True)
    with pytest.raises(fl.DataError, match="CERTIFICATE_VERIFY_FAILED") as caught:
        read("wrapping://data/a.jsonl")
    assert "of retries" not in str(caught.value)
