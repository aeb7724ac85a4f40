"""The stage that `ds.tokenize` makes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline._checks import columns_among, whole
from feedline.dataset.base import Dataset
from feedline.dataset.fills import IGNORED_LABEL
from feedline.dataset.request import Request
from feedline.dataset.text.chat import BadConversation, Chat
from feedline.dataset.text.tokenizer import RustTokenizer, Tokenizer, own_copy
from feedline.dataset.views import Transformed
from feedline.errors import ConfigError, RowError
from feedline.formats.columns import ABSENT, RowProblem, Table, Vectors
from feedline.formats.source import Shape
from feedline.native import Ints
from feedline.order.keys import digest_of_value

_IDS, _TYPES, _LABELS, _TOOLS = "input_ids", "token_type_ids", "labels", "tools"
_STALE = (_IDS, _TYPES, "attention_mask")  # stored beside the text, they belong to some other tokenization
_LONGEST = 2**32 - 1


class Tokenized(Transformed):
    def __init__(
        self,
        parent: Dataset,
        tokenizer: Any,
        column: str | Sequence[str],
        chat: bool | str | None,
        special_tokens: bool,
        eos: bool | str | int,
        max_length: int | None,
        truncate: bool,
    ) -> None:
        super().__init__(parent)
        self._texts = columns_among(column, parent.columns)
        chat = self._texts == ("messages",) if chat is None else chat
        if len(self._texts) > (1 if chat else 2) or not (isinstance(column, str) or len(column) == len(self._texts)):
            raise ConfigError(f"tokenize takes one column, or two different ones for a pair of texts, not {column!r}.")
        self._max_length = None if max_length is None else whole("max_length", max_length, 1, _LONGEST)
        if truncate and max_length is None:
            raise ConfigError("truncate=True needs a length: tokenize(..., max_length=512, truncate=True).")
        self._tokenizer = own = own_copy(tokenizer)
        self._chat = _chat_for(own, chat) if chat else None
        self._special_tokens, self._truncate = bool(special_tokens) and not chat, bool(truncate)
        self._pad_id = own.id_for("pad_token")
        self._eos = _eos_id(own, eos)
        is_pair = len(self._texts) == 2
        specials = len(own.encode([("", "")] if is_pair else [""], self._special_tokens)[0].values)
        if specials and own.encode(["a"], True)[0].values[-1] == self._eos:
            self._eos = None  # the tokenizer adds it already
        if self._max_length:
            eos_tokens = int(self._eos is not None)
            whole("max_length, which counts special tokens,", max_length, specials + eos_tokens + 1)
            if truncate:
                own.truncate_to(self._max_length - eos_tokens)
        # The columns that this stage makes, and those that it uses up.
        self._made = [_IDS, _LABELS] if chat else [_IDS, _TYPES] if is_pair else [_IDS]
        self._used = [*self._texts, _TOOLS] if chat and _TOOLS in parent.columns else list(self._texts)

    @property
    def columns(self) -> list[str]:
        return [*filter(self._is_kept, self._parent.columns), *self._made]

    def _is_kept(self, column: str) -> bool:
        return column not in (*self._used, *self._made, *_STALE)

    def _shapes(self) -> set[Shape]:
        kept = {(name, shape) for name, shape in self._parent._shapes() if self._is_kept(name)}
        return kept | {(name, None) for name in self._made}

    def _read(self, request: Request) -> Table:
        wanted = request.columns
        if wanted and not set(wanted) & set(self._made):
            return self._parent._read(request)
        table = self._parent._read(request.only(wanted and [*filter(self._is_kept, wanted), *self._used]))
        try:
            made = self._conversations(table, self._chat) if self._chat else self._plain(table, request)
            if self._eos is not None:
                made = self._with_eos(made, self._eos)
            self._check_lengths(made[0].lengths)
        except RowProblem as problem:
            raise self._explained(problem, self._texts[0], request) from None
        table = {name: column for name, column in table.items() if self._is_kept(name)}
        table.update(zip(self._made, made, strict=True))
        return {name: table[name] for name in wanted or table}

    def _plain(self, table: Table, request: Request) -> list[Vectors]:
        columns = [table[name].rows() for name in self._texts]
        is_pair = len(columns) == 2
        texts = list(zip(*columns, strict=True)) if is_pair else columns[0]
        try:
            if any(set(map(type, rows)) != {str} for rows in columns):  # it would take a list for a pair
                self._check_texts(columns, request)
            return self._tokenizer.encode(texts, self._special_tokens, with_types=is_pair)
        except (TypeError, UnicodeError):
            self._check_texts(columns, request)
            raise

    def _check_texts(self, columns: list[list[Any]], request: Request) -> None:
        for name, rows in zip(self._texts, columns, strict=True):
            for row, value in enumerate(rows):
                if reason := _why_not_text(value):
                    raise self._explained(RowProblem(row, reason, RowError), name, request) from None

    def _conversations(self, table: Table, chat: Chat) -> list[Vectors]:
        assert isinstance(self._tokenizer, RustTokenizer)
        conversations = table[self._texts[0]].rows()
        tools = table[_TOOLS].rows() if _TOOLS in self._used else [None] * len(conversations)
        texts, edges, firsts, at = [], [], [], 0  # edges of responses, and first characters, in all texts end to end
        for row, (messages, offered) in enumerate(zip(conversations, tools, strict=True)):
            try:
                text, spans = chat.render(_present(messages), _present(offered) or None)
            except BadConversation as error:
                raise RowProblem(row, str(error), RowError) from None
            if reason := _why_not_text(text):
                raise RowProblem(row, reason, RowError)
            edges += [at + edge for span in spans for edge in span]
            texts.append(text)
            firsts.append(at)
            at += len(text) + 1
        ids, ends = self._tokenizer.encode_with_ends(texts)
        # A token belongs to a response if its last character does.
        inside = np.searchsorted(np.sort(edges), ends + np.repeat(firsts, ids.lengths)) % 2 == 1
        return [ids, Vectors(np.where(inside, ids.values, IGNORED_LABEL), ids.lengths)]

    def _with_eos(self, made: list[Vectors], eos: int) -> list[Vectors]:
        """The end token has the type of the token before it, and is a label if that one is."""
        ends, lengths = made[0].starts[1:], made[0].lengths
        ended = []
        for name, column in zip(self._made, made, strict=True):
            added = np.full(len(ends), {_IDS: eos, _TYPES: 0, _LABELS: IGNORED_LABEL}[name])
            if name != _IDS:
                last = column.values[ends[lengths > 0] - 1]
                added[lengths > 0] = last if name == _TYPES else np.where(last == IGNORED_LABEL, last, eos)
            ended.append(Vectors(np.insert(column.values, ends, added), lengths + 1))
        return ended

    def _check_lengths(self, lengths: Ints) -> None:
        if self._max_length and len(overlong := np.flatnonzero(lengths > self._max_length)):
            raise RowProblem(
                int(overlong[0]),
                f"it has {lengths[overlong[0]]:,} tokens, more than max_length={self._max_length}. "
                "Raise that, or pass truncate=True",
            )

    def _settings(self) -> dict[str, Any]:
        given = {
            "chat": self._chat and digest_of_value([self._chat.source, self._chat.used_tokens], size=4),
            "special_tokens": None if self._special_tokens or self._chat else False,
            "eos": self._eos,
            "max_length": self._max_length,
            "truncate": self._truncate or None,
        }
        usual = {"op": "tokenize", "tokenizer": self._tokenizer.fingerprint, "column": ",".join(self._texts)}
        return usual | {name: value for name, value in given.items() if value is not None}


def _chat_for(tokenizer: Tokenizer, chat: bool | str) -> Chat:
    if not isinstance(tokenizer, RustTokenizer):
        raise ConfigError("Finding the responses in a chat needs a fast tokenizer, which tells where its tokens lie.")
    return Chat(tokenizer.chat_template if chat is True else chat, tokenizer.special)


def _eos_id(tokenizer: Tokenizer, eos: bool | str | int) -> int | None:
    if eos is False or eos is None:
        return None
    if eos is not True and not isinstance(eos, str):
        return whole("eos", eos, 0, _LONGEST)
    if (found := tokenizer.id_for("eos_token") if eos is True else tokenizer.id_of(eos)) is None:
        missing = "names no end-of-document token" if eos is True else f"has no token {eos!r}"
        raise ConfigError(f"The tokenizer {missing}. Pass one of its tokens, or an id, as eos=.")
    return found


def _present(value: Any) -> Any:
    return None if value is ABSENT else value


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
