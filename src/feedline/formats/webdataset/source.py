"""WebDataset shards as a source: which columns they have, and how each field is decoded."""

from __future__ import annotations

import io
import json
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any

import msgspec
import numpy as np

from feedline._checks import check_flag, columns_among, listed, require
from feedline._lazy import Once
from feedline.errors import ConfigError, DataError, error_for_row
from feedline.formats.columns import Column, Table, Values
from feedline.formats.groups import Group, Part, from_shared_pass
from feedline.formats.listed import FirstRows, ListedSource
from feedline.formats.media import ImageFile, Media
from feedline.formats.source import Shape, Source, checksum_of, spread
from feedline.formats.webdataset.index import KEY, Fields, ShardIndex, head_of
from feedline.formats.webdataset.sidecars import sidecars_of
from feedline.formats.webdataset.tar import Sample, samples
from feedline.formats.webdataset.walking import walking
from feedline.native import Ints, locate
from feedline.order.keys import digest
from feedline.storage.blocks import FetchedBlocks
from feedline.storage.cache import Cache
from feedline.storage.codecs import decompress_stream
from feedline.storage.listing import StoredFile, identity_of
from feedline.storage.stores.base import CHUNK, media_kind

_PROBED_SHARDS = 3
_LARGEST_GUNZIPPED = 1 << 30

Origins = tuple[Sequence[str | None], Ints]


class ListedShards(ListedSource):
    """Tar shards of which only the first few samples have been looked at."""

    def __init__(
        self,
        files: Sequence[StoredFile],
        columns: str | Iterable[str] | None,
        cache: Cache | None,
        *,
        allow_pickle: bool = False,
        use_index: bool = True,
    ) -> None:
        super().__init__("webdataset", files, cache)
        self._allow_pickle = check_flag("allow_pickle", allow_pickle)
        self._sidecars = sidecars_of(files, check_flag("use_index", use_index), cache)
        self._heads = [head_of(files[number], cache) for number in spread(len(files), _PROBED_SHARDS)]
        self._index: Once[ShardIndex] = Once()
        self._chosen: tuple[str, ...] | None = None
        self._seen = {name for head in self._heads for fields in head.fields for name in fields}
        if columns is not None:
            names = list(columns) if isinstance(columns, Iterable) and not isinstance(columns, str) else [columns]
            are_seen = all(name in _columns_of(self._seen) for name in names)
            self._chosen = columns_among(names, _columns_of(self._seen if are_seen else self.index().fields(True)))
        first = self.columns_with(())
        self._first = FirstRows(first, sorted(first), _shapes_of(first))

    def index(self) -> ShardIndex:
        return self._index.get(lambda: ShardIndex(self.files, self._sidecars, self._cache))

    def columns_with(self, fields: Iterable[str]) -> tuple[str, ...]:
        """Returns the columns, given some more fields than the first samples have. It refuses unwanted pickles."""
        columns = self._chosen or _columns_of(self._seen.union(fields))
        if not self._allow_pickle and (pickled := [name for name in columns if _extension(name) in _PICKLES]):
            raise ConfigError(
                f"The field {pickled[0]!r} of {self.name} holds pickles, which can run any code when they are read. "
                "Pass allow_pickle=True if you trust the data, or leave the field out with columns=."
            )
        return columns

    @property
    def may_gain_columns(self) -> bool:  # type: ignore[override]
        return not (self._chosen or self.is_counted)

    def open_all(self) -> Source:
        if not (index := self.index()).layout.rows:
            raise DataError(f"{self.name} holds no samples, which are files with names such as 0001.jpg in a tar.")
        # Other tools' indexes name no fields. If the first samples agree on theirs, all are expected to.
        fields_vary = len({frozenset(fields) for head in self._heads for fields in head.fields}) != 1
        columns = self._chosen or self.columns_with(index.fields(index_all=fields_vary))
        key = f"webdataset {identity_of(self.files)} {self.probes()} {self._allow_pickle} {columns}"
        return Shards(self, index, columns, not self._chosen, self._allow_pickle, key)

    def probes(self) -> list[str | None]:
        excluded = [sorted(sidecar.excluded) for sidecar in self._sidecars]
        return [*(head.digest for head in self._heads), *[digest(repr(excluded), size=4)] * any(excluded)]

    def groups(self, part: Part, size: int, start: int = 0) -> Iterator[Group]:
        """A group is the samples that start in the same span of `size` bytes of the tar."""
        shard, excluded = self.files[part.file], self._sidecars[part.file].excluded

        def all_groups() -> Iterator[Group]:
            rows = 0
            with walking(shard) as (reader, _):
                kept = (sample for sample in samples(reader, data_size=sys.maxsize) if sample.key not in excluded)
                for number, members in groupby(kept, lambda sample: sample.start // size):
                    group = list(members)
                    columns = self.columns_with(name for sample in group for name in sample.data)
                    yield _Samples(number, group, columns, shard.url, rows, self._allow_pickle)
                    rows += len(group)

        return from_shared_pass((self, part.file, size), part, start, all_groups)


class Shards(Source):
    """The samples of tar shards, once they have been counted."""

    format = "webdataset"

    def __init__(
        self,
        shards: ListedShards,
        index: ShardIndex,
        columns: tuple[str, ...],
        has_all: bool,
        allow_pickle: bool,
        key: str,
    ) -> None:
        self.files, self.name, self._cache, self._probes = shards.files, shards.name, shards.cache(), shards.probes()
        self.columns, self.layout, self._index = columns, index.layout, index
        self._has_all, self._allow_pickle, self._key = has_all, allow_pickle, key

    def read(self, rows: Ints, columns: Sequence[str]) -> Table:
        keys, fields, seen = self._index.read(rows, [name for name in columns if name != KEY])
        if self._has_all and (unexpected := seen.difference(self.columns)):
            raise DataError(
                f"Some samples of {self.name} have the fields {listed(sorted(unexpected))}, which the first ones lack. "
                "Pass columns= with the fields that you want, or use_index=False to have them all found."
            )
        return _table(columns, keys, fields, self._allow_pickle, lambda: self.origins(rows))

    def fingerprint(self) -> list[str | None]:
        return list(self._probes)

    def checksum(self) -> str:
        suffixes = sorted({shard.name.rpartition(".")[2] for shard in self.files})
        return checksum_of(suffixes, np.array([shard.size for shard in self.files], "<i8"))

    def cache_key(self) -> str:
        return self._key

    def shapes(self) -> set[Shape]:
        return _shapes_of(self.columns)

    def origins(self, rows: Ints) -> Origins:
        numbers, offsets = locate(self._index.first_rows, rows)
        return [self.files[number].url for number in numbers.tolist()], offsets

    def largest_rows(self) -> int:
        return self._index.largest_rows

    def fetched_blocks(self) -> FetchedBlocks | None:
        return self._index.ranges.fetched_blocks()


class _Samples(Group):
    def __init__(
        self, number: int, held: list[Sample], columns: Sequence[str], url: str, first_row: int, allow_pickle: bool
    ) -> None:
        self.number, self.rows, self.columns = number, len(held), columns
        self._held, self._url, self._first_row, self._allow_pickle = held, url, first_row, allow_pickle

    def read(self, rows: Ints, columns: Sequence[str]) -> Table:
        wanted = [self._held[row] for row in rows.tolist()]
        fields = {name: [sample.data.get(name) for sample in wanted] for name in columns}
        return _table(
            columns, [sample.key for sample in wanted], fields, self._allow_pickle, lambda: self.origins(rows)
        )

    def origins(self, rows: Ints) -> Origins:
        return [self._url] * len(rows), self._first_row + rows


def _columns_of(fields: Iterable[str]) -> tuple[str, ...]:
    return (KEY, *sorted(set(fields) - {KEY}))


def _shapes_of(columns: Iterable[str]) -> set[Shape]:
    return {(name, None) for name in columns if _extension(name) == "npy"}


def _table(
    columns: Sequence[str], keys: list[str], fields: Fields, allow_pickle: bool, origins: Callable[[], Origins]
) -> Table:
    return {
        name: Values(keys) if name == KEY else _column(name, fields[name], allow_pickle, origins) for name in columns
    }


# Fields, by their last extension


def _column(field: str, stored: list[bytes | None], allow_pickle: bool, origins: Callable[[], Origins]) -> Column:
    extension = _extension(field)
    kind, values, is_gzipped = media_kind(f".{extension}"), list[Any](), field.endswith(".gz")
    decode = ImageFile if kind == "image" else (_WITH_PICKLES if allow_pickle else _DECODERS).get(extension)
    try:
        for data in stored:
            contents = _gunzipped(data) if is_gzipped and data is not None else data
            values.append(decode(contents) if decode and contents is not None else contents)
    except Exception as error:  # pickles and NumPy can raise anything
        url, row = (each[len(values)] for each in origins())
        raise error_for_row(f"Cannot read the field {field!r} in row {row} of {url}", error) from error
    return Media(values) if kind else Values(values, stackable=extension in _STACKED)


def _extension(field: str) -> str:
    return field.removesuffix(".gz").rpartition(".")[2]


def _gunzipped(data: bytes) -> bytes:
    contents = bytearray()
    for piece in decompress_stream("gzip", [data], CHUNK):
        contents += piece
        if len(contents) > _LARGEST_GUNZIPPED:
            raise ValueError(f"it decompresses to more than {_LARGEST_GUNZIPPED:,} bytes")
    return bytes(contents)


def _array(data: bytes, allow_pickle: bool = False) -> Any:
    return np.lib.format.read_array(io.BytesIO(data), allow_pickle=allow_pickle)


def _arrays(data: bytes, allow_pickle: bool = False) -> Any:
    return dict(np.lib.npyio.NpzFile(io.BytesIO(data), allow_pickle=allow_pickle))


def _tensors(data: bytes) -> Any:
    require("torch", "torch", "Reading .pth fields")
    import torch

    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=False)


Decoder = Callable[[bytes], Any]

_INTEGERS = ("cls", "cls2", "index", "inx", "id")
_DECODERS: dict[str, Decoder] = {
    **dict.fromkeys(("txt", "text", "transcript"), bytes.decode),
    **dict.fromkeys(_INTEGERS, int),
    **dict.fromkeys(("json", "jsn"), json.loads),
    **dict.fromkeys(("mp", "msg", "msgpack"), msgspec.msgpack.decode),
    "npy": _array,
    "npz": _arrays,
}
_PICKLES: dict[str, Decoder] = {**dict.fromkeys(("pyd", "pkl", "pickle"), pickle.loads), "pth": _tensors}
_WITH_PICKLES: dict[str, Decoder] = {
    **_DECODERS,
    **_PICKLES,
    "npy": lambda data: _array(data, allow_pickle=True),
    "npz": lambda data: _arrays(data, allow_pickle=True),
}
_STACKED = (*_INTEGERS, "npy", "pth")
