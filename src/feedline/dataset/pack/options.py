"""The arguments of `ds.pack`, and the count of the documents that `on_error="skip"` leaves out."""

import logging
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from feedline._checks import check_int, listed, one_of, seed_of
from feedline.dataset.pack.documents import TOKENS
from feedline.dataset.pad import FillValue
from feedline.dataset.pipeline import columns_in, has_column
from feedline.dataset.stage import Stage, require_fixed
from feedline.errors import ConfigError, DataError, printable
from feedline.native import LONGEST_PACK
from feedline.order.packing import Packer, usual_group_size
from feedline.storage.cache import CacheOption

_LARGEST_GROUP = 2**26
_ALWAYS_ALLOWED = 100  # bad rows, where the limit is a share
_MOST_LOGGED = 100

_log = logging.getLogger("feedline")


class PackOptions(NamedTuple):
    """These are the arguments that both ways of packing take."""

    packer: Packer
    column: str
    columns: Iterable[str] | None
    value: FillValue
    cu_seqlens: bool
    on_error: str
    max_bad_rows: float
    cache: CacheOption
    cache_key: str | None

    @property
    def skips(self) -> bool:
        return self.on_error == "skip"

    def checked(self, input: Stage) -> "PackOptions":
        """Returns the options with `columns` as a list, or refuses them or the input. It counts no rows."""
        require_fixed(input, "pack", "pack(...)")
        if input.traits.pad_lengths:
            raise ConfigError(
                "pack after pad would take the padding for tokens. Leave pad out: pack fills its own rows."
            )
        if not has_column(input, self.column):
            raise ConfigError(
                f"There is no column {self.column!r} to pack. The columns are {listed(input.columns)}. "
                "Name the one with the tokens in column=, or call ds.tokenize(...) first."
            )
        if not isinstance(self.cache_key, str | None):
            raise ConfigError(f"cache_key must be a string or None, not {self.cache_key!r}.")
        one_of("on_error", self.on_error, ("raise", "skip"))
        if not is_share(self.max_bad_rows):
            check_int("max_bad_rows, unless it is a share such as 0.01,", self.max_bad_rows)
        if (columns := self.columns) is not None:
            columns = columns_in(input, [self.column, *([columns] if isinstance(columns, str) else columns)])
        return self._replace(columns=columns, cu_seqlens=bool(self.cu_seqlens))

    def settings(self) -> dict[str, Any]:
        """Returns the length and seed, and those other options that shape the packs and are not as usual."""
        length, seed, method, longest, overlong, group_size, multiple = self.packer
        options = {
            "method": (method, "best_fit"),
            "max_document_length": (longest, length),
            "overlong": (overlong or "split", "split"),
            "column": (self.column, TOKENS),
            "group_size": (group_size, usual_group_size(length)),
            "pad_to_multiple_of": (multiple or 1, 1),
        }
        unusual = {name: given for name, (given, usual) in options.items() if given != usual}
        return {"length": length, "seed": seed, **unusual}


def packer_for(
    length: int,
    seed: int,
    method: str,
    longest: int | None,
    overlong: str | None,
    group_size: int | None,
    multiple: int | None = None,
) -> Packer:
    length = check_int("length", length, 1, LONGEST_PACK)
    longest = length if longest is None else check_int("max_document_length", longest, 1, length)
    if multiple is not None:
        multiple = check_int("pad_to_multiple_of", multiple, 1, length)
        for name, tokens in (("length", length), ("max_document_length", longest)):
            if tokens % multiple:
                raise ConfigError(f"{name}={tokens} must be a multiple of pad_to_multiple_of={multiple}.")
    return Packer(
        length,
        seed_of(seed),
        one_of("method", method, ("best_fit", "concatenate")),
        longest,
        None if overlong is None else one_of("overlong", overlong, ("split", "truncate", "drop", "error")),
        usual_group_size(length) if group_size is None else check_int("group_size", group_size, 1, _LARGEST_GROUP),
        multiple,
    )


class SkippedRows:
    """This logs and counts the documents that are left out, and stops a run that has too many."""

    def __init__(self, most: float) -> None:
        self._most, self._rows = most, 0
        self.count = 0

    def admit(self, rows: int, reasons: Sequence[str]) -> None:
        """Counts some rows, of which one is left out for each reason. Past the limit it raises, and counts none."""
        if reasons:
            check_bad_rows(self.count + len(reasons), self._rows + rows, self._most, reasons[-1])
        logged = min(self.count, _MOST_LOGGED)
        self.count, self._rows = self.count + len(reasons), self._rows + rows
        for number, reason in enumerate(reasons[: _MOST_LOGGED - logged], start=logged + 1):
            last = " Further ones are only counted." * (number == _MOST_LOGGED)
            _log.warning("pack leaves out a bad row. %s%s", printable(reason), last)


def check_bad_rows(count: int, rows: int, most: float, example: str) -> None:
    """Raises DataError if `count` bad rows among `rows` are more than `max_bad_rows` allows."""
    if count > (max(most * rows, _ALWAYS_ALLOWED) if is_share(most) else most):
        raise DataError(
            f"{count:,} of {rows:,} documents are bad, which is more than pack's max_bad_rows={most} allows. "
            f"Mend the data, or raise that. For example: {example}"
        )


def is_share(most: float) -> bool:
    return isinstance(most, float) and 0 < most <= 1
