import pickle
import shutil
import traceback

import lance
import numpy as np
import pyarrow as pa
import pytest
from columnar import counted, fixture_cases, one_epoch, tagged_rows, varied_table, write_lance, write_parquet
from support import FIXTURES, checked_ids, even_corpus, flat, order, ranks, snapshot

import feedline as fl
from feedline.errors import StoreDownError
from feedline.formats.lance.source import cut_fragments
from feedline.formats.lance.table import Snapshot


@pytest.fixture
def path(tmp_path):
    write_lance(tmp_path / "data.lance", 0, 2000, 100, 64)
    return tmp_path / "data.lance"


@pytest.fixture
def reads(monkeypatch):
    return counted(monkeypatch, Snapshot, "read_range"), counted(monkeypatch, Snapshot, "take")


@pytest.mark.parametrize("case", fixture_cases("lance_versions"), ids=lambda case: str(case["options"]))
def test_fixture(kernels, case):
    folder = FIXTURES / "lance_versions" / case["path"]
    before, ds = snapshot(folder), fl.open(folder, **case["options"])
    assert tagged_rows(ds[i] for i in range(len(ds))) == tagged_rows(ds) == case["rows"]
    assert tagged_rows(flat(one_epoch(fl.open(folder, **case["options"]), collate=list))) == case["rows"]
    assert ds._stage.layout.sizes.tolist() == case["info"]["fragment_rows"]
    assert snapshot(folder) == before


def test_values_are_lances_after_deletes_and_updates(tmp_path):
    table = lance.write_dataset(varied_table(), tmp_path / "a #1 %20.lance", max_rows_per_file=9)
    table.delete("id % 7 = 3 or (id >= 18 and id < 27)")
    table.update({"small": "100"}, "id = 4")
    expected, ds = table.to_table().to_pylist(), fl.open(tmp_path / "a #1 %20.lance")
    assert list(ds.select([40, 1, 40, 6])) == [expected[i] for i in (40, 1, 40, 6)]
    assert flat(one_epoch(ds, collate=list)) == expected


def test_the_same_rows_give_the_same_batches_in_each_format(tmp_path):
    write_lance(tmp_path / "a.lance", 0, 60, 25)
    paths = even_corpus(tmp_path / "mds", 6), write_parquet(tmp_path / "parquet", 2, 30, 7), tmp_path / "a.lance"
    epochs = [one_epoch(fl.open(path).shuffle(5), 8) for path in paths]
    assert checked_ids(epochs[0]) == checked_ids(epochs[1]) == checked_ids(epochs[2])
    assert {batches[0]["input_ids"].dtype for batches in epochs} == {np.dtype(np.uint16)}


def test_blobs_are_bytes(tmp_path):
    table = pa.table({"blob": lance.blob_array([b"ab", None, b"c"])})
    lance.write_dataset(table, tmp_path / "a.lance", data_storage_version="2.2")
    assert fl.open(tmp_path / "a.lance").take([2, 0])["blob"] == [b"c", b"ab"]
    assert one_epoch(fl.open(tmp_path / "a.lance"))[0]["blob"] == [b"ab", None, b"c"]


def test_the_block_rule_is_fixed(tmp_path):
    live, written = np.array([10, 7, 65_537, 2, 5]), np.array([10, 7, 131_073, 2, 5])
    fragment_of, rows = cut_fragments(live, written, np.array([8 << 20, (16 << 20) + 1, 100, 1 << 30, 0]))
    assert fragment_of.tolist() == [0, 1, 1, 1, 2, 2, 2, 3, 3, 4]
    assert rows.tolist() == [10, 3, 2, 2, 21_846, 21_846, 21_845, 1, 1, 5]
    write_lance(tmp_path / "a.lance", 0, 70_000, length=1).delete("id < 10")
    ds = fl.open(tmp_path / "a.lance", columns=["id"])
    assert ds._stage.layout.sizes.tolist() == [34_995, 34_995]
    assert np.array_equal(np.concatenate([batch["id"] for batch in one_epoch(ds, 5000)]), np.arange(10, 70_000))


@pytest.mark.parametrize("sampler", [fl.samplers.WindowShuffle(4), fl.samplers.BlockShuffle(4), fl.samplers.FullScan()])
@pytest.mark.parametrize("prefetch", [None, 0])
def test_block_wise_samplers_read_each_range_once_and_take_nothing(path, reads, budgets, sampler, prefetch):
    budgets(memory=200_000)
    assert sorted(checked_ids(one_epoch(fl.open(path).sample(sampler), prefetch=prefetch))) == list(range(2000))
    # With threads and so small a budget, the timing decides whether a block is let go before its last read.
    assert 20 <= len(reads[0]) <= (20 if prefetch == 0 else 22)
    assert not reads[1]


def test_a_full_shuffle_reads_blocks_if_they_fit_and_else_takes(tmp_path, reads, budgets):
    write_lance(path := tmp_path / "a.lance", 0, 4000, 2000, 1024)
    with fl.Loader(fl.open(path).shuffle(0), 4, prefetch=0) as loader:
        expected = checked_ids([next(iter(loader))])
    assert reads[0]
    assert not reads[1]
    reads[0].clear()
    budgets(memory=4 << 20)
    with fl.Loader(fl.open(path).shuffle(0), 4, prefetch=2) as loader:
        assert checked_ids([next(iter(loader))]) == expected
    assert reads[1]
    assert not reads[0]


def test_one_row_and_a_sparse_view_read_no_block(tmp_path, reads):
    write_lance(path := tmp_path / "a.lance", 0, 4000, 2000, 1024)
    assert fl.open(path)[17]["id"] == 17
    few = fl.open(path).split({"train": 0.995, "val": 0.005})["val"]
    assert len(set(checked_ids(one_epoch(few, 4)))) == 20
    assert not reads[0]


@pytest.mark.parametrize("where", ["id % 3 = 1 and id < 1500", "id in (5, 95, 1999)", "id < 0"])
def test_where(path, where):
    lance.dataset(path).delete("id % 10 = 4")
    expected = lance.dataset(path).to_table(filter=where)["id"].to_pylist()
    ds = pickle.loads(pickle.dumps(fl.open(path, where=where)))
    assert order(ds) == expected if expected else not len(ds)
    if expected:
        assert sorted(checked_ids(one_epoch(ds.shuffle(0, window=4)))) == expected


def test_eight_ranks_scan_once(path, monkeypatch):
    calls = counted(monkeypatch, Snapshot, "_call")
    loaders = [fl.Loader(fl.open(path, where="id >= 400"), 10, rank=rank, world_size=8) for rank in range(8)]
    assert flat(args[1] for args in calls if args[0].__name__ == "_find_matching") == list(range(20))
    assert sorted(flat(map(checked_ids, loaders))) == list(range(400, 2000))
    write_lance(path, 2000, 2010, length=64)
    assert len(fl.open(path, where="id >= 400")) == 1610


def test_an_open_dataset_stays_on_its_version(path):
    ds = fl.open(path)
    lance.dataset(path).tags.create("first", 1)
    lance.dataset(path).delete("id < 1000")
    assert order(pickle.loads(pickle.dumps(ds))) == order(fl.open(path, version="first")) == list(range(2000))
    assert "version 1" in repr(ds)
    shutil.rmtree(path)
    write_lance(path, 5000, 7000, 100, 64)
    with pytest.raises(fl.DataError, match="has changed"):
        pickle.loads(pickle.dumps(ds))[0]


def test_several_tables_and_splits(tmp_path):
    write_lance(tmp_path / "test.lance", 0, 30, 10), write_lance(tmp_path / "train.lance", 30, 50, 10)
    assert order(fl.open(tmp_path, split="train")) == list(range(30, 50))
    both = fl.open(tmp_path / "*.lance", where="id % 2 = 0")
    assert both.take([24, 0, 15])["id"].tolist() == [48, 0, 30]
    assert checked_ids(one_epoch(both)) == list(range(0, 50, 2))
    with pytest.raises(fl.ConfigError, match=r"'test', 'train'\. Pass split=") as caught:
        fl.open(tmp_path)
    assert caught.value.splits == ["test", "train"]
    with pytest.raises(fl.DataError, match=r"no split 'val'.*'test', 'train'"):
        fl.open(tmp_path, split="val")


@pytest.mark.parametrize(
    ("options", "error", "complaint"),
    [
        ({"version": 9}, fl.DataError, "no version 9.*latest version is 1"),
        ({"version": "v2"}, fl.DataError, "no tag 'v2'"),
        ({"version": 0}, fl.ConfigError, "at least 1"),
        ({"version": [1, 1]}, fl.ConfigError, "2 versions"),
        ({"where": "idx > 3"}, fl.ConfigError, "No field named idx"),
        ({"where": "id >>>"}, fl.ConfigError, "where='id >>>' cannot be used"),
        ({"where": len}, fl.ConfigError, "SQL condition"),
        ({"columns": ["text"]}, fl.ConfigError, "'id', 'input_ids'"),
        ({"split": "train"}, fl.DataError, "no splits"),
    ],
)
def test_bad_options(path, options, error, complaint):
    with pytest.raises(error, match=complaint):
        fl.open(path, **options)


def test_damage_names_the_path(path, tmp_path):
    first, second = (path / "data" / each.metadata.files[0].path for each in lance.dataset(path).get_fragments()[:2])
    first.unlink()
    second.write_bytes(second.read_bytes()[:-100])
    with pytest.raises(fl.DataError, match=rf"data\.lance: .*{first.name}"):
        fl.open(path)[0]
    with pytest.raises(fl.DataError, match=second.name):
        fl.open(path).take([150, 250])
    (tmp_path / "other.lance").mkdir()
    with pytest.raises(fl.DataError, match=r"no Lance table at .*other\.lance"):
        fl.open(tmp_path / "other.lance")


def test_a_store_gives_the_same_rows_and_a_node_fetches_them_once(path, bucket):
    url, options = bucket.upload(path, "data.lance"), {"endpoint_url": bucket.proxy.url, "key": "own", "secret": "sssh"}

    def run():
        bucket.proxy.requests.clear()
        loaders = ranks(fl.open(url, storage_options=options).shuffle(0, window=8), 2, 8)
        return [checked_ids(loader) for loader in loaders]

    assert run() == [checked_ids(loader) for loader in ranks(fl.open(path).shuffle(0, window=8), 2, 8)]
    assert all("Credential=own/" in request.headers["authorization"] for request in bucket.proxy.requests)
    assert run()
    assert not [request for request in bucket.proxy.requests if "/data/" in request.path]


def test_a_store_is_retried_and_its_refusals_show_no_secret(path, bucket, capfd):
    secrets = {"access_key_id": "key-4711", "secret_access_key": "secret-4711", "session_token": "token-4711"}
    url = bucket.upload(path, "data.lance")
    ds = fl.open(url, storage_options={**bucket.options, **secrets, "deadline": 1})
    faults = iter([(503, "SlowDown"), "drop"])
    bucket.proxy.fault = lambda request: next(faults, None)
    assert ds[3]["id"] == 3
    shown = [repr(ds), str(fl.Loader(ds, 4).state_dict())]
    for fault, error in (((403, "AccessDenied"), fl.DataError), ((500, "InternalError"), StoreDownError)):
        bucket.proxy.fault = lambda request, fault=fault: fault
        with pytest.raises(error, match=f"data.lance: the store answered {fault[0]}") as caught:
            ds[777]
        shown += traceback.format_exception(caught.value)
    assert "-4711" not in "".join([*shown, *capfd.readouterr()])


def test_anonymous_requests_are_not_signed(bucket):
    bucket.proxy.fault = lambda request: (403, "AccessDenied")
    with pytest.raises(fl.DataError, match="403"):
        fl.open(f"s3://{bucket.name}/data.lance", storage_options={"endpoint": bucket.proxy.url, "anon": True})
    assert {"authorization" in request.headers for request in bucket.proxy.requests} == {False}


def test_renewed_credentials_are_used(path, bucket):
    keys = ["old"]
    options = {
        "endpoint": bucket.proxy.url,
        "credential_provider": lambda: {"access_key_id": keys[-1], "secret_access_key": "dummy", "expires_at": None},
    }
    ds = fl.open(bucket.upload(path, "data.lance"), storage_options=options)
    keys.append("new")
    bucket.proxy.fault = lambda request: (400, "ExpiredToken") if "=old/" in request.headers["authorization"] else None
    assert ds[5]["id"] == 5
