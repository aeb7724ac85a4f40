"""Images and other media for tests."""

import io
import tarfile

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


def make_media(folder):
    """The shards of shapes, speech and videos that the manual reads."""
    import av
    import soundfile
    from make_images import make_images

    def speech(seconds):
        soundfile.write(file := io.BytesIO(), np.zeros(8000 * seconds), 8000, format="FLAC")
        return {"flac": file.getvalue(), "json": b'{"seconds": %d}' % seconds}

    def video(frames):
        with av.open(file := io.BytesIO(), "w", format="mp4") as container:
            stream = container.add_stream("mpeg4", rate=10, width=32, height=32)
            for frame in [*(av.VideoFrame.from_image(photo(32, 32, n)) for n in range(frames)), None]:
                container.mux(stream.encode(frame))
        return {"mp4": file.getvalue()}

    make_images(folder / "shapes", 40)
    for name, samples in (("speech", map(speech, [1, 2, 3] * 3)), ("videos", map(video, [4, 6]))):
        (folder / name).mkdir()
        with tarfile.open(folder / name / "0.tar", "w") as tar:
            for key, sample in enumerate(samples):
                for extension, data in sample.items():
                    member = tarfile.TarInfo(f"{key}.{extension}")
                    member.size = len(data)
                    tar.addfile(member, io.BytesIO(data))
