import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from columnar import counted, fixture_cases, one_epoch, tagged_rows, token_table, varied_table, write_parquet
from PIL import Image
from support import FIXTURES, checked_ids, flat, global_steps, ids, order, patch_bytes, ranks, snapshot

import feedline as fl
from feedline.errors import RowError
from feedline.formats.parquet import footers, source


def write_each(folder, *tables):
    for number, table in enumerate(tables):
        pq.write_table(pa.table(table), folder / f"{number}.parquet")
    return folder


def test_fixture(kernels):
    (case,) = fixture_cases("parquet_row_groups")
    folder = FIXTURES / "parquet_row_groups" / case["path"]
    before, ds = snapshot(folder), fl.open(folder)
    assert tagged_rows(ds) == tagged_rows(ds[i] for i in range(len(ds))) == case["rows"]
    assert ds._stage.layout.sizes.tolist() == flat(case["info"]["row_group_rows"])
    assert snapshot(folder) == before


@pytest.mark.parametrize("options", [{}, {"data_page_version": "2.0", "compression": "zstd", "store_schema": False}])
def test_values_are_pyarrows_in_any_order(kernels, tmp_path, options):
    pq.write_table(varied_table(), path := tmp_path / "a.parquet", row_group_size=9, **options)
    expected = pq.read_table(path).to_pylist()
    shuffled = list(fl.open(path).shuffle(3))
    assert sorted(shuffled, key=lambda row: row["id"]) == expected != shuffled


def test_a_batch_does_not_depend_on_what_else_is_read_and_is_the_callers(tmp_path):
    pq.write_table(varied_table(), path := tmp_path / "a.parquet", row_group_size=9)
    ds = fl.open(path, columns=["small", "vector"])
    with_nulls, without = ds.take([2, 40]), ds.take([20, 40])
    assert with_nulls["small"].dtype == without["small"].dtype == np.int8
    assert ds.take([1, 40])["small"] == [None, 35]
    without["vector"][:] = 0
    assert ds[20]["vector"] == [10, -5]


def test_files_folders_patterns_and_splits(tmp_path):
    train, _ = write_parquet(tmp_path / "train", 3, 5), write_parquet(tmp_path / "test", 1, 5, first=100)
    for name in ("_SUCCESS", "_common_metadata", ".part-0000.parquet.crc"):
        (train / name).touch()
    assert order(fl.open(train)) == order(fl.open(tmp_path, split="train")) == list(range(15))
    assert order(fl.open(train / "part-000[12].parquet")) == list(range(5, 15))
    assert order(fl.open([train / "part-0002.parquet", tmp_path / "test"])) == [*range(10, 15), *range(100, 105)]
    origin = fl.Loader(fl.open(train), 7).rows_at(1)[0]
    assert (origin.file, origin.row) == (str(train / "part-0001.parquet"), 2)


def test_the_block_rule_is_fixed(tmp_path, monkeypatch):
    group_of, rows = source.cut_row_groups(np.array([10, 0, 11, 2]), np.array([256 << 20, 0, (256 << 20) + 1, 1 << 40]))
    assert (group_of.tolist(), rows.tolist()) == ([0, 2, 2, 2, 2, 2, 3, 3], [10, 3, 2, 2, 2, 2, 1, 1])
    table = token_table(0, 100).append_column("text", pa.array(["ab"] * 100))
    pq.write_table(table, path := tmp_path / "a.parquet")
    stored = pq.read_metadata(path).row_group(0).column(2).total_uncompressed_size
    monkeypatch.setattr(
        source, "cut_row_groups", lambda *args, cut=source.cut_row_groups: seen.append(args[1].tolist()) or cut(*args)
    )
    seen = []
    len(fl.open(path)), len(fl.open(path, columns=["id"]))
    assert seen == [[100 * (8 + 8 * 2 + 4) + stored]] * 2


def test_what_writers_do_differently_is_no_conflict(tmp_path):
    pair = pa.struct([("b", pa.large_string()), ("a", pa.int64())])
    first = {"id": [0], "text": ["x"], "tokens": [[1]], "late": [None], "empty": [[]], "pair": [{"a": 1, "b": None}]}
    second = {
        "pair": pa.array([{"a": 2, "b": "y"}], pair),
        "empty": [[1.5]],
        "late": pa.array([7], pa.int16()),
        "tokens": pa.array([[2, None]], pa.large_list(pa.field("element", pa.int64()))),
        "text": pa.array(["y"], pa.large_string()),
        "id": [1],
    }
    third = {**first, "id": [2], "text": pa.array(["z"]).dictionary_encode()}
    ds = fl.open(
        write_each(tmp_path, first, second, {"other": pa.array([], pa.int8())}, third, {**first, "text": [None]})
    )
    assert ds.columns == list(first)
    assert list(ds) == flat(pa.table(each).to_pylist() for each in (first, second, third, {**first, "text": [None]}))


@pytest.mark.parametrize(
    ("other", "complaint"),
    [
        ({"x": ["a"]}, "'x' is int64 in .*0.parquet, and string in .*2.parquet"),
        ({}, "0.parquet has .*2.parquet has none"),
    ],
)
def test_a_conflict_names_both_files(tmp_path, other, complaint):
    write_each(tmp_path, {"id": [0], "x": [1]}, {"id": [1], "x": [None]}, {"id": [2], **other})
    with pytest.raises(fl.DataError, match=complaint):
        len(fl.open(tmp_path))
    assert order(fl.open(tmp_path, columns=["id"])) == [0, 1, 2]


def test_a_struct_with_two_fields_of_one_name_fails_only_when_it_is_read(tmp_path):
    twice = pa.StructArray.from_arrays([pa.array(["a"]).dictionary_encode(), pa.array([1])], ["k", "k"])
    ds = fl.open(write_each(tmp_path, {"id": [7], "twice": twice}))
    assert len(ds.filter(lambda batch: batch["id"] == 7, columns=["id"])) == 1
    with pytest.raises(fl.DataError, match=r"0\.parquet.*'twice'"):
        ds[0]


def test_pandas_index_and_categories(tmp_path):
    frame = pd.DataFrame({"id": range(6), "kind": pd.Categorical(list("aabbcc")), "a.b": 1.5})
    frame[:3].to_parquet(tmp_path / "0.parquet")
    frame.iloc[[5, 3, 4]].to_parquet(tmp_path / "1.parquet")
    assert "__index_level_0__" in pq.read_schema(tmp_path / "1.parquet").names
    assert list(fl.open(tmp_path)) == frame.iloc[[0, 1, 2, 5, 3, 4]].to_dict("records")


def test_partition_folders_are_columns(tmp_path):
    table = pa.table(
        {"id": range(4), "lang": ["en", "a/b c", None, "en"], "year": [2024, -1, 7, None], "zip": ["007"] * 4}
    )
    pq.write_to_dataset(table, folder := tmp_path / "seed=1" / "data", partition_cols=["lang", "year", "zip"])
    assert sorted(fl.open(folder), key=lambda row: row["id"]) == table.to_pylist()
    assert sorted(fl.open(folder, columns=["zip"]).take(range(4))["zip"]) == ["007"] * 4
    assert fl.Loader(fl.open(folder, columns=["year"]), 1).state_dict()


def test_hugging_face_images(tmp_path):
    import datasets

    images = datasets.Dataset.from_dict({"image": [Image.new("L", (2, 3), shade) for shade in (5, 9)]})
    pq.write_table(images.data.table, tmp_path / "a.parquet")
    assert [image.getpixel((0, 0)) for image in fl.open(tmp_path).take([1, 0])["image"]] == [9, 5]


def test_no_rows_and_no_such_column(tmp_path):
    write_each(tmp_path, token_table(0, 0))
    assert (len(fl.open(tmp_path)), fl.open(tmp_path).columns) == (0, ["id", "input_ids"])
    with pytest.raises(fl.ConfigError, match=r"no column 'text'.*'id', 'input_ids'"):
        fl.open(tmp_path, columns=["text"])


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda data: b"", "empty"),
        (lambda data: data[:-20], "truncated"),
        (lambda data: b"id,text\n1,a\n", "not a Parquet file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (lambda data: data[:-8] + b"\xff\xff\xff\x7fPAR1", "footer claims"),
        (lambda data: data[:-200] + b"\xff" * 192 + data[-8:], "footer does not parse"),
        (lambda data: data[:4] + data[300:], "outside the file|footer"),
    ],
)
def test_a_damaged_footer_names_its_file(tmp_path, change, complaint):
    path = write_parquet(tmp_path, 2, 2000, length=1) / "part-0001.parquet"
    data = path.read_bytes()
    path.write_bytes(data[:4] + data[-2000:] if "outside" in complaint else change(data))
    with pytest.raises(fl.DataError, match=rf"part-0001\.parquet: .*({complaint})"):
        len(fl.open(tmp_path))


def test_damaged_pages_stop_the_run_at_their_batch(tmp_path):
    path = write_parquet(tmp_path, 1, 30, 10, write_page_checksum=True) / "part-0000.parquet"
    chunk = pq.read_metadata(path).row_group(2).column(0)
    patch_bytes(path, chunk.data_page_offset - 3, b"\x55")
    loader = fl.Loader(fl.open(path), 10)
    assert checked_ids([next(iter(loader)), next(iter(loader))]) == list(range(20))
    with pytest.raises(fl.DataError, match=r"part-0000\.parquet: row group 2 does not decode") as caught:
        next(iter(loader))
    assert not isinstance(caught.value, RowError)


def test_a_value_that_does_not_decode_is_a_row_error(tmp_path):
    write_each(tmp_path, {"text": ["a"]}, {"text": pa.array([b"b", b"\xff"]).view(pa.string())})
    with pytest.raises(RowError, match=r"row 1 of .*1\.parquet: column 'text' does not decode"):
        fl.open(tmp_path).take([2, 0, 1])


def test_a_file_that_was_replaced_is_not_read(tmp_path):
    ds = fl.open(write_parquet(tmp_path, 1, 20, 10))
    assert ds[0]["id"] == 0
    write_parquet(tmp_path, 1, 20, 10, first=100)
    with pytest.raises(fl.DataError, match="has changed"):
        ds[15]


def test_a_warm_start_parses_no_footer(tmp_path, monkeypatch):
    cold = fl.open(write_parquet(tmp_path, 20, 3))
    parsed, parse = [], footers.parsed_footer
    monkeypatch.setattr(footers, "parsed_footer", lambda file, cache: parsed.append(file) or parse(file, cache))
    warm = fl.open(tmp_path)
    assert not parsed
    assert order(warm) == order(cold) == list(range(60))
    pq.write_table(token_table(0, 1), tmp_path / "part-0019.parquet")
    assert len(fl.open(tmp_path)) == 58


def test_a_filter_decodes_only_its_columns(tmp_path, monkeypatch):
    decoded = counted(monkeypatch, source.RowGroupReader, "decode")
    ds = fl.open(write_parquet(tmp_path, 2, 20, 10)).filter(lambda batch: batch["id"] % 3 == 0, columns=["id"])
    assert len(ds) == 14 and {tuple(names) for _, names in decoded} == {("id",)}
    assert checked_ids(one_epoch(ds)) == list(range(0, 40, 3))


def test_one_row_group_gives_eight_ranks_equal_work(tmp_path):
    ds = pickle.loads(pickle.dumps(fl.open(write_parquet(tmp_path, 1, 320)).shuffle(0, window=32)))
    seen = [checked_ids(loader) for loader in ranks(ds, 8, 4)]
    assert {len(rows) for rows in seen} == {40}
    assert sorted(flat(seen)) == list(range(320))


def test_a_filtered_mix_resumes_on_three_ranks_from_four(tmp_path):
    write_parquet(tmp_path / "a", 2, 200, 10), write_parquet(tmp_path / "b", 1, 400, 10, first=1000)

    def mixed():
        odd = (fl.open(tmp_path / name).filter(lambda batch: batch["id"] % 2 == 1, ["id"]) for name in "ab")
        return fl.mix([ds.shuffle(1, window=24) for ds in odd], [2, 1])

    four, three = (ranks(mixed(), world_size, global_batch_size=24) for world_size in (4, 3))
    global_steps(four, 3)
    for loader in three:
        loader.load_state_dict(four[0].state_dict())
    assert global_steps(three, 5) == global_steps(four, 5)


def test_a_state_knows_the_rows_and_not_the_codec_or_path(tmp_path):
    state = fl.Loader(fl.open(write_parquet(tmp_path / "a", 2, 20, 5)), 4).state_dict()
    fl.Loader(fl.open(write_parquet(tmp_path / "b", 2, 20, 5, compression="gzip")), 4).load_state_dict(state)
    with pytest.raises(fl.StateError, match="other rows"):
        fl.Loader(fl.open(write_parquet(tmp_path / "c", 2, 20, 5, first=1)), 4).load_state_dict(state)


def spans_fetched(bucket):
    gets = [request for request in bucket.proxy.requests if request.method == "GET" and "part-" in request.name]
    bucket.proxy.requests.clear()
    return [tuple(map(int, request.headers["range"].removeprefix("bytes=").split("-"))) for request in gets]


@pytest.mark.parametrize("cache", [None, False])
def test_a_store_gives_only_footers_and_the_selected_chunks(tmp_path, bucket, cache):
    path = write_parquet(tmp_path, 1, 3000, 1000, 64, use_dictionary=False, compression=None) / "part-0000.parquet"
    metadata, size = pq.read_metadata(path), path.stat().st_size
    ds = fl.open(bucket.upload(tmp_path), columns=["id"], storage_options=bucket.options, cache=cache)
    assert min(start for start, _ in spans_fetched(bucket)) >= size - size // 64
    assert flat(ids(one_epoch(ds, 500))) == list(range(3000))
    chunks = [metadata.row_group(group).column(0) for group in range(3)]
    wanted = [(chunk.data_page_offset, chunk.data_page_offset + chunk.total_compressed_size - 1) for chunk in chunks]
    assert sorted(span for span in spans_fetched(bucket) if span[1] != size - 1) == wanted


def test_rows_that_a_store_refuses_are_not_taken_for_damage(tmp_path, bucket):
    ds = fl.open(bucket.upload(write_parquet(tmp_path, 1, 40, 10)), storage_options=bucket.options)
    bucket.proxy.fault = lambda request: (403, "AccessDenied")
    with pytest.warns(UserWarning, match="cannot be fingerprinted"):
        assert '["?","?","?"]' in fl.Loader(ds, 4).state_dict()["pipeline"]
    with pytest.raises(fl.DataError, match=r"part-0000\.parquet: the store answered 403"):
        ds[0]


def test_a_warm_cache_serves_a_store_that_is_down(tmp_path, bucket):
    url = bucket.upload(write_parquet(tmp_path, 3, 40, 10))

    def run(**options):
        ds = fl.open(url, storage_options=bucket.options, **options)
        with fl.Loader(ds.shuffle(0, window=4), 8, locality=False) as loader:
            return checked_ids(loader.stream(1)), loader.state_dict()

    first = run()
    assert first[0] == order(fl.open(tmp_path).shuffle(0, window=4))
    spans_fetched(bucket)
    assert run() == first
    assert not spans_fetched(bucket)
    bucket.proxy.stop()
    assert run(offline=True) == first
