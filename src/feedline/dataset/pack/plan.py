"""A plan holds the packer's results for a whole dataset, as one file. Only its table of groups is read up front.

For each group, in uint32: where each pack's segments begin, and end; then each segment's document, start, size, and
its document's length. After the groups, in int64: each one's offset, and its first pack. Then the summary, as JSON,
and the sizes of those last two.
"""

import hashlib
import struct
from collections import Counter
from collections.abc import Iterable
from typing import BinaryIO, NamedTuple

import msgspec
import numpy as np

from feedline import native
from feedline.dataset.pack.columns import Carried
from feedline.errors import DataError
from feedline.native import Ints, Segments, locate
from feedline.order.keys import as_bytes
from feedline.order.packing import Packer

BYTES_PER_SEGMENT = 16
_ENDING = struct.Struct("<QQ")


class Skipped(msgspec.Struct):
    """These are the documents that were left out because they are bad."""

    count: int = 0
    example: str = ""  # what is wrong with the first


class Summary(msgspec.Struct, frozen=True):
    carried: Carried
    digest: str  # of the lengths
    group_size: int
    skipped: Skipped
    tokens: int = 0  # in packs
    empty_documents: int = 0
    split_documents: int = 0
    split_tokens: int = 0  # those after their document's first segment
    truncated_documents: int = 0
    truncated_tokens: int = 0
    dropped_documents: int = 0
    dropped_tokens: int = 0


class Members(NamedTuple):
    """These are the segments of some packs, pack by pack."""

    segments: Segments
    lengths: Ints  # of each one's whole document
    counts: Ints  # by pack


def write_plan(file: BinaryIO, packer: Packer, groups: Iterable[Ints], carried: Carried, skipped: Skipped) -> None:
    """`skipped` is looked at only after the groups, among which such documents are empty."""
    offsets, packs, hasher = [0], [0], hashlib.sha256()
    totals: Counter[str] = Counter()
    for group, lengths in enumerate(groups):
        records, bounds = packer.pack(lengths, group)
        written = [file.write(as_bytes(array.astype("<u4", copy=False)).data) for array in (bounds, records)]
        offsets.append(offsets[-1] + sum(written))
        packs.append(packs[-1] + len(bounds) - 1)
        hasher.update(lengths.astype("<u4").data)
        totals.update(_counted(packer, lengths, records))
    totals["empty_documents"] -= skipped.count
    table = np.array([offsets, packs], "<i8").tobytes()
    summary = msgspec.json.encode(Summary(carried, hasher.hexdigest()[:8], packer.group_size, skipped, **totals))
    file.write(table + summary + _ENDING.pack(len(table), len(summary)))


def _counted(packer: Packer, lengths: Ints, records: np.ndarray) -> dict[str, int]:
    documents, starts, sizes, _ = records.T
    later, tokens = np.flatnonzero(starts > 0), int(sizes.sum())
    lost = "dropped" if packer.overlong == "drop" else "truncated"
    return {
        "tokens": tokens,
        "empty_documents": int(np.count_nonzero(lengths == 0)),
        "split_documents": int(np.count_nonzero(np.bincount(documents[later]))),
        "split_tokens": int(sizes[later].sum()),
        f"{lost}_documents": int(np.count_nonzero(lengths > packer.longest))
        * (packer.overlong in ("truncate", "drop")),
        f"{lost}_tokens": int(lengths.sum()) - tokens,
    }


class Plan:
    def __init__(self, region: native.Region, size: int, folder: str | None) -> None:
        """`folder` is that of a mapped plan. Raises DataError if it is damaged."""
        self._region, self.folder = region, folder
        table_size, summary_size = _ENDING.unpack(self._bytes(size - _ENDING.size, _ENDING.size))
        if not 0 < table_size <= (end := size - _ENDING.size - summary_size):
            raise self._damaged("its ending is wrong")
        try:
            self.summary = msgspec.json.decode(self._bytes(end, summary_size), type=Summary)
            table = np.frombuffer(self._bytes(end - table_size, table_size), "<i8").reshape(2, -1)
        except (ValueError, msgspec.DecodeError) as error:
            raise self._damaged(error) from error
        self._offsets: Ints = table[0]
        self.group_starts: Ints = table[1]

    def members(self, packs: Ints) -> Members:
        groups, numbers = locate(self.group_starts, packs)
        offsets = self._offsets[groups]
        firsts, stops = self._words(offsets + 4 * numbers, np.full(len(packs), 8)).reshape(-1, 2).T
        if (counts := stops - firsts).min(initial=1) < 1:
            raise self._damaged("a pack is empty")
        offsets += 4 * (self.group_starts[groups + 1] - self.group_starts[groups] + 1) + BYTES_PER_SEGMENT * firsts
        documents, starts, sizes, lengths = self._words(offsets, BYTES_PER_SEGMENT * counts).reshape(-1, 4).T
        if not sizes.all():
            raise self._damaged("a segment is empty")
        documents += np.repeat(groups * self.summary.group_size, counts)
        return Members(Segments(documents, starts, sizes), lengths, counts)

    def _bytes(self, start: int, size: int) -> bytes:
        return self._spans(np.array([start]), np.array([size])).tobytes()

    def _words(self, starts: Ints, sizes: Ints) -> Ints:
        return self._spans(starts, sizes).view("<u4").astype(np.int64)

    def _spans(self, starts: Ints, sizes: Ints) -> np.ndarray:
        out = np.empty(int(sizes.sum()), np.uint8)
        try:
            native.gather((self._region,), np.zeros_like(starts), starts, sizes, as_bytes(out))
        except native.ReadFault as fault:
            raise self._damaged(fault) from fault
        return out

    def _damaged(self, reason: object) -> DataError:
        return DataError(f"A plan of packs in {self.folder} is damaged ({reason}). Delete that folder to scan again.")
