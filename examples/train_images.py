"""Trains a small classifier from WebDataset shards. On any number of ranks, it scores each validation image once.

python examples/make_images.py shapes
torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 examples/train_images.py --data shapes
"""

import argparse

import torch
import torch.distributed as dist
from torch import nn

import feedline as fl
from feedline.transforms import DecodeImages


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="tar shards with jpg and cls, in the splits train and val")
    parser.add_argument("--classes", type=int, default=3)
    parser.add_argument("--size", type=int, default=32, metavar="PIXELS")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--global-batch-size", type=int, default=48)
    return parser.parse_args()


def classifier(classes):
    layers = []
    for given, made in ((3, 16), (16, 32), (32, 64)):
        layers += [nn.Conv2d(given, made, 3, stride=2, padding=1), nn.GroupNorm(4, made), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, classes))


def inputs_of(batch):
    """Images travel as uint8, a quarter of the size of floats, and are normalised where the model is."""
    return batch["jpg"].permute(0, 3, 1, 2) / 127.5 - 1


@torch.no_grad()
def evaluate(model, loader):
    """Returns how many images are classed rightly, and how many there are. `_valid` leaves the filler rows out."""
    counts = torch.zeros(2, dtype=torch.int64)
    for batch in loader:
        is_right = model(inputs_of(batch)).argmax(1) == batch["cls"]
        counts += torch.stack([is_right[batch["_valid"]].sum(), batch["_valid"].sum()])
    dist.all_reduce(counts)
    return counts.tolist()


def main():
    args = parse_arguments()
    dist.init_process_group("gloo")
    size = (args.size, args.size)
    train, val = (fl.open(args.data, split=split, columns=["jpg", "cls"]) for split in ("train", "val"))
    train = train.shuffle(seed=0).map_batches(DecodeImages("jpg", size=size, crop="random", flip=True), seed=0)
    val = val.map_batches(DecodeImages("jpg", size=size, crop="center"))
    train_loader = fl.Loader(train, global_batch_size=args.global_batch_size, last="drop", output="torch")
    val_loader = fl.EvalLoader(val, 32, output="torch")

    torch.manual_seed(0)
    model = classifier(args.classes)
    replicated = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for epoch in range(args.epochs):
        model.train()
        for batch in train_loader:
            loss = nn.functional.cross_entropy(replicated(inputs_of(batch)), batch["cls"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        right, count = evaluate(model.eval(), val_loader)
        if train_loader.rank == 0:
            print(f"epoch {epoch}: {right} of {count} right")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
