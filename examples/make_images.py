"""Writes a toy dataset of circles, squares and crosses as WebDataset shards. Usage: make_images.py FOLDER [ROWS]"""

import io
import sys
import tarfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

ROWS_PER_SHARD = 250


def picture(label, rng):
    """A light shape near the middle of a dark JPEG, whose size varies as photos' do."""
    width, height = rng.integers(64, 128, 2).tolist()
    image = Image.new("RGB", (width, height), tuple(rng.integers(0, 90, 3).tolist()))
    draw, colour = ImageDraw.Draw(image), tuple(rng.integers(160, 256, 3).tolist())
    x, y, radius = width * rng.uniform(0.45, 0.55), height * rng.uniform(0.45, 0.55), min(width, height) * 0.3
    if label == 0:
        draw.ellipse((x - radius, y - radius, x + radius, y + radius), colour)
    elif label == 1:
        draw.rectangle((x - radius, y - radius, x + radius, y + radius), colour)
    else:
        for across in (radius, -radius):
            draw.line((x - across, y - radius, x + across, y + radius), colour, width=6)
    image.save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def make_images(folder, rows=2000):
    rng = np.random.default_rng(0)
    for split, count in (("train", rows), ("val", rows // 10 + 1)):
        Path(folder, split).mkdir(parents=True, exist_ok=True)
        for shard, start in enumerate(range(0, count, ROWS_PER_SHARD)):
            with tarfile.open(Path(folder, split, f"{shard:04}.tar"), "w") as tar:
                for row in range(start, min(start + ROWS_PER_SHARD, count)):
                    for extension, data in (("jpg", picture(row % 3, rng)), ("cls", b"%d" % (row % 3))):
                        member = tarfile.TarInfo(f"{row:06}.{extension}")
                        member.size = len(data)
                        tar.addfile(member, io.BytesIO(data))


if __name__ == "__main__":
    make_images(sys.argv[1], *map(int, sys.argv[2:]))
