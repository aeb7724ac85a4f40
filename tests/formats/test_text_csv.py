"""CSV and TSV files, as people save them."""

import csv
import io
import random

import numpy as np
import pytest

import feedline as fl
from feedline.errors import RowError

CLEAN = 'id,name,score\n1,Zoë,1.5\n2,"a, ""b""",2\n3,"two\nlines",-0.25\n'
ROWS = [
    {"id": 1, "name": "Zoë", "score": 1.5},
    {"id": 2, "name": 'a, "b"', "score": 2.0},
    {"id": 3, "name": "two\nlines", "score": -0.25},
]


@pytest.fixture
def table(tmp_path):
    def opened(text, name="t.csv", **options):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return fl.open(tmp_path / name, **options)

    return opened


def saved(ending="\n", title="", extra=(), **dialect):
    out = io.StringIO(newline="")
    writer = csv.writer(out, lineterminator="\r\n", **dialect)
    writer.writerows([[*ROWS[0], *extra], *([*row.values(), *extra] for row in ROWS)])
    return title + out.getvalue().replace("\r\n", ending)


SAME = {
    "clean": CLEAN,
    "utf-8 mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 big-endian": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "crlf": saved("\r\n"),
    "cr": saved("\r"),
    "cr crlf": saved("\r\r\n"),
    "no final newline": CLEAN.rstrip(),
    "semicolons": saved(delimiter=";"),
    "tabs": saved(delimiter="\t"),
    "pipes": saved(delimiter="|"),
    "excel hint": saved("\r\n", "sep=^\r\n", delimiter="^"),
    "blank lines": "\n \n" + saved("\n\n\t\n"),
    "empty rows": saved("\n,,\n"),
    "all quoted": saved(quoting=csv.QUOTE_ALL),
    "empty columns": saved(extra=["", ""]),
    "delimiter after rows only": CLEAN.replace("5\n", "5,\n"),
    "spaces": 'id, name, score\n1, Zoë, 1.5\n2,  "a, ""b""", 2\n3, "two\nlines", -0.25\n',
    "padded header": CLEAN.replace("name", " name "),
}


@pytest.mark.parametrize("form", SAME)
def test_files_saved_in_other_ways_read_the_same(table, form):
    ds = table(SAME[form])
    assert list(ds) == ROWS
    batch = ds.take([1, 0])
    assert (batch["id"].dtype, batch["score"].dtype, batch["name"]) == (np.int64, np.float64, ['a, "b"', "Zoë"])


REFUSED = {
    "windows": (CLEAN.encode("cp1252"), "line 2 .*0xEB.*encoding='cp1252'", {"encoding": "cp1252"}),
    "utf-16 unmarked": (CLEAN.encode("utf-16-le"), "not a text file.*utf-16-le", {"encoding": "utf-16-le"}),
    "title": ("Report\n\n" + CLEAN, "line 3 .*3 fields.*'Report' has 1.*skip_lines=", {"skip_lines": 2}),
    "title, semicolons": (saved(title="Report\n", delimiter=";"), "line 2 .*skip_lines=", {"skip_lines": 1}),
    "padded title": ("Report,,\n" + CLEAN, "line 2 .*no name.*skip_lines=", {"skip_lines": 1}),
    "no header": (CLEAN.partition("\n")[2], "looks like a row.*names=", {"names": list(ROWS[0])}),
    "name twice": (CLEAN.replace("name", "id"), "line 1 .*'id' more than", {"names": list(ROWS[0]), "skip_lines": 1}),
    "name missing": (CLEAN.replace("name", ""), "column 2 .*no name", {"names": list(ROWS[0]), "skip_lines": 1}),
    "too many": (CLEAN + "4,a,b,1\n", "line 6 .*4 fields", None),
    "too few": (CLEAN + "4,a\n", "line 6 .*2 fields", None),
    "unclosed quote": (CLEAN + '4,"a,1\n5,b,2\n', "line 6 .*never closed", None),
    "text after a quote": (CLEAN + '4,"a" b,1\n', "line 6 .*closing quote.*quoted=False", None),
    "joined files": (CLEAN + CLEAN, "line 6 .*header stands here again", None),
    "two delimiters": ("name;price, net\nx;1,5\n", "line 1 .*',', ';'.*delimiter=", None),
    "spreadsheet": (b"PK\3\4\x14\0\0\0\x08\0" * 9, "not a text file", None),
    "empty": ("", "has no columns", None),
    "git lfs": ("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull", None),
}


@pytest.mark.parametrize("form", REFUSED)
def test_a_refusal_names_file_line_and_remedy(table, form):
    text, message, remedy = REFUSED[form]
    with pytest.raises(fl.DataError, match=message) as refusal:
        table(text)
    assert "t.csv" in str(refusal.value)
    if remedy:
        assert list(table(text, **remedy)) == ROWS


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1", "-2", " 3 "], [1, -2, 3]),
        (["1", "2.5", ".5", "1e3", "+1.", "-inf"], [1.0, 2.5, 0.5, 1000.0, 1.0, -np.inf]),
        (["1", "", "NA", "null"], [1, None, None, None]),
        (["1e3", "1,234", "-0,91", "2", "1,5E-3", "NA"], [1000.0, 1.234, -0.91, 2.0, 0.0015, None]),
        (["true", "FALSE", ""], [True, False, None]),
        ([str(2**63 - 1), str(-(2**63)), str(2**53 + 1)], [2**63 - 1, -(2**63), 2**53 + 1]),
        *[
            (cells, cells)
            for cells in (
                ["1", "007"],
                ["1", "+4915112345"],
                ["1", str(2**63)],
                ["0.5", str(2**53 + 1)],
                ["1,5", "2", "1,2,3"],
                ["-", "?", "x"],
                [*map(str, range(1, 23)), "X", "Y"],
                ["5", "note", *[""] * 200],
                ["NA", "", "DE"],
                ["NA", "None"],
                ["Nan", "Infinity"],
                ["1", "true"],
                ["1_000", "1"],
                ["١", "1"],  # noqa: RUF001
                ['5" disk', 'a""b', "\0"],
            )
        ],
    ],
    ids=ascii,
)
@pytest.mark.parametrize("chunk", [4, 1000])
def test_values_stay_exact(table, tune, cells, values, chunk):
    tune(text_local_read=chunk)
    ds = table("key;value\n" + "".join(f"k;{cell}\n" for cell in cells))
    assert [(row["value"], type(row["value"])) for row in ds] == [(value, type(value)) for value in values]


def test_types_are_decided_over_all_rows_of_all_files(table, tmp_path, tune):
    tune(text_local_read=64)
    table("a,b,c\n" + "1,2,3\n" * 500 + "1.5,2,3\n")
    table("c;a;b\n" + ";1;x\n" * 20, "u.csv")
    ds = fl.open(tmp_path)
    batch = ds.take([0, 1])
    assert (batch["a"].dtype, batch["b"], batch["c"].dtype) == (np.float64, ["2", "2"], np.int64)
    assert ds.take([501, 0])["c"] == [None, 3]
    assert ds[501] == {"a": 1.0, "b": "x", "c": None}


def test_files_need_the_same_columns(table, tmp_path):
    table("a,b\n1,2\n")
    table("a,c\n3,4\n", "u.csv")
    (tmp_path / "v.csv").touch()
    with pytest.raises(fl.DataError, match=r"t.csv has no column 'c', which .*u.csv has"):
        len(fl.open(tmp_path))
    assert list(fl.open(tmp_path, columns=["a"])) == [{"a": 1}, {"a": 3}]
    with pytest.raises(fl.ConfigError, match="no column 'z'.*'a', 'b'"):
        fl.open(tmp_path, columns=["z"])


def test_dtypes_overrule(table):
    text = "version,code\n1.10,007\n2.0,x\n"
    ds = table(text, dtypes={"version": str, "code": "int64"})
    assert ds[0] == {"version": "1.10", "code": 7}
    with pytest.raises(RowError, match=r"line 3 of .*t.csv: its 'code' is 'x', which cannot be read as int64"):
        ds[1]
    with pytest.raises(RowError, match="'1,5'"):
        table("a|b\nx|1,5\n", dtypes={"b": float})[0]
    assert table("a;b\nx;1,5\n", dtypes={"b": float})[0]["b"] == 1.5
    assert table("a;b\nx;1,5\n", dtypes={"b": str})[0]["b"] == "1,5"


MANY = "x;2.5\n" * 300


@pytest.mark.parametrize(
    ("text", "message", "remedy", "last"),
    [
        (f"a;b\n{MANY}x;#DIV/0!\n", "302 .*'#DIV/0!' is not a number", {}, "#DIV/0!"),
        (f"a;b\nx;kg\n{MANY}Total;see below\n", "2 .*'kg' is not a number", {}, "see below"),
        ("a;b\nx;1\nx;#REF!\nx;?\n", "3 .*'#REF!' is not a number", {}, "?"),
        ('a;b\n"x\ny";1,5\nx;-\n', "4 .*'-' is not a number", {}, "-"),
        ('a,b\nx,12\nx,"1,234.5"\n', "3 .*'1,234.5' has marks between its thousands", {}, "1,234.5"),
        ("a;b\nx;0,5\nx;1.234,5\n", "3 .*thousands", {}, "1.234,5"),
        ("a;b\nx;12\nx;1,234\n", "3 .*'1,234' has a comma.*decimal=','", {"decimal": ","}, 1.234),
        ("a\tb\nx\t6,27\n", "2 .*decimal=','", {"decimal": ","}, 6.27),
        ('a,b\nx,"0,5"\n', "2 .*decimal=','", {"decimal": ","}, 0.5),
        ("a;b\n0,5;1.234\n", "2 .*'1.234' has a point", {"dtypes": {"b": float}}, 1.234),
        ("a;b\nx;0,5\nx;0.25\n", "3 .*'0.25' has a point", {"dtypes": {"b": float}}, 0.25),
        ("a;b\nx;1\nx;1.000.000\n", "3 .*thousands", {}, "1.000.000"),
        ("a;b\nx;1\nx;\u22122\n", "3 .*is not a number", {}, "\u22122"),
        ("a;b\nx;1\nx;(2.5)\n", "3 .*is not a number", {}, "(2.5)"),
        ("a;b\nx;1\nx;Total\n", "3 .*'Total' is not a number", {}, "Total"),
    ],
    ids=range(15),
)
@pytest.mark.parametrize("chunk", [16, 1 << 20])
def test_a_cell_that_spoils_a_column_of_numbers_is_named(table, tune, text, message, remedy, last, chunk):
    tune(text_local_read=chunk)
    with pytest.raises(fl.DataError, match=f"line {message}.*'str'") as refusal:
        table(text)
    assert "t.csv: column 'b'" in str(refusal.value)
    assert table(text, **remedy or {"dtypes": {"b": str}})[-1]["b"] == last
    assert table(text, columns=["a"]).columns == ["a"]


def test_an_odd_cell_is_judged_among_all_files(table, tmp_path):
    table(f"a;b\n{MANY}")
    table("a;b\nx;oops\n", "u.csv")
    with pytest.raises(fl.DataError, match="line 2 of .*u.csv.*'oops'"):
        len(fl.open(tmp_path))


def test_one_column_can_show_that_commas_are_decimal(table):
    assert table("a;b;c\n0,5;1,234;2.1\n")[0] == {"a": 0.5, "b": 1.234, "c": 2.1}
    with pytest.raises(fl.DataError, match="looks like a row"):
        table("x;0,5\ny;1\n")


def test_a_state_from_decimal_commas_as_strings_goes_on_with_numbers(table):
    text = "a;b\n" + "".join(f"x;{row},5\n" for row in range(8))
    (before := fl.Loader(table(text, dtypes={"b": str}), 2)).seek(3)
    (resumed := fl.Loader(table(text), 2)).load_state_dict(before.state_dict())
    assert next(iter(resumed))["b"].tolist() == [6.5, 7.5]


def test_tsv(table):
    assert list(table("a, b\tc\nx, y\tz\n", "t.tsv")) == [{"a, b": "x, y", "c": "z"}]
    assert list(table("text\nx, y\nz, w\nu, v\n", "t.tsv")) == [{"text": text} for text in ("x, y", "z, w", "u, v")]
    text = 'a\tb\n"Hi," he said\t"\n'
    with pytest.raises(fl.DataError, match="line 2 .*quoted=False"):
        table(text, "t.tsv")
    assert list(table(text, "t.tsv", quoted=False)) == [{"a": '"Hi," he said', "b": '"'}]


def test_headers_that_look_odd(table):
    assert list(table(",a\n0,x\n")) == [{"Unnamed: 0": 0, "a": "x"}]
    twice_saved = {"Unnamed: 0.2": 0, "Unnamed: 0.1": 4, "Unnamed: 0": 5, "a": "x"}
    assert list(table(",Unnamed: 0.1,Unnamed: 0,a\n0,4,5,x\n")) == [twice_saved]
    assert list(table("0,1\n5,6\n")) == [{"0": 5, "1": 6}]
    assert list(table("land,2019,2020\nx,5,6\n")) == [{"land": "x", "2019": 5, "2020": 6}]
    assert list(table('text\ntext\n""\n')) == [{"text": "text"}, {"text": ""}]
    ds = table("a,b")
    assert (len(ds), ds.columns) == (0, ["a", "b"])


@pytest.mark.parametrize(
    "options",
    [
        {"delimiter": "::"},
        {"delimiter": '"'},
        {"encoding": "klingon"},
        {"encoding": "hex"},
        {"names": "abc"},
        {"names": ["a", "a", "b"]},
        {"skip_lines": -1},
        {"quoted": "no"},
        {"dtypes": {"id": "complex"}},
        {"dtypes": "str"},
        {"decimal": ";"},
    ],
    ids=str,
)
def test_bad_options(table, options):
    with pytest.raises(fl.ConfigError, match=next(iter(options))):
        table(CLEAN, **options)


def test_limits(table, tune):
    with pytest.raises(fl.DataError, match="limit is 100,000"):
        table("a," * 100_001 + "\n")
    with pytest.raises(fl.DataError, match="header does not end"):
        table("a" * (5 << 20))
    tune(text_longest_row=1 << 20)
    with pytest.raises(fl.DataError, match="line 3 .*longer than the limit of 1 MiB"):
        table('a,b\n1,2\n"' + "3,4\n" * (1 << 20))


@pytest.mark.parametrize("seed", range(30))
def test_agrees_with_the_csv_module(table, tune, seed):
    rng = random.Random(seed)
    tune(
        text_local_read=rng.choice([1, 7, 100]),
        text_block=rng.choice([30, 200]),
        csv_slab=rng.choice([10, 300]),
        csv_slab_per_column=1,
    )
    names, delimiter = list("abcd"[: rng.randint(1, 4)]), rng.choice(",;\t")
    rows = [["".join(rng.choices(',;\t"\r\n xé\\', k=rng.randrange(6))) for _ in names] for _ in range(30)]
    rows = [["x"] * len(names), *(row for row in rows if "".join(row).strip(" \t"))]
    out = io.StringIO(newline="")
    quoting = rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
    csv.writer(out, delimiter=delimiter, quoting=quoting).writerows([names, *rows])
    text = out.getvalue() + delimiter.join(['5" x""'] * len(names)) * (seed % 2)
    expected = list(csv.DictReader(io.StringIO(text, newline=""), delimiter=delimiter))
    for cache in (None, False):
        assert list(table(text, delimiter=delimiter, cache=cache)) == expected
