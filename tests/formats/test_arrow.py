"""Arrow streams and files read as pyarrow reads them."""

import datetime
import decimal
import os
import pickle
import struct
import uuid
from itertools import pairwise

import datasets
import numpy as np
import pyarrow as pa
import pytest
from support import checked_ids, patch_bytes, snapshot, token_corpus, tokens_of

import feedline as fl
from feedline.errors import RowError
from feedline.formats.arrow import index, source
from feedline.formats.hf.live import _Chunks

ROWS = 40
TYPES = [
    pa.int8(),
    pa.uint64(),
    pa.float32(),
    pa.bool_(),
    pa.string(),
    pa.large_string(),
    pa.string_view(),
    pa.binary(),
    pa.binary(3),
    pa.date32(),
    pa.timestamp("ms"),
    pa.decimal128(9, 2),
    pa.null(),
    pa.dictionary(pa.int8(), pa.string()),
    pa.list_(pa.uint16()),
    pa.large_list(pa.float64()),
    pa.list_view(pa.int32()),
    pa.list_(pa.bool_()),
    pa.list_(pa.string()),
    pa.list_(pa.null()),
    pa.list_(pa.int16(), 2),
    pa.list_(pa.list_(pa.int32())),
    pa.list_(pa.list_(pa.list_(pa.int8(), 2))),
    pa.list_(pa.struct({"a": pa.bool_(), "b": pa.list_(pa.string())})),
    pa.struct({"a": pa.int32(), "b": pa.struct({"c": pa.binary()})}),
    pa.struct({"a": pa.string_view()}),
    pa.map_(pa.string(), pa.int32()),
]


def random_value(kind, rng, nulls):
    number, types = int(rng.integers(100)), pa.types
    if rng.random() < nulls or types.is_null(kind):
        return None
    if types.is_map(kind):
        return [("key", number)]
    if types.is_struct(kind):
        return {field.name: random_value(field.type, rng, nulls) for field in kind}
    if kind.num_fields:
        return [random_value(kind.value_type, rng, nulls) for _ in range(getattr(kind, "list_size", number % 4))]
    if types.is_temporal(kind):
        return datetime.datetime(2020, 1, 1) + datetime.timedelta(number)
    if types.is_integer(kind) or types.is_floating(kind) or types.is_decimal(kind):
        return decimal.Decimal(number) if types.is_decimal(kind) else number
    return number % 2 == 0 if types.is_boolean(kind) else "abc" if kind == pa.binary(3) else "é" * (number % 20)


def random_table(seed, nulls):
    rng = np.random.default_rng(seed)
    columns = {str(kind): pa.array([random_value(kind, rng, nulls) for _ in range(ROWS)], kind) for kind in TYPES}
    columns["uuid"] = pa.array([uuid.UUID(int=row).bytes for row in range(ROWS)], pa.uuid())
    return pa.table(columns)


def write(path, table, rows=None, form="stream", **options):
    writer = pa.ipc.new_stream if form == "stream" else pa.ipc.new_file
    with writer(str(path), table.schema, options=pa.ipc.IpcWriteOptions(**options)) as stream:
        stream.write_table(table, max_chunksize=rows)
    return path


def tokens(first, last, length=8):
    ids = range(first, last)
    return pa.table({"id": ids, "input_ids": pa.array([tokens_of(i, length) for i in ids], pa.list_(pa.uint16()))})


def assert_reads_as(ds, table):
    expected, shuffled = table.to_pylist(), np.random.default_rng(0).integers(len(table), size=2 * len(table))
    assert list(ds) == expected
    assert list(ds.select(shuffled)) == [expected[row] for row in shuffled]


@pytest.mark.parametrize("nulls", [0, 0.03, 0.3])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"form": "file"},
        {"compression": "zstd"},
        {"form": "file", "compression": "lz4"},
        {"use_legacy_format": True},
    ],
    ids=str,
)
def test_every_type(tmp_path, options, nulls):
    table = random_table(1, nulls)
    write(tmp_path / "a.arrow", table[:29], 11, **options)
    write(tmp_path / "b.arrow", table[:0], **options)
    write(tmp_path / "c.arrow", table[29:], 1)
    before = snapshot(tmp_path)
    ds = fl.open(tmp_path)
    assert_reads_as(ds, table)
    assert_reads_as(pickle.loads(pickle.dumps(ds)), table)
    assert None not in ds._stage.describe()[0]["probes"]
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("nulls", [0, 0.2])
def test_every_type_in_sliced_chunks_in_memory(kernels, nulls):
    table = random_table(2, nulls)
    rows = np.random.default_rng(0).integers(ROWS - 3, size=60)
    for column in pa.concat_tables([table[3:14], table[14:14], table[14:]]).columns:
        expected = column.to_pylist()
        assert _Chunks(column).column(rows, None).rows() == [expected[row] for row in rows], column.type


@pytest.mark.parametrize("deltas", [False, True])
def test_dictionaries_that_change_between_record_batches(tmp_path, deltas):
    words = [["a", "b"], ["a", "b", "c"], ["x"], ["x", "y"]]
    batches = [pa.record_batch({name: pa.array(each).dictionary_encode() for name in "vw"}) for each in words]
    table = pa.Table.from_batches(batches)
    assert_reads_as(fl.open(write(tmp_path / "a.arrow", table, emit_dictionary_deltas=deltas)), table)


def test_batches_are_writable_arrays_of_the_stored_type(kernels, tmp_path):
    ds = fl.open(write(tmp_path / "a.arrow", tokens(0, 50), 7)).shuffle(0)
    for batch in fl.Loader(ds, 8):
        assert (batch["input_ids"].dtype, batch["input_ids"].flags.writeable) == (np.uint16, True)
        assert batch["input_ids"].tolist() == [tokens_of(i).tolist() for i in batch["id"]]


def test_very_uneven_record_batches(tmp_path):
    table = pa.table({"id": range(700)})
    bounds = [0, 1, 2, 3, 300, 300, 301, 302, 304, 699, 700]
    uneven = pa.concat_tables(table[start:stop] for start, stop in pairwise(bounds))
    assert_reads_as(fl.open(write(tmp_path / "a.arrow", uneven)), table)


def test_lists_that_only_seem_to_have_one_length(tmp_path, tune):
    tune(arrow_checked_offsets=100)
    lengths = [2] * 80 + [3] * 40 + [0] * 40 + [1, 3] * 20
    table = pa.table({"v": [[row] * length for row, length in enumerate(lengths)]})
    live = datasets.Dataset(pa.Table.from_batches(table.to_batches(40)))  # slices, whose offsets do not start at 0
    rng, expected = np.random.default_rng(0), table["v"].to_pylist()
    for ds in (fl.open(live), stored := fl.open(write(tmp_path / "a.arrow", table, 40))):
        for rows in [rng.integers(limit, size=100) for limit in (160, 160, 160, 200, 200, 160)]:
            assert [row.tolist() for row in ds.ragged().take(rows)["v"]] == [expected[row] for row in rows]
    assert stored._stage.source.counted()._lengths[0].tolist() == [2, 2, 3, 0, -1]


def test_a_bad_offset_fails_its_own_rows_only(tmp_path):
    path = write(tmp_path / "a.arrow", tokens(0, 100))
    patch_bytes(path, path.read_bytes().index(struct.pack("<2i", 8 * 98, 8 * 99)) + 4, struct.pack("<i", -1))
    ds = fl.open(path)
    assert [checked_ids([ds.take(range(98))]) for _ in range(2)] == [list(range(98))] * 2
    with pytest.raises(fl.DataError, match="row 98 of"):
        ds.take(range(100))


def test_mixes_with_mds(tmp_path):
    arrow = fl.open(write(tmp_path / "a.arrow", tokens(0, 20, 5), 7))
    ds = fl.mix({"arrow": arrow, "mds": fl.open(token_corpus(tmp_path / "mds", [20], 100))})
    batch = ds.pad().take(range(40))
    assert (batch["input_ids"].dtype, batch["input_ids"].shape) == (np.uint16, (40, 8))
    assert all(isinstance(row["input_ids"], list) == (row["id"] < 100) for row in ds)


def test_the_block_rule(tmp_path, tune):
    assert source.BLOCK_BYTES == 64 << 20
    tune(arrow_block=1000)
    table = pa.table({"id": range(400)})  # 50 rows take 400 bytes
    write(tmp_path / "a.arrow", table, 50)
    write(tmp_path / "b.arrow", table, 50, "file")
    write(tmp_path / "c.arrow", table[:120], 50, compression="zstd")
    assert fl.open(tmp_path)._stage.layout.sizes.tolist() == [150, 100, 150, 150, 100, 150, 50, 50, 20]


def test_opening_reads_headers_only_and_only_once(tmp_path, monkeypatch):
    path, sizes, pread = write(tmp_path / "a.arrow", tokens(0, 2000, 512), 20), [], os.pread

    def counted(fd, size, at):
        if os.path.samestat(os.fstat(fd), path.stat()):  # the cache reads its own files too
            sizes.append(size)
        return pread(fd, size, at)

    monkeypatch.setattr(os, "pread", counted)
    assert len(fl.open(path)) == 2000
    assert 100 < sum(sizes) < path.stat().st_size / 50
    monkeypatch.setattr(index, "_scan_file", None)
    assert fl.open(path)[1999]["id"] == 1999


def test_a_rewritten_file_is_indexed_again_and_refuses_the_old_state(tmp_path):
    state = fl.Loader(fl.open(write(tmp_path / "a.arrow", tokens(0, 30), 7)), 2).state_dict()
    fl.Loader(fl.open(write(tmp_path / "b.arrow", tokens(0, 30), 9, "file")), 2).load_state_dict(state)
    ds = fl.open(write(tmp_path / "a.arrow", tokens(1, 31), 4))
    assert [row["id"] for row in ds] == list(range(1, 31))
    with pytest.raises(fl.StateError):
        fl.Loader(ds, 2).load_state_dict(state)


def test_compressed_record_batches_within_a_small_budget(tmp_path, budgets):
    budgets(memory=20_000)
    ds = fl.open(write(tmp_path / "a.arrow", tokens(0, 300, 64), 10, compression="zstd"))
    assert_reads_as(ds, tokens(0, 300, 64))
    assert 0 < len(ds._stage.source.counted()._decoded._arrays.held) < 5


@pytest.mark.parametrize("fetch", [None, "ranges"])
def test_in_an_object_store(tmp_path, bucket, fetch):
    table = random_table(3, 0.1)
    write(tmp_path / "a.arrow", table[:20], 7)
    write(tmp_path / "b.arrow", table[20:], 7, "file", compression="zstd")
    ds = fl.open(bucket.upload(tmp_path), storage_options=bucket.options, fetch=fetch)
    assert ds.columns == table.column_names
    assert list(ds) == table.to_pylist()
    assert ds._stage.describe() == fl.open(tmp_path)._stage.describe()


def test_a_state_is_not_accepted_unchecked_while_the_store_refuses_its_rows(tmp_path, bucket):
    state = fl.Loader(fl.open(write(tmp_path / "a.arrow", tokens(0, 30))), 2).state_dict()
    write(tmp_path / "a.arrow", tokens(1, 31))
    ds = fl.open(bucket.upload(tmp_path), storage_options=bucket.options, cache=False)
    assert len(ds) == 30
    bucket.proxy.fault = lambda request: (403, "AccessDenied")
    with pytest.warns(UserWarning, match="cannot be fingerprinted"), pytest.raises(fl.DataError, match="be checked"):
        fl.Loader(ds, 2).load_state_dict(state)
    bucket.proxy.fault = lambda request: None
    with pytest.raises(fl.StateError, match="other rows"):
        fl.Loader(ds, 2).load_state_dict(state)


def test_schemas_may_differ_in_storage_and_in_order(tmp_path):
    write(tmp_path / "a.arrow", pa.table({"n": [1], "text": ["a"]}))
    write(tmp_path / "b.arrow", pa.table({"text": pa.array(["b"], pa.large_string()), "n": [2]}))
    write(tmp_path / "c.arrow", pa.table({"n": [3], "text": [None]}))
    batch = fl.open(tmp_path).take([2, 0, 1])
    assert (batch["n"].tolist(), batch["text"]) == ([3, 1, 2], [None, "a", "b"])


def test_kinds_of_list_and_the_order_of_a_structs_fields_are_no_conflict(tmp_path):
    first = pa.table({"v": pa.array([[1, 2]], pa.list_(pa.int64(), 2)), "pair": [{"a": 1, "b": "x"}]})
    second = pa.table({"v": [[3]], "pair": [{"b": "y", "a": 2}]})
    write(tmp_path / "a.arrow", first)
    write(tmp_path / "b.arrow", second)
    assert list(fl.open(tmp_path)) == first.to_pylist() + second.to_pylist()


@pytest.mark.parametrize("options", [{}, {"compression": "zstd"}], ids=str)
def test_a_file_of_nulls_does_not_change_the_batches_that_are_read_with_it(tmp_path, options):
    typed = pa.table({"n": pa.array(range(4), pa.int8()), "v": pa.array([[1]] * 4, pa.list_(pa.int16()))})
    write(tmp_path / "a.arrow", typed, **options)
    write(tmp_path / "b.arrow", pa.table({"n": [None] * 2, "v": [[], []]}), **options)
    for name, dtype, last in (("n", np.int8, [None, None]), ("v", np.int16, [[], []])):
        column = fl.open(tmp_path, columns=[name])._stage.source.read(np.arange(6), [name])[name]
        assert [getattr(batch, "dtype", list) for batch in column.batches([0, 2, 4])] == [dtype] * 2
        assert column.rows() == typed[name].to_pylist() + last


@pytest.mark.parametrize(
    ("other", "message"),
    [({"n": [2], "x": ["b"]}, "'x' is int64 in .*a.arrow, and string in .*b.arrow"), ({"n": [2]}, "b.arrow has none")],
)
def test_conflicting_schemas(tmp_path, other, message):
    write(tmp_path / "a.arrow", pa.table({"n": [1], "x": [1]}))
    write(tmp_path / "b.arrow", pa.table(other))
    with pytest.raises(fl.DataError, match=message):
        len(fl.open(tmp_path))
    assert list(fl.open(tmp_path, columns=["n"])) == [{"n": 1}, {"n": 2}]
    with pytest.raises(fl.ConfigError, match="no column 'y'. The columns are 'n', 'x'"):
        fl.open(tmp_path, columns=["y"])


@pytest.mark.parametrize("form", ["stream", "file"])
def test_a_file_cut_anywhere_is_refused(tmp_path, form):
    data = write(tmp_path / "whole.arrow", tokens(0, 6), 3, form).read_bytes()
    for size in [*range(0, len(data), 8), len(data) - 1]:
        (tmp_path / "cut.arrow").write_bytes(data[:size])
        with pytest.raises(fl.DataError, match="cut.arrow.*(truncated|empty)"):
            fl.open(tmp_path / "cut.arrow", cache=False)


@pytest.mark.parametrize(
    ("change", "message"),
    [(lambda data: b"id,text\n1,a\n", "no Arrow stream"), (lambda data: 2 * data, "its stream ends at byte")],
)
def test_other_contents_are_refused(tmp_path, change, message):
    path = write(tmp_path / "a.arrow", tokens(0, 6))
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(fl.DataError, match=f"a.arrow.*{message}"):
        fl.open(path)


@pytest.mark.parametrize("options", [{}, {"form": "file"}, {"compression": "lz4"}], ids=str)
def test_a_changed_byte_gives_rows_or_an_error_that_names_the_file(tmp_path, options):
    table = random_table(4, 0.2).select([1, 3, 4, 13, 14, 20, 21, 24])[:6]
    data, rng, refused = write(tmp_path / "a.arrow", table, 3, **options).read_bytes(), np.random.default_rng(0), 0
    for at in rng.integers(len(data), size=150).tolist():
        (tmp_path / "a.arrow").write_bytes(data[:at] + bytes([data[at] ^ int(rng.integers(1, 256))]) + data[at + 1 :])
        try:
            assert len(list(fl.open(tmp_path / "a.arrow", cache=False))) == 6
        except fl.DataError as error:
            assert "a.arrow" in str(error)
            refused += 1
    assert refused > 20


@pytest.mark.parametrize("offset", [-8, 8, 41, 2**31 - 1])
def test_bad_offsets_name_their_row(kernels, tmp_path, offset):
    write(tmp_path / "a.arrow", tokens(0, 3))
    path = write(tmp_path / "b.arrow", tokens(3, 8))
    patch_bytes(path, path.read_bytes().index(struct.pack("<3i", 16, 24, 32)) + 4, struct.pack("<i", offset))
    ds = fl.open(tmp_path)
    assert ds[4]["id"] == 4
    with pytest.raises(fl.DataError, match="row 2 of .*b.arrow: in column 'input_ids', its offsets") as caught:
        ds.take([0, 5])
    assert not isinstance(caught.value, RowError)


def test_bad_text_is_the_fault_of_its_row(tmp_path):
    ds = fl.open(write(tmp_path / "a.arrow", pa.table({"text": pa.array([b"a", b"b", b"\xff"]).view(pa.string())}), 2))
    with pytest.raises(RowError, match="row 2 of .*a.arrow: column 'text' does not decode"):
        ds.take([0, 2, 1])


def test_a_file_that_shrinks_while_open(tmp_path):
    ds = fl.open(path := write(tmp_path / "a.arrow", tokens(0, 100, 512), 10))
    assert ds[0]["id"] == 0
    os.truncate(path, 5000)
    with pytest.raises(fl.DataError, match="row 99 of .*a.arrow.*has changed"):
        ds[99]
