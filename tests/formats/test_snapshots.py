"""A corpus that grows while a run reads it."""

import json
import os
import shutil

import pytest
from formats.writers import FORMATS, ids_in, parts_of
from support import even_corpus, flat, ids, order, token_corpus

import feedline as fl


def arrive(folder, first, rows=10):
    folder.parent.mkdir(parents=True, exist_ok=True)
    folder.write_text("".join(json.dumps({"id": number}) + "\n" for number in range(first, first + rows)))


@pytest.mark.parametrize("name", ["mds", "mds_zstd", "parquet", "arrow_file", "megatron", "jsonl_zst", "csv"])
def test_a_run_resumes_on_its_own_files_and_takes_in_the_new_ones_twice_over(tmp_path, name):
    data, state, seen = tmp_path / "data", None, []
    for week, folder in enumerate("bac"):  # new files may sort before old ones
        (data / folder).mkdir(parents=True)
        FORMATS[name].write(data / folder, parts_of([20, 10], 100 * week))
        data = data.rename(tmp_path / f"mount{week}")
        snapshots = [None, *(tmp_path / "run" / f"{number}.json" for number in range(week + 1))]
        path = f"{data}/*" if name.startswith("mds") else data
        sources = {
            str(n): fl.open(path, snapshot=snapshots[n + 1], since=snapshots[n]).shuffle(0) for n in range(week + 1)
        }
        loader = fl.Loader(fl.mix(sources) if week else sources["0"], 6)
        if state:
            loader.load_state_dict(state, remix=True)
        seen += flat(ids_in(next(loader.stream())) for _ in range(3))
        state = loader.state_dict()
    for source in sources.values():
        given = [number for number in seen if number in ids_in(source.take(range(30)))]
        assert given == (ids_in(source.take(range(30))) + ids_in(source.take(range(30), 1)))[: len(given)]
    assert loader.stats()["rows"] == {"0": 33, "1": 15, "2": 6}
    assert len(loader.get_state()) < 1500


@pytest.mark.parametrize("options", [{}, {"hashes": ["sha1"], "compression": "zstd"}])
def test_an_mds_index_may_grow_and_a_snapshot_may_be_made_after_the_run_began(tmp_path, options):
    def packs(**more):
        return fl.open(tmp_path / "data", columns=["input_ids"], **more).pack(16)

    even_corpus(tmp_path / "data", 2, **options)
    state = fl.Loader(packs(), 2).state_dict()
    packs(snapshot=tmp_path / "1.json")
    shutil.rmtree(tmp_path / "data")
    even_corpus(tmp_path / "data", 4, **options)
    old, new = packs(snapshot=tmp_path / "1.json"), packs(since=tmp_path / "1.json")
    assert fl.Loader(old, 2).state_dict() == state
    firsts = [sorted(flat(ds.take(range(10))["input_ids"][:, ::8].tolist())) for ds in (old, new)]
    assert firsts == [list(range(1, 21)), list(range(21, 41))]


def test_online_packs_go_on_where_they_were_beside_those_of_the_new_files(tmp_path):
    def packs(**options):
        documents = fl.open(tmp_path / "data", **options).map(lambda row: {"input_ids": [row["id"]] * 3})
        return documents.pack(6, online=True, rows=10, lanes=2, block_size=4)

    for number in (1, 3):
        arrive(tmp_path / "data" / f"{number}.jsonl", 100 * number, 50)
    unbroken = fl.Loader(packs(snapshot=tmp_path / "1.json"), 2)
    unbroken.seek(7)
    arrive(tmp_path / "data" / "2.jsonl", 900, 50)
    loader = fl.Loader(fl.mix([packs(snapshot=tmp_path / "1.json"), packs(since=tmp_path / "1.json")]), 2)
    loader.load_state_dict(unbroken.state_dict(), remix=True)
    expected, given = ([next(each.stream())["input_ids"].tolist() for _ in range(27)] for each in (unbroken, loader))
    old = [pack for pack in flat(given) if pack[0] < 900]
    assert 26 <= len(old) <= 28
    assert all(pack in old for pack in flat(expected)[:24]) and all(pack in flat(expected)[:30] for pack in old)


def test_a_snapshot_of_named_files_finds_them_in_their_folder(tmp_path):
    for day in range(3):
        arrive(tmp_path / "data" / f"day{day}" / "part.jsonl", 10 + 10 * day)
    fl.open(tmp_path / "data/day1/*.jsonl", snapshot=tmp_path / "1.json")
    assert order(fl.open(tmp_path / "data", snapshot=tmp_path / "1.json")) == list(range(20, 30))
    (tmp_path / "run.yaml").write_text("dataset: {path: data, since: 1.json, snapshot: 2.json}")
    assert ids(fl.from_config(tmp_path / "run.yaml", batch_size=20)) == [[*range(10, 20), *range(30, 40)]]
    assert (tmp_path / "2.json").exists()


@pytest.mark.parametrize("winner", ["earlier", "later"])
@pytest.mark.parametrize("store", ["disk", "bucket"])
def test_ranks_that_list_a_moment_apart_read_the_same_files(tmp_path, monkeypatch, request, winner, store):
    """One rank has listed the folder and is about to create the snapshot, when another, which saw other files, does."""
    bucket = request.getfixturevalue("bucket") if store == "bucket" else None
    url = f"s3://{bucket.name}/data" if bucket else str(tmp_path / "data")
    link, opened = os.link, []

    def add(number):
        arrive(tmp_path / "data" / f"{number}.jsonl", 10 * number)
        return bucket and bucket.upload(tmp_path / "data")

    def rank(path, node):
        options = bucket and bucket.options
        return fl.open(path, snapshot=tmp_path / "run.json", cache=tmp_path / node, storage_options=options)

    def overtaken(source, target):
        if target == str(tmp_path / "run.json"):
            monkeypatch.setattr(os, "link", link)
            add(1)
            opened.append(rank(url if winner == "later" else f"{url}/0.jsonl", "other node"))
        link(source, target)

    add(0)
    if winner == "earlier":
        add(1)
    monkeypatch.setattr(os, "link", overtaken)
    opened.append(rank(url, "node"))
    assert [order(ds) for ds in opened] == [list(range(20 if winner == "later" else 10))] * 2
    assert not list(tmp_path.glob("*.part"))


@pytest.mark.parametrize("snapshot", [None, "run.json"])
@pytest.mark.parametrize("kind", ["folder", "pattern", "bucket", "mds"])
def test_without_a_snapshot_the_rank_that_listed_too_early_says_so(tmp_path, request, caplog, kind, snapshot):
    data, bucket = tmp_path / "data", request.getfixturevalue("bucket") if kind == "bucket" else None
    options = {"snapshot": snapshot and tmp_path / snapshot, "storage_options": bucket and bucket.options}
    loaders = []
    for rank in range(2):
        if kind == "mds":
            even_corpus(tmp_path / str(rank), rank + 1)
            data.mkdir(exist_ok=True)
            for name in (f"shard.{rank:05}.mds", "index.json"):
                shutil.copy(tmp_path / str(rank) / name, data)
        else:
            arrive(data / f"{rank}.jsonl", 10 * rank)
        path = bucket.upload(data) if bucket else f"{data}/*.jsonl" if kind == "pattern" else data
        loaders.append(fl.Loader(fl.open(path, cache=False, **options), 1, rank=rank, world_size=2))
    for loader, warns in zip(loaders, (not snapshot, False), strict=True):
        caplog.clear()
        assert len([*loader, *loader]) >= 10
        assert caplog.text.count("has grown since this rank opened it") == warns


def test_what_snapshots_refuse(tmp_path):
    data, snapshot = tmp_path / "data", tmp_path / "1.json"
    for number in range(2):
        arrive(data / f"{number}.jsonl", 10 * number)
    fl.open(data, snapshot=snapshot)
    (tmp_path / "cut.json").write_text(snapshot.read_text()[:-5])
    (tmp_path / "escapes.json").write_text('{"folder": "/", "files": {"0.jsonl": 1, "../secret": 1}}')
    for options, message in (
        ({"snapshot": data / "1.json"}, "would lie among the data"),
        ({"snapshot": "s3://bucket/1.json"}, "must be the path of a local file"),
        ({"since": tmp_path / "none.json"}, "Cannot read the snapshot .*none.json"),
        ({"snapshot": tmp_path / "cut.json"}, "cut.json is not a snapshot"),
        ({"snapshot": tmp_path / "escapes.json"}, "leads out of its folder"),
        ({"snapshot": snapshot / "2.json"}, "Cannot create the snapshot"),
        ({"snapshot": tmp_path / "2.json", "format": "lance"}, "stays on its version with version="),
    ):
        with pytest.raises(fl.ConfigError, match=message):
            fl.open(data, **options)
    with pytest.raises(fl.DataError, match="nothing to add"):
        fl.open(data, since=snapshot, snapshot=tmp_path / "2.json")
    assert not (tmp_path / "2.json").exists()
    with pytest.raises(fl.DataError, match="has none of its files"):
        fl.open(token_corpus(tmp_path / "other", [3]), since=snapshot)
    arrive(data / "2.jsonl", 20)
    arrive(data / "1.jsonl", 10, rows=11)
    for option in ("snapshot", "since"):
        with pytest.raises(fl.DataError, match=r"1\.jsonl has 121 bytes, and had 110 .* only by whole files"):
            fl.open(data, **{option: snapshot})
    (data / "1.jsonl").unlink()
    with pytest.raises(fl.DataError, match=r"1\.jsonl is in the snapshot .* but is missing"):
        fl.open(data, snapshot=snapshot)


@pytest.mark.parametrize("name", ["mds", "npy"])
def test_other_files_with_the_same_names_and_sizes_are_not_taken_for_a_copy(tmp_path, name):
    def written(folder, first, sizes):
        (tmp_path / folder).mkdir()
        FORMATS[name].write(tmp_path / folder, parts_of(sizes, first))
        return tmp_path / folder

    fl.open(written("january", 100, [20]), snapshot=tmp_path / "snapshot.json")
    for option in ("snapshot", "since"):
        with pytest.raises(fl.DataError, match="has none of its files"):
            fl.open(written(option, 200, [20, 10]), **{option: tmp_path / "snapshot.json"})
    assert len(fl.open(written("copy", 100, [20, 10]), since=tmp_path / "snapshot.json")) == 10
