"""A state knows its data beyond the few rows that it reads."""

import gzip
import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import write_shards

import feedline as fl

FILES, ROWS = 20, 10


def mds(folder, parts):
    rows = [[{"id": i} for i in part] for part in parts]
    return write_shards(folder, rows, {"id": "int"}, hashes=["xxh64"])


def one_file_each(suffix, write):
    def write_all(folder, parts):
        folder.mkdir()
        for number, part in enumerate(parts):
            write(folder / f"{number:02}{suffix}", part)
        return folder

    return write_all


def write_arrow(path, ids):
    with pa.ipc.new_stream(path, pa.schema({"id": pa.int64()})) as writer:
        writer.write_table(pa.table({"id": ids}))


def lines(line, header=""):
    return lambda path, ids: path.write_text(header + "".join(line % i for i in ids))


WRITERS = {
    "mds": mds,
    "arrow": one_file_each(".arrow", write_arrow),
    "parquet": one_file_each(".parquet", lambda path, ids: pq.write_table(pa.table({"id": ids}), path)),
    "tokens": one_file_each(".npy", lambda path, ids: np.save(path, np.array(ids, np.uint16)[:, None])),
    "jsonl": one_file_each(".jsonl", lines('{"id": %d}\n')),
    "csv": one_file_each(".csv", lines("%d,x\n", "id,text\n")),
    "text": one_file_each(".txt", lines("line %d\n")),
}


def parts():
    return np.arange(100, 100 + FILES * ROWS).reshape(FILES, ROWS).tolist()


def swap_two_files(parts):
    parts[1], parts[4] = parts[4], parts[1]


def change_one_row(parts):
    parts[4][6] = 999


def state_of(ds):
    return fl.Loader(ds, 4).state_dict()


@pytest.mark.parametrize("change", [swap_two_files, change_one_row])
@pytest.mark.parametrize("format", WRITERS)
def test_a_change_in_the_middle_is_refused_and_a_copy_is_not(tmp_path, format, change):
    change(changed := parts())
    state = state_of(fl.open(original := WRITERS[format](tmp_path / "a", parts())))
    assert state_of(fl.open(shutil.copytree(original, tmp_path / "copy"))) == state
    with pytest.raises(fl.StateError, match="other rows"):
        fl.Loader(fl.open(WRITERS[format](tmp_path / "b", changed)), 4).load_state_dict(state)


@pytest.mark.parametrize("column", [np.array, list, lambda ids: [np.array([i]) for i in ids]])
def test_every_row_in_memory_counts(column):
    ids = list(range(1000))
    state = state_of(fl.from_arrays({"id": column(ids)}))
    assert state_of(fl.from_arrays({"id": column(ids)})) == state
    ids[123] = 0
    with pytest.raises(fl.StateError, match="other rows"):
        fl.Loader(fl.from_arrays({"id": column(ids)}), 4).load_state_dict(state)


def test_a_compressed_or_transcoded_file_has_the_same_state(tmp_path):
    text = "".join(f"é {i}\n" for i in range(5000))
    (tmp_path / "a.txt").write_bytes(text.encode())
    (tmp_path / "b.txt.gz").write_bytes(gzip.compress(text.encode()))
    (tmp_path / "c.txt").write_bytes(text.encode("utf-16"))
    assert len({json.dumps(state_of(fl.open(path))) for path in tmp_path.glob("*.txt*")}) == 1


def test_an_mds_index_may_be_merged_or_laid_out_anew(tmp_path):
    state = state_of(fl.open(folder := mds(tmp_path / "a", parts()[:2])))
    assert state_of(fl.open([folder / "p0", folder / "p1"])) == state
    (folder / "index.json").write_text(json.dumps(json.loads((folder / "index.json").read_text()), indent=2))
    assert state_of(fl.open(folder)) == state


def test_a_remix_refuses_a_source_that_changed_in_the_middle(tmp_path):
    def mixture(name, parts, weights):
        return fl.mix({"a": fl.open(WRITERS["jsonl"](tmp_path / name, parts)), "b": fl.range(50)}, weights)

    change_one_row(changed := parts())
    state = state_of(mixture("before", parts(), [1, 1]))
    with pytest.raises(fl.StateError, match="Source 'a' is not the one"):
        fl.Loader(mixture("after", changed, [1, 2]), 4).load_state_dict(state, remix=True)
