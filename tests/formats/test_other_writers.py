"""Arrow and Parquet files as writers other than pyarrow leave them."""

import struct

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl


def target(data, pointer):
    return pointer + struct.unpack_from("<I", data, pointer)[0]


def slot(data, table, field):
    """Returns where a FlatBuffers table records the place of a field."""
    return table - struct.unpack_from("<i", data, table)[0] + 4 + 2 * field


def child(data, table, field):
    return target(data, table + struct.unpack_from("<H", data, slot(data, table, field))[0])


def written(table, is_stream, **options):
    """Returns a table's bytes, and where the schema that readers go by lies in them."""
    sink, new = pa.BufferOutputStream(), pa.ipc.new_stream if is_stream else pa.ipc.new_file
    with new(sink, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, 2)
    data = bytearray(sink.getvalue())
    if is_stream:
        return data, child(data, target(data, 8), 2)
    return data, child(data, target(data, len(data) - 10 - struct.unpack_from("<i", data, len(data) - 10)[0]), 1)


@pytest.mark.parametrize("is_stream", [False, True])
def test_dictionary_ids_need_not_follow_the_columns(tmp_path, is_stream):
    words = {"a": ["x", "y", "x"], "b": ["p", "q", "p"]}
    table = pa.table({name: pa.array(values).dictionary_encode() for name, values in words.items()})
    data, schema = written(table, is_stream)
    (tmp_path / "0.arrow").write_bytes(data)
    fields = child(data, schema, 1) + 4
    struct.pack_into("<II", data, fields, target(data, fields + 4) - fields, target(data, fields) - fields - 4)
    (tmp_path / "1.arrow").write_bytes(data)
    assert fl.open(tmp_path / "1.arrow").columns == ["b", "a"]
    assert list(fl.open(tmp_path)) == table.to_pylist() * 2


@pytest.mark.parametrize("is_stream", [False, True])
def test_big_endian_files(tmp_path, is_stream):
    numbers = np.array([1, 2, 70_000], np.int32)
    data, schema = written(pa.table({"n": numbers.byteswap()}), is_stream)
    # The endianness is 1 for big, and so is the number of fields, which it is made to share.
    struct.pack_into("<H", data, slot(data, schema, 0), child(data, schema, 1) - schema)
    (tmp_path / "big.arrow").write_bytes(data)
    assert fl.open(tmp_path / "big.arrow").take([2, 0, 1])["n"].tolist() == [70_000, 1, 2]


def test_a_stream_from_before_the_magic_is_known(tmp_path):
    table = pa.table({"n": [1, 2]})
    with pa.ipc.new_stream(
        tmp_path / "old", table.schema, options=pa.ipc.IpcWriteOptions(use_legacy_format=True)
    ) as out:
        out.write_table(table)
    assert list(fl.open(tmp_path / "old")) == table.to_pylist()


@pytest.mark.parametrize(
    ("method", "options"),
    [("write_ipc", {}), ("write_ipc", {"compression": "zstd"}), ("write_ipc_stream", {}), ("write_parquet", {})],
)
def test_polars_categories(tmp_path, method, options):
    mood, words = pl.Enum(["neg", "pos"]), ["pos", None, "neg"]
    frame = pl.DataFrame(
        {
            "category": pl.Series(words, dtype=pl.Categorical),
            "enum": pl.Series(words, dtype=mood),
            "none": pl.Series([None] * 3, dtype=pl.Categorical),
            "list": pl.Series([words, [], None], dtype=pl.List(pl.Categorical)),
            "array": pl.Series([words] * 3, dtype=pl.Array(mood, 3)),
            "chat": pl.Series(
                [[{"role": word, "text": "long enough to leave its view"}] for word in words],
                dtype=pl.List(pl.Struct({"role": mood, "text": pl.String})),
            ),
        }
    )
    for name in "ab":
        getattr(frame, method)(tmp_path / name, **options)
    ds, rows = fl.open(tmp_path), frame.to_dicts() * 2
    assert list(ds) == rows
    assert ds.take([5, 0, 1]) == {name: [rows[row][name] for row in (5, 0, 1)] for name in frame.columns}


PROMPT = "rule " * 4000
SHARED = {
    "chat": [{"role": "system", "content": PROMPT}, {"role": "user", "content": None}],
    "list": [PROMPT, "ok"],
    "struct": {"id": 3, "data": PROMPT.encode()},
    "map": [("system", PROMPT)],
    "few long values": PROMPT * 10,
}


@pytest.mark.parametrize("shape", SHARED)
def test_a_value_that_parquet_rows_share_is_held_once(tmp_path, shape):
    kind = pa.map_(pa.string(), pa.string()) if shape == "map" else None
    rows = 200 if shape == "few long values" else 2000
    pq.write_table(
        pa.table({"x": pa.array([SHARED[shape]] * rows, kind)}), tmp_path / "a.parquet", write_statistics=False
    )
    pq.write_table(pa.table({"x": pa.array([SHARED[shape], None], kind)}), tmp_path / "b.parquet", use_dictionary=False)
    before, ds = pa.total_allocated_bytes(), fl.open(tmp_path)
    assert ds.take([rows + 1, rows - 1, rows])["x"] == [None, SHARED[shape], SHARED[shape]]
    assert pa.total_allocated_bytes() - before < 4 << 20  # each row's own copy would make 40 MB
