"""The commands on a config that packs online."""

import gzip
import json

import pytest

import feedline as fl

PACK = {"length": 16, "online": True, "rows": 64, "lanes": 4, "cache": "counts"}


@pytest.fixture
def web(tmp_path):
    """Document d is all d + 1."""
    (folder := tmp_path / "web").mkdir()
    for file in range(8):
        lines = (json.dumps({"input_ids": [1 + 200 * file + row] * (1 + row % 7)}) + "\n" for row in range(200))
        (folder / f"{file}.jsonl.gz").write_bytes(gzip.compress("".join(lines).encode()))
    return {"path": folder, "steps": [{"pack": PACK}]}


@pytest.fixture(autouse=True)
def nothing_is_counted(request, monkeypatch):
    if "verify" not in request.node.name:
        monkeypatch.setattr("feedline.formats.text.groups.ListedText.open_all", lambda _: pytest.fail("it counted"))


def test_inspect_and_show(cli, config, web):
    path = config(web, loader={"global_batch_size": 8})
    report, batch = cli.json("inspect", path), fl.from_config(path).batch_at(0)
    assert (report["rows"], report["sources"][0]["rows"], report["sources"][0]["files"]) == (64, None, 8)
    assert "in 8 files" in cli.text("inspect", path)
    for row, ids in zip(cli.json("show", path, "--step", 0)["rows"], batch["input_ids"], strict=True):
        shown = {1 + 200 * int(origin["file"][-10]) + origin["row"] for origin in row["origins"]}
        assert shown == set(ids.tolist()) - {0}


@pytest.mark.parametrize("mixes", [False, True])
def test_plan_and_prepare(cli, config, web, corpus, mixes):
    stored = {"path": corpus, "columns": ["input_ids"], "steps": [{"pack": 16}]}
    path = config({"mix": {"web": web, "stored": stored}} if mixes else web, loader={"global_batch_size": 8})
    report = cli.json("plan", path, "--nodes", 2, "--world-size", 2)
    (online,) = report["online"]
    assert [online[key] for key in ("files", "lanes", "lanes_on_a_node", "copies")] == [8, 4, 2, 1]
    assert report.get("blocks") == (40 if mixes else None)
    assert "packed online" in cli.text("plan", path)
    assert "nothing to fetch" in cli.text("prepare", path)


def test_bench(cli, config, web):
    report = cli.json("bench", config(web, loader={"batch_size": 8}), "--seconds", 0.05)
    assert report["rows_per_second"] > 0 and any("pack(" in each["stage"] for each in report["stages"])


def test_verify_reads_the_files(cli, config, web):
    assert cli.json("verify", config(web))["sources"][0]["rows"] == 1600


def test_order_and_convert_refuse(cli, config, web, tmp_path):
    assert "feedline show" in cli.refusal("order", config(web), "--out", tmp_path / "ids.npy")
    assert "tokenized documents" in cli.refusal("convert", config(web), "--out", tmp_path / "out")
    assert not {"ids.npy", "out"} & {path.name for path in tmp_path.iterdir()}
