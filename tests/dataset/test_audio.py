import io

import numpy as np
import pytest
import soundfile

import feedline as fl
from feedline.transforms import DecodeAudio


def tone(rate, seconds=0.25):
    return np.sin(2 * np.pi * 440 * np.arange(int(rate * seconds)) / rate)


def clip(samples, rate, format="WAV"):
    soundfile.write(file := io.BytesIO(), samples, rate, format=format)
    return file.getvalue()


def test_clips_are_mixed_down_resampled_and_padded():
    files = [
        clip(np.outer(tone(44_100), [0.8, 0.2]), 44_100, "FLAC"),
        {"bytes": clip(tone(8000, 0.125) / 2, 8000), "path": "a.wav"},
        clip(tone(16_000) / 2, 16_000, "OGG"),
        clip(tone(48_000) / 2, 48_000, "MP3"),
    ]
    ds = fl.from_arrays({"audio": files, "sampling_rate": [44_100, 8000, 16_000, 48_000]})
    batch = ds.map_batches(DecodeAudio(sampling_rate=16_000)).pad().take(range(4))
    assert (batch["audio"].shape, batch["audio"].dtype) == ((4, 4000), np.float32)
    assert np.abs(batch["audio"] - tone(16_000) / 2)[:, 200:1800].max() < 0.03
    assert batch["attention_mask"].sum(1).tolist() == [4000, 2000, 4000, 4000]
    assert batch["sampling_rate"].tolist() == [16_000] * 4


def test_clips_keep_their_rates_and_channels_unless_asked(monkeypatch):
    monkeypatch.setattr("feedline.dataset.decoding._FRAMES_PER_READ", 1000)
    files = [clip(np.outer(tone(8000), [0.8, 0.2]), 8000), clip(tone(22_050), 22_050, "FLAC"), clip(np.zeros(0), 8000)]
    batch = fl.from_arrays({"audio": files}).map_batches(DecodeAudio(mono=False)).ragged().take(range(3))
    assert batch["sampling_rate"].tolist() == [8000, 22_050, 8000]
    for samples, data in zip(batch["audio"], files, strict=True):
        assert np.array_equal(samples, soundfile.read(io.BytesIO(data), dtype="float32", always_2d=True)[0])


def test_damaged_clips_name_their_rows_and_are_masked():
    good = clip(tone(16_000, 2), 16_000, "FLAC")
    ds = fl.from_arrays({"audio": [good, b"junk", good[: len(good) // 2], None]}).map_batches(DecodeAudio())
    with pytest.raises(fl.DataError, match="row 1 of arrays: its audio does not decode .*not recognised"):
        ds.take(range(4))
    (batch,) = fl.Loader(ds, 4, on_error="mask")
    assert batch["_valid"].tolist() == [True, False, False, False]


@pytest.mark.parametrize("format", ["WAV", "AIFF", "AU", "W64", "RF64", "OGG", "MP3"])
def test_a_clip_that_is_cut_short_is_a_bad_row(format):
    samples = np.random.default_rng(0).uniform(-0.1, 0.1, 48_000)
    pytest.importorskip("soundfile").write(file := io.BytesIO(), samples, 16_000, format=format)
    whole = file.getvalue()
    ds = fl.from_arrays({"audio": [whole, whole[: len(whole) * 2 // 3]]}).map_batches(DecodeAudio())
    assert len(ds[0]["audio"]) == 48_000
    with pytest.raises(fl.DataError, match="row 1.*cut short"):
        ds[1]


def test_a_wav_that_was_written_to_a_pipe_has_no_size():
    pytest.importorskip("soundfile").write(file := io.BytesIO(), np.zeros(100), 16_000, format="WAV")
    data = bytearray(file.getvalue())
    data[4:8] = data[40:44] = b"\xff" * 4
    assert len(fl.from_arrays({"audio": [bytes(data)]}).map_batches(DecodeAudio())[0]["audio"]) == 100
