"""Joining a prompt to its completions, and finding the join again among the tokens."""

import re
from bisect import bisect
from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.dataset.chat.templates import BadConversation, Message, is_learnt
from feedline.dataset.tokenizers.tokenizer import Tokenizer

_MESSAGES_AS_JSON = re.compile(r'\s*\[\s*\{\s*"(?:role|content|from|value)"\s*:')
_TOKENS_BEFORE = 4  # a character has at most four bytes, and so at most four tokens


def hold_messages(values: Sequence[Any]) -> bool:
    """Tells whether a row's prompt and completions are a conversation, and not plain text."""
    if any(isinstance(value, list | tuple | dict | np.ndarray) for value in values):
        return True
    return all(isinstance(value, str) and _MESSAGES_AS_JSON.match(value) for value in values)


def as_messages(value: Any, role: str) -> Any:
    """Returns a prompt or a completion as a list of messages. A text is one message of that role."""
    if isinstance(value, str) and not _MESSAGES_AS_JSON.match(value):
        return [{"role": role, "content": value}]
    return [value] if isinstance(value, dict) else value


def continued(prompt: list[Message], completion: list[Message]) -> tuple[list[Message], int]:
    """Returns the whole conversation, and the number of its messages that are the prompt.

    Many datasets store the prompt a second time at the start of each completion, perhaps after a system message.
    """
    for start in (0, 1) if completion[0]["role"] == "system" else (0,):
        if completion[start : start + len(prompt)] == prompt:
            return completion, start + len(prompt)
    if completion[0]["role"] in ("system", "user") and prompt[-1]["role"] == "user":
        raise BadConversation(
            f"it begins with a {completion[0]['role']} message, and neither answers the prompt nor repeats it. "
            "If it holds the whole conversation, leave prompt= out"
        )
    return [*prompt, *completion], len(prompt)


def learnt_from(messages: list[Message], first: int) -> list[Message]:
    """Returns the messages, with the responses before message `first` as mere context."""
    return [{**each, "weight": 0} if is_learnt(each) else each for each in messages[:first]] + messages[first:]


def last_response(messages: list[Message]) -> int:
    """Returns the number of the last message from the assistant, or 0 if there is none."""
    return max((number for number, each in enumerate(messages) if each["role"] == "assistant"), default=0)


def shared_text(chosen: str, rejected: str) -> str:
    """Returns the prompt that two texts begin with. As in TRL, a space before the first difference is left out."""
    return chosen[: _shared(chosen, rejected, min(len(chosen), len(rejected)) - 1)].removesuffix(" ")


def shared_messages(chosen: list[Message], rejected: list[Message]) -> int:
    """Counts the messages that two conversations begin with, short of the last response of either."""
    return _shared(chosen, rejected, min(last_response(chosen), last_response(rejected)))


def _shared(first: Sequence[Any], second: Sequence[Any], most: int) -> int:
    return bisect(range(most), False, key=lambda last: first[: last + 1] != second[: last + 1])


def shared_tokens(first: np.ndarray, second: np.ndarray) -> int:
    """Counts the tokens that two rows begin with."""
    length = min(len(first), len(second))
    differing = np.flatnonzero(first[:length] != second[:length])
    return int(differing[0]) if len(differing) else length


def tokens_of_prompt(tokenizer: Tokenizer, alone: np.ndarray, joined: np.ndarray) -> int:
    """Counts the tokens of a joined text that hold nothing of the completion. `alone` are the prompt's own tokens.

    What follows a prompt can change how its end is split. A tokenizer need not tell where its tokens lie, so from the
    first difference on their texts are compared.
    """
    count = shared_tokens(alone, joined)
    if count == len(alone):
        return count
    start = max(count - _TOKENS_BEFORE, 0)
    end_of_prompt = tokenizer.decode(alone[start:].tolist())
    for stop in range(count + 1, len(joined) + 1):
        text = tokenizer.decode(joined[start:stop].tolist())
        if end_of_prompt.startswith(text):
            count = stop
        elif not end_of_prompt.startswith(text.rstrip("\ufffd")):  # which stands for a character that is not yet whole
            break
    return count
