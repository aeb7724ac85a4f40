"""Arrow arrays become columns that give pyarrow's rows, and batches that do not depend on their neighbours."""

import datetime
import decimal

import numpy as np
import pyarrow as pa
import pytest

from feedline.dataset.pad import _Padding, as_lists
from feedline.formats.arrow.rows import BadValue, to_column, to_table
from feedline.formats.arrow.source import digest_of_rows
from feedline.formats.arrow.types import describe_schema, shapes_of
from feedline.formats.columns import Dense, RowProblem, Vectors, merge

INT8S = pa.list_(pa.int8())
ARRAYS = [
    pa.array([1, 2, 3, 4, 5, 6], pa.uint16()),
    pa.array([1, 2, None, 4, 5, 6], pa.int32()),
    pa.array([0.5, 1.5, 2.5, 3.5, None, 1.0], pa.float32()),
    pa.array([True, False, False, True, None, True]),
    pa.array([7, 7, 8, None, 8, 7], pa.int16()).dictionary_encode(),
    pa.array(["a", "b", None, "", "é", "a"]).dictionary_encode(),
    pa.array([b"a", b"", None, b"c", b"d", b"e"], pa.large_binary()),
    pa.array([[1, 2], [3, 4], [], [], [5], [6, 7]], INT8S),
    pa.array([[1, 2], [3, 4], None, [1], [5, None], [6, 7]], pa.large_list(pa.int8())),
    pa.array([[1, 2], [3, 4], None, [1, 1], [5, 0], [6, 7]], pa.list_(pa.uint8(), 2)),
    pa.array([[True], [False], [True, False], [False, True], [], []]),
    pa.array([[[1], [2]], [[3], [4]], [], [], [[1], [2, 3]], [[1], None]], pa.list_(INT8S)),
    pa.array([[[1, 2]]] * 6, pa.list_(INT8S)),
    pa.array([["a"], [], None, ["b", None], ["c"], []]),
    pa.array([{"a": 1}, None, {"a": None}, {"a": 2}, {"a": 3}, {"a": 4}]),
    pa.array([[("k", 1)]] * 6, pa.map_(pa.string(), pa.int8())),
    pa.array([datetime.date(2020, 1, day) for day in range(1, 7)]),
    pa.array([decimal.Decimal("1.5")] * 6),
    pa.nulls(6),
]


def outcome(column, start, stop):
    try:
        (batch,) = column.batches([start, stop])
    except RowProblem as problem:
        return str(problem)
    if isinstance(batch, list):
        return repr(batch)
    assert batch.flags.writeable
    return batch.dtype, batch.shape, batch.tolist()


@pytest.mark.parametrize("array", ARRAYS, ids=lambda array: str(array.type))
def test_rows_are_pyarrows_and_batches_ignore_their_neighbours(array):
    whole = to_column(pa.chunked_array([array[:1], array[1:1], array[1:]]))
    assert repr(whole.rows()) == repr(array.to_pylist())
    for start in range(5):
        alone = to_column(array[start : start + 2])
        assert outcome(whole, start, start + 2) == outcome(alone, 0, 2)


def test_a_null_stays_a_null_and_other_batches_keep_their_dtype():
    first, second = to_column(pa.array([1, 2, None, 4], pa.int8())).batches([0, 2, 4])
    assert (first.dtype, second) == (np.int8, [None, 4])


def test_memory_is_not_shared():
    values = np.arange(4)
    to_column(pa.array(values)).batches([0, 4])[0][:] = 9
    assert values.tolist() == [0, 1, 2, 3]


def test_padded_and_ragged_batches_are_arrays_of_the_stored_dtype():
    for rows in ([[1], [2, 3]], [[1], [2, 3], None]):
        column = to_column(pa.array(rows, INT8S))
        assert outcome(_Padding(column, None, False, 0), 0, 2) == (np.int8, (2, 2), [[1, 0], [2, 3]])
        listed = as_lists({"x": column}, ["x"])["x"]
        assert [row.dtype for row in listed.batches([0, 2])[0]] == [np.int8] * 2
        assert listed.rows() == rows


@pytest.mark.parametrize("dtype", [np.int8, np.int32])
def test_merged_rows_keep_their_own_readers_form(dtype):
    tables = [{"x": to_column(pa.array([[1, 2], [3, 4]], INT8S))}, {"x": Dense(np.ones((2, 2), dtype))}]
    merged = merge(tables, [np.array([0, 1]), np.array([2, 3])])["x"]
    assert isinstance(merged, Vectors) == (dtype == np.int8)
    assert [type(row) for row in merged.rows()] == [list, list, np.ndarray, np.ndarray]
    assert [batch.dtype for batch in merged.batches([0, 2, 4])] == [np.int8, dtype]


def test_bad_text_is_traced_to_its_row():
    with pytest.raises(BadValue, match="utf-8") as caught:
        to_column(pa.array([b"a", b"\xff"]).view(pa.string()))
    assert caught.value.item == 1


def test_fingerprints_are_pinned_and_blind_to_storage():
    columns = {"ids": [[1], []], "text": ["a", None], "raw": [b"x", b""], "vec": [[0.5], [1.5]]}
    small = pa.schema({"ids": INT8S, "text": pa.string(), "raw": pa.binary(), "vec": pa.list_(pa.float32(), 1)})
    large = small.set(0, pa.field("ids", pa.large_list(pa.field("element", pa.int8()))))
    for schema in (small, large.set(1, pa.field("text", pa.large_string()))):
        assert describe_schema(schema) == ["ids: list<int8>", "raw: binary", "text: string", "vec: list<float32>[1]"]
        assert shapes_of(schema) == {("ids", None), ("vec", (1,))}
        assert digest_of_rows(to_table(pa.table(columns, schema))) == "a78a1b5c"
    assert digest_of_rows(to_table(pa.table({**columns, "raw": [b"y", b""]}))) != "a78a1b5c"
