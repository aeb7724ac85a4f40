"""Columns of images, audio and video, which hold each file as it is stored until someone asks for its value.

A decoded photo takes twenty times the memory of its file. So a `map` decodes one row at a time, `DecodeImages` goes
straight from the file to its crop, and `fl.write` and `decode=False` never decode at all.
"""

import io
import struct
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from operator import methodcaller
from typing import Any, Self

from feedline._checks import require
from feedline.errors import DataError, FeedlineError, RowError
from feedline.formats.columns import ABSENT, Column, RowProblem
from feedline.native import Ints

ORIENTATION = 0x0112
"""This EXIF tag says how an image must be turned or mirrored to stand upright. 1 means not at all."""


class Encoded(ABC):
    """A value of a `Media` column that has not been decoded yet."""

    __slots__ = ()

    @abstractmethod
    def stored(self) -> bytes:
        """Returns the bytes that `decode=False` gives."""

    @abstractmethod
    def decoded(self) -> Any:
        """Returns the value that a row has."""


@dataclass(slots=True, eq=False)
class ImageFile(Encoded):
    """The bytes of an image file. A row has it as an upright Pillow image, converted to `mode` if there is one."""

    data: bytes
    mode: str | None = None

    def stored(self) -> bytes:
        return self.data

    def opened(self) -> Any:
        """Returns the image as its header describes it. Pillow decodes the pixels when they are first used."""
        return pillow().open(io.BytesIO(self.data))

    def decoded(self) -> Any:
        image = self.opened()
        image.load()  # now, while damage can still be traced to its row
        image = upright(image)
        return image.convert(self.mode) if self.mode and self.mode != image.mode else image


class RawImage(ImageFile):
    """An image in MDS's encoding "pil": its size and mode, and then its pixels."""

    __slots__ = ()

    def opened(self) -> Any:
        width, height, mode_length = struct.unpack_from("<III", self.data)
        mode, pixels = self.data[12 : 12 + mode_length].decode(), self.data[12 + mode_length :]
        line = -(-width // 8) if mode == "1" else width * len(pillow().new(mode, (1, 1)).tobytes())
        if line * height != len(pixels) or (not pixels and max(width, height) > len(self.data) << 10):
            raise ValueError(f"a {mode} image of {width} x {height} does not take {len(pixels):,} bytes")
        return pillow().frombytes(mode, (width, height), pixels)


@dataclass(slots=True, eq=False)
class NamedFile(Encoded):
    """A file as Hugging Face keeps it. A row has it as that dict, whose "bytes" are None if "path" says where it is."""

    fields: dict[str, Any]

    def stored(self) -> bytes:
        data, path = self.fields["bytes"], self.fields.get("path")
        if data is None and path is None:
            raise ValueError("it has neither bytes nor a path")
        try:
            if data is None:
                with open(path, "rb") as file:
                    return file.read()
        except OSError as error:
            raise DataError(
                f"Cannot read {path}, which the dataset names but does not hold: {error.strerror}. "
                "Saving the dataset with save_to_disk where that file exists embeds it."
            ) from error
        return bytes(data)

    def decoded(self) -> Any:
        return self.fields


@dataclass(eq=False)
class Media(Column):
    """Images, audio or video. Each `Encoded` among the values, also within lists and dicts, is decoded on demand.

    Other values pass as they are, such as None, or the plain bytes of a clip.

    Example:
        Media([ImageFile(data) for data in files])
    """

    values: list[Any]

    @property
    def kind(self) -> Hashable:
        return Media

    def row(self, row: int, convert: Callable[[Encoded], Any] = methodcaller("decoded")) -> Any:
        """Returns one row's value, with each of its files decoded or else converted. Raises RowProblem."""
        try:
            return each_file(convert, self.values[row])
        except (FeedlineError, MemoryError):  # no fault of the row
            raise
        except Exception as error:
            raise undecodable(row, "it", error) from error

    def rows(self) -> list[Any]:
        return list(map(self.row, range(len(self.values))))

    def undecoded(self) -> "Media":
        """Returns the column with the stored bytes of each file. Raises RowProblem."""
        stored = methodcaller("stored")
        return Media([self.row(row, stored) for row in range(len(self.values))])

    def batches(self, bounds: Sequence[int]) -> list[Any]:
        rows = [None if value is ABSENT else value for value in self.rows()]
        return [rows[start:stop] for start, stop in pairwise(bounds)]

    def picked(self, parts: Sequence[Self], which: Ints, rows: Ints) -> Column:
        return Media([parts[part].values[row] for part, row in zip(which.tolist(), rows.tolist(), strict=True)])


def each_file(convert: Callable[[Any], Any], value: Any) -> Any:
    """Returns a value with each `Encoded` in it converted."""
    if type(value) is bytes:
        return value
    if type(value) is list:
        return [each_file(convert, item) for item in value]
    if type(value) is dict:
        return {name: each_file(convert, item) for name, item in value.items()}
    return convert(value) if isinstance(value, Encoded) else value


def undecodable(row: int, subject: str, error: Exception) -> RowProblem:
    """Returns the problem to raise for what a decoder raised, which may be of any kind."""
    is_unknown = type(error).__name__ == "UnidentifiedImageError"  # its text is an address in memory
    reason = "it is in no known format" if is_unknown else f"{type(error).__name__}: {error}"
    return RowProblem(row, f"{subject} does not decode ({reason})", RowError)


def pillow() -> Any:
    """Returns the module `PIL.Image`."""
    require("PIL.Image", "images", "Decoding images")
    return sys.modules["PIL.Image"]


def upright(image: Any) -> Any:
    """Returns an image turned as its EXIF data say, or the image itself if it need not be."""
    from PIL import ImageOps

    return ImageOps.exif_transpose(image) if image.getexif().get(ORIENTATION, 1) != 1 else image
