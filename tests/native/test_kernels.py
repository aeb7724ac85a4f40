"""The compiled module gives what its twin gives, on good input and on bad."""

import os
from pathlib import Path

import numpy as np
import pytest
from support import FIXTURES, run_python, start_python

from feedline import native
from feedline.native import _compiled, twin
from feedline.native.faults import FaultCode


def on_both(monkeypatch, call):
    results = []
    for kernels in (_compiled, twin):
        monkeypatch.setattr(native, "kernels", kernels)
        try:
            results.append(np.array(call()).tolist())
        except native.ReadFault as fault:
            results.append((fault.fault, fault.item))
    assert results[0] == results[1]
    return results[0]


def test_permute_with_a_size_and_key_for_each_value(monkeypatch):
    rng = np.random.default_rng(0)
    sizes = np.concatenate([rng.integers(1, 2 ** (bits + 1), 60) for bits in range(62)] + [[2**62]])
    values, keys = rng.integers(0, sizes), rng.integers(0, 2**64, len(sizes), np.uint64)
    images = on_both(monkeypatch, lambda: native.permute(values, sizes, keys))
    assert (np.array(images) < sizes).all()


@pytest.mark.parametrize("size", [1, 2, 32, 33, 256, 257, 4097])
def test_permute_with_one_size_and_key(monkeypatch, size):
    on_both(monkeypatch, lambda: native.permute(np.arange(size), size, 2**64 - 1))


@pytest.mark.parametrize("value", [-1, 100])
def test_permute_refuses_values_out_of_range(kernels, value):
    with pytest.raises(ValueError, match="outside"):
        native.permute(np.array([0, value]), 100, 1)


@pytest.mark.parametrize("seed", range(60))
def test_interleave(monkeypatch, seed):
    rng = np.random.default_rng(seed)
    counts = rng.integers(0, [4, 1000, 2**58][seed % 3], rng.integers(1, 14))
    starts = np.cumsum([0, *counts, 1])
    args = rng.integers(0, starts[-1], 50), starts, int(rng.choice([1, 3, 64])), int(rng.integers(2**63)) * 2
    on_both(monkeypatch, lambda: native.interleave(*args))


@pytest.mark.parametrize("stretches", [0, 1, 2, 3, 7, 8, 9, 500])
def test_locate_passes_over_empty_stretches(monkeypatch, stretches):
    sizes = np.random.default_rng(stretches).integers(0, 4, stretches)
    starts = np.cumsum([0, *sizes])
    found = on_both(monkeypatch, lambda: native.locate(starts, np.arange(starts[-1] + 1)))
    expected = [(stretch, offset) for stretch, size in enumerate(sizes) for offset in range(size)]
    assert list(zip(*found, strict=True)) == [*expected, (stretches, 0)]


@pytest.mark.parametrize("seed", range(40))
def test_gather_with_random_spans(monkeypatch, seed):
    rng = np.random.default_rng(seed)
    regions = tuple(rng.bytes(size) for size in (200, 300, 250))
    which, starts, lengths = rng.integers(0, 3, 8), rng.integers(-2, 190, 8), rng.integers(0, 40, 8)
    targets = rng.integers(-2, 300, 8) if seed % 2 else None

    def gather():
        out = np.zeros(320, np.uint8)
        native.gather(regions, which, starts, lengths, out, targets)
        return out

    on_both(monkeypatch, gather)


@pytest.mark.parametrize("gap", [0, 1])
def test_a_large_gather_copies_long_spans_at_every_alignment(gap):
    rng = np.random.default_rng(gap)
    data, lengths = rng.bytes(10_000), rng.integers(900, 3000, 3000)
    starts = np.minimum(rng.integers(0, len(data), len(lengths)), len(data) - lengths)
    out = np.zeros(lengths.sum() + gap * (len(lengths) - 1), np.uint8)
    targets = np.cumsum(lengths + gap) - lengths - gap if gap else None
    native.gather((data,), np.zeros_like(starts), starts, lengths, out, targets)
    spans = (data[start : start + length] for start, length in zip(starts, lengths, strict=True))
    assert len(out) > 4 << 20 and out.tobytes() == bytes(gap).join(spans)


def test_gather_lays_spans_end_to_end(kernels):
    out = np.empty(5, np.uint8)
    native.gather((b"abcdef", b"XYZ"), np.array([1, 0, 0]), np.array([1, 6, 2]), np.array([2, 0, 3]), out)
    assert out.tobytes() == b"YZcde"


@pytest.mark.parametrize(("start", "length"), [(2**62, 2**62), (1, 2**63 - 1), (-(2**63), 1), (0, -1)])
def test_gather_is_not_fooled_by_overflow(kernels, start, length):
    with pytest.raises(native.ReadFault) as caught:
        native.gather((b"abc",), np.array([0]), np.array([start]), np.array([length]), np.empty(3, np.uint8))
    assert caught.value.fault == FaultCode.OUTSIDE


def test_mds_fields_of_randomly_damaged_shards(monkeypatch):
    shard = (FIXTURES / "mds_compression/data/none/shard.00000.mds").read_bytes()
    rng, outcomes = np.random.default_rng(0), set()
    for _ in range(1500):
        damaged = np.frombuffer(shard, np.uint8)[: len(shard) - rng.choice([0, 0, 0, rng.integers(700)])].copy()
        for _ in range(rng.integers(3)):
            damaged[rng.integers(min(len(damaged), rng.choice([28, 700])))] = rng.integers(256)
        plan = np.array([[8, -1, -1], [-1, 1, 0], [0, rng.choice([1, 16]), rng.choice([0, 1])]])
        args = (damaged,), np.zeros(5, np.int64), rng.permutation(5), plan, 2
        found = on_both(monkeypatch, lambda args=args: native.find_mds_fields(*args))
        outcomes.add(found[0] if isinstance(found, tuple) else FaultCode.NONE)
    assert outcomes == {FaultCode.NONE, FaultCode.OUTSIDE, FaultCode.BACKWARDS, FaultCode.SIZES}


@pytest.mark.parametrize("kept", [0, 5000, 19_990, 19_999])
def test_a_mapped_file_that_shrinks_is_a_fault_even_within_its_last_page(kernels, tmp_path, kept):
    path = tmp_path / "file"
    path.write_bytes(b"x" * 20_000)
    with open(path, "rb") as file:
        region = native.map_file(file.fileno(), 20_000)
    os.truncate(path, kept)
    with pytest.raises(native.ReadFault) as caught:
        native.gather((region,), np.array([0]), np.array([19_900]), np.array([100]), np.empty(100, np.uint8))
    assert caught.value.fault == FaultCode.SHRANK


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="only Linux counts the bytes read from disk")
def test_scattered_rows_of_a_cold_file_cost_less_disk_than_their_page_faults_would(tmp_path):
    size, width = 128 << 20, 2048
    (path := tmp_path / "tokens").write_bytes(b"token ids" * (size // 9 + 1))
    starts = np.random.default_rng(0).integers(0, size // width, 256) * width

    def read_from_disk():
        return int(Path("/proc/self/io").read_text().partition("read_bytes:")[2].split()[0])

    def cost(read):
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            before = read_from_disk()
            read(file)
        return read_from_disk() - before

    def gather(file):
        regions, out = (native.map_file(file.fileno(), size),), np.empty(len(starts) * width, np.uint8)
        native.gather(regions, np.zeros_like(starts), starts, np.full(len(starts), width), out)

    if (faulting := cost(lambda file: np.memmap(file, mode="r")[starts])) < 8 * width * len(starts):
        pytest.skip("this filesystem is in memory, or does not read around a page fault")
    assert cost(gather) < faulting / 2


@pytest.mark.parametrize("faulthandler", ["never", "before", "between"])
def test_a_sigbus_elsewhere_still_ends_the_process(tmp_path, faulthandler):
    code = """
        import faulthandler, mmap, resource, sys, numpy as np
        from feedline import native
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        for moment in ("before", "between"):
            if sys.argv[2] == moment:
                faulthandler.enable()
            native.gather((b"a",), *np.zeros((3, 1), np.int64), np.empty(1, np.uint8))
        with open(sys.argv[1], "w+b") as file:
            file.truncate(10_000)
            mapped = mmap.mmap(file.fileno(), 10_000)
            file.truncate(0)
            mapped[9_000]
    """
    process = start_python(code, tmp_path / "file", faulthandler)
    _, err = process.communicate(timeout=60)
    assert process.returncode == -7
    assert ("Bus error" in err) == (faulthandler != "never")


def test_without_the_compiled_module_the_twin_takes_over_with_a_warning():
    code = """
        import json, sys, warnings
        sys.modules["feedline.native._compiled"] = None
        with warnings.catch_warnings(record=True) as caught:
            import feedline as fl
        ids = [batch["id"].tolist() for batch in fl.Loader(fl.open(sys.argv[1], columns=["id"]).shuffle(), 14)]
        print(json.dumps([str(caught[0].message), ids]))
    """
    import feedline as fl

    path = FIXTURES / "mds_compression/data/none"
    message, batches = run_python(code, path)
    assert "C compiler" in message
    assert batches == [fl.open(path, columns=["id"]).shuffle().take(range(14))["id"].tolist()]
