"""Parquet files with no index of the whole: the source of files that have only been listed, and one file in groups.

A row group is cut into groups of equally many rows, by what its footer says of the columns that are read.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from feedline.formats.arrow.rows import BadValue, to_column, to_table
from feedline.formats.arrow.source import ArrowTypedSource, undecodable_row
from feedline.formats.arrow.types import decoders_of
from feedline.formats.columns import Table
from feedline.formats.decoded import block_column, pick_rows
from feedline.formats.groups import WHOLE, Group, Part, from_shared_pass, mean_size, next_read_size
from feedline.formats.listed import IndependentFiles, ListedSource
from feedline.formats.parquet.footers import (
    DECODED_SIZE,
    IS_CODED,
    LENGTH,
    START,
    Partitions,
    chunk_fields,
    damaged,
    parsed_footer,
    partitions_of,
    read_footers,
    repeated,
    width_of,
)
from feedline.formats.parquet.source import (
    RowGroupDecoder,
    RowGroupSource,
    chosen_columns,
    may_stay_coded,
    open_row_groups,
)
from feedline.formats.source import Source
from feedline.native import Ints
from feedline.order.keys import digest
from feedline.storage.cache import Cache
from feedline.storage.fetching import joined_spans
from feedline.storage.listing import StoredFile
from feedline.storage.processes import library_call

# These two shape the order.
_LARGE_ROW_GROUP = 64 << 20  # bytes as decoded; lanes that share a larger one take its groups by turns
_MEASURED_ROWS = 64

_BUFFER = 1 << 15  # pyarrow's own, which only has to cover a page's header


class _Columns(ArrowTypedSource):
    """These are the columns of files whose rows have not been counted."""

    def read(self, rows: Ints, columns: Sequence[str]) -> Table:
        return {}


class ListedRowGroups(ListedSource):
    """Parquet files whose columns are known. A column that a file lacks is null there."""

    def __init__(
        self, files: Sequence[StoredFile], schema: pa.Schema, partitions: Partitions, cache: Cache | None
    ) -> None:
        super().__init__(RowGroupSource.format, files, cache)
        self._schema, self._partitions, self._first = schema, partitions, _Columns(schema, cache)

    def open_all(self) -> Source:
        footers = read_footers(self.files, self._cache)
        return RowGroupSource(self.files, footers, self._schema, self._partitions, self._cache)

    def _schema_with(self, url: str, stored: pa.Schema) -> pa.Schema:
        """Returns the types in which to read a file, or refuses its columns."""
        return self._schema

    def groups(self, part: Part, size: int, start: int = 0) -> Iterator[Group]:
        file = self.files[part.file]
        footer, _ = parsed_footer(file, None)
        if not footer.metadata.num_rows:
            return
        values = {name: values[part.file] for name, values in self._partitions.items()}
        reader = _FileReader(file, footer, self._schema_with(file.url, footer.schema_arrow), values, size)
        wanted = part.among(reader.row_groups[-1].numbers.stop, 0)
        for each in reader.row_groups:
            numbers = each.numbers
            low, high = max(wanted.start, numbers.start), min(wanted.stop, numbers.stop)
            if low >= high or numbers.stop <= start:
                continue
            if each.size > _LARGE_ROW_GROUP:  # its later rows are reached only by decoding all before them
                share = Part(part.file, *((end - numbers.start) * WHOLE // len(numbers) for end in (low, high)))
                key, new_pass = (self, part.file, size, each.number), partial(reader.groups, each, numbers)
                yield from from_shared_pass(key, share, start, new_pass)
            else:
                yield from reader.groups(each, range(max(low, start), high))


class ListedParquet(ListedRowGroups, IndependentFiles):
    """Plain Parquet files, with the columns of the first that has rows, and any that the names of folders hold."""

    def __init__(self, files: Sequence[StoredFile], columns: str | Iterable[str] | None, cache: Cache | None) -> None:
        self._chosen = columns if columns is None or isinstance(columns, str) else list(columns)
        for file in (*files, files[0]):  # the writer of a file with no rows had to guess the types
            footer, self._checksum = parsed_footer(file, cache)
            if footer.metadata.num_rows:
                break
        self._first_schema, self._in_folders = {file.url: footer.schema_arrow}, partitions_of(files)
        super().__init__(files, *chosen_columns(self._first_schema, self._in_folders, self._chosen), cache)

    def open_all(self) -> Source:
        return open_row_groups(self.files, self._chosen, self._cache)

    def alone(self, file: int) -> Source:
        return open_row_groups([self.files[file]], self._chosen, self._cache)

    def probes(self) -> list[str | None]:
        """The values in folders' names are no part of any file, and change with no trace in its size or time."""
        in_folders = [digest(ascii(sorted(self._partitions.items())), size=4)] if self._partitions else []
        return [f"{self._checksum:08x}", *in_folders]

    def _schema_with(self, url: str, stored: pa.Schema) -> pa.Schema:
        return chosen_columns({**self._first_schema, url: stored}, self._in_folders, self._chosen)[0]


class _RowGroup(NamedTuple):
    number: int
    rows: range  # in the file
    size: int  # about how many bytes the columns that are read decode to
    step: int  # the rows in each of its groups
    numbers: range  # of those groups
    coded: list[int]  # the leaves to keep as dictionaries


class _FileReader:
    """This decodes some columns of one file, a page at a time."""

    def __init__(
        self, file: StoredFile, footer: pq.ParquetFile, schema: pa.Schema, values: dict[str, object], size: int
    ) -> None:
        self.url, self.schema, self.decoders = file.url, schema, decoders_of(schema, None)
        self._file, self._metadata, self._values = file, footer.metadata, values
        paths = enumerate(footer.reader.column_paths)
        leaves = {leaf: path[0] for leaf, path in paths if path[0] in schema.names and path[0] not in values}
        widths = {leaf: width_of(footer.schema.column(leaf)) for leaf in leaves}
        may_be_coded = {leaf for leaf, name in leaves.items() if may_stay_coded(schema.field(name).type)}
        self._leaves, self._stored = leaves, list(dict.fromkeys(leaves.values()))
        metadata, sizes, spans = self._metadata, {}, []
        coded: dict[int, list[int]] = {}
        for number in range(metadata.num_row_groups):
            if (row_group := metadata.row_group(number)).num_rows > 0:
                chunks = {leaf: chunk_fields(row_group.column(leaf), widths[leaf]) for leaf in leaves}
                spans += [(chunk[START], chunk[START] + chunk[LENGTH]) for chunk in chunks.values()]
                sizes[number] = row_group.num_rows, sum(chunk[DECODED_SIZE] for chunk in chunks.values())
                coded[number] = [leaf for leaf, chunk in chunks.items() if chunk[IS_CODED] and leaf in may_be_coded]
        if not sizes or not all(0 <= start <= stop <= file.size for start, stop in spans):
            raise damaged(file, "its footer places data outside the file")
        self._read = _ReadAhead(file, np.array(spans, np.int64).reshape(-1, 2), len(leaves), size)

        # The footer does not tell how long the texts are that a dictionary's codes stand for.
        first = next((number for number in coded if coded[number]), None)
        least = 1 if first is None else self._row_size(first, min(sizes[first][0], _MEASURED_ROWS), coded[first])
        self.row_groups: list[_RowGroup] = []
        first_row = first_group = 0
        for number, (rows, total) in sizes.items():
            total = max(total, rows * (least if coded[number] else 1))
            step = -(-rows // -(-total // size))
            numbers = range(first_group, first_group + -(-rows // step))
            in_file = range(first_row, first_row + rows)
            self.row_groups.append(_RowGroup(number, in_file, total, step, numbers, coded[number]))
            first_row, first_group = in_file.stop, numbers.stop

    def _decoder(self, number: int, names: Sequence[str], step: int, coded: list[int]) -> RowGroupDecoder:
        file, metadata = self._file, self._metadata
        return RowGroupDecoder(
            file, metadata, number, names, self._read, rows_at_a_time=step, buffer=_BUFFER, coded=coded
        )

    def _row_size(self, number: int, rows: int, coded: list[int]) -> int:
        """Returns the bytes in a row of some leaves' columns, going by a row group's first rows."""
        names = list(dict.fromkeys(self._leaves[leaf] for leaf in coded))
        try:
            return mean_size(to_table(self._decoder(number, names, rows, []).next_rows(rows)), rows)
        except BadValue:  # whoever reads that row gets the error
            return 1

    def groups(self, row_group: _RowGroup, numbers: range) -> Iterator[Group]:
        """Yields some of a row group's groups. It must decode those before them too."""
        step = row_group.step
        decoder = self._decoder(row_group.number, self._stored, step, row_group.coded)
        for number in range(row_group.numbers.start, numbers.stop) if numbers else ():
            rows = row_group.rows[(number - row_group.numbers.start) * step :][:step]
            table = decoder.next_rows(len(rows)) if self._stored else None
            if number in numbers:
                yield _ParquetGroup(self, number, rows, table)

    def column(self, table: pa.Table | None, name: str, rows: int) -> pa.Array:
        if table is None or name not in self._stored:
            return repeated(self._values.get(name), self.schema.field(name).type, rows)
        return table[name].chunk(0) if table[name].num_chunks == 1 else table[name].combine_chunks()


class _ReadAhead:
    """This serves pyarrow's small reads from larger ones, which stay among the chunks that are wanted."""

    def __init__(self, file: StoredFile, chunks: Ints, leaves: int, group_size: int) -> None:
        self._file, self._leaves, self._group_size, self._fetched = file, leaves, group_size, 0
        self._spans = list(joined_spans(chunks[:, 0], chunks[:, 1]))
        self._held: list[tuple[int, bytes]] = []  # the latest reads, since columns are read by turns

    def __call__(self, start: int, stop: int) -> bytes | memoryview:
        first, data = next((each for each in self._held if 0 <= start - each[0] < len(each[1])), (start, b""))
        if stop > (reached := first + len(data)):
            _, end = self._spans[max(bisect_right(self._spans, (start, self._file.size)) - 1, 0)]
            ahead = next_read_size(self._group_size, self._fetched)
            more = self._file.read(reached, max(stop, min(reached + ahead, end)))
            self._fetched += len(more)
            others = [each for each in self._held if each[1] is not data]
            first, data = start, data[start - first :] + more
            self._held = [(first, data), *others][: self._leaves]
        return memoryview(data)[start - first : stop - first]


class _ParquetGroup(Group):
    def __init__(self, reader: _FileReader, number: int, rows: range, table: pa.Table | None) -> None:
        self._reader, self._first_row, self._table = reader, rows.start, table
        self.number, self.rows = number, len(rows)

    def read(self, rows: Ints, columns: Sequence[str]) -> Table:
        reader, table = self._reader, {}
        with library_call():
            for name in columns:
                kind = reader.schema.field(name).type
                array, decode = reader.column(self._table, name, self.rows), reader.decoders.get(name)
                try:
                    if len(rows) == self.rows and array.type == pa.string():  # plain text needs no copy first
                        table[name] = to_column(array, decode)
                    else:
                        table[name] = pick_rows([block_column(array, kind)], np.zeros_like(rows), rows, kind, decode)
                except BadValue as error:
                    raise undecodable_row(reader.url, self._first_row + int(rows[error.item]), name, error) from error
        return table

    def origins(self, rows: Ints) -> tuple[Sequence[str | None], Ints]:
        return [self._reader.url] * len(rows), self._first_row + rows
