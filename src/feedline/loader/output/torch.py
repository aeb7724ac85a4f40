"""`output="torch"`. Imported only on use."""

import copy
import threading
from collections.abc import Callable, MutableMapping
from typing import Any

import numpy as np
import torch

from feedline.errors import ConfigError
from feedline.formats.columns import are_foreign_floats
from feedline.loader.output.base import Output, is_sequence, like
from feedline.loader.output.widening import TOKEN_COLUMNS, widen_columns, widened

_TAKEN_AS_THEY_ARE = frozenset(map(np.dtype, ("int64", "int32", "float32", "bool")))


class TorchOutput(Output):
    convert = staticmethod(widen_columns)
    widens = True

    def __init__(self, device: Any) -> None:
        try:
            # A bare number would make torch look for an accelerator, which is too early here.
            named = f"cuda:{device}" if isinstance(device, int) else device
            self._device = None if device is None else torch.device(named)
        except (RuntimeError, TypeError) as error:
            raise ConfigError(f"device={device!r} is not a torch device: {error}") from error
        self._pins = self._device is not None and self._device.type == "cuda"
        self._caller: int | None = None

    def start(self) -> None:
        self._caller = threading.get_ident()
        if not self._pins or self._device is None:
            return
        if not torch.cuda.is_available():
            raise ConfigError(f"device={str(self._device)!r} was asked for, but torch has no CUDA device.")
        if self._device.index is None:  # the current device belongs to a thread, so ask in the caller's
            self._device = torch.device("cuda", torch.cuda.current_device())

    def prepare(self, batch: Any) -> Any:
        batch = _as_tensors(batch, False)
        if not self._pins:
            return batch
        # Pinning makes a context on the thread's current device, which starts as device 0.
        if threading.get_ident() == self._caller:
            with torch.cuda.device(self._device):
                return _on_tensors(batch, torch.Tensor.pin_memory)
        torch.cuda.set_device(self._device)  # for good: our own thread has no device to go back to
        return _on_tensors(batch, torch.Tensor.pin_memory)

    def deliver(self, batch: Any) -> Any:
        """The copy goes on the caller's stream, so whatever uses the batch there waits for it."""
        if self._device is None:
            return batch
        return _on_tensors(batch, lambda tensor: tensor.to(self._device, non_blocking=self._pins))


def _as_tensors(value: Any, tokens: bool) -> Any:
    if isinstance(value, np.ndarray):
        if value.dtype in _TAKEN_AS_THEY_ARE and value.flags.carray:  # this runs for each column of each batch
            return torch.from_numpy(value)
        if are_foreign_floats([value]):  # torch has the same types, but cannot take them from NumPy
            return _tensor(value.view(f"i{value.itemsize}"), False).view(getattr(torch, value.dtype.name))
        return _tensor(value, tokens) if value.dtype.kind in "biufc" else value
    if isinstance(value, MutableMapping):
        for name in list(value):
            value[name] = _as_tensors(value[name], name in TOKEN_COLUMNS)
    elif is_sequence(value) and any(map(_holds_arrays, value)):
        return like(value, (_as_tensors(item, tokens) for item in value))
    return value


def _holds_arrays(item: Any) -> bool:
    """A pack has a list of its documents' arrays, so a batch of packs has lists of lists."""
    return isinstance(item, np.ndarray) or (type(item) is list and bool(item) and isinstance(item[0], np.ndarray))


def _tensor(array: np.ndarray, tokens: bool) -> torch.Tensor:
    array = widened(array, tokens)
    if tokens and array.dtype == np.uint64 and not (array >> np.uint64(63)).any():
        array = array.view(np.int64)
    dtype, flags = array.dtype, array.flags
    usable = flags.writeable and flags.c_contiguous and dtype.isnative
    return torch.from_numpy(array if usable else array.astype(dtype.newbyteorder("="), order="C"))


def _on_tensors(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, MutableMapping):
        changed = copy.copy(value)
        for name in value:
            changed[name] = _on_tensors(value[name], change)
        return changed
    if is_sequence(value):
        return like(value, (_on_tensors(item, change) for item in value))
    return value
