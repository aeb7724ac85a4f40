"""Sources in memory. tests/dataset/test_sources.py has the rest."""

import copy

import numpy as np
import pytest
import torch

import feedline as fl

CHANGES = {
    "list": ([1, 2], lambda value: value.append(3)),
    "messages": ([{"role": "user"}], lambda value: value[0].clear()),
    "list in a dict": ({"tags": ["a"]}, lambda value: value["tags"].clear()),
    "list in a tuple": ((1, ["a"]), lambda value: value[1].clear()),
    "set": ({"a"}, lambda value: value.clear()),
    "array": (np.arange(2), lambda value: value.fill(7)),
    "tensor": (torch.arange(2), lambda value: value.__setitem__(0, 7)),
}


@pytest.mark.parametrize("kind", CHANGES)
def test_changing_a_row_or_a_batch_leaves_the_arrays_as_they_were(kind):
    value, change = CHANGES[kind]
    column = [copy.deepcopy(value)]
    ds = fl.from_arrays({"x": column})
    assert type(ds[0]["x"]) is type(value)
    change(ds[0]["x"])
    if kind in ("array", "tensor"):
        change(ds.ragged().take([0])["x"][0])
    elif kind != "list":
        change(ds.take([0])["x"][0])
    assert repr(column) == repr([value])


def test_a_map_that_works_in_place_gives_the_same_in_every_epoch():
    def add_eos(row):
        row["input_ids"].append(0)
        return row

    ds = fl.from_arrays({"input_ids": [[5, 6]]}).map(add_eos)
    assert [ds.take([0], epoch)["input_ids"].tolist() for epoch in range(2)] == [[[5, 6, 0]]] * 2


def test_a_row_that_is_read_between_integers_is_copied_too():
    column = [1, {"a": 2}, 3]
    fl.from_arrays({"x": column}).take([0, 1, 2])["x"][1].clear()
    assert column == [1, {"a": 2}, 3]
