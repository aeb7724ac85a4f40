"""Trains a tiny BERT on the docstrings of Python's own library. Kill it and run it again, and it resumes exactly.

pip install ".[text,torch]"
python examples/train_mlm.py
python examples/train_mlm.py --data s3://bucket/corpus --checkpoint other.pt
"""

import argparse
import ast
import contextlib
import json
import sysconfig
from pathlib import Path

import torch
from torch import nn

import feedline as fl
from feedline.transforms import MaskedLM

TOKENIZER, VOCABULARY = "google-bert/bert-base-uncased", 30_522
BATCH_SIZE, LENGTH = 8, 128
WIDTH, HEADS, LAYERS = 64, 2, 2


def make_loader(path):
    """Any format and any store, with a column `text` or `input_ids`. The batches are the same from all of them."""
    documents = fl.open(path)
    if "input_ids" not in documents.columns:
        documents = documents.tokenize(TOKENIZER)
    packs = documents.pack(LENGTH, columns=[]).shuffle(seed=0, window=64)
    masked = packs.map_batches(MaskedLM(TOKENIZER, probability=0.15), seed=0)
    return fl.Loader(masked, BATCH_SIZE, last="drop", output="torch")


class TinyBert(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        for embedding in (self.tokens, self.positions):
            nn.init.normal_(embedding.weight, std=0.02)
        self.norm = nn.LayerNorm(WIDTH)
        options = {"dropout": 0.0, "activation": "gelu", "batch_first": True}
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, **options) for _ in range(LAYERS)
        )

    def forward(self, input_ids, position_ids, segment_ids, labels):
        """The loss. A row holds several documents, and a token attends only to its own."""
        apart = (segment_ids[:, :, None] != segment_ids[:, None, :]).repeat_interleave(HEADS, dim=0)
        hidden = self.norm(self.tokens(input_ids) + self.positions(position_ids))
        for layer in self.layers:
            hidden = layer(hidden, apart)
        labelled = labels != -100
        return nn.functional.cross_entropy(hidden[labelled] @ self.tokens.weight.T, labels[labelled])


def make_model():
    torch.manual_seed(0)
    model = TinyBert()
    return model, torch.optim.AdamW(model.parameters(), lr=3e-3, fused=True)


def train_step(model, optimizer, batch):
    loss = model(**batch)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def train(args):
    (model, optimizer), loader = make_model(), make_loader(args.data)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if args.checkpoint.exists():
        for name, state in torch.load(args.checkpoint).items():
            parts[name].load_state_dict(state)
        print(f"resuming after step {loader.step} from {args.checkpoint}")

    with loader:
        batches = loader.stream()  # across epochs
        while loader.step < args.steps:
            loss = train_step(model, optimizer, next(batches))
            if loader.step % args.log_every == 0:
                print(f"step {loader.step} loss {loss!r}", flush=True)
            if loader.step % args.checkpoint_every == 0:
                partial = args.checkpoint.with_suffix(".partial")  # a kill must not leave half a checkpoint
                torch.save({name: part.state_dict() for name, part in parts.items()}, partial)
                partial.replace(args.checkpoint)


def docstrings():
    documented = ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        with contextlib.suppress(SyntaxError):
            nodes = ast.walk(ast.parse(path.read_bytes()))
            yield from filter(None, (ast.get_docstring(node) for node in nodes if isinstance(node, documented)))


def own_corpus(path=Path("docstrings.jsonl")):
    if not path.exists():
        path.write_text("".join(json.dumps({"text": text}) + "\n" for text in docstrings()))
    return path


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", help="a file, folder or URL; by default docstrings.jsonl, which is written here")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--log-every", type=int, default=20, metavar="STEPS")
    parser.add_argument("--checkpoint", type=Path, default=Path("tiny-bert.pt"))
    parser.add_argument("--checkpoint-every", type=int, default=100, metavar="STEPS")
    args = parser.parse_args()
    args.data = args.data or own_corpus()
    train(args)


if __name__ == "__main__":
    main()
