"""Tiny transformers models, packs for them, and what their documents give alone."""

import numpy as np
import torch
import transformers
from transformers import modeling_flash_attention_utils as flash

import feedline as fl

PAD, MASK = 1, 4
SIZES = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "pad_token_id": PAD}
HEADS = {"num_key_value_heads": 2, "head_dim": 16}
BOTH = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 10}

# The windows and chunks are shorter than several of the documents.
DECODERS = {
    "LlamaForCausalLM": {},
    "MistralForCausalLM": {**HEADS, "sliding_window": 10},
    "MixtralForCausalLM": {**HEADS, "num_local_experts": 4},
    "Qwen3ForCausalLM": HEADS,
    "Gemma3ForCausalLM": {**HEADS, **BOTH},
    "Llama4ForCausalLM": {**HEADS, "attention_chunk_size": 12, "num_local_experts": 2, "intermediate_size_mlp": 32},
    "GPT2LMHeadModel": {},
    "GPTNeoXForCausalLM": {},
    "OPTForCausalLM": {"ffn_dim": 32},
    "RobertaForCausalLM": {"is_decoder": True},
}
ENCODERS = {
    "BertForMaskedLM": {},
    "DistilBertForMaskedLM": {"hidden_dim": 32},
    "ModernBertForMaskedLM": {"local_attention": 20, "cls_token_id": 2, "sep_token_id": 3},
    "RobertaForMaskedLM": {},
    "AlbertForMaskedLM": {},
    "MPNetForMaskedLM": {},
}

DOCUMENTS = [np.random.default_rng(size).integers(5, 64, size).tolist() for size in (29, 5, 1, 17, 26, 9, 33, 3)]
DOCUMENTS[3][4] = PAD  # which RoBERTa's positions skip


def tiny(name, attention=None, **options):
    kind = getattr(transformers, name)
    options = {**SIZES, "intermediate_size": 32, "bos_token_id": 2, "eos_token_id": 3, **options}
    config = kind.config_class(**{**(DECODERS | ENCODERS).get(name, {}), **options})
    torch.manual_seed(0)
    model = kind(config).eval()
    if attention:
        model.config._attn_implementation = attention
    return model


def sensitive(model):
    """Gives a model weights so large that any wrong position or mask shows in its logits."""
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim > 1:
                weight.normal_(0, 0.15)
    return model


def packs(documents=DOCUMENTS, length=48, **options):
    return fl.from_arrays({"input_ids": documents, "labels": documents}).pack(length, **options)


def whole(ds):
    return ds.take(range(len(ds)))


def alone(model, batch, shifts):
    """Runs each document by itself. Returns the logits of all their tokens, and the mean loss over all labels."""
    logits, total, count = [], 0, 0
    for row, segments in enumerate(np.asarray(batch["segment_ids"])):
        for segment in range(1, segments.max() + 1):
            tokens, labels = (
                torch.tensor(np.asarray(batch[name])[row, segments == segment], device=model.device)[None]
                for name in ("input_ids", "labels")
            )
            output = model(input_ids=tokens, labels=labels)
            logits.append(output.logits[0])
            if labelled := int((labels[:, int(shifts) :] != -100).sum()):
                total, count = total + output.loss * labelled, count + labelled
    return torch.cat(logits), total / count


def use_flash_kernel(monkeypatch, kernel):
    """Puts `kernel` in the place of FlashAttention's. The choice of what to call it with stays transformers' own."""

    def varlen(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal, softmax_scale, window_size=None
    ):
        assert cu_seqlens_q.dtype == torch.int32 and torch.equal(cu_seqlens_q, cu_seqlens_k)
        assert cu_seqlens_q[-1] == len(q) and max_seqlen_q == max_seqlen_k == cu_seqlens_q.diff().max()
        return kernel(q, k, v, cu_seqlens_q, int(max_seqlen_q), causal, softmax_scale, window_size)

    def dense(q, k, v, causal, softmax_scale, window_size=None):
        rows, length = q.shape[:2]
        bounds = torch.arange(rows + 1, dtype=torch.int32, device=q.device) * length
        flat = (tensor.flatten(0, 1) for tensor in (q, k, v))
        return kernel(*flat, bounds, length, causal, softmax_scale, window_size).unflatten(0, (rows, length))

    functions = dense, varlen, None, flash._pad_input, flash._unpad_input
    loaded = functions, (flash._lazy_define_process_function(varlen), dict)
    monkeypatch.setattr(flash, "lazy_import_flash_attention", lambda *_, **__: loaded)
