"""The kernels in plain NumPy: their specification, their test oracle, and the fallback without a compiler.

Functions fill the arrays that they are given. Reads return (fault, item).
"""

import bisect
import contextlib
import functools
import os
import weakref
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.native.faults import FaultCode

Ints = NDArray[np.int64]
Words = NDArray[np.uint64]
Bytes = NDArray[np.uint8]

GOLDEN = 0x9E3779B97F4A7C15
DTYPE_IN_ROW = 1
LONGEST_PACK = 1 << 24

_ROUNDS = 8
_MIN_BITS = 8  # narrower halves make pairs of outputs measurably dependent
_RANKED_UP_TO = 32
_POWERS_OF_TWO = 1 << np.arange(63, dtype=np.int64)


# Orders


def mix(words: Words) -> Words:
    """Applies SplitMix64's finaliser, a bijection in which every input bit affects every output bit."""
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))


def permute(values: Ints, sizes: Ints, keys: Words) -> None:
    """Replaces each value by its image under the keyed permutation of 0..size-1."""
    if not {sizes.size, keys.size} <= {1, values.size}:
        raise ValueError("give one size and key, or one for each value")
    sizes = np.broadcast_to(sizes, values.shape)
    if np.any((values < 0) | (values >= sizes)):
        raise ValueError("a value lies outside its range")
    keys = mix(keys ^ mix(sizes.astype(np.uint64)))
    tiny = sizes <= _RANKED_UP_TO
    values[tiny] = _rank_by_hash(values[tiny], sizes[tiny], keys[tiny])
    walking = np.flatnonzero(~tiny)
    while len(walking):  # the network permutes a power of two, so go round again until back in range
        values[walking] = _feistel(values[walking], sizes[walking], keys[walking])
        walking = walking[values[walking] >= sizes[walking]]


def _rank_by_hash(values: Ints, sizes: Ints, keys: Words) -> Ints:
    """Permutes a small range by sorting hashes.

    That is exactly uniform, which a Feistel network on a few bits is not.
    """
    others = np.arange(_RANKED_UP_TO)
    hashes = mix(keys[:, None] + others.astype(np.uint64) * np.uint64(GOLDEN))
    own = hashes[np.arange(len(values)), values]
    ranks: Ints = ((hashes < own[:, None]) & (others < sizes[:, None])).sum(axis=1)
    return ranks


def _feistel(values: Ints, sizes: Ints, keys: Words) -> Ints:
    one = np.uint64(1)
    bits = np.maximum(np.searchsorted(_POWERS_OF_TWO, sizes), _MIN_BITS).astype(np.uint64)
    low_bits = bits >> one
    low_mask, high_mask = (one << low_bits) - one, (one << (bits - low_bits)) - one
    low, high = values.astype(np.uint64) & low_mask, values.astype(np.uint64) >> low_bits
    for round_ in range(_ROUNDS):  # adding, unlike xor, also reaches the odd permutations
        round_keys = keys + np.uint64(round_ * GOLDEN % 2**64)
        if round_ % 2 == 0:
            high = (high + mix(round_keys + low)) & high_mask
        else:
            low = (low + mix(round_keys + high)) & low_mask
    images: Ints = (high << low_bits | low).astype(np.int64)
    return images


def locate(starts: Ints, positions: Ints, ranges: Ints) -> None:
    """Finds the last of the rising `starts` that each position has reached, and leaves the offset from it."""
    if not len(starts):
        raise ValueError("give a start at least")
    ranges[:] = np.maximum(np.searchsorted(starts, positions, side="right") - 1, 0)
    positions -= starts[ranges]


def interleave(positions: Ints, sources: Ints, starts: Ints, lanes: int, key: int) -> None:
    """Replaces each position by its number among those of its source, which goes in `sources`.

    Source s gets `starts[s + 1] - starts[s]` positions. A position goes down a binary tree of the sources,
    within its lane (position % lanes), so that each lane of a source is served by one lane of the whole.
    """
    totals = starts.tolist()
    if len(totals) < 2 or lanes < 1:
        raise ValueError("give a source and a lane at least")
    if totals[0] < 0 or totals != sorted(totals) or np.any((positions < 0) | (positions >= totals[-1] - totals[0])):
        raise ValueError("a value lies outside its range")
    for item, position in enumerate(positions.tolist()):
        (turn, lane), low, high = divmod(position, lanes), 0, len(totals) - 1
        while high - low > 1:
            middle, before, right_lane = split_lane(totals, low, high, lanes, lane, turn, key)
            if split_lane(totals, low, high, lanes, lane, turn + 1, key)[1] > before:
                turn, high = before, middle
            else:
                turn, lane, low = turn - before, right_lane, middle
        sources[item], positions[item] = low, turn * lanes + lane


def split_lane(
    starts: list[int], low: int, high: int, lanes: int, lane: int, turns: int, key: int
) -> tuple[int, int, int]:
    """Halves sources low..high-1: the middle, how many of a lane's first turns go left, and its lane on the right.

    It is Bresenham's line with a keyed phase. Phases step by the golden ratio from lane to lane, so that
    neighbouring lanes, which share a rank, even each other out.
    """
    middle = (low + high) // 2
    all_left, all_turns = starts[middle] - starts[low], starts[high] - starts[low]
    left, total = (all_left + lanes - 1 - lane) // lanes, (all_turns + lanes - 1 - lane) // lanes
    fraction = (_phase(key, middle) + lane * GOLDEN) % 2**64
    return middle, (turns * left + (fraction * total >> 64)) // total, (lane - all_left) % lanes


@functools.lru_cache(4096)
def _phase(key: int, middle: int) -> int:
    return int(mix(np.array([(key + middle * GOLDEN) % 2**64], np.uint64))[0])


def _shuffled(count: int, key: int) -> Ints:
    order = np.arange(count)
    permute(order, np.array([count]), np.array([key], np.uint64))
    return order


# Packing


class Segments(NamedTuple):
    """A segment is a run of one document's tokens that lies within one pack."""

    documents: Ints
    starts: Ints  # in the document
    sizes: Ints

    def at(self, items: Ints) -> "Segments":
        return Segments(self.documents[items], self.starts[items], self.sizes[items])


def pack_group(
    lengths: Ints,
    rules: tuple[int, int, bool, bool, int, int],
    records: NDArray[np.uint32],
    bounds: NDArray[np.uint32],
) -> int:
    """Returns the number of packs. `feedline.native.pack_group` explains the rest."""
    length, longest, truncates, concatenates, document_key, pack_key = rules
    check_sizes(lengths, length, longest)
    order = _shuffled(len(lengths), document_key)
    order = order[lengths[order] > 0]
    segments = Segments(order, np.zeros_like(order), np.minimum(lengths[order], longest if truncates else 2**32))
    if concatenates:
        segments = _cut(_cut(segments, length, _starts(segments.sizes) % length), longest, 0)
        packs = _starts(segments.sizes) // length
    else:
        segments = _cut(segments, longest, 0)
        longest_first = np.argsort(-segments.sizes, kind="stable")
        bins, packs = _best_fit(segments.sizes[longest_first], length), np.empty_like(longest_first)
        # Bins are opened by ever shorter documents, which would show in an unshuffled run.
        packs[longest_first] = _shuffled(int(bins.max(initial=-1)) + 1, pack_key)[bins]
    segments, counts = segments.at(np.argsort(packs, kind="stable")), np.bincount(packs)
    records[: len(packs)] = np.stack([*segments, lengths[segments.documents]], axis=1)
    bounds[: len(counts) + 1] = [0, *np.cumsum(counts)]
    return len(counts)


def check_sizes(lengths: Ints, length: int, longest: int) -> None:
    if not 1 <= longest <= length <= LONGEST_PACK or lengths.min(initial=0) < 0 or int(lengths.max(initial=0)) >= 2**32:
        raise ValueError("a size lies outside its range")


def _cut(segments: Segments, every: int, taken: Ints | int) -> Segments:
    """Cuts each segment after `every - taken` tokens, and then after each `every`."""
    ends = segments.sizes + taken
    counts = -(-ends // every)
    items = np.repeat(np.arange(len(counts)), counts)
    documents, starts, sizes = segments.at(items)
    marks = (np.arange(len(items)) - _starts(counts)[items]) * every - (ends - segments.sizes)[items]
    firsts = np.maximum(marks, 0)
    return Segments(documents, starts + firsts, np.minimum(marks + every, sizes) - firsts)


def _best_fit(sizes: Ints, capacity: int) -> Ints:
    """Puts each size in turn in the fullest bin that holds it, or in a new one. Of equals, the last added to wins."""
    bins, count = np.empty_like(sizes), 0
    unfilled: list[tuple[int, int, int]] = []  # room, minus the last item's number, bin
    for item, size in enumerate(sizes.tolist()):
        if (place := bisect.bisect_left(unfilled, (size,))) < len(unfilled):
            room, _, chosen = unfilled.pop(place)
        else:
            room, chosen, count = capacity, count, count + 1
        bins[item] = chosen
        if room > size:
            bisect.insort(unfilled, (room - size, -item, chosen))
    return bins


def number_tokens(sizes: Ints, numbers: Ints, positions: Ints, segments: Ints) -> None:
    """Fills in each token's place in its run, and that run's number. Runs numbered 0 are padding, and are all 0."""
    are_possible = len(numbers) == len(sizes) and np.all((sizes >= 0) & (sizes <= positions.size))
    if not (are_possible and sizes.sum() == positions.size == segments.size):
        raise ValueError("the runs do not fill the rows")
    segments.flat[:] = np.repeat(numbers, sizes)
    positions.flat[:] = np.arange(positions.size) - np.repeat(_starts(sizes), sizes)
    positions[segments == 0] = 0


def _starts(sizes: Ints) -> Ints:
    return np.cumsum(sizes) - sizes


def widen(values: np.ndarray, out: Ints) -> None:
    out[...] = values


# Reading


class _OpenFile:
    """Stands in for a mapped file, because Python cannot survive the SIGBUS of a map that shrinks."""

    def __init__(self, fd: int, size: int) -> None:
        self.fd, self.size = os.dup(fd), size
        weakref.finalize(self, os.close, self.fd)


class _Found(Exception):
    """Carries a fault out of a read."""


def map_file(fd: int, size: int) -> object:
    return _OpenFile(fd, size)


def _size(region: Any) -> int:
    return region.size if isinstance(region, _OpenFile) else memoryview(region).nbytes


def _read(region: Any, start: int, length: int) -> bytes:
    if start < 0 or length < 0 or start + length > _size(region):
        raise _Found(FaultCode.OUTSIDE)
    if not isinstance(region, _OpenFile):
        return np.frombuffer(region, np.uint8)[start : start + length].tobytes()
    try:
        data = os.pread(region.fd, length, start)
        if len(data) == length and os.fstat(region.fd).st_size >= region.size:
            return data
    except OSError:
        pass
    raise _Found(FaultCode.SHRANK)


def _number(data: bytes) -> int:
    return int.from_bytes(data, "little")


def _check_items(regions: tuple[Any, ...], which: Ints, *others: Ints) -> None:
    if any(len(other) != len(which) for other in others):
        raise ValueError("the arrays differ in length")
    if np.any((which < 0) | (which >= len(regions))):
        raise ValueError("an item names no region")


def gather(
    regions: tuple[Any, ...], which: Ints, starts: Ints, lengths: Ints, targets: Ints | None, out: Bytes
) -> tuple[int, int]:
    """Copies spans of the regions to `targets` in `out`, or end to end."""
    if targets is None:
        targets = np.cumsum(lengths) - lengths
    _check_items(regions, which, starts, lengths, targets)
    spans = np.stack([which, starts, lengths, targets], axis=1).tolist()
    for item, (region, start, length, target) in enumerate(spans):
        if not 0 <= target <= len(out) - length:
            return FaultCode.OUTSIDE, item
        try:
            out[target : target + length] = np.frombuffer(_read(regions[region], start, length), np.uint8)
        except _Found as found:
            return found.args[0], item
    return FaultCode.NONE, 0


def gather_bytes(
    regions: tuple[Any, ...], which: Ints, starts: Ints, lengths: Ints
) -> tuple[tuple[int, int], list[bytes]]:
    """Returns the fault and its item, and spans of the regions."""
    _check_items(regions, which, starts, lengths)
    spans = []
    for item, (region, start, length) in enumerate(np.stack([which, starts, lengths], axis=1).tolist()):
        try:
            spans.append(bytes(_read(regions[region], start, length)))
        except _Found as found:
            return (found.args[0], item), []
    return (FaultCode.NONE, 0), spans


def read_files(paths: bytes, sizes: Ints, versions: Words) -> list[bytes]:
    """Reads whole files, each of whose paths ends with a zero. `feedline.native.read_files` explains the rest."""
    contents = []
    for path, size, version in zip(paths.split(b"\0")[:-1], sizes.tolist(), versions, strict=True):
        data, version[:] = bytes(size), 0
        with contextlib.suppress(OSError), open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            read, status = file.read(size), os.fstat(file.fileno())
            if read is not None and len(read) == status.st_size == size:
                data = read
                version[:] = [number % 2**64 for number in (status.st_mtime_ns, status.st_ctime_ns, status.st_ino)]
        contents.append(data)
    return contents


def find_mds_fields(
    shards: tuple[Any, ...], which: Ints, rows: Ints, plan: Ints, starts: Ints, lengths: Ints, dtypes: Bytes
) -> tuple[int, int]:
    """Finds the planned fields of MDS rows. `feedline.native.find_mds_fields` explains the arrays."""
    _check_items(shards, which, rows)
    if len(rows) and np.any(plan[1] >= len(starts)):
        raise ValueError("the arrays differ in length")
    columns, item = plan.T.tolist(), 0
    try:
        spans = []
        for item in range(len(rows)):
            spans.append(_find_row(shards[which[item]], int(rows[item])))
        for item, (start, stop) in enumerate(spans):
            for slot, field in _split_row(_read(shards[which[item]], start, stop - start), columns):
                starts[slot, item], lengths[slot, item], dtypes[slot, item] = start + field[0], *field[1:]
    except _Found as found:
        return found.args[0], item
    return FaultCode.NONE, 0


def _find_row(shard: Any, row: int) -> tuple[int, int]:
    rows = _number(_read(shard, 0, 4))
    table_end = 8 + 4 * rows
    if not 0 <= row < rows or table_end > _size(shard):
        raise _Found(FaultCode.OUTSIDE)
    offsets = _read(shard, 4 + 4 * row, 8)
    start, stop = _number(offsets[:4]), _number(offsets[4:])
    if max(start, stop) > _size(shard):
        raise _Found(FaultCode.OUTSIDE)
    if not table_end <= start <= stop:
        raise _Found(FaultCode.BACKWARDS)
    return start, stop


def _split_row(row: bytes, columns: list[list[int]]) -> list[tuple[int, tuple[int, int, int]]]:
    """Returns (slot, (start, length, dtype)) for each planned field of a row."""
    fields, head = [], 0
    start = 4 * sum(size < 0 for size, _, _ in columns)
    for length, slot, array in columns:
        if length < 0:
            length, head = _number(row[head : head + 4]), head + 4
        if slot >= 0:
            header, dtype = _vector_header(row[start : start + length], array) if array else (0, 0)
            fields.append((slot, (start + header, length - header, dtype)))
        start += length
    if start != len(row):
        raise _Found(FaultCode.SIZES)
    return fields


def _vector_header(field: bytes, array: int) -> tuple[int, int]:
    """Returns the header's length and the dtype byte of a well-formed one-dimensional array, or else zeros."""
    at = int(array == DTYPE_IN_ROW)
    if len(field) <= at:
        return 0, 0
    dtype = field[0] if at else array & 0xFF
    dimensions, width = field[at] >> 2, 1 << (field[at] & 3)
    header, item_size = at + 1 + width, dtype >> 3
    if dimensions != 1 or width == 8 or not item_size:
        return 0, 0
    return (header, dtype) if _number(field[at + 1 : header]) * item_size == len(field) - header else (0, 0)
