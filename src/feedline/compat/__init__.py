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
    from feedline.compat.modernbert.text_data import NoStreamingDataset as NoStreamingDataset
    from feedline.compat.modernbert.text_data import build_text_dataloader as build_text_dataloader
    from feedline.compat.streaming import StreamingDataLoader as StreamingDataLoader
    from feedline.compat.streaming import StreamingDataset as StreamingDataset
    from feedline.compat.streams import Stream as Stream

# Each name's module, and the library that it needs, which is also the name of its extra.
_NAMES = {
    "ComposerDataLoader": ("composer", "torch"),
    "DataSource": ("grain", "grain"),
    "FullScanSampler": ("lance", "lance"),
    "IndexSampler": ("grain", "grain"),
    "NoStreamingDataset": ("modernbert.text_data", "torch"),
    "ShardedBatchSampler": ("lance", "lance"),
    "ShardedFragmentSampler": ("lance", "lance"),
    "Stream": ("streams", None),
    "StreamingDataLoader": ("streaming", "torch"),
    "StreamingDataset": ("streaming", "torch"),
    "build_text_dataloader": ("modernbert.text_data", "torch"),
}


def __getattr__(name: str) -> Any:
    if name not in _NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, library = _NAMES[name]
    if library:
        require(library, library, f"{__name__}.{name}")
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)


def __dir__() -> list[str]:
    return sorted(_NAMES)
