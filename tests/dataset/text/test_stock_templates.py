"""Chats against transformers, with the templates that TRL ships. It gives most a twin that has generation marks."""

import datetime
import importlib.util
import json
import random
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from chats import ChatTokenizer, assistant, call, chats, result, tool, user

import feedline as fl

transformers = pytest.importorskip("transformers")

FOLDER = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
TEMPLATES = {path.stem: path.read_text() for path in sorted(FOLDER.glob("*.jinja"))}
STOCK = [name for name in TEMPLATES if not name.endswith("_training")]

TOOLS = [tool("tide", "port", "string"), tool("roll", "sides", "integer")]
TIDE, ROLL = call("tide", {"port": "Hull"}), call("roll", {"sides": 6}, "bcdefghij")
SYSTEM = {"role": "system", "content": "Be brief."}
CONVERSATIONS = [
    [user("Coal?"), assistant("Black.")],
    [SYSTEM, user("Coal?"), assistant("Black."), user("Snow?"), assistant("White."), user("Sky?"), assistant("Blue.")],
    [
        user("Coal?"),
        assistant("Black.", reasoning_content="Musing."),
        user("Snow?"),
        assistant("White.", thinking="Musing."),
    ],
    [user("Coal?"), assistant("<think>\nMusing.\n</think>\n\nBlack.")],
    [user("Tide?"), assistant("", tool_calls=[TIDE]), result("Heard."), assistant("Noon.")],
    [user("Tide?"), assistant("", tool_calls=[TIDE]), result("Heard.")],
    [user("Roll?"), assistant(None, tool_calls=[ROLL])],
    [
        user("Both?"),
        assistant("", tool_calls=[TIDE], reasoning="Musing."),
        result("Heard."),
        assistant("", tool_calls=[ROLL], reasoning="Musing."),
        result("Heard.", "roll", "bcdefghij"),
        assistant("Noon.", reasoning="Musing."),
        user("Snow?"),
        assistant("White."),
    ],
]
ROWS = [{"messages": each, "tools": TOOLS if "tool_calls" in each[1] else None} for each in CONVERSATIONS]
PARTS = [{**message, "content": [{"type": "text", "text": message["content"]}]} for message in CONVERSATIONS[1][1:]]


@pytest.fixture(scope="module")
def tokenizer():
    """A small one, which is quick to copy. Each tag in any template is one token."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=600, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([json.dumps(ROWS), "a\n\n" * 50], trainer)
    backend.add_special_tokens(sorted(set(re.findall(r"<[|\uff5c/\w▁]+>|\[/?[A-Z_]+\]", "".join(TEMPLATES.values())))))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chats")
    (folder / "chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    pq.write_table(pa.Table.from_pylist(ROWS), folder / "chats.parquet")
    return fl.concat([fl.open(folder / "chats.jsonl"), fl.open(folder / "chats.parquet"), chats(PARTS, tools=[None])])


@pytest.fixture(autouse=True)
def the_date_that_templates_get(monkeypatch):
    class Fixed(datetime.datetime):
        now = classmethod(lambda cls: cls(2025, 1, 1))

    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", Fixed)


def has_marks(template):
    return bool(re.search(r"\{%-?\s*generation", template))


def by_transformers(tokenizer, template, messages, tools=None):
    """The ids, and the mask or None. It is None altogether if the template refuses the row."""
    try:
        made = tokenizer.apply_chat_template(
            messages, tools, chat_template=template, return_assistant_tokens_mask=has_marks(template)
        )
    except Exception:
        return None
    return made["input_ids"], made.get("assistant_masks")


@pytest.mark.parametrize("name", STOCK)
def test_text_and_labels_under_a_stock_template(tokenizer, stored, name):
    template, twin = TEMPLATES[name], TEMPLATES.get(f"{name}_training")
    ds, compared = stored.tokenize(tokenizer, chat=template), 0
    for position, row in enumerate([*ROWS, *ROWS, {"messages": PARTS}]):
        if (expected := by_transformers(tokenizer, template, **row)) is None:
            continue
        text, said = tokenizer.decode(expected[0]), json.dumps(row["messages"])
        arguments = re.findall(r'"arguments": {"(\w+)"', said)
        answers = re.findall("Black|White|Blue|Noon", said)
        if "[{'type': 'text'" in text:
            with pytest.raises(fl.DataError, match="as Python does"):
                ds[position]
        elif not any(answer in text for answer in ["Hull", "sides", *answers]) and answers:
            with pytest.raises(fl.DataError, match="drops the content"):
                ds[position]
        elif any(argument not in text.rpartition(row["messages"][0]["content"])[2] for argument in arguments):
            with pytest.raises(fl.DataError, match="drops the tool calls"):
                ds[position]
        else:
            ids, labels = ds[position]["input_ids"], ds[position]["labels"]
            assert tokenizer.decode(ids) == text
            assert ids.tolist() == expected[0]
            learnt = tokenizer.decode(labels[labels >= 0])
            assert not re.search(r"\?|Heard|brief", learnt)
            assert all(word in learnt for word in ["Hull", *answers] if word in text)
            marked = expected if has_marks(template) or not twin else by_transformers(tokenizer, twin, **row)
            if marked and marked[0] == expected[0] and marked[1]:
                assert (labels >= 0).tolist() == marked[1]
            compared += 1
    assert compared


@pytest.mark.parametrize(
    "name",
    [
        "openai-community/gpt2",
        "google-bert/bert-base-uncased",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "google-t5/t5-small",
        "swallowing",
    ],
)
def test_generation_marks_mean_what_they_do_in_transformers(name, tmp_path):
    """The marks lie at random, also within words and next to white space."""
    folder = ChatTokenizer(tmp_path, lstrip=True, rstrip=True).folder if name == "swallowing" else name
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    template = (
        "{% for m in messages %}{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{% endgeneration %}"
        "{% else %}{{ m.content }}{% endif %}{% endfor %}"
    )
    words = [
        "The",
        "cat",
        "under",
        "stand",
        "s",
        " ",
        " ",
        " ",
        "\n",
        "\n\n",
        ".",
        "12",
        "é",
        tokenizer.all_special_tokens[0],
    ]
    words += ["東京", "🙂"] * (name != "google-t5/t5-small" and "bert" not in name)
    rng = random.Random(0)

    def text():
        return "".join(rng.choices(words, k=rng.randint(1, 6)))

    conversations = [[user(text()), assistant("A " + text()), user(text()), assistant(text())] for _ in range(200)]
    for messages, row in zip(conversations, chats(*conversations).tokenize(tokenizer, chat=template), strict=True):
        ids, mask = by_transformers(tokenizer, template, messages)
        assert row["input_ids"].tolist() == ids
        assert (row["labels"] >= 0).tolist() == mask, messages
