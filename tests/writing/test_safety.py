import contextlib
import errno
import itertools
import json
import os
import re
import signal

import numpy as np
import pytest
from support import run_python, snapshot, start_python, token_corpus, wait_for, write_mds

import feedline as fl

# A worker holds at row 700 while there is a file `hold`, once it has made the file `held`.
SCRIPT = """
    import json, os, pathlib, sys, time, numpy as np, feedline as fl
    home = pathlib.Path(sys.argv[1])

    def slow(row):
        if row["id"] == 700 and (home / "hold").exists():
            (home / "pid").write_text(str(os.getpid()))
            (home / "pid").rename(home / "held")
            time.sleep(300)
        return {"input_ids": np.full(9, row["id"])}

    print(json.dumps(fl.write(fl.range(2000).map(slow), home / "out", shard_size=3000, **json.loads(sys.argv[2]))))
"""


def numbers(first, count=300):
    return fl.from_arrays({"input_ids": np.arange(first, first + count)[:, None].repeat(10, 1)})


def firsts(folder):
    """None if the folder does not open."""
    try:
        ds = fl.open(folder)
    except fl.FeedlineError:
        return None
    return ds.take(range(len(ds)))["input_ids"][:, 0].tolist()


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def is_running(pid):
    with contextlib.suppress(ProcessLookupError, FileNotFoundError):
        os.kill(pid, 0)
        return not os.path.isdir("/proc") or ") Z " not in open(f"/proc/{pid}/stat").read()
    return False


@contextlib.contextmanager
def held(home, **options):
    """A writing process, and its worker that is holding."""
    (home / "hold").touch()
    with start_python(SCRIPT, home, json.dumps({"workers": 2, **options})) as process:
        try:
            wait_for(lambda: (home / "held").exists() or process.poll() is not None)
            yield process, int((home / "held").read_text())
        finally:
            process.kill()
            (home / "hold").unlink()


def fails_at(row, shift=0):
    """It fails for as long as FAIL is set."""

    def fn(batch):
        if row in batch["id"] and "FAIL" in os.environ:
            raise RuntimeError("not now")
        return {"input_ids": batch["id"][:, None] + shift}

    return fn


def failing_at(row, rows=2000, shift=0):
    return fl.range(rows).map_batches(fails_at(row, shift))


def leave_unfinished(ds, out, monkeypatch, **options):
    with monkeypatch.context() as patch, pytest.raises(fl.DataError, match="not now"):
        patch.setenv("FAIL", "1")
        fl.write(ds, out, workers=1, shard_size=2000, **options)


@pytest.mark.parametrize("format", ["mds", "tokens"])
def test_a_killed_run_takes_its_workers_along_and_resumes(format, tmp_path, out):
    with held(tmp_path, format=format) as (process, worker):
        with pytest.raises(fl.ConfigError, match="Another process is writing"):
            fl.write(numbers(0), out, restart=True)
        process.kill()
        wait_for(lambda: not is_running(worker))
    assert firsts(out) is None and os.listdir(out) == [".feedline-writing"]
    finished = {path.stat().st_ino for path in out.glob(".*/*")}

    report = run_python(SCRIPT, tmp_path, json.dumps({"format": format, "workers": 3}))
    assert 0 < report["rows_resumed"] < 2000 and firsts(out) == list(range(2000))
    assert format == "tokens" or (out / "shard.00001.mds").stat().st_ino in finished
    assert run_python(SCRIPT, tmp_path / "anew", json.dumps({"format": format}))["rows_resumed"] == 0
    assert contents(out) == contents(tmp_path / "anew/out")


@pytest.mark.parametrize(("whom", "message"), [("worker", "was killed.*resume"), ("parent", "KeyboardInterrupt")])
def test_a_lost_worker_or_an_interrupt_ends_the_run_and_keeps_its_parts(whom, message, tmp_path, out):
    with held(tmp_path) as (process, worker):
        os.kill(*((worker, signal.SIGKILL) if whom == "worker" else (process.pid, signal.SIGINT)))
        assert re.search(message, process.communicate(timeout=120)[1]) and not is_running(worker)
    assert firsts(out) is None and run_python(SCRIPT, tmp_path, "{}")["rows_resumed"]


def killed_at(step, work):
    """Whether a process that does the work was killed, just before its step-th change to a folder."""
    if not (pid := os.fork()):
        try:
            steps = itertools.count()

            def counted(call):
                return lambda *args: os.kill(os.getpid(), signal.SIGKILL) if next(steps) == step else call(*args)

            for name in ("replace", "unlink", "rmdir", "fsync"):
                setattr(os, name, counted(getattr(os, name)))
            work()
            os._exit(0)
        finally:
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert code in (0, -signal.SIGKILL)
    return bool(code)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("old_format", [None, "mds", "tokens"])
@pytest.mark.parametrize("format", ["mds", "tokens"])
def test_a_kill_at_any_step_leaves_the_old_data_the_new_or_none(old_format, format, tmp_path):
    old, new, seen = old_format and list(range(300)), list(range(1000, 1300)), []
    options = {"workers": 0, "shard_size": 14_000}
    for step in itertools.count():
        out = tmp_path / str(step)
        if old_format:
            fl.write(numbers(0), out, format=old_format, **options)
            (out / "README.md").write_text("mine")

        def work(out=out):
            return fl.write(numbers(1000), out, format=format, overwrite=bool(old_format), **options)

        if not killed_at(step, work):
            break
        seen.append(firsts(out))
        assert not (out / "tokens.bin").exists() or firsts(out / "tokens") in (old, new)  # as Megatron opens it
        assert not (out / "index.json").exists() or seen[-1]  # and Streaming
        if old_format and seen[-1] is None:
            assert (out / ".feedline-writing/steps").exists()  # the new one is whole
        if seen[-1] != new or old_format or (out / ".feedline-writing/steps").exists():
            files = work()["files"]
            assert firsts(out) == new and len(os.listdir(out)) == files + bool(old_format)
    stages = [stage for stage, _ in itertools.groupby(seen)]
    assert stages == [old, new] or (stages == [old, None, new] and {old_format, format} != {"mds"})


def test_other_data_or_options_are_refused_until_a_restart(out, monkeypatch):
    def work():
        """Without the lock, whose time of change moves if a run is slow."""
        return {path: found for path, found in snapshot(out).items() if path.name != "lock"}

    leave_unfinished(failing_at(700), out, monkeypatch)
    before = work()
    for ds, options, reason in [
        (failing_at(700), {"compression": "zstd"}, "compression was None, and is now 'zstd'"),
        (failing_at(700), {"format": "tokens", "overwrite": True}, "format was 'mds'"),
        (failing_at(700, rows=2001), {}, "rows=2000"),
        (failing_at(700).shuffle(0), {}, "the pipeline was"),
        (failing_at(700, shift=1), {}, "a function of the pipeline has changed"),
        (fl.range(2000).map_batches(lambda batch: batch), {}, "a function of the pipeline has changed"),
    ]:
        with pytest.raises(fl.ConfigError, match=f"unfinished work.*{reason}.*restart=True"):
            fl.write(ds, out, shard_size=2000, **options)
    assert work() == before
    assert fl.write(failing_at(700, shift=1), out, restart=True)["rows_resumed"] == 0
    assert firsts(out) == list(range(1, 2001))


def test_a_change_out_of_the_functions_sight_shows_in_the_sample(out, monkeypatch):
    ds = failing_at(700).map(lambda row: {**row, "by": os.environ.get("USER_OF_MAP", "")})
    leave_unfinished(ds, out, monkeypatch)
    monkeypatch.setenv("USER_OF_MAP", "another")
    with pytest.raises(fl.ConfigError, match="come out differently"):
        fl.write(ds, out, shard_size=2000)


def test_a_source_that_changed_in_one_row_is_refused(tmp_path, out, monkeypatch):
    def source(odd):
        (tmp_path / "a.jsonl").write_text("".join(f'{{"id": {odd if i == 100 else i}}}\n' for i in range(2000)))
        return fl.open(tmp_path / "a.jsonl").map_batches(fails_at(700))

    leave_unfinished(source(100), out, monkeypatch)
    with pytest.raises(fl.ConfigError, match="gives other rows"):
        fl.write(source(101), out, shard_size=2000)


@pytest.mark.parametrize("kind", [list, np.array])
def test_so_is_data_in_memory(kind, out, monkeypatch):
    def source(odd):
        ids = kind([odd if i == 100 else i for i in range(2000)])
        return fl.from_arrays({"id": ids}).map_batches(fails_at(700))

    leave_unfinished(source(100), out, monkeypatch)
    with pytest.raises(fl.ConfigError, match="gives other rows"):
        fl.write(source(101), out, shard_size=2000)
    assert fl.write(source(100), out, shard_size=2000)["rows_resumed"]


def test_damaged_unfinished_work_is_redone(out, monkeypatch):
    leave_unfinished(failing_at(700), out, monkeypatch)
    work = out / ".feedline-writing"
    os.truncate(work / "parts", (work / "parts").stat().st_size - 9)
    first, second = (json.loads(line)[2][0]["name"] for line in (work / "parts").read_text().splitlines()[1:3])
    os.truncate(work / first, 10)
    (work / second).unlink()
    assert fl.write(failing_at(700), out, shard_size=2000)["rows_resumed"]
    assert firsts(out) == list(range(2000))


def test_a_full_disk_is_named_and_loses_nothing(out, monkeypatch, tune):
    tune(not_fork_safe=())  # only a fork sees the patch below
    fl.write(numbers(0), out)
    calls, fsync = itertools.count(), os.fsync

    def filling(fd):
        if next(calls) > 4:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(fd)

    with monkeypatch.context() as patch, pytest.raises(fl.FeedlineError, match="is full.*make room.*resume"):
        patch.setattr(os, "fsync", filling)
        fl.write(numbers(7), out, overwrite=True, shard_size=2000, workers=1)
    assert firsts(out) == list(range(300))
    assert fl.write(numbers(7), out, overwrite=True, shard_size=2000)["rows_resumed"]
    assert firsts(out) == list(range(7, 307))


def test_a_write_that_the_system_cuts_short_is_an_error(out):
    code = """
        import json, resource, sys, feedline as fl
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        try:
            fl.write(fl.range(20_000), sys.argv[1])
        except fl.FeedlineError as error:
            print(json.dumps(str(error)))
    """
    assert "File too large" in run_python(code, out) and not out.exists()


def test_nothing_is_replaced_unasked_and_only_the_dataset_when_asked(out, mosaic_rows):
    write_mds(out, {"input_ids": "ndarray:int64"}, numbers(0), size_limit=5000, compression="zstd")
    mine = {"README.md": b"a", "tokenizer.json": b"{}", ".gitignore": b"*", "shard.notes": b"b"}
    for name, data in mine.items():
        (out / name).write_bytes(data)
    before = snapshot(out)
    with pytest.raises(fl.ConfigError, match="is not empty.*overwrite=True"):
        fl.write(numbers(5), out)
    assert snapshot(out) == before
    fl.write(numbers(5), out, overwrite=True)
    assert firsts(out) == [row["input_ids"][0] for row in mosaic_rows(out)] == list(range(5, 305))
    assert contents(out).items() > mine.items() and len(contents(out)) == len(mine) + 2


@pytest.mark.parametrize("name", ["index.json", "tokens.bin", "tokens.idx", "val/index.json", "a.parquet", "x.mds"])
def test_other_data_is_never_replaced_or_hidden(name, out):
    (out / name).parent.mkdir(parents=True)
    (out / name).write_text('{"version": 2, "shards": [{"raw_data": {"basename": "../thesis.mds"}}]}')
    before = snapshot(out)
    for format in ("mds", "tokens"):
        with pytest.raises(fl.ConfigError, match=f"{name} is not part of a dataset that can be replaced"):
            fl.write(numbers(0), out, format=format, overwrite=True)
    assert snapshot(out) == before


@pytest.mark.parametrize("kind", ["mds", "merged", "tokens", "jsonl", "linked"])
def test_the_source_is_never_the_destination(kind, tmp_path, out):
    if kind == "merged":
        token_corpus(out, [3, 3])
    elif kind == "jsonl":
        out.mkdir()
        (out / "a.jsonl").write_text('{"input_ids": [1]}\n')
    else:
        fl.write(numbers(0), out, format="tokens" if kind == "tokens" else "mds")
    (tmp_path / "link").symlink_to(out)
    before, ds = snapshot(out), fl.open(tmp_path / "link" if kind == "linked" else out)
    with pytest.raises(fl.ConfigError, match="is being read"):
        fl.write(fl.concat([ds.shuffle(0), ds]), out, overwrite=True)
    assert snapshot(out) == before


@pytest.mark.parametrize("format", ["mds", "tokens"])
@pytest.mark.parametrize(("source", "out"), [("a", "a/out"), ("a", "link/b/out"), ("a/*", "a/out"), ("a/**", "a/b/c")])
def test_a_destination_that_the_source_would_find_is_refused(tmp_path, source, out, format):
    (tmp_path / "a").mkdir()
    (tmp_path / "link").symlink_to("a")
    (tmp_path / "a/rows.jsonl").write_text('{"input_ids": [1, 2]}\n' * 9)
    with pytest.raises(fl.ConfigError, match="which is being read.*outside it"):
        fl.write(fl.open(tmp_path / source).select(slice(2)), tmp_path / out, format=format, workers=0)
    assert os.listdir(tmp_path / "a") == ["rows.jsonl"]


@pytest.mark.parametrize(("source", "out"), [("a", "a/_out"), ("a", "ab"), ("a/*.jsonl", "a/out"), ("a/*", "a/_out")])
def test_a_destination_that_the_source_passes_over_is_written(tmp_path, source, out):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/rows.jsonl").write_text('{"input_ids": [1, 2]}\n' * 9)
    fl.write(fl.open(tmp_path / source).select(slice(2)), tmp_path / out, workers=0)
    assert (len(fl.open(tmp_path / source)), len(fl.open(tmp_path / out))) == (9, 2)


def test_unfinished_work_is_refused_once_other_documents_are_excluded(out, monkeypatch):
    documents = fl.from_arrays({"id": np.arange(2000), "input_ids": np.arange(2000)[:, None]})

    def packs(row):
        kept = documents.pack(1, columns=["id"]).exclude(fl.Loader(documents, 1).rows_at(row))
        return kept.map_batches(lambda batch: {"id": batch["input_ids"][:, 0]}).map_batches(fails_at(700))

    leave_unfinished(packs(100), out, monkeypatch)
    with pytest.raises(fl.ConfigError, match="other documents are excluded"):
        fl.write(packs(101), out, shard_size=2000)


def test_a_folder_of_pictures_is_not_hidden_but_a_plot_beside_a_dataset_may_stay(tmp_path):
    (tmp_path / "plot.png").write_bytes(b"")
    with pytest.raises(fl.ConfigError, match=r"plot\.png is not part of a dataset"):
        fl.write(fl.range(3), tmp_path, overwrite=True)
    fl.write(fl.range(3), tmp_path / "out")
    (tmp_path / "plot.png").rename(tmp_path / "out/plot.png")
    fl.write(fl.range(5), tmp_path / "out", overwrite=True)
    assert len(fl.open(tmp_path / "out")) == 5
