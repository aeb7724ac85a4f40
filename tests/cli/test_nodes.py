"""`plan`, `prepare` and `cache`, held against real runs from a store."""

import os
import time

import numpy as np
import pytest
from servers import file_server
from support import even_corpus, flat, ids, ranks

import feedline as fl
from feedline.cli.common.tracing import NodeRows
from feedline.loader.loader import Internals
from feedline.storage.cache import find_cache


@pytest.fixture(scope="module")
def zipped(tmp_path_factory):
    return even_corpus(tmp_path_factory.mktemp("zipped"), 48, 50, length=512, compression="zstd")


@pytest.fixture
def store(zipped):
    with file_server(zipped) as server:
        yield server


def run_node(path, store, node, **options):
    """The shards that a node of two ranks downloads in the first epoch, and the rows that it reads."""
    store.requests.clear()
    rows = []
    loaders = [fl.from_config(path, rank=rank, world_size=4, **options) for rank in (2 * node, 2 * node + 1)]
    for step in zip(*(loader.stream(1) for loader in loaders), strict=True):
        rows.append(flat(ids(step)))
    for loader in loaders:
        loader.close()
    return [request.name for request in store.requests if request.is_whole_shard], rows


def windowed(config, store):
    return config({"path": store.url, "steps": [{"shuffle": {"window": 16}}]}, loader={"global_batch_size": 32})


@pytest.mark.filterwarnings("ignore:This shuffle has", "ignore:With a global batch")
def test_plan_against_a_measured_run(cli, config, store, zipped, tmp_path):
    path = windowed(config, store)
    report = cli.json("plan", path, "--nodes", 2, "--ranks-per-node", 2)
    assert report["exact"]
    assert not any(request.is_whole_shard for request in store.requests)
    for node, planned in enumerate(report["nodes"]):
        names, steps = run_node(path, store, node, cache=tmp_path / f"node{node}")
        assert report["steps"] == len(steps)
        assert planned["bytes_downloaded"] == sum((zipped / name).stat().st_size for name in names)
        assert planned["blocks"] == len(names)
        shards = [{row // 50 for row in step} for step in steps]
        in_play = [set().union(*shards[: i + 1]) & set().union(*shards[i:]) for i in range(len(steps))]
        assert planned["blocks_in_play"] == max(map(len, in_play)) < len(names)
    for factor, fetches_again in ((1.5, False), (0.3, True)):
        limit = int(factor * planned["peak_cache"])
        options = {"cache": tmp_path / str(factor), "cache_limit": limit, "prefetch": 0}
        again, _ = run_node(path, store, 1, **options)
        assert (len(again) > len(names)) == fetches_again
        assert ("over and over" in cli.text("plan", path, "--nodes", 2, "--cache-limit", limit)) == fetches_again


@pytest.mark.filterwarnings("ignore:This shuffle has", "ignore:With a global batch")
def test_plan_against_a_measured_run_with_a_second_pass(cli, config, store, zipped, tmp_path):
    steps = [{"shuffle": {"window": 16}}]
    sources = {"a": {"path": store.url, "columns": ["id"]}, "b": {"range": 2400, "block_size": 50}}
    mixed = {"mix": {name: {**source, "steps": steps} for name, source in sources.items()}, "weights": {"a": 7, "b": 3}}
    path = config(mixed, loader={"global_batch_size": 32})
    args = "plan", path, "--nodes", 2, "--ranks-per-node", 2
    planned = max(cli.json(*args)["nodes"], key=lambda node: node["peak_cache"])
    for limit, fetches_again in ((planned["bytes_of_blocks"] * 2, False), (planned["peak_cache"] * 21 // 20, True)):
        names, _ = run_node(path, store, planned["node"], cache=tmp_path / str(limit), cache_limit=limit, prefetch=0)
        extra = sum((zipped / name).stat().st_size for name in names) - planned["bytes_downloaded"]
        assert extra > 0 if fetches_again else extra == 0
        assert ("may be fetched again" in cli.text(*args, "--cache-limit", limit)) == fetches_again


@pytest.mark.parametrize("last", ["short", "drop", "pad"])
def test_a_node_is_its_ranks_together(last):
    loaders = ranks(fl.range(1000, 10).shuffle(0, 28), 6, global_batch_size=[(0, 12), (100, 30)], last=last)
    for number in range(2):
        node = NodeRows(Internals(loaders[0]).schedule, 0, number, 2)
        positions, steps = node.at(np.arange(node.rows))
        expected = [flat(batches) for batches in zip(*map(ids, loaders[3 * number : 3 * number + 3]), strict=True)]
        assert Internals(loaders[0]).dataset.take(positions)["id"].tolist() == flat(expected)
        assert steps.tolist() == flat([step] * len(rows) for step, rows in enumerate(expected))


@pytest.mark.parametrize("shuffle", [{"window": 64}, {"window": 48}, {}])
def test_a_sampled_plan_is_close_to_the_exact_one(cli, config, shuffle):
    path = config({"range": 400_000, "block_size": 200, "steps": [{"shuffle": shuffle}]})
    args = "plan", path, "--nodes", 4, "--global-batch-size", 128
    exact, sampled = cli.json(*args), cli.json(*args, "--sample", 8000)
    assert (exact["exact"], sampled["exact"]) == (True, False)
    assert sampled["nodes"][0]["blocks"] == pytest.approx(exact["nodes"][0]["blocks"], rel=0.05)
    assert sampled["nodes"][0]["blocks_in_play"] == pytest.approx(exact["nodes"][0]["blocks_in_play"], rel=0.3)
    assert all(sampled["nodes"][0][key] <= exact["nodes"][0][key] for key in ("blocks", "blocks_in_play"))
    assert "lower bounds" in cli.text(*args, "--sample", 8000)


def test_ten_billion_rows(cli, config):
    steps = [{"shuffle": {"window": 64}}]
    sources = {name: {"range": n, "block_size": 1e5, "steps": steps} for name, n in (("web", 9e9), ("code", 1e9))}
    path = config({"mix": sources, "weights": {"web": 7, "code": 3}}, loader={"global_batch_size": 512})
    report = cli.json("plan", path, "--nodes", 8, "--sample", "3e5")
    assert report["steps"] == 10**10 // 512
    assert [source["passes"] for source in report["sources"]] == pytest.approx([3, 7 / 9])
    assert report["nodes"][0]["rows_traced"] == 300_000
    assert "Traced 1 of 8 nodes, and 1,000 of their 1,250,000,000 rows" in cli.text(
        "plan", path, "--nodes", 8, "--sample", 1000
    )


def test_a_second_pass_needs_more_cache_only_to_save_downloads(cli, config, store):
    path = config({"path": store.url, "steps": [{"shuffle": {"window": 4}}, {"repeat": 3}]})
    args = "plan", path, "--batch-size", 20
    (node,) = cli.json(*args)["nodes"]
    assert (node["blocks"], node["blocks_in_play"]) == (48, 4)
    assert node["peak_cache"] == pytest.approx(12 * node["least_cache"], rel=0.01)
    assert "again in a later pass" in cli.text(*args, "--cache-limit", 2 * node["least_cache"])


def test_passes_and_quality(cli, config):
    parts = [{"range": 1000, "block_size": 10, "steps": [{"repeat": 2.5}]}, {"range": 500, "block_size": 10}]
    report = cli.json("plan", config({"concat": parts}), "--batch-size", 20, "--nodes", 2)
    assert [source["passes"] for source in report["sources"]] == [2.5, 1]
    assert [each["blocks"] for each in (report["shuffle"]["global_batch"], report["shuffle"]["rank_batch"])] == [4, 2]
    shuffled = cli.json("plan", config({"concat": parts, "steps": ["shuffle"]}), "--batch-size", 40)["shuffle"]
    assert shuffled["global_batch"]["blocks"] == pytest.approx(shuffled["global_batch"]["if_fully_shuffled"], rel=0.05)


def test_plot(cli, config, store, tmp_path):
    args = "plan", windowed(config, store), "--nodes", 2, "--plot", tmp_path / "plan.png"
    cli.text(*args)
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")
    assert "--force" in cli.refusal(*args)


@pytest.mark.filterwarnings("ignore:With a global batch")
def test_prepare_leaves_the_job_nothing_to_fetch(cli, config, store, tmp_path):
    path, cache = windowed(config, store), tmp_path / "cache"
    report = cli.json("prepare", path, "--cache", cache, "--node", 1, "--nodes", 2, "--ranks-per-node", 2)
    fetched = [request.name for request in store.requests if request.is_whole_shard]
    names, steps = run_node(path, store, 1, cache=cache)
    assert names == []
    assert report["blocks_ready"] == len({row // 50 for row in flat(steps)}) < 48
    assert {f"shard.{row // 50:05}.mds.zstd" for row in flat(steps)} <= set(fetched)
    assert cli.json("prepare", path, "--cache", cache)["blocks_ready"] == 48
    assert cli.json("prepare", path, "--cache", cache)["bytes_fetched"] == 0


@pytest.mark.filterwarnings("ignore:This shuffle has")
def test_prepare_fills_a_small_cache_with_what_comes_first(cli, config, store, tmp_path):
    path, cache = windowed(config, store), {"cache": tmp_path / "cache", "cache_limit": "1.3MB"}
    report = cli.json("prepare", path, "--cache", cache["cache"], "--cache-limit", cache["cache_limit"])
    assert 16 <= report["blocks_ready"] == 48 - report["blocks_without_room"] < 48
    store.requests.clear()
    fl.from_config(path, **cache).batch_at(0)
    assert not any(request.is_whole_shard for request in store.requests)


def test_prepare_says_when_there_is_nothing_to_keep(cli, corpus, zipped):
    assert "nothing to fetch" in cli.text("prepare", corpus)
    assert "48 blocks in memory" in cli.text("prepare", zipped)


def test_prepare_names_a_missing_shard(cli, tmp_path):
    (even_corpus(tmp_path / "data", 3, compression="gz") / "shard.00001.mds.gz").unlink()
    assert "shard.00001.mds.gz" in cli.refusal("prepare", tmp_path / "data", "--cache", tmp_path / "cache", code=1)


def test_cache_touches_only_its_own_files(cli, tmp_path):
    cache, now = find_cache(tmp_path), time.time()
    for key, used in {"old": now - 10 * 86_400, "lately": now - 7200, "recent": now - 60, "leased": now + 600}.items():
        cache.store(key, 1000, lambda file: str(file.write(bytes(1000)))).file.close()
        cache.mark(key, used)
    others = [tmp_path / ("0" * 32), tmp_path / "entries-v1/notes.txt", tmp_path / "entries-v1" / ("1" * 32) / "inner"]
    for path in others:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")

    def left_after(*args):
        cli.text("cache", *args, "--cache", tmp_path)
        return [key for key in ("old", "lately", "recent", "leased") if cache.has(key)]

    assert left_after("list") == left_after("prune") == ["old", "lately", "recent", "leased"]
    assert left_after("prune", "--older-than", "7d") == ["lately", "recent", "leased"]
    assert left_after("prune", "--to", cli.json("cache", "--cache", tmp_path)["bytes"] - 1) == ["recent", "leased"]
    assert left_after("prune", "--to", 0) == ["leased"]
    assert left_after("clear") == []
    assert all(path.read_text() == "mine" for path in others)


def test_clearing_no_cache_makes_none(cli, tmp_path):
    assert cli.json("cache", "clear", "--cache", tmp_path / "absent")["files_removed"] == 0
    assert os.listdir(tmp_path) == []
    assert "--cache is empty" in cli.refusal("cache", "clear", "--cache", "")


def test_scans_are_listed_and_cleared_only_when_asked(cli, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"input_ids": [1, 2]}\n' * 9)
    cache = "--cache", tmp_path / "cache"
    fl.open(tmp_path / "a.jsonl", cache=cache[1]).pack(4)
    scans = cli.json("cache", *cache)["scans"]
    assert len(scans) == 1 and all(each["files"] for each in scans)
    assert cli.json("cache", "prune", "--to", 0, *cache)["scans"] == scans
    assert "clear --scans" in cli.text("cache", "clear", *cache)
    assert cli.json("cache", "clear", "--scans", *cache)["files_removed"] == sum(each["files"] for each in scans)
    assert {path.name for path in cache[1].rglob("*") if path.is_file()} == {"usage"}
    assert "is for" in cli.refusal("cache", "prune", "--scans", *cache)


def test_warnings_go_by_the_nodes_named(cli, config, store, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1")
    args = "plan", config({"path": store.url, "steps": [{"shuffle": {"window": 33}}]}), "--global-batch-size", 8
    assert cli(*args, "--ranks-per-node", 8).err == ""
    assert "on 4 nodes" in cli(*args, "--nodes", 4, "--ranks-per-node", 2).err
    assert os.environ["LOCAL_WORLD_SIZE"] == "1"
