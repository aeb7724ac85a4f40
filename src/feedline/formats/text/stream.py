"""A stored file as a stream of UTF-8, whatever its compression and encoding."""

from __future__ import annotations

import codecs
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any

from feedline.errors import ConfigError
from feedline.formats.groups import next_read_size
from feedline.formats.registry import LFS_POINTER
from feedline.formats.text.syntax import ENCODING_REMEDY, count_lines
from feedline.storage.codecs import BadCompression, codec_of, decompress_stream
from feedline.storage.derived import Progress, no_progress
from feedline.storage.faults import FileFault, NoRanges
from feedline.storage.listing import StoredFile
from feedline.storage.threads import pause

CHUNK = 1 << 20  # small enough to stay in a CPU's cache while it is parsed

_LOCAL_READ, _REMOTE_READ = 1 << 20, 16 << 20
_GROUP_CHUNK = 1 << 18
_COMPRESSED_CHUNK = 1 << 18  # decompressors copy what is left of it at each call
_BYTE_ORDER_MARKS = {  # UTF-32's first, since one of them starts like UTF-16's
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_LOOKED_AT = 1 << 12  # bytes at the start that tell the compression and the encoding


class TextStream:
    """A file's text, as `chunks` of UTF-8.

    Compression is told by the first bytes, not the name. A byte-order mark overrules `encoding`.
    """

    def __init__(
        self, file: StoredFile, encoding: str, progress: Progress = no_progress, group_size: int | None = None
    ) -> None:
        """With a `group_size`, it fetches and holds little more than has been asked for."""
        path = file.url
        head, chunks = peek(stored_bytes(file, 0, progress, group_size), _LOOKED_AT)
        if head.startswith(LFS_POINTER):
            raise LfsPointer(path, "it is a Git LFS pointer")
        codec = codec_of(head)
        if codec:
            head, chunks = peek(_decompressed(path, codec, chunks, _GROUP_CHUNK if group_size else CHUNK), _LOOKED_AT)
        mark = next((mark for mark in _BYTE_ORDER_MARKS if head.startswith(mark)), b"")
        encoding, chunks = _BYTE_ORDER_MARKS.get(mark, encoding), after(chunks, len(mark))
        if encoding in ("utf-16", "utf-32") and head:
            raise NotText(path, f"it has no byte-order mark, which encoding={encoding!r} needs")
        if not encoding.startswith(("utf-16", "utf-32")) and _is_binary(head):
            raise NotText(path, "it is not a text file: it starts with zero bytes among the others")
        self.chunks = chunks if encoding == "utf-8" else _transcoded(path, encoding, chunks)
        # Where the text starts in the stored file, if it can be read there.
        self.start = len(mark) if encoding == "utf-8" and not codec else None


class BadEncoding(FileFault):
    """The file is not valid in the encoding that it is read in."""

    remedy = f"{ENCODING_REMEDY}."


class NotText(FileFault):
    """The file seems to be binary, or UTF-16 without a byte-order mark."""

    remedy = "Save it as text. If it is UTF-16 with no byte-order mark, pass encoding='utf-16-le' or 'utf-16-be'."


class LfsPointer(FileFault):
    """The file stands in for data that Git LFS has not fetched."""

    remedy = "Fetch its data with `git lfs pull`."


def known_encoding(name: Any) -> str:
    try:
        "".encode(name)
        found = codecs.lookup(name).name
    except (LookupError, TypeError, ValueError):
        raise ConfigError(f"encoding must name a text encoding, such as 'cp1252', not {name!r}.") from None
    return "utf-8" if found == "utf-8-sig" else found


def peek(chunks: Iterable[bytes], size: int) -> tuple[bytes, Iterator[bytes]]:
    """Returns the first `size` bytes, and all of the chunks again."""
    chunks, seen, total = iter(chunks), [], 0
    while total < size and (chunk := next(chunks, None)) is not None:
        seen.append(chunk)
        total += len(chunk)
    return b"".join(seen)[:size], chain(seen, chunks)


def after(chunks: Iterable[bytes], skipped: int) -> Iterator[bytes]:
    for chunk in chunks:
        if skipped < len(chunk):
            yield chunk[skipped:]
        skipped = max(skipped - len(chunk), 0)


def cut(chunks: Iterable[bytes], size: int = CHUNK) -> Iterator[bytes]:
    for chunk in chunks:
        for start in range(0, len(chunk), size):
            pause()
            yield bytes(chunk[start : start + size])


def stored_bytes(
    file: StoredFile, first: int, progress: Progress = no_progress, group_size: int | None = None
) -> Iterator[bytes]:
    """Yields a file's bytes from `first` on. By ranges, a failure repeats little and a pause holds no connection."""
    store, form, start = file.location.store, file.contents().forms[0], first

    def read(start: int, stop: int) -> list[bytes]:
        return list(form.chunks((start, stop))[1])

    while start < file.size:
        size = next_read_size(group_size, start - first) if group_size else _REMOTE_READ
        stop = min(start + (min(size, _LOCAL_READ) if store.is_local else size), file.size)
        try:
            chunks: Iterable[bytes] = store.with_retries(partial(read, start, stop), file.url)
        except NoRanges:
            chunks, stop = after(store.with_retries(form.chunks)[1], start), file.size
        for chunk in cut(chunks):
            progress(len(chunk))
            yield chunk
        start = stop


def _is_binary(head: bytes) -> bool:
    """Returns whether the start of a file has zero bytes. One stray zero does not count."""
    return head.count(0) > max(len(head) // 100, 1)


def _decompressed(path: str, codec: str, chunks: Iterable[bytes], size: int) -> Iterator[bytes]:
    try:
        yield from decompress_stream(codec, cut(chunks, _COMPRESSED_CHUNK), size)
    except BadCompression as error:
        raise FileFault(path, str(error)) from error


def _transcoded(path: str, encoding: str, chunks: Iterable[bytes]) -> Iterator[bytes]:
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    may_be_utf8 = not encoding.startswith(("utf-16", "utf-32"))
    for chunk in chain(filter(None, chunks), [b""]):
        if may_be_utf8 and not chunk.isascii():
            if _is_utf8(chunk):
                raise ConfigError(f"{path} is UTF-8, and would be garbled as {encoding}. Open it without encoding=.")
            may_be_utf8 = False
        try:
            text = decoder.decode(chunk, final=not chunk).encode()
        except UnicodeDecodeError as error:
            before = error.object[: error.start].decode(encoding, "replace").encode()
            line += count_lines(before, len(before))
            raise BadEncoding(path, f"line {line} is not valid {encoding} ({error.reason})") from None
        line += text.count(b"\n") or text.count(b"\r")
        yield text


def _is_utf8(chunk: bytes) -> bool:
    try:
        return not codecs.getincrementaldecoder("utf-8")().decode(chunk).isascii()
    except UnicodeDecodeError:
        return False
