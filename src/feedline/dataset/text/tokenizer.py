"""Our own copy of a user's tokenizer, with its saved truncation and padding turned off."""

import copy
import json
import os
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from feedline._checks import require
from feedline._lazy import cached_property
from feedline.dataset.text.finding import find_saved
from feedline.errors import ConfigError
from feedline.formats.columns import Vectors
from feedline.order.keys import digest

Texts = Sequence[str] | Sequence[tuple[str, str]]

# A bare tokenizer does not say which token has which role, and older models leave that to their class.
_USUAL_TOKENS = {
    "pad_token": ("[PAD]", "<pad>", "<|pad|>", "<|padding|>"),
    "eos_token": ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]"),
    "mask_token": ("[MASK]", "<mask>", "<|mask|>"),
}
_TEXTS_PER_CALL = 32 * max(os.cpu_count() or 1, 4)  # an encoding takes about 100 bytes a token, so few are kept
_NO_EFFECT_ON_IDS = ("version", "truncation", "padding", "decoder", "trim_offsets")


class Tokenizer(ABC):
    special: dict[str, str]  # tokens by role, such as "eos_token"
    chat_template: Any

    @abstractmethod
    def id_of(self, token: str) -> int | None: ...

    @abstractmethod
    def size_and_special_ids(self) -> tuple[int, list[int]]: ...

    @abstractmethod
    def encode(self, texts: Texts, special_tokens: bool, with_types: bool = False) -> list[Vectors]:
        """The ids, and then the token types if they are asked for."""

    @abstractmethod
    def truncate_to(self, length: int) -> None:
        """The special tokens are kept, and counted."""

    @abstractmethod
    def _contents(self) -> Any:
        """All that decides the ids, as JSON values."""

    @cached_property
    def fingerprint(self) -> str:
        return digest(json.dumps(self._contents(), sort_keys=True, default=str), size=6)

    def id_for(self, role: str) -> int | None:
        return self.id_of(self.special[role]) if role in self.special else None


class RustTokenizer(Tokenizer):
    """One of the tokenizers library, from the text of its tokenizer.json."""

    def __init__(self, definition: str, settings: Mapping[str, Any], guesses_roles: bool) -> None:
        import tokenizers

        try:
            self._backend = backend = tokenizers.Tokenizer.from_str(definition)
        except Exception as error:  # it raises nothing narrower
            raise ConfigError(f"This is not a tokenizer that tokenizers can load: {error}") from error
        if getattr(backend.model, "dropout", None):
            raise ConfigError("This tokenizer has BPE dropout, so no run could be repeated. Set its dropout to None.")
        self.special, self.chat_template = _special_tokens(settings), settings.get("chat_template")
        if guesses_roles:
            self._guess_roles()
        self._direction = settings.get("truncation_side", "right")
        self._splits_special = backend.encode_special_tokens = bool(settings.get("split_special_tokens"))
        backend.no_truncation()
        backend.no_padding()

    def _guess_roles(self) -> None:
        added = {token.content for token in self._backend.get_added_tokens_decoder().values()}
        if (padding := self._backend.padding) and self.id_of(padding["pad_token"]) == padding["pad_id"]:
            self.special.setdefault("pad_token", padding["pad_token"])
        for role, usual in _USUAL_TOKENS.items():
            if found := [token for token in usual if token in added]:
                self.special.setdefault(role, found[0])

    def id_of(self, token: str) -> int | None:
        found: int | None = self._backend.token_to_id(token)
        return found

    def token_of(self, id: int) -> str:
        return str(self._backend.id_to_token(id))

    @cached_property
    def added_tokens(self) -> dict[str, int]:
        return {t.content: i for i, t in self._backend.get_added_tokens_decoder().items()}

    @property
    def truncation_side(self) -> str:
        return str(self._direction)

    def size_and_special_ids(self) -> tuple[int, list[int]]:
        added = self._backend.get_added_tokens_decoder().items()
        return self._backend.get_vocab_size(), [number for number, token in added if token.special]

    def encode(self, texts: Texts, special_tokens: bool, with_types: bool = False) -> list[Vectors]:
        # The fast call leaves every type at 0, unless a post-processor sets them.
        encode = self._backend.encode_batch if with_types else self._backend.encode_batch_fast
        ids, types = _Rows(), _Rows()
        for start in range(0, len(texts), _TEXTS_PER_CALL):
            encodings = encode(texts[start : start + _TEXTS_PER_CALL], add_special_tokens=special_tokens)
            ids.extend(encoding.ids for encoding in encodings)
            if with_types:
                types.extend(encoding.type_ids for encoding in encodings)
        return [ids.column(), types.column()] if with_types else [ids.column()]

    def encode_with_ends(self, texts: Sequence[str]) -> tuple[Vectors, np.ndarray]:
        """The ids, with no special token added, and the character of its text before which each ends."""
        encodings = self._backend.encode_batch(texts, add_special_tokens=False)
        ids = _Rows(encoding.ids for encoding in encodings).column()
        offsets = chain.from_iterable(chain.from_iterable(encoding.offsets for encoding in encodings))
        return ids, np.fromiter(offsets, np.int64, 2 * len(ids.values))[1::2]

    def truncate_to(self, length: int) -> None:
        self._backend.enable_truncation(length, direction=self._direction)

    def _contents(self) -> Any:
        definition = json.loads(self._backend.to_str())
        model = definition["model"]
        tables = model.pop("vocab", None), model.pop("merges", None)
        return [tables, _effective(definition), self._splits_special, self._direction]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._backend.encode_special_tokens = self._splits_special  # its own pickle leaves that out


class PythonTokenizer(Tokenizer):
    """One of transformers that has no Rust backend."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = copy.deepcopy(tokenizer)
        self._options: dict[str, Any] = {"truncation": False, "verbose": False}
        self.special, self.chat_template = _special_tokens(tokenizer.special_tokens_map), None

    def id_of(self, token: str) -> int | None:
        found: int | None = self._tokenizer.get_vocab().get(token)
        return found

    def size_and_special_ids(self) -> tuple[int, list[int]]:
        return len(self._tokenizer), self._tokenizer.all_special_ids

    def encode(self, texts: Texts, special_tokens: bool, with_types: bool = False) -> list[Vectors]:
        options = {"add_special_tokens": special_tokens, "return_token_type_ids": with_types, **self._options}
        encoded = self._tokenizer(list(texts), padding=False, return_attention_mask=False, **options)
        names = ["input_ids", "token_type_ids"] if with_types else ["input_ids"]
        return [_Rows(encoded[name]).column() for name in names]

    def truncate_to(self, length: int) -> None:
        self._options = {**self._options, "truncation": True, "max_length": length}

    def _contents(self) -> Any:
        tokenizer = self._tokenizer
        flags = {k: v for k, v in tokenizer.init_kwargs.items() if v is True and "local" not in k}
        sample = self.encode(["A sample: Größe  12,345\tTOKENS, 東京!\n"], True)[0].values.tolist()
        return [type(tokenizer).__name__, tokenizer.get_vocab(), flags, sample, tokenizer.truncation_side]


def own_copy(tokenizer: Any) -> Tokenizer:
    if isinstance(tokenizer, str | os.PathLike):
        require("tokenizers", "text", "tokenize")
        if saved := find_saved(name := os.fspath(tokenizer)):
            return RustTokenizer(*saved, guesses_roles=True)
        tokenizer = _through_transformers(name)
    if hasattr(tokenizer, "backend_tokenizer"):
        names = "chat_template", "truncation_side", "split_special_tokens"
        settings = {**tokenizer.special_tokens_map, **{name: getattr(tokenizer, name) for name in names}}
        return RustTokenizer(_definition(tokenizer.backend_tokenizer), settings, guesses_roles=False)
    if hasattr(tokenizer, "to_str") and hasattr(tokenizer, "encode_batch"):
        settings = {"split_special_tokens": getattr(tokenizer, "encode_special_tokens", False)}
        return RustTokenizer(_definition(tokenizer), settings, guesses_roles=True)
    if hasattr(tokenizer, "special_tokens_map") and callable(tokenizer):
        return PythonTokenizer(tokenizer)
    raise ConfigError(
        "tokenize takes a tokenizer of tokenizers or transformers, or its name or folder, not a "
        f"{type(tokenizer).__name__}. For any other kind, use ds.map_batches."
    )


def _definition(backend: Any) -> str:
    try:
        return str(backend.to_str())
    except Exception as error:
        raise ConfigError(f"This tokenizer cannot be copied ({error}). Call it in ds.map_batches instead.") from error


def _through_transformers(name: str) -> Any:
    try:
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise ConfigError(f"{name!r} has no tokenizer.json, and transformers cannot load it: {error}") from error


def _special_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    tokens = {role: t.get("content") if isinstance(t, dict) else t for role, t in settings.items()}
    return {role: token for role, token in tokens.items() if role.endswith("_token") and isinstance(token, str)}


def _effective(value: Any) -> Any:
    """The settings that affect the ids. Those that are off are left out, as a release of tokenizers may add one."""
    if isinstance(value, dict):
        kept = ((key, item) for key, item in value.items() if key not in _NO_EFFECT_ON_IDS)
        return {key: _effective(item) for key, item in kept if item not in (None, False, "")}
    return list(map(_effective, value)) if isinstance(value, list) else value


class _Rows:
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
