"""Bucketed batches under the trainers."""

import numpy as np
import pytest
import torch
import transformers
from accelerate import Accelerator
from support import ids

import feedline as fl
from feedline.integrations.accelerate import prepare
from feedline.integrations.transformers import Trainer

pytestmark = pytest.mark.filterwarnings("ignore:'pin_memory' argument")

ROWS = fl.from_arrays({"id": np.arange(40), "input_ids": [np.ones(1 + row % 9, int) for row in range(40)]})
DS = ROWS.bucket("input_ids", budget=32).shuffle().pad()


class Recorder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.batches = torch.nn.Parameter(torch.zeros(())), []

    def forward(self, id, input_ids):
        self.batches.append(id.tolist())
        return {"loss": (self.weight - input_ids.float().mean()) ** 2}


def trainer(folder, size=1):
    options = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "num_train_epochs": 2, "save_steps": 2}
    sizes = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 2}
    return Trainer(Recorder(), transformers.TrainingArguments(folder, **options, **sizes), train_dataset=DS)


def test_the_trainer_takes_whole_batches_and_resumes(tmp_path):
    expected = ids(fl.Loader(DS, 1).stream(2))
    (first := trainer(tmp_path)).train()
    (second := trainer(tmp_path)).train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert (first.model.batches, second.model.batches) == (expected, expected[4:])


def test_what_counts_on_a_fixed_batch_size_is_refused(tmp_path):
    with pytest.raises(fl.ConfigError, match="batch size must be 1, not 8"):
        trainer(tmp_path, 8).train()
    with pytest.raises(fl.ConfigError, match="from before bucket"):
        trainer(tmp_path).evaluate(DS)
    with pytest.raises(fl.ConfigError, match="from before bucket"):
        prepare(Accelerator(cpu=True), fl.EvalLoader(DS, 1, rank=0, world_size=2))
    assert ids(prepare(Accelerator(cpu=True), fl.Loader(DS, 1, output="torch"))) == ids(fl.Loader(DS, 1))
