"""Token files that are damaged or opened wrongly are refused, with the file and the remedy."""

import contextlib
import os
import struct

import numpy as np
import pytest
from formats.token_writers import write_bare, write_llmc, write_megatron, write_offsets, write_olmo
from support import patch_bytes

import feedline as fl
from feedline.formats.tokens.files import BadHeader, parse_header, parse_index

ROWS = [[1, 2, 3], [4, 5], [6, 7, 8, 9], [10]]
LENGTHS_AT, POINTERS_AT = 34, 34 + 4 * len(ROWS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": None, "seq_len": 4}, "a.npy has no header.*dtype='uint16'"),
        ({}, "a.npy is one run of tokens.*seq_len=.*eos_id="),
        ({"dtype": "text"}, "dtype must be a numeric type"),
        ({"seq_len": 0}, "seq_len must be at least 1"),
        ({"seq_len": 4, "stride": 5}, "stride must be at most 4"),
        ({"stride": 4}, "Pass seq_len= too"),
        ({"seq_len": 4, "tail": "pad"}, "tail must be one of"),
        ({"seq_len": 4, "eos_id": 1}, r"Pass one of them.*ds.pack"),
        ({"eos_id": 50256}, "eos_id=50256 does not occur in .*a.npy"),
        ({"eos_id": 128001}, "eos_id=128001 does not occur"),
        ({"seq_len": 4, "vocab_size": 100_000}, "'uint16' is too narrow for vocab_size=100,000"),
        ({"seq_len": 4, "columns": ["label_mask"]}, "no column 'label_mask'. The columns are 'input_ids'"),
        ({"seq_len": 4, "masks": True}, "masks must be a path"),
        ({"seq_len": 4, "masks": "s3://bucket/mask.npy"}, "in the same store"),
        ({"seq_length": 4}, "no option 'seq_length'.*'seq_len'"),
    ],
)
def test_bad_options(tmp_path, options, message):
    with pytest.raises(fl.ConfigError, match=message):
        fl.open(write_bare(tmp_path / "a.npy", range(16)), **{"dtype": "uint16", **options})


def test_a_dtype_that_the_header_contradicts(tmp_path):
    with pytest.raises(fl.ConfigError, match="a.bin holds uint16 tokens.*not uint32"):
        fl.open(write_megatron(tmp_path / "a", ROWS), dtype="uint32")


@pytest.mark.parametrize(
    ("written", "given", "message"),
    [
        (np.uint16, "uint32", "Token 0 of .*a.bin is .*outside a vocabulary of 50,257.*written as uint32"),
        (np.uint16, "int16", "outside a vocabulary|too narrow"),
        (np.uint32, "uint16", "every second token at the start of .*a.bin is 0"),
    ],
)
def test_vocab_size_flags_a_wrong_dtype(tmp_path, written, given, message):
    path = write_bare(tmp_path / "a.bin", np.random.default_rng(0).integers(1, 50_257, 512), written)
    assert len(fl.open(path, dtype=written, seq_len=8, vocab_size=50_257)) == 64
    with pytest.raises(fl.FeedlineError, match=message):
        fl.open(path, dtype=given, seq_len=8, vocab_size=50_257)


@pytest.mark.parametrize("token", [100, -1])
def test_vocab_size_is_checked_in_every_row(tmp_path, token):
    ds = fl.open(write_megatron(tmp_path / "a", [[99] * 5000, [], [token, 1]], np.int32), vocab_size=100)
    assert len(ds[0]["input_ids"]) == 5000
    with pytest.raises(fl.DataError, match=f"Row 2 of .*a.bin has the token {token},"):
        ds.ragged().take([0, 1, 2])


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.zeros((2, 2, 2), int), r"shape \(2, 2, 2\)"),
        (np.array(3), r"shape \(\)"),
        (np.zeros((2, 3), int, order="F"), "Fortran order"),
        (np.zeros(4, ">u2"), "little-endian"),
        (np.array([[1], [2, 3]], object), "object values"),
        (np.array(["text"]), "<U4 values"),
    ],
)
def test_arrays_that_are_not_tokens(tmp_path, array, message):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(fl.DataError, match=f"a.npy.*{message}"):
        fl.open(tmp_path, seq_len=2)


@pytest.mark.parametrize("change", [-2, 2])
@pytest.mark.parametrize("name", ["array.npy", "llmc.bin", "megatron.bin", "megatron.idx"])
def test_a_file_of_the_wrong_size(tmp_path, name, change):
    np.save(tmp_path / "array.npy", np.arange(8))
    write_llmc(tmp_path / "llmc.bin", range(8))
    write_megatron(tmp_path / "megatron", ROWS)
    os.truncate(tmp_path / name, (size := os.path.getsize(tmp_path / name) + change))
    with pytest.raises(fl.DataError, match=f"{name}.* has {size:,} bytes"):
        fl.open(tmp_path / name, seq_len=2)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "no tokens in .*a.bin"),
        (b"abc", "a.bin has 3 bytes, which is not a whole number of uint16"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "a.bin.*Git LFS pointer"),
    ],
)
def test_bare_files_that_are_not_tokens(tmp_path, contents, message):
    (tmp_path / "a.bin").write_bytes(contents)
    with pytest.raises(fl.DataError, match=message):
        fl.open(tmp_path, dtype="uint16", seq_len=1)


@pytest.mark.parametrize(("lost", "message"), [("b.bin", "b.bin is missing"), ("b.idx", "b.bin has none")])
def test_half_of_a_megatron_pair(tmp_path, lost, message):
    write_megatron(tmp_path / "a", ROWS)
    write_megatron(tmp_path / "b", ROWS)
    (tmp_path / lost).unlink()
    with pytest.raises(fl.DataError, match=message):
        fl.open(tmp_path)


def test_files_that_conflict(tmp_path):
    write_megatron(tmp_path / "a", ROWS)
    write_megatron(tmp_path / "b", ROWS, np.int32)
    write_megatron(tmp_path / "c", ROWS, modes=[0, 1, 0, 1])
    np.save(tmp_path / "d.npy", np.zeros((2, 2), int))
    np.save(tmp_path / "e.npy", np.zeros(2, int))
    for pattern, message in {
        "[ab].bin": "b.bin holds int32 tokens, and .*a.bin uint16",
        "[ac].bin": "c.bin is multimodal, unlike .*a.bin",
        "*.npy": "d.npy has two dimensions, unlike .*e.npy",
    }.items():
        with pytest.raises(fl.DataError, match=message):
            len(fl.open(tmp_path / pattern))


@pytest.mark.parametrize(
    ("offset", "data"),
    [
        (POINTERS_AT + 8, struct.pack("<q", -(2**31))),  # as an int32 that overflowed leaves
        (POINTERS_AT + 8, struct.pack("<q", 2**63 - 1)),
        (POINTERS_AT + 8, struct.pack("<q", 0)),
        (POINTERS_AT + 8, struct.pack("<qq", 7, 11)),
        (LENGTHS_AT + 4, struct.pack("<i", -2)),
        (LENGTHS_AT + 4, struct.pack("<i", 3)),
    ],
)
def test_impossible_entries_in_an_index(tmp_path, kernels, offset, data):
    write_megatron(tmp_path / "a", ROWS)
    patch_bytes(tmp_path / "a.idx", offset, data)
    ds = fl.open(tmp_path)
    assert ds[3]["input_ids"].tolist() == ROWS[3]
    with pytest.raises(fl.DataError, match="row 1 of .*a.idx"):
        ds.ragged().take([3, 1])


def test_a_file_that_shrinks_while_it_is_open(tmp_path, kernels):
    ds = fl.open(path := write_bare(tmp_path / "a.bin", np.arange(2**14)), dtype="uint16", seq_len=8)
    assert ds[0]["input_ids"][1] == 1
    os.truncate(path, 100)
    with pytest.raises(fl.DataError, match="row 2000 of .*a.bin"):
        ds[2000]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("start,end\n0,10\n", "line 1 does not begin with"),
        ("0,4\n4,-10\n", "line 2 does not begin with"),
        ("0,4\n4,1e1\n", "line 2 does not begin with"),
        ("0,4\n3,10\n", "document 1 runs backwards, or overlaps"),
        ("0,4\n9,5\n", "document 1 runs backwards"),
        ("0,4\n4,20\n", "end at token 20, and .*a.npy has only 10. Check dtype="),
    ],
)
def test_bad_offsets(tmp_path, text, message):
    write_offsets(write_olmo(tmp_path / "a.npy", ROWS), text)
    with pytest.raises(fl.DataError, match=f"a.csv.gz.*{message}"):
        fl.open(tmp_path, dtype="uint16")


def test_offsets_that_are_cut_short(tmp_path):
    write_olmo(tmp_path / "a.npy", ROWS)
    os.truncate(tmp_path / "a.csv.gz", 40)
    with pytest.raises(fl.DataError, match="a.csv.gz.*not a complete gzip file"):
        fl.open(tmp_path, dtype="uint16")


def test_masks_that_do_not_fit(tmp_path):
    write_bare(tmp_path / "input_ids.npy", range(8))
    write_bare(tmp_path / "label_mask.npy", [1] * 8, bool)
    with pytest.raises(fl.DataError, match="label_mask.npy has 8 values, and .*input_ids.npy has 4 uint32"):
        fl.open(tmp_path, dtype="uint32", seq_len=4)
    write_bare(tmp_path / "more.npy", range(8))
    with pytest.raises(fl.ConfigError, match="1 mask files.*for 2 files"):
        fl.open(tmp_path, dtype="uint16", seq_len=4)


def test_any_change_to_one_byte_of_an_index_is_refused_or_harmless(tmp_path):
    write_megatron(tmp_path / "a", ROWS)
    index, rng, refused = (tmp_path / "a.idx").read_bytes(), np.random.default_rng(0), 0
    for offset in range(len(index)):
        changed = index[:offset] + bytes([index[offset] ^ rng.integers(1, 256)]) + index[offset + 1 :]
        (tmp_path / "a.idx").write_bytes(changed)
        try:
            assert [row["input_ids"].tolist() for row in fl.open(tmp_path, cache=False)] == ROWS
        except fl.DataError:
            refused += 1
    assert refused == POINTERS_AT + 8 * len(ROWS)  # the rest, the documents' boundaries, is not read


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning", "ignore::SyntaxWarning")  # NumPy's
def test_the_parsers_raise_only_their_own_error(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(6).reshape(2, 3))
    write_llmc(tmp_path / "b.bin", range(4))
    write_megatron(tmp_path / "c", ROWS)
    rng, parsed = np.random.default_rng(0), 0
    for name, parse in (("a.npy", parse_header), ("b.bin", parse_header), ("c.idx", parse_index)):
        valid = (tmp_path / name).read_bytes()
        for _ in range(1500):
            data = np.frombuffer(valid, np.uint8).copy()
            data[rng.integers(80, size=2)] = rng.choice([*b"(){}',:-09\0\xff"], 2)
            data = data[: rng.choice([len(data), rng.integers(100)])].tobytes()
            with contextlib.suppress(BadHeader):
                assert 0 <= parse(data, len(data)).start <= len(data)
                parsed += 1
    assert parsed > 500
