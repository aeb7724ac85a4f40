"""Formats from other packages: the example in examples/feedline-fasta, the registry, and `check_source`."""

import json
import shutil
import threading
import tomllib

import numpy as np
import pytest
from support import ROOT, run_python, through_json

import feedline as fl
from feedline.cli import main
from feedline.formats.registry import installed_formats
from feedline.sources import Dense, Format, Layout, Source, SpanSource, Values
from feedline.testing import check_source

EXAMPLE = ROOT / "examples/feedline-fasta"
ROWS = 90


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a package's metadata on the path, as an installer would, for this process and its children."""
    site = tmp_path / "site"
    site.mkdir()
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=":")

    def install_package(name, entry_points):
        (info := site / f"{name}-0.dist-info").mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 0\n")
        lines = [f"{key} = {value}" for key, value in entry_points.items()]
        (info / "entry_points.txt").write_text("\n".join(["[feedline.formats]", *lines]))
        installed_formats.cache_clear()
        return site

    yield install_package
    installed_formats.cache_clear()


@pytest.fixture
def fasta(install, tmp_path, tune):
    """Installs the example, and returns a folder of three files that make several blocks each."""
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    shutil.copy(EXAMPLE / "feedline_fasta.py", install("feedline_fasta", project["entry-points"]["feedline.formats"]))
    tune(file_block=300)
    (folder := tmp_path / "data").mkdir()
    for part in range(3):
        records = (f">{i}\n{'acgt' * (i % 5)}\nGG\n" for i in range(30 * part, 30 * part + 30))
        (folder / f"{part}.fasta").write_text("".join(records))
    (folder / "empty.fa").touch()
    (folder / "about.json").write_text("{}")
    return folder


def names(batches):
    return [int(name) for batch in batches for name in batch["name"]]


def test_the_example_is_found_and_keeps_the_promises(fasta):
    ds = fl.open(fasta)
    assert list(ds) == [{"name": str(i), "sequence": "acgt" * (i % 5) + "GG"} for i in range(ROWS)]
    assert fl.open(fasta / "1.fasta", columns=["sequence"], upper=True)[1] == {"sequence": "ACGTGG"}
    assert len(fl.open(fasta / "empty.fa")) == 0
    check_source(ds)
    with pytest.raises(fl.ConfigError, match="'fasta' has no option 'lower'. It has 'upper'"):
        fl.open(fasta, lower=True)
    (fasta / "a.xyz").write_text("what")
    with pytest.raises(fl.DataError, match="TSV, text and FASTA"):
        fl.open(fasta / "a.xyz")


def test_the_guide_shows_the_whole_example():
    code = (EXAMPLE / "feedline_fasta.py").read_text().split("\n\n", 1)[1]
    assert code in (ROOT / "docs/extending.md").read_text()


@pytest.mark.parametrize("cache", [None, False])
def test_a_state_moves_from_a_disk_to_a_store(fasta, bucket, cache):
    with fl.Loader(fl.open(fasta).shuffle(0, window=4), 8) as loader:
        expected = names(loader)
        loader.seek(step=3)
        state = through_json(loader.state_dict())
    remote = fl.open(bucket.upload(fasta), storage_options=bucket.options, cache=cache)
    with fl.Loader(remote.shuffle(0, window=4), 8) as loader:
        loader.load_state_dict(state)
        assert names(loader) == expected[24:]
    assert sorted(expected) == list(range(ROWS))

    (fasta / "0.fasta").write_text((fasta / "0.fasta").read_text().replace("GG", "CC"))
    with pytest.raises(fl.StateError):
        fl.Loader(fl.open(fasta).shuffle(0, window=4), 8).load_state_dict(state)


def test_configs_workers_and_commands(fasta, tmp_path, capsys):
    (config := tmp_path / "run.yaml").write_text(
        f"dataset: {{path: {fasta}, upper: true}}\nloader: {{batch_size: 45, workers: 1}}"
    )
    with fl.from_config(config) as loader:
        assert next(iter(loader))["sequence"][:2] == ["GG", "ACGTGG"]

    def report(*args):
        code = main([*map(str, args), "--json"])
        out, errors = capsys.readouterr()
        assert out, errors
        return code, json.loads(out)

    assert '"fasta"' in json.dumps(report("inspect", fasta)[1])
    assert report("verify", config)[0] == report("plan", config, "--nodes", 1)[0] == 0
    (fasta / "1.fasta").write_bytes(b">a\nGG\n>b\n\xff\n")
    (fasta / "2.fasta").write_bytes(b"GG\n")
    code, found = report("verify", fasta)
    problems = " ".join(fault["problem"] for fault in found["faults"])
    assert code == 1 and f"row 1 of {fasta}/1.fasta: UnicodeDecodeError" in problems
    assert f"{fasta}/2.fasta: it does not begin with '>'" in problems


def test_each_file_is_scanned_once(fasta, monkeypatch):
    from feedline_fasta import FastaSource

    scans, find_spans = [], FastaSource.find_spans
    monkeypatch.setattr(FastaSource, "find_spans", lambda self, file: scans.append(1) or find_spans(self, file))
    assert [len(fl.open(fasta)), len(fl.open(fasta)), len(scans)] == [ROWS, ROWS, 4]
    (fasta / "3.fasta").write_text(">new\nA\n")
    assert [len(fl.open(fasta)), len(scans)] == [ROWS + 1, 5]
    for _ in range(2):  # nothing tells one such object from another
        fl.open(fasta / "3.fasta", upper=object())
    assert len(scans) == 7


def test_built_in_formats_load_no_entry_point(fasta, tmp_path):
    fl.write(fl.range(5), tmp_path / "mds", workers=0)
    (tmp_path / "text").mkdir()
    (tmp_path / "text/a.jsonl").write_text('{"id": 1}\n' * 100)
    (tmp_path / "text/notes.yaml").write_text("small: true")
    code = """
        import json, sys
        import feedline as fl
        loaded = []
        for path in sys.argv[1:]:
            fl.open(path)
            loaded.append("feedline_fasta" in sys.modules)
        print(json.dumps(loaded))
    """
    assert run_python(code, tmp_path / "mds", tmp_path / "text", fasta) == [False, False, True]


class Bytes(Source):
    """The least that a source can be: a row for each byte."""

    columns = ("byte",)

    def __init__(self, files, columns, cache, *, plus=0):
        self.values = np.frombuffer(b"".join(file.read(0, file.size) for file in files), np.uint8) + plus
        self.layout = Layout([file.size for file in files])

    def read(self, rows, columns):
        return {"byte": Dense(self.values[rows])}


class PastTheEnd(SpanSource):
    columns = ("data",)

    def find_spans(self, file):
        return [(0, 2), (2, 9)] if file.read(1) == b"a" else [(0, 2), (1, 3)]

    def decode(self, data):
        return {"data": data}


@pytest.fixture
def register(install, monkeypatch):
    def register_formats(**formats):
        for name, format in formats.items():
            monkeypatch.setattr(fl.samplers, name, format, raising=False)  # any module that can be imported
        install("ours", {name: f"feedline.samplers:{name}" for name in formats})

    return register_formats


def test_a_source_needs_only_columns_layout_and_read(register, tmp_path):
    register(raw=Format("raw", Bytes, (".u8",), markers=("raw.txt",), magic=(b"\1\2",)))
    (folder := tmp_path / "data").mkdir()
    (folder / "a.u8").write_bytes(bytes(range(1, 200)))
    (folder / "b.parquet").touch()
    with pytest.raises(fl.ConfigError, match="several formats"):
        fl.open(folder)
    (folder / "raw.txt").touch()
    check_source(fl.open(folder))
    assert len(fl.open(shutil.copy(folder / "a.u8", tmp_path / "nameless"))) == 199

    def evens(**options):
        ds = fl.open(folder, **options).filter(lambda batch: scans.append(1) or batch["byte"] % 2 == 0, cache_key="k")
        return len(ds)

    scans = []
    assert (evens(), evens(plus=1)) == (99, 100)
    scans.clear()
    assert (evens(), scans) == (99, [])


def test_impossible_spans_are_refused(register, tmp_path):
    register(spans=Format("spans", PastTheEnd, (".span",)))
    for text, problem in (("abc", "truncated: the row ends at byte 9 of 3"), ("xyz", "overlaps")):
        (tmp_path / f"{text}.span").write_text(text)
        with pytest.raises(fl.DataError, match=f"row 1 of .*{text}.span.*{problem}"):
            fl.open(tmp_path / f"{text}.span")


@pytest.mark.parametrize(
    ("broken", "problem"),
    [
        (3, "not a feedline.sources.Format"),
        (Format("csv", Bytes), "already named"),
        (Format("b", Bytes, ".b"), "tuple"),
    ],
)
def test_a_broken_entry_point_leaves_the_others_working(register, tmp_path, broken, problem):
    register(broken=broken, raw=Format("raw", Bytes, (".u8",)))
    (tmp_path / "a.u8").write_bytes(b"abc")
    with pytest.warns(UserWarning, match=f"feedline.samplers:broken cannot be used.*{problem}"):
        assert len(fl.open(tmp_path / "a.u8")) == 3


def test_two_formats_with_one_suffix_need_a_choice(register, tmp_path):
    register(one=Format("one", Bytes, (".u8",)), two=Format("two", Bytes, (".u8",)))
    (tmp_path / "a.u8").write_bytes(b"abc")
    with pytest.raises(fl.ConfigError, match="'one', 'two' all read.*format="):
        fl.open(tmp_path / "a.u8")
    assert len(fl.open(tmp_path / "a.u8", format="two")) == 3


class Faulty(Source):
    columns, layout = ("id",), Layout([5, 5])

    def __init__(self, fault):
        self.fault, self.held = fault, [np.array([row]) for row in range(10)]
        self.lock = threading.Lock() if fault == "pickle" else None

    def read(self, rows, columns):
        return {
            "order given": {"id": Dense(np.sort(rows))},
            "has 9 of 10 rows": {"id": Dense(rows[1:])},
            "changes later reads": {"id": Values([self.held[row] for row in rows])},
            "must be a Dense": {"id": rows},
            "asked for the columns": {},
        }.get(self.fault, {"id": Dense(rows.copy())})


@pytest.mark.parametrize(
    "fault",
    ["order given", "has 9 of 10 rows", "changes later reads", "must be a Dense", "asked for the columns", "pickle"],
)
def test_check_source_names_the_broken_promise(fault):
    check_source(Faulty(None))
    with pytest.raises(AssertionError, match=fault):
        check_source(Faulty(fault))
