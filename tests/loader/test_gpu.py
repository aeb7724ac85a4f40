"""Copies to a real GPU, while the caller's stream is far behind the caller."""

import numpy as np
import pytest
import torch

import feedline as fl

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

ROWS, WIDTH = 2048, 4096  # a batch of 16 is large enough for the loader to use its memory again


def numbered():
    """Every value of a row is that row's number."""
    rows = [np.full(WIDTH - row % 2, row, np.int64) for row in range(ROWS)]
    return fl.from_arrays({"input_ids": rows, "id": np.arange(ROWS)}).shuffle(0).pad(WIDTH)


@pytest.mark.parametrize("options", [{}, {"prefetch": 0}, {"workers": 2}])
@pytest.mark.parametrize("own_stream", [False, True])
@pytest.mark.parametrize("delay", [0, 5_000_000])
def test_batches_arrive_intact_while_their_memory_is_used_again(options, own_stream, delay):
    ds, sums = numbered(), []
    stream = torch.cuda.Stream() if own_stream else torch.cuda.current_stream()
    with fl.Loader(ds, 16, output="torch", device="cuda", **options) as loader, torch.cuda.stream(stream):
        for batch in loader:
            torch.cuda._sleep(delay)  # the batch is dropped, and later ones are copied, before the GPU reads it
            sums.append(batch["input_ids"].sum(1))
        got = torch.cat(sums).tolist()
    assert got == [total for batch in fl.Loader(ds, 16) for total in batch["input_ids"].sum(1).tolist()]


def test_work_that_is_queued_at_once_waits_for_a_long_copy():
    values = np.repeat(np.arange(1, 9, dtype=np.uint8), 1 << 26).reshape(8, -1)
    with fl.Loader(fl.from_arrays({"x": values}), 1, output="torch", device="cuda") as loader:
        ends = [batch["x"][0, -1].clone() for batch in loader]
    assert torch.stack(ends).tolist() == list(range(1, 9))
