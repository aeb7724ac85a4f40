"""Reading with no index gives the rows that counting does, however a file is shared out."""

import csv
import gzip
import io
import json
import pickle
import random
import threading
from itertools import islice, pairwise, zip_longest

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from formats.token_writers import write_bare
from formats.writers import FORMATS, parts_of

import feedline as fl
from feedline.dataset.dataset import stage_of
from feedline.dataset.groups import WHOLE, GroupReader, Part
from feedline.errors import RowError
from feedline.formats import groups as sharing
from feedline.formats.parquet import groups as parquet_groups
from feedline.formats.text import groups as text_groups


def reader_of(ds):
    return GroupReader(stage_of(ds), "pack")


def plain(row):
    return {name: value.tolist() if hasattr(value, "tolist") else value for name, value in row.items()}


def rows_in(reader, file, group, epoch=0, skips=False):
    """Returns (file, row, values) for each row that the pipeline makes of a group."""
    table, rows, _ = reader.read(file, group, epoch, None, skips)
    values = [
        plain(dict(zip(table, row, strict=True))) for row in zip(*(c.rows() for c in table.values()), strict=True)
    ]
    origins = reader.origins(file, group, rows)
    return [(origin.file, origin.row, row) for origin, row in zip(origins, values, strict=True)]


def streamed(ds, size, cuts=(), **options):
    """Reads each file in the parts that the cuts make, and returns its rows in the order of their groups."""
    reader, found = reader_of(ds), []
    for file in range(len(reader.file_sizes)):
        parts = [Part(file, *bounds) for bounds in pairwise([0, *cuts, WHOLE])]
        groups = [group for part in parts for group in reader.groups(part, size)]
        for group in sorted(groups, key=lambda group: group.number):
            found += rows_in(reader, file, group, **options)
    return found


def values(ds, size=50, **options):
    return [row for _, _, row in streamed(ds, size, **options)]


def counted(ds):
    files, rows = stage_of(ds).source.origins(np.arange(len(ds)))
    return list(zip(files, rows.tolist(), map(plain, ds), strict=True))


def check(opened, seed, sizes):
    """Whatever the size, the cuts and the first group, the rows and their origins are those of the index."""
    rng, expected = random.Random(seed), counted(opened())
    for size in sizes:
        ds = pickle.loads(pickle.dumps(opened()))
        cuts = sorted(rng.randrange(WHOLE) for _ in range(rng.randrange(5)))
        assert streamed(ds, size, cuts) == expected
        reader, part = reader_of(ds), Part(0, *sorted(rng.choices([0, *cuts, WHOLE], k=2)))
        groups = [(group.number, rows_in(reader, 0, group)) for group in reader.groups(part, size)]
        start = rng.randrange(groups[-1][0] + 2) if groups else 0
        resumed = [(group.number, rows_in(reader, 0, group)) for group in reader.groups(part, size, start)]
        assert resumed == [each for each in groups if each[0] >= start]


def write_jsonl(path, rows):
    path.write_text("".join(row if isinstance(row, str) else json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.parametrize("name", FORMATS)
def test_every_format(tmp_path, name):
    format = FORMATS[name]
    format.write(tmp_path, parts_of([17, 2, 23]))
    check(
        lambda: fl.open(format.load(tmp_path) if format.load else tmp_path, **dict(format.options)), 0, [1, 150, 10**6]
    )


def test_data_in_memory():
    check(lambda: fl.from_arrays({"id": np.arange(50), "text": ["x" * n for n in range(50)]}), 0, [1, 100])


def _as_csv(rows, end):
    csv.writer(text := io.StringIO(), lineterminator=end).writerows([rows[0], *(row.values() for row in rows)])
    return text.getvalue()


TEXTS = {
    "lines.jsonl": lambda rows, end: "".join(
        json.dumps(row, ensure_ascii=False) + end * (1 + row["id"] % 2) for row in rows
    ),
    "array.json": lambda rows, end: json.dumps(rows, indent=1).replace("\n", end),
    "field.json": lambda rows, end: json.dumps({"about": "x" * 300, "data": rows, "more": [1] * 99}),
    "quoted.csv": lambda rows, end: _as_csv(rows, "\r\n"),
    "plain.txt": lambda rows, end: end.join(row["text"] for row in rows),
    "blanks.txt": lambda rows, end: end.join(row["text"] for row in rows) + end,
}


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize("seed", range(4))
def test_text_of_any_shape(tmp_path, tune, name, seed):
    rng = random.Random(seed)
    tune(text_local_read=rng.choice([7, 64]), text_head=8, text_group_chunk=rng.choice([5, 100]))
    rows = [{"id": n, "text": "".join(rng.choices('ab é\n",{', k=rng.choice([0, 3, 9, 90])))} for n in range(25)]
    text = TEXTS[name](rows, ["\n", "\r\n", "\r", "\n"][seed])
    data = [text.encode(), text.encode("utf-8-sig"), text.encode("utf-16"), gzip.compress(text.encode())][seed]
    (path := tmp_path / name).write_bytes(data)
    options = {"field.json": {"field": "data"}, "blanks.txt": {"keep_blank_lines": True}}.get(name, {})
    check(lambda: fl.open(path, **options), seed, [rng.randint(2, 9), rng.randint(10, 200)])


@pytest.mark.parametrize("is_large", [False, True])
def test_parquet_row_groups_and_folders(tmp_path, monkeypatch, is_large):
    monkeypatch.setattr(parquet_groups, "_LARGE_ROW_GROUP", 0 if is_large else 1 << 26)
    for lang, rows in {"de": 0, "en": 90, "fr": 7}.items():
        (tmp_path / f"lang={lang}").mkdir()
        texts = [None if lang == "fr" else "ab" * (n % 4) for n in range(rows)]
        table = pa.table({"id": range(rows), "text": texts, "turns": [[{"role": "a"}] * (n % 3) for n in range(rows)]})
        pq.write_table(table, tmp_path / f"lang={lang}" / "a.parquet", row_group_size=40, data_page_size=64)
    check(lambda: fl.open(tmp_path), 1, [1, 200, 10**6])
    check(lambda: fl.open(tmp_path, columns=["lang"]), 2, [9])


def test_a_group_of_texts_that_a_dictionary_holds_is_bounded(tmp_path):
    pq.write_table(
        pa.table({"text": [random.Random(n % 4).randbytes(1000).hex() for n in range(2000)]}), tmp_path / "a.parquet"
    )
    assert max(group.rows for group in reader_of(fl.open(tmp_path)).groups(Part(0), 20_000)) <= 30


@pytest.mark.parametrize("seed", range(3))
def test_tokens_whose_documents_end_with_eos(tmp_path, seed):
    rng = np.random.default_rng(seed)
    for number, size in enumerate([300, 0, 40]):
        tokens = rng.integers(0, 9, size) * (np.arange(size) != 5)
        write_bare(tmp_path / f"part-{number}.npy", tokens)
        (tmp_path / f"part-{number}-label_mask.npy").write_bytes((tokens % 2).astype(bool).tobytes())
    with pytest.warns(UserWarning, match="give no rows"):
        check(lambda: fl.open(tmp_path, dtype="uint16", eos_id=0), seed, [2, 14, 100, 10**6])


# What later rows may hold


def test_later_keys_and_types_reach_a_map(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [{"text": "a", "n": 1, "note": None}])
    write_jsonl(tmp_path / "b.jsonl", [{"text": "b", "n": 1.5, "note": "x", "more": True}])
    expected = [{"text": "a", "n": 1, "note": None}, {"text": "b", "n": 1.5, "note": "x", "more": True}]
    assert values(fl.open(tmp_path).map(dict)) == expected
    assert values(fl.open(tmp_path, columns=["n"])) == [{"n": 1}, {"n": 1.5}]
    assert values(fl.open(tmp_path, columns=["more"])) == [{"more": None}, {"more": True}]


@pytest.mark.parametrize(
    ("suffix", "first", "later", "message"),
    [
        (
            "jsonl",
            '{"input_ids": [1]}',
            '{"input_ids": [1], "labels": [1]}',
            "b.jsonl has lists of numbers under 'labels'",
        ),
        ("csv", "n,text\n1,a", "n,text,more\n1,a,b", "a.csv and .*b.csv has the column 'more'"),
        ("csv", "n,text\n1,a", 'n,text\n"0,5",a', "'n' holds text in .*b.csv"),
        ("csv", "n,text\n1,a", "text\na", "has the column 'n'"),
        ("csv", "n,text\n1,a", "n,text\n007,a", "'n' holds text in .*b.csv.*dtypes="),
    ],
)
def test_later_text_that_would_be_misread_is_refused(tmp_path, suffix, first, later, message):
    (tmp_path / f"a.{suffix}").write_text(first)
    (tmp_path / f"b.{suffix}").write_text(later)
    with pytest.raises(fl.DataError, match=message) as caught:
        values(fl.open(tmp_path), skips=True)
    assert not isinstance(caught.value, RowError)


@pytest.mark.parametrize("name", ["parquet", "arrow_file", "npy"])
def test_a_later_file_of_another_type_is_named(tmp_path, name):
    first, later = parts_of([3, 3])
    FORMATS[name].write(tmp_path, [first, {**later, "input_ids": later["input_ids"].astype(np.int64)}])
    with pytest.raises(fl.DataError, match="int64.*part-1|part-1.*int64"):
        values(fl.open(tmp_path))


# Bad rows and changes


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b"}\n{"text": \n{"text": "c"}\n'),
        ("a.csv", b"text\na\nb\nx,y\nc\n"),
        ("a.txt", b"a\n\nb\n\xff\nc\n"),
    ],
)
def test_a_bad_line_is_named_or_left_out(tmp_path, name, text):
    (tmp_path / f"0{name}").write_bytes(text[: text.index(b"a") + 3 * name.endswith("l") + 1])
    (tmp_path / name).write_bytes(text)
    for size, cuts in [(10**6, []), (3, [WHOLE // 3, WHOLE // 2])]:
        with pytest.raises(RowError, match=f"line 4 of .*/{name}"):
            values(fl.open(tmp_path), size, cuts=cuts)
        found = streamed(fl.open(tmp_path), size, cuts, skips=True)
        assert [(row, each["text"]) for _, row, each in found[1:]] == [(0, "a"), (1, "b"), (3, "c")]


def test_a_bad_line_far_into_a_file_is_named_by_its_byte(tmp_path, monkeypatch):
    monkeypatch.setattr(text_groups, "QUICK_TO_COUNT", 20)
    reader = reader_of(fl.open(write_jsonl(tmp_path / "a.jsonl", [{"id": 1}] * 9 + ["oops\n"])))
    group = next(reader.groups(Part(0), 10, start=9))
    assert not group.has_origins
    with pytest.raises(RowError, match="the line at byte 90 of .*a.jsonl"):
        reader.read(0, group, 0, None, False)


@pytest.mark.parametrize("name", ["jsonl", "jsonl_zst", "parquet", "bare_tokens", "arrow_file"])
def test_a_file_that_changes_stops_the_reading(tmp_path, name):
    format = FORMATS[name]
    format.write(tmp_path, parts_of([5, 5]))
    ds = fl.open(tmp_path, **dict(format.options))
    (path,) = tmp_path.glob("part-1*")
    path.write_bytes(path.read_bytes() * 2)
    with pytest.raises(fl.DataError, match="part-1.*changed"):
        values(ds)


def test_a_truncated_stream_is_an_error_even_when_rows_are_skipped(tmp_path):
    data = gzip.compress(b'{"id": 1}\n' * 99)
    (tmp_path / "a.jsonl.gz").write_bytes(data)
    (tmp_path / "b.jsonl.gz").write_bytes(data[:-9])
    with pytest.raises(fl.DataError, match="b.jsonl.gz.*truncated"):
        values(fl.open(tmp_path), skips=True)


# What it costs


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.parquet"])
def test_a_group_fetches_little_more_than_itself(tmp_path, bucket, name):
    texts = [random.Random(n).randbytes(500).hex() for n in range(4000)]
    if name.endswith("parquet"):
        pq.write_table(
            pa.table({"text": texts}),
            tmp_path / name,
            use_dictionary=False,
            data_page_size=1 << 15,
            write_batch_size=16,
        )
    else:
        data = write_jsonl(tmp_path / name, ({"text": text} for text in texts)).read_bytes()
        (tmp_path / name).write_bytes(gzip.compress(data, 1) if name.endswith("gz") else data)
    reader = reader_of(fl.open(bucket.upload(tmp_path), storage_options=bucket.options, cache=False))
    bucket.proxy.requests.clear()
    group = next(reader.groups(Part(0), 1 << 15, start=100 if name == "a.jsonl" else 0))
    assert reader.read(0, group, 0, None, False).table["text"].rows()[0] in texts
    spans = [request.headers["range"].removeprefix("bytes=").split("-") for request in bucket.proxy.requests]
    assert len(spans) <= 2 and sum(int(stop) - int(start) for start, stop in spans) <= 1 << 17


@pytest.fixture
def one_stream(tmp_path, monkeypatch):
    """Gives a reader of one compressed file, its 8 parts, and a list that grows with each group that is unpacked."""
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(b"".join(b'{"id": %4d}\n' % n for n in range(800))))
    unpacked, advance = [], sharing._Pass.advance
    monkeypatch.setattr(sharing._Pass, "advance", lambda self: unpacked.append(1) or advance(self))
    reader = reader_of(fl.open(tmp_path))
    return reader, [reader.groups(Part(0, n * WHOLE // 8, (n + 1) * WHOLE // 8), 13) for n in range(8)], unpacked


def test_the_lanes_of_a_process_decompress_one_file_about_once(one_stream):
    _, lanes, unpacked = one_stream
    numbers = [group.number for turn in zip_longest(*lanes) for group in turn if group]
    assert sorted(numbers) == list(range(800)) and len(unpacked) < 900


def test_a_lane_that_falls_behind_misses_nothing(one_stream):
    _, lanes, _ = one_stream
    numbers = [group.number for lane in lanes for group in islice(lane, 3)]
    threads = [
        threading.Thread(target=lambda lane=lane: numbers.extend([g.number for g in lane])) for lane in lanes[1:]
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(numbers + [group.number for group in lanes[0]]) == list(range(800))


# Pipelines


def noisy(row, rng):
    if row["id"] == 7:
        raise ValueError("seven")
    return {**row, "noise": int(rng.integers(2**60))}


def test_maps_filters_and_concat_in_any_order(tmp_path):
    for part in "ab":
        write_jsonl(tmp_path / f"{part}.jsonl", [{"id": n} for n in range(12)])
    odd = fl.open(tmp_path / "a.jsonl").filter(lambda batch: batch["id"] % 2 == 1)
    ds = (
        fl.concat([odd, fl.open(tmp_path / "b.jsonl")]).map(noisy, seed=1).filter(lambda batch: batch["id"] > 4, ["id"])
    )
    ds = ds.map_batches(lambda batch: {**batch, "id": -batch["id"]})
    found = streamed(ds, 40, skips=True)
    expected = [("a", n) for n in (5, 9, 11)] + [("b", n) for n in (5, 6, 8, 9, 10, 11)]
    assert (
        [(file[-7], row) for file, row, _ in found] == [(file[-7], -each["id"]) for file, _, each in found] == expected
    )
    assert found == streamed(ds, 40, [WHOLE // 2], skips=True)
    assert len({each["noise"] for _, _, each in found + streamed(ds, 40, epoch=1, skips=True)}) == 2 * len(found)
    with pytest.raises(RowError, match="row 7 of .*a.jsonl: ValueError: seven"):
        streamed(ds, 40)
    assert "not counted" in repr(odd)


def test_other_stages_are_refused():
    with pytest.raises(fl.ConfigError, match="pack reads files from front to back.* select needs row numbers"):
        reader_of(fl.range(9).select(slice(5)).map(dict))


@pytest.mark.parametrize("name", ["jsonl_zst", "csv", "parquet", "megatron", "arrow_file", "mds"])
def test_a_description_tells_data_apart_wherever_it_lies(tmp_path, name):
    def described(folder, parts):
        (tmp_path / folder).mkdir()
        FORMATS[name].write(tmp_path / folder, parts)
        ds = fl.open(tmp_path / folder)
        before = reader_of(ds).describe(), reader_of(ds).cache_key(False)
        assert len(ds) and (reader_of(ds).describe(), reader_of(ds).cache_key(False)) == before
        return before[0]

    first = described("first", parts_of([5, 5], 10))
    assert first == described("copy", parts_of([5, 5], 10))
    assert described("other", parts_of([5, 5], 20)) != first != described("longer", parts_of([5, 6], 10))


@pytest.mark.parametrize("odd", ["NaN", str(2**64)])
def test_a_later_list_that_is_not_of_int64_is_never_misread(tmp_path, odd):
    (tmp_path / "0.jsonl").write_text('{"input_ids": [1, 2]}\n')
    (tmp_path / "1.jsonl").write_text(f'{{"input_ids": [1, {odd}, 3]}}\n')
    with pytest.raises(fl.FeedlineError, match=r"1\.jsonl"):
        fl.open(tmp_path, columns=["input_ids"]).pack(8, online=True, rows=4, lanes=1).take(range(4))
