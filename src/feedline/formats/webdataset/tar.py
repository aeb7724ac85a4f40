"""Walking a tar's headers, and grouping its members into samples as the webdataset library does.

The standard library's `tarfile` is ten times slower, and takes a tar that is cut between two members for a whole one.
"""

from __future__ import annotations

import re
import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from feedline.formats.registry import LFS_POINTER

HEADER = 512
END_MARKER = 2 * HEADER  # of zeros

_RECORD = 20 * HEADER  # writers pad a tar to a multiple of this
_FIRST_READ, _LARGEST_READ = 8 << 10, 8 << 20  # the first holds a few small members, and the header after them
_WORTH_SKIPPING = 32 << 10  # a smaller member costs less to read than another request would
_LARGEST_EXTENSION = 1 << 20
_ADLER_MODULUS = 65521

_REGULAR, _WITHOUT_DATA = b"0\x007", b"123456"
_PAX, _GLOBAL_PAX, _LONG_NAME, _LONG_LINK, _SPARSE = b"xgLKS"
_EXTENSIONS = (_PAX, _GLOBAL_PAX, _LONG_NAME, _LONG_LINK)
_MATTERS_IN_PAX = re.compile(rb" (?:path=|size=|GNU\.sparse)")
_METADATA = re.compile(r"__[^/]*__($|/)")


class BadTar(Exception):
    """A tar is cut or damaged. The caller knows which file it is."""


class Sample(NamedTuple):
    """The members that share a key."""

    key: str
    start: int  # of its first header
    spans: dict[str, tuple[int, int]]  # the start and the length of each field
    data: dict[str, bytes]  # as much of each field as was asked for


class Reader:
    """Reads a tar front to back through `fetch(start, stop)`, which gives fewer bytes only at the end.

    Its reads grow while members are small. After a large one they begin small again, so that photos are stepped over.
    """

    def __init__(self, fetch: Callable[[int, int], bytes]) -> None:
        self._fetch, self._buffer, self._start, self._size = fetch, b"", 0, _FIRST_READ

    @classmethod
    def of_bytes(cls, data: bytes) -> Reader:
        reader = cls(lambda start, stop: b"")
        reader._buffer = data
        return reader

    @classmethod
    def of_stream(cls, chunks: Iterator[bytes]) -> Reader:
        """Returns a reader of bytes that can only be gone through in order, such as those of a compressed tar."""
        chunk, position = b"", 0

        def fetch(start: int, stop: int) -> bytes:
            nonlocal chunk, position
            pieces = [chunk[max(start - position, 0) : stop - position]]
            while position + len(chunk) < stop and (following := next(chunks, None)) is not None:
                chunk, position = following, position + len(chunk)
                pieces.append(chunk[max(start - position, 0) : stop - position])
            return b"".join(pieces)

        return cls(fetch)

    def read(self, start: int, length: int) -> bytes:
        """Returns some bytes, which may not begin before those of the last call."""
        if (at := start - self._start) + length > len(self._buffer):
            kept = self._buffer[at:]
            self._buffer = kept + self._fetch(start + len(kept), start + max(length, self._size))
            self._start, self._size, at = start, min(2 * self._size, _LARGEST_READ), 0
        return self._buffer[at : at + length]

    @property
    def end(self) -> int:
        """How far it has read, which after the last sample is the size of the tar."""
        return self._start + len(self._buffer)

    def step_over(self, start: int, length: int) -> None:
        """Takes note of a member that is not wanted, or no longer."""
        if length >= _WORTH_SKIPPING and start + length > self.end:
            self._size = _FIRST_READ


def samples(reader: Reader, stop: int | None = None, data_size: int = 0) -> Iterator[Sample]:
    """Yields a tar's samples, with the first `data_size` bytes of each field. Raises BadTar.

    With `stop`, it reads the piece of a tar that ends there, and expects no end marker.
    """
    sample = None
    for name, first_header, start, size in _members(reader, stop):
        base = name.rfind("/") + 1
        # A name with no dot has no field. One that begins with a dot is hidden, like the ._a.jpg that macOS adds.
        if (dot := name.find(".", base)) <= base or (name.startswith("__") and _METADATA.match(name)):
            continue
        key, field = name[:dot], name[dot + 1 :].lower()
        if sample is None or key != sample.key:
            if sample is not None:
                yield sample
            sample = Sample(key, first_header, {}, {})
        elif field in sample.spans:
            raise BadTar(f"its sample {key!r} has the field {field!r} twice")
        sample.spans[field] = start, size
        if data_size:
            sample.data[field] = reader.read(start, min(size, data_size))
    if sample is not None:
        yield sample


def is_header(block: bytes) -> bool:
    """Tells whether some bytes are a header, by its checksum: the sum of its bytes, with spaces in its own place."""
    try:
        stated = _number(block[148:156]) - 8 * ord(" ") + sum(block[148:156])
    except ValueError:
        return False
    # Adler-32's lower half is one more than that sum, and ten times quicker to get. Old writers sum signed bytes.
    is_right = zlib.adler32(block) & 0xFFFF == (stated + 1) % _ADLER_MODULUS
    return len(block) == HEADER and (is_right or stated == sum(memoryview(block).cast("b")))


def is_padding(zeros: int, end: int) -> bool:
    """Tells whether a writer may have ended a tar with so many zeros. An unfinished download has more."""
    return END_MARKER <= zeros <= END_MARKER + max(_RECORD, end & -end)


def _members(reader: Reader, stop: int | None) -> Iterator[tuple[str, int, int, int]]:
    """Yields each regular file's name, the start of its first header, and the start and the size of its data."""
    at = first_header = 0
    for_all: dict[bytes, bytes] = {}
    for_next: dict[bytes, bytes] = {}
    while at != stop:
        if not is_header(header := reader.read(at, HEADER)):
            if (following := _past_end_marker(reader, at, header)) is None:
                return
            at = first_header = following
            continue
        kind, start = header[156], at + HEADER
        try:
            size = _number(header[124:136])
            if kind in _EXTENSIONS:
                (for_all if kind == _GLOBAL_PAX else for_next).update(_extension(reader, kind, start, size))
                at = start + size + -size % HEADER
                continue
            name = _name_in(header)
            if for_next or for_all:
                stated, for_next = for_all | for_next, {}
                name, size = stated.get(b"path") or name, int(stated.get(b"size") or size)
                kind = _SPARSE if b"GNU.sparse" in stated else kind
            if size < 0:
                raise ValueError
        except ValueError:
            raise BadTar(f"its header at byte {at:,} is damaged") from None
        if kind == _SPARSE:
            raise BadTar(f"its member at byte {at:,} is a sparse file, as `tar --sparse` writes them")
        if kind in _REGULAR:
            yield name.decode(errors="backslashreplace"), first_header, start, size
        reader.step_over(start, size)
        at = first_header = start if kind in _WITHOUT_DATA else start + size + -size % HEADER


def _past_end_marker(reader: Reader, start: int, block: bytes) -> int | None:
    """Returns where another tar begins after the zeros at `start`, as `cat` joins them, or None if the file ends."""
    at, zeros = start, bytes(HEADER)
    while block == zeros:
        block = reader.read(at := at + HEADER, HEADER)
    if is_padding(at - start, at) and (not block or is_header(block)):
        return at if block else None
    if at - start > END_MARKER and not block:
        raise BadTar(f"it has only zeros from byte {start:,} on, as an unfinished download does")
    if not at and block.startswith(LFS_POINTER):
        raise BadTar("it is a Git LFS pointer, whose data `git lfs pull` fetches")
    if len(block) < HEADER and (at or not block):
        raise BadTar("the file is truncated: it lacks the zeros that end a tar")
    raise BadTar(f"its header at byte {start:,} is damaged" if at else "it is not a tar file")


def _extension(reader: Reader, kind: int, start: int, size: int) -> dict[bytes, bytes]:
    """Returns what a pax or GNU header says of later members."""
    if not 0 <= size <= _LARGEST_EXTENSION:
        raise ValueError
    text = reader.read(start, size)
    if kind == _LONG_NAME:
        return {b"path": text.partition(b"\0")[0]}
    if kind == _LONG_LINK or len(text) < size or not _MATTERS_IN_PAX.search(text):  # most give only a time
        return {}
    records, at = {}, 0
    while at < size and text[at]:  # each is "LENGTH key=value\n"
        space = text.index(b" ", at)
        if not space < (end := at + int(text[at:space])) <= size:
            raise ValueError
        key, _, value = text[space + 1 : end - 1].partition(b"=")
        if _MATTERS_IN_PAX.match(b" %b=" % key):
            records[b"GNU.sparse" if key.startswith(b"GNU") else key] = value
        at = end
    return records


def _name_in(header: bytes) -> bytes:
    name = header[:100].partition(b"\0")[0]
    has_prefix = header[345] and header[257:263] == b"ustar\0"  # GNU tar keeps times there
    return header[345:500].partition(b"\0")[0] + b"/" + name if has_prefix else name


def _number(field: bytes) -> int:
    if field.startswith(b"\x80"):  # too large for octal digits
        return int.from_bytes(field[1:])
    return int(field.partition(b"\0")[0].strip() or b"0", 8)
