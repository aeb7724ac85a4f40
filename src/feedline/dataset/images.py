"""`fl.transforms.DecodeImages`."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from feedline._checks import check_int, columns_among, one_of, require
from feedline.dataset.map import ReadyMade
from feedline.dataset.stage import Batch
from feedline.errors import ConfigError, RowError
from feedline.formats.columns import RowProblem
from feedline.native import Words

_LARGEST_SIDE = 1 << 16


class DecodeImages(ReadyMade):
    """Turns a column of image files, held as bytes, into upright Pillow images in one `mode`.

    With `size=(width, height)` each is scaled and cropped about its centre, and the batch is one uint8 array.
    """

    def __init__(self, column: str = "image", mode: str | None = "RGB", size: Sequence[int] | None = None) -> None:
        require("PIL.Image", "images", "Decoding images")
        self._column, self._mode = column, one_of("mode", mode, ("RGB", "RGBA", "L", None))
        if size is not None and (not isinstance(size, list | tuple) or len(size) != 2 or mode is None):
            raise ConfigError(f"size must be (width, height), and needs a mode; it is {size!r}.")
        self._size = size and (
            check_int("width", size[0], 1, _LARGEST_SIDE),
            check_int("height", size[1], 1, _LARGEST_SIDE),
        )

    def __call__(self, batch: Batch, keys: Words | None = None) -> Batch:
        columns_among(self._column, list(batch))
        images = [self._decoded(row, value) for row, value in enumerate(batch[self._column])]
        return {**batch, self._column: np.stack(images) if self._size else images}

    def _decoded(self, row: int, value: Any) -> Any:
        from PIL import Image, ImageOps, UnidentifiedImageError

        value = value.get("bytes") if isinstance(value, Mapping) else value  # Hugging Face's undecoded images
        if value is None:
            raise RowProblem(row, "its image does not decode (it is null)", RowError)
        if not isinstance(value, bytes | bytearray | np.ndarray | Image.Image):
            raise RowProblem(row, f"column {self._column!r} holds a {type(value).__name__}, not an image file's bytes")
        try:
            image: Any = value if isinstance(value, Image.Image) else Image.open(io.BytesIO(bytes(value)))
            if self._size:
                image.draft(self._mode, (max(self._size),) * 2)  # a JPEG can skip detail that scaling would lose
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
            if self._mode and image.mode != self._mode:
                image = image.convert(self._mode)
            return ImageOps.fit(image, self._size, Image.Resampling.BILINEAR) if self._size else image
        except MemoryError:
            raise
        except Exception as error:  # Pillow's decoders raise many kinds
            is_unknown = isinstance(error, UnidentifiedImageError)  # whose text is an address in memory
            reason = "it is in no known format" if is_unknown else f"{type(error).__name__}: {error}"
            raise RowProblem(row, f"its image does not decode ({reason})", RowError) from error
