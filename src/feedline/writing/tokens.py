"""Writing Megatron's pair of files, with a document for each row."""

import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np

from feedline._checks import columns_among, listed, one_of
from feedline._progress import progress_bar
from feedline.errors import ConfigError
from feedline.formats.columns import Column, Dense, RowProblem, Vectors
from feedline.formats.spans import numeric_dtype
from feedline.formats.tokens.files import INDEX_DTYPES, INDEX_HEADER, INDEX_MAGIC
from feedline.native import Ints
from feedline.order.keys import as_bytes
from feedline.order.layout import cumulative
from feedline.writing.format import (
    EncodedRows,
    Encodings,
    Kinds,
    Move,
    OutputFormat,
    PlainColumn,
    Schema,
    StagedFile,
    WrittenPart,
    array_in,
    cast,
    described,
    narrowest,
    simplified,
    staged_file,
)

TOKENS_NAME, TOKENS_INDEX_NAME = "tokens.bin", "tokens.idx"

_CODES = {name: code for code, name in INDEX_DTYPES.items() if "int" in name}
_NARROWEST_FIRST = ("uint8", "uint16", "int32", "int64")
_LONGEST = 2**31 - 1
_AT_ONCE = 1 << 22


class TokenFormat(OutputFormat):
    """This writes Megatron's files.

    A part's file has its tokens and then their lengths, and the parts are joined and widened at the end.
    """

    name, parts_must_match = "tokens", False

    def __init__(self, column: str | None, dtype: Any, available: Sequence[str]) -> None:
        self._column = "input_ids" if column is None else column
        if column is None and self._column not in available:
            raise ConfigError(
                f"Token files hold the column 'input_ids', and the columns are {listed(available)}. "
                "Tokenize the text first, or name the column of tokens."
            )
        self.columns = columns_among([self._column], available)
        self._dropped = [name for name in available if name != self._column and column is None]
        self._dtype = None if dtype is None else one_of("dtype", numeric_dtype("dtype", dtype).name, list(_CODES))

    def settings(self) -> dict[str, Any]:
        return {"column": self._column, "dtype": self._dtype}

    def encodings(self, schema: Schema) -> Encodings:
        return {name: self._dtype_for(kinds) for name, kinds in schema.items()}

    def _dtype_for(self, kinds: Kinds) -> str:
        """Returns the dtype to write. A column's kinds are the dtypes that its reads have needed so far."""
        return self._dtype or max(kinds, key=_NARROWEST_FIRST.index)

    def encode(self, name: str, column: Column, known: Kinds) -> tuple[EncodedRows, Kinds]:
        documents = _documents(simplified(column))
        if (longest := documents.lengths.max()) > _LONGEST:
            raise RowProblem(int(documents.lengths.argmax()), f"its {longest:,} tokens are too many for one document")
        kinds = known | {self._dtype or narrowest(documents.values, _NARROWEST_FIRST)}
        tokens = cast(documents.values, np.dtype(self._dtype_for(kinds)), documents.lengths)
        return EncodedRows(as_bytes(tokens), documents.lengths * tokens.itemsize), kinds

    def join(self, columns: Sequence[EncodedRows], encodings: Encodings) -> EncodedRows:
        return columns[0]

    def warnings(self, schema: Schema) -> dict[str, str]:
        message = (
            f"Token files hold one column, so {listed(self._dropped)} will be left out. "
            f"To agree, name {self._column!r} as the column of tokens."
        )
        return {self._column: message} if self._dropped else {}

    def store(self, chunks: Iterable[EncodedRows], encodings: Encodings, limit: int, work: str) -> Iterator[StagedFile]:
        dtype, sizes = np.dtype(encodings[self._column]), []
        with staged_file(work) as (name, file):
            for rows in chunks:
                file.write(rows.data.data)
                sizes.append(rows.sizes)
            lengths = np.concatenate(sizes) // dtype.itemsize
            file.write(lengths.astype("<i4").data)
            size = file.tell()
        yield {"name": name, "size": size, "dtype": dtype.name, "rows": len(lengths), "tokens": int(lengths.sum())}

    def finish(self, parts: Sequence[WrittenPart], schema: Schema, work: str, taken: Collection[str]) -> list[Move]:
        files = [file for part in parts for file in part.files]
        if not any(file["tokens"] for file in files):
            raise ConfigError(f"Every row of {self._column!r} is empty, so there are no tokens to write.")
        dtype = np.dtype(self._dtype_for(schema[self._column]))
        with staged_file(work) as (index, out):
            _write_index(out, files, dtype, work)
        with staged_file(work) as (tokens, out), progress_bar("Joining", sum(file["rows"] for file in files)) as bar:
            for file in files:
                for start in range(0, file["tokens"], _AT_ONCE):
                    count, at = min(_AT_ONCE, file["tokens"] - start), start * np.dtype(file["dtype"]).itemsize
                    values = np.fromfile(os.path.join(work, file["name"]), file["dtype"], count, offset=at)
                    out.write(values.astype(dtype, copy=False).data)
                bar.update(file["rows"])
        return [Move(index, TOKENS_INDEX_NAME), Move(tokens, TOKENS_NAME)]  # a lone .bin would pass for bare tokens


def _documents(column: PlainColumn) -> Vectors:
    if isinstance(column, Dense) and column.values.ndim == 2:
        column = Vectors(column.values.reshape(-1), np.full(len(column.values), column.values.shape[1]))
    if isinstance(column, Vectors) and column.values.dtype.kind in "iu":
        return column
    arrays = []
    for row, value in enumerate(column.rows()):
        array = array_in(value)
        if array is None or array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
            found = described(value) + (f" of {array.dtype}" if array is not None and array.ndim else "")
            raise RowProblem(row, f"token files hold a list of integers for each row, not {found}. Use MDS for that")
        arrays.append(cast(array, np.dtype(np.int64), row=row))
    return Vectors(np.concatenate(arrays), np.fromiter(map(len, arrays), np.int64, len(arrays)))


def _write_index(out: BinaryIO, files: Sequence[StagedFile], dtype: np.dtype, work: str) -> None:
    """Writes the lengths, the pointers and the document boundaries, with one part's in memory at a time."""

    def lengths_in(file: StagedFile) -> Ints:
        at = file["size"] - 4 * file["rows"]
        return np.fromfile(os.path.join(work, file["name"]), "<i4", offset=at).astype(np.int64)

    count, tokens = sum(file["rows"] for file in files), 0
    out.write(INDEX_HEADER.pack(INDEX_MAGIC, 1, _CODES[dtype.name], count, count + 1))
    for file in files:
        out.write(lengths_in(file).astype("<i4").data)
    for file in files:
        out.write(((tokens + cumulative(lengths_in(file))[:-1]) * dtype.itemsize).astype("<i8").data)
        tokens += file["tokens"]
    for start in range(0, count + 1, _AT_ONCE):
        out.write(np.arange(start, min(start + _AT_ONCE, count + 1), dtype="<i8").data)
