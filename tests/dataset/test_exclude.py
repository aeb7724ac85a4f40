"""Leaving out rows in mid-run, and knowing them again where their data has moved."""

import itertools
import json
import pickle
import shutil

import numpy as np
import pytest
from formats.writers import FORMATS, parts_of
from support import even_corpus, flat, ids, numbered, ranks

import feedline as fl
from feedline.transforms import CausalLM

BAD = {3, 4, 17, 40, 41, 42, 43, 119}


def document(number):
    """Every token tells its document."""
    tokens = [number + 1] * (2 + number * 7 % 19)
    return {"id": number, "input_ids": tokens, "labels": tokens}


def write_jsonl(folder, first=0, files=3, rows=40):
    folder.mkdir(parents=True, exist_ok=True)
    for file in range(files):
        numbers = range(first + file * rows, first + (file + 1) * rows)
        (folder / f"part-{file}.jsonl").write_text("".join(json.dumps(document(n)) + "\n" for n in numbers))
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("web"))


def origins(ds, numbers):
    everything = fl.Loader(ds, len(ds)).rows_at(0)
    return [everything[number] for number in numbers]


def batches(loader, count):
    with loader:
        return list(itertools.islice(loader.stream(), count))


def at_each_place(ds, steps, listed):
    """Yields the pipeline with `exclude` before each of its steps, and after the last."""
    for place in range(len(steps) + 1):
        built = ds
        for step in [*steps[:place], lambda ds: ds.exclude(listed), *steps[place:]]:
            built = step(built)
        yield built


def built(ds, steps):
    for step in steps:
        ds = step(ds)
    return ds


def odd_ids(batch):
    return batch["id"] % 5 != 0


ROWS = {
    "shuffled": [lambda ds: ds.shuffle(1), lambda ds: ds.pad(24), lambda ds: ds.map_batches(CausalLM())],
    "filtered": [lambda ds: ds.filter(odd_ids, ["id"]), lambda ds: ds.map(dict), lambda ds: ds.repeat(2).pad(24)],
    "mixed": [lambda ds: ds.shuffle(0, 2), lambda ds: fl.mix({"a": ds, "b": ds.shuffle(5)}), lambda ds: ds.pad(24)],
    "reservoir": [lambda ds: ds.sample(fl.samplers.ReservoirShuffle(2, 8, 2)), lambda ds: ds.pad(24)],
    "bucketed": [lambda ds: ds.bucket("input_ids", budget=60), lambda ds: ds.shuffle(0), lambda ds: ds.pad(24)],
}


@pytest.mark.filterwarnings("ignore:.*window")
@pytest.mark.parametrize("name", ROWS)
def test_a_row_is_replaced_and_marked_wherever_exclude_stands_and_no_other_changes(folder, name):
    stored, size = fl.open(folder), 1 if name == "bucketed" else 8
    plain = fl.Loader(built(stored, ROWS[name]), size)
    plain.seek(2)
    state, expected = plain.state_dict(), batches(plain, 45)
    for ds in at_each_place(stored, ROWS[name], origins(stored, BAD)):
        loader = fl.Loader(pickle.loads(pickle.dumps(ds)) if name != "filtered" else ds, size)
        loader.load_state_dict(state)
        assert loader.state_dict() == state
        given = batches(loader, 45)
        for batch, before in zip(given, expected, strict=True):
            valid = batch.pop("_valid")
            assert valid.tolist() == [number not in BAD for number in before["id"]]
            assert batch.keys() == before.keys() and not BAD & set(batch["id"])
            assert all(np.array_equal(batch[key][valid], before[key][valid]) for key in before)
            assert (batch["labels"][~valid] == -100).all()
            assert name != "bucketed" or len(valid) * batch["attention_mask"].sum(1).max() <= 60
    assert BAD - {40} <= set(flat(ids(expected)))


def online(ds):
    return ds.pack(32, online=True, rows=40, lanes=2, block_size=8, cu_seqlens=True, columns=["labels"])


PACKS = {
    "plain": [lambda ds: ds.pack(32, cu_seqlens=True), lambda ds: ds.shuffle(0), lambda ds: ds.map_batches(CausalLM())],
    "split": [
        lambda ds: ds.pack(8, method="concatenate", columns=[], value=999),
        lambda ds: fl.mix([ds, ds.shuffle(0)]),
    ],
    "multiple": [lambda ds: ds.pack(32, pad_to_multiple_of=4, cu_seqlens=True), lambda ds: ds.with_source_ids()],
    "online": [online, lambda ds: fl.mix({"a": ds}), lambda ds: ds.map_batches(CausalLM())],
    "reservoir": [lambda ds: ds.pack(32), lambda ds: ds.sample(fl.samplers.ReservoirShuffle(1, 8, 2))],
}


@pytest.mark.parametrize("name", PACKS)
def test_in_a_pack_a_document_becomes_padding_where_it_lay(folder, name):
    stored = fl.open(folder)
    plain, steps = fl.Loader(built(stored, PACKS[name]), 4), 50 if name == "split" else 16
    state, expected = plain.state_dict(), batches(plain, steps)
    padding = {"input_ids": 999 * (name == "split"), "labels": -100, "segment_ids": 0, "source_ids": -1}
    padding |= {} if name == "multiple" else {"position_ids": 0}
    for ds in at_each_place(stored, PACKS[name], origins(stored, BAD)):
        loader = fl.Loader(ds, 4)
        loader.load_state_dict(state)
        for batch, before in zip(batches(loader, steps), expected, strict=True):
            is_bad = np.isin(before["input_ids"] - 1, list(BAD))
            assert batch.keys() == before.keys()
            for key, values in before.items():
                assert np.array_equal(batch[key], np.where(is_bad, padding[key], values) if key in padding else values)
    assert {token - 1 for batch in expected for token in batch["input_ids"].flat} >= BAD


def test_a_whole_pack_and_its_media_can_be_excluded():
    image = pytest.importorskip("PIL.Image")
    rows = [{"input_ids": np.full(4, n + 1), "image": image.new("L", (n + 1, 1))} for n in range(8)]
    packs = fl.from_source(rows).pack(8, cu_seqlens=True)
    first, second, *_ = fl.Loader(packs, 4).rows_at(0)
    ds = packs.exclude([first, second.documents[0]])
    batch = ds.take([0, 1])
    assert [[each.width - 1 for each in images] for images in batch["image"]] == [[], [second.documents[1].row]]
    assert batch["segment_ids"].tolist() == [[0] * 8, [0] * 4 + [2] * 4]
    assert (ds[0]["image"], ds[0]["input_ids"].tolist()) == ([], [0] * 8)


class Failing:
    """Some rows cannot be read, from when `bad` is set."""

    bad = ()

    def __call__(self, row):
        if row["id"] in self.bad:
            raise ValueError("damaged")
        return row


@pytest.mark.parametrize("name", ["shuffled", "reservoir", "bucketed", "packed"])
def test_an_excluded_document_is_never_read(folder, name):
    stored, failing = fl.open(folder), Failing()
    ds = built(stored.map(failing), PACKS["reservoir"] if name == "packed" else ROWS[name])
    failing.bad = BAD
    with pytest.raises(fl.DataError, match="damaged"):
        list(fl.Loader(ds, 1))
    tokens = {token for batch in fl.Loader(ds.exclude(origins(stored, BAD)), 1) for token in batch["input_ids"].flat}
    assert tokens == {0} | {number + 1 for number in range(120) if number not in BAD}


@pytest.mark.parametrize("workers", [0, 1])
def test_online_packs_exclude_what_rows_at_names_and_what_cannot_be_read_with_nothing_counted(tmp_path, workers):
    file = write_jsonl(tmp_path / "web") / "part-1.jsonl"
    file.write_text(file.read_text().replace('{"id": 45,', "{damaged").replace('{"id": 47,', "{damaged"))
    stored = fl.open(tmp_path / "web")
    skipping = fl.Loader(stored.pack(32, online=True, rows=40, lanes=2, block_size=8, on_error="skip"), 4)
    culprit, expected = skipping.rows_at(3)[1].documents[0], batches(skipping, 16)
    ds = online(stored).exclude([culprit, {"file": file, "row": 5}])
    with pytest.raises(fl.DataError, match="part-1.jsonl"):
        batches(fl.Loader(ds, 4), 16)
    given = batches(fl.Loader(ds.exclude([{"file": file, "row": 7}]), 4, workers=workers), 16)
    token = 40 * int(culprit.file[-7]) + culprit.row + 1
    assert token in expected[3]["input_ids"] and "3 files" in repr(stored)
    for batch, before in zip(given, expected, strict=True):
        assert np.array_equal(batch["input_ids"], np.where(before["input_ids"] == token, 0, before["input_ids"]))


@pytest.mark.parametrize("options", [{"workers": 1}, {"on_error": "mask"}, {"prefetch": 0}])
def test_stand_ins_are_the_same_on_any_number_of_ranks(options):
    ds = fl.range(103).shuffle(0).exclude(("range", None, row, row) for row in range(0, 103, 3))
    alone = list(fl.Loader(ds, 12, last="pad", **options))
    for batch, *parts in zip(alone, *ranks(ds, 3, 4, last="pad"), strict=True):
        assert all(batch[name].tolist() == flat(part[name].tolist() for part in parts) for name in ("id", "_valid"))
    assert sorted(flat(batch["id"][batch["_valid"]].tolist() for batch in alone)) == [n for n in range(103) if n % 3]


def test_a_stand_in_comes_from_the_same_source_and_any_row_will_do_if_none_is_left():
    small, large = (fl.from_arrays({"x": np.zeros((16, width))}) for width in (2, 3))
    ds = fl.mix({"small": small, "large": large}, group_size=4)
    assert sum(batch["_valid"].sum() for batch in fl.Loader(ds.exclude([("small", None, 3, 3)]), 4)) == 31
    all_but_one = [("range", None, row, row) for row in range(1000) if row != 777]
    assert set(fl.range(1000).exclude(all_but_one).take(range(1000))["id"]) == {777}
    with pytest.raises(fl.ConfigError, match="Every row of epoch 0 is excluded"):
        fl.range(1000).exclude(all_but_one).exclude([("range", None, 777, 777)])[0]


def test_labels_of_every_kind_are_removed_also_from_what_a_collator_makes():
    columns = {"labels": np.arange(4, dtype=np.uint8), "loss_mask": np.ones((4, 2), bool), "x": np.arange(4)}
    ds = fl.from_arrays(columns).exclude([("arrays", None, 2, 2)])
    assert ds.columns == [*columns, "_valid"]
    assert [(row["labels"], row["loss_mask"].any(), row["_valid"]) for row in ds][1:3] == [(1, 1, 1), (-100, 0, 0)]
    (batch,) = fl.Loader(ds, 4, collate=lambda rows: {"labels": np.array([[row["x"]] * 2 for row in rows])})
    assert batch["labels"][:, 0].tolist() == [0, 1, -100, 3] and batch["_valid"].tolist() == [True, True, False, True]
    assert fl.range(3).exclude([]).take([0, 1])["_valid"].all()


def test_with_torch_a_collators_tensors_lose_their_labels_too():
    torch = pytest.importorskip("torch")
    ds = fl.range(3).exclude([("range", None, 1, 1)])
    (batch,) = fl.Loader(ds, 3, collate=lambda rows: {"labels": torch.tensor([[row["id"]] for row in rows])})
    assert batch["labels"].tolist() == [[0], [-100], [2]]


def test_many_origins():
    rows = np.random.default_rng(0).permutation(10**6)[:100_000]
    batch = fl.range(10**6).exclude(("range", None, row, row) for row in rows.tolist()).take(np.arange(200_000))
    assert np.array_equal(np.flatnonzero(~batch["_valid"]), np.sort(rows[rows < 200_000]))


# Knowing the rows again


def excluded(ds):
    return np.flatnonzero(~ds.pad().take(range(len(ds)))["_valid"]).tolist()


FORMS = {
    "lines": lambda listed: "\r\n\r\n".join(json.dumps(each._asdict()) for each in listed).encode("utf-8-sig"),
    "lists": lambda listed: json.dumps(listed, indent=2).encode("utf-16"),
    "by hand": lambda listed: "\n".join(json.dumps({"file": each.file, "row": each.row}) for each in listed).encode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_origins_come_from_a_file_also_in_a_config(folder, tmp_path, form):
    (tmp_path / "bad.jsonl").write_bytes(FORMS[form](origins(fl.open(folder), [5, 90])))
    assert excluded(fl.open(folder).exclude(tmp_path / "bad.jsonl")) == [5, 90]
    (tmp_path / "run.yaml").write_text(f"dataset: {{path: {folder}, steps: [exclude: bad.jsonl, pad]}}")
    (batch,) = fl.from_config(tmp_path / "run.yaml", batch_size=120)
    assert np.flatnonzero(~batch["_valid"]).tolist() == [5, 90]


WRITERS = {"jsonl": write_jsonl, "mds": lambda folder, first=0: even_corpus(folder, 3, 40, first)}


@pytest.mark.parametrize("move", [shutil.copytree, shutil.move])
@pytest.mark.parametrize("format", WRITERS)
def test_origins_hold_where_the_data_is_mounted_elsewhere_and_not_for_other_data(tmp_path, format, move):
    web, code = WRITERS[format](tmp_path / "web"), WRITERS[format](tmp_path / "code", 500)
    listed = origins(fl.open(web), [5, 90])
    with pytest.raises(fl.ConfigError, match=r"Row 5 of .*web/.*0\..* cannot be excluded: it is from other data.*code"):
        fl.open(code).exclude(listed)
    move(web, tmp_path / "mount")
    assert excluded(fl.open(tmp_path / "mount").exclude(listed)) == [5, 90]
    named = [each._replace(source="web") for each in listed]
    mixture = fl.mix({"web": fl.open(tmp_path / "mount"), "code": fl.open(code)}).exclude(named).pad()
    batch = mixture.take(range(240))
    assert set(batch["id"][batch["_valid"]]) == {*range(120), *range(500, 620)} - {5, 90}


@pytest.mark.parametrize("name", ["mds_zstd", "arrow_file", "parquet", "lance", "megatron", "csv", "tar", "images"])
def test_each_kind_of_format_knows_its_rows_again(tmp_path, name):
    (tmp_path / "a").mkdir()
    FORMATS[name].write(tmp_path / "a", parts_of([6, 3, 5]))
    listed = origins(fl.open(tmp_path / "a", **dict(FORMATS[name].options)), [1, 7, 13])
    moved = fl.open((tmp_path / "a").rename(tmp_path / "b"), **dict(FORMATS[name].options))
    assert [number for number, row in enumerate(moved.exclude(listed)) if not row["_valid"]] == [1, 7, 13]
    with pytest.raises(fl.ConfigError, match="Row 99 of .* has only"):
        moved.exclude([{"file": listed[0].file, "row": 99}])[0]


def test_origins_hold_in_a_corpus_that_has_grown(tmp_path):
    listed = origins(fl.open(write_jsonl(tmp_path / "web" / "b")), [5, 90])
    write_jsonl(tmp_path / "web" / "a", 500)
    assert excluded(fl.open(tmp_path / "web").exclude(listed)) == [125, 210]


def test_two_cuts_of_one_token_file_keep_their_own_rows(tmp_path):
    np.save(tmp_path / "tokens.npy", np.arange(64, dtype=np.uint16))
    short, long = (fl.open(tmp_path / "tokens.npy", seq_len=length) for length in (4, 8))
    ds, (origin,) = fl.mix({"short": short, "long": long}), origins(long, [2])
    for each in (
        ds.exclude([origin._replace(source="long")]),
        fl.mix({"short": short, "long": long.exclude([origin])}),
    ):
        assert len(excluded(each)) == 1
    with pytest.raises(fl.ConfigError, match="several sources cut that file"):
        ds.exclude([origin])


def test_exclusions_follow_a_table_back_to_the_version_of_a_state(tmp_path):
    lance, pa = pytest.importorskip("lance"), pytest.importorskip("pyarrow")
    lance.write_dataset(pa.table({"id": range(10)}), tmp_path / "t.lance")
    saved = fl.Loader(fl.open(tmp_path / "t.lance"), 10)
    lance.write_dataset(pa.table({"id": range(10, 20)}), tmp_path / "t.lance", mode="append")
    loader = fl.Loader(fl.open(tmp_path / "t.lance").exclude(saved.rows_at(0)[4]), 10)
    loader.load_state_dict(saved.state_dict())
    assert [np.flatnonzero(~batch["_valid"]).tolist() for batch in loader] == [[4]]


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_file_of_origins_may_have_any_line_endings(tmp_path, end):
    (tmp_path / "bad.jsonl").write_text(f'{{"source": "range", "row": 1}}{end}' * 2, newline="")
    assert fl.range(3).exclude(tmp_path / "bad.jsonl").take([0, 1, 2])["_valid"].tolist() == [True, False, True]


def test_what_exclude_refuses(folder, tmp_path):
    stored, (origin,) = fl.open(folder), origins(fl.open(folder), [5])
    (tmp_path / "cut.jsonl").write_text('{"file": "a", "row": 1}\n{"file": ')
    twins, one = fl.concat([numbered(0, 5), numbered(1, 5)]), [("range", None, 1, 1)]
    for ds, listed, message in (
        (stored, [origin._replace(row=40)], r"Row 40 of .*part-0.jsonl cannot be excluded: .* has only 40 rows"),
        (stored, [origin._replace(file="/gone/part-9.jsonl")], "Row 5 of /gone/part-9.jsonl .* from other data"),
        (stored, [origin._replace(file="/gone/part-1.jsonl")], "from other data, as .* rows in other places"),
        (stored, [origin._replace(file="s3://bucket/code/part-0.jsonl")], "from other data"),
        (stored, one, "Row 1 of range cannot be excluded: it is from other data"),
        (stored, [5], "5 is none"),
        (stored, None, "None is none"),
        (stored, [origin._replace(row=-1)], "is none"),
        (stored, [{"file": origin.file}], "an origin needs a `row`"),
        (stored, tmp_path / "none.jsonl", "Cannot read the origins in .*none.jsonl"),
        (stored, tmp_path / "cut.jsonl", "cut.jsonl must hold origins as JSON.*line 2"),
        (fl.range(1), one, "range has only 1 rows"),
        (twins, [("arrays", None, 1, 1)], "2 sources go by that name"),
        (fl.range(5), [("web", None, 1, 1)], "call exclude on that mixture"),
        (fl.range(5).map(lambda row: {"_valid": True}), one, "has one already"),
        (stored.pack(32).pack(64, columns=[]), [origin], "pack of packs"),
    ):
        with pytest.raises(fl.ConfigError, match=message):
            ds.exclude(listed)[0]
    with pytest.raises(fl.ConfigError, match="stand-in in a row's place, which would be written"):
        fl.write(fl.range(5).exclude(one), tmp_path / "out")


def test_an_exclusion_between_two_selections_moves_no_row():
    picked = fl.range(120, block_size=10).select(np.random.default_rng(0).permutation(120))
    culprit = origins(picked, [5])
    plain, without = (
        ds.select(range(100)).shuffle(window=2).take(range(100)) for ds in (picked, picked.exclude(culprit))
    )
    assert (plain["id"] == without["id"]).tolist() == without["_valid"].tolist() and without["_valid"].sum() == 99


def test_labels_with_a_prefix_are_removed_too():
    ds = fl.from_arrays({"chosen_labels": np.arange(8).reshape(4, 2)})
    (batch,) = fl.Loader(ds.exclude(fl.Loader(ds, 1).rows_at(2)), 4)
    assert batch["chosen_labels"].tolist() == [[0, 1], [2, 3], [-100, -100], [6, 7]]
