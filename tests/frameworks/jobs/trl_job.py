"""Arguments: batches to accumulate, and "die" or "finish". Four trainers run for two epochs, with 12 rows in a step."""

import os
import sys

import torch
from job import die, note
from post_training import ELASTIC, elastic_trainer
from transformers import TrainerCallback

DIES = sys.argv[2] == "die"


class Die(TrainerCallback):
    """It starts the next trainer in mid-run, so that one kill ends them all."""

    def __init__(self, names):
        self.names = names

    def on_step_end(self, args, state, control, **_):
        if state.global_step == 4:
            if self.names:
                run(*self.names)
            torch.distributed.barrier()
            die()


def run(name, *later):
    seen = []
    trainer = elastic_trainer(
        name, name, int(sys.argv[1]), seen, ddp_backend="gloo", save_strategy="steps", save_steps=3
    )
    if DIES:
        trainer.add_callback(Die(later))
    trainer.train(resume_from_checkpoint=not DIES or None)
    losses = {entry["step"]: entry["loss"] for entry in trainer.state.log_history if "loss" in entry}
    trained, seen[:] = list(seen), []
    results = {"losses": losses, "trained": trained, "eval_loss": trainer.evaluate()["eval_loss"], "evaluated": seen}
    note(int(os.environ["RANK"]), **{name: results})


if DIES:
    run(*ELASTIC)
for name in ELASTIC:
    run(name)
torch.distributed.destroy_process_group()
