"""A folder of images, audio or video as a source: its opener, and the reading of whole files."""

from __future__ import annotations

import functools
import json
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from feedline import native
from feedline._checks import check_flag, columns_among, listed, one_of
from feedline._lazy import cached_property
from feedline.errors import ConfigError, DataError, error_for_row
from feedline.formats.columns import Column, Dense, Table, Values
from feedline.formats.detect import open_files
from feedline.formats.folders.rows import (
    NO_FILE,
    Rows,
    file_column,
    media_in,
    metadata_for,
    rows_of_files,
    rows_of_metadata,
)
from feedline.formats.media import ImageFile, Media
from feedline.formats.registry import format_named, format_of
from feedline.formats.source import Shape, Source, spread, try_digest
from feedline.formats.trees import Tree, tree_of
from feedline.native import Ints
from feedline.order.keys import digest
from feedline.order.layout import Layout, cumulative
from feedline.storage.blocks import FetchedBlocks, Fetcher
from feedline.storage.cache import Cache
from feedline.storage.derived import Arrays
from feedline.storage.fetching import FileContents
from feedline.storage.listing import StoredFile, identity_of
from feedline.storage.recycling import recycle_bytes
from feedline.storage.stores.base import Location, media_kind
from feedline.storage.stores.local import tag_of
from feedline.storage.threads import count_fetched, in_parallel

_BLOCK_ROWS = 256  # it shapes the order
_PROBED_ROWS, _DIGESTED_BYTES = 6, 1 << 16
_FILES_PER_THREAD = 16  # several threads hide the latency of a cold or networked disk
_CALLER_OF_OPEN = 5  # as a warning's stacklevel


def _opener(kind: str) -> Callable[..., FolderSource]:
    def open_folder(
        locations: Sequence[Location],
        split: str | None,
        columns: str | Iterable[str] | None,
        cache: Cache | None,
        *,
        classes: Sequence[str] | None = None,
        drop_labels: bool | None = None,
        drop_metadata: bool = False,
        encoding: str | None = None,
        delimiter: str | None = None,
        quoted: bool | None = None,
        skip_lines: int | None = None,
        names: Sequence[str] | None = None,
        dtypes: Mapping[str, Any] | None = None,
        decimal: str | None = None,
    ) -> FolderSource:
        syntax = {"encoding": encoding, "delimiter": delimiter, "quoted": quoted, "skip_lines": skip_lines}
        given: dict[str, Any] = {**syntax, "names": names, "dtypes": dtypes, "decimal": decimal}
        for_metadata = {name: value for name, value in given.items() if value is not None}
        one_of("drop_labels", drop_labels, (None, False, True))
        are_names = isinstance(classes, list | tuple) and all(isinstance(name, str) for name in classes)
        if classes is not None and not (are_names and len(set(classes)) == len(classes)):
            raise ConfigError(f"classes must be a list with a different name for each class, not {classes!r}.")
        tree = tree_of(locations, cache)
        paths = functools.cache(tree.paths.all)  # these two are not needed once the rows have been kept
        chosen = functools.cache(lambda: media_in(tree, paths(), kind, split))

        metadata, found = (
            None,
            [] if check_flag("drop_metadata", drop_metadata) else tree.survey.metadata,
        )
        if found:
            (numbers,) = tree.kept(f"{kind} metadata {split!a}", lambda: [metadata_for(paths(), chosen(), found)])
            metadata = _open_metadata(list(map(tree.as_opened, tree.files(numbers))), cache, for_metadata)
        if for_metadata and not metadata:
            raise ConfigError(f"{tree.root.url} is read without metadata, so it has no use for {listed(for_metadata)}.")
        if metadata and (classes is not None or drop_labels is False):
            raise ConfigError(f"{metadata.name} gives the columns. For labels by folder, pass drop_metadata=True.")

        def choose() -> Arrays:
            if metadata:
                return rows_of_metadata(tree, paths(), chosen(), kind, metadata).as_arrays()
            return rows_of_files(paths(), chosen(), kind, drop_labels, classes, tree.root.url).as_arrays()

        identity = metadata and identity_of(metadata.files)
        settings = ascii([kind, split, classes, drop_labels, identity, *for_metadata.items()])
        rows = Rows.of_arrays(tree.kept(f"rows {settings}", choose))
        for remark in rows.remarks:
            warnings.warn(remark, stacklevel=_CALLER_OF_OPEN)
        return FolderSource(tree, rows, kind, metadata, columns, cache, settings)

    return open_folder


open_images, open_audio, open_videos = map(_opener, ("image", "audio", "video"))


def _open_metadata(files: list[StoredFile], cache: Cache | None, options: dict[str, Any]) -> Source | None:
    if not files:
        return None
    examples = {format_of(file.name): file.url for file in files}
    if len(examples) > 1:
        raise DataError(f"There is metadata of several kinds: {listed(examples.values())}. Keep only one kind.")
    format = format_named(next(iter(examples)))
    format.check_options(options, files[0].url)
    return open_files(format, files, None, cache, options).counted()


class FolderSource(Source):
    """Rows of which each is a file, or names some. It holds arrays, and no Python object for a file."""

    rows_are_files = True

    def __init__(
        self,
        tree: Tree,
        rows: Rows,
        kind: str,
        metadata: Source | None,
        columns: str | Iterable[str] | None,
        cache: Cache | None,
        settings: str,
    ) -> None:
        self.format, self.name, self._cache = f"{kind}folder", tree.root.url, cache
        self._tree, self._rows, self._kind, self._metadata, self._settings = tree, rows, kind, metadata, settings
        if metadata:
            names = [file_column(name, kind) or name for name in metadata.columns]
            if len(set(names)) < len(names):
                raise DataError(f"The columns of {metadata.name} would become {listed(names)}. Rename one of them.")
        else:
            names = [kind, *["label"] * (rows.labels is not None), *list(rows.files)[1:]]
        self.columns = tuple(names) if columns is None else columns_among(columns, names)
        self.layout = Layout.even(len(rows.in_metadata if metadata else rows.files[kind]), _BLOCK_ROWS)
        self._downloads = None if tree.root.store.is_local or not cache else _Downloads(self, tree, cache)

    def read(self, rows: Ints, columns: Sequence[str]) -> Table:
        table: Table = {}
        if self._metadata and (others := [name for name in columns if name not in self._rows.files]):
            table = self._metadata.read(self._rows.in_metadata[rows], others)
        for name in columns:
            if name in self._rows.files:
                table[name] = self._column_of_files(name, rows)
            elif name not in table:
                table[name] = Dense(self._rows.labels[rows], python_numbers=True)
        return {name: table[name] for name in columns}

    def _column_of_files(self, name: str, rows: Ints) -> Column:
        numbers, counts = self._files_of(name, rows)
        present = np.flatnonzero(numbers != NO_FILE)
        files = self._tree.files(numbers[present])
        is_caption = not self._metadata and name != self._kind
        values: list[Any] = [None] * len(numbers)
        for place, file, data in zip(present.tolist(), files, self._contents(files), strict=True):
            if is_caption:
                values[place] = _caption(name, data, file)
            else:
                values[place] = ImageFile(data) if (media_kind(file.location.path) or self._kind) == "image" else data
        if counts is not None:
            values = [values[start:stop] for start, stop in pairwise(cumulative(counts).tolist())]
        return Values(values, stackable=False) if is_caption else Media(values)

    def _files_of(self, name: str, rows: Ints) -> tuple[Ints, Ints | None]:
        """Returns the numbers of some rows' files in a column, and how many each row has if the column has lists."""
        if (starts := self._rows.starts.get(name)) is None:
            return self._rows.files[name][rows], None
        counts = starts[rows + 1] - starts[rows]
        places = np.repeat(starts[rows] - cumulative(counts)[:-1], counts) + np.arange(counts.sum())
        return self._rows.files[name][places], counts

    def files_of_row(self, row: int) -> list[int]:
        """Returns the numbers of the files that are read for a row."""
        columns = [self._files_of(name, np.array([row]))[0] for name in self._rows.files if name in self.columns]
        return [number for numbers in columns for number in numbers.tolist() if number != NO_FILE]

    def sizes_of(self, rows: Ints) -> Ints:
        """Returns how many bytes each row has in the files that are read for it."""
        total = np.zeros(len(rows), np.int64)
        for name in set(self.columns).intersection(self._rows.files):
            numbers, counts = self._files_of(name, rows)
            sizes = self._tree.sizes[numbers] * (numbers != NO_FILE)
            total += sizes if counts is None else np.diff(cumulative(sizes)[cumulative(counts)])
        return total

    def _contents(self, files: list[StoredFile]) -> list[bytes]:
        if not self._tree.root.store.is_local:
            return in_parallel(lambda file: file.read(0, file.size, self._cache), files)
        recycle_bytes()
        shares = [files[start : start + _FILES_PER_THREAD] for start in range(0, len(files), _FILES_PER_THREAD)]
        return [data for share in in_parallel(self._read_local, shares, 1 << 26) for data in share]

    def _read_local(self, files: list[StoredFile]) -> list[bytes]:
        contents, times = native.read_files([file.location.path for file in files], [file.size for file in files])
        count_fetched(sum(map(len, contents)))
        for number, (file, found) in enumerate(zip(files, times.tolist(), strict=True)):
            if tag_of(*found) != file.tag:  # the slow way tells a harmless change from one to report
                contents[number] = _read_whole(self._tree.as_opened(file))
        return contents

    def _first_files(self, rows: Ints) -> Ints:
        """Returns each row's first file in the first column of files, or NO_FILE."""
        numbers, counts = self._files_of(next(iter(self._rows.files)), rows)
        return numbers if counts is None else np.where(counts, np.append(numbers, 0)[cumulative(counts)[:-1]], NO_FILE)

    def origins(self, rows: Ints) -> tuple[Sequence[str | None], Ints]:
        numbers = self._first_files(rows)
        files = zip(self._tree.files(np.maximum(numbers, 0)), numbers.tolist(), strict=True)
        return [None if number == NO_FILE else file.url for file, number in files], np.zeros_like(rows)

    def fingerprint(self) -> list[str | None]:
        def digest_of(row: int) -> str:
            files = map(self._tree.as_opened, self._tree.files(np.array(self.files_of_row(row), np.int64)))
            return digest(*(file.read(0, _DIGESTED_BYTES, self._cache) for file in files), size=4)

        return [
            try_digest(self.name, functools.partial(digest_of, row)) for row in spread(self.layout.rows, _PROBED_ROWS)
        ]

    def checksum(self) -> str:
        """It covers the files' names, and their labels or metadata. A kept listing cannot vouch for their sizes."""
        return str(self._tree.kept(f"checksum {self._settings}", lambda: [np.array([self._checksum()])])[0][0])

    def _checksum(self) -> str:
        numbers = self._first_files(np.arange(self.layout.rows))
        names = [path.rpartition("/")[2] for path in self._tree.paths.at(numbers[numbers != NO_FILE])]
        labels = np.array([] if self._rows.labels is None else self._rows.labels, "<i8")
        return digest(ascii(names), labels, (self._metadata and self._metadata.checksum()) or "")

    def cache_key(self) -> str:
        return f"{self._identity} {self._settings}"

    @cached_property
    def _identity(self) -> str:
        return self._tree.identity()

    def schema(self) -> list[str]:
        classes = f"label: one of {len(self._rows.classes):,} classes, {listed(self._rows.classes, 5)}"
        return sorted(classes if name == "label" and self._rows.classes else name for name in self.columns)

    def shapes(self) -> set[Shape]:
        return {shape for shape in self._metadata.shapes() if shape[0] in self.columns} if self._metadata else set()

    def largest_rows(self) -> int:
        sizes = self.sizes_of(np.array(spread(self.layout.rows, _BLOCK_ROWS), np.int64))
        return int(sizes.sum()) // max(len(sizes), 1)

    def fetched_blocks(self) -> FetchedBlocks | None:
        return self._downloads


def _read_whole(file: StoredFile) -> bytes:
    file.require_unchanged()  # reading an empty file would not look at it
    return file.read(0, file.size)


def _caption(column: str, data: bytes, file: StoredFile) -> Any:
    """Decodes a caption as an editor may have saved it, less the line break at its end."""
    try:
        if column == "json":
            return json.loads(data)
        text = data.decode("utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
        return text.replace("\r\n", "\n").rstrip("\n")
    except (ValueError, RecursionError) as error:
        raise error_for_row(f"Cannot read {file.url}", error) from error


class _Downloads(FetchedBlocks):
    """The files of a folder in a store. Here each row is a block, so a node fetches only the files that it reads."""

    def __init__(self, source: FolderSource, tree: Tree, cache: Cache) -> None:
        self._source, self._tree, rows = source, tree, source.layout.rows
        super().__init__(np.arange(rows + 1), source.sizes_of(np.arange(rows)), rows, Fetcher(cache, since=0), True)

    def fetch_ahead(self, block: int, lease: float) -> None:
        for key in self.keys_of(block) if self.fetcher.on_disk else ():
            self.fetcher.fetch_ahead(self._contents_of(key), lease)

    def keys_of(self, block: int) -> list[int]:
        return self._source.files_of_row(block)

    def _entry_key(self, key: int) -> str:
        return self._contents_of(key).key

    def _contents_of(self, key: int) -> FileContents:
        return self._tree.files(np.array([key]))[0].contents()

    def _keeps_all(self) -> bool:
        return True  # nothing is held
