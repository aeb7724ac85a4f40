"""Takes a step on packs under DDP, FSDP and the Trainer, and notes how far each is from a step on the documents."""

import sys
from pathlib import Path

import torch
from job import note
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from transformers import TrainingArguments

import feedline as fl
from feedline.integrations.transformers import Trainer, packed_inputs

sys.path.append(str(Path(__file__).parents[1]))
from packs_support import alone, packs, sensitive, tiny, whole

options = {"use_cpu": True, "ddp_backend": "gloo", "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
sgd = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "max_steps": 1}
sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
args = TrainingArguments("out", train_sampling_strategy="sequential", **options, **sgd, **sizes)
rank, ds = args.process_index, packs(length=34)
assert len(ds) == 4


def new_model():
    return sensitive(tiny("LlamaForCausalLM"))


def distance(model):
    weights = (each.full_tensor() if isinstance(each, DTensor) else each for each in model.parameters())
    return max(float((got - wanted).detach().abs().max()) for got, wanted in zip(weights, expected, strict=True))


def step(model):
    batch = next(iter(fl.Loader(ds, 2)))
    inputs = packed_inputs(model, batch)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)  # it must find the weights sharded again
    labels = int((whole(ds)["position_ids"] > 0).sum())
    model(**inputs, num_items_in_batch=labels / 2).loss.backward()
    optimizer.step()
    return distance(model)


reference = new_model()
alone(reference, whole(ds), shifts=True)[1].backward()
expected = [weight - weight.grad for weight in reference.parameters()]

parallel = torch.nn.parallel.DistributedDataParallel(new_model())
if rank == 0:  # one rank alone must not wait for the other
    packed_inputs(parallel, whole(ds))
note(rank, ddp=step(parallel))

sharded, mesh = new_model(), init_device_mesh("cpu", (2,))
for module in (*sharded.model.layers, sharded):
    fully_shard(module, mesh=mesh)
note(rank, fsdp=step(sharded))

trainer = Trainer(new_model(), args, train_dataset=ds)
trainer.train()
note(rank, trainer=distance(trainer.model))
torch.distributed.destroy_process_group()
