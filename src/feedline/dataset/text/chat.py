"""Rendering conversations with a chat template, and finding the responses in the result."""

import bisect
import datetime
import json
import re
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np

from feedline._checks import require
from feedline._lazy import cached_property
from feedline.errors import ConfigError

Message = dict[str, Any]
Span = tuple[int, int]

_TAG = re.compile(r"\{%([-+]?)\s*(end)?generation\s*([-+]?)%\}")
_OPEN, _CLOSE, _STAND_IN = "\U0010fffe", "\U0010ffff", "\U000fffff"  # noncharacters
_DATE = datetime.datetime(2025, 1, 1)  # the real one would change a row's tokens from day to day


class BadConversation(Exception):
    pass


class Chat:
    def __init__(self, template: Any, special_tokens: Mapping[str, str]) -> None:
        require("jinja2", "text", "tokenize with chat")
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}
        if isinstance(template, dict):
            template = template.get("default")
        if not template or not isinstance(template, str) or "{" not in template:
            raise ConfigError("The tokenizer has no chat template. Pass the text of a Jinja template as chat=.")
        self.source = template
        self.used_tokens = {role: token for role, token in special_tokens.items() if role in template}
        self._is_marked = bool(_TAG.search(template))
        self._template  # noqa: B018 (a faulty template should fail now)

    def render(self, messages: Any, tools: Any) -> tuple[str, list[Span]]:
        """The text, and the spans of characters that the assistant wrote. Raises BadConversation."""
        messages = _checked(messages)
        text = self._text(messages, tools)
        if self._is_marked:
            return _unmarked(text)
        turns = (turn for turn, message in enumerate(messages) if message["role"] == "assistant")
        return text, [self._span_by_appending(messages, turn, tools, text) for turn in turns]

    def _span_by_appending(self, messages: list[Message], turn: int, tools: Any, text: str) -> Span:
        """A response is what its turn adds to the prompt for it, if the template only ever appends."""
        prompt = self._text(messages[:turn], tools, prompts=True) if turn else None
        so_far = text if turn == len(messages) - 1 else self._text(messages[: turn + 1], tools)
        if prompt is not None and so_far.startswith(prompt) and text.startswith(so_far):
            return len(prompt), len(so_far)
        return self._span_by_replacing(messages, turn, tools, text)

    def _span_by_replacing(self, messages: list[Message], turn: int, tools: Any, text: str) -> Span:
        """Otherwise it is what changes along with the message, and then whatever always closes its turn."""
        changed = [*messages[:turn], {"role": "assistant", "content": _STAND_IN}, *messages[turn + 1 :]]
        before, found, after = self._text(changed, tools).partition(_STAND_IN)
        if not found:
            raise BadConversation(
                "its responses cannot be found in the text that the chat template makes. "
                "Put them between {% generation %} and {% endgeneration %} in the template"
            )
        closing = self._text(changed[: turn + 1], tools).partition(_STAND_IN)[2]
        start = _common_prefix(before, text)
        unchanged = _common_prefix(after[::-1], text[start:][::-1])
        return start, len(text) - unchanged + max(_common_prefix(after, closing) - (len(after) - unchanged), 0)

    def _text(self, messages: list[Message], tools: Any, prompts: bool = False) -> str:
        variables = {"messages": messages, "tools": tools, "documents": None, "add_generation_prompt": prompts}
        try:
            return str(self._template.render(**variables, **self.used_tokens))
        except Exception as error:  # a template may raise anything
            raise BadConversation(f"the chat template refuses it ({error})") from error

    @cached_property
    def _template(self) -> Any:
        """In the environment that transformers gives its templates."""
        from jinja2 import TemplateError
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.filters.update(tojson=_to_json, as_response=lambda text: f"{_OPEN}{text}{_CLOSE}")
        jinja.globals.update(raise_exception=_refuse, strftime_now=_DATE.strftime)
        try:
            return jinja.from_string(_TAG.sub(_as_filter, self.source))
        except TemplateError as error:
            raise ConfigError(f"The chat template is not valid Jinja: {error}") from error

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_template"}


def _checked(messages: Any) -> list[Message]:
    """Without the null fields that columnar formats give a message for the keys of all others."""
    if isinstance(messages, np.ndarray):  # as pandas holds lists
        messages = messages.tolist()
    if not isinstance(messages, list | tuple) or not messages:
        kind = "null" if messages is None else "empty" if messages in ([], ()) else f"a {type(messages).__name__}"
        raise BadConversation(f"it is {kind}, not a list of messages")
    if not all(isinstance(message, Mapping) and isinstance(message.get("role"), str) for message in messages):
        raise BadConversation("each message must be a dict with a 'role' and a 'content'. Convert others with ds.map")
    if any(message.get("content") is None and not message.get("tool_calls") for message in messages):
        raise BadConversation("one of its messages has no 'content'")
    return [{"content": "", **{key: v for key, v in message.items() if v is not None}} for message in messages]


def _as_filter(tag: re.Match[str]) -> str:
    return f"{{%{tag[1]} {'endfilter' if tag[2] else 'filter as_response'} {tag[3]}%}}"


def _unmarked(text: str) -> tuple[str, list[Span]]:
    """The text without the marks that `as_response` put in, and the spans that they enclosed."""
    parts = re.split(f"([{_OPEN}{_CLOSE}])", text)
    if parts[1::2] != [_OPEN, _CLOSE] * (len(parts) // 4):
        raise BadConversation("it holds the noncharacter U+10FFFE or U+10FFFF, or the template nests its marks")
    spans, at = [], 0
    for number, part in enumerate(parts[::2]):
        if number % 2:
            spans.append((at, at + len(part)))
        at += len(part)
    return "".join(parts[::2]), spans


def _common_prefix(first: str, second: str) -> int:
    """Its length."""
    return bisect.bisect(range(len(first)), False, key=lambda at: not second.startswith(first[: at + 1]))


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
