import datetime as dt
import io
import json
import uuid
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

import feedline as fl

RNG = np.random.default_rng(0)


def image(mode):
    made = Image.fromarray(RNG.integers(0, 256, (5, 7, 3), np.uint8))
    return made.quantize(16) if mode == "P" else made.convert(mode)


def plain(value):
    """Comparable, and unequal if an int became a float or a bool."""
    if isinstance(value, Image.Image):
        return value.mode, value.size, value.tobytes(), value.convert("RGB").tobytes()
    if isinstance(value, np.ndarray):
        return repr(value.tolist()) if value.size else "[]"
    if isinstance(value, list) and value and isinstance(value[0], Image.Image):
        return list(map(plain, value))
    return repr(value.item() if isinstance(value, np.generic) else value)


def written(values, out, **options):
    report = fl.write(fl.from_arrays({"x": values}), out, workers=0, **options)
    return report["encodings"]["x"], [row["x"] for row in fl.open(out, allow_pickle=True)]


KEPT = [
    ("int", [0, -1, 2**63 - 1, -(2**63)]),
    ("str_int", [1, 2**63, -(10**30)]),
    ("float64", [0.1, float("nan"), float("-inf"), -0.0]),
    ("json", [True, False, True]),
    ("json", np.array([True, False])),
    ("str", ["", "naïve 😀", "a\0b\n", "007", "\x1b[31m"]),
    ("bytes", [b"", b"\0\xff"]),
    ("str_decimal", [Decimal("1.10"), Decimal("1E+5")]),
    *[(name, np.array([0, 1, 100], name)) for name in ("uint8", "int16", "int64", "uint64", "float16", "float32")],
    ("int32", np.array([1, 70_000], ">i4")),
    ("ndarray:float32:2,3", RNG.random((4, 2, 3), np.float32)),
    ("ndarray:uint16:3", [np.arange(3, dtype=np.uint16)] * 2),
    ("ndarray:int32", [np.arange(n, dtype=np.int32) for n in (0, 1, 255, 256, 65_535, 65_536)]),
    ("ndarray:uint8", [np.ones(shape, np.uint8) for shape in ((2, 3), (0, 4), (300, 1, 2))]),
    ("ndarray:float32", np.empty((3, 0), np.float32)),
    ("ndarray:int64", [[1, 2], [], [3]]),
    ("ndarray:int64", [[[1, 2], [3, 4]], [[5]]]),
    ("ndarray", [np.array([2**60]), np.array([0.5, 1], np.float32)]),
    ("ndarray:int32", [np.array([-1], np.int8), np.array([65_535, 1], np.uint16)]),
    ("json", [[], []]),
    ("json", [["a", "é"], [], [[1], [2, 3]], [True, 2]]),
    ("json", [{"a": 1, "b": [1.5, None, {"c": 10**30}]}, {}]),
    ("json", ["a", None]),
    ("json", [None, None]),
    ("png", [image(mode) for mode in ("RGB", "RGBA", "L", "LA", "P", "1")]),
    ("pil", [image(mode) for mode in ("RGB", "CMYK", "F", "I")]),
    ("list[png]", [[image("RGB"), image("P")], []]),
]


@pytest.mark.parametrize(("encoding", "values"), KEPT, ids=[encoding for encoding, _ in KEPT])
def test_both_readers_give_back_what_was_written(encoding, values, out, mosaic_rows):
    chosen, rows = written(values, out)
    assert chosen == encoding
    assert list(map(plain, rows)) == list(map(plain, values)) == [plain(row["x"]) for row in mosaic_rows(out)]


NOON = dt.datetime(2024, 2, 29, 12, 0, 0, 5, dt.timezone(dt.timedelta(hours=2)))
CHANGED = [
    ([NOON, NOON.date(), NOON.time()], "str", ["2024-02-29T12:00:00.000005+02:00", "2024-02-29", "12:00:00.000005"]),
    (np.array(["2024-01-01T00:00:00.000000001"], "M8[ns]"), "str", ["2024-01-01T00:00:00.000000001"]),
    ([dt.timedelta(seconds=-1.5), np.timedelta64(200_000, "D")], "str", ["-PT1.5S", "PT17280000000S"]),
    ([{"at": NOON.date(), "id": uuid.UUID(int=1)}], "json", [{"at": "2024-02-29", "id": str(uuid.UUID(int=1))}]),
    ([1, None, 2.5], "json", [1, None, 2.5]),
    ([2**60 + 1, 0.5], "json", [2**60 + 1, 0.5]),
    ([np.array([1, 2]), None], "json", [[1, 2], None]),
    (np.array([[True, False]]), "ndarray:uint8:2", [[1, 0]]),
]


@pytest.mark.parametrize(("values", "encoding", "expected"), CHANGED)
def test_a_change_of_type_is_told_unless_agreed_to(values, encoding, expected, tmp_path):
    with pytest.warns(UserWarning, match=f"Column 'x' has .* the encoding '{encoding}'") as told:
        chosen, rows = written(values, tmp_path / "told")
    assert (chosen, list(map(plain, rows))) == (encoding, list(map(plain, expected)))
    assert [warning.filename for warning in told] == [__file__]
    assert list(map(plain, written(values, tmp_path / "agreed", encodings={"x": encoding})[1])) == list(
        map(plain, rows)
    )


@pytest.mark.parametrize(
    "values", [[b"a", b"b", None], [image("L"), image("L"), None], [{}, {}, {1: 2}], [1, 2, {3}], [[], [], [b"a"]]]
)
def test_what_only_a_pickle_holds_is_refused_until_asked_for(values, out, mosaic_rows):
    with pytest.raises(fl.ConfigError, match=r"Column 'x' of row 2 of .*ds.map.*encodings=\{'x': 'pkl'\}"):
        written(values, out)
    assert not out.exists()
    assert list(map(plain, written(values, out, encodings={"x": "pkl"})[1])) == list(map(plain, values))
    assert len(mosaic_rows(out, allow_unsafe_types=True)) == 3


@pytest.mark.parametrize(
    ("values", "encoding", "reason"),
    [
        ([1, 256], "uint8", "256 does not fit in uint8"),
        ([1, -1], "uint64", "-1 does not fit in uint64"),
        ([1.0, 1.5], "int", "1.5 does not fit in int64"),
        ([1.0, 1e9], "float16", "does not fit in float16"),
        ([2**24, 2**24 + 1], "float32", "16777217 does not fit in float32"),
        ([[2**53], [2**53 + 1]], "ndarray:float64", "9007199254740993 does not fit in float64"),
        ([[1, 2], [70_000], []], "ndarray:uint16", "70000 does not fit in uint16"),
        (np.array([[1, 2], [3, -4]]), "ndarray:uint8:2", "-4 does not fit in uint8"),
        ([[1, 2], [3]], "ndarray:int32:2", r"cannot hold an array of shape \(1,\)"),
        ([1, None], "int", "cannot hold a null"),
        (["a", 5], "str", "cannot hold a value of type int"),
        (["a", "\ud800"], "str", "not valid Unicode.*'json'"),
        ([{}, {1: 2}], "json", "keys that are not strings"),
        ([b"", image("RGB")], "jpeg", "without loss"),
        ([image("L"), image("P")], "pil", "mode P"),
    ],
)
def test_an_encoding_given_by_hand_never_changes_a_value(values, encoding, reason, out):
    with pytest.raises(fl.ConfigError, match=f"Column 'x' of row 1 of .*{reason}"):
        written(values, out, encodings={"x": encoding})


def test_encodings_given_by_hand(out, mosaic_rows):
    image("RGB").save(jpeg := io.BytesIO(), "JPEG")
    columns = {"ids": [[1, 2]], "flag": [True], "score": [0.1], "photo": [jpeg.getvalue()], "odd": ["\ud800é"]}
    given = {"ids": "ndarray:uint16:2", "flag": "uint8", "score": "float32", "photo": "jpeg", "odd": "json"}
    assert fl.write(fl.from_arrays(columns), out, encodings=given, workers=0)["encodings"] == given
    assert jpeg.getvalue() in (out / "shard.00000.mds").read_bytes()
    for row in (fl.open(out)[0], *mosaic_rows(out)):
        assert (row["ids"].dtype, row["flag"], row["score"], row["odd"]) == (np.uint16, 1, np.float32(0.1), "\ud800é")
        assert row["photo"].format == "JPEG"


@pytest.mark.filterwarnings("ignore:Column")
@pytest.mark.parametrize(
    ("usual", "late", "encoding"),
    [
        (7, 0.5, "float64"),
        (7, None, "json"),
        ([], [1.5], "ndarray:float64"),
        (np.ones(2), np.ones(3), "ndarray:float64"),
    ],
)
def test_a_type_that_shows_late_gives_every_shard_one_encoding(usual, late, encoding, out):
    values = [usual] * 3000
    values[2222] = late  # between the sampled rows
    chosen, rows = written(values, out, shard_size=2000)
    shards = json.loads((out / "index.json").read_text())["shards"]
    assert len(shards) > 10 and {shard["column_encodings"][0] for shard in shards} == {chosen} == {encoding}
    assert all(np.array_equal(row, value) for row, value in zip(rows, values, strict=True))
    assert len(list(out.iterdir())) == len(shards) + 1


def test_arrow_types_survive(tmp_path, out):
    columns = {
        "small": pa.array([1, -2], pa.int8()),
        "ids": pa.array([[1, 2], []], pa.list_(pa.uint16())),
        "label": pa.array(["a", "b"]).dictionary_encode(),
        "meta": pa.array([{"n": 1, "tags": ["x"]}, None]),
    }
    with pa.ipc.new_file(tmp_path / "a.arrow", (table := pa.table(columns)).schema) as file:
        file.write(table)
    report = fl.write(fl.open(tmp_path / "a.arrow"), out)
    assert report["encodings"] == {"ids": "ndarray:uint16", "label": "str", "meta": "json", "small": "int8"}
    for row, expected in zip(fl.open(out), table.to_pylist(), strict=True):
        assert {name: plain(value) for name, value in row.items()} == {name: repr(v) for name, v in expected.items()}
