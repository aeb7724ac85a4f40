"""Delta tables, as deltalake writes them."""

import datetime
import json
import multiprocessing
import sys

import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake
from support import ids, order, through_json

import feedline as fl


def rows(start, stop):
    return pa.table({"id": range(start, stop), "lang": ["de", "en"] * ((stop - start) // 2)})


def table_with_deletion(folder, start=0, **options):
    """Version 0 has ten ids, and version 1 the last six of them."""
    write_deltalake(folder, rows(start, start + 10), **options)
    DeltaTable(folder).delete(f"id < {start + 4}")
    return folder


def commit(folder, *actions):
    version = DeltaTable(folder).version() + 1
    (folder / f"_delta_log/{version:020}.json").write_text("\n".join(map(json.dumps, actions)))


def first_action(folder, kind):
    lines = (folder / f"_delta_log/{0:020}.json").read_text().splitlines()
    return next(action[kind] for action in map(json.loads, lines) if kind in action)


def protocol(*features):
    versions = {"minReaderVersion": 3, "minWriterVersion": 7}
    return {"protocol": {**versions, "readerFeatures": features, "writerFeatures": features}}


@pytest.fixture(params=["disk", "bucket"])
def opened(request, tmp_path):
    def open_paths(*paths, **options):
        root = tmp_path
        if request.param == "bucket":
            bucket = request.getfixturevalue("bucket")
            root, options["storage_options"] = bucket.upload(tmp_path), bucket.options
        return fl.open([f"{root}/{path}" for path in paths], **options)

    return open_paths


def test_only_live_rows_are_read(tmp_path, opened):
    table_with_deletion(tmp_path / "t")
    assert order(opened("t")) == order(opened("")) == order(opened("t", format="parquet")) == [4, 5, 6, 7, 8, 9]
    assert order(opened("t", version=0)) == list(range(10))
    with pytest.raises(fl.DataError, match="version 7"):
        opened("t", version=7)


def test_splits_lists_and_partitions(tmp_path, opened):
    table_with_deletion(tmp_path / "train", partition_by=["lang"])
    table_with_deletion(tmp_path / "test", 10, partition_by=["lang"])
    assert order(opened("", split="test")) == [14, 16, 18, 15, 17, 19]
    assert order(opened("train/lang=en")) == order(opened("train", split="en")) == [5, 7, 9]
    assert sorted(order(opened("train", "test", version=[1, 0]))) == list(range(4, 20))
    with pytest.raises(fl.FeedlineError, match="holds the splits"):
        opened("")
    with pytest.raises(fl.ConfigError, match="named twice"):
        opened("train", "train/lang=en")


def test_a_table_is_not_read_as_plain_files(tmp_path, opened):
    table_with_deletion(tmp_path / "t")
    table_with_deletion(tmp_path / "parts", partition_by=["lang"])
    write_deltalake(tmp_path / "new", rows(0, 2))
    (tmp_path / "plain").mkdir()
    (tmp_path / "plain/a.parquet").write_bytes(next((tmp_path / "new").glob("*.parquet")).read_bytes())
    for paths in (["t", "plain"], ["plain", "t"], [""]):
        with pytest.raises(fl.ConfigError, match="Delta table.*fl.concat"):
            opened(*paths)
    for pattern in ("t/*.parquet", "parts/**/*.parquet"):
        with pytest.raises(fl.DataError, match="no longer part of the Delta table"):
            opened(pattern)
    assert order(opened("new/*.parquet")) == [0, 1]


def test_partition_values_and_later_columns_come_from_the_log(tmp_path, opened):
    day = datetime.date(2024, 2, 29)
    first = pa.table(
        {"id": [0, 1], "key": ["a b/%20é", None], "code": ["7", "8"], "day": [day] * 2, "_ok": [True, False]}
    )
    first = first.append_column("small", pa.array([1, 2], pa.int16())).append_column("meta", pa.array([{"a": 1}] * 2))
    keys = ["key", "code", "day", "_ok", "small"]
    write_deltalake(tmp_path / "t", first, partition_by=keys)
    later = first.slice(0, 1).set_column(0, "id", [[2]]).set_column(6, "meta", [[{"a": 2, "b": "x"}]])
    write_deltalake(tmp_path / "t", later.append_column("text", [["new"]]), mode="append", schema_mode="merge")
    DeltaTable(tmp_path / "t").create_checkpoint()
    expected = [{**row, "meta": {"a": 1, "b": None}, "text": None} for row in first.to_pylist()]
    assert sorted(opened("t"), key=lambda row: row["id"]) == [*expected, {**later.to_pylist()[0], "text": "new"}]
    assert sorted(str(row["text"]) for row in opened("t", columns=["text"])) == ["None", "None", "new"]


def test_a_state_resumes_on_its_version(tmp_path):
    write_deltalake(tmp_path, rows(0, 20))
    loader = fl.Loader(fl.open(tmp_path).shuffle(), 4)
    batches = iter(loader)
    next(batches)
    state, rest = through_json(loader.state_dict()), ids(batches)
    write_deltalake(tmp_path, rows(20, 30), mode="overwrite")
    (resumed := fl.Loader(fl.open(tmp_path).shuffle(), 4)).load_state_dict(state)
    assert ids(resumed) == rest
    DeltaTable(tmp_path).vacuum(0, dry_run=False, enforce_retention_duration=False)
    with pytest.raises(fl.StateError, match="version 0 is gone"):
        fl.Loader(fl.open(tmp_path).shuffle(), 4).load_state_dict(state)


def test_a_state_from_the_plain_files_fits_the_table(tmp_path):
    for start in (0, 10):
        write_deltalake(tmp_path, rows(start, start + 10), mode="append")
    (plain := fl.Loader(fl.open(sorted(tmp_path.glob("*.parquet"))).shuffle(), 4)).seek(2)
    (resumed := fl.Loader(fl.open(tmp_path).shuffle(), 4)).load_state_dict(plain.state_dict())
    assert ids(resumed) == ids(plain)


def test_deletion_vectors_are_refused_once_they_are_used(tmp_path):
    write_deltalake(tmp_path, rows(0, 4))
    commit(tmp_path, protocol("deletionVectors"))
    assert len(fl.open(tmp_path)) == 4
    file = first_action(tmp_path, "add")
    vector = {"storageType": "u", "pathOrInlineDv": "0" * 20, "offset": 1, "sizeInBytes": 34, "cardinality": 1}
    commit(
        tmp_path, {"remove": {"path": file["path"], "dataChange": True}}, {"add": {**file, "deletionVector": vector}}
    )
    with pytest.raises(fl.DataError, match="uses deletion vectors"):
        fl.open(tmp_path)


def test_other_tables_that_their_files_would_misrepresent_are_refused(tmp_path):
    write_deltalake(tmp_path / "mapped", rows(0, 2), configuration={"delta.columnMapping.mode": "name"})
    for name in ("future", "clone"):
        write_deltalake(tmp_path / name, rows(0, 2))
    commit(tmp_path / "future", protocol("somethingNew"))
    commit(tmp_path / "clone", {"add": {**first_action(tmp_path / "clone", "add"), "path": "file:///other/a.parquet"}})
    for name, cause in {"mapped": "column mapping", "future": "somethingNew", "clone": "outside its folder"}.items():
        with pytest.raises(fl.DataError, match=f"(?s){name}.*{cause}"):
            fl.open(tmp_path / name)


def test_without_the_library_the_extra_is_named(tmp_path, monkeypatch):
    table_with_deletion(tmp_path)
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(ImportError, match=r'pip install "deltalake>=[\d.]+" "pyarrow>='):
        fl.open(tmp_path)


def test_a_forked_child_opens_a_table(tmp_path):
    table_with_deletion(tmp_path)
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(len(fl.open(tmp_path))), daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 6


def test_a_table_in_a_store_is_not_opened_offline(tmp_path, bucket):
    url = bucket.upload(table_with_deletion(tmp_path))
    fl.open(url, storage_options=bucket.options)
    bucket.proxy.requests.clear()
    with pytest.raises(fl.ConfigError, match="deltalake.*offline=True"):
        fl.open(url, storage_options=bucket.options, offline=True)
    assert not bucket.proxy.requests
