"""Golden vectors: order version 1 and state version 1. Add cases, but never change one.

Each case keeps a state saved mid-run, the batch that follows it, and a digest of the first steps.
"""

import hashlib
import itertools
import json
from pathlib import Path

import numpy as np
import pytest
from support import FIXTURES, ids

import feedline as fl
from feedline import samplers

pytestmark = pytest.mark.filterwarnings("ignore:With window=3")

GOLDEN = Path(__file__).with_name("golden.json")
BLOCKED = fl.range(1000, block_size=37)


def stored():
    return fl.open(FIXTURES / "mds_merged_splits/data", split="train", columns=["id", "input_ids"])


def sources(*windows):
    return {
        name: fl.range(3000, 20).select(slice(1000 * number, 1000 * number + rows)).shuffle(number, window)
        for number, (name, rows, window) in enumerate(zip("cab", (500, 310, 90), windows, strict=True))
    }


def sized():
    return fl.from_arrays({"id": np.arange(3000), "size": np.arange(3000) ** 3 % 997, "kind": np.arange(3000) ** 2 % 7})


CASES = {
    "buckets by budget": lambda: sized().bucket("size", budget=1500, seed=1),
    "buckets by rows": lambda: sized().bucket("size", rows=3, group_size=700).shuffle(window=4),
    "buckets by class": lambda: sized().bucket("kind", rows=4).shuffle(),
    "shuffle of 12": lambda: fl.range(12).shuffle(),
    "shuffle of 33": lambda: fl.range(33).shuffle(1),
    "shuffle of 2^16 + 1": lambda: fl.range(2**16 + 1).shuffle(-2),
    "shuffle of 2^62": lambda: fl.range(2**62).shuffle(2**64),
    "window": lambda: BLOCKED.shuffle(3, window=5),
    "window over default blocks": lambda: fl.range(10**12).shuffle(window=64),
    "window over shards": lambda: stored().shuffle(window=3).pad(),
    "text shards": lambda: fl.open(FIXTURES / "mds_text_shards/data/csv").shuffle().ragged(),
    "arrays": lambda: fl.from_arrays({"id": np.arange(40), "text": ["a"] * 40}).shuffle(),
    "source": lambda: fl.from_source([{"id": i} for i in range(40)]).shuffle(),
    "blocks": lambda: BLOCKED.sample(samplers.BlockShuffle(3, seed=1)),
    "runs": lambda: BLOCKED.sample(samplers.RunShuffle(7, seed=1)),
    "reservoir": lambda: BLOCKED.sample(samplers.ReservoirShuffle(3, run=16, held=4, seed=1)),
    "weighted": lambda: BLOCKED.sample(samplers.Weighted(np.arange(1000) / 7, seed=1)),
    "weighted, once": lambda: BLOCKED.sample(samplers.Weighted(np.arange(1000) / 7, 100, replacement=False)),
    "labels": lambda: BLOCKED.sample(samplers.LabelWeighted(np.arange(1000) ** 2 % 5, {0: 0.2, 1: 0.1, 4: 0.7})),
    "labels, once": lambda: BLOCKED.sample(samplers.LabelWeighted(np.arange(1000) // 450, replacement=False)),
    "ids": lambda: BLOCKED.sample(samplers.Ids(np.arange(50) * 7)),
    "split": lambda: BLOCKED.split({"train": 0.9, "val": 0.1}, seed=1)["val"],
    "select": lambda: BLOCKED.select(np.arange(300) * 389 % 1000).shuffle(window=4),
    "filter": lambda: BLOCKED.filter(lambda batch: batch["id"] % 3 == 0).shuffle(window=4),
    "repeat": lambda: fl.range(50, 4).shuffle().repeat(2.5).shuffle(1),
    "resize": lambda: BLOCKED.shuffle(window=4).resize(90, redraw=False),
    "concat": lambda: fl.concat([BLOCKED, fl.range(50).repeat(1.5)]).shuffle(window=4),
    "mix": lambda: fl.mix(sources(None, None, None), {"a": 0.7, "b": 1 / 3, "c": 1e-2}, epoch_size=101, seed=1),
    "mix of windows": lambda: fl.mix(sources(8, 4, None), {"a": 0.5, "b": 0.2, "c": 0.3}, epoch_size=101),
    "mix, fixed": lambda: fl.mix(sources(4, 4, 4), epoch_size=101, redraw=False),
    "mix in groups": lambda: fl.mix(sources(4, 4, None), group_size=12, epoch_size=120),
    "mix on a schedule": lambda: fl.mix(sources(4, 4, None), [(0, {"a": 1}), (70, {"b": 1, "c": 2})], epoch_size=101),
}


def loader_for(name):
    return fl.Loader(CASES[name](), global_batch_size=12, rank=0, world_size=1)


def record(name):
    loader = loader_for(name)
    steps = ids(itertools.islice(loader.stream(), 100))
    loader.seek(11)
    digest = hashlib.sha256(json.dumps(steps).encode()).hexdigest()[:16]
    state = loader.state_dict()
    return {"next": next(iter(loader))["id"].tolist(), "digest": digest, "state": state}


@pytest.mark.parametrize("name", CASES)
def test_the_order_is_unchanged_and_an_old_state_resumes(kernels, name):
    golden, loader = json.loads(GOLDEN.read_text())[name], loader_for(name)
    assert record(name)["digest"] == golden["digest"]
    loader.load_state_dict(golden["state"])
    assert next(iter(loader))["id"].tolist() == golden["next"]


def test_an_old_state_of_a_remixed_run_resumes(kernels):
    golden = json.loads(GOLDEN.read_text())
    ds = fl.mix({name: source for name, source in sources(8, 4, None).items() if name != "b"}, {"a": 1, "c": 3})
    remixing, resuming = fl.Loader(ds, 12), fl.Loader(ds, 12)
    remixing.load_state_dict(golden["mix of windows"]["state"], remix=True)
    resuming.load_state_dict(golden["remixed"]["state"])
    assert next(iter(remixing))["id"].tolist() == next(iter(resuming))["id"].tolist() == golden["remixed"]["next"]
