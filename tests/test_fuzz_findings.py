"""Hostile inputs that once got past a parser or a kernel."""

import io
import json
import struct

import numpy as np
import pyarrow as pa
import pytest

import feedline as fl
from feedline import native


@pytest.fixture
def rows_of(tmp_path):
    def read(name, contents, **options):
        (tmp_path / name).write_bytes(contents)
        return list(fl.open(tmp_path / name, **options))

    return read


def ipc(columns, new_writer=pa.ipc.new_stream, **options):
    table = pa.table(columns, **options)
    with new_writer(file := io.BytesIO(), table.schema) as writer:
        writer.write_table(table, max_chunksize=1)
    return file.getvalue()


def ints(*values):
    return np.array(values, np.int64)


@pytest.mark.parametrize(("descr", "length"), [("()", "1"), ("'<u2'", "-" * 3500 + "1")], ids=["empty", "deep"])
def test_a_npy_header_that_trips_numpy_up(rows_of, descr, length):
    header = f"{{'descr': {descr}, 'fortran_order': False, 'shape': ({length},)}}".encode()
    with pytest.raises(fl.DataError, match="a.npy: its .npy header is damaged"):
        rows_of("a.npy", b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header + b"ab", seq_len=1)


def test_a_npy_file_of_an_unknown_version(rows_of, tmp_path):
    file = io.BytesIO()
    np.lib.format.write_array(file, np.arange(2), version=(3, 0))
    assert len(rows_of("a.npy", file.getvalue(), seq_len=1)) == 2
    with pytest.raises(fl.DataError, match=r"b.npy: .*version 50\.0"):
        rows_of("b.npy", file.getvalue().replace(b"NUMPY\3", b"NUMPY\x32"), seq_len=1)
    with pytest.raises(fl.FeedlineError, match=r"b.npy.*version 50\.0"):
        fl.range(2).sample(fl.samplers.Ids(tmp_path / "b.npy"))[0]


def test_a_json_key_with_half_a_surrogate_pair(rows_of):
    with pytest.raises(fl.DataError, match="line 2 .*surrogate"):
        rows_of("a.jsonl", b'{"a": 1}\n{"\\ud800": 2}\n')
    assert rows_of("b.jsonl", b'{"a": "\\ud800"}\n') == [{"a": "\ud800"}]


def test_a_nested_arrow_field_whose_name_is_not_utf8(rows_of):
    with pytest.raises(fl.DataError, match="a.arrow as Arrow"):
        rows_of("a.arrow", ipc({"a": [{"name": 1}]}).replace(b"name", b"\xff" * 4))


def test_arrow_metadata_that_is_nested_too_deeply(rows_of):
    assert rows_of("a.arrow", ipc({"a": [1]}, metadata={"huggingface": "[" * 100_000})) == [{"a": 1}]


def test_an_arrow_list_that_claims_a_trillion_nulls(rows_of):
    contents = ipc({"a": pa.LargeListArray.from_arrays([0, 777], pa.nulls(777))})
    assert rows_of("a.arrow", contents) == [{"a": [None] * 777}]
    with pytest.raises(fl.DataError, match="b.arrow.*limit"):
        rows_of("b.arrow", contents.replace(struct.pack("<q", 777), struct.pack("<q", 2**40)))


def test_an_arrow_footer_that_lists_a_record_batch_again_and_again(rows_of):
    contents = ipc({"a": ["x" * 9000, "y"]}, pa.ipc.new_file)
    first = 16 + struct.unpack_from("<i", contents, 12)[0]
    at = contents.rindex(struct.pack("<q", first))
    with pytest.raises(fl.DataError, match="overlap"):
        rows_of("a.arrow", contents[:at] + contents[at : at + 24] * 2 + contents[at + 48 :])


def mixing(weight):
    return fl.Loader(fl.mix({"a": fl.range(50), "b": fl.range(60)}, {"a": 1, "b": weight}, epoch_size=90), 3)


def test_a_state_with_half_a_surrogate_pair():
    with pytest.raises(fl.StateError, match="tally is damaged"):
        mixing(1).load_state_dict({**mixing(1).state_dict(), "tally": json.dumps("\ud800")})


def test_a_remix_whose_own_state_would_be_refused():
    (loader := mixing(2)).load_state_dict(mixing(1).state_dict(), remix=True)
    next(iter(loader))
    state = loader.state_dict()
    epoch, position, _, *rest = json.loads(state["remix"])
    with pytest.raises(fl.StateError, match="counts of rows"):
        mixing(3).load_state_dict({**state, "remix": json.dumps([epoch, position, 2**63 - 1, *rest])}, remix=True)


SHARD = struct.pack("<3I", 1, 12, 13) + b"x"
BAD_CALLS = {
    "more keys than values": lambda: native.permute(ints(0), 5, np.zeros(2, np.uint64)),
    "no sources": lambda: native.interleave(ints(0), ints(), 1, 0),
    "no lanes": lambda: native.interleave(ints(0), ints(0, 4), 0, 0),
    "starts that run backwards": lambda: native.interleave(ints(0), ints(0, 9, 4), 1, 0),
    "a region before the first": lambda: native.gather((b"ab",), ints(-1), ints(0), ints(1), np.zeros(1, np.uint8)),
    "a shard past the last": lambda: native.find_mds_fields((SHARD,), ints(1), ints(0), ints([1], [0], [0]), 1),
    "a slot past the last": lambda: native.find_mds_fields((SHARD,), ints(0), ints(0), ints([1], [1], [0]), 1),
    "a vast document": lambda: native.pack_group(ints(2**50), 4, 4, False, False, (0, 0)),
    "runs whose sum wraps": lambda: native.number_tokens(ints(*[2**62] * 4), ints(1, 2, 3, 4), ints(), ints()),
}


@pytest.mark.parametrize("call", BAD_CALLS)
def test_both_kinds_of_kernels_refuse(kernels, call):
    with pytest.raises(ValueError, match="give |outside its range|names no region|differ in length|do not fill"):
        BAD_CALLS[call]()
