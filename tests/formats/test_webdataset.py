"""Tar shards. What holds for every format is in test_contract.py."""

import gzip
import io
import json
import pickle
import shutil
import subprocess
import tarfile

import msgspec
import numpy as np
import pytest
from formats.writers import npy_of, write_energon_offsets, write_tar, write_wids_index
from servers import file_server, folder_as_store
from support import FIXTURES, flat, patch_bytes, ranks

import feedline as fl
from feedline.cli import main

MEDIA = FIXTURES / "media"
PHOTO = 60_000  # bytes


def samples(first, count, size=10):
    return flat(
        [(f"{i:04}.bin", bytes([i % 256]) * size), (f"{i:04}.cls", b"%d" % i)] for i in range(first, first + count)
    )


def shards(folder, counts, size=10, suffix=".tar", mode="w"):
    folder.mkdir(parents=True, exist_ok=True)
    firsts = np.cumsum([0, *counts]).tolist()
    return [write_tar(folder / f"s-{n:03}{suffix}", samples(firsts[n], c, size), mode) for n, c in enumerate(counts)]


def labels(ds):
    return flat(batch["cls"].tolist() for batch in fl.Loader(ds, 8))


def keys(ds):
    return [row["__key__"] for row in ds]


def indexed_by(tool, paths, count):
    for path in paths if tool == "energon" else ():
        write_energon_offsets(path)
    if tool == "wids":
        write_wids_index(paths[0].parent, {path.name: count for path in paths})


@pytest.mark.parametrize("name", ["wds-basic", "wds-gz", "wds-wids", "wds-energon", "wds-names"])
def test_the_fixtures_read_as_webdataset_reads_them(name):
    wds = pytest.importorskip("webdataset")
    paths = sorted(str(path) for path in (MEDIA / name).iterdir() if path.name.endswith((".tar", ".gz")))
    theirs = []
    for path in paths:
        with open(path, "rb") as file:
            files = wds.tariterators.tar_file_expander([{"url": path, "stream": file}])
            theirs += map(wds.autodecode.Decoder([]), wds.tariterators.group_by_keys(files))
    ours = [{name: value for name, value in row.items() if value is not None} for row in fl.open(paths, decode=False)]
    theirs = [
        {name: value for name, value in row.items() if name not in ("__url__", "__local_path__")} for row in theirs
    ]
    np.testing.assert_equal(ours, theirs)


def test_long_and_odd_names():
    for name, expected in json.loads((MEDIA / "wds-names.expected.json").read_text()).items():
        rows = list(fl.open(MEDIA / "wds-names" / name, decode=False))
        assert keys(rows) == [sample["key"] for sample in expected]
        for row, sample in zip(rows, expected, strict=True):
            assert {name for name, value in row.items() if value is not None} == {"__key__", *sample["sizes"]}
            assert all(len(row[f]) == size for f, size in sample["sizes"].items() if isinstance(row[f], bytes))


def test_images_are_decoded_unless_asked_not_to():
    row, stored = (fl.open(MEDIA / "wds-basic", decode=decode)[1] for decode in (True, False))
    assert (row["jpg"].size, row["cls"], row["json"], row["txt"]) == (
        (40, 24),
        1,
        {"width": 40, "height": 24},
        "caption 1",
    )
    with tarfile.open(MEDIA / "wds-basic/shard-000000.tar") as tar:
        assert stored == {**row, "jpg": tar.extractfile("000001.jpg").read()}


@pytest.mark.parametrize(
    ("path", "rows"),
    [
        ("wds-basic/shard-000001.tar", 4),
        ("wds-basic/shard-{000001..000002}.tar", 6),
        ("wds-gz/*.tar.gz", 6),
        ("wds-wids/shardindex.json", 10),
        ("wds-wids/*", 10),
        ("wds-energon/*", 10),
    ],
)
def test_ways_to_name_shards(path, rows):
    assert len(set(keys(fl.open(MEDIA / path)))) == rows


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_which_members_are_samples(tmp_path, format):
    deep = "/".join(["folder.v1" * 5] * 3)
    names = ["__meta__/a.txt", "README", ".hidden.txt", "d/a.txt", "d/._a.TXT", "d/a.0.TXT", f"{deep}/é.txt"]
    with tarfile.open(tmp_path / "a.tar", "w", format=format) as tar:
        for kind in (tarfile.DIRTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE):
            (member := tarfile.TarInfo("other.txt")).type = kind
            tar.addfile(member)
        for name in names:
            (member := tarfile.TarInfo(name)).size = len(name.encode())
            tar.addfile(member, io.BytesIO(name.encode()))
    assert list(fl.open(tmp_path / "a.tar")) == [
        {"__key__": "d/a", "0.txt": "d/a.0.TXT", "txt": "d/a.txt"},
        {"__key__": f"{deep}/é", "0.txt": None, "txt": names[-1]},
    ]


def test_a_member_of_over_8_gb(tmp_path):
    for format in (tarfile.GNU_FORMAT, tarfile.PAX_FORMAT):
        (huge := tarfile.TarInfo("a.bin")).size = 9 << 30
        with open(tmp_path / "a.tar", "wb") as file:
            file.seek(file.write(huge.tobuf(format)) + huge.size)
            file.write(write_tar(tmp_path / "rest", [("a.cls", b"7")]).read_bytes())
        assert list(fl.open(tmp_path / "a.tar", columns=["cls"])) == [{"cls": 7}]


def test_fields_are_decoded_by_their_extension(tmp_path):
    np.savez(arrays := io.BytesIO(), x=np.arange(2))
    fields = {
        "en.txt": ("é".encode(), "é"),
        "index": (b"-3\n", -3),
        "json.gz": (gzip.compress(b'{"a": [1]}'), {"a": [1]}),
        "mp": (msgspec.msgpack.encode([1, "a"]), [1, "a"]),
        "npy": (npy_of(np.eye(2, dtype=np.float32)), np.eye(2)),
        "npz": (arrays.getvalue(), {"x": np.arange(2)}),
        "flac": (b"fLaC", b"fLaC"),
        "xyz": (b"", b""),
    }
    members = [(f"{key}.{name}", stored) for key in "ab" for name, (stored, _) in fields.items()]
    ds = fl.open(write_tar(tmp_path / "a.tar", members))
    np.testing.assert_equal(ds[1], {"__key__": "b", **{name: value for name, (_, value) in fields.items()}})
    batch = ds.take([0, 1])
    assert (batch["npy"].shape, batch["npy"].dtype, batch["index"].dtype) == ((2, 2, 2), np.float32, np.int64)


def test_pickles_need_allow_pickle(tmp_path):
    members = [("a.pyd", pickle.dumps({1})), ("a.npy", npy_of(np.array([{2}]))), ("a.cls", b"1")]
    path = write_tar(tmp_path / "a.tar", members)
    with pytest.raises(fl.ConfigError, match="'pyd' .* allow_pickle=True"):
        fl.open(path)
    with pytest.raises(fl.DataError, match="'npy' in row 0 of .*a.tar.*allow_pickle"):
        fl.open(path, columns=["npy"])[0]
    assert fl.open(path, columns=["cls"])[0] == {"cls": 1}
    row = fl.open(path, allow_pickle=True)[0]
    assert (row["pyd"], row["npy"][0]) == ({1}, {2})
    late = write_tar(tmp_path / "b.tar", [*samples(0, 30), ("z.pkl", pickle.dumps(1))])
    with pytest.raises(fl.ConfigError, match="'pkl'"):
        len(fl.open(late))


def test_a_field_that_does_not_decode_can_be_masked(tmp_path):
    ds = fl.open(write_tar(tmp_path / "a.tar", [("a.cls", b"1"), ("b.cls", b"cat"), ("c.cls", b"3")]))
    with pytest.raises(fl.DataError, match="'cls' in row 1 of .*a.tar"):
        labels(ds)
    (batch,) = fl.Loader(ds, 3, on_error="mask")
    assert batch["cls"][batch["_valid"]].tolist() == [1, 3]


@pytest.mark.parametrize("tool", [None, "energon", "wids"])
def test_a_shard_that_is_cut_anywhere_is_an_error(tmp_path, tool):
    paths = shards(tmp_path, [20] * 5)
    indexed_by(tool, paths, 20)
    whole, sample = paths[1].read_bytes(), 8 * 512
    for size in (0, 100, 512, 1536, 1540, 2048, 18 * sample, 20 * sample, 20 * sample + 512):
        paths[1].write_bytes(whole[:size])
        with pytest.raises(fl.DataError, match="s-001.tar: (the file is truncated|it is not a tar)"):
            len(fl.open(tmp_path))


def test_other_damage(tmp_path):
    (path,) = shards(tmp_path, [20])
    whole, sample = path.read_bytes(), 8 * 512
    for contents, message in [
        (whole[: 2 * sample].ljust(len(whole), b"\0"), "only zeros from byte 8,192 on"),
        (whole[:sample] + bytes(4 * sample) + whole[5 * sample :], "header at byte 4,096 is damaged"),
        (whole[: sample + 1024] + b"x" + whole[sample + 1025 :], "header at byte 5,120 is damaged"),
        (gzip.compress(whole[: 18 * sample]), "truncated"),
        (gzip.compress(whole)[:-4], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (write_tar(path, [("a.txt", b""), ("a.TXT", b"")]).read_bytes(), "'a' has the field 'txt' twice"),
        (write_tar(path, [("README", b"")]).read_bytes(), "holds no samples"),
    ]:
        path.write_bytes(contents)
        with pytest.raises(fl.DataError, match=message):
            len(fl.open(path))


@pytest.mark.parametrize(
    ("suffix", "mode"), [(".tgz", "w:gz"), (".tar.bz2", "w:bz2"), (".tar.xz", "w:xz"), (".tar", "w:gz")]
)
def test_compressed_shards(tmp_path, suffix, mode):
    shards(tmp_path, [3, 0, 40], size=40_000, suffix=suffix, mode=mode)
    ds = fl.open(tmp_path)
    assert labels(ds) == list(range(43)) and ds[42]["bin"] == bytes([42]) * 40_000


def test_tars_as_other_tools_leave_them(tmp_path):
    first, second = shards(tmp_path / "parts", [2, 3])
    (tmp_path / "joined.tar").write_bytes(first.read_bytes() + second.read_bytes())
    assert labels(fl.open(tmp_path / "joined.tar")) == list(range(5))
    for name, data in samples(0, 4):
        (tmp_path / name).write_bytes(data)
    names = [name for name, _ in samples(0, 4)]
    subprocess.run(["tar", "-b", "256", "-cf", "padded.tar", *names], cwd=tmp_path, check=True)
    assert labels(fl.open(tmp_path / "padded.tar")) == list(range(4))
    unsorted = write_tar(tmp_path / "unsorted.tar", samples(0, 4)[::2] + samples(0, 4)[1::2])
    with pytest.raises(fl.DataError, match=r"unsorted\.tar.*lie apart.*--sort=name"):
        len(fl.open(unsorted))


def test_what_lies_beside_shards(tmp_path):
    shards(tmp_path / "a", [2, 2])
    for name in ("s-000.parquet", "s-000_stats.json", "sizes.json", "s-001.idx", "s-000.tar.idx", "s-001.tar.index"):
        (tmp_path / "a" / name).write_text("v1.2 2\n" + "x" * 20_001)
    assert labels(fl.open(tmp_path / "a")) == [0, 1, 2, 3]
    (tmp_path / "b").mkdir()
    write_tar(tmp_path / "b/corpus.tar.gz", [("rows.jsonl", b"")], "w:gz")
    (tmp_path / "b/rows.jsonl").write_text('{"a": 1}\n' * 100)
    assert len(fl.open(tmp_path / "b")) == 100


@pytest.mark.parametrize("tool", [None, "energon"])
def test_a_large_shard_is_cut_into_the_same_blocks_with_or_without_an_index(tmp_path, tune, tool, kernels):
    tune(file_block=50_000)
    indexed_by(tool, shards(tmp_path, [30, 30]), 30)
    ds = fl.open(tmp_path)
    assert ds._stage.layout.sizes.tolist() == [10] * 6
    assert sorted(labels(ds.shuffle(0, window=4))) == list(range(60))


def test_more_shards_than_can_be_open(tmp_path, budgets):
    budgets(files=4)
    shards(tmp_path, [3] * 12)
    assert fl.open(tmp_path).take(range(35, -1, -1))["cls"].tolist() == list(range(35, -1, -1))


def test_a_shard_that_changes_is_an_error(tmp_path):
    (path,) = shards(tmp_path, [4])
    ds = fl.open(path)
    assert labels(ds) == [0, 1, 2, 3]
    write_tar(path, samples(10, 40))
    with pytest.raises(fl.DataError, match="has changed"):
        labels(ds)
    assert labels(fl.open(path)) == list(range(10, 50))


# Other tools' indexes


def test_energons_splits_and_exclusions(tmp_path):
    folder = shutil.copytree(MEDIA / "wds-energon", tmp_path / "data")
    assert keys(fl.open(folder, split="val")) == ["000008", "000009"]
    assert len(fl.open(folder, split="train")) == 8
    for split in (None, "test"):
        with pytest.raises(fl.FeedlineError, match="'train', 'val'"):
            fl.open(folder, split=split)
    (folder / "shards").mkdir()
    for path in list(folder.glob("shard-*")):
        path.rename(folder / "shards" / path.name)
    (folder / ".nv-meta/split.yaml").write_text(
        "split_parts: {train: ['shards/shard-{000000..000001}.tar'], val: [shards/shard-000002.tar], test: []}\n"
        "exclude: [shards/shard-000000.tar, 'shards/shard-000001.tar/00000{4..5}']"
    )
    for path in (folder, folder / "shards"):
        assert keys(fl.open(path, split="train")) == ["000006", "000007"]
    (folder / "shards/shard-000001.tar").unlink()
    with pytest.raises(fl.DataError, match="lists 'shard-000001.tar', which the folder lacks"):
        fl.open(folder, split="train")


def test_an_index_that_does_not_fit_never_gives_wrong_rows(tmp_path):
    for tool in ("energon", "wids"):
        paths = shards(tmp_path / tool, [4, 4])
        indexed_by(tool, paths, 4)
        write_tar(paths[1], samples(4, 9))
        assert labels(fl.open(tmp_path / tool)) == list(range(13))
    write_wids_index(tmp_path / "wids", {"s-000.tar": 0, "s-001.tar": 1})  # as wids counts long names
    with pytest.raises(fl.DataError, match="s-001.tar: it has 9 samples, and its wids index says 1.*use_index=False"):
        labels(fl.open(tmp_path / "wids"))
    patch_bytes(tmp_path / "energon/s-000.tar.idx", 8, (2048).to_bytes(8, "little"))
    with pytest.raises(fl.DataError, match="s-000.tar: its .idx gives .*use_index=False"):
        labels(fl.open(tmp_path / "energon"))
    assert all(labels(fl.open(tmp_path / tool, use_index=False)) == list(range(13)) for tool in ("energon", "wids"))
    paths[0].unlink()
    with pytest.raises(fl.DataError, match="lists 's-000.tar', which the folder lacks"):
        fl.open(tmp_path / "wids")


@pytest.mark.parametrize("tool", [None, "energon", "wids"])
def test_a_field_of_later_samples_is_never_dropped(tmp_path, tool):
    path = write_tar(tmp_path / "a.tar", [*samples(0, 30), ("0029.txt", b"late")])
    indexed_by(tool, [path], 30)
    if tool:
        with pytest.raises(fl.DataError, match="'txt', which the first ones lack"):
            fl.open(path)[29]
    else:
        assert fl.open(path)[29]["txt"] == "late"
    assert fl.open(path, columns=["txt"]).take([0, 29]) == {"txt": [None, "late"]}


# In a store


def served(server):
    """The bytes of shards that have been asked for since the last call."""
    requests, server.requests[:] = list(server.requests), []
    total = 0
    for request in (each for each in requests if each.method == "GET" and ".tar" in each.name):
        first, _, last = request.headers.get("range", "").removeprefix("bytes=").partition("-")
        size = next(server.folder.rglob(request.name)).stat().st_size
        total += min(int(last) + 1, size) - int(first) if last else size
    return total


@pytest.mark.parametrize(("tool", "size"), [(None, PHOTO), ("energon", 8000), ("wids", 8000)])
def test_under_a_window_shuffle_a_node_downloads_about_its_share(tmp_path, tool, size):
    paths = shards(tmp_path / "store/bucket/data", [8] * 32, size)
    indexed_by(tool, paths, 8)
    total = sum(path.stat().st_size for path in paths)
    with folder_as_store(tmp_path / "store") as server:
        ds = fl.open("s3://bucket/data", storage_options={"endpoint": server.url, "region": "us-east-1"}).shuffle(
            0, window=16
        )
        rows = flat(batch["cls"].tolist() for batch in ranks(ds, 4, 4)[1].stream(epochs=1))
        assert len(rows) == 64 and total / 4 <= served(server) < total * 0.6


@pytest.mark.parametrize(("suffix", "mode"), [(".tar", "w"), (".tar.gz", "w:gz")])
def test_shards_that_must_be_downloaded_to_be_indexed_are_downloaded_once(tmp_path, suffix, mode):
    (folder := tmp_path / "store/bucket/data").mkdir(parents=True)
    noise = np.random.default_rng(0).bytes
    for n in range(2):
        write_tar(folder / f"{n}{suffix}", [(f"{i}.bin", noise(10_000)) for i in range(300)], mode)
    total = sum(path.stat().st_size for path in folder.iterdir())
    with folder_as_store(tmp_path / "store") as server:

        def node(name):
            return fl.open(
                "s3://bucket/data",
                storage_options={"endpoint": server.url, "region": "us-east-1"},
                cache=tmp_path / name,
                scans=tmp_path / "scans",
            )

        assert len(list(node("first"))) == 600 and total <= served(server) < 1.3 * total
        assert len(node("second")) == 600 and served(server) == 0


def test_a_server_that_can_neither_list_nor_serve_ranges(tmp_path):
    shards(tmp_path, [20, 20], PHOTO)
    with file_server(tmp_path) as server:
        assert labels(fl.open(server.url + "/s-{000..001}.tar")) == list(range(40))
        assert len([each for each in server.requests if each.method == "GET" and each.name.endswith(".tar")]) <= 6


def test_opening_and_online_packing_index_nothing(tmp_path):
    members = [(f"{i}.npy", npy_of(np.full(5, i + 1))) for i in range(60)]
    for n in range(3):
        write_tar(tmp_path / f"{n}.tar", members[20 * n :][:20])
    ds = fl.open(tmp_path, columns=["npy"])
    packs = ds.pack(20, column="npy", online=True, rows=15, lanes=1)
    assert sorted(flat(row["input_ids"].tolist() for row in packs)) == np.repeat(np.arange(1, 61), 5).tolist()
    assert not ds._stage.is_counted


def test_verify_names_each_damaged_shard(tmp_path, capsys):
    paths = shards(tmp_path, [20] * 5)
    for path in paths[1::2]:
        path.write_bytes(path.read_bytes()[: 18 * 4096])
    assert main(["verify", str(tmp_path), "--json"]) == 1
    assert [fault["file"] for fault in json.loads(capsys.readouterr().out)["faults"]] == list(map(str, paths[1::2]))


@pytest.mark.parametrize(("name", "image"), [("wds-gz", "jpg"), ("image-caption-files", "image")])
def test_converting_keeps_every_column_and_the_images_bytes(tmp_path, name, image):
    assert main(["convert", str(MEDIA / name), "--out", str(tmp_path / "mds")]) == 0
    assert list(fl.open(tmp_path / "mds", decode=False)) == list(fl.open(MEDIA / name, decode=False))
    assert fl.open(tmp_path / "mds")[0][image].format == "JPEG"


def test_plain_and_compressed_shards_in_a_store_are_read_together_with_no_cache(tmp_path):
    (folder := tmp_path / "bucket/data").mkdir(parents=True)
    write_tar(folder / "0.tar", samples(0, 3))
    write_tar(folder / "1.tar.gz", samples(3, 3), "w:gz")
    with folder_as_store(tmp_path) as server:
        ds = fl.open("s3://bucket/data", storage_options={"endpoint": server.url, "region": "us-east-1"}, cache=False)
        assert labels(ds) == list(range(6))


def test_the_signature_in_a_wids_index_is_no_part_of_a_shards_name(tmp_path):
    paths = shards(tmp_path, [2, 2])
    entries = [{"url": f"https://example.invalid/{path.name}?signature=a/SECRET", "nsamples": 2} for path in paths]
    (tmp_path / "shardindex.json").write_text(json.dumps({"shardlist": entries}))
    assert labels(fl.open(tmp_path)) == labels(fl.open(tmp_path / "shardindex.json")) == [0, 1, 2, 3]
    paths[1].unlink()
    for path in (tmp_path, tmp_path / "shardindex.json"):
        with pytest.raises(fl.DataError, match="s-001.tar") as caught:
            fl.open(path)
        assert "SECRET" not in str(caught.value)
