"""Reading index.json into arrays, since there are indexes of a million shards."""

from __future__ import annotations

import codecs
import contextlib
import os
import re
from bisect import bisect_right
from collections.abc import Sequence
from functools import partial
from itertools import compress
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from feedline.errors import DataError
from feedline.formats.mds.versions import ShardVersions
from feedline.formats.source import checksum_of
from feedline.native import Bytes, Ints
from feedline.order.layout import cumulative
from feedline.storage.cache import Cache
from feedline.storage.codecs import CODECS
from feedline.storage.derived import derived_arrays
from feedline.storage.fetching import FileContents, StoredForm, fetch_once
from feedline.storage.stores.base import Location, Stat
from feedline.storage.stores.changes import require_version

INDEX_NAME = "index.json"
DATA, META = 0, 1  # a shard's parts; only text shards have the second
RAW, ZIPPED = 0, 1

_LONGEST_WITHOUT_HASH = 16  # bytes of JSON; an xxh32 takes 20
_WORTH_CACHING = 1 << 22
_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**32)]
_Size = Annotated[int, msgspec.Meta(ge=0, lt=2**33)]  # offsets have 32 bits, and compression adds little
_SEPARATORS = {"csv": ",", "tsv": "\t"}


class MdsIndex(NamedTuple):
    """The contents of one index.json. Files are numbered as `sizes` is laid out: [part, RAW or ZIPPED, shard]."""

    schemas: list[ShardSchema]
    schema_ids: Ints
    rows: Ints
    sizes: Ints  # -1 where the index lists no such file
    text_starts: Ints
    texts: Bytes  # every file's name, and then, if there are any, every file's hashes as JSON
    raw_hashes: Bytes  # the hashes of each uncompressed shard in turn, as JSON

    @property
    def has_hashes(self) -> bool:
        return len(self.text_starts) > self.sizes.size + 1

    def file(self, part: int, form: int, shard: int) -> tuple[str, dict[str, str]]:
        """Returns a file's name and hashes."""
        number = (2 * part + form) * len(self.rows) + shard
        hashes = {}
        if self.has_hashes:
            with contextlib.suppress(msgspec.DecodeError):
                hashes = msgspec.json.decode(self._text(self.sizes.size + number), type=dict[str, str])
        return self._text(number).decode(), hashes

    def names(self) -> list[str]:
        """Returns the names of all files."""
        return list(filter(None, self.texts[: self.text_starts[self.sizes.size]].tobytes().decode().split("\0")))

    def only(self, shards: np.ndarray) -> MdsIndex:
        """Returns the index of the shards that a mask keeps."""
        kept = np.tile(shards, (len(self.text_starts) - 1) // len(shards))
        lengths = np.diff(self.text_starts)
        hashes = b"".join(compress(re.findall(rb"[^}]*}", self.raw_hashes.tobytes()), shards))
        used, schema_ids = np.unique(self.schema_ids[shards], return_inverse=True)
        return MdsIndex(
            [self.schemas[number] for number in used],
            schema_ids,
            self.rows[shards],
            self.sizes[..., shards],
            cumulative(lengths[kept]),
            self.texts[np.repeat(kept, lengths)],
            np.frombuffer(hashes, np.uint8),
        )

    def is_all_hashed(self) -> bool:
        """Returns whether the index gives a hash for every file, judged by the lengths of their JSON."""
        lengths = np.diff(self.text_starts[self.sizes.size :])
        return self.has_hashes and bool((lengths[self.sizes.ravel() >= 0] > _LONGEST_WITHOUT_HASH).all())

    def _text(self, number: int) -> bytes:
        return self.texts[self.text_starts[number] : self.text_starts[number + 1] - 1].tobytes()


def read_index(location: Location, cache: Cache | None, since: float) -> tuple[MdsIndex, Stat]:
    """Returns the index and its version. A large one is parsed once on a node, and mapped from then on."""

    def download() -> tuple[bytes, str]:
        """Returns a line with the index's tag, and then the index."""
        found, chunks = location.get()
        return b"".join([found.tag.encode(), b"\n", *chunks]), str(found)

    def parse() -> MdsIndex:
        if text is not None:
            return parse_index(text, location)
        found, chunks = location.get()
        require_version(location.url, found, version)
        return parse_index(b"".join(chunks), location)

    def as_arrays() -> list[np.ndarray]:
        schemas, *arrays = parse()
        return [np.frombuffer(msgspec.json.encode(schemas), np.uint8), *arrays]  # type: ignore[list-item]

    if location.store.is_local:
        text, version = None, location.stat()
    else:
        tagged, _ = fetch_once(cache, f"index {location.key}", since, location, lambda: str(location.stat()), download)
        tag, _, text = tagged.partition(b"\n")
        version = Stat(len(text), tag.decode())
    if version.size < _WORTH_CACHING:
        return parse(), version
    key = f"parsed 2 {location.key} {version.size} {version.lasting_tag}"
    schemas, *arrays = derived_arrays(key, as_arrays, cache=cache)
    return MdsIndex(msgspec.json.decode(schemas.tobytes(), type=list[ShardSchema]), *arrays), version


def parse_index(text: bytes, location: Location) -> MdsIndex:
    try:
        document = msgspec.json.decode(text.removeprefix(codecs.BOM_UTF8), type=_IndexJson)
        if document.version != 2:
            raise ValueError(f"it has version {document.version}, and only version 2 exists")
        return _index_of(document.shards)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise DataError(
            f"Cannot use {location.url} as an MDS index: {error}. Restore it, or write the dataset again."
        ) from error


class ShardSchema(msgspec.Struct, frozen=True):
    """How a shard's rows are stored. It may differ from shard to shard."""

    format: str
    names: tuple[str, ...]
    encodings: tuple[str, ...]
    sizes: tuple[int | None, ...]
    codec: str | None
    separator: str
    newline: str


class _ListedFile(msgspec.Struct, gc=False):
    basename: str
    bytes: _Size
    hashes: msgspec.Raw = msgspec.Raw(b"{}")


class _ListedShard(msgspec.Struct, gc=False):
    version: int
    format: str
    samples: _Count
    raw_data: _ListedFile
    zip_data: _ListedFile | None = None
    raw_meta: _ListedFile | None = None
    zip_meta: _ListedFile | None = None
    compression: str | None = None
    separator: str = ""
    newline: str = "\n"
    # Left unparsed until they turn out to be new, as they are the same in nearly every shard.
    column_names: msgspec.Raw = msgspec.Raw(b"[]")
    column_encodings: msgspec.Raw = msgspec.Raw(b"[]")
    column_sizes: msgspec.Raw = msgspec.Raw(b"[]")
    columns: msgspec.Raw = msgspec.Raw(b"{}")


class _IndexJson(msgspec.Struct):
    version: int
    shards: list[_ListedShard]


def _index_of(shards: Sequence[_ListedShard]) -> MdsIndex:
    schemas: dict[ShardSchema, int] = {}
    schema_ids, previous = [], None
    for number, shard in enumerate(shards):
        fields = _schema_fields(shard)
        if fields != previous:
            previous, schema_id = fields, schemas.setdefault(_schema(shard, number), len(schemas))
        schema_ids.append(schema_id)
    listed: list[list[_ListedFile | None]] = [[s.raw_data for s in shards], [s.zip_data for s in shards]]
    if any(schema.format != "mds" for schema in schemas):
        listed += [[s.raw_meta for s in shards], [s.zip_meta for s in shards]]
    sizes = np.array([[file.bytes if file else -1 for file in kind] for kind in listed], np.int64)
    text = _joined([file.basename if file else "" for kind in listed for file in kind])
    if any(len(file.hashes) > _LONGEST_WITHOUT_HASH for kind in listed for file in kind if file):
        text += b"".join([bytes(file.hashes if file else b"{}") + b"\0" for kind in listed for file in kind])
    texts = np.frombuffer(text, np.uint8)
    return MdsIndex(
        list(schemas),
        np.array(schema_ids, np.int64),
        np.array([shard.samples for shard in shards], np.int64),
        sizes.reshape(len(listed) // 2, 2, len(shards)),
        np.concatenate([[0], np.flatnonzero(texts == 0) + 1]),
        texts,
        np.frombuffer(b"".join([shard.raw_data.hashes for shard in shards]), np.uint8),
    )


def _schema_fields(s: _ListedShard) -> tuple[Any, ...]:
    """Returns all that `_schema` reads."""
    columns = s.column_names, s.column_encodings, s.column_sizes, s.columns
    return s.version, s.format, s.compression, s.separator, s.newline, s.raw_meta is None, columns


def _schema(shard: _ListedShard, number: int) -> ShardSchema:
    def require(condition: object, complaint: str) -> None:
        if not condition:
            raise ValueError(f"shard {number} {complaint}")

    decode = msgspec.json.decode
    try:
        by_name = decode(shard.columns, type=dict[str, str])
        names = tuple(by_name) or decode(shard.column_names, type=tuple[str, ...])
        encodings = tuple(by_name.values()) or decode(shard.column_encodings, type=tuple[str, ...])
        sizes: tuple[int | None, ...] = decode(shard.column_sizes, type=tuple[_Count | None, ...])
    except msgspec.DecodeError as error:
        raise ValueError(f"shard {number} has malformed columns ({error})") from error
    codec = shard.compression.partition(":")[0] if shard.compression else None
    separator = _SEPARATORS.get(shard.format, shard.separator)
    binary = shard.format == "mds"
    require(shard.version == 2, f"has version {shard.version}, and only version 2 exists")
    require(shard.format in ("mds", "json", "csv", "tsv", "xsv"), f"has the unknown format {shard.format!r}")
    require(codec is None or codec in CODECS, f"has the unknown compression {shard.compression!r}")
    require(names and len(set(names)) == len(names), "has no columns, or two of one name")
    require(len(encodings) == len(names), "has more or fewer column_encodings than column_names")
    require(not binary or len(sizes) == len(names), "has more or fewer column_sizes than column_names")
    require(binary or (shard.raw_meta and shard.newline), "has no raw_meta or no newline")
    require(shard.format != "xsv" or separator, "has no separator")
    return ShardSchema(shard.format, names, encodings, sizes, codec, separator, shard.newline)


def _joined(names: list[str]) -> bytes:
    """Joins file names, each followed by a zero byte, and refuses any that leads out of the dataset's folder."""
    text = "\0".join(["", *names, ""])
    if text.count("\0") != len(names) + 1 or "\0/" in text or ".." in text:
        for name in names:
            if "\0" in name or os.path.isabs(name) or ".." in name.split("/"):
                raise ValueError(f"the file name {name!r} points outside the dataset")
    return text.encode()[1:]


# The shards of several folders


class ShardCatalog:
    """The shards of one or more folders, numbered through them all.

    `firsts` has each folder's first shard, and `starts` each shard's first row. `versions` has one for each folder.
    """

    def __init__(
        self, folders: Sequence[Location], indexes: Sequence[MdsIndex], versions: Sequence[ShardVersions]
    ) -> None:
        self.folders, self.indexes, self.versions = folders, indexes, versions
        self.firsts = cumulative(np.array([len(index.rows) for index in indexes])).tolist()
        ids: dict[ShardSchema, int] = {}
        renumbered = [
            np.array([ids.setdefault(schema, len(ids)) for schema in index.schemas], np.int64)[index.schema_ids]
            for index in indexes
        ]
        self.schemas, self.schema_ids = list(ids), np.concatenate(renumbered)
        self.rows = np.concatenate([index.rows for index in indexes])
        self.starts = cumulative(self.rows)
        self.sizes: Ints = np.concatenate([index.sizes[DATA, RAW] for index in indexes])

    def checksum(self) -> str:
        """Returns a digest of every shard's size and hashes, however the indexes are laid out or merged."""
        hashes = b"".join(index.raw_hashes.tobytes() for index in self.indexes).translate(None, b" \t\r\n")
        zipped = np.concatenate([index.sizes[DATA, ZIPPED] for index in self.indexes])
        written_as = {schema.codec for schema in self.schemas}, re.findall(rb'"(\w+)":', hashes.partition(b"}")[0])
        return checksum_of(written_as, self.sizes.astype("<i8"), zipped.astype("<i8"), hashes)

    def schema(self, shard: int) -> ShardSchema:
        return self.schemas[int(self.schema_ids[shard])]

    def table_part(self, shard: int) -> int:
        """Returns the part that begins with the row count and the offsets."""
        return DATA if self.schema(shard).format == "mds" else META

    def table_size(self, shard: int) -> int:
        """Returns the size of a shard's table, in which the row count and each offset take four bytes."""
        return 8 + 4 * int(self.rows[shard])

    def noted_file(self, shard: int) -> tuple[str, Stat] | None:
        """Returns the path and noted version of a shard that is one local, uncompressed file of the right size."""
        number, schema = bisect_right(self.firsts, shard) - 1, self.schema(shard)
        if schema.codec or schema.format != "mds" or not (folder := self.folders[number]).store.is_local:
            return None
        name, _ = self.indexes[number].file(DATA, RAW, shard - self.firsts[number])
        version = self.versions[number].noted.get(name)
        return (f"{folder.path}/{name}", version) if version and version.size == self.sizes[shard] else None

    def file(self, shard: int, part: int) -> FileContents:
        """Describes a part of a shard. Its compressed form comes first, since that is the one that its writer left."""
        folder = bisect_right(self.firsts, shard) - 1
        index, number, codec = self.indexes[folder], shard - self.firsts[folder], self.schema(shard).codec
        forms, versions, noted = [], self.versions[folder], []
        for form in (ZIPPED, RAW) if codec else (RAW,):
            if (size := int(index.sizes[part, form, number])) >= 0:
                name, hashes = index.file(part, form, number)
                location, require_same = self.folders[folder] / name, partial(versions.require_same, name)
                forms.append(StoredForm(location, size, codec if form == ZIPPED else None, hashes, None, require_same))
                if found := versions.noted.get(name):
                    noted.append(found.lasting_tag)
        return FileContents(forms, forms[-1].size, " ".join([versions.identity, *noted]), is_versioned=bool(noted))

    def oldest_and_newest(self, shard: int) -> list[StoredForm]:
        """Returns the files in a shard's folder that were written first and last, if the index has their hashes.

        Where their times were not noted, it takes the first and the last in the index, since copies go in that order.
        """
        folder = bisect_right(self.firsts, shard) - 1
        if not (index := self.indexes[folder]).has_hashes:
            return []
        listed, places = np.flatnonzero(index.sizes.ravel() >= 0), [0, -1]
        if wanted := self.versions[folder].oldest_and_newest():
            places = list(map(index.names().index, wanted))
        forms = []
        for file in np.unique(listed[places]):
            part, form, number = map(int, np.unravel_index(file, index.sizes.shape))
            name, hashes = index.file(part, form, number)
            forms.append(StoredForm(self.folders[folder] / name, int(index.sizes[part, form, number]), None, hashes))
        return [form for form in forms if form.quickest_hash]
