"""Which of the documents' columns go into packs: those with a number for each token, and media."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
import numpy as np

from feedline._checks import listed
from feedline.dataset.pack.documents import (
    BOUNDS,
    LONGEST,
    POSITIONS,
    SEGMENTS,
    TOKENS,
    as_vectors,
    read_documents,
    read_good,
    where_is,
)
from feedline.dataset.pack.options import PackOptions, check_bad_rows
from feedline.dataset.pad import IGNORED_LABEL, MASK, label_column
from feedline.dataset.stage import Request, Stage
from feedline.errors import ConfigError, RowError
from feedline.formats.columns import ABSENT, Column, as_array, with_numpy_rows
from feedline.formats.media import Encoded, Media
from feedline.native import Ints
from feedline.order.packing import Packer
from feedline.storage.stores.base import media_kind

_PROBED = 16
_SEARCHED = 1024  # documents, for media in a column that is blank at first
_CHATS_PER_READ = 64
_MOST_PROBED = 1 << 16
_MOST_BAD_PROBED = 1 << 12
_LONGEST_DIGEST = 64  # bytes; no image or clip is as short


class Carried(msgspec.Struct, frozen=True):
    """These columns go along with the tokens."""

    per_token: dict[str, str] = {}  # with their dtypes
    media: list[str] = []  # each gives a list for a pack
    unknown: list[str] = []  # these are blank in the first documents, and dropped as long as they show no media

    def why_not_to_cut(self, packer: Packer) -> str | None:
        """Returns why no document may be cut, unless it may or the user has said what to do."""
        if packer.overlong is not None:
            return None
        if labels := label_column(self.per_token):
            return f"It has {labels!r}, so a cut would train an answer without its question."
        return f"It has {self.media[0]!r}, which a cut would part from its tokens." if self.media else None


def carried_columns(stage: Stage, options: PackOptions) -> Carried:
    """Returns the columns to carry along with the tokens, judging by the first documents."""
    column, is_named = options.column, options.columns is not None
    others = [name for name in (stage.columns if options.columns is None else options.columns) if name != column]
    if made := [name for name in others if name in (TOKENS, POSITIONS, SEGMENTS, BOUNDS, LONGEST)]:
        raise ConfigError(f"pack makes {listed(made)} itself. Name the other columns to carry along with columns=.")
    carried = Carried()
    if not others or not len(positions := _first_documents(stage, options)):
        return carried
    table = stage.read(Request.of(positions, 0, [column, *others]))
    lengths = as_vectors(table[column]).lengths.tolist()
    for name in others:
        values = undecoded_rows(table[name])
        arrays = [None if hasattr(value, "getbands") else as_array(value) for value in values]
        shaped = [(a, n) for a, n in zip(arrays, lengths, strict=True) if a is not None and a.ndim and a.size]
        per_token = [array for array, length in shaped if len(array) == length]
        if name == MASK and not is_named:  # a model would take it to allow attention across documents
            _check_unpadded(stage, positions, arrays)
        elif shaped and 2 * sum(array.ndim == 1 for array in per_token) >= len(shaped):  # others fail as bad rows
            dtype = np.result_type(*{array.dtype for array, _ in shaped})
            carried.per_token[name] = "int64" if dtype.kind in "iu" else dtype.name
        elif shaped and (len(per_token) == len(shaped) or not _are_signals([a for a, _ in shaped], is_named)):
            raise ConfigError(
                f"Column {name!r} does not have one number for each token of {column!r}, so it cannot be packed. "
                "Name only the per-token columns with columns=, which may be []."
            )
        elif is_named or isinstance(table[name], Media):
            carried.media.append(name)
        elif not (items := [item for value in values for item in items_of(value)]):
            (carried.media if _has_media_later(stage, name) else carried.unknown).append(name)
        elif all(map(is_media, items)):
            carried.media.append(name)
    if (reason := carried.why_not_to_cut(options.packer)) and options.packer.method == "concatenate":
        raise ConfigError(
            f"method='concatenate' cuts a document at each row's end. {reason} "
            "Use method='best_fit', or pass overlong='split'."
        )
    return carried


def check_group(stage: Stage, positions: Ints, lengths: Ints, packer: Packer, carried: Carried) -> None:
    """Refuses a document that is too long and may not be cut, or a chat of which a cut leaves only the question."""
    reason, is_overlong = carried.why_not_to_cut(packer), lengths > packer.longest
    overlong = positions[is_overlong]
    if len(overlong) and (reason or packer.overlong == "error"):
        raise ConfigError(
            f"The document in {where_is(stage, overlong[0])} has {lengths[is_overlong][0]:,} tokens, more than "
            f"max_document_length={packer.longest}. {f'{reason} ' if reason else ''}"
            "Use longer rows, or pass overlong='drop' to leave such documents out, overlong='truncate' "
            "to keep their beginnings, or overlong='split' to keep all their parts."
        )
    if packer.overlong != "truncate" or not stage.traits.has_chats or "labels" not in carried.per_token:
        return
    for start in range(0, len(overlong), _CHATS_PER_READ):
        some = overlong[start : start + _CHATS_PER_READ]
        for document, labels in zip(some, read_documents(stage, some, ["labels"])["labels"].rows(), strict=True):
            if (labels[: packer.longest] == IGNORED_LABEL).all():
                raise RowError(
                    f"The conversation in {where_is(stage, document)} has no response to learn within its "
                    f"first {packer.longest:,} tokens. Use longer rows, or pass overlong='drop'."
                )


def undecoded_rows(column: Column) -> list[Any]:
    return column.values if isinstance(column, Media) else with_numpy_rows(column).rows()


def items_of(value: Any) -> Iterator[Any]:
    """Yields what one document adds to a pack's list: nothing for a null, the items of a list, or else the value."""
    if isinstance(value, list | tuple) and not (value and isinstance(value[0], list | tuple | int | float)):
        yield from (item for item in value if item is not None)
    elif value is not None and value is not ABSENT and getattr(value, "size", 1) != 0:
        yield value


def is_media(item: Any) -> bool:
    """Tells whether an item is an image, a clip or a video: decoded, as stored bytes, or as the name of its file."""
    if isinstance(item, str):
        return media_kind(item) is not None
    if isinstance(item, bytes | bytearray | memoryview):
        return len(item) > _LONGEST_DIGEST
    if isinstance(item, Mapping):
        return "sampling_rate" in item or any(map(is_media, item.values()))
    if isinstance(item, Encoded) or hasattr(item, "getbands") or type(item).__module__.startswith("torchcodec"):
        return True
    if (array := as_array(item)) is not None:
        return array.ndim > 1
    return isinstance(item, list | tuple) and any(map(is_media, item))


def _has_media_later(stage: Stage, name: str) -> bool:
    with contextlib.suppress(RowError):  # the scan reports it
        column = stage.read(Request.of(np.arange(min(stage.length, _SEARCHED)), 0, [name]))[name]
        return any(is_media(item) for value in undecoded_rows(column) for item in items_of(value))
    return False


def _are_signals(arrays: list[np.ndarray], is_named: bool) -> bool:
    """Tells whether arrays are pixels, or a waveform that was asked for. Others may be misaligned labels."""
    return all(array.ndim > 1 or (is_named and array.dtype.kind == "f") for array in arrays)


def _check_unpadded(stage: Stage, positions: Ints, masks: list[np.ndarray | None]) -> None:
    for position, mask in zip(positions.tolist(), masks, strict=True):
        if mask is not None and not mask.all():
            raise ConfigError(
                f"The {MASK} of {where_is(stage, position)} shows padding, which pack would take for tokens. "
                "Cut it off first, with ds.map."
            )


def _first_documents(stage: Stage, options: PackOptions) -> Ints:
    """Returns the positions of the first few documents that are neither empty nor skipped."""
    start, found, bad_rows = 0, np.empty(0, np.int64), 0
    while start < stage.length and not len(found):
        positions = np.arange(start, min(start + min(start + _PROBED, _MOST_PROBED), stage.length))
        good, table, reasons = read_good(stage, positions, [options.column], options.skips)
        if reasons and (bad_rows := bad_rows + len(reasons)) > _MOST_BAD_PROBED:
            check_bad_rows(bad_rows, stage.length, options.max_bad_rows, reasons[0])
        found = good[table[options.column].lengths > 0]
        start += len(positions)
    return found[:_PROBED]
