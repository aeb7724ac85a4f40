"""Arguments: batches to accumulate, and "die" or "finish". An epoch has 125 steps, the last of them short."""

import os
import sys

import numpy as np
import torch
from job import Counted, die, note
from transformers import TrainerCallback, TrainingArguments

import feedline as fl
from feedline.integrations.transformers import Trainer


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def forward(self, id, labels):
        if self.training:
            note(rank, step=[trainer.state.global_step, id.tolist()])
        return {"loss": id.float().mean() + 0 * self.weight, "logits": id}


class TokenModel(Model):
    """Like a language model's, its loss is a sum over the count of labels on all ranks."""

    def forward(self, id, labels, num_items_in_batch=None, **kwargs):
        return {"loss": id.float().sum() / num_items_in_batch + 0 * self.weight, "logits": id}


class Die(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if sys.argv[2] == "die" and state.global_step == 203:
            torch.distributed.barrier()
            die()


def arguments(**options):
    sizes = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2}
    return TrainingArguments(
        "out", use_cpu=True, ddp_backend="gloo", report_to=[], disable_tqdm=True, **sizes, **options
    )


source = Counted(124 * 12 + 6)
args = arguments(
    gradient_accumulation_steps=int(sys.argv[1]),
    num_train_epochs=2,
    save_steps=200,
    accelerator_config={"dispatch_batches": sys.argv[2] == "die"},
)
rank = args.process_index
trainer = Trainer(Model(), args, train_dataset=source.dataset(), callbacks=[Die], loader_options={"prefetch": 0})
trainer.compute_metrics = lambda found: {"ids": found.predictions.tolist()}
for rows in (13, 15, 12):
    validation = fl.from_arrays({"id": np.arange(rows), "label": np.zeros(rows, int)})
    metrics, by_token = trainer.evaluate(validation), Trainer(TokenModel(), args).evaluate(validation)
    note(rank, evaluated=[metrics["eval_ids"], metrics["eval_loss"], by_token["eval_loss"]])
trainer.train_dataset._stage.describe()
source.read.clear()  # of the few rows that a state's fingerprint covers
trainer.train(resume_from_checkpoint=os.path.exists("out/checkpoint-200") or None)
note(rank, read=source.read)
torch.distributed.destroy_process_group()
