"""One version of some Delta tables as a source, and the one call into deltalake."""

from __future__ import annotations

import contextlib
import json
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import pyarrow as pa

from feedline._checks import check_int, columns_among, listed
from feedline.errors import ConfigError, DataError
from feedline.formats.arrow.types import joint_schema, names_in
from feedline.formats.finding import paths_of_split, refuse_duplicates
from feedline.formats.lance.table import library_environment, library_fault, uri_and_settings
from feedline.formats.parquet.groups import ListedRowGroups
from feedline.formats.source import Versioned, common_path
from feedline.formats.tables import TableFolder
from feedline.order.keys import digest
from feedline.storage.cache import Cache
from feedline.storage.faults import FileFault, explained, wrong_size
from feedline.storage.listing import StoredFile, files_by_path
from feedline.storage.processes import fork_safe, library_call
from feedline.storage.stores.base import DELTA_LOG, Location
from feedline.storage.threads import in_parallel

# With any other feature that readers must know, a file's rows may not be the table's. The second line's are harmless
# as long as they are not in use, which is checked.
_KNOWN_FEATURES = {
    *("timestampNtz", "typeWidening", "typeWidening-preview", "v2Checkpoint", "vacuumProtocolCheck"),
    *("columnMapping", "deletionVectors", "variantType", "variantType-preview"),
}
_REMEDY = "Export the table to Parquet with Spark or deltalake, and open that."


class DeltaSource(ListedRowGroups, Versioned):
    """The live files of one version of each table, sorted by path, with the columns and the types in its log."""

    def __init__(
        self,
        parts: Sequence[tuple[TableFolder, str | None]],
        columns: str | Iterable[str] | None,
        cache: Cache | None,
        version: Any,
    ) -> None:
        """Each part is a table, and the split to take from its files, if any."""
        roots = [table.root for table, _ in parts]
        logs = in_parallel(lambda pair: read_log(*pair), list(zip(roots, _versions(version, len(roots)), strict=True)))
        schemas = {root.url: log.schema for root, log in zip(roots, logs, strict=True)}
        self._parts, self._selected = parts, None if columns is None else columns_among(columns, names_in(schemas))
        schema = joint_schema(schemas, self._selected or names_in(schemas))

        chosen = [_live_files(table, split, log, cache) for (table, split), log in zip(parts, logs, strict=True)]
        live = [pair for each in chosen for pair in each]
        files = [file for file, _ in live]
        refuse_duplicates(files)
        if len({frozenset(entry.partition) for _, entry in live}) > 1:
            raise ConfigError(f"{listed(schemas)} are partitioned in different ways. Join them with fl.concat.")
        keys = [key for key in live[0][1].partition if key in schema.names]
        partitions = {key: [entry.partition[key] for _, entry in live] for key in keys}
        super().__init__(files, schema, partitions, cache)

        self.name, self.is_latest = common_path(schemas), version is None
        self.version = logs[0].version if len(logs) == 1 else [log.version for log in logs]
        self.contents = digest("\n".join(f"{entry.path} {entry.size}" for _, entry in live), size=16)

    def probes(self) -> list[str | None]:
        return [self.contents]

    def at_version(self, version: Any) -> DeltaSource:
        source = DeltaSource(self._parts, self._selected, self._cache, version)
        source.is_latest = self.is_latest
        return source


def _versions(version: Any, tables: int) -> list[int | None]:
    given = list(version) if isinstance(version, list | tuple) else [version] * tables
    if len(given) != tables:
        raise ConfigError(f"version lists {len(given)} versions, but {tables} tables are being opened.")
    return [None if each is None else check_int("version", each) for each in given]


def _live_files(
    table: TableFolder, split: str | None, log: DeltaLog, cache: Cache | None
) -> list[tuple[StoredFile, LiveFile]]:
    folder, skipped = table.root / table.partition, len(table.partition)
    entries = {entry.path[skipped:]: entry for entry in log.files if entry.path.startswith(table.partition)}
    if not entries:
        raise DataError(f"{folder.url} has no rows in version {log.version} of its table. Pass another version=.")
    paths, stored = paths_of_split(sorted(entries), split, folder.url), files_by_path(folder, cache)

    def file_at(path: str) -> StoredFile:
        location, size = folder / path, entries[path].size
        try:  # a file is not in the listing if it was committed since, or has a hidden name
            file = stored.get(path) or StoredFile(location, *location.store.with_retries(location.stat))
            if file.size != size:
                raise wrong_size(file.url, file.size, size)
        except FileFault as fault:
            fault.remedy = f"Restore the file. If the table has been vacuumed, version {log.version} is gone."
            raise explained(fault) from fault
        return file

    return [(file_at(path), entries[path]) for path in paths]


# The log


class LiveFile(NamedTuple):
    """What a table's log says of one of its files."""

    path: str  # from the table's root
    size: int
    partition: dict[str, Any]  # the value of each column that the table is partitioned by


class DeltaLog(NamedTuple):
    """What one version of a table consists of."""

    version: int
    schema: pa.Schema
    files: list[LiveFile]


def read_log(root: Location, version: int | None) -> DeltaLog:
    """Returns a version of a table, by default its latest, or refuses one that its files alone would misrepresent."""
    if root.store.is_offline and not root.store.is_local:
        raise ConfigError(f"deltalake reads the log of {root.url}, and not from the cache. Leave out offline=True.")

    def attempt() -> DeltaLog:
        uri, settings = uri_and_settings(root, "deltalake", retries_option="max_retries")
        environment = library_environment(root)
        with contextlib.ExitStack() as stack:
            if "google_storage_token" in json.loads(settings):  # deltalake would ignore it, and look for other keys
                uri, settings, environment = stack.enter_context(tempfile.TemporaryDirectory()), "{}", ()
                _copy_log(root / DELTA_LOG, version, Path(uri, DELTA_LOG))
            (log,) = fork_safe(
                "deltalake", root.url, _call_deltalake, uri, settings, root.url, version, environment=environment
            )
        return DeltaLog(*log)

    try:
        return root.store.with_retries(attempt)
    except FileFault as fault:
        if type(fault) is FileFault and version is not None:
            fault.remedy = f"Check that the table has, and still keeps, version {version}."
        raise explained(fault) from fault


def _copy_log(log: Location, version: int | None, folder: Path) -> None:
    """Downloads what a version needs of a log: all since its last checkpoint but one, as the last may be unfinished."""
    names = [name for name in log.store.children(log.path) if name[:20].isdigit()]
    names = [name for name in names if version is None or int(name[:20]) <= version]
    checkpoints = sorted({name[:20] for name in names if ".checkpoint." in name})
    names = [name for name in names if len(checkpoints) < 2 or name[:20] >= checkpoints[-2]]
    if checkpoints:
        names += [f"_sidecars/{name}" for name, _, _ in log.store.files((log / "_sidecars").path) if "/" not in name]

    def copy(name: str) -> None:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with open(folder / name, "wb") as file:
            file.writelines((log / name).get()[1])

    in_parallel(copy, names)


def _call_deltalake(uri: str, settings: str, url: str, version: int | None) -> Iterator[DeltaLog]:
    """Yields just the log. It takes and gives what pickles, so that a forked child's helper process can run it."""
    import deltalake

    try:
        with library_call():
            return iter([_log_of(deltalake.DeltaTable(uri, version, json.loads(settings)), url)])
    except (DataError, MemoryError):
        raise
    except Exception as error:
        fault = library_fault(error, url, settings)
    raise fault  # out here it has no context: the library's own error quotes URLs and response bodies


def _log_of(table: Any, url: str) -> DeltaLog:
    if unknown := sorted(set(table.protocol().reader_features or ()) - _KNOWN_FEATURES):
        raise _unreadable(url, f"the features {listed(unknown)}")
    if table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
        raise _unreadable(url, "column mapping")
    if '"variant"' in (json.dumps(field["type"]) for field in json.loads(table.schema().to_json())["fields"]):
        raise _unreadable(url, "a column of the type variant")
    actions = pa.table(table.get_add_actions())

    def values(name: str) -> list[Any]:
        return list(actions[name].to_pylist()) if name in actions.column_names else [None] * len(actions)

    if any(values("deletion_vector")):
        raise _unreadable(url, "deletion vectors", "Apply them with REORG TABLE ... APPLY (PURGE) in Spark.")
    paths = values("path")  # as URIs
    if any(path.startswith("/") or ":/" in path for path in paths):
        raise _unreadable(url, "files outside its folder, as a shallow clone does")
    found = zip(paths, values("size_bytes"), values("partition"), strict=True)
    files = [LiveFile(unquote(path), size, partition or {}) for path, size, partition in found]
    return DeltaLog(table.version(), pa.schema(table.schema().to_arrow()), files)


def _unreadable(url: str, feature: str, remedy: str = _REMEDY) -> DataError:
    return DataError(f"The Delta table {url} uses {feature}, which feedline does not read. {remedy}")
