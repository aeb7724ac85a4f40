"""The node cache: bounded, shared, and right whatever happens to it."""

import contextlib
import errno
import fcntl
import gzip
import itertools
import json
import os
import random
import shutil
import threading
import time

import pytest
from support import checked_ids, even_corpus, finish, order, patch_bytes, ranks, snapshot, start_python, without_bars

import feedline as fl
from feedline.storage import cache as cache_module
from feedline.storage import locks
from feedline.storage.cache import CacheFull, find_cache

ROWS, LENGTH = 20, 500
SHARD = ROWS * (2 * LENGTH + 12) + 400  # bytes, a little over

READER = """
    import json, sys, time, warnings, numpy as np, feedline as fl
    warnings.simplefilter("ignore")
    url, options, seed, epochs, delay = map(json.loads, sys.argv[1:6])
    if sys.argv[6:] == ["no locks"]:
        import fcntl
        fcntl.flock = lambda *args: None
    loader = fl.Loader(fl.open(url, **options).shuffle(seed, window=4), 20)
    seen = []
    for batch in loader.stream(epochs):
        assert np.array_equal(batch["input_ids"], (np.arange(500) + batch["id"][:, None]) % 60_000 + 1)
        seen += batch["id"].tolist()
        if len(seen) == 20:
            print("reading", flush=True)
        time.sleep(delay)
    print(sorted(seen))
"""


def start_reader(url, options, seed=0, epochs=1, delay=0, *flags):
    return start_python(READER, *map(json.dumps, (url, options, seed, epochs, delay)), *flags)


def remote(bucket, tmp_path, shards, limit=None, **writing):
    url = bucket.upload(even_corpus(tmp_path / "data", shards, ROWS, length=LENGTH, **writing))
    return url, {"cache": str(tmp_path / "cache"), "cache_limit": limit, "storage_options": bucket.options}


def disk_use(folder):
    total = 0
    for path in folder.glob("*/*"):
        with contextlib.suppress(FileNotFoundError):
            total += path.stat().st_size
    return total


@contextlib.contextmanager
def watching(folder):
    """Samples the folder's size. The ledger's lock makes each sample one moment's."""
    samples, done = [0], threading.Event()

    def watch():
        while not done.wait(0.002):
            with locks.locked(str(folder / "entries-v1/usage"), remove=False):
                samples.append(disk_use(folder))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield samples
    finally:
        done.set()
        watcher.join()


def test_each_block_is_fetched_once_for_all_ranks_and_jobs(any_bucket, tmp_path):
    url, options = remote(any_bucket, tmp_path, 10, compression="zstd")
    for job in (0, 1):
        processes = [start_reader(url, options, seed) for seed in range(job * 4, job * 4 + 4)]
        assert [finish(process) for process in processes] == [list(range(200))] * 4
    assert len(any_bucket.shards_fetched()) == 10


@pytest.mark.parametrize("hashes", [[], ["sha1"]])
def test_a_replaced_object_is_never_served_stale(any_bucket, tmp_path, hashes):
    """Without hashes the two indexes are byte for byte the same."""
    states = set()
    for first_id in (0, 100, 200):
        url = any_bucket.upload(even_corpus(tmp_path / str(first_id), 2, first_id=first_id, hashes=hashes))
        ds = fl.open(url, storage_options=any_bucket.options)
        states.add(fl.Loader(ds, 1).get_state())
        assert order(ds) == list(range(first_id, first_id + 20))
    assert len(states) == 3


def test_with_a_tenth_of_the_data_each_epoch_fetches_about_its_size_and_the_limit_holds(bucket, tmp_path):
    url, options = remote(bucket, tmp_path, 120, limit=12 * SHARD)
    with watching(tmp_path / "cache") as samples, fl.Loader(fl.open(url, **options).shuffle(window=4), 8) as loader:
        seen = checked_ids(loader.stream(3))  # which reads nothing ahead into a fourth epoch
    assert all(sorted(seen[start : start + 2400]) == list(range(2400)) for start in (0, 2400, 4800))
    assert 3 * 110 < len(bucket.shards_fetched()) < 3 * 120 * 1.1
    assert 6 * SHARD < max(samples) <= (12 + 4) * SHARD  # the window may be in flight


def test_blocks_are_fetched_in_parallel_before_they_are_needed(bucket, tmp_path):
    url, options = remote(bucket, tmp_path, 30)
    together = threading.Barrier(10)

    def hold_later_shards(request):
        if "shard.00010" <= request.name < "shard.00020":
            together.wait(60)

    bucket.proxy.fault = hold_later_shards
    with fl.Loader(fl.open(url, **options), 2, prefetch=1) as loader:
        next(iter(loader))
        deadline = time.monotonic() + 60
        while loader.stats()["bytes_fetched"] < 30 * (SHARD - 400) and time.monotonic() < deadline:
            time.sleep(0.01)
        bucket.proxy.stop()
        assert checked_ids(loader) == list(range(2, 600))
    assert not together.broken


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("options", [{}, {"hashes": ["sha1"]}, {"compression": "zstd"}], ids=str)
def test_entries_that_lost_pages_in_a_power_cut_are_made_again(tmp_path, tune, is_large, options):
    def read():
        ds = fl.open(tmp_path / "data", cache=tmp_path / "cache", fetch="blocks")
        return checked_ids([ds.take(range(2 * ROWS))])

    tune(always_checked_entry=100 if is_large else SHARD)
    even_corpus(tmp_path / "data", 2, ROWS, length=LENGTH, **options)
    assert read() == read() == list(range(2 * ROWS))
    first, second = tmp_path.glob("cache/entries-v1/" + "?" * 32)
    inode = second.stat().st_ino
    patch_bytes(first, 4096, bytes(4096))
    if is_large:
        tune(boot=lambda: b"after a restart.")
    assert read() == list(range(2 * ROWS))
    assert second.stat().st_ino == inode


@pytest.mark.parametrize(
    ("mode", "folders", "files"),
    [(0o755, 0o700, 0o600), (0o1777, 0o700, 0o600), (0o2775, 0o2770, 0o660), (0o770, 0o2770, 0o660)],
)
@pytest.mark.parametrize("umask", [0o000, 0o077])
def test_the_cache_is_private_unless_its_folder_is_for_a_group(tmp_path, mode, folders, files, umask):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(b'{"text": "private"}'))
    (root := tmp_path / "root").mkdir()
    root.chmod(mode)
    umask = os.umask(umask)
    try:
        assert fl.open(tmp_path / "a.jsonl.gz", cache=root / "cache")[0] == {"text": "private"}
        with find_cache(root / "cache").locked("key"):
            modes = {(path.is_dir(), path.stat().st_mode & 0o7777) for path in root.rglob("*")}
    finally:
        os.umask(umask)
    assert modes == {(True, folders), (False, files)}
    assert root.stat().st_mode & 0o7777 == mode


def test_a_folder_of_entries_that_anyone_may_read_is_closed(tmp_path):
    (entries := tmp_path / "entries-v1").mkdir()
    entries.chmod(0o755)
    find_cache(tmp_path)
    assert entries.stat().st_mode & 0o777 == 0o700


def test_what_is_needed_last_is_evicted_first(tmp_path):
    cache, now = find_cache(tmp_path, 4 * (1000 + cache_module.TRAILER_SIZE)), time.time()

    def store(key, lease=None):
        cache.store(key, 1000, lambda file: str(file.write(bytes(1000))), lease).file.close()

    def present():
        return "".join(key for key in "abcdefg" if (entry := cache.open(key)) and not entry.file.close())

    for key, lease in zip("abcd", (now + 30, None, now + 20, now + 10), strict=True):
        store(key, lease)
    store("e", now + 15)
    assert present() == "acde"
    with pytest.raises(CacheFull):
        store("f", now + 40)
    store("g")
    assert present() == "cdeg"


def test_eight_readers_with_room_for_four_shards(bucket, tmp_path):
    url, options = remote(bucket, tmp_path, 12, limit=4 * SHARD, compression="zstd")
    with watching(tmp_path / "cache") as samples:
        processes = [start_reader(url, options, seed, 5) for seed in range(8)]
        assert [finish(process) for process in processes] == [sorted(list(range(240)) * 5)] * 8
    assert max(samples) <= (4 + 8 * 4) * SHARD  # each reader may have its window in flight
    assert disk_use(tmp_path / "cache") <= 4 * SHARD + 8


def test_two_jobs_at_different_speeds_share_a_bounded_cache(bucket, tmp_path):
    url, options = remote(bucket, tmp_path, 60, limit=24 * SHARD)
    with watching(tmp_path / "cache") as samples:
        jobs = [start_reader(url, options, 1, 3), start_reader(url, options, 2, 1, 0.02)]
        assert [finish(job) for job in jobs] == [sorted(list(range(1200)) * epochs) for epochs in (3, 1)]
    assert max(samples) <= (24 + 2 * 4) * SHARD  # each job's window may be in flight
    assert len(bucket.shards_fetched()) < 1.3 * 4 * 60


def test_eviction_touches_only_what_the_cache_made(bucket, tmp_path):
    url, options = remote(bucket, tmp_path, 12, limit=10 * SHARD)
    local = even_corpus(tmp_path / "cache/local", 12, ROWS, 1000, LENGTH, compression="gz")
    (tmp_path / "cache/entries-v1").mkdir()
    for folder in ("cache", "cache/entries-v1"):
        (tmp_path / folder / "notes.txt").write_bytes(bytes(10**6))
    before = snapshot(local)
    ds = fl.mix([fl.open(path, **options).shuffle(window=4) for path in (url, local)])
    with fl.Loader(ds, 8) as loader:
        assert len(set(checked_ids(loader.stream(2)))) == 480
    assert snapshot(local) == before
    assert len(list(tmp_path.rglob("notes.txt"))) == 2


def test_local_shards_can_opt_in(tmp_path):
    data = even_corpus(tmp_path / "data", 3, ROWS, length=LENGTH)
    order(fl.open(data, cache=tmp_path / "cache"))
    assert disk_use(tmp_path / "cache") == 0
    ds = fl.open(data, cache=tmp_path / "cache", fetch="blocks")
    order(ds)
    for shard in data.glob("*.mds"):
        os.truncate(shard, 0)
    assert checked_ids([ds.take(range(60))]) == list(range(60))
    with pytest.raises(fl.DataError, match="truncated"):
        fl.open(data, cache=tmp_path / "cache", fetch="blocks")[0]


def test_compressed_sources_that_fit_in_memory_only_singly_spill_to_the_cache(tmp_path, budgets):
    budgets(memory=10 * SHARD)
    folders = [even_corpus(tmp_path / str(n), 4, ROWS, length=LENGTH, compression="gz") for n in range(6)]
    with fl.Loader(fl.mix([fl.open(folder).shuffle() for folder in folders]), 8, prefetch=0) as loader:
        checked_ids(loader)
    assert loader.stats()["bytes_fetched"] == sum(path.stat().st_size for path in tmp_path.rglob("*.gz"))


@pytest.mark.filterwarnings("ignore:This shuffle")
def test_a_cache_smaller_than_a_block_gives_way_to_memory(bucket, tmp_path):
    url, options = remote(bucket, tmp_path, 6, limit=SHARD // 3)
    with pytest.warns(UserWarning, match="one file takes"), fl.Loader(fl.open(url, **options).shuffle(), 8) as loader:
        assert sorted(checked_ids(loader)) == list(range(120))
    assert len(bucket.shards_fetched()) == 6


def test_a_full_disk_gives_way_to_memory(bucket, tmp_path, monkeypatch):
    class Full(contextlib.AbstractContextManager):
        def __init__(self, file):
            self.file = file

        def write(self, data):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        def __getattr__(self, name):
            return getattr(self.file, name)

        def __exit__(self, *exception):
            self.file.close()

    url, options = remote(bucket, tmp_path, 6)
    monkeypatch.setattr(cache_module, "open", lambda *args, **more: Full(open(*args, **more)), raising=False)  # noqa: SIM115
    with pytest.warns(UserWarning, match="No space left"), fl.Loader(fl.open(url, **options), 8, prefetch=0) as loader:
        assert checked_ids(loader) == list(range(120))
    assert not list(tmp_path.rglob("*.part"))
    assert len(bucket.shards_fetched()) == 6


@pytest.mark.filterwarnings("ignore:The cache")
@pytest.mark.parametrize("damage", ["deleted", "truncated"])
def test_a_cache_damaged_mid_run_gives_no_wrong_row(bucket, tmp_path, damage):
    url, options = remote(bucket, tmp_path, 30, limit=10 * SHARD)
    seen = []
    with fl.Loader(fl.open(url, **options).shuffle(window=4), 20, prefetch=2) as loader:
        for attempt in range(300):
            if attempt % 4 == 0 and damage == "deleted":
                shutil.rmtree(tmp_path / "cache", ignore_errors=True)
            for path in tmp_path.glob("cache/*/*") if damage == "truncated" and attempt in (3, 9) else []:
                with contextlib.suppress(FileNotFoundError):
                    os.truncate(path, 100) if "." not in path.name else None
            try:
                seen += checked_ids(itertools.islice(loader.stream(1), 1))
            except fl.DataError as error:
                assert damage == "truncated" and "shrank" in str(error)
    assert sorted(seen) == list(range(600))


@pytest.mark.parametrize(
    "error", [OSError(errno.ENOLCK, "No locks available"), BlockingIOError()], ids=["fail", "never grant"]
)
def test_locks_that_do_not_work(bucket, tmp_path, monkeypatch, tune, error):
    def flock(*args):
        raise error

    url, options = remote(bucket, tmp_path, 20, limit=10 * SHARD)
    monkeypatch.setattr(fcntl, "flock", flock)
    tune(lock_timeout=0.2)
    with fl.Loader(fl.open(url, **options).shuffle(window=4), 8) as loader:
        assert sorted(checked_ids(loader)) == list(range(400))
    assert disk_use(tmp_path / "cache") <= 11 * SHARD


def test_with_locks_that_do_not_exclude_eight_processes_read_one_shard(bucket, tmp_path):
    url, options = remote(bucket, tmp_path, 1, compression="zstd")
    together = threading.Barrier(8)

    def hold_the_first_eight(request):
        if request.is_whole_shard and len(bucket.shards_fetched()) <= 8:
            together.wait(60)

    bucket.proxy.fault = hold_the_first_eight
    processes = [start_reader(url, options, seed, 1, 0, "no locks") for seed in range(8)]
    assert [finish(process) for process in processes] == [list(range(ROWS))] * 8


def test_a_waiter_stays_while_the_holder_shows_life(tmp_path, tune):
    tune(lock_heartbeat=0.02, lock_full_timeout=1.0, lock_timeout=1.0)
    events = []

    def wait():
        with locks.locked(str(tmp_path / "lock")):
            events.append("waiter")

    with locks.locked(str(tmp_path / "lock")):
        (waiter := threading.Thread(target=wait)).start()
        time.sleep(2)
        events.append("holder")
    waiter.join()
    assert events == ["holder", "waiter"]


def test_a_hundred_kills_of_four_processes_that_share_a_small_cache(bucket, tmp_path):
    url, options = remote(bucket, tmp_path, 30, limit=8 * SHARD, compression="zstd")
    rng, left_behind = random.Random(0), set()
    processes = [start_reader(url, options, seed, None) for seed in range(4)]
    try:
        for kill in range(100):
            victim = processes.pop(0)
            if kill % 5:  # the others die anywhere in their start-up
                assert victim.stdout.readline()
            time.sleep(rng.uniform(0, 0.05))
            victim.kill()
            assert without_bars(victim.communicate()[1]) == ""
            left_behind.update(path.suffix for path in tmp_path.glob("cache/*/*"))
            processes.append(start_reader(url, options, 4 + kill, None))
    finally:
        for process in processes:
            process.kill()
            process.communicate()
    assert {".part", ".lock"} <= left_behind
    assert finish(start_reader(url, options)) == list(range(600))
    assert {path.suffix for path in tmp_path.glob("cache/*/*")} == {""}
    assert disk_use(tmp_path / "cache") <= 8 * SHARD + 8


@pytest.mark.parametrize(("text", "size"), [("200GB", 2 * 10**11), ("1.5 mib", 3 * 2**19), ("77", 77), (5000, 5000)])
def test_sizes(tmp_path, monkeypatch, text, size):
    monkeypatch.setenv("FEEDLINE_CACHE_LIMIT", str(text))
    assert find_cache(tmp_path, text).quota._given == find_cache(tmp_path).quota._given == size


@pytest.mark.parametrize("limit", ["lots", "-1GB", 0, 1.5, "10 GB each"])
def test_bad_sizes(tmp_path, limit):
    with pytest.raises(fl.ConfigError, match="cache_limit"):
        fl.open(tmp_path, cache_limit=limit)


def test_a_shuffle_that_would_thrash_is_reported_with_the_window_that_fixes_it(bucket, tmp_path):
    url, options = remote(bucket, tmp_path, 40, limit=18 * SHARD, compression="gz")
    for ds in (fl.open(url, **options), fl.open(tmp_path / "data", **options)):
        for thrashing in (ds.shuffle(), ds.shuffle(window=32), fl.mix([ds.shuffle(window=8)] * 3).shuffle()):
            with pytest.warns(UserWarning, match=r"fetched over and over. Use shuffle\(window=8\)"):
                fl.Loader(thrashing, 16)
        for fine in (ds, ds.shuffle(window=8), ds.select(slice(100)).shuffle()):
            fl.Loader(fine, 16)


def test_a_shuffle_that_would_multiply_downloads_is_reported(bucket, tmp_path, monkeypatch):
    ds = fl.open(bucket.upload(even_corpus(tmp_path, 100, rows=2)), storage_options=bucket.options)
    options = {"global_batch_size": 96, "last": "drop"}
    with pytest.warns(UserWarning, match=r"every node downloads the whole dataset. Use shuffle\(window=48\)"):
        ranks(ds.shuffle(), 8, **options)
    for window, locality in ((64, True), (48, False)):
        with pytest.warns(UserWarning, match=r"downloaded about \d.* times. Use shuffle\(window=48\)"):
            ranks(ds.shuffle(window=window), 8, locality=locality, **options)
    ranks(ds.shuffle(window=48), 8, **options)
    ranks(fl.open(tmp_path).shuffle(), 8, **options)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    ranks(ds.shuffle(), 8, **options)


def test_without_read_ahead_the_least_recently_used_go_and_no_evicted_file_stays_mapped(bucket, tmp_path):
    url, options = remote(bucket, tmp_path, 30, limit=5 * SHARD, hashes=["sha1"])
    ds = fl.open(url, **options)
    for shard in range(1, 30):
        assert (fl.open(url, **options)[0]["id"], ds[ROWS * shard]["id"]) == (0, ROWS * shard)
    assert len(bucket.shards_fetched()) == 30
    assert len(ds._stage.source._shards.block_cache.held) <= 5
