import errno
import io

import numpy as np
import pytest
from support import flat, global_steps, ranks, write_mds

import feedline as fl
from feedline.dataset import images
from feedline.transforms import DecodeImages


def failing(ds, bad, error=None):
    def check(row):
        if row["id"] in bad:
            raise error or ValueError(f"bad id {row['id']}")
        return row

    return ds.map(check)


def valid_ids(loader):
    return flat(batch["id"][batch["_valid"]].tolist() for batch in loader)


@pytest.mark.parametrize("workers", [0, 2])
def test_the_rest_arrive_once_and_the_fault_is_reported(caplog, workers):
    with fl.Loader(failing(fl.range(40), {17}), 4, on_error="mask", workers=workers) as loader:
        assert valid_ids(loader) == [i for i in range(40) if i != 17]
        assert loader.stats()["rows_masked"] == 1  # though the next epoch's has been read ahead
        assert loader.batch_at(4)["_valid"].tolist() == [True, False, True, True]
    (message,) = caplog.messages
    assert "row 17 of range: ValueError: bad id 17" in message


def test_raising_is_the_default_and_moves_nothing():
    loader, seen = fl.Loader(failing(fl.range(40), {17}), 4), []
    for _ in range(2):
        with pytest.raises(fl.DataError, match="row 17 of range"):
            seen.extend(batch["id"].tolist() for batch in loader)
    assert flat(seen) == list(range(16))


def test_ranks_stay_in_step_and_resume_exactly():
    bad = set(np.random.default_rng(0).choice(1200, 12, replace=False).tolist())
    ds = failing(fl.range(1200).shuffle(), bad)
    expected = [[i for i in step if i not in bad] for step in global_steps(ranks(fl.range(1200).shuffle(), 1, 12), 100)]
    before, after = ranks(ds, 2, 6, on_error="mask"), ranks(ds, 3, 4, on_error="mask")
    first = global_steps(before, 40)
    for loader in after:
        loader.load_state_dict(before[1].state_dict())
    assert first + global_steps(after, 60) == expected
    assert {len(batch["id"]) for loader in after for batch in loader} == {4}


def test_a_batch_with_no_good_row_keeps_its_shape():
    batches = list(fl.EvalLoader(failing(fl.range(5), {0, 1, 4}), 2, on_error="mask"))
    assert [batch["_valid"].tolist() for batch in batches] == [[False, False], [True, True], [False, False]]
    with pytest.raises(fl.DataError, match="No row of this batch.*bad id"):
        list(fl.Loader(failing(fl.range(5), range(5)), 2, on_error="mask"))


def test_rows_that_a_format_cannot_decode_are_masked(tmp_path):
    rows = [{"id": i, "doc": b"{" if i == 2 else b"{}"} for i in range(4)]
    ds = fl.open(write_mds(tmp_path, {"id": "int", "doc": "json"}, rows))
    assert valid_ids(fl.Loader(ds, 4, on_error="mask")) == [0, 1, 3]
    collated = fl.Loader(ds, 4, on_error="mask", collate=lambda rows: {"id": np.array([row["id"] for row in rows])})
    assert valid_ids(collated) == [0, 1, 3]


def test_too_many_is_an_error():
    with pytest.raises(fl.DataError, match="3 of the 12 rows.*max_bad_rows=2.*bad id 9"):
        list(fl.Loader(failing(fl.range(40), {1, 5, 9}), 4, on_error="mask", max_bad_rows=2))
    with pytest.raises(fl.DataError, match="max_bad_rows=0.05"):
        list(fl.Loader(failing(fl.range(2000), range(0, 2000, 10)), 8, on_error="mask"))
    assert len(valid_ids(fl.Loader(failing(fl.range(4000), range(0, 4000, 25)), 8, on_error="mask"))) == 3840


@pytest.mark.parametrize("error", [OSError(errno.EIO, "I/O error"), TimeoutError(), MemoryError()])
def test_io_failures_always_raise(error):
    with pytest.raises(fl.DataError, match=f"row 3 of range: {type(error).__name__}"):
        list(fl.Loader(failing(fl.range(8), {3}, error), 4, on_error="mask"))


def test_a_missing_file_always_raises(tmp_path):
    ds = fl.open(write_mds(tmp_path, {"id": "int"}, [{"id": 0}]))
    (tmp_path / "shard.00000.mds").unlink()
    with pytest.raises(fl.DataError, match="missing"):
        list(fl.Loader(ds, 1, on_error="mask"))


def test_a_failure_that_wraps_one_of_io_always_raises():
    error = RuntimeError("no image")
    error.__cause__ = ConnectionError()
    with pytest.raises(fl.DataError, match="row 3 of range: RuntimeError"):
        list(fl.Loader(failing(fl.range(8), {3}, error), 4, on_error="mask"))


def test_a_bad_row_in_a_reservoir_masks_only_itself():
    ds = failing(fl.range(64), {17}).sample(fl.samplers.ReservoirShuffle(2, 8, 2))
    good = fl.range(64).sample(fl.samplers.ReservoirShuffle(2, 8, 2)).take(range(64))["id"].tolist()
    assert valid_ids(fl.Loader(ds, 4, on_error="mask", locality=False)) == [i for i in good if i != 17]


@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize(("column", "others"), [("tokens", {}), ("input_ids", {"labels": [[1]] * 4})])
def test_a_null_under_pad_is_masked(size, column, others):
    ds = fl.from_arrays({"id": range(4), column: [[1], None, [1, 2], [3]], **others}).pad()
    assert valid_ids(fl.Loader(ds, size, on_error="mask")) == [0, 2, 3]


@pytest.mark.parametrize("most", [1, 0.05])
def test_one_bad_row_never_becomes_too_many_over_many_passes(most):
    loader = fl.EvalLoader(failing(fl.range(2), {1}), 2, on_error="mask", max_bad_rows=most, prefetch=0)
    assert flat(valid_ids(loader) for _ in range(110)) == [0] * 110


def test_a_failing_collate_names_its_batch():
    with pytest.raises(KeyError, match="begins with row 0 of range"):
        list(fl.Loader(fl.range(4), 2, collate=lambda rows: rows[0]["absent"]))


@pytest.mark.parametrize(("container", "codec"), [("mp4", "mpeg4"), ("matroska", "mpeg4")])
def test_damaged_clips_are_masked_but_a_missing_one_raises(container, codec, tmp_path):
    av = pytest.importorskip("av")
    with av.open(whole := io.BytesIO(), "w", format=container) as box:
        stream = box.add_stream(codec, rate=10, width=64, height=48)
        box.mux(stream.encode(av.VideoFrame.from_ndarray(np.zeros((48, 64, 3), "u1"), format="rgb24")))
        box.mux(stream.encode())

    def decode(row):
        with av.open(row["clip"] if isinstance(row["clip"], str) else io.BytesIO(row["clip"])) as box:
            return {"id": row["id"], "frame": next(box.decode(video=0)).to_ndarray()}

    clips = [whole.getvalue(), *(whole.getvalue()[:size] for size in range(10, 400, 20))]
    ds = fl.from_arrays({"id": range(len(clips)), "clip": clips}).map(decode)
    assert valid_ids(fl.Loader(ds, 7, on_error="mask")) == [0]
    missing = fl.from_arrays({"id": [0, 1], "clip": [clips[0], str(tmp_path / "gone.mp4")]}).map(decode)
    with pytest.raises(fl.DataError, match="FileNotFoundError"):
        list(fl.Loader(missing, 2, on_error="mask"))


def test_a_seek_to_a_damaged_offset_is_a_bad_row():
    ds = failing(fl.range(4), {2}, OSError(errno.EINVAL, "Invalid argument"))
    assert valid_ids(fl.Loader(ds, 4, on_error="mask")) == [0, 1, 3]


def test_a_map_runs_once_for_each_row_though_a_later_stage_changes_its_results():
    calls = []

    def decode(row):
        calls.append(row["id"])
        if row["id"] % 37 == 5:
            raise ValueError("damaged")
        return {"id": row["id"], "notes": {"seen": 0}}

    def count(batch):
        for notes in batch["notes"]:
            notes["seen"] += 1
        return {"id": batch["id"], "seen": [notes["seen"] for notes in batch["notes"]]}

    ds = fl.mix([fl.range(500).map(decode).shuffle(), fl.range(900).select(slice(500, None)).map(decode)])
    calls.clear()  # mix has tried a row of each source, to learn its columns
    batches = list(fl.EvalLoader(ds.map_batches(count), 30, on_error="mask"))
    assert sorted(calls) == list(range(900))
    assert sorted(valid_ids(batches)) == [i for i in range(900) if i % 37 != 5]
    assert set(flat(batch["seen"].tolist() for batch in batches)) == {1}


def test_a_row_that_depends_on_its_batch_is_made_from_the_mended_batch():
    sized = fl.range(8).map_batches(lambda batch: {"id": batch["id"], "size": [len(batch["id"])] * len(batch["id"])})
    (batch,) = fl.Loader(failing(sized, {0}), 8, on_error="mask")
    assert batch["size"].tolist() == [8] * 8


def test_an_image_is_decoded_once_and_cropped_as_without_bad_rows(monkeypatch):
    files = []
    for pixels in np.random.default_rng(0).integers(0, 256, (64, 20, 30, 3), np.uint8):
        pytest.importorskip("PIL.Image").fromarray(pixels).save(file := io.BytesIO(), "JPEG")
        files.append(file.getvalue())

    def batches(files):
        ds = fl.from_arrays({"image": files}).map_batches(DecodeImages(size=(8, 8), crop="random"), seed=0)
        return list(fl.EvalLoader(ds, 32, on_error="mask"))

    expected, source, decoded = batches(files), images._source, []
    monkeypatch.setattr(images, "_source", lambda file: decoded.append(file) or source(file))
    damaged = [file[: 50 + number] if number % 20 == 9 else file for number, file in enumerate(files)]
    for got, clean in zip(batches(damaged), expected, strict=True):
        assert not got["_valid"].all() and np.array_equal(got["image"][got["_valid"]], clean["image"][got["_valid"]])
    assert sorted(decoded) == sorted(damaged)
