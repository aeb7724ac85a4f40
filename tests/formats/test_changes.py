"""A run reads the data that it opened, or stops with a DataError. Whatever happens to the files, rows never mix."""

import functools
import json
import os
import shutil
import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from formats.writers import FORMATS, Format, ids_in, parts_of
from servers import KEYS, folder_as_store
from support import flat, patch_bytes, run_python

import feedline as fl
from feedline import cli, sources

OLD, NEW, GROWN = list(range(1000, 1018)), list(range(2000, 2018)), list(range(1000, 1032))
EDITIONS = {"old": ([6] * 3, 1000), "new": ([6] * 3, 2000), "grown": ([8] * 4, 1000)}


class Numbers(sources.SpanSource):
    """A format of another package: a number in every eight bytes."""

    columns = ("id",)

    def find_spans(self, file):
        return ((start, start + 8) for start in range(0, len(file.read()), 8))

    def decode(self, data):
        return {"id": struct.unpack("<q", data)[0]}


def write_numbers(folder, parts):
    for number, part in enumerate(parts):
        (folder / f"part-{number}.numbers").write_bytes(np.array(part["id"], "<i8").tobytes())


def write_with_feedline(folder, parts, **options):
    ids = np.array(flat(part["id"] for part in parts))
    ds = fl.from_arrays({"id": ids, "padding": np.zeros((len(ids), 100))})
    fl.write(ds, folder, shard_size=5400, workers=0, **options)


NAMES = "mds mds_zstd arrow_file hf parquet lance array_record megatron bare_tokens jsonl jsonl_gz csv"
CASES = {
    **{name: FORMATS[name] for name in NAMES.split()},
    "written": Format(write_with_feedline, options=(("columns", ["id"]),)),
    "written_zstd": Format(functools.partial(write_with_feedline, compression="zstd"), options=(("columns", ["id"]),)),
    "outside": Format(write_numbers),
}


@pytest.fixture(autouse=True)
def outside_format(monkeypatch):
    installed = (sources.Format("numbers", Numbers, suffixes=(".numbers",)),)
    for module in ("registry", "finding"):
        monkeypatch.setattr(f"feedline.formats.{module}.installed_formats", lambda: installed)


@pytest.fixture(scope="module")
def edition(tmp_path_factory):
    """Gives the folder of one edition in one format, and the files in it that hold rows."""

    @functools.cache
    def edition_of(name, which):
        folder = tmp_path_factory.mktemp(f"{name}-{which}")
        CASES[name].write(folder, parts_of(*EDITIONS[which]))
        ds = fl.open(folder, **dict(CASES[name].options))
        files = dict.fromkeys(origin.file for origin in fl.Loader(ds, len(ds)).rows_at(0))
        return folder, [Path(file).relative_to(folder) for file in files]

    return edition_of


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with folder_as_store(tmp_path_factory.mktemp("store")) as server:
        yield server


class Data(NamedTuple):
    """A copy of the old edition, which a test may change."""

    name: str
    folder: Path
    path: str
    options: dict
    edition: object

    def open(self, **options):
        return fl.open(self.path, **{**self.options, **dict(CASES[self.name].options), **options})

    def replace(self):
        shutil.rmtree(self.folder)
        shutil.copytree(self.edition(self.name, "new")[0], self.folder, copy_function=shutil.copy)

    def rewrite(self, which="new", only=slice(None)):
        """Writes over the files where they lie. Lance names its files at random, so they go by their order."""
        (source, theirs), ours = self.edition(self.name, which), self.edition(self.name, "old")[1]
        pairs = list(zip(theirs, ours, strict=False))[only]
        if self.name != "lance" and only == slice(None):
            pairs = [(file.relative_to(source),) * 2 for file in source.rglob("*") if file.is_file()]
        for their, our in pairs:
            (self.folder / our).parent.mkdir(exist_ok=True)
            with open(os.open(self.folder / our, os.O_RDWR | os.O_CREAT), "r+b") as file:
                file.truncate(file.write((source / their).read_bytes()))

    def grow(self):
        if self.name != "lance":
            return self.rewrite("grown")
        import lance
        import pyarrow as pa

        (more,) = parts_of([len(GROWN) - len(OLD)], OLD[-1] + 1)
        return lance.write_dataset(pa.table({k: list(v) for k, v in more.items()}), str(self.folder), mode="append")

    def cut(self):
        os.truncate(self.middle, self.middle.stat().st_size // 2)

    def sync_partly(self):
        self.rewrite(only=slice(1, 2))

    @property
    def middle(self):
        return self.folder / self.edition(self.name, "old")[1][1]


@pytest.fixture
def make_data(edition, store):
    def make(name, place="disk"):
        bucket = store.folder / f"bucket-{os.urandom(6).hex()}"
        folder = shutil.copytree(edition(name, "old")[0], bucket / "data", copy_function=shutil.copy)
        path, options = {
            "disk": (str(folder), {}),
            "s3": (f"s3://{bucket.name}/data", {"storage_options": {"endpoint": store.url, **KEYS}}),
            "http": (f"{store.url}/{bucket.name}/data", {}),
        }[place]
        return Data(name, folder, path, {**options, "cache": bucket / "cache"}, edition)

    return make


def outcome(read):
    try:
        return read()
    except (fl.DataError, fl.StateError):
        return "error"


def all_ids(ds):
    return ids_in(ds.take(range(len(ds))))


def odd_rows(ds):
    """The rows of a filter that is kept in the cache, and whose answer differs by edition."""
    return all_ids(ds.filter(lambda batch: is_kept(np.array(ids_in(batch))), cache_key="odd"))


def is_kept(number):
    return (number + number // 1000) % 2 == 1


def assert_old_or_error(ds):
    for start in range(0, len(OLD), 6):
        assert outcome(lambda start=start: ids_in(ds.take(range(start, start + 6)))) in (OLD[start:][:6], "error")


CHANGES = {
    Data.replace: NEW,
    Data.rewrite: NEW,
    Data.grow: GROWN,
    Data.cut: None,
    Data.sync_partly: OLD[:6] + NEW[6:12] + OLD[12:],
}


@pytest.mark.parametrize("place", ["disk", "s3"])
@pytest.mark.parametrize("change", CHANGES, ids=lambda change: change.__name__)
@pytest.mark.parametrize("name", CASES)
def test_rows_never_mix(make_data, name, change, place):
    data = make_data(name, place)
    cold = functools.partial(data.open, cache=data.folder.parent / "cold")
    assert odd_rows(data.open()) == list(filter(is_kept, OLD))
    runs = [data.open(), data.open(), data.open(cache=data.folder.parent / "begun"), data.open(cache=False)]
    assert all_ids(runs[0]) == OLD and ids_in(runs[2].take([0])) == ids_in(runs[3].take([0])) == OLD[:1]
    with fl.Loader(data.open(), 6, prefetch=0) as loader:
        next(iter(loader))
        state = loader.state_dict()

    change(data)

    # Before a start: the files as they are now, whatever the cache holds. An index may tell a partial copy.
    fresh = outcome(lambda: all_ids(cold()))
    if change is Data.cut:
        assert fresh == "error" or fresh == sorted(set(fresh) & set(OLD))
    else:
        index_tells = change is Data.sync_partly and name in ("mds_zstd", "written", "written_zstd")
        assert fresh == ("error" if index_tells else CHANGES[change])
    warm = outcome(lambda: all_ids(data.open()))
    assert warm == fresh or (fresh, warm) == ("error", OLD)
    if warm != "error":
        assert odd_rows(data.open()) == list(filter(is_kept, warm))

    # During a run, which shares its cache with those starts.
    for ds in runs:
        assert_old_or_error(ds)

    # Between save and restore.
    def resume(ds):
        with fl.Loader(ds, 6, prefetch=0) as loader:
            loader.load_state_dict(state)
            return flat(map(ids_in, loader))

    for reopen in (data.open, cold):
        assert outcome(lambda reopen=reopen: resume(reopen())) in (OLD[6:], "error")


@pytest.mark.parametrize("name", CASES)
def test_a_state_that_is_first_saved_after_a_change_fits_no_other_data(make_data, name):
    data = make_data(name)
    with fl.Loader(data.open(), 6, prefetch=0) as loader:
        next(iter(loader))
        data.rewrite()
        state = loader.state_dict()
    with pytest.raises(fl.StateError):
        fl.Loader(data.open(), 6).load_state_dict(state)


@pytest.mark.parametrize("name", ["mds", "written", "arrow_file", "parquet", "megatron"])
def test_workers_keep_to_the_data_that_was_opened(make_data, name):
    data = make_data(name)
    ds = data.open().map(dict)
    assert ids_in(ds.take([0])) == OLD[:1]
    data.rewrite()
    with fl.Loader(ds, 6, workers=1) as loader, pytest.raises(fl.DataError, match="changed since"):
        list(loader)


@pytest.mark.parametrize("has_reports", [True, False])
@pytest.mark.parametrize("name", ["mds", "arrow_file", "megatron", "jsonl"])
def test_a_write_is_noticed_when_there_is_no_time_to_ask_about_every_file(make_data, tune, name, has_reports):
    tune(time_to_ask=lambda allowance: False)
    if not has_reports:
        tune(watch_writes=lambda reports, path: False)
    data, other = make_data(name), make_data(name)
    alone, mixed = data.open(), fl.Loader(fl.mix([data.open(), other.open()]), 36, prefetch=0)
    for _ in range(2):
        assert all_ids(alone) == OLD and sorted(flat(map(ids_in, mixed))) == sorted(2 * OLD)
    data.sync_partly()
    for read in (lambda: all_ids(alone), lambda: list(mixed)):
        with pytest.raises(fl.DataError, match=f"{data.middle}: it has changed"):
            read()
    assert ids_in(alone.take([0])) == OLD[:1]


def test_a_forked_process_and_its_parent_both_notice_a_write(make_data):
    code = """
        import os, sys, feedline as fl, feedline.storage.stores.changes
        feedline.storage.stores.changes._Allowance.is_left = lambda allowance: False
        def notices():
            try:
                ds[6]
            except fl.DataError:
                return True
            return False
        ds = fl.open(sys.argv[1])
        assert not notices()
        if not (pid := os.fork()):
            with open(sys.argv[2], "r+b") as file:
                file.seek(-1, os.SEEK_END)
                file.write(b"x")
            os._exit(notices())
        print([os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), int(notices())])
    """
    data = make_data("mds")
    assert run_python(code, data.folder, data.middle) == [1, 1]


@pytest.mark.parametrize("place", ["disk", "s3", "http"])
@pytest.mark.parametrize("fetch", [None, "blocks", "ranges"])
@pytest.mark.parametrize("name", ["mds", "written"])
@pytest.mark.parametrize("noted", [0, 100])
def test_an_mds_corpus_is_made_again_during_a_run(make_data, tune, place, fetch, name, noted):
    tune(shards_noted=noted, always_hashed=0)
    data = make_data(name, place)
    ds = data.open(fetch=fetch)
    assert ids_in(ds.take([0])) == OLD[:1] and all_ids(data.open(cache=False, fetch=fetch)) == OLD
    data.replace()
    with pytest.raises(fl.DataError, match="changed since|hash is not"):
        ds[17]


@pytest.mark.parametrize("place", ["disk", "http"])
def test_kept_filters_follow_shards_that_were_too_many_to_note(make_data, tune, place):
    tune(shards_noted=0)
    data = make_data("mds", place)
    odd_rows(data.open())
    data.sync_partly()
    assert odd_rows(data.open()) == list(filter(is_kept, CHANGES[Data.sync_partly]))


@pytest.mark.parametrize("stale", ["index.json", "shard.00001.mds"])
def test_a_large_corpus_that_is_partly_synced_is_refused_by_its_oldest_or_newest_shard(make_data, tune, stale):
    tune(always_hashed=0)
    data = make_data("written")
    for file in data.edition("written", "new")[0].glob("[is]*"):
        if file.name not in (stale, "shard.00002.mds" if stale == "index.json" else ""):
            shutil.copy(file, data.folder)
    with pytest.raises(fl.DataError, match="hash is not the one that the index gives. Finish copying"):
        all_ids(data.open())


@pytest.mark.parametrize("name", ["mds_zstd", "written_zstd"])
def test_a_raw_shard_is_read_only_if_it_is_the_compressed_one_beside_it(make_data, name):
    import cramjam

    data = make_data(name)
    for packed in data.folder.rglob("*.zstd"):
        packed.with_suffix("").write_bytes(cramjam.zstd.decompress(packed.read_bytes()))
    assert all_ids(data.open()) == OLD and not list(data.options["cache"].glob("entries*/" + "?" * 32))
    data.rewrite()
    for raw in data.folder.rglob("*.mds"):
        raw.touch()
    assert all_ids(data.open()) == NEW


def test_a_corpus_is_found_once_it_has_arrived(make_data):
    data = make_data("mds", "http")
    shutil.rmtree(data.folder)
    assert outcome(data.open) == "error"
    data.folder.mkdir()
    data.replace()
    assert all_ids(data.open()) == NEW


def test_a_live_dataset_notices_that_its_files_are_rewritten(make_data):
    data = make_data("hf")
    ds = fl.open(FORMATS["hf_live"].load(data.folder))
    assert all_ids(ds) == OLD
    data.rewrite()
    with pytest.raises(fl.DataError, match="changed since"):
        all_ids(ds)


def test_a_file_of_ids_is_rewritten(tmp_path):
    np.save(path := tmp_path / "ids.npy", np.arange(4))
    ds = fl.range(9).sample(fl.samplers.Ids(path))
    patch_bytes(path, path.stat().st_size - 8, b"\7")
    with pytest.raises(fl.DataError, match="ids.npy: it has changed"):
        ds[3]


# Data that has not changed


@pytest.mark.parametrize("name", CASES)
def test_new_inode_numbers_and_permissions_are_no_change(make_data, monkeypatch, name):
    data = make_data(name)
    first, second = data.open(), data.open()

    def renumbered(real, *args, **options):
        status = real(*args, **options)
        times = {field: getattr(status, field) for field in dir(status) if "time" in field}
        return os.stat_result((status[0], status[1] + 10**9, *status[2:]), times)

    with monkeypatch.context() as fuse:  # as gcsfuse does once the kernel has forgotten a file
        for function in ("stat", "fstat"):
            fuse.setattr(os, function, functools.partial(renumbered, getattr(os, function)))
        assert all_ids(first) == OLD
    data.middle.chmod(0o400)
    assert all_ids(first) == all_ids(second) == OLD


def test_a_file_that_takes_anothers_place_and_time_is_a_change(make_data):
    data = make_data("bare_tokens")
    ds, copy = data.open(), data.folder / ".copy"
    copy.write_bytes(bytes(data.middle.stat().st_size))
    shutil.copystat(data.middle, copy)
    copy.replace(data.middle)
    with pytest.raises(fl.DataError, match="changed since"):
        ds[6]


def test_shards_with_hashes_may_be_copied_over_themselves(make_data):
    data = make_data("written")
    read, unread = data.open(), data.open()
    assert all_ids(read) == OLD
    data.rewrite("old")
    assert all_ids(read) == all_ids(unread) == OLD


# Offline


@pytest.mark.parametrize("name", [name for name in CASES if name != "lance"])
def test_offline_reads_the_cache_alone(make_data, store, name):
    data = make_data(name, "s3")

    def run(**options):
        with fl.Loader(data.open(**options), 6) as loader:
            return flat(map(ids_in, loader)), loader.state_dict()

    expected = run()
    data.replace()
    store.requests.clear()
    assert run(offline=True) == expected
    with pytest.raises(fl.DataError, match=f"{data.path}.*no copy.*without offline=True"):
        run(offline=True, cache=data.folder.parent / "empty")
    assert not store.requests


def test_offline_is_wherever_the_cache_is(make_data, store, monkeypatch, tmp_path):
    data = make_data("mds", "http")
    monkeypatch.setenv("FEEDLINE_CACHE", str(data.options["cache"]))
    all_ids(data.open())
    shutil.rmtree(data.folder)
    config = {"dataset": {"path": data.path}, "loader": {"batch_size": 18}}
    (tmp_path / "run.yaml").write_text(json.dumps({**config, "dataset": {"path": data.path, "offline": True}}))
    for loader in (fl.from_config(config, offline=True), fl.from_config(tmp_path / "run.yaml")):
        assert flat(map(ids_in, loader)) == OLD
    assert cli.main(["inspect", data.path, "--offline"]) == 0 != cli.main(["inspect", data.path])
    monkeypatch.setenv("FEEDLINE_OFFLINE", "1")
    assert all_ids(fl.open(data.path)) == OLD
    for call in (lambda: data.open(cache=False, offline=True), lambda: make_data("lance", "s3").open(format="lance")):
        with pytest.raises(fl.ConfigError, match="offline=True"):
            call()
