"""`fl.samplers.Ids`."""

import math
import os
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from feedline._checks import array_of
from feedline.errors import ConfigError
from feedline.native import Ints
from feedline.order.keys import digest
from feedline.order.layout import Layout
from feedline.order.sampler import Sampler
from feedline.storage.npy import ArrayFile

_READ_WHOLE = 2**22  # beyond this many ids, start-up looks at samples only
_STRETCHES, _STRETCH = 64, 512


class Ids(Sampler):
    """Replays an order, such as one exported from another loader: an array, or the path of a .npy file.

    A flat list is used in every epoch. With two dimensions, each row is an epoch, and there are no more.

    Examples:
        >>> fl.range(10).sample(fl.samplers.Ids([[9, 4], [0, 7]])).take([0, 1], epoch=1)
        {'id': array([0, 7])}
    """

    layout_needed = "rows"

    def __init__(self, ids: ArrayLike | str | os.PathLike[str]) -> None:
        is_path = isinstance(ids, str | os.PathLike)
        self._ids = ArrayFile(os.path.abspath(ids)) if is_path else np.ascontiguousarray(array_of("ids", ids))  # type: ignore[arg-type]
        shape, dtype = self._ids.shape, self._ids.dtype
        if len(shape) not in (1, 2) or 0 in shape or dtype.kind not in "iu":
            raise ConfigError(f"Ids takes integers in one or two dimensions, not {dtype} values of shape {shape}.")
        self.varies_by_epoch = len(shape) == 2

    def length(self, layout: Layout) -> int:
        sample = self._sample()
        for extreme in (int(sample.min()), int(sample.max())):
            if not 0 <= extreme < layout.rows:
                raise ConfigError(f"The ids include {extreme:,}, outside a dataset of {layout.rows:,} rows.")
        return int(self._ids.shape[-1])

    def rows(self, layout: Layout, epoch: int, positions: Ints) -> Ints:
        if not self.varies_by_epoch:
            return self._ids.take(positions)
        epochs, length = self._ids.shape
        if epoch >= epochs:
            raise ConfigError(f"The ids cover {epochs} epochs, so there is no epoch {epoch}. Stop the run there.")
        return self._ids.take(epoch * length + positions)

    def settings(self) -> dict[str, Any]:
        return {"shape": "x".join(map(str, self._ids.shape)), "digest": digest(self._sample().astype("<i8"))}

    def _sample(self) -> np.ndarray:
        count = math.prod(self._ids.shape)
        if count <= _READ_WHOLE:
            return self._ids.take(np.arange(count))
        firsts = np.array([(count - _STRETCH) * i // (_STRETCHES - 1) for i in range(_STRETCHES)])
        return self._ids.take((firsts[:, None] + np.arange(_STRETCH)).reshape(-1))
