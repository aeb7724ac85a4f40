"""Keys for permutations, and digests for fingerprints.

A key is the 8-byte BLAKE2b hash, read little-endian, of a role and its numbers joined by spaces. So a full shuffle with
seed 0 hashes "shuffle 0 3" in epoch 3.

A key chooses a permutation of 0..n-1, which `native.permute` computes after mixing n into the key. Up to n = 32, a
value's image is the rank of its hash, which is exactly uniform. Above that, the value goes through an additive Feistel
network of 8 rounds on at least 8 bits, whose round function is SplitMix64's finaliser, again and again until it is
below n.
"""

import dataclasses
import enum
import hashlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from feedline.native import GOLDEN, Ints, Words


def derive_key(role: str, *numbers: int) -> int:
    """Hashes a role and some numbers into a 64-bit key. A sum would make seed 1 in epoch 1 like seed 2 in epoch 0."""
    text = " ".join([role, *map(str, numbers)])
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def subkeys(key: int | Words, ids: Ints) -> Words:
    """Returns a key for each id: the states of a SplitMix64 stream, which `permute` and `mix` scramble."""
    keys: Words = ids.astype(np.uint64) * np.uint64(GOLDEN) + np.asarray(key, np.uint64)
    return keys


def digest(*parts: bytes | str | np.ndarray, size: int = 8) -> str:
    """Returns a hash, in hex, of texts, bytes and the contents of arrays."""
    hasher = hashlib.sha256()
    for part in parts:
        if isinstance(part, str):
            part = part.encode(errors="surrogatepass")
        data = np.frombuffer(part, np.uint8) if isinstance(part, bytes) else as_bytes(part)
        hasher.update(len(data).to_bytes(8, "little"))
        hasher.update(data.data)
    return hasher.hexdigest()[: 2 * size]


def as_bytes(array: np.ndarray) -> np.ndarray:
    """Returns a flat uint8 view of an array, which is copied only if it is not contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def digest_of_value(value: Any, size: int = 8) -> str:
    """Returns a hash of plain data that is equal in every process. Other objects count by their type alone."""
    return digest(*_parts(value), size=size)


def is_plain(value: Any) -> bool:
    """Tells whether `digest_of_value` sees all of a value."""
    return not any(isinstance(part, _Opaque) for part in _parts(value))


class _Opaque(str):
    """This is the name of a type whose values cannot be hashed."""


def _parts(value: Any) -> Iterator[bytes | str | np.ndarray]:
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | complex | range):
        yield repr(value)
    elif isinstance(value, str | bytes):
        yield from ("text", value)
    elif isinstance(value, os.PathLike):
        yield os.fspath(value)
    elif isinstance(value, set | frozenset):
        yield from _parts(sorted(value, key=digest_of_value))
    elif isinstance(value, Mapping):
        yield from _parts(sorted(value.items(), key=lambda item: digest_of_value(item[0])))
    elif isinstance(value, list | tuple):
        yield f"list of {len(value)}"
        for item in value:
            yield from _parts(item)
    elif isinstance(value, np.ndarray):
        plain = value.dtype.kind in "biufcmM"
        yield from (f"{value.dtype.str} {value.shape}", value) if plain else _parts(value.tolist())
    elif hasattr(value, "__array__") and hasattr(value, "tolist") and not isinstance(value, type):  # a tensor
        try:
            value = np.asarray(value)
        except (TypeError, RuntimeError):
            value = value.tolist()
        yield from _parts(value)
    elif isinstance(value, enum.Enum):
        yield value.name
    elif (settings := _settings_of(value)) is not None:
        yield from _parts((type(value).__name__, settings))
    else:
        yield _Opaque(type(value).__name__)


def _settings_of(value: Any) -> Any:
    """Returns the fields of a nested sampler, a dataclass or a namespace. Other objects' attributes may be anything."""
    if isinstance(value, type):
        return None
    if hasattr(value, "varies_by_epoch") and hasattr(value, "settings"):
        return value.settings()
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return vars(value) if type(value).__name__ in ("SimpleNamespace", "Namespace") else None
