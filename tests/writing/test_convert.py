import json

import numpy as np
import pytest
from support import order, start_python, token_corpus
from tokenizers import Tokenizer, models, pre_tokenizers

import feedline as fl


@pytest.fixture
def texts(tmp_path):
    """The arguments for some text and its tokenizer."""
    tokenizer = Tokenizer(models.WordLevel({"a": 0, "b": 1, "é": 2}, "a"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(["<|endoftext|>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "a.jsonl").write_text('{"text": "b é a", "n": "007"}\n{"text": "", "n": "1"}\n')
    return tmp_path / "a.jsonl", "--tokenizer", tmp_path / "tokenizer.json"


def test_text_to_mds(texts, out, convert, mosaic_rows):
    printed = convert(*texts, "--eos", "--out", out, "--compression", "zstd:5", "--hashes", "sha1,xxh64")
    assert printed.startswith(f"Wrote 2 rows to {out} as mds: 2 files") and "input_ids  ndarray:uint16" in printed
    rows = [(row["n"], row["input_ids"].tolist()) for row in mosaic_rows(out, "xxh64")]
    assert rows == [("007", [1, 2, 0, 3]), ("1", [3])]


def test_text_to_tokens(texts, out, convert):
    options = "--to tokens --columns text --max-length 2 --truncate --dtype int32 --json"
    report = json.loads(convert(*texts, "--out", out, *options.split()))
    assert (report["rows"], report["encodings"]) == (2, {"input_ids": "int32"})
    assert [row["input_ids"].tolist() for row in fl.open(out / "tokens")] == [[1, 2], []]


def test_a_shuffled_path_and_a_config(tmp_path, convert):
    ds = fl.open(token_corpus(tmp_path / "web", [30, 30]))
    convert(tmp_path / "web", "--seed", 4, "--encoding", "id=uint8", "--out", tmp_path / "a")
    assert order(fl.open(tmp_path / "a")) == order(ds.shuffle(4)) and fl.open(tmp_path / "a")[0]["id"].dtype == np.uint8
    (tmp_path / "c.yaml").write_text(json.dumps({"dataset": {"path": str(tmp_path / "web"), "columns": ["id"]}}))
    convert(tmp_path / "c.yaml", "--out", tmp_path / "a", "--overwrite")
    assert list(fl.open(tmp_path / "a")) == [{"id": number} for number in range(60)]


def test_refusals_name_the_flags(texts, tmp_path, out, convert):
    convert(texts[0], "--out", out)
    assert "pass --overwrite," in convert(texts[0], "--out", out, code=2)
    assert "--eos needs --tokenizer" in convert(texts[0], "--eos", "--out", out, code=2)
    assert "local folder" in convert(texts[0], "--out", "s3://bucket/web", code=2)
    assert "is being read" in convert(out, "--out", out / "inner", code=2)
    assert "Tokenize the text first" in convert(texts[0], "--to", "tokens", "--out", tmp_path / "t", code=2)
    (tmp_path / "bad.jsonl").write_text('{"text": "a"}\n{"text": null}\n')
    assert "row 1 of" in convert(tmp_path / "bad.jsonl", *texts[1:], "--out", tmp_path / "t", code=1)


def test_a_long_run_shows_its_progress_on_stderr(out):
    code = """
        import sys, time, feedline as fl
        sys.stderr.isatty = lambda: True
        fl.write(fl.range(2000).map(lambda row: time.sleep(2.5 * (row["id"] == 700)) or row), sys.argv[1])
    """
    with start_python(code, out) as process:
        printed, bar = process.communicate(timeout=120)
    assert printed == "" and "Writing:   0%" in bar and "Writing: 100%" in bar


def test_a_configs_source_is_not_written_into(texts, tmp_path, convert):
    (tmp_path / "c.yaml").write_text("dataset: {concat: [.]}")
    assert "is being read" in convert(tmp_path / "c.yaml", "--out", tmp_path / "inner", code=2)
    assert not (tmp_path / "inner").exists()


def test_a_config_that_lists_numbers_as_paths_is_refused(tmp_path, out, convert):
    (tmp_path / "c.yaml").write_text("dataset: {path: [2023, 2024]}")
    assert "fl.open takes a path" in convert(tmp_path / "c.yaml", "--out", out, code=2)
