"""ImageNet's training pipeline on photo-like JPEGs: a random resized crop to 224, and a flip. Usage: images.py [rounds]

Each loader makes one pass on two cores, and the CPU time counts all its threads and workers. DALI takes a gigabyte, so
it runs only where it is installed.
"""

import importlib.util
import io
import math
import os
import random
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import torch
import webdataset
from corpora import made
from harness import BATCH, forked, read_through, run, table, target
from PIL import Image
from torch.utils.data import DataLoader

import feedline as fl

CORES, SIDE, SHARDS = 2, 224, 4
MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]

# For each size: its JPEG quality, the rows of a pass, and how many different photos they hold.
CORPORA = {(500, 375): (96, 1536, 128), (1600, 1200): (90, 256, 16)}


def photo(size, rng):
    """Noise at every scale, which falls off towards the finer ones as in photographs, and faster in colour."""

    def noise(cells):
        coarse = rng.standard_normal((cells * size[1] // size[0], cells), np.float32)
        return np.asarray(Image.fromarray(coarse).resize(size, Image.BICUBIC))

    pixels = np.full((size[1], size[0], 3), 128, np.float32)
    for octave in range(int(math.log2(size[0])) - 1):
        pixels += 28 * 0.8**octave * noise(4 << octave)[..., None]
        pixels += 14 * 0.55**octave * np.stack([noise(4 << octave) for _ in range(3)], axis=-1)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def corpus(size):
    """The same photos as tar shards, and as single files."""
    quality, rows, different = CORPORA[size]

    def make(folder):
        rng, files = np.random.default_rng(0), []
        for _ in range(different):
            photo(size, rng).save(file := io.BytesIO(), "JPEG", quality=quality)
            files.append(file.getvalue())
        (folder / "files").mkdir()
        with webdataset.ShardWriter(str(folder / "%d.tar"), maxcount=rows // SHARDS, verbose=0) as writer:
            for row in range(rows):
                writer.write({"__key__": str(row), "jpg": files[row % different], "cls": row % 1000})
                (folder / "files" / f"{row}.jpg").write_bytes(files[row % different])

    return Path(made(f"photos-{size[0]}x{size[1]}-{rows}", make))


# torchvision's transforms, step for step. It cannot be installed beside every build of torch.


def random_box(width, height):
    for _ in range(10):
        area, aspect = width * height * random.uniform(0.08, 1), (4 / 3) ** random.uniform(-1, 1)
        across, down = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if across <= width and down <= height:
            left, top = random.randint(0, width - across), random.randint(0, height - down)
            return left, top, left + across, top + down
    return 0, 0, width, height


def as_uint8(file, drafts=False):
    image = Image.open(file)
    box = random_box(*image.size)
    if drafts:
        shrink = max(min(box[2] - box[0], box[3] - box[1]) // SIDE, 1)
        width = image.width
        image.draft("RGB", (image.width // shrink, image.height // shrink))
        image = image.resize((SIDE, SIDE), Image.BILINEAR, [edge * image.width / width for edge in box])
    else:
        image = image.convert("RGB").crop(box).resize((SIDE, SIDE), Image.BILINEAR)
    return torch.from_numpy(np.array(image.transpose(Image.FLIP_LEFT_RIGHT) if random.random() < 0.5 else image))


def as_float32(file):
    return as_uint8(file).permute(2, 0, 1).contiguous().float().div_(255).sub_(MEAN).div_(STD)


# Each of these yields the batches of one pass.


def feedline(folder, rows):
    decode = fl.transforms.DecodeImages("jpg", size=(SIDE, SIDE), crop="random", flip=True)
    ds = fl.open(f"{folder}/*.tar", columns=["jpg", "cls"]).shuffle().map_batches(decode, seed=0)
    with fl.Loader(ds, BATCH, output="torch") as loader:
        yield from (batch["jpg"] for batch in loader.stream(1))


def torch_loader(transform):
    def batches(folder, rows):
        class Images:
            def __len__(self):
                return rows

            def __getitem__(self, row):
                return transform(folder / "files" / f"{row}.jpg"), row % 1000

        return (images for images, _ in DataLoader(Images(), BATCH, shuffle=True, num_workers=CORES))

    return batches


def webdataset_loader(folder, rows):
    samples = webdataset.WebDataset(f"{folder}/{{0..{SHARDS - 1}}}.tar", shardshuffle=SHARDS).shuffle(100)
    pairs = samples.to_tuple("jpg", "cls").map_tuple(lambda data: as_uint8(io.BytesIO(data)), int)
    return (images for images, _ in DataLoader(pairs, BATCH, num_workers=CORES))


def dali(folder, rows):
    from nvidia.dali import fn, pipeline_def

    @pipeline_def(batch_size=BATCH, num_threads=CORES, device_id=None)
    def pipeline():
        names = [f"{folder}/files/{row}.jpg" for row in range(rows)]
        files, labels = fn.readers.file(files=names, shuffle_after_epoch=True)
        crops = fn.decoders.image_random_crop(files, device="cpu", random_area=[0.08, 1], num_attempts=10)
        return fn.flip(fn.resize(crops, size=[SIDE, SIDE], antialias=True), horizontal=fn.random.coin_flip()), labels

    built = pipeline()
    for _ in range(rows // BATCH):
        yield torch.from_dlpack(built.run()[0].as_tensor())


FLOAT32, UINT8 = "torch's `DataLoader` with Pillow, float32", "The same, uint8"
LOADERS = {
    "feedline": feedline,
    FLOAT32: torch_loader(as_float32),
    UINT8: torch_loader(as_uint8),
    "The same, uint8, with Pillow's `draft`": torch_loader(lambda file: as_uint8(file, drafts=True)),
    "webdataset with Pillow, uint8": webdataset_loader,
    **(
        {"DALI on the CPU, uint8": dali}
        if importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.dali")
        else {}
    ),
}


def rates(name, folder, rows):
    """Images for each second of CPU, and for each second by the clock."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    if LOADERS[name] in (feedline, dali):  # for their late imports, and for the shards' index
        next(LOADERS[name](folder, BATCH))
    cpu, clock = sum(os.times()[:4]), time.perf_counter()
    count = sum(map(len, LOADERS[name](folder, rows)))
    assert count == rows, (name, count)
    return rows / (sum(os.times()[:4]) - cpu), rows / (time.perf_counter() - clock)


def main():
    rounds, ratios = int(sys.argv[1]) if len(sys.argv) > 1 else 3, {}
    for size, (_, rows, _) in CORPORA.items():
        read_through(folder := corpus(size))
        measured = [{name: forked(rates, name, folder, rows) for name in LOADERS} for _ in range(rounds)]
        kilobytes = statistics.mean(file.stat().st_size for file in (folder / "files").iterdir()) / 1000
        lines = []
        for name in LOADERS:
            ratios[size, name] = np.median([np.divide(each["feedline"], each[name]) for each in measured], axis=0)
            medians = np.median([each[name] for each in measured], axis=0)
            lines.append([name, *(f"{rate:,.0f}" for rate in medians), "{:.2f}x, {:.2f}x".format(*ratios[size, name])])
        table([f"{size[0]} x {size[1]}, {kilobytes:.0f} KB", "Images/CPU s", "Images/s", "feedline's lead"], lines)
    print()
    small, large = CORPORA
    for size, name, what, goal in [
        (small, FLOAT32, "float32", 2),
        (small, UINT8, "uint8", 1.3),
        (large, FLOAT32, "float32", 3),
    ]:
        for ratio, measure in zip(ratios[size, name], ("for each CPU second", "by the clock"), strict=True):
            target(f"feedline / DataLoader with {what} at {size[0]} x {size[1]}, {measure}", ratio, goal)


if __name__ == "__main__":
    run(main)
