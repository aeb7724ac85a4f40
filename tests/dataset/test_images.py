"""`DecodeImages` gives what Pillow would, by whichever library it gets there."""

import pickle

import numpy as np
import pytest
from pictures import file_of, opened, photo
from PIL import Image, ImageOps
from support import ranks, through_json, write_mds

import feedline as fl
from feedline.dataset import images
from feedline.transforms import DecodeImages

TRAINING = {"size": (32, 32), "crop": "random", "flip": True}


@pytest.fixture(params=["quick", "Pillow alone"])
def libraries(request, monkeypatch):
    if request.param == "Pillow alone":
        monkeypatch.setattr(images, "_library", lambda name: None)


@pytest.fixture
def boxes(monkeypatch):
    """The crops that were chosen, in order."""
    chosen, choose = [], DecodeImages._box
    monkeypatch.setattr(DecodeImages, "_box", lambda *args: chosen.append(choose(*args)) or chosen[-1])
    return chosen


def decoded(files, **options):
    ds = fl.from_arrays({"image": files}).map_batches(DecodeImages(**options), seed=0)
    return ds.take(range(len(files)))["image"]


def errors(actual, expected):
    return np.abs(np.asarray(actual, int) - np.asarray(expected))


def upright(data, mode="RGB"):
    return ImageOps.exif_transpose(opened(data)).convert(mode)


@pytest.mark.usefixtures("libraries")
@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_random_crops_agree_with_pillow_in_every_orientation(format, boxes):
    files = [file_of(photo(131, 97, n), format, n % 9, subsampling=n % 3, progressive=n % 5 == 0) for n in range(27)]
    crops = decoded(files, size=(72, 56), crop="random", flip=True, threads=1)
    assert (crops.shape, crops.dtype) == ((27, 56, 72, 3), np.uint8)
    flips = []
    for crop, data, box in zip(crops, files, boxes, strict=True):
        expected = upright(data).resize((72, 56), Image.BILINEAR, box)
        plain, mirrored = errors(crop, expected).max(), errors(crop[:, ::-1], expected).max()
        assert min(plain, mirrored) <= 2
        flips.append(mirrored < plain)
    assert 6 < sum(flips) < 21


@pytest.mark.usefixtures("libraries")
def test_large_photos_that_are_decoded_smaller_stay_within_the_stated_tolerance(boxes):
    files = [file_of(photo(643, 485), "JPEG", 1 + n % 8, quality=90) for n in range(8)]
    for side in (24, 60, 120):
        boxes.clear()
        for crop, data, box in zip(
            decoded(files, size=(side, side), crop="random", threads=1), files, boxes, strict=True
        ):
            assert errors(crop, upright(data).resize((side, side), Image.BILINEAR, box)).mean() < 2


@pytest.mark.usefixtures("libraries")
@pytest.mark.parametrize(
    ("size", "resized"), [((500, 375), (341, 256)), ((333, 500), (256, 384)), ((90, 70), (329, 256))]
)
def test_center_is_resize_256_and_crop_224(size, resized):
    data = file_of(photo(*size))
    left, top = (round((side - 224) / 2) for side in resized)
    expected = upright(data).resize(resized, Image.BILINEAR).crop((left, top, left + 224, top + 224))
    assert errors(decoded([data], size=(224, 224), crop="center")[0], expected).max() <= 2


@pytest.mark.usefixtures("libraries")
@pytest.mark.parametrize("crop", [None, "center", "random"])
def test_any_size_to_any_size(crop, boxes):
    rng = np.random.default_rng(0)
    files = [file_of(photo(*rng.choice([1, 2, 7, 17, 150], 2).tolist()), quality=95) for _ in range(20)]
    for size in [(1, 1), (3, 40), (33, 9)]:
        boxes.clear()
        for actual, data, box in zip(decoded(files, size=size, crop=crop, threads=1), files, boxes, strict=True):
            expected = upright(data).resize(size, Image.BILINEAR, box) if crop else ImageOps.fit(upright(data), size, 2)
            assert errors(actual, expected).mean() < 8


def test_fine_stripes_do_not_alias():
    stripes = Image.fromarray(np.tile(np.array([0, 255], np.uint8), (300, 150)))
    crops = decoded([file_of(stripes, "PNG"), file_of(stripes, quality=100)], size=(47, 47), crop="center")
    assert errors(crops, 128).max() < 8


def test_random_crops_are_spread_as_torchvisions(boxes):
    decoded([Image.new("L", (400, 400))] * 600, size=(1, 1), crop="random", scale=(0.1, 0.7), mode="L")
    left, top, right, bottom = np.array(boxes).T / 400
    areas, aspects = (right - left) * (bottom - top), np.log((right - left) / (bottom - top))
    assert np.percentile(areas, [0, 50, 100]) == pytest.approx([0.1, 0.4, 0.7], abs=0.03)
    assert np.percentile(aspects, [0, 50, 100]) == pytest.approx([-0.288, 0, 0.288], abs=0.03)
    assert ((left + right).mean(), (top + bottom).mean()) == pytest.approx((1, 1), abs=0.04)
    assert abs(np.corrcoef(left + right, top + bottom)[0, 1]) < 0.15


@pytest.mark.usefixtures("libraries")
@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L"])
def test_every_kind_of_file(mode):
    image, jpeg = photo(40, 30), file_of(photo(40, 30))
    clear = image.convert("RGBA")
    clear.putalpha(200)
    files = [
        *(file_of(image.convert(stored)) for stored in ("CMYK", "L")),
        *(file_of(image.convert(stored), "PNG") for stored in ("1", "P", "LA")),
        *(file_of(image, format) for format in ("BMP", "GIF", "TIFF", "WEBP")),
        file_of(clear, "PNG"),
        jpeg + b"a trailer",
        file_of(image, restart_marker_rows=1).replace(b"\xff\xd0", b"stray" * 4 + b"\xff\xd0", 1),
        jpeg.replace(b"\xff\xdb", b"stray\xff\xdb", 1),
    ]
    for size in ((40, 30), None):
        for actual, data in zip(decoded(files, size=size, mode=mode), files, strict=True):
            assert errors(actual, upright(data, mode)).max() <= 2


def test_damaged_metadata_and_a_clear_palette_do_no_harm():
    image = photo(40, 30)
    files = [file_of(image, exif=b"Exif\0\0nonsense"), file_of(image.convert("P"), "PNG", transparency=b"\0\x80\x20")]
    for size in ((40, 30), None):
        for actual, expected in zip(decoded(files, size=size), [opened(files[0]), image.convert("P")], strict=True):
            assert errors(actual, expected.convert("RGB")).max() <= 1


@pytest.mark.parametrize("size", [(256, 1), None])
def test_deep_pixels_are_scaled(size):
    ramp = np.arange(256)[None]
    deep, floats = Image.fromarray((ramp * 257).astype(np.uint16)), Image.fromarray((ramp / 255).astype(np.float32))
    for image in decoded([file_of(deep, "PNG"), file_of(deep, "TIFF"), deep, floats], size=size):
        assert np.array_equal(np.asarray(image)[..., 1], ramp)
    with pytest.raises(fl.DataError, match="row 0 .* no known scale"):
        decoded([Image.fromarray(ramp.astype(np.float32))], size=size)


@pytest.mark.usefixtures("libraries")
def test_damaged_images_name_their_rows_and_are_masked(tmp_path):
    good = file_of(photo(64, 64))
    huge = good.replace(b"\x08\x00\x40\x00\x40", b"\x08\xf0\x00\xf0\x00")
    two_starts = good[:-400] + b"\xff\xd8" + good[-398:]  # a warning first, and then an error
    files = [good, good[:-200], two_starts, b"", good[:100], file_of(photo(64, 64), "PNG")[:-200], huge, good]
    ds = fl.open(write_mds(tmp_path, {"image": "jpeg"}, [{"image": data} for data in files]))
    ds = ds.map_batches(DecodeImages(**TRAINING, threads=4), seed=0)
    with pytest.raises(fl.DataError, match="row 1 of .*shard.00000.mds: its image does not decode"):
        ds.take(range(8))
    (batch,) = fl.Loader(ds, 8, on_error="mask")
    assert batch["_valid"].tolist() == [data is good for data in files]
    assert np.array_equal(batch["image"][0], ds[0]["image"])


@pytest.mark.parametrize("options", [{}, TRAINING])
def test_the_source_is_never_changed(options):
    data = file_of(photo(200, 120), orientation=6)
    image, pixels = opened(data), np.asarray(photo(50, 40))
    made = decoded([image, image, pixels], **options)
    assert image == opened(data) and image.getexif()[0x0112] == 6
    assert np.array_equal(pixels, photo(50, 40))
    assert np.shape(made[0])[:2] == ((32, 32) if options else (200, 120))


def test_crops_are_the_same_however_they_are_loaded(tmp_path):
    rows = [{"image": file_of(photo(60, 50, n)), "id": n} for n in range(24)]
    folder = write_mds(tmp_path, {"image": "jpeg", "id": "int"}, rows)

    def dataset(decode=True, seed=0, threads=None):
        return (
            fl.open(folder, decode=decode).shuffle().map_batches(DecodeImages(**TRAINING, threads=threads), seed=seed)
        )

    def crops(*loaders):
        return {
            int(n): image.tobytes()
            for loader in loaders
            for b in loader
            for n, image in zip(b["id"], b["image"], strict=True)
        }

    first = fl.Loader(dataset(), 6)
    expected, second_epoch = crops(first), crops(first)
    assert len(expected) == 24
    assert crops(*ranks(dataset(threads=1), 3, 2)) == expected
    assert crops(fl.Loader(pickle.loads(pickle.dumps(dataset(decode=False))), 4, workers=2)) == expected
    assert not set(expected.values()) & {*second_epoch.values(), *crops(fl.Loader(dataset(seed=1), 6)).values()}

    stopped = fl.Loader(dataset(), 6)
    before = crops([next(iter(stopped))])
    resumed = ranks(dataset(decode=False), 2, 3)
    for loader in resumed:
        loader.load_state_dict(through_json(stopped.state_dict()))
    assert before | crops(*resumed) == expected


def test_each_batch_may_have_its_own_size():
    ds = fl.from_arrays({"image": [file_of(photo(60, 50))] * 6, "width": [8, 8, 9, 9, 8, 8]})
    ds = ds.map_batches(DecodeImages(size=lambda batch: (batch["width"][0], 5)))
    assert [batch["image"].shape for batch in fl.Loader(ds, 2)] == [(2, 5, 8, 3), (2, 5, 9, 3), (2, 5, 8, 3)]
    ds = fl.from_arrays({"image": [file_of(photo(60, 50))] * 3 + [b"junk"]})
    (batch,) = fl.Loader(ds.map_batches(DecodeImages(size=lambda batch: (len(batch["image"]), 5))), 4, on_error="mask")
    assert batch["image"].shape == (4, 5, 4, 3)


def test_a_list_of_images_in_each_row():
    data = file_of(photo(60, 50))
    crops = decoded([[data, data], [], [data]], **TRAINING)
    assert [each.shape for each in crops] == [(2, 32, 32, 3), (0, 32, 32, 3), (1, 32, 32, 3)]
    assert not np.array_equal(*crops[0])
    with pytest.raises(fl.DataError, match="row 1 of"):
        decoded([[data, data], [b"junk"]], **TRAINING)


@pytest.mark.parametrize(
    "options",
    [
        {"crop": "random"},
        {"size": 224},
        {"size": (8, 8), "crop": "centre"},
        {"size": (8, 8), "flip": "no"},
        {"scale": (0.5, 0.1)},
        {"ratio": (0, 1)},
        {"crop_pct": 87.5},
        {"threads": 0},
    ],
)
def test_mistakes(options):
    with pytest.raises(fl.ConfigError, match=list(options)[-1]):
        DecodeImages(**options)


def test_a_column_of_something_else_is_a_mistake_and_no_bad_row():
    with pytest.raises(fl.ConfigError, match="holds a str"):
        decoded(["cat.jpg"])
