"""`ds.tokenize`: a stage for each layout, which is plain text, chats, completions or preference pairs."""

import logging
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from feedline._checks import check_int, listed, one_of
from feedline._lazy import cached_property
from feedline.dataset.chat import completions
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
    columns_in,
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
from feedline.native import Ints, gather
from feedline.order.keys import as_bytes, digest_of_value
from feedline.storage.recycling import new_array

CHAT_VERSION = 2
"""This stands for the rules that turn a chat into tokens, in states and in the keys of kept scans."""

PAIR_COLUMNS = ("prompt_ids", "chosen_ids", "rejected_ids")
"""These are the columns of a preference pair, as TRL names them."""

_IDS, _TYPES, _LABELS = "input_ids", "token_type_ids", "labels"
_TOOLS, _VARIABLES, _SYSTEM = "tools", "chat_template_kwargs", "system"
_CHAT_COLUMNS = ("messages", "conversations")
_STALE = (_IDS, _TYPES, "attention_mask")  # stored beside the text, they belong to some other tokenization
_CORRECTED = ("chat", "chat_for_tools", "chat_version")
_LONGEST = 2**32 - 1
_NO_TOKENS = np.empty(0, np.int64)

_log = logging.getLogger("feedline")


class Options(NamedTuple):
    """These arguments of `ds.tokenize` apply to whichever columns it reads."""

    chat: bool | str | None
    variables: Mapping[str, Any] | None
    responses: str
    special_tokens: bool
    eos: bool | str | int
    max_length: int | None
    truncate: bool
    prefix: str


def tokenize(
    input: Stage, tokenizer: Any, column: str | Sequence[str] | None, parts: Mapping[str, str | None], options: Options
) -> "Tokenized":
    """Checks the arguments of `ds.tokenize`, and returns the stage for its layout.

    `parts` are the arguments prompt, completion, chosen and rejected.
    """
    if options.truncate and options.max_length is None:
        raise ConfigError("truncate=True needs a length: tokenize(..., max_length=512, truncate=True).")
    if not isinstance(options.prefix, str):
        raise ConfigError(f"prefix must be a text such as 'query_', not {options.prefix!r}.")
    one_of("responses", options.responses, ("all", "last"))
    if given := {part: name for part, name in parts.items() if name is not None}:
        texts = _part_columns(input, column, given)
        kind: type[Tokenized] = TokenizedCompletions if "completion" in given else TokenizedPreferences
    else:
        texts, options = _whole_columns(input, column, options)
        kind = TokenizedChats if options.chat else TokenizedTexts
    is_plain = options.chat is False or kind is TokenizedTexts
    if is_plain and (options.variables is not None or options.responses != "all"):
        argument = "responses" if options.variables is None else "chat_template_kwargs"
        raise ConfigError(f"{argument} applies only to chats. Pass chat=True.")
    return kind(input, own_copy(tokenizer), texts, options)


def _whole_columns(input: Stage, column: str | Sequence[str] | None, options: Options) -> tuple[Sequence[str], Options]:
    """Returns the columns that `column` stands for, and the options with `chat` decided."""
    if column is None:
        usual = _CHAT_COLUMNS if options.chat else ()
        column = next((name for name in (*usual, "text", *_CHAT_COLUMNS) if name in input.columns), "text")
        try:
            columns_in(input, column)
        except ConfigError as error:
            choices = "column=, or prompt= and completion=, or chosen= and rejected="
            raise ConfigError(f"{error} Tell tokenize which to use, with {choices}.") from None
    texts = columns_in(input, column)
    chat = texts[0] in _CHAT_COLUMNS and len(texts) == 1 if options.chat is None else options.chat
    if len(texts) > (1 if chat else 2) or not (isinstance(column, str) or len(column) == len(texts)):
        raise ConfigError(f"tokenize takes one column, or two different ones for a pair of texts, not {column!r}.")
    return texts, options._replace(chat=chat)


def _part_columns(input: Stage, column: str | Sequence[str] | None, given: Mapping[str, str]) -> Sequence[str]:
    """Returns the columns of a prompt and its completions, in that order."""
    layouts = ({"prompt", "completion"}, {"prompt", "chosen", "rejected"}, {"chosen", "rejected"})
    if column is not None or given.keys() not in layouts:
        raise ConfigError(
            "tokenize takes a column, or prompt= and completion=, or chosen= and rejected= with or without prompt=. "
            f"It was given {listed(['column'] * (column is not None) + list(given))}."
        )
    names = list(given.values())
    if not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise ConfigError(f"{listed(given)} must each name a column of its own, not {listed(names)}.")
    return columns_in(input, names)


class Tokenized(Transformed):
    """Such a stage replaces some columns by the columns of their tokens."""

    op = "tokenize"

    def __init__(self, input: Stage, tokenizer: Tokenizer, texts: Sequence[str], options: Options) -> None:
        self._tokenizer, self._texts, self._prefix = tokenizer, texts, options.prefix
        self._used = list(texts)  # the columns that it reads and drops, if they are there
        self._consulted: Sequence[str] = ()  # those that it reads and keeps
        self._made = [self._prefix + name for name in self._names()]
        self._stale = [self._prefix + name for name in _STALE if _IDS in self._names()]
        earlier = input.traits.tokenized_columns
        if lost := [name for name in earlier if name in (*self._made, *self._stale) and name in input.columns]:
            raise ConfigError(
                f"This tokenize would replace {listed(dict.fromkeys(lost))}, which an earlier one made. "
                f"Give its columns other names with prefix=, as in tokenize(..., prefix='{texts[-1]}_')."
            )
        tokenizers = (tokenizer, *input.traits.tokenizers)
        super().__init__(input, tokenizers=tokenizers, tokenized_columns=(*self._made, *earlier))
        self._special_tokens, self._truncate = bool(options.special_tokens), bool(options.truncate)
        max_length = options.max_length
        self._max_length = None if max_length is None else check_int("max_length", max_length, 1, _LONGEST)
        self._eos = _eos_id(tokenizer, options.eos)

    @abstractmethod
    def _names(self) -> Sequence[str]:
        """Returns the names of the columns that it makes, without the prefix."""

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
        return column not in (*self._used, *self._made, *self._stale)

    def shapes(self) -> set[Shape]:
        kept = {(name, shape) for name, shape in self.input.shapes() if self._is_kept(name)}
        return kept | {(name, None) for name in self._made}

    def read(self, request: Request) -> Table:
        wanted = request.columns
        if wanted and not set(wanted) & set(self._made):
            return self.input.read(request)
        needed = None  # a function returns all of its columns anyway, and only then are they known
        if wanted and not self.input.traits.runs_users_code:
            present = (name for name in (*self._used, *self._consulted) if name in self.input.columns)
            needed = list(dict.fromkeys([*filter(self._is_kept, wanted), *present]))
        table = self.input.read(request.only(needed))
        try:
            made = self._encode(table, request)
        except RowProblem as problem:
            raise explained(self, problem, self._texts[0], request) from None
        table = {name: column for name, column in table.items() if self._is_kept(name)}
        table.update(zip(self._made, made, strict=True))
        return {name: table[name] for name in wanted or table}

    @abstractmethod
    def _encode(self, table: Table, request: Request) -> list[Vectors]:
        """Returns the columns that `_made` names."""

    def _check_lengths(self, lengths: Ints) -> None:
        if self._max_length and len(overlong := np.flatnonzero(lengths > self._max_length)):
            raise RowProblem(
                int(overlong[0]),
                f"it has {lengths[overlong[0]]:,} tokens, more than max_length={self._max_length}. "
                "Raise that, or pass truncate=True",
            )

    @abstractmethod
    def _options(self) -> dict[str, Any]:
        """Returns the settings of this kind of stage, with None for those that are as usual."""

    def settings(self) -> dict[str, Any]:
        given = self._options() | {"eos": self._eos, "max_length": self._max_length, "truncate": self._truncate or None}
        given |= {"prefix": self._prefix or None}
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
    def __init__(self, input: Stage, tokenizer: Tokenizer, texts: Sequence[str], options: Options) -> None:
        super().__init__(input, tokenizer, texts, options)
        is_pair = len(texts) == 2
        specials = len(tokenizer.encode([("", "")] if is_pair else [""], self._special_tokens)[0].values)
        if specials and tokenizer.encode(["a"], True)[0].values[-1] == self._eos:
            self._eos = None  # the tokenizer adds it already
        if room := self._room(specials):
            tokenizer.truncate_to(room)

    def _names(self) -> Sequence[str]:
        return [_IDS, _TYPES] if len(self._texts) == 2 else [_IDS]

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
        made = made if self._eos is None else _with_eos(made, self._eos)
        self._check_lengths(made[0].lengths)
        return made

    def _check_texts(self, columns: list[list[Any]], request: Request) -> None:
        for name, rows in zip(self._texts, columns, strict=True):
            for row, value in enumerate(rows):
                if reason := _why_not_text(value):
                    raise explained(self, RowProblem(row, reason, RowError), name, request) from None

    def _options(self) -> dict[str, Any]:
        return {"special_tokens": None if self._special_tokens else False}


class _Example(NamedTuple):
    """An example is a text's tokens before truncation, and which of them the model is to write."""

    ids: np.ndarray
    labels: np.ndarray
    eos: int | None  # the token to end it with, if any
    has_eos: bool
    learns_end: bool  # whether it ends where the model is to stop
    head: np.ndarray = _NO_TOKENS  # the tokenizer's own special tokens, which truncation keeps
    tail: np.ndarray = _NO_TOKENS

    @property
    def length(self) -> int:
        return len(self.head) + len(self.ids) + len(self.tail) + (self.eos is not None and not self.has_eos)


class _Chat(NamedTuple):
    """This is a rendered conversation."""

    text: str
    spans: list[Span]  # of its responses
    is_marked: bool
    awaits_result: bool


class TokenizedResponses(Tokenized):
    """Such a stage tells what the model is to write from what it is given."""

    def __init__(self, input: Stage, tokenizer: Tokenizer, texts: Sequence[str], options: Options) -> None:
        super().__init__(input, tokenizer, texts, options)
        self.traits = self.traits._replace(has_chats=True)
        self._room(0)
        self._chat, self._only_last = options.chat, options.responses == "last"
        self._variables = checked_variables(options.variables)
        self._finders: dict[str, ResponseFinder] = {}
        if options.chat or (options.chat is None and tokenizer.chat_template):
            templates = chat_templates(tokenizer.chat_template, options.chat or True, tokenizer.special)
            self._finders = {name: ResponseFinder(each, tokenizer.added_tokens) for name, each in templates.items()}
            self._used += [_TOOLS, _VARIABLES]  # later rows of text files may have them, though the first do not
            self._consulted = [_SYSTEM]
        if self._eos is None and not all(finder.stops_last_response for finder in self._finders.values()):
            _log.warning(
                "This chat template puts no token after a conversation's last response, so there the model does not "
                "learn to stop. Name the token that stops it with tokenize(..., eos=)."
            )

    def _names(self) -> Sequence[str]:
        return [_IDS, _LABELS]

    def _contexts(self, table: Table, request: Request) -> list[tuple[Any, ...]]:
        """Returns, for each row, the arguments of `read_conversation` that follow the messages."""
        count = len(request.positions)
        columns = [table[name].rows() if name in table else [None] * count for name in (_TOOLS, _VARIABLES, _SYSTEM)]
        return list(zip(*columns, [self._variables] * count, self._structs_of(request), strict=True))

    @contextmanager
    def _reading(self, column: str, row: int, request: Request) -> Iterator[None]:
        """Reports a bad conversation with its column, file and row."""
        try:
            yield
        except BadConversation as error:
            raise explained(self, RowProblem(row, str(error), RowError), column, request) from None

    def _rendered(self, conversation: Conversation, first: int = 0) -> _Chat:
        """Renders a conversation, whose responses are learnt from message `first` on."""
        messages = conversation.messages
        first = max(first, completions.last_response(messages)) if self._only_last else first
        finder = self._finder_for(conversation)
        text, spans = _text_and_responses(finder, conversation, first)
        awaits_result = bool(messages[-1].get("tool_calls")) and not finder.stops_last_response
        return _Chat(text, spans, finder.template.has_marks, awaits_result)

    def _chat_examples(self, chats: Sequence[_Chat]) -> Iterator[_Example]:
        texts, spans, are_marked, _ = map(list, zip(*chats, strict=True))
        (ids,) = self._tokenizer.encode(texts, False)
        is_label = tokens_within(self._tokenizer, texts, ids, spans, are_marked)
        labels = Vectors(np.where(is_label, ids.values, IGNORED_LABEL), ids.lengths)
        for chat, its_ids, its_labels in zip(chats, ids.rows(), labels.rows(), strict=True):
            # After a call, an end token would teach the model to stop in place of asking for the result.
            learns_end = bool((its_labels[-1:] != IGNORED_LABEL).any()) and not chat.awaits_result
            yield _Example(its_ids, its_labels, self._eos, chat.text.rstrip().endswith(self._eos_text), learns_end)

    def _labelled_columns(self, examples: Iterable[_Example]) -> list[Vectors]:
        made = _columns_of([self._fitted(row, example, self._longest) for row, example in enumerate(examples)])
        self._check_lengths(made[0].lengths)
        return made

    @property
    def _longest(self) -> int | None:
        return self._max_length if self._truncate else None

    def _fitted(self, row: int, example: _Example, longest: int | None) -> tuple[np.ndarray, np.ndarray]:
        """Returns an example's ids and labels after truncation, with the end token unless the text has it already."""
        ids, labels, eos, has_eos, learns_end, head, tail = example
        is_cut = longest is not None and example.length > longest
        loses_end = is_cut and self._tokenizer.truncation_side != "left"
        if eos is not None and (loses_end or not has_eos):
            tail = np.append(tail, eos)
        if longest is not None and is_cut:
            room = max(longest - len(head) - len(tail), 0)
            kept = slice(room) if loses_end else slice(len(ids) - room, None)
            ids, labels = ids[kept], labels[kept]
        # After a cut, an end token would teach the model to stop too early.
        ending = tail if learns_end and not loses_end else np.full_like(tail, IGNORED_LABEL)
        labels = np.concatenate([np.full_like(head, IGNORED_LABEL), labels, ending])
        if (labels == IGNORED_LABEL).all():
            cut = f" within max_length={self._max_length}, of its {len(example.ids):,} tokens" if is_cut else ""
            raise RowProblem(row, f"it has no response to learn{cut}. Filter such rows out", RowError)
        return np.concatenate([head, ids, tail]), labels

    def _finder_for(self, conversation: Conversation) -> ResponseFinder:
        name = "tool_use" if conversation.tools is not None and "tool_use" in self._finders else "default"
        if name not in self._finders:
            raise BadConversation("it has no tools, and the tokenizer has no default template. Name one with chat=")
        return self._finders[name]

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
        digests = [
            digest_of_value([finder.template.source, finder.template.special_tokens], size=4)
            for finder in self._finders.values()
        ]
        return {
            **dict(zip(("chat", "chat_for_tools"), digests, strict=False)),
            "chat_template_kwargs": digest_of_value(self._variables, size=4) if self._variables else None,
            "chat_version": CHAT_VERSION,
            "responses": "last" if self._only_last else None,
        }


class TokenizedChats(TokenizedResponses):
    def _encode(self, table: Table, request: Request) -> list[Vectors]:
        (column,), chats = self._texts, []
        for row, (messages, context) in enumerate(
            zip(table[column].rows(), self._contexts(table, request), strict=True)
        ):
            with self._reading(column, row, request):
                chats.append(self._rendered(read_conversation(messages, *context)))
        return self._labelled_columns(self._chat_examples(chats))

    def corrected(self, saved: Settings, below: Correction) -> tuple[Settings, Correction]:
        """Version 0.1 saved no `chat_version`, knew one template only, and rendered some rows otherwise."""
        saved, below = super().corrected(saved, below)
        source = next(iter(self._finders.values())).template.source
        special = {role: token for role, token in self._tokenizer.released_special.items() if role in source}
        if "chat_version" in saved or saved.get("chat") != digest_of_value([source, special], size=4):
            return saved, below
        own = {name: value for name, value in self._options().items() if name in _CORRECTED}
        return {**saved, **own}, max(Correction.TOKENS, below)


class TokenizedCompletions(TokenizedResponses):
    """Each row is a prompt and its completion, as plain text or as messages. They are tokenized as one text."""

    _layout = "completion"
    _answers = 1  # the last of its columns, which each continue the prompt

    def __init__(self, input: Stage, tokenizer: Tokenizer, texts: Sequence[str], options: Options) -> None:
        super().__init__(input, tokenizer, texts, options)
        self._head, self._tail = _special_tokens_around(tokenizer, self._special_tokens)
        self._text_eos = None if self._eos in self._tail[-1:] else self._eos  # the tokenizer may add it already

    def _encode(self, table: Table, request: Request) -> list[Vectors]:
        return self._labelled_columns(example for (example,) in self._examples(table, request))

    def _examples(self, table: Table, request: Request) -> list[list[_Example]]:
        """Returns an example for each answer of each row."""
        rows = list(zip(*(table[name].rows() for name in self._texts), strict=True))
        are_chats = [completions.hold_messages(row) if self._chat is None else bool(self._chat) for row in rows]
        contexts = self._contexts(table, request) if any(are_chats) else []
        chats, plain = [], []
        for row, (values, is_chat) in enumerate(zip(rows, are_chats, strict=True)):
            if is_chat:
                chats += self._chats_of(values, contexts[row], row, request)
                continue
            for name, value in zip(self._texts, values, strict=True):
                if reason := _why_not_text(value):
                    raise explained(self, RowProblem(row, reason, RowError), name, request)
            plain.append(values)
        examples = {True: self._chat_examples(chats), False: self._text_examples(plain)}
        return [list(islice(examples[is_chat], self._answers)) for is_chat in are_chats]

    def _chats_of(self, values: Sequence[Any], context: tuple[Any, ...], row: int, request: Request) -> list[_Chat]:
        if not self._finders:
            raise ConfigError(
                f"The columns {listed(self._texts)} hold messages, but the tokenizer has no chat template. "
                "Pass the text of a Jinja template as chat=."
            )
        answers, (tools, variables, system, *rest) = self._texts[-self._answers :], context
        has_prompt = len(self._texts) > self._answers
        parts = []
        for name, value in zip(self._texts, values, strict=True):
            is_answer = name in answers
            with self._reading(name, row, request):
                messages = completions.as_messages(value, "assistant" if is_answer else "user")
                parts.append(
                    read_conversation(messages, tools, variables, None if is_answer and has_prompt else system, *rest)
                )
        chats = []
        for name, part in zip(answers, parts[-self._answers :], strict=True):
            with self._reading(name, row, request):
                if has_prompt:
                    whole, first = completions.continued(parts[0].messages, part.messages)
                else:
                    whole, first = part.messages, completions.shared_messages(parts[0].messages, parts[1].messages)
                chats.append(self._rendered(part.of(whole), first))
        return chats

    def _text_examples(self, rows: Sequence[Sequence[str]]) -> Iterator[_Example]:
        if len(self._texts) > self._answers:
            texts = [text for prompt, *answers in rows for text in (prompt, *(prompt + each for each in answers))]
        else:
            texts = [text for row in rows for text in (completions.shared_text(*row), *row)]
        encoded = iter(self._tokenizer.encode(texts, False)[0].rows())
        for prompt in encoded:
            for ids in islice(encoded, self._answers):
                labels = ids.copy()
                labels[: self._prompt_length(prompt, ids)] = IGNORED_LABEL
                has_eos = self._text_eos in labels[-1:]
                yield _Example(ids, labels, self._text_eos, has_eos, True, self._head, self._tail)

    def _prompt_length(self, alone: np.ndarray, joined: np.ndarray) -> int:
        return completions.tokens_of_prompt(self._tokenizer, alone, joined)

    def _options(self) -> dict[str, Any]:
        own = {"layout": self._layout, "special_tokens": None if self._special_tokens else False}
        return super()._options() | own | {"always_chat": bool(self._chat) or None}


class TokenizedPreferences(TokenizedCompletions):
    """Each row has two answers to one prompt. The ids of the prompt and an answer are those of the joined text."""

    _layout = "preference"
    _answers = 2

    def _names(self) -> Sequence[str]:
        return PAIR_COLUMNS

    def _prompt_length(self, alone: np.ndarray, joined: np.ndarray) -> int:
        """As in TRL, the prompt ends at the first token that an answer changes."""
        return completions.shared_tokens(alone, joined)

    def _encode(self, table: Table, request: Request) -> list[Vectors]:
        made = _columns_of([self._split(row, pair) for row, pair in enumerate(self._examples(table, request))])
        prompts, chosen, rejected = (column.lengths for column in made)
        self._check_lengths(prompts + np.maximum(chosen, rejected))
        # TRL's collator joins a row's ids with `+`, which would add arrays.
        return [replace(column, python_numbers=True) for column in made]

    def _split(self, row: int, pair: Sequence[_Example]) -> tuple[np.ndarray, ...]:
        """Returns the ids of the prompt, and the rest of each example's."""
        limits = [self._longest] * 2
        if self._longest and self._tokenizer.truncation_side == "left":  # both must lose the same start of the prompt
            excess = max(max(example.length for example in pair) - self._longest, 0)
            limits = [example.length - excess for example in pair]
        (chosen, chosen_labels), (rejected, rejected_labels) = map(self._fitted, [row] * 2, pair, limits)
        unlabelled = (int(np.argmax(labels != IGNORED_LABEL)) for labels in (chosen_labels, rejected_labels))
        length = min(*unlabelled, completions.shared_tokens(chosen, rejected))
        return chosen[:length], chosen[length:], rejected[length:]


def _columns_of(rows: Sequence[tuple[np.ndarray, ...]]) -> list[Vectors]:
    return [Vectors(np.concatenate(column), np.array(list(map(len, column)))) for column in zip(*rows, strict=True)]


def _special_tokens_around(tokenizer: Tokenizer, special_tokens: bool) -> tuple[np.ndarray, np.ndarray]:
    """Returns the ids that a tokenizer puts before a text, and those that it puts after."""
    bare, whole = (tokenizer.encode(["a"], each)[0].values for each in (False, special_tokens))
    start = next(at for at in range(len(whole) + 1) if np.array_equal(whole[at : at + len(bare)], bare))
    return whole[:start].copy(), whole[start + len(bare) :].copy()


def _text_and_responses(finder: ResponseFinder, conversation: Conversation, first: int) -> tuple[str, list[Span]]:
    if not any(map(is_learnt, conversation.messages[first:])):
        roles = dict.fromkeys(message["role"] for message in conversation.messages[first:])
        cause = (
            "each has the weight 0" if "assistant" in roles else f"its roles are {listed(roles)}, and not 'assistant'"
        )
        raise BadConversation(
            f"it has no response to learn, since {cause if roles else 'it only repeats the prompt'}. "
            "Filter such rows out, or mend them with ds.map"
        )
    rendered = finder.template.render(conversation.of(completions.learnt_from(conversation.messages, first)))
    if reason := _why_not_text(rendered.text):
        raise BadConversation(reason)
    return rendered.text, finder.find(rendered)


def _struct_keys_of(source: Source) -> set[frozenset[str]]:
    return {keys for arrow_type in source.arrow_types() for keys in struct_keys(arrow_type)}


def _with_eos(made: list[Vectors], eos: int) -> list[Vectors]:
    """Ends each row with a token, which has the type of the token before it."""
    ids, *types = made
    ends, lengths = ids.starts[1:], ids.lengths
    values, width = new_array((len(ids.values) + len(ends),), ids.values.dtype), ids.values.itemsize
    starts, earlier = ids.starts[:-1], np.arange(len(ends))
    spans = np.zeros_like(starts), starts * width, lengths * width
    gather((as_bytes(ids.values),), *spans, as_bytes(values), (starts + earlier) * width)  # np.insert is far slower
    values[ends + earlier] = eos
    ended = [Vectors(values, lengths + 1)]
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
        hints[int] = hints[float] = ". To read a CSV file's column as it is written, give it 'str' in fl.open's dtypes="
        return f"it is of type {type(value).__name__}, not text{hints.get(type(value), '')}"
    try:
        value.encode()
    except UnicodeError as error:
        return f"it is not valid Unicode ({error})"
    return None
