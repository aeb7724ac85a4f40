"""A tokenizer gives the same ids and fingerprint in every form and on either engine, and they are AutoTokenizer's.

recorded.json holds what tokenizers 0.23 gives, where transformers is at hand to confirm it, so that a run on 1.x has
something to compare with. Its "released" entries are what feedline 0.1 gave for the same folders.
"""

import hashlib
import json
import pickle
import sys
from pathlib import Path

import pytest
import tokenizer_folders as made
import tokenizers
from hub import Hub, client_code
from support import run_python
from tokenizer_folders import END, FAMILIES, awkward_texts, files, write

import feedline as fl
from feedline.dataset.tokenizers.tokenizer import own_copy

IS_1X = hasattr(tokenizers, "CompiledTokenizer")
RECORDED = json.loads(Path(__file__).with_name("recorded.json").read_text())
NAMES = ["openai-community/gpt2", "google-bert/bert-base-uncased", "google/flan-t5-small"]
TEXTS = awkward_texts()
OTHERS = TEXTS[::-1]


@pytest.fixture(scope="module")
def auto():
    return pytest.importorskip("transformers").AutoTokenizer.from_pretrained


@pytest.fixture(params=[*FAMILIES, *NAMES])
def case(request, tmp_path):
    """The argument for `tokenize`, and what is recorded of it."""
    name = request.param
    return str(write(tmp_path, FAMILIES[name])) if name in FAMILIES else name, RECORDED[name]


def tokenized(tokenizer, texts=TEXTS, **options):
    return fl.from_arrays({"text": texts}).tokenize(tokenizer, **options)


def ids(tokenizer, texts=TEXTS, **options):
    return [row["input_ids"].tolist() for row in tokenized(tokenizer, texts, **options)]


def encodings(tokenizer):
    """The ids of texts, with and without special tokens, and the ids and types of truncated pairs, after pickling."""
    pairs = fl.from_arrays({"a": TEXTS, "b": OTHERS}).tokenize(tokenizer, ["a", "b"], max_length=11, truncate=True)
    rows = list(pickle.loads(pickle.dumps(pairs)))
    paired = ([row[name].tolist() for row in rows] for name in ("input_ids", "token_type_ids"))
    return [ids(tokenizer), ids(tokenizer, special_tokens=False), *paired]


def summary(tokenizer):
    own = own_copy(tokenizer)
    spelled = [own.token_of(number) for number in own.encode(TEXTS, True)[0].values.tolist()]
    found = [encodings(tokenizer), spelled, own.special, own.added_tokens, own.size_and_special_ids()]
    return [own.fingerprint, hashlib.sha1(json.dumps(found, sort_keys=True).encode()).hexdigest()[:12]]


def test_saved_files_give_what_auto_tokenizer_does(case, auto):
    theirs, own = auto(case[0]), own_copy(case[0])
    pairs = theirs(TEXTS, OTHERS, truncation=True, max_length=11, return_token_type_ids=True)
    single = [theirs(TEXTS, add_special_tokens=added)["input_ids"] for added in (True, False)]
    assert encodings(case[0]) == [*single, pairs["input_ids"], pairs["token_type_ids"]]
    assert (own.special, own.added_tokens) == (theirs.special_tokens_map, theirs.get_added_vocab())
    assert (own.truncation_side, own.size_and_special_ids()[0]) == (theirs.truncation_side, len(theirs))
    assert tokenized(case[0]).pad(256)[0]["input_ids"][-1] == (theirs.pad_token_id or 0)
    assert summary(theirs) == case[1]["summary"]


def test_either_engine_gives_the_recorded_ids_and_fingerprint_without_transformers(case, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert summary(case[0]) == case[1]["summary"]


def test_what_the_released_version_gave_is_known(case):
    own, released = own_copy(case[0]), case[1]["released"]
    assert own.has_released_fingerprint(released["fingerprint"])
    assert own.has_released_fingerprint(own.fingerprint) == (own.fingerprint == released["fingerprint"])
    assert (own.released_pad_id, own.ids_were_corrected) == (released["pad_id"], released["had_other_ids"])


@pytest.mark.parametrize(
    "family", ["gpt2", "gpt-neox", "qwen2", "llama2", "llama3", "mistral", "gemma", "bert, cased", "t5", "xlm-roberta"]
)
def test_an_object_and_the_file_that_it_saves_equal_the_file_that_it_was_loaded_from(family, tmp_path):
    source = write(tmp_path, {"source.json": FAMILIES[family]["tokenizer.json"]}) / "source.json"
    tokenizer = tokenizers.Tokenizer.from_file(str(source))
    tokenizer.save(str(tmp_path / "saved.json"))
    assert summary(tokenizer) == summary(tmp_path / "saved.json") == summary(source)
    bare = tokenizer.compile() if IS_1X else tokenizer
    assert ids(tokenizer) == [encoding.ids for encoding in bare.encode_batch(TEXTS)]


def test_a_lone_file_does_not_gain_the_token_that_its_padding_names(tmp_path):
    padding = {"strategy": "BatchLongest", "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "<gap>"}
    write(tmp_path, {"padded.json": {**made.NEOX, "padding": padding}, "plain.json": made.NEOX})
    assert summary(tmp_path / "padded.json") == summary(tmp_path / "plain.json")


def in_format_2(pattern):
    regex = {"Regex": {"pattern": pattern, "syntax": "fancy_regex"}}
    bos = {"ids": [made.LLAMA3["added_tokens"][0]["id"]]}
    return {
        **made.LLAMA3,
        "version": "2.0",
        "pre_tokenizer": {"type": "Split", "pattern": regex},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [bos, {"seq": "A"}],
            "pair": [bos, {"seq": "A"}, {**bos, "type_id": 1}, {"seq": "B", "type_id": 1}],
        },
        "model": {**made.LLAMA3["model"], "byte_level": True, "merges": [m.split() for m in made.BYTE_BPE["merges"]]},
    }


def test_a_file_that_1x_wrote_loads_on_either_engine_unless_0x_would_misread_it(tmp_path):
    pattern = made.LLAMA3["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"]
    write(tmp_path, {"one.json": made.LLAMA3, "two.json": in_format_2(pattern), "anchor.json": in_format_2("^t")})
    assert summary(tmp_path / "two.json") == summary(tmp_path / "one.json")
    if IS_1X:  # to 0.x, "^" is the start of any line
        assert ids(tmp_path / "anchor.json", ["x\nthe"])[0][-1] == made.BYTE_BPE["vocab"]["the"]
    else:
        with pytest.raises(fl.ConfigError, match="rules that need tokenizers 1.x"):
            ids(tmp_path / "anchor.json")


@pytest.mark.skipif(not IS_1X, reason="tokenizers 0.x runs them all")
def test_what_1x_cannot_run_as_0x_does_is_refused(tmp_path):
    strips = {**made.MISTRAL, "normalizer": {"type": "Strip", "strip_left": True, "strip_right": False}}
    late = {**made.MISTRAL, "pre_tokenizer": made.splitters({"type": "BertPreTokenizer"}, made.FIRST)}
    for definition in (strips, late):
        with pytest.raises(fl.ConfigError, match='pip install "tokenizers<1"'):
            ids(write(tmp_path, files(definition)))
    with pytest.raises(fl.ConfigError, match="Pass the Tokenizer that it was compiled from"):
        ids(tokenizers.Tokenizer.from_str(json.dumps(made.GPT2)).compile())


_DIGITS = made.splitters({"type": "Digits", "individual_digits": True}, made.byte_level())


@pytest.mark.parametrize(
    ("definition", "its_class"),
    [
        ({**made.GPT2, "pre_tokenizer": _DIGITS}, "GPT2Tokenizer"),  # as SmolLM2's
        ({**made.GPT2, "normalizer": {"type": "Lowercase"}}, "GPT2Tokenizer"),
        ({**made.GPT2, "pre_tokenizer": made.byte_level(add_prefix_space=True)}, "GPT2Tokenizer"),
        (made.definition(made.BYTE_BPE, [END], made.NFC, made.byte_level(), f"A {END}", "A B"), "GPTNeoXTokenizer"),
        ({**made.QWEN, "pre_tokenizer": made.LLAMA3["pre_tokenizer"]}, "Qwen3_5Tokenizer"),
        (made.BERT, "BertTokenizer"),  # whose default is to lower the case
    ],
)
def test_a_rule_that_tokenizer_json_states_stands(definition, its_class, tmp_path):
    write(tmp_path, {**files(definition, None, its_class, pad_token=None), "alone.json": definition})
    assert ids(tmp_path) == ids(tmp_path / "alone.json")


_UNCERTAIN = {
    "its class, CodeGenTokenizer,": files(made.GPT2, "codegen", "CodeGenTokenizer"),
    "does not know that of a codegen model": files(made.GPT2, "codegen"),
    "depend on the class that a persimmon model gets": files(made.LLAMA2, "persimmon", "LlamaTokenizer"),
    "it has code of its own": files(made.GPT2, "gpt2", auto_map={"AutoTokenizer": ["own.Own", None]}),
    "sets fix_mistral_regex": files(made.LLAMA3, "mistral", fix_mistral_regex=True),
    "it has no tokenizer.json": {
        "vocab.txt": "\n".join(made.BERT["model"]["vocab"]),
        "config.json": {"model_type": "bert"},
    },
}


@pytest.mark.parametrize("reason", _UNCERTAIN)
def test_what_only_transformers_knows_is_refused_without_it(reason, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(fl.ConfigError, match=f"needs transformers, because .*{reason}.* pip install transformers"):
        ids(write(tmp_path, _UNCERTAIN[reason]))


@pytest.mark.parametrize("reason", _UNCERTAIN)
def test_what_only_transformers_knows_is_asked_of_it(reason, tmp_path, auto):
    assert ids(write(tmp_path, _UNCERTAIN[reason])) == auto(tmp_path)(TEXTS)["input_ids"]


def test_only_files_that_name_no_special_token_have_the_pad_token_guessed(tmp_path):
    def fill(folder, **settings):
        return tokenized(write(tmp_path / folder, files(made.NEOX, **settings)), [""]).pad(1)[0]["input_ids"].tolist()

    end, padding = (token["id"] for token in made.NEOX["added_tokens"][:2])
    assert (fill("bare"), fill("named", bos_token=END)) == ([padding], [0])
    assert ids(tmp_path / "named", [""], eos=True) == [[end]]


_LISTED = [{"name": "default", "template": "one"}, {"name": "tool_use", "template": "two"}]
_MORE = {"additional_chat_templates/rag.jinja": "rag", "additional_chat_templates/notes.txt": "no template"}
_TEMPLATES = [
    (None, {}, None),
    ("one", {}, "one"),
    (_LISTED, {}, {"default": "one", "tool_use": "two"}),
    (_LISTED, {"chat_template.jinja": "file"}, "file"),
    ("one", _MORE, {"rag": "rag"}),
    (_LISTED, {"chat_template.jinja": "file", **_MORE}, {"default": "file", "rag": "rag"}),
]


@pytest.mark.parametrize(("setting", "more", "expected"), _TEMPLATES)
def test_chat_templates_are_found_where_transformers_finds_them(setting, more, expected, tmp_path, request):
    write(tmp_path, files(made.GPT2, "gpt2", more=more, chat_template=setting))
    assert own_copy(tmp_path).chat_template == expected
    if not IS_1X:
        assert own_copy(request.getfixturevalue("auto")(tmp_path)).chat_template == expected


def test_the_hub_gives_every_file_of_one_commit_and_is_asked_once(tmp_path):
    contents = {**FAMILIES["gpt2, old files"], "chat_template.jinja": "file", **_MORE}
    local = own_copy(write(tmp_path / "local", contents))
    expected = [local.fingerprint, {"default": "file", "rag": "rag"}]
    code = """
        import json
        from feedline.dataset.tokenizers.tokenizer import own_copy
        own = own_copy("org/model")
        print(json.dumps([own.fingerprint, own.chat_template]))
    """
    with Hub() as hub:
        hub.push("org/model", {name: (tmp_path / "local" / name).read_bytes() for name in contents})
        environment = hub.environment(tmp_path / "home")
        download = "import huggingface_hub; huggingface_hub.hf_hub_download('org/model', 'tokenizer.json'); print(0)"
        run_python(client_code(download, cold=False), env=environment)
        hub.push("org/model", {"tokenizer.json": b"{}", "chat_template.jinja": b"newer"})
        assert run_python(client_code(code, cold=False), env=environment) == expected
        hub.requests.clear()
        offline = {"HF_HUB_OFFLINE": "1", "XDG_CACHE_HOME": str(tmp_path / "empty")}
        for more in ({}, offline):
            assert run_python(client_code(code, cold=False), env=environment | more) == expected
        assert not hub.requests


def test_a_tokenizer_without_a_rust_backend_has_the_same_interface():
    theirs = pytest.importorskip("transformers").ByT5Tokenizer(extra_ids=1, truncation_side="left", chat_template="t")
    theirs.add_tokens(["<tool>"])
    own = own_copy(theirs)
    assert (own.truncation_side, own.chat_template, own.added_tokens["<tool>"]) == ("left", "t", len(theirs) - 1)
    assert [own.token_of(number) for number in own.encode(["a<tool>"], True)[0].values] == ["a", "<tool>", "</s>"]
    assert own.has_released_fingerprint(own.fingerprint) and not own.ids_were_corrected


def test_masking_knows_the_added_tokens(tmp_path):
    write(tmp_path, files(made.GPT2, "gpt2", mask_token="<mask>"))
    masking = fl.transforms.MaskedLM(tmp_path, 1.0, mask_share=1, random_share=0)
    batch = tokenized(tmp_path, [f"the{END}"]).pad().map_batches(masking, seed=0).take([0])
    end = made.GPT2["added_tokens"][0]["id"]
    assert batch["input_ids"].tolist() == [[end + 1, end]]


@pytest.mark.skipif(not IS_1X, reason="tokenizers 0.x reads the variables itself")
@pytest.mark.parametrize("limit", [{"RAYON_NUM_THREADS": "1"}, {"TOKENIZERS_PARALLELISM": "false"}])
def test_the_variables_that_limit_threads_hold_on_1x(limit, tmp_path):
    code = """
        import sys, tokenizers, feedline as fl
        tokenizers.set_max_threads(4)
        fl.from_arrays({"text": ["a"]}).tokenize(sys.argv[1])[0]
        print(tokenizers.get_max_threads())
    """
    assert run_python(code, write(tmp_path, FAMILIES["gpt2"]), env=limit) == 1
