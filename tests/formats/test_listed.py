"""`fl.open` and `filter` count nothing until row numbers are needed, and then give what they would have at once."""

import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from formats.writers import FORMATS, parts_of
from support import ids, order

import feedline as fl
from feedline.formats import listed

LISTED = ["arrow_stream", "hf", "parquet", "array_record", "megatron", "npy", "jsonl", "jsonl_zst", "csv", "lines"]

threshold = 0  # a global that a filter refers to


def write(folder, **files):
    for name, rows in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


@pytest.mark.parametrize("name", LISTED)
def test_only_the_first_file_is_read_until_rows_are_counted(tmp_path, bucket, name):
    format = FORMATS[name]
    format.write(tmp_path, parts_of([300, 4, 5]))
    stored = fl.open(bucket.upload(tmp_path), storage_options=bucket.options, **dict(format.options))
    column = format.columns[0]
    ds = fl.concat([stored, stored]).filter(lambda batch: np.ones(len(batch[column]), bool)).map(dict)
    assert ds.columns == list(format.columns)
    assert "3 files: rows not counted yet" in repr(pickle.loads(pickle.dumps(ds)))
    names = {request.name for request in bucket.proxy.requests}
    assert not [each for each in names if each.startswith(("part-1", "part-2", "data-00001", "data-00002"))]
    assert len(ds) == 618 and "not counted" not in repr(ds)


@pytest.mark.parametrize("name", ["arrow_file", "parquet", "array_record", "megatron", "jsonl_gz"])
def test_a_damaged_first_file_shows_at_once(tmp_path, name):
    FORMATS[name].write(tmp_path, parts_of([5, 5]))
    path = max(tmp_path.glob("part-0*"))
    path.write_bytes(path.read_bytes()[:40])
    with pytest.raises(fl.DataError, match="part-0"):
        fl.open(tmp_path)


def test_a_key_of_later_files_is_never_lost(tmp_path):
    write(tmp_path, a=[{"id": 0}], b=[{"id": 1, "late": [2]}])
    expected = [{"id": 0, "late": None}, {"id": 1, "late": [2]}]
    pipelines = [
        lambda ds: ds,
        lambda ds: ds.map(dict),
        lambda ds: ds.filter(lambda batch: np.full(len(batch["id"]), "late" in batch)),
        lambda ds: ds.filter(lambda batch: np.ones(len(batch["late"]), bool), ["late"]),
        lambda ds: fl.concat([ds.map(dict)]),
        lambda ds: fl.mix([ds.map(dict)]),
        lambda ds: fl.concat([ds, fl.open(tmp_path / "b.jsonl")]).select(slice(2)),
    ]
    for pipeline in pipelines:
        ds = pipeline(fl.open(tmp_path))
        assert "id" in ds.columns and list(ds) == expected and ds.columns == ["id", "late"]


def test_a_missing_column_starts_no_pass_over_much_data(tmp_path, monkeypatch):
    monkeypatch.setattr(listed, "_FEW_FILES", 1)
    write(tmp_path, a=[{"id": 0}], b=[{"id": 1, "late": 2}])
    with pytest.raises(fl.ConfigError, match=r"no column 'late'.*Only the first rows.*len\(ds\)"):
        fl.open(tmp_path, columns=["late"])
    ds = fl.open(tmp_path)
    with pytest.raises(fl.ConfigError, match="no column 'late'.*Only the first rows"):
        ds.filter(bool, ["late"])
    assert len(ds) == 2 and order(ds.filter(lambda batch: np.array(batch["late"]) == 2, ["late"])) == [1]


def test_a_map_may_fail_on_the_rows_that_a_filter_drops(tmp_path):
    ds = fl.open(write(tmp_path, a=[{"id": 0}] * 3, b=[{"id": 2}])).filter(lambda batch: batch["id"] > 0)
    assert ds.map(lambda row: {"inverse": 1 / row["id"]}).columns == ["inverse"]


def test_a_filter_scans_once_whoever_asks():
    seen = []
    ds = fl.range(50).filter(lambda batch: seen.append(len(batch["id"])) or batch["id"] % 2 == 0)
    assert not seen
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(len, [ds] * 4)) == {25}
    assert len(pickle.loads(pickle.dumps(ds))) == 25 and seen == [50]


def test_workers_are_given_a_filters_result(tmp_path):
    def keep(batch):
        with open(tmp_path / "log", "a") as log:
            log.write("scanned\n")
        return batch["id"] < 4

    assert ids(fl.Loader(fl.range(9).filter(keep), 2, workers=1)) == [[0, 1], [2, 3]]
    assert (tmp_path / "log").read_text() == "scanned\n"


def above_threshold(values):
    return values > threshold


def test_a_filter_sees_its_variables_as_they_were_when_it_was_made():
    global threshold
    ds, options = fl.range(4), {}
    by_closure = [ds.filter(lambda batch: batch["id"] == wanted) for wanted in range(3)]  # noqa: B023
    by_global, by_dict = [], []
    for threshold in range(3):
        options["id"] = threshold
        by_global.append(ds.filter(lambda batch: above_threshold(batch["id"])))
        by_dict.append(ds.filter(lambda batch: batch["id"] == options["id"]))
    assert list(map(order, by_closure)) == list(map(order, by_dict)) == [[0], [1], [2]]
    assert list(map(order, by_global)) == [[1, 2, 3], [2, 3], [3]]


def test_a_filter_may_keep_state():
    seen, calls = set(), 0

    def is_new(batch):
        nonlocal calls
        calls += 1
        return np.array([not (value in seen or seen.add(value)) for value in (batch["id"] // 2).tolist()])

    assert (order(fl.range(6).filter(is_new)), seen, calls) == ([0, 2, 4], {0, 1, 2}, 1)


def test_a_state_of_online_packs_tells_the_values_in_folders_names(tmp_path):
    def loader():
        return fl.Loader(fl.open(tmp_path).pack(8, online=True, rows=4, lanes=1), 1)

    for language in ("de", "en"):
        (tmp_path / f"language={language}").mkdir()
        pq.write_table(pa.table({"input_ids": [[1, 2, 3]] * 9}), tmp_path / f"language={language}/a.parquet")
    loader().load_state_dict(state := loader().state_dict())
    (tmp_path / "language=en").rename(tmp_path / "language=fr")
    with pytest.raises(fl.StateError):
        loader().load_state_dict(state)
