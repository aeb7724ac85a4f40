"""What every place that holds files provides."""

import os
import posixpath
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple, TypeVar

if TYPE_CHECKING:
    from feedline.storage.cache import Cache

T = TypeVar("T")

Span = tuple[int, int]
Listing = list[tuple[str, int, str]]  # each file's relative path, size and tag
BEFORE_INODE = "\0"  # in the tag of a local file, which is its mtime, its ctime and its inode number
EMPTY_NAME = "\0"  # stands in a path for what lies between the slashes of a key such as a//b
CHUNK = 8 << 20  # each one is a return to the GIL

DELTA_LOG = "_delta_log"
TABLE_LOGS = (".hoodie", ".hoodie_partition_metadata", DELTA_LOG)  # the hidden names that mark Hudi and Delta tables
_IN_TABLE_LOG = re.compile(rf"(?:[^._/][^/]*/)*(?:{'|'.join(map(re.escape, TABLE_LOGS))})(?=/|$)")

_MEDIA_SUFFIXES = {
    "image": ".apng .avif .bmp .gif .heic .heif .j2k .jfif .jp2 .jpe .jpeg .jpg .jxl .pbm .pgm .png .pnm .ppm .tga .tif"
    " .tiff .webp",
    "audio": ".aac .aif .aiff .au .caf .flac .m4a .mp3 .nist .oga .ogg .opus .rf64 .sph .w64 .wav .wma",
    "video": ".avi .flv .m4v .mkv .mov .mp4 .mpeg .mpg .webm .wmv",
}

_KIND_BY_SUFFIX = {suffix: kind for kind, suffixes in _MEDIA_SUFFIXES.items() for suffix in suffixes.split()}


class Stat(NamedTuple):
    """A file's size and version."""

    size: int
    tag: str  # changes whenever the file does

    @property
    def lasting_tag(self) -> str:
        """The tag for cache keys, which leaves out the inode number of a local file."""
        return self.tag.partition(BEFORE_INODE)[0]

    @property
    def is_versioned(self) -> bool:
        return not self.tag.startswith("unversioned ")

    def has_tag(self, tag: str) -> bool:
        """Returns whether a tag is of this version of the file.

        A local file must have the same mtime, and either the same inode or the same ctime. FUSE mounts renumber an
        unchanged file, and chmod moves its ctime, but a file that has taken its place differs in both.
        """
        if tag == self.tag:
            return True
        if BEFORE_INODE not in tag:
            return _comparable(self.tag) == _comparable(tag)
        (mtime, ctime, inode), other = (each.replace(BEFORE_INODE, " ").split() for each in (self.tag, tag))
        return mtime == other[0] and (ctime == other[1] or inode == other[2])


def _comparable(tag: str) -> str:
    """Returns the part of a tag that can be compared: its first word, or for an object with no ETag, its time in whole
    seconds.

    The rest may differ for one file, since a store's listing gives times more finely than its files do.
    """
    first, _, rest = tag.partition(" ")
    return rest.partition(".")[0] if first == "None" else first.removeprefix("W/").strip('"')


def unversioned(size: int) -> Stat:
    """Returns the Stat of a file whose store gives neither ETag nor time. The tag is new each time, so no cached copy
    counts as current.
    """
    return Stat(size, f"unversioned {os.urandom(8).hex()}")


class Store(ABC):
    """A place that holds files.

    Its methods make one attempt and raise a FileFault, so call them within `with_retries`.
    """

    is_local = False
    is_offline = False  # if so, it is never asked, and the cache's copies count as current
    serves_ranges = True  # until it has shown otherwise
    cache: "Cache | None" = None  # for whole copies of files, if it does not

    @abstractmethod
    def url(self, path: str) -> str:
        """Returns a path's URL for people to read, which holds no secret."""

    @abstractmethod
    def key(self, path: str) -> str:
        """Returns a text that is equal only for the same file in the same store, and holds no secret."""

    @abstractmethod
    def stat(self, path: str) -> Stat: ...

    @abstractmethod
    def get(self, path: str, span: Span | None = None) -> tuple[Stat, Iterator[bytes]]:
        """Returns the whole file's Stat, and the bytes of the span, or of all of it."""

    @abstractmethod
    def children(self, path: str) -> list[str]:
        """Returns the names of what lies directly in a folder. Those of subfolders end with a slash."""

    @abstractmethod
    def files(self, path: str) -> Listing:
        """Returns the files under a folder, at any depth, less those that `is_hidden`.

        Each of the `TABLE_LOGS` is listed as an empty file. Empty if there is no such folder.
        """

    def folders(self, path: str) -> list[str]:
        return [name[:-1] for name in self.children(path) if name.endswith("/")]

    def is_folder(self, path: str) -> bool:
        """Returns whether a path is a real folder. It never is where folders are only prefixes."""
        return False

    def modified_at(self, found: Stat) -> float:
        """Returns when a version of a file was written, or 0 if the store does not say."""
        return 0.0

    def with_retries(self, attempt: Callable[[], T], url: str = "") -> T:
        """Tries again after faults that may pass. `url` is what is wanted, for the error of a store that is offline."""
        return attempt()


def path_of_key(key: str) -> str:
    """Returns the path of an object's key, or of a folder's prefix. Unlike the key, it survives being normalised."""
    return "/".join(name or EMPTY_NAME for name in key.removesuffix("/").split("/")) if key else ""


def key_of_path(path: str) -> str:
    return path.replace(EMPTY_NAME, "")


def media_kind(path: str) -> str | None:
    """Returns "image", "audio" or "video" if a file's suffix says that it is one."""
    return _KIND_BY_SUFFIX.get(path[path.rfind(".") :].lower())


def stem_of(path: str) -> str:
    """Returns what the paths of an image and its caption share: that of a.jpg, a.txt and a.jpg.txt is a."""
    stem = path.rpartition(".")[0]
    return stem.rpartition(".")[0] if media_kind(stem) else stem


def underscored_media(paths: Iterable[str]) -> set[str]:
    """Returns the paths that only seem hidden: images and clips named as cameras do, _DSC01.jpg, and their captions."""
    split = [(path, *path.rpartition("/")[::2]) for path in paths if path.startswith("_") or "/_" in path]
    found = [path for path, folder, name in split if name.startswith("_") and not is_hidden(folder)]
    stems = {stem_of(path) for path in found if media_kind(path)}
    return {path for path in found if stem_of(path) in stems}


def is_hidden(relative_path: str) -> bool:
    return relative_path.startswith((".", "_")) or "/." in relative_path or "/_" in relative_path


def without_hidden(files: Iterable[tuple[str, int, str]]) -> Listing:
    """Returns what `Store.files` should, given all the files under a folder."""
    visible, hidden = Listing(), Listing()
    for file in files:
        (hidden if is_hidden(file[0]) else visible).append(file)
    logs = {(log[0], 0, "") for file in hidden if (log := _IN_TABLE_LOG.match(file[0]))}
    media = underscored_media(file[0] for file in hidden)
    return [*visible, *(file for file in hidden if file[0] in media), *logs]


def with_folders(path: str) -> Iterator[str]:
    """Yields a path's folders and then the path: a, a/b and a/b/c for a/b/c."""
    return accumulate(path.split("/"), lambda above, name: f"{above}/{name}")


class Location(NamedTuple):
    """A path within a store."""

    store: Store
    path: str

    def __truediv__(self, name: str) -> "Location":
        path = posixpath.normpath(posixpath.join(self.path, name))
        return Location(self.store, "" if path == "." else path)

    @property
    def url(self) -> str:
        return self.store.url(self.path)

    @property
    def key(self) -> str:
        return self.store.key(self.path)

    def stat(self) -> Stat:
        return self.store.stat(self.path)

    def get(self, span: Span | None = None) -> tuple[Stat, Iterator[bytes]]:
        return self.store.get(self.path, span)

    def __repr__(self) -> str:
        return self.url
