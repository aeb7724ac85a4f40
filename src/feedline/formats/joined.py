"""Reading several sources of a mixture through one source over all their files."""

from collections.abc import Sequence

import numpy as np

from feedline.errors import DataError
from feedline.formats.columns import Table
from feedline.formats.source import Source
from feedline.native import Ints
from feedline.order.layout import cumulative


class EndToEnd:
    """A `JointReader`. `whole` has the rows of each of `sources` in turn."""

    def __init__(self, whole: Source, sources: Sequence[Source]) -> None:
        self._whole = whole
        self._first_rows = cumulative(np.array([source.layout.rows for source in sources]))

    def read(self, sources: Ints, rows: Ints, columns: Sequence[str]) -> Table | None:
        try:
            return self._whole.read(self._first_rows[sources] + rows, columns)
        except DataError:
            return None
