import collections
import pickle
import random
import tracemalloc

import numpy as np
import pytest
import torch
from support import order

import feedline as fl


def test_range():
    ds = fl.range(2**62)
    assert (len(ds), ds.columns, ds[-1]) == (2**62, ["id"], {"id": 2**62 - 1})
    assert type(ds[2**40]["id"]) is int
    assert ds.take([2**32 + 1, 0])["id"].tolist() == [2**32 + 1, 0]
    assert 0 <= ds.shuffle(window=64)[2**61]["id"] < 2**62


@pytest.mark.parametrize("n", [-1, 2**62 + 1, 1.5, "3", True, None])
def test_range_refuses(n):
    with pytest.raises(fl.ConfigError, match="n must be"):
        fl.range(n)


@pytest.mark.parametrize("position", [3, -4])
def test_an_index_out_of_range_is_an_index_error(position):
    with pytest.raises(IndexError, match="3 rows"):
        fl.range(3)[position]


@pytest.mark.parametrize("positions", [[3], [-1], [0.5], [[0]], [True], 1, [2**70]])
def test_take_refuses(positions):
    with pytest.raises(fl.ConfigError, match="positions"):
        fl.range(3).take(positions)


def test_take_of_nothing_and_slices():
    assert fl.range(3).take([]) == {"id": []}
    with pytest.raises(fl.ConfigError, match="ds.take or ds.select"):
        fl.range(3)[0:2]


def test_the_caller_owns_a_batch():
    positions, values = np.arange(4), np.arange(8.0).reshape(4, 2)
    values.flags.writeable = False
    for ds in (fl.range(4), fl.from_arrays({"id": values}), fl.from_source([{"id": row} for row in values])):
        before = order(ds)
        ds.take(positions)["id"][:] = -1
        assert order(ds) == before
        assert positions.tolist() == [0, 1, 2, 3]


def test_from_arrays_takes_many_kinds_of_column():
    ds = fl.from_arrays(
        {
            "tensor": torch.arange(3),
            "numbers": [1, 2, 3],
            "rows": [[1, 2], [3, 4], [5, 6]],
            "text": np.array(["a", "bc", "d"]),
            "big_endian": np.arange(3, dtype=">i4"),
            "objects": [{"k": 1}, None, b"x"],
        }
    )
    batch = pickle.loads(pickle.dumps(ds)).take([2, 0])
    assert [batch[name].tolist() for name in ("tensor", "numbers", "rows")] == [[2, 0], [3, 1], [[5, 6], [1, 2]]]
    assert batch["big_endian"].dtype == np.int32
    assert (batch["text"], batch["objects"]) == (["d", "a"], [b"x", {"k": 1}])


@pytest.mark.parametrize(
    "values", [[1, None], [1.5, None], [2**70, 1], [2**63, -1], [2**53 + 1, 0.5], [[1, None], [2, 3]], [1, "1"]]
)
def test_values_that_no_array_holds_stay_a_list(values):
    assert fl.from_arrays({"x": values}).take([0, 1])["x"] == values


def test_a_masked_value_is_a_null():
    assert fl.from_arrays({"x": np.ma.array([1.0, 2.0], mask=[False, True])}).take([0, 1])["x"] == [1.0, None]


@pytest.mark.parametrize("arrays", [{}, [1], {"a": [1], "b": [1, 2]}, {"a": 5}, {"a": "text"}, {1: [1]}])
def test_from_arrays_refuses(arrays):
    with pytest.raises(fl.ConfigError):
        fl.from_arrays(arrays)


def test_from_source_names_the_columns():
    Pair = collections.namedtuple("Pair", "x y")
    assert fl.from_source(["a", "b"]).take([1]) == {"value": ["b"]}
    assert fl.from_source([Pair(1, 2)])[0] == {"x": 1, "y": 2}
    batch = fl.from_source(torch.utils.data.TensorDataset(torch.ones(3, 2), torch.arange(3))).take([2, 1])
    assert (batch["0"].shape, batch["1"].tolist()) == ((2, 2), [2, 1])


def test_from_source_loses_no_column_in_silence():
    ds = fl.from_source([{"a": 1, "b": 2}, {"a": 3}, {"a": 4, "c": 5}])
    assert ds.take([0, 1])["b"] == [2, None]
    with pytest.raises(fl.DataError, match="Row 2 of list has the columns"):
        ds[2]


def test_from_source_refuses_what_cannot_be_indexed():
    with pytest.raises(fl.ConfigError, match="__len__ and __getitem__"):
        fl.from_source(iter([1]))


class Augmented:
    def __init__(self, shift):
        self.shift = shift

    def __len__(self):
        return 10

    def __getitem__(self, index):
        return {"id": index + self.shift, "noise": random.random()}


def test_a_state_tells_sources_apart_but_tolerates_random_augmentation():
    state = fl.Loader(fl.from_source(Augmented(0)), 2).state_dict()
    fl.Loader(fl.from_source(Augmented(0)), 2).load_state_dict(state)
    with pytest.raises(fl.StateError, match="other rows"):
        fl.Loader(fl.from_source(Augmented(1)), 2).load_state_dict(state)


def test_a_large_h5py_dataset_is_read_in_place(tmp_path):
    h5py = pytest.importorskip("h5py")
    values = np.arange(40, dtype="u1")[:, None] * np.ones(1 << 19, "u1")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"], file["label"] = values, np.arange(40)
    with h5py.File(tmp_path / "a.h5") as file:
        tracemalloc.start()
        ds = fl.from_arrays(dict(file))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < values.nbytes / 10
        rows = [7, 3, 4, 5, 3, 39]
        assert np.array_equal(ds.take(rows)["x"], values[rows])
        in_memory = fl.from_arrays({"label": np.arange(40), "x": values})
        assert fl.Loader(ds, 4).state_dict() == fl.Loader(in_memory, 4).state_dict()
        pickled = pickle.dumps(ds)
    with pytest.raises(fl.DataError, match="row 2 of 'x'. Is its file open"):
        ds[2]
    assert len(pickled) < 10_000 and pickle.loads(pickled)[2]["x"][0] == 2
