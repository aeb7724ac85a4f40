"""Finding the stored rows that a list of origins names, also where the data has moved since the list was made.

A row is known by its file and its number there, which takes no counting and stays true as a corpus grows. Many datasets
have files of the same names, so a file that is named in another place is taken for ours only if nothing speaks against
that, and else refused.
"""

import functools
import json
import operator
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from feedline._checks import listed, refuse_url_as_path
from feedline._lazy import cached_property
from feedline.dataset.pipeline import Origin, sources_of
from feedline.dataset.stage import Stage
from feedline.errors import ConfigError, printable
from feedline.formats.registry import without_codec
from feedline.formats.snapshots import shared_ending
from feedline.formats.source import Source, common_path
from feedline.native import Ints
from feedline.order.grouping import groups
from feedline.order.keys import digest

_HEAD = 1 << 16  # bytes of a file that tell it from another
_MOST_ROWS = 2**62


class _Place(NamedTuple):
    """This is what the origins in one file have in common."""

    source: str | None
    file: str | None
    checksum: str | None  # only `feedline show` records one


class OriginList:
    """This holds any number of origins as arrays. `row_in_source` is -1 where it is not known."""

    def __init__(self, origins: Any) -> None:
        is_path = isinstance(origins, str | os.PathLike)
        self.path = os.fsdecode(origins) if is_path else None
        numbers: dict[tuple[Any, ...], int] = {}
        values: list[int] = []
        for origin in _flattened(_read(self.path) if self.path is not None else origins):
            try:
                source, file, row, row_in_source, checksum = _fields(origin)
                values += numbers.setdefault((source, file, checksum), len(numbers)), row, row_in_source
            except (TypeError, ValueError, LookupError):
                raise self._not_an_origin(origin) from None
        self.places = [_Place(*each) for each in numbers]
        self.place_ids, self.rows, self.rows_in_source = np.array(values, np.int64).reshape(-1, 3).T

    def _not_an_origin(self, value: Any) -> ConfigError:
        return ConfigError(
            f"exclude takes origins as rows_at returns them, or a file from `feedline show --out`. {value!r:.200}"
            f"{f' in {self.path}' if self.path else ''} is none: an origin needs a `row` that is an integer, and a "
            '`file` or a `source`. In a folder of media, a whole file is {"file": "photos/a.jpg", "row": 0}.'
        )

    def refusal(self, item: int, reason: str) -> ConfigError:
        source, file, _ = self.places[self.place_ids[item]]
        listed_in = f", listed in {self.path}," if self.path else ""
        return ConfigError(f"Row {self.rows[item]} of {file or source}{listed_in} cannot be excluded: {reason}")


def _read(path: str) -> Iterator[Any]:
    """Yields the values in a file of JSON Lines, or the one in a file of JSON."""
    refuse_url_as_path(path)
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read()
        data = data.decode(json.detect_encoding(data)).encode()
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"Cannot read the origins in {path}: {getattr(error, 'strerror', error)}.") from error
    is_indented = re.match(rb"\s*[\[{]\s*\n|\s*\[.*,\s*\n", data)
    for number, line in enumerate([data] if is_indented else data.splitlines(), start=1):
        try:
            yield msgspec.json.decode(line) if line.strip() else ()
        except (msgspec.DecodeError, RecursionError) as error:
            raise ConfigError(f"{path} must hold origins as JSON, one a line. In line {number:,}: {error}.") from error


def _flattened(value: Any) -> Iterator[Any]:
    """Yields the origins in any nesting of lists, packs, and the reports of `feedline show --json`."""
    pending = [iter([value])]
    while pending:
        for item in pending[-1]:
            if (inner := None if type(item) is Origin else _contents(item)) is None:
                yield item
            else:
                pending.append(iter(inner))
                break
        else:
            pending.pop()


def _contents(value: Any) -> Iterable[Any] | None:
    if isinstance(value, Mapping):
        inner = value.get("origins", value.get("rows"))
        return inner if isinstance(inner, list) else None
    if isinstance(value, list | tuple) and len(value) == len(Origin._fields) and isinstance(value[0], str):
        return getattr(value, "documents", None)
    return value if isinstance(value, Iterable) and not isinstance(value, str | bytes) else None


def _fields(origin: Any) -> tuple[str | None, str | None, int, int, str | None]:
    if isinstance(origin, list | tuple):
        (source, file, row, row_in_source), checksum = origin, None
    else:
        row, get = origin["row"], origin.get
        source, file, row_in_source, checksum = get("source"), get("file"), get("row_in_source"), get("checksum")
    row, row_in_source = operator.index(row), -1 if row_in_source is None else operator.index(row_in_source)
    file = None if file is None else os.fsdecode(file)
    if not (0 <= row < _MOST_ROWS and -1 <= row_in_source < _MOST_ROWS and (file or isinstance(source, str))):
        raise ValueError
    return source, file, row, row_in_source, checksum


def as_lines(documents: Sequence[tuple[Origin, str]], stage: Stage) -> Iterator[bytes]:
    """Yields a file of origins, each with some text to know it by, and a checksum to know its file by if that moves."""
    by_name = {name: files for files in map(SourceFiles, sources_of(stage)) for name in files.urls}
    checksum_of = functools.cache(lambda file: by_name[without_codec(file)].checksum(file))
    for origin, text in documents:
        checksum = {"checksum": checksum_of(origin.file)} if origin.file else {}
        line = json.dumps({**origin._asdict(), **checksum, "text": printable(text)}, ensure_ascii=False)
        yield f"{line}\n".encode(errors="backslashreplace")


# The files of a source


class SourceFiles:
    """This knows a source's files, without counting its rows. A file's name here lacks any suffix for compression."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._stored = {file.url: file for file in source.files}
        urls = list(self._stored)
        if source.is_counted and source.layout.rows and source.origins(np.array([0]))[0][0]:
            rows = np.arange(source.layout.rows) if source.rows_are_files else source.layout.starts[:-1]
            urls += filter(None, source.origins(rows)[0])
        self.urls = {without_codec(url): url for url in urls}

    def by_path_in_folder(self) -> dict[str, str]:
        """Returns the names by the part of them that stays the same if the data moves."""
        folder = common_path(map(posixpath.dirname, self.urls))
        return {name.removeprefix(folder).lstrip("/"): name for name in self.urls}

    def checksum(self, name: str) -> str:
        """Tells one of the files from that of the same name in other data.

        It is the file's own. Where a format does not list its files, that may be out of reach, so the source's follows.
        """
        url = self.urls[without_codec(name)]
        if url in self._stored:
            return self._own_checksum(url)
        is_raw = without_codec(url) == url  # a copy of an MDS dataset may be read from either form of a shard
        return f"{self._own_checksum(url) if is_raw else ''} {self._source_checksum}"

    def has_checksum(self, name: str, checksum: str) -> bool:
        pairs = zip(self.checksum(name).split(" "), str(checksum).split(" "), strict=False)
        return next((ours == theirs for ours, theirs in pairs if ours and theirs), False)

    def _own_checksum(self, url: str) -> str:
        if file := self._stored.get(url):
            return digest(str(file.size), file.read(0, _HEAD))
        return _checksum_of(url) if os.path.isfile(url) else ""

    @cached_property
    def _source_checksum(self) -> str:
        return self.source.checksum() or ""

    def differs_from(self, path: str, name: str) -> bool:
        """Tells whether a local file is known to have other contents than one of ours."""
        url = self.urls[name]
        if posixpath.basename(path) != posixpath.basename(url):  # only one of them is compressed
            return False
        return self._own_checksum(url) not in ("", _checksum_of(path))

    @cached_property
    def row_counts(self) -> dict[str, int]:
        """These are the rows of each file with which a block ends."""
        if self.source.rows_are_files:
            return dict.fromkeys(self.urls, 1)
        starts = self.source.layout.starts
        files, last_rows = self.source.origins(starts[1:] - 1)
        following = [*self.source.origins(starts[:-1])[0][1:], None]
        ends = zip(files, last_rows.tolist(), following, strict=True)
        return {without_codec(file): row + 1 for file, row, next_file in ends if file and file != next_file}


def _checksum_of(path: str) -> str:
    with open(path, "rb") as file:
        return digest(str(os.fstat(file.fileno()).st_size), file.read(_HEAD))


class ListedRows:
    """These are the rows of one source that a list names."""

    def __init__(self, files: SourceFiles, origins: OriginList, names: Mapping[int, str | None], unsure: set[int]):
        """`names` has our file for each of the list's places here. Only its path speaks for an `unsure` one."""
        self._source, self._origins, self._names, self._unsure = files.source, origins, names, unsure
        self._numbers = {name: number for number, name in enumerate(dict.fromkeys(names.values()))}
        by_place = np.full(len(origins.places), -1)
        by_place[list(names)] = [self._numbers[name] for name in names.values()]
        self._items = np.flatnonzero(by_place[origins.place_ids] >= 0)
        self._file_ids, rows = by_place[origins.place_ids[self._items]], origins.rows[self._items]
        self._stride = int(rows.max()) + 1
        if self._stride * len(self._numbers) > _MOST_ROWS:
            raise origins.refusal(self._items[rows.argmax()], "no file has so many rows.")
        self._keys = np.sort(self._file_ids * self._stride + rows)
        self._unchecked: SourceFiles | None = files
        self.check()

    def has_file(self, url: str | None) -> bool:
        return (url and without_codec(url)) in self._numbers

    def among(self, files: Sequence[str | None], rows: Ints) -> NDArray[np.bool_]:
        """Tells which rows of some files are listed."""
        keys = np.where(rows < self._stride, self._ids_of(files) * self._stride + rows, -1)
        return np.asarray(self._keys.take(np.searchsorted(self._keys, keys), mode="clip") == keys)

    def _ids_of(self, files: Sequence[str | None]) -> Ints:
        ids = {url: self._numbers.get(url and without_codec(url), -1) for url in set(files)}
        return np.fromiter(map(ids.__getitem__, files), np.int64, len(files))

    def check(self) -> None:
        """Refuses a row that its file does not have. That waits until something else has counted the rows."""
        if not ((files := self._unchecked) and self._source.is_counted):
            return
        origins, items, length = self._origins, self._items, self._source.layout.rows
        rows, numbers = origins.rows[items], origins.rows_in_source[items]
        agrees = (numbers >= 0) & (numbers < length)
        if agrees.any():
            its_files, its_rows = self._source.origins(numbers[agrees])
            agrees[agrees] = (self._ids_of(its_files) == self._file_ids[agrees]) & (its_rows == rows[agrees])
        for place, some in groups(origins.place_ids[others := items[~agrees]]):
            name, some = self._names[place], others[some]
            if place in self._unsure and len(odd := some[origins.rows_in_source[some] >= 0]):
                raise origins.refusal(odd[0], f"it is from other data, as {name} has its rows in other places.")
            count = files.row_counts.get(name, _MOST_ROWS) if name else length
            if len(odd := some[origins.rows[some] >= count]):
                raise origins.refusal(odd[0], f"{name or self._source.name} has only {count:,} rows.")
        self._unchecked = None


# Matching a list to a pipeline


def rows_listed(origins: OriginList, stage: Stage) -> dict[Source, ListedRows]:
    """Returns the listed rows of each source. An origin that none of them has is an error."""
    matcher = _Matcher(origins, stage)
    names: dict[SourceFiles, dict[int, str | None]] = defaultdict(dict)
    unsure: set[int] = set()
    for number, place in enumerate(origins.places):
        try:
            matches, is_sure = matcher.matches(place)
        except _NoMatch as reason:
            raise origins.refusal(int((origins.place_ids == number).argmax()), str(reason)) from None
        unsure.update(() if is_sure else [number])
        for files, name in matches:
            names[files][number] = name
    return {files.source: ListedRows(files, origins, each, unsure) for files, each in names.items()}


class _NoMatch(Exception):
    pass


_Match = tuple[SourceFiles, str | None]


class _Matcher:
    def __init__(self, origins: OriginList, stage: Stage) -> None:
        self._known_as: dict[Source, set[str]] = defaultdict(set)
        for source, names in _named_sources(stage, ()):
            self._known_as[source].update([source.name, *names])
        self._sources = list(map(SourceFiles, self._known_as)) if origins.places else []
        self._by_name = _indexed((name, (files, name)) for files in self._sources for name in files.urls)
        self._verdicts: dict[tuple[SourceFiles, str], bool | None] = {}

    def matches(self, place: _Place) -> tuple[list[_Match], bool]:
        """Returns the sources that have a place, each with its name for the file, and whether that is certain."""
        if not place.file:
            return [(self._in_memory(place), None)], True
        old_name = without_codec(place.file)
        if found := self._by_name.get(old_name) or self._by_name.get(os.path.abspath(old_name)):
            return self._alike(place, found), True
        moved = list(self._moved(place, old_name))
        if not moved:
            raise _NoMatch(
                f"it is from other data. The dataset reads {listed((each.name for each in self._known_as), 5)}. If "
                "that is a copy, give the origin the file's present path."
            )
        found = self._named(place, [match for match, _ in moved])
        shared = {name: shared_ending(old_name, name) for _, name in found if name}
        if len(nearest := [name for name in shared if shared[name] == max(shared.values())]) > 1:
            raise _NoMatch(f"that may now be any of {listed(nearest, 5)}. Give the origin the file's present path.")
        return self._alike(place, self._by_name[nearest[0]]), any(sure for (_, its), sure in moved if its == nearest[0])

    def _named(self, place: _Place, found: list[_Match]) -> list[_Match]:
        return [match for match in found if place.source in self._known_as[match[0].source]] or found

    def _alike(self, place: _Place, found: list[_Match]) -> list[_Match]:
        """Sources may cut one file into different rows, as with `seq_len`. Then the origin's source decides."""
        if len(found) == 1:
            return found
        first, *others = (files.source.shapes() for files, _ in self._named(place, found))
        if any(_cut_differently(first, shapes) for shapes in others):
            raise _NoMatch("several sources cut that file into different rows. Call exclude on the one that is meant.")
        return [match for match in found if not _cut_differently(first, match[0].source.shapes())]

    def _in_memory(self, place: _Place) -> SourceFiles:
        known_as = self._known_as
        found = [files for files in self._sources if not files.urls and place.source in known_as[files.source]]
        if len(found) > 1:
            raise _NoMatch(
                f"{len(found)} sources go by that name, and have no files to tell them apart. Call exclude on the one "
                f"that is meant, with {found[0].source.name!r} as the origin's source."
            )
        if not found:
            names = sorted(set().union(*known_as.values()))
            raise _NoMatch(
                f"it is from other data. The dataset's sources are {listed(names, 8)}. If it has a name from a "
                "mixture, call exclude on that mixture."
            )
        return found[0]

    @cached_property
    def _by_path_in_folder(self) -> dict[str, list[_Match]]:
        each = ((files, files.by_path_in_folder()) for files in self._sources)
        return _indexed((path, (files, name)) for files, names in each for path, name in names.items())

    def _moved(self, place: _Place, old_name: str) -> Iterator[tuple[_Match, bool]]:
        """Yields our files that may be one that has moved, and whether they surely are. A folder is judged once."""
        parts = old_name.split("/")
        for cut in range(len(parts)):
            for files, name in self._by_path_in_folder.get("/".join(parts[cut:]), ()):
                if (key := (files, "/".join(parts[:cut]))) not in self._verdicts:
                    self._verdicts[key] = _is_copy(place, files, name or "", len(parts) - cut)
                if (verdict := self._verdicts[key]) is not False:
                    yield (files, name), bool(verdict)


def _is_copy(place: _Place, files: SourceFiles, name: str, depth: int) -> bool | None:
    """Tells whether our file is the origin's, or returns None if only the last `depth` parts of its path say so."""
    assert place.file
    if place.checksum and not files.has_checksum(name, place.checksum):
        return False
    if os.path.isfile(place.file) and os.access(place.file, os.R_OK):
        return not files.differs_from(place.file, name)
    if place.checksum:
        return True
    # A local file that is gone has surely moved. No store is asked about a URL, so there the folder's name must agree.
    is_other_folder = shared_ending(without_codec(place.file), name) <= depth
    return False if "://" in place.file and is_other_folder else None


def _cut_differently(first: set[Any], second: set[Any]) -> bool:
    shapes = dict(first)
    return any(name in shapes and (name, shape) not in first for name, shape in second)


def _indexed(pairs: Iterable[tuple[str, _Match]]) -> dict[str, list[_Match]]:
    index: dict[str, list[_Match]] = {}
    for key, match in pairs:
        index.setdefault(key, []).append(match)
    return index


def _named_sources(stage: Stage, names: tuple[str, ...]) -> Iterator[tuple[Source, tuple[str, ...]]]:
    """Yields each source, with the names that the mixtures above it give it."""
    if stage.source:
        yield stage.source, names
    for each, name in zip(stage.inputs, stage.input_names if stage.names_rows else repeat(None), strict=False):
        yield from _named_sources(each, (*names, name) if name else names)
