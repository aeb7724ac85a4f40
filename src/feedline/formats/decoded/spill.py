"""Decoded blocks in the node cache, as Arrow streams that are mapped again."""

import contextlib
import time
from typing import BinaryIO

import pyarrow as pa

from feedline.formats.decoded.exits import library_call
from feedline.storage.cache import Cache, Entry
from feedline.storage.quota import CacheFull

_HEADERS = 1 << 12  # about how many bytes a stream adds to its table


def load_spilled(cache: Cache, key: str, lease: float | None) -> pa.Table | None:
    """None if the entry is absent or damaged."""
    entry = cache.open(key)
    if entry is None:
        return None
    entry.keep_until(lease or time.time())
    if (table := _mapped(entry)) is None:
        cache.discard(key)
    return table


def spill(cache: Cache, key: str, table: pa.Table, lease: float | None) -> pa.Table | None:
    """The table as mapped from its new entry, or None if it could not be stored."""

    def write(file: BinaryIO) -> str:
        with library_call(), pa.ipc.new_stream(file, table.schema) as writer:
            writer.write_table(table)
        return ""

    try:
        return _mapped(cache.store(key, table.nbytes + _HEADERS, write, lease))
    except (OSError, CacheFull) as error:
        if lease is None or not isinstance(error, CacheFull):  # read-ahead is expected to run out of room
            cache.complain(error)
        return None


def _mapped(entry: Entry) -> pa.Table | None:
    # Arrow's map, unlike Python's, outlives its descriptor.
    with entry, contextlib.suppress(OSError, pa.ArrowException), library_call():
        with pa.memory_map(f"/dev/fd/{entry.file.fileno()}") as file:
            table = pa.ipc.open_stream(file.read_buffer(entry.size)).read_all()
        table.validate()
        return table
    return None
