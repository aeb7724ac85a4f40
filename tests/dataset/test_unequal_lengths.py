import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import FIXTURES, write_mds

import feedline as fl

ROWS = [[5, 6, 7], [8], [9, 10], [11, 12, 13, 14]]


@pytest.fixture(params=["mds", "lists"])
def ds(request, tmp_path):
    rows = [{"id": i, "input_ids": np.array(row, np.uint16), "text": "t"} for i, row in enumerate(ROWS)]
    if request.param == "lists":
        return fl.from_source([{**row, "input_ids": row["input_ids"].tolist()} for row in rows])
    return fl.open(write_mds(tmp_path, {"id": "int", "input_ids": "ndarray:uint16", "text": "str"}, rows))


def test_unequal_shapes_name_the_row_and_the_remedies(ds):
    with pytest.raises(fl.ConfigError, match=r"'input_ids' of row 3 of .*\(4,\).*\(3,\).*pad.*ragged.*pack"):
        ds.take([0, 0, 3])


def test_pad_to_the_longest_of_each_batch(kernels, ds):
    first, second = fl.Loader(ds.pad(value=1), 2)
    assert first["input_ids"].tolist() == [[5, 6, 7], [8, 1, 1]]
    assert first["attention_mask"].tolist() == [[1, 1, 1], [1, 0, 0]]
    assert second["input_ids"].tolist() == [[9, 10, 1, 1], [11, 12, 13, 14]]
    assert (second["id"].tolist(), second["text"]) == ([2, 3], ["t", "t"])


def test_pad_to_a_length(ds):
    padded = ds.pad(5)
    assert padded.columns == ["id", "input_ids", "text", "attention_mask"]
    assert padded.take([1, 2])["input_ids"].tolist() == [[8, 0, 0, 0, 0], [9, 10, 0, 0, 0]]
    assert padded[1]["attention_mask"].tolist() == [1, 0, 0, 0, 0]
    assert padded.shuffle().take([0, 1])["input_ids"].tolist() == ds.shuffle().pad(5).take([0, 1])["input_ids"].tolist()


def test_truncation_is_never_silent(ds):
    with pytest.raises(fl.ConfigError, match=r"row 3 of .*4 values, more than pad\(3\).*truncate=True"):
        ds.pad(3).take([1, 3])
    batch = ds.pad(3, truncate=True).take([1, 3])
    assert batch["input_ids"].tolist() == [[8, 0, 0], [11, 12, 13]]
    assert batch["attention_mask"].tolist() == [[1, 0, 0], [1, 1, 1]]


def test_labels_and_masks_have_their_own_fill():
    tokens = [np.array(row, np.uint16) for row in ROWS[:2]]
    masks = [np.array([1, 0, 1], np.uint8), np.array([1], np.uint8)]
    ds = fl.from_arrays({"input_ids": tokens, "labels": tokens, "attention_mask": masks, "vector": np.ones((2, 9))})
    batch = ds.pad(value=99).take([0, 1])
    assert batch["input_ids"].tolist() == [[5, 6, 7], [8, 99, 99]]
    assert batch["labels"].tolist() == [[5, 6, 7], [8, -100, -100]]
    assert batch["attention_mask"].tolist() == [[1, 0, 1], [1, 0, 0]]
    assert (batch["input_ids"].dtype, batch["vector"].shape) == (np.uint16, (2, 9))
    assert ds.pad(value={"labels": 7}).take([0, 1])["labels"].tolist() == [[5, 6, 7], [8, 7, 7]]


def test_named_columns_may_have_more_dimensions():
    ds = fl.from_arrays({"frames": [np.ones((1, 2)), np.ones((2, 2))], "embedding": [np.ones(3)] * 2})
    batch = ds.pad(columns=["frames"]).take([0, 1])
    assert batch["frames"].tolist() == [[[1, 1], [0, 0]], [[1, 1], [1, 1]]]
    assert (batch["attention_mask"].tolist(), batch["embedding"].shape) == ([[1, 0], [1, 1]], (2, 3))


def test_empty_rows_are_padded_and_nulls_are_refused():
    ds = fl.from_arrays({"input_ids": [[], [3], None]}).pad()
    assert ds.take([0, 1])["input_ids"].tolist() == [[0], [3]]
    assert ds.take([0])["input_ids"].shape == (1, 0)
    with pytest.raises(fl.DataError, match="row 2 .*null"):
        ds.take([1, 2])


def test_padding_tokens_stored_as_bytes_points_to_dtypes():
    with pytest.raises(fl.ConfigError, match="dtypes="):
        fl.open(FIXTURES / "mds_legacy_tokens/data").pad()[0]


@pytest.mark.parametrize("options", [{"length": 0}, {"value": "0"}, {"columns": ["x"]}, {"truncate": True}])
def test_pad_refuses(ds, options):
    with pytest.raises(fl.ConfigError):
        ds.pad(**options)


def test_ragged_gives_a_list_even_of_equal_rows(ds):
    batch = ds.ragged().take([3, 1])
    assert [row.tolist() for row in batch["input_ids"]] == [ROWS[3], ROWS[1]]
    assert batch["id"].tolist() == [3, 1]
    assert type(ds.ragged().take([1, 1])["input_ids"]) is list


FIXED = fl.from_arrays({"input_ids": np.ones((40, 4), int), "vector": np.ones((40, 3))})
VARIABLE = fl.from_arrays({"input_ids": [[1] * (1 + i % 5) for i in range(40)], "vector": np.ones((40, 3))})


@pytest.mark.parametrize("prefetch", [0, None])
def test_the_form_of_a_batch_does_not_depend_on_which_sources_a_read_holds(prefetch):
    def forms(ds):
        return {(type(b["input_ids"]), b["vector"].shape) for b in fl.Loader(ds, 4, prefetch=prefetch)}

    assert forms(fl.concat([FIXED, VARIABLE]).pad(8)) == {(np.ndarray, (4, 3))}
    assert forms(fl.concat([FIXED, VARIABLE]).ragged()) == {(list, (4, 3))}
    wider = fl.from_arrays({"input_ids": np.ones((40, 6), int), "vector": np.ones((40, 3))})
    assert forms(fl.concat([FIXED, wider]).ragged()) == {(list, (4, 3))}
    assert forms(fl.mix([FIXED.ragged(), VARIABLE.ragged()])) == {(list, (4, 3))}


def test_a_row_too_long_is_named_among_sources_padded_in_different_ways():
    with pytest.raises(fl.ConfigError, match="row 3 of arrays.*pad\\(3\\)"):
        fl.mix([VARIABLE.select([0] * 40).pad(3, value=1), VARIABLE.pad(3, value=2)]).take(range(10))


SPARSE = [
    {"tags": ["a"] * (i == 90), "marks": [7] * (i == 90), "unused": [], "tokens": [1] * (i % 3)} for i in range(100)
]


@pytest.mark.parametrize("kind", ["objects", "mapped", "parquet", "mapped parquet"])
def test_lists_that_are_empty_in_a_whole_read_are_padded_only_if_they_hold_numbers(tmp_path, kind):
    pq.write_table(pa.Table.from_pylist(SPARSE), tmp_path / "rows.parquet")
    ds = fl.open(tmp_path / "rows.parquet") if "parquet" in kind else fl.from_source(SPARSE)
    ds = (ds.map(dict) if "mapped" in kind else ds).pad(4)
    for position in (0, 1):
        alone, with_others = ds[position], list(ds)[position]
        for row in (alone, with_others):
            assert (row["tags"], row["unused"], row["marks"].tolist()) == ([], [], [0] * 4)
        assert alone["attention_mask"].tolist() == with_others["attention_mask"].tolist()


def test_a_column_of_only_empty_lists_is_padded_if_there_is_no_other():
    assert fl.from_arrays({"tokens": [[], []]}).pad(2).take([0, 1])["tokens"].tolist() == [[0, 0], [0, 0]]


def speech(waveform):
    return fl.range(3).map(lambda row: {"labels": [7] * (1 + row["id"]), waveform: np.ones(5 - row["id"], "f4")})


@pytest.mark.parametrize("waveform", ["input_values", "audio", "sound"])
def test_the_mask_follows_the_waveform_and_not_the_labels(waveform):
    ds = speech(waveform)
    for padded, width, label_width in [
        (ds.pad(), 5, 3),
        (ds.pad(8, columns=[waveform]).pad(4, columns=["labels"]), 8, 4),
        (ds.pad(4, columns=["labels"]).pad(8, columns=[waveform]), 8, 4),
        (ds.pad(8, columns=[waveform]).map(lambda row: row).pad(4, columns=["labels"]), 8, 4),
    ]:
        batch = padded.take([0, 1, 2])
        assert list(batch) == padded.columns and batch["labels"].shape == (3, label_width)
        assert batch["attention_mask"].tolist() == batch[waveform].tolist() and batch[waveform].shape == (3, width)


@pytest.mark.parametrize("inputs", [{"input_features": np.ones((2, 4, 6))}, {"input_ids": np.ones((2, 6), int)}, {}])
def test_there_is_no_mask_if_the_input_is_not_padded(inputs):
    ds = fl.from_arrays({**inputs, "labels": [[1], [2, 3]]}).pad()
    batch = ds.take([0, 1])
    assert list(batch) == ds.columns == [*inputs, "labels"] and batch["labels"].tolist() == [[1, -100], [2, 3]]


def test_a_second_pad_leaves_the_first_ones_mask_alone():
    ds = fl.from_arrays({"source": [[1, 2, 3], [4]], "target": [[5], [6]]})
    batch = ds.pad(4, columns=["source"]).pad(2, columns=["target"]).take([0, 1])
    assert batch["attention_mask"].tolist() == [[1, 1, 1, 0], [1, 0, 0, 0]] and batch["target"].shape == (2, 2)
