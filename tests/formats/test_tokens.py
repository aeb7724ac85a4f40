"""Token files read as their writers meant them."""

import pickle
import struct
from collections import Counter

import numpy as np
import pytest
from formats.token_writers import (
    megatron,
    sparse_file,
    write_bare,
    write_llmc,
    write_megatron,
    write_offsets,
    write_olmo,
)
from support import run_python

import feedline as fl
from feedline.formats.spans import cut_files
from feedline.formats.tokens import rows as documents_module
from feedline.storage.listing import StoredFile

EOS = 7


def documents(count, seed=0, longest=40):
    """Each ends with its only EOS."""
    rng = np.random.default_rng(seed)
    return [[*rng.integers(10, 60_000, rng.integers(longest)).tolist(), EOS] for _ in range(count)]


def joined(rows):
    return [token for row in rows for token in row]


def rows_of(ds, column="input_ids"):
    return [row.tolist() for row in ds.ragged().take(range(len(ds)))[column]]


@pytest.fixture
def small_blocks(tune):
    tune(file_block=1000)


@pytest.fixture
def scans(monkeypatch):
    """The names of the files that are scanned for EOS."""
    names, scanned = [], documents_module.scan_for_eos
    monkeypatch.setattr(
        documents_module, "scan_for_eos", lambda file, *rest: names.append(file.name) or scanned(file, *rest)
    )
    return names


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16, np.uint16, np.int32, np.int64, np.float32, np.float64])
def test_megatron_rows_are_those_of_its_own_reader(tmp_path, kernels, dtype):
    prefix = write_megatron(tmp_path / "web", [[], [1, 2, 3], [], [4], list(range(100)), []], dtype)
    ds, theirs = fl.open(prefix), megatron().IndexedDataset(str(prefix))
    assert len(ds) == len(theirs) == 6
    for row in range(6):
        assert (ds[row]["input_ids"].dtype, ds[row]["input_ids"].tolist()) == (theirs[row].dtype, theirs[row].tolist())


@pytest.mark.parametrize("name", ["web.v1", "web.v1.bin", "web.v1.idx", "", "*", "*.bin", "*.idx"])
def test_megatron_goes_by_either_file_or_their_prefix(tmp_path, name):
    write_megatron(tmp_path / "web.v1", documents(9))
    assert rows_of(fl.open(tmp_path / name)) == documents(9)


def test_megatrons_saved_shuffles_are_not_tokens(tmp_path):
    write_megatron(tmp_path / "web", documents(9))
    np.save(tmp_path / "web_indexmap_100ns_2048sl_1234s_doc_idx.npy", np.arange(9))
    np.save(tmp_path / "0a1b-GPTDataset-train-shuffle_index.npy", np.arange(9))
    assert rows_of(fl.open(tmp_path)) == documents(9)


def test_multimodal_megatron_has_a_mode_column(tmp_path):
    prefix = write_megatron(tmp_path / "web", documents(4), modes=[0, 1, 1, 2])
    ds = fl.open(prefix)
    assert ds.columns == ["input_ids", "mode"]
    assert ds.ragged().take([3, 0, 1])["mode"].tolist() == [2, 0, 1]
    assert rows_of(ds) == documents(4)
    assert fl.open(prefix, columns=["mode"]).take([1])["mode"].dtype == np.int8


@pytest.mark.parametrize(
    ("write", "name", "dtype", "options"),
    [
        (lambda path, tokens, dtype: np.save(path, np.array(tokens, dtype)), "a.npy", np.int32, {}),
        (write_bare, "olmo.npy", np.uint32, {"dtype": "uint32"}),
        (write_bare, "train.bin", np.uint16, {"dtype": np.uint16}),
        (write_llmc, "fineweb.bin", np.uint16, {}),
        (write_llmc, "fineweb.bin", np.uint32, {"dtype": "uint32"}),
    ],
)
def test_a_run_of_tokens_by_window_and_by_eos(tmp_path, kernels, write, name, dtype, options):
    tokens = joined(documents(30))
    write(tmp_path / name, tokens, dtype)
    batch = fl.open(tmp_path / name, seq_len=16, tail="drop", **options).take([3, 0])["input_ids"]
    assert (batch.dtype, batch.tolist()) == (dtype, [tokens[48:64], tokens[:16]])
    assert rows_of(fl.open(tmp_path / name, eos_id=EOS, **options)) == documents(30)


def test_two_dimensions_are_rows(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(12).reshape(3, 4))
    assert fl.open(tmp_path).take([2, 0])["input_ids"].tolist() == [[8, 9, 10, 11], [0, 1, 2, 3]]
    assert rows_of(fl.open(tmp_path, seq_len=6)) == np.arange(12).reshape(2, 6).tolist()
    np.save(tmp_path / "b.npy", np.arange(2).reshape(1, 2))
    assert fl.open(tmp_path).pad().take([3, 0])["input_ids"].tolist() == [[0, 1, 0, 0], [0, 1, 2, 3]]


def test_windows_run_across_megatrons_sequences(tmp_path):
    prefix = write_megatron(tmp_path / "web", [[1, 2, 3], [4], [5, 6]])
    assert rows_of(fl.open(prefix, seq_len=2)) == [[1, 2], [3, 4], [5, 6]]


def test_windows_of_any_length_and_stride(tmp_path):
    rng = np.random.default_rng(0)
    for case in range(40):
        seq_len = int(rng.integers(1, 9))
        stride, runs = int(rng.integers(1, seq_len + 1)), [list(range(n)) for n in rng.integers(seq_len, 30, 2)]
        paths = [write_bare(tmp_path / f"{case}-{number}.bin", run) for number, run in enumerate(runs)]
        whole, kept = [], []
        for run in runs:
            rows = [run[start : start + seq_len] for start in range(0, len(run) - seq_len + 1, stride)]
            whole += rows
            kept += rows + [run[len(rows) * stride :]] * (rows[-1][-1] != run[-1])
        options = {"dtype": "uint16", "seq_len": seq_len, "stride": stride}
        assert rows_of(fl.open(paths, tail="drop", **options)) == whole
        assert rows_of(fl.open(paths, tail="keep", **options)) == kept


def test_a_stride_of_one_less_makes_every_token_a_target_once(tmp_path):
    batch = fl.open(write_bare(tmp_path / "a.bin", range(41)), dtype="uint16", seq_len=9, stride=8).take(range(5))
    assert batch["input_ids"][:, 1:].ravel().tolist() == list(range(1, 41))


def test_a_dropped_tail_is_reported_to_the_caller(tmp_path):
    with pytest.warns(UserWarning, match="3 of 19 tokens, at the end of .*a.bin, .* tail='keep'") as caught:
        assert len(fl.open(write_bare(tmp_path / "a.bin", range(19)), dtype="uint16", seq_len=8)) == 2
    assert caught[0].filename == __file__


def test_files_that_give_no_rows_are_named(tmp_path):
    for name, size in {"empty.npy": 0, "full.npy": 16, "short.npy": 7}.items():
        write_bare(tmp_path / name, range(size))
    with pytest.warns(UserWarning, match="give no rows: .*empty.npy', .*short.npy'"):
        assert len(fl.open(tmp_path, dtype="uint16", seq_len=8, tail="drop")) == 2
    with pytest.raises(fl.ConfigError, match="no rows.*shorter than a row.*full.npy"):
        len(fl.open(tmp_path, dtype="uint16", seq_len=17))


def test_a_scan_loses_no_token(tmp_path, tune):
    tune(token_scan_chunk=64)
    rows = [[EOS], [EOS], *documents(50), [11, 12]]
    write_bare(tmp_path / "a.npy", joined(rows))
    write_bare(tmp_path / "b.npy", [13])
    assert rows_of(fl.open(tmp_path, dtype="uint16", eos_id=EOS)) == [*rows, [13]]


def test_a_file_is_scanned_once(tmp_path, scans):
    def opened(**options):
        return fl.open(tmp_path / "*.npy", dtype="uint16", **{"eos_id": EOS, "cache": tmp_path / "cache", **options})

    write_bare(tmp_path / "a.npy", joined(documents(20)))
    assert rows_of(opened()) == rows_of(opened()) == documents(20)
    write_bare(tmp_path / "b.npy", joined(documents(5, 1)))
    ds = opened()
    assert len(ds) == 25 and scans == ["a.npy", "b.npy"]
    without_cache = opened(cache=False)
    assert len(without_cache) == 25
    uncached = pickle.dumps(without_cache)
    scans.clear()
    assert rows_of(pickle.loads(uncached)) == rows_of(pickle.loads(pickle.dumps(ds))) == documents(20) + documents(5, 1)
    assert not scans
    for entry in (tmp_path / "cache").glob("scans/*/*"):  # as eviction would
        entry.unlink()
    assert rows_of(ds) == documents(20) + documents(5, 1)


def test_a_warm_cache_serves_nothing_stale(tmp_path):
    path, tokens = write_bare(tmp_path / "a.bin", [1, 2, 7, 3, 2, 7, 4, 5] * 6), [1, 2, 7, 3, 2, 7, 4, 5] * 6

    def opened(**options):
        return fl.open(path, **{"dtype": "uint16", "cache": tmp_path / "cache", "fetch": "blocks", **options})

    def starting_with_one(ds):
        return rows_of(ds.filter(lambda batch: batch["input_ids"][:, 0] == 1, cache_key="ones"))

    assert starting_with_one(opened(seq_len=8)) == [tokens[:8]] * 6
    assert starting_with_one(opened(seq_len=4)) == [tokens[:4]] * 6
    assert rows_of(opened(eos_id=7))[0] == [1, 2, 7]
    assert rows_of(opened(eos_id=2))[0] == [1, 2]
    write_bare(path, [9, 7, 8, 7])
    assert rows_of(opened(eos_id=7)) == [[9, 7], [8, 7]]


@pytest.mark.parametrize("other", [{"seq_len": 13}, {"stride": 11}, {"dtype": "int16"}])
def test_a_state_is_refused_for_other_windows_even_if_they_are_as_many(tmp_path, other):
    options = {"dtype": "uint16", "seq_len": 12, "tail": "drop"}
    ds, changed = (fl.open(write_bare(tmp_path / "a.bin", range(28)), **options | more) for more in ({}, other))
    assert len(ds) == len(changed)
    with pytest.raises(fl.StateError, match="columns"):
        fl.Loader(changed, 1).load_state_dict(fl.Loader(ds, 1).state_dict())


def test_explicit_boundaries_win_over_scanning(tmp_path, scans):
    unmarked = [[1, EOS, 2], [3, 4], [5, EOS]]
    write_olmo(tmp_path / "a.npy", unmarked)
    assert rows_of(fl.open(tmp_path, dtype="uint16")) == unmarked
    write_bare(tmp_path / "b.npy", joined(documents(3)))
    assert rows_of(fl.open(tmp_path, dtype="uint16", eos_id=EOS)) == unmarked + documents(3)
    assert rows_of(fl.open(write_megatron(tmp_path / "c", unmarked), eos_id=EOS)) == unmarked
    assert scans == ["b.npy"]


def test_packing_by_offsets_keeps_every_token(tmp_path):
    rows = [row[:-1] if number % 3 and len(row) > 1 else row for number, row in enumerate(documents(60))]
    ds = fl.open(write_olmo(tmp_path / "a.npy", rows), dtype="uint16", eos_id=EOS)
    packs = ds.pack(64)
    tokens = packs.take(range(len(packs)))["input_ids"]
    assert Counter(tokens[tokens > 0].tolist()) == Counter(joined(rows))


def test_tokens_outside_the_offsets_are_reported(tmp_path):
    path = write_bare(tmp_path / "a.npy", range(10))
    write_offsets(path, "0,2\n\n5,9,x\n")
    with pytest.warns(UserWarning, match="4 of 10 tokens, in .*a.npy, are in no document"):
        assert rows_of(fl.open(path, dtype="uint16")) == [[0, 1], [5, 6, 7, 8]]


def test_lengths_come_without_reading_tokens(tmp_path):
    rows, picked = documents(20), np.array([19, 0, 4, 4])
    paths = write_megatron(tmp_path / "a", rows), write_olmo(tmp_path / "b.npy", rows)
    sources = [fl.open(path, dtype="uint16")._stage.source for path in paths]
    for name in ("a.bin", "b.npy"):
        (tmp_path / name).unlink()
    for source in sources:
        assert source.lengths(picked, "input_ids").tolist() == [len(rows[row]) for row in picked]


def write_sft(folder, parts=2):
    """With the names that OLMo's tools give. A token is masked in if it is odd."""
    for part in range(parts):
        write_olmo(folder / f"token_ids_part_{part:04}.npy", documents(40, part), np.uint32)
        write_bare(folder / f"labels_mask_part_{part:04}.npy", np.array(joined(documents(40, part))) % 2, bool)


def assert_masks_match(ds):
    batch = ds.shuffle(0).ragged().take(range(len(ds)))
    assert batch["label_mask"][0].dtype == bool
    assert np.array_equal(np.concatenate(batch["label_mask"]), np.concatenate(batch["input_ids"]) % 2)


@pytest.mark.parametrize("options", [{}, {"seq_len": 16, "tail": "drop"}])
def test_masks_are_a_column(tmp_path, options):
    write_sft(tmp_path)
    assert_masks_match(fl.open(tmp_path, dtype="uint32", **options))
    assert_masks_match(fl.open(tmp_path / "token_ids*.npy", masks=tmp_path / "labels*", dtype="uint32", **options))
    assert fl.open(tmp_path / "token_ids*.npy", dtype="uint32", **options).columns == ["input_ids"]


def test_masks_of_any_name_and_with_a_header(tmp_path):
    np.save(tmp_path / "ids.npy", np.arange(6).reshape(2, 3))
    np.save(tmp_path / "keep.npy", np.array([[0, 255, 0], [1, 0, 2]], np.uint8))
    assert_masks_match(fl.open(tmp_path, masks=[tmp_path / "keep.npy"]))


def test_block_rule():
    """It shapes the order, so it may never change."""
    files, rows = cut_files(np.array([10, 0, 10, 11, 2]), np.array([2**26, 0, 2**26 + 1, 3 * 2**26, 2**30]))
    assert (files.tolist(), rows.tolist()) == ([0, 2, 2, 3, 3, 3, 4, 4], [10, 5, 5, 3, 4, 4, 1, 1])


def test_a_header_does_not_count_towards_blocks(tmp_path):
    header = struct.pack("<iii", 20240520, 1, 2**25)
    assert fl.open(sparse_file(tmp_path / "a.bin", 1024 + 2**26, {0: header}), seq_len=1024)._stage.layout.blocks == 1


def test_past_4_gib_and_row_2_to_the_32(tmp_path, kernels):
    size, last = 2**33 + 64, np.arange(1, 9, dtype=np.uint16)
    path = sparse_file(tmp_path / "huge.bin", size, {size - 16: last.tobytes()})
    assert fl.open(path, dtype="uint16", seq_len=8)[size // 16 - 1]["input_ids"].tolist() == last.tolist()
    ds = fl.open(path, dtype="uint16", seq_len=1)
    assert (len(ds), ds._stage.layout.blocks) == (2**32 + 32, 129)
    assert ds.take([2**32 + 31, 2**31, 2**32 + 24])["input_ids"].tolist() == [[8], [0], [1]]


def test_a_huge_megatron_index_is_read_only_where_it_is_wanted(tmp_path):
    count, pointer = 2**32 + 5, 2**32 + 2
    entries = {
        0: struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 8, count, 1),
        34 + 4 * (count - 1): struct.pack("<i", 2),
        34 + 12 * count - 8: struct.pack("<q", pointer),
    }
    sparse_file(tmp_path / "huge.idx", 34 + 12 * count + 8, entries)
    sparse_file(tmp_path / "huge.bin", pointer + 4, {pointer: struct.pack("<HH", 5, 6)})
    code = """
        import json, sys, tracemalloc
        import feedline as fl
        tracemalloc.start()
        ds = fl.open(sys.argv[1])
        print(json.dumps([len(ds), ds[len(ds) - 1]["input_ids"].tolist(), tracemalloc.get_traced_memory()[1] < 2**26]))
    """
    assert run_python(code, tmp_path / "huge") == [count, [5, 6], True]


def test_a_warm_start_opens_few_of_2000_files(tmp_path):
    for number in range(2000):
        write_llmc(tmp_path / f"{number:04}.bin", [number] * 16)
    code = """
        import json, os, sys
        import feedline as fl
        opens, stats, stat = [], [], os.stat
        sys.addaudithook(lambda event, args: event == "open" and str(args[0]).endswith(".bin") and opens.append(args))
        os.stat = lambda path, **options: stats.append(path) or stat(path, **options)
        ds = fl.open(sys.argv[1], seq_len=8).shuffle(0, window=8)
        assert len(ds.take(range(8))["input_ids"]) == 8 and fl.Loader(ds, 8).state_dict()
        print(json.dumps([len(opens), len(stats)]))
    """
    (cold_opens, _), (warm_opens, warm_stats) = run_python(code, tmp_path), run_python(code, tmp_path)
    assert 2000 <= cold_opens <= 2 * 2000 + 50
    assert warm_opens <= 50
    assert warm_stats <= 2000 + 200  # one for each .idx that might be there, beside the folder's listing


def test_more_files_than_may_be_open(tmp_path, kernels, budgets):
    budgets(files=4)
    for number in range(12):
        write_olmo(tmp_path / f"{number:02}.npy", documents(3, number))
    assert rows_of(fl.open(tmp_path, dtype="uint16")) == joined(documents(3, number) for number in range(12))


def write_every_kind(folder):
    for name in ("megatron", "sft", "bare"):
        (folder / name).mkdir(parents=True)
    write_megatron(folder / "megatron/web", documents(150), modes=[number % 3 for number in range(150)])
    write_sft(folder / "sft")
    write_bare(folder / "bare/a.bin", joined(documents(150)))
    return folder


@pytest.mark.parametrize("fetch", [None, "ranges"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("megatron/web", {}),
        ("sft", {"dtype": "uint32", "vocab_size": 60_000}),
        ("bare", {"dtype": "uint16", "eos_id": EOS}),
        ("bare/*.bin", {"dtype": "uint16", "seq_len": 33, "stride": 32, "tail": "keep"}),
    ],
)
def test_a_bucket_gives_the_same_batches_and_state(tmp_path, bucket, small_blocks, name, options, fetch):
    url = bucket.upload(write_every_kind(tmp_path / "data"))
    local = fl.open(tmp_path / "data" / name, **options)
    remote = fl.open(f"{url}/{name}", storage_options=bucket.options, fetch=fetch, **options)
    assert remote._stage.layout.blocks > 5
    loaders = [fl.Loader(ds.shuffle(0, window=4).pad(), 32) for ds in (local, remote)]
    np.testing.assert_equal(*map(list, loaders))
    assert loaders[0].state_dict() == loaders[1].state_dict()


def test_only_the_blocks_that_are_read_are_fetched(tmp_path, bucket, small_blocks):
    write_megatron(tmp_path / "web", documents(500))
    ds = fl.open(bucket.upload(tmp_path), storage_options=bucket.options)
    assert not [request for request in bucket.proxy.requests if request.method == "GET" and request.name == "web.bin"]
    bucket.proxy.requests.clear()
    assert [ds[row]["input_ids"].tolist() for row in (250, 251)] == documents(500)[250:252]
    spans = [request.headers["range"].removeprefix("bytes=").split("-") for request in bucket.proxy.requests]
    assert len(spans) == 3  # lengths, pointers and tokens
    assert sum(int(last) - int(first) for first, last in spans) < 2000


def test_masks_in_the_same_bucket(tmp_path, bucket):
    write_sft(tmp_path)
    url, options = bucket.upload(tmp_path), {"dtype": "uint32", "storage_options": bucket.options}
    assert_masks_match(fl.open(f"{url}/token_ids*.npy", masks=f"{url}/labels*.npy", **options))


def test_a_warm_cache_reads_no_bytes_from_the_store(tmp_path, bucket, small_blocks, monkeypatch):
    url = bucket.upload(write_every_kind(tmp_path / "data"))

    def run(name, **options):
        loader = fl.Loader(fl.open(f"{url}/{name}", storage_options=bucket.options, **options).pad(), 32)
        return list(loader), loader.state_dict()

    cold = run("megatron"), run("sft", dtype="uint32")
    monkeypatch.setattr(StoredFile, "read", None)
    bucket.proxy.requests.clear()
    np.testing.assert_equal((run("megatron"), run("sft", dtype="uint32")), cold)
    assert not [request for request in bucket.proxy.requests if request.method == "GET" and "?" not in request.path]
