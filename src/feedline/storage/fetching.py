"""Getting a file's contents from its store, checked and decompressed.

A cached copy is served only while the stored file is unchanged, unless the user has chosen to be offline.
"""

import contextlib
import functools
import hashlib
import mmap
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple, TypeVar

import numpy as np

from feedline.native import Ints
from feedline.storage.cache import Cache, CacheFull, Entry, version_of
from feedline.storage.codecs import BadCompression, decompress
from feedline.storage.faults import FileFault, Garbled, Missing, NoRanges, file_changed, wrong_size
from feedline.storage.stores.base import Location, Span, Stat
from feedline.storage.stores.changes import require_version
from feedline.storage.threads import count_fetched, one_deadline, pause

T = TypeVar("T")

HASHES = (  # quickest first
    *("xxh3_64", "xxh3_128", "xxh128", "xxh64", "xxh32", "sha1", "sha256", "sha224", "blake2b", "sha512", "sha384"),
    *("md5", "blake2s", "sha3_224", "sha3_256", "sha3_384", "sha3_512"),
)

_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
_opened: set[str] = set()

_WORTH_BRIDGING = 1 << 15  # a gap that costs less to read than another request would


# Stored files


class StoredForm(NamedTuple):
    """One way in which a file may be stored: as it is, or compressed."""

    location: Location
    size: int
    codec: str | None
    hashes: Mapping[str, str]
    tag: str | None = None  # if it is known from a listing
    require_same: Callable[[Stat], None] | None = None  # refuses another version, where no hash will be checked

    @property
    def quickest_hash(self) -> str | None:
        return next((name for name in HASHES if name in self.hashes), None) if self.hashes else None

    def chunks(self, span: Span | None = None) -> tuple[str, Iterator[bytes]]:
        """Returns the stored file's version, and its bytes. Sizes are checked, and on a whole file the hash."""
        found, chunks = self.location.get(span)
        if self.tag is not None:
            require_version(self.location.url, found, Stat(self.size, self.tag))
        if found.size != self.size:
            raise wrong_size(self.location.url, found.size, self.size)
        if self.require_same and (span or not self.quickest_hash):
            self.require_same(found)
        chunks = self._counted(chunks, span[1] - span[0] if span else self.size)
        if not span and (name := self.quickest_hash):
            chunks = self._hashed(chunks, name)
        return self.version(found), chunks

    def version(self, found: Stat) -> str:
        return f"{self.codec} {found.size} {found.lasting_tag}"

    def chunks_from_any_server(self, span: Span | None) -> tuple[str, Iterator[bytes]]:
        """Does what `chunks` does, but cuts the span out of the whole file if the server does not serve ranges."""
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
    import xxhash

    return getattr(xxhash, name)()


class FileContents(NamedTuple):
    """Contents of `size` bytes, stored in the first of `forms` that exists."""

    forms: Sequence[StoredForm]
    size: int
    index_version: str  # of the index that lists the file, or else the file's own tag
    span: Span | None = None  # if the contents are only this part of an uncompressed file
    is_versioned: bool = False  # whether `index_version` has the versions of the forms too

    @property
    def is_hashed(self) -> bool:
        return all(form.quickest_hash for form in self.forms)

    @property
    def key(self) -> str:
        """The key of a copy in the cache.

        A hash names the contents, which then need no checking. Without one, a new index voids old copies.
        """
        location = self.forms[0].location
        if self.is_hashed:
            return f"contents {location.url} {self.size} {[sorted(form.hashes.items()) for form in self.forms]}"
        return f"contents {location.key} {self.span or self.size} {self.index_version}"

    def version(self) -> str:
        return self._in_some_form(lambda form: form.version(form.location.stat()))

    def copy_to(self, write: Callable[[bytes], Any]) -> str:
        """Writes the contents, in pieces, and returns their version."""

        def copy(form: StoredForm) -> str:
            version, pieces = form.chunks_from_any_server(self.span)
            try:
                for piece in decompress(form.codec, b"".join(pieces), self.size) if form.codec else pieces:
                    write(piece)
            except BadCompression as error:
                raise FileFault(form.location.url, str(error)) from error
            return version

        return self._in_some_form(copy)

    def start(self, length: int) -> tuple[bytes, str]:
        """Returns the start of the contents, and their version. It reads and returns at most `length` bytes."""

        def start_of(form: StoredForm) -> tuple[bytes, str]:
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

    def _in_some_form(self, action: Callable[[StoredForm], T]) -> T:
        faults = []
        for form in self.forms:
            try:
                return action(form)
            except Missing as fault:
                faults.append(fault)
        raise faults[0]


# Checking cached copies


def fresh_since(location: Location) -> float:
    """Returns how lately a copy must have been checked, for a dataset opened now.

    The ranks of a job accept each other's checks, so a node asks the store once however many ranks it has.
    """
    first_time = location.key not in _opened
    _opened.add(location.key)
    is_rank = any(name in os.environ for name in _RANK_VARIABLES)
    return _process_start() if first_time and is_rank and not location.store.is_local else time.time()


def _process_start() -> float:
    """Returns when this process started, from the 22nd field of /proc/self/stat. Without that file, it is now."""
    try:
        with open("/proc/self/stat", "rb") as file:
            ticks = int(file.read().rpartition(b")")[2].split()[19]) + 1
    except OSError:
        return time.time()
    return time.time() - max(time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK"), 0)


def current_entry(
    cache: Cache, key: str, since: float, source: Location, version: Callable[[], str], make: Callable[[], Entry]
) -> Entry:
    """Returns the entry under `key` if it is still of the source's `version`, and otherwise one that `make` stores.

    One that was checked after `since` is not checked again. With a `since` of 0, the key itself names the version.
    """

    def is_fresh(entry: Entry) -> bool:
        return not since or source.store.is_offline or since <= entry.checked_at <= time.time()

    if entry := cache.open(key):
        if is_fresh(entry):
            return entry
        entry.file.close()
    with one_deadline(), cache.locked(key):
        if entry := cache.open(key):
            with contextlib.ExitStack() as unless_returned:
                unless_returned.enter_context(entry)
                if is_fresh(entry) or _is_unchanged(cache, key, entry, source, version):
                    unless_returned.pop_all()
                    return entry
        return make()


def _is_unchanged(cache: Cache, key: str, entry: Entry, source: Location, version: Callable[[], str]) -> bool:
    began = time.time()
    if version_of(source.store.with_retries(version)) != entry.version:
        return False
    cache.confirm(key, entry, began)
    return True


def fetch_once(
    cache: Cache | None,
    key: str,
    since: float,
    source: Location,
    version: Callable[[], str],
    fetch: Callable[[], tuple[bytes, str]],
) -> tuple[bytes, str]:
    """Returns something small from a store, such as an index, and its version. A node fetches it once."""
    fetched = functools.cache(lambda: source.store.with_retries(fetch, source.url))  # not again if storing it fails

    def make() -> Entry:
        assert cache
        began = time.time()
        data, found = fetched()

        def write(file: BinaryIO) -> str:
            file.write(data)
            return found

        entry = cache.store(key, len(data), write)
        cache.confirm(key, entry, began)
        return entry

    if cache is not None and not source.store.is_local:
        try:
            with current_entry(cache, key, since, source, version, make) as entry:
                return entry.read(), entry.version
        except (OSError, CacheFull) as error:
            cache.complain(error)
    data, found = fetched()
    return data, version_of(found)


# Reading by range


def read_span(form: StoredForm, span: Span, version: str | None = None) -> tuple[bytes, str]:
    """Returns the bytes and the file's version, which must be `version` if that is given."""

    def read() -> tuple[bytes, str]:
        found, chunks = form.chunks(span)
        if version not in (None, found) and "unversioned" not in found:
            raise file_changed(form.location.url)
        return b"".join(chunks), found

    return form.location.store.with_retries(read, form.location.url)


def joined_spans(starts: Ints, stops: Ints) -> Iterator[Span]:
    """Yields a few spans that cover the given ones, bridging small gaps."""
    order = np.argsort(starts)
    starts, reached = starts[order], np.maximum.accumulate(stops[order])
    breaks = np.flatnonzero(starts[1:] > reached[:-1] + _WORTH_BRIDGING)
    if len(starts):
        yield from zip(starts[np.r_[0, breaks + 1]].tolist(), reached[np.r_[breaks, -1]].tolist(), strict=True)


def blank_copy(size: int) -> mmap.mmap:
    """Returns zeros of a file's size, to be filled in where it is read. Only the pages that are written take memory."""
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
