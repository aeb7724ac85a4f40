"""`ds.tokenize`: a stage for plain text, and one for chats."""

import logging
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from feedline._checks import check_int, columns_among, listed
from feedline._lazy import cached_property
from feedline.dataset.chat.responses import ResponseFinder, tokens_within
from feedline.dataset.chat.templates import (
    BadConversation,
    Conversation,
    Span,
    Structs,
    chat_templates,
    checked_variables,
    is_learnt,
    read_conversation,
    struct_keys,
)
from feedline.dataset.pad import IGNORED_LABEL
from feedline.dataset.pipeline import (
    explained,
    trace,
)
from feedline.dataset.stage import (
    Correction,
    Request,
    Settings,
    Stage,
    Transformed,
)
from feedline.dataset.tokenizers.tokenizer import Tokenizer, own_copy
from feedline.errors import ConfigError, RowError
from feedline.formats.columns import ABSENT, RowProblem, Table, Vectors
from feedline.formats.source import Shape, Source
from feedline.order.keys import digest_of_value

CHAT_VERSION = 2
"""This stands for the rules that turn a chat into tokens, in states and in the keys of kept scans."""

_IDS, _TYPES, _LABELS = "input_ids", "token_type_ids", "labels"
_TOOLS, _VARIABLES, _SYSTEM = "tools", "chat_template_kwargs", "system"
_CHAT_COLUMNS = ("messages", "conversations")
_STALE = (_IDS, _TYPES, "attention_mask")  # stored beside the text, they belong to some other tokenization
_LONGEST = 2**32 - 1

_log = logging.getLogger("feedline")


class Limits(NamedTuple):
    """These arguments of `ds.tokenize` say where a row ends."""

    eos: bool | str | int
    max_length: int | None
    truncate: bool


def tokenize(
    input: Stage,
    tokenizer: Any,
    column: str | Sequence[str] | None,
    chat: bool | str | None,
    variables: Mapping[str, Any] | None,
    special_tokens: bool,
    limits: Limits,
) -> "Tokenized":
    """Checks the arguments of `ds.tokenize`, and returns the stage for its kind of column."""
    if column is None:
        usual = _CHAT_COLUMNS if chat else ()
        column = next((name for name in (*usual, "text", *_CHAT_COLUMNS) if name in input.columns), "text")
    texts = columns_among(column, input.columns)
    chat = texts[0] in _CHAT_COLUMNS and len(texts) == 1 if chat is None else chat
    if len(texts) > (1 if chat else 2) or not (isinstance(column, str) or len(column) == len(texts)):
        raise ConfigError(f"tokenize takes one column, or two different ones for a pair of texts, not {column!r}.")
    if limits.truncate and limits.max_length is None:
        raise ConfigError("truncate=True needs a length: tokenize(..., max_length=512, truncate=True).")
    if variables is not None and not chat:
        raise ConfigError("chat_template_kwargs applies only to chats. Pass chat=True.")
    if chat:
        return TokenizedChats(input, own_copy(tokenizer), texts, limits, chat, variables)
    return TokenizedTexts(input, own_copy(tokenizer), texts, limits, special_tokens)


class Tokenized(Transformed):
    """Such a stage replaces one or two columns by the columns of their tokens."""

    op = "tokenize"

    _made: list[str]
    _used: list[str]  # the columns that it reads and drops
    _consulted: Sequence[str] = ()  # those that it reads and keeps

    def __init__(self, input: Stage, tokenizer: Tokenizer, texts: Sequence[str], limits: Limits) -> None:
        super().__init__(input, tokenizers=(tokenizer, *input.traits.tokenizers))
        eos, max_length, truncate = limits
        self._tokenizer, self._texts, self._truncate = tokenizer, texts, bool(truncate)
        self._max_length = None if max_length is None else check_int("max_length", max_length, 1, _LONGEST)
        self._eos = _eos_id(tokenizer, eos)

    def _room(self, special_tokens: int) -> int | None:
        """Returns the length to truncate to before the end token is added, or None if nothing is truncated."""
        if self._max_length is None:
            return None
        eos_tokens = int(self._eos is not None)
        check_int("max_length, which counts special tokens,", self._max_length, special_tokens + eos_tokens + 1)
        return self._max_length - eos_tokens if self._truncate else None

    @property
    def columns(self) -> list[str]:
        return [*filter(self._is_kept, self.input.columns), *self._made]

    def _is_kept(self, column: str) -> bool:
        return column not in (*self._used, *self._made, *_STALE)

    def shapes(self) -> set[Shape]:
        kept = {(name, shape) for name, shape in self.input.shapes() if self._is_kept(name)}
        return kept | {(name, None) for name in self._made}

    def read(self, request: Request) -> Table:
        wanted = request.columns
        if wanted and not set(wanted) & set(self._made):
            return self.input.read(request)
        needed = wanted and list(dict.fromkeys([*filter(self._is_kept, wanted), *self._used, *self._consulted]))
        table = self.input.read(request.only(needed))
        try:
            made = self._encode(table, request)
            self._check_lengths(made[0])
        except RowProblem as problem:
            raise explained(self, problem, self._texts[0], request) from None
        table = {name: column for name, column in table.items() if self._is_kept(name)}
        table.update(zip(self._made, made, strict=True))
        return {name: table[name] for name in wanted or table}

    @abstractmethod
    def _encode(self, table: Table, request: Request) -> list[Vectors]:
        """Returns the columns that `_made` names."""

    def _check_lengths(self, ids: Vectors) -> None:
        if self._max_length and len(overlong := np.flatnonzero(ids.lengths > self._max_length)):
            raise RowProblem(
                int(overlong[0]),
                f"it has {ids.lengths[overlong[0]]:,} tokens, more than max_length={self._max_length}. "
                "Raise that, or pass truncate=True",
            )

    @abstractmethod
    def _options(self) -> dict[str, Any]:
        """Returns the settings of this kind of stage, with None for those that are as usual."""

    def settings(self) -> dict[str, Any]:
        given = self._options() | {"eos": self._eos, "max_length": self._max_length, "truncate": self._truncate or None}
        usual = {"tokenizer": self._tokenizer.fingerprint, "column": ",".join(self._texts)}
        return usual | {name: value for name, value in given.items() if value is not None}

    def corrected(self, saved: Settings, below: Correction) -> tuple[Settings, Correction]:
        """Version 0.1 ran a tokenizer.json as it stood, and fingerprinted that."""
        tokenizer, fingerprint = self._tokenizer, saved.get("tokenizer")
        if fingerprint == tokenizer.fingerprint or not tokenizer.has_released_fingerprint(str(fingerprint)):
            return saved, below
        own = Correction.TOKENS if tokenizer.ids_were_corrected else Correction.NONE
        return {**saved, "tokenizer": tokenizer.fingerprint}, max(own, below)


class TokenizedTexts(Tokenized):
    def __init__(
        self, input: Stage, tokenizer: Tokenizer, texts: Sequence[str], limits: Limits, special_tokens: bool
    ) -> None:
        super().__init__(input, tokenizer, texts, limits)
        self._special_tokens, is_pair = bool(special_tokens), len(texts) == 2
        self._made, self._used = [_IDS, _TYPES] if is_pair else [_IDS], list(texts)
        specials = len(tokenizer.encode([("", "")] if is_pair else [""], self._special_tokens)[0].values)
        if specials and tokenizer.encode(["a"], True)[0].values[-1] == self._eos:
            self._eos = None  # the tokenizer adds it already
        if room := self._room(specials):
            tokenizer.truncate_to(room)

    def _encode(self, table: Table, request: Request) -> list[Vectors]:
        columns = [table[name].rows() for name in self._texts]
        is_pair = len(columns) == 2
        texts = list(zip(*columns, strict=True)) if is_pair else columns[0]
        try:
            if any(set(map(type, rows)) != {str} for rows in columns):  # it would take a list for a pair
                self._check_texts(columns, request)
            made = self._tokenizer.encode(texts, self._special_tokens, with_types=is_pair)
        except (TypeError, UnicodeError):
            self._check_texts(columns, request)
            raise
        return made if self._eos is None else _with_eos(made, self._eos)

    def _check_texts(self, columns: list[list[Any]], request: Request) -> None:
        for name, rows in zip(self._texts, columns, strict=True):
            for row, value in enumerate(rows):
                if reason := _why_not_text(value):
                    raise explained(self, RowProblem(row, reason, RowError), name, request) from None

    def _options(self) -> dict[str, Any]:
        return {"special_tokens": None if self._special_tokens else False}


class TokenizedChats(Tokenized):
    def __init__(
        self,
        input: Stage,
        tokenizer: Tokenizer,
        texts: Sequence[str],
        limits: Limits,
        chat: bool | str,
        variables: Mapping[str, Any] | None,
    ) -> None:
        super().__init__(input, tokenizer, texts, limits)
        self.traits = self.traits._replace(has_chats=True)
        self._room(0)
        self._variables = checked_variables(variables)
        templates = chat_templates(tokenizer.chat_template, chat, tokenizer.special)
        self._finders = {name: ResponseFinder(each, tokenizer.added_tokens) for name, each in templates.items()}
        self._made = [_IDS, _LABELS]
        self._used = [*texts, *(name for name in (_TOOLS, _VARIABLES) if name in input.columns)]
        self._consulted = [_SYSTEM] if _SYSTEM in input.columns else []
        if self._eos is None and not all(finder.stops_last_response for finder in self._finders.values()):
            _log.warning(
                "This chat template puts no token after a conversation's last response, so there the model does not "
                "learn to stop. Name the token that stops it with tokenize(..., eos=)."
            )

    def _encode(self, table: Table, request: Request) -> list[Vectors]:
        blank = [None] * len(request.positions)
        columns = [
            table[name].rows() if name in table else blank for name in (self._texts[0], _TOOLS, _VARIABLES, _SYSTEM)
        ]
        texts, spans, are_marked, await_results = [], [], [], []
        for row, (messages, tools, variables, system, structs) in enumerate(
            zip(*columns, self._structs_of(request), strict=True)
        ):
            try:
                conversation = read_conversation(messages, tools, variables, system, self._variables, structs)
                finder = self._finder_for(conversation)
                text, its_spans = _text_and_responses(finder, conversation)
            except BadConversation as error:
                raise RowProblem(row, str(error), RowError) from None
            texts.append(text)
            spans.append(its_spans)
            are_marked.append(finder.template.has_marks)
            await_results.append(bool(conversation.messages[-1].get("tool_calls")) and not finder.stops_last_response)
        (ids,) = self._tokenizer.encode(texts, False)
        is_label = tokens_within(self._tokenizer, texts, ids, spans, are_marked)
        labels = Vectors(np.where(is_label, ids.values, IGNORED_LABEL), ids.lengths)
        rows = list(map(self._fitted, range(len(texts)), texts, ids.rows(), labels.rows(), await_results))
        lengths = np.array([len(its_ids) for its_ids, _ in rows])
        return [Vectors(np.concatenate(column), lengths) for column in zip(*rows, strict=True)]

    def _finder_for(self, conversation: Conversation) -> ResponseFinder:
        name = "tool_use" if conversation.tools is not None and "tool_use" in self._finders else "default"
        if name not in self._finders:
            raise BadConversation("it has no tools, and the tokenizer has no default template. Name one with chat=")
        return self._finders[name]

    def _fitted(
        self, row: int, text: str, ids: np.ndarray, labels: np.ndarray, awaits_result: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns a row's ids and labels after truncation, with the end token unless the template has put it there."""
        longest = self._max_length if self._truncate and self._max_length else len(ids) + 1
        has_eos = self._eos is None or text.rstrip().endswith(self._eos_text)
        loses_end = self._tokenizer.truncation_side != "left" and len(ids) + (not has_eos) > longest
        adds_eos = self._eos is not None and (loses_end or not has_eos)
        kept = slice(longest - adds_eos) if loses_end else slice(adds_eos - longest, None)
        if not (labels[kept] != IGNORED_LABEL).any():
            cut = f" within max_length={longest}, of its {len(ids):,} tokens" if len(ids[kept]) < len(ids) else ""
            raise RowProblem(row, f"it has no response to learn{cut}. Filter such rows out", RowError)
        if self._eos is None or not adds_eos:
            return ids[kept], labels[kept]
        # An end token would teach the model to stop too early after a cut, or to stop in place of asking for a result.
        label = self._eos if labels[-1] != IGNORED_LABEL and not (loses_end or awaits_result) else IGNORED_LABEL
        return np.append(ids[kept], self._eos), np.append(labels[kept], label)

    @cached_property
    def _eos_text(self) -> tuple[str, ...]:
        """The end token's spelling, or nothing for an id that the tokenizer does not have."""
        is_known = self._eos is not None and self._eos < self._tokenizer.size_and_special_ids()[0]
        return (self._tokenizer.token_of(self._eos),) if is_known and self._eos is not None else ()

    def _structs_of(self, request: Request) -> list[Structs]:
        """Returns, for each row, the kinds of dict that its source fills up with nulls."""
        structs: list[Structs] = [()] * len(request.positions)
        for traced in trace(self.input, request.positions, request.epochs, members=request.members):
            keys = _struct_keys_of(traced.source)
            for item in traced.items.tolist():
                structs[item] = keys
        return structs

    def _options(self) -> dict[str, Any]:
        first, *tool_use = (
            digest_of_value([finder.template.source, finder.template.special_tokens], size=4)
            for finder in self._finders.values()
        )
        return {
            "chat": first,
            "chat_for_tools": tool_use[0] if tool_use else None,
            "chat_template_kwargs": digest_of_value(self._variables, size=4) if self._variables else None,
            "chat_version": CHAT_VERSION,
        }

    def corrected(self, saved: Settings, below: Correction) -> tuple[Settings, Correction]:
        """Version 0.1 saved no `chat_version`, knew one template only, and rendered some rows otherwise."""
        saved, below = super().corrected(saved, below)
        source = next(iter(self._finders.values())).template.source
        special = {role: token for role, token in self._tokenizer.released_special.items() if role in source}
        if "chat_version" in saved or saved.get("chat") != digest_of_value([source, special], size=4):
            return saved, below
        own = {name: value for name, value in self._options().items() if value and name != "chat_template_kwargs"}
        return {**saved, **own}, max(Correction.TOKENS, below)


def _text_and_responses(finder: ResponseFinder, conversation: Conversation) -> tuple[str, list[Span]]:
    if not any(map(is_learnt, conversation.messages)):
        roles = dict.fromkeys(message["role"] for message in conversation.messages)
        cause = (
            "each has the weight 0" if "assistant" in roles else f"its roles are {listed(roles)}, and not 'assistant'"
        )
        raise BadConversation(
            f"it has no response to learn, since {cause}. Filter such rows out, or mend them with ds.map"
        )
    rendered = finder.template.render(conversation)
    if reason := _why_not_text(rendered.text):
        raise BadConversation(reason)
    return rendered.text, finder.find(rendered)


def _struct_keys_of(source: Source) -> set[frozenset[str]]:
    return {keys for arrow_type in source.arrow_types() for keys in struct_keys(arrow_type)}


def _with_eos(made: list[Vectors], eos: int) -> list[Vectors]:
    """Ends each row with a token, which has the type of the token before it."""
    ids, *types = made
    ends, lengths = ids.starts[1:], ids.lengths
    ended = [Vectors(np.insert(ids.values, ends, eos), lengths + 1)]
    for column in types:
        added = np.zeros(len(ends), np.int64)
        added[lengths > 0] = column.values[ends[lengths > 0] - 1]
        ended.append(Vectors(np.insert(column.values, ends, added), lengths + 1))
    return ended


def _eos_id(tokenizer: Tokenizer, eos: bool | str | int) -> int | None:
    if eos is False or eos is None:
        return None
    if eos is not True and not isinstance(eos, str):
        return check_int("eos", eos, 0, _LONGEST)
    if (found := tokenizer.id_for("eos_token") if eos is True else tokenizer.id_of(eos)) is None:
        missing = "names no end-of-document token" if eos is True else f"has no token {eos!r}"
        raise ConfigError(f"The tokenizer {missing}. Pass one of its tokens, or an id, as eos=.")
    return found


def _why_not_text(value: Any) -> str | None:
    if value is None or value is ABSENT:
        return "it is null, and cannot be tokenized. Filter such rows out"
    if not isinstance(value, str):
        hints: dict[type, str] = {list: ". For chat messages, pass chat=True", bytes: ". Decode it with ds.map"}
        return f"it is of type {type(value).__name__}, not text{hints.get(type(value), '')}"
    try:
        value.encode()
    except UnicodeError as error:
        return f"it is not valid Unicode ({error})"
    return None
