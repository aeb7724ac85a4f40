"""The keys of ModernBERT's loader blocks, with its defaults, and the batch sizes that they give.

docs/from-modernbert.md says what becomes of each key.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from itertools import accumulate
from typing import Any, Literal, NamedTuple

from feedline._checks import check_int
from feedline.compat.streams import Stream, inherited
from feedline.config.arguments import checked, parameters_of
from feedline.config.document import Place
from feedline.errors import ConfigError
from feedline.loader.schedule import step_sizes
from feedline.storage.cache import CacheOption

_TOKENS = re.compile(r"(\d{1,30}(?:\.\d{0,30})?(?:e\+?\d{1,2})?)(?:tok)?")
_MOST_PHASES = 1 << 16


@dataclass(frozen=True)
class LoaderBlock:
    """These are the keys of a `train_loader` or an `eval_loader`."""

    dataset: dict[str, Any]
    name: Literal["text"] = "text"
    drop_last: bool = False
    sequence_packing: bool = False
    batch_size_warmup_min_size: int | None = None
    batch_size_warmup_tokens: int | str | None = None
    # No longer needed.
    num_workers: int = 0
    pin_memory: bool = True
    prefetch_factor: int = 2
    persistent_workers: bool = True
    timeout: float = 0
    packing_buffer_size: int | None = None
    packing_prefetch_factor: int = 5


@dataclass(frozen=True)
class DatasetBlock:
    """These are the keys of a loader block's `dataset`."""

    max_seq_len: int
    streaming: bool = True
    local: str | None = None
    remote: str | None = None
    split: str | None = None
    streams: dict[str, Any] | None = None
    epoch_size: int | str | None = None
    shuffle: bool = False
    shuffle_seed: int = 9176
    shuffle_algo: Literal["py1s", "py2s", "py1e", "py1br", "naive"] = "py1s"
    num_canonical_nodes: int = 128
    tokenizer_name: str | None = None
    mlm_probability: float | None = None
    eos_token_id: int | None = None
    bos_token_id: int | None = None
    cache_limit: int | str | None = None
    download_timeout: float = 60
    # No longer needed.
    download_retry: int = 2
    validate_hash: str | None = None
    keep_zip: bool = False
    predownload: int = 100_000
    partition_algo: Literal["orig", "relaxed"] = "orig"
    # Refused.
    group_method: Any = None


@dataclass(frozen=True)
class Keywords:
    """`from_config` takes these keywords beside a block, as well as the loader's own arguments."""

    tokenizer: Any = None
    device_batch_size: int | None = None
    global_batch_size: int | None = None
    device_microbatch_size: int | Literal["auto"] | None = None
    eval: bool | None = None
    allow_pickle: bool = False
    cache: CacheOption = None
    cache_limit: int | str | None = None
    offline: bool | None = None
    storage_options: Mapping[str, Any] | None = None


class BatchSizes(NamedTuple):
    final: int
    microbatch: int | None  # of one rank
    warm_up: range = range(0)  # the sizes before the final one
    warm_up_tokens: int = 0

    def schedule(self, tokens_per_row: Fraction) -> int | list[tuple[int, int]]:
        """Returns the loader's `global_batch_size`.

        Each size of the warm-up lasts equally many steps, so its share of the tokens grows with it.
        """
        if not self.warm_up:
            return self.final
        steps_per_size = self.warm_up_tokens / tokens_per_row / sum(self.warm_up)
        first_rows = (math.ceil(steps_per_size * before) for before in accumulate(self.warm_up, initial=0))
        return list(dict(zip(first_rows, [*self.warm_up, self.final], strict=True)).items())


def parse_block(document: dict[Any, Any], place: Place) -> tuple[LoaderBlock, DatasetBlock]:
    if "train_loader" in document or "eval_loader" in document:
        raise place.error(
            "this is a whole ModernBERT config. Load it with OmegaConf, and pass its train_loader or eval_loader."
        )
    block = LoaderBlock(**_arguments_of(LoaderBlock, document, place))
    place /= "dataset"
    data = DatasetBlock(**_arguments_of(DatasetBlock, block.dataset, place))
    if data.group_method is not None:
        raise (place / "group_method").error("ModernBERT has removed this key. Use sequence_packing: true.")
    if data.eos_token_id is not None and data.bos_token_id is not None:
        raise place.error("give eos_token_id or bos_token_id, not both.")
    if not 0 <= (data.mlm_probability or 0) <= 1:
        raise (place / "mlm_probability").error(f"this must be from 0 to 1, not {data.mlm_probability}.")
    with place.blamed():
        check_int("max_seq_len", data.max_seq_len, 1)
        check_int("shuffle_seed", data.shuffle_seed)
        check_int("num_canonical_nodes", data.num_canonical_nodes, 1)
    return block, data


def parse_streams(data: DatasetBlock, place: Place) -> dict[str, Stream]:
    """Returns a block's streams, sorted by name. A block without `streams` is one stream."""
    if not data.streams:
        return {"": _stream({}, data, place)}
    blocks = {str(name): block for name, block in data.streams.items()}
    return {name: _stream(blocks[name], data, place / "streams" / name) for name in sorted(blocks)}


def batch_sizes(block: LoaderBlock, keywords: Keywords, world_size: int) -> BatchSizes | None:
    """Checks and returns the batch sizes, or None if none was passed, as by commands that only look at data."""
    per_device, per_step = keywords.device_batch_size, keywords.global_batch_size
    if per_device is None and per_step is None:
        return None
    if per_device is not None and per_step is not None:
        raise ConfigError("Pass device_batch_size or global_batch_size, not both.")
    per_device = None if per_device is None else check_int("device_batch_size", per_device, 1)
    ((_, final),) = step_sizes(per_device, per_step, world_size)
    least, tokens = block.batch_size_warmup_min_size, block.batch_size_warmup_tokens
    if (least is None) != (tokens is None):
        raise ConfigError("A warm-up needs both batch_size_warmup_min_size and batch_size_warmup_tokens.")
    if least is None and not block.sequence_packing:
        return BatchSizes(final, None)
    micro = _microbatch(keywords.device_microbatch_size, final // world_size)
    if least is None or tokens is None:
        return BatchSizes(final, micro)
    if least % micro or not 0 < least <= final // world_size:
        raise ConfigError(
            f"batch_size_warmup_min_size={least} must be a multiple of device_microbatch_size={micro}, "
            f"and at most the device's batch size, {final // world_size}."
        )
    warm_up = range(least * world_size, final, micro * world_size)
    check_int("The number of batch sizes in a warm-up", len(warm_up), 0, _MOST_PHASES)
    count = _tokens(tokens)
    return BatchSizes(final, micro, warm_up, count) if count else BatchSizes(final, micro)


def _stream(block: Any, data: DatasetBlock, place: Place) -> Stream:
    """Makes one stream from its block. The dataset's own keys are the defaults of the stream's."""
    defaults = {key: getattr(data, key) or None for key in ("local", "remote", "split", "download_timeout")}
    keys = _arguments_of(Stream, block, place)
    keys |= inherited(keys, **defaults)
    keys.update(local=place.path(keys["local"]), remote=place.path(keys["remote"]) if data.streaming else None)
    if not (keys["local"] or keys["remote"]):
        raise place.error("it needs 'local', or 'remote' with streaming: true.")
    with place.blamed():
        return Stream(**keys)


def _arguments_of(kind: type, block: Any, place: Place) -> dict[str, Any]:
    """Checks a block's keys against a class's fields, and returns them. A key that is left blank has its default."""
    parameters, given = parameters_of(kind), place.mapping(block)
    place.require_known(given, parameters)
    return checked(parameters, {key: value for key, value in given.items() if value is not None}, place)


def _microbatch(given: int | str | None, device_batch_size: int) -> int:
    if given is None or given == "auto":
        raise ConfigError(f"Packing and warm-up need a number as device_microbatch_size, not {given!r}.")
    if device_batch_size % (micro := check_int("device_microbatch_size", given, 1)):
        raise ConfigError(f"device_microbatch_size={micro} must divide the device's batch size, {device_batch_size}.")
    return micro


def _tokens(given: int | str) -> int:
    if not (parts := _TOKENS.fullmatch(str(given).replace("_", "").strip().lower())):
        raise ConfigError(f"batch_size_warmup_tokens must be a number of tokens, such as '5e9tok', not {given!r}.")
    return int(Fraction(parts[1]))
