"""`build_text_dataloader` under Composer's own trainer, wrapped as ModernBERT's script wraps it."""

import importlib.util

import numpy as np
import pytest
from frameworks.composer_support import STAND_INS, launch
from support import flat, write_mds

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("composer"), reason="Composer is not installed")

FIRST_ID, DOCUMENTS = 2000, 180
TRAIN = (
    STAND_INS
    + """
    import json, sys
    from unittest import mock
    import torch
    from composer import Callback, Evaluator, Trainer
    from composer.core import DataSpec
    from composer.models import ComposerModel
    from composer.utils import dist
    from omegaconf import OmegaConf
    from feedline import StateError
    from feedline.compat import build_text_dataloader

    def documents(batch):
        tokens = torch.where(batch["labels"] < 0, batch["input_ids"], batch["labels"])
        return [token for token in tokens.unique_consecutive().tolist() if token]

    class Model(ComposerModel):
        def __init__(self):
            super().__init__()
            self.weight, self.evaluated = torch.nn.Parameter(torch.ones(1)), []

        def forward(self, batch):
            assert len(batch["input_ids"]) == batch["cu_seqlens"][-1]
            return self.weight * batch["input_ids"].float().mean()

        def loss(self, outputs, batch):
            return outputs.sum()

        def eval_forward(self, batch, outputs=None):
            self.evaluated += documents(batch)

        def get_metrics(self, is_train=False):
            return {} if is_train else {"none": torchmetrics.SumMetric()}

        def update_metric(self, batch, outputs, metric):
            metric.update(0)

    class Notes(Callback):
        def __init__(self):
            self.steps = []

        def after_dataloader(self, state, logger):
            self.steps.append({"documents": documents(state.batch), "tokens": state.batch["input_ids"].tolist()})

    def train(local, micro, max_seq_len=16, reset_time=False, **options):
        data = {"local": local, "max_seq_len": max_seq_len, "mlm_probability": 0.3, "streaming": False}
        warm_up = {"batch_size_warmup_min_size": "${micro}", "batch_size_warmup_tokens": "600tok"}
        cfg = OmegaConf.create({
            "micro": micro,
            "train_loader": {"name": "text", "dataset": {**data, "shuffle": True}, "sequence_packing": True, **warm_up},
            "eval_loader": {"name": "text", "dataset": data, "drop_last": False},
        })
        size, model, notes = 12 // dist.get_world_size(), Model(), Notes()
        loader = build_text_dataloader(cfg.train_loader, "google-bert/bert-base-uncased", size, micro)
        packed = DataSpec(
            loader,
            split_batch=lambda batch, _: [dict(zip(batch, row)) for row in zip(*batch.values())],
            get_num_samples_in_batch=lambda batch: sum(
                len(bounds) - 1
                for bounds in (batch["cu_seqlens"] if isinstance(batch["cu_seqlens"], list) else [batch["cu_seqlens"]])
            ),
            get_num_tokens_in_batch=lambda batch: batch["attention_mask"].sum().item(),
        )
        evaluation = DataSpec(build_text_dataloader(cfg.eval_loader, "google-bert/bert-base-uncased", 16, None))
        trainer = Trainer(
            model=model, train_dataloader=packed, max_duration="2ep", optimizers=torch.optim.SGD(model.parameters()),
            eval_dataloader=Evaluator(label="eval", dataloader=evaluation, device_eval_microbatch_size=4),
            eval_interval="2ep", device_train_microbatch_size=micro, callbacks=[notes],
            device="cpu", progress_bar=False, log_to_console=False, run_name="test", **options
        )
        batches, iterate = [], type(loader).__iter__
        with mock.patch.object(type(loader), "__iter__", lambda self: (batches.append(b) or b for b in iterate(self))):
            try:
                trainer.fit(reset_time=reset_time)
            except StateError as error:
                return {"steps": notes.steps, "error": str(error)}
            finally:
                trainer.close()
        return {"steps": notes.steps, "fetched": len(batches), "evaluated": model.evaluated}

    print(json.dumps([train(**{"local": sys.argv[1], **run}) for run in json.loads(sys.argv[2])]))
"""
)


def steps(ranks):
    return [flat(part["documents"] for part in step) for step in zip(*(rank["steps"] for rank in ranks), strict=True)]


def masked_tokens(ranks):
    rows = (flat(part["tokens"] for part in step) for step in zip(*(rank["steps"] for rank in ranks), strict=True))
    return [[token for token in flat(step) if token] for step in rows]


def write_documents(folder, ids):
    rows = ({"input_ids": np.full(2 + id * 7 % 15, id, np.uint16)} for id in ids)
    return write_mds(folder, {"input_ids": "ndarray:uint16"}, rows, size_limit=1000)


def test_context_extension_needs_only_reset_time(tmp_path):
    short, ids = write_documents(tmp_path / "short", range(2000, 2060)), list(range(3000, 3100))
    saving = {"save_interval": "1ba", "save_filename": "{batch}"}
    extending = {"micro": 2, "local": str(write_documents(tmp_path / "long", ids)), "max_seq_len": 32}
    from_first = {**extending, "load_path": str(tmp_path / "first/2")}
    runs = [
        {"micro": 2, "save_folder": str(tmp_path / "first"), **saving},
        from_first,
        {**from_first, "reset_time": True, "save_folder": str(tmp_path / "second"), **saving},
        {**extending, "load_path": str(tmp_path / "second/2")},
    ]
    _, (refused,), extended, resumed = launch(TRAIN, 1, short, runs)
    assert not refused["steps"] and "reset_time: true" in refused["error"]
    assert sorted(flat(steps(extended))) == sorted(2 * ids)
    assert steps(resumed) == steps(extended)[2:]


def test_a_packed_warm_up_on_two_ranks_resumes_on_one_with_no_replay(tmp_path):
    ids = list(range(FIRST_ID, FIRST_ID + DOCUMENTS))
    data = write_documents(tmp_path / "data", ids)
    saving = {"micro": 2, "save_folder": str(tmp_path / "saved"), "save_interval": "1ba", "save_filename": "{batch}"}
    (unbroken,) = launch(TRAIN, 2, data, [saving])
    seen = steps(unbroken)
    assert [len(step["tokens"]) for step in unbroken[0]["steps"][:8]] == [1, 1, 1, 1, 2, 2, 2, 3]
    assert sorted(flat(seen)[:DOCUMENTS]) == sorted(flat(seen)[DOCUMENTS:]) == ids
    assert sorted(flat(rank["evaluated"] for rank in unbroken)) == ids

    # In the warm-up, after an epoch's last batch, and in the next epoch.
    last = next(step for step in range(len(seen)) if len(flat(seen[:step])) == DOCUMENTS)
    places = [3, last, last + 2]
    runs = [{"micro": 4, "load_path": str(tmp_path / "saved" / str(step))} for step in places]
    *resumed, smaller = launch(TRAIN, 1, data, [*runs, {**runs[0], "micro": 2}])
    for step, ranks in zip(places, resumed, strict=True):
        assert steps(ranks) == seen[step:] and masked_tokens(ranks) == masked_tokens(unbroken)[step:]
        assert ranks[0]["fetched"] == len(seen) - step

    # With the same sizes for each device, one rank warms up in other steps, through the same documents.
    assert steps(smaller) != seen[3:] and flat(steps(smaller)) == flat(seen[3:])
