import json
import os
import pty
import subprocess
import sys
from types import SimpleNamespace

import pytest
from support import finish, start_python

import feedline as fl

SLURM_STEP = {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2", "SLURM_NTASKS": "8"}
FIRST_TASK = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "8"}


def detected(monkeypatch, variables, **options):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    loader = fl.Loader(fl.range(96), 1, **options)
    return loader.rank, loader.world_size


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, (0, 1)),
        (SLURM_STEP, (1, 2)),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, (0, 1)),  # a batch script, with no srun
        ({**SLURM_STEP, "RANK": "5", "WORLD_SIZE": "16"}, (5, 16)),
        ({**SLURM_STEP, "OMPI_COMM_WORLD_RANK": "3", "OMPI_COMM_WORLD_SIZE": "4"}, (3, 4)),
        ({**FIRST_TASK, "SLURM_STEP_ID": "4294967290"}, (0, 1)),  # salloc's shell
        ({**SLURM_STEP, "SLURM_PTY_PORT": "1"}, (1, 2)),
        ({**FIRST_TASK, "SLURM_PTY_PORT": "1", "PMI_RANK": "0", "PMI_SIZE": "3", "MPI_LOCALRANKID": "0"}, (0, 3)),
        ({"PMI_RANK": "2", "PMI_SIZE": "3"}, (2, 3)),
    ],
)
def test_launchers(monkeypatch, variables, expected):
    assert detected(monkeypatch, variables) == expected


def test_given_coordinates_win(monkeypatch):
    assert detected(monkeypatch, {"RANK": "5", "WORLD_SIZE": "16"}, rank=0, world_size=2) == (0, 2)


@pytest.mark.parametrize(
    "variables",
    [
        {"WORLD_SIZE": "4"},
        {"RANK": "3"},
        {"LOCAL_RANK": "1"},
        {"RANK": "4", "WORLD_SIZE": "4"},
        {"RANK": "x", "WORLD_SIZE": "4"},
    ],
)
def test_unclear_variables_never_mean_a_single_rank(monkeypatch, variables):
    with pytest.raises(fl.ConfigError, match="RANK"):
        detected(monkeypatch, variables)


@pytest.mark.parametrize("kind", [fl.Loader, fl.EvalLoader])
@pytest.mark.parametrize("use", [len, iter])
def test_a_loader_made_before_the_launch_refuses_to_act_as_a_single_rank(monkeypatch, kind, use):
    early, explicit = kind(fl.range(8), 2), kind(fl.range(8), 2, world_size=1)
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(fl.ConfigError, match="made as rank 0 of 1.*now rank 0 of 2"):
        use(early)
    assert len(list(explicit)) == 4


def test_four_ranks_start_at_once_under_different_launchers():
    launchers = [
        ("RANK", "WORLD_SIZE"),
        ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
        ("PMI_RANK", "PMI_SIZE"),
    ]
    code = "import feedline as fl; print([batch['id'].item() for batch in fl.Loader(fl.range(8), 1)])"
    processes = [start_python(code, env={name: str(rank), size: "4"}) for rank, (name, size) in enumerate(launchers)]
    assert [finish(process) for process in processes] == [[0, 4], [1, 5], [2, 6], [3, 7]]


@pytest.mark.skipif(sys.platform != "linux", reason="Slurm's tasks are found in /proc")
@pytest.mark.parametrize(
    ("script", "options", "has_terminal", "world_size"),
    [
        ("typed", "-m", True, 1),  # srun --pty bash, which has job control
        ("train.sh", "+m", True, 8),  # srun --pty train.sh
        ("train.sh", "+m", False, 8),  # an srun that was typed at such a shell
        ("slurm_script", "+m", False, 1),  # a batch script that was submitted from one
    ],
)
def test_only_a_step_whose_tasks_all_run_the_program_has_ranks(tmp_path, script, options, has_terminal, world_size):
    code = "import feedline as fl; print(fl.Loader(fl.range(8), 1).world_size)"
    (tmp_path / script).write_text(f"set {options}; export SLURM_TASK_PID=$$\n{sys.executable} -c '{code}'\nexit")
    variables = {**os.environ, **FIRST_TASK, "SLURM_PTY_PORT": "1", "PMI_RANK": "0", "PMI_SIZE": "8"}
    controller, terminal = pty.openpty()
    with open(controller), open(terminal):
        stdin = terminal if has_terminal else subprocess.DEVNULL
        command = ["bash", tmp_path / script]
        printed = subprocess.check_output(command, stdin=stdin, env=variables, start_new_session=True)
    assert json.loads(printed) == world_size


def test_a_terminal_whose_task_cannot_be_seen_is_refused(monkeypatch):
    with pytest.raises(fl.ConfigError, match="srun --pty.*world_size=1"):
        detected(monkeypatch, {**FIRST_TASK, "SLURM_PTY_PORT": "1"})


def test_torch_xla_is_asked_since_its_variables_count_one_host(monkeypatch):
    variables = {**SLURM_STEP, "PJRT_LOCAL_PROCESS_RANK": "1", "PJRT_LOCAL_PROCESS_COUNT": "4"}
    with pytest.raises(fl.ConfigError, match="torch_xla"):
        detected(monkeypatch, variables)
    runtime = SimpleNamespace(global_ordinal=lambda: 5, world_size=lambda: 8)
    monkeypatch.setitem(sys.modules, "torch_xla.runtime", runtime)
    assert detected(monkeypatch, variables) == (5, 8)


def test_a_torch_mesh_is_refused_where_its_names_could_mislead():
    code = """
        import json, torch.distributed as dist, feedline as fl
        from torch.distributed.device_mesh import init_device_mesh
        from torch.testing._internal.distributed.fake_pg import FakeStore

        def ranks(names, part=None, **options):
            mesh = init_device_mesh("cpu", (2, 2, 2), mesh_dim_names=tuple(names.split()))
            try:
                return fl.Loader(fl.range(8), 1, mesh=mesh[part] if part else mesh, **options).world_size
            except fl.ConfigError as error:
                return str(error)

        dist.init_process_group("fake", store=FakeStore(), rank=5, world_size=8)
        print(json.dumps([
            ranks("dp_replicate fsdp tp"),
            ranks("dp_replicate dp_shard tp", "dp_shard"),
            ranks("dp_replicate fsdp tp", data_axes=["dp_replicate", "fsdp"]),
            ranks("fsdp cp tp"),
            ranks("fsdp cp tp", "fsdp"),
            ranks("batch cp tp", "batch"),
        ]))
    """
    with_context, part, *world_sizes = finish(start_python(code))
    assert "context parallelism" in with_context and "data_axes=['dp_replicate', 'fsdp']" in with_context
    assert "Pass the whole mesh" in part and world_sizes == [4, 2, 2, 2]
