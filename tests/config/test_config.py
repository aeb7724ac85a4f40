"""A config gives the loader that the same calls in Python give."""

import textwrap

import numpy as np
import pytest
from support import FIXTURES, checked_ids, even_corpus, ids, run_python

import feedline as fl
from feedline import samplers
from feedline.dataset.pipeline import sources_of
from feedline.loader.loader import Internals


def written(folder, text, name="config.yaml"):
    folder.mkdir(exist_ok=True)
    (folder / name).write_text(textwrap.dedent(text))
    return folder / name


def same(loader, expected):
    assert ids(loader) == ids(expected)
    assert loader.state_dict() == expected.state_dict()


def test_a_scheduled_mixture_with_paths_from_the_files_folder(tmp_path, monkeypatch):
    home = tmp_path / "runs [1]"
    web, code = even_corpus(home / "web", 12), even_corpus(home / "code-0", 9, first_id=1000)
    path = written(
        home,
        """
        dataset:
          mix:
            web: &source
              path: web
              cache: scratch
              steps:
                - shuffle: {seed: 1, window: 8}
            code:
              <<: *source
              path: [code-*]
          weights:
            0: {web: 0.7, code: 0.3}
            1e2: {web: 1, code: 1}
          epoch_size: 2e2
          steps:
            - pad: 16
        loader:
          global_batch_size: [[0, 8], [64, 16]]
          last: drop
        """,
    )
    monkeypatch.chdir("/")
    sources = {"web": fl.open(web).shuffle(1, 8), "code": fl.open(code).shuffle(1, 8)}
    weights = [(0, {"web": 0.7, "code": 0.3}), (100, {"web": 1, "code": 1})]
    data = fl.mix(sources, weights, epoch_size=200).pad(16)
    expected = fl.Loader(data, global_batch_size=[(0, 8), (64, 16)], last="drop", rank=1, world_size=2)
    loader = fl.from_config(path, rank=1, world_size=2)
    same(loader, expected)
    assert loader.batch_at(0)["input_ids"].shape == (4, 16)
    assert {source.cache().folder for source in sources_of(Internals(loader).stage)} == {f"{home}/scratch/entries-v1"}


@pytest.mark.parametrize(
    ("steps", "calls"),
    [
        ("[shuffle]", lambda ds: ds.shuffle()),
        ("[shuffle: 3, repeat: 1.5]", lambda ds: ds.shuffle(3).repeat(1.5)),
        ("[select: {start: 10, step: 2}]", lambda ds: ds.select(slice(10, None, 2))),
        ("[select: [5, 3, 1]]", lambda ds: ds.select([5, 3, 1])),
        ("[resize: {rows: 1_0, redraw: no}]", lambda ds: ds.resize(10, redraw=False)),
        ("[split: {shares: {yes: .9, no: .1}, part: no}]", lambda ds: ds.split({"yes": 0.9, "no": 0.1})["no"]),
        ("[sample: FullScan]", lambda ds: ds.sample(samplers.FullScan())),
        ("[sample: {BlockShuffle: {lanes: 2, seed: 4}}]", lambda ds: ds.sample(samplers.BlockShuffle(2, 4))),
        ("[sample: {Ids: ids.npy}]", lambda ds: ds.sample(samplers.Ids([7, 2, 9]))),
        ("[sample: {Weighted: id}]", lambda ds: ds.sample(samplers.Weighted("id"))),
        ("[sample: {Cached: {sampler: {Shuffle: 2}}}]", lambda ds: ds.shuffle(2)),
    ],
)
def test_steps_are_methods(tmp_path, steps, calls):
    np.save(tmp_path / "ids.npy", [7, 2, 9])
    path = written(tmp_path, f"dataset: {{range: 100, block_size: 10, steps: {steps}}}")
    same(fl.from_config(path, batch_size=4), fl.Loader(calls(fl.range(100, 10)), 4))


def test_a_list_of_weights_follows_the_written_order(tmp_path):
    path = written(tmp_path, "dataset: {mix: {z: {range: 50}, a: {range: 50}}, weights: [3, 1]}")
    loader = fl.from_config(path, batch_size=100)
    next(iter(loader))
    assert loader.stats()["rows"] == {"z": 75, "a": 25}


def test_an_eval_loader_over_a_concatenation_with_objects_from_python():
    parts = [{"range": 3}, fl.range(9), {"range": 4, "steps": [{"sample": samplers.Ids([3, 1])}]}]
    loader = fl.from_config({"dataset": {"concat": parts}, "loader": {"eval": True, "batch_size": 99}}, batch_size=8)
    assert isinstance(loader, fl.EvalLoader)
    assert [i for batch in loader for i in batch["id"][batch["_valid"]]] == [*range(3), *range(9), 3, 1]
    assert len(loader) == 2


def test_omegaconf_nodes():
    from omegaconf import OmegaConf

    data = {"dataset": {"range": 50, "steps": [{"shuffle": {"seed": "${seed}"}}]}, "loader": {"batch_size": 5}}
    whole = OmegaConf.create({"seed": 7, "data": data})
    same(fl.from_config(whole.data), fl.Loader(fl.range(50).shuffle(7), 5))
    whole.data.loader.batch_size = "???"
    with pytest.raises(fl.ConfigError, match="at loader.batch_size: it has no value"):
        fl.from_config(whole.data)


def test_secrets_come_beside_the_file(tmp_path, bucket):
    url = bucket.upload(even_corpus(tmp_path / "data", 2))
    keys = dict(bucket.options)
    path = written(tmp_path, f"dataset: {{path: '{url}', storage_options: {{endpoint: '{keys.pop('endpoint')}'}}}}")
    loader = fl.from_config(path, storage_options=keys, cache=tmp_path / "cache", batch_size=5)
    assert checked_ids(loader) == list(range(20))
    assert any((tmp_path / "cache").iterdir())


def test_pickles_need_the_callers_consent_too():
    path = FIXTURES / "mds_pickle/data"
    with pytest.raises(fl.ConfigError, match="a config alone cannot allow"):
        fl.from_config({"dataset": {"path": path, "allow_pickle": "yes"}}, batch_size=1)
    with pytest.raises(fl.ConfigError, match="holds pickles"):
        fl.from_config({"dataset": path}, batch_size=1, allow_pickle=True)
    loader = fl.from_config({"dataset": {"path": path, "allow_pickle": True}}, batch_size=1, allow_pickle=True)
    assert next(iter(loader)).keys() == fl.open(path, allow_pickle=True)[0].keys()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(tmp_path, encoding):
    (tmp_path / "c.yaml").write_bytes("dataset:\r\n  range: 6  # é\r\n".encode(encoding))
    assert ids(fl.from_config(tmp_path / "c.yaml", batch_size=6)) == [list(range(6))]


def test_neither_yaml_nor_omegaconf_is_imported_with_feedline():
    code = "import json, sys, feedline; feedline.from_config; print(json.dumps(list(sys.modules)))"
    assert not {"yaml", "omegaconf"} & set(run_python(code))
