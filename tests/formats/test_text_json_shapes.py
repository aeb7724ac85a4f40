"""JSON files whose rows lie under a key, and rows that are very long."""

import gzip
import json
import tracemalloc

import pytest

import feedline as fl
from feedline.cli import main

ROWS = [{"q": 'a ] \\" } "data": [', "ids": [1, 2]}, {"q": "é\\", "ids": []}, {"q": "c", "ids": [3]}]
WRAPPED = {"note": '"data": [\\', "info": {"data": [{"q": "no"}]}, "n": 1.5, "data": ROWS, "more": [{"q": "nor"}]}


def saved(folder, value, name="t.json", **options):
    (folder / name).write_text(value if isinstance(value, str) else json.dumps(value, **options))
    return folder / name


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("chunk", [1, 7, 1000])
def test_rows_under_a_key(tmp_path, tune, indent, chunk):
    tune(text_local_read=chunk, text_block=50)
    path = saved(tmp_path, WRAPPED, indent=indent)
    (tmp_path / "t2.json.gz").write_bytes(gzip.compress(path.read_bytes()))
    with pytest.raises(fl.DataError, match="t.json is one JSON object.*'data', 'more'.*field='data'"):
        fl.open(tmp_path)
    for cache in (None, False):
        assert list(fl.open(tmp_path, field="data", cache=cache)) == ROWS * 2
    assert list(fl.open(path, field="more")) == WRAPPED["more"]
    assert list(fl.open(path, field=False)) == [WRAPPED]


def test_what_lies_around_the_rows_may_be_longer_than_a_row(tmp_path, tune):
    tune(text_local_read=64, text_longest_row=200)
    path = saved(tmp_path, {"before": [0] * 999, "data": ROWS, "after": [0] * 999})
    assert list(fl.open(path, field="data")) == ROWS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"rows": [{"a": 1}], "data": {}}', "no list under the key 'data'. Pass field= with one of 'rows'"),
        ('{"data": [{"a": 1}', "truncated"),
        ('{"data": [{"a": 1}], "x": [', "truncated"),
        ('{"data": [{"a": 1}]}\n{"data": [{"a": 2}]}', "needs one JSON object"),
        ('[{"data": [{"a": 1}]}]', "needs one JSON object"),
        ('{"data": [{"a": 1}], "data": [{"a": 2}]}', "twice"),
        ('{"x": 1,\n"data": [\n{"a": 1},\n5, {"a": 2}]}', "line 4 .*stands where an object should"),
        ('{data: [{"a": 1}]}', "not valid JSON"),
    ],
)
def test_a_field_that_does_not_fit_is_refused(tmp_path, text, message):
    with pytest.raises(fl.DataError, match=message):
        fl.open(saved(tmp_path, text), field="data")


@pytest.mark.parametrize(
    "table", [{"a": {"0": 1, "1": 2}}, {"text": ["a", "b"], "label": [0, 1]}, {"version": 1, "data": [[1], [2]]}]
)
def test_a_table_in_one_object_is_not_read_as_one_row(tmp_path, table):
    with pytest.raises(fl.DataError, match="whole table.*field=False"):
        fl.open(saved(tmp_path, table))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("t.jsonl", {"data": ROWS}),
        ("t.json", [{"data": ROWS}]),
        ("t.json", {"messages": [{"content": 'a "}', "role": "user"}]}),
        ("t.json", {"text": "a", "tags": ["x"]}),
    ],
)
def test_one_row_may_hold_a_list(tmp_path, name, value):
    assert list(fl.open(saved(tmp_path, value, name))) == (value if isinstance(value, list) else [value])


def test_field_in_a_config_and_in_a_command(tmp_path, capsys):
    path = saved(tmp_path, WRAPPED)
    config = saved(tmp_path, f"dataset: {{path: {path}, field: data}}\nloader: {{batch_size: 3}}\n", "run.yaml")
    for arguments in ([str(config)], [str(path), "-o", "field=data"]):
        assert main(["convert", *arguments, "--out", str(tmp_path / "out"), "--overwrite", "--workers", "0"]) == 0
        assert [row["q"] for row in fl.open(tmp_path / "out")] == [row["q"] for row in ROWS]
    assert main(["verify", str(path), "-o", "field=data"]) == 0


def test_long_rows_read_as_short_ones_do(tmp_path, tune):
    long = {"i": [-5, 2**60] * 20, "f": [1, 0.5] * 20, "b": [True, False] * 20, "s": ["a,"] * 20, "o": {"k": [1]}}
    rows = [long, {"i": [], "f": [float("inf")], "b": None, "s": [], "o": None}, {**long, "f": [float("-inf")] * 30}]
    path = saved(tmp_path, "\n".join(map(json.dumps, rows)), "t.jsonl")
    usual = fl.open(path, cache=False).ragged().take([2, 1, 0])
    tune(json_long_row=100, json_slab=8)
    ds = fl.open(path, cache=False)
    assert list(ds) == rows
    assert repr(ds.ragged().take([2, 1, 0])) == repr(usual)


@pytest.mark.parametrize("item", ["1000", "0.25"])
def test_a_long_list_takes_memory_in_proportion(tmp_path, tune, item):
    tune(json_long_row=1 << 16, json_slab=1 << 12, text_local_read=1 << 14)
    path = saved(tmp_path, f'{{}}\n{{"x": [{",".join([item] * 200_000)}]}}', "t.jsonl")
    fl.open(saved(tmp_path, {"x": [1]})).take([0])  # imports
    tracemalloc.start()
    try:
        assert fl.open(path).take([1])["x"].shape == (1, 200_000)
        assert tracemalloc.get_traced_memory()[1] < 7 * path.stat().st_size
    finally:
        tracemalloc.stop()
