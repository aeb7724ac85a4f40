"""Tiny models, data and trainers of TRL and sentence-transformers, for the tests and for their jobs."""

import sentence_transformers
import tokenizers
import torch
import transformers
import trl
from sentence_transformers.sentence_transformer import losses, modules

import feedline as fl
from feedline.integrations.transformers import TrainerMixin

TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {% if m.role == 'assistant' %}{% generation %}{{ m.content }} </s>"
    "{% endgeneration %} {% else %}{{ m.content }} </s> {% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)
WORDS = ["<pad>", "</s>", "<user>", "<assistant>", *map(str, range(60))]
QUIET = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "dataloader_pin_memory": False, "bf16": False}
SGD = {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant", "gradient_checkpointing": False}


def make_tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: id for id, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "eos_token": "</s>", "extra_special_tokens": WORDS[2:4]}
    names = ["input_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, chat_template=TEMPLATE, model_input_names=names, **special
    )


def make_model(seed=0, kind=transformers.LlamaForCausalLM):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    special = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    return kind(
        transformers.LlamaConfig(vocab_size=len(WORDS), initializer_range=0.3, num_labels=1, **sizes, **special)
    )


def records(count, chat=False):
    """Rows of unequal lengths, each of whose prompts begins with its number."""

    def said(role, start, length):
        text = " ".join(str((start + step) % 60) for step in range(length))
        return [{"role": role, "content": text}] if chat else text if role == "user" else " " + text

    return [
        {
            "prompt": said("user", row, 2 + row % 3),
            "chosen": said("assistant", 2 * row, 1 + row % 4),
            "rejected": said("assistant", 2 * row + 7, 1 + row % 2),
        }
        for row in range(count)
    ]


def completions(count, chat=False):
    return [{"prompt": row["prompt"], "completion": row["chosen"]} for row in records(count, chat)]


def prompts(count):
    return [{"prompt": row["prompt"], "id": id} for id, row in enumerate(records(count))]


def mixed(kind):
    return type("Mine", (TrainerMixin, kind), {})


def make_trainer(name, folder, ds, ours=True, given=None, seen=None, library=trl, **settings):
    """`name` is "Embedding", or that of one of TRL's trainers. `seen` gets the ids of each batch that is rewarded."""
    settings = {**QUIET, **SGD, "save_strategy": "no", "per_device_train_batch_size": 2, "logging_steps": 1, **settings}
    given, tokenizer = {"train_dataset": ds, **(given or {})}, make_tokenizer()
    if name == "Embedding":
        torch.manual_seed(0)
        model = sentence_transformers.SentenceTransformer(
            modules=[modules.StaticEmbedding(tokenizer.backend_tokenizer, embedding_dim=8)], device="cpu"
        )
        model.model_card_data.local_files_only = True
        kind, config = (
            sentence_transformers.SentenceTransformerTrainer,
            sentence_transformers.SentenceTransformerTrainingArguments,
        )
        given |= {"model": model, "loss": losses.MultipleNegativesRankingLoss(model)}
    else:
        kind, config = getattr(library, f"{name}Trainer"), getattr(library, f"{name}Config")
        model = make_model(kind=transformers.LlamaForSequenceClassification) if name == "Reward" else make_model()
        given |= {"model": model, "processing_class": tokenizer}
    if name in ("DPO", "KTO"):
        given["ref_model"] = make_model(1)
    if name == "Distillation":
        given["teacher_model"] = make_model(1)
    if name in ("GRPO", "RLOO", "Distillation"):
        settings = {"max_completion_length": 3, **settings}
    if name in ("GRPO", "RLOO"):

        def reward(completion_ids, id, **_):
            (seen if seen is not None else []).append(id)
            return [float(sum(ids) % 5) for ids in completion_ids]

        given["reward_funcs"], settings = reward, {"num_generations": 4, "beta": 0.0, **settings}
    return (mixed(kind) if ours else kind)(args=config(str(folder), **settings), **given)


ELASTIC = ("SFT", "DPO", "GRPO", "Embedding")


def elastic_trainer(name, folder, accumulate, seen=None, **settings):
    """SFT's and DPO's epochs end on a step that does not divide among the ranks. GRPO trains twice on each batch."""
    tokenizer = make_tokenizer()
    if name == "SFT":
        ds = fl.from_source(completions(55, chat=True)).tokenize(tokenizer, prompt="prompt", completion="completion")
    else:
        ds = fl.from_source({"DPO": records(55), "GRPO": prompts(10), "Embedding": completions(48)}[name])
    settings |= {"gradient_accumulation_steps": accumulate, "num_train_epochs": 2, "per_device_eval_batch_size": 2}
    if name == "GRPO":
        settings |= {"num_iterations": 2, "per_device_eval_batch_size": 4}
    given = {"eval_dataset": ds.select(range(8 if name == "Embedding" else 7))}
    return make_trainer(name, folder, ds.shuffle(0), given=given, seen=seen, **settings)
