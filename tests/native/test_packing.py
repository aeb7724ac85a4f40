import numpy as np
import pytest

from feedline import native
from feedline.native import twin


@pytest.mark.parametrize("concatenates", [False, True])
@pytest.mark.parametrize("length", [1, 5, 63, 64, 65, 2048, 4031, 4032, 4095, 4096, 4097, 70_000, 2**24])
def test_the_packer_equals_its_twin(length, concatenates, monkeypatch):
    rng, cases = np.random.default_rng(length), []
    for count, limit in ((0, 1), (3, 1), (20, length + 1), (700, length + 1), (700, length // 7 + 2), (99, 5 * length)):
        for longest in (length, int(rng.integers(length // 9 + 1, length + 1))):
            keys = tuple(rng.integers(0, 2**64, 2, np.uint64).tolist())
            cases.append((rng.integers(0, limit, count), length, longest, rng.random() < 0.3, concatenates, keys))
    compiled = [native.pack_group(*case) for case in cases]
    monkeypatch.setattr(native, "kernels", twin)
    for case, found in zip(cases, compiled, strict=True):
        assert all(map(np.array_equal, found, native.pack_group(*case)))


def test_a_document_goes_into_the_fullest_pack_that_holds_it(kernels):
    records, bounds = native.pack_group(np.array([2, 6, 8, 1, 3]), 10, 10, False, False, (0, 0))
    assert sorted(sorted(sizes.tolist()) for sizes in np.split(records[:, 2], bounds[1:-1])) == [[1, 3, 6], [2, 8]]


@pytest.mark.parametrize(("size", "length", "longest"), [(-1, 4, 4), (2**32, 2**24, 2**24), (1, 4, 5), (1, 4, 0)])
def test_the_packer_refuses_sizes_out_of_range(kernels, size, length, longest):
    with pytest.raises(ValueError, match="outside its range"):
        native.pack_group(np.array([1, size]), length, longest, False, False, (0, 0))


def test_tokens_are_numbered_by_run(kernels):
    positions, segments = np.full((2, 2, 4), -1)
    native.number_tokens(np.array([2, 2, 0, 1, 3]), np.array([1, 2, 0, 1, 0]), positions, segments)
    assert positions.tolist() == [[0, 1, 0, 1], [0, 0, 0, 0]]
    assert segments.tolist() == [[1, 1, 2, 2], [1, 0, 0, 0]]
    for sizes in ([7], [9], [9, -1]):
        with pytest.raises(ValueError, match="do not fill"):
            native.number_tokens(np.array(sizes), np.ones(len(sizes), int), positions, segments)


@pytest.mark.parametrize("dtype", ["u2", "u4", ">u2", "i1"])
@pytest.mark.parametrize("count", [0, 5, (1 << 19) + 3])
def test_widening(kernels, dtype, count):
    values = np.random.default_rng(0).integers(0, 2**32, count + 1).astype(dtype)
    for some in values[1:], values[::2]:
        out = np.full(len(some) + 2, -7)
        native.widen(some, out[1:-1])
        assert np.array_equal(out[1:-1], some) and out[0] == out[-1] == -7
