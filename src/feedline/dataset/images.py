"""`fl.transforms.DecodeImages`: choosing a crop, and getting from an image's file to that crop with the least work.

The crop is chosen from the file's header. A JPEG is then decoded only down to the crop's last line, and at a half, a
quarter or an eighth of its size where that leaves enough pixels. simplejpeg does that for ordinary JPEGs, and Pillow
decodes all else. cykooz.resizer has Pillow's bilinear filter in SIMD. Pillow stands in for either where it is missing.
"""

import functools
import importlib.util
import math
import numbers
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from feedline._checks import check_flag, check_int, one_of, require
from feedline._locks import ProcessLock
from feedline.dataset.decoding import FileDecoder, Files, NoFileError
from feedline.dataset.stage import Batch
from feedline.errors import ConfigError
from feedline.formats.media import ImageFile, RawImage, converted, is_image, orientation_of, pillow, upright
from feedline.native import mix
from feedline.order.keys import subkeys
from feedline.storage.recycling import new_array

Size = tuple[int, int]
"""A width and a height."""

Box = tuple[float, float, float, float]
"""The left, top, right and bottom edges of a crop, in pixels."""

_LARGEST_SIDE = 1 << 16
_CHANNELS = {"RGB": (3,), "RGBA": (4,), "L": ()}
_STEPS = 1 << 24  # of a pixel; a crop's edges are rounded to these, so that sums of them stay within the image
_TRIES = 10  # for a random crop that fits, as in torchvision
_DRAWS = 3 + 2 * _TRIES  # the flip, the crop's left and top, and the area and shape of each try

_loading = ProcessLock()  # several rows may hold one Pillow image that has yet to read its file


class DecodeImages(FileDecoder):
    """Turns a column of images into upright Pillow images in one `mode`, or with a `size` into one uint8 array.

    Resizing is antialiased. Each pixel is within 2 levels in 255 of Pillow's `resize(size, BILINEAR, box)`,
    unless a JPEG's crop is at least twice as large as `size`. That is decoded at a smaller scale, as by Pillow's
    `draft`, and the mean difference is under 2 levels for most photos and up to 6 for those that are all fine detail.

    A file's bytes tell its format, whatever its name. CMYK, grey and palette images are converted. 16-bit pixels, and
    floats from 0 to 1, are scaled to 8 bits. The speed comes from simplejpeg and cykooz.resizer, which the `images`
    extra installs. Pillow does the work of either if it is missing, as the second is on Linux for ARM.

    Args:
        column: The column to replace. It holds images, files' bytes or arrays of pixels. A row with a list of them
            gives an array of them.
        mode: "RGB", which drops alpha, "RGBA", or "L" for grey. None keeps each image's own, and takes no size.
        size: (width, height), or a function of the batch that returns it. The images then have the shape
            (rows, height, width, channels), with no channels for "L".
        crop: "random" is torchvision's `RandomResizedCrop`, and "center" its `Resize(256)` and `CenterCrop(224)` in
            proportion. None keeps as much about the centre as fits.
        flip: Whether to mirror half of the images, at random.
        scale, ratio: The bounds of a random crop's share of the area, and of its width over its height.
        crop_pct: The share of the shorter side that "center" keeps.
        threads: How many images to decode at once. By default one for each core, up to 8, or one in a worker process.

    Examples:
        >>> from PIL import Image
        >>> photos = fl.from_arrays({"image": [Image.new("RGB", (640, 480))]})
        >>> decode = fl.transforms.DecodeImages(size=(224, 224), crop="random", flip=True)
        >>> photos.map_batches(decode, seed=0).take([0])["image"].shape
        (1, 224, 224, 3)
    """

    noun = "image"

    def __init__(
        self,
        column: str = "image",
        mode: str | None = "RGB",
        size: Sequence[int] | Callable[[Batch], Sequence[int]] | None = None,
        *,
        crop: str | None = None,
        flip: bool = False,
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        crop_pct: float = 0.875,
        threads: int | None = None,
    ) -> None:
        super().__init__(column, threads)
        pillow()
        self._mode = one_of("mode", mode, (*_CHANNELS, None))
        self._crop, self._flip = one_of("crop", crop, ("random", "center", None)), check_flag("flip", flip)
        if size is None and (crop or flip):
            raise ConfigError("crop and flip need a size, such as size=(224, 224).")
        if size is not None and mode is None:
            raise ConfigError("A size needs a mode, since the images of one array must all have the same channels.")
        self._size = size if size is None or callable(size) else _checked_size(size)
        self.is_row_wise = not callable(size)
        self._scale, self._ratio = _bounds("scale", scale, 1), _bounds("ratio", ratio, _LARGEST_SIDE)
        if not _is_within(crop_pct, 1) or crop_pct < 0.01:
            raise ConfigError(f"crop_pct must be a share from 0.01 to 1, such as 0.875, not {crop_pct!r}.")
        self._crop_pct = crop_pct

    def _columns_from(self, files: Files, batch: Batch) -> Batch:
        if not self._size or not self._mode:
            return {self._column: self._each(files, lambda _, value: _whole(_source(value), self._mode))}
        size = _checked_size(self._size(batch)) if callable(self._size) else self._size
        mode, count = self._mode, len(files.values)
        if files.keys is None and (self._flip or self._crop == "random"):
            raise ConfigError("Random crops and flips need a key for each row, which ds.map_batches gives.")
        keys = np.zeros(count, np.uint64) if files.keys is None else files.keys
        all_draws = (mix(subkeys(keys[:, None], np.arange(_DRAWS))) >> np.uint64(11)) / 2**53
        images = new_array((count, size[1], size[0], *_CHANNELS[mode]), np.uint8)

        def fill(number: int, value: Any) -> np.ndarray:
            picture, (flip, *draws) = _picture(_source(value), mode), all_draws[number].tolist()
            box = self._box(picture.upright_size, size, draws)
            picture.crop_into(images[number], box, mirrored=self._flip and flip < 0.5)
            return np.asarray(images[number])

        for number, image in enumerate(self._each(files, fill)):
            if image.flags.owndata:  # it was remembered, and not decoded in place
                images[number] = image
        return {self._column: images}

    def _box(self, image: Size, size: Size, draws: list[float]) -> Box:
        if self._crop == "random":
            return _random_box(image, self._scale, self._ratio, draws)
        if self._crop == "center":
            return _center_box(image, size, self._crop_pct)
        zoom = min(image[0] / size[0], image[1] / size[1])
        left, top = (max(side - zoom * wanted, 0) / 2 for side, wanted in zip(image, size, strict=True))
        return left, top, image[0] - left, image[1] - top


def _checked_size(size: Any) -> Size:
    if not isinstance(size, list | tuple) or len(size) != 2:
        raise ConfigError(f"size must be (width, height), not {size!r}.")
    return check_int("width", size[0], 1, _LARGEST_SIDE), check_int("height", size[1], 1, _LARGEST_SIDE)


def _is_within(value: Any, most: float) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and 0 < float(value) <= most


def _bounds(name: str, pair: Any, most: float) -> tuple[float, float]:
    is_pair = isinstance(pair, list | tuple) and len(pair) == 2 and all(_is_within(each, most) for each in pair)
    if not is_pair or pair[0] > pair[1]:
        raise ConfigError(f"{name} must be (lowest, highest), above 0 and at most {most:,}; it is {pair!r}.")
    return float(pair[0]), float(pair[1])


# Choosing a crop


def _random_box(image: Size, scale: tuple[float, float], ratio: tuple[float, float], draws: list[float]) -> Box:
    """Returns the first of some random crops that fits, or else the largest allowed one about the centre."""
    width, height = image
    for area_draw, ratio_draw in zip(draws[2::2], draws[3::2], strict=True):
        area = width * height * (scale[0] + (scale[1] - scale[0]) * area_draw)
        aspect = ratio[0] * (ratio[1] / ratio[0]) ** ratio_draw
        across, down = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < across <= width and 0 < down <= height:
            left, top = int(draws[0] * (width - across + 1)), int(draws[1] * (height - down + 1))
            return left, top, left + across, top + down
    across, down = min(width, round(height * ratio[1]) or 1), min(height, round(width / ratio[0]) or 1)
    left, top = (width - across) // 2, (height - down) // 2
    return left, top, left + across, top + down


def _center_box(image: Size, size: Size, share: float) -> Box:
    """Returns what a crop of `size` covers after a resize. It rounds as torchvision does, to agree to the pixel."""
    (width, height), across, down = image, int(size[0] / share), int(size[1] / share)
    across, down = max(across, down * width // height), max(down, across * height // width)
    left, top = round((across - size[0]) / 2), round((down - size[1]) / 2)
    right, bottom = left + size[0], top + size[1]
    return left * width / across, top * height / down, right * width / across, bottom * height / down


# Decoding


def _source(value: Any) -> Any:
    """Returns a value as an `ImageFile`, or as a Pillow image with its pixels at hand, which must not be changed."""
    if isinstance(value, bytes):
        return RawImage(value) if RawImage.is_one(value) else ImageFile(value)
    if isinstance(value, np.ndarray) and value.ndim in (2, 3):
        return pillow().fromarray(value[..., 0] if value.shape[2:] == (1,) else value)
    if is_image(value):
        with _loading:
            value.load()
            return upright(value)
    if not isinstance(value, ImageFile):
        raise NoFileError
    return value


def _whole(source: Any, mode: str | None) -> Any:
    image = converted(source.decoded() if isinstance(source, ImageFile) else source, mode)
    return image.copy() if image is source else image


def _picture(source: Any, mode: str) -> "_Picture":
    if isinstance(source, ImageFile) and source.mode in (None, mode) and source.is_jpeg:
        frame = _plain_frame(source.data) if _library("simplejpeg") else None
        if frame:
            return _PlainJpeg(source, frame, mode)
        image = source.opened()
        return _PillowPicture(image, orientation_of(image), mode, is_unread_jpeg=True)
    return _PillowPicture(source.decoded() if isinstance(source, ImageFile) else source, 1, mode)


# By EXIF orientation: whether the stored image is transposed, and then mirrored across and down, to stand upright.
_TURNS = {
    1: (False, False, False),
    2: (False, True, False),
    3: (False, True, True),
    4: (False, False, True),
    5: (True, False, False),
    6: (True, True, False),
    7: (True, True, True),
    8: (True, False, True),
}


class _Picture(ABC):
    """An image whose size is known, though it may not be decoded yet. Only its small crop is ever turned upright."""

    def __init__(self, size: Size, orientation: int, mode: str) -> None:
        self._mode = mode
        self._is_transposed, self._mirrors_across, self._mirrors_down = _TURNS[orientation]
        self.upright_size: Size = size[::-1] if self._is_transposed else size
        if not all(size):
            raise ValueError("it has no pixels")

    def crop_into(self, target: np.ndarray, box: Box, mirrored: bool) -> None:
        """Fills `target` with a crop of the upright image."""
        (left, top, right, bottom), (width, height) = box, self.upright_size
        if self._mirrors_across:
            left, right = width - right, width - left
        if self._mirrors_down:
            top, bottom = height - bottom, height - top
        target = target[:: -1 if self._mirrors_down else 1, :: -1 if self._mirrors_across != mirrored else 1]
        if self._is_transposed:
            left, top, right, bottom, width, height = top, left, bottom, right, height, width
            target = target.swapaxes(0, 1)
        zooms = (right - left) / target.shape[1], (bottom - top) / target.shape[0]

        shrink = self._shrink(max((each for each in (2, 4, 8) if each <= min(zooms)), default=1))
        left, top, right, bottom = (round(edge / shrink * _STEPS) / _STEPS for edge in (left, top, right, bottom))
        # The filter reaches beyond the crop by up to one pixel of the result.
        across, down = (max(zoom / shrink, 1) for zoom in zooms)
        x, y = max(int(left - across), 0), max(int(top - down), 0)
        stops = min(math.ceil(right + across), -(-width // shrink)), min(math.ceil(bottom + down), -(-height // shrink))
        _resize_into(target, self._pixels((x, y, *stops), shrink), (left - x, top - y, right - x, bottom - y))

    @abstractmethod
    def _shrink(self, most: int) -> int:
        """Prepares to decode at a size that is smaller by up to `most` times, and returns by how many."""

    @abstractmethod
    def _pixels(self, region: tuple[int, int, int, int], shrink: int) -> np.ndarray:
        """Decodes a region of that smaller image, as it is stored."""


class _PillowPicture(_Picture):
    def __init__(self, image: Any, orientation: int, mode: str, is_unread_jpeg: bool = False) -> None:
        super().__init__(image.size, orientation, mode)
        self._image, self._may_draft = image, is_unread_jpeg

    def _shrink(self, most: int) -> int:
        width, height = self._image.size
        drafted = self._may_draft and self._image.draft(None, (max(width // most, 1), max(height // most, 1)))
        return round(width / drafted[1][2]) if drafted else 1

    def _pixels(self, region: tuple[int, int, int, int], shrink: int) -> np.ndarray:
        return np.asarray(converted(self._image.crop(region), self._mode))


class _Frame(NamedTuple):
    """This is what the header of a JPEG says."""

    size: Size
    height_at: int  # the offset in the file
    is_progressive: bool
    has_metadata: bool  # EXIF or XMP, either of which may give an orientation


def _plain_frame(data: bytes) -> _Frame | None:
    """Returns the header of a whole JPEG with 8 bits of grey or colour. Pillow must judge any other file."""
    from PIL import Image

    at, frame, has_metadata = 2, None, False
    if not data.endswith(b"\xff\xd9"):
        return None
    while at + 10 <= len(data) and data[at] == 0xFF:
        marker, length, bits, height, width, channels = struct.unpack_from(">xBHBHHB", data, at)
        if marker == 0xDA:  # the pixels begin
            return frame and _Frame(*frame, has_metadata)
        is_frame = marker in (0xC0, 0xC1, 0xC2) and bits == 8 and channels in (1, 3)
        if is_frame and 0 < width * height <= (Image.MAX_IMAGE_PIXELS or math.inf):
            frame = (width, height), at + 5, marker == 0xC2
        has_metadata |= marker == 0xE1
        at += 2 + length
    return None


class _PlainJpeg(_Picture):
    def __init__(self, file: ImageFile, frame: _Frame, mode: str) -> None:
        super().__init__(frame.size, orientation_of(file.opened()) if frame.has_metadata else 1, mode)
        self._file, self._frame = file, frame

    def _shrink(self, most: int) -> int:
        return most

    def _pixels(self, region: tuple[int, int, int, int], shrink: int) -> np.ndarray:
        (left, top, right, bottom), (width, height), at = region, self._frame.size, self._frame.height_at
        data: bytes | bytearray = self._file.data
        # The decoder stops at the height that the header gives. It interpolates colours from the lines below, too.
        if (lines := (bottom + 4) * shrink) < height and not self._frame.is_progressive:
            data, height = bytearray(data), lines
            struct.pack_into(">H", data, at, height)
        width, height = -(-width // shrink), -(-height // shrink)
        pixels = np.empty((height, width, *_CHANNELS[self._mode]), np.uint8)
        least = {"min_width": width, "min_height": height} if shrink > 1 else {}
        colours = "GRAY" if self._mode == "L" else self._mode
        try:
            # With `strict=False` it would hide any error that follows a warning, and leave pixels unset.
            _library("simplejpeg").decode_jpeg(data, colours, buffer=pixels, **least)
        except ValueError as error:
            # This warning, of stray bytes or of the lines that it left unread, comes after it has set every pixel.
            if "extraneous bytes before marker" not in str(error):
                judge = _PillowPicture(self._file.opened(), 1, self._mode, is_unread_jpeg=True)
                judge._shrink(shrink)
                return judge._pixels(region, shrink)
        return pixels[top:bottom, left:right]


# Resizing


def _resize_into(target: np.ndarray, pixels: np.ndarray, box: Box) -> None:
    """Fills `target`, which may be a mirrored or transposed view, with a box of the pixels under a bilinear filter."""
    (height, width), channels = target.shape[:2], math.prod(target.shape[2:])
    left, top, right, bottom = box
    if simd := _library("cykooz_resizer"):
        kind = {1: simd.PixelType.U8, 3: simd.PixelType.U8x3, 4: simd.PixelType.U8x4}[channels]
        source = simd.ImageData(pixels.shape[1], pixels.shape[0], kind, pixels.tobytes())
        result = simd.ImageData(width, height, kind)
        bilinear = simd.ResizeAlg.convolution(simd.FilterType.bilinear)
        options = simd.ResizeOptions(bilinear, crop_box=simd.CropBox(left, top, right - left, bottom - top))
        simd.Resizer().resize(source, result, options)
        resized = np.frombuffer(result.get_buffer(), np.uint8).reshape(target.shape)
    else:
        image = pillow().fromarray(pixels.reshape(pixels.shape[:2] + target.shape[2:]))
        resized = np.asarray(image.resize((width, height), pillow().Resampling.BILINEAR, box))
    if target.strides[1] == channels or channels == 1:
        target[...] = resized
    else:  # NumPy would copy each pixel in a loop of its own
        for channel in range(channels):
            target[..., channel] = resized[..., channel]


@functools.cache
def _library(name: str) -> Any:
    """Returns one of the quicker libraries, or None if it is not installed. Neither has wheels for every platform."""
    if importlib.util.find_spec(name) is None:
        return None
    require(name, "images", "Decoding images")
    return importlib.import_module(name)
