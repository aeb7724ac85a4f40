"""One process with eight devices. tests/frameworks has several processes."""

import collections
import pickle

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from support import ROOT, flat, ids, run_python

import feedline as fl
from feedline.transforms import CausalLM


def test_sharded_batches():
    """In a process of its own: the device count is fixed at start, and JAX's threads make later forks unsafe."""
    code = f"import runpy; [check() for name, check in runpy.run_path({__file__!r}).items() if name[:6] == 'check_']"
    variables = {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": "--xla_force_host_platform_device_count=8"}
    run_python(f"import sys; sys.path.insert(0, {str(ROOT / 'tests')!r}); {code}", env=variables)


def mesh_of(**sizes):
    return Mesh(np.array(jax.devices()).reshape(*sizes.values()), tuple(sizes))


def tokens(rows=32):
    return fl.from_arrays({"id": np.arange(rows), "x": np.arange(rows * 4).reshape(rows, 4), "text": ["a"] * rows})


def check_plain_arrays():
    for device in (None, jax.devices()[3]):
        batch = next(iter(fl.Loader(tokens(), 5, output="jax", device=device)))
        assert batch["x"].devices() == {device or jax.devices()[0]}
        assert (batch["id"].tolist(), batch["text"]) == ([0, 1, 2, 3, 4], ["a"] * 5)


def check_a_mesh_splits_rows_over_its_data_axes():
    ds = tokens().shuffle(1)
    for sizes, options, rows in [
        ({"data": 4, "model": 2}, {}, 4),
        ({"tp": 2, "dp": 2, "fsdp": 2}, {}, 4),
        ({"model": 8}, {}, 16),
        ({"x": 4, "y": 2}, {"data_axes": "y"}, 8),
        ({"x": 4, "y": 2}, {"data_axes": [1, 0]}, 2),
    ]:
        batches = list(fl.Loader(ds, global_batch_size=16, output="jax", mesh=mesh_of(**sizes), **options))
        assert ids(batches) == ids(fl.Loader(ds, 16))
        assert [shard.data.shape for shard in batches[0]["x"].addressable_shards] == [(rows, 4)] * 8


def check_a_sharding_may_cut_other_axes():
    sharding = NamedSharding(mesh_of(a=4, b=2), P("a", "b"))
    batches = list(fl.EvalLoader(tokens(21), 8, output="jax", device=sharding))
    assert batches[0]["x"].sharding == sharding and batches[0]["_valid"].sharding.spec == P("a")
    assert flat(np.asarray(b["x"])[np.asarray(b["_valid"])].ravel().tolist() for b in batches) == list(range(84))


def check_what_would_break_a_sharding_is_refused_up_front():
    options = {"output": "jax", "mesh": mesh_of(data=4, model=2)}
    with pytest.raises(fl.ConfigError, match="step of 6 rows.*last='drop'.*last='pad'"):
        fl.Loader(tokens(22), 8, **options)
    with pytest.raises(fl.ConfigError, match="step of 12 rows"):  # as two micro-batches of 6
        fl.Loader(tokens(28), 8, global_batch_size=16, **options)
    with pytest.raises(fl.ConfigError, match="next size that divides is 8"):
        fl.Loader(tokens(), 6, last="pad", **options)
    assert [len(batch) for batch in ids(fl.Loader(tokens(20), 8, **options))] == [8, 8, 4]
    assert len(ids(fl.Loader(tokens(22), 8, last="drop", **options))) == 2
    with pytest.raises(fl.ConfigError, match="cu_seqlens"):
        fl.Loader(fl.from_arrays({"input_ids": [[1, 2, 3], [4]] * 8}).pack(4, cu_seqlens=True), 8, **options)
    earlier, loader = fl.Loader(tokens(), 3), fl.Loader(tokens(), 8, **options)
    earlier.seek(1)
    with pytest.raises(fl.ConfigError, match="step of 5 rows"):
        loader.load_state_dict(earlier.state_dict())
    assert loader.step == 0


def check_a_named_tuple_from_collate_is_sharded():
    pair = collections.namedtuple("Pair", "x y")
    loader = fl.Loader(tokens(), 8, output="jax", mesh=mesh_of(data=8), collate=lambda _: pair(np.ones(8), "text"))
    assert len(next(iter(loader)).x.devices()) == 8


def check_packs_with_workers_and_masking():
    ds = fl.from_arrays({"input_ids": [[1, 2, 3], [4]] * 12}).pack(4).shuffle().map_batches(CausalLM())
    with fl.EvalLoader(ds, 8, output="jax", mesh=mesh_of(data=8), workers=1, on_error="mask") as loader:
        batches = list(loader)
    assert {len(array.devices()) for batch in batches for array in batch.values()} == {8}
    assert sum(int((batch["labels"] != -100).sum()) for batch in batches) == 12 * 2


def check_bad_arguments():
    mesh = mesh_of(x=4, model=2)
    for options, message in [
        ({"mesh": mesh}, "whether 'x' should split"),
        ({"mesh": mesh, "data_axes": "z"}, "data_axes has 'z'"),
        ({"mesh": mesh, "data_axes": ["x", 0]}, "twice"),
        ({"mesh": mesh, "data_axes": "x", "rank": 0, "world_size": 1}, "leave those out"),
        ({"mesh": mesh, "device": jax.devices()[0]}, "not both"),
        ({"mesh": mesh, "output": "numpy"}, "needs output='jax'"),
        ({"mesh": NamedSharding(mesh, P("x"))}, "goes in device="),
        ({"data_axes": "x"}, "needs mesh="),
        ({"device": "cpu"}, "jax.Device or a NamedSharding"),
        ({"device": NamedSharding(mesh, P(None, ("x", "model")))}, "axis 1 of 'x' into 8"),
        ({"mesh": mesh, "data_axes": "x", "collate": lambda _: {"a": np.ones(8), "b": np.ones(4)}}, "'b' has 4"),
    ]:
        with pytest.raises(fl.ConfigError, match=message):
            next(iter(fl.Loader(tokens(), 8, **{"output": "jax", **options})))


def check_large_integers_never_wrap():
    ds = fl.from_arrays({"hash": np.array([1, 2**40])})
    with pytest.raises(fl.ConfigError, match=f"'hash' holds {2**40}.*jax_enable_x64"):
        next(iter(fl.Loader(ds, 2, output="jax")))
    with (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64(True):
        assert next(iter(fl.Loader(ds, 2, output="jax")))["hash"].tolist() == [1, 2**40]


def check_conversion_can_be_sent_to_a_process_without_jax():
    loader = fl.Loader(tokens(), 8, output="jax", mesh=mesh_of(data=8))
    assert b"jax" not in pickle.dumps(loader._setup.output.convert)
