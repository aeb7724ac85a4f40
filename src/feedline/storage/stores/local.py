"""Local files."""

import os
import resource
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from feedline import native
from feedline.native import Region
from feedline.storage.faults import FileFault, Missing
from feedline.storage.stores.base import BEFORE_INODE, CHUNK, TABLE_LOGS, Listing, Span, Stat, Store, is_hidden
from feedline.storage.stores.changes import OpenFile, require_version

_END = 1 << 16  # bytes


@contextmanager
def as_faults(path: str) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, NotADirectoryError) as error:
        raise Missing(path, "the file is missing") from error
    except OSError as error:
        raise FileFault(path, f"it cannot be read ({error.strerror})") from error


@contextmanager
def opened(path: str) -> Iterator[tuple[int, os.stat_result]]:
    with as_faults(path):
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # opening a named pipe would otherwise hang
        try:
            if not stat.S_ISREG((status := os.fstat(fd)).st_mode):
                raise FileFault(path, "it is not a regular file")
            yield fd, status
        finally:
            os.close(fd)


def map_file(path: str, version: Stat) -> tuple[Region, OpenFile]:
    """Maps a file that must be of this version. The `OpenFile` tells whether it is written to afterwards."""
    with opened(path) as (fd, status):
        require_version(path, stat_of(status), version)
        return native.map_file(fd, version.size), OpenFile.of(path, status)


def blocks_read() -> int:
    """Returns how much this process has had to read from disks, rather than from the page cache."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock


def start_reading_ends(paths: Iterable[str]) -> None:
    """Has the kernel begin to read the first and last pages of some files, on systems that take such advice."""
    for path in paths if hasattr(os, "posix_fadvise") else ():
        with suppress(FileFault), opened(path) as (fd, status):  # whoever reads the file gets the error
            for start in {0, max(status.st_size - _END, 0)}:
                os.posix_fadvise(fd, start, _END, os.POSIX_FADV_WILLNEED)


def stat_of(status: os.stat_result) -> Stat:
    return Stat(status.st_size, tag_of(status.st_mtime_ns, status.st_ctime_ns, status.st_ino))


def tag_of(mtime_ns: int, ctime_ns: int, inode: int) -> str:
    return f"{mtime_ns} {ctime_ns}{BEFORE_INODE}{inode}"


class LocalStore(Store):
    """The filesystems of this machine."""

    is_local = True

    def url(self, path: str) -> str:
        return path

    def key(self, path: str) -> str:
        return path

    def stat(self, path: str) -> Stat:
        with as_faults(path):
            if not stat.S_ISREG((status := os.stat(path)).st_mode):
                raise FileFault(path, "it is not a regular file")
        return stat_of(status)

    def get(self, path: str, span: Span | None = None) -> tuple[Stat, Iterator[bytes]]:
        found = self.stat(path)

        def chunks(start: int, stop: int) -> Iterator[bytes]:
            with opened(path) as (fd, _):
                while start < stop and (chunk := os.pread(fd, min(CHUNK, stop - start), start)):
                    require_version(path, stat_of(os.fstat(fd)), found)
                    yield chunk
                    start += len(chunk)

        return found, chunks(*(span or (0, found.size)))

    def modified_at(self, found: Stat) -> float:
        return int(found.tag.partition(" ")[0]) / 1e9

    def children(self, path: str) -> list[str]:
        with as_faults(path):
            return [f"{entry.name}/" if entry.is_dir() else entry.name for entry in os.scandir(path)]

    def files(self, path: str) -> Listing:
        return list(_walk(path, "", frozenset())) if os.path.isdir(path) else []

    def is_folder(self, path: str) -> bool:
        return os.path.isdir(path)


def _walk(folder: str, prefix: str, above: frozenset[str]) -> Iterator[tuple[str, int, str]]:
    """Yields the files under a folder. It follows links, but not round in a circle."""
    if (real := os.path.realpath(folder)) in above:
        return
    with as_faults(folder):
        entries = [entry for entry in os.scandir(folder) if not is_hidden(entry.name) or entry.name in TABLE_LOGS]
    for entry in entries:
        if entry.name in TABLE_LOGS:
            yield prefix + entry.name, 0, ""
            continue
        with as_faults(entry.path):
            status = entry.stat()
        if stat.S_ISDIR(status.st_mode):
            yield from _walk(entry.path, f"{prefix}{entry.name}/", above | {real})
        elif stat.S_ISREG(status.st_mode):
            yield prefix + entry.name, *stat_of(status)
