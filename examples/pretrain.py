"""Pre-trains a small decoder straight from raw text. Kill it, and run it again on any number of ranks to resume.

python examples/make_text.py text
torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 examples/pretrain.py --data text
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from make_text import as_bytes
from torch import nn

import feedline as fl

WIDTH, HEADS, LAYERS = 64, 4, 2


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="a folder or URL of JSON lines or Parquet, with the column text")
    parser.add_argument("--tokenizer", help="a name on the Hugging Face Hub, or a folder; by default bytes are tokens")
    parser.add_argument("--vocabulary", type=int, default=257, help="the tokenizer's number of tokens")
    parser.add_argument("--out", type=Path, default=Path("run"), help="a folder for the checkpoint and the counts")
    parser.add_argument("--checkpoint-every", type=int, default=20, metavar="STEPS")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--global-batch-size", type=int, default=24)
    return parser.parse_args()


def make_loader(args):
    text = fl.open(args.data, columns=["text"])
    tokens = text.tokenize(args.tokenizer, eos=True) if args.tokenizer else text.map(as_bytes)
    size = args.global_batch_size
    # The counts in `cache` make a resume as quick as a start. `cache_key` names the function that `map` is given.
    packs = tokens.pack(args.length, online=True, rows=args.steps * size, lanes=size, cache=args.out, cache_key="1")
    return fl.Loader(packs.map_batches(fl.transforms.CausalLM(shift=True)), global_batch_size=size, output="torch")


class Decoder(nn.Module):
    """Each token attends to the earlier ones of its own document."""

    def __init__(self, vocabulary, length):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, WIDTH), nn.Embedding(length, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, dropout=0, batch_first=True, norm_first=True)
            for _ in range(LAYERS)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, vocabulary))

    def forward(self, batch):
        segments = batch["segment_ids"]
        is_hidden = ~(segments[:, :, None] == segments[:, None, :]).tril()
        states = self.tokens(batch["input_ids"]) + self.positions(batch["position_ids"])
        for layer in self.layers:
            states = layer(states, is_hidden.repeat_interleave(HEADS, dim=0))
        return self.head(states)


def summed(value):
    dist.all_reduce(value := value.detach().clone())
    return value


def main():
    args = parse_arguments()
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model, loader = Decoder(args.vocabulary, args.length), make_loader(args)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    parts, checkpoint = {"model": model, "optimizer": optimizer, "loader": loader}, args.out / "checkpoint.pt"
    args.out.mkdir(parents=True, exist_ok=True)
    if checkpoint.exists():
        for name, state in torch.load(checkpoint).items():
            parts[name].load_state_dict(state)

    replicated = nn.parallel.DistributedDataParallel(model)
    for batch in loader.stream(epochs=1):
        # A mean over the tokens of all ranks is the same however the batch is divided. DDP averages the gradients.
        labels = batch["labels"].flatten()
        loss = nn.functional.cross_entropy(replicated(batch).flatten(0, 1), labels, reduction="sum")
        loss = loss / summed((labels != -100).sum())
        optimizer.zero_grad()
        (loss * loader.world_size).backward()
        optimizer.step()
        mean = summed(loss).item()
        if loader.rank == 0:  # the loader's state is equal on every rank
            if loader.step % args.checkpoint_every == 0:
                torch.save({name: part.state_dict() for name, part in parts.items()}, f"{checkpoint}.partial")
                os.replace(f"{checkpoint}.partial", checkpoint)
            print(f"step {loader.step} loss {mean:.4f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
