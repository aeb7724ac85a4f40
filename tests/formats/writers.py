"""The same rows in every format, each written by the format's own writer.

A writer takes a folder and some parts, and leaves a file, shard or fragment for each part. A part is a dict of
columns, of which a format keeps those that it can hold.
"""

import csv
import functools
import gzip
import io
import json
import tarfile
from collections.abc import Callable
from typing import NamedTuple

import cramjam
import numpy as np
from formats.token_writers import write_array_record, write_bare, write_megatron
from support import tokens_of, write_shards


def text_of(row_id):
    return f'row {row_id:04}, "é"'


def parts_of(sizes, first_id=0):
    """Row i has id i, and tokens and a text that each tell i."""
    starts = np.cumsum([first_id, *sizes]).tolist()
    ranges = [range(start, start + size) for start, size in zip(starts, sizes, strict=False)]
    return [
        {"id": list(ids), "input_ids": np.array([tokens_of(i) for i in ids]), "text": list(map(text_of, ids))}
        for ids in ranges
    ]


def ids_in(batch):
    """The ids of a batch of any of these columns, once all its values have been checked against them."""
    found = []
    for name, values in batch.items():
        if name == "id":
            found.append(values.tolist())
        elif name == "image":
            found.append([int.from_bytes(image.tobytes()) for image in values])
        elif name in ("__key__", "audio"):
            found.append(list(map(int, values)))
        elif name == "text":
            found.append([int(text[4:8]) for text in values])
            assert values == list(map(text_of, found[-1]))
        else:
            found.append((values[:, 0] - 1).tolist())
            assert values.tolist() == [tokens_of(i).tolist() for i in found[-1]]
    assert all(ids == found[0] for ids in found)
    return found[0]


def _rows(part):
    return [dict(zip(part, values, strict=True)) for values in zip(*part.values(), strict=True)]


def _table(part):
    import pyarrow as pa

    return pa.table({name: list(values) for name, values in part.items()})


def _each(suffix, write):
    def write_all(folder, parts):
        for number, part in enumerate(parts):
            write(folder / f"part-{number}{suffix}", part)

    return write_all


def _mds(folder, parts, **options):
    columns = {"id": "int", "input_ids": "ndarray:uint16", "text": "str"}
    write_shards(folder, list(map(_rows, parts)), columns, **options)


def _arrow(path, part, kind):
    import pyarrow as pa

    table = _table(part)
    with getattr(pa.ipc, f"new_{kind}")(str(path), table.schema) as writer:
        writer.write_table(table, max_chunksize=5)


def _hf(folder, parts):
    import datasets

    whole = datasets.concatenate_datasets([datasets.Dataset(_table(part)) for part in parts])
    whole.save_to_disk(str(folder), num_shards=len(parts))


def _live(folder):
    import datasets

    return datasets.load_from_disk(str(folder))


def _parquet(path, part):
    import pyarrow.parquet

    pyarrow.parquet.write_table(_table(part), path)


def _lance(folder, parts):
    import lance

    for number, part in enumerate(parts):
        lance.write_dataset(_table(part), str(folder), mode="append" if number else "create")


def _array_record(path, part):
    write_array_record(path, [tokens.tobytes() for tokens in part["input_ids"]], "group_size:4")


def _megatron(path, part):
    write_megatron(path, part["input_ids"], part["input_ids"].dtype.type)


def _jsonl(path, part, compress=bytes):
    lines = (json.dumps(row, default=np.ndarray.tolist) + "\n" for row in _rows(part))
    path.write_bytes(compress("".join(lines).encode()))


def _delimited(path, part, dialect):
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, [n for n in part if n != "input_ids"], extrasaction="ignore", dialect=dialect)
        writer.writeheader()
        writer.writerows(_rows(part))


def _lines(path, part):
    path.write_text("".join(f"{text}\n" for text in part["text"]), encoding="utf-8")


def write_tar(path, members, mode="w", **options):
    """Writes pairs of a name and bytes as webdataset's writer does, with a pax header before each."""
    with tarfile.open(path, mode, **options) as tar:
        for name, data in members:
            member = tarfile.TarInfo(name)
            member.size, member.mtime = len(data), 1.5
            tar.addfile(member, io.BytesIO(data))
    return path


def npy_of(array, **options):
    np.save(file := io.BytesIO(), array, **options)
    return file.getvalue()


def write_energon_offsets(shard):
    with tarfile.open(shard) as tar:
        starts = {member.name.partition(".")[0]: member.offset for member in reversed(tar.getmembers())}
        np.array([*sorted(starts.values()), tar.offset], np.uint64).tofile(f"{shard}.idx")


def write_wids_index(folder, counts):
    shards = [{"url": name, "nsamples": n, "filesize": (folder / name).stat().st_size} for name, n in counts.items()]
    (folder / "shardindex.json").write_text(json.dumps({"wids_version": 1, "shardlist": shards}))


def _tar(path, part, mode="w"):
    encoders = {"id": ("id", b"%d".__mod__), "input_ids": ("input_ids.npy", npy_of), "text": ("text", str.encode)}
    members = [
        (f"{row['id']:04}.{field}", encode(row[name]))
        for row in _rows(part)
        for name, (field, encode) in encoders.items()
    ]
    write_tar(path, members, mode)


def _energon(path, part):
    _tar(path, part)
    write_energon_offsets(path)


def _wids(folder, parts):
    _each(".tar", _tar)(folder, parts)
    write_wids_index(folder, {f"part-{number}.tar": len(part["id"]) for number, part in enumerate(parts)})


def png_of(row_id):
    """One pixel, whose colour is the id."""
    from PIL import Image

    Image.frombytes("RGB", (1, 1), row_id.to_bytes(3)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def _captioned_images(folder, parts):
    for row in (row for part in parts for row in _rows(part)):
        (folder / f"{row['id']:04}.png").write_bytes(png_of(row["id"]))
        (folder / f"{row['id']:04}.txt").write_text(f"{row['text']}\n", encoding="utf-8")


def _clips_with_metadata(folder, part):
    folder.mkdir()
    for row_id in part["id"]:
        (folder / f"{row_id}.wav").write_bytes(b"%d" % row_id)
    _jsonl(folder / "metadata.jsonl", {"file_name": [f"{row_id}.wav" for row_id in part["id"]], **part})


class Format(NamedTuple):
    write: Callable
    columns: tuple = ("id", "input_ids", "text")
    options: tuple = ()  # for fl.open
    load: Callable | None = None  # from the folder to what fl.open takes, if that is not the folder
    has_one_schema: bool = True  # which its files state, and must agree on
    has_file_per_row: bool = False


_with = functools.partial
_TOKENS = ("input_ids",)
_folder = _with(Format, has_one_schema=False, has_file_per_row=True)
_shards = _with(Format, columns=("__key__", "id", "input_ids.npy", "text"), has_one_schema=False)

FORMATS = {
    "mds": Format(_mds, has_one_schema=False),
    "mds_zstd": Format(_with(_mds, compression="zstd"), has_one_schema=False),
    "arrow_stream": Format(_each(".arrow", _with(_arrow, kind="stream"))),
    "arrow_file": Format(_each(".arrow", _with(_arrow, kind="file"))),
    "hf": Format(_hf),
    "hf_live": Format(_hf, load=_live),
    "parquet": Format(_each(".parquet", _parquet)),
    "lance": Format(_lance),
    "array_record": Format(
        _each(".array_record", _array_record), ("record",), (("dtypes", {"record": "uint16"}),), has_one_schema=False
    ),
    "megatron": Format(_each("", _megatron), _TOKENS),
    "npy": Format(_each(".npy", lambda path, part: np.save(path, part["input_ids"])), _TOKENS),
    "bare_tokens": Format(
        _each(".bin", lambda path, part: write_bare(path, part["input_ids"])),
        _TOKENS,
        (("dtype", "uint16"), ("seq_len", 8)),
        has_one_schema=False,
    ),
    "tar": _shards(_each(".tar", _tar)),
    "tar_gz": _shards(_each(".tar.gz", _with(_tar, mode="w:gz"))),
    "tar_energon": _shards(_each(".tar", _energon)),
    "tar_wids": _shards(_wids),
    "images": _folder(_captioned_images, ("image", "text")),
    "clips": _folder(_each("", _clips_with_metadata), ("audio", "id", "input_ids", "text")),
    "jsonl": Format(_each(".jsonl", _jsonl)),
    "jsonl_gz": Format(_each(".jsonl.gz", _with(_jsonl, compress=gzip.compress))),
    "jsonl_zst": Format(_each(".jsonl.zst", _with(_jsonl, compress=cramjam.zstd.compress))),
    "csv": Format(_each(".csv", _with(_delimited, dialect="excel")), ("id", "text")),
    "tsv": Format(_each(".tsv", _with(_delimited, dialect="excel-tab")), ("id", "text")),
    "lines": Format(_each(".txt", _lines), ("text",), has_one_schema=False),
}
