"""What a user gets from installing and importing."""

import json
import shutil
import subprocess
import sys

import pytest
from support import FIXTURES, ROOT, run_python, streaming

import feedline as fl


def test_importing_brings_in_no_framework():
    code = "import json, sys, feedline; print(json.dumps(list(sys.modules)))"
    assert not {"torch", "jax", "pyarrow", "PIL", "yaml"} & set(run_python(code))


def test_errors_share_one_base():
    assert all(issubclass(error, fl.FeedlineError) for error in (fl.DataError, fl.StateError, fl.ConfigError))
    assert issubclass(fl.ConfigError, ValueError)


def test_the_example_corpus_is_what_streaming_would_write(tmp_path):
    from make_corpus import LENGTH, make_corpus

    make_corpus(tmp_path / "ours", 30)
    columns = {"id": "int", "input_ids": f"ndarray:uint16:{LENGTH}"}
    with streaming().MDSWriter(out=str(tmp_path / "theirs"), columns=columns, size_limit=None) as writer:
        for row in fl.open(tmp_path / "ours"):
            writer.write(row)
    ours, theirs = (
        (json.loads((folder / "index.json").read_text()), (folder / "shard.00000.mds").read_bytes())
        for folder in (tmp_path / "ours", tmp_path / "theirs")
    )
    assert ours == theirs


@pytest.mark.parametrize("route", ["wheel", "git", "no compiler"])
def test_installed_outside_the_checkout(tmp_path, monkeypatch, route):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True).stdout

    monkeypatch.delenv("PYTHONPATH", raising=False)
    checkout = tmp_path / "checkout"
    shutil.copytree(ROOT / "src", checkout / "src", ignore=shutil.ignore_patterns("*.so", "*.egg-info", "__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, checkout)
    pip = sys.executable, "-m", "pip", "--quiet"
    if route == "git":
        git = "git", "-C", checkout, "-c", "user.name=test", "-c", "user.email=test@example.invalid"
        for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Test"]):
            run(*git, *command)
        package = f"git+file://{checkout}"
    else:
        if route == "no compiler":
            monkeypatch.setenv("CC", "false")
        run(*pip, "wheel", "--no-deps", checkout)
        (package,) = tmp_path.glob("feedline-*-abi3-*.whl")
    run(sys.executable, "-m", "venv", "--without-pip", "venv")
    run(*pip, "--python", "venv/bin/python", "install", "--no-compile", package)
    shutil.rmtree(checkout)
    code = """if True:
        import json, pathlib, sys, feedline as fl
        folders = [f"{sys.argv[1]}/{codec}" for codec in ("none", "br", "bz2", "gz", "snappy", "zstd")]
        rows = sum(len(batch["id"]) for batch in fl.Loader(fl.open(folders).shuffle().pad(), 4))
        typed = pathlib.Path(fl.__file__).with_name("py.typed").exists()
        print(json.dumps([rows, fl.native.is_compiled(), typed, fl.__file__.startswith(sys.prefix)]))
    """
    found = json.loads(run("venv/bin/python", "-c", code, FIXTURES / "mds_compression/data"))
    assert found == [6 * 14, route != "no compiler", True, True]
