"""Finding which data-parallel rank this process is, from a mesh, a process group or a launcher.

Neither torch nor JAX is imported here, and nothing needs a collective.
"""

import os
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from feedline._checks import check_int, listed
from feedline.errors import ConfigError

Axes = str | int | Sequence[str | int]

# The innermost launcher comes first: torchrun and mpirun often run inside a Slurm step.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    # Not SLURM_NTASKS, which a batch script's lone process has too.
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
_MAKE_IT_LATER = (
    "Make the loader after the group has started (with Lightning, in train_dataloader() or val_dataloader(); "
    "with accelerate, after Accelerator()), or pass rank and world_size."
)

_DATA_AXES = {
    *("batch", "data", "data_parallel", "ddp", "dp", "dp_replicate", "dp_shard", "fsdp", "hsdp"),
    *("replica", "replicate", "shard"),
}
_MODEL_AXES = {
    *("context", "context_parallel", "cp", "model", "model_parallel", "mp", "pipeline", "pipeline_parallel", "pp"),
    *("seq", "sequence", "sequence_parallel", "sp", "stage", "tensor", "tensor_parallel", "tp"),
}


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
    for rank, size in _LAUNCHERS:
        if env.get(rank) and env.get(size):
            return _checked(rank, _number(rank), size, _number(size))
    for name, alone in (("WORLD_SIZE", "1"), ("RANK", "0"), ("LOCAL_RANK", "0")):
        if env.get(name, "") not in ("", "-1", alone):
            raise ConfigError(
                f"{name}={env[name]} says that this is one of several processes, but RANK and WORLD_SIZE are not "
                f"both set, so its rank is unknown. {_MAKE_IT_LATER}"
            )
    return None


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
    if data_axes is None and not axes and mesh.size() < sys.modules["torch.distributed"].get_world_size():
        raise ConfigError(
            "The mesh has no data axis and leaves out some processes, so they would all get the same rows. "
            "Pass the whole mesh, or data_axes=() if that is meant."
        )
    rank, world_size = 0, 1
    for axis in axes:
        rank, world_size = rank * mesh.shape[axis] + coordinate[axis], world_size * mesh.shape[axis]
    return rank, world_size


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
