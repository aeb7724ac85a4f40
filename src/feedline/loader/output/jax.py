"""`output="jax"`. Imported only on use."""

import math
from collections.abc import Callable, MutableMapping
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from feedline.dataset.stage import Stage
from feedline.errors import ConfigError
from feedline.formats.columns import are_foreign_floats, is_tensor
from feedline.loader.output.base import Output, is_sequence, like
from feedline.loader.ranks import Coordinates


class JaxOutput(Output):
    """This output gives arrays that belong to this process alone."""

    def __init__(self, device: Any) -> None:
        self._target = device
        self._narrows = True

    def start(self) -> None:
        self._narrows = not jax.config.jax_enable_x64  # a thread may have a setting of its own

    def prepare(self, batch: Any) -> Any:
        return _on_arrays(batch, _narrowed) if self._narrows else batch

    def deliver(self, batch: Any) -> Any:
        return _on_arrays(batch, lambda array, _: jax.device_put(array, self._target))


class ShardedOutput(JaxOutput):
    """This output gives global arrays. Processes whose devices hold the same pieces of the first axis are one rank."""

    def __init__(self, sharding: Any) -> None:
        super().__init__(sharding)
        self.pieces = _pieces_along(sharding, 0)
        self._by_ndim: dict[int, Any] = {}
        shares = _pieces_by_process(sharding, self.pieces)
        if jax.process_index() not in shares:
            raise ConfigError("This process has no device in the sharding, so it has no share of the data.")
        distinct, own = sorted(set(shares.values())), shares[jax.process_index()]
        if any(len(share) * len(distinct) != self.pieces for share in distinct) or _overlap(distinct):
            own = tuple(range(self.pieces))  # no even split exists, so every process reads all the rows
            distinct = [own]
        self._slots = {piece: slot for slot, piece in enumerate(own)}
        self.coordinates = Coordinates(distinct.index(own), len(distinct))

    def check(self, stage: Stage) -> None:
        if any(packs.has_bounds for packs in stage.traits.packs):
            raise ConfigError("cu_seqlens has no entry for each row, so it cannot be sharded. Pack without it.")
        if stage.traits.is_bucketed and self.pieces > 1:
            raise ConfigError(
                "Bucketed batches differ in their number of rows, so a sharding cannot cut them into equal pieces. "
                "Use pack, or pad to a fixed length."
            )
        if None in stage.traits.pad_lengths and len(self._slots) < self.pieces:
            raise ConfigError(
                "pad() makes a batch as wide as its longest row, which differs between processes, but a global "
                "array has one shape. Give a length, as in pad(512)."
            )

    def deliver(self, batch: Any) -> Any:
        lengths: dict[int, str] = {}
        return _on_arrays(batch, lambda array, name: self._spread(array, name, lengths))

    def _spread(self, array: np.ndarray, name: str, lengths: dict[int, str]) -> Any:
        lengths.setdefault(len(array), name)
        rows, rest = divmod(len(array), len(self._slots))
        if rest or not rows or len(lengths) > 1:
            found = " and ".join(f"{column!r} has {length}" for length, column in lengths.items())
            raise ConfigError(
                f"To be sharded, every array of a batch needs one entry for each row, but {found}. "
                "Leave such a column out, or use output='numpy' and place the arrays yourself."
            )

        def part(index: tuple[slice, ...]) -> np.ndarray:
            start = self._slots[(index[0].start or 0) // rows] * rows
            return array[(slice(start, start + rows), *index[1:])]

        for axis, size in enumerate(array.shape[1 : len(self._target.spec)], 1):
            if size % (pieces := _pieces_along(self._target, axis)):
                raise ConfigError(
                    f"The sharding cuts axis {axis} of {name!r} into {pieces} pieces, but its length is {size}. "
                    f"Pad it to a multiple of {pieces}."
                )
        return jax.make_array_from_callback((rows * self.pieces, *array.shape[1:]), self._sharding(array.ndim), part)

    def _sharding(self, ndim: int) -> Any:
        """Returns the sharding for a column. One with fewer axes than are named, such as `_valid`, takes the first."""
        if ndim not in self._by_ndim:
            spec = PartitionSpec(*tuple(self._target.spec)[:ndim])
            self._by_ndim[ndim] = NamedSharding(self._target.mesh, spec, memory_kind=self._target.memory_kind)
        return self._by_ndim[ndim]


def jax_output(device: Any) -> JaxOutput:
    if isinstance(device, NamedSharding):
        return ShardedOutput(device)
    if device is None or isinstance(device, jax.Device | jax.sharding.SingleDeviceSharding):
        return JaxOutput(device)
    raise ConfigError(f"With output='jax', device must be a jax.Device or a NamedSharding, not {device!r}.")


def _pieces_along(sharding: Any, axis: int) -> int:
    names = (sharding.spec[axis] if axis < len(sharding.spec) else None) or ()
    return math.prod(sharding.mesh.shape[name] for name in (names if isinstance(names, tuple) else [names]))


def _pieces_by_process(sharding: Any, pieces: int) -> dict[int, tuple[int, ...]]:
    rows_only = NamedSharding(sharding.mesh, PartitionSpec(*tuple(sharding.spec)[:1]))
    held: dict[int, set[int]] = {}
    for device, (rows,) in rows_only.devices_indices_map((pieces,)).items():
        held.setdefault(device.process_index, set()).add(rows.start or 0)
    return {process: tuple(sorted(share)) for process, share in held.items()}


def _overlap(shares: list[tuple[int, ...]]) -> bool:
    return len(set().union(*shares)) < sum(map(len, shares))


def _narrowed(array: np.ndarray, name: str) -> np.ndarray:
    """Narrows 64-bit integers to 32 bits. JAX would do the same, but wrap a large value round in silence."""
    if array.dtype.kind not in "iu" or array.dtype.itemsize < 8:
        return array
    narrow = array.astype(f"{array.dtype.kind}4")
    if (lost := narrow != array).any():
        raise ConfigError(
            f"Column {name!r} holds {array[lost][0]}, which does not fit JAX's 32-bit integers. "
            'Call jax.config.update("jax_enable_x64", True), or leave the column out.'
        )
    return narrow


def _on_arrays(value: Any, change: Callable[[np.ndarray, str], Any], name: str = "batch") -> Any:
    """Applies a change to every array of a batch. Lists are left alone: they hold strings, objects or ragged rows."""
    if isinstance(value, MutableMapping):
        return {key: _on_arrays(item, change, key) for key, item in value.items()}
    if isinstance(value, tuple) and is_sequence(value):
        return like(value, (_on_arrays(item, change, name) for item in value))
    if is_tensor(value) and are_foreign_floats([value]):
        value = value.float().numpy().astype(str(value.dtype).removeprefix("torch."))
    if isinstance(value, np.ndarray) and value.ndim and value.dtype.kind not in "OSUMm" and not value.dtype.names:
        return change(value if value.dtype.isnative else value.astype(value.dtype.newbyteorder("=")), name)
    return value
