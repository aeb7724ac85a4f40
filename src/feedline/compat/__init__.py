"""Other loaders' interfaces, over feedline's order and readers.

The names here are public, and the modules are not. Each name imports only its own peer's library, on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

from feedline._checks import require

if TYPE_CHECKING:
    from feedline.compat.composer import ComposerDataLoader as ComposerDataLoader
    from feedline.compat.grain import DataSource as DataSource
    from feedline.compat.grain import IndexSampler as IndexSampler
    from feedline.compat.lance import FullScanSampler as FullScanSampler
    from feedline.compat.lance import ShardedBatchSampler as ShardedBatchSampler
    from feedline.compat.lance import ShardedFragmentSampler as ShardedFragmentSampler
    from feedline.compat.modernbert import NoStreamingDataset as NoStreamingDataset
    from feedline.compat.modernbert import build_text_dataloader as build_text_dataloader
    from feedline.compat.streaming.dataloader import StreamingDataLoader as StreamingDataLoader
    from feedline.compat.streaming.dataset import StreamingDataset as StreamingDataset
    from feedline.config.streaming import Stream as Stream

# Each name's module, and the library that it needs, which is also the name of its extra.
_NAMES = {
    "ComposerDataLoader": ("compat.composer", "torch"),
    "DataSource": ("compat.grain", "grain"),
    "FullScanSampler": ("compat.lance", "lance"),
    "IndexSampler": ("compat.grain", "grain"),
    "NoStreamingDataset": ("compat.modernbert", "torch"),
    "ShardedBatchSampler": ("compat.lance", "lance"),
    "ShardedFragmentSampler": ("compat.lance", "lance"),
    "Stream": ("config.streaming", None),
    "StreamingDataLoader": ("compat.streaming.dataloader", "torch"),
    "StreamingDataset": ("compat.streaming.dataset", "torch"),
    "build_text_dataloader": ("compat.modernbert", "torch"),
}


def __getattr__(name: str) -> Any:
    if name not in _NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, library = _NAMES[name]
    if library:
        require(library, library, f"{__name__}.{name}")
    return getattr(importlib.import_module(f"feedline.{module}"), name)


def __dir__() -> list[str]:
    return sorted(_NAMES)
