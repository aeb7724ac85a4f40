"""Packed and padded text under the Hugging Face Trainer."""

import copy

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from frameworks.packs_support import DOCUMENTS, MASK, PAD, alone, packs, sensitive, tiny, whole

import feedline as fl
from feedline.integrations.transformers import Trainer
from feedline.transforms import CausalLM

pytestmark = pytest.mark.filterwarnings("ignore:'pin_memory' argument")

LLAMA, MODERNBERT = "LlamaForCausalLM", "ModernBertForMaskedLM"
TEXTS = fl.from_arrays({"input_ids": DOCUMENTS, "labels": DOCUMENTS})


@pytest.fixture
def arguments(tmp_path):
    def make(size=1, accumulate=1, **options):
        quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
        sgd = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "max_steps": 1}
        sizes = {"per_device_train_batch_size": size, "gradient_accumulation_steps": accumulate}
        options |= {"train_sampling_strategy": "sequential", "per_device_eval_batch_size": 8}
        return transformers.TrainingArguments(tmp_path, **quiet, **sgd, **sizes, **options)

    return make


@pytest.fixture
def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(token): token for token in range(64)}, "0"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token=str(PAD), mask_token=str(MASK))


def first_batch(trainer):
    return next(iter(trainer.get_train_dataloader()))


def summed_loss(outputs, labels, num_items_in_batch):
    logits, targets = outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
    return torch.nn.functional.cross_entropy(logits, targets, reduction="sum") / num_items_in_batch


@pytest.mark.parametrize(
    ("name", "settings", "options"),
    [
        (LLAMA, {}, {}),
        (LLAMA, {"label_smoothing_factor": 0.2}, {}),
        (LLAMA, {"activation_checkpointing": True, "remove_unused_columns": False}, {}),
        (LLAMA, {}, {"compute_loss_func": summed_loss}),
        (MODERNBERT, {"include_num_input_tokens_seen": "non_padding"}, {}),
    ],
)
def test_a_step_on_accumulated_packs_is_the_stock_trainers_step_on_their_documents(arguments, name, settings, options):
    ds, model = packs(cu_seqlens=True), sensitive(tiny(name))
    ours = Trainer(copy.deepcopy(model), arguments(1, len(ds), **settings), train_dataset=ds, **options)
    rows = [{"input_ids": document, "labels": document} for document in DOCUMENTS]
    theirs = transformers.Trainer(model, arguments(1, len(rows), **settings), train_dataset=rows, **options)
    assert ours.train().training_loss == pytest.approx(theirs.train().training_loss, abs=1e-5)
    torch.testing.assert_close(ours.model.state_dict(), model.state_dict(), atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", [LLAMA, MODERNBERT, "RobertaForMaskedLM"])
def test_evaluation_and_prediction_on_a_mixture_and_on_stored_packs(arguments, tokenizer, name):
    mixture = fl.mix({"a": packs(DOCUMENTS[:4]), "b": packs(DOCUMENTS[4:])})
    model, batch = sensitive(tiny(name)), whole(mixture)
    logits, loss = (values.detach().numpy() for values in alone(model, batch, name == LLAMA))
    trainer = Trainer(model, arguments(), processing_class=tokenizer)
    for ds in (mixture, fl.from_arrays(batch)):
        assert trainer.evaluate(ds)["eval_loss"] == pytest.approx(loss, abs=1e-4)
        assert np.allclose(trainer.predict(ds).predictions[batch["segment_ids"] != 0], logits, atol=1e-4)


def test_a_subclass_gets_its_own_columns_beside_the_models_inputs(arguments):
    class Weighted(Trainer):
        def compute_loss(self, model, inputs, **options):
            seen.append(inputs.pop("weights").tolist())
            return super().compute_loss(model, inputs, **options)

    ds = fl.from_arrays({"input_ids": DOCUMENTS, "labels": DOCUMENTS, "weights": DOCUMENTS}).pack(48)
    model, seen = sensitive(tiny(MODERNBERT)), []
    expected = alone(model, whole(ds), False)[1].item()
    trainer = Weighted(model, arguments(len(ds), remove_unused_columns=False), train_dataset=ds)
    assert trainer.train().training_loss == pytest.approx(expected, abs=1e-4)
    assert seen == [whole(ds)["weights"].tolist()]


def test_a_subclass_that_drops_what_keeps_documents_apart_is_refused(arguments):
    class Choosy(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, **_):
            output = model(inputs["input_ids"], position_ids=inputs["position_ids"], labels=inputs["labels"])
            return (output.loss, output) if return_outputs else output.loss

    ds, model = packs(), sensitive(tiny(LLAMA))  # for which positions are enough
    expected = alone(model, whole(ds), True)[1].item()
    assert Choosy(model, arguments()).evaluate(ds)["eval_loss"] == pytest.approx(expected, abs=1e-4)
    trainer = Choosy(tiny(MODERNBERT), arguments(), train_dataset=ds, eval_dataset=ds)
    for run in (trainer.train, trainer.evaluate):
        with pytest.raises(fl.ConfigError, match="without 'attention_mask'"):
            run()


@pytest.mark.parametrize("name", [LLAMA, MODERNBERT])
def test_stock_collators_that_keep_the_tokens_in_place(arguments, tokenizer, name):
    ds, model = fl.from_arrays({"input_ids": DOCUMENTS}).pack(48), sensitive(tiny(name))
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=name == MODERNBERT, mlm_probability=0.5)
    inputs = first_batch(Trainer(model, arguments(len(ds)), collator, ds))
    _, expected = alone(model, {**inputs, "segment_ids": whole(ds)["segment_ids"]}, name == LLAMA)
    assert model(**inputs).loss.item() == pytest.approx(expected.item(), abs=1e-4)


@pytest.mark.filterwarnings("ignore:Creating a tensor from a list")
def test_collators_that_move_tokens_are_refused(arguments, tokenizer):
    def rolled(rows):
        batch = transformers.default_data_collator(rows)
        return {**batch, "input_ids": batch["input_ids"].roll(1, 1)}

    for collator in (
        transformers.DataCollatorWithFlattening(),
        transformers.DataCollatorForSeq2Seq(tokenizer, pad_to_multiple_of=64),
        lambda rows: transformers.default_data_collator(rows[::-1]),
        rolled,
    ):
        with pytest.raises(fl.ConfigError, match="Packs need no collator"):
            Trainer(tiny(LLAMA), arguments(2), collator, packs()).train()


def test_packs_that_cannot_be_kept_apart_are_refused_before_the_first_step(arguments):
    without_bounds = packs().map_batches(lambda batch: {name: batch[name] for name in ("input_ids", "labels")})
    for name, ds, message in [
        ("BloomForCausalLM", packs(), "cannot take packed"),
        (LLAMA, without_bounds, "keep those"),
    ]:
        trainer = Trainer(tiny(name), arguments(), train_dataset=ds)
        with pytest.raises(fl.ConfigError, match=message):
            trainer.train()
        assert trainer.state.global_step == 0


def test_a_model_that_reads_the_segments_itself_gets_the_batch_as_it_is(arguments):
    class Own(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.bloom = tiny("BloomForCausalLM")

        def forward(self, input_ids, segment_ids, labels): ...

    batch = first_batch(Trainer(Own(), arguments(), train_dataset=packs()))
    assert {name: values.tolist() for name, values in batch.items()} == {
        name: packs().take([0])[name].tolist() for name in ("input_ids", "segment_ids", "labels")
    }


@pytest.mark.parametrize("name", [LLAMA, "GPT2LMHeadModel"])
def test_shifted_labels_are_refused(arguments, name):
    stored = fl.from_arrays({"input_ids": [d[:-1] for d in DOCUMENTS[3:]], "labels": [d[1:] for d in DOCUMENTS[3:]]})
    repeats = fl.from_arrays({"input_ids": [[5] * 4, [6] * 3]})  # whose labels do not show it
    for ds in (stored.pack(48), stored.pad(), repeats.pack(8).map_batches(CausalLM(shift=True))):
        trainer = Trainer(tiny(name), arguments(), train_dataset=ds)
        for run in (trainer.train, lambda: trainer.evaluate(ds)):  # noqa: B023
            with pytest.raises(fl.ConfigError, match="already shifted"):
                run()


def test_padded_rows_with_a_tokenizer(arguments, tokenizer):
    halves = {"a": TEXTS.select(range(4)).pad(), "b": TEXTS.select(range(4, 8)).pad()}
    for ds in (TEXTS.pad(), TEXTS.pad().map_batches(CausalLM()), fl.mix(halves)):
        batch = first_batch(Trainer(tiny(LLAMA), arguments(8), train_dataset=ds, processing_class=tokenizer))
        expected = whole(ds)
        expected["input_ids"] = np.where(expected["attention_mask"], expected["input_ids"], PAD)
        assert {name: v.tolist() for name, v in batch.items()} == {name: v.tolist() for name, v in expected.items()}


def test_rows_that_a_map_leaves_unequal_are_padded_by_the_tokenizer(arguments, tokenizer):
    ds = fl.from_arrays({"input_ids": [[5, 6, 7], [8]]}).pad().map(lambda row: {**row, "label": 0})
    trainer = Trainer(tiny("BertForSequenceClassification"), arguments(2), None, ds, processing_class=tokenizer)
    assert first_batch(trainer)["input_ids"].tolist() == [[5, 6, 7], [8, PAD, PAD]]
