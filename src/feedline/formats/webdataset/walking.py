"""Going through a shard from its start, wherever it lies and however it is compressed."""

import contextlib
import os
from collections.abc import Callable, Iterator

import numpy as np

from feedline import native
from feedline.formats.webdataset.tar import HEADER, BadTar, Reader, is_header
from feedline.storage.blocks import Fetcher
from feedline.storage.cache import Cache
from feedline.storage.codecs import BadCompression, codec_of, decompress_stream
from feedline.storage.derived import Progress, no_progress
from feedline.storage.faults import FileFault, explained, file_changed
from feedline.storage.listing import StoredFile
from feedline.storage.stores.base import CHUNK, Span
from feedline.storage.stores.changes import require_version
from feedline.storage.stores.local import opened, stat_of
from feedline.storage.threads import pause

_FIRST_PIECE, _LARGEST_PIECE, _UNPACKED_PIECE = 1 << 14, 1 << 18, 1 << 20
_TELLING = 1 << 17  # bytes that show whether a walk steps over anything
_ONE_BLOCK = 1 << 26

Read = Callable[[int, int], bytes]


@contextlib.contextmanager
def walking(
    shard: StoredFile, cache: Cache | None = None, advance: Progress = no_progress, is_wanted: bool = False
) -> Iterator[tuple[Reader, bool]]:
    """Yields a reader of the tar in a shard, and whether that is compressed. Damage becomes a DataError.

    With a cache, a remote shard is left in it if the walk takes all of it anyway, or if its rows are wanted next.
    """
    done = 0

    def read(start: int, stop: int) -> bytes:
        nonlocal done
        pause()
        if start >= (stop := min(stop, shard.size)):
            return b""
        advance(stop - done)
        done = stop
        return stored(start, stop)

    is_local = shard.location.store.is_local
    try:
        with _on_disk(shard) if is_local else contextlib.nullcontext(_in_store(shard, cache, is_wanted)) as stored:
            first = (reader := Reader(read)).read(0, HEADER)
            codec = None if is_header(first) else codec_of(first)
            yield Reader.of_stream(_unpacked(codec, reader.read)) if codec else reader, bool(codec)
    except (BadTar, BadCompression, native.ReadFault) as error:
        raise explained(FileFault(shard.url, str(error))) from error
    except FileFault as fault:
        raise explained(fault) from fault


def tar_in(shard: StoredFile, cache: Cache | None, span: Span) -> Iterator[bytes]:
    """Yields a span of the tar in a compressed shard."""
    is_kept = Fetcher(cache, since=0).has(shard.contents())
    with walking(shard, cache if is_kept else None, is_wanted=True) as (reader, _):
        for start in range(*span, CHUNK):
            if len(chunk := reader.read(start, length := min(CHUNK, span[1] - start))) < length:
                raise file_changed(shard.url)
            yield chunk


@contextlib.contextmanager
def _on_disk(shard: StoredFile) -> Iterator[Read]:
    """The file stays open, since each photo takes a read."""
    with opened(shard.location.path) as (fd, _):
        try:
            yield lambda start, stop: os.pread(fd, stop - start, start)
        finally:  # a change also explains whatever else went wrong
            require_version(shard.url, stat_of(os.fstat(fd)), shard.version)


def _in_store(shard: StoredFile, cache: Cache | None, is_wanted: bool) -> Read:
    fetcher, copy, fetched = Fetcher(cache, since=0), None, 0
    # A large plain shard is read block by block, so a copy of the whole would not serve.
    would_serve = is_wanted or shard.size <= _ONE_BLOCK or not shard.name.lower().endswith(".tar")
    may_copy = would_serve and fetcher.on_disk and shard.size <= fetcher.capacity_ahead

    def read(start: int, stop: int) -> bytes:
        nonlocal copy, fetched
        takes_all = fetched >= _TELLING and fetched > 0.9 * start
        if copy is None and may_copy and (is_wanted or takes_all):
            copy = fetcher.open(shard.contents())[0]
        if copy is not None:
            return native.gather_bytes((copy,), *np.array([[0], [start], [stop - start]]))[0]
        fetched += stop - start
        return shard.read(start, stop)

    return read


def _unpacked(codec: str, read: Read) -> Iterator[bytes]:
    def pieces() -> Iterator[bytes]:
        start = 0
        while piece := read(start, min(start + _FIRST_PIECE, _LARGEST_PIECE)):
            start += len(piece)
            yield piece

    return decompress_stream(codec, pieces(), _UNPACKED_PIECE)
