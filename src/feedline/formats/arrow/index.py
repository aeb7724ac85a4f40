"""The record batches of a dataset's files: found once from their headers, and then kept in the cache."""

import contextlib
import json
import os
import struct
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from feedline.errors import DataError
from feedline.formats.arrow.features import features_of
from feedline.formats.arrow.headers import Headers
from feedline.formats.arrow.messages import DictionaryHeader, Read, read_headers
from feedline.formats.arrow.nodes import FIELDS, nodes_of
from feedline.formats.arrow.schemas import describe_schema
from feedline.native import Ints
from feedline.order.keys import digest
from feedline.order.layout import cumulative
from feedline.storage.arrays import kept_arrays
from feedline.storage.cache import Cache
from feedline.storage.faults import FileFault, explained
from feedline.storage.files import opened
from feedline.storage.listing import StoredFile
from feedline.storage.threads import in_parallel

# The fields of `Index.batches`. DICTIONARIES is how many of its file's dictionary messages precede a record batch.
FILE, START, DICTIONARIES, ROWS, BODY, STOP, COMPRESSED = range(7)

_SMALLEST_REQUEST, _LARGEST_REQUEST = 1 << 12, 1 << 23
_WORTH_SKIPPING = 1 << 19  # a gap that costs more to download than another request would


class Index(NamedTuple):
    """Record batches without rows are left out."""

    batches: Ints  # [field, record batch]
    node_table: Ints  # [node, field, record batch]; see nodes.py
    column_spans: Ints  # [column, start or stop, record batch]
    dictionaries: Ints  # [message, (file, start, stop, id, is a delta)]
    schema_of: Ints  # by file
    schema_sizes: Ints
    schema_bytes: np.ndarray  # the distinct schemas, serialised

    def schemas(self) -> list[bytes]:
        bounds = accumulate(self.schema_sizes.tolist(), initial=0)
        return [self.schema_bytes[start:stop].tobytes() for start, stop in pairwise(bounds)]

    def schemas_in_use(self) -> dict[int, pa.Schema]:
        """Each distinct schema, by the first file that has it. Files without rows count only if all are so."""
        serialised, first_files = self.schemas(), dict[int, int]()
        for file in np.unique(self.batches[FILE]).tolist() or [0]:
            first_files.setdefault(int(self.schema_of[file]), file)
        return {file: pa.ipc.read_schema(pa.py_buffer(serialised[number])) for number, file in first_files.items()}


def index_of(files: Sequence[StoredFile], cache: Cache | None) -> Index:
    key = f"arrow index 1 {digest(*(file.identity for file in files), size=16)}"
    return Index(*kept_arrays(cache, key, lambda: joined(in_parallel(_scan_file, files))))


def joined(indexes: Sequence[Index]) -> Index:
    """One index for the files of each in turn."""
    first_files = cumulative(np.array([len(index.schema_of) for index in indexes]))[:-1]
    batch_counts = np.array([index.batches.shape[1] for index in indexes])
    batches = np.concatenate([index.batches for index in indexes], axis=1)
    batches[FILE] += np.repeat(first_files, batch_counts)
    dictionaries = np.concatenate([index.dictionaries for index in indexes])
    dictionaries[:, FILE] += np.repeat(first_files, [len(index.dictionaries) for index in indexes])

    bounds = cumulative(batch_counts)
    node_table = np.zeros((max(len(index.node_table) for index in indexes), FIELDS, bounds[-1]), np.int64)
    column_spans = np.zeros((max(len(index.column_spans) for index in indexes), 2, bounds[-1]), np.int64)
    numbers: dict[bytes, int] = {}  # of the distinct schemas
    schema_of = []
    for index, (start, stop) in zip(indexes, pairwise(bounds), strict=True):
        node_table[: len(index.node_table), :, start:stop] = index.node_table
        column_spans[: len(index.column_spans), :, start:stop] = index.column_spans
        renumbered = [numbers.setdefault(schema, len(numbers)) for schema in index.schemas()]
        schema_of += [renumbered[number] for number in index.schema_of.tolist()]
    return Index(batches, node_table, column_spans, dictionaries, np.array(schema_of), *_laid_out(list(numbers)))


def _laid_out(schemas: list[bytes]) -> tuple[Ints, np.ndarray]:
    return np.array([len(schema) for schema in schemas]), np.frombuffer(b"".join(schemas), np.uint8)


def _scan_file(file: StoredFile) -> Index:
    try:
        with _reading(file) as read:
            return _scan_messages(read, file.size)
    except FileFault as fault:
        raise explained(fault) from fault
    except (ValueError, struct.error, pa.ArrowException, OSError) as error:
        reason = "a header is garbled" if isinstance(error, struct.error) else str(error).rstrip(".")
        raise DataError(f"Cannot read {file.url} as Arrow: {reason}. {FileFault.remedy}") from error


def _scan_messages(read: Read, size: int) -> Index:
    schema, messages = read_headers(read, size)
    headers, batches = [], []
    dictionaries: list[tuple[int, ...]] = []
    for each in messages:
        if isinstance(each, DictionaryHeader):
            dictionaries.append((0, *each))
        elif each.rows:
            headers.append(each)
            batches.append((0, each.start, len(dictionaries), each.rows, each.body, each.stop, each.is_compressed))
    if batches and len(schema):
        checked, table = Headers(nodes_of(schema.types), headers), np.array(batches, np.int64).T
        node_table, column_spans = checked.node_table(), checked.column_spans()
    else:
        shapes = (COMPRESSED + 1, 0), (0, FIELDS, 0), (0, 2, 0)
        table, node_table, column_spans = (np.empty(shape, np.int64) for shape in shapes)
        dictionaries = []
    dictionary_table, schema_of = np.array(dictionaries, np.int64).reshape(-1, 5), np.zeros(1, np.int64)
    return Index(table, node_table, column_spans, dictionary_table, schema_of, *_laid_out([_serialised(schema)]))


def _serialised(schema: pa.Schema) -> bytes:
    """Without the metadata that differs from file to file."""
    describe_schema(schema)  # names that are not UTF-8, at any depth, fail here, where the file is known
    features = json.dumps({"info": {"features": features_of(schema)}})
    return bytes(schema.with_metadata({"huggingface": features}).serialize())


@contextlib.contextmanager
def _reading(file: StoredFile) -> Iterator[Read]:
    if not file.location.store.is_local:
        yield _RemoteReader(file).read
        return
    with opened(file.location.path) as (fd, _):
        with contextlib.suppress(AttributeError, OSError):  # else the kernel would read the bodies too
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)
        yield lambda start, stop: os.pread(fd, stop - start, start)


class _RemoteReader:
    """A request for each header where they are far apart, and ever larger ones for as long as they are close."""

    def __init__(self, file: StoredFile) -> None:
        self._file, self._start, self._data = file, 0, b""

    def read(self, start: int, stop: int) -> bytes:
        held = self._start + len(self._data)
        if start < self._start or stop > held:
            is_close = self._start <= start < held + _WORTH_SKIPPING
            size = min(4 * max(len(self._data), start - held), _LARGEST_REQUEST) if is_close else 0
            self._start, self._data = start, self._file.read(start, max(stop, start + max(size, _SMALLEST_REQUEST)))
        return self._data[start - self._start : stop - self._start]
