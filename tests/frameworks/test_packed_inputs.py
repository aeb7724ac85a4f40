"""A pack gives each document the logits and the loss that it has alone, or the model is refused."""

import copy
import itertools

import numpy as np
import pytest
import torch
from frameworks.packs_support import (
    DECODERS,
    DOCUMENTS,
    ENCODERS,
    HEADS,
    MASK,
    alone,
    packs,
    sensitive,
    tiny,
    use_flash_kernel,
    whole,
)
from transformers.integrations import flash_attention
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import feedline as fl
from feedline.integrations.transformers import packed_inputs
from feedline.transforms import CausalLM, MaskedLM

BATCH = whole(packs())
LLAMA, MODERNBERT = "LlamaForCausalLM", "ModernBertForMaskedLM"
HYBRID = {**HEADS, "attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "num_experts_per_tok": 1}
REFUSED = {
    "BloomForCausalLM": ({}, "no mask or positions"),
    "BartForCausalLM": ({"decoder_layers": 1, "decoder_ffn_dim": 32}, "no mask or positions"),
    "MambaForCausalLM": ({}, "mix the documents|no mask or positions"),
    "JambaForCausalLM": (HYBRID, "mix the documents|no mask or positions"),
    "Lfm2ForCausalLM": ({**HEADS, "layer_types": ["full_attention", "conv"]}, "layers of type 'conv'"),
    "RwkvForCausalLM": ({}, "no mask or positions"),
    "ConvBertForMaskedLM": ({"embedding_size": 32}, "no mask or positions"),
    "EsmForMaskedLM": ({"token_dropout": True, "mask_token_id": MASK}, "no mask or positions"),
    "BigBirdForMaskedLM": ({"sep_token_id": 3}, "block-sparse"),
    "T5ForConditionalGeneration": ({"d_ff": 32}, "encoder-decoder"),
    "BertForSequenceClassification": ({}, "no logits for each token"),
    "LlamaForSequenceClassification": ({}, "no logits for each token"),
    "BertForQuestionAnswering": ({}, "no logits for each token"),
}


@torch.no_grad()
def assert_as_alone(model, shifts, batch=BATCH, reference=None):
    output = model(**packed_inputs(model, batch))
    logits, loss = alone(reference or model, batch, shifts)
    assert output.logits.shape[:2] == batch["input_ids"].shape and output.logits.isfinite().all()
    torch.testing.assert_close(output.logits[torch.as_tensor(batch["segment_ids"] != 0)], logits, atol=1e-4, rtol=0)
    assert float(output.loss) == pytest.approx(float(loss), abs=1e-4)


@pytest.mark.parametrize("attention", [None, "eager"])
@pytest.mark.parametrize("name", DECODERS | ENCODERS)
def test_each_document_has_its_own_logits_and_loss(name, attention):
    assert_as_alone(sensitive(tiny(name, attention)), shifts=name in DECODERS)


def plain_flash(q, k, v, bounds, longest, causal, scale, window):
    parts = []
    for start, stop in itertools.pairwise(bounds.tolist()):
        behind = torch.arange(stop - start)[:, None] - torch.arange(stop - start)
        left, right = window or (longest, longest)
        scores = torch.einsum("qhd,khd->hqk", q[start:stop], k[start:stop]) * (scale or q.shape[-1] ** -0.5)
        scores = scores.masked_fill((behind > left) | (-behind > (0 if causal else right)), -torch.inf)
        parts.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), v[start:stop]))
    return torch.cat(parts)


@pytest.mark.parametrize("attention", ["flash_attention_2", "flash_attention_3", "kernels-community/flash-attn2"])
@pytest.mark.parametrize("name", [LLAMA, "Gemma3ForCausalLM", "GPT2LMHeadModel", MODERNBERT, "RobertaForMaskedLM"])
def test_flash_attention_with_any_number_of_rows(monkeypatch, name, attention):
    use_flash_kernel(monkeypatch, plain_flash)
    monkeypatch.setattr(flash_attention, "get_target_dtype", lambda *_: None)  # keep float32
    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._local_mapping, attention, flash_attention.flash_attention_forward)
    model = sensitive(tiny(name))
    reference = copy.deepcopy(model)
    packed_inputs(model, BATCH)  # what it learns for one attention implementation must not be used for another
    model.config._attn_implementation = attention
    for batch in (BATCH, packs().take([1])):
        assert_as_alone(model, name in DECODERS, batch, reference)


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile", "ignore:_compile flag")
@pytest.mark.parametrize("name", [LLAMA, "Gemma3ForCausalLM", MODERNBERT, "RobertaForMaskedLM"])
def test_flex_attention(name):
    with torch.compiler.set_stance("force_eager"):  # compiling takes a minute
        assert_as_alone(sensitive(tiny(name, "flex_attention")), name in DECODERS, reference=sensitive(tiny(name)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", REFUSED)
def test_a_model_that_would_mix_documents_is_refused_even_when_new(name, dtype):
    options, reason = REFUSED[name]
    with pytest.raises(fl.ConfigError, match=rf"{name} cannot take packed rows: .*({reason}).*ds\.pad\(\)"):
        packed_inputs(tiny(name, **options).to(dtype), BATCH)


@pytest.mark.parametrize("name", DECODERS | ENCODERS)
def test_what_is_learnt_from_a_new_model_in_bfloat16_holds_for_a_trained_one(name):
    model = tiny(name).to(torch.bfloat16)
    packed_inputs(model, BATCH)
    assert_as_alone(sensitive(model.float()), shifts=name in DECODERS)


def test_mixing_is_found_behind_a_projection_that_starts_at_zero():
    class RunningMean(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.projection = torch.nn.Linear(32, 32, bias=False)
            torch.nn.init.zeros_(self.projection.weight)

        def forward(self, hidden):
            return self.projection(hidden.cumsum(1) / torch.arange(1, hidden.shape[1] + 1)[:, None])

    model = tiny(LLAMA)
    model.model.layers[1].mlp = RunningMean()
    with pytest.raises(fl.ConfigError, match="the input of model.layers.1.mlp.projection"):
        packed_inputs(model, BATCH)


def test_settings_that_act_only_in_long_rows_are_refused_there():
    factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "factor": 2.0}
    longrope = {"rope_type": "longrope", "original_max_position_embeddings": 40, **factors}
    for model in (
        tiny(LLAMA, rope_parameters=longrope, max_position_embeddings=80),
        tiny(LLAMA, rope_parameters={"rope_type": "dynamic", "factor": 2.0}, max_position_embeddings=40),
        tiny("Llama4ForCausalLM", floor_scale=41, no_rope_layers=[1, 0]),
    ):
        assert_as_alone(sensitive(model), True, whole(packs(length=40)))
        with pytest.raises(fl.ConfigError, match="Pack to at most 40 tokens"):
            packed_inputs(model, BATCH)


def test_the_check_runs_once_and_leaves_the_model_as_it_was():
    model, calls = tiny("GPT2LMHeadModel").train(), []
    model.transformer.h[0].eval()
    model.register_buffer("tokens_seen", torch.zeros(()))

    def count(module, _):
        calls.append(torch.rand(()))
        module.tokens_seen += 1

    model.register_forward_pre_hook(count)
    model.lm_head.weight.grad = torch.ones_like(model.lm_head.weight)
    modes, generator = [module.training for module in model.modules()], torch.get_rng_state()
    with torch.inference_mode():
        packed_inputs(model, BATCH)
    assert calls and model.tokens_seen == 0 and torch.equal(torch.get_rng_state(), generator)
    assert [module.training for module in model.modules()] == modes
    assert [weight.grad.unique().tolist() for weight in model.parameters() if weight.grad is not None] == [[1]]
    calls.clear()
    inputs = packed_inputs(model, BATCH)
    assert not calls
    model(**inputs).loss.backward()


@pytest.mark.parametrize("output", ["numpy", "torch"])
def test_other_columns_and_filler_rows(output):
    columns = {"input_ids": DOCUMENTS, "labels": DOCUMENTS, "weights": DOCUMENTS}
    types = [[token % 2 for token in document] for document in DOCUMENTS]
    ds = fl.from_arrays({**columns, "token_type_ids": types}).pack(48, cu_seqlens=True)
    (batch,) = fl.EvalLoader(ds, len(ds) + 1, output=output)
    given = copy.deepcopy(batch)
    inputs = packed_inputs(tiny("BertForMaskedLM"), batch)
    assert not inputs.keys() & {"weights", "segment_ids", "cu_seqlens", "max_seqlen", "_valid"}
    assert inputs["token_type_ids"].tolist() == batch["token_type_ids"].tolist()
    assert inputs["labels"].tolist() == [*whole(ds)["labels"].tolist(), [-100] * 48]
    assert batch.keys() == given.keys() and all(np.array_equal(batch[name], given[name]) for name in batch)


def test_stored_packs_with_narrow_types_or_only_positions():
    model = sensitive(tiny(LLAMA))
    expected = packed_inputs(model, BATCH)
    narrow = {name: values.astype(np.int16 if name == "labels" else np.uint16) for name, values in BATCH.items()}
    for batch in (narrow, {name: BATCH[name] for name in ("input_ids", "position_ids", "labels")}):
        assert model(**packed_inputs(model, batch)).loss == model(**expected).loss


def test_labels_for_masked_tokens_and_for_each_token_are_all_kept():
    masked = whole(packs().map_batches(MaskedLM(probability=0.9, mask_id=MASK, vocab_size=64)))
    assert (masked["labels"][masked["position_ids"] == 0] != -100).any()
    assert_as_alone(sensitive(tiny(MODERNBERT)), False, masked)
    tagged = {**BATCH, "labels": BATCH["input_ids"] % 2}
    assert_as_alone(sensitive(tiny("LlamaForTokenClassification")), False, tagged)


def test_a_model_with_no_head():
    model = sensitive(tiny("ModernBertModel", **ENCODERS[MODERNBERT]))
    batch = {name: values for name, values in BATCH.items() if name != "labels"}
    hidden, last = model(**packed_inputs(model, batch)).last_hidden_state, BATCH["segment_ids"][0] == 2
    expected = model(torch.tensor(BATCH["input_ids"][:1, last])).last_hidden_state
    torch.testing.assert_close(hidden[:1, last], expected, atol=1e-4, rtol=0)


def test_shifted_labels_are_refused_unless_they_are_called_so():
    model, shifted = sensitive(tiny(LLAMA)), whole(packs().map_batches(CausalLM(shift=True)))
    with pytest.raises(fl.ConfigError, match="already shifted"):
        packed_inputs(model, shifted)
    across = {**BATCH, "shift_labels": np.roll(BATCH["input_ids"], -1, 1)}
    assert packed_inputs(model, across)["shift_labels"].tolist() == shifted["labels"].tolist()


def test_a_compiled_model_is_checked_without_compiling():
    graphs, model = [], sensitive(tiny(LLAMA))

    def backend(graph, _):
        graphs.append(graph)
        return graph

    compiled = torch.compile(model, backend=backend)
    packed_inputs(compiled, BATCH)
    assert not graphs
    assert_as_alone(compiled, True, reference=model)
    assert graphs


def test_peft():
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"])
    assert_as_alone(sensitive(peft.get_peft_model(tiny(LLAMA), lora)), True)
    for kind in (peft.PromptTuningConfig, peft.PrefixTuningConfig):  # only a row's first document would get the prompt
        with pytest.raises(fl.ConfigError, match="cannot take packed rows"):
            packed_inputs(peft.get_peft_model(tiny(LLAMA), kind(task_type="CAUSAL_LM", num_virtual_tokens=3)), BATCH)


def test_under_ddp_and_fsdp_and_the_trainer_on_two_ranks(launch):
    notes = launch("packs_job.py", processes=2)
    for kind in ("ddp", "fsdp", "trainer"):
        (first,), (second,) = notes.of(kind)
        assert first < 1e-5 and second < 1e-5, kind


def test_bad_input_is_named():
    model = tiny(LLAMA)
    for batch, message in [
        ({"input_ids": BATCH["input_ids"]}, "needs 'input_ids', and 'segment_ids'"),
        ({name: values[0] for name, values in BATCH.items()}, "rows, length"),
        ({**BATCH, "labels": BATCH["labels"][:, 0]}, "one value for each token"),
        ({**BATCH, "attention_mask": BATCH["position_ids"]}, "more than mark its padding"),
    ]:
        with pytest.raises(fl.ConfigError, match=message):
            packed_inputs(model, batch)
    with pytest.raises(fl.ConfigError, match="needs a transformers model, not a Linear"):
        packed_inputs(torch.nn.Linear(2, 2), BATCH)
    with pytest.raises(fl.ConfigError, match="DataParallel cannot split"):
        packed_inputs(torch.nn.DataParallel(tiny(LLAMA, "flash_attention_2")), BATCH)


def torch_flash(q, k, v, bounds, longest, causal, scale, window):
    """Calls the FlashAttention kernel that torch ships."""
    left, right = window or (None, None)
    options = {"scale": scale, "window_size_left": left, "window_size_right": 0 if causal and window else right}
    arguments = q, k, v, bounds, bounds, longest, longest, 0.0, causal, False
    return torch.ops.aten._flash_attention_forward(*arguments, **options)[0]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.filterwarnings("ignore::UserWarning")  # from the compiler
@pytest.mark.parametrize("name", [LLAMA, "Gemma3ForCausalLM", "MixtralForCausalLM", MODERNBERT, "RobertaForMaskedLM"])
@pytest.mark.parametrize(
    ("attention", "dtype"),
    [*itertools.product(["sdpa", "flex_attention"], ["float32", "bfloat16"]), ("flash_attention_2", "bfloat16")],
)
def test_logits_and_gradients_on_a_gpu(monkeypatch, name, attention, dtype):
    use_flash_kernel(monkeypatch, torch_flash)
    torch.compiler.reset()  # after too many shapes, flex attention would no longer be compiled
    # With every expert in use, rounding cannot change a token's experts.
    options = {"num_experts_per_tok": 4} if "Mixtral" in name else {}
    reference = sensitive(tiny(name, "eager", **options)).cuda()
    model = sensitive(tiny(name, attention, **options)).to("cuda", getattr(torch, dtype))
    (batch,) = fl.Loader(packs(), len(packs()), output="torch", device="cuda")
    output = model(**packed_inputs(model, batch))
    logits, loss = alone(reference, BATCH, name in DECODERS)
    output.loss.backward()
    loss.backward()
    gradients = (torch.cat([weight.grad.flatten() for weight in each.parameters()]) for each in (model, reference))
    assert output.logits.isfinite().all()
    for got, expected in (output.logits[batch["segment_ids"] != 0], logits), gradients:
        assert (got - expected).norm() / expected.norm() < (1e-4 if dtype == "float32" else 0.04)
