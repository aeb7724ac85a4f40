"""The files of a dataset, as they were when it was opened."""

import io
import json
import os
import posixpath
import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, BinaryIO, NamedTuple, TypeVar

from feedline.errors import DataError
from feedline.order.keys import digest
from feedline.storage.cache import Cache
from feedline.storage.faults import Denied, Missing, explaining_faults
from feedline.storage.fetching import FileContents, StoredForm, fetch_once, fresh_since
from feedline.storage.stores.base import CHUNK, TABLE_LOGS, Listing, Location, Span, Stat, is_hidden, with_folders
from feedline.storage.stores.changes import require_version
from feedline.storage.threads import in_parallel

R = TypeVar("R")
T = TypeVar("T", int, str, tuple[str, int, str])

_LOCAL_BUFFER = 1 << 20

HADOOP_MARKER = "_$folder$"  # ends the name of an empty object that stands for a folder
_NOTE = re.compile(
    r"(readme|licen[cs]e|notice|requirements|checksums?|(md5|sha\d+)sums)(\.txt|\.md|\.rst)?"
    r"|(dataset_infos?|dataset_dict|state|tokenizer|tokenizer_config|special_tokens_map|vocab)\.json"
    r"|(vocab|merges)\.txt|cache-[0-9a-f]{16}(_\d+_of_\d+)?\.arrow",
    re.IGNORECASE,
)
_answers: ContextVar[dict[str, list[Any]] | None] = ContextVar("feedline.answers", default=None)


class StoredFile(NamedTuple):
    """A file on a disk or in a store, with the size and the version tag that it had when it was listed.

    A format's opener is given a list of them. `size` is in bytes.

    Examples:
        >>> def open_records(files, columns, cache):
        ...     return Records(files, counts=[file.size // 16 for file in files])
    """

    location: Location
    size: int
    tag: str

    @property
    def is_computed(self) -> bool:
        """Whether this is a stand-in, whose contents are made from the stored file."""
        return False

    @property
    def url(self) -> str:
        """Returns the file's whole path or URL, as errors show it.

        Examples:
            >>> def damaged(file):
            ...     return fl.DataError(f"{file.url} has no header.")
        """
        return self.location.url

    @property
    def name(self) -> str:
        """Returns the last part of the file's path.

        Examples:
            >>> def is_index(file):
            ...     return file.name.endswith(".idx")
        """
        return self.location.path.rpartition("/")[2]

    @property
    def identity(self) -> str:
        """A text for cache keys, which changes whenever the file does."""
        return f"{self.location.key} {self.size} {self.version.lasting_tag}"

    @property
    def version(self) -> Stat:
        return Stat(self.size, self.tag)

    def require_unchanged(self) -> None:
        """Raises a DataError unless the file is as it was listed. Call it after a library has read it by itself.

        Examples:
            >>> def load(file):
            ...     array = np.load(file.url)
            ...     file.require_unchanged()
            ...     return array
        """
        with explaining_faults():
            require_version(self.url, self.location.store.with_retries(self.location.stat, self.url), self.version)

    def contents(self, span: Span | None = None) -> FileContents:
        """Describes the file, or a span of it, for a `Fetcher`. Reading that fails if the file has been replaced."""
        form = StoredForm(self.location, self.size, None, {}, self.tag)
        span = None if span == (0, self.size) else span
        return FileContents([form], span[1] - span[0] if span else self.size, self.version.lasting_tag, span)

    def open(self) -> BinaryIO:
        """Returns a seekable file object, for a disk or a store alike. Its reads fail if the file is replaced.

        Examples:
            >>> def first_line(file):
            ...     with file.open() as stream:
            ...         return stream.readline()
        """
        return io.BufferedReader(_RawReader(self), _LOCAL_BUFFER if self.location.store.is_local else CHUNK)

    def read(self, start: int, stop: int, cache: Cache | None = None) -> bytes:
        """Returns the bytes from `start` up to `stop`, or fewer if the file ends first.

        With a cache, a node fetches them only once, so pass it for headers.

        Examples:
            >>> def count_rows(file, cache):
            ...     return int.from_bytes(file.read(0, 8, cache), "little")
        """
        if start >= (stop := min(stop, self.size)):
            return b""
        contents = self.contents((start, stop))

        def fetch() -> tuple[bytes, str]:
            chunks: list[bytes] = []
            version = contents.copy_to(chunks.append)
            return b"".join(chunks), version

        with explaining_faults():
            return fetch_once(cache, contents.key, 0, self.location, contents.version, fetch)[0]


class _RawReader(io.RawIOBase):
    """Reads a stored file by ranges."""

    def __init__(self, file: StoredFile) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(self._position, self._position + len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def readall(self) -> bytes:
        data = self._file.read(self._position, self._file.size)
        self._position += len(data)
        return data


def is_note(path: str) -> bool:
    """Returns whether people and tools leave a file of this name beside data.

    That includes the results of `datasets`' map.
    """
    return bool(_NOTE.fullmatch(path, path.rfind("/") + 1))


@contextmanager
def listing_once() -> Iterator[None]:
    """Remembers the stores' answers meanwhile, and lets a folder's listing answer questions about what lies in it."""
    token = _answers.set({})
    try:
        yield
    finally:
        _answers.reset(token)


def answered_once(question: str, answer: Callable[[], R]) -> R:
    """Returns `answer()`, which is remembered within `listing_once`."""
    known = {} if (answers := _answers.get()) is None else answers
    if question not in known:
        known[question] = [answer()]
    found: R = known[question][0]
    return found


def files_under(folder: Location, cache: Cache | None) -> list[StoredFile]:
    return list(files_by_path(folder, cache).values())


def files_by_path(folder: Location, cache: Cache | None) -> dict[str, StoredFile]:
    """Returns the files at any depth of a folder, sorted by their paths from it. Hidden ones are left out."""
    listing = listing_of(folder, cache)
    store, prefix = folder.store, (folder / "a").path[:-1]  # a listing's paths need no normalising
    return {
        name: StoredFile(Location(store, prefix + name), size, tag)
        for name, size, tag in listing
        if size or not _is_log(name)
    }


def paths_under(folder: Location, cache: Cache | None) -> list[str]:
    """Returns the keys of `files_by_path`, and among them the paths of the hidden logs that mark tables."""
    return [name for name, _, _ in listing_of(folder, cache)]


def has_log(folder: Location, name: str) -> bool:
    """Returns whether one of the `TABLE_LOGS` lies in a folder that is local, or whose files have been listed."""
    if folder.store.is_local:
        return os.path.exists((folder / name).path)
    listing, path = _listing_above(folder / "file") or ([], "")
    place = _place_in(listing, path := posixpath.join(posixpath.dirname(path), name))
    return place < len(listing) and listing[place][0] == path


def _is_log(path: str) -> bool:
    return posixpath.basename(path) in TABLE_LOGS


def listing_of(folder: Location, cache: Cache | None) -> Listing:
    """Returns each of `paths_under` with its size and its tag."""
    if above := _listing_above(folder):
        listing, path = above
        first, end = _place_in(listing, f"{path}/"), _place_in(listing, f"{path}0")  # "0" follows "/"
        return [(name[len(path) + 1 :], size, tag) for name, size, tag in listing[first:end]]

    def listed() -> Listing:
        try:
            return _without_markers(folder.store.files(folder.path))
        except Denied:
            if names_a_file(folder):  # then nothing lies under it, and the user need not be allowed to list
                return []
            raise

    return ask_store("files", folder, cache, listed)


def names_a_file(location: Location) -> bool:
    """Returns whether a remote path is that of a file which may be read, or the prefix of Megatron's pair."""
    for each in (location, location._replace(path=f"{location.path}.idx")):
        with suppress(Denied, Missing):
            return bool(location.path and location.store.with_retries(each.stat))
    return False


def unlistable(location: Location) -> str:
    """Returns a hint for an error about a folder that showed no files, if its store cannot list any."""
    is_http = location.url.startswith(("http://", "https://"))
    return " HTTP cannot list a folder, so name its files." if is_http else ""


def was_listed(folder: Location, cache: Cache | None) -> bool:
    """Returns whether a listing has shown files in a folder. An empty one may predate the data, or be of HTTP."""
    if cache and (entry := cache.open(f"files {folder.key}")):
        with entry:
            if entry.size > len("[]"):
                return True
    return bool(_listing_above(folder))


def identity_of(files: Sequence[StoredFile]) -> str:
    """Returns a text for cache keys, which changes whenever one of the files does."""
    return digest("\n".join(file.identity for file in files), size=16)


def file_at(location: Location, cache: Cache | None) -> StoredFile | None:
    """Returns the file at a location, or None if there is nothing there, or a folder."""

    def alone() -> Listing:
        try:
            return [] if location.store.is_folder(location.path) else [("", *location.stat())]
        except Missing:
            return []

    listing, path = _listing_above(location) or (ask_store("file", location, cache, alone), "")
    place = _place_in(listing, path)
    return StoredFile(location, *listing[place][1:]) if place < len(listing) and listing[place][0] == path else None


def file_if_any(location: Location, cache: Cache | None) -> StoredFile | None:
    """Does what `file_at` does, for a file that need not exist, such as an index beside the one that was named.

    To a user who may not list, a store denies a missing file just as it does a forbidden one.
    """
    if location.store.is_offline and cache and cache.has(f"denied {location.key}"):
        with suppress(DataError):
            return file_at(location, cache)
        return None
    try:
        return file_at(location, cache)
    except DataError as error:
        if not is_refusal(error) or _may_list(location, cache):
            raise
    ask_store("denied", location, cache, lambda: [location.url])  # for a start that is offline
    return None


def is_refusal(error: DataError) -> bool:
    """Returns whether an error says that a store denied access."""
    return isinstance(error.__cause__, Denied) and error.__cause__.reason.startswith("the store answered 40")


def _may_list(location: Location, cache: Cache | None) -> bool:
    try:
        ask_store("children", location, cache, lambda: location.store.children(location.path))
    except DataError as error:
        if not is_refusal(error):
            raise
        return False
    return not unlistable(location)


def look_up_each(locations: Sequence[Location], look: Callable[[Location], R]) -> list[R]:
    """Returns `look(location)` for each location. Stores are asked in parallel."""
    is_local = all(location.store.is_local for location in locations)
    return list(map(look, locations)) if is_local else in_parallel(look, locations)


def ask_store(question: str, location: Location, cache: Cache | None, answer: Callable[[], list[T]]) -> list[T]:
    """Returns a store's answer, sorted.

    The cache keeps it for the job's other ranks, and for a start with `offline=True`.
    """
    key, known = f"{question} {location.key}", _answers.get()

    def as_text() -> str:
        return json.dumps(sorted(answer()))

    def fetch() -> tuple[bytes, str]:
        return (text := as_text()).encode(), text

    def kept() -> Any:
        since = fresh_since(location._replace(path=f"{location.path} {question}"))  # each question has its first time
        return json.loads(fetch_once(cache, key, since, location, as_text, fetch)[0])

    with explaining_faults():
        if known is None or (found := known.get(key)) is None:
            found = sorted(answer()) if location.store.is_local else kept()
    if known is not None:
        known[key] = found
    return found


def _listing_above(location: Location) -> tuple[Listing, str] | None:
    """Returns the listing of a folder above, and the path from there.

    An empty one may only mean that a store cannot list.
    """
    known, folder, path = _answers.get(), location.path, ""
    while known and folder.strip("/"):
        folder, name = posixpath.split(folder)
        if not name or is_hidden(name):
            return None
        path = f"{name}/{path}" if path else name
        if listing := known.get(f"files {location.store.key(folder)}"):
            return listing, path
    return None


def _place_in(listing: Listing, path: str) -> int:
    return bisect_left(listing, path, key=lambda file: file[0])


def _without_markers(listing: Listing) -> Listing:
    """Leaves out the empty objects with which consoles and Hadoop mark the folders of a bucket."""
    if all(size for _, size, _ in listing):
        return listing
    folders = {folder for name, _, _ in listing for folder in with_folders(posixpath.dirname(name))}
    return [file for file in listing if file[1] or not (file[0] in folders or file[0].endswith(HADOOP_MARKER))]
