"""What all commands share: arguments, exit codes, and output that is only ever text."""

import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from support import FIXTURES, run_python, write_mds

from feedline.cli import COMMANDS

NASTY = "a\x1b[2J\x9b1m\u202e\x07\r\nb"


def start(*args, **options):
    command = [sys.executable, "-m", "feedline", *map(str, args)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options)


@pytest.mark.parametrize("name", COMMANDS)
def test_help(cli, name):
    assert name in cli.text()
    assert "--json" in cli.text(name, "--help")


def test_help_explains_the_report(cli):
    assert "\n- The peak cache is" in cli.text("plan", "--help")


@pytest.mark.parametrize(
    ("args", "code", "expected"),
    [
        ("inspekt", 2, "invalid choice"),
        ("inspect", 2, "required: DATA"),
        ("inspect DATA/absent", 1, "There is nothing at"),
        ("inspect absent.yaml", 2, "cannot be read"),
        ("inspect absent.yaml --split train", 2, "--split is for a dataset's path"),
        ("inspect DATA --columns id,nope", 2, "no column 'nope'"),
        ("inspect DATA -o nope=1", 2, "no option 'nope'"),
        ("inspect DATA -s hunter2", 2, "takes KEY=VALUE"),
        ("show DATA --batch-size 2", 2, "Pass --step"),
        ("show DATA --step 1", 2, "needs a batch size"),
        ("show DATA --step -1 --batch-size 2", 2, "at least 0"),
        ("show DATA --step 1 --batch-size 2 --rank 1", 2, "no rank 1"),
        ("show DATA --state DATA/shard.00000.mds", 2, "is not JSON"),
        ("show DATA --state DATA/index.json", 2, "not a feedline loader state"),
        ("plan DATA --nodes 3 --global-batch-size 8", 2, "does not divide"),
        ("plan DATA --nodes 3 --world-size 4 --batch-size 8", 2, "does not fit 3 nodes"),
        ("plan DATA --batch-size 2 --epoch 1e99", 2, "at most"),
        ("show DATA --step 1 --batch-size 2 --tokenizer ./absent.json", 2, "absent.json"),
        ("prepare DATA --node 2 --nodes 2", 2, "from 0 to N - 1"),
        ("bench DATA --seconds nan", 2, "above 0"),
        ("cache clear --to 1GB", 2, "are for 'feedline cache prune'"),
        ("cache prune --older-than 7", 2, "such as 7d"),
    ],
)
def test_mistakes(cli, corpus, args, code, expected):
    message = cli.refusal(*args.replace("DATA", str(corpus)).split(), code=code)
    assert expected in message
    assert "hunter2" not in message


def test_nothing_in_a_dataset_acts_on_the_terminal(cli, tmp_path):
    folder = write_mds(tmp_path / NASTY, {NASTY: "str"}, [{NASTY: f"{NASTY} [bold]né 東京"}] * 4)
    sized = folder, "--batch-size", 2
    results = [cli("inspect", folder), cli("inspect", folder, "--json"), cli("show", *sized, "--step", 0)]
    results += [cli("plan", *sized), cli("bench", folder, "--seconds", 0.01)]
    (folder / "shard.00000.mds").unlink()
    results += [cli("verify", folder), cli("inspect", folder)]
    assert [result.code for result in results] == [0, 0, 0, 0, 0, 1, 1]
    for result in results:
        lines = (result.out + result.err).split("\n")
        assert all(line.isprintable() and not line.startswith("b/") for line in lines)
    assert r"a\x1b[2J\x9b1m\u202e\x07\r\nb [bold]né 東京" in results[0].out


def test_json_is_strict_and_whole(cli, tmp_path):
    row = {"text": NASTY * 50, "loss": np.float32("nan"), "raw": b"\xff\x00", "array": np.array([1, -np.inf])}
    write_mds(tmp_path, {"text": "str", "loss": "float32", "raw": "bytes", "array": "ndarray"}, [row])
    expected = {"text": NASTY * 50, "loss": "nan", "raw": {"base64": "/wA="}, "array": [1, "-inf"]}
    assert cli.json("inspect", tmp_path)["first_rows"] == [expected]


def test_a_launchers_variables_are_ignored(cli, corpus, monkeypatch):
    monkeypatch.setenv("RANK", "3")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert [row["values"]["id"] for row in cli.json("show", corpus, "--step", 0, "--batch-size", 2)["rows"]] == [0, 1]


def test_a_warning_is_one_line(cli, corpus):
    result = cli("show", corpus, "--window", 2, "--batch-size", 1, "--world-size", 2, "--step", 0)
    assert result.code == 0
    assert result.err.startswith("feedline: warning: With window=2")
    assert result.err.count("\n") == 1


def test_a_closed_pipe(corpus):
    with start("inspect", corpus, "-n", 1000) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait(60)) == (b"", 141)


def test_ctrl_c_leaves_no_file(tmp_path, config):
    path = config({"range": 30_000_000, "steps": ["shuffle"] * 30})
    with start("order", path, "--out", tmp_path / "ids.npy") as process:
        # Python can drop an interrupt that comes during an import, and the last import comes before the first ids.
        while process.poll() is None and not any(part.stat().st_size for part in tmp_path.glob(".*.part")):
            time.sleep(0.01)
        process.send_signal(signal.SIGINT)
        _, err = process.communicate(timeout=60)
    assert process.returncode == 130
    assert b"Traceback" not in err
    assert list(tmp_path.iterdir()) == [path]


def test_it_starts_without_heavy_imports():
    code = """
        import json, sys
        from feedline.cli import main
        assert main(["inspect", sys.argv[1]]) == 0
        print(json.dumps(list(sys.modules)))
    """
    modules = set(run_python(code, FIXTURES / "mds_compression/data/none"))
    assert not {"torch", "jax", "pyarrow", "matplotlib", "tokenizers", "feedline.cli.plan"} & modules


def test_an_empty_path_and_no_ranks_are_refused(cli, config):
    assert "is empty" in cli.refusal("inspect", "")
    path = config({"range": 8}, loader={"global_batch_size": 4, "world_size": 0})
    assert "world_size must be at least 1" in cli.refusal("show", path, "--step", 0)
