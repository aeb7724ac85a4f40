"""JSON Lines, other JSON files, and lines of text."""

import gzip
import json
import math
import random

import numpy as np
import pytest

import feedline as fl
from feedline.errors import RowError

ROWS = [{"id": i, "text": f'é {{"{i}\\', "ids": [i, -1], "meta": {"a": [{}]}} for i in range(3)]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
CLEAN = "".join(f"{line}\n" for line in LINES)


@pytest.fixture
def opened(tmp_path):
    def open_text(text, name="t.jsonl", **options):
        text = "".join(f"{json.dumps(row)}\n" for row in text) if isinstance(text, list) else text
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return fl.open(tmp_path / name, **options)

    return open_text


SAME = {
    "clean": CLEAN,
    "mark": CLEAN.encode("utf-8-sig"),
    "marks from cat": "".join(f"\ufeff{line}\n" for line in LINES),
    "utf-16": CLEAN.encode("utf-16"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no final newline": CLEAN.rstrip(),
    "blank lines": "\n" + CLEAN.replace("\n", " \n\t \n\n"),
    "array": json.dumps(ROWS),
    "pretty array": json.dumps(ROWS, indent=2).replace("\n", "\r\n") + "\r\n",
    "array by line": "[\n" + ",\n".join(LINES) + "\n]\n",
    "pretty objects": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "objects on one line": "".join(LINES),
    "commas": ",\n".join(LINES),
    "other key order": [ROWS[0], dict(reversed(ROWS[1].items())), ROWS[2]],
}


@pytest.mark.parametrize("form", SAME)
@pytest.mark.parametrize("cache", [None, False])
def test_files_saved_in_other_ways_read_the_same(opened, form, cache):
    ds = opened(SAME[form], cache=cache)
    assert list(ds) == ROWS
    assert np.array_equal(ds.take([2, 0])["ids"], [[2, -1], [0, -1]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\nid,text\n1,a\n", "line 2 .*'id,text' is not valid JSON.*format='text'"),
        ("plain words\n" * 200 + CLEAN, "line 1 .*not valid JSON"),
        ("[1, 2]\n[3, 4]\n", "line 1 .*not an object"),
        ("{'id': 1}\n", "line 1 .*double quotes"),
        ('[{"a": 1}]\n[{"a": 2}]\n', "line 1 .*stands where an object should"),
        ('[{"a": 1},\n5,\n{"a": 2}]', "line 2 .*stands where an object should"),
        ('[{"a": 1},\n{"a": ', "line 2 .*truncated"),
        ('[{"a": 1},\n{"a": 2}', "line 2 .*array is closed"),
        ('{\n "a": 1\n}\n}', "line 4 .*stands where"),
        ("[]", "has no columns"),
        ([{str(key): 1} for key in range(10_001)], "limit of 10,000 different keys"),
    ],
    ids=range(11),
)
def test_refusals(opened, text, message):
    with pytest.raises(fl.DataError, match=message) as refusal:
        opened(text)
    assert "t.jsonl" in str(refusal.value) and not isinstance(refusal.value, RowError)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"id": 1, "text": "cut', "not valid JSON"),
        (b'{"id": 1} {"id": 2}', "Extra data"),
        (b"null", "not an object"),
        (b'{"text": "caf\xe9"}', "0xE9.*encoding="),
        (b'{"meta": ' + b"[" * 100_000, "nested too deeply"),
    ],
    ids=range(5),
)
@pytest.mark.parametrize("place", [0, 2, 3])
def test_a_bad_line_is_a_row_that_raises(opened, tune, line, cause, place):
    tune(text_block=100)
    lines = [text.encode() for text in LINES]
    ds = opened(gzip.compress(b"\r\n\r\n".join([*lines[:place], line, *lines[place:]])), "t.jsonl.gz")
    assert [ds[row] for row in range(4) if row != place] == ROWS
    with pytest.raises(RowError, match=rf"row {place}, on line {2 * place + 1} of .*t.jsonl.gz: .*{cause}"):
        ds.take([3, 2, 1, 0])


@pytest.mark.parametrize(
    ("usual", "late", "dtype"),
    [
        (1, 2, "int64"),
        (1, 2**63 - 1, "int64"),
        (1, 0.5, "float64"),
        (1, math.inf, "float64"),
        (True, False, "bool"),
        ([1], [0.5], "float64"),
        ([1], [-math.inf], "float64"),
        ([], [0.5], "float64"),
        ([], [], "int64"),
        ([1], [-(2**63)], "int64"),
        ([True], [False], "bool"),
        (1, 2**63, None),
        (1, 10**30, None),
        (0.5, 2**53 + 1, None),
        (0.5, 10**30, None),
        (1, True, None),
        (1, "1", None),
        (1, [1], None),
        ([1], [2**63], None),
        ([0.5], [2**53 + 1], None),
        ([1], [None], None),
        ([1], [[1]], None),
        ([1], 1, None),
        ([1], "[1]", None),
        ("a", "\ud800", None),
    ],
    ids=ascii,
)
def test_a_type_that_shows_late_holds_for_every_batch(opened, usual, late, dtype):
    ds = opened([{"x": usual}] * 1500 + [{"x": late}])
    for row, value in ((0, usual), (1500, late)):
        batch = ds.take([row])["x"]
        if dtype:
            assert (batch.dtype, batch.tolist()) == (dtype, [value])
        else:
            assert repr(batch) == repr([value])


def test_a_loader_can_mask_bad_lines(opened):
    ds = opened('{"id": 0}\n{"id": \n{"id": 2}\n{"id": 3}\n')
    batches = list(fl.Loader(ds, 2, on_error="mask"))
    assert [batch["id"][batch["_valid"]].tolist() for batch in batches] == [[0], [2, 3]]


def test_nulls_and_late_keys(opened):
    ds = opened([{"a": 1, "f": 1}] * 1500 + [{"a": None, "f": math.nan, 'q"\\': "x", "ids": [1]}])
    assert ds.columns == ["a", "f", 'q"\\', "ids"]
    assert ds[0] == {"a": 1, "f": 1.0, 'q"\\': None, "ids": None}
    batch = ds.take([0, 1500])
    assert (batch["a"], batch["ids"], math.isnan(batch["f"][1])) == ([1, None], [None, [1]], True)
    assert ds.take([0, 1])["a"].dtype == np.int64
    first, second = fl.Loader(ds.select([0, 1, 2, 1500]), 2)
    assert (first["a"].tolist(), second["a"]) == ([1, 1], [1, None])


def test_token_lists_pad_and_go_ragged(opened):
    ds = opened('{"input_ids": [5,6, 7]}\n{"input_ids": [ ]}\n{"input_ids": [ -8 ]}\n')
    batch = ds.pad().take([0, 1, 2])
    assert batch["input_ids"].tolist() == [[5, 6, 7], [0, 0, 0], [-8, 0, 0]]
    assert batch["attention_mask"].sum(axis=1).tolist() == [3, 0, 1]
    assert [array.tolist() for array in ds.ragged().take([2, 1])["input_ids"]] == [[-8], []]
    assert sorted(ds.pack(4).take([0])["input_ids"][0].tolist()) == [-8, 5, 6, 7]
    assert ds.take([0])["input_ids"].flags.writeable
    with pytest.raises(fl.ConfigError, match=r"row 2 of .*t.jsonl.*pad"):
        ds.take([0, 2])


@pytest.mark.parametrize("digits", [1, 8, 9, 18])
def test_integer_lists_agree_with_the_json_module(opened, digits):
    rng = random.Random(digits)
    lists = [
        [rng.choice([1, 1, -1]) * rng.randrange(10 ** rng.randint(1, digits)) for _ in range(rng.choice([0, 1, 400]))]
        for _ in range(1000)
    ]
    text = "\n".join(json.dumps({"x": x}, separators=rng.choice([(",", ":"), (" , ", ": ")])) for x in lists)
    assert [row.tolist() for row in opened(text).ragged().take(np.arange(1000))["x"]] == lists


def test_a_bad_line_never_passes_for_a_list_of_integers(opened):
    ds = opened(b'{"x": [1]}\n{"x": [2.5], "note": "\xe9"}\n', columns=["x"])
    with pytest.raises(RowError, match="line 2 .*not a list of integers"):
        ds.take([0, 1])


def test_files_that_conflict(opened, tmp_path):
    opened([{"id": 1, "text": "a"}])
    opened([{"id": "x", "text": "b", "more": 1}], "u.jsonl")
    with pytest.raises(fl.DataError, match=r"'id' holds \w+ in .*[tu].jsonl, but \w+ in .*[tu].jsonl"):
        len(fl.open(tmp_path))
    assert list(fl.open(tmp_path, columns=["more"])) == [{"more": None}, {"more": 1}]
    opened([{"licence": "MIT"}], "v.jsonl")
    with pytest.raises(fl.DataError, match="v.jsonl has the keys 'licence'"):
        len(fl.open(tmp_path, columns=["text"]))


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_line_numbers_are_right_anywhere_in_a_block(opened, tune, ending):
    tune(text_line_marks=7)
    ds = opened(ending.join([LINES[0], *["bad", ""] * 20]))
    for row in range(1, 21):
        with pytest.raises(RowError, match=f"line {2 * row} of"):
            ds[row]


def test_encodings(opened):
    with pytest.raises(fl.DataError, match="no byte-order mark.*utf-16-be"):
        opened(CLEAN.encode("utf-16-be"), encoding="utf-16")
    assert list(opened(CLEAN.encode("cp1252"), encoding="cp1252")) == ROWS
    assert list(opened(CLEAN.encode("utf-8-sig"), encoding="cp1252")) == ROWS
    with pytest.raises(fl.ConfigError, match="is UTF-8, and would be garbled"):
        opened(CLEAN, encoding="cp1252")
    with pytest.raises(fl.DataError, match="t.txt: line 2 is not valid cp1252"):
        opened(b"a\n\x81\n", "t.txt", encoding="cp1252")
    with pytest.raises(fl.DataError, match="line 2 of .*t.txt: it is not UTF-8"):
        opened(b"a\ncaf\xe9\n", "t.txt")


def test_a_line_past_the_limit_is_refused_before_its_end(opened, tune):
    tune(text_longest_row=1 << 20)
    endless = gzip.compress(b"a\n") + gzip.compress(b"x" * (1 << 20)) * 1000 + b"damage that is never reached"
    with pytest.raises(fl.DataError, match="line 2 .*longer than the limit"):
        opened(endless, "t.txt.gz")


@pytest.mark.parametrize("seed", range(20))
def test_lines_agree_with_python(opened, tmp_path, tune, seed):
    rng = random.Random(seed)
    tune(text_local_read=rng.choice([1, 7, 100]), text_head=16, text_block=rng.choice([3, 40]))
    text = "".join(rng.choices('\r\n\n aé"\u2028\x85', k=80))
    for cache in (None, False):
        every = opened(text, "t.txt", keep_blank_lines=True, cache=cache)
        with open(tmp_path / "t.txt", encoding="utf-8") as file:
            lines = [line.removesuffix("\n") for line in file]
        assert [row["text"] for row in every] == lines
        filled = fl.open(tmp_path / "t.txt", cache=cache)
        assert [row["text"] for row in filled] == [line for line in lines if line.strip(" ")]


@pytest.mark.parametrize("seed", range(10))
def test_arrays_agree_with_the_json_module(opened, tune, seed):
    rng = random.Random(seed)
    tune(text_local_read=rng.choice([3, 100]), text_block=150, json_slab=rng.choice([11, 1000]))
    rows = [{"a": {"b": "".join(rng.choices('{}[]"\\,\n', k=rng.randrange(7)))}} for _ in range(40)]
    for cache in (None, False):
        assert list(opened(json.dumps(rows, indent=rng.choice([None, 1])), "t.json", cache=cache)) == rows
