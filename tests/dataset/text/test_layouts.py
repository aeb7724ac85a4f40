"""Prompts with completions, preference pairs, a chat's last response, and a second tokenize."""

import json
import pickle
import random
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers
from chats import ChatTokenizer, assistant, call, chats, result, tool, user
from huggingface_hub import hf_hub_download

import feedline as fl
from feedline.errors import RowError

BERT, GPT2, T5 = "google-bert/bert-base-uncased", "openai-community/gpt2", "google/flan-t5-small"
PLAIN = (
    "{% for t in tools or [] %}{{ t.function.name }};{% endfor %}{% for m in messages %}<|start|>{{ m.role }}\n"
    "{{ m.content }}{% for c in m.tool_calls or [] %}<|call|>{{ c.function.name }}{% endfor %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
MARKED = (
    "{% for m in messages %}<|start|>{{ m.role + '\\n' }}{% if m.role == 'assistant' %}{% generation %}{{ m.content }}"
    "<|end|>{% endgeneration %}{% else %}{{ m.content }}<|end|>{% endif %}{% endfor %}"
)
ASKED = [user("Coal?"), assistant("Black."), user("Snow?")]
ASKED_TEXT = (
    "<|start|>user\nCoal?<|end|><|start|>assistant\nBlack.<|end|><|start|>user\nSnow?<|end|><|start|>assistant\n"
)
COMPLETION = {"prompt": "prompt", "completion": "completion"}
PAIR = {"chosen": "chosen", "rejected": "rejected"}


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    tokenizer = ChatTokenizer(tmp_path_factory.mktemp("tokenizer"))
    tokenizer.configure(chat_template=PLAIN, pad_token="<|done|>")
    return tokenizer


@pytest.fixture
def letters(tmp_path):
    """Makes a tokenizer of single letters, from 4 on, that puts 1 before a text and 2 after it, and pads with 3."""

    def make(side="right", template=None):
        vocabulary = {token: number for number, token in enumerate(["?", "<s>", "</s>", "<pad>", *"abcdefgh"])}
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        definition = {
            "version": "1.0",
            "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "?"},
            "pre_tokenizer": {"type": "Whitespace"},
            "post_processor": {"type": "BertProcessing", "cls": ["<s>", 1], "sep": ["</s>", 2]},
            "added_tokens": [
                {"id": n, "content": t, "special": True, **flags} for t, n in vocabulary.items() if 0 < n < 4
            ],
        }
        (tmp_path / "tokenizer.json").write_text(json.dumps(definition))
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>", "pad_token": "<pad>"}
        settings |= {"truncation_side": side, "chat_template": template}
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
        return tmp_path

    return make


def rows(**columns):
    return fl.from_arrays(columns)


def lists(row):
    return {name: np.asarray(values).tolist() for name, values in row.items()}


def test_a_token_that_spans_the_join_is_learnt_and_one_within_the_prompt_is_not(gpt2):
    cases = [
        ("Q: 2+2?\nA:", " 4", "Q: 2+2?\nA:"),
        ("The sky is ", "blue", "The sky is"),
        ("Hel", "lo there", ""),
        ("Answer:\n\n", "Yes", "Answer:\n\n"),  # alone, the two line breaks are one token
        ("", "All of it", ""),
    ]
    prompts, completions, unlearnt = map(list, zip(*cases, strict=True))
    ds = rows(prompt=prompts, completion=completions).tokenize(gpt2, **COMPLETION)
    joined = rows(text=list(map(str.__add__, prompts, completions))).tokenize(gpt2)
    assert [row["input_ids"].tolist() for row in ds] == [row["input_ids"].tolist() for row in joined]
    assert [gpt2.text(row["input_ids"][row["labels"] < 0]) for row in ds] == unlearnt
    assert ds.columns == ["input_ids", "labels"]


@pytest.mark.skipif(hasattr(tokenizers, "CompiledTokenizer"), reason="only tokenizers 0.x gives offsets")
@pytest.mark.parametrize("name", [BERT, GPT2, T5])
def test_wherever_a_text_is_cut_the_labels_are_the_tokens_that_end_after_the_cut(name):
    generator = random.Random(0)
    words = ["playing", "unaffable", "the", "Größe", "12345", "don't", "tokenization", "(a)", "...", "東京", "🙂"]
    words = words[:-2] if name != GPT2 else [*words, "\n\n", "  "]  # the others have no token for those
    texts = [" ".join([*generator.choices(words, k=4), "end"]) for _ in range(300)]
    cuts = [generator.randrange(len(text)) for text in texts]
    parts = [(text[:cut], text[cut:]) for text, cut in zip(texts, cuts, strict=True)]
    path = Path(hf_hub_download(name, "tokenizer.json"))
    reference = tokenizers.Tokenizer.from_file(str(path))
    ds = rows(prompt=[a for a, _ in parts], completion=[b for _, b in parts]).tokenize(reference, **COMPLETION)
    for row, encoding, cut in zip(ds, reference.encode_batch(texts), cuts, strict=True):
        first = next(number for number, (_, end) in enumerate(encoding.offsets) if end > cut)
        assert lists(row) == {"input_ids": encoding.ids, "labels": [-100] * first + encoding.ids[first:]}


def test_a_word_of_pieces_that_the_completion_finishes_is_learnt():
    row = rows(prompt=["they were playin"], completion=["g"]).tokenize(BERT, **COMPLETION)[0]
    assert lists(row) == {"input_ids": [101, 2027, 2020, 2652, 102], "labels": [-100, -100, -100, 2652, 102]}


def test_the_end_token_is_learnt_and_added_once(gpt2):
    ds = rows(prompt=["Hi"] * 3, completion=[" you", " you<|endoftext|>", ""]).tokenize(gpt2, **COMPLETION, eos=True)
    assert [gpt2.responses(row) for row in ds] == [[" you<|endoftext|>"]] * 2 + [["<|endoftext|>"]]


@pytest.mark.parametrize(
    ("side", "options", "ids", "labels"),
    [
        ("right", {"eos": True}, [1, 4, 5, 6, 7, 2], [-100, -100, -100, 6, 7, 2]),
        ("right", {"special_tokens": False}, [4, 5, 6, 7], [-100, -100, 6, 7]),
        ("right", {"max_length": 5, "truncate": True}, [1, 4, 5, 6, 2], [-100, -100, -100, 6, -100]),
        ("left", {"max_length": 5, "truncate": True}, [1, 5, 6, 7, 2], [-100, -100, 6, 7, 2]),
    ],
)
def test_special_tokens_survive_truncation_and_end_only_a_whole_completion(letters, side, options, ids, labels):
    row = rows(prompt=["a b"], completion=[" c d"]).tokenize(letters(side), **COMPLETION, **options)[0]
    assert lists(row) == {"input_ids": ids, "labels": labels}


@pytest.mark.parametrize("template", [None, MARKED])
def test_only_the_responses_of_a_completion_are_learnt_in_each_usual_form(gpt2, template):
    white, sharegpt = [assistant("White.")], {"from": "gpt", "value": "White."}
    completions = [white, white[0], "White.", ASKED + white, json.dumps(white), sharegpt]
    prompts = [ASKED] * 4 + [json.dumps(ASKED), ASKED]
    source = [{"prompt": a, "completion": b} for a, b in zip(prompts, completions, strict=True)]
    for row in fl.from_source(source).tokenize(gpt2, **COMPLETION, chat=template):
        assert gpt2.text(row["input_ids"]) == ASKED_TEXT + "White.<|end|>"
        assert gpt2.responses(row) == ["White.<|end|>"]


def test_text_and_messages_in_one_batch_and_text_as_messages(gpt2):
    source = [{"prompt": p, "completion": c} for p, c in [("Hi", " you"), (ASKED, "White."), ("So", " long")]]
    ds = fl.from_source(source)
    assert [gpt2.responses(r) for r in ds.tokenize(gpt2, **COMPLETION)] == [[" you"], ["White.<|end|>"], [" long"]]
    row = ds.tokenize(gpt2, **COMPLETION, chat=True)[0]
    assert gpt2.text(row["input_ids"]) == "<|start|>user\nHi<|end|><|start|>assistant\n you<|end|>"


def test_a_completion_with_tools_from_parquet(gpt2, tmp_path):
    turns = [assistant("", tool_calls=[call("tide", {"port": "Hull"})]), result("High"), assistant("High.")]
    record = {"prompt": ASKED, "completion": turns, "tools": [tool("tide", "port", "string")], "id": 7}
    pq.write_table(pa.Table.from_pylist([record]), tmp_path / "rows.parquet")
    ds = fl.open(tmp_path / "rows.parquet")
    row = ds.tokenize(gpt2, **COMPLETION)[0]
    assert list(row) == ["id", "input_ids", "labels"] and gpt2.text(row["input_ids"]).startswith("tide;" + ASKED_TEXT)
    assert gpt2.responses(row) == ["<|call|>tide<|end|>", "High.<|end|>"]
    assert gpt2.responses(ds.tokenize(gpt2, **COMPLETION, responses="last")[0]) == ["High.<|end|>"]


@pytest.mark.parametrize("template", [PLAIN, MARKED])
def test_only_a_chats_last_response(gpt2, template):
    ds = chats([*ASKED, assistant("White.")], ASKED)
    every, last = (ds.tokenize(gpt2, chat=template, responses=responses) for responses in ("all", "last"))
    assert [gpt2.responses(row) for row in last] == [["White.<|end|>"], ["Black.<|end|>"]]
    assert np.array_equal(every[0]["input_ids"], last[0]["input_ids"])


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "The sky is", "chosen": " blue", "rejected": " green"}, ["The sky is", " blue", " green"]),
        ({"prompt": "The sky is ", "chosen": "blue", "rejected": "\nred"}, ["The sky is", " blue", " \nred"]),
        ({"chosen": "The sky is blue", "rejected": "The sky is black"}, ["The sky is", " blue", " black"]),
        ({"chosen": "Yes it is", "rejected": "Yes it is not"}, ["Yes it", " is", " is not"]),
        ({"chosen": "Yes", "rejected": "No"}, ["", "Yes", "No"]),
    ],
)
def test_pairs_of_text(gpt2, row, expected):
    pair = fl.from_source([row]).tokenize(gpt2, **{name: name for name in row})[0]
    assert {name: gpt2.text(ids) for name, ids in pair.items()} == dict(
        zip(("prompt_ids", "chosen_ids", "rejected_ids"), expected, strict=True)
    )


@pytest.mark.parametrize("has_prompt", [False, True])
@pytest.mark.parametrize("worse", ["White? No.", "White."])
def test_pairs_of_chats_share_all_up_to_the_generation_prompt(gpt2, has_prompt, worse):
    start = [] if has_prompt else ASKED
    ds = rows(prompt=[ASKED], chosen=[[*start, assistant("White.")]], rejected=[[*start, assistant(worse)]])
    pair = ds.tokenize(gpt2, prompt="prompt" if has_prompt else None, **PAIR)[0]
    texts = [gpt2.text(pair[f"{name}_ids"]) for name in ("prompt", "chosen", "rejected")]
    assert texts == [ASKED_TEXT, "White.<|end|>", f"{worse}<|end|>"]


def test_a_prompt_as_text_that_each_conversation_repeats(gpt2):
    ds = rows(prompt=["Hi"], chosen=[[user("Hi"), assistant("Yes")]], rejected=[[user("Hi"), assistant("No")]])
    pair = ds.tokenize(gpt2, prompt="prompt", **PAIR)[0]
    assert gpt2.text(pair["prompt_ids"]) == "<|start|>user\nHi<|end|><|start|>assistant\n"


@pytest.mark.parametrize(
    ("side", "expected"), [("right", [[1, 4, 5], [6, 7, 2], [9, 2]]), ("left", [[1, 5], [6, 7, 8, 2], [9, 2]])]
)
def test_a_truncated_pair_keeps_one_prompt(letters, side, expected):
    ds = rows(prompt=["a b"], chosen=[" c d e"], rejected=[" f"])
    pair = ds.tokenize(letters(side), prompt="prompt", **PAIR, max_length=6, truncate=True)[0]
    assert list(lists(pair).values()) == expected
    with pytest.raises(fl.ConfigError, match="7 tokens, more than max_length=6"):
        ds.tokenize(letters(side), prompt="prompt", **PAIR, max_length=6)[0]


def test_completions_are_padded_and_packed(letters):
    ds = rows(prompt=["a b", "c"], completion=[" d", " e"]).tokenize(letters(), **COMPLETION, special_tokens=False)
    assert lists(ds.pad().take([0, 1])) == {
        "input_ids": [[4, 5, 7], [6, 8, 3]],
        "labels": [[-100, -100, 7], [-100, 8, -100]],
        "attention_mask": [[1, 1, 1], [1, 1, 0]],
    }
    pack = ds.pack(6)[0]
    assert sorted(zip(pack["input_ids"].tolist(), pack["labels"].tolist(), strict=True)) == [
        *[(token, -100) for token in (3, 4, 5, 6)],
        *[(token, token) for token in (7, 8)],
    ]
    with pytest.raises(RowError, match="no response to learn within pad"):
        ds.pad(2, truncate=True).take([0])


def test_each_column_of_a_pair_is_padded_with_its_own_mask(letters):
    ds = rows(prompt=["a b", "c"], chosen=[" d", " e f"], rejected=[" g", " h"])
    padded = ds.tokenize(letters(), prompt="prompt", **PAIR, special_tokens=False).pad()
    batch = lists(padded.take([0, 1]))
    assert list(batch) == padded.columns
    assert batch == {
        "prompt_ids": [[4, 5], [6, 3]],
        "chosen_ids": [[7, 3], [8, 9]],
        "rejected_ids": [[10], [11]],
        "prompt_attention_mask": [[1, 1], [1, 0]],
        "chosen_attention_mask": [[1, 0], [1, 1]],
        "rejected_attention_mask": [[1], [1]],
    }


def test_a_second_tokenize_needs_a_prefix_and_then_keeps_both(letters):
    tokenizer, plain = letters(), {"special_tokens": False}
    first = rows(query=["a", "b c"], prompt=["d e", "f"], completion=[" g", " h"]).tokenize(tokenizer, "query", **plain)
    for between in (first, first.shuffle().pad(), first.map(dict), fl.mix({"one": first})):
        with pytest.raises(fl.ConfigError, match="would replace 'input_ids'.*prefix='completion_'"):
            between.tokenize(tokenizer, **COMPLETION)
    for between in (first, first.pad()):
        both = between.tokenize(tokenizer, **COMPLETION, **plain, prefix="qa_").pad()
        assert lists(both.take([0, 1])) == {
            "input_ids": [[4, 3], [5, 6]],
            "attention_mask": [[1, 0], [1, 1]],
            "qa_input_ids": [[7, 8, 10], [9, 11, 3]],
            "qa_labels": [[-100, -100, 10], [-100, 11, -100]],
            "qa_attention_mask": [[1, 1, 1], [1, 1, 0]],
        }


def test_from_yaml_with_states_and_pickles(letters, tmp_path):
    records = [{"q": [user(letter)], "a": [assistant(letter)], "b": [assistant("h")]} for letter in "abcdef"]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, records)))

    folder = letters(template=PLAIN)

    def loader(arguments):
        steps = f"[tokenize: {{{arguments}}}, shuffle, pad]"
        config = f"tokenizer: {folder}\ndataset: {{path: rows.jsonl, steps: {steps}}}\nloader: {{batch_size: 2}}"
        (tmp_path / "data.yaml").write_text(config)
        return fl.from_config(tmp_path / "data.yaml")

    layouts = [
        "prompt: q, completion: a",
        "prompt: q, completion: a, responses: last",
        "prompt: q, chosen: a, rejected: b",
        "prompt: q, chosen: b, rejected: a",
        "chosen: q, rejected: a",
    ]
    loaders = list(map(loader, layouts))
    for first in loaders[:4:2]:
        next(iter(first))
        resumed = pickle.loads(pickle.dumps(first))
        resumed.load_state_dict(state := first.state_dict())
        assert list(map(lists, resumed)) == list(map(lists, first)) != []
        for other in set(loaders) - {first}:
            with pytest.raises(fl.StateError, match="tokenize"):
                other.load_state_dict(state)


@pytest.mark.parametrize(
    ("prompt", "completion", "message"),
    [
        ("Hi", None, "Column 'completion' of row 1 .* null"),
        (None, [assistant("Yes")], "Column 'prompt' of row 1 .* null"),
        ("Hi", 4, "'completion' of row 1 .* of type int"),
        ("Hi", "", "row 1 .* no response to learn"),
        (ASKED, ASKED, "'completion' of row 1 .* only repeats the prompt"),
        ("Hi", [user("Hello"), assistant("Yes")], "neither answers the prompt nor repeats it"),
        (ASKED, [assistant("Yes", weight=0)], "each has the weight 0"),
    ],
)
def test_a_bad_row_is_named(gpt2, prompt, completion, message):
    source = [{"prompt": "Hi", "completion": " you"}, {"prompt": prompt, "completion": completion}]
    with pytest.raises(RowError, match=message):
        list(fl.from_source(source).tokenize(gpt2, **COMPLETION))


def test_wrong_arguments_are_refused(letters):
    ds = rows(prompt=["a"], completion=["b"], chat=[[assistant("c")]])
    for options, message in [
        ({"prompt": "question", "completion": "completion"}, "no column 'question'"),
        ({"prompt": "prompt", **PAIR}, "no column 'chosen', 'rejected'"),
        ({"prompt": "prompt"}, "was given 'prompt'"),
        ({"column": "prompt", **COMPLETION}, "was given 'column', 'prompt', 'completion'"),
        ({"prompt": "prompt", "completion": "prompt"}, "a column of its own"),
        ({"column": "prompt", "responses": "last"}, "responses applies only to chats"),
        ({**COMPLETION, "responses": "first"}, "responses must be one of"),
        ({"prompt": "prompt", "completion": "chat"}, "has no chat template"),
    ]:
        with pytest.raises(fl.ConfigError, match=message):
            ds.tokenize(letters(), **options)[0]
