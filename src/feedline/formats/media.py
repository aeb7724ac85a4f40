"""Columns of images, audio and video, which hold each file as it is stored until someone asks for its value.

A decoded photo takes twenty times the memory of its file. So a `map` decodes one row at a time, `DecodeImages` goes
straight from the file to its crop, and `fl.write` and `decode=False` never decode at all.
"""

import io
import os
import re
import struct
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from operator import methodcaller
from typing import Any, BinaryIO

import numpy as np

from feedline._checks import require
from feedline.errors import DataError, FeedlineError, RowError, printable
from feedline.formats.columns import ABSENT, Column, RowProblem
from feedline.native import Ints
from feedline.storage.stores.base import media_kind

_ORIENTATION = 0x0112  # the EXIF tag
_DOWNLOAD = re.compile("[0-9a-f]{64}")  # the name of a file in the cache of `datasets`


class Encoded(ABC):
    """A value of a `Media` column that has not been decoded yet."""

    __slots__ = ()

    @abstractmethod
    def stored(self) -> bytes:
        """Returns the bytes that `decode=False` gives."""

    @abstractmethod
    def decoded(self) -> Any:
        """Returns the value that a row has."""

    @abstractmethod
    def lent(self) -> tuple[Any, Callable[[], bool]]:
        """Returns that value for users' code to use, and a test of whether the code has left it as it was."""


@dataclass(slots=True, eq=False)
class ImageFile(Encoded):
    """The bytes of an image file. A row has it as an upright Pillow image, converted to `mode` if there is one.

    Examples:
        ```python
        ImageFile(Path("cat.jpg").read_bytes(), mode="RGB")
        ```
    """

    data: bytes
    mode: str | None = None

    def stored(self) -> bytes:
        return self.data

    @property
    def is_jpeg(self) -> bool:
        return self.data.startswith(b"\xff\xd8\xff")

    def opened(self) -> Any:
        """Returns the image as its header describes it. Pillow decodes the pixels when they are first used."""
        return pillow().open(io.BytesIO(self.data))

    def decoded(self) -> Any:
        image = self.opened()
        image.load()  # now, while damage can still be traced to its row
        return converted(upright(image), self.mode)

    def lent(self) -> tuple[Any, Callable[[], bool]]:
        """An image that needs no change is only opened, since the code may never look at its pixels."""
        image = self.opened()
        # Pillow decodes a PNG to look for an orientation after its pixels.
        is_bare = image.format == "PNG" and not any(word in self.data for word in (b"eXIf", b"exif", b"adobe.xmp"))
        image = converted(image if is_bare else upright(image), self.mode)
        size, mode, info = image.size, image.mode, dict(image.info)

        def is_unchanged() -> bool:
            is_unread = bool(getattr(image, "tile", None))
            return (image.size, image.mode) == (size, mode) and (
                image.info == info if is_unread else image == self.decoded()
            )

        return image, is_unchanged


class RawImage(ImageFile):
    """An image in MDS's encoding "pil": its size and mode, and then its pixels."""

    __slots__ = ()
    is_jpeg = False

    @staticmethod
    def is_one(data: bytes) -> bool:
        """Tells whether the bytes that `decode=False` gave are in this encoding, by the name of their mode."""
        length = int.from_bytes(data[8:12], "little")
        return 0 < length <= 5 and data[12 : 12 + length].decode("latin-1") in pillow().MODES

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
        if data is not None:
            return bytes(data)
        if path is None:
            raise ValueError("it has neither bytes nor a path")
        try:
            with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
                if os.path.isfile(path) and (_is_named_like_media(path) or _holds_an_image(file)):
                    file.seek(0)
                    return file.read()
        except OSError as error:
            raise DataError(
                f"Cannot read {path}, which the dataset names but does not hold: {error.strerror}. "
                "Saving the dataset with save_to_disk where that file exists embeds it."
            ) from error
        # Whoever made the dataset chose the path, and fl.write would copy the file into data that may be published.
        raise DataError(
            f"The dataset names the local file {printable(str(path))}, which is not read, as it seems to be no image "
            "or clip. If it is one, give it the suffix of its format, or embed it with save_to_disk."
        )

    def decoded(self) -> Any:
        return self.fields

    def lent(self) -> tuple[Any, Callable[[], bool]]:
        fields = dict(self.fields)
        return (
            fields,
            lambda: fields.keys() == self.fields.keys() and all(fields[k] is v for k, v in self.fields.items()),
        )


def _is_named_like_media(path: str) -> bool:
    name = os.path.basename(path).lower()
    return bool(media_kind(name) or name.endswith(".pdf") or _DOWNLOAD.fullmatch(name))


def _holds_an_image(file: BinaryIO) -> bool:
    try:
        return bool(pillow().open(file))
    except (OSError, ValueError):
        return False


@dataclass(eq=False)
class Media(Column):
    """Images, audio or video. Each `Encoded` among the values, also within lists and dicts, is decoded on demand.

    Other values pass as they are, such as None, or the plain bytes of a clip.

    Examples:
        ```python
        def read(self, rows, columns):
            return {"image": Media([ImageFile(self.jpegs[row]) for row in rows])}
        ```
    """

    values: list[Any]
    is_lazy = True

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
        return [value if type(value) is bytes else self.row(row) for row, value in enumerate(self.values)]

    def undecoded(self) -> "Media":
        """Returns the column with the stored bytes of each file. Raises RowProblem."""
        stored, values = methodcaller("stored"), enumerate(self.values)
        return Media([value.data if type(value) is ImageFile else self.row(row, stored) for row, value in values])

    def batches(self, bounds: Sequence[int]) -> list[Any]:
        rows = [None if value is ABSENT else value for value in self.rows()]
        return [rows[start:stop] for start, stop in pairwise(bounds)]

    def picked(self, parts: Sequence[Column], which: Ints, rows: Ints) -> Column:
        values = [part.values if isinstance(part, Media) else part.rows() for part in parts]
        return Media([values[part][row] for part, row in zip(which.tolist(), rows.tolist(), strict=True)])


class Loans:
    """This lends the files of `Media` columns to users' code, and takes back those that it returns unchanged.

    A file that only passes through a `map` thus takes no memory for its pixels, and is written as it was stored.
    """

    def __init__(self) -> None:
        self._lent: dict[int, tuple[Any, Encoded, Callable[[], bool]]] = {}  # holding a value keeps its id its own

    def lend(self, file: Encoded) -> Any:
        value, is_unchanged = file.lent()
        self._lent[id(value)] = value, file, is_unchanged
        return value

    def taken_back(self, value: Any) -> Any:
        """Returns a value with the file in place of each unchanged loan in it, or else the value itself."""
        if loan := self._lent.get(id(value)):
            return loan[1] if loan[2]() else value
        if not self._lent or not may_hold_files(value):
            return value
        if type(value) is list:
            return list(map(self.taken_back, value))
        return {name: self.taken_back(item) for name, item in value.items()}


def may_hold_files(value: Any) -> bool:
    """Tells a dict or a list from all else, and without a look at each item from a list of tokens."""
    return type(value) is dict or (type(value) is list and bool(value) and not isinstance(value[0], int | float))


def has_files(value: Any) -> bool:
    if may_hold_files(value):
        return any(map(has_files, value.values() if type(value) is dict else value))
    return isinstance(value, Encoded)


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


def is_image(value: Any) -> bool:
    """Tells whether a value is a Pillow image, without importing Pillow."""
    module = sys.modules.get("PIL.Image")
    return module is not None and isinstance(value, module.Image)


def orientation_of(image: Any) -> int:
    """Returns the EXIF orientation, from 1 for an upright image to 8. Damaged metadata do not make an image bad."""
    try:
        found = image.getexif().get(_ORIENTATION)
    except (SyntaxError, ValueError, struct.error):
        return 1
    return int(found) if found in range(1, 9) else 1


def upright(image: Any) -> Any:
    """Returns an image turned as its EXIF data say, or the image itself if it need not be."""
    if (orientation := orientation_of(image)) == 1:
        return image
    from PIL import ImageOps

    try:
        return ImageOps.exif_transpose(image)
    except (TypeError, ValueError, AttributeError, struct.error):  # it cannot write the other tags back
        bare = image.copy()
        bare.info = {}
        bare.getexif()[_ORIENTATION] = orientation
        return ImageOps.exif_transpose(bare)


def converted(image: Any, mode: str | None) -> Any:
    """Returns an image in another mode. Where Pillow would clip deep pixels to 8 bits, they are scaled."""
    if mode in (None, image.mode):
        return image
    if image.mode[0] in "IF" and mode[0] not in "IF":
        pixels, white = np.asarray(image), 1 if image.mode == "F" else 65_535
        if not 0 <= pixels.min(initial=0) <= pixels.max(initial=0) <= white:
            raise ValueError(f"its pixels of mode {image.mode} go beyond 0 to {white:,}, so it has no known scale")
        image = pillow().fromarray((pixels * np.float32(255 / white) + np.float32(0.5)).astype(np.uint8))
    elif image.mode == "P" and "transparency" in image.info:  # Pillow warns of any other way
        image = image.convert("RGBA")
    return image.convert(mode)
