"""The compiled kernels, which must give their twin's result or error, whatever the arguments."""

import atheris
import numpy as np
from cases import FIXTURES
from mutations import EDGES

from feedline import native
from feedline.native import _compiled, twin

SHARD = (FIXTURES / "mds_compression/data/none/shard.00000.mds").read_bytes()
INT64_EDGES = [-(2**63), *(edge for edge in EDGES if edge < 2**63)]
MOST_SEGMENTS = 10_000


class Draws(atheris.FuzzedDataProvider):
    def below(self, stop):
        return self.ConsumeIntInRange(0, stop - 1)

    def number(self, usually_below):
        return self.PickValueInList(INT64_EDGES) if self.below(16) == 15 else self.below(usually_below)

    def numbers(self, count, usually_below):
        """Now and then, one too many."""
        return np.array([self.number(usually_below) for _ in range(count + (self.below(32) == 31))], np.int64)

    def key(self):
        return self.ConsumeUInt(8)


def permute(draw, count):
    keys = np.array([draw.key() for _ in range(draw.PickValueInList([1, count, 2]))], np.uint64)
    arguments = draw.numbers(count, 40), draw.numbers(draw.PickValueInList([1, count]), 2**16), keys
    return lambda: [native.permute(*arguments)]


def locate(draw, count):
    arguments = np.sort(draw.numbers(draw.below(20), 32)), draw.numbers(count, 40)
    return lambda: native.locate(*arguments)


def interleave(draw, count):
    starts = draw.numbers(draw.below(7), 256)
    arguments = draw.numbers(count, 40), starts if draw.below(8) == 7 else np.sort(starts), draw.number(9), draw.key()
    return lambda: native.interleave(*arguments)


def gather(draw, count):
    spans = draw.numbers(count, 2), draw.numbers(count, 64), draw.numbers(count, 16)
    size, targets = draw.below(128), draw.numbers(count, 64) if draw.below(2) else None

    def call():
        native.gather((SHARD[:64], SHARD[:9]), *spans, out := np.zeros(size, np.uint8), targets)
        return [out]

    return call


def gather_bytes(draw, count):
    spans = draw.numbers(count, 2), draw.numbers(count, 64), np.minimum(draw.numbers(count, 16), 1 << 20)
    return lambda: [np.frombuffer(span, np.uint8) for span in native.gather_bytes((SHARD[:64], SHARD[:9]), *spans)]


def find_mds_fields(draw, count):
    """On a shard of one row that fits the plan but for what is drawn amiss, and on a real one."""
    fields = [draw.ConsumeBytes(draw.below(12)) for _ in range(draw.below(4))]
    sizes = [draw.PickValueInList([-1, -1, len(field), draw.number(12)]) for field in fields]
    head = np.array([len(field) for field, size in zip(fields, sizes, strict=True) if size < 0], "<u4").tobytes()
    row = head + b"".join(fields)
    shard = np.array([1, 12, 12 + len(row)], "<u4").tobytes() + row
    shards = (draw.ConsumeBytes(draw.below(40)) if draw.below(4) == 3 else shard), SHARD
    slots = [draw.number(4) if draw.below(16) == 15 else slot for slot in range(len(fields))]
    arrays = [draw.PickValueInList([0, 1, 8, 17, draw.number(256)]) for _ in fields]
    plan = np.array([sizes, slots, arrays], np.int64)
    arguments = shards, draw.numbers(count % 3, 2), draw.numbers(count % 3, 2), plan, len(fields)
    filled = [slot for slot in range(len(fields)) if slot in slots]
    return lambda: [found[filled] for found in native.find_mds_fields(*arguments)]


def pack_group(draw, count):
    lengths, length = draw.numbers(count, 256), draw.number(2 ** draw.below(14))
    longest = length if draw.below(2) else draw.number(64)
    if sum(size for size in lengths.tolist() if 0 < size < 2**32) > MOST_SEGMENTS * max(longest, 1):
        lengths %= 256  # good input may ask for a large result
    arguments = lengths, length, longest, draw.ConsumeBool(), draw.ConsumeBool(), (draw.key(), draw.key())
    return lambda: native.pack_group(*arguments)


def number_tokens(draw, count):
    sizes, numbers = draw.numbers(count, 8), draw.numbers(count, 3)
    tokens = int(sizes.sum()) % 256

    def call():
        native.number_tokens(sizes, numbers, *(out := np.zeros((2, tokens), np.int64)))
        return out

    return call


KERNELS = [permute, locate, interleave, gather, gather_bytes, find_mds_fields, pack_group, number_tokens]


def seeds():
    return [bytes([fill] * 64 + [3, kernel]) for kernel in range(len(KERNELS)) for fill in (0, 1, 2)]


def check(data):
    draw = Draws(data)
    kernel = draw.PickValueInList(KERNELS)
    call = kernel(draw, draw.below(10))
    compiled, expected = outcome(_compiled, call), outcome(twin, call)
    assert compiled == expected, f"{kernel.__name__} gave {compiled}, and its twin {expected}"


def outcome(kernels, call):
    native.kernels = kernels
    try:
        return [array.tolist() for array in call()]
    except native.ReadFault as fault:
        return fault.fault, fault.item
    except ValueError:
        return ValueError
