"""Dealing files to the lanes of online packs."""

import hashlib

import numpy as np
import pytest

from feedline.order.lanes import deal, group_bytes, usual_block_size, usual_lanes

WHOLE = 2**32


def loads(sizes, parts):
    return np.array([sizes[each[:, 0]] @ ((each[:, 2] - each[:, 1]) / WHOLE) for each in parts])


@pytest.mark.parametrize("seed", range(40))
def test_the_parts_cover_each_file_once_and_the_lanes_are_even(seed):
    rng = np.random.default_rng(seed)
    files, lanes = int(10 ** rng.uniform(0, 3.5)), int(rng.choice([1, 2, 7, 64]))
    sizes = rng.lognormal(18, rng.choice([0, 0.3, 3]), files).astype(np.int64) * (rng.random(files) > 0.1)
    sizes[0] += 10**6
    parts = deal(sizes, lanes, seed, 5, WHOLE)
    reached = np.zeros(files, np.int64)
    for file, start, stop in sorted(np.concatenate(parts).tolist()):
        assert reached[file] == start < stop
        reached[file] = stop
    assert reached.tolist() == (WHOLE * (sizes > 0)).tolist()
    assert 0.9 < min(shares := loads(sizes, parts) * lanes / sizes.sum()) <= max(shares) < 1.1


def test_many_files_stay_whole_and_each_pass_deals_anew():
    sizes = np.random.default_rng(0).integers(10**6, 10**7, 10_000)
    first, second = (deal(sizes, 64, 0, number, WHOLE) for number in (0, 1))
    assert sum(map(len, first)) == len(sizes) and np.ptp(loads(sizes, first)) < 0.01 * sizes.sum() / 64
    assert max(len(np.intersect1d(first[0][:, 0], other[:, 0])) for other in second) < 20


def test_the_order_is_unchanged():
    hasher = hashlib.sha256()
    for files, power in ((1, 1), (5, 3), (100, 0), (300, 4), (20_000, 1)):
        sizes = (np.arange(files) * 7919 % 101 + 1) ** power * 10**5
        for parts in deal(sizes, 64, 3, 2, WHOLE):
            hasher.update(str(parts.tolist()).encode())
    assert hasher.hexdigest()[:16] == "217c221924d23893"
    assert [usual_block_size(length) for length in (512, 4096, 2**17)] == [256, 128, 64]
    assert [usual_lanes(size, 4096) for size in (1, 2 * 10**7, 10**8, 10**15)] == [8, 16, 64, 64]
    assert [group_bytes(2**19, size) for size in (3200, 10**9)] == [(2**19, 101), (2**19, 2**19)]
