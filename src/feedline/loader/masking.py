"""`on_error="mask"`: logging and counting the bad rows, as their batches are delivered."""

import logging
from typing import Any, NamedTuple

from feedline._checks import check_int
from feedline.errors import DataError

_ROWS_BEFORE_A_SHARE_COUNTS = 100

_log = logging.getLogger("feedline")


class Checked(NamedTuple):
    batch: Any
    rows: int
    bad_rows: list[str]


class BadRows:
    def __init__(self, most: float) -> None:
        self._is_share = isinstance(most, float) and 0 < most <= 1
        self._most = most if self._is_share else check_int("max_bad_rows, unless it is a share such as 0.05,", most)
        self.count, self._rows = 0, 0
        # So many different rows are always allowed, however many epochs or evaluations meet them.
        self._tolerated = _ROWS_BEFORE_A_SHARE_COUNTS if self._is_share else self._most
        self._known: set[str] = set()

    def admit(self, checked: Checked) -> Any:
        count, rows = self.count + len(checked.bad_rows), self._rows + checked.rows
        if len(self._known) <= self._tolerated:
            self._known.update(checked.bad_rows)
        is_over = len(self._known) > self._tolerated and (not self._is_share or count > self._most * rows)
        if is_over and checked.bad_rows:
            raise DataError(
                f"{count:,} of the {rows:,} rows that this loader has read are bad, which is more than "
                f"max_bad_rows={self._most} allows. Mend the data, or raise that. The latest: {checked.bad_rows[-1]}"
            )
        self.count, self._rows = count, rows
        for reason in checked.bad_rows:
            _log.warning("Masked a bad row. %s", reason)
        return checked.batch
