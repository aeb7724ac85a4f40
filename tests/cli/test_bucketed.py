import numpy as np

import feedline as fl


def test_a_config_buckets_and_the_commands_follow_it(cli, config, corpus, tmp_path):
    steps = [{"bucket": {"by": "input_ids", "budget": 80}}, "shuffle", "with_source_ids", "pad"]
    path, ds = config({"path": corpus, "steps": steps}), fl.open(corpus).bucket("input_ids", budget=80).shuffle()
    assert next(iter(fl.from_config(path, batch_size=1)))["id"].tolist() == ds[0]["id"].tolist()
    shown = cli.json("show", path, "--step", 3, "--batch-size", 1, "--world-size", 1)["rows"]
    assert [row["values"]["id"] for row in shown] == ds[3]["id"].tolist()
    assert [row["origins"][0]["row_in_source"] for row in shown] == ds[3]["id"].tolist()
    summary = cli.json("inspect", path, "--rows", 2)
    assert [row["id"] for row in summary["first_rows"]] == ds[0]["id"][:2].tolist()
    assert summary["pipeline"][0].endswith(": 100 batches")
    rates = cli.json("bench", path, "--seconds", 0.02)
    assert np.isclose(rates["rows_per_second"], 10 * rates["batches_per_second"])
    assert "100 steps" in cli.text("plan", path, "--batch-size", 1)
    assert cli.json("order", path, "--out", tmp_path / "order.npy")["ids"] == 100
    assert "whole batch" in cli.refusal("convert", path, "--out", tmp_path / "out")
