"""What both ways of packing offer: skipped rows, media, and segments that are padded to a multiple."""

import io
import json
import logging
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl
from feedline.errors import RowError

STRIDE = 1000


def tokens(document, length):
    """Token t of document d is (d + 1) * STRIDE + t."""
    return ((document + 1) * STRIDE + np.arange(length)).tolist()


def documents_in(pack):
    firsts = pack["input_ids"][(pack["position_ids"] == 0) & (pack["segment_ids"] > 0)]
    return (firsts // STRIDE - 1).tolist()


def whole(ds):
    return ds.take(np.arange(len(ds)))


def jsonl(folder, lines, per_file=25):
    folder.mkdir(exist_ok=True)
    for start in range(0, len(lines), per_file):
        text = (line if isinstance(line, str) else json.dumps(line) for line in lines[start : start + per_file])
        (folder / f"{start:04}.jsonl").write_text("\n".join(text) + "\n")
    return folder


@pytest.fixture(params=["exact", "online"])
def mode(request):
    return {"online": True, "rows": 40, "lanes": 1} if request.param == "online" else {}


# Segments that are padded to a multiple


@pytest.mark.parametrize("seed", range(12))
def test_each_segment_starts_at_a_multiple_and_positions_count_through_padding(seed):
    rng = np.random.default_rng(seed)
    multiple = int(rng.choice([1, 2, 3, 8]))
    length, method = multiple * int(rng.integers(1, 9)), ("best_fit", "concatenate")[seed % 2]
    rows = [tokens(d, n) for d, n in enumerate(rng.integers(1, 2 * length + 1, 30))]
    ds = fl.from_arrays({"input_ids": rows, "labels": rows})
    options = {"method": method, "overlong": "split", "value": 7, "cu_seqlens": True, "group_size": 11}
    batch = whole(ds.pack(length, seed, pad_to_multiple_of=multiple, **options))
    ids, labels, positions, segments = (
        batch[k].ravel() for k in ("input_ids", "labels", "position_ids", "segment_ids")
    )
    assert sorted(ids[segments > 0]) == [token for row in rows for token in row]
    assert np.array_equal(labels, np.where(segments > 0, ids, -100))
    assert (ids[segments == 0] == 7).all()
    assert not (batch["cu_seqlens"] % multiple).any()
    for start, stop in zip(batch["cu_seqlens"][:-1], batch["cu_seqlens"][1:], strict=True):
        used = np.count_nonzero(segments[start:stop])
        assert np.array_equal(positions[start:stop], np.arange(stop - start))
        assert np.array_equal(ids[start : start + used], ids[start] + np.arange(used))
        assert stop - start - used < multiple or (not used and stop % length == 0)


def test_both_modes_pad_to_a_multiple(tmp_path, mode):
    ds = fl.open(jsonl(tmp_path / "data", [{"input_ids": tokens(d, 3)} for d in range(50)]))
    pack = ds.pack(8, pad_to_multiple_of=4, **mode)[0]
    assert pack["segment_ids"].tolist() == [1, 1, 1, 0, 2, 2, 2, 0]
    assert pack["position_ids"].tolist() == [0, 1, 2, 3] * 2


def test_a_multiple_is_part_of_a_state_unless_it_moves_nothing():
    ds = fl.from_arrays({"input_ids": [tokens(d, 3) for d in range(20)]})
    state = fl.Loader(ds.pack(12), 1).state_dict()
    fl.Loader(ds.pack(12, pad_to_multiple_of=1), 1).load_state_dict(state)
    with pytest.raises(fl.StateError, match="pad_to_multiple_of"):
        fl.Loader(ds.pack(12, pad_to_multiple_of=3), 1).load_state_dict(state)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pad_to_multiple_of": 3}, "length=8 must be a multiple of pad_to_multiple_of=3"),
        ({"pad_to_multiple_of": 4, "max_document_length": 6}, "max_document_length=6 must be a multiple"),
        ({"pad_to_multiple_of": 0}, "pad_to_multiple_of must be at least 1"),
        ({"on_error": "mask"}, "on_error must be one of"),
        ({"max_bad_rows": 1.5}, "max_bad_rows"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(fl.ConfigError, match=message):
        fl.from_arrays({"input_ids": [[1]]}).pack(8, **options)


# Bad rows

BAD = {
    3: '{"input_ids": [1, 2',
    30: "not JSON",
    31: '{"input_ids": null, "labels": null}',
    74: '{"input_ids": [1, 2], "labels": [1]}',
}


@pytest.fixture
def dirty(tmp_path):
    lines = [BAD.get(d, {"input_ids": tokens(d, d % 5 + 1), "labels": tokens(d, d % 5 + 1)}) for d in range(75)]
    return jsonl(tmp_path / "data", lines)


def test_a_bad_row_is_an_error_also_after_a_run_that_skipped_it(dirty):
    for _ in range(2):
        with pytest.raises(RowError, match=r"line 4 of .*0000.jsonl") as raised:
            fl.open(dirty).pack(8)
        assert "on_error='skip'" in raised.value.__notes__[0]
        fl.open(dirty).pack(8, on_error="skip")
    fl.open(dirty).pack(8, columns=[], on_error="skip")
    with pytest.raises(RowError, match=r"line \d of .*jsonl"):
        fl.open(dirty).pack(8, columns=[])


@pytest.mark.parametrize("cache", [None, False])
def test_skipped_rows_are_in_no_pack_and_each_start_tells_of_them(dirty, cache, caplog):
    for _ in range(2):
        caplog.clear()
        with caplog.at_level(logging.WARNING, "feedline"):
            ds = fl.open(dirty, cache=cache).pack(8, on_error="skip")
        assert "leaves out 4 of 75 documents" in caplog.text
        assert "line 4 of" in caplog.text
        assert "4 bad and skipped" in repr(ds)
        assert "empty" not in repr(ds).partition("\n")[0]
        packed = [document for pack in pickle.loads(pickle.dumps(ds)) for document in documents_in(pack)]
        assert sorted(packed) == [d for d in range(75) if d not in BAD]


def test_each_bad_row_is_logged_by_the_scan(dirty, caplog):
    with caplog.at_level(logging.WARNING, "feedline"):
        fl.open(dirty).pack(8, on_error="skip")
    assert caplog.text.count("leaves out a bad row") == len(BAD)


@pytest.mark.parametrize("is_kept", [False, True])
def test_too_many_bad_rows_are_an_error(dirty, is_kept):
    if is_kept:
        fl.open(dirty).pack(8, on_error="skip", max_bad_rows=4)
    with pytest.raises(fl.DataError, match="4 of .* documents are bad, .* max_bad_rows=3 allows"):
        fl.open(dirty).pack(8, on_error="skip", max_bad_rows=3)


def test_a_share_is_of_all_the_rows_wherever_the_bad_ones_are():
    ds = fl.from_arrays({"input_ids": [None] * 150 + [[1]] * 850, "id": np.arange(1000)})
    assert len(ds.pack(10, on_error="skip", max_bad_rows=0.15)) == 85
    with pytest.raises(fl.DataError, match="of 1,000 documents are bad"):
        ds.pack(10, on_error="skip", max_bad_rows=0.14)


def test_a_row_of_a_table_with_other_fields_than_the_header_is_a_bad_row(tmp_path, mode):
    def packed(on_error):
        ds = fl.open(tmp_path).map(lambda row: {"input_ids": tokens(row["id"], 2)})
        return [d for pack in ds.pack(8, on_error=on_error, cache_key="ids", **mode) for d in documents_in(pack)]

    (tmp_path / "a.csv").write_text("id,text\n0,a\n1,b\n")
    (tmp_path / "b.csv").write_text("id,text\n2,c\n3,d,e\n4\n5,f\n")
    for _ in range(2):
        with pytest.raises(fl.DataError, match=r"line 3 of .*b.csv: .* has 3 fields"):
            packed("raise")
        assert set(packed("skip")) == {0, 1, 2, 5}


def test_a_failure_to_read_is_never_skipped():
    def fails(row):
        if row["id"] == 20:
            raise ConnectionError("the network is down")
        return {"input_ids": [1]}

    with pytest.raises(fl.DataError, match="the network is down"):
        fl.range(30).map(fails).pack(4, on_error="skip")


# Media


def picture(number):
    image = pytest.importorskip("PIL.Image").new("RGB", (number + 1, 2))
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write_parquet(path, column, feature=None):
    table = pa.table({"input_ids": [tokens(d, d % 3 + 2) for d in range(len(column))], "media": column})
    features = {"huggingface": json.dumps({"info": {"features": {"media": feature}}})} if feature else None
    pq.write_table(table.replace_schema_metadata(features), path)
    return path


def test_images_come_as_a_list_for_each_pack_in_the_order_of_its_segments(tmp_path, mode):
    """The first documents have none."""
    widths = [[2 * d + n for n in range(d % 3)] if d >= 20 else [] for d in range(60)]
    column = [[{"bytes": picture(width), "path": None} for width in some] for some in widths]
    path = write_parquet(tmp_path / "a.parquet", column, {"feature": {"_type": "Image"}, "_type": "List"})
    ds = fl.open(path).pack(8, **mode)
    batch = next(iter(fl.Loader(ds, len(ds))))
    assert any(batch["media"])
    for pack, images in zip(ds, batch["media"], strict=True):
        expected = [width + 1 for document in documents_in(pack) for width in widths[document]]
        assert [image.width for image in images] == [image.width for image in pack["media"]] == expected


@pytest.mark.parametrize(
    "value",
    [
        lambda d: bytes([d]) * 100,
        lambda d: f"images/{d}.jpg",
        lambda d: {"bytes": bytes([d]) * 100, "path": None},
        lambda d: {"array": [d / 2], "sampling_rate": 16_000},
    ],
)
def test_media_of_any_form_are_carried_and_nulls_left_out(tmp_path, mode, value):
    column = [value(d) if d % 4 else None for d in range(40)]
    ds = fl.open(write_parquet(tmp_path / "a.parquet", column))
    for pack in ds.pack(8, **mode):
        assert pack["media"] == [ds[d]["media"] for d in documents_in(pack) if d % 4]
    assert "media" not in ds.pack(8, columns=[], **mode).columns


def test_pixels_are_carried_as_arrays():
    pixels = [np.full((3, d + 5, 4), d, np.uint8) for d in range(9)]
    ds = fl.from_arrays({"input_ids": [tokens(d, 2) for d in range(9)], "pixel_values": pixels}).pack(6)
    for pack, arrays in zip(ds, whole(ds)["pixel_values"], strict=True):
        assert [array.shape[1] - 5 for array in arrays] == documents_in(pack)


def test_other_columns_are_dropped_unless_they_are_named():
    columns = {"url": [f"a.org/{d}" for d in range(9)], "sha": [bytes(32)] * 9, "id": np.arange(9)}
    ds = fl.from_arrays({"input_ids": [tokens(d, 2) for d in range(9)], **columns})
    assert ds.pack(6).columns == ["input_ids", "position_ids", "segment_ids"]
    assert all(pack["id"] == documents_in(pack) for pack in ds.pack(6, columns=["id"]))


def test_media_that_the_first_documents_lack_are_carried(tmp_path, mode):
    lines = [{"input_ids": tokens(d, 2), "image": "a.png" if d == 20 else None} for d in range(25)]
    assert ["a.png"] in whole(fl.open(jsonl(tmp_path / "data", lines)).pack(8, **mode))["image"]


@pytest.mark.parametrize("is_mixed", [False, True])
def test_media_that_come_much_later_are_never_dropped(tmp_path, mode, is_mixed):
    lines = [{"input_ids": [1], "image": "a.png" if d == 1100 else None} for d in range(1200)]
    ds = fl.open(jsonl(tmp_path / "data", lines, 1200))
    assert ["a.png"] in whole(ds.pack(64, columns=["image"], **mode))["image"]
    with pytest.raises(fl.ConfigError, match=r"'image' of row 1100 of .* holds media"):
        list(fl.mix([ds.pack(64, **mode)]) if is_mixed else ds.pack(64, **mode))


def test_a_document_with_media_is_cut_only_on_request(tmp_path, mode):
    ds = fl.open(write_parquet(tmp_path / "a.parquet", [bytes([d]) * 100 for d in range(30)]))
    with pytest.raises(fl.ConfigError, match="'media', which a cut would part from its tokens"):
        list(ds.pack(3, **mode))
    for pack in ds.pack(3, overlong="split", **mode):
        firsts = pack["input_ids"][(pack["input_ids"] % STRIDE == 0) & (pack["segment_ids"] > 0)]
        assert [data[0] for data in pack["media"]] == (firsts // STRIDE - 1).tolist()
