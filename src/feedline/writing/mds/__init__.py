"""Writing MDS shards and their index.

`inference` chooses each column's encoding. `rows` turns columns into bytes, with `objects` for what is not an array.
"""

import itertools
import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from feedline._checks import listed
from feedline.errors import ConfigError
from feedline.formats.columns import Column, Values
from feedline.formats.mds.index import INDEX_NAME
from feedline.formats.mds.rows import parse_encoding
from feedline.order.layout import cumulative
from feedline.writing.format import Encodings, Format, Kinds, Move, Part, Rows, Schema, Staged, staged_file
from feedline.writing.mds.codecs import checked_compression, checked_hashes, compress, hashes_of
from feedline.writing.mds.inference import change_of_type, encoding_for, joined, kinds_in, no_encoding_problem
from feedline.writing.mds.rows import Field, field_of, rows_from, size_of_encoding
from feedline.writing.values import narrowest, rows_of, simplified

LARGEST_SHARD = 2**32 - 1  # offsets have 32 bits


class MdsFormat(Format):
    name, columns, parts_must_match = "mds", None, True

    def __init__(self, encodings: Mapping[str, str] | None, compression: Any, hashes: Any, tokenizes: bool) -> None:
        if not isinstance(encodings, Mapping | None):
            raise ConfigError(f"encodings must be a dict such as {{'input_ids': 'ndarray:uint16'}}, not {encodings!r}.")
        self._given = dict(encodings or {})
        for name, text in self._given.items():
            if not isinstance(text, str) or parse_encoding(text) is None:
                raise ConfigError(
                    f"MDS has no encoding {text!r}, as given for column {name!r}. It has 'int', 'float32', 'str', "
                    "'bytes', 'json', 'png', 'ndarray:uint16', 'ndarray:float32:3,224,224' and the like."
                )
        self._compression, self._hashes = checked_compression(compression), checked_hashes(hashes)
        self._narrowed = "input_ids" if tokenizes else None  # int64 is only how tokenizers hand their ids over

    def settings(self) -> dict[str, Any]:
        return {"encodings": self._given, "compression": self._compression, "hashes": self._hashes}

    def encodings(self, schema: Schema) -> Encodings:
        """Empty for a column whose parts no one encoding holds. Writing them again then finds the row at fault."""
        if unknown := [name for name in self._given if name not in schema]:
            raise ConfigError(f"encodings names {listed(unknown)}, but the columns are {listed(schema)}.")
        return {name: self._given.get(name) or encoding_for(schema[name]) or "" for name in sorted(schema)}

    def encode(self, name: str, column: Column, known: Kinds) -> tuple[Field, Kinds]:
        if given := self._given.get(name):
            return field_of(Values(rows_of(column)) if given in ("pkl", "json") else simplified(column), given), known
        plain = simplified(column)
        if name == self._narrowed and not isinstance(plain, Values) and plain.values.dtype == np.int64:
            plain = replace(plain, values=plain.values.astype(narrowest(plain.values, ("uint16", "int32", "int64"))))
        kinds = joined(known, kinds_in(plain))
        if (encoding := encoding_for(kinds)) is None:
            raise no_encoding_problem(name, plain, known)
        return field_of(plain, encoding), kinds

    def join(self, columns: Sequence[Field], encodings: Encodings) -> Rows:
        return rows_from(columns, list(encodings.values()))

    def warnings(self, schema: Schema) -> dict[str, str]:
        return {
            name: f"Column {name!r} {change}. To agree, give it the encoding {encoding_for(kinds)!r}."
            for name, kinds in schema.items()
            if name not in self._given and (change := change_of_type(kinds))
        }

    def store(self, chunks: Iterable[Rows], encodings: Encodings, limit: int, work: str) -> Iterator[Staged]:
        config = {
            "version": 2,
            "format": "mds",
            "compression": self._compression,
            "hashes": self._hashes,
            "size_limit": limit,
            "column_names": list(encodings),
            "column_encodings": list(encodings.values()),
            "column_sizes": list(map(size_of_encoding, encodings.values())),
        }
        text = json.dumps(config, sort_keys=True).encode()
        for rows in _by_shard(chunks, limit - 8 - len(text)):
            yield self._shard(rows, config, text, work)

    def _shard(self, rows: list[Rows], config: dict[str, Any], text: bytes, work: str) -> Staged:
        """The number of rows; their offsets, and that of the end; `config` as `text`; and the rows."""
        sizes = np.concatenate([each.sizes for each in rows])
        offsets = cumulative(sizes) + (8 + 4 * len(sizes) + len(text))
        if (size := int(offsets[-1])) > LARGEST_SHARD:
            raise ConfigError(f"A row takes {size:,} bytes, and MDS holds 4 GiB at most. Split it, or leave it out.")
        pieces: list[Any] = [np.append(len(sizes), offsets).astype("<u4").tobytes(), text, *(r.data for r in rows)]
        entry = {**config, "samples": len(sizes), "zip_data": None}
        entry["raw_data"] = {"bytes": size, "hashes": hashes_of(self._hashes, pieces)}
        if self._compression:
            pieces = [compress(self._compression, b"".join(pieces))]
            size = len(pieces[0])
            entry["zip_data"] = {"bytes": size, "hashes": hashes_of(self._hashes, pieces)}
        with staged_file(work) as (name, file):
            file.writelines(pieces)
        return {"name": name, "size": size, "entry": entry}

    def finish(self, parts: Sequence[Part], schema: Schema, work: str, taken: Collection[str]) -> list[Move]:
        """An old dataset's shards stay until the index is replaced, so the new ones take other names."""
        stems = itertools.chain(["shard"], (f"shard-{number}" for number in itertools.count(2)))
        stem = next(stem for stem in stems if not any(name.startswith(f"{stem}.") for name in taken))
        moves, entries = [], []
        for number, shard in enumerate(file for part in parts for file in part.files):
            entries.append(entry := shard["entry"])
            name = entry["raw_data"]["basename"] = f"{stem}.{number:05}.mds"
            if self._compression:
                name = entry["zip_data"]["basename"] = f"{name}.{self._compression.partition(':')[0]}"
            moves.append(Move(shard["name"], name))
        with staged_file(work) as (index, file):
            file.write(json.dumps({"version": 2, "shards": entries}, sort_keys=True).encode())
        return [*moves, Move(index, INDEX_NAME)]


def _by_shard(chunks: Iterable[Rows], room: int) -> Iterator[list[Rows]]:
    """As many rows as fit with their offsets, and one at least."""
    held: list[Rows] = []
    left = room
    for data, sizes in chunks:
        while len(sizes):
            count = max(int(np.searchsorted(np.cumsum(sizes + 4), left, "right")), 0 if held else 1)
            used = int(sizes[:count].sum())
            if count:
                held.append(Rows(data[:used], sizes[:count]))
            data, sizes, left = data[used:], sizes[count:], left - used - 4 * count
            if len(sizes):
                yield held
                held, left = [], room
    if held:
        yield held
