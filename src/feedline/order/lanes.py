"""The order of online packs: which files each lane reads in a pass, and how much it packs at a time.

Only the files' sizes are known, so each lane gets about the same number of bytes. Files stay whole where that is even
enough, since a part of a compressed file takes a download of all of it.
"""

import heapq
from collections.abc import Iterator
from itertools import accumulate, pairwise

import numpy as np

from feedline.native import Ints, mix, permute
from feedline.order.keys import derive_key, subkeys
from feedline.order.layout import cumulative
from feedline.order.packing import Packer

MOST_LANES = 1 << 14

_FEWEST_USUAL_LANES, _USUAL_LANES = 8, 64
_BYTES_PER_TOKEN = 2  # about what compressed text and stored tokens take
_TOKENS_PER_BLOCK, _SMALLEST_BLOCK, _LARGEST_BLOCK = 1 << 19, 64, 256
_LARGEST_GROUP, _FEWEST_GROUPS = 1 << 19, 32  # the bytes in a group, and the groups that a lane reads in a pass
_RUNS_PER_LANE = 128  # small files are dealt in runs, so that their number costs no time
_TOLERANCE = 32  # a lane may be off by one part in so many, to keep a file whole


def usual_block_size(length: int) -> int:
    """Returns how many packs a lane makes at a time. About one of them is left half empty."""
    return min(max(_TOKENS_PER_BLOCK // length, _SMALLEST_BLOCK), _LARGEST_BLOCK)


def usual_lanes(stored_bytes: int, length: int) -> int:
    """Returns 64, or fewer for a corpus so small that its lanes could not fill a block each."""
    blocks = stored_bytes // (_BYTES_PER_TOKEN * length * usual_block_size(length))
    return 1 << min(max(blocks, _FEWEST_USUAL_LANES), _USUAL_LANES).bit_length() - 1


def group_bytes(block_tokens: int, lane_bytes: int) -> tuple[int, int]:
    """Returns two sizes of groups: for a file that one lane reads whole, and for one that lanes must share evenly."""
    size = min(_BYTES_PER_TOKEN * block_tokens, _LARGEST_GROUP)
    return size, min(size, lane_bytes // _FEWEST_GROUPS + 1)


def block_tokens(usual: int, key: int) -> int:
    """Returns the tokens that fill one block. They vary, so that passes cut a file in different places."""
    return usual - usual // 4 + key % (usual // 2 + 1)


def pack_block(packer: Packer, lengths: Ints, key: int, in_halves: bool) -> tuple[Ints, Ints]:
    """Returns what `Packer.pack` does. Packing random halves gives new packs even from the same documents."""
    if not in_halves:
        records, bounds = packer.pack(lengths, key)
        return records.astype(np.int64), bounds.astype(np.int64)
    is_first = mix(subkeys(key, np.arange(len(lengths)))) >> np.uint64(63) == 0
    first, second = (pack_block(packer, lengths * half, key, False) for half in (is_first, ~is_first))
    return np.concatenate([first[0], second[0]]), np.concatenate([first[1], second[1][1:] + first[1][-1]])


def deal(sizes: Ints, lanes: int, seed: int, pass_number: int, whole: int) -> list[Ints]:
    """Returns each lane's parts for one pass, in order, as rows of (file, start, stop).

    `start` and `stop` are fractions of `whole`. The parts cover every file that is not empty exactly once.
    """
    key = derive_key("deal", seed, pass_number)
    files = np.flatnonzero(sizes)
    files = files[permute(np.arange(len(files)), len(files), key)]
    share = -(-int(sizes.sum()) // lanes)
    tolerance = share // _TOLERANCE
    for limit in (share + tolerance, share):  # many lanes that each take a little more could leave one far short
        lane_of_file, loads = _whole_files(sizes[files], lanes, share, limit, key)
        room = [share - load if load < share - tolerance else 0 for load in loads]
        surplus = int(sizes[files[lane_of_file < 0]].sum()) - sum(room)
        if -surplus <= 2 * tolerance * sum(map(bool, room)):
            break
    by_lane = np.argsort(lane_of_file.astype(np.int16), kind="stable")  # those that fit in no lane come first
    rows = np.zeros((len(files), 3), np.int64)
    rows[:, 0], rows[:, 2] = files[by_lane], whole
    left_over, *parts = np.split(rows, cumulative(np.bincount(lane_of_file + 1, minlength=lanes + 1))[1:-1])
    if len(left_over):
        if surplus > tolerance * sum(map(bool, room)):
            room = [max(share - load, 1) for load in loads]
        pieces = _cut_files(left_over[:, 0], sizes, room, tolerance, derive_key("cuts", key), whole)
        parts = [np.concatenate([own, more]) for own, more in zip(parts, pieces, strict=True)]
    first = derive_key("first lane", key) % lanes  # neighbours stay together, as they share files and mostly a rank
    return parts[first:] + parts[:first]


def _whole_files(sizes: Ints, lanes: int, share: int, limit: int, key: int) -> tuple[Ints, list[int]]:
    """Gives files to the emptiest lane, roughly the largest first. Returns their lanes or -1, and the lanes' bytes."""
    grain = share // _RUNS_PER_LANE + 1
    starts = cumulative(sizes)
    firsts = np.flatnonzero((np.diff(starts[:-1] // grain, prepend=-1) > 0) | (sizes > grain))
    runs = np.diff(starts[firsts], append=starts[-1])
    # Files that no lane can hold get lanes of their own, which go through them together.
    reserved = min(int(runs[runs > limit].sum()) // share, lanes - 1)
    emptiest = [(0, lane) for lane in range(reserved, lanes)]
    noise = (mix(subkeys(key, firsts)) >> np.uint64(1)).astype(np.int64) % runs
    order, lane_of_run = np.argsort(-runs - noise, kind="stable"), np.full(len(runs), -1)
    for run, size in zip(order.tolist(), runs[order].tolist(), strict=True):
        load, lane = emptiest[0]
        if load + size <= limit:
            lane_of_run[run] = lane
            heapq.heapreplace(emptiest, (load + size, lane))
    loads = {lane: load for load, lane in emptiest}
    return np.repeat(lane_of_run, np.diff(firsts, append=len(sizes))), [loads.get(lane, 0) for lane in range(lanes)]


def _cut_files(files: Ints, sizes: Ints, room: list[int], tolerance: int, key: int, whole: int) -> Iterator[Ints]:
    """Lays files in a circle, and yields for each lane an arc in proportion to its room, from a keyed place on."""
    files = np.tile(files, 2)
    starts = cumulative(sizes[files])
    total, all_room = int(starts[-1]) // 2, sum(room)

    def place(byte: int) -> int:
        """Returns a file's number in the circle times `whole`, plus a fraction. Near a file's end, it is that end."""
        number = int(np.searchsorted(starts, byte, side="right")) - 1
        before, after = byte - int(starts[number]), int(starts[number + 1]) - byte
        if min(before, after) <= tolerance:
            return (number + (after < before)) * whole
        return number * whole + before * whole // (before + after)

    cuts = [place(key % total + total * taken // all_room) for taken in accumulate(room, initial=0)]
    for start, stop in pairwise(cuts):
        numbers = range(start // whole, -(-stop // whole)) if start < stop else ()
        parts = [(files[n], max(start - n * whole, 0), min(stop - n * whole, whole)) for n in numbers]
        # The thinner a part of a compressed file, the longer its first block takes.
        yield np.array(sorted(parts, key=lambda part: part[1] - part[2]), np.int64).reshape(-1, 3)
