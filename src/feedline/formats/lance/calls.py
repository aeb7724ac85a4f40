"""The calls into Lance. They take and return what pickles, so that a forked child can have them made elsewhere."""

import json
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from feedline.errors import ConfigError
from feedline.formats.arrow.convert import to_numpy
from feedline.formats.decoded.exits import library_call
from feedline.native import Ints
from feedline.order.keys import digest
from feedline.storage.faults import FileFault, Missing, replaced
from feedline.storage.remote import client
from feedline.storage.remote.secrets import scrubbed

_METADATA_CACHE = 256 << 20  # Lance's default is a gigabyte for each table
_SOURCE_LINES = re.compile(r",? (location: )?/\S+\.rs:\d+:\d+")

open_tables: dict[str, tuple["Address", Any]] = {}
"""By `Address.handle`."""


class Address(NamedTuple):
    """All that is needed to open a table, in whichever process makes the call."""

    uri: str
    url: str  # for people to read
    settings: str  # the storage options as JSON, with secrets
    version: int | str | None
    table_id: str | None  # tells a table from one written later in its place, whose versions count from 1 again
    handle: str  # new for each opening

    def __repr__(self) -> str:
        return self.url


class Manifest(NamedTuple):
    version: int
    table_id: str
    contents: str  # a digest of the names of its files
    schema: pa.Schema
    fragments: Ints  # shaped [fragment, 4]: id, live rows, rows as written, bytes (0 if not recorded)
    files: list[str]  # by fragment, its first data file


def call(function: Callable[..., Any], address: Address, *args: Any) -> Iterator[Any]:
    """Yields just `function(table, *args)`, or raises a FileFault or a ConfigError."""
    try:
        with library_call():
            return iter([function(_table(address), *args)])
    except (FileFault, ConfigError, MemoryError):
        raise
    except BaseException as error:
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":  # from Rust
            raise
        fault = _fault(error, address)
    raise fault  # out here it has no context: Lance's own error quotes URLs and response bodies


def manifest(table: Any) -> Manifest:
    fragments, files, names = [], [], []
    for fragment in table.get_fragments():
        found = fragment.metadata
        written = found.physical_rows or fragment.physical_rows
        size = sum(file.file_size_bytes or 0 for file in found.files)
        fragments.append((found.id, fragment.count_rows() if found.deletion_file else written, written, size))
        files.append(found.files[0].path)
        names.append(f"{[file.path for file in found.files]} {found.deletion_file}")
    fields = [field.with_type(pa.large_binary()) if _is_blob(field) else field for field in table.schema]
    schema, numbers = pa.schema(fields, table.schema.metadata), np.array(fragments, np.int64).reshape(-1, 4)
    return Manifest(table.version, _table_id(table), digest("\n".join(names), size=16), schema, numbers, files)


def read_range(table: Any, fragment: int, start: int, rows: int, names: Sequence[str]) -> pa.Table:
    """Consecutive live rows of a fragment."""
    options = {"offset": start, "limit": rows, "batch_size": rows, **_blob_options(table, names)}
    return table.get_fragment(fragment).scanner(columns=list(names), **options).to_table()


def take_rows(table: Any, rows: Ints, names: Sequence[str]) -> pa.Table:
    """Live rows by their rising positions."""
    if options := _blob_options(table, names):  # `take` would give a blob's place, and not its bytes
        listed = f"_rowoffset in ({', '.join(map(str, rows.tolist()))})"
        return table.scanner(columns=list(names), filter=listed, **options).to_table()
    return table.take(rows.tolist(), list(names))


def matching(table: Any, fragments: list[int], where: str) -> Ints:
    """The rising positions, in the whole table, of those rows of some fragments that a condition keeps."""
    try:
        chosen = [table.get_fragment(fragment) for fragment in fragments]
        found = table.scanner(columns=["_rowoffset"], filter=where, fragments=chosen or None).to_table()
    except ValueError as error:
        if "Invalid user input" not in str(error):
            raise
        reason = _tidy(error).replace("Invalid user input: ", "")
        raise ConfigError(f"where={where!r} cannot be used: {reason}.") from None
    positions = [to_numpy(chunk).view(np.int64) for chunk in found["_rowoffset"].chunks]
    return np.sort(np.concatenate([np.empty(0, np.int64), *positions]))


def _table(address: Address) -> Any:
    """It is opened again when the credentials have been renewed."""
    opened_at, table = open_tables.get(address.handle, (None, None))
    if opened_at != address:
        options = {"storage_options": json.loads(address.settings), "metadata_cache_size_bytes": _METADATA_CACHE}
        table = _lance().dataset(address.uri, version=address.version, **options)
        table_id = _table_id(table)
        if address.table_id not in (None, table_id):
            raise replaced(address.url)
        open_tables[address.handle] = address._replace(version=table.version, table_id=table_id), table
    return table


def _lance() -> Any:
    if "lance" not in sys.modules:  # then only we use it, and its warning at every fork would be a false alarm
        warnings.filterwarnings("ignore", "lance is not fork-safe", UserWarning)
    import lance

    return lance


def _table_id(table: Any) -> str:
    """Lance names its data files at random."""
    return digest(*(file.path for fragment in table.get_fragments()[:1] for file in fragment.metadata.files))


def _is_blob(field: pa.Field) -> bool:
    is_marked = (field.metadata or {}).get(b"lance-encoding:blob") == b"true"
    return is_marked or getattr(field.type, "extension_name", "").startswith("lance.blob")


def _blob_options(table: Any, names: Sequence[str]) -> dict[str, str]:
    return {"blob_handling": "all_binary"} if any(_is_blob(f) for f in table.schema if f.name in names) else {}


def _fault(error: BaseException, address: Address) -> FileFault:
    secrets = [value for name, value in json.loads(address.settings).items() if _may_be_secret(name, value)]
    text = scrubbed(_tidy(error), secrets)
    if isinstance(error, Exception) and ("status code: " in text or "HTTP error: " in text):
        return client._fault(error, address.url, json.dumps([None, None, secrets]))
    return (Missing if "not found" in text.lower() else FileFault)(address.url, text)


def _may_be_secret(name: str, value: str) -> bool:
    return not name.endswith(("endpoint", "region", "timeout")) and value not in ("true", "false")


def _tidy(error: BaseException) -> str:
    return " ".join(_SOURCE_LINES.sub("", str(error)).split()).rstrip(".")
