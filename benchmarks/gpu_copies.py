"""What `device="cuda"` adds to a training step, beside batches that are on the GPU already and plain copies.

Usage: gpu_copies.py [rounds]
"""

import itertools
import statistics
import sys
import time

import numpy as np
import torch
from harness import run, table

import feedline as fl

STEPS = 40
WIDTH = 4096  # of the model's layers, and the rows that each step puts through them
DATA = {"Tokens, 64 x 2,048": (64, (2048,), np.int64), "Images, 256 x 3 x 224 x 224": (256, (3, 224, 224), np.uint8)}


def make_step():
    layers = (torch.nn.Linear(WIDTH, WIDTH, device="cuda", dtype=torch.bfloat16) for _ in range(32))
    model, hidden = torch.nn.Sequential(*layers), torch.randn(WIDTH, WIDTH, device="cuda", dtype=torch.bfloat16)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)

    def step(batch):
        loss = model(hidden + batch["x"].flatten()[-WIDTH:] % 2).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss

    return step


def milliseconds(step, batches, reads_loss):
    """Returns the mean time of a step. Reading the loss makes the loop wait for the GPU before it asks for a batch."""
    for _ in range(5):
        step(next(batches))
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(STEPS):
        loss = step(next(batches))
        if reads_loss:
            loss.item()
    torch.cuda.synchronize()
    return 1000 * (time.perf_counter() - began) / STEPS


def main():
    rounds, step, rows = int(sys.argv[1]) if len(sys.argv) > 1 else 5, make_step(), []
    print(torch.cuda.get_device_name(), "torch", torch.__version__)
    for name, (size, shape, dtype) in DATA.items():
        values = np.random.default_rng(0).integers(0, 256, (16 * size, *shape), dtype)
        ds = fl.from_arrays({"x": values}).shuffle(0)
        with fl.Loader(ds, size, output="torch", device="cuda") as ours, fl.Loader(ds, size, output="torch") as plain:
            sources = {
                "Already on the GPU, ms": itertools.repeat(ours.batch_at(0)),
                'device="cuda", ms': ours.stream(),
                ".cuda() in the loop, ms": ({"x": batch["x"].cuda()} for batch in plain.stream()),
            }
            for reads_loss in (False, True):
                times = [[milliseconds(step, each, reads_loss) for each in sources.values()] for _ in range(rounds)]
                medians = (f"{statistics.median(column):.2f}" for column in zip(*times, strict=True))
                rows.append([name, "Yes" if reads_loss else "No", *medians])
    table(["Batch", "loss.item() in each step", *sources], rows)


if __name__ == "__main__":
    run(main)
