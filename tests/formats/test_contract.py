"""What holds for every format. A new one joins by an entry in `writers.FORMATS`."""

import os
import pickle
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from formats.writers import FORMATS, Format, ids_in, parts_of
from support import flat, order, ranks, run_python, snapshot, through_json

import feedline as fl
from feedline.testing import check_source

SIZES = [17, 9, 23, 12, 20, 15]
ROWS = sum(SIZES)
ALL = list(range(ROWS))

pytestmark = pytest.mark.filterwarnings("ignore:With window=2")  # small, so that few files make several windows


class Corpus(NamedTuple):
    name: str
    format: Format
    folder: Path

    @property
    def sizes(self):
        """The rows in each file. Hugging Face's writer cuts its own, evenly."""
        return [ROWS // len(SIZES)] * len(SIZES) if self.name == "hf" else SIZES

    def open(self, path=None, **options):
        path = path or self.folder
        return fl.open(self.format.load(path) if self.format.load else path, **dict(self.format.options), **options)

    def copy(self, folder):
        return shutil.copytree(self.folder, folder)

    def write(self, folder, parts):
        folder.mkdir(parents=True)
        self.format.write(folder, parts)
        return folder


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    written = {}

    def corpus_of(name):
        if name not in written:
            corpus = Corpus(name, FORMATS[name], tmp_path_factory.mktemp(name) / "data")
            corpus.write(corpus.folder, parts_of(SIZES))
            written[name] = corpus
        return written[name]

    return corpus_of


@pytest.fixture(params=FORMATS)
def corpus(request, corpora):
    return corpora(request.param)


def only(condition):
    return pytest.mark.parametrize("corpus", [name for name, kind in FORMATS.items() if condition(kind)], indirect=True)


in_files = only(lambda kind: not kind.load)
in_shards = only(lambda kind: not (kind.load or kind.has_file_per_row))  # test_folders.py has these for the others


def batches_of(loader):
    return [ids_in(batch) for batch in loader]


def test_it_passes_the_public_check(corpus):
    check_source(corpus.open())


def steps_of(loaders, count):
    return [flat(ids_in(batch) for loader in loaders for batch in next(loader.steps())) for _ in range(count)]


def test_rows_come_in_stored_order(corpus):
    ds = corpus.open()
    assert (len(ds), sorted(ds.columns)) == (ROWS, sorted(corpus.format.columns))
    assert flat(batches_of(fl.Loader(ds, 10))) == ALL
    assert ids_in(ds.take([95, 3, 3, 40, 0])) == [95, 3, 3, 40, 0]
    np.testing.assert_equal(
        {name: np.asarray(value) for name, value in ds[30].items()},
        {name: np.asarray(values[0]) for name, values in ds.take([30]).items()},
    )


def test_a_full_shuffle_gives_the_same_batches_in_every_format(corpus):
    ours, reference = (fl.Loader(ds.shuffle(3), 10) for ds in (corpus.open(), fl.range(ROWS)))
    for _ in range(2):
        assert batches_of(ours) == batches_of(reference)


@pytest.mark.parametrize("window", [None, 2])
def test_every_row_comes_exactly_once_over_all_ranks(corpus, window):
    loaders = ranks(corpus.open().shuffle(0, window=window), 3, 5)
    epochs = [[batches_of(loader) for loader in loaders] for _ in range(2)]
    for by_rank in epochs:
        assert len({len(batches) for batches in by_rank}) == 1
        assert sorted(flat(flat(by_rank))) == ALL
    assert epochs[0] != epochs[1]


@in_shards
def test_a_window_shuffle_mixes_that_many_files_at_a_time(corpus):
    ds = corpus.open()
    ids = flat(batches_of(fl.Loader(ds.shuffle(0, window=2), 2)))
    blocks = ds._stage.layout.locate(np.array(ids))[0].reshape(-1, 2)
    assert ds._stage.layout.sizes.tolist() == corpus.sizes
    assert np.count_nonzero(np.diff(np.sort(blocks, axis=1), axis=0).any(axis=1)) <= len(SIZES)
    assert sorted(ids) == ALL != ids


@pytest.mark.parametrize("window", [None, 2])
def test_a_run_resumes_on_another_number_of_ranks(corpus, window):
    def loaders(world_size):
        return ranks(corpus.open().shuffle(1, window=window), world_size, global_batch_size=12)

    before, after = loaders(4), loaders(3)
    first = steps_of(before, 5)
    for loader in after:
        loader.load_state_dict(through_json(before[-1].state_dict()))
    assert first + steps_of(after, 7) == steps_of(loaders(1), 12)


def test_columns_are_chosen(corpus):
    for name in corpus.format.columns:
        batch = corpus.open(columns=[name]).take([50, 7])
        assert (list(batch), ids_in(batch)) == ([name], [50, 7])


def test_a_missing_column_lists_those_that_exist(corpus):
    with pytest.raises(fl.ConfigError, match="'label'") as error:
        corpus.open(columns=["label"])
    assert all(repr(name) in str(error.value) for name in corpus.format.columns)


def test_a_missing_split_lists_those_that_exist(corpus, tmp_path):
    corpus.copy(tmp_path / "train")
    corpus.write(tmp_path / "test", parts_of([4], first_id=500))
    if corpus.name.startswith("hf"):
        (tmp_path / "dataset_dict.json").write_text('{"splits": ["train", "test"]}')
    assert batches_of(fl.Loader(corpus.open(tmp_path, split="test"), 4)) == [[500, 501, 502, 503]]
    for split in ("dev", None):
        with pytest.raises(fl.FeedlineError) as error:
            corpus.open(tmp_path, split=split)
        assert "'train'" in str(error.value) and "'test'" in str(error.value)


def test_batches_are_writable_and_the_callers_own(corpus):
    ds = corpus.open()
    for _ in range(2):
        for batches in ([ds.take(range(8)), ds.take(range(8))], list(fl.Loader(ds, 8))):
            assert flat(map(ids_in, batches)) in (ALL, 2 * ALL[:8])
            while batches:
                untouched = list(map(ids_in, batches[1:]))
                for values in batches.pop(0).values():
                    values[:] = [0] * len(values) if isinstance(values, list) else 0
                assert list(map(ids_in, batches)) == untouched


def test_threads_share_a_dataset(corpus):
    ds, requests = corpus.open(), np.random.default_rng(0).integers(ROWS, size=(16, 20)).tolist()
    with ThreadPoolExecutor(4) as threads:
        assert list(map(ids_in, threads.map(ds.take, requests))) == requests


def test_a_dataset_in_use_is_pickled_into_a_new_process_and_forked_there(corpus, tmp_path):
    ds = corpus.open().shuffle(0)
    expected = flat(batches_of(fl.Loader(ds, 16)))
    (tmp_path / "dataset").write_bytes(pickle.dumps(ds))
    code = """
        import os, pickle, signal, sys, warnings
        import feedline as fl
        warnings.filterwarnings("ignore", ".*fork")
        def read(name):
            with open(f"{sys.argv[1]}/{name}", "wb") as file:
                pickle.dump(list(fl.Loader(ds, 16)), file)
        with open(f"{sys.argv[1]}/dataset", "rb") as file:
            ds = pickle.load(file)
        read("spawned")
        if not (pid := os.fork()):
            signal.alarm(120)
            read("forked")
            os._exit(0)
        print(os.waitpid(pid, 0)[1])
    """
    assert run_python(code, tmp_path) == 0
    for name in ("spawned", "forked"):
        assert flat(batches_of(pickle.loads((tmp_path / name).read_bytes()))) == expected


def test_a_read_only_folder_is_read_and_left_as_it_was(corpus, tmp_path):
    folder = corpus.copy(tmp_path / "beside" / "data")
    paths = [folder, *folder.rglob("*")]
    before = snapshot(folder.parent)
    try:
        for path in paths:
            path.chmod(0o555 if path.is_dir() else 0o444)
        loader = fl.Loader(corpus.open(folder).shuffle(0, window=2), 16)
        assert sorted(flat(batches_of(loader))) == ALL and loader.state_dict()
        assert snapshot(folder.parent) == before
    finally:
        for path in paths:
            path.chmod(0o755)


def test_without_a_cache_nothing_is_written_and_nothing_changes(corpus):
    uncached = fl.Loader(corpus.open(cache=False).shuffle(0, window=2), 16)
    expected = batches_of(uncached), uncached.state_dict()
    assert not list(Path(os.environ["XDG_CACHE_HOME"]).glob("feedline/*"))
    for _ in ("cold", "warm"):
        cached = fl.Loader(corpus.open().shuffle(0, window=2), 16)
        assert (batches_of(cached), cached.state_dict()) == expected


def test_a_state_moves_to_a_copy_but_not_to_other_rows(corpus, tmp_path):
    def loader(folder):
        return fl.Loader(corpus.open(folder).shuffle(0, window=2), 8)

    original, copy = loader(corpus.folder), loader(corpus.copy(tmp_path / "moved"))
    steps_of([original], 3)
    state = through_json(original.state_dict())
    copy.load_state_dict(state)
    assert batches_of(copy) == batches_of(original)
    with pytest.raises(fl.StateError):
        loader(corpus.write(tmp_path / "other", parts_of(SIZES, first_id=1000))).load_state_dict(state)


@in_files
def test_a_warm_cache_does_not_hide_new_data(corpus, tmp_path):
    for first_id in (1000, 2000):
        ds = corpus.open(corpus.write(tmp_path / "data", parts_of([5, 5], first_id)))
        assert flat(batches_of(fl.Loader(ds, 4))) == list(range(first_id, first_id + 10))
        shutil.rmtree(tmp_path / "data")


@in_shards
def test_rows_at_names_the_file_and_the_row(corpus):
    loader = fl.Loader(corpus.open().shuffle(0), ROWS)
    origins = sorted(loader.rows_at(0), key=lambda origin: origin.row_in_source)
    assert [origin.row_in_source for origin in loader.rows_at(0)] == order(fl.range(ROWS).shuffle(0))
    files = list(dict.fromkeys(origin.file for origin in origins))
    assert [(origin.file, origin.row) for origin in origins] == [
        (file, row) for file, size in zip(files, corpus.sizes, strict=True) for row in range(size)
    ]
    assert all(Path(file).exists() and Path(file).is_relative_to(corpus.folder) for file in files)


@in_files
@pytest.mark.parametrize("cache", [None, False])
def test_a_bucket_gives_the_same_batches_and_state(corpus, bucket, cache):
    remote = corpus.open(bucket.upload(corpus.folder), storage_options=bucket.options, cache=cache)
    ours, local = (fl.Loader(ds.shuffle(0, window=2), 16) for ds in (remote, corpus.open()))
    assert steps_of([ours], 2) == steps_of([local], 2)
    assert ours.state_dict() == local.state_dict()
    assert batches_of(ours) == batches_of(local)
    assert not re.search("dummy-secret", repr(remote) + repr(ours.rows_at(0)))


@in_shards
def test_a_damaged_file_is_named(corpus, tmp_path):
    folder = corpus.copy(tmp_path / "data")
    file = Path(fl.Loader(corpus.open(folder), 1).rows_at(40)[0].file)
    contents = file.read_bytes()
    file.write_bytes(contents[: len(contents) // 4 * 2] + b"\xff" * 3)
    with pytest.raises(fl.DataError, match=re.escape(str(folder))) as error:
        list(fl.Loader(corpus.open(folder), 16))
    assert file.name in str(error.value)


@only(lambda kind: kind.has_one_schema and not kind.load)
def test_files_that_conflict_are_named(corpus, tmp_path):
    odd = corpus.write(tmp_path / "odd", [{"id": ["a", "b"], "input_ids": np.ones((2, 8), np.int32)}])
    with pytest.raises(fl.FeedlineError, match=re.escape(str(odd))):
        len(corpus.open([corpus.folder, odd]))
