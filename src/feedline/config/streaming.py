"""MosaicML Streaming's streams and sizes, which `compat.StreamingDataset` and ModernBERT's blocks both take.

The rules for weights and the window shape the order, and are frozen with it.
"""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from feedline._checks import check_int
from feedline.errors import ConfigError
from feedline.order.shares import as_fraction
from feedline.storage.cache import CacheOption

Path = str | os.PathLike[str]

_ROWS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}
_BYTES = {"": 1, "b": 1} | {f"{prefix}b": 1024**power for power, prefix in enumerate("kmgtpezy", start=1)}
_SIZE = re.compile(r"(\d{1,30}\.?\d{0,30}|\.\d{1,30}) *([a-z]*)")
_TAKE_A_TIMEOUT = ("s3://", "gs://", "az://", "http://", "https://")
_SHARDS_PER_NODE = {"py1s": 1, "py2s": 2}
_WINDOW_UNIT = 64


@dataclass(kw_only=True, eq=False)
class Stream:
    """One MDS dataset of a mixture, with at most one weight.

    Args:
        remote, local: Where the data is. With both, `local` is the folder of the node cache.
        split: The subfolder with the index. By default, the dataset's `split`.
        proportion: Its share of an epoch, in any scale. All streams have one, or none does.
        repeat: How many passes over it an epoch has. It may be fractional.
        choose: How many of its rows an epoch has.
        download_timeout: Seconds without a byte after which a request is made again. By default, the dataset's.
        download_retry, validate_hash, keep_zip: No longer needed.
    """

    remote: Path | None = None
    local: Path | None = None
    split: str | None = None
    proportion: float | None = None
    repeat: float | None = None
    choose: int | None = None
    download_retry: int | None = None
    download_timeout: float | None = None
    validate_hash: str | None = None
    keep_zip: bool | None = None

    def __post_init__(self) -> None:
        if not (self.remote or self.local):
            raise ConfigError("A stream needs remote, local or both.")
        weights = {name: getattr(self, name) for name in ("proportion", "repeat", "choose")}
        given = [name for name, weight in weights.items() if weight is not None]
        if len(given) > 1:
            raise ConfigError(f"A stream takes one of proportion, repeat and choose, not {' and '.join(given)}.")
        for name in given:
            (check_int if name == "choose" else as_fraction)(name, weights[name])
        if self.download_timeout is not None and not as_fraction("download_timeout", self.download_timeout):
            raise ConfigError("download_timeout must be above 0.")

    @property
    def is_fetched(self) -> bool:
        """Whether its shards are copied from `remote`, rather than read where they are."""
        if not (self.remote and self.local):
            return bool(self.remote)
        return os.path.abspath(self.remote) != os.path.abspath(self.local)


def open_arguments(
    streams: Sequence[Stream],
    cache: CacheOption,
    cache_limit: int | str | None,
    storage_options: Mapping[str, Any] | None,
    allow_pickle: bool,
) -> list[dict[str, Any]]:
    """Each stream's arguments for `fl.open`. Without `cache`, a stream that is fetched is cached in its `local`."""
    caches = [stream.local if cache is None and stream.is_fetched else cache for stream in streams]
    if cache_limit:  # it is for all the streams together, and a limit holds for one folder
        caches = [next((folder for folder in caches if folder is not None), None)] * len(streams)
    return [
        {
            "path": _path(stream),
            "split": stream.split or None,
            "format": "mds",
            "cache": folder,
            "cache_limit": cache_limit,
            "storage_options": {**_storage_options(stream), **(storage_options or {})} or None,
            "allow_pickle": allow_pickle,
            "fetch": "blocks" if stream.is_fetched else None,
        }
        for stream, folder in zip(streams, caches, strict=True)
    ]


def _path(stream: Stream) -> str:
    path = os.fspath(stream.remote or stream.local or "")
    if path.startswith(("azure://", "azure-dl://")):  # Streaming's begin with the account, feedline's do not
        raise ConfigError(
            f"Write {path} as az://container/path, and pass storage_options={{'account_name': ...}} for its account."
        )
    return path


def _storage_options(stream: Stream) -> dict[str, Any]:
    path = _path(stream)
    options: dict[str, Any] = {}
    if stream.download_timeout and path.startswith(_TAKE_A_TIMEOUT):
        options["timeout"] = stream.download_timeout
    if path.startswith("s3://") and (endpoint := os.environ.get("S3_ENDPOINT_URL")):  # Streaming's variable
        options["endpoint"] = endpoint
    return options


def check_weights(streams: Sequence[Stream], epoch_size: int) -> None:
    """It needs no data. An `epoch_size` of 0 is none."""
    if len({stream.proportion is None for stream in streams}) > 1:
        raise ConfigError("Give every stream a proportion, or none: it cannot be combined with repeat or choose.")
    if epoch_size and any(stream.repeat is not None or stream.choose is not None for stream in streams):
        raise ConfigError("repeat and choose decide the size of an epoch. Leave out epoch_size, or use proportion.")


def weigh(streams: Sequence[Stream], sizes: Sequence[int], epoch_size: int) -> tuple[list[float], int]:
    """Each stream's weight, and the rows in an epoch, for streams of these sizes that have passed `check_weights`."""
    if proportions := [stream.proportion for stream in streams if stream.proportion is not None]:
        return proportions, epoch_size or sum(sizes)
    counts = [_rows_per_epoch(stream, size) for stream, size in zip(streams, sizes, strict=True)]
    if not any(counts):
        raise ConfigError("With these values of repeat and choose, an epoch has no rows.")
    return list(counts), epoch_size or sum(counts)


def _rows_per_epoch(stream: Stream, size: int) -> int:
    if stream.repeat is not None:
        return int(as_fraction("repeat", stream.repeat) * size)
    return size if stream.choose is None else int(stream.choose)


def window_for(shuffle_algo: str, canonical_nodes: int, shards_per_shuffle_block: int = 1) -> int | None:
    """About as many shards as Streaming would have in play, rounded up to suit the usual batch sizes."""
    if shuffle_algo == "naive":
        return None
    in_play = canonical_nodes * _SHARDS_PER_NODE.get(shuffle_algo, shards_per_shuffle_block)
    return -(-in_play // _WINDOW_UNIT) * _WINDOW_UNIT


def rows_in(name: str, size: int | float | str) -> int:
    """Decimal: '1.5b' is 1,500,000,000."""
    return _in_units(name, size, _ROWS, "'10m'")


def bytes_in(name: str, size: int | float | str) -> int:
    """Binary: '1kb' is 1,024."""
    return min(_in_units(name, size, _BYTES, "'200gb'"), 2**62)


def _in_units(name: str, size: int | float | str, units: Mapping[str, int], example: str) -> int:
    if not isinstance(size, str):
        return check_int(name, size)
    parts = _SIZE.fullmatch(size.strip().lower())
    if not parts or parts[2] not in units or ("." in parts[1] and units[parts[2]] == 1):
        suffixes = ", ".join(filter(None, units))
        raise ConfigError(f"{name} must be a number, or a size such as {example} ({suffixes}), not {size!r}.")
    return int(Fraction(parts[1]) * units[parts[2]])
