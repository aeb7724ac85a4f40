import io

import numpy as np
import pytest
from PIL import Image

import feedline as fl
from feedline.transforms import CausalLM, DecodeImages, MaskedLM

MASK, VOCAB, NO = 3, 70_000, -100


def labels_of(transform, **columns):
    ds = fl.from_arrays({name: np.array([values]) for name, values in columns.items()})
    return ds.map_batches(transform).take([0])["labels"][0].tolist()


def test_causal_labels_stay_inside_documents():
    packed = {"input_ids": [5, 6, 7, 8, 9, 0], "segment_ids": [1, 1, 1, 2, 2, 0]}
    assert labels_of(CausalLM(), **packed) == [NO, 6, 7, NO, 9, NO]
    assert labels_of(CausalLM(shift=True), **packed) == [6, 7, NO, 9, NO, NO]
    assert labels_of(CausalLM(eos_id=2), input_ids=[5, 2, 6, 7]) == [NO, 2, NO, 7]
    assert labels_of(CausalLM(), input_ids=[0, 5, 6, 0], attention_mask=[0, 1, 1, 0]) == [NO, NO, 6, NO]
    assert labels_of(CausalLM(shift=True), input_ids=[5, 6, 7], labels=[NO, NO, 7]) == [NO, 7, NO]
    assert labels_of(CausalLM(), input_ids=[5, 6, 7], loss_mask=[True, True, False]) == [NO, 6, NO]


def documents(count=400):
    rng = np.random.default_rng(0)
    rows = [np.r_[1, rng.integers(10, 60_000, rng.integers(100, 500)), 2].astype(np.uint16) for _ in range(count)]
    return fl.from_arrays({"input_ids": rows})


def masked(ds, **options):
    return ds.map_batches(MaskedLM(mask_id=MASK, vocab_size=VOCAB, special_ids=[1, 2], **options), seed=0)


def test_masking_has_berts_proportions():
    plain = documents().pad().take(range(400))
    batch = masked(documents().pad(), probability=0.3).take(range(400))
    chosen, tokens = batch["labels"] != NO, plain["input_ids"]
    assert not chosen[tokens < 10].any()
    assert np.array_equal(batch["labels"][chosen], tokens[chosen])
    assert np.array_equal(batch["input_ids"][~chosen], tokens[~chosen])
    hidden = batch["input_ids"][chosen]
    assert chosen.sum() / (tokens >= 10).sum() == pytest.approx(0.3, abs=0.005)
    assert (hidden == MASK).mean() == pytest.approx(0.8, abs=0.01)
    assert (hidden == tokens[chosen]).mean() == pytest.approx(0.1, abs=0.01)
    randoms = hidden[(hidden != MASK) & (hidden != tokens[chosen])]
    assert randoms.mean() == pytest.approx(VOCAB / 2, rel=0.03)
    assert 2**16 < randoms.max() < VOCAB
    assert abs(np.corrcoef(chosen[:, 1:99].ravel(), chosen[:, 2:100].ravel())[0, 1]) < 0.02


def test_a_rows_mask_depends_on_its_place_and_epoch_but_not_on_its_batch():
    ds = masked(documents().pad())
    alone, together = ds.take([5]), ds.take(range(40))
    for name in ("input_ids", "labels"):
        assert np.array_equal(alone[name][0], together[name][5, : alone[name].shape[1]])
        assert not np.array_equal(alone[name], ds.take([5], epoch=1)[name])


@pytest.mark.parametrize("labelled", [masked, lambda ds: ds.map_batches(CausalLM())])
def test_filler_rows_have_no_labels(labelled):
    source = labelled(documents(5).pad(512))
    (batch,) = fl.EvalLoader(fl.concat([source, source]), 16)
    assert (batch["labels"] != NO).any(axis=1).tolist() == batch["_valid"].tolist() == [True] * 10 + [False] * 6


def test_a_tokenizer_supplies_the_ids_for_packed_text():
    name = "google-bert/bert-base-uncased"
    ds = fl.from_arrays({"text": ["the cat sat", "on it"]}).tokenize(name).pack(12, cu_seqlens=True)
    (batch,) = fl.Loader(ds.map_batches(MaskedLM(name, 1, mask_share=1, random_share=0)), 1, output="torch")
    assert sorted(batch["input_ids"][0].tolist()) == [0] * 3 + [101] * 2 + [102] * 2 + [103] * 5
    assert (batch["labels"] != NO).sum() == 5
    assert batch["cu_seqlens"].tolist() == ds.take([0])["cu_seqlens"].tolist()
    assert batch["max_seqlen"] == 5


def test_labels_explain_what_they_need():
    with pytest.raises(fl.ConfigError, match="pad or pack"):
        masked(documents().ragged()).take([0, 1])
    with pytest.raises(fl.ConfigError, match="mask_id="):
        MaskedLM()
    with pytest.raises(fl.ConfigError, match="mask_share \\+ random_share"):
        masked(documents(), mask_share=1)


def image_file(kind, size, mode="RGB", **options):
    Image.new(mode, size, "white").save(out := io.BytesIO(), kind, **options)
    return out.getvalue()


def test_images_decode_upright():
    exif = Image.Exif()
    exif[0x0112] = 6  # on its side
    files = [image_file("JPEG", (40, 20), exif=exif), image_file("PNG", (9, 7), "L"), b"no image", None]
    ds = fl.from_arrays({"image": files})
    images = ds.map_batches(DecodeImages()).take([0, 1])["image"]
    assert [(image.size, image.mode) for image in images] == [((20, 40), "RGB"), ((9, 7), "RGB")]
    scaled = ds.map_batches(DecodeImages(size=(8, 6)))
    (batch,) = fl.Loader(scaled, 4, on_error="mask")
    assert (batch["image"].shape, batch["image"].min()) == ((4, 6, 8, 3), 255)
    assert batch["_valid"].tolist() == [True, True, False, False]
    with pytest.raises(fl.DataError, match="row 2 of arrays: its image does not decode"):
        scaled.take([0, 2])


@pytest.mark.parametrize("name", ["loss_mask", "label_mask", "completion_mask", "assistant_masks"])
def test_loss_masks_by_their_usual_names(name):
    ds = fl.from_arrays({"input_ids": [[5, 6, 7, 8], [9, 10, 11]], name: [[0, 0, 1, 1], [0, 0, 1]]})
    assert ds.pad(value=50256).take([0, 1])[name].tolist() == [[0, 0, 1, 1], [0, 0, 1, 0]]
    for batched in (ds.pack(8, value=50256), ds.pad(value=50256)):
        labels = batched.map_batches(fl.transforms.CausalLM()).take(range(len(batched)))["labels"]
        assert sorted(labels[labels >= 0].tolist()) == [7, 8, 11]
