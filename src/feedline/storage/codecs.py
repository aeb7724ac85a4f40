"""Decompression, in pieces, so that it allocates only what the data really holds."""

import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from feedline.storage.stores.base import CHUNK

CODECS = ("br", "bz2", "gz", "snappy", "zstd")
"""The codecs that an MDS index may name."""

_STREAM_CODECS = {"bz2": "bzip2", "gz": "gzip", "zstd": "zstd"}  # by their names in MDS
_MAGIC = {
    "gzip": re.compile(rb"\x1f\x8b"),
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),
    "bzip2": re.compile(rb"BZh[1-9](?:1AY&SY|\x17rE8P\x90)"),
    "xz": re.compile(rb"\xfd7zXZ\x00"),
}
_LARGEST_ZSTD_WINDOW = 31  # as a power of 2, which `zstd --long=31` uses
_SNAPPY_BEST_RATIO = 22  # its densest element, a 3-byte copy, gives 64 bytes


class BadCompression(Exception):
    """Data does not decompress. The caller knows which file it is."""


def decompress(codec: str, packed: bytes, size: int, piece_size: int = CHUNK) -> Iterator[bytes]:
    """Yields the pieces of a file that should decompress to `size` bytes, and stops at the first piece too many."""
    most, total = min(piece_size, size + 1), 0
    if codec in _STREAM_CODECS:
        pieces = _frames(_STREAM_CODECS[codec], [packed], most, long_windows=False)
    else:
        pieces = _brotli(packed, most) if codec == "br" else _snappy(packed)
    for piece in _checked(codec, pieces):
        total += len(piece)
        if total > size:
            raise BadCompression(f"it decompresses to more than the {size:,} bytes that the index gives")
        yield piece
    if total < size:
        raise BadCompression(f"it decompresses to {total:,} bytes, where the index says {size:,}")


def codec_of(start: bytes) -> str | None:
    """Returns the codec that a file's first bytes show, for `decompress_stream`."""
    return next((name for name, magic in _MAGIC.items() if magic.match(start)), None)


def decompress_stream(codec: str, chunks: Iterable[bytes], piece_size: int) -> Iterator[bytes]:
    """Yields the contents of a file of unknown size, in pieces of about `piece_size` bytes at most."""
    try:
        yield from _frames(codec, chunks, piece_size, long_windows=True)
    except EOFError:
        raise BadCompression(f"it is truncated: its {codec} data ends early") from None


def _frames(codec: str, chunks: Iterable[bytes], most: int, long_windows: bool) -> Iterator[bytes]:
    """Decompresses all members or frames, and raises EOFError if the last is not complete.

    The standard library's file classes would return to the GIL every 8 KB, and pass over a damaged later frame.
    """
    frame = None
    for packed in chunks:
        pieces, size, has_more = [], 0, False
        while has_more or (packed := packed if frame else packed.lstrip(b"\0")):  # zeros may pad between frames
            frame = frame or _new_frame(codec, long_windows)
            try:
                pieces.append(frame.decompress(packed, most))
            except MemoryError:
                raise
            except Exception as error:  # each library has errors of its own
                raise BadCompression(f"it is not valid {codec} data ({error})") from error
            size += len(pieces[-1])
            has_more = len(pieces[-1]) == most and not frame.eof
            if frame.eof:
                packed, frame = frame.unused_data, None
            else:  # zlib hands back the input that it has not used, and the others keep it
                packed = getattr(frame, "unconsumed_tail", b"")
            if size >= most:
                yield b"".join(pieces)
                pieces, size = [], 0
        if size:
            yield b"".join(pieces)
    if frame:
        raise EOFError("it ends early")


def _new_frame(codec: str, long_windows: bool) -> Any:
    """Returns a decompressor for one frame. Each library is imported on first use."""
    if codec == "gzip":
        import zlib

        return zlib.decompressobj(wbits=31)
    if codec == "bzip2":
        import bz2

        return bz2.BZ2Decompressor()
    if codec == "xz":
        import lzma

        return lzma.LZMADecompressor()
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    if long_windows:
        return zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: _LARGEST_ZSTD_WINDOW})
    return zstd.ZstdDecompressor()


def _brotli(packed: bytes, most: int) -> Iterator[bytes]:
    import brotli

    stream = brotli.Decompressor()
    yield stream.process(packed, output_buffer_limit=most)
    while not stream.is_finished():
        piece = stream.process(b"", output_buffer_limit=most)
        if not piece and not stream.is_finished():
            raise EOFError("it ends early")
        yield piece


def _snappy(packed: bytes) -> Iterator[bytes]:
    import cramjam

    claimed = cramjam.snappy.decompress_raw_len(packed)
    if claimed > _SNAPPY_BEST_RATIO * len(packed):
        raise ValueError(f"{len(packed):,} bytes cannot hold the {claimed:,} that they claim")
    yield bytes(cramjam.snappy.decompress_raw(packed))


def _checked(codec: str, pieces: Iterator[bytes]) -> Iterator[bytes]:
    """Turns the errors of a library into BadCompression."""
    try:
        yield from pieces
    except (BadCompression, ImportError, MemoryError):
        raise
    except Exception as error:
        raise BadCompression(f"it is not valid {codec} data ({error})") from error
