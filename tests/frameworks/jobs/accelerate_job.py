"""Arguments: batches to accumulate, and "die" or "finish"."""

import itertools
import os
import sys

import torch
from accelerate import Accelerator
from accelerate.data_loader import prepare_data_loader
from job import die, note
from torch.utils.data import DataLoader

import feedline as fl
from feedline.compat.streaming import StreamingDataset
from feedline.integrations.accelerate import prepare

early = fl.Loader(fl.range(100), 5, last="pad")
accelerator = Accelerator(cpu=True, gradient_accumulation_steps=int(sys.argv[1]))
rank = accelerator.process_index
note(rank, plain=[0, [int(row) for batch in accelerator.prepare(early) for row in batch["id"][batch["_valid"]]]])

for dispatches, replication in itertools.product((False, True), (None, accelerator.num_processes)):
    stream = StreamingDataset(local="data", batch_size=5, replication=replication)
    rows = DataLoader(stream, 5, collate_fn=lambda rows: torch.tensor([row["id"] for row in rows]))
    rows = prepare_data_loader(rows, accelerator.device, put_on_device=True, dispatch_batches=dispatches)
    try:
        note(rank, replicated=[int(dispatches), torch.cat(list(rows)).tolist()])
    except fl.ConfigError as error:
        note(rank, refused=str(error))

model = torch.nn.Linear(1, 1)
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.001))
loader = fl.Loader(fl.range(66).shuffle(1), 2, global_batch_size=12, output="torch")
batches, validation = prepare(accelerator, loader), prepare(accelerator, fl.EvalLoader(fl.range(13), 2, output="torch"))
if os.path.exists("checkpoint"):
    accelerator.load_state("checkpoint")

step = loader.step  # from here on, counted by when accelerate steps the optimiser
while loader.epoch < 2:
    for batch in batches:
        with accelerator.accumulate(model):
            accelerator.backward(model(batch["id"][:, None].float()).mean())
            optimizer.step()
            optimizer.zero_grad()
        note(rank, step=[step, batch["id"].tolist()])
        step += accelerator.sync_gradients
        if accelerator.sync_gradients and step == 3:
            list(itertools.islice(validation, 1))
        if sys.argv[2] == "die" and accelerator.sync_gradients and step in (9, 10):
            accelerator.wait_for_everyone()
            accelerator.save_state("checkpoint") if step == 9 else die()
    gathered = [accelerator.gather_for_metrics(batch["id"]) for batch in validation]
    note(rank, validated=torch.cat(gathered).tolist())
accelerator.end_training()
