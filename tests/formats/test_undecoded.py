"""Images and audio stay as they are stored until someone needs their values."""

import json
import os
import weakref

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pictures import file_of, opened, photo
from PIL import Image, ImageFile, ImageOps
from support import write_mds

import feedline as fl
from feedline.cli import main
from feedline.sources import ImageFile as StoredImage
from feedline.sources import Layout, Media, Source
from feedline.transforms import DecodeImages

FILES = [file_of(photo(40, 30)), file_of(photo(40, 30, 1), orientation=6), file_of(photo(40, 30, 2), "PNG")]
CLIPS = [b"RIFF one", b"fLaC two", b"ID3 three"]


def mds(folder, files=FILES, encoding="jpeg"):
    rows = [{"image": data, "label": label} for label, data in enumerate(files)]
    return write_mds(folder, {"image": encoding, "label": "int"}, rows)


def hugging_face_table():
    columns = {"image": FILES, "audio": CLIPS}
    table = pa.table({name: [{"bytes": data, "path": "a"} for data in files] for name, files in columns.items()})
    features = {"image": {"_type": "Image"}, "audio": {"_type": "Audio"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    return table.append_column("label", [[0, 1, 2]]).replace_schema_metadata(metadata)


def parquet(folder):
    pq.write_table(hugging_face_table(), folder / "a.parquet")
    return folder / "a.parquet"


def arrow(folder):
    with pa.ipc.new_stream(str(folder / "a.arrow"), hugging_face_table().schema) as writer:
        writer.write_table(hugging_face_table())
    return folder / "a.arrow"


def lance(folder):
    import lance

    lance.write_dataset(hugging_face_table(), folder / "a.lance")
    return folder / "a.lance"


def stored(path, column="image"):
    return [row[column] for row in fl.open(path, decode=False)]


@pytest.fixture
def loads(monkeypatch):
    """For each time that Pillow decodes a file, how many images that it decoded before are still alive."""
    alive, counts, load = [], [], ImageFile.ImageFile.load

    def counted(image):
        if image.tile:
            counts.append(sum(each() is not None for each in alive))
            alive.append(weakref.ref(image))
        return load(image)

    monkeypatch.setattr(ImageFile.ImageFile, "load", counted)
    return counts


@pytest.mark.parametrize("write", [mds, parquet, arrow, lance])
def test_every_format_gives_the_same_bytes_and_the_same_upright_images(write, tmp_path):
    path = write(tmp_path)
    assert stored(path) == fl.open(path, decode=False).take(range(3))["image"] == FILES
    assert stored(path, "label") == [0, 1, 2]
    for row, data in zip(fl.open(path), FILES, strict=True):
        assert np.array_equal(row["image"], ImageOps.exif_transpose(opened(data)))
    crops = [
        fl.open(path, decode=decode).map_batches(DecodeImages(size=(9, 9))).take(range(3)) for decode in (True, False)
    ]
    assert np.array_equal(crops[0]["image"], crops[1]["image"])
    if write is not mds:
        assert stored(path, "audio") == CLIPS
        assert fl.open(path)[0]["audio"] == {"bytes": CLIPS[0], "path": "a"}


def test_raw_pixels_and_lists(tmp_path):
    image = photo(8, 6)
    write_mds(tmp_path, {"image": "pil", "more": "list[png]"}, [{"image": image, "more": [image, image]}])
    ds = fl.open(tmp_path, decode=False)
    assert ds[0]["image"].endswith(image.tobytes())
    assert [opened(data).tobytes() for data in ds[0]["more"]] == [image.tobytes()] * 2
    assert ds.map_batches(DecodeImages())[0]["image"] == image


def test_a_map_holds_one_decoded_image_at_a_time(tmp_path, loads):
    ds = fl.open(mds(tmp_path, FILES * 4)).map(lambda row: {"small": np.asarray(row["image"].resize((4, 4)))})
    assert ds.take(range(12))["small"].shape == (12, 4, 4, 3)
    assert loads == [0] * 12


def test_images_that_only_pass_through_are_not_decoded(tmp_path, loads):
    files = [FILES[0], FILES[2]]
    ds = fl.open(mds(tmp_path / "a", files)).map(lambda row: {"picture": row["image"], "width": row["image"].width})
    ds = fl.concat([ds.map_batches(dict), ds])
    fl.write(ds, tmp_path / "b", workers=0)
    assert stored(tmp_path / "b", "picture") == files * 2
    assert not loads


@pytest.mark.parametrize(
    "change",
    [
        lambda image: image.thumbnail((9, 9)),
        lambda image: image.putpixel((0, 0), (1, 2, 3)),
        lambda image: image.draft("L", None),
    ],
)
def test_an_image_that_a_map_changes_in_place_stays_changed(change, tmp_path):
    ds = fl.open(mds(tmp_path / "a"))
    changed = ds.map(lambda row: (change(row["image"]), row)[1])
    fl.write(changed, tmp_path / "b", workers=0)
    for row, written, data in zip(changed, fl.open(tmp_path / "b"), FILES, strict=True):
        expected = ImageOps.exif_transpose(opened(data)) if data is FILES[1] else opened(data)
        change(expected)
        assert np.array_equal(row["image"], expected) and np.array_equal(written["image"], expected)


def test_files_mix_with_other_images_undecoded(tmp_path, loads):
    others = fl.from_arrays({"image": [Image.new("RGB", (2, 2))], "label": [3]})
    written = fl.write(fl.concat([fl.open(mds(tmp_path / "a")), others]), tmp_path / "b", workers=0)
    assert written["encodings"]["image"] == "png"
    assert stored(tmp_path / "b")[:3] == FILES and not loads


@pytest.mark.parametrize("write", [mds, parquet])
def test_writing_keeps_the_bytes(write, tmp_path):
    (tmp_path / "in").mkdir()
    path = write(tmp_path / "in")
    assert main(["convert", str(path), "--out", str(tmp_path / "converted")]) == 0
    looked_at = fl.open(path).map(lambda row: {**row, "mean": np.mean(row["image"])})
    assert fl.write(looked_at, tmp_path / "mapped", workers=0)["encodings"]["image"] == "jpeg"
    fl.write(fl.open(path), tmp_path / "named", encodings={"image": "jpeg"}, workers=0)
    for name in ("converted", "mapped", "named"):
        assert stored(tmp_path / name) == FILES
        assert write is mds or stored(tmp_path / name, "audio") == CLIPS
    fl.write(fl.open(path), tmp_path / "png", encodings={"image": "png"}, workers=0)
    assert [opened(data).format for data in stored(tmp_path / "png")] == ["PNG"] * 3


def test_a_damaged_image_under_a_map_names_its_row(tmp_path):
    ds = fl.open(mds(tmp_path, [FILES[0], b"junk", FILES[0][:-100]]))
    for mapped in (ds.map(dict), ds.map_batches(dict), ds.map(lambda row: {"sum": np.sum(row["image"])})):
        for row in (1, 2):
            with pytest.raises(fl.DataError, match=f"row {row} of .*shard.00000.mds"):
                mapped.take([0, row])
        assert next(iter(fl.Loader(mapped, 3, on_error="mask")))["_valid"].tolist() == [True, False, False]


def test_an_added_format_is_fingerprinted_by_its_files_bytes():
    class Pictures(Source):
        columns, layout = ("image",), Layout([1])

        def __init__(self, data):
            self.data = data

        def read(self, rows, columns):
            return {"image": Media([StoredImage(self.data)])}

    assert len({tuple(Pictures(data).fingerprint()) for data in [*FILES, b"junk"]}) == 4


@pytest.mark.parametrize("decode", [True, False])
def test_media_pass_through_pad_and_ragged_as_lists(decode, tmp_path):
    plain = fl.open(parquet(tmp_path), decode=decode)
    ds, expected = plain.map(lambda row: {**row, "ids": np.arange(row["label"] + 1)}), plain.take(range(3))
    for batched in (ds.pad(), ds.ragged(), ds.pad(4).map_batches(dict)):
        (batch,) = fl.Loader(batched, 3, output="torch")
        assert (batch["image"], batch["audio"]) == (expected["image"], expected["audio"])


@pytest.mark.parametrize("kind", ["Image", "Audio"])
def test_a_dataset_can_name_a_local_image_or_clip_but_no_other_file(tmp_path, kind):
    def naming(name, contents):
        (tmp_path / name).write_bytes(contents) if contents else os.mkfifo(tmp_path / name)
        metadata = {"huggingface": json.dumps({"info": {"features": {"file": {"_type": kind}}}})}
        table = pa.table({"file": [{"bytes": None, "path": str(tmp_path / name)}]}, metadata=metadata)
        pq.write_table(table, tmp_path / f"{name}.parquet")
        return tmp_path / f"{name}.parquet"

    for name, contents in [("a.WAV", CLIPS[0]), ("0f" * 32, CLIPS[1]), ("photo", FILES[0])]:
        assert stored(naming(name, contents), "file") == [contents]
    for name, contents in [("diary", b"dear diary"), ("pipe.wav", None)]:
        with pytest.raises(fl.DataError, match=f"names the local file .*{name}, which is not read"):
            stored(naming(name, contents), "file")
