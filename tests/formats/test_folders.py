"""Folders of images and audio. What holds for every format is in test_contract.py."""

import json
import os
import pickle
import pickletools
import time
from pathlib import Path

import pytest
from formats.writers import png_of
from servers import folder_as_store
from support import FIXTURES, flat, ranks

import feedline as fl
from feedline.formats import trees

MEDIA = FIXTURES / "media"


def write(folder, files):
    """Files are names, or a dict of their contents. By default, an image or a clip tells its place in the list."""
    for number, name in enumerate(files):
        contents = files[name] if isinstance(files, dict) else None
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(contents.encode() if isinstance(contents, str) else contents or png_of(number))
    return folder


def names(ds):
    return [Path(origin.file).name for origin in fl.Loader(ds, len(ds)).rows_at(0)]


def column(ds, name):
    return [row[name] for row in ds]


def jsonl(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.fixture(params=["disk", "store"])
def opened(request, tmp_path):
    """Writes files and opens them, undecoded, on a disk and in a store."""
    folder = tmp_path / "store/bucket/data"
    with folder_as_store(tmp_path / "store") as server:

        def write_and_open(files, pattern="", **more):
            write(folder, files)
            if request.param == "disk":
                return fl.open(f"{folder}{pattern}", decode=False, **more)
            return fl.open(
                f"s3://bucket/data{pattern}",
                decode=False,
                storage_options={"endpoint": server.url, "region": "us-east-1"},
                **more,
            )

        yield write_and_open


CLASSES = [
    "train/cat/1.png",
    "train/cat/10.png",
    "train/cat/_2.png",
    "train/eel/1.PNG",
    "test/dog/1.png",
    "test/eel/2.png",
]
CSV = {"b.png": None, "x/a.png": None, "metadata.csv": 'n,file_name,text\n1,x/a.png,"a, b"\n2,./b.png,é\n3,b.png,c\n'}
PAIRS = {
    **dict.fromkeys(["train/a.png", "train/b.png", "test/a.png"]),
    "train/metadata.jsonl": jsonl({"in_file_name": "b.png", "file_names": ["a.png", "b.png"], "box": {"xy": [1, 2]}}),
    "test/metadata.jsonl": jsonl({"in_file_name": "a.png", "file_names": ["a.png"], "box": {"xy": [3]}}),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("kind", "files", "splits"),
    [
        ("image", None, ["train"]),
        ("image", CLASSES, ["train", "test"]),
        ("image", CSV, [None]),
        ("image", PAIRS, ["train", "test"]),
        ("image", ["train/a.png", "train/b.png"], ["train"]),
        ("audio", ["yes/b.wav", "yes/a.flac", "no/c.mp3"], [None]),
        ("audio", {"a.wav": None, "metadata.jsonl": jsonl({"file_name": "a.wav", "words": "hi"})}, [None]),
    ],
)
def test_folders_read_as_datasets_reads_them(tmp_path, kind, files, splits):
    datasets = pytest.importorskip("datasets")
    folder = write(tmp_path / "data", files) if files else MEDIA / "image-tree"
    builder = datasets.load_dataset_builder(f"{kind}folder", data_dir=str(folder), cache_dir=str(tmp_path / "hf"))

    def stored(value):
        if isinstance(value, list):
            return list(map(stored, value))
        return Path(value).read_bytes() if isinstance(value, str) and value.startswith(str(folder)) else value

    # The builder's own rows, since encoding a clip would take a decoder.
    generators = {each.name: each for each in builder._split_generators(datasets.DownloadManager())}
    for split in splits:
        theirs = [row for _, row in builder._generate_examples(**generators[split or "train"].gen_kwargs)]
        for row in theirs:
            if "label" in row:
                row["label"] = builder.info.features["label"].str2int(row["label"])
        ours = fl.open(folder, split=split, decode=False)
        assert list(ours) == [{name: stored(value) for name, value in row.items()} for row in theirs]
        assert ours.columns == list(builder.info.features)


def test_the_fixtures_decode():
    ds = fl.open(MEDIA / "image-tree")
    assert (ds.take(range(6))["label"].tolist(), ds[0]["image"].format) == ([0, 0, 0, 1, 1, 1], "JPEG")
    assert column(fl.open(MEDIA / "image-caption-files"), "text") == [f"caption {i}" for i in range(6)]


def test_a_label_means_the_same_in_every_split(opened):
    assert column(opened(CLASSES, split="train"), "label") == [0, 0, 0, 2]
    assert column(opened(CLASSES, split="test"), "label") == [1, 2]
    assert column(opened(CLASSES, "/test", classes=["eel", "cat", "dog"]), "label") == [2, 0]
    assert (
        column(opened(CLASSES, "/train/*"), "label") == column(opened(CLASSES, "/train/*/*"), "label") == [0, 0, 0, 1]
    )
    assert names(opened(CLASSES, "/train/{eel,cat}")) == ["1.PNG", "1.png", "10.png", "_2.png"]
    assert opened(CLASSES, split="train", drop_labels=True).columns == ["image"]
    assert opened(CLASSES, "/test/dog/1.png")[0] == {"image": png_of(4)}
    with pytest.raises(fl.ConfigError, match="'train', 'test'"):
        opened(CLASSES)
    with pytest.raises(fl.ConfigError, match="'eel', which classes= lacks"):
        opened(CLASSES, "/test", classes=["dog"])


@pytest.mark.parametrize(
    ("files", "options", "labels"),
    [
        (["bus/a.png", "cat/a.png", "dog/a.png", "test tube/a.png", "train/a.png"], {}, [0, 1, 2, 3, 4]),
        (["train/bus/a.png", "train/train/a.png", "test/train/a.png"], {"split": "test"}, [1]),
        (["train/a/a.png", "train/b/a.png", "test/a.png"], {"split": "test"}, None),
        (["images/train/a.png", "images/val/a.png"], {"split": "val"}, None),
        (["a/a.png", "a/b.png"], {}, None),
        (["test failed/a.png", "test passed/a.png"], {}, [0, 1]),
        (["a/a.png", "b/c/a.png"], {"drop_labels": False}, [0, 1]),
        (["a/a.png", "b/a.png", "b/.a.png", "b/Thumbs.db", ".ipynb_checkpoints/a.png", "README.md"], {}, [0, 1]),
    ],
)
def test_which_folders_are_classes(opened, files, options, labels):
    ds = opened(files, **options)
    assert (column(ds, "label") if "label" in ds.columns else None) == labels


def test_captions(opened):
    captions = {
        "_a.txt": "\ufeffone\r\ntwo\r\n",
        "b.png.txt": "é".encode("utf-16"),
        "d.caption": "d\n",
        "d.json": "[1]",
    }
    files = {**dict.fromkeys(["_a.png", "b.png", "c.png", "d.png"]), **captions}
    for pattern in ("", "/*"):
        ds = opened(files, pattern)
        assert (column(ds, "text"), column(ds, "json")) == (["one\ntwo", "é", None, "d"], [None, None, None, [1]])
    with pytest.raises(fl.DataError, match=r"c\.txt: UnicodeDecodeError"):
        opened({"c.txt": b"caf\xe9"})[2]


def test_metadata_takes_the_options_that_its_errors_name(tmp_path):
    (tmp_path / "a.png").write_bytes(b"")
    with pytest.raises(fl.ConfigError, match="without metadata.*'encoding'"):
        fl.open(tmp_path, encoding="cp1252")
    (tmp_path / "metadata.csv").write_text("My photos\nfile_name,text,version\na.png,café,1.10\n", encoding="cp1252")
    with pytest.raises(fl.DataError, match="skip_lines="):
        fl.open(tmp_path)
    with pytest.raises(fl.DataError, match="encoding="):
        fl.open(tmp_path, skip_lines=1)
    ds = fl.open(tmp_path, columns=["text", "version"], encoding="cp1252", skip_lines=1, dtypes={"version": "str"})
    assert ds[0] == {"text": "café", "version": "1.10"}


def test_metadata_above_the_splits(opened):
    files = {"train/a.wav": None, "test/a.wav": None, "metadata.csv": "file_name,n\ntest\\a.wav,1\ntrain/a.wav,2\n"}
    assert list(opened(files, split="train")) == [{"audio": png_of(0), "n": 2}]
    assert opened(files, split="test", drop_metadata=True).columns == ["audio"]
    assert opened(files, "/metadata.csv").columns == ["file_name", "n"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.png": None, "metadata.csv": "file_name\na.png\nb.png\n"}, "Row 1 of .*metadata.csv names 'b.png'"),
        ({"a.png": None, "../b.png": None, "metadata.csv": "file_name\n../b.png\n"}, r"names '\.\./b.png'"),
        ({"a.png": None, "metadata.csv": "image,n\na.png,1\n"}, "no column 'file_name'"),
        ({"a.png": None, "metadata.csv": "file_name,image\na.png,1\n"}, "Rename one"),
        ({"a.png": None, "metadata.csv": "file_name\n", "metadata.jsonl": "{}"}, "several kinds"),
        (["a.png", "a.wav"], "1 image files and 1 audio files"),
        (["train_1.png", "train_2.png", "val_1.png"], "'train', 'val'"),
        (["a/a.png", "b/a.png", "c/a.png", "val/a/a.png"], "held out"),
        (["train2017/a.png", "val2017/a.png"], "'train', 'val'"),
    ],
)
def test_what_is_unclear_is_refused(opened, files, message):
    with pytest.raises(fl.FeedlineError, match=message):
        opened(files)


@pytest.mark.parametrize(
    ("files", "columns", "warning"),
    [
        ({"a/1.png": None, "b/1.png": None, "classes.txt": "a\nb\n"}, ["image", "label"], None),
        ({"a/1.png": None, "a/2.png": None, "photos.tgz": "x" * 999}, ["image"], None),
        ({"book.txt": "line\n" * 999, "cover.png": None}, ["text"], None),
        ({"rows.jsonl": jsonl({"a": 1}), "figure.png": None}, ["a"], None),
        ({"1.png": None, "2.png": None, "rows.csv": "a\n1.png\n"}, ["a"], "2 image files are passed over"),
        ({"1.png": None, "a.txt": "a", "b.txt": "b"}, ["text"], "1 image files are passed over"),
        (["x/1.png", "x/2.png", "y/1.txt", "y/2.txt"], ["image"], "'y/1.txt', 'y/2.txt' passed over"),
        (["a/1.png", "b/1.png", "logo.png"], ["image"], "several depths"),
        ({"1.png": None, "2.png": None, "metadata.csv": "file_name\n1.png\n"}, ["image"], "no row for '2.png'"),
    ],
)
def test_nothing_that_may_be_the_data_is_passed_over_in_silence(opened, recwarn, files, columns, warning):
    assert opened(files).columns == columns
    said = [each for each in recwarn if each.category is UserWarning]
    assert [warning in str(each.message) and each.filename == __file__ for each in said] == [True] * bool(warning)


def test_a_damaged_image_is_named_and_can_be_masked(tmp_path):
    ds = fl.open(write(tmp_path, {"a.png": None, "b.png": "not an image", "c.png": None}))
    with pytest.raises(fl.DataError, match=r"b\.png"):
        list(fl.Loader(ds, 3))
    assert next(iter(fl.Loader(ds, 3, on_error="mask")))["_valid"].tolist() == [True, False, True]


def test_links_and_names_that_are_not_text(tmp_path, kernels):
    folder = write(tmp_path / "data", ["a/1.png", os.fsdecode(b"a/\xff\n.png"), "../elsewhere/1.png"])
    (folder / "b").symlink_to(tmp_path / "elsewhere")
    (folder / "a/circle").symlink_to(folder)
    assert column(fl.open(folder, decode=False), "image") == [png_of(0), png_of(1), png_of(2)]


# Large folders, whose listing is kept


@pytest.fixture
def large(tmp_path, tune, monkeypatch):
    """Returns a folder that has been opened once, and a list that gains each folder that is listed from now on."""
    tune(files_worth_keeping=4, coarse_tick=0)
    folder, listed = (
        write(tmp_path / "data", [f"{c}/{i}.{s}" for c in "ab" for i in range(3) for s in ("wav", "txt")]),
        [],
    )
    time.sleep(0.02)  # a folder that has only just changed may change again within the same time
    fl.open(folder)
    under = trees._Walk._under
    monkeypatch.setattr(
        trees._Walk, "_under", lambda self, path, *more: listed.append(path) or under(self, path, *more)
    )
    return folder, listed


def test_a_listing_is_kept_until_files_come_or_go(large):
    folder, listed = large
    assert (len(fl.open(folder)), listed) == (6, [])
    write(folder, ["b/3.wav"])
    assert len(fl.open(folder)) == 7
    (folder / "a/0.wav").rename(folder / "a/9.wav")
    assert names(fl.open(folder))[:3] == ["1.wav", "2.wav", "9.wav"]


@pytest.mark.parametrize("cache", [None, False])
def test_a_run_reads_the_files_that_it_opened_or_stops(large, cache, kernels):
    folder, _ = large

    def clips():
        return fl.open(folder, columns=["audio"], cache=cache)

    def is_new(batch):
        return [clip == b"new" for clip in batch["audio"]]

    before = clips()
    assert len(before.filter(is_new)) == 0
    (folder / "a/1.wav").write_bytes(b"new")
    (folder / "a/0.wav").chmod(0o400)
    assert before[0] == {"audio": png_of(0)}
    with pytest.raises(fl.DataError, match=r"1\.wav: it has changed"):
        before[1]
    after = clips()
    assert (after[1], len(after.filter(is_new))) == ({"audio": b"new"}, 1)
    (folder / "a/2.wav").unlink()
    with pytest.raises(fl.DataError, match=r"2\.wav: the file is missing"):
        after[2]


def test_no_object_is_held_for_a_file(tmp_path):
    ds = fl.open(write(tmp_path, dict.fromkeys((f"{i % 2}/{i}.wav" for i in range(1000)), b"x")))
    assert len(list(pickletools.genops(pickle.dumps(ds)))) < len(ds) == 1000


def test_a_node_downloads_only_its_own_files_and_only_once(tmp_path):
    write(tmp_path / "store/bucket/data", [f"{i}.png" for i in range(40)])
    with folder_as_store(tmp_path / "store") as server:
        ds = fl.open("s3://bucket/data", storage_options={"endpoint": server.url, "region": "us-east-1"}, decode=False)
        for _ in range(2):
            assert len(flat(batch["image"] for batch in ranks(ds, 4, 5)[1].stream(epochs=1))) == 10
        assert len([request for request in server.requests if request.name.endswith(".png")]) == 10
