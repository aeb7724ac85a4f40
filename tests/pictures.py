"""Image files for tests."""

import io

import numpy as np
from PIL import Image


def photo(width, height, seed=0):
    """Shapes of several sizes, with grain."""
    rng = np.random.default_rng(seed)
    pixels = rng.integers(0, 24, (height, width, 1), np.uint8)
    for cell, contrast in ((64, 150), (8, 80)):
        coarse = rng.integers(0, contrast, (height // cell + 2, width // cell + 2, 3), np.uint8)
        pixels = pixels + np.asarray(Image.fromarray(coarse).resize((width, height), Image.BILINEAR))
    return Image.fromarray(pixels)


def file_of(image, format="JPEG", orientation=None, **options):
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = orientation
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def opened(data):
    return Image.open(io.BytesIO(data))
