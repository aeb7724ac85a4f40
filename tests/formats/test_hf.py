"""Hugging Face datasets, on disk and live, read as `datasets` reads them."""

import hashlib
import io
import json
import pickle
import shutil

import datasets
import numpy as np
import pytest
from PIL import Image
from support import FIXTURES, copy_fixture, run_python, snapshot

import feedline as fl
from feedline.errors import RowError

CASES = [
    pytest.param(file.parent / case["path"], case, id=f"{file.parent.name}/{case['path']}/{case['options']}")
    for file in sorted(FIXTURES.glob("hf_*/expected.json"))
    for case in json.loads(file.read_text())["cases"]
]


def as_text(rows):
    """In the form of expected.json. JSON tells 1 from 1.0, and has no place for NumPy's values."""

    def tagged(value):
        if isinstance(value, bytes):
            return {"$type": "bytes", "len": len(value), "sha256": hashlib.sha256(value).hexdigest()}
        pixels = hashlib.sha256(value.tobytes()).hexdigest()
        return {"$type": "image", "mode": value.mode, "size": value.size, "pixels_sha256": pixels}

    return json.dumps(list(rows), default=tagged, sort_keys=True, indent=0)


def numbered(rows, first=0):
    ids = range(first, first + rows)
    return datasets.Dataset.from_dict({"id": ids, "text": [f"row {i}" for i in ids], "v": [[i] * (i % 3) for i in ids]})


def png(color, orientation=None):
    file, exif = io.BytesIO(), Image.Exif()
    if orientation:
        exif[0x0112] = orientation
    Image.new("RGB", (3, 2), color).save(file, "png", exif=exif)
    return {"bytes": file.getvalue(), "path": None}


def load_cached(tmp_path, rows=30, **options):
    """Fills a `load_dataset` cache from local files."""
    files = {"train": tmp_path / f"train{rows}.jsonl", "test": tmp_path / "test.jsonl"}
    numbered(rows).to_json(files["train"])
    numbered(5, 1000).to_json(files["test"])
    names = {split: str(file) for split, file in files.items()}
    builder = datasets.load_dataset_builder("json", data_files=names, cache_dir=str(tmp_path / "cache"), chunksize=256)
    builder.download_and_prepare(**options)
    return builder.as_dataset()


@pytest.mark.parametrize(("path", "case"), CASES)
def test_fixtures(kernels, path, case):
    before = snapshot(path)
    ds = fl.open(path, **case["options"])
    assert len(ds) == case["num_rows"]
    assert as_text(ds) == as_text(case["rows"])
    assert as_text([ds[0], ds[len(ds) - 1]]) == as_text([case["rows"][0], case["rows"][-1]])
    assert as_text(fl.open(datasets.load_from_disk(path), **case["options"])) == as_text(case["rows"])
    assert snapshot(path) == before


def test_batches_and_fingerprints_are_the_same_without_datasets():
    code = """
        import json, sys
        import feedline as fl
        ds = fl.open(sys.argv[1], split="train")
        batch = fl.open(sys.argv[1], split="train", columns=["label", "vec", "grid"]).take([0, 1])
        kinds = {name: [str(array.dtype), array.shape] for name, array in batch.items()}
        print(json.dumps([ds._stage.describe(), kinds, sorted({"datasets", "pandas"} & set(sys.modules))]))
    """
    description, kinds, imported = run_python(code, path := FIXTURES / "hf_dataset_dict/data")
    assert description == fl.open(path, split="train")._stage.describe()
    assert kinds == {"label": ["int64", [2]], "vec": ["float32", [2, 3]], "grid": ["int16", [2, 2, 2]]}
    assert imported == []


@pytest.mark.skipif(not hasattr(datasets, "Json"), reason="this version of datasets cannot write the feature")
def test_images_and_json_anywhere_in_a_row(tmp_path):
    features = {
        "turned": datasets.Image(),
        "grey": datasets.Image(mode="L"),
        "raw": datasets.Image(decode=False),
        "nested": {"n": datasets.Value("int8"), "images": datasets.List(datasets.Image())},
        "free": datasets.Json(),
    }
    row = {"turned": png("red", 6), "grey": png("blue"), "raw": png("red"), "free": {"a": [1, "b"]}}
    rows = [{**row, "nested": {"n": 1, "images": [png("red"), png("blue")]}}, dict.fromkeys(features)]
    dataset = datasets.Dataset.from_list(rows, datasets.Features(features))
    dataset.save_to_disk(tmp_path)
    assert fl.open(tmp_path)[0]["turned"].size == (2, 3)
    for ds in (fl.open(tmp_path), fl.open(dataset)):
        assert as_text(pickle.loads(pickle.dumps(ds))) == as_text(dataset)


def test_a_damaged_image_is_its_rows_fault_and_a_missing_one_is_not(tmp_path):
    (tmp_path / "a.png").write_bytes(png("red")["bytes"])
    images = [{"bytes": None, "path": str(tmp_path / "a.png")}, {"bytes": b"nonsense", "path": None}]
    dataset = datasets.Dataset.from_dict({"image": images}).cast_column("image", datasets.Image())
    dataset.save_to_disk(tmp_path / "saved")
    assert fl.open(dataset)[0]["image"].size == (3, 2)
    with pytest.raises(RowError, match="'image' of row 1 of .*data-00000-of-00001.arrow: it does not decode"):
        fl.open(tmp_path / "saved").take([0, 1])
    (tmp_path / "a.png").unlink()
    with pytest.raises(fl.DataError, match="a.png, which the dataset names but does not hold") as caught:
        fl.open(dataset)[0]
    assert not isinstance(caught.value, RowError)


def test_splits(tmp_path):
    datasets.DatasetDict(train=numbered(4), test=numbered(2, 10), none=numbered(0)).save_to_disk(tmp_path / "all")
    datasets.DatasetDict(only=numbered(3)).save_to_disk(tmp_path / "one")
    assert [len(fl.open(tmp_path / "all", split=split)) for split in ("train", "test", "none")] == [4, 2, 0]
    assert fl.open(tmp_path / "all", split="none").columns == ["id", "text", "v"]
    assert len(fl.open(tmp_path / "one")) == 3
    assert [row["id"] for row in fl.open([tmp_path / "all/test", tmp_path / "one"])] == [10, 11, 0, 1, 2]
    with pytest.raises(fl.ConfigError, match="has the splits 'train', 'test', 'none'. Pass split=") as caught:
        fl.open(tmp_path / "all")
    assert caught.value.splits == ["train", "test", "none"]
    with pytest.raises(fl.ConfigError, match="no split 'dev' in .*The splits are 'train', 'test', 'none'"):
        fl.open(tmp_path / "all", split="dev")
    with pytest.raises(fl.ConfigError, match="no split 'dev' in .*leave split= out"):
        fl.open(tmp_path / "all/none", split="dev")
    (tmp_path / "all/dataset_dict.json").unlink()
    assert len(fl.open(tmp_path / "all", split="test")) == 2


def test_results_of_map_beside_a_saved_dataset_are_not_rows(tmp_path):
    numbered(6).save_to_disk(tmp_path)
    datasets.load_from_disk(tmp_path).map(lambda row: {"id": -1})
    assert list(tmp_path.glob("cache-*.arrow"))
    for name in ("", "*.arrow", "state.json"):
        assert list(fl.open(tmp_path / name)) == numbered(6).to_list()


def test_the_test_part_of_a_training_set_is_not_taken_for_it(tmp_path):
    datasets.Dataset.from_dict({"id": range(6)}, split="train").train_test_split(2).save_to_disk(tmp_path)
    assert len(fl.open(tmp_path / "test", split="test")) == 2
    assert len(fl.open(tmp_path / "*")) == 6
    with pytest.raises(fl.ConfigError, match="no split 'train'"):
        fl.open(tmp_path / "test", split="train")


@pytest.mark.parametrize("shard_size", [None, 300])
def test_the_load_dataset_cache(tmp_path, shard_size):
    loaded = load_cached(tmp_path, max_shard_size=shard_size)
    assert (len(loaded["train"].cache_files) > 1) == bool(shard_size)
    loaded["train"].filter(lambda row: row["id"] % 2)
    (info,) = tmp_path.glob("cache/**/dataset_info.json")
    loaded["train"].map(lambda row: {"id": -1}, cache_file_name=str(info.parent / "encoded-train.arrow"))
    for folder in info.parents[:4]:
        assert list(fl.open(folder, split="train")) == loaded["train"].to_list()
    assert list(fl.open(info.parent, split="test")) == loaded["test"].to_list()
    with pytest.raises(fl.ConfigError, match="has the splits 'train', 'test'"):
        fl.open(info.parent)
    load_cached(tmp_path, 7)
    with pytest.raises(fl.ConfigError, match="several datasets or versions: 'default-.*', 'default-"):
        fl.open(tmp_path / "cache/json", split="train")
    shutil.copy(loaded["test"].cache_files[0]["filename"], last := loaded["train"].cache_files[-1]["filename"] + "_")
    shutil.move(last, last[:-1])
    with pytest.raises(fl.DataError, match="where dataset_info.json says 30"):
        len(fl.open(info.parent, split="train"))


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("data-00001-of-00003.arrow", None, "data-00001-of-00003.arrow: the file is missing"),
        ("data-00001-of-00003.arrow", "version https://git-lfs", "data-00001-of-00003.arrow .*no Arrow stream"),
        ("state.json", None, "has no state.json"),
        ("state.json", "{", "state.json: it is not JSON"),
        ("state.json", "[]", "state.json: its '_data_files' is missing"),
        ("state.json", '{"_data_files": [1]}', "state.json: its '_data_files' are not file names"),
        ("state.json", '{"_data_files": [{"filename": "../many_batches/data-00000-of-00001.arrow"}]}', "missing"),
    ],
)
def test_damaged_folders(tmp_path, name, contents, message):
    path = copy_fixture("hf_dataset/data", tmp_path) / "three_shards" / name
    path.unlink()
    if contents:
        path.write_text(contents)
    with pytest.raises(fl.DataError, match=message):
        len(fl.open(path.parent))


def test_in_an_object_store(bucket):
    path = FIXTURES / "hf_dataset_dict/data"
    url = bucket.upload(path)
    assert as_text(fl.open(url, split="train", storage_options=bucket.options)) == as_text(fl.open(path, split="train"))
    fl.open(url, split="train", storage_options=bucket.options)._stage.describe()
    bucket.proxy.requests.clear()
    assert len(list(fl.Loader(fl.open(url, split="train", storage_options=bucket.options).ragged(), 4))) == 3
    assert [request for request in bucket.proxy.requests if request.name.endswith(".arrow")] == []


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        lambda d: d.shuffle(seed=1),
        lambda d: d.select([5, 5, 2]),
        lambda d: d.select(range(7, 19)),
        lambda d: d.shuffle(seed=1).filter(lambda row: row["id"] % 3).select(range(2, 9)),
        lambda d: d.filter(lambda row: False),
        lambda d: d.rename_column("id", "n").remove_columns("text").add_column("more", list(range(30))),
        lambda d: datasets.concatenate_datasets([d.shuffle(seed=2), d.select(range(3, 9))]),
    ],
)
def test_live_views(tmp_path, mapped, change):
    numbered(30).save_to_disk(tmp_path, num_shards=3)
    dataset = change(datasets.load_from_disk(tmp_path, keep_in_memory=not mapped))
    ds = fl.open(dataset)
    assert (ds.columns, list(ds)) == (dataset.column_names, list(dataset))
    assert list(pickle.loads(pickle.dumps(ds))) == list(dataset)


def test_a_live_dataset_shuffles_like_its_saved_copy_and_has_its_own_fingerprint(tmp_path):
    dataset = numbered(50).shuffle(seed=0)
    dataset.save_to_disk(tmp_path)
    live, saved = (fl.open(each).shuffle(3).pad().take(range(50)) for each in (dataset, tmp_path))
    assert all(np.array_equal(live[name], saved[name]) for name in live)
    with pytest.raises(fl.StateError):
        fl.Loader(fl.open(numbered(50)), 2).load_state_dict(fl.Loader(fl.open(dataset), 2).state_dict())
    assert fl.open(datasets.Dataset.from_dict({"id": np.arange(70_000)}))._stage.layout.sizes.tolist() == [
        65_536,
        4_464,
    ]


def test_live_formats():
    dataset = numbered(3)
    assert fl.open(dataset.with_format("numpy", columns=["v"]))[2] == {"v": [2, 2]}
    with pytest.raises(fl.ConfigError, match="has a transform"):
        fl.open(dataset.with_transform(lambda batch: batch))
    with pytest.raises(fl.ConfigError, match="not a IterableDataset"):
        fl.open(dataset.to_iterable_dataset())


@pytest.mark.parametrize("save", ["save_to_disk", "to_parquet"])
@pytest.mark.parametrize("is_list", [False, True])
def test_class_labels_that_mean_other_things_are_not_read_as_one(tmp_path, save, is_list):
    def saved(*names):
        label = datasets.ClassLabel(names=list(names))
        features = datasets.Features(id=datasets.Value("int64"), label=datasets.List(label) if is_list else label)
        path = tmp_path / ("-".join(names) + ".parquet" * (save == "to_parquet"))
        getattr(datasets.Dataset.from_dict({"id": [0], "label": [[0] if is_list else 0]}, features), save)(path)
        return path

    pets, swapped, more = saved("cat", "dog"), saved("dog", "cat"), saved("cat", "dog", "eel")
    with pytest.raises(fl.DataError, match="0 in column 'label' means 'cat' in .*cat-dog.*, and 'dog' in .*dog-cat"):
        len(fl.open([pets, swapped]))
    assert len(fl.open([pets, swapped], columns=["id"])) == len(fl.open([pets, more])) == 2
