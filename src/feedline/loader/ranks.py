"""Which data-parallel rank this process is."""

import os
import sys
from typing import Any, NamedTuple

from feedline._checks import whole
from feedline.errors import ConfigError
from feedline.loader.meshes import Axes, is_a, torch_place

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


class Coordinates(NamedTuple):
    rank: int
    world_size: int


def find_coordinates(rank: Any, world_size: Any) -> Coordinates:
    """The given coordinates, else a process group's, else a launcher's, else a single process's."""
    if rank is None and world_size is None:
        return process_group() or _launcher() or Coordinates(0, 1)
    if rank is None and world_size == 1:
        rank = 0
    if rank is None or world_size is None:
        raise ConfigError("Pass both rank and world_size, or neither to have them detected.")
    return _checked("rank", rank, "world_size", world_size)


def mesh_coordinates(mesh: Any, data_axes: Axes | None) -> Coordinates | None:
    """From a torch mesh. A JAX mesh gives a sharding, and the output finds them from that."""
    if is_a(mesh, "torch.distributed.device_mesh", "DeviceMesh"):
        return Coordinates(*torch_place(mesh, data_axes))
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
    """From an initialised torch or JAX group. Neither is imported here."""
    torch = sys.modules.get("torch.distributed")
    if torch is not None and torch.is_available() and torch.is_initialized():
        return Coordinates(torch.get_rank(), torch.get_world_size())
    # jax.process_index() would start the backend, and with it CUDA.
    jax = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    if jax is not None and jax.client is not None:
        return Coordinates(jax.process_id, jax.num_processes)
    return None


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
    world_size = whole(size_name, size, 1)
    return Coordinates(whole(f"{rank_name} (with {size_name}={size})", rank, 0, world_size - 1), world_size)
