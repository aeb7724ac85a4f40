"""Conversations as users store them, and their text as transformers' `apply_chat_template` makes it.

A message's null fields count as absent. Parquet, Arrow and Lance give each dict the keys of all the others, filled with
nulls, and those are left out at any depth. Nulls in JSON Lines, in JSON strings and in `datasets.Json` features stay,
unless a tool has a parameter whose schema is null, which shows that the row was converted from Arrow.
"""

import contextlib
import datetime
import json
import re
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any, NamedTuple, NoReturn

import numpy as np

from feedline._checks import listed, require
from feedline._lazy import cached_property
from feedline.errors import ConfigError
from feedline.formats.columns import ABSENT

Message = dict[str, Any]
Span = tuple[int, int]

Structs = Container[frozenset[str]]
"""The keys of each kind of dict that was stored as an Arrow struct, which gives every row the keys of all rows."""

_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_RESERVED_VARIABLES = ("messages", "add_generation_prompt", "continue_final_message")
_SHAREGPT_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "assistant", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "tool"), "tool"),
    "system": "system",
}
_GENERATION_TAG = re.compile(r"\{%([-+]?)\s*(end)?generation\s*([-+]?)%\}")
_DATE = datetime.datetime(2025, 1, 1)  # the real one would change a row's tokens from day to day


class BadConversation(Exception):
    """A row cannot be rendered or labelled. The message says why, and the caller adds the file and the row."""


class Conversation(NamedTuple):
    """All that a template is given for one row, as plain JSON values."""

    messages: list[Message]
    tools: list[Any] | None
    variables: dict[str, Any]

    def of(self, messages: list[Message]) -> "Conversation":
        """Returns a conversation with the same tools and variables, and other messages."""
        return self._replace(messages=messages)


def read_conversation(
    messages: Any, tools: Any, variables: Any, system: Any, defaults: dict[str, Any], structs: Structs
) -> Conversation:
    """Returns a row's conversation as it was written, whatever its format has made of it.

    The first four arguments are the row's values. `defaults` are the template variables for all rows.
    """
    # pandas holds Arrow's lists as arrays, and has forgotten their types. So has a file that was converted from Arrow.
    if isinstance(messages, np.ndarray) or (not structs and _has_null_parameters(tools)):
        structs = _EveryDict()
    variables = _decoded(_plain(variables, structs), "its chat_template_kwargs")
    if not isinstance(variables, dict | None):
        raise BadConversation(f"its chat_template_kwargs are a {type(variables).__name__}, not a dict")
    variables = {**defaults, **(variables or {})}
    if reserved := [name for name in _RESERVED_VARIABLES if variables.pop(name, None)]:
        raise BadConversation(f"its chat_template_kwargs set {listed(reserved)}, which tokenize decides")
    default_tools = variables.pop("tools", None)
    tools = _tools(_plain(tools, structs))
    return Conversation(
        _messages(_plain(messages, structs), system), _tools(default_tools) if tools is None else tools, variables
    )


def checked_variables(variables: Mapping[str, Any] | None) -> dict[str, Any]:
    """Returns the argument `chat_template_kwargs` as JSON values, which a state can fingerprint."""
    try:
        plain: dict[str, Any] = json.loads(json.dumps(_plain({**(variables or {})}, ())))
    except TypeError as error:
        raise ConfigError(f"chat_template_kwargs must be a dict of JSON values: {error}") from error
    if reserved := [name for name in _RESERVED_VARIABLES if plain.get(name)]:
        raise ConfigError(f"chat_template_kwargs cannot set {listed(reserved)}, which tokenize decides.")
    return plain


def struct_keys(arrow_type: Any) -> Iterator[frozenset[str]]:
    """Yields the field names of each struct within an Arrow type."""
    fields = [arrow_type.field(number) for number in range(arrow_type.num_fields)]
    if type(arrow_type).__name__ == "StructType":
        yield frozenset(field.name for field in fields)
    for field in fields:
        yield from struct_keys(field.type)


def is_learnt(message: Message) -> bool:
    """Tells whether the model is to write this message. One with a weight of 0 is only context."""
    return message["role"] == "assistant" and message.get("weight") != 0


def text_of(message: Message) -> str:
    """Returns a message's content, or the text of its parts."""
    content = message.get("content")
    parts = content if isinstance(content, list) else [{"text": content}]
    return "".join(part["text"] for part in parts if isinstance(part, dict) and isinstance(part.get("text"), str))


def seems_shown(message: Message, text: str) -> bool:
    """Tells whether a text holds the end of a message's content. Templates often drop its start, which is reasoning."""
    return text_of(message).rpartition("</think>")[2].strip()[-40:] in text


def with_functions(message: Message, change: Callable[[int, dict[str, Any]], dict[str, Any]]) -> Message:
    """Returns the message with `change(number, function)` merged into the name and arguments of each tool call."""
    calls = []
    for number, call in enumerate(message.get("tool_calls") or ()):
        is_wrapped = isinstance(call.get("function"), dict)
        function = call["function"] if is_wrapped else call
        function = {**function, **change(number, function)}
        calls.append({**call, "function": function} if is_wrapped else function)
    return {**message, "tool_calls": calls} if calls else message


class Rendered(NamedTuple):
    conversation: Conversation  # in the form that the template took
    text: str
    marked: list[Span]  # what the template's generation marks enclose


class ChatTemplate:
    """One Jinja template, in a sandbox with the filters and functions that transformers gives it."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self.source = source
        self.special_tokens = {role: token for role, token in special_tokens.items() if role in source}
        self.has_marks = bool(_GENERATION_TAG.search(source))
        self._compiled  # noqa: B018 (a faulty template should fail now)

    def render(self, conversation: Conversation) -> Rendered:
        """Renders a row in the first of its forms that the template takes without a flaw, or else with the fewest."""
        refusal, flawed = None, []
        for messages in _forms(conversation.messages):
            try:
                rendered = self._render(conversation.of(messages), False)
            except BadConversation as error:
                refusal = refusal or error
                continue
            if not (flaws := _flaws(conversation.messages, rendered.text)):
                return rendered
            flawed.append((flaws, rendered))
        if refusal and not flawed:
            raise refusal
        return min(flawed, key=lambda each: each[0])[1]

    def text(self, conversation: Conversation, prompts: bool = False) -> str | None:
        """Returns the text alone, with the generation prompt if `prompts` is set, or None if the template refuses."""
        try:
            return self._render(conversation, prompts).text
        except BadConversation:
            return None

    def _render(self, conversation: Conversation, prompts: bool) -> Rendered:
        pieces: list[str] = []
        length = 0
        enclosed: list[tuple[int, str]] = []

        def generation(caller: Callable[[], str]) -> str:
            enclosed.append((length, body := caller()))
            return body

        variables = {"documents": None, **self.special_tokens, **conversation.variables}
        variables.update(messages=conversation.messages, tools=conversation.tools, add_generation_prompt=prompts)
        try:
            for piece in self._compiled.generate(variables, feedline_generation=generation):
                pieces.append(piece)
                length += len(piece)
        except Exception as error:  # a template may raise anything
            raise BadConversation(f"the chat template refuses it ({error})") from error
        text = "".join(pieces)
        return Rendered(conversation, text, list(_places(text, enclosed)))

    @cached_property
    def _compiled(self) -> Any:
        from jinja2 import TemplateError
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.filters.update(tojson=_to_json)
        jinja.globals.update(raise_exception=_refuse, strftime_now=_DATE.strftime)
        try:
            return jinja.from_string(_GENERATION_TAG.sub(_as_call_block, self.source))
        except TemplateError as error:
            raise ConfigError(f"The chat template is not valid Jinja: {error}") from error

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_compiled"}


def chat_templates(saved: Any, chat: bool | str, special_tokens: Mapping[str, str]) -> dict[str, ChatTemplate]:
    """Returns the templates that rows may get: "default", and "tool_use" for rows with tools, as far as they exist.

    `saved` is the tokenizer's template, or its templates by name. `chat` is True for those, a name, or a template.
    """
    require("jinja2", "text", "tokenize with chat")
    named = saved if isinstance(saved, dict) else {"default": saved} if saved else {}
    if chat is True:
        sources = {name: named[name] for name in ("default", "tool_use") if name in named}
    else:
        sources = {"default": named.get(chat, chat)} if isinstance(chat, str) and (chat in named or "{" in chat) else {}
    if sources:
        return {name: ChatTemplate(source, special_tokens) for name, source in sources.items()}
    if named:
        raise ConfigError(f"The tokenizer's chat templates are {listed(named)}. Pass one of these names as chat=.")
    raise ConfigError("The tokenizer has no chat template. Pass the text of a Jinja template as chat=.")


# Reading a row


class _EveryDict(Container[frozenset[str]]):
    def __contains__(self, keys: object) -> bool:
        return True


class _NotJson:
    """Stands in for a value such as an image or a date. A template may test for it, but never call or print it."""

    def __init__(self, value: Any) -> None:
        self._kind = type(value).__name__

    def __repr__(self) -> NoReturn:
        raise TypeError(f"it would print a {self._kind}, which is no JSON value. Store that as a string")


def _has_null_parameters(tools: Any) -> bool:
    """Tells whether a tool has a parameter whose schema is null. Nobody writes that, but Arrow fills it in."""
    for tool in tools if isinstance(tools, list) else ():
        with contextlib.suppress(AttributeError, LookupError, TypeError):
            if any(schema is None for schema in tool.get("function", tool)["parameters"]["properties"].values()):
                return True
    return False


def _plain(value: Any, structs: Structs) -> Any:
    """Returns a copy made of JSON types, without the nulls that fill up the dicts of `structs`."""
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, Mapping):
        is_filled = frozenset(value) in structs
        return {key: _plain(item, structs) for key, item in value.items() if item is not None or not is_filled}
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist(), structs)
    if isinstance(value, list | tuple):
        is_arrow_map = structs and value and all(type(item) is tuple and len(item) == 2 for item in value)
        return (
            {key: _plain(item, structs) for key, item in value} if is_arrow_map else [_plain(v, structs) for v in value]
        )
    if isinstance(value, str):
        return str.__str__(value)  # the value of an enum, and not its name
    return None if value is ABSENT else _NotJson(value)


def _decoded(value: Any, what: str) -> Any:
    """Returns what a JSON string holds, and any other value as it is. An empty string, or pandas' NaN, is None."""
    if not isinstance(value, str):
        return None if value != value else value
    try:
        return json.loads(value) if value.strip() else None
    except (ValueError, RecursionError) as error:
        raise BadConversation(f"{what} are a string that is not JSON ({error})") from None


def _dicts(value: Any, what: str) -> list[dict[str, Any]] | None:
    """Returns a list of dicts, where the list or each of its items may be a JSON string."""
    if (value := _decoded(value, what)) is None:
        return None
    items = [_decoded(item, what) for item in value] if isinstance(value, list) else [value]
    if not all(isinstance(item, dict) for item in items):
        raise BadConversation(f"{what} must be a list of dicts, or such a list as a JSON string")
    return items


def _tools(tools: Any) -> list[dict[str, Any]] | None:
    return _dicts(tools, "its tools")


def _messages(messages: Any, system: Any) -> list[Message]:
    if isinstance(messages, str) and messages.lstrip().startswith("["):
        messages = _decoded(messages, "its messages")
    if not isinstance(messages, list) or not messages:
        kind = "null" if messages is None else "empty" if messages == [] else f"a {type(messages).__name__}"
        raise BadConversation(f"it is {kind}, not a list of messages")
    read = [_message(message) for message in messages]
    _check_roles({message["role"] for message in read})
    is_sharegpt = messages[0].get("role") is None
    if is_sharegpt and isinstance(system, str) and system and read[0]["role"] != "system":
        return [{"role": "system", "content": system}, *read]
    return read


def _check_roles(roles: set[str]) -> None:
    """Refuses a role that stands for "assistant" under another name, since its messages would get no labels.

    Names such as "model" are refused only beside "assistant", because a template may use one of them in its place.
    """
    for role in sorted(roles - {"assistant"}):
        name = role.strip().lower()
        if name == "assistant" or ("assistant" in roles and _SHAREGPT_ROLES.get(name) == "assistant"):
            raise BadConversation(f"a message has the role {role!r}, not 'assistant'. Mend it with ds.map")


def _message(stored: Any) -> Message:
    message = {key: value for key, value in stored.items() if value is not None} if isinstance(stored, dict) else {}
    if "role" not in message and isinstance(message.get("from"), str):
        message = _from_sharegpt(message)
    if not isinstance(message.get("role"), str):
        raise BadConversation(
            "each message must be a dict with a 'role' and a 'content', or with ShareGPT's 'from' and 'value'. "
            "Convert others with ds.map"
        )
    if "tool_calls" in message:
        message["tool_calls"] = _dicts(message["tool_calls"], "a message's tool_calls") or []
    # Templates read reasoning under one of these two names, and transformers fills in both.
    if reasoning := [message[field] for field in _REASONING_FIELDS if field in message]:
        thought = next(filter(None, reasoning), reasoning[0])
        message = {**message, "thinking": message.get("thinking") or thought, "reasoning_content": thought}
    if not (
        "content" in message
        or message.get("tool_calls")
        or "function_call" in message
        or reasoning
        or message["role"] == "tool"
    ):
        raise BadConversation("one of its messages has no 'content'")
    if message["role"] == "assistant" and message.get("weight", 1) not in (0, 1):
        raise BadConversation(f"a response has the weight {message['weight']!r}, and labels can only express 0 or 1")
    return message


def _from_sharegpt(message: Message) -> Message:
    speaker = message.pop("from")
    if speaker not in _SHAREGPT_ROLES:
        raise BadConversation(f"a message is from {speaker!r}, and not from one of {listed(_SHAREGPT_ROLES)}")
    said = {"content": message.pop("value")} if "value" in message else {}
    if speaker == "function_call":
        functions = _dicts(said.get("content"), "a message's function calls") or []
        said = {"content": "", "tool_calls": [{"type": "function", "function": each} for each in functions]}
    return {"role": _SHAREGPT_ROLES[speaker], **said, **message}


# Rendering


def _forms(messages: list[Message]) -> Iterator[list[Message]]:
    """Yields the forms in which a template may want the messages, best first.

    Most want a call's arguments as an object, and some as the JSON string. Some join the content to a string even where
    there is none, and some take an empty list of calls for a turn that has calls.
    """
    with_objects = [with_functions(message, _decoded_arguments) for message in messages]
    forms = [with_objects] if with_objects == messages else [with_objects, messages]
    yield from forms
    if any("content" not in message or message.get("tool_calls") == [] for message in messages):
        for form in forms:
            yield [{"content": "", **{k: v for k, v in each.items() if (k, v) != ("tool_calls", [])}} for each in form]


def _decoded_arguments(number: int, function: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(function.get("arguments"), str):
        return {}
    arguments = _decoded(function["arguments"], "a tool call's arguments")
    return {"arguments": {} if arguments is None else arguments}


def _flaws(messages: list[Message], text: str) -> int:
    """Counts the arguments that a text prints as Python does, and the answers that an empty list of calls hid."""
    flaws = 0
    for message in messages:
        flaws += message.get("tool_calls") == [] and not seems_shown(message, text)
        for call in message.get("tool_calls") or ():
            function = call["function"] if isinstance(call.get("function"), dict) else call
            if isinstance(arguments := _decoded_arguments(0, function).get("arguments"), dict) and arguments:
                flaws += text.count(str(arguments))
    return flaws


def _places(text: str, enclosed: list[tuple[int, str]]) -> Iterator[Span]:
    """Yields where each marked body lies. One that a macro made comes out later than the text had reached by then."""
    end = 0
    for reached, body in enclosed:
        if not text.startswith(body, max(reached, end)):
            body = body if text.find(body, max(reached, end)) >= 0 else body.strip()
        if (start := text.find(body, max(reached, end))) < 0:
            raise BadConversation("the chat template nests its generation marks, or changes the text within them")
        end = start + len(body)
        if body:
            yield start, end


def _as_call_block(tag: re.Match[str]) -> str:
    return f"{{%{tag[1]} {'endcall' if tag[2] else 'call feedline_generation()'} {tag[3]}%}}"


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Replaces Jinja's own `tojson`, which escapes HTML and sorts the keys."""
    options = {"ensure_ascii": ensure_ascii, "indent": indent, "separators": separators, "sort_keys": sort_keys}
    return json.dumps(value, default=_not_serializable, **options)


def _not_serializable(value: Any) -> NoReturn:
    raise TypeError(f"{value!r} cannot be written as JSON")


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
