"""Recognising Delta, Iceberg and Hudi tables.

Their folders keep the Parquet files of earlier versions too, and only a log says which are live. Read as plain Parquet,
they would give deleted and doubled rows.
"""

import posixpath
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from feedline.errors import DataError, StoreDownError
from feedline.storage.cache import Cache
from feedline.storage.listing import StoredFile, ask_store, has_log, paths_under
from feedline.storage.stores.base import DELTA_LOG, TABLE_LOGS, Location

_ICEBERG_METADATA = re.compile(r"(?:(.*)/)?metadata/[^/]+\.metadata\.json(?:\.gz)?")
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")  # Iceberg's writers put one in each file's name
_KINDS = {name: "Delta" if name == DELTA_LOG else "Hudi" for name in TABLE_LOGS}
_EXPORTERS = {"Iceberg": "PyIceberg or Spark", "Hudi": "hudi-rs or Spark"}


class TableFolder(NamedTuple):
    """A table, or one of its partitions."""

    kind: str  # "Delta", "Iceberg" or "Hudi"
    root: Location
    partition: str = ""  # as a path from the root, ending with a slash

    def require_delta(self) -> None:
        if self.kind != "Delta":
            raise DataError(
                f"{self.root.url} is an Apache {self.kind} table, which feedline does not read: its files include "
                f"deleted rows and earlier versions. Export it to Parquet with {_EXPORTERS[self.kind]}, and open that."
            )


def tables_at(folder: Location, cache: Cache | None) -> dict[str, TableFolder]:
    """Returns the tables in a folder, by their paths from it, which end with a slash.

    If the folder is itself a table or a part of one, that table's path is empty.
    """
    paths = paths_under(folder, cache)
    kinds = {found[1] or "": "Iceberg" for found in map(_ICEBERG_METADATA.fullmatch, _metadata_among(paths)) if found}
    for root, name in (posixpath.split(path) for path in paths if path.endswith(TABLE_LOGS)):
        if name in TABLE_LOGS:  # Delta's sorts last, and so wins where a table has the others' logs too
            kinds[root] = _KINDS[name]
    if "" not in kinds and (above := _table_above(folder, next(iter(paths), ""), cache)):
        return {"": above}
    tables: dict[str, TableFolder] = {}
    outer: str | None = None
    for path in sorted(f"{root}/" if root else "" for root in kinds):
        if outer is None or not path.startswith(outer):  # Hudi marks its partitions too
            outer, tables[path] = path, TableFolder(kinds[path.rstrip("/")], folder / path)
    return tables


def tables_holding(files: Sequence[StoredFile], cache: Cache | None) -> dict[TableFolder, list[StoredFile]]:
    """Returns the tables that some of the files lie in, each with those files."""
    by_folder: dict[Location, list[StoredFile]] = {}
    for file in files:
        by_folder.setdefault(_parent(file.location), []).append(file)
    tables: dict[TableFolder, list[StoredFile]] = {}
    for folder, inside in by_folder.items():
        kind = next((_KINDS[name] for name in reversed(TABLE_LOGS) if has_log(folder, name)), None)
        if table := TableFolder(kind, folder) if kind else _table_above(folder, inside[0].name, cache):
            tables.setdefault(table._replace(partition=""), []).extend(inside)
    return tables


def _metadata_among(paths: Iterable[str]) -> list[str]:
    return [path for path in paths if ".metadata.json" in path]


def _table_above(folder: Location, a_file: str, cache: Cache | None) -> TableFolder | None:
    """Returns the table of which a folder is a partition, such as lang=en, or Iceberg's folder of data."""
    root, partition = folder, ""
    while "=" in (name := posixpath.basename(root.path)):
        root, partition = _parent(root), f"{name}/{partition}"
    if partition and f"{DELTA_LOG}/" in _names_in(root, cache):
        return TableFolder("Delta", root, partition)
    may_be_iceberg = name == "data" and _UUID.search(a_file)
    if may_be_iceberg and _metadata_among(_names_in(_parent(root) / "metadata", cache)):
        return TableFolder("Iceberg", _parent(root))
    return None


def _parent(folder: Location) -> Location:
    return folder._replace(path=posixpath.dirname(folder.path))


def _names_in(folder: Location, cache: Cache | None) -> list[str]:
    """Returns what lies directly in a folder that the user did not name, and so may not be allowed to list."""
    try:
        return ask_store("children", folder, cache, lambda: folder.store.children(folder.path))
    except StoreDownError:
        raise
    except DataError:
        return []
