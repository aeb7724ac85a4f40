"""Runs a tokenizer's definition on the installed tokenizers library, 0.x or 1.x, with the same ids from both.

A few tokenizers run on only one version, and the other refuses them. 1.x cannot load some, such as one with a `Split`
after `ByteLevel`, or with `Digits` before `Metaspace`. 0.x cannot run those made on 1.x with control tokens, or with a
regex that it reads in another way, as it does `^`, `$` and the class of word characters.
"""

import math
import os
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np

from feedline._checks import check_version
from feedline.dataset.tokenizers.definition import Definition, numbered, post_processor, steps_of, templates
from feedline.errors import ConfigError
from feedline.formats.columns import Vectors
from feedline.native import Ints
from feedline.storage.recycling import new_array

Texts = Sequence[str] | Sequence[tuple[str, str]]

_TEXTS_PER_CALL = 32 * max(os.cpu_count() or 1, 4)  # an encoding of 0.x takes about 100 bytes a token, so few are kept
_UNKNOWN_PENALTY = 10  # a Unigram model scores an unknown character this far below its worst token
_NO_TEXT = "\U0010ffff\ufdd0" * 8  # noncharacters
_TRY_0X = 'If tokenizers 0.x can, install that: pip install "tokenizers<1".'


class Engine(ABC):
    """Turns texts into ids by a definition in the standard form."""

    def __init__(self, definition: Definition, splits_special: bool) -> None:
        import tokenizers

        check_version("tokenizers", "tokenize")
        self._splits_special = splits_special
        self._extra_id: int | None = None  # of a token that only the engine has, if others come after it
        if definition["model"]["type"] == "Unigram":
            definition = self._with_exact_scores(definition)
        try:
            self._backend = self._load(msgspec.json.encode(definition).decode())
        except Exception as error:  # 0.x raises nothing narrower
            needs_1x = 'It has rules that need tokenizers 1.x: pip install "tokenizers>=1".'
            remedy = (needs_1x if definition["version"] == "2.0" else "") if _is_0x() else _TRY_0X
            raise ConfigError(
                f"This is not a tokenizer that tokenizers can load ({tokenizers.__version__}: {error}). {remedy}"
            ) from error
        for token in definition["added_tokens"]:
            if (found := self.id_of(token["content"])) != token["id"]:
                raise ConfigError(
                    f"tokenizers {tokenizers.__version__} gives the added token {token['content']!r} the id {found}, "
                    f"and other versions give it {token['id']}. List it in the model's vocabulary in tokenizer.json."
                )

    @abstractmethod
    def _load(self, text: str) -> Any: ...

    @abstractmethod
    def _encode(self, texts: Texts, special_tokens: bool, with_types: bool) -> list[Vectors]: ...

    @abstractmethod
    def truncate_to(self, length: int, side: str) -> None: ...

    def encode(self, texts: Texts, special_tokens: bool, with_types: bool) -> list[Vectors]:
        columns = self._encode(texts, special_tokens, with_types)
        if self._extra_id is not None:
            columns[0].values -= columns[0].values > self._extra_id
        return columns

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._backend.decode(list(map(self._own_id, ids)), skip_special_tokens=False))

    def id_of(self, token: str) -> int | None:
        """Returns the id of a token of the model's own vocabulary."""
        found: int | None = self._backend.token_to_id(token)
        return found

    def token_of(self, number: int) -> str | None:
        found: str | None = self._backend.id_to_token(self._own_id(number))
        return None if found == _NO_TEXT else found

    def _own_id(self, number: int) -> int:
        return number if self._extra_id is None or number < self._extra_id else number + 1

    def _with_exact_scores(self, definition: Definition) -> Definition:
        """Scales a Unigram model's scores by a power of two, to integers, which changes no sum's rounding.

        The engines misread the last bit of many fractions in JSON, and that bit decides between equally good splits, as
        of "----------". One more token, which no text has, scales the penalty for unknown characters as well.
        """
        vocab = definition["model"]["vocab"]
        scores = [score for _, score in vocab]
        lowest = min(scores, default=0) - _UNKNOWN_PENALTY
        _, bits = math.frexp(max(-lowest, *scores, 1))
        if bits > 32:  # the usual scores would lose their precision beside such a one
            return definition
        scale = 2.0 ** (62 - bits)
        model = {**definition["model"], "vocab": [(t, int(s * scale)) for t, s in (*vocab, (_NO_TEXT, lowest))]}
        result = {**definition, "model": model}
        if any(token["id"] >= len(vocab) for token in definition["added_tokens"]):
            if definition["version"] != "1.0" or (found := templates(definition)) is None:
                return definition
            self._extra_id = len(vocab)
            single, pair = ([(m if isinstance(m, str) else self._own_id(m), t) for m, t in each] for each in found)
            result["added_tokens"] = numbered(definition["added_tokens"], model)
            result["post_processor"] = post_processor(single, pair, result["added_tokens"])
        return result


class _Engine0(Engine):
    def _load(self, text: str) -> Any:
        from tokenizers import Tokenizer

        backend = Tokenizer.from_str(text)
        backend.encode_special_tokens = self._splits_special
        return backend

    def _encode(self, texts: Texts, special_tokens: bool, with_types: bool) -> list[Vectors]:
        for text in texts:  # 0.20 would take a lone surrogate for "\ufffd", where later versions raise an error
            (text if isinstance(text, str) else "".join(text)).encode()
        # The fast call leaves every type at 0, unless a post-processor sets them.
        encode = self._backend.encode_batch if with_types else self._backend.encode_batch_fast
        ids, types = Rows(), Rows()
        for start in range(0, len(texts), _TEXTS_PER_CALL):
            encodings = encode(texts[start : start + _TEXTS_PER_CALL], add_special_tokens=special_tokens)
            ids.extend(encoding.ids for encoding in encodings)
            if with_types:
                types.extend(encoding.type_ids for encoding in encodings)
        return [ids.column(), types.column()] if with_types else [ids.column()]

    def truncate_to(self, length: int, side: str) -> None:
        self._backend.enable_truncation(length, direction=side)


class _Engine1(Engine):
    def __init__(self, definition: Definition, splits_special: bool) -> None:
        if step := _step_that_moves_the_start(definition):
            raise ConfigError(
                f"This tokenizer has a {step} normalizer before a Metaspace with prepend_scheme='first', for which "
                'tokenizers 1.x gives other ids than 0.x. Run: pip install "tokenizers<1".'
            )
        super().__init__(definition, splits_special)
        self._truncation = None

    def _load(self, text: str) -> Any:
        from tokenizers import Tokenizer

        return Tokenizer.from_str(text).compile()

    def _encode(self, texts: Texts, special_tokens: bool, with_types: bool) -> list[Vectors]:
        _limit_threads()
        encodings = self._backend.encode_batch(
            texts,
            add_special_tokens=special_tokens,
            encode_special_tokens=self._splits_special,
            truncation=self._truncation,
        )
        lengths = np.fromiter(map(len, encodings), np.int64, len(encodings))
        fields = ["ids_dlpack", "type_ids_dlpack"] if with_types else ["ids_dlpack"]
        return [_end_to_end(map(attrgetter(field), encodings), lengths) for field in fields]

    def truncate_to(self, length: int, side: str) -> None:
        from tokenizers import Truncation

        self._truncation = Truncation(length, direction=side)


def start_engine(definition: Definition, splits_special: bool) -> Engine:
    return _Engine0(definition, splits_special) if _is_0x() else _Engine1(definition, splits_special)


def _is_0x() -> bool:
    import tokenizers

    return not hasattr(tokenizers, "CompiledTokenizer")


def _end_to_end(exporters: Iterable[Any], lengths: Ints) -> Vectors:
    """Joins rows of ids, and frees each once it is copied. Unlike NumPy, a memoryview keeps the GIL as it copies."""
    values = new_array((int(lengths.sum()),), np.int64)
    view, start = values.data, 0
    rows: Iterable[Any] = map(np.from_dlpack, exporters)
    for row in rows:
        stop = start + len(row)
        view[start:stop] = row
        start = stop
    return Vectors(values, lengths)


def _limit_threads() -> None:
    """Makes tokenizers 1.x obey the variables that limit the threads of 0.x. Workers set one of them."""
    import tokenizers

    is_serial = os.environ.get("TOKENIZERS_PARALLELISM", "").lower() in ("false", "0", "off", "no")
    limit = "1" if is_serial else os.environ.get("RAYON_NUM_THREADS", "")
    if limit.isdecimal() and 0 < int(limit) < tokenizers.get_max_threads():
        tokenizers.set_max_threads(int(limit))


def _step_that_moves_the_start(definition: Definition) -> str | None:
    """Finds a normalizer that may remove a text's first character, after which only 1.x marks the text's start."""
    if not any(step.get("prepend_scheme") == "first" for step in steps_of(definition, "pre_tokenizer")):
        return None
    for step in steps_of(definition, "normalizer"):
        swaps_one_character = (
            step["type"] == "Replace" and step["content"] and len(step["pattern"].get("String", "")) == 1
        )
        if not swaps_one_character and step["type"] not in ("NFC", "NFD", "NFKC", "NFKD", "Lowercase", "Prepend"):
            return str(step["type"])
    return None


def with_scores_as_read(definition: Definition) -> Definition:
    """Returns a definition with the Unigram scores that either engine has after it reads the definition as JSON."""
    from tokenizers import Tokenizer

    if (model := definition["model"])["type"] != "Unigram":
        return definition
    # Short stand-ins for the tokens load faster, and each score need be read only once.
    scores = list({score for _, score in model["vocab"]})
    stand_in = {"type": "Unigram", "vocab": [(str(number), score) for number, score in enumerate(scores)]}
    loaded = Tokenizer.from_str(msgspec.json.encode({"version": "1.0", "model": stand_in}).decode())
    read = {scores[int(name)]: float(score) for name, score in msgspec.json.decode(loaded.to_str())["model"]["vocab"]}
    return {**definition, "model": {**model, "vocab": [(token, read[score]) for token, score in model["vocab"]]}}


class Rows:
    """Collects lists of ids end to end. `array.fromlist` takes half the time of `struct.pack` or NumPy, or less."""

    def __init__(self, rows: Iterable[list[int]] = ()) -> None:
        self._values = array("Q")  # the signed codes take a slow path
        self._lengths: list[int] = []
        self.extend(rows)

    def extend(self, rows: Iterable[list[int]]) -> None:
        for row in rows:
            self._values.fromlist(row)
            self._lengths.append(len(row))

    def column(self) -> Vectors:
        return Vectors(np.frombuffer(self._values, np.int64), np.array(self._lengths, np.int64))


def _go_serial() -> None:
    """A forked child has the library's pool but not its threads, and would wait for them for ever."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"


os.register_at_fork(after_in_child=_go_serial)
