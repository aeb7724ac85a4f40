"""`inspect`, `show`, `order` and `bench`."""

import json
import time

import numpy as np
import pytest
from support import FIXTURES, even_corpus, flat, global_steps, ids, order, ranks, tokens_of

import feedline as fl
from feedline.dataset.pad import Padded
from feedline.dataset.stored import Stored
from feedline.formats.mds.source import JointShards


def mixed(corpus):
    parts = {"b": {"path": corpus, "steps": [{"shuffle": {"window": 8}}]}, "a": {"range": 300, "steps": ["shuffle"]}}
    parts["b"]["columns"] = ["id"]
    return {"mix": parts, "weights": {"a": 1, "b": 1}}


def test_inspect(cli, corpus):
    report = cli.json("inspect", corpus, "-n", 2)
    (source,) = report["sources"]
    assert (source["format"], source["rows"], source["blocks"]) == ("mds", 1000, 40)
    assert report["first_rows"] == [{"id": i, "input_ids": tokens_of(i).tolist()} for i in range(2)]
    assert "1,000 rows in 40 blocks" in cli.text("inspect", corpus)


def test_inspect_lists_splits(cli):
    folder = FIXTURES / "mds_merged_splits/data"
    splits = cli.json("inspect", folder)["splits"]
    assert {name: split["rows"] for name, split in splits.items()} == {
        name: len(fl.open(folder, split=name)) for name in ("train", "val")
    }
    assert "Split train" in cli.text("inspect", folder)
    assert "split= is --split" in cli.refusal("prepare", folder, code=1)


def test_options_reach_the_format(cli):
    folder = FIXTURES / "mds_legacy_tokens/data"
    (row,) = cli.json("inspect", folder, "-n", 1, "-o", 'dtypes={"tokens": "int64"}')["first_rows"]
    assert row["tokens"] == fl.open(folder, dtypes={"tokens": "int64"})[0]["tokens"].tolist()
    assert "holds pickles" in cli.refusal("inspect", FIXTURES / "mds_pickle/data")
    assert cli.json("inspect", FIXTURES / "mds_pickle/data", "--allow-pickle")["first_rows"]
    assert " image, " in cli.text("inspect", FIXTURES / "mds_encodings/data")


def test_show_gives_what_each_rank_got(cli, corpus):
    loaders = ranks(fl.open(corpus).shuffle(3, 16), 4, 6)
    expected = global_steps(loaders, 45)[44]
    args = "show", corpus, "--seed", 3, "--window", 16, "--batch-size", 6, "--world-size", 4, "--step", 44
    report = cli.json(*args)
    assert (report["epoch"], [row["values"]["id"] for row in report["rows"]]) == (1, expected)
    for row in report["rows"]:
        (origin,), (shard, number) = row["origins"], divmod(row["values"]["id"], 25)
        assert (origin["file"], origin["row"]) == (f"{corpus}/shard.{shard:05}.mds", number)
    assert [row["values"]["id"] for row in cli.json(*args, "--rank", 2)["rows"]] == expected[12:18]
    assert f"rank 3: {origin['file']}, row {number}\n" in cli.text(*args)


def test_show_follows_a_states_skips_and_sizes(cli, corpus, config, tmp_path):
    path = config(mixed(corpus), loader={"global_batch_size": 16})
    loader = fl.from_config(path, global_batch_size=32, batch_size=8)
    loader.seek(5)
    loader.skip(7)
    next(iter(loader))
    (tmp_path / "state.json").write_bytes(loader.get_state())
    for step, args in ((5, ()), (9, ("--step", 9)), (4, ("--step", 4))):
        report = cli.json("show", path, "--state", tmp_path / "state.json", *args)
        assert [row["origins"] for row in report["rows"]] == [[origin._asdict()] for origin in loader.rows_at(step)]
    assert "other data" in cli.refusal("show", corpus, "--state", tmp_path / "state.json")


def test_show_marks_an_eval_loaders_filler(cli, config):
    rows = cli.json("show", config({"range": 6}, loader={"eval": True, "batch_size": 4}), "--step", 1)["rows"]
    assert [(row["values"]["id"], row["filler"]) for row in rows] == [(4, False), (5, False), (4, True), (5, True)]


def test_order_is_the_epochs(cli, corpus, tmp_path):
    cli.text("order", corpus, "--seed", 2, "--epoch", 3, "--out", tmp_path / "ids.npy")
    assert np.load(tmp_path / "ids.npy").tolist() == order(fl.open(corpus).shuffle(2), 3)


@pytest.mark.parametrize("last", ["short", "drop", "pad"])
def test_order_replays_a_mixture_rank_by_rank(cli, corpus, config, tmp_path, tune, last):
    tune(ids_at_once=37)
    sizes = {"global_batch_size": [[0, 12], [100, 28]], "last": last}
    path = config(mixed(corpus), loader=sizes)
    report = cli.json("order", path, "--out", tmp_path / "ids.npy")
    assert [(source["name"], source["first_id"]) for source in report["sources"]] == [("a", 0), ("b", 300)]
    replay = fl.concat([fl.range(300), fl.open(corpus, columns=["id"])]).sample(fl.samplers.Ids(tmp_path / "ids.npy"))
    assert len(replay) == 1300
    for rank, loader in enumerate(ranks(replay, 2, **sizes)):
        assert ids(loader) == ids(fl.from_config(path, rank=rank, world_size=2))


def test_order_replaces_nothing_unasked(cli, corpus, config, tmp_path):
    (out := tmp_path / "ids.npy").write_text("precious")
    assert "--force" in cli.refusal("order", corpus, "--out", out)
    assert "the disk has" in cli.refusal("order", config({"range": 2**58}), "--out", out, "--force")
    assert out.read_text() == "precious"
    assert "not a regular file" in cli.refusal("order", corpus, "--out", tmp_path, "--force")
    cli.text("order", corpus, "--out", out, "--force")
    assert np.load(out).tolist() == flat([range(1000)])


@pytest.mark.parametrize(("slow", "expected"), [(Stored, "reading mds"), (Padded, "pad(")])
def test_bench_finds_the_slow_stage(cli, corpus, config, monkeypatch, slow, expected):
    def read(self, request, real=slow.read):
        time.sleep(0.3)
        return real(self, request)

    monkeypatch.setattr(slow, "read", read)
    report = cli.json("bench", config({"path": corpus, "steps": ["shuffle", {"pad": 8}]}), "--seconds", 0.1)
    assert report["stages"][0]["stage"].startswith(expected)
    assert report["rows_per_second"] == pytest.approx(64 * report["batches_per_second"], rel=0.1)
    assert sum(stage["share"] for stage in report["stages"]) == pytest.approx(1)


def test_bench_does_not_blame_a_mixture_for_the_sources_that_it_reads_as_one(cli, corpus, config, monkeypatch):
    def read(self, *arguments, real=JointShards.read):
        time.sleep(0.3)
        return real(self, *arguments)

    monkeypatch.setattr(JointShards, "read", read)
    report = cli.json("bench", config({"mix": {"a": corpus, "b": corpus}}), "--seconds", 0.1)
    assert report["stages"][0]["stage"] == "reading 2 sources as one"


def test_bench_takes_a_path_whose_first_rows_have_one_length(cli, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"input_ids": [1, 2]}\n' * 100 + '{"input_ids": [1]}\n')
    stages = [each["stage"] for each in cli.json("bench", tmp_path, "--seconds", 0.2)["stages"]]
    assert {stage.split()[0] for stage in stages} == {"ragged()", "reading", "forming"}


@pytest.mark.parametrize("weights", [{"a": 1, "b": 1}, {"a": 1, "b": 4}])
@pytest.mark.parametrize("size", [16, 24])
def test_show_after_a_resume_with_new_sizes_or_weights(cli, corpus, config, tmp_path, weights, size):
    before = fl.from_config(config(mixed(corpus)), global_batch_size=16)
    before.seek(5)
    (state := tmp_path / "state.json").write_bytes(before.get_state())
    path = config({**mixed(corpus), "weights": weights}, loader={"global_batch_size": size})
    after = fl.from_config(path)
    after.set_state(before.get_state(), remix=True)
    expected, args = after.batch_at(9)["id"].tolist(), ("show", path, "--step", 9, "--state", state)
    assert [row["values"]["id"] for row in cli.json(*args, "--resumed")["rows"]] == expected
    assert ("pass --resumed" in cli(*args).err) == (size != 16 or weights["b"] != 1)
    state.write_bytes(after.get_state())
    assert [row["values"]["id"] for row in cli.json(*args)["rows"]] == expected
    assert cli(*args).err == ""


def test_show_pads_and_masks_as_each_rank_did(cli, config, tmp_path):
    (tmp_path / "a.jsonl").write_text("".join(f'{{"input_ids": {list(range(5, 6 + n))}}}\n' for n in range(40)))
    masking = {"MaskedLM": {"mask_id": 1, "vocab_size": 99, "special_ids": [0]}, "seed": 0}
    steps = ["shuffle", "pad", {"map_batches": masking}]
    path = config({"path": "a.jsonl", "steps": steps}, loader={"batch_size": 4})
    loaders = [fl.from_config(path, rank=rank, world_size=2) for rank in range(2)]
    (tmp_path / "state.json").write_bytes(loaders[0].get_state())
    rows = cli.json("show", path, "--state", tmp_path / "state.json", "--step", 7)["rows"]
    assert [row["values"]["labels"] for row in rows] == flat(each.batch_at(7)["labels"].tolist() for each in loaders)
    assert "pass --world-size" in cli("show", path, "--step", 7).err
    assert cli("show", path, "--step", 7, "--world-size", 1).err == ""


@pytest.mark.parametrize(
    ("steps", "remedy"),
    [(["pad"], "mask"), ([{"pack": 4}], "skip"), ([{"pack": {"length": 4, "online": True, "rows": 8}}], "skip")],
)
def test_a_bad_row_is_told_with_the_one_remedy_that_works(cli, config, tmp_path, steps, remedy):
    (tmp_path / "a.jsonl").write_text('{"input_ids": [1, 2]}\n{"input_ids": [1,\n' + '{"input_ids": [3]}\n' * 30)
    message = cli.refusal("bench", config({"path": "a.jsonl", "steps": steps}, loader={"batch_size": 2}), code=1)
    assert "line 2" in message and message.count("on_error=") == 1 and f"on_error='{remedy}'" in message


def test_a_bad_row_is_told_whole_once_and_as_text(cli, config, tmp_path):
    (tmp_path / "a\x1b[2J.jsonl").write_text('{"id": 0}\n{"id": oops\n' + '{"id": 2}\n' * 30)
    path = config("a\x1b[2J.jsonl", loader={"on_error": "mask", "max_bad_rows": 1.0})
    printed = cli.text("inspect", path)
    assert "Mend the line" in printed and "row 2" in printed
    result = cli("bench", path, "--seconds", 0.05)
    assert result.err.count("feedline: warning: Masked a bad row") == 1 and "\x1b" not in result.err


def test_show_writes_origins_that_exclude_knows_again_in_a_copy_and_not_in_other_data(cli, config, tmp_path):
    web, code = even_corpus(tmp_path / "web", 2, 10), even_corpus(tmp_path / "code", 2, 10, 500)
    path, out = config({"path": web, "steps": [{"pack": 16}]}, loader={"global_batch_size": 2}), tmp_path / "bad.jsonl"
    (tmp_path / "report.json").write_text(cli.text("show", path, "--step", 1, "--out", out, "--json"))
    assert "Pass --force" in cli.refusal("show", path, "--step", 1, "--out", out)
    listed = [json.loads(line) for line in out.read_text().splitlines()]
    assert [each["text"] for each in listed] == [
        " ".join(map(str, tokens_of(each["row_in_source"]))) for each in listed
    ]
    moved = web.rename(tmp_path / "moved")
    for file in (out, tmp_path / "report.json"):
        valid = fl.open(moved).exclude(file).take(range(20))["_valid"]
        assert np.flatnonzero(~valid).tolist() == sorted(each["row_in_source"] for each in listed)
    with pytest.raises(fl.ConfigError, match="listed in .*bad.jsonl, cannot be excluded: it is from other data"):
        fl.open(code).exclude(out)
    report = cli.json("show", config({"path": moved, "steps": [{"exclude": out}]}), "--step", 0, "--batch-size", 20)
    assert [row["filler"] for row in report["rows"]] == (~valid).tolist()
