"""The listing of a folder that may hold millions of files, as arrays, and what kind of data it shows.

A large local listing is kept. It holds for as long as no folder's time changes, since adding, removing or renaming a
file changes that. Writing to a file does not, so each read compares the file with the listing.
"""

from __future__ import annotations

import contextlib
import os
import posixpath
import stat
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import BinaryIO, NamedTuple

import msgspec
import numpy as np

from feedline._checks import listed
from feedline._lazy import cached_property
from feedline._progress import progress_bar
from feedline.errors import ConfigError, DataError, printable
from feedline.formats.registry import MDS_MARKER, format_of, installed_format_of
from feedline.native import Bytes, Ints
from feedline.order.keys import digest
from feedline.storage.cache import Cache, CacheFull
from feedline.storage.derived import Arrays, derived_arrays, find_derived_arrays
from feedline.storage.faults import explaining_faults
from feedline.storage.listing import StoredFile, answered_once, file_at, is_note, listing_of, look_up_each, paths_under
from feedline.storage.stores.base import Listing, Location, Stat, is_hidden, media_kind, stem_of, without_hidden
from feedline.storage.stores.local import as_faults, stat_of

METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
CAPTIONS = {".txt": "text", ".caption": "text", ".json": "json"}
"""The suffixes of the files that go with an image or a clip of the same name, and the column of each."""

WORTH_KEEPING = 10_000
"""A tree with fewer files is listed anew each time, which takes a tenth of a second at most."""

_VERSION = 1  # of all that is kept; raise it when a listing would show something else
_GLANCE = 1000  # entries
_TICK, _COARSE_TICK = 12_000_000, 2_000_000_000  # nanoseconds within which a file's times may not move on
_LARGEST_NOTE = 1 << 20
_CALLER_OF_OPEN = 6  # as a warning's stacklevel


class Strings(NamedTuple):
    """Many strings in two arrays. Each is followed by a newline and a zero, which no path or tag holds together."""

    text: Bytes
    starts: Ints

    @classmethod
    def of(cls, strings: Sequence[str]) -> Strings:
        text = np.frombuffer(os.fsencode("\n\0".join([*strings, ""])), np.uint8)
        return cls(text, np.append(0, np.flatnonzero((text[:-1] == ord("\n")) & (text[1:] == 0)) + 2))

    def at(self, numbers: Ints) -> list[str]:
        text, spans = self.text.data, zip(self.starts[numbers].tolist(), self.starts[numbers + 1].tolist(), strict=True)
        return _split(b"".join([text[start:stop] for start, stop in spans]))

    def all(self) -> list[str]:
        return _split(self.text.tobytes())


def _split(text: bytes) -> list[str]:
    return os.fsdecode(text).split("\n\0")[:-1]


class Tree:
    """The files at some locations, in their order and then by path. Paths count from `root`, which holds them all."""

    def __init__(self, root: Location, arrays: Arrays, key: str, cache: Cache | None, is_reused: bool = False) -> None:
        self.root, self.key = root, key
        self.paths, self._tags = Strings(*arrays[:2]), Strings(*arrays[2:4])
        self.sizes, self.counts = arrays[4:]  # of each file; and of the files in each location, or -1 if it is a file
        self._cache = cache if key and len(self.sizes) >= WORTH_KEEPING else None
        self._reused_at = time.time_ns() if is_reused else None
        if is_reused:
            time.sleep(_TICK / 1e9)  # so that whatever is written from now on has a later time

    def kept(self, name: str, compute: Callable[[], Arrays]) -> Arrays:
        """Returns something that follows from the paths, and is kept if the tree is."""
        return derived_arrays(f"{name} of {self.key}", compute, cache=self._cache)

    @cached_property
    def survey(self) -> Survey:
        def count() -> Arrays:
            return [np.frombuffer(msgspec.json.encode(_survey(self.paths.all(), self.sizes.tolist())), np.uint8)]

        return msgspec.json.decode(self.kept("survey", count)[0].data, type=Survey)

    def files(self, numbers: Ints) -> list[StoredFile]:
        found = zip(self.paths.at(numbers), self.sizes[numbers].tolist(), self._tags.at(numbers), strict=True)
        store, prefix = self.root.store, posixpath.join(self.root.path, "")
        return [StoredFile(Location(store, prefix + path), size, tag) for path, size, tag in found]

    def as_opened(self, file: StoredFile) -> StoredFile:
        """Returns a file as it was when the dataset was opened, which a reused listing may be older than."""
        if self._reused_at is not None:
            with contextlib.suppress(OSError):
                if (status := os.stat(file.location.path)).st_ctime_ns <= self._reused_at:
                    return StoredFile(file.location, *stat_of(status))
        return file

    def identity(self) -> str:
        """Returns a text for cache keys, which changes whenever a file does. It may have to look at every file."""
        digests = []
        for start in range(0, len(self.sizes), WORTH_KEEPING):
            files = self.files(np.arange(start, min(start + WORTH_KEEPING, len(self.sizes))))
            digests.append(digest("\n".join(self.as_opened(file).identity for file in files), size=16))
        return digest(*digests, size=16)


def tree_of(locations: Sequence[Location], cache: Cache | None) -> Tree:
    """Returns the tree of some files and folders."""
    name = f"tree {_VERSION} {digest(repr([location.key for location in locations]), size=16)}"
    if len({location.store.key("") for location in locations}) > 1:
        raise ConfigError(
            "These images or clips lie in several stores. Open each store's, and join them with fl.concat."
        )
    with explaining_faults():
        return answered_once(
            name, lambda: (_on_disk if locations[0].store.is_local else _in_store)(locations, name, cache)
        )


def _in_store(locations: Sequence[Location], name: str, cache: Cache | None) -> Tree:
    """A store has nothing like a folder's time, so it is listed anew."""

    def files_at(location: Location) -> Listing:
        is_named_like_a_file = media_kind(location.path) or format_of(location.path) or _is_caption(location.path)
        if is_named_like_a_file and (file := file_at(location, cache)):
            return [("", file.size, file.tag)]
        if not (listing := listing_of(location, cache)):
            raise DataError(f"There are no files at {location.url}. Check the path.")
        return listing

    root, arrays = _joined(locations, look_up_each(locations, files_at))
    return Tree(root, arrays, f"{name} {digest(*arrays, size=16)}", cache)


def _joined(locations: Sequence[Location], listings: Sequence[Listing]) -> tuple[Location, Arrays]:
    """Returns the folder that holds some locations, and the arrays of their tree. A file is listed as ""."""
    counts = np.array([-1 if listing and not listing[0][0] else len(listing) for listing in listings])
    root, paths = _root_of(locations, counts), []
    for location, listing, count in zip(locations, listings, counts, strict=True):
        place = location.path[len(root.path) :].lstrip("/")
        prefix = f"{place}/" if place and count >= 0 else place
        paths += [prefix + file[0] for file in listing]
    if len(locations) > 1 and len(set(paths)) < len(paths):
        twice = (root / Counter(paths).most_common(1)[0][0]).url
        raise ConfigError(f"The paths overlap: {twice} is named twice. To repeat data, use ds.repeat.")
    sizes = np.array([file[1] for listing in listings for file in listing], np.int64)
    tags = Strings.of([file[2] for listing in listings for file in listing])
    return root, [*Strings.of(paths), *tags, sizes, counts]


def _root_of(locations: Sequence[Location], counts: Ints) -> Location:
    pairs = zip(locations, counts.tolist(), strict=True)
    folders = {posixpath.dirname(location.path) if count < 0 else location.path for location, count in pairs}
    return locations[0]._replace(path=posixpath.commonpath(folders))


# On a disk


def _on_disk(locations: Sequence[Location], name: str, cache: Cache | None) -> Tree:
    if tree := _reused(locations, name, cache):
        return tree
    with cache.scans.locked(name) if cache else contextlib.nullcontext():  # one of a node's ranks does the listing
        if tree := _reused(locations, name, cache):
            return tree
        with progress_bar("Listing", 0, " files") as bar:
            walk = _Walk(bar.update)
            root, arrays = _joined(locations, [walk.files_at(location.path) for location in locations])
        key = _key_of(name, walk.folders) if walk.is_settled else ""
        tree = Tree(root, arrays, key, cache)
        if cache and key and len(tree.sizes) >= WORTH_KEEPING:
            derived_arrays(key, lambda: arrays, cache=cache)
            _note_folders(cache, name, list(walk.folders))
        return tree


def _reused(locations: Sequence[Location], name: str, cache: Cache | None) -> Tree | None:
    """Returns the kept tree of some locations, if none of its folders has changed."""
    if not (cache and (entry := cache.scans.open(name))):
        return None
    try:
        with entry:
            key = _key_of(name, {folder: stat_of(os.stat(folder)) for folder in _split(entry.read())})
    except OSError:
        return None
    if not (arrays := find_derived_arrays(key, cache=cache)):
        return None
    return Tree(_root_of(locations, arrays[-1]), arrays, key, cache, is_reused=True)


def _note_folders(cache: Cache, name: str, folders: list[str]) -> None:
    text = Strings.of(folders).text.tobytes()

    def write(file: BinaryIO) -> str:
        file.write(text)
        return ""

    with contextlib.suppress(OSError, CacheFull):
        cache.scans.store(name, len(text), write).file.close()


def _key_of(name: str, folders: dict[str, Stat]) -> str:
    return f"{name} {digest(repr([(path, found.lasting_tag) for path, found in folders.items()]), size=16)}"


class _Walk:
    """Lists local files, and notes the version that each folder had before it was listed."""

    def __init__(self, advance: Callable[[int], object]) -> None:
        self.folders: dict[str, Stat] = {}
        self.is_settled = True  # whether any later change is sure to give its folder another time
        self._advance = advance

    def files_at(self, path: str) -> Listing:
        if os.path.isdir(path):
            return sorted(self._under(path, "", frozenset()))
        with as_faults(path):
            return [("", *stat_of(os.stat(path)))]

    def _under(self, folder: str, prefix: str, above: frozenset[tuple[int, int]]) -> Listing:
        with as_faults(folder):
            status = os.stat(folder)
            if (place := (status.st_dev, status.st_ino)) in above:  # a link that leads round in a circle
                return []
            tick = _TICK if status.st_ctime_ns % 10**9 else _COARSE_TICK
            self.is_settled &= abs(time.time_ns() - status.st_ctime_ns) > tick
            self.folders[folder], here, below = stat_of(status), [], []
            for entry in os.scandir(folder):
                if entry.name.startswith("."):
                    continue
                if not entry.is_dir():
                    here += _regular(entry)
                elif not is_hidden(entry.name):
                    below += self._under(entry.path, f"{prefix}{entry.name}/", above | {place})
        self._advance(len(here))
        return [(prefix + name, size, tag) for name, size, tag in without_hidden(here)] + below


def _regular(entry: os.DirEntry[str]) -> Listing:
    try:
        status = entry.stat()
    except OSError:
        with as_faults(entry.path):
            raise
    return [(entry.name, *stat_of(status))] if stat.S_ISREG(status.st_mode) else []


# What kind of data a tree holds


class Survey(msgspec.Struct):
    """A count of a tree's files."""

    media: dict[str, int]  # how many files there are of each kind, the commonest first
    media_size: int
    metadata: list[int]  # the numbers of such files
    others: int  # how many files of text or data there are that go with no image or clip
    others_size: int
    examples: list[str]  # of those, the largest first
    has_rows: bool  # whether any of those is of a kind that holds rows and nothing else, such as CSV or Parquet

    @property
    def kind(self) -> str:
        return next(iter(self.media), "")


def _survey(paths: list[str], sizes: list[int]) -> Survey:
    kinds, metadata, others = list(map(media_kind, paths)), [], []
    stems = {stem_of(path) for path, kind in zip(paths, kinds, strict=True) if kind}
    for number, path in enumerate(paths):
        if kinds[number] or (_is_caption(path) and stem_of(path) in stems):
            continue
        if posixpath.basename(path) in METADATA:
            metadata.append(number)
        elif not is_note(path) and (format_of(path) or _holds_rows(path)):
            others.append(number)
    names = [paths[number] for number in sorted(others, key=lambda number: -sizes[number])]
    return Survey(
        media=dict(Counter(filter(None, kinds)).most_common()),
        media_size=sum(size for size, kind in zip(sizes, kinds, strict=True) if kind),
        metadata=metadata,
        others=len(others),
        others_size=sum(sizes[number] for number in others if format_of(paths[number]) != "webdataset"),
        examples=list(map(printable, names[:3])),
        has_rows=any(map(_holds_rows, names)),
    )


def media_format(locations: Sequence[Location], cache: Cache | None) -> str | None:
    """Returns "imagefolder", "audiofolder" or "videofolder" if such files are the data at some locations.

    They are not if there is a table or the like beside them, or more text than them.
    """
    if not _shows_media(locations, cache):
        return None
    if not (survey := (tree := tree_of(locations, cache)).survey).media:
        return None
    count, format, where = survey.media[survey.kind], f"{survey.kind}folder", printable(tree.root.url)
    if survey.has_rows or survey.others > count or survey.others_size > survey.media_size:
        margin = 1 if survey.has_rows else 10  # a corpus may well have a few figures beside it
        if margin * survey.media_size > survey.others_size and margin * count > survey.others:
            message = f"In {where}, {listed(survey.examples)} may hold the rows, so {count:,} {survey.kind} files are"
            warnings.warn(
                f"{message} passed over. Choose with a pattern or format=, such as {format!r}.",
                stacklevel=_CALLER_OF_OPEN,
            )
        return None
    if 10 * count < 9 * sum(survey.media.values()) and not survey.metadata:
        raise ConfigError(
            f"{where} holds {' and '.join(f'{n:,} {kind} files' for kind, n in survey.media.items())}. Choose with a "
            f"pattern, or with format={format!r} or the like."
        )
    if survey.others_size >= _LARGEST_NOTE or 2 * survey.others > max(count, 2):
        message = f"In {where}, the {survey.kind} files are read, and files such as {listed(survey.examples)}"
        warnings.warn(f"{message} passed over. Pass format={format!r} to silence this.", stacklevel=_CALLER_OF_OPEN)
    return format


def _shows_media(locations: Sequence[Location], cache: Cache | None) -> bool:
    """Tells whether any image or clip is named, or lies in the first folder. It avoids listing one that is full."""
    if any(media_kind(location.path) for location in locations):
        return True
    if not (folder := next((location for location in locations if not format_of(location.path)), None)):
        return False
    if folder.store.is_local and any(map(media_kind, islice(_names_under(folder.path), _GLANCE))):
        return True
    return any(map(media_kind, paths_under(folder, cache)))


def _names_under(folder: str) -> Iterator[str]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            yield entry.name
            if not is_hidden(entry.name) and entry.is_dir():
                yield from _names_under(entry.path)


def _is_caption(path: str) -> bool:
    return path[path.rfind(".") :].lower() in CAPTIONS


def _holds_rows(path: str) -> bool:
    name = posixpath.basename(path).lower()
    if name == MDS_MARKER or name.endswith((".mds", ".lance")):
        return True
    if (format := format_of(name)) == "webdataset":  # one with no number may be the archive that these came out of
        return name.partition(".t")[0][-1:].isdigit() and name.endswith(".tar")
    return not _is_caption(name) if format else bool(installed_format_of(name))
