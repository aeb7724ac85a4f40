"""Getting a file's contents from its store, checked and decompressed."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from feedline._checks import require
from feedline.storage.compression import BadCompression, decompress
from feedline.storage.faults import FileFault, Garbled, Missing, NoRanges, replaced, wrong_size
from feedline.storage.store import Location, Span, Stat
from feedline.storage.threads import count_fetched, pause

T = TypeVar("T")

HASHES = (  # quickest first
    *("xxh3_64", "xxh3_128", "xxh128", "xxh64", "xxh32", "sha1", "sha256", "sha224", "blake2b", "sha512", "sha384"),
    *("md5", "blake2s", "sha3_224", "sha3_256", "sha3_384", "sha3_512"),
)


class Form(NamedTuple):
    """One way in which a file may be stored: as it is, or compressed."""

    location: Location
    size: int
    codec: str | None
    hashes: Mapping[str, str]
    tag: str | None = None  # if it is known from a listing

    @property
    def quickest_hash(self) -> str | None:
        return next((name for name in HASHES if name in self.hashes), None) if self.hashes else None

    def chunks(self, span: Span | None = None) -> tuple[str, Iterator[bytes]]:
        """The stored file's version, and its bytes. Sizes are checked, and on a whole file the hash."""
        found, chunks = self.location.get(span)
        if self.tag is not None and not (found.size == self.size and found.has_tag(self.tag)):
            raise replaced(self.location.url)
        if found.size != self.size:
            raise wrong_size(self.location.url, found.size, self.size)
        chunks = self._counted(chunks, span[1] - span[0] if span else self.size)
        if not span and (name := self.quickest_hash):
            chunks = self._hashed(chunks, name)
        return self.version(found), chunks

    def version(self, found: Stat) -> str:
        return f"{self.codec} {found.size} {found.tag}"

    def chunks_from_any_server(self, span: Span | None) -> tuple[str, Iterator[bytes]]:
        """`chunks`, but from a server that does not serve ranges, it cuts the span out of the whole file."""
        try:
            return self.chunks(span)
        except NoRanges:
            version, chunks = self.chunks()
            return version, _within(chunks, span or (0, self.size))

    def _counted(self, chunks: Iterator[bytes], expected: int) -> Iterator[bytes]:
        total = 0
        for chunk in chunks:
            pause()
            count_fetched(len(chunk))
            total += len(chunk)
            yield chunk
        if total != expected:
            raise Garbled(self.location.url, f"{total:,} bytes of it arrived, not {expected:,}")

    def _hashed(self, chunks: Iterator[bytes], name: str) -> Iterator[bytes]:
        hasher = new_hasher(name)
        for chunk in chunks:
            hasher.update(chunk)
            yield chunk
        if hasher.hexdigest() != self.hashes[name].lower():
            raise Garbled(self.location.url, f"its {name} hash is not the one that the index gives")


def _within(chunks: Iterator[bytes], span: Span) -> Iterator[bytes]:
    start, stop = span
    while stop > 0 and (chunk := next(chunks, None)) is not None:
        yield chunk[max(start, 0) : stop]
        start, stop = start - len(chunk), stop - len(chunk)


def new_hasher(name: str) -> Any:
    if not name.startswith("xxh"):
        return hashlib.new(name, usedforsecurity=False)
    require("xxhash", "cloud", f"Checking the index's {name} hashes")
    import xxhash

    return getattr(xxhash, name)()


class File(NamedTuple):
    """Contents of `size` bytes, stored in the first of `forms` that exists."""

    forms: Sequence[Form]
    size: int
    edition: str  # of the index that lists it
    span: Span | None = None  # if the contents are only this part of an uncompressed file

    @property
    def is_hashed(self) -> bool:
        return all(form.quickest_hash for form in self.forms)

    @property
    def key(self) -> str:
        """A hash names the contents, which then need no checking. Without one, a new index voids old copies."""
        location = self.forms[0].location
        if self.is_hashed:
            return f"contents {location.url} {self.size} {[sorted(form.hashes.items()) for form in self.forms]}"
        return f"contents {location.key} {self.span or self.size} {self.edition}"

    def version(self) -> str:
        return self._in_some_form(lambda form: form.version(form.location.stat()))

    def copy_to(self, write: Callable[[bytes], Any]) -> str:
        """Writes the contents, in pieces, and returns their version."""

        def copy(form: Form) -> str:
            version, pieces = form.chunks_from_any_server(self.span)
            try:
                for piece in decompress(form.codec, b"".join(pieces), self.size) if form.codec else pieces:
                    write(piece)
            except BadCompression as error:
                raise FileFault(form.location.url, str(error)) from error
            return version

        return self._in_some_form(copy)

    def start(self, length: int) -> tuple[bytes, str]:
        """As much of the contents as the first `length` stored bytes give, up to that many, and their version."""

        def start_of(form: Form) -> tuple[bytes, str]:
            version, chunks = form.chunks_from_any_server((0, length) if length < form.size else None)
            contents = packed = b"".join(chunks)
            if form.codec:
                contents = b""
                with contextlib.suppress(BadCompression):  # it ends early, by design
                    for piece in decompress(form.codec, packed, self.size, length):
                        if len(contents := contents + piece) >= length:
                            break
            return contents[:length], version

        return self._in_some_form(start_of)

    def _in_some_form(self, action: Callable[[Form], T]) -> T:
        faults = []
        for form in self.forms:
            try:
                return action(form)
            except Missing as fault:
                faults.append(fault)
        raise faults[0]
