"""Packing with no scan."""

import gzip
import hashlib
import json
import os
import pickle
import re
import shutil
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizer_folders
from formats.writers import FORMATS, parts_of
from servers import folder_as_store
from support import flat, ranks, start_python, through_json, write_mds

import feedline as fl
from feedline.dataset.pack.lanes import _Bookmarks

LENGTH = 64


def tokens_of(document):
    """No two tokens of a corpus are equal, and none is 0. A few documents are longer than a pack."""
    length = int(np.random.default_rng(document).lognormal(2.5, 1)) + 1
    return (1000 * (document + 1) + np.arange(min(length, 999))).tolist()


def document_of(token):
    return token // 1000 - 1


def as_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


WRITERS = {
    "jsonl": lambda path, rows: path.write_bytes(as_lines(rows)),
    "jsonl.gz": lambda path, rows: path.write_bytes(gzip.compress(as_lines(rows), 0, mtime=0)),
    "parquet": lambda path, rows: pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=100),
}


def corpus(folder, sizes, suffix="jsonl", first=0):
    """Writes files with so many documents. Returns the file and row of each document."""
    folder.mkdir(parents=True, exist_ok=True)
    places = {}
    for number, size in enumerate(sizes):
        path, documents = folder / f"{number:03}.{suffix}", range(first, first := first + size)
        WRITERS[suffix](path, [{"input_ids": tokens_of(document)} for document in documents])
        places |= {document: (str(path), row) for row, document in enumerate(documents)}
    return places


@pytest.fixture(scope="module")
def web(tmp_path_factory):
    corpus(folder := tmp_path_factory.mktemp("web"), [100] * 16)
    return folder


@pytest.fixture(scope="module")
def code(tmp_path_factory):
    corpus(folder := tmp_path_factory.mktemp("code"), [400, 20, 20], "jsonl.gz", first=5000)
    return folder


def packed(ds, **options):
    ds = ds if isinstance(ds, fl.Dataset) else fl.open(ds)
    return ds.pack(LENGTH, **{"online": True, "rows": 240, "lanes": 4, "block_size": 8, **options})


def steps(loaders, count):
    streams = [islice(loader.stream(), count) for loader in loaders]
    return [np.concatenate([b["input_ids"] for b in step]).tolist() for step in zip(*streams, strict=True)]


def first_packs(ds, count):
    return flat(steps([fl.Loader(ds, 4, locality=False)], count // 4))


def real(packs):
    return [token for pack in packs for token in pack if token]


def noting(seen):
    def note(row):
        seen.append(document_of(int(row["input_ids"][0])))
        return row

    return note


SHAPES = {
    "many files": [30] * 32,
    "fewer files than lanes": [500, 460],
    "one file": [960],
    "unequal files": [700, 1, 150, 3, 60, 2, 40, 4],
}


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize("shape", SHAPES)
def test_a_pass_has_each_token_once_and_rows_at_names_its_place(tmp_path, suffix, shape):
    places = corpus(tmp_path, SHAPES[shape], suffix)
    tokens = flat(map(tokens_of, places))
    loader = fl.Loader(packed(tmp_path, rows=10**9, block_size=32), 8)
    packs = flat(steps([loader], 3 * len(tokens) // LENGTH // 16))
    seen = real(packs)
    assert set(seen) == set(tokens)
    assert len(set(seen[: len(tokens) // 2])) == len(tokens) // 2
    assert max(Counter(seen).values()) == 2
    for step in (0, 20):
        batch = loader.batch_at(step)
        for origin, ids, positions in zip(loader.rows_at(step), batch["input_ids"], batch["position_ids"], strict=True):
            firsts = ids[(positions == 0) & (ids > 0)].tolist()
            assert [(each.file, each.row) for each in origin.documents] == [places[document_of(t)] for t in firsts]
            assert origin.row_in_source == -1


@pytest.mark.parametrize("sizes", [[300], [100] * 3])
def test_each_pass_has_new_packs_and_epochs_read_on(tmp_path, sizes):
    tokens = sorted(flat(map(tokens_of, corpus(tmp_path, sizes))))
    packs = first_packs(packed(tmp_path, lanes=1, rows=28, block_size=None), 240)
    assert packs == first_packs(packed(tmp_path, lanes=1, rows=1000, block_size=None), 240)
    seen = real(packs)
    assert sorted(seen[: len(tokens)]) == sorted(seen[len(tokens) : 2 * len(tokens)]) == tokens
    shared = [frozenset(map(document_of, real([pack]))) for pack in packs if len(set(np.diff(pack))) > 1]
    assert len(set(shared)) > 0.85 * len(shared)
    assert packs != first_packs(packed(tmp_path, lanes=1, rows=28, block_size=None, seed=1), 240)


def test_packs_are_full_with_the_usual_blocks_and_lanes():
    lengths = np.random.default_rng(0).lognormal(4, 1, 40_000).astype(int) + 1
    ones = np.ones(lengths.max(), np.uint16)
    ds = fl.from_arrays({"input_ids": [ones[:length] for length in lengths]}).pack(512, online=True, rows=2048)
    assert ds.take(range(2048))["input_ids"].mean() > 0.99


def test_a_corpus_with_fewer_documents_than_lanes(tmp_path):
    places = corpus(tmp_path, [3])
    assert set(real(first_packs(packed(tmp_path, lanes=16), 64))) == set(flat(map(tokens_of, places)))


def mixture(web, code, weights=((0, {"web": 3, "code": 1}), (120, {"web": 1, "code": 1})), **options):
    return fl.mix({"web": packed(web, **options), "code": packed(code, **options)}, list(weights), epoch_size=204)


@pytest.mark.filterwarnings("ignore:With lanes")
@pytest.mark.parametrize("seed", range(6))
def test_any_chain_of_resumes_gives_the_unbroken_run(web, code, tmp_path, seed):
    rng = np.random.default_rng(seed)
    options = {"lanes": int(rng.choice([1, 3, 4, 12])), "rows": int(rng.choice([60, 204])), "seed": seed}

    def make(cache):
        return mixture(web, code, cache=cache, **options) if seed % 2 else packed(code, cache=cache, **options)

    expected, state, seen = steps([fl.Loader(make(False), 12)], 60), None, []
    while len(seen) < 60:
        cache, world_size = [False, tmp_path][rng.integers(2)], int(rng.choice([1, 2, 3]))
        place = {"global_batch_size": 12, "world_size": world_size, "prefetch": [0, None][rng.integers(2)]}
        loaders = [fl.Loader(make(cache), rank=rank, **place) for rank in range(world_size)]
        for loader in loaders if state else ():
            loader.load_state_dict(state)
        seen += steps(loaders, int(rng.integers(1, 30)))
        state, *others = (through_json(loader.state_dict()) for loader in loaders)
        assert all(other == state for other in others)
    assert seen[:60] == expected
    assert len(json.dumps(state)) < 2000


def test_a_mixture_has_exact_shares_and_a_remix_reads_on(web, code):
    first = fl.Loader(mixture(web, code), 12)
    before = flat(steps([first], 15))
    assert sum(document_of(pack[0]) >= 5000 for pack in before[:120]) == 30
    second = fl.Loader(mixture(web, code, [(0, {"web": 1, "code": 0})]), 12)
    second.load_state_dict(first.state_dict(), remix=True)
    from_web = [pack for pack in before + flat(steps([second], 10)) if document_of(pack[0]) < 5000]
    assert len(set(map(tuple, from_web))) == len(from_web) == second.stats()["rows"]["web"]
    assert set(map(tuple, first_packs(packed(web), len(from_web) - 12))) < set(map(tuple, from_web))


def test_online_packs_mix_with_scanned_ones(web, code):
    ds = fl.mix({"web": packed(web), "code": fl.open(code).pack(LENGTH).shuffle()}, {"web": 1, "code": 1})
    loader = fl.Loader(ds.map_batches(fl.transforms.CausalLM()), 8)
    sources = ["code" if document_of(pack[0]) >= 5000 else "web" for pack in steps([loader], 5)[-1]]
    assert [origin.source for origin in loader.rows_at(4)] == sources


@pytest.mark.parametrize("mixes", [False, True])
def test_a_rank_reads_only_its_own_lanes_and_each_document_once(web, code, mixes):
    seen = [[], []]
    for rank, its_own in enumerate(seen):
        ds = packed(fl.open(web).map(noting(its_own)), rows=10**6)
        ds = fl.mix({"web": ds, "code": packed(code)}, {"web": 3, "code": 1}) if mixes else ds
        its_own.clear()
        with fl.Loader(ds, 4, rank=rank, world_size=2) as loader:
            used = {document_of(token) for token in real(flat(steps([loader], 20))) if token < 5_000_000}
        assert used <= set(its_own) and len(set(its_own)) == len(its_own)
    assert not {document // 100 for document in seen[0]} & {document // 100 for document in seen[1]}


@pytest.mark.parametrize("after", [None, fl.transforms.CausalLM()])
@pytest.mark.parametrize("forks", [True, False])
def test_workers_give_the_same_batches_and_share_the_lanes_out(web, tmp_path, tune, after, forks):
    tune(not_fork_safe=() if forks else ("numpy",))

    def note(row):
        with open(tmp_path / str(os.getpid()), "a") as file:
            print(row["input_ids"][0], file=file)
        return row

    def then(ds):
        return ds.map_batches(after) if after else ds

    ds = then(packed(fl.open(web).map(note)))
    (tmp_path / str(os.getpid())).unlink()
    with fl.Loader(ds, 8, workers=2) as loader:
        np.testing.assert_equal(list(islice(loader, 20)), list(islice(fl.Loader(then(packed(web)), 8), 20)))
    noted = {path.name: path.read_text().split() for path in tmp_path.iterdir()}
    assert len(noted) == 2 and str(os.getpid()) not in noted
    assert max(Counter(flat(noted.values())).values()) == 1


@pytest.fixture
def store(tmp_path):
    (tmp_path / "store/bucket").mkdir(parents=True)
    with folder_as_store(tmp_path / "store") as server:
        yield server


def documents_read_to_resume(folder, state, **options):
    loader = fl.Loader(packed(fl.open(folder).map(noting(seen := [])), **options), 8, prefetch=0)
    loader.load_state_dict(state)
    return steps([loader], 1), len(seen)


@pytest.mark.parametrize("place", ["folder", "bucket"])
def test_kept_counts_make_a_resume_as_quick_as_a_start(web, tmp_path, request, monkeypatch, caplog, tune, place):
    tune(blocks_per_page=4)
    options = {"cache": tmp_path / "counts", "cache_key": "1"}
    if place == "bucket":
        options["cache"] = "s3://bucket/counts"
        monkeypatch.setenv("AWS_ENDPOINT_URL", request.getfixturevalue("store").url)
    first = fl.Loader(packed(fl.open(web).map(dict), **options), 8, prefetch=0)
    _, at_the_start = documents_read_to_resume(web, first.state_dict())
    steps([first], 70)
    state, expected = first.state_dict(), steps([first], 1)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another node"))
    fl.Loader(packed(fl.open(web).map(dict), **options), 8).batch_at(8)  # which must not forget the later counts

    batches, read = documents_read_to_resume(web, state, **options)
    assert batches == expected and read < 2 * at_the_start and not caplog.text
    batches, read = documents_read_to_resume(web, state)
    assert batches == expected and read > 10 * at_the_start
    assert len(caplog.records) == 1 and "cache=" in caplog.text and "cache_key=" in caplog.text


def test_a_page_of_counts_may_be_lost(web, tmp_path, tune, monkeypatch):
    tune(blocks_per_page=2)
    with monkeypatch.context() as patch:
        store = _Bookmarks._store
        patch.setattr(_Bookmarks, "_store", lambda self, page: page or store(self, page))
        expected = first_packs(packed(web, cache=tmp_path, lanes=1), 48)
    again = packed(web, cache=tmp_path, lanes=1)
    assert [again[number]["input_ids"].tolist() for number in range(47, -1, -1)] == expected[::-1]


def test_media_under_a_later_key_are_not_dropped_unasked(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(as_lines([{"input_ids": [1, 2]}] * 40))
    (tmp_path / "b.jsonl").write_bytes(as_lines([{"input_ids": [3], "note": "x", "image": "cat.jpg"}] * 40))
    with pytest.raises(fl.ConfigError, match=r"'image' of row \d+ of .*b.jsonl holds media"):
        packed(tmp_path).take(range(8))
    assert "image" not in packed(tmp_path, columns=[]).take(range(8))
    batch = packed(fl.open(tmp_path, columns=["input_ids", "image"]), columns=["image"]).take(range(8))
    assert flat(batch["image"]) == ["cat.jpg"] * (batch["input_ids"] == 3).sum() != []


def is_long(batch):
    return np.array([len(tokens) > 5 for tokens in batch["input_ids"]])


def test_a_filter_may_be_a_lambda_in_a_pickle(web):
    ds = packed(fl.open(web).filter(lambda batch: is_long(batch)))
    assert first_packs(pickle.loads(pickle.dumps(ds)), 8) == first_packs(ds, 8)


@pytest.mark.parametrize("filters", [False, True])
def test_a_run_stays_on_its_version_of_a_delta_table(tmp_path, filters):
    deltalake = pytest.importorskip("deltalake")

    def append(documents):
        deltalake.write_deltalake(tmp_path, pa.table({"input_ids": list(map(tokens_of, documents))}), mode="append")
        return fl.Loader(packed(fl.open(tmp_path).filter(is_long) if filters else fl.open(tmp_path)), 4)

    steps([unbroken := append(range(200))], 3)
    resumed = append(range(200, 400))
    resumed.load_state_dict(through_json(unbroken.state_dict()))
    assert steps([resumed], 20) == steps([unbroken], 20)


def test_counts_of_another_function_are_refused(web, tmp_path):
    with pytest.raises(fl.ConfigError, match="cache_key"):
        packed(fl.open(web).map(dict), cache=tmp_path)
    first_packs(packed(fl.open(web).map(dict), cache=tmp_path, cache_key="1"), 80)
    halved = fl.open(web).map(lambda row: {"input_ids": row["input_ids"][::2]})
    with pytest.raises(fl.DataError, match="new cache_key"):
        first_packs(packed(halved, cache=tmp_path, cache_key="1"), 80)


@pytest.mark.parametrize("change", ["add", "remove", "lengthen", "replace", "lanes", "seed"])
def test_a_state_fits_a_copy_of_its_corpus_and_nothing_else(web, tmp_path, change):
    steps([loader := fl.Loader(packed(web), 8)], 3)
    copy = shutil.copytree(web, tmp_path / "copy")
    (moved := fl.Loader(packed(copy), 8)).load_state_dict(state := loader.state_dict())
    assert steps([moved], 2) == steps([loader], 2)
    if change == "add":
        shutil.copy(copy / "000.jsonl", copy / "100.jsonl")
    elif change == "remove":
        (copy / "005.jsonl").unlink()
    elif change == "lengthen":
        (copy / "005.jsonl").write_text((copy / "005.jsonl").read_text() + '{"input_ids": [1]}\n')
    elif change == "replace":
        (copy / "000.jsonl").write_text((copy / "000.jsonl").read_text().replace("1", "2"))
    with pytest.raises(fl.StateError, match="other data or another pipeline"):
        fl.Loader(packed(copy, **{change: 2} if change in ("lanes", "seed") else {}), 8).load_state_dict(state)


def test_nothing_counts_the_corpus(tmp_path):
    corpus(tmp_path, [100] * 40, "jsonl.gz")
    for path in sorted(tmp_path.iterdir()):  # a count would fail at the end of this one
        path.write_bytes(path.read_bytes()[:-8] + bytes(8) if path.name == "011.jsonl.gz" else path.read_bytes())
    ds = packed(fl.open(tmp_path).filter(lambda batch: np.ones(len(batch["input_ids"]), bool)), lanes=1)
    assert "online=True" in repr(ds) and len(ds) == 240
    loader = fl.Loader(ds, 4, prefetch=0)
    assert steps([loader], 1) and loader.rows_at(0) and loader.state_dict() and loader.stats()
    with pytest.raises(fl.DataError, match=r"011\.jsonl\.gz"):
        len(fl.open(tmp_path))


def name_of(file, row):
    """No two of its characters merge into one token."""
    return f"<{'.'.join(f'{file}{row}')}>"


@pytest.fixture
def texts(tmp_path):
    tokenizer = tokenizer_folders.definition(tokenizer_folders.BYTE_BPE, [], None, tokenizer_folders.byte_level())
    tokenizer_folders.write(tmp_path / "tokenizer", {"tokenizer.json": tokenizer})
    (tmp_path / "texts").mkdir()
    for file in range(4):
        lines = [json.dumps({"text": name_of(file, row) + " x" * (row % 9), "score": row % 3}) for row in range(200)]
        lines[150:152] = ['{"text": "cut', '{"text": null, "score": 1}'] if file == 2 else lines[150:152]
        (tmp_path / "texts" / f"{file}.jsonl").write_text("\n".join(lines))
    return fl.open(tmp_path / "texts"), tmp_path / "tokenizer"


def names_in(packs):
    """A byte-level tokenizer's first ids are the printable characters in order."""
    return re.findall(r"<[\d.]+>", "".join(chr(token + 33) for token in flat(packs)))


@pytest.mark.parametrize("options", [{}, {"on_error": "mask"}, {"workers": 1}])
def test_a_bad_line_stops_a_run_after_the_batches_before_it(texts, options):
    ds, tokenizer = texts
    with fl.Loader(packed(ds.tokenize(tokenizer)), 4, **options) as loader:
        with pytest.raises(fl.DataError, match=r"2\.jsonl") as error:
            list(loader)
        assert "on_error='skip'" in "".join(error.value.__notes__) and loader.step > 10
    skipping = fl.Loader(packed(ds.tokenize(tokenizer), on_error="skip"), 4)
    skipping.load_state_dict(loader.state_dict())
    assert len(list(skipping)) == 60 - loader.step


def test_bad_lines_are_skipped_alike_on_every_rank_logged_and_counted(texts, caplog):
    ds, tokenizer = texts
    ds = ds.filter(lambda batch: batch["score"] > 0, ["score"]).tokenize(tokenizer)
    loader = fl.Loader(packed(ds, on_error="skip"), 8)
    expected = steps([loader], 50)
    good = {name_of(file, row) for file in range(4) for row in range(200) if row % 3} - {name_of(2, 151)}
    assert set(names_in(flat(expected))) == good
    assert loader.stats()["documents_skipped"] == caplog.text.count("2.jsonl") == 2
    assert steps(ranks(packed(ds, on_error="skip"), 2, 4), 50) == expected
    with pytest.raises(fl.DataError, match=r"2 of .* max_bad_rows=1"):
        steps([fl.Loader(packed(ds, on_error="skip", max_bad_rows=1), 8)], 50)


@pytest.mark.parametrize(
    "options",
    [
        {"method": "concatenate", "overlong": "split"},
        {"overlong": "truncate", "max_document_length": 20},
        {"overlong": "drop", "value": 7},
        {"overlong": "split", "pad_to_multiple_of": 8, "cu_seqlens": True},
    ],
)
def test_the_other_options_work_as_in_a_scan(tmp_path, options):
    arrays = [np.array(tokens_of(document)) for document in range(200)]
    rows = [{"input_ids": ids, "labels": -ids, "image": bytes([n]) * 100, "id": n} for n, ids in enumerate(arrays)]
    columns = {"input_ids": "ndarray:int64", "labels": "ndarray:int64", "image": "bytes", "id": "int"}
    ds = fl.open(write_mds(tmp_path, columns, rows, size_limit=8192))
    exact, online = ds.pack(LENGTH, **options), packed(ds, lanes=1, **options)
    assert online.columns == exact.columns
    whole = exact.take(range(len(exact)))
    expected = np.sort(whole["input_ids"][whole["segment_ids"] > 0])
    batch = pickle.loads(pickle.dumps(online)).take(range(200))
    is_real = batch["segment_ids"] > 0
    np.testing.assert_equal(np.sort(batch["input_ids"][is_real][: len(expected)]), expected)
    np.testing.assert_equal(batch["labels"], np.where(is_real, -batch["input_ids"], -100))
    assert set(batch["input_ids"][~is_real]) == {options.get("value", 0)}
    for ids, images in zip(batch["input_ids"], batch["image"], strict=True):
        assert [image[0] for image in images] == [document_of(t) for t in ids.tolist() if t and t % 1000 == 0]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda ds: ds.pack(8, online=True), "needs rows="),
        (lambda _: packed(fl.from_arrays({"input_ids": ["a"]}))[0], "row 0 of arrays: pack needs"),
        (lambda ds: ds.pack(8, rows=5), "need online=True"),
        (lambda ds: packed(ds, rows=0), "rows must"),
        (lambda ds: packed(ds, lanes=10**6), "lanes must"),
        (lambda ds: packed(ds, group_size=5), "block_size="),
        (lambda ds: packed(ds.shuffle()), "shuffles by itself"),
        (lambda ds: packed(ds.select(range(9))), "select needs row numbers"),
        (lambda ds: packed(ds).split({"a": 0.5, "b": 0.5}), "split cannot follow pack"),
        (lambda ds: packed(fl.concat([ds, ds]).with_source_ids().map(dict)), "with_source_ids after"),
        (lambda ds: fl.mix([packed(ds)], redraw=False), "redraw=False cannot keep"),
        (lambda ds: packed(ds).shuffle(), "shuffled already"),
        (lambda ds: fl.mix([packed(ds)]).shuffle(window=2), "shuffled already"),
        (lambda ds: packed(ds, overlong="error").take(range(240)), r"row \d+ of .*jsonl has \d+ tokens"),
        (lambda ds: packed(ds.filter(lambda batch: np.zeros(len(batch["input_ids"]), bool)))[0], "nothing to pack"),
    ],
)
def test_mistakes(web, make, message):
    with pytest.raises(fl.FeedlineError, match=message):
        make(fl.open(web))


def test_a_loader_warns_if_ranks_would_share_lanes(web):
    with pytest.warns(UserWarning, match="about 4 ranks.*lanes=16"):
        fl.Loader(packed(web), 2, rank=0, world_size=16)


@pytest.mark.parametrize("name", [name for name, each in FORMATS.items() if each.columns != ("record",)])
def test_every_format(tmp_path, name):
    format, parts = FORMATS[name], parts_of([40, 5, 15])
    format.write(tmp_path, parts)
    ds = fl.open(format.load(tmp_path) if format.load else tmp_path, **dict(format.options))
    if "input_ids" not in format.columns:
        ds = ds.map(lambda row: {"input_ids": list(row["text"].encode())})
    packs = packed(ds, lanes=2, rows=60, columns=[]).take(range(60))
    starts = np.flatnonzero(packs["position_ids"][is_real := packs["segment_ids"] > 0] == 0)
    documents = {tuple(ids) for ids in np.split(packs["input_ids"][is_real], starts[1:])}
    assert documents == {tuple(row["input_ids"]) for row in ds}


KILLED_RANK = """
    import json, os, signal, sys
    import feedline as fl

    folder, cache, state, rank, world_size, steps = json.loads(sys.argv[1])
    ds = fl.open(folder).pack(64, online=True, rows=240, lanes=12, block_size=8, cache=cache)
    loader = fl.Loader(ds, global_batch_size=12, rank=rank, world_size=world_size)
    if state:
        loader.load_state_dict(state)
    batches = [batch["input_ids"].tolist() for _, batch in zip(range(steps), loader.stream())]
    print(json.dumps([batches, loader.state_dict()]), flush=True)
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.parametrize("keeps_counts", [True, False])
def test_ranks_that_are_killed_while_reading_ahead_resume_exactly(web, tmp_path, keeps_counts):
    rng, cache, state, seen = np.random.default_rng(keeps_counts), keeps_counts and str(tmp_path), None, []
    for world_size in rng.permutation([1, 2, 3, 4]).tolist():
        count = int(rng.integers(10, 30))
        arguments = (json.dumps([str(web), cache, state, rank, world_size, count]) for rank in range(world_size))
        outputs = [process.communicate() for process in [start_python(KILLED_RANK, each) for each in arguments]]
        batches, (state, *_) = zip(*(json.loads(out) for out, _ in outputs), strict=True)
        assert not keeps_counts or not any(err for _, err in outputs)
        seen += map(flat, zip(*batches, strict=True))
    assert seen == steps([fl.Loader(packed(web, lanes=12), 12)], len(seen))


GOLDEN = Path(__file__).with_name("online_golden.json")
PINNED = {
    "many files": lambda folder: packed(folder / "many", lanes=3, block_size=None),
    "one plain file": lambda folder: packed(folder / "one", seed=1),
    "unequal compressed files": lambda folder: packed(folder / "unequal", lanes=None, block_size=16),
    "arrays": lambda _: packed(fl.from_arrays({"input_ids": list(map(tokens_of, range(300)))}), lanes=1, rows=50),
    "a mixture": lambda folder: mixture(folder / "many", folder / "unequal"),
}


@pytest.fixture(scope="module")
def pinned_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pinned")
    corpus(folder / "many", range(10, 30))
    corpus(folder / "one", [300])
    corpus(folder / "unequal", [300, 1, 60, 3, 20], "jsonl.gz")
    return folder


def record(ds):
    """What online_golden.json holds for a pipeline. Twenty steps reach into the second pass."""
    batches = steps([loader := fl.Loader(ds, 8)], 20)
    loader.seek(11)
    digest = hashlib.sha256(json.dumps(batches).encode()).hexdigest()[:16]
    return {"next": [pack[0] for pack in batches[11]], "digest": digest, "state": loader.state_dict()}


@pytest.mark.parametrize("name", PINNED)
def test_the_order_is_unchanged_and_an_old_state_resumes(pinned_files, name):
    golden, ds = json.loads(GOLDEN.read_text())[name], PINNED[name](pinned_files)
    assert record(ds)["digest"] == golden["digest"]
    (loader := fl.Loader(ds, 8)).load_state_dict(golden["state"])
    assert next(iter(loader))["input_ids"][:, 0].tolist() == golden["next"]
