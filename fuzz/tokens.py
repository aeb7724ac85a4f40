"""Megatron indexes, .npy and llm.c headers, and OLMo's offsets. NumPy's reader judges what a .npy holds."""

import gzip
import io
import struct

import numpy as np
from cases import FIXTURES, Case, files_in, opened, picked, rows_of, seeds_of

from feedline.formats.tokens.files import HEADER_BYTES, BadHeader, parse_header, parse_index

TOKENS = np.arange(24, dtype=np.uint16)


def npy(array, version):
    np.lib.format.write_array(file := io.BytesIO(), array, version)
    return {"a.npy": file.getvalue()}


def megatron(prefix):
    return {f"a{name[-4:]}": data for name, data in files_in(FIXTURES / "megatron/data").items() if prefix in name}


WINDOWS = {"seq_len": 4, "tail": "keep"}
CASES = [
    *(Case(megatron(prefix), "a.idx", options) for prefix in ("u16", "i32") for options in ({}, WINDOWS)),
    Case(npy(TOKENS, (1, 0)), "a.npy", WINDOWS),
    Case(npy(TOKENS, (2, 0)), "a.npy", {"eos_id": 7}),
    Case(npy(TOKENS.reshape(4, 6), (1, 0)), "a.npy", {}),
    Case({"a.bin": struct.pack("<3i1012x", 20240520, 1, 24) + TOKENS.tobytes()}, "a.bin", WINDOWS),
    Case({"a.npy": TOKENS.tobytes(), "a.csv": b"0,9,a,b,1\r\n9,24,c,d,2\r\n"}, "a.csv", {"dtype": "uint16"}),
]


def seeds():
    return seeds_of(CASES)


def is_refused(parse, contents):
    """Most inputs are, and finding that out takes no file."""
    try:
        parse(contents[:HEADER_BYTES], len(contents))
    except BadHeader:
        return True
    return False


def check(data):
    case = picked(CASES, data)
    if case.victim != "a.csv" and is_refused(parse_index if case.victim == "a.idx" else parse_header, data[1:]):
        return
    if case.victim == "a.csv":
        case.files["a.csv.gz"] = gzip.compress(case.files.pop("a.csv"))
    with opened(case._replace(options={"format": "tokens", **case.options})) as ds:
        tokens = b"".join(row["input_ids"].tobytes() for row in rows_of(ds))
    if case.victim == "a.npy":
        assert np.load(io.BytesIO(case.files["a.npy"])).tobytes().startswith(tokens)
