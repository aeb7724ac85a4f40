"""Fine-tunes a language model on packed chats with TRL. Kill it and run it again, and it resumes exactly.

pip install ".[text,torch,transformers]" trl
python examples/train_sft.py
torchrun --nproc-per-node 2 examples/train_sft.py --data chats.jsonl --model HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import os

import torch
import transformers
import trl

import feedline as fl
from feedline.integrations.transformers import TrainerMixin

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
PACKS_PER_STEP = 4  # over all ranks, so that a run can resume on another number of them


class Trainer(TrainerMixin, trl.SFTTrainer):
    pass


def sums():
    """Chats about sums, for when no data is named."""
    messages = [
        [{"role": "user", "content": f"What is {a} plus {b}?"}, {"role": "assistant", "content": f"It is {a + b}."}]
        for a in range(30)
        for b in range(30)
    ]
    return fl.from_arrays({"messages": messages})


def make_model(name, tokenizer):
    """The named model, or else a tiny new one that trains on a CPU."""
    if name:
        return transformers.AutoModelForCausalLM.from_pretrained(name)
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes))


def make_trainer(args):
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    chats = fl.open(args.data) if args.data else sums()
    # Only the responses get labels, and the chats in a pack do not see each other.
    packs = chats.tokenize(tokenizer).pack(args.length, overlong="drop").shuffle(seed=0)
    ranks, has_gpu = int(os.environ.get("WORLD_SIZE", 1)), torch.cuda.is_available()
    if PACKS_PER_STEP % ranks:
        raise SystemExit(f"A step of {PACKS_PER_STEP} packs does not divide among {ranks} ranks.")
    config = trl.SFTConfig(
        args.output,
        max_steps=args.steps,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=PACKS_PER_STEP // ranks,
        dataloader_drop_last=True,
        learning_rate=2e-5 if args.model else 1e-2,
        logging_steps=1,
        save_steps=args.save_every,
        save_total_limit=2,
        use_cpu=not has_gpu,
        bf16=has_gpu,
        report_to=[],
    )
    return Trainer(make_model(args.model, tokenizer), config, train_dataset=packs, processing_class=tokenizer)


def parse(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", help="chats in a column `messages`, in any format and any store")
    parser.add_argument("--model", help="a model that has SmolLM2's tokenizer")
    parser.add_argument("--length", type=int, default=256, help="tokens in a pack; longer chats are left out")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--save-every", type=int, default=10)
    parser.add_argument("--output", default="sft-checkpoints")
    return parser.parse_args(argv)


if __name__ == "__main__":
    args = parse()
    trainer = make_trainer(args)
    os.makedirs(args.output, exist_ok=True)
    trainer.train(resume_from_checkpoint=transformers.trainer_utils.get_last_checkpoint(args.output))
