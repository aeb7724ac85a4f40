"""Cutting a dataset into parts by the size of some sampled rows, and writing one part."""

import contextlib
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np

from feedline._checks import listed
from feedline.dataset.pipeline import explained, where
from feedline.dataset.stage import Request, Stage
from feedline.errors import ConfigError
from feedline.formats.columns import RowProblem
from feedline.formats.source import spread
from feedline.order.keys import digest
from feedline.writing.format import EncodedRows, OutputFormat, Schema, StagedFile, WrittenPart

_SAMPLED_PLACES, _SAMPLED_ROWS, _SAMPLED_BYTES = 8, 64, 1 << 20  # rows and bytes in each place
_SMALLEST_SHARD, _LARGEST_SHARD, _ENOUGH_PARTS = 1 << 20, 1 << 26, 32
_FULLNESS = 0.9  # so that an estimate that is a little low leaves no sliver of a shard
_BYTES_PER_READ = 2 << 20
_MOST_ROWS_PER_READ, _MOST_ROWS_FOR_USERS_CODE = 1 << 14, 1 << 10  # which may make little of large inputs


class RowSample(NamedTuple):
    schema: Schema
    row_size: float
    digest: str  # of the encoded rows


class PartTask(NamedTuple):
    number: int
    rows: range
    rows_per_read: int
    shard_size: int
    schema: Schema


class Partitioning(NamedTuple):
    """This says how a dataset is cut into parts. It depends on the data and the options, never on the workers."""

    rows: int
    rows_per_part: int
    rows_per_read: int
    shard_size: int

    @classmethod
    def of(cls, stage: Stage, sample: RowSample, shard_size: int | None) -> "Partitioning":
        row_size = sample.row_size + 4  # with its offset or length
        if shard_size is None:  # a small dataset gets small shards, to keep all cores busy
            share = 1 << math.ceil(math.log2(stage.length * row_size / _ENOUGH_PARTS + 1))
            shard_size = min(max(share, _SMALLEST_SHARD), _LARGEST_SHARD)
        parts = -(-stage.length // max(int(_FULLNESS * shard_size / row_size), 1))
        runs_users_code = stage.traits.runs_users_code or stage.traits.reads_in_order
        most = _MOST_ROWS_FOR_USERS_CODE if runs_users_code else _MOST_ROWS_PER_READ
        rows_per_read = min(int(_BYTES_PER_READ / row_size) + 1, most)
        return cls(stage.length, -(-stage.length // parts), rows_per_read, shard_size)

    @property
    def parts(self) -> int:
        return -(-self.rows // self.rows_per_part)

    def rows_of(self, part: int) -> range:
        return range(part * self.rows_per_part, min((part + 1) * self.rows_per_part, self.rows))

    def task(self, part: int, schema: Schema) -> PartTask:
        return PartTask(part, self.rows_of(part), self.rows_per_read, self.shard_size, schema)


class _Widened(Exception):
    """The rows so far were written in an encoding that cannot hold the latest."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema


@dataclass
class PartWriter:
    """A worker calls this to read, encode and store one part."""

    stage: Stage
    format: OutputFormat
    work: str

    def __call__(self, task: PartTask | None) -> WrittenPart | RowSample:
        """Writes a part, or with no task takes the sample, which thus has the same seeds and machines as the parts."""
        if not os.path.isdir(self.work):
            raise ConfigError(f"A worker cannot see {self.work}. Write to a folder that every node has mounted.")
        return self._sample() if task is None else self._part(task)

    def _sample(self) -> RowSample:
        """Encodes a few rows from all over the dataset. The first tells how many are safe to read at once."""
        length = self.stage.length
        first, schema = self._encoded(range(1), {})
        count = min(_SAMPLED_BYTES // (len(first.data) + 1) + 1, _SAMPLED_ROWS, length)
        starts = spread(length - count + 1, min(_SAMPLED_PLACES, -(-length // count) + 1))
        digests, size = [], 0
        for start in starts:
            rows, schema = self._encoded(range(start, start + count), schema)
            digests.append(digest(rows.data, rows.sizes))
            size += len(rows.data)
        return RowSample(schema, size / (count * len(starts)), digest(*digests))

    def _part(self, task: PartTask) -> WrittenPart:
        """Writes one part, and begins it again if one of its rows calls for a wider encoding."""
        while True:
            files: list[StagedFile] = []
            try:
                return self._attempt(task, files)
            except BaseException as error:
                for file in files:
                    with contextlib.suppress(OSError):
                        os.unlink(os.path.join(self.work, file["name"]))
                if not isinstance(error, _Widened):
                    raise
                task = task._replace(schema=error.schema)

    def _attempt(self, task: PartTask, files: list[StagedFile]) -> WrittenPart:
        step = task.rows_per_read
        first, schema = self._encoded(task.rows[:step], task.schema)
        encodings = self.format.encodings(schema)

        def others() -> Iterator[EncodedRows]:
            nonlocal schema
            for start in range(step, len(task.rows), step):
                known = schema
                rows, schema = self._encoded(task.rows[start : start + step], known)
                if schema != known and self.format.encodings(schema) != encodings:
                    raise _Widened(schema)
                yield rows

        for file in self.format.store(chain([first], others()), encodings, task.shard_size, self.work):
            files.append(file)  # one by one, so that the caller knows of them after an error
        return WrittenPart(task.number, schema, files)

    def _encoded(self, rows: range, known: Schema) -> tuple[EncodedRows, Schema]:
        """Reads and encodes some rows, and returns them with the known schema widened by their kinds."""
        request = Request.of(np.arange(rows.start, rows.stop), 0, self.format.columns)
        table = self.stage.read(request)
        if not all(isinstance(name, str) for name in table):
            raise ConfigError(f"The names of columns must be strings, unlike some of {listed(table)}.")
        if known and table.keys() != known.keys():
            raise ConfigError(
                f"The columns are {listed(table)} at {where(self.stage, request, 0)}, and {listed(known)} "
                "before. Return the same ones each time, with None for no value."
            )
        encoded, schema = {}, {}
        for name in sorted(table):
            try:
                encoded[name], schema[name] = self.format.encode(name, table[name], known.get(name, frozenset()))
            except RowProblem as problem:
                raise explained(self.stage, problem, name, request) from None
        return self.format.join(list(encoded.values()), self.format.encodings(schema)), schema
