"""The keys of a block, with ModernBERT's defaults, and the keywords beside it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from feedline._checks import check_int
from feedline.config.arguments import checked, parameters_of
from feedline.config.document import Place
from feedline.config.streaming import Stream
from feedline.storage.cache import CacheOption


@dataclass(frozen=True)
class Block:
    """A `train_loader` or an `eval_loader`."""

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
class Data:
    """A block's `dataset`."""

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
    """What `from_config` takes beside the block, other than the loader's own arguments."""

    tokenizer: Any = None
    device_batch_size: int | None = None
    global_batch_size: int | None = None
    device_microbatch_size: int | Literal["auto"] | None = None
    eval: bool | None = None
    allow_pickle: bool = False
    cache: CacheOption = None
    cache_limit: int | str | None = None
    storage_options: Mapping[str, Any] | None = None


def parse_block(document: dict[Any, Any], place: Place) -> tuple[Block, Data]:
    if "train_loader" in document or "eval_loader" in document:
        raise place.error(
            "this is a whole ModernBERT config. Load it with OmegaConf, and pass its train_loader or eval_loader."
        )
    block = Block(**_arguments_of(Block, document, place))
    place /= "dataset"
    data = Data(**_arguments_of(Data, block.dataset, place))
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


def parse_streams(data: Data, place: Place) -> dict[str, Stream]:
    """Sorted by name. A block without `streams` is one stream."""
    if not data.streams:
        return {"": _stream({}, data, place)}
    blocks = {str(name): block for name, block in data.streams.items()}
    return {name: _stream(blocks[name], data, place / "streams" / name) for name in sorted(blocks)}


def _stream(block: Any, data: Data, place: Place) -> Stream:
    """The dataset's own keys are the defaults of a stream's."""
    keys = _arguments_of(Stream, block, place)
    for key in ("local", "remote", "split", "download_timeout"):
        keys[key] = keys.get(key) or getattr(data, key) or None
    keys.update(local=place.path(keys["local"]), remote=place.path(keys["remote"]) if data.streaming else None)
    if not (keys["local"] or keys["remote"]):
        raise place.error("it needs 'local', or 'remote' with streaming: true.")
    with place.blamed():
        return Stream(**keys)


def _arguments_of(kind: type, block: Any, place: Place) -> dict[str, Any]:
    """A key that is left blank has its default."""
    parameters, given = parameters_of(kind), place.mapping(block)
    place.require_known(given, parameters)
    return checked(parameters, {key: value for key, value in given.items() if value is not None}, place)
