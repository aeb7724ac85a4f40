"""Our own copy of a user's tokenizer, with its saved truncation and padding turned off."""

import contextlib
import copy
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import msgspec

from feedline._checks import require
from feedline._lazy import cached_property
from feedline.dataset.tokenizers.auto import NeedsTransformers, as_auto_tokenizer
from feedline.dataset.tokenizers.definition import Definition, fingerprint_of, ids_by_token, parsed, standard
from feedline.dataset.tokenizers.engines import Rows, Texts, start_engine, with_scores_as_read
from feedline.dataset.tokenizers.fast import FastEngine, library_of
from feedline.dataset.tokenizers.finding import Saved, SavedTemplates, find_saved
from feedline.errors import ConfigError
from feedline.formats.columns import Vectors
from feedline.order.keys import digest

# A bare tokenizer does not say which token has which role.
_USUAL_TOKENS = {
    "pad_token": ("[PAD]", "<pad>", "<|pad|>", "<|padding|>"),
    "eos_token": ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]"),
    "mask_token": ("[MASK]", "<mask>", "<|mask|>"),
}


class Tokenizer(ABC):
    special: dict[str, str]  # tokens by role, such as "eos_token"
    added_tokens: dict[str, int]  # the tokens that are matched before the model runs, special or not
    truncation_side: str  # "left" or "right"
    chat_template: SavedTemplates  # several are given by name
    released: "Released | None" = None  # None if feedline 0.1 made just the same of the user's argument

    @abstractmethod
    def id_of(self, token: str) -> int | None: ...

    @abstractmethod
    def token_of(self, number: int) -> str:
        """Returns the token that has an id, as the vocabulary spells it."""

    @abstractmethod
    def size_and_special_ids(self) -> tuple[int, list[int]]: ...

    @abstractmethod
    def encode(self, texts: Texts, special_tokens: bool, with_types: bool = False) -> list[Vectors]:
        """Returns the ids of the texts, and then the token types if they are asked for."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """Returns the text of some ids, special tokens included."""

    @abstractmethod
    def truncate_to(self, length: int) -> None:
        """Limits the ids of each text from now on. The special tokens are kept, and counted."""

    @abstractmethod
    def _digest(self) -> str: ...

    @cached_property
    def fingerprint(self) -> str:
        """A digest of all that decides the ids, which is the same for every form of a tokenizer and on every engine."""
        return self._digest()

    def id_for(self, role: str) -> int | None:
        """Returns the id of the token that has a role. An end or mask token may also be known by its usual spelling."""
        if role in self.special:
            return self.id_of(self.special[role])
        usual = () if role == "pad_token" else _USUAL_TOKENS.get(role, ())
        return next((self.added_tokens[token] for token in usual if token in self.added_tokens), None)

    def has_released_fingerprint(self, saved: str) -> bool:
        """Tells whether feedline 0.1 put this fingerprint in its states when it was given the same argument."""
        return saved == (self.released.fingerprint if self.released else self.fingerprint)

    @property
    def ids_were_corrected(self) -> bool:
        """Whether feedline 0.1 tokenized the same argument by other rules, so that some texts had other ids."""
        return self.released is not None and self.released.standard_fingerprint != self.fingerprint

    @property
    def released_pad_id(self) -> int | None:
        """The id that feedline 0.1 padded with when it was given the same argument."""
        return self.released.pad_id if self.released else self.id_for("pad_token")

    @property
    def released_special(self) -> dict[str, str]:
        """The tokens by role that feedline 0.1 gave to chat templates when it was given the same argument."""
        return self.released.special if self.released else self.special


@dataclass
class Released:
    """What feedline 0.1 made of a tokenizer: it ran the definition as it stood. Its saved states depend on that."""

    text: str  # of the definition
    settings: Mapping[str, Any]
    guesses_roles: bool

    @property
    def _definition(self) -> Definition:
        return with_scores_as_read(parsed(self.text))

    @cached_property
    def fingerprint(self) -> str:
        return self._digest(self._definition)

    @cached_property
    def standard_fingerprint(self) -> str:
        """The fingerprint that a tokenizer of those rules has today."""
        return self._digest(standard(self._definition))

    def _digest(self, definition: Definition) -> str:
        side = self.settings.get("truncation_side", "right")
        return fingerprint_of(definition, bool(self.settings.get("split_special_tokens")), side)

    @cached_property
    def special(self) -> dict[str, str]:
        return (_guessed_roles(parsed(self.text)) if self.guesses_roles else {}) | _special_tokens(self.settings)

    @cached_property
    def pad_id(self) -> int | None:
        token = self.special.get("pad_token")
        return None if token is None else ids_by_token(parsed(self.text)).get(token)


class RustTokenizer(Tokenizer):
    """A tokenizer that the tokenizers library runs, from a definition in the standard form."""

    def __init__(
        self,
        definition: Definition,
        special: dict[str, str],
        settings: Mapping[str, Any],
        fast_library: str | None = None,
    ) -> None:
        if definition["model"].get("dropout"):
            raise ConfigError("This tokenizer has BPE dropout, so no run could be repeated. Set its dropout to None.")
        self.special, self.chat_template = special, settings.get("chat_template")
        self.truncation_side = settings["truncation_side"]
        if self.truncation_side not in ("left", "right"):
            raise ConfigError(f"A tokenizer's truncation_side must be 'left' or 'right', not {self.truncation_side!r}.")
        self.added_tokens = {token["content"]: token["id"] for token in definition["added_tokens"]}
        self._added_by_id = {number: token for token, number in self.added_tokens.items()}
        self._special_ids = [token["id"] for token in definition["added_tokens"] if token["special"]]
        self._size = len(ids_by_token(definition))
        self._splits_special = bool(settings.get("split_special_tokens"))
        self._max_length: int | None = None
        self._json = msgspec.json.encode(definition)  # far smaller than the objects
        self._fast_library = fast_library
        self._start(definition)

    def _start(self, definition: Definition) -> None:
        self._engine = start_engine(definition, self._splits_special)
        library = self._fast_library
        self._fast = FastEngine(library, definition, self._splits_special, self._engine) if library else None
        if self._max_length is not None:
            self._engine.truncate_to(self._max_length, self.truncation_side)

    def id_of(self, token: str) -> int | None:
        return self.added_tokens[token] if token in self.added_tokens else self._engine.id_of(token)

    def token_of(self, number: int) -> str:
        if (token := self._added_by_id.get(number) or self._engine.token_of(number)) is None:
            raise ConfigError(f"The tokenizer has no token with the id {number}.")
        return token

    def size_and_special_ids(self) -> tuple[int, list[int]]:
        return self._size, self._special_ids

    def encode(self, texts: Texts, special_tokens: bool, with_types: bool = False) -> list[Vectors]:
        if self._fast and not with_types and texts and isinstance(texts[0], str):
            singles = cast(Sequence[str], texts)
            return [self._fast.encode(singles, special_tokens, self._max_length, self.truncation_side)]
        return self._engine.encode(texts, special_tokens, with_types)

    def decode(self, ids: Sequence[int]) -> str:
        return self._engine.decode(ids)

    def truncate_to(self, length: int) -> None:
        self._max_length = length
        self._engine.truncate_to(length, self.truncation_side)

    def _digest(self) -> str:
        return fingerprint_of(msgspec.json.decode(self._json), self._splits_special, self.truncation_side)

    def __getstate__(self) -> dict[str, Any]:
        """An engine's own pickle loses settings, and the other engine cannot read it."""
        return {name: value for name, value in vars(self).items() if name not in ("_engine", "_fast")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start(msgspec.json.decode(self._json))


class PythonTokenizer(Tokenizer):
    """A tokenizer of transformers that has no Rust backend."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = copy.deepcopy(tokenizer)
        self._options: dict[str, Any] = {"truncation": False, "verbose": False}
        self.special, self.added_tokens = _special_tokens(tokenizer.special_tokens_map), tokenizer.get_added_vocab()
        self.truncation_side, self.chat_template = tokenizer.truncation_side, copy.copy(tokenizer.chat_template)

    @cached_property
    def _vocabulary(self) -> dict[str, int]:
        return dict(self._tokenizer.get_vocab())

    def id_of(self, token: str) -> int | None:
        return self._vocabulary.get(token)

    def token_of(self, number: int) -> str:
        return str(self._tokenizer.convert_ids_to_tokens(int(number)))

    def size_and_special_ids(self) -> tuple[int, list[int]]:
        return len(self._tokenizer), self._tokenizer.all_special_ids

    def encode(self, texts: Texts, special_tokens: bool, with_types: bool = False) -> list[Vectors]:
        options = {"add_special_tokens": special_tokens, "return_token_type_ids": with_types, **self._options}
        names = ["input_ids", "token_type_ids"] if with_types else ["input_ids"]
        if not texts:  # it refuses an empty batch
            return [Rows().column() for _ in names]
        encoded = self._tokenizer(list(texts), padding=False, return_attention_mask=False, **options)
        return [Rows(encoded[name]).column() for name in names]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))

    def truncate_to(self, length: int) -> None:
        self._options = {**self._options, "truncation": True, "max_length": length}

    def _digest(self) -> str:
        tokenizer = self._tokenizer
        flags = {k: v for k, v in tokenizer.init_kwargs.items() if v is True and "local" not in k}
        sample = self.encode(["A sample: Größe  12,345\tTOKENS, 東京!\n"], True)[0].values.tolist()
        contents = [type(tokenizer).__name__, self._vocabulary, flags, sample, tokenizer.truncation_side]
        return digest(json.dumps(contents, sort_keys=True, default=str), size=6)


def own_copy(tokenizer: Any) -> Tokenizer:
    """Makes a `Tokenizer` of a name, a path, or an object of tokenizers, transformers or a fast library."""
    if isinstance(tokenizer, str | os.PathLike):
        require("tokenizers", "text", "tokenize")
        if saved := find_saved(name := os.fspath(tokenizer)):
            return _from_files(name, saved)
        return own_copy(_through_transformers(name, "it has no tokenizer.json", has_definition=False))
    if library_of(tokenizer) == "gigatoken":
        return _from_gigatoken(tokenizer)
    if hasattr(tokenizer, "backend_tokenizer"):
        names = "chat_template", "truncation_side", "split_special_tokens"
        settings = {**tokenizer.special_tokens_map, **{name: copy.copy(getattr(tokenizer, name)) for name in names}}
        return _from_object(tokenizer.backend_tokenizer, settings, guesses_roles=False)
    if hasattr(tokenizer, "to_str") and (hasattr(tokenizer, "encode_batch") or hasattr(tokenizer, "compile")):
        settings = {"split_special_tokens": getattr(tokenizer, "encode_special_tokens", False)}
        return _from_object(tokenizer, settings, guesses_roles=True)
    if hasattr(tokenizer, "special_tokens_map") and callable(tokenizer):
        return PythonTokenizer(tokenizer)
    if hasattr(tokenizer, "encode_batch_flat"):
        raise ConfigError(
            "A fastokens.Tokenizer does not give its rules, so its ids cannot be checked. Call "
            "fastokens.patch_transformers(), and pass what AutoTokenizer.from_pretrained then returns."
        )
    if type(tokenizer).__name__ == "CompiledTokenizer":
        raise ConfigError("A compiled tokenizer does not give its rules. Pass the Tokenizer that it was compiled from.")
    raise ConfigError(
        "tokenize takes a tokenizer of tokenizers or transformers, or its name or folder, not a "
        f"{type(tokenizer).__name__}. For any other kind, use ds.map_batches."
    )


def _from_files(name: str, saved: Saved) -> Tokenizer:
    own: Tokenizer
    try:
        with _reading(f"The tokenizer {name!r}"):
            given = parsed(saved.definition)
            if saved.is_lone_file:
                definition, special = standard(with_scores_as_read(given)), _guessed_roles(given)
            else:
                definition, special = as_auto_tokenizer(given, saved)
                if not special or not (saved.tokenizer_config or saved.special_tokens_map or saved.model_config):
                    special = _guessed_roles(given) | special
            settings = {"truncation_side": _saved_side(given), **saved.tokenizer_config}
        own = RustTokenizer(definition, special, {**settings, "chat_template": saved.chat_template})
    except NeedsTransformers as reason:
        own = own_copy(_through_transformers(name, str(reason), has_definition=True))
    stated = (*saved.special_tokens_map.items(), *saved.tokenizer_config.items())
    own.released = Released(saved.definition, {k: v for k, v in stated if v is not None}, guesses_roles=True)
    return own


def _from_object(backend: Any, settings: Mapping[str, Any], guesses_roles: bool) -> Tokenizer:
    try:
        text = str(backend.to_str())
    except Exception as error:
        raise ConfigError(f"This tokenizer cannot be copied ({error}). Call it in ds.map_batches instead.") from error
    with _reading("This"):
        given = parsed(text)
        # An object of 0.x has just the scores that it writes. One of 1.x reads them anew when it is compiled.
        definition = standard(with_scores_as_read(given) if hasattr(backend, "compile") else given)
    special = _guessed_roles(given) if guesses_roles else _special_tokens(settings)
    own = RustTokenizer(definition, special, {"truncation_side": _saved_side(given), **settings}, library_of(backend))
    own.released = Released(text, settings, guesses_roles)
    return own


def _from_gigatoken(tokenizer: Any) -> Tokenizer:
    """Copies a tokenizer of gigatoken from its private attributes, since no public call gives its definition."""
    require("tokenizers", "text", "tokenize")
    tokenizer = getattr(tokenizer, "_tokenizer", tokenizer)  # inside what as_hf() returns
    if not getattr(tokenizer, "_hf_json", None):
        raise ConfigError("This gigatoken tokenizer was not made from a tokenizer.json, so its ids cannot be checked.")
    given = parsed(tokenizer._hf_json)
    special = _special_tokens(tokenizer._named_specials) or _guessed_roles(given)
    return RustTokenizer(standard(given), special, {"truncation_side": _saved_side(given)}, "gigatoken")


@contextlib.contextmanager
def _reading(subject: str) -> Iterator[None]:
    """Reports files that lack the structure of a tokenizer's."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise ConfigError(
            f"{subject} is not a tokenizer that tokenizers can load: an entry is missing or malformed ({error!r}). "
            "Save it again from the library that made it."
        ) from error


def _through_transformers(name: str, reason: str, has_definition: bool) -> Any:
    path = os.path.expanduser(name)
    call = f"from_file({os.path.join(name, 'tokenizer.json')!r})" if os.path.isdir(path) else f"from_file({name!r})"
    call = call if os.path.exists(path) else f"from_pretrained({name!r})"
    as_it_stands = f" To use tokenizer.json as it stands, pass tokenizers.Tokenizer.{call}." if has_definition else ""
    try:
        from transformers import AutoTokenizer
    except ImportError as error:
        raise ConfigError(
            f"The tokenizer {name!r} needs transformers, because {reason}. Run: pip install transformers.{as_it_stands}"
        ) from error
    try:
        folder = os.path.dirname(os.path.abspath(path)) if os.path.isfile(path) else path
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise ConfigError(
            f"The tokenizer {name!r} needs transformers, because {reason}, but that cannot load it: {error}\n"
            f"Load it yourself and pass the object.{as_it_stands}"
        ) from error


def _saved_side(definition: Definition) -> str:
    return str((definition.get("truncation") or {}).get("direction", "right")).lower()


def _special_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    tokens = {role: t.get("content") if isinstance(t, dict) else t for role, t in settings.items()}
    return {role: token for role, token in tokens.items() if role.endswith("_token") and isinstance(token, str)}


def _guessed_roles(definition: Definition) -> dict[str, str]:
    added = {token["content"] for token in definition["added_tokens"]}
    roles = {role: found[0] for role, usual in _USUAL_TOKENS.items() if (found := [t for t in usual if t in added])}
    padding = definition.get("padding")
    if padding and ids_by_token(definition).get(padding["pad_token"]) == padding["pad_id"]:
        roles["pad_token"] = padding["pad_token"]
    return roles
