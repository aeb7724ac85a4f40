"""Delta tables. The deltalake library says which Parquet files make up a version, and they are read as any others."""

from collections.abc import Iterable, Sequence

from feedline._checks import require
from feedline.errors import ConfigError, DataError
from feedline.formats.finding import chosen_tables
from feedline.formats.source import Source
from feedline.formats.tables import TableFolder, tables_holding
from feedline.storage.cache import Cache
from feedline.storage.listing import StoredFile
from feedline.storage.stores.base import Location


def open_delta(
    paths: Sequence[Location],
    split: str | None,
    columns: str | Iterable[str] | None,
    cache: Cache | None,
    *,
    version: int | Sequence[int] | None = None,
) -> Source:
    parts = []
    for path in paths:
        if not (found := chosen_tables(path, split, cache)):
            raise ConfigError(
                f"{path.url} is not a Delta table, as it has no _delta_log. Open tables and other data separately, "
                "and join them with fl.concat."
            )
        parts += found
    _require_libraries(parts[0][0])
    from feedline.formats.delta.source import DeltaSource

    return DeltaSource(parts, columns, cache, version)


def refuse_stale_matches(files: Sequence[StoredFile], cache: Cache | None) -> None:
    """Raises an error if a pattern has matched files of a table that are not in its latest version."""
    for table, inside in tables_holding(files, cache).items():
        table.require_delta()
        _require_libraries(table)
        from feedline.formats.delta.source import read_log

        live = {(table.root / file.path).path for file in read_log(table.root, None).files}
        if stale := next((file for file in inside if file.location.path not in live), None):
            raise DataError(
                f"{stale.url} is no longer part of the Delta table {table.root.url}, so its rows have been deleted or "
                "would come twice. Open the table's folder in place of the pattern."
            )


def _require_libraries(table: TableFolder) -> None:
    for module in ("deltalake", "pyarrow.parquet"):
        require(module, "delta", f"Reading the Delta table {table.root.url}")
