"""Composer's own trainer, checkpoints and launcher variables."""

import importlib.util
import json
from pathlib import Path

import pytest
from frameworks.composer_support import STAND_INS, launch
from support import even_corpus

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("composer"), reason="Composer is not installed")

TRAIN = (
    STAND_INS
    + """
    import json, sys, warnings
    import torch
    from composer import Trainer
    from composer.models import ComposerModel
    from composer.utils import dist
    import feedline as fl
    from feedline.compat import ComposerDataLoader, Stream, StreamingDataLoader, StreamingDataset

    class Model(ComposerModel):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []

        def forward(self, batch):
            self.seen.append(batch["id"].tolist())
            return self.weight * batch["id"].float().mean()

        def loss(self, outputs, batch):
            return outputs.sum()

    class Counting(StreamingDataset):
        reads = 0

        def __getitem__(self, index):
            Counting.reads += 1
            return {"id": super().__getitem__(index)["id"]}

    def train(data, kind, reset_time=False, max_duration="3ep", **options):
        size, model, Counting.reads = 12 // dist.get_world_size(), Model(), 0
        if kind == "loader":
            loader = ComposerDataLoader(fl.Loader(fl.open(data, columns=["id"]).shuffle(), size, output="torch"))
        elif kind == "per_stream":
            streams = [Stream(local=f"{data}/web", choose=33), Stream(local=f"{data}/code", choose=21)]
            loader = StreamingDataLoader(Counting(streams=streams, batch_size=size, batching_method=kind), size)
        else:
            workers = {"num_workers": 2, "persistent_workers": True} if kind == "workers" else {}
            loader = StreamingDataLoader(Counting(local=data, shuffle=True, batch_size=size), size, **workers)
        trainer = Trainer(
            model=model, train_dataloader=loader, max_duration=max_duration, device="cpu", progress_bar=False,
            optimizers=torch.optim.SGD(model.parameters()), log_to_console=False, run_name="test", **options
        )
        try:
            trainer.fit(reset_time=reset_time)
        except fl.StateError as error:
            return {"seen": model.seen, "error": str(error)}
        finally:
            trainer.close()
        return {"seen": model.seen, "reads": Counting.reads}

    print(json.dumps([train(**{"data": sys.argv[1], **run}) for run in json.loads(sys.argv[2])]))
"""
)
KINDS = ("dataset", "workers", "loader")


def steps(ranks):
    return [sum(batches, []) for batches in zip(*(rank["seen"] for rank in ranks), strict=True)]  # noqa: RUF017


def test_two_ranks_resume_as_one_with_no_replay(tmp_path):
    data = even_corpus(tmp_path / "data", 7, 8)  # five steps an epoch, the last of them short
    saving = [
        {"kind": kind, "save_folder": str(tmp_path / kind / every), "save_interval": every, "save_filename": "{batch}"}
        for kind in KINDS
        for every in ("1ba", "1ep")
    ]
    unbroken = dict(zip([run["kind"] for run in saving], map(steps, launch(TRAIN, 2, data, saving)), strict=True))
    assert unbroken["dataset"] == unbroken["workers"]
    for seen in unbroken.values():
        epochs = [sum(seen[first : first + 5], []) for first in (0, 5, 10)]  # noqa: RUF017
        assert [sorted(epoch) for epoch in epochs] == [list(range(56))] * 3 and epochs[0] != epochs[1]

    # Inside an epoch, after its last batch, and after its end.
    places = [(kind, *place) for kind in KINDS for place in (("1ba", 7), ("1ba", 5), ("1ep", 5))]
    resuming = [{"kind": kind, "load_path": str(tmp_path / kind / every / str(step))} for kind, every, step in places]
    ignoring = {**resuming[0], "load_ignore_keys": ["state/dataset_state"]}
    *resumed, afresh = launch(TRAIN, 1, data, [*resuming, ignoring])
    for (kind, _, step), ranks in zip(places, resumed, strict=True):
        assert steps(ranks) == unbroken[kind][step:], (kind, step)
        assert kind != "dataset" or ranks[0]["reads"] == sum(map(len, steps(ranks)))
    assert steps(afresh) == unbroken["dataset"][7:]  # Composer replays its way there


def test_a_reset_of_time_begins_a_new_phase(tmp_path):
    old, new = even_corpus(tmp_path / "old", 7, 8), str(even_corpus(tmp_path / "new", 6, 8, first_id=100))

    def saving(name):
        return {"save_folder": str(tmp_path / name), "save_interval": "1ba", "save_filename": "{batch}"}

    def loading(name, step):
        return {"load_path": str(tmp_path / name / str(step))}

    def runs(kind):
        return {
            "first": saving(f"{kind}-first"),
            "alone": {"data": new},
            "wrong data": {"data": new, **loading(f"{kind}-first", 7)},
            "new data": {"data": new, **loading(f"{kind}-first", 7), "reset_time": True, **saving(f"{kind}-new")},
            "new data, resumed": {"data": new, **loading(f"{kind}-new", 3)},
            "same data": {**loading(f"{kind}-first", 2), "reset_time": True, **saving(f"{kind}-same")},
            "same data, resumed": loading(f"{kind}-same", 1),
            "after a last batch": {**loading(f"{kind}-first", 5), "reset_time": True, "max_duration": "1ep"},
        }

    every = {
        (kind, name): {"kind": kind, "max_duration": "2ep", **run} for kind in KINDS for name, run in runs(kind).items()
    }
    results = dict(zip(every, launch(TRAIN, 1, old, list(every.values())), strict=True))
    for kind in KINDS:
        seen = {name: steps(results[kind, name]) for name in runs(kind)}
        assert not seen["wrong data"] and "other data" in results[kind, "wrong data"][0]["error"]
        assert len(seen["alone"]) == 8 and seen["new data"] == seen["alone"]
        assert seen["new data, resumed"] == seen["alone"][3:]
        assert seen["same data"] == seen["first"][2:] and seen["same data, resumed"] == seen["first"][3:]
        assert seen["after a last batch"] == seen["first"][5:]


def test_a_released_state_keeps_its_longer_epochs(tmp_path):
    even_corpus(tmp_path / "web", 12)
    even_corpus(tmp_path / "code", 5, first_id=1000)
    released = json.loads(Path(__file__).with_name("released_per_stream.json").read_text())
    saving = {"save_folder": str(tmp_path), "save_interval": "1ba", "save_filename": "{batch}", "max_duration": "1ep"}
    # This subclass stands for a checkpoint that feedline 0.1 wrote, by saving its state in this one's place.
    script = TRAIN.replace(
        "    print(json",
        f"""
    class Releasing(Counting):
        def state_dict(self, *args, **keywords):
            return {released["state"]!r}

    Counting = Releasing
    print(json""",
    )
    runs = [{"kind": "per_stream", **saving}, {"kind": "per_stream", "load_path": str(tmp_path / "1")}]
    fresh, resumed = map(steps, launch(script, 1, tmp_path, runs))
    assert len(fresh) == 3 and resumed == released["next"] and len(resumed) == 11
