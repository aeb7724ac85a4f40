"""One version of one Lance table, and all calls into Lance.

The calls take and return what pickles, so that a forked child can have its helper process make them.
"""

import json
import os
import re
import sys
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from feedline._progress import progress_bar
from feedline.errors import ConfigError, DataError
from feedline.formats.arrow.rows import to_numpy
from feedline.native import Ints, locate
from feedline.order.grouping import groups
from feedline.order.keys import digest
from feedline.order.layout import cumulative
from feedline.storage.cache import Cache
from feedline.storage.derived import derived_arrays
from feedline.storage.faults import FileFault, Missing, explained, file_changed
from feedline.storage.listing import StoredFile, files_by_path, identity_of
from feedline.storage.processes import fork_safe, library_call, was_forked_with
from feedline.storage.stores.base import Location
from feedline.storage.stores.cloud import CloudStore, fault_of
from feedline.storage.stores.remote import scrubbed
from feedline.storage.threads import count_fetched, in_parallel, pause

_FRAGMENTS_PER_SCAN = 16

_METADATA_CACHE = 256 << 20  # Lance's default is a gigabyte for each table
_SOURCE_LINES = re.compile(r",? (location: )?/\S+\.rs:\d+:\d+")

_open_tables: dict[str, tuple["TableAddress", Any]] = {}
"""By `TableAddress.handle`."""

_SCHEMES = {"s3a": "s3", "azure": "az"}
_AZURE_STORAGE = ("account_name", "account_key", "sas_key", "endpoint", "token")
_NO_KEYS = {"aws_access_key_id": "anonymous", "aws_secret_access_key": "anonymous"}


class Snapshot:
    """One version of one table. It holds no object of Lance's, so it pickles, and a forked child has none to touch."""

    def __init__(self, location: Location, version: int | str | None) -> None:
        self.location = location
        self.version = version  # a number, once the manifest has been read
        self._table_id: str | None = None
        self._new_handle()
        try:
            found: Manifest = self._call_with_retries(_read_manifest)
        except Missing as fault:
            raise DataError(_why_missing(location, version, fault)) from fault
        except FileFault as fault:
            raise explained(fault) from fault
        self.version, self._table_id = found.version, found.table_id
        self.schema, self.contents = found.schema, found.contents
        self.fragment_ids, self.live_rows, self.written_rows, self.sizes = found.fragments.T
        self._files, self._starts = found.files, cumulative(self.live_rows)
        # Lance never writes a file twice, and so does not notice if something else does.
        listed = files_by_path(location / "data", None)
        self._stored = [[listed[name] for name in names if name in listed] for names in found.files]
        versions = identity_of([file for files in self._stored for file in files])
        self.identity = f"{location.key} {found.version} {found.contents} {versions}"

    def file_of(self, fragment: int) -> str:
        """Returns the URL of a fragment's data file.

        Fragments are numbered here in the table's order, and not by their ids.
        """
        return f"{self.location.url}/data/{self._files[fragment][0]}"

    def checksum(self) -> str:
        """Returns a digest of the fragments. Lance names their files at random, and never writes one again."""
        return digest(
            "\n".join(names[0] for names in self._files), self.sizes.astype("<i8"), self.live_rows.astype("<i8")
        )

    def read_range(self, fragment: int, start: int, rows: int, names: Sequence[str]) -> pa.Table:
        args = int(self.fragment_ids[fragment]), start, rows, names
        return self._checked(self._call(_read_range, *args, data_file=self.file_of(fragment)), rows, [fragment])

    def take(self, rows: Ints, names: Sequence[str]) -> pa.Table:
        """Reads the rows at distinct, rising positions."""
        fragments = locate(self._starts, rows)[0]
        data_file = self.file_of(fragments[0]) if fragments[0] == fragments[-1] else None
        try:
            table = self._call(_take_rows, rows, names, data_file=data_file)
            return self._checked(table, len(rows), np.unique(fragments).tolist())
        except DataError as error:
            if data_file is None and type(error.__cause__) is FileFault:  # to find the damaged file
                for _, items in groups(fragments):
                    self.take(rows[items], names)
            raise

    def matching(self, where: str, cache: Cache | None) -> Ints:
        """Returns the rising positions of the rows that a condition keeps. A node scans for them once."""

        def scan() -> list[np.ndarray]:
            found, total = [], int(self.live_rows.sum())
            with progress_bar("Filtering", total) as progress:
                for first in range(0, max(len(self.fragment_ids), 1), _FRAGMENTS_PER_SCAN):
                    some = slice(first, first + _FRAGMENTS_PER_SCAN)
                    found.append(self._call(_find_matching, self.fragment_ids[some].tolist(), where))
                    progress.update(int(self.live_rows[some].sum()))
            self._require_unchanged(range(len(self._stored)))
            return [np.concatenate(found)]

        return derived_arrays(f"lance rows of {self.identity} where {where}", scan, cache=cache)[0]

    def _require_unchanged(self, fragments: Iterable[int]) -> None:
        files = [file for fragment in fragments for file in self._stored[fragment]]
        if self.location.store.is_local:
            for file in files:
                file.require_unchanged()
        else:
            in_parallel(StoredFile.require_unchanged, files)

    def _checked(self, table: pa.Table, rows: int, fragments: Iterable[int]) -> pa.Table:
        self._require_unchanged(fragments)
        if len(table) != rows:
            raise explained(FileFault(self.location.url, f"it gave {len(table):,} rows in place of {rows:,}"))
        count_fetched(table.get_total_buffer_size())
        return table

    def _call(self, function: Callable[..., Any], *args: Any, data_file: str | None = None) -> Any:
        """Calls a function on the table, and turns its faults into errors.

        Lance's errors do not say which file is damaged, so ours name `data_file` if the call reads only that.
        """
        try:
            return self._call_with_retries(function, *args)
        except FileFault as fault:
            if data_file and type(fault) is FileFault and fault.remedy == FileFault.remedy:
                fault.path = data_file
            if isinstance(fault, Missing):
                fault.remedy = f"Restore the file. If old versions were cleaned up, version {self.version} is gone."
            raise explained(fault) from fault

    def _call_with_retries(self, function: Callable[..., Any], *args: Any) -> Any:
        def attempt() -> Any:
            pause()
            uri, settings = uri_and_settings(self.location)
            address = TableAddress(uri, self.location.url, settings, self.version, self._table_id, self._handle)
            (result,) = fork_safe("lance", address.url, _call_lance, function, address, *args)
            return result

        return self.location.store.with_retries(attempt)

    def _new_handle(self) -> None:
        self._handle = os.urandom(8).hex()
        weakref.finalize(self, _close, self._handle).atexit = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._new_handle()


def _close(handle: str) -> None:
    if not was_forked_with("lance"):  # even letting go of a table runs Lance's code
        _open_tables.pop(handle, None)


def _why_missing(location: Location, version: int | str | None, fault: Missing) -> str:
    if "_deletions" in fault.reason:
        return str(explained(fault))
    if version is None:
        return f"There is no Lance table at {location.url}. Pass the folder that holds _versions and data."
    latest = Snapshot(location, None).version
    kind = "tag" if isinstance(version, str) else "version"
    return f"{location.url} has no {kind} {version!r}, or it has been cleaned up. Its latest version is {latest}."


# The calls into Lance


class TableAddress(NamedTuple):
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
    """What one version of a table consists of."""

    version: int
    table_id: str
    contents: str  # a digest of the names of its files
    schema: pa.Schema
    fragments: Ints  # shaped [fragment, 4]: id, live rows, rows as written, bytes (0 if not recorded)
    files: list[list[str]]  # by fragment, its data files


def _call_lance(function: Callable[..., Any], address: TableAddress, *args: Any) -> Iterator[Any]:
    """Yields just `function(table, *args)`, or raises a FileFault or a ConfigError."""
    try:
        with library_call():
            return iter([function(_table(address), *args)])
    except (FileFault, ConfigError, MemoryError):
        raise
    except BaseException as error:
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":  # from Rust
            raise
        fault = library_fault(error, address.url, address.settings)
    raise fault  # out here it has no context: Lance's own error quotes URLs and response bodies


def _read_manifest(table: Any) -> Manifest:
    fragments, files, names = [], [], []
    for fragment in table.get_fragments():
        found = fragment.metadata
        written = found.physical_rows or fragment.physical_rows
        size = sum(file.file_size_bytes or 0 for file in found.files)
        fragments.append((found.id, fragment.count_rows() if found.deletion_file else written, written, size))
        files.append([file.path for file in found.files])
        names.append(f"{[file.path for file in found.files]} {found.deletion_file}")
    fields = [field.with_type(pa.large_binary()) if _is_blob(field) else field for field in table.schema]
    schema, numbers = pa.schema(fields, table.schema.metadata), np.array(fragments, np.int64).reshape(-1, 4)
    return Manifest(table.version, _table_id(table), digest("\n".join(names), size=16), schema, numbers, files)


def _read_range(table: Any, fragment: int, start: int, rows: int, names: Sequence[str]) -> pa.Table:
    """Reads consecutive live rows of a fragment."""
    options = {"offset": start, "limit": rows, "batch_size": rows, **_blob_options(table, names)}
    return table.get_fragment(fragment).scanner(columns=list(names), **options).to_table()


def _take_rows(table: Any, rows: Ints, names: Sequence[str]) -> pa.Table:
    """Reads live rows by their rising positions."""
    if options := _blob_options(table, names):  # `take` would give a blob's place, and not its bytes
        listed = f"_rowoffset in ({', '.join(map(str, rows.tolist()))})"
        return table.scanner(columns=list(names), filter=listed, **options).to_table()
    return table.take(rows.tolist(), list(names))


def _find_matching(table: Any, fragments: list[int], where: str) -> Ints:
    """Returns the rising positions, in the whole table, of those rows of some fragments that a condition keeps."""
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


def _table(address: TableAddress) -> Any:
    """Returns Lance's open table, and opens it again when the credentials have been renewed."""
    opened_at, table = _open_tables.get(address.handle, (None, None))
    if opened_at != address:
        options = {"storage_options": json.loads(address.settings), "metadata_cache_size_bytes": _METADATA_CACHE}
        table = _lance().dataset(address.uri, version=address.version, **options)
        table_id = _table_id(table)
        if address.table_id not in (None, table_id):
            raise file_changed(address.url)
        _open_tables[address.handle] = address._replace(version=table.version, table_id=table_id), table
    return table


def _lance() -> Any:
    if "lance" not in sys.modules:  # then only we use it, and its warning at every fork would be a false alarm
        warnings.filterwarnings("ignore", "lance is not fork-safe", UserWarning)
    import lance

    return lance


def _table_id(table: Any) -> str:
    """Returns a digest of the names of a table's first data files, which Lance chooses at random."""
    return digest(*(file.path for fragment in table.get_fragments()[:1] for file in fragment.metadata.files))


def _is_blob(field: pa.Field) -> bool:
    is_marked = (field.metadata or {}).get(b"lance-encoding:blob") == b"true"
    return is_marked or getattr(field.type, "extension_name", "").startswith("lance.blob")


def _blob_options(table: Any, names: Sequence[str]) -> dict[str, str]:
    return {"blob_handling": "all_binary"} if any(_is_blob(f) for f in table.schema if f.name in names) else {}


def library_fault(error: BaseException, url: str, settings: str) -> FileFault:
    """Turns an error of Lance's into a fault that holds no secret. deltalake has the same client for stores."""
    secrets = [value for name, value in json.loads(settings).items() if _may_be_secret(name, value)]
    text = scrubbed(_tidy(error), secrets)
    if isinstance(error, Exception) and ("status code: " in text or "HTTP error: " in text):
        return fault_of(error, url, json.dumps([None, None, secrets]))
    return (Missing if "not found" in text.lower() else FileFault)(url, text)


def _may_be_secret(name: str, value: str) -> bool:
    return not name.endswith(("endpoint", "region", "timeout")) and value not in ("true", "false")


def _tidy(error: BaseException) -> str:
    return " ".join(_SOURCE_LINES.sub("", str(error)).split()).rstrip(".")


# Settings for Lance's own client


def uri_and_settings(
    location: Location, library: str = "Lance", retries_option: str = "client_max_retries"
) -> tuple[str, str]:
    """Returns what a library's own client needs for a location: a URI, and JSON settings with current credentials."""
    store = location.store
    if store.is_local:
        return location.path, "{}"
    if not isinstance(store, CloudStore) or store.kind == "http":
        raise ConfigError(f"{library} reads local folders, S3, Google Cloud Storage and Azure, but not {location.url}.")
    kind, root, config, client = json.loads(store.current_settings())
    scheme, _, bucket = root.partition("://")
    options = {"s3": _for_s3, "gs": _for_google, "az": _for_azure}[kind](config)
    options |= {**client, retries_option: 0}  # retries are ours, which can be cancelled and renew credentials
    texts = {name: value if isinstance(value, str) else json.dumps(value) for name, value in options.items()}
    return f"{_SCHEMES.get(scheme, scheme)}://{bucket}/{location.path}", json.dumps(texts)


def _for_s3(config: dict[str, Any]) -> dict[str, Any]:
    """Returns S3 settings under Lance's names.

    Only full names override the environment. Without a region or keys, Lance would ask the instance for them.
    """
    options = {f"aws_{name}": value for name, value in config.items()}
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    if region or "endpoint" in config:
        options.setdefault("aws_region", region or "us-east-1")
    is_unsigned = str(config.get("skip_signature", os.environ.get("AWS_SKIP_SIGNATURE"))).lower() in ("1", "true")
    return {**_NO_KEYS, **options, "aws_skip_signature": True} if is_unsigned else options


def _for_google(config: dict[str, Any]) -> dict[str, Any]:
    return {"google_storage_token" if name == "bearer_token" else f"google_{name}": config[name] for name in config}


def _for_azure(config: dict[str, Any]) -> dict[str, Any]:
    return {f"azure_storage_{name}" if name in _AZURE_STORAGE else name: value for name, value in config.items()}
