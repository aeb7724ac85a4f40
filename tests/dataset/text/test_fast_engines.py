"""The objects of gigatoken and fastokens give the ids and the fingerprint that tokenizers gives, or are refused."""

import json
import pickle

import pytest
import tokenizers
from tokenizer_folders import awkward_texts

import feedline as fl
from feedline.dataset.tokenizers import engines

gigatoken = pytest.importorskip("gigatoken")
fastokens = pytest.importorskip("fastokens")
transformers = pytest.importorskip("transformers")

GPT2, SMOLLM = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = fl.from_arrays({"text": awkward_texts(), "other": awkward_texts()[::-1]})


def patched(name, **options):
    fastokens.patch_transformers()
    try:
        return transformers.AutoTokenizer.from_pretrained(name, **options)
    finally:
        fastokens.unpatch_transformers()


def rows(ds):
    return [{name: list(value) for name, value in row.items()} for row in ds]


@pytest.fixture(scope="module")
def small():
    """A byte-level tokenizer that puts special tokens on both sides of a text."""
    made = tokenizers.ByteLevelBPETokenizer()
    made.train_from_iterator(awkward_texts(), 400, special_tokens=["<s>", "</s>", "<x>"], show_progress=False)
    made.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A <x> </s>", "<s> $A <x> $B:1 </s>:1", [("<s>", 0), ("</s>", 1), ("<x>", 2)]
    )
    return tokenizers.Tokenizer.from_str(made.to_str())


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("library", ["gigatoken", "fastokens"])
def test_special_tokens_truncation_and_pairs(small, tmp_path, library, side):
    slow = tokenizers.Tokenizer.from_str(small.to_str())
    slow.enable_truncation(99, direction=side)
    transformers.PreTrainedTokenizerFast(tokenizer_object=slow, eos_token="</s>").save_pretrained(tmp_path)
    fast = gigatoken.Tokenizer(slow) if library == "gigatoken" else patched(tmp_path)
    cut = {"max_length": 9, "truncate": True}
    for options in {}, {"special_tokens": False, "eos": True, **cut}, cut, {"column": ["text", "other"], **cut}:
        ds = pickle.loads(pickle.dumps(TEXTS.tokenize(fast, **options)))
        assert rows(ds) == rows(TEXTS.tokenize(slow, **options))


@pytest.mark.parametrize(
    "load", [lambda name: gigatoken.Tokenizer(tokenizers.Tokenizer.from_pretrained(name)), patched]
)
def test_a_state_moves_between_engines_and_only_the_fast_one_runs(monkeypatch, load):
    slow = fl.Loader(TEXTS.tokenize(GPT2, eos=True).pad(), 4)
    next(iter(slow))
    state, expected = slow.state_dict(), [batch["input_ids"].tolist() for batch in slow]
    ds = TEXTS.tokenize(load(GPT2), eos=True).pad()
    monkeypatch.setattr(engines.Engine, "encode", None)
    with fl.Loader(ds, 4) as fast:
        fast.load_state_dict(state)
        assert [batch["input_ids"].tolist() for batch in fast] == expected


def test_a_byte_that_has_no_token():
    ds = fl.from_arrays({"text": ["a\x04b 123", "plain"]})
    assert rows(ds.tokenize(patched(SMOLLM))) == rows(ds.tokenize(SMOLLM))


def test_workers_that_fork_after_the_engine_has_run(small):
    ds = TEXTS.tokenize(gigatoken.Tokenizer(small).as_hf()).pad()
    expected = [batch["input_ids"].tolist() for batch in fl.Loader(ds, 4)]
    with fl.Loader(ds, 4, workers=2) as loader:
        assert [batch["input_ids"].tolist() for batch in loader] == expected


def test_an_engine_that_gives_other_ids_is_refused(small):
    definition = json.loads(small.to_str())
    definition["pre_tokenizer"]["use_regex"] = False  # which gigatoken overlooks
    definition["model"]["vocab"]["eĠ"] = len(definition["model"]["vocab"])
    definition["model"]["merges"].insert(0, ["e", "Ġ"])
    with pytest.raises(fl.ConfigError, match=r"gigatoken cannot run this tokenizer: it gives .* and tokenizers gives"):
        TEXTS.tokenize(gigatoken.Tokenizer.from_json(json.dumps(definition)))


def test_objects_that_do_not_give_their_rules_are_refused(small):
    with pytest.raises(fl.ConfigError, match="patch_transformers"):
        TEXTS.tokenize(fastokens.Tokenizer.from_json_str(small.to_str()))
    with pytest.raises(fl.ConfigError, match=r"not made from a tokenizer\.json"):
        TEXTS.tokenize(gigatoken.Tokenizer(gigatoken.Tokenizer(small).backend))


def test_a_bad_text_names_its_row(small):
    ds = fl.from_arrays({"text": ["fine", "\ud800"]}).tokenize(gigatoken.Tokenizer(small))
    with pytest.raises(fl.DataError, match="row 1"):
        list(ds)
