"""The closed forms agree with taking one step at a time."""

import numpy as np
import pytest

from feedline.order.steps import Cursor, Timeline


def step_by_step(rows, schedule, drop, steps):
    def size_at(row):
        return [size for first_row, size in schedule if first_row <= row][-1]

    points, epoch, position, dropped = [], 0, 0, 0
    for step in range(steps):
        points.append((Cursor(step, epoch, position), dropped))
        position = min(position + size_at(epoch * rows + position), rows)
        if position == rows or (drop and rows - position < size_at(epoch * rows + position)):
            epoch, position, dropped = epoch + 1, 0, dropped + rows - position
    return points


@pytest.mark.parametrize("seed", range(150))
def test_random_schedules(seed):
    rng = np.random.default_rng(seed)
    rows, drop = int(rng.integers(1, 40)), bool(seed % 2)
    firsts = sorted({0, *rng.integers(0, 8 * rows, rng.integers(4)).tolist()})
    schedule = [(first, int(rng.integers(1, rows + 1 + 5 * (not drop)))) for first in firsts]
    timeline, points = Timeline(rows, schedule, drop), step_by_step(rows, schedule, drop, 120)
    first = int(rng.integers(60))
    start, dropped_before = points[first]
    for point, dropped in points[first:]:
        assert timeline.advance(start, point.step - start.step) == point
        tails = timeline.dropped(start, point)
        assert sum(len(epochs) * (rows - position) for epochs, position in tails) == dropped - dropped_before
        if point.position == 0:
            assert timeline.start_of(point.epoch, start) == point


def test_a_far_step_needs_no_walk():
    timeline = Timeline(10, [(0, 2), (20, 4)], drop=False)
    assert timeline.advance(Cursor(0, 0, 0), 10 + 3 * 10**15 + 1) == Cursor(10 + 3 * 10**15 + 1, 2 + 10**15, 4)
