"""What each of Streaming's arguments does, beside Streaming itself where that can be compared."""

import inspect
import re
import shutil
from collections import Counter
from unittest import mock

import numpy as np
import pytest
from support import FIXTURES, ROOT, even_corpus, flat, run_python, snapshot, streaming, write_mds

import feedline as fl
from feedline import compat
from feedline.compat.streaming import StreamingDataset
from feedline.compat.streams import Stream, bytes_in, rows_in
from feedline.dataset.pipeline import sources_of
from feedline.order.keys import digest
from feedline.storage import stores

PAGE = ROOT / "docs/from-streaming.md"
NOT_NEEDED = {
    "download_retry": 9,
    "validate_hash": "sha1",
    "keep_zip": True,
    "predownload": 1,
    "sampling_granularity": 7,
    "partition_algo": "orig",
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Stream a has the ids 0..199, b 1000..1059, and many 0..399 in 200 shards."""
    root = tmp_path_factory.mktemp("streams")
    even_corpus(root / "a", 10, 20)
    even_corpus(root / "b", 6, 10, first_id=1000)
    even_corpus(root / "many", 200, 2)
    return root


def pair(data, a=None, b=None, kind=Stream):
    return [kind(local=str(data / "a"), **a or {}), kind(local=str(data / "b"), **b or {})]


def epoch(ds):
    return [row["id"] for row in ds]


def beside_streaming(code, data, tmp_path, *arguments):
    """Runs code on a copy of the data, in a process whose names in shared memory are not another test's."""
    preamble = """
        import itertools, json, logging, os, sys
        sys.path.insert(0, sys.argv[2])
        from support import streaming
        logging.disable(logging.WARNING)
        streaming().base.shared.prefix._each_prefix_int = lambda: itertools.count(10 * os.getpid())
    """
    return run_python(preamble + code, shutil.copytree(data, tmp_path / "copy"), ROOT / "tests", *arguments)


def by_stream(ids):
    return [sum(i < 1000 for i in ids), sum(i >= 1000 for i in ids)]


@pytest.mark.parametrize("name", ["StreamingDataset", "Stream"])
def test_every_argument_is_taken_and_documented(name):
    theirs, ours = (inspect.signature(getattr(home, name)).parameters for home in (streaming(), compat))
    assert [(p.name, p.default, p.kind) for p in theirs.values()] == [
        (p.name, p.default, p.kind) for p in ours.values() if p.name not in ("window", "storage_options", "offline")
    ]
    rows = re.findall(r"^\| (`.*?) \| (Honoured|No longer needed|Refused) \|", PAGE.read_text(), re.MULTILINE)
    fates = {argument: fate for cell, fate in rows for argument in re.findall(r"`(\w+)`", cell)}
    assert set(theirs) <= set(fates)
    assert {argument for argument in theirs if fates[argument] == "No longer needed"} <= set(NOT_NEEDED)


def test_arguments_that_are_no_longer_needed_change_nothing(data):
    options = {"local": data / "a", "shuffle": True, "batch_size": 4, "epoch_size": 50}
    assert epoch(StreamingDataset(**options, **NOT_NEEDED)) == epoch(StreamingDataset(**options))


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(
    ("a", "b", "epoch_size"),
    [
        ({}, {}, None),
        ({}, {}, "130"),
        ({"proportion": 3}, {"proportion": 1}, None),
        ({"proportion": 0.25}, {"proportion": 0.75}, "0.4k"),
        ({"repeat": 0.25}, {"repeat": 2.5}, None),
        ({"choose": 33}, {}, None),
        ({"choose": 0}, {"repeat": 2}, None),
    ],
)
def test_weights_give_the_counts_that_streaming_gives(data, a, b, epoch_size, shuffle):
    theirs = pair(data, a, b, streaming().Stream)
    size = streaming().Stream.apply_weights(theirs, np.array([200, 60]), epoch_size and rows_in("", epoch_size), 0)
    ds = StreamingDataset(streams=pair(data, a, b), epoch_size=epoch_size, shuffle=shuffle, batch_size=4)
    assert (len(ds), ds.epoch_size, ds.size) == (size, size, 260)
    for _ in range(2):
        assert by_stream(epoch(ds)) == [stream.choose for stream in theirs]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("mixed", [False, True])
def test_sampling_methods(data, shuffle, mixed):
    streams = pair(data, {"choose": 50}, {"repeat": 1.5})[: 1 + mixed]
    for method in ("balanced", "fixed"):
        ds = StreamingDataset(streams=streams, sampling_method=method, shuffle=shuffle, batch_size=4)
        first, second = epoch(ds), epoch(ds)
        assert (Counter(first) == Counter(second)) == (method == "fixed")
        assert (first == second) == (method == "fixed" and not shuffle)
        assert len({i for i in first if i < 1000}) == 50
        assert not mixed or Counter(Counter(i for i in first if i >= 1000).values()) == {1: 30, 2: 30}


def test_an_unshuffled_subset_comes_from_all_over(data):
    ids = epoch(StreamingDataset(local=data / "a", epoch_size=30, batch_size=4))
    assert ids == sorted(ids) and Counter(i // 20 for i in ids) == dict.fromkeys(range(10), 3)


def test_the_same_rows_as_streamings_reader(data, tmp_path):
    code = """
        streams = [streaming().Stream(local=f"{sys.argv[1]}/{name}") for name in "ab"]
        ds = streaming().StreamingDataset(streams=streams, batch_size=4)
        asked = [*ds, ds[201], ds[-1], *ds[198:203], *ds[[7, 3]]]
        print(json.dumps([len(ds), ds.size, [[row["id"], row["input_ids"].tolist()] for row in asked]]))
    """
    ds = StreamingDataset(streams=pair(data), batch_size=4)
    asked = [*ds, ds[201], ds[-1], *ds[198:203], *ds[[7, 3]]]
    ours = [len(ds), ds.size, [[row["id"], row["input_ids"].tolist()] for row in asked]]
    assert ours == beside_streaming(code, data, tmp_path)
    with pytest.raises(IndexError, match="no sample 260"):
        ds[260]


def test_size_strings():
    util = streaming().base.util
    for text in ("7", "10k", "1.5B", " 2m ", "3t", ".5k", 12, 1e3):
        assert rows_in("size", text) == util.number_abbrev_to_int(text)
    for text in ("123", "123b", "1kb", "1.5GB", "20 mb", "3pb", 77):
        assert bytes_in("size", text) == util.bytes_to_int(text)
    for parse, text in [(rows_in, "1gb"), (rows_in, "1.5"), (rows_in, "-1k"), (bytes_in, "1GiB"), (bytes_in, "10m")]:
        with pytest.raises(fl.ConfigError, match="size must be"):
            parse("size", text)


@pytest.mark.parametrize(
    ("options", "window"),
    [
        ({}, 64),
        ({"num_canonical_nodes": 8}, 64),
        ({"num_canonical_nodes": 128, "shuffle_algo": "py1s"}, 128),
        ({"num_canonical_nodes": 40, "shuffle_algo": "py2s"}, 128),
        ({"num_canonical_nodes": 2, "shuffle_block_size": 150}, 192),
        ({"shuffle_algo": "naive"}, None),
        ({"window": 8, "num_canonical_nodes": 128}, 8),
    ],
)
def test_shuffle_settings_choose_the_window(data, options, window):
    ds = StreamingDataset(local=data / "many", shuffle=True, shuffle_seed=3, batch_size=16, **options)
    loader = fl.Loader(fl.open(data / "many").shuffle(3, window), 16)
    for _ in range(2):
        assert epoch(ds) == flat(batch["id"].tolist() for batch in loader)


@pytest.mark.parametrize("method", ["stratified", "per_stream", "device_per_stream"])
def test_batching_methods(data, monkeypatch, method):
    streams = [Stream(local=data / "many", proportion=3), Stream(local=data / "b", proportion=1)]
    ranks = []
    for rank in range(2):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", "2")
        ranks.append(epoch(StreamingDataset(streams=streams, batching_method=method, shuffle=True, batch_size=8)))
    from_b = (np.array(ranks).reshape(2, -1, 8) >= 1000).sum(axis=2)
    assert abs(from_b.sum() - 112) <= 16
    expected = {"stratified": {4}, "per_stream": {0, 16}, "device_per_stream": {0, 8}}[method]
    assert set((from_b if method == "device_per_stream" else from_b.sum(axis=0)).ravel().tolist()) == expected


METHODS = ["stratified", "per_stream", "device_per_stream"]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("sampling", ["balanced", "fixed"])
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(
    "weights", [[{}, {}], [{"choose": 130}, {"repeat": 2.5}], [{"choose": 0}, {"choose": 45}], [{"choose": 130}]]
)
@pytest.mark.filterwarnings("ignore:With window=")
def test_batching_repeats_no_row_beyond_its_weight(data, monkeypatch, method, sampling, shuffle, weights):
    streams, ranks = pair(data, *weights)[: len(weights)], []
    options = {"batching_method": method, "sampling_method": sampling, "shuffle": shuffle, "batch_size": 7}
    for rank in range(2):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", "2")
        ranks.append(StreamingDataset(streams=streams, **options))
    epochs = [flat(map(epoch, ranks)) for _ in range(4)]
    for ids in epochs:
        assert len(ids) == 2 * len(ranks[0]) > 0.85 * sum(stream.choose for stream in streams)
        assert all(times <= np.ceil(streams[i >= 1000].repeat) for i, times in Counter(ids).items())
    assert all(ids == epochs[0] for ids in epochs) == (not shuffle)
    assert all(Counter(ids) == Counter(epochs[0]) for ids in epochs) == (not shuffle or sampling == "fixed")


@pytest.mark.parametrize("method", METHODS[:2])
def test_batching_keeps_as_many_rows_as_streaming(data, tmp_path, method):
    code = """
        streams = [streaming().Stream(local=f"{sys.argv[1]}/{name}") for name in "ab"]
        ds = streaming().StreamingDataset(streams=streams, batch_size=7, batching_method=sys.argv[3])
        print(json.dumps(sorted(row["id"] for row in ds)))
    """
    theirs = beside_streaming(code, data, tmp_path, method)
    assert sorted(epoch(StreamingDataset(streams=pair(data), batch_size=7, batching_method=method))) == theirs


@pytest.mark.parametrize("method", METHODS[1:])
def test_a_stream_that_fills_no_batch_is_refused(data, method):
    with pytest.raises(fl.ConfigError, match="Stream 1 has 5 rows.*Raise its weight"):
        epoch(StreamingDataset(streams=pair(data, {}, {"choose": 5}), batch_size=8, batching_method=method))


def test_public_attributes_have_streamings_values(data, tmp_path):
    code = """
        from feedline import compat

        def public(item, skip):
            names = (name for name in dir(item) if not name.startswith("_") and name not in skip)
            return {name: getattr(item, name) for name in names if not callable(getattr(item, name))}

        def attributes(home, weights, options):
            streams = [home.Stream(local=f"{sys.argv[1]}/{name}", **weight) for name, weight in zip("ab", weights)]
            ds = home.StreamingDataset(streams=streams, **options)
            found = public(ds, ("streams", "shards", "spanner", "cache_usage"))
            found["spanner"] = [ds.spanner[i] for i in (0, 19, 20, 259)]
            for name in ("samples", "size", "column_names", "column_encodings", "column_sizes"):
                found[f"shards.{name}"] = [getattr(shard, name) for shard in ds.shards]
            for number, stream in enumerate([*streams, *ds.streams]):
                found |= {f"{number}.{name}": value for name, value in public(stream, ()).items()}
            return found

        cases = [
            ([{}, {}], {}),
            ([{"proportion": 3}, {"proportion": 1}], {"epoch_size": "1k", "num_canonical_nodes": 2, "shuffle": True}),
            ([{"repeat": 0.5, "download_retry": 0}, {"choose": 90}], {"batch_size": 4, "keep_zip": True}),
        ]
        found = [[attributes(home, *case) for home in (streaming(), compat)] for case in cases]
        print(json.dumps(found, default=lambda value: value.tolist()))
    """
    for theirs, ours in beside_streaming(code, data, tmp_path):
        assert {"num_canonical_nodes", "0.proportion"} <= theirs.keys()
        assert {name: ours.get(name, "missing") for name in theirs} == theirs


def test_a_stream_that_is_used_again_keeps_what_was_given(data):
    streams = [Stream(local=data, split="a", proportion=3), Stream(local=data, proportion=1)]
    first = StreamingDataset(streams=streams, split="b", batch_size=4)
    assert [(stream.split, stream.proportion, stream.choose) for stream in streams] == [
        ("a", 0.75, 195),
        ("b", 0.25, 65),
    ]
    streams[1].proportion = 2
    second = StreamingDataset(streams=streams, split="many", batch_size=4)
    assert [(stream.split, stream.choose) for stream in second.streams] == [("a", 360), ("many", 240)]
    assert first.streams[1].choose == 65


def test_the_order_is_pinned(data):
    many = {"local": data / "many"}
    cases = [
        {**many, "shuffle": True},
        {**many, "shuffle": True, "epoch_size": 90, "sampling_method": "fixed"},
        {**many, "epoch_size": 500},
        {"streams": pair(data), "shuffle": True},
        {"streams": [Stream(**many, repeat=0.5), Stream(local=data / "b", repeat=2)], "shuffle": True},
        {"streams": pair(data), "shuffle": True, "batching_method": "stratified"},
    ]
    datasets = [StreamingDataset(batch_size=8, **case) for case in cases]
    golden = "37340909 e0b06713 7777c56c 0758f3a5 029ad551 c307355e"
    assert " ".join(digest(np.array(epoch(ds) + epoch(ds)), size=4) for ds in datasets) == golden


def test_streams_may_have_different_columns(data, tmp_path):
    write_mds(tmp_path / "c", {"id": "int", "text": "str"}, [{"id": 5000, "text": "hi"}])
    for weight in ({}, {"repeat": 2}):
        streams = [Stream(local=data / "b"), Stream(local=tmp_path / "c", **weight)]
        ds = StreamingDataset(streams=streams, shuffle=True, batch_size=4)
        assert {(row["id"] == 5000, *row) for row in ds} == {(False, "id", "input_ids"), (True, "id", "text")}


def test_local_data_is_left_alone_and_split_is_inherited(tmp_path):
    copy = shutil.copytree(FIXTURES / "mds_compression/data", tmp_path / "copy")
    before = snapshot(copy)
    streams = [Stream(local=copy), Stream(remote=copy, local=copy, split="zstd_raw_only")]
    assert len(epoch(StreamingDataset(streams=streams, split="zstd", batch_size=2))) == 28
    assert snapshot(copy) == before


def test_a_remote_is_cached_in_local_within_the_limit(data, bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("S3_ENDPOINT_URL", bucket.options["endpoint"])
    streams = [Stream(remote=bucket.upload(data / name, name), local=tmp_path / name) for name in "ab"]
    with mock.patch.object(stores, "connect", wraps=stores.connect) as connect:
        ds = StreamingDataset(streams=streams, cache_limit="1mb", download_timeout=20, batch_size=4)
    assert {call.args[1]["timeout"] for call in connect.call_args_list} == {20}
    assert epoch(ds) == epoch(ds) == [*range(200), *range(1000, 1060)]
    assert len(bucket.shards_fetched()) == 16
    assert [path.name for path in tmp_path.iterdir()] == ["a"]
    assert {sources_of(stream._stage)[0].cache().quota.limit for stream in ds._stored} == {2**20}


def test_a_remote_that_is_a_folder_is_copied_to_local(data, tmp_path):
    assert epoch(StreamingDataset(remote=data / "b", local=tmp_path, batch_size=4)) == list(range(1000, 1060))
    fetched = sum(path.stat().st_size for path in (data / "b").glob("*.mds"))
    assert StreamingDataset(remote=data / "b", local=tmp_path).cache_usage >= fetched
    assert StreamingDataset(local=data / "b").cache_usage == 0
    assert sum(path.is_file() for path in tmp_path.rglob("*")) >= 6


def test_pickles_need_allow_unsafe_types():
    folder = FIXTURES / "mds_pickle/data"
    with pytest.raises(fl.FeedlineError, match="allow_unsafe_types=True"):
        StreamingDataset(local=folder)
    assert StreamingDataset(local=folder, allow_unsafe_types=True)[0].keys() == set(
        fl.open(folder, allow_pickle=True).columns
    )


def test_a_poor_fit_is_told_once_with_its_remedy(data, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "32")
    with pytest.warns(UserWarning, match="window=128.*StreamingDataset takes window="):
        ds = StreamingDataset(local=data / "many", shuffle=True, batch_size=4)
    assert len(epoch(ds)) == 13


def test_refusals(data):
    a = {"local": data / "a"}
    for options, message in [
        ({}, "either streams"),
        ({**a, "streams": pair(data)}, "either streams"),
        ({"streams": pair(data, kind=streaming().Stream)}, "feedline.compat.Stream"),
        ({"streams": pair(data, {"proportion": 1})}, "every stream a proportion"),
        ({"streams": pair(data, {"repeat": 2}), "epoch_size": 9}, "Leave out epoch_size"),
        ({"streams": pair(data, {"repeat": 0}, {"choose": 0})}, "no rows"),
        ({"streams": pair(data), "batching_method": "per_stream"}, "needs batch_size"),
        ({"streams": pair(data, {}, {"choose": 1}), "batching_method": "stratified", "batch_size": 4}, "gets no row"),
        ({"remote": "azure://account/container"}, "az://container/path"),
        ({**a, "stream_name": "delta"}, "registry"),
        ({**a, "stream_config": {"x": 1}}, "registry"),
        ({**a, "replication": 2}, "must divide"),
        ({**a, "shuffle_seed": -1}, "shuffle_seed"),
        *(({**a, name: "x"}, name) for name in ("sampling_method", "shuffle_algo", "batching_method", "epoch_size")),
    ]:
        with pytest.raises(fl.ConfigError, match=message):
            StreamingDataset(**options)
    for options in ({}, {**a, "repeat": 1, "choose": 1}, {**a, "proportion": -1}, {**a, "download_timeout": 0}):
        with pytest.raises(fl.ConfigError):
            Stream(**options)
    with pytest.raises(fl.ConfigError, match="needs batch_size"):
        iter(StreamingDataset(**a))


def test_a_name_imports_only_its_own_peer():
    code = """
        import json, sys
        import feedline.compat.streams
        from feedline import compat
        seen = []
        for name in sys.argv[1:]:
            getattr(compat, name)
            seen.append([peer for peer in ("torch", "grain", "lance", "streaming") if peer in sys.modules])
        print(json.dumps(seen))
    """
    assert run_python(code, "Stream", "StreamingDataset") == [[], ["torch"]]
    assert run_python(code, "FullScanSampler") == [["lance"]]
    assert run_python(code, "IndexSampler") == [["grain"]]
