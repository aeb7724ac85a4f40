"""Parquet files as a source."""

import re
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa

from feedline._checks import columns_among
from feedline.formats.arrow.convert import to_table
from feedline.formats.arrow.schemas import Schemas, joint_schema, names_in
from feedline.formats.decoded.source import DecodedSource
from feedline.formats.parquet.footers import Footers, read_footers
from feedline.formats.parquet.groups import RowGroups
from feedline.formats.parquet.partitions import partitions_of, type_of
from feedline.formats.source import spread
from feedline.native import Ints, locate
from feedline.order.layout import cumulative
from feedline.storage.cache import Cache
from feedline.storage.listing import StoredFile
from feedline.storage.threads import in_parallel

_PROBED_GROUPS, _PROBED_ROWS = 3, 4
_ROW_LABELS = re.compile(r"__index_level_\d+__|__null_dask_index__")  # what pandas and Dask call an unnamed index


class ParquetSource(DecodedSource):
    format = "parquet"

    def __init__(self, files: Sequence[StoredFile], columns: str | Iterable[str] | None, cache: Cache | None) -> None:
        footers = read_footers(files, cache)
        schemas = _schemas_in_use(files, footers)
        stored = names_in(schemas)
        partitions = {name: values for name, values in partitions_of(files).items() if name not in stored}
        if columns is None:
            names = [name for name in (*stored, *partitions) if not _ROW_LABELS.fullmatch(name)]
        else:
            names = list(columns_among(columns, (*stored, *partitions)))
        partitions = {name: values for name, values in partitions.items() if name in names}
        joint = joint_schema(schemas, [name for name in names if name not in partitions])
        fields = [(name, type_of(partitions[name]) if name in partitions else joint.field(name).type) for name in names]
        self._groups = RowGroups(files, footers, pa.schema(fields, joint.metadata), partitions, cache)
        super().__init__(self._groups, [file.url for file in files], cache)

    def origins(self, rows: Ints) -> tuple[Sequence[str | None], Ints]:
        files, offsets = locate(self._groups.file_starts, rows)
        urls = {file: self._groups.files[file].url for file in set(files.tolist())}
        return [urls[file] for file in files.tolist()], offsets

    def probe(self) -> list[str | None]:
        """The first rows of row groups, since a later block of one is reached only by decoding all before it."""
        groups = self._groups.groups_with_rows()
        probed = groups[spread(len(groups), _PROBED_GROUPS)].tolist()
        rows = _PROBED_GROUPS * _PROBED_ROWS // max(len(probed), 1)
        return in_parallel(lambda group: self._digest(lambda: to_table(self._groups.first_rows(group, rows))), probed)


def _schemas_in_use(files: Sequence[StoredFile], footers: Footers) -> Schemas:
    """By the first file that has each. A file with no rows is ignored, as its writer had to guess the types."""
    has_rows = np.diff(cumulative(footers.rows)[cumulative(footers.groups)]) > 0
    counted = np.flatnonzero(has_rows) if has_rows.any() else np.array([0])
    firsts = counted[np.sort(np.unique(footers.schema_of[counted], return_index=True)[1])]
    return {files[file].url: footers.schemas[footers.schema_of[file]] for file in firsts.tolist()}
