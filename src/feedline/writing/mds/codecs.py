"""The compression and the hashes of MDS shards. Equal input gives equal bytes."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

from feedline._checks import listed, require
from feedline.errors import ConfigError
from feedline.storage.fetching import HASHES, new_hasher

_LEVELS = {"br": range(12), "bz2": range(1, 10), "gz": range(10), "snappy": range(0), "zstd": range(1, 23)}
_USUAL_LEVELS = {"br": 11, "bz2": 9, "gz": 9, "snappy": 0, "zstd": 3}  # Streaming's


def checked_compression(given: Any) -> str | None:
    if given is None:
        return None
    codec, colon, level = str(given).partition(":")
    if codec not in _LEVELS:
        raise ConfigError(f"compression must be one of {listed(_LEVELS)}, perhaps as in 'zstd:9', not {given!r}.")
    if colon and level not in map(str, levels := _LEVELS[codec]):
        known = f"the levels {levels[0]} to {levels[-1]}" if levels else "no levels"
        raise ConfigError(f"The compression {codec!r} has {known}, so {given!r} cannot work.")
    return str(given)


def checked_hashes(given: str | Iterable[str] | None) -> list[str]:
    names = [] if given is None else list(given) if isinstance(given, list | tuple | set) else [given]
    if unknown := [name for name in names if name not in HASHES]:
        raise ConfigError(f"There is no hash {listed(unknown)}. MDS has {listed(sorted(HASHES))}.")
    if any(str(name).startswith("xxh") for name in names):
        require("xxhash", "cloud", "That hash")
    return sorted(set(map(str, names)))


def compress(compression: str, data: bytes) -> bytes:
    codec, _, given = compression.partition(":")
    level = int(given or _USUAL_LEVELS[codec])
    if codec == "zstd":
        if sys.version_info >= (3, 14):
            from compression import zstd
        else:
            from backports import zstd

        return zstd.compress(data, level)
    if codec == "gz":
        import gzip

        return gzip.compress(data, level, mtime=0)
    if codec == "bz2":
        import bz2

        return bz2.compress(data, level)
    if codec == "br":
        import brotli

        return bytes(brotli.compress(data, quality=level))
    import cramjam

    return bytes(cramjam.snappy.compress_raw(data))


def hashes_of(names: Sequence[str], pieces: Sequence[Any]) -> dict[str, str]:
    found = {}
    for name in names:
        hasher = new_hasher(name)
        for piece in pieces:
            hasher.update(piece)
        found[name] = hasher.hexdigest()
    return found
