"""Runs a tokenizer on gigatoken or fastokens, if the user passed one of their objects.

Both install beside transformers, which holds tokenizers at the slow 0.x. They only split single texts here. The
tokenizers library does all else, and is the reference that they must agree with.
"""

from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import msgspec
import numpy as np

from feedline.dataset.tokenizers.definition import Definition, templates
from feedline.dataset.tokenizers.engines import Engine
from feedline.errors import ConfigError
from feedline.formats.columns import Vectors

_Split = Callable[[list[str]], Vectors]

# Tokenizers differ at the edges between kinds of characters, so the check puts each of these beside each other.
_PIECES = (
    *("", " ", "  ", "\n", "\r\n", "\t", "\xa0", "\u2028", "\x00", "\x04", "\ufeff", "▁"),
    *("the", " The", "CamelCase", "'s", "'LL", "\u2019t", "é", "e\u0301", "ﬁ", "İ", "東京", "слово", "🙂"),
    *("7", "1234567", "3.14", "٣", "_", "...", "-" * 9, "://"),
)
_AROUND_ADDED_TOKENS = ("{0}", "a{0}b", "a {0} b", "  {0}  {0}\n", "\t{0}{0}.")
_ADDED_TOKENS_CHECKED = 1024


class FastEngine:
    """Gives single texts the ids that `reference` gives them, in less time."""

    def __init__(self, library: str, definition: Definition, splits_special: bool, reference: Engine) -> None:
        self._library, self._reference = library, reference
        if (found := templates(definition)) is None:
            raise self._refusal("it adds special tokens in several steps")
        members = [member for member, _ in found[0]]
        self._before, self._after = members[: members.index("A")], members[members.index("A") + 1 :]
        text = msgspec.json.encode({**definition, "post_processor": None}).decode()
        try:
            self._quickly = _LIBRARIES[library](text, splits_special)
        except Exception as error:  # they raise nothing narrower
            raise self._refusal(str(error)) from error
        self._check(definition)

    def encode(self, texts: Sequence[str], special_tokens: bool, max_length: int | None, side: str) -> Vectors:
        before, after = (self._before, self._after) if special_tokens else ([], [])
        ids, added = self._split(list(texts)), len(before) + len(after)
        if max_length is not None and (ids.lengths > max_length - added).any():
            ids = _truncated(ids, max_length - added, side)
        if not added:
            return ids
        places = np.column_stack([ids.starts[:-1]] * len(before) + [ids.starts[1:]] * len(after))
        return Vectors(np.insert(ids.values, places.ravel(), [*before, *after] * len(texts)), ids.lengths + added)

    def _split(self, texts: list[str]) -> Vectors:
        try:
            return self._quickly(texts)
        except (ValueError, TypeError):  # as for a byte that has no token, which tokenizers leaves out
            return self._reference.encode(texts, False, False)[0]

    def _check(self, definition: Definition) -> None:
        # Those with rules for the text around them come first, in case there are too many to check.
        added = sorted(definition["added_tokens"], key=lambda t: not (t["lstrip"] or t["rstrip"] or t["single_word"]))
        texts = [f"{first}{second}{first}" for first, second in product(_PIECES, _PIECES)]
        texts += [form.format(t["content"]) for t, form in product(added[:_ADDED_TOKENS_CHECKED], _AROUND_ADDED_TOKENS)]
        for text, wanted in zip(texts, self._reference.encode(texts, False, False)[0].rows(), strict=True):
            if (got := self._split([text]).values.tolist()) != wanted.tolist():
                raise self._refusal(f"it gives {text!r} the ids {got}, and tokenizers gives {wanted.tolist()}")

    def _refusal(self, reason: str) -> ConfigError:
        return ConfigError(
            f"{self._library} cannot run this tokenizer: {reason}. Pass the tokenizer's name or folder instead."
        )


def library_of(tokenizer: Any) -> str | None:
    """Returns the fast library that an object belongs to, if any."""
    packages = (kind.__module__.partition(".")[0] for kind in type(tokenizer).__mro__)
    return next((package for package in packages if package in _LIBRARIES), None)


def _gigatoken(text: str, splits_special: bool) -> _Split:
    import gigatoken

    if splits_special:
        raise ValueError("it has no split_special_tokens")
    backend = gigatoken.Tokenizer.from_json(text)

    def split(texts: list[str]) -> Vectors:
        layout = backend.encode_batch(texts).layout
        return _between(layout.content.data, layout.offsets.data)

    return split


def _fastokens(text: str, splits_special: bool) -> _Split:
    import fastokens

    backend = fastokens.Tokenizer.from_json_str(text)

    def split(texts: list[str]) -> Vectors:
        ids, offsets = backend.encode_batch_flat(texts, split_special_tokens=splits_special)
        return _between(np.frombuffer(ids, "<u4"), np.frombuffer(offsets, "<i8"))

    return split


_LIBRARIES = {"gigatoken": _gigatoken, "fastokens": _fastokens}


def _between(ids: np.ndarray, offsets: np.ndarray) -> Vectors:
    return Vectors(ids.astype(np.int64), np.diff(offsets))


def _truncated(ids: Vectors, most: int, side: str) -> Vectors:
    lengths = np.minimum(ids.lengths, most)
    firsts = ids.starts[:-1] if side == "right" else ids.starts[1:] - lengths
    rows = [ids.values[first : first + length] for first, length in zip(firsts.tolist(), lengths.tolist(), strict=True)]
    return Vectors(np.concatenate(rows), lengths)
