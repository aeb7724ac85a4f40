"""Every command on every format, and on text that is tokenised and packed."""

import gzip
import json

import numpy as np
import pytest
from support import FIXTURES, copy_fixture, patch_bytes

import feedline as fl
from feedline.dataset.pipeline import sources_of

WORDS = ["[UNK]", "one", "two", "three", "four"]
DATASETS = {
    "hf_dataset/data/three_shards": {},
    "hf_dataset_dict/data": {"split": "train"},
    "parquet_row_groups/data": {},
    "lance_versions/data.lance": {},
    "megatron/data/u16_text_document": {},
    "array_record/data/group1.array_record": {},
    "media/wds-energon": {"split": "train"},
    "media/image-tree": {},
}


@pytest.mark.parametrize("name", DATASETS)
def test_every_command(cli, tmp_path, name):
    data = FIXTURES / name, *(f"--{key}={value}" for key, value in DATASETS[name].items())
    ds = fl.open(FIXTURES / name, **DATASETS[name]).shuffle()
    ordered = *data, "--shuffle", "--batch-size", 2
    assert cli.json("inspect", *data)["rows"] == len(ds)
    assert cli.json("verify", *data)["faults"] == []
    shown = [row["origins"] for row in cli.json("show", *ordered, "--step", 1)["rows"]]
    assert shown == [[origin._asdict()] for origin in fl.Loader(ds, 2).rows_at(1)]
    assert cli.json("order", *ordered, "--out", tmp_path / "ids.npy")["ids"] == len(ds)
    assert cli.json("plan", *ordered)["nodes"][0]["blocks"] == sources_of(ds._stage)[0].layout.blocks
    assert cli.json("prepare", *data)["bytes_fetched"] == 0
    assert cli.json("bench", *data, "--seconds", 0.01)["rows_per_second"] > 0


@pytest.mark.filterwarnings("ignore:.*decoded")
def test_parquet_too_large_for_memory_is_decoded_ahead(cli, bucket, tmp_path, budgets, monkeypatch):
    import pyarrow as pa
    from pyarrow import parquet

    (folder := tmp_path / "data").mkdir()
    parquet.write_table(pa.table({"a": np.arange(80_000) % 1000}), folder / "a.parquet", row_group_size=10_000)
    budgets(memory=200_000)
    url, cache = bucket.upload(folder), tmp_path / "cache"
    data = url, "--shuffle", "--cache", cache, *(f"-s{key}={value}" for key, value in bucket.options.items())
    (node,) = cli.json("plan", *data, "--batch-size", 100)["nodes"]
    assert node["bytes_downloaded"] == pytest.approx((folder / "a.parquet").stat().st_size, rel=0.05)
    assert node["peak_cache"] == pytest.approx(8 * 80_000, rel=0.05)
    assert cli.json("prepare", *data)["blocks_ready"] == 8
    monkeypatch.delattr("feedline.formats.parquet.source.RowGroupReader.decode")
    with fl.Loader(fl.open(url, cache=cache, storage_options=bucket.options).shuffle(), 10_000) as loader:
        assert sum(batch["a"].sum() for batch in loader) == 80 * sum(range(1000))


def test_lance_from_a_store(cli, bucket, tmp_path):
    url = bucket.upload(FIXTURES / "lance_versions/data.lance", "data.lance")
    data = url, "--cache", tmp_path, *(f"-s{key}={value}" for key, value in bucket.options.items())
    assert cli.json("prepare", *data)["bytes_fetched"] > 0
    assert cli.json("prepare", *data)["bytes_fetched"] == 0


def test_verify_finds_each_bad_line(cli, tmp_path):
    lines = [json.dumps({"text": f"line {i}"}) for i in range(5000)]
    lines[1700], lines[4999] = '{"text": ', "nonsense"
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    assert [fault["first_row"] for fault in cli.json("verify", tmp_path, code=1)["faults"]] == [1700, 4999]
    rows = cli.json("show", tmp_path, "--batch-size", 2, "--step", 850)["rows"]
    assert [list(row["values"]) for row in rows] == [["(error)"], ["text"]]


def test_verify_finds_each_file_that_does_not_open(cli, tmp_path):
    for name in "abcd":
        np.save(tmp_path / f"{name}.npy", np.zeros((4, 8), np.uint16))
    for name in "bd":
        patch_bytes(tmp_path / f"{name}.npy", 10, b"????")
    report = cli.json("verify", tmp_path, code=1)
    assert [fault["file"] for fault in report["faults"]] == [f"{tmp_path}/{name}.npy" for name in "bd"]
    assert len(report["sources"]) == 2


def test_a_packed_run(cli, config, tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "words.json"))
    texts = [" ".join([WORDS[1 + i % 4]] * (1 + i % 5)) for i in range(200)]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    steps = [{"tokenize": {"tokenizer": "words.json"}}, {"pack": 8}, "shuffle"]
    path = config({"path": "a.jsonl", "steps": steps}, loader={"batch_size": 4})
    packs = fl.open(tmp_path / "a.jsonl").tokenize(tokenizer).pack(8)

    rows = cli.json("show", path, "--step", 3)["rows"]
    assert max(len(row["origins"]) for row in rows) > 1
    for row in rows:
        assert row["values"]["(decoded)"].startswith(" ".join(texts[origin["row"]] for origin in row["origins"]))
    np.save(tmp_path / "tokens.npy", np.array([[1, 3], [4, 2]], np.uint16))
    named = "show", tmp_path / "tokens.npy", "--batch-size", 1, "--step", 1, "--tokenizer", tmp_path / "words.json"
    assert "(decoded)  four two\n" in cli.text(*named)
    cli.text("order", path, "--out", tmp_path / "ids.npy")
    replay = fl.Loader(packs.sample(fl.samplers.Ids(tmp_path / "ids.npy")), 4)
    assert replay.batch_at(3)["input_ids"].tolist() == [row["values"]["input_ids"] for row in rows]
    (source,) = cli.json("plan", path)["sources"]
    assert (source["rows"], source["passes"]) == (len(packs), 1)
    assert any(each["stage"].startswith("tokenize") for each in cli.json("bench", path, "--seconds", 0.05)["stages"])


@pytest.mark.parametrize("name", ["mds_merged_splits", "hf_dataset_dict"])
def test_verify_takes_in_every_split(cli, tmp_path, name):
    folder = copy_fixture(f"{name}/data", tmp_path)
    assert len(cli.json("verify", folder)["sources"]) == 2
    damaged = [path for path in folder.rglob("*") if path.suffix in (".mds", ".zstd", ".arrow")]
    for path in damaged:
        path.write_bytes(path.read_bytes()[:50])
    assert sorted(fault["file"] for fault in cli.json("verify", folder, code=1)["faults"]) == sorted(map(str, damaged))


@pytest.mark.parametrize("suffix", ["npy", "jsonl", "jsonl.gz", "arrow", "parquet"])
def test_plan_and_prepare_from_a_store(cli, bucket, tmp_path, suffix):
    import pyarrow as pa
    from pyarrow import feather, parquet

    (folder := tmp_path / "data").mkdir()
    for number in range(3):
        path, tokens = folder / f"{number}.{suffix}", np.random.default_rng(number).integers(60_000, size=(2000, 32))
        table, text = pa.table({"a": tokens.tolist()}), "".join(f'{{"a": {row}}}\n' for row in tokens.tolist())
        match suffix:
            case "npy":
                np.save(path, tokens)
            case "arrow":
                feather.write_feather(table, path, compression="uncompressed")
            case "parquet":
                parquet.write_table(table, path)
            case _:
                path.write_bytes(gzip.compress(text.encode()) if suffix.endswith("gz") else text.encode())
    url, cache = bucket.upload(folder), tmp_path / "cache"
    data = url, "--cache", cache, *(f"-s{key}={value}" for key, value in bucket.options.items())
    stored = sum(path.stat().st_size for path in folder.iterdir())
    assert cli.json("plan", *data, "--batch-size", 100)["bytes_downloaded"] == pytest.approx(stored, rel=0.02)
    cli.text("prepare", *data)
    with fl.Loader(fl.open(url, cache=cache, storage_options=bucket.options), 100) as loader:
        bucket.proxy.requests.clear()
        assert len(list(loader)) == 60
    assert not [request for request in bucket.proxy.requests if request.method == "GET"]
    assert cli.json("verify", *data)["faults"] == []
