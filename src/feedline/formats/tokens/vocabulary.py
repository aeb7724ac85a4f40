"""Telling a wrong dtype from the tokens that it gives."""

import numpy as np

from feedline.errors import ConfigError, DataError
from feedline.formats.source import spread
from feedline.formats.tokens.catalog import Catalog
from feedline.storage.cache import Cache

_SAMPLED_FILES, _SAMPLED_BYTES = 3, 4096
_ENOUGH_PAIRS = 32


def check_vocabulary(catalog: Catalog, vocab_size: int, cache: Cache | None) -> None:
    """Looks at the start of a few files."""
    dtype, filled = catalog.dtype, np.flatnonzero(catalog.sizes)
    if catalog.is_headerless.any() and dtype.kind in "iu" and vocab_size - 1 > np.iinfo(dtype).max:
        raise ConfigError(f"dtype={dtype.name!r} is too narrow for vocab_size={vocab_size:,}. Check them both.")
    for number in filled[spread(len(filled), _SAMPLED_FILES)].tolist():
        file, start = catalog.files[number], int(catalog.starts[number])
        tokens = np.frombuffer(file.read(start, start + _SAMPLED_BYTES, cache), dtype)
        if (place := first_outside(tokens, vocab_size)) is not None:
            raise outside(f"Token {place:,} of {file.url} is", tokens[place], vocab_size)
        if catalog.is_headerless[number] and _look_like_halves_of_wider_tokens(tokens):
            raise DataError(
                f"Read as {dtype}, every second token at the start of {file.url} is 0, as happens when the tokens are "
                "of a wider type. Check dtype=, or leave vocab_size= out if they really are like that."
            )


def first_outside(tokens: np.ndarray, vocab_size: int) -> int | None:
    if not tokens.size or (tokens.max() < vocab_size and (tokens.dtype.kind == "u" or tokens.min() >= 0)):
        return None
    return int(((tokens >= 0) & (tokens < vocab_size)).argmin())


def outside(where: str, token: np.generic, vocab_size: int) -> DataError:
    return DataError(
        f"{where} {token}, which is outside a vocabulary of {vocab_size:,}. "
        f"Check vocab_size=, and that the tokens were written as {token.dtype}."
    )


def _look_like_halves_of_wider_tokens(tokens: np.ndarray) -> bool:
    return not tokens[1::2].any() and int(np.count_nonzero(tokens[::2])) >= _ENOUGH_PAIRS
