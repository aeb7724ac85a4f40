"""A state saved over each format resumes on the same rows. Add cases, but never change one.

This pins what the golden vectors of the order cannot: each format's fingerprint.
"""

import json
from pathlib import Path

import numpy as np
import pytest
from support import FIXTURES

import feedline as fl

SAVED = Path(__file__).with_name("saved_states.json")
TOKENS = (np.arange(200) * 7 % 23).astype("<u2")
FILES = {
    "rows.jsonl": "".join(f'{{"id": {i}, "text": "é{i}", "input_ids": {[i + 1] * (i % 5 + 1)}}}\n' for i in range(30)),
    "rows.csv": "id,score,text\n" + "".join(f'{i},{i / 4},"a, {i}"\n' for i in range(30)),
    "rows.txt": "".join(f"line {i}\n" for i in range(30)),
}
CASES = {
    "mds": lambda _: fl.open(FIXTURES / "mds_encodings/data"),
    "mds, compressed": lambda _: fl.open(FIXTURES / "mds_compression/data/zstd"),
    "mds, merged": lambda _: fl.open(FIXTURES / "mds_merged_splits/data", split="train"),
    "mds, text shards": lambda _: fl.open(FIXTURES / "mds_text_shards/data/csv"),
    "arrow": lambda _: fl.open(FIXTURES / "hf_dataset/data/three_shards"),
    "arrow, with images": lambda _: fl.open(FIXTURES / "hf_dataset_dict/data", split="train"),
    "parquet": lambda _: fl.open(FIXTURES / "parquet_row_groups/data"),
    "lance": lambda _: fl.open(FIXTURES / "lance_versions/data.lance"),
    "array_record": lambda _: fl.open(FIXTURES / "array_record/data/group1.array_record"),
    "megatron": lambda _: fl.open(FIXTURES / "megatron/data/u16_text_document"),
    "token windows": lambda folder: fl.open(folder / "tokens.bin", dtype="uint16", seq_len=8),
    "token documents": lambda folder: fl.open(folder / "tokens.bin", dtype="uint16", eos_id=0),
    "jsonl": lambda folder: fl.open(folder / "rows.jsonl"),
    "csv": lambda folder: fl.open(folder / "rows.csv"),
    "lines": lambda folder: fl.open(folder / "rows.txt"),
    "arrays": lambda _: fl.from_arrays({"input_ids": TOKENS.reshape(25, 8), "text": list(map(str, range(25)))}),
    "filtered and padded": lambda folder: fl.open(folder / "rows.jsonl").filter(lambda b: b["id"] > 3, ["id"]).pad(8),
    "packed": lambda folder: fl.open(folder / "rows.jsonl", columns=["input_ids"]).pack(8),
}


def loader_for(name, folder):
    TOKENS.tofile(folder / "tokens.bin")
    for file, text in FILES.items():
        (folder / file).write_bytes(text.encode())
    return fl.Loader(CASES[name](folder).shuffle(seed=1, window=2), 4, last="drop")


def next_rows(loader):
    return [row.row_in_source for step in range(4) for row in loader.rows_at(loader.step + step)]


@pytest.mark.filterwarnings("ignore:With window=2")
@pytest.mark.parametrize("name", CASES)
def test_an_old_state_resumes(name, tmp_path):
    saved, loader = json.loads(SAVED.read_text())[name], loader_for(name, tmp_path)
    loader.load_state_dict(saved["state"])
    assert loader.step == 3 and next_rows(loader) == saved["next"]
