import pickle

import numpy as np
import pytest
from support import write_mds

import feedline as fl
from feedline.errors import RowError
from feedline.order.keys import digest

STRIDE = 10**6


def documents(lengths, **columns):
    """Token t of document d is (d + 1) * STRIDE + t."""
    return fl.from_arrays({"input_ids": [(d + 1) * STRIDE + np.arange(n) for d, n in enumerate(lengths)], **columns})


def whole(ds):
    return ds.take(np.arange(len(ds)))


def segments_of(batch):
    """(document, start, size) for each segment, once the rows' form has been checked."""
    found = []
    for tokens, positions, numbers in zip(batch["input_ids"], batch["position_ids"], batch["segment_ids"], strict=True):
        used = np.count_nonzero(numbers)
        assert used
        assert not np.any([tokens[used:], positions[used:], numbers[used:]])
        assert numbers[0] == 1
        assert set(np.diff(numbers[:used])) <= {0, 1}
        for number in range(1, numbers.max() + 1):
            own = tokens[numbers == number]
            assert np.array_equal(own - own[0], positions[numbers == number])
            assert np.array_equal(own - own[0], np.arange(len(own)))
            found.append((int(own[0]) // STRIDE - 1, int(own[0]) % STRIDE, len(own)))
    return found


@pytest.mark.parametrize("seed", range(40))
def test_tokens_in_equal_tokens_out_and_no_segment_crosses_documents(seed, tune):
    rng = np.random.default_rng(seed)
    length = int(rng.choice([1, 2, 7, 32, 100]))
    lengths = np.append(rng.geometric(1 / rng.choice([2, length, 3 * length]), rng.integers(0, 60)) - 1, 3)
    longest, method = int(rng.choice([length, rng.integers(1, length + 1)])), ("best_fit", "concatenate")[seed % 2]
    overlong = "truncate" if seed % 3 == 0 else "split"
    tune(tokens_per_read=int(rng.choice([5, 10**6])), shortest_held=int(rng.choice([1, 10**6])))
    ds = documents(lengths).pack(
        length, seed, method=method, max_document_length=longest, overlong=overlong, group_size=rng.integers(1, 70)
    )
    batch = whole(ds.shuffle(seed))
    kept = np.minimum(lengths, longest) if overlong == "truncate" else lengths
    expected = np.concatenate([(d + 1) * STRIDE + np.arange(n) for d, n in enumerate(kept)])
    assert np.array_equal(np.sort(batch["input_ids"][batch["segment_ids"] > 0]), expected)
    segments = segments_of(batch)
    assert max(size for *_, size in segments) <= longest
    if method == "best_fit":
        assert len(segments) == (-(-kept // longest)).sum()
    assert all(np.array_equal(row["input_ids"], ds.take([i])["input_ids"][0]) for i, row in enumerate(ds))


def test_the_packers_groups_and_ties_are_pinned(kernels):
    ds = documents([3, 3, 5, 0, 2, 11, 3, 2, 1, 4])
    assert (whole(ds.pack(8, 1, group_size=6))["input_ids"] // STRIDE).tolist() == [
        [2, 2, 2, 3, 3, 3, 3, 3],
        [6, 6, 6, 5, 5, 1, 1, 1],
        [6, 6, 6, 6, 6, 6, 6, 6],
        [9, 10, 10, 10, 10, 7, 7, 7],
        [8, 8, 0, 0, 0, 0, 0, 0],
    ]
    assert (whole(ds.pack(8, 1, method="concatenate", group_size=6))["input_ids"] // STRIDE).tolist() == [
        [2, 2, 2, 6, 6, 6, 6, 6],
        [6, 6, 6, 6, 6, 6, 5, 5],
        [3, 3, 3, 3, 3, 1, 1, 1],
        [9, 10, 10, 10, 10, 8, 8, 7],
        [7, 7, 0, 0, 0, 0, 0, 0],
    ]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "6b119e8aadb1e41a"),
        ({"method": "concatenate"}, "ec38d83db4b76235"),
        ({"max_document_length": 20}, "9b65f2b86a4d2e4a"),
        ({"overlong": "truncate", "max_document_length": 20, "seed": 5}, "ea6b64c4ddf60d17"),
    ],
)
def test_the_usual_groups_are_pinned(options, expected):
    packs = whole(documents(np.arange(20_000) ** 2 % 61).pack(48, **options))["input_ids"]
    assert digest((packs // STRIDE).astype("<i8")) == expected


def test_the_usual_sizes_and_the_blocks_are_pinned():
    ds = documents([8] * 23)
    assert ds.pack(8, group_size=3, block_size=5)._stage.layout.sizes.tolist() == [6, 6, 3, 6, 2]
    for length, group, block in ((2048, 8192, 16_384), (32_768, 65_536, 1024)):
        assert (
            ds.pack(length)._stage.describe() == ds.pack(length, group_size=group, block_size=block)._stage.describe()
        )


def test_log_normal_lengths_fill_their_rows():
    lengths = np.random.default_rng(0).lognormal(np.log(270) - 0.5, 1, 10_000).astype(int)
    tokens = np.ones(lengths.max(), np.uint8)
    ds = fl.from_arrays({"input_ids": [tokens[:n] for n in lengths]})
    assert 0.99 < lengths.sum() / (2048 * len(ds.pack(2048))) <= 1


def test_what_was_split_truncated_or_dropped_is_printed():
    ds = documents([40, 0, 3, 4], name=[[], ["a"], ["b", "c"], None])
    assert (
        "pack(length=4, seed=0), 47 tokens, 97.91% full, 1 split (36 tokens moved), 1 empty, without 'name': 12 rows"
        in repr(ds.pack(4))
    )
    assert "11 tokens, 91.66% full, 1 truncated (36 tokens lost)" in repr(ds.pack(4, overlong="truncate"))
    with pytest.raises(fl.ConfigError, match="row 0 of arrays has 40 tokens, more than max_document_length=4"):
        ds.pack(4, overlong="error")


def test_no_documents_give_no_packs():
    for lengths in ([], [0, 0]):
        ds = documents(lengths, name=["a"] * len(lengths)).pack(4)
        assert (len(ds), list(ds.shuffle(window=2))) == (0, [])
        assert "0 tokens" in repr(ds)
    ds = documents([0] * 100 + [2], labels=[[]] * 100 + [[5, 6]]).pack(4, group_size=7)
    assert whole(ds)["labels"].tolist() == [[5, 6, -100, -100]]


def test_rows_are_the_boundaries_whatever_tokens_they_hold():
    batch = whole(fl.from_arrays({"input_ids": [[5, 2, 6, 2], [7, 0]]}).pack(8, value=2))
    assert batch["input_ids"].tolist() in ([[5, 2, 6, 2, 7, 0, 2, 2]], [[7, 0, 5, 2, 6, 2, 2, 2]])
    assert sorted(np.bincount(batch["segment_ids"][0])) == [2, 2, 4]


def test_per_token_columns_are_carried_along(tmp_path):
    kinds = {"tokens": "ndarray:uint16", "labels": "ndarray:uint16", "loss_mask": "json", "weight": "ndarray:float32"}
    arrays = [np.arange(1, n + 1, dtype=np.uint16) + 20 * n for n in range(1, 14)]
    stored = (
        {"id": 0, "tokens": a, "labels": a + 1, "loss_mask": (a % 2).tolist(), "weight": a / np.float32(2)}
        for a in arrays
    )
    ds = fl.open(write_mds(tmp_path, {"id": "int", **kinds}, stored))
    packed = ds.pack(10, column="tokens", value=9999, overlong="split")
    batch = whole(packed)
    ids, real = batch["input_ids"], batch["segment_ids"] > 0
    assert (
        list(batch) == packed.columns == ["input_ids", "position_ids", "segment_ids", "labels", "loss_mask", "weight"]
    )
    assert np.array_equal(ids == 9999, ~real)
    assert np.array_equal(batch["labels"], np.where(real, ids + 1, -100))
    assert np.array_equal(batch["loss_mask"], np.where(real, ids % 2, 0))
    assert np.array_equal(batch["weight"][real], ids[real] / 2)
    assert [batch[name].dtype for name in batch] == [np.int64] * 5 + [np.float32]
    assert ds.pack(10, column="tokens", columns=["labels"], overlong="split").columns[3:] == ["labels"]


@pytest.mark.parametrize(
    ("columns", "options", "error", "message"),
    [
        ({"embedding": np.ones((2, 5))}, {}, fl.ConfigError, "'embedding' does not have one number for each token"),
        ({"ids": [[1, 2, 3]] * 2}, {"columns": ["ids"]}, fl.ConfigError, "'ids' does not have one number for each"),
        ({"segment_ids": [[0, 0], [0]]}, {}, fl.ConfigError, "pack makes 'segment_ids' itself"),
        ({"labels": [[1, 2], [3, 4]]}, {}, RowError, "'labels' of row 1 of arrays has 2 values, for 1 tokens"),
        ({"labels": [[1, 2], None]}, {}, RowError, "'labels' of row 1 of arrays: it is null"),
        ({"input_ids": [[1], None]}, {}, RowError, "'input_ids' of row 1 of arrays: it is null"),
        ({"input_ids": [[1], [0.5]]}, {}, RowError, "row 1 of arrays holds 0.5"),
        ({"input_ids": ["a", "b"]}, {}, fl.ConfigError, "Call ds.tokenize"),
        ({}, {"column": "tokens"}, fl.ConfigError, "no column 'tokens' to pack"),
        ({}, {"method": "first"}, fl.ConfigError, "method must be one of"),
        ({}, {"max_document_length": 5}, fl.ConfigError, "max_document_length must be at most 4"),
        ({}, {"cache": "somewhere"}, fl.ConfigError, "pass a cache_key="),
    ],
)
def test_bad_input_is_named(columns, options, error, message):
    with pytest.raises(error, match=message):
        whole(fl.from_arrays({"input_ids": [[1, 2], [3]], **columns}).pack(4, **options))


def test_packing_comes_before_shuffling_and_instead_of_padding():
    with pytest.raises(fl.ConfigError, match=r"ds.pack\(...\).shuffle\(\)"):
        documents([1, 2]).shuffle().pack(4)
    with pytest.raises(fl.ConfigError, match="Leave pad out"):
        documents([1, 2]).pad().pack(4)


def test_packs_can_be_selected_split_filtered_and_pickled():
    ds = documents(np.arange(200) % 13).pack(16, group_size=20, block_size=1)
    everything = sorted(segments_of(whole(ds)))
    parts = ds.split({"train": 0.8, "val": 0.2})
    assert sorted(s for part in parts.values() for s in segments_of(whole(part.shuffle(window=4)))) == everything
    assert segments_of(whole(ds.select([7, 3]))) == segments_of(ds.take([7, 3]))
    assert whole(ds.filter(lambda batch: batch["segment_ids"].all(axis=1), ["segment_ids"]))["input_ids"].all()
    assert sorted(segments_of(whole(pickle.loads(pickle.dumps(ds))))) == everything


def test_arrow_columns_keep_their_dtype(tmp_path):
    import pyarrow as pa

    table = pa.table({"input_ids": [[1, 2], [3]], "weights": pa.array([[0.1, 0.2], [0.3]], pa.list_(pa.float32()))})
    with pa.ipc.new_file(tmp_path / "a.arrow", table.schema) as writer:
        writer.write(table)
    assert whole(fl.open(tmp_path / "a.arrow").pack(4))["weights"].dtype == np.float32


def test_a_stored_attention_mask_is_dropped_and_stored_padding_is_refused():
    assert "attention_mask" not in documents([2, 1], attention_mask=[[1, 1], [1]]).pack(4).columns
    with pytest.raises(fl.ConfigError, match="row 1 of arrays shows padding"):
        documents([2, 2], attention_mask=[[1, 1], [1, 0]]).pack(4)


def test_a_long_document_is_read_once_for_all_its_packs(tune):
    calls = []
    ds = documents([40_000, 3, 50_000], id=range(3)).map(lambda row: calls.append(row["id"]) or row).pack(512)
    calls.clear()
    found = [segment for batch in fl.Loader(ds.shuffle(), 4, prefetch=0) for segment in segments_of(batch)]
    assert (sorted(calls), sum(size for _, _, size in found)) == ([0, 1, 2], 90_003)
    tune(held_bytes=1, held_bytes_in_advice=1)
    ds = documents([40_000, 50_000]).pack(512)
    assert sum(size for _, _, size in segments_of(whole(ds))) == 90_000
    assert len(ds._stage._documents._held) == 1
    with pytest.warns(UserWarning, match="about 87 segments"):
        fl.Loader(ds.shuffle(), 4)


def test_the_advice_for_a_row_that_does_not_decode_works(tmp_path):
    rows = [{"input_ids": row} for row in (b"[1, 2]", b"[", b"null", b"[3]")]
    ds = fl.open(write_mds(tmp_path, {"input_ids": "json"}, rows))
    with pytest.raises(RowError, match="row 1") as raised:
        ds.pack(4)
    assert "on_error='skip'" in raised.value.__notes__[0]
    assert sorted(ds.pack(3, on_error="skip")[0]["input_ids"]) == [1, 2, 3]


@pytest.mark.parametrize("name", ["labels", "loss_mask", "completion_mask", "assistant_masks"])
def test_labelled_documents_are_not_cut_unasked(name, tmp_path):
    lengths = [3, 9, 4, 12]
    ds = documents(lengths, **{name: [np.ones(n, int) for n in lengths]})
    kept = {"cache": tmp_path, "cache_key": "labelled"}
    assert len(segments_of(whole(ds.pack(8, overlong="split", **kept)))) == 6
    with pytest.raises(fl.ConfigError, match=f"row 1 of arrays has 9 tokens.*{name}.*'drop'.*'truncate'.*'split'"):
        ds.pack(8, **kept)
    with pytest.raises(fl.ConfigError, match="concatenate.*without its question"):
        ds.pack(12, method="concatenate")
    assert sorted(segments_of(whole(ds.pack(12)))) == [(d, 0, n) for d, n in enumerate(lengths)]
    assert len(segments_of(whole(ds.pack(8, columns=[])))) == 6


@pytest.mark.parametrize("method", ["best_fit", "concatenate"])
def test_overlong_documents_can_be_dropped(method):
    ds = documents([3, 9, 0, 4, 12]).pack(8, overlong="drop", method=method)
    assert sorted(segments_of(whole(ds))) == [(0, 0, 3), (3, 0, 4)]
    assert "7 tokens, 87.50% full, 2 dropped (21 tokens lost), 1 empty" in str(ds)


def test_pad_gives_packs_no_attention_mask(tmp_path):
    packs = documents([3, 4]).pack(8)
    fl.write(packs, tmp_path / "packs", workers=0)
    for ds in (packs, packs.shuffle().map(dict), fl.open(tmp_path / "packs")):
        batch = whole(padded := ds.pad(10, value=7))
        assert sorted(batch) == sorted(padded.columns) == ["input_ids", "position_ids", "segment_ids"]
        assert [batch[name][0, 8:].tolist() for name in sorted(batch)] == [[7, 7], [0, 0], [0, 0]]
    with_bounds = documents([3, 4]).pack(8, cu_seqlens=True)
    assert whole(with_bounds.pad())["cu_seqlens"].tolist() == whole(with_bounds)["cu_seqlens"].tolist()
    with pytest.raises(fl.ConfigError, match="cu_seqlens"):
        whole(with_bounds.pad(10))
