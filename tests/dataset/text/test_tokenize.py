import json
import pickle
import shutil

import numpy as np
import pytest
from huggingface_hub import constants
from support import run_python
from tokenizers import Tokenizer
from tokenizers.models import BPE

import feedline as fl
from feedline.errors import RowError

BERT, GPT2 = "google-bert/bert-base-uncased", "openai-community/gpt2"
TEXTS = [
    "Hello, world!",
    "",
    "Größe  12,345\t東京 🙂\n",
    "a longer text of quite a few words " * 3,
    "[SEP] <|endoftext|>",
]


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def bert(transformers):
    return transformers.AutoTokenizer.from_pretrained(BERT)


@pytest.fixture
def small():
    """A bare tokenizer of single letters, which pads with 3."""
    vocabulary = {token: number for number, token in enumerate(["?", "<s>", "</s>", "<pad>", *"abcdefgh"])}
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "?"}
    tokenizer = Tokenizer.from_str(
        json.dumps({"version": "1.0", "model": model, "pre_tokenizer": {"type": "Whitespace"}})
    )
    tokenizer.add_special_tokens(["<s>", "</s>", "<pad>"])
    return tokenizer


def texts(values=TEXTS, **columns):
    return fl.from_arrays({"text": values, **columns})


def stored(folder, encodings, **columns):
    fl.write(fl.from_arrays(columns), folder, encodings=encodings, shard_size=2048, workers=0)
    return fl.open(folder)


def listed(ds, column="input_ids"):
    return [row[column].tolist() for row in ds]


@pytest.mark.parametrize("name", [BERT, GPT2])
def test_a_name_a_folder_and_an_object_give_what_transformers_does(name, tmp_path, transformers):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.save_pretrained(tmp_path)
    forms = (name, tmp_path, str(tmp_path / "tokenizer.json"), tokenizer, tokenizer.backend_tokenizer)
    datasets = [texts().tokenize(form) for form in forms]
    assert all(listed(ds) == tokenizer(TEXTS)["input_ids"] for ds in datasets)
    assert len({repr(ds) for ds in datasets}) == 1  # so a state carries over


def test_a_cached_name_needs_neither_the_hub_nor_transformers():
    texts().tokenize(BERT)
    code = """
        import json, sys, feedline as fl, huggingface_hub
        huggingface_hub.hf_hub_download = huggingface_hub.list_repo_files = sys.exit
        row = fl.from_arrays({"text": ["hello"]}).tokenize(sys.argv[1])[0]
        print(json.dumps([row["input_ids"].tolist(), "transformers" in sys.modules]))
    """
    assert run_python(code, BERT, env={"HF_HUB_CACHE": constants.HF_HUB_CACHE}) == [[101, 7592, 102], False]


def test_pairs_are_padded_and_truncated_as_transformers_does(bert):
    ds = texts(other=["b " * n for n in range(1, 6)], id=range(5), attention_mask=[[1]] * 5)
    batch = ds.tokenize(bert, ("text", "other"), max_length=12, truncate=True).pad().take(range(5))
    expected = bert(TEXTS, ["b " * n for n in range(1, 6)], padding=True, truncation=True, max_length=12)
    assert {name: array.tolist() for name, array in batch.items()} == {"id": list(range(5)), **expected}


def test_a_tokenizer_without_a_rust_backend(tmp_path, transformers):
    tokenizer = transformers.ByT5Tokenizer()
    tokenizer.save_pretrained(tmp_path)
    for form in (tokenizer, tmp_path):
        ds = pickle.loads(pickle.dumps(texts().tokenize(form, eos=True, max_length=9, truncate=True)))
        assert listed(ds) == tokenizer(TEXTS, max_length=9, truncation=True)["input_ids"]
    assert repr(texts().tokenize(tokenizer)) == repr(texts().tokenize(tmp_path))


def test_saved_truncation_and_padding_neither_apply_nor_change(small):
    truncation = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    padding = {"strategy": {"Fixed": 9}, "direction": "Right", "pad_id": 3, "pad_type_id": 0, "pad_token": "<pad>"}
    small = Tokenizer.from_str(json.dumps({**json.loads(small.to_str()), "truncation": truncation, "padding": padding}))
    before = small.to_str()
    assert listed(texts(["a b c", "d"]).tokenize(small)) == [[4, 5, 6], [7]]
    assert listed(texts(["a b c", "d"]).tokenize(small, max_length=3, truncate=True, eos=True)) == [[4, 5, 2], [7, 2]]
    assert small.to_str() == before


def test_a_longer_row_is_an_error_unless_it_may_be_truncated(small):
    with pytest.raises(fl.ConfigError, match="row 1 of arrays: it has 3 tokens, more than max_length=2"):
        listed(texts(["a", "a b"]).tokenize(small, max_length=2, eos=True))


def test_the_end_token_is_added_once(small):
    for eos, token in ((True, 2), ("<s>", 1), (0, 0)):
        assert listed(texts(["a b", "", ""]).tokenize(small, eos=eos)) == [[4, 5, token], [token], [token]]
    assert listed(texts(["a"]).tokenize(BERT, eos="[SEP]")) == [[101, 1037, 102]]
    assert listed(texts(["a"]).tokenize(BERT, eos="[SEP]", special_tokens=False)) == [[1037, 102]]
    assert listed(texts(["a"], b=["b"]).tokenize(small, ["text", "b"], eos=True), "token_type_ids") == [[0, 1, 1]]


def test_pad_and_pack_use_the_tokenizers_pad_id(small):
    ds = texts(["a b", "c"], scores=[[0.5], [0.5, 0.5]]).tokenize(small)
    batch = fl.concat([ds, ds]).shuffle().pad(3).take(range(4))
    assert sorted(batch["input_ids"].tolist()) == [[4, 5, 3]] * 2 + [[6, 3, 3]] * 2
    assert not batch["scores"][:, 2].any()
    assert ds.pad(value=0).take([0, 1])["input_ids"].tolist() == [[4, 5], [6, 0]]
    assert ds.pack(4, columns=[])[0]["input_ids"][-1] == 3
    assert [len(row) for row in ds.ragged().take([0, 1])["input_ids"]] == [2, 1]
    with pytest.raises(fl.ConfigError, match="pad with 0, 3. Choose one with value="):
        fl.concat([texts().tokenize(small), texts().tokenize(BERT)]).pad()


def test_text_and_stored_tokens_give_the_same_batches(tmp_path):
    pytest.importorskip("torch")
    values = [" ".join(TEXTS)[row % 17 : row % 101] for row in range(300)]
    text = stored(tmp_path / "text", {"text": "str"}, text=values)
    rows = [np.array(ids, np.uint16) for ids in listed(texts(values).tokenize(BERT))]
    tokens = stored(tmp_path / "tokens", {"input_ids": "ndarray:uint16"}, input_ids=rows)

    def batches(ds):
        return [{name: (t.dtype, t.tolist()) for name, t in b.items()} for b in fl.Loader(ds, 8, output="torch")]

    for form in (lambda ds: ds.shuffle().pad(), lambda ds: ds.pack(32, group_size=20, block_size=1).shuffle(window=4)):
        assert batches(form(text.tokenize(BERT))) == batches(form(tokens))


def test_states_and_scans_follow_the_tokenizers_contents(small, tmp_path):
    ds = stored(tmp_path / "data", {"text": "str"}, text=["a ab"])
    (tmp_path / "one").mkdir()
    small.save(str(tmp_path / "one" / "tokenizer.json"))
    state = fl.Loader(ds.tokenize(tmp_path / "one").pack(4), 1).state_dict()
    assert len(json.dumps(state)) < 1024
    fl.Loader(ds.tokenize(shutil.copytree(tmp_path / "one", tmp_path / "two")).pack(4), 1).load_state_dict(state)
    assert listed(ds.tokenize(small).pack(4)) == [[4, 0, 3, 3]]
    assert listed(ds.tokenize(small, eos=True).pack(4)) == [[4, 0, 2, 3]]
    small.add_tokens(["b"])
    assert listed(ds.tokenize(small).pack(4)) == [[4, 4, 5, 3]]
    with pytest.raises(fl.StateError, match="tokenize had tokenizer="):
        fl.Loader(ds.tokenize(small).pack(4), 1).load_state_dict(state)


@pytest.mark.parametrize(
    ("value", "reason"),
    [(None, "null"), (7, "type int"), (["a", "b"], "pass chat=True"), ("\ud800", "not valid Unicode")],
)
def test_a_row_that_is_no_text_is_named(small, tmp_path, value, reason):
    ds = stored(tmp_path, {"text": "json"}, text=["a", value]).tokenize(small)
    assert ds[0]["input_ids"].tolist() == [4]
    with pytest.raises(RowError, match=f"'text' of row 1 of .*shard.00000.mds: .*{reason}"):
        ds.shuffle().pad().take([0, 1])


def test_workers_tokenize_alike_and_a_bad_row_can_be_masked(small):
    ds = texts(["a", "b c", None, "d"] * 2).tokenize(small).pad(2)
    for workers in (0, 1):
        with fl.Loader(ds, 8, workers=workers, on_error="mask") as loader:
            (batch,) = loader
        assert batch["_valid"].tolist() == [True, True, False, True] * 2
        assert batch["input_ids"][batch["_valid"]].tolist() == [[4, 3], [5, 6], [7, 3]] * 2


def test_data_without_a_text_column_is_told_the_choices(small):
    with pytest.raises(fl.ConfigError, match="no column 'text'.*'question'.*column=.*prompt=.*chosen="):
        fl.from_arrays({"question": ["Why?"]}).tokenize(small)


def test_bad_arguments_are_refused(small, tmp_path):
    (tmp_path / "tokenizer.json").write_text("{}")
    for tokenizer, options, message in (
        (small, {"column": "body"}, "no column 'body'"),
        (small, {"column": ["text", "text"]}, "two different ones"),
        (small, {"truncate": True}, "needs a length"),
        (small, {"eos": "<end>"}, "has no token '<end>'"),
        (small, {"chat": True}, "no chat template"),
        (BERT, {"eos": True}, "names no end-of-document token"),
        (BERT, {"max_length": 2, "truncate": True}, "must be at least 3"),
        (Tokenizer(BPE(dropout=0.1)), {}, "has BPE dropout"),
        (str.split, {}, "use ds.map_batches"),
        (tmp_path / "absent", {}, "There is no tokenizer at"),
        (tmp_path, {}, "not a tokenizer that tokenizers can load"),
    ):
        with pytest.raises(fl.ConfigError, match=message):
            texts().tokenize(tokenizer, **options)


@pytest.mark.parametrize("parallelism", [{}, {"TOKENIZERS_PARALLELISM": "true"}])
def test_a_child_can_tokenize_after_its_parent_has(small, tmp_path, parallelism):
    small.save(str(tmp_path / "tokenizer.json"))
    code = """
        import json, multiprocessing, os, sys, tokenizers, feedline as fl
        if tokenizers.__version__ < "0.23":  # these print a notice of their own at a fork
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        ds = fl.from_arrays({"text": ["a b"] * 500}).tokenize(sys.argv[1])
        sums = [int(ds.take(range(500))["input_ids"].sum())]
        for method in ("fork", "spawn"):
            with multiprocessing.get_context(method).Pool(1) as pool:
                sums.append(int(pool.apply_async(ds.take, [range(500)]).get(120)["input_ids"].sum()))
        print(json.dumps(sums))
    """
    assert run_python(code, tmp_path, env=parallelism) == [4500] * 3
