"""torchtitan's own trainer, with a tiny Llama. Usage: titan_job.py feedline|own STEPS [STEP_TO_DIE_AFTER]"""

# ruff: noqa: E402

import sys
from types import SimpleNamespace

import titan_on_cpu

titan_on_cpu.use_the_cpu()

import grain.python as grain
import job
import numpy as np
import torch
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.data import GrainDataLoader, TextSequence
from torchtitan.components.loss import CrossEntropyLoss
from torchtitan.components.optim import AdamW, LRSchedulersContainer, Optim, OptimizersContainer
from torchtitan.components.validator import Validator
from torchtitan.config import TrainingConfig
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.models.llama3 import build_model_config
from torchtitan.observability.metrics import MetricsProcessor
from torchtitan.trainer import Trainer

import feedline as fl
from feedline.integrations.torchtitan import DataLoader

LENGTH, MICROBATCH, STEP, MOST_DOCUMENTS = 32, 64, 256, 24
path, steps, fatal_step = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]) if sys.argv[3:] else None

rng = np.random.default_rng(0)
documents = [rng.integers(1, 50, size) for size in rng.integers(2, LENGTH, 63)]
ds = fl.from_arrays({"input_ids": documents}).pack(LENGTH).shuffle()  # 38 packs, so that step 5 is partial


def own_loader():
    """Gives torchtitan's loader the same documents in each step, in the form that its text processor makes."""
    loader = fl.Loader(ds, global_batch_size=STEP // LENGTH, rank=0, world_size=1)
    microbatches = []
    for step in range(steps):
        for packs in np.array_split(np.arange(len(origins := loader.rows_at(step))), STEP // MICROBATCH):
            ids = [documents[each.row] for pack in packs for each in origins[pack].documents]
            parts = zip(*((row[:-1], row[1:], np.arange(len(row) - 1)) for row in ids), strict=True)
            arrays = dict(zip(("input_ids", "labels", "positions"), map(np.concatenate, parts), strict=True))
            microbatches.append(TextSequence(**arrays))
    dataset = SimpleNamespace(build=lambda **_: grain.MapDataset.source(microbatches))
    return GrainDataLoader.Config(dataset=dataset, max_num_documents=MOST_DOCUMENTS)


parallelism = ParallelismConfig()
model = build_model_config("debugmodel", seq_len=LENGTH, parallelism=parallelism)
model.layers, model.local_compile_regions = model.layers[:1], []
ours = DataLoader.Config(dataset=ds, num_tokens_per_train_step=STEP, max_num_documents=MOST_DOCUMENTS)
trainer = Trainer.Config(
    model=model,
    parallelism=parallelism,
    tokenizer=SimpleNamespace(build=lambda **_: None),
    dataloader=ours if path == "feedline" else own_loader(),
    validator=Validator.Config(freq=steps, steps=1, dataloader=ours),
    loss=CrossEntropyLoss.Config(global_vocab_size=model.vocab_size),
    optim=Optim.Config(
        optimizer=OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*", lr=1e-3)]),
        lr_scheduler=LRSchedulersContainer.Config(warmup_steps=1),
    ),
    training=TrainingConfig(
        num_tokens_per_microbatch_per_dp_rank=MICROBATCH,
        num_tokens_per_train_step=STEP,
        max_context_length=LENGTH,
        steps=steps,
        disable_cuda_graphs=True,
        mixed_precision_param="float32",
    ),
    metrics=MetricsProcessor.Config(log_freq=1),
    checkpointer=CheckpointManager.Config(interval=2) if path == "feedline" else None,
    activation_remat=None,
    dump_folder=path,
).build()

(part,), generator = trainer.engine.model_parts, torch.Generator().manual_seed(0)
for parameter in part.parameters():
    parameter.detach().normal_(0, 0.1, generator=generator)
titan_on_cpu.sum_gradients(trainer.engine)


def log(step, loss, *_, **__):
    job.note(torch.distributed.get_rank(), loss=[step, loss])
    torch.distributed.barrier()
    if step == fatal_step:
        job.die()


trainer.metrics_processor.log = log
trainer.train()
trainer.close()
