"""Hub datasets, through the real `datasets` client in processes of its own, against a stand-in Hub."""

import io
import json
import os
import shutil
import threading
import time

import pyarrow as pa
import pytest
from hub import Hub, client_code, parquet
from PIL import Image
from support import FIXTURES, finish, snapshot, start_python

import feedline as fl
import feedline.hf

URL = "hf://datasets/team/quiz"
CARD = b"""---
configs:
- config_name: easy
  default: true
  data_files:
  - {split: train, path: easy/train*}
  - {split: test, path: easy/test*}
- config_name: hard
  data_files: hard/*
dataset_info:
- config_name: easy
  features:
  - {name: id, dtype: int64}
  - {name: label, dtype: {class_label: {names: {'0': 'no', '1': 'yes'}}}}
  - {name: ids, list: int64}
---
"""
OPEN = f"""
    import json
    import feedline as fl
    from feedline.formats.hf import hub
    hub.PATIENCE = float(sys.argv[1]) or hub.PATIENCE
    if sys.argv[1] == "0":  # as on a filesystem where one process does not see another's lease
        import filelock, os
        lease = filelock.SoftFileLease
        filelock.SoftFileLease = lambda path, **options: lease(path + str(os.getpid()), **options)
    print("started", flush=True)
    print(json.dumps([row["id"] for row in fl.open("{URL}", split="train")]))
"""
TRYING = """
    import json
    import feedline as fl, feedline.hf
    def attempt(action, *arguments, **options):
        try:
            return len(action(*arguments, **options) or ())
        except fl.FeedlineError as error:
            return f"{'ConfigError' if isinstance(error, fl.ConfigError) else 'DataError'}: {error}"
"""


def rows(first, count):
    ids = range(first, first + count)
    return parquet(pa.table({"id": ids, "label": [i % 2 for i in ids], "ids": [[i] * (i % 3 + 1) for i in ids]}))


def quiz(first=0):
    parts = {"easy/train-0": (0, 4), "easy/train-1": (4, 6), "easy/test": (100, 3), "hard/train": (200, 2)}
    return {"README.md": CARD, **{f"{name}.parquet": rows(first + at, count) for name, (at, count) in parts.items()}}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub() as hub:
        hub.push("team/quiz", quiz())
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        monkeypatch.setattr("feedline.formats.hf.building._import_datasets", None)  # this process is always warm
        environment = hub.environment(tmp_path / "home")
        hub.start = lambda code, *args, cold=True, **more: start_python(
            client_code(code, cold), *args, env={**environment, **more}
        )
        hub.run = lambda *args, **options: finish(hub.start(*args, **options))
        yield hub


def wait_until(condition):
    deadline = time.monotonic() + 170
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def ids(url=URL, **options):
    return [row["id"] for row in fl.open(url, **options)]


def leftovers(folder):
    return [path.name for path in folder.rglob("*") if ".part" in path.name or ".claim" in path.name]


def test_eight_processes_download_once_and_then_nobody_asks_again(hub, tmp_path):
    hub.serving.clear()
    # Each has a `datasets` cache of its own, whose locks therefore share nothing.
    processes = [hub.start(OPEN, 170, HF_HUB_CACHE=str(tmp_path / f"hub{n}")) for n in range(8)]
    assert [process.stdout.readline() for process in processes] == ["started\n"] * 8
    hub.serving.set()
    assert [finish(process) for process in processes] == [list(range(10))] * 8
    assert hub.downloads() == ["train-0.parquet", "train-1.parquet"]
    assert leftovers(tmp_path / "home") == []
    assert not [path for path in (tmp_path / "home" / "feedline").rglob("*") if path.stat().st_mode & 0o077]

    hub.requests.clear()
    warm = f"""
        import json
        import feedline as fl
        rows = [row["id"] for row in fl.open("{URL}", split="train")]
        print(json.dumps([rows, sorted({{"datasets", "huggingface_hub"}} & set(sys.modules))]))
    """
    assert hub.run(warm, cold=False) == [list(range(10)), []]
    assert hub.requests == []


def test_a_download_changes_neither_the_environment_nor_datasets(hub):
    code = f"""
        import json, os
        import feedline as fl
        module = datasets.download.download_manager
        before, unset = dict(vars(module)), []
        sys.addaudithook(lambda event, arguments: event == "os.unsetenv" and unset.append(arguments[0]))
        print(json.dumps([len(fl.open("{URL}", split="train")), b"HF_HOME" in unset, vars(module) == before]))
    """
    assert hub.run(code) == [10, False, True]


def test_killing_the_downloader_strands_no_one(hub, tmp_path):
    hub.serving.clear()
    with hub.start(OPEN, 3) as doomed:
        try:
            wait_until(hub.downloads)
            waiters = [hub.start(OPEN, 3) for _ in range(2)]
            assert [waiter.stdout.readline() for waiter in waiters] == ["started\n"] * 2
        finally:
            doomed.kill()
    hub.serving.set()
    assert [finish(waiter) for waiter in waiters] == [list(range(10))] * 2
    assert leftovers(tmp_path / "home/feedline") == []


def test_rivals_that_download_at_once_read_the_same_rows(hub, tmp_path):
    hub.serving.clear()
    first = hub.start(OPEN, 0, HF_HUB_CACHE=str(tmp_path / "hub0"))
    wait_until(hub.downloads)
    hub.push("team/quiz", quiz(1000))
    others = [hub.start(OPEN, 0, HF_HUB_CACHE=str(tmp_path / f"hub{n}")) for n in (1, 2)]
    wait_until(lambda: hub.downloads().count("train-0.parquet") == 3)
    hub.serving.set()
    assert [finish(process) for process in (first, *others)] == [ids(split="train")] * 3
    assert leftovers(tmp_path / "home") == []


def test_rows_order_and_features_are_those_of_load_dataset(hub, tmp_path):
    picture = io.BytesIO()
    Image.new("RGB", (3, 2), "red").save(picture, "png")
    hub.push("team/pets", {"train/cat/a.png": picture.getvalue(), "train/dog/b.png": picture.getvalue()})
    code = """
        import json
        import feedline as fl, feedline.hf
        cases = [
            (("team/quiz", None, "train"), {}),
            (("team/quiz", "hard", "train"), {}),
            (("team/quiz", None, "train[20%:-3]+test"), {}),
            (("team/quiz", None, "all"), {}),
            (("team/quiz", None, "train"), {"data_files": "easy/train-1.parquet"}),
            (("team/pets", None, "train"), {}),
        ]
        for (path, name, split), options in cases:
            ours = feedline.hf.load_dataset(path, name, split, **options)
            theirs = datasets.load_dataset(path, name, split=split, **options)
            assert type(ours) is datasets.Dataset and ours.features == theirs.features
            assert [repr(row.get("ids")) for row in ours] == [repr(row.get("ids")) for row in theirs]
            assert list(ours["label"]) == list(theirs["label"])
            if path == "team/quiz" and split == "train":
                assert list(fl.open("hf://datasets/" + path, name=name, split=split, **options)) == list(theirs)
        assert len(feedline.hf.load_dataset("team/quiz", split="train[10:]")) == 0
        whole = feedline.hf.load_dataset("team/quiz")
        print(json.dumps([type(whole).__name__, whole.num_rows, whole["test"].features["label"].names]))
    """
    assert hub.run(code) == ["DatasetDict", {"train": 10, "test": 3}, ["no", "yes"]]
    for cache in ("hub", "datasets"):
        shutil.rmtree(tmp_path / "home" / cache)
    assert [(row["image"].size, row["label"]) for row in fl.open("hf://datasets/team/pets")] == [
        ((3, 2), 0),
        ((3, 2), 1),
    ]


def test_the_revision_stays_pinned_until_a_refresh(hub):
    old = hub.branches["team/quiz"]["main"]
    hub.run(OPEN, 170)
    running = fl.open(URL, split="train")
    new, _ = hub.push("team/quiz", quiz(1000)), hub.push("team/quiz", quiz(2000), "refs/pr/1")
    code = """
        import json
        import feedline as fl, feedline.hf
        loaded = [feedline.hf.load_dataset("team/quiz", "hard", "train", revision=r) for r in (None, "refs/pr/1")]
        print(json.dumps([[dataset[0]["id"] for dataset in loaded], feedline.hf.refresh("team/quiz")]))
    """
    assert hub.run(code) == [[200, 2200], new]
    assert [ids(split="train")[0], ids(name="hard")[0], ids(name="hard", revision="refs/pr/1")[0]] == [1000, 1200, 2200]
    assert running[0]["id"] == ids(split="train", revision=old)[0] == ids(f"{URL}@{old}", split="train")[0] == 0
    assert [ids(f"{URL}@{ref}", name="hard")[0] for ref in ("refs/pr/1", "refs%2Fpr%2F1")] == [2200, 2200]
    with pytest.raises(fl.ConfigError, match=f"^{URL} has the splits 'train', 'test'"):
        fl.open(URL)
    with pytest.raises(fl.ConfigError, match="fl.concat"):
        fl.open([URL, URL])


def test_preparing_many_at_once_into_a_folder_that_is_then_read_only(hub, tmp_path):
    for number in range(5):
        hub.push(f"team/set{number}", {"test.jsonl": json.dumps({"id": number}).encode()})
    hub.serving.clear()
    code = """
    wanted = [*(f"team/set{n % 5}" for n in range(6)), "team/gone", ("team/quiz", "hard"), {"path": "team/lost"}]
    print(json.dumps(attempt(feedline.hf.prepare, wanted, cache=sys.argv[1])))
    """
    process = hub.start(TRYING + code, shelf := tmp_path / "shelf")
    wait_until(lambda: len(hub.downloads()) == 6)  # all in flight together
    hub.serving.set()
    assert finish(process).startswith(
        "DataError: 2 of 9 datasets could not be prepared:\n- Cannot read hf://datasets/team/gone"
    )
    assert len(hub.downloads()) == 6
    for path in (shelf, *shelf.rglob("*")):
        path.chmod(0o555)
    before = snapshot(shelf)
    assert [ids(f"hf://datasets/team/set{number}", cache=shelf) for number in range(5)] == [[n] for n in range(5)]
    assert feedline.hf.load_dataset("team/quiz", "hard", "train", cache=shelf)[0]["id"] == 200
    assert snapshot(shelf) == before


def test_a_download_leaves_the_environment_alone(hub, tmp_path):
    code = """
    changes = []
    sys.addaudithook(lambda event, _: event in ("os.putenv", "os.unsetenv") and changes.append(event))
    feedline.hf.prepare([("team/quiz", "hard")], cache=sys.argv[1])
    print(json.dumps(changes))
    """
    assert finish(hub.start(TRYING + code, tmp_path / "shelf")) == []


def test_only_the_split_that_is_asked_for_is_fetched_and_it_is_kept_once(hub, tmp_path):
    picture = io.BytesIO()
    Image.new("RGB", (3, 2), "red").save(picture, "png")
    pets = ("train/cat/a.png", "train/dog/b.png", "test/dog/c.png")
    hub.push("team/pets", dict.fromkeys(pets, picture.getvalue()))
    hub.push("team/notes", {"train.jsonl": b'{"x": 0.5, "y": "a"}', "test.jsonl": b'{"x": 2}'})
    hub.push("team/quiz", {"default/test/0000.parquet": rows(7, 1)}, "refs/convert/parquet")
    code = f"""
    print(json.dumps([
        attempt(fl.open, "{URL}"),
        attempt(fl.open, "{URL}", split="test"),
        attempt(fl.open, "{URL}@~parquet"),
        [row["label"] for row in fl.open("hf://datasets/team/pets", split="test")],
        list(feedline.hf.load_dataset("team/notes", split="train+test")),
    ]))
    """
    no_split, *found = hub.run(TRYING + code)
    assert "has the splits 'train', 'test'" in no_split
    assert found == [3, 1, [1], [{"x": 0.5, "y": "a"}, {"x": 2.0, "y": None}]]  # a dog is 1, as in train
    assert hub.downloads() == ["0000.parquet", "c.png", "test.jsonl", "test.parquet", "train.jsonl"]
    assert not [path for path in (tmp_path / "home").rglob("*") if path.suffix in (".parquet", ".png", ".jsonl")]
    assert len(list((tmp_path / "home").rglob("*.arrow"))) == 5

    hub.requests.clear()
    assert ids(split="test") == [100, 101, 102]
    with pytest.raises(fl.ConfigError, match="The splits are 'train', 'test'"):
        fl.open(URL, split="dev")
    assert hub.requests == []


def test_a_split_too_large_to_copy_is_refused_with_a_pattern_for_just_its_files(hub):
    names = ["data/2023/train-000", "data/2024/train-001", "data/2024/test-000"]
    commit = hub.push("team/web", {f"{name}.parquet": rows(n, 1) for n, name in enumerate(names)})
    hub.push("team/dense", {"train.parquet": parquet(pa.table({"text": ["a" * 1000] * 1000}))})
    sizes = [hub.entries(commit)[f"{name}.parquet"] for name in names[:2]]
    code = """
    import shutil
    shutil.disk_usage = lambda path, usage=shutil.disk_usage: usage(path)._replace(free=10**12)
    errors = [attempt(fl.open, "hf://datasets/team/web", split="train")]
    shutil.disk_usage = lambda path, usage=shutil.disk_usage: usage(path)._replace(free=10**11)
    errors.append(attempt(feedline.hf.prepare, ["team/web"]))
    shutil.disk_usage = lambda path, usage=shutil.disk_usage: usage(path)._replace(free=10**6)
    errors.append(attempt(fl.open, "hf://datasets/team/dense"))
    print(json.dumps([*errors, attempt(fl.open, "hf://datasets/team/web", split="test")]))
    """
    for entry in sizes:
        entry["size"] = 15 * 10**9
    unasked, no_room, grown, small = hub.run(TRYING + code)
    url = f"hf://datasets/team/web@{commit}/data/*/train-*.parquet"
    assert "its files hold 30.0 GB" in unasked and f"fl.open({url!r})" in unasked
    assert "the disk has 100.0 GB free" in no_room and url in no_room
    assert grown.startswith("ConfigError") and "too large to copy" in grown
    assert (small, hub.downloads()) == (1, ["test-000.parquet", "train.parquet"])


def test_olmos_layout(hub, tmp_path):
    for name in ("none", "big"):
        shutil.copytree(FIXTURES / "hf_dataset/data/three_shards", tmp_path / "olmo/team/quiz" / name / "validation")
    before = snapshot(tmp_path / "olmo")
    for name in (None, "big"):
        assert ids(name=name, split="validation", cache=tmp_path / "olmo") == list(range(50))
        assert len(feedline.hf.load_dataset("team/quiz", name, "validation", cache=tmp_path / "olmo")) == 50
    assert feedline.hf.load_dataset("team/quiz", cache=tmp_path / "olmo").num_rows == {"validation": 50}
    assert snapshot(tmp_path / "olmo") == before


def test_mistakes_are_named_and_leave_nothing_behind(hub, tmp_path):
    hub.push("team/secret", {"train.parquet": rows(0, 2)})
    hub.push("team/broken", {"train.parquet": b"PAR1 nonsense"})
    hub.push("team/gated", {"train.parquet": rows(0, 2)})
    hub.tokens["team/secret"] = hub.gates["team/gated"] = "dummy-token"
    code = f"""
    (blocked := __import__("pathlib").Path(sys.argv[1])).write_text("")
    print(json.dumps([
        attempt(fl.open, "{URL}", split="dev"),
        attempt(fl.open, "{URL}", name="medium"),
        attempt(fl.open, "{URL}", revision="v9"),
        attempt(fl.open, "{URL}", cache=blocked / "below"),
        attempt(fl.open, "hf://datasets/team/secret"),
        attempt(fl.open, "hf://datasets/team/broken"),
        attempt(fl.open, "hf://datasets/team/gated"),
        attempt(fl.open, "hf://datasets/team/secret", token="dummy-token"),
    ]))
    """
    datasets_is_quiet = {"DATASETS_VERBOSITY": "critical", "HF_HUB_VERBOSITY": "critical"}
    *errors, secret_rows = hub.run(TRYING + code, tmp_path / "file", **datasets_is_quiet)
    expected = [
        ("ConfigError", "The splits are 'train', 'test'"),
        ("ConfigError", "['easy', 'hard']"),
        ("DataError", "Check revision="),
        ("DataError", "none can be made there"),
        ("DataError", "needs HF_TOKEN"),
        ("DataError", "Cannot load hf://datasets/team/broken"),
        ("DataError", "is a gated dataset"),
    ]
    for error, (kind, text) in zip(errors, expected, strict=True):
        assert error.startswith(kind) and text in error, error
    assert secret_rows == 2
    assert "train-0.parquet" not in hub.downloads()
    assert leftovers(tmp_path / "home/feedline") == []
    assert not any(b"dummy-token" in (found or [b""])[0] for found in snapshot(tmp_path / "home/feedline").values())


def test_waiters_share_a_failure_and_a_later_attempt_does_not(tmp_path, monkeypatch):
    attempts, waiting, errors, started = [], threading.Semaphore(0), [], set()

    def unreachable(request, token):
        attempts.append([waiting.acquire(timeout=60) for _ in range(0 if attempts else 4)])
        raise fl.DataError("The Hub is down.")

    def note_waiter():
        if threading.get_ident() not in started:
            started.add(threading.get_ident())
            waiting.release()

    def prepare():
        with pytest.raises(fl.DataError, match="The Hub is down") as caught:
            feedline.hf.prepare(["team/quiz"], cache=tmp_path)
        errors.append(caught.value)

    monkeypatch.setattr("feedline.formats.hf.hub.latest_commit", unreachable)
    monkeypatch.setattr("feedline.formats.hf.hub.pause", note_waiter)
    threads = [threading.Thread(target=prepare) for _ in range(4)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    assert (len(attempts), len(errors)) == (1, 4)
    prepare()
    assert len(attempts) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"path": "../up"}, "does not name a Hub dataset"),
        ({"path": os.sep + "data/set"}, "use fl.open"),
        ({"path": "team/quiz@a", "revision": "b"}, "Give one"),
        ({"path": "team/quiz", "name": 3}, "name must be a text"),
        ({"path": "team/quiz", "split": ["train"]}, "split must be a text"),
        ({"path": "team/quiz", "data_files": []}, "data_files must be"),
        ({"path": "team/quiz", "cache": "s3://bucket"}, "cache must be a folder"),
    ],
)
def test_bad_arguments(hub, arguments, message):
    with pytest.raises(fl.ConfigError, match=message):
        feedline.hf.load_dataset(**arguments)
