"""Finding which data-parallel rank this process is, from a mesh, a process group or a launcher.

Neither torch nor JAX is imported here, and nothing needs a collective.
"""

import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from feedline._checks import check_int, listed
from feedline.errors import ConfigError

Axes = str | int | Sequence[str | int]

# The innermost launcher comes first: torchrun and mpirun often run inside a Slurm step.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
)
# Slurm sets these, and so may MPICH the first. Not SLURM_NTASKS, which a batch script's lone process has too.
_PMI, _SLURM = ("PMI_RANK", "PMI_SIZE"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # from here on, Slurm numbers steps of its own, such as salloc's shell
_MAKE_IT_LATER = (
    "Make the loader after the group has started (with Lightning, in train_dataloader() or val_dataloader(); "
    "with accelerate, after Accelerator()), or pass rank and world_size."
)

_DATA_AXES = {
    *("batch", "data", "data_parallel", "ddp", "dp", "dp_replicate", "dp_shard", "fsdp", "hsdp"),
    *("replica", "replicate", "shard"),
}
_CONTEXT_AXES = {"context", "context_parallel", "cp", "seq", "sequence", "sequence_parallel", "sp"}
_MODEL_AXES = _CONTEXT_AXES | {
    *("model", "model_parallel", "mp", "pipeline", "pipeline_parallel", "pp"),
    *("stage", "tensor", "tensor_parallel", "tp"),
}
_WEIGHT_AXES = {"fsdp", "hsdp"}  # they shard weights, which torch also does over context-parallel peers


class Coordinates(NamedTuple):
    rank: int
    world_size: int


def find_coordinates(rank: Any, world_size: Any) -> Coordinates:
    """Returns the given coordinates, else a process group's, else a launcher's, else a single process's."""
    if rank is None and world_size is None:
        return process_group() or _launcher() or Coordinates(0, 1)
    if rank is None and world_size == 1:
        rank = 0
    if rank is None or world_size is None:
        raise ConfigError("Pass both rank and world_size, or neither to have them detected.")
    return _checked("rank", rank, "world_size", world_size)


def mesh_coordinates(mesh: Any, data_axes: Axes | None) -> Coordinates | None:
    """Returns the coordinates that a torch mesh gives. A JAX mesh gives a sharding, in which the output finds them."""
    if is_a(mesh, "torch.distributed.device_mesh", "DeviceMesh"):
        return Coordinates(*_torch_coordinates(mesh, data_axes))
    if mesh is not None and not is_a(mesh, "jax.sharding", "Mesh"):
        raise ConfigError(
            f"mesh must be a torch DeviceMesh or a jax.sharding.Mesh, not a {type(mesh).__name__}. "
            "A JAX sharding goes in device=."
        )
    if mesh is None and data_axes is not None:
        raise ConfigError("data_axes names axes of a mesh, so it needs mesh=.")
    return None


def check_unchanged(detected: Coordinates, ask_launcher: bool) -> None:
    """Refuses to go on as one rank once a group, or a launcher that copied the loader, says another."""
    now = process_group() or (_launcher() if ask_launcher and detected.world_size == 1 else None)
    if now and now != detected:
        raise ConfigError(
            f"This loader was made as rank {detected.rank} of {detected.world_size}, but this process is now "
            f"rank {now.rank} of {now.world_size}. {_MAKE_IT_LATER}"
        )


def process_group() -> Coordinates | None:
    """Returns the coordinates in an initialised torch or JAX process group, if there is one."""
    torch = sys.modules.get("torch.distributed")
    if torch is not None and torch.is_available() and torch.is_initialized():
        return Coordinates(torch.get_rank(), torch.get_world_size())
    # jax.process_index() would start the backend, and with it CUDA.
    jax = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    if jax is not None and jax.client is not None:
        return Coordinates(jax.process_id, jax.num_processes)
    return None


def jax_sharding(mesh: Any, data_axes: Axes | None) -> Any:
    """Returns the JAX sharding that splits rows over a mesh's data axes, and copies them along the others."""
    kinds = sys.modules["jax.sharding"]
    names = tuple(mesh.axis_names[axis] for axis in _data_axes(mesh.axis_names, mesh.devices.shape, data_axes))
    return kinds.NamedSharding(mesh, kinds.PartitionSpec(names or None))


def is_a(value: Any, module: str, name: str) -> bool:
    """Tells whether `value` is of a class from a module that may not have been imported."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _launcher() -> Coordinates | None:
    env = os.environ
    if found := _first_set(*_LAUNCHERS) or _torch_xla():
        return found
    if found := _first_set(_PMI, _SLURM):
        is_from_mpich = "PMI_RANK" in env and "MPI_LOCALRANKID" in env
        is_first_of_step = found.rank == 0 and found.world_size > 1 and _SLURM[0] in env and not is_from_mpich
        if not (is_first_of_step and _is_alone_in_step()):
            return found
    for name, alone in (("WORLD_SIZE", "1"), ("RANK", "0"), ("LOCAL_RANK", "0")):
        if env.get(name, "") not in ("", "-1", alone):
            raise ConfigError(
                f"{name}={env[name]} says that this is one of several processes, but RANK and WORLD_SIZE are not "
                f"both set, so its rank is unknown. {_MAKE_IT_LATER}"
            )
    return None


def _first_set(*launchers: tuple[str, str]) -> Coordinates | None:
    for rank, size in launchers:
        if os.environ.get(rank) and os.environ.get(size):
            return _checked(rank, _number(rank), size, _number(size))
    return None


def _torch_xla() -> Coordinates | None:
    """Returns the coordinates under torch_xla's launcher. Its variables count only one host's processes."""
    if not (count := os.environ.get("PJRT_LOCAL_PROCESS_COUNT")):
        return None
    if runtime := sys.modules.get("torch_xla.runtime"):
        return Coordinates(runtime.global_ordinal(), runtime.world_size())
    if count == "1":
        return None
    raise ConfigError(
        f"PJRT_LOCAL_PROCESS_COUNT={count} says that torch_xla started several processes, but only its runtime knows "
        "this one's rank. Import torch_xla.runtime before making the loader, or pass rank and world_size."
    )


def _is_alone_in_step() -> bool:
    """Tells whether this process has only inherited the variables of a Slurm step's first task, and so has no peers.

    That is so for a command typed at `srun --pty bash`, and in a batch script that was submitted from a step. An `srun`
    inside either inherits the same variables, so the task's own process must tell.
    """
    env = os.environ
    if (step := env.get("SLURM_STEP_ID", "")).isdecimal() and int(step) >= _FIRST_SPECIAL_STEP:
        return True
    try:
        task = Path("/proc", env["SLURM_TASK_PID"])
        if b"/slurm_script\0" in (task / "cmdline").read_bytes() or "/step_batch" in (task / "cgroup").read_text():
            return True
        if "SLURM_PTY_PORT" not in env or not os.readlink(task / "fd/0").startswith("/dev/pts/"):
            return False
        # An interactive shell gives each command a process group of its own. Only the first task has the terminal.
        return os.getpgid(int(task.name)) != os.getpgrp() or hasattr(sys, "ps1")
    except (KeyError, OSError, ValueError):
        if "SLURM_PTY_PORT" not in env:
            return False
    raise ConfigError(
        "This process runs under `srun --pty`, and nothing tells whether the step's other tasks run it too. Pass "
        "world_size=1 if it is alone, and otherwise rank and world_size."
    )


def _number(variable: str) -> int | str:
    text = os.environ[variable].strip()
    return int(text) if text.isdecimal() else text


def _checked(rank_name: str, rank: Any, size_name: str, size: Any) -> Coordinates:
    world_size = check_int(size_name, size, 1)
    return Coordinates(check_int(f"{rank_name} (with {size_name}={size})", rank, 0, world_size - 1), world_size)


def _torch_coordinates(mesh: Any, data_axes: Axes | None) -> tuple[int, int]:
    """This process's data-parallel rank, and the number of ranks. It needs no collective."""
    if (coordinate := mesh.get_coordinate()) is None:
        raise ConfigError("This process is not in the mesh, so it has no share of the data.")
    axes = _data_axes(mesh.mesh_dim_names or range(mesh.ndim), mesh.shape, data_axes)
    if data_axes is None:
        _check_names_suffice(mesh, bool(axes))
    rank, world_size = 0, 1
    for axis in axes:
        rank, world_size = rank * mesh.shape[axis] + coordinate[axis], world_size * mesh.shape[axis]
    return rank, world_size


def _check_names_suffice(mesh: Any, has_data_axes: bool) -> None:
    """Refuses a torch mesh whose axes' names could give the same rows to ranks that need others, or the reverse."""
    if not has_data_axes and mesh.size() < sys.modules["torch.distributed"].get_world_size():
        raise ConfigError(
            "The mesh has no data axis and leaves out some processes, so they would all get the same rows. "
            "Pass the whole mesh, or data_axes=() if that is meant."
        )
    own, whole = _sizes_by_name(mesh), _sizes_by_name(getattr(mesh, "_root_mesh", None) or mesh)
    splitting = [name for name in mesh.mesh_dim_names or () if name.lower() in _DATA_AXES]
    for name in own.keys() & _WEIGHT_AXES:
        if own[name] > 1 and not any(name in sizes and sizes.keys() & _CONTEXT_AXES for sizes in (own, whole)):
            raise ConfigError(
                f"The mesh's axis {name!r} may include context parallelism, whose peers need the same rows. If it does "
                f"not, pass data_axes={splitting}. If it does, pass a mesh with a separate axis for the data, such as "
                "torchtitan's 'batch', or the data-parallel rank and world_size."
            )
    own_ranks, all_ranks = (math.prod(sizes[name] for name in sizes.keys() & _DATA_AXES) for sizes in (own, whole))
    if own_ranks < all_ranks:
        raise ConfigError(
            f"The mesh is part of one with the axes {listed(whole)}, and leaves out some that split the data, so ranks "
            f"would repeat each other's rows. Pass the whole mesh, or data_axes={splitting} if that is meant."
        )


def _sizes_by_name(mesh: Any) -> dict[str, int]:
    return {name.lower(): size for name, size in zip(mesh.mesh_dim_names or (), mesh.shape, strict=False)}


def _data_axes(names: Sequence[str | int], shape: Sequence[int], chosen: Axes | None) -> list[int]:
    if chosen is None:
        words = [str(name).lower() for name in names]
        unclear = [
            name
            for name, word, size in zip(names, words, shape, strict=True)
            if size > 1 and word not in _DATA_AXES | _MODEL_AXES
        ]
        if unclear:
            raise ConfigError(
                f"The mesh has the axes {listed(names)}, and nothing tells whether {listed(unclear)} should split "
                f"the data. Name all the axes that do, as in data_axes=[{unclear[0]!r}]."
            )
        return [axis for axis, word in enumerate(words) if word in _DATA_AXES]
    wanted: list[Any] = list(chosen) if isinstance(chosen, list | tuple) else [chosen]
    if unknown := [axis for axis in wanted if axis not in names and axis not in range(len(names))]:
        raise ConfigError(f"data_axes has {listed(unknown)}, but the mesh's axes are {listed(names)}.")
    axes = [names.index(axis) if axis in names else int(axis) for axis in wanted]
    if len(set(axes)) < len(axes):
        raise ConfigError(f"data_axes={chosen!r} names an axis twice.")
    return axes
