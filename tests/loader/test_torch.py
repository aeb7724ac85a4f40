import collections
import json
import subprocess
import sys
import textwrap
import threading

import numpy as np
import pytest
import torch
from support import FIXTURES, ROOT, flat, global_steps, token_corpus

import feedline as fl


@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint16", "int32", "uint32", "uint64"])
@pytest.mark.parametrize("view", [lambda ds: ds, fl.Dataset.pad, fl.Dataset.ragged], ids=["plain", "pad", "ragged"])
def test_tokens_arrive_as_a_type_that_an_embedding_accepts(dtype, view):
    ds = view(fl.from_arrays({"input_ids": list(np.array([[1, 255], [3, 4]], dtype))}))
    (batch,) = fl.Loader(ds, 2, output="torch")
    assert torch.nn.Embedding(256, 3)(batch["input_ids"][0]).shape == (2, 3)
    assert batch["input_ids"][0].tolist() == [1, 255]


def test_other_columns_keep_their_values():
    names = ["c_uint8", "c_uint16", "c_uint32", "c_uint64", "c_float16", "c_str"]
    ds = fl.open(FIXTURES / "mds_encodings/data", columns=names)
    (batch,), expected = fl.EvalLoader(ds, 11, output="torch"), ds.take(range(11))
    assert [batch[name].dtype for name in [*names[:5], "_valid"]] == [
        *(torch.uint8, torch.int64, torch.int64, torch.uint64, torch.float16, torch.bool)
    ]
    assert all(batch[name].tolist() == expected[name].tolist() for name in names[:5])
    assert batch["c_str"] == expected["c_str"]


def test_tensors_move_to_the_device():
    loader = fl.Loader(fl.from_arrays({"x": [[1], [2, 3]], "y": [1, 2]}).ragged(), 2, output="torch", device="meta")
    for batch in (next(iter(loader)), loader.batch_at(0)):
        assert {tensor.device.type for tensor in [*batch["x"], batch["y"]]} == {"meta"}


def test_without_torch_the_error_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ImportError, match=r'pip install "torch"'):
        fl.Loader(fl.range(4), 2, output="torch")


@pytest.mark.parametrize(("device", "index"), [("cuda", 3), ("cuda:1", 1), (2, 2)])
def test_cuda_is_touched_late_and_on_the_ranks_own_device_only(monkeypatch, device, index):
    """CUDA is stood in for, with its rule that each thread starts on device 0."""
    current, calls = threading.local(), []

    def recording(name, action):
        def call(*args, **options):
            result = action(*args)
            calls.append((name, getattr(current, "index", 0), threading.current_thread(), args[1:], options))
            return result

        return call

    for name, action in {
        "is_available": lambda: True,
        "current_device": lambda: getattr(current, "index", 0),
        "set_device": lambda device: setattr(current, "index", device.index),
    }.items():
        monkeypatch.setattr(torch.cuda, name, recording(name, action))
    for name in ("pin_memory", "to"):
        monkeypatch.setattr(torch.Tensor, name, recording(name, lambda tensor, *_: tensor))

    with fl.Loader(fl.range(8), 2, output="torch", device=device) as loader:
        batches = iter(loader)
        loader.load_state_dict(loader.state_dict())
        assert calls == []
        current.index = 3  # as torch.cuda.set_device(local_rank) would, after the loader was made
        assert flat(batch["id"].tolist() for batch in batches) == list(range(8))
    main = threading.current_thread()
    assert {(on, thread is main) for name, on, thread, *_ in calls if name == "pin_memory"} == {(index, False)}
    copies = [call[2:] for call in calls if call[0] == "to"]
    assert copies == [(main, (torch.device("cuda", index),), {"non_blocking": True})] * 4


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_real_gpu():
    batches = list(fl.Loader(fl.range(1000), 10, output="torch", device="cuda"))
    assert all(batch["id"].is_cuda for batch in batches)
    assert flat(batch["id"].tolist() for batch in batches) == list(range(1000))


def torchrun(processes, script, *args):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    done = subprocess.run([*command, script, *map(str, args)], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(autouse=True)
def gloo_on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")


def test_distributed_checkpoint_saved_on_two_ranks_loads_on_four(tmp_path):
    script = tmp_path / "job.py"
    script.write_text(
        textwrap.dedent("""
        import itertools, json, os, sys
        import torch.distributed as dist, torch.distributed.checkpoint as dcp
        import feedline as fl

        dist.init_process_group("gloo")
        del os.environ["RANK"], os.environ["WORLD_SIZE"]  # the group alone must tell
        loader = fl.Loader(fl.open(sys.argv[1]).shuffle(3), global_batch_size=8)
        if os.path.exists(sys.argv[2]):
            dcp.load({"loader": loader}, checkpoint_id=sys.argv[2])
        steps = []
        for batch in itertools.islice(loader.stream(), 4):
            slices = [None] * dist.get_world_size()
            dist.all_gather_object(slices, batch["id"].tolist())
            steps.append(sum(slices, []))
        dcp.save({"loader": loader}, checkpoint_id=sys.argv[2])
        if loader.rank == 0:
            print(json.dumps(steps))
        dist.destroy_process_group()
        """)
    )
    data = token_corpus(tmp_path / "data", [5, 1, 9, 3, 7, 8, 11])
    legs = [json.loads(torchrun(n, script, data, tmp_path / "checkpoint").splitlines()[-1]) for n in (2, 4)]
    assert flat(legs) == global_steps([fl.Loader(fl.open(data).shuffle(3), 8)], 8)


def test_uneven_data_and_a_late_rank_never_strand_a_collective(tmp_path):
    script = tmp_path / "job.py"
    script.write_text(
        textwrap.dedent("""
        import json, os, time
        import torch, torch.distributed as dist
        import feedline as fl

        variables = {name: os.environ.pop(name) for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE")}
        too_early = fl.Loader(fl.range(6), 2)
        next(iter(too_early))
        os.environ.update(variables)
        dist.init_process_group("gloo")
        try:
            next(iter(too_early))
        except fl.ConfigError as error:
            totals = ["after the group" in str(error)]

        train, evaluation = fl.Loader(fl.range(5).shuffle(), 2, last="pad"), fl.EvalLoader(fl.range(21), 2)
        while train.epoch < 3:
            for loader in (train, evaluation):
                totals.append(0)
                for batch in loader:
                    total = torch.tensor(batch["id"][batch["_valid"]].sum())
                    dist.all_reduce(total)
                    totals[-1] += int(total)
            time.sleep(train.rank / 2)
        if train.rank == 0:
            print(json.dumps(totals))
        dist.destroy_process_group()
        """)
    )
    assert json.loads(torchrun(2, script).splitlines()[-1]) == [True] + [10, 210] * 3


def test_the_training_example_resumes_to_the_same_losses(tmp_path):
    def losses(checkpoint, *args):
        script = ROOT / "examples/train_ddp.py"
        out = torchrun(2, script, "--data", tmp_path / "data", "--checkpoint", tmp_path / checkpoint, *args)
        return [line for line in out.splitlines() if " loss " in line]

    subprocess.run([sys.executable, ROOT / "examples/make_corpus.py", tmp_path / "data", "--rows=600"], check=True)
    unbroken = losses("unbroken.pt")
    assert losses("broken.pt", "--stop-after=13") + losses("broken.pt") == unbroken
    assert float(unbroken[-1].split()[-1]) < 0.8 * float(unbroken[0].split()[-1])


def test_the_image_example_learns_and_scores_each_image_once(tmp_path):
    subprocess.run([sys.executable, ROOT / "examples/make_images.py", tmp_path], check=True)
    out = torchrun(2, ROOT / "examples/train_images.py", "--data", tmp_path)
    scores = [(int(line.split()[2]), int(line.split()[4])) for line in out.splitlines() if line.endswith(" right")]
    assert [count for _, count in scores] == [201] * 5
    assert scores[-1][0] > 160


def test_arrays_nested_by_collate_become_tensors():
    (batch,) = fl.Loader(fl.range(2), 2, output="torch", collate=lambda _: {"in": {"x": np.ones(2, np.uint16)}})
    assert batch["in"]["x"].dtype == torch.int64


def test_a_named_tuple_from_collate_reaches_the_device():
    pair = collections.namedtuple("Pair", "x y")
    (batch,) = fl.Loader(fl.range(2), 2, output="torch", device="meta", collate=lambda _: pair(np.ones(2), "text"))
    assert (batch.x.device.type, batch.y) == ("meta", "text")


@pytest.mark.parametrize(("dtype", "workers"), [(torch.bfloat16, 0), (torch.bfloat16, 1), (torch.float8_e4m3fn, 0)])
def test_floats_that_numpy_lacks_are_stacked_and_padded(dtype, workers):
    values = torch.arange(24).reshape(4, 3, 2).to(dtype)
    ds = fl.from_arrays({"z": values, "n": [1, 2, 3, 1]}).map(lambda row: {**row, "v": row["z"][: row["n"], 0]}).pad()
    with fl.Loader(ds, 4, output="torch", workers=workers) as loader:
        (batch,) = loader
    assert batch["z"].dtype == batch["v"].dtype == dtype and batch["z"].tolist() == values.tolist()
    assert batch["v"].tolist() == (values[:, :, 0].float() * batch["attention_mask"]).tolist()
    assert batch["attention_mask"].sum(1).tolist() == [1, 2, 3, 1]


def test_bfloat16_moves_between_torch_and_jax():
    jnp = pytest.importorskip("jax.numpy")
    values = [[0.5, -2.0], [3.0, 2.0**100]]
    for given in torch.tensor(values, dtype=torch.bfloat16), np.array(values, jnp.bfloat16):
        for output, dtype in ("torch", torch.bfloat16), ("jax", jnp.bfloat16):
            (batch,) = fl.Loader(fl.from_arrays({"z": given}), 2, output=output)
            assert batch["z"].dtype == dtype and batch["z"].tolist() == values


def test_the_arrays_that_a_pack_carries_become_tensors():
    ds = fl.from_arrays({"input_ids": [[1, 2], [3]], "pixel_values": np.ones((2, 3, 4, 4), "f4")})
    (batch,) = fl.Loader(ds.pack(4, columns=["pixel_values"]), 1, output="torch")
    assert [[type(each) for each in pack] for pack in batch["pixel_values"]] == [[torch.Tensor] * 2]
