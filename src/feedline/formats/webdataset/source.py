"""WebDataset shards as a source: which columns they have, and how each field is decoded."""

from __future__ import annotations

import io
import json
import pickle
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import msgspec
import numpy as np

from feedline._checks import columns_among, listed, one_of, require
from feedline._lazy import cached_property
from feedline.errors import ConfigError, DataError, error_for_row
from feedline.formats.columns import Column, Table, Values
from feedline.formats.media import ImageFile, Media
from feedline.formats.source import Shape, Source, spread
from feedline.formats.webdataset.index import KEY, Head, ShardIndex, head_of
from feedline.formats.webdataset.sidecars import sidecars_of
from feedline.native import Ints, locate
from feedline.order.keys import digest
from feedline.order.layout import Layout
from feedline.storage.blocks import FetchedBlocks
from feedline.storage.cache import Cache
from feedline.storage.codecs import decompress_stream
from feedline.storage.listing import StoredFile
from feedline.storage.stores.base import CHUNK, media_kind

_PROBED_SHARDS = 3
_LARGEST_GUNZIPPED = 1 << 30


class WebDatasetSource(Source):
    """The samples of tar shards. Until something needs row numbers, only the first few have been looked at."""

    format = "webdataset"

    def __init__(
        self,
        files: Sequence[StoredFile],
        columns: str | Iterable[str] | None,
        cache: Cache | None,
        *,
        allow_pickle: bool = False,
        use_index: bool = True,
    ) -> None:
        self.files, self._cache = files, cache
        self._allow_pickle = one_of("allow_pickle", allow_pickle, (False, True))
        self._sidecars = sidecars_of(files, one_of("use_index", use_index, (True, False)), cache)
        self._heads = [head_of(files[number], cache) for number in spread(len(files), _PROBED_SHARDS)]
        self._chosen: tuple[str, ...] | None = None
        seen = [KEY, *_fields_in(self._heads)]
        if columns is not None:
            names = list(columns) if isinstance(columns, Iterable) and not isinstance(columns, str) else [columns]
            is_known = all(name in seen for name in names)
            self._chosen = columns_among(names, seen if is_known else [KEY, *self._index.fields(index_all=True)])
        self._refuse_pickles(self._chosen or seen)

    @cached_property
    def columns(self) -> tuple[str, ...]:  # type: ignore[override]
        """Other tools' indexes name no fields. If the first samples agree on theirs, all are expected to."""
        if self._chosen:
            return self._chosen
        fields_vary = len({frozenset(fields) for head in self._heads for fields in head.fields}) != 1
        fields = sorted({*_fields_in(self._heads), *self._index.fields(index_all=fields_vary)} - {KEY})
        self._refuse_pickles(fields)
        return (KEY, *fields)

    @cached_property
    def layout(self) -> Layout:  # type: ignore[override]
        if not self._index.layout.rows:
            raise DataError(f"{self.name} holds no samples, which are files with names such as 0001.jpg in a tar.")
        return self._index.layout

    @cached_property
    def _index(self) -> ShardIndex:
        return ShardIndex(self.files, self._sidecars, self._cache)

    def read(self, rows: Ints, columns: Sequence[str]) -> Table:
        keys, fields, seen = self._index.read(rows, [name for name in columns if name != KEY])
        if not self._chosen and (unexpected := seen.difference(self.columns)):
            raise DataError(
                f"Some samples of {self.name} have the fields {listed(sorted(unexpected))}, which the first ones lack. "
                "Pass columns= with the fields that you want, or use_index=False to have them all found."
            )

        def place(item: int) -> str:
            (url,), (row,) = self.origins(rows[item : item + 1])
            return f"row {row} of {url}"

        return {name: self._column(name, fields[name], place) if name != KEY else Values(keys) for name in columns}

    def _column(self, field: str, stored: list[bytes | None], place: Callable[[int], str]) -> Column:
        extension = _extension(field)
        kind, values = media_kind(f".{extension}"), []
        decode = ImageFile if kind == "image" else _DECODERS.get(extension)
        if self._allow_pickle:
            decode = _WITH_PICKLES.get(extension, decode)
        is_gzipped = field.endswith(".gz")
        for data in stored if decode or is_gzipped else ():
            try:
                data = _gunzipped(data) if is_gzipped and data is not None else data
                values.append(decode(data) if decode and data is not None else data)
            except Exception as error:  # pickles and NumPy can raise anything
                raise error_for_row(f"Cannot read the field {field!r} in {place(len(values))}", error) from error
        return Media(values or stored) if kind else Values(values or stored, extension in _STACKED)

    def _refuse_pickles(self, fields: Iterable[str]) -> None:
        pickled = [name for name in fields if _extension(name) in _PICKLES]
        if pickled and not self._allow_pickle:
            raise ConfigError(
                f"The field {pickled[0]!r} of {self.files[0].url} holds pickles, which can run any code when they are "
                "read. Pass allow_pickle=True if you trust the data, or leave the field out with columns=."
            )

    def fingerprint(self) -> list[str | None]:
        return [head.digest for head in self._heads]

    def cache_key(self) -> str | None:
        excluded = digest(repr([sorted(sidecar.excluded) for sidecar in self._sidecars]))
        return (key := super().cache_key()) and f"{key} {excluded}"

    def shapes(self) -> set[Shape]:
        return {(name, None) for name in self.columns if _extension(name) == "npy"}

    def origins(self, rows: Ints) -> tuple[Sequence[str | None], Ints]:
        numbers, offsets = locate(self._index.first_rows, rows)
        return [self.files[number].url for number in numbers.tolist()], offsets

    def largest_rows(self) -> int:
        return self._index.largest_rows

    def fetched_blocks(self) -> FetchedBlocks | None:
        return self._index.ranges.fetched_blocks()


def _fields_in(heads: Iterable[Head]) -> list[str]:
    return sorted({name for head in heads for fields in head.fields for name in fields})


# Fields, by their last extension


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
    **_PICKLES,
    "npy": lambda data: _array(data, allow_pickle=True),
    "npz": lambda data: _arrays(data, allow_pickle=True),
}
_STACKED = (*_INTEGERS, "npy", "pth")
