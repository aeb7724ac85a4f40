"""What cannot be gathered in place, and is left to pyarrow: compressed record batches, dictionaries, maps, views."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from feedline.formats.arrow.gather import Fetch
from feedline.formats.arrow.index import BODY, DICTIONARIES, FILE, START, STOP, Index
from feedline.order.grouping import groups
from feedline.storage.cache import Cache
from feedline.storage.listing import StoredFile
from feedline.storage.pool import OpenRegions, memory_budget
from feedline.storage.ranges import blank_copy

_BYTES_PER_ARRAY = 1 << 12  # charged beside its buffers, so that tiny arrays count too
_WORTH_MAPPING = 1 << 20


class DecodedArrays:
    """A column of a record batch at a time. The latest are kept, within the process's memory budget."""

    def __init__(self, files: Sequence[StoredFile], index: Index, cache: Cache | None) -> None:
        self._files, self._index, self._cache = files, index, cache
        self._schemas, self._kept = index.schemas(), OpenRegions()

    def get(self, batch: int, column: int, fetch: Fetch) -> pa.Array:
        """Damage raises an Arrow error or OSError."""
        key = batch * len(self._index.column_spans) + column
        if (array := self._kept.regions.get(key)) is None:
            with self._kept.opening(key):
                if (array := self._kept.regions.get(key)) is None:
                    array = self._decoded(batch, column, fetch)
                    self._kept.keep(key, array, {memory_budget(): array.get_total_buffer_size() + _BYTES_PER_ARRAY})
        return array

    def _decoded(self, batch: int, column: int, fetch: Fetch) -> pa.Array:
        """pyarrow gets a stream of this record batch alone, with zeros in place of the other columns."""
        file, start, body, stop = self._index.batches[[FILE, START, BODY, STOP], batch].tolist()
        column_start, column_stop = self._index.column_spans[column, :, batch].tolist()
        fetched = fetch(np.array([start, column_start]), np.array([body - start, column_stop - column_start]))
        header, buffers = fetched[: body - start], fetched[body - start :]
        schema = self._schemas[self._index.schema_of[file]]
        head = b"".join([schema, *self._dictionaries(batch), header.tobytes()])
        size = len(head) + stop - body
        stream = np.frombuffer(blank_copy(size) if size > _WORTH_MAPPING else bytearray(size), np.uint8)
        stream[: len(head)] = np.frombuffer(head, np.uint8)
        stream[len(head) :][column_start - body : column_stop - body] = buffers
        options = pa.ipc.IpcReadOptions(included_fields=[column], use_threads=False)  # threads do not survive a fork
        array = pa.ipc.open_stream(pa.py_buffer(stream), options=options).read_next_batch().column(0)
        array.validate(full=True)
        return pa.concat_arrays([array])  # a copy, which lets go of the stream

    def _dictionaries(self, batch: int) -> list[bytes]:
        """The messages that are in force: each dictionary's last full one, and its deltas."""
        file, count = self._index.batches[[FILE, DICTIONARIES], batch].tolist()
        first = int(np.searchsorted(self._index.dictionaries[:, 0], file))
        _, starts, stops, ids, is_delta = self._index.dictionaries[first : first + count].T
        in_force = []
        for _, messages in groups(ids):
            last_full = np.flatnonzero(is_delta[messages] == 0).max(initial=0)
            in_force += messages[last_full:].tolist()
        in_force.sort(key=lambda message: (is_delta[message], message))
        return [self._files[file].read(int(starts[at]), int(stops[at]), self._cache) for at in in_force]
