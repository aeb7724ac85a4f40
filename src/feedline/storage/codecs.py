"""Whole-file decompression that allocates only what the data really holds."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

from feedline.storage.stores.base import CHUNK

_SNAPPY_BEST_RATIO = 22  # its densest element, a 3-byte copy, gives 64 bytes


class BadCompression(Exception):
    pass


def decompress(codec: str, packed: bytes, size: int, piece_size: int = CHUNK) -> Iterator[bytes]:
    """The pieces of a file that should decompress to `size` bytes. It stops at the first piece too many."""
    pieces, total = CODECS[codec](packed, min(piece_size, size + 1)), 0
    while True:
        try:
            piece = next(pieces, None)
        except (ImportError, MemoryError):
            raise
        except Exception as error:  # each library has errors of its own
            raise BadCompression(f"it is not valid {codec} data ({error})") from error
        if piece is None:
            break
        total += len(piece)
        if total > size:
            raise BadCompression(f"it decompresses to more than the {size:,} bytes that the index gives")
        yield piece
    if total < size:
        raise BadCompression(f"it decompresses to {total:,} bytes, where the index says {size:,}")


def _frames(new_frame: Callable[[], Any], packed: bytes, most: int) -> Iterator[bytes]:
    """Drives the standard library's decompressors. Its file classes would return to the GIL every 8 KB."""
    while packed:
        frame = new_frame()
        yield frame.decompress(packed, most)
        while not frame.eof:
            piece = frame.decompress(getattr(frame, "unconsumed_tail", b""), most)
            if not piece and not frame.eof:
                raise EOFError("it ends early")
            yield piece
        packed = frame.unused_data


def _gzip(packed: bytes, most: int) -> Iterator[bytes]:
    import zlib

    yield from _frames(lambda: zlib.decompressobj(wbits=31), packed, most)


def _bzip2(packed: bytes, most: int) -> Iterator[bytes]:
    import bz2

    yield from _frames(bz2.BZ2Decompressor, packed, most)


def _zstd(packed: bytes, most: int) -> Iterator[bytes]:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd

    yield from _frames(zstd.ZstdDecompressor, packed, most)


def _brotli(packed: bytes, most: int) -> Iterator[bytes]:
    import brotli

    stream = brotli.Decompressor()
    yield stream.process(packed, output_buffer_limit=most)
    while not stream.is_finished():
        piece = stream.process(b"", output_buffer_limit=most)
        if not piece and not stream.is_finished():
            raise EOFError("it ends early")
        yield piece


def _snappy(packed: bytes, most: int) -> Iterator[bytes]:
    import cramjam

    claimed = cramjam.snappy.decompress_raw_len(packed)
    if claimed > _SNAPPY_BEST_RATIO * len(packed):
        raise ValueError(f"{len(packed):,} bytes cannot hold the {claimed:,} that they claim")
    yield bytes(cramjam.snappy.decompress_raw(packed))


CODECS: dict[str, Callable[[bytes, int], Iterator[bytes]]] = {
    "br": _brotli,
    "bz2": _bzip2,
    "gz": _gzip,
    "snappy": _snappy,
    "zstd": _zstd,
}
