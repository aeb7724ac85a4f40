"""States that release 0.1.0 saved, for pipelines whose tokens or packs have been corrected since.

The states are in corrected_states.json. Add cases, but never change one.
"""

import json
import warnings
from pathlib import Path

import numpy as np
import pytest
from chats import ChatTokenizer, assistant, chats, user

import feedline as fl

SAVED = Path(__file__).with_name("corrected_states.json")
STEP = 11
TEMPLATE = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{{ eos_token }}{% endfor %}"
TEXTS = ["word  " * (row % 7) + f"and {row} " for row in range(60)]


def chat_rows(tokenizer, **options):
    conversations = ([user(text), assistant(text[::-1])] for text in TEXTS)
    return chats(*conversations).tokenize(tokenizer, "messages", chat=TEMPLATE, **options)


def labelled(**options):
    rows = [np.arange(row % 13 + 1) for row in range(60)]
    return fl.from_arrays({"input_ids": rows, "labels": rows}).pack(10, **options).shuffle()


def mixed(tokenizer, **options):
    # Release 0.1.0 doubled the end token, so these documents are now one token shorter.
    packs = chat_rows(tokenizer, eos=True).pack(64)
    return fl.mix({"all": packs.shuffle(), "some": packs.split({"a": 0.5, "b": 0.5})["a"].shuffle()}, **options)


def t5_rows():
    return fl.from_arrays({"text": TEXTS}).tokenize("google/flan-t5-small")


def loader(ds):
    return fl.Loader(ds, 3, rank=0, world_size=1)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return ChatTokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.mark.parametrize(
    ("name", "make", "has_other_rows"),
    [
        ("padded chats", lambda tokenizer: chat_rows(tokenizer, eos=True).shuffle().pad(), False),
        ("packed chats", lambda tokenizer: chat_rows(tokenizer).pack(64).shuffle(), False),
        ("packed chats", lambda tokenizer: chat_rows(tokenizer).pack(64, overlong="drop").shuffle(), False),
        ("mixed chats", mixed, True),
        ("labelled", lambda tokenizer: labelled(overlong="split"), False),
        ("labelled", lambda tokenizer: labelled(overlong="drop"), True),
        ("truncated", lambda tokenizer: labelled(overlong="truncate"), False),
        ("padded t5", lambda tokenizer: t5_rows().shuffle().pad(), False),
        ("packed t5", lambda tokenizer: t5_rows().pack(32).shuffle(), True),
    ],
)
def test_a_released_state_goes_on_at_its_step(tokenizer, name, make, has_other_rows):
    saved, ds = json.loads(SAVED.read_text())[name], make(tokenizer)
    with loader(ds) as resumed, warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        resumed.load_state_dict(saved)
        assert [f"goes on at step {STEP}" in str(each.message) for each in said] == [True] * has_other_rows
        if not has_other_rows:
            assert (resumed.epoch, resumed.state_dict()["position"]) == (saved["epoch"], saved["position"])
        (unbroken := loader(ds)).seek(STEP)
        assert resumed.state_dict() == unbroken.state_dict()
        assert np.array_equal(next(iter(resumed))["input_ids"], unbroken.batch_at(STEP)["input_ids"])


@pytest.mark.parametrize(
    ("name", "make", "difference"),
    [
        ("packed chats", lambda tokenizer: chat_rows(tokenizer).pack(64, seed=1).shuffle(), "seed=0"),
        (
            "packed chats",
            lambda tokenizer: chat_rows(tokenizer, chat_template_kwargs={"a": 1}).pack(64).shuffle(),
            "kwargs",
        ),
        ("mixed chats", lambda tokenizer: mixed(tokenizer, weights=[1, 1]), "weights"),
        ("truncated", lambda tokenizer: labelled(overlong="drop"), "overlong"),
    ],
)
def test_a_change_that_the_user_made_is_still_refused(tokenizer, name, make, difference):
    with pytest.raises(fl.StateError, match=difference):
        loader(make(tokenizer)).load_state_dict(json.loads(SAVED.read_text())[name])


def test_a_new_state_knows_what_was_done_with_overlong_documents():
    with pytest.raises(fl.StateError, match="overlong"):
        loader(labelled(overlong="drop")).load_state_dict(loader(labelled(overlong="split")).state_dict())
