"""Files of Hub datasets, read in place from a stand-in Hub."""

import json
import pickle
import threading
import traceback

import pyarrow as pa
import pytest
from hub import Hub, client_code, parquet
from support import FIXTURES, finish, snapshot, start_python

import feedline as fl
import feedline.hf

URL = "hf://datasets/team/web"
PATTERN = f"{URL}/data/*.parquet"
TOKEN = "dummy-token"


def shards(first=0, count=4):
    return {f"data/train-{n:05}.parquet": parquet(pa.table({"id": [first + n]})) for n in range(count)}


def ids(url=PATTERN, **options):
    return [row["id"] for row in fl.open(url, **options)]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub() as hub:
        hub.push("team/web", shards())
        for name, value in hub.environment(tmp_path / "home").items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr("huggingface_hub.constants.HF_TOKEN_PATH", str(tmp_path / "no-login"))
        yield hub


def test_ten_thousand_files_take_few_api_calls_and_then_none(hub, tmp_path):
    # MDS opens from its index, so that the test spends no time on 10,000 footers.
    folder = FIXTURES / "mds_compression/data/none"
    index, data = json.loads((folder / "index.json").read_text()), (folder / "shard.00000.mds").read_bytes()
    first, names = index["shards"][0], [f"shard.{n:05}.mds" for n in range(10_000)]
    index["shards"] = [{**first, "raw_data": {**first["raw_data"], "basename": name}} for name in names]
    files = {"mds/index.json": json.dumps(index).encode(), **{f"mds/{name}": data for name in names}}
    hub.push("team/web", {**files, **shards()})
    expected = [10_000 * first["samples"], True, 4]
    code = f"""
        import json
        import feedline as fl
        ds, by_pattern = (fl.open(url, cache=sys.argv[1]) for url in ("{URL}/mds", "{PATTERN}"))
        print(json.dumps([len(ds), repr(ds[0]) == repr(ds[len(ds) - {first["samples"]}]), len(by_pattern)]))
    """

    def start(node):
        return start_python(client_code(code, cold=False), tmp_path / node, env=hub.environment(tmp_path / "home"))

    assert [finish(process) for process in (start("a"), start("b"))] == [expected] * 2
    assert len(hub.api_calls()) == 12  # the commit, and 11 pages
    hub.requests.clear()
    assert finish(start("c")) == expected
    assert hub.api_calls() == []


def test_bytes_are_requested_in_parallel_and_each_file_is_resolved_once(hub):
    together = threading.Barrier(3, timeout=60)  # the first file is read alone, on opening
    hub.fault = lambda request: hub.is_data(request) and "00000" not in request.name and together.wait() < 0
    assert ids(cache=False) == [0, 1, 2, 3]
    assert (len(hub.api_calls()), len(hub.downloads())) == (2, 4)
    assert len(hub.storage.requests) > 4


@pytest.mark.parametrize(
    ("path", "options"),
    [
        ("/data", {}),
        ("/data/", {"split": "train"}),
        ("/**/*.parquet", {}),
        ("@main/*/train-0000?.parquet", {}),
        ("/data/train-{00000..00003}.parquet", {}),
        ("/d*", {}),
    ],
)
def test_every_way_to_name_files_shares_one_listing(hub, path, options):
    assert ids(URL + path, **options) == ids([f"{URL}/{name}" for name in shards()]) == [0, 1, 2, 3]
    assert len(hub.api_calls()) == 2


def test_an_mds_folder_and_names_that_need_escaping(hub):
    folder = FIXTURES / "mds_compression/data/zstd"
    odd = {"a b/50% #1é.parquet": parquet(pa.table({"id": [7]}))}
    hub.push("team/web", {**odd, **{f"mds/{file.name}": file.read_bytes() for file in folder.iterdir()}})
    assert repr(list(fl.open(f"{URL}/mds"))) == repr(list(fl.open(folder)))
    assert ids(f"{URL}/a b/*") == [7]
    with pytest.raises(fl.DataError, match="nothing at"):
        fl.open(PATTERN)


def test_revisions(hub):
    commit = hub.push("team/web", shards(10, 1), "refs/convert/parquet")
    for revision in ("~parquet", "refs/convert/parquet", "refs%2Fconvert%2Fparquet", commit):
        assert ids(f"{URL}@{revision}/data/*.parquet") == [10]
    assert ids(revision="~parquet") == [10]
    assert len(hub.api_calls()) == 2
    with pytest.raises(fl.ConfigError, match="Give one"):
        fl.open(f"{URL}@main/data", revision=commit)
    with pytest.raises(fl.DataError, match="no such revision"):
        fl.open(PATTERN, revision="v9")


def test_a_push_changes_nothing_until_a_refresh_and_never_a_running_job(hub):
    old, running = hub.branches["team/web"]["main"], fl.open(PATTERN, cache=False)
    sent = pickle.dumps(running)
    new = hub.push("team/web", shards(100, 5))
    assert ids() == [0, 1, 2, 3]
    assert feedline.hf.refresh("team/web") == new
    assert ids() == [100, 101, 102, 103, 104]
    assert [row["id"] for row in running] == [row["id"] for row in pickle.loads(sent)] == ids(revision=old)
    assert ids(revision=old) == [0, 1, 2, 3]


def test_a_state_of_a_local_copy_resumes(hub, tmp_path):
    (tmp_path / "data").mkdir()
    for name, data in shards().items():
        (tmp_path / name).write_bytes(data)
    local, remote = (fl.Loader(fl.open(path).shuffle(seed=1), 1) for path in (tmp_path / "data", PATTERN))
    batches = iter(local)
    next(batches)
    remote.load_state_dict(local.state_dict())
    assert [batch["id"][0] for batch in remote] == [batch["id"][0] for batch in batches]


@pytest.mark.parametrize("kind", ["tokens", "gates"])
def test_a_token_goes_to_the_hub_alone_and_is_kept_nowhere(hub, tmp_path, monkeypatch, kind):
    getattr(hub, kind)["team/web"] = TOKEN
    hub.renamed["team/old"] = "team/web"
    ds = fl.open(PATTERN, token=TOKEN, cache=tmp_path / "node")
    assert [row["id"] for row in ds] == ids("hf://datasets/team/old/data", storage_options={"token": TOKEN})
    assert hub.storage.requests and not any("authorization" in each.headers for each in hub.storage.requests)
    assert TOKEN not in repr(ds) + json.dumps(fl.Loader(ds, 1).state_dict()) + repr(snapshot(tmp_path))
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert ids(cache=False) == [0, 1, 2, 3]


@pytest.mark.parametrize("token", [None, "dummy-wrong"])
@pytest.mark.parametrize(("kind", "cause"), [("tokens", "does not exist, or is private"), ("gates", "is gated")])
def test_a_refusal_is_raised_at_once_with_its_cause(hub, token, kind, cause):
    getattr(hub, kind)["team/web"] = TOKEN
    with pytest.raises(fl.DataError, match=f"{cause}.*token=") as caught:
        fl.open(f"{URL}/data/train-00000.parquet", token=token)
    assert len(hub.requests) == len({request.path for request in hub.requests})
    assert "dummy-wrong" not in "".join(traceback.format_exception(caught.value))


def test_a_rate_limit_is_waited_out_unless_it_outlasts_the_deadline(hub):
    limit = [(429, {"RateLimit": '"api";r=0;t=0'}, b"")]
    hub.fault = lambda request: "/tree/" in request.path and limit and limit.pop()
    assert ids() == [0, 1, 2, 3]
    assert len(hub.api_calls()) == 3
    hub.limits["resolvers"] = 0
    with pytest.raises(fl.DataError, match=r"rate limit is reached for another \d+ s"):
        fl.open(f"{URL}/data/train-00000.parquet", cache=False, storage_options={"deadline": 5})
    assert hub.refused == 1


def test_failed_pages_cut_bodies_and_expired_signatures_are_tried_again(hub):
    hub.push("team/web", {**{f"other/{n}": b"" for n in range(1000)}, **shards()})
    failures, cuts = [(503, {}, b"")], [(206, {"Content-Length": 8}, b"PAR")]
    hub.fault = lambda request: "cursor" in request.path and failures and failures.pop()
    hub.storage.fault = lambda request: request.name == "train-00000.parquet" and cuts and cuts.pop()
    ds = fl.open(PATTERN, cache=False)
    hub.signature = "second-signature"
    assert [row["id"] for row in ds] == [0, 1, 2, 3]
    assert (len(hub.api_calls()), failures, cuts) == (4, [], [])


def test_offline_and_a_home_that_cannot_be_written(hub, tmp_path, monkeypatch):
    with pytest.raises(fl.DataError, match="offline=True"):
        fl.open(PATTERN, offline=True)
    assert hub.requests == []
    assert ids() == [0, 1, 2, 3]
    hub.requests.clear()
    assert (ids(offline=True), hub.requests) == ([0, 1, 2, 3], [])
    (tmp_path / "file").touch()
    monkeypatch.setenv("HF_HOME", str(tmp_path / "file"))
    assert ids() == ids([f"{URL}/{name}" for name in shards()]) == [0, 1, 2, 3]
    assert sum("/tree/" in path for path in hub.api_calls()) == 1


def test_a_config_takes_a_revision_for_files(hub):
    hub.push("team/web", shards(10, 2), "other")
    loader = fl.from_config({"dataset": {"path": PATTERN, "revision": "other"}, "loader": {"batch_size": 2}})
    assert next(iter(loader))["id"].tolist() == [10, 11]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"token": 5}, "token must be"), ({"token": True}, "No token"), ({"storage_options": {"key": "x"}}, "no storage")],
)
def test_bad_options(hub, options, message):
    with pytest.raises(fl.ConfigError, match=message):
        fl.open(PATTERN, **options)
